"""The activation and the cast in the `scaled` grouped GEMM: the same bits as when they run apart, or a reason."""

import random

import pytest
import torch
from support.common import assert_identical, kernel_error
from support.experts import FORMATS, expert_mlp, expert_step
from support.hardware import GPUS

import ottava
from ottava.common.formats import E2M1, E4M3, E5M2, Scheme
from ottava.common.functions import ACTIVATIONS
from ottava.kernels.operands import Grouped, Groups, Product, Request, ScaleInputs
from ottava.kernels.runtime.device import hardware_by_device, hardware_of
from ottava.pytorch import ops
from ottava.pytorch.functional import epilogue, slabs
from ottava.pytorch.functional.cast import cast, values_of

BF16 = torch.bfloat16
MXFP8, MXFP8_WIDE, MXFP4 = (Scheme(element, (1, 32), "e8m0") for element in (E4M3, E5M2, E2M1))


@pytest.fixture
def device(kernel_device):
    """The GPU, or the CPU dressed as a B200."""
    if kernel_device.type == "cpu":
        hardware_by_device[kernel_device] = GPUS[100]._replace(interpreted=True)  # `kernel_device` restores it
    elif hardware_of(kernel_device).capability < 90:
        pytest.skip("needs SM90")
    return kernel_device


def copy_of(x, groups, scheme, columnwise):
    request = Request(*((None, scheme) if columnwise else (scheme, None)), swizzled=True)
    with ottava.force(grouped_cast="reference"):
        return cast(Grouped(x, groups), request, ScaleInputs())[columnwise]


def check(device, activation, gradient, request, gemm, width, sizes, factors=True):
    """One fused call, with a bias in forward and a tail of NaN, against the same kernels run apart."""
    experts, live, k, scheme = len(sizes), sum(sizes), 160, request.schemes[0] if request.schemes else MXFP8
    n = width * (1 + (activation.gated and not gradient))
    x, stored, factor = (
        torch.randn(live + 2, *shape, device=device).to(BF16) for shape in ([k], [width * (1 + activation.gated)], [])
    )
    x[live:] = stored[live:] = factor[live:] = torch.nan
    weight = torch.randn((experts * n, k) if gemm == "fprop" else (experts * k, n), device=device).to(BF16) / 8
    tokens = slabs.groups_of(torch.tensor(sizes, device=device), len(x))
    b = copy_of(weight, Groups(None, experts, len(weight)), MXFP4 if scheme == MXFP4 else MXFP8, gemm == "dgrad")
    bias = None if gradient else torch.randn(experts, n, device=device).to(BF16)
    product = Product(copy_of(x, tokens, scheme, False), b, BF16, bias, groups=tokens, gemm=gemm)
    source = epilogue.ActivatedProduct(product, activation, factor if factors else None, stored if gradient else None)

    def results(backend):
        with ottava.force(grouped_epilogue=backend, grouped_gemm="scaled"):
            made = epilogue.finish(source, request._replace(factor_grad=gradient), ScaleInputs(), None)
        values = values_of(made.result._replace(factor_grad=None)) + [made.preactivation] * (not gradient)
        return dict(enumerate(values)), made.result.factor_grad

    (got, got_factors), (want, want_factors) = results("scaled"), results("apart")
    assert_identical(got, want)
    if gradient and factors:
        assert kernel_error(got_factors, want_factors) < 2**-10  # summed in another order


def both(scheme, **options):
    return Request(scheme, scheme, **{"swizzled": True} | options)


@pytest.mark.parametrize("gradient", [False, True])
def test_same_bits_as_apart(device, gradient):
    request, gemm = (both(MXFP8_WIDE), "dgrad") if gradient else (both(MXFP8), "fprop")
    check(device, ACTIVATIONS["swiglu"], gradient, request, gemm, 64, [9])


@pytest.mark.slow
@pytest.mark.parametrize("gradient", [False, True])
def test_an_ungated_activation_that_ends_inside_a_tile(device, gradient):
    check(device, ACTIVATIONS["srelu"], gradient, both(MXFP8, plain=True), "fprop", 192, [3, 0, 130])


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(16))
def test_any_activation_layout_and_request(device, seed):
    pick = random.Random(seed).choice
    activation = pick(list(ACTIVATIONS.values()))
    activation = activation._replace(interleave=pick([0, 1, 32, 64, 128]) * activation.gated)
    scheme, options = pick([MXFP8, MXFP8_WIDE, MXFP4]), {"plain": pick([False, True]), "swizzled": pick([False, True])}
    request = pick([both(scheme, **options), Request(scheme, **options), Request(plain=True)])
    width = pick([128, 256] if activation.interleave == 128 else [64, 192, 256])
    sizes = [pick([0, 1, 128, 150]) for _ in range(2)] + [5]
    check(device, activation, seed % 2 == 1, request, pick(["fprop", "dgrad"]), width, sizes, pick([False, True]))


@pytest.mark.gpu
@pytest.mark.parametrize("gradient", [False, True])
def test_many_tiles(device, gradient):
    sizes = [random.Random(i).choice([0, 1, 60, 128, 200, 2300]) for i in range(24)]
    check(device, ACTIVATIONS["swiglu"], gradient, both(MXFP8_WIDE), "dgrad" if gradient else "fprop", 704, sizes)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mxfp8", "mxfp8-hybrid"])
def test_an_expert_step(device, name):
    module, x = expert_mlp(2, 64, 64, device, BF16), torch.randn(40, 64, device=device).to(BF16)

    def results(backend):
        with ottava.force(grouped_epilogue=backend, grouped_gemm="scaled"), ottava.explain() as report:
            found = expert_step(module, x, [30, 10], x[:, 0].clone(), FORMATS[name]())
        assert report.backends("grouped_epilogue") == {backend}
        return found

    got, want = results("scaled"), results("apart")
    assert kernel_error(got.pop("probs"), want.pop("probs")) < 2**-10
    assert_identical(got, want)


@pytest.mark.parametrize(
    ("sm", "name", "width", "interleave", "reason"),
    [
        (100, "mxfp8", 192, None, None),
        (120, "mxfp8-hybrid", 128, 32, None),
        (100, "mxfp8", 96, None, "needs an activation whose width is a multiple of 64"),
        (100, "mxfp8", 192, 96, "whose interleaving is one of"),
        (100, "nvfp4", 128, None, "reads and writes MX formats only"),
        (100, "mxfp4", 128, None, "has no stochastic rounding or Hadamard transform"),
        (90, "mxfp8", 192, None, "would decode its tiles on SM90"),
    ],
)
def test_it_is_blackwells_default_or_says_why_not(monkeypatch, sm, name, width, interleave, reason):
    pytest.importorskip("triton")
    monkeypatch.setitem(hardware_by_device, torch.device("meta"), GPUS[sm])
    monkeypatch.setattr("ottava.kernels.runtime.launch.Launch.__call__", lambda *_: None)
    module = expert_mlp(4, 128, width, "meta", BF16, ops.ScaledSwiGLU(interleave))
    x, sizes = torch.empty(300, 128, dtype=BF16, device="meta"), torch.empty(4, dtype=torch.int64, device="meta")
    with ottava.explain() as report:
        expert_step(module, x, sizes, x[:, 0].clone(), FORMATS[name](), grad=x)
    assert report.backends("grouped_epilogue") == {"apart" if reason else "scaled"}
    assert reason is None or reason in str(report)
