"""The loader of `hopper_gemm`, which fills the ring with each tile's operands and their scales, step by step.

TMA copies whatever lies in a block. The loader's threads copy the rest, also without waiting for it: a gathered
operand, 16 bytes at a time, and the two scales that a step has of a weight in 128x128 blocks.
A line is one of an operand's rows or columns that is not contracted.
"""

from typing import NamedTuple

from ottava.kernels.gemm import hopper_epilogues, hopper_tiles
from ottava.kernels.gemm.hopper_epilogues import Output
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


class Tokens(NamedTuple):
    """The matrix from whose rows an operand is gathered."""

    base: gl.tensor
    pitch: gl.tensor
    columns: gl.tensor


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
def _gather(tokens: Tokens, picks: gl.tensor, live: gl.tensor, left: gl.tensor, buffer: Shared) -> None:
    """Start copying the first `live` of these 64 tokens, from column `left` on, to `buffer`. The rest becomes zero."""
    LAYOUT: gl.constexpr = _copying(gl.num_warps())
    row, column = gl.arange(0, 64, gl.SliceLayout(1, LAYOUT)), gl.arange(0, buffer.shape[1], gl.SliceLayout(0, LAYOUT))
    pointers = hopper.aligned_pointers(hopper.rows_at(tokens.base + left, picks, tokens.pitch), column)
    if (live >= 64) & (left + buffer.shape[1] <= tokens.columns):  # masks would double the instructions of these warps
        pipeline.copy(pointers, None, buffer)
    else:
        pipeline.copy(pointers, (row < live)[:, None] & (column // 8 < (tokens.columns - left) // 8)[None, :], buffer)


@gluon.jit
def _load_b_scales(
    ring: Ring, at: Cursor, b: Side, span: Span, left: gl.tensor, k: gl.tensor, N: gl.tensor, CONFIG: gl.constexpr
) -> None:
    """Start loading the block scales of one step of `b`, from its line `left` on."""
    B: gl.constexpr = CONFIG.b
    buffer = ring.buffers.b_scale.index(at.stage)
    if CONFIG.fine:
        pipeline.send(ring, at, b.scale_lines, [_scale_index(b.scales, span, left, k, B)], buffer)
    else:
        part = gl.arange(0, CONFIG.b_parts, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
        line = left + part * (N // 2 if CONFIG.paired else 128)
        pipeline.copy(b.scales.base + _scale_index(b.scales, span, line, k, B), line < N, buffer)


@gluon.jit
def run(
    ring: Ring, queue: Queue, a: Side, b: Side, tokens: Tokens, output: Output, size: Size, CONFIG: gl.constexpr
) -> None:
    """Fill an item of `ring` for each step of each tile in `queue`, and then any that the tile's epilogue reads.

    `tokens` is 0 unless an operand is gathered.
    """
    A: gl.constexpr = CONFIG.a
    B: gl.constexpr = CONFIG.b
    A_PARTS: gl.constexpr = CONFIG.a_parts
    B_PARTS: gl.constexpr = CONFIG.b_parts
    PICKS: gl.constexpr = gl.SliceLayout(1, _copying(gl.num_warps()))
    stages, at, count, lists = ring.buffers, pipeline.first_to_write(), 0, 0
    gap = size.N // 2 if CONFIG.paired else 128  # between the parts of `b`
    while hopper_tiles.has_tile(queue, count):
        header = hopper_tiles.header_of(queue, count)
        span, steps = hopper_tiles.span_of(header), field(header, STEPS)
        top, left, b_span = field(header, TOP), field(header, COLUMN), hopper_tiles.span_of_b(span, size, CONFIG)
        if CONFIG.gathers and not A.columnwise:
            rows = hopper_tiles.take_list(queue, lists, PICKS), hopper_tiles.take_list(queue, lists + 1, PICKS)
            lists += 2
        for step in range(steps):
            hopper_tiles.ask_for_next(queue, count, steps - step, steps, CONFIG)
            k = step * CONFIG.step
            if CONFIG.gathers and A.columnwise:
                terms = hopper_tiles.take_list(queue, lists, PICKS)
                lists += 1
            pipeline.reserve(ring, at)
            pipeline.expect(ring, at, CONFIG.sent_bytes)
            for part in gl.static_range(B_PARTS):
                line, buffer = left + gap * part, stages.b.index(B_PARTS * at.stage + part)
                if B.gathered:
                    _gather(tokens, terms, span.size - k, line, buffer)
                else:
                    pipeline.send(ring, at, b.tiles, _coordinates(b_span, line, k, size.N, B), buffer)
            for part in gl.static_range(A_PARTS):
                line, buffer = top + 64 * part, stages.a.index(A_PARTS * at.stage + part)
                if not A.gathered:
                    pipeline.send(ring, at, a.tiles, _coordinates(span, line, k, size.M, A), buffer)
                elif A.columnwise:
                    _gather(tokens, terms, span.size - k, line, buffer)
                else:
                    _gather(tokens, rows[part], 64, k, buffer)
            if A.scaled_in_loop:
                index = _scale_index(a.scales, span, top, k, A)
                pipeline.send(ring, at, a.scale_lines, [index], stages.a_scale.index(at.stage))
                _load_b_scales(ring, at, b, b_span, left, k, size.N, CONFIG)
            if CONFIG.copies:
                pipeline.end_copies(ring, at)
            at = pipeline.advance(ring, at)
        hopper_tiles.ask_for_next(queue, count, 0, steps, CONFIG)
        at = hopper_epilogues.send_inputs(ring, at, header, output, CONFIG)
        pipeline.dismiss(queue.headers, count)
        count += 1
