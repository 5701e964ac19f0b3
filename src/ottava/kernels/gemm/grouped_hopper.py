"""The grouped GEMM for Hopper, in Gluon: 16-bit operands, or FP8 with scales per group or per block of 128.

Tile
    128x256 of one group's result. Each step takes 128 bytes of the contraction. One program stays on each
    multiprocessor, and takes every `num_programs`-th tile. A group's last tile is multiplied in full, however few its
    rows: programs that fall out of step stop sharing L2.

Warps
    One producer warp finds the tiles and starts the TMA loads. Two consumer warpgroups multiply (`mainloop`)
    and write the result (`epilogues`). Each owns 128 columns, as two halves of 64 rows; or with an `Epilogue`,
    64 rows, so that gates meet their values.

Shared memory
    A ring of 3 or 4 stages, each one step of both operands with their scales. A header for each tile, which tells the
    consumers where it lies. For a 16-bit result, staging buffers of 64x128 for each consumer.

Who waits for whom
    The producer waits for both consumers to release a stage, and they wait for it to be full. A tile's header is
    written before its first item, so a tile with no steps gets an empty item. Where products are promoted, the
    consumers may also take turns: while one adds a product to its FP32 total, the other's wgmma runs.
"""

import functools
from typing import Any, NamedTuple

from torch import Tensor

from ottava.common.formats import ceil_div
from ottava.kernels import spans
from ottava.kernels.gemm import epilogues
from ottava.kernels.gemm.epilogues import COLUMN, FACTOR, GROUP, LIVE, ROW, STEPS, Output, Slabs, field, slabs_of
from ottava.kernels.gemm.grouped import dimensions, row_tiles, scales_of
from ottava.kernels.gemm.mainloop import Stages, direct_totals, promoted_totals
from ottava.kernels.operands import Epilogue, Form, Fused, Operand, Product, Quantized, data_of
from ottava.kernels.runtime.device import hardware_of
from ottava.kernels.runtime.launch import Launch
from ottava.kernels.sm90 import hopper, pipeline
from ottava.kernels.sm90.hopper import Descriptor, Shared, gl, gluon
from ottava.kernels.sm90.pipeline import Ring
from ottava.kernels.spans import SLAB, Span

HEADERS = gl.constexpr(8)  # more than the producer can run ahead
WARP = gl.constexpr(gl.BlockedLayout([1], [32], [1], [0]))
FLAT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


class Config(NamedTuple):
    """The compile-time half of a launch."""

    a: Form
    b: Form
    step: int  # of the contraction in one stage: 128 bytes
    stages: int
    promote: bool
    accumulate: bool
    staged: bool  # the result leaves through shared memory and TMA
    epilogue: Epilogue | None

    @property
    def paired(self) -> bool:
        """The halves of a tile lie in the two halves of the result."""
        return self.epilogue is not None and self.epilogue.halved and not self.epilogue.gradient

    @property
    def fine(self) -> bool:
        """`b` has a scale for each line and step, as `a` has, not one for each 128x128 block."""
        return self.b.block == (1, 128)

    @property
    def turns(self) -> bool:
        """Strict alternation of the consumers gains 6% with 128x128 scales and loses 3% with 1x128."""
        return self.promote and not self.fine


class Side(NamedTuple):
    """One operand in global memory. A line is one of its rows or columns that is not contracted."""

    tiles: Descriptor
    scale_lines: Descriptor  # of its scales, if each line has its own
    scales: Slabs


class Problem(NamedTuple):
    """The table of the groups, and the size of one group's product. The ragged one of M and K is 0."""

    table: gl.tensor
    experts: gl.tensor
    tiles: gl.tensor  # in all groups
    M: gl.tensor
    N: gl.tensor
    K: gl.tensor


@gluon.jit
def _own_tiles(tiles: gl.tensor) -> gl.tensor:
    """How many of all the tiles fall to this program."""
    return gl.cdiv(tiles - gl.program_id(0), gl.num_programs(0))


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


@gluon.jit
def _produce(ring: Ring, headers: Shared, a: Side, b: Side, problem: Problem, CONFIG: gl.constexpr) -> None:
    A: gl.constexpr = CONFIG.a
    B: gl.constexpr = CONFIG.b
    BYTES: gl.constexpr = (128 + 256) * 128 + (128 * A.scaled_in_loop + 256 * CONFIG.fine) * 4
    table, experts, tiles, M, N, K = problem
    stages, at = ring.buffers, pipeline.first_to_write()
    for count in range(_own_tiles(tiles)):
        tile = gl.program_id(0) + count * gl.num_programs(0)
        span, m, n = spans.of_tile(table, tile, experts, M, gl.cdiv(N, 256), A.columnwise)
        group, top, left = span.group, m * SLAB, n * (128 if CONFIG.paired else 256)
        gap = N // 2 if CONFIG.paired else 128  # between the two halves of `b`
        if A.columnwise:
            b_span, row, live, length = span, group * M + top, M - top, span.size
        else:
            b_span = spans.equal_span(group, K if B.columnwise else N)
            row, live, length = span.start + top, span.size - top, gl.where(group < experts, K, 0)
        factor = 1.0
        if A.scaled_after:
            factor *= gl.load(a.scales.base + span.first_slab * a.scales.slab_stride, length > 0, 0.0)
        if B.scaled_after:
            factor *= gl.load(b.scales.base + b_span.first_slab * b.scales.slab_stride, length > 0, 0.0)

        i, slab = gl.arange(0, 8, WARP), span.first_slab + m
        header = gl.where(i == ROW, row, gl.where(i == COLUMN, left, gl.where(i == LIVE, live, slab)))
        header = gl.where(i == FACTOR, gl.cast(factor, gl.int32, bitcast=True), gl.where(i == GROUP, group, header))
        pipeline.post(headers.index(count % HEADERS), gl.where(i == STEPS, gl.cdiv(length, CONFIG.step), header))
        if length == 0:
            pipeline.skip(ring, at)
            at = pipeline.advance(ring, at)

        for k in range(0, length, CONFIG.step):
            if B.scaled_in_loop and not CONFIG.fine:  # two scales are too few for TMA
                line = left + gl.arange(0, 2, WARP) * gap
                scale = gl.load(b.scales.base + _scale_index(b.scales, b_span, line, k, B), line < N)
            pipeline.reserve(ring, at)
            if B.scaled_in_loop and not CONFIG.fine:
                pipeline.post(stages.b_scale.index(at.stage), scale)
            pipeline.expect(ring, at, BYTES)
            for half in gl.static_range(2):
                line_of_a, buffer = top + 64 * half, stages.a.index(2 * at.stage + half)
                pipeline.send(ring, at, a.tiles, _coordinates(span, line_of_a, k, M, A), buffer)
                line_of_b, buffer = left + gap * half, stages.b.index(2 * at.stage + half)
                pipeline.send(ring, at, b.tiles, _coordinates(b_span, line_of_b, k, N, B), buffer)
            if A.scaled_in_loop:
                index = _scale_index(a.scales, span, top, k, A)
                pipeline.send(ring, at, a.scale_lines, [index], stages.a_scale.index(at.stage))
            if CONFIG.fine:
                index = _scale_index(b.scales, b_span, left, k, B)
                pipeline.send(ring, at, b.scale_lines, [index], stages.b_scale.index(at.stage))
            at = pipeline.advance(ring, at)


@gluon.jit
def _consume(
    ring: Ring,
    headers: Shared,
    output: Output,
    fusion: epilogues.Fusion,
    tiles: gl.tensor,
    SIDE: gl.constexpr,
    CONFIG: gl.constexpr,
) -> None:
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, CONFIG.step // 4])
    if CONFIG.turns and SIDE == 1:
        pipeline.pass_turn(SIDE)
    at = pipeline.first_to_read()
    for count in range(_own_tiles(tiles)):
        pipeline.wait(ring, at)
        header = headers.index(count % HEADERS)
        steps, zeros = field(header, STEPS), gl.zeros([64, 128], gl.float32, MMA)
        if steps == 0:
            pipeline.release(ring, at)
            at = pipeline.advance(ring, at)
        if CONFIG.promote:
            totals, at = promoted_totals(ring, at, steps, zeros, SIDE, CONFIG)
        else:
            totals, at = direct_totals(ring, at, steps, zeros, SIDE, CONFIG)
        epilogues.finish(totals, header, output, fusion, SIDE, CONFIG)
    pipeline.drain()
    if CONFIG.turns and SIDE == 0:  # take the last turn, so that the barrier ends as it began
        pipeline.await_turn(SIDE)


@gluon.jit(do_not_specialize=["experts", "M", "K", "rows", "slot", "stride"])
def grouped_gemm_hopper_kernel(
    a: Descriptor,
    b: Descriptor,
    a_scales: Descriptor,
    b_scales: Descriptor,
    target: Descriptor,
    a_scale: gl.tuple,
    b_scale: gl.tuple,
    out: gl.tensor,
    pitch: gl.tensor,
    bias: gl.tensor,
    table: gl.tensor,
    experts: gl.tensor,
    M: gl.tensor,
    N: gl.tensor,
    K: gl.tensor,
    plain: Descriptor,
    operands: gl.tuple,
    rows: gl.tensor,
    slot: gl.tensor,
    stride: gl.tensor,
    CONFIG: gl.constexpr,
) -> None:
    """Arguments that a configuration does not use are 0. Those after `K` are `epilogues.arguments`."""
    STAGES: gl.constexpr = CONFIG.stages
    SCALES: gl.constexpr = gl.NVMMASharedLayout(0, 32, 1)
    stages = Stages(
        pipeline.tile_buffers(a, 2 * STAGES),
        pipeline.tile_buffers(b, 2 * STAGES),
        gl.allocate_shared_memory(gl.float32, [STAGES, 128], SCALES),
        gl.allocate_shared_memory(gl.float32, [STAGES, 256 if CONFIG.fine else 2], SCALES if CONFIG.fine else FLAT),
    )
    headers = gl.allocate_shared_memory(gl.int32, [HEADERS, 8], FLAT)
    ring = pipeline.make_ring(stages, STAGES, WRITERS=1, READERS=2)
    staging: gl.tuple = 0
    if CONFIG.staged:
        staging = pipeline.tile_buffers(target, 5 - STAGES), pipeline.tile_buffers(target, 5 - STAGES)
    if CONFIG.a.columnwise:
        down = experts * gl.cdiv(M, SLAB)
    else:
        tail = spans.of_group(table, experts, 0)
        down = tail.first_slab + gl.cdiv(tail.size, SLAB)
    tiles = down * gl.cdiv(N, 256)
    left, right = Side(a, a_scales, slabs_of(a_scale)), Side(b, b_scales, slabs_of(b_scale))
    output = Output(target, out, pitch, N, bias, experts, staging)
    fusion = 0 if CONFIG.epilogue is None else epilogues.fusion_of(plain, operands, rows, slot, stride)
    gl.warp_specialize(
        [
            (_consume, (ring, headers, output, fusion, tiles, gl.constexpr(0), CONFIG)),
            (_consume, (ring, headers, output, fusion, tiles, gl.constexpr(1), CONFIG)),
            (_produce, (ring, headers, left, right, Problem(table, experts, tiles, M, N, K), CONFIG)),
        ],
        [4, 1],
        [240, 24] if CONFIG.fine else [232, 40],
    )


def config_for(
    a: Form, b: Form, itemsize: int, promote: bool, accumulate: bool, out_itemsize: int, epilogue: Epilogue | None
) -> Config:
    """1x128 scales on `b` leave no room for a fourth stage, so the result gets a second buffer."""
    promote = itemsize == 1 and (promote or a.scaled_in_loop)
    stages = 3 if b.block == (1, 128) else 4
    return Config(a, b, 128 // itemsize, stages, promote, accumulate, out_itemsize == 2 and not accumulate, epilogue)


@functools.cache
def _launch(*problem: Any) -> tuple[Launch, Config]:
    config = config_for(*problem)
    return Launch(grouped_gemm_hopper_kernel, CONFIG=config, num_warps=4), config


def _tiles(x: Operand, form: Form, lines: int, step: int) -> Any:
    """A descriptor of an operand, for tiles of `lines` by `step` of the contraction."""
    if isinstance(x, Quantized):
        slabs, height, width = x.data.shape
        return hopper.describe(x.data, (slabs * height, width), (x.data.stride(1), 1), (lines, step))
    return hopper.describe_rows(x.T, step, lines) if form.columnwise else hopper.describe_matrix(x, lines, step)


def _scale_lines(x: Operand, lines: int) -> Any:
    """A descriptor of all the scales of `x` as one vector, from which each step loads those of `lines` lines."""
    assert isinstance(x, Quantized)
    length = 1 + sum((size - 1) * stride for size, stride in zip(x.scale.shape, x.scale.stride()))
    return hopper.describe(x.scale, (length,), (1,), (lines,))


def gemm(product: Product, out: Tensor, accumulate: bool, fused: Fused | None = None) -> None:
    """Write every group's product to `out`, or with `accumulate` add it. Microscaled operands must be decoded.

    If the epilogue takes a gradient, `out` is not written: it holds the activation's input.
    """
    (a_form, b_form), groups = product.forms, product.groups
    assert groups is not None
    a, b, size, epilogue = product.a, product.b, dimensions(product), None if fused is None else fused.epilogue
    launch, config = _launch(a_form, b_form, data_of(a).itemsize, product.promote, accumulate, out.itemsize, epilogue)
    launch(
        out.device,
        (min(hardware_of(out.device).processors, row_tiles(product, size) * ceil_div(size.n, 256)),),
        _tiles(a, a_form, 64, config.step),
        _tiles(b, b_form, 128, config.step),
        _scale_lines(a, 128) if a_form.scaled_in_loop else 0,
        _scale_lines(b, 256) if config.fine else 0,
        hopper.describe_rows(out, 64, 128) if config.staged else 0,
        scales_of(a, a_form),
        scales_of(b, b_form),
        out,
        out.stride(0),
        0 if product.bias is None else product.bias,
        groups.table,
        groups.experts,
        *size,
        *((0,) * 5 if fused is None else epilogues.arguments(fused, groups)),
    )
