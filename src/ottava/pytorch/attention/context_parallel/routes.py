"""How keys and values reach the ranks whose queries see them, and how their gradients get back to their owners.

A route is a rank's list of steps. In each it fetches the chunks `held` of keys and values, and runs `subcalls` on them.
Keys and values travel as one tensor, side by side in the last dimension.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ottava.common import context
from ottava.common.context import Chunks, RingStep, Subcall
from ottava.pytorch.attention.context_parallel.shard import Shard
from ottava.pytorch.functional.merge import accumulate
from ottava.pytorch.parallel import collectives
from ottava.pytorch.parallel.collectives import Pending
from ottava.pytorch.parallel.tokens import TokenOrder, positions

# Waits for the gradient of this rank's keys and values that a step sends back, and adds it to the given FP32 total.
AddGrad = Callable[[Tensor], object]


class Local(NamedTuple):
    """A step on this rank's own keys."""

    subcalls: tuple[Subcall, ...]
    held: Chunks

    def fetch(self, own: Tensor) -> Pending:
        return lambda: own

    def send_back(self, grad: Tensor) -> AddGrad:
        return lambda total: accumulate(total, grad)


class Hop(NamedTuple):
    """A step of the ring. Keys come straight from their owner, so steps can be skipped and none waits for another."""

    shard: Shard
    shift: int
    subcalls: tuple[Subcall, ...]
    held: Chunks  # these arrive from the rank `shift` below
    sent: Chunks  # these leave for the rank `shift` above
    fp32_grad: bool  # some rank adds up several gradients of one key, and rounding that sum for the way back would show

    def fetch(self, own: Tensor) -> Pending:
        return self._swap(self._sent_part(own), self.shift, self.held)

    def send_back(self, grad: Tensor) -> AddGrad:
        grad = grad.float() if self.fp32_grad else grad.to(self.shard.call.k.dtype)
        arrival = self._swap(grad, -self.shift, self.sent)
        return lambda total: accumulate(self._sent_part(total), arrival())

    def _sent_part(self, own: Tensor) -> Tensor:
        return self.shard.cut(own, self.shard.own, self.sent) if self.sent else own.narrow(self.shard.axis, 0, 0)

    def _swap(self, x: Tensor, shift: int, arriving: Chunks) -> Pending:
        shape = list(x.shape)
        shape[self.shard.axis] = self.shard.call.k.shape[self.shard.axis] * len(arriving) // 2
        arrival = collectives.shifted(x, shift, math.prod(shape), self.shard.ranks)
        return lambda: arrival().view(shape)


class Gather(NamedTuple):
    """A step on the keys of all ranks, in their true order."""

    shard: Shard
    order: TokenOrder
    subcalls: tuple[Subcall, ...]
    held: Chunks

    def fetch(self, own: Tensor) -> Pending:
        arrival = collectives.all_gather(own[None], self.shard.ranks)
        return lambda: self.order.joined(arrival())

    def send_back(self, grad: Tensor) -> AddGrad:
        arrival = collectives.reduce_scatter(self.order.by_rank(grad), self.shard.ranks)
        return lambda total: total.add_(arrival()[0])


Step = Local | Hop | Gather
Route = Callable[[Shard], list[Step]]


def ring(shard: Shard) -> list[Step]:
    """The route of `p2p`: one step for each shift at which any rank sees a key."""
    rank, ranks = shard.ranks.rank, shard.ranks.size

    def sent_to(receiver: int, step: RingStep) -> Chunks:
        """Packed chunks cannot be cut apart, so both travel if either is seen."""
        seen = step.keys_for(receiver)
        return context.chunks_of((receiver - step.shift) % ranks, ranks) if seen and shard.offsets else seen

    def own_part(step: RingStep) -> Step:
        if step.shift == 0:
            return Local(step.subcalls[rank], shard.own)
        uses = [[key for subcall in subcalls for key in subcall.keys] for subcalls in step.subcalls]
        fp32_grad = any(len(set(keys)) < len(keys) for keys in uses)
        held, sent = sent_to(rank, step), sent_to((rank + step.shift) % ranks, step)
        return Hop(shard, step.shift, step.subcalls[rank], held, sent, fp32_grad)

    return [own_part(step) for step in context.ring_schedule(ranks, shard.known_mask())]


def all_gather(shard: Shard) -> list[Step]:
    """The route of `all_gather`: one collective, with work on this rank's own keys before and after to hide it."""
    rank, ranks, k = shard.ranks.rank, shard.ranks.size, shard.call.k
    offsets = None if shard.offsets is None else shard.offsets.keys
    order = TokenOrder(positions(k.shape[shard.axis], ranks, offsets, k.device), shard.axis)
    schedule = context.gather_schedule(rank, ranks, shard.known_mask())
    gather = Gather(shard, order, schedule.gathered, tuple(range(2 * ranks)))
    return [Local(schedule.before, shard.own), gather, Local(schedule.after, shard.own)]


def prefetched(shard: Shard, steps: Sequence[Step]) -> Iterator[tuple[Step, Tensor]]:
    """Each step with its keys and values. The next step's are under way while the caller works."""
    own = torch.cat((shard.call.k, shard.call.v), -1)
    arrivals = (step.fetch(own) for step in steps)
    coming = next(arrivals, None)
    for step in steps:
        assert coming is not None
        arrival, coming = coming, next(arrivals, None)
        yield step, arrival()
