"""Merges attention over several sets of keys, or adds up its gradients, in one pass.

A row is one head of one token. A tile is `[ROWS, WIDTH]`: a few whole rows, which one program reads from every part and
sums in FP32 registers. Parts that come with log-sum-exps are weighted by the softmax of those, which gives the
attention over all their keys. Programs share nothing, and the total may be one of the parts.

A sink is a part with one key, whose value is 0. It and its gradient each take one pass over the same tiles.
"""

import functools
from typing import Any, NamedTuple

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


@triton.jit
def _load_sinks(sinks: tl.tuple, at: Rows) -> tl.tensor:
    """`[ROWS]`: the score of the sink of each row's head."""
    base, stride = sinks
    return tl.load(base + at.row % at.heads * stride).to(tl.float32)


@triton.jit(do_not_specialize=["rows", "inner"])
def sinks_kernel(
    total: tl.tuple,
    sinks: tl.tuple,
    rows: tl.tensor,
    inner: tl.tensor,
    heads: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Merges `sinks` into `total`, in place. Rows that see no key stay as they are."""
    row, channel = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :]
    at = Rows(row, inner, heads)
    lse, sink = _load_lse(total, at, row < rows), _load_sinks(sinks, at)
    seeing, peak = lse != -float("inf"), tl.maximum(lse, sink)
    weight = tl.exp(lse - peak)
    weights = weight + tl.exp(sink - peak)
    values, inside = _value_pointers(total, at, channel), seeing[:, None] & (channel < DIM)
    tl.store(values, tl.load(values, inside).to(tl.float32) * (weight / weights)[:, None], inside)
    tl.debug_barrier()  # several warps may read a row's log-sum-exp, and another one write it
    tl.store(_row_pointers(*total[LSE], at), peak + tl.log(weights), seeing)


@triton.jit(do_not_specialize=["rows", "inner"])
def sink_shares_kernel(
    total: tl.tuple,
    grad: tl.tuple,
    sinks: tl.tuple,
    shares: tl.tensor,
    rows: tl.tensor,
    inner: tl.tensor,
    heads: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A row's share is the sink's probability times `-sum(out * grad)`. Padding is not read: it may hold NaN."""
    row, channel = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :]
    at = Rows(row, inner, heads)
    lse = _load_lse(total, at, row < rows)
    seeing = lse != -float("inf")
    inside = seeing[:, None] & (channel < DIM)
    out = tl.load(_value_pointers(total, at, channel), inside, other=0.0).to(tl.float32)
    delta = tl.sum(out * tl.load(_value_pointers(grad, at, channel), inside, other=0.0).to(tl.float32), 1)
    tl.store(shares + row, tl.where(seeing, -tl.exp(_load_sinks(sinks, at) - lse) * delta, 0.0), row < rows)


@functools.cache
def _launch(kernel: Any, dim: int) -> tuple[Launch, int]:
    """One of the kernels for heads of `dim`, and the rows in its tile."""
    width = triton.next_power_of_2(dim)
    rows = max(1, 2048 // width)
    return Launch(kernel, DIM=dim, WIDTH=width, ROWS=rows, num_warps=8), rows


def _part(tensors: tuple[Tensor, ...]) -> tuple[Any, ...]:
    """A part as a kernel takes it, with two dimensions of tokens."""
    packed = tensors[0].ndim == 3
    return tuple([strided(x[None] if packed else x) for x in tensors])


def _over_rows(kernel: Any, values: Tensor, *arguments: Any) -> None:
    """Launch `kernel` over the rows of `values`."""
    outer, inner, heads, dim = (1,) * (values.ndim == 3) + values.shape
    (launch, tile_rows), rows = _launch(kernel, dim), outer * inner * heads
    launch(values.device, (ceil_div(rows, tile_rows),), *arguments, rows, inner, heads)


def merge(total: tuple[Tensor, ...], parts: tuple[tuple[Tensor, ...], ...]) -> None:
    """Fill `total` from `parts`. Each is `(values,)` for a plain sum, or `(values, lse)` for a merge.

    Values are `[tokens, heads, dim]`, or have two dimensions of tokens. `lse` has their shape without `dim`.
    """
    _over_rows(merge_kernel, total[0], _part(total), tuple([_part(part) for part in parts]))


def add_sinks(total: tuple[Tensor, ...], sinks: Tensor) -> None:
    """Merge `sinks`, `[heads]`, into `total`, which is `(values, lse)`."""
    _over_rows(sinks_kernel, total[0], _part(total), strided(sinks.expand(total[0].shape[-2])))


def sink_shares(total: tuple[Tensor, ...], grad: Tensor, sinks: Tensor, shares: Tensor) -> None:
    """Fill `shares`, which is contiguous and has an entry for each row of `total`."""
    sinks = sinks.expand(grad.shape[-2])
    _over_rows(sink_shares_kernel, grad, _part(total), _part((grad,)), strided(sinks), shares)
