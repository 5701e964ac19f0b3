"""The small cases on which Triton kernels meet their references, where they have not run before (`runtime/trial.py`).

Each function takes `noise` and the arguments of an op's first call. It returns arguments with the same dtypes, widths
and options, and with few rows of random values. It reads no value of the real ones, which may be zeros or NaN.
"""

from typing import Any

import torch
from torch import Tensor

from ottava.common.attention import Band
from ottava.common.formats import Element, Scheme
from ottava.common.functions import Norm, Routing
from ottava.kernels.attention.records import Call, Side
from ottava.kernels.operands import SLAB, Activated, ActivationGrad, LogitGrad, Normalized, Scoring
from ottava.pytorch.functional import sources
from ottava.pytorch.functional.delayed import Scales, Update
from ottava.pytorch.functional.heads import Projection
from ottava.pytorch.functional.merge import Partial
from ottava.pytorch.functional.norm import NormRequest
from ottava.pytorch.functional.rope import Part, Rotation
from ottava.pytorch.runtime.trial import Args, Noise, case_of

ROWS = 19
LOGITS = 4096  # in a tile of the cross entropy's kernel
F32 = torch.float32


def _like(noise: Noise, x: Any, *leading: int) -> Any:
    """Random values in the dtype and the shape of `x`, but for its `leading` sizes. None if `x` is."""
    return None if x is None else noise(*leading, *x.shape[len(leading) :], dtype=x.dtype)


def _below(noise: Noise, limit: int, *shape: int, dtype: torch.dtype) -> Tensor:
    """Random integers from 0 up to `limit`."""
    return ((noise(*shape, dtype=F32) * 1e6).long() % limit).to(dtype)


def _shuffled(noise: Noise, *shape: int) -> Tensor:
    """The integers from 0 up to the number of elements, in a random order."""
    return noise(*shape, dtype=F32).flatten().argsort().view(shape)


# Norms


@case_of("norm")
def _norm(noise: Noise, x: Tensor, gamma: Tensor, beta: Tensor | None, norm: Norm, request: NormRequest) -> Args:
    request = request._replace(addend=_like(noise, request.addend, ROWS))
    return _like(noise, x, ROWS) + 1, _like(noise, gamma), _like(noise, beta), norm, request


@case_of("norm_grad")
def _norm_grad(noise: Noise, given: Normalized, grad: Tensor, addend: Tensor | None) -> Args:
    x, gamma, beta = _like(noise, given.x, ROWS) + 1, _like(noise, given.gamma), _like(noise, given.beta)
    return sources.with_statistics(x, gamma, beta, given.norm), _like(noise, grad, ROWS), _like(noise, addend, ROWS)


# Activations


@case_of("activation_amax")
def _activation_amax(noise: Noise, given: Activated, scheme: Scheme) -> Args:
    return Activated(_like(noise, given.x, ROWS), given.activation), scheme


@case_of("activation_grad_amax")
def _activation_grad_amax(noise: Noise, given: ActivationGrad, scheme: Scheme, slopes: Tensor) -> Args:
    """No slope of such an input comes near 100."""
    source = ActivationGrad(_like(noise, given.x, ROWS), _like(noise, given.grad, ROWS), given.activation)
    return source, scheme, _like(noise, slopes, ROWS).fill_(100)


# RoPE and heads


def _rotation(noise: Noise, given: Rotation) -> Rotation:
    """For `[5, 5]` tokens, which are as many either way round."""
    angles = tuple([_like(noise, table, ROWS) for table in given.angles])
    positions = None if given.positions is None else _below(noise, ROWS, 5, 5, dtype=given.positions.dtype)
    return given._replace(angles=angles, positions=positions)


@case_of("rope")
def _rope(noise: Noise, packed: Tensor, parts: tuple[Part, ...], rotation: Rotation) -> Args:
    return _like(noise, packed, 5, 5), parts, _rotation(noise, rotation)


@case_of("rope_grad")
def _rope_grad(noise: Noise, grads: tuple[Tensor, ...], parts: tuple[Part, ...], rotation: Rotation) -> Args:
    return tuple([_like(noise, grad, 5, 5) for grad in grads]), parts, _rotation(noise, rotation)


@case_of("heads")
def _heads(noise: Noise, given: Projection) -> Args:
    packed, cos, sin = (_like(noise, x, 2, 5) for x in (given.packed, given.cos, given.sin))
    return (Projection(packed, given.heads, tuple([_like(noise, gamma) for gamma in given.gammas]), cos, sin),)


@case_of("heads_grad")
def _heads_grad(noise: Noise, given: Projection, grads: tuple[Tensor, ...]) -> Args:
    return *_heads(noise, given), tuple([_like(noise, grad, 2, 5) for grad in grads])


@case_of("join_heads")
def _join_heads(noise: Noise, first: Tensor, second: Tensor) -> Args:
    return _like(noise, first, 2, 5), _like(noise, second, 2, 5)


# Routing


def _mask(noise: Noise, logits: Tensor, routing: Routing) -> Tensor:
    return _like(noise, logits, ROWS).argsort(1) < routing.topk


@case_of("router")
def _router(noise: Noise, logits: Tensor, bias: Tensor | None, routing: Routing) -> Args:
    return _like(noise, logits, ROWS), _like(noise, bias), routing


@case_of("router_grad")
def _router_grad(noise: Noise, logits: Tensor, mask: Tensor, grad: Tensor, routing: Routing) -> Args:
    return _like(noise, logits, ROWS), _mask(noise, logits, routing), _like(noise, grad, ROWS), routing


@case_of("router_weights")
def _router_weights(noise: Noise, logits: Tensor, mask: Tensor, routing: Routing) -> Args:
    return _like(noise, logits, ROWS), _mask(noise, logits, routing), routing


@case_of("router_histogram")
def _router_histogram(
    noise: Noise, logits: Tensor, bias: Tensor, mask: Tensor, bounds: Tensor, counts: Tensor, routing: Routing
) -> Args:
    """Few bins, so that no rounding moves a token into the next."""
    logits = _like(noise, logits, ROWS)
    bounds, counts = (
        logits.new_tensor([-1, 4], dtype=bounds.dtype),
        _below(noise, 9, len(counts), 3, dtype=counts.dtype),
    )
    return logits, _like(noise, bias), _mask(noise, logits, routing), bounds, counts, routing


def _route_map(noise: Noise, given: Tensor) -> tuple[Tensor, int]:
    """One with as many slots as `given`, of which a token takes up to 8; and how many rows its routes lead to."""
    slots = given.shape[1] // 2
    most = min(slots, 8)
    counts = most - _below(noise, 2, ROWS, 1, dtype=torch.int64)
    index = torch.arange(slots, device=counts.device)
    rows = _shuffled(noise, ROWS, most)[:, index % most].where(index < counts, -1)
    return torch.cat((rows, noise(ROWS, slots, dtype=F32).argsort(1), counts), 1).int(), ROWS * most


@case_of("route_compact")
def _compact(noise: Noise, targets: Tensor) -> Args:
    rows = _shuffled(noise, ROWS, targets.shape[1]).to(targets.dtype)
    return (rows.where(rows % 3 == 0, -1),)


@case_of("route_sort")
def _sort(noise: Noise, chosen: Tensor, experts: int) -> Args:
    return _below(noise, experts + 1, 300, chosen.shape[1], dtype=chosen.dtype), experts


@case_of("route_spread")
def _spread(noise: Noise, x: Tensor, given: Tensor, weights: Tensor | None, _rows: int) -> Args:
    routes, rows = _route_map(noise, given)
    return _like(noise, x, ROWS), routes, _like(noise, weights, ROWS), rows


@case_of("route_combine")
def _combine(noise: Noise, y: Tensor, given: Tensor, weights: Tensor | None) -> Args:
    routes, rows = _route_map(noise, given)
    return _like(noise, y, rows), routes, _like(noise, weights, ROWS)


@case_of("route_dots")
def _dots(noise: Noise, x: Tensor, y: Tensor, given: Tensor) -> Args:
    routes, rows = _route_map(noise, given)
    return _like(noise, x, ROWS), _like(noise, y, rows), routes


@case_of("groups")
def _groups(noise: Noise, given: Tensor, _rows: int) -> Args:
    sizes = _below(noise, 4, len(given), dtype=given.dtype) * (SLAB // 2 + 11)
    return sizes, int(sizes.sum()) + 5


# Cross entropy


@case_of("cross_entropy")
def _cross_entropy(noise: Noise, logits: Tensor, columns: Tensor, scoring: Scoring) -> Args:
    """Each row adds up to 10. A large sum would hide an error in the other two results.

    It has at most two whole tiles, and the real row's last. Over a whole vocabulary, a softcap's roundings add up.
    """
    width = min(logits.shape[1], 2 * LOGITS + logits.shape[1] % LOGITS)
    x = 4 * noise(ROWS, width, dtype=F32)
    x += (10 - x.sum(1, keepdim=True)) / width
    return x.to(logits.dtype), _below(noise, width, ROWS, dtype=columns.dtype), scoring


@case_of("cross_entropy_grad")
def _cross_entropy_grad(noise: Noise, given: LogitGrad, into: Tensor) -> Args:
    logits, columns, scoring = _cross_entropy(noise, given.x, given.columns, given.scoring)
    lse = sources.scored(logits, scoring)[0].logsumexp(1)
    source = LogitGrad(logits, columns, lse, _like(noise, given.grad, ROWS), noise(ROWS, dtype=F32), scoring)
    return source, logits if into is given.x else _like(noise, into, *logits.shape)


@case_of("rescale")
def _rescale(noise: Noise, values: Tensor, factor: Tensor) -> Args:
    return noise(ROWS, 1003, dtype=values.dtype), _like(noise, factor).fill_(3)


# Scales and codes


@case_of("update_scales")
def _update_scales(noise: Noise, given: Scales, update: Update) -> Args:
    return Scales(_like(noise, given.scale).exp(), _like(noise, given.amax_history).exp()), update


@case_of("transpose")
def _transpose(noise: Noise, codes: Tensor, _width: int) -> Args:
    return _below(noise, 256, 2, 150, 272, dtype=codes.dtype), 160


# Around attention


def _partial(noise: Noise, given: Partial) -> Partial:
    """One with `ROWS` entries in its first dimension, and two in any other before the heads."""
    leading = [ROWS, 2, 2, 2][: given[0].ndim - 2]
    return tuple([_like(noise, x, *leading) for x in given])


@case_of("attention_merge")
def _merge(noise: Noise, total: Partial, parts: tuple[Partial, ...]) -> Args:
    return _partial(noise, total), tuple([_partial(noise, part) for part in parts])


@case_of("attention_sinks")
def _sinks(noise: Noise, total: Partial, sinks: Tensor) -> Args:
    return _partial(noise, total), _like(noise, sinks)


@case_of("attention_sinks_grad")
def _sinks_grad(noise: Noise, total: Partial, grad: Tensor, sinks: Tensor) -> Args:
    return _partial(noise, total), *_partial(noise, (grad,)), _like(noise, sinks)


def _dense_heads(noise: Noise, x: Tensor) -> Tensor:
    return noise(2, 70, *x.shape[-2:], dtype=x.dtype)


@case_of("attention_encode", "attention_decode")
def _attention_cast(noise: Noise, given: Call) -> Args:
    """Its sequences are of one length, since the results outside shorter ones are not defined."""
    q, k, v = (_dense_heads(noise, x) for x in (given.q, given.k, given.v))
    scales = given.scales
    if scales is not None:
        q_scale, k_scale, v_scale = (noise(*x.shape[:-1], dtype=F32).round().exp2() for x in (q, k, v))
        scales = scales._replace(q=q_scale, k=k_scale, v=v_scale)
    return (Call(q, k, v, given.plan._replace(layout="bshd"), scales=scales),)


@case_of("attention_round")
def _attention_round(noise: Noise, given: Call, grad: Tensor, element: Element) -> Args:
    return *_attention_cast(noise, given), _dense_heads(noise, grad), element


@case_of("sequence_table")
def _sequence_table(noise: Noise, queries: Side, keys: Side | None, band: Band, bands: Tensor | None) -> Args:
    def side(given: Side) -> Side:
        bounds = _below(noise, 9, ROWS + 1, dtype=given.bounds.dtype).cumsum(0, dtype=given.bounds.dtype)
        offsets = None if given.offsets is None else 2 * bounds.to(given.offsets.dtype)
        return Side(bounds, offsets, longest=8, capacity=16 * (ROWS + 1))

    bands = None if bands is None else _below(noise, 2, ROWS, 3, dtype=bands.dtype)
    return side(queries), keys and side(keys), band, bands
