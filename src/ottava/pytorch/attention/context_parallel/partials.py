"""The results of a rank's subcalls, kept to be merged in one pass. A running FP32 total moves five times the bytes."""

import torch
from torch import Tensor

from ottava.common.context import Chunks
from ottava.pytorch.attention.context_parallel.shard import Shard
from ottava.pytorch.functional.merge import Partial, merge

# Limits on what is kept unmerged. The ring of a larger shard hardly notices the extra merges.
MAX_PARTIALS, MAX_BYTES = 8, 2**29


class Partials:
    """Outputs with their log-sum-exps, or gradients of the queries, listed by the queries that they belong to."""

    def __init__(self, shard: Shard) -> None:
        q, self.shard = shard.call.q, shard
        self.limit = max(2, min(MAX_PARTIALS, MAX_BYTES // max(1, int(q.numel()) * q.itemsize)))
        # Each dense chunk has its own list. Packed chunks cannot be cut apart, so they share one.
        lists = [(chunk,) for chunk in shard.own] if shard.offsets is None else [shard.own]
        self.unmerged: dict[Chunks, list[Partial]] = {chunks: [] for chunks in lists}

    def add(self, queries: Chunks, *partial: Tensor) -> None:
        """Keep the result of a subcall on these `queries`. A full list is first merged into one FP32 entry."""
        for chunks, kept in self.unmerged.items():
            if set(chunks).isdisjoint(queries):
                continue
            if len(kept) == self.limit:
                total = tuple([x.new_empty(x.shape, dtype=torch.float32) for x in kept[0]])
                merge(total, tuple(kept))
                kept[:] = [total]
            kept.append(tuple([self.shard.cut(x, queries, chunks) for x in partial]))

    def merge_into(self, *total: Tensor) -> None:
        """Fill `total`, which has all of this rank's queries. Queries that no subcall had get the result of no keys."""
        for chunks, kept in self.unmerged.items():
            rows = tuple([self.shard.cut(x, self.shard.own, chunks) for x in total])
            if kept:
                merge(rows, tuple(kept))
            else:
                values, *lses = rows
                values.zero_()
                for lse in lses:
                    lse.fill_(-torch.inf)
