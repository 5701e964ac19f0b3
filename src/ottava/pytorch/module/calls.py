"""One call of a GEMM layer, or of several that are fused: its plans and scales, in eager mode and under Dynamo."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ottava.common.formats import E4M3, Casts
from ottava.common.plan import BACKWARD_ROLES, FORWARD_ROLES, Delay, LinearPlan, from_the_data, unquantized
from ottava.pytorch import internals, quantization, schedule
from ottava.pytorch.block import Call, Chain, Delayed, Hooks, Inputs
from ottava.pytorch.checks import compute_dtype
from ottava.pytorch.functional.delayed import Scales, Update
from ottava.pytorch.module import weights
from ottava.pytorch.roster import BACKWARD, FORWARD, Due
from ottava.pytorch.roster import living as living
from ottava.pytorch.scopes import Scope

Plans = tuple[LinearPlan, ...]
Layer = Any  # a `TransformerEngineBaseModule`
Watcher = Callable[..., None]  # `Hooks.watch`, after the index and the plan of the linear
watchers: dict[int, Watcher] = {}  # of the layers that a `Monitor` watches, by id


class Resolved(NamedTuple):
    """What a call takes from its surroundings, and a replay from the call."""

    plans: Plans
    delayed: Delayed | None
    watcher: Watcher | None


def delay_of(plans: Plans) -> Delay | None:
    return plans[0].delay or plans[-1].delay


def plans_of(layer: Layer, scope: Scope | None) -> Plans:
    plans, kept = layer._plans(scope), layer._unquantized
    return plans if kept is None else tuple([unquantized(plan, kept) for plan in plans])


def run_dense(layers: tuple[Layer, ...], chain: Chain, inputs: Inputs, first: bool | None = None) -> Any:
    """`run`, on inputs that are still to be checked and cast."""
    if (layers[0]._storage or layers[-1]._storage) and torch.compiler.is_compiling():
        return _dense_outside_graph(layers, chain, inputs, first)
    x, gamma, beta, linears = inputs
    dtype = compute_dtype(x, linears[0].weights[0].shape[1:], inputs.flat()[1:])
    return run(layers, chain, inputs if x.dtype == dtype else Inputs(x.to(dtype), gamma, beta, linears), first)


_dense_outside_graph = torch.compiler.disable(run_dense, reason="weights that are stored quantized run in eager mode")


def run(layers: tuple[Layer, ...], chain: Any, inputs: Any, first: bool | None) -> Any:
    """Run `chain` on the linears of one layer, or on the single linears of several."""
    return (_run_compiled if torch.compiler.is_compiling() else _run_eager)(layers, chain, inputs, first)


def _run_eager(layers: tuple[Layer, ...], chain: Any, inputs: Inputs, first: bool | None) -> Any:
    plans: Plans = ()
    views: tuple[Delayed | None, ...] = ()
    watching: tuple[Watcher | None, ...] = ()
    hooked = first is not None
    for layer in layers:
        own, delayed, watcher = layer._log.resolve(lambda layer=layer: _resolve(layer), _for_replay)
        plans, views, watching = plans + own, (*views, delayed), (*watching, watcher)
        hooked = hooked or watcher is not None or layer.fuse_wgrad_accumulation or layer.delay_wgrad_compute
    stateful = any(views)
    call = Call(chain, plans, views if stateful else ())
    if hooked:
        call = call._replace(hooks=_hooks(layers, watching, plans, inputs, first))
    result = layers[0]._engine.run(call, inputs)
    if stateful and quantization.current_scope() is None:
        schedule.close_step(whole_groups=False)  # a bound recipe makes each call a step of its own
    return result


def _hooks(
    layers: tuple[Layer, ...], watching: tuple[Watcher | None, ...], plans: Plans, inputs: Inputs, first: bool | None
) -> tuple[Hooks, ...]:
    owners = [(layer, watcher, index) for layer, watcher in zip(layers, watching) for index in range(len(layer._names))]
    hooks = []
    for (layer, watcher, index), plan, linear in zip(owners, plans, inputs.linears):
        own = weights.hooks(layer, index, plan, linear.weights, inputs.x.dtype, first)
        hooks.append(own if watcher is None else own._replace(watch=functools.partial(watcher, index, plan)))
    return tuple(hooks)


def _resolve(layer: Layer) -> Resolved:
    scope = quantization.current_scope()
    plans, watcher = plans_of(layer, scope), watchers.get(id(layer))
    delay = delay_of(plans)
    if delay is None:
        return Resolved(plans, None, watcher)
    live, (forward, backward) = layer._allocate(delay.history_len), _updates(plans, layer.num_gemms, delay, scope)
    member, step = layer._member, schedule.forward_step()
    step.add(Due(member, live.forward, forward, member.unfitted[FORWARD], step.graphed))
    due = Due(member, live.backward, backward, member.unfitted[BACKWARD], step.graphed)
    found = Scales(internals.unobserved(Tensor.clone, live.forward.scale), live.forward.amax_history)
    delayed = Delayed(found, live.backward, None if plans[0].calibrating else backward, due)
    return Resolved(_while_unfitted(layer, plans), delayed, watcher)


def _while_unfitted(layer: Layer, plans: Plans) -> Plans:
    """After a load that brought no scales, the first ones come from the data."""
    forward, backward = layer._member.unfitted
    return tuple([from_the_data(plan, forward, backward) for plan in plans]) if forward or backward else plans


def _for_replay(original: Resolved) -> Resolved:
    """The original's plans and scales. Its amaxes are on record already, so the replay's go nowhere."""
    if original.delayed is None:
        return original
    scale, within = original.delayed.forward.scale, original.delayed.within or schedule.backward_step()
    discarded = internals.unobserved(Tensor.new_zeros, scale, (1, len(scale)))
    return original._replace(delayed=original.delayed._replace(forward=Scales(scale, discarded), within=within))


def _updates(plans: Plans, gemms: int, delay: Delay, scope: Scope | None) -> tuple[Update, Update]:
    def maximum(treatment: Any) -> float:
        scheme = (treatment.rowwise or treatment.columnwise) if isinstance(treatment, Casts) else None
        return E4M3.max if scheme is None else scheme.element.max

    group = None
    if delay.reduce_amax and dist.is_available() and dist.is_initialized():
        ranks = dist.group.WORLD if scope is None or scope.group is None else scope.group
        group = ranks.group_name if dist.get_world_size(ranks) > 1 else None  # type: ignore[union-attr]
    forward = tuple([maximum(getattr(plan, role)) for plan in plans for role in FORWARD_ROLES])
    backward = tuple([maximum(getattr(plan, role)) for plan in plans for role in BACKWARD_ROLES])
    repeats = gemms // len(plans)
    return Update(delay, forward * repeats, group), Update(delay, backward * repeats, group)


def _run_compiled(layers: tuple[Layer, ...], chain: Any, inputs: Inputs, first: bool | None) -> Any:
    scope = quantization.current_scope()
    each = [plans_of(layer, scope) for layer in layers]
    each = [own if delay_of(own) is None else _while_unfitted(layer, own) for layer, own in zip(layers, each)]
    plans = tuple([plan for own in each for plan in own])
    hooked = any(layer.fuse_wgrad_accumulation or layer.delay_wgrad_compute for layer in layers)
    if hooked or watchers or _calls_back(plans) or layers[0]._engine.needs_python(chain, inputs.x):
        return _outside_graph(layers, chain, inputs, first)
    states = tuple([_traced_state(layer, own, scope) for layer, own in zip(layers, each)])
    return layers[0]._engine.run_compiled(chain, plans, inputs, states)


def _calls_back(plans: Plans) -> bool:
    """Whether the plans run a user's Python function."""
    treatments = [getattr(plan, role) for plan in plans for role in FORWARD_ROLES + BACKWARD_ROLES]
    own_quantizer = any(not isinstance(treatment, Casts) for treatment in treatments)
    return own_quantizer or any(plan.delay is not None and plan.delay.has_callbacks for plan in plans)


_outside_graph = torch.compiler.disable(
    _run_eager,
    reason="fuse_wgrad_accumulation, delay_wgrad_compute, quantized tensors, recipe callbacks and monitors are eager",
)


def _traced_state(layer: Layer, plans: Plans, scope: Scope | None) -> tuple[Any, ...] | None:
    """The scaling state and its two updates, for `block.on_snapshots`."""
    delay = delay_of(plans)
    if delay is None:
        return None
    if not layer._allocated:
        _allocate_while_tracing(id(layer), delay.history_len)
    if layer._scaling is None or layer._scaling.history_len != delay.history_len:
        raise ValueError(f"amax_history_len={delay.history_len} is new to this compiled layer; call ottava.prepare")
    updating = not plans[0].calibrating or (scope is not None and scope.enabled)
    return layer._scaling, *(_updates(plans, layer.num_gemms, delay, scope) if updating else (None, None))


@torch.compiler.assume_constant_result
def _allocate_while_tracing(identity: int, history_len: int) -> bool:
    """Dynamo runs this for real, once, which ties the graph to one layer. After `prepare`, layers share theirs."""
    layer = living[identity]
    internals.unobserved(layer._allocate, history_len)
    layer._allocated = False
    return True
