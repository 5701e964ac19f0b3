"""The softmax of attention scores as a module."""

from typing import Any

import jax.numpy as jnp
from flax import linen as nn
from jax import Array

from ottava.jax.attention.fused import checked_sinks
from ottava.jax.core.checks import check_float
from ottava.jax.softmax import SoftmaxFusionType, softmax


class Softmax(nn.Module):
    scale_factor: float = 1.0
    softmax_fusion_type: SoftmaxFusionType = SoftmaxFusionType.SCALED
    softmax_type: Any = "vanilla"

    def __call__(
        self, inputs: Array, mask: Array | None = None, bias: Array | None = None, softmax_offset: Array | None = None
    ) -> Array:
        """`[batch, heads, queries, keys]`. The bias is added before the scale."""
        inputs = check_float("inputs", inputs)
        if inputs.ndim != 4:
            raise ValueError(f"inputs has shape {inputs.shape}, but must be [batch, heads, queries, keys]")
        logits = inputs if bias is None else inputs.astype(jnp.float32) + bias
        sinks = checked_sinks(self.softmax_type, softmax_offset, inputs.shape[1])
        sinks = None if sinks is None else sinks.reshape(1, -1, 1, 1)
        return softmax(logits, mask, self.scale_factor, self.softmax_fusion_type, sinks=sinks).astype(inputs.dtype)
