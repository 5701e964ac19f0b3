"""A whole encoder or decoder layer."""

from collections.abc import Mapping, Sequence
from enum import Enum
from typing import Any

import jax.numpy as jnp
from flax import linen as nn
from jax import Array

from ottava.jax import sharding as axes
from ottava.jax.attention.options import option
from ottava.jax.flax.attention import MultiHeadAttention, fields, linear_options, norm_options, token_axes
from ottava.jax.flax.base import Initializer, Module
from ottava.jax.flax.linear import LayerNorm, LayerNormMLP
from ottava.jax.flax.positions import RelativePositionBiases
from ottava.jax.sharding import with_sharding_constraint_by_logical_axes as constrained

_FOR_ATTENTION = """
    num_attention_heads num_gqa_groups attention_dropout dropout_rng_name layernorm_type layernorm_epsilon
    zero_centered_gamma use_bias bias_init enable_rotary_pos_emb rotary_pos_emb_windows rotary_pos_emb_group_method
    low_rank_adaptation_scope low_rank_adaptation_dim low_rank_adaptation_alpha dtype fuse_qkv_params
    transpose_batch_sequence enable_sequence_parallel scale_attn_logits scaled_query_init softmax_type
"""


class TransformerLayerType(Enum):
    ENCODER = "encoder"
    DECODER = "decoder"


class TransformerLayer(Module):
    hidden_size: int = 512
    mlp_hidden_size: int = 2048
    num_attention_heads: int = 8
    num_gqa_groups: int | None = None
    layernorm_type: str = "layernorm"
    layernorm_epsilon: float = 1e-6
    zero_centered_gamma: bool = False
    hidden_dropout: float = 0.1
    hidden_dropout_dims: Sequence[int] = ()
    attention_dropout: float = 0.1
    intermediate_dropout: float = 0.0
    intermediate_dropout_dims: Sequence[int] = ()
    dropout_rng_name: str = "dropout"
    mha_kernel_init: Initializer | None = None
    mlp_kernel_init: Initializer | None = None
    mlp_activations: Sequence[str] = ("gelu",)
    mlp_activation_params: Mapping[str, float] | None = None
    use_bias: bool = False
    bias_init: Initializer = nn.initializers.zeros
    apply_residual_connection_post_layernorm: bool = False
    output_layernorm: bool = False
    float32_attention_logits: bool = False  # a hint: scores are always FP32
    layer_type: TransformerLayerType = TransformerLayerType.ENCODER
    self_attn_mask_type: Any = "causal"
    self_attn_bias_type: Any = None
    enable_relative_embedding: bool = True
    relative_embedding: nn.Module | None = None
    enable_rotary_pos_emb: bool = False
    rotary_pos_emb_windows: tuple[int, int] = (1, 10000)
    rotary_pos_emb_group_method: str = "consecutive"
    low_rank_adaptation_scope: str = "none"
    low_rank_adaptation_dim: int = 32
    low_rank_adaptation_alpha: float | None = None
    dtype: Any = jnp.float32
    drop_path: float = 0.0
    fuse_qkv_params: bool = True
    transpose_batch_sequence: bool = False
    enable_sequence_parallel: bool = False
    scale_attn_logits: bool = False
    scaled_query_init: bool = True
    window_size: tuple[int, int] | None = None
    softmax_type: Any = "vanilla"
    score_mod: Any = None
    score_mod_bprop: Any = None

    @nn.compact
    def __call__(
        self,
        inputs: Array,
        encoded: Array | None = None,
        attention_mask: Array | None = None,
        encoder_decoder_mask: Array | None = None,
        deterministic: bool = False,
        decode: bool = False,
        max_decode_length: int | None = None,
        score_mod_tensors: Any = None,
        score_mod_bprop_tensors: Any = None,
    ) -> Array:
        decoder = option("layer_type", self.layer_type, TransformerLayerType) is TransformerLayerType.DECODER
        self._check(inputs, decoder, encoded, encoder_decoder_mask)
        x = constrained(inputs, token_axes(self, split=True))
        attention = self._attention(
            "self_attention" if decoder else "attention",
            input_layernorm=not self.output_layernorm,
            attn_mask_type=self.self_attn_mask_type,
            attn_bias_type=self.self_attn_bias_type,
            **fields(self, "window_size score_mod score_mod_bprop"),
        )
        tensors = {"score_mod_tensors": score_mod_tensors, "score_mod_bprop_tensors": score_mod_bprop_tensors}
        generated = attention.get_variable("cache", "cache_index", 0) if decode else 0
        keys = attention.get_variable("cache", "cached_key", x) if decode else x
        bias = self._relative_bias(self._length(keys, max_decode_length if decode else None), bidirectional=not decoder)
        branch = attention(x, x, attention_mask, bias, decode=decode, deterministic=deterministic, **tensors)
        x = self._add(x, branch, self.drop_path, deterministic)
        if encoded is not None:
            attention = self._attention("encoder_decoder_attention", attn_mask_type="padding")
            branch = attention(x, encoded, encoder_decoder_mask, deterministic=deterministic, query_offset=generated)
            x = self._add(x, branch, 0.0, deterministic)
        x = self._add(x, self._mlp()(x, deterministic), self.drop_path, deterministic)
        if not self.output_layernorm:
            return x
        options = norm_options(self)
        return LayerNorm(bias_axes=options.pop("ln_bias_axes"), dtype=self.dtype, name="output_layernorm", **options)(x)

    @nn.nowrap
    def _check(self, inputs: Array, decoder: bool, encoded: Array | None, cross_mask: Array | None) -> None:
        if self.hidden_size % self.num_attention_heads:
            raise ValueError(
                f"num_attention_heads={self.num_attention_heads} must divide hidden_size={self.hidden_size}"
            )
        if inputs.ndim != 3:
            raise ValueError(f"inputs has shape {inputs.shape}, but needs three axes: batch, tokens and features")
        if decoder and encoded is None:
            raise ValueError("encoded is None, but a DECODER layer attends to it; a decoder-only model uses ENCODER")
        if not decoder and (encoded is not None or cross_mask is not None):
            raise ValueError("encoded and encoder_decoder_mask are for layer_type=TransformerLayerType.DECODER")

    @nn.nowrap
    def _length(self, keys: Array, stated: int | None) -> int:
        length = keys.shape[not self.transpose_batch_sequence]
        if stated not in (None, length):
            raise ValueError(f"max_decode_length={stated}, but the cache holds {length} tokens; init with that length")
        return length

    @nn.nowrap
    def _relative_bias(self, length: int, bidirectional: bool) -> Array | None:
        if not self.enable_relative_embedding:
            return None
        init = nn.initializers.variance_scaling(1.0, "fan_avg", "uniform")
        embedding = self.relative_embedding or RelativePositionBiases(
            32, 128, self.num_attention_heads, init, dtype=self.dtype, name="relpos_bias"
        )
        return embedding(length, length, bidirectional)

    @nn.nowrap
    def _attention(self, name: str, **options: Any) -> MultiHeadAttention:
        return MultiHeadAttention(
            head_dim=self.hidden_size // self.num_attention_heads,
            kernel_init=self.mha_kernel_init,
            return_layernorm_output=self.apply_residual_connection_post_layernorm,
            name=name,
            **fields(self, _FOR_ATTENTION),
            **options,
        )

    @nn.nowrap
    def _mlp(self) -> LayerNormMLP:
        return LayerNormMLP(
            self.mlp_hidden_size,
            kernel_init=self.mlp_kernel_init,
            kernel_axes_1=(axes.W_FSDP_AXES, axes.W_JOINED_AXES, axes.W_TP_AXES),
            kernel_axes_2=(axes.W_TP_AXES, axes.W_FSDP_AXES),
            bias_axes_1=(axes.W_JOINED_AXES, axes.W_TP_AXES),
            bias_axes_2=(axes.W_NO_SHARD_AXES,),
            return_layernorm_output=self.apply_residual_connection_post_layernorm,
            activations=self.mlp_activations,
            activation_params=self.mlp_activation_params,
            intermediate_dropout_rng_name=self.dropout_rng_name,
            intermediate_dropout_rate=self.intermediate_dropout,
            intermediate_hidden_dropout_dims=self.intermediate_dropout_dims,
            layernorm_input_axes=token_axes(self, split=True),
            dot_1_input_axes=token_axes(self),
            dot_2_input_axes=token_axes(self, features=axes.HIDDEN_TP_AXES),
            name="mlp",
            **norm_options(self),
            **linear_options(self, "mlp"),
        )

    @nn.nowrap
    def _add(self, x: Array, branch: tuple[Array, Array | None], drop_path: float, deterministic: bool) -> Array:
        """The residual connection. It starts from the branch's norm, if the branch returned that."""
        y, normalized = branch
        y = constrained(y, token_axes(self, split=True))
        within_sample = 0 if self.transpose_batch_sequence else 1, 2
        for rate, shared in ((self.hidden_dropout, self.hidden_dropout_dims), (drop_path, within_sample)):
            y = nn.Dropout(rate, shared, deterministic, self.dropout_rng_name)(y)
        return constrained((x if normalized is None else normalized) + y, token_axes(self, split=True))
