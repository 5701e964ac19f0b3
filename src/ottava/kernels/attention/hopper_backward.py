"""Attention's backward pass for Hopper: the launches, and the plain Triton kernels before and after the main ones.

Up to 128 channels, `hopper_narrow` adds dQ into FP32 sums, which `finish_kernel` scales and rounds. Above that,
`hopper_wide` writes dS to `hopper_workspace`, and `product_kernel` multiplies that by the keys. To bound its size, the
two may run in several rounds, each over one stripe of every sequence's keys.
"""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ottava.common.attention import FAR, KEYS
from ottava.common.formats import E4M3, Element, ceil_div
from ottava.kernels.attention import fp8, hopper_narrow, hopper_wide
from ottava.kernels.attention import hopper_layouts as layouts
from ottava.kernels.attention.backward import load_lse
from ottava.kernels.attention.dropout import rescaled_delta
from ottava.kernels.attention.hopper_gradients import DELTA, GRAD_SCALE, LSE, SCORE_SCALE
from ottava.kernels.attention.hopper_layouts import Heads, Width, key_origin, scratch_row
from ottava.kernels.attention.hopper_narrow import Order
from ottava.kernels.attention.hopper_workspace import Round, Rounds, rounds_of, row_of_key_0
from ottava.kernels.attention.records import Call, Grads, Result, empty_grads, headroom
from ottava.kernels.attention.scores import (
    LOG2E,
    SequenceSpan,
    Spec,
    Tokens,
    View,
    keys_seen,
    load_heads,
    pointers,
    span_of,
    spec_of,
    store_heads,
    strided_head_terms,
    strided_scales,
)
from ottava.kernels.operands import CODE_DTYPES
from ottava.kernels.runtime.device import hardware_of
from ottava.kernels.runtime.launch import Launch, strided
from ottava.kernels.sm90 import scheduler
from ottava.kernels.sm90.hopper import describe_matrix

_SIZES = ["queries", "keys", "heads"]


class QueryTile(NamedTuple):
    """The queries of one program."""

    sequence: tl.tensor
    head: tl.tensor
    first: tl.tensor  # counted from the start of the sequence
    span: SequenceSpan
    row: tl.tensor  # the scratch row of `first`


@triton.jit
def _query_tile(
    table: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    heads: tl.tensor,
    step: tl.tensor,
    pitch: tl.tensor,
    COUNT: tl.constexpr,
    SPEC: tl.constexpr,
) -> QueryTile:
    """This program's `COUNT` queries. The last, which see most, go first. Each head has `pitch` scratch rows."""
    tile, tiles = tl.program_id(0) // heads, tl.cdiv(queries, 128) * (128 // COUNT)
    n, head, first = tile // tiles, tl.program_id(0) % heads, (tiles - 1 - tile % tiles) * COUNT
    span = span_of(table, n, queries, keys, SPEC)
    return QueryTile(n, head, first, span, head * pitch + scratch_row(n, span.query_start, step) + first)


@triton.jit
def _both_forms(
    grad: tl.tensor,
    forms: tl.tuple,
    scales: tl.tuple,
    tile: QueryTile,
    stats: tl.tensor,
    SPEC: tl.constexpr,
    HEADROOM: tl.constexpr,
) -> tl.tensor:
    """Decode a tile of FP8 queries, write their gradient as codes and decoded, and write the scales to their `stats`.

    Returns the decoded gradient.
    """
    q_codes, q, grad_codes, rounded = forms
    q_scales, k_scales, v_scales = scales
    COUNT: tl.constexpr = grad.shape[0]
    n, head, span, i = tile.sequence, tile.head, tile.span, tile.first + tl.arange(0, COUNT)
    at, real = Tokens(n, span.query_start + i, head), i < span.queries
    q_scale = tl.load(pointers(q_scales, n, span.query_start + i, head), real, other=1.0)
    k_scale = tl.load(pointers(k_scales, n, span.key_start, head // SPEC.group), span.keys > 0, other=1.0)
    v_scale = tl.load(pointers(v_scales, n, span.key_start, head // SPEC.group), span.keys > 0, other=1.0)
    decoded = load_heads(q_codes, at, real, SPEC.dim, SPEC.width).to(tl.float32) * q_scale[:, None]
    store_heads(q, at, real, SPEC.dim, decoded)
    ELEMENT: tl.constexpr = View(*grad_codes).base.dtype.element_ty
    exponents = fp8.largest_exponents(grad)
    codes, grad_scale = fp8.encode(grad, exponents, ELEMENT, HEADROOM)
    # ptxas 12.8 loses half of any codes that are both stored and widened, so the negatives are cast apart and widened.
    grad = fp8.encode(-grad, exponents, ELEMENT, HEADROOM)[0].to(tl.float32) * -grad_scale[:, None]
    store_heads(grad_codes, at, real, SPEC.value_dim, codes)
    store_heads(rounded, at, real, SPEC.value_dim, grad)
    tl.store(
        stats + SCORE_SCALE * COUNT, q_scale * k_scale * (1.0 if SPEC.plan.softcap > 0 else SPEC.plan.scale * LOG2E)
    )
    tl.store(stats + GRAD_SCALE * COUNT, grad_scale * v_scale)
    return grad


@triton.jit(do_not_specialize=_SIZES)
def prepare_kernel(
    out: tl.tuple,
    grad: tl.tuple,
    lse: tl.tuple,
    forms: tl.tuple,
    scales: tl.tuple,
    stats: tl.tensor,
    sums: tl.tensor,
    counts: tl.tensor,
    table: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    heads: tl.tensor,
    step: tl.tensor,
    pitch: tl.tensor,
    SPEC: tl.constexpr,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    HEADROOM: tl.constexpr,
) -> None:
    """For the `COUNT` queries of a step, writes the statistics, and clears any `sums` of dQ or their `counts`.

    `delta` is `sum(out * grad)`. `forms`, `scales` and `HEADROOM` are for FP8.
    """
    tile = _query_tile(table, queries, keys, heads, step, pitch, COUNT, SPEC)
    n, head, first, span, row = tile
    if first // 128 * 128 < span.queries:
        i = tl.arange(0, COUNT)
        at, real = Tokens(n, span.query_start + first + i, head), first + i < span.queries
        outputs = load_heads(out, at, real, SPEC.value_dim, SPEC.value_width).to(tl.float32)
        grads = load_heads(grad, at, real, SPEC.value_dim, SPEC.value_width).to(tl.float32)
        own = stats + (4 if SPEC.fp8 else 2) * row + i
        if SPEC.fp8:
            grads = _both_forms(grads, forms, scales, tile, own, SPEC, HEADROOM)
        tl.store(own + DELTA * COUNT, rescaled_delta(tl.sum(outputs * grads, 1), SPEC))
        tl.store(own + LSE * COUNT, load_lse(lse, at, real, SPEC))
        if sums is not None:
            tl.store(sums + row.to(tl.int64) * WIDTH + tl.arange(0, COUNT * WIDTH), 0.0)
        if counts is not None:
            tl.store(counts + row // COUNT * 2 + tl.arange(0, 2), 0)


@triton.jit(do_not_specialize=_SIZES)
def finish_kernel(
    sums: tl.tensor,
    dq: tl.tuple,
    table: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    heads: tl.tensor,
    step: tl.tensor,
    pitch: tl.tensor,
    SPEC: tl.constexpr,
    WIDTH: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> None:
    """dQ from its sums, which are in register order, and `TRANSPOSED` if a step is 64 queries of 64 channels."""
    n, head, first, span, row = _query_tile(table, queries, keys, heads, step, pitch, 64, SPEC)
    low, high = keys_seen(span, first, 64)
    if low < high:  # otherwise dQ is blank already, and the sums may never have been written
        cell = tl.arange(0, 64 * WIDTH)
        needed = cell < 64 * (WIDTH if TRANSPOSED else SPEC.dim)  # the channels of padding come last
        tile = tl.load(sums + row.to(tl.int64) * WIDTH + cell, needed, other=0.0) * SPEC.plan.scale
        tile = tile.to(View(*dq).base.dtype.element_ty).reshape(WIDTH // 8, 4, 8, 4, 2, 2).permute(1, 4, 2, 0, 3, 5)
        i, tile = first + tl.arange(0, 64), tile.reshape(64, WIDTH)
        store_heads(
            dq, Tokens(n, span.query_start + i, head), i < span.queries, SPEC.dim, tile.T if TRANSPOSED else tile
        )


@triton.jit
def _from_channel(x: View, FIRST: tl.constexpr) -> View:
    """Contiguous heads without their `FIRST` channels."""
    return View(x.base + FIRST, x.sequence_stride, x.token_stride, x.head_stride, x.channel_stride)


@triton.jit(do_not_specialize=[*_SIZES, "start", "stop", "rows", "triangle"])
def product_kernel(
    DS: tl.tensor_descriptor,
    K: tl.tensor_descriptor,
    strides: tl.tuple,
    dq: tl.tuple,
    sums: tl.tensor,
    table: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    heads: tl.tensor,
    step: tl.tensor,
    pitch: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    rows: tl.tensor,
    triangle: tl.tensor,
    SPEC: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """`dS @ K` over the keys from `start` to `stop`. Queries that see keys of other rounds keep their sums in FP32."""
    n, head, first, span, row = _query_tile(table, queries, keys, heads, step, pitch, 128, SPEC)
    low, high = keys_seen(span, first, 128)
    if tl.maximum(low, start) < tl.minimum(high, stop):
        origin = key_origin(Heads(K, *strides), n, head // SPEC.group, span)
        seen, run = tl.maximum(low // 64 * 64, start), row_of_key_0(row, first, span, Round(start, rows, triangle))
        PARTS: tl.constexpr = WIDTH.parts
        COLUMNS: tl.constexpr = WIDTH.part
        parts: tl.tuple = ()
        for _ in tl.static_range(PARTS):
            parts += (tl.zeros((128, COLUMNS), tl.float32),)
        for key in range(seen, tl.minimum(high, stop), 64):
            ds = DS.load([run + key, 0]).T
            added: tl.tuple = ()
            for p in tl.static_range(PARTS):
                key_part = K.load([origin.far, origin.end, origin.head, origin.row + key, p * COLUMNS])
                added += (tl.dot(ds, key_part.reshape(64, COLUMNS), parts[p]),)
            parts = added
        if sums is not None and COLUMNS == 256:
            parts = parts[0].reshape(128, 2, 128).permute(0, 2, 1).split()  # one at a time, or they spill
        PART: tl.constexpr = parts[0].shape[1]
        i = first + tl.arange(0, 128)
        at, real = Tokens(n, span.query_start + i, head), i < span.queries
        for p in tl.static_range(len(parts)):
            part, channels = parts[p], _from_channel(View(*dq), p * PART)
            if sums is None:
                store_heads(channels, at, real, SPEC.dim - p * PART, part * SPEC.plan.scale)
            else:
                cells = sums + row.to(tl.int64) * WIDTH.channels + p * 128 * PART
                cells += tl.arange(0, 128)[:, None] * PART + tl.arange(0, PART)
                if low < start:
                    part += tl.load(cells)
                if high > stop:
                    tl.store(cells, part)
                else:
                    store_heads(channels, at, real, SPEC.dim - p * PART, part * SPEC.plan.scale)


class _Plan(NamedTuple):
    """The launches for one kind of call, and the shapes of what they copy."""

    prepare: Launch
    main: Launch
    finish: Launch  # makes dQ from what `main` leaves
    tile: Any  # the `Tile` of `main`
    width: Width
    value_width: Width

    @property
    def narrow(self) -> bool:
        return isinstance(self.tile, hopper_narrow.Tile)

    @property
    def ordered(self) -> bool:
        """Whether programs wait for others before they add to dQ."""
        return self.narrow and self.tile.order != "none"


class _Operands(NamedTuple):
    """What the main kernels multiply, as `[sequences, tokens, heads, dim]`. In 16 bits, a tensor is its own codes."""

    q: Tensor
    k: Tensor
    grad: Tensor
    q_codes: Tensor
    k_codes: Tensor
    v_codes: Tensor
    grad_codes: Tensor


@functools.cache
def _plan(spec: Spec, order: Order, gradient: Element | None) -> _Plan:
    """The rings get as many stages as shared memory holds, up to the number that pays."""
    (width, value_width), room = layouts.widths_of(spec), None if gradient is None else headroom(gradient)
    tile: hopper_narrow.Tile | hopper_wide.Tile
    if width.channels <= 128:
        assert width.channels == 128 or not spec.fp8  # 128 queries in both forms would not fit
        plain = spec.proportional and not spec.plan.dropout  # anything else needs the room
        queries = 128 if width.channels == 64 and plain else 64
        small = width.channels == queries == 64
        stages, dq_stages = (4, 2) if small else (2, 1) if spec.fp8 else (2, 2)
        tile = hopper_narrow.Tile(stages, dq_stages, order, queries)
        kernel = hopper_narrow.narrow_backward_kernel
        finish = Launch(finish_kernel, SPEC=spec, WIDTH=width.channels, TRANSPOSED=small, num_warps=8)
    else:
        tile = hopper_wide.Tile(width.parts, value_width.parts, stages=2 if width == value_width else 3)
        kernel = hopper_wide.wide_backward_kernel
        finish = Launch(product_kernel, SPEC=spec, WIDTH=width, num_warps=8, num_stages=4)
    prepare = Launch(prepare_kernel, SPEC=spec, COUNT=tile.queries, WIDTH=width.channels, HEADROOM=room, num_warps=8)
    return _Plan(prepare, Launch(kernel, SPEC=spec, TILE=tile, maxnreg=168), finish, tile, width, value_width)


def _operands(call: Call, grad: Tensor, gradient: Element | None) -> _Operands:
    """In FP8 this decodes the keys. It leaves the queries, and both forms of the gradient, to `prepare_kernel`."""
    q, k, v = call.heads()
    if call.scales is None or gradient is None:
        return _Operands(q, k, call.by_sequence(grad), q, k, v, call.by_sequence(grad))
    decoded_q, decoded_k, rounded = [grad.new_empty(x.shape) for x in (call.q, call.k, grad)]
    fp8.cast(call, KEYS, E4M3, call.k, decoded_k, call.scales.k)
    grad_codes, view = grad.new_empty(grad.shape, dtype=CODE_DTYPES[gradient]), call.by_sequence
    return _Operands(view(decoded_q), view(decoded_k), view(rounded), q, k, v, view(grad_codes))


def _operand_arguments(x: _Operands, dk: Tensor, dv: Tensor, plan: _Plan) -> tuple[Any, ...]:
    """The main kernels' descriptors of heads with their strides: those of every call, then those of narrow FP8."""
    queries, keys, part, value_part = plan.tile.queries, plan.tile.keys, plan.width.part, plan.value_width.part
    always = layouts.described(
        (x.q, queries, part),
        (x.grad, queries, value_part),
        (x.k_codes, keys, part),
        (x.v_codes, keys, value_part),
        (dk, 64, part),
        (dv, 64, value_part),
    )
    if x.q_codes is x.q:
        return always + (None,) * 4 * plan.narrow
    return always + layouts.described((x.q_codes, queries, part), (x.grad_codes, queries, part), (x.k, keys, part))


def _order(call: Call) -> Order:
    """Clearing the sums of dQ costs a pass over them. Waiting for the first program costs a little in every step."""
    if call.plan.switches.deterministic:
        return "all"
    if call.sees_many_keys:
        return "none"
    return "first" if call.scales is None else "all"  # in FP8, "first" spills more under Triton 3.9


def _section(call: Call, plan: _Plan, tiles: int, processors: int) -> int:
    """How many key heads run together, if each has so many `tiles`.

    A wave of long causal tiles and a wave of short ones end together, so the next section starts in step, and its
    programs share L2. If whole heads leave much of two waves empty, four do better. Narrow heads also keep sums of dQ
    in L2, so where nothing keeps programs in step, as with few keys or in a window, they get only half a wave.
    """
    if plan.narrow and not (call.sees_many_keys and (call.plan.band.causal or plan.ordered)):
        return max(1, processors // 2 // tiles)
    section = 2 * processors // tiles
    return section if section * tiles >= 1.7 * processors else max(1, 4 * processors // tiles)


def _wave(call: Call, plan: _Plan, processors: int) -> int:
    """How many programs sweep in one direction.

    A wave that turns round would wait for the ordered sums of the last one, unless its programs end far apart, as they
    do if each causal tile is shorter than the last by the steps of a whole group of heads.
    """
    staggered = call.plan.band.causal and call.q.shape[-2] > call.k.shape[-2]
    return FAR if plan.ordered and not staggered else processors


def backward(call: Call, result: Result, grad: Tensor, for_bias: bool) -> Grads:
    """Heads of 65 to 128 channels may be FP8 codes. `grad` is then rounded to the format that its plan names."""
    gradient = call.plan.fp8.gradient if call.scales is not None and call.plan.fp8 is not None else None
    plan, grad = _plan(spec_of(call), _order(call), gradient), layouts.aligned(grad)
    x, grads = _operands(call, grad, gradient), empty_grads(call, False, call.has_idle_tokens)
    dq, dk, dv = map(call.by_sequence, (grads.q, grads.k, grads.v))
    (count, _, heads, _), key_heads, device = x.q.shape, x.k.shape[2], grad.device
    (queries, keys), (step, pitch) = call.longest, layouts.scratch_rows(call, x.q)
    sizes, query_tiles = (call.table, queries, keys, heads, step, pitch), count * heads * ceil_div(queries, 128)
    processors, per_step = hardware_of(device).processors, plan.tile.queries

    stats = result.lse.new_empty((2 if gradient is None else 4) * heads * pitch)
    stripe, rows, triangle = Rounds(keys, 0) if plan.narrow else rounds_of(call, 2 * heads * pitch, processors)
    summed = plan.narrow or stripe < keys
    sums: Any = stats.new_empty(heads * pitch * plan.width.channels // 256, 256) if summed else None
    counts = stats.new_empty(2 * heads * pitch // per_step, dtype=torch.int32) if plan.ordered else None
    given = map(strided, (call.by_sequence(result.out), call.by_sequence(grad), call.rows(result.lse)))
    forms = None if gradient is None else tuple(map(strided, (x.q_codes, x.q, x.grad_codes, x.grad)))
    cleared = sums if plan.narrow and not plan.ordered else None, counts
    plan.prepare(device, (128 // per_step * query_tiles,), *given, forms, strided_scales(call), stats, *cleared, *sizes)
    tensors = describe_matrix(stats, per_step, swizzled=False), *_operand_arguments(x, dk, dv, plan)

    def run(work: Any, start: int, *own: Any) -> None:
        tiles = ceil_div(min(stripe, keys - start), plan.tile.keys)
        section, wave = _section(call, plan, tiles, processors), _wave(call, plan, processors)
        schedule = queries, keys, key_heads, tiles, section, wave, step, pitch
        grid = (count * key_heads * tiles,)
        plan.main(device, grid, work, *tensors, call.table, strided_head_terms(call), *schedule, *own)

    if plan.narrow:
        counter = scheduler.new_counter(device) if plan.ordered else None
        run(describe_matrix(sums, plan.width.channels * per_step // 512, 256, swizzled=False), 0, counter, counts)
        plan.finish(device, (2 * query_tiles,), sums, strided(dq), *sizes)
        return grads
    ds = grad.new_empty(heads * pitch // 128 * rows, 128)
    factors = describe_matrix(ds, 64, 128, plain=True), *layouts.describe_heads(x.k, 64, plan.width.part, plain=True)
    for start in range(0, keys, stripe):
        run(describe_matrix(ds, 64, 64), start, start, rows, int(triangle))
        extent = start, start + stripe, rows, int(triangle)
        plan.finish(device, (query_tiles,), *factors, strided(dq), sums, *sizes, *extent)
    return grads
