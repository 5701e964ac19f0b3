"""Rotary embeddings, fused with the copies that unpack a QKV projection and pack its gradient."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from torch import Tensor

from ottava import kernels
from ottava.common.dispatch import Backend
from ottava.pytorch.runtime.op import Op, triton_or_reference


class Part(NamedTuple):
    """Heads within a token's packed features: `groups` runs of `heads`, `stride` apart, from `offset` on."""

    offset: int
    groups: int
    stride: int
    heads: int
    dim: int


class Rotation(NamedTuple):
    """The angles by which each part is rotated."""

    angles: tuple[Tensor | None, ...]  # for each part, `[positions, D]` in FP32; channels past D pass through
    positions: Tensor | None  # `[sequence, batch]`; by default a token's index in the sequence
    interleaved: bool  # a pair is two adjacent channels, and not one from each half
    batch_first: bool


Move = tuple[Tensor, Tensor]  # a source and a target, both `[sequence, batch, groups, heads, dim]`


def _moves(packed: Tensor, split: tuple[Tensor, ...], parts: tuple[Part, ...], rotation: Rotation) -> list[Move]:
    """For each part, the move from its place within `packed` to its own tensor in `split`."""
    step, sample = (1, 0) if rotation.batch_first else (0, 1)
    moves = []
    for (offset, groups, stride, heads, dim), x in zip(parts, split):
        shape = packed.shape[step], packed.shape[sample], groups, heads, dim
        outer, unit, own = packed.stride(), packed.stride(2), x.stride()
        strides = outer[step], outer[sample], stride * unit, dim * unit, unit
        inside = packed[:, :, offset:].as_strided(shape, strides)
        moves.append((inside, x.as_strided(shape, (own[step], own[sample], heads * own[2], own[2], own[3]))))
    return moves


def _rotate_triton(moves: list[Move], rotation: Rotation, inverse: bool) -> None:
    described = [(source, target, angles) for (source, target), angles in zip(moves, rotation.angles)]
    kernels.rope.rotate(described, rotation.positions, rotation.interleaved, inverse)


def _rotate_reference(moves: list[Move], rotation: Rotation, inverse: bool) -> None:
    for (source, target), table in zip(moves, rotation.angles):
        target.copy_(source)
        if table is None:
            continue
        angles = table[: len(source), None] if rotation.positions is None else table[rotation.positions]
        angles = angles[:, :, None, None]
        half = table.shape[1] // 2
        first, second = (
            (slice(0, 2 * half, 2), slice(1, 2 * half, 2))
            if rotation.interleaved
            else (slice(half), slice(half, 2 * half))
        )
        x, y, a, b = source[..., first], source[..., second], angles[..., first], angles[..., second]
        upper, lower = (b.sin(), -a.sin()) if inverse else (-a.sin(), b.sin())
        target[..., first], target[..., second] = x * a.cos() + y * upper, x * lower + y * b.cos()


def _empty_split(packed: Tensor, parts: tuple[Part, ...], rotation: Rotation) -> tuple[Tensor, ...]:
    return tuple([packed.new_empty(*packed.shape[:2], part.groups * part.heads, part.dim) for part in parts])


def _empty_packed(split: tuple[Tensor, ...], parts: tuple[Part, ...], rotation: Rotation) -> Tensor:
    return split[0].new_empty(*split[0].shape[:2], sum(part.groups * part.heads * part.dim for part in parts))


def _split(
    rotate: Callable[..., None], packed: Tensor, parts: tuple[Part, ...], rotation: Rotation
) -> tuple[Tensor, ...]:
    result = _empty_split(packed, parts, rotation)
    rotate(_moves(packed, result, parts, rotation), rotation, False)
    return result


def _pack(
    rotate: Callable[..., None], grads: tuple[Tensor, ...], parts: tuple[Part, ...], rotation: Rotation
) -> Tensor:
    result = _empty_packed(grads, parts, rotation)
    rotate([(own, inside) for inside, own in _moves(result, grads, parts, rotation)], rotation, True)
    return result


def _backends(run: Callable[..., object]) -> list[Backend]:
    return triton_or_reference(partial(run, _rotate_triton), partial(run, _rotate_reference))


def _label(parts: tuple[Part, ...], rotation: Rotation) -> str:
    return f"{len(parts)} packed, {sum(table is not None for table in rotation.angles)} rotated"


# split_heads(packed, parts, rotation): from `[.., .., features]` to `[.., .., heads, dim]` for each part
split_heads = Op("rope", lambda packed, *how: (_label(*how), packed.device), _empty_split, _backends(_split))
# pack_heads(grads, parts, rotation): its transpose. The parts must cover the features.
pack_heads = Op("rope_grad", lambda grads, *how: (_label(*how), grads[0].device), _empty_packed, _backends(_pack))
