"""The base classes of fusible operations, and the autograd node that runs custom ones.

A *custom* operation is one that a user writes with its own backward, as `op_backward` or `fuser_backward`.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ottava.pytorch.module.loading import Loadable
from ottava.pytorch.module.settings import Configured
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


class FusibleOperation(Configured, Loadable):
    """A module that `Sequential` may fuse with its neighbours. Ottava's own define `forward`, as any module does."""

    def forward(self, input: Tensor, *extra_inputs: Any, **kwargs: Any) -> Any:
        check_extra_inputs(self, len(extra_inputs))
        y, extra_outputs = run_custom(Passes([self], [self]), input, extra_inputs, [kwargs] * len(basics(self)))
        return (y, *extra_outputs) if extra_outputs else y


class BasicOperation(FusibleOperation):
    """Define `op_forward` and `op_backward`; or, with extra inputs or outputs, `fuser_forward` and `fuser_backward`.

    The quantizer arguments are always None: a linear quantizes its own operands.
    """

    num_extra_inputs = 0
    num_extra_outputs = 0

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        custom = {"op_forward", "op_backward", "fuser_forward", "fuser_backward"} & set(vars(cls))
        if custom and cls.forward is not FusibleOperation.forward and "forward" not in vars(cls):
            raise TypeError(f"{cls.__name__} inherits a forward that never calls {min(custom)}; override forward")

    def op_forward(self, ctx: OperationContext, input_: Tensor, **kwargs: Any) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} defines no op_forward; define it, with op_backward")

    def op_backward(self, ctx: OperationContext, grad_output: Tensor) -> tuple[Tensor, Iterable[Tensor | None]]:
        """The gradients of the input and of each parameter."""
        raise NotImplementedError(f"{type(self).__name__} defines no op_backward; define it, or fuse its backward too")

    def fuser_forward(
        self, basic_op_ctxs: Any, input_: Tensor, *, basic_op_extra_inputs: Any, basic_op_kwargs: Any, **quantizers: Any
    ) -> tuple[Tensor, Sequence[Sequence[Tensor]]]:
        """The output, and each basic operation's extra outputs."""
        return self.op_forward(basic_op_ctxs[0], input_, **quantizers, **basic_op_kwargs[0]), [()]

    def fuser_backward(self, basic_op_ctxs: Any, grad_output: Tensor, *, basic_op_grad_extra_outputs: Any) -> Any:
        """The input's gradient, and those of each basic operation's parameters and extra inputs."""
        grad, parameter_grads = self.op_backward(basic_op_ctxs[0], grad_output)
        return grad, [parameter_grads], [()]


class FusedOperation(FusibleOperation):
    """Stands for a run of basic operations. Define `fuser_forward`, `fuser_backward` or both; see `BasicOperation`."""

    def __init__(self, basic_ops: Iterable[FusibleOperation]) -> None:
        super().__init__()
        self.basic_ops = nn.ModuleList([basic for op in basic_ops for basic in basics(op)])
        if not self.basic_ops:
            raise ValueError("basic_ops is empty; pass the operations that this one stands for")

    @property
    def _basic_ops(self) -> nn.ModuleList:
        return self.basic_ops

    @property
    def num_extra_inputs(self) -> int:
        return sum(extra_inputs_of(op) for op in self.basic_ops)

    @property
    def num_extra_outputs(self) -> int:
        return sum(extra_outputs_of(op) for op in self.basic_ops)


def basics(op: nn.Module) -> list[Any]:
    """The basic operations that `op` stands for: itself, unless it is fused."""
    return list(op.basic_ops) if isinstance(op, FusedOperation) else [op]


def extra_inputs_of(op: nn.Module) -> int:
    return getattr(op, "num_extra_inputs", 0)


def extra_outputs_of(op: nn.Module) -> int:
    return getattr(op, "num_extra_outputs", 0)


def check_extra_inputs(op: nn.Module, given: int) -> None:
    if given != op.num_extra_inputs:
        raise TypeError(f"{type(op).__name__} got {given} extra inputs; pass {op.num_extra_inputs}")


def split_into_runs(values: Sequence[Any], counts: Iterable[int]) -> list[tuple[Any, ...]]:
    """`values` cut into runs of these lengths."""
    runs, start = [], 0
    for count in counts:
        runs.append(tuple(values[start : start + count]))
        start += count
    return runs


class Passes(NamedTuple):
    """What stands for one run of basic operations in each pass. The two may be fused differently."""

    forward: Sequence[nn.Module]
    backward: Sequence[nn.Module]  # in forward order


def run_custom(
    passes: Passes,
    x: Tensor,
    extras: Sequence[Any],
    kwargs: Sequence[Mapping[str, Any]],
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """Run custom operations as one autograd node. Returns the output and the extra outputs.

    `extras` holds all their extra inputs in turn, and `kwargs` one entry for each basic operation.
    """
    parameters = [parameter for op in passes.forward for basic in basics(op) for parameter in basic.parameters()]
    y, *extra_outputs = _Custom.apply(passes, kwargs, torch.is_grad_enabled(), x, *extras, *parameters)
    return y, tuple(extra_outputs)


def _with_positions(ops: Sequence[nn.Module]) -> list[tuple[nn.Module, slice]]:
    """Each operation with the positions of its basic ones."""
    ends = [sum(len(basics(op)) for op in ops[:stop]) for stop in range(len(ops) + 1)]
    return [(op, slice(start, stop)) for op, start, stop in zip(ops, ends, ends[1:])]


def _method(op: nn.Module, name: str) -> Any:
    if not hasattr(op, name):
        raise NotImplementedError(f"{type(op).__name__} defines no {name}; define it, or register it for one pass only")
    return getattr(op, name)


class _Custom(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        passes: Passes,
        kwargs: Sequence[Mapping[str, Any]],
        recording: bool,
        x: Tensor,
        *extras_and_parameters: Any,
    ) -> tuple[Tensor, ...]:
        ctx.backward_ops = passes.backward
        ctx.basic_ops = [basic for op in passes.forward for basic in basics(op)]
        ctx.contexts = [OperationContext(recording and any(ctx.needs_input_grad)) for _ in ctx.basic_ops]
        extras = split_into_runs(extras_and_parameters, map(extra_inputs_of, ctx.basic_ops))
        outputs, x = [], dequantized(x)
        for op, run in _with_positions(passes.forward):
            given = {"basic_op_extra_inputs": extras[run], "basic_op_kwargs": kwargs[run], **_NO_QUANTIZERS}
            x, made = _method(op, "fuser_forward")(ctx.contexts[run], x, **given)
            outputs += [output for own in made for output in own]
        ctx.counts = [len(context.saved_tensors) for context in ctx.contexts]
        ctx.save_for_backward(*(tensor for context in ctx.contexts for tensor in context.saved_tensors))
        for context in ctx.contexts:
            context.saved_tensors = ()
        return x, *outputs

    @staticmethod
    @torch.autograd.function.once_differentiable
    @internals.materializing
    def backward(ctx: Any, grad: Tensor, *extra_grads: Tensor) -> tuple[Any, ...]:
        for context, saved in zip(ctx.contexts, split_into_runs(ctx.saved_tensors, ctx.counts)):
            context.saved_tensors = saved
        incoming, grad = split_into_runs(extra_grads, map(extra_outputs_of, ctx.basic_ops)), dequantized(grad)
        parameters: list[Any] = []
        extras: list[Any] = []
        for op, run in reversed(_with_positions(ctx.backward_ops)):
            backward = _method(op, "fuser_backward")
            grad, own, own_extras = backward(ctx.contexts[run], grad, basic_op_grad_extra_outputs=incoming[run])
            parameters[:0] = [found for basic in own for found in basic]
            extras[:0] = [found for basic in own_extras for found in basic]
        for context in ctx.contexts:
            context.saved_tensors = ()
        return None, None, None, grad, *extras, *parameters
