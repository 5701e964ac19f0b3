"""Flash attention as Pallas device code. A program owns one tile, and loops over the others within its `Reach`.

No two programs write the same place, so gradients are the same in every run.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from ottava.common.attention import AttentionPlan
from ottava.jax.attention import scores
from ottava.jax.attention.records import Call, Result

Ref = Any


class Tiling(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


class Reach(NamedTuple):
    """For each `[batch, tile]`, the range of the other side's tiles that it may meet."""

    first: Ref
    end: Ref


class Upstream(NamedTuple):
    """What backward reads of each query."""

    grad: Ref
    lse: Ref  # [batch, heads, queries], and finite
    delta: Ref  # likewise: the output times its gradient


class _Tile(NamedTuple):
    """Some queries of one head against some keys. Scores are `[queries, keys]`, or if flipped `[keys, queries]`."""

    row: Array
    head: Array
    queries: Any
    keys: Any
    flipped: bool = False

    def query_heads(self, ref: Ref) -> Array:
        return ref[self.row, self.queries, self.head]

    def key_heads(self, call: Call) -> tuple[Array, Array]:
        group = lax.div(self.head, jnp.int32(call.q.shape[2] // call.k.shape[2]))
        return call.k[self.row, self.keys, group], call.v[self.row, self.keys, group]

    def per_query(self, refs: Any) -> Any:
        return self._vectors(refs, self.queries, not self.flipped)

    def per_key(self, refs: Any) -> Any:
        return self._vectors(refs, self.keys, self.flipped)

    def _vectors(self, refs: Any, tokens: Any, upright: bool) -> Any:
        """From `[batch, tokens]` or `[batch, heads, tokens]`, to broadcast against the scores."""
        load = lambda ref: ref[*(self.row, self.head)[: ref.ndim - 1], tokens]  # noqa: E731
        return jax.tree.map(lambda ref: jnp.expand_dims(load(ref), int(upright)), refs)

    def per_pair(self, ref: Ref | None) -> Array | None:
        if ref is None:
            return None
        x = ref[self.row if ref.shape[0] > 1 else 0, self.queries, self.head if ref.shape[2] > 1 else 0, self.keys]
        return x.T if self.flipped else x

    def products(self, of_queries: Array, of_keys: Array) -> Array:
        return _dot(of_keys, of_queries.T) if self.flipped else _dot(of_queries, of_keys.T)


def _dot(a: Array, b: Array) -> Array:
    return lax.dot(a.astype(b.dtype), b, precision=lax.Precision.DEFAULT, preferred_element_type=jnp.float32)


def _exp(x: Array) -> Array:
    return jnp.exp2(x * math.log2(math.e))  # one instruction, where `exp` takes several


def _run(index: Array, size: int) -> Any:
    return pl.ds(index * size, size)


def _ids() -> tuple[Array, Array, Array]:
    """The program's tile, head and row."""
    return pl.program_id(0), pl.program_id(1), pl.program_id(2)


def _scores(plan: AttentionPlan, call: Call, tile: _Tile, q: Array, k: Array) -> tuple[Array, Array | float]:
    """Also dropout's factors."""
    tokens = tile.per_query(call.queries), tile.per_key(call.keys)
    z = scores.masked(plan, tile.products(q, k), *tokens, tile.per_pair(call.bias), tile.per_pair(call.mask))
    return z, scores.dropout(plan, *tokens)


def forward(plan: AttentionPlan, tiling: Tiling, call: Call, reach: Reach, result: Result) -> None:
    index, head, row = _ids()
    own = _Tile(row, head, _run(index, tiling.queries), None)
    q = own.query_heads(call.q)

    def step(other: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        (out, total, old), tile = carry, own._replace(keys=_run(other, tiling.keys))
        k, v = tile.key_heads(call)
        z, kept = _scores(plan, call, tile, q, k)
        peak = jnp.maximum(old, z.max(1))
        p, decay = _exp(z - scores.finite(peak)[:, None]), _exp(old - scores.finite(peak))
        return out * decay[:, None] + _dot(p * kept, v), total * decay + p.sum(1), peak

    zeros = jnp.zeros(len(q), jnp.float32)
    start = jnp.zeros((len(q), call.v.shape[3]), jnp.float32), zeros, zeros - jnp.inf
    out, total, peak = lax.fori_loop(reach.first[row, index], reach.end[row, index], step, start)
    result.out[row, own.queries, head] = (out * (1 / jnp.maximum(total, 1))[:, None]).astype(q.dtype)
    result.lse[row, head, own.queries] = peak + jnp.log(total)
    if result.peaks is not None:
        result.peaks[row, head, own.queries] = peak


def _score_grads(
    plan: AttentionPlan, call: Call, upstream: Upstream, tile: _Tile, *heads: Array
) -> tuple[Array, Array]:
    """The weights of the values, and the gradient of the scores."""
    (q, grad, k, v), (lse, delta) = heads, tile.per_query(upstream[1:])
    z, kept = _scores(plan, call, tile, q, k)
    p = _exp(z - lse)
    return p * kept, p * (tile.products(grad, v) * kept - delta)


def query_grad(plan: AttentionPlan, tiling: Tiling, call: Call, reach: Reach, upstream: Upstream, dq: Ref) -> None:
    index, head, row = _ids()
    own = _Tile(row, head, _run(index, tiling.queries), None)
    q, grad = own.query_heads(call.q), own.query_heads(upstream.grad)

    def step(other: Array, total: Array) -> Array:
        tile = own._replace(keys=_run(other, tiling.keys))
        k, v = tile.key_heads(call)
        return total + _dot(_score_grads(plan, call, upstream, tile, q, grad, k, v)[1], k)

    total = lax.fori_loop(reach.first[row, index], reach.end[row, index], step, jnp.zeros(q.shape, jnp.float32))
    dq[row, own.queries, head] = (total * plan.scale).astype(dq.dtype)


def key_grads(plan: AttentionPlan, tiling: Tiling, call: Call, reach: Reach, upstream: Upstream, grads: Any) -> None:
    """One loop takes in all query heads of the group."""
    (index, group, row), members = _ids(), jnp.int32(call.q.shape[2] // call.k.shape[2])
    own = _Tile(row, group * members, None, _run(index, tiling.keys), flipped=True)
    k, v = own.key_heads(call)

    def step(turn: Array, sums: tuple[Array, Array]) -> tuple[Array, Array]:
        tile = own._replace(
            head=own.head + lax.rem(turn, members), queries=_run(lax.div(turn, members), tiling.queries)
        )
        q, grad = tile.query_heads(call.q), tile.query_heads(upstream.grad)
        weights, dz = _score_grads(plan, call, upstream, tile, q, grad, k, v)
        return sums[0] + _dot(dz, q), sums[1] + _dot(weights, grad)

    start = jnp.zeros(k.shape, jnp.float32), jnp.zeros(v.shape, jnp.float32)
    dk, dv = lax.fori_loop(reach.first[row, index] * members, reach.end[row, index] * members, step, start)
    for ref, total in zip(grads, (dk * plan.scale, dv)):
        ref[row, own.keys, group] = total.astype(ref.dtype)


def bias_grad(plan: AttentionPlan, tiling: Tiling, call: Call, reach: Reach, upstream: Upstream, dbias: Ref) -> None:
    """A program owns a tile of the bias, and loops over the rows and heads that share it."""
    (pair, head, row), across = _ids(), jnp.int32(call.k.shape[1] // tiling.keys)
    index, other = lax.div(pair, across), lax.rem(pair, across)
    own = _Tile(row, head, _run(index, tiling.queries), _run(other, tiling.keys))
    rows, heads = (jnp.int32(call.q.shape[axis] // dbias.shape[axis]) for axis in (0, 2))

    def step(turn: Array, total: Array) -> Array:
        tile = own._replace(row=row + lax.div(turn, heads), head=head + lax.rem(turn, heads))
        operands = tile.query_heads(call.q), tile.query_heads(upstream.grad), *tile.key_heads(call)
        return total + _score_grads(plan, call, upstream, tile, *operands)[1]

    met = (reach.first[row, index] <= other) & (other < reach.end[row, index])
    total = lax.fori_loop(jnp.int32(0), jnp.where(met, rows * heads, 0), step, jnp.zeros(tiling[:2], jnp.float32))
    dbias[row, own.queries, head, own.keys] = (total * scores.bias_factor(plan)).astype(dbias.dtype)
