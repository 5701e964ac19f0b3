"""Where each group of rows lies: the kernel that fills the table of a `Groups`, and device functions that read it.

The table is int32 `[experts + 1 + slabs, 4]`, one `Span` a row: first that of each group and of the tail, and then, for
each slab, that of the group which owns it. One program writes one group's span, in both places. Sizes stay on the
device, so grids cover the most slabs that any sizes could need, and some slabs are spare.
"""

import functools
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ottava.kernels import operands
from ottava.kernels.runtime.launch import Launch

SLAB = tl.constexpr(operands.SLAB)
BAND = tl.constexpr(16)  # row tiles that sweep the columns together, for reuse in L2


class Span(NamedTuple):
    """Where one group lies in a matrix whose rows are sorted by group. Each field is an int32 scalar."""

    group: tl.tensor  # its index; the tail, which holds the rows of no group, comes after the last expert
    start: tl.tensor  # its first row
    size: tl.tensor  # its number of rows
    first_slab: tl.tensor  # the index of its first slab, where each group is padded to whole slabs of 128 rows


@triton.jit(do_not_specialize=["rows", "slabs"])
def table_kernel(sizes: tl.tensor, table: tl.tensor, rows: tl.tensor, slabs: tl.tensor, LANES: tl.constexpr) -> None:
    """One program for each group and the tail. Besides asserting, it clamps sizes: no span can leave the matrix."""
    group, experts, lane = tl.program_id(0), tl.num_programs(0) - 1, tl.arange(0, LANES)
    given = tl.load(sizes + lane, lane < experts, other=0).to(tl.int64)
    wanted = tl.minimum(tl.maximum(given, 0), rows + 1)
    tl.device_assert(given >= 0, "a group size is negative")
    tl.device_assert(tl.sum(wanted) <= rows, "the group sizes add up to more than the input's rows")
    wanted = tl.where(lane == experts, rows, wanted)
    ends = tl.cumsum(wanted, 0)
    size = (tl.minimum(ends, rows) - tl.minimum(ends - wanted, rows)).to(tl.int32)
    start, first = tl.sum(tl.where(lane < group, size, 0)), tl.sum(tl.where(lane < group, tl.cdiv(size, SLAB), 0))
    own = tl.sum(tl.where(lane == group, size, 0))
    field = tl.arange(0, 4)
    span = tl.where(field == 0, group, tl.where(field == 1, start, tl.where(field == 2, own, first)))
    tl.store(table + 4 * group + field, span)
    last = tl.where(group == experts, slabs, first + tl.cdiv(own, SLAB))  # spare slabs lie past the tail's end
    for top in range(first, last, 32):
        slab = (top + tl.arange(0, 32))[:, None]
        tl.store(table + 4 * (experts + 1 + slab) + field[None, :], span[None, :], slab < last)


@functools.cache
def _launch(lanes: int) -> Launch:
    return Launch(table_kernel, LANES=lanes, num_warps=1 if lanes <= 256 else 4, debug=True, sanitize_overflow=False)


def fill(sizes: Tensor, into: operands.Groups) -> None:
    """Fill the table of `into` from `sizes`, which is `[experts]` and on the device."""
    launch = _launch(max(32, triton.next_power_of_2(into.experts + 1)))
    launch(sizes.device, (into.experts + 1,), sizes.contiguous(), into.table, into.rows, into.slabs)


@triton.jit
def equal_span(group: tl.tensor, size: tl.tensor) -> Span:
    """The span of a group, where every group has `size` rows."""
    return Span(group, group * size, size, group * tl.cdiv(size, SLAB))


@triton.jit
def of_group(table: tl.tensor, group: tl.tensor, size: tl.tensor) -> Span:
    """The span of a group. If `table` is None, every group has `size` rows."""
    if table is None:
        span = equal_span(group, size)
    else:
        table += 4 * group
        span = Span(tl.load(table), tl.load(table + 1), tl.load(table + 2), tl.load(table + 3))
    return span


@triton.jit
def of_slab(table: tl.tensor, slab: tl.tensor, experts: tl.tensor, size: tl.tensor) -> Span:
    """The span of the group that owns a slab. If `table` is None, every group has `size` rows."""
    return of_group(table, slab // tl.cdiv(size, SLAB) if table is None else experts + 1 + slab, size)


@triton.jit
def in_bands(index: tl.tensor, down: tl.tensor, across: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The place of tile number `index` in a result of `down` by `across` tiles. Any further ones lie below it."""
    band = index // (BAND * across) * BAND
    height, place = tl.maximum(tl.minimum(down - band, BAND), 1), index - band * across
    return tl.where(index < down * across, band + place % height, down), place // height


@triton.jit
def of_tile(
    table: tl.tensor, tile: tl.tensor, experts: tl.tensor, rows: tl.tensor, across: tl.tensor, WGRAD: tl.constexpr
) -> tuple[Span, tl.tensor, tl.tensor]:
    """The span of the group that owns a GEMM tile, and the tile's index down and across that group's result.

    Tiles are 128 rows high, `across` of them lie side by side, and they are numbered group by group. In a weight
    gradient (`WGRAD`), each group's result has `rows` rows; otherwise it has the group's own. Tiles of spare slabs lie
    below it.
    """
    if WGRAD:
        down = tl.cdiv(rows, SLAB)
        span = of_group(table, tile // (down * across), 0)
        index = tile % (down * across)
    else:
        span = of_slab(table, tile // across, experts, 0)
        down, index = tl.cdiv(span.size, SLAB), tile - span.first_slab * across
    m, n = in_bands(index, down, across)
    return span, m, n
