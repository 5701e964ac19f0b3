"""What Hopper's two backward kernels share: `hopper_narrow`, for heads of up to 128 channels, and `hopper_wide`.

A program holds one tile of keys K and values V. At each step it takes some queries Q that see them, from one head of
their group, and the gradient dO of their outputs. Tiles of scores are `[64 keys, 64 queries]`:

    P  = exp2(K @ Q.T * scale - lse)      dV += P @ dO
    dS = P * (V @ dO.T - delta)           dK += dS @ Q        dQ += dS.T @ K

dK and dQ are multiplied by the softmax's scale at the end. A softcap multiplies dS by its derivative. Dropout
takes from the P of dV, and from the P that multiplies `V @ dO.T`.

In FP8, `hopper_narrow` multiplies codes in the two products on the left, which loses nothing: their operands are FP8
already. The three on the right would have to round P and dS to 8 bits, and sum in 14, so they take decoded operands.
"""

from typing import Any, NamedTuple

from ottava.kernels.attention.hopper_layouts import (
    Heads,
    Origin,
    as_operand,
    banded,
    dropped,
    key_origin,
    positions,
    query_origin,
    scratch_row,
)
from ottava.kernels.attention.scores import (
    LOG2E,
    HeadTerms,
    SequenceSpan,
    cap_slope,
    capped,
    head_terms,
    queries_seeing,
    span_of,
    with_alibi,
)
from ottava.kernels.sm90 import hopper, pipeline
from ottava.kernels.sm90.hopper import Descriptor, gl, gluon
from ottava.kernels.sm90.pipeline import Ring

SCORES = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))
PER_QUERY = gl.constexpr(gl.SliceLayout(0, SCORES.value))
# The statistics of a query. For the rows of each step they are stored one after another, in this order. The scales
# exist in FP8 only: they take the products of codes to what 16-bit heads would give. If there is no softcap, the first
# includes the softmax's scale in base 2.
LSE, DELTA, SCORE_SCALE, GRAD_SCALE = map(gl.constexpr, range(4))


class Sizes(NamedTuple):
    """The extent of a launch."""

    queries: gl.tensor  # in the longest sequence
    keys: gl.tensor
    key_heads: gl.tensor
    tiles: gl.tensor  # of keys, in one head of one sequence
    section: gl.tensor  # key heads that run together
    wave: gl.tensor  # programs that sweep in one direction
    step: gl.tensor  # for `scratch_row`
    pitch: gl.tensor  # scratch rows of one head


class Walk(NamedTuple):
    """The tiles of queries that see a tile of keys, in each head of its group."""

    start: gl.tensor  # the first query of the first tile to take
    direction: gl.tensor  # from there to that of the next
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
    head: gl.tensor


class Probabilities(NamedTuple):
    """One step's P."""

    p: gl.tensor
    kept: gl.tensor  # `p` after dropout
    slope: gl.tensor  # the derivative of the softcap, or 1


@gluon.jit
def job_of(
    number: gl.tensor, table: gl.tensor, sizes: Sizes, start: gl.tensor, SPEC: gl.constexpr, TILE: gl.constexpr
) -> Job:
    """The job of this `number`, whose keys lie at or after `start`. In each head, earlier keys have lower numbers.

    Key heads run a section at a time, longest tiles first. Waves sweep in alternating directions, to meet in L2.
    The last section also takes the heads that are left over. As a short one of their own they would leave a tail at the
    end, and anywhere else they would put all later waves out of step.
    """
    tiles, section = sizes.tiles, sizes.section
    heads = gl.num_programs(0) // tiles
    last = gl.maximum(heads // section - 1, 0) * section
    done = gl.minimum(number // tiles // section * section, last)
    place, width = number - done * tiles, gl.where(done == last, heads - last, section)
    head, key = done + place % width, start + place // width * TILE.keys
    sequence, key_head = head // sizes.key_heads, head % sizes.key_heads
    span = span_of(table, sequence, sizes.queries, sizes.keys, SPEC)
    low, high = queries_seeing(span, key, TILE.keys)
    seen, low, high = high > low, low & -TILE.grain, high + TILE.grain - 1 & -TILE.grain
    rising = place // sizes.wave % 2 == 1
    row = key_head * SPEC.group * sizes.pitch + scratch_row(sequence, span.query_start, sizes.step)
    first, direction = gl.where(rising, low, high - TILE.queries), gl.where(rising, TILE.queries, -TILE.queries)
    walk = Walk(first, direction, (high - low) // TILE.queries, row, sizes.pitch)
    return Job(sequence, key_head, key, span, gl.where(seen, walk.tiles * SPEC.group, 0), walk)


@gluon.jit
def step_of(job: Job, n: gl.tensor, SPEC: gl.constexpr) -> Step:
    """The queries of step `n`.

    Programs with windows share few queries, so they take one head at a time, or together they would overflow L2.
    """
    walk = job.walk
    if SPEC.looks_back:
        head = gl.umulhi(2 * n.to(gl.uint32), 0x7FFFFFFF // walk.tiles.to(gl.uint32) + 1).to(gl.int32)  # n // tiles
        head -= (head * walk.tiles > n).to(gl.int32)  # the reciprocal was rounded up, which shows from n * tiles = 2^31
        tile = n - head * walk.tiles
    else:
        tile, head = (n.to(gl.uint32) // SPEC.group).to(gl.int32), (n.to(gl.uint32) % SPEC.group).to(gl.int32)
    query = walk.start + tile * walk.direction
    return Step(query, walk.row + head * walk.pitch + query, job.key_head * SPEC.group + head)


@gluon.jit
def tile_origin(x: Heads, job: Job) -> Origin:
    """The first token of the job's sequence and head, in keys, values or their gradients."""
    return key_origin(x, job.sequence, job.key_head, job.span)


@gluon.jit
def step_origin(x: Heads, job: Job, step: Step) -> Origin:
    """The first token of a step's sequence and head, in queries or in the output's gradient."""
    return query_origin(x, job.sequence, step.head, job.span)


@gluon.jit
def statistic_buffers(desc: Descriptor, STAGES: gl.constexpr, SPEC: gl.constexpr) -> gl.tuple:
    """New shared memory `[STAGES, queries]` for each statistic."""
    buffers: gl.tuple = ()
    for _ in gl.static_range(4 if SPEC.fp8 else 2):
        buffers += (gl.allocate_shared_memory(gl.float32, [STAGES, desc.block_type.shape[0]], desc.layout),)
    return buffers


@gluon.jit
def send_statistic(ring: Ring, n: gl.tensor, desc: Descriptor, step: Step, stats: gl.tuple, KIND: gl.constexpr) -> None:
    """Load one statistic of a step's queries, as a part of item `n` of `ring`."""
    first = len(stats) * step.row + KIND * desc.block_type.shape[0]
    pipeline.send(ring, n, desc, [first], stats[KIND].index(pipeline.stage_of(ring, n)))


@gluon.jit
def step_terms(by_head: gl.tuple, job: Job, n: gl.tensor, SPEC: gl.constexpr) -> HeadTerms:
    """The terms of step `n`'s head. Loading them afresh, behind a product in flight, spares registers."""
    return head_terms(by_head, job.sequence, step_of(job, n, SPEC).head, SPEC)


@gluon.jit
def probabilities(
    s: gl.tensor,
    lse: gl.tensor,
    scale: gl.tensor,
    own: HeadTerms,
    job: Job,
    n: gl.tensor,
    KEY: gl.constexpr,
    QUERY: gl.constexpr,
    SPEC: gl.constexpr,
) -> Probabilities:
    """P from the products `s` of the job's keys from `KEY` on, and the queries of step `n` from `QUERY` on.

    `lse` is `[1, 64]`. So is `scale`, which only FP8 uses. Missing queries have `lse` = inf.
    """
    first, span = job.key + KEY, job.span
    query = step_of(job, n, SPEC).query + QUERY
    if SPEC.plan.softcap > 0:
        s = capped(s * scale if SPEC.fp8 else s, SPEC, hopper.reciprocal)
    apart, keys = first - query, span.keys - first
    lowest, highest = apart - span.highest, apart - span.lowest
    edge = (lowest > -63) | (keys < 64)
    if SPEC.looks_back:
        edge |= highest < 63
    if edge:
        rows = hopper.indices(s, 0)
        s = banded(s, gl.where(rows < keys, rows + lowest, 64), rows + highest, True, SPEC.looks_back)
    z = s if SPEC.plan.softcap > 0 else s * (scale if SPEC.fp8 else SPEC.plan.scale * LOG2E)
    j, i = positions(s, first, query)
    if SPEC.proportional:  # n >> 30 is zero. Part of the keys' hashes would be hoisted out of the loop, and spill
        j = hopper.opaque(j + (n >> 30))
    p = gl.exp2(with_alibi(z, own, i + span.diagonal, j, SPEC) - lse)
    return Probabilities(p, dropped(p, own.seeds, i, j, SPEC), cap_slope(z, SPEC))


@gluon.jit
def await_scores(product: "Any", PENDING: gl.constexpr) -> gl.tensor:
    """`hopper.mma_wait` for a product of heads. That of FP8 heads lies in the same registers, under another name."""
    return gl.convert_layout(hopper.mma_wait(PENDING, [product]), SCORES, assert_trivial=True)


@gluon.jit
def operand(x: gl.tensor, acc: gl.tensor, DTYPE: gl.constexpr, SPEC: gl.constexpr) -> gl.tensor:
    """`as_operand`. With dropout it is rounded here and now, since there is no room to keep it in FP32."""
    rounded = as_operand(x, acc, DTYPE)
    return hopper.pinned(rounded) if SPEC.plan.dropout > 0 else rounded
