"""Attention's forward kernel for Hopper, in Gluon. `hopper_forward` launches it.

Tile
    128 queries of one head, against the keys that they see, last keys first. Keys come 128 at a time, or 64 if 16-bit
    values have over 128 channels. One program stays on each multiprocessor, and takes tiles from the scheduler.

Warps
    One producer warp takes the tiles and starts the TMA loads. Two consumer warpgroups own 64 queries each; `SIDE` says
    which. Their inner loops are in `hopper_sweeps`.

Shared memory
    For each consumer, a ring of one stage of queries and a staging buffer for the output. For both, a ring of two
    stages of keys, one of values, and one of the numbers of tiles. FP8 values are stored transposed.

Who waits for whom
    The producer waits for stages to be released, and keeps the keys one tile ahead of the values. A consumer waits for
    a number, for its queries, and then for each tile of keys and values, which both must release. The consumers also
    take turns, so that one multiplies while the other takes exponentials.
"""

from typing import Any, NamedTuple

from ottava.kernels.attention.hopper_layouts import (
    Heads,
    acquire_parts,
    fill_parts,
    head_ring,
    key_origin,
    mma_layout,
    query_origin,
    scratch_row,
)
from ottava.kernels.attention.hopper_sweeps import Queries, Reach, Rings, Sums, Walk, per_row, sweep
from ottava.kernels.attention.scores import INF, LIFT, LOG2E, SequenceSpan, head_terms, keys_seen, pointers, span_of
from ottava.kernels.sm90 import pipeline, scheduler
from ottava.kernels.sm90.hopper import Descriptor, Shared, gl, gluon
from ottava.kernels.sm90.pipeline import Ring, fill, tile_ring


class Tile(NamedTuple):
    """How a launch cuts up its work. It is a compile-time constant."""

    parts: int  # of queries and keys
    keys: int  # in a step
    held: bool  # the queries are read into registers


class Sizes(NamedTuple):
    """The extent of a launch."""

    tiles: gl.tensor  # of queries, in all sequences and heads
    queries: gl.tensor  # in the longest sequence
    keys: gl.tensor
    heads: gl.tensor
    section: gl.tensor  # heads that run together
    step: gl.tensor  # for `scratch_row`, in transposed values


class Inputs(NamedTuple):
    q: Heads
    k: Heads
    v: Heads


class Outputs(NamedTuple):
    out: Heads
    lse: gl.tuple  # a `View`
    peaks: Any  # another, or 0 if the plan does not ask for them


class Job(NamedTuple):
    """One tile of queries."""

    sequence: gl.tensor
    head: gl.tensor
    span: SequenceSpan
    query: gl.tensor  # its first
    key: gl.tensor  # the first of the last tile of keys that it sees
    steps: gl.tensor  # tiles of keys that it sees


@gluon.jit
def _announce(tiles: Ring, item: gl.tensor, counter: gl.tensor) -> gl.tensor:
    """Take the next tile from the scheduler, and pass its number on to the consumers."""
    tile = scheduler.take(counter)
    pipeline.publish(tiles, item, gl.full([1, 1], tile, gl.int32, gl.BlockedLayout([1, 1], [1, 32], [1, 1], [1, 0])))
    return tile


@gluon.jit
def _announced(tiles: Ring, item: gl.tensor) -> gl.tensor:
    """The number that `_announce` passed on."""
    number = pipeline.take(tiles, item, gl.BlockedLayout([1, 1], [1, 32], [4, 1], [1, 0]))
    return gl.sum(gl.sum(number, 1), 0)


@gluon.jit
def _job(tile: gl.tensor, table: gl.tensor, sizes: Sizes, KEYS: gl.constexpr, SPEC: gl.constexpr) -> Job:
    """The job of a tile. Heads run a section at a time, and their last queries, which see most, go first."""
    per_head = (sizes.queries + 127) // 128
    part, rest = tile // (sizes.section * per_head), tile % (sizes.section * per_head)
    head, query = part * sizes.section + rest % sizes.section, (per_head - 1 - rest // sizes.section) * 128
    span = span_of(table, head // sizes.heads, sizes.queries, sizes.keys, SPEC)
    start, end = keys_seen(span, query, 128)
    count = end - start
    if SPEC.fp8:  # the transposed values come in whole tiles
        count, start = gl.where(count > 0, end - start // KEYS * KEYS, 0), start // KEYS * KEYS
    steps = (count + KEYS - 1) // KEYS
    return Job(head // sizes.heads, head % sizes.heads, span, query, start + (steps - 1) * KEYS, steps)


@gluon.jit
def _fill_values(ring: Ring, n: gl.tensor, desc: Descriptor, origin: gl.tuple, key: gl.tensor) -> None:
    if desc.dtype.is_fp8():  # transposed: a key is a column
        fill(ring, n, desc, origin, 0, key)
    else:
        fill(ring, n, desc, origin, key)


@gluon.jit
def _produce(
    inputs: Inputs, rings: Rings, counter: gl.tensor, table: gl.tensor, sizes: Sizes, SPEC: gl.constexpr
) -> None:
    KEYS: gl.constexpr = rings.k.buffers[0].shape[1]
    n, done, taken = 0, 0, 1  # items so far: of keys and values, of queries, and of tiles
    tile = _announce(rings.tiles, 0, counter)
    while tile < sizes.tiles:
        job = _job(tile, table, sizes, KEYS, SPEC)
        if job.steps > 0:
            key, key_head = job.key, job.head // SPEC.group
            k_origin = key_origin(inputs.k, job.sequence, key_head, job.span)
            if SPEC.fp8:
                channel = key_head * rings.v.buffers.shape[1]
                v_origin = channel, scratch_row(job.sequence, job.span.key_start, sizes.step)
            else:
                v_origin = key_origin(inputs.v, job.sequence, key_head, job.span)
            fill_parts(rings.k, n, inputs.k.desc, k_origin, key)
            for side in gl.static_range(2):
                q_origin = query_origin(inputs.q, job.sequence, job.head, job.span)
                fill_parts(rings.q[side], done, inputs.q.desc, q_origin, job.query + 64 * side)
            for _ in range(job.steps - 1):
                fill_parts(rings.k, n + 1, inputs.k.desc, k_origin, key - KEYS)
                _fill_values(rings.v, n, inputs.v.desc, v_origin, key)
                key -= KEYS
                n += 1
            _fill_values(rings.v, n, inputs.v.desc, v_origin, key)
            n += 1
            done += 1
        tile = _announce(rings.tiles, taken, counter)
        taken += 1


@gluon.jit
def _finish(
    outputs: Outputs, staging: Shared, job: Job, query: gl.tensor, sums: Sums, unit: gl.tensor, SPEC: gl.constexpr
) -> None:
    """Write the statistics and the output of 64 queries from `query` on. `unit` is the scale of FP8 values."""
    span, peak = job.span, sums.peak
    total = gl.convert_layout(gl.sum(sums.total, 1), peak.type.layout, True)
    rows = gl.arange(0, 64, peak.type.layout) + query
    lse = (peak + gl.log2(total) - (LIFT if SPEC.fp8 else 0)) / LOG2E
    gl.store(pointers(outputs.lse, job.sequence, span.query_start + rows, job.head), lse, rows < span.queries)
    if isinstance(outputs.peaks, gl.tuple):
        peak = gl.where(total == 0, -INF, peak / LOG2E)
        gl.store(pointers(outputs.peaks, job.sequence, span.query_start + rows, job.head), peak, rows < span.queries)
    origin = query_origin(outputs.out, job.sequence, job.head, span)
    factor = gl.where(total == 0, 0.0, unit * (1 / (1 - SPEC.plan.dropout)) / total)
    COLUMNS: gl.constexpr = staging.shape[1]
    parts = sums.parts
    if parts[0].shape[1] > COLUMNS:
        parts = parts[0].reshape([64, 2, COLUMNS]).permute(0, 2, 1).split()
    for i in gl.static_range(len(parts)):
        part = parts[i] * per_row(factor, parts[i])
        pipeline.write_tile(outputs.out.desc, origin, query, COLUMNS * i, staging, part)


@gluon.jit
def _consume(
    outputs: Outputs,
    rings: Rings,
    staging: Shared,
    table: gl.tensor,
    scales: gl.tuple,
    by_head: gl.tuple,
    sizes: Sizes,
    SPEC: gl.constexpr,
    TILE: gl.constexpr,
    SIDE: gl.constexpr,
) -> None:
    SCORES: gl.constexpr = mma_layout(TILE.keys, 8 if SPEC.fp8 else 16)
    if SIDE == 1:
        pipeline.pass_turn(SIDE)
    n, done, taken = 0, 0, 1  # items so far: of keys and values, of queries, and of tiles
    tile = _announced(rings.tiles, 0)
    while tile < sizes.tiles:
        job = _job(tile, table, sizes, TILE.keys, SPEC)
        if job.steps > 0:
            span, query = job.span, job.query + 64 * SIDE
            scale = SPEC.plan.scale * LOG2E if SPEC.proportional else 1.0
            own, unit = head_terms(by_head, job.sequence, job.head, SPEC), 1.0
            reach = Reach(query + span.lowest, query + span.highest, span.keys - 1)
            if SPEC.fp8:
                q_scales, k_scales, v_scales = scales
                rows = query + gl.arange(0, 64, gl.SliceLayout(1, SCORES))
                scale *= gl.load(pointers(k_scales, job.sequence, span.key_start, job.head // SPEC.group))
                row_scales = pointers(q_scales, job.sequence, span.query_start + rows, job.head)
                scale *= gl.load(row_scales, rows < span.queries, other=1.0)
                unit = gl.load(pointers(v_scales, job.sequence, span.key_start, job.head // SPEC.group))
            q = acquire_parts(rings.q[SIDE], done)  # the sweep releases them, unless they are held
            if TILE.held:
                OPERAND: gl.constexpr = gl.DotOperandLayout(0, SCORES, 2)
                q = pipeline.read_all(q, (OPERAND, OPERAND, OPERAND))
                pipeline.release(rings.q[SIDE], done)
            queries = Queries(q, scale, query, span.diagonal, own, reach, done)
            sums = sweep(queries, rings, Walk(n, job.key, job.steps), SPEC, SIDE)
            _finish(outputs, staging, job, query, sums, unit, SPEC)
            n += job.steps
            done += 1
        tile = _announced(rings.tiles, taken)
        taken += 1
    pipeline.drain()


@gluon.jit(do_not_specialize=["tiles", "queries", "keys", "heads", "section", "step"])
def forward_kernel(
    V: Descriptor,
    Q: Descriptor,
    K: Descriptor,
    OUT: Descriptor,
    strides: gl.tuple,
    statistics: gl.tuple,
    counter: gl.tensor,
    table: gl.tensor,
    scales: gl.tuple,
    by_head: gl.tuple,
    tiles: gl.tensor,
    queries: gl.tensor,
    keys: gl.tensor,
    heads: gl.tensor,
    section: gl.tensor,
    step: gl.tensor,
    SPEC: gl.constexpr,
    TILE: gl.constexpr,
) -> None:
    """`statistics` has the log-sum-exps, and then the peaks if they are wanted."""
    q_strides, k_strides, out_strides, v_strides = strides
    inputs = Inputs(Heads(Q, *q_strides), Heads(K, *k_strides), Heads(V, *v_strides))
    outputs = Outputs(Heads(OUT, *out_strides), statistics[0], statistics[1] if len(statistics) > 1 else 0)
    sizes = Sizes(tiles, queries, keys, heads, section, step)
    numbers = gl.allocate_shared_memory(gl.int32, [2, 1, 1], gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))
    rings = Rings(
        (head_ring(Q, TILE.parts, 1, 1), head_ring(Q, TILE.parts, 1, 1)),
        head_ring(K, TILE.parts, 2, 2),
        tile_ring(V, 2, 2),
        pipeline.make_ring(numbers, 2, WRITERS=1, READERS=2),
    )
    staging = pipeline.tile_buffers(OUT, 2)
    gl.warp_specialize(
        [
            (_consume, (outputs, rings, staging.index(0), table, scales, by_head, sizes, SPEC, TILE, gl.constexpr(0))),
            (_consume, (outputs, rings, staging.index(1), table, scales, by_head, sizes, SPEC, TILE, gl.constexpr(1))),
            (_produce, (inputs, rings, counter, table, sizes, SPEC)),
        ],
        [4, 1],
        [240, 24],
    )
