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
from ottava.kernels.runtime.device import hardware_of
from ottava.kernels.runtime.launch import Launch, coded, strided
from ottava.kernels.runtime.views import Strided
from ottava.kernels.spans import SLAB, Span


class _Kind(NamedTuple):
    """What the kernel is compiled for, of one operand."""

    scheme: Scheme
    swizzled: bool
    slabbed: bool  # it has groups
    columnwise: bool  # its slabs follow each other along the contraction
    # Its codes go to `tl.dot_scaled` as BF16. Where Triton decodes E5M2 itself, it shifts the bits and multiplies by
    # 2^112, which makes finite numbers of NaN and Inf. By way of FP32 it uses the hardware's conversion.
    widened: bool

    @property
    def format(self) -> str:
        return "bf16" if self.widened else self.scheme.element.name


class _Corner(NamedTuple):
    """Where a tile starts in an operand. A copy without groups is one slab, of any size."""

    slab: tl.tensor
    line: tl.tensor
    term: tl.tensor  # of the contraction


@triton.jit
def _corner(span: Span, top: tl.tensor, k: tl.tensor, KIND: tl.constexpr) -> _Corner:
    """Of the tile whose first line and term are `top` and `k`, counted from the start of the group at `span`."""
    if not KIND.slabbed:
        corner = _Corner(0, top, k)
    elif KIND.columnwise:
        corner = _Corner(span.first_slab + k // SLAB, top, 0)
    else:
        corner = _Corner(span.first_slab + top // SLAB, 0, k)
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
    line = (corner.line + tl.arange(0, SLAB)).to(tl.int64)[:, None]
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
    scales, line = _slab(view, corner), corner.line + tl.arange(0, SLAB)
    if BLOCK == 128:
        offset = (line // HEIGHT).to(tl.int64) * scales.row_stride
        scale = tl.load(scales.base + offset + tl.cast(corner.term // 128, tl.int64) * scales.column_stride, live, 0.0)
        found = tl.broadcast_to((codec.bits(scale) >> 23).to(tl.uint8)[:, None], (SLAB, 4))
    elif KIND.swizzled:  # whole tiles of 128 lines by 4 blocks, each stored as [32, 4, 4] and padded with zeros
        TILES: tl.constexpr = SLAB // BLOCK // 4
        tile = tl.arange(0, TILES)[:, None] + corner.term // (4 * BLOCK)
        start = scales.base + tl.cast(corner.line // SLAB, tl.int64) * scales.row_stride * SLAB
        stored = tl.load(start + tile * 512 + tl.arange(0, 512)[None, :], tile * (4 * BLOCK) < width, other=0.0)
        found = stored.reshape(1, TILES, 32, 4, 4).permute(0, 3, 2, 1, 4).reshape(SLAB, 4 * TILES)
    else:
        block = tl.arange(0, SLAB // BLOCK) + corner.term // BLOCK
        inside = live[:, None] & (block * BLOCK < width)[None, :]
        found = tl.load(codec.scale_offsets(scales, line, block, False), inside, other=0.0)
    return found


@triton.jit
def _second_level(view: tl.tuple, corner: _Corner, live: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """NVFP4's FP32 scale of each of 128 lines. `view` holds its amaxes: a pointer, and the strides of slab and line."""
    base, slab_stride, line_stride = view
    line = corner.line + tl.arange(0, SLAB)
    amax = tl.load(base + tl.cast(corner.slab, tl.int64) * slab_stride + line * line_stride, live, other=0.0)
    return amax * (1.0 / KIND.scheme.two_level_max)


@triton.jit
def _store(
    x: tl.tensor, out: tl.tuple, row: tl.tensor, column: tl.tensor, mask: tl.tensor, ACCUMULATE: tl.constexpr
) -> None:
    """Write the FP32 tile `x` to those rows and columns of `out`, or add it to them."""
    base, row_stride, column_stride = out
    target = base + row.to(tl.int64)[:, None] * row_stride + column.to(tl.int64)[None, :] * column_stride
    if ACCUMULATE:
        x += tl.load(target, mask).to(tl.float32)
    tl.store(target, x.to(base.dtype.element_ty), mask)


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
    """`a` and `b` are from `_operand`, and `A` and `B` their `_Kind`. `M`, `N` and `K` are those of one group.

    The table gives the ragged dimension: K in a weight gradient, else M. Without a table there is one group.
    """
    a_codes, a_scales, a_amax = a
    b_codes, b_scales, b_amax = b
    A_ELEMENT: tl.constexpr = tl.constexpr(A.format)
    B_ELEMENT: tl.constexpr = tl.constexpr(B.format)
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
    live_rows, live_columns = row < rows, column < N
    # How many terms a line holds. Rowwise lines are padded to 32 or more, and a columnwise slab is full.
    a_width = SLAB if A.columnwise else tl.cdiv(K, 32) * 32
    b_width = SLAB if B.columnwise else a_width
    total = tl.zeros((SLAB, SLAB), tl.float32)
    for step in range(tl.cdiv(length, SLAB)):
        at_a, at_b = _corner(span, top, step * SLAB, A), _corner(b_span, left, step * SLAB, B)
        x = _codes(a_codes, at_a, live_rows, a_width, A)
        y = _codes(b_codes, at_b, live_columns, b_width, B)
        x_scales = _microscales(a_scales, at_a, live_rows, a_width, A)
        y_scales = _microscales(b_scales, at_b, live_columns, b_width, B)
        total = tl.dot_scaled(x, x_scales, A_ELEMENT, y.T, y_scales, B_ELEMENT, total)
    if A.scheme.rule == "e4m3":
        total *= _second_level(a_amax, _corner(span, top, 0, A), live_rows & (length > 0), A)[:, None]
        total *= _second_level(b_amax, _corner(b_span, left, 0, B), live_columns & (length > 0), B)[None, :]
    if bias is not None:
        total += tl.load(bias + group * N + column, live_columns & (group < experts), other=0.0).to(tl.float32)[None, :]
    # In two halves, since the whole tile and what it is added to would not fit in SM120's registers.
    halves = total.reshape(SLAB, 2, SLAB // 2).permute(0, 2, 1).split()
    for half in tl.static_range(2):
        column = left + half * (SLAB // 2) + tl.arange(0, SLAB // 2)
        _store(halves[half], out, start + row, column, live_rows[:, None] & (column < N)[None, :], ACCUMULATE)


@functools.cache
def _launch(a: _Kind, b: _Kind, accumulate: bool) -> Launch:
    return Launch(scaled_gemm_kernel, A=a, B=b, ACCUMULATE=accumulate, num_warps=8, num_stages=3)


def _kind(copy: Quantized, columnwise: bool) -> _Kind:
    """Without the settings that only a cast reads, so that recipes share kernels."""
    scheme, slabbed = copy.scheme, copy.groups is not None
    block = (1, scheme.block[1]) if scheme.microscaled else scheme.block
    read = Scheme(scheme.element, block, scheme.rule, factor_max=scheme.factor_max)
    widened = scheme.element == E5M2 and not hardware_of(copy.data.device).has_scaled_dot
    return _Kind(read, copy.swizzled and scheme.microscaled, slabbed, slabbed and columnwise, widened)


def _operand(copy: Quantized) -> tuple[Any, ...]:
    """Views of the codes, the scales and any amaxes: each a pointer and its strides, that of a slab first."""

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
    if groups is None:
        size = grouped.Dimensions(out.shape[0], out.shape[1], min(a.width, b.width))
        down, table, experts = ceil_div(size.m, SLAB.value), None, 1
    else:
        size = grouped.dimensions(product)
        size = size._replace(k=min(a.width, b.width)) if product.gemm == "fprop" else size  # 4-bit codes are packed
        down, table, experts = grouped.row_tiles(product, size), groups.table, groups.experts
    kinds = (_kind(copy, form.columnwise) for copy, form in zip((a, b), product.forms))
    launch = _launch(*kinds, accumulate)
    grid = (down * ceil_div(size.n, SLAB.value),)
    launch(out.device, grid, _operand(a), _operand(b), strided(out), product.bias, table, experts, *size)
