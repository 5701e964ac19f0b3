"""Telling transformers that a batch has no padding, so that it does not wait for the device.

Given no `attention_mask`, a model looks whether its positions restart, even where it has just counted them itself.
After that wait the device has nothing queued, and idles whenever the host is the slower of the two.
"""

from typing import Any

import torch
from torch import Tensor

from ottava.integrations.hook import NAME
from ottava.integrations.transformers import releases
from ottava.integrations.transformers.families import is_text_trunk
from ottava.integrations.transformers.packing import Documents
from ottava.pytorch.tools.adoption import has_plain_forward, original_class

_OURS = "_ottava_hides_nothing"  # an attribute of the tensors from `mask_for`
_CACHES = "cache", "past_key_values"


def mask_for(tokens: Tensor) -> Tensor:
    """An `attention_mask` for `[batch, length, ...]` tokens without a cache. We need not read it."""
    mask = torch.ones(tokens.shape[:2], dtype=torch.bool, device=tokens.device)
    vars(mask)[_OURS] = True
    return mask


def is_ours(mask: object) -> bool:
    """Whether `mask_for` has made this."""
    return hasattr(mask, _OURS)


def keywords_with_mask(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """The keywords on their way into `model.forward`, with such a mask if that spares the wait and changes no more."""
    has_mask_or_cache = any(kwargs.get(name) is not None for name in ("attention_mask", *_CACHES))
    packs_by_positions = kwargs.get("position_ids") is not None and Documents.given(kwargs) is None
    if len(args) > 1 or has_mask_or_cache or packs_by_positions or not _gives_it_to_us_alone(model):
        return kwargs
    for tokens in (*args, kwargs.get("input_ids"), kwargs.get("inputs_embeds")):
        if isinstance(tokens, Tensor) and tokens.ndim >= 2:
            return kwargs | {"attention_mask": mask_for(tokens)}
    return kwargs


def _gives_it_to_us_alone(model: Any) -> bool:
    """Whether the model's `forward` is one that we know to use a mask for nothing but our attention."""
    known = is_text_trunk(original_class(model)) and releases.too_new() is None and has_plain_forward(model)
    return known and model.config._attn_implementation == NAME
