"""Ottava's fusions. Each is a pattern, the reasons why it may decline, and a call to the code that the modules use."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ottava.common.functions import Norm
from ottava.pytorch.block import Affine, Chain, Inputs
from ottava.pytorch.module import calls
from ottava.pytorch.module.norm import LayerNorm, RMSNorm
from ottava.pytorch.moe.linear import run_experts
from ottava.pytorch.moe.passes import Chain as ExpertChain
from ottava.pytorch.ops.activation import ActivationOperation, row_factors
from ottava.pytorch.ops.basic import Bias
from ottava.pytorch.ops.linear import BasicLinear, GroupedLinear
from ottava.pytorch.parallel.tensor import Split


class Step(NamedTuple):
    """One operation with what it is called with."""

    op: Any
    extras: tuple[Any, ...]
    kwargs: Mapping[str, Any]


class Part(NamedTuple):
    """A place in a pattern."""

    kinds: Any
    optional: bool = False


class Rule(NamedTuple):
    """`declines` and `run` get a `Step` for each part, or None; `run` gets the input first."""

    name: str
    pattern: tuple[Part, ...]
    declines: Callable[..., str | None]
    run: Callable[..., Tensor]


def _activation_declines(first: Step, activation: Step, second: Step) -> str | None:
    if activation.op.cache_quantized_input:
        return "keeps the activation's input in 16 bits, against cache_quantized_input=True"
    fits = activation.op._width_after(first.op.out_features) == second.op.in_features
    return None if fits else "needs the activation's output to fit the second linear"


def _same_tensor(a: Any, b: Any) -> bool:
    """A reentrant checkpoint detaches each argument apart, and its replay must fuse as the original did."""
    if a is b or torch.compiler.is_compiling() or not (isinstance(a, Tensor) and isinstance(b, Tensor)):
        return a is b
    return a.device == b.device and a.dtype == b.dtype and a.is_set_to(b)


def _expert_mlp_declines(first: Step, activation: Step, second: Step) -> str | None:
    a, b = first.extras[0], second.extras[0]
    on_host = isinstance(a, (list, tuple)) and isinstance(b, (list, tuple))
    if first.op.num_groups != second.op.num_groups or not (list(a) == list(b) if on_host else _same_tensor(a, b)):
        return "needs both linears to be given the same sizes, as one tensor or equal lists"
    if first.op.scale_bias:
        return "cannot scale the first linear's bias"
    return _activation_declines(first, activation, second)


def _expert_mlp(x: Tensor, first: Step, activation: Step, second: Step) -> Tensor:
    probs = row_factors("scales", activation.extras[0], x) if activation.extras else None
    chain = ExpertChain(activation.op.activation, recomputes=activation.op.activation_recompute_in_mlp)
    banks = first.op._bank(), second.op._bank(not second.op.scale_bias)
    y = run_experts((first.op, second.op), banks, x, first.extras[0], chain, probs)
    return second.op._with_scaled_bias(y, *second.extras)


def _linear_declines(norm: Step | None, linear: Step, bias: Step | None) -> str | None:
    if norm is not None and norm.op.normalized_shape != (linear.op.in_features,):
        return "needs a norm over the linear's input features alone"
    return None if bias is None or bias.op.size == linear.op.out_features else "needs a bias as wide as the output"


def _mlp_declines(norm: Step, first: Step, bias: Step, activation: Step, second: Step, last: Step) -> str | None:
    if activation.extras:
        return "takes row factors between grouped linears only"
    up, down = first.op._split, second.op._split
    if (up or down) and not (up and up.column and down == Split(up.ranks, False, True, up.sequence)):
        return "needs a column-parallel and then a row-parallel linear, on the same ranks"
    reason = _linear_declines(norm, first, bias) or _linear_declines(None, second, last)
    return reason or _activation_declines(first, activation, second)


def _dense(x: Tensor, norm: Step | None, activation: Step | None, *linears: tuple[Step, Step | None]) -> Tensor:
    function = gamma = beta = None
    if norm is not None:
        function = Norm(norm.op.centered, norm.op.eps, norm.op.zero_centered_gamma)
        gamma, beta = norm.op.weight, norm.op.bias if norm.op.centered else None
    affines = tuple([Affine((linear.op.weight,), None if bias is None else bias.op.bias) for linear, bias in linears])
    first, last = linears[0][0].op._split, linears[-1][0].op._split
    split = first and Split(first.ranks, first.column, last.row, first.sequence)
    chain = Chain(function, None if activation is None else activation.op.activation, split=split)
    return calls.run_dense(tuple([linear.op for linear, _ in linears]), chain, Inputs(x, gamma, beta, affines))


def _linear(x: Tensor, norm: Step | None, linear: Step, bias: Step | None) -> Tensor:
    return _dense(x, norm, None, (linear, bias))


def _mlp(x: Tensor, norm: Step, first: Step, bias: Step, activation: Step, second: Step, last: Step) -> Tensor:
    return _dense(x, norm, activation, (first, bias), (second, last))


_NORM, _BIAS = Part((LayerNorm, RMSNorm), optional=True), Part(Bias, optional=True)
_LINEAR, _GROUPED, _ACTIVATION = Part(BasicLinear), Part(GroupedLinear), Part(ActivationOperation)
RULES = (
    Rule("expert MLP", (_GROUPED, _ACTIVATION, _GROUPED), _expert_mlp_declines, _expert_mlp),
    Rule("MLP", (_NORM, _LINEAR, _BIAS, _ACTIVATION, _LINEAR, _BIAS), _mlp_declines, _mlp),
    Rule("linear", (_NORM, _LINEAR, _BIAS), _linear_declines, _linear),
)
