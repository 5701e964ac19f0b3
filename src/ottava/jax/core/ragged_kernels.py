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
STRIP = 8  # a copy moves whole strips of so many rows


def _columns(total: int, dtype: Any) -> int:
    """The widest tile that divides `total`, and whose result leaves shared memory for three stages."""
    return max(
        width for width in (64, 128, 192, 256) if total % width == 0 and width * jnp.dtype(dtype).itemsize <= 512
    )


def _walk(task_of: Callable[[Array], Task], tiles: Array | int, ring: Ring, groups: int) -> None:
    """Runs this program's share of the tiles. They should cost alike, so that neighbours share their operands in L2."""
    programs = device.hardware().processors
    (program,) = mosaic.coordinates(programs)
    turns = lax.div(tiles - program + programs - 1, programs)
    mosaic.pipeline(ring, groups, lambda turn: task_of(turn * programs + program), turns)
    mosaic.sent()


def _launch(name: str, body: Any, inputs: Any, outputs: Any, groups: int, stage: Any, result: ShapeDtypeStruct) -> Any:
    """The scratch is a ring of this `stage`, and for each warpgroup a buffer through which its `result` leaves."""
    staging = mosaic.buffer((groups, *result.shape), result.dtype)
    scratch = Ring.of(stage, groups, mosaic.size(result, groups)), staging
    return mosaic.launch(name, body, inputs, outputs, scratch, device.hardware().processors, groups + 1)


class _Tiles(NamedTuple):
    """Each expert's rows are cut into tiles, from the strip in which they start. Places are counted in strips."""

    count: Ref  # [1]: how many of the rest are in use
    expert: Ref
    start: Ref
    end: Ref
    shared: Ref  # 1 if the tile's first strip starts with another expert's rows


def _tiles(starts: Array, ends: Array, rows: int) -> _Tiles:
    first, last, strips = starts // STRIP, -(-ends // STRIP), TILE // STRIP
    counts = jnp.where(ends > starts, -((first - last) // strips), 0)
    tile = jnp.arange((rows + len(ends) * (TILE + STRIP)) // TILE)
    expert = (tile[:, None] >= counts.cumsum()[:-1]).sum(1)
    start = first[expert] + (tile - (counts.cumsum() - counts)[expert]) * strips
    end, shared = jnp.minimum(start + strips, last[expert]), start * STRIP < starts[expert]
    return _Tiles(*(x.astype(jnp.int32) for x in (counts.sum(keepdims=True), expert, start, end, shared)))


def product(a: Array, weights: Array, ends: Array, axis: int, dtype: Any) -> Array:
    """Each row of `a[rows, k]` times its expert's matrix, whose `axis` has size `k`. Other rows give zeros.

    A strip is written by the expert of its first row. An expert that starts within a strip sets that one aside, and
    XLA then copies its rows into place. The rows after the last expert count as one more, which takes no steps.
    """
    (rows, depth), experts, width = a.shape, len(weights), weights.shape[3 - axis]
    columns, starts, ends = _columns(width, dtype), jnp.pad(ends, (1, 0)), jnp.append(ends, rows)

    def body(inputs: tuple[Ref, Ref, _Tiles], outputs: tuple[Ref, Ref], scratch: tuple[Ring, Ref]) -> None:
        (a, weights, tiles), (out, aside), (ring, staging) = inputs, outputs, scratch

        def task_of(index: Array) -> Task:
            down, across = lax.div(index, width // columns), mosaic.run(lax.rem(index, width // columns), columns)
            expert, start, end, shared = (ref[down] for ref in tiles[1:])
            top = jnp.minimum(start, (rows - TILE) // STRIP)  # a tile that would pass the end moves back
            steps = jnp.where(expert < experts, depth // DEPTH, 0)

            def sources(step: Array) -> tuple[Ref, Ref]:
                inner = mosaic.run(step, DEPTH)
                matrix = weights.at[expert, inner, across] if axis == 1 else weights.at[expert, across, inner]
                return a.at[pl.ds(top * STRIP, TILE), inner], matrix

            def compute(feed: Feed) -> None:
                group = mosaic.warpgroup()

                def multiply(step: Array, total: Array) -> Array:
                    with feed(step) as (left, right):
                        pair = left.at[mosaic.run(group, ROWS)], right if axis == 1 else mosaic.transposed(right)
                        return mosaic.added([total], pair)[0]

                total = lax.fori_loop(0, steps, multiply, mosaic.full((ROWS, columns), 0))
                mosaic.sent()
                staging[group] = total.astype(dtype)
                mosaic.publish()
                first = top + group * (ROWS // STRIP)

                @pl.loop(jnp.maximum(start, first), jnp.minimum(end, first + ROWS // STRIP))
                def _(strip: Array) -> None:
                    source = staging.at[group, mosaic.run(strip - first, STRIP)]
                    lax.cond(
                        strip < start + shared,
                        lambda: mosaic.send(source, aside.at[mosaic.run(expert, STRIP), across]),
                        lambda: mosaic.send(source, out.at[mosaic.run(strip, STRIP), across]),
                    )

            return Task(steps, sources, compute)

        _walk(task_of, tiles.count[0] * (width // columns), ring, groups=2)

    matrix = (DEPTH, columns) if axis == 1 else (columns, DEPTH)
    stage = ShapeDtypeStruct((TILE, DEPTH), a.dtype), ShapeDtypeStruct(matrix, a.dtype)
    inputs, result = (a, weights, _tiles(starts, ends, rows)), ShapeDtypeStruct((ROWS, columns), dtype)
    outputs = like(a, (rows, width), dtype), like(a, (len(ends) * STRIP, width), dtype)
    out, aside = _launch("experts_product", body, inputs, outputs, 2, stage, result)
    return out.at[_places(starts, ends, rows)].set(aside, mode="drop", unique_indices=True)


def _places(starts: Array, ends: Array, rows: int) -> Array:
    """Where each row of the strips that were set aside belongs, or a place past the end if it is another expert's."""
    starts, ends = starts[:, None], ends[:, None]
    row = starts // STRIP * STRIP + jnp.arange(STRIP)
    own = (starts % STRIP > 0) & (row >= starts) & (row < ends)
    return jnp.where(own.ravel(), row.ravel(), rows + jnp.arange(row.size))


def outer_product(a: Array, b: Array, ends: Array, dtype: Any) -> Array:
    """`[experts, k, n]`: for each expert, `a.T @ b` over its rows of `a[rows, k]` and `b[rows, n]`."""
    height, width = a.shape[1], b.shape[1]
    groups, columns = 2 if height % TILE == 0 else 1, _columns(width, dtype)
    grid = len(ends), height // (groups * ROWS), width // columns

    def body(inputs: tuple[Ref, Ref, Ref], out: Ref, scratch: tuple[Ring, Ref]) -> None:
        (a, b, bounds), (ring, staging) = inputs, scratch

        def task_of(index: Array) -> Task:
            expert, down, across = mosaic.unraveled(index, *grid)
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
                        left, mixed = left.at[:, mosaic.run(group, ROWS)], (top < start) | (top + DEPTH > end)
                        pl.when(mixed)(lambda: _keep((left, right), start - top, end - top))
                        return mosaic.added([total], (mosaic.transposed(left), right))[0]

                total = lax.fori_loop(0, steps, multiply, mosaic.full((ROWS, columns), 0))
                mosaic.sent()
                staging[group] = total.astype(dtype)
                mosaic.publish()
                mosaic.send(staging.at[group], out.at[expert, mosaic.run(down * groups + group, ROWS), outputs])

            return Task(steps, sources, compute)

        _walk(task_of, math.prod(grid), ring, groups)

    stage = ShapeDtypeStruct((DEPTH, groups * ROWS), a.dtype), ShapeDtypeStruct((DEPTH, columns), a.dtype)
    inputs, out = (a, b, jnp.pad(ends, (1, 0))), like(a, (len(ends), height, width), dtype)
    return _launch("experts_outer_product", body, inputs, out, groups, stage, ShapeDtypeStruct((ROWS, columns), dtype))


def _keep(buffers: tuple[Ref, ...], start: Array, end: Array) -> None:
    """Zeroes the other experts' rows, in both operands, as they may hold NaN.

    Both warpgroups do so in the buffer that they share. They write the same values, so neither waits for the other.
    """
    row = mosaic.indices((DEPTH, 64))
    live = (row >= start) & (row < end)
    for buffer in buffers:
        for part in range(0, buffer.shape[1], 64):
            target = buffer.at[:, part : part + 64]
            target[...] = jnp.where(live, target[...], 0)
    mosaic.publish()
