"""`autocast`, which turns a recipe on, and the questions that users ask about their device."""

import contextlib
from typing import Any

import torch

from ottava.common.hardware import Hardware
from ottava.common.plan import LinearPlan
from ottava.common.recipe import DelayedScaling, Float8CurrentScaling, MXFP8BlockScaling, Recipe
from ottava.kernels.device import hardware_of
from ottava.pytorch import schedule, scopes
from ottava.pytorch.scopes import Place, local
from ottava.pytorch.scopes import Scope as Scope

__all__ = [
    "autocast",
    "check_fp8_block_scaling_support",
    "check_fp8_support",
    "check_mxfp8_support",
    "check_nvfp4_support",
    "fp8_autocast",
    "get_default_recipe",
]


_latest_plans: dict[type, tuple[Any, Any]] = {}


def current_scope() -> Scope | None:
    if torch.compiler.is_compiling() and not getattr(local, "traced", False):
        return scopes.around_compiled
    return getattr(local, "scope", None)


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
        explicit, outer = self.recipe is not None, getattr(local, "scope", None)
        place = None if torch.compiler.is_compiling() else Place.here()
        local.scope = Scope(self.enabled, self.calibrating, recipe, plan, explicit, self.group, outer, place)
        local.traced = place is None

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        outer = local.scope.outer
        local.scope, local.traced = outer, outer is not None and outer.place is None
        if outer is None and self.enabled and error is None and not torch.compiler.is_compiling():
            schedule.close_step(whole_groups=True)


def fp8_autocast(
    enabled: bool = True,
    calibrating: bool = False,
    fp8_recipe: Recipe | None = None,
    fp8_group: Any = None,
    _graph: bool = False,
) -> autocast:
    """The older spelling of `autocast`."""
    return autocast(enabled, calibrating, fp8_recipe, fp8_group, _graph)


def _plan(recipe: Recipe) -> LinearPlan:
    """Recipes are mutable, so a plan is reused only while the settings are the same."""
    if torch.compiler.is_compiling():
        return recipe.plan()
    settings, plan = _latest_plans.get(type(recipe), (None, None))
    if plan is None or settings != vars(recipe) or (plan.delay is not None and plan.delay.has_callbacks):
        plan = recipe.plan()
        _latest_plans[type(recipe)] = dict(vars(recipe)), plan
    return plan


def check_switch(name: str, flag: object) -> None:
    """A recipe in the place of a flag would count as True, and the default recipe would run."""
    if not (flag is None or isinstance(flag, int)):
        raise TypeError(f"{name} is a {type(flag).__name__}, not a bool; pass a recipe as recipe=...")


def checked_recipe(recipe: object) -> Recipe:
    if not isinstance(recipe, Recipe):
        raise TypeError(f"recipe={recipe!r} is not a recipe; pass one such as ottava.common.recipe.DelayedScaling()")
    return recipe


def default_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def _hardware() -> Hardware:
    return hardware_of(default_device())


@torch.compiler.assume_constant_result
def _has_microscaling() -> bool:
    return _hardware().has_microscaling


def get_default_recipe() -> Recipe:
    """A stateless one: MXFP8 where the tensor cores have it, else current scaling."""
    return MXFP8BlockScaling() if _has_microscaling() else Float8CurrentScaling()


def _available(name: str, capability: int, return_reason: bool, native: bool) -> bool | tuple[bool, str]:
    """Every recipe runs everywhere. The reason is empty if it runs natively, and `native=True` asks for just that."""
    hardware = _hardware()
    device = f"SM{hardware.capability}" if hardware.kind == "cuda" else hardware.kind
    emulated = hardware.capability < capability
    reason = f"{name} is emulated on {device}: tensor cores have it from SM{capability} on" if emulated else ""
    answer = not (native and emulated)
    return (answer, reason) if return_reason else answer


def is_fp8_available(return_reason: bool = False, *, native: bool = False) -> Any:
    return _available("FP8", 89, return_reason, native)


def is_fp8_block_scaling_available(return_reason: bool = False, *, native: bool = False) -> Any:
    return _available("FP8 block scaling", 89, return_reason, native)


def is_mxfp8_available(return_reason: bool = False, *, native: bool = False) -> Any:
    return _available("MXFP8", 100, return_reason, native)


def is_nvfp4_available(return_reason: bool = False, *, native: bool = False) -> Any:
    return _available("NVFP4", 100, return_reason, native)


def is_bf16_available(return_reason: bool = False, *, native: bool = False) -> Any:
    return _available("BF16", 80, return_reason, native)


def check_fp8_support() -> tuple[bool, str]:
    return is_fp8_available(return_reason=True)


def check_fp8_block_scaling_support() -> tuple[bool, str]:
    return is_fp8_block_scaling_available(return_reason=True)


def check_mxfp8_support() -> tuple[bool, str]:
    return is_mxfp8_available(return_reason=True)


def check_nvfp4_support() -> tuple[bool, str]:
    return is_nvfp4_available(return_reason=True)


def get_device_compute_capability() -> tuple[int, int]:
    """(0, 0) without an NVIDIA GPU."""
    return divmod(_hardware().capability, 10)


def get_cudnn_version() -> tuple[int, ...]:
    return _hardware().cudnn or (0, 0, 0)
