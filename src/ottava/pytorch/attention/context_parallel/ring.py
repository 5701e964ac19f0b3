"""Attention over keys that other ranks hold: a schedule of calls to the core, merged in FP32."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ottava.common.context import Block, Chunks
from ottava.kernels.attention.records import Call, Grads, Result, empty_result
from ottava.pytorch.attention import core, fp8
from ottava.pytorch.attention.backends import attend, attend_grad
from ottava.pytorch.attention.context_parallel import routes
from ottava.pytorch.attention.context_parallel.blocks import Shard
from ottava.pytorch.attention.context_parallel.pile import Pile
from ottava.pytorch.attention.context_parallel.routes import Leg
from ottava.pytorch.functional.merge import accumulate
from ottava.pytorch.parallel import collectives
from ottava.pytorch.runtime import internals, tree

Route = Callable[[Shard], list[Leg]]


def run(shard: Shard, route: Route, sinks: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """The output, and each head's largest score if the plan asks for that."""
    return _Attention.apply(*shard.call[:3], shard.call.terms.bias, sinks, shard, route)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, bias: Any, sinks: Any, shard: Shard, route: Route) -> Any:
        with core.logged(shard.call.plan):
            result, ctx.route = forward(shard, route, sinks), route
        tree.save(ctx, (shard, sinks, None if shard.call.plan.recompute else Result(result.out, result.lse)))
        if result.peaks is None:
            return result.out, None
        largest = collectives.all_reduce(core.largest_scores(result), shard.ranks, "max")()
        ctx.mark_non_differentiable(largest)
        return result.out, largest

    @staticmethod
    @internals.materializing
    def backward(ctx: Any, grad: Tensor, _largest: Tensor | None) -> tuple[Tensor | None, ...]:
        (shard, sinks, result), (for_bias, for_sinks) = tree.load(ctx), ctx.needs_input_grad[3:5]
        call, result = shard.call, result or forward(shard, ctx.route, sinks)
        with core.logged(call.plan):
            grads = backward(shard, ctx.route, result, grad, for_bias)
        return *grads, core.sink_grad(call, result, grad, sinks) if for_sinks else None, None, None


def forward(shard: Shard, route: Route, sinks: Tensor | None) -> Result:
    """A sink joins once all keys have, so it counts once."""
    whole, pile = shard.call, Pile(shard)
    dtype = whole.q.dtype if sinks is None else torch.float32
    hollow = whole.q.new_empty(*whole.q.shape[:-1], 0, dtype=dtype)  # a result takes its dtype from the queries
    total = empty_result(whole._replace(q=hollow))
    if total.peaks is not None:
        total.peaks.fill_(-torch.inf)
    for leg, keys_and_values in routes.travel(shard, route(shard)):
        for block in leg.blocks:
            call = shard.call_of(block, keys_and_values, leg.held)
            part = attend(fp8.encoded(call) if call.plan.fp8 else call)
            pile.add(block.queries, part.out, call.in_layout(part.lse))
            if total.peaks is not None:
                shard.cut(total.peaks, shard.own, block.queries, 2).clamp_min_(part.peaks)
    pile.merge_into(total.out, whole.in_layout(total.lse))
    total = core.with_sinks(whole, total, sinks)
    return total._replace(out=total.out.to(whole.q.dtype))


def backward(shard: Shard, route: Route, result: Result, grad: Tensor, for_bias: bool) -> Grads:
    """Each leg's gradients travel home during the next."""
    q, k, v = shard.call[:3]
    pile, dkv = Pile(shard), _zeros(k, k.shape[-1] + v.shape[-1])
    dbias = _zeros(shard.call.terms.bias) if for_bias else None

    def differentiate(block: Block, keys_and_values: Tensor, held: Chunks) -> Tensor:
        """Adds to the gradients that stay on this rank, and returns those of the block's keys and values."""
        call, rows = shard.call_of(block, keys_and_values, held), _rows(shard, result, block.queries)
        grads = _block_grads(call, rows, shard.cut(grad, shard.own, block.queries), for_bias)
        pile.add(block.queries, grads.q)
        if dbias is not None:
            shard.scores(dbias, block).add_(grads.bias)
        return torch.cat((grads.k, grads.v), -1)

    repayments: list[routes.Repayment] = []
    for leg, keys_and_values in routes.travel(shard, route(shard)):
        parts = (differentiate(block, keys_and_values, leg.held) for block in leg.blocks)
        repayments.append(leg.repay(_owed(shard, leg, keys_and_values, parts)))
        if len(repayments) > 1:
            repayments.pop(0)(dkv)
    pile.merge_into(dq := q.new_empty(q.shape))
    for repayment in repayments:
        repayment(dkv)
    dk, dv = (x.to(k.dtype) for x in dkv.split((k.shape[-1], v.shape[-1]), -1))
    return Grads(dq, dk, dv, dbias)


def _owed(shard: Shard, leg: Leg, keys_and_values: Tensor, parts: Iterator[Tensor]) -> Tensor:
    """The gradient of a leg's keys and values, from that of each block. An only block's goes home as it is."""
    if [block.keys for block in leg.blocks] == [leg.held]:
        return next(parts)
    total = _zeros(keys_and_values)
    for block, part in zip(leg.blocks, parts):
        accumulate(shard.cut(total, leg.held, block.keys), part)
    return total


def _block_grads(call: Call, result: Result, grad: Tensor, for_bias: bool) -> Grads:
    """FP8 casts are exact to repeat, so backward sees the operands that forward multiplied."""
    if call.plan.fp8 is not None and (element := call.plan.fp8.gradient) is not None:
        call, grad = fp8.decoded(fp8.encoded(call)), fp8.rounded(call, grad, element)
    return attend_grad(call, Result(result.out.contiguous(), result.lse.contiguous()), grad, for_bias)


def _rows(shard: Shard, result: Result, queries: Chunks) -> Result:
    return Result(shard.cut(result.out, shard.own, queries), shard.cut(result.lse, shard.own, queries, 2))


def _zeros(like: Any, last: int | None = None) -> Tensor:
    return like.new_zeros(*like.shape[:-1], last or like.shape[-1], dtype=torch.float32)
