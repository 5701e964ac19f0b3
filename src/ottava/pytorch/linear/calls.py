"""One call of a layer, or of several in one chain: its checks, plans and scales, in eager mode and under Dynamo."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from ottava.common.formats import Casts
from ottava.common.plan import BACKWARD_ROLES, FORWARD_ROLES, LinearPlan, Plans, undelayed
from ottava.kernels.operands import Source
from ottava.pytorch.functional import slabs
from ottava.pytorch.functional.copies import Slot
from ottava.pytorch.linear import dtensor, kept, node, weights
from ottava.pytorch.linear.chain import Chain, Inputs
from ottava.pytorch.linear.node import Call, Hooks, Outputs
from ottava.pytorch.linear.state import LayerState
from ottava.pytorch.runtime.checks import compute_dtype
from ottava.pytorch.scaling import schedule, snapshots
from ottava.pytorch.scaling.autocast import current_scope
from ottava.pytorch.scaling.delayed_state import delay_of
from ottava.pytorch.scaling.scopes import Scope
from ottava.pytorch.scaling.snapshots import CallScales
from ottava.pytorch.tensor.quantized import QuantizedTensor

Sizes = Sequence[int] | Tensor
# Takes (outputs, linear, plan, role, source, slot). `outputs` are the layer's own, of a GEMM that it may share.
Watcher = Callable[[slice, int, LinearPlan, str, Source, Slot | None], None]
watchers: dict[int, Watcher] = {}  # of the layers that a `Monitor` watches, by the id of their state


class Layer(NamedTuple):
    """A layer's state, and its settings for this call."""

    state: LayerState
    fuses_wgrad: bool = False  # weight gradients go to `main_grad`
    delays_wgrad: bool = False  # they wait for `backward_dw`
    sharded: bool = False  # by FSDP
    stores_quantized: bool = False
    only: int | None = None  # the one linear that this call runs, if the layer's run apart
    sharers: tuple[LayerState, ...] = ()  # of the other layers that have a weight each in its one stage

    def plans(self, scope: Scope | None) -> Plans:
        """A layer's delayed scales advance together, so linears that run apart take their scales from the data."""
        plans = self.state.plans(scope)
        return plans if self.only is None else (undelayed(plans[self.only]),)


def run(
    layers: tuple[Layer, ...],
    chain: Chain,
    inputs: Inputs,
    is_first_microbatch: bool | None = None,
    sizes: Sizes | None = None,
) -> Outputs:
    """Run `chain`, whose stages are the linears of `layers` in turn.

    For grouped layers, pass each expert's number of rows as `sizes`, unless `inputs` has sizes or routes.
    """
    compiling = torch.compiler.is_compiling()
    if compiling and any(layer.stores_quantized for layer in layers):
        return _all_outside_graph(layers, chain, inputs, is_first_microbatch, sizes)
    x, state = inputs.x, layers[0].state
    experts, distributed = state.experts, isinstance(x, DTensor)
    parameters: list[Tensor | None] = []
    for stage in inputs.stages:
        parameters += stage.gamma, stage.beta, *stage.biases, *stage.weights
        distributed = distributed or isinstance(stage.weights[0], DTensor)
    if distributed:
        return _run_distributed(layers, chain, inputs)
    if state.spreads and not chain.spreads:
        only = layers[0].only
        spreads = state.spreads if only is None else (state.spreads[only],)
        return run(layers, chain.spread_over(spreads), inputs, None, sizes)
    shape = inputs.stages[0].weights[0].shape
    dtype = compute_dtype(x, shape[-2:-1] if chain.stages[0].transposed else shape[-1:], parameters)
    if experts is not None or x.dtype != dtype:
        on_device = inputs.sizes if inputs.routes is None else inputs.routes.sizes
        if experts is not None and on_device is None:
            on_device = device_sizes(sizes, experts, x)
        inputs = Inputs(x.to(dtype), inputs.stages, on_device, inputs.out, inputs.dgrad_out, inputs.routes)
    return (_run_compiled if compiling else _run_eager)(layers, chain, inputs, is_first_microbatch)


_all_outside_graph = torch.compiler.disable(run, reason="weights that are stored quantized run in eager mode")


def _run_distributed(layers: tuple[Layer, ...], chain: Chain, inputs: Inputs) -> Outputs:
    """`run` on DTensors. Their local parts are new tensors in each call, so no cast of a weight is cached."""
    if layers[0].state.experts is not None:
        raise TypeError("experts take no DTensor; pass local tensors, and split the experts with their own arguments")
    if any(layer.fuses_wgrad or layer.delays_wgrad for layer in layers):
        raise ValueError(
            "fuse_wgrad_accumulation and delay_wgrad_compute need weights that are no DTensors; unset them"
        )
    return dtensor.run(chain, inputs, lambda local_chain, local_inputs: run(layers, local_chain, local_inputs))


def device_sizes(sizes: Sizes | None, experts: int, x: Tensor) -> Tensor:
    """`sizes` on the device of `x`. Those on the host are checked here, others by the kernel that first reads them."""
    if not isinstance(sizes, Tensor) and torch.compiler.is_compiling():
        sizes = torch.tensor(sizes)
    if isinstance(sizes, Tensor):
        if sizes.is_floating_point() or sizes.dtype == torch.bool:
            raise TypeError(f"the group sizes are {sizes.dtype}; pass integers")
        _check_count(tuple(sizes.shape), experts)
        if sizes.device == x.device:
            return sizes
        if torch.compiler.is_compiling():
            return sizes.to(x.device)
        counts = sizes.tolist()
    else:
        try:
            counts = list(map(operator.index, sizes))  # type: ignore[arg-type]
        except TypeError:
            raise TypeError(f"the group sizes are {sizes!r}; pass integers, in a list or a tensor") from None
        _check_count((len(counts),), experts)
    slabs.check_sizes(counts, x.numel() // x.shape[-1])
    return torch.tensor(counts, device="cpu", pin_memory=x.is_cuda).to(x.device, non_blocking=True)


def _check_count(shape: tuple[int, ...], experts: int) -> None:
    if shape != (experts,):
        raise ValueError(f"the group sizes have shape {shape}; pass one for each of the {experts} experts")


class _Resolved(NamedTuple):
    """The plans, delayed scales and monitor of one layer's call. A checkpoint's recomputation reuses them."""

    plans: Plans
    delayed: CallScales | None
    watchers: tuple[Watcher | None, ...]  # of the layer, and of its sharers. Empty if no monitor is running

    def replayed(self) -> "_Resolved":
        return self if self.delayed is None else self._replace(delayed=self.delayed.replayed())


def _resolve(layer: Layer, device: torch.device) -> _Resolved:
    state, scope = layer.state, current_scope()
    plans = layer.plans(scope)
    watching = tuple([watchers.get(id(each)) for each in (state, *layer.sharers)]) if watchers else ()
    if delay_of(plans) is None:
        return _Resolved(plans, None, watching)
    delayed = snapshots.begin(state.delayed, plans, scope, device)
    return _Resolved(state.delayed.while_unfitted(plans), delayed, watching)


def _run_eager(
    layers: tuple[Layer, ...],
    chain: Chain,
    inputs: Inputs,
    is_first_microbatch: bool | None,
    run_node: Callable[[Call, Inputs], Outputs] = node.run,
) -> Outputs:
    plans: Plans = ()
    stage_counts: tuple[int, ...] = ()
    found, device = [], inputs.x.device
    hooked = is_first_microbatch is not None  # whether any stage needs `Hooks`
    delayed = sharded = False  # whether any layer has delayed scales; whether FSDP shards any
    for layer in layers:
        resolved = layer.state.log.resolve(functools.partial(_resolve, layer, device), _Resolved.replayed)
        found.append(resolved)
        plans, stage_counts = plans + resolved.plans, (*stage_counts, len(resolved.plans))
        delayed, sharded = delayed or resolved.delayed is not None, sharded or layer.sharded
        hooked = hooked or any(resolved.watchers) or layer.fuses_wgrad or layer.delays_wgrad
        if layer.state.keeps_casts:
            hooked = hooked or any(plan.weight != Casts() for plan in resolved.plans)
    scales = tuple([resolved.delayed for resolved in found]) if delayed else ()
    hooks = _hooks(layers, found, chain, inputs, is_first_microbatch) if hooked else ()
    call = Call(chain, plans, stage_counts, sharded, scales, hooks)
    result = run_node(call, inputs)
    if delayed and current_scope() is None:
        schedule.close_step(whole_groups=False)  # a bound recipe makes each call a step of its own
    return result


def _hooks(
    layers: tuple[Layer, ...], found: list[_Resolved], chain: Chain, inputs: Inputs, is_first_microbatch: bool | None
) -> tuple[Hooks, ...]:
    linears = [
        (layer, resolved.watchers, *linear)
        for layer, resolved in zip(layers, found)
        for linear in enumerate(resolved.plans, layer.only or 0)
    ]
    hooks = []
    for (layer, watching, index, plan), stage in zip(linears, inputs.stages):
        state = layer.state
        cache: weights.Cache | None = None
        # No cache under FSDP2: it refills the parameter with no version bump, and a cached copy would defeat sharding.
        if is_first_microbatch is not None and plan.weight != Casts() and not layer.sharded:
            form = plan.weight, inputs.x.dtype
            cache = functools.partial(state.cache.lookup, index, form, stage.weights, is_first_microbatch)
        elif state.keeps_casts:
            distributed = layer.sharded or bool(chain.spreads)
            cache = kept.cache_for(state, kept.Use(index, stage.weights, plan, inputs.x.dtype, distributed))
        if layer.fuses_wgrad and is_first_microbatch:
            weights.begin_step(stage.weights)
        queued = layer.delays_wgrad and (layer.fuses_wgrad or state.queue.can_wait(stage.weights, layer.sharded))
        sink = weights.sink(stage.weights, layer.fuses_wgrad, state.queue if queued else None, index)
        watch = functools.partial(_show, watching, stage.weights, index, plan) if any(watching) else None
        hooks.append(Hooks(cache, sink, watch))
    return tuple(hooks)


def _show(watching: tuple[Watcher | None, ...], parts: tuple[Tensor, ...], *operand: Any) -> None:
    """Show an operand to the monitor of each layer that has a part in the stage."""
    start = 0
    for watcher, part in zip(watching, parts):
        outputs = slice(None) if len(watching) == 1 else slice(start, start := start + len(part))
        if watcher is not None:
            watcher(outputs, *operand)


run_outside_graph = torch.compiler.disable(
    _run_eager,
    reason="fuse_wgrad_accumulation, delay_wgrad_compute, quantized tensors, recipe callbacks and monitors are eager",
)


def _run_compiled(layers: tuple[Layer, ...], chain: Chain, inputs: Inputs, is_first_microbatch: bool | None) -> Outputs:
    scope = current_scope()
    by_layer = [layer.state.delayed.while_unfitted(layer.plans(scope)) for layer in layers]
    plans = tuple([plan for layer_plans in by_layer for plan in layer_plans])
    hooked = any(layer.fuses_wgrad or layer.delays_wgrad for layer in layers)
    if hooked or watchers or _calls_back(plans) or _needs_python(chain, inputs):
        return run_outside_graph(layers, chain, inputs, is_first_microbatch)
    scales = [
        snapshots.traced(layer.state.delayed, layer_plans, scope, inputs.x.device)
        for layer, layer_plans in zip(layers, by_layer)
    ]
    stage_counts = tuple([len(layer_plans) for layer_plans in by_layer])
    call = Call(chain, plans, stage_counts, any(layer.sharded for layer in layers))
    return node.run_compiled(call, inputs, tuple(scales))


def _needs_python(chain: Chain, inputs: Inputs) -> bool:
    """A compiled graph can neither take nor return a quantized tensor, nor write to the caller's buffers."""
    buffered = inputs.out is not None or inputs.dgrad_out is not None
    return buffered or chain.quantized_output or chain.quantized_grad or isinstance(inputs.x, QuantizedTensor)


def _calls_back(plans: Plans) -> bool:
    """Whether the plans run a user's Python function."""
    treatments = [getattr(plan, role) for plan in plans for role in FORWARD_ROLES + BACKWARD_ROLES]
    custom_quantizer = any(not isinstance(treatment, Casts) for treatment in treatments)
    return custom_quantizer or any(plan.delay is not None and plan.delay.has_callbacks for plan in plans)
