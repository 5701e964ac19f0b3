"""The scheduler of `hopper_gemm`: one warp that takes tiles from the launch's counter, and tells the others of each.

It describes a tile in a *header* of int32 fields. Finding one takes three trips to global memory, so the loader asks
for the next a few steps before it needs it. Any earlier, and a program would hold tiles that idle ones could run.

If an operand is gathered, this warp also copies its picks to shared memory. Were the loader to read them itself, each
read would return only after all the copies that it had started before.
"""

from typing import NamedTuple

from ottava.kernels import spans
from ottava.kernels.sm90 import pipeline, scheduler
from ottava.kernels.sm90.hopper import Shared, gl, gluon
from ottava.kernels.sm90.pipeline import Ring
from ottava.kernels.spans import SLAB, Span

# The fields of a header. The first four are the `Span` of the tile's group.
GROUP, START, SIZE, FIRST_SLAB = map(gl.constexpr, range(4))
TOP = gl.constexpr(4)  # the tile's first row, in its group's result
ROW = gl.constexpr(5)  # the same, in the whole result
COLUMN = gl.constexpr(6)
LIVE = gl.constexpr(7)  # how many rows from there on belong to its group
OWN_SLAB = gl.constexpr(8)  # that of its rows, in a quantized copy
STEPS = gl.constexpr(9)  # of its contraction; negative if there are no more tiles
FACTOR = gl.constexpr(10)  # the bits of the product of the scales that span it

HEADERS = gl.constexpr(4)
LISTS = gl.constexpr(8)
LEAD = gl.constexpr(4)  # the steps that the loader has left when it asks; or `LISTS`, since those take a fourth trip


class Slabs(NamedTuple):
    """The codes or the scales of a copy with groups: `[slabs, lines, steps of the contraction]`."""

    base: gl.tensor
    slab_stride: gl.tensor
    line_stride: gl.tensor
    step_stride: gl.tensor


class Size(NamedTuple):
    """That of one group's product. With groups, the ragged one of M and K is 0."""

    M: gl.tensor
    N: gl.tensor
    K: gl.tensor


class Work(NamedTuple):
    """What the scheduler reads."""

    counter: gl.tensor
    table: gl.tensor  # of the groups, if there are any
    experts: gl.tensor
    size: Size
    a_scales: Slabs
    b_scales: Slabs
    picks: gl.tensor  # of a gathered operand


class Queue(NamedTuple):
    """What passes between the scheduler and the other warps."""

    headers: Ring  # item n is that of this program's tile number n
    asks: Ring  # empty items, each the loader's call for the tile after
    lists: Ring  # of 64 picks: those of a tile's rows, or in a weight gradient those of each step. 0 if there are none


@gluon.jit
def slabs_of(x: gl.tuple) -> Slabs:
    """A kernel argument's pointer and strides by name. An absent argument stays 0."""
    return Slabs(*x) if isinstance(x, gl.tuple) else x


@gluon.jit
def make_queue(CONFIG: gl.constexpr) -> Queue:
    """An empty queue, whose headers the loader and both consumers read."""
    FLAT: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    headers = pipeline.make_ring(
        gl.allocate_shared_memory(gl.int32, [HEADERS, 16], FLAT), HEADERS, WRITERS=1, READERS=3
    )
    lists: Ring = 0  # type: ignore[assignment]
    if CONFIG.gathers:
        lists = pipeline.make_ring(gl.allocate_shared_memory(gl.int32, [LISTS, 64], FLAT), LISTS, WRITERS=32, READERS=1)
    return Queue(headers, pipeline.make_ring(0, 1, WRITERS=1, READERS=1), lists)


@gluon.jit
def field(header: Shared, FIELD: gl.constexpr) -> gl.tensor:
    """One field of a header, as an int32 scalar."""
    return gl.sum(pipeline.peek(header.slice(FIELD, 1), gl.BlockedLayout([1], [32], [gl.num_warps()], [0])), 0)


@gluon.jit
def span_of(header: Shared) -> Span:
    return Span(field(header, GROUP), field(header, START), field(header, SIZE), field(header, FIRST_SLAB))


@gluon.jit
def span_of_b(span: Span, size: Size, CONFIG: gl.constexpr) -> Span:
    """Where `b` has its part of the group at `span`: the same tokens, or that expert's weight."""
    if CONFIG.a.columnwise:
        return span
    else:
        return spans.equal_span(span.group, size.K if CONFIG.b.columnwise else size.N)


@gluon.jit
def header_of(queue: Queue, count: gl.tensor) -> Shared:
    return queue.headers.buffers.index(pipeline.stage_of(queue.headers, count))


@gluon.jit
def has_tile(queue: Queue, count: gl.tensor) -> gl.tensor:
    """Wait for header number `count`, and say whether it describes a tile."""
    pipeline.wait(queue.headers, count)
    return field(header_of(queue, count), STEPS) >= 0


@gluon.jit
def ask_for_next(queue: Queue, count: gl.tensor, left: gl.tensor, steps: gl.tensor, CONFIG: gl.constexpr) -> None:
    """For the loader to call whenever it has `left` of a tile's `steps` to go. It asks once for each tile."""
    if left == gl.minimum(steps, LISTS if CONFIG.gathers else LEAD):
        pipeline.skip(queue.asks, count)


@gluon.jit
def take_list(queue: Queue, number: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    """For the loader, the `[64]` picks of this program's list with that number."""
    pipeline.wait(queue.lists, number)
    picks = pipeline.peek(queue.lists.buffers.index(pipeline.stage_of(queue.lists, number)), LAYOUT)
    pipeline.dismiss(queue.lists, number)
    return picks


@gluon.jit
def _send_lists(queue: Queue, work: Work, header: Shared, number: gl.tensor, CONFIG: gl.constexpr) -> gl.tensor:
    """Send a tile's lists, from this `number` on, and return the next. Past a group's end, its last pick repeats."""
    span, steps = span_of(header), field(header, STEPS)
    if CONFIG.a.columnwise:
        first, lists = 0, steps
    else:
        first, lists = field(header, TOP), gl.where(steps < 0, 0, 2)
    for index in range(lists):
        row = first + 64 * index + gl.arange(0, 64, gl.BlockedLayout([1], [32], [1], [0]))
        buffer = queue.lists.buffers.index(pipeline.stage_of(queue.lists, number))
        pipeline.reserve(queue.lists, number)
        pipeline.copy(work.picks + span.start + gl.minimum(row, span.size - 1), None, buffer)
        pipeline.end_copies(queue.lists, number)
        number += 1
    return number


@gluon.jit
def _tile_count(work: Work, across: gl.tensor, CONFIG: gl.constexpr) -> gl.tensor:
    if CONFIG.dense or CONFIG.a.columnwise:
        down = work.experts * gl.cdiv(work.size.M, CONFIG.height)
    else:
        tail = spans.of_group(work.table, work.experts, 0)
        down = tail.first_slab + gl.cdiv(tail.size, SLAB)
    return down * across


@gluon.jit
def _header(work: Work, tile: gl.tensor, across: gl.tensor, exists: gl.tensor, CONFIG: gl.constexpr) -> gl.tensor:
    """The fields of a tile, `[16]`."""
    M, _, K = work.size
    down = gl.cdiv(M, CONFIG.height)
    if CONFIG.dense:
        span = spans.equal_span(gl.to_tensor(0), M)
        m, n = spans.in_bands(tile, down, across)
    else:
        span, m, n = spans.of_tile(work.table, tile, work.experts, down * SLAB, across, CONFIG.a.columnwise)
    top, column = m * CONFIG.height, n * (128 if CONFIG.paired else CONFIG.width)
    if CONFIG.a.columnwise:
        row, live, length = span.group * M + top, M - top, span.size
    else:
        row, live, length = span.start + top, span.size - top, gl.where(span.group < work.experts, K, 0)
    factor = 1.0
    if CONFIG.a.scaled_after:
        factor *= gl.load(work.a_scales.base + span.first_slab * work.a_scales.slab_stride, length > 0, 0.0)
    if CONFIG.b.scaled_after:
        first_slab = span_of_b(span, work.size, CONFIG).first_slab
        factor *= gl.load(work.b_scales.base + first_slab * work.b_scales.slab_stride, length > 0, 0.0)
    steps, bits = gl.where(exists, gl.cdiv(length, CONFIG.step), -1), gl.cast(factor, gl.int32, bitcast=True)
    group, start, size, first_slab = span
    fields = group, start, size, first_slab, top, row, column, live, first_slab + m, steps, bits
    lane = gl.arange(0, 16, gl.BlockedLayout([1], [32], [1], [0]))
    header = lane
    for index in gl.static_range(FACTOR + 1):
        header = gl.where(lane == index, fields[index], header)
    return header


@gluon.jit
def schedule(queue: Queue, work: Work, CONFIG: gl.constexpr) -> None:
    """Post headers until the counter passes the last tile."""
    across = gl.cdiv(work.size.N, CONFIG.width)
    tiles = _tile_count(work, across, CONFIG)
    count, lists, exists = 0, 0, True
    while exists:
        tile = scheduler.take(work.counter)
        exists = tile < tiles
        pipeline.announce(queue.headers, count, _header(work, gl.where(exists, tile, 0), across, exists, CONFIG))
        if CONFIG.gathers:
            lists = _send_lists(queue, work, header_of(queue, count), lists, CONFIG)
        pipeline.wait(queue.asks, count, exists)
        pipeline.release(queue.asks, count)
        count += 1
