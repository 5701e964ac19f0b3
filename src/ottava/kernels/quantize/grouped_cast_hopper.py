"""`cast_hopper` for a matrix whose rows fall into groups: stored or gathered 16-bit rows, and blocks of 128.

One program casts 128 columns of one slab. Its results are those of `grouped_cast`.
"""

import functools

from ottava.common.formats import ceil_div
from ottava.kernels.operands import CastResult, Grouped, Request, describe
from ottava.kernels.quantize import cast_hopper, grouped_cast, sources
from ottava.kernels.quantize.sources import Producer
from ottava.kernels.quantize.tile_cast import Copy
from ottava.kernels.quantize.tiling import Place, transposed
from ottava.kernels.runtime.launch import Launch
from ottava.kernels.sm90.hopper import gl, gluon
from ottava.kernels.spans import SLAB, of_slab


@gluon.jit(do_not_specialize=["rows", "experts", "strip"])
def grouped_cast_hopper_kernel(
    source: gl.tuple,
    table: gl.tensor,
    experts: gl.tensor,
    rows: gl.tensor,
    columns: gl.tensor,
    strip: gl.tensor,
    rowwise: gl.tuple,
    columnwise: gl.tuple,
    PRODUCER: gl.constexpr,
    REQUEST: gl.constexpr,
) -> None:
    """The arguments are those of `grouped_cast.grouped_cast_kernel`."""
    inputs = sources.named(source, PRODUCER)
    DTYPE: gl.constexpr = inputs.x.base.dtype.element_ty
    ROWWISE: gl.constexpr = REQUEST.rowwise
    COLUMNWISE: gl.constexpr = REQUEST.columnwise
    LOAD: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [gl.num_warps(), 1], [1, 0])
    slab, block = grouped_cast.own_tile(gl.cdiv(columns, 128), strip)
    group, start, size, first_slab = of_slab(table, slab, experts, rows // experts)
    if (slab - first_slab) * SLAB >= size:  # a spare slab
        return
    row = start + (slab - first_slab) * SLAB + gl.arange(0, SLAB, gl.SliceLayout(1, LOAD))
    column = block * 128 + gl.arange(0, 128, gl.SliceLayout(0, LOAD))
    live = gl.where(group < experts, start + size, 0)  # the tail reads as zeros
    x, _ = sources.produce(inputs, row, column, live, columns, PRODUCER).halves
    staged = gl.allocate_shared_memory(DTYPE, x.shape, cast_hopper.swizzled(), x.to(DTYPE))
    place = Place(gl.to_tensor(0), block * 128, gl.to_tensor(SLAB), columns)
    if ROWWISE is not None:
        codes, scales = grouped_cast.slab_of(rowwise, slab)
        cast_hopper.cast_rows(staged, Copy(codes, scales, 0), place, 0, ROWWISE, False)
    if COLUMNWISE is not None:
        codes, scales = grouped_cast.slab_of(columnwise, slab)
        cast_hopper.cast_rows(staged.permute((1, 0)), Copy(codes, scales, 0), transposed(place), 0, COLUMNWISE, False)


@functools.cache
def _launch(producer: Producer, request: Request) -> Launch:
    return Launch(grouped_cast_hopper_kernel, PRODUCER=producer, REQUEST=request, num_warps=8)


def quantize(source: Grouped, request: Request, into: CastResult) -> None:
    """Fill `into` with the copies that `request` asks for."""
    (_, columns, _, device), groups = describe(source), source.groups
    producer, arguments = sources.split(source.source)
    grid, strip = (groups.slabs * ceil_div(columns, 128),), grouped_cast.strip_for(source, 128)
    copies = grouped_cast.pointers(into.rowwise), grouped_cast.pointers(into.columnwise)
    _launch(producer, request)(device, grid, arguments, *groups, columns, strip, *copies)
