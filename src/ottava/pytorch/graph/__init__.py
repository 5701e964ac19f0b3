"""`make_graphed_callables`: the forward and backward passes of some modules as CUDA graphs, among eager code."""

import contextlib
import gc
import inspect
import itertools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from torch import nn

from ottava.common.recipe import Recipe
from ottava.pytorch.graph import hooks, order, warmup
from ottava.pytorch.graph.passes import FOREVER, Options, Passes, Sample
from ottava.pytorch.graph.pool import Pool
from ottava.pytorch.linear import state
from ottava.pytorch.linear.weights import WeightCache, stamp
from ottava.pytorch.runtime.checks import either
from ottava.pytorch.scaling import scopes
from ottava.pytorch.scaling.autocast import autocast

__all__ = ["make_graphed_callables"]

FIRST = "is_first_microbatch"
Hook = Callable[[], object]


class _Variant(NamedTuple):
    """The graphs of one turn, a (callable, microbatch) pair, for one value of `is_first_microbatch` (None: any)."""

    is_first: bool | None
    passes: Passes


Round = dict[order.Turn, _Variant]  # what one walk through the pipeline's order captures


def make_graphed_callables(
    modules: Any,
    sample_args: Any,
    num_warmup_iters: int = 3,
    allow_unused_input: bool = False,
    sample_kwargs: Any = None,
    fp8_enabled: bool | tuple[bool, ...] | None = None,
    fp8_calibrating: bool | None = None,
    fp8_recipe: Recipe | None = None,
    fp8_group: Any = None,
    fp8_weight_caching: bool | None = None,
    enabled: bool | tuple[bool, ...] | None = None,
    calibrating: bool | None = None,
    recipe: Recipe | None = None,
    amax_reduction_group: Any = None,
    cache_quantized_params: bool | None = None,
    _order: Sequence[int] | None = None,
    _num_layers_per_chunk: Sequence[int] | None = None,
    pool: Any = None,
    retain_graph_in_backward: bool = False,
    _reuse_graph_input_output_buffers: bool = False,
    clone_param_grads_on_return: bool = True,
    pre_warmup_hook: Hook | None = None,
    post_warmup_hook: Hook | None = None,
    capture_time_hooks: Sequence[hooks.Table | None] | None = None,
) -> Any:
    """Capture the forward and backward passes of a callable, or of each in a tuple, as CUDA graphs.

    Each module's `forward` is replaced in place, and the modules are returned. With a pipeline's `_order` they are
    untouched and new callables are returned; those and the samples are ordered by chunk, microbatch, then module.

    `enabled`, `calibrating`, `recipe` and `amax_reduction_group` describe the `autocast` to run in. Without them,
    layers use the recipe bound by `prepare`. With `cache_quantized_params`, calls must pass `is_first_microbatch`.
    The `fp8_*` arguments are aliases of these five. Graphs that are given the same `pool` share memory.

    Each result has `reset()` and `backward_dw()`. `capture_time_hooks` has an entry for each module: None, or a dict
    that has `{id: hook}` under any of "forward_pre_hooks", "forward_hooks", "backward_pre_hooks" and "backward_hooks".
    `hook(module)` runs around that pass in the warm-up and the capture, outside the graphs, and never on replay.
    """
    if single := not isinstance(modules, tuple):
        modules = (modules,)
    if wrong := [type(module).__name__ for module in modules if not callable(module)]:
        raise TypeError(f"modules has a {wrong[0]}, which cannot be called; pass a callable, or a tuple of them")
    if single and _order is None:
        sample_args, sample_kwargs = (sample_args,), (sample_kwargs,)
    if num_warmup_iters < 1:
        raise ValueError(f"num_warmup_iters={num_warmup_iters} must be at least 1, since kernels compile on first use")
    steps = (1, -1) if _order is None else _order  # by default one forward, then one backward
    pipeline = order.parse(steps, _num_layers_per_chunk, len(modules))
    autocasts = _autocasts(
        len(modules),
        either("enabled", enabled, "fp8_enabled", fp8_enabled),
        either("calibrating", calibrating, "fp8_calibrating", fp8_calibrating),
        either("recipe", recipe, "fp8_recipe", fp8_recipe),
        either("amax_reduction_group", amax_reduction_group, "fp8_group", fp8_group),
    )
    # A module that is made to replay keeps its hooks outside the graphs.
    functions = [getattr(module, "forward", module) if _order is None else module for module in modules]
    owners = [module if isinstance(module, nn.Module) else None for module in modules]
    callables = list(map(Sample, owners, functions, autocasts, hooks.parse(capture_time_hooks, modules)))
    samples = _samples(pipeline.turns, callables, sample_args, sample_kwargs)
    options = Options(
        allow_unused=allow_unused_input,
        retains=retain_graph_in_backward,
        reuses=_reuse_graph_input_output_buffers,
        clones=clone_param_grads_on_return,
    )
    caching = either("cache_quantized_params", cache_quantized_params, "fp8_weight_caching", fp8_weight_caching)
    rounds = _rounds(samples, bool(caching), Pool(pool), options)
    with warmup.undisturbed(modules):
        _warm_up(rounds, num_warmup_iters, pre_warmup_hook, post_warmup_hook)
        caches = _capture(rounds, pipeline)
    graphed = [Graphed(turn, dict(each[turn] for each in rounds), caches) for turn in pipeline.turns]
    if _order is not None:
        return tuple(graphed)
    results = tuple(each.installed() for each in graphed)
    return results[0] if single else results


def _autocasts(
    count: int,
    enabled: bool | tuple[bool, ...] | None,
    calibrating: bool | None,
    recipe: Recipe | None,
    process_group: Any,
) -> list[AbstractContextManager[object]]:
    """The `autocast` of each of `count` callables."""
    if enabled is None and not calibrating:
        if recipe is not None:
            raise ValueError(f"recipe={type(recipe).__name__} would have no effect; pass enabled=True")
        return [contextlib.nullcontext()] * count
    flags: Any = enabled if isinstance(enabled, tuple) else (enabled,) * count
    if len(flags) != count:
        raise ValueError(f"enabled has {len(flags)} entries; pass one for each of the {count} modules")
    return [autocast(flag, bool(calibrating), recipe, process_group) for flag in flags]


def _samples(turns: list[order.Turn], callables: list[Sample], args: Any, kwargs: Any) -> dict[order.Turn, Sample]:
    kwargs = kwargs or (None,) * len(turns)
    for name, values in (("sample_args", args), ("sample_kwargs", kwargs)):
        if len(values) != len(turns):
            raise ValueError(f"{name} has {len(values)} entries; pass {len(turns)}, one for each module and microbatch")
    samples = {}
    for turn, positional, keywords in zip(turns, args, kwargs):
        if not isinstance(positional, (tuple, list)):
            raise TypeError(f"sample_args holds a {type(positional).__name__}; pass a tuple of arguments, as in (x,)")
        samples[turn] = callables[turn.callable]._replace(args=tuple(positional), kwargs=keywords or {})
    return samples


def _rounds(samples: dict[order.Turn, Sample], caching: bool, pool: Pool, options: Options) -> list[Round]:
    """The graphs to capture: one round, unless weights are cached and there is a single microbatch.

    With caching, the first microbatch quantizes the weights. If it is the only one, a second round captures it
    reusing the cached weights.
    """

    def variant(sample: Sample, is_first: bool | None) -> _Variant:
        if is_first is not None and _takes_flag(sample):
            sample = sample._replace(kwargs={**sample.kwargs, FIRST: is_first})
        return _Variant(is_first, Passes(sample, pool, options))

    if caching and not any(turn.microbatch for turn in samples):
        return [{turn: variant(sample, is_first) for turn, sample in samples.items()} for is_first in (True, False)]
    return [{turn: variant(sample, not turn.microbatch if caching else None) for turn, sample in samples.items()}]


def _takes_flag(sample: Sample) -> bool:
    """Whether the callable takes `is_first_microbatch`. If not, its layers track it, as Megatron-Core's do."""
    function = sample.function if sample.owner is None else sample.owner.forward
    return FIRST in sample.kwargs or (
        not inspect.isbuiltin(function) and FIRST in inspect.signature(function).parameters
    )


def _warm_up(rounds: list[Round], iterations: int, before: Hook | None, after: Hook | None) -> None:
    everything = [variant.passes for each in rounds for variant in each.values()]
    if before is not None:
        before()
    with everything[0].pool.warming():
        for passes in everything * iterations:
            passes.warm_up()
    if after is not None:
        after()


def _capture(rounds: list[Round], pipeline: order.Order) -> list[WeightCache]:
    """Capture all graphs, and return the layers' weight caches, to keep alive: the graphs read their memory.

    A layer with an empty cache quantizes afresh.
    """
    gc.collect()  # the collector rests during a capture, but a module may call it, and must find no dead graph
    layers = list(state.living)
    try:
        for layer in layers:
            layer.cache.clear()
        for variants, step in itertools.product(rounds, pipeline.steps):
            is_first, passes = variants[step.turn]
            if not step.forward:
                passes.capture_backward()
                continue
            for layer in layers if is_first is None else ():
                layer.cache.clear()
            passes.capture_forward()
        return [layer.cache for layer in layers]
    finally:
        for layer in layers:
            layer.cache = WeightCache()


class Graphed:
    """A callable that replays. A module runs eagerly while its `training` differs from that at capture."""

    def __init__(self, turn: order.Turn, variants: dict[bool | None, Passes], caches: list[WeightCache]) -> None:
        self.turn, self.variants, self.caches = turn, variants, caches
        self.sample = next(iter(variants.values())).sample
        self.training = self.sample.owner is not None and self.sample.owner.training
        self.flagged = _takes_flag(self.sample)
        # The layers that `backward_dw` serves.
        self.delaying = dict.fromkeys(put.layer for passes in variants.values() for put in passes.wgrads.puts)

    def installed(self) -> Callable[..., Any]:
        """The module, with its `forward` replaced by this object; or for a plain function, this object.

        The module gets `reset` and `backward_dw` too, unless it has its own.
        """
        if (owner := self.sample.owner) is None:
            return self
        owner.forward = self
        inner = set(owner.modules())  # also those that only its eager calls reach
        self.delaying |= dict.fromkeys(layer for layer in warmup.delaying_layers() if layer in inner)
        for method in (self.reset, self.backward_dw):
            name = method.__name__
            if not hasattr(owner, name) or isinstance(getattr(getattr(owner, name), "__self__", None), Graphed):
                setattr(owner, name, method)
        return owner

    def reset(self) -> None:
        """Free the graphs and their buffers. Later calls run eagerly, and an earlier one's backward pass raises."""
        for passes in self.variants.values():
            passes.free()
        self.variants, self.caches = {}, []
        self.sample = self.sample._replace(args=(), kwargs={})

    def backward_dw(self) -> None:
        """Compute the weight gradients of the oldest backward pass, in each layer that has `delay_wgrad_compute`."""
        for layer in self.delaying:
            layer.backward_dw()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        is_first = kwargs.get(FIRST) if self.flagged else kwargs.pop(FIRST, None)
        if not self.variants or (self.sample.owner is not None and self.sample.owner.training != self.training):
            with self.sample.scope:
                return self.sample.function(*args, **kwargs)
        if None not in self.variants and is_first not in self.variants:
            wanted = " or ".join(map(str, self.variants))
            raise ValueError(f"cache_quantized_params=True needs {FIRST}={wanted} here, by keyword, not {is_first}")
        is_first = None if None in self.variants else bool(is_first)
        passes = self.variants[is_first]  # under the key None if weights are not cached
        cache_key = "weights", self.turn.callable  # under which the pool tracks this callable's cached weights
        version = stamp(tuple(passes.parameters)) if is_first is not None and passes.parameters else None
        outdated = cache_key in passes.pool.bypassed or passes.pool.stamps.get(cache_key, version) != version
        if passes.schedule.lacks_scales() or (is_first is False and outdated):
            passes.pool.bypassed.add(cache_key)
            with scopes.restored(None), self.sample.scope:  # takes the scales and the weights as they are
                return self.sample.function(*args, **kwargs)
        if is_first is False and cache_key not in passes.pool.intact:
            raise RuntimeError(f"the quantized weights are not in the cache; start each step with {FIRST}=True")
        result = passes(args, kwargs)
        if is_first:
            assert passes.forward is not None
            passes.pool.bypassed.discard(cache_key)
            passes.pool.intact[cache_key] = range(passes.forward.position + 1, FOREVER)  # later graphs spare them
            passes.pool.stamps[cache_key] = version
        return result
