"""Joins attention over some keys to attention over others."""

import torch
from torch import Tensor

from ottava import kernels
from ottava.common.dispatch import Backend
from ottava.pytorch.runtime.op import Op, needs_triton, short

Part = tuple[Tensor, ...]  # heads, and if they are outputs, their log-sum-exps in the same layout


def _reference(total: Part, parts: tuple[Part, ...]) -> None:
    heads = torch.stack([part[0].float() for part in parts])
    if len(total) > 1:
        lses = torch.stack([part[1] for part in parts])
        total[1].copy_(lses.logsumexp(0))
        heads *= lses.softmax(0).masked_fill(total[1] == -torch.inf, 0)[..., None]
    total[0].copy_(heads.sum(0))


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
    """`total += part`. Torch does not vectorize a sum of two dtypes."""
    merge((total,), ((total,), (part,)))
