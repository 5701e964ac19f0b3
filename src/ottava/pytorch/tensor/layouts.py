"""A quantized copy as Transformer Engine lays it out, and back. Both ways make views, so writes reach the original.

Its codes are bytes without padding, and a rowwise copy keeps the tensor's leading dimensions. MXFP8's columnwise codes
and scales lie as the tensor does, not transposed. The scales of 1x128 blocks lie `[blocks, rows]`.
"""

import math
from typing import TYPE_CHECKING, Literal, NamedTuple

import torch
from torch import Tensor

from ottava.common.formats import TENSOR, Scheme, both_ways, ceil_div
from ottava.kernels.operands import CODE_DTYPES, SCALE_DTYPES, CastResult, Quantized, empty_quantized, rows_per_scale
from ottava.pytorch.tensor.method import Method, matrix_shape, tensors_of
from ottava.pytorch.tensor.storage import Contents

if TYPE_CHECKING:
    from ottava.pytorch.tensor.quantizers import Quantizer

Side = Literal["rowwise", "columnwise"]
_META = torch.device("meta")


def _untransposed(scheme: Scheme, side: Side) -> bool:
    return side == "rowwise" or scheme.rule == "e8m0"


def _extent(shape: torch.Size, side: Side) -> tuple[int, int]:
    """The rows and columns of the matrix that a copy stands for."""
    rows, columns = matrix_shape(shape)
    return (rows, columns) if side == "rowwise" else (columns, rows)


def _turned(scale: Tensor, scheme: Scheme, side: Side, swizzled: bool) -> Tensor:
    """The scales of a copy in the other of the two layouts."""
    if scheme.block == (1, 128) or (side == "columnwise" and scheme.rule == "e8m0"):
        return scale.view(scale.shape[::-1]) if swizzled else scale.T
    return scale


def codes(copy: Quantized, side: Side, shape: torch.Size) -> Tensor:
    data = copy.data.view(torch.uint8)[:, : ceil_div(_extent(shape, side)[1] * copy.scheme.element.bits, 8)]
    if side == "rowwise":
        return data.view(*shape[:-1], data.shape[1]) if shape else data.view(())
    return data.T.view(shape) if _untransposed(copy.scheme, side) else data


def scales(copy: Quantized, side: Side, shape: torch.Size) -> Tensor:
    if copy.scheme.microscaled:
        return _turned(copy.scale.view(torch.uint8), copy.scheme, side, copy.swizzled)
    rows, columns = _extent(shape, side)
    blocks = ceil_div(columns if copy.scheme.block == (1, 128) else rows, 128)
    return _turned(copy.scale, copy.scheme, side, swizzled=False)[:blocks]


class Buffer(NamedTuple):
    """An argument of a constructor."""

    name: str
    value: Tensor | None

    def viewed_as(self, dtype: torch.dtype) -> Tensor:
        """The tensor, outside autograd. Bytes stand for any dtype of their size."""
        accepted = (torch.uint8, dtype) if dtype.itemsize == 1 else (dtype,)
        if not isinstance(self.value, Tensor) or self.value.dtype not in accepted:
            found = self.value.dtype if isinstance(self.value, Tensor) else repr(self.value)
            raise TypeError(f"{self.name} is {found}; pass a tensor of {accepted[0]}")
        return self.value.detach().view(accepted[0])

    def misfit(self, needed: str) -> ValueError:
        assert self.value is not None
        return ValueError(f"{self.name} has shape {tuple(self.value.shape)}; pass one {needed}")


class Buffers(NamedTuple):
    """The arguments that make one copy. It is absent if `data` is None."""

    data: Buffer
    scale: Buffer
    amax: Buffer | None = None  # NVFP4's


def adopted(
    shape: torch.Size | None,
    rowwise: Buffers,
    columnwise: Buffers,
    scheme: Scheme,
    quantizer: "Quantizer | None",
    swizzled: bool = False,
) -> Contents:
    """Copies that lie in these buffers. `scheme` is their format, and `quantizer` says how to quantize into them."""
    sides: dict[Side, Buffers] = {"rowwise": rowwise, "columnwise": columnwise}
    given = {side: buffers for side, buffers in sides.items() if buffers.data.value is not None}
    if not given:
        raise ValueError(f"{rowwise.data.name} and {columnwise.data.name} are both None; pass the codes of one copy")
    method = _method(scheme, quantizer)._replace(
        rowwise="rowwise" in given, columnwise="columnwise" in given, swizzled=swizzled
    )
    if shape is None:
        side, buffers = next(iter(given.items()))
        shape = _shape_of(buffers.data, scheme, side)
    made = {side: _copy(given[side], getattr(method.casts, side), side, shape, swizzled) for side in given}
    copies = CastResult(made.get("rowwise"), made.get("columnwise"))
    if len(devices := {str(tensor.device) for tensor in tensors_of(copies)}) > 1:
        raise ValueError(f"the codes and scales are on {' and '.join(sorted(devices))}; move them to one device")
    pairs = zip(tensors_of(copies), tensors_of(method.empty(shape, torch.float32, _META)))
    as_ours = all(a.shape == b.shape and a.stride() == b.stride() and a.data_ptr() % 16 == 0 for a, b in pairs)
    return Contents(copies, method._replace(unpadded=not as_ours), shape)


def _method(scheme: Scheme, quantizer: "Quantizer | None") -> Method:
    def form(scheme: Scheme | None) -> object:
        return scheme and (scheme.element, rows_per_scale(scheme), scheme.block[1])

    if quantizer is None:
        return Method(both_ways(scheme))
    if not hasattr(quantizer, "method"):
        raise TypeError(f"quantizer is a {type(quantizer).__name__}; pass a Quantizer, or None")
    method = quantizer.method()
    for theirs in method.casts.rowwise, method.casts.columnwise:
        if form(theirs) != form(scheme):
            raise ValueError(f"quantizer makes {theirs}, but the other arguments say {scheme}; pass one that fits")
    return method


def _shape_of(data: Buffer, scheme: Scheme, side: Side) -> torch.Size:
    """The shape of the tensor that has these codes."""
    stored = data.viewed_as(CODE_DTYPES[scheme.element]).shape
    unpacked = [*stored[:-1], *(size * 8 // scheme.element.bits for size in stored[-1:])]
    return torch.Size(unpacked if _untransposed(scheme, side) else unpacked[1:] + unpacked[:1])


def _copy(buffers: Buffers, scheme: Scheme, side: Side, shape: torch.Size, swizzled: bool) -> Quantized:
    rows, columns = _extent(shape, side)
    if scheme.hadamard is not None and columns % 16:
        raise ValueError(f"{buffers.data.name} cannot hold the Hadamard transform of {columns} rows; pad them to 16s")
    amax = None
    if buffers.amax is not None:
        amax, count = buffers.amax.viewed_as(torch.float32), rows if scheme.row_scaled else 1
        if amax.numel() != count:
            raise buffers.amax.misfit(f"of shape ({count},)")
        amax = amax.view(count)
    data, scale = _data(buffers.data, scheme, side, shape), _scale(buffers.scale, scheme, side, shape, swizzled)
    return Quantized(data, scale, amax, scheme, swizzled)


def _data(buffer: Buffer, scheme: Scheme, side: Side, shape: torch.Size) -> Tensor:
    """The inverse of `codes`. The dimensions that a matrix flattens may be apart or together."""
    data, (rows, columns) = buffer.viewed_as(CODE_DTYPES[scheme.element]), _extent(shape, side)
    matrix = rows, ceil_div(columns * scheme.element.bits, 8)
    turns = side == "columnwise" and _untransposed(scheme, side)
    needed = matrix[::-1] if turns else matrix
    leading_first = math.prod(data.shape[:1]), math.prod(data.shape[1:])
    if needed != (matrix_shape(data.shape) if _untransposed(scheme, side) else leading_first):
        raise buffer.misfit(f"that flattens to {needed}, for a tensor of shape {tuple(shape)}")
    try:
        data = data.view(needed)
    except RuntimeError:
        raise ValueError(
            f"{buffer.name} has strides {data.stride()}, which no matrix has; make it contiguous"
        ) from None
    return (data.T if turns else data).view(CODE_DTYPES[scheme.element])


def _scale(buffer: Buffer, scheme: Scheme, side: Side, shape: torch.Size, swizzled: bool) -> Tensor:
    """The inverse of `scales`. Unless they are swizzled, they may have any padding."""
    dtype, (rows, columns) = SCALE_DTYPES.get(scheme.rule, torch.float32), _extent(shape, side)
    scale = buffer.viewed_as(dtype)
    if scheme.block == TENSOR:
        if scale.numel() != 1:
            raise buffer.misfit("of one element")
        return scale.view(1, 1)
    tiles = empty_quantized(rows, columns, scheme, _META, None, False).scale
    used = tiles[: ceil_div(rows, rows_per_scale(scheme)), : ceil_div(columns, scheme.block[1])]
    needed = tuple(_turned(tiles if swizzled else used, scheme, side, swizzled).shape)
    if swizzled and (scale.shape != needed or not scale.is_contiguous()):
        raise buffer.misfit(f"that is contiguous and of shape {needed}, as swizzled scales are")
    if scale.ndim != 2 or scale.shape[0] < needed[0] or scale.shape[1] < needed[1]:
        raise buffer.misfit(f"of at least {needed}")
    return _turned(scale, scheme, side, swizzled).view(dtype)
