"""Activations. Each only names an `Activation`, which the casts of a neighbouring linear can compute on the way."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from ottava.common.formats import E4M3, TENSOR, Casts, Scheme
from ottava.common.functions import ACTIVATIONS, Activation
from ottava.kernels.operands import (
    Activated,
    ActivationGrad,
    CastResult,
    Grouped,
    Groups,
    Quantized,
    Request,
    ScaleInputs,
)
from ottava.pytorch.functional import cast
from ottava.pytorch.ops.op import BasicOperation, begin_call
from ottava.pytorch.runtime import internals, tree
from ottava.pytorch.runtime.checks import check_sizes, compute_dtype
from ottava.pytorch.runtime.tape import Taped
from ottava.pytorch.tensor.quantized import as_matrix, as_quantized, dequantized

_CACHED = Scheme(E4M3, TENSOR, "fp32", keep_nonfinite=True)  # for `cache_quantized_input`


@Taped
def _activated(activation: Activation, x: Tensor, factors: Tensor | None) -> Tensor:
    """`activation(x)`, times each row's factor. It runs as one group, since only the grouped cast applies factors."""
    return cast.materialize(Grouped(Activated(x, activation), Groups(None, 1, x.shape[0]), factors))


@Taped
def _gradients(job: tuple[Activation, bool], x: Tensor, factors: Tensor | None, grad: Tensor) -> CastResult:
    """The gradient of `x` as `plain`, and if the job wants it that of `factors` as `factor_grad`."""
    activation, wants_factors = job
    source = Grouped(ActivationGrad(x, grad, activation), Groups(None, 1, x.shape[0]), factors)
    return cast.cast(source, Request(plain=True, factor_grad=wants_factors), ScaleInputs())


class _Activate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, factors: Tensor | None, activation: Activation, caches_fp8: bool) -> Tensor:
        matrix = as_matrix(x)
        y = _activated(activation, matrix, factors)
        kept = (
            cast.cast(matrix, Request(_CACHED), cast.measure(matrix, _CACHED, None)).rowwise if caches_fp8 else matrix
        )
        tree.save(ctx, (kept, factors, activation))
        ctx.shape, ctx.dtype = x.shape, x.dtype
        return internals.unflatten_rows(y, x.shape)

    @staticmethod
    @internals.materializing
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, factors, activation = tree.load(ctx)
        x = cast.dequantize(x, ctx.shape[-1], ctx.dtype) if isinstance(x, Quantized) else x
        grads = _gradients((activation, ctx.needs_input_grad[1]), x, factors, as_matrix(grad))
        assert grads.plain is not None
        return grads.plain.view(ctx.shape), grads.factor_grad, None, None


@torch.compiler.allow_in_graph
def _activate(x: Tensor, factors: Tensor | None, activation: Activation, caches_fp8: bool) -> Tensor:
    return _Activate.apply(x, factors, activation, caches_fp8)


def row_factors(name: str, factors: object, x: Tensor) -> Tensor:
    """`factors`, checked to hold one number for each row of `x`, as a contiguous vector. `name` is for errors."""
    rows = x.numel() // x.shape[-1]
    if not isinstance(factors, Tensor) or not factors.is_floating_point():
        raise TypeError(f"{name} is {getattr(factors, 'dtype', type(factors).__name__)}; pass a floating-point tensor")
    if factors.numel() != rows or factors.device != x.device:
        found = f"has shape {tuple(factors.shape)} on {factors.device}"
        raise ValueError(f"{name} {found}; pass one value for each of the {rows} rows, on {x.device}")
    return (factors if factors.ndim == 1 else factors.reshape(rows)).contiguous()


class ActivationOperation(BasicOperation):
    """The base of all activations. With `cache_quantized_input`, the input is saved for backward in FP8."""

    _built_from: ClassVar[tuple[str, ...]] = ("glu_interleave_size",)
    _runs_by_pass = True
    activation: Activation
    activation_recompute_in_mlp = False

    def __init__(self, *, cache_quantized_input: bool = False) -> None:
        super().__init__()
        self.cache_quantized_input = cache_quantized_input

    def _interleave(self, size: int | None) -> None:
        if size is not None:
            check_sizes(glu_interleave_size=size)
        self.glu_interleave_size, self.activation = size, self.activation._replace(interleave=size or 0)

    def _width_after(self, width: int) -> int | None:
        """The output's width, or None if an input cannot have this one."""
        if not self.activation.gated:
            return width
        return None if width % (2 * (self.activation.interleave or 1)) else width // 2

    def _checked(self, input: Tensor) -> Tensor:
        """`input`, in the dtype in which the activation runs."""
        width = input.shape[-1] if isinstance(input, Tensor) and input.ndim else 1
        dtype = compute_dtype(input, (width,), ())
        if not self._width_after(width):
            wanted = f"pairs of {self.activation.interleave or 1}" if self.activation.gated else "at least 1"
            raise ValueError(f"the input has {width} columns; {type(self).__name__} needs {wanted}")
        return input.to(dtype)

    def forward(self, input: Tensor, *scales: Tensor) -> Tensor:
        begin_call(self, len(scales))
        x = self._checked(input)
        factors = row_factors("scales", scales[0], x) if scales else None
        return _activate(x, factors, self.activation, self.cache_quantized_input)

    def op_forward(self, ctx: Any, input_: Tensor, *, prev_op_grad_output_quantizer: Any = None, **_: Any) -> Tensor:
        x = self._checked(input_)
        matrix = as_matrix(x)
        caches_fp8 = self.cache_quantized_input and ctx.requires_grad
        ctx.save_for_backward(as_quantized(matrix, Casts(_CACHED), None, x.shape) if caches_fp8 else x)
        ctx.dtype, ctx.prev_op_grad_output_quantizer = x.dtype, prev_op_grad_output_quantizer
        return internals.unflatten_rows(_activated(self.activation, matrix, None), x.shape)

    def op_backward(self, ctx: Any, grad_output: Tensor) -> Any:
        (x,) = ctx.saved_tensors
        matrix = as_matrix(dequantized(x).to(ctx.dtype))
        grad = dequantized(grad_output).to(ctx.dtype).reshape(len(matrix), x.shape[-1] // (1 + self.activation.gated))
        grad_input = _gradients((self.activation, False), matrix, None, as_matrix(grad)).plain
        assert grad_input is not None
        return grad_input.view(x.shape), ()


class GELU(ActivationOperation):
    activation = ACTIVATIONS["gelu"]


class QGELU(ActivationOperation):
    activation = ACTIVATIONS["qgelu"]


class ReLU(ActivationOperation):
    activation = ACTIVATIONS["relu"]


class SReLU(ActivationOperation):
    activation = ACTIVATIONS["srelu"]


class SiLU(ActivationOperation):
    activation = ACTIVATIONS["silu"]


class GLU(ActivationOperation):
    activation = ACTIVATIONS["glu"]


class GEGLU(ActivationOperation):
    activation = ACTIVATIONS["geglu"]


class QGEGLU(ActivationOperation):
    activation = ACTIVATIONS["qgeglu"]


class ReGLU(ActivationOperation):
    activation = ACTIVATIONS["reglu"]


class SReGLU(ActivationOperation):
    activation = ACTIVATIONS["sreglu"]


class SwiGLU(ActivationOperation):
    """With `glu_interleave_size`, the gate and the linear half alternate in runs of that many columns."""

    activation = ACTIVATIONS["swiglu"]

    def __init__(self, *, cache_quantized_input: bool = False, glu_interleave_size: int | None = None) -> None:
        super().__init__(cache_quantized_input=cache_quantized_input)
        self._interleave(glu_interleave_size)


class _Clamped(ActivationOperation):
    """Adds the settings of a clamp to the gated activation that follows it among a class's bases."""

    _built_from = ("limit", "alpha", "glu_linear_offset")

    def __init__(
        self, *args: Any, limit: float = 7.0, alpha: float = 1.702, glu_linear_offset: float = 1.0, **options: Any
    ) -> None:
        super().__init__(*args, **options)
        self.limit, self.alpha, self.glu_linear_offset = limit, alpha, glu_linear_offset
        offset = float(glu_linear_offset)
        self.activation = self.activation._replace(limit=float(limit), alpha=float(alpha), offset=offset)


class _Capped(ActivationOperation):
    """Likewise, the two caps of SiTU."""

    _built_from = ("beta1", "beta2")

    def __init__(self, *args: Any, beta1: float = 4.0, beta2: float = 25.0, **options: Any) -> None:
        super().__init__(*args, **options)
        self.beta1, self.beta2 = _positive("beta1", beta1), _positive("beta2", beta2)
        self.activation = self.activation._replace(function="situ", cap=self.beta1, up_cap=self.beta2)


class ClampedSwiGLU(_Clamped, SwiGLU):
    """`a * sigmoid(alpha * a) * (u + glu_linear_offset)`, with `a` at most `limit`, and `u` within it either way."""


class SiTUGLU(_Capped, SwiGLU):
    """`beta1 * tanh(a / beta1) * sigmoid(a) * beta2 * tanh(u / beta2)`."""


class ScaledActivation(ActivationOperation):
    """An activation whose output is multiplied by an extra input, which has one value for each row.

    With `activation_recompute_in_mlp`, a fused expert MLP computes the activation again in backward, to save memory.
    """

    num_extra_inputs = 1
    _runs_by_pass = False

    def __init__(self, *, activation_recompute_in_mlp: bool = False) -> None:
        super().__init__()
        self.activation_recompute_in_mlp = activation_recompute_in_mlp


class ScaledSwiGLU(ScaledActivation):
    activation = ACTIVATIONS["swiglu"]

    def __init__(self, glu_interleave_size: int | None = None, *, activation_recompute_in_mlp: bool = False) -> None:
        super().__init__(activation_recompute_in_mlp=activation_recompute_in_mlp)
        self._interleave(glu_interleave_size)


class ScaledClampedQGeGLU(_Clamped, ScaledSwiGLU):
    """`ClampedSwiGLU`, scaled."""


class ScaledSiTUGLU(_Capped, ScaledSwiGLU):
    """`SiTUGLU`, scaled."""


class ScaledSReLU(ScaledActivation):
    activation = ACTIVATIONS["srelu"]


class ScaledTanhSReLU(ScaledActivation):
    """`(c * tanh(relu(x) / c))^2`, where c is `tanh_clamp_scale`."""

    _built_from = ("tanh_clamp_scale",)

    def __init__(self, *, tanh_clamp_scale: float, activation_recompute_in_mlp: bool = False) -> None:
        super().__init__(activation_recompute_in_mlp=activation_recompute_in_mlp)
        self.tanh_clamp_scale = _positive("tanh_clamp_scale", tanh_clamp_scale)
        self.activation = Activation("tanh_srelu", cap=self.tanh_clamp_scale)


def _positive(name: str, value: float) -> float:
    if not 0 < value < float("inf"):
        raise ValueError(f"{name}={value!r} must be positive and finite")
    return float(value)
