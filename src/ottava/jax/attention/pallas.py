"""The backend for what cuDNN lacks. Its kernels go by the tokens' true positions, and skip tiles out of reach."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ottava.common.attention import FAR, AttentionPlan, Band, Problem
from ottava.common.formats import round_up
from ottava.common.hardware import Hardware
from ottava.jax.attention import kernels, scores
from ottava.jax.attention.kernels import Operands, Reach, Side, Tiling
from ottava.jax.attention.records import UNKNOWN_MESH, Call, Grads, Plan, Result, Tokens, only
from ottava.jax.core import mosaic
from ottava.jax.core.matrix import in_runs

TOKENS, CHANNELS = 128, 64  # the kernels take multiples of these
WIDEST = 256


class Tilings(NamedTuple):
    """Of each kernel."""

    forward: Tiling
    queries: Tiling
    keys: Tiling
    apart: bool = False  # the gradients of k and v do not fit the registers together, so each gets a launch


def declines(problem: Problem, hardware: Hardware) -> str | None:
    if not problem.switches.kernels:
        return "is switched off by NVTE_FLASH_ATTN=0"
    if reason := mosaic.declines(hardware, tensor_cores=True):
        return reason
    if problem.dtype not in ("bfloat16", "float16") or max(problem.dims) > WIDEST:
        return f"needs 16-bit heads of at most {WIDEST} channels"
    if problem.size != "large":
        return "is not used for decoding"
    return f"cannot be split over {UNKNOWN_MESH}" if UNKNOWN_MESH in problem.features else None


def forward(plan: Plan, call: Call) -> Result:
    return _forward(plan.scores, _tilings(call), call)


def backward(plan: Plan, call: Call, result: Result, grad: Array) -> Grads:
    return _backward(plan.scores, _tilings(call), call, result, grad)


def _tilings(call: Call) -> Tilings:
    if max(call.q.shape[3], call.v.shape[3]) > 128:
        return Tilings(Tiling(2, 64), Tiling(2, 32), Tiling(2, 32), apart=True)
    plain = call.bias is None and call.mask is None
    return Tilings(Tiling(2, 128 if plain else 64), Tiling(2, 64), Tiling(2, 64))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _forward(plan: AttentionPlan, tilings: Tilings, call: Call) -> Result:
    whole = _in_whole_tiles(call)
    operands = _operands(whole, Side(whole.q, None, whole.queries), plan.band, tilings.forward)
    (out, *rest), count = kernels.forward(plan, tilings.forward, operands), call.q.shape[1]
    return Result(out[:, :count, :, : call.v.shape[3]], *jax.tree.map(lambda x: x.mT[:, :count], rest))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _backward(plan: AttentionPlan, tilings: Tilings, call: Call, result: Result, grad: Array) -> Grads:
    """XLA drops a kernel whose gradient goes unused."""
    whole, grad = _in_whole_tiles(call), only(result.lse > -jnp.inf, grad)
    _, count, heads, _ = whole.q.shape
    stats = scores.finite(result.lse), (result.out.astype(jnp.float32) * grad).sum(3)
    lse, delta = (_padded(x, count, heads).mT for x in stats)
    queries = Side(whole.q, _padded(grad.astype(whole.q.dtype), count, whole.v.shape[3]), whole.queries, lse, delta)
    operands = functools.partial(_operands, whole, queries, plan.band)

    (dq,) = kernels.gradients(plan, tilings.queries, operands(tilings.queries), "heads")
    by_keys = functools.partial(kernels.gradients, plan, tilings.keys, operands(tilings.keys, flipped=True))
    dk, dv = by_keys("heads") + by_keys("values") if tilings.apart else by_keys("heads", "values")
    dbias = None
    if whole.bias is not None:
        pairs = operands(kernels.PAIRS)
        if len(whole.bias) == 1:  # its tiles meet what those of any row do
            first, end, clear = pairs.reach
            pairs = pairs._replace(reach=Reach(first.min(0, keepdims=True), end.max(0, keepdims=True), clear))
        dbias = kernels.bias_gradient(plan, pairs)
    return jax.tree.map(lambda g, x: g[*map(slice, x.shape)], Grads(dq, dk, dv, dbias), Grads(*call[:3], call.bias))


def _padded(x: Array, second: int, last: int) -> Array:
    """With zeros, until these two axes have those sizes."""
    sizes = {x.ndim - 1: last, 1: second}
    return jnp.pad(x, [(0, sizes.get(axis, size) - size) for axis, size in enumerate(x.shape)])


def _in_whole_tiles(call: Call) -> Call:
    """Also with zeros in the padding, and the draws of a head side by side."""
    queries, keys = (round_up(x.shape[1], TOKENS) for x in (call.q, call.k))

    def heads(x: Array, tokens: Tokens, count: int) -> Array:
        return _padded(tokens.cleared(x), count, round_up(x.shape[3], CHANNELS))

    def side(tokens: Tokens, count: int) -> Tokens:
        tokens = Tokens(tokens.segment.astype(jnp.int32), tokens.position.astype(jnp.int32), tokens.draws)
        return jax.tree.map(lambda x: jnp.moveaxis(_padded(x, count, x.shape[-1]), 1, -1), tokens)

    q, (k, v) = heads(call.q, call.queries, queries), (heads(x, call.keys, keys) for x in (call.k, call.v))
    terms = jax.tree.map(lambda x: _padded(x, queries, keys), (call.bias, call.mask))
    return Call(q, k, v, side(call.queries, queries), side(call.keys, keys), *terms)


def _operands(call: Call, queries: Side, band: Band, tiling: Tiling, flipped: bool = False) -> Operands:
    """For a kernel that owns queries, or if `flipped` keys."""
    keys, terms = (
        Side(call.k, call.v, call.keys),
        (call.bias, None if call.mask is None else call.mask.astype(jnp.int8)),
    )
    if not flipped:
        return Operands(queries, keys, *terms, _reach(*_meetings(call, band, tiling.rows, tiling.columns)))
    met, clear = _meetings(call, band, tiling.columns, tiling.rows)
    bias, mask = jax.tree.map(lambda x: x.swapaxes(1, 3), terms)
    return Operands(keys, queries, bias, mask, _reach(met.mT, clear.mT))


def _meetings(call: Call, band: Band, queries: int, keys: int) -> tuple[Array, Array]:
    """For `[batch, query tiles, key tiles]` of these sizes: whether a query may see a key, and whether all see all."""
    low, high, queries_alike = jax.tree.map(lambda x: x[:, :, None], _extremes(call.queries, queries))
    first, last, keys_alike = jax.tree.map(lambda x: x[:, None], _extremes(call.keys, keys))
    met = _in_order(low, last, band.behind) & _in_order(first, high, band.ahead)
    clear = queries_alike & keys_alike & _in_order(high, first, band.behind) & _in_order(last, low, band.ahead)
    if call.mask is None:
        return met, clear
    hidden = in_runs(in_runs(call.mask, keys), queries, 1)
    return met & ~hidden.all((2, 3, 5)), clear & ~hidden.any((2, 3, 5))


def _extremes(tokens: Tokens, size: int) -> tuple[Tokens, Tokens, Any]:
    """Each tile's first and last token, by segment and then by position, and whether one segment fills it."""
    segment, position = in_runs(tokens.segment, size), in_runs(tokens.position, size)
    low, high = segment.min(2, where=segment > 0, initial=FAR), segment.max(2)
    first = Tokens(low, position.min(2, where=segment == low[..., None], initial=FAR))
    last = Tokens(high, position.max(2, where=segment == high[..., None], initial=-FAR))
    return first, last, (segment == low[..., None]).all(2)


def _in_order(a: Tokens, b: Tokens, slack: int) -> Array:
    return (a.segment < b.segment) | ((a.segment == b.segment) & (a.position <= b.position + slack))


def _reach(met: Array, clear: Array) -> Reach:
    index = jnp.broadcast_to(jnp.arange(met.shape[2], dtype=jnp.int32), met.shape)
    first, last = index.min(2, where=met, initial=met.shape[2]), index.max(2, where=met, initial=-1)
    return Reach(first, last + 1, clear.astype(jnp.int32))
