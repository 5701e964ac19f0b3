"""The `autocast` that each thread is in, and the one that a compiled function takes for its own."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

from ottava.common.plan import LinearPlan
from ottava.common.recipe import Recipe
from ottava.pytorch.runtime import internals
from ottava.pytorch.scaling.replay import ReplayLog


class Place(NamedTuple):
    """Where some code runs, as far as checkpoints go."""

    task: int  # the number of the backward pass, or -1
    reentrant: bool
    hook: int  # the id of the pack hook

    @staticmethod
    def here() -> "Place":
        return Place(internals.backward_task(), internals.in_function_forward(), id(internals.saved_tensor_hook()))


class Scope(NamedTuple):
    """An active `autocast`."""

    enabled: bool
    calibrating: bool
    recipe: Recipe | None  # None when neither of the above
    plan: LinearPlan | None  # also None for a custom recipe, which plans layer by layer
    explicit: bool  # the recipe was passed, so it outranks one bound by `prepare`
    group: Any  # the process group that shares amaxes, or None for the world
    outer: "Scope | None"
    place: Place | None  # None if it was entered in compiled code


class _Local(threading.local):
    """A ContextVar would break compiled graphs. A field that appeared only on first use would cost them a recompile."""

    def __init__(self) -> None:
        self.scope: Scope | None = None
        self.traced = False  # whether compiled code entered that scope
        self.restored_in = -1  # the backward pass in which `restored` has set it


local = _Local()
_log: ReplayLog[Scope | None] = ReplayLog()


@contextlib.contextmanager
def restored(scope: Scope | None) -> Iterator[None]:
    """Re-enter a scope for a replay. Leaving it updates nothing."""
    previous = local.scope, local.restored_in
    local.scope, local.restored_in = scope, internals.backward_task()
    try:
        yield
    finally:
        local.scope, local.restored_in = previous


def __getattr__(name: str) -> Scope | None:
    """`around_compiled` is the scope around a compiled function, or in a checkpoint's replay around the original call.

    No Python of a compiled layer runs, so it can keep no log. But Dynamo's guards read this attribute on every call.
    """
    if name != "around_compiled":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    scope, task = local.scope, internals.backward_task()
    if task < 0:
        if internals.saved_tensor_hook() is not None or internals.in_function_forward():
            _log.add(_outside_checkpoint(scope))
        return scope
    if local.restored_in == task:
        around = scope
        _log.add(_outside_checkpoint(scope))
    else:
        original = _log.first_replayed(otherwise=scope)
        around = scope if _entered_in(task, scope) else original
        base = _outside_checkpoint(scope)
        _log.add(base if _entered_in(task, base) else original)
    return around


def _entered_in(task: int, scope: Scope | None) -> bool:
    return scope is not None and scope.place is not None and scope.place.task == task


def _outside_checkpoint(scope: Scope | None) -> Scope | None:
    """The innermost scope that was entered outside the running checkpoint. A replay enters the others again."""
    here, hooked = Place.here(), internals.hooked_checkpoint(internals.saved_tensor_hook()) is not None
    while scope is not None and (place := scope.place) is not None and place.task == here.task:
        if not (place.reentrant or (hooked and place.hook == here.hook)):
            break
        scope = scope.outer
    return scope
