"""Calling a layer that lies on a residual branch, so that its chain can take over the residual's sums."""

from typing import Any

from torch import Tensor

from ottava.pytorch.linear import residuals
from ottava.pytorch.linear.chain import Chain
from ottava.pytorch.linear.residuals import Residual
from ottava.pytorch.module.linear import LayerNormLinear, Linear
from ottava.pytorch.module.mlp import LayerNormMLP

# As we wrote them. A subclass or a patch may do anything around the chain.
_LINEAR, _NORM_LINEAR, _MLP = Linear.forward, LayerNormLinear.forward, LayerNormMLP.forward


def call(layer: Any, x: Tensor, is_first_microbatch: bool | None, residual: Residual | None, last: bool) -> Any:
    """`layer(x, is_first_microbatch)`, with what `residuals.run` does to `residual`."""
    if residual is None or not (_is_one_chain(layer) and residuals.is_unwatched(layer)):
        return layer(x, is_first_microbatch)
    gamma, beta = (None, None) if isinstance(layer, Linear) else (layer.layer_norm_weight, layer.layer_norm_bias)
    chain, inputs = Chain(layer._stages(), layer._split), layer._inputs(x, gamma, beta)
    return residuals.run((layer._layer(),), chain, inputs, residual, last, is_first_microbatch)


def _is_one_chain(layer: Any) -> bool:
    """Whether the layer's `forward` only runs its stages, and returns their output alone."""
    forward = type(layer).forward
    if forward is _LINEAR:
        return not layer.return_bias
    if forward is _NORM_LINEAR or (forward is _MLP and not layer.checkpoint):
        return not (layer.return_bias or layer.return_layernorm_output)
    return False
