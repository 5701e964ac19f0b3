"""`a @ b.T`, where each operand is an array or a quantized copy."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from ottava.common.dispatch import Backend, Dispatcher
from ottava.common.formats import E5M2, Scheme
from ottava.common.hardware import Hardware
from ottava.jax.core import device, ragged
from ottava.jax.core.cast import Quantized
from ottava.jax.core.matrix import Groups, merged
from ottava.jax.core.quantizer import Operand

RESULT_NAME = "te_gemm"  # for the policies of `jax.checkpoint`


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


def gemm(a: Operand, b: Operand, axes: int, dtype: Any, promote: bool, bias: Array | None = None) -> Product:
    """`a @ b.T + bias`, contracting what were the last `axes` axes of each."""
    factors, axes = _factors(a, b, axes, dtype, promote)
    contracted: Any = tuple(tuple(range(x.ndim - axes, x.ndim)) for x in factors[:2])
    product = lax.dot_general(factors.a, factors.b, (contracted, ((), ())), factors.precision, factors.dtype)
    first, second = _outer_scale(a), _outer_scale(b)
    return _product(product, first.reshape(first.shape + (1,) * (factors.b.ndim - axes)) * second, bias)


def gemm_by_tile(
    a: Operand, b: Operand, groups: Groups, dtype: Any, promote: bool, bias: Array | None = None, flipped: bool = False
) -> Product:
    """Each tile of `a[tiles, tokens, k]` times its expert's `b[experts, n, k].T`, plus its `bias[experts, n]`.

    A `flipped` operand is a transposed view. The GEMM gets the original, or XLA would copy the view for its loop.
    """
    factors = _factors(a, b, 1, dtype, promote)[0]
    job, (tiles, tokens, _) = ragged.Job(groups.layout, factors.dtype, factors.precision), factors.a.shape
    axis, weights = (1, factors.b.mT) if flipped else (2, factors.b)
    product = ragged.product(job, axis, lax.collapse(factors.a, 0, 2), weights, groups.counts * tokens)
    first, second = _outer_scale(a), _outer_scale(b)
    scale = first[..., None] * (groups.spread(second)[:, None] if second.ndim else second)
    return _product(product.reshape(tiles, tokens, -1), scale, None if bias is None else groups.spread(bias)[:, None])


def gemm_by_expert(a: Operand, b: Operand, groups: Groups, dtype: Any, promote: bool) -> Product:
    """`[experts, k, n]`: the sum of `a[tiles, k, tokens] @ b[tiles, n, tokens].T` over each expert's tiles."""
    factors = _factors(a, b, 1, dtype, promote)[0]
    job, sizes = ragged.Job(groups.layout, factors.dtype, factors.precision), groups.counts * factors.a.shape[2]
    product = ragged.outer_product(job, lax.collapse(factors.a.mT, 0, 2), lax.collapse(factors.b.mT, 0, 2), sizes)
    first, second = (groups.shared(scale) if scale.ndim else scale for scale in map(_outer_scale, (a, b)))
    return _product(product, first[..., None] * (second[:, None] if second.ndim else second), None)


def _product(values: Array, scale: Array, bias: Array | None) -> Product:
    return Product(checkpoint_name(values, RESULT_NAME), scale.reshape(()) if scale.size == 1 else scale, bias)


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
