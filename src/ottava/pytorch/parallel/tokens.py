"""Where each context-parallel rank's tokens lie in the whole batch."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ottava.common.context import chunk_size
from ottava.pytorch.parallel import collectives
from ottava.pytorch.parallel.collectives import Ranks, Transposed, ranks_of
from ottava.pytorch.runtime import internals


def check_slots(name: str, offsets: Tensor, ranks: int) -> None:
    """Assert on the device that each packed sequence, with its padding, can be cut into `2 * ranks` equal chunks."""
    internals.assert_on_device(
        (offsets % (2 * ranks) == 0).all(),
        f"{ranks} context-parallel ranks need each of {name} to be a multiple of {2 * ranks}; pad the sequences",
    )


def positions(tokens: int, ranks: int, offsets: Tensor | None, device: torch.device) -> Tensor:
    """`[ranks, tokens]`: the index in the whole batch of each of the `tokens` of each rank.

    `offsets` are where packed sequences start in the whole batch. The tokens before and after those are shared out like
    further sequences, so the result is a permutation.
    """
    index, rank = torch.arange(tokens, device=device), torch.arange(ranks, device=device)[:, None]
    start: int | Tensor = 0
    length: int | Tensor = tokens
    if offsets is not None:
        bounds = F.pad(F.pad(offsets.long() // ranks, (1, 0)), (0, 1), value=tokens)
        sequence = torch.searchsorted(bounds, index, right=True) - 1
        start, length = bounds[sequence], bounds.diff()[sequence]
    index, early = index - start, length // 2
    before = torch.where(index < early, rank * early, (ranks - 1) * early + (ranks - 1 - rank) * (length - early))
    return start * ranks + before + index


class TokenOrder(NamedTuple):
    """Moves tokens between their true order and the ranks that hold them."""

    positions: Tensor  # `[ranks, tokens]`, from `positions`
    axis: int  # of the tokens, in the whole tensor

    def by_rank(self, whole: Tensor) -> Tensor:
        """`[ranks, ...]`: the stack of each rank's share of `whole`."""
        shares = whole.index_select(self.axis, self.positions.flatten())
        return shares.unflatten(self.axis, self.positions.shape).movedim(self.axis, 0)

    def joined(self, shares: Tensor) -> Tensor:
        """The whole tensor, from the `[ranks, ...]` stack of its shares."""
        rows = shares.movedim(0, self.axis).flatten(self.axis, self.axis + 1)
        return rows.new_empty(rows.shape).index_copy_(self.axis, self.positions.flatten(), rows)


def _checked_positions(x: Tensor, length: int, ranks: Ranks, cu_seqlens_padded: Tensor | None) -> Tensor:
    if cu_seqlens_padded is None or length % ranks.size:
        chunk_size("the tensor", length, ranks.size)
    if cu_seqlens_padded is not None:
        check_slots("cu_seqlens_padded", cu_seqlens_padded, ranks.size)
        internals.assert_on_device(cu_seqlens_padded[-1] <= length, "cu_seqlens_padded ends after the tensor does")
    return positions(length // ranks.size, ranks.size, cu_seqlens_padded, x.device)


def shard_tokens(x: Tensor, cp_group: Any, dim: int = 0, cu_seqlens_padded: Tensor | None = None) -> Tensor:
    """This rank's two chunks of dimension `dim`, or with `cu_seqlens_padded` of each sequence that is packed in it."""
    ranks = ranks_of("cp_group", cp_group)
    if ranks.size == 1:
        return x
    return x.index_select(dim, _checked_positions(x, x.shape[dim], ranks, cu_seqlens_padded)[ranks.rank])


def unshard_tokens(x: Tensor, cp_group: Any, dim: int = 0, cu_seqlens_padded: Tensor | None = None) -> Tensor:
    """The inverse of `shard_tokens`, on every rank. Its gradient is summed over the ranks."""
    ranks = ranks_of("cp_group", cp_group)
    if ranks.size == 1:
        return x
    order = TokenOrder(_checked_positions(x, x.shape[dim] * ranks.size, ranks, cu_seqlens_padded), dim % x.ndim)
    return Transposed.apply(collectives.gathered(x[None], ranks), order.joined, order.by_rank)
