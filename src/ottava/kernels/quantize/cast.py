"""The cast kernel: one pass over a source quantizes it by rows and by columns.

One program produces one tile of the source (`sources`), or a tile in each half of a gated gradient. From its registers
it writes whatever is requested (`tile_cast`): the codes and scales of either copy, the matrix itself, its column sums
and its amax. Programs share only that amax, which is an atomic. Column sums are stored for each row of tiles and added
up afterwards, so their order is fixed. Strides are run-time arguments.
"""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ottava.common.formats import ceil_div
from ottava.common.functions import Activation
from ottava.kernels.operands import CastResult, DenseSource, Quantized, Request, ScaleInputs, describe
from ottava.kernels.quantize import sources, tile_cast
from ottava.kernels.quantize.sources import Producer
from ottava.kernels.quantize.tiling import Place, Tiling, corner, grid_of, in_order, launches, shuffled_rows, transposed
from ottava.kernels.runtime.launch import Launch, coded, strided


@triton.jit(do_not_specialize=["rows", "slot"])
def cast_kernel(
    source: tl.tuple,
    rows: tl.tensor,
    columns: tl.tensor,
    rowwise: tl.tuple,
    columnwise: tl.tuple,
    plain: tl.tensor,
    sums: tl.tensor,
    amax: tl.tensor,
    slot: tl.tensor,
    seeds: tl.tensor,
    PRODUCER: tl.constexpr,
    REQUEST: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    """Outputs that are not requested are None. If the producer is paired, `columns` is the width of one half."""
    inputs = sources.named(source, PRODUCER)
    DTYPE: tl.constexpr = inputs.x.base.dtype.element_ty
    ROWWISE: tl.constexpr = REQUEST.rowwise
    COLUMNWISE: tl.constexpr = REQUEST.columnwise
    # Backwards, since whatever wrote or measured the source left its last tiles in L2.
    top, left = corner(tl.num_programs(0) - 1 - tl.program_id(0), columns, TILING)
    row, column = shuffled_rows(top, TILING), left + tl.arange(0, TILING.columns)
    produced = sources.produce(inputs, row, column, rows, columns, PRODUCER)
    width = columns * (1 + PRODUCER.paired)
    row_seed, column_seed = tile_cast.load_seeds(seeds)
    for half in tl.static_range(1 + PRODUCER.paired):
        x, place = produced.halves[half], Place(top, left + half * columns, rows, (half + 1) * columns)
        column = place.left + tl.arange(0, TILING.columns)
        tile_cast.write_uncast(x, row, column, place, width, plain, sums, amax, slot)
        x = in_order(x, TILING)
        # Delayed scaling casts the FP32 values. Other rules cast the rounded ones, whose amax they took.
        stored = sources.as_stored(x, DTYPE, PRODUCER)
        if ROWWISE is not None:
            value = x if ROWWISE.rule == "delayed" else stored
            copy = tile_cast.named(rowwise)
            tile_cast.cast_copy(value, copy, place, slot, row_seed, DTYPE, ROWWISE, REQUEST.swizzled)
        if COLUMNWISE is not None:
            value = tl.trans(x if COLUMNWISE.rule == "delayed" else stored)
            copy = tile_cast.named(columnwise)
            tile_cast.cast_copy(value, copy, transposed(place), slot, column_seed, DTYPE, COLUMNWISE, REQUEST.swizzled)


def cast_tiling(producer: Producer, request: Request) -> Tiling:
    """The tile for a cast, from a sweep on an H100. Small tiles keep several programs resident, hiding barriers."""
    schemes, shuffled = request.schemes, not producer.scattered
    if any(scheme.block[1] == 128 for scheme in schemes):
        return Tiling(128, 128, 8, None if producer.paired else 128, shuffled)
    if request.columnwise is None and not request.sums and all(scheme.block[0] <= 1 for scheme in schemes):
        return Tiling(16, 256, 4, None, shuffled)
    gated = isinstance(producer.function, Activation) and producer.function.gated
    if gated and not request.sums and all(scheme.rule == "delayed" for scheme in schemes):
        return Tiling(64, 64, 8, None, shuffled)  # its values stay in FP32, in twice the registers
    return Tiling(64, 64, 4, None, shuffled)


_cast_launch = launches(cast_kernel, cast_tiling)


def _copy(copy: Quantized | None, scale_input: Tensor | None) -> tuple[Any, ...] | None:
    """The members of a `tile_cast.Copy`, as the plain tuple that a kernel takes."""
    if copy is None:
        return None
    return strided(coded(copy.data)), strided(coded(copy.scale)), 0 if scale_input is None else scale_input


def quantize(
    source: DenseSource,
    request: Request,
    given: ScaleInputs,
    amax: Tensor | None,
    seeds: Tensor | None,
    into: CastResult,
    launch_for: Callable[..., tuple[Launch, Tiling]] = _cast_launch,
) -> None:
    """Fill `into` with what `request` asks for. If `amax` is given, its element `given.slot` is raised.

    `seeds` is `[2]` if a copy rounds stochastically. `launch_for` picks the kernel, which takes the arguments of
    `cast_kernel`.
    """
    rows, columns, _, device = describe(source)
    producer, arguments = sources.split(source)
    launch, tiling = launch_for(PRODUCER=producer, REQUEST=request)
    partials = None
    if into.sums is not None:
        partials = torch.empty(ceil_div(max(rows, 1), tiling.rows), columns, dtype=torch.float32, device=device)
    columns //= 1 + producer.paired
    copies = _copy(into.rowwise, given.rowwise), _copy(into.columnwise, given.columnwise)
    grid = grid_of(rows, columns, tiling)
    launch(device, grid, arguments, rows, columns, *copies, into.plain, partials, amax, given.slot, seeds)
    if partials is not None:
        torch.sum(partials, 0, out=into.sums)
