"""Transformer Engine's global state, answered from the enclosing `autocast`."""

import contextlib
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from ottava.common.recipe import Recipe
from ottava.pytorch.module import storage
from ottava.pytorch.scaling import recompute, schedule
from ottava.pytorch.scaling.autocast import current_scope, get_default_recipe


class _Depth:
    """A class attribute whose `autocast_depth` counts the enclosing `autocast`s."""

    def __get__(self, instance: object, owner: type) -> SimpleNamespace:
        depth, scope = 0, current_scope()
        while scope is not None:
            depth, scope = depth + 1, scope.outer
        return SimpleNamespace(autocast_depth=depth)


class FP8GlobalStateManager:
    quantization_state = _Depth()

    @staticmethod
    def is_fp8_enabled() -> bool:
        scope = current_scope()
        return scope is not None and bool(scope.enabled)

    @staticmethod
    def is_fp8_calibration() -> bool:
        scope = current_scope()
        return scope is not None and bool(scope.calibrating)

    @staticmethod
    def get_fp8_recipe() -> Recipe:
        scope = current_scope()
        return (scope and scope.recipe) or get_default_recipe()

    @staticmethod
    def get_fp8_group() -> Any:
        scope = current_scope()
        return scope and scope.group

    @staticmethod
    def with_fp8_parameters() -> bool:
        return storage.current() is not None

    @staticmethod
    def with_high_precision_init_val() -> bool:
        current = storage.current()
        return current is not None and current.keeps_initial

    @staticmethod
    def reset() -> None:
        """Forget the layers whose amaxes are reduced together, as after their process groups are destroyed."""
        schedule.reset()


@contextlib.contextmanager
def activation_recompute_forward(activation_recompute: bool = False, recompute_phase: bool = False) -> Iterator[None]:
    """Sets what the two recompute queries answer, and no more: a replayed layer finds its scales by itself."""
    with recompute.entered(recompute.Region(activation_recompute, recompute_phase)):
        yield


def is_fp8_activation_recompute_enabled() -> bool:
    """Whether this is either pass of a checkpoint, and FP8 is on at this moment."""
    return recompute.local.region.checkpointed and FP8GlobalStateManager.is_fp8_enabled()


def in_fp8_activation_recompute_phase() -> bool:
    """Whether this is a checkpoint's replay, in whatever precision."""
    return recompute.local.region.replaying
