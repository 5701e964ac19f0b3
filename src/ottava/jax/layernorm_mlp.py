"""A norm and a two-layer MLP as one function."""

from collections.abc import Mapping, Sequence

from jax import Array

from ottava.jax.activation import checked_activation
from ottava.jax.collectives import CollectiveOpSet, noop_collective_op_set
from ottava.jax.core.chain import Chain, Inputs
from ottava.jax.core.checks import check_float
from ottava.jax.dense import checked_linear, run_on_tokens
from ottava.jax.layernorm import checked_norm
from ottava.jax.quantize import QuantizerSet, noop_quantizer_set
from ottava.jax.sharding import Axes, sharding_of
from ottava.jax.sharding import with_sharding_constraint_by_logical_axes as constrained

__all__ = ["layernorm_mlp"]


def layernorm_mlp(
    x: Array,
    gamma: Array,
    beta: Array | None,
    kernels: Sequence[Array],
    biases: Sequence[Array | None],
    norm_type: str,
    zero_centered_gamma: bool = False,
    epsilon: float = 1e-6,
    *,
    transpose_batch_sequence: bool = False,
    norm_input_axes: Axes = None,
    dot_1_input_axes: Axes = None,
    dot_2_input_axes: Axes = None,
    kernel_1_axes: Axes = None,
    kernel_2_axes: Axes = None,
    ffn1_ckpt_name: str = "ffn1",
    ffn2_ckpt_name: str = "ffn2",
    activation_type: Sequence[str] = ("gelu",),
    activation_params: Mapping[str, float] | None = None,
    collective_op_sets: Sequence[CollectiveOpSet] = (noop_collective_op_set, noop_collective_op_set),
    quantizer_sets: Sequence[QuantizerSet] = (noop_quantizer_set, noop_quantizer_set),
) -> Array:
    """The kernels are `[hidden, len(activation_type), features]` and `[features, outputs]`.

    `transpose_batch_sequence` and `collective_op_sets` are hints, which change no value.
    """
    for name, pair in {"kernels": kernels, "biases": biases, "quantizer_sets": quantizer_sets}.items():
        if not isinstance(pair, Sequence) or len(pair) != 2:
            raise ValueError(f"{name} must be a pair: one for each of the two linears")
    x = constrained(check_float("x", x), norm_input_axes)
    first = checked_linear(x.shape[-1:], constrained(kernels[0], kernel_1_axes), biases[0], quantizer_sets[0])
    if first.kernel.ndim != 3:
        raise ValueError(f"kernels[0] has shape {first.kernel.shape}, but must be [hidden, activations, features]")
    second = checked_linear(kernels[0].shape[-1:], constrained(kernels[1], kernel_2_axes), biases[1], quantizer_sets[1])
    chain = Chain(
        norm=checked_norm(x, gamma, beta, norm_type, zero_centered_gamma, epsilon),
        activation=checked_activation("kernels[0]", first.kernel.shape, activation_type, activation_params),
        shardings=(sharding_of(dot_1_input_axes, x.ndim), sharding_of(dot_2_input_axes, x.ndim)),
        output_names=(ffn1_ckpt_name, ffn2_ckpt_name),
    )
    return run_on_tokens(chain, Inputs(x, (first, second), (gamma, beta)))
