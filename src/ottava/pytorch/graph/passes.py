"""One call of a callable: its forward and backward graphs, and the autograd node that replays them."""

import functools
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ottava.pytorch.graph.hooks import CaptureHooks
from ottava.pytorch.graph.pool import Graph, Pool, unowned
from ottava.pytorch.graph.wgrads import DelayedWgrads
from ottava.pytorch.linear.weights import ADDED, Sink
from ottava.pytorch.runtime import internals
from ottava.pytorch.scaling import schedule, scopes
from ottava.pytorch.tensor.quantized import storage_of

FOREVER = sys.maxsize  # a position after that of every graph


class Sample(NamedTuple):
    """A callable, the `autocast` and the hooks around it, and the arguments that it is captured for."""

    owner: nn.Module | None
    function: Callable[..., Any]
    scope: AbstractContextManager[object]
    hooks: CaptureHooks
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = {}


class Options(NamedTuple):
    allow_unused: bool
    retains: bool  # backward may run twice
    reuses: bool  # inputs and outputs last only until their backward
    clones: bool  # autograd gets copies of the parameters' gradients


class Passes:
    """The forward and backward graphs of one sample. Warm up, capture each, and then call this to replay them.

    Each pass is a step of its own for delayed scaling, so the graphs hold the updates of the scales. The captures set
    the tensors that replays read (`inputs`, `parameters`, `incoming`) and write (`outputs`, and those behind `grads`).
    """

    def __init__(self, sample: Sample, pool: Pool, options: Options) -> None:
        self.sample, self.pool, self.options = sample, pool, options
        self.leaves, self.spec = _flatten(sample.args, sample.kwargs)
        self.samples = _tensors(self.leaves)
        self.differentiable = torch.is_grad_enabled()
        self.schedule = schedule.GraphStep()
        self.forward: Graph | None = None
        self.backward: Graph | None = None
        self.incoming: list[Tensor | None] = []
        self.grads: list[Callable[[], Tensor | None]] = []
        self.wgrads = DelayedWgrads()

    def warm_up(self) -> None:
        inputs, hooks = [tensor.detach().clone() for tensor in self.samples], self.sample.hooks
        with DelayedWgrads().listening():
            with hooks.around("forward"):
                outputs = _tensors(internals.nested_leaves(self._run(inputs)))
                parameters = self._parameters(inputs, outputs)
            if any(output.requires_grad for output in outputs):
                with hooks.around("backward"):
                    self._gradients(outputs, [*inputs, *parameters], _like(outputs, torch.zeros_like))

    def capture_forward(self) -> None:
        with self.sample.hooks.around("forward"):  # a hook may free the parameters, so their addresses come first
            with self.wgrads.listening(), self.pool.capturing() as self.forward:
                self.inputs = [torch.empty_like(tensor) for tensor in self.samples]
                self.results, self.result_spec = internals.flatten_nested(self._run(self.inputs))
            self.outputs = _tensors(self.results)
            self.results = [Tensor if isinstance(leaf, Tensor) else leaf for leaf in self.results]
            self.parameters = self._parameters(self.inputs, self.outputs)
            self.addresses = _addresses(self.parameters)

    def capture_backward(self) -> None:
        self.constant = [not output.requires_grad for output in self.outputs]
        if not all(self.constant):
            with self.sample.hooks.around("backward"):
                self._capture_gradients()
        self.retained = self.outputs if self.options.retains else None  # keeps what forward saved
        release = unowned if self.options.reuses and self.backward is not None else lambda tensor: tensor
        self.inputs, self.outputs = ([release(t.detach()) for t in some] for some in (self.inputs, self.outputs))

    def free(self) -> None:
        """Drop the graphs and their tensors, which the autograd nodes of earlier calls would keep alive."""
        self.forward = self.backward = self.retained = None
        self.inputs, self.outputs, self.incoming, self.grads = [], [], [], []
        self.wgrads = DelayedWgrads()

    def _capture_gradients(self) -> None:
        leaves = [*self.inputs, *self.parameters]
        flags = {p: getattr(p, ADDED) for p in self.parameters if hasattr(p, ADDED)}
        _set_fused(dict.fromkeys(flags, False))
        with self.wgrads.listening(), self.pool.capturing() as self.backward:
            incoming = _like(self.outputs, torch.empty_like)
            grads = self._gradients(self.outputs, leaves, incoming)
        self.fused = {p: True for p in flags if getattr(p, ADDED)}  # the flags that each replay must set
        _set_fused(flags)
        taken = [p for p, grad in zip(self.parameters, grads[len(self.inputs) :]) if grad is None or p in self.fused]
        delayed = {part for put in self.wgrads.puts for part in put.parts}
        # The parameters to whose `main_grad` the graph itself adds.
        self.accumulated = [p for p in taken if p.requires_grad and hasattr(p, "main_grad") and p not in delayed]
        self.wgrads.disown()
        self.incoming = list(map(unowned, incoming))
        self.grads = [self._delivery(*pair, index < len(self.inputs)) for index, pair in enumerate(zip(leaves, grads))]

    def _delivery(self, leaf: Tensor, grad: Tensor | None, is_input: bool) -> Callable[[], Tensor | None]:
        """What hands a gradient to autograd. Without a copy, `.grad` would alias what the next replay overwrites."""
        if grad is None:
            return lambda: None
        if leaf in self.fused and not getattr(leaf, "zero_out_wgrad", False):
            return functools.partial(torch.empty_like, unowned(grad))
        return unowned(grad).clone if is_input or self.options.clones else grad.detach

    def _run(self, inputs: list[Tensor]) -> Any:
        given = (tensor.requires_grad_(sample.requires_grad) for tensor, sample in zip(inputs, self.samples))
        args, kwargs = internals.unflatten_nested(
            [next(given) if isinstance(x, Tensor) else x for x in self.leaves], self.spec
        )
        with self.schedule, scopes.restored(None), self.sample.scope:
            return self.sample.function(*args, **kwargs)

    def _parameters(self, inputs: list[Tensor], outputs: list[Tensor]) -> list[Tensor]:
        """The leaves other than `inputs` that take a gradient. Autograd knows them even for a plain function."""
        reached = _reached(outputs)
        named = {f"input {index}": tensor for index, tensor in enumerate(inputs)}
        named |= {} if self.sample.owner is None else dict(self.sample.owner.named_parameters())
        unused = [name for name, tensor in named.items() if tensor.requires_grad and id(tensor) not in reached]
        if unused and reached and not self.options.allow_unused:
            raise ValueError(f"no output depends on {unused[0]}; pass allow_unused_input=True")
        return [tensor for tensor in reached.values() if not any(tensor is given for given in inputs)]

    def _gradients(self, outputs: list[Tensor], leaves: list[Tensor], incoming: list[Any]) -> list[Any]:
        """The gradient of each leaf, or None, given the `incoming` gradient of each output, or None."""
        roots = [(output, grad) for output, grad in zip(outputs, incoming) if grad is not None]
        (outputs, incoming), wanted = map(list, zip(*roots)), [leaf for leaf in leaves if leaf.requires_grad]
        grads = iter(torch.autograd.grad(outputs, wanted, incoming, self.options.retains, allow_unused=True))
        return [next(grads) if leaf.requires_grad else None for leaf in leaves]

    def __call__(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        tensors = self._checked(args, kwargs)
        outputs = iter(_Replay.apply(self, self.wgrads.begin(), *tensors, *self.parameters))
        return internals.unflatten_nested(
            [next(outputs) if leaf is Tensor else leaf for leaf in self.results], self.result_spec
        )

    def _checked(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[Tensor]:
        """The tensors among these arguments, which must be like the sample's."""
        leaves, spec = _flatten(args, {k: v for k, v in kwargs.items() if v is not None or k in self.sample.kwargs})
        if spec != self.spec or any(_fixed(a) != _fixed(b) for a, b in zip(leaves, self.leaves)):
            found, captured = (
                internals.unflatten_nested(list(map(_fixed, a)), b)
                for a, b in ((leaves, spec), (self.leaves, self.spec))
            )
            raise ValueError(f"the arguments are {found}, but the graph was captured for {captured}; capture another")
        tensors = _tensors(leaves)
        lost = any(given.requires_grad and not sample.requires_grad for given, sample in zip(tensors, self.samples))
        if torch.is_grad_enabled() and (lost or not self.differentiable):
            raise ValueError(
                "this call needs gradients that the graph lacks; capture it outside no_grad, with samples that "
                "require them as these arguments do"
            )
        if _addresses(self.parameters) != self.addresses:
            raise RuntimeError("a parameter's memory has moved since the capture; update it in place, or capture again")
        return tensors


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: Passes, sinks: list[Sink], *tensors: Tensor) -> tuple[Tensor, ...]:
        assert passes.forward is not None
        _copy(passes.inputs, tensors)
        passes.pool.replay(passes.forward)
        ctx.passes, ctx.sinks, ctx.activations = passes, sinks, object()
        if passes.backward is not None:
            end = FOREVER if passes.options.retains else passes.backward.position
            passes.pool.intact[ctx.activations] = range(passes.forward.position + 1, end)
        # The next replay overwrites the graph's own, and its backward pass may read them.
        outputs = tuple([output.detach() if passes.options.reuses else output.clone() for output in passes.outputs])
        ctx.mark_non_differentiable(*(output for output, constant in zip(outputs, passes.constant) if constant))
        return outputs

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        passes = ctx.passes
        if passes.backward is None:
            raise RuntimeError("reset() has freed the graph of this backward pass; run backward before it")
        if ctx.activations not in passes.pool.intact:
            raise RuntimeError(
                "another replay has overwritten what this backward pass needs; call graphed callables in the order of "
                "their capture, give microbatches in flight an _order, or pass retain_graph_in_backward=True"
            )
        if passes.options.retains and not all(internals.gradients_asked_for(passes.accumulated)):
            raise RuntimeError(
                "this backward pass leaves out weights whose gradients the graph adds to main_grad; ask for all "
                "gradients in one pass, or capture without fuse_wgrad_accumulation"
            )
        passes.wgrads.overwrite()
        _copy(passes.incoming, incoming)
        passes.pool.replay(passes.backward)
        _set_fused(passes.fused)
        passes.wgrads.queue(ctx.sinks)
        return None, None, *(deliver() for deliver in passes.grads)


def _flatten(args: Iterable[Any], kwargs: Mapping[str, Any]) -> tuple[list[Any], object]:
    return internals.flatten_nested((tuple(args), dict(sorted(kwargs.items()))))


def _tensors(leaves: list[Any]) -> list[Tensor]:
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


def _fixed(leaf: object) -> object:
    """What a graph cannot vary of an argument: a tensor's shape and dtype, or any other value."""
    return (tuple(leaf.shape), leaf.dtype) if isinstance(leaf, Tensor) else leaf


def _like(outputs: list[Tensor], make: Callable[[Tensor], Tensor]) -> list[Tensor | None]:
    return [make(output) if output.requires_grad else None for output in outputs]


def _copy(targets: Sequence[Tensor | None], sources: Sequence[Tensor]) -> None:
    for target, source in zip(targets, sources):
        if target is not None:
            target.copy_(source)


def _set_fused(flags: Mapping[Tensor, bool]) -> None:
    for parameter, flag in flags.items():
        setattr(parameter, ADDED, flag)


def _addresses(parameters: list[Tensor]) -> list[int]:
    return [tensor.data_ptr() for parameter in parameters for tensor in storage_of(parameter)]


def _reached(outputs: list[Tensor]) -> dict[int, Tensor]:
    """The leaves that a backward pass from `outputs` would reach, by id."""
    waiting: list[Any] = [torch.autograd.graph.get_gradient_edge(y).node for y in outputs if y.requires_grad]
    seen: dict[Any, None] = {}
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen[node] = None
            waiting += [earlier for earlier, _ in node.next_functions]
    return {id(node.variable): node.variable for node in seen if hasattr(node, "variable")}
