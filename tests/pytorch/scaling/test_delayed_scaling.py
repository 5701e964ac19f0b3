"""Delayed scales stay right after loads and overflows, among threads, and across ranks."""

import copy
import dataclasses
import gc
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.common import RECIPES, assert_identical, error, step, under
from support.ranks import DEVICE, on_ranks
from torch.multiprocessing.reductions import StorageWeakRef

import ottava
import ottava.pytorch as te
from ottava.common import recipe
from ottava.pytorch.runtime.tape import PATIENCE


def linear(device):
    return te.Linear(32, 32, bias=False, device=device)


def load_weights(module):
    module.load_state_dict({name: p.detach().clone() for name, p in module.named_parameters()})
    return module


def experts(device):
    layer = te.GroupedLinear(2, 32, 32, device=device)
    return layer, lambda x: layer(x, [10, 14])


def fused_experts(device):
    grouped = lambda inputs, outputs: te.ops.GroupedLinear(2, inputs, outputs, bias=False, device=device)
    layer = te.ops.Sequential(grouped(32, 64), te.ops.ScaledSwiGLU(), grouped(32, 32))
    sizes, probs = torch.tensor([10, 14], device=device), torch.ones(24, device=device)
    return layer, lambda x: layer(x, sizes, probs, sizes)


LAYERS = {
    "linear": lambda device: (linear(device), None),
    "mlp": lambda device: (te.LayerNormMLP(32, 64, activation="swiglu", device=device), None),
    "ops": lambda device: (te.ops.Sequential(te.ops.Quantize(True, True), te.ops.Linear(32, 32, device=device)), None),
    "experts": experts,
    "fused experts": fused_experts,
}


@pytest.mark.parametrize("kind", LAYERS)
def test_after_a_load_without_scales_the_first_come_from_the_data(device, kind):
    layer, call = LAYERS[kind](device)
    x, grad = 1e-3 * torch.randn(24, 32, device=device), 1e-7 * torch.randn(24, 32, device=device)
    want = step(load_weights(layer), x, grad=grad, call=call)
    for _ in range(2):
        got = step(layer, x, "delayed", call, grad)
        assert max(error(got[name].float(), want[name]) for name in want) < 0.2
        members = [inner._ottava.delayed for inner in layer.modules() if hasattr(inner, "_ottava")]
        assert members and not any(any(member.unfitted) for member in members)


def test_an_idle_expert_takes_its_first_scales_from_its_peers(device):
    layer = load_weights(te.GroupedLinear(2, 32, 32, device=device))
    x, grad = torch.randn(24, 32, device=device), 1e-7 * torch.randn(24, 32, device=device)
    step(layer, x, "delayed", lambda x: layer(x, [24, 0]), grad)
    assert error(step(layer, x, "delayed", lambda x: layer(x, [0, 24]), grad)["weight1"], grad.T @ x) < 0.1


def test_loaded_weights_are_not_cast_with_the_scales_of_the_old_ones(device):
    layer, x = linear(device), torch.randn(24, 32, device=device)
    step(layer, x, "delayed")
    layer.load_state_dict({"weight": 50 * layer.weight})
    layer.load_state_dict({}, strict=False)
    for _ in range(2):
        with torch.no_grad(), under("delayed"):
            assert error(copy.deepcopy(layer)(x), x @ layer.weight.T) < 0.06
        assert error(step(layer, x, "delayed")["out"], x @ layer.weight.T) < 0.06


def test_inference_after_a_load_may_go_on_for_long_enough_to_be_taped(device):
    layer, call = experts(device)
    for module, run in ((load_weights(layer), call), (dense := load_weights(linear(device)), dense)):
        for number in range(PATIENCE + 3):
            x = torch.randn(24, 32, device=device) * 4.0**number
            with torch.no_grad():
                want = run(x)
                with under("delayed"):
                    assert error(run(x), want) < 0.06
            assert module.amax_history_fwd[0, ::3].max() == x.abs().max()


def test_a_load_that_passes_a_layer_by_leaves_it_as_it_starts(device):
    layer, x = linear(device), torch.randn(24, 32, device=device)
    twin = copy.deepcopy(layer)
    layer.load_state_dict({}, strict=False)
    assert_identical(step(layer, x, "delayed"), step(twin, x, "delayed"))


def test_a_subclass_may_have_an_attribute_named_scaling(device):
    layer, x = linear(device), torch.randn(24, 32, device=device)
    twin, layer.scaling = copy.deepcopy(layer), 0.5
    assert_identical(step(layer.to(device), x, "delayed"), step(twin, x, "delayed"))
    assert copy.deepcopy(layer).scaling == 0.5


@pytest.mark.parametrize("algo", ["max", "most_recent", lambda history: history.amax(0)])
@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_scales_follow_the_data_after_a_value_that_is_not_finite(device, bad, algo):
    layer, chosen = linear(device), recipe.DelayedScaling(amax_compute_algo=algo)
    for number in range(5):
        x, grad = torch.randn(2, 24, 32, device=device) * (1 if number < 3 else 8)
        if number == 1:
            x[0, 0] = grad[0, 0] = bad
        if number == 2:  # as a stored history may have it
            layer.amax_history_fwd[-2] = layer.amax_history_bwd[-2] = bad
        got = step(layer, x, chosen, grad=grad)
    assert error(got["out"], x @ layer.weight.T) < 0.1 and error(got["x"], grad @ layer.weight) < 0.15


def test_a_callback_needs_no_hash(device):
    @dataclasses.dataclass
    class Largest:
        def __call__(self, history):
            return history.amax(0)

    layer, x = linear(device), torch.randn(24, 32, device=device)
    twin, chosen = copy.deepcopy(layer), recipe.DelayedScaling(amax_compute_algo=Largest())
    for _ in range(PATIENCE + 2):
        got, want = step(layer, x, chosen, grad=x), step(twin, x, recipe.DelayedScaling(), grad=x)
    assert_identical(got, want)


def test_an_autocast_on_another_thread_does_not_end_this_step(device):
    layer, x = linear(device), torch.randn(24, 32, device=device)
    with under("delayed"), ThreadPoolExecutor(1) as pool:
        layer(x)
        pool.submit(step, linear(device), x, "delayed").result()
        assert (layer.scale_fwd == 1).all()
    assert layer.scale_fwd[0] != 1


def test_a_backward_pass_on_another_thread_does_not_end_this_one():
    """On the CPU, where passes can overlap."""
    layer, x, seen = linear("cpu"), torch.randn(24, 32, requires_grad=True), []

    def meanwhile(grad):
        thread = threading.Thread(target=lambda: seen.append(step(other, x, "delayed") and other.scale_bwd[0] != 1))
        thread.start()
        thread.join()
        seen.append(layer.scale_bwd[0] == 1)

    other = linear("cpu")
    x.register_hook(meanwhile)
    with under("delayed"):
        out = layer(x)
    out.sum().backward()
    assert seen == [True, True] and layer.scale_bwd[0] == 57344


def test_a_layer_that_only_evaluates_is_updated_by_the_next_step_or_freed(device):
    teacher, gone, x = linear(device), linear(device), torch.ones(4, 32, device=device)
    with torch.no_grad(), under("delayed"):
        teacher(2 * x), gone(x)
    history = StorageWeakRef(gone.amax_history_fwd.untyped_storage())
    del gone
    gc.collect()
    assert history.expired()
    step(linear(device), x, "delayed")
    assert teacher.scale_fwd[0] == 448 / 2


def filled(value):
    return torch.full((4, 32), float(value), device=DEVICE)


def in_different_orders(routes=("autocast", "bound")):
    rank = dist.get_rank()
    for route in routes:
        layers = [linear(DEVICE), linear(DEVICE)]
        if route != "autocast":
            ottava.prepare(torch.nn.ModuleList(layers), RECIPES["delayed"]())
        calls = [torch.compile(layer, backend="aot_eager") if route == "compiled" else layer for layer in layers]
        for order in ((rank, 1 - rank), (0, 1)):
            with under("delayed") if route == "autocast" else torch.enable_grad():
                outputs = [calls[index](filled((1 + rank) * 64**index)) for index in order]
            assert layers[0].scale_fwd[0] >= 448 / 2
            sum(outputs).sum().backward()
        assert [layer.scale_fwd[0] for layer in layers] == [448 / 2, 448 / 128]


def in_different_steps(rank):
    always, sometimes = linear(DEVICE), linear(DEVICE)
    step(always, filled(1), "delayed")
    step((always, sometimes)[rank], filled(1), "delayed")
    step(sometimes, filled(2 + 2 * rank), "delayed")
    assert (always.scale_fwd[0], sometimes.scale_fwd[0]) == (448, 448 / 4)


def validating_alone(rank):
    for chosen in ("delayed", None):
        layer = ottava.prepare(linear(DEVICE), RECIPES["delayed"]())
        for number in range(1, 3):
            with under(chosen) if chosen else torch.enable_grad():
                out = layer(filled(number * (1 + rank)))
            out.sum().backward()
            assert layer.scale_fwd[0] == 448 / (2 * number)
            if rank == 0:
                with torch.no_grad(), under(chosen) if chosen else torch.no_grad():
                    average = copy.deepcopy(layer)
                    average(filled(100)), layer(filled(1))


def deleting_at_different_times(rank):
    def reduced(*layers):
        """The sizes of a step's all-reduces. Those of floats need no answer on the host."""
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as spy:
            step(torch.nn.Sequential(*layers), filled(2 + 2 * rank), "delayed")
        return [len(call.args[0]) if call.args[0].is_floating_point() else None for call in spy.call_args_list]

    gone, living = linear(DEVICE), linear(DEVICE)
    reduced(gone, living)
    history = StorageWeakRef(gone.amax_history_fwd.untyped_storage())
    for number in range(2):
        gone = None if number == rank else gone
        gc.collect()
        assert history.expired() == (number >= rank)
        assert reduced(living) == [6, 4]
    assert reduced(living, linear(DEVICE)) == [None, 6, 4]
    assert living.scale_fwd[0] == 448 / 4


def with_other_layers(rank):
    with pytest.raises(RuntimeError, match="have built and run different layers"):
        step(te.LayerNormMLP(32, 32, device=DEVICE) if rank else linear(DEVICE), filled(1), "delayed")


def all_cases():
    in_different_orders()
    for case in (deleting_at_different_times, in_different_steps, validating_alone, with_other_layers):
        case(dist.get_rank())


def test_ranks_agree_on_their_layers():
    on_ranks(2, all_cases)


@pytest.mark.slow
def test_ranks_may_call_compiled_layers_in_different_orders():
    on_ranks(2, in_different_orders, ["compiled"])


def trained_linear(device):
    """A layer whose inputs and gradients are far too small for scales of 1, and its exact step."""
    x, grad = 1e-4 * torch.randn(24, 32, device=device), 1e-8 * torch.randn(24, 32, device=device)
    layer = torch.nn.Linear(32, 32, device=device)
    return layer, x, grad, step(layer, x, grad=grad)["weight"]


@pytest.mark.parametrize("route", ["convert", "blank scales", "stale history", "zero gradient", "overflow"])
def test_trained_weights_get_scales_from_the_data(device, route):
    source, x, grad, want = trained_linear(device)
    chosen, layer = recipe.DelayedScaling(amax_history_len=16), te.Linear(32, 32, device=device)
    if route == "convert":
        ottava.convert(model := torch.nn.Sequential(source), chosen, min_features=32)
        layer = model[0]
    elif route == "blank scales":
        layer.load_state_dict(ottava.prepare(layer, chosen).state_dict() | source.state_dict())
    else:
        if route == "stale history":
            step(layer, 1e12 * x, chosen, grad=1e20 * grad)
        layer.load_state_dict(source.state_dict())
    if route in ("zero gradient", "overflow"):
        step(layer, x, chosen, grad=grad * (torch.inf if route == "overflow" else 0))
    assert all(error(step(layer, x, chosen, grad=grad)["weight"], want) < 0.1 for _ in range(3))
    assert layer._ottava.delayed.unfitted == (False, False)


def test_a_reentrant_checkpoint_under_no_grad_is_no_training_step(device):
    layer = ottava.prepare(te.Linear(32, 32, device=device), recipe.DelayedScaling())
    with torch.no_grad():
        torch.utils.checkpoint.checkpoint(
            layer, torch.ones(4, 32, device=device, requires_grad=True), use_reentrant=True
        )
    assert (layer.scale_fwd == 1).all()


def test_zero_gradients_do_not_compile_a_converted_model_again_and_again(device):
    heads, graphs = torch.nn.ModuleList(torch.nn.Linear(32, 32, device=device) for _ in range(4)), []
    ottava.convert(heads, recipe.DelayedScaling(), min_features=32)

    @torch.compile(fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    def loss(x, task):
        return sum(head(x).square().mean() * task[index] for index, head in enumerate(heads))

    for task in torch.eye(4, device=device):
        loss(torch.randn(8, 32, device=device), task).backward()
    assert len(graphs) == 2
