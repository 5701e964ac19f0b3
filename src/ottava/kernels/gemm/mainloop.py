"""The inner loops of `grouped_hopper`: how one consumer warpgroup multiplies the stages of a tile.

A consumer keeps two FP32 totals of `[64, 128]`. Each is the product of one half of `a`'s tile and one half of `b`'s.
"""

from typing import Any, NamedTuple

from ottava.kernels.sm90 import hopper, pipeline
from ottava.kernels.sm90.hopper import Shared, gl, gluon
from ottava.kernels.sm90.pipeline import Cursor, Ring


class Stages(NamedTuple):
    """The buffers of the ring. Stage s holds the two halves of each operand's tile at 2s and 2s + 1."""

    a: Shared  # `[2 * stages, 64, step]`; the last two axes are swapped for a columnwise 16-bit matrix
    b: Shared  # `[2 * stages, 128, step]`, likewise
    a_scale: Shared  # `[stages, 128]`
    b_scale: Shared  # `[stages, 256]` for blocks of 1x128, else `[stages, 2]`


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
    return total if config.epilogue is None else side


@gluon.constexpr_function
def _b_half(side: int, total: int, config: Any) -> int:
    """The half of `b` that makes a consumer's total 0 or 1."""
    return side if config.epilogue is None else total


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
    b = _oriented(ring.buffers.b.index(2 * at.stage + _b_half(SIDE, TOTAL, CONFIG)), B, True)
    return a, b


@gluon.jit
def _scale_buffers(ring: Ring, at: Cursor, SIDE: gl.constexpr, TOTAL: gl.constexpr, CONFIG: gl.constexpr) -> gl.tuple:
    """Where a stage has the scales of those `_operands`: `[64]`, and `[1]` or `[128]`."""
    WIDTH: gl.constexpr = ring.buffers.b_scale.shape[1] // 2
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
def promoted_totals(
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
def direct_totals(
    ring: Ring, at: Cursor, steps: gl.tensor, zeros: gl.tensor, SIDE: gl.constexpr, CONFIG: gl.constexpr
) -> tuple[Totals, Cursor]:
    """Like `promoted_totals`, but the tensor cores keep the totals. The other consumer's wgmma covers the wait."""
    first, second = zeros, zeros
    for step in range(steps):
        current = at
        one = hopper.mma(*_operands(ring, current, SIDE, 0, CONFIG), first, is_async=True)
        two = hopper.mma(*_operands(ring, current, SIDE, 1, CONFIG), second, is_async=True)
        at = pipeline.advance(ring, current)
        pipeline.wait(ring, at, step + 1 < steps)
        first, second = hopper.mma_wait(0, [one, two])
        pipeline.release(ring, current)
    return Totals(first, second), at
