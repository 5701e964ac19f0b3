"""What Megatron-Core imports beside `make_graphed_callables`. It wants all of these names, or it captures nothing."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from ottava.pytorch.graph import warmup
from ottava.pytorch.graph.pool import unowned
from ottava.pytorch.linear.state import state_of
from ottava.pytorch.parallel import rng
from ottava.pytorch.runtime import internals
from ottava.pytorch.scaling.delayed_state import DelayedState


def _delayed_states(modules: Iterable[nn.Module]) -> list[DelayedState]:
    states = (state_of(layer) for module in modules for layer in module.modules())
    return [state.delayed for state in states if state is not None]


def save_fp8_tensors(modules: Iterable[nn.Module], recipe: Any) -> list[warmup.Saved]:
    """The layers know what state they have, so `recipe` is a hint."""
    return warmup.saved_scalings(_delayed_states(modules))


def restore_fp8_tensors(modules: Iterable[nn.Module], fp8_tensors: list[warmup.Saved]) -> None:
    inner = set(_delayed_states(modules))
    warmup.restore_scalings([saved for saved in fp8_tensors if saved.state in inner])


def set_capture_start() -> None:
    """A hint: the layers run the same code whether or not they are being captured."""


def set_capture_end() -> None:
    """A hint, as `set_capture_start` is."""


def make_weak_ref(x: Any) -> Any:
    return internals.map_nested(object, unowned, x)


def get_all_rng_states() -> dict[str, torch.Generator]:
    """The generators of the newest tracker."""
    return next((tracker.states_ for tracker in reversed(list(rng.trackers.values()))), {})
