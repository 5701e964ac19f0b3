"""Requests to overlap a GEMM with its collective. They change no value, and here XLA schedules the collectives."""

import dataclasses
from enum import Enum


class CollectiveOp(Enum):
    NONE = "none"
    ALL_GATHER = "all_gather"
    REDUCE_SCATTER = "reduce_scatter"

    @property
    def is_none(self) -> bool:
        return self is CollectiveOp.NONE

    @property
    def is_all_gather(self) -> bool:
        return self is CollectiveOp.ALL_GATHER

    @property
    def is_reduce_scatter(self) -> bool:
        return self is CollectiveOp.REDUCE_SCATTER


@dataclasses.dataclass(frozen=True)
class CollectiveOpSet:
    forward: CollectiveOp
    backward: CollectiveOp

    @staticmethod
    def create(forward_collective_op: CollectiveOp) -> "CollectiveOpSet":
        """With the collective that is its transpose."""
        forward, gather, scatter = (
            CollectiveOp(forward_collective_op),
            CollectiveOp.ALL_GATHER,
            CollectiveOp.REDUCE_SCATTER,
        )
        return CollectiveOpSet(forward, {gather: scatter, scatter: gather}.get(forward, forward))


noop_collective_op_set = CollectiveOpSet.create(CollectiveOp.NONE)
