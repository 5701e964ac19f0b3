"""The pass before a cast: it takes the amaxes, or largest magnitudes, that span more than a tile.

One program produces one tile of a source, and raises zeroed FP32 amaxes with atomics: one for the matrix, or one for
each row, and likewise for the transpose. A maximum does not depend on order, so every run gives the same result.
"""

import triton
import triton.language as tl

from ottava.common.formats import Scheme
from ottava.kernels.operands import DenseSource, ScaleInputs, describe
from ottava.kernels.quantize import codec, sources
from ottava.kernels.quantize.sources import Producer, as_stored
from ottava.kernels.quantize.tile_cast import peak_of, transformed
from ottava.kernels.quantize.tiling import Tiling, corner, grid_of, in_order, launches, shuffled_rows


@triton.constexpr_function
def by_row(scheme: Scheme | None) -> bool:
    """Whether the scheme takes an amax for each row."""
    return scheme is not None and scheme.by_row


@triton.jit
def tile_amax(x: tl.tensor, dtype: tl.constexpr, PRODUCER: tl.constexpr, SCHEME: tl.constexpr) -> tl.tensor:
    """The amax of the FP32 tile `x`, as the scheme sees it: `[rows]` if it scales by row, else a scalar.

    Rounding keeps order, so the amax is rounded to the source's `dtype` in place of each value.
    """
    if SCHEME.hadamard is not None:
        x = transformed(as_stored(x, dtype, PRODUCER), SCHEME)
    if by_row(SCHEME):
        peak = tl.max(tl.abs(x), 1)
    else:  # for SM100, Triton 3.6 crashes on `peak_of` a product
        peak = peak_of(x) if SCHEME.hadamard is None else tl.max(tl.max(tl.abs(x), 1))
    if SCHEME.hadamard is None and (PRODUCER.kind == "norm" or not SCHEME.amax_before_rounding):
        peak = as_stored(peak, dtype, PRODUCER)
    return peak


@triton.jit
def measure_copy(
    x: tl.tensor,
    top: tl.tensor,
    rows: tl.tensor,
    amax: tl.tensor,
    dtype: tl.constexpr,
    PRODUCER: tl.constexpr,
    SCHEME: tl.constexpr,
) -> None:
    """Raise the scalar at `amax` to that of the tile `x`; or if the scheme scales by row, `amax[top:rows]`."""
    if by_row(SCHEME):
        row = top + tl.arange(0, x.shape[0])
        codec.raise_amax(amax + row, tile_amax(x, dtype, PRODUCER, SCHEME), row < rows)
    else:
        codec.raise_amax(amax, tile_amax(x, dtype, PRODUCER, SCHEME))


@triton.jit(do_not_specialize=["rows"])
def measure_kernel(
    source: tl.tuple,
    rows: tl.tensor,
    columns: tl.tensor,
    row_amax: tl.tensor,
    column_amax: tl.tensor,
    PRODUCER: tl.constexpr,
    ROWWISE: tl.constexpr,
    COLUMNWISE: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    """`ROWWISE` and `COLUMNWISE` are the copies' schemes, or None where no amax is wanted."""
    inputs = sources.named(source, PRODUCER)
    DTYPE: tl.constexpr = inputs.x.base.dtype.element_ty
    top, left = corner(tl.program_id(0), columns, TILING)
    row, column = shuffled_rows(top, TILING), left + tl.arange(0, TILING.columns)
    produced = sources.produce(inputs, row, column, rows, columns, PRODUCER)
    for half in tl.static_range(1 + PRODUCER.paired):
        x = in_order(produced.halves[half], TILING)
        if ROWWISE is not None:
            measure_copy(x, top, rows, row_amax, DTYPE, PRODUCER, ROWWISE)
        if COLUMNWISE is not None:
            start = half * columns
            measure_copy(tl.trans(x), start + left, start + columns, column_amax, DTYPE, PRODUCER, COLUMNWISE)


def measure_tiling(producer: Producer, rowwise: Scheme | None, columnwise: Scheme | None) -> Tiling:
    """Wide tiles, unless the transposed tile is measured too."""
    return Tiling(*((32, 256, 8) if columnwise is None else (64, 64, 4)), None, not producer.scattered)


_launch = launches(measure_kernel, measure_tiling)


def measure(source: DenseSource, rowwise: Scheme | None, columnwise: Scheme | None, into: ScaleInputs) -> None:
    """Raise the zeroed amaxes in `into`: `[1]` for a matrix, or `[rows]` and `[columns]` for scales by row."""
    rows, columns, _, device = describe(source)
    producer, arguments = sources.split(source)
    columns //= 1 + producer.paired
    launch, tiling = _launch(PRODUCER=producer, ROWWISE=rowwise, COLUMNWISE=columnwise)
    launch(device, grid_of(rows, columns, tiling), arguments, rows, columns, into.rowwise, into.columnwise)
