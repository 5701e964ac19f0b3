"""The GEMM on `tl.dot_scaled`, dense and grouped, against the float64 product of the decoded operands."""

import random

import pytest
import torch
from support.common import kernel_error
from support.experts import FORMATS, expert_mlp, expert_step
from support.hardware import GPUS, scales_nvfp4

import ottava
from ottava.common.formats import E2M1, E4M3, E5M2, Scheme
from ottava.kernels.operands import Grouped, Groups, Product, Request
from ottava.kernels.runtime.device import hardware_by_device, hardware_of
from ottava.pytorch.functional import grouped_gemm, reference, slabs
from ottava.pytorch.functional.cast import cast, measure
from ottava.pytorch.functional.gemm import gemm

REFERENCE = dict.fromkeys(["groups", "grouped_cast", "grouped_amax", "cast", "amax"], "reference")
MXFP8, MXFP8_WIDE, MXFP4 = (Scheme(element, (1, 32), "e8m0") for element in (E4M3, E5M2, E2M1))
NVFP4, BLOCK_1D, BLOCK_2D = (
    Scheme(E2M1, (1, 16), "e4m3"),
    Scheme(E4M3, (1, 128), "pow2"),
    Scheme(E4M3, (128, 128), "pow2"),
)
PAIRS = {
    "mxfp8": (MXFP8_WIDE, MXFP8),
    "mxfp4": (MXFP4, MXFP4._replace(block=(32, 32))),
    "nvfp4": (NVFP4, NVFP4._replace(block=(16, 16))),
    "nvfp4-refined": (NVFP4._replace(row_scaled=True), NVFP4._replace(four_over_six="MAE", factor_max=256.0)),
    "block": (BLOCK_1D, BLOCK_2D),
}
# Products of codes are exact. Rounding the result costs 1.7e-3 in BF16.
LIMITS = {torch.bfloat16: 2e-3, torch.float32: 3e-5}


@pytest.fixture
def device(kernel_device, request):
    """The GPU, or the CPU dressed as a B200."""
    if kernel_device.type == "cpu":
        hardware_by_device[kernel_device] = GPUS[100]._replace(interpreted=True)  # `kernel_device` restores it
    elif hardware_of(kernel_device).capability < 90:
        pytest.skip("needs SM90")
    elif "nvfp4" in request.node.name and not scales_nvfp4(kernel_device):
        pytest.skip("needs Blackwell, or Triton 3.9")
    return kernel_device


def uneven(rows, columns, device):
    """Every row and every run of 16 columns has a size of its own, so no two scales can be swapped."""
    sizes = torch.rand(rows, 1, device=device) * torch.rand(columns // 16 + 1, device=device).repeat_interleave(16)
    return (torch.randn(rows, columns, device=device) * sizes[:, :columns]).bfloat16()


def copy_of(source, scheme, columnwise=False, swizzled=True):
    schemes = (None, scheme) if columnwise else (scheme, None)
    with ottava.force(**REFERENCE):
        return cast(source, Request(*schemes, swizzled=swizzled), measure(source, *schemes))[columnwise]


def check(product, want, accumulate):
    """The result lies inside a wider matrix, whose other columns must stay. On a GPU, reruns give the same bits."""
    whole = torch.ones(len(want), want.shape[1] + 3, dtype=product.dtype, device=want.device)

    def run():
        with ottava.force(gemm="scaled", grouped_gemm="scaled"):
            return gemm(product, whole[:, :-3].fill_(1 if accumulate else torch.nan), accumulate)

    first = run().clone()
    assert kernel_error(first, want + accumulate) < LIMITS[product.dtype] and (whole[:, -3:] == 1).all()
    assert all(torch.equal(run(), first) for _ in range(100 * want.is_cuda))


def check_dense(name, shape, device, dtype, swizzled=True):
    (m, n, k), accumulate = shape, dtype == torch.float32
    a, b = (copy_of(uneven(rows, k, device), scheme, swizzled=swizzled) for rows, scheme in zip((m, n), PAIRS[name]))
    x, y = (reference.dequantize(copy).double() for copy in (a, b))
    bias = None if accumulate else torch.randn(n, device=device, dtype=dtype)
    check(Product(a, b, dtype, bias), x @ y.T + (0 if bias is None else bias), accumulate)


def check_grouped(name, kind, sizes, n, k, device, tail):
    def operand(x, groups, scheme, columnwise):
        copy = copy_of(Grouped(x, groups), scheme, columnwise)
        values = (slabs.values(copy, columnwise, span.slabs)[: span.size, : x.shape[1]] for span in groups.spans())
        return copy, [part.double() for part in values]

    experts, live, wgrad = len(sizes), sum(sizes), kind == "wgrad"
    tokens = slabs.groups_of(torch.tensor(sizes, device=device), live + tail)
    x, dy, w = (uneven(*shape, device) for shape in ((live + tail, k), (live + tail, n), (experts * n, k)))
    x[live:] = dy[live:] = torch.nan
    a, xs = operand(x if kind == "fprop" else dy, tokens, PAIRS[name][0], wgrad)
    b, ys = operand(*((x, tokens) if wgrad else (w, Groups(None, experts, len(w)))), PAIRS[name][1], kind != "fprop")
    bias = torch.randn(experts, n, device=device).bfloat16() if kind == "fprop" else None
    if wgrad:
        want = torch.cat([p.T @ q for p, q in zip(xs, ys)])
    else:
        want = torch.cat([p @ q if bias is None else p @ q.T + bias[i] for i, (p, q) in enumerate(zip(xs, ys))])
        want = torch.nn.functional.pad(want, (0, 0, 0, tail))
    check(Product(a, b, torch.float32 if wgrad else torch.bfloat16, bias, groups=tokens, gemm=kind), want, wgrad)


@pytest.mark.parametrize("name", PAIRS)
def test_dense(device, name):
    check_dense(name, (1, 7, 5), device, torch.float32)  # seven roundings to BF16 need not average out
    check_dense(name, (150, 131, 290), device, torch.float32)
    check_dense(name, (150, 131, 290), device, torch.bfloat16, swizzled=False)


@pytest.mark.parametrize("kind", ["fprop", "dgrad", "wgrad"])
@pytest.mark.parametrize("name", PAIRS)
def test_grouped(device, name, kind):
    check_grouped(name, kind, [3, 0, 130], 131, 133, device, tail=2)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["dense", "fprop", "dgrad", "wgrad"])
@pytest.mark.parametrize("name", PAIRS)
def test_many_tiles(device, name, kind):
    """More than a card has processors, and ragged."""
    if kind == "dense":
        return check_dense(name, (4001, 1168, 1200), device, torch.float32)
    sizes = [random.Random(i).choice([0, 1, 60, 128, 200, 700]) for i in range(24)]
    check_grouped(name, kind, sizes, 656, 784, device, tail=140)


def test_codes_that_lie_as_transformer_engine_stores_them(device):
    """There, a columnwise copy keeps the orientation of the original."""
    a = copy_of(uneven(40, 96, device), MXFP8, swizzled=False)
    turned = a._replace(
        **{
            part: getattr(a, part).view(torch.uint8).T.contiguous().T.view(getattr(a, part).dtype)
            for part in ("data", "scale")
        }
    )
    x = reference.dequantize(a).double()
    check(Product(a, turned, torch.float32), x @ x.T, False)


@pytest.mark.parametrize("name", ["mxfp8", "mxfp4", "nvfp4"])
def test_nan_reaches_its_own_row_only(device, name):
    x = uneven(20, 64, device)
    scheme = PAIRS[name][0]._replace(keep_nonfinite=True)
    b = copy_of(x, scheme)
    x[3, 40] = torch.nan
    with ottava.force(gemm="scaled"):
        out = gemm(Product(copy_of(x, scheme), b, torch.float32))
    assert out[3].isnan().all() and out.isnan().sum() == 20


def test_e5m2_is_widened_where_triton_would_decode_it(device, monkeypatch):
    monkeypatch.setitem(hardware_by_device, device, hardware_of(device)._replace(capability=90))
    check_dense("mxfp8", (20, 9, 70), device, torch.float32)


@pytest.mark.parametrize("name", ["mxfp8-hybrid", "nvfp4"])
def test_an_expert_step(device, name):
    module, x = expert_mlp(2, 64, 64, device), torch.randn(40, 64, device=device)

    def results(backend):
        with ottava.force(grouped_gemm=backend, **REFERENCE), ottava.explain() as report:
            return expert_step(module, x, [30, 10], x[:, 0], FORMATS[name]()), report.emulated

    (got, emulated), (want, _) = results("scaled"), results("reference")
    assert not emulated and all(kernel_error(got[key], want[key]) < 5e-3 for key in want)  # a rounding may flip


@pytest.mark.parametrize("kind", ["fprop", "wgrad"])
def test_hopper_runs_it_only_if_forced_and_only_what_its_triton_compiles(kind):
    def choose(scheme, hardware):
        problem = grouped_gemm.Problem(scheme, scheme, torch.bfloat16, True, False, kind)
        return grouped_gemm.op.dispatcher.choose(problem, hardware).name

    assert [choose(scheme, GPUS[90]) for scheme in (MXFP8, NVFP4)] == ["gluon-decoded"] * 2
    sm121 = GPUS[120]._replace(capability=121)
    assert choose(MXFP8, sm121) == "triton-decoded" and choose(MXFP8, sm121._replace(triton=(3, 9))) == "scaled"
    assert choose(BLOCK_1D._replace(rule="fp32"), GPUS[100]) == "triton"
    with ottava.force(grouped_gemm="scaled"):
        assert choose(MXFP8, GPUS[90]) == choose(NVFP4, GPUS[100]) == "scaled"
        with pytest.raises(ottava.BackendError, match=r"needs Triton 3\.9 for NVFP4 on SM90"):
            choose(NVFP4, GPUS[90])
