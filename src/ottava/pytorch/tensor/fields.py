"""Transformer Engine's four storage classes. Each only names the parts of the copies: as fields, and as keywords."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ottava.common.formats import TENSOR, Scheme
from ottava.kernels.operands import CODE_DTYPES, Quantized
from ottava.pytorch.constants import DType, TE_DType
from ottava.pytorch.tensor import layouts
from ottava.pytorch.tensor.layouts import Buffer, Buffers, Side
from ottava.pytorch.tensor.method import element_of
from ottava.pytorch.tensor.storage import Contents, QuantizedTensorStorage

if TYPE_CHECKING:
    from ottava.pytorch.tensor.quantizers import Quantizer


def _field(side: Side, part: Callable[[Quantized, Side, torch.Size], Tensor | None]) -> Any:
    """A property that gives `part` of one copy, or None without that copy."""

    def read(self: QuantizedTensorStorage) -> Tensor | None:
        copy = getattr(self.copies, side)
        return None if copy is None else part(copy, side, self.shape)

    return property(read)


def _element_dtype(self: QuantizedTensorStorage) -> DType:
    return TE_DType[CODE_DTYPES[self.method.casts.rowwise.element]]  # type: ignore[union-attr]


def _buffers(side: Side, data: Tensor | None, scale: Tensor | None) -> Buffers:
    return Buffers(Buffer(f"{side}_data", data), Buffer(f"{side}_scale_inv", scale))


class Float8TensorStorage(QuantizedTensorStorage):
    """FP8 with one scale."""

    _data, _transpose = _field("rowwise", layouts.codes), _field("columnwise", layouts.codes)
    _transpose_invalid = property(lambda self: self.copies.columnwise is None)
    _fp8_dtype = property(_element_dtype)

    @property
    def _scale_inv(self) -> Tensor | None:
        copy = self.copies.rowwise or self.copies.columnwise
        return None if copy is None else copy.scale.view(1)

    @classmethod
    def _adopt(
        cls,
        shape: torch.Size | None,
        /,
        *,
        data: Tensor | None,
        fp8_scale_inv: Tensor,
        fp8_dtype: DType,
        data_transpose: Tensor | None = None,
        quantizer: "Quantizer | None" = None,
    ) -> Contents:
        scale = Buffer("fp8_scale_inv", fp8_scale_inv)
        rowwise = Buffers(Buffer("data", data), scale)
        columnwise = Buffers(Buffer("data_transpose", data_transpose), scale)
        scheme = Scheme(element_of("fp8_dtype", fp8_dtype, 8), TENSOR, "fp32", amax_before_rounding=True)
        return layouts.adopted(shape, rowwise, columnwise, scheme, quantizer)


class _BlockScaled(QuantizedTensorStorage):
    _rowwise_data, _columnwise_data = _field("rowwise", layouts.codes), _field("columnwise", layouts.codes)
    _rowwise_scale_inv, _columnwise_scale_inv = _field("rowwise", layouts.scales), _field("columnwise", layouts.scales)
    _with_gemm_swizzled_scales = property(lambda self: self.method.swizzled)


class Float8BlockwiseQTensorStorage(_BlockScaled):
    """FP8 with an FP32 scale for each 1x128 or 128x128 block."""

    _fp8_dtype = property(_element_dtype)
    _is_2D_scaled = property(lambda self: self.method.casts.rowwise.block[0] > 1)

    @classmethod
    def _adopt(
        cls,
        shape: torch.Size | None,
        /,
        *,
        rowwise_data: Tensor | None,
        rowwise_scale_inv: Tensor | None,
        columnwise_data: Tensor | None,
        columnwise_scale_inv: Tensor | None,
        fp8_dtype: DType,
        quantizer: "Quantizer | None",
        is_2D_scaled: bool,
    ) -> Contents:
        """Without a quantizer, nothing says that the scales are powers of two."""
        rowwise = _buffers("rowwise", rowwise_data, rowwise_scale_inv)
        columnwise = _buffers("columnwise", columnwise_data, columnwise_scale_inv)
        scheme = Scheme(element_of("fp8_dtype", fp8_dtype, 8), (128 if is_2D_scaled else 1, 128), "fp32")
        return layouts.adopted(shape, rowwise, columnwise, scheme, quantizer)


class MXFP8TensorStorage(_BlockScaled):
    """FP8 with an E8M0 scale for each 32 values."""

    _fp8_dtype = property(_element_dtype)

    @classmethod
    def _adopt(
        cls,
        shape: torch.Size | None,
        /,
        *,
        rowwise_data: Tensor | None,
        rowwise_scale_inv: Tensor | None,
        columnwise_data: Tensor | None,
        columnwise_scale_inv: Tensor | None,
        fp8_dtype: DType,
        quantizer: "Quantizer | None",
        with_gemm_swizzled_scales: bool,
    ) -> Contents:
        rowwise = _buffers("rowwise", rowwise_data, rowwise_scale_inv)
        columnwise = _buffers("columnwise", columnwise_data, columnwise_scale_inv)
        scheme = Scheme(element_of("fp8_dtype", fp8_dtype, 8), (1, 32), "e8m0")
        return layouts.adopted(shape, rowwise, columnwise, scheme, quantizer, with_gemm_swizzled_scales)


class NVFP4TensorStorage(_BlockScaled):
    """E2M1 with an E4M3 scale for each 16 values, under one amax for each copy, or for each of its rows."""

    _fp4_dtype = property(_element_dtype)
    _amax_rowwise = _field("rowwise", lambda copy, side, shape: copy.amax)
    _amax_columnwise = _field("columnwise", lambda copy, side, shape: copy.amax)

    @classmethod
    def _adopt(
        cls,
        shape: torch.Size | None,
        /,
        *,
        rowwise_data: Tensor | None,
        rowwise_scale_inv: Tensor | None,
        columnwise_data: Tensor | None,
        columnwise_scale_inv: Tensor | None,
        amax_rowwise: Tensor | None,
        amax_columnwise: Tensor | None,
        fp4_dtype: DType,
        quantizer: "Quantizer | None",
        with_gemm_swizzled_scales: bool,
    ) -> Contents:
        """Only the quantizer can tell of a Hadamard transform, of row scaling, or of `nvfp4_e4m3_max=256`."""
        rowwise = _buffers("rowwise", rowwise_data, rowwise_scale_inv)
        rowwise = rowwise._replace(amax=Buffer("amax_rowwise", amax_rowwise))
        columnwise = _buffers("columnwise", columnwise_data, columnwise_scale_inv)
        columnwise = columnwise._replace(amax=Buffer("amax_columnwise", amax_columnwise))
        scheme = Scheme(element_of("fp4_dtype", fp4_dtype, 4), (1, 16), "e4m3", amax_before_rounding=True)
        return layouts.adopted(shape, rowwise, columnwise, scheme, quantizer, with_gemm_swizzled_scales)
