"""How device code sees a matrix with any strides.

The host passes a tensor as the plain tuple of `launch.strided`, which is the cheapest to build and to replay.
Kernels name its members on entry, with a record like the one here or by unpacking. Records exist only while a kernel
is compiled, so they cost nothing when it runs.
"""

from typing import NamedTuple

import triton
import triton.language as tl


class Strided(NamedTuple):
    """A matrix in global memory: a pointer to its first element, and its strides in elements."""

    base: tl.tensor
    row_stride: tl.tensor
    column_stride: tl.tensor


@triton.jit
def pointers(matrix: Strided, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """Pointers to `matrix[row, column]`, in the shape that the two indices broadcast to. Offsets have 64 bits."""
    return matrix.base + row.to(tl.int64) * matrix.row_stride + column.to(tl.int64) * matrix.column_stride


@triton.jit
def load(matrix: Strided, row: tl.tensor, column: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """`matrix[row, column]` in the matrix's dtype, and zero where `mask` is false."""
    return tl.load(pointers(matrix, row, column), mask, other=0.0)


@triton.jit
def store(
    x: tl.tensor, matrix: Strided, row: tl.tensor, column: tl.tensor, mask: tl.tensor, ACCUMULATE: tl.constexpr
) -> None:
    """Write the FP32 tile `x`, `[len(row), len(column)]`, to those rows and columns of `matrix`, or add it to them."""
    target = pointers(matrix, row[:, None], column[None, :])
    if ACCUMULATE:
        x += tl.load(target, mask).to(tl.float32)
    tl.store(target, x.to(matrix.base.dtype.element_ty), mask)
