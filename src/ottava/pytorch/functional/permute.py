"""Tokens to their experts' rows and back. `spread` and `combine` are each other's gradient.

A *route* takes a token to one row. A token has one *slot* for each route that it could take: an expert, or one of its
top k. A *route map* is int32 `[tokens, 2 * slots + 1]`. For each token it lists the rows of its routes, padded with -1;
then the slot of each; then their count. Weights are `[tokens, slots]`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ottava import kernels
from ottava.kernels.operands import Routes
from ottava.pytorch.runtime import internals, tree
from ottava.pytorch.runtime.op import Op, short, triton_or_reference


def _op(name: str, empty: Callable[..., Any], inputs: int, reference: Callable[..., Any]) -> Op:
    """The op for the kernel of this name, which takes the op's first `inputs` arguments and then the result to fill."""

    def launch(*args: Any) -> Any:
        getattr(kernels.permute, name)(*args[:inputs], out := empty(*args))
        return out

    return Op(f"route_{name}", lambda x, *_: (short(x.dtype), x.device), empty, triton_or_reference(launch, reference))


def _compact_reference(targets: Tensor) -> Tensor:
    slots = (targets < 0).to(torch.uint8).argsort(dim=1, stable=True)
    return torch.cat((targets.gather(1, slots), slots, (targets >= 0).sum(1, keepdim=True)), 1).int()


def _empty_routes(chosen: Tensor, experts: int) -> Routes:
    tokens, slots = chosen.shape
    shapes = (experts,), (tokens * slots,), (tokens * slots,), (tokens, 2 * slots + 1)
    return Routes(*[chosen.new_empty(shape, dtype=torch.int32) for shape in shapes])


def _sort_reference(chosen: Tensor, experts: int) -> Routes:
    keys = chosen.flatten().long()
    keys = keys.where((keys >= 0) & (keys < experts), experts)
    order, sizes = keys.argsort(stable=True), keys.new_zeros(experts + 1).index_add_(0, keys, torch.ones_like(keys))
    by_token = _compact_reference(order.argsort().view(chosen.shape))
    return Routes(sizes[:experts].int(), (order // chosen.shape[1]).int(), order.int(), by_token)


class _Listed(NamedTuple):
    """Three vectors, with an entry for each route."""

    token: Tensor
    slot: Tensor
    row: Tensor


def _listed(routes: Tensor, rows: int) -> _Listed:
    """The routes of a route map that end within the first `rows` rows."""
    targets, slots = routes[:, :-1].long().tensor_split(2, dim=1)
    token, index = ((targets >= 0) & (targets < rows)).nonzero().T
    return _Listed(token, slots[token, index], targets[token, index])


def _spread_reference(x: Tensor, routes: Tensor, weights: Tensor | None, rows: int) -> Tensor:
    token, slot, row = _listed(routes, rows)
    values = x[token] if weights is None else (x[token] * weights[token, slot, None]).to(x.dtype)
    return x.new_zeros(rows, x.shape[1]).index_copy_(0, row, values)


def _combine_reference(y: Tensor, routes: Tensor, weights: Tensor | None) -> Tensor:
    token, slot, row = _listed(routes, len(y))
    values = y[row].float() if weights is None else y[row] * weights[token, slot, None]
    return values.new_zeros(len(routes), y.shape[1]).index_add_(0, token, values).to(y.dtype)


def _zero_dots(x: Tensor, y: Tensor, routes: Tensor) -> Tensor:
    return x.new_zeros(routes.shape[0], routes.shape[1] // 2, dtype=torch.float32)


def _dots_reference(x: Tensor, y: Tensor, routes: Tensor) -> Tensor:
    """`[tokens, slots]`: each route's token in `x` dotted with its row in `y`, which is its weight's gradient."""
    token, slot, row = _listed(routes, len(y))
    return _zero_dots(x, y, routes).index_put_((token, slot), (x[token].float() * y[row]).sum(1))


compact = _op(
    "compact", lambda t: t.new_empty(t.shape[0], 2 * t.shape[1] + 1, dtype=torch.int32), 1, _compact_reference
)
_spread = _op("spread", lambda x, routes, weights, rows: x.new_empty(rows, x.shape[1]), 3, _spread_reference)
# summed(y, routes, weights): `combine` without autograd
summed = _op("combine", lambda y, routes, weights: y.new_empty(routes.shape[0], y.shape[1]), 3, _combine_reference)
_sort = _op("sort", _empty_routes, 1, _sort_reference)
_dots = _op("dots", _zero_dots, 3, _dots_reference)


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, routes: Tensor, weights: Tensor | None, rows: int | None) -> Tensor:
        """Spread over `rows` rows, or if that is None, combine."""
        tree.save(ctx, (x if ctx.needs_input_grad[2] else None, routes, weights, x.shape[0]))
        ctx.spreads = rows is not None
        return _spread(x, routes, weights, rows) if ctx.spreads else summed(x, routes, weights)

    @staticmethod
    @internals.materializing
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, routes, weights, rows = tree.load(ctx)
        dx = dweights = None
        if ctx.needs_input_grad[0]:
            dx = summed(grad, routes, weights) if ctx.spreads else _spread(grad, routes, weights, rows)
        if x is not None:
            dweights = _dots(x, grad, routes) if ctx.spreads else _dots(grad, x, routes)
        return dx, None, dweights, None


@torch.compiler.allow_in_graph
def spread(x: Tensor, routes: Tensor, weights: Tensor | None, rows: int) -> Tensor:
    """`[rows, columns]`: each token of `x`, times its weight, in each of its rows. Other rows are zero."""
    return _Move.apply(x, routes, None if weights is None else weights.float().contiguous(), rows)


@torch.compiler.allow_in_graph
def combine(y: Tensor, routes: Tensor, weights: Tensor | None) -> Tensor:
    """`[tokens, columns]`: for each token, the weighted sum of its rows of `y`, taken in FP32."""
    return _Move.apply(y, routes, None if weights is None else weights.float().contiguous(), None)


@torch.compiler.allow_in_graph
def routes_to(targets: Tensor) -> Tensor:
    """The route map for `targets`, `[tokens, slots]`, which holds each slot's row, or -1 for no route."""
    return compact(targets)


def sort_routes(chosen: Tensor, experts: int) -> Routes:
    """The routes of `chosen`, `[tokens, k]` expert numbers. A number outside `range(experts)` leads to the tail."""
    return Routes(*_sort_in_graph(chosen, experts))


@torch.compiler.allow_in_graph
def _sort_in_graph(chosen: Tensor, experts: int) -> tuple[Tensor, ...]:
    return tuple(_sort(chosen, experts))


def by_row(weights: Tensor, routes: Routes) -> Tensor:
    """`[rows]`: the entry of `weights`, `[tokens, k]`, that belongs to each row's route."""
    return weights.flatten().index_select(0, routes.order)
