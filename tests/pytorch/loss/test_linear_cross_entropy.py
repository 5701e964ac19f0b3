"""`linear_cross_entropy`, against torch's linear and cross entropy in float64."""

import random
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support.common import QUANTIZED, assert_identical, error, under
from support.ranks import DEVICE, on_ranks
from torch.utils.checkpoint import checkpoint

import ottava
import ottava.pytorch as te
from ottava.common.recipe import CustomRecipe, Float8CurrentScaling
from ottava.pytorch.loss import chunks

EVERYTHING = {"label_smoothing": 0.1, "logit_scale": 0.7, "softcap": 3.0, "z_loss": 0.01}
TOLERANCE = {torch.float32: 2e-5, torch.float16: 1.5e-3, torch.bfloat16: 1e-2}


def draw(tokens, width, device, dtype=torch.float32, features=32):
    """The arguments `hidden, weight, target, bias`. Every third target is ignored."""
    tensors = torch.randn(*tokens, features), 2 * torch.randn(width, features) / features**0.5, torch.randn(width)
    hidden, weight, bias = (tensor.to(device, dtype).requires_grad_() for tensor in tensors)
    target = torch.randint(width, tokens).to(device)
    target.view(-1)[1::3] = -100
    return hidden, weight, target, bias


def exact(hidden, weight, target, bias, reduction="mean", label_smoothing=0.0, logit_scale=1, softcap=None, z_loss=0):
    logits = F.linear(hidden, weight, bias) * logit_scale
    logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
    losses = F.cross_entropy(logits.flatten(0, -2), target.flatten(), reduction="none", label_smoothing=label_smoothing)
    losses = losses.view(target.shape) + z_loss * logits.logsumexp(-1).square() * (target != -100)
    return {"none": losses, "sum": losses.sum(), "mean": losses.sum() / (target != -100).sum()}[reduction]


def results(function, arguments, recipe=None, factor=0.3, **options):
    """The loss, and the gradients of the arguments that want one."""
    with under(recipe):
        loss = function(*arguments, **options)
    grad = factor * torch.linspace(1, -2, loss.numel()).view(loss.shape).to(loss)
    return loss.detach(), *torch.autograd.grad(loss, [x for x in arguments if x is not None and x.requires_grad], grad)


def expected(arguments, **options):
    widen = lambda x: x.detach().double().requires_grad_(x.requires_grad)
    return results(exact, [widen(x) if x is not None and x.is_floating_point() else x for x in arguments], **options)


def worst(arguments, function=te.linear_cross_entropy, recipe=None, chunk_tokens=16, **options):
    got = results(function, arguments, recipe, chunk_tokens=chunk_tokens, **options)
    assert got[0].dtype == torch.float32
    return torch.tensor([error(*pair) for pair in zip(got, expected(arguments, **options), strict=True)]).max()


@pytest.mark.parametrize("seed", range(24))
def test_matches_torch(device, seed):
    pick = random.Random(seed)
    dtype = pick.choice(list(TOLERANCE))
    hidden, weight, target, bias = draw(pick.choice([(1,), (37,), (3, 15)]), pick.choice([2, 48, 203]), device, dtype)
    pick.choice([hidden, weight, bias, torch.ones(1)]).requires_grad_(False)
    options = {name: value for name, value in EVERYTHING.items() if pick.random() < 0.5}
    arguments = hidden, weight, target, pick.choice([bias, None])
    assert worst(arguments, reduction=pick.choice(["mean", "sum", "none"]), **options) < TOLERANCE[dtype]


@pytest.mark.parametrize(("recipe", "width", "options"), [(None, 4201, EVERYTHING), ("current", 75, {})])
def test_the_kernels_match_torch(kernel_device, recipe, width, options):
    with ottava.explain() as report:
        bound = 0.15 if recipe else TOLERANCE[torch.float32]
        with ottava.force(gemm="reference"):
            assert worst(draw((7,), width, kernel_device), recipe=recipe, chunk_tokens=4, **options) < bound
    for op in ("cross_entropy", "cast" if recipe else "cross_entropy_grad", "rescale"):
        assert set(report.backends(op)) == {"triton"}


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("recipe", QUANTIZED)
def test_every_recipe_is_as_accurate_as_a_linear_with_a_loss(device, recipe, reduction):
    arguments = hidden, weight, target, bias = draw((300,), 203, device, torch.bfloat16, 128)
    layer = te.Linear(128, 203, params_dtype=torch.bfloat16, device=device)
    layer.load_state_dict({"weight": weight, "bias": bias})
    apart = lambda x, *_: F.cross_entropy(layer(x).float(), target, reduction=reduction)
    theirs = results(apart, (hidden, layer.weight, layer.bias), "current" if recipe == "delayed" else recipe)
    ours = results(te.linear_cross_entropy, arguments, recipe, reduction=reduction, chunk_tokens=128)
    want = expected(arguments, reduction=reduction)
    assert error(ours[0], want[0]) < 0.05
    for got, unfused, right in zip(ours[1:3], theirs[1:3], want[1:3]):
        assert 0.01 < error(got, right) < 1.2 * error(unfused, right)


@pytest.mark.parametrize("options", [{}, EVERYTHING, {"z_loss": 2.0, "logit_scale": 4.0}])
def test_the_amax_bound_clips_nothing(device, options, monkeypatch):
    def checked(source, picked, bound=chunks.amax_bound):
        amax = ottava.pytorch.functional.sources.compute(source).abs().max()
        ratios.append((bound(source, picked) / amax).item())
        return bound(source, picked)

    ratios = []
    monkeypatch.setattr(chunks, "amax_bound", checked)
    results(te.linear_cross_entropy, draw((64,), 48, device), "current", reduction="none", **options)
    assert 0.9999 < min(ratios) <= max(ratios) < (3 if options else 1.0001)


def test_block_scales_do_not_bias_the_gradient(device):
    """At uniform logits, every target's gradient is about -1 / 240, which lies midway between two E4M3 values."""
    hidden, weight, target, _ = draw((360,), 1024, device)
    arguments = (hidden.detach() / 64).requires_grad_(), weight, target, None
    got, want = results(te.linear_cross_entropy, arguments, "block")[1], expected(arguments)[1]
    assert ((got * want).sum() / want.square().sum()).item() == pytest.approx(1, abs=0.01)


def test_other_recipes(device):
    class Own(te.Quantizer):
        def quantize_impl(self, x):
            return te.Float8CurrentScalingQuantizer(te.DType.kFloat8E4M3, device)(x)

    custom = CustomRecipe(qfactory=lambda role: Own(rowwise=True, columnwise=True))
    for recipe in custom, *(Float8CurrentScaling(backward_override=kind) for kind in ("high_precision", "dequantized")):
        assert 0.005 < worst(draw((40,), 50, device), recipe=recipe) < 0.1


@pytest.mark.parametrize(("reduction", "frozen", "gemms"), [("mean", 0, 3), ("none", 0, 4), ("sum", 1, 2)])
def test_no_gemm_runs_in_vain(device, reduction, frozen, gemms, monkeypatch):
    calls, arguments = [], draw((40,), 48, device)
    monkeypatch.setattr(chunks, "gemm", lambda *a, gemm=chunks.gemm, **k: calls.append(a[0].shape) or gemm(*a, **k))
    arguments[1].requires_grad_(not frozen)
    results(te.linear_cross_entropy, arguments, reduction=reduction, chunk_tokens=20)
    assert len(calls) == 2 * gemms and (40, 48) not in calls
    with torch.no_grad():
        te.linear_cross_entropy(*arguments)
    assert len(calls) == 2 * gemms + 1


@pytest.mark.parametrize("count", [chunks.BF16_CHUNKS, 128])
def test_the_sum_over_chunks_stays_accurate(device, count):
    arguments = draw((256,), 48, device, torch.bfloat16)
    grad = lambda size: results(te.linear_cross_entropy, arguments, factor=1, chunk_tokens=size)[2]
    want = expected(arguments, factor=1)[2]
    assert error(grad(256 // count), want) < 1.6 * error(grad(256), want)


def test_fp16_gradients_wait_for_the_loss_scale(device):
    hidden, weight, target, _ = draw((600,), 4000, device, torch.float16, 8)
    arguments = hidden, (weight.detach() / 16).requires_grad_(), target, None
    assert worst(arguments, factor=2.0**16, chunk_tokens=256) < TOLERANCE[torch.float16]
    assert not results(te.linear_cross_entropy, arguments, factor=2.0**40)[2].isfinite().all()


def test_torch_autocast_with_fp32_parameters(device):
    function = torch.autocast(device.type, torch.bfloat16)(te.linear_cross_entropy)
    assert 1e-4 < worst(draw((40,), 50, device), function) < TOLERANCE[torch.bfloat16]


def test_a_second_backward_adds_the_same(device):
    arguments = _, weight, _, _ = draw((40,), 50, device)
    loss = te.linear_cross_entropy(*arguments)
    (2 * loss).backward(retain_graph=True)
    (3 * loss).backward()
    assert error(weight.grad, expected(arguments, factor=5)[2]) < TOLERANCE[torch.float32]
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(te.linear_cross_entropy(*arguments), weight, create_graph=True)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_replays_the_recipe(device, reentrant):
    arguments, function = draw((40,), 50, device), partial(te.linear_cross_entropy, reduction="none")
    grads = []
    for call in function, partial(checkpoint, function, use_reentrant=reentrant):
        with under("current"):
            losses = call(*arguments)
        losses.sum().backward()
        grads.append(arguments[1].grad)
        arguments[1].grad = None
    assert_identical(*grads)


@pytest.mark.parametrize(
    ("recipe", "reduction", "backend"),
    [
        (None, "none", "aot_eager"),
        ("delayed", "mean", "aot_eager"),
        pytest.param("block", "mean", "inductor", marks=pytest.mark.slow),
    ],
)
def test_compiles_without_a_break(device, recipe, reduction, backend):
    torch.compiler.reset()
    function = partial(te.linear_cross_entropy, reduction=reduction, chunk_tokens=16, **EVERYTHING)
    compiled = torch.compile(function, fullgraph=True, backend=backend)
    for tokens, stance in (20, "default"), (37, "default"), (70, "fail_on_recompile"):
        arguments = draw((tokens,), 50, device, torch.bfloat16)
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(results(compiled, arguments, recipe), results(function, arguments, recipe))


def across_ranks():
    share = lambda x: x.detach().chunk(dist.get_world_size())[dist.get_rank()].requires_grad_()
    for reduction in ("mean", "none"):
        arguments = hidden, weight, target, bias = draw((2, 19), 100, DEVICE)
        function = partial(te.linear_cross_entropy, group=dist.group.WORLD, chunk_tokens=16)
        got = results(function, (hidden, share(weight), target, share(bias)), reduction=reduction, **EVERYTHING)
        want = expected(arguments, reduction=reduction, **EVERYTHING)
        for pair in zip(got, (*want[:2], *map(share, want[2:]))):
            assert error(*pair) < TOLERANCE[torch.float32]


def test_a_vocabulary_across_ranks():
    on_ranks(2, across_ranks)


def test_edges_and_bad_input():
    hidden, weight, target, bias = draw((6,), 5, "cpu")
    for arguments in (hidden, weight, target * 0 - 100), (hidden[:0], weight, target[:0]):
        assert not any(result.any() for result in results(te.linear_cross_entropy, arguments, "current"))
    good = {"hidden": hidden, "weight": weight, "target": target}
    for change, kind, message in [
        ({"target": target.abs()}, RuntimeError, "neither in the vocabulary nor ignore_index"),
        ({"ignore_index": -1}, RuntimeError, "neither in the vocabulary nor ignore_index"),
        ({"target": target.float()}, TypeError, "target is torch.float32"),
        ({"target": target[:1]}, ValueError, "a row of features for each target"),
        ({"weight": weight.T}, ValueError, r"needs \(..., 5\)"),
        ({"weight": weight.half()}, TypeError, "cast one or use torch.autocast"),
        ({"bias": bias[:2]}, ValueError, "each of 5 logits"),
        ({"reduction": "max"}, ValueError, "reduction='max'"),
        ({"softcap": 0}, ValueError, "softcap=0"),
        ({"z_loss": -1}, ValueError, "z_loss=-1"),
        ({"chunk_tokens": 0}, ValueError, "chunk_tokens=0"),
    ]:
        with pytest.raises(kind, match=message):
            te.linear_cross_entropy(**good | change)
