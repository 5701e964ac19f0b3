"""Cross entropy, on logits that may be one rank's share of the vocabulary.

Forward, one program streams one row through an online softmax, `TILE` columns at a time. Backward is elementwise: one
program writes `TILE` columns of one row.
"""

import functools

import triton
import triton.language as tl
from torch import Tensor

from ottava.common.formats import ceil_div
from ottava.kernels.runtime import views
from ottava.kernels.runtime.launch import Launch, strided
from ottava.kernels.runtime.views import Strided

_FLOOR = tl.constexpr(-1e30)  # the running maximum starts finite, so that logits of -inf give no NaN


@triton.jit(do_not_specialize=["rows"])
def summary_kernel(
    logits: tl.tuple, columns: tl.tensor, summary: tl.tensor, rows: tl.tensor, width: tl.tensor, TILE: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    matrix = Strided(*logits)
    start, wanted = matrix.base + row * matrix.row_stride, tl.load(columns + row)
    peak, total, sums = (
        tl.full((), _FLOOR, tl.float32),
        tl.full((), 0.0, tl.float32),
        tl.full((TILE,), 0.0, tl.float32),
    )
    for first in range(0, width, TILE):
        column = first + tl.arange(0, TILE)
        offset = column.to(tl.int64) * matrix.column_stride
        x = tl.load(start + offset, column < width, other=-float("inf")).to(tl.float32)
        risen = tl.maximum(peak, tl.max(x))
        peak, total = risen, total * tl.exp(peak - risen) + tl.sum(tl.exp(x - risen))
        sums += tl.where(column < width, x, 0.0)
    picked = tl.load(start + wanted * matrix.column_stride, (wanted >= 0) & (wanted < width), other=0.0)
    tl.store(summary + row, peak + tl.log(total))
    tl.store(summary + row + rows, picked.to(tl.float32))
    tl.store(summary + row + rows + rows, tl.sum(sums))


@triton.jit
def cross_entropy_grad_kernel(
    logits: tl.tuple,
    columns: tl.tensor,
    lse: tl.tensor,
    grad: tl.tensor,
    into: tl.tuple,
    target: tl.tensor,
    uniform: tl.tensor,
    width: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    across = tl.cdiv(width, TILE)
    row = (tl.program_id(0) // across).to(tl.int64)
    column, factor = tl.program_id(0) % across * TILE + tl.arange(0, TILE), tl.load(grad + row)
    x = tl.load(views.pointers(Strided(*logits), row, column), column < width).to(tl.float32)
    slope = tl.exp(x - tl.load(lse + row)) - uniform - tl.where(column == tl.load(columns + row), target, 0.0)
    out = Strided(*into)
    result = tl.where(factor == 0, 0.0, slope * factor).to(out.base.dtype.element_ty)
    tl.store(views.pointers(out, row, column), result, column < width)


@functools.cache
def _launches(width: int) -> tuple[Launch, Launch, int]:
    """The launches of forward and backward, and the columns of their tile."""
    tile = min(triton.next_power_of_2(width), 4096)
    options = {"TILE": tile, "num_warps": max(1, tile // 512)}
    return Launch(summary_kernel, **options), Launch(cross_entropy_grad_kernel, **options), tile


def summarize(logits: Tensor, columns: Tensor, summary: Tensor) -> None:
    """Fill `summary`, `[3, rows]`: each row's log-sum-exp, its logit in `columns[row]`, and the sum of its logits.

    A column outside the row gives a logit of 0.
    """
    rows, width = logits.shape
    _launches(width)[0](logits.device, (rows,), strided(logits), columns, summary, rows, width)


def write_grad(
    logits: Tensor, columns: Tensor, lse: Tensor, grad: Tensor, weights: tuple[float, float], into: Tensor
) -> None:
    """Fill `into` with `grad[row] * (softmax - uniform - target * one_hot(columns[row]))`.

    `weights` is `(target, uniform)`, which label smoothing sets. `lse` is each row's log-sum-exp.
    """
    (rows, width), (_, launch, tile) = logits.shape, _launches(logits.shape[1])
    grid = (rows * ceil_div(width, tile),)
    launch(logits.device, grid, strided(logits), columns, lse, grad, strided(into), *weights, width)
