"""cuBLASLt's GEMM, called in the copy of the library that torch has loaded.

Torch describes the product and asks for an algorithm on every call, which takes longer than a small GEMM does. It also
cannot add an FP8 product to another matrix, or pick among the algorithms. Here a `_Plan` describes and picks once for
each shape. The numbers are those of `cublasLt.h`.
"""

import ctypes
import enum
import functools
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from ctypes import byref, c_float, c_int, c_int8, c_int64, c_size_t, c_uint64, c_void_p
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ottava.common.formats import TENSOR, ceil_div, round_up
from ottava.common.hardware import Hardware
from ottava.kernels.operands import Operand, Quantized, data_of
from ottava.kernels.runtime import device as gpu
from ottava.kernels.runtime.device import current_stream, hardware_of, thread_state

_DTYPES = {torch.float32: 0, torch.float16: 2, torch.bfloat16: 14, torch.float8_e4m3fn: 28, torch.float8_e5m2: 29}
SCALINGS = {TENSOR: 0, (1, 128): 4, (128, 128): 5}
_COMPUTE_32F, _BIASED, _NOT_SUPPORTED = 68, 4, 15
_TRANSA, _TRANSB, _EPILOGUE, _BIAS = 3, 4, 7, 8
_A_SCALE, _B_SCALE, _FAST_ACCUM, _A_SCALING, _B_SCALING = 17, 18, 25, 31, 32
_MAX_WORKSPACE, _REDUCTIONS, _ALIGNMENTS, _TILE, _IN_FP32 = 1, 3, (5, 6, 7, 8), 1, 2
_OFFERS = 8  # how many algorithms to ask for
_PING_PONG_TILES = 29, 197, 201  # 128x160, 168x128 and 176x128
_SQUARE_TILE = 20  # 128x128
SHORT_SUM = 4096  # terms. Up to here those tiles save as much as 13% of an FP8 GEMM (H100, CUDA 13.0)
BRIEF = 4096**3  # multiplications. Up to here a layer waits for the host, and not for its GEMMs
ALIGNMENT, WORKSPACE = 16, 2**25  # bytes
_ZERO, _ONE = c_float(0), c_float(1)


class _Heuristic(ctypes.Structure):
    """One algorithm that the library offers: a `cublasLtMatmulHeuristicResult_t`."""

    _fields_ = (("algorithm", c_uint64 * 8), ("workspace", c_size_t), ("rest", c_int * 6))

    @property
    def tile(self) -> int:
        """The library's number for the shape of the algorithm's tile."""
        read, tile = library().cublasLtMatmulAlgoConfigGetAttribute, c_int()
        _check(read(byref(self), _TILE, byref(tile), c_size_t(ctypes.sizeof(tile)), byref(c_size_t())))
        return tile.value


@functools.cache
def library() -> Any:
    """The cuBLASLt that torch has loaded, or None if torch has not loaded it as a shared library."""
    if torch.version.cuda is None or not hasattr(os, "RTLD_NOLOAD"):
        return None
    try:
        found = ctypes.CDLL(f"libcublasLt.so.{torch.version.cuda.partition('.')[0]}", os.RTLD_NOLOAD)
    except OSError:
        return None
    found.cublasLtMatmul.argtypes = *[c_void_p] * 14, c_size_t, c_void_p
    found.cublasLtGetStatusString.restype = ctypes.c_char_p
    return found


def _check(status: int) -> None:
    if status:
        raise RuntimeError(f"cuBLASLt failed: {library().cublasLtGetStatusString(status).decode()}")


@functools.cache
def _handle(device: int) -> c_void_p:
    _check(library().cublasLtCreate(byref(handle := c_void_p())))
    return handle


class _Object:
    """One of the library's descriptors, which is destroyed with this object. `[attribute] = value` sets a field."""

    def __init__(self, kind: str, *args: Any) -> None:
        self._as_parameter_, self._set = c_void_p(), getattr(library(), f"cublasLt{kind}SetAttribute")
        _check(getattr(library(), f"cublasLt{kind}Create")(byref(self._as_parameter_), *args))
        weakref.finalize(self, getattr(library(), f"cublasLt{kind}Destroy"), self._as_parameter_).atexit = False

    def __setitem__(self, attribute: int, value: Any) -> None:
        _check(self.setter(attribute, value)())

    def setter(self, attribute: int, value: Any) -> Callable[[], int]:
        """A function that sets the attribute to whatever the ctypes object `value` holds when it is called."""
        size = c_size_t(ctypes.sizeof(value))
        return functools.partial(self._set, self._as_parameter_, attribute, byref(value), size)


class _Matrix(NamedTuple):
    """A matrix as it lies in memory: rows that start `pitch` apart. If `transposed`, they are the tensor's columns."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    pitch: int
    transposed: bool

    @classmethod
    def of(cls, x: Tensor) -> "_Matrix":
        (rows, columns), (pitch, step) = x.shape, x.stride()
        if step == 1:
            return cls(x.dtype, (rows, columns), max(pitch, columns), False)
        return cls(x.dtype, (columns, rows), max(step, rows), True)


class Work(enum.Enum):
    """The kind of work in a product, which decides the algorithm. A sum is one element of the result."""

    FEW_SUMS = enum.auto()  # under two tiles for each processor
    SHORT_SUMS = enum.auto()
    LONG_SUMS = enum.auto()

    @classmethod
    def of(cls, sums: int, length: int, hardware: Hardware) -> "Work":
        if sums < 2 * hardware.processors * 128 * 128:
            return cls.FEW_SUMS
        return cls.SHORT_SUMS if length <= SHORT_SUM else cls.LONG_SUMS


class _Product(NamedTuple):
    """Everything that a `_Plan` depends on, and so the key under which it is cached."""

    device: int
    matrices: tuple[_Matrix, ...]  # `a`, `b` and the result
    blocks: tuple[tuple[int, int], ...]  # of the scales of `a` and `b`, if they are quantized
    biased: bool
    promote: bool
    accumulate: bool  # it is added to a matrix that lies as the result does, and may be the result
    work: Work
    distributed: bool

    @property
    def is_brief(self) -> bool:
        """Whether the host takes longer to launch it than the GPU to multiply."""
        (rows, columns), (_, outputs) = self.matrices[0].shape, self.matrices[-1].shape
        return rows * columns * outputs <= BRIEF

    @property
    def promotes(self) -> bool:
        """Whether sums leave the tensor cores now and then for FP32, which takes a second set of registers."""
        return bool(self.blocks) and (self.promote or self.blocks[0] != TENSOR)

    @property
    def workspace(self) -> int:
        """The bytes of workspace to offer the library.

        It needs some to split the sums of a small result, and to work around processors that another stream has taken.
        Without any, it deals its tiles in fixed shares. That saves the host a memset, which counts in a brief product,
        and up to 3% in the kernels that do not promote.
        """
        deals_freely = self.distributed or (self.promotes and not self.is_brief)
        return WORKSPACE if self.work is Work.FEW_SUMS or deals_freely else 0

    def pick(self, offers: list[_Heuristic]) -> _Heuristic:
        """The offer to run: the library's first, unless that is known to be slow.

        A ping-pong kernel stores one tile while it sums the next, which the library underrates for short sums. And the
        promoting kernels with tiles larger than 128x128 read an addend slowly.
        """
        if self.promotes and self.accumulate and self.work is not Work.FEW_SUMS:
            return next((offer for offer in offers if offer.tile == _SQUARE_TILE), offers[0])
        if self.work is Work.SHORT_SUMS and not self.promotes:
            return next((offer for offer in offers if offer.tile in _PING_PONG_TILES), offers[0])
        return offers[0]


def _operation(product: _Product) -> _Object:
    """The descriptor of the product. The library is column-major, so it computes the transpose: its A is `b`."""
    (a, b, _), operation = product.matrices, _Object("MatmulDesc", _COMPUTE_32F, _DTYPES[torch.float32])
    operation[_TRANSA], operation[_TRANSB] = c_int(not b.transposed), c_int(a.transposed)
    if product.blocks:
        operation[_B_SCALING], operation[_A_SCALING] = (c_int(SCALINGS[block]) for block in product.blocks)
        operation[_FAST_ACCUM] = c_int8(not product.promotes)
    if product.biased:
        operation[_EPILOGUE] = c_int(_BIASED)
    return operation


class _Plan:
    """The descriptors and the algorithm for one `_Product`. Calling it with addresses runs the GEMM."""

    def __init__(self, product: _Product) -> None:
        self.handle, self.lock = _handle(product.device), threading.Lock()
        self.factors = byref(_ONE), byref(_ONE if product.accumulate else _ZERO)
        self.layouts = [
            _Object("MatrixLayout", _DTYPES[dtype], c_uint64(columns), c_uint64(rows), c_int64(pitch))
            for dtype, (rows, columns), pitch, _ in product.matrices
        ]
        self.operation = operation = _operation(product)
        cells = {name: c_void_p() for name in (_B_SCALE, _A_SCALE) * bool(product.blocks) + (_BIAS,) * product.biased}
        self.pointers = [(cell, operation.setter(attribute, cell)) for attribute, cell in cells.items()]
        self.pointed: Sequence[int] = ()  # what the descriptor is known to hold
        self._point([ALIGNMENT] * 3)  # stand-ins, for the heuristic
        offers = self._offers(product.workspace) or self._offers(WORKSPACE)
        if not offers:
            other = "triton" if product.blocks else "torch"
            raise RuntimeError(f"cuBLASLt has no algorithm for this product; run it under ottava.force(gemm={other!r})")
        self.choice = product.pick(offers)
        self.workspace = self.choice.workspace
        # Everything that ctypes can be spared converting on each call.
        first, second, out = (layout._as_parameter_ for layout in self.layouts)
        self.bound = self.handle, operation._as_parameter_, first, second, out, byref(self.choice)

    def _point(self, addresses: Sequence[int]) -> None:
        """Put the addresses of the scales and of the bias, as far as the product has them, in its descriptor."""
        if addresses != self.pointed:  # torch's allocator repeats itself
            self.pointed = ()
            for (cell, assign), address in zip(self.pointers, addresses):
                cell.value = address
                _check(assign())
            self.pointed = addresses

    def _offers(self, workspace: int) -> list[_Heuristic]:
        """The library's algorithms, in its order of preference."""
        (a, b, out), limits = self.layouts, _Object("MatmulPreference")
        limits[_MAX_WORKSPACE], limits[_REDUCTIONS] = c_uint64(workspace), c_int(_IN_FP32)
        for alignment in _ALIGNMENTS:
            limits[alignment] = c_int(ALIGNMENT)
        ask, offers, count = library().cublasLtMatmulAlgoGetHeuristic, (_Heuristic * _OFFERS)(), c_int()
        status = ask(self.handle, self.operation, b, a, out, out, limits, _OFFERS, offers, byref(count))
        if status == _NOT_SUPPORTED:  # how the library says that it has none
            return []
        _check(status)
        return offers[: count.value]

    def __call__(
        self, stream: int, a: int, b: int, out: int, addend: int, workspace: int | None, *pointers: Any
    ) -> None:
        (handle, operation, a_layout, b_layout, layout, choice), (alpha, beta) = self.bound, self.factors
        with self.lock:  # the pointers are part of the shared descriptor
            self._point(pointers)
            _check(library().cublasLtMatmul(
                handle, operation, alpha, b, b_layout, a, a_layout, beta, addend, layout, out, layout,
                choice, workspace, self.workspace, stream,
            ))  # fmt: skip


_plan = functools.lru_cache(4096)(_Plan)


def can_address(matrix: Tensor) -> bool:
    """Whether the library can take the tensor's memory: aligned rows of adjacent elements. A subclass may have none."""
    if type(matrix) not in (Tensor, torch.nn.Parameter):
        return False
    *pitches, step = matrix.stride()
    return step == 1 and (matrix.data_ptr() | sum(pitches) * matrix.itemsize) % ALIGNMENT == 0


def _is_dense(rows: Tensor) -> bool:
    return rows.stride(0) == rows.shape[1] and can_address(rows)


def can_read(copy: Operand) -> bool:
    """Whether the library can take an operand. It has no strides for scales, which must lie as `empty_quantized` puts
    them.
    """
    if isinstance(copy, Tensor):
        return copy.is_cuda and _is_dense(copy if copy.stride(1) == 1 else copy.T)
    (rows, width), block, scale = copy.data.shape, copy.scheme.block, copy.scale
    if not can_address(copy.data) or copy.data.stride(0) < width or scale.data_ptr() % ALIGNMENT:
        return False
    if block == (1, 128):
        return rows % 4 == 0 and scale.stride() == (1, rows)
    return block == TENSOR or scale.stride() == (round_up(ceil_div(width, 128), 4), 1)


def gemm(a: Operand, b: Operand, out: Tensor, bias: Tensor | None, promote: bool, addend: Tensor | None) -> None:
    """`out = a @ b.T + bias + addend`. The addend has the strides of `out`, and may be `out` itself."""
    index = out.device.index
    if index != gpu.current_index():
        with torch.cuda.device(index):
            return gemm(a, b, out, bias, promote, addend)
    stream = current_stream(index)
    copies, data = [x for x in (a, b) if isinstance(x, Quantized)], (data_of(a), data_of(b), out)
    matrices, blocks = tuple([_Matrix.of(x) for x in data]), tuple([copy.scheme.block for copy in copies])
    work = Work.of(out.numel(), data[0].shape[1], hardware_of(out.device))
    distributed = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    plan = _plan(_Product(index, matrices, blocks, bias is not None, promote, addend is not None, work, distributed))
    size = plan.workspace
    workspace = torch.empty(size, dtype=torch.uint8, device=out.device) if size else None
    tensors = *data, out if addend is None else addend, workspace, *(copy.scale for copy in copies), bias
    addresses: Any = [x if x is None else x.data_ptr() for x in tensors]
    plan(stream, *addresses)
    if thread_state.recorder is not None:
        thread_state.recorder.launch(plan, (), tensors)
