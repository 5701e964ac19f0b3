"""Tokens to the ranks that hold their experts, and back. Rank r holds the r-th run of the experts.

A token becomes one row for each of its routes. Rows leave sorted by expert, so those for one rank lie together. They
arrive sorted by sender, and are then placed by expert.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from ottava.kernels.operands import Routes
from ottava.pytorch.functional.permute import by_row, combine, routes_to, sort_routes, spread
from ottava.pytorch.parallel import collectives
from ottava.pytorch.parallel.collectives import Ranks

eager_only = torch.compiler.disable(reason="the number of rows that a rank receives is known only at run time")


class Room(NamedTuple):
    """How each rank lays out the rows that it receives."""

    experts: int  # on each rank
    alignment: int = 1  # each expert's rows are padded to a multiple of this
    capacity: int | None = None  # the fixed number of rows, or None for as many as it takes
    drops: bool = False  # rows past the capacity are dropped, and otherwise raise


class Exchange(NamedTuple):
    """The way of one batch. Each rank must call its methods together with the others, even with no rows to move."""

    ranks: Ranks
    leaving: Routes  # from this rank's tokens to the rows that it sends
    sent: list[int]  # how many rows go to each rank
    received: list[int]  # and come from each
    placed: Tensor  # the route map from the rows that arrive to the experts' rows
    sizes: Tensor  # int64 `[experts]`: the rows of each expert, with its padding
    rows: int  # of the experts' matrix
    needed: int  # how many it would take to drop none

    def dispatch(self, tokens: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """The experts' `[rows, hidden]` and `[rows]`, from `[tokens, hidden]` and `[tokens, k]`. Padding is zero."""
        count = sum(self.sent)
        leaving = spread(tokens, self.leaving.by_token, None, count), by_row(weights, self.leaving)[:count, None]
        arriving = [self._travel(x, self.sent, self.received) for x in leaving]
        rows, row_weights = (spread(x(), self.placed, None, self.rows) for x in arriving)
        return rows, row_weights.view(-1)

    def combine(self, rows: Tensor) -> Tensor:
        """`[tokens, hidden]`: for each token of this rank, the sum of its rows on all ranks."""
        returned = self._travel(combine(rows, self.placed, None), self.received, self.sent)()
        return combine(returned, self.leaving.by_token, None)

    def _travel(self, x: Tensor, sent: list[int], received: list[int]) -> collectives.Pending:
        if self.ranks.size == 1:
            return lambda: x
        there = functools.partial(collectives.all_to_all, ranks=self.ranks, sent=sent, received=received)
        back = functools.partial(collectives.all_to_all, ranks=self.ranks, sent=received, received=sent)
        return collectives.with_gradient(x, there, back)


def plan_exchange(chosen: Tensor, ranks: Ranks, room: Room) -> Exchange:
    """The exchange for `chosen`, `[tokens, k]` expert numbers, of which a negative one is no route.

    It waits for the device, once. Every rank learns all counts, so that a fault raises on all and leaves none waiting.
    """
    experts = ranks.size * room.experts
    leaving = sort_routes(chosen.contiguous(), experts)
    own = torch.cat((leaving.sizes, (chosen >= experts).sum()[None]))[None]
    everyone = (own if ranks.size == 1 else collectives.all_gather(own, ranks)()).cpu()
    if everyone[:, -1].any():
        raise ValueError(
            f"rank {int(everyone[:, -1].argmax())} has expert indices of {experts} or more; "
            f"pass indices below {experts}, or -1 for no expert"
        )
    counts = everyone[:, :-1].unflatten(1, (ranks.size, room.experts))  # by sender, receiver and expert
    totals = counts.sum(0)
    padded = totals + -totals % room.alignment
    needed = padded.sum(1).tolist()
    if room.capacity is not None and max(needed) > room.capacity and not room.drops:
        raise RuntimeError(
            f"rank {needed.index(max(needed))} would receive {max(needed)} rows with their padding, but "
            f"recv_capacity_per_rank={room.capacity}; raise it, or pass None to take as many as arrive"
        )
    rows = needed[ranks.rank] if room.capacity is None else room.capacity
    arriving, ends = counts[:, ranks.rank], padded[ranks.rank].cumsum(0)
    starts = ends - padded[ranks.rank]
    return Exchange(
        ranks=ranks,
        leaving=leaving,
        sent=counts[ranks.rank].sum(1).tolist(),
        received=arriving.sum(1).tolist(),
        placed=_placement(arriving, starts, chosen.device),
        sizes=(ends.clamp_max(rows) - starts.clamp_max(rows)).to(chosen.device),
        rows=rows,
        needed=needed[ranks.rank],
    )


def _placement(arriving: Tensor, starts: Tensor, device: torch.device) -> Tensor:
    """The route map that lays chunks of `[senders, experts]` rows behind each other, from each expert's start."""
    lengths, total = arriving.flatten(), int(arriving.sum())
    shifts = (starts + arriving.cumsum(0)).flatten() - lengths.cumsum(0)  # from each chunk's end to its new end
    shifts, lengths = torch.stack((shifts, lengths)).to(device)
    targets = torch.arange(total, device=device) + shifts.repeat_interleave(lengths, output_size=total)
    return routes_to(targets[:, None])
