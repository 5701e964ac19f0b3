"""Attention over keys that other ranks hold: forward and backward along a route, with the subcalls merged in FP32."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ottava.common.context import Chunks, Subcall
from ottava.kernels.attention.records import Call, Grads, Result, empty_result
from ottava.pytorch.attention import core, fp8
from ottava.pytorch.attention.backends import attend, attend_grad
from ottava.pytorch.attention.context_parallel.partials import Partials
from ottava.pytorch.attention.context_parallel.routes import AddGrad, Route, Step, prefetched
from ottava.pytorch.attention.context_parallel.shard import Shard
from ottava.pytorch.attention.payoff import in_faster_precision
from ottava.pytorch.functional.merge import accumulate
from ottava.pytorch.parallel import collectives
from ottava.pytorch.runtime import internals, tree


def run(shard: Shard, route: Route, sinks: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """The output, `[..., heads, dim]`, and each head's largest score over all ranks if the plan asks for that."""
    call = shard.call
    return _Attention.apply(call.q, call.k, call.v, call.terms.bias, sinks, shard, route)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, sinks: Tensor | None, shard: Shard, route: Route
    ) -> tuple[Tensor, Tensor | None]:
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
        shard, sinks, result = tree.load(ctx)
        _q, _k, _v, for_bias, for_sinks, _shard, _route = ctx.needs_input_grad
        call, result = shard.call, result or forward(shard, ctx.route, sinks)
        with core.logged(call.plan):
            grads = backward(shard, ctx.route, result, grad, for_bias)
        return *grads, core.sink_grad(call, result, grad, sinks) if for_sinks else None, None, None


def forward(shard: Shard, route: Route, sinks: Tensor | None) -> Result:
    """The result of this rank's queries over the keys of all ranks. A sink joins after the merge, so it counts once."""
    whole, partials = shard.call, Partials(shard)
    dtype = whole.q.dtype if sinks is None else torch.float32
    hollow = whole.q.new_empty(*whole.q.shape[:-1], 0, dtype=dtype)  # a result takes its dtype from the queries
    total = empty_result(whole._replace(q=hollow))
    if total.peaks is not None:
        total.peaks.fill_(-torch.inf)
    for step, keys_and_values in prefetched(shard, route(shard)):
        for subcall in step.subcalls:
            call = _call_of(shard, subcall, keys_and_values, step.held)
            part = attend(fp8.encoded(call) if call.plan.fp8 else call)
            partials.add(subcall.queries, part.out, call.in_layout(part.lse))
            if total.peaks is not None:
                shard.cut(total.peaks, shard.own, subcall.queries, 2).clamp_min_(part.peaks)
    partials.merge_into(total.out, whole.in_layout(total.lse))
    total = core.with_sinks(whole, total, sinks)
    return total._replace(out=total.out.to(whole.q.dtype))


def backward(shard: Shard, route: Route, result: Result, grad: Tensor, for_bias: bool) -> Grads:
    """The gradients of this rank's tensors. The keys travel again, and a step's gradients go back during the next."""
    q, k, v, bias = shard.call.q, shard.call.k, shard.call.v, shard.call.terms.bias
    partials, dkv = Partials(shard), _fp32_zeros(k, k.shape[-1] + v.shape[-1])
    dbias = _fp32_zeros(bias) if for_bias and bias is not None else None

    def differentiate(subcall: Subcall, keys_and_values: Tensor, held: Chunks) -> Tensor:
        """Adds to the gradients that stay on this rank, and returns that of the subcall's keys and values."""
        call, rows = _call_of(shard, subcall, keys_and_values, held), _cut_result(shard, result, subcall.queries)
        grads = _subcall_grads(call, rows, shard.cut(grad, shard.own, subcall.queries), for_bias)
        partials.add(subcall.queries, grads.q)
        if dbias is not None and grads.bias is not None:
            shard.cut_scores(dbias, subcall).add_(grads.bias)
        return torch.cat((grads.k, grads.v), -1)

    under_way: list[AddGrad] = []
    for step, keys_and_values in prefetched(shard, route(shard)):
        parts = (differentiate(subcall, keys_and_values, step.held) for subcall in step.subcalls)
        under_way.append(step.send_back(_step_grad(shard, step, keys_and_values, parts)))
        if len(under_way) > 1:
            under_way.pop(0)(dkv)
    partials.merge_into(dq := q.new_empty(q.shape))
    for add_grad in under_way:
        add_grad(dkv)
    dk, dv = (x.to(k.dtype) for x in dkv.split((k.shape[-1], v.shape[-1]), -1))
    return Grads(dq, dk, dv, dbias)


def _call_of(shard: Shard, subcall: Subcall, keys_and_values: Tensor, held: Chunks) -> Call:
    """`Shard.call_of`, in the precision that suits this subcall's size. Packed tensors hold other chunks too."""
    call = shard.call_of(subcall, keys_and_values, held)
    queries = call.q.shape[0] * len(subcall.queries) // len(shard.own)
    keys = call.k.shape[0] * len(subcall.keys) // len(held)
    return in_faster_precision(call, None if shard.offsets is None else (queries, keys))


def _step_grad(shard: Shard, step: Step, keys_and_values: Tensor, parts: Iterator[Tensor]) -> Tensor:
    """The gradient of a step's keys and values: the FP32 sum of its subcalls' `parts`, or the one that covers all."""
    if [subcall.keys for subcall in step.subcalls] == [step.held]:
        return next(parts)
    total = _fp32_zeros(keys_and_values)
    for subcall, part in zip(step.subcalls, parts):
        accumulate(shard.cut(total, step.held, subcall.keys), part)
    return total


def _subcall_grads(call: Call, result: Result, grad: Tensor, for_bias: bool) -> Grads:
    # FP8 casts are exact to repeat, so backward sees the operands that forward multiplied.
    if call.plan.fp8 is not None and call.plan.fp8.gradient is not None:
        call = fp8.encoded(call)
    return attend_grad(call, Result(result.out.contiguous(), result.lse.contiguous()), grad, for_bias)


def _cut_result(shard: Shard, result: Result, queries: Chunks) -> Result:
    return Result(shard.cut(result.out, shard.own, queries), shard.cut(result.lse, shard.own, queries, 2))


def _fp32_zeros(like: Tensor, last_dim: int | None = None) -> Tensor:
    return like.new_zeros(*like.shape[:-1], last_dim or like.shape[-1], dtype=torch.float32)
