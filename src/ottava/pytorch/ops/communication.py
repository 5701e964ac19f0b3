"""Collectives as operations. A `process_group` of None means all ranks."""

from collections.abc import Callable

from torch import Tensor
from torch.distributed import ProcessGroup

from ottava.pytorch.ops.op import BasicOperation
from ottava.pytorch.parallel import collectives
from ottava.pytorch.parallel.collectives import Ranks, or_world, ranks_of
from ottava.pytorch.tensor.quantized import dequantized


class _Collective(BasicOperation):
    def __init__(self, process_group: ProcessGroup | None = None) -> None:
        super().__init__()
        self.process_group = process_group

    def _run(self, collective: Callable[[Tensor, Ranks], Tensor], x: Tensor) -> Tensor:
        ranks = ranks_of("process_group", or_world(self.process_group))
        return x if ranks.size == 1 else collective(dequantized(x), ranks)


class AllGather(_Collective):
    """Joins the ranks' tensors along the first dimension."""

    def forward(self, input: Tensor) -> Tensor:
        return self._run(collectives.gathered, input)


class ReduceScatter(_Collective):
    """Sums over the ranks, and keeps this rank's share of the first dimension."""

    def forward(self, input: Tensor) -> Tensor:
        return self._run(collectives.scattered, input)


class AllReduce(_Collective):
    """Sums over the ranks. As in Transformer Engine, the gradient passes through whatever `reduce_in_backward` says."""

    def __init__(self, process_group: ProcessGroup | None = None, reduce_in_backward: bool = True) -> None:
        super().__init__(process_group)

    def forward(self, input: Tensor) -> Tensor:
        return self._run(collectives.summed, input)
