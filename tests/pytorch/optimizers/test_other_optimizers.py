"""Optimizers other than Ottava's, and moving averages, on quantized parameters."""

import copy
import io

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.common import RECIPES, assert_identical, error
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import ottava.pytorch as te
from ottava.pytorch.optimizers.masters import MASTER


def quantized(device, recipe="current", dtype=torch.bfloat16):
    with te.quantized_model_init(recipe=RECIPES[recipe]()):
        layer = te.Linear(64, 32, bias=False, device=device, params_dtype=dtype)
    layer.weight.grad = torch.randn(32, 64, device=device).to(dtype)
    return layer


def plain_twin(weight):
    twin = torch.nn.Parameter(weight.detach().float())
    twin.grad = weight.grad.float().clone()
    return twin


def assert_rounding_of(weight, values):
    assert_identical(weight.detach().float(), weight.detach().clone().quantize_(values.detach()).float())


class Subclass(torch.optim.Adam):
    def step(self):
        super().step()


class Foreign(torch.optim.Optimizer):
    """Keeps something in each place that optimizers use."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr, "count": 0})
        self.count, self.sums = 0, {}

    def step(self):
        self.count += 1
        self.state["count"] = self.state.get("count", 0) + 1
        for group in self.param_groups:
            group["count"] += 1
            rate = group["lr"] / (self.count + self.state["count"] + group["count"])
            for param in group["params"]:
                self.sums[param] = self.sums.get(param, 0) + param.grad
                param.data = param.data - rate * param.boost * self.sums[param]
                param.grad.mul_(0.5)


class Wrapper(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {})
        self.inner = [torch.optim.Adam(params, lr)]

    def step(self):
        self.inner[0].step()


@pytest.mark.parametrize("kind", [Subclass, Foreign, Wrapper, torch.optim.Adagrad])
def test_small_steps_add_up_as_in_fp32(device, kind):
    weight = quantized(device).weight
    twin = plain_twin(weight)
    for param in weight, twin:
        param.boost = 2.0
        optimizer = kind([param], 1e-4)
        for _ in range(10):
            optimizer.step()
    assert_rounding_of(weight, twin)


def test_a_compiled_step_is_compiled_once(device):
    torch.compiler.reset()
    weight, graphs = quantized(device).weight, []
    twin, optimizer = plain_twin(weight), torch.optim.SGD([weight], 2**-10)
    step = torch.compile(optimizer.step, backend=lambda graph, inputs: graphs.append(graph) or graph)
    for _ in range(4):
        step(), torch.optim.SGD([twin], 2**-10).step()
    assert len(graphs) == 1
    assert_rounding_of(weight, twin)


def test_a_closure_sees_each_update(device):
    weight, target = quantized(device, dtype=torch.float32).weight, torch.randn(32, 64, device=device)
    twin, scratch = plain_twin(weight), weight.detach().clone()

    def loss_at(param, values):
        param.grad = 2 * (values - target)
        return (values - target).square().sum()

    torch.optim.LBFGS([weight], max_iter=4).step(lambda: loss_at(weight, weight.detach().float()))
    torch.optim.LBFGS([twin], max_iter=4).step(lambda: loss_at(twin, scratch.quantize_(twin.detach()).float()))
    assert error(weight.float(), twin) < 2**-4
    assert_rounding_of(weight, twin)


def test_a_weight_that_has_had_no_gradient_has_no_state(device):
    weight = quantized(device).weight
    weight.grad, optimizer = None, torch.optim.Adam([weight])
    optimizer.step()
    assert not optimizer.state


def test_hooks_and_closures_may_set_gradients_and_rates(device):
    weight = quantized(device).weight
    twin = plain_twin(weight)
    for param in weight, twin:
        optimizer = torch.optim.SGD([param], 1e-4)
        optimizer.step()
        optimizer.register_step_pre_hook(lambda *_, param=param: setattr(param, "grad", -2 * param.grad))
        optimizer.step()
        optimizer.step(closure=lambda optimizer=optimizer: optimizer.param_groups[0].update(lr=1e-2))
    assert_rounding_of(weight, twin)


def test_a_step_that_goes_around_the_groups_is_refused(device):
    weight = quantized(device).weight

    class Hoarder(torch.optim.SGD):
        @torch.no_grad()
        def step(self):
            weight.sub_(weight.grad, alpha=1e-4)

    with pytest.raises(RuntimeError, match=r"Hoarder\.step changed a quantized weight"):
        Hoarder([weight]).step()


def test_a_step_that_raises_leaves_the_optimizer_whole(device):
    class Failing(torch.optim.Adam):
        def step(self, fail=False):
            if fail:
                raise torch.OutOfMemoryError
            super().step()

    weight = quantized(device).weight
    twin, optimizer = plain_twin(weight), Failing([weight])
    reference = torch.optim.Adam([twin])
    for _ in range(2):
        with pytest.raises(torch.OutOfMemoryError):
            optimizer.step(fail=True)
        optimizer.zero_grad()
        assert weight.grad is None
        weight.grad = twin.grad.bfloat16()
        optimizer.step(), reference.step()
    assert_rounding_of(weight, twin)


@pytest.mark.parametrize("recipe", ["current", "nvfp4"])
def test_a_resumed_run_has_the_bits_of_an_unbroken_one(device, recipe):
    layer = quantized(device, recipe)
    twin, optimizer = plain_twin(layer.weight), torch.optim.AdamW(layer.parameters(), 1e-4)
    reference = torch.optim.AdamW([twin], 1e-4)
    for _ in range(4):
        optimizer.step(), reference.step()
        torch.save([layer.state_dict(), optimizer.state_dict()], file := io.BytesIO())
        layer = quantized(device, recipe)
        layer.weight.grad, optimizer = twin.grad.bfloat16(), torch.optim.AdamW(layer.parameters())
        for part, state in zip((layer, optimizer), torch.load(io.BytesIO(file.getvalue()))):
            part.load_state_dict(state)
    assert_identical(optimizer.state[layer.weight][MASTER], twin.detach())


def test_state_without_masters_loads(device):
    weight = quantized(device).weight
    plain = torch.nn.Parameter(weight.detach().dequantize())
    plain.grad, saved = weight.grad, torch.optim.Adam([plain])
    saved.step()
    twin = plain_twin(weight)
    for param in weight, twin:
        optimizer = torch.optim.Adam([param])
        optimizer.load_state_dict(copy.deepcopy(saved.state_dict()))
        optimizer.step()
    assert_rounding_of(weight, twin)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("recipe", ["current", "mxfp8"])
def test_a_distributed_checkpoint_without_masters_loads_partially(device, recipe, tmp_path):
    """The upgrade step of the changelog. The fresh optimizer's own master gives way to the loaded weight."""
    saved = quantized(device, recipe)
    plain = torch.nn.ParameterDict({"weight": saved.weight.detach().dequantize()})
    plain.weight.grad, masterless = saved.weight.grad, torch.optim.Adam(plain.parameters())
    masterless.step()
    dcp.save({"model": saved.state_dict(), "optimizer": get_state_dict(plain, masterless)[1]}, checkpoint_id=tmp_path)

    layer = quantized(device, recipe)
    layer.weight.grad, optimizer = None, torch.optim.Adam(layer.parameters())
    state = dict(zip(("model", "optimizer"), get_state_dict(layer, optimizer)))
    with pytest.raises(dcp.CheckpointException, match=MASTER):
        dcp.load(state, checkpoint_id=tmp_path)
    dcp.load(state, checkpoint_id=tmp_path, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
    set_state_dict(layer, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])

    twin = plain_twin(saved.weight)
    reference = torch.optim.Adam([twin])
    reference.load_state_dict(copy.deepcopy(masterless.state_dict()))
    layer.weight.grad = saved.weight.grad
    optimizer.step(), reference.step()
    for name, value in (reference.state[twin] | {MASTER: twin.detach()}).items():
        assert_identical(optimizer.state[layer.weight][name], value)
    assert_rounding_of(layer.weight, twin)


@pytest.mark.parametrize("recipe", ["current", "mxfp8"])
@pytest.mark.parametrize("foreach", [False, True])
def test_a_moving_average_moves(device, recipe, foreach):
    layer = quantized(device, recipe)
    averaged = AveragedModel(layer, multi_avg_fn=get_ema_multi_avg_fn(0.999))
    averaged.update_parameters(layer)
    average, exact = averaged.module.weight.detach(), layer.weight.detach().float().double()
    layer.load_state_dict({"weight": torch.randn(32, 64)})
    for _ in range(20):
        averaged.update_parameters(layer) if foreach else average.lerp_(layer.weight.detach(), 1e-3)
        exact.lerp_(layer.weight.detach().float().double(), 1e-3)
    assert error(average.float(), average.clone().quantize_(exact.float()).float()) < 1e-3
    average.zero_().lerp_(layer.weight.detach(), 0.0)
    assert not average.float().any()
