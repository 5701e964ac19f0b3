"""`split_heads`: queries, keys and values from a projection, for models that pass RoPE as cosines and sines."""

from typing import Any

import torch
from torch import Tensor

from ottava.common.functions import Heads
from ottava.pytorch.functional.heads import Projection, heads_grads, to_heads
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
