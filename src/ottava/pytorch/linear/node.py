"""Autograd for every chain: whatever its stages, it is one node."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ottava.common.dispatch import Backend, Dispatcher
from ottava.common.plan import HIGH_PRECISION, LinearPlan
from ottava.kernels.operands import Source
from ottava.kernels.runtime.device import hardware_of
from ottava.pytorch.functional.copies import Copies, Slot, side_by_side
from ottava.pytorch.functional.delayed import Scales
from ottava.pytorch.functional.rows import all_ordinary
from ottava.pytorch.linear.backward import InputGrads, OutputGrads
from ottava.pytorch.linear.chain import Chain, Inputs, StageInputs
from ottava.pytorch.linear.forward import WeightJob, cast_weight, forward
from ottava.pytorch.linear.job import Extras, Job, Slots, Wanted, Wgrad
from ottava.pytorch.runtime import internals, tree
from ottava.pytorch.runtime.tape import Taped
from ottava.pytorch.scaling import snapshots
from ottava.pytorch.scaling.snapshots import CallScales, TracedScales

Outputs = Tensor | tuple[Tensor, Tensor]  # the second is the norm's, if the chain returns that
Grads = tuple[Tensor | None, ...]


class Hooks(NamedTuple):
    """What a layer does differently for one stage, in eager mode."""

    cache: Callable[[Callable[[], Copies]], Copies] | None = None  # is given the function that casts the weight
    sink: Callable[[Wgrad], Grads] | None = None  # returns what autograd gets for each of the weight's parameters
    watch: Callable[[str, Source, Slot | None], None] | None = None


class Call(NamedTuple):
    """One call of a chain, but for its inputs. Its stages may belong to several layers."""

    chain: Chain
    plans: tuple[LinearPlan, ...]  # for each stage
    stage_counts: tuple[int, ...] = (1,)  # for each layer
    sharded: bool = False  # by FSDP
    delayed: tuple[CallScales | None, ...] = ()  # for each layer, or empty
    hooks: tuple[Hooks, ...] = ()  # for each stage, or empty

    def slots(self, scales: Sequence[Scales | None]) -> list[Slots | None]:
        """For each stage, given the scales of each layer."""
        return [own and Slots(own, index) for own, count in zip(scales, self.stage_counts) for index in range(count)]


def run(call: Call, inputs: Inputs) -> Outputs:
    if call == _ORDINARY and inputs.sizes is None:
        (tensors,), dtype = inputs.stages, inputs.x.dtype
        if len(tensors.weights) == 1 and all(p.dtype == dtype for p in tensors.weights + tensors.biases):
            return _ordinary.choose("high precision", hardware_of(inputs.x.device)).run(call, inputs)
    return _chain(call, inputs)


@torch.compiler.allow_in_graph
def run_compiled(call: Call, inputs: Inputs, layers: tuple[TracedScales | None, ...]) -> Outputs:
    """`run`, hidden from Dynamo: the compiler traces it with fake tensors and records only the ops."""
    return snapshots.around_forward(layers, lambda delayed: run(call._replace(delayed=delayed), inputs))


def _torch_linear(call: Call, inputs: Inputs) -> Tensor:
    (tensors,) = inputs.stages
    return F.linear(inputs.x, *tensors.weights, *tensors.biases)


def _chain(call: Call, inputs: Inputs) -> Outputs:
    return _Node.apply(call, inputs, torch.is_grad_enabled(), *inputs.differentiable())


_ORDINARY = Call(Chain(), (HIGH_PRECISION,))
# With nothing to quantize, fuse or cast, torch's own autograd costs the host least.
_ordinary = Dispatcher("linear", [Backend("torch", _torch_linear), Backend("chain", _chain)])
_taped_forward, _taped_weight = Taped(forward), Taped(cast_weight)


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, inputs: Inputs, recording: bool, *_differentiable: Tensor | None) -> Outputs:
        job = Job(call.chain, call.plans, _wanted(inputs, recording), call.sharded, _fp32_precision(inputs))
        ctx.call, ctx.dgrad_out, ctx.cuts = call, inputs.dgrad_out, [_cuts(stage) for stage in inputs.stages]
        joined = inputs if inputs.sizes is None else inputs._replace(stages=tuple(map(_joined, inputs.stages)))
        done = _taped_forward(job, joined, _forward_extras(call, joined))
        ctx.backward_pass, ctx.saved_count = done.backward, len(done.saved)
        ctx.save_for_backward(*done.saved, *(() if joined is inputs else _behind(done.saved, joined, inputs)))
        return done.output if done.norm is None else (done.output, done.norm)

    @staticmethod
    @internals.materializing
    def backward(ctx: Any, grad: Tensor, norm_grad: Tensor | None = None) -> Grads:
        call: Call = ctx.call
        saved, incoming = tree.saved_tensors(ctx)[: ctx.saved_count], OutputGrads(grad, norm_grad, ctx.dgrad_out)

        def gradients(scales: Sequence[Scales | None]) -> list[Tensor | None]:
            delivered: dict[int, Grads] = {}
            grads = ctx.backward_pass(None, incoming, saved, _backward_extras(call, scales, delivered))
            return _for_autograd(grads, ctx.cuts, delivered)

        return None, None, None, *snapshots.around_backward(call.delayed, grad, ctx.needs_input_grad[3:], gradients)


def _fp32_precision(inputs: Inputs) -> str:
    """Torch's setting, which only our grouped GEMM reads."""
    return "" if inputs.sizes is None else torch.backends.cuda.matmul.fp32_precision


def _wanted(inputs: Inputs, recording: bool) -> tuple[Wanted, ...]:
    def trains(*tensors: Tensor | None) -> bool:
        return recording and True in [tensor.requires_grad for tensor in tensors if tensor is not None]

    upstream, wanted = trains(inputs.x), []
    for weights, biases, gamma, beta, factors in inputs.stages:
        wanted.append(Wanted(upstream or trains(gamma, beta), trains(*weights), trains(*biases), trains(factors)))
        upstream = any(wanted[-1])
    return tuple(wanted)


def _joined(stage: StageInputs) -> StageInputs:
    """The experts' parameters as one view, where they lie side by side. A tape then checks one tensor, not hundreds."""

    def whole(parts: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        view = side_by_side(parts) if parts and all_ordinary(parts) else None
        return parts if view is None else (view,)

    return stage._replace(weights=whole(stage.weights), biases=whole(stage.biases))


def _behind(saved: tuple[Tensor, ...], joined: Inputs, inputs: Inputs) -> list[Tensor]:
    """The weights behind any joined view that backward reads. Only their own versions show a change in place."""
    pairs = [(view.weights[0], stage.weights) for view, stage in zip(joined.stages, inputs.stages)]
    return [part for view, parts in pairs if view is not parts[0] and any(view is t for t in saved) for part in parts]


def _forward_extras(call: Call, inputs: Inputs) -> tuple[Extras, ...]:
    if not (call.delayed or call.hooks):
        return ()
    slots = call.slots([own and own.forward for own in call.delayed]) or [None] * len(call.plans)
    if not call.hooks:
        return tuple([Extras(own) for own in slots])
    experts, extras = None if inputs.sizes is None else len(inputs.sizes), []
    for own, hooks, plan, stage in zip(slots, call.hooks, call.plans, inputs.stages):
        cached = None
        if hooks.cache is not None:
            job, slot = WeightJob(plan.weight, inputs.x.dtype, experts, both=True), own and own.of("weight")
            cached = hooks.cache(functools.partial(_taped_weight, job, stage.weights, slot))
        extras.append(Extras(own, cached, watch=hooks.watch))
    return tuple(extras)


def _backward_extras(call: Call, scales: Sequence[Scales | None], delivered: dict[int, Grads]) -> tuple[Extras, ...]:
    """What each stage's sink returns goes into `delivered`, under the stage's number."""
    if not call.hooks:
        return tuple([Extras(own) for own in call.slots(scales)])

    def deliver(index: int, sink: Callable[[Wgrad], Grads], wgrad: Wgrad) -> None:
        delivered[index] = sink(wgrad)

    slots = call.slots(scales) or [None] * len(call.plans)
    return tuple(
        Extras(own, sink=hooks.sink and functools.partial(deliver, index, hooks.sink), watch=hooks.watch)
        for index, (own, hooks) in enumerate(zip(slots, call.hooks))
    )


class _Cut(NamedTuple):
    """How a gradient of joined parameters falls apart into theirs."""

    count: int  # type: ignore[assignment]
    rows: int | list[int]  # of each parameter
    row_shape: tuple[int, ...]

    def apply(self, whole: Tensor | None) -> Grads:
        if whole is None or self.count == 1:
            return (whole,) * self.count
        return whole.reshape(-1, *self.row_shape).split(self.rows)


def _cuts(stage: StageInputs) -> tuple[_Cut, _Cut]:
    """Those of the biases and of the weights."""

    def cut(parts: tuple[Tensor, ...]) -> _Cut:
        if len(parts) < 2:
            return _WHOLE[len(parts)]
        return _Cut(len(parts), [len(part) for part in parts], parts[0].shape[1:])

    return cut(stage.biases), cut(stage.weights)


_WHOLE = _Cut(0, 0, ()), _Cut(1, 0, ())


def _for_autograd(grads: InputGrads, cuts: list[tuple[_Cut, _Cut]], delivered: dict[int, Grads]) -> list[Tensor | None]:
    """In the order of `Inputs.differentiable`."""
    flat = [grads.x]
    for index, (stage, (biases, weights)) in enumerate(zip(grads.stages, cuts)):
        flat += stage.factors, stage.gamma, stage.beta, *biases.apply(stage.biases)
        flat += delivered.get(index) or weights.apply(stage.weights)
    return flat
