"""The inner loops of `hopper_queries`: one warpgroup sweeps its 64 queries over their keys, with a running softmax.

There are three loops, which differ in what they overlap: one for 16 bits, and two for FP8. In all of them, `s` is a
`[64, keys]` tile of products of queries and keys, `p` its unnormalized probabilities, and `o` the sum of `p @ values`.
When a row's `peak` rises, what it has summed so far must be multiplied by `decay`.
Softcap, ALiBi and dropout are compile-time options of `_probabilities`, which all three call.
"""

from typing import Any, NamedTuple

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
    tiles: Ring  # the numbers of the tiles that this program takes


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
def _scores(s: gl.tensor, queries: Queries, key: gl.tensor, SPEC: gl.constexpr) -> tuple:
    """From the products with the keys from `key` on: their masked scores, but for a factor, and that factor."""
    scale = queries.scale
    if not SPEC.proportional:
        i, j = positions(s, queries.first, key)
        z = capped(s * scale[:, None] if SPEC.fp8 else s, SPEC, hopper.reciprocal)
        s = with_alibi(z, queries.own, i + queries.diagonal, j, SPEC)
        scale = gl.full_like(scale, 1.0) if SPEC.fp8 else 1.0
    return _masked(s, queries.reach, key, SPEC), scale


@gluon.jit
def _exponents(s: gl.tensor, scale: gl.tensor, peak: gl.tensor, SPEC: gl.constexpr) -> gl.tensor:
    """The logarithms of `p`, from the results of `_scores`."""
    if SPEC.fp8:
        return s * scale[:, None] - (peak - LIFT)[:, None]
    else:
        return s * scale - peak[:, None]


@gluon.jit
def _exponentials(
    z: gl.tensor, queries: Queries, key: gl.tensor, total: gl.tensor, decay: gl.tensor, SPEC: gl.constexpr
) -> tuple:
    """`p` from its logarithms, and the new `total`. Dropout takes from `p`, but not from `total`."""
    p = gl.exp2(z)
    partial = _thread_sums(p)
    i, j = positions(z, queries.first, key)
    return dropped(p, queries.own.seeds, i, j, SPEC), partial + total * per_row(decay, partial)


@gluon.jit
def _probabilities(
    s: gl.tensor, queries: Queries, key: gl.tensor, peak: gl.tensor, total: gl.tensor, SPEC: gl.constexpr, SIDE: gl.constexpr = None
) -> tuple:
    """From the products with the keys from `key` on: `p`, the new `peak` and `total`, and `decay`."""
    s, scale = _scores(s, queries, key, SPEC)
    risen = gl.maximum(peak, gl.max(s, 1) * scale)
    if SIDE is not None:
        await_turn(SIDE)
    z = _exponents(s, scale, risen, SPEC)
    p = gl.exp2(z)
    decay = gl.exp2(peak - risen)
    if SIDE is not None:
        pass_turn(SIDE)
    partial = _thread_sums(p)
    i, j = positions(z, queries.first, key)
    p, total = dropped(p, queries.own.seeds, i, j, SPEC), partial + total * per_row(decay, partial)
    return p, risen, total, decay


@gluon.jit
def _awaited_products(queries: Queries, keys: Ring, n: gl.tensor) -> gl.tensor:
    """`q @ k.T` for item `n` of the keys, which this waits for and releases."""
    s = hopper.mma_wait(0, [head_products(queries.q, acquire_parts(keys, n))])
    release(keys, n)
    return s


@gluon.jit
def _release_queries(queries: Queries, rings: Rings, SIDE: gl.constexpr) -> None:
    if not isinstance(queries.q[0], gl.tensor):
        release(rings.q[SIDE], queries.item)


@gluon.jit
def _await_turn(TILE: gl.constexpr, SIDE: gl.constexpr) -> None:
    if TILE.turns > 0 and TILE.turns != 4:
        await_turn(SIDE)


@gluon.jit
def _pass_turn(TILE: gl.constexpr, SIDE: gl.constexpr) -> None:
    if TILE.turns > 0 and TILE.turns != 4:
        pass_turn(SIDE, TILE.sides)


@gluon.jit
def _step(
    queries: Queries,
    rings: Rings,
    n: gl.tensor,
    key: gl.tensor,
    progress: Progress,
    SPEC: gl.constexpr,
    TILE: gl.constexpr,
    SIDE: gl.constexpr,
) -> Progress:
    """Score item `n + 1` of the keys, which starts at `key`, and behind its softmax add item `n` of the values."""
    wait(rings.k, n + 1)
    _await_turn(TILE, SIDE)
    s = head_products(queries.q, parts_of(rings.k, n + 1))
    o = progress.o * per_row(progress.decay, progress.o)
    o = hopper.mma(progress.p, acquire(rings.v, n), o, is_async=True)
    _pass_turn(TILE, SIDE)
    s = hopper.mma_wait(1, [s])
    release(rings.k, n + 1)
    p, peak, total, decay = _probabilities(s, queries, key, progress.peak, progress.total, SPEC, SIDE if TILE.turns == 4 else None)
    wait(rings.v, n)  # passes at once, but is a branch: ptxas would hoist the wait for the wgmma above the softmax
    o, _operand, p = hopper.mma_wait(0, [o, progress.p, p])
    release(rings.v, n)
    return Progress(as_operand(p, o, progress.p.dtype), o, peak, total, decay)


@gluon.jit
def _sweep_16_bits(
    queries: Queries, rings: Rings, walk: Walk, peak: gl.tensor, SPEC: gl.constexpr, TILE: gl.constexpr, SIDE: gl.constexpr
) -> Sums:
    """The tensor cores keep the sums, one tile behind the softmax. The warpgroups take turns to multiply."""
    n, key = walk.item, walk.key
    WIDTH: gl.constexpr = rings.v.buffers.shape[2]
    s, o = _awaited_products(queries, rings.k, n), gl.zeros([64, WIDTH], gl.float32, mma_layout(WIDTH))
    p, peak, total, decay = _probabilities(s, queries, key, peak, 0.0, SPEC)
    progress = Progress(as_operand(p, o, rings.v.buffers.dtype), o, peak, total, decay)
    for _ in range(walk.steps - 1):
        key -= s.shape[1]
        progress = _step(queries, rings, n, key, progress, SPEC, TILE, SIDE)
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
    queries: Queries, rings: Rings, walk: Walk, peak: gl.tensor, SPEC: gl.constexpr, TILE: gl.constexpr, SIDE: gl.constexpr
) -> Sums:
    """In FP8 the tensor cores keep 14 bits of a sum, and so would drop most keys of a long sequence.

    So each tile's product starts afresh, in the registers of its scores. The warpgroups take turns at the softmax.
    """
    n, key = walk.item, walk.key
    WIDE: gl.constexpr = rings.v.buffers.shape[1] > 128
    BITS: gl.constexpr = 8 if SPEC.fp8 else 16
    PART: gl.constexpr = min(rings.v.buffers.shape[1 if SPEC.fp8 else 2], 128)
    left = gl.zeros([64, PART], gl.float32, mma_layout(PART, BITS))
    right, total = left, _thread_sums(gl.zeros([64, 128], gl.float32, mma_layout(128, BITS)))
    for _ in range(walk.steps):
        s = _awaited_products(queries, rings.k, n)
        _await_turn(TILE, SIDE)
        p, peak, total, decay = _probabilities(s, queries, key, peak, total, SPEC)
        codes, values = as_operand(p, left, rings.v.buffers.dtype), acquire(rings.v, n)
        _pass_turn(TILE, SIDE)
        if SPEC.fp8:
            left = _promoted(left, decay, codes, values.slice(0, PART))
        else:
            left = hopper.mma(codes, values, left * per_row(decay, left))
        if WIDE:
            right = _promoted(right, decay, codes, values.slice(128, 128))
        release(rings.v, n)
        key -= 128
        n += 1
    _release_queries(queries, rings, SIDE)
    return Sums((left, right) if WIDE else (left,), peak, total)


@gluon.jit
def _sweep_narrow_fp8(
    queries: Queries, rings: Rings, walk: Walk, peak: gl.tensor, SPEC: gl.constexpr, SIDE: gl.constexpr
) -> Sums:
    n, key = walk.item, walk.key
    DTYPE: gl.constexpr = rings.v.buffers.dtype
    s, o = _awaited_products(queries, rings.k, n), gl.zeros([64, 64], gl.float32, mma_layout(64, 8))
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
def _start_values(p: gl.tensor, values: Shared, o: gl.tensor) -> Any:
    """`p @ values` in flight: added to `o`, or in FP8 afresh."""
    if values.dtype.is_fp8():
        return hopper.mma(p, values.permute((1, 0)), gl.zeros_like(o), use_acc=False, is_async=True)
    else:
        return hopper.mma(p, values, o, is_async=True)


@gluon.jit
def _sweep_ahead(
    queries: Queries, rings: Rings, walk: Walk, peak: gl.tensor, SPEC: gl.constexpr, TILE: gl.constexpr, SIDE: gl.constexpr
) -> Sums:
    """Where the exponentials set the pace, both products hide behind this warpgroup's own softmax.

    The next tile's scores run behind this one's exponentials, and this one's values behind the next one's peak.
    """
    n, key = walk.item, walk.key
    DTYPE: gl.constexpr = rings.v.buffers.dtype
    WIDTH: gl.constexpr = rings.v.buffers.shape[1 if SPEC.fp8 else 2]
    o = gl.zeros([64, WIDTH], gl.float32, mma_layout(WIDTH, DTYPE.primitive_bitwidth))
    first, first_scale = _scores(_awaited_products(queries, rings.k, n), queries, key, SPEC)
    peak = gl.maximum(peak, gl.max(first, 1) * first_scale)
    z, decay = _exponents(first, first_scale, peak, SPEC), gl.zeros_like(peak)
    total = _thread_sums(gl.zeros_like(z))
    for _ in range(walk.steps - 1):
        if TILE.turns >= 2:
            _await_turn(TILE, SIDE)
        in_flight = head_products(queries.q, acquire_parts(rings.k, n + 1))
        if TILE.turns == 3:
            _pass_turn(TILE, SIDE)
        values = acquire(rings.v, n)
        if TILE.turns == 1:
            _await_turn(TILE, SIDE)
        p, total = _exponentials(z, queries, key, total, decay, SPEC)
        operand = as_operand(p, o, DTYPE)
        product = _start_values(operand, values, o)
        if TILE.turns < 3:
            _pass_turn(TILE, SIDE)
        key -= z.shape[1]
        products = hopper.mma_wait(1, [in_flight])
        release(rings.k, n + 1)
        s, scale = _scores(products, queries, key, SPEC)
        risen = gl.maximum(peak, gl.max(s, 1) * scale)
        wait(rings.v, n)  # keeps the next wait below the peak, as in `_step`
        added, risen = hopper.mma_wait(0, [product, risen] if SPEC.fp8 else [product, risen, operand])[:2]
        release(rings.v, n)
        if SPEC.fp8:
            o = hopper.pinned_fma(o, per_row(decay, o), added)
        decay, peak = gl.exp2(peak - risen), risen
        if not SPEC.fp8:
            o = added * per_row(decay, o)
        z = hopper.opaque(_exponents(s, scale, peak, SPEC))  # also frees the registers of the next product
        n += 1
    _release_queries(queries, rings, SIDE)
    p, total = _exponentials(z, queries, key, total, decay, SPEC)
    if SPEC.fp8:
        o = _promoted(o, decay, as_operand(p, o, DTYPE), acquire(rings.v, n))
    else:
        o = hopper.mma(as_operand(p, o, DTYPE), acquire(rings.v, n), o)
    release(rings.v, n)
    return Sums((o,), peak, total)


@gluon.jit
def sweep(
    queries: Queries, rings: Rings, walk: Walk, SPEC: gl.constexpr, TILE: gl.constexpr, SIDE: gl.constexpr
) -> Sums:
    """The sums of 64 queries over a walk. It releases the keys and values, and queries still in their ring."""
    peak = gl.full([64], FLOOR, gl.float32, gl.SliceLayout(1, mma_layout(TILE.keys, 8 if SPEC.fp8 else 16)))
    if TILE.ahead:
        return _sweep_ahead(queries, rings, walk, peak, SPEC, TILE, SIDE)
    elif SPEC.fp8 and rings.v.buffers.shape[1] == 64 and TILE.sides == 2:
        return _sweep_narrow_fp8(queries, rings, walk, peak, SPEC, SIDE)
    elif SPEC.fp8 or TILE.simple:
        return _sweep_wide_fp8(queries, rings, walk, peak, SPEC, TILE, SIDE)
    else:
        return _sweep_16_bits(queries, rings, walk, peak, SPEC, TILE, SIDE)
