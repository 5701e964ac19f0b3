"""Scoring and choosing experts, the gradient of their weights, and the histogram of quantile balancing.

One program holds a tile of `[ROWS, LANES]` logits: a few tokens, each with all its experts. A lane is a column of that
tile, which is one expert or padding. The top k are found one at a time, and ties go to the lower lane.
"""

import functools
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ottava.common.formats import ceil_div
from ottava.common.functions import Routing
from ottava.kernels.quantize import codec
from ottava.kernels.runtime import views
from ottava.kernels.runtime.launch import Launch, strided
from ottava.kernels.runtime.views import Strided


@triton.jit
def _scores(logits: tl.tensor, among: tl.tensor, ROUTING: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Scores before normalization, and their derivatives: both `[ROWS, LANES]`, and zero outside `among`."""
    if ROUTING.function == "softmax":
        score = tl.exp(logits - tl.max(tl.where(among, logits, -codec.INF), 1, keep_dims=True))
        slope = score
    elif ROUTING.function == "sigmoid":
        score = tl.sigmoid(logits)
        slope = score * (1.0 - score)
    else:
        small = tl.exp(-tl.abs(logits))
        log1p = tl.where(small < 0.01, small * (1.0 - small * (0.5 - small / 3.0)), tl.log(1.0 + small))
        score = tl.sqrt(tl.maximum(logits, 0.0) + log1p)
        slope = tl.where(score == 0, 0.0, 0.5 * tl.sigmoid(logits) / score)
    return tl.where(among, score, 0.0), tl.where(among, slope, 0.0)


@triton.jit
def _weights(
    logits: tl.tensor, exists: tl.tensor, chosen: tl.tensor, ROUTING: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Normalized scores, and the scores' derivatives over the same divisor: both `[ROWS, LANES]`."""
    score, slope = _scores(logits, exists if ROUTING.normalized_over == "all" else chosen, ROUTING)
    if ROUTING.normalized_over != "none":
        total = tl.sum(score, 1, keep_dims=True) + 1e-20
        score, slope = score / total, slope / total
    return score, slope


@triton.jit
def _best(key: tl.tensor, free: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The largest key of each row among the `free` lanes, and the first lane that has it: both `[ROWS, 1]`."""
    peak = tl.max(tl.where(free, key, -codec.INF), 1, keep_dims=True)
    lane = tl.arange(0, key.shape[1])[None, :]
    return peak, tl.min(tl.where(free & (key == peak), lane, key.shape[1]), 1, keep_dims=True)


@triton.jit
def _ordered(key: tl.tensor) -> tl.tensor:
    """`key` with NaN as Inf. NaN ranks first, so it reaches the weights and each token still gets `topk` experts."""
    return tl.where(key == key, key, codec.INF)


@triton.jit
def _best_groups(key: tl.tensor, exists: tl.tensor, experts: tl.tensor, ROUTING: tl.constexpr) -> tl.tensor:
    """The mask `[ROWS, LANES]` of the experts in each token's best `group_topk` groups.

    A group is a run of experts, and its merit is the sum of its best `topk / group_topk` keys.
    """
    lane, size = tl.arange(0, key.shape[1])[None, :], experts // ROUTING.groups
    merit = tl.zeros(key.shape, tl.float32)
    for group in range(ROUTING.groups):
        free = exists & (lane // size == group)
        for _ in range(ROUTING.topk // ROUTING.group_topk):
            peak, best = _best(key, free)
            merit += tl.where(lane // size == group, peak, 0.0)
            free &= lane != best
    free = exists
    for _ in range(ROUTING.group_topk):
        _peak, best = _best(_ordered(merit), free)
        free &= lane // size != best // size
    return exists & ~free


@triton.jit
def _tile(
    tokens: tl.tensor, experts: tl.tensor, ROWS: tl.constexpr, LANES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's rows `[ROWS, 1]` and lanes `[1, LANES]`, and the mask of the logits that exist."""
    row, lane = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, LANES)[None, :]
    return row, lane, (row < tokens) & (lane < experts)


@triton.jit
def _final_weights(logits: tl.tensor, exists: tl.tensor, chosen: tl.tensor, ROUTING: tl.constexpr) -> tl.tensor:
    """What the router returns, `[ROWS, LANES]`: the normalized scores times the factor."""
    weight, _ = _weights(logits, exists, chosen, ROUTING)
    weight *= ROUTING.factor
    return weight if ROUTING.dense else tl.where(chosen, weight, 0.0)


@triton.jit(do_not_specialize=["tokens"])
def route_kernel(
    source: tl.tuple,
    bias: tl.tensor,
    weights: tl.tensor,
    mask: tl.tensor,
    indices: tl.tensor,
    tokens: tl.tensor,
    experts: tl.tensor,
    ROUTING: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """`bias`, if given, is `[experts]`. It shifts the choice of experts, and not their weights."""
    row, lane, exists = _tile(tokens, experts, ROWS, LANES)
    logits = views.load(Strided(*source), row, lane, exists).to(tl.float32)
    key = logits
    if ROUTING.function != "softmax" or (ROUTING.groups > 0 and ROUTING.normalized_over == "all"):
        key, _ = _scores(logits, exists, ROUTING)
    if bias is not None:
        key += tl.load(bias + lane, lane < experts).to(tl.float32)
    key, allowed = _ordered(key), exists
    if ROUTING.groups > 0:
        allowed = _best_groups(key, exists, experts, ROUTING)
    free = allowed
    for rank in range(ROUTING.topk):
        _peak, best = _best(key, free)
        tl.store(indices + row * ROUTING.topk + rank, best, row < tokens)
        free &= lane != best
    chosen = allowed & ~free
    weight = _final_weights(logits, exists, chosen, ROUTING)
    tl.store(weights + row * experts + lane, weight.to(weights.dtype.element_ty), exists)
    tl.store(mask + row * experts + lane, chosen, exists)


@triton.jit(do_not_specialize=["tokens"])
def route_weights_kernel(
    source: tl.tuple,
    mask: tl.tensor,
    weights: tl.tensor,
    tokens: tl.tensor,
    experts: tl.tensor,
    ROUTING: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """The weights that `route_kernel` would give, had it chosen `mask`."""
    row, lane, exists = _tile(tokens, experts, ROWS, LANES)
    chosen = tl.load(mask + row * experts + lane, exists, other=0) != 0
    logits = views.load(Strided(*source), row, lane, exists).to(tl.float32)
    weight = _final_weights(logits, exists, chosen, ROUTING)
    tl.store(weights + row * experts + lane, weight.to(weights.dtype.element_ty), exists)


@triton.jit(do_not_specialize=["tokens"])
def route_grad_kernel(
    source: tl.tuple,
    mask: tl.tensor,
    grads: tl.tuple,
    out: tl.tensor,
    tokens: tl.tensor,
    experts: tl.tensor,
    ROUTING: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    row, lane, exists = _tile(tokens, experts, ROWS, LANES)
    chosen = tl.load(mask + row * experts + lane, exists, other=0) != 0
    logits = views.load(Strided(*source), row, lane, exists).to(tl.float32)
    weight, slope = _weights(logits, exists, chosen, ROUTING)
    grad = views.load(Strided(*grads), row, lane, exists if ROUTING.dense else chosen).to(tl.float32) * ROUTING.factor
    if ROUTING.normalized_over != "none":
        grad -= tl.sum(grad * weight, 1, keep_dims=True)
    tl.store(out + row * experts + lane, (grad * slope).to(out.dtype.element_ty), exists)


@triton.jit(do_not_specialize=["tokens"])
def route_histogram_kernel(
    source: tl.tuple,
    bias: tl.tensor,
    mask: tl.tensor,
    bounds: tl.tensor,
    counts: tl.tuple,
    tokens: tl.tensor,
    experts: tl.tensor,
    bins: tl.tensor,
    ROUTING: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Adds 1 to a bin of `counts` for each logit. Sums of integers are the same in any order."""
    row, lane, exists = _tile(tokens, experts, ROWS, LANES)
    chosen = tl.load(mask + row * experts + lane, exists, other=0) != 0
    score, _ = _scores(views.load(Strided(*source), row, lane, exists).to(tl.float32), exists, ROUTING)
    key = _ordered(score + tl.load(bias + lane, lane < experts).to(tl.float32))
    cutoff, _runner_up = _best(key, exists & ~chosen)
    low = tl.load(bounds)
    width = tl.load(bounds + 1) - low
    tl.device_assert((width > 0) & (width < codec.INF), "qb_bin_bounds must be finite, the lower bound first")
    count = tl.cast(bins, tl.float32)
    place = (cutoff - score - low) * tl.div_rn(count, width)
    index = tl.where(place > 0, tl.minimum(place, count - 1), 0.0).to(tl.int32)  # NaN goes to bin 0
    tl.atomic_add(views.pointers(Strided(*counts), lane, index), 1, exists, sem="relaxed")


_KERNELS: dict[str, tuple[Any, dict[str, bool]]] = {  # each with its options
    "forward": (route_kernel, {}),
    "weights": (route_weights_kernel, {}),
    "backward": (route_grad_kernel, {}),
    "histogram": (route_histogram_kernel, {"debug": True, "sanitize_overflow": False}),  # keeps the assertion
}


@functools.cache
def _launch(name: str, routing: Routing, experts: int) -> tuple[Launch, int]:
    """The launch of one of `_KERNELS`, and the tokens of its tile."""
    lanes = max(8, triton.next_power_of_2(experts))
    rows = max(1, 256 // lanes)
    kernel, options = _KERNELS[name]
    return Launch(kernel, ROUTING=routing, ROWS=rows, LANES=lanes, num_warps=1 if lanes <= 512 else 4, **options), rows


def forward(logits: Tensor, bias: Tensor | None, routing: Routing, into: tuple[Tensor, Tensor, Tensor]) -> None:
    """Fill `into`: the weights and the mask, `[tokens, experts]`, and the indices, `[tokens, topk]`."""
    launch, rows = _launch("forward", routing, logits.shape[1])
    launch(logits.device, (ceil_div(len(logits), rows),), strided(logits), bias, *into, *logits.shape)


def weigh(logits: Tensor, mask: Tensor, routing: Routing, into: Tensor) -> None:
    """Fill `into` with the weights of the experts in `mask`. All are `[tokens, experts]`."""
    launch, rows = _launch("weights", routing, logits.shape[1])
    launch(logits.device, (ceil_div(len(logits), rows),), strided(logits), mask, into, *logits.shape)


def count(logits: Tensor, bias: Tensor, mask: Tensor, bounds: Tensor, counts: Tensor, routing: Routing) -> None:
    """Add to `counts`, `[experts, bins]`, given the `mask` that `forward` has chosen. `bounds` is `[2]`."""
    launch, rows = _launch("histogram", routing, logits.shape[1])
    grid, bins = (ceil_div(len(logits), rows),), counts.shape[1]
    launch(logits.device, grid, strided(logits), bias, mask, bounds, strided(counts), *logits.shape, bins)


def backward(logits: Tensor, mask: Tensor, grad: Tensor, routing: Routing, into: Tensor) -> None:
    """Fill `into` with the gradient of the logits, given `grad` of the weights. All are `[tokens, experts]`."""
    launch, rows = _launch("backward", routing, logits.shape[1])
    launch(logits.device, (ceil_div(len(logits), rows),), strided(logits), mask, strided(grad), into, *logits.shape)
