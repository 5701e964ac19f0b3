"""The autograd node of operations that are run by their `fuser_forward` and `fuser_backward`.

The two passes may group the basic operations differently. They meet in one context for each basic operation.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ottava.pytorch.ops import channels
from ottava.pytorch.ops.channels import consumed, extra_inputs_of, extra_outputs_of, is_among, names, produced
from ottava.pytorch.runtime import internals
from ottava.pytorch.tensor.quantized import dequantized

_NO_QUANTIZERS = {"prev_op_grad_output_quantizer": None, "next_op_input_quantizer": None}


class OperationContext:
    """What one basic operation carries from its forward to its backward. It takes any attribute."""

    def __init__(self, requires_grad: bool) -> None:
        self.requires_grad = requires_grad
        self.saved_tensors: tuple[Tensor | None, ...] = ()

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        self.saved_tensors = tensors


class Placed(NamedTuple):
    """An operation of one pass, and the positions of the basic operations that it stands for."""

    op: nn.Module
    span: slice


class Passes(NamedTuple):
    """A run of basic operations, and what stands for them in each pass."""

    basic_ops: Sequence[Any]
    forward: Sequence[Placed]
    backward: Sequence[Placed]  # in forward order


def split_into_runs(values: Sequence[Any], counts: Iterable[int]) -> list[tuple[Any, ...]]:
    """`values` cut into runs of these lengths."""
    runs, start = [], 0
    for count in counts:
        runs.append(tuple(values[start : start + count]))
        start += count
    return runs


def run_custom(
    passes: Passes,
    x: Tensor,
    extras: Sequence[Any],
    kwargs: Sequence[Mapping[str, Any]],
) -> tuple[Tensor, tuple[Tensor | None, ...]]:
    """Run `passes` as one autograd node. Returns the output and all extra outputs, with None for any that is omitted.

    `extras` holds the extra inputs that come from outside the run, and `kwargs` one entry for each basic operation.
    """
    channels.check_run(passes.basic_ops, open_ended=True)
    parameters = [parameter for basic in passes.basic_ops for parameter in basic.parameters()]
    y, *extra_outputs = _Custom.apply(passes, kwargs, torch.is_grad_enabled(), x, *extras, *parameters)
    return y, tuple(extra_outputs)


def _method(op: nn.Module, name: str) -> Any:
    if not hasattr(op, name):
        raise NotImplementedError(f"{type(op).__name__} defines no {name}; define it, or register it for one pass only")
    return getattr(op, name)


def _flat(op: nn.Module, what: str, by_op: Iterable[Iterable[Any]], count: int) -> list[Any]:
    """What `op` has returned for each of its basic operations, as one list of `count` entries."""
    flat = [value for own in by_op for value in own]
    if len(flat) != count:
        raise RuntimeError(f"{type(op).__name__} returned {len(flat)} {what}; return {count}, grouped by operation")
    return flat


def _forward(
    passes: Passes,
    contexts: list[OperationContext],
    x: Tensor,
    extras: Iterable[Any],
    kwargs: Sequence[Mapping[str, Any]],
) -> list[Tensor | None]:
    """The output, and then the extra outputs."""
    inside, given = names(produced(passes.basic_ops)), iter(extras)
    sent: dict[str, Tensor | None] = {}
    outputs = []
    for op, span in passes.forward:
        own = passes.basic_ops[span]
        # A channel whose producer is in this same operation has sent nothing yet, so its consumers get None.
        inputs = [sent.get(each.name) if each and each.name in inside else next(given) for each in consumed(own)]
        by_op = split_into_runs(inputs, map(extra_inputs_of, own))
        x, made = _method(op, "fuser_forward")(
            contexts[span], x, basic_op_extra_inputs=by_op, basic_op_kwargs=kwargs[span], **_NO_QUANTIZERS
        )
        bound, read_later = produced(own), names(consumed(passes.basic_ops[span.stop :]))
        for channel, output in zip(bound, _flat(op, "extra outputs", made, len(bound))):
            if output is None and (channels.is_public(channel) or is_among(channel, read_later)):
                raise channels.omitted(channel)
            if channel is not None:
                sent[channel.name] = output
            outputs.append(output)
    return [x, *outputs]


def _backward(
    passes: Passes, contexts: list[OperationContext], grad: Tensor, extra_grads: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """The gradients of the input, of the extra inputs from outside, and of the parameters."""
    inside = names(produced(passes.basic_ops))
    incoming = split_into_runs(extra_grads, map(extra_outputs_of, passes.basic_ops))
    returned: dict[str, Tensor | None] = {}  # by channel, the sum over the consumers that have run
    extras: list[Tensor | None] = []
    parameters: list[Tensor | None] = []
    for op, span in reversed(passes.backward):
        own = passes.basic_ops[span]
        totals = [
            tuple(_sum(outer, channel and returned.get(channel.name)) for channel, outer in zip(produced([basic]), got))
            for basic, got in zip(own, incoming[span])
        ]
        backward = _method(op, "fuser_backward")
        grad, parameter_grads, input_grads = backward(contexts[span], grad, basic_op_grad_extra_outputs=totals)
        parameters[:0] = [found for basic in parameter_grads for found in basic]
        bound, outward = consumed(own), []
        for channel, found in zip(bound, _flat(op, "gradients of extra inputs", input_grads, len(bound))):
            if channel is not None and channel.name in inside:
                returned[channel.name] = _sum(returned.get(channel.name), found)
            else:
                outward.append(found)
        extras[:0] = outward
    return [grad, *extras, *parameters]


def _sum(a: Any, b: Any) -> Tensor | None:
    return b if a is None else a if b is None else a + b


def _distinct(outputs: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
    """Autograd would hand both gradients of a tensor that is returned twice to one of its places."""
    return tuple(
        output.detach() if output is not None and any(output is other for other in outputs[:index]) else output
        for index, output in enumerate(outputs)
    )


class _Custom(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        passes: Passes,
        kwargs: Sequence[Mapping[str, Any]],
        recording: bool,
        x: Tensor,
        *extras_and_parameters: Any,
    ) -> tuple[Tensor | None, ...]:
        requires_grad = recording and any(ctx.needs_input_grad)
        ctx.passes, ctx.contexts = passes, [_context(basic, requires_grad) for basic in passes.basic_ops]
        outputs = _forward(passes, ctx.contexts, dequantized(x), extras_and_parameters, kwargs)
        ctx.counts = [len(context.saved_tensors) for context in ctx.contexts]
        ctx.save_for_backward(*(tensor for context in ctx.contexts for tensor in context.saved_tensors))
        for context in ctx.contexts:
            context.saved_tensors = ()
        return _distinct(outputs)

    @staticmethod
    @torch.autograd.function.once_differentiable
    @internals.materializing
    def backward(ctx: Any, grad: Tensor, *extra_grads: Tensor | None) -> tuple[Any, ...]:
        for context, saved in zip(ctx.contexts, split_into_runs(ctx.saved_tensors, ctx.counts)):
            context.saved_tensors = saved
        grads = _backward(ctx.passes, ctx.contexts, dequantized(grad), extra_grads)
        for context in ctx.contexts:
            context.saved_tensors = ()
        return None, None, None, *grads


def _context(op: Any, requires_grad: bool) -> OperationContext:
    return getattr(op, "_new_context", OperationContext)(requires_grad)
