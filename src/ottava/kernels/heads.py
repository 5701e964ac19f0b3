"""From a projection's output to attention's heads in one pass: the split, each head's RMSNorm, and RoPE from tables.

One program takes `TOKENS` tokens, and goes through their queries, keys and values in turn. Each of those is a matrix
with a row for each head of each token, and is handled in tiles of `[ROWS, dim / 2]` pairs. Backward computes the norms'
statistics again, and each program writes its own share of their weights' gradients.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ottava.common.formats import ceil_div
from ottava.common.functions import Heads
from ottava.kernels.norm import sum_partials
from ottava.kernels.quantize.sources import affine
from ottava.kernels.rope import Rotation, load_pair, padded, store_pair
from ottava.kernels.runtime.launch import Launch, strided

TOKENS = 8  # for each program
TILE = 2048  # elements


class _Run(NamedTuple):
    """One run of heads, as the compiler sees it."""

    heads: Heads
    offset: int  # of its first channel in the projection's output
    tokens: int  # for each program
    rows: int  # of a tile
    second_half: int  # where the tables' entries for the pairs' second members begin


class _Rows(NamedTuple):
    """Which heads a tile has. Each member is `[ROWS, 1]`."""

    sample: tl.tensor
    step: tl.tensor
    head: tl.tensor
    mask: tl.tensor


class _Channels(NamedTuple):
    """Where the heads of a tile lie in one tensor."""

    first: tl.tensor  # `[ROWS, 1]` pointers
    stride: tl.tensor


@triton.jit
def _rows(start: tl.tensor, tokens: tl.tensor, length: tl.tensor, RUN: tl.constexpr) -> _Rows:
    """The tile that begins at row `start` of this program's."""
    row = start + tl.arange(0, RUN.rows)[:, None]
    token = tl.program_id(0) * RUN.tokens + row // RUN.heads.number
    mask = (row < RUN.tokens * RUN.heads.number) & (token < tokens)
    return _Rows((token // length).to(tl.int64), (token % length).to(tl.int64), row % RUN.heads.number, mask)


@triton.jit
def _in_split(tensor: tl.tuple, rows: _Rows) -> _Channels:
    """In a tensor of `[batch, length, heads, dim]`."""
    base, sample_stride, step_stride, head_stride, stride = tensor
    token = base + rows.sample * sample_stride + rows.step * step_stride
    return _Channels(token + rows.head.to(tl.int64) * head_stride, stride)


@triton.jit
def _in_features(tensor: tl.tuple, rows: _Rows, channel: tl.tensor) -> _Channels:
    """In a tensor of `[batch, length, features]`, from feature number `channel` on."""
    base, sample_stride, step_stride, stride = tensor
    token = base + rows.sample * sample_stride + rows.step * step_stride
    return _Channels(token + tl.cast(channel, tl.int64) * stride, stride)


@triton.jit
def _copy_unrotated(source: _Channels, target: _Channels, mask: tl.tensor, HEADS: tl.constexpr) -> None:
    if HEADS.rotated < HEADS.dim:
        channel = tl.arange(0, padded(HEADS.dim - HEADS.rotated))[None, :]
        mask &= channel < HEADS.dim - HEADS.rotated
        tl.store(target.first + channel * target.stride, tl.load(source.first + channel * source.stride, mask), mask)


@triton.jit
def _load_rotated(
    source: _Channels, mask: tl.tensor, HEADS: tl.constexpr, INTERLEAVED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    first = source.first + (HEADS.dim - HEADS.rotated) * source.stride
    return load_pair(first, source.stride, mask, HEADS.rotated, INTERLEAVED)


@triton.jit
def _store_rotated(
    target: _Channels, x: tl.tensor, y: tl.tensor, mask: tl.tensor, HEADS: tl.constexpr, INTERLEAVED: tl.constexpr
) -> None:
    first = target.first + (HEADS.dim - HEADS.rotated) * target.stride
    store_pair(first, target.stride, x, y, mask, HEADS.rotated, INTERLEAVED)


@triton.jit
def _table_entries(table: tl.tuple, rows: _Rows, START: tl.constexpr, PAIRS: tl.constexpr) -> tl.tensor:
    channel = tl.arange(0, padded(PAIRS))[None, :]
    entries = _in_features(table, rows, START)
    return tl.load(entries.first + channel * entries.stride, rows.mask & (channel < PAIRS), other=0.0).to(tl.float32)


@triton.jit
def _rotation(cos: tl.tuple, sin: tl.tuple, rows: _Rows, RUN: tl.constexpr) -> Rotation:
    PAIRS: tl.constexpr = RUN.heads.rotated // 2
    return Rotation(
        _table_entries(cos, rows, 0, PAIRS),
        -_table_entries(sin, rows, 0, PAIRS),
        _table_entries(sin, rows, RUN.second_half, PAIRS),
        _table_entries(cos, rows, RUN.second_half, PAIRS),
    )


@triton.jit
def _load_gamma(gamma: tl.tensor, rows: _Rows, HEADS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The norm's weight for both members of each pair. Each row loads it, so that it comes in the tile's layout."""
    return load_pair(gamma + tl.zeros_like(rows.head), 1, rows.mask, HEADS.dim, HEADS.interleaved)


@triton.jit
def _rstd(x: tl.tensor, y: tl.tensor, mask: tl.tensor, HEADS: tl.constexpr) -> tl.tensor:
    """`1 / rms` of each head, as `[ROWS, 1]`."""
    return tl.where(mask, tl.rsqrt(tl.sum(x * x + y * y, 1, keep_dims=True) / HEADS.dim + HEADS.norm.eps), 0.0)


@triton.jit
def _split_run(
    packed: tl.tuple,
    run: tl.tuple,
    cos: tl.tuple,
    sin: tl.tuple,
    tokens: tl.tensor,
    length: tl.tensor,
    RUNS: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    RUN: tl.constexpr = RUNS[INDEX]
    HEADS: tl.constexpr = RUN.heads
    NORM: tl.constexpr = HEADS.norm
    out, gamma = run
    for start in range(0, RUN.tokens * HEADS.number, RUN.rows):
        rows = _rows(start, tokens, length, RUN)
        source, target = _in_features(packed, rows, RUN.offset + rows.head * HEADS.dim), _in_split(out, rows)
        _copy_unrotated(source, target, rows.mask, HEADS)
        if HEADS.rotated > 0:
            x, y = _load_rotated(source, rows.mask, HEADS, HEADS.interleaved)
            turn = _rotation(cos, sin, rows, RUN)
            if NORM is not None:
                gamma_x, gamma_y = _load_gamma(gamma, rows, HEADS)
                rstd = _rstd(x, y, rows.mask, HEADS)
                x, y = affine(x * rstd, gamma_x, NORM), affine(y * rstd, gamma_y, NORM)
            _store_rotated(target, x * turn.xx + y * turn.xy, x * turn.yx + y * turn.yy, rows.mask, HEADS, False)


@triton.jit(do_not_specialize=["tokens", "length"])
def heads_kernel(
    packed: tl.tuple,
    runs: tl.tuple,
    cos: tl.tuple,
    sin: tl.tuple,
    tokens: tl.tensor,
    length: tl.tensor,
    RUNS: tl.constexpr,
) -> None:
    """Each of `runs` is its output, and its norm's weight or 0."""
    for index in tl.static_range(len(RUNS)):
        _split_run(packed, runs[index], cos, sin, tokens, length, RUNS, index)


@triton.jit
def _pack_run(
    dpacked: tl.tuple,
    packed: tl.tuple,
    run: tl.tuple,
    cos: tl.tuple,
    sin: tl.tuple,
    tokens: tl.tensor,
    length: tl.tensor,
    RUNS: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    RUN: tl.constexpr = RUNS[INDEX]
    HEADS: tl.constexpr = RUN.heads
    NORM: tl.constexpr = HEADS.norm
    grad, gamma, shares = run
    if NORM is not None:
        ROWS: tl.constexpr = RUN.rows
        dgamma_x = tl.zeros((ROWS, padded(HEADS.dim // 2)), tl.float32)
        dgamma_y = tl.zeros_like(dgamma_x)
    for start in range(0, RUN.tokens * HEADS.number, RUN.rows):
        rows = _rows(start, tokens, length, RUN)
        channel = RUN.offset + rows.head * HEADS.dim
        source, target = _in_split(grad, rows), _in_features(dpacked, rows, channel)
        _copy_unrotated(source, target, rows.mask, HEADS)
        if HEADS.rotated > 0:
            u, v = _load_rotated(source, rows.mask, HEADS, False)
            turn = _rotation(cos, sin, rows, RUN)
            dx, dy = u * turn.xx + v * turn.yx, u * turn.xy + v * turn.yy
            if NORM is not None:
                x, y = _load_rotated(_in_features(packed, rows, channel), rows.mask, HEADS, HEADS.interleaved)
                gamma_x, gamma_y = _load_gamma(gamma, rows, HEADS)
                rstd = _rstd(x, y, rows.mask, HEADS)
                x, y = x * rstd, y * rstd
                dgamma_x += dx * x
                dgamma_y += dy * y
                dx, dy = affine(dx, gamma_x, NORM), affine(dy, gamma_y, NORM)
                along = tl.sum(dx * x + dy * y, 1, keep_dims=True) / HEADS.dim
                dx, dy = (dx - x * along) * rstd, (dy - y * along) * rstd
            _store_rotated(target, dx, dy, rows.mask, HEADS, HEADS.interleaved)
    if NORM is not None:
        row = tl.program_id(0).to(tl.int64) + tl.zeros((1, 1), tl.int64)
        share_x, share_y = tl.sum(dgamma_x, 0, keep_dims=True), tl.sum(dgamma_y, 0, keep_dims=True)
        store_pair(shares + row * HEADS.dim, 1, share_x, share_y, row >= 0, HEADS.dim, HEADS.interleaved)


@triton.jit(do_not_specialize=["tokens", "length"])
def heads_grad_kernel(
    dpacked: tl.tuple,
    packed: tl.tuple,
    runs: tl.tuple,
    cos: tl.tuple,
    sin: tl.tuple,
    tokens: tl.tensor,
    length: tl.tensor,
    RUNS: tl.constexpr,
) -> None:
    """Each of `runs` is its gradient; then its norm's weight and the `[programs, dim]` shares of that's, or two 0s."""
    for index in tl.static_range(len(RUNS)):
        _pack_run(dpacked, packed, runs[index], cos, sin, tokens, length, RUNS, index)


@functools.cache
def _launch(backward: bool, all_heads: tuple[Heads, ...], table_width: int) -> Launch:
    runs, offset = [], 0
    for heads in all_heads:
        rows = min(triton.next_power_of_2(TOKENS * heads.number), max(1, TILE // triton.next_power_of_2(heads.dim)))
        runs.append(_Run(heads, offset, TOKENS, rows, table_width - heads.rotated // 2))
        offset += heads.number * heads.dim
    return Launch(heads_grad_kernel if backward else heads_kernel, RUNS=tuple(runs), num_warps=4)


def forward(
    packed: Tensor,
    heads: tuple[Heads, ...],
    gammas: Sequence[Tensor | None],
    cos: Tensor,
    sin: Tensor,
    outs: Sequence[Tensor],
) -> None:
    """Fill `outs`, which are `[batch, length, number, dim]`, from `packed`. The tables have its batch and length."""
    batch, length, _ = packed.shape
    runs = tuple([(strided(out), 0 if gamma is None else gamma) for out, gamma in zip(outs, gammas)])
    arguments = strided(packed), runs, strided(cos), strided(sin), batch * length, length
    _launch(False, heads, cos.shape[2])(packed.device, (ceil_div(batch * length, TOKENS),), *arguments)


def backward(
    grads: Sequence[Tensor],
    packed: Tensor | None,
    heads: tuple[Heads, ...],
    gammas: Sequence[Tensor | None],
    cos: Tensor,
    sin: Tensor,
    dpacked: Tensor,
    dgammas: Sequence[Tensor | None],
) -> None:
    """Fill `dpacked` and `dgammas`, given the gradients of `forward`'s outputs. Only norms need `packed`."""
    batch, length, _ = dpacked.shape
    programs = ceil_div(batch * length, TOKENS)
    shares = [g if g is None else g.new_empty(programs, len(g), dtype=torch.float32) for g in gammas]
    runs = tuple([(strided(grad), *((0, 0) if g is None else (g, s))) for grad, g, s in zip(grads, gammas, shares)])
    tensors = strided(dpacked), 0 if packed is None else strided(packed), runs, strided(cos), strided(sin)
    _launch(True, heads, cos.shape[2])(dpacked.device, (programs,), *tensors, batch * length, length)
    for share, dgamma in zip(shares, dgammas):
        if share is not None and dgamma is not None:
            sum_partials(share, dgamma)
