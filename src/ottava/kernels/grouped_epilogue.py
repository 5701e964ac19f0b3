"""How the totals of Hopper's grouped GEMM leave it: as they are, or through an activation and a cast.

In the second case a consumer holds 64 rows of 256 columns. Forward, they are the activation's input, which is stored
for backward. Backward, they are the gradient of its output, which is never stored. Either way the results pass through
shared memory 128x128 at a time, where they are rounded and transposed, as in `grouped_cast`.
"""

from typing import Any

from ottava.kernels import codec, grouped_cast, hopper, sources, tile_cast
from ottava.kernels.groups import Fused, Groups
from ottava.kernels.hopper import Shared, gl, gluon, indices

# A tile's header: where its result goes, how many rows of that exist, its stages, its expert, its scale and its slab.
ROW, COLUMN, LIVE, STEPS, GROUP, FACTOR, SLAB = (gl.constexpr(field) for field in range(7))
BOTH = gl.constexpr(10)  # the consumers' barrier


@gluon.constexpr_function
def _lines(itemsize: int) -> Any:
    """Four lanes share a row, 16 bytes at a time, so that a row's amax takes two shuffles."""
    return gl.BlockedLayout([1, 16 // itemsize], [8, 4], [4, 1], [1, 0])


@gluon.jit
def field(header: Shared, FIELD: gl.constexpr) -> gl.tensor:
    return gl.sum(header.slice(FIELD, 1).load(gl.BlockedLayout([1], [32], [4], [0])), 0)


@gluon.jit
def _pointers(lines: gl.tensor, step: gl.tensor) -> gl.tensor:
    """Each line starts on 16 bytes. Triton forgets that of whatever enters a warp partition."""
    return gl.multiple_of(lines[:, None] + step[None, :], [16, 16])


@gluon.jit
def _product(total: gl.tensor, left: gl.tensor, header: Shared, result: gl.tuple, CONFIG: gl.constexpr) -> gl.tensor:
    """With the scales that span it, and the bias."""
    _, _, _, N, bias, experts, _ = result
    if CONFIG.a.scaled_after or CONFIG.b.scaled_after:
        total *= field(header, FACTOR).to(gl.float32, bitcast=True)
    if bias.dtype.is_ptr():
        group, column = field(header, GROUP), left + indices(total, 1)
        total += gl.load(bias + group * N + column, (column < N) & (group < experts), 0.0).to(gl.float32)[None, :]
    return total


@gluon.jit
def _stage(x: gl.tensor, buffer: Shared, PENDING: gl.constexpr = 0) -> None:
    hopper.tma_store_wait(PENDING)
    hopper.barrier()  # only the thread that began those stores has waited
    buffer.reshape([64, 128]).store(x.to(buffer.dtype))
    hopper.hand_over()


@gluon.jit
def _store(
    x: gl.tensor, place: gl.tuple, result: gl.tuple, SIDE: gl.constexpr, INDEX: gl.constexpr, CONFIG: gl.constexpr
) -> None:
    """`place` is the top row, the rows that exist, and the left column."""
    top, live, left = place
    target, out, pitch, N, _, _, staging = result
    if CONFIG.staged:
        BUFFERS: gl.constexpr = staging[SIDE].shape[0]
        if BUFFERS > 1 or live > 0:  # skipping a turn would break the count of two buffers' stores in flight
            buffer = staging[SIDE].index(INDEX % BUFFERS)
            _stage(x, buffer, BUFFERS - 1)
            hopper.tma_store(target, hopper.ragged(top, top + live, left), buffer)
    else:
        row, column = indices(x, 0)[:, None], left + indices(x, 1)[None, :]
        pointers, mask = out + (top + row).to(gl.int64) * pitch + column, (row < live) & (column < N)
        if CONFIG.accumulate:
            x += gl.load(pointers, mask).to(gl.float32)
        gl.store(pointers, x.to(out.dtype.element_ty), mask)


@gluon.jit
def _beside(left: gl.tensor, right: gl.tensor, RUN: gl.constexpr) -> gl.tensor:
    """Runs of columns from each in turn. Like `_apart`, this only renames registers."""
    runs = gl.join(left, right).reshape([64, left.shape[1] // RUN, RUN, 2])
    return runs.permute(0, 1, 3, 2).reshape([64, 2 * left.shape[1]])


@gluon.jit
def _apart(x: gl.tensor, RUN: gl.constexpr) -> gl.tuple:
    return x.reshape([64, 128 // RUN, 2, RUN]).permute(0, 1, 3, 2).reshape([64, 128, 2]).split()


@gluon.jit
def _cast(x: gl.tensor, copy: gl.tuple, place: gl.tuple, multiplier: gl.tensor, SCHEME: gl.constexpr) -> None:
    """Quantize 64 lines of a slab's copy, 128 steps of each. `multiplier` points to a delayed scale."""
    DTYPE: gl.constexpr = x.dtype
    slab, line, step = place
    data, scale = copy
    x, lines = hopper.widened(x), line + indices(x, 0)
    if SCHEME.microscaled:
        codes = tile_cast.requantized(x, 0, 0, SCHEME)
        codes = gl.convert_layout(codes, x.type.layout, assert_trivial=True)
    else:
        if SCHEME.rule == "delayed":
            factor = gl.load(multiplier)
            gl.store(scale[0] + slab * scale[1], codec.divide(1.0, factor), line + step == 0)
        else:
            factor, stored = codec.float_scale(gl.max(gl.abs(x), 1), SCHEME, codec.largest(DTYPE))
            gl.store(scale[0] + slab * scale[1] + lines * scale[2] + step // 128 * scale[3], stored)
            factor = factor[:, None]
        codes = tile_cast.scaled_by(x, factor, SCHEME).to(data[0].dtype.element_ty)
    gl.store(_pointers(data[0] + slab * data[1] + step + lines * data[2], indices(x, 1)), codes)


@gluon.jit
def _emit(
    x: gl.tensor,
    left: gl.tensor,
    header: Shared,
    result: gl.tuple,
    ends: gl.tuple,
    SIDE: gl.constexpr,
    REQUEST: gl.constexpr,
) -> None:
    """Both consumers bring 64 rows. Each then takes its rows of the rowwise copy, and 64 columns of the other."""
    ROWWISE: gl.constexpr = REQUEST.rowwise
    COLUMNWISE: gl.constexpr = REQUEST.columnwise
    plain, operands, _, slot, stride = ends
    _, _, _, _, _, experts, staging = result
    _, _, rowwise, columnwise, multipliers, amax = operands
    own, slab, top = staging[SIDE].index(0), field(header, SLAB).to(gl.int64), field(header, ROW)
    slot += gl.minimum(field(header, GROUP), experts - 1) * stride  # the tail has no slot
    _stage(x, own)
    if REQUEST.plain:
        hopper.tma_store(plain, hopper.ragged(top + 64 * SIDE, top + field(header, LIVE), left), own)
    if ROWWISE is not None:
        rows = own.reshape([64, 128]).load(_lines(rowwise[0][0].dtype.element_ty.itemsize))
        _cast(rows, rowwise, (slab, 64 * SIDE, left), multipliers + slot, ROWWISE)
    if COLUMNWISE is not None:
        LINES: gl.constexpr = _lines(columnwise[0][0].dtype.element_ty.itemsize)
        hopper.named_barrier("sync", BOTH)
        upper = staging[0].index(0).reshape([64, 128]).slice(64 * SIDE, 64, 1).permute((1, 0)).load(LINES)
        lower = staging[1].index(0).reshape([64, 128]).slice(64 * SIDE, 64, 1).permute((1, 0)).load(LINES)
        hopper.named_barrier("sync", BOTH)
        columns = gl.convert_layout(_beside(upper, lower, 64), LINES, assert_trivial=True)
        _cast(columns, columnwise, (slab, left + 64 * SIDE, 0), multipliers + slot, COLUMNWISE)
    if amax.dtype.is_ptr():
        peak = tile_cast.peak_of(hopper.widened(x))
        codec.raise_amax(amax + slot, peak, peak > 0)


@gluon.jit
def _live_rows(header: Shared, experts: gl.tensor, SIDE: gl.constexpr) -> gl.tuple:
    """This consumer's top row, and how many rows from there belong to an expert."""
    return field(header, ROW) + 64 * SIDE, gl.where(field(header, GROUP) < experts, field(header, LIVE) - 64 * SIDE, 0)


@gluon.jit
def _row_factors(factors: gl.tensor, top: gl.tensor, live: gl.tensor, like: gl.tensor) -> gl.tensor:
    """0 past the live rows, which clears them: the padding of a quantized operand keeps their products finite."""
    row = indices(like, 0)
    if factors.dtype.is_ptr():
        return gl.load(factors + top + row, row < live, 0.0).to(gl.float32)
    else:
        return (row < live).to(gl.float32)


@gluon.jit
def _weighted(x: gl.tensor, factor: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    return (x * gl.convert_layout(factor, gl.SliceLayout(1, x.type.layout), assert_trivial=True)[:, None]).to(DTYPE)


@gluon.jit
def _activate(
    totals: gl.tuple, header: Shared, result: gl.tuple, ends: gl.tuple, SIDE: gl.constexpr, CONFIG: gl.constexpr
) -> None:
    FUNCTION: gl.constexpr = CONFIG.epilogue.activation
    REQUEST: gl.constexpr = CONFIG.epilogue.request
    target, _, _, N, _, experts, _ = result
    top, live = _live_rows(header, experts, SIDE)
    factor, left = _row_factors(ends[1][0], top, live, totals[0]), field(header, COLUMN)
    right, rows = left + (N // 2 if CONFIG.paired else 128), field(header, LIVE) - 64 * SIDE
    first = _product(totals[0], left, header, result, CONFIG).to(target.dtype)
    _store(first, (top, rows, left), result, SIDE, 0, CONFIG)
    second = _product(totals[1], right, header, result, CONFIG).to(target.dtype)
    if FUNCTION.gated:
        a, u = _apart(_beside(first, second, 128), FUNCTION.interleave or 128)
        x = _weighted(sources.gated(hopper.widened(a), hopper.widened(u), FUNCTION)[0], factor, target.dtype)
        _store(second, (top, rows, right), result, SIDE, 1, CONFIG)
        _emit(x, left if CONFIG.paired else left // 2, header, result, ends, SIDE, REQUEST)
    else:
        _store(second, (top, rows, right), result, SIDE, 1, CONFIG)
        for column in range(left, gl.minimum(left + 256, N), 128):
            x = _weighted(sources.ungated(hopper.widened(first), FUNCTION)[0], factor, target.dtype)
            _emit(x, column, header, result, ends, SIDE, REQUEST)
            first = second


@gluon.jit
def _input_columns(column: gl.tensor, N: gl.tensor, EPILOGUE: gl.constexpr) -> gl.tuple:
    """Where the inputs of 128 outputs lie. If they are gated, they fill two stretches of 128."""
    if EPILOGUE.halved:
        return column, column + N
    elif EPILOGUE.activation.gated:
        return 2 * column, 2 * column + 128
    else:
        return column, column


@gluon.jit
def _inputs(result: gl.tuple, top: gl.tensor, live: gl.tensor, left: gl.tensor) -> gl.tensor:
    row = gl.arange(0, 64, gl.SliceLayout(1, _lines(2)))
    column = gl.arange(0, 128, gl.SliceLayout(0, _lines(2)))
    return gl.load(
        _pointers(result[1] + left + (top + row).to(gl.int64) * result[2], column), (row < live)[:, None], 0.0
    )


@gluon.jit
def _differentiate(
    totals: gl.tuple, header: Shared, result: gl.tuple, ends: gl.tuple, SIDE: gl.constexpr, CONFIG: gl.constexpr
) -> None:
    """Its loop is not unrolled, or the code would outgrow the instruction cache."""
    EPILOGUE: gl.constexpr = CONFIG.epilogue
    FUNCTION: gl.constexpr = EPILOGUE.activation
    REQUEST: gl.constexpr = EPILOGUE.request
    target, _, _, N, _, experts, staging = result
    top, live = _live_rows(header, experts, SIDE)
    left, own = field(header, COLUMN), staging[SIDE].index(0)
    first = hopper.packed(_product(totals[0], left, header, result, CONFIG).to(target.dtype))
    second = hopper.packed(_product(totals[1], left + 128, header, result, CONFIG).to(target.dtype))
    for column in range(left, gl.minimum(left + 256, N), 128):
        near, far = _input_columns(column, N, EPILOGUE)
        a = _inputs(result, top, live, near)
        if FUNCTION.gated:
            a, u = _apart(_beside(a, _inputs(result, top, live, far), 128), FUNCTION.interleave or 128)
        factor = _row_factors(ends[1][0], top, live, a)
        _stage(hopper.unpacked(first, target.dtype), own)
        grad, first = hopper.widened(own.reshape([64, 128]).load(a.type.layout)), second
        if FUNCTION.gated:
            value, slope, twin = sources.gated(hopper.widened(a), hopper.widened(u), FUNCTION)
            x, twin = _weighted(grad * slope, factor, a.dtype), _weighted(grad * twin, factor, a.dtype)
            x, twin = _apart(_beside(x, twin, FUNCTION.interleave or 128), 128)
        else:
            value, slope = sources.ungated(hopper.widened(a), FUNCTION)
            x = _weighted(grad * slope, factor, a.dtype)
        if REQUEST.sums:
            row, echoes = indices(a, 0), ends[1][1] + gl.cast(column // 128, gl.int64) * ends[2] + top
            gl.store(echoes + row, gl.sum(grad * value, 1), row < field(header, LIVE) - 64 * SIDE)
        _emit(x, near, header, result, ends, SIDE, REQUEST)
        if FUNCTION.gated:
            _emit(twin, far, header, result, ends, SIDE, REQUEST)


@gluon.jit
def finish(
    totals: gl.tuple, header: Shared, result: gl.tuple, ends: gl.tuple, SIDE: gl.constexpr, CONFIG: gl.constexpr
) -> None:
    """`result` is the product's place, and the staging buffers; `ends` are the `arguments` of an epilogue."""
    if CONFIG.epilogue is None:
        top, live, left = field(header, ROW), field(header, LIVE), field(header, COLUMN) + 128 * SIDE
        for half in gl.static_range(2):
            product = _product(totals[half], left, header, result, CONFIG)
            _store(product, (top + 64 * half, live - 64 * half, left), result, SIDE, half, CONFIG)
    elif CONFIG.epilogue.gradient:
        _differentiate(totals, header, result, ends, SIDE, CONFIG)
    else:
        _activate(totals, header, result, ends, SIDE, CONFIG)


def arguments(fused: Fused, layout: Groups) -> tuple[Any, ...]:
    _, factors, basis, amax, into, echoes = fused
    copies = grouped_cast.pointers(into.rowwise), grouped_cast.pointers(into.columnwise)
    operands = tuple([0 if operand is None else operand for operand in (factors, echoes, *copies, basis.rowwise, amax)])
    plain = 0 if into.plain is None else hopper.describe_rows(into.plain, 64, 128)
    return plain, operands, layout.rows, basis.slot, basis.stride
