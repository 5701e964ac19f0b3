"""Norms and activations, in FP32. They are fused into the casts that follow."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from ottava.common.functions import Activation, Norm


def normalized(norm: Norm, x: Array, gamma: Array, beta: Array | None) -> Array:
    x, gamma = x.astype(jnp.float32), gamma.astype(jnp.float32)
    if norm.centered:
        x = x - x.mean(-1, keepdims=True)
    # The barrier keeps XLA from one kernel for the whole norm, which would store its result in FP32.
    y = x * lax.optimization_barrier(lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + norm.eps))
    y *= gamma + 1 if norm.zero_centered_gamma else gamma
    return y if beta is None else y + beta.astype(jnp.float32)


def activated(activation: Activation, x: Array) -> Array:
    """`x` is `[..., 2, features]` if the activation is gated, else `[..., 1, features]`."""
    parts = [x[..., index, :] for index in range(x.shape[-2])]  # `unstack`'s gradient does not fuse
    return of_parts(activation, *parts)


def of_parts(activation: Activation, *parts: Array) -> Array:
    a, u = parts[0].astype(jnp.float32), parts[-1].astype(jnp.float32)
    if (limit := activation.limit) is not None:  # `clip` would halve the gradient of a value on the limit
        a, u = jnp.where(a > limit, limit, a), jnp.where(jnp.abs(u) > limit, jnp.sign(u) * limit, u) + activation.offset
    return _function(activation, a) * u if activation.gated else _function(activation, a)


def _function(activation: Activation, x: Array) -> Array:
    match activation.function:
        case "swish":
            return x * jax.nn.sigmoid(activation.alpha * x)
        case "gelu":
            return jax.nn.gelu(x, approximate=True)
        case "sigmoid":
            return jax.nn.sigmoid(x)
        case "relu":
            return _relu(x)
        case "srelu":
            return jnp.square(_relu(x))
    raise NotImplementedError(f"the activation function {activation.function!r} has no JAX form")


def _relu(x: Array) -> Array:
    """Mosaic GPU cannot lower the custom derivative of `jax.nn.relu`."""
    return jnp.where(x <= 0, 0, x)
