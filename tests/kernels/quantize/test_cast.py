"""The cast kernels against the reference, byte for byte. test_numerics.py holds the reference to the specification."""

import itertools
import random

import pytest
import torch
from support.common import assert_identical, kernel_error

import ottava
import ottava.pytorch as te
from ottava.common.formats import E2M1, E4M3, E5M2, HADAMARD_SIGNS, ROW, TENSOR, Scheme, both_ways
from ottava.common.functions import ACTIVATIONS, Norm
from ottava.kernels.operands import Activated, ActivationGrad, Request, ScaleInputs, Stacked, describe, rows_per_scale
from ottava.kernels.runtime.device import hardware_of
from ottava.pytorch.functional import reference
from ottava.pytorch.functional.cast import cast, measure
from ottava.pytorch.functional.norm import NormRequest, normalize

SCHEMES = {
    "delayed": Scheme(E4M3, TENSOR, "delayed"),
    "current": Scheme(E5M2, TENSOR, "fp32", amax_before_rounding=True),
    "current-pow2": Scheme(E4M3, TENSOR, "pow2", epsilon=1000.0),
    "row": Scheme(E4M3, ROW, "fp32"),
    "block": Scheme(E4M3, (1, 128), "pow2"),
    "block-fp32": Scheme(E5M2, (1, 128), "fp32"),
    "block-2d": Scheme(E4M3, (128, 128), "pow2"),
    "mxfp8": Scheme(E4M3, (1, 32), "e8m0"),
    "mxfp8-2d": Scheme(E5M2, (32, 32), "e8m0"),
    "mxfp8-stochastic": Scheme(E4M3, (1, 32), "e8m0", stochastic=True),
    "mxfp4": Scheme(E2M1, (1, 32), "e8m0"),
    "nvfp4": Scheme(E2M1, (1, 16), "e4m3"),
    "nvfp4-2d": Scheme(E2M1, (16, 16), "e4m3"),
    "nvfp4-stochastic": Scheme(E2M1, (1, 16), "e4m3", stochastic=True),
}
HADAMARD = Scheme(E2M1, (1, 16), "e4m3", hadamard=HADAMARD_SIGNS)


def spread(rows, columns, device, dtype=torch.bfloat16):
    """Rows over many binades, with zero blocks and an outlier."""
    x = torch.randn(rows, columns) * 2.0 ** (torch.arange(rows) % 24 - 18)[:, None]
    x[3:4], x[:, 32:64], x[5:6, :16], x[7:8, 7:8] = 0.0, 0.0, -0.0, 300.0
    return x.to(device, dtype)


def run(source, scheme, backend, **options):
    """The operand, and the amax that delayed scaling records."""
    rowwise, columnwise, _ = both_ways(scheme)
    device = describe(source)[3]
    torch.manual_seed(1)
    with ottava.force(cast=backend, amax="reference" if backend == "reference" else "triton"):
        given, amax = measure(source, rowwise, columnwise), None
        if scheme.rule == "delayed":
            scale, amax = torch.tensor([9.0, 3.7], device=device), torch.zeros(2, device=device)
            given = ScaleInputs(scale, scale, 1)
        return cast(source, Request(rowwise, columnwise, **options), given, amax), amax


def stored(copy):
    """Every byte that the kernel must write. All NaN codes count as one."""
    height, width = rows_per_scale(copy.scheme), copy.scheme.block[1]
    scale = copy.scale.view(torch.uint8) if copy.scheme.microscaled else copy.scale
    if width and not copy.swizzled:
        scale = scale[: -(-len(copy.data) // height), : copy.width // width]
    codes = copy.data.view(torch.uint8)
    codes = codes.masked_fill(copy.data.float().isnan(), 0x7F) if copy.scheme.element.bits == 8 else codes
    return {"codes": codes, "scale": scale, "amax": copy.amax}


def run_kernels(source, scheme, **options):
    """`run` on each kernel that must take this."""
    _, _, dtype, device = describe(source)
    blocks = scheme.block in ((1, 16), (1, 32), (1, 128), (128, 128)) and scheme.hadamard is None
    gluon = blocks and dtype.itemsize == 2 and hardware_of(device).without_gluon() is None
    return [run(source, scheme, backend, **options) for backend in ("triton", "gluon")[: 1 + gluon]]


def assert_same_bytes(source, scheme, **options):
    want, want_amax = run(source, scheme, "reference", **options)
    for got, got_amax in run_kernels(source, scheme, **options):
        assert_identical(stored(got.rowwise), stored(want.rowwise))
        assert_identical(stored(got.columnwise), stored(want.columnwise))
        assert_identical(got_amax, want_amax)


@pytest.mark.parametrize("shape", [(256, 256), (133, 300), (1, 7), (0, 64)])
@pytest.mark.parametrize("name", SCHEMES)
def test_both_copies_match_the_reference(kernel_device, name, shape):
    assert_same_bytes(spread(*shape, kernel_device), SCHEMES[name])


@pytest.mark.parametrize("name", ["block", "block-2d", "mxfp8", "nvfp4"])
def test_the_gluon_kernel_matches_the_reference(hopper_device, name):
    with ottava.explain() as report:
        assert_same_bytes(spread(133, 300, hopper_device), SCHEMES[name])
    assert "gluon" in report.backends("cast")


@pytest.mark.parametrize("name", SCHEMES)
def test_each_copy_alone_matches_the_pair(kernel_device, name):
    x, scheme = spread(150, 272, kernel_device), SCHEMES[name]
    both, _ = run(x, scheme, "triton")
    given = measure(x, scheme, scheme)
    if scheme.rule == "delayed":
        given = ScaleInputs(*[torch.tensor([3.7], device=kernel_device)] * 2)
    for side, request in enumerate((Request(scheme, None), Request(None, scheme))):
        torch.manual_seed(1)
        assert_identical(stored(cast(x, request, given)[side]), stored(both[side]))


@pytest.mark.parametrize("name", ["row", "block", "mxfp8-2d", "nvfp4"])
@pytest.mark.parametrize("width", [256, 250])
def test_fp32_gets_another_register_layout(kernel_device, name, width):
    assert_same_bytes(spread(144, width, kernel_device, torch.float32), SCHEMES[name])


@pytest.mark.parametrize("seed", range(8))
def test_any_shape_stride_and_dtype(kernel_device, seed):
    rng = random.Random(seed)
    rows, columns, dtype = rng.randint(1, 200), rng.randint(1, 200), rng.choice([torch.float32, torch.float16])
    x = spread(2 * rows + 1, 2 * columns + 1, kernel_device, dtype)
    x = rng.choice([x.T, x[1::2, 1::2], x[1:, 1:], x[:1].expand(rows, -1)])
    assert_same_bytes(x, rng.choice(list(SCHEMES.values())))


@pytest.mark.parametrize("name", ["block", "block-2d", "mxfp8", "nvfp4"])
def test_fp16_from_an_unaligned_view(kernel_device, name):
    assert_same_bytes(spread(140, 201, kernel_device, torch.float16)[1:, 1:], SCHEMES[name])


def test_e2m1_at_every_tie_and_beside_it(kernel_device):
    ties = torch.tensor([0.0, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0])
    row = torch.cat([ties, ties.nextafter(ties + 1), ties.nextafter(ties - 1), torch.full([8], 6.0)])
    assert_same_bytes(torch.stack([row, -row]).to(kernel_device), SCHEMES["mxfp4"])


@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize("name", ["delayed", "current", "row", "block", "mxfp8", "nvfp4", "mxfp4"])
def test_extreme_values(kernel_device, name, keep):
    x = spread(64, 256, kernel_device)
    x[8], x[9], x[10, 0], x[11, 130], x[40, 200] = 1e-39, 3e38, torch.inf, -torch.inf, torch.nan
    scheme = SCHEMES[name]._replace(keep_nonfinite=keep)
    want, _ = run(x, scheme, "reference")
    for (got, _), side in itertools.product(run_kernels(x, scheme), range(2)):
        assert_identical(reference.dequantize(got[side]), reference.dequantize(want[side]))


@pytest.mark.parametrize("name", ["mxfp8", "nvfp4"])
def test_swizzled_scales(kernel_device, name):
    assert_same_bytes(spread(200, 352, kernel_device), SCHEMES[name], swizzled=True)


@pytest.mark.parametrize("name", ["current", "block", "mxfp8", "nvfp4"])
def test_software_conversion_before_hopper(kernel_device, monkeypatch, name):
    known = ottava.kernels.runtime.device.hardware_by_device
    monkeypatch.setitem(known, kernel_device, hardware_of(kernel_device)._replace(capability=80))
    assert_same_bytes(spread(128, 256, kernel_device), SCHEMES[name])


def test_hadamard(kernel_device):
    """Small integers sum exactly, whatever order the tensor cores take."""
    assert_same_bytes(torch.randint(-99, 99, (200, 96)).to(kernel_device, torch.bfloat16), HADAMARD)


def producers(device, width):
    x, grad = torch.randn(70, 2 * width, device=device).bfloat16(), torch.randn(70, width, device=device).bfloat16()
    gamma, beta = torch.randn(2, 2 * width, device=device)
    return {
        "norm": normalize(x, gamma, beta, Norm(True, 1e-5, True), NormRequest()).normalized,
        "activation": Activated(x, ACTIVATIONS["swiglu"]),
        "gradient": ActivationGrad(x, grad, ACTIVATIONS["swiglu"]),
    }


@pytest.mark.parametrize("producer", ["norm", "activation", "gradient"])
@pytest.mark.parametrize("name", ["delayed", "current", "row", "block", "mxfp8", "hadamard"])
def test_fused_producers(kernel_device, name, producer):
    """An approximate exp may flip a rare rounding, so nearly all values must agree."""
    source = producers(kernel_device, 128 if name == "block" else 96)[producer]
    scheme = SCHEMES.get(name, HADAMARD)
    want, _ = run(source, scheme, "reference", plain=True, sums=True)
    for got, _ in run_kernels(source, scheme, plain=True, sums=True):
        for side in range(2):
            agree = torch.isclose(reference.dequantize(got[side]), reference.dequantize(want[side]), rtol=1e-5)
            assert agree.float().mean() > 0.998
        assert kernel_error(got.plain, want.plain) < 3e-4
        assert kernel_error(got.sums, want.sums) < 1e-5


@pytest.mark.parametrize("name", ["current", "row", "block-2d", "nvfp4"])
def test_stacked_tensors_are_cast_as_their_concatenation(kernel_device, name):
    whole = spread(150, 72, kernel_device)
    first, *others = (part.clone() for part in whole.split([1, 140, 9]))
    want, _ = run(whole, SCHEMES[name], "reference")
    for got, _ in run_kernels(Stacked(first, tuple(others)), SCHEMES[name]):
        assert_identical([stored(copy) for copy in got[:2]], [stored(copy) for copy in want[:2]])


def test_the_unfused_backend_can_be_forced(kernel_device):
    x = torch.randn(20, 128, device=kernel_device, dtype=torch.float16)
    results = []
    for backend in ("triton-unfused", "triton"):
        with ottava.force(cast=backend):
            results.append(te.ops.SwiGLU()(x))
    assert torch.equal(*results)


def test_a_gated_gradient_whose_halves_share_a_block_is_not_fused(kernel_device):
    source, scheme = producers(kernel_device, 72)["gradient"], SCHEMES["mxfp8"]
    with ottava.explain() as report:
        got = cast(source, Request(scheme, scheme), ScaleInputs())
    first = next(iter(report))
    assert first.backend == "triton-unfused" and "block boundary" in first.declined["triton"]
    want, _ = run(source, scheme, "reference")
    assert (reference.dequantize(got.rowwise) == reference.dequantize(want.rowwise)).float().mean() > 0.998


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(kernel_device, name):
    activation = ACTIVATIONS[name]
    x = 4 * torch.randn(19, 74, device=kernel_device)
    x[0, :2] = torch.tensor([-200.0, 200.0])
    grad = torch.randn(19, 74 // (1 + activation.gated), device=kernel_device)
    for source in (Activated(x, activation), ActivationGrad(x, grad, activation)):
        results = []
        for backend in ("triton", "reference"):
            with ottava.force(cast=backend):
                results.append(cast(source, Request(plain=True), ScaleInputs()).plain)
        torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)
