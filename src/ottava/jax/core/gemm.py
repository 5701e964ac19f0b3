"""`a @ b.T`, where each operand is an array or a quantized copy."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ottava.common.dispatch import Backend, Dispatcher
from ottava.common.formats import E5M2, Scheme
from ottava.common.hardware import Hardware
from ottava.jax.core import device
from ottava.jax.core.cast import Quantized
from ottava.jax.core.matrix import merged
from ottava.jax.core.quantizer import Operand


class _Problem(NamedTuple):
    a: Scheme | str
    b: Scheme | str
    dtype: str

    @property
    def schemes(self) -> list[Scheme]:
        return [operand for operand in (self.a, self.b) if isinstance(operand, Scheme)]

    def __str__(self) -> str:
        return f"{self.a} x {self.b} -> {self.dtype}"


class _Factors(NamedTuple):
    """What a backend hands to XLA's dot. The product still lacks the operands' outer scales."""

    a: Array
    b: Array
    dtype: Any
    precision: lax.Precision | None = None


class Product(NamedTuple):
    """A GEMM's result before its scale and bias, which whatever reads it can apply on the way."""

    values: Array
    scale: Array | None = None
    bias: Array | None = None

    def result(self, dtype: Any) -> Array:
        """XLA folds one scale into an FP32 GEMM, and otherwise fuses this into the reader."""
        result = self.values if self.scale is None else self.values.astype(jnp.float32) * self.scale
        return (result if self.bias is None else result + self.bias).astype(dtype)

    def compact(self, dtype: Any) -> "Product":
        """With values of `dtype`, and at most one scale."""
        lazy = self.values.dtype == dtype and (self.scale is None or self.scale.ndim == 0)
        return self if lazy else Product(self.result(dtype))


def gemm(
    a: Operand, b: Operand, axes: int, dtype: Any, promote: bool, bias: Array | None = None, stacked: bool = False
) -> Product:
    """`a @ b.T + bias`, contracting what were the last `axes` axes of each. If `stacked`, pair by pair along axis 0."""
    factors, axes = _factors(a, b, axes, dtype, promote)
    contracted: Any = tuple(tuple(range(x.ndim - axes, x.ndim)) for x in factors[:2])
    batch = (0,) * stacked
    product = lax.dot_general(factors.a, factors.b, (contracted, (batch, batch)), factors.precision, factors.dtype)
    first, second = _outer_scale(a), _outer_scale(b)
    first = first.reshape(first.shape + (1,) * (factors.b.ndim - axes - stacked))
    scale = first * (second[:, None] if stacked and second.ndim else second)
    return Product(product, scale.reshape(()) if scale.size == 1 else scale, bias)


def _outer_scale(operand: Operand) -> Array:
    """Shaped to broadcast against the operand's rows."""
    if not isinstance(operand, Quantized) or (scale := operand.outer_scale) is None:
        return jnp.ones((), jnp.float32)
    return scale.reshape(scale.shape[: scale.ndim - operand.axes])


def _factors(a: Operand, b: Operand, axes: int, dtype: Any, promote: bool) -> tuple[_Factors, int]:
    """Also how many axes they contract. Where a cast merged or padded those of one, both get one axis."""
    first, second = (x.scheme if isinstance(x, Quantized) else x.dtype.name for x in (a, b))
    backend = _gemm.choose(_Problem(first, second, jnp.dtype(dtype).name), device.hardware())
    factors: _Factors = backend.run(a, b, dtype, promote)
    counts = [x.axes if isinstance(x, Quantized) else axes for x in (a, b)]
    if factors.a.shape[-counts[0] :] == factors.b.shape[-counts[1] :]:
        return factors, counts[0]
    x, y = merged(factors.a, counts[0]), merged(factors.b, counts[1])
    width = min(x.shape[-1], y.shape[-1])  # whatever lies beyond is padding
    return factors._replace(a=x[..., :width], b=y[..., :width]), 1


def _product_dtype(dtype: Any) -> Any:
    """BF16 has the range to hold a product that is not yet scaled; FP16 has not."""
    return jnp.bfloat16 if dtype == jnp.bfloat16 else jnp.float32


def _plain(a: Array, b: Array, dtype: Any, promote: bool) -> _Factors:
    return _Factors(a, b, jnp.promote_types(a.dtype, dtype))


def _fp8(a: Quantized, b: Quantized, dtype: Any, promote: bool) -> _Factors:
    """XLA reads the default precision as cuBLASLt's fast accumulation."""
    return _Factors(a.data, b.data, _product_dtype(dtype), lax.Precision.HIGHEST if promote else lax.Precision.DEFAULT)


def _decoded(a: Quantized, b: Quantized, dtype: Any, promote: bool) -> _Factors:
    return _Factors(a.decoded().astype(jnp.bfloat16), b.decoded().astype(jnp.bfloat16), _product_dtype(dtype))


def _reference(a: Operand, b: Operand, dtype: Any, promote: bool) -> _Factors:
    x, y = (m.decoded() if isinstance(m, Quantized) else m.astype(jnp.float32) for m in (a, b))
    return _Factors(x, y, jnp.float32, lax.Precision.HIGHEST)


def _fp8_declines(problem: _Problem, hardware: Hardware) -> str | None:
    if hardware.kind != "cuda" or not hardware.has_fp8:
        return "needs an NVIDIA GPU of SM89 or newer"
    if len(problem.schemes) < 2:
        return "needs two quantized operands"
    if any(scheme.block[1] for scheme in problem.schemes):
        return "applies no block scales"
    return "refuses two E5M2 operands" if all(scheme.element == E5M2 for scheme in problem.schemes) else None


def _decoded_declines(problem: _Problem, hardware: Hardware) -> str | None:
    if len(problem.schemes) < 2:
        return "needs two quantized operands"
    inexact = any(scheme.rule == "fp32" and scheme.block[1] for scheme in problem.schemes)
    return "cannot hold codes times FP32 block scales in BF16" if inexact else None


def _decoded_yields(problem: _Problem, hardware: Hardware) -> str | None:
    return "gains nothing on the CPU" if hardware.kind == "cpu" else None


_gemm = Dispatcher(
    "gemm",
    [
        Backend("xla", _plain, lambda problem, hardware: "takes no quantized operands" if problem.schemes else None),
        Backend("xla-fp8", _fp8, _fp8_declines),
        Backend("decoded", _decoded, _decoded_declines, emulated=True, yields=_decoded_yields),
        Backend("reference", _reference, emulated=True),
    ],
)
