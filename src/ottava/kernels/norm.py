"""LayerNorm and RMSNorm. A program holds whole rows in registers, so each pass reads its input once.

Forward, one program takes a tile of `[ROWS, WIDTH]`, where `WIDTH` is the row's length padded to a power of two.
Backward, each program loops over several such tiles. Each sums its own share of the parameters' gradients, and a
second kernel adds the shares up, so that no atomic makes the order of a sum vary.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from ottava.common.formats import ceil_div
from ottava.common.functions import Norm
from ottava.kernels.operands import Normalized
from ottava.kernels.quantize import codec
from ottava.kernels.quantize.sources import affine
from ottava.kernels.runtime import views
from ottava.kernels.runtime.device import hardware_of
from ottava.kernels.runtime.launch import Launch, strided
from ottava.kernels.runtime.views import Strided

_MOST_TILES = 32  # of a program in backward, so that none is left with much to do where another stream delays it


@triton.jit
def _plus(x: tl.tensor, addends: tl.tuple, row: tl.tensor, column: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """A rounded tile plus that of any `addends`, with the bits that a separate addition would give."""
    if addends is not None:
        x = (x.to(tl.float32) + views.load(Strided(*addends), row, column, mask).to(tl.float32)).to(x.dtype)
    return x


@triton.jit(do_not_specialize=["rows"])
def norm_kernel(
    source: tl.tuple,
    addends: tl.tuple,
    gamma: tl.tensor,
    beta: tl.tensor,
    means: tl.tensor,
    rstds: tl.tensor,
    out: tl.tensor,
    amax: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    NORM: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Writes `rstds`, and `means` if the norm is centered, both `[rows]`. `out` and `amax` may each be None.

    `addends` is None, or a matrix to add to `out`.
    """
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = tl.arange(0, WIDTH)[None, :]
    mask = (row < rows) & (column < width)
    matrix = Strided(*source)
    x = views.load(matrix, row, column, mask).to(tl.float32)
    if NORM.centered:
        mean = tl.sum(x, 1, keep_dims=True) / width
        tl.store(means + row, mean, row < rows)
        x = tl.where(mask, x - mean, 0.0)
    rstd = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / width + NORM.eps)
    tl.store(rstds + row, rstd, row < rows)
    y = affine(x * rstd, tl.load(gamma + column, column < width), NORM)
    if NORM.centered:
        y += tl.load(beta + column, column < width).to(tl.float32)
    DTYPE: tl.constexpr = matrix.base.dtype.element_ty
    if out is not None:
        tl.store(out + row * width + column, _plus(y.to(DTYPE), addends, row, column, mask), mask)
    if amax is not None:
        codec.raise_amax(amax, tl.max(tl.max(tl.where(mask, tl.abs(y), 0.0), 1), 0).to(DTYPE).to(tl.float32))


@triton.jit(do_not_specialize=["rows"])
def norm_grad_kernel(
    source: tl.tuple,
    grads: tl.tuple,
    addends: tl.tuple,
    gamma: tl.tensor,
    means: tl.tensor,
    rstds: tl.tensor,
    dx: tl.tensor,
    partials: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    NORM: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Writes `dx`, and `partials`, which is `[programs, 1 or 2, width]`: shares of `dgamma`, and of `dbeta`.

    `addends` is None, or a matrix to add to `dx`.
    """
    DTYPE: tl.constexpr = dx.dtype.element_ty
    column = tl.arange(0, WIDTH)[None, :]
    weight = tl.load(gamma + column, column < width, other=0.0)
    dgamma, dbeta = tl.zeros((ROWS, WIDTH), tl.float32), tl.zeros((ROWS, WIDTH), tl.float32)
    for top in tl.range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS, num_stages=STAGES):
        row = (top + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        mask = (row < rows) & (column < width)
        x = views.load(Strided(*source), row, column, mask).to(tl.float32)
        grad = views.load(Strided(*grads), row, column, mask).to(tl.float32)
        rstd = tl.load(rstds + row, row < rows, other=0.0)
        if NORM.centered:
            x -= tl.load(means + row, row < rows, other=0.0)
            dbeta += grad
        x *= rstd
        dgamma += grad * x
        grad = affine(grad, weight, NORM)
        correction = x * (tl.sum(grad * x, 1, keep_dims=True) / width)
        if NORM.centered:
            correction += tl.sum(grad, 1, keep_dims=True) / width
        total = _plus(((grad - correction) * rstd).to(DTYPE), addends, row, column, mask)
        tl.store(dx + row * width + column, total, mask)
    partials += tl.program_id(0).to(tl.int64) * (1 + NORM.centered) * width + column
    tl.store(partials, tl.sum(dgamma, 0, keep_dims=True), column < width)
    if NORM.centered:
        tl.store(partials + width, tl.sum(dbeta, 0, keep_dims=True), column < width)


@triton.jit(do_not_specialize=["count"])
def sum_partials_kernel(
    partials: tl.tensor, dgamma: tl.tensor, dbeta: tl.tensor, count: tl.tensor, width: tl.tensor
) -> None:
    """One program adds up 32 columns of one parameter in `partials`, which is `[count, parameters, width]`."""
    column, which = tl.program_id(0) * 32 + tl.arange(0, 32), tl.program_id(1)
    total = tl.zeros((128, 32), tl.float32)
    for top in range(0, count, 128):
        row = (top + tl.arange(0, 128))[:, None]
        offset = (row * tl.num_programs(1) + which) * width + column
        total += tl.load(partials + offset, (row < count) & (column < width), other=0.0)
    result = tl.sum(total, 0)
    tl.store(dgamma + column, result.to(dgamma.dtype.element_ty), (column < width) & (which == 0))
    if dbeta is not None:
        tl.store(dbeta + column, result.to(dbeta.dtype.element_ty), (column < width) & (which == 1))


_sum_partials = Launch(sum_partials_kernel, num_warps=4)


def sum_partials(partials: Tensor, out: Tensor) -> None:
    """Add up the rows of the contiguous FP32 matrix `partials` into `out`, in a fixed order."""
    _sum_partials(out.device, (ceil_div(len(out), 32), 1), partials, out, None, *partials.shape)


def _shape(width: int, elements: int) -> tuple[int, int, int]:
    """The rows, padded width and warps of a tile that has at least `elements` elements."""
    padded = max(triton.next_power_of_2(width), 16)
    rows = max(1, elements // padded)
    return rows, padded, min(32, max(4, rows * padded // 512))


@functools.cache
def _forward_launch(norm: Norm, width: int) -> tuple[Launch, int]:
    """The launch, and the rows of its tile."""
    rows, padded, warps = _shape(width, 4096)
    return Launch(norm_kernel, NORM=norm, ROWS=rows, WIDTH=padded, num_warps=max(4, warps // 2)), rows


@functools.cache
def _backward_launch(norm: Norm, width: int, itemsize: int) -> tuple[Launch, int, int]:
    """The launch, the rows of its tile, and how many programs fill a processor."""
    rows, padded, warps = _shape(width, 4096)
    deepest = 3 if itemsize == 2 else 2  # SM89's shared memory holds no more, with an addend
    stages, per_processor = (deepest, 2) if padded <= 4096 else (1, 1)
    launch = Launch(norm_grad_kernel, NORM=norm, ROWS=rows, WIDTH=padded, STAGES=stages, num_warps=min(warps, 16))
    return launch, rows, per_processor


def forward(into: Normalized, out: Tensor | None, amax: Tensor | None, addend: Tensor | None) -> None:
    """Fill the row statistics of `into`. Any `out` gets the norm plus any `addend`; any zeroed `amax` is raised."""
    x, gamma, beta, mean, rstd, norm = into
    rows, width = x.shape
    launch, step = _forward_launch(norm, width)
    addends = None if addend is None else strided(addend)
    launch(x.device, (ceil_div(rows, step),), strided(x), addends, gamma, beta, mean, rstd, out, amax, rows, width)


def backward(
    normalized: Normalized, grad: Tensor, addend: Tensor | None, dx: Tensor, dgamma: Tensor, dbeta: Tensor | None
) -> None:
    """Fill the gradients `dx`, `[rows, width]`, and `dgamma` and `dbeta`, `[width]`, given the output's `grad`.

    Any `addend` is added to `dx`.
    """
    x, gamma, _, mean, rstd, norm = normalized
    (rows, width), device, parameters = x.shape, x.device, 1 + norm.centered
    launch, step, per_processor = _backward_launch(norm, width, max(x.itemsize, grad.itemsize))
    tiles = ceil_div(rows, step)
    programs = min(tiles, max(per_processor * hardware_of(device).processors, ceil_div(tiles, _MOST_TILES)))
    partials = torch.empty(max(programs, 1), parameters, width, dtype=torch.float32, device=device)
    addends = None if addend is None else strided(addend)
    launch(device, (programs,), strided(x), strided(grad), addends, gamma, mean, rstd, dx, partials, rows, width)
    _sum_partials(device, (ceil_div(width, 32), parameters), partials, dgamma, dbeta, programs, width)
