"""Linear layers as functions."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from ottava.jax.collectives import CollectiveOpSet, noop_collective_op_set
from ottava.jax.core import chain, manual
from ottava.jax.core.chain import Chain, Inputs
from ottava.jax.core.checks import check_float, check_shape
from ottava.jax.core.experts import run as run_experts
from ottava.jax.core.linear import Linear
from ottava.jax.quantize import QuantizerSet, noop_quantizer_set
from ottava.jax.sharding import Axes, global_mesh_resource, with_sharding_constraint_by_logical_axes

__all__ = ["dense", "grouped_dense"]


def dense(
    x: Array,
    kernel: Array,
    bias: Array | None = None,
    contracting_dims: tuple[Sequence[int], Sequence[int]] = ((1,), (0,)),
    transpose_batch_sequence: bool = False,
    input_axes: Axes = None,
    kernel_axes: Axes = None,
    output_axes: Axes = None,
    collective_op_set: CollectiveOpSet = noop_collective_op_set,
    quantizer_set: QuantizerSet = noop_quantizer_set,
) -> Array:
    """`tensordot(x, kernel, contracting_dims) + bias`, in the dtype of `x`.

    `transpose_batch_sequence` and `collective_op_set` are hints, which change no value.
    """
    x = with_sharding_constraint_by_logical_axes(check_float("x", x), input_axes)
    kernel = with_sharding_constraint_by_logical_axes(check_float("kernel", kernel), kernel_axes)
    count = _contracted(contracting_dims, x, kernel)
    x = jnp.moveaxis(x, tuple(contracting_dims[0]), range(-count, 0))
    kernel = jnp.moveaxis(kernel, tuple(contracting_dims[1]), range(count))
    linear = checked_linear(x.shape[-count:], kernel, bias, quantizer_set)
    y = run_on_tokens(Chain(count), Inputs(x, (linear,)))
    return with_sharding_constraint_by_logical_axes(y, output_axes)


def _contracted(dims: tuple[Sequence[int], Sequence[int]], x: Array, kernel: Array) -> int:
    inside = all(-array.ndim <= axis < array.ndim for axes, array in zip(dims, (x, kernel)) for axis in axes)
    if not (inside and len(dims[0]) == len(dims[1]) > 0):
        raise ValueError(f"contracting_dims={dims} must pair axes of x {x.shape} with axes of kernel {kernel.shape}")
    return len(dims[0])


def checked_linear(features: tuple[int, ...], kernel: Array, bias: Array | None, quantizers: QuantizerSet) -> Linear:
    """A linear for inputs that end in the axes `features`."""
    kernel, count = check_float("kernel", kernel), len(features)
    if kernel.shape[:count] != features or kernel.ndim == count:
        raise ValueError(f"kernel has shape {kernel.shape}, but must be the input's {features} and then the outputs")
    check_quantizers(quantizers, None)
    return Linear(kernel, None if bias is None else check_shape("bias", bias, kernel.shape[count:]), quantizers)


def run_on_tokens(layer: Chain, inputs: Inputs) -> Array:
    """A lone vector is one token."""
    if inputs.x.ndim > layer.axes:
        return chain.run(layer, inputs)
    return chain.run(layer._replace(shardings=(None, None)), inputs._replace(x=inputs.x[None]))[0]


def check_quantizers(quantizers: QuantizerSet, experts: int | None) -> None:
    if not isinstance(quantizers, QuantizerSet):
        raise TypeError(f"quantizer_set={quantizers!r} must be a QuantizerSet; use QuantizerSet.create(recipe)")
    for state in (quantizer.state for quantizer in quantizers.quantizers):
        if state is not None and state.amax_history.shape[1:] != (() if experts is None else (experts,)):
            shape = state.amax_history.shape
            raise ValueError(f"quantizer_set has an amax history of shape {shape}; create it with n_groups={experts}")


def grouped_dense(
    x: Array,
    kernel: Array,
    group_sizes: Array,
    contracting_dims: tuple[Sequence[int], Sequence[int]] = ((1,), (1,)),
    bias: Array | None = None,
    precision: Any = lax.Precision.DEFAULT,
    preferred_element_type: Any = None,
    group_offset: Array | None = None,
    quantizer_set: QuantizerSet = noop_quantizer_set,
    kernel_fsdp_info: tuple[str | None, int] = (None, -1),
) -> Array:
    """A separate `dense` for each expert: `x[tokens, k]`, sorted by expert, times `kernel[experts, k, n]`.

    Tokens beyond the sum of `group_sizes` are not read, and give zeros. On a mesh, the data and expert axes of the
    `MeshResource` share the tokens out, and each device reads the whole kernel.
    """
    unusual = {
        f"precision={precision}": precision not in (None, "default", lax.Precision.DEFAULT),
        "group_offset": group_offset is not None,
        f"kernel_fsdp_info={kernel_fsdp_info}": kernel_fsdp_info[0] is not None,
    }
    if given := [name for name, present in unusual.items() if present]:
        raise NotImplementedError(f"grouped_dense takes no {given[0]}; leave it at its default")
    x, kernel, group_sizes = check_float("x", x), check_float("kernel", kernel), jnp.asarray(group_sizes)
    dims = tuple(map(tuple, contracting_dims))
    if dims not in (((1,), (1,)), ((1,), (2,))):
        raise ValueError(f"contracting_dims={contracting_dims} must be ((1,), (1,)) or ((1,), (2,))")
    if x.ndim != 2 or kernel.ndim != 3 or not len(kernel) or kernel.shape[dims[1][0]] != x.shape[1]:
        raise ValueError(f"x {x.shape} and kernel {kernel.shape} must be [tokens, k] and [experts, k, n]")
    kernel = kernel if dims[1] == (1,) else kernel.mT
    experts, _, outputs = kernel.shape
    if group_sizes.shape != (experts,) or not jnp.issubdtype(group_sizes.dtype, jnp.integer):
        raise ValueError(f"group_sizes is {group_sizes.dtype}{list(group_sizes.shape)}; pass {experts} integers")
    check_quantizers(quantizer_set, experts)
    linear = Linear(kernel, None if bias is None else check_shape("bias", bias, (experts, outputs)), quantizer_set)
    mesh = manual.current_mesh()
    axes = tuple(
        axis for axis in global_mesh_resource().token_axes() if axis in mesh.auto_axes and mesh.shape[axis] > 1
    )
    x = x.astype(preferred_element_type or x.dtype)
    return run_experts(x, linear, group_sizes, len(x), () if mesh.manual_axes else axes)
