"""Whether a call of an attention layer runs in FP8. Any module can hold the state for that, ours or not."""

import copy

import torch
from torch import nn

from ottava.common.attention import Fp8, fp8_of
from ottava.common.recipe import Recipe
from ottava.pytorch.scaling.autocast import current_scope
from ottava.pytorch.scaling.replay import ReplayLog

ATTRIBUTE = "_ottava_precision"  # under which a module holds its `Precision`


class Precision:
    """The recipe that is bound to one attention layer, and what its checkpointed calls resolved."""

    def __init__(self, recipe: Recipe | None = None) -> None:
        self.bind(recipe)
        self._log: ReplayLog[Fp8 | None] = ReplayLog()

    def bind(self, recipe: Recipe | None) -> None:
        self._bound = copy.copy(recipe)

    def resolve(self, bf16_backward: bool = False) -> Fp8 | None:
        """This call's FP8 plan. As for the linear layers, a checkpoint's replay takes what the original call found."""
        if torch.compiler.is_compiling():
            return self._current(bf16_backward)
        return self._log.resolve(lambda: self._current(bf16_backward), lambda original: original)

    def _current(self, bf16_backward: bool) -> Fp8 | None:
        scope = current_scope()
        if scope is None:
            return fp8_of(self._bound, bf16_backward)
        recipe = scope.recipe if scope.explicit or self._bound is None else self._bound
        return fp8_of(recipe, bf16_backward) if scope.enabled and not scope.calibrating else None


def precision_of(module: nn.Module) -> Precision | None:
    return vars(module).get(ATTRIBUTE)
