"""Attention's backward pass for Hopper, in Gluon.

A program holds a tile of keys and values while a producer warp streams in the queries that see it, 64 at a time.
Up to 128 channels, each warpgroup owns 64 keys, and TMA adds dQ to an FP32 buffer, in no fixed order.
At 256, dK and dV of 64 keys fill the registers, so one warpgroup computes P and dV, the other dS and dK. Adding dQ
would cost 64 KB of atomics a step; instead 8 KB of dS go to a workspace, and a matrix product turns it into dQ.
"""

from typing import Any

from ottava.kernels import hopper
from ottava.kernels.attention.pipeline import (
    acquire,
    as_operand,
    banded,
    barriers,
    buffers,
    fill,
    make_ring,
    mma_layout,
    origin,
    phase,
    release,
    restaged,
    scratch_row,
    slot,
    stage,
    write_tile,
)
from ottava.kernels.attention.scores import LOG2E, queries_seeing, span_of
from ottava.kernels.hopper import Descriptor, Shared, gl, gluon, mbarrier

TILE = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))
# The registers of a TILE, placed so that each thread moves 16 bytes at a time without bank conflicts.
HANDOVER = gl.constexpr(
    gl.SharedLinearLayout(
        [[0, 1], [8, 0], [0, 2], [0, 4], [1, 0], [2, 0], [4, 0], [16, 0], [32, 0], [0, 8], [0, 16], [0, 32]]
    )
)

# A job is (sequence, key head, first key, span, steps, walk), and a walk is what steps take their queries from:
# (first query, way to the next, tiles of queries, scratch row of query 0 in the first head, scratch rows a head).


@gluon.jit
def _queries(job: gl.tuple, n: gl.tensor, SPEC: gl.constexpr) -> tuple:
    """The first query of step n, its scratch row, and its head within the group.

    Programs with windows share few queries, so they take one head at a time, or together they would overflow L2.
    """
    start, direction, tiles, row, pitch = job[5]
    if SPEC.looks_back:
        head = gl.umulhi(2 * n.to(gl.uint32), 0x7FFFFFFF // tiles.to(gl.uint32) + 1).to(gl.int32)  # n // tiles
        tile = n - head * tiles
    else:
        tile, head = (n.to(gl.uint32) // SPEC.group).to(gl.int32), (n.to(gl.uint32) % SPEC.group).to(gl.int32)
    query = start + tile * direction
    return query, row + head * pitch + query, head


@gluon.jit
def _key_origin(places: gl.tuple, job: gl.tuple) -> tuple:
    return origin(places, job[0], job[1], job[3][2], job[3][3])


@gluon.jit
def _produce(inputs: gl.tuple, rings: gl.tuple, job: gl.tuple, SPEC: gl.constexpr) -> None:
    Q, K, V, DO, STATS, places = inputs
    k_ring, v_ring, q_ring, do_ring, lses, deltas = rings
    sequence, key_head, first, span, steps, _ = job
    fill(k_ring, gl.to_tensor(0), K, _key_origin(places[1], job), first)
    fill(v_ring, gl.to_tensor(0), V, _key_origin(places[2], job), first)
    for n in range(steps):
        query, row, head = _queries(job, n, SPEC)
        head, i = key_head * SPEC.group + head, slot(q_ring, n)
        fill(q_ring, n, Q, origin(places[0], sequence, head, span[0], span[1]), query, 0, 256)
        hopper.tma_load(STATS, [2 * row], q_ring[1].index(i), lses.index(i))
        fill(do_ring, n, DO, origin(places[3], sequence, head, span[0], span[1]), query, 0, 256)
        hopper.tma_load(STATS, [2 * row + 64], do_ring[1].index(i), deltas.index(i))


@gluon.jit
def _product(left: Shared, right: Shared) -> Any:
    return hopper.mma(left, right, gl.zeros([64, 64], gl.float32, TILE), use_acc=False, is_async=True)


@gluon.jit
def _per_query(values: Shared, ring: gl.tuple, n: gl.tensor) -> gl.tensor:
    return values.index(slot(ring, n)).load(gl.SliceLayout(0, TILE))[None, :]


@gluon.jit
def _probabilities(
    s: gl.tensor, lse: gl.tensor, job: gl.tuple, n: gl.tensor, OFFSET: gl.constexpr, SPEC: gl.constexpr
) -> gl.tensor:
    """Scores are transposed: row r is key `first + OFFSET + r`. Queries that do not exist have an infinite `lse`."""
    first, span = job[2] + OFFSET, job[3]
    apart, keys = first - _queries(job, n, SPEC)[0], span[3] - first
    lowest, highest = apart - span[6], apart - span[5]
    edge = (lowest > -63) | (keys < 64)
    if SPEC.looks_back:
        edge |= highest < 63
    if edge:
        rows = gl.arange(0, 64, gl.SliceLayout(1, TILE))
        s = banded(s, gl.where(rows < keys, rows + lowest, 64), rows + highest, True, SPEC.looks_back)
    return gl.exp2(s * (SPEC.plan.scale * LOG2E) - lse)


@gluon.jit
def _wide_scores(held: gl.tensor, rest: Shared, other: Shared) -> Any:
    """A product over 256 columns whose first 128 are held in registers, to spare shared-memory bandwidth."""
    acc = _product(held, other.slice(0, 128, 1).permute((1, 0)))
    return hopper.mma(rest.slice(128, 128, 1), other.slice(128, 128, 1).permute((1, 0)), acc, is_async=True)


@gluon.jit
def _value_consumer(
    DV: Descriptor, places: gl.tuple, rings: gl.tuple, handover: gl.tuple, job: gl.tuple, SPEC: gl.constexpr
) -> None:
    k_ring, _, q_ring, do_ring, lses, _ = rings
    k, dv = acquire(k_ring, gl.to_tensor(0)), gl.zeros([64, 256], gl.float32, mma_layout(256))
    held = k.slice(0, 128, 1).load(gl.DotOperandLayout(0, TILE, 2))
    for n in range(job[4]):
        s, lse = _wide_scores(held, k, acquire(q_ring, n)), _per_query(lses, q_ring, n)
        p = _probabilities(hopper.mma_wait(0, [s]), lse, job, n, 0, SPEC)
        operand = as_operand(p, dv, DV.dtype)
        dv = hopper.mma(operand, acquire(do_ring, n), dv, is_async=True)
        mbarrier.wait(handover[2], n & 1 ^ 1)
        handover[0].store(p)
        hopper.hand_over()  # the other warpgroup frees the queries' stage, whose `lse` this one has read
        mbarrier.arrive(handover[1])
        dv, operand = hopper.mma_wait(0, [dv, operand])
        release(do_ring, n)
    write_tile(DV, _key_origin(places, job), job[2], 0, k, dv)
    hopper.tma_store_wait(0)


@gluon.jit
def _key_consumer(
    outputs: gl.tuple, rings: gl.tuple, handover: gl.tuple, job: gl.tuple, slab: gl.tuple, SPEC: gl.constexpr
) -> None:
    DK, places, DS, staging = outputs
    _, v_ring, q_ring, do_ring, _, deltas = rings
    v, dk = acquire(v_ring, gl.to_tensor(0)), gl.zeros([64, 256], gl.float32, mma_layout(256))
    held = v.slice(0, 128, 1).load(gl.DotOperandLayout(0, TILE, 2))
    for n in range(job[4]):
        dp, delta = _wide_scores(held, v, acquire(do_ring, n)), _per_query(deltas, do_ring, n)
        hopper.hand_over()  # `delta` lay in the stage
        dp = hopper.mma_wait(0, [dp]) - delta
        release(do_ring, n)
        mbarrier.wait(handover[1], n & 1)
        ds = as_operand(dp * handover[0].load(TILE), dk, DK.dtype)
        dk = hopper.mma(ds, acquire(q_ring, n), dk, is_async=True)
        mbarrier.arrive(handover[2])
        # Each block of 128 queries has `slab[1]` rows of the workspace: one for each key, from the first that it sees.
        query, row, _head = _queries(job, n, SPEC)
        seen = gl.maximum((query & -128) + job[3][5] & -64, slab[0])
        write_tile(DS, ((row >> 7) * slab[1] - seen, query & 64), job[2], 0, staging, ds)
        dk, ds = hopper.mma_wait(0, [dk, ds])
        release(q_ring, n)
    write_tile(DK, _key_origin(places, job), job[2], 0, v, dk * SPEC.plan.scale)
    hopper.tma_store_wait(0)


@gluon.jit
def _query_product(ds_ring: gl.tuple, n: gl.tensor, k: Shared, held: gl.tensor, HALF: gl.constexpr) -> Any:
    """A warpgroup's share of dQ: half the channels, or if there are only 64, the transpose of half the queries."""
    if k.shape[1] == 128:
        return _product(acquire(ds_ring, n).permute((1, 0)), k.slice(64 * HALF, 64, 1))
    else:
        zeros = gl.zeros([64, 32], gl.float32, mma_layout(32))
        return hopper.mma(held, acquire(ds_ring, n).slice(32 * HALF, 32, 1), zeros, use_acc=False, is_async=True)


@gluon.jit
def _add_dq(sums: gl.tuple, dq: gl.tensor, row: gl.tensor, HALF: gl.constexpr) -> None:
    """Adds a share of dQ to a buffer that is kept in register order."""
    DQ, staging = sums
    ROWS: gl.constexpr = staging.shape[0]
    stage(staging, dq.reshape([4, 2, 8, ROWS // 2, 4, 2]).permute(3, 0, 2, 4, 1, 5).reshape([ROWS, 256]))
    hopper.tma_add(DQ, [(row >> 6) * (2 * ROWS) + ROWS * HALF, 0], staging)


@gluon.jit
def _joint_step(
    shared: gl.tuple,
    job: gl.tuple,
    grads: gl.tuple,
    held: gl.tensor,
    n: gl.tensor,
    SPEC: gl.constexpr,
    HALF: gl.constexpr,
    LAGS: gl.constexpr,
) -> tuple:
    """dQ needs the dS of both warpgroups; it lags by one step, so that they need not run in lockstep."""
    rings, ds_ring, sums = shared
    k_ring, v_ring, q_ring, do_ring, lses, deltas = rings
    dk, dv = grads
    # n >> 30 is zero. At a constant address the wgmma descriptors are hoisted out of the loop, and spill.
    k, v, q, do = k_ring[0].index(n >> 30), v_ring[0].index(n >> 30), acquire(q_ring, n), acquire(do_ring, n)
    s, dp = _product(k.slice(64 * HALF, 64), q.permute((1, 0))), _product(v.slice(64 * HALF, 64), do.permute((1, 0)))
    p = _probabilities(hopper.mma_wait(1, [s]), _per_query(lses, q_ring, n), job, n, 64 * HALF, SPEC)
    delta = _per_query(deltas, do_ring, n)
    ds, p = as_operand(p * (hopper.mma_wait(0, [dp]) - delta), dk, k.dtype), as_operand(p, dv, k.dtype)
    if LAGS:
        dq = _query_product(ds_ring, n - 1, k, held, HALF)
    dv, dk = hopper.mma(p, do, dv, is_async=True), hopper.mma(ds, q, dk, is_async=True)
    mbarrier.wait(ds_ring[2].index(slot(ds_ring, n)), phase(ds_ring, n) ^ 1)
    ds_ring[0].index(slot(ds_ring, n)).slice(64 * HALF, 64).store(ds)
    hopper.hand_over()  # of dS to wgmma, and of the stages that held `lse` and `delta` to TMA
    mbarrier.arrive(ds_ring[1].index(slot(ds_ring, n)))
    if LAGS:
        dq = hopper.mma_wait(2, [dq])
        release(ds_ring, n - 1)
        _add_dq(sums, dq, _queries(job, n - 1, SPEC)[1], HALF)
    dk, dv, p, ds = hopper.mma_wait(0, [dk, dv, p, ds])
    release(do_ring, n)
    release(q_ring, n)
    return dk, dv


@gluon.jit
def _joint_consumer(outputs: gl.tuple, shared: gl.tuple, job: gl.tuple, SPEC: gl.constexpr, HALF: gl.constexpr) -> None:
    DK, DV, places = outputs
    rings, ds_ring, sums = shared
    k, steps = acquire(rings[0], gl.to_tensor(0)), job[4]
    WIDTH: gl.constexpr = k.shape[1]
    zeros = gl.zeros([64, WIDTH], gl.float32, mma_layout(WIDTH))
    held = k.permute((1, 0)).load(gl.DotOperandLayout(0, mma_layout(32), 2)) if WIDTH == 64 else 0
    acquire(rings[1], gl.to_tensor(0))
    grads = _joint_step(shared, job, (zeros, zeros), held, gl.to_tensor(0), SPEC, HALF, False)
    for n in range(1, steps):
        grads = _joint_step(shared, job, grads, held, n, SPEC, HALF, True)
    dq = hopper.mma_wait(0, [_query_product(ds_ring, steps - 1, k, held, HALF)])
    _add_dq(sums, dq, _queries(job, steps - 1, SPEC)[1], HALF)
    staging, first = restaged(sums[1], DK), job[2] + 64 * HALF
    write_tile(DK, _key_origin(places[4], job), first, 0, staging, grads[0] * SPEC.plan.scale)
    write_tile(DV, _key_origin(places[5], job), first, 0, staging, grads[1])
    hopper.tma_store_wait(0)


@gluon.jit
def _job(table: gl.tensor, sizes: gl.tuple, start: gl.tensor, KEYS: gl.constexpr, SPEC: gl.constexpr) -> tuple:
    """Key heads run a section at a time, longest tiles first. Waves sweep in alternating directions, to meet in L2."""
    queries, keys, key_heads, blocks, section, wave, step, pitch = sizes
    short = section - 1 - (gl.num_programs(0) // blocks - 1) % section  # the first: a short last one would leave a tail
    end = (gl.program_id(0) // blocks + short) // section * section + section - short
    done = gl.maximum(end - section, 0)
    pid, width = gl.program_id(0) - done * blocks, end - done
    head, first = done + pid % width, start + pid // width * KEYS
    sequence, key_head = head // key_heads, head % key_heads
    span = span_of(table, sequence, queries, keys, SPEC)
    low, high = queries_seeing(span, first, KEYS)
    GRAIN: gl.constexpr = 128 if KEYS == 64 else 64  # the workspace is read 128 queries at a time
    seen, low, high = high > low, low & -GRAIN, high + GRAIN - 1 & -GRAIN
    rising, row = pid // wave % 2 == 1, key_head * SPEC.group * pitch + scratch_row(sequence, span[0], step)
    walk = gl.where(rising, low, high - 64), gl.where(rising, 64, -64), (high - low) // 64, row, pitch
    return sequence, key_head, first, span, gl.where(seen, walk[2] * SPEC.group, 0), walk


@gluon.jit(do_not_specialize=["queries", "keys", "key_heads", "blocks", "section", "start", "slab_rows"])
def backward_kernel(
    WORK: Descriptor,
    STATS: Descriptor,
    Q: Descriptor,
    K: Descriptor,
    V: Descriptor,
    DO: Descriptor,
    DK: Descriptor,
    DV: Descriptor,
    places: gl.tuple,
    table: gl.tensor,
    queries: gl.tensor,
    keys: gl.tensor,
    key_heads: gl.tensor,
    blocks: gl.tensor,
    section: gl.tensor,
    wave: gl.tensor,
    step: gl.tensor,
    pitch: gl.tensor,
    start: gl.tensor,
    slab_rows: gl.tensor,
    SPEC: gl.constexpr,
) -> None:
    """Takes `blocks` tiles of each sequence's keys, from `start` on. WORK is the sums of dQ, or the workspace."""
    KEYS: gl.constexpr = K.block_type.shape[3]
    job = _job(table, (queries, keys, key_heads, blocks, section, wave, step, pitch), start, KEYS, SPEC)
    if job[4] > 0:
        lses = gl.allocate_shared_memory(gl.float32, [2, 64], STATS.layout)
        deltas = gl.allocate_shared_memory(gl.float32, [2, 64], STATS.layout)
        rings = make_ring(K, 1, 1), make_ring(V, 1, 1), make_ring(Q, 2, KEYS // 64), make_ring(DO, 2, 2), lses, deltas
        inputs = Q, K, V, DO, STATS, places
        if KEYS == 128:
            ds = gl.allocate_shared_memory(Q.dtype, [2, 128, 64], gl.NVMMASharedLayout(K.block_type.shape[4], 16))
            ds_ring, staging, outputs = (ds, barriers(2, 2), barriers(2, 2)), buffers(WORK, 2), (DK, DV, places)
            gl.warp_specialize(
                [
                    (
                        _joint_consumer,
                        (outputs, (rings, ds_ring, (WORK, staging.index(0))), job, SPEC, gl.constexpr(0)),
                    ),
                    (
                        _joint_consumer,
                        (outputs, (rings, ds_ring, (WORK, staging.index(1))), job, SPEC, gl.constexpr(1)),
                    ),
                    (_produce, (inputs, rings, job, SPEC)),
                ],
                [4, 1],
                [240, 24],
            )
        else:
            p = gl.allocate_shared_memory(gl.float32, [64, 64], HANDOVER)
            handover, staging = (p, barriers(1, 1).index(0), barriers(1, 1).index(0)), buffers(WORK, 1).index(0)
            gl.warp_specialize(
                [
                    (_value_consumer, (DV, places[5], rings, handover, job, SPEC)),
                    (_key_consumer, ((DK, places[4], WORK, staging), rings, handover, job, (start, slab_rows), SPEC)),
                    (_produce, (inputs, rings, job, SPEC)),
                ],
                [4, 1],
                [240, 24],
            )
