"""Merges the results of attention over several sets of keys into the result over all of them."""

import torch
from torch import Tensor

from ottava import kernels
from ottava.common.dispatch import Backend
from ottava.pytorch.runtime.op import Op, needs_triton, short

# `(out, lse)`, or `(gradient,)`. Values are `[..., heads, dim]`, and log-sum-exps `[..., heads]`.
Partial = tuple[Tensor, ...]


def _reference(total: Partial, parts: tuple[Partial, ...]) -> None:
    total_values, total_lse = total[0], total[1] if len(total) > 1 else None
    values = torch.stack([part_values.float() for part_values, *_ in parts])
    if total_lse is not None:
        lses = torch.stack([lse for _, lse in parts])
        total_lse.copy_(lses.logsumexp(0))
        values *= lses.softmax(0).masked_fill(total_lse == -torch.inf, 0)[..., None]
    total_values.copy_(values.sum(0))


# merge(total, parts) overwrites the total with the softmax-weighted mean of outputs, or the sum of gradients, in FP32.
merge = Op(
    "attention_merge",
    lambda total, parts: (f"{short(total[0].dtype)} {'outputs' if len(total) > 1 else 'gradients'}", total[0].device),
    lambda *_: None,
    [
        Backend("triton", lambda *args: kernels.attention.merge.merge(*args), needs_triton),
        Backend("reference", _reference),
    ],
    mutates=("total",),
)


def accumulate(total: Tensor, part: Tensor) -> None:
    """`total += part`. Torch's own `add_` is not vectorized where the two dtypes differ."""
    merge((total,), ((total,), (part,)))
