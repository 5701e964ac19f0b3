"""Undoing what a warm-up does to the layers. All is put back in place, since graphs hold the addresses."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ottava.pytorch.module import calls, state


class Saved(NamedTuple):
    """A layer's delayed scaling, as it was."""

    layer: Any
    scaling: state.Scaling | None
    unfitted: tuple[bool, bool]


Scalings = list[Saved]


def saved_scalings(layers: Iterable[Any]) -> Scalings:
    return [Saved(one, one._scaling and one._scaling.mapped(Tensor.clone), one._member.unfitted) for one in layers]


def restore_scalings(saved: Scalings) -> None:
    for layer, before, unfitted in saved:
        layer._member.unfitted = unfitted
        if (now := layer._scaling) is not None:
            device = now.forward.scale.device
            before = (before or state.fresh(layer.num_gemms, now.history_len, device)).resized(now.history_len)
            state.loaded(before.tensors(), now, layer.num_gemms, device)


def all_layers() -> list[Any]:
    """A plain function may call any of them."""
    return [layer for layer in list(calls.living.values()) if hasattr(layer, "_cache")]


@contextlib.contextmanager
def undisturbed(callables: Sequence[Any]) -> Iterator[None]:
    """Keeps delayed scales, buffers and `main_grad`. Torch's autocast caches no weight, which a graph would freeze."""
    modules = [each for each in callables if isinstance(each, nn.Module)]
    modules += all_layers() if len(modules) < len(callables) else []
    parts = dict.fromkeys(inner for module in modules for inner in module.modules())
    tensors = [buffer for part in parts for buffer in part.buffers(recurse=False)]
    tensors += [p.main_grad for part in parts for p in part.parameters(recurse=False) if hasattr(p, "main_grad")]
    values = [(tensor, tensor.to("cpu", copy=True)) for tensor in tensors if tensor is not None and not tensor.is_meta]
    scalings, caching = saved_scalings(all_layers()), torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    for saved in scalings if torch.is_grad_enabled() else ():  # a graph that trains is for the steady state
        saved.layer._member.unfitted = False, False
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(caching)
        for tensor, value in values:
            tensor.data.copy_(value)
        restore_scalings(scalings)
