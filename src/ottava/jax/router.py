"""Routers: from logits to each token's experts, and the loss that balances them."""

from enum import StrEnum

import jax
import jax.numpy as jnp
from jax import Array, lax

from ottava.common.functions import Routing, RoutingMapFormat, routing_for
from ottava.jax.core.checks import check_choice, check_float, check_shape

__all__ = ["RoutingMapFormat", "ScoreFunction", "fused_moe_aux_loss", "fused_topk_with_score_function"]


class ScoreFunction(StrEnum):
    SIGMOID = "sigmoid"
    SOFTMAX = "softmax"
    SQRTSOFTPLUS = "sqrtsoftplus"


def fused_topk_with_score_function(
    logits: Array,
    topk: int,
    use_pre_softmax: bool = False,
    num_groups: int | None = -1,
    group_topk: int | None = -1,
    scaling_factor: float | None = 1.0,
    score_function: ScoreFunction | str = "softmax",
    expert_bias: Array | None = None,
    compute_aux_scores: bool = False,
    routing_map_format: RoutingMapFormat | str = "bytemap",
) -> tuple[Array, Array]:
    """The weights and the routing map of `logits[..., experts]`. Experts that are not chosen have weight 0.

    `compute_aux_scores` gives what the balance loss needs instead: FP32 scores that sum to 1, and their plain top-k.
    """
    logits = check_float("logits", logits)
    check_choice("routing_map_format", routing_map_format, ("bytemap", "bitmap_u8"))
    if compute_aux_scores:
        plain = routing_for(logits.shape[-1], topk, score_function)
        weights, chosen = route(logits, plain._replace(normalized_over="all", dense=True))
    else:
        settings = use_pre_softmax, num_groups, group_topk, scaling_factor
        weights, chosen = route(logits, routing_for(logits.shape[-1], topk, score_function, *settings), expert_bias)
        weights = weights.astype(logits.dtype)
    return weights, chosen if routing_map_format == "bytemap" else jnp.packbits(chosen, -1, bitorder="little")


def route(logits: Array, routing: Routing, expert_bias: Array | None = None) -> tuple[Array, Array]:
    """FP32 weights, and whether each expert is chosen. The bias only steers the choice."""
    logits = logits.astype(jnp.float32)
    scores = ranking = _scores(logits, routing)
    if expert_bias is not None:
        if routing.function == "softmax":
            raise ValueError("expert_bias does not apply to score_function='softmax'; use 'sigmoid', or pass None")
        ranking = scores + check_shape("expert_bias", expert_bias, logits.shape[-1:])
    chosen = _choose(lax.stop_gradient(ranking), routing)
    if routing.function == "softmax":
        scores = scores if routing.normalized_over == "all" else jax.nn.softmax(logits, where=chosen)
    elif routing.normalized_over != "none":
        counted = scores if routing.normalized_over == "all" else jnp.where(chosen, scores, 0)
        scores = _shares(scores, counted)
    return (scores if routing.dense else jnp.where(chosen, scores, 0)) * routing.factor, chosen


def _scores(logits: Array, routing: Routing) -> Array:
    if routing.function == "sigmoid":
        return jax.nn.sigmoid(logits)
    if routing.function == "sqrtsoftplus":  # far below 0, softplus is exp, whose underflow has a root of infinite slope
        low = logits < -20
        return jnp.where(
            low, jnp.exp(jnp.minimum(logits, -20) / 2), jnp.sqrt(jax.nn.softplus(jnp.where(low, 0, logits)))
        )
    return jax.nn.softmax(logits) if routing.normalized_over == "all" else logits


def _shares(scores: Array, counted: Array) -> Array:
    """`scores` over the sum of those that count. Both are rescaled first: the gradient squares that sum."""
    total = counted.sum(-1, keepdims=True) + 1e-20
    unit = lax.stop_gradient(1 / total)
    return scores * unit / (total * unit)


def _choose(ranking: Array, routing: Routing) -> Array:
    if routing.groups:
        by_group = ranking.reshape(*ranking.shape[:-1], routing.groups, ranking.shape[-1] // routing.groups)
        totals = lax.top_k(by_group, routing.topk // routing.group_topk)[0].sum(-1)
        ranking = jnp.where(_best(totals, routing.group_topk)[..., None], by_group, -jnp.inf).reshape(ranking.shape)
    return _best(ranking, routing.topk)


def _best(values: Array, count: int) -> Array:
    """Marks the `count` largest along the last axis. The lower index wins a tie."""
    return (lax.top_k(values, count)[1][..., None] == jnp.arange(values.shape[-1])).any(-2)


def fused_moe_aux_loss(probs: Array, tokens_per_expert: Array, topk: int, coeff: float) -> Array:
    """The load-balancing loss. It is `coeff` when tokens and probabilities are spread evenly, and 0 for no tokens."""
    probs = check_float("probs", probs)
    if probs.ndim != 2 or tokens_per_expert.shape != probs.shape[1:]:
        shapes = f"probs is {probs.shape} and tokens_per_expert {tokens_per_expert.shape}"
        raise ValueError(f"{shapes}; pass (tokens, experts) and (experts,)")
    tokens, experts = max(len(probs), 1), probs.shape[1]
    shares = probs.sum(0, jnp.float32) / tokens * (tokens_per_expert.astype(jnp.float32) / tokens)
    return (shares.sum() * (experts * coeff / topk)).astype(probs.dtype)
