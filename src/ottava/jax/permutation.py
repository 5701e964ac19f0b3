"""Tokens to their experts and back."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from ottava.common.formats import round_up
from ottava.jax.core.checks import check_float, check_shape
from ottava.jax.core.ragged import run_of

__all__ = ["sort_chunks_by_index", "token_combine", "token_dispatch"]


def token_dispatch(
    inp: Array,
    routing_map: Array,
    num_out_tokens: int,
    probs: Array | None = None,
    align_size: int | None = None,
    *,
    shards: int = 1,
) -> tuple[Array, Array | None, Array, Array | None, Array]:
    """A copy of each token `inp[..., hidden]` for each expert that `routing_map[..., experts]` marks, sorted by expert.

    Returns the copies, their `probs`, the `row_id_map` and `pad_offsets` for `token_combine`, and each expert's count
    of rows. Copies beyond `num_out_tokens` are dropped, and rows left over are zeros. `align_size` pads each count to
    its multiple, in a buffer that has room for the worst case.

    With `shards`, each of that many equal runs of tokens is sorted on its own, into its share of the rows, so no token
    leaves its device. The map, the offsets and the counts then have an axis of shards in front.
    """
    inp = check_float("inp", inp)
    if routing_map.shape[:-1] != inp.shape[:-1]:
        raise ValueError(f"routing_map has shape {routing_map.shape}, but inp needs {(*inp.shape[:-1], 'experts')}")
    for name, value, least in (
        ("num_out_tokens", num_out_tokens, 0),
        ("align_size", align_size, 1),
        ("shards", shards, 1),
    ):
        if not (isinstance(value, int) and value >= least) and (name, value) != ("align_size", None):
            raise ValueError(f"{name}={value!r} must be a Python integer of at least {least}: it sets a shape")
    tokens, experts = math.prod(inp.shape[:-1]), routing_map.shape[-1]
    if probs is not None:
        probs = check_shape("probs", probs, routing_map.shape)
    if shards == 1:
        return _dispatch(
            inp.reshape(tokens, inp.shape[-1]), routing_map.reshape(tokens, experts), probs, num_out_tokens, align_size
        )
    if tokens % shards or num_out_tokens % shards:
        raise ValueError(f"shards={shards} must divide the {tokens} tokens and num_out_tokens={num_out_tokens}")
    local = functools.partial(_dispatch, num_out_tokens=num_out_tokens // shards, align_size=align_size)
    copies, probs, row_id_map, pad_offsets, counts = jax.vmap(local)(
        *(_by_shard(x, shards) for x in (inp, routing_map, probs))
    )
    return lax.collapse(copies, 0, 2), None if probs is None else probs.ravel(), row_id_map, pad_offsets, counts


def _by_shard(x: Any, shards: int) -> Any:
    """`[..., features]` as `[shards, rows, features]`. None stays None."""
    return None if x is None else x.reshape(shards, math.prod(x.shape[:-1]) // shards, x.shape[-1])


def _dispatch(
    inp: Array, routing_map: Array, probs: Array | None, num_out_tokens: int, align_size: int | None
) -> tuple[Array, Array | None, Array, Array | None, Array]:
    routed, (tokens, experts) = routing_map != 0, routing_map.shape
    rows = routed.T.ravel().cumsum(dtype=jnp.int32).reshape(experts, tokens).T - 1
    row_id_map = jnp.where(routed & (rows < num_out_tokens), rows, -1)
    counts, pad_offsets = (row_id_map >= 0).sum(0, jnp.int32), None
    if align_size is not None:
        padding = -counts % align_size
        counts, pad_offsets = counts + padding, padding.cumsum() - padding
        num_out_tokens = round_up(num_out_tokens + (experts - 1) * (align_size - 1), align_size)
    routes = _routes(row_id_map, pad_offsets, num_out_tokens)
    if probs is not None:
        probs = _rows(probs.ravel(), routes)
    return _rows(inp, routes // experts), probs, row_id_map, pad_offsets, counts


def token_combine(
    inp: Array, row_id_map: Array, merging_probs: Array | None = None, pad_offsets: Array | None = None
) -> Array:
    """The sum of each token's copies, `[tokens, hidden]`, weighted by `merging_probs[..., experts]`."""
    inp = check_float("inp", inp)
    if inp.ndim != 2:
        raise ValueError(f"inp has shape {inp.shape}, but must be [rows, hidden], as token_dispatch returned it")
    if merging_probs is not None:
        if check_float("merging_probs", merging_probs).size != row_id_map.size:
            raise ValueError(f"merging_probs has shape {merging_probs.shape}, but must have {row_id_map.shape}")
        merging_probs = merging_probs.reshape(row_id_map.shape)
    if row_id_map.ndim == 2:
        return _combine(inp, row_id_map, merging_probs, pad_offsets)
    return lax.collapse(
        jax.vmap(_combine)(_by_shard(inp, len(row_id_map)), row_id_map, merging_probs, pad_offsets), 0, 2
    )


def _combine(inp: Array, row_id_map: Array, merging_probs: Array | None, pad_offsets: Array | None) -> Array:
    tokens, experts = row_id_map.shape
    routes, copies = _routes(row_id_map, pad_offsets, len(inp)), inp.astype(jnp.float32)
    if merging_probs is not None:
        copies *= _rows(merging_probs.ravel(), routes)[:, None]
    sums = jnp.zeros((tokens + 1, inp.shape[1]), jnp.float32).at[routes // experts].add(copies, mode="drop")
    return sums[:-1].astype(inp.dtype)


def sort_chunks_by_index(inp: Array, split_sizes: Array, sorted_indices: Array) -> tuple[Array, Array]:
    """Cut `inp[..., hidden]` into runs of `split_sizes` tokens, and make run `sorted_indices[j]` the `j`th.

    Returns `[tokens, hidden]`, and the row to which each token went. Tokens beyond the last run stay where they are.
    """
    inp, sizes, order = check_float("inp", inp), jnp.asarray(split_sizes), jnp.asarray(sorted_indices)
    if sizes.ndim != 1 or order.shape != sizes.shape or not sizes.size:
        raise ValueError(f"split_sizes is {sizes.shape} and sorted_indices {order.shape}; pass (chunks,) for both")
    tokens = inp.reshape(math.prod(inp.shape[:-1]), inp.shape[-1])
    new_ends = jnp.zeros_like(sizes).at[order].set(sizes[order].cumsum())
    shifts, row = jnp.append(new_ends - sizes.cumsum(), 0), jnp.arange(len(tokens), dtype=jnp.int32)
    row_id_map = row + shifts[run_of(row, sizes.cumsum())]
    return _rows(tokens, jnp.zeros_like(row).at[row_id_map].set(row)), row_id_map


def _routes(row_id_map: Array, pad_offsets: Array | None, rows: int) -> Array:
    """For each row, `token * experts + expert`; for an empty one, an index past the end."""
    places = jnp.where(row_id_map < 0, rows, row_id_map if pad_offsets is None else row_id_map + pad_offsets)
    routes = jnp.arange(places.size, dtype=jnp.int32)
    return jnp.full(rows, places.size, jnp.int32).at[places.ravel()].set(routes, mode="drop")


def _rows(x: Array, indices: Array) -> Array:
    """Zeros for an index past the end. Going through FP32 makes the gradient add up in it."""
    if not len(x):
        return jnp.zeros((len(indices), *x.shape[1:]), x.dtype)
    return x.astype(jnp.float32).at[indices].get(mode="fill", fill_value=0).astype(x.dtype)
