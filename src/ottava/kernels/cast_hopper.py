"""Casts with scales in blocks, in Gluon. The arithmetic is that of `cast`; only the route of the values differs.

A tile of 16-bit values goes to shared memory once, and comes back by rows and by columns with 16 neighbours in each
thread. An amax then takes at most two shuffles, and no code is transposed. Triton would do both in the layout of the
load, in about twice the instructions, and after a GEMM has pulled the clock down those limit a cast before memory does.
"""

import functools
from typing import Any

from ottava.kernels import cast, hopper, sources
from ottava.kernels.hopper import Shared, gl, gluon
from ottava.kernels.launch import Launch
from ottava.kernels.records import Request
from ottava.kernels.sources import Producer, Tiling


@gluon.constexpr_function
def _swizzled() -> Any:
    """Free of bank conflicts both ways: a transposing load takes rows 0 and 1 of four runs of 16."""
    shifts = {1: 8, 16: 16, 32: 32}
    powers = [1 << bit for bit in range(7)]
    return gl.SharedLinearLayout([[0, column] for column in powers] + [[row, shifts.get(row, 0)] for row in powers])


@gluon.jit
def _cast_lines(
    tile: Shared, copy: gl.tuple, place: gl.tuple, seed: gl.tensor, SCHEME: gl.constexpr, SWIZZLED: gl.constexpr
) -> None:
    x = hopper.widened(tile.load(gl.BlockedLayout([1, 16], [8, 4], [gl.num_warps(), 1], [1, 0])))
    cast.cast_copy(x, copy, place, 0, seed, tile.dtype, SCHEME, SWIZZLED, hopper.indices)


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
    DTYPE: gl.constexpr = source[0][0].dtype.element_ty
    ROWWISE: gl.constexpr = REQUEST.rowwise
    COLUMNWISE: gl.constexpr = REQUEST.columnwise
    LOAD: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [gl.num_warps(), 1], [1, 0])
    top, left = cast.corner(gl.num_programs(0) - 1 - gl.program_id(0), columns, TILING)
    row = top + gl.arange(0, TILING.rows, gl.SliceLayout(1, LOAD))
    column = left + gl.arange(0, TILING.columns, gl.SliceLayout(0, LOAD))
    tiles = sources.produce(source, row, column, rows, columns, PRODUCER)
    staged: gl.tuple = ()
    width = columns * (1 + PRODUCER.paired)
    for half in gl.static_range(1 + PRODUCER.paired):
        place = top, left + half * columns, rows, (half + 1) * columns
        staged += (gl.allocate_shared_memory(DTYPE, tiles[half].shape, _swizzled(), tiles[half].to(DTYPE)),)
        cast.write_uncast(tiles[half], (row, column + half * columns), place, width, plain, sums, amax, slot)
    row_seed, column_seed = 0, 0
    if seeds is not None:
        row_seed, column_seed = gl.load(seeds), gl.load(seeds + 1)
    for half in gl.static_range(1 + PRODUCER.paired):
        start, end = left + half * columns, (half + 1) * columns
        if ROWWISE is not None:
            _cast_lines(staged[half], rowwise, (top, start, rows, end), row_seed, ROWWISE, REQUEST.swizzled)
        if COLUMNWISE is not None:
            transposed = staged[half].permute((1, 0))
            _cast_lines(transposed, columnwise, (start, top, end, rows), column_seed, COLUMNWISE, REQUEST.swizzled)


def cast_tiling(producer: Producer, request: Request) -> Tiling:
    """From a sweep on an H100. The caps keep two or three programs on a processor, where that spills nothing."""
    if producer.paired:
        return Tiling(128, 128, 16, None if request.sums or request.stochastic else 64, dealt=False)
    four_bits = any(scheme and scheme.element.bits == 4 for scheme in request[:2])
    capped = four_bits and producer.kind == "load" and not request.stochastic
    return Tiling(128, 128, 8, 80 if capped else None, dealt=False)


@functools.cache
def _launch(producer: Producer, request: Request) -> tuple[Launch, Tiling]:
    tiling = cast_tiling(producer, request)
    constants = {"PRODUCER": producer, "REQUEST": request, "TILING": tiling}
    return Launch(cast_hopper_kernel, **constants, num_warps=tiling.warps, maxnreg=tiling.registers), tiling


quantize = functools.partial(cast.quantize, launch_for=_launch)
