"""The grouped GEMM for Hopper, in Gluon: 16-bit operands, or FP8 with scales per group or per block of 128.

One persistent block per SM computes 128x256 tiles. A producer warp schedules them and fills a ring of shared-memory
stages by TMA. Two consumer warpgroups own 128 columns each, as two 64-row halves. While one promotes a product into
its FP32 total, the other's wgmma runs. With an `Epilogue` they own 64 rows each, so that gates meet their values.

A group's last tile is multiplied in full, however few its rows: blocks that fall out of step stop sharing L2.
"""

import functools
from typing import Any, NamedTuple

from torch import Tensor

from ottava.common.formats import ceil_div
from ottava.kernels import grouped_epilogue as epilogues
from ottava.kernels import groups, hopper, spans
from ottava.kernels.device import hardware_of
from ottava.kernels.grouped_epilogue import COLUMN, FACTOR, GROUP, LIVE, ROW, STEPS, field
from ottava.kernels.grouped_gemm import dimensions
from ottava.kernels.groups import Epilogue, Form, Fused, Grouped, Groups, form_of
from ottava.kernels.hopper import Descriptor, Shared, gl, gluon, mbarrier
from ottava.kernels.launch import Launch, strided
from ottava.kernels.spans import SLAB

HEADERS = gl.constexpr(8)  # more than the producer can run ahead
WARP = gl.constexpr(gl.BlockedLayout([1], [32], [1], [0]))
FLAT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


class Config(NamedTuple):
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


class Ring(NamedTuple):
    """Shared memory. Stage s holds the two halves of each operand's tile at 2s and 2s + 1."""

    a: Shared
    b: Shared
    a_scale: Shared
    b_scale: Shared
    headers: Shared
    full: Shared
    empty: Shared


@gluon.jit
def _advance(ring: Ring, stage: gl.tensor, phase: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    wrap = stage == ring.full.shape[0] - 1
    return gl.where(wrap, 0, stage + 1), phase ^ wrap


@gluon.jit
def _fetch(
    source: Descriptor,
    span: gl.tuple,
    line: gl.tensor,
    k: gl.tensor,
    lines: gl.tensor,
    full: Shared,
    target: Shared,
    FORM: gl.constexpr,
) -> None:
    if FORM.slabbed and FORM.columnwise:
        hopper.tma_load(source, [(span[3] + k // SLAB) * lines + line, k % SLAB], full, target)
    elif FORM.columnwise:
        hopper.tma_load(source, hopper.ragged(span[1] + k, span[1] + span[2], line), full, target)
    else:
        hopper.tma_load(source, [(span[3] * SLAB if FORM.slabbed else span[1]) + line, k], full, target)


@gluon.jit
def _scale_index(scale: gl.tuple, span: gl.tuple, line: gl.tensor, k: gl.tensor, FORM: gl.constexpr) -> gl.tensor:
    if FORM.columnwise:
        index = (span[3] + k // SLAB) * scale[1] + line // FORM.block[0] * scale[2]
    else:
        index = (span[3] + line // SLAB) * scale[1] + k // 128 * scale[3]
    return index


@gluon.jit
def _produce(ring: Ring, sources: gl.tuple, scales: gl.tuple, problem: gl.tuple, CONFIG: gl.constexpr) -> None:
    A: gl.constexpr = CONFIG.a
    B: gl.constexpr = CONFIG.b
    table, experts, tiles, M, N, K = problem
    stage, phase = 0, 1
    for count in range(gl.cdiv(tiles - gl.program_id(0), gl.num_programs(0))):
        tile = gl.program_id(0) + count * gl.num_programs(0)
        span, m, n = spans.of_tile(table, tile, experts, M, gl.cdiv(N, 256), A.columnwise)
        group, top, left = span[0], m * SLAB, n * (128 if CONFIG.paired else 256)
        gap = N // 2 if CONFIG.paired else 128
        if A.columnwise:
            b_span, row, live, length = span, group * M + top, M - top, span[2]
        else:
            b_span = spans.equal_span(group, K if B.columnwise else N)
            row, live, length = span[1] + top, span[2] - top, gl.where(group < experts, K, 0)
        factor = 1.0
        if A.scaled_after:
            factor *= gl.load(scales[0][0] + span[3] * scales[0][1], length > 0, 0.0)
        if B.scaled_after:
            factor *= gl.load(scales[1][0] + b_span[3] * scales[1][1], length > 0, 0.0)
        at = gl.arange(0, 8, WARP)
        header = gl.where(at == ROW, row, gl.where(at == COLUMN, left, gl.where(at == LIVE, live, span[3] + m)))
        header = gl.where(at == FACTOR, gl.cast(factor, gl.int32, bitcast=True), gl.where(at == GROUP, group, header))
        ring.headers.index(count % HEADERS).store(gl.where(at == STEPS, gl.cdiv(length, CONFIG.step), header))
        if length == 0:  # an empty stage hands the header over
            mbarrier.wait(ring.empty.index(stage), phase)
            mbarrier.arrive(ring.full.index(stage))
            stage, phase = _advance(ring, stage, phase)
        for k in range(0, length, CONFIG.step):
            full = ring.full.index(stage)
            if B.scaled_in_loop and not CONFIG.fine:
                line = left + gl.arange(0, 2, WARP) * gap
                scale = gl.load(scales[1][0] + _scale_index(scales[1], b_span, line, k, B), line < N)
            mbarrier.wait(ring.empty.index(stage), phase)
            if B.scaled_in_loop and not CONFIG.fine:
                ring.b_scale.index(stage).store(scale)
            mbarrier.expect(full, (128 + 256) * 128 + (128 * A.scaled_in_loop + 256 * CONFIG.fine) * 4)
            for half in gl.static_range(2):
                _fetch(sources[0], span, top + 64 * half, k, M, full, ring.a.index(2 * stage + half), A)
                _fetch(sources[1], b_span, left + gap * half, k, N, full, ring.b.index(2 * stage + half), B)
            if A.scaled_in_loop:
                hopper.tma_load(sources[2], [_scale_index(scales[0], span, top, k, A)], full, ring.a_scale.index(stage))
            if CONFIG.fine:
                index = _scale_index(scales[1], b_span, left, k, B)
                hopper.tma_load(sources[3], [index], full, ring.b_scale.index(stage))
            stage, phase = _advance(ring, stage, phase)


@gluon.jit
def _half(ring: Ring, index: gl.tensor, RIGHT: gl.constexpr, CONFIG: gl.constexpr) -> Shared:
    """As wgmma wants it: lines by steps on the left, steps by lines on the right."""
    FORM: gl.constexpr = CONFIG.b if RIGHT else CONFIG.a
    TRANSPOSED: gl.constexpr = FORM.columnwise and not FORM.slabbed
    tile = (ring.b if RIGHT else ring.a).index(index)
    if TRANSPOSED:
        tile = tile.reshape([tile.shape[2], tile.shape[3]])
    if TRANSPOSED != RIGHT:
        tile = tile.permute((1, 0))
    return tile


@gluon.constexpr_function
def _quarter(side: int, index: int, config: Config) -> tuple[int, int]:
    """Which halves of `a` and `b` make a consumer's first or second product."""
    return (index, side) if config.epilogue is None else (side, index)


@gluon.jit
def _operands(ring: Ring, stage: gl.tensor, QUARTER: gl.constexpr, CONFIG: gl.constexpr) -> gl.tuple:
    return _half(ring, 2 * stage + QUARTER[0], False, CONFIG), _half(ring, 2 * stage + QUARTER[1], True, CONFIG)


@gluon.jit
def _scales(ring: Ring, stage: gl.tensor, QUARTER: gl.constexpr, MMA: gl.constexpr, CONFIG: gl.constexpr) -> gl.tuple:
    """Those of a product's rows, and of its columns."""
    WIDTH: gl.constexpr = ring.b_scale.shape[1] // 2
    if CONFIG.a.scaled_in_loop:
        rows = ring.a_scale.index(stage).slice(64 * QUARTER[0], 64).load(gl.SliceLayout(1, MMA))[:, None]
        columns = ring.b_scale.index(stage).slice(WIDTH * QUARTER[1], WIDTH).load(gl.SliceLayout(0, MMA))[None, :]
    else:
        rows = gl.full([1, 1], 1.0, gl.float32, MMA)
        columns = rows
    return rows, columns


@gluon.jit
def _turn(OP: gl.constexpr, SIDE: gl.constexpr, CONFIG: gl.constexpr) -> None:
    """Wait for ("sync") or grant ("arrive") a consumer's turn."""
    if CONFIG.turns:
        hopper.named_barrier(OP, 8 + SIDE)


@gluon.jit
def _multiply(a: Shared, b: Shared, product: gl.tensor, SIDE: gl.constexpr, CONFIG: gl.constexpr) -> gl.tensor:
    _turn("sync", SIDE, CONFIG)
    pending = hopper.mma(a, b, product, use_acc=False, is_async=True)
    _turn("arrive", 1 - SIDE, CONFIG)
    return pending


@gluon.jit
def _promote(total: gl.tensor, product: gl.tensor, row_scale: gl.tensor, column_scale: gl.tensor) -> gl.tensor:
    if column_scale.shape[1] == 1:
        row_scale *= column_scale
    else:
        product *= column_scale
    return hopper.pinned_fma(product, row_scale, total)


@gluon.jit
def _promoted_totals(
    ring: Ring, cursor: gl.tuple, zeros: gl.tensor, SIDE: gl.constexpr, CONFIG: gl.constexpr
) -> gl.tuple:
    """Each step's product starts afresh, and is scaled into the totals. The first stage has arrived."""
    MMA: gl.constexpr = zeros.type.layout
    FIRST: gl.constexpr = _quarter(SIDE, 0, CONFIG)
    SECOND: gl.constexpr = _quarter(SIDE, 1, CONFIG)
    stage, phase, steps = cursor
    product, first, second = zeros, zeros, zeros
    for step in range(steps):
        empty = ring.empty.index(stage)
        pending = _multiply(*_operands(ring, stage, FIRST, CONFIG), product, SIDE, CONFIG)
        scales = _scales(ring, stage, FIRST, MMA, CONFIG), _scales(ring, stage, SECOND, MMA, CONFIG)
        if CONFIG.a.scaled_in_loop:
            hopper.hand_over()  # the scales lay in the stage; the wgmma hides this wait
        product = hopper.mma_wait(0, [pending])
        first = _promote(first, product, *scales[0])
        pending = _multiply(*_operands(ring, stage, SECOND, CONFIG), product, SIDE, CONFIG)
        stage, phase = _advance(ring, stage, phase)
        mbarrier.wait(ring.full.index(stage), phase, step + 1 < steps)  # hidden behind the wgmma
        product = hopper.mma_wait(0, [pending])
        mbarrier.arrive(empty)
        second = _promote(second, product, *scales[1])
    return first, second, stage, phase


@gluon.jit
def _direct_totals(
    ring: Ring, cursor: gl.tuple, zeros: gl.tensor, SIDE: gl.constexpr, CONFIG: gl.constexpr
) -> gl.tuple:
    """The same where the tensor cores keep the totals. The other consumer's wgmma covers the wait for this one's."""
    stage, phase, steps = cursor
    first, second = zeros, zeros
    for step in range(steps):
        empty = ring.empty.index(stage)
        one = hopper.mma(*_operands(ring, stage, _quarter(SIDE, 0, CONFIG), CONFIG), first, is_async=True)
        two = hopper.mma(*_operands(ring, stage, _quarter(SIDE, 1, CONFIG), CONFIG), second, is_async=True)
        stage, phase = _advance(ring, stage, phase)
        mbarrier.wait(ring.full.index(stage), phase, step + 1 < steps)
        first, second = hopper.mma_wait(0, [one, two])
        mbarrier.arrive(empty)
    return first, second, stage, phase


@gluon.jit
def _consume(
    ring: Ring, result: gl.tuple, ends: gl.tuple, tiles: gl.tensor, SIDE: gl.constexpr, CONFIG: gl.constexpr
) -> None:
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, CONFIG.step // 4])
    if SIDE == 1:
        _turn("arrive", 0, CONFIG)
    stage, phase = 0, 0
    for count in range(gl.cdiv(tiles - gl.program_id(0), gl.num_programs(0))):
        mbarrier.wait(ring.full.index(stage), phase)
        header = ring.headers.index(count % HEADERS)
        steps, zeros = field(header, STEPS), gl.zeros([64, 128], gl.float32, MMA)
        if steps == 0:
            mbarrier.arrive(ring.empty.index(stage))
            stage, phase = _advance(ring, stage, phase)
        if CONFIG.promote:
            first, second, stage, phase = _promoted_totals(ring, (stage, phase, steps), zeros, SIDE, CONFIG)
        else:
            first, second, stage, phase = _direct_totals(ring, (stage, phase, steps), zeros, SIDE, CONFIG)
        epilogues.finish((first, second), header, result, ends, SIDE, CONFIG)
    hopper.tma_store_wait(0)
    if SIDE == 0:
        _turn("sync", 0, CONFIG)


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
    """Arguments that a configuration does not use are 0. Those after `K` are the epilogue's."""
    STAGES: gl.constexpr = CONFIG.stages
    SCALES: gl.constexpr = gl.NVMMASharedLayout(0, 32, 1)
    ring = Ring(
        gl.allocate_shared_memory(a.dtype, [2 * STAGES] + a.block_shape, a.layout),
        gl.allocate_shared_memory(b.dtype, [2 * STAGES] + b.block_shape, b.layout),
        gl.allocate_shared_memory(gl.float32, [STAGES, 128], SCALES),
        gl.allocate_shared_memory(gl.float32, [STAGES, 256 if CONFIG.fine else 2], SCALES if CONFIG.fine else FLAT),
        gl.allocate_shared_memory(gl.int32, [HEADERS, 8], FLAT),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
    )
    left, right = 0, 0
    if CONFIG.staged:
        left = gl.allocate_shared_memory(target.dtype, [5 - STAGES, 1, 1, 64, 128], target.layout)
        right = gl.allocate_shared_memory(target.dtype, [5 - STAGES, 1, 1, 64, 128], target.layout)
    for stage in gl.static_range(STAGES):
        mbarrier.init(ring.full.index(stage), 1)
        mbarrier.init(ring.empty.index(stage), 2)
    hopper.fence()
    if CONFIG.a.columnwise:
        down = experts * gl.cdiv(M, SLAB)
    else:
        tail = spans.of_group(table, experts, 0)
        down = tail[3] + gl.cdiv(tail[2], SLAB)
    tiles, result = down * gl.cdiv(N, 256), (target, out, pitch, N, bias, experts, (left, right))
    ends = plain, operands, rows, slot, stride
    gl.warp_specialize([
        (_consume, (ring, result, ends, tiles, gl.constexpr(0), CONFIG)),
        (_consume, (ring, result, ends, tiles, gl.constexpr(1), CONFIG)),
        (_produce, (ring, (a, b, a_scales, b_scales), (a_scale, b_scale), (table, experts, tiles, M, N, K), CONFIG)),
    ], [4, 1], [240, 24] if CONFIG.fine else [232, 40])  # fmt: skip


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


def _tiles(x: Grouped, lines: int, step: int) -> Any:
    data = x.data
    if x.scheme is not None:
        slabs, height, width = data.shape
        return hopper.describe(data, (slabs * height, width), (width, 1), (lines, step))
    if x.columnwise:
        return hopper.describe_rows(data, step, lines)
    return hopper.describe_matrix(data, lines, step)


def _scale_lines(scale: Any, lines: int) -> Any:
    return hopper.describe(scale, (scale.numel(),), (1,), (lines,))


def gemm(
    a: Grouped,
    b: Grouped,
    layout: Groups,
    out: Tensor,
    bias: Tensor | None,
    promote: bool,
    accumulate: bool,
    fused: Fused | None = None,
) -> None:
    """If the epilogue takes a gradient, `out` is not written: it holds the activation's input."""
    forms, (m, n, k) = (form_of(x.scheme, x.columnwise) for x in (a, b)), dimensions(a, b, layout.experts)
    launch, config = _launch(
        *forms, a.data.element_size(), promote, accumulate, out.element_size(), fused and fused.epilogue
    )
    down = layout.experts * ceil_div(m, groups.SLAB) if a.columnwise else layout.slabs
    launch(
        out.device,
        (min(hardware_of(out.device).processors, down * ceil_div(n, 256)),),
        _tiles(a, 64, config.step),
        _tiles(b, 128, config.step),
        _scale_lines(a.scale, 128) if config.a.scaled_in_loop else 0,
        _scale_lines(b.scale, 256) if config.fine else 0,
        hopper.describe_rows(out, 64, 128) if config.staged else 0,
        *(0 if x.scale is None else strided(x.scale) for x in (a, b)),
        out,
        out.stride(0),
        0 if bias is None else bias,
        layout.table,
        layout.experts,
        m,
        n,
        k,
        *((0,) * 5 if fused is None else epilogues.arguments(fused, layout)),
    )
