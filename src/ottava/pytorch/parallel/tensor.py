"""Tensor parallelism: which sizes ranks share, and where a chain of linears communicates."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ottava.pytorch.parallel import collectives
from ottava.pytorch.parallel.collectives import Pending, Ranks, ranks_of
from ottava.pytorch.runtime.checks import check_sizes


def tensor_ranks(tp_group: Any, tp_size: int) -> Ranks:
    """The ranks of `tp_group`. Without one they have `tp_size`, but no name until they are given a process group."""
    check_sizes(tp_size=tp_size)
    return Ranks(size=tp_size) if tp_group is None else ranks_of("tp_group", tp_group)


def regrouped(ranks: Ranks, tp_group: Any) -> Ranks:
    """The ranks of `tp_group`, which must be as many as `ranks`, since the parameters already have their shapes."""
    found = tensor_ranks(tp_group, ranks.size)
    if found.size != ranks.size:
        raise ValueError(f"tp_group has {found.size} ranks, but the layer was built with tp_size={ranks.size}")
    return found


def check_grouped(ranks: Ranks) -> None:
    if ranks.size > 1 and not ranks.name:
        raise RuntimeError(f"tp_size={ranks.size} has no process group; call set_tensor_parallel_group first")


def check_parallel_mode(set_parallel_mode: bool, ranks: Ranks) -> None:
    if ranks.size > 1 and not set_parallel_mode:
        raise ValueError(f"set_parallel_mode=False has no use for {ranks.size} tensor-parallel ranks; pass True")


def local_size(name: str, size: int, ranks: Ranks) -> int:
    """One rank's share of `size`, which is called `name` in the error."""
    if size % ranks.size:
        raise ValueError(f"{name}={size} cannot be shared by {ranks.size} ranks; make it a multiple of {ranks.size}")
    return size // ranks.size


class Split(NamedTuple):
    """How a chain of linears lies across ranks."""

    ranks: Ranks
    column: bool = False  # each rank has some output features of the first linear
    row: bool = False  # each rank has some input features of the last
    sequence: bool = False  # outside these, each rank has some of the tokens

    def output_shape(self, shape: torch.Size) -> torch.Size:
        """The leading dimensions of the output. Whatever is wrong raises here, before any rank has sent anything."""
        check_grouped(self.ranks)
        if not self.sequence:
            return shape
        if len(shape) < 2:
            raise ValueError(f"the input has shape {tuple(shape)}; sequence_parallel needs a dimension of tokens")
        whole = shape[0] * self.ranks.size if self.column else shape[0]
        collectives.check_scatters((whole, *shape[1:]), self.ranks)
        return torch.Size((whole // self.ranks.size if self.row else whole, *shape[1:]))

    def reduce(self, partial: Tensor) -> Pending:
        """Start the sum of the ranks' partial results. With `sequence`, each rank gets only its own tokens."""
        return (collectives.reduce_scatter if self.sequence else collectives.all_reduce)(partial, self.ranks)
