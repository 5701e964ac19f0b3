"""Attention's backward kernel for Hopper and heads of up to 128 channels. `hopper_gradients` has its arithmetic.

Tile
    128 keys, against 64 queries at a step. Each step's dQ is added to FP32 sums in global memory, by TMA. With 64
    channels the barriers of a step set the pace, so where there is room it has 128 queries, in two *runs* of 64.

Warps
    One producer warp starts the TMA loads. Two consumer warpgroups own 64 keys each, and half of each step's dQ; `SIDE`
    says which. Each has a relay warp, which adds its halves to the sums.

Shared memory
    The keys and the values, loaded once. A ring of steps: the queries, the output's gradient and their statistics. In
    FP8 all four are there as codes, and all but the values also decoded. A ring of dS, which both consumers write and
    both read. For each consumer, a ring of dQ, which its relay reads.

Who waits for whom
    The producer waits for stages to be released, and the others for them to be full. dQ needs the dS of both consumers,
    so it lags a little, and they need not keep pace. Unless the `Order` is "none", a relay also waits for programs
    that hold earlier keys, by a counter for each half of a step. Programs take their jobs from the scheduler, so those
    are running already.
"""

from typing import Any, Literal, NamedTuple

from ottava.kernels.attention.dropout import score_grads
from ottava.kernels.attention.hopper_gradients import (
    DELTA,
    GRAD_SCALE,
    LSE,
    PER_QUERY,
    SCORE_SCALE,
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
from ottava.kernels.attention.hopper_layouts import Heads, head_products, mma_layout, tile_at
from ottava.kernels.sm90 import hopper, pipeline, scheduler
from ottava.kernels.sm90.hopper import Descriptor, Shared, gl, gluon
from ottava.kernels.sm90.pipeline import Ring, acquire, make_ring, release, send, stage_of, tile_buffers, write_tile

# Which of the programs with earlier keys one waits for, before it adds to a query's dQ. With "none" the sums must have
# been cleared; otherwise the first program stores. "all" makes them deterministic.
Order = Literal["none", "first", "all"]


class Tile(NamedTuple):
    """How a launch cuts up its work. It is a compile-time constant."""

    stages: int  # of the ring of steps
    dq_stages: int
    order: Order
    queries: int  # in a step
    keys: int = 128

    @property
    def grain(self) -> int:
        """The queries that are taken together or not at all."""
        return self.queries


class Inputs(NamedTuple):
    """In 16 bits, a tensor is its own codes."""

    q: Heads
    do: Heads  # the output's gradient
    q_codes: Heads
    do_codes: Heads
    k_codes: Heads
    v_codes: Heads
    stats: Descriptor


class Keys(NamedTuple):
    """The buffers `[1, 128, width]` of a program's keys and values. In 16 bits, a tensor is its own codes."""

    k: Shared
    k_codes: Shared
    v_codes: Shared


class Steps(NamedTuple):
    """The buffers `[stages, queries, width]` of the ring of steps."""

    q: Shared
    do: Shared
    q_codes: Shared
    do_codes: Shared
    stats: gl.tuple


class Rings(NamedTuple):
    keys: Ring  # of one item
    steps: Ring
    ds: Ring
    dq: tuple[Ring, Ring]  # one for each consumer


class Sums(NamedTuple):
    """The FP32 sums of dQ. Each half of a step is a tile of the descriptor, in the order of a consumer's registers."""

    desc: Descriptor
    counts: Any  # unless the order is "none": for each half, how many of the awaited programs are done


class KeyGrads(NamedTuple):
    """The FP32 sums `[64, width]` of a warpgroup's keys."""

    dk: gl.tensor
    dv: gl.tensor


@gluon.jit
def _send_keys(x: Heads, buffers: Shared, ring: Ring, job: Job) -> None:
    send(ring, 0, x.desc, tile_at(tile_origin(x, job), job.key), buffers.index(0))


@gluon.jit
def _send_queries(x: Heads, buffers: Shared, ring: Ring, job: Job, n: gl.tensor, SPEC: gl.constexpr) -> None:
    step = step_of(job, n, SPEC)
    send(ring, n, x.desc, tile_at(step_origin(x, job, step), step.query), buffers.index(stage_of(ring, n)))


@gluon.jit
def _produce(inputs: Inputs, k: Heads, rings: Rings, job: Job, SPEC: gl.constexpr) -> None:
    keys, steps = rings.keys.buffers, rings.steps.buffers
    HEAD_BYTES: gl.constexpr = (3 if SPEC.fp8 else 2) * inputs.q.desc.block_type.nbytes
    pipeline.reserve(rings.keys, 0)  # passes at once, but see `make_ring`
    pipeline.expect(rings.keys, 0, 2 * k.desc.block_type.nbytes)  # two tiles of codes are as large as a decoded one
    _send_keys(inputs.k_codes, keys.k_codes, rings.keys, job)
    _send_keys(inputs.v_codes, keys.v_codes, rings.keys, job)
    if SPEC.fp8:
        _send_keys(k, keys.k, rings.keys, job)
    for n in range(job.steps):
        pipeline.reserve(rings.steps, n)
        pipeline.expect(rings.steps, n, HEAD_BYTES + len(steps.stats) * inputs.stats.block_type.nbytes)
        _send_queries(inputs.q, steps.q, rings.steps, job, n, SPEC)
        _send_queries(inputs.do, steps.do, rings.steps, job, n, SPEC)
        if SPEC.fp8:
            _send_queries(inputs.q_codes, steps.q_codes, rings.steps, job, n, SPEC)
            _send_queries(inputs.do_codes, steps.do_codes, rings.steps, job, n, SPEC)
        for kind in gl.static_range(len(steps.stats)):
            send_statistic(rings.steps, n, inputs.stats, step_of(job, n, SPEC), steps.stats, kind)


@gluon.jit
def _relay(sums: Sums, ring: Ring, job: Job, SPEC: gl.constexpr, TILE: gl.constexpr, SIDE: gl.constexpr) -> None:
    """Add one consumer's dQ to the sums."""
    for n in range(job.steps):
        step = step_of(job, n, SPEC)
        half = 2 * (step.row.to(gl.uint32) // TILE.queries).to(gl.int32) + SIDE
        at = half * ring.buffers.shape[1], 0
        # How many tiles of 128 keys before this one these queries see.
        earlier = (job.key >> 7) - (gl.maximum(step.query + job.span.lowest, 0) >> 7)
        if TILE.order == "none":
            pipeline.add(sums.desc, at, acquire(ring, n))
        elif earlier == 0:
            pipeline.store(sums.desc, at, acquire(ring, n))
        else:
            pipeline.await_count(sums.counts + half, earlier if TILE.order == "all" else gl.to_tensor(1))
            pipeline.add(sums.desc, at, acquire(ring, n))
        pipeline.drain()
        release(ring, n)
        if TILE.order == "all" or (TILE.order == "first" and earlier == 0):
            pipeline.set_count(sums.counts + half, earlier + 1)


@gluon.jit
def _run(buffers: Shared, stage: gl.tensor, RUN: gl.constexpr) -> Shared:
    """One run of 64 queries, from a stage of the ring of steps."""
    if buffers.shape[1] == 64:
        return buffers.index(stage)
    else:
        return buffers.index(stage).slice(64 * RUN, 64)


@gluon.jit
def _statistic(steps: Steps, stage: gl.tensor, RUN: gl.constexpr, KIND: gl.constexpr) -> gl.tensor:
    """`[1, 64]`: a statistic of a run, or 1 for a scale that 16-bit heads lack. Publishing dS fences it."""
    if len(steps.stats) > KIND:
        return pipeline.read_before_publish(_run(steps.stats[KIND], stage, RUN), PER_QUERY)[None, :]
    else:
        return 1.0


@gluon.jit
def _start_dq(rings: Rings, held: gl.tensor, n: gl.tensor, SIDE: gl.constexpr) -> Any:
    """A warpgroup's half of step `n`'s dQ, in flight.

    That is `[64 queries, 64 channels]`: half of 128 channels, or one of two runs. A step of 64 queries and 64 channels
    has halves `[64 channels, 32 queries]` instead, for which the transposed keys are `held` in registers.
    """
    ds, k = acquire(rings.ds, n), rings.keys.buffers.k.index(n >> 30)
    if k.shape[1] == 128:
        left, right = ds.permute((1, 0)), k.slice(64 * SIDE, 64, 1)
    elif ds.shape[1] == 128:
        left, right = ds.slice(64 * SIDE, 64, 1).permute((1, 0)), k
    else:
        left, right = held, ds.slice(32 * SIDE, 32, 1)
    COLUMNS: gl.constexpr = right.shape[1]
    zeros = gl.zeros([64, COLUMNS], gl.float32, mma_layout(COLUMNS))
    return hopper.mma(left, right, zeros, use_acc=False, is_async=True)


@gluon.jit
def _pass_dq(dq: gl.tensor, rings: Rings, n: gl.tensor, SIDE: gl.constexpr) -> None:
    """Hand the result of `_start_dq` to the relay."""
    ROWS: gl.constexpr = rings.dq[SIDE].buffers.shape[1]
    release(rings.ds, n)
    in_register_order = dq.reshape([4, 2, 8, ROWS // 2, 4, 2]).permute(3, 0, 2, 4, 1, 5).reshape([ROWS, 256])
    pipeline.publish(rings.dq[SIDE], n, in_register_order)


@gluon.jit
def _step(
    grads: KeyGrads,
    rings: Rings,
    held: gl.tensor,
    job: Job,
    by_head: gl.tuple,
    n: gl.tensor,
    SPEC: gl.constexpr,
    SIDE: gl.constexpr,
    FIRST: gl.constexpr,
) -> KeyGrads:
    """`grads` with step `n` added. It passes on the dQ of the step before."""
    keys, steps, stage = rings.keys.buffers, rings.steps.buffers, stage_of(rings.steps, n)
    # n >> 30 is zero. At a constant address the wgmma descriptors are hoisted out of the loop, and spill.
    k, v = keys.k_codes.index(n >> 30).slice(64 * SIDE, 64), keys.v_codes.index(n >> 30).slice(64 * SIDE, 64)
    RUNS: gl.constexpr = steps.q.shape[1] // 64
    CROWDED: gl.constexpr = SPEC.plan.dropout > 0 and not SPEC.proportional  # what is computed behind dP would spill
    pipeline.wait(rings.steps, n)
    products: gl.tuple = ()
    for run in gl.static_range(RUNS):
        products += (head_products((k,), (_run(steps.q_codes, stage, run),)),)
        products += (head_products((v,), (_run(steps.do_codes, stage, run),)),)
    dk, dv = grads.dk, grads.dv
    operands: gl.tuple = ()
    for run in gl.static_range(RUNS):  # two more products of the other run are in flight, if there is one
        own = step_terms(by_head, job, n, SPEC)
        s, dp = await_scores(products[2 * run], 2 * RUNS - 1), products[2 * run + 1]
        if CROWDED:
            dp = await_scores(dp, 2 * RUNS - 2)
        lse, scale = _statistic(steps, stage, run, LSE), _statistic(steps, stage, run, SCORE_SCALE)
        p, kept, slope = probabilities(s, lse, scale, own, job, n, 64 * SIDE, 64 * run, SPEC)
        if not CROWDED:
            dp = await_scores(dp, 2 * RUNS - 2)
        dp *= _statistic(steps, stage, run, GRAD_SCALE)
        ds = score_grads(p, kept, dp, _statistic(steps, stage, run, DELTA), SPEC) * slope
        ds, p = operand(ds, grads.dk, steps.q.dtype, SPEC), operand(kept, grads.dv, steps.q.dtype, SPEC)
        if run == RUNS - 1 and not FIRST:
            dq = _start_dq(rings, held, n - 1, SIDE)
        dv = hopper.mma(p, _run(steps.do, stage, run), dv, is_async=True)
        dk = hopper.mma(ds, _run(steps.q, stage, run), dk, is_async=True)
        operands += (p, ds)
    if RUNS == 2:
        ds = gl.join(operands[1], ds).permute(0, 2, 1).reshape([64, 128])
    pipeline.publish(rings.ds, n, ds, ROW=64 * SIDE)
    if not FIRST:
        _pass_dq(hopper.mma_wait(2, [dq]), rings, n - 1, SIDE)
    dk, dv = hopper.mma_wait(0, (dk, dv) + operands)[:2]
    release(rings.steps, n)
    return KeyGrads(dk, dv)


@gluon.jit
def _consume(
    dk: Heads, dv: Heads, rings: Rings, job: Job, by_head: gl.tuple, SPEC: gl.constexpr, SIDE: gl.constexpr
) -> None:
    """Write dK and dV of this warpgroup's 64 keys, and pass on its half of each step's dQ."""
    k, last = rings.keys.buffers.k.index(0), job.steps - 1
    WIDTH: gl.constexpr = k.shape[1]
    TRANSPOSED: gl.constexpr = WIDTH == 64 and rings.ds.buffers.shape[2] == 64  # see `_start_dq`
    zeros = gl.zeros([64, WIDTH], gl.float32, mma_layout(WIDTH))
    pipeline.wait(rings.keys, 0)
    held = pipeline.peek(k.permute((1, 0)), gl.DotOperandLayout(0, mma_layout(32), 2)) if TRANSPOSED else 0
    # In FP8, the first step spills more under Triton 3.9 if its number is a constant.
    first = hopper.opaque(gl.to_tensor(0)) if SPEC.fp8 else gl.to_tensor(0)
    grads = _step(KeyGrads(zeros, zeros), rings, held, job, by_head, first, SPEC, SIDE, FIRST=True)
    for n in range(1, job.steps):
        grads = _step(grads, rings, held, job, by_head, n, SPEC, SIDE, FIRST=False)
    _pass_dq(hopper.mma_wait(0, [_start_dq(rings, held, last, SIDE)]), rings, last, SIDE)
    pipeline.reserve(rings.dq[SIDE], job.steps)  # dK and dV leave through the next stage of dQ
    staging, key = pipeline.reused(pipeline.buffer_of(rings.dq[SIDE], job.steps), dk.desc), job.key + 64 * SIDE
    write_tile(dk.desc, tile_origin(dk, job), key, 0, staging, grads.dk * SPEC.plan.scale)
    write_tile(dv.desc, tile_origin(dv, job), key, 0, staging, grads.dv)
    pipeline.drain()


@gluon.jit
def _rings(inputs: Inputs, k: Heads, sums: Sums, SPEC: gl.constexpr, TILE: gl.constexpr) -> Rings:
    k_codes, v_codes = tile_buffers(inputs.k_codes.desc, 1), tile_buffers(inputs.v_codes.desc, 1)
    keys = Keys(tile_buffers(k.desc, 1) if SPEC.fp8 else k_codes, k_codes, v_codes)
    q, do = tile_buffers(inputs.q.desc, TILE.stages), tile_buffers(inputs.do.desc, TILE.stages)
    q_codes = tile_buffers(inputs.q_codes.desc, TILE.stages) if SPEC.fp8 else q
    do_codes = tile_buffers(inputs.do_codes.desc, TILE.stages) if SPEC.fp8 else do
    steps = Steps(q, do, q_codes, do_codes, statistic_buffers(inputs.stats, TILE.stages, SPEC))
    SWIZZLE: gl.constexpr = q.shape[2] * TILE.queries // 64  # in bytes: the columns that `_start_dq` takes
    ds = gl.allocate_shared_memory(q.dtype, [2, 128, TILE.queries], gl.NVMMASharedLayout(SWIZZLE, 16))
    return Rings(
        make_ring(keys, 1, WRITERS=1, READERS=2),
        make_ring(steps, TILE.stages, WRITERS=1, READERS=2),
        make_ring(ds, 2, WRITERS=2, READERS=2),
        (pipeline.tile_ring(sums.desc, TILE.dq_stages, 1), pipeline.tile_ring(sums.desc, TILE.dq_stages, 1)),
    )


@gluon.jit(do_not_specialize=["queries", "keys", "key_heads", "tiles", "section", "wave"])
def narrow_backward_kernel(
    SUMS: Descriptor,
    STATS: Descriptor,
    Q: Descriptor,
    DO: Descriptor,
    K_CODES: Descriptor,
    V_CODES: Descriptor,
    DK: Descriptor,
    DV: Descriptor,
    strides: gl.tuple,
    Q_CODES: Descriptor,
    DO_CODES: Descriptor,
    K: Descriptor,
    fp8_strides: gl.tuple,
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
    counter: gl.tensor,
    counts: gl.tensor,
    SPEC: gl.constexpr,
    TILE: gl.constexpr,
) -> None:
    """The second group of descriptors is for FP8. The scheduler's `counter` and the `counts` are for ordered sums."""
    q_strides, do_strides, k_strides, v_strides, dk_strides, dv_strides = strides
    q, do, dk, dv = Heads(Q, *q_strides), Heads(DO, *do_strides), Heads(DK, *dk_strides), Heads(DV, *dv_strides)
    k_codes, v_codes = Heads(K_CODES, *k_strides), Heads(V_CODES, *v_strides)
    q_codes, do_codes, k = q, do, k_codes
    if SPEC.fp8:
        q_codes, do_codes = Heads(Q_CODES, *fp8_strides[0]), Heads(DO_CODES, *fp8_strides[1])
        k = Heads(K, *fp8_strides[2])
    ORDERED: gl.constexpr = TILE.order != "none"
    inputs, sums = Inputs(q, do, q_codes, do_codes, k_codes, v_codes, STATS), Sums(SUMS, counts if ORDERED else 0)
    number = scheduler.take(counter) if ORDERED else gl.program_id(0)
    job = job_of(number, table, Sizes(queries, keys, key_heads, tiles, section, wave, step, pitch), 0, SPEC, TILE)
    if job.steps > 0:
        rings = _rings(inputs, k, sums, SPEC, TILE)
        gl.warp_specialize(
            [
                (_consume, (dk, dv, rings, job, by_head, SPEC, gl.constexpr(0))),
                (_consume, (dk, dv, rings, job, by_head, SPEC, gl.constexpr(1))),
                (_produce, (inputs, k, rings, job, SPEC)),
                (_relay, (sums, rings.dq[0], job, SPEC, TILE, gl.constexpr(0))),
                (_relay, (sums, rings.dq[1], job, SPEC, TILE, gl.constexpr(1))),
            ],
            [4, 1, 1, 1],
            [240, 24, 24, 24],
        )
