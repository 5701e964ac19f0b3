"""Attention after a trade of tokens for heads. The heads go in two halves: one travels while the other is computed."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ottava.kernels.attention.records import Call, Terms
from ottava.pytorch.attention.context_parallel.blocks import reseeded
from ottava.pytorch.parallel import collectives
from ottava.pytorch.parallel.collectives import Pending, Ranks
from ottava.pytorch.parallel.tokens import Deal

Attend = Callable[[Call, Tensor | None], tuple[Tensor, Any]]  # from a call and its sinks, the output and largest scores


class Trade(NamedTuple):
    """Between some tokens of all heads, as `[..., ranks, heads, dim]`, and all tokens of some heads."""

    deal: Deal
    ranks: Ranks

    def for_heads(self, x: Tensor) -> Pending:
        arrival = collectives.all_to_all(x.movedim(-3, 0), self.ranks)
        return lambda: self.deal.restored(arrival())

    def for_tokens(self, x: Tensor) -> Pending:
        arrival = collectives.all_to_all(self.deal.dealt(x), self.ranks)
        return lambda: arrival().movedim(0, -3)

    def sent(self, x: Tensor, counts: Sequence[int]) -> Iterator[Pending]:
        """Each step sends every rank so many more of its heads."""
        for part in x.unflatten(-2, (self.ranks.size, sum(counts))).split(counts, -2):
            yield functools.cache(collectives.with_gradient(part, self.for_heads, self.for_tokens))


class Halves(NamedTuple):
    """How many of a rank's heads go in each call. If the keys have fewer parts, all calls share them."""

    queries: list[int]
    keys: list[int]


def halves(heads: int, key_heads: int, in_ring: bool) -> Halves:
    """A lone key head serves both halves of its queries, unless a ring would then send it twice."""

    def halved(count: int) -> list[int]:
        return [count - count // 2, count // 2] if count > 1 else [count]

    if key_heads == 1 and not in_ring:
        return Halves(halved(heads), [1])
    return Halves([count * heads // key_heads for count in halved(key_heads)], halved(key_heads))


def run(attend: Attend, call: Call, sinks: Tensor | None, queries: Trade, keys: Trade, counts: Halves) -> Any:
    ranks, seed = queries.ranks, call.terms.seed
    k, v = (itertools.cycle(keys.sent(x, counts.keys)) for x in (call.k, call.v))
    arrivals = list(zip(queries.sent(call.q, counts.queries), k, v))
    by_head = (_own(x, ranks, counts.queries) for x in (call.terms.slopes, sinks))
    returns, peaks = [], []
    try:
        for half, (heads, slopes, own_sinks) in enumerate(zip(arrivals, *by_head)):
            terms = Terms(slopes=slopes, seed=reseeded(seed, ranks.rank, half, ranks.size))
            out, largest = attend(Call(heads[0](), heads[1](), heads[2](), call.plan, call.sequences, terms), own_sinks)
            returns.append(collectives.with_gradient(out, queries.for_tokens, queries.for_heads))
            peaks.append(largest)
    finally:  # a checkpoint ends its replay by raising, and torch keeps a collective's buffers until it is waited for
        outs = [arrival() for arrival in returns]
    largest = collectives.all_gather(torch.cat(peaks), ranks)() if call.plan.max_logit else None
    return torch.cat(outs, -2).flatten(-3, -2), largest


def _own(x: Tensor | None, ranks: Ranks, counts: list[int]) -> Sequence[Tensor | None]:
    """For each call, its part of a tensor whose last dimension broadcasts to the heads."""
    return [x] * len(counts) if x is None or x.shape[-1] == 1 else ranks.share(x, -1).split(counts, -1)
