"""Attention's forward pass for Hopper, in Gluon.

One persistent program runs on each multiprocessor. A producer warp streams keys and values; two consumer warpgroups
own 64 queries each, and take the softmax of one block while the tensor cores multiply the last by its values.
"""

import functools
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ottava.common.formats import ceil_div
from ottava.kernels import hopper
from ottava.kernels.attention import pipeline
from ottava.kernels.attention.pipeline import (
    acquire,
    as_operand,
    banded,
    buffers,
    fill,
    interleaved,
    make_ring,
    mma_layout,
    origin,
    release,
    scratch_row,
    slot,
    take,
    write_tile,
)
from ottava.kernels.attention.records import Call, Result, empty_result
from ottava.kernels.attention.scores import (
    FLOOR,
    INF,
    LIFT,
    LOG2E,
    Spec,
    keys_seen,
    load_heads,
    pointers,
    span_of,
    spec_of,
)
from ottava.kernels.device import hardware_of
from ottava.kernels.hopper import Descriptor, Shared, gl, gluon
from ottava.kernels.launch import Launch, strided


@gluon.jit
def _tile_number(wave: gl.tensor) -> gl.tensor:
    """Waves are dealt in alternating directions, which evens out tiles of falling length."""
    pid, programs = gl.program_id(0), gl.num_programs(0)
    return wave * programs + gl.where(wave % 2 == 0, pid, programs - 1 - pid)


@gluon.jit
def _waves(tiles: gl.tensor) -> gl.tensor:
    last = tiles // gl.num_programs(0)
    return last + (_tile_number(last) < tiles).to(gl.int32)


@gluon.jit
def _locate(wave: gl.tensor, table: gl.tensor, sizes: gl.tuple, KEYS: gl.constexpr, SPEC: gl.constexpr) -> tuple:
    """Sequence, head, span, first query, last block's first key, and blocks. Heads run a section at a time."""
    _, queries, keys, heads, section, _ = sizes
    tile, blocks = _tile_number(wave), (queries + 127) // 128
    part, rest = tile // (section * blocks), tile % (section * blocks)
    head, first = part * section + rest % section, (blocks - 1 - rest // section) * 128
    span = span_of(table, head // heads, queries, keys, SPEC)
    start, end = keys_seen(span, first, 128)
    steps = end - start
    if SPEC.fp8:  # the transposed values come in whole blocks
        steps, start = gl.where(steps > 0, end - start // KEYS * KEYS, 0), start // KEYS * KEYS
    steps = (steps + KEYS - 1) // KEYS
    return head // heads, head % heads, span, first, start + (steps - 1) * KEYS, steps


@gluon.jit
def _fill_value(ring: gl.tuple, n: gl.tensor, V: Descriptor, at: gl.tuple, key: gl.tensor) -> None:
    if V.dtype.is_fp8():
        fill(ring, n, V, at, 0, key)
    else:
        fill(ring, n, V, at, key)


@gluon.jit
def _produce(inputs: gl.tuple, rings: gl.tuple, table: gl.tensor, sizes: gl.tuple, SPEC: gl.constexpr) -> None:
    Q, K, V, places = inputs
    q_rings, k_ring, v_ring = rings
    KEYS: gl.constexpr = k_ring[0].shape[1]
    n, done = 0, 0
    for wave in range(_waves(sizes[0])):
        sequence, head, span, first, key, steps = _locate(wave, table, sizes, KEYS, SPEC)
        if steps > 0:
            k_at = origin(places[1], sequence, head // SPEC.group, span[2], span[3])
            if SPEC.fp8:
                v_at = head // SPEC.group * v_ring[0].shape[1], scratch_row(sequence, span[2], sizes[5])
            else:
                v_at = origin(places[3], sequence, head // SPEC.group, span[2], span[3])
            fill(k_ring, n, K, k_at, key)
            for half in gl.static_range(2):
                fill(q_rings[half], done, Q, origin(places[0], sequence, head, span[0], span[1]), first + 64 * half)
            for _ in range(steps - 1):
                fill(k_ring, n + 1, K, k_at, key - KEYS)
                _fill_value(v_ring, n, V, v_at, key)
                key -= KEYS
                n += 1
            _fill_value(v_ring, n, V, v_at, key)
            n += 1
            done += 1


@gluon.jit
def _masked(s: gl.tensor, reach: gl.tuple, key: gl.tensor, SPEC: gl.constexpr) -> gl.tensor:
    """`reach` has the lowest and highest key that the first query would see, and the last key that there is."""
    lowest, highest, last = reach[0] - key, reach[1] - key, reach[2] - key
    edge = gl.minimum(highest, last) < s.shape[1] - 1
    if SPEC.looks_back:
        edge |= lowest > -63
    if edge:
        rows = gl.arange(0, 64, gl.SliceLayout(1, s.type.layout))
        s = banded(s, rows + lowest, gl.minimum(rows + highest, last), SPEC.looks_back, True)
    return s


@gluon.jit
def _spread(row_values: gl.tensor, like: gl.tensor) -> gl.tensor:
    return gl.convert_layout(row_values, gl.SliceLayout(1, like.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def _thread_sums(p: gl.tensor) -> gl.tensor:
    """Each thread sums only the columns it holds; the four threads of a row meet once, after the last block."""
    return gl.sum(gl.sum(p.reshape([64, p.shape[1] // 8, 4, 2]), 3), 1)


@gluon.jit
def _softmax_step(
    s: gl.tensor, peak: gl.tensor, total: gl.tensor, scale: gl.tensor, SPEC: gl.constexpr, HALF: gl.constexpr = None
) -> tuple:
    """Given their `HALF`, the warpgroups pass a turn here, which staggers their exponentials."""
    risen = gl.maximum(peak, gl.max(s, 1) * scale)
    if HALF is not None:
        hopper.named_barrier("sync", 8 + HALF)
    if SPEC.fp8:
        p = gl.exp2(s * scale[:, None] - (risen - LIFT)[:, None])
    else:
        p = gl.exp2(s * scale - risen[:, None])
    decay = gl.exp2(peak - risen)
    if HALF is not None:
        hopper.named_barrier("arrive", 9 - HALF)
    partial = _thread_sums(p)
    return p, risen, partial + total * _spread(decay, partial), decay


@gluon.jit
def _scores(q: gl.tensor, ring: gl.tuple, n: gl.tensor, ASYNC: gl.constexpr) -> gl.tensor:
    KEYS: gl.constexpr = ring[0].shape[1]
    blank = gl.zeros([64, KEYS], gl.float32, mma_layout(KEYS, q.dtype.primitive_bitwidth))
    return hopper.mma(q, ring[0].index(slot(ring, n)).permute((1, 0)), blank, use_acc=False, is_async=ASYNC)


@gluon.jit
def _step(
    job: gl.tuple,
    rings: gl.tuple,
    n: gl.tensor,
    key: gl.tensor,
    state: gl.tuple,
    SPEC: gl.constexpr,
    HALF: gl.constexpr,
) -> tuple:
    """Scores key block n + 1 and, behind its softmax, adds value block n. The warpgroups take turns to multiply."""
    q, scale, reach = job
    _, k_ring, v_ring = rings
    p, o, peak, total, decay = state
    acquire(k_ring, n + 1)
    hopper.named_barrier("sync", 8 + HALF)
    s = _scores(q, k_ring, n + 1, True)
    o *= _spread(decay, o)
    o = hopper.mma(p, acquire(v_ring, n), o, is_async=True)
    hopper.named_barrier("arrive", 9 - HALF)
    s = hopper.mma_wait(1, [s])
    release(k_ring, n + 1)
    s, peak, total, decay = _softmax_step(_masked(s, reach, key, SPEC), peak, total, scale, SPEC)
    acquire(v_ring, n)  # passes at once, but ends the basic block: ptxas would hoist the wait above the softmax
    o, p, s = hopper.mma_wait(0, [o, p, s])
    release(v_ring, n)
    return as_operand(s, o, q.dtype), o, peak, total, decay


@gluon.jit
def _sweep(job: gl.tuple, rings: gl.tuple, walk: gl.tuple, SPEC: gl.constexpr, HALF: gl.constexpr) -> tuple:
    """One tile of 16-bit queries against its keys. Gives the output in parts of at most 128 channels, and its sums."""
    q, scale, reach = job
    q_rings, k_ring, v_ring = rings
    n, key, steps, done, peak = walk
    WIDTH: gl.constexpr = q.shape[1]
    acquire(k_ring, n)
    s, o = _scores(q, k_ring, n, False), gl.zeros([64, WIDTH], gl.float32, mma_layout(WIDTH))
    release(k_ring, n)
    s, peak, total, decay = _softmax_step(_masked(s, reach, key, SPEC), peak, 0.0, scale, SPEC)
    state = as_operand(s, o, q.dtype), o, peak, total, decay
    for _ in range(steps - 1):
        key -= k_ring[0].shape[1]
        state = _step(job, rings, n, key, state, SPEC, HALF)
        n += 1
    if WIDTH > 128:
        release(q_rings[HALF], done)
    p, o, peak, total, decay = state
    o = hopper.mma(p, acquire(v_ring, n), o * _spread(decay, o))
    release(v_ring, n)
    return (o,) if WIDTH <= 128 else o.reshape([64, 2, 128]).permute(0, 2, 1).split(), peak, total


@gluon.jit
def _promoted(o: gl.tensor, decay: gl.tensor, p: gl.tensor, values: Shared) -> gl.tensor:
    product = hopper.mma(p, values.permute((1, 0)), gl.zeros_like(o), use_acc=False)
    return hopper.pinned_fma(o, _spread(decay, o), product)


@gluon.jit
def _sweep_fp8(job: gl.tuple, rings: gl.tuple, walk: gl.tuple, SPEC: gl.constexpr, HALF: gl.constexpr) -> tuple:
    """The same in FP8, whose tensor cores keep 14 bits of a sum and so would drop most keys of a long sequence.

    Each block's product starts afresh, in the registers of its scores. The warpgroups take turns at the softmax.
    """
    q, scale, reach = job
    q_rings, k_ring, v_ring = rings
    n, key, steps, done, peak = walk
    PART: gl.constexpr = min(q.shape[1], 128)
    left = gl.zeros([64, PART], gl.float32, mma_layout(PART, 8))
    right, total = left, _thread_sums(gl.zeros([64, 128], gl.float32, mma_layout(128, 8)))
    for _ in range(steps):
        acquire(k_ring, n)
        s = _scores(q, k_ring, n, False)
        release(k_ring, n)
        hopper.named_barrier("sync", 8 + HALF)
        s, peak, total, decay = _softmax_step(_masked(s, reach, key, SPEC), peak, total, scale, SPEC)
        p, values = as_operand(s, left, q.dtype), acquire(v_ring, n)
        hopper.named_barrier("arrive", 9 - HALF)
        left = _promoted(left, decay, p, values.slice(0, PART))
        if q.shape[1] > 128:
            right = _promoted(right, decay, p, values.slice(128, 128))
        release(v_ring, n)
        key -= 128
        n += 1
    release(q_rings[HALF], done)
    return (left, right) if q.shape[1] > 128 else (left,), peak, total


@gluon.jit
def _sweep_narrow_fp8(job: gl.tuple, rings: gl.tuple, walk: gl.tuple, SPEC: gl.constexpr, HALF: gl.constexpr) -> tuple:
    """With 64 channels the exponentials set the pace, and a fresh product has room to wait behind the next softmax."""
    q, scale, reach = job
    q_rings, k_ring, v_ring = rings
    n, key, steps, done, peak = walk
    acquire(k_ring, n)
    s, o = _scores(q, k_ring, n, False), gl.zeros([64, 64], gl.float32, mma_layout(64, 8))
    release(k_ring, n)
    p, peak, total, decay = _softmax_step(_masked(s, reach, key, SPEC), peak, 0.0, scale, SPEC, HALF)
    for _ in range(steps - 1):
        key -= 128
        acquire(k_ring, n + 1)
        codes, values, owed = as_operand(p, o, q.dtype), acquire(v_ring, n).permute((1, 0)), decay
        scores = _scores(q, k_ring, n + 1, True)
        product = hopper.mma(codes, values, gl.zeros_like(o), use_acc=False, is_async=True)
        scores = hopper.mma_wait(1, [scores])
        release(k_ring, n + 1)
        p, peak, total, decay = _softmax_step(_masked(scores, reach, key, SPEC), peak, total, scale, SPEC, HALF)
        acquire(v_ring, n)  # ends the basic block, as in `_step`
        product, p = hopper.mma_wait(0, [product, p])
        release(v_ring, n)
        o = hopper.pinned_fma(o, _spread(owed, o), product)
        n += 1
    release(q_rings[HALF], done)
    o = _promoted(o, decay, as_operand(p, o, q.dtype), acquire(v_ring, n))
    release(v_ring, n)
    return (o,), peak, total


@gluon.jit
def _finish(
    outputs: gl.tuple,
    staging: Shared,
    at: gl.tuple,
    state: gl.tuple,
    unit: gl.tensor,
    SPEC: gl.constexpr,
) -> None:
    OUT, places, statistics = outputs
    sequence, head, span, first = at
    parts, peak, total = state
    total = gl.convert_layout(gl.sum(total, 1), peak.type.layout, True)
    rows = gl.arange(0, 64, peak.type.layout) + first
    lse = (peak + gl.log2(total) - (LIFT if SPEC.fp8 else 0)) / LOG2E
    gl.store(pointers(statistics[0], sequence, span[0] + rows, head), lse, rows < span[1])
    if len(statistics) > 1:
        peak = gl.where(total == 0, -INF, peak / LOG2E)
        gl.store(pointers(statistics[1], sequence, span[0] + rows, head), peak, rows < span[1])
    place, factor = origin(places, sequence, head, span[0], span[1]), gl.where(total == 0, 0.0, unit / total)
    for i in gl.static_range(len(parts)):
        write_tile(OUT, place, first, 128 * i, staging, parts[i] * _spread(factor, parts[i]))


@gluon.jit
def _consume(
    outputs: gl.tuple,
    rings: gl.tuple,
    staging: Shared,
    table: gl.tensor,
    scales: gl.tuple,
    sizes: gl.tuple,
    SPEC: gl.constexpr,
    HALF: gl.constexpr,
) -> None:
    q_ring, k_ring = rings[0][HALF], rings[1]
    KEYS: gl.constexpr = k_ring[0].shape[1]
    WIDTH: gl.constexpr = k_ring[0].shape[2]
    BITS: gl.constexpr = k_ring[0].dtype.primitive_bitwidth
    SCORES: gl.constexpr = mma_layout(KEYS, BITS)
    if HALF == 1:
        hopper.named_barrier("arrive", 8)
    n, done = 0, 0
    for wave in range(_waves(sizes[0])):
        sequence, head, span, first, key, steps = _locate(wave, table, sizes, KEYS, SPEC)
        if steps > 0:
            first += 64 * HALF
            scale, unit, reach = SPEC.plan.scale * LOG2E, 1.0, (first + span[5], first + span[6], span[3] - 1)
            if SPEC.fp8:
                rows = first + gl.arange(0, 64, gl.SliceLayout(1, SCORES))
                scale *= gl.load(pointers(scales[1], sequence, span[2], head // SPEC.group))
                scale *= gl.load(pointers(scales[0], sequence, span[0] + rows, head), rows < span[1], other=1.0)
                unit = gl.load(pointers(scales[2], sequence, span[2], head // SPEC.group))
            if WIDTH <= 128 and not SPEC.fp8:  # ptxas would overwrite FP8 queries in registers with the probabilities
                q = take(q_ring, done, gl.DotOperandLayout(0, SCORES, 32 // BITS))
            else:
                q = acquire(q_ring, done)
            walk = n, key, steps, done, gl.full([64], FLOOR, gl.float32, gl.SliceLayout(1, SCORES))
            if SPEC.fp8 and WIDTH == 64:
                state = _sweep_narrow_fp8((q, scale, reach), rings, walk, SPEC, HALF)
            elif SPEC.fp8:
                state = _sweep_fp8((q, scale, reach), rings, walk, SPEC, HALF)
            else:
                state = _sweep((q, scale, reach), rings, walk, SPEC, HALF)
            _finish(outputs, staging, (sequence, head, span, first), state, unit, SPEC)
            n += steps
            done += 1
    hopper.tma_store_wait(0)


@gluon.jit(do_not_specialize=["tiles", "queries", "keys", "heads", "section", "step"])
def forward_kernel(
    V: Descriptor,
    Q: Descriptor,
    K: Descriptor,
    OUT: Descriptor,
    places: gl.tuple,
    statistics: gl.tuple,
    table: gl.tensor,
    scales: gl.tuple,
    tiles: gl.tensor,
    queries: gl.tensor,
    keys: gl.tensor,
    heads: gl.tensor,
    section: gl.tensor,
    step: gl.tensor,
    SPEC: gl.constexpr,
) -> None:
    sizes, outputs = (tiles, queries, keys, heads, section, step), (OUT, places[2], statistics)
    rings = (make_ring(Q, 1, 1), make_ring(Q, 1, 1)), make_ring(K, 2, 2), make_ring(V, 2, 2)
    staging = buffers(OUT, 2)
    gl.warp_specialize(
        [
            (_consume, (outputs, rings, staging.index(0), table, scales, sizes, SPEC, gl.constexpr(0))),
            (_consume, (outputs, rings, staging.index(1), table, scales, sizes, SPEC, gl.constexpr(1))),
            (_produce, ((Q, K, V, places), rings, table, sizes, SPEC)),
        ],
        [4, 1],
        [240, 24],
    )


@triton.jit(do_not_specialize=["keys", "step"])
def transpose_kernel(
    v: tl.tuple,
    target: tl.tuple,
    table: tl.tensor,
    keys: tl.tensor,
    step: tl.tensor,
    SPEC: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """FP8 products contract over contiguous elements only, so values go to `[heads * WIDTH, scratch rows]`."""
    n, first = tl.program_id(0) // tl.cdiv(keys, 128), tl.program_id(0) % tl.cdiv(keys, 128) * 128
    span, head, j = span_of(table, n, keys, keys, SPEC), tl.program_id(1), first + tl.arange(0, 128)
    if first < span[3]:
        tile = load_heads(v, (n, span[2] + j, head), j < span[3], SPEC.value_dim, WIDTH)
        channel = (head * WIDTH + tl.arange(0, WIDTH)).to(tl.int64)[:, None]
        column = tl.multiple_of(scratch_row(n, span[2], step), 128) + j[None, :]
        tl.store(target[0] + channel * target[1] + column, interleaved(tile.T))


@functools.cache
def _launches(spec: Spec, width: int) -> tuple[Launch, Launch]:
    return Launch(forward_kernel, SPEC=spec, maxnreg=168), Launch(transpose_kernel, SPEC=spec, WIDTH=width)


def _transposed(call: Call, v: Tensor, width: int, launch: Launch) -> tuple[Any, int]:
    (step, rows), keys = pipeline.scratch_rows(call, v), call.longest[1]
    target = v.new_empty(v.shape[2] * width, rows)
    launch(v.device, (len(v) * ceil_div(keys, 128), v.shape[2]), strided(v), strided(target), call.table, keys, step)
    return hopper.describe_matrix(target, width, 128), step


def forward(call: Call) -> Result:
    (q, k, v), (queries, keys), width = call.heads(), call.longest, pipeline.width_of(call)
    result, (launch, transpose) = empty_result(call, call.has_idle_tokens), _launches(spec_of(call), width)
    block, (count, _, heads, _) = 64 if width == 256 and call.scales is None else 128, q.shape
    *tensors, places = pipeline.described(
        (q, 64, width), (k, block, width), (call.by_sequence(result.out), 64, min(width, 128))
    )
    if call.scales is None:
        (values, strides), step = pipeline.heads(v, block, width), 0
    else:
        (values, step), strides = _transposed(call, v, width, transpose), (0, 0)
    # A section of heads runs at once, to even out the load, but the keys of very many would overflow L2.
    together = count if call.sequences is None and count * k.shape[2] <= 16 else 1
    section, tiles = together * heads if k.shape[2] <= 16 else 1, count * heads * ceil_div(queries, 128)
    launch(
        q.device,
        (min(tiles, hardware_of(q.device).processors),),
        values,
        *tensors,
        (*places, strides),
        tuple([strided(call.rows(x)) for x in result[1:] if x is not None]),
        call.table,
        call.scales and tuple([strided(call.by_sequence(scale)) for scale in call.scales[:3]]),
        *(tiles, queries, keys, heads, section, step),
    )
    return result
