"""Queries, keys and values from projections, for models that pass RoPE as cosines and sines."""

from typing import Any

import torch
from torch import Tensor

from ottava.common.functions import Heads
from ottava.pytorch.functional.heads import Projection, heads_grads, join_heads, to_heads
from ottava.pytorch.runtime import internals, tree


class _SplitHeads(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, heads: tuple[Heads, ...], cos: Tensor, sin: Tensor, packed: Tensor, *gammas: Tensor | None
    ) -> tuple[Tensor, ...]:
        normed = any(gamma is not None for gamma in gammas)
        tree.save(ctx, Projection(packed if normed else None, heads, gammas, cos, sin))
        return to_heads(Projection(packed, heads, gammas, cos, sin))

    @staticmethod
    @internals.materializing
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        packed, gammas = heads_grads(tree.load(ctx), grads)
        return None, None, None, packed, *gammas


@torch.compiler.allow_in_graph
def split_heads(
    packed: Tensor, heads: tuple[Heads, ...], gammas: tuple[Tensor | None, ...], cos: Tensor, sin: Tensor
) -> tuple[Tensor, ...]:
    """For each run of `heads` in `packed`, `[batch, length, features]`, a new `[batch, length, number, dim]` tensor.

    `gammas` has the weight of each run's norm, or None. `cos` and `sin` get no gradient. They are `[batch or 1, length,
    rotated]`, or half as wide if both members of a pair share an entry.
    """
    cos, sin = (table.expand(*packed.shape[:2], -1) for table in (cos, sin))
    return _SplitHeads.apply(heads, cos, sin, packed, *(g if g is None else g.contiguous() for g in gammas))


class _LatentHeads(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, expanded: Tensor, shared: Tensor, own_dim: int) -> tuple[Tensor, Tensor]:
        ctx.own_dim = own_dim
        keys = join_heads(expanded[..., :own_dim], shared.expand(*expanded.shape[:3], -1))
        return keys, expanded[..., own_dim:]

    @staticmethod
    @internals.materializing
    def backward(ctx: Any, dkeys: Tensor, dvalues: Tensor) -> tuple[Tensor | None, ...]:
        own, shared = dkeys[..., : ctx.own_dim], dkeys[..., ctx.own_dim :]
        return join_heads(own, dvalues), shared.sum(2, keepdim=True), None


@torch.compiler.allow_in_graph
def latent_heads(expanded: Tensor, shared: Tensor, own_dim: int) -> tuple[Tensor, Tensor]:
    """The keys and the values of latent attention, as `[batch, length, heads, dim]`.

    Each head of `expanded` has the first `own_dim` channels of its key, and then its value. All keys end in the one
    head of `shared`.
    """
    return _LatentHeads.apply(expanded, shared.to(expanded.dtype), own_dim)
