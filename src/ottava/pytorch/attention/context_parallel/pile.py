"""The results of a rank's blocks, kept to be merged in one pass. A running FP32 total moves five times the bytes."""

import torch

from ottava.common.context import Chunks
from ottava.pytorch.attention.context_parallel.blocks import Shard
from ottava.pytorch.functional.merge import Part, merge

MOST, ROOM = 8, 2**29  # parts that may wait, and their bytes; the ring of a larger shard hardly notices its merges


class Pile:
    def __init__(self, shard: Shard) -> None:
        q, self.shard = shard.call.q, shard
        self.most = max(2, min(MOST, ROOM // max(1, int(q.numel()) * q.itemsize)))
        runs = [(chunk,) for chunk in shard.own] if shard.offsets is None else [shard.own]
        self.waiting: dict[Chunks, list[Part]] = {run: [] for run in runs}

    def add(self, queries: Chunks, *part: torch.Tensor) -> None:
        for run, parts in self.waiting.items():
            if set(run).isdisjoint(queries):
                continue
            if len(parts) == self.most:
                total = tuple([x.new_empty(x.shape, dtype=torch.float32) for x in parts[0]])
                merge(total, tuple(parts))
                parts[:] = [total]
            parts.append(tuple([self.shard.cut(x, queries, run) for x in part]))

    def merge_into(self, *total: torch.Tensor) -> None:
        for run, parts in self.waiting.items():
            rows = tuple([self.shard.cut(x, self.shard.own, run) for x in total])
            if parts:
                merge(rows, tuple(parts))
            else:
                heads, *lses = rows
                heads.zero_()
                for lse in lses:
                    lse.fill_(-torch.inf)
