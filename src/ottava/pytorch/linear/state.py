"""All that a layer keeps between calls, but for its parameters. Any module can hold one, ours or not."""

import copy
import weakref
from typing import Any, NamedTuple

import torch
from torch import nn

from ottava.common.plan import HIGH_PRECISION, Plans, calibration, unquantized
from ottava.common.recipe import CustomRecipe, Recipe
from ottava.pytorch.linear.weights import WeightCache, WgradQueue
from ottava.pytorch.parallel.placements import Spread
from ottava.pytorch.scaling import roster
from ottava.pytorch.scaling.delayed_state import DelayedState, delay_of
from ottava.pytorch.scaling.replay import ReplayLog
from ottava.pytorch.scaling.scopes import Scope

ATTRIBUTE = "_ottava"  # under which a module holds its state


class Binding(NamedTuple):
    recipe: Recipe
    plans: Plans


class _Answers(NamedTuple):
    """The cached plans of a `CustomRecipe`, and the settings that they were made for."""

    settings: tuple[object, ...]
    plans: Plans


class LayerState:
    """The recipe, delayed scales, replay log, cached weights and waiting weight gradients of one layer.

    A module that holds one under `ATTRIBUTE` is found by `prepare`, `keep_high_precision` and `Monitor`, and runs its
    linears through `calls.run`.
    """

    # For each linear, how ranks share it, where whoever has cut the weights hands the layer only the local parts.
    spreads: tuple[Spread, ...] = ()
    keeps_casts = False  # of its weights, until they change

    def __init__(self, name: str | None = None, linears: tuple[str, ...] = ("",), experts: int | None = None) -> None:
        """`linears` has a name for each stage of the layer, such as "fc1". `experts` is None for a dense layer."""
        self.name, self.linears, self.experts = name, linears, experts
        self.bound: Binding | None = None
        self.unquantized: tuple[bool, ...] | None = None  # (fprop, dgrad, wgrad): which stay in high precision
        self.delayed = DelayedState(len(linears) * (experts or 1))
        self.log: ReplayLog[Any] = ReplayLog()
        self.cache, self.queue = WeightCache(), WgradQueue()
        self._custom: _Answers | None = None
        living.add(self)

    @classmethod
    def stand_in(cls, linears: tuple[str, ...] = ("",), experts: int | None = None) -> "LayerState":
        """A state that only finds plans. It is no layer, so ranks leave it out of their reductions of amaxes."""
        state = cls(None, linears, experts)
        del roster.living[id(state.delayed)]
        return state

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        living.add(self)

    @property
    def module_type(self) -> str:
        """What a custom recipe is told that the layer is."""
        return "linear" if self.experts is None else "grouped_linear"

    def linear_names(self, name: str | None) -> list[str]:
        """What a custom recipe or a monitor calls each linear, where the layer is called `name`."""
        return [".".join([part for part in (name, linear) if part]) for linear in self.linears]

    def bind(self, recipe: Recipe | None, device: torch.device) -> None:
        """Use a copy of `recipe` outside any `autocast`, and allocate its delayed scales on `device`."""
        if recipe is None:
            self.bound = None
            return
        plans = self.ask(recipe) if isinstance(recipe, CustomRecipe) else (recipe.plan(),) * len(self.linears)
        self.bound = Binding(copy.copy(recipe), plans)
        if (delay := delay_of(plans)) is not None:
            self.delayed.allocate(delay.history_len, device)

    def keep_casts(self, keeps: bool) -> None:
        """Start or stop keeping the weights' casts. Those kept so far are dropped."""
        if self.keeps_casts:
            self.cache.clear()
        self.keeps_casts = keeps

    def take_answers(self, stand_in: "LayerState") -> None:
        """Keep what a factory has told a state with the same names, since it is asked only once for each tensor."""
        self._custom = stand_in._custom

    def rename(self, name: str | None, device: torch.device) -> None:
        self.name, self._custom = name, None
        self.bind(self.bound and self.bound.recipe, device)

    def spread_over(self, *spreads: Spread) -> None:
        """Note how ranks share each linear, so that calls on local parts agree on their amaxes."""
        self.spreads = spreads if any(spread != Spread() for spread in spreads) else ()

    def move_to(self, device: torch.device) -> None:
        """Follow the layer's parameters, which have moved or been replaced."""
        self.cache.clear()
        if self.delayed.scaling is not None:
            self.delayed.allocate(self.delayed.scaling.history_len, device)

    def plans(self, scope: Scope | None) -> Plans:
        """One for each linear. An `autocast`'s recipe outranks the bound one, which outranks the default."""
        plans = (HIGH_PRECISION,) * len(self.linears)
        if scope is not None and scope.recipe is None:
            return plans
        if self.bound is not None and (scope is None or not scope.explicit):
            plans = self.bound.plans
        elif scope is not None and scope.plan is not None:
            plans = (scope.plan,) * len(self.linears)
        elif scope is not None and isinstance(scope.recipe, CustomRecipe):
            plans = self.ask(scope.recipe)
        if scope is not None and scope.calibrating:
            plans = tuple([calibration(plan) for plan in plans])
        kept = self.unquantized
        return plans if kept is None else tuple([unquantized(plan, kept) for plan in plans])

    def ask(self, recipe: CustomRecipe) -> Plans:
        """The plans from the recipe's factory, which may raise. They are kept, so that a later `bind` need not."""
        settings = recipe.qfactory, recipe.backward_override, recipe.override_linear_precision
        if self._custom is None or self._custom.settings != settings:
            plans = tuple([recipe.plan(self.module_type, name) for name in self.linear_names(self.name)])
            delays = [plan.delay._replace(scale_algo=None) for plan in plans if plan.delay is not None]
            if any(delay != delays[0] for delay in delays):
                raise ValueError("the DelayedScalingRequests of fc1 and fc2 may differ in fp8_format only")
            self._custom = _Answers(settings, plans)
        return self._custom.plans


living: weakref.WeakSet[LayerState] = weakref.WeakSet()  # every state, so that graph capture can clear the caches


def state_of(module: nn.Module) -> LayerState | None:
    return vars(module).get(ATTRIBUTE)
