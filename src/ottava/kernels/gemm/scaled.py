"""The GEMM whose scales the tensor cores apply, with or without groups: MXFP8, MXFP4, NVFP4, and 128-blocks of FP8.

It is written on `tl.dot_scaled`, which is a block-scaled instruction on SM100 and SM120. On Hopper, Triton decodes the
tiles to BF16 instead, so the same source can be checked there. A 128-block's scale must be a power of two: its exponent
then serves as the microscale of four blocks of 32.

One program computes one 128x128 tile of the result in FP32, and takes 128 terms a step, which is one slab of a
columnwise copy. It loads codes and scales with masks, and Triton pipelines them through shared memory. Programs share
nothing. A line is what an operand contributes to one row of the result (`a`), or to one column (`b`).
"""

import functools
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ottava.common.formats import E5M2, Scheme, ceil_div
from ottava.kernels import spans
from ottava.kernels.gemm import grouped
from ottava.kernels.operands import Product, Quantized
from ottava.kernels.quantize import codec
from ottava.kernels.runtime import views
from ottava.kernels.runtime.device import hardware_of
from ottava.kernels.runtime.launch import Launch, coded, strided
from ottava.kernels.runtime.views import Strided
from ottava.kernels.spans import SLAB, Span


class Kind(NamedTuple):
    """What the kernel is compiled for, of one operand."""

    scheme: Scheme
    swizzled: bool
    slabbed: bool  # it has groups
    columnwise: bool  # its slabs follow each other along the contraction
    # Its codes go to `tl.dot_scaled` as BF16. Where Triton decodes E5M2 itself, it shifts the bits and multiplies by
    # 2^112, which makes finite numbers of NaN and Inf. By way of FP32 it uses the hardware's conversion.
    widened: bool
    scattered: bool = False  # a tile's lines are not adjacent; only MX formats have this

    @property
    def format(self) -> str:
        return "bf16" if self.widened else self.scheme.element.name


class Views(NamedTuple):
    """An operand as a kernel takes it. Name its members on entry: past a branch, Triton 3.6 forgets strides of 1."""

    codes: tl.tuple  # a pointer, and the strides of a slab, a line and a byte
    scales: tl.tuple  # likewise
    amaxes: tl.tuple  # NVFP4's: a pointer, and the strides of a slab and a line; or 0


class Lines(NamedTuple):
    """The 128 lines of an operand that one tile takes, counted from the start of the group at `span`."""

    span: Span
    top: tl.tensor  # the first; the others follow it, unless the operand is `scattered`
    index: tl.tensor  # `[128]`
    live: tl.tensor  # `[128]`: false for those that read as zeros


class _Corner(NamedTuple):
    """Where one step of some `Lines` starts in their operand. A copy without groups is one slab, of any size."""

    slab: tl.tensor  # a scalar, or `[128, 1]` if the lines may lie in several
    top: tl.tensor  # the first line, within its slab
    line: tl.tensor  # `[128]`: each line, likewise
    term: tl.tensor  # of the contraction


@triton.jit
def _corner(lines: Lines, k: tl.tensor, KIND: tl.constexpr) -> _Corner:
    """Of the step whose first term is `k`."""
    span, top, index, _ = lines
    if not KIND.slabbed:
        corner = _Corner(0, top, index, k)
    elif KIND.columnwise:
        corner = _Corner(span.first_slab + k // SLAB, top, index, 0)
    elif KIND.scattered:
        corner = _Corner(span.first_slab + index[:, None] // SLAB, 0, index % SLAB, k)
    else:
        corner = _Corner(span.first_slab + top // SLAB, 0, tl.arange(0, SLAB), k)
    return corner


@triton.jit
def _slab(view: tl.tuple, corner: _Corner) -> Strided:
    base, slab_stride, line_stride, term_stride = view
    return Strided(base + tl.cast(corner.slab, tl.int64) * slab_stride, line_stride, term_stride)


@triton.jit
def _codes(view: tl.tuple, corner: _Corner, live: tl.tensor, width: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """The codes of 128 lines by 128 terms. They are zero in lines that are not `live`, and past `width` terms."""
    PER_BYTE: tl.constexpr = 8 // KIND.scheme.element.bits
    base, line_stride, byte_stride = _slab(view, corner)
    line = corner.line.to(tl.int64)[:, None]
    byte = (tl.arange(0, SLAB // PER_BYTE) + corner.term // 32 * (32 // PER_BYTE))[None, :]
    inside = byte < width // 32 * (32 // PER_BYTE)  # written so that Triton sees multiples of 16
    codes = tl.load(base + line * line_stride + byte.to(tl.int64) * byte_stride, live[:, None] & inside, other=0.0)
    if KIND.widened:
        codes = codes.to(tl.float32).to(tl.bfloat16)
    return codes


@triton.jit
def _microscales(view: tl.tuple, corner: _Corner, live: tl.tensor, width: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """The scales of those codes: `[128, 8]` in E4M3 for NVFP4, and else `[128, 4]` exponent bytes."""
    HEIGHT: tl.constexpr = KIND.scheme.block[0]
    BLOCK: tl.constexpr = KIND.scheme.block[1]
    scales, line = _slab(view, corner), corner.line
    if BLOCK == 128:
        offset = (line // HEIGHT).to(tl.int64) * scales.row_stride
        scale = tl.load(scales.base + offset + tl.cast(corner.term // 128, tl.int64) * scales.column_stride, live, 0.0)
        found = tl.broadcast_to((codec.bits(scale) >> 23).to(tl.uint8)[:, None], (SLAB, 4))
    elif KIND.swizzled and not KIND.scattered:  # whole tiles of 128 lines by 4 blocks: [32, 4, 4], padded with zeros
        TILES: tl.constexpr = SLAB // BLOCK // 4
        tile = tl.arange(0, TILES)[:, None] + corner.term // (4 * BLOCK)
        start = scales.base + tl.cast(corner.top // SLAB, tl.int64) * scales.row_stride * SLAB
        stored = tl.load(start + tile * 512 + tl.arange(0, 512)[None, :], tile * (4 * BLOCK) < width, other=0.0)
        found = stored.reshape(1, TILES, 32, 4, 4).permute(0, 3, 2, 1, 4).reshape(SLAB, 4 * TILES)
    else:
        block = tl.arange(0, SLAB // BLOCK) + corner.term // BLOCK
        inside = live[:, None] & (block * BLOCK < width)[None, :]
        found = tl.load(codec.scale_offsets(scales, line, block, KIND.swizzled), inside, other=0.0)
    return found


@triton.jit
def _second_level(view: tl.tuple, corner: _Corner, live: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """NVFP4's FP32 scale of each of 128 lines."""
    base, slab_stride, line_stride = view
    amax = tl.load(base + tl.cast(corner.slab, tl.int64) * slab_stride + corner.line * line_stride, live, other=0.0)
    return amax * (1.0 / KIND.scheme.two_level_max)


@triton.jit
def product_tile(
    a: Views,
    b: Views,
    rows: Lines,
    columns: Lines,
    length: tl.tensor,
    K: tl.tensor,
    A: tl.constexpr,
    B: tl.constexpr,
) -> tl.tensor:
    """FP32 `[128, 128]`: those lines of `a` times those of `b`, over `length` terms. A rowwise line holds `K`."""
    A_FORMAT: tl.constexpr = tl.constexpr(A.format)
    B_FORMAT: tl.constexpr = tl.constexpr(B.format)
    # Rowwise lines are padded to 32 terms or more, and a columnwise slab is full.
    a_width = SLAB if A.columnwise else tl.cdiv(K, 32) * 32
    b_width = SLAB if B.columnwise else a_width
    total = tl.zeros((SLAB, SLAB), tl.float32)
    for step in range(tl.cdiv(length, SLAB)):
        at_a, at_b = _corner(rows, step * SLAB, A), _corner(columns, step * SLAB, B)
        x = _codes(a.codes, at_a, rows.live, a_width, A)
        y = _codes(b.codes, at_b, columns.live, b_width, B)
        x_scales = _microscales(a.scales, at_a, rows.live, a_width, A)
        y_scales = _microscales(b.scales, at_b, columns.live, b_width, B)
        total = tl.dot_scaled(x, x_scales, A_FORMAT, y.T, y_scales, B_FORMAT, total)
    if A.scheme.rule == "e4m3":
        total *= _second_level(a.amaxes, _corner(rows, 0, A), rows.live & (length > 0), A)[:, None]
        total *= _second_level(b.amaxes, _corner(columns, 0, B), columns.live & (length > 0), B)[None, :]
    return total


@triton.jit
def with_bias(total: tl.tensor, bias: tl.tensor, columns: Lines, experts: tl.tensor, N: tl.tensor) -> tl.tensor:
    """The tile plus its group's row of `bias`, which is `[experts, N]` or None."""
    if bias is not None:
        group = columns.span.group
        own = tl.load(bias + group * N + columns.index, columns.live & (group < experts), other=0.0)
        total += own.to(tl.float32)[None, :]
    return total


@triton.jit
def apart(x: tl.tensor, RUN: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """`[rows, 2n]` as two `[rows, n]`, which take `RUN` columns each in turn."""
    runs = x.reshape(x.shape[0], x.shape[1] // (2 * RUN), 2, RUN)
    return runs.permute(0, 1, 3, 2).reshape(x.shape[0], x.shape[1] // 2, 2).split()


@triton.jit(do_not_specialize=["experts", "M", "K"])
def scaled_gemm_kernel(
    a: tl.tuple,
    b: tl.tuple,
    out: tl.tuple,
    bias: tl.tensor,
    table: tl.tensor,
    experts: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    A: tl.constexpr,
    B: tl.constexpr,
    ACCUMULATE: tl.constexpr,
) -> None:
    """`a` and `b` are from `operand`, and `A` and `B` their `Kind`. `M`, `N` and `K` are those of one group.

    The table gives the ragged dimension: K in a weight gradient, else M. Without a table there is one group.
    """
    a, b = Views(*a), Views(*b)
    STACKED: tl.constexpr = A.columnwise or not A.slabbed  # each group's result has M rows
    span, m, n = spans.of_tile(table, tl.program_id(0), experts, M, tl.cdiv(N, SLAB), STACKED)
    group, top, left = span.group, m * SLAB, n * SLAB
    if STACKED:
        b_span, start, rows, length = span, group * M, M, span.size if A.slabbed else K
    else:
        b_span = spans.equal_span(group, K if B.columnwise else N)
        start, rows, length = span.start, span.size, tl.where(group < experts, K, 0)
    if top >= rows:  # a tile of a spare slab
        return
    row, column = top + tl.arange(0, SLAB), left + tl.arange(0, SLAB)
    down, across = Lines(span, top, row, row < rows), Lines(b_span, left, column, column < N)
    total = with_bias(product_tile(a, b, down, across, length, K, A, B), bias, across, experts, N)
    # In two halves, since the whole tile and what it is added to would not fit in SM120's registers.
    halves = apart(total, SLAB // 2)
    for half in tl.static_range(2):
        column = left + half * (SLAB // 2) + tl.arange(0, SLAB // 2)
        mask = down.live[:, None] & (column < N)[None, :]
        views.store(halves[half], Strided(*out), start + row, column, mask, ACCUMULATE)


@functools.cache
def _launch(a: Kind, b: Kind, accumulate: bool) -> Launch:
    return Launch(scaled_gemm_kernel, A=a, B=b, ACCUMULATE=accumulate, num_warps=8, num_stages=3)


def kind_of(copy: Quantized, columnwise: bool) -> Kind:
    """Without the settings that only a cast reads, so that recipes share kernels."""
    scheme, slabbed = copy.scheme, copy.groups is not None
    block = (1, scheme.block[1]) if scheme.microscaled else scheme.block
    read = Scheme(scheme.element, block, scheme.rule, factor_max=scheme.factor_max)
    widened = scheme.element == E5M2 and not hardware_of(copy.data.device).has_scaled_dot
    return Kind(read, copy.swizzled and scheme.microscaled, slabbed, slabbed and columnwise, widened)


def operand(copy: Quantized) -> tuple[Any, ...]:
    """The members of a `Views`."""

    def view(x: Tensor) -> tuple[Any, ...]:
        return strided(x) if copy.groups is not None else (x, 0, *x.stride())

    codes, scales, amax = view(coded(copy.data)), view(coded(copy.scale)), copy.amax
    if amax is None:
        return codes, scales, 0
    return codes, scales, view(amax) if copy.scheme.row_scaled else (*view(amax)[:2], 0)


def gemm(product: Product, out: Tensor, accumulate: bool) -> None:
    """Write the product of two copies in codes to `out`, or with `accumulate` add it."""
    a, b, groups = product.a, product.b, product.groups
    assert isinstance(a, Quantized) and isinstance(b, Quantized)
    size = grouped.dimensions(product)
    table, experts = (None, 1) if groups is None else (groups.table, groups.experts)
    kinds = (kind_of(copy, form.columnwise) for copy, form in zip((a, b), product.forms))
    launch = _launch(*kinds, accumulate)
    grid = (grouped.row_tiles(product, size) * ceil_div(size.n, SLAB.value),)
    launch(out.device, grid, operand(a), operand(b), strided(out), product.bias, table, experts, *size)
