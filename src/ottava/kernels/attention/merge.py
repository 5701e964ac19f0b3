"""Merges attention over several sets of keys, or adds up its gradients, in one pass.

A row is one head of one token. A tile is `[ROWS, WIDTH]`: a few whole rows, which one program reads from every part and
sums in FP32 registers. Parts that come with log-sum-exps are weighted by the softmax of those, which gives the
attention over all their keys. Programs share nothing, and the total may be one of the parts.
"""

import functools
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ottava.common.formats import ceil_div
from ottava.kernels.quantize import codec
from ottava.kernels.runtime.launch import Launch, strided

VALUES, LSE = tl.constexpr(0), tl.constexpr(1)  # the members of a part, of which the second is optional


class Rows(NamedTuple):
    """A program's rows, and the sizes that turn a row's number into its `[outer, inner, heads]` index."""

    row: tl.tensor
    inner: tl.tensor
    heads: tl.tensor


@triton.jit
def _row_pointers(
    base: tl.tensor, outer_stride: tl.tensor, inner_stride: tl.tensor, head_stride: tl.tensor, at: Rows
) -> tl.tensor:
    """`[ROWS]` pointers, to the start of each row."""
    token = at.row // at.heads
    start = base + (token // at.inner).to(tl.int64) * outer_stride + (token % at.inner).to(tl.int64) * inner_stride
    return start + at.row % at.heads * head_stride


@triton.jit
def _value_pointers(part: tl.tuple, at: Rows, channel: tl.tensor) -> tl.tensor:
    """`[ROWS, WIDTH]` pointers, to a part's values."""
    base, outer_stride, inner_stride, head_stride, channel_stride = part[VALUES]
    return _row_pointers(base, outer_stride, inner_stride, head_stride, at)[:, None] + channel * channel_stride


@triton.jit
def _load_lse(part: tl.tuple, at: Rows, real: tl.tensor) -> tl.tensor:
    """A part's `[ROWS]` log-sum-exps, and -Inf for rows that are not `real`."""
    return tl.load(_row_pointers(*part[LSE], at), real, other=-float("inf"))


@triton.jit(do_not_specialize=["rows", "inner"])
def merge_kernel(
    total: tl.tuple,
    parts: tl.tuple,
    rows: tl.tensor,
    inner: tl.tensor,
    heads: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """`total` and each of `parts` hold values `[outer, inner, heads, DIM]`, and may hold a log-sum-exp a row."""
    row, channel = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :]
    WEIGHTED: tl.constexpr = len(total) > 1
    at, real, result = Rows(row, inner, heads), row < rows, tl.zeros((ROWS, WIDTH), tl.float32)
    if WEIGHTED:
        peak, weights = tl.full((ROWS,), -codec.F32_MAX, tl.float32), tl.zeros((ROWS,), tl.float32)
        for i in tl.static_range(len(parts)):
            peak = tl.maximum(peak, _load_lse(parts[i], at, real))
    for i in tl.static_range(len(parts)):
        x = tl.load(_value_pointers(parts[i], at, channel), real[:, None] & (channel < DIM)).to(tl.float32)
        if WEIGHTED:
            weight = tl.exp(_load_lse(parts[i], at, real) - peak)
            x, weights = x * weight[:, None], weights + weight
        result += x
    if WEIGHTED:
        result *= tl.where(weights == 0, 0.0, 1 / weights)[:, None]
        tl.store(_row_pointers(*total[LSE], at), peak + tl.log(weights), real)
    tl.store(_value_pointers(total, at, channel), result, real[:, None] & (channel < DIM))


@functools.cache
def _launch(dim: int) -> tuple[Launch, int]:
    """The kernel for heads of `dim`, and the rows in its tile."""
    width = triton.next_power_of_2(dim)
    rows = max(1, 2048 // width)
    return Launch(merge_kernel, DIM=dim, WIDTH=width, ROWS=rows, num_warps=8), rows


def merge(total: tuple[Tensor, ...], parts: tuple[tuple[Tensor, ...], ...]) -> None:
    """Fill `total` from `parts`. Each is `(values,)` for a plain sum, or `(values, lse)` for a merge.

    Values are `[tokens, heads, dim]`, or have two dimensions of tokens. `lse` has their shape without `dim`.
    """
    values = total[0]
    packed = values.ndim == 3
    outer, inner, heads, dim = (1,) * packed + values.shape
    target, *sources = (tuple([strided(x[None] if packed else x) for x in each]) for each in (total, *parts))
    (launch, tile_rows), rows = _launch(dim), outer * inner * heads
    launch(values.device, (ceil_div(rows, tile_rows),), target, tuple(sources), rows, inner, heads)
