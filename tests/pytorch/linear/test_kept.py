"""`keep_casts` against a twin that casts in every call: the same bits, whatever happens between the calls."""

import copy
import dataclasses
import functools
import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import graphs
from support.common import QUANTIZED, RECIPES, assert_identical, step
from support.experts import FORMATS, randomized
from support.ranks import DEVICE, on_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import ottava
import ottava.pytorch as te
from ottava.common import recipe
from ottava.pytorch.functional import copies
from ottava.pytorch.linear import kept
from ottava.pytorch.runtime import tape


class Experts(te.MoE):
    def forward(self, x):
        return super().forward(x)[0]


class SeparateExperts(te.GroupedLinear):
    def forward(self, x):
        return super().forward(x, [30, 0, 10])


LAYERS = {
    "linear": lambda: te.Linear(32, 48),
    "mlp": lambda: te.LayerNormMLP(32, 48, activation="swiglu"),
    "stacked": lambda: te.LayerNormLinear(32, 96, parameters_split=("q", "k", "v")),
    "experts": lambda: Experts(32, 32, 3, 2, shared_ffn_hidden_size=32),
    "separate": lambda: SeparateExperts(3, 32, 48),
}


def twins(device, kind="linear", chosen="current"):
    """A layer that keeps its casts, one that does not, and an input."""
    chosen = FORMATS[chosen]() if isinstance(chosen, str) else chosen
    plain = ottava.prepare(randomized(LAYERS[kind]().to(device)), chosen)
    return ottava.prepare(copy.deepcopy(plain), chosen, keep_casts=True), plain, torch.randn(40, 32, device=device)


def compare(keeping, plain, x, around=lambda layer: layer):
    """One microbatch of each, with the same random numbers. Returns the report of each."""
    reports, results = [], []
    for layer in keeping, plain:
        torch.manual_seed(1)
        leaf = x.clone().requires_grad_()
        layer.zero_grad()
        with ottava.explain() as report:
            y = around(layer)(leaf)
            y.float().square().sum().backward()
        reports.append(report)
        results.append([y, leaf.grad, *[parameter.grad for parameter in layer.parameters()]])
    assert_identical(*results)
    return reports


def casts(report):
    return sum(calls for decision, calls in report.calls.items() if decision.op in ("cast", "grouped_cast"))


def reason(report):
    (found,) = {decision.declined.get("kept") for decision in report if decision.op == "weight_cast"}
    return found


def check_later_microbatches(device, kind, name):
    keeping, plain, x = twins(device, kind, name)
    first, _ = compare(keeping, plain, x)
    later, _ = compare(keeping, plain, x.flip(0) * 3)
    linears = {"mlp": 2, "experts": 4}.get(kind, 1)
    assert later.backends("weight_cast") == {"kept"}
    assert (casts(first), casts(later)) == (3 * linears + (kind == "experts"), 2 * linears + (kind == "experts"))


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        pytest.param(kind, name, marks=() if kind == "linear" or name == "block" else pytest.mark.slow)
        for kind in LAYERS
        for name in QUANTIZED
        if name != "delayed"
    ],
)
def test_later_microbatches_cast_no_weight(device, kind, name):
    """A linear casts its input, its gradient and its weight. Routed tokens are cast again in backward."""
    check_later_microbatches(device, kind, name)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "name"), [("stacked", "current"), ("stacked", "block"), ("stacked", "nvfp4"), ("separate", "mxfp8")]
)
def test_the_same_bits_from_the_kernels(kernel_device, kind, name):
    with ottava.force(gemm="reference"):  # the interpreter cannot stand in for cuBLASLt
        check_later_microbatches(kernel_device, kind, name)


@pytest.mark.parametrize("override", ["high_precision", "dequantized"])
def test_backward_overrides_under_torch_autocast(device, override):
    keeping, plain, x = twins(device, "stacked", recipe.Float8CurrentScaling(backward_override=override))
    for dtype in (torch.bfloat16, torch.bfloat16, torch.float16):
        compare(keeping, plain, x, torch.autocast(device.type, dtype))


def stepped(kind, **options):
    return lambda layer: kind(layer.parameters(), lr=0.1, **options).step()


def loaded(assign):
    return lambda layer: layer.load_state_dict({k: v * 0.9 for k, v in layer.state_dict().items()}, assign=assign)


def last_weight(layer):
    return [parameter for parameter in layer.parameters() if parameter.ndim > 1][-1]


def written(layer):
    with torch.no_grad():
        last_weight(layer)[..., -1, -1] += 1


def replaced(layer):
    last_weight(layer).data = last_weight(layer).data * 1.1


CHANGES = {
    "sgd": stepped(torch.optim.SGD),
    "fused adam": stepped(torch.optim.AdamW, fused=True),
    "our adam": stepped(te.optimizers.FusedAdam),
    "loaded": loaded(assign=False),
    "assigned": loaded(assign=True),
    "written": written,
    "replaced": replaced,
    "rounded": lambda layer: layer.bfloat16().float(),
    "high-precision dgrad": lambda layer: ottava.keep_high_precision(layer, gemms="dgrad"),
    "quantized dgrad": lambda layer: ottava.keep_high_precision(layer, gemms=()),
    "nothing": lambda layer: None,
}


@pytest.mark.parametrize(
    "kind", ["stacked", "separate", *[pytest.param(kind, marks=pytest.mark.slow) for kind in ("mlp", "experts")]]
)
def test_no_change_leaves_a_stale_cast(device, kind):
    keeping, plain, x = twins(device, kind)
    compare(keeping, plain, x)
    for name in random.Random(kind).sample(list(CHANGES), len(CHANGES)):
        for layer in keeping, plain:
            nn.utils.clip_grad_norm_(layer.parameters(), 1)
            CHANGES[name](layer)
        compare(keeping, plain, x)
    compare(keeping, plain, x, te.autocast(recipe=RECIPES["block"]()))
    assert reason(compare(keeping, plain, x)[0]) is None


def train(keeping, plain, x, microbatches, update=CHANGES["sgd"]):
    for _ in range(microbatches):
        compare(keeping, plain, x)
    update(keeping), update(plain)


def updated_by_hand(layer):
    for parameter in layer.parameters():
        parameter.data.sub_(parameter.grad.sign(), alpha=0.01)


def test_a_loop_that_updates_through_data(device):
    keeping, plain, x = twins(device)
    for microbatches in (3, 1, 2, 4):
        train(keeping, plain, x, microbatches, updated_by_hand)
    assert [casts(compare(keeping, plain, x)[0]) for _ in range(2)] == [3, 2]


def test_weights_that_are_merged_for_an_evaluation_in_the_middle_of_a_step(device):
    keeping, plain, x = twins(device)
    train(keeping, plain, x, microbatches=3)
    compare(keeping, plain, x)
    updated_by_hand(keeping), updated_by_hand(plain)
    with torch.no_grad():
        assert_identical(keeping(x), plain(x))
    compare(keeping, plain, x)


def test_only_the_first_step_waits(device):
    keeping, plain, x = twins(device)
    for waits in (2, 0):
        with mock.patch.object(kept, "torch", wraps=torch) as seen:
            seen.uint8 = torch.uint8
            train(keeping, plain, x, microbatches=3)
        assert seen.equal.call_count == waits


def test_new_memory_at_the_old_address(device):
    """As a GPU's allocator gives it, after `layer.half().float()`."""
    keeping, plain, x = twins(device)
    train(keeping, plain, x, microbatches=2)
    compare(keeping, plain, x)
    for layer in keeping, plain:
        layer.weight.data = torch.from_dlpack(layer.weight.data.mul_(1.1))
    compare(keeping, plain, x)


@pytest.mark.parametrize("kind", ["stacked", "experts", "separate"])
@pytest.mark.parametrize("where", [(..., -1), (..., -1, slice(None))], ids=["a column", "a row"])
def test_a_write_through_data_that_breaks_the_routine_is_refused(kind, where):
    """On the CPU, since a GPU would not survive its assertion."""
    keeping, plain, x = twins("cpu", kind)
    train(keeping, plain, x, microbatches=2)
    compare(keeping, plain, x)
    for layer in keeping, plain:
        last_weight(layer).data[where] += 1
    with pytest.raises(RuntimeError, match="changed unseen"):
        keeping(x)
    compare(ottava.prepare(keeping, RECIPES["current"](), keep_casts=True), plain, x)


def test_nan_is_no_change(device):
    keeping, plain, x = twins(device)
    keeping.weight.data[0, 0] = plain.weight.data[0, 0] = torch.nan
    compare(keeping, plain, x)
    assert casts(compare(keeping, plain, x)[0]) == 2


class Noisy(te.Quantizer):
    def quantize_impl(self, tensor):
        return tensor + torch.rand_like(tensor)


def stochastic():
    chosen = recipe.NVFP4BlockScaling()
    chosen.fp4_quant_fwd_weight = dataclasses.replace(chosen.fp4_quant_fwd_weight, stochastic_rounding=True)
    return chosen


@pytest.mark.parametrize(
    ("chosen", "why"),
    [
        (RECIPES["delayed"], "delayed scales"),
        (stochastic, "stochastically"),
        (lambda: recipe.CustomRecipe(lambda role: Noisy(rowwise=True, columnwise=True)), "of your own"),
    ],
)
def test_casts_that_differ_between_calls_are_not_kept(device, chosen, why):
    keeping, plain, x = twins(device, chosen=chosen())
    for factor in (1, 5, 2):
        assert why in reason(compare(keeping, plain, x * factor)[0])
    assert_identical(keeping.state_dict(), plain.state_dict())


def test_what_else_keeps_nothing(device):
    keeping, plain, x = twins(device)
    with torch.no_grad(), ottava.explain() as report:
        keeping(x)
    assert "no backward" in reason(report)
    assert compare(keeping, plain, x, te.autocast(enabled=False))[0].backends("linear") == {"torch"}
    for layer in keeping, plain:
        nn.utils.parametrize.register_parametrization(layer, "weight", nn.Tanh())
    assert "no plain Parameter" in reason(compare(keeping, plain, x)[0])
    assert not keeping._ottava.cache._entries


def test_preparing_again_frees_the_casts(device):
    keeping, plain, x = twins(device)
    compare(keeping, plain, x)
    report, _ = compare(ottava.prepare(keeping, RECIPES["current"]()), plain, x)
    assert not report.backends("weight_cast") and not keeping._ottava.cache._entries


def test_the_callers_flag_comes_first(device):
    keeping, plain, x = twins(device)
    for first, count in (None, 3), (True, 3), (False, 2), (True, 3), (None, 3), (None, 2):
        report, _ = compare(keeping, plain, x, lambda layer: functools.partial(layer, is_first_microbatch=first))
        assert casts(report) == count


def saving_every_op(layer):
    policy = functools.partial(create_selective_checkpoint_contexts, lambda *_, **__: CheckpointPolicy.MUST_SAVE)
    return functools.partial(checkpoint, layer, use_reentrant=False, context_fn=policy)


@pytest.mark.parametrize(
    ("around", "backend"),
    [
        (lambda layer: functools.partial(checkpoint, layer, use_reentrant=False), "kept"),
        (lambda layer: functools.partial(checkpoint, layer, use_reentrant=True), "kept"),
        (lambda layer: functools.partial(te.checkpoint, layer), "kept"),
        (saving_every_op, "afresh"),
    ],
)
def test_checkpoints(device, around, backend):
    keeping, plain, x = twins(device)
    for _ in range(2):
        first, later = (compare(keeping, plain, x, around)[0] for _ in range(2))
        assert later.backends("weight_cast") == {backend} and casts(first) - casts(later) == (backend == "kept")
        written(keeping), written(plain)


def test_tapes(device, monkeypatch):
    if device.type == "cpu":
        monkeypatch.setattr(tape, "_is_on_gpu", lambda tensor: True)
        monkeypatch.setattr(tape, "_current_device", lambda: -1)
        monkeypatch.setattr(tape, "_current_stream", lambda: 0)
    keeping, plain, x = twins(device)

    def two_microbatches():
        for _ in range(2):
            got = step(keeping, x, "current")
            with ottava.explain():  # which no tape serves
                want = step(plain, x, "current")
            assert_identical(got, want)
        written(keeping), written(plain)

    for _ in range(tape.PATIENCE + 3):
        two_microbatches()
    with mock.patch.object(copies, "_cast", wraps=copies._cast) as planned:
        step(keeping, x, "current")
    assert not planned.called


@pytest.mark.slow
def test_compiled_layers_cast_in_every_call(device):
    keeping, plain, x = twins(device)
    compare(keeping, plain, x)
    torch.compiler.reset()
    for _ in range(2):
        keeping.weight.data.mul_(2), plain.weight.data.mul_(2)
        reports = compare(keeping, plain, x, lambda layer: torch.compile(layer, fullgraph=True, backend="aot_eager"))
        assert casts(reports[0]) == casts(reports[1])


@pytest.mark.slow
def test_a_compiled_optimizer_step(device):
    keeping, plain, x = twins(device)
    steps = [torch.compile(torch.optim.SGD(each.parameters()).step, backend="aot_eager") for each in (keeping, plain)]
    for _ in range(3):
        compare(keeping, plain, x)
        steps[0](), steps[1]()


def test_cuda_graphs_cast_in_every_replay(device, monkeypatch):
    if device.type == "cpu":
        graphs.install(monkeypatch)
    keeping, plain, x = twins(device)
    te.make_graphed_callables(keeping, (x.clone().requires_grad_(),))
    for _ in range(2):
        keeping.weight.data.mul_(2), plain.weight.data.mul_(2)
        compare(keeping, plain, x)


def test_a_capture_neither_reads_nor_fills_the_cache(device, monkeypatch):
    keeping, plain, x = twins(device)
    compare(keeping, plain, x)
    with monkeypatch.context() as patch:
        patch.setattr(kept, "is_capturing", lambda: True)
        assert [casts(compare(keeping, plain, x)[0]) for _ in range(2)] == [3, 3]
    assert casts(compare(keeping, plain, x)[0]) == 2


def check_sharded():
    mesh = init_device_mesh(DEVICE.type, (dist.get_world_size(),))
    for shard in (
        functools.partial(fully_shard, mesh=mesh),
        functools.partial(parallelize_module, device_mesh=mesh, parallelize_plan={"0": ColwiseParallel()}),
    ):
        models = [nn.Sequential(nn.Linear(32, 64, device=DEVICE))]
        models.append(copy.deepcopy(models[0]))
        for model, keeps in zip(models, (True, False)):
            ottava.convert(model, "current", min_features=1, keep_casts=keeps)
            shard(model)
        x = torch.randn(40, 32, device=DEVICE)
        for _ in range(3):
            with ottava.explain() as report:
                got, want = (model(x) for model in models)
            assert_identical(got, want)
            assert "sharded" in reason(report)
            for model, y in zip(models, (got, want)):
                y.sum().backward()
                model[0].weight.data.to_local().mul_(2)


@pytest.mark.slow
def test_sharded_weights_are_not_kept():
    on_ranks(2, check_sharded)


def test_weights_of_zero3_are_not_kept(device):
    keeping, plain, x = twins(device)
    keeping.weight.ds_shape = keeping.weight.shape
    assert "sharded" in reason(compare(keeping, plain, x)[0])
