"""The numerics of quantization in plain PyTorch. This is the CPU path, and what the kernels must match bit for bit."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from ottava.common.formats import E2M1, E4M3, ROW, TENSOR, Element, Scheme, ceil_div, round_up
from ottava.kernels.operands import CODE_DTYPES, Quantized, rows_per_scale

F32_MAX = torch.finfo(torch.float32).max


def magnitudes(x: Tensor) -> Tensor:
    """`abs(x)` as an amax sees it: NaN counts as 0, and Inf stays."""
    return x.abs().nan_to_num_(0.0, torch.inf)


def amax(x: Tensor, block: tuple[int, int] = TENSOR) -> Tensor:
    """The amax of each row for `ROW`, else of the whole matrix, as a vector."""
    x = magnitudes(x if block == ROW else x.reshape(1, -1))
    return x.amax(1) if x.shape[1] else x.new_zeros(x.shape[0])


def hadamard(x: Tensor, signs: int, inverse: bool = False) -> Tensor:
    """The orthogonal transform of each run of 16 columns. The last run is zero-padded."""
    t = torch.arange(16, device=x.device)
    common = t[:, None] & t
    flips = sum(common >> bit for bit in range(4)) + (signs >> t)[:, None]
    matrix = (1 - 2 * (flips & 1)).double() / 4
    runs = _pad(x, 1, 16).double().unflatten(1, (-1, 16))
    return (runs @ (matrix.T if inverse else matrix)).flatten(1).float()


def transformed(x: Tensor, scheme: Scheme) -> Tensor:
    """`x` after the scheme's Hadamard transform, if it has one. The transform reads and writes BF16."""
    return x if scheme.hadamard is None else hadamard(x.bfloat16(), scheme.hadamard).bfloat16().float()


def quantize(x: Tensor, dtype: torch.dtype, scale_input: Tensor | None, seed: Tensor | None, into: Quantized) -> None:
    """Fill `into` from the FP32 matrix `x`, which stands for a tensor of `dtype`."""
    scheme = into.scheme
    x = _pad(transformed(x, scheme), 1, scheme.alignment)
    if scheme.block[1] == 0:
        assert scale_input is not None
        multiplier = scale_input if scheme.rule == "delayed" else float_multiplier(scale_input.view(-1), scheme)
        scaled, scale = x * multiplier[:, None], _divide(1.0, multiplier)[:, None]
    else:
        blocks = x.unflatten(1, (-1, scheme.block[1]))
        multiplier, scale = _block_scales(blocks, scheme, dtype, scale_input)
        scaled, scale = (blocks * multiplier[:, :, None]).flatten(1), scale[:: rows_per_scale(scheme)]
    if scheme.keep_nonfinite and scheme.element.bits == 8:
        scaled += x * 0.0
    into.data.view(torch.uint8).copy_(_encode(scaled, scheme.element, _noise(seed, x) if scheme.stochastic else None))
    target = into.scale.view(scale.dtype)
    if into.swizzled:
        target.view(-1)[_swizzle(target, *scale.shape)] = scale
    else:
        target[: scale.shape[0], : scale.shape[1]] = scale


def dequantize(copy: Quantized) -> Tensor:
    """FP32 values, with the padding, and still Hadamard-transformed. Any axis of slabs stays in front."""
    scheme, values = copy.scheme, _decode(copy.data, copy.scheme.element)
    if scheme.block[1] == 0:
        return values * copy.scale[..., : values.shape[-2], :]
    rows, blocks = values.shape[-2], values.shape[-1] // scheme.block[1]
    scale = copy.scale.view(torch.uint8) if scheme.microscaled else copy.scale
    if copy.swizzled:
        scale = scale.flatten(-2)[..., _swizzle(scale, rows, blocks)]
    height = rows_per_scale(scheme)
    scale = scale[..., : ceil_div(rows, height), :blocks].view(copy.scale.dtype).float()
    scale = scale.repeat_interleave(height, -2)[..., :rows, :]
    if copy.amax is not None:
        scale = scale * copy.amax.view(-1, 1) * (1 / scheme.two_level_max)
    return (values.unflatten(-1, (blocks, scheme.block[1])) * scale[..., None]).flatten(-2)


def _pad(x: Tensor, row_multiple: int, column_multiple: int) -> Tensor:
    rows, columns = x.shape
    padding = 0, round_up(columns, column_multiple) - columns, 0, round_up(rows, row_multiple) - rows
    return F.pad(x, padding) if any(padding) else x


def _divide(constant: float, x: Tensor) -> Tensor:
    """Correctly rounded: `constant / x` would multiply by a reciprocal."""
    return torch.full_like(x, constant) / x


def float_multiplier(peak: Tensor, scheme: Scheme, overflow: float = F32_MAX) -> Tensor:
    """The FP32 factor that takes each amax in `peak` to the element's maximum, rounded down under "pow2".

    It is 1 for an amax of 0 or Inf, and `overflow` where it would be infinite.
    """
    peak = peak.clamp_min(scheme.epsilon)
    multiplier = _divide(scheme.element.max, peak).nan_to_num_(posinf=overflow)
    multiplier = torch.where((peak == 0) | peak.isinf(), 1.0, multiplier)
    return (multiplier.view(torch.int32) >> 23 << 23).view(torch.float32) if scheme.rule == "pow2" else multiplier


def _block_scales(blocks: Tensor, scheme: Scheme, dtype: torch.dtype, total: Tensor | None) -> tuple[Tensor, Tensor]:
    """The multiplier and the scale to store (microscales as bytes), both `[rows, blocks]`.

    `blocks` is `[rows, blocks, width]`. `total` is the amax of the matrix or of each row, which only NVFP4 needs.
    """
    poisons = scheme.keep_nonfinite and scheme.element.bits == 4  # E2M1 has no NaN, but both kinds of scale do
    peak = blocks.abs().nan_to_num_(torch.inf if poisons else 0.0, torch.inf).amax(2)
    if (height := scheme.block[0]) > 1:
        peak = _pad(peak, height, 1).unflatten(0, (-1, height)).amax(1).repeat_interleave(height, 0)[: len(peak)]
    if scheme.rule == "e8m0":
        ratio = (peak * (1 / scheme.element.max)).view(torch.int32)
        scale = torch.where(ratio <= 0x400000, 0, ((ratio + 0x7FFFFF) >> 23).clamp_max(254)).to(torch.uint8)
        multiplier = (254 - scale).view(torch.float8_e8m0fnu).float()
    elif scheme.rule == "e4m3":
        assert total is not None
        multiplier, scale = _two_level_scales(blocks, peak, total.view(-1, 1), scheme)
    else:
        multiplier = float_multiplier(peak, scheme, torch.finfo(dtype).max)
        scale = _divide(1.0, multiplier)
    return multiplier, scale.masked_fill(peak.isinf(), 0xFF) if poisons else scale


def _two_level_scales(blocks: Tensor, peak: Tensor, total: Tensor, scheme: Scheme) -> tuple[Tensor, Tensor]:
    """The multipliers and the factors' bytes of NVFP4 blocks whose amaxes are `peak`. `total` is `[1 or rows, 1]`."""
    outer = _divide(scheme.two_level_max, total).clamp_max(F32_MAX)
    outer = torch.where((total == 0) | (outer == 0), 1.0, outer)

    def rounded(factor: Tensor) -> tuple[Tensor, Tensor]:
        stored = _encode(factor, E4M3, None)
        return _divide(1.0, _decode(stored, E4M3) * _divide(1.0, outer)).clamp_max(F32_MAX), stored

    def error(factor: Tensor) -> Tensor:
        multiplier, stored = rounded(factor)
        codes = _round((blocks * multiplier[..., None]).clamp(-E2M1.max, E2M1.max), E2M1, None)
        decoded = codes * _decode(stored, E4M3)[..., None] * total[..., None]
        wrong = decoded / torch.full_like(decoded, scheme.two_level_max) - blocks
        return _block_sums(wrong.abs() if scheme.four_over_six == "MAE" else wrong * wrong, scheme.block[0])

    if scheme.four_over_six is None:
        return rounded(peak * (outer * (1 / 6)))
    six = peak / torch.full_like(peak, 6.0) * outer
    return rounded(torch.where(error(six * 1.5) < error(six), six * 1.5, six))


def _block_sums(x: Tensor, height: int) -> Tensor:
    """`[rows, blocks]` from `[rows, blocks, 16]`. Each row of a 2-D block gets its sum.

    The order decides near ties, so it is fixed: from left to right, and then the rows folded in halves.
    """
    sums = _pad(functools.reduce(torch.add, x.unbind(2)), height, 1).unflatten(0, (-1, height))
    while sums.shape[1] > 1:
        sums = torch.add(*sums.chunk(2, 1))
    return sums[:, 0].repeat_interleave(height, 0)[: len(x)]


def _encode(x: Tensor, element: Element, noise: Tensor | None) -> Tensor:
    """Saturating codes as bytes. E2M1 packs two in each, the even column in the low half."""
    if element.bits == 4:
        x = x.nan_to_num(element.max)
    x = x.clamp(-element.max, element.max)
    if element.bits == 4 or noise is not None:
        x = _round(x, element, noise)
    if element.bits == 8:
        return x.to(CODE_DTYPES[element]).view(torch.uint8)
    magnitude = x.abs()
    codes = torch.minimum(2 * magnitude, torch.minimum(magnitude + 2, magnitude / 2 + 4)) + 8 * x.signbit()
    return (codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.uint8)


def _round(x: Tensor, element: Element, noise: Tensor | None) -> Tensor:
    """`x` on the element's grid, still in FP32: to nearest even, or stochastically by 16 bits of `noise`."""
    binade = (x.view(torch.int32) & 0x7F800000).view(torch.float32).clamp_min(2.0 ** (1 - element.bias))
    spacing = binade * 2.0**-element.mantissa_bits
    steps = x.abs() / spacing
    steps = steps.round() if noise is None else (((steps * 65536).round() + noise) / 65536).floor()
    return (steps * spacing).copysign(x)


def _decode(data: Tensor, element: Element) -> Tensor:
    codes = data.view(torch.uint8)
    if element.bits == 8:
        return codes.view(CODE_DTYPES[element]).float()
    codes = torch.stack((codes & 15, codes >> 4), -1).flatten(-2)
    return (((codes & 8) << 4) | ((codes & 7) << 2)).view(torch.float8_e4m3fn).float() * 64  # E4M3 holds E2M1 / 64


def _noise(seed: Tensor | None, x: Tensor) -> Tensor:
    """The kernels' 16 random bits for each element: a 32-bit hash of the seed, the row and the column."""

    def mix(h: Tensor) -> Tensor:
        h = (h ^ (h >> 16 & 0xFFFF)) * 0x21F0AAAD
        return (h ^ (h >> 15 & 0x1FFFF)) * 0x735A2D97

    assert seed is not None
    row, column = (torch.arange(n, dtype=torch.int32, device=x.device) for n in x.shape)
    return mix(mix(mix(row) + seed)[:, None] + column * 0x61C88647) >> 16 & 0xFFFF


def _swizzle(scale: Tensor, rows: int, blocks: int) -> Tensor:
    """The offset of each scale in Blackwell's layout."""
    i, j = torch.arange(rows, device=scale.device)[:, None], torch.arange(blocks, device=scale.device)
    return 512 * (i // 128 * (scale.shape[-1] // 4) + j // 4) + 16 * (i % 32) + 4 * (i % 128 // 32) + j % 4


def without_autocast(x: Tensor) -> torch.autocast:
    return torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False)
