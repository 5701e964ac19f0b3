"""Gluon for Hopper: the names that move between Triton releases, TMA descriptors, and arithmetic in inline PTX.

Kernels reach TMA and barriers through `sm90.pipeline`, which orders them.
"""

import functools
from collections.abc import Sequence
from typing import Any, TypeAlias

import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.tools.tensor_descriptor import TensorDescriptor as PlainDescriptor

from ottava.kernels.runtime import triton_internals

__all__ = ["gl", "gluon"]

Shared: TypeAlias = gl.shared_memory_descriptor
Descriptor: TypeAlias = tma.tensor_descriptor
mma, mma_wait = hopper.warpgroup_mma, hopper.warpgroup_mma_wait
barrier = getattr(gl, "thread_barrier", None) or gl.barrier
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
thread_load = getattr(hopper.async_copy, "async_load", None) or hopper.async_copy.async_copy_global_to_shared
arrive_after_copies = hopper.async_copy.mbarrier_arrive
FAR = tl.constexpr(2**30)  # rows on the axis that `describe_ragged` bounds
UNBOUNDED = 0x7FFF0000  # the extent of its other axes


@triton_internals.gluon_builtin
def tma_add(desc: Descriptor, coordinates: Any, source: Shared, _semantic: Any = None) -> None:
    """Start adding the shared-memory tile `source` to global memory, at `coordinates` of `desc`."""
    if hasattr(tma, "async_atomic_add"):
        return tma.async_atomic_add(desc, coordinates, source, _semantic=_semantic)
    triton_internals.emit_tma_add(_semantic, desc, coordinates, source)


@triton_internals.gluon_builtin
def reinterpreted(buffer: Shared, dtype: Any, shape: Any, layout: Any, _semantic: Any = None) -> Shared:
    """The same shared memory, with another type."""
    return triton_internals.reinterpret_method(buffer)(dtype, shape, layout, _semantic=_semantic)


@functools.cache
def _shared_layout(columns: int, itemsize: int, rank: int, swizzled: bool) -> Any:
    return gl.NVMMASharedLayout(min(128, columns * itemsize) * (swizzled and rank > 1), 8 * itemsize, rank)


def describe(
    x: Tensor,
    shape: Sequence[int],
    strides: Sequence[int],
    tile: Sequence[int],
    plain: bool = False,
    swizzled: bool = True,
) -> Any:
    """A TMA descriptor that copies tiles of the memory from the start of `x`: for Gluon, or with `plain` for Triton.

    Matrices land in the swizzled layout that wgmma reads. The constructor's checks cost more than a launch, and
    dispatch has made them.
    """
    descriptor = object.__new__(PlainDescriptor if plain else TensorDescriptor)
    layout = _shared_layout(tile[-1], x.itemsize, len(tile), swizzled)
    vars(descriptor).update(base=x, shape=shape, strides=strides, block_shape=list(tile), layout=layout)
    return descriptor


def describe_matrix(x: Tensor, *tile: int, plain: bool = False, swizzled: bool = True) -> Any:
    """A descriptor of the whole of `x`."""
    return describe(x, x.shape, x.stride(), tile, plain, swizzled)


def describe_ragged(x: Tensor, pitch: int, columns: int, tile: Sequence[int], *unit: int, plain: bool = False) -> Any:
    """A descriptor of rows that end wherever a kernel chooses. Loads past that end read zeros, and stores are dropped.

    The bounds of a descriptor are fixed, so the rows are addressed as the last of an axis of `FAR`. A second axis
    moves them into place, and a third, whose stride wraps round 64 bits, moves back by `FAR` rows.
    Each `unit` adds an unbounded axis with that stride, before the rows.
    """
    free = 2 + len(unit)
    shape, strides = (*(UNBOUNDED,) * free, FAR.value, columns), (2**34 - pitch, pitch, *unit, pitch, 1)
    return describe(x, shape, strides, (*(1,) * free, *tile), plain)


def describe_rows(matrix: Tensor, *tile: int) -> Any:
    """A descriptor of a matrix whose tiles a kernel addresses by `ragged`."""
    return describe_ragged(matrix, matrix.stride(0), matrix.shape[1], tile)


@gluon.jit
def ragged(row: gl.tensor, end: gl.tensor, column: gl.tensor) -> gl.tuple:
    """The coordinates, for `describe_rows`, of the tile at `row` and `column` if the rows stop before `end`."""
    return FAR, end, FAR - end + row, column


@gluon.jit
def indices(x: gl.tensor, AXIS: gl.constexpr) -> gl.tensor:
    """`arange` over one axis of the matrix `x`, in the layout that broadcasts against it."""
    return gl.arange(0, x.shape[AXIS], gl.SliceLayout(1 - AXIS, x.type.layout))


@gluon.jit
def aligned_pointers(starts: gl.tensor, steps: gl.tensor) -> gl.tensor:
    """Pointers `[starts, steps]`, marked as aligned to 16 bytes: Triton forgets that inside a warp partition."""
    return gl.multiple_of(starts[:, None] + steps[None, :], [16, 16])


@gluon.jit
def rows_at(base: gl.tensor, rows: gl.tensor, pitch: gl.tensor) -> gl.tensor:
    """`base + rows * pitch` for 16-bit elements, with a 64-bit offset, in one instruction where LLVM takes eight."""
    operands = [rows, gl.to_tensor(2 * pitch), base]
    return gl.inline_asm_elementwise("mad.wide.s32 $0, $1, $2, $3;", "=l,r,r,l", operands, gl.int64, True, 1).to(
        base.dtype
    )


@gluon.jit
def widened(x: gl.tensor) -> gl.tensor:
    """`x.to(float32)`, for which ptxas spends two instructions on every other BF16."""
    if x.dtype.is_bf16():
        both: gl.constexpr = "{ .reg .b32 t; mov.b32 t, $2; shl.b32 $0, t, 16; and.b32 $1, t, 0xFFFF0000; }"
        return gl.inline_asm_elementwise(both, "=r,=r,r", [x], gl.float32, is_pure=True, pack=2)
    else:
        return x.to(gl.float32)


@gluon.jit
def packed(x: gl.tensor) -> gl.tensor:
    """A 16-bit `[rows, columns]` as uint32 `[rows, columns / 2]`. A loop would give each value a whole register."""
    low, high = x.to(gl.uint16, bitcast=True).to(gl.uint32).reshape([x.shape[0], x.shape[1] // 2, 2]).split()
    return low | high << 16


@gluon.jit
def unpacked(x: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """The inverse of `packed`."""
    return gl.join(x, x >> 16).reshape([x.shape[0], 2 * x.shape[1]]).to(gl.uint16).to(DTYPE, bitcast=True)


@gluon.jit
def reciprocal(x: gl.tensor) -> gl.tensor:
    """`1 / x` in one instruction. A division spends four more on results below 2^-126, which are 0 here."""
    return gl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], gl.float32, True, 1)


@gluon.jit
def opaque(x: gl.tensor) -> gl.tensor:
    """32-bit `x`, at no cost. LLVM cannot regroup or vectorize the arithmetic before it with the arithmetic after."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], x.dtype, True, 1)


@gluon.jit
def pinned(x: gl.tensor) -> gl.tensor:
    """16-bit `x`, marked impure: the compiler would keep it in FP32, and round it only where it is used."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], x.dtype, False, 2)


@gluon.jit
def pinned_fma(a: gl.tensor, b: gl.tensor, c: gl.tensor) -> gl.tensor:
    """`a * b + c`, marked impure: the compiler would sink it below the next wgmma, keep two products, and spill."""
    return gl.inline_asm_elementwise("fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", [a, b, c], gl.float32, False, 1)
