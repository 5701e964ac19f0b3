"""Attention in plain JAX and FP32, a tile of queries at a time, so that memory is linear in length."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from ottava.common.attention import AttentionPlan, Problem
from ottava.common.hardware import Hardware
from ottava.jax.attention import scores
from ottava.jax.attention.records import Call, Grads, Plan, Result, only
from ottava.jax.core.matrix import in_runs

TILE = 128  # queries


def declines(problem: Problem, hardware: Hardware) -> str | None:
    return None if problem.switches.reference else "is switched off by NVTE_UNFUSED_ATTN=0"


def forward(plan: Plan, call: Call) -> Result:
    call = _prepared(call)

    def attend(rows: Any) -> Result:
        z, kept = _scores(plan.scores, _with_rows(call, rows))
        peak = z.max(3, initial=-jnp.inf)
        p = _exp(z, peak)
        total = p.sum(3)
        out = _per_query(p * kept, call.v) / jnp.maximum(total, 1)[..., None]
        return Result(out, peak + jnp.log(total), peak if plan.scores.max_logit else None)

    return _joined(lax.map(attend, _tiles(_rows(call))), call.q.shape[1])


def backward(plan: Plan, call: Call, result: Result, grad: Array) -> Grads:
    call, groups = _prepared(call), call.k.shape[2]
    grad = only(result.lse > -jnp.inf, grad).astype(jnp.float32)

    def step(sums: tuple[Array, Array], rows: Any) -> Any:
        tile, (lse, dout, delta) = _with_rows(call, rows[0]), rows[1:]
        z, kept = _scores(plan.scores, tile)
        p = _exp(z, lse)
        dz = p * (_pairwise(dout, call.v) * kept - delta[..., None])
        ds, dbias = dz * plan.scores.scale, None
        if call.bias is not None:
            shared = tuple(axis for axis in (0, 2) if call.bias.shape[axis] == 1)
            dbias = dz.sum(shared, keepdims=True) * scores.bias_factor(plan.scores)
        sums = sums[0] + _per_key(ds, tile.q, groups), sums[1] + _per_key(p * kept, dout, groups)
        return sums, (_per_query(ds, call.k), dbias)

    tiles = _tiles((_rows(call), result.lse, grad, (result.out * grad).sum(3)))
    (dk, dv), by_tile = lax.scan(step, (jnp.zeros_like(call.k), jnp.zeros_like(call.v)), tiles)
    dq, dbias = _joined(by_tile, call.q.shape[1])
    return Grads(dq, dk, dv, dbias)


def _prepared(call: Call) -> Call:
    k, v = (call.keys.cleared(x).astype(jnp.float32) for x in (call.k, call.v))
    return call._replace(q=call.queries.cleared(call.q).astype(jnp.float32), k=k, v=v)


def _rows(call: Call) -> Any:
    return call.q, call.queries, call.bias, call.mask


def _with_rows(call: Call, rows: Any) -> Call:
    return call._replace(**dict(zip(("q", "queries", "bias", "mask"), rows)))


def _tiles(rows: Any) -> Any:
    """The last tile is filled up with padding."""
    return jax.tree.map(lambda x: jnp.moveaxis(in_runs(x, min(TILE, max(x.shape[1], 1)), 1), 1, 0), rows)


def _joined(tiles: Any, queries: int) -> Any:
    return jax.tree.map(lambda x: lax.collapse(jnp.moveaxis(x, 0, 1), 1, 3)[:, :queries], tiles)


def _by_group(x: Array, groups: int) -> Array:
    return x.reshape(*x.shape[:2], groups, x.shape[2] // groups, x.shape[3])


def _pairwise(of_queries: Array, of_keys: Array) -> Array:
    return lax.collapse(jnp.einsum("bqgrd,bkgd->bqgrk", _by_group(of_queries, of_keys.shape[2]), of_keys), 2, 4)


def _per_query(weights: Array, of_keys: Array) -> Array:
    return lax.collapse(jnp.einsum("bqgrk,bkgd->bqgrd", _by_group(weights, of_keys.shape[2]), of_keys), 2, 4)


def _per_key(weights: Array, of_queries: Array, groups: int) -> Array:
    return jnp.einsum("bqgrk,bqgrd->bkgd", _by_group(weights, groups), _by_group(of_queries, groups))


def _scores(plan: AttentionPlan, tile: Call) -> tuple[Array, Array | float]:
    """`[batch, queries, heads, keys]`, and dropout's factors."""
    queries, keys = jax.tree.map(jnp.atleast_3d, (tile.queries, tile.keys))
    tokens = jax.tree.map(lambda x: x[..., None], queries), jax.tree.map(lambda x: x.mT[:, None], keys)
    return scores.masked(plan, _pairwise(tile.q, tile.k), *tokens, tile.bias, tile.mask), scores.dropout(plan, *tokens)


def _exp(z: Array, offset: Array) -> Array:
    return jnp.exp(z - scores.finite(offset)[..., None])
