"""Flax modules, with Transformer Engine's arguments, and its names and shapes of parameters."""

import importlib
from types import ModuleType

from ottava.jax.flax.attention import DotProductAttention, MultiHeadAttention
from ottava.jax.flax.base import TransformerEngineBase, extend_logical_axis_rules
from ottava.jax.flax.linear import DenseGeneral, LayerNorm, LayerNormDenseGeneral, LayerNormMLP
from ottava.jax.flax.positions import RelativePositionBiases
from ottava.jax.flax.softmax import Softmax
from ottava.jax.flax.transformer import TransformerLayer, TransformerLayerType
from ottava.jax.flax.wrappers import make_dot_general_cls, make_grouped_dense_cls, wrap_function_in_te_state_module

__all__ = [
    "DenseGeneral",
    "DotProductAttention",
    "LayerNorm",
    "LayerNormDenseGeneral",
    "LayerNormMLP",
    "MultiHeadAttention",
    "RelativePositionBiases",
    "Softmax",
    "TransformerEngineBase",
    "TransformerLayer",
    "TransformerLayerType",
    "extend_logical_axis_rules",
    "make_dot_general_cls",
    "make_grouped_dense_cls",
    "wrap_function_in_te_state_module",
]


def __getattr__(name: str) -> ModuleType:
    """`nnx` loads on first use: Flax's own reads private parts of JAX, and can fail to import where Linen works."""
    if name != "nnx":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.nnx")
