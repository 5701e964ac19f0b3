"""Each basic operation against its formula."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support.common import assert_identical, error, output_grad, step, under

import ottava.pytorch as te
from ottava.pytorch import ops
from ottava.pytorch.ops.basic import OverwritingAdd


def gated(function, run=8):
    def formula(x):
        a, u = x.unflatten(-1, (-1, 2, run)).unbind(-2)
        return (function(a) * u).flatten(-2)

    return formula


gelu, qgelu, srelu = (
    lambda x: F.gelu(x, approximate="tanh"),
    lambda x: x * (1.702 * x).sigmoid(),
    lambda x: x.relu() ** 2,
)
FORMULAS = {
    "GELU": ({}, gelu),
    "QGELU": ({}, qgelu),
    "ReLU": ({}, F.relu),
    "SReLU": ({}, srelu),
    "SiLU": ({}, F.silu),
    "GLU": ({}, gated(F.sigmoid)),
    "GEGLU": ({}, gated(gelu)),
    "QGEGLU": ({}, gated(qgelu)),
    "ReGLU": ({}, gated(F.relu)),
    "SReGLU": ({}, gated(srelu)),
    "SwiGLU": ({"glu_interleave_size": 2}, gated(F.silu, 2)),
    "ClampedSwiGLU": (
        {"limit": 1, "glu_linear_offset": 2},
        lambda x: qgelu(x[..., :8].clamp_max(1)) * (x[..., 8:].clamp(-1, 1) + 2),
    ),
    "SiTUGLU": (
        {"beta1": 1, "beta2": 2},
        lambda x: x[..., :8].tanh() * x[..., :8].sigmoid() * 2 * (x[..., 8:] / 2).tanh(),
    ),
    "L2Normalization": ({}, lambda x: F.normalize(x, dim=-1)),
    "LayerNorm": ({"normalized_shape": 16}, lambda x: F.layer_norm(x, (16,))),
    "RMSNorm": ({"normalized_shape": 16}, lambda x: F.rms_norm(x, (16,), eps=1e-5)),
    "Bias": ({"size": 16}, lambda x: x + 0),
    "Identity": ({}, lambda x: x),
    "Quantize": ({}, lambda x: x),
    "Reshape": ({"shape": (-1, 4)}, lambda x: x.reshape(-1, 4)),
    "ConstantScale": ({"scale": -3}, lambda x: -3 * x),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_formula(device, name):
    (options, formula), x = FORMULAS[name], torch.randn(3, 5, 16, device=device)
    op = getattr(ops, name)(**options).to(device)
    assert isinstance(op, ops.BasicOperation)
    got, want = step(op, x), step(torch.nn.Identity(), x.double(), call=formula)
    assert max(error(got[key], want[key]) for key in want) < 1e-5


def test_cached_input_is_fp8(device):
    x, saved = torch.randn(20, 32, device=device), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        got = step(ops.SwiGLU(cache_quantized_input=True), x)
    want = step(ops.SwiGLU(), x)
    assert torch.equal(got["out"], want["out"]) and 0 < error(got["x"], want["x"]) < 0.05
    assert max(saved, key=torch.numel).dtype == torch.float8_e4m3fn


def test_dropout(device):
    op, x = ops.Dropout(0.25), torch.ones(100, 100, device=device)
    got = step(op, x, grad=x)
    assert torch.equal(got["out"], got["x"]) and abs((got["out"] == 0).float().mean() - 0.25) < 0.02
    assert abs(got["out"].mean() - 1) < 0.03 and torch.equal(op.eval()(x), x)


@pytest.mark.parametrize("name", ["delayed", "current", "block", "mxfp8"])
def test_quantize_casts_as_a_linear_would(device, name):
    linear, x, seen = ops.BasicLinear(32, 16, device=device), torch.randn(20, 32, device=device), []
    want = step(linear, x, name)["out"]
    with under(name):
        quantized = ops.Quantize(backward=True)(middle := x.requires_grad_() * 1)
        got = ops.BasicLinear(32, 16, device=device).requires_grad_(False)
        got.weight.copy_(linear.weight)
        assert isinstance(quantized, te.QuantizedTensor) and torch.equal(got(quantized), want)
    middle.register_hook(seen.append)
    quantized.backward(output_grad(x))
    assert isinstance(seen[0], te.QuantizedTensor) and 0 < error(x.grad, output_grad(x)) < 0.08


def test_linear_state(device):
    reference, op = torch.nn.Linear(8, 4, device=device), ops.Linear(8, 4, device=device)
    assert list(op.state_dict()) == ["basic_ops.0.weight", "basic_ops.1.bias"] and op.weight.abs().max() <= 8**-0.5
    op.load_state_dict(reference.state_dict())
    op.load_state_dict(op.state_dict())
    x = torch.randn(5, 8, device=device)
    assert_identical(op(x), reference(x))
    op.weight = reference.weight
    assert op.basic_ops[0].weight is reference.weight and ops.Linear(8, 4, bias=False).bias is None


def test_main_grad(device):
    op, x = ops.BasicLinear(8, 4, accumulate_into_main_grad=True, device=device), torch.randn(5, 8, device=device)
    op.weight.main_grad = torch.ones_like(op.weight)
    got = step(ops.Sequential(ops.RMSNorm(8, device=device), op), x)
    assert got["1.weight"] is None
    assert error(op.weight.main_grad, 1 + output_grad(got["out"]).T @ F.rms_norm(x, (8,), eps=1e-5)) < 1e-5


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.SwiGLU()(torch.ones(2, 3)), "has 3 columns"),
        (lambda: ops.SwiGLU(glu_interleave_size=4)(torch.ones(2, 12)), "pairs of 4"),
        (lambda: ops.ScaledSwiGLU()(torch.ones(2, 4), torch.ones(3)), "each of the 2 rows"),
        (lambda: ops.ScaledSwiGLU()(torch.ones(2, 4)), "0 extra inputs"),
        (lambda: ops.Sequential(ops.AddExtraInput())(torch.ones(2)), "0 extra inputs"),
        (lambda: ops.Sequential(ops.Identity())(torch.ones(2), op_kwargs={3: {}}), "the key 3"),
        (lambda: ops.GroupedLinear(2, 4, 4, bias=False, scale_bias=True), "scale_bias"),
        (lambda: ops.Sequential([ops.GELU()]), "modules is a list; unpack it"),
        (lambda: ops.Sequential(ops.GELU())([torch.ones(2)]), "the input is a list"),
        (lambda: ops.GELU()(torch.ones(())), r"has shape \(\)"),
        (lambda: ops.BasicOperation()(torch.ones(2), torch.ones(2)), "got 1 extra inputs; pass 0"),
        (lambda: setattr(ops.Linear(4, 4, bias=False), "bias", torch.ones(4)), "built with bias=False"),
        (lambda: ops.SiTUGLU(beta1=0), "beta1=0"),
        (lambda: ops.Dropout(2), "p=2"),
    ],
)
def test_errors(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_l2_normalization_rounds_its_gradient_once(dtype, device):
    op = te.MultiheadAttention(16, 2, qk_norm_type="L2Normalization").q_norm
    x, grad = torch.randn(2, 256, 64, device=device).to(dtype)
    exact = x.double().requires_grad_()
    (exact * (exact.square().sum(-1, keepdim=True) + 1e-6).rsqrt()).backward(grad.double())
    op(x.requires_grad_()).backward(grad)
    assert isinstance(op, te.ops.L2Normalization)
    assert error(x.grad, exact.grad) < 1.01 * error(exact.grad.to(dtype), exact.grad)


BF16 = {"dtype": torch.bfloat16}
MIXED = {
    "BasicLinear": lambda: ops.BasicLinear(16, 8, **BF16),
    "Linear": lambda: ops.Linear(16, 8, **BF16),
    "fused": lambda: ops.Sequential(ops.Linear(16, 8, **BF16), ops.GELU(), ops.Linear(8, 8, **BF16)),
    "after a norm": lambda: ops.Sequential(ops.RMSNorm(16), ops.Linear(16, 8, **BF16)),
    "after a linear": lambda: ops.Sequential(ops.Linear(16, 8), ops.GELU(), ops.Linear(8, 8, **BF16)),
}


@pytest.mark.parametrize("name", MIXED)
def test_a_linear_casts_its_input_to_its_weights_dtype(device, name):
    op, x = MIXED[name]().to(device), torch.randn(20, 16, device=device)
    got, want = step(op, x), step(copy.deepcopy(op).float(), x)
    assert (got["out"].dtype, got["x"].dtype) == (torch.bfloat16, torch.float32)
    assert max(error(got[key], want[key]) for key in want) < 0.01
    with torch.autocast(device.type, torch.float16):
        assert op(x).dtype == torch.float16


def test_only_the_modules_refuse_another_dtype(device):
    x = torch.randn(4, 16, device=device)
    assert ops.GroupedLinear(2, 16, 8, device=device, **BF16)(x, [1, 3]).dtype == torch.bfloat16
    with pytest.raises(TypeError, match="cast one"):
        te.Linear(16, 8, params_dtype=torch.bfloat16, device=device)(x)


def test_in_place_is_a_hint():
    x, extra = torch.ones(2, 4)
    assert ops.AddExtraInput(in_place=True)(x, extra).tolist() == [2] * 4 and extra.tolist() == [1] * 4


def test_transformer_engines_add_overwrites_the_extra_input(device):
    op, (x, leaf) = OverwritingAdd(in_place=True), (torch.ones(4, device=device, requires_grad=True) for _ in range(2))
    extra = 3 * leaf
    assert op(x, extra) is extra and extra.tolist() == [4] * 4
    assert [grad.tolist() for grad in torch.autograd.grad(extra.square().sum(), (x, leaf))] == [[8] * 4, [24] * 4]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        op(x, leaf.exp()).sum().backward()
    for kept in (leaf, leaf[:], torch.ones(1, device=device), torch.ones(4, device=device).half()):
        assert op(x, kept).tolist() == [2] * 4 and (kept == 1).all()
    assert OverwritingAdd()(x, extra) is not extra


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_never_replays_from_the_sum(reentrant):
    op, x, extra = OverwritingAdd(in_place=True), torch.ones(1, requires_grad=True), torch.ones(1)
    torch.utils.checkpoint.checkpoint(lambda *args: op(*args).square(), x, extra, use_reentrant=reentrant).backward()
    assert x.grad.item() == 4


@pytest.mark.parametrize("kind", ["alone", "fused", "grouped"])
def test_a_parametrization_runs_once_in_a_call(device, kind):
    """Spectral normalization, for one, advances its state in each run."""
    runs = []

    class Counting(torch.nn.Module):
        def forward(self, weight):
            runs.append(weight)
            return 2 * weight

    grouped = kind == "grouped"
    linear = ops.GroupedLinear(1, 16, 16, device=device) if grouped else ops.BasicLinear(16, 16, device=device)
    torch.nn.utils.parametrize.register_parametrization(linear, "weight0" if grouped else "weight", Counting())
    around = [ops.RMSNorm(16, device=device), linear, ops.ReLU(), ops.BasicLinear(16, 16, device=device)]
    runs.clear()
    (ops.Sequential(*around) if kind == "fused" else linear)(torch.ones(4, 16, device=device), *[[4]] * grouped)
    assert len(runs) == 1
