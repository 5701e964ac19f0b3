"""A block of a context-parallel schedule, as a call of the attention core."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ottava.common.attention import FAR, Band, Span
from ottava.common.context import Block, Chunks, Sight, chunks_of
from ottava.kernels.attention.records import Call, Sequences, Terms
from ottava.pytorch.parallel.collectives import Ranks

Offsets = tuple[Tensor, Tensor]  # where the whole batch's packed queries and keys start, and where their slots end


def reseeded(seed: Tensor | None, *salts: int) -> Tensor | None:
    """Dropout draws by a call's own indices, so each call needs its own seed."""
    return None if seed is None else seed ^ hash(salts) % 2**31


class Shard(NamedTuple):
    """One rank's part of an attention call. The heads are its own; lengths and masks are those of whole sequences."""

    call: Call
    ranks: Ranks
    offsets: Offsets | None = None

    @property
    def axis(self) -> int:
        """Of the tokens."""
        return int(self.call.plan.layout == "bshd")

    @property
    def own(self) -> Chunks:
        return chunks_of(self.ranks.rank, self.ranks.size)

    def chunk(self, side: int) -> Any:
        """The tokens in a chunk of queries (0) or keys (1): a number, or one for each packed sequence."""
        if self.offsets is None:
            return self.call[side].shape[self.axis] // 2  # type: ignore[union-attr]
        return self.offsets[side].diff() // (2 * self.ranks.size)

    def sight(self) -> Sight:
        band, sequences, terms = self.call.plan.band, self.call.sequences, self.call.terms
        positional = terms.bias is not None or terms.hidden is not None or terms.slopes is not None
        sizes = (int(self.chunk(0)), int(self.chunk(1))) if self.offsets is None else None
        diagonal: int | None = 0
        if sequences is None:
            diagonal = 2 * self.ranks.size * (sizes[1] - sizes[0]) * band.bottom_right  # type: ignore[index]
        elif sequences.own_bands or (band.bounded and not self._aligned(sequences)):
            diagonal = None
        return Sight(band, sizes, diagonal, positional)

    def _aligned(self, sequences: Sequences) -> bool:
        """Whether the host can tell that each sequence's diagonal starts at its corner, and runs along its chunks."""
        level = sequences.square or not self.call.plan.band.bottom_right
        return level and (self.offsets is None or self.offsets[0] is self.offsets[1])

    def cut(self, x: Tensor, held: Chunks, wanted: Chunks, axis: int | None = None) -> Tensor:
        """The `wanted` chunks of `x`, which holds those `held`. Packed ones cannot be cut out: a table picks them."""
        if self.offsets is not None or held == wanted:
            return x
        axis = self.axis if axis is None else axis
        size = x.shape[axis] // len(held)
        return x.narrow(axis, size * held.index(wanted[0]), size * len(wanted))

    def scores(self, x: Tensor | None, block: Block) -> Any:
        """A block's share of a bias or mask, which has this rank's queries and all keys."""
        if x is None:
            return None
        x = x if x.shape[2] == 1 else self.cut(x, self.own, block.queries, 2)
        return x if x.shape[3] == 1 else self.cut(x, tuple(range(2 * self.ranks.size)), block.keys, 3)

    def call_of(self, block: Block, keys_and_values: Tensor, held: Chunks) -> Call:
        whole, q = self.call, self.cut(self.call.q, self.own, block.queries)
        k, v = self.cut(keys_and_values, held, block.keys).split((whole.k.shape[-1], whole.v.shape[-1]), -1)
        span, band = self._span(block, held), whole.plan.band if block.masked else Band()
        sequences = None
        if whole.sequences is None and span.diagonal in (0, span.keys - span.queries):
            band = Band(band.behind, band.ahead, span.diagonal != 0)
        else:
            sequences = self._sequences(span, q, k, block.masked)
        bias, hidden, slopes, seed = whole.terms
        seed = reseeded(seed, block.queries[0], block.keys[0])
        terms = Terms(self.scores(bias, block), self.scores(hidden, block), slopes, seed)
        return Call(q, k, v, whole.plan._replace(band=band), sequences, terms)

    def _span(self, block: Block, held: Chunks) -> Any:
        """A `Span` of numbers, or of columns where sequences differ."""
        table, band, sizes = self.call.table, self.call.plan.band, (self.chunk(0), self.chunk(1))
        if table is None:
            queries, keys = (2 * self.ranks.size * size for size in sizes)
            whole: Any = Span(0, queries, 0, keys, (keys - queries) * band.bottom_right, band.behind, band.ahead)
        else:
            whole = Span(*table.T)
        queries = self._stretch(whole.query_start, whole.queries, sizes[0], self.own, block.queries)
        keys = self._stretch(whole.key_start, whole.keys, sizes[1], held, block.keys)
        diagonal = whole.diagonal + block.queries[0] * sizes[0] - block.keys[0] * sizes[1]
        if block.masked:
            return Span(*queries, *keys, diagonal, whole.behind, whole.ahead)
        return Span(*queries, *keys, 0 if self.call.terms.slopes is None else diagonal, FAR, FAR)

    def _stretch(self, start: Any, length: Any, size: Any, held: Chunks, wanted: Chunks) -> tuple[Any, Any]:
        """Where the wanted chunks of each sequence are stored, and how many real tokens they have."""
        start = 0 if self.offsets is None else start // (2 * self.ranks.size) * len(held) + held.index(wanted[0]) * size
        if self.call.table is None:
            return start, len(wanted) * size
        adjacent = wanted[-1] - wanted[0] == len(wanted) - 1
        runs = [(wanted[0], len(wanted))] if adjacent else [(chunk, 1) for chunk in wanted]
        return start, sum((length - first * size).clamp_min(0).clamp_max(count * size) for first, count in runs)

    def _sequences(self, span: Span, q: Tensor, k: Tensor, masked: bool) -> Sequences:
        table = q.new_empty(self.call.by_sequence(self.call.q).shape[0], len(span), dtype=torch.int32)
        for column, value in enumerate(span):
            table[:, column] = value
        queries, keys = q.shape[self.axis], k.shape[self.axis]
        if self.offsets is not None:
            queries, keys = min(queries, self.call.longest[0]), min(keys, self.call.longest[1])
        return Sequences(table, queries, keys, own_bands=masked)
