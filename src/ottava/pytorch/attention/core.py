"""Autograd for attention. Sinks and FP8 casts lie around the core, so that no backend needs to know of them."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ottava.common import attention, report
from ottava.common.attention import AttentionPlan
from ottava.kernels.attention.records import Call, Result
from ottava.pytorch.attention import fp8
from ottava.pytorch.attention.backends import attend, attend_grad
from ottava.pytorch.attention.payoff import in_faster_precision
from ottava.pytorch.functional.merge import add_sinks, sink_shares
from ottava.pytorch.runtime import internals, tree
from ottava.pytorch.runtime.tape import Taped

Output = Tensor | tuple[Tensor, Tensor]  # a pair has each head's largest score too, if the plan asks for that
_log = logging.getLogger("ottava.attention")
_logged: set[report.Decision] = set()
_QUIET = contextlib.nullcontext()


@torch.compiler.allow_in_graph
def run(call: Call, sinks: Tensor | None) -> Output:
    """Attention with a gradient. The output is `[..., heads * dim]`, and `sinks` is a score for each head."""
    (q, k, v, plan, sequences, terms, _), deterministic = call, torch.are_deterministic_algorithms_enabled()
    plan = AttentionPlan(*plan[:-1], attention.switches(deterministic))  # a faster `_replace` of the last field
    return _Attention.apply(q, k, v, terms.bias, sinks, in_faster_precision(Call(q, k, v, plan, sequences, terms)))


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, sinks: Tensor | None, call: Call
    ) -> Output:
        leaves: list[Tensor] = []
        skeleton = tree.strip((call, sinks), leaves, Tensor)
        with logged(call.plan):
            out, lse, largest, fp8_call = _forward(skeleton, *leaves)
        if fp8_call is not None:
            leaves = []
            skeleton = tree.strip((fp8_call, sinks), leaves, Tensor)
        ctx.skeleton = skeleton
        ctx.save_for_backward(*leaves, *((None, None) if call.plan.recompute else (out, lse)))
        if largest is None:
            return out
        ctx.mark_non_differentiable(largest)
        return out, largest

    @staticmethod
    @internals.materializing
    def backward(ctx: Any, grad: Tensor, _largest: Tensor | None = None) -> tuple[Tensor | None, ...]:
        call, _sinks = skeleton = ctx.skeleton
        _q, _k, _v, for_bias, for_sinks, _call = ctx.needs_input_grad
        with logged(call.plan):
            return _backward((skeleton, for_bias, for_sinks), *tree.saved_tensors(ctx), grad)


class _Forward(NamedTuple):
    out: Tensor  # `[..., heads * dim]`
    lse: Tensor  # as in `Result`
    largest: Tensor | None  # `[heads]`, if the plan asks for `max_logit`
    fp8_call: Call | None  # the call with its heads in FP8, if backward takes that in place of the original


@Taped
def _forward(skeleton: Any, *leaves: Tensor) -> _Forward:
    """`skeleton` and `leaves` are `(call, sinks)`, taken apart by `tree.strip`."""
    call, sinks = tree.fill(skeleton, leaves)
    fp8_plan = call.plan.fp8
    call = call if fp8_plan is None else fp8.encoded(call)
    out, lse, peaks = result = _attend(call, sinks)
    largest = None if peaks is None else largest_scores(result)
    merged = internals.reshaped(out, (*out.shape[:-2], out.shape[-2] * out.shape[-1]))
    return _Forward(merged, lse, largest, call if fp8_plan is not None and fp8_plan.gradient is not None else None)


@Taped
def _backward(static: tuple[Any, bool, bool], *tensors: Any) -> tuple[Tensor | None, ...]:
    """The gradient of each input of `_Attention`. `tensors` are the leaves, then the output, `lse` and the gradient."""
    (skeleton, for_bias, for_sinks), (out, lse, grad) = static, tensors[-3:]
    call, sinks = tree.fill(skeleton, tensors)
    if call.pages is not None:
        raise RuntimeError("attention with inference_params has no gradient; train without a cache")
    shape = *call.q.shape[:-1], call.v.shape[-1]
    if out is None:
        out, lse, _ = _attend(fp8.encoded(call) if call.plan.fp8 and call.scales is None else call, sinks)
    result, grad = Result(out.view(shape), lse), grad.reshape(shape)
    grads = attend_grad(call, result, grad, for_bias)
    return *grads, sink_grad(call, result, grad, sinks) if for_sinks else None, None


def _attend(call: Call, sinks: Tensor | None) -> Result:
    return with_sinks(call, attend(call), sinks)


def largest_scores(result: Result) -> Tensor:
    """`[heads]`: each head's largest score over all tokens, and -Inf if there are none."""
    assert result.peaks is not None
    return F.pad(result.peaks.transpose(0, 1).flatten(1), (0, 1), value=-torch.inf).amax(1).to(result.out.dtype)


def with_sinks(call: Call, result: Result, sinks: Tensor | None) -> Result:
    """`result` with one more key, whose score is the sink and whose value is 0. It changes `result` in place.

    Once the sink is in the log-sum-exp, the backends' backward accounts for it too.
    """
    if sinks is None:
        return result
    add_sinks((result.out, call.in_layout(result.lse)), sinks)
    return result


def sink_grad(call: Call, result: Result, grad: Tensor, sinks: Tensor) -> Tensor:
    """`[heads]`: the gradient of the sinks, from a `result` that has them and the gradient of its output."""
    return sink_shares((result.out, call.in_layout(result.lse)), grad, sinks).flatten(0, -2).sum(0)


def logged(plan: AttentionPlan) -> contextlib.AbstractContextManager[None]:
    """`NVTE_DEBUG`: log each new choice, and from level 2 on its reasons."""
    return _logging(plan.switches.verbosity) if plan.switches.verbosity else _QUIET


@contextlib.contextmanager
def _logging(verbosity: int) -> Iterator[None]:
    with report.explain() as decisions:
        yield
    for decision in [decision for decision in decisions if decision not in _logged]:
        _logged.add(decision)
        reasons = [f"\n    not {name}: {reason}" for name, reason in decision.declined.items() if verbosity > 1]
        _log.warning("%s (%s): %s%s", decision.op, decision.problem, decision.backend, "".join(reasons))
