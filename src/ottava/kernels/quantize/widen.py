"""Decoding to BF16, for tensor cores that cannot read a format. It is exact: FP32 scales are left to the GEMM.

One program reads the codes and microscales of a 16x256 tile of one slab, and writes their products.
"""

import functools
import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ottava.common.formats import Scheme, ceil_div
from ottava.kernels.operands import Quantized
from ottava.kernels.quantize import codec
from ottava.kernels.runtime import views
from ottava.kernels.runtime.launch import Launch, coded, strided
from ottava.kernels.runtime.views import Strided

ROWS, COLUMNS = tl.constexpr(16), tl.constexpr(256)


@triton.jit
def _slab_of(slabs: tl.tuple, slab: tl.tensor) -> Strided:
    base, slab_stride, row_stride, column_stride = slabs
    return Strided(base + slab * slab_stride, row_stride, column_stride)


@triton.jit(do_not_specialize=["rows"])
def widen_kernel(
    out: tl.tensor,
    data: tl.tuple,
    scale: tl.tuple,
    rows: tl.tensor,
    width: tl.tensor,
    SCHEME: tl.constexpr,
    SWIZZLED: tl.constexpr,
) -> None:
    """`data` and `scale` are each a pointer and the strides of a slab, a row and a column. A slab has `rows` rows."""
    ELEMENT: tl.constexpr = SCHEME.element
    PER_BYTE: tl.constexpr = 8 // ELEMENT.bits
    down, across = tl.cdiv(rows, ROWS), tl.cdiv(width, COLUMNS)
    slab = (tl.program_id(0) // across // down).to(tl.int64)
    row, left = tl.program_id(0) // across % down * ROWS + tl.arange(0, ROWS), tl.program_id(0) % across
    inside, row_start = (row < rows)[:, None], row.to(tl.int64)[:, None]
    byte = (left * (COLUMNS // PER_BYTE) + tl.arange(0, COLUMNS // PER_BYTE))[None, :]
    end = tl.multiple_of(width // PER_BYTE, 16)
    codes = tl.load(views.pointers(_slab_of(data, slab), row_start, byte), inside & (byte < end))
    if PER_BYTE == 2:
        codes = tl.interleave(codes & 15, codes >> 4)
    x = codec.decode(codes, ELEMENT)
    if SCHEME.microscaled:
        BLOCKS: tl.constexpr = COLUMNS // SCHEME.block[1]
        block = left * BLOCKS + tl.arange(0, BLOCKS)
        offsets = codec.scale_offsets(_slab_of(scale, slab), row, block, SWIZZLED)
        scales = tl.load(offsets, inside & (block * SCHEME.block[1] < width))
        x = x.reshape(ROWS, BLOCKS, SCHEME.block[1]) * codec.microscales(scales, SCHEME)[:, :, None]
        x = x.reshape(ROWS, COLUMNS)
    column = left * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    tl.store(out + (slab * rows + row_start) * width + column, x.to(tl.bfloat16), inside & (column < width))


@functools.cache
def _launch(scheme: Scheme, swizzled: bool) -> Launch:
    return Launch(widen_kernel, SCHEME=scheme, SWIZZLED=swizzled, num_warps=4)


def _in_slabs(x: Tensor) -> tuple[Any, ...]:
    """A pointer and three strides. A copy without groups is one slab."""
    return strided(coded(x)) if x.ndim == 3 else (coded(x), 0, *x.stride())


def widen(copy: Quantized) -> Tensor:
    """The codes as BF16 `[rows, copy.width]`, or a slab of that after another, times any microscales."""
    (*slabs, rows, _), width, device = copy.data.shape, copy.width, copy.data.device
    out = torch.empty(*slabs, rows, width, dtype=torch.bfloat16, device=device)
    grid = (math.prod(slabs) * ceil_div(rows, ROWS.value) * ceil_div(width, COLUMNS.value),)
    _launch(copy.scheme, copy.swizzled)(device, grid, out, _in_slabs(copy.data), _in_slabs(copy.scale), rows, width)
    return out
