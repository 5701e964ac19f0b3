"""The attention modules. Arrays are batch-first unless `transpose_batch_sequence` is set. True in a mask hides."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from jax import Array, lax

from ottava.common.attention import band_of, fp8_of
from ottava.jax import sharding as axes
from ottava.jax.attention import AttnMaskType, AttnSoftmaxType, QKVLayout, SequenceDescriptor, fused_attn
from ottava.jax.attention.options import option
from ottava.jax.core.checks import check_choice
from ottava.jax.flax.base import Initializer, Module
from ottava.jax.flax.linear import DenseGeneral, LayerNormDenseGeneral, side_by_side
from ottava.jax.flax.positions import rotated
from ottava.jax.quantize import get_quantize_recipe
from ottava.jax.sharding import with_sharding_constraint_by_logical_axes as constrained

_ADAPTED = ("qkv_proj", "output_proj", "mlp")
_ALIASES = {
    "num_heads": "num_attention_heads",
    "dropout_rate": "attention_dropout",
    "apply_residual_connection_post_layernorm": "return_layernorm_output",
    "fuse_qkv": "fuse_qkv_params",
}


class DotProductAttention(Module):
    head_dim: int
    num_attention_heads: int
    num_gqa_groups: int | None = None
    attention_dropout: float = 0.0
    attn_mask_type: Any = "causal"
    attn_bias_type: Any = None  # post-scale if there is a bias
    dtype: Any = None  # of `softmax_offset`
    dropout_rng_name: str = "dropout"
    float32_logits: bool = False  # a hint: scores are always FP32
    qkv_layout: Any = "bshd_bshd_bshd"
    scale_factor: float | None = None
    transpose_batch_sequence: bool | None = None
    window_size: tuple[int, int] | None = None
    max_segments_per_seq: int = 1
    context_parallel_causal_load_balanced: bool = False
    context_parallel_axis: str = ""
    context_parallel_strategy: Any = "DEFAULT"
    context_checkpoint_name: str = "context"
    softmax_type: Any = "vanilla"
    score_mod: Any = None
    score_mod_bprop: Any = None
    return_max_logit: bool = False

    @nn.compact
    def __call__(
        self,
        query: Array,
        key: Array | None,
        value: Array | None,
        sequence_descriptor: SequenceDescriptor | Array | None = None,
        bias: Array | None = None,
        *,
        deterministic: bool = False,
        mask: Array | None = None,
        score_mod_tensors: Any = None,
        score_mod_bprop_tensors: Any = None,
    ) -> Any:
        """`[batch, tokens, heads, channels]`. A packed layout reads only `query`, or `query` and `key`."""
        if mask is not None and sequence_descriptor is not None:
            raise ValueError("mask and sequence_descriptor are both given; pass one")
        if fp8_of(get_quantize_recipe(), bf16_backward=False) is not None:
            raise NotImplementedError("fp8_dpa and fp8_mha are not implemented in JAX; leave them False")
        layout = option("qkv_layout", self.qkv_layout, QKVLayout)
        drops = self.attention_dropout > 0 and not deterministic
        qkv = self._batch_first((query, key, value)[: layout.arrays])
        descriptor = sequence_descriptor if mask is None else mask
        if self.is_initializing():  # MaxText initializes on one row, with the descriptor of its whole batch
            descriptor = jax.tree.map(lambda x: x[: len(qkv[0])], descriptor)
        result = fused_attn(
            qkv,
            bias,
            descriptor,
            self.make_rng(self.dropout_rng_name) if drops else None,
            self.attn_bias_type or ("no_bias" if bias is None else "post_scale_bias"),  # type: ignore[arg-type]
            self.attn_mask_type,
            layout,
            self.softmax_type,
            self.head_dim**-0.5 if self.scale_factor is None else self.scale_factor,
            self.attention_dropout,
            not deterministic,
            self.max_segments_per_seq,
            self.window_size,
            self.context_parallel_strategy,
            self.context_parallel_causal_load_balanced,
            self.context_parallel_axis,
            self.context_checkpoint_name,
            self._softmax_offset(),
            score_mod=self.score_mod,
            score_mod_bprop=self.score_mod_bprop,
            score_mod_tensors=score_mod_tensors,
            score_mod_bprop_tensors=score_mod_bprop_tensors,
            return_max_logit=self.return_max_logit,
        )
        out = _transposed(result[0] if self.return_max_logit else result, self.transpose_batch_sequence)
        return (out, result[1]) if self.return_max_logit else out

    @nn.nowrap
    def _batch_first(self, arrays: tuple[Any, ...]) -> tuple[Array, ...]:
        heads, groups = self.num_attention_heads, self.num_gqa_groups or self.num_attention_heads
        for name, x, count in zip(("query", "key"), arrays, (heads, groups)):
            if (shape := getattr(x, "shape", ()))[-2:] != (count, self.head_dim):
                raise ValueError(f"{name} has shape {shape}, but this module needs (..., {count}, {self.head_dim})")
        return jax.tree.map(lambda x: _transposed(x, self.transpose_batch_sequence), arrays)

    @nn.nowrap
    def _softmax_offset(self) -> Array | None:
        if option("softmax_type", self.softmax_type, AttnSoftmaxType) is not AttnSoftmaxType.LEARNABLE_SOFTMAX:
            return None
        shape, names = (1, self.num_attention_heads, 1, 1), (None, axes.HEAD_AXES, None, None)
        return self.boxed("softmax_offset", nn.initializers.zeros, names, shape, self.dtype or jnp.float32)


def _transposed(x: Array, swap: bool | None) -> Array:
    return x.swapaxes(0, 1) if swap else x


def token_axes(module: Any, split: bool = False, features: str = axes.HIDDEN_AXES) -> tuple[str, ...]:
    """The logical axes of an activation. `split` marks those that sequence parallelism cuts."""
    sequence = axes.SEQLEN_TP_AXES if split and module.enable_sequence_parallel else axes.SEQLEN_AXES
    tokens = (sequence, axes.BATCH_AXES) if module.transpose_batch_sequence else (axes.BATCH_AXES, sequence)
    return *tokens, features


def linear_options(module: Any, part: str) -> dict[str, Any]:
    """What a layer hands on to the linear module that is `part` of it."""
    scope = module.low_rank_adaptation_scope.lower()
    check_choice("low_rank_adaptation_scope", scope, ("none", "all", *_ADAPTED, *(f"exclude_{p}" for p in _ADAPTED)))
    adapted = scope in ("all", part) or (scope.startswith("exclude_") and scope != f"exclude_{part}")
    shared = fields(module, "use_bias bias_init low_rank_adaptation_dim low_rank_adaptation_alpha dtype")
    return {"enable_low_rank_adaptation": adapted, **shared}


def norm_options(module: Any) -> dict[str, Any]:
    names = {"scale_axes": (axes.W_NO_SHARD_AXES,), "ln_bias_axes": (axes.W_NO_SHARD_AXES,)}
    return {"epsilon": module.layernorm_epsilon, **names, **fields(module, "layernorm_type zero_centered_gamma")}


def fields(module: Any, names: str) -> dict[str, Any]:
    return {name: getattr(module, name) for name in names.split()}


class MultiHeadAttention(Module):
    """With T5's defaults: the scores are not scaled, but the query kernel starts smaller."""

    head_dim: int
    num_attention_heads: int
    num_gqa_groups: int | None = None
    attention_dropout: float = 0.0
    dropout_rng_name: str = "dropout"
    input_layernorm: bool = True
    layernorm_type: str = "layernorm"
    layernorm_epsilon: float = 1e-6
    return_layernorm_output: bool = False
    zero_centered_gamma: bool = False
    kernel_init: Initializer | None = None
    use_bias: bool = False
    bias_init: Initializer = nn.initializers.zeros
    attn_mask_type: Any = "causal"
    attn_bias_type: Any = None
    enable_rotary_pos_emb: bool = False
    rotary_pos_emb_windows: tuple[int, int] = (1, 10000)
    rotary_pos_emb_group_method: str = "consecutive"
    low_rank_adaptation_scope: str = "none"
    low_rank_adaptation_dim: int = 32
    low_rank_adaptation_alpha: float | None = None
    dtype: Any = jnp.float32
    fuse_qkv_params: bool = True
    transpose_batch_sequence: bool | None = None
    enable_sequence_parallel: bool = False
    scale_attn_logits: bool = False
    scaled_query_init: bool = True
    float32_logits: bool = False  # a hint: scores are always FP32
    window_size: tuple[int, int] | None = None
    softmax_type: Any = "vanilla"
    score_mod: Any = None
    score_mod_bprop: Any = None
    # Older names.
    num_heads: int | None = None
    dropout_rate: float | None = None
    output_layernorm: bool | None = None
    apply_residual_connection_post_layernorm: bool | None = None
    fuse_qkv: bool | None = None

    def __post_init__(self) -> None:
        for old, new in (_ALIASES | {"output_layernorm": "input_layernorm"}).items():
            if (value := getattr(self, old)) is not None:
                warnings.warn(f"{old} is deprecated; use {new}", DeprecationWarning, stacklevel=3)
                object.__setattr__(self, new, value if old in _ALIASES else not value)
                object.__setattr__(self, old, None)
        super().__post_init__()

    @nn.compact
    def __call__(
        self,
        inputs_q: Array,
        inputs_kv: Array,
        mask: Array | None = None,
        bias: Array | None = None,
        *,
        decode: bool = False,
        deterministic: bool = False,
        score_mod_tensors: Any = None,
        score_mod_bprop_tensors: Any = None,
        query_offset: Array | int = 0,
    ) -> tuple[Array, Array | None]:
        """The output, and the norm's if that is asked for. One array as both inputs means self-attention.

        `query_offset` is the rotary position of the first query, for cross-attention while a decoder generates.
        """
        for name, x in (("inputs_q", inputs_q), ("inputs_kv", inputs_kv)):
            if x.ndim != 3:
                raise ValueError(f"{name} has shape {x.shape}, but needs three axes: batch, tokens and features")
        projections, normalized = self._project(inputs_q, inputs_kv)
        q, k, v = map(self._heads, projections)
        start: Any = self.get_variable("cache", "cache_index", 0) if decode else 0
        if self.enable_rotary_pos_emb:
            rotary = self.rotary_pos_emb_windows, self.rotary_pos_emb_group_method
            q, k = rotated(q, start + query_offset, *rotary), rotated(k, start, *rotary)
        masking = fields(self, "attn_mask_type window_size")
        if decode and (cached := self._cached(k, v)):
            (k, v), masking = cached, {"attn_mask_type": "no_mask"}
            mask, bias = self._decoding_terms(start, q.shape[1], k.shape[1], mask, bias)
        shared = "head_dim num_attention_heads num_gqa_groups attention_dropout dropout_rng_name attn_bias_type dtype"
        options = fields(self, f"{shared} softmax_type score_mod score_mod_bprop") | masking
        attention = DotProductAttention(scale_factor=None if self.scale_attn_logits else 1.0, **options)
        tensors = {"score_mod_tensors": score_mod_tensors, "score_mod_bprop_tensors": score_mod_bprop_tensors}
        x = lax.collapse(attention(q, k, v, mask, bias, deterministic=deterministic, **tensors), 2, 4)
        output = DenseGeneral(
            inputs_q.shape[-1],
            self._kernel_init,
            kernel_axes=(axes.W_TP_AXES, axes.W_FSDP_AXES),
            bias_axes=(axes.W_NO_SHARD_AXES,),
            input_axes=token_axes(self, features=axes.HIDDEN_TP_AXES),
            name="out",
            **linear_options(self, "output_proj"),
        )
        return output(_transposed(x, self.transpose_batch_sequence)), normalized

    @property
    def _kernel_init(self) -> Initializer:
        return self.kernel_init or nn.initializers.variance_scaling(1.0, "fan_in", "normal")

    @nn.nowrap
    def _project(self, inputs_q: Array, inputs_kv: Array) -> tuple[Any, Array | None]:
        """The queries, keys and values, and the second result of the module."""
        heads, init = self.num_attention_heads, self._kernel_init
        groups = self.num_gqa_groups or heads
        if heads % groups:
            raise ValueError(f"num_gqa_groups={groups} must divide num_attention_heads={heads}")
        wide, narrow, own = heads * self.head_dim, groups * self.head_dim, inputs_q is inputs_kv

        def query_init(*arguments: Any) -> Array:
            return init(*arguments) / (self.head_dim**0.5 if self.scaled_query_init else 1)

        if self.fuse_qkv_params and own and heads == groups:
            qkv, normalized = self._first("qkv", (3, wide), side_by_side(init, 3, query_init), False)(inputs_q)
            return jnp.unstack(qkv, axis=2), normalized
        q, normalized = self._first("query", (wide,), query_init, own)(inputs_q)
        x = normalized if own and self.input_layernorm else inputs_kv
        if self.fuse_qkv_params:
            k, v = jnp.unstack(DenseGeneral(**self._options("kv", (2, narrow), side_by_side(init, 2)))(x), axis=2)
        else:
            k, v = (DenseGeneral(**self._options(name, (narrow,), init))(x) for name in ("key", "value"))
        return (q, k, v), normalized if self.return_layernorm_output else None

    @nn.nowrap
    def _first(self, name: str, features: tuple[int, ...], init: Initializer, feeds_keys: bool) -> nn.Module:
        return LayerNormDenseGeneral(
            enable_layernorm=self.input_layernorm,
            return_layernorm_output=self.input_layernorm and (self.return_layernorm_output or feeds_keys),
            layernorm_input_axes=token_axes(self, split=True),
            dot_input_axes=token_axes(self),
            **norm_options(self),
            **self._options(name, features, init),
        )

    @nn.nowrap
    def _options(self, name: str, features: tuple[int, ...], init: Initializer) -> dict[str, Any]:
        outputs = (axes.W_JOINED_AXES, axes.W_TP_AXES)[-len(features) :]
        layout = {"features": features, "kernel_axes": (axes.W_FSDP_AXES, *outputs), "bias_axes": outputs}
        return {"name": name, "kernel_init": init, **layout, **linear_options(self, "qkv_proj")}

    @nn.nowrap
    def _heads(self, x: Array) -> Array:
        x = _transposed(x, self.transpose_batch_sequence)
        x = x.reshape(*x.shape[:2], x.shape[2] // self.head_dim, self.head_dim)
        return constrained(x, (axes.BATCH_AXES, axes.SEQLEN_AXES, axes.HEAD_AXES, axes.HIDDEN_AXES))

    @nn.nowrap
    def _cached(self, k: Array, v: Array) -> list[Array]:
        """All keys and values, once the new ones are stored. The first call only makes a cache of its own length."""
        ready, swap = self.has_variable("cache", "cached_key"), self.transpose_batch_sequence
        new = {"cached_key": _transposed(k, swap), "cached_value": _transposed(v, swap)}
        caches = [self.variable("cache", name, jnp.zeros_like, x) for name, x in new.items()]
        index = self.variable("cache", "cache_index", jnp.zeros, (), jnp.int32)
        if not ready:
            return []
        batch, length, *rest = _transposed(caches[0].value, swap).shape
        if (batch, *rest) != (len(k), *k.shape[2:]) or k.shape[1] > length:
            raise ValueError(f"new keys of shape {k.shape} do not fit the cache of {(batch, length, *rest)}")
        for cache, x in zip(caches, new.values()):
            x = jnp.where(index.value + k.shape[1] > length, jnp.nan, x)  # a full cache cannot raise under `jit`
            cache.value = lax.dynamic_update_slice_in_dim(cache.value, x, index.value, 0 if swap else 1)
        index.value += k.shape[1]
        return [_transposed(cache.value, swap) for cache in caches]

    @nn.nowrap
    def _decoding_terms(self, start: Array, queries: int, keys: int, mask: Any, bias: Any) -> tuple[Array, Any]:
        """The mask and the bias of the new queries. Those given may have a row for each place in the cache."""
        if isinstance(mask, SequenceDescriptor):
            raise TypeError("mask is a SequenceDescriptor, but decode=True takes an array over the cache")
        mask, bias = (
            x if x is None or x.shape[2] != keys else lax.dynamic_slice_in_dim(x, start, queries, 2)
            for x in (mask, bias)
        )
        band = band_of(option("attn_mask_type", self.attn_mask_type, AttnMaskType).value, self.window_size, None)
        key = jnp.arange(keys)
        lead = key - (start + jnp.arange(queries))[None, None, :, None]
        hidden = (lead > band.ahead) | (lead < -band.behind) | (key >= start + queries)
        return hidden if mask is None else hidden | (mask != 0), bias
