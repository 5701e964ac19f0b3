"""Attention after a trade of tokens for heads. The heads go in two halves: one travels while the other is computed."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ottava.kernels.attention.records import Call, Terms
from ottava.pytorch.attention.context_parallel.shard import reseeded
from ottava.pytorch.parallel import collectives
from ottava.pytorch.parallel.collectives import Pending, Ranks
from ottava.pytorch.parallel.tokens import TokenOrder

Attended = tuple[Tensor, Tensor | None]  # the output, `[..., heads, dim]`, and each head's largest score if asked for
Attend = Callable[[Call, Tensor | None], Attended]  # takes a call and its sinks


class Trade(NamedTuple):
    """The all-to-all between a rank's tokens of all heads and all tokens of a rank's heads."""

    order: TokenOrder
    ranks: Ranks

    def to_heads(self, x: Tensor) -> Pending:
        """From this rank's tokens, `[..., ranks, heads, dim]`, to all tokens of its heads, `[..., heads, dim]`."""
        arrival = collectives.all_to_all(x.movedim(-3, 0), self.ranks)
        return lambda: self.order.joined(arrival())

    def to_tokens(self, x: Tensor) -> Pending:
        """The inverse of `to_heads`, and its gradient."""
        arrival = collectives.all_to_all(self.order.by_rank(x), self.ranks)
        return lambda: arrival().movedim(0, -3)

    def sent(self, x: Tensor, counts: Sequence[int]) -> Iterator[Pending]:
        """Start `to_heads` on `x`, `[..., all heads, dim]`, in parts: each sends every rank one of `counts` heads."""
        for part in x.unflatten(-2, (self.ranks.size, sum(counts))).split(counts, -2):
            yield functools.cache(collectives.with_gradient(part, self.to_heads, self.to_tokens))


class Halves(NamedTuple):
    """How many of a rank's heads go in each call. If the keys have fewer parts, all calls share them."""

    queries: list[int]
    keys: list[int]


def halves(heads: int, key_heads: int, in_ring: bool) -> Halves:
    """Split one rank's heads. A lone key head serves both halves of its queries, unless a ring would send it twice."""

    def halved(count: int) -> list[int]:
        return [count - count // 2, count // 2] if count > 1 else [count]

    if key_heads == 1 and not in_ring:
        return Halves(halved(heads), [1])
    return Halves([count * heads // key_heads for count in halved(key_heads)], halved(key_heads))


def run(attend: Attend, call: Call, sinks: Tensor | None, queries: Trade, keys: Trade, counts: Halves) -> Attended:
    """Trade, `attend` to each half, and trade back. The output has this rank's tokens of all heads."""
    ranks, seed = queries.ranks, call.terms.seed
    all_k, all_v = (itertools.cycle(keys.sent(x, counts.keys)) for x in (call.k, call.v))
    arrivals = list(zip(queries.sent(call.q, counts.queries), all_k, all_v))
    by_head = (_by_half(x, ranks, counts.queries) for x in (call.terms.slopes, sinks))
    returns, peaks = [], []
    try:
        for half, ((q, k, v), slopes, own_sinks) in enumerate(zip(arrivals, *by_head)):
            terms = Terms(slopes=slopes, seed=reseeded(seed, ranks.rank, half, ranks.size))
            out, largest = attend(Call(q(), k(), v(), call.plan, call.sequences, terms), own_sinks)
            returns.append(collectives.with_gradient(out, queries.to_tokens, queries.to_heads))
            if largest is not None:
                peaks.append(largest)
    finally:  # a checkpoint ends its replay by raising, and torch keeps a collective's buffers until it is waited for
        outs = [arrival() for arrival in returns]
    largest = collectives.all_gather(torch.cat(peaks), ranks)() if call.plan.max_logit else None
    return torch.cat(outs, -2).flatten(-3, -2), largest


def _by_half(x: Tensor | None, ranks: Ranks, counts: list[int]) -> Sequence[Tensor | None]:
    """For each half, this rank's part of a tensor whose last dimension broadcasts to all heads."""
    return [x] * len(counts) if x is None or x.shape[-1] == 1 else ranks.share(x, -1).split(counts, -1)
