"""`keep_casts`: a layer's weight cache, with no caller to say when a step begins.

A cast is kept only where a new one would have the same bits, and only until the weight's `stamp` changes. A write
through `.data` changes no stamp, so each reuse also compares the weight's edges with those that were cast. To cast
again after such a write, the host must wait for that comparison; `_History` says when it does.
"""

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ottava.common.dispatch import Backend, Dispatcher
from ottava.common.formats import Casts
from ottava.common.plan import LinearPlan
from ottava.kernels.runtime.device import hardware_of, is_capturing
from ottava.pytorch.functional.copies import Copies, joined, side_by_side
from ottava.pytorch.linear.state import LayerState
from ottava.pytorch.linear.weights import Cache, Weights
from ottava.pytorch.runtime import internals

_UNSEEN_WRITE = (
    "keep_casts=True has a cast of a weight that was since changed unseen, as through .data; write to the weight "
    "itself under torch.no_grad(), or convert or prepare again after such a write"
)


class Use(NamedTuple):
    """One call's use of one linear's weight."""

    linear: int  # its number in the layer
    parts: Weights
    plan: LinearPlan
    dtype: torch.dtype
    distributed: bool  # FSDP shards it, or ranks agree on its scales
    padded: bool = False  # it is cast with more rows, as a head is for its loss


def cache_for(state: LayerState, use: Use) -> Cache | None:
    """Where a layer that keeps its casts gets this one. None if it casts as other layers do; `explain` says why."""
    if use.plan.weight == Casts():
        return None
    lasting = _obstacle(use)
    if not internals.training():
        _history(state, use).evaluated = True
    # A graph's replay runs no Python, and a selective checkpoint expects the same ops in both of its passes.
    recorded = "a CUDA graph or a dispatch mode is recording" if is_capturing() or internals.dispatch_modes() else None
    if _dispatcher.choose(_Problem(lasting or recorded), hardware_of(use.parts[0].device)).run():
        return functools.partial(_lookup, state, use)
    return None if lasting else _afresh


def _obstacle(use: Use) -> str | None:
    casts, first = use.plan.weight, use.parts[0]
    if not internals.training():  # evaluation often swaps or merges weights through `.data`
        return "no backward follows"
    if use.distributed or hasattr(first, "ds_shape") or hasattr(first, "__fsdp_param__"):  # ZeRO-3, Megatron-FSDP
        return "the weight is sharded"
    if use.plan.delay is not None:
        return "delayed scales change between calls"
    if not isinstance(casts, Casts):
        return "a quantizer of your own may answer differently each time"
    if any(scheme is not None and scheme.stochastic for scheme in (casts.rowwise, casts.columnwise)):
        return "the weight is rounded stochastically"
    if any(type(_owner(part)) is not nn.Parameter for part in use.parts):
        return "the weight is stored quantized, or is no plain Parameter"
    return None


class _Problem(NamedTuple):
    obstacle: str | None

    def __str__(self) -> str:
        return "keep_casts"


_dispatcher = Dispatcher(
    "weight_cast",
    [
        Backend("kept", lambda: True, lambda problem, _: problem.obstacle and f"cannot, as {problem.obstacle}"),
        Backend("afresh", lambda: False),
    ],
)


def _afresh(cast: Callable[[], Copies]) -> Copies:
    """The cast that would be kept. So a capture launches what its warm-up did, and a replay saves what its call did."""
    return cast()


class _Kept(NamedTuple):
    copies: Copies
    edges: Tensor


@dataclass
class _History:
    """What the training loop has done with one weight.

    A loop that writes through `.data` does so at the same point of each step, or around an evaluation. So the host
    waits on each occasion that it has not met before, and always once it has found a write. On the others the device
    asserts, which ends the CUDA context.
    """

    reuses: int = 0  # of the latest cast
    evaluated: bool = False  # a call under `no_grad` has come since the last use
    met: set[tuple[int, bool]] = field(default_factory=set)  # the occasions: pairs of those two
    written: bool = False

    def is_unchanged(self, before: Tensor, now: Tensor) -> bool:
        """Whether a cast may serve once more, given the weight's edges then and now."""
        self.reuses += 1
        occasion = self.reuses, self.evaluated
        if occasion in self.met and not self.written:
            internals.assert_on_device((before == now).all(), _UNSEEN_WRITE)
            return True
        self.met.add(occasion)
        unchanged = torch.equal(before, now)
        self.written = self.written or not unchanged
        return unchanged


_histories: weakref.WeakKeyDictionary[LayerState, defaultdict[int, _History]] = weakref.WeakKeyDictionary()


def _history(state: LayerState, use: Use) -> _History:
    return _histories.setdefault(state, defaultdict(_History))[use.linear]


def _lookup(state: LayerState, use: Use, cast: Callable[[], Copies]) -> Copies:
    owners, edges, history = tuple(map(_owner, use.parts)), _edges(use.parts, state.experts), _history(state, use)
    views = [
        (part.storage_offset(), part.shape, part.stride())
        for part, owner in zip(use.parts, owners)
        if part is not owner
    ]
    # A stamp has only addresses, and after `layer.half().float()` the allocator may well have given out the same.
    storages = [weakref.ref(owner.untyped_storage()) for owner in owners]
    form = use.plan.weight, use.dtype, use.padded, views, storages

    def afresh() -> _Kept:
        history.reuses = 0
        return _Kept(cast(), edges)

    kept = state.cache.lookup(use.linear, form, owners, False, afresh)
    if kept.edges is not edges and not history.is_unchanged(kept.edges, edges):
        kept = state.cache.lookup(use.linear, form, owners, True, afresh)
    history.evaluated = False
    return kept.copies


def _owner(part: Tensor) -> Tensor:
    """The tensor that outlasts the call, where a layer passes a new view each time, such as its weight's transpose."""
    viewed = internals.viewed_tensor(part)
    return part if viewed is None else viewed


def _edges(parts: Weights, experts: int | None) -> Tensor:
    """A copy of the bytes in the first row and the first column of each matrix."""
    if experts is not None and (whole := side_by_side(parts)) is not None:
        parts = (whole.reshape(experts, -1, whole.shape[-1]),)
    lines = [part.detach().select(dim, 0).flatten() for part in parts for dim in (-2, -1)]
    return joined(tuple(lines)).view(torch.uint8)
