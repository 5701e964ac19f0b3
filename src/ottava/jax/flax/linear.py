"""The norm, linear and MLP modules. `dtype` is that of the parameters; outputs follow the input."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from ottava.jax.activation import activation
from ottava.jax.core.checks import check_float
from ottava.jax.dense import dense
from ottava.jax.flax.base import Initializer, Module, fan_in
from ottava.jax.layernorm import layernorm
from ottava.jax.layernorm_dense import layernorm_dense
from ottava.jax.layernorm_mlp import layernorm_mlp
from ottava.jax.quantize import QuantizerSet
from ottava.jax.sharding import Axes
from ottava.jax.sharding import with_sharding_constraint_by_logical_axes as constrained

Weights = tuple[Array, Array | None]


class LayerNorm(Module):
    epsilon: float = 1e-6
    layernorm_type: str = "layernorm"
    zero_centered_gamma: bool = False
    scale_init: Initializer | None = None
    scale_axes: Axes = ("embed",)
    bias_init: Initializer = nn.initializers.zeros
    bias_axes: Axes = ("embed",)
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, x: Array) -> Array:
        gamma, beta = self.norm_parameters(check_float("x", x).shape[-1], self.bias_init, self.bias_axes)
        return layernorm(x, gamma, beta, self.layernorm_type, self.zero_centered_gamma, self.epsilon)


class _Projecting(Module):
    """The steps of the three modules that multiply. They read the fields that those have in common."""

    @nn.nowrap
    def features_last(self, inputs: Array) -> tuple[Array, tuple[int, ...]]:
        """The inputs with `axis` moved to the end, and the shape of what was moved."""
        x, axes = check_float("inputs", inputs), _as_tuple(self.axis)
        if not axes or not all(-x.ndim <= axis < x.ndim for axis in axes):
            raise ValueError(f"axis={self.axis} must name axes of the inputs, whose shape is {x.shape}")
        x = jnp.moveaxis(x, axes, range(-len(axes), 0))
        return x, x.shape[-len(axes) :]

    @nn.nowrap
    def weights(
        self, prefix: str, shapes: tuple[tuple[int, ...], ...], axes: tuple[Axes, Axes], init: Initializer | None = None
    ) -> Weights:
        """`shapes` are those of the input and the output features, and `axes` those of the kernel and the bias."""
        inputs, outputs = shapes
        kernel = self.boxed(
            f"{prefix}kernel", init or self.kernel_init or fan_in, axes[0], inputs + outputs, self.dtype
        )
        bias = self.boxed(f"{prefix}bias", self.bias_init, axes[1], outputs, self.dtype) if self.use_bias else None
        return kernel, bias

    @nn.nowrap
    def quantizers(self, postfix: str = "") -> QuantizerSet:
        return self.generate_quantizer_set(postfix, quantization_checkpoint_name=self.quantization_checkpoint_name)

    @nn.nowrap
    def project(self, prefix: str, x: Array, count: int, weights: Weights, quantizers: QuantizerSet) -> Array:
        """A linear over the last `count` axes, with its low-rank term if that is enabled."""
        y = dense(x, *weights, (range(-count, 0), range(count)), quantizer_set=quantizers)
        if not self.enable_low_rank_adaptation:
            return y
        rank, alpha, shape = self.low_rank_adaptation_dim, self.low_rank_adaptation_alpha, weights[0].shape
        down = self.boxed(f"{prefix}lora_a_kernel", self.kernel_init or fan_in, (), (*shape[:-1], rank), self.dtype)
        up_shape = *shape[count:-1], rank, shape[-1]
        up = self.boxed(f"{prefix}lora_b_kernel", nn.initializers.zeros, (), up_shape, self.dtype)
        update = jnp.einsum("...r,...rf->...f", jnp.tensordot(x, down.astype(x.dtype), count), up.astype(x.dtype))
        return y + update * (1.0 if alpha is None else alpha / rank)

    @nn.nowrap
    def fuses_norm(self, inputs: Array) -> bool:
        """Whether the norm's result feeds one cast and nothing else, so that it need not be stored."""
        needed = self.return_layernorm_output or self.enable_low_rank_adaptation
        return self.enable_layernorm and not needed and _as_tuple(self.axis) in ((-1,), (inputs.ndim - 1,))

    @nn.nowrap
    def norm_arguments(self, inputs: Array) -> dict[str, Any]:
        gamma, beta = self.norm_parameters(inputs.shape[-1], self.ln_bias_init, self.ln_bias_axes)
        settings = {"zero_centered_gamma": self.zero_centered_gamma, "epsilon": self.epsilon}
        return {"gamma": gamma, "beta": beta, "norm_type": self.layernorm_type, **settings}

    @nn.nowrap
    def normalize(self, inputs: Array) -> tuple[Array, Array | None]:
        """The linear's input, and the second result of the module."""
        if self.return_layernorm_output and not self.enable_layernorm:
            raise ValueError("return_layernorm_output=True needs enable_layernorm=True")
        if self.enable_layernorm:
            inputs = layernorm(constrained(inputs, self.layernorm_input_axes), **self.norm_arguments(inputs))
        return inputs, inputs if self.return_layernorm_output else None


def _as_tuple(sizes: int | Sequence[int]) -> tuple[int, ...]:
    return tuple(sizes) if isinstance(sizes, Sequence) else (sizes,)


def side_by_side(init: Initializer, count: int, first: Initializer | None = None) -> Initializer:
    """For a kernel `[*inputs, count, features]`: `count` matrices, each drawn with its own fan-in."""

    def draw(key: Array, shape: tuple[int, ...], dtype: Any) -> Array:
        inits, matrix = [first or init] + [init] * (count - 1), (math.prod(shape[:-2]), shape[-1])
        parts = [each(part, matrix, dtype) for each, part in zip(inits, jax.random.split(key, count))]
        return jnp.stack(parts, 1).reshape(shape)

    return draw


class DenseGeneral(_Projecting):
    features: int | Sequence[int]
    kernel_init: Initializer | None = None
    kernel_axes: Axes = ()
    use_bias: bool = True
    bias_init: Initializer = nn.initializers.zeros
    bias_axes: Axes = ()
    enable_low_rank_adaptation: bool = False
    low_rank_adaptation_dim: int = 32
    low_rank_adaptation_alpha: float | None = None
    axis: int | Sequence[int] = -1
    dtype: Any = jnp.float32
    input_axes: Axes = ()
    transpose_batch_sequence: bool = False  # a hint
    quantization_checkpoint_name: str | None = None

    @nn.compact
    def __call__(self, inputs: Array) -> Array:
        x, shape = self.features_last(constrained(inputs, self.input_axes))
        weights = self.weights("", (shape, _as_tuple(self.features)), (self.kernel_axes, self.bias_axes))
        return self.project("", x, len(shape), weights, self.quantizers())


class LayerNormDenseGeneral(_Projecting):
    features: int | Sequence[int]
    enable_layernorm: bool = True
    layernorm_type: str = "layernorm"
    epsilon: float = 1e-6
    zero_centered_gamma: bool = False
    scale_init: Initializer | None = None
    scale_axes: Axes = ("embed",)
    ln_bias_init: Initializer = nn.initializers.zeros
    ln_bias_axes: Axes = ("embed",)
    kernel_init: Initializer | None = None
    kernel_axes: Axes = ()
    use_bias: bool = False
    bias_init: Initializer = nn.initializers.zeros
    bias_axes: Axes = ()
    return_layernorm_output: bool = False
    enable_low_rank_adaptation: bool = False
    low_rank_adaptation_dim: int = 32
    low_rank_adaptation_alpha: float | None = None
    axis: int | Sequence[int] = -1
    dtype: Any = jnp.float32
    layernorm_input_axes: Axes = None
    dot_input_axes: Axes = None
    depth_scaling: float | None = None
    transpose_batch_sequence: bool = False  # a hint
    quantization_checkpoint_name: str | None = None

    @nn.compact
    def __call__(self, inputs: Array) -> tuple[Array, Array | None]:
        """The output, and the norm's if `return_layernorm_output` is set."""
        shape, quantizers = self.features_last(inputs)[1], self.quantizers()
        weights = self.weights("", (shape, _as_tuple(self.features)), (self.kernel_axes, self.bias_axes))
        if self.fuses_norm(inputs):
            y, normalized = self._fused(inputs, weights, quantizers), None
        else:
            x, normalized = self.normalize(inputs)
            x = self.features_last(constrained(x, self.dot_input_axes))[0]
            y = self.project("", x, len(shape), weights, quantizers)
        return y if self.depth_scaling is None else y / self.depth_scaling, normalized

    @nn.nowrap
    def _fused(self, x: Array, weights: Weights, quantizers: QuantizerSet) -> Array:
        return layernorm_dense(
            x,
            weights[0],
            bias=weights[1],
            **self.norm_arguments(x),
            layernorm_input_axes=self.layernorm_input_axes,
            dot_input_axes=self.dot_input_axes,
            quantizer_set=quantizers,
        )


class LayerNormMLP(_Projecting):
    intermediate_dim: int = 2048
    enable_layernorm: bool = True
    layernorm_type: str = "layernorm"
    epsilon: float = 1e-6
    zero_centered_gamma: bool = False
    scale_init: Initializer | None = None
    scale_axes: Axes = ("embed",)
    ln_bias_init: Initializer = nn.initializers.zeros
    ln_bias_axes: Axes = ("embed",)
    kernel_init: Initializer | None = None
    kernel_axes_1: Axes = ("embed", "act", "mlp")
    kernel_axes_2: Axes = ("mlp", "embed")
    use_bias: bool = False
    bias_init: Initializer = nn.initializers.zeros
    bias_axes_1: Axes = ("act", "mlp")
    bias_axes_2: Axes = ("embed",)
    return_layernorm_output: bool = False
    activations: Sequence[str] = ("gelu",)
    activation_params: Mapping[str, float] | None = None
    intermediate_dropout_rng_name: str = "dropout"
    intermediate_dropout_rate: float = 0.0
    intermediate_hidden_dropout_dims: Sequence[int] = ()
    enable_low_rank_adaptation: bool = False
    low_rank_adaptation_dim: int = 32
    low_rank_adaptation_alpha: float | None = None
    axis: int | Sequence[int] = -1
    dtype: Any = jnp.float32
    layernorm_input_axes: Axes = None
    dot_1_input_axes: Axes = None
    dot_2_input_axes: Axes = None
    ffn1_ckpt_name: str = "ffn1"
    ffn2_ckpt_name: str = "ffn2"
    transpose_batch_sequence: bool = False  # a hint
    quantization_checkpoint_name: str | None = None

    @nn.compact
    def __call__(self, inputs: Array, deterministic: bool = False) -> tuple[Array, Array | None]:
        """The output, and the norm's if `return_layernorm_output` is set."""
        shape, width = self.features_last(inputs)[1], self.intermediate_dim
        count = 1 if isinstance(self.activations, str) else len(self.activations)
        init = side_by_side(self.kernel_init or fan_in, count)
        first = self.weights("wi_", (shape, (count, width)), (self.kernel_axes_1, self.bias_axes_1), init)
        second = self.weights("wo_", ((width,), shape), (self.kernel_axes_2, self.bias_axes_2))
        quantizers = [self.quantizers(postfix) for postfix in ("_0", "_1")]
        if self.fuses_norm(inputs) and (deterministic or not self.intermediate_dropout_rate):
            return self._fused(inputs, first, second, quantizers), None
        x, normalized = self.normalize(inputs)
        x = self.features_last(constrained(x, self.dot_1_input_axes))[0]
        x = checkpoint_name(self.project("wi_", x, len(shape), first, quantizers[0]), self.ffn1_ckpt_name)
        x = activation(x, self.activations, act_params=self.activation_params)
        rate, dims = self.intermediate_dropout_rate, self.intermediate_hidden_dropout_dims
        x = nn.Dropout(rate, dims, deterministic, self.intermediate_dropout_rng_name)(x)
        y = self.project("wo_", constrained(x, self.dot_2_input_axes), 1, second, quantizers[1])
        return checkpoint_name(y, self.ffn2_ckpt_name), normalized

    @nn.nowrap
    def _fused(self, x: Array, first: Weights, second: Weights, quantizers: list[QuantizerSet]) -> Array:
        return layernorm_mlp(
            x,
            kernels=(first[0], second[0]),
            biases=(first[1], second[1]),
            **self.norm_arguments(x),
            norm_input_axes=self.layernorm_input_axes,
            dot_1_input_axes=self.dot_1_input_axes,
            dot_2_input_axes=self.dot_2_input_axes,
            ffn1_ckpt_name=self.ffn1_ckpt_name,
            ffn2_ckpt_name=self.ffn2_ckpt_name,
            activation_type=self.activations,
            activation_params=self.activation_params,
            quantizer_sets=quantizers,
        )
