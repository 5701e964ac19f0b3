"""Optimizer state in FP16 or FP8, which needs a scale for each tensor to stay in range."""

import torch
from torch import Tensor

from ottava.pytorch.optimizers.base import local

FP8 = torch.float8_e4m3fn
DTYPES = (torch.float16, FP8)


def decoded(codes: Tensor, scale: Tensor) -> Tensor:
    values = torch.empty_like(codes, dtype=torch.float32)
    local(values).copy_(local(codes)).mul_(scale)
    return values


def encode(values: Tensor, codes: Tensor, scale: Tensor, keep_positive: bool) -> None:
    """Write `values` into `codes` and the scalar `scale`.

    The scale is a power of two, so that values which do not change are not rounded again.
    A second moment needs `keep_positive`: were it flushed to zero, Adam would divide by `eps` alone.
    """
    values, limits = local(values).float(), torch.finfo(codes.dtype)
    if values.numel():
        least = (values.abs().amax() / limits.max).clamp_min(torch.finfo(torch.float32).tiny)
        scale.copy_(((least.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32))
    values = values / scale
    if keep_positive:
        values = torch.where(values > 0, values.clamp_min(limits.tiny * limits.eps), values)
    local(codes).copy_(values)
