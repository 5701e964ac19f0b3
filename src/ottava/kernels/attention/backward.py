"""The portable backward kernels, which have every feature: one for the queries, then one for the keys and values.

A program holds one tile of its own side and streams in the other; Triton manages its shared memory and barriers.
Each recomputes the probabilities, so every sum has a fixed order, but for the gradient of a broadcast bias.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from ottava.common.formats import ceil_div
from ottava.common.hardware import Hardware
from ottava.kernels.attention.dropout import dropped, rescaled_delta, rescaled_lse, score_grads
from ottava.kernels.attention.forward import Tile, fitted
from ottava.kernels.attention.records import Call, Grads, Result, empty_grads
from ottava.kernels.attention.scores import (
    INF,
    LOG2E,
    Pairs,
    Spec,
    TermViews,
    Tokens,
    broadcast,
    dot,
    head_terms,
    keys_seen,
    load_heads,
    on_edge,
    pointers,
    queries_seeing,
    score_pointers,
    scores,
    span_of,
    spec_of,
    store_heads,
    strided_terms,
)
from ottava.kernels.runtime.device import hardware_of
from ottava.kernels.runtime.launch import Launch, strided


@triton.jit
def load_lse(lse: tl.tuple, at: Tokens, real: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """The log-sum-exps `[rows]` in base 2. A query that saw nothing gets +inf, which makes its probabilities 0."""
    value = tl.load(pointers(lse, at.sequence, at.token, at.head), real, other=INF)
    return tl.where(value == -INF, INF, rescaled_lse(value * LOG2E, SPEC))


@triton.jit(do_not_specialize=["queries", "keys", "tiles"])
def query_kernel(
    operands: tl.tuple,
    out: tl.tuple,
    dq: tl.tuple,
    dbias: tl.tuple,
    table: tl.tensor,
    bias: tl.tuple,
    hidden: tl.tuple,
    by_head: tl.tuple,
    queries: tl.tensor,
    keys: tl.tensor,
    tiles: tl.tensor,
    SPEC: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Writes dQ for a tile of queries, adds to the bias's gradient, and leaves `delta = sum(out * grad)`."""
    q, k, v, grads, lses, deltas = operands
    terms = TermViews(bias, hidden)
    n, head, first = tl.program_id(0) // tiles, tl.program_id(1), (tiles - 1 - tl.program_id(0) % tiles) * TILE.held
    span, i = span_of(table, n, queries, keys, SPEC), first + tl.arange(0, TILE.held)
    here, real = Tokens(n, span.query_start + i, head), i < span.queries
    query, lse = load_heads(q, here, real, SPEC.dim, SPEC.width), load_lse(lses, here, real, SPEC)
    grad = load_heads(grads, here, real, SPEC.value_dim, SPEC.value_width)
    delta = tl.sum(load_heads(out, here, real, SPEC.value_dim, SPEC.value_width).to(tl.float32) * grad, 1)
    delta = rescaled_delta(delta, SPEC)
    tl.store(pointers(deltas, n, span.query_start + i, head), delta, real)
    own = head_terms(by_head, n, head, SPEC)

    acc = tl.full((TILE.held, SPEC.width), 0.0, tl.float32)
    start, end = keys_seen(span, first, TILE.held)
    for key in range(start, end, TILE.streamed):
        j = key + tl.arange(0, TILE.streamed)
        there, at = Tokens(n, span.key_start + j, head // SPEC.group), Pairs(n, head, i[:, None], j[None, :])
        key_tile = load_heads(k, there, j < span.keys, SPEC.dim, SPEC.width)
        value = load_heads(v, there, j < span.keys, SPEC.value_dim, SPEC.value_width)
        edge = on_edge(span, first, TILE.held, key, TILE.streamed)
        z, slope = scores(dot(query, key_tile.T), at, span, terms, own, edge, SPEC)
        dp = dot(grad, value.T)
        p = tl.exp2(z - lse[:, None])
        dz = score_grads(p, dropped(p, own.seeds, at.query, at.key, SPEC), dp, delta[:, None], SPEC)
        if dbias is not None:
            share = dz * slope * SPEC.plan.scale if SPEC.plan.bias_first else dz
            tl.atomic_add(score_pointers(dbias, at), share, real[:, None] & (j < span.keys)[None, :], sem="relaxed")
        acc = dot((dz * slope).to(key_tile.dtype), key_tile, acc)
    store_heads(dq, here, real, SPEC.dim, acc * SPEC.plan.scale)


@triton.jit(do_not_specialize=["queries", "keys", "tiles"])
def key_kernel(
    operands: tl.tuple,
    dk: tl.tuple,
    dv: tl.tuple,
    table: tl.tensor,
    bias: tl.tuple,
    hidden: tl.tuple,
    by_head: tl.tuple,
    queries: tl.tensor,
    keys: tl.tensor,
    tiles: tl.tensor,
    SPEC: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Writes dK and dV for a tile of keys, from every head of their group. Scores are transposed: a row is a key."""
    q, k, v, grads, lses, deltas = operands
    terms = TermViews(bias, hidden)
    n, key_head, first = tl.program_id(0) // tiles, tl.program_id(1), tl.program_id(0) % tiles * TILE.held
    span, j = span_of(table, n, queries, keys, SPEC), first + tl.arange(0, TILE.held)
    here, real = Tokens(n, span.key_start + j, key_head), j < span.keys
    key_tile = load_heads(k, here, real, SPEC.dim, SPEC.width)
    value = load_heads(v, here, real, SPEC.value_dim, SPEC.value_width)

    key_acc = tl.full((TILE.held, SPEC.width), 0.0, tl.float32)
    value_acc = tl.full((TILE.held, SPEC.value_width), 0.0, tl.float32)
    start, end = queries_seeing(span, first, TILE.held)
    for step in range(tl.cdiv(tl.maximum(end - start, 0), TILE.streamed) * SPEC.group):
        head, row = key_head * SPEC.group + step % SPEC.group, start + step // SPEC.group * TILE.streamed
        i = row + tl.arange(0, TILE.streamed)
        there, at = Tokens(n, span.query_start + i, head), Pairs(n, head, i[None, :], j[:, None])
        query = load_heads(q, there, i < span.queries, SPEC.dim, SPEC.width)
        grad = load_heads(grads, there, i < span.queries, SPEC.value_dim, SPEC.value_width)
        delta = tl.load(pointers(deltas, n, span.query_start + i, head), i < span.queries, other=0.0)
        own, edge = head_terms(by_head, n, head, SPEC), on_edge(span, row, TILE.streamed, first, TILE.held)
        z, slope = scores(dot(key_tile, query.T), at, span, terms, own, edge, SPEC)
        p = tl.exp2(z - load_lse(lses, there, i < span.queries, SPEC)[None, :])
        kept = dropped(p, own.seeds, at.query, at.key, SPEC)
        value_acc = dot(kept.to(grad.dtype), grad, value_acc)
        dz = score_grads(p, kept, dot(value, grad.T), delta[None, :], SPEC)
        key_acc = dot((dz * slope).to(query.dtype), query, key_acc)
    store_heads(dk, here, real, SPEC.dim, key_acc * SPEC.plan.scale)
    store_heads(dv, here, real, SPEC.value_dim, value_acc)


# By the widest head: the tiles of the query kernel and of the key kernel.
_TILES = {
    64: (Tile(128, 64, 8, 3), Tile(128, 64, 8, 3)),
    128: (Tile(128, 64, 8, 3), Tile(128, 32, 8, 3)),
    256: (Tile(128, 32, 8, 2), Tile(64, 32, 8, 2)),
    512: (Tile(32, 16, 8, 2), Tile(16, 16, 8, 2)),
}


@functools.cache
def _launches(spec: Spec, itemsize: int, hardware: Hardware) -> list[tuple[Launch, int]]:
    """For the query kernel and the key kernel: the launch, and the rows of one program."""
    width, row = max(spec.width, spec.value_width), (spec.width + spec.value_width) * itemsize
    small = Tile(32, 32, 4, 1) if width == 64 else Tile(16, 16, 8, 1)
    launches = []
    for kernel, tile in zip((query_kernel, key_kernel), _TILES[width] if itemsize == 2 else (small, small)):
        tile = fitted(tile, row, row + tile.held * (4 * spec.bias + spec.hidden), hardware)
        launches.append((Launch(kernel, SPEC=spec, TILE=tile, num_warps=tile.warps, num_stages=tile.stages), tile.held))
    return launches


def backward(call: Call, result: Result, grad: Tensor, for_bias: bool) -> Grads:
    (q, k, v), (queries, keys), lse = call.heads(), call.longest, result.lse
    grads = empty_grads(call, for_bias, blank=call.sequences is not None)
    out, dout, dq, dk, dv = (strided(call.by_sequence(x)) for x in (result.out, grad, grads.q, grads.k, grads.v))
    operands = *map(strided, (q, k, v)), dout, strided(call.rows(lse)), strided(call.rows(torch.empty_like(lse)))
    common = call.table, *strided_terms(call), queries, keys
    (for_queries, rows), (for_keys, columns) = _launches(spec_of(call), q.itemsize, hardware_of(q.device))
    tiles, dbias = ceil_div(queries, rows), broadcast(grads.bias)
    for_queries(q.device, (len(q) * tiles, q.shape[2]), operands, out, dq, dbias, *common, tiles)
    tiles = ceil_div(keys, columns)
    for_keys(q.device, (len(q) * tiles, k.shape[2]), operands, dk, dv, *common, tiles)
    return grads
