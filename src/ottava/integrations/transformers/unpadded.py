"""Telling transformers that a batch has no padding, so that it does not wait for the device.

Given no `attention_mask`, a model looks whether its positions restart, even where it has just counted them itself.
After that wait the device has nothing queued, and idles whenever the host is the slower of the two.
"""

from typing import Any

import torch
from torch import Tensor

from ottava.integrations.hook import NAME
from ottava.integrations.transformers.families import is_text_trunk
from ottava.integrations.transformers.packing import Documents
from ottava.pytorch.tools.adoption import original_class

_HIDES_NOTHING = "_ottava_hides_nothing"  # an attribute of the tensors from `mask_for`
_CACHES = "cache", "past_key_values"


def mask_for(tokens: Tensor) -> Tensor:
    """An `attention_mask` for `[batch, length, ...]` tokens, which we know to hide nothing without reading it."""
    mask = torch.ones(tokens.shape[:2], dtype=torch.bool, device=tokens.device)
    vars(mask)[_HIDES_NOTHING] = True
    return mask


def hides_nothing(mask: object) -> bool:
    return hasattr(mask, _HIDES_NOTHING)


def with_mask(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The keywords of a call of `model`, with such a mask if that spares the wait and changes nothing else.

    Only models that we know are sure to use it for nothing but attention.
    """
    if torch.compiler.is_compiling() or len(args) > 1 or not is_text_trunk(original_class(model)):
        return kwargs
    has_mask_or_cache = any(kwargs.get(name) is not None for name in ("attention_mask", *_CACHES))
    packs_by_positions = kwargs.get("position_ids") is not None and Documents.given(kwargs) is None
    if has_mask_or_cache or packs_by_positions or model.config._attn_implementation != NAME:
        return kwargs
    for tokens in (*args, kwargs.get("input_ids"), kwargs.get("inputs_embeds")):
        if isinstance(tokens, Tensor) and tokens.ndim >= 2:
            return kwargs | {"attention_mask": mask_for(tokens)}
    return kwargs
