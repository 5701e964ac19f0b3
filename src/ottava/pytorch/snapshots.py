"""Delayed scaling in a compiled graph.

The graph must not read the live state twice, nor save it for backward: other calls advance it in between. So each pass
takes a snapshot, casts with that, and commits the amaxes that it collected.
"""

import weakref
from typing import Any

from torch import Tensor

from ottava.common.dispatch import Backend
from ottava.pytorch import internals, schedule
from ottava.pytorch.functional.delayed import Scales, Update, advance
from ottava.pytorch.op import Op
from ottava.pytorch.roster import BACKWARD, FORWARD, Due, Member, living


def _take_snapshot(scale: Tensor, after: Tensor | None) -> Scales:
    return Scales(scale.clone(), scale.new_zeros(1, scale.shape[0]))


# snapshot(scale, after): a copy of the scales and a blank row of amaxes, taken no earlier than `after` exists
snapshot = Op(
    "snapshot_scales", lambda scale, after: ("copy", scale.device), _take_snapshot, [Backend("torch", _take_snapshot)]
)

_layers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # by `_address`


def _address(layer: Any) -> int | None:
    scaling = getattr(layer, "_scaling", None)
    return None if scaling is None else scaling.backward.scale.data_ptr()


def _member_with(backward_scale: Tensor) -> Member | None:
    """Layers share graphs, so only a tensor tells them apart. No graph claims to write this one, so none copies it."""
    address = backward_scale.data_ptr()
    if _address(_layers.get(address)) != address:
        _layers.pop(address, None)
        _layers.update({at: layer for layer in list(living.values()) if (at := _address(layer)) is not None})
    layer = _layers.get(address)
    return None if layer is None else layer._member


def _commit(live: Scales, amaxes: Tensor, update: Update | None, direction: int, backward_scale: Tensor) -> None:
    live.amax_history[:1].clamp_min_(amaxes)
    if update is None:
        return
    member = _member_with(backward_scale)  # none if the layer was deleted before its backward
    if update.group is not None:
        roster, dues = schedule.roster_of(update.group), [Due(member or Member(), live, update)]
        if member is not None:
            roster.admit(dues, direction)
        roster.share_only(dues)
    advance([(live, update)])
    if member is not None:
        member.fitted(direction)
        if direction == FORWARD and (graphed := schedule.forward_step().graphed) is not None:
            graphed.add((member, direction))


def _commit_forward(live: Scales, amaxes: Tensor, update: Update | None, backward_scale: Tensor) -> None:
    if internals.in_backward():
        raise RuntimeError(
            "a compiled layer with delayed scaling was recomputed from outside its graph, with newer scales; "
            "put the checkpoint inside the compiled function"
        )
    _commit(live, amaxes, update, FORWARD, backward_scale)


def _commit_backward(live: Scales, amaxes: Tensor, update: Update, carrier: Tensor) -> None:
    _commit(Scales(live.scale.data, live.amax_history.data), amaxes, update, BACKWARD, live.scale)


commit_forward = Op(
    "commit_forward_amaxes",
    lambda live, amaxes, update, backward_scale: ("forward", amaxes.device),
    lambda live, amaxes, update, backward_scale: None,
    [Backend("torch", _commit_forward)],
    mutates=("live",),
)
# A backward graph gets the live state as a saved tensor, whose version may not change while microbatches are in flight.
# So this op hides its write, and claims one on `carrier`, a gradient, which keeps it from being dropped as dead code.
commit_backward = Op(
    "commit_backward_amaxes",
    lambda live, amaxes, update, carrier: ("backward", amaxes.device),
    lambda live, amaxes, update, carrier: None,
    [Backend("torch", _commit_backward)],
    mutates=("carrier",),
)
