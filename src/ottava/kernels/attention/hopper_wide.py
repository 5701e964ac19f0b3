"""Attention's backward kernel for Hopper and heads of over 128 channels. `hopper_gradients` has its arithmetic.

Tile
    64 keys, against 64 queries at a step. Adding dQ would cost up to 64 KB of atomics a step. Instead 8 KB of dS go to
    a workspace, and a matrix product turns it into dQ. So every sum has a fixed order.

Warps
    One producer warp starts the TMA loads. dK and dV fill the registers of two warpgroups: the value consumer computes
    P and dV, and the key consumer dS and dK.

Shared memory
    The keys and the values, loaded once. A ring of queries with their `lse`, and one of the output's gradient with its
    `delta`. One stage of P, between the consumers, and a staging buffer for dS. FP8 heads come decoded: with their
    codes too, the loads would cost more than the products save.

Who waits for whom
    The producer waits for stages to be released, and the consumers for them to be full. The key consumer waits for this
    step's P. It alone releases the queries, since P shows that the value consumer is done with them.
"""

from typing import NamedTuple

from ottava.kernels.attention.dropout import as_signed, signed_grads
from ottava.kernels.attention.hopper_gradients import (
    DELTA,
    LSE,
    PER_QUERY,
    SCORES,
    Job,
    Sizes,
    await_scores,
    job_of,
    operand,
    probabilities,
    send_statistic,
    statistic_buffers,
    step_of,
    step_origin,
    step_terms,
    tile_origin,
)
from ottava.kernels.attention.hopper_layouts import (
    Heads,
    acquire_parts,
    as_operand,
    fill_parts,
    head_products,
    head_ring,
    mma_layout,
    parts_of,
)
from ottava.kernels.attention.hopper_workspace import Round, row_of_key_0
from ottava.kernels.sm90 import hopper, pipeline
from ottava.kernels.sm90.hopper import Descriptor, Shared, gl, gluon
from ottava.kernels.sm90.pipeline import Ring, acquire, release, stage_of, write_tile

# A tile of `SCORES` in shared memory, placed so that each thread moves 16 bytes at a time without bank conflicts.
P_LAYOUT = gl.constexpr(
    gl.SharedLinearLayout(
        [[0, 1], [8, 0], [0, 2], [0, 4], [1, 0], [2, 0], [4, 0], [16, 0], [32, 0], [0, 8], [0, 16], [0, 32]]
    )
)


class Tile(NamedTuple):
    """How a launch cuts up its work. It is a compile-time constant."""

    parts: int  # of queries and keys
    value_parts: int
    stages: int  # of the queries, and of the output's gradient
    keys: int = 64
    queries: int = 64  # in a step
    grain: int = 128  # queries that are taken together or not at all: the workspace is read so many at a time


class Inputs(NamedTuple):
    q: Heads
    do: Heads  # the output's gradient
    k: Heads
    v: Heads
    stats: Descriptor


class Rings(NamedTuple):
    """Item n is that of step n, but for the keys and values."""

    k: Ring
    v: Ring
    q: Ring
    do: Ring
    stats: gl.tuple  # `lse` is part of the stages of `q`, and `delta` of those of `do`
    p: Ring


class Workspace(NamedTuple):
    """Where dS goes."""

    desc: Descriptor
    staging: Shared
    round: Round


@gluon.jit
def _produce(inputs: Inputs, rings: Rings, job: Job, SPEC: gl.constexpr) -> None:
    MORE_BYTES: gl.constexpr = inputs.stats.block_type.nbytes
    fill_parts(rings.k, 0, inputs.k.desc, tile_origin(inputs.k, job), job.key)
    fill_parts(rings.v, 0, inputs.v.desc, tile_origin(inputs.v, job), job.key)
    for n in range(job.steps):
        step = step_of(job, n, SPEC)
        fill_parts(rings.q, n, inputs.q.desc, step_origin(inputs.q, job, step), step.query, MORE_BYTES)
        send_statistic(rings.q, n, inputs.stats, step, rings.stats, LSE)
        fill_parts(rings.do, n, inputs.do.desc, step_origin(inputs.do, job, step), step.query, MORE_BYTES)
        send_statistic(rings.do, n, inputs.stats, step, rings.stats, DELTA)


@gluon.jit
def _pieces(parts: gl.tuple) -> gl.tuple:
    """The parts of a tile of heads, with one of 256 channels cut in two."""
    if parts[0].shape[1] == 256:
        return parts[0].slice(0, 128, 1), parts[0].slice(128, 128, 1)
    else:
        return parts


@gluon.jit
def _held(ring: Ring) -> gl.tuple:
    """The `_pieces` of the keys or values. Those that fit go to registers, to spare shared memory's bandwidth."""
    pieces = _pieces(acquire_parts(ring, 0))
    held: gl.tuple = ()
    for i in gl.static_range(len(pieces)):
        if (i + 1) * pieces[i].shape[1] > 192:
            held += (pieces[i],)
        else:
            held += (pipeline.peek(pieces[i], gl.DotOperandLayout(0, SCORES, 2)),)
    return held


@gluon.jit
def _zeros(ring: Ring) -> gl.tuple:
    """FP32 sums for 64 keys, in the parts of a ring's heads."""
    PART: gl.constexpr = ring.buffers[0].shape[2]
    sums: gl.tuple = ()
    for _ in gl.static_range(len(ring.buffers)):
        sums += (gl.zeros([64, PART], gl.float32, mma_layout(PART)),)
    return sums


@gluon.jit
def _start_adding(sums: gl.tuple, scores: gl.tensor, parts: gl.tuple) -> gl.tuple:
    """`sums + scores @ parts`, in flight."""
    started: gl.tuple = ()
    for i in gl.static_range(len(parts)):
        started += (hopper.mma(scores, parts[i], sums[i], is_async=True),)
    return started


@gluon.jit
def _added(started: gl.tuple, scores: gl.tensor) -> gl.tuple:
    """The result of `_start_adding`."""
    return hopper.mma_wait(0, started + (scores,))[:-1]


@gluon.jit
def _write(target: Heads, sums: gl.tuple, FACTOR: gl.constexpr, ring: Ring, job: Job) -> None:
    """Write dK or dV, through the stage of `ring` that no step fills any more."""
    pipeline.reserve(ring, job.steps)
    staging = parts_of(ring, job.steps)
    for i in gl.static_range(len(sums)):
        write_tile(target.desc, tile_origin(target, job), job.key, i * sums[i].shape[1], staging[i], sums[i] * FACTOR)
    pipeline.drain()


@gluon.jit
def _consume_values(target: Heads, rings: Rings, job: Job, by_head: gl.tuple, SPEC: gl.constexpr) -> None:
    """Publish each step's P, and write dV. What it publishes has the softcap's derivative, and dropout as a sign."""
    k, dv = _held(rings.k), _zeros(rings.do)
    for n in range(job.steps):
        s, stage = head_products(k, _pieces(acquire_parts(rings.q, n))), stage_of(rings.q, n)
        lse = pipeline.read_before_publish(rings.stats[LSE].index(stage), PER_QUERY)[None, :]
        own = step_terms(by_head, job, n, SPEC)
        p, kept, slope = probabilities(await_scores(s, 0), lse, 1.0, own, job, n, 0, 0, SPEC)
        p, kept = as_signed(p, kept, SPEC) * slope, operand(kept, dv[0], target.desc.dtype, SPEC)
        started = _start_adding(dv, kept, acquire_parts(rings.do, n))
        pipeline.publish(rings.p, n, p)  # after which the key consumer releases the queries
        dv = _added(started, kept)
        release(rings.do, n)
    _write(target, dv, 1.0, rings.do, job)


@gluon.jit
def _consume_keys(target: Heads, work: Workspace, rings: Rings, job: Job, SPEC: gl.constexpr) -> None:
    """Write each step's dS to the workspace, and write dK."""
    v, dk = _held(rings.v), _zeros(rings.q)
    for n in range(job.steps):
        dp, stage = head_products(v, _pieces(acquire_parts(rings.do, n))), stage_of(rings.do, n)
        delta = pipeline.read(rings.stats[DELTA].index(stage), PER_QUERY)[None, :]
        excess = await_scores(dp, 0) - delta
        release(rings.do, n)
        ds = signed_grads(pipeline.peek(acquire(rings.p, n), SCORES), excess, delta, SPEC)
        ds = as_operand(ds, dk[0], target.desc.dtype)
        started = _start_adding(dk, ds, acquire_parts(rings.q, n))
        pipeline.dismiss(rings.p, n)
        step = step_of(job, n, SPEC)
        origin = row_of_key_0(step.row, step.query, job.span, work.round), step.query & 64
        write_tile(work.desc, origin, job.key, 0, work.staging, ds)
        dk = _added(started, ds)
        release(rings.q, n)
    _write(target, dk, SPEC.plan.scale, rings.q, job)


@gluon.jit(do_not_specialize=["queries", "keys", "key_heads", "tiles", "section", "start", "rows", "triangle"])
def wide_backward_kernel(
    DS: Descriptor,
    STATS: Descriptor,
    Q: Descriptor,
    DO: Descriptor,
    K: Descriptor,
    V: Descriptor,
    DK: Descriptor,
    DV: Descriptor,
    strides: gl.tuple,
    table: gl.tensor,
    by_head: gl.tuple,
    queries: gl.tensor,
    keys: gl.tensor,
    key_heads: gl.tensor,
    tiles: gl.tensor,
    section: gl.tensor,
    wave: gl.tensor,
    step: gl.tensor,
    pitch: gl.tensor,
    start: gl.tensor,
    rows: gl.tensor,
    triangle: gl.tensor,
    SPEC: gl.constexpr,
    TILE: gl.constexpr,
) -> None:
    """Takes `tiles` tiles of each sequence's keys, from `start` on."""
    q_strides, do_strides, k_strides, v_strides, dk_strides, dv_strides = strides
    q, do, dk, dv = Heads(Q, *q_strides), Heads(DO, *do_strides), Heads(DK, *dk_strides), Heads(DV, *dv_strides)
    inputs = Inputs(q, do, Heads(K, *k_strides), Heads(V, *v_strides), STATS)
    sizes = Sizes(queries, keys, key_heads, tiles, section, wave, step, pitch)
    job = job_of(gl.program_id(0), table, sizes, start, SPEC, TILE)
    if job.steps > 0:
        rings = Rings(
            head_ring(K, TILE.parts, 1, 1),
            head_ring(V, TILE.value_parts, 1, 1),
            head_ring(Q, TILE.parts, TILE.stages, 1),
            head_ring(DO, TILE.value_parts, TILE.stages, 2),
            statistic_buffers(STATS, TILE.stages, SPEC),
            pipeline.make_ring(gl.allocate_shared_memory(gl.float32, [64, 64], P_LAYOUT), 1, WRITERS=1, READERS=1),
        )
        work = Workspace(DS, pipeline.tile_buffers(DS, 1).index(0), Round(start, rows, triangle))
        gl.warp_specialize(
            [
                (_consume_values, (dv, rings, job, by_head, SPEC)),
                (_consume_keys, (dk, work, rings, job, SPEC)),
                (_produce, (inputs, rings, job, SPEC)),
            ],
            [4, 1],
            [240, 24],
        )
