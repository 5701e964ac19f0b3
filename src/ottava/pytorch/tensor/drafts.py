"""The unrounded values of a quantized tensor that is being filled in several steps, so that they are rounded once.

A random fill or a write to a part starts a draft, in-place ops continue it, and the first read ends it. Only the latest
draft stays on its device. Earlier ones wait on the CPU if parts of them are still to come, and are dropped otherwise.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ottava.kernels.operands import CastResult
from ottava.kernels.runtime.device import is_capturing


class Draft(NamedTuple):
    values: Tensor
    missing: int  # the number of elements that are still to be written
    stored: list[Tensor]  # the bytes that `values` became, to notice a writer that went around the tensor


_drafts = WeakIdKeyDictionary()  # by `identity`


def identity(copies: CastResult) -> Tensor:
    """The inner tensor that all aliases of a quantized tensor have in common."""
    return _inner(copies)[0]


def keep(copies: CastResult, values: Tensor, missing: int) -> None:
    """Start or continue the draft of `copies`, which have just been made from `values`."""
    if values.is_meta or is_capturing():
        return
    for key, draft in list(_drafts.items()):
        if draft.missing <= 0:
            _drafts.pop(key, None)
        elif not draft.values.is_cpu:
            _drafts[key] = Draft(draft.values.cpu(), draft.missing, [part.cpu() for part in draft.stored])
    _drafts[identity(copies)] = Draft(values, missing, [_bytes(part).clone() for part in _inner(copies)])


def take(copies: CastResult) -> Draft | None:
    """End the draft, and return it if the codes are still those that it gave."""
    draft = _drafts.pop(identity(copies), None)
    if draft is None or is_capturing():
        return None
    pairs = zip(_inner(copies), draft.stored)
    return draft if all(torch.equal(_bytes(now), then.to(now.device)) for now, then in pairs) else None


def end(copies: CastResult) -> None:
    """Drop the draft, if there is one."""
    if _drafts.data:
        _drafts.pop(identity(copies), None)


def _inner(copies: CastResult) -> list[Tensor]:
    copy = copies.rowwise or copies.columnwise
    parts = (copy.data, copy.scale, copy.amax) if copy else (copies.plain,)
    return [part for part in parts if part is not None]


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.view(torch.uint8 if tensor.itemsize == 1 else tensor.dtype).contiguous().view(-1).view(torch.uint8)
