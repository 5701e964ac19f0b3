"""Attention's backward kernel for Hopper, in Gluon. `hopper_backward` launches it.

Tile
    A program holds one tile of keys and values, and takes the queries that see it, 64 at a step, from every head of
    their group. The tile has 128 keys, or 64 if heads have 256 channels.

Warps
    One producer warp starts the TMA loads, and two warpgroups consume them: see `hopper_gradients`.
    Up to 128 channels, each warpgroup owns 64 keys, and TMA adds dQ to an FP32 buffer, in no fixed order.
    At 256, dK and dV of 64 keys fill the registers, so one warpgroup computes P and dV, the other dS and dK. Adding dQ
    would cost 64 KB of atomics a step; instead 8 KB of dS go to a workspace, and a matrix product turns it into dQ.

Shared memory
    The keys and the values, loaded once. A ring of two stages of queries with their `lse`, and one of the output's
    gradient with its `delta`. Staging buffers for what TMA stores. And a ring between the two warpgroups: up to 128
    channels, two stages of dS, which both write and both read; at 256, one stage of P.

Who waits for whom
    The producer waits for stages to be released, and the consumers for them to be full. Up to 128 channels, each
    consumer also waits for the other's dS of the step before. At 256, the key consumer waits for this step's P. It
    alone releases the queries, after its own wgmma on them, since P shows that the value consumer is done with them.
"""

from typing import NamedTuple

from ottava.kernels.attention.hopper_gradients import (
    P_LAYOUT,
    Job,
    Outputs,
    Rings,
    Stripe,
    Walk,
    joint_consumer,
    key_consumer,
    step_of,
    tile_origin,
    value_consumer,
)
from ottava.kernels.attention.hopper_layouts import Heads, query_origin, scratch_row
from ottava.kernels.attention.scores import queries_seeing, span_of
from ottava.kernels.sm90.hopper import Descriptor, gl, gluon
from ottava.kernels.sm90.pipeline import fill, make_ring, send, stage_of, tile_buffers, tile_ring

_STATISTIC_BYTES = gl.constexpr(64 * 4)  # of `lse` or `delta`, for one step


class Sizes(NamedTuple):
    """The extent of a launch."""

    queries: gl.tensor  # in the longest sequence
    keys: gl.tensor
    key_heads: gl.tensor
    tiles: gl.tensor  # of keys, in one head of one sequence
    section: gl.tensor  # key heads that run together
    wave: gl.tensor  # programs that run at once
    step: gl.tensor  # for `scratch_row`
    pitch: gl.tensor  # scratch rows of one head


class Inputs(NamedTuple):
    q: Heads
    k: Heads
    v: Heads
    do: Heads  # the output's gradient
    stats: Descriptor  # for every 64 scratch rows, 64 of `lse` and then 64 of `delta`


@gluon.jit
def _job(table: gl.tensor, sizes: Sizes, start: gl.tensor, KEYS: gl.constexpr, SPEC: gl.constexpr) -> Job:
    """This program's tile of `KEYS` keys, at or after key `start`.

    Key heads run a section at a time, longest tiles first. Waves sweep in alternating directions, to meet in L2.
    """
    tiles, section = sizes.tiles, sizes.section
    short = section - 1 - (gl.num_programs(0) // tiles - 1) % section  # the first: a short last one would leave a tail
    end = (gl.program_id(0) // tiles + short) // section * section + section - short
    done = gl.maximum(end - section, 0)
    pid, width = gl.program_id(0) - done * tiles, end - done
    head, key = done + pid % width, start + pid // width * KEYS
    sequence, key_head = head // sizes.key_heads, head % sizes.key_heads
    span = span_of(table, sequence, sizes.queries, sizes.keys, SPEC)
    low, high = queries_seeing(span, key, KEYS)
    GRAIN: gl.constexpr = 128 if KEYS == 64 else 64  # the workspace is read 128 queries at a time
    seen, low, high = high > low, low & -GRAIN, high + GRAIN - 1 & -GRAIN
    rising = pid // sizes.wave % 2 == 1
    row = key_head * SPEC.group * sizes.pitch + scratch_row(sequence, span.query_start, sizes.step)
    walk = Walk(gl.where(rising, low, high - 64), gl.where(rising, 64, -64), (high - low) // 64, row, sizes.pitch)
    return Job(sequence, key_head, key, span, gl.where(seen, walk.tiles * SPEC.group, 0), walk)


@gluon.jit
def _produce(inputs: Inputs, rings: Rings, job: Job, SPEC: gl.constexpr) -> None:
    fill(rings.k, 0, inputs.k.desc, tile_origin(inputs.k, job), job.key)
    fill(rings.v, 0, inputs.v.desc, tile_origin(inputs.v, job), job.key)
    for n in range(job.steps):
        step = step_of(job, n, SPEC)
        head, stage = job.key_head * SPEC.group + step.head, stage_of(rings.q, n)
        q_origin = query_origin(inputs.q, job.sequence, head, job.span)
        fill(rings.q, n, inputs.q.desc, q_origin, step.query, MORE_BYTES=_STATISTIC_BYTES)
        send(rings.q, n, inputs.stats, [2 * step.row], rings.lses.index(stage))
        do_origin = query_origin(inputs.do, job.sequence, head, job.span)
        fill(rings.do, n, inputs.do.desc, do_origin, step.query, MORE_BYTES=_STATISTIC_BYTES)
        send(rings.do, n, inputs.stats, [2 * step.row + 64], rings.deltas.index(stage))


@gluon.jit(do_not_specialize=["queries", "keys", "key_heads", "tiles", "section", "start", "stripe_rows"])
def backward_kernel(
    WORK: Descriptor,
    STATS: Descriptor,
    Q: Descriptor,
    K: Descriptor,
    V: Descriptor,
    DO: Descriptor,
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
    stripe_rows: gl.tensor,
    SPEC: gl.constexpr,
) -> None:
    """Takes `tiles` tiles of each sequence's keys, from `start` on. `WORK` is the sums of dQ, or the workspace."""
    KEYS: gl.constexpr = K.block_type.shape[-2]
    WIDTH: gl.constexpr = K.block_type.shape[-1]
    q_strides, k_strides, v_strides, do_strides, dk_strides, dv_strides = strides
    inputs = Inputs(Heads(Q, *q_strides), Heads(K, *k_strides), Heads(V, *v_strides), Heads(DO, *do_strides), STATS)
    outputs = Outputs(Heads(DK, *dk_strides), Heads(DV, *dv_strides), WORK)
    job = _job(table, Sizes(queries, keys, key_heads, tiles, section, wave, step, pitch), start, KEYS, SPEC)
    if job.steps > 0:
        lses = gl.allocate_shared_memory(gl.float32, [2, 64], STATS.layout)
        deltas = gl.allocate_shared_memory(gl.float32, [2, 64], STATS.layout)
        k_ring, v_ring = tile_ring(K, 1, 1), tile_ring(V, 1, 1)
        rings = Rings(k_ring, v_ring, tile_ring(Q, 2, 2 if KEYS == 128 else 1), tile_ring(DO, 2, 2), lses, deltas)
        if KEYS == 128:
            ds = gl.allocate_shared_memory(Q.dtype, [2, 128, 64], gl.NVMMASharedLayout(WIDTH, 16))
            ds_ring, staging = make_ring(ds, 2, WRITERS=2, READERS=2), tile_buffers(WORK, 2)
            gl.warp_specialize(
                [
                    (joint_consumer, (outputs, rings, ds_ring, staging.index(0), job, by_head, SPEC, gl.constexpr(0))),
                    (joint_consumer, (outputs, rings, ds_ring, staging.index(1), job, by_head, SPEC, gl.constexpr(1))),
                    (_produce, (inputs, rings, job, SPEC)),
                ],
                [4, 1],
                [240, 24],
            )
        else:
            p = gl.allocate_shared_memory(gl.float32, [64, 64], P_LAYOUT)
            p_ring, staging = make_ring(p, 1, WRITERS=1, READERS=1), tile_buffers(WORK, 1).index(0)
            gl.warp_specialize(
                [
                    (value_consumer, (outputs, rings, p_ring, job, by_head, SPEC)),
                    (key_consumer, (outputs, staging, rings, p_ring, job, Stripe(start, stripe_rows), SPEC)),
                    (_produce, (inputs, rings, job, SPEC)),
                ],
                [4, 1],
                [240, 24],
            )
