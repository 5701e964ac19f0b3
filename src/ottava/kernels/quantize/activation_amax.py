"""The amax of an activation, and that of its gradient, which then hardly needs the activation's input.

The gradient is `grad * slope`. Forward has the input in its registers anyway, so it notes the steepest slope in each
run of `STRIP` columns of a row. Backward reads only `grad`. Times those slopes it bounds a tile of the gradient, and
the program loads the input only if that bound exceeds the amax so far. Which tiles do so varies from run to run, but
the tile with the amax always does, or one that equals it has. So the result is that of `amax.py`.

One program takes `TILING.rows` strips, one below the other.
"""

import triton
import triton.language as tl
from torch import Tensor

from ottava.common.formats import Scheme
from ottava.kernels.operands import STRIP, Activated, ActivationGrad, describe
from ottava.kernels.quantize import codec, sources
from ottava.kernels.quantize.amax import tile_amax
from ottava.kernels.quantize.sources import Producer
from ottava.kernels.quantize.tiling import Tiling, corner, grid_of, launches

_MARGIN = tl.constexpr(1.001)  # the two kernels may round a slope differently


@triton.jit
def _slopes_at(
    slopes: tl.tensor, row: tl.tensor, left: tl.tensor, columns: tl.tensor, TILING: tl.constexpr
) -> tl.tensor:
    """`[len(row)]`: pointers to the slopes of the strips that start at column `left`."""
    return slopes + row.to(tl.int64) * tl.cdiv(columns, TILING.columns) + left // TILING.columns


@triton.jit(do_not_specialize=["rows"])
def activation_amax_kernel(
    source: tl.tuple,
    rows: tl.tensor,
    columns: tl.tensor,
    amax: tl.tensor,
    slopes: tl.tensor,
    PRODUCER: tl.constexpr,
    SCHEME: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    """`columns` are those of the activation's output."""
    FUNCTION: tl.constexpr = PRODUCER.function
    x = sources.named(source, PRODUCER).x
    # Backwards, since the GEMM left its last tiles in L2.
    top, left = corner(tl.num_programs(0) - 1 - tl.program_id(0), columns, TILING)
    row, column = top + tl.arange(0, TILING.rows), left + tl.arange(0, TILING.columns)
    mask = (row < rows)[:, None] & (column < columns)[None, :]
    value, slope, u_slope = sources.activate(x, row, column, columns, mask, FUNCTION)
    steepest = tl.max(tl.maximum(tl.abs(slope), tl.abs(u_slope)), 1)
    tl.store(_slopes_at(slopes, row, left, columns, TILING), steepest, row < rows)
    codec.raise_amax(amax, tile_amax(tl.where(mask, value, 0.0), x.base.dtype.element_ty, PRODUCER, SCHEME))


@triton.jit(do_not_specialize=["rows"])
def gradient_amax_kernel(
    source: tl.tuple,
    rows: tl.tensor,
    columns: tl.tensor,
    amax: tl.tensor,
    slopes: tl.tensor,
    PRODUCER: tl.constexpr,
    SCHEME: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    """Takes the arguments of `activation_amax_kernel`, whose `slopes` it reads."""
    FUNCTION: tl.constexpr = PRODUCER.function
    inputs = sources.named(source, PRODUCER)
    top, left = corner(tl.num_programs(0) - 1 - tl.program_id(0), columns, TILING)
    row, column = top + tl.arange(0, TILING.rows), left + tl.arange(0, TILING.columns)
    mask = (row < rows)[:, None] & (column < columns)[None, :]
    grad = tl.abs(sources.load_tile(inputs.grad, row, column, mask))
    steepest = tl.load(_slopes_at(slopes, row, left, columns, TILING), row < rows, other=0.0)
    # Warps may read different amaxes. The reduction gives all of them one answer, as the barriers below require.
    settled = grad * steepest[:, None] * _MARGIN <= tl.load(amax, volatile=True)  # false for NaN
    if tl.min(tl.min(settled.to(tl.int32), 1), 0) == 0:
        _, slope, u_slope = sources.activate(inputs.x, row, column, columns, mask, FUNCTION)
        largest = tl.maximum(grad * tl.abs(slope), grad * tl.abs(u_slope))
        codec.raise_amax(amax, tile_amax(largest, inputs.x.base.dtype.element_ty, PRODUCER, SCHEME))


def _tiling(producer: Producer, scheme: Scheme) -> Tiling:
    """From a sweep on an H100."""
    return Tiling(32 if producer.kind == "activation" else 16, STRIP, 4, shuffled=False)


_forward, _backward = launches(activation_amax_kernel, _tiling), launches(gradient_amax_kernel, _tiling)


def measure(source: Activated | ActivationGrad, scheme: Scheme, slopes: Tensor, amax: Tensor) -> None:
    """Raise the zeroed `amax`, `[1]`. An activation fills the FP32 `slopes`, `[rows, strips]`, for its gradient."""
    rows, columns, _, device = describe(Activated(source.x, source.activation))
    producer, arguments = sources.split(source)
    launch, tiling = (_forward if isinstance(source, Activated) else _backward)(PRODUCER=producer, SCHEME=scheme)
    launch(device, grid_of(rows, columns, tiling), arguments, rows, columns, amax, slopes)
