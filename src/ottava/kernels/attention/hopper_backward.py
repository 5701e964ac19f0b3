"""Attention's backward pass for Hopper: the launches, and the plain Triton kernels before and after `hopper_keys`."""

import functools
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ottava.common.formats import ceil_div, round_up
from ottava.kernels.attention import pipeline
from ottava.kernels.attention.backward import load_lse
from ottava.kernels.attention.hopper_keys import backward_kernel
from ottava.kernels.attention.pipeline import origin, scratch_row
from ottava.kernels.attention.records import Call, Grads, Result, empty_grads
from ottava.kernels.attention.scores import Spec, keys_seen, load_heads, span_of, spec_of, store_heads
from ottava.kernels.device import hardware_of
from ottava.kernels.hopper import FAR, describe_matrix
from ottava.kernels.launch import Launch, strided

WORKSPACE = 2**31  # bytes of dS in one round, unless that would leave multiprocessors idle
NARROWEST_SLAB = 1024  # keys in one round, below which the partial sums of dQ cost more than dS
_SIZES = ["queries", "keys", "heads"]


@triton.jit
def _query_tile(table: tl.tensor, sizes: tl.tuple, COUNT: tl.constexpr, SPEC: tl.constexpr) -> tuple:
    """The program's sequence, head, first query, span and scratch row. The last queries, which see most, go first."""
    queries, keys, heads, step, pitch = sizes
    tile, blocks = tl.program_id(0) // heads, tl.cdiv(queries, 128) * (128 // COUNT)
    n, head, first = tile // blocks, tl.program_id(0) % heads, (blocks - 1 - tile % blocks) * COUNT
    span = span_of(table, n, queries, keys, SPEC)
    return n, head, first, span, head * pitch + scratch_row(n, span[0], step) + first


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
    """For every 64 queries: their log-sum-exps, then their values of `delta = sum(out * grad)`, and sums of zero."""
    n, head, first, span, row = _query_tile(table, (queries, keys, heads, step, pitch), 64, SPEC)
    if first // 128 * 128 < span[1]:
        i = tl.arange(0, 64)
        at, real = (n, span[0] + first + i, head), first + i < span[1]
        delta = load_heads(out, at, real, SPEC.value_dim, WIDTH).to(tl.float32)
        tl.store(stats + 2 * row + 64 + i, tl.sum(delta * load_heads(grad, at, real, SPEC.value_dim, WIDTH), 1))
        tl.store(stats + 2 * row + i, load_lse(lse, at, real))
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
    n, head, first, span, row = _query_tile(table, (queries, keys, heads, step, pitch), 64, SPEC)
    if first < span[1]:
        tile = tl.load(sums + row.to(tl.int64) * WIDTH + tl.arange(0, 64 * WIDTH)) * SPEC.plan.scale
        tile = tile.to(dq[0].dtype.element_ty).reshape(WIDTH // 8, 4, 8, 4, 2, 2).permute(1, 4, 2, 0, 3, 5)
        i, tile = first + tl.arange(0, 64), tile.reshape(64, WIDTH)
        store_heads(dq, (n, span[0] + i, head), i < span[1], SPEC.dim, tile.T if WIDTH == 64 else tile)


@triton.jit(do_not_specialize=[*_SIZES, "start", "stop", "slab_rows"])
def product_kernel(
    DS: tl.tensor_descriptor,
    K: tl.tensor_descriptor,
    places: tl.tuple,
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
    slab_rows: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    """`dS @ K` over the keys from `start` to `stop`. Queries that see keys of other rounds keep their sums in FP32."""
    n, head, first, span, row = _query_tile(table, (queries, keys, heads, step, pitch), 128, SPEC)
    low, high = keys_seen(span, first, 128)
    if tl.maximum(low, start) < tl.minimum(high, stop):
        k_at, seen = origin(places, n, head // SPEC.group, span[2], span[3]), tl.maximum(low // 64 * 64, start)
        acc = tl.zeros((128, 256), tl.float32)
        for key in range(seen, tl.minimum(high, stop), 64):
            block = K.load([FAR, k_at[0], k_at[1], k_at[2] + key, 0]).reshape(64, 256)
            acc = tl.dot(DS.load([row // 128 * slab_rows + key - seen, 0]).T, block, acc)
        i = first + tl.arange(0, 128)
        at, real = (n, span[0] + i, head), i < span[1]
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
                    channels = dq[0] + half * 128, dq[1], dq[2], dq[3], dq[4]
                    store_heads(channels, at, real, SPEC.dim - half * 128, part * SPEC.plan.scale)


@functools.cache
def _launches(spec: Spec, width: int) -> tuple[Launch, Launch, Launch]:
    """Before, the main kernel, and after."""
    after = Launch(finish_kernel, SPEC=spec, WIDTH=width, num_warps=8)
    if width == 256:
        after = Launch(product_kernel, SPEC=spec, num_warps=8, num_stages=4)
    before = Launch(prepare_kernel, SPEC=spec, WIDTH=width, num_warps=8)
    return before, Launch(backward_kernel, SPEC=spec, maxnreg=168), after


def _slabs(call: Call, row_bytes: int, processors: int) -> tuple[int, int]:
    """The keys of each sequence in one round, and the workspace's rows for 128 queries. It is linear in length."""
    keys, band = round_up(call.longest[1], 64), call.plan.band
    one_wave = 64 * processors * call.longest[1] * call.k.shape[-1] // call.k.numel()
    widest = round_up(max(WORKSPACE // row_bytes, NARROWEST_SLAB, one_wave), 64)
    if (window := round_up(band.behind + band.ahead + 128, 64) + 64) <= widest:
        return keys, min(keys, window)
    slab = round_up(ceil_div(keys, ceil_div(keys, widest)), 64)
    return slab, slab


def backward(call: Call, result: Result, grad: Tensor, for_bias: bool) -> Grads:
    (q, k, v), (queries, keys), width = call.heads(), call.longest, pipeline.width_of(call)
    grads, device, processors = (
        empty_grads(call, False, call.has_idle_tokens),
        q.device,
        hardware_of(q.device).processors,
    )
    out, grad, dq, dk, dv = map(call.by_sequence, (result.out, pipeline.aligned(grad), *grads[:3]))
    (count, _, heads, _), key_heads, (step, pitch) = q.shape, k.shape[2], pipeline.scratch_rows(call, q)
    before, main, after = _launches(spec_of(call), width)
    sizes, tiles = (call.table, queries, keys, heads, step, pitch), count * heads * ceil_div(queries, 128)

    stats, block = result.lse.new_empty(2 * heads * pitch), 128 if width < 256 else 64
    slab, rows = (keys, 0) if width < 256 else _slabs(call, 2 * heads * pitch, processors)
    sums: Any = stats.new_empty(heads * pitch * width // 256, 256) if width < 256 or slab < keys else None
    lse = strided(call.rows(result.lse))
    before(device, (2 * tiles,), strided(out), strided(grad), lse, stats, sums if width < 256 else None, *sizes)
    blocked = (q, 64, width), (k, block, width), (v, block, width), (grad, 64, width), (dk, 64, width), (dv, 64, width)
    tensors = describe_matrix(stats, 64, swizzled=False), *pipeline.described(*blocked)

    def run(work: Any, start: int) -> None:
        blocks = ceil_div(min(slab, keys - start), block)
        section = max(1, 2 * processors // blocks)  # about two waves: enough to balance, few enough to share L2
        schedule = queries, keys, key_heads, blocks, section, processors, step, pitch, start, rows
        main(device, (count * key_heads * blocks,), work, *tensors, call.table, *schedule)

    if width < 256:
        run(describe_matrix(sums, width // 8, 256, swizzled=False), 0)
        after(device, (2 * tiles,), sums, strided(dq), *sizes)
        return grads
    ds = q.new_empty(heads * pitch // 128 * rows, 128)
    factors = describe_matrix(ds, 64, 128, plain=True), *pipeline.heads(k, 64, 256, plain=True)
    for start in range(0, keys, slab):
        run(describe_matrix(ds, 64, 64), start)
        after(device, (tiles,), *factors, strided(dq), sums, *sizes, start, start + slab, rows)
    return grads
