"""The inner loops of `hopper_queries`: one warpgroup sweeps its 64 queries over their keys, with a running softmax.

There are three loops, which differ in what they overlap: one for 16 bits, and two for FP8. In all of them, `s` is a
`[64, keys]` tile of products of queries and keys, `p` its unnormalized probabilities, and `o` the sum of `p @ values`.
When a row's `peak` rises, what it has summed so far must be multiplied by `decay`.
Softcap, ALiBi and dropout are compile-time options of `_probabilities`, which all three call.
"""

from typing import NamedTuple

from ottava.kernels.attention.hopper_layouts import (
    acquire_parts,
    as_operand,
    banded,
    dropped,
    head_products,
    mma_layout,
    parts_of,
    positions,
)
from ottava.kernels.attention.scores import FLOOR, LIFT, HeadTerms, capped, with_alibi
from ottava.kernels.sm90 import hopper
from ottava.kernels.sm90.hopper import Shared, gl, gluon
from ottava.kernels.sm90.pipeline import Ring, acquire, await_turn, pass_turn, release, wait


class Rings(NamedTuple):
    q: tuple[Ring, Ring]  # one for each consumer
    k: Ring
    v: Ring
    tiles: Ring  # the numbers of the tiles of queries that this program takes


class Reach(NamedTuple):
    """The keys that a warpgroup's first query sees. Each later query's band lies one key further on."""

    lowest: gl.tensor
    highest: gl.tensor
    last: gl.tensor  # the last key of the sequence


class Queries(NamedTuple):
    """The 64 queries of a warpgroup."""

    q: gl.tuple  # their parts, in registers or still in their ring
    # A scalar, or `[64]` in FP8. It takes products to scores in base 2 if those are `proportional`, and otherwise only
    # undoes the scales of FP8.
    scale: gl.tensor
    first: gl.tensor  # counted from the start of the sequence
    diagonal: gl.tensor  # as in `SequenceSpan`
    own: HeadTerms
    reach: Reach
    item: gl.tensor  # their number in their ring


class Walk(NamedTuple):
    """The tiles of keys and values to sweep over, which descend."""

    item: gl.tensor  # the number of the first in their rings
    key: gl.tensor  # the first key in it
    steps: gl.tensor


class Progress(NamedTuple):
    """The state of the 16-bit loop between two steps. `p` and `decay` have yet to be applied to `o`."""

    p: gl.tensor
    o: gl.tensor
    peak: gl.tensor
    total: gl.tensor
    decay: gl.tensor


class Sums(NamedTuple):
    """The result of a sweep."""

    parts: gl.tuple  # the unnormalized output, as one or two FP32 tiles of 64 rows
    peak: gl.tensor  # `[64]`, the largest score of each query
    total: gl.tensor  # `[64, 4]`, which sum along each row to the softmax's denominator


@gluon.jit
def per_row(row_values: gl.tensor, like: gl.tensor) -> gl.tensor:
    """`[64]` values as `[64, 1]`, in the layout of the matrix `like`."""
    return gl.convert_layout(row_values, gl.SliceLayout(1, like.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def _masked(s: gl.tensor, reach: Reach, key: gl.tensor, SPEC: gl.constexpr) -> gl.tensor:
    """The products with the keys from `key` on, with -inf where a query does not see a key."""
    lowest, highest, last = reach.lowest - key, reach.highest - key, reach.last - key
    edge = gl.minimum(highest, last) < s.shape[1] - 1
    if SPEC.looks_back:
        edge |= lowest > -63
    if edge:
        rows = gl.arange(0, 64, gl.SliceLayout(1, s.type.layout))
        s = banded(s, rows + lowest, gl.minimum(rows + highest, last), SPEC.looks_back, True)
    return s


@gluon.jit
def _thread_sums(p: gl.tensor) -> gl.tensor:
    """`[64, 4]` sums of the columns that each thread holds. The four threads of a row meet once, after the sweep."""
    return gl.sum(gl.sum(p.reshape([64, p.shape[1] // 8, 4, 2]), 3), 1)


@gluon.jit
def _softmax_step(
    s: gl.tensor, peak: gl.tensor, total: gl.tensor, scale: gl.tensor, SPEC: gl.constexpr, SIDE: gl.constexpr = None
) -> tuple:
    """One tile's `p`, the new `peak` and `total`, and `decay`. Given a `SIDE`, the exponentials wait for its turn."""
    risen = gl.maximum(peak, gl.max(s, 1) * scale)
    if SIDE is not None:
        await_turn(SIDE)
    if SPEC.fp8:
        p = gl.exp2(s * scale[:, None] - (risen - LIFT)[:, None])
    else:
        p = gl.exp2(s * scale - risen[:, None])
    decay = gl.exp2(peak - risen)
    if SIDE is not None:
        pass_turn(SIDE)
    partial = _thread_sums(p)
    return p, risen, partial + total * per_row(decay, partial), decay


@gluon.jit
def _probabilities(
    s: gl.tensor,
    queries: Queries,
    key: gl.tensor,
    peak: gl.tensor,
    total: gl.tensor,
    SPEC: gl.constexpr,
    SIDE: gl.constexpr = None,
) -> tuple:
    """`_softmax_step` for the products with the keys from `key` on. Dropout takes from `p`, but not from `total`."""
    scale = queries.scale
    i, j = positions(s, queries.first, key)
    if not SPEC.proportional:
        z = capped(s * scale[:, None] if SPEC.fp8 else s, SPEC, hopper.reciprocal)
        s = with_alibi(z, queries.own, i + queries.diagonal, j, SPEC)
        scale = gl.full_like(scale, 1.0) if SPEC.fp8 else 1.0
    p, peak, total, decay = _softmax_step(_masked(s, queries.reach, key, SPEC), peak, total, scale, SPEC, SIDE)
    return dropped(p, queries.own.seeds, i, j, SPEC), peak, total, decay


@gluon.jit
def _products(queries: Queries, keys: Ring, n: gl.tensor) -> gl.tensor:
    """`q @ k.T` for item `n` of the keys, which this waits for and releases."""
    s = hopper.mma_wait(0, [head_products(queries.q, acquire_parts(keys, n))])
    release(keys, n)
    return s


@gluon.jit
def _release_queries(queries: Queries, rings: Rings, SIDE: gl.constexpr) -> None:
    """Release the queries after their last product, unless they were read into registers and released then."""
    if not isinstance(queries.q[0], gl.tensor):
        release(rings.q[SIDE], queries.item)


@gluon.jit
def _step(
    queries: Queries,
    rings: Rings,
    n: gl.tensor,
    key: gl.tensor,
    progress: Progress,
    SPEC: gl.constexpr,
    SIDE: gl.constexpr,
) -> Progress:
    """Score item `n + 1` of the keys, which starts at `key`, and behind its softmax add item `n` of the values."""
    wait(rings.k, n + 1)
    await_turn(SIDE)
    s = head_products(queries.q, parts_of(rings.k, n + 1))
    o = progress.o * per_row(progress.decay, progress.o)
    o = hopper.mma(progress.p, acquire(rings.v, n), o, is_async=True)
    pass_turn(SIDE)
    s = hopper.mma_wait(1, [s])
    release(rings.k, n + 1)
    p, peak, total, decay = _probabilities(s, queries, key, progress.peak, progress.total, SPEC)
    wait(rings.v, n)  # passes at once, but is a branch: ptxas would hoist the wait for the wgmma above the softmax
    o, _operand, p = hopper.mma_wait(0, [o, progress.p, p])
    release(rings.v, n)
    return Progress(as_operand(p, o, progress.p.dtype), o, peak, total, decay)


@gluon.jit
def _sweep_16_bits(
    queries: Queries, rings: Rings, walk: Walk, peak: gl.tensor, SPEC: gl.constexpr, SIDE: gl.constexpr
) -> Sums:
    """The tensor cores keep the sums, one tile behind the softmax. The warpgroups take turns to multiply."""
    DTYPE: gl.constexpr = rings.v.buffers.dtype
    n, key = walk.item, walk.key
    WIDTH: gl.constexpr = rings.v.buffers.shape[2]
    s, o = _products(queries, rings.k, n), gl.zeros([64, WIDTH], gl.float32, mma_layout(WIDTH))
    p, peak, total, decay = _probabilities(s, queries, key, peak, 0.0, SPEC)
    progress = Progress(as_operand(p, o, DTYPE), o, peak, total, decay)
    for _ in range(walk.steps - 1):
        key -= s.shape[1]
        progress = _step(queries, rings, n, key, progress, SPEC, SIDE)
        n += 1
    _release_queries(queries, rings, SIDE)
    o = hopper.mma(progress.p, acquire(rings.v, n), progress.o * per_row(progress.decay, progress.o))
    release(rings.v, n)
    return Sums((o,), progress.peak, progress.total)


@gluon.jit
def _promoted(o: gl.tensor, decay: gl.tensor, p: gl.tensor, values: Shared) -> gl.tensor:
    """`o * decay + p @ values.T`, where the addition is in FP32."""
    product = hopper.mma(p, values.permute((1, 0)), gl.zeros_like(o), use_acc=False)
    return hopper.pinned_fma(o, per_row(decay, o), product)


@gluon.jit
def _sweep_wide_fp8(
    queries: Queries, rings: Rings, walk: Walk, peak: gl.tensor, SPEC: gl.constexpr, SIDE: gl.constexpr
) -> Sums:
    """In FP8 the tensor cores keep 14 bits of a sum, and so would drop most keys of a long sequence.

    So each tile's product starts afresh, in the registers of its scores. The warpgroups take turns at the softmax.
    """
    DTYPE: gl.constexpr = rings.v.buffers.dtype
    n, key = walk.item, walk.key
    WIDTH: gl.constexpr = rings.v.buffers.shape[1]
    PART: gl.constexpr = min(WIDTH, 128)
    left = gl.zeros([64, PART], gl.float32, mma_layout(PART, 8))
    right, total = left, _thread_sums(gl.zeros([64, 128], gl.float32, mma_layout(128, 8)))
    for _ in range(walk.steps):
        s = _products(queries, rings.k, n)
        await_turn(SIDE)
        p, peak, total, decay = _probabilities(s, queries, key, peak, total, SPEC)
        codes, values = as_operand(p, left, DTYPE), acquire(rings.v, n)
        pass_turn(SIDE)
        left = _promoted(left, decay, codes, values.slice(0, PART))
        if WIDTH > 128:
            right = _promoted(right, decay, codes, values.slice(128, 128))
        release(rings.v, n)
        key -= 128
        n += 1
    _release_queries(queries, rings, SIDE)
    return Sums((left, right) if WIDTH > 128 else (left,), peak, total)


@gluon.jit
def _sweep_narrow_fp8(
    queries: Queries, rings: Rings, walk: Walk, peak: gl.tensor, SPEC: gl.constexpr, SIDE: gl.constexpr
) -> Sums:
    """With 64 channels the exponentials set the pace, and a fresh product has room to wait behind the next softmax."""
    DTYPE: gl.constexpr = rings.v.buffers.dtype
    n, key = walk.item, walk.key
    s, o = _products(queries, rings.k, n), gl.zeros([64, 64], gl.float32, mma_layout(64, 8))
    p, peak, total, decay = _probabilities(s, queries, key, peak, 0.0, SPEC, SIDE)
    for _ in range(walk.steps - 1):
        key -= 128
        wait(rings.k, n + 1)
        codes, values, last_decay = as_operand(p, o, DTYPE), acquire(rings.v, n).permute((1, 0)), decay
        in_flight = head_products(queries.q, parts_of(rings.k, n + 1))
        product = hopper.mma(codes, values, gl.zeros_like(o), use_acc=False, is_async=True)
        next_s = hopper.mma_wait(1, [in_flight])
        release(rings.k, n + 1)
        p, peak, total, decay = _probabilities(next_s, queries, key, peak, total, SPEC, SIDE)
        wait(rings.v, n)  # keeps the next wait below the softmax, as in `_step`
        product, p = hopper.mma_wait(0, [product, p])
        release(rings.v, n)
        o = hopper.pinned_fma(o, per_row(last_decay, o), product)
        n += 1
    _release_queries(queries, rings, SIDE)
    o = _promoted(o, decay, as_operand(p, o, DTYPE), acquire(rings.v, n))
    release(rings.v, n)
    return Sums((o,), peak, total)


@gluon.jit
def sweep(queries: Queries, rings: Rings, walk: Walk, SPEC: gl.constexpr, SIDE: gl.constexpr) -> Sums:
    """The sums of 64 queries over a walk. It releases the keys and values, and queries still in their ring."""
    SCORES: gl.constexpr = mma_layout(rings.k.buffers[0].shape[1], rings.v.buffers.dtype.primitive_bitwidth)
    peak = gl.full([64], FLOOR, gl.float32, gl.SliceLayout(1, SCORES))
    if not SPEC.fp8:
        return _sweep_16_bits(queries, rings, walk, peak, SPEC, SIDE)
    elif rings.v.buffers.shape[1] == 64:
        return _sweep_narrow_fp8(queries, rings, walk, peak, SPEC, SIDE)
    else:
        return _sweep_wide_fp8(queries, rings, walk, peak, SPEC, SIDE)
