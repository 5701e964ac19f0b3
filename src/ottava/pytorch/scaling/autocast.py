"""`autocast`, which turns a recipe on, and the scope that a layer finds around itself."""

import contextlib
from typing import Any

import torch

from ottava.common.plan import LinearPlan
from ottava.common.recipe import DelayedScaling, Float8CurrentScaling, MXFP8BlockScaling, Recipe
from ottava.kernels.runtime.device import default_device, hardware_of
from ottava.pytorch.scaling import schedule, scopes
from ottava.pytorch.scaling.scopes import Place, Scope, local

_latest_plans: dict[type[Recipe], tuple[dict[str, object], LinearPlan]] = {}  # with the settings that gave each


def current_scope() -> Scope | None:
    """The innermost `autocast` of this thread, or None outside any."""
    if torch.compiler.is_compiling() and not local.traced:
        return scopes.around_compiled
    return local.scope


class autocast(contextlib.ContextDecorator):
    """Run the forward pass of Ottava's layers under `recipe`. Backward belongs outside: it remembers the recipe.

    Without a recipe, layers use the one bound by `prepare`, or else the default. With `calibrating`, they compute in
    high precision and record the amaxes of delayed scaling. Those are max-reduced over `amax_reduction_group`.
    """

    def __init__(
        self,
        enabled: bool = True,
        calibrating: bool = False,
        recipe: Recipe | None = None,
        amax_reduction_group: Any = None,
        _graph: bool = False,
    ) -> None:
        check_switch("enabled", enabled)
        check_switch("calibrating", calibrating)
        self.enabled, self.calibrating, self.group = enabled, calibrating, amax_reduction_group
        self.recipe = recipe if recipe is None else checked_recipe(recipe)

    def __enter__(self) -> None:
        recipe = None
        if self.enabled or self.calibrating:
            recipe = self.recipe or (DelayedScaling() if self.calibrating else get_default_recipe())
        plan = None if recipe is None or recipe.custom() else _plan(recipe)
        explicit, outer = self.recipe is not None, local.scope
        place = None if torch.compiler.is_compiling() else Place.here()
        local.scope = Scope(self.enabled, self.calibrating, recipe, plan, explicit, self.group, outer, place)
        local.traced = place is None

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        assert local.scope is not None
        outer = local.scope.outer
        local.scope, local.traced = outer, outer is not None and outer.place is None
        if outer is None and self.enabled and error is None and not torch.compiler.is_compiling():
            schedule.close_step(whole_groups=True)


def _plan(recipe: Recipe) -> LinearPlan:
    """`recipe.plan()`. Recipes are mutable, so a plan is reused only while the settings are the same."""
    if torch.compiler.is_compiling():
        return recipe.plan()
    settings, plan = _latest_plans.get(type(recipe), (None, None))
    if plan is None or settings != vars(recipe) or (plan.delay is not None and plan.delay.has_callbacks):
        plan = recipe.plan()
        _latest_plans[type(recipe)] = dict(vars(recipe)), plan
    return plan


def check_switch(name: str, flag: object) -> None:
    """Refuse a recipe in the place of a flag. It would count as True, and the default recipe would run."""
    if not (flag is None or isinstance(flag, int)):
        raise TypeError(f"{name} is a {type(flag).__name__}, not a bool; pass a recipe as recipe=...")


def checked_recipe(recipe: object) -> Recipe:
    if not isinstance(recipe, Recipe):
        raise TypeError(f"recipe={recipe!r} is not a recipe; pass one such as ottava.common.recipe.DelayedScaling()")
    return recipe


@torch.compiler.assume_constant_result
def _has_microscaling() -> bool:
    return hardware_of(default_device()).has_microscaling


def get_default_recipe() -> Recipe:
    """A recipe that keeps no state: MXFP8 where the tensor cores have it, else current scaling."""
    return MXFP8BlockScaling() if _has_microscaling() else Float8CurrentScaling()
