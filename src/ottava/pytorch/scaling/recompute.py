"""Activation recompute, with Transformer Engine's signature. `replay.py` has what any checkpoint needs of a layer."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
import torch.utils.checkpoint

from ottava.pytorch.runtime import internals
from ottava.pytorch.scaling import scopes
from ottava.pytorch.scaling.autocast import current_scope

T = TypeVar("T")
RngStates = dict[str, torch.Generator | torch.Tensor]


class RngTracker(Protocol):
    """Named random streams: Ottava's tracker, or Megatron-Core's."""

    def get_states(self) -> RngStates: ...

    def set_states(self, states: RngStates) -> None: ...


class Region(NamedTuple):
    """Where some code runs, for clients that ask. The layers do not: they must serve torch's checkpoint too."""

    checkpointed: bool = False
    replaying: bool = False


class _Local(threading.local):
    region = Region()


local = _Local()


@contextlib.contextmanager
def entered(region: Region) -> Iterator[None]:
    outer, local.region = local.region, region
    try:
        yield
    finally:
        local.region = outer


def checkpoint(
    function: Callable[..., T],
    *args: Any,
    use_reentrant: bool = True,
    distribute_saved_activations: bool = False,
    get_rng_state_tracker: Callable[[], RngTracker] | None = None,
    tp_group: Any = None,
    context_fn: Callable[[], tuple[Any, Any]] | None = None,
    determinism_check: str = "default",
    debug: bool = False,
    **kwargs: Any,
) -> T:
    """`torch.utils.checkpoint` with Transformer Engine's signature. Other keywords go to `function`.

    The replay also restores the enclosing `autocast`, and the RNG tracker's states.
    """
    if (
        distribute_saved_activations
        and torch.distributed.is_initialized()
        and torch.distributed.get_world_size(tp_group) > 1
    ):
        raise NotImplementedError("distribute_saved_activations=True is not implemented across ranks; pass False")
    if not torch.is_grad_enabled():
        return function(*args, **kwargs)
    options: dict[str, Any] = {} if context_fn is None else {"context_fn": context_fn}
    if torch.compiler.is_compiling():
        return torch.utils.checkpoint.checkpoint(function, *args, use_reentrant=False, **options, **kwargs)
    scope, tracker = current_scope(), get_rng_state_tracker() if get_rng_state_tracker else None
    states = _copied(tracker.get_states()) if tracker else {}

    def run(*inputs: Any) -> T:
        with contextlib.ExitStack() as stack:
            replaying = internals.in_backward()
            stack.enter_context(entered(Region(True, replaying)))
            if replaying:
                stack.enter_context(scopes.restored(scope))
                if tracker:
                    stack.enter_context(_rewound(tracker, states))
            return function(*inputs, **kwargs)

    # A reentrant checkpoint sees gradients through its positional tensors alone, and would drop all others.
    tracked = any(isinstance(x, torch.Tensor) and x.requires_grad for x in args)
    hidden = any(isinstance(x, torch.Tensor) and x.requires_grad for x in kwargs.values())
    reentrant = use_reentrant and tracked and not hidden and context_fn is None and not debug
    return torch.utils.checkpoint.checkpoint(
        run, *args, use_reentrant=reentrant, determinism_check=determinism_check, debug=debug, **options
    )


def _copied(states: RngStates) -> RngStates:
    return {name: s.clone_state() if isinstance(s, torch.Generator) else s.clone() for name, s in states.items()}


@contextlib.contextmanager
def _rewound(tracker: RngTracker, states: RngStates) -> Iterator[None]:
    current = tracker.get_states()
    tracker.set_states(_copied(states))
    try:
        yield
    finally:
        tracker.set_states(current)
