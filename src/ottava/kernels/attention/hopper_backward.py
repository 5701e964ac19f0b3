"""Attention's backward pass for Hopper: the launches, and the plain Triton kernels before and after `hopper_keys`.

Up to 128 channels, `hopper_keys` adds dQ into FP32 sums, which `finish_kernel` scales and rounds. At 256 it writes dS
to a workspace, and `product_kernel` multiplies that by the keys. To bound the workspace, those two may run in several
rounds, each over one stripe of every sequence's keys.
"""

import functools
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ottava.common.formats import ceil_div, round_up
from ottava.kernels.attention import hopper_layouts as layouts
from ottava.kernels.attention.backward import load_lse
from ottava.kernels.attention.dropout import rescaled_delta
from ottava.kernels.attention.hopper_keys import backward_kernel
from ottava.kernels.attention.hopper_layouts import Heads, key_origin, scratch_row
from ottava.kernels.attention.records import Call, Grads, Result, empty_grads
from ottava.kernels.attention.scores import (
    SequenceSpan,
    Spec,
    Tokens,
    View,
    keys_seen,
    load_heads,
    span_of,
    spec_of,
    store_heads,
    strided_head_terms,
)
from ottava.kernels.runtime.device import hardware_of
from ottava.kernels.runtime.launch import Launch, strided
from ottava.kernels.sm90.hopper import describe_matrix

WORKSPACE = 2**31  # bytes of dS in one round, unless that would leave multiprocessors idle
NARROWEST_SLAB = 1024  # keys in one round, below which the partial sums of dQ cost more than dS
_SIZES = ["queries", "keys", "heads"]


class QueryTile(NamedTuple):
    """The queries of one program."""

    sequence: tl.tensor
    head: tl.tensor
    first: tl.tensor  # counted from the start of the sequence
    span: SequenceSpan
    row: tl.tensor  # the scratch row of `first`


@triton.jit
def _query_tile(
    table: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    heads: tl.tensor,
    step: tl.tensor,
    pitch: tl.tensor,
    COUNT: tl.constexpr,
    SPEC: tl.constexpr,
) -> QueryTile:
    """This program's `COUNT` queries. The last, which see most, go first. Each head has `pitch` scratch rows."""
    tile, tiles = tl.program_id(0) // heads, tl.cdiv(queries, 128) * (128 // COUNT)
    n, head, first = tile // tiles, tl.program_id(0) % heads, (tiles - 1 - tile % tiles) * COUNT
    span = span_of(table, n, queries, keys, SPEC)
    return QueryTile(n, head, first, span, head * pitch + scratch_row(n, span.query_start, step) + first)


@triton.jit(do_not_specialize=_SIZES)
def prepare_kernel(
    out: tl.tuple,
    grad: tl.tuple,
    lse: tl.tuple,
    stats: tl.tensor,
    sums: tl.tensor,
    table: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    heads: tl.tensor,
    step: tl.tensor,
    pitch: tl.tensor,
    SPEC: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """For 64 queries, writes the log-sum-exps and then `delta = sum(out * grad)` to `stats`, and clears dQ's sums."""
    n, head, first, span, row = _query_tile(table, queries, keys, heads, step, pitch, 64, SPEC)
    if first // 128 * 128 < span.queries:
        i = tl.arange(0, 64)
        at, real = Tokens(n, span.query_start + first + i, head), first + i < span.queries
        outputs, deltas = load_heads(out, at, real, SPEC.value_dim, WIDTH).to(tl.float32), stats + 2 * row + 64 + i
        tl.store(deltas, rescaled_delta(tl.sum(outputs * load_heads(grad, at, real, SPEC.value_dim, WIDTH), 1), SPEC))
        tl.store(stats + 2 * row + i, load_lse(lse, at, real, SPEC))
        if sums is not None:
            tl.store(sums + row.to(tl.int64) * WIDTH + tl.arange(0, 64 * WIDTH), 0.0)


@triton.jit(do_not_specialize=_SIZES)
def finish_kernel(
    sums: tl.tensor,
    dq: tl.tuple,
    table: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    heads: tl.tensor,
    step: tl.tensor,
    pitch: tl.tensor,
    SPEC: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """dQ from its sums, which are in register order, and transposed if there are 64 channels."""
    n, head, first, span, row = _query_tile(table, queries, keys, heads, step, pitch, 64, SPEC)
    if first < span.queries:
        tile = tl.load(sums + row.to(tl.int64) * WIDTH + tl.arange(0, 64 * WIDTH)) * SPEC.plan.scale
        tile = tile.to(View(*dq).base.dtype.element_ty).reshape(WIDTH // 8, 4, 8, 4, 2, 2).permute(1, 4, 2, 0, 3, 5)
        i, tile = first + tl.arange(0, 64), tile.reshape(64, WIDTH)
        store_heads(
            dq, Tokens(n, span.query_start + i, head), i < span.queries, SPEC.dim, tile.T if WIDTH == 64 else tile
        )


@triton.jit
def _from_channel(x: View, FIRST: tl.constexpr) -> View:
    """Contiguous heads without their `FIRST` channels."""
    return View(x.base + FIRST, x.sequence_stride, x.token_stride, x.head_stride, x.channel_stride)


@triton.jit(do_not_specialize=[*_SIZES, "start", "stop", "stripe_rows"])
def product_kernel(
    DS: tl.tensor_descriptor,
    K: tl.tensor_descriptor,
    strides: tl.tuple,
    dq: tl.tuple,
    sums: tl.tensor,
    table: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    heads: tl.tensor,
    step: tl.tensor,
    pitch: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    stripe_rows: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    """`dS @ K` over the keys from `start` to `stop`. Queries that see keys of other rounds keep their sums in FP32."""
    n, head, first, span, row = _query_tile(table, queries, keys, heads, step, pitch, 128, SPEC)
    low, high = keys_seen(span, first, 128)
    if tl.maximum(low, start) < tl.minimum(high, stop):
        origin = key_origin(Heads(K, *strides), n, head // SPEC.group, span)
        seen = tl.maximum(low // 64 * 64, start)
        acc = tl.zeros((128, 256), tl.float32)
        for key in range(seen, tl.minimum(high, stop), 64):
            key_tile = K.load([origin.far, origin.end, origin.head, origin.row + key, origin.column]).reshape(64, 256)
            acc = tl.dot(DS.load([row // 128 * stripe_rows + key - seen, 0]).T, key_tile, acc)
        i = first + tl.arange(0, 128)
        at, real = Tokens(n, span.query_start + i, head), i < span.queries
        if sums is None:
            store_heads(dq, at, real, SPEC.dim, acc * SPEC.plan.scale)
        else:
            halves = acc.reshape(128, 2, 128).permute(0, 2, 1).split()  # one at a time, or they spill
            for half in tl.static_range(2):
                part, square = halves[half], sums + row.to(tl.int64) * 256 + half * 128 * 128
                cells = square + tl.arange(0, 128)[:, None] * 128 + tl.arange(0, 128)
                if low < start:
                    part += tl.load(cells)
                if high > stop:
                    tl.store(cells, part)
                else:
                    channels = _from_channel(View(*dq), half * 128)
                    store_heads(channels, at, real, SPEC.dim - half * 128, part * SPEC.plan.scale)


@functools.cache
def _launches(spec: Spec, width: int) -> tuple[Launch, Launch, Launch]:
    """The launches that prepare, that run the main kernel, and that make dQ from what it leaves."""
    after = Launch(finish_kernel, SPEC=spec, WIDTH=width, num_warps=8)
    if width == 256:
        after = Launch(product_kernel, SPEC=spec, num_warps=8, num_stages=4)
    before = Launch(prepare_kernel, SPEC=spec, WIDTH=width, num_warps=8)
    return before, Launch(backward_kernel, SPEC=spec, maxnreg=168), after


def _stripes(call: Call, row_bytes: int, processors: int) -> tuple[int, int]:
    """The keys of each sequence in one round, and the workspace's rows for 128 queries. It is linear in length."""
    keys, band = round_up(call.longest[1], 64), call.plan.band
    one_wave = 64 * processors * call.longest[1] * call.k.shape[-1] // call.k.numel()
    widest = round_up(max(WORKSPACE // row_bytes, NARROWEST_SLAB, one_wave), 64)
    if (window := round_up(band.behind + band.ahead + 128, 64) + 64) <= widest:
        return keys, min(keys, window)
    stripe = round_up(ceil_div(keys, ceil_div(keys, widest)), 64)
    return stripe, stripe


def backward(call: Call, result: Result, grad: Tensor, for_bias: bool) -> Grads:
    (q, k, v), (queries, keys), width = call.heads(), call.longest, layouts.width_of(call)
    grads, device, processors = (
        empty_grads(call, False, call.has_idle_tokens),
        q.device,
        hardware_of(q.device).processors,
    )
    out, grad, dq, dk, dv = map(call.by_sequence, (result.out, layouts.aligned(grad), grads.q, grads.k, grads.v))
    (count, _, heads, _), key_heads, (step, pitch) = q.shape, k.shape[2], layouts.scratch_rows(call, q)
    before, main, after = _launches(spec_of(call), width)
    sizes, tiles = (call.table, queries, keys, heads, step, pitch), count * heads * ceil_div(queries, 128)

    stats, key_rows = result.lse.new_empty(2 * heads * pitch), 128 if width < 256 else 64
    stripe, rows = (keys, 0) if width < 256 else _stripes(call, 2 * heads * pitch, processors)
    sums: Any = stats.new_empty(heads * pitch * width // 256, 256) if width < 256 or stripe < keys else None
    lse = strided(call.rows(result.lse))
    before(device, (2 * tiles,), strided(out), strided(grad), lse, stats, sums if width < 256 else None, *sizes)
    tiled = (
        (q, 64, width),
        (k, key_rows, width),
        (v, key_rows, width),
        (grad, 64, width),
        (dk, 64, width),
        (dv, 64, width),
    )
    tensors = describe_matrix(stats, 64, swizzled=False), *layouts.described(*tiled)

    def run(work: Any, start: int) -> None:
        tiles = ceil_div(min(stripe, keys - start), key_rows)
        section = max(1, 2 * processors // tiles)  # about two waves: enough to balance, few enough to share L2
        schedule = queries, keys, key_heads, tiles, section, processors, step, pitch, start, rows
        main(device, (count * key_heads * tiles,), work, *tensors, call.table, strided_head_terms(call), *schedule)

    if width < 256:
        run(describe_matrix(sums, width // 8, 256, swizzled=False), 0)
        after(device, (2 * tiles,), sums, strided(dq), *sizes)
        return grads
    ds = q.new_empty(heads * pitch // 128 * rows, 128)
    factors = describe_matrix(ds, 64, 128, plain=True), *layouts.describe_heads(k, 64, 256, plain=True)
    for start in range(0, keys, stripe):
        run(describe_matrix(ds, 64, 64), start)
        after(device, (tiles,), *factors, strided(dq), sums, *sizes, start, start + stripe, rows)
    return grads
