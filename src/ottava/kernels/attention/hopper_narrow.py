"""Attention's backward kernel for Hopper and heads of up to 128 channels. `hopper_gradients` has its arithmetic.

Tile
    128 keys, against 64 queries at a step. Each step's dQ is added to FP32 sums in global memory, by TMA.

Warps
    One producer warp starts the TMA loads. Two consumer warpgroups own 64 keys each, and half of each step's dQ; `SIDE`
    says which. Each has a relay warp, which adds its halves to the sums.

Shared memory
    The keys and the values, loaded once. A ring of steps: the queries, the output's gradient and their statistics. In
    FP8 all four are there as codes, and all but the values also decoded. A ring of dS, which both consumers write and
    both read. For each consumer, a ring of dQ, which its relay reads.

Who waits for whom
    The producer waits for stages to be released, and the others for them to be full. dQ needs the dS of both consumers,
    so it lags a little, and they need not keep pace. If the sums are `ordered`, a relay also waits for the programs
    that hold earlier keys, by a counter for each half of a step. Programs take their jobs from the scheduler, so those
    are running already.
"""

from typing import Any, NamedTuple

from ottava.kernels.attention.dropout import score_grads
from ottava.kernels.attention.hopper_gradients import (
    DELTA,
    GRAD_SCALE,
    LSE,
    SCORE_SCALE,
    Inputs,
    Job,
    Probabilities,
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


class Tile(NamedTuple):
    """How a launch cuts up its work. It is a compile-time constant."""

    stages: int  # of the ring of steps
    dq_stages: int
    ordered: bool  # each query's dQ is added in the order of the keys
    overlapped: bool  # a step's scores are computed while the step before is added
    queries: int = 64  # in a step
    keys: int = 128
    held: bool = False
    early: bool = False
    lag: bool = False
    onefence: bool = False
    halves: bool = False
    direct: bool = False
    sem: str = "release"

    @property
    def grain(self) -> int:
        return self.queries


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
    direct: Any


class Sums(NamedTuple):
    """The FP32 sums of dQ. Each half of a step is one tile of the descriptor, in the order of a consumer's registers."""

    desc: Descriptor
    counts: Any  # if they are ordered: for each half, how many programs have added to it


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
    """Add one consumer's dQ to the sums. If they are ordered the first program stores, so nothing has to clear them."""
    SEM: gl.constexpr = TILE.sem
    last, last_count = 0, 0
    for n in range(0 if TILE.direct else job.steps):
        step = step_of(job, n, SPEC)
        half = 2 * (step.row.to(gl.uint32) // TILE.queries).to(gl.int32) + SIDE
        at = half * ring.buffers.shape[1], 0
        if TILE.ordered:
            earlier = (job.key >> 7) - (gl.maximum(step.query + job.span.lowest, 0) >> 7)  # tiles that it sees
            if earlier == 0:
                pipeline.store(sums.desc, at, acquire(ring, n))
            else:
                pipeline.await_count(sums.counts + half, earlier)
                pipeline.add(sums.desc, at, acquire(ring, n))
            if TILE.lag:
                if n > 0:
                    pipeline.set_count(sums.counts + last, last_count, 1, SEM)
                last, last_count = half, earlier + 1
        else:
            pipeline.add(sums.desc, at, acquire(ring, n))
        pipeline.drain()
        release(ring, n)
        if TILE.ordered and not TILE.lag:
            pipeline.set_count(sums.counts + half, earlier + 1, 0, SEM)
    if TILE.ordered and TILE.lag:
        pipeline.set_count(sums.counts + last, last_count, 0, SEM)


@gluon.jit
def _start_scores(rings: Rings, held: gl.tuple, n: gl.tensor, SIDE: gl.constexpr) -> tuple:
    """`K @ Q.T` and `V @ dO.T` of step `n`, in flight."""
    keys, steps, stage = rings.keys.buffers, rings.steps.buffers, stage_of(rings.steps, n)
    if len(held) == 3:
        k, v = held[1], held[2]
    else:
        # n >> 30 is zero. At a constant address the wgmma descriptors are hoisted out of the loop, and spill.
        k, v = keys.k_codes.index(n >> 30).slice(64 * SIDE, 64), keys.v_codes.index(n >> 30).slice(64 * SIDE, 64)
    pipeline.wait(rings.steps, n)
    return head_products((k,), (steps.q_codes.index(stage),)), head_products((v,), (steps.do_codes.index(stage),))


@gluon.jit
def _statistic(steps: Ring, n: gl.tensor, KIND: gl.constexpr) -> gl.tensor:
    """`[1, queries]`: a statistic of step `n`, or 1 for a scale that 16-bit heads lack. Publishing dS fences it."""
    if KIND < len(steps.buffers.stats):
        buffer = steps.buffers.stats[KIND].index(stage_of(steps, n))
        return pipeline.read_before_publish(buffer, gl.SliceLayout(0, mma_layout(buffer.shape[0])))[None, :]
    else:
        return 1.0


@gluon.jit
def _probabilities(
    s: gl.tensor, own: "Any", steps: Ring, job: Job, n: gl.tensor, SPEC: gl.constexpr, SIDE: gl.constexpr
) -> Probabilities:
    return probabilities(s, _statistic(steps, n, LSE), _statistic(steps, n, SCORE_SCALE), own, job, n, 64 * SIDE, SPEC)


@gluon.jit
def _score_grads(
    found: Probabilities, dp: gl.tensor, steps: Ring, n: gl.tensor, dk: gl.tensor, SPEC: gl.constexpr
) -> gl.tensor:
    """dS of step `n`, as it multiplies into `dk`."""
    dp *= _statistic(steps, n, GRAD_SCALE)
    ds = score_grads(found.p, found.kept, dp, _statistic(steps, n, DELTA), SPEC) * found.slope
    return operand(ds, dk, steps.buffers.q.dtype, SPEC)


@gluon.jit
def _start_dv(dv: gl.tensor, p: gl.tensor, steps: Ring, n: gl.tensor) -> Any:
    return hopper.mma(p, steps.buffers.do.index(stage_of(steps, n)), dv, is_async=True)


@gluon.jit
def _start_dk(dk: gl.tensor, ds: gl.tensor, steps: Ring, n: gl.tensor) -> Any:
    return hopper.mma(ds, steps.buffers.q.index(stage_of(steps, n)), dk, is_async=True)


@gluon.jit
def _start_dq(rings: Rings, held: gl.tuple, n: gl.tensor, SIDE: gl.constexpr) -> Any:
    """A warpgroup's half of step `n`'s dQ, in flight.

    That is `[64 queries, 64 channels]`; or if there are only 64 channels, `[64 channels, 32 queries]`, for which the
    transposed keys are `held` in registers.
    """
    ds, k = acquire(rings.ds, n), rings.keys.buffers.k.index(n >> 30)
    if k.shape[1] == 128:
        left, right = ds.permute((1, 0)), k.slice(64 * SIDE, 64, 1)
    elif ds.shape[1] == 128:
        left, right = ds.slice(64 * SIDE, 64, 1).permute((1, 0)), k
    else:
        left, right = held[0], ds.slice(32 * SIDE, 32, 1)
    COLUMNS: gl.constexpr = right.shape[1]
    zeros = gl.zeros([64, COLUMNS], gl.float32, mma_layout(COLUMNS))
    return hopper.mma(left, right, zeros, use_acc=False, is_async=True)


@gluon.jit
def _pass_dq(dq: gl.tensor, rings: Rings, n: gl.tensor, job: Job, SPEC: gl.constexpr, TILE: gl.constexpr, SIDE: gl.constexpr) -> None:
    """Hand the finished `_start_dq` to the relay."""
    ROWS: gl.constexpr = rings.dq[SIDE].buffers.shape[1]
    release(rings.ds, n)
    in_register_order = dq.reshape([4, 2, 8, ROWS // 2, 4, 2]).permute(3, 0, 2, 4, 1, 5).reshape([ROWS, 256])
    if TILE.direct:
        half = 2 * (step_of(job, n, SPEC).row.to(gl.uint32) // TILE.queries) + SIDE
        cells = hopper.indices(in_register_order, 0)[:, None] * 256 + hopper.indices(in_register_order, 1)[None, :]
        cells = rings.direct + half.to(gl.int64) * (ROWS * 256) + cells
        gl.inline_asm_elementwise("red.relaxed.gpu.global.add.v4.f32 [$4], {$8, $9, $10, $11};", "=r,=r,=r,=r,l,l,l,l,r,r,r,r", [cells.to(gl.int64), in_register_order.to(gl.int32, bitcast=True)], gl.int32, False, 4)
    else:
        pipeline.publish(rings.dq[SIDE], n, in_register_order)


@gluon.jit
def _step(
    grads: KeyGrads,
    rings: Rings,
    held: gl.tuple,
    job: Job,
    by_head: gl.tuple,
    n: gl.tensor,
    SPEC: gl.constexpr,
    TILE: gl.constexpr,
    SIDE: gl.constexpr,
    FIRST: gl.constexpr,
) -> KeyGrads:
    """`grads` with step `n` added. It passes on the dQ of the step before."""
    SCORES: gl.constexpr = mma_layout(TILE.queries)
    s, dp = _start_scores(rings, held, n, SIDE)
    own = step_terms(by_head, job, n, SPEC)
    s = await_scores(s, 1, SCORES)
    CROWDED: gl.constexpr = SPEC.plan.dropout > 0 and not SPEC.proportional  # what is computed behind dP would spill
    if CROWDED:
        dp = await_scores(dp, 0, SCORES)
    found = _probabilities(s, own, rings.steps, job, n, SPEC, SIDE)
    if TILE.early:
        p = operand(found.kept, grads.dv, rings.ds.buffers.dtype, SPEC)
        dv = _start_dv(grads.dv, p, rings.steps, n)
    if not CROWDED:
        dp = await_scores(dp, 1 if TILE.early else 0, SCORES)
    ds = _score_grads(found, dp, rings.steps, n, grads.dk, SPEC)
    if not TILE.early:
        p = operand(found.kept, grads.dv, rings.ds.buffers.dtype, SPEC)
    if not FIRST:
        dq = _start_dq(rings, held, n - 1, SIDE)
    if not TILE.early:
        dv = _start_dv(grads.dv, p, rings.steps, n)
    dk = _start_dk(grads.dk, ds, rings.steps, n)
    if TILE.onefence and not FIRST:
        ROWS: gl.constexpr = rings.dq[SIDE].buffers.shape[1]
        pipeline.reserve(rings.ds, n)
        pipeline.reserve(rings.dq[SIDE], n - 1)
        pipeline.post(pipeline.buffer_of(rings.ds, n).slice(64 * SIDE, 64), ds)
        dq = hopper.mma_wait(1 if TILE.early else 2, [dq])
        pipeline.post(pipeline.buffer_of(rings.dq[SIDE], n - 1), dq.reshape([4, 2, 8, ROWS // 2, 4, 2]).permute(3, 0, 2, 4, 1, 5).reshape([ROWS, 256]))
        pipeline.complete_both(rings.ds, n, rings.dq[SIDE], n - 1)
        release(rings.ds, n - 1)
    else:
        pipeline.publish(rings.ds, n, ds, ROW=64 * SIDE)
    if not FIRST and not TILE.onefence:
        _pass_dq(hopper.mma_wait(1 if TILE.early else 2, [dq]), rings, n - 1, job, SPEC, TILE, SIDE)
    dk, dv, p, ds = hopper.mma_wait(0, [dk, dv, p, ds])
    release(rings.steps, n)
    return KeyGrads(dk, dv)


@gluon.jit
def _half_statistic(steps: Ring, n: gl.tensor, KIND: gl.constexpr, HALF: gl.constexpr) -> gl.tensor:
    if KIND < len(steps.buffers.stats):
        buffer = steps.buffers.stats[KIND].index(stage_of(steps, n)).slice(64 * HALF, 64)
        return pipeline.read_before_publish(buffer, gl.SliceLayout(0, mma_layout(64)))[None, :]
    else:
        return 1.0


@gluon.jit
def _half(
    s: "Any", dp: "Any", dk: gl.tensor, steps: Ring, job: Job, by_head: gl.tuple, n: gl.tensor, SPEC: gl.constexpr, SIDE: gl.constexpr, HALF: gl.constexpr
) -> tuple:
    SCORES: gl.constexpr = mma_layout(64)
    DTYPE: gl.constexpr = steps.buffers.q.dtype
    own = step_terms(by_head, job, n, SPEC)
    lse, scale = _half_statistic(steps, n, LSE, HALF), _half_statistic(steps, n, SCORE_SCALE, HALF)
    found = probabilities(await_scores(s, 3, SCORES), lse, scale, own, job, n, 64 * SIDE, SPEC, 64 * HALF)
    dp = await_scores(dp, 2, SCORES) * _half_statistic(steps, n, GRAD_SCALE, HALF)
    ds = score_grads(found.p, found.kept, dp, _half_statistic(steps, n, DELTA, HALF), SPEC) * found.slope
    return operand(found.kept, dk, DTYPE, SPEC), operand(ds, dk, DTYPE, SPEC)


@gluon.jit
def _step_in_halves(
    grads: KeyGrads,
    rings: Rings,
    held: gl.tuple,
    job: Job,
    by_head: gl.tuple,
    n: gl.tensor,
    SPEC: gl.constexpr,
    TILE: gl.constexpr,
    SIDE: gl.constexpr,
    FIRST: gl.constexpr,
) -> KeyGrads:
    keys, steps, stage = rings.keys.buffers, rings.steps.buffers, stage_of(rings.steps, n)
    k, v = keys.k_codes.index(n >> 30).slice(64 * SIDE, 64), keys.v_codes.index(n >> 30).slice(64 * SIDE, 64)
    pipeline.wait(rings.steps, n)
    q_codes, do_codes, q, do = steps.q_codes.index(stage), steps.do_codes.index(stage), steps.q.index(stage), steps.do.index(stage)
    s0, dp0 = head_products((k,), (q_codes.slice(0, 64),)), head_products((v,), (do_codes.slice(0, 64),))
    s1, dp1 = head_products((k,), (q_codes.slice(64, 64),)), head_products((v,), (do_codes.slice(64, 64),))
    p0, ds0 = _half(s0, dp0, grads.dk, rings.steps, job, by_head, n, SPEC, SIDE, 0)
    dv = hopper.mma(p0, do.slice(0, 64), grads.dv, is_async=True)
    dk = hopper.mma(ds0, q.slice(0, 64), grads.dk, is_async=True)
    p1, ds1 = _half(s1, dp1, grads.dk, rings.steps, job, by_head, n, SPEC, SIDE, 1)
    if not FIRST:
        dq = _start_dq(rings, held, n - 1, SIDE)
    dv = hopper.mma(p1, do.slice(64, 64), dv, is_async=True)
    dk = hopper.mma(ds1, q.slice(64, 64), dk, is_async=True)
    pipeline.publish(rings.ds, n, gl.join(ds0, ds1).permute(0, 2, 1).reshape([64, 128]), ROW=64 * SIDE)
    if not FIRST:
        _pass_dq(hopper.mma_wait(2, [dq]), rings, n - 1, job, SPEC, TILE, SIDE)
    dk, dv, p0, ds0, p1, ds1 = hopper.mma_wait(0, [dk, dv, p0, ds0, p1, ds1])
    release(rings.steps, n)
    return KeyGrads(dk, dv)


@gluon.jit
def _sweep(
    grads: KeyGrads, rings: Rings, held: gl.tuple, job: Job, by_head: gl.tuple, SPEC: gl.constexpr, TILE: gl.constexpr, SIDE: gl.constexpr
) -> KeyGrads:
    """`grads` with every step added, one after the other. The last dQ is left to compute."""
    STEP: gl.constexpr = _step_in_halves if TILE.halves else _step
    grads = STEP(grads, rings, held, job, by_head, gl.to_tensor(0), SPEC, TILE, SIDE, FIRST=True)
    for n in range(1, job.steps):
        grads = STEP(grads, rings, held, job, by_head, n, SPEC, TILE, SIDE, FIRST=False)
    return grads


@gluon.jit
def _sweep_overlapped(
    grads: KeyGrads, rings: Rings, held: gl.tuple, job: Job, by_head: gl.tuple, SPEC: gl.constexpr, TILE: gl.constexpr, SIDE: gl.constexpr
) -> KeyGrads:
    """`_sweep`, where there are registers to add the dK of each step behind the exponentials of the next."""
    SCORES: gl.constexpr = mma_layout(TILE.queries)
    DTYPE: gl.constexpr = rings.ds.buffers.dtype
    dk, dv, zero = grads.dk, grads.dv, gl.to_tensor(0)
    first_s, first_dp = _start_scores(rings, held, zero, SIDE)
    first_own = step_terms(by_head, job, zero, SPEC)
    first = _probabilities(await_scores(first_s, 1, SCORES), first_own, rings.steps, job, zero, SPEC, SIDE)
    first_p = operand(first.kept, dv, DTYPE, SPEC)
    first_dv = _start_dv(dv, first_p, rings.steps, zero)
    ds = hopper.pinned(_score_grads(first, await_scores(first_dp, 1, SCORES), rings.steps, zero, dk, SPEC))
    pipeline.publish(rings.ds, 0, ds, ROW=64 * SIDE)
    dv, first_p = hopper.mma_wait(0, [first_dv, first_p])
    for n in range(1, job.steps):
        s, dp = _start_scores(rings, held, n, SIDE)
        next_dk = _start_dk(dk, ds, rings.steps, n - 1)
        own = step_terms(by_head, job, n, SPEC)
        found = _probabilities(await_scores(s, 2, SCORES), own, rings.steps, job, n, SPEC, SIDE)
        p = operand(found.kept, dv, DTYPE, SPEC)
        next_dv = _start_dv(dv, p, rings.steps, n)
        dq = _start_dq(rings, held, n - 1, SIDE)
        dp, dk, ds = hopper.mma_wait(2, [dp, next_dk, ds])
        release(rings.steps, n - 1)
        ds = hopper.pinned(_score_grads(found, gl.convert_layout(dp, SCORES, True), rings.steps, n, dk, SPEC))
        pipeline.publish(rings.ds, n, ds, ROW=64 * SIDE)
        dq, dv, p = hopper.mma_wait(0, [dq, next_dv, p])
        _pass_dq(dq, rings, n - 1, job, SPEC, TILE, SIDE)
    dk, ds = hopper.mma_wait(0, [_start_dk(dk, ds, rings.steps, job.steps - 1), ds])
    return KeyGrads(dk, dv)


@gluon.jit
def _consume(
    dk: Heads,
    dv: Heads,
    rings: Rings,
    job: Job,
    by_head: gl.tuple,
    SPEC: gl.constexpr,
    TILE: gl.constexpr,
    SIDE: gl.constexpr,
) -> None:
    """Write dK and dV of this warpgroup's 64 keys, and pass on its half of each step's dQ."""
    k, last = rings.keys.buffers.k.index(0), job.steps - 1
    WIDTH: gl.constexpr = k.shape[1]
    zeros = gl.zeros([64, WIDTH], gl.float32, mma_layout(WIDTH))
    pipeline.wait(rings.keys, 0)
    held: gl.tuple = ()
    if WIDTH == 64 and TILE.queries == 64:
        held += (pipeline.peek(k.permute((1, 0)), gl.DotOperandLayout(0, mma_layout(32), 2)),)
        if TILE.held:
            OPERAND: gl.constexpr = gl.DotOperandLayout(0, mma_layout(64, 8 if SPEC.fp8 else 16), 4 if SPEC.fp8 else 2)
            k, v = rings.keys.buffers.k_codes.index(0), rings.keys.buffers.v_codes.index(0)
            held += (pipeline.peek(k.slice(64 * SIDE, 64), OPERAND), pipeline.peek(v.slice(64 * SIDE, 64), OPERAND))
    if TILE.overlapped:
        grads = _sweep_overlapped(KeyGrads(zeros, zeros), rings, held, job, by_head, SPEC, TILE, SIDE)
    else:
        grads = _sweep(KeyGrads(zeros, zeros), rings, held, job, by_head, SPEC, TILE, SIDE)
    _pass_dq(hopper.mma_wait(0, [_start_dq(rings, held, last, SIDE)]), rings, last, job, SPEC, TILE, SIDE)
    if not TILE.direct:
        pipeline.reserve(rings.dq[SIDE], job.steps)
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
    ds = gl.allocate_shared_memory(q.dtype, [2, 128, TILE.queries], gl.NVMMASharedLayout(q.shape[2] * TILE.queries // 64, 16))
    return Rings(
        make_ring(keys, 1, WRITERS=1, READERS=2),
        make_ring(steps, TILE.stages, WRITERS=1, READERS=2),
        make_ring(ds, 2, WRITERS=2, READERS=2),
        (pipeline.tile_ring(sums.desc, TILE.dq_stages, 1), pipeline.tile_ring(sums.desc, TILE.dq_stages, 1)),
        sums.counts,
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
    inputs, sums = Inputs(q, do, q_codes, do_codes, k_codes, v_codes, STATS), Sums(SUMS, counts if TILE.ordered or TILE.direct else 0)
    number = scheduler.take(counter) if TILE.ordered else gl.program_id(0)
    job = job_of(number, table, Sizes(queries, keys, key_heads, tiles, section, wave, step, pitch), 0, SPEC, TILE)
    if job.steps > 0:
        rings = _rings(inputs, k, sums, SPEC, TILE)
        gl.warp_specialize(
            [
                (_consume, (dk, dv, rings, job, by_head, SPEC, TILE, gl.constexpr(0))),
                (_consume, (dk, dv, rings, job, by_head, SPEC, TILE, gl.constexpr(1))),
                (_produce, (inputs, k, rings, job, SPEC)),
                (_relay, (sums, rings.dq[0], job, SPEC, TILE, gl.constexpr(0))),
                (_relay, (sums, rings.dq[1], job, SPEC, TILE, gl.constexpr(1))),
            ],
            [4, 1, 1, 1],
            [240, 24, 24, 24],
        )
