"""What kernels and their references exchange: quantized matrices, and descriptions of matrices not yet computed."""

from typing import NamedTuple

import torch
from torch import Tensor

from ottava.common.formats import E2M1, E4M3, E5M2, ROW, TENSOR, Scheme, ceil_div, round_up
from ottava.common.functions import Activation, Norm

CODE_DTYPES = {E4M3: torch.float8_e4m3fn, E5M2: torch.float8_e5m2, E2M1: torch.float4_e2m1fn_x2}
SCALE_DTYPES = {"e8m0": torch.float8_e8m0fnu, "e4m3": torch.float8_e4m3fn}


class Quantized(NamedTuple):
    """One quantized copy of a matrix. The columnwise copy of `x` is simply the quantized `x.T`.

    `data` is `[rows, columns]`, zero-padded to `scheme.alignment` columns. `scale[i, j]` belongs to row i and block j
    (in 128x128 schemes, to block row i). Both may have any strides, and `scale` may be larger than it need be.
    """

    data: Tensor
    scale: Tensor
    amax: Tensor | None  # NVFP4's second level
    scheme: Scheme
    swizzled: bool = False  # `scale` is stored in the order of Blackwell's tensor cores

    @property
    def width(self) -> int:
        """Columns, padding included."""
        return self.data.shape[1] * (8 // self.scheme.element.bits)


Matrix = Tensor | Quantized


def data_of(matrix: Matrix) -> Tensor:
    return matrix.data if isinstance(matrix, Quantized) else matrix


def rows_per_scale(scheme: Scheme) -> int:
    """Microscaled tiles repeat their scale for each row, so that hardware reads them like 1-D blocks."""
    return 1 if scheme.microscaled else scheme.block[0]


def empty_quantized(
    rows: int, columns: int, scheme: Scheme, device: torch.device, amax: Tensor | None, swizzled: bool
) -> Quantized:
    """Storage in the layouts that Transformer Engine and cuBLASLt use."""
    width = round_up(columns, scheme.alignment) // (8 // scheme.element.bits)
    data = torch.empty(rows, width, dtype=CODE_DTYPES[scheme.element], device=device)
    swizzled = swizzled and scheme.microscaled
    scale = _empty_scale(rows, columns, scheme, device)
    if swizzled:  # the tensor cores read the padding
        scale.view(torch.uint8).zero_()
    return Quantized(data, scale, amax if scheme.rule == "e4m3" else None, scheme, swizzled)


def _empty_scale(rows: int, columns: int, scheme: Scheme, device: torch.device) -> Tensor:
    dtype = SCALE_DTYPES.get(scheme.rule, torch.float32)
    if scheme.block in (TENSOR, ROW):
        return torch.empty(rows if scheme.block == ROW else 1, 1, dtype=dtype, device=device)
    # Padding both ways also keeps `torch.compile` from specialising on a dimension of 1.
    blocks = round_up(ceil_div(columns, scheme.block[1]), 4)
    if scheme.microscaled:
        return torch.empty(round_up(rows, 128), blocks, dtype=dtype, device=device)
    rows = round_up(ceil_div(rows, scheme.block[0]), 4)
    strides = (1, rows) if scheme.block[0] == 1 else (blocks, 1)
    return torch.empty_strided((rows, blocks), strides, dtype=dtype, device=device)


class Normalized(NamedTuple):
    """The norm of `x`, given its row statistics."""

    x: Tensor
    gamma: Tensor
    beta: Tensor | None
    mean: Tensor | None
    rstd: Tensor
    norm: Norm


class Activated(NamedTuple):
    """The activation of `x`."""

    x: Tensor
    activation: Activation


class ActivationGrad(NamedTuple):
    """The gradient of `x`, given that of its activation."""

    x: Tensor
    grad: Tensor
    activation: Activation


# A matrix, or a recipe for one that a kernel computes tile by tile and never stores.
Source = Tensor | Normalized | Activated | ActivationGrad


def describe(source: Source) -> tuple[int, int, torch.dtype, torch.device]:
    """Rows, columns, dtype and device of the matrix."""
    x = source if isinstance(source, Tensor) else source.x
    rows, columns = x.shape
    halved = isinstance(source, Activated) and source.activation.gated
    return rows, columns // 2 if halved else columns, x.dtype, x.device


class Request(NamedTuple):
    """What one pass over a source is to write."""

    rowwise: Scheme | None = None
    columnwise: Scheme | None = None
    plain: bool = False  # the matrix itself, in the source's dtype
    sums: bool = False  # its column sums, in FP32
    swizzled: bool = False

    @property
    def stochastic(self) -> bool:
        return any(scheme.stochastic for scheme in (self.rowwise, self.columnwise) if scheme)


def straddles(source: Source, request: Request) -> bool:
    """Whether a block, or a row's padding, would span both halves of a gated gradient."""
    if not isinstance(source, ActivationGrad) or not source.activation.gated or source.activation.interleave:
        return False
    rowwise, columnwise = request.rowwise, request.columnwise
    unit = max(rowwise.alignment if rowwise else 1, columnwise.block[0] if columnwise else 1)
    return source.x.shape[1] // 2 % unit != 0


class Basis(NamedTuple):
    """For each copy, what scales that span a tile derive from: the amax, or under delayed scaling the scale itself."""

    rowwise: Tensor | None = None
    columnwise: Tensor | None = None
    slot: int = 0  # the index of a delayed scale, and of its amax


class Operand(NamedTuple):
    """The answer to a `Request`."""

    rowwise: Quantized | None = None
    columnwise: Quantized | None = None
    plain: Tensor | None = None
    sums: Tensor | None = None
