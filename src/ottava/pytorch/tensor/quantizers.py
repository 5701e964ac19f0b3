"""Quantizers. Transformer Engine's five classes only choose schemes."""

import copy
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ottava.common.formats import HADAMARD_SIGNS, TENSOR, Casts, Rule, Scheme, both_ways, ceil_div
from ottava.common.plan import Treatment
from ottava.common.recipe import error_mode, fp8_block
from ottava.kernels.operands import CastResult, Quantized
from ottava.pytorch.constants import ELEMENTS, DType, TE_DType
from ottava.pytorch.functional import reference
from ottava.pytorch.runtime.checks import Device, check_choice, check_float, device_or_default
from ottava.pytorch.tensor.method import Method, element_of, matrix_shape
from ottava.pytorch.tensor.quantized import QuantizedTensor, StraightThrough, as_matrix, class_for


class Quantizer:
    """Makes quantized tensors. The built-in ones name their schemes in `casts`; your own overrides `quantize_impl`.

    Setting `optimize_for_gemm` stores microscales swizzled, in the order of Blackwell's tensor cores.
    """

    def __init__(self, *, rowwise: bool, columnwise: bool) -> None:
        self.rowwise_usage, self.columnwise_usage = rowwise, columnwise
        self.internal = False  # a hint: the result is a tensor either way
        self.optimize_for_gemm = False

    def casts(self) -> Casts:
        raise NotImplementedError(f"{type(self).__name__} must override quantize_impl()")

    def method(self) -> Method:
        if not (self.rowwise_usage or self.columnwise_usage):
            raise ValueError("rowwise and columnwise are both False; ask for at least one copy")
        return Method(self.casts(), self.rowwise_usage, self.columnwise_usage, self.optimize_for_gemm)

    def treatment(self) -> Treatment:
        """What a `CustomRecipe` gives a layer: schemes if they say it all, else a quantizer to call."""
        overridden = (
            type(self).quantize is not Quantizer.quantize or type(self).quantize_impl is not Quantizer.quantize_impl
        )
        if not overridden and self.method().is_stateless():
            return self.casts()
        both = self.copy()
        both.set_usage(rowwise=True, columnwise=True)
        return both

    def __call__(self, tensor: Tensor) -> Any:
        return self.quantize(tensor)

    def quantize(self, tensor: Tensor, *, out: QuantizedTensor | None = None, dtype: torch.dtype | None = None) -> Any:
        """`dtype` is the one that the result reports, by default the tensor's."""
        if torch.compiler.is_compiling():
            return _outside_graph(self, tensor, out=out, dtype=dtype)
        if not isinstance(tensor, Tensor):
            raise TypeError(f"the input is a {type(tensor).__name__}; pass a tensor")
        if dtype is not None:
            check_float("dtype", dtype)
        if out is not None:
            if dtype not in (None, out.dtype):
                raise ValueError(f"dtype={dtype} differs from out's {out.dtype}; leave it out")
            return self.update_quantized(tensor, out)

        def make(x: Tensor) -> Any:
            result = self.quantize_impl(x)
            if dtype in (None, result.dtype):
                return result
            return result.make_like(result, dtype=dtype) if isinstance(result, QuantizedTensor) else result.to(dtype)

        return StraightThrough.apply(tensor, make) if tensor.requires_grad and torch.is_grad_enabled() else make(tensor)

    def quantize_impl(self, tensor: Tensor) -> Any:
        method = self.method()
        return class_for(method.casts).of(method.apply(as_matrix(tensor)), method, tensor.shape, tensor.dtype)

    def update_quantized(self, src: Tensor, dst: QuantizedTensor, *, noop_flag: Tensor | None = None) -> Any:
        """Quantize `src` into `dst`, unless the one-element tensor `noop_flag` is non-zero. Nothing waits for it."""
        if not isinstance(dst, QuantizedTensor):
            raise TypeError(f"out is a {type(dst).__name__}; make it with this quantizer's make_empty()")
        return dst.fill_from(src, self.method(), noop_flag)

    def make_empty(
        self,
        shape: Sequence[int],
        *,
        dtype: torch.dtype = torch.float32,
        device: Device = None,
        requires_grad: bool = False,
        pin_memory: bool = False,
    ) -> QuantizedTensor:
        check_float("dtype", dtype)
        method = self.method()
        copies = method.empty(
            tuple(shape), dtype, device_or_default("cpu" if pin_memory and device is None else device)
        )
        tensor = class_for(method.casts).of(copies, method, tuple(shape), dtype)
        tensor = tensor._mapped(Tensor.pin_memory, dtype, method) if pin_memory else tensor
        tensor.requires_grad_(requires_grad)
        return tensor

    def set_usage(self, *, rowwise: bool | None = None, columnwise: bool | None = None) -> None:
        self.rowwise_usage = self.rowwise_usage if rowwise is None else rowwise
        self.columnwise_usage = self.columnwise_usage if columnwise is None else columnwise

    def calibrate(self, tensor: Tensor) -> None:
        """Record the tensor's amax without quantizing it. Only delayed scaling keeps one."""
        amax = self.method().amax
        if amax is not None:
            amax.view(1).clamp_min_(reference.amax(as_matrix(tensor.detach())).float())

    def copy(self) -> Any:
        """A shallow copy: scale and amax tensors are shared."""
        return copy.copy(self)


_outside_graph = torch.compiler.disable(Quantizer.quantize, reason="quantized tensors exist in eager mode only")


def _one_float(name: str, tensor: object) -> Tensor:
    if not (isinstance(tensor, Tensor) and tensor.dtype == torch.float32 and tensor.numel() == 1):
        got = f"{tensor.dtype} of shape {tuple(tensor.shape)}" if isinstance(tensor, Tensor) else repr(tensor)
        raise ValueError(f"{name} is {got}; pass a float32 tensor of one element")
    return tensor


@functools.lru_cache(64)
def _cached_casts(*fields: Any, **options: Any) -> Casts:
    return both_ways(Scheme(*fields, **options).checked())


def _casts(dtype: DType, bits: int, *fields: Any, **options: Any) -> Casts:
    """Both copies in one `Scheme`. Attributes may change at any time, so every call of a quantizer asks anew."""
    make = _cached_casts.__wrapped__ if torch.compiler.is_compiling() else _cached_casts  # Dynamo warns of a cache
    return make(element_of(f"fp{bits}_dtype", dtype, bits), *fields, **options)


def _reduction_group(quantizer: "Float8CurrentScalingQuantizer | NVFP4Quantizer") -> ProcessGroup | None:
    if not quantizer.with_amax_reduction:
        return None
    if not torch.distributed.is_initialized():
        raise RuntimeError("with_amax_reduction=True needs torch.distributed.init_process_group() first")
    return quantizer.amax_reduction_group or torch.distributed.group.WORLD


class SchemeQuantizer(Quantizer):
    """Any `ottava.common.formats.Scheme` that needs no state, such as rowwise FP8 or MXFP4."""

    def __init__(self, scheme: Scheme, *, rowwise: bool = True, columnwise: bool = True) -> None:
        super().__init__(rowwise=rowwise, columnwise=columnwise)
        if not (isinstance(scheme, Scheme) and scheme.element in ELEMENTS.values()):
            raise TypeError(f"scheme={scheme!r} must be a Scheme of E4M3, E5M2 or E2M1, from ottava.common.formats")
        if scheme.rule == "delayed":
            raise ValueError("rule='delayed' needs a scale; use Float8Quantizer")
        self.scheme = scheme.checked()

    def casts(self) -> Casts:
        return both_ways(self.scheme)


class Float8Quantizer(Quantizer):
    """Delayed scaling: multiplies by `scale`, and raises `amax` to the tensor's."""

    def __init__(
        self, scale: Tensor, amax: Tensor, fp8_dtype: DType, *, rowwise: bool = True, columnwise: bool = True
    ) -> None:
        super().__init__(rowwise=rowwise, columnwise=columnwise)
        self.scale, self.amax, self.dtype = scale, amax, fp8_dtype
        self.method()

    def casts(self) -> Casts:
        return _casts(self.dtype, 8, TENSOR, "delayed")

    def method(self) -> Method:
        return super().method()._replace(scale=_one_float("scale", self.scale), amax=_one_float("amax", self.amax))


class Float8CurrentScalingQuantizer(Quantizer):
    """One scale, from the tensor's own amax, or with `use_existing_amax` from the `amax` attribute.

    If `scale` and `amax` tensors are given, each call leaves its multiplier and amax in them.
    """

    def __init__(
        self,
        fp8_dtype: DType,
        device: Device,
        *,
        rowwise: bool = True,
        columnwise: bool = True,
        use_existing_amax: bool = False,
        with_amax_reduction: bool = False,
        amax_reduction_group: ProcessGroup | None = None,
        force_pow_2_scales: bool = False,
        amax_epsilon: float = 0.0,
        scale: Tensor | None = None,
        amax: Tensor | None = None,
    ) -> None:
        super().__init__(rowwise=rowwise, columnwise=columnwise)
        self.dtype, self.force_pow_2_scales, self.amax_epsilon = fp8_dtype, force_pow_2_scales, amax_epsilon
        self.with_amax_reduction, self.amax_reduction_group = with_amax_reduction, amax_reduction_group
        if use_existing_amax and amax is None:
            amax = torch.zeros(1, dtype=torch.float32, device=device_or_default(device))
        self.use_existing_amax, self.scale, self.amax = use_existing_amax, scale, amax
        self.casts()

    def casts(self) -> Casts:
        rule: Rule = "pow2" if self.force_pow_2_scales else "fp32"
        return _casts(self.dtype, 8, TENSOR, rule, epsilon=float(self.amax_epsilon), amax_before_rounding=True)

    def method(self) -> Method:
        scale = None if self.scale is None else _one_float("scale", self.scale)
        amax = None if self.amax is None else _one_float("amax", self.amax)
        known = _one_float("amax", amax) if self.use_existing_amax else None
        method = super().method()
        return method._replace(known_amax=known, process_group=_reduction_group(self), scale_out=scale, amax_out=amax)


class Float8BlockQuantizer(Quantizer):
    """One FP32 scale for each 1x128 (dim 1) or 128x128 (dim 2) block."""

    def __init__(
        self,
        fp8_dtype: DType,
        *,
        rowwise: bool,
        columnwise: bool,
        amax_epsilon: float = 0.0,
        force_pow_2_scales: bool = True,
        block_scaling_dim: int = 2,
    ) -> None:
        super().__init__(rowwise=rowwise, columnwise=columnwise)
        self.dtype, self.block_scaling_dim = fp8_dtype, block_scaling_dim
        self.amax_epsilon, self.force_pow_2_scales = amax_epsilon, force_pow_2_scales
        self.casts()

    def casts(self) -> Casts:
        block = fp8_block("block_scaling_dim", self.block_scaling_dim)
        rule = "pow2" if self.force_pow_2_scales else "fp32"
        return _casts(self.dtype, 8, block, rule, epsilon=float(self.amax_epsilon))


class MXFP8Quantizer(Quantizer):
    """One E8M0 scale for each 32 values, or for each 32x32 block."""

    def __init__(
        self, fp8_dtype: DType, *, rowwise: bool = True, columnwise: bool = True, with_2d_quantization: bool = False
    ) -> None:
        super().__init__(rowwise=rowwise, columnwise=columnwise)
        self.dtype, self.with_2d_quantization = fp8_dtype, with_2d_quantization
        self.casts()

    def casts(self) -> Casts:
        return _casts(self.dtype, 8, (32 if self.with_2d_quantization else 1, 32), "e8m0")

    def make_empty(
        self,
        shape: Sequence[int],
        *,
        dtype: torch.dtype = torch.float32,
        device: Device = None,
        requires_grad: bool = False,
        pin_memory: bool = False,
        rowwise_scale_inv: Tensor | None = None,
        columnwise_scale_inv: Tensor | None = None,
    ) -> QuantizedTensor:
        """The scale buffers, if given, are adopted: 2-D uint8 of any pitch, and at least `[M, K/32]` and `[M/32, K]`.

        Quantizing into the result writes those corners and nothing else.
        """
        given = [buffer for buffer in (rowwise_scale_inv, columnwise_scale_inv) if isinstance(buffer, Tensor)]
        device = given[0].device if device is None and given else device
        out = super().make_empty(shape, dtype=dtype, device=device, requires_grad=requires_grad, pin_memory=pin_memory)
        rows, columns = matrix_shape(out.shape)
        out.copies = CastResult(
            _adopt("rowwise", out.copies.rowwise, rowwise_scale_inv, (rows, ceil_div(columns, 32))),
            _adopt("columnwise", out.copies.columnwise, columnwise_scale_inv, (ceil_div(rows, 32), columns)),
        )
        return out


def _adopt(side: str, part: Quantized | None, buffer: Tensor | None, needed: tuple[int, int]) -> Quantized | None:
    """The copy `part`, with its scales in the caller's `buffer`, which must have at least the shape `needed`."""
    if buffer is None:
        return part
    name = f"{side}_scale_inv"
    if part is None or part.swizzled:
        raise ValueError(f"{name} needs a quantizer with {side}=True and without optimize_for_gemm")
    if not isinstance(buffer, Tensor) or buffer.dtype != torch.uint8 or buffer.ndim != 2:
        got = f"{buffer.ndim}-D {buffer.dtype}" if isinstance(buffer, Tensor) else f"a {type(buffer).__name__}"
        raise ValueError(f"{name} is {got}; pass a 2-D torch.uint8 tensor")
    if buffer.device != part.data.device:
        raise ValueError(f"{name} is on {buffer.device} but the tensor is on {part.data.device}; move it there")
    if buffer.shape[0] < needed[0] or buffer.shape[1] < needed[1]:
        raise ValueError(f"{name} has shape {tuple(buffer.shape)}, which is too small; it needs at least {needed}")
    reach = 1
    for stride, size in sorted(zip(buffer.stride(), needed)):
        if size > 1 and stride < reach:
            raise ValueError(f"{name} has strides {buffer.stride()}, so its scales would overlap; use a wider pitch")
        reach = stride * size if size > 1 else reach
    scale = buffer.view(part.scale.dtype)
    return part._replace(scale=scale if side == "rowwise" else scale.T)


class NVFP4Quantizer(Quantizer):
    """E2M1 values, an E4M3 scale for each 16 (or 16x16), and one amax for each copy, or for each of its rows."""

    scale_dtype = property(lambda self: DType.kFloat8E4M3)
    # The defaults, for quantizers that were pickled without these attributes.
    row_scaled_nvfp4, nvfp4_use_4over6, nvfp4_e4m3_max, nvfp4_4over6_err_mode = False, False, 0, "MAE"

    def __init__(
        self,
        fp4_dtype: DType = DType.kFloat4E2M1,
        rowwise: bool = True,
        columnwise: bool = True,
        with_amax_reduction: bool = False,
        amax_reduction_group: ProcessGroup | None = None,
        with_rht: bool = False,
        with_post_rht_amax: bool = False,
        with_2d_quantization: bool = False,
        stochastic_rounding: bool = False,
        row_scaled_nvfp4: bool = False,
        nvfp4_use_4over6: bool = False,
        nvfp4_e4m3_max: int = 0,
        nvfp4_4over6_err_mode: str = "MAE",
        with_random_sign_mask: bool = True,
        *,
        scale_dtype: Any = DType.kFloat8E4M3,
    ) -> None:
        """An `nvfp4_e4m3_max` of 0 means 448."""
        if isinstance(rowwise, DType | torch.dtype):  # where Transformer Engine 2.21 has `scale_dtype`
            raise TypeError(f"rowwise={rowwise!r} must be a bool; pass scale_dtype, and what follows it, by keyword")
        if TE_DType.get(scale_dtype, scale_dtype) != DType.kFloat8E4M3:
            raise ValueError(f"scale_dtype={scale_dtype!r} must be DType.kFloat8E4M3")
        super().__init__(rowwise=rowwise, columnwise=columnwise)
        self.row_scaled_nvfp4, self.nvfp4_use_4over6 = row_scaled_nvfp4, nvfp4_use_4over6
        self.nvfp4_e4m3_max, self.nvfp4_4over6_err_mode = nvfp4_e4m3_max, nvfp4_4over6_err_mode
        self.dtype, self.with_2d_quantization = fp4_dtype, with_2d_quantization
        self.with_rht, self.with_post_rht_amax = with_rht, with_post_rht_amax
        self.stochastic_rounding, self.with_random_sign_mask = stochastic_rounding, with_random_sign_mask
        self.with_amax_reduction, self.amax_reduction_group = with_amax_reduction, amax_reduction_group
        self.casts()

    def casts(self) -> Casts:
        if self.with_rht and not self.with_post_rht_amax:
            raise NotImplementedError("with_rht=True takes its amax after the transform; pass with_post_rht_amax=True")
        signs = (HADAMARD_SIGNS if self.with_random_sign_mask else 0) if self.with_rht else None
        block = 16 if self.with_2d_quantization else 1, 16
        if self.row_scaled_nvfp4 and self.with_amax_reduction:
            raise ValueError("row_scaled_nvfp4=True has no amax that ranks could share; pass with_amax_reduction=False")
        mode = error_mode(self.nvfp4_4over6_err_mode)
        return _casts(
            self.dtype,
            4,
            block,
            "e4m3",
            hadamard=signs,
            stochastic=bool(self.stochastic_rounding),
            amax_before_rounding=not self.with_rht,
            four_over_six=mode if self.nvfp4_use_4over6 else None,
            factor_max=float(self.nvfp4_e4m3_max or 448),
            row_scaled=bool(self.row_scaled_nvfp4),
        )

    def method(self) -> Method:
        return super().method()._replace(process_group=_reduction_group(self))


class IdentityQuantizer(Quantizer):
    """Keeps high precision: the result is an ordinary tensor, in `dtype` if that is given."""

    def __init__(self, *, dtype: torch.dtype | None = None, rowwise: bool = True, columnwise: bool = True) -> None:
        super().__init__(rowwise=rowwise, columnwise=columnwise)
        if dtype is not None:
            check_float("dtype", dtype)
        self.dtype = dtype

    def casts(self) -> Casts:
        return Casts()

    def treatment(self) -> Treatment:
        return Casts() if self.dtype is None else self

    def quantize_impl(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.dtype or tensor.dtype)


class HybridQuantizer(Quantizer):
    """The rowwise copy of one stateless quantizer, with the columnwise copy of another."""

    def __init__(
        self, *, rowwise_quantizer: Quantizer, columnwise_quantizer: Quantizer, columnwise_source: str = "original"
    ) -> None:
        super().__init__(rowwise=True, columnwise=True)
        check_choice("columnwise_source", columnwise_source, ("original", "rowwise_dequantized"))
        self.rowwise_quantizer, self.columnwise_quantizer = rowwise_quantizer, columnwise_quantizer
        self.columnwise_source = columnwise_source
        self.casts()

    def casts(self) -> Casts:
        rowwise, columnwise = self.rowwise_quantizer.treatment(), self.columnwise_quantizer.treatment()
        if not (isinstance(rowwise, Casts) and isinstance(columnwise, Casts)):
            raise ValueError("HybridQuantizer needs two built-in quantizers without state, dtype or amax reduction")
        return Casts(rowwise.rowwise, columnwise.columnwise, self.columnwise_source == "rowwise_dequantized")
