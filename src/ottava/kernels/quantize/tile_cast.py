"""Device functions that quantize a tile which is already in registers. Every cast, dense or grouped, ends in them.

A tile is FP32 `[rows, columns]`, zero past the edges of its matrix, and is quantized along its rows: a columnwise copy
is the same code on the transposed tile. A block is a run of values that share a scale, and never spans two tiles. A
scale for a whole row or matrix does, so it derives from a `scale_input` that is known before the launch: the amax, or
under delayed scaling the scale itself. NVFP4 takes its second level from there too.

Gluon kernels call these functions as well, though not with a Hadamard transform, 4-over-6 or an amax for each row.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ottava.kernels.quantize import codec, four_over_six
from ottava.kernels.quantize.tiling import Place
from ottava.kernels.runtime.views import Strided


class Copy(NamedTuple):
    """Where one quantized copy of a matrix goes, and what its scales derive from."""

    data: Strided
    scales: Strided
    scale_input: tl.tensor  # 0 if the scheme needs none


@triton.jit
def named(copy: tl.tuple) -> Copy:
    """The tuple that the host passes for a copy, with its members named."""
    data, scales, scale_input = copy
    return Copy(Strided(*data), Strided(*scales), scale_input)


@triton.jit
def load_seeds(seeds: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The seeds of stochastic rounding for the rowwise and the columnwise copy, or zeros if `seeds` is None."""
    row_seed, column_seed = 0, 0
    if seeds is not None:
        row_seed, column_seed = tl.load(seeds), tl.load(seeds + 1)
    return row_seed, column_seed


@triton.jit
def _indices(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """The numbers from 0 up to `x.shape[AXIS]`."""
    return tl.arange(0, x.shape[AXIS])


@triton.jit
def _padded(width: tl.tensor, SCHEME: tl.constexpr) -> tl.tensor:
    """`width` rounded up to the length that rows of codes are padded to."""
    return tl.cdiv(width, SCHEME.alignment) * SCHEME.alignment


@triton.jit
def peak_of(x: tl.tensor) -> tl.tensor:
    """The largest magnitude in the 2-D tile `x`, as a scalar."""
    return tl.max(tl.max(tl.abs(x), 1), 0)  # without the axes, Triton would first shuffle the tile


@triton.jit
def transformed(x: tl.tensor, SCHEME: tl.constexpr) -> tl.tensor:
    """The tile `x` after the scheme's Hadamard transform, or unchanged if it has none.

    Each run of 16 columns is multiplied by a 16x16 matrix on tensor cores, and the result is rounded to BF16.
    """
    if SCHEME.hadamard is not None:
        t, k = tl.arange(0, 16)[:, None], tl.arange(0, 16)[None, :]
        negative = ((0x6996 >> (t & k)) ^ (SCHEME.hadamard >> t)) & 1  # 0x6996 lists the parities of 0 to 15
        matrix = tl.where(negative == 1, -0.25, 0.25).to(tl.bfloat16)
        runs = x.to(tl.bfloat16).reshape(x.shape[0] * x.shape[1] // 16, 16)
        x = tl.dot(runs, matrix).to(tl.bfloat16).to(tl.float32).reshape(x.shape[0], x.shape[1])
    return x


@triton.jit
def _block_amax(x: tl.tensor, SCHEME: tl.constexpr) -> tl.tensor:
    """The amaxes `[rows, blocks]` of `x`, which is `[rows, blocks, width]`. Each row of a 2-D block gets its amax."""
    magnitude = tl.abs(x)
    if SCHEME.keep_nonfinite and SCHEME.element.bits == 4:
        magnitude = tl.minimum(magnitude, codec.INF)  # turns NaN into Inf
    amax = tl.max(magnitude, 2)
    HEIGHT: tl.constexpr = SCHEME.block[0]
    if x.shape[0] == HEIGHT:  # without the reshapes, which would cost Gluon its layout
        amax = tl.broadcast_to(tl.max(amax, 0, keep_dims=True), amax.shape)
    elif HEIGHT > 1:
        stacked = amax.reshape(x.shape[0] // HEIGHT, HEIGHT, x.shape[1])
        amax = tl.broadcast_to(tl.max(stacked, 1, keep_dims=True), stacked.shape).reshape(x.shape[0], x.shape[1])
    return amax


@triton.jit
def _matrix_amax(scale_input: tl.tensor) -> tl.tensor:
    """The amax of the whole matrix, as a scalar, or those of its rows. `scale_input` is that, or points to it."""
    if scale_input.dtype.is_ptr():
        scale_input = tl.load(scale_input)
    return scale_input


@triton.jit
def amaxes_of_rows(x: tl.tensor, amaxes: tl.tensor, place: Place) -> tl.tensor:
    """`[rows, 1]`: the `scale_input` of the tile `x` under row scaling. `amaxes` points to those of all rows."""
    row = place.top + tl.arange(0, x.shape[0])
    return tl.load(amaxes + row, row < place.bottom, other=0.0)[:, None]


@triton.jit
def _block_scales(
    blocks: tl.tensor, scale_input: tl.tensor, dtype: tl.constexpr, scale_dtype: tl.constexpr, SCHEME: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The FP32 multipliers and the scales to store, both `[rows, blocks]`, for `blocks` of `[rows, blocks, width]`.

    `dtype` is that of the source, and `scale_dtype` that in which NVFP4's factors are stored.
    """
    ELEMENT: tl.constexpr = SCHEME.element
    amax = _block_amax(blocks, SCHEME)
    if SCHEME.rule == "e8m0":
        multiplier, scale = codec.exponent_scale(amax, ELEMENT)
    elif SCHEME.rule == "e4m3":
        total = _matrix_amax(scale_input)
        outer = codec.outer_multiplier(total, SCHEME)
        if SCHEME.four_over_six is None:
            exact = amax * (outer * (1.0 / 6.0))
        else:
            exact = four_over_six.better_factor(blocks, amax, outer, total, scale_dtype, SCHEME)
        multiplier, scale = codec.two_level_scale(exact, outer, scale_dtype)
    else:
        multiplier, scale = codec.float_scale(amax, SCHEME, codec.largest(dtype))
    if SCHEME.keep_nonfinite and SCHEME.element.bits == 4:  # E2M1 has no NaN, but both kinds of scale do
        scale = tl.where(amax == codec.INF, 0xFF, scale.to(tl.uint8, bitcast=True)).to(scale.dtype, bitcast=True)
    return multiplier, scale


@triton.jit
def scaled_by(x: tl.tensor, multiplier: tl.tensor, SCHEME: tl.constexpr) -> tl.tensor:
    """`x * multiplier`, ready to be rounded to codes. Inf becomes NaN if the scheme does not let it saturate."""
    scaled = x * multiplier
    if SCHEME.keep_nonfinite and SCHEME.element.bits == 8:
        scaled += x * 0.0  # NaN where x is Inf
    return scaled


@triton.jit
def requantized(x: tl.tensor, scale_input: tl.tensor, noise: tl.tensor, SCHEME: tl.constexpr) -> tl.tensor:
    """The tile `x` quantized by a microscaled scheme and decoded again, as BF16 of the same shape.

    That is codes times microscales, which BF16 holds exactly; NVFP4's second level is left out. `noise` has 16 random
    bits for each element, and is read only if the scheme rounds stochastically.
    """
    ELEMENT: tl.constexpr = SCHEME.element
    x = transformed(x, SCHEME)
    blocks = x.reshape(x.shape[0], x.shape[1] // SCHEME.block[1], SCHEME.block[1])
    multiplier, scale = _block_scales(blocks, scale_input, tl.bfloat16, tl.uint8, SCHEME)
    scaled = scaled_by(blocks, multiplier[:, :, None], SCHEME)
    if SCHEME.stochastic:
        codes = codec.decode(codec.encode(scaled, ELEMENT, noise.reshape(blocks.shape)), ELEMENT)
    else:
        codes = codec.nearest(scaled, ELEMENT)
    return (codes * codec.microscales(scale, SCHEME)[:, :, None]).reshape(x.shape[0], x.shape[1]).to(tl.bfloat16)


@triton.jit
def _scale_blocks(
    x: tl.tensor,
    copy: Copy,
    place: Place,
    dtype: tl.constexpr,
    SCHEME: tl.constexpr,
    SWIZZLED: tl.constexpr,
    INDICES: tl.constexpr,
) -> tl.tensor:
    """Store the scales of the blocks in the tile `x`, and return `x` times their multipliers."""
    top, left, bottom, right = place
    WIDTH: tl.constexpr = SCHEME.block[1]
    blocks = x.reshape(x.shape[0], x.shape[1] // WIDTH, WIDTH)
    scale_input = amaxes_of_rows(x, copy.scale_input, place) if SCHEME.row_scaled else copy.scale_input
    multiplier, scale = _block_scales(blocks, scale_input, dtype, copy.scales.base.dtype.element_ty, SCHEME)
    row, block = top + INDICES(scale, 0), left // WIDTH + INDICES(scale, 1)
    wanted = row < bottom
    if SCHEME.block[0] == 128:  # one scale for 128 rows; microscaled 2-D blocks repeat theirs in each row
        row, wanted = row // 128, wanted & (row % 128 == 0)
    mask = wanted[:, None] & (block * WIDTH < right)[None, :]
    tl.store(codec.scale_offsets(copy.scales, row, block, SWIZZLED), scale, mask)
    return scaled_by(blocks, multiplier[:, :, None], SCHEME).reshape(x.shape[0], x.shape[1])


@triton.jit
def _scale_rows(x: tl.tensor, copy: Copy, place: Place, slot: tl.tensor, SCHEME: tl.constexpr) -> tl.tensor:
    """The tile `x` times the multiplier of its rows, or of its whole matrix.

    Many tiles share such a scale, and the first of them stores it.
    """
    top, left, bottom, _ = place
    scales, scale_input = copy.scales, copy.scale_input
    if SCHEME.block[0] == 1:
        row = top + tl.arange(0, x.shape[0])
        multiplier, scale = codec.float_scale(tl.load(scale_input + row, row < bottom), SCHEME, codec.F32_MAX)
        tl.store(scales.base + row * scales.row_stride, scale, (row < bottom) & (left == 0))
        multiplier = multiplier[:, None]
    else:
        if SCHEME.rule == "delayed":
            multiplier = tl.load(scale_input + slot)
            scale = codec.divide(1.0, multiplier)
        else:
            multiplier, scale = codec.float_scale(_matrix_amax(scale_input), SCHEME, codec.F32_MAX)
        tl.store(scales.base, scale, (top == 0) & (left == 0))
    return scaled_by(x, multiplier, SCHEME)


@triton.jit
def cast_copy(
    x: tl.tensor,
    copy: Copy,
    place: Place,
    slot: tl.tensor,
    seed: tl.tensor,
    dtype: tl.constexpr,
    SCHEME: tl.constexpr,
    SWIZZLED: tl.constexpr,
    INDICES: tl.constexpr = _indices,
) -> None:
    """Quantize the FP32 tile `x` along its rows, and store its codes and scales at `place` in `copy`.

    `slot` is the index of a delayed scale, and `dtype` is that of the source. The padding at the end of each row is
    written too, as zeros. Gluon brings its own `INDICES`, since its ranges need a layout.
    """
    top, left, bottom, right = place
    data, row_stride, column_stride = copy.data
    ELEMENT: tl.constexpr = SCHEME.element
    x = transformed(x, SCHEME)
    if SCHEME.block[1] == 0:
        scaled = _scale_rows(x, copy, place, slot, SCHEME)
    else:
        padded = Place(top, left, bottom, _padded(right, SCHEME))
        scaled = _scale_blocks(x, copy, padded, dtype, SCHEME, SWIZZLED, INDICES)

    if SCHEME.stochastic:
        noise = codec.noise_at(seed, top + INDICES(scaled, 0), left + INDICES(scaled, 1))
        codes = codec.encode(scaled, ELEMENT, noise)
    elif ELEMENT.bits == 4:
        codes = codec.encode_e2m1(scaled)
    else:
        codes = codec.narrow(scaled, data.dtype.element_ty, ELEMENT)
    PER_BYTE: tl.constexpr = 8 // ELEMENT.bits
    if PER_BYTE == 2:
        low, high = codes.reshape(x.shape[0], x.shape[1] // 2, 2).split()
        codes = low + high * 16
    if not codes.dtype.is_floating():
        codes = codes.to(tl.uint8).to(data.dtype.element_ty, bitcast=True)
    row, column = top + INDICES(codes, 0), tl.multiple_of(left // PER_BYTE, 16) + INDICES(codes, 1)
    end = tl.multiple_of(_padded(right, SCHEME) // PER_BYTE, 16)
    offset = row.to(tl.int64)[:, None] * row_stride + column.to(tl.int64)[None, :] * column_stride
    tl.store(data + offset, codes, (row < bottom)[:, None] & (column < end)[None, :])


@triton.jit
def write_uncast(
    x: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    place: Place,
    width: tl.tensor,
    plain: tl.tensor,
    sums: tl.tensor,
    amax: tl.tensor,
    slot: tl.tensor,
) -> None:
    """Write what a pass gives besides codes. `row` and `column` number the tile's rows and columns.

    Each of these outputs may be None:

    - `plain`, `[rows, width]`, gets the tile itself.
    - `sums`, `[tiles down, width]`, gets its column sums.
    - `amax[slot]` is raised to its amax.
    """
    top, _, bottom, right = place
    if plain is not None:
        mask = (row < bottom)[:, None] & (column < right)[None, :]
        tl.store(plain + row.to(tl.int64)[:, None] * width + column[None, :], x.to(plain.dtype.element_ty), mask)
    if sums is not None:
        tl.store(sums + (top // x.shape[0]).to(tl.int64) * width + column, tl.sum(x, 0), column < right)
    if amax is not None:
        codec.raise_amax(amax + slot, peak_of(x))
