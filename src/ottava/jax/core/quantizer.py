"""Quantizers: a plan's schemes for one tensor, together with the arrays that its casts need."""

import functools
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
from jax import Array, lax

from ottava.common.formats import TENSOR, Casts, Scheme
from ottava.common.plan import HIGH_PRECISION, Accumulation, Delay
from ottava.common.recipe import Recipe
from ottava.jax.core import cast
from ottava.jax.core.cast import STATIC, Quantized
from ottava.jax.core.checks import check_float
from ottava.jax.core.delayed import Scales
from ottava.jax.core.exact import widened
from ottava.jax.core.matrix import Matrix, swapped

Operand = Array | Quantized


class Copies(NamedTuple):
    """A matrix `x` as GEMM operands: `rowwise` stands for `x`, and `columnwise` for `x.T`."""

    rowwise: Operand
    columnwise: Operand
    advanced: "Quantizer"  # with the state for the next step


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Quantizer:
    """How one tensor is quantized. Under delayed scaling, its gradient is the quantizer for the next step."""

    casts: Casts = field(default=Casts(), metadata=STATIC)
    delay: Delay | None = field(default=None, metadata=STATIC)
    state: Scales | None = None
    key: Array | None = None  # of stochastic rounding; without one, the seed is a checksum of the tensor

    @property
    def schemes(self) -> tuple[Scheme, ...]:
        return tuple(scheme for scheme in self.casts[:2] if scheme)

    @property
    def symmetric(self) -> Scheme | None:
        """The scheme, if the columnwise copy is the transposed rowwise one."""
        first, second, chained = self.casts
        if first is None or first != second or chained:
            return None
        return first if first.block == TENSOR and first.hadamard is None and not first.stochastic else None

    @property
    def multiplier(self) -> Array | None:
        if self.state is None or self.delay is None or not self.schemes:
            return None
        return self.state.settled(self.delay, self.schemes[0].element).scale

    def quantize(self, x: Array) -> Quantized:
        """Codes and scales, with blocks along the last axis. They have no gradient, and leave the state as it is."""
        x = self._checked(x)
        return self._copy(_whole(x), 0, x.dtype)

    def __call__(self, x: Array) -> Array:
        """`x`, quantized and decoded again. Its gradient passes straight through."""
        return x if self.casts.rowwise is None else _round_trip(self, self._checked(x))

    def treatment(self) -> Casts:
        """What it means as the answer of a `CustomRecipe`'s factory."""
        if self.state is not None:
            raise ValueError("qfactory returned a quantizer with delayed state; return a DelayedScalingRequest")
        return self.casts

    def copies(self, x: Matrix, dtype: Any) -> Copies:
        """Both operands; XLA drops one that goes unused. Those left in high precision have `dtype`."""
        if x.copies is not None:
            return Copies(*x.copies, self._advanced(x))
        if self.symmetric is not None:
            stored = x.T if x.transposed else x  # XLA would transpose in FP32 before a cast, and not the codes after it
            codes = self._copy(stored, 0, dtype)
            rows = stored.values.shape[x.stack : -stored.columns]
            pair = codes, replace(codes, data=swapped(codes.data, stored.rows, stored.columns), columns=rows)
            return Copies(pair[x.transposed], pair[not x.transposed], self._advanced(stored))
        rowwise = self._copy(x, 0, dtype)
        if isinstance(rowwise, Quantized) and self.casts.chained:
            x = x._replace(values=rowwise.dequantize(dtype), dtype=dtype, activated=False, twin=None)
        return Copies(rowwise, self._copy(x.T, 1, dtype), self._advanced(x))

    def _checked(self, x: Array) -> Array:
        if self.casts.rowwise is None:
            raise ValueError("this quantizer keeps high precision; take one from QuantizerSet.create(recipe)")
        return check_float("x", x)

    def _copy(self, x: Matrix, side: int, dtype: Any) -> Any:
        scheme = self.casts[:2][side]
        if scheme is None:
            return x.values.astype(dtype)
        x = x._replace(values=undifferentiated(x.values))
        return cast.quantize(x, scheme, self.multiplier, self._seeds(x)[side] if scheme.stochastic else None)

    def _seeds(self, x: Matrix) -> Array:
        if self.key is not None:
            return jax.random.bits(self.key, (2,), jnp.uint32)
        checksum = lax.bitcast_convert_type(widened(x.values), jnp.uint32).sum(dtype=jnp.uint32)
        return jnp.stack((checksum, ~checksum))

    def _advanced(self, x: Matrix) -> "Quantizer":
        scheme = self.casts.rowwise or self.casts.columnwise
        if self.state is None or self.delay is None or scheme is None:
            return replace(self, key=None)
        peak = widened(cast.amax(x.measured, x.rows + x.columns))
        peak = peak if x.groups is None else x.groups.largest(peak)
        return replace(self, state=self.state.advanced(peak, self.delay, scheme.element), key=None)


def _whole(x: Array) -> Matrix:
    return Matrix(x, x.ndim - 1, 1, x.dtype)


@jax.custom_jvp
def _undifferentiated(x: Array) -> Array:
    """JAX would otherwise cast tangents to FP8, unscaled."""
    return x


@_undifferentiated.defjvp
def _refuse(primals: Any, tangents: Any) -> NoReturn:
    raise TypeError(
        "codes have no gradient, nor quantized layers a second one; quantizer(x) passes a first one through"
    )


undifferentiated = jax.jit(_undifferentiated)  # bare, it fails on NumPy arrays under `vmap`


@jax.custom_vjp
def _round_trip(quantizer: Quantizer, x: Array) -> Array:
    return quantizer._copy(_whole(x), 0, x.dtype).dequantize(x.dtype)


_round_trip.defvjp(
    lambda quantizer, x: (_round_trip(quantizer, x), quantizer._advanced(_whole(x))), lambda new, grad: (new, grad)
)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class QuantizerSet:
    """The quantizers of one linear layer. The default keeps high precision throughout."""

    x: Quantizer = Quantizer()
    kernel: Quantizer = Quantizer()
    dgrad: Quantizer = Quantizer()
    promote: Accumulation = field(default=HIGH_PRECISION.promote, metadata=STATIC)
    checkpoint_name: str | None = field(default=None, metadata=STATIC)  # of the copies that backward needs

    @classmethod
    def create(cls, recipe: Recipe | None, n_groups: int | None = None, key: Array | None = None) -> "QuantizerSet":
        """Fresh quantizers for `recipe`. `n_groups` counts the experts of a `grouped_dense`."""
        if recipe is not None and not isinstance(recipe, Recipe):
            raise TypeError(f"recipe={recipe!r} must be None or an instance, such as Float8CurrentScaling()")
        plan = HIGH_PRECISION if recipe is None else recipe.plan()
        keys = [None] * 3 if key is None else jax.random.split(key, 3)
        fresh = functools.partial(_fresh, plan.delay, n_groups)
        x, kernel, dgrad = map(fresh, (plan.input, plan.weight, plan.grad_output), keys)
        return cls(x, kernel, dgrad, plan.promote)

    @property
    def quantizers(self) -> tuple[Quantizer, Quantizer, Quantizer]:
        return self.x, self.kernel, self.dgrad

    @property
    def schemes(self) -> list[Scheme]:
        return [scheme for quantizer in self.quantizers for scheme in quantizer.schemes]


def _fresh(delay: Delay | None, experts: int | None, treatment: Any, key: Array | None) -> Quantizer:
    if not isinstance(treatment, Casts):
        raise NotImplementedError(f"qfactory gave {treatment!r}, which runs its own code; return a JAX Quantizer")
    schemes = [scheme for scheme in treatment[:2] if scheme]
    key = key if any(scheme.stochastic for scheme in schemes) else None
    if delay is None or all(scheme.rule != "delayed" for scheme in schemes):
        return Quantizer(treatment, key=key)
    return Quantizer(treatment, delay, Scales.initial(delay, experts), key)
