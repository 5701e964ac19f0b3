"""How the totals of `hopper_gemm` leave it: as they are, or through an activation and a cast.

An epilogue is a branch of `finish`. It gets a consumer's totals, and writes by `_store` or `_emit`. If it reads a
matrix too, `send_inputs` has the loader bring that through the ring, behind the tile's last step.

With an activation, a consumer holds 64 rows of 256 columns. Forward, they are the activation's input, which is stored
for backward. Backward, they are the gradient of its output, which is never stored. Either way the results pass through
the two consumers' staging buffers, 128x128 at a time, where they are rounded and transposed, as in `grouped_cast`.
A columnwise copy reads both buffers, so the consumers meet before and after that.
"""

from typing import Any, NamedTuple

from ottava.kernels.gemm.hopper_mainloop import Totals, a_part, b_part
from ottava.kernels.gemm.hopper_tiles import COLUMN, FACTOR, GROUP, LIVE, OWN_SLAB, ROW, Slabs, field, slabs_of
from ottava.kernels.operands import Fused
from ottava.kernels.quantize import codec, grouped_cast, sources, tile_cast
from ottava.kernels.sm90 import hopper, pipeline
from ottava.kernels.sm90.hopper import Descriptor, Shared, gl, gluon, indices
from ottava.kernels.sm90.pipeline import Cursor, Ring


class Output(NamedTuple):
    """The GEMM's result. If the epilogue takes a gradient, this matrix is only read: it is the activation's input."""

    desc: Descriptor  # for staged stores
    base: gl.tensor
    pitch: gl.tensor
    columns: gl.tensor  # of the product
    bias: gl.tensor  # `[experts, columns]`, or 0
    experts: gl.tensor
    staging: tuple[Shared, Shared]  # for each consumer, `[1 or 2, 64, 128]`, or in FP32 `[1 or 2, 64, 64]`


class Copy(NamedTuple):
    """A quantized copy to be written."""

    codes: Slabs
    scales: Slabs


class Fusion(NamedTuple):
    """What an activation's epilogue reads and writes. Whatever it is not asked for is 0."""

    factors: gl.tensor  # `[rows]`, which multiply the activation
    factor_grad_parts: gl.tensor  # `[columns / 128, rows]`, which sum to their gradient
    rows: gl.tensor
    plain: Descriptor  # the result in 16 bits
    rowwise: Copy
    columnwise: Copy
    multipliers: gl.tensor  # delayed scales
    amax: gl.tensor
    slot: gl.tensor  # the first group's, in those two
    slot_stride: gl.tensor


class Place(NamedTuple):
    """Where 64x128 of the result go."""

    top: gl.tensor
    live: gl.tensor  # the rows from `top` on that may be written
    left: gl.tensor


@gluon.jit
def _copy_of(x: gl.tuple) -> Copy:
    if isinstance(x, gl.tuple):
        codes, scales = x
        return Copy(slabs_of(codes), slabs_of(scales))
    else:
        return x


@gluon.jit
def fusion_of(plain: Descriptor, operands: gl.tuple, rows: gl.tensor, slot: gl.tensor, stride: gl.tensor) -> Fusion:
    """The `arguments` of an epilogue, by name."""
    factors, parts, rowwise, columnwise, multipliers, amax = operands
    return Fusion(factors, parts, rows, plain, _copy_of(rowwise), _copy_of(columnwise), multipliers, amax, slot, stride)


@gluon.constexpr_function
def _lines(itemsize: int) -> Any:
    """A register layout in which four lanes share a row, 16 bytes at a time, so that its amax takes two shuffles."""
    return gl.BlockedLayout([1, 16 // itemsize], [8, 4], [4, 1], [1, 0])


@gluon.jit
def _product(total: gl.tensor, left: gl.tensor, header: Shared, output: Output, CONFIG: gl.constexpr) -> gl.tensor:
    """A total `[64, 128]` whose first column is `left`, times the scales that span it, plus the bias."""
    if CONFIG.a.scaled_after or CONFIG.b.scaled_after:
        total *= field(header, FACTOR).to(gl.float32, bitcast=True)
    if output.bias.dtype.is_ptr():
        group, column = field(header, GROUP), left + indices(total, 1)
        pointers = output.bias + group * output.columns + column
        total += gl.load(pointers, (column < output.columns) & (group < output.experts), 0.0).to(gl.float32)[None, :]
    return total


@gluon.jit
def _send_out(
    x: gl.tensor, place: Place, output: Output, SIDE: gl.constexpr, INDEX: gl.constexpr, CONFIG: gl.constexpr
) -> None:
    """Have TMA write or add one staging buffer of the product. Successive calls must alternate their `INDEX`."""
    buffer = output.staging[SIDE].index(INDEX % CONFIG.buffers)
    coordinates = hopper.ragged(place.top, place.top + place.live, place.left)
    pipeline.deposit(buffer, x, IN_FLIGHT=CONFIG.buffers - 1)
    if CONFIG.accumulate:
        pipeline.add(output.desc, coordinates, buffer)
    else:
        pipeline.store(output.desc, coordinates, buffer)


@gluon.jit
def _store(
    x: gl.tensor, place: Place, output: Output, SIDE: gl.constexpr, INDEX: gl.constexpr, CONFIG: gl.constexpr
) -> None:
    """Write `[64, 128]` of the product, which is this consumer's total number `INDEX`."""
    top, live, left = place
    if CONFIG.staged:
        if CONFIG.buffers > 1 or live > 0:  # skipping a store would break the count of two buffers' stores in flight
            if output.desc.dtype.is_fp32():
                low, high = x.reshape([64, 2, 64]).permute(0, 2, 1).split()
                _send_out(low, place, output, SIDE, 0, CONFIG)
                _send_out(high, Place(top, live, left + 64), output, SIDE, 1, CONFIG)
            else:
                _send_out(x, place, output, SIDE, INDEX, CONFIG)
    else:  # an addition to 16 bits
        row, column = indices(x, 0)[:, None], left + indices(x, 1)[None, :]
        pointers = output.base + (top + row).to(gl.int64) * output.pitch + column
        mask = (row < live) & (column < output.columns)
        x += gl.load(pointers, mask).to(gl.float32)
        gl.store(pointers, x.to(output.base.dtype.element_ty), mask)


@gluon.jit
def _beside(left: gl.tensor, right: gl.tensor, RUN: gl.constexpr) -> gl.tensor:
    """Two `[64, n]` as one `[64, 2n]`, with `RUN` columns from each in turn. This only renames registers."""
    runs = gl.join(left, right).reshape([64, left.shape[1] // RUN, RUN, 2])
    return runs.permute(0, 1, 3, 2).reshape([64, 2 * left.shape[1]])


@gluon.jit
def _apart(x: gl.tensor, RUN: gl.constexpr) -> gl.tuple:
    """The inverse of `_beside`: `[64, 256]` as two `[64, 128]`."""
    return x.reshape([64, 128 // RUN, 2, RUN]).permute(0, 1, 3, 2).reshape([64, 128, 2]).split()


@gluon.jit
def _cast(
    x: gl.tensor,
    copy: Copy,
    slab: gl.tensor,
    line: gl.tensor,
    step: gl.tensor,
    multiplier: gl.tensor,
    SCHEME: gl.constexpr,
) -> None:
    """Quantize `[64, 128]` into a slab of a copy, from `line` and `step` on. `multiplier` points to a delayed scale."""
    DTYPE: gl.constexpr = x.dtype
    data, scales = copy
    x, lines = hopper.widened(x), line + indices(x, 0)
    if SCHEME.microscaled:
        codes = tile_cast.requantized(x, 0, 0, SCHEME)
        codes = gl.convert_layout(codes, x.type.layout, assert_trivial=True)
    else:
        if SCHEME.rule == "delayed":
            factor = gl.load(multiplier)
            gl.store(scales.base + slab * scales.slab_stride, codec.divide(1.0, factor), line + step == 0)
        else:
            factor, stored = codec.float_scale(gl.max(gl.abs(x), 1), SCHEME, codec.largest(DTYPE))
            line_scales = scales.base + slab * scales.slab_stride + lines * scales.line_stride
            gl.store(line_scales + step // 128 * scales.step_stride, stored)
            factor = factor[:, None]
        codes = tile_cast.scaled_by(x, factor, SCHEME).to(data.base.dtype.element_ty)
    starts = data.base + slab * data.slab_stride + step + lines * data.line_stride
    gl.store(hopper.aligned_pointers(starts, indices(x, 1)), codes)


@gluon.jit
def _emit(
    x: gl.tensor,
    left: gl.tensor,
    header: Shared,
    output: Output,
    fusion: Fusion,
    SIDE: gl.constexpr,
    REQUEST: gl.constexpr,
) -> None:
    """Write every requested form of the `[64, 128]` that each consumer brings, whose first column is `left`.

    Each takes its own rows of the rowwise copy, and 64 columns of the columnwise one.
    """
    ROWWISE: gl.constexpr = REQUEST.rowwise
    COLUMNWISE: gl.constexpr = REQUEST.columnwise
    own, slab, top = output.staging[SIDE].index(0), field(header, OWN_SLAB).to(gl.int64), field(header, ROW)
    group = gl.minimum(field(header, GROUP), output.experts - 1)  # the tail has no slot
    slot = fusion.slot + group * fusion.slot_stride
    pipeline.deposit(own, x)
    if REQUEST.plain:
        pipeline.store(fusion.plain, hopper.ragged(top + 64 * SIDE, top + field(header, LIVE), left), own)
    if ROWWISE is not None:
        rows = pipeline.peek(own, _lines(fusion.rowwise.codes.base.dtype.element_ty.itemsize))
        _cast(rows, fusion.rowwise, slab, 64 * SIDE, left, fusion.multipliers + slot, ROWWISE)
    if COLUMNWISE is not None:
        LINES: gl.constexpr = _lines(fusion.columnwise.codes.base.dtype.element_ty.itemsize)
        upper_staging, lower_staging = output.staging
        pipeline.meet()
        upper = pipeline.peek(upper_staging.index(0).slice(64 * SIDE, 64, 1).permute((1, 0)), LINES)
        lower = pipeline.peek(lower_staging.index(0).slice(64 * SIDE, 64, 1).permute((1, 0)), LINES)
        pipeline.meet()
        columns = gl.convert_layout(_beside(upper, lower, 64), LINES, assert_trivial=True)
        _cast(columns, fusion.columnwise, slab, left + 64 * SIDE, 0, fusion.multipliers + slot, COLUMNWISE)
    if fusion.amax.dtype.is_ptr():
        peak = tile_cast.peak_of(hopper.widened(x))
        codec.raise_amax(fusion.amax + slot, peak, peak > 0)


@gluon.jit
def _live_rows(header: Shared, experts: gl.tensor, SIDE: gl.constexpr) -> gl.tuple:
    """This consumer's top row, and how many rows from there belong to an expert."""
    return field(header, ROW) + 64 * SIDE, gl.where(field(header, GROUP) < experts, field(header, LIVE) - 64 * SIDE, 0)


@gluon.jit
def _row_factors(factors: gl.tensor, top: gl.tensor, live: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    """The factors `[64]` of the rows of a matrix in `LAYOUT`, which are 1 if none are given.

    They are 0 past the live rows, which clears those: the padding of a quantized operand keeps their products finite.
    """
    row = gl.arange(0, 64, gl.SliceLayout(1, LAYOUT))
    if factors.dtype.is_ptr():
        return gl.load(factors + top + row, row < live, 0.0).to(gl.float32)
    else:
        return (row < live).to(gl.float32)


@gluon.jit
def _weighted(x: gl.tensor, factor: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """Each row of `x` times its `factor`, rounded to `DTYPE`."""
    return (x * gl.convert_layout(factor, gl.SliceLayout(1, x.type.layout), assert_trivial=True)[:, None]).to(DTYPE)


@gluon.jit
def _activate(
    totals: Totals, header: Shared, output: Output, fusion: Fusion, SIDE: gl.constexpr, CONFIG: gl.constexpr
) -> None:
    """Store the product, and emit its activation times each row's factor."""
    FUNCTION: gl.constexpr = CONFIG.epilogue.activation
    REQUEST: gl.constexpr = CONFIG.epilogue.request
    DTYPE: gl.constexpr = output.desc.dtype
    N = output.columns
    top, live = _live_rows(header, output.experts, SIDE)
    factor, left = (
        _row_factors(fusion.factors, top, live, gl.constexpr(totals.first.type.layout)),
        field(header, COLUMN),
    )
    right, rows = left + (N // 2 if CONFIG.paired else 128), field(header, LIVE) - 64 * SIDE
    first = _product(totals.first, left, header, output, CONFIG).to(DTYPE)
    _store(first, Place(top, rows, left), output, SIDE, 0, CONFIG)
    second = _product(totals.second, right, header, output, CONFIG).to(DTYPE)
    if FUNCTION.gated:
        a, u = _apart(_beside(first, second, 128), FUNCTION.interleave or 128)
        value, _slope, _twin = sources.gated(hopper.widened(a), hopper.widened(u), FUNCTION)
        x = _weighted(value, factor, DTYPE)
        _store(second, Place(top, rows, right), output, SIDE, 1, CONFIG)
        _emit(x, left if CONFIG.paired else left // 2, header, output, fusion, SIDE, REQUEST)
    else:
        _store(second, Place(top, rows, right), output, SIDE, 1, CONFIG)
        for column in range(left, gl.minimum(left + 256, N), 128):
            value, _slope = sources.ungated(hopper.widened(first), FUNCTION)
            x = _weighted(value, factor, DTYPE)
            _emit(x, column, header, output, fusion, SIDE, REQUEST)
            first = second


@gluon.jit
def _input_columns(column: gl.tensor, N: gl.tensor, EPILOGUE: gl.constexpr) -> gl.tuple:
    """The first columns of the two stretches of 128 inputs that make 128 outputs. Without a gate they are the same."""
    if EPILOGUE.halved:
        return column, column + N
    elif EPILOGUE.activation.gated:
        return 2 * column, 2 * column + 128
    else:
        return column, column


@gluon.jit
def _send_stretch(
    ring: Ring, at: Cursor, header: Shared, output: Output, left: gl.tensor, CONFIG: gl.constexpr
) -> Cursor:
    """Load an item with 128 columns of the activation's stored input. Each consumer's rows take a part of `b`."""
    pipeline.reserve(ring, at)
    pipeline.expect(ring, at, 2 * output.desc.block_type.nbytes)
    for side in gl.static_range(2):
        top, live = _live_rows(header, output.experts, side)
        buffer = pipeline.reused(ring.buffers.b.index(2 * at.stage + side), output.desc)
        pipeline.send(ring, at, output.desc, hopper.ragged(top, top + live, left), buffer)
    if CONFIG.copies:
        pipeline.end_copies(ring, at)
    return pipeline.advance(ring, at)


@gluon.jit
def _take_stretch(ring: Ring, at: Cursor, output: Output, SIDE: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tuple:
    """This consumer's `[64, 128]` of such an item, with zeros past the live rows; and the cursor after it."""
    pipeline.wait(ring, at)
    x = pipeline.read(pipeline.reused(ring.buffers.b.index(2 * at.stage + SIDE), output.desc), LAYOUT)
    pipeline.release(ring, at)
    return x, pipeline.advance(ring, at)


@gluon.jit
def _differentiate(
    totals: Totals,
    ring: Ring,
    at: Cursor,
    header: Shared,
    output: Output,
    fusion: Fusion,
    SIDE: gl.constexpr,
    CONFIG: gl.constexpr,
) -> Cursor:
    """Emit the gradient of the activation's input, given totals that are the gradient of its output.

    The loop over the two totals is not unrolled, or the code would outgrow the instruction cache.
    """
    EPILOGUE: gl.constexpr = CONFIG.epilogue
    FUNCTION: gl.constexpr = EPILOGUE.activation
    REQUEST: gl.constexpr = EPILOGUE.request
    DTYPE: gl.constexpr = output.desc.dtype
    ZIPPED: gl.constexpr = FUNCTION.gated and FUNCTION.interleave == 1  # no layout then parts into that of the totals
    LAYOUT: gl.constexpr = _lines(2) if ZIPPED else totals.first.type.layout
    N = output.columns
    top, live = _live_rows(header, output.experts, SIDE)
    left, factor = field(header, COLUMN), _row_factors(fusion.factors, top, live, LAYOUT)
    first = hopper.packed(_product(totals.first, left, header, output, CONFIG).to(DTYPE))
    second = hopper.packed(_product(totals.second, left + 128, header, output, CONFIG).to(DTYPE))
    for column in range(left, gl.minimum(left + 256, N), 128):
        near, far = _input_columns(column, N, EPILOGUE)
        a, at = _take_stretch(ring, at, output, SIDE, LAYOUT)
        if FUNCTION.gated:
            u, at = _take_stretch(ring, at, output, SIDE, LAYOUT)
            a, u = _apart(_beside(a, u, 128), FUNCTION.interleave or 128)
        grad, first = hopper.unpacked(first, DTYPE), second
        if ZIPPED:
            pipeline.deposit(output.staging[SIDE].index(0), grad)
            grad = pipeline.peek(output.staging[SIDE].index(0), gl.constexpr(a.type.layout))
        grad = hopper.widened(gl.convert_layout(grad, a.type.layout, assert_trivial=True))
        if FUNCTION.gated:
            value, slope, twin = sources.gated(hopper.widened(a), hopper.widened(u), FUNCTION)
            x, twin = _weighted(grad * slope, factor, a.dtype), _weighted(grad * twin, factor, a.dtype)
            x, twin = _apart(_beside(x, twin, FUNCTION.interleave or 128), 128)
        else:
            value, slope = sources.ungated(hopper.widened(a), FUNCTION)
            x = _weighted(grad * slope, factor, a.dtype)
        if REQUEST.factor_grad:
            row, part = indices(a, 0), fusion.factor_grad_parts + gl.cast(column // 128, gl.int64) * fusion.rows + top
            gl.store(part + row, gl.sum(grad * value, 1), row < field(header, LIVE) - 64 * SIDE)
        _emit(x, near, header, output, fusion, SIDE, REQUEST)
        if FUNCTION.gated:
            _emit(twin, far, header, output, fusion, SIDE, REQUEST)
    return at


@gluon.jit
def send_inputs(ring: Ring, at: Cursor, header: Shared, output: Output, CONFIG: gl.constexpr) -> Cursor:
    """For the loader: fill the items from `at` on that `finish` takes, and return the cursor after them."""
    EPILOGUE: gl.constexpr = CONFIG.epilogue
    if EPILOGUE is not None and EPILOGUE.gradient:
        left = field(header, COLUMN)
        for column in range(left, gl.minimum(left + 256, output.columns), 128):
            near, far = _input_columns(column, output.columns, EPILOGUE)
            at = _send_stretch(ring, at, header, output, near, CONFIG)
            if EPILOGUE.activation.gated:
                at = _send_stretch(ring, at, header, output, far, CONFIG)
    return at


@gluon.jit
def finish(
    totals: Totals,
    ring: Ring,
    at: Cursor,
    header: Shared,
    output: Output,
    fusion: Fusion,
    SIDE: gl.constexpr,
    CONFIG: gl.constexpr,
) -> Cursor:
    """Write whatever comes of one consumer's totals, and return its cursor. `fusion` is 0 without an activation."""
    if CONFIG.epilogue is None:
        top, live, left = field(header, ROW), field(header, LIVE), field(header, COLUMN) + 128 * b_part(SIDE, 0, CONFIG)
        for total in gl.static_range(2):
            down, product = 64 * a_part(SIDE, total, CONFIG), _product(totals[total], left, header, output, CONFIG)
            _store(product, Place(top + down, live - down, left), output, SIDE, total, CONFIG)
    elif CONFIG.epilogue.gradient:
        at = _differentiate(totals, ring, at, header, output, fusion, SIDE, CONFIG)
    else:
        _activate(totals, header, output, fusion, SIDE, CONFIG)
    return at


def arguments(fused: Fused, rows: int) -> tuple[Any, ...]:
    """The kernel's last arguments, which `fusion_of` names."""
    into, scale_inputs = fused.into, fused.scale_inputs
    copies = grouped_cast.pointers(into.rowwise), grouped_cast.pointers(into.columnwise)
    given = fused.factors, fused.factor_grad_parts, *copies, scale_inputs.rowwise, fused.amax
    operands = tuple([0 if operand is None else operand for operand in given])
    plain = 0 if into.plain is None else hopper.describe_rows(into.plain, 64, 128)
    return plain, operands, rows, scale_inputs.slot, scale_inputs.stride
