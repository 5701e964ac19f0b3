"""A race in a kernel shows as a run that differs from the first. The shapes are ragged, and fill the card."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.common import RECIPES

import ottava
from ottava.jax.attention import SequenceDescriptor, fused_attn
from ottava.jax.dense import grouped_dense
from ottava.jax.layernorm_mlp import layernorm_mlp
from ottava.jax.quantize import QuantizerSet

pytestmark = pytest.mark.gpu


def attention(q, k, v, bias):
    descriptor = SequenceDescriptor.from_seqlens(np.array([1531, 977]))
    settings = "post_scale_bias" if bias.size else "no_bias", "padding_causal", "bshd_bshd_bshd", "vanilla", 0.1, 0.1
    return fused_attn((q, k, v), bias if bias.size else None, descriptor, jax.random.key(0), *settings, True)


def experts(x, kernel):
    rng = np.random.default_rng(0)
    return grouped_dense(x, kernel, rng.multinomial(len(x) - 77, rng.dirichlet([0.4] * len(kernel))))


def mlp(x, first, second, bias):
    parameters = jnp.ones(x.shape[1], x.dtype), None, (first, second), (bias, None), "rmsnorm"
    quantizers = [QuantizerSet.create(RECIPES["current"]())] * 2
    return layernorm_mlp(x, *parameters, activation_type=("silu", "linear"), quantizer_sets=quantizers)


CASES = {
    "experts": ("grouped_gemm", experts, [(20011, 384), (61, 384, 768)]),
    "d256": ("attention", attention, [(2, 1531, 12, 256), (2, 1531, 4, 256), (2, 1531, 4, 256), (0,)]),
    "bias": ("attention", attention, [(2, 1531, 12, 128), (2, 1531, 6, 128), (2, 1531, 6, 128), (1, 12, 1531, 1531)]),
    "activation": ("activation_cast", mlp, [(64 * 131, 128), (128, 2, 64 * 53), (64 * 53, 128), (2, 64 * 53)]),
}


@pytest.mark.parametrize("name", CASES)
def test_each_run_gives_the_same_bits(as_h100, name):
    op, function, shapes = CASES[name]
    draw = functools.partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    arrays = [jnp.asarray(draw(shape).astype(jnp.bfloat16)) for shape in shapes]

    @jax.jit
    def step(*arrays):
        out, pullback = jax.vjp(function, *arrays)
        return out, *pullback(out)

    same = jax.jit(lambda first, again: jnp.stack([(a == b).all() for a, b in zip(first, again)]))  # NaN differs
    with ottava.explain() as report:
        first = step(*arrays)
    assert report.backends(op) == {"pallas"}
    assert np.all([same(first, step(*arrays)) for _ in range(50)])
