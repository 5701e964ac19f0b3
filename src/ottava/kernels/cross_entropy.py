"""Cross entropy, on logits that may be one rank's share of the vocabulary.

One program streams one row through an online softmax, `TILE` columns at a time. The gradient is a source of the casts:
see `LogitGrad`.
"""

import functools

import triton
import triton.language as tl
from torch import Tensor

from ottava.common.formats import ceil_div
from ottava.kernels.operands import Scoring
from ottava.kernels.quantize.sources import scored
from ottava.kernels.runtime.launch import Launch, strided
from ottava.kernels.runtime.views import Strided

_FLOOR = tl.constexpr(-1e30)  # the running maximum starts finite, so that logits of -inf give no NaN
_TILE, _WARPS = 4096, 4
_RESCALERS = 2048  # programs: enough to fill a GPU, and few enough to cost nothing where they all return at once


@triton.jit
def _absorb(peak: tl.tensor, total: tl.tensor, z: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A row's running maximum, and its sum of `exp(z - maximum)`, after one more tile."""
    risen = tl.maximum(peak, tl.max(z))
    return risen, total * tl.exp(peak - risen) + tl.sum(tl.exp(z - risen))


@triton.jit(do_not_specialize=["rows"])
def summary_kernel(
    logits: tl.tuple,
    columns: tl.tensor,
    summary: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    scale: tl.tensor,
    CAP: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    matrix = Strided(*logits)
    start, wanted = matrix.base + row * matrix.row_stride, tl.load(columns + row)
    peak, total = tl.full((), _FLOOR, tl.float32), tl.full((), 0.0, tl.float32)
    sums = tl.full((TILE,), 0.0, tl.float32)
    # Whole tiles are loaded without a mask, which at an odd width would split each load into single elements.
    for tile in range(width // TILE):
        column = tile * TILE + tl.arange(0, TILE)
        z = scored(tl.load(start + column.to(tl.int64) * matrix.column_stride).to(tl.float32), scale, CAP)[0]
        peak, total = _absorb(peak, total, z)
        sums += z
    column = width // TILE * TILE + tl.arange(0, TILE)
    rest = tl.load(start + column.to(tl.int64) * matrix.column_stride, column < width, other=0.0)
    z = scored(rest.to(tl.float32), scale, CAP)[0]
    peak, total = _absorb(peak, total, tl.where(column < width, z, -float("inf")))
    sums += tl.where(column < width, z, 0.0)
    is_here = (wanted >= 0) & (wanted < width)
    picked = tl.load(start + wanted * matrix.column_stride, is_here, other=0.0).to(tl.float32)
    tl.store(summary + row, peak + tl.log(total))
    tl.store(summary + row + rows, tl.where(is_here, scored(picked, scale, CAP)[0], 0.0))
    tl.store(summary + row + rows + rows, tl.sum(sums))


@functools.cache
def _summary_launch(width: int, cap: float | None) -> Launch:
    tile = min(triton.next_power_of_2(width), _TILE)
    return Launch(summary_kernel, CAP=cap, TILE=tile, num_warps=max(1, _WARPS * tile // _TILE))


def summarize(logits: Tensor, columns: Tensor, scoring: Scoring, summary: Tensor) -> None:
    """Fill `summary`, `[3, rows]`, from the scored logits: each row's log-sum-exp, entry at `columns[row]`, and sum.

    A column outside the row gives an entry of 0.
    """
    rows, width = logits.shape
    launch = _summary_launch(width, scoring.cap)
    launch(logits.device, (rows,), strided(logits), columns, summary, rows, width, scoring.scale)


@triton.jit
def rescale_kernel(values: tl.tensor, factor: tl.tensor, count: tl.tensor, TILE: tl.constexpr) -> None:
    multiplier = tl.load(factor)
    if multiplier != 1.0:
        for tile in range(tl.program_id(0), tl.cdiv(count, TILE), tl.num_programs(0)):
            index = tl.cast(tile, tl.int64) * TILE + tl.arange(0, TILE)
            x = tl.load(values + index, index < count)
            tl.store(values + index, (x.to(tl.float32) * multiplier).to(x.dtype), index < count)


_rescale_launch = Launch(rescale_kernel, TILE=_TILE, num_warps=_WARPS)


def rescale(values: Tensor, factor: Tensor) -> None:
    """Multiply the contiguous `values` by the FP32 scalar `factor`. If that is 1, they are neither read nor written."""
    count = values.numel()
    _rescale_launch(values.device, (min(ceil_div(count, _TILE), _RESCALERS),), values, factor, count)
