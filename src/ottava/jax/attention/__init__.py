"""Attention as a function."""

from ottava.jax.attention.fused import fused_attn, is_fused_attn_kernel_available
from ottava.jax.attention.options import (
    AttnBiasType,
    AttnMaskType,
    AttnSoftmaxType,
    CPStrategy,
    QKVFormat,
    QKVLayout,
    ReorderStrategy,
    canonicalize_attn_mask_type,
)
from ottava.jax.attention.reorder import inverse_reorder_causal_load_balancing, reorder_causal_load_balancing
from ottava.jax.attention.sequences import SequenceDescriptor, make_swa_mask, run_length_fill

__all__ = [
    "AttnBiasType",
    "AttnMaskType",
    "AttnSoftmaxType",
    "CPStrategy",
    "QKVFormat",
    "QKVLayout",
    "ReorderStrategy",
    "SequenceDescriptor",
    "canonicalize_attn_mask_type",
    "fused_attn",
    "inverse_reorder_causal_load_balancing",
    "is_fused_attn_kernel_available",
    "make_swa_mask",
    "reorder_causal_load_balancing",
    "run_length_fill",
]
