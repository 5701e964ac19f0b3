"""Quantization. One pass over a source writes the rowwise copy, the columnwise copy, the matrix and its column sums.

The columnwise copy is the rowwise code applied to the transposed tile. Strides are run-time arguments.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ottava.common.formats import Scheme, ceil_div
from ottava.kernels import codec, sources
from ottava.kernels.launch import Launch, coded, strided
from ottava.kernels.records import Basis, Operand, Quantized, Request, Source, describe
from ottava.kernels.sources import Producer, Tiling


@triton.jit
def _indices(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    return tl.arange(0, x.shape[AXIS])


@triton.jit
def corner(tile: tl.tensor, columns: tl.tensor, TILING: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    across = tl.cdiv(columns, TILING.columns)
    return tile // across * TILING.rows, tile % across * TILING.columns


@triton.jit
def _tiles(
    source: tl.tuple,
    top: tl.tensor,
    left: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    PRODUCER: tl.constexpr,
    TILING: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    row, column = sources.dealt_rows(top, TILING), left + tl.arange(0, TILING.columns)
    return sources.produce(source, row, column, rows, columns, PRODUCER)


@triton.jit
def as_stored(x: tl.tensor, dtype: tl.constexpr, PRODUCER: tl.constexpr) -> tl.tensor:
    """A produced value, as if it had been stored."""
    if PRODUCER.kind != "load":
        x = x.to(dtype).to(tl.float32)
    return x


@triton.jit
def peak_of(x: tl.tensor) -> tl.tensor:
    return tl.max(tl.max(tl.abs(x), 1), 0)  # without the axes, Triton would first shuffle the tile


@triton.jit
def _transformed(x: tl.tensor, SCHEME: tl.constexpr) -> tl.tensor:
    """The scheme's Hadamard transform of each run of 16, on tensor cores, rounded to BF16."""
    if SCHEME.hadamard is not None:
        t, k = tl.arange(0, 16)[:, None], tl.arange(0, 16)[None, :]
        negative = ((0x6996 >> (t & k)) ^ (SCHEME.hadamard >> t)) & 1  # 0x6996 lists the parities of 0 to 15
        matrix = tl.where(negative == 1, -0.25, 0.25).to(tl.bfloat16)
        runs = x.to(tl.bfloat16).reshape(x.shape[0] * x.shape[1] // 16, 16)
        x = tl.dot(runs, matrix).to(tl.bfloat16).to(tl.float32).reshape(x.shape[0], x.shape[1])
    return x


@triton.jit
def tile_amax(x: tl.tensor, dtype: tl.constexpr, PRODUCER: tl.constexpr, SCHEME: tl.constexpr) -> tl.tensor:
    """Of each row if the scheme scales rows, else of the whole tile."""
    if SCHEME.hadamard is not None:
        x = _transformed(as_stored(x, dtype, PRODUCER), SCHEME)
    if SCHEME.block[0] == 1 and SCHEME.block[1] == 0:
        peak = tl.max(tl.abs(x), 1)
    else:  # for SM100, Triton 3.6 crashes on `peak_of` a product
        peak = peak_of(x) if SCHEME.hadamard is None else tl.max(tl.max(tl.abs(x), 1))
    if SCHEME.hadamard is None and (PRODUCER.kind == "norm" or not SCHEME.amax_before_rounding):
        peak = as_stored(peak, dtype, PRODUCER)
    return peak


@triton.jit
def measure_copy(
    x: tl.tensor,
    top: tl.tensor,
    rows: tl.tensor,
    amax: tl.tensor,
    dtype: tl.constexpr,
    PRODUCER: tl.constexpr,
    SCHEME: tl.constexpr,
) -> None:
    if SCHEME.block[0] == 1 and SCHEME.block[1] == 0:
        row = top + tl.arange(0, x.shape[0])
        codec.raise_amax(amax + row, tile_amax(x, dtype, PRODUCER, SCHEME), row < rows)
    else:
        codec.raise_amax(amax, tile_amax(x, dtype, PRODUCER, SCHEME))


@triton.jit(do_not_specialize=["rows"])
def measure_kernel(
    source: tl.tuple,
    rows: tl.tensor,
    columns: tl.tensor,
    row_amax: tl.tensor,
    column_amax: tl.tensor,
    PRODUCER: tl.constexpr,
    ROWWISE: tl.constexpr,
    COLUMNWISE: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = source[0][0].dtype.element_ty
    top, left = corner(tl.program_id(0), columns, TILING)
    tiles = _tiles(source, top, left, rows, columns, PRODUCER, TILING)
    for half in tl.static_range(1 + PRODUCER.paired):
        x = sources.in_order(tiles[half], TILING)
        if ROWWISE is not None:
            measure_copy(x, top, rows, row_amax, DTYPE, PRODUCER, ROWWISE)
        if COLUMNWISE is not None:
            start = half * columns
            measure_copy(tl.trans(x), start + left, start + columns, column_amax, DTYPE, PRODUCER, COLUMNWISE)


@triton.jit
def _block_amax(x: tl.tensor, SCHEME: tl.constexpr) -> tl.tensor:
    """`[rows, blocks]` for `x` of `[rows, blocks, width]`. The rows of a 2-D block each get its amax."""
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
def _total(basis: tl.tensor) -> tl.tensor:
    """The amax of the whole matrix, given by address or by value."""
    if basis.dtype.is_ptr():
        basis = tl.load(basis)
    return basis


@triton.jit
def _block_scales(
    blocks: tl.tensor, basis: tl.tensor, dtype: tl.constexpr, scale_dtype: tl.constexpr, SCHEME: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The multiplier of each block, and the scale to store."""
    ELEMENT: tl.constexpr = SCHEME.element
    amax = _block_amax(blocks, SCHEME)
    if SCHEME.rule == "e8m0":
        multiplier, scale = codec.exponent_scale(amax, ELEMENT)
    elif SCHEME.rule == "e4m3":
        multiplier, scale = codec.two_level_scale(amax, _total(basis), scale_dtype)
    else:
        multiplier, scale = codec.float_scale(amax, SCHEME, codec.largest(dtype))
    if SCHEME.keep_nonfinite and SCHEME.element.bits == 4:  # E2M1 has no NaN, but both kinds of scale do
        scale = tl.where(amax == codec.INF, 0xFF, scale.to(tl.uint8, bitcast=True)).to(scale.dtype, bitcast=True)
    return multiplier, scale


@triton.jit
def scaled_by(x: tl.tensor, multiplier: tl.tensor, SCHEME: tl.constexpr) -> tl.tensor:
    scaled = x * multiplier
    if SCHEME.keep_nonfinite and SCHEME.element.bits == 8:
        scaled += x * 0.0  # NaN where x is Inf
    return scaled


@triton.jit
def requantized(x: tl.tensor, basis: tl.tensor, noise: tl.tensor, SCHEME: tl.constexpr) -> tl.tensor:
    """A tile's codes times their microscales, which BF16 holds exactly."""
    ELEMENT: tl.constexpr = SCHEME.element
    x = _transformed(x, SCHEME)
    blocks = x.reshape(x.shape[0], x.shape[1] // SCHEME.block[1], SCHEME.block[1])
    multiplier, scale = _block_scales(blocks, basis, tl.bfloat16, tl.uint8, SCHEME)
    scaled = scaled_by(blocks, multiplier[:, :, None], SCHEME)
    if SCHEME.stochastic:
        codes = codec.decode(codec.encode(scaled, ELEMENT, noise.reshape(blocks.shape)), ELEMENT)
    else:
        codes = codec.nearest(scaled, ELEMENT)
    return (codes * codec.microscales(scale, SCHEME)[:, :, None]).reshape(x.shape[0], x.shape[1]).to(tl.bfloat16)


@triton.jit
def _scale_blocks(
    x: tl.tensor,
    copy: tl.tuple,
    place: tl.tuple,
    dtype: tl.constexpr,
    SCHEME: tl.constexpr,
    SWIZZLED: tl.constexpr,
    INDICES: tl.constexpr,
) -> tl.tensor:
    """Store the scales of blocks that fit in the tile, and return the scaled tile."""
    top, left, bottom, right = place
    WIDTH: tl.constexpr = SCHEME.block[1]
    blocks = x.reshape(x.shape[0], x.shape[1] // WIDTH, WIDTH)
    multiplier, scale = _block_scales(blocks, copy[2], dtype, copy[1][0].dtype.element_ty, SCHEME)
    row, block = top + INDICES(scale, 0), left // WIDTH + INDICES(scale, 1)
    wanted = row < bottom
    if SCHEME.block[0] == 128:
        row, wanted = row // 128, wanted & (row % 128 == 0)
    mask = wanted[:, None] & (block * WIDTH < right)[None, :]
    tl.store(codec.scale_offsets(copy[1], row, block, SWIZZLED), scale, mask)
    return scaled_by(blocks, multiplier[:, :, None], SCHEME).reshape(x.shape[0], x.shape[1])


@triton.jit
def _scale_rows(x: tl.tensor, copy: tl.tuple, place: tl.tuple, slot: tl.tensor, SCHEME: tl.constexpr) -> tl.tensor:
    """The same for a scale that spans the tensor or a row. The first tile that it covers stores it."""
    top, left, bottom, _ = place
    scales, basis = copy[1], copy[2]
    if SCHEME.block[0] == 1:
        row = top + tl.arange(0, x.shape[0])
        multiplier, scale = codec.float_scale(tl.load(basis + row, row < bottom), SCHEME, codec.F32_MAX)
        tl.store(scales[0] + row * scales[1], scale, (row < bottom) & (left == 0))
        multiplier = multiplier[:, None]
    else:
        if SCHEME.rule == "delayed":
            multiplier = tl.load(basis + slot)
            scale = codec.divide(1.0, multiplier)
        else:
            multiplier, scale = codec.float_scale(_total(basis), SCHEME, codec.F32_MAX)
        tl.store(scales[0], scale, (top == 0) & (left == 0))
    return scaled_by(x, multiplier, SCHEME)


@triton.jit
def cast_copy(
    x: tl.tensor,
    copy: tl.tuple,
    place: tl.tuple,
    slot: tl.tensor,
    seed: tl.tensor,
    dtype: tl.constexpr,
    SCHEME: tl.constexpr,
    SWIZZLED: tl.constexpr,
    INDICES: tl.constexpr = _indices,
) -> None:
    """Quantize a tile along its rows. `copy` is (data, scales, basis); `place` is its corner and the matrix's end.

    Gluon brings its own `INDICES`, since its ranges need a layout.
    """
    top, left, bottom, right = place
    data, row_stride, column_stride = copy[0]
    ELEMENT: tl.constexpr = SCHEME.element
    x = _transformed(x, SCHEME)
    if SCHEME.block[1] == 0:
        scaled = _scale_rows(x, copy, place, slot, SCHEME)
    else:
        scaled = _scale_blocks(x, copy, (top, left, bottom, _padded(right, SCHEME)), dtype, SCHEME, SWIZZLED, INDICES)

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
def _padded(width: tl.tensor, SCHEME: tl.constexpr) -> tl.tensor:
    return tl.cdiv(width, SCHEME.alignment) * SCHEME.alignment


@triton.jit
def write_uncast(
    x: tl.tensor,
    at: tl.tuple,
    place: tl.tuple,
    width: tl.tensor,
    plain: tl.tensor,
    sums: tl.tensor,
    amax: tl.tensor,
    slot: tl.tensor,
) -> None:
    """The tile itself, its column sums and its amax, each if it is wanted. `at` numbers its rows and columns."""
    row, column = at
    top, _, bottom, right = place
    if plain is not None:
        mask = (row < bottom)[:, None] & (column < right)[None, :]
        tl.store(plain + row.to(tl.int64)[:, None] * width + column[None, :], x.to(plain.dtype.element_ty), mask)
    if sums is not None:
        tl.store(sums + (top // x.shape[0]).to(tl.int64) * width + column, tl.sum(x, 0), column < right)
    if amax is not None:
        codec.raise_amax(amax + slot, peak_of(x))


@triton.jit(do_not_specialize=["rows", "slot"])
def cast_kernel(
    source: tl.tuple,
    rows: tl.tensor,
    columns: tl.tensor,
    rowwise: tl.tuple,
    columnwise: tl.tuple,
    plain: tl.tensor,
    sums: tl.tensor,
    amax: tl.tensor,
    slot: tl.tensor,
    seeds: tl.tensor,
    PRODUCER: tl.constexpr,
    REQUEST: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = source[0][0].dtype.element_ty
    ROWWISE: tl.constexpr = REQUEST.rowwise
    COLUMNWISE: tl.constexpr = REQUEST.columnwise
    # Backwards, since whatever wrote or measured the source left its last tiles in L2.
    top, left = corner(tl.num_programs(0) - 1 - tl.program_id(0), columns, TILING)
    tiles = _tiles(source, top, left, rows, columns, PRODUCER, TILING)
    width = columns * (1 + PRODUCER.paired)
    row_seed, column_seed = 0, 0
    if seeds is not None:
        row_seed, column_seed = tl.load(seeds), tl.load(seeds + 1)
    for half in tl.static_range(1 + PRODUCER.paired):
        x, start, end = tiles[half], left + half * columns, (half + 1) * columns
        at = sources.dealt_rows(top, TILING), start + tl.arange(0, TILING.columns)
        write_uncast(x, at, (top, start, rows, end), width, plain, sums, amax, slot)
        x = sources.in_order(x, TILING)
        stored = as_stored(x, DTYPE, PRODUCER)
        if ROWWISE is not None:
            value = x if ROWWISE.rule == "delayed" else stored
            cast_copy(value, rowwise, (top, start, rows, end), slot, row_seed, DTYPE, ROWWISE, REQUEST.swizzled)
        if COLUMNWISE is not None:
            value_t = tl.trans(x if COLUMNWISE.rule == "delayed" else stored)
            cast_copy(
                value_t, columnwise, (start, top, end, rows), slot, column_seed, DTYPE, COLUMNWISE, REQUEST.swizzled
            )


def cast_tiling(producer: Producer, request: Request) -> Tiling:
    """From a sweep on an H100. Small tiles keep several programs resident, which hides their barriers."""
    schemes, dealt = [scheme for scheme in request[:2] if scheme is not None], not producer.scattered
    if any(scheme.block[1] == 128 for scheme in schemes):
        return Tiling(128, 128, 8, None if producer.paired else 128, dealt)
    if request.columnwise is None and not request.sums and all(scheme.block[0] <= 1 for scheme in schemes):
        return Tiling(16, 256, 4, None, dealt)
    return Tiling(64, 64, 4, None, dealt)


def measure_tiling(producer: Producer, columnwise: Scheme | None) -> Tiling:
    return Tiling(*((32, 256, 8) if columnwise is None else (64, 64, 4)), None, not producer.scattered)


@functools.cache
def _cast_launch(producer: Producer, request: Request) -> tuple[Launch, Tiling]:
    tiling = cast_tiling(producer, request)
    return Launch(
        cast_kernel, PRODUCER=producer, REQUEST=request, TILING=tiling, num_warps=tiling.warps, maxnreg=tiling.registers
    ), tiling


@functools.cache
def _measure_launch(producer: Producer, rowwise: Scheme | None, columnwise: Scheme | None) -> tuple[Launch, Tiling]:
    tiling = measure_tiling(producer, columnwise)
    constants = {"PRODUCER": producer, "ROWWISE": rowwise, "COLUMNWISE": columnwise, "TILING": tiling}
    return Launch(measure_kernel, **constants, num_warps=tiling.warps), tiling


def _grid(rows: int, columns: int, tiling: Tiling) -> tuple[int]:
    # An empty matrix still gets tiles, which write its scale.
    return (ceil_div(max(rows, 1), tiling.rows) * ceil_div(columns, tiling.columns),)


def measure(source: Source, rowwise: Scheme | None, columnwise: Scheme | None, into: Basis) -> None:
    """Raise the zeroed amaxes in `into`."""
    rows, columns, _, device = describe(source)
    producer, arguments = sources.split(source)
    columns //= 1 + producer.paired
    launch, tiling = _measure_launch(producer, rowwise, columnwise)
    launch(device, _grid(rows, columns, tiling), arguments, rows, columns, into.rowwise, into.columnwise)


def _copy(copy: Quantized | None, basis: Tensor | None) -> tuple[Any, ...] | None:
    if copy is None:
        return None
    return strided(coded(copy.data)), strided(coded(copy.scale)), 0 if basis is None else basis


def quantize(
    source: Source,
    request: Request,
    basis: Basis,
    amax: Tensor | None,
    seeds: Tensor | None,
    into: Operand,
    launch_for: Callable[[Producer, Request], tuple[Launch, Tiling]] = _cast_launch,
) -> None:
    rows, columns, _, device = describe(source)
    producer, arguments = sources.split(source)
    launch, tiling = launch_for(producer, request)
    partials = None
    if into.sums is not None:
        partials = torch.empty(ceil_div(max(rows, 1), tiling.rows), columns, dtype=torch.float32, device=device)
    columns //= 1 + producer.paired
    copies = _copy(into.rowwise, basis.rowwise), _copy(into.columnwise, basis.columnwise)
    grid = _grid(rows, columns, tiling)
    launch(device, grid, arguments, rows, columns, *copies, into.plain, partials, amax, basis.slot, seeds)
    if partials is not None:
        torch.sum(partials, 0, out=into.sums)
