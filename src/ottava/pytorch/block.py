"""Autograd for every dense layer. A whole chain of norm, linears and activation is one node."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ottava.common.dispatch import Backend, Dispatcher
from ottava.common.plan import HIGH_PRECISION, LinearPlan
from ottava.kernels.device import hardware_of
from ottava.pytorch import internals, passes, schedule, snapshots, tree
from ottava.pytorch.functional.delayed import Scales, Update
from ottava.pytorch.passes import NO_HOOKS, Chain, FlatScales, Hooks, Inputs, Job
from ottava.pytorch.passes import Affine as Affine  # the layers take all of a call's records from here
from ottava.pytorch.roster import Due
from ottava.pytorch.tape import Taped
from ottava.pytorch.tensor.quantized import QuantizedTensor


class Delayed(NamedTuple):
    """One call's view of the delayed-scaling state."""

    forward: Scales  # the scales as the call found them, and where its amaxes go
    backward: Scales  # the live state
    update: Update | None  # of the backward scales
    due: Due | None = None  # the same, for the schedule of eager code. Compiled code has none, and updates at once
    within: schedule.Step | None = None  # for a replay, the outermost pass: a reentrant checkpoint's own ends early


class Call(NamedTuple):
    """One call of a layer, but for its inputs."""

    chain: Any  # a `Chain`, or the experts' kind of one
    plans: tuple[LinearPlan, ...]
    delayed: tuple[Delayed | None, ...] = ()  # of the one layer that owns the linears, or of each linear's layer
    hooks: tuple[Hooks, ...] = NO_HOOKS


def run(call: Call, inputs: Inputs) -> Any:
    """The output, or with `returns_norm` the output and the norm's."""
    x, (weights, bias) = inputs.x, inputs.linears[0]
    if (
        call == _ORDINARY
        and len(weights) == 1
        and x.dtype == weights[0].dtype
        and (bias is None or bias.dtype == x.dtype)
    ):
        return _ordinary.choose("high precision", hardware_of(x.device)).run(call, inputs)
    return _chain(call, inputs)


def needs_python(chain: Chain, x: Tensor) -> bool:
    """Whether a call takes or returns a quantized tensor, which a compiled graph cannot."""
    return chain.quantized_output or chain.quantized_grad or isinstance(x, QuantizedTensor)


@torch.compiler.allow_in_graph
def run_compiled(chain: Chain, plans: tuple[LinearPlan, ...], inputs: Inputs, states: tuple[Any, ...]) -> Any:
    """`run`, hidden from Dynamo: the compiler traces it with fake tensors and records only the ops."""
    return on_snapshots(states, lambda views: run(Call(chain, plans, views), inputs))


def on_snapshots(states: tuple[Any, ...], function: Callable[[tuple[Delayed | None, ...]], Any]) -> Any:
    """Each state is None, or a layer's scaling with its forward and backward `Update`."""

    def view(scaling: Any, _: Update | None, update: Update | None) -> Delayed:
        found = snapshots.snapshot(scaling.forward.scale, None)
        internals.never_recompute(found.scale)
        return Delayed(found, scaling.backward, update)

    views = tuple([state and view(*state) for state in states]) if any(states) else ()
    result = function(views)
    for state, seen in zip(states, views):
        if state is not None:
            update = state[1] if torch.is_grad_enabled() else None
            snapshots.commit_forward(state[0].forward, seen.forward.amax_history, update, state[0].backward.scale)
    return result


def _flat(scales: list[Scales | None]) -> FlatScales:
    first, second = (*scales, None)[:2]
    return *(first or (None, None)), *(second or (None, None))


def forward_scales(states: tuple[Delayed | None, ...]) -> FlatScales:
    return _flat([state and state.forward for state in states]) if states else _NO_SCALES


def with_backward_scales(
    states: tuple[Delayed | None, ...], grad: Tensor, needed: Sequence[bool], backward: Callable[[FlatScales], Any]
) -> Any:
    """The gradients that `backward` gives, of which some are `needed`. Then makes the updates that fall to it."""
    if not states:
        return backward(_NO_SCALES)
    found = [s and (s.backward if s.due else snapshots.snapshot(s.backward.scale, grad)) for s in states]
    grads = backward(_flat(found))
    for state, scales in zip(states, found):
        if state is None or scales is None or state.update is None:
            continue
        if state.due is None:
            carrier = next(g for g, wanted in zip(grads, needed) if wanted)
            snapshots.commit_backward(state.backward, scales.amax_history, state.update, carrier)
        else:
            (state.within or schedule.backward_step()).add(state.due)
    return grads


def _torch_linear(call: Call, inputs: Inputs) -> Tensor:
    (weight,), bias = inputs.linears[0]
    return F.linear(inputs.x, weight, bias)


def _chain(call: Call, inputs: Inputs) -> Any:
    counts = tuple([len(weights) for weights, _ in inputs.linears])
    return _Block.apply(call, counts, torch.is_grad_enabled(), *inputs.flat())


_ORDINARY = Call(Chain(), (HIGH_PRECISION,))
# With nothing to quantize, fuse or cast, torch's own autograd costs the host least.
_ordinary = Dispatcher("linear", [Backend("torch", _torch_linear), Backend("chain", _chain)])
_taped_forward = Taped(passes.forward)
_NO_SCALES = (None,) * 4


class _Block(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, counts: tuple[int, ...], recording: bool, x: Tensor, *parameters: Any) -> Any:
        chain, plans, state, hooks = call
        needs_grad = ctx.needs_input_grad[3:] if recording else (False,) * (1 + len(parameters))
        forward: Any = _taped_forward if hooks is NO_HOOKS else passes.forward
        y, norm_out, saved, ctx.backward_pass = forward(
            Job(chain, plans, hooks, counts, needs_grad), x, *forward_scales(state), *parameters
        )
        ctx.delayed = state
        ctx.save_for_backward(*saved)
        return y if norm_out is None else (y, norm_out)

    @staticmethod
    @internals.materializing
    def backward(ctx: Any, grad: Tensor, norm_grad: Tensor | None = None) -> tuple[Tensor | None, ...]:
        saved = tree.saved_tensors(ctx)
        grads = with_backward_scales(
            ctx.delayed, grad, ctx.needs_input_grad[3:], lambda s: ctx.backward_pass(None, grad, norm_grad, *s, *saved)
        )
        return None, None, None, *grads
