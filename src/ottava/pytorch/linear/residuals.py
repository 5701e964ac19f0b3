"""A residual connection around a branch of one or more chains, without a kernel of its own in either pass.

    x --+--> norm, linear ... linear --+--> y        forward, the last GEMM adds the residual
        +------------------------------+             backward, the norm's kernel adds its gradient

For that the residual must pass through the autograd node of the first chain, which returns it as a second output.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ottava.pytorch.linear import calls
from ottava.pytorch.linear.chain import Chain, Inputs
from ottava.pytorch.runtime import internals
from ottava.pytorch.runtime.checks import autocast_dtype


class Residual:
    """One connection, during one call. Its owner adds `value` to the branch's result, unless a chain has `added` it."""

    def __init__(self, value: Tensor, direct: bool) -> None:
        self.value, self.added = value, False
        self.direct = direct  # nothing, such as dropout or a norm, stands between the last GEMM and the sum


def is_unwatched(module: nn.Module) -> bool:
    """Whether only the `forward` of its class would see a call of `module`, whose result may then hold a residual."""
    replaced = "forward" in vars(module) or internals.is_compiled_apart(module)
    return not replaced and internals.hooks_around(module) is None


def run(
    layers: tuple[calls.Layer, ...],
    chain: Chain,
    inputs: Inputs,
    residual: Residual,
    last: bool,
    is_first_microbatch: bool | None = None,
) -> Any:
    """`calls.run` for a dense chain with one output, which takes over what it can of `residual`.

    The chain is the `last` of its branch if its output is the branch's.
    """
    x, value = inputs.x, residual.value
    if chain.split is None and not layers[0].state.spreads and _are_alike(x, value):
        if last and residual.direct and chain.stages[-1].activation is None:
            residual.added, inputs = True, Inputs(x, inputs.stages, residual=value)
        elif x is value and chain.stages[0].norm is not None:
            y, residual.value = calls.run(layers, Chain(chain.stages, returns_input=True), inputs, is_first_microbatch)
            return y
    return calls.run(layers, chain, inputs, is_first_microbatch)


def _are_alike(x: Tensor, value: Tensor) -> bool:
    """Whether both are plain tensors of the same tokens, in the dtype that the chain computes in."""
    if type(x) is not Tensor or type(value) is not Tensor:
        return False
    # Grad mode counts, since a reentrant checkpoint's first run must round as its second will.
    if torch.is_grad_enabled() and value.requires_grad and not x.requires_grad:
        return False
    if autocast_dtype(x) not in (None, x.dtype):
        return False
    return x is value or (x.dtype, x.device, x.shape[:-1]) == (value.dtype, value.device, value.shape[:-1])
