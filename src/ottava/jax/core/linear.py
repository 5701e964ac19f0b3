"""The one linear: three GEMMs, and what backward keeps for two of them."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from ottava.common.plan import bias_dtype
from ottava.jax.core.cast import Quantized
from ottava.jax.core.exact import widened
from ottava.jax.core.gemm import Product, gemm, gemm_by_expert, gemm_by_tile
from ottava.jax.core.matrix import Matrix
from ottava.jax.core.quantizer import Operand, QuantizerSet


class Linear(NamedTuple):
    """The kernel is `[*inputs, *outputs]`. For grouped tokens, it and the bias have an axis of experts in front."""

    kernel: Array
    bias: Array | None
    quantizers: QuantizerSet


class Saved(NamedTuple):
    x: Operand  # the columnwise copies
    weight: Operand
    linear: Linear  # hollow, and the states of its forward quantizers have advanced


def forward(x: Matrix, linear: Linear) -> tuple[Product, Saved]:
    kernel, bias, quantizers = linear
    weight = Matrix(kernel, x.columns, kernel.ndim - x.stack - x.columns, kernel.dtype).T
    inputs, weights = quantizers.x.copies(x, x.dtype), quantizers.kernel.copies(weight, x.dtype)
    a, b = inputs.rowwise, weights.rowwise
    if bias is not None:
        bias = widened(bias, bias_dtype(x.dtype, isinstance(a, Quantized) and isinstance(b, Quantized), jnp))
    if x.groups is None:
        y = gemm(a, b, x.columns, x.dtype, quantizers.promote.fprop, bias)
    else:
        y = gemm_by_tile(a, b, x.groups, x.dtype, quantizers.promote.fprop, bias, flipped=not isinstance(b, Quantized))
    advanced = dataclasses.replace(quantizers, x=inputs.advanced, kernel=weights.advanced)
    kept = named((inputs.columnwise, weights.columnwise), quantizers.checkpoint_name)
    return y, Saved(kept[0], kept[1], Linear(hollow(kernel), hollow(linear.bias), advanced))


def backward(grad: Matrix, saved: Saved) -> tuple[Product, Linear]:
    """The input's gradient, and the linear's. That of its quantizers is their state for the next step."""
    (kernel, bias, quantizers), groups = saved.linear, grad.groups
    grads = quantizers.dgrad.copies(grad, grad.dtype)
    promote, sums = quantizers.promote, grad.column_sums()
    if groups is None:
        dx = gemm(grads.rowwise, saved.weight, grad.columns, grad.dtype, promote.dgrad)
        wgrad = gemm(saved.x, grads.columnwise, grad.rows, kernel.dtype, promote.wgrad)
    else:
        dx = gemm_by_tile(grads.rowwise, saved.weight, groups, grad.dtype, promote.dgrad)
        wgrad, sums = (
            gemm_by_expert(saved.x, grads.columnwise, groups, kernel.dtype, promote.wgrad),
            groups.summed(sums),
        )
    dbias = None if bias is None else sums.astype(bias.dtype)
    return dx, Linear(wgrad.result(kernel.dtype), dbias, dataclasses.replace(quantizers, dgrad=grads.advanced))


def hollow(arrays: Any) -> Any:
    """Residuals that keep only a dtype and a number of axes."""
    return jax.tree.map(lambda x: jnp.zeros((0,) * x.ndim, x.dtype), arrays)


def named(arrays: Any, name: str | None) -> Any:
    """For the policies of `jax.checkpoint`."""
    return arrays if name is None else jax.tree.map(lambda x: checkpoint_name(x, name), arrays)
