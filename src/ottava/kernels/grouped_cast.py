"""Quantization by group. Each slab goes through the dense cast's device functions as a matrix of its own.

The source's rows may be multiplied by `factors` on the way, which is how routing probabilities enter. The product is
rounded as if it had been stored, so fusing an activation changes no bit.
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ottava import kernels
from ottava.common.formats import Scheme, ceil_div
from ottava.kernels import cast, codec, groups, sources, spans
from ottava.kernels.groups import Grouped, GroupedBasis, GroupedOperand, Groups
from ottava.kernels.launch import Launch, coded, strided
from ottava.kernels.records import Request, Source, describe, straddles
from ottava.kernels.sources import Producer, Tiling
from ottava.kernels.spans import SLAB


@triton.jit
def _tiles(
    source: tl.tuple,
    factors: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    PRODUCER: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    x, twin, echo = sources.produce(source, row, column, rows, columns, PRODUCER)
    if factors is not None:
        factor = tl.load(factors + row, row < rows, other=0.0).to(tl.float32)[:, None]
        x, twin = x * factor, twin * factor
    DTYPE: tl.constexpr = source[0][0].dtype.element_ty
    return cast.as_stored(x, DTYPE, PRODUCER), cast.as_stored(twin, DTYPE, PRODUCER), echo


@triton.constexpr_function
def _by_row(scheme: Scheme | None) -> bool:
    return scheme is not None and scheme.block[0] == 1 and scheme.block[1] == 0


@triton.constexpr_function
def _by_group(scheme: Scheme | None) -> bool:
    return scheme is not None and scheme.needs_amax and scheme.block != (1, 0)


@triton.jit(do_not_specialize=["size"])
def grouped_measure_kernel(
    source: tl.tuple,
    factors: tl.tensor,
    table: tl.tensor,
    size: tl.tensor,
    columns: tl.tensor,
    row_amax: tl.tensor,
    column_amax: tl.tensor,
    PRODUCER: tl.constexpr,
    ROWWISE: tl.constexpr,
    COLUMNWISE: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = source[0][0].dtype.element_ty
    part, parts = tl.program_id(0), tl.num_programs(0)
    group, start, rows, first = spans.of_group(table, tl.program_id(1), size)
    across = tl.cdiv(columns, TILING.columns)
    row_peak, column_peak = 0.0, 0.0
    for tile in range(part, tl.cdiv(rows, TILING.rows) * across, parts):
        top, left = tile // across * TILING.rows, tile % across * TILING.columns
        row, column = start + sources.dealt_rows(top, TILING), left + tl.arange(0, TILING.columns)
        tiles = _tiles(source, factors, row, column, start + rows, columns, PRODUCER)
        for half in tl.static_range(1 + PRODUCER.paired):
            x = sources.in_order(tiles[half], TILING)
            if _by_row(ROWWISE):
                cast.measure_copy(x, top, rows, row_amax + first * SLAB, DTYPE, PRODUCER, ROWWISE)
            elif ROWWISE is not None:
                row_peak = tl.maximum(row_peak, cast.tile_amax(x, DTYPE, PRODUCER, ROWWISE))
            if _by_row(COLUMNWISE):
                amax = column_amax + (group * (1 + PRODUCER.paired) + half) * columns
                cast.measure_copy(tl.trans(x), left, columns, amax, DTYPE, PRODUCER, COLUMNWISE)
            elif COLUMNWISE is not None:
                column_peak = tl.maximum(column_peak, cast.tile_amax(tl.trans(x), DTYPE, PRODUCER, COLUMNWISE))
    if _by_group(ROWWISE):
        tl.store(row_amax + group * parts + part, row_peak)
    if _by_group(COLUMNWISE):
        tl.store(column_amax + group * parts + part, column_peak)


@triton.jit
def _basis(basis: tl.tensor, group: tl.tensor, row: tl.tensor, SCHEME: tl.constexpr, PARTS: tl.constexpr) -> tl.tensor:
    """What `cast_copy` takes for one slab. `row` is where its row amaxes start."""
    if basis is None:
        found = 0
    elif _by_row(SCHEME):
        found = basis + row
    elif _by_group(SCHEME):
        found = tl.max(tl.load(basis + group * PARTS + tl.arange(0, PARTS)))
    else:
        found = basis
    return found


@triton.jit
def _cast_slab(
    x: tl.tensor,
    copy: tl.tuple,
    basis: tl.tensor,
    place: tl.tuple,
    slab: tl.tensor,
    slot: tl.tensor,
    seed: tl.tensor,
    dtype: tl.constexpr,
    SCHEME: tl.constexpr,
) -> None:
    """`copy` is the data and the scales, each with three strides."""
    top, left, bottom, right = place
    data, pitch = copy[0][0] + slab.to(tl.int64) * copy[0][1], copy[0][2]
    if SCHEME.microscaled:
        row, column = top + tl.arange(0, x.shape[0]), left + tl.arange(0, x.shape[1])
        decoded = cast.requantized(x, basis, codec.noise_at(seed + slab, row, column), SCHEME)
        end = tl.cdiv(right, SCHEME.alignment) * SCHEME.alignment
        tl.store(data + row[:, None] * pitch + column[None, :], decoded, (row < bottom)[:, None] & (column < end))
        if SCHEME.rule == "e4m3":
            tl.store(copy[1][0] + slab * copy[1][1], basis * (1.0 / codec.NVFP4_MAX), (top == 0) & (left == 0))
    else:
        scale = copy[1][0] + slab.to(tl.int64) * copy[1][1], copy[1][2], copy[1][3]
        cast.cast_copy(x, ((data, pitch, 1), scale, basis), place, slot, seed + slab, dtype, SCHEME, False)


@triton.jit(do_not_specialize=["rows", "experts", "slot", "stride"])
def grouped_cast_kernel(
    source: tl.tuple,
    factors: tl.tensor,
    table: tl.tensor,
    experts: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    rowwise: tl.tuple,
    columnwise: tl.tuple,
    row_basis: tl.tensor,
    column_basis: tl.tensor,
    plain: tl.tensor,
    echoes: tl.tensor,
    amax: tl.tensor,
    slot: tl.tensor,
    stride: tl.tensor,
    seeds: tl.tensor,
    PRODUCER: tl.constexpr,
    REQUEST: tl.constexpr,
    TILING: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = source[0][0].dtype.element_ty
    ROWWISE: tl.constexpr = REQUEST.rowwise
    COLUMNWISE: tl.constexpr = REQUEST.columnwise
    # Backwards, since whatever wrote or measured the source left its last tiles in L2.
    tile, across = tl.num_programs(0) - 1 - tl.program_id(0), tl.cdiv(columns, TILING.columns)
    DOWN: tl.constexpr = SLAB // TILING.rows
    slab, top = tile // across // DOWN, tile // across % DOWN * TILING.rows
    left, width = tile % across * TILING.columns, columns * (1 + PRODUCER.paired)
    group, start, size, first = spans.of_slab(table, slab, experts, rows // experts)
    if (slab - first) * SLAB >= size:
        return
    row = start + (slab - first) * SLAB + sources.dealt_rows(top, TILING)
    inside, live = row < start + size, tl.where(group < experts, start + size, 0)  # the tail reads as zeros
    group, height = tl.minimum(group, experts - 1), tl.full((), SLAB, tl.int32)
    tiles = _tiles(source, factors, row, left + tl.arange(0, TILING.columns), live, columns, PRODUCER)
    row_total = _basis(row_basis, group, slab * SLAB, ROWWISE, PARTS)
    column_total = _basis(column_basis, group, group * width, COLUMNWISE, PARTS)
    slot += group * stride
    row_seed, column_seed = 0, 0
    if seeds is not None:
        row_seed, column_seed = tl.load(seeds), tl.load(seeds + 1)
    if echoes is not None:
        tl.store(echoes + (tile % across).to(tl.int64) * rows + row, tl.sum(tiles[2], 1), inside)
    for half in tl.static_range(1 + PRODUCER.paired):
        x, begin, end = tiles[half], left + half * columns, (half + 1) * columns
        if plain is not None:
            column = begin + tl.arange(0, TILING.columns)
            tl.store(plain + row.to(tl.int64)[:, None] * width + column, x.to(DTYPE), inside[:, None] & (column < end))
        if amax is not None:
            codec.raise_amax(amax + slot, cast.peak_of(x))
        x = sources.in_order(x, TILING)
        if ROWWISE is not None:
            _cast_slab(x, rowwise, row_total, (top, begin, height, end), slab, slot, row_seed, DTYPE, ROWWISE)
        if COLUMNWISE is not None:
            place = begin, top, end, height
            _cast_slab(tl.trans(x), columnwise, column_total, place, slab, slot, column_seed, DTYPE, COLUMNWISE)


@functools.cache
def _measure_launch(producer: Producer, rowwise: Scheme | None, columnwise: Scheme | None) -> Launch:
    tiling = cast.measure_tiling(producer, columnwise)
    constants = {"PRODUCER": producer, "ROWWISE": rowwise, "COLUMNWISE": columnwise, "TILING": tiling}
    return Launch(grouped_measure_kernel, **constants, num_warps=tiling.warps)


def measure(
    source: Source,
    factors: Tensor | None,
    layout: Groups,
    rowwise: Scheme | None,
    columnwise: Scheme | None,
    into: GroupedBasis,
) -> None:
    """Fill the amaxes of groups in `into`, and raise its zeroed amaxes of rows."""
    _, columns, _, device = describe(source)
    producer, arguments = sources.split(source)
    shape = layout.table, layout.rows // layout.experts, columns // (1 + producer.paired)
    launch = _measure_launch(producer, rowwise, columnwise)
    launch(device, (layout.amax_parts, layout.experts), arguments, factors, *shape, into.rowwise, into.columnwise)


@functools.cache
def _cast_launch(producer: Producer, request: Request, parts: int) -> tuple[Launch, Tiling]:
    tiling = cast.cast_tiling(producer, request._replace(sums=False))
    constants = {"PRODUCER": producer, "REQUEST": request, "TILING": tiling, "PARTS": parts}
    return Launch(grouped_cast_kernel, **constants, num_warps=tiling.warps, maxnreg=tiling.registers), tiling


def pointers(copy: Grouped | None) -> tuple[Any, ...] | None:
    return copy and (strided(coded(copy.data)), 0 if copy.scale is None else strided(copy.scale))


def quantize(
    source: Source,
    factors: Tensor | None,
    layout: Groups,
    request: Request,
    basis: GroupedBasis,
    amax: Tensor | None,
    seeds: Tensor | None,
    into: GroupedOperand,
) -> None:
    rows, columns, _, device = describe(source)
    producer, arguments = sources.split(source)
    if straddles(source, request):
        producer = producer._replace(paired=False)
    launch, tiling = _cast_launch(producer, request, layout.amax_parts)
    columns //= 1 + producer.paired
    across = ceil_div(columns, tiling.columns)
    echoes = None if into.factor_grad is None else torch.empty(across, rows, dtype=torch.float32, device=device)
    launch(
        device, (layout.slabs * (groups.SLAB // tiling.rows) * across,), arguments, factors, *layout, columns,
        pointers(into.rowwise), pointers(into.columnwise), *basis[:2], into.plain, echoes, amax, *basis[2:], seeds,
    )  # fmt: skip
    if echoes is not None:
        kernels.norm.sum_partials(echoes, into.factor_grad)
