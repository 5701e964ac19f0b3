"""Cross entropy, on logits that may be one rank's share of the vocabulary.

One program streams one row through an online softmax, in tiles of `[DEPTH, LANES]`. Each lane has a maximum and a sum
of its own, so threads meet only at the end of the row. The gradient is a source of the casts: see `LogitGrad`.
"""

import functools
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ottava.common.formats import ceil_div
from ottava.kernels.operands import Scoring
from ottava.kernels.quantize.sources import exp, scored
from ottava.kernels.runtime.launch import Launch, strided
from ottava.kernels.runtime.views import Strided

_FLOOR = tl.constexpr(-1e30)  # the running maximum starts finite, so that logits of -inf give no NaN
_DEPTH = 4
_MOST_LANES = 1024  # 8 for each thread
_RESCALED = 4096  # values in a tile of `rescale`
_RESCALERS = 2048  # programs: enough to fill a GPU, and few enough to cost nothing where they all return at once


class _Row(NamedTuple):
    """One row of logits."""

    start: tl.tensor
    stride: tl.tensor
    width: tl.tensor


class _Lanes(NamedTuple):
    """The scored logits `z` that each lane has seen. Each member is `[1, LANES]`."""

    peak: tl.tensor
    total: tl.tensor  # of `exp(z - peak)`
    sums: tl.tensor  # of `z`


@triton.jit
def _absorb(
    lanes: _Lanes, row: _Row, column: tl.tensor, scale: tl.tensor, CAP: tl.constexpr, LAST: tl.constexpr
) -> _Lanes:
    """`lanes` after one more tile. Only the last is masked, which at an odd width makes loads of single elements."""
    inside = column < row.width if LAST else True
    z = scored(tl.load(row.start + column.to(tl.int64) * row.stride, inside).to(tl.float32), scale, CAP)[0]
    sums = lanes.sums + tl.sum(tl.where(inside, z, 0.0), 0, keep_dims=True)
    z = tl.where(inside, z, -float("inf"))
    peak = tl.maximum(lanes.peak, tl.max(z, 0, keep_dims=True))
    return _Lanes(peak, lanes.total * exp(lanes.peak - peak) + tl.sum(exp(z - peak), 0, keep_dims=True), sums)


@triton.jit(do_not_specialize=["rows"])
def summary_kernel(
    logits: tl.tuple,
    columns: tl.tensor,
    summary: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    scale: tl.tensor,
    CAP: tl.constexpr,
    DEPTH: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    TILE: tl.constexpr = DEPTH * LANES
    index, matrix = tl.program_id(0).to(tl.int64), Strided(*logits)
    row, wanted = _Row(matrix.base + index * matrix.row_stride, matrix.column_stride, width), tl.load(columns + index)
    is_here = (wanted >= 0) & (wanted < width)
    picked = tl.load(row.start + wanted * row.stride, is_here, other=0.0).to(tl.float32)
    within, whole = tl.arange(0, DEPTH)[:, None] * LANES + tl.arange(0, LANES)[None, :], width // TILE
    zeros = tl.zeros((1, LANES), tl.float32)
    lanes = _Lanes(zeros + _FLOOR, zeros, zeros)
    for tile in range(whole):
        lanes = _absorb(lanes, row, tile * TILE + within, scale, CAP, False)
    lanes = _absorb(lanes, row, whole * TILE + within, scale, CAP, True)
    tl.store(summary + index + rows, tl.where(is_here, scored(picked, scale, CAP)[0], 0.0))
    peak = tl.max(tl.max(lanes.peak, 1), 0)
    lse = peak + tl.log(tl.sum(tl.sum(lanes.total * exp(lanes.peak - peak), 1), 0))
    tl.store(summary + index, lse)
    tl.store(summary + index + rows + rows, tl.sum(tl.sum(lanes.sums, 1), 0))


@functools.cache
def _summary_launch(width: int, cap: float | None) -> Launch:
    lanes = min(triton.next_power_of_2(ceil_div(width, _DEPTH)), _MOST_LANES)
    return Launch(summary_kernel, CAP=cap, DEPTH=_DEPTH, LANES=lanes, num_warps=max(1, lanes // 256))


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


_rescale_launch = Launch(rescale_kernel, TILE=_RESCALED, num_warps=4)


def rescale(values: Tensor, factor: Tensor) -> None:
    """Multiply the contiguous `values` by the FP32 scalar `factor`. If that is 1, they are neither read nor written."""
    count = values.numel()
    _rescale_launch(values.device, (min(ceil_div(count, _RESCALED), _RESCALERS),), values, factor, count)
