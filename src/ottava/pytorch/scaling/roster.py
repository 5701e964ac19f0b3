"""A roster lists the layers that share their amaxes over a process group, in their order in the all-reduce.

Ranks cannot tell when another has garbage-collected a layer, and asking in every step would make the host wait. So a
roster changes only in a step that brings a new layer. Until then a deleted one, whose tensors are freed, is reduced as
zeros.

Scales are "unfitted" after a load that brought weights without them. Calls then take their scales from the data, until
an update has followed from real amaxes.
"""

import gc
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Final, Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ottava.common.plan import BACKWARD_ROLES, FORWARD_ROLES
from ottava.kernels.runtime.device import is_capturing
from ottava.pytorch.functional.delayed import Advance, Scales, Update
from ottava.pytorch.runtime import internals

Direction = Literal["forward", "backward"]
FORWARD: Final = "forward"
BACKWARD: Final = "backward"
_SLOTS: dict[Direction, int] = {FORWARD: len(FORWARD_ROLES), BACKWARD: len(BACKWARD_ROLES)}  # scales of one GEMM
_PATIENCE = 32  # misses, after which a layer counts as fitted anyway: some of its slots may never be used
# Every layer's member. By id, since torch 2.11's Dynamo hands only constants to functions that it runs while tracing.
living: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_serials = itertools.count()


class Unfitted(NamedTuple):
    """Which of a layer's scales have yet to see the weights that were loaded."""

    forward: bool
    backward: bool

    def includes(self, direction: Direction) -> bool:
        return self.forward if direction == FORWARD else self.backward


FITTED = Unfitted(forward=False, backward=False)


class Member:
    """A layer, as the updates of its scales know it. A copy of a layer is another member."""

    def __init__(self, gemms: int, unfitted: Unfitted = FITTED) -> None:
        self.serial, self.gemms = next(_serials), gemms  # each GEMM has scales of its own
        self.unfitted = unfitted
        self.open_steps: set[Direction] = set()  # the directions in which a step that ran the layer has not ended
        self.misses = 0  # steps that were to fit the scales, but gave an amax of 0 or Inf

    def fit(self, direction: Direction, scales: Scales, update: Update, may_wait: bool = True) -> None:
        """Mark one direction as fitted, as its `scales` are about to be updated.

        A first gradient may be zero, or overflow under a loss scale. If the host `may_wait` to see that, and all ranks
        would see the same, backward then stays unfitted.
        """
        if direction == BACKWARD and may_wait and self.misses < _PATIENCE and _all_ranks_share(update):
            amaxes = scales.amax_history[0].view(self.gemms, -1)[:, 0]  # of each GEMM's output gradient
            if not (amaxes.is_meta or is_capturing() or ((amaxes > 0) & amaxes.isfinite()).all()):
                self.misses += 1
                return
        self.unfitted = self.unfitted._replace(**{direction: False})


def _all_ranks_share(update: Update) -> bool:
    """Whether the amaxes are the same everywhere. Ranks that disagreed on a plan would make different collectives."""
    if not (dist.is_available() and dist.is_initialized()):
        return True
    sharing = 1 if update.process_group is None else internals.process_group(update.process_group).size()
    return sharing == dist.get_world_size()


GraphScales = set[tuple[Member, Direction]]  # the scales that one CUDA graph reads


class LayerUpdate(NamedTuple):
    """The update that a layer awaits in one direction, after it has run."""

    member: Member
    scales: Scales
    update: Update
    fits: bool = False  # the call took its scales from the data, so this update gives the first real ones
    graph: GraphScales | None = None  # of the CUDA graph around the call, which may update its own layers only


class _Entry(NamedTuple):
    member: Callable[[], Member | None]  # a weak reference
    gemms: int


class Roster:
    """The layers of one process group, in an order that all its ranks have agreed on."""

    def __init__(self, process_group: str) -> None:
        self.process_group = process_group
        self.entries: list[_Entry] = []
        self.numbers: weakref.WeakKeyDictionary[Member, int] = weakref.WeakKeyDictionary()  # the same on all ranks
        self.counter = itertools.count(1)
        # The members that have trained on this rank.
        self.trained: dict[Direction, weakref.WeakKeyDictionary[Member, Advance]] = {
            direction: weakref.WeakKeyDictionary() for direction in _SLOTS
        }
        self.captured: dict[int, Scales] = {}  # a CUDA graph writes to these even after their layers are gone

    def admit(self, layers: Sequence[LayerUpdate]) -> None:
        """If any of `layers` is new, list it, and drop those that all ranks have deleted. Then the host waits."""
        new = [member for member in {layer.member for layer in layers} if member not in self.numbers]
        if not new:
            return
        if not self.entries or len(layers) > 1:  # not for each call of a model whose layers update one by one
            gc.collect()
        unlisted = {member for member in list(living.values()) if member not in self.numbers}.union(new)
        # If the ranks have built the same layers, all are listed, so that each rank may first use them when it likes.
        proposals = [sorted(members, key=lambda member: member.serial) for members in (unlisted, new)]
        agreed, alive = self._vote(proposals, layers[0].scales.scale.device)
        if not agreed:
            raise RuntimeError(
                "the ranks of amax_reduction_group have built and run different layers under delayed scaling; pass a "
                "group of ranks that have the same layers, or DelayedScaling(reduce_amax=False)"
            )
        self.entries = list(itertools.compress(self.entries, alive))
        for member in agreed[0]:
            self.entries.append(_Entry(weakref.ref(member), member.gemms))
            self.numbers[member] = next(self.counter)

    def _vote(self, proposals: list[list[Member]], device: torch.device) -> tuple[list[list[Member]], list[int]]:
        """The proposals that all ranks have made alike, and for each entry whether its layer lives on any rank.

        One all-reduce finds both: ranks agree on a hash if its maximum is minus the maximum of its negation.
        """
        hashes = [hash(tuple([member.gemms for member in proposal])) >> 2 for proposal in proposals]
        votes = hashes, [-each for each in hashes], [int(entry.member() is not None) for entry in self.entries]
        answers = self._largest(torch.tensor(list(itertools.chain(*votes)), device=device)).cpu()
        most, negated_least, alive = answers.split([len(vote) for vote in votes])
        return list(itertools.compress(proposals, (most == -negated_least).tolist())), alive.tolist()

    def share_all(self, layers: Sequence[LayerUpdate], direction: Direction) -> list[Advance]:
        """Max-reduce the new amaxes of every entry, since ranks may have run different layers.

        Returns the scales, beyond those of `layers`, that took part and so must advance too.
        """
        own = {layer.member: layer.scales for layer in layers}
        trained, slots = self.trained[direction], _SLOTS[direction]
        blank = layers[0].scales.scale.new_zeros(slots * max(entry.gemms for entry in self.entries))
        rows: list[Tensor | None] = []
        others: list[Advance] = []
        for entry in self.entries:
            if (member := entry.member()) in own:
                rows.append(own[member].amax_history[0])
            elif member is not None and member in trained and direction not in member.open_steps:
                scales, update = trained[member]
                others.append((scales, update))
                rows.append(scales.amax_history[0])
            else:
                rows.append(None)
        widths = [slots * entry.gemms for entry in self.entries]
        parts = [blank[:width] if row is None else row.to(blank.device) for row, width in zip(rows, widths)]
        shared = self._largest(torch.cat(parts)).split(widths)
        used = [row is not None for row in rows]
        torch._foreach_copy_([row for row in rows if row is not None], list(itertools.compress(shared, used)))
        if is_capturing():
            self.captured |= {id(scales.scale): scales for scales, _ in others}
        return others

    def share_only(self, layers: Sequence[LayerUpdate]) -> None:
        """Max-reduce the new amaxes of `layers` alone. If another rank has come with others, each keeps its own."""
        ordered = sorted(layers, key=lambda layer: self.numbers.get(layer.member, 0))
        rows = [layer.scales.amax_history[0] for layer in ordered]
        widths = [len(row) for row in rows]
        # As in `_vote`, a hash and its negation tell whether the ranks agree. This one is exact in FP32.
        hashed = hash(tuple([self.numbers.get(layer.member, 0) for layer in ordered])) % 2**24
        vote = [rows[0].new_full((1,), value) for value in (hashed, -hashed)]  # no copy from the host
        own = torch.cat([*(row.to(rows[0].device) for row in rows), *vote])
        shared, most, negated_least = self._largest(own.clone()).split([sum(widths), 1, 1])
        amaxes = torch.where(most == -negated_least, shared, own[: sum(widths)])
        torch._foreach_copy_(rows, amaxes.split(widths))

    def _largest(self, values: Tensor) -> Tensor:
        dist.all_reduce(values, dist.ReduceOp.MAX, internals.process_group(self.process_group))
        return values
