"""The backend for what cuDNN lacks. Its kernels go by the tokens' true positions, and skip tiles out of reach."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from ottava.common.attention import FAR, AttentionPlan, Band, Problem
from ottava.common.formats import round_up
from ottava.common.hardware import Hardware
from ottava.jax.attention import kernels, scores
from ottava.jax.attention.kernels import Reach, Tiling, Upstream
from ottava.jax.attention.records import UNKNOWN_MESH, Call, Grads, Plan, Result, Tokens, only
from ottava.jax.core import device
from ottava.jax.core.manual import output_like as like
from ottava.jax.core.matrix import in_runs


class Tilings(NamedTuple):
    """Of each kernel."""

    forward: Tiling
    queries: Tiling
    keys: Tiling

    def padded(self, tokens: int) -> int:
        return round_up(tokens, max(max(each[:2]) for each in self))


# By the wider head's channels.
HOPPER = {
    64: Tilings(Tiling(128, 64, 4, 3), Tiling(128, 64, 4, 3), Tiling(64, 64, 4, 3)),
    128: Tilings(Tiling(128, 64, 8, 3), Tiling(128, 64, 8, 3), Tiling(64, 128, 8, 3)),
    256: Tilings(Tiling(128, 64, 8, 2), Tiling(128, 32, 8, 2), Tiling(32, 64, 8, 2)),
}
MODEST = Tilings(Tiling(64, 32, 4, 2), Tiling(32, 32, 4, 1), Tiling(32, 32, 4, 1))  # for 99 kB of shared memory


def declines(problem: Problem, hardware: Hardware) -> str | None:
    if not problem.switches.kernels:
        return "is switched off by NVTE_FLASH_ATTN=0"
    if hardware.kind != "cuda" or hardware.capability < 80:
        return "needs an NVIDIA GPU of SM80 or newer"
    if problem.dtype not in ("bfloat16", "float16") or max(problem.dims) > max(HOPPER):
        return f"needs 16-bit heads of at most {max(HOPPER)} channels"
    if problem.size != "large":
        return "is not used for decoding"
    if UNKNOWN_MESH in problem.features:
        return f"cannot be split over {UNKNOWN_MESH}"
    return device.without_triton_lowering()


def forward(plan: Plan, call: Call) -> Result:
    return _forward(plan.scores, _tilings(call), call)


def backward(plan: Plan, call: Call, result: Result, grad: Array) -> Grads:
    return _backward(plan.scores, _tilings(call), call, result, grad)


def _tilings(call: Call) -> Tilings:
    width = _width(max(call.q.shape[3], call.v.shape[3], min(HOPPER)))
    roomy = device.hardware().capability == 90 and call.bias is None and call.mask is None
    return HOPPER[width] if roomy else MODEST


def _width(channels: int) -> int:
    return max(pl.next_power_of_2(channels), 16)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _forward(plan: AttentionPlan, tilings: Tilings, call: Call) -> Result:
    whole, tiling = _in_whole_tiles(call, tilings), tilings.forward
    batch, queries, heads, _ = whole.q.shape
    stats = like(whole.q, (batch, heads, queries), jnp.float32)
    shapes = Result(like(whole.q, (batch, queries, heads, whole.v.shape[3])), stats, stats if plan.max_logit else None)
    grid, reach = (queries // tiling.queries, heads, batch), _reach(_meetings(whole, plan.band, tiling))
    out, *rest = _launch(kernels.forward, plan, tiling, grid, shapes)(whole, reach)
    count = call.q.shape[1]
    return Result(out[:, :count, :, : call.v.shape[3]], *jax.tree.map(lambda x: x.mT[:, :count], rest))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _backward(plan: AttentionPlan, tilings: Tilings, call: Call, result: Result, grad: Array) -> Grads:
    """XLA drops a kernel whose gradient goes unused."""
    whole, grad = _in_whole_tiles(call, tilings), only(result.lse > -jnp.inf, grad)
    (batch, queries, heads, _), (_, keys, groups, width) = whole.q.shape, whole.v.shape
    stats = scores.finite(result.lse), (result.out.astype(jnp.float32) * grad).sum(3)
    upstream = Upstream(_padded(grad, queries, width), *(_padded(x, queries, heads).mT for x in stats))
    (_, by_query, by_key), dbias = tilings, None
    meetings, grid = _meetings(whole, plan.band, by_query), (queries // by_query.queries, heads, batch)
    dq = _launch(kernels.query_grad, plan, by_query, grid, like(whole.q))(whole, _reach(meetings), upstream)
    if whole.bias is not None:
        reach = _reach(meetings if len(whole.bias) > 1 else meetings.any(0, keepdims=True))
        grid = meetings[0].size, whole.bias.shape[2], len(whole.bias)
        dbias = _launch(kernels.bias_grad, plan, by_query, grid, like(whole.bias))(whole, reach, upstream)
    reach, grid = _reach(_meetings(whole, plan.band, by_key).mT), (keys // by_key.keys, groups, batch)
    dk, dv = _launch(kernels.key_grads, plan, by_key, grid, (like(whole.k), like(whole.v)))(whole, reach, upstream)
    return jax.tree.map(lambda g, x: g[*map(slice, x.shape)], Grads(dq, dk, dv, dbias), Grads(*call[:3], call.bias))


def _launch(kernel: Callable[..., None], plan: AttentionPlan, tiling: Tiling, grid: Any, shapes: Any) -> Any:
    from jax.experimental.pallas import triton

    def body(*refs: Any) -> None:
        kernel(plan, tiling, *refs)

    params = triton.CompilerParams(num_warps=tiling.warps, num_stages=tiling.stages)
    call = pl.pallas_call(body, [shapes], grid=grid, compiler_params=params, name=f"attention_{kernel.__name__}")
    return lambda *inputs: call(*inputs)[0]


def _padded(x: Array, second: int, last: int) -> Array:
    """With zeros, until these two axes have those sizes."""
    sizes = {x.ndim - 1: last, 1: second}
    return jnp.pad(x, [(0, sizes.get(axis, size) - size) for axis, size in enumerate(x.shape)])


def _in_whole_tiles(call: Call, tilings: Tilings) -> Call:
    """Also with zeros in the padding, channels that are a power of two, and the draws of a head side by side."""
    queries, keys = (tilings.padded(x.shape[1]) for x in (call.q, call.k))

    def heads(x: Array, tokens: Tokens, count: int) -> Array:
        return _padded(tokens.cleared(x), count, _width(x.shape[3]))

    def side(tokens: Tokens, count: int) -> Tokens:
        return jax.tree.map(lambda x: jnp.moveaxis(_padded(x, count, x.shape[-1]), 1, -1), tokens)

    q, (k, v) = heads(call.q, call.queries, queries), (heads(x, call.keys, keys) for x in (call.k, call.v))
    terms = jax.tree.map(lambda x: _padded(x, queries, keys), (call.bias, call.mask))
    return Call(q, k, v, side(call.queries, queries), side(call.keys, keys), *terms)


def _meetings(call: Call, band: Band, tiling: Tiling) -> Array:
    """`[batch, query tiles, key tiles]`: False where no query of the one can see a key of the other."""
    low, high = jax.tree.map(lambda x: x[:, :, None], _extremes(call.queries, tiling.queries))
    first, last = jax.tree.map(lambda x: x[:, None], _extremes(call.keys, tiling.keys))
    met = _in_order(low, last, band.behind) & _in_order(first, high, band.ahead)
    if call.mask is None:
        return met
    return met & ~in_runs(in_runs(call.mask, tiling.keys), tiling.queries, 1).all((2, 3, 5))


def _extremes(tokens: Tokens, size: int) -> tuple[Tokens, Tokens]:
    """Each tile's first and last token, by segment and then by position."""
    segment, position = in_runs(tokens.segment, size), in_runs(tokens.position, size)
    low, high = segment.min(2, where=segment > 0, initial=FAR), segment.max(2)
    first = Tokens(low, position.min(2, where=segment == low[..., None], initial=FAR))
    return first, Tokens(high, position.max(2, where=segment == high[..., None], initial=-FAR))


def _in_order(a: Tokens, b: Tokens, slack: int) -> Array:
    return (a.segment < b.segment) | ((a.segment == b.segment) & (a.position <= b.position + slack))


def _reach(meetings: Array) -> Reach:
    index = jnp.broadcast_to(jnp.arange(meetings.shape[2], dtype=jnp.int32), meetings.shape)
    return Reach(index.min(2, where=meetings, initial=meetings.shape[2]), index.max(2, where=meetings, initial=-1) + 1)
