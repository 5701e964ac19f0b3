"""Quantizers against Transformer Engine's rules, written out again in NumPy and by example."""

import numpy as np
import pytest
import torch
from support.common import assert_identical, error

import ottava.pytorch as te
from ottava.common.formats import E2M1, ROW, Scheme
from ottava.common.formats import E4M3 as E4M3_ELEMENT

E4M3, E5M2 = te.DType.kFloat8E4M3, te.DType.kFloat8E5M2
BOTH = {"rowwise": True, "columnwise": True}
GRIDS = {
    E4M3: np.array(
        [m / 8 * 2.0**-6 for m in range(8)] + [(1 + m / 8) * 2.0**e for e in range(-6, 9) for m in range(8)]
    )[:-1],
    E5M2: np.array(
        [m / 4 * 2.0**-14 for m in range(4)] + [(1 + m / 4) * 2.0**e for e in range(-14, 16) for m in range(4)]
    ),
    "e2m1": np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6]),
}
f32 = np.float32


def codes(x, element):
    """The nearest grid point, the even one in a tie, with the sign in the top bit."""
    grid, magnitude = GRIDS[element], np.abs(x).astype(np.float64)
    above = np.searchsorted(grid, magnitude).clip(1, len(grid) - 1)
    lean = 2 * magnitude - grid[above] - grid[above - 1]
    index = np.where((lean > 0) | ((lean == 0) & (above % 2 == 0)), above, above - 1)
    return (index + np.signbit(x) * (8 if element == "e2m1" else 128)).astype(np.uint8)


def sample(device, rows=128, columns=256):
    x = (torch.randn(rows, columns) * 2.0 ** torch.randint(-12, 6, (rows, 1))).bfloat16()
    return x.to(device), x.float().numpy()


def same(tensor, array):
    np.testing.assert_array_equal(tensor.cpu().numpy(), array)


def block_amax(x, width):
    return np.abs(x).reshape(len(x), -1, width).max(2)


@pytest.mark.parametrize("element", [E4M3, E5M2])
def test_every_bf16_value_rounds_to_the_nearest_code(device, element):
    x = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16)
    x, one = x[~x.isnan()][None], torch.ones(1, device=device)
    same(te.Float8Quantizer(one, one.clone(), element)(x.to(device))._data, codes(x.float().numpy(), element))


@pytest.mark.parametrize("element", [E4M3, E5M2])
def test_current_scaling(device, element):
    x, values = sample(device)
    scale = f32(GRIDS[element][-1]) / np.abs(values).max()
    q = te.Float8CurrentScalingQuantizer(element, device)(x)
    same(q._data, codes(values * scale, element))
    same(q._transpose, codes(values.T * scale, element))
    same(q._scale_inv, [f32(1) / scale])
    assert q._fp8_dtype == element and isinstance(q, te.Float8Tensor)


@pytest.mark.parametrize(
    ("amax", "options", "scale"),
    [(0.0, {}, 1), (torch.inf, {}, 1), (3.0, {"force_pow_2_scales": True}, 128), (1.0, {"amax_epsilon": 7.0}, 64)],
)
def test_current_scaling_edges(device, amax, options, scale):
    q = te.Float8CurrentScalingQuantizer(E4M3, device, **options)(torch.tensor([[amax, torch.nan]], device=device))
    assert q._scale_inv.item() == 1 / scale and q._data[0, 1] & 0x7F == 0x7F


def test_block_scaling(device):
    x, values = sample(device, 256, 384)
    q = te.Float8BlockQuantizer(E4M3, block_scaling_dim=1, **BOTH)(x)
    copies = (q._rowwise_data, q._rowwise_scale_inv, values), (q._columnwise_data, q._columnwise_scale_inv, values.T)
    for data, scale_inv, matrix in copies:
        scale = 2 ** np.floor(np.log2(448 / block_amax(matrix, 128).astype(np.float64)))
        same(data, codes(matrix * scale.repeat(128, 1), E4M3))
        same(scale_inv, 1 / scale.T)


def test_rowwise_scaling(device):
    x, values = sample(device)
    scale = f32(448) / np.abs(values).max(1, keepdims=True)
    q = te.SchemeQuantizer(Scheme(E4M3_ELEMENT, ROW, "fp32"))(x)
    same(q.copies.rowwise.data.view(torch.uint8), codes(values * scale, E4M3))


@pytest.mark.parametrize(("amax", "byte"), [(448, 127), (450, 128), (1, 119), (0, 0), (torch.inf, 254), (torch.nan, 0)])
def test_mxfp8_exponents_round_up(device, amax, byte):
    x = torch.zeros(32, 32, device=device)
    x[0, 0] = amax
    q = te.MXFP8Quantizer(E4M3)(x)
    assert q._rowwise_scale_inv[0, 0] == q._columnwise_scale_inv[0, 0] == byte


def test_mxfp8_and_mxfp4(device):
    x, values = sample(device)
    q = te.MXFP8Quantizer(E5M2)(x)
    exponent = np.ceil(np.log2(block_amax(values.T, 32).astype(np.float64) / 57344))
    same(q._columnwise_scale_inv, exponent.T + 127)
    same(q._columnwise_data, codes(values.T / 2 ** exponent.repeat(32, 1), E5M2).T)
    scale = 2 ** np.ceil(np.log2(block_amax(values, 32).astype(np.float64) / 6)).repeat(32, 1)
    nibbles = codes(values / scale, "e2m1")
    want = np.copysign(GRIDS["e2m1"][nibbles & 7] * scale, values)
    same(te.SchemeQuantizer(Scheme(E2M1, (1, 32), "e8m0"))(x).float(), want)


def nvfp4(values):
    total = np.abs(values).max()
    outer = f32(2688) / total
    factor = codes(block_amax(values, 16) * (outer * f32(1 / 6)), E4M3)
    with np.errstate(divide="ignore", over="ignore"):
        multiplier = np.minimum(f32(1) / (GRIDS[E4M3][factor].astype(f32) * (f32(1) / outer)), np.finfo(f32).max)
        nibbles = codes(values * multiplier.repeat(16, 1), "e2m1")
    return nibbles[:, ::2] + 16 * nibbles[:, 1::2], factor, [total]


def test_nvfp4(device):
    x, values = sample(device)
    q = te.NVFP4Quantizer()(x)
    for got, want in zip((q._rowwise_data, q._rowwise_scale_inv, q._amax_rowwise), nvfp4(values)):
        same(got, want)


def test_the_hadamard_transform_goes_to_the_columnwise_copy(device):
    x = torch.randint(-50, 50, (64, 128)).bfloat16()
    signs = [1, 1, 1, -1, 1, -1, -1, -1, -1, -1, -1, 1, -1, 1, -1, -1]
    matrix = torch.tensor([[signs[t] * (-1) ** (t & k).bit_count() / 4 for k in range(16)] for t in range(16)])
    transformed = (x.T.float().reshape(-1, 16) @ matrix).bfloat16().float().view(128, 64).numpy()
    q = te.NVFP4Quantizer(with_rht=True, with_post_rht_amax=True)(x.to(device))
    for got, want in zip((q._columnwise_data, q._columnwise_scale_inv, q._amax_columnwise), nvfp4(transformed)):
        same(got, want)
    same(q._rowwise_data, nvfp4(x.float().numpy())[0])
    q.update_usage(rowwise_usage=False)
    assert error(q.dequantize(), x) < 0.12  # the transform is undone


def test_stochastic_rounding_is_unbiased_uncorrelated_and_seeded(device):
    row = torch.tensor([6, 0.1, 0.6, 1.2, 1.9, 2.5, 3.3, 4.1, 5.5, -0.3, -2.2, -5, 0, 1, 3, 4], device=device)
    x, quantizer = row.repeat(2048, 4), te.NVFP4Quantizer(stochastic_rounding=True)
    torch.manual_seed(1)
    first, second = quantizer(x).float(), quantizer(x).float()
    torch.manual_seed(1)
    assert_identical(quantizer(x).float(), first)
    torch.testing.assert_close(first.view(-1, 16).mean(0), row, atol=0.04, rtol=0)
    assert ((first - x).abs() < 2).all() and torch.allclose(first[:, 12:16], x[:, 12:16])
    noise = first - x
    for other in (second - x, noise.roll(1, 0), noise.roll(1, 1), noise.roll(16, 1)):
        assert (noise * other).mean().abs() < 0.02 * noise.square().mean()


@pytest.mark.parametrize("make", [lambda: te.MXFP8Quantizer(E4M3), te.NVFP4Quantizer])
def test_swizzled_scales(device, make):
    x, quantizer = sample(device, 160, 352)[0], make()
    compact = quantizer(x)
    quantizer.optimize_for_gemm = True
    swizzled, (i, j) = quantizer(x), np.indices((160, 352 // compact.method.casts.rowwise.block[1]))
    want = np.zeros(compact._rowwise_scale_inv.shape, np.uint8)
    offset = 512 * ((i // 128) * (want.shape[1] // 4) + j // 4) + 16 * (i % 32) + 4 * ((i % 128) // 32) + j % 4
    want.reshape(-1)[offset] = compact._rowwise_scale_inv.cpu().numpy()[i, j]
    same(swizzled._rowwise_scale_inv, want)
    assert swizzled._columnwise_scale_inv.shape == compact._columnwise_scale_inv.shape
    assert_identical([swizzled._columnwise_data, swizzled.float()], [compact._columnwise_data, compact.float()])
