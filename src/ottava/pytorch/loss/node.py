"""One call of a head with its loss: its checks, its plan, and its autograd node.

The gradient of a sum of losses is known up to one factor, so forward computes it while it has the logits, and backward
only scales it. That makes three GEMMs, as without fusing. Losses for each token need a fourth, since backward computes
the logits again. So does a second backward: the first has given its gradients away.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from ottava.common.formats import Casts
from ottava.common.plan import HIGH_PRECISION, LinearPlan, from_the_data
from ottava.pytorch.functional.copies import Copies
from ottava.pytorch.functional.cross_entropy import rescale
from ottava.pytorch.linear.state import LayerState
from ottava.pytorch.linear.weights import Cache
from ottava.pytorch.loss.chunks import Grads, Head, Settings, Sweep, Wanted, cast_weight, sweep
from ottava.pytorch.runtime import internals, tree
from ottava.pytorch.runtime.checks import compute_dtype
from ottava.pytorch.scaling.autocast import current_scope
from ottava.pytorch.tensor.quantized import dequantized

_STAND_IN = 1024.0  # see `_shares`. In FP16, probabilities down to 6e-8 then keep all their bits
_STATELESS = LayerState.stand_in()  # for `linear_cross_entropy`, which is no layer


def ambient_plan(state: LayerState = _STATELESS) -> LinearPlan:
    """How the loss runs its GEMMs in this call, or in the original one that a checkpoint replays.

    That is as a layer with this `state` would, except that delayed scales come from the data.
    """
    if torch.compiler.is_compiling():
        return _plan(state)
    return state.log.resolve(lambda: _plan(state), lambda plan: plan)


def _plan(state: LayerState) -> LinearPlan:
    scope = current_scope()
    if scope is not None and scope.calibrating:
        return HIGH_PRECISION
    plan = from_the_data(state.plans(scope)[0], forward=True, backward=True)
    return LinearPlan(plan.input, plan.weight, grad_output=plan.grad_output, promote=plan.promote)


def run(
    head: Head,
    target: Tensor,
    settings: Settings,
    ignore_index: int,
    reduction: str,
    divisor: Tensor | None = None,
    cache: Cache | None = None,
) -> Tensor:
    """The loss of `head`, whose hidden states are `[*target.shape, features]`.

    The mean divides the tokens' sum by `divisor`, or else by the number of those that are not ignored. With a `cache`,
    the weight's copies come from there.
    """
    hidden, weight, bias = head
    _check(head, target)
    dtype = compute_dtype(hidden, weight.shape[1:], (weight, bias))
    ignored = settings.objective.ignored(target, weight.shape[0], "ignore_index", ignore_index).flatten()
    if reduction == "none":
        divisor = None
    elif reduction == "sum":
        divisor = ignored.new_ones(())
    elif divisor is None:
        divisor = (~ignored).sum().clamp_min(1)
    matrix = dequantized(hidden).to(dtype).reshape(-1, weight.shape[1])
    columns = settings.objective.columns(target, weight.shape[0])
    apply = _outside_graph if settings.has_custom_quantizer else _in_graph
    cast = (
        None if cache is None else cache(functools.partial(cast_weight, weight.detach(), settings.plan.weight, dtype))
    )
    loss = apply(matrix, dequantized(weight), bias, columns, ignored, divisor, settings, cast)
    return loss.view(target.shape) if reduction == "none" else loss


def _check(head: Head, target: Tensor) -> None:
    hidden, weight, bias = head
    for name, tensor in ("hidden", hidden), ("weight", weight), ("target", target), ("bias", bias):
        if not isinstance(tensor, Tensor) and (name != "bias" or tensor is not None):
            raise TypeError(f"{name} is a {type(tensor).__name__}; pass a tensor")
        if hasattr(tensor, "placements"):
            raise TypeError(
                f"{name} is a DTensor; pass its to_local(), and the ranks that share the vocabulary as group"
            )
    if weight.ndim != 2 or 0 in weight.shape:
        raise ValueError(f"weight has shape {tuple(weight.shape)}; pass a matrix [vocabulary, features]")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"bias has shape {tuple(bias.shape)}; pass one value for each of {len(weight)} logits")
    if target.shape != hidden.shape[:-1] or target.device != hidden.device:
        raise ValueError(
            f"hidden is {tuple(hidden.shape)} on {hidden.device} and target {tuple(target.shape)} on {target.device}; "
            "pass a row of features for each target, on one device"
        )


def _apply(*args: Any) -> Tensor:
    return _Loss.apply(*args, torch.is_grad_enabled())


_in_graph = torch.compiler.allow_in_graph(_apply)
_outside_graph = torch.compiler.disable(lambda *args: _apply(*args), reason="quantizers of your own run in eager mode")


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        columns: Tensor,
        ignored: Tensor,
        divisor: Tensor | None,
        settings: Settings,
        cast: Copies | None,
        grad_enabled: bool,
    ) -> Tensor:
        """The sum of the losses over the scalar `divisor`, or without one each token's loss."""
        ctx.settings, ctx.wanted = settings, Wanted(*ctx.needs_input_grad[:3])
        ctx.dtypes = [tensor if tensor is None else tensor.dtype for tensor in (hidden, weight, bias)]
        job, ctx.unscaled, rest = Sweep(Head(hidden, weight, bias), columns, settings, cast=cast), None, None
        if divisor is not None and grad_enabled and any(ctx.wanted):
            share, rest = _shares(divisor, hidden.dtype, settings.plan)
            job = job._replace(wanted=ctx.wanted, grad=share.where(~ignored, 0))
        summary, grads = sweep(job)
        assert summary is not None
        if job.grad is not None:
            ctx.unscaled = grads, rest
        ctx.save_for_backward(hidden, weight, bias, columns, ignored, divisor, summary)
        losses = settings.objective.losses(summary, weight.shape[0]).masked_fill(ignored, 0)
        return losses if divisor is None else losses.sum() / divisor.float()

    @staticmethod
    @internals.materializing
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.unscaled is not None and not torch.is_grad_enabled():  # `saved_tensors` refuses second derivatives
            (grads, rest), ctx.unscaled = ctx.unscaled, None
            grads = _scaled(grads, grad if rest is None else grad * rest)
        else:
            hidden, weight, bias, columns, ignored, divisor, summary = tree.saved_tensors(ctx)
            grad = (grad if divisor is None else grad / divisor.float()).where(~ignored, 0)
            grads = sweep(Sweep(Head(hidden, weight, bias), columns, ctx.settings, ctx.wanted, grad, summary)).grads
        return *[each if each is None else each.to(dtype) for each, dtype in zip(grads, ctx.dtypes)], *[None] * 6


def _shares(divisor: Tensor, dtype: torch.dtype, plan: LinearPlan) -> tuple[Tensor, Tensor | None]:
    """`1 / divisor` as two factors: one for the logits' gradient in forward, and one, if any, that backward applies.

    A second factor other than 1 costs a pass over the gradients, and two cases need one. FP16 would underflow, as
    forward knows no loss scale. And the targets' entries are nearly equal, so that under scales that are powers of two
    they would all round the same way, by up to 6% in E4M3, unless they lie near a power of two themselves.
    """
    share, casts = divisor.float().reciprocal(), plan.grad_output
    schemes = (casts.rowwise, casts.columnwise) if isinstance(casts, Casts) else ()
    if dtype == torch.float16:
        return torch.full_like(share, _STAND_IN), share / _STAND_IN
    if any(scheme is not None and scheme.rule in ("pow2", "e8m0") for scheme in schemes):
        power = share.log2().round().exp2().clamp(2.0**-60, 2.0**60)
        return power, share / power
    return share, None


def _scaled(grads: Grads, factor: Tensor) -> Grads:
    """The gradients times the scalar `factor`. In place, unless traced: a compiled backward may run again on them."""
    if internals.dispatch_modes():
        return Grads(*[grad if grad is None else grad.float() * factor for grad in grads])
    for grad in grads:
        if grad is not None:
            rescale(grad, factor)
    return grads
