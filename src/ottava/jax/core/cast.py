"""The numerics of quantization. Codes and scales are those of the PyTorch side, bit for bit."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from ottava.common.formats import E2M1, E4M3, E5M2, ROW, Element, Scheme
from ottava.jax.core.exact import F32_MAX, bits, divide, from_bits, mix, widened
from ottava.jax.core.matrix import Matrix, in_runs, merged

CODE_DTYPES = {E4M3: jnp.float8_e4m3fn, E5M2: jnp.float8_e5m2, E2M1: jnp.float4_e2m1fn}
NVFP4_MAX = E4M3.max * E2M1.max
STATIC = {"static": True}  # marks a field as part of a pytree's structure


def run_length(scheme: Scheme) -> int:
    """How many neighbouring columns are quantized together."""
    return max(scheme.block[1], 1 if scheme.hadamard is None else 16)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Quantized:
    """One quantized copy of a matrix: codes in their real dtype, zero-padded to whole blocks, and their scales.

    `scale[..., i, j]` belongs to row i and block j; a 2-D block repeats its scale for each row. A scale for a whole
    row or tensor broadcasts against `data`.
    """

    data: Array
    scale: Array
    amax: Array | None  # NVFP4's second level
    scheme: Scheme = dataclasses.field(metadata=STATIC)
    columns: tuple[int, ...] = dataclasses.field(metadata=STATIC)  # their shape before the cast

    @property
    def axes(self) -> int:
        """How many axes the columns of `data` have: they were merged if a block would straddle two."""
        return 1 if self.columns[-1] % run_length(self.scheme) else len(self.columns)

    @property
    def outer_scale(self) -> Array | None:
        """The factor that is the same all along a row, so that a GEMM can apply it to its result."""
        if self.amax is not None:
            return self.amax * (1 / NVFP4_MAX)
        return None if self.scheme.block[1] else self.scale

    def decoded(self) -> Array:
        """FP32 values that lack only the outer scale. They are still padded and Hadamard-transformed."""
        if not self.scheme.block[1]:
            return widened(self.data)
        return merged(in_runs(widened(self.data), self.scheme.block[1]) * widened(self.scale)[..., None], 2)

    def dequantize(self, dtype: DTypeLike = jnp.float32) -> Array:
        outer, values = self.outer_scale, self.decoded()
        values = values if outer is None else values * outer
        if self.scheme.hadamard is not None:
            values = _times(values, _hadamard_matrix(self.scheme.hadamard).T)
        if self.axes == 1:
            values = values[..., : math.prod(self.columns)].reshape(*values.shape[:-1], *self.columns)
        return values.astype(dtype)


def amax(x: Array, axes: int) -> Array:
    """Over the last `axes` axes, which stay. It skips NaN and keeps Inf."""
    return magnitudes(x).max(tuple(range(x.ndim - axes, x.ndim)), keepdims=True, initial=0)


def magnitudes(x: Array) -> Array:
    return jnp.where(jnp.abs(x) > 0, jnp.abs(x), 0)


def quantize(matrix: Matrix, scheme: Scheme, scale: Array | None = None, seed: Array | None = None) -> Quantized:
    """`scale` is the multiplier of delayed scaling, one for each stacked matrix. `seed` drives stochastic rounding."""
    if scheme.four_over_six or scheme.row_scaled:
        raise NotImplementedError(
            f"JAX has no cast to {scheme}; leave nvfp4_4over6='none' and row_scaled_activation=False"
        )
    columns = matrix.values.shape[-matrix.columns :]
    if columns[-1] % run_length(scheme):
        matrix = matrix.mapped(lambda x: merged(x, matrix.columns))._replace(columns=1)
    x, total = widened(matrix.values, None if scheme.rule == "delayed" else matrix.dtype), None
    if scheme.hadamard is not None:
        x = _transformed(x, scheme.hadamard)
        matrix = matrix._replace(values=x, twin=None)
    if scheme.block[1]:
        total = _spanning_amax(matrix, scheme) if scheme.needs_amax else None
        blocks = in_runs(x, scheme.block[1])
        multiplier, stored = _block_scales(_block_amax(blocks, matrix, scheme), scheme, matrix.dtype, total)
        scaled = merged(_scaled(blocks, multiplier[..., None], scheme), 2)
    else:
        multiplier = spanning_multiplier(matrix, scheme, scale)
        scaled, stored = _scaled(x, multiplier, scheme), divide(1.0, multiplier)
    noise = _noise(seed, scaled.shape, matrix.columns) if scheme.stochastic else None
    codes = _encode(scaled, scheme.element, noise)
    return Quantized(codes, stored, total if scheme.rule == "e4m3" else None, scheme, columns)


def spanning_multiplier(matrix: Matrix, scheme: Scheme, scale: Array | None) -> Array:
    """Of a scheme whose blocks are whole rows, or the whole."""
    return (
        _float_multiplier(_spanning_amax(matrix, scheme), scheme) if scheme.needs_amax else _per_matrix(scale, matrix)
    )


def _hadamard_matrix(signs: int) -> np.ndarray:
    flips = [[(t & k).bit_count() + (signs >> t) for k in range(16)] for t in range(16)]
    return (1 - 2 * (np.array(flips) & 1)).astype(np.float32) / 4


def _times(x: Array, matrix: np.ndarray) -> Array:
    return merged(jnp.matmul(in_runs(x, 16), matrix, precision=lax.Precision.HIGHEST), 2)


def _transformed(x: Array, signs: int) -> Array:
    """BF16 values within 2^11 of each other add up exactly in FP32, in any order. So a run is summed in two parts."""
    runs = in_runs(widened(x, jnp.bfloat16), 16)
    large = jnp.abs(runs) >= amax(runs, 1) * 2.0**-11
    high, low = (_times(merged(jnp.where(part, runs, 0), 2), _hadamard_matrix(signs)) for part in (large, ~large))
    return widened(high + low, jnp.bfloat16)


def _spanning_amax(matrix: Matrix, scheme: Scheme) -> Array:
    """Of each row, or of the whole. An expert's tiles share theirs, unless a row lies within one tile."""
    by_row, groups = scheme.block == ROW, matrix.groups
    peak = amax(matrix.measured, matrix.columns + (0 if by_row else matrix.rows))
    as_it_is = scheme.hadamard is not None or (matrix.activated and scheme.amax_before_rounding)
    peak = widened(peak, None if as_it_is else matrix.dtype)  # rounding keeps the order, so it can come last
    return peak if groups is None or (by_row and not matrix.transposed) else groups.spread(groups.largest(peak))


def _per_matrix(scale: Array | None, matrix: Matrix) -> Array:
    assert scale is not None
    scales = scale if matrix.groups is None else matrix.groups.spread(scale)
    return scales.reshape(matrix.values.shape[: matrix.stack] + (1,) * (matrix.rows + matrix.columns))


def _block_amax(blocks: Array, matrix: Matrix, scheme: Scheme) -> Array:
    peak = amax(jnp.where(jnp.isnan(blocks), jnp.inf, blocks) if _poisons(scheme) else blocks, 1)[..., 0]
    if (height := scheme.block[0]) == 1:
        return peak
    first, end = matrix.stack, matrix.stack + matrix.rows
    count = math.prod(peak.shape[first:end])
    tiles = in_runs(peak.reshape(*peak.shape[:first], count, *peak.shape[end:]), height, first).max(first + 1)
    return lax.slice_in_dim(jnp.repeat(tiles, height, first), 0, count, axis=first).reshape(peak.shape)


def _poisons(scheme: Scheme) -> bool:
    """E2M1 has no NaN, but both kinds of scale do."""
    return scheme.keep_nonfinite and scheme.element.bits == 4


def _float_multiplier(peak: Array, scheme: Scheme, overflow: float = F32_MAX) -> Array:
    peak = jnp.maximum(peak, scheme.epsilon)
    multiplier = divide(scheme.element.max, peak)
    multiplier = jnp.where((peak == 0) | jnp.isinf(peak), 1, jnp.where(jnp.isinf(multiplier), overflow, multiplier))
    return from_bits(bits(multiplier) >> 23 << 23) if scheme.rule == "pow2" else multiplier


def _block_scales(peak: Array, scheme: Scheme, dtype: Any, total: Array | None) -> tuple[Array, Array]:
    """Each block's multiplier, and the scale to store."""
    poisoned = jnp.isinf(peak) & _poisons(scheme)
    if scheme.rule == "e8m0":
        ratio = bits(peak * (1 / scheme.element.max))
        exponent = jnp.where(ratio <= 0x400000, 0, jnp.minimum((ratio + 0x7FFFFF) >> 23, 254))
        stored = lax.bitcast_convert_type(jnp.where(poisoned, 255, exponent).astype(jnp.uint8), jnp.float8_e8m0fnu)
        return from_bits(jnp.maximum((254 - exponent) << 23, 0x400000)), stored
    if scheme.rule == "e4m3":
        assert total is not None
        outer = jnp.minimum(divide(NVFP4_MAX, total), F32_MAX)
        outer = jnp.where((total == 0) | (outer == 0), 1, outer)
        inner = _round(jnp.minimum(peak * lax.optimization_barrier(outer * (1 / 6)), E4M3.max), E4M3, None)
        multiplier = jnp.minimum(divide(1.0, inner * divide(1.0, outer)), F32_MAX)
        return multiplier, jnp.where(poisoned, jnp.nan, inner).astype(jnp.float8_e4m3fn)
    multiplier = _float_multiplier(peak, scheme, float(jnp.finfo(dtype).max))
    return multiplier, divide(1.0, multiplier)


def _scaled(x: Array, multiplier: Array, scheme: Scheme) -> Array:
    if scheme.keep_nonfinite and not _poisons(scheme):
        return x * multiplier + x * 0.0
    return jnp.where(jnp.isinf(x), x, x * multiplier)  # Inf's multiplier may be a subnormal, which the CPU reads as 0


def _encode(x: Array, element: Element, noise: Array | None) -> Array:
    """Saturating codes."""
    if element.bits == 4:
        x = jnp.where(jnp.isnan(x), element.max, x)
    x = jnp.clip(x, -element.max, element.max)
    return (_round(x, element, noise) if element.bits == 4 or noise is not None else x).astype(CODE_DTYPES[element])


def _round(x: Array, element: Element, noise: Array | None) -> Array:
    spacing = jnp.maximum(bits(x) & 0x7F800000, (128 - element.bias) << 23) - (element.mantissa_bits << 23)
    steps = jnp.abs(x) * from_bits((254 << 23) - spacing)
    steps = jnp.round(steps) if noise is None else jnp.floor((jnp.round(steps * 65536) + noise) * 2.0**-16)
    return jnp.copysign(steps * from_bits(spacing), x)


def _noise(seed: Array | None, shape: tuple[int, ...], columns: int) -> Array:
    """16 random bits for each element: a hash of the seed, the row and the column."""
    assert seed is not None
    row, column = (jnp.arange(math.prod(s), dtype=jnp.uint32).reshape(s) for s in (shape[:-columns], shape[-columns:]))
    row = jnp.expand_dims(mix(mix(row) + seed), tuple(range(-columns, 0)))
    return (mix(row + column * 0x61C88647) >> 16).astype(jnp.float32)
