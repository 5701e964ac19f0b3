"""Routers: from logits to each token's experts, and the loss that balances them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ottava.common.functions import Routing, RoutingMapFormat, routing_for
from ottava.pytorch.functional.router import Choice, count_margins, route
from ottava.pytorch.runtime.checks import check_choice, check_float

__all__ = [
    "RoutingMapFormat",
    "fused_compute_score_for_moe_aux_loss",
    "fused_moe_aux_loss",
    "fused_topk_with_score_function",
    "mark_qb_bin_bounds_validated",
]


def choose(logits: Tensor, routing: Routing, expert_bias: Tensor | None = None) -> Choice:
    """Each token's experts and their weights, for `logits` of shape `[..., experts]`."""
    check_float("logits", logits.dtype)
    if expert_bias is not None:
        if routing.function == "softmax":
            raise ValueError("expert_bias does not apply to score_function='softmax'; use 'sigmoid', or pass None")
        if expert_bias.shape != logits.shape[-1:] or expert_bias.device != logits.device:
            found = f"{tuple(expert_bias.shape)} on {expert_bias.device}"
            raise ValueError(f"expert_bias is {found}; pass ({logits.shape[-1]},) on {logits.device}")
        expert_bias = expert_bias.detach().contiguous()
    weights, mask, indices = route(logits.reshape(-1, logits.shape[-1]), expert_bias, routing)
    return Choice(weights.view(logits.shape), mask.view(logits.shape), indices.view(*logits.shape[:-1], routing.topk))


def _formatted(mask: Tensor, routing_map_format: RoutingMapFormat | str) -> Tensor:
    check_choice("routing_map_format", routing_map_format, ("bytemap", "bitmap_u8"))
    if routing_map_format == "bytemap":
        return mask
    bits = F.pad(mask, (0, -mask.shape[-1] % 8)).unflatten(-1, (-1, 8)).to(torch.uint8)
    return (bits << torch.arange(8, dtype=torch.uint8, device=mask.device)).sum(-1, dtype=torch.uint8)


def fused_topk_with_score_function(
    logits: Tensor,
    topk: int,
    use_pre_softmax: bool,
    num_groups: int | None,
    group_topk: int | None,
    scaling_factor: float | None,
    score_function: str,
    expert_bias: Tensor | None,
    routing_map_format: RoutingMapFormat | str = "bytemap",
    topk_indices: Tensor | None = None,
    qb_histogram: Tensor | None = None,
    qb_bin_bounds: Tensor | None = None,
    qb_histogram_mode: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Probabilities, zero outside each token's choice, and the routing map; or `topk_indices`, filled best first.

    Only softmax reads `use_pre_softmax`: the other functions always score before they choose.

    For quantile balancing, each token is added to one bin of every expert in `qb_histogram`, int32 `[experts, bins]`.
    The bins divide `qb_bin_bounds`, FP32 `[low, high]`. Either `qb_histogram_mode` gives the same counts.
    """
    routing = routing_for(
        logits.shape[-1], topk, score_function, use_pre_softmax, num_groups, group_topk, scaling_factor
    )
    probs, mask, indices = choose(logits, routing, expert_bias)
    chosen = (
        _formatted(mask, routing_map_format)
        if topk_indices is None
        else _filled(topk_indices, indices, routing_map_format)
    )
    if qb_histogram is not None or qb_bin_bounds is not None or qb_histogram_mode is not None:
        if qb_histogram is None or qb_bin_bounds is None or qb_histogram_mode is None:
            raise ValueError("qb_histogram, qb_bin_bounds and qb_histogram_mode work together; pass all three")
        check_choice("qb_histogram_mode", qb_histogram_mode, ("two_kernel", "fused_atomic"))
        _add_to_histogram(logits, routing, expert_bias, mask, qb_histogram, qb_bin_bounds)
    return probs, chosen


def _filled(topk_indices: Tensor, indices: Tensor, routing_map_format: RoutingMapFormat | str) -> Tensor:
    if routing_map_format != "bytemap":
        raise ValueError(f"topk_indices and routing_map_format={routing_map_format!r} ask for two maps; pass one")
    if topk_indices.shape != indices.shape or topk_indices.dtype not in (torch.int16, torch.int32, torch.int64):
        found = f"{tuple(topk_indices.shape)} of {topk_indices.dtype}"
        raise ValueError(f"topk_indices is {found}; pass integers of shape {tuple(indices.shape)}")
    return topk_indices.copy_(indices)


def _add_to_histogram(
    logits: Tensor, routing: Routing, bias: Tensor | None, mask: Tensor, histogram: Tensor, bounds: Tensor
) -> None:
    experts, device = logits.shape[-1], logits.device
    if routing.function != "sigmoid" or bias is None or routing.groups:
        raise ValueError("qb_histogram needs score_function='sigmoid', an expert_bias, and no num_groups")
    if routing.topk == experts:
        raise ValueError(f"topk={routing.topk} leaves qb_histogram no expert to compare with; pass less than {experts}")
    has_bins = histogram.ndim == 2 and histogram.shape[0] == experts and histogram.shape[1] > 0
    if not has_bins or histogram.dtype != torch.int32 or histogram.device != device:
        found = f"{tuple(histogram.shape)} of {histogram.dtype} on {histogram.device}"
        raise ValueError(f"qb_histogram is {found}; pass ({experts}, bins) of torch.int32 on {device}")
    if bounds.shape != (2,) or bounds.dtype != torch.float32 or bounds.device != device:
        found = f"{tuple(bounds.shape)} of {bounds.dtype} on {bounds.device}"
        raise ValueError(f"qb_bin_bounds is {found}; pass (2,) of torch.float32 on {device}")
    logits, mask = logits.reshape(-1, experts), mask.view(-1, experts)
    count_margins(logits, bias.contiguous(), mask, bounds.contiguous(), histogram, routing)


def mark_qb_bin_bounds_validated(bounds: Tensor) -> None:
    """Has nothing to do: the host never reads the bounds, and the device checks them in every call."""


def fused_compute_score_for_moe_aux_loss(
    logits: Tensor, topk: int, score_function: str, routing_map_format: RoutingMapFormat | str = "bytemap"
) -> tuple[Tensor, Tensor]:
    """The routing map of a plain top-k, and FP32 scores that sum to 1 over all the experts."""
    routing = routing_for(logits.shape[-1], topk, score_function)
    scores, mask, _ = choose(logits, Routing(routing.function, topk, "all", dense=True))
    return _formatted(mask, routing_map_format), scores


def fused_moe_aux_loss(
    probs: Tensor, tokens_per_expert: Tensor, total_num_tokens: int | Tensor, num_experts: int, topk: int, coeff: float
) -> Tensor:
    """The load-balancing loss. It is `coeff` when tokens and probabilities are spread evenly, and 0 for no tokens."""
    if probs.ndim != 2 or tokens_per_expert.shape != probs.shape[1:]:
        shapes = f"probs is {tuple(probs.shape)} and tokens_per_expert {tuple(tokens_per_expert.shape)}"
        raise ValueError(f"{shapes}; pass (tokens, experts) and (experts,)")
    total = total_num_tokens.float().clamp_min(1) if isinstance(total_num_tokens, Tensor) else max(total_num_tokens, 1)
    weights = tokens_per_expert.float() * (num_experts * coeff / topk / total / total)
    return (probs.sum(0, dtype=torch.float32) * weights).sum().to(probs.dtype)
