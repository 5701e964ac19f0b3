"""The inner loops of `hopper_gemm`: how one consumer warpgroup multiplies the stages of a tile.

A consumer keeps two FP32 totals of `[64, 128]`. Each is the product of one half of `a`'s tile and one half of `b`'s.
"""

from typing import Any, NamedTuple

from ottava.kernels.sm90 import hopper, pipeline
from ottava.kernels.sm90.hopper import Descriptor, Shared, gl, gluon
from ottava.kernels.sm90.pipeline import Cursor, Ring


class Stages(NamedTuple):
    """The buffers of the ring. Stage s holds the two halves of each operand's tile at 2s and 2s + 1."""

    a: Shared  # `[2 * stages, 64, step]`; the last two axes are swapped for a columnwise 16-bit matrix
    b: Shared  # `[2 * stages, 128, step]`, likewise
    a_scale: Shared  # `[stages, 128]`
    b_scale: Shared  # `[stages, 256]` for blocks of 1x128, else `[stages, 2]`
    whole_b: Shared


class Totals(NamedTuple):
    first: gl.tensor
    second: gl.tensor


class Scales(NamedTuple):
    """Those of one product in one step."""

    rows: gl.tensor  # `[64, 1]`
    columns: gl.tensor  # `[1, 1]`, or `[1, 128]` for blocks of 1x128


@gluon.constexpr_function
def _a_half(side: int, total: int, config: Any) -> int:
    """The half of `a` that makes a consumer's total 0 or 1. With an epilogue a consumer owns rows, else columns."""
    return side if config.by_rows else total


@gluon.constexpr_function
def _b_half(side: int, total: int, config: Any) -> int:
    """The half of `b` that makes a consumer's total 0 or 1."""
    return 0 if config.pingpong else total if config.by_rows else side


@gluon.jit
def make_stages(a: Descriptor, b: Descriptor, CONFIG: gl.constexpr) -> Stages:
    """New shared memory for the ring, given the descriptors of half a tile of each operand."""
    STAGES: gl.constexpr = CONFIG.stages
    BY_TMA: gl.constexpr = gl.NVMMASharedLayout(0, 32, 1)
    a_tiles, b_tiles = pipeline.tile_buffers(a, 2 * STAGES), pipeline.tile_buffers(b, CONFIG.halves * STAGES)
    a_scale, b_scale, whole_b = 0, 0, 0
    if CONFIG.a.scaled_in_loop:
        a_scale = gl.allocate_shared_memory(gl.float32, [STAGES, 128], BY_TMA)
    if CONFIG.fine:
        b_scale = gl.allocate_shared_memory(gl.float32, [STAGES, CONFIG.width], BY_TMA)
    elif CONFIG.b.scaled_in_loop:
        b_scale = gl.allocate_shared_memory(gl.float32, [STAGES, CONFIG.halves], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    if CONFIG.wide:
        if CONFIG.b.columnwise and not CONFIG.b.slabbed:
            whole_b = hopper.reinterpreted(b_tiles, b.dtype, [STAGES, CONFIG.step, 256], b_tiles.layout)
        else:
            whole_b = hopper.reinterpreted(b_tiles, b.dtype, [STAGES, 256, CONFIG.step], b_tiles.layout)
    return Stages(a_tiles, b_tiles, a_scale, b_scale, whole_b)


@gluon.jit
def _wait(ring: Ring, at: Cursor, wanted: gl.tensor, CONFIG: gl.constexpr) -> None:
    """Wait until wgmma may read an item, if it is `wanted`."""
    if CONFIG.gathers and CONFIG.fence:
        pipeline.wait_for_copies(ring, at, wanted)
    else:
        pipeline.wait(ring, at, wanted)


@gluon.jit
def _oriented(tile: Shared, FORM: gl.constexpr, RIGHT: gl.constexpr) -> Shared:
    """Half a tile as wgmma takes it: `[lines, step]` on the left, and `[step, lines]` on the `RIGHT`."""
    TRANSPOSED: gl.constexpr = FORM.columnwise and not FORM.slabbed
    if TRANSPOSED != RIGHT:
        tile = tile.permute((1, 0))
    return tile


@gluon.jit
def _operands(ring: Ring, at: Cursor, SIDE: gl.constexpr, TOTAL: gl.constexpr, CONFIG: gl.constexpr) -> gl.tuple:
    """The `[64, step]` and `[step, 128]` in a stage whose product belongs to a consumer's total 0 or 1."""
    A: gl.constexpr = CONFIG.a
    B: gl.constexpr = CONFIG.b
    a = _oriented(ring.buffers.a.index(2 * at.stage + _a_half(SIDE, TOTAL, CONFIG)), A, False)
    b = _oriented(ring.buffers.b.index(CONFIG.halves * at.stage + _b_half(SIDE, TOTAL, CONFIG)), B, True)
    return a, b


@gluon.jit
def _scale_buffers(ring: Ring, at: Cursor, SIDE: gl.constexpr, TOTAL: gl.constexpr, CONFIG: gl.constexpr) -> gl.tuple:
    """Where a stage has the scales of those `_operands`: `[64]`, and `[1]` or `[128]`."""
    WIDTH: gl.constexpr = ring.buffers.b_scale.shape[1] // CONFIG.halves
    rows = ring.buffers.a_scale.index(at.stage).slice(64 * _a_half(SIDE, TOTAL, CONFIG), 64)
    return rows, ring.buffers.b_scale.index(at.stage).slice(WIDTH * _b_half(SIDE, TOTAL, CONFIG), WIDTH)


@gluon.jit
def _scales(ring: Ring, at: Cursor, MMA: gl.constexpr, SIDE: gl.constexpr, CONFIG: gl.constexpr) -> gl.tuple:
    """The `Scales` of a stage's first product and of its second. They are 1 unless the operands have blocks."""
    if CONFIG.a.scaled_in_loop:
        ROWS: gl.constexpr = gl.SliceLayout(1, MMA)
        COLUMNS: gl.constexpr = gl.SliceLayout(0, MMA)
        buffers = _scale_buffers(ring, at, SIDE, 0, CONFIG) + _scale_buffers(ring, at, SIDE, 1, CONFIG)
        rows, columns, next_rows, next_columns = pipeline.read_all(buffers, (ROWS, COLUMNS, ROWS, COLUMNS))
        return Scales(rows[:, None], columns[None, :]), Scales(next_rows[:, None], next_columns[None, :])
    else:
        one = gl.full([1, 1], 1.0, gl.float32, MMA)
        return Scales(one, one), Scales(one, one)


@gluon.jit
def _multiply(a: Shared, b: Shared, registers: gl.tensor, SIDE: gl.constexpr, CONFIG: gl.constexpr) -> gl.tensor:
    """`a @ b` in flight, into the `registers` of an earlier product."""
    if CONFIG.turns:
        pipeline.await_turn(SIDE)
    in_flight = hopper.mma(a, b, registers, use_acc=False, is_async=True)
    if CONFIG.turns:
        pipeline.pass_turn(SIDE)
    return in_flight


@gluon.jit
def _promote(total: gl.tensor, product: gl.tensor, scales: Scales) -> gl.tensor:
    """`total` plus the scaled `product`, added in FP32."""
    row_scale = scales.rows
    if scales.columns.shape[1] == 1:
        row_scale *= scales.columns
    else:
        product *= scales.columns
    return hopper.pinned_fma(product, row_scale, total)


@gluon.jit
def _promoted_totals(
    ring: Ring, at: Cursor, steps: gl.tensor, zeros: gl.tensor, SIDE: gl.constexpr, CONFIG: gl.constexpr
) -> tuple[Totals, Cursor]:
    """The totals of `steps` items from `at` on, of which the first has arrived, and the cursor after them.

    Each step's product starts afresh, and is scaled into the totals.
    """
    MMA: gl.constexpr = zeros.type.layout
    product, first, second = zeros, zeros, zeros
    for step in range(steps):
        current = at
        in_flight = _multiply(*_operands(ring, current, SIDE, 0, CONFIG), product, SIDE, CONFIG)
        first_scales, second_scales = _scales(ring, current, MMA, SIDE, CONFIG)  # behind the wgmma
        product = hopper.mma_wait(0, [in_flight])
        first = _promote(first, product, first_scales)
        in_flight = _multiply(*_operands(ring, current, SIDE, 1, CONFIG), product, SIDE, CONFIG)
        at = pipeline.advance(ring, current)
        pipeline.wait(ring, at, step + 1 < steps)  # behind the wgmma too
        product = hopper.mma_wait(0, [in_flight])
        pipeline.release(ring, current)
        second = _promote(second, product, second_scales)
    return Totals(first, second), at


@gluon.jit
def _direct_totals(
    ring: Ring, at: Cursor, steps: gl.tensor, zeros: gl.tensor, SIDE: gl.constexpr, CONFIG: gl.constexpr
) -> tuple[Totals, Cursor]:
    """Like `_promoted_totals`, but the tensor cores keep the totals. The other consumer's wgmma covers the wait."""
    first, second = zeros, zeros
    for step in range(steps):
        current = at
        one = hopper.mma(*_operands(ring, current, SIDE, 0, CONFIG), first, is_async=True)
        two = hopper.mma(*_operands(ring, current, SIDE, 1, CONFIG), second, is_async=True)
        at = pipeline.advance(ring, current)
        _wait(ring, at, step + 1 < steps, CONFIG)
        first, second = hopper.mma_wait(0, [one, two])
        pipeline.release(ring, current)
    return Totals(first, second), at


@gluon.jit
def _wide_totals(
    ring: Ring, at: Cursor, steps: gl.tensor, zeros: gl.tensor, SIDE: gl.constexpr, CONFIG: gl.constexpr
) -> tuple[Totals, Cursor]:
    """Like `_promoted_totals`, but the tensor cores keep the totals. The other consumer's wgmma covers the wait."""
    A: gl.constexpr = CONFIG.a
    B: gl.constexpr = CONFIG.b
    both = gl.zeros([64, 256], gl.float32, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 256, CONFIG.step // 4]))
    for step in range(steps):
        current = at
        a = _oriented(ring.buffers.a.index(2 * at.stage + SIDE), A, False)
        in_flight = hopper.mma(a, _oriented(ring.buffers.whole_b.index(at.stage), B, True), both, is_async=True)
        at = pipeline.advance(ring, current)
        _wait(ring, at, step + 1 < steps, CONFIG)
        both = hopper.mma_wait(0, [in_flight])
        pipeline.release(ring, current)
    first, second = both.reshape([64, 2, 128]).permute(0, 2, 1).split()
    MMA: gl.constexpr = zeros.type.layout
    return Totals(gl.convert_layout(first, MMA, assert_trivial=True), gl.convert_layout(second, MMA, assert_trivial=True)), at


@gluon.jit
def _lagging_totals(
    ring: Ring, at: Cursor, steps: gl.tensor, zeros: gl.tensor, SIDE: gl.constexpr, CONFIG: gl.constexpr
) -> tuple[Totals, Cursor]:
    first, second, previous = zeros, zeros, at
    for step in range(steps):
        one = hopper.mma(*_operands(ring, at, SIDE, 0, CONFIG), first, is_async=True)
        two = hopper.mma(*_operands(ring, at, SIDE, 1, CONFIG), second, is_async=True)
        first, second = hopper.mma_wait(2, [one, two])
        if step > 0:
            pipeline.release(ring, previous)
        previous = at
        at = pipeline.advance(ring, at)
        _wait(ring, at, step + 1 < steps, CONFIG)
    first, second = hopper.mma_wait(0, [first, second])
    if steps > 0:
        pipeline.release(ring, previous)
    return Totals(first, second), at


@gluon.jit
def pass_over(ring: Ring, at: Cursor, steps: gl.tensor, SIDE: gl.constexpr, CONFIG: gl.constexpr) -> Cursor:
    """Release `steps` items without multiplying them, and return the cursor after them."""
    for _ in range(steps):
        pipeline.wait(ring, at)
        pipeline.dismiss(ring, at)
        for _turn in gl.static_range(gl.constexpr(2 * CONFIG.turns)):
            pipeline.await_turn(SIDE)
            pipeline.pass_turn(SIDE)
        at = pipeline.advance(ring, at)
    return at


@gluon.jit
def multiply(
    ring: Ring, at: Cursor, steps: gl.tensor, header, output, SIDE: gl.constexpr, CONFIG: gl.constexpr
) -> tuple[Totals, Cursor]:
    """This consumer's totals of `steps` items from `at` on, and the cursor after them."""
    zeros = gl.zeros([64, 128], gl.float32, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, CONFIG.step // 4]))
    _wait(ring, at, steps > 0, CONFIG)
    if CONFIG.promote:
        return _promoted_totals(ring, at, steps, zeros, SIDE, CONFIG)
    elif CONFIG.pingpong:
        return _lagging_totals(ring, at, steps, zeros, SIDE, CONFIG)
    elif CONFIG.wide:
        return _wide_totals(ring, at, steps, zeros, SIDE, CONFIG)
    else:
        return _direct_totals(ring, at, steps, zeros, SIDE, CONFIG)
