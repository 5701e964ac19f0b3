"""Undoing what a warm-up does to the layers. All is put back in place, since graphs hold the addresses."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ottava.pytorch.module import base
from ottava.pytorch.scaling import delayed_state, roster
from ottava.pytorch.scaling.delayed_state import DelayedState, Scaling
from ottava.pytorch.scaling.roster import FITTED, Unfitted


class Saved(NamedTuple):
    """A layer's delayed scaling, as it was."""

    state: DelayedState
    scaling: Scaling | None
    unfitted: Unfitted


def saved_scalings(states: Iterable[DelayedState]) -> list[Saved]:
    return [Saved(state, state.scaling and state.scaling.mapped(Tensor.clone), state.unfitted) for state in states]


def restore_scalings(saved: Iterable[Saved]) -> None:
    for state, before, unfitted in saved:
        state.unfitted = unfitted
        if (now := state.scaling) is not None:
            device = now.forward.scale.device
            before = (before or delayed_state.fresh(state.gemms, now.history_len, device)).resized(now.history_len)
            state.overwrite(before.tensors(), device)


def built_layers() -> list[nn.Module]:
    """Every GEMM layer there is. A plain function may call any of them."""
    return [layer for layer in list(base.living.values()) if "_storage" in vars(layer)]


def delaying_layers() -> list[nn.Module]:
    """Those of them whose weight gradients wait for `backward_dw`."""
    return [layer for layer in built_layers() if layer.delay_wgrad_compute]


@contextlib.contextmanager
def undisturbed(callables: Sequence[object]) -> Iterator[None]:
    """On exit, restore all delayed scales, and the buffers and `main_grad`s that `callables` may have changed.

    Meanwhile torch's autocast caches no weight, which a graph would freeze.
    """
    modules = [each for each in callables if isinstance(each, nn.Module)]
    modules += built_layers() if len(modules) < len(callables) else []
    parts = dict.fromkeys(inner for module in modules for inner in module.modules())
    tensors = [buffer for part in parts for buffer in part.buffers(recurse=False)]
    tensors += [p.main_grad for part in parts for p in part.parameters(recurse=False) if hasattr(p, "main_grad")]
    values = [(tensor, tensor.to("cpu", copy=True)) for tensor in tensors if tensor is not None and not tensor.is_meta]
    scalings, caching = saved_scalings(list(roster.living.values())), torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    for saved in scalings if torch.is_grad_enabled() else ():  # a graph that trains is for the steady state
        saved.state.unfitted = FITTED
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(caching)
        for tensor, value in values:
            tensor.data.copy_(value)
        restore_scalings(scalings)
