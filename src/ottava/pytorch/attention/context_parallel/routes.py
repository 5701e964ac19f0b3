"""How keys and values reach the ranks whose queries see them, and how their gradients get home."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ottava.common import context
from ottava.common.context import Block, Chunks
from ottava.pytorch.attention.context_parallel.blocks import Shard
from ottava.pytorch.functional.merge import accumulate
from ottava.pytorch.parallel import collectives
from ottava.pytorch.parallel.collectives import Pending
from ottava.pytorch.parallel.tokens import Deal, positions

Repayment = Callable[[Tensor], object]  # waits for gradients, and adds them to those of this rank's keys and values


class Stay(NamedTuple):
    """This rank's own keys."""

    blocks: tuple[Block, ...]
    held: Chunks

    def fetch(self, own: Tensor) -> Pending:
        return lambda: own

    def repay(self, grad: Tensor) -> Repayment:
        return lambda total: accumulate(total, grad)


class Hop(NamedTuple):
    """A step of the ring. Keys come straight from their owner, so steps can be skipped and none waits for another."""

    shard: Shard
    shift: int
    blocks: tuple[Block, ...]
    held: Chunks  # what arrives
    lent: Chunks  # what leaves
    summed: bool  # some rank adds up several gradients of one key, and rounding that sum for the way home would show

    def fetch(self, own: Tensor) -> Pending:
        return self._swap(self._part(own, self.lent), self.shift, self.held)

    def repay(self, grad: Tensor) -> Repayment:
        arrival = self._swap(grad.float() if self.summed else grad.to(self.shard.call.k.dtype), -self.shift, self.lent)
        return lambda total: accumulate(self._part(total, self.lent), arrival())

    def _part(self, own: Tensor, chunks: Chunks) -> Tensor:
        return self.shard.cut(own, self.shard.own, chunks) if chunks else own.narrow(self.shard.axis, 0, 0)

    def _swap(self, x: Tensor, shift: int, arriving: Chunks) -> Pending:
        shape = list(x.shape)
        shape[self.shard.axis] = self.shard.call.k.shape[self.shard.axis] * len(arriving) // 2
        arrival = collectives.shifted(x, shift, math.prod(shape), self.shard.ranks)
        return lambda: arrival().view(shape)


class Gather(NamedTuple):
    """All keys at once, in their true order."""

    shard: Shard
    deal: Deal
    blocks: tuple[Block, ...]
    held: Chunks

    def fetch(self, own: Tensor) -> Pending:
        arrival = collectives.all_gather(own[None], self.shard.ranks)
        return lambda: self.deal.restored(arrival())

    def repay(self, grad: Tensor) -> Repayment:
        arrival = collectives.reduce_scatter(self.deal.dealt(grad), self.shard.ranks)
        return lambda total: total.add_(arrival()[0])


Leg = Stay | Hop | Gather


def ring(shard: Shard) -> list[Leg]:
    _, rank, ranks = shard.ranks

    def sent_to(receiver: int, step: context.Step) -> Chunks:
        seen = step.keys_for(receiver)
        return context.chunks_of((receiver - step.shift) % ranks, ranks) if seen and shard.offsets else seen

    def hop(step: context.Step) -> Leg:
        if step.shift == 0:
            return Stay(step.blocks[rank], shard.own)
        uses = [[key for block in blocks for key in block.keys] for blocks in step.blocks]
        summed = any(len(set(keys)) < len(keys) for keys in uses)
        held, lent = sent_to(rank, step), sent_to((rank + step.shift) % ranks, step)
        return Hop(shard, step.shift, step.blocks[rank], held, lent, summed)

    return [hop(step) for step in context.ring(ranks, shard.sight())]


def all_gather(shard: Shard) -> list[Leg]:
    (_, rank, ranks), k = shard.ranks, shard.call.k
    deal = Deal(positions(k.shape[shard.axis], ranks, shard.offsets and shard.offsets[1], k.device), shard.axis)
    first, others, last = context.gathered(rank, ranks, shard.sight())
    return [Stay(first, shard.own), Gather(shard, deal, others, tuple(range(2 * ranks))), Stay(last, shard.own)]


def travel(shard: Shard, legs: Sequence[Leg]) -> Iterator[tuple[Leg, Tensor]]:
    """Each leg with its keys and values, side by side. Those of the next are under way while the caller works."""
    own = torch.cat((shard.call.k, shard.call.v), -1)
    arrivals = (leg.fetch(own) for leg in legs)
    coming = next(arrivals, None)
    for leg in legs:
        assert coming is not None
        arrival, coming = coming, next(arrivals, None)
        yield leg, arrival()
