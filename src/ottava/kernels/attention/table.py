"""The table of sequences, checked and filled in one launch. A bad span is emptied too, so no kernel follows it."""

import functools
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ottava.common.attention import Band, Span
from ottava.common.formats import ceil_div
from ottava.kernels.attention import records
from ottava.kernels.attention.records import Side
from ottava.kernels.runtime.launch import Launch

LANES = tl.constexpr(128)
_COLUMNS, _BAD_LENGTHS = tl.constexpr(len(Span._fields)), tl.constexpr(records.BAD_LENGTHS)


@triton.jit
def _extent(sums: tl.tuple, longest: tl.tensor, capacity: tl.tensor, n: tl.tensor, real: tl.tensor) -> tuple:
    """The start and length of sequences `n` on one side. `sums` has the bounds, and if they are packed the offsets."""
    bounds, offsets = sums[0], sums[-1]
    length = tl.load(bounds + n + 1, real, 0).to(tl.int64) - tl.load(bounds + n, real, 0)
    start, end = length * 0, length * 0 + capacity
    if len(sums) > 1:
        start, end = tl.load(offsets + n, real, 0).to(tl.int64), tl.minimum(tl.load(offsets + n + 1, real, 0), end)
    valid = (length >= 0) & (length <= longest) & (start >= 0) & (start + length <= end)
    tl.device_assert(valid, _BAD_LENGTHS)
    return tl.where(valid, start, 0).to(tl.int32), tl.where(valid, length, 0).to(tl.int32)


@triton.jit(do_not_specialize=["count", "queries", "query_capacity", "keys", "key_capacity"])
def sequences_kernel(
    table: tl.tensor,
    count: tl.tensor,
    query_sums: tl.tuple,
    queries: tl.tensor,
    query_capacity: tl.tensor,
    key_sums: tl.tuple,
    keys: tl.tensor,
    key_capacity: tl.tensor,
    bands: tl.tensor,
    BAND: tl.constexpr,
) -> None:
    n = tl.program_id(0) * LANES + tl.arange(0, LANES)
    real = n < count
    query_start, query_count = _extent(query_sums, queries, query_capacity, n, real)
    key_start, key_count = _extent(key_sums, keys, key_capacity, n, real)
    if bands is None:
        behind, ahead, corner = BAND.behind, BAND.ahead, 1 if BAND.bottom_right else 0
    else:
        row = bands + 3 * n
        behind, ahead, corner = tl.load(row, real), tl.load(row + 1, real), tl.load(row + 2, real)
    span = Span(query_start, query_count, key_start, key_count, (key_count - query_count) * corner, behind, ahead)
    for column in tl.static_range(_COLUMNS):
        tl.store(table + n * _COLUMNS + column, span[column], real)


@functools.cache
def _launch(band: Band) -> Launch:
    return Launch(sequences_kernel, BAND=band, debug=True, sanitize_overflow=False)


def _arguments(side: Side) -> tuple[Any, ...]:
    sums = tuple([x.contiguous() for x in (side.bounds, side.offsets) if x is not None])
    return sums, side.longest, side.capacity


def fill(table: Tensor, queries: Side, keys: Side, band: Band, bands: Tensor | None) -> None:
    grid = (ceil_div(len(table), LANES.value),)
    _launch(band)(table.device, grid, table, len(table), *_arguments(queries), *_arguments(keys), bands)
