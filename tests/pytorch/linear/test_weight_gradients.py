"""The weight cache, `main_grad` and `backward_dw`, under the schedules that trainers run."""

import copy
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support.common import QUANTIZED, RECIPES, assert_identical, error, under
from support.ranks import DEVICE, on_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

import ottava.pytorch as te
from ottava.pytorch import ops
from ottava.pytorch.optimizers import FusedAdam, FusedSGD

SIZES = [5, 11]


class Experts(te.GroupedLinear):
    def forward(self, x, is_first_microbatch=None):
        return super().forward(x, SIZES, is_first_microbatch)


KINDS = {
    "linear": lambda **options: te.Linear(32, 32, **options),
    "parts": lambda **options: te.LayerNormLinear(32, 32, parameters_split=("a", "b"), **options),
    "mlp": lambda **options: te.LayerNormMLP(32, 32, **options),
    "experts": lambda **options: Experts(2, 32, 32, **options),
    "packed": lambda **options: Experts(2, 32, 32, single_grouped_weight=True, **options),
}
every_kind = pytest.mark.parametrize("kind", KINDS)
every_route = pytest.mark.parametrize(("fused", "delayed"), [(True, False), (True, True), (False, True)])


def matrices(layer):
    return [parameter for parameter in layer.parameters() if parameter.ndim > 1]


def pair(kind, device, fused=True, delayed=False, stale=0.0):
    """A layer with these options, and its twin without them."""
    plain = KINDS[kind](device=device)
    layer = KINDS[kind](device=device, fuse_wgrad_accumulation=fused, delay_wgrad_compute=delayed)
    layer.load_state_dict(plain.state_dict())
    for weight in matrices(layer):
        weight.main_grad = torch.full(weight.shape, stale, device=device)
    return layer, plain


def assert_same_gradients(layer, plain, fused=True):
    for ours, theirs in zip(matrices(layer), matrices(plain), strict=True):
        assert error(ours.main_grad if fused else ours.grad, theirs.grad) < 1e-5


def noise(device):
    return torch.randn(16, 32, device=device, requires_grad=True)


@every_kind
@every_route
@pytest.mark.parametrize("second", [True, False])
def test_a_layer_called_twice_keeps_both_gradients(device, kind, fused, delayed, second):
    layer, plain = pair(kind, device, fused, delayed, stale=7.0)
    for x in noise(device), noise(device):
        for each in layer, plain:
            each.zero_grad()
            each(each(x, True), second).square().sum().backward()
        layer.backward_dw()
        assert_same_gradients(layer, plain, fused)


@pytest.mark.parametrize("reentrant", [False, True])
def test_replays_and_tied_layers_overwrite_once(device, reentrant):
    (layer, plain), (tied, _), x = pair("linear", device, stale=7.0), pair("linear", device), noise(device)
    tied.weight, tied.bias = layer.weight, layer.bias
    y = checkpoint(layer, x, True, use_reentrant=reentrant)
    checkpoint(tied, y, True, use_reentrant=reentrant).square().sum().backward()
    plain(plain(x)).square().sum().backward()
    assert_same_gradients(layer, plain)


@pytest.mark.parametrize("reentrant", [False, True])
def test_one_backward_dw_serves_every_checkpoint_of_a_pass(device, reentrant):
    (layer, plain), x = pair("linear", device, delayed=True), noise(device)
    y = checkpoint(layer, x, use_reentrant=reentrant)
    checkpoint(layer, y, use_reentrant=reentrant).square().sum().backward()
    layer.backward_dw()
    plain(plain(x)).square().sum().backward()
    assert_same_gradients(layer, plain)


def test_evaluation_begins_no_step(device):
    (layer, plain), x = pair("linear", device), noise(device)
    for each in layer, plain:
        each(x, True).sum().backward()
        with torch.no_grad():
            each(x, True)
        each(x, False).sum().backward()
    assert_same_gradients(layer, plain)


@every_kind
@every_route
@pytest.mark.parametrize("schedule", ["input weights dw dw", "weights input dw dw", "input dw weights dw"])
def test_a_split_backward_delivers_once(device, kind, fused, delayed, schedule):
    (layer, plain), x, grad = pair(kind, device, fused, delayed), noise(device), noise(device).detach()
    plain(x).backward(grad)
    y = layer(x)
    for action in schedule.split():
        if action == "input":
            assert error(torch.autograd.grad(y, x, grad, retain_graph=True)[0], x.grad) < 1e-5
        elif action == "weights":
            y.backward(grad, inputs=matrices(layer), retain_graph=True)
        else:
            layer.backward_dw()
    assert_same_gradients(layer, plain, fused)


@every_route
def test_a_probe_of_the_input_leaves_no_weight_gradient(device, fused, delayed):
    (layer, plain), x, probe = pair("linear", device, fused, delayed), noise(device), noise(device)
    torch.autograd.grad(layer(probe).sum(), probe)
    for each in layer, plain:
        each(x).sum().backward()
    layer.backward_dw()
    assert_same_gradients(layer, plain, fused)


def test_probes_do_not_pile_up(device):
    layer = te.Linear(16, 16, delay_wgrad_compute=True, device=device)
    optimizer, probes = torch.optim.SGD(layer.parameters(), 0.1), []
    for _ in range(4):
        probe = torch.randn(8, 16, device=device, requires_grad=True)
        probes.append(weakref.ref(probe.untyped_storage()))
        torch.autograd.grad(layer(probe).sum(), probe)
        layer(torch.randn(8, 16, device=device)).sum().backward()
        layer.backward_dw()
        optimizer.step()
    assert [reference() is None for reference in probes] == [True, True, True, False]


def test_backward_dw_completes_a_pass_for_the_input_alone(device):
    (layer, plain), x = pair("linear", device, delayed=True), noise(device)
    torch.autograd.grad(layer(x).sum(), x)
    layer.backward_dw()
    plain(x).sum().backward()
    assert_same_gradients(layer, plain)


@every_kind
def test_megatron_fsdp_hands_out_its_buffer_during_backward(device, kind):
    layer, plain = pair(kind, device)
    buffers = {weight: weight.main_grad.fill_(7.0) for weight in matrices(layer)}
    for weight in buffers:
        vars(weight).update(__fsdp_param__=True, overwrite_main_grad=True, grad_added_to_main_grad=False)
    for x in noise(device), noise(device):
        y = layer(layer(x))
        for weight, buffer in buffers.items():
            weight.main_grad, weight.get_main_grad = None, lambda buffer=buffer: buffer
        y.square().sum().backward()
        plain.zero_grad()
        plain(plain(x)).square().sum().backward()
        assert_same_gradients(layer, plain)


@pytest.mark.parametrize("recipe", ["current", "block", "nvfp4"])
@pytest.mark.parametrize("form", ["module", "packed", "mlp"])
@every_route
def test_quantized_experts_get_their_gradients(device, recipe, form, fused, delayed):
    def build(fused, delayed):
        options, x = {"device": device, "delay_wgrad_compute": delayed}, noise(device)
        if form != "mlp":
            layer = Experts(2, 32, 32, fuse_wgrad_accumulation=fused, single_grouped_weight=form == "packed", **options)
            return layer, (x,)
        first, second = (ops.GroupedLinear(2, 32, 32, accumulate_into_main_grad=fused, **options) for _ in range(2))
        return ops.Sequential(first, ops.GELU(), second), (x, SIZES, SIZES)

    def trained(*options):
        torch.manual_seed(0)
        with te.quantized_model_init(recipe=RECIPES[recipe]()):
            model, arguments = build(*options)
        for weight in matrices(model):
            weight.main_grad = torch.zeros(weight.shape, device=device)
        with under(recipe):
            model(*arguments).square().sum().backward()
        for layer in filter(lambda module: hasattr(module, "backward_dw"), model.modules()):
            layer.backward_dw()
        return model

    assert_same_gradients(trained(fused, delayed), trained(False, False), fused)


@every_kind
def test_a_delayed_gradient_has_the_grad_dtype(device, kind):
    layer = KINDS[kind](device=device, params_dtype=torch.bfloat16, delay_wgrad_compute=True)
    plain, x = copy.deepcopy(layer).float(), noise(device).detach().bfloat16()
    matrices(layer)[-1].grad_dtype, plain.delay_wgrad_compute = torch.float32, False
    layer(x).sum().backward()
    layer.backward_dw()
    plain(x.float()).sum().backward()
    for ours, theirs in zip(matrices(layer), matrices(plain)):
        assert ours.grad.dtype == ours.grad_dtype and error(ours.grad, theirs.grad) < 2**-6


@pytest.mark.parametrize("kind", ["linear", "experts"])
def test_backward_dw_refuses_an_input_that_was_overwritten(device, kind):
    (layer, _), x = pair(kind, device, delayed=True), noise(device).detach()
    layer(x).sum().backward()
    x.zero_()
    with pytest.raises(RuntimeError, match="changed in place after backward"):
        layer.backward_dw()


def test_a_computed_weight_gets_its_gradient_without_delay(device):
    layer, x = te.Linear(32, 32, delay_wgrad_compute=True, device=device), noise(device)
    source = torch.randn(32, 32, device=device, requires_grad=True)
    torch.func.functional_call(layer, {"weight": 2 * source}, (x,)).sum().backward()
    assert error(source.grad, 2 * x.double().sum(0).expand(32, 32)) < 1e-6


def data_parallel():
    batches = torch.arange(2 * 16 * 32.0, device=DEVICE).view(2, 16, 32).sin()
    x, mesh = batches[dist.get_rank()], init_device_mesh(DEVICE.type, (2,))
    replicated, sharded = (te.Linear(32, 32, bias=False, delay_wgrad_compute=True, device=DEVICE) for _ in range(2))
    for layer, model in (replicated, nn.parallel.DistributedDataParallel(replicated)), (sharded, sharded):
        if model is sharded:
            fully_shard(sharded, mesh=mesh)
        model(x).sum().backward()
        layer.backward_dw()
        grad = layer.weight.grad.to_local() if model is sharded else layer.weight.grad  # all rows are equal
        assert error(grad, batches.double().mean(0).sum(0).expand(16 if model is sharded else 32, 32)) < 1e-5
    with under("current"):
        before = sharded(x, True)
        before.sum().backward()
        sharded.weight.detach().neg_()
        assert_identical(sharded(x, False), -before)


def test_ddp_and_fsdp_see_delayed_gradients_and_new_weights():
    on_ranks(2, data_parallel)


def replace(layer):
    for name, weight in list(layer.named_parameters()):
        setattr(layer, name, nn.Parameter(2 * weight.detach()))


def assign_data(layer):
    for weight in layer.parameters():
        weight.data = 2 * weight.data


class ThroughData(torch.optim.SGD):
    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight.data.mul_(2)


CHANGES = {
    "in place": lambda layer: matrices(layer)[-1].detach().neg_(),
    "replaced": replace,
    "data assigned": assign_data,
    "FusedAdam": lambda layer: FusedAdam(layer.parameters(), 0.1).step(),
    "FusedSGD": lambda layer: FusedSGD(layer.parameters(), 0.1).step(),
    "torch's fused": lambda layer: torch.optim.AdamW(layer.parameters(), 0.1, fused=True).step(),
    "through data": lambda layer: ThroughData(layer.parameters()).step(),
}


@every_kind
@pytest.mark.parametrize("change", CHANGES)
def test_a_cached_weight_follows_a_change(device, kind, change):
    layer, x = KINDS[kind](device=device), noise(device)
    with under("current"):
        before = layer(x, True)
        before.square().sum().backward()
        CHANGES[change](layer)
        after = layer(x, False)
        assert_identical(after, layer(x))
    assert not torch.equal(after, before)


@pytest.mark.gpu
def test_a_cached_weight_follows_a_step_that_a_graph_replays(device):
    layer, x = te.Linear(32, 32, device=device), noise(device)
    optimizer = FusedAdam(layer.parameters(), 0.1, capturable=True)
    layer(x).square().sum().backward()
    optimizer.step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        optimizer.step()
    with torch.no_grad(), under("current"):
        for _ in range(2):
            graph.replay()
            assert_identical(layer(x, False), layer(x))


@pytest.mark.parametrize("recipe", ["none", *QUANTIZED])
@pytest.mark.parametrize("shape", [(16, 32), (2, 8, 32)])
def test_the_returned_norm_may_be_changed_in_place(device, recipe, shape):
    def gradients(scale):
        torch.manual_seed(0)
        layer = te.LayerNormLinear(32, 32, return_layernorm_output=True, device=device)
        x = torch.randn(shape, device=device, requires_grad=True)
        with under(recipe):
            y, normed = layer(x)
        assert error(normed, F.layer_norm(x.double(), (32,))) < 1e-6
        (y * scale(normed, 3)).sum().backward()
        return x.grad, layer.weight.grad

    assert_identical(gradients(torch.Tensor.mul_), gradients(torch.Tensor.mul))


def test_a_schedule_may_split_only_some_microbatches(device):
    layer = te.Linear(16, 16, bias=False, delay_wgrad_compute=True, device=device)
    first, second = (torch.randn(8, 16, device=device, requires_grad=True) for _ in range(2))
    torch.autograd.grad(layer(first).sum(), first)
    layer(second).sum().backward()
    layer.backward_dw()
    layer.backward_dw()
    assert error(layer.weight.grad, (first + second).sum(0).expand(16, 16)) < 1e-6


@pytest.mark.parametrize("delays", [False, True])
def test_two_reentrant_checkpoints_overwrite_main_grad_once(device, delays):
    layer = te.Linear(16, 16, bias=False, fuse_wgrad_accumulation=True, delay_wgrad_compute=delays, device=device)
    layer.weight.main_grad, layer.weight.overwrite_main_grad = torch.full_like(layer.weight, 7.0), True
    x = torch.randn(8, 16, device=device, requires_grad=True)
    sum(torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=True).sum() for _ in range(2)).backward()
    layer.backward_dw()
    assert error(layer.weight.main_grad, 2 * x.sum(0).expand(16, 16)) < 1e-6
