"""The block-FP8 layout of checkpoints: E4M3 codes under a weight's key, and a scale for each block beside them."""

from typing import Any

import torch
from torch import Tensor, nn

from ottava.common.formats import ceil_div

BLOCK = 128
SCALES = "_scale_inv"  # the key of a weight's scales is its own key with this suffix


def decode_weights(state_dict: dict[str, Any], prefix: str, layer: nn.Module) -> None:
    """Replace the codes and scales of `layer`'s own parameters in `state_dict` by the values that they stand for."""
    for name, parameter in layer.named_parameters(recurse=False):
        key = prefix + name
        codes = state_dict.get(key)
        if not isinstance(codes, Tensor) or codes.dtype != torch.float8_e4m3fn or codes.ndim < 2:
            continue
        scales = state_dict.pop(key + SCALES, None)
        if scales is None or not fit(codes, scales):
            found = "is missing" if scales is None else f"is {scales.dtype} of shape {tuple(scales.shape)}"
            raise RuntimeError(
                f"{key} holds FP8 codes, but {key + SCALES} {found}; load floats of shape {_grid(codes)} with it, "
                f"one for each {BLOCK}x{BLOCK} block, or decode the weight first"
            )
        state_dict[key] = decoded(codes, scales, parameter.dtype)


def _grid(codes: Tensor) -> tuple[int, ...]:
    return *codes.shape[:-2], *(ceil_div(size, BLOCK) for size in codes.shape[-2:])


def fit(codes: Tensor, scales: Tensor) -> bool:
    """Whether `scales` has one float for each block of `codes`."""
    return scales.shape == _grid(codes) and scales.is_floating_point()


def decoded(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """The values of a matrix, or of a stack of them, which is never all in FP32 at once."""
    if codes.ndim > 2:
        return torch.stack([decoded(matrix, own, dtype) for matrix, own in zip(codes, scales)])
    each = scales.to(codes.device, torch.float32).repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)
    return (codes.float() * each[: codes.shape[0], : codes.shape[1]]).to(dtype)
