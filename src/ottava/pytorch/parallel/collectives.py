"""Collectives along the first dimension. Each starts at once, and returns the function that waits for its result.

They are torch's functional ones, which a compiled graph can hold.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ottava.pytorch.runtime import internals, tape

Pending = Callable[[], Tensor]  # waits for a collective, and returns its result
Start = Callable[[Tensor], Pending]  # starts one
_ops = internals.functional_collectives()


class Ranks(NamedTuple):
    """A process group as plain values. The default is one rank on its own."""

    name: str = ""  # by which torch finds the process group
    rank: int = 0
    size: int = 1

    def share(self, x: Tensor, axis: int = 0) -> Tensor:
        """This rank's part of a dimension."""
        return x.narrow(axis, self.rank * (x.shape[axis] // self.size), x.shape[axis] // self.size)


def ranks_of(name: str, group: object) -> Ranks:
    """The ranks of `group`, which is called `name` in the error. None is one rank on its own."""
    if group is None:
        return Ranks()
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"{name} is a {type(group).__name__}; pass a process group that holds this rank")
    return Ranks(group.group_name, group.rank(), group.size())


def or_world(group: Any) -> Any:
    """`group`, or all ranks for None, as some arguments have it."""
    return dist.group.WORLD if group is None and dist.is_available() else group


def _started(result: Tensor) -> Pending:
    tape.abandon()
    return functools.partial(_ops.wait_tensor, result)


def all_gather(x: Tensor, ranks: Ranks) -> Pending:
    """Over gloo it is an all-to-all. There torch's op crashes on GPU tensors, and two at once can corrupt the heap."""
    if x.is_cpu or dist.get_backend(internals.process_group(ranks.name)) == "gloo":
        arrival = all_to_all(x.expand(ranks.size, *x.shape), ranks)
        return lambda: arrival().flatten(0, 1)
    return _started(_ops.all_gather_into_tensor(x.contiguous(), ranks.size, ranks.name))


def reduce_scatter(x: Tensor, ranks: Ranks) -> Pending:
    check_scatters(x.shape, ranks)
    return _started(_ops.reduce_scatter_tensor(x.contiguous(), "sum", ranks.size, ranks.name))


def check_scatters(shape: Sequence[int], ranks: Ranks) -> None:
    """Refuse a shape whose first dimension the ranks cannot share equally."""
    if shape[0] % ranks.size:
        raise ValueError(
            f"the input has shape {tuple(shape)}, whose first dimension {ranks.size} ranks cannot share equally; "
            f"pad it to a multiple of {ranks.size}"
        )


def all_reduce(x: Tensor, ranks: Ranks, how: Literal["sum", "max", "min"] = "sum") -> Pending:
    return _started(_ops.all_reduce(x.contiguous(), how, ranks.name))


def all_to_all(x: Tensor, ranks: Ranks, sent: list[int] | None = None, received: list[int] | None = None) -> Pending:
    """Rank r is sent the r-th run of rows, and the r-th run of the result comes from it. By default each is one row."""
    ones = [1] * ranks.size
    return _started(_ops.all_to_all_single(x.contiguous(), received or ones, sent or ones, ranks.name))


def shifted(x: Tensor, shift: int, arriving: int, ranks: Ranks) -> Pending:
    """Send `x` to the rank `shift` above, and receive so many elements, flat, from the one `shift` below.

    As an all-to-all it cannot deadlock, and gloo, which cannot send GPU tensors, takes it too.
    """
    sent, received = [0] * ranks.size, [0] * ranks.size
    sent[(ranks.rank + shift) % ranks.size], received[(ranks.rank - shift) % ranks.size] = x.numel(), arriving
    return all_to_all(x.contiguous().view(-1), ranks, sent, received)


class Transposed(torch.autograd.Function):
    """`function(x)` for a linear `function`, whose gradient is `transpose`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, function: Callable[..., Tensor], transpose: Callable[..., Tensor]) -> Tensor:
        ctx.reverse = transpose, function
        return function(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return Transposed.apply(grad, *ctx.reverse), None, None


def with_gradient(x: Tensor, collective: Start, transpose: Start) -> Pending:
    """Start `collective(x)`, with `transpose` as its gradient.

    Backward starts `transpose` where forward waited, and waits where forward started. So both overlap the same work.
    """
    under_way: list[Pending] = []

    def start(function: Start, x: Tensor) -> Tensor:
        under_way.append(function(x))
        return x.new_empty(0)  # only links the two nodes

    def finish(_link: Tensor) -> Tensor:
        return under_way.pop()()

    link = Transposed.apply(x, functools.partial(start, collective), finish)
    return lambda: Transposed.apply(link, finish, functools.partial(start, transpose))


@torch.compiler.allow_in_graph
def gathered(x: Tensor, ranks: Ranks) -> Tensor:
    """An all-gather with a gradient."""
    return Transposed.apply(x, lambda x: all_gather(x, ranks)(), lambda x: reduce_scatter(x, ranks)())


@torch.compiler.allow_in_graph
def scattered(x: Tensor, ranks: Ranks) -> Tensor:
    """A reduce-scatter with a gradient."""
    return Transposed.apply(x, lambda x: reduce_scatter(x, ranks)(), lambda x: all_gather(x, ranks)())


@torch.compiler.allow_in_graph
def summed(x: Tensor, ranks: Ranks) -> Tensor:
    """An all-reduce whose result all ranks use alike, so that its gradient passes through."""
    return Transposed.apply(x, lambda x: all_reduce(x, ranks)(), lambda x: x)
