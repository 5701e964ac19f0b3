"""The cast kernel for 16-bit sources and scales in blocks, in Gluon. Its results are those of `cast`.

One program produces a 128x128 tile, or one in each half of a gated gradient, and puts it in shared memory: 32 KiB a
tile. It reads that back by rows and by columns, with 16 neighbours in each thread, and quantizes each (`tile_cast`).
All warps do the same work, and the compiler places the barrier between the write and the reads.

An amax then takes at most two shuffles, and no code is transposed. Triton would do both in the layout of the load, in
about twice the instructions, and after a GEMM has pulled the clock down those limit a cast before memory does.
"""

import functools
from typing import Any

from ottava.kernels.operands import Request
from ottava.kernels.quantize import cast, sources, tile_cast
from ottava.kernels.quantize.sources import Producer
from ottava.kernels.quantize.tile_cast import Copy
from ottava.kernels.quantize.tiling import Place, Tiling, corner, launches, transposed
from ottava.kernels.sm90 import hopper
from ottava.kernels.sm90.hopper import Shared, gl, gluon


@gluon.constexpr_function
def swizzled() -> Any:
    """The layout of a tile in shared memory, free of bank conflicts by rows and by columns.

    A transposing load takes rows 0 and 1 of four runs of 16, so those rows are shifted against each other.
    """
    shifts = {1: 8, 16: 16, 32: 32}
    powers = [1 << bit for bit in range(7)]
    return gl.SharedLinearLayout([[0, column] for column in powers] + [[row, shifts.get(row, 0)] for row in powers])


@gluon.jit
def cast_rows(
    tile: Shared, copy: Copy, place: Place, seed: gl.tensor, SCHEME: gl.constexpr, SWIZZLED: gl.constexpr
) -> None:
    """Load a `[128, 128]` tile from shared memory, quantize it along its rows, and store it at `place` in `copy`."""
    x = hopper.widened(tile.load(gl.BlockedLayout([1, 16], [8, 4], [gl.num_warps(), 1], [1, 0])))
    tile_cast.cast_copy(x, copy, place, 0, seed, tile.dtype, SCHEME, SWIZZLED, hopper.indices)


@gluon.jit(do_not_specialize=["rows", "slot"])
def cast_hopper_kernel(
    source: gl.tuple,
    rows: gl.tensor,
    columns: gl.tensor,
    rowwise: gl.tuple,
    columnwise: gl.tuple,
    plain: gl.tensor,
    sums: gl.tensor,
    amax: gl.tensor,
    slot: gl.tensor,
    seeds: gl.tensor,
    PRODUCER: gl.constexpr,
    REQUEST: gl.constexpr,
    TILING: gl.constexpr,
) -> None:
    """Takes the arguments of `cast.cast_kernel`."""
    inputs = sources.named(source, PRODUCER)
    DTYPE: gl.constexpr = inputs.x.base.dtype.element_ty
    ROWWISE: gl.constexpr = REQUEST.rowwise
    COLUMNWISE: gl.constexpr = REQUEST.columnwise
    LOAD: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [gl.num_warps(), 1], [1, 0])
    # Backwards, since whatever wrote the source left its last tiles in L2.
    top, left = corner(gl.num_programs(0) - 1 - gl.program_id(0), columns, TILING)
    row = top + gl.arange(0, TILING.rows, gl.SliceLayout(1, LOAD))
    column = left + gl.arange(0, TILING.columns, gl.SliceLayout(0, LOAD))
    produced = sources.produce(inputs, row, column, rows, columns, PRODUCER)
    staged: gl.tuple = ()
    width = columns * (1 + PRODUCER.paired)
    for half in gl.static_range(1 + PRODUCER.paired):
        x, place = produced.halves[half], Place(top, left + half * columns, rows, (half + 1) * columns)
        staged += (gl.allocate_shared_memory(DTYPE, x.shape, swizzled(), x.to(DTYPE)),)
        tile_cast.write_uncast(x, row, column + half * columns, place, width, plain, sums, amax, slot)
    row_seed, column_seed = tile_cast.load_seeds(seeds)
    for half in gl.static_range(1 + PRODUCER.paired):
        place = Place(top, left + half * columns, rows, (half + 1) * columns)
        if ROWWISE is not None:
            cast_rows(staged[half], tile_cast.named(rowwise), place, row_seed, ROWWISE, REQUEST.swizzled)
        if COLUMNWISE is not None:
            by_columns, copy = staged[half].permute((1, 0)), tile_cast.named(columnwise)
            cast_rows(by_columns, copy, transposed(place), column_seed, COLUMNWISE, REQUEST.swizzled)


def cast_tiling(producer: Producer, request: Request) -> Tiling:
    """The tile for a cast, from a sweep on an H100.

    The caps on registers keep two or three programs on a processor, where that spills nothing.
    """
    if producer.paired:
        return Tiling(128, 128, 16, None if request.sums or request.stochastic else 64, shuffled=False)
    four_bits = any(scheme and scheme.element.bits == 4 for scheme in (request.rowwise, request.columnwise))
    capped = four_bits and producer.kind == "load" and not request.stochastic
    return Tiling(128, 128, 8, 80 if capped else None, shuffled=False)


quantize = functools.partial(cast.quantize, launch_for=launches(cast_hopper_kernel, cast_tiling))
