"""Ottava's fusions. Each is a pattern, the reasons why it may decline, and a call to the code that the modules use."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ottava.common.functions import Norm
from ottava.pytorch.linear import calls
from ottava.pytorch.linear.chain import Chain, Inputs, Stage, StageInputs
from ottava.pytorch.module import buffers
from ottava.pytorch.module.norm import LayerNorm, RMSNorm
from ottava.pytorch.ops.activation import ActivationOperation, row_factors
from ottava.pytorch.ops.basic import Bias
from ottava.pytorch.ops.basic.grouped_linear import GRAD_INPUT_BUFFER_KEY, OUTPUT_BUFFER_KEY
from ottava.pytorch.ops.linear import BasicLinear, GroupedLinear, in_dtype_of
from ottava.pytorch.parallel.tensor import Split
from ottava.pytorch.runtime.checks import autocast_dtype


class Step(NamedTuple):
    """One operation with what it is called with."""

    op: Any
    extras: tuple[Any, ...]  # its extra inputs: tensors, or a list of group sizes
    kwargs: Mapping[str, Any]


class Part(NamedTuple):
    """A place in a pattern, for an operation of one of these classes."""

    kinds: type | tuple[type, ...]
    optional: bool = False
    keywords: tuple[str, ...] = ()  # those of its `op_kwargs` that the fusion takes


class Rule(NamedTuple):
    """A fusion. `declines(*steps)` gives a reason not to fuse, or None; `run(x, *steps)` gives the output.

    Both get one `Step` for each part of the pattern, or None for an optional part that is left out.
    """

    name: str
    pattern: tuple[Part, ...]
    declines: Callable[..., str | None]
    run: Callable[..., Tensor]


def _stored_weight(op: Any) -> Tensor:
    """The parameter behind its first weight. To read a parametrized one would run the parametrization once more."""
    name = "weight" if isinstance(op, (LayerNorm, RMSNorm)) else op._names[0].weights[0]
    parametrized = hasattr(type(op), name)  # torch then makes it a property
    return next(op.parameters()) if parametrized else getattr(op, name)


def _dtypes_decline(first: Step, second: Step) -> str | None:
    """Each linear runs in its weight's dtype, and a chain has one dtype. Under `torch.autocast` all have that one's."""
    earlier, later = _stored_weight(first.op), _stored_weight(second.op)
    if earlier.dtype == later.dtype or autocast_dtype(later):
        return None
    return "needs weights of one dtype, or torch.autocast"


def _activation_declines(first: Step, activation: Step, second: Step) -> str | None:
    if activation.op.cache_quantized_input:
        return "keeps the activation's input in 16 bits, against cache_quantized_input=True"
    if reason := _dtypes_decline(first, second):
        return reason
    fits = activation.op._width_after(first.op.out_features) == second.op.in_features
    return None if fits else "needs the activation's output to fit the second linear"


def _same_tensor(a: object, b: object) -> bool:
    """Whether both are one tensor. Aliases count, since a reentrant checkpoint's replay detaches each argument."""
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
    up = first.op._stage_inputs()  # torch 2.11 cannot put the result of `_replace` in a compiled graph
    x = in_dtype_of(up.weights[0], x)
    probs = row_factors("scales", activation.extras[0], x) if activation.extras else None
    out = dgrad_out = None
    if first.kwargs or second.kwargs:
        out = second.op._checked_buffer(OUTPUT_BUFFER_KEY, second.kwargs.get(OUTPUT_BUFFER_KEY), x)
        dgrad_out = first.op._checked_buffer(GRAD_INPUT_BUFFER_KEY, first.kwargs.get(GRAD_INPUT_BUFFER_KEY), x)
    chain = Chain(
        (Stage(activation=activation.op.activation), Stage(saves_input=activation.op.activation_recompute_in_mlp))
    )
    stages = StageInputs(up.weights, up.biases, factors=probs), second.op._unscaled_inputs()
    inputs = Inputs(x, stages, None, out, dgrad_out)
    y = buffers.run((first.op._layer(), second.op._layer()), chain, inputs, None, first.extras[0])
    return second.op._with_scaled_bias(y, *second.extras, in_place=out is not None)


def _linear_declines(norm: Step | None, linear: Step, bias: Step | None) -> str | None:
    if norm is not None and norm.op.normalized_shape != (linear.op.in_features,):
        return "needs a norm over the linear's input features alone"
    if norm is not None and (reason := _dtypes_decline(norm, linear)):
        return reason
    return None if bias is None or bias.op.size == linear.op.out_features else "needs a bias as wide as the output"


def _mlp_declines(
    norm: Step | None, first: Step, first_bias: Step | None, activation: Step, second: Step, second_bias: Step | None
) -> str | None:
    if activation.extras:
        return "takes row factors between grouped linears only"
    up, down = first.op._split, second.op._split
    if (up or down) and not (up and up.column and down == Split(up.ranks, row=True, sequence=up.sequence)):
        return "needs a column-parallel and then a row-parallel linear, on the same ranks"
    reason = _linear_declines(norm, first, first_bias) or _linear_declines(None, second, second_bias)
    return reason or _activation_declines(first, activation, second)


class _Dense(NamedTuple):
    """The operations that make one stage."""

    norm: Step | None
    linear: Step
    bias: Step | None
    activation: Step | None = None

    def stage(self) -> Stage:
        norm = self.norm and Norm(self.norm.op.centered, self.norm.op.eps, self.norm.op.zero_centered_gamma)
        return Stage(norm, self.activation and self.activation.op.activation)

    def inputs(self) -> StageInputs:
        gamma = None if self.norm is None else self.norm.op.weight
        beta = self.norm.op.bias if self.norm is not None and self.norm.op.centered else None
        return StageInputs((self.linear.op.weight,), () if self.bias is None else (self.bias.op.bias,), gamma, beta)


def _dense(x: Tensor, norm: Any, linear: Step, bias: Any, activation: Step | None = None, *second: Any) -> Any:
    """One linear; or with an `activation` an MLP, whose `second` linear and bias follow that."""
    stages = [_Dense(norm, linear, bias, activation)] + ([_Dense(None, *second)] if second else [])
    first, last = stages[0].linear.op._split, stages[-1].linear.op._split
    split = first and Split(first.ranks, first.column, last.row, first.sequence)
    chain, inputs = Chain(tuple([each.stage() for each in stages]), split), tuple([each.inputs() for each in stages])
    x = in_dtype_of(inputs[0].weights[0], x) if norm is None else x
    return calls.run(tuple([each.linear.op._layer() for each in stages]), chain, Inputs(x, inputs))


_NORM, _BIAS = Part((LayerNorm, RMSNorm), optional=True), Part(Bias, optional=True)
_LINEAR, _ACTIVATION = Part(BasicLinear), Part(ActivationOperation)
_UP, _DOWN = Part(GroupedLinear, keywords=(GRAD_INPUT_BUFFER_KEY,)), Part(GroupedLinear, keywords=(OUTPUT_BUFFER_KEY,))
RULES = (
    Rule("expert MLP", (_UP, _ACTIVATION, _DOWN), _expert_mlp_declines, _expert_mlp),
    Rule("MLP", (_NORM, _LINEAR, _BIAS, _ACTIVATION, _LINEAR, _BIAS), _mlp_declines, _dense),
    Rule("linear", (_NORM, _LINEAR, _BIAS), _linear_declines, _dense),
)
