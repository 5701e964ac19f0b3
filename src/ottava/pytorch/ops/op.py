"""The base classes of fusible operations.

A *custom* operation is one that a user writes with its own backward, as `op_backward` or `fuser_backward`.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from ottava.pytorch.module.loading import Loadable
from ottava.pytorch.module.settings import Configured
from ottava.pytorch.ops import channels
from ottava.pytorch.ops.channels import Channel
from ottava.pytorch.ops.custom import OperationContext, Passes, Placed, run_custom


class FusibleOperation(Configured, Loadable):
    """A module that `Sequential` may fuse with its neighbours. Ottava's own define `forward`, as any module does."""

    def forward(self, input: Tensor, *extra_inputs: Any, **kwargs: Any) -> Any:
        begin_call(self, len(extra_inputs))
        y, extra_outputs = run_custom(passes_of([self], [self]), input, extra_inputs, [kwargs] * len(basics(self)))
        return (y, *extra_outputs) if extra_outputs else y


class BasicOperation(FusibleOperation):
    """Define `op_forward` and `op_backward`; or, with extra inputs or outputs, `fuser_forward` and `fuser_backward`.

    The quantizer arguments are always None: a linear quantizes its own operands.
    """

    num_extra_inputs = 0
    num_extra_outputs = 0
    _runs_by_pass: ClassVar[bool] = False  # it defines `forward`, and also each pass alone, for fusions of the other
    _input_channels: Mapping[int, Channel] = {}  # by index. Binding gives the operation a mapping of its own
    _output_channels: Mapping[int, Channel] = {}
    _has_run = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        custom = {"op_forward", "op_backward", "fuser_forward", "fuser_backward"} & set(vars(cls))
        if custom and cls.forward is not FusibleOperation.forward and "forward" not in vars(cls):
            raise TypeError(f"{cls.__name__} inherits a forward that never calls {min(custom)}; override forward")

    def set_extra_input_channel(self, index: int, channel: str | None) -> Self:
        """In a `Sequential`, take this extra input from an earlier operation's extra output. None unbinds it."""
        self._check_binding("input", index, self.num_extra_inputs, channel)
        self._input_channels = _rebound(self._input_channels, index, channel, True)
        return self

    def set_extra_output_channel(self, index: int, channel: str | None, *, output_to_caller: bool = True) -> Self:
        """In a `Sequential`, offer this extra output to later operations. None unbinds it, and makes it public."""
        self._check_binding("output", index, self.num_extra_outputs, channel)
        if not isinstance(output_to_caller, bool):
            raise TypeError(f"output_to_caller={output_to_caller!r} must be True or False")
        self._output_channels = _rebound(self._output_channels, index, channel, output_to_caller)
        return self

    def _check_binding(self, side: str, index: int, count: int, channel: str | None) -> None:
        name = type(self).__name__
        if index not in range(count):
            raise IndexError(f"index={index!r} names no extra {side} of {name}, which has {count}; count from 0")
        if channel is not None and not (isinstance(channel, str) and channel):
            raise ValueError(f"channel={channel!r} is no name; pass a non-empty string, or None to unbind")
        if self._has_run:
            raise RuntimeError(
                f"this {name} has already run, which fixes its channels; bind them before the first call"
            )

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
        """It feeds those itself whose channel starts inside it."""
        return len(channels.from_outside(basics(self)))

    @property
    def num_extra_outputs(self) -> int:
        return len(channels.produced(basics(self)))


def basics(op: nn.Module) -> list[Any]:
    """The basic operations that `op` stands for: itself, unless it is fused."""
    return list(op.basic_ops) if isinstance(op, FusedOperation) else [op]


def passes_of(forward: Sequence[nn.Module], backward: Sequence[nn.Module]) -> Passes:
    """The passes of one run of basic operations, from what stands for it in each."""

    def placed(ops: Sequence[nn.Module]) -> list[Placed]:
        bounds = [0, *accumulate(len(basics(op)) for op in ops)]
        return [Placed(op, slice(*span)) for op, span in zip(ops, pairwise(bounds))]

    return Passes([basic for op in forward for basic in basics(op)], placed(forward), placed(backward))


def begin_call(op: nn.Module, extra_inputs: int) -> None:
    """Check how many extra inputs a call has, and fix the operation's channels."""
    if extra_inputs != op.num_extra_inputs:
        raise TypeError(f"{type(op).__name__} got {extra_inputs} extra inputs; pass {op.num_extra_inputs}")
    if extra_inputs or op.num_extra_outputs or isinstance(op, FusedOperation):
        fix_channels(basics(op))


def fix_channels(ops: Sequence[nn.Module]) -> None:
    """Refuse later bindings, so that a checkpoint's replay and backward see the channels that forward saw."""
    if not torch.compiler.is_compiling():
        for op in ops:
            if isinstance(op, BasicOperation):
                vars(op)["_has_run"] = True


def _rebound(bound: Mapping[int, Channel], index: int, name: str | None, to_caller: bool) -> dict[int, Channel]:
    others = {own: channel for own, channel in bound.items() if own != index}
    return others if name is None else others | {index: Channel(name, to_caller)}
