"""Every GEMM backend against the float64 product of the decoded operands."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from support.common import calls_cublaslt, kernel_error

import ottava
from ottava.common.formats import E2M1, E4M3, E5M2, ROW, TENSOR, Scheme
from ottava.kernels.gemm import cublaslt
from ottava.kernels.operands import Product, Request
from ottava.pytorch.functional import reference
from ottava.pytorch.functional.cast import cast, measure
from ottava.pytorch.functional.gemm import gemm

TENSOR_4, TENSOR_5, ROWS = Scheme(E4M3, TENSOR, "fp32"), Scheme(E5M2, TENSOR, "fp32"), Scheme(E4M3, ROW, "fp32")
BLOCK_1D, BLOCK_2D = Scheme(E4M3, (1, 128), "fp32"), Scheme(E4M3, (128, 128), "fp32")
MXFP8, MXFP4, NVFP4 = Scheme(E5M2, (1, 32), "e8m0"), Scheme(E2M1, (1, 32), "e8m0"), Scheme(E2M1, (1, 16), "e4m3")
CUBLASLT = [(TENSOR_4, TENSOR_4), (TENSOR_5, TENSOR_4), (ROWS, ROWS), (BLOCK_1D, BLOCK_2D), (BLOCK_1D, BLOCK_1D)]
FP8 = [*CUBLASLT, (TENSOR_5, TENSOR_5), (BLOCK_2D, BLOCK_2D), (ROWS, BLOCK_1D)]
DECODED = [(MXFP8, MXFP8), (MXFP4, MXFP4), (NVFP4, NVFP4), (NVFP4, MXFP8), (TENSOR_4, BLOCK_2D)]
CASES = [("triton", *pair) for pair in FP8] + [("decoded", *pair) for pair in DECODED]
# Rounding the result costs 1.7e-3 in BF16. Hopper's FP8 tensor cores add up to 3e-4 of their own.
LIMITS = {torch.bfloat16: 2e-3, torch.float16: 5e-4, torch.float32: 4e-4}


def operand(rows, columns, scheme, device, swizzled=False, positive=False):
    x = torch.randn(rows, columns, device=device) * torch.rand(rows, 1, device=device)
    x = x.abs() if positive else x
    with ottava.force(cast="reference", amax="reference"):
        copy = cast(x, Request(scheme, swizzled=swizzled), measure(x, scheme, None)).rowwise
    return copy, reference.dequantize(copy)[:, :columns].double()


def check(backend, schemes, shape, device, dtype=torch.bfloat16, bias=False, promote=True, **options):
    (m, n, k), (first, second) = shape, schemes
    (a, x), (b, y) = operand(m, k, first, device, **options), operand(n, k, second, device, **options)
    bias = torch.randn(n, device=device).to(dtype) if bias else None
    with ottava.force(gemm=backend):
        got = gemm(Product(a, b, dtype, bias, promote))
        if device.type == "cuda" or m == 1:  # the interpreter is slow
            whole = got.new_full((m + 8, n), torch.nan)
            gemm(Product(a, b, dtype, bias, promote), whole[8:])
            assert torch.equal(whole[8:], got) and whole[:8].isnan().all()
    assert got.dtype == dtype and got.is_contiguous()
    assert kernel_error(got, x @ y.T + (0 if bias is None else bias.double())) < LIMITS[dtype]


@pytest.mark.parametrize("shape", [(1, 7, 5), (300, 390, 290)])
@pytest.mark.parametrize(("backend", "a", "b"), CASES, ids=str)
def test_any_shape(kernel_device, backend, a, b, shape):
    check(backend, (a, b), shape, kernel_device, torch.float16, bias=True)


@pytest.mark.parametrize("backend", ["triton", "decoded"])
def test_accumulates_into_a_strided_matrix(kernel_device, backend):
    (a, x), (b, y) = (operand(rows, 200, BLOCK_1D, kernel_device) for rows in (130, 70))
    whole = torch.randn(130, 80, device=kernel_device)
    want = whole.double()
    want[:, :70] += x @ y.T
    with ottava.force(gemm=backend):
        gemm(Product(a, b, torch.float32), whole[:, :70], accumulate=True)
    assert kernel_error(whole, want) < LIMITS[torch.float32]


@pytest.mark.parametrize("scheme", [MXFP8, NVFP4], ids=str)
def test_decoding_reads_swizzled_scales(kernel_device, scheme):
    check("decoded", (scheme, scheme), (150, 40, 352), kernel_device, swizzled=True)


def test_a_forced_backend_never_falls_back(device):
    a, _ = operand(16, 32, MXFP8, device)
    with ottava.force(gemm="torch"), pytest.raises(ottava.BackendError, match="torch takes no quantized operands"):
        gemm(Product(a, a, torch.bfloat16))


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "bias"), [(torch.bfloat16, False), (torch.bfloat16, True), (torch.float32, False)])
@pytest.mark.parametrize("shape", [(1, 4096, 100), (130, 128, 128), (261, 336, 640), (512, 256, 1024)])
@pytest.mark.parametrize(("a", "b"), CUBLASLT, ids=str)
def test_cublaslt(device, a, b, shape, dtype, bias):
    check("cublaslt", (a, b), shape, device, dtype, bias)
    if calls_cublaslt(device) and a != ROWS:
        m = shape[0] + -shape[0] % 4 * (a == BLOCK_1D)
        check("cublaslt-direct", (a, b), (m, *shape[1:]), device, dtype, bias)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("scheme", [TENSOR_4, BLOCK_1D], ids=str)
def test_cublaslt_accumulates_into_a_strided_matrix(device, scheme, dtype):
    (a, x), (b, y) = (operand(rows, 200, scheme, device) for rows in (132, 64))
    whole = torch.randn(132, 80, device=device, dtype=dtype)
    want = whole.double()
    want[:, :64] += x @ y.T
    with ottava.force(gemm="cublaslt" + "-direct" * (calls_cublaslt(device) and dtype == torch.float32)):
        gemm(Product(a, b, dtype), whole[:, :64], accumulate=True)
    assert kernel_error(whole, want) < LIMITS[dtype]


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "bias"), [(torch.bfloat16, False), (torch.bfloat16, True), (torch.float32, False)])
@pytest.mark.parametrize("shape", [(4096, 3072, 256), (8191, 4112, 144)])
def test_cublaslt_on_many_short_sums(device, shape, dtype, bias):
    backend = "cublaslt" + "-direct" * calls_cublaslt(device)
    check(backend, (TENSOR_4, TENSOR_4), shape, device, dtype, bias, promote=False)


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "bias"), [(torch.bfloat16, False), (torch.float16, True)])
@pytest.mark.parametrize("transposed", ["", "a", "b", "ab"])
@pytest.mark.parametrize(("shape", "direct"), [((4104, 3080, 264), True), ((8, 16, 24), False)])
def test_16_bit_operands_in_every_layout(device, shape, direct, transposed, dtype, bias):
    m, n, k = shape
    a, b = (torch.randn(rows, k, device=device, dtype=dtype) for rows in (m, n))
    a, b = (x.T.contiguous().T if name in transposed else x for name, x in zip("ab", (a, b)))
    bias = torch.randn(n, device=device, dtype=dtype) if bias else None
    want = a.double() @ b.double().T + (0 if bias is None else bias.double())
    with ottava.explain() as report:
        assert kernel_error(gemm(Product(a, b, dtype, bias)), want) < LIMITS[dtype]
    assert report.backends("gemm") == {"cublaslt-direct" if direct and calls_cublaslt(device) else "torch"}
    if calls_cublaslt(device):
        with ottava.force(gemm="cublaslt-direct"):
            assert kernel_error(gemm(Product(a, b, dtype, bias), a.new_empty(m, n)), want) < LIMITS[dtype]


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 333])
def test_a_16_bit_weight_gradient_over_any_tokens(device, tokens):
    grad, x = (torch.randn(tokens, 2304, device=device, dtype=torch.bfloat16) for _ in range(2))
    assert (
        kernel_error(gemm(Product(grad.T, x.T, torch.bfloat16)), grad.T.double() @ x.double()) < LIMITS[torch.bfloat16]
    )


@pytest.mark.parametrize("shape", [(132, 144, 256), pytest.param((4100, 3088, 4352), marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("dtype", "bias"), [(torch.bfloat16, False), (torch.float16, True), (torch.float32, False)])
@pytest.mark.parametrize("schemes", [None, *CUBLASLT, (MXFP8, MXFP8)], ids=str)
def test_a_residual_is_added_and_left_whole(device, schemes, dtype, bias, shape):
    m, n, k = shape
    if schemes is None:
        a, b = (torch.randn(rows, k, device=device).to(dtype) for rows in (m, n))
        x, y = a.double(), b.double()
    else:
        (a, x), (b, y) = (operand(rows, k, scheme, device) for rows, scheme in zip((m, n), schemes))
    bias = torch.randn(n, device=device).to(dtype) if bias else None
    for residual in 8 * torch.randn(m, n, device=device).to(dtype), 8 * torch.randn(n, m, device=device).to(dtype).T:
        want, before = x @ y.T + (0 if bias is None else bias.double()) + residual, residual.clone()
        with ottava.explain() as report:
            got = gemm(Product(a, b, dtype, bias, residual=residual))
        assert kernel_error(got, want) < 2**0.5 * LIMITS[dtype]  # it may be rounded twice
        assert torch.equal(residual, before) and got.is_contiguous()
    in_one = schemes in (CUBLASLT[:2] + CUBLASLT[3:]) or (schemes is None and dtype != torch.float32)
    assert (report.backends("gemm") == {"cublaslt-direct"}) == (in_one and calls_cublaslt(device))


def test_a_bias_that_broadcasts_is_left_to_torch(device):
    """Torch may round before it adds such a bias, so the sums are small integers, which BF16 holds exactly."""
    a = torch.randint(-1, 2, (2304, 64), device=device).bfloat16()
    with ottava.explain() as report:
        assert torch.equal(gemm(Product(a, a, torch.bfloat16, a.new_ones(1))).double(), a.double() @ a.double().T + 1)
    assert report.backends("gemm") == {"torch"}


@pytest.mark.gpu
def test_a_gemm_may_be_a_threads_first_use_of_the_gpu(device):
    """As it is in autograd's thread, which starts without a CUDA context."""
    a, out = (torch.randn(4096, columns, device=device, dtype=torch.bfloat16) for columns in (256, 4096))
    with ThreadPoolExecutor() as pool:
        pool.submit(gemm, Product(a, a, torch.bfloat16), out).result()
    assert kernel_error(out, a.double() @ a.double().T) < LIMITS[torch.bfloat16]


def test_only_short_unpromoted_sums_take_a_ping_pong_kernel():
    offers = first, ping_pong, _ = [SimpleNamespace(tile=tile) for tile in (23, 29, 201)]
    off = dict.fromkeys(["biased", "promote", "accumulate", "distributed"], False)
    fast = cublaslt._Product(device=0, matrices=(), blocks=(TENSOR, TENSOR), work=cublaslt.Work.SHORT_SUMS, **off)
    assert fast.pick(offers) is fast._replace(blocks=(), promote=True).pick(offers) is ping_pong
    assert fast.pick([first]) is first
    for change in {"work": cublaslt.Work.LONG_SUMS}, {"promote": True}, {"blocks": ((1, 128), (128, 128))}:
        assert fast._replace(**change).pick(offers) is first


def test_a_promoted_sum_with_an_addend_takes_the_square_tile():
    offers = first, square = [SimpleNamespace(tile=tile) for tile in (29, 20)]
    adding = cublaslt._Product(0, (), (TENSOR, TENSOR), False, True, True, cublaslt.Work.SHORT_SUMS, False)
    assert adding.pick(offers) is adding._replace(work=cublaslt.Work.LONG_SUMS).pick(offers) is square
    for change in {"accumulate": False}, {"blocks": ()}, {"work": cublaslt.Work.FEW_SUMS}:
        assert adding._replace(**change).pick(offers) is first


def test_a_promoted_product_gets_a_workspace_unless_it_is_brief_and_on_one_rank():
    """Without one, tiles are dealt in fixed shares."""

    def workspace(tokens, distributed):
        shapes = (tokens, 4096), (2048, 4096), (tokens, 2048)
        matrices = tuple(cublaslt._Matrix.of(torch.empty(shape, device="meta")) for shape in shapes)
        work = cublaslt.Work.SHORT_SUMS
        return cublaslt._Product(0, matrices, (TENSOR, TENSOR), False, True, True, work, distributed).workspace

    assert workspace(9000, False) and workspace(8000, True) and not workspace(8000, False)


def test_cublaslt_is_asked_again_with_a_workspace_if_it_has_no_algorithm_without(monkeypatch):
    statuses = [15, 0]  # CUBLAS_STATUS_NOT_SUPPORTED, then success

    def heuristic(*arguments):
        arguments[-1]._obj.value = int(statuses[0] == 0)
        return statuses.pop(0)

    class Library:
        cublasLtMatmulAlgoGetHeuristic = staticmethod(heuristic)

        def __getattr__(self, name):
            return lambda *arguments: 0

    monkeypatch.setattr(cublaslt, "library", Library)
    monkeypatch.setattr(cublaslt, "_handle", lambda device: None)
    matrices = (cublaslt._Matrix.of(torch.empty(16, 16, dtype=torch.bfloat16)),) * 3
    cublaslt._Plan(cublaslt._Product(0, matrices, (), False, True, False, cublaslt.Work.LONG_SUMS, False))
    assert not statuses


def test_cublaslt_is_called_only_on_scales_that_lie_as_it_reads_them(device):
    a, b = (operand(rows, 512, scheme, device)[0] for rows, scheme in ((8, BLOCK_1D), (512, BLOCK_2D)))
    assert cublaslt.can_read(a) and cublaslt.can_read(b)
    for copy in a._replace(data=a.data[:4]), a._replace(scale=a.scale.contiguous()), b._replace(scale=b.scale.T):
        assert not cublaslt.can_read(copy)


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", [TENSOR_4, ROWS, BLOCK_1D], ids=str)
@pytest.mark.parametrize("backend", ["cublaslt", "triton"])
def test_a_long_contraction_keeps_its_precision(device, backend, scheme):
    """Same-signed terms make a sum that is not promoted drift by several percent."""
    check(backend, (scheme, scheme), (128, 128, 65536), device, positive=True)
    if backend == "cublaslt" and calls_cublaslt(device) and scheme != ROWS:
        check("cublaslt-direct", (scheme, scheme), (128, 128, 65536), device, positive=True)


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", [None, MXFP8], ids=str)
def test_bf16_products_reach_fp32_unrounded(device, scheme):
    if scheme is None:
        a, b = (torch.randn(rows, 96, device=device).bfloat16() for rows in (33, 40))
        x, y = a.double(), b.double()
    else:
        (a, x), (b, y) = (operand(rows, 96, scheme, device) for rows in (33, 40))
    total = torch.ones(33, 40, device=device)
    with ottava.force(gemm="torch" if scheme is None else "decoded"):
        assert kernel_error(gemm(Product(a, b, torch.float32)), x @ y.T) < 1e-6
        gemm(Product(a, b, torch.float32), total, accumulate=True)
    assert kernel_error(total, x @ y.T + 1) < 1e-6
