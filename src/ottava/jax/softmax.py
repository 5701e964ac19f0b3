"""The softmax of attention scores that are stored whole."""

from enum import Enum

import jax
import jax.numpy as jnp
from jax import Array

from ottava.jax.attention.options import option
from ottava.jax.attention.scores import finite
from ottava.jax.core.checks import check_float

__all__ = ["SoftmaxFusionType", "softmax"]


class SoftmaxFusionType(Enum):
    SCALED = "scaled"
    SCALED_MASKED = "scaled_masked"
    SCALED_UPPER_TRIANG_MASKED = "scaled_upper_triang_masked"  # causal


def softmax(
    logits: Array,
    mask: Array | None = None,
    scale_factor: float = 1.0,
    softmax_fusion_type: SoftmaxFusionType = SoftmaxFusionType.SCALED,
    *,
    sinks: Array | None = None,
) -> Array:
    """`logits[batch, heads, queries, keys]`, scaled and normalized over the keys. A query that sees none gives zeros.

    1 in the mask hides, whatever the type. `sinks[1, heads, 1, 1]` are logits that only join the denominator.
    """
    logits = check_float("logits", logits)
    if logits.ndim != 4:
        raise ValueError(f"logits has shape {logits.shape}, but must be [batch, heads, queries, keys]")
    z = logits.astype(jnp.float32) * scale_factor
    if mask is not None:
        if mask.ndim > 4 or any(size not in (1, whole) for size, whole in zip(mask.shape[::-1], z.shape[::-1])):
            raise ValueError(f"mask has shape {mask.shape}, but must broadcast to {z.shape}")
        z = jnp.where(mask != 0, -jnp.inf, z)
    kind = option("softmax_fusion_type", softmax_fusion_type, SoftmaxFusionType)
    if kind is SoftmaxFusionType.SCALED_UPPER_TRIANG_MASKED:
        z = jnp.where(jnp.tri(z.shape[2], z.shape[3], dtype=bool), z, -jnp.inf)
    sink = -jnp.inf if sinks is None else sinks.astype(jnp.float32)
    peak = finite(jax.lax.stop_gradient(jnp.maximum(z.max(3, keepdims=True, initial=-jnp.inf), sink)))
    weights = jnp.exp(z - peak)
    total = weights.sum(3, keepdims=True) + jnp.exp(sink - peak)
    return (weights / jnp.where(total == 0, 1, total)).astype(logits.dtype)
