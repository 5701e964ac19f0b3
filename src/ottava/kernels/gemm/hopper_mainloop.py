"""The inner loops of `hopper_gemm`: how one consumer warpgroup multiplies the stages of a tile.

A consumer keeps two FP32 totals of `[64, 128]`. Each is the product of one part of `a`'s tile, which is 64 lines, and
one part of `b`'s, which is 128.
"""

from typing import Any, NamedTuple

from ottava.kernels.sm90 import hopper, pipeline
from ottava.kernels.sm90.hopper import Descriptor, Shared, gl, gluon
from ottava.kernels.sm90.pipeline import Cursor, Ring


class Stages(NamedTuple):
    """The buffers of the ring. The parts of an operand's tile in one stage lie next to each other."""

    a: Shared  # `[stages * parts, 64, step]`; the last two axes are swapped for a columnwise 16-bit matrix
    b: Shared  # `[stages * parts, 128, step]`, likewise
    a_scale: Shared  # `[stages, 128]`
    b_scale: Shared  # `[stages, 256]` for blocks of 1x128, else `[stages, 2]`. Both are 0 without blocks


class Totals(NamedTuple):
    first: gl.tensor
    second: gl.tensor


class Scales(NamedTuple):
    """Those of one product in one step."""

    rows: gl.tensor  # `[64, 1]`
    columns: gl.tensor  # `[1, 1]`, or `[1, 128]` for blocks of 1x128


@gluon.constexpr_function
def a_part(side: int, total: int, config: Any) -> int:
    """The part of `a` that makes a consumer's total 0 or 1. With an epilogue a consumer owns 64 rows, else 128."""
    if config.epilogue is not None:
        return side
    return 2 * side + total if config.tall else total


@gluon.constexpr_function
def b_part(side: int, total: int, config: Any) -> int:
    """The part of `b` that makes a consumer's total 0 or 1."""
    if config.epilogue is not None:
        return total
    return 0 if config.tall else side


@gluon.jit
def make_stages(a: Descriptor, b: Descriptor, CONFIG: gl.constexpr) -> Stages:
    """New shared memory for the ring, given the descriptors of one part of each operand."""
    STAGES: gl.constexpr = CONFIG.stages
    BY_TMA: gl.constexpr = gl.NVMMASharedLayout(0, 32, 1)
    a_tiles = pipeline.tile_buffers(a, CONFIG.a_parts * STAGES)
    b_tiles = pipeline.tile_buffers(b, CONFIG.b_parts * STAGES)
    a_scale, b_scale = 0, 0
    if CONFIG.a.scaled_in_loop:
        a_scale = gl.allocate_shared_memory(gl.float32, [STAGES, 128], BY_TMA)
    if CONFIG.fine:
        b_scale = gl.allocate_shared_memory(gl.float32, [STAGES, CONFIG.width], BY_TMA)
    elif CONFIG.b.scaled_in_loop:
        b_scale = gl.allocate_shared_memory(gl.float32, [STAGES, CONFIG.b_parts], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return Stages(a_tiles, b_tiles, a_scale, b_scale)


@gluon.jit
def _wait(ring: Ring, at: Cursor, wanted: gl.tensor, CONFIG: gl.constexpr) -> None:
    """Wait until wgmma may read an item, if it is `wanted`."""
    if CONFIG.gathers:
        pipeline.wait_for_copies(ring, at, wanted)
    else:
        pipeline.wait(ring, at, wanted)


@gluon.jit
def _oriented(tile: Shared, FORM: gl.constexpr, RIGHT: gl.constexpr) -> Shared:
    """A part as wgmma takes it: `[lines, step]` on the left, and `[step, lines]` on the `RIGHT`."""
    TRANSPOSED: gl.constexpr = FORM.columnwise and not FORM.slabbed
    if TRANSPOSED != RIGHT:
        tile = tile.permute((1, 0))
    return tile


@gluon.jit
def _operands(ring: Ring, at: Cursor, SIDE: gl.constexpr, TOTAL: gl.constexpr, CONFIG: gl.constexpr) -> gl.tuple:
    """The `[64, step]` and `[step, 128]` in a stage whose product belongs to a consumer's total 0 or 1."""
    A: gl.constexpr = CONFIG.a
    B: gl.constexpr = CONFIG.b
    a = _oriented(ring.buffers.a.index(CONFIG.a_parts * at.stage + a_part(SIDE, TOTAL, CONFIG)), A, False)
    b = _oriented(ring.buffers.b.index(CONFIG.b_parts * at.stage + b_part(SIDE, TOTAL, CONFIG)), B, True)
    return a, b


@gluon.jit
def _scale_buffers(ring: Ring, at: Cursor, SIDE: gl.constexpr, TOTAL: gl.constexpr, CONFIG: gl.constexpr) -> gl.tuple:
    """Where a stage has the scales of those `_operands`: `[64]`, and `[1]` or `[128]`."""
    WIDTH: gl.constexpr = ring.buffers.b_scale.shape[1] // CONFIG.b_parts
    rows = ring.buffers.a_scale.index(at.stage).slice(64 * a_part(SIDE, TOTAL, CONFIG), 64)
    return rows, ring.buffers.b_scale.index(at.stage).slice(WIDTH * b_part(SIDE, TOTAL, CONFIG), WIDTH)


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
def multiply(
    ring: Ring, at: Cursor, steps: gl.tensor, SIDE: gl.constexpr, CONFIG: gl.constexpr
) -> tuple[Totals, Cursor]:
    """This consumer's totals of `steps` items from `at` on, and the cursor after them."""
    zeros = gl.zeros([64, 128], gl.float32, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, CONFIG.step // 4]))
    _wait(ring, at, steps > 0, CONFIG)
    if CONFIG.promote:
        return _promoted_totals(ring, at, steps, zeros, SIDE, CONFIG)
    else:
        return _direct_totals(ring, at, steps, zeros, SIDE, CONFIG)
