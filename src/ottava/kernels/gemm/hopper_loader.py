"""The loader of `hopper_gemm`, which fills the ring with each tile's operands and their scales, step by step.

TMA copies whatever lies in a block. The loader's threads copy the rest, also without waiting for it: an operand whose
tokens are listed, 16 bytes at a time, and the two scales that a step has of a weight in 128x128 blocks.
A line is one of an operand's rows or columns that is not contracted.
"""

from typing import NamedTuple

from ottava.kernels.gemm import hopper_tiles
from ottava.kernels.gemm.hopper_tiles import COLUMN, STEPS, TOP, Queue, Size, Slabs, field
from ottava.kernels.sm90 import hopper, pipeline
from ottava.kernels.sm90.hopper import Descriptor, Shared, gl, gluon
from ottava.kernels.sm90.pipeline import Cursor, Ring
from ottava.kernels.spans import SLAB, Span


class Side(NamedTuple):
    """One operand in global memory."""

    tiles: Descriptor
    scale_lines: Descriptor  # of its scales, if each line has its own
    scales: Slabs


class Listed(NamedTuple):
    """The operand whose tokens are listed: a matrix `[tokens, columns]`, and the token of each of the groups' rows."""

    base: gl.tensor
    pitch: gl.tensor
    columns: gl.tensor
    picks: gl.tensor


@gluon.jit
def _coordinates(span: Span, line: gl.tensor, k: gl.tensor, lines: gl.tensor, FORM: gl.constexpr) -> gl.tuple:
    """Those for TMA of the tile at `line` and `k`, in the group `span` of an operand that has `lines` lines."""
    if FORM.slabbed and FORM.columnwise:
        return (span.first_slab + k // SLAB) * lines + line, k % SLAB
    elif FORM.columnwise:
        return hopper.ragged(span.start + k, span.start + span.size, line)
    else:
        return (span.first_slab * SLAB if FORM.slabbed else span.start) + line, k


@gluon.jit
def _scale_index(scales: Slabs, span: Span, line: gl.tensor, k: gl.tensor, FORM: gl.constexpr) -> gl.tensor:
    """The offset of the scale of the block at `line` and `k`. In a rowwise operand, `line` starts a slab."""
    if FORM.columnwise:
        return (span.first_slab + k // SLAB) * scales.slab_stride + line // FORM.block[0] * scales.line_stride
    else:
        return (span.first_slab + line // SLAB) * scales.slab_stride + k // 128 * scales.step_stride


@gluon.constexpr_function
def _copying(warps: int) -> gl.BlockedLayout:
    """A register layout in which eight lanes copy 128 bytes of a row."""
    return gl.BlockedLayout([1, 8], [4, 8], [warps, 1], [1, 0])


@gluon.jit
def _picks(listed: Listed, span: Span, first: gl.tensor, ABSENT: gl.constexpr) -> gl.tensor:
    """The tokens `[64]` of a group's rows from `first` on, and `ABSENT` past its end."""
    row = gl.arange(0, 64, gl.SliceLayout(1, _copying(gl.num_warps())))
    return gl.load(listed.picks + (span.start + first) + row, row < span.size - first, ABSENT)


@gluon.jit
def _gather(listed: Listed, picks: gl.tensor, left: gl.tensor, buffer: Shared, WGRAD: gl.constexpr) -> None:
    """Start copying these tokens, from column `left` on, to `buffer`. Terms that do not exist become zero.

    Each mask costs the loader's few warps two instructions a copy, so it has only those that it needs.
    """
    column = gl.arange(0, buffer.shape[1], gl.SliceLayout(0, _copying(gl.num_warps())))
    pointers = hopper.aligned_pointers(hopper.rows_at(listed.base + left, picks, listed.pitch), column)
    inside = (column // 8 < (listed.columns - left) // 8)[None, :]
    if not WGRAD:
        pipeline.copy(pointers, inside, buffer)
    elif left + buffer.shape[1] <= listed.columns:
        pipeline.copy(pointers, (picks >= 0)[:, None], buffer)
    else:
        pipeline.copy(pointers, (picks >= 0)[:, None] & inside, buffer)


@gluon.jit
def _send_scales(
    ring: Ring, at: Cursor, a: Side, b: Side, header_span: Span, corner: gl.tuple, k: gl.tensor, size: Size, CONFIG: gl.constexpr
) -> None:
    """Start loading the block scales of one step of the tile whose `corner` is at this row and column."""
    A: gl.constexpr = CONFIG.a
    B: gl.constexpr = CONFIG.b
    top, left = corner
    b_span, b_buffer = hopper_tiles.span_of_b(header_span, size, CONFIG), ring.buffers.b_scale.index(at.stage)
    index = _scale_index(a.scales, header_span, top, k, A)
    pipeline.send(ring, at, a.scale_lines, [index], ring.buffers.a_scale.index(at.stage))
    if CONFIG.fine:
        pipeline.send(ring, at, b.scale_lines, [_scale_index(b.scales, b_span, left, k, B)], b_buffer)
    else:
        half = gl.arange(0, CONFIG.halves, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
        line = left + half * (size.N // 2 if CONFIG.paired else 128)
        pipeline.copy(b.scales.base + _scale_index(b.scales, b_span, line, k, B), line < size.N, b_buffer)


@gluon.jit
def load(ring: Ring, queue: Queue, a: Side, b: Side, listed: Listed, size: Size, CONFIG: gl.constexpr) -> None:
    """Fill an item of `ring` for each step of each tile in `queue`. `listed` is 0 unless an operand is gathered."""
    A: gl.constexpr = CONFIG.a
    B: gl.constexpr = CONFIG.b
    WGRAD: gl.constexpr = A.columnwise
    GATHERS: gl.constexpr = A.gathered or B.gathered
    stages, at, count = ring.buffers, pipeline.first_to_write(), 0
    gap = size.N // 2 if CONFIG.paired else 128  # between the two halves of `b`
    while hopper_tiles.has_tile(queue, count):
        header = hopper_tiles.header_of(queue, count)
        span, top, left, steps = hopper_tiles.span_of(header), field(header, TOP), field(header, COLUMN), field(header, STEPS)
        pipeline.dismiss(queue.headers, count)
        b_span = hopper_tiles.span_of_b(span, size, CONFIG)
        if GATHERS and WGRAD:
            upcoming = _picks(listed, span, 0, -1)
        elif GATHERS:
            picks = _picks(listed, span, top, 0), _picks(listed, span, top + 64, 0)
        for step in range(steps):
            hopper_tiles.ask_for_next(queue, count, steps - step, steps)
            k = step * CONFIG.step
            if GATHERS and WGRAD:  # each step has other tokens, which are looked up a step ahead
                picks = upcoming, upcoming
                upcoming = _picks(listed, span, k + CONFIG.step, -1)
            pipeline.reserve(ring, at)
            pipeline.expect(ring, at, CONFIG.sent_bytes)
            for half in gl.static_range(gl.constexpr(CONFIG.halves)):
                line, buffer = left + gap * half, stages.b.index(CONFIG.halves * at.stage + half)
                if B.gathered:
                    _gather(listed, picks[half], line, buffer, WGRAD)
                else:
                    pipeline.send(ring, at, b.tiles, _coordinates(b_span, line, k, size.N, B), buffer)
            for half in gl.static_range(2):
                line, buffer = top + 64 * half, stages.a.index(2 * at.stage + half)
                if A.gathered:
                    _gather(listed, picks[half], line if WGRAD else k, buffer, WGRAD)
                else:
                    pipeline.send(ring, at, a.tiles, _coordinates(span, line, k, size.M, A), buffer)
            if A.scaled_in_loop:
                _send_scales(ring, at, a, b, span, (top, left), k, size, CONFIG)
            if CONFIG.copies:
                pipeline.end_copies(ring, at)
            at = pipeline.advance(ring, at)
        hopper_tiles.ask_for_next(queue, count, 0, steps)
        count += 1
