"""How the totals of `hopper_gemm` leave it: as they are, or through an activation and a cast.

In the second case a consumer holds 64 rows of 256 columns. Forward, they are the activation's input, which is stored
for backward. Backward, they are the gradient of its output, which is never stored. Either way the results pass through
the two consumers' staging buffers, 128x128 at a time, where they are rounded and transposed, as in `grouped_cast`.
A columnwise copy reads both buffers, so the consumers meet before and after that.
"""

from typing import Any, NamedTuple

from ottava.kernels.gemm.hopper_mainloop import Totals
from ottava.kernels.gemm.hopper_tiles import COLUMN, FACTOR, GROUP, LIVE, OWN_SLAB, ROW, Slabs, field, slabs_of
from ottava.kernels.operands import Fused, Groups
from ottava.kernels.quantize import codec, grouped_cast, sources, tile_cast
from ottava.kernels.sm90 import hopper, pipeline
from ottava.kernels.sm90.hopper import Descriptor, Shared, gl, gluon, indices


class Output(NamedTuple):
    """The GEMM's result. If the epilogue takes a gradient, this matrix is only read: it is the activation's input."""

    desc: Descriptor  # for staged stores
    base: gl.tensor
    pitch: gl.tensor
    columns: gl.tensor  # of the product
    bias: gl.tensor  # `[experts, columns]`, or 0
    experts: gl.tensor
    staging: tuple[Shared, Shared]  # for each consumer, `[1 or 2, 64, 128]`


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
def _store(
    x: gl.tensor, place: Place, output: Output, SIDE: gl.constexpr, INDEX: gl.constexpr, CONFIG: gl.constexpr
) -> None:
    """Write `[64, 128]` of the product, which is this consumer's total number `INDEX`."""
    top, live, left = place
    if CONFIG.buffers:
        BUFFERS: gl.constexpr = output.staging[SIDE].shape[0]
        if BUFFERS > 1 or live > 0:  # skipping a store would break the count of two buffers' stores in flight
            buffer = output.staging[SIDE].index(INDEX % BUFFERS)
            pipeline.deposit(buffer, x, IN_FLIGHT=BUFFERS - 1)
            pipeline.store(output.desc, hopper.ragged(top, top + live, left), buffer)
    else:
        row, column = indices(x, 0)[:, None], left + indices(x, 1)[None, :]
        pointers = output.base + (top + row).to(gl.int64) * output.pitch + column
        mask = (row < live) & (column < output.columns)
        if CONFIG.accumulate:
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
def _row_factors(factors: gl.tensor, top: gl.tensor, live: gl.tensor, like: gl.tensor) -> gl.tensor:
    """The factors `[64]` of the rows of `like`, which are 1 if none are given.

    They are 0 past the live rows, which clears those: the padding of a quantized operand keeps their products finite.
    """
    row = indices(like, 0)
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
    factor, left = _row_factors(fusion.factors, top, live, totals.first), field(header, COLUMN)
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
def _inputs(output: Output, top: gl.tensor, live: gl.tensor, left: gl.tensor) -> gl.tensor:
    """`[64, 128]` of the activation's stored input, with zeros past the live rows."""
    row = gl.arange(0, 64, gl.SliceLayout(1, _lines(2)))
    column = gl.arange(0, 128, gl.SliceLayout(0, _lines(2)))
    pointers = hopper.aligned_pointers(output.base + left + (top + row).to(gl.int64) * output.pitch, column)
    return gl.load(pointers, (row < live)[:, None], 0.0)


@gluon.jit
def prefetch(header: Shared, output: Output, SIDE: gl.constexpr, CONFIG: gl.constexpr) -> None:
    """Bring the `_inputs` of this consumer's rows to L2, while it multiplies."""
    EPILOGUE: gl.constexpr = CONFIG.epilogue
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1], [8, 4], [4, 1], [1, 0])
    top, live = _live_rows(header, output.experts, SIDE)
    left, row = field(header, COLUMN), gl.minimum(gl.arange(0, 64, gl.SliceLayout(1, LAYOUT)), live - 1)
    starts = output.base + (top + row).to(gl.int64) * output.pitch
    pointers = starts[:, None] + 32 * gl.arange(0, 4, gl.SliceLayout(0, LAYOUT))[None, :]
    for column in range(left, gl.where(live > 0, gl.minimum(left + 256, output.columns), 0), 128):
        near, far = _input_columns(column, output.columns, EPILOGUE)
        hopper.prefetch(pointers + near)
        if EPILOGUE.activation.gated:
            hopper.prefetch(pointers + far)


@gluon.jit
def _differentiate(
    totals: Totals, header: Shared, output: Output, fusion: Fusion, SIDE: gl.constexpr, CONFIG: gl.constexpr
) -> None:
    """Emit the gradient of the activation's input, given totals that are the gradient of its output.

    The loop over the two totals is not unrolled, or the code would outgrow the instruction cache.
    """
    EPILOGUE: gl.constexpr = CONFIG.epilogue
    FUNCTION: gl.constexpr = EPILOGUE.activation
    REQUEST: gl.constexpr = EPILOGUE.request
    DTYPE: gl.constexpr = output.desc.dtype
    N = output.columns
    top, live = _live_rows(header, output.experts, SIDE)
    left, own = field(header, COLUMN), output.staging[SIDE].index(0)
    first = hopper.packed(_product(totals.first, left, header, output, CONFIG).to(DTYPE))
    second = hopper.packed(_product(totals.second, left + 128, header, output, CONFIG).to(DTYPE))
    for column in range(left, gl.minimum(left + 256, N), 128):
        near, far = _input_columns(column, N, EPILOGUE)
        a = _inputs(output, top, live, near)
        if FUNCTION.gated:
            a, u = _apart(_beside(a, _inputs(output, top, live, far), 128), FUNCTION.interleave or 128)
        factor = _row_factors(fusion.factors, top, live, a)
        pipeline.deposit(own, hopper.unpacked(first, DTYPE))  # to change its layout to that of `a`
        grad, first = hopper.widened(pipeline.peek(own, gl.constexpr(a.type.layout))), second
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


@gluon.jit
def finish(
    totals: Totals, header: Shared, output: Output, fusion: Fusion, SIDE: gl.constexpr, CONFIG: gl.constexpr
) -> None:
    """Write whatever comes of one consumer's totals. `fusion` is 0 if there is no activation."""
    if CONFIG.epilogue is None and CONFIG.by_rows:
        top, live, left = field(header, ROW) + 64 * SIDE, field(header, LIVE) - 64 * SIDE, field(header, COLUMN)
        for half in gl.static_range(2):
            product = _product(totals[half], left + 128 * half, header, output, CONFIG)
            _store(product, Place(top, live, left + 128 * half), output, SIDE, half, CONFIG)
    elif CONFIG.epilogue is None:
        top, live, left = field(header, ROW), field(header, LIVE), field(header, COLUMN) + 128 * SIDE * (CONFIG.halves - 1)
        for half in gl.static_range(2):
            product = _product(totals[half], left, header, output, CONFIG)
            _store(product, Place(top + 64 * half, live - 64 * half, left), output, SIDE, half, CONFIG)
    elif CONFIG.epilogue.gradient:
        _differentiate(totals, header, output, fusion, SIDE, CONFIG)
    else:
        _activate(totals, header, output, fusion, SIDE, CONFIG)


def arguments(fused: Fused, groups: Groups) -> tuple[Any, ...]:
    """The kernel's last arguments, which `fusion_of` names."""
    into, scale_inputs = fused.into, fused.scale_inputs
    copies = grouped_cast.pointers(into.rowwise), grouped_cast.pointers(into.columnwise)
    given = fused.factors, fused.factor_grad_parts, *copies, scale_inputs.rowwise, fused.amax
    operands = tuple([0 if operand is None else operand for operand in given])
    plain = 0 if into.plain is None else hopper.describe_rows(into.plain, 64, 128)
    return plain, operands, groups.rows, scale_inputs.slot, scale_inputs.stride
