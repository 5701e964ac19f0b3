"""The consumer warpgroups of `hopper_keys`, which describes their roles and their shared memory.

Each step takes 64 queries Q and the gradient dO of their outputs. Tiles of scores are `[64 keys, 64 queries]`:

    P  = exp2(K @ Q.T * scale - lse)      dV += P @ dO
    dS = P * (V @ dO.T - delta)           dK += dS @ Q        dQ += dS.T @ K

dK and dQ are multiplied by the softmax's scale at the end. A softcap multiplies dS by its derivative. Dropout
takes from the P of dV, and from the P that multiplies `V @ dO.T`.
"""

from typing import Any, NamedTuple

from ottava.kernels.attention.dropout import as_signed, score_grads, signed_grads
from ottava.kernels.attention.hopper_layouts import (
    Heads,
    Origin,
    as_operand,
    banded,
    dropped,
    key_origin,
    mma_layout,
    positions,
)
from ottava.kernels.attention.scores import LOG2E, HeadTerms, SequenceSpan, cap_slope, capped, head_terms, with_alibi
from ottava.kernels.sm90 import hopper, pipeline
from ottava.kernels.sm90.hopper import Descriptor, Shared, gl, gluon
from ottava.kernels.sm90.pipeline import Ring, acquire, release, stage_of, write_tile

SCORES = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))
PER_QUERY = gl.constexpr(gl.SliceLayout(0, SCORES.value))
# A tile of `SCORES` in shared memory, placed so that each thread moves 16 bytes at a time without bank conflicts.
P_LAYOUT = gl.constexpr(
    gl.SharedLinearLayout(
        [[0, 1], [8, 0], [0, 2], [0, 4], [1, 0], [2, 0], [4, 0], [16, 0], [32, 0], [0, 8], [0, 16], [0, 32]]
    )
)


class Walk(NamedTuple):
    """The tiles of 64 queries that see a tile of keys, in each head of its group."""

    start: gl.tensor  # the first query of the first tile to take
    direction: gl.tensor  # 64 or -64, to the next
    tiles: gl.tensor  # in one head
    row: gl.tensor  # the scratch row of query 0 in the group's first head
    pitch: gl.tensor  # scratch rows of one head


class Job(NamedTuple):
    """The tile of keys that a program holds."""

    sequence: gl.tensor
    key_head: gl.tensor
    key: gl.tensor  # its first
    span: SequenceSpan
    steps: gl.tensor
    walk: Walk


class Step(NamedTuple):
    """One tile of queries."""

    query: gl.tensor  # its first
    row: gl.tensor  # the scratch row of that
    head: gl.tensor  # within the group


class Rings(NamedTuple):
    """What the producer loads. Item n of `q` and `do` is that of step n."""

    k: Ring
    v: Ring
    q: Ring
    do: Ring
    lses: Shared  # `[2, 64]`, part of the stages of `q`
    deltas: Shared  # `[2, 64]`, part of the stages of `do`


class Outputs(NamedTuple):
    dk: Heads
    dv: Heads
    work: Descriptor  # the FP32 sums of dQ, or at 256 channels the workspace for dS


class Stripe(NamedTuple):
    """The keys of this round. Every 128 queries have `rows` rows of the workspace, from the first key that they see."""

    start: gl.tensor
    rows: gl.tensor


class Probabilities(NamedTuple):
    """One step's P."""

    p: gl.tensor
    kept: gl.tensor  # `p` after dropout
    slope: gl.tensor  # the derivative of the softcap, or 1


class KeyGrads(NamedTuple):
    """The FP32 sums `[64, width]` of a warpgroup's keys."""

    dk: gl.tensor
    dv: gl.tensor


@gluon.jit
def step_of(job: Job, n: gl.tensor, SPEC: gl.constexpr) -> Step:
    """The queries of step `n`.

    Programs with windows share few queries, so they take one head at a time, or together they would overflow L2.
    """
    walk = job.walk
    if SPEC.looks_back:
        head = gl.umulhi(2 * n.to(gl.uint32), 0x7FFFFFFF // walk.tiles.to(gl.uint32) + 1).to(gl.int32)  # n // tiles
        tile = n - head * walk.tiles
    else:
        tile, head = (n.to(gl.uint32) // SPEC.group).to(gl.int32), (n.to(gl.uint32) % SPEC.group).to(gl.int32)
    query = walk.start + tile * walk.direction
    return Step(query, walk.row + head * walk.pitch + query, head)


@gluon.jit
def tile_origin(x: Heads, job: Job) -> Origin:
    """The first token of the job's sequence and head, in keys, values or their gradients."""
    return key_origin(x, job.sequence, job.key_head, job.span)


@gluon.jit
def _product(left: "gl.tensor | Shared", right: Shared) -> Any:
    """The `[64, 64]` product `left @ right`, in flight."""
    return hopper.mma(left, right, gl.zeros([64, 64], gl.float32, SCORES), use_acc=False, is_async=True)


@gluon.jit
def _step_terms(by_head: gl.tuple, job: Job, n: gl.tensor, SPEC: gl.constexpr) -> HeadTerms:
    """The terms of step `n`'s head. Loading them afresh, behind a product in flight, spares registers."""
    return head_terms(by_head, job.sequence, job.key_head * SPEC.group + step_of(job, n, SPEC).head, SPEC)


@gluon.jit
def _probabilities(
    s: gl.tensor, lse: gl.tensor, own: HeadTerms, job: Job, n: gl.tensor, OFFSET: gl.constexpr, SPEC: gl.constexpr
) -> Probabilities:
    """P of step `n`, from the products `s` of the job's keys from `OFFSET` on. Missing queries have `lse` = inf."""
    first, span = job.key + OFFSET, job.span
    query = step_of(job, n, SPEC).query
    if SPEC.plan.softcap > 0:
        s = capped(s, SPEC, hopper.reciprocal)
    apart, keys = first - query, span.keys - first
    lowest, highest = apart - span.highest, apart - span.lowest
    edge = (lowest > -63) | (keys < 64)
    if SPEC.looks_back:
        edge |= highest < 63
    if edge:
        rows = gl.arange(0, 64, gl.SliceLayout(1, SCORES))
        s = banded(s, gl.where(rows < keys, rows + lowest, 64), rows + highest, True, SPEC.looks_back)
    z = s if SPEC.plan.softcap > 0 else s * (SPEC.plan.scale * LOG2E)
    j, i = positions(s, first, query)
    if SPEC.proportional:  # n >> 30 is zero. Part of the keys' hashes would be hoisted out of the loop, and spill
        j = hopper.opaque(j + (n >> 30))
    p = gl.exp2(with_alibi(z, own, i + span.diagonal, j, SPEC) - lse)
    return Probabilities(p, dropped(p, own.seeds, i, j, SPEC), cap_slope(z, SPEC))


@gluon.jit
def _operand(x: gl.tensor, acc: gl.tensor, DTYPE: gl.constexpr, SPEC: gl.constexpr) -> gl.tensor:
    """`as_operand`. With dropout it is rounded here and now, since there is no room to keep it in FP32."""
    operand = as_operand(x, acc, DTYPE)
    return hopper.pinned(operand) if SPEC.plan.dropout > 0 else operand


# Heads of 256 channels.


@gluon.jit
def _wide_product(held: gl.tensor, left: Shared, right: Shared) -> Any:
    """`left @ right.T` in flight. The first 128 columns of `left` are `held` in registers, to spare shared memory."""
    acc = _product(held, right.slice(0, 128, 1).permute((1, 0)))
    return hopper.mma(left.slice(128, 128, 1), right.slice(128, 128, 1).permute((1, 0)), acc, is_async=True)


@gluon.jit
def value_consumer(
    outputs: Outputs, rings: Rings, p_ring: Ring, job: Job, by_head: gl.tuple, SPEC: gl.constexpr
) -> None:
    """Publish each step's P, and write dV. What it publishes has the softcap's derivative, and dropout as a sign."""
    k, dv = acquire(rings.k, 0), gl.zeros([64, 256], gl.float32, mma_layout(256))
    held = pipeline.peek(k.slice(0, 128, 1), gl.DotOperandLayout(0, SCORES, 2))
    for n in range(job.steps):
        s = _wide_product(held, k, acquire(rings.q, n))
        lse = pipeline.read_before_publish(rings.lses.index(stage_of(rings.q, n)), PER_QUERY)[None, :]
        own = _step_terms(by_head, job, n, SPEC)
        p, kept, slope = _probabilities(hopper.mma_wait(0, [s]), lse, own, job, n, 0, SPEC)
        p, operand = as_signed(p, kept, SPEC) * slope, _operand(kept, dv, k.dtype, SPEC)
        dv = hopper.mma(operand, acquire(rings.do, n), dv, is_async=True)
        pipeline.publish(p_ring, n, p)  # after which the key consumer releases the queries
        dv, operand = hopper.mma_wait(0, [dv, operand])
        release(rings.do, n)
    write_tile(outputs.dv.desc, tile_origin(outputs.dv, job), job.key, 0, k, dv)
    pipeline.drain()


@gluon.jit
def key_consumer(
    outputs: Outputs, staging: Shared, rings: Rings, p_ring: Ring, job: Job, stripe: Stripe, SPEC: gl.constexpr
) -> None:
    """Write each step's dS to the workspace, and write dK."""
    v, dk = acquire(rings.v, 0), gl.zeros([64, 256], gl.float32, mma_layout(256))
    held = pipeline.peek(v.slice(0, 128, 1), gl.DotOperandLayout(0, SCORES, 2))
    for n in range(job.steps):
        dp = _wide_product(held, v, acquire(rings.do, n))
        delta = pipeline.read(rings.deltas.index(stage_of(rings.do, n)), PER_QUERY)[None, :]
        excess = hopper.mma_wait(0, [dp]) - delta
        release(rings.do, n)
        ds = as_operand(signed_grads(pipeline.peek(acquire(p_ring, n), SCORES), excess, delta, SPEC), dk, v.dtype)
        dk = hopper.mma(ds, acquire(rings.q, n), dk, is_async=True)
        release(p_ring, n)
        step = step_of(job, n, SPEC)
        first_seen = gl.maximum((step.query & -128) + job.span.lowest & -64, stripe.start)
        write_tile(outputs.work, ((step.row >> 7) * stripe.rows - first_seen, step.query & 64), job.key, 0, staging, ds)
        dk, ds = hopper.mma_wait(0, [dk, ds])
        release(rings.q, n)
    write_tile(outputs.dk.desc, tile_origin(outputs.dk, job), job.key, 0, v, dk * SPEC.plan.scale)
    pipeline.drain()


# Heads of up to 128 channels.


@gluon.jit
def _query_product(ds_ring: Ring, n: gl.tensor, k: Shared, held: gl.tensor, SIDE: gl.constexpr) -> Any:
    """A warpgroup's share of step `n`'s dQ, in flight.

    That is `[64 queries, 64 channels]`; or if there are only 64 channels, `[64 channels, 32 queries]`, for which the
    transposed keys are `held` in registers.
    """
    if k.shape[1] == 128:
        return _product(acquire(ds_ring, n).permute((1, 0)), k.slice(64 * SIDE, 64, 1))
    else:
        zeros = gl.zeros([64, 32], gl.float32, mma_layout(32))
        return hopper.mma(held, acquire(ds_ring, n).slice(32 * SIDE, 32, 1), zeros, use_acc=False, is_async=True)


@gluon.jit
def _add_dq(sums: Descriptor, staging: Shared, dq: gl.tensor, row: gl.tensor, SIDE: gl.constexpr) -> None:
    """Add a share of dQ to the sums of the 64 queries at scratch row `row`, which are kept in register order."""
    ROWS: gl.constexpr = staging.shape[0]
    pipeline.deposit(staging, dq.reshape([4, 2, 8, ROWS // 2, 4, 2]).permute(3, 0, 2, 4, 1, 5).reshape([ROWS, 256]))
    pipeline.add(sums, [(row >> 6) * (2 * ROWS) + ROWS * SIDE, 0], staging)


@gluon.jit
def _joint_step(
    sums: Descriptor,
    rings: Rings,
    ds_ring: Ring,
    staging: Shared,
    job: Job,
    by_head: gl.tuple,
    grads: KeyGrads,
    held: gl.tensor,
    n: gl.tensor,
    SPEC: gl.constexpr,
    SIDE: gl.constexpr,
    FIRST: gl.constexpr,
) -> KeyGrads:
    """`grads` with step `n` added. dQ needs the dS of both warpgroups, so it lags one step: they need not keep pace."""
    # n >> 30 is zero. At a constant address the wgmma descriptors are hoisted out of the loop, and spill.
    k, v = rings.k.buffers.index(n >> 30), rings.v.buffers.index(n >> 30)
    q, do = acquire(rings.q, n), acquire(rings.do, n)
    s, dp = _product(k.slice(64 * SIDE, 64), q.permute((1, 0))), _product(v.slice(64 * SIDE, 64), do.permute((1, 0)))
    own = _step_terms(by_head, job, n, SPEC)
    s = hopper.mma_wait(1, [s])
    CROWDED: gl.constexpr = SPEC.plan.dropout > 0 and not SPEC.proportional  # what is computed behind dP would spill
    if CROWDED:
        dp = hopper.mma_wait(0, [dp])
    lse = pipeline.read_before_publish(rings.lses.index(stage_of(rings.q, n)), PER_QUERY)[None, :]
    p, kept, slope = _probabilities(s, lse, own, job, n, 64 * SIDE, SPEC)
    delta = pipeline.read_before_publish(rings.deltas.index(stage_of(rings.do, n)), PER_QUERY)[None, :]
    if not CROWDED:
        dp = hopper.mma_wait(0, [dp])
    ds = score_grads(p, kept, dp, delta, SPEC) * slope
    ds, p = _operand(ds, grads.dk, k.dtype, SPEC), _operand(kept, grads.dv, k.dtype, SPEC)
    if not FIRST:
        dq = _query_product(ds_ring, n - 1, k, held, SIDE)
    dv, dk = hopper.mma(p, do, grads.dv, is_async=True), hopper.mma(ds, q, grads.dk, is_async=True)
    pipeline.publish(ds_ring, n, ds, ROW=64 * SIDE)
    if not FIRST:
        dq = hopper.mma_wait(2, [dq])
        release(ds_ring, n - 1)
        _add_dq(sums, staging, dq, step_of(job, n - 1, SPEC).row, SIDE)
    dk, dv, p, ds = hopper.mma_wait(0, [dk, dv, p, ds])
    release(rings.do, n)
    release(rings.q, n)
    return KeyGrads(dk, dv)


@gluon.jit
def joint_consumer(
    outputs: Outputs,
    rings: Rings,
    ds_ring: Ring,
    staging: Shared,
    job: Job,
    by_head: gl.tuple,
    SPEC: gl.constexpr,
    SIDE: gl.constexpr,
) -> None:
    """Write dK and dV of this warpgroup's 64 keys, and add its share of each step's dQ."""
    k, sums = acquire(rings.k, 0), outputs.work
    WIDTH: gl.constexpr = k.shape[1]
    zeros = gl.zeros([64, WIDTH], gl.float32, mma_layout(WIDTH))
    held = pipeline.peek(k.permute((1, 0)), gl.DotOperandLayout(0, mma_layout(32), 2)) if WIDTH == 64 else 0
    pipeline.wait(rings.v, 0)
    grads = KeyGrads(zeros, zeros)
    grads = _joint_step(
        sums, rings, ds_ring, staging, job, by_head, grads, held, gl.to_tensor(0), SPEC, SIDE, FIRST=True
    )
    for n in range(1, job.steps):
        grads = _joint_step(sums, rings, ds_ring, staging, job, by_head, grads, held, n, SPEC, SIDE, FIRST=False)
    dq = hopper.mma_wait(0, [_query_product(ds_ring, job.steps - 1, k, held, SIDE)])
    _add_dq(sums, staging, dq, step_of(job, job.steps - 1, SPEC).row, SIDE)
    buffer, key = pipeline.reused(staging, outputs.dk.desc), job.key + 64 * SIDE
    write_tile(outputs.dk.desc, tile_origin(outputs.dk, job), key, 0, buffer, grads.dk * SPEC.plan.scale)
    write_tile(outputs.dv.desc, tile_origin(outputs.dv, job), key, 0, buffer, grads.dv)
    pipeline.drain()
