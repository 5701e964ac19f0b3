"""The portable forward kernel, which has every feature.

A program holds one tile of one head's queries, and streams in the keys and values that they see, with a running
softmax. Triton manages its shared memory and barriers.

For decoding, the query heads that share a key head also share a tile, and several programs split the keys.
"""

import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from ottava.common.formats import ceil_div
from ottava.common.hardware import Hardware
from ottava.kernels.attention.dropout import dropped
from ottava.kernels.attention.records import DECODE, Call, Result, empty_result
from ottava.kernels.attention.scores import (
    FLOOR,
    INF,
    LIFT,
    LOG2E,
    Pairs,
    SequenceSpan,
    Spec,
    TermViews,
    Tokens,
    dot,
    head_terms,
    in_cache,
    keys_seen,
    load_heads,
    on_edge,
    pointers,
    scores,
    span_of,
    spec_of,
    store_heads,
    strided_pages,
    strided_scales,
    strided_terms,
)
from ottava.kernels.runtime.device import hardware_of
from ottava.kernels.runtime.launch import Launch, strided

SPLIT = 256  # the fewest keys that are worth a program


class Tile(NamedTuple):
    """The shape of a portable kernel's work, and its launch options."""

    held: int  # rows that a program keeps
    streamed: int  # rows that it reads in each step
    warps: int
    stages: int


def fitted(tile: Tile, held_bytes: int, streamed_bytes: int, hardware: Hardware) -> Tile:
    """The tile, cut down until its rows, of so many bytes each, fit in shared memory."""
    while tile.held * held_bytes + tile.stages * tile.streamed * streamed_bytes > 0.9 * hardware.shared_memory:
        if tile.stages > 2 or tile.held == tile.streamed == 16:
            tile = tile._replace(stages=tile.stages - 1)
        elif tile.streamed > 16 and 2 * tile.streamed >= tile.held:
            tile = tile._replace(streamed=tile.streamed // 2)
        else:
            tile = tile._replace(held=tile.held // 2, warps=4)
    return tile


@triton.jit
def _key_tokens(pages: tl.tuple, n: tl.tensor, j: tl.tensor, span: SequenceSpan) -> tuple:
    """Where keys `j` of sequence `n` are stored: the indices on the first two axes of the keys and values."""
    if pages is None:
        return n, span.key_start + j
    else:
        return in_cache(pages, n, j, j < span.keys)


@triton.jit(do_not_specialize=["queries", "keys", "tiles"])
def forward_kernel(
    q: tl.tuple,
    k: tl.tuple,
    v: tl.tuple,
    out: tl.tuple,
    lse: tl.tuple,
    peaks: tl.tuple,
    table: tl.tensor,
    pages: tl.tuple,
    bias: tl.tuple,
    hidden: tl.tuple,
    by_head: tl.tuple,
    scales: tl.tuple,
    queries: tl.tensor,
    keys: tl.tensor,
    tiles: tl.tensor,
    SPEC: tl.constexpr,
    TILE: tl.constexpr,
    SHARED: tl.constexpr,
) -> None:
    """SHARED heads have their queries in one tile. Split s of the keys writes the results of head `s * heads + h`."""
    n, head, split = tl.program_id(0) // tiles, tl.program_id(1) * SHARED, tl.program_id(2)
    key_head, span = head // SPEC.group, span_of(table, n, queries, keys, SPEC)
    COUNT: tl.constexpr = TILE.held // SHARED
    first, row = (tiles - 1 - tl.program_id(0) % tiles) * COUNT, tl.arange(0, TILE.held)  # long rows start first
    i, heads = first + row // SHARED, head
    if SHARED > 1:
        head += row % SHARED
        heads = head[:, None]
    terms, own = TermViews(bias, hidden), head_terms(by_head, n, heads, SPEC)
    real, token = (i < span.queries) & (row < COUNT * SHARED), span.query_start + i
    query = load_heads(q, Tokens(n, token, head), real, SPEC.dim, SPEC.width)
    if SPEC.fp8:
        q_scales, k_scales, v_scales = scales
        unit = tl.load(pointers(q_scales, n, token, head), real, other=1.0)
        first_page, first_place = _key_tokens(pages, n, n * 0, span)  # the first key's scales are those of all
        unit *= tl.load(pointers(k_scales, first_page, first_place, key_head), span.keys > 0, other=1.0)

    start, end = keys_seen(span, first, COUNT)
    share = tl.cdiv(tl.maximum(end - start, 0), tl.num_programs(2) * TILE.streamed) * TILE.streamed
    start += split * share
    acc = tl.full((TILE.held, SPEC.value_width), 0.0, tl.float32)
    peak, total = tl.full((TILE.held,), FLOOR, tl.float32), tl.full((TILE.held,), 0.0, tl.float32)
    for key in range(start, tl.minimum(start + share, end), TILE.streamed):
        j = key + tl.arange(0, TILE.streamed)
        page, place = _key_tokens(pages, n, j, span)
        products = dot(query, load_heads(k, Tokens(page, place, key_head), j < span.keys, SPEC.dim, SPEC.width).T)
        if SPEC.fp8:
            products *= unit[:, None]
        at = Pairs(n, heads, i[:, None], j[None, :])
        z, _slope = scores(products, at, span, terms, own, on_edge(span, first, COUNT, key, TILE.streamed), SPEC)
        risen = tl.maximum(peak, tl.max(z, 1))
        p, decay = tl.exp2(z - risen[:, None]), tl.exp2(peak - risen)
        peak, total = risen, total * decay + tl.sum(p, 1)
        value = load_heads(v, Tokens(page, place, key_head), j < span.keys, SPEC.value_dim, SPEC.value_width)
        if SPEC.fp8:
            p *= 2**LIFT
        acc = dot(dropped(p, own.seeds, at.query, at.key, SPEC).to(value.dtype), value, acc * decay[:, None])

    factor = tl.where(total == 0, 0.0, 1 / (1 - SPEC.plan.dropout) / total)
    if SPEC.fp8:
        factor *= tl.load(pointers(v_scales, first_page, first_place, key_head), span.keys > 0, other=1.0) / 2**LIFT
    head += split * tl.num_programs(1) * SHARED
    store_heads(out, Tokens(n, token, head), real, SPEC.value_dim, acc * factor[:, None])
    tl.store(pointers(lse, n, token, head), (peak + tl.log2(total)) / LOG2E, real)
    if peaks is not None:
        tl.store(pointers(peaks, n, token, head), tl.where(total == 0, -INF, peak / LOG2E), real)


@functools.cache
def _launch(spec: Spec, itemsize: int, decoding: bool, hardware: Hardware) -> tuple[Launch, int, int]:
    """The launch, and the queries and heads of one program."""
    width, shared = max(spec.width, spec.value_width), spec.group if decoding and spec.group <= 64 else 1
    tile = Tile(128, 64, 8, 3) if width <= 256 else Tile(32, 32, 8, 2)
    if itemsize == 4:
        tile = Tile(32, 32, 4, 1) if width <= 128 else Tile(16, 16, 8, 1)
    if decoding:
        tile = Tile(max(16, triton.next_power_of_2(shared)), tile.streamed, 4 if width <= 256 else 8, tile.stages)
    extras = tile.held * (4 * spec.bias + spec.hidden)
    tile = fitted(tile, spec.width * itemsize, (spec.width + spec.value_width) * itemsize + extras, hardware)
    shared = shared if shared <= tile.held else 1
    options = {"num_warps": tile.warps, "num_stages": tile.stages}
    return Launch(forward_kernel, SPEC=spec, TILE=tile, SHARED=shared, **options), tile.held // shared, shared


def forward(call: Call) -> Result:
    (q, k, v), (queries, keys), hardware = call.heads(), call.longest, hardware_of(call.q.device)
    decoding, (count, _, heads, _) = queries <= DECODE, q.shape
    launch, step, shared = _launch(spec_of(call), q.itemsize, decoding, hardware)
    tiles = ceil_div(queries, step)
    idle = 2 * hardware.processors // (count * tiles * heads // shared)
    splits = max(1, min(idle, keys // SPLIT)) if decoding else 1
    result = empty_result(call if splits == 1 else _widened(call, splits), blank=call.sequences is not None)
    launch(
        q.device,
        (count * tiles, heads // shared, splits),
        *map(strided, (q, k, v, call.by_sequence(result.out), call.rows(result.lse))),
        None if result.peaks is None else strided(call.rows(result.peaks)),
        call.table,
        strided_pages(call),
        *strided_terms(call),
        strided_scales(call),
        queries,
        keys,
        tiles,
    )
    return result if splits == 1 else _merged(call, result, splits)


def _widened(call: Call, splits: int) -> Call:
    """A stand-in whose result has FP32 heads for each split."""
    shape = *call.q.shape[:-2], splits * call.q.shape[-2], 0
    return call._replace(q=call.q.new_empty(shape, dtype=torch.float32), scales=None)


def _merged(call: Call, parts: Result, splits: int) -> Result:
    """The result over all keys, from those of each split."""
    result, lses = empty_result(call), parts.lse.unflatten(1, (splits, -1))
    torch.logsumexp(lses, 1, out=result.lse)
    weights = call.in_layout((lses - result.lse[:, None]).exp_().nan_to_num_(0.0).flatten(1, 2))
    result.out.copy_((parts.out * weights[..., None]).unflatten(-2, (splits, -1)).sum(-3))
    return result._replace(peaks=None if parts.peaks is None else parts.peaks.unflatten(1, (splits, -1)).amax(1))
