"""The delayed scales that one call casts with, and how its amaxes get back to the layer.

An eager call copies the forward scales, and records amaxes in the live state. A compiled graph must not read the live
state twice, nor save it for backward: other calls advance it in between. So each of its passes takes a snapshot, casts
with that, and commits the amaxes that it collected.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ottava.common.dispatch import Backend
from ottava.common.formats import E4M3, Casts
from ottava.common.plan import BACKWARD_ROLES, FORWARD_ROLES, Delay, Plans, Treatment
from ottava.pytorch.functional.delayed import Scales, Update
from ottava.pytorch.runtime import internals
from ottava.pytorch.runtime.op import Op
from ottava.pytorch.scaling import schedule
from ottava.pytorch.scaling.delayed_state import DelayedState, Scaling, delay_of
from ottava.pytorch.scaling.roster import BACKWARD, FORWARD, Direction, LayerUpdate, Member, living
from ottava.pytorch.scaling.scopes import Scope

T = TypeVar("T")


class CallScales(NamedTuple):
    """One call's view of its layer's delayed scales."""

    forward: Scales  # the scales as the call found them, and where its amaxes go
    backward: Scales  # the live state
    update: Update | None  # of the backward scales
    scheduled: LayerUpdate | None = None  # `update` for a backward step. Compiled code has none, and updates at once
    within: schedule.Step | None = None  # for a replay, the outermost pass: a reentrant checkpoint's own ends early

    def replayed(self) -> "CallScales":
        """The scales for a checkpoint's replay of this call. Its amaxes are on record, so the replay's go nowhere."""
        scale = self.forward.scale
        discarded = internals.unobserved(Tensor.new_zeros, scale, (1, len(scale)))
        return self._replace(forward=Scales(scale, discarded), within=self.within or schedule.backward_step())


def begin(state: DelayedState, plans: Plans, scope: Scope | None, device: torch.device) -> CallScales:
    """The scales of an eager call, whose layer joins this thread's step."""
    delay = delay_of(plans)
    assert delay is not None
    live, step = state.allocate(delay.history_len, device), schedule.forward_step()
    settings = plans, state.gemms, delay, _sharing_group(delay, scope)
    try:
        forward, backward = _known_updates(*settings)
    except TypeError:  # a user's callback or quantizer may have no hash
        forward, backward = _updates(*settings)
    step.add(LayerUpdate(state, live.forward, forward, state.unfitted.forward, step.graph))
    scheduled = LayerUpdate(state, live.backward, backward, state.unfitted.backward, step.graph)
    found = Scales(internals.unobserved(Tensor.clone, live.forward.scale), live.forward.amax_history)
    return CallScales(found, live.backward, None if plans[0].calibrating else backward, scheduled)


def _sharing_group(delay: Delay, scope: Scope | None) -> str | None:
    """The name of the process group whose ranks share their amaxes, if there are several."""
    if not (delay.reduce_amax and dist.is_available() and dist.is_initialized()):
        return None
    ranks = dist.group.WORLD if scope is None or scope.group is None else scope.group
    return ranks.group_name if dist.get_world_size(ranks) > 1 else None  # type: ignore[union-attr]


def _updates(plans: Plans, gemms: int, delay: Delay, process_group: str | None) -> tuple[Update, Update]:
    """How the forward scales advance, and how the backward ones do."""

    def maximum(treatment: Treatment) -> float:
        scheme = (treatment.rowwise or treatment.columnwise) if isinstance(treatment, Casts) else None
        return E4M3.max if scheme is None else scheme.element.max

    forward = tuple([maximum(getattr(plan, role)) for plan in plans for role in FORWARD_ROLES])
    backward = tuple([maximum(getattr(plan, role)) for plan in plans for role in BACKWARD_ROLES])
    repeats = gemms // len(plans)
    return Update(delay, forward * repeats, process_group), Update(delay, backward * repeats, process_group)


_known_updates = functools.lru_cache(256)(_updates)  # for eager calls only: Dynamo warns of a cache


class TracedScales(NamedTuple):
    """A layer's live scales and their updates, as Dynamo hands them to a graph."""

    live: Scaling
    forward: Update | None
    backward: Update | None


def traced(state: DelayedState, plans: Plans, scope: Scope | None, device: torch.device) -> TracedScales | None:
    """The live scales of a call that Dynamo is tracing, or None if no scale is delayed."""
    delay = delay_of(plans)
    if delay is None:
        return None
    if not state.allocated:
        _allocate_while_tracing(id(state), delay.history_len, device)
    if state.scaling is None or state.scaling.history_len != delay.history_len:
        raise ValueError(f"amax_history_len={delay.history_len} is new to this compiled layer; call ottava.prepare")
    if plans[0].calibrating and not (scope is not None and scope.enabled):
        return TracedScales(state.scaling, None, None)
    return TracedScales(state.scaling, *_updates(plans, state.gemms, delay, _sharing_group(delay, scope)))


@torch.compiler.assume_constant_result
def _allocate_while_tracing(identity: int, history_len: int, device: torch.device) -> bool:
    """Dynamo runs this for real, once, which ties the graph to one layer. After `prepare`, layers share theirs."""
    state = living[identity]
    internals.unobserved(state.allocate, history_len, device)
    state.allocated = False
    return True


def around_forward(layers: Sequence[TracedScales | None], forward: Callable[[tuple[CallScales | None, ...]], T]) -> T:
    """In a compiled graph, return `forward(snapshots)`, and commit the amaxes that it has collected.

    There is a snapshot or None for each layer; or, if no layer has delayed scales, the tuple is empty.
    """

    def view(layer: TracedScales) -> CallScales:
        found = snapshot(layer.live.forward.scale, None)
        internals.never_recompute(found.scale)
        return CallScales(found, layer.live.backward, layer.backward)

    views = tuple([layer and view(layer) for layer in layers]) if any(layers) else ()
    result = forward(views)
    for layer, seen in zip(layers, views):
        if layer is not None and seen is not None:
            update = layer.forward if torch.is_grad_enabled() else None
            commit_forward(layer.live.forward, seen.forward.amax_history, update, layer.live.backward.scale)
    return result


def around_backward(
    layers: Sequence[CallScales | None],
    grad: Tensor,
    needed: Sequence[bool],
    backward: Callable[[Sequence[Scales | None]], list[Tensor | None]],
) -> list[Tensor | None]:
    """Return the gradients that `backward` gives with each layer's backward scales, and have those scales updated.

    `grad` is the output's gradient. `needed` says which of the results autograd will use.
    """
    found = [each and (each.backward if each.scheduled else snapshot(each.backward.scale, grad)) for each in layers]
    grads = backward(found)
    for layer, scales in zip(layers, found):
        if layer is None or scales is None or layer.update is None:
            continue
        if layer.scheduled is None:
            carrier = next(g for g, wanted in zip(grads, needed) if wanted)
            commit_backward(layer.backward, scales.amax_history, layer.update, carrier)
        else:
            (layer.within or schedule.backward_step()).add(layer.scheduled)
    return grads


def _op(name: str, label: str, run: Callable[..., Any], *mutates: str) -> Op:
    """`run` as one opaque step of a graph. One that `mutates` arguments returns nothing."""
    key = label, torch.device("cpu")  # the one backend runs anywhere
    problem = functools.wraps(run)(lambda *_: key)  # `Op` reads the names of the arguments off it
    return Op(name, problem, (lambda *_: None) if mutates else run, [Backend("torch", run)], mutates)


def _take_snapshot(scale: Tensor, after: Tensor | None) -> Scales:
    """A copy of the scales and a blank row of amaxes, taken no earlier than `after` exists."""
    return Scales(scale.clone(), scale.new_zeros(1, scale.shape[0]))


snapshot = _op("snapshot_scales", "copy", _take_snapshot)

_by_address: weakref.WeakValueDictionary[int, DelayedState] = weakref.WeakValueDictionary()


def _address(state: DelayedState | None) -> int | None:
    return None if state is None or state.scaling is None else state.scaling.backward.scale.data_ptr()


def _state_with(backward_scale: Tensor) -> DelayedState | None:
    """The state that holds this backward scale, or None if its layer is gone.

    Layers share graphs, so only a tensor tells them apart. No graph claims to write this one, so none copies it.
    """
    address = backward_scale.data_ptr()
    if _address(_by_address.get(address)) != address:
        _by_address.pop(address, None)
        _by_address.update({at: state for state in list(living.values()) if (at := _address(state)) is not None})
    return _by_address.get(address)


def _commit(live: Scales, amaxes: Tensor, update: Update | None, direction: Direction, backward_scale: Tensor) -> None:
    """Merge a graph's `amaxes[1, slots]` into the live history, and with an `update`, advance the scales at once."""
    live.amax_history[:1].clamp_min_(amaxes)
    if update is None:
        return
    if (state := _state_with(backward_scale)) is not None:
        graph = schedule.forward_step().graph if direction == FORWARD else None
        schedule.update_alone(LayerUpdate(state, live, update, state.unfitted.includes(direction), graph), direction)
    elif update.process_group is not None:  # deleted before its backward, but perhaps not on the other ranks
        schedule.roster_of(update.process_group).share_only([LayerUpdate(Member(0), live, update)])


def _commit_forward(live: Scales, amaxes: Tensor, update: Update | None, backward_scale: Tensor) -> None:
    if internals.in_backward():
        raise RuntimeError(
            "a compiled layer with delayed scaling was recomputed from outside its graph, with newer scales; "
            "put the checkpoint inside the compiled function"
        )
    _commit(live, amaxes, update, FORWARD, backward_scale)


def _commit_backward(live: Scales, amaxes: Tensor, update: Update, carrier: Tensor) -> None:
    _commit(Scales(live.scale.data, live.amax_history.data), amaxes, update, BACKWARD, live.scale)


commit_forward = _op("commit_forward_amaxes", "forward", _commit_forward, "live")
# A backward graph gets the live state as a saved tensor, whose version may not change while microbatches are in flight.
# So this op hides its write, and claims one on `carrier`, a gradient, which keeps it from being dropped as dead code.
commit_backward = _op("commit_backward_amaxes", "backward", _commit_backward, "carrier")
