"""Transposing 8-bit codes, which dgrad needs of a weight that is stored in one orientation.

One program moves a 128x128 tile of one slab, so that it reads and writes runs of 128 bytes.
"""

import triton
import triton.language as tl
from torch import Tensor

from ottava.common.formats import ceil_div
from ottava.kernels.runtime.launch import Launch, strided

TILE = tl.constexpr(128)


@triton.jit
def transpose_kernel(out: tl.tensor, codes: tl.tuple, rows: tl.tensor, columns: tl.tensor, width: tl.tensor) -> None:
    """`codes` is a pointer and the strides of `[slabs, rows, columns]`. `out` is `[slabs, columns, width]`."""
    base, slab_stride, row_stride, column_stride = codes
    down, across = tl.cdiv(width, TILE), tl.cdiv(columns, TILE)
    slab = (tl.program_id(0) // across // down).to(tl.int64)
    row = (tl.program_id(0) // across % down * TILE + tl.arange(0, TILE))[:, None]
    column = (tl.program_id(0) % across * TILE + tl.arange(0, TILE))[None, :]
    source = base + slab * slab_stride + row.to(tl.int64) * row_stride + column.to(tl.int64) * column_stride
    tile = tl.load(source, (row < rows) & (column < columns), other=0)
    tl.store(out + (slab * columns + column) * width + row, tile, (row < width) & (column < columns))


_launch = Launch(transpose_kernel, num_warps=8)


def transpose(codes: Tensor, out: Tensor) -> None:
    """Write the bytes `[slabs, rows, columns]` to the contiguous `[slabs, columns, width]`, padded with zeros."""
    (slabs, rows, columns), width = codes.shape, out.shape[2]
    grid = (slabs * ceil_div(width, TILE.value) * ceil_div(columns, TILE.value),)
    _launch(out.device, grid, out, strided(codes), rows, columns, width)
