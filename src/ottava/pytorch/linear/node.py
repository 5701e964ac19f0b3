"""Autograd for every chain: whatever its stages, it is one node."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ottava.common.dispatch import Backend, Dispatcher
from ottava.common.plan import HIGH_PRECISION, LinearPlan
from ottava.kernels.operands import Source
from ottava.kernels.runtime.device import hardware_of
from ottava.pytorch.functional.copies import Slot, side_by_side
from ottava.pytorch.functional.delayed import Scales
from ottava.pytorch.functional.rows import all_ordinary
from ottava.pytorch.linear import taped
from ottava.pytorch.linear.backward import OutputGrads
from ottava.pytorch.linear.chain import Chain, Inputs, Layout, StageInputs, by_stage
from ottava.pytorch.linear.forward import WeightCast, cast_weight
from ottava.pytorch.linear.job import Extras, Slots, Wgrad
from ottava.pytorch.linear.taped import Grads
from ottava.pytorch.linear.weights import Cache
from ottava.pytorch.runtime import internals, tree
from ottava.pytorch.runtime.tape import Taped
from ottava.pytorch.scaling import snapshots
from ottava.pytorch.scaling.snapshots import CallScales, TracedScales

Outputs = Tensor | tuple[Tensor, Tensor]  # the second is the norm's output or the input, if the chain returns one


class Hooks(NamedTuple):
    """What a layer does differently for one stage, in eager mode.

    `cache(cast)` returns the weight's cached copies, and calls `cast()` on a miss.
    `sink(wgrad)` takes over the weight's gradient, and returns what autograd gets for each of its parameters.
    `watch(role, source, slot)` shows an operand to a `Monitor`.
    """

    cache: Cache | None = None
    sink: Callable[[Wgrad], Grads] | None = None
    watch: Callable[[str, Source, Slot | None], None] | None = None


class Call(NamedTuple):
    """Everything about one call of a chain except its tensors. Its stages may belong to several layers."""

    chain: Chain
    plans: tuple[LinearPlan, ...]  # for each stage
    stage_counts: tuple[int, ...] = (1,)  # for each layer
    sharded: bool = False  # by FSDP
    delayed: tuple[CallScales | None, ...] = ()  # each layer's delayed scales, or empty
    hooks: tuple[Hooks, ...] = ()  # for each stage, or empty

    def slots(self, scales: Sequence[Scales | None]) -> list[Slots | None]:
        """Each stage's slots, from each layer's scales."""
        return [
            layer and Slots(layer, index, count)
            for layer, count in zip(scales, self.stage_counts)
            for index in range(count)
        ]


def run(call: Call, inputs: Inputs) -> Outputs:
    """Run the chain, and record it for autograd."""
    if call == _ORDINARY and inputs.sizes is None:
        (weight, *more_weights), biases, dtype = inputs.stages[0].weights, inputs.stages[0].biases, inputs.x.dtype
        if not more_weights and weight.dtype == dtype and (not biases or biases[0].dtype == dtype):
            return _ordinary.choose("high precision", hardware_of(inputs.x.device)).run(call, inputs)
    return _chain(call, inputs)


@torch.compiler.allow_in_graph
def run_compiled(call: Call, inputs: Inputs, scales: tuple[TracedScales | None, ...]) -> Outputs:
    """`run`, hidden from Dynamo: the compiler traces it with fake tensors and records only the ops."""
    return snapshots.around_forward(scales, lambda delayed: run(call._replace(delayed=delayed), inputs))


def _torch_linear(call: Call, inputs: Inputs) -> Tensor:
    (tensors,) = inputs.stages
    y = F.linear(inputs.x, *tensors.weights, *tensors.biases)
    return y if inputs.residual is None else inputs.residual + y


def _chain(call: Call, inputs: Inputs) -> Outputs:
    return _Node.apply(call, inputs, torch.is_grad_enabled(), inputs.residual, *inputs.differentiable())


_ORDINARY = Call(Chain(), (HIGH_PRECISION,))
# With nothing to quantize, fuse or cast, torch's own autograd costs the host least.
_ordinary = Dispatcher("linear", [Backend("torch", _torch_linear), Backend("chain", _chain)])
_taped_weight = Taped(cast_weight)


class _ForBackward(NamedTuple):
    """What a node keeps besides its saved tensors."""

    call: Call
    layout: Layout
    dgrad_out: Tensor | None
    run: Taped[Grads]  # the `backward` of `taped.Result`
    saved_count: int  # of the tensors that `run` takes. Any after those are saved only to be checked for changes
    intermediates: tuple[int, ...]  # where those stand that backward may free early
    spanned: bool  # the residual is the chain's input, so its norm's kernel adds the two gradients


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, call: Call, inputs: Inputs, grad_enabled: bool, residual: Tensor | None, x: Tensor, *rest: Any
    ) -> Outputs:
        """`x` and `rest` are `inputs.differentiable()`. The three arguments before `residual` get no gradient."""
        needs_grad = ctx.needs_input_grad[4:] if grad_enabled else (False,) * (1 + len(rest))
        joined = inputs
        layout = joined_layout = inputs.layout()
        if inputs.sizes is not None:
            joined = inputs._replace(stages=tuple(map(_joined, inputs.stages)))
            joined_layout, rest = joined.layout(), tuple(joined.differentiable()[1:])
        settings = taped.Settings(call.chain, call.plans, call.sharded, layout, needs_grad, joined_layout)
        extras = _forward_extras(call, joined) if call.delayed or call.hooks else ()
        output, norm, saved, intermediates, run_backward = taped.run_forward(
            settings, internals.arrived(x), inputs.sizes, inputs.routes, inputs.out, residual, extras, *rest
        )
        spanned = residual is x and call.chain.stages[0].norm is not None
        ctx.kept = _ForBackward(call, layout, inputs.dgrad_out, run_backward, len(saved), intermediates, spanned)
        ctx.save_for_backward(*saved, *(() if joined is inputs else _aliased_weights(saved, joined, inputs)))
        if call.chain.returns_input:
            return output, x
        return output if norm is None else (output, norm)

    @staticmethod
    @internals.materializing
    def backward(ctx: Any, grad: Tensor, second_grad: Tensor | None = None) -> Grads:
        kept: _ForBackward = ctx.kept
        call, saved, free = kept.call, tree.saved_tensors(ctx)[: kept.saved_count], None
        if kept.intermediates and not (internals.dispatch_modes() or any(hooks.sink for hooks in call.hooks)):
            saved, free = _taken_over(ctx, saved, kept.intermediates), _free
        norm_grad, residual_grad = (None, second_grad) if call.chain.returns_input else (second_grad, None)
        incoming = OutputGrads(grad, norm_grad, kept.dgrad_out, grad if kept.spanned else residual_grad)
        leading = None, None, None, grad if ctx.needs_input_grad[3] and not kept.spanned else None
        if not (call.delayed or call.hooks):
            return *leading, *kept.run(None, incoming, free, (), *saved)  # the None is `Taped`'s static key

        def gradients(scales: Sequence[Scales | None]) -> list[Tensor | None]:
            delivered: dict[int, Grads] = {}
            extras = _backward_extras(call, scales, delivered)
            grads = list(kept.run(None, incoming, free, extras, *saved))
            for index, weight_grads in delivered.items():
                for position, weight_grad in zip(_weight_positions(kept.layout)[index], weight_grads):
                    grads[position] = weight_grad
            return grads

        return *leading, *snapshots.around_backward(call.delayed, grad, ctx.needs_input_grad[4:], gradients)


def _taken_over(ctx: Any, saved: tuple[Tensor, ...], positions: tuple[int, ...]) -> tuple[Tensor, ...]:
    """`saved`, with aliases at `positions`, so that `_free` can release their memory before the node has ended.

    Whoever else holds such a tensor keeps it whole: a retained graph, or a hook on saved tensors.
    """
    ctx.maybe_clear_saved_tensors()
    return tuple([tensor.data if position in positions else tensor for position, tensor in enumerate(saved)])


def _free(alias: Tensor) -> None:
    alias.set_()  # type: ignore[call-overload]


@functools.cache
def _weight_positions(layout: Layout) -> list[tuple[Any, ...]]:
    """Where each stage's weights stand in `Inputs.differentiable`."""
    return [stage.weights for stage in by_stage(itertools.count(), layout)[1]]


def _joined(stage: StageInputs) -> StageInputs:
    """The experts' parameters as one view, where they lie side by side. A tape then checks one tensor, not hundreds."""

    def whole(parts: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        view = side_by_side(parts) if parts and all_ordinary(parts) else None
        return parts if view is None else (view,)

    return stage._replace(weights=whole(stage.weights), biases=whole(stage.biases))


def _aliased_weights(saved: tuple[Tensor, ...], joined: Inputs, inputs: Inputs) -> list[Tensor]:
    """The parameters that a saved joined view aliases. They are saved only for autograd to see in-place changes."""
    pairs = [(view.weights[0], stage.weights) for view, stage in zip(joined.stages, inputs.stages)]
    return [part for view, parts in pairs if view is not parts[0] and any(view is t for t in saved) for part in parts]


def _forward_extras(call: Call, inputs: Inputs) -> tuple[Extras, ...]:
    slots = call.slots([scales and scales.forward for scales in call.delayed]) or [None] * len(call.plans)
    if not call.hooks:
        return tuple([Extras(stage_slots) for stage_slots in slots])
    experts, extras = None if inputs.sizes is None else len(inputs.sizes), []
    for stage_slots, hooks, plan, stage, tensors in zip(
        slots, call.hooks, call.plans, call.chain.stages, inputs.stages
    ):
        cached = None
        if hooks.cache is not None:
            weight_cast = WeightCast(plan.weight, inputs.x.dtype, experts, both=True, transposed=stage.transposed)
            slot = stage_slots and stage_slots.of("weight")
            cached = hooks.cache(functools.partial(_taped_weight, weight_cast, tensors.weights, slot))
        extras.append(Extras(stage_slots, cached, watch=hooks.watch))
    return tuple(extras)


def _backward_extras(call: Call, scales: Sequence[Scales | None], delivered: dict[int, Grads]) -> tuple[Extras, ...]:
    """What each stage's sink returns goes into `delivered`, under the stage's number."""
    if not call.hooks:
        return tuple([Extras(stage_slots) for stage_slots in call.slots(scales)])

    def deliver(index: int, sink: Callable[[Wgrad], Grads], wgrad: Wgrad) -> None:
        delivered[index] = sink(wgrad)

    slots = call.slots(scales) or [None] * len(call.plans)
    return tuple(
        Extras(stage_slots, sink=hooks.sink and functools.partial(deliver, index, hooks.sink), watch=hooks.watch)
        for index, (stage_slots, hooks) in enumerate(zip(slots, call.hooks))
    )
