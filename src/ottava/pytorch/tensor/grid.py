"""Casts outside a step, by the reference and on any device, and whether a weight already consists of codes."""

import torch
from torch import Tensor

from ottava.common.formats import ROW, TENSOR, Scheme
from ottava.kernels.operands import Quantized, empty_quantized
from ottava.pytorch.functional import reference

# Decoded codes come back but for BF16's rounding, of them and of their amax. Other values are off by 0.026 or more.
_ON_GRID = 0.006


def encoded(x: Tensor, scheme: Scheme, scale_input: Tensor | None = None) -> Quantized:
    """The rowwise copy of the matrix `x`, never swizzled. Stochastic rounding draws the same numbers every time.

    `scale_input` is a delayed scale, or an amax to use in place of that of all `x`.
    """
    if scheme.needs_amax and (scale_input is None or scheme.by_row):
        scale_input = reference.amax(x, ROW if scheme.by_row else TENSOR).float()
    copy = empty_quantized(x.shape[0], x.shape[1], scheme, x.device, scale_input, swizzled=False)
    seed = torch.ones(1, dtype=torch.int32, device=x.device)
    reference.quantize(x.float(), x.dtype, scale_input, seed, copy)
    return copy


def is_on_grid(x: Tensor, scheme: Scheme, scale_input: Tensor | None = None) -> bool:
    """Whether a cast leaves the matrix `x` as it is, to judge by its first rows. This waits for the device."""
    if scheme.needs_amax and scale_input is None:
        scale_input = reference.amax(x).float()
    sample = x[:128].float()
    decoded = reference.dequantize(encoded(sample, scheme, scale_input))[:, : x.shape[1]]
    return bool((decoded - sample).norm() <= _ON_GRID * sample.norm())
