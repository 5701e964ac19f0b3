"""Gluon for Hopper. Its names move between Triton releases and some things need inline PTX, so all that is here."""

import functools
from collections.abc import Sequence
from typing import Any, TypeAlias

import triton.language as tl
from torch import Tensor
from triton._C.libtriton import ir
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language._core import builtin
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.tools.tensor_descriptor import TensorDescriptor as PlainDescriptor

__all__ = ["gl", "gluon", "mbarrier"]

Shared: TypeAlias = gl.shared_memory_descriptor
Descriptor: TypeAlias = tma.tensor_descriptor
mma, mma_wait, fence = hopper.warpgroup_mma, hopper.warpgroup_mma_wait, hopper.fence_async_shared
barrier = getattr(gl, "thread_barrier", None) or gl.barrier
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
tma_store_wait = tma.store_wait
FAR = tl.constexpr(2**30)  # rows on the axis that `describe_ragged` bounds
UNBOUNDED = 0x7FFF0000  # the extent of its other axes


@builtin
def tma_add(desc: Descriptor, coordinates: Any, source: Shared, _semantic: Any = None) -> None:
    if hasattr(tma, "async_atomic_add"):
        return tma.async_atomic_add(desc, coordinates, source, _semantic=_semantic)
    coordinates = _semantic._convert_to_ir_values(coordinates, require_i64=False)
    _semantic.builder.create_async_tma_reduce(ir.DESCRIPTOR_REDUCE_KIND.ADD, desc.handle, coordinates, source.handle)


@builtin
def reinterpreted(buffer: Shared, dtype: Any, shape: Any, layout: Any, _semantic: Any = None) -> Shared:
    return (getattr(buffer, "reinterpret", None) or buffer._reinterpret)(dtype, shape, layout, _semantic=_semantic)


@functools.cache
def _shared_layout(columns: int, itemsize: int, rank: int, swizzled: bool) -> Any:
    return gl.NVMMASharedLayout(min(128, columns * itemsize) * (swizzled and rank > 1), 8 * itemsize, rank)


def describe(
    x: Tensor,
    shape: Sequence[int],
    strides: Sequence[int],
    block: Sequence[int],
    plain: bool = False,
    swizzled: bool = True,
) -> Any:
    """A TMA descriptor of memory from the start of `x`, for Gluon, or with `plain` for Triton.

    Matrices land in the swizzled layout that wgmma reads. The constructor's checks cost more than a launch, and
    dispatch has made them.
    """
    descriptor = object.__new__(PlainDescriptor if plain else TensorDescriptor)
    layout = _shared_layout(block[-1], x.itemsize, len(block), swizzled)
    vars(descriptor).update(base=x, shape=shape, strides=strides, block_shape=list(block), layout=layout)
    return descriptor


def describe_matrix(x: Tensor, *block: int, plain: bool = False, swizzled: bool = True) -> Any:
    return describe(x, x.shape, x.stride(), block, plain, swizzled)


def describe_ragged(x: Tensor, pitch: int, columns: int, block: Sequence[int], *unit: int, plain: bool = False) -> Any:
    """Rows that, through `ragged`, end wherever a kernel chooses: loads past that read zeros, and stores are dropped.

    The bounds of a descriptor are fixed, so the rows are addressed as the last of an axis of `FAR`. A second axis
    moves them into place, and a third, whose stride wraps round 64 bits, moves back by `FAR` rows.
    Each `unit` adds an unbounded axis with that stride, before the rows.
    """
    free = 2 + len(unit)
    shape, strides = (*(UNBOUNDED,) * free, FAR.value, columns), (2**34 - pitch, pitch, *unit, pitch, 1)
    return describe(x, shape, strides, (*(1,) * free, *block), plain)


def describe_rows(matrix: Tensor, *block: int) -> Any:
    return describe_ragged(matrix, matrix.stride(0), matrix.shape[1], block)


@gluon.jit
def ragged(row: gl.tensor, end: gl.tensor, column: gl.tensor) -> gl.tuple:
    return FAR, end, FAR - end + row, column


@gluon.jit
def hand_over() -> None:
    """Finish this warpgroup's loads and stores of shared memory, before TMA or wgmma may touch that memory.

    Those two reach shared memory by another path than threads do, which no barrier orders. So each thread fences, and
    then they meet, since one thread will signal for all. Without this, a TMA load can overtake a thread's read.
    """
    fence()
    barrier()


@gluon.jit
def named_barrier(OP: gl.constexpr, ID: gl.constexpr) -> None:
    """Two warpgroups "sync" or "arrive". `ID` is 8 or more: Triton keeps the low ones for itself."""
    gl.inline_asm_elementwise(f"bar.{OP} {ID}, 256;", "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def indices(x: gl.tensor, AXIS: gl.constexpr) -> gl.tensor:
    return gl.arange(0, x.shape[AXIS], gl.SliceLayout(1 - AXIS, x.type.layout))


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
    """Neighbouring 16-bit columns in one integer. A loop would carry each in a register of its own."""
    low, high = x.to(gl.uint16, bitcast=True).to(gl.uint32).reshape([x.shape[0], x.shape[1] // 2, 2]).split()
    return low | high << 16


@gluon.jit
def unpacked(x: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    return gl.join(x, x >> 16).reshape([x.shape[0], 2 * x.shape[1]]).to(gl.uint16).to(DTYPE, bitcast=True)


@gluon.jit
def pinned_fma(a: gl.tensor, b: gl.tensor, c: gl.tensor) -> gl.tensor:
    """Impure, or the compiler sinks it below the next wgmma, keeps both products alive and spills."""
    return gl.inline_asm_elementwise("fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", [a, b, c], gl.float32, False, 1)
