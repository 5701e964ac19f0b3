"""Adds attention over more keys, or its gradient, to an FP32 total in one pass. A row is one head of one token."""

import functools
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ottava.common.formats import ceil_div
from ottava.kernels.launch import Launch, strided


@triton.jit
def _pointers(x: tl.tuple, row: tl.tensor, inner: tl.tensor, heads: tl.tensor) -> tl.tensor:
    token = row // heads
    return x[0] + (token // inner).to(tl.int64) * x[1] + (token % inner).to(tl.int64) * x[2] + row % heads * x[3]


@triton.jit(do_not_specialize=["rows", "inner"])
def merge_kernel(
    total: tl.tuple,
    total_lse: tl.tuple,
    part: tl.tuple,
    part_lse: tl.tuple,
    rows: tl.tensor,
    inner: tl.tensor,
    heads: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Rows that saw none of the new keys are not touched."""
    row, channel = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :]
    new = tl.load(_pointers(part_lse, row, inner, heads), row < rows, other=-float("inf"))
    changed, statistic = new != -float("inf"), _pointers(total_lse, row, inner, heads)
    old = tl.load(statistic, changed, other=0.0)
    mask, target = changed[:, None] & (channel < DIM), _pointers(total, row, inner, heads)[:, None] + channel * total[4]
    x = tl.load(target, mask)
    y = tl.load(_pointers(part, row, inner, heads)[:, None] + channel * part[4], mask).to(tl.float32)
    tl.store(target, x + tl.sigmoid(new - old)[:, None] * (y - x), mask)
    tl.debug_barrier()  # several warps may read a row's statistic, and only one writes it
    tl.store(statistic, tl.maximum(new, old) + tl.log(1 + tl.exp(-tl.abs(new - old))), changed)


@triton.jit(do_not_specialize=["rows", "inner"])
def accumulate_kernel(
    total: tl.tuple,
    part: tl.tuple,
    rows: tl.tensor,
    inner: tl.tensor,
    heads: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    row, channel = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :]
    mask = (row < rows)[:, None] & (channel < DIM)
    target = _pointers(total, row, inner, heads)[:, None] + channel * total[4]
    y = tl.load(_pointers(part, row, inner, heads)[:, None] + channel * part[4], mask).to(tl.float32)
    tl.store(target, tl.load(target, mask) + y, mask)


@functools.cache
def _launch(kernel: Any, dim: int) -> tuple[Launch, int]:
    width = triton.next_power_of_2(dim)
    rows = max(1, 4096 // width)
    return Launch(kernel, DIM=dim, WIDTH=width, ROWS=rows, num_warps=8), rows


def _run(kernel: Any, total: Tensor, *others: Tensor) -> None:
    """Heads are `[tokens, heads, dim]`, or have two dimensions of tokens."""
    tensors = [x if total.ndim == 4 else x[None] for x in (total, *others)]
    outer, inner, heads, dim = tensors[0].shape
    (launch, step), rows = _launch(kernel, dim), outer * inner * heads
    launch(total.device, (ceil_div(rows, step),), *map(strided, tensors), rows, inner, heads)


merge, accumulate = functools.partial(_run, merge_kernel), functools.partial(_run, accumulate_kernel)
