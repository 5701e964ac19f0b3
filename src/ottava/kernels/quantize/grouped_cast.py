"""The amax and cast kernels for a matrix whose rows fall into groups, one for each expert.

A copy stores each group in slabs of 128 rows (see `Groups`). One program of the cast produces one tile of one slab, and
quantizes it as if that slab were a matrix of its own (`tile_cast`). One program of the amax kernel loops over a share
of one group's tiles and stores their amax, and the cast takes the largest of a group's shares. Programs meet only in
atomics: on the amaxes of rows, and on those that delayed scaling records.

The source's rows may be multiplied by `factors` on the way, which is how routing probabilities enter. The product is
rounded as if it had been stored, so fusing an activation changes no bit.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ottava import kernels
from ottava.common.formats import E4M3, ROW, Scheme, ceil_div
from ottava.common.functions import Activation
from ottava.kernels import spans
from ottava.kernels.operands import CastResult, Gathered, Grouped, Quantized, Request, ScaleInputs, describe, straddles
from ottava.kernels.quantize import cast, codec, sources, tile_cast
from ottava.kernels.quantize.amax import by_row, measure_copy, measure_tiling, tile_amax
from ottava.kernels.quantize.sources import Inputs, Produced, Producer
from ottava.kernels.quantize.tile_cast import Copy
from ottava.kernels.quantize.tiling import Place, Tiling, in_order, launches, shuffled_rows, transposed
from ottava.kernels.runtime.launch import coded, strided
from ottava.kernels.runtime.views import Strided
from ottava.kernels.spans import SLAB

STRIP_BYTES = 2**23  # of the tokens, which stay in L2 while all experts gather them


class Slabs(NamedTuple):
    """The codes or the scales of a grouped copy: a matrix for each slab."""

    base: tl.tensor
    slab_stride: tl.tensor
    row_stride: tl.tensor
    column_stride: tl.tensor


@triton.jit
def _produce(
    inputs: Inputs,
    factors: tl.tensor,
    row: tl.tensor,
    left: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    PRODUCER: tl.constexpr,
    TILING: tl.constexpr,
) -> Produced:
    """`sources.produce`, with each row times its factor if there are `factors`, and rounded as if it were stored."""
    if PRODUCER.unzips:
        produced = sources.produce_unzipped(inputs, row, left, rows, columns, PRODUCER, TILING.columns)
    else:
        produced = sources.produce(inputs, row, left + tl.arange(0, TILING.columns), rows, columns, PRODUCER)
    first, second = produced.halves
    if factors is not None:
        factor = tl.load(factors + row, row < rows, other=0.0).to(tl.float32)[:, None]
        first, second = first * factor, second * factor
    DTYPE: tl.constexpr = inputs.x.base.dtype.element_ty
    halves = sources.as_stored(first, DTYPE, PRODUCER), sources.as_stored(second, DTYPE, PRODUCER)
    return Produced(halves, produced.factor_grad_terms)


@triton.constexpr_function
def _by_group(scheme: Scheme | None) -> bool:
    """Whether the scheme needs the amax of each whole group before the cast."""
    return scheme is not None and scheme.needs_amax and not scheme.by_row


@triton.jit(do_not_specialize=["size"])
def grouped_measure_kernel(
    source: tl.tuple,
    factors: tl.tensor,
    table: tl.tensor,
    size: tl.tensor,
    columns: tl.tensor,
    row_amax: tl.tensor,
    column_amax: tl.tensor,
    PRODUCER: tl.constexpr,
    ROWWISE: tl.constexpr,
    COLUMNWISE: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    """The grid is `[parts, experts]`. Without a `table`, every group has `size` rows.

    Amaxes of groups are `[experts, parts]`. For scales by row, `row_amax` is `[slabs, 128]` and `column_amax` is
    `[experts, columns]`.
    """
    inputs = sources.named(source, PRODUCER)
    DTYPE: tl.constexpr = inputs.x.base.dtype.element_ty
    part, parts = tl.program_id(0), tl.num_programs(0)
    group, start, rows, first_slab = spans.of_group(table, tl.program_id(1), size)
    across = tl.cdiv(columns, TILING.columns)
    row_peak, column_peak = 0.0, 0.0
    for tile in range(part, tl.cdiv(rows, TILING.rows) * across, parts):
        top, left = tile // across * TILING.rows, tile % across * TILING.columns
        row = start + shuffled_rows(top, TILING)
        produced = _produce(inputs, factors, row, left, start + rows, columns, PRODUCER, TILING)
        for half in tl.static_range(1 + PRODUCER.paired):
            x = in_order(produced.halves[half], TILING)
            if by_row(ROWWISE):
                measure_copy(x, top, rows, row_amax + first_slab * SLAB, DTYPE, PRODUCER, ROWWISE)
            elif ROWWISE is not None:
                row_peak = tl.maximum(row_peak, tile_amax(x, DTYPE, PRODUCER, ROWWISE))
            if by_row(COLUMNWISE):
                amax = column_amax + (group * (1 + PRODUCER.paired) + half) * columns
                measure_copy(tl.trans(x), left, columns, amax, DTYPE, PRODUCER, COLUMNWISE)
            elif COLUMNWISE is not None:
                column_peak = tl.maximum(column_peak, tile_amax(tl.trans(x), DTYPE, PRODUCER, COLUMNWISE))
    if _by_group(ROWWISE):
        tl.store(row_amax + group * parts + part, row_peak)
    if _by_group(COLUMNWISE):
        tl.store(column_amax + group * parts + part, column_peak)


@triton.jit
def _slab_scale_input(
    scale_input: tl.tensor, group: tl.tensor, row: tl.tensor, SCHEME: tl.constexpr, PARTS: tl.constexpr
) -> tl.tensor:
    """The `scale_input` of one slab's `Copy`, given that of all groups.

    That is a pointer to the amaxes of its rows, which start at `row`; or its group's amax; or the pointer to the
    delayed scales; or 0 if the scheme needs none.
    """
    if scale_input is None:
        found = 0
    elif by_row(SCHEME):
        found = scale_input + row
    elif _by_group(SCHEME):
        found = tl.max(tl.load(scale_input + group * PARTS + tl.arange(0, PARTS)))
    else:
        found = scale_input
    return found


@triton.jit
def own_tile(across: tl.tensor, strip: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """This program's tile, as its index down and across. Programs finish one `strip` of columns before the next.

    They go backwards, since whatever wrote or measured the source left its last tiles in L2.
    """
    tile, down = tl.num_programs(0) - 1 - tl.program_id(0), tl.num_programs(0) // across
    first = tile // (down * strip) * strip
    width, index = tl.minimum(across - first, strip), tile - first * down
    return index // width, first + index % width


@triton.jit
def slab_of(copy: tl.tuple, slab: tl.tensor) -> tuple[Strided, Strided]:
    """The codes and the scales of one slab of a copy, which is from `pointers`."""
    data_view, scales_view = copy
    data = Slabs(*data_view)
    scales = Slabs(*scales_view)
    codes = Strided(data.base + slab.to(tl.int64) * data.slab_stride, data.row_stride, 1)
    return codes, Strided(scales.base + slab.to(tl.int64) * scales.slab_stride, scales.row_stride, scales.column_stride)


@triton.jit
def cast_slab(
    x: tl.tensor,
    copy: tl.tuple,
    scale_input: tl.tensor,
    place: Place,
    slab: tl.tensor,
    slot: tl.tensor,
    seed: tl.tensor,
    dtype: tl.constexpr,
    SCHEME: tl.constexpr,
    REQUEST: tl.constexpr,
) -> None:
    """Quantize the FP32 tile `x` along its rows, and store it at `place` in one slab of `copy`, from `pointers`."""
    top, left, bottom, right = place
    codes, own = slab_of(copy, slab)
    if SCHEME.microscaled and REQUEST.decoded:
        row, column = top + tl.arange(0, x.shape[0]), left + tl.arange(0, x.shape[1])
        if SCHEME.row_scaled:
            scale_input = tile_cast.amaxes_of_rows(x, scale_input, place)
        decoded = tile_cast.requantized(x, scale_input, codec.noise_at(seed + slab, row, column), SCHEME)
        end = tl.cdiv(right, SCHEME.alignment) * SCHEME.alignment
        target = codes.base + row[:, None] * codes.row_stride + column[None, :]
        tl.store(target, decoded, (row < bottom)[:, None] & (column < end))
        if SCHEME.row_scaled:  # NVFP4's second level is left for the GEMM to apply
            second_level = scale_input * (1.0 / SCHEME.two_level_max)
            tl.store(own.base + row[:, None] * own.row_stride, second_level, (row < bottom)[:, None] & (left == 0))
        elif SCHEME.rule == "e4m3":
            tl.store(own.base, scale_input * (1.0 / SCHEME.two_level_max), (top == 0) & (left == 0))
    else:
        SWIZZLED: tl.constexpr = REQUEST.swizzled and SCHEME.microscaled
        tile_cast.cast_copy(x, Copy(codes, own, scale_input), place, slot, seed + slab, dtype, SCHEME, SWIZZLED)


@triton.jit
def _keep_row_amaxes(x: tl.tensor, amaxes: tl.tensor, place: Place, kept: tl.tensor) -> None:
    """Copy the `amaxes` of the rows of the tile `x` to `kept`, those of its slab. Other tiles store the same."""
    row = place.top + tl.arange(0, x.shape[0])[:, None]
    tl.store(kept + row, tile_cast.amaxes_of_rows(x, amaxes, place), row < place.bottom)


@triton.jit(do_not_specialize=["rows", "experts", "strip", "slot", "slot_stride"])
def grouped_cast_kernel(
    source: tl.tuple,
    factors: tl.tensor,
    table: tl.tensor,
    experts: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    strip: tl.tensor,
    rowwise: tl.tuple,
    columnwise: tl.tuple,
    row_scale_inputs: tl.tensor,
    column_scale_inputs: tl.tensor,
    row_slab_amax: tl.tensor,
    column_slab_amax: tl.tensor,
    plain: tl.tensor,
    factor_grad_parts: tl.tensor,
    amax: tl.tensor,
    slot: tl.tensor,
    slot_stride: tl.tensor,
    seeds: tl.tensor,
    PRODUCER: tl.constexpr,
    REQUEST: tl.constexpr,
    TILING: tl.constexpr,
    PARTS: tl.constexpr,
) -> None:
    """Outputs that are not requested are None. Group g's delayed scale and amax are at `slot + g * slot_stride`.

    `factor_grad_parts` is `[tiles across, rows]`: each column of tiles stores its share of the row factors' gradient.
    A `slab_amax` is the second level of a copy in NVFP4 codes: `[slabs]`, or with row scaling `[slabs, its rows]`.
    """
    inputs = sources.named(source, PRODUCER)
    DTYPE: tl.constexpr = inputs.x.base.dtype.element_ty
    ROWWISE: tl.constexpr = REQUEST.rowwise
    COLUMNWISE: tl.constexpr = REQUEST.columnwise
    down, across = own_tile(tl.cdiv(columns, TILING.columns), strip)
    DOWN: tl.constexpr = SLAB // TILING.rows
    slab, top = down // DOWN, down % DOWN * TILING.rows
    left, width = across * TILING.columns, columns * (1 + PRODUCER.paired)
    group, start, size, first_slab = spans.of_slab(table, slab, experts, rows // experts)
    if (slab - first_slab) * SLAB >= size:  # a spare slab: the grid is sized for any group sizes
        return
    row = start + (slab - first_slab) * SLAB + shuffled_rows(top, TILING)
    inside, live = row < start + size, tl.where(group < experts, start + size, 0)  # the tail reads as zeros
    group, height = tl.minimum(group, experts - 1), tl.full((), SLAB, tl.int32)
    produced = _produce(inputs, factors, row, left, live, columns, PRODUCER, TILING)
    row_scale_input = _slab_scale_input(row_scale_inputs, group, slab * SLAB, ROWWISE, PARTS)
    column_scale_input = _slab_scale_input(column_scale_inputs, group, group * width, COLUMNWISE, PARTS)
    if row_slab_amax is not None and not by_row(ROWWISE):
        tl.store(row_slab_amax + slab, row_scale_input, (top == 0) & (left == 0))
    if column_slab_amax is not None and not by_row(COLUMNWISE):
        tl.store(column_slab_amax + slab, column_scale_input, (top == 0) & (left == 0))
    slot += group * slot_stride
    row_seed, column_seed = tile_cast.load_seeds(seeds)
    if factor_grad_parts is not None:
        part = factor_grad_parts + across.to(tl.int64) * rows
        tl.store(part + row, tl.sum(produced.factor_grad_terms, 1), inside)
    for half in tl.static_range(1 + PRODUCER.paired):
        x, begin, end = produced.halves[half], left + half * columns, (half + 1) * columns
        if plain is not None:
            column = begin + tl.arange(0, TILING.columns)
            tl.store(plain + row.to(tl.int64)[:, None] * width + column, x.to(DTYPE), inside[:, None] & (column < end))
        if amax is not None:
            codec.raise_amax(amax + slot, tile_cast.peak_of(x))
        x, place = in_order(x, TILING), Place(top, begin, height, end)
        if ROWWISE is not None:
            cast_slab(x, rowwise, row_scale_input, place, slab, slot, row_seed, DTYPE, ROWWISE, REQUEST)
            if row_slab_amax is not None and by_row(ROWWISE):
                _keep_row_amaxes(x, row_scale_input, place, row_slab_amax + slab * SLAB)
        if COLUMNWISE is not None:
            x, place = tl.trans(x), transposed(place)
            cast_slab(x, columnwise, column_scale_input, place, slab, slot, column_seed, DTYPE, COLUMNWISE, REQUEST)
            if column_slab_amax is not None and by_row(COLUMNWISE):
                _keep_row_amaxes(x, column_scale_input, place, column_slab_amax + slab * width)


_measure_launch = launches(grouped_measure_kernel, measure_tiling)
_column_launch = launches(grouped_measure_kernel, lambda *_: Tiling(32, 1, 1, shuffled=False))
_cast_launch = launches(grouped_cast_kernel, lambda producer, request, parts: cast.cast_tiling(producer, request))


def _split(source: Grouped) -> tuple[Producer, tuple[Any, ...]]:
    producer, arguments = sources.split(source.source)
    function = producer.function
    zipped = isinstance(function, Activation) and function.gated and function.interleave == 1
    return producer._replace(unzips=zipped), arguments


def _peaks(rows: Gathered) -> Gathered:
    """One column with the amax of each of these rows. That reads each token once, however often it is picked."""
    peaks = torch.zeros(rows.x.shape[0], 1, dtype=torch.float32, device=rows.x.device)
    kernels.quantize.amax.measure(rows.x, Scheme(E4M3, ROW, "fp32"), None, ScaleInputs(peaks))
    return Gathered(peaks, rows.picks)


def measure(source: Grouped, rowwise: Scheme | None, columnwise: Scheme | None, into: ScaleInputs) -> None:
    """Fill the amaxes of groups in `into`, and raise its zeroed amaxes of rows."""
    launch_for, untransformed = _measure_launch, rowwise is not None and rowwise.hadamard is None and columnwise is None
    if isinstance(source.source, Gathered) and source.factors is None and untransformed:
        launch_for, source = _column_launch, source._replace(source=_peaks(source.source))
    (_, columns, _, device), groups = describe(source), source.groups
    producer, arguments = _split(source)
    shape = groups.table, groups.rows // groups.experts, columns // (1 + producer.paired)
    launch, _ = launch_for(PRODUCER=producer, ROWWISE=rowwise, COLUMNWISE=columnwise)
    launch(
        device, (groups.amax_parts, groups.experts), arguments, source.factors, *shape, into.rowwise, into.columnwise
    )


def strip_for(source: Grouped, tile_columns: int) -> int:
    """How many tiles wide a strip is. Gathered tokens are read many times, and should come from memory only once."""
    inner, across = source.source, ceil_div(describe(source).columns, tile_columns)
    if not isinstance(inner, Gathered):
        return across
    return max(1, min(across, STRIP_BYTES // max(1, inner.x.shape[0] * tile_columns * inner.x.itemsize)))


def pointers(copy: Quantized | None) -> tuple[Any, ...] | None:
    """A copy as a kernel takes it: its data and its scales, each the members of a `Slabs`."""
    return None if copy is None else (strided(coded(copy.data)), strided(coded(copy.scale)))


def quantize(
    source: Grouped, request: Request, given: ScaleInputs, amax: Tensor | None, seeds: Tensor | None, into: CastResult
) -> None:
    """Fill `into` with what `request` asks for. If `amax` is given, each group raises it at its own slot."""
    (rows, columns, _, device), groups = describe(source), source.groups
    producer, arguments = _split(source)
    if straddles(source.source, request):
        producer = producer._replace(paired=False)
    launch, tiling = _cast_launch(PRODUCER=producer, REQUEST=request, PARTS=groups.amax_parts)
    columns //= 1 + producer.paired
    across = ceil_div(columns, tiling.columns)
    factor_grad_parts = None
    if into.factor_grad is not None:
        factor_grad_parts = torch.empty(across, rows, dtype=torch.float32, device=device)
    launch(
        device, (groups.slabs * (SLAB.value // tiling.rows) * across,), arguments, source.factors, *groups, columns,
        strip_for(source, tiling.columns), pointers(into.rowwise), pointers(into.columnwise),
        given.rowwise, given.columnwise, into.rowwise and into.rowwise.amax, into.columnwise and into.columnwise.amax,
        into.plain, factor_grad_parts, amax, given.slot, given.stride, seeds,
    )  # fmt: skip
    if factor_grad_parts is not None:
        kernels.norm.sum_partials(factor_grad_parts, into.factor_grad)
