"""Rotary embeddings. One launch rotates several head tensors, so it can also unpack or pack a fused QKV projection.

One program handles one token: it takes the sines and cosines of its angles once, and then loops over all heads. The
first `D` channels of a head turn in pairs. A pair is two neighbours if `INTERLEAVED`, and otherwise two channels that
lie `D / 2` apart.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ottava.kernels.runtime import views
from ottava.kernels.runtime.launch import Launch, strided
from ottava.kernels.runtime.views import Strided

# Copy a source to a target, both `[sequence, batch, groups, heads, dim]`, rotating by `[positions, D]` angles.
Move = tuple[Tensor, Tensor, Tensor | None]


class Heads(NamedTuple):
    """The compile-time half of a move."""

    groups: int
    heads: int
    dim: int
    rotated: int  # how many of a head's channels turn; the rest are copied
    angles: int  # the move whose angles this one shares


class HeadTensor(NamedTuple):
    """A tensor of `[sequence, batch, groups, heads, dim]`, as device code sees it."""

    base: tl.tensor
    step_stride: tl.tensor
    sample_stride: tl.tensor
    group_stride: tl.tensor
    head_stride: tl.tensor
    channel_stride: tl.tensor


class Rotation(NamedTuple):
    """The 2x2 matrix of each pair of channels, as `[1, pairs]`: `(x, y)` becomes `(xx x + xy y, yx x + yy y)`."""

    xx: tl.tensor
    xy: tl.tensor
    yx: tl.tensor
    yy: tl.tensor


@triton.constexpr_function
def padded(n: int) -> int:
    """`n` rounded up to a power of two, as Triton's shapes must be."""
    return 1 << (n - 1).bit_length()


@triton.jit
def load_pair(
    base: tl.tensor, stride: tl.tensor, mask: tl.tensor, D: tl.constexpr, INTERLEAVED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The first and the second member of each pair, as FP32 `[heads, pairs]`. `base` is `[heads, 1]` pointers."""
    HALF: tl.constexpr = padded(D // 2)
    if INTERLEAVED:
        channel = tl.arange(0, 2 * HALF)[None, :]
        both = tl.load(base + channel * stride, mask & (channel < D), other=0.0)
        first, second = both.reshape(base.shape[0], HALF, 2).split()
    else:
        channel = tl.arange(0, HALF)[None, :]
        first = tl.load(base + channel * stride, mask & (channel < D // 2), other=0.0)
        second = tl.load(base + (channel + D // 2) * stride, mask & (channel < D // 2), other=0.0)
    return first.to(tl.float32), second.to(tl.float32)


@triton.jit
def store_pair(
    base: tl.tensor,
    stride: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    mask: tl.tensor,
    D: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    """Store the members `x` and `y` of each pair, both `[heads, pairs]`, where `load_pair` would read them."""
    first, second = x.to(base.dtype.element_ty), y.to(base.dtype.element_ty)
    if INTERLEAVED:
        channel = tl.arange(0, 2 * first.shape[1])[None, :]
        tl.store(base + channel * stride, tl.interleave(first, second), mask & (channel < D))
    else:
        channel = tl.arange(0, first.shape[1])[None, :]
        tl.store(base + channel * stride, first, mask & (channel < D // 2))
        tl.store(base + (channel + D // 2) * stride, second, mask & (channel < D // 2))


@triton.jit
def _rotation(
    angles: tl.tuple, position: tl.tensor, D: tl.constexpr, INTERLEAVED: tl.constexpr, INVERSE: tl.constexpr
) -> Rotation:
    """The rotation by row `position` of the table of angles. A position outside the table is not read."""
    base, row_stride, stride, length = angles
    here = tl.zeros((1, 1), tl.int64) + position
    first, second = load_pair(base + here * row_stride, stride, (here >= 0) & (here < length), D, INTERLEAVED)
    upper, lower = -tl.sin(first), tl.sin(second)
    if INVERSE:  # the transpose, which is the gradient
        upper, lower = lower, upper
    return Rotation(tl.cos(first), upper, lower, tl.cos(second))


@triton.jit
def _head_pointers(
    tensor: HeadTensor, step: tl.tensor, sample: tl.tensor, head: tl.tensor, HEADS: tl.constexpr
) -> tl.tensor:
    """Pointers to the first channel of a token's heads, in the shape of `head`, which counts across groups."""
    token = tensor.base + step * tensor.step_stride + sample * tensor.sample_stride
    return token + head // HEADS * tensor.group_stride + head % HEADS * tensor.head_stride


@triton.jit
def _move(
    source: HeadTensor,
    target: HeadTensor,
    step: tl.tensor,
    sample: tl.tensor,
    rotation: Rotation,
    SHAPES: tl.constexpr,
    INDEX: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> None:
    """Copy one token's heads from `source` to `target`, rotating them. Their shape is `SHAPES[INDEX]`."""
    SHAPE: tl.constexpr = SHAPES[INDEX]
    COUNT: tl.constexpr = SHAPE.groups * SHAPE.heads
    CHUNK: tl.constexpr = min(padded(COUNT), max(1, 4096 // padded(SHAPE.dim)))
    for start in range(0, COUNT, CHUNK):
        head = (start + tl.arange(0, CHUNK)).to(tl.int64)[:, None]
        reads = _head_pointers(source, step, sample, head, SHAPE.heads)
        writes = _head_pointers(target, step, sample, head, SHAPE.heads)
        if SHAPE.rotated > 0:
            x, y = load_pair(reads, source.channel_stride, head < COUNT, SHAPE.rotated, INTERLEAVED)
            x, y = x * rotation.xx + y * rotation.xy, x * rotation.yx + y * rotation.yy
            store_pair(writes, target.channel_stride, x, y, head < COUNT, SHAPE.rotated, INTERLEAVED)
        if SHAPE.rotated < SHAPE.dim:
            channel = SHAPE.rotated + tl.arange(0, padded(SHAPE.dim - SHAPE.rotated))[None, :]
            mask = (head < COUNT) & (channel < SHAPE.dim)
            tl.store(
                writes + channel * target.channel_stride, tl.load(reads + channel * source.channel_stride, mask), mask
            )


@triton.jit(do_not_specialize=["batch"])
def rope_kernel(
    moves: tl.tuple,
    positions: tl.tuple,
    batch: tl.tensor,
    SHAPES: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    INVERSE: tl.constexpr,
) -> None:
    """Each of `moves` is a source, a target and its angles, which are 0 if it has none of its own."""
    step, sample = (tl.program_id(0) // batch).to(tl.int64), (tl.program_id(0) % batch).to(tl.int64)
    position = step
    if positions is not None:
        position = tl.load(views.pointers(Strided(*positions), step, sample))
    for i in tl.static_range(len(SHAPES)):
        source_view, target_view, angles = moves[i]
        source, target = HeadTensor(*source_view), HeadTensor(*target_view)
        if SHAPES[i].rotated == 0:
            _move(source, target, step, sample, None, SHAPES, i, INTERLEAVED)
        else:
            if SHAPES[i].angles == i:  # otherwise the last move's rotation serves
                rotation = _rotation(angles, position, SHAPES[i].rotated, INTERLEAVED, INVERSE)
            _move(source, target, step, sample, rotation, SHAPES, i, INTERLEAVED)


@functools.cache
def _launch(shapes: tuple[Heads, ...], interleaved: bool, inverse: bool) -> Launch:
    return Launch(rope_kernel, SHAPES=shapes, INTERLEAVED=interleaved, INVERSE=inverse, num_warps=2)


def rotate(moves: Sequence[Move], positions: Tensor | None, interleaved: bool, inverse: bool) -> None:
    """Carry out each move, or with `inverse` rotate by the transpose, which gives the gradient.

    `positions` is `[sequence, batch]`; without it a token's position is its index in the sequence.
    """
    shapes, arguments, previous = [], [], None
    for i, (source, target, angles) in enumerate(moves):
        shared, previous = i > 0 and angles is previous, angles
        _, _, groups, heads, dim = source.shape
        shapes.append(Heads(groups, heads, dim, 0 if angles is None else angles.shape[1], i - shared))
        table = 0 if angles is None or shared else (*strided(angles), angles.shape[0])
        arguments.append((strided(source), strided(target), table))
    steps, batch = source.shape[:2]
    places = None if positions is None else strided(positions)
    _launch(tuple(shapes), interleaved, inverse)(source.device, (steps * batch,), tuple(arguments), places, batch)
