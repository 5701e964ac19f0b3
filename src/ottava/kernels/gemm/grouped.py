"""The grouped GEMM in portable Triton: any shape, strides, dtypes and scales.

With rowwise tokens `a` and weights `b`, each group's rows of the result are `a @ b.T`, or `a @ b` if `b` is columnwise.
With columnwise tokens on both sides (a weight gradient), each group gets a matrix `a.T @ b`, and these are stacked.

One program computes one 128x128 tile of one group's result, in FP32, and finds its group in the table (`spans`). It
loads operands with masks, and Triton pipelines them through shared memory. Programs share nothing. A line is what an
operand contributes to one row of the result (`a`), or to one column (`b`).
"""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ottava.common.formats import Element, ceil_div
from ottava.common.hardware import Hardware
from ottava.kernels import spans
from ottava.kernels.operands import Form, Operand, Product, Quantized, data_of, scheme_of
from ottava.kernels.quantize import codec
from ottava.kernels.runtime import views
from ottava.kernels.runtime.device import hardware_of
from ottava.kernels.runtime.launch import Launch, strided
from ottava.kernels.runtime.views import Strided
from ottava.kernels.spans import SLAB, Span

_TYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}


class Dimensions(NamedTuple):
    """Those of one group's product. The ragged one, which differs from group to group, is 0."""

    m: int
    n: int
    k: int


class _Kind(NamedTuple):
    """What the kernel is compiled for, of one operand."""

    dtype: torch.dtype
    element: Element | None
    form: Form


@triton.jit
def _tile(
    operand: tl.tuple, span: Span, top: tl.tensor, k: tl.tensor, FORM: tl.constexpr, STEP: tl.constexpr
) -> tl.tensor:
    """An operand's `[128, STEP]` tile: its lines from `top` on, by the contraction from `k` on. Zero past the edges.

    `operand` is from `_operand`. Positions count from the start of the group at `span`.
    """
    base, row_stride, line_stride, k_stride, columns, picks = operand
    line, step = tl.arange(0, SLAB)[:, None], tl.arange(0, STEP)[None, :]
    row, column = (k, top) if FORM.columnwise else (top, k)
    if FORM.slabbed:
        base += (span.first_slab + row // SLAB).to(tl.int64) * row_stride + (
            k % 128 * k_stride if FORM.columnwise else 0
        )
    elif not FORM.gathered:
        base += (span.start + row).to(tl.int64) * row_stride
    base += tl.cast(column, tl.int64) * (line_stride if FORM.columnwise else k_stride)
    mask = column + (line if FORM.columnwise else step) < columns
    if not FORM.slabbed:
        token = row + (step if FORM.columnwise else line)
        mask &= token < span.size
    if FORM.gathered:
        picked = tl.load(picks + span.start + token, token < span.size, other=0)
        line, step = (line, picked) if FORM.columnwise else (picked, step)
    return tl.load(base + line.to(tl.int64) * line_stride + step.to(tl.int64) * k_stride, mask, other=0.0)


@triton.jit
def _scales(
    scale: tl.tuple, span: Span, top: tl.tensor, k: tl.tensor, mask: tl.tensor, FORM: tl.constexpr
) -> tl.tensor:
    """The `[128]` FP32 scales of an operand's lines from `top` on, at position `k` of the contraction."""
    base, slab_stride, line_stride, block_stride = scale
    if FORM.columnwise:
        slab, line, block = k // SLAB, top + tl.arange(0, SLAB), 0
    else:
        slab, line, block = top // SLAB, tl.arange(0, SLAB), k // 128
    line = line // FORM.block[0] if FORM.block[0] else line * 0
    return tl.load(
        base + (span.first_slab + slab).to(tl.int64) * slab_stride + line * line_stride + block * block_stride, mask, 0
    )


@triton.jit
def _widened(x: tl.tensor, ELEMENT: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """`x` decoded to `DTYPE`, or unchanged if that is None."""
    if DTYPE is not None and x.dtype != DTYPE:
        x = codec.decode(x, ELEMENT).to(DTYPE)
    return x


@triton.jit(do_not_specialize=["experts"])
def grouped_gemm_kernel(
    a: tl.tuple,
    b: tl.tuple,
    a_scale: tl.tuple,
    b_scale: tl.tuple,
    out: tl.tuple,
    bias: tl.tensor,
    table: tl.tensor,
    experts: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    A: tl.constexpr,
    B: tl.constexpr,
    A_ELEMENT: tl.constexpr,
    B_ELEMENT: tl.constexpr,
    DTYPE: tl.constexpr,
    PRECISION: tl.constexpr,
    PROMOTE: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """`A` and `B` are the operands' `Form`. `DTYPE` is what both are widened to, or None if tensor cores take FP8.

    The table gives the ragged dimension: K in a weight gradient, else M.
    """
    span, m, n = spans.of_tile(table, tl.program_id(0), experts, M, tl.cdiv(N, SLAB), A.columnwise)
    group, top, left = span.group, m * SLAB, n * SLAB
    if A.columnwise:
        b_span, start, rows, length = span, group * M, M, span.size
    else:
        b_span = spans.equal_span(group, K if B.columnwise else N)
        start, rows, length = span.start, span.size, tl.where(group < experts, K, 0)
    if top >= rows:  # a tile of a spare slab
        return
    row, column = top + tl.arange(0, SLAB), left + tl.arange(0, SLAB)
    total = tl.zeros((SLAB, SLAB), tl.float32)
    for k in range(0, length, STEP):
        x = _widened(_tile(a, span, top, k, A, STEP), A_ELEMENT, DTYPE)
        y = _widened(_tile(b, b_span, left, k, B, STEP), B_ELEMENT, DTYPE).T
        if A.scaled_in_loop or B.scaled_in_loop:
            product = tl.dot(x, y, input_precision=PRECISION)
            if A.scaled_in_loop:
                product *= _scales(a_scale, span, top, k, row < rows, A)[:, None]
            if B.scaled_in_loop:
                product *= _scales(b_scale, b_span, left, k, column < N, B)[None, :]
            total += product
        elif PROMOTE:  # Hopper's FP8 tensor cores keep about 14 bits of a running sum
            total = tl.dot(x, y, total, max_num_imprecise_acc=STEP)
        else:
            total = tl.dot(x, y, total, input_precision=PRECISION)
    if A.scaled_after:
        total *= _scales(a_scale, span, top, 0, (row < rows) & (length > 0), A)[:, None]
    if B.scaled_after:
        total *= _scales(b_scale, b_span, left, 0, (column < N) & (length > 0), B)[None, :]
    if bias is not None:
        total += tl.load(bias + group * N + column, (column < N) & (group < experts), other=0.0).to(tl.float32)[None, :]
    views.store(total, Strided(*out), start + row, column, (row < rows)[:, None] & (column < N)[None, :], ACCUMULATE)


def dimensions(product: Product) -> Dimensions:
    """Those of a product with or without groups. Codes that are packed two to a byte count as two terms."""
    (rows, columns), groups = product.shape, product.groups
    if groups is not None and product.gemm == "wgrad":
        return Dimensions(rows // groups.experts, columns, 0)
    if groups is not None and product.gemm == "dgrad":
        return Dimensions(0, columns, product.weight_groups.rows // groups.experts)
    widths = [x.width if isinstance(x, Quantized) else x.shape[-1] for x in (product.a, product.b)]
    return Dimensions(rows if groups is None else 0, columns, min(widths))  # either operand may be padded


def row_tiles(product: Product, size: Dimensions) -> int:
    """The most tiles of 128 rows that the result can have."""
    if product.groups is None:
        return ceil_div(size.m, SLAB.value)
    return product.groups.experts * ceil_div(size.m, SLAB.value) if product.gemm == "wgrad" else product.groups.slabs


def scales_of(x: Operand, form: Form) -> tuple[Any, ...] | int:
    """The pointer and strides of the scales that are still to apply to an operand, or 0."""
    return strided(x.scale) if isinstance(x, Quantized) and form.block is not None else 0


def _common_dtype(a: torch.dtype, b: torch.dtype, hardware: Hardware) -> torch.dtype | None:
    """The dtype that both operands are widened to, or None if they stay in FP8."""
    wide = {dtype for dtype in (a, b) if dtype.itemsize > 1}
    if not wide:
        return None if hardware.has_fp8 else torch.bfloat16
    return wide.pop() if len(wide) == 1 else torch.float32


@functools.cache
def _launch(hardware: Hardware, a: _Kind, b: _Kind, tf32: bool, promote: bool, accumulate: bool) -> Launch:
    dtype = _common_dtype(a.dtype, b.dtype, hardware)
    return Launch(
        grouped_gemm_kernel,
        A=a.form,
        B=b.form,
        A_ELEMENT=a.element,
        B_ELEMENT=b.element,
        DTYPE=dtype and _TYPES[dtype],
        PRECISION="ieee" if dtype == torch.float32 and not tf32 else None,
        PROMOTE=promote and dtype is None and hardware.capability < 100,
        ACCUMULATE=accumulate,
        STEP=128 // (dtype.itemsize if dtype else 1),
        num_warps=8,
        num_stages=3 if hardware.shared_memory > 150_000 else 2,
    )


def _kind(x: Operand, form: Form) -> _Kind:
    scheme = scheme_of(x)
    return _Kind(data_of(x).dtype, None if scheme is None else scheme.element, form)


def _operand(x: Operand, picks: Tensor | None, form: Form, hardware: Hardware) -> tuple[Any, ...]:
    """What `_tile` takes: pointer; strides of a row or slab, of a line and of the contraction; columns; picks or 0."""
    data = data_of(x)
    columns = data.shape[-2 if form.columnwise else -1]
    if data.itemsize == 1 and not hardware.has_fp8:
        data = data.view(torch.uint8)
    if form.slabbed:
        return (*strided(data), columns, 0)
    return data, data.stride(1 if form.columnwise else 0), *data.stride(), columns, 0 if picks is None else picks


def gemm(product: Product, out: Tensor, accumulate: bool) -> None:
    """Write every group's product to `out`, or with `accumulate` add it. Microscaled operands must be decoded."""
    (a_form, b_form), groups = product.forms, product.groups
    assert groups is not None
    a, b, hardware, size = product.a, product.b, hardware_of(out.device), dimensions(product)
    tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
    launch = _launch(hardware, _kind(a, a_form), _kind(b, b_form), tf32, product.promote, accumulate)
    launch(
        out.device, (row_tiles(product, size) * ceil_div(size.n, SLAB.value),),
        _operand(a, product.a_picks, a_form, hardware), _operand(b, product.b_picks, b_form, hardware),
        scales_of(a, a_form), scales_of(b, b_form), strided(out), product.bias, groups.table, groups.experts, *size,
    )  # fmt: skip
