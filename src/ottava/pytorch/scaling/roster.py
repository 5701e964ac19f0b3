"""Which layers share their amaxes over a process group, and where each one's lie in the all-reduce.

Ranks cannot tell when another has collected a layer, and asking in every step would make the host wait. So the layout
changes only in a step that brings a new layer. Until then a deleted one, whose tensors are freed, is reduced as zeros.
"""

import gc
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ottava.common.plan import BACKWARD_ROLES, FORWARD_ROLES
from ottava.kernels.runtime.device import is_capturing
from ottava.pytorch.functional.delayed import Scales, Update
from ottava.pytorch.runtime import internals

FORWARD, BACKWARD = 0, 1
_SLOTS = len(FORWARD_ROLES), len(BACKWARD_ROLES)  # of one GEMM, in each direction
_PATIENCE = 32  # misses, after which a layer counts as fitted anyway: some of its slots may never be used
# Every layer's member. By id, since torch 2.11's Dynamo hands only constants to functions that it runs while tracing.
living: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_serials = itertools.count()


class Member:
    """A layer, as the updates of its scales know it. A copy of a layer is another member."""

    def __init__(self, gemms: int, unfitted: tuple[bool, bool] = (False, False)) -> None:
        self.serial, self.gemms = next(_serials), gemms  # each GEMM has scales of its own
        self.unfitted = unfitted  # in each direction, whether weights were loaded that the scales have not seen
        self.in_step = [False, False]  # in each direction, whether a step that ran the layer is still open
        self.misses = 0  # steps that were to fit the scales, but gave an amax of 0 or Inf

    def fit(self, direction: int, scales: Scales, update: Update) -> None:
        """End the fitting of one direction, if the amaxes that are about to update `scales` will do.

        A first gradient may be zero, or overflow under a loss scale. The host waits to see that.
        """
        amaxes = scales.amax_history[0].view(self.gemms, -1)[:, 0]  # of each GEMM's output gradient
        # Ranks that share no amaxes might disagree, and a capture cannot wait.
        blind = (update.group is None and dist.is_available() and dist.is_initialized()) or is_capturing()
        if (
            direction == BACKWARD
            and self.misses < _PATIENCE
            and not (blind or amaxes.is_meta or ((amaxes > 0) & amaxes.isfinite()).all())
        ):
            self.misses += 1
            return
        forward, backward = self.unfitted
        self.unfitted = (False, backward) if direction == FORWARD else (forward, False)


class Due(NamedTuple):
    """One direction of a layer that has run, and awaits its update."""

    member: Member
    scales: Scales
    update: Update
    fits: bool = False  # the call took its scales from the data, so this update gives the first real ones
    graphed: "Graphed | None" = None  # if it is in a CUDA graph, which may hold the updates of its own layers only


Graphed = set[tuple[Member, int]]  # the layers and directions whose scales a CUDA graph reads
Pending = tuple[Scales, Update]


class _Seat(NamedTuple):
    member: Callable[[], Member | None]
    gemms: int


class Roster:
    """The layers of one process group, in an order that all its ranks have agreed on."""

    def __init__(self, group: str) -> None:
        self.group = group
        self.seats: list[_Seat] = []
        self.numbers: weakref.WeakKeyDictionary[Member, int] = weakref.WeakKeyDictionary()  # the same on all ranks
        self.counter = itertools.count(1)
        # In each direction, the members that have trained on this rank.
        self.trained: list[weakref.WeakKeyDictionary[Member, Pending]] = [weakref.WeakKeyDictionary() for _ in _SLOTS]
        self.captured: dict[int, Scales] = {}  # a CUDA graph writes to these even after their layers are gone

    def admit(self, dues: Sequence[Due]) -> None:
        """Seat any of these that are new, and drop the layers that all ranks have deleted. Then the host waits."""
        new = {due.member: due.member.gemms for due in dues if due.member not in self.numbers}
        if not new:
            return
        if not self.seats or len(dues) > 1:  # not for each call of a model whose layers update one by one
            gc.collect()
        unseated = {member: member.gemms for member in list(living.values()) if member not in self.numbers} | new
        # If the ranks have built the same layers, all get a seat, so that each rank may first use them when it likes.
        choices = [sorted(choice.items(), key=lambda pair: pair[0].serial) for choice in (unseated, new)]
        marks = [hash(tuple([gemms for _, gemms in choice])) >> 2 for choice in choices]
        alive = [int(seat.member() is not None) for seat in self.seats]
        votes = torch.tensor([*marks, *(-mark for mark in marks), *alive], device=dues[0].scales.scale.device)
        answers = self._largest(votes).tolist()
        agreed = [choice for choice, most, least in zip(choices, answers, answers[2:]) if most == -least]
        if not agreed:
            raise RuntimeError(
                "the ranks of amax_reduction_group have built and run different layers under delayed scaling; pass a "
                "group of ranks that have the same layers, or DelayedScaling(reduce_amax=False)"
            )
        self.seats = list(itertools.compress(self.seats, answers[4:]))
        for member, gemms in agreed[0]:
            self.seats.append(_Seat(weakref.ref(member), gemms))
            self.numbers[member] = next(self.counter)

    def share_all(self, dues: Sequence[Due], direction: int) -> list[Pending]:
        """Reduce every seat, since ranks may have run different layers. Returns the others that must update too."""
        own, trained = {due.member: due.scales for due in dues}, self.trained[direction]
        blank = dues[0].scales.scale.new_zeros(_SLOTS[direction] * max(seat.gemms for seat in self.seats))
        rows: list[Tensor | None] = []
        others: list[Pending] = []
        for seat in self.seats:
            if (member := seat.member()) in own:
                rows.append(own[member].amax_history[0])
            elif member is not None and member in trained and not member.in_step[direction]:
                others.append(trained[member])
                rows.append(others[-1][0].amax_history[0])
            else:
                rows.append(None)
        widths = [_SLOTS[direction] * seat.gemms for seat in self.seats]
        parts = [blank[:width] if row is None else row.to(blank.device) for row, width in zip(rows, widths)]
        shared = self._largest(torch.cat(parts)).split(widths)
        used = [row is not None for row in rows]
        torch._foreach_copy_([row for row in rows if row is not None], list(itertools.compress(shared, used)))
        if is_capturing():
            self.captured |= {id(scales.scale): scales for scales, _ in others}
        return others

    def share_only(self, dues: Sequence[Due]) -> None:
        """Reduce just these. If another rank has come with other layers, each keeps its own amaxes."""
        seated = sorted(((self.numbers.get(due.member, 0), due.scales) for due in dues), key=lambda pair: pair[0])
        rows = [scales.amax_history[0] for _, scales in seated]
        mark = hash(tuple([number for number, _ in seated])) % 2**24  # exact in FP32
        marks = [rows[0].new_full((1,), value) for value in (mark, -mark)]  # no copy from the host
        own = torch.cat([*(row.to(rows[0].device) for row in rows), *marks])
        shared = self._largest(own.clone())
        amaxes = torch.where(shared[-2] == -shared[-1], shared, own)[:-2]
        torch._foreach_copy_(rows, amaxes.split([len(row) for row in rows]))

    def _largest(self, values: Tensor) -> Tensor:
        dist.all_reduce(values, dist.ReduceOp.MAX, internals.process_group(self.group))
        return values
