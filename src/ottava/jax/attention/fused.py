"""`fused_attn`: Transformer Engine's arguments, checked and turned into one plan and one call."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ottava.common import attention
from ottava.common.attention import AttentionPlan
from ottava.jax.attention import backends, core, geometry, placement
from ottava.jax.attention.options import (
    AttnBiasType,
    AttnMaskType,
    AttnSoftmaxType,
    CPStrategy,
    QKVLayout,
    option,
)
from ottava.jax.attention.records import Call, Geometry, Plan
from ottava.jax.attention.sequences import SequenceDescriptor
from ottava.jax.core.checks import check_float, check_shape


def fused_attn(
    qkv: Sequence[Array],
    bias: Array | None,
    sequence_descriptor: SequenceDescriptor | Array | None,
    seed: Array | None,
    attn_bias_type: AttnBiasType,
    attn_mask_type: AttnMaskType,
    qkv_layout: QKVLayout,
    softmax_type: AttnSoftmaxType,
    scaling_factor: float,
    dropout_probability: float,
    is_training: bool,
    max_segments_per_seq: int = 1,
    window_size: tuple[int, int] | None = None,
    context_parallel_strategy: CPStrategy = CPStrategy.DEFAULT,
    context_parallel_causal_load_balanced: bool = False,
    context_parallel_axis: str = "",
    context_checkpoint_name: str = "context",
    softmax_offset: Array | None = None,
    stripe_size: int | None = None,
    score_mod: Any = None,
    score_mod_bprop: Any = None,
    score_mod_tensors: Any = None,
    score_mod_bprop_tensors: Any = None,
    return_max_logit: bool = False,
) -> Any:
    """`[batch, queries, heads, value channels]`, and with `return_max_logit` also each head's largest score.

    An array in place of the descriptor is a mask that broadcasts to `[batch, heads, queries, keys]`. True hides.
    """
    if any(x is not None for x in (score_mod, score_mod_bprop, score_mod_tensors, score_mod_bprop_tensors)):
        raise NotImplementedError("score_mod and its companions are not implemented; pass the change as a bias")
    layout, kind = option("qkv_layout", qkv_layout, QKVLayout), option("attn_mask_type", attn_mask_type, AttnMaskType)
    q, k, v = _unpacked(qkv, layout)
    descriptor = sequence_descriptor if isinstance(sequence_descriptor, SequenceDescriptor) else None
    if layout.is_thd() and descriptor is None:
        raise ValueError(f"qkv_layout={layout} needs a SequenceDescriptor, to say where the segments lie")
    rate = dropout_probability if is_training else 0.0
    scores = _scores(layout, kind, window_size, attn_bias_type, float(scaling_factor), rate, return_max_logit)
    balancing = layout.balancing if context_parallel_causal_load_balanced else None
    ring = option("context_parallel_strategy", context_parallel_strategy, CPStrategy) is CPStrategy.RING
    axis = context_parallel_axis or placement.default_axis(q, k, context_parallel_causal_load_balanced)
    split = placement.Split(axis, ring, balancing, stripe_size)
    queries, keys, known = geometry.located(q, k, descriptor, scores.band, max_segments_per_seq, split)
    mask = None if descriptor else _by_query("the mask", _heads_merged(sequence_descriptor), q, k)
    plan = Plan(scores, known, checkpoint_name=context_checkpoint_name)
    call = Call(q, k, v, queries, keys, _bias(bias, attn_bias_type, q, k), None if mask is None else mask != 0)
    if mask is not None and kind.value.padding:
        plan, call = geometry.padded_by_mask(plan, call)
    plan, call = placement.placed(plan, _with_draws(call, seed) if rate else call, split)
    out, largest = core.run(plan, call, checked_sinks(softmax_type, softmax_offset, q.shape[2]))
    if known.storage == "packed":
        out *= geometry.poison(queries, keys, known).astype(out.dtype)
    return (out, largest) if return_max_logit else out


def _scores(
    layout: QKVLayout, kind: AttnMaskType, window: Any, bias_type: Any, scale: float, dropout: float, max_logit: bool
) -> AttentionPlan:
    if not 0 <= dropout < 1:
        raise ValueError(f"dropout_probability={dropout} must be at least 0 and less than 1")
    return AttentionPlan(
        layout="thd" if layout.is_thd() else "bshd",
        band=attention.band_of(kind.value, window, bottom_right_diagonal=False),
        scale=scale,
        dropout=dropout,
        bias_first=option("attn_bias_type", bias_type, AttnBiasType) is AttnBiasType.PRE_SCALE_BIAS,
        max_logit=max_logit,
        switches=attention.switches(deterministic=False),
    )


def _unpacked(qkv: Sequence[Array], layout: QKVLayout) -> tuple[Array, Array, Array]:
    if not isinstance(qkv, (tuple, list)) or len(qkv) != layout.arrays:
        raise ValueError(f"qkv must be a tuple of {layout.arrays} for qkv_layout={layout}")
    *single, last = (check_float("qkv", x) for x in qkv)
    joined = 4 - layout.arrays
    if joined > 1 and (last.ndim != 5 or last.shape[2] != joined):
        raise ValueError(f"qkv[-1] has shape {last.shape}, but {layout} needs [batch, tokens, {joined}, heads, size]")
    q, k, v = *single, *(jnp.unstack(last, axis=2) if joined > 1 else (last,))
    shapes = f"queries {q.shape}, keys {k.shape} and values {v.shape}"
    if not q.ndim == k.ndim == v.ndim == 4 or k.shape[:3] != v.shape[:3] or q.shape[::3] != k.shape[::3]:
        raise ValueError(f"{shapes} do not fit together as [batch, tokens, heads, channels]")
    if not k.shape[2] or q.shape[2] % k.shape[2]:
        raise ValueError(f"{shapes}: the query heads must be a multiple of the key heads")
    if not q.dtype == k.dtype == v.dtype:
        raise TypeError(f"queries, keys and values are {q.dtype}, {k.dtype} and {v.dtype}; cast them to one dtype")
    return q, k, v


def _bias(bias: Array | None, bias_type: AttnBiasType, q: Array, k: Array) -> Array | None:
    if (bias is None) != (option("attn_bias_type", bias_type, AttnBiasType) is AttnBiasType.NO_BIAS):
        raise ValueError(f"attn_bias_type={bias_type} {'needs a' if bias is None else 'takes no'} bias")
    return None if bias is None else _by_query("bias", check_float("bias", bias), q, k)


def _heads_merged(mask: Any) -> Any:
    """MaxText's masks have two axes of heads: `[batch, 1, 1, queries, keys]`."""
    return mask[:, 0] if getattr(mask, "ndim", 0) == 5 and mask.shape[1:3] == (1, 1) else mask


def _by_query(name: str, x: Any, q: Array, k: Array) -> Array | None:
    """A term of the scores, in the layout of a `Call`."""
    if x is None:
        return None
    full, shape = (len(q), q.shape[2], q.shape[1], k.shape[1]), getattr(x, "shape", ())
    if len(shape) != 4 or any(size not in (1, whole) for size, whole in zip(shape, full)):
        raise ValueError(f"{name} has shape {shape}, but needs four axes that broadcast to {full}")
    return jnp.broadcast_to(x, shape[:2] + full[2:]).swapaxes(1, 2)


def checked_sinks(softmax_type: AttnSoftmaxType, offset: Array | None, heads: int) -> Array | None:
    kind = option("softmax_type", softmax_type, AttnSoftmaxType)
    if (offset is None) == (kind is AttnSoftmaxType.LEARNABLE_SOFTMAX):
        raise ValueError(f"softmax_type={kind} {'needs a' if offset is None else 'takes no'} softmax_offset")
    if offset is not None:
        return check_shape("softmax_offset", offset, (1, heads, 1, 1)).reshape(heads).astype(jnp.float32)
    return jnp.zeros(heads, jnp.float32) if kind is AttnSoftmaxType.OFF_BY_ONE_SOFTMAX else None


def _with_draws(call: Call, seed: Array | None) -> Call:
    if seed is None:
        raise ValueError("seed is None, but dropout needs one; pass a key from jax.random")
    keys = seed if jnp.issubdtype(seed.dtype, jax.dtypes.prng_key) else jax.random.wrap_key_data(seed)
    first, second = (
        tokens._replace(draws=jax.random.bits(key, (*tokens.segment.shape, call.q.shape[2]), jnp.uint32))
        for tokens, key in zip((call.queries, call.keys), jax.random.split(keys.ravel()[0]))
    )
    return call._replace(queries=first, keys=second)


def is_fused_attn_kernel_available(
    is_training: bool,
    batch_size: int,
    q_dtype: Any,
    kv_dtype: Any,
    qkv_layout: QKVLayout,
    attn_bias_type: AttnBiasType,
    attn_mask_type: AttnMaskType,
    softmax_type: AttnSoftmaxType,
    dropout_probability: float,
    q_num_heads: int,
    kv_num_heads: int,
    q_max_seqlen: int,
    kv_max_seqlen: int,
    head_dim_qk: int,
    head_dim_v: int,
    window_size: tuple[int, int] | None = None,
    return_max_logit: bool = False,
    bottom_right_diagonal: bool | None = None,
    bias_batch: int | None = None,
    bias_heads: int | None = None,
    bias_seqlen_q: int | None = None,
    bias_seqlen_kv: int | None = None,
    max_segments_per_seq: int = 1,
) -> bool:
    """Whether cuDNN or Pallas would run this; `fused_attn` works either way. They do not choose by a bias's shape."""
    layout, kind = option("qkv_layout", qkv_layout, QKVLayout), option("attn_mask_type", attn_mask_type, AttnMaskType)
    option("softmax_type", softmax_type, AttnSoftmaxType)  # every backend has each
    rate = dropout_probability if is_training else 0.0
    scores = _scores(layout, kind, window_size, attn_bias_type, 1.0, rate, return_max_logit)
    band = attention.band_of(kind.value, window_size, bool(bottom_right_diagonal))
    storage = "packed" if layout.is_thd() else "padded" if kind.value.padding else "dense"
    plan = Plan(scores, Geometry(storage, geometry.relation(q_max_seqlen, kv_max_seqlen), max_segments_per_seq, band))
    array: Any = functools.partial(jax.ShapeDtypeStruct, dtype=q_dtype)
    q = array((batch_size, q_max_seqlen, q_num_heads, head_dim_qk))
    k, v = (array((batch_size, kv_max_seqlen, kv_num_heads, dim)) for dim in (head_dim_qk, head_dim_v))
    bias = None if option("attn_bias_type", attn_bias_type, AttnBiasType) is AttnBiasType.NO_BIAS else array(())
    call = Call(q, k, v, None, None, bias)  # type: ignore[arg-type]
    problems = (backends.problem(plan, call, backward) for backward in {False, is_training})
    return jnp.dtype(q_dtype) == jnp.dtype(kv_dtype) and all(map(backends.is_fused, problems))
