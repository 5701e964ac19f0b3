"""Delayed scaling's state, and its update."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from ottava.common.formats import Element
from ottava.common.plan import Delay
from ottava.jax.core.exact import F32_MAX, divide
from ottava.jax.core.manual import varying


class Scales(NamedTuple):
    """`scale[1]` and `amax_history[length]`, or for several experts `scale[n]` and `amax_history[length, n]`."""

    scale: Array
    amax_history: Array

    @classmethod
    def initial(cls, delay: Delay, experts: int | None) -> "Scales":
        history = (delay.history_len,) if experts is None else (delay.history_len, experts)
        return cls(jnp.ones(experts or 1, jnp.float32), jnp.zeros(history, jnp.float32))

    def settled(self, delay: Delay, element: Element) -> "Scales":
        """The state to cast with. It comes back as a gradient, so JAX sums one for each use in the last loss.

        With no use it is zeros, and starts afresh. With `k`, the scale and the older amaxes are `k` times too large,
        so the scale clips even its own history, as no update's does. The newest amax, a sum, bounds that of every use.
        """
        scale, history = jnp.where(self.scale == 0, 1, self.scale), self.amax_history
        if delay.has_callbacks or len(history) == 1:
            return Scales(scale, history)
        past, limit = _finite(history[1:]), element.max * 2.0**-delay.margin

        def peak(amaxes: Array) -> Array:
            return amaxes.max(0) if delay.amax_algo == "max" else amaxes[-1]

        excess = (scale * peak(past) / limit).reshape(history.shape[1:])  # at least `k` squared
        summed = excess > 1.001
        merged = history.at[1:-1].divide(jnp.where(summed, jnp.sqrt(excess), 1))
        fitted = jnp.minimum(divide(limit, peak(_finite(merged[1:]))), F32_MAX)
        return Scales(jnp.where(summed, fitted, scale), merged)

    def advanced(self, amax: Array, delay: Delay, element: Element) -> "Scales":
        """The state after a step that saw `amax`."""
        scale, history = self.settled(delay, element)
        amax = _across_batch(amax.reshape(history.shape[1:]), history)
        if shards := tuple(varying(amax) - varying(history)):
            amax = lax.pmax(amax, shards)
        history = history.at[0].max(amax)
        finite = jnp.isfinite(history[0])
        history = _finite(history)
        algo = delay.amax_algo
        peak = algo(history) if callable(algo) else history.max(0) if algo == "max" else history[0]
        if delay.scale_algo is None:
            fitted = jnp.minimum(divide(element.max * 2.0**-delay.margin, peak), F32_MAX)
            new = jnp.where(jnp.isfinite(peak) & (peak > 0), fitted, scale)
        else:
            new = jnp.broadcast_to(delay.scale_algo(peak, scale, element.max), scale.shape).astype(jnp.float32)
        if len(history) > 1 and not delay.has_callbacks:  # or sums would raise it for ever, with no amax to show that
            scale = jnp.where(history.any(0), scale, jnp.minimum(scale, 1))
        moves = (history[0] != 0) | (finite & delay.has_callbacks)  # a slot that recorded nothing stands still
        return Scales(jnp.where(moves, new, scale), jnp.where(moves, jnp.roll(history, -1, 0).at[0].set(0), history))


def _finite(amaxes: Array) -> Array:
    """Inf and NaN count as no amax: they say nothing of the next."""
    return jnp.where(jnp.isfinite(amaxes), amaxes, 0)


@custom_vmap
def _across_batch(amax: Array, history: Array) -> Array:
    """Under `vmap`, one state that serves the whole batch sees its largest amax. Else JAX would sum the new states."""
    return amax


@_across_batch.def_vmap
def _batched(size: int, batched: Any, amax: Array, history: Array) -> tuple[Array, bool]:
    if batched[1]:
        return _across_batch(amax, history), batched[0]
    return _across_batch(amax.max(0) if batched[0] else amax, history), False
