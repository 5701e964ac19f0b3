"""Hopper's kernel on dense products, against the float64 product of the decoded operands."""

import pytest
import torch
from support.common import assert_identical, kernel_error
from support.hardware import GPUS, ON_GPU

import ottava
from ottava.common.formats import E4M3, E5M2, TENSOR, Scheme
from ottava.kernels.operands import Product, Request, empty_quantized
from ottava.kernels.runtime import device as devices
from ottava.pytorch.functional import reference
from ottava.pytorch.functional.cast import cast, measure
from ottava.pytorch.functional.gemm import gemm

TENSOR_4, TENSOR_5 = Scheme(E4M3, TENSOR, "fp32"), Scheme(E5M2, TENSOR, "fp32")
BLOCK_1D, BLOCK_2D = Scheme(E4M3, (1, 128), "fp32"), Scheme(E4M3, (128, 128), "fp32")
PAIRS = [(TENSOR_5, TENSOR_4), (BLOCK_1D, BLOCK_2D), (Scheme(E5M2, (1, 128), "pow2"), BLOCK_2D), (BLOCK_1D, BLOCK_1D)]


def operand(rows, columns, scheme, device):
    x = torch.randn(rows, columns, device=device) * torch.rand(rows, 1, device=device) * torch.rand(columns).to(device)
    with ottava.force(cast="reference", amax="reference"):
        copy = cast(x, Request(scheme), measure(x, scheme, None)).rowwise
    return copy, reference.dequantize(copy)[:, :columns].double()


@pytest.mark.parametrize(("m", "n", "k"), [(100, 120, 5), (5004, 3096, 600) if ON_GPU else (260, 520, 300)])
@pytest.mark.parametrize("schemes", PAIRS, ids=lambda pair: " x ".join(map(str, pair)))
def test_ragged_products_are_right_on_every_run(hopper_device, schemes, m, n, k):
    device = hopper_device
    (a, x), (b, y) = (operand(rows, k, scheme, device) for rows, scheme in zip((m, n), schemes))
    product = Product(a, b, torch.bfloat16, torch.randn(n, device=device).bfloat16())
    whole = torch.full((m + 8, n + 8), torch.nan, device=device, dtype=torch.bfloat16)
    with ottava.force(gemm="gluon"):
        got = gemm(product, whole[:m, :n])
        assert all(torch.equal(gemm(product), got) for _ in range(50 if ON_GPU else 1))
    assert whole[m:].isnan().all() and whole[:, n:].isnan().all()
    assert kernel_error(got, x @ y.T + product.bias) < 2e-3


def test_additions_to_fp32(hopper_device):
    shape = (2004, 3100) if ON_GPU else (260, 300)
    (a, x), (b, y) = (operand(rows, 600, BLOCK_1D, hopper_device) for rows in shape)
    product, start = Product(a, b, torch.float32, gemm="wgrad"), torch.randn(shape, device=hopper_device)
    with ottava.force(gemm="gluon"):
        alone, added = gemm(product), gemm(product, start.clone(), accumulate=True)
    assert kernel_error(alone, x @ y.T) < 4e-4
    assert_identical(added, start + alone)


@pytest.mark.parametrize(
    ("rows", "weight", "wins"), [(16384, BLOCK_2D, True), (1024, BLOCK_2D, False), (16384, BLOCK_1D, False)], ids=str
)
def test_it_is_the_default_where_it_is_faster(monkeypatch, rows, weight, wins):
    pytest.importorskip("triton")
    meta = torch.device("meta")
    monkeypatch.setitem(devices.hardware_by_device, meta, GPUS[90])
    monkeypatch.setattr("ottava.kernels.runtime.launch.Launch.__call__", lambda *_: None)
    a, b = (
        empty_quantized(rows, 512, BLOCK_1D, meta, None, False),
        empty_quantized(4096, 512, weight, meta, None, False),
    )
    with ottava.explain() as report:
        gemm(Product(a, b, torch.bfloat16))
    assert (report.backends("gemm") == {"gluon"}) == wins
