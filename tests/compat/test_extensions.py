"""`cpp_extensions`, against float64."""

import itertools
import random

import pytest
import torch
from support.common import error

import ottava

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
FORMULAS = {"TN": "nk,mk->mn", "NN": "kn,mk->mn", "NT": "kn,km->mn"}
AS_MEGATRON_CALLS = dict.fromkeys(("quantization_params", "gelu", "gelu_in", "ub", "ub_type", "extra_output")) | {
    "use_split_accumulator": False,
    "bulk_overlap": False,
}


def operands(layout, dtype, device, **sizes):
    """`A`, `B` and their exact product."""
    shapes = ([sizes[letter] for letter in word] for word in FORMULAS[layout][:5].split(","))
    a, b = (torch.randn(shape, device=device).to(dtype) for shape in shapes)
    return a, b, torch.einsum(FORMULAS[layout], a.double(), b.double())


@pytest.mark.parametrize("layout", FORMULAS)
@pytest.mark.parametrize("dtype", [BF16, F16, F32], ids=str)
@pytest.mark.parametrize("biased", [False, True])
def test_an_fp32_result_is_never_rounded_to_16_bits(te, device, layout, dtype, biased):
    a, b, want = operands(layout, dtype, device, m=40, n=24, k=64)
    bias = torch.randn(24, device=device) if biased else None
    with ottava.explain() as report, torch.autocast(device.type, BF16):
        got, *rest = te.cpp_extensions.general_gemm(a, b, out_dtype=F32, layout=layout, bias=bias, **AS_MEGATRON_CALLS)
    assert got.dtype == F32 and rest == [None] * 3 and error(got, want + bias if biased else want) < 1e-6
    assert report.backends("gemm") == {"torch" if device.type == "cuda" or dtype == F32 else "upcast"}


def test_out_is_overwritten_or_added_to(te, device):
    pick = random.Random(0)
    for layout, wide, accumulate in itertools.product(FORMULAS, (True, False), (True, False)):
        a, b, want = operands(layout, BF16, device, **{letter: pick.randint(1, 40) for letter in "mnk"})
        out = torch.randn(want.shape, device=device, dtype=F32 if wide else BF16)
        want += out * accumulate
        got = te.cpp_extensions.general_gemm(a, b, layout=layout, out=out, grad=True, accumulate=accumulate)[0]
        assert got is out and error(out, want) < (1e-6 if wide else 2**-8)


def test_leading_dimensions_are_rows_and_no_gradient_is_kept(te, device):
    weight, x, want = operands("TN", BF16, device, m=6, n=8, k=16)
    got = te.cpp_extensions.general_gemm(weight.requires_grad_(), x.view(2, 3, 16))[0]
    assert got.dtype == BF16 and not got.requires_grad and error(got, want.view(2, 3, 8)) < 2**-8


@pytest.mark.parametrize("layout", ["TN", "NT"])
def test_a_rank_may_have_no_tokens(te, device, layout):
    a, b, want = operands(layout, BF16, device, m=8 * (layout == "NT"), n=8, k=8 * (layout == "TN"))
    assert torch.equal(te.cpp_extensions.general_gemm(a, b, F32, layout=layout)[0], want.float())


def test_what_the_gemm_cannot_do_raises_and_writes_nothing(te, device):
    x, out = torch.ones(4, 4, device=device), torch.zeros(4, 4, device=device)
    quantized = te.Float8CurrentScalingQuantizer(te.DType.kFloat8E4M3, device)(x)
    for arguments, kind, message in [
        ({"gelu": True}, NotImplementedError, "gelu is not"),
        ({"quantization_params": object()}, NotImplementedError, "quantization_params is not"),
        ({"grad": True, "bias": x[0]}, NotImplementedError, "the bias's gradient"),
        ({"layout": "TT"}, ValueError, "layout='TT' is unknown"),
        ({"A": x[:, :3]}, ValueError, r"cannot multiply A, \(4, 3\)"),
        ({"A": quantized}, TypeError, "A is a Float8Tensor"),
        ({"bias": x[0].half()}, ValueError, "bias is torch.float16"),
        ({"out": out.T}, ValueError, "pass a contiguous"),
        ({"out_dtype": BF16}, ValueError, "out is torch.float32"),
        ({"out": None, "accumulate": True}, ValueError, "out is None"),
    ]:
        with pytest.raises(kind, match=message):
            te.cpp_extensions.general_gemm(**{"A": x, "B": x, "out": out} | arguments)
    assert not out.any()


def test_asking_for_batch_invariance_raises(te):
    with pytest.raises(NotImplementedError, match="turn batch_invariant_mode off"):
        hasattr(te.cpp_extensions.gemm, "get_cublas_workspace_size_bytes")


@pytest.mark.parametrize("zero_centered", [False, True])
def test_rmsnorm(te, device, zero_centered):
    x, weight = torch.randn(5, 48, device=device).to(BF16), torch.randn(48, device=device).to(BF16).requires_grad_()
    with ottava.explain() as report:
        out, mean, rstd = te.cpp_extensions.rmsnorm_fwd(
            x, weight, 0.1, None, None, te.DType.kBFloat16, 16, zero_centered
        )
    exact = (x.double().square().mean(1) + 0.1).rsqrt()
    assert out.dtype == BF16 and mean is None and error(rstd, exact) < 1e-6
    assert error(out, x * exact[:, None] * (weight.double() + zero_centered)) < 2**-8
    assert report.backends("norm") == {"triton" if device.type == "cuda" else "reference"}
    with pytest.raises(NotImplementedError, match="cast the input"):
        te.cpp_extensions.rmsnorm_fwd(x, weight, 0.1, None, None, te.DType.kFloat32, 0, False)
