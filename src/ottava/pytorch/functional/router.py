"""From logits to each token's experts and their weights, computed in FP32. Ties go to the lower number."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ottava import kernels
from ottava.common.dispatch import Backend
from ottava.common.functions import Routing
from ottava.common.hardware import Hardware
from ottava.pytorch.functional.reference import without_autocast
from ottava.pytorch.runtime import internals, tree
from ottava.pytorch.runtime.op import Op, filling, short, triton_or_reference


class Choice(NamedTuple):
    weights: Tensor  # `[tokens, experts]`, in the logits' dtype; in FP32 if the routing is dense
    mask: Tensor  # `[tokens, experts]`, True where chosen
    indices: Tensor  # `[tokens, topk]`, best first


def _scores(logits: Tensor, among: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    """Scores before normalization, zero outside `among`, and their slopes."""
    if routing.function == "softmax":
        score = slope = (logits - logits.masked_fill(~among, -torch.inf).amax(1, keepdim=True)).exp()
    elif routing.function == "sigmoid":
        score = logits.sigmoid()
        slope = score * (1 - score)
    else:
        score = F.softplus(logits).sqrt()
        slope = torch.where(score == 0, 0.0, 0.5 * logits.sigmoid() / score)
    return score.masked_fill(~among, 0), slope.masked_fill(~among, 0)


def _weights(logits: Tensor, chosen: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    """The normalized scores, and their slopes divided by the same total. Both are `[tokens, experts]`."""
    score, slope = _scores(logits, torch.ones_like(chosen) if routing.normalized_over == "all" else chosen, routing)
    total = 1.0 if routing.normalized_over == "none" else score.sum(1, keepdim=True) + 1e-20
    return score / total, slope / total


def _final_weights(logits: Tensor, chosen: Tensor, routing: Routing) -> Tensor:
    weights = _weights(logits.float(), chosen, routing)[0] * routing.factor
    return weights if routing.dense else weights.masked_fill(~chosen, 0)


def _ranked(key: Tensor) -> Tensor:
    return key.argsort(dim=1, descending=True, stable=True)


def _empty_weights(logits: Tensor, mask: Tensor | None, routing: Routing) -> Tensor:
    return logits.new_empty(logits.shape, dtype=torch.float32 if routing.dense else logits.dtype)


def _empty(logits: Tensor, bias: Tensor | None, routing: Routing) -> Choice:
    weights = _empty_weights(logits, None, routing)
    indices = logits.new_empty(logits.shape[0], routing.topk, dtype=torch.int32)
    return Choice(weights, torch.empty_like(weights, dtype=torch.bool), indices)


def _reference(logits: Tensor, bias: Tensor | None, routing: Routing) -> Choice:
    choice, key = _empty(logits, bias, routing), logits.float()
    if routing.function != "softmax" or (routing.groups and routing.normalized_over == "all"):
        key = _scores(key, torch.ones_like(choice.mask), routing)[0]
    key = key if bias is None else key + bias
    order = _ranked(key)
    if routing.groups:
        size = key.shape[1] // routing.groups
        merit = key.unflatten(1, (-1, size)).topk(routing.topk // routing.group_topk).values.sum(2)
        allowed = torch.zeros_like(merit).scatter_(1, _ranked(merit)[:, : routing.group_topk], 1)
        order = order.gather(1, _ranked(allowed.gather(1, order // size)))
    choice.indices.copy_(order[:, : routing.topk])
    choice.mask.zero_().scatter_(1, order[:, : routing.topk], True)
    choice.weights.copy_(_final_weights(logits, choice.mask, routing))
    return choice


def _weights_reference(logits: Tensor, mask: Tensor, routing: Routing) -> Tensor:
    return _empty_weights(logits, mask, routing).copy_(_final_weights(logits, mask, routing))


def _problem(logits: Tensor, *rest: Any) -> tuple[str, torch.device]:
    routing: Routing = rest[-1]  # the last argument of every op
    return f"{routing.function}, {routing.topk} of {logits.shape[1]}", logits.device


def _empty_grad(logits: Tensor, *_: object) -> Tensor:
    return logits.new_empty(logits.shape)


def _grad_reference(logits: Tensor, mask: Tensor, grad: Tensor, routing: Routing) -> Tensor:
    weights, slope = _weights(logits.float(), mask, routing)
    grad = (grad if routing.dense else grad.masked_fill(~mask, 0)).float() * routing.factor
    if routing.normalized_over != "none":
        grad = grad - (grad * weights).sum(1, keepdim=True)
    return _empty_grad(logits).copy_(grad * slope)


def _count_problem(
    logits: Tensor, bias: Tensor, mask: Tensor, bounds: Tensor, counts: Tensor, routing: Routing
) -> tuple[str, torch.device]:
    """`Op` finds the argument that is written by its name here."""
    return _problem(logits, routing)


def _count_reference(
    logits: Tensor, bias: Tensor, mask: Tensor, bounds: Tensor, counts: Tensor, routing: Routing
) -> None:
    low, width, bins = bounds[0], bounds[1] - bounds[0], counts.shape[1]
    internals.assert_on_device((width > 0) & width.isfinite(), "qb_bin_bounds must be finite, the lower bound first")
    score = _scores(logits.float(), torch.ones_like(mask), routing)[0]
    key = (score + bias).nan_to_num(torch.inf, torch.inf, -torch.inf)
    cutoff = key.masked_fill(mask, -torch.inf).amax(1, keepdim=True)
    place = (cutoff - score - low) * (torch.full_like(width, bins) / width)
    index = place.nan_to_num(0).clamp(0, bins - 1).long().T
    counts.scatter_add_(1, index, torch.ones_like(index, dtype=counts.dtype))


_weights_triton = filling(_empty_weights, lambda *args: kernels.router.weigh(*args))
_triton = filling(_empty, lambda *args: kernels.router.forward(*args))
_grad_triton = filling(_empty_grad, lambda *args: kernels.router.backward(*args))
_route = Op("router", _problem, _empty, triton_or_reference(_triton, _reference))
_route_grad = Op("router_grad", _problem, _empty_grad, triton_or_reference(_grad_triton, _grad_reference))
_weigh = Op("router_weights", _problem, _empty_weights, triton_or_reference(_weights_triton, _weights_reference))
_count = Op(
    "router_histogram",
    _count_problem,
    lambda *_: None,
    triton_or_reference(lambda *args: kernels.router.count(*args), _count_reference),
    mutates=("counts",),
)


def _logits_widened(x: Tensor, weight: Tensor) -> Tensor:
    return F.linear(x.float(), weight.float())


def _needs_bf16_cores(problem: str, hardware: Hardware) -> str | None:
    return None if hardware.kind == "cuda" and hardware.capability >= 80 else "needs an NVIDIA GPU of SM80 or newer"


_logits = Op(
    "router_logits",
    lambda x, weight: (short(x.dtype), x.device),
    lambda x, weight: x.new_empty(x.shape[0], weight.shape[0], dtype=torch.float32),
    [
        Backend("torch", lambda x, weight: torch.mm(x, weight.T, out_dtype=torch.float32), _needs_bf16_cores),
        Backend("reference", _logits_widened),
    ],
)


class _Logits(torch.autograd.Function):
    """Products of BF16 values are exact in FP32, so tensor cores give FP32 logits without FP32 copies."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        tree.save(ctx, (x, weight))
        return _logits(x, weight)

    @staticmethod
    @internals.materializing
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (for_x, for_weight) = tree.load(ctx), ctx.needs_input_grad
        grad = grad.to(x.dtype)
        with without_autocast(x):
            return grad @ weight if for_x else None, grad.T @ x if for_weight else None


class _Route(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, bias: Tensor | None, routing: Routing) -> tuple[Tensor, ...]:
        weights, mask, indices = _route(logits, bias, routing)
        tree.save(ctx, (logits, mask, routing))
        ctx.mark_non_differentiable(mask, indices)
        ctx.set_materialize_grads(False)
        return weights, mask, indices

    @staticmethod
    @internals.materializing
    def backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        logits, mask, routing = tree.load(ctx)
        return None if grad is None else _route_grad(logits, mask, grad, routing), None, None


class _Weigh(_Route):
    """The choice is given. No gradient passes through a choice, so backward is the same."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, mask: Tensor, routing: Routing) -> Tensor:  # type: ignore[override]
        tree.save(ctx, (logits, mask, routing))
        return _weigh(logits, mask, routing)


@torch.compiler.allow_in_graph
def logits_of(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T` in FP32. If both are BF16, the gradient of the result is rounded to that, as any linear's is."""
    with without_autocast(x):
        return _Logits.apply(x, weight) if x.dtype == weight.dtype == torch.bfloat16 else _logits_widened(x, weight)


@torch.compiler.allow_in_graph
def route(logits: Tensor, bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor, Tensor]:
    """A `Choice` as a plain tuple, for `[tokens, experts]` logits. `bias` shifts the choice, but not the weights."""
    return _Route.apply(logits, bias, routing)


@torch.compiler.allow_in_graph
def weigh(logits: Tensor, mask: Tensor, routing: Routing) -> Tensor:
    """The weights that `route` would give, had it chosen `mask`. All three are `[tokens, experts]`."""
    return _Weigh.apply(logits, mask, routing)


@torch.compiler.allow_in_graph
def count_margins(logits: Tensor, bias: Tensor, mask: Tensor, bounds: Tensor, counts: Tensor, routing: Routing) -> None:
    """Add each token to one bin of every expert in `counts`, `[experts, bins]`, given the `mask` that `route` chose.

    The bin is that of the expert's margin: the best biased score that was not chosen, less its own unbiased score.
    Bins divide `bounds`, `[low, high]`, evenly, and the outer two take whatever lies beyond.
    """
    _count(logits.detach(), bias.detach(), mask, bounds.detach(), counts, routing)
