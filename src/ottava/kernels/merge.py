"""Merges attention over several sets of keys, or adds up its gradients, in one pass. A row is a head of a token."""

import functools

import triton
import triton.language as tl
from torch import Tensor

from ottava.common.formats import ceil_div
from ottava.kernels import codec
from ottava.kernels.launch import Launch, strided


@triton.jit
def _pointers(x: tl.tuple, row: tl.tensor, inner: tl.tensor, heads: tl.tensor) -> tl.tensor:
    token = row // heads
    return x[0] + (token // inner).to(tl.int64) * x[1] + (token % inner).to(tl.int64) * x[2] + row % heads * x[3]


@triton.jit
def _statistic(part: tl.tuple, place: tl.tuple, real: tl.tensor) -> tl.tensor:
    return tl.load(_pointers(part[1], *place), real, other=-float("inf"))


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
    """The total and each part are heads, followed by their log-sum-exps if those weigh them."""
    row, channel = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :]
    place, real, result = (row, inner, heads), row < rows, tl.zeros((ROWS, WIDTH), tl.float32)
    if len(total) > 1:
        peak, weights = tl.full((ROWS,), -codec.F32_MAX, tl.float32), tl.zeros((ROWS,), tl.float32)
        for i in tl.static_range(len(parts)):
            peak = tl.maximum(peak, _statistic(parts[i], place, real))
    for i in tl.static_range(len(parts)):
        x = _pointers(parts[i][0], *place)[:, None] + channel * parts[i][0][4]
        x = tl.load(x, real[:, None] & (channel < DIM)).to(tl.float32)
        if len(total) > 1:
            weight = tl.exp(_statistic(parts[i], place, real) - peak)
            x, weights = x * weight[:, None], weights + weight
        result += x
    if len(total) > 1:
        result *= tl.where(weights == 0, 0.0, 1 / weights)[:, None]
        tl.store(_pointers(total[1], *place), peak + tl.log(weights), real)
    tl.store(_pointers(total[0], *place)[:, None] + channel * total[0][4], result, real[:, None] & (channel < DIM))


@functools.cache
def _launch(dim: int) -> tuple[Launch, int]:
    width = triton.next_power_of_2(dim)
    rows = max(1, 2048 // width)
    return Launch(merge_kernel, DIM=dim, WIDTH=width, ROWS=rows, num_warps=8), rows


def merge(total: tuple[Tensor, ...], parts: tuple[tuple[Tensor, ...], ...]) -> None:
    """Heads are `[tokens, heads, dim]`, or have two dimensions of tokens."""
    packed = total[0].ndim == 3
    outer, inner, heads, dim = (1,) * packed + total[0].shape
    target, *sources = (tuple([strided(x[None] if packed else x) for x in each]) for each in (total, *parts))
    (launch, step), rows = _launch(dim), outer * inner * heads
    launch(total[0].device, (ceil_div(rows, step),), target, tuple(sources), rows, inner, heads)
