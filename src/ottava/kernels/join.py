"""Joining each head of one tensor to the same head of another. On such views `torch.cat` moves single elements."""

import functools

import triton
import triton.language as tl
from torch import Tensor

from ottava.common.formats import ceil_div
from ottava.kernels.rope import padded
from ottava.kernels.runtime.launch import Launch, strided

ROWS = tl.constexpr(32)  # heads for each program


@triton.jit
def _copy(
    part: tl.tuple,
    target: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    length: tl.tensor,
    heads: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    """Copy the heads of `part` that have the numbers `row`, `[ROWS, 1]`, to the pointers `target`."""
    base, sample_stride, step_stride, head_stride, stride = part
    token, channel = row // heads, tl.arange(0, padded(DIM))[None, :]
    source = base + token // length * sample_stride + token % length * step_stride + row % heads * head_stride
    mask = (row < rows) & (channel < DIM)
    tl.store(target + channel, tl.load(source + channel.to(tl.int64) * stride, mask), mask)


@triton.jit(do_not_specialize=["rows", "length"])
def join_kernel(
    first: tl.tuple,
    second: tl.tuple,
    out: tl.tensor,
    rows: tl.tensor,
    length: tl.tensor,
    heads: tl.tensor,
    FIRST_DIM: tl.constexpr,
    SECOND_DIM: tl.constexpr,
) -> None:
    """`rows` counts the heads of all tokens."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    target = out + row * (FIRST_DIM + SECOND_DIM)
    _copy(first, target, row, rows, length, heads, FIRST_DIM)
    _copy(second, target + FIRST_DIM, row, rows, length, heads, SECOND_DIM)


@functools.cache
def _launch(first_dim: int, second_dim: int) -> Launch:
    return Launch(join_kernel, FIRST_DIM=first_dim, SECOND_DIM=second_dim, num_warps=8)


def join(first: Tensor, second: Tensor, out: Tensor) -> None:
    """Fill the contiguous `out`, `[batch, length, heads, dim]`, with the channels of `first` and then of `second`."""
    batch, length, heads, _ = out.shape
    launch, rows = _launch(first.shape[3], second.shape[3]), batch * length * heads
    launch(out.device, (ceil_div(rows, ROWS.value),), strided(first), strided(second), out, rows, length, heads)
