"""The two GEMMs of experts for Hopper, in Mosaic GPU. They read the sorted rows where they lie, in 16 bits.

One program runs on each multiprocessor, and takes every so many tiles of the result. Two warpgroups share a tile, whose
operands pass through a ring in steps of `DEPTH`. The rows must be a multiple of `TILE`, and the other sizes of `DEPTH`.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax
from jax.experimental import pallas as pl

from ottava.jax.core import device, mosaic
from ottava.jax.core.manual import output_like as like
from ottava.jax.core.mosaic import ROWS, Feed, Ref, Ring, Task

DEPTH = 64
TILE = 2 * ROWS


def _columns(total: int, dtype: Any) -> int:
    """The widest tile that divides `total`, and whose result leaves shared memory for three stages."""
    return max(
        width for width in (64, 128, 192, 256) if total % width == 0 and width * jnp.dtype(dtype).itemsize <= 512
    )


class _Walk(NamedTuple):
    """The tiles of a result, and what a program needs for one."""

    grid: tuple[int, ...]
    groups: int
    stage: tuple[ShapeDtypeStruct, ShapeDtypeStruct]
    columns: int


def _launch(name: str, walk: _Walk, task_at: Callable[..., Task], inputs: Any, out: Any) -> Array:
    """`task_at(inputs, out, staging, *place)` is the work on a tile. Each warpgroup's rows leave through `staging`."""
    tiles = math.prod(walk.grid)
    programs, staged = min(tiles, device.hardware().processors), ShapeDtypeStruct((ROWS, walk.columns), out.dtype)

    def body(inputs: Any, out: Ref, scratch: tuple[Ref, Ring]) -> None:
        (program,), (staging, ring) = mosaic.coordinates(programs), scratch

        def task_of(turn: Array) -> Task:
            return task_at(inputs, out, staging, *mosaic.unraveled(turn * programs + program, *walk.grid))

        mosaic.pipeline(ring, walk.groups, task_of, lax.div(tiles - program + programs - 1, programs))
        mosaic.sent()

    ring = Ring.of(walk.stage, walk.groups, mosaic.size(staged, walk.groups))
    scratch = mosaic.buffer((walk.groups, *staged.shape), out.dtype), ring
    return mosaic.launch(name, body, inputs, out, scratch, programs, walk.groups + 1)


class _Visits(NamedTuple):
    """The experts that have rows come first in `experts`, `starts` and `ends`. A tile of rows visits a run of them."""

    experts: Ref
    starts: Ref
    ends: Ref
    first: Ref  # [tiles]
    count: Ref  # [tiles]


def _visits(ends: Array, tiles: int) -> _Visits:
    sizes = jnp.diff(ends, prepend=0)
    experts, top = jnp.argsort(sizes == 0).astype(jnp.int32), jnp.arange(tiles, dtype=jnp.int32)[:, None] * TILE
    before = ((sizes > 0) & (ends <= top)).sum(1, jnp.int32)
    begun = ((sizes > 0) & (ends - sizes < top + TILE)).sum(1, jnp.int32)
    return _Visits(experts, (ends - sizes)[experts], ends[experts], before, begun - before)


def product(a: Array, weights: Array, ends: Array, axis: int, dtype: Any) -> Array:
    """Each row of `a[rows, k]` times its expert's matrix, whose `axis` has size `k`. Other rows give zeros.

    A tile is multiplied with each expert that has rows in it, and keeps only those rows of the product.
    """
    (rows, depth), width = a.shape, weights.shape[3 - axis]
    steps, columns = depth // DEPTH, _columns(width, dtype)

    def task_at(inputs: tuple[Ref, Ref, _Visits], out: Ref, staging: Ref, down: Array, across: Array) -> Task:
        a, weights, visits = inputs
        first, count, outputs = visits.first[down], visits.count[down], mosaic.run(across, columns)

        def sources(step: Array) -> tuple[Ref, Ref]:
            expert, inner = visits.experts[first + lax.div(step, steps)], mosaic.run(lax.rem(step, steps), DEPTH)
            matrix = weights.at[expert, inner, outputs] if axis == 1 else weights.at[expert, outputs, inner]
            return a.at[mosaic.run(down, TILE), inner], matrix

        def compute(feed: Feed) -> None:
            group = mosaic.warpgroup()
            top, staged = down * TILE + group * ROWS, staging.at[group]

            def multiply(step: Array, total: Array) -> Array:
                with feed(step) as (left, right):
                    pair = left.at[mosaic.run(group, ROWS)], right if axis == 1 else mosaic.transposed(right)
                    return mosaic.added([total], pair)[0]

            def skip(step: Array) -> None:
                with feed(step):
                    pass

            @pl.loop(0, count)
            def _(visit: Array) -> None:
                start, end = visits.starts[first + visit] - top, visits.ends[first + visit] - top
                span = visit * steps, (visit + 1) * steps

                def take() -> None:
                    """Later visits write over the rows from `end` on."""
                    total = lax.fori_loop(*span, multiply, mosaic.full(staged.shape, 0)).astype(dtype)
                    mosaic.sent()
                    lax.cond(start > 0, lambda: _write_from(staged, total, start), lambda: mosaic.write(staged, total))

                lax.cond((start < ROWS) & (end > 0), take, lambda: pl.loop(*span)(skip))

            live = jnp.where(count > 0, visits.ends[jnp.maximum(first + count - 1, 0)] - top, 0)

            @pl.when(live < ROWS)
            def _() -> None:
                mosaic.sent()
                _write_from(staged, mosaic.full(staged.shape, 0).astype(dtype), live)

            mosaic.send((staged, out.at[pl.ds(top, ROWS), outputs]))

        return Task(count * steps, sources, compute)

    matrix = (DEPTH, columns) if axis == 1 else (columns, DEPTH)
    stage = ShapeDtypeStruct((TILE, DEPTH), a.dtype), ShapeDtypeStruct(matrix, a.dtype)
    walk, inputs = _Walk((rows // TILE, width // columns), 2, stage, columns), (a, weights, _visits(ends, rows // TILE))
    return _launch("experts_product", walk, task_at, inputs, like(a, (rows, width), dtype))


def _write_from(buffer: Ref, tile: Array, start: Array) -> None:
    """Writes only the rows from `start` on."""
    for part in range(0, tile.shape[1], 64):  # in parts, for the registers' sake
        target, new = buffer.at[:, part : part + 64], tile[:, part : part + 64]
        mosaic.write(target, jnp.where(mosaic.indices(new.shape) >= start, new, target[...]))


def outer_product(a: Array, b: Array, ends: Array, dtype: Any) -> Array:
    """`[experts, k, n]`: for each expert, `a.T @ b` over its rows of `a[rows, k]` and `b[rows, n]`."""
    height, width = a.shape[1], b.shape[1]
    groups, columns = 2 if height % TILE == 0 else 1, _columns(width, dtype)

    def task_at(inputs: Any, out: Ref, staging: Ref, expert: Array, down: Array, across: Array) -> Task:
        a, b, bounds = inputs
        start, end, outputs = bounds[expert], bounds[expert + 1], mosaic.run(across, columns)
        first = lax.div(start, DEPTH)
        steps = jnp.where(end > start, lax.div(end + DEPTH - 1, DEPTH) - first, 0)

        def sources(step: Array) -> tuple[Ref, Ref]:
            rows = mosaic.run(first + step, DEPTH)
            return a.at[rows, mosaic.run(down, groups * ROWS)], b.at[rows, outputs]

        def compute(feed: Feed) -> None:
            group = mosaic.warpgroup()

            def multiply(step: Array, total: Array) -> Array:
                top = (first + step) * DEPTH
                with feed(step) as (left, right):
                    left = left.at[:, mosaic.run(group, ROWS)]
                    pl.when((top < start) | (top + DEPTH > end))(lambda: _keep((left, right), start - top, end - top))
                    return mosaic.added([total], (mosaic.transposed(left), right))[0]

            total = lax.fori_loop(0, steps, multiply, mosaic.full((ROWS, columns), 0))
            mosaic.sent()
            mosaic.write(staging.at[group], total.astype(dtype))
            mosaic.send((staging.at[group], out.at[expert, mosaic.run(down * groups + group, ROWS), outputs]))

        return Task(steps, sources, compute)

    stage = ShapeDtypeStruct((DEPTH, groups * ROWS), a.dtype), ShapeDtypeStruct((DEPTH, columns), a.dtype)
    walk = _Walk((len(ends), height // (groups * ROWS), width // columns), groups, stage, columns)
    inputs, out = (a, b, jnp.pad(ends, (1, 0))), like(a, (len(ends), height, width), dtype)
    return _launch("experts_outer_product", walk, task_at, inputs, out)


def _keep(buffers: tuple[Ref, ...], start: Array, end: Array) -> None:
    """Zeroes the other experts' rows, in both operands, as they may hold NaN.

    Both warpgroups do so in the buffer that they share. They write the same values, so neither waits for the other.
    """
    row = mosaic.indices((DEPTH, 64))
    live = (row >= start) & (row < end)
    for buffer in buffers:
        for part in range(0, buffer.shape[1], 64):
            target = buffer.at[:, part : part + 64]
            mosaic.write(target, jnp.where(live, target[...], 0))
    mosaic.publish()
