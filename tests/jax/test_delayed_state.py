"""Delayed scales stay right after an overflow, and where JAX sums the new states of several uses."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.for_jax import draw, error

from ottava.common.recipe import DelayedScaling
from ottava.jax.quantize import QuantizerSet


@jax.jit
def used(quantizer, xs):
    """The next quantizer, and each of `xs` as it was rounded."""

    def loss(quantizer):
        rounded = jnp.stack([quantizer(x) for x in xs])
        return rounded.sum(), rounded

    return jax.grad(loss, has_aux=True)(quantizer)


@pytest.mark.parametrize("bad", [np.inf, np.nan])
def test_scales_follow_the_data_after_a_value_that_is_not_finite(bad):
    quantizer, x = QuantizerSet.create(DelayedScaling(amax_history_len=8)).x, np.array(draw("x", 1, 8, 16))
    for factor in (1, bad, 1, 8, 8):
        quantizer, rounded = used(quantizer, factor * x)
    assert error(rounded, 8 * x) < 0.04 and np.isfinite(quantizer.state.amax_history).all()


@pytest.mark.parametrize("algo", ["max", "most_recent"])
def test_a_state_may_be_used_several_times_in_a_step(algo):
    quantizer = QuantizerSet.create(DelayedScaling(amax_history_len=8, amax_compute_algo=algo)).x
    xs = np.array(draw("x", 3, 8, 16)) * np.float32([1, 0.1, 5])[:, None, None]
    for _ in range(100):
        quantizer, _ = used(quantizer, 0 * xs)
    for number in range(40):
        quantizer, rounded = used(quantizer, xs)
        assert number == 0 or max(map(error, rounded, xs)) < 0.04
    assert abs(xs).max() <= 448 / quantizer.multiplier[0] <= 3 * abs(xs).max()
