"""Decoding to BF16, for tensor cores that cannot read a format. It is exact: FP32 scales are left to the GEMM.

One program reads the codes and microscales of a 16x256 tile, and writes their products.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from ottava.common.formats import Scheme, ceil_div
from ottava.kernels import codec, views
from ottava.kernels.launch import Launch, coded, strided
from ottava.kernels.records import Quantized
from ottava.kernels.views import Strided

ROWS, COLUMNS = tl.constexpr(16), tl.constexpr(256)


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
    ELEMENT: tl.constexpr = SCHEME.element
    PER_BYTE: tl.constexpr = 8 // ELEMENT.bits
    across = tl.cdiv(width, COLUMNS)
    row, left = tl.program_id(0) // across * ROWS + tl.arange(0, ROWS), tl.program_id(0) % across
    inside, row_start = (row < rows)[:, None], row.to(tl.int64)[:, None]
    byte = (left * (COLUMNS // PER_BYTE) + tl.arange(0, COLUMNS // PER_BYTE))[None, :]
    end = tl.multiple_of(width // PER_BYTE, 16)
    codes = tl.load(views.pointers(Strided(*data), row_start, byte), inside & (byte < end))
    if PER_BYTE == 2:
        codes = tl.interleave(codes & 15, codes >> 4)
    x = codec.decode(codes, ELEMENT)
    if SCHEME.microscaled:
        BLOCKS: tl.constexpr = COLUMNS // SCHEME.block[1]
        block = left * BLOCKS + tl.arange(0, BLOCKS)
        scales = tl.load(
            codec.scale_offsets(Strided(*scale), row, block, SWIZZLED), inside & (block * SCHEME.block[1] < width)
        )
        x = x.reshape(ROWS, BLOCKS, SCHEME.block[1]) * codec.microscales(scales, SCHEME)[:, :, None]
        x = x.reshape(ROWS, COLUMNS)
    column = left * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    tl.store(out + row_start * width + column, x.to(tl.bfloat16), inside & (column < width))


@functools.cache
def _launch(scheme: Scheme, swizzled: bool) -> Launch:
    return Launch(widen_kernel, SCHEME=scheme, SWIZZLED=swizzled, num_warps=4)


def widen(copy: Quantized) -> Tensor:
    """The codes as BF16 `[rows, copy.width]`, times their microscales if they have any."""
    rows, width, device = copy.data.shape[0], copy.width, copy.data.device
    out = torch.empty(rows, width, dtype=torch.bfloat16, device=device)
    grid = (ceil_div(rows, ROWS.value) * ceil_div(width, COLUMNS.value),)
    data, scale = strided(coded(copy.data)), strided(coded(copy.scale))
    _launch(copy.scheme, copy.swizzled)(device, grid, out, data, scale, rows, width)
    return out
