"""One rank's part of an attention call, and how each subcall of a schedule becomes a `Call` of the core."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ottava.common.attention import FAR, Band, Span
from ottava.common.context import Chunks, KnownMask, Subcall, chunks_of
from ottava.kernels.attention.records import Call, Sequences, Terms
from ottava.pytorch.parallel.collectives import Ranks

Count = int | Tensor  # of tokens: one number for all sequences, or `[sequences]`


class Offsets(NamedTuple):
    """Where each packed sequence starts in the batch of all ranks, then where the last ends: `[sequences + 1]`."""

    queries: Tensor
    keys: Tensor


def reseeded(seed: Tensor | None, *salts: int) -> Tensor | None:
    """Dropout's seed, changed by `salts`. Dropout draws by a call's own indices, so each call needs its own seed."""
    return None if seed is None else seed ^ hash(salts) % 2**31


class Shard(NamedTuple):
    """One rank's part of an attention call. It has its own tokens, but the lengths and masks of whole sequences."""

    call: Call
    ranks: Ranks
    offsets: Offsets | None = None  # only for packed sequences

    @property
    def axis(self) -> int:
        """The dimension of the tokens."""
        return int(self.call.plan.layout == "bshd")

    @property
    def own(self) -> Chunks:
        return chunks_of(self.ranks.rank, self.ranks.size)

    def chunk_sizes(self) -> tuple[Count, Count]:
        """The tokens in a chunk of queries, and in a chunk of keys."""
        if self.offsets is None:
            return self.call.q.shape[self.axis] // 2, self.call.k.shape[self.axis] // 2
        chunks = 2 * self.ranks.size
        return self.offsets.queries.diff() // chunks, self.offsets.keys.diff() // chunks

    def known_mask(self) -> KnownMask:
        band, sequences, terms = self.call.plan.band, self.call.sequences, self.call.terms
        positional = terms.bias is not None or terms.hidden is not None or terms.slopes is not None
        sizes: tuple[int, int] | None = None
        diagonal: int | None = 0
        if self.offsets is None:
            queries, keys = map(int, self.chunk_sizes())
            sizes = queries, keys
            if sequences is None:
                diagonal = 2 * self.ranks.size * band.diagonal(queries, keys)
        if sequences is not None and (sequences.own_bands or (band.bounded and not self._aligned(sequences))):
            diagonal = None
        return KnownMask(band, sizes, diagonal, positional)

    def _aligned(self, sequences: Sequences) -> bool:
        """Whether the host can tell that each sequence's diagonal starts at its corner, and runs along its chunks."""
        level = sequences.square or not self.call.plan.band.bottom_right
        return level and (self.offsets is None or self.offsets.queries is self.offsets.keys)

    def cut(self, x: Tensor, held: Chunks, wanted: Chunks, axis: int | None = None) -> Tensor:
        """A view of the chunks `wanted` of `x`, which holds the chunks `held` along `axis` (by default the tokens').

        Packed chunks cannot be cut out. Then `x` comes back whole, and the subcall's table picks the tokens.
        """
        if self.offsets is not None or held == wanted:
            return x
        axis = self.axis if axis is None else axis
        size = x.shape[axis] // len(held)
        return x.narrow(axis, size * held.index(wanted[0]), size * len(wanted))

    def cut_scores(self, x: Tensor, subcall: Subcall) -> Tensor:
        """A subcall's view of a bias or mask, which broadcasts to `[batch, heads, this rank's queries, all keys]`."""
        x = x if x.shape[2] == 1 else self.cut(x, self.own, subcall.queries, 2)
        return x if x.shape[3] == 1 else self.cut(x, tuple(range(2 * self.ranks.size)), subcall.keys, 3)

    def call_of(self, subcall: Subcall, keys_and_values: Tensor, held: Chunks) -> Call:
        """The core's arguments for `subcall`. `keys_and_values` holds the chunks `held`."""
        whole, q = self.call, self.cut(self.call.q, self.own, subcall.queries)
        k, v = self.cut(keys_and_values, held, subcall.keys).split((whole.k.shape[-1], whole.v.shape[-1]), -1)
        span, band = self._span(subcall, held), whole.plan.band if subcall.masked else Band()
        sequences = None
        if whole.sequences is None and span.diagonal in (0, span.keys - span.queries):  # at a corner: no table needed
            band = Band(band.behind, band.ahead, span.diagonal != 0)
        else:
            sequences = self._sequences(span, q, k, subcall.masked)
        bias, hidden, slopes, seed = whole.terms
        terms = Terms(
            None if bias is None else self.cut_scores(bias, subcall),
            None if hidden is None else self.cut_scores(hidden, subcall),
            slopes,
            reseeded(seed, subcall.queries[0], subcall.keys[0]),
        )
        return Call(q, k, v, whole.plan._replace(band=band), sequences, terms)

    def _span(self, subcall: Subcall, held: Chunks) -> Span:
        """Where the subcall's tokens are stored, and what its queries see. Each field is a `Count`."""
        table, band = self.call.table, self.call.plan.band
        query_chunk, key_chunk = self.chunk_sizes()
        if table is None:
            queries, keys = (2 * self.ranks.size * int(chunk) for chunk in (query_chunk, key_chunk))
            fields: Any = 0, queries, 0, keys, band.diagonal(queries, keys), band.behind, band.ahead
        else:
            fields = table.T
        whole = Span(*fields)
        stored_queries = self._stored(whole.query_start, whole.queries, query_chunk, self.own, subcall.queries)
        stored_keys = self._stored(whole.key_start, whole.keys, key_chunk, held, subcall.keys)
        diagonal: Any = whole.diagonal + subcall.queries[0] * query_chunk - subcall.keys[0] * key_chunk
        if subcall.masked:
            return Span(*stored_queries, *stored_keys, diagonal, whole.behind, whole.ahead)
        return Span(*stored_queries, *stored_keys, 0 if self.call.terms.slopes is None else diagonal, FAR, FAR)

    def _stored(self, start: Count, length: Any, size: Count, held: Chunks, wanted: Chunks) -> tuple[Any, Any]:
        """Where each sequence's chunks `wanted` start in a tensor of those `held`, and how many real tokens they have.

        `start` and `length` are the whole sequences', and `size` is that of one chunk.
        """
        start = 0 if self.offsets is None else start // (2 * self.ranks.size) * len(held) + held.index(wanted[0]) * size
        if self.call.table is None:
            return start, len(wanted) * size
        adjacent = wanted[-1] - wanted[0] == len(wanted) - 1
        runs = [(wanted[0], len(wanted))] if adjacent else [(chunk, 1) for chunk in wanted]
        return start, sum((length - first * size).clamp_min(0).clamp_max(count * size) for first, count in runs)

    def _sequences(self, span: Span, q: Tensor, k: Tensor, masked: bool) -> Sequences:
        """The table whose columns are the fields of `span`."""
        table = q.new_empty(self.call.by_sequence(self.call.q).shape[0], len(span), dtype=torch.int32)
        for column, value in enumerate(span):
            table[:, column] = value
        queries, keys = q.shape[self.axis], k.shape[self.axis]
        if self.offsets is not None:
            longest_queries, longest_keys = self.call.longest
            queries, keys = min(queries, longest_queries), min(keys, longest_keys)
        return Sequences(table, queries, keys, own_bands=masked)
