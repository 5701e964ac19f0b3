"""A persistent GEMM, `a @ b.T`, for what cuBLASLt through torch cannot do.

That is any shape, any pairing of tensor, row and 128-block scales, a scale on BF16 operands, and accumulation into an
existing matrix.

Each processor runs one program, which loops over tiles of the result and sums each in FP32. Operands arrive by TMA,
which fills the edges with zeros; before Hopper, Triton lowers it to loads. Triton pipelines them through a few stages
of shared memory. Programs share nothing.
"""

import functools
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ottava.common.formats import ceil_div
from ottava.common.hardware import Hardware
from ottava.kernels.runtime import views
from ottava.kernels.runtime.device import hardware_of
from ottava.kernels.runtime.launch import Launch, strided
from ottava.kernels.runtime.views import Strided

BAND = tl.constexpr(8)  # row tiles that sweep the columns together, for reuse in L2


class Scaling(NamedTuple):
    """The scales that an operand still carries: their block, and a constant factor."""

    block: tuple[int, int]
    factor: float = 1.0


class Scaled(NamedTuple):
    """FP8 or BF16 data, contiguous along its rows, which are multiples of 16 bytes apart."""

    data: Tensor
    scale: Tensor | None = None
    scaling: Scaling | None = None


class Config(NamedTuple):
    """A tile of `[m, n]` that takes `k` terms a step, with its warps and its stages of shared memory."""

    m: int
    n: int
    k: int
    warps: int
    stages: int


@triton.jit
def _scales(scale: tl.tuple, row: tl.tensor, rows: tl.tensor, block: tl.tensor, SCALING: tl.constexpr) -> tl.tensor:
    """The FP32 scale of each of an operand's rows in `row`, for block number `block` of the contraction."""
    base, row_stride, block_stride = scale
    if SCALING.block[0] == 0:
        value = tl.broadcast_to(tl.load(base) * SCALING.factor, row.shape)
    else:
        offset = (row // SCALING.block[0]).to(tl.int64) * row_stride + tl.cast(block, tl.int64) * block_stride
        value = tl.load(base + offset, row < rows, other=0.0)
        if SCALING.factor != 1:
            value *= SCALING.factor
    return value


@triton.constexpr_function
def _in_loop(scaling: Scaling | None) -> bool:
    """Whether scales change along the contraction, so that each step's product must be scaled."""
    return scaling is not None and scaling.block[1] > 0


@triton.jit(do_not_specialize=["M", "K"])
def gemm_kernel(
    a: tl.tensor_descriptor,
    b: tl.tensor_descriptor,
    a_scale: tl.tuple,
    b_scale: tl.tuple,
    out: tl.tuple,
    bias: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    K: tl.tensor,
    A: tl.constexpr,
    B: tl.constexpr,
    PROMOTE: tl.constexpr,
    ACCUMULATE: tl.constexpr,
    CONFIG: tl.constexpr,
) -> None:
    """`a` is `[M, K]`, `b` is `[N, K]` and `out` is `[M, N]`. `A` and `B` are the operands' `Scaling`, or None."""
    TILE_M: tl.constexpr = CONFIG.m
    TILE_N: tl.constexpr = CONFIG.n
    SCALED_IN_LOOP: tl.constexpr = _in_loop(A) or _in_loop(B)
    result = Strided(*out)
    down, across = tl.cdiv(M, TILE_M), tl.cdiv(N, TILE_N)
    for tile in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=not SCALED_IN_LOOP):
        band = tile // (BAND * across) * BAND
        height, index = tl.minimum(down - band, BAND), tile - band * across
        top, left = (band + index % height) * TILE_M, index // height * TILE_N
        row, column = top + tl.arange(0, TILE_M), left + tl.arange(0, TILE_N)
        total = tl.zeros((TILE_M, TILE_N), tl.float32)
        for step in range(tl.cdiv(K, CONFIG.k)):
            x, y = a.load([top, step * CONFIG.k]), b.load([left, step * CONFIG.k]).T
            if SCALED_IN_LOOP:
                product = tl.dot(x, y)
                if _in_loop(A):
                    product *= _scales(a_scale, row, M, step * CONFIG.k // 128, A)[:, None]
                if _in_loop(B):
                    product *= _scales(b_scale, column, N, step * CONFIG.k // 128, B)[None, :]
                total += product
            elif PROMOTE:  # Hopper's FP8 tensor cores keep about 14 bits of a running sum
                total = tl.dot(x, y, total, max_num_imprecise_acc=CONFIG.k)
            else:
                total = tl.dot(x, y, total)
        if A is not None and not _in_loop(A):
            total *= _scales(a_scale, row, M, 0, A)[:, None]
        if B is not None and not _in_loop(B):
            total *= _scales(b_scale, column, N, 0, B)[None, :]
        if bias is not None:
            total += tl.load(bias + column, column < N).to(tl.float32)[None, :]
        views.store(total, result, row, column, (row < M)[:, None] & (column < N)[None, :], ACCUMULATE)


def config_for(hardware: Hardware, itemsize: int, narrow: bool) -> Config:
    """The tile for operands of `itemsize` bytes.

    It must be `narrow` if a second accumulator takes the wide tile's registers, or an FP32 result its shared memory.
    """
    k = 128 // itemsize
    if hardware.shared_memory < 200_000:
        return Config(128, 64, k, 4, 3)
    return Config(128, 128, k, 8, 4) if narrow else Config(128, 256, k, 8, 3)


@functools.cache
def _launch(
    hardware: Hardware,
    itemsizes: tuple[int, int],
    a: Scaling | None,
    b: Scaling | None,
    promote: bool,
    accumulate: bool,
) -> tuple[Launch, Config]:
    operand, result = itemsizes
    promote = promote and operand == 1 and hardware.capability < 100
    scaled_in_loop = any(scaling is not None and scaling.block[1] > 0 for scaling in (a, b))
    config = config_for(hardware, operand, promote or scaled_in_loop or accumulate or result == 4)
    constants = {"A": a, "B": b, "PROMOTE": promote, "ACCUMULATE": accumulate, "CONFIG": config}
    return Launch(gemm_kernel, **constants, num_warps=config.warps, num_stages=config.stages), config


def gemm(a: Scaled, b: Scaled, out: Tensor, bias: Tensor | None, promote: bool, accumulate: bool) -> None:
    """`out = a @ b.T + bias`, or with `accumulate`, `+=`. `promote` moves FP8 sums to FP32 after each step.

    No dimension may be empty. The operands' rows may be padded differently, and the shorter sets the contraction.
    """
    (m, n), k, device = out.shape, min(a.data.shape[1], b.data.shape[1]), out.device
    hardware = hardware_of(device)
    launch, config = _launch(hardware, (a.data.itemsize, out.itemsize), a.scaling, b.scaling, promote, accumulate)
    tiles = (
        TensorDescriptor(a.data, [m, k], list(a.data.stride()), [config.m, config.k]),
        TensorDescriptor(b.data, [n, k], list(b.data.stride()), [config.n, config.k]),
    )
    scales = (
        None if x.scale is None else strided(x.scale.view(-1, 1) if x.scale.ndim < 2 else x.scale) for x in (a, b)
    )
    grid = (min(hardware.processors, ceil_div(m, config.m) * ceil_div(n, config.n)),)
    launch(device, grid, *tiles, *scales, strided(out), bias, m, n, k)
