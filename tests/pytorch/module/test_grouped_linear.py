"""`GroupedLinear` against separate `Linear`s, and its parameters, hooks and errors."""

import copy
import functools
import pickle

import pytest
import torch
from support.common import assert_identical, error, output_grad, scaling_of, step, under
from support.experts import FORMATS, randomized
from torch.utils.checkpoint import checkpoint

import ottava
import ottava.pytorch as te
from ottava.common import recipe
from ottava.pytorch.linear import weights
from ottava.pytorch.runtime.tape import PATIENCE

SIZES = [5, 44, 0, 1]
VARIANTS = FORMATS | {
    "dequantized": lambda: recipe.MXFP8BlockScaling(backward_override="dequantized"),
    "high_precision": lambda: recipe.Float8CurrentScaling(backward_override="high_precision"),
    "wgrad-unquantized": lambda: recipe.Float8BlockScaling(override_linear_precision=(False, False, True)),
}


def grouped(device, **options):
    return randomized(te.GroupedLinear(len(SIZES), 40, 24, device=device, **options))


def tokens(device, rows=50):
    return torch.randn(rows, 40, device=device)


def run(layer, x, chosen=None, sizes=SIZES, **kwargs):
    return step(layer, x, chosen, lambda x: layer(x, sizes, **kwargs))


@pytest.mark.parametrize("name", VARIANTS)
def test_equals_separate_linears(device, name):
    """No scale spans two experts, though one's inputs are 1000 times larger. Delayed scales take three steps."""
    layer, linears = grouped(device), torch.nn.ModuleList(te.Linear(40, 24, device=device) for _ in SIZES)
    for index, linear in enumerate(linears):
        for stem, parameter in linear.named_parameters():
            parameter.data.copy_(getattr(layer, f"{stem}{index}"))
    for _ in range(3 if "delayed" in name else 1):
        x = tokens(device)
        x[5:49] *= 1000
        got = run(layer, x, VARIANTS[name]())
        want = step(linears, x, VARIANTS[name](), lambda x: torch.cat([f(p) for f, p in zip(linears, x.split(SIZES))]))
    limit = 1e-3 if x.is_cuda else 1e-5  # FP8 tensor cores round their partial sums
    for key in ("out", "x"):
        assert max(error(*pair) for pair in zip(got[key].split(SIZES), want[key].split(SIZES))) < limit
    for index in range(len(SIZES)):
        assert max(error(got[f"{stem}{index}"], want[f"{index}.{stem}"]) for stem in ("weight", "bias")) < limit


@pytest.mark.parametrize("name", ["none", "delayed", "block", pytest.param("nvfp4", marks=pytest.mark.slow)])
@pytest.mark.parametrize("rows", [0, 3])
def test_no_tokens(kernel_device, name, rows):
    with ottava.explain() as report:
        results = run(grouped(kernel_device), tokens(kernel_device, rows), name, [0] * 4)
    assert report.backends("groups") == {"triton"}
    assert results["out"].shape == (rows, 24) and not any(result.any() for result in results.values())


def test_both_forms_agree_and_load_each_other(device):
    separate, single = grouped(device), grouped(device, single_grouped_weight=True, single_grouped_bias=True)
    single.load_state_dict(separate.state_dict())
    again = grouped(device)
    again.load_state_dict(single.state_dict())
    assert_identical(again.state_dict(), separate.state_dict())
    x = tokens(device)
    got, want = run(single, x, "block", torch.tensor(SIZES, device=device)), run(separate, x, "block")
    assert_identical(got["out"], want["out"])
    for stem in ("weight", "bias"):
        assert_identical(got[stem], torch.stack([want[f"{stem}{index}"] for index in range(4)]))


@pytest.mark.parametrize(
    "change", [lambda m: m, copy.deepcopy, lambda m: m.double().float(), lambda m: pickle.loads(pickle.dumps(m))]
)
def test_separate_parameters_are_not_copied(device, change):
    with ottava.explain() as report:
        run(change(grouped(device)), tokens(device))
    assert report.backends("grouped_gemm") and not report.backends("gather_experts")


def test_scattered_parameters_are_gathered(device):
    layer, x = grouped(device), tokens(device)
    want = run(layer, x, "mxfp8")
    layer.weight1 = torch.nn.Parameter(layer.weight1.detach().clone())
    with ottava.explain() as report:
        assert_identical(run(layer, x, "mxfp8"), want)
    assert report.backends("gather_experts") == {"torch"}


@pytest.mark.parametrize("single", [False, True])
@pytest.mark.parametrize("sizes", [[16, 0, 34, 0], [16, 34, 0, 0]])
@pytest.mark.parametrize("first", [True, False])
def test_main_grad_of_an_idle_expert(device, single, sizes, first):
    layer, x = grouped(device, bias=False, single_grouped_weight=single), tokens(device)
    want = torch.stack([grad for name, grad in run(layer, x, "current", sizes).items() if "weight" in name])
    layer.fuse_wgrad_accumulation = True
    for weight in layer.parameters():
        weight.main_grad = torch.full_like(weight, 7)
    run(layer, x, "current", sizes, is_first_microbatch=first)
    got = torch.stack([weight.main_grad for weight in layer.parameters()])
    assert error(got, want + 7 * (not first)) < 1e-6
    assert (got.view(4, -1)[3] == 7 * (not first)).all() and all(p.grad is None for p in layer.parameters())


@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize("chosen", [None, "current", "block", "mxfp8"])
def test_the_gemm_writes_into_main_grads_that_lie_side_by_side(device, chosen, backwards, monkeypatch):
    layer, x = grouped(device, bias=False), tokens(device)
    want = torch.stack([grad for name, grad in run(layer, x, chosen).items() if "weight" in name])
    layer.fuse_wgrad_accumulation, buffer = True, torch.full_like(want, 7)
    for weight, part in zip(layer.parameters(), buffer.unbind()[:: -1 if backwards else 1]):
        weight.main_grad = part
    targets, compute = [], weights._compute
    monkeypatch.setattr(weights, "_compute", lambda *args: (targets.append(args[2].joined), compute(*args))[1])
    for call in range(2 * PATIENCE + 4 if x.is_cuda else 2):  # the last ones are taped
        run(layer, x, chosen, is_first_microbatch=call % 2 == 0)
        assert error(buffer.flip(0) if backwards else buffer, want * (1 + call % 2)) < 1e-6
    assert {target.data_ptr() for target in targets} == {buffer.data_ptr()}


def test_delayed_wgrad_and_saved_input(device):
    layer, x = grouped(device), tokens(device)
    want = run(layer, x, "current")
    layer.delay_wgrad_compute = layer.save_original_input = True
    assert run(layer, x, "current")["weight1"] is None
    layer.backward_dw()
    assert_identical(layer.weight1.grad, want["weight1"])


def test_weight_cache(device):
    layer, x = grouped(device), tokens(device)
    first = run(layer, x, "block", is_first_microbatch=True)
    layer.weight0.data *= 2
    assert_identical(run(layer, x, "block", is_first_microbatch=False), first)
    assert not torch.equal(run(layer, x, "block", is_first_microbatch=True)["out"], first["out"])


def test_buffers_and_returned_bias(device):
    layer, x = grouped(device), tokens(device)
    want, out, dx = run(layer, x), x.new_empty(50, 24), x.new_empty(50, 40)
    assert_identical(run(layer, x, out=out, dgrad_out=dx), want)
    assert_identical((out, dx), (want["out"], want["x"]))
    layer.return_bias = True
    y, biases = layer(x, SIZES)
    assert error(torch.cat([part + bias for part, bias in zip(y.split(SIZES), biases)]), want["out"]) < 1e-6


@pytest.mark.parametrize("chosen", [None, "block"])
@pytest.mark.parametrize("as_tensor", [False, True])
def test_buffers_keep_the_rows_of_no_expert(device, chosen, as_tensor):
    layer, x = grouped(device), tokens(device, 60).view(3, 20, 40)
    sizes = torch.tensor(SIZES, device=device) if as_tensor else SIZES
    want, out, dx = run(layer, x, chosen), x.new_full((60, 24), 7), x.new_full((60, 40), 9)
    want["out"].view(60, 24)[50:], want["x"].view(60, 40)[50:] = 7, 9
    got = run(layer, x, chosen, sizes, out=out, dgrad_out=dx)
    assert_identical(got, want)
    assert_identical((out, dx), (want["out"].view(60, 24), want["x"].view(60, 40)))
    with under(chosen):
        y = layer(x.requires_grad_(), sizes, out=out, dgrad_out=dx)
    assert y.data_ptr() == out.data_ptr() and torch.autograd.grad(y.sum(), x)[0].data_ptr() == dx.data_ptr()


@pytest.mark.parametrize("rows", [50, 60])
@pytest.mark.parametrize("way", ["leaf", "view", "sum", "checkpoint"])
def test_an_accumulated_gradient_does_not_lie_in_the_buffer(device, rows, way):
    layer, grads = grouped(device), []
    given = tokens(device, rows).view(2, -1, 40)
    for buffers in {}, {"dgrad_out": given.new_zeros(rows, 40)}:
        x, call = given.clone().requires_grad_(), functools.partial(layer, m_splits=SIZES, **buffers)
        for factor in (1, 5):
            taken = x.view(rows, 40) if way == "view" else x + 1 if way == "sum" else x
            y = checkpoint(call, taken, use_reentrant=True) if way == "checkpoint" else call(taken)
            (factor * y).sum().backward()
        grads.append(x.grad)
    assert_identical(*grads)


def test_buffers_have_the_dtype_of_autocast(device):
    layer, x = grouped(device), tokens(device, 60)
    dx = x.new_zeros(60, 40, dtype=torch.bfloat16)

    def call(x, **buffers):
        with torch.autocast(device.type, torch.bfloat16):
            return layer(x, SIZES, **buffers)

    want = step(layer, x, call=call)
    assert_identical(step(layer, x, call=lambda x: call(x, dgrad_out=dx)), want)
    assert_identical(dx.float(), want["x"])
    with pytest.raises(ValueError, match=r"out is \(\(60, 24\), torch.float32.*bfloat16"):
        call(x, out=x.new_zeros(60, 24))


def test_a_single_bias_is_returned_as_it_is(device):
    layer = grouped(device, single_grouped_bias=True, return_bias=True)
    assert layer(tokens(device), SIZES)[1] is layer.bias and layer.bias.shape == (4, 24)


def test_the_order_of_parameters_and_optimizer_state_in_another(device):
    """Transformer Engine alternates weights and biases, and optimizers store their state by position."""
    layer = grouped(device)
    assert [name for name, _ in layer.named_parameters()] == [f"{s}{i}" for s in ("weight", "bias") for i in range(4)]
    run(layer, tokens(device))
    theirs = te.optimizers.FusedAdam([getattr(layer, f"{s}{i}") for i in range(4) for s in ("weight", "bias")])
    theirs.step()
    ours = te.optimizers.FusedAdam(layer.parameters())
    with pytest.raises(ValueError, match=r"exp_avg has shape \(24,\), but its parameter has \(24, 40\)"):
        ours.load_state_dict(theirs.state_dict())
    assert not ours.state


def test_strided_inputs_autocast_and_second_backward(device):
    layer, x = grouped(device), torch.randn(40, 100, device=device).T[::2].requires_grad_()
    with torch.autocast(device.type, torch.bfloat16), under("block"):
        y, again = layer(x, SIZES), layer(x.contiguous().view(5, 10, 40), SIZES)
    assert y.dtype == torch.bfloat16 and torch.equal(again.view(50, 24), y)
    y.backward(output_grad(y), retain_graph=True)
    once = layer.weight1.grad.clone()
    y.backward(output_grad(y).T.contiguous().T)
    assert_identical(layer.weight1.grad, 2 * once)


def test_calibration_records_each_expert(device):
    layer, x = grouped(device), tokens(device)
    with te.autocast(enabled=False, calibrating=True):
        layer(x, SIZES)
    inputs, weights, _ = scaling_of(layer).forward.amax_history[0].view(4, 3).T
    assert inputs.tolist() == [part.abs().max().item() if len(part) else 0 for part in x.split(SIZES)]
    assert weights.tolist() == [weight.abs().max().item() for weight in layer._stage_inputs().weights]


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ([5, -1, 0, 1], "are negative"),
        ([5, 45, 0, 1], "add up to 51"),
        (torch.tensor([5, 45, 0, 1]), "add up to 51"),
        ([50], "each of the 4 experts"),
        (torch.ones(4), "pass integers"),
        ([5.0, 45.0, 0, 0], "pass integers"),
        (None, "are None"),
    ],
)
def test_bad_sizes(device, sizes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        grouped(device)(tokens(device), sizes)


def test_padding_round_trip(device):
    x = tokens(device).requires_grad_()
    with under("mxfp8"):
        padded, sizes = te.Fp8Padding(4)(x, SIZES)
        restored = te.Fp8Unpadding(4)(2 * padded, SIZES)
    assert sizes == [32, 64, 0, 32] and torch.equal(padded[32:76], x[5:49]) and not padded[76:96].any()
    restored.sum().backward()
    assert torch.equal(restored, 2 * x) and (x.grad == 2).all()
    with pytest.raises(ValueError, match="cover the input's 50 rows"):
        te.Fp8Unpadding(4)(x, SIZES)


@pytest.mark.parametrize("shape", [(), (1,), (3, 5)])
def test_padding_keeps_any_shape_of_row(kernel_device, shape):
    x = torch.randn(sum(SIZES), *shape, device=kernel_device, requires_grad=True)
    padded, sizes = te.Fp8Padding(4, 16)(x, SIZES)
    for part, whole in zip(x.split(SIZES), padded.split(sizes)):
        assert torch.equal(whole[: len(part)], part) and not whole[len(part) :].any()
    grad = torch.randn_like(padded)
    assert torch.equal(*torch.autograd.grad(padded, x, grad), te.Fp8Unpadding(4, 16)(grad, SIZES))


@pytest.mark.parametrize("dtype", [torch.float64, torch.int64, torch.float8_e4m3fn], ids=str)
def test_padding_takes_any_dtype(device, dtype):
    """Megatron-Core pads the router's probabilities, which may be in FP64."""
    x = (9 * torch.rand(5, 1, dtype=torch.float64, device=device)).to(dtype)
    padded, sizes = te.Fp8Padding(2, 4)(x, [2, 3])
    assert (
        sizes == [4, 4]
        and padded.dtype == dtype
        and padded.tolist() == [*x[:2].tolist(), [0], [0], *x[2:].tolist(), [0]]
    )
    assert te.Fp8Unpadding(2, 4)(padded, [2, 3]).tolist() == x.tolist()


def test_glu_interleaving():
    mixed = te.interleave_glu_tensor(torch.arange(8), 2)
    assert mixed.tolist() == [0, 1, 4, 5, 2, 3, 6, 7] and te.deinterleave_glu_tensor(mixed, 2).tolist() == [*range(8)]


def test_a_parametrized_expert(device):
    layer, x = grouped(device, bias=False), tokens(device)
    want = layer(x, SIZES)
    torch.nn.utils.parametrize.register_parametrization(layer, "weight1", torch.nn.Tanh())
    got = layer(x, SIZES)
    assert torch.equal(got[:5], want[:5])
    assert error(got[5:49], x[5:49].double() @ layer.parametrizations.weight1.original.double().tanh().T) < 1e-5
