"""The block-FP8 layout of `save_fp8`: E4M3 codes under a weight's key, and a scale for each block beside them."""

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
        grid = (*codes.shape[:-2], *(ceil_div(size, BLOCK) for size in codes.shape[-2:]))
        if scales is None or scales.shape != grid or not scales.is_floating_point():
            found = "is missing" if scales is None else f"is {scales.dtype} of shape {tuple(scales.shape)}"
            raise RuntimeError(
                f"{key} holds FP8 codes, but {key + SCALES} {found}; load floats of shape {grid} with it, one for "
                f"each {BLOCK}x{BLOCK} block, or decode the weight first"
            )
        state_dict[key] = _decoded(codes, scales).to(parameter.dtype)


def _decoded(codes: Tensor, scales: Tensor) -> Tensor:
    rows, columns = codes.shape[-2:]
    each = scales.to(codes.device, torch.float32).repeat_interleave(BLOCK, -2).repeat_interleave(BLOCK, -1)
    return codes.float() * each[..., :rows, :columns]
