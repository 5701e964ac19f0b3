"""Every dense layer as one `custom_vjp`: an optional norm, a linear, and optionally an activation and a second linear.

Norms, activations and their gradients reach the next cast in FP32. Each pass that reads one computes it anew.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from ottava.common.functions import Activation, Norm
from ottava.jax.core import activation_cast, linear
from ottava.jax.core.activation_kernel import Source
from ottava.jax.core.exact import widened
from ottava.jax.core.gemm import Product
from ottava.jax.core.linear import Linear, Saved, hollow, named
from ottava.jax.core.manual import varying_alike
from ottava.jax.core.matrix import Groups, Matrix
from ottava.jax.core.quantizer import Quantizer
from ottava.jax.core.sources import activated, normalized


class Chain(NamedTuple):
    """What a layer computes. JAX may trace the passes after every context has ended, so they read only this."""

    axes: int = 1  # how many of the input's the first linear contracts
    norm: Norm | None = None
    activation: Activation | None = None  # between two linears
    shardings: tuple[Any, Any] = (None, None)  # of each linear's input
    output_names: tuple[str | None, str | None] = (None, None)  # for checkpoint policies


class Inputs(NamedTuple):
    x: Array
    linears: tuple[Linear, ...]
    norm_parameters: tuple[Any, ...] = ()  # gamma and beta
    groups: Groups | None = None  # `x` is then `[tiles, tokens, features]`


def run(chain: Chain, inputs: Inputs) -> Array:
    """Quantizers stay as they are under a `shard_map`: their new states must not be summed."""
    bare, pairs = varying_alike((inputs._replace(linears=()), [each[:2] for each in inputs.linears]))
    linears = tuple(Linear(kernel, bias, each.quantizers) for (kernel, bias), each in zip(pairs, inputs.linears))
    return _apply(chain, bare._replace(linears=linears))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _apply(chain: Chain, inputs: Inputs) -> Array:
    return _forward(chain, inputs)[0]


class _Residuals(NamedTuple):
    inputs: Inputs  # without the linears; `x` is hollow unless there is a norm
    preactivation: Product | None
    stages: tuple[Saved, ...]


def _forward(chain: Chain, inputs: Inputs) -> tuple[Array, _Residuals]:
    source, preactivation, dtype = _matrix(chain, inputs, inputs.x), None, inputs.x.dtype
    if (norm := chain.norm) is not None:
        twins = [normalized(norm, _apart(inputs.x, n), *inputs.norm_parameters) for n in (0, 1)]
        source = _matrix(chain, inputs, *_constrained(twins, chain.shardings[0]))
    y, first = linear.forward(source, inputs.linears[0])
    stages = [first]
    if chain.activation is not None:
        preactivation, last = named(y.compact(dtype), chain.output_names[0]), inputs.linears[1]
        y, second = linear.forward(_activated(chain, inputs, last.quantizers.x, preactivation), last)
        stages.append(second)
    kept = inputs._replace(x=hollow(inputs.x) if norm is None else inputs.x, linears=())
    return named(y.result(dtype), chain.output_names[len(stages) - 1]), _Residuals(kept, preactivation, tuple(stages))


def _backward(chain: Chain, residuals: _Residuals, grad: Array) -> tuple[Inputs]:
    (inputs, preactivation, stages), dtype = residuals, residuals.inputs.x.dtype
    source, later = _matrix(chain, inputs, jnp.asarray(grad)), []
    if preactivation is not None:
        product, second = linear.backward(source, stages[1])
        product = product.compact(dtype)
        product = product._replace(values=_constrained(product.values, chain.shardings[1]))
        source, later = _activated(chain, inputs, stages[0].linear.quantizers.dgrad, preactivation, product), [second]
    product, first = linear.backward(source, stages[0])
    dx, dnorm = _constrained(product.result(dtype), chain.shardings[0]), []
    if chain.norm is not None:
        pullback = jax.vjp(functools.partial(normalized, chain.norm), inputs.x, *inputs.norm_parameters)[1]
        dx, *dnorm = pullback(widened(dx))
    return (Inputs(dx, (first, *later), tuple(dnorm)),)


_apply.defvjp(_forward, _backward)


def _activated(chain: Chain, inputs: Inputs, quantizer: Quantizer, x: Product, grad: Product | None = None) -> Matrix:
    """The activation of `x`, or given the gradient of that, the gradient of `x`."""
    assert chain.activation is not None
    function, dtype = functools.partial(activated, chain.activation), inputs.x.dtype
    if grad is None:
        twins = _constrained([function(_apart(x.result(dtype), n)) for n in (0, 1)], chain.shardings[1])
    else:
        twins = [jax.vjp(function, _apart(x.result(dtype), n))[1](_apart(grad.result(dtype), n))[0] for n in (2, 3)]
    source = Source(chain.activation, x, grad, chain.shardings[1])
    return activation_cast.prepared(_matrix(chain, inputs, *twins)._replace(activated=True), source, quantizer)


def _apart(x: Array, number: int) -> Array:
    """`x` in FP32, times a 1 that XLA cannot see through, so that it merges no work between two numbers.

    It would store a result that several passes read, in FP32. To compute it again from 16 bits moves far fewer bytes.
    """
    return widened(x) * (lax.optimization_barrier(jnp.float32(2.0**number)) * 2.0**-number)


def _matrix(chain: Chain, inputs: Inputs, values: Array, twin: Array | None = None) -> Matrix:
    """`values`, which has a row for each of the input's tokens."""
    tokens = inputs.x.ndim - chain.axes
    rows = tokens if inputs.groups is None else 1
    return Matrix(values, rows, values.ndim - tokens, inputs.x.dtype, groups=inputs.groups, twin=twin)


def _constrained(arrays: Any, sharding: Any) -> Any:
    return arrays if sharding is None else lax.with_sharding_constraint(arrays, sharding)
