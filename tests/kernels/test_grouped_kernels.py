"""The grouped casts against the dense reference on each group alone, and the grouped GEMMs against float64."""

import random

import pytest
import torch
from support.common import RECIPES, assert_identical, kernel_error
from support.hardware import ON_GPU, slow_without_gpu

import ottava
from ottava.common.formats import E4M3, E5M2, ROW, TENSOR, Scheme
from ottava.common.functions import ACTIVATIONS, Activation
from ottava.kernels.operands import Activated, ActivationGrad, Gathered, Grouped, Groups, Product, Request, ScaleInputs
from ottava.pytorch.functional import reference, slabs
from ottava.pytorch.functional.cast import cast, measure, values_of
from ottava.pytorch.functional.gemm import gemm as multiply

REFERENCE = dict.fromkeys(["groups", "grouped_cast", "grouped_amax", "cast", "amax"], "reference")
TENSOR_4, TENSOR_5, ROWS = Scheme(E4M3, TENSOR, "fp32"), Scheme(E5M2, TENSOR, "fp32"), Scheme(E4M3, ROW, "fp32")
BLOCK_1D, BLOCK_2D = Scheme(E4M3, (1, 128), "fp32"), Scheme(E4M3, (128, 128), "fp32")
MXFP8, NVFP4 = (RECIPES[name]().plan().input.rowwise for name in ("mxfp8", "nvfp4"))
BF16 = torch.bfloat16
# How microscaled copies lie: as Hopper's GEMMs take them, as codes, and as Blackwell's tensor cores read those.
DECODED, CODES, SWIZZLED = {"decoded": True}, {}, {"swizzled": True}


def label(value):
    return " x ".join(map(str, value)) if type(value) is tuple else str(value)


def layout(sizes, rows, device):
    return slabs.groups_of(torch.tensor(sizes, device=device), rows)


def uneven(rows, columns, device, dtype=BF16):
    return (torch.randn(rows, columns, device=device) * torch.rand(rows, 1, device=device)).to(dtype)


def group_values(copy, span, columnwise):
    return slabs.values(copy, columnwise, span.slabs)[: span.size]


@pytest.mark.parametrize("seed", range(8))
def test_table(kernel_device, seed):
    rng = random.Random(seed)
    sizes = [rng.choice([0, 1, 127, 128, 129, rng.randrange(6000)]) for _ in range(rng.choice([1, 3, 40]))]
    rows = sum(sizes) + rng.choice([0, 0, 300])
    with ottava.force(groups="triton"):
        got = layout(sizes, rows, kernel_device)
    with ottava.force(groups="reference"):
        assert_identical(got.table, layout(sizes, rows, kernel_device).table)


@pytest.mark.parametrize("sizes", [[-5, 100, 60], [2**62, 2**62, 2**62], [100, 100, 100]])
def test_bad_sizes_stay_in_bounds(kernel_device, monkeypatch, sizes):
    """What the table holds, should the assertion be late. `test_on_gpu.py` tests the assertion."""
    if kernel_device.type == "cuda":
        pytest.skip("the assertion would end the CUDA context")
    from triton.runtime.interpreter import InterpreterBuilder

    monkeypatch.setattr(InterpreterBuilder, "create_assert", lambda *args: None)
    groups = layout(sizes, 150, kernel_device)
    _, start, size, first = groups.table.T
    assert (start >= 0).all() and (size >= 0).all() and (start + size <= 150).all()
    assert (first + (size + 127) // 128 <= groups.slabs).all()


@pytest.mark.parametrize("backend", ["triton", "reference"])
@pytest.mark.parametrize("role", ["input", "weight"])
@pytest.mark.parametrize(
    ("name", "form"),
    [
        *((name, DECODED) for name in ["current", "rowwise", "block", "mxfp8", "nvfp4", "mxfp4"]),
        *[("mxfp8", SWIZZLED), ("nvfp4", SWIZZLED), ("mxfp4", CODES)],
    ],
    ids=str,
)
def test_each_group_is_cast_alone(kernel_device, name, form, role, backend):
    casts, sizes = getattr(RECIPES[name]().plan(), role), [5, 0, 131]
    x = uneven(140, 136, kernel_device)
    x[:5] *= 1000
    x[136:] = torch.nan
    rows = Grouped(x, layout(sizes, 140, kernel_device))
    with ottava.force(grouped_cast=backend, grouped_amax=backend):
        made = cast(rows, Request(*casts[:2], **form), measure(rows, *casts[:2]))
    for span in rows.groups.spans()[::2]:
        part = x[span.rows]
        with ottava.force(**REFERENCE):
            want = cast(part, Request(*casts[:2]), measure(part, *casts[:2]))
        pairs = (
            (made.rowwise, reference.dequantize(want.rowwise)),
            (made.columnwise, reference.dequantize(want.columnwise).T),
        )
        for columnwise, (copy, values) in enumerate(pairs):  # NVFP4's two scales are multiplied in another order
            tolerance = 3e-7 * (name == "nvfp4")
            torch.testing.assert_close(
                group_values(copy, span, columnwise)[:, :136], values[: span.size, :136], rtol=tolerance, atol=0
            )


@pytest.mark.parametrize("name", ["nvfp4", "mxfp4"])
def test_stochastic_rounding_matches_the_reference(kernel_device, name):
    casts, rows = (
        RECIPES[name]().plan().grad_output,
        Grouped(uneven(150, 64, kernel_device), layout([20, 130], 150, kernel_device)),
    )
    results = []
    for backend in ("triton", "reference"):
        torch.manual_seed(1)
        with ottava.force(grouped_cast=backend, grouped_amax=backend):
            made = cast(rows, Request(*casts[:2], decoded=True), measure(rows, *casts[:2]))
        results.append([copy.data[:3] for copy in made[:2]])
    assert_identical(*results)


def test_delayed_slots(kernel_device):
    x, scheme = uneven(140, 48, kernel_device), Scheme(E4M3, TENSOR, "delayed")
    rows, scale = Grouped(x, layout([130, 0, 10], 140, kernel_device)), torch.arange(1.0, 10.0, device=kernel_device)
    amax = torch.zeros(1, 9, device=kernel_device)
    with ottava.force(grouped_cast="triton"):
        made = cast(rows, Request(scheme, scheme), ScaleInputs(scale, scale, 1, 3), amax)
    assert amax[0].tolist() == [0, x[:130].abs().max(), 0, 0, 0, 0, 0, x[130:].abs().max(), 0]
    with ottava.force(**REFERENCE):
        want = reference.dequantize(cast(x[130:], Request(scheme), ScaleInputs(scale, scale, 7)).rowwise)
    for columnwise, copy in enumerate(made[:2]):
        assert_identical(group_values(copy, rows.groups.spans()[2], columnwise), want)


@pytest.mark.parametrize("scheme", [TENSOR_4, BLOCK_1D], ids=str)
def test_gathered_rows_are_cast_as_stored_ones(kernel_device, monkeypatch, scheme):
    pytest.importorskip("triton")
    monkeypatch.setattr("ottava.kernels.quantize.grouped_cast.STRIP_BYTES", 20 * 128 * 2)  # two strips, one narrower
    x, picks = uneven(20, 144, kernel_device), torch.randint(20, (150,), device=kernel_device, dtype=torch.int32)
    groups, results = layout([131, 0, 14], 150, kernel_device), []
    for source in Grouped(Gathered(x, picks), groups), Grouped(x[picks], groups):
        with ottava.force(grouped_cast="triton", grouped_amax="triton"):
            results.append(values_of(cast(source, Request(scheme, scheme, True), measure(source, scheme, scheme))))
    assert_identical(*results)


SWIGLU = ACTIVATIONS["swiglu"]
FUNCTIONS = [SWIGLU, SWIGLU._replace(interleave=8), ACTIVATIONS["clamped_swiglu"]._replace(interleave=1, limit=0.5)]
FUNCTIONS += [Activation("situ", True, cap=0.7, up_cap=2.0), Activation("tanh_srelu", cap=0.5), ACTIVATIONS["srelu"]]


@pytest.mark.parametrize(
    ("function", "width", "scheme"),
    [
        *((f, 24, TENSOR_4) for f in FUNCTIONS),
        (SWIGLU, 128, BLOCK_1D),
        (SWIGLU, 32, ROWS),
        (SWIGLU, 32, MXFP8),
        (SWIGLU, 24, MXFP8),
        (FUNCTIONS[2], 24, BLOCK_1D),
        (FUNCTIONS[2], 144, BLOCK_1D),
        (FUNCTIONS[2], 144, ROWS),
    ],
    ids=label,
)
def test_activations_and_row_factors(kernel_device, function, width, scheme):
    x, grad = (uneven(50, n, kernel_device, torch.float32) for n in (width * (1 + function.gated), width))
    groups, factors = layout([30, 15], 50, kernel_device), torch.randn(50, device=kernel_device)
    x[45:] = factors[45:] = torch.nan
    for source in Activated(x, function), ActivationGrad(x, grad, function):
        rows = Grouped(source, groups, factors)
        request = Request(scheme, scheme, True, decoded=True, factor_grad=isinstance(source, ActivationGrad))
        with ottava.force(grouped_cast="triton", grouped_amax="triton"):
            got = cast(rows, request, measure(rows, scheme, scheme))
        with ottava.force(**REFERENCE):
            want = cast(rows, request, measure(rows, scheme, scheme))
        assert kernel_error(got.plain, want.plain) < 2e-6
        assert not request.factor_grad or kernel_error(got.factor_grad, want.factor_grad) < 2e-6
        for columnwise, pair in enumerate(zip(got[:2], want[:2])):  # a rounding may flip
            assert kernel_error(*(slabs.values(copy, columnwise, slice(2)) for copy in pair)) < 3e-3


def operand(x, groups, scheme, columnwise, form=DECODED):
    """The operand, and each group's values in float64."""
    if scheme is None:
        return x.T if columnwise else x, [x[start : start + size].double() for _, start, size, _ in groups.spans()]
    rows, request = Grouped(x, groups), Request(None, scheme) if columnwise else Request(scheme)
    with ottava.force(**({} if x.is_cuda else REFERENCE)):
        copy = cast(rows, request._replace(**form), measure(rows, *request[:2]))[columnwise]
    return copy, [group_values(copy, span, columnwise)[:, : x.shape[1]].double() for span in groups.spans()]


# Rounding the result costs 1.7e-3 in BF16. Hopper's FP8 tensor cores add up to 3e-4 of their own.
LIMITS = {BF16: 2e-3, torch.float16: 5e-4, torch.float32: 4e-4}


def check_gemm(
    gemm, schemes, backend, device, sizes, n, k, dtype=BF16, tail=0, promote=True, accumulate=False, form=DECODED
):
    experts, live = len(sizes), sum(sizes)
    groups, equal = layout(sizes, live + tail, device), Groups(None, experts, experts * n)
    x, dy, w = (uneven(*shape, device) for shape in ((live + tail, k), (live + tail, n), (experts * n, k)))
    x[live:] = dy[live:] = torch.nan
    a, xs = operand(x if gemm == "fprop" else dy, groups, schemes[0], gemm == "wgrad", form)
    b, ys = operand(*((x, groups) if gemm == "wgrad" else (w, equal)), schemes[1], gemm != "fprop", form)
    bias = torch.randn(experts, n, device=device).to(dtype) if gemm == "fprop" else None
    if gemm == "wgrad":
        want = torch.cat([p.T @ q for p, q in zip(xs, ys)])
    else:
        want = torch.cat([p @ q if bias is None else p @ q.T + bias[i] for i, (p, q) in enumerate(zip(xs, ys))])
        want = torch.nn.functional.pad(want, (0, 0, 0, tail))
    into = torch.full(want.shape, 7.0 if accumulate else torch.nan, dtype=dtype, device=device)
    with ottava.force(grouped_gemm=backend + "-decoded" * any(s is not None and s.microscaled for s in schemes)):
        multiply(Product(a, b, dtype, bias, promote, groups, gemm), into, accumulate)
    assert kernel_error(into.double() - 7 * accumulate, want) < LIMITS[dtype]


GEMMS = ["fprop", "dgrad", "wgrad"]
PAIRS = [(None, None), (TENSOR_5, TENSOR_4), (BLOCK_1D, BLOCK_2D), (BLOCK_1D, BLOCK_1D), (MXFP8, MXFP8), (NVFP4, NVFP4)]


@pytest.mark.parametrize("gemm", GEMMS)
@pytest.mark.parametrize("schemes", [*PAIRS, (ROWS, ROWS), (BLOCK_2D, ROWS), (TENSOR_4, MXFP8)], ids=label)
def test_any_shape(kernel_device, gemm, schemes):
    check_gemm(gemm, schemes, "triton", kernel_device, [3, 0, 130], 131, 133, tail=2)


@pytest.mark.parametrize(("gemm", "scheme"), [("fprop", MXFP8), ("dgrad", NVFP4), ("wgrad", MXFP8)], ids=label)
def test_swizzled_microscales(kernel_device, gemm, scheme):
    check_gemm(gemm, (scheme, scheme), "triton", kernel_device, [3, 0, 130], 131, 133, tail=2, form=SWIZZLED)


def test_accumulates(kernel_device):
    check_gemm(
        "wgrad", (TENSOR_5, TENSOR_4), "triton", kernel_device, [16, 0, 16], 24, 40, torch.float32, accumulate=True
    )


HOPPER = [(gemm, pair) for pair in PAIRS for gemm in GEMMS if (gemm, pair) != ("fprop", (BLOCK_1D, BLOCK_1D))]


@pytest.mark.parametrize(("gemm", "schemes"), HOPPER, ids=label)
def test_gluon(hopper_device, gemm, schemes):
    check_gemm(gemm, schemes, "gluon", hopper_device, [3, 0, 130, 64, 65, 0], 144, 208, tail=140)


@pytest.mark.gpu
@pytest.mark.parametrize(("gemm", "schemes"), HOPPER, ids=label)
def test_gluon_with_many_tiles_for_each_processor(hopper_device, gemm, schemes):
    sizes = [random.Random(i).choice([0, 1, 60, 128, 200, 700, 2300]) for i in range(48)]
    check_gemm(gemm, schemes, "gluon", hopper_device, sizes, 1168, 784, tail=300)


GATHERED = [("fprop", "a"), ("dgrad", "a"), ("wgrad", "a"), ("wgrad", "b")]


def check_gathering(gemm, side, backend, device, sizes, n, k):
    """Against the same kernel on permuted rows. Token 0 is NaN, and only the tail picks it."""
    rows, experts = sum(sizes) + 9, len(sizes)
    tokens, groups = uneven(rows // 3, k, device), layout(sizes, rows, device)
    picks = torch.randint(1, len(tokens), (rows + 1,), device=device, dtype=torch.int32)[1:]
    tokens[0], picks[-9:] = torch.nan, 0
    other = uneven(*{"fprop": (experts * n, k), "dgrad": (experts * k, n), "wgrad": (rows, n)}[gemm], device)

    def product(x, **picked):
        operands = x.T if gemm == "wgrad" else x, other if gemm == "fprop" else other.T
        return Product(*operands[:: 1 if side == "a" else -1], BF16, groups=groups, gemm=gemm, **picked)

    gathering, permuted = product(tokens, **{f"{side}_picks": picks}), product(tokens[picks])
    with ottava.force(grouped_gemm=backend):
        got = multiply(gathering)
        assert_identical(got, multiply(permuted))
    with ottava.force(grouped_gemm="reference"):
        assert kernel_error(got, multiply(gathering._replace(dtype=torch.float32))) < LIMITS[BF16]


@pytest.mark.parametrize(("gemm", "side"), GATHERED)
def test_gathering(kernel_device, gemm, side):
    check_gathering(gemm, side, "triton", kernel_device, [3, 0, 130], 24, 72)


@pytest.mark.parametrize(("gemm", "side"), GATHERED)
def test_gluon_gathers(hopper_device, gemm, side):
    check_gathering(gemm, side, "gluon", hopper_device, [3, 0, 130, 64, 65, 0], 144, 16)


@pytest.mark.gpu
@pytest.mark.parametrize(("gemm", "side"), GATHERED)
def test_gluon_gathers_many_tiles_for_each_processor(hopper_device, gemm, side):
    sizes = [random.Random(i).choice([0, 1, 60, 128, 200, 700, 2300]) for i in range(48)]
    check_gathering(gemm, side, "gluon", hopper_device, sizes, 1168, 784)


@pytest.mark.parametrize("scheme", [BLOCK_1D, BLOCK_2D, Scheme(E5M2, (1, 128), "pow2")], ids=str)
def test_gluon_casts_as_triton_does(hopper_device, scheme):
    experts, columns = (30, 1200) if ON_GPU else (1, 144)
    sizes = [random.Random(i).choice([0, 1, 60, 128, 700, 2300]) for i in range(48)] if ON_GPU else [1, 0, 130]
    x = uneven(300 * experts + 1, columns, hopper_device)
    picks = torch.randint(len(x), (sum(sizes) + 200,), device=hopper_device, dtype=torch.int32)
    x[7, 5], x[8, -9] = torch.inf, torch.nan
    gathered = Grouped(Gathered(x, picks), layout(sizes, len(picks), hopper_device))
    for source in gathered, Grouped(x[:-1], Groups(None, experts, 300 * experts)):
        results = []
        for backend in ("gluon", "triton"):
            with ottava.force(grouped_cast=backend):
                results.append(values_of(cast(source, Request(scheme, scheme), ScaleInputs())))
        assert_identical(*results)


def test_gluon_fast_accumulation(hopper_device):
    sizes = [300, 0, 20] * (30 if ON_GPU else 1)
    check_gemm("fprop", (TENSOR_4, TENSOR_4), "gluon", hopper_device, sizes, 784, 256, promote=False)


@slow_without_gpu
@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize("schemes", [PAIRS[0], PAIRS[1], PAIRS[3]], ids=label)
def test_gluon_into_fp32(hopper_device, schemes, accumulate):
    sizes = [300, 0, 20] * (9 if ON_GPU else 1)
    check_gemm("wgrad", schemes, "gluon", hopper_device, sizes, 400, 528, torch.float32, accumulate=accumulate)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["triton", "gluon"])
def test_long_contraction_is_promoted(device, backend, request):
    if backend == "gluon":
        request.getfixturevalue("hopper_device")
    groups, x = layout([65536], 65536, device), torch.rand(65536, 128, device=device).to(BF16)
    a, (values,) = operand(x, groups, TENSOR_4, True)
    with ottava.force(grouped_gemm=backend):
        assert (
            kernel_error(multiply(Product(a, a, torch.float32, groups=groups, gemm="wgrad")), values.T @ values) < 1e-3
        )
