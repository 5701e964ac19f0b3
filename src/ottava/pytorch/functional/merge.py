"""Joins attention over some keys to attention over others."""

import torch
from torch import Tensor

from ottava import kernels
from ottava.common.dispatch import Backend
from ottava.pytorch.op import Op, needs_triton, short


def _reference(total: Tensor, total_lse: Tensor, part: Tensor, part_lse: Tensor) -> None:
    share = (part_lse - total_lse).sigmoid().masked_fill(part_lse == -torch.inf, 0)
    total.lerp_(part.float(), share[..., None])
    total_lse.copy_(torch.logaddexp(total_lse, part_lse))


# merge(total, total_lse, part, part_lse), in place. The total is FP32, and statistics are laid out like the heads.
merge = Op(
    "attention_merge",
    lambda total, total_lse, part, part_lse: (short(part.dtype), part.device),
    lambda *_: None,
    [Backend("triton", lambda *args: kernels.merge.merge(*args), needs_triton), Backend("reference", _reference)],
    mutates=("total", "total_lse"),
)
# accumulate(total, part): `total += part`, for an FP32 total. Torch does not vectorize a sum of two dtypes.
accumulate = Op(
    "attention_accumulate",
    lambda total, part: (short(part.dtype), part.device),
    lambda *_: None,
    [
        Backend("triton", lambda *args: kernels.merge.accumulate(*args), needs_triton),
        Backend("reference", Tensor.add_),
    ],
    mutates=("total",),
)
