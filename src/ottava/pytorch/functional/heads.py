"""From a projection's output to attention's heads: the split, each head's RMSNorm, RoPE from tables, and joins."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ottava import kernels
from ottava.common.functions import Heads
from ottava.pytorch.functional.sources import multiplier
from ottava.pytorch.runtime.op import Op, filling, short, triton_or_reference


class Projection(NamedTuple):
    """A projection's output, and what turns it into heads."""

    packed: Tensor | None  # `[batch, length, features]`, the runs of heads side by side. Backward needs it for norms
    heads: tuple[Heads, ...]
    gammas: tuple[Tensor | None, ...]  # for each run, its norm's weight: contiguous `[dim]`
    cos: Tensor  # `[batch, length, rotated]`, or half as wide if both members of a pair share an entry
    sin: Tensor

    def __str__(self) -> str:
        normed = sum(heads.norm is not None for heads in self.heads)
        return f"{len(self.heads)} packed, {sum(heads.rotated > 0 for heads in self.heads)} rotated, {normed} normed"


class ProjectionGrads(NamedTuple):
    packed: Tensor
    gammas: tuple[Tensor | None, ...]


def _empty(projection: Projection) -> tuple[Tensor, ...]:
    packed = projection.packed
    assert packed is not None
    return tuple([packed.new_empty(*packed.shape[:2], heads.number, heads.dim) for heads in projection.heads])


def _empty_grads(projection: Projection, grads: tuple[Tensor, ...]) -> ProjectionGrads:
    packed = grads[0].new_empty(*grads[0].shape[:2], sum(heads.number * heads.dim for heads in projection.heads))
    return ProjectionGrads(packed, tuple([g if g is None else torch.empty_like(g) for g in projection.gammas]))


def _triton(projection: Projection) -> tuple[Tensor, ...]:
    outs = _empty(projection)
    kernels.heads.forward(*projection, outs)
    return outs


def _grads_triton(projection: Projection, grads: tuple[Tensor, ...]) -> ProjectionGrads:
    result = _empty_grads(projection, grads)
    kernels.heads.backward(grads, *projection, *result)
    return result


def _runs(packed: Tensor, all_heads: tuple[Heads, ...]) -> Iterator[Tensor]:
    """Each run of heads, as a `[batch, length, number, dim]` view."""
    for run, heads in zip(packed.split([heads.number * heads.dim for heads in all_heads], 2), all_heads):
        yield run.unflatten(2, (heads.number, heads.dim))


def _members(heads: Heads, interleaved: bool) -> tuple[slice, slice]:
    """The channels of the first members of the pairs, and those of the second."""
    start, middle = heads.dim - heads.rotated, heads.dim - heads.rotated // 2
    if interleaved:
        return slice(start, None, 2), slice(start + 1, None, 2)
    return slice(start, middle), slice(middle, None)


def _entries(table: Tensor, heads: Heads) -> tuple[Tensor, Tensor]:
    """The table's entries for the first members and for the second, as FP32 `[batch, length, 1, pairs]`."""
    table, pairs = table[:, :, None].float(), heads.rotated // 2
    return table[..., :pairs], table[..., -pairs:]


def _rstd(x: Tensor, eps: float) -> Tensor:
    return (x.square().mean(-1, keepdim=True) + eps).rsqrt()


def _reference(projection: Projection) -> tuple[Tensor, ...]:
    packed, all_heads, gammas, cos, sin = projection
    assert packed is not None
    outs = _empty(projection)
    for values, heads, gamma, out in zip(_runs(packed.float(), all_heads), all_heads, gammas, outs):
        if heads.norm is not None and gamma is not None:
            values = values * _rstd(values, heads.norm.eps) * multiplier(gamma, heads.norm)
        out.copy_(values)
        if heads.rotated:
            x, y = (values[..., channels] for channels in _members(heads, heads.interleaved))
            (cos_x, cos_y), (sin_x, sin_y) = _entries(cos, heads), _entries(sin, heads)
            first, second = _members(heads, False)
            out[..., first], out[..., second] = x * cos_x - y * sin_x, y * cos_y + x * sin_y
    return outs


def _grads_reference(projection: Projection, grads: tuple[Tensor, ...]) -> ProjectionGrads:
    packed, all_heads, gammas, cos, sin = projection
    result = _empty_grads(projection, grads)
    for index, (heads, out) in enumerate(zip(all_heads, _runs(result.packed, all_heads))):
        grad = grads[index].to(torch.float32, copy=True)
        if heads.rotated:
            u, v = (grad[..., channels] for channels in _members(heads, False))
            (cos_x, cos_y), (sin_x, sin_y) = _entries(cos, heads), _entries(sin, heads)
            first, second = _members(heads, heads.interleaved)
            grad[..., first], grad[..., second] = u * cos_x + v * sin_y, v * cos_y - u * sin_x
        if heads.norm is not None:
            gamma, dgamma = gammas[index], result.gammas[index]
            assert packed is not None and gamma is not None and dgamma is not None
            values = list(_runs(packed, all_heads))[index].float()
            rstd = _rstd(values, heads.norm.eps)
            values = values * rstd
            dgamma.copy_((grad * values).sum((0, 1, 2)))
            grad = grad * multiplier(gamma, heads.norm)
            grad = (grad - values * (grad * values).mean(-1, keepdim=True)) * rstd
        out.copy_(grad)
    return result


# to_heads(projection): for each run of heads, a new `[batch, length, number, dim]` tensor
to_heads = Op(
    "heads",
    lambda projection: (str(projection), projection.cos.device),
    _empty,
    triton_or_reference(_triton, _reference),
)
# heads_grads(projection, grads): the gradients of the projection's output and of the norms' weights
heads_grads = Op(
    "heads_grad",
    lambda projection, grads: (str(projection), projection.cos.device),
    _empty_grads,
    triton_or_reference(_grads_triton, _grads_reference),
)


def _empty_joined(first: Tensor, second: Tensor) -> Tensor:
    return first.new_empty(*first.shape[:3], first.shape[3] + second.shape[3])


# join_heads(first, second): `torch.cat` of the channels of two `[batch, length, heads, dim]` tensors, contiguous
join_heads = Op(
    "join_heads",
    lambda first, second: (short(first.dtype), first.device),
    _empty_joined,
    triton_or_reference(
        filling(_empty_joined, lambda *args: kernels.join.join(*args)),
        lambda first, second: torch.cat((first, second), 3).contiguous(),
    ),
)
