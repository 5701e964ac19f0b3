"""What `is_first_microbatch`, `fuse_wgrad_accumulation` and `delay_wgrad_compute` do with a weight."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from ottava.kernels.operands import Groups
from ottava.kernels.runtime.device import is_capturing
from ottava.pytorch.functional.copies import Copies, side_by_side
from ottava.pytorch.functional.rows import all_ordinary
from ottava.pytorch.linear.job import Wgrad
from ottava.pytorch.runtime import internals, tree
from ottava.pytorch.runtime.tape import Taped
from ottava.pytorch.tensor.quantized import storage_of

T = TypeVar("T")
Weights = tuple[Tensor, ...]
Cache = Callable[[Callable[[], Copies]], Copies]  # `cache(cast)` gives a weight's copies, and calls `cast()` on a miss
Deliver = Callable[[Weights, Wgrad, int], object]  # (weights, wgrad, id of the backward pass)
Sink = Callable[[Wgrad], tuple[Tensor | None, ...]]

# Marks on a parameter, so that layers which share it share them too.
STALE = "_main_grad_is_stale"  # a step has begun, and no gradient of it has arrived yet
_WRITTEN_IN = "_main_grad_written_in"  # the id of the backward pass that last wrote it
_STEPPED_BY_GRAPH = "_stepped_by_a_graph"  # a captured optimizer step updates it, unseen by Python
ADDED = "grad_added_to_main_grad"  # Megatron-Core's flag


def begin_step(parts: Weights) -> None:
    """A first microbatch: the next gradient to arrive overwrites `main_grad`. A recomputation begins no step."""
    if internals.training() and not internals.in_backward():
        for part in parts:
            setattr(part, STALE, True)


def sink(parts: Weights, to_main_grad: bool, queue: "WgradQueue | None", index: int) -> Sink | None:
    """Where one call of a layer's linear number `index` sends its weight's gradient. None leaves it to autograd."""
    if queue is not None:
        deliver: Deliver = _into_main_grad if to_main_grad else _into_grad
        return functools.partial(queue.put, index, _DelayedWgrad(parts, deliver))
    return functools.partial(_main_grad_sink, parts, internals.backward_task()) if to_main_grad else None


class _Target(NamedTuple):
    """Memory that a GEMM can fill with the gradients of all a weight's parameters."""

    joined: Tensor | None = None  # None asks for a new tensor
    accumulate: bool = False
    backwards: bool = False  # it has the last expert first


@Taped
def _compute(dtype: torch.dtype, wgrad: Wgrad, target: _Target) -> Tensor:
    if target.backwards and wgrad.groups is not None:
        wgrad = wgrad._replace(groups=_numbered_backwards(wgrad.groups))
    return wgrad.run(dtype, target.joined, target.accumulate)


def _numbered_backwards(groups: Groups) -> Groups:
    """The same rows, for a weight gradient, whose GEMM puts each group's result where the number in its span says."""
    assert groups.table is not None
    table = groups.table.clone()
    table[: groups.experts, 0] = groups.table[: groups.experts, 0].flip(0)
    return groups._replace(table=table)


class _OptimizerSteps:
    """Counts the steps of all optimizers. Many write through `.data` or a kernel, which no version counter sees."""

    def __init__(self) -> None:
        self.count = 0
        register_optimizer_step_post_hook(self._note)

    def _note(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if torch.compiler.is_compiling():  # a compiled step does advance the versions
            return
        self.count += 1
        for group in optimizer.param_groups if is_capturing() else ():
            for parameter in group["params"]:
                setattr(parameter, _STEPPED_BY_GRAPH, True)


_optimizer_steps = _OptimizerSteps()


def stamp(parts: Weights, stepped: bool = True) -> object | None:
    """A cache key that changes with these weights. None if their changes cannot be detected.

    If they may be `stepped` by an optimizer, any optimizer's step counts as a change.
    """
    capturing = is_capturing()
    stored = parts if all_ordinary(parts) else [tensor for part in parts for tensor in storage_of(part)]
    if (hasattr(parts[0], _STEPPED_BY_GRAPH) and not capturing) or any(map(Tensor.is_inference, stored)):
        return None
    versions = internals.versions(stored)
    # What a graph computes exists only in its replays, and it must not read what eager calls may free.
    steps = _optimizer_steps.count if stepped else None
    return steps, capturing, tuple(map(id, parts)), tuple(map(Tensor.data_ptr, stored)), versions


class _Cached(NamedTuple):
    key: object
    parts: Weights  # held, so that no other tensors can take their ids
    value: Any


class WeightCache:
    """Quantized weights, until the next first microbatch or change of the weight. Deep copies and pickles are empty."""

    def __init__(self) -> None:
        self._entries: dict[int, _Cached] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return WeightCache, ()

    def clear(self) -> None:
        self._entries.clear()

    def lookup(self, index: int, form: object, parts: Weights, refresh: bool, quantize: Callable[[], T]) -> T:
        """`quantize()`, as last made for linear number `index`. `form` is all that it depends on, besides `parts`."""
        entry, now = self._entries.get(index), stamp(parts)
        if refresh or entry is None or now is None or entry.key != (form, now):
            with torch.inference_mode(False), torch.no_grad():
                value = quantize()
            entry = self._entries[index] = _Cached((form, now), parts, value)
        return entry.value


class _DelayedWgrad:
    """One call of a linear whose weight gradient is delayed.

    Zero-bubble pipelines split backward: they run it once for the inputs, and then again for the weights.
    """

    def __init__(self, parts: Weights, deliver: Deliver) -> None:
        self.parts, self.deliver = parts, deliver
        self.recomputed_in = internals.backward_task()  # the backward pass that recomputes the call; negative if none
        self.asked = False  # a pass has asked for its weight gradient
        self.delivered_early = False  # `backward_dw` has delivered one that no pass had asked for


class _Waiting(NamedTuple):
    call: _DelayedWgrad
    wgrad: Wgrad
    backward_id: int  # of the pass that left it
    asked: bool
    versions: tuple[int, ...]  # of the operands, which autograd no longer watches
    step: int  # how many optimizer steps came before it

    def outdated_by(self, call: _DelayedWgrad) -> bool:
        return self.call is call or self.step != _optimizer_steps.count


def _outermost_pass(recomputed_in: int) -> int:
    """The id of the outer backward pass: a reentrant checkpoint nests one of its own in it."""
    return recomputed_in if recomputed_in >= 0 else internals.backward_task()


def _operand_versions(wgrad: Wgrad) -> tuple[int, ...]:
    _, operands = tree.flatten(wgrad)
    return internals.versions(operands)


class WgradQueue:
    """Each linear's weight gradients that wait for `backward_dw`, oldest first. Deep copies and pickles are empty."""

    def __init__(self) -> None:
        self._waiting: dict[int, list[_Waiting]] = {}
        self.under_ddp = False  # remembered, since a checkpoint's recomputation runs outside DDP's forward

    def __reduce__(self) -> tuple[Any, ...]:
        return WgradQueue, ()

    def can_wait(self, parts: Weights, sharded: bool) -> bool:
        """False under DDP or FSDP, whose reduction would miss a late gradient, and for weights that are not leaves."""
        self.under_ddp = self.under_ddp or internals.in_ddp_forward()
        return not (self.under_ddp or sharded) and all(part.is_leaf for part in parts)

    def put(self, index: int, call: _DelayedWgrad, wgrad: Wgrad) -> tuple[None, ...]:
        """Queue a call's gradient, once for both halves of a split backward.

        A pass that asks for the inputs' gradients alone may be a pipeline's, which leaves the rest to `backward_dw`, or
        a mere `autograd.grad`. So its gradient waits behind those asked for, and is dropped if it outlasts a step.
        """
        queue, asked = self._waiting.setdefault(index, []), any(internals.gradients_asked_for(call.parts))
        if asked:
            queue[:] = [waiting for waiting in queue if waiting.asked or not waiting.outdated_by(call)]
        repeated = call.delivered_early if asked else call.asked
        if not repeated:
            backward_id, versions = _outermost_pass(call.recomputed_in), _operand_versions(wgrad)
            queue.append(_Waiting(call, wgrad, backward_id, asked, versions, _optimizer_steps.count))
            queue.sort(key=lambda waiting: not waiting.asked)
        if asked:
            call.asked, call.delivered_early = True, False
        return (None,) * len(call.parts)

    @torch.no_grad()
    def run_oldest(self) -> bool:
        """Deliver all that the oldest backward pass left, for however many calls. False if nothing was waiting."""
        queues = [queue for queue in self._waiting.values() if queue]
        for queue in queues:
            oldest = queue[0].backward_id
            while queue and queue[0].backward_id == oldest:
                call, wgrad, _, asked, versions, _ = queue[0]
                if _operand_versions(wgrad) != versions:
                    raise RuntimeError(
                        "the layer's input, or its output's gradient, was changed in place after backward; with "
                        "delay_wgrad_compute=True, call backward_dw() before reusing their memory"
                    )
                call.deliver(call.parts, wgrad, oldest)
                call.delivered_early = not asked
                del queue[0]  # only now, so that an error loses nothing
        return bool(queues)


def _into_grad(weights: Weights, wgrad: Wgrad, backward_id: int) -> None:
    """What autograd would have done."""
    dtypes = [weight.grad_dtype or weight.dtype for weight in weights]
    whole = _compute(functools.reduce(torch.promote_types, set(dtypes)), wgrad, _Target())
    grads = whole.split([len(weight) for weight in weights])
    for weight, grad, dtype in zip(weights, grads, dtypes):
        if weight.requires_grad:
            weight.grad = grad.to(dtype) if weight.grad is None else weight.grad.add_(grad)


def _main_grad_sink(weights: Weights, recomputed_in: int, wgrad: Wgrad) -> tuple[Tensor | None, ...]:
    """Returns what autograd gets: nothing, or a dummy for those who rely on its hooks firing."""
    asked = internals.gradients_asked_for(weights)
    _into_main_grad(weights, wgrad, _outermost_pass(recomputed_in), asked)
    return tuple([_dummy_grad(weight) if wanted else None for weight, wanted in zip(weights, asked)])


def _into_main_grad(weights: Weights, wgrad: Wgrad, backward_id: int, asked: list[bool] | None = None) -> None:
    """For the weights that are `asked` for, or else for all that train."""
    asked = asked or [weight.requires_grad for weight in weights]
    targets = {index: _main_grad(weight) for index, weight in enumerate(weights) if asked[index]}
    if not targets:
        return
    dtype = next(iter(targets.values())).dtype
    overwrites = {index: _overwrites(weights[index], backward_id) for index in targets}
    alike = len(targets) == len(weights) and len(set(overwrites.values())) == 1
    if alike and (whole := _as_one(tuple(targets.values()), not overwrites[0], wgrad)):
        _compute(dtype, wgrad, whole)
    else:
        grads = _compute(dtype, wgrad, _Target()).split([len(weight) for weight in weights])
        for index, target in targets.items():
            (target.copy_ if overwrites[index] else target.add_)(grads[index])
    for index in targets:
        marks = vars(weights[index])
        marks[STALE], marks[_WRITTEN_IN] = False, backward_id
        if hasattr(weights[index], ADDED):
            setattr(weights[index], ADDED, True)


def _as_one(main_grads: tuple[Tensor, ...], accumulate: bool, wgrad: Wgrad) -> _Target | None:
    """The buffers as one, if they lie side by side. Megatron's DDP lays those of experts out in reverse."""
    first = main_grads[0]
    alike = all((each.shape, each.dtype) == (first.shape, first.dtype) for each in main_grads)
    if not (alike and all_ordinary(main_grads) and first.is_contiguous()):
        return None
    for backwards in (False,) if wgrad.groups is None else (False, True):
        if (joined := side_by_side(main_grads[::-1] if backwards else main_grads)) is not None:
            return _Target(joined, accumulate, backwards)
    return None


def _overwrites(weight: Tensor, backward_id: int) -> bool:
    """Whether to overwrite `main_grad` rather than add to it.

    True for the first gradient of a step, or under `overwrite_main_grad` for the first of a backward pass.
    """
    if getattr(weight, STALE, False):
        return True
    if not getattr(weight, "overwrite_main_grad", False):
        return False
    # Megatron-FSDP lowers its flag when it takes the buffer's contents away.
    return getattr(weight, _WRITTEN_IN, None) != backward_id or not getattr(weight, ADDED, True)


def _main_grad(weight: Any) -> Tensor:
    if hasattr(weight, "__fsdp_param__"):  # Megatron-FSDP allocates the buffer on demand
        weight.main_grad = weight.get_main_grad()
    main_grad = getattr(weight, "main_grad", None)
    if not isinstance(main_grad, Tensor) or main_grad.shape != weight.shape or main_grad.device != weight.device:
        raise ValueError(
            f"fuse_wgrad_accumulation=True needs weight.main_grad, a tensor of shape {tuple(weight.shape)} on "
            f"{weight.device}; set it before backward"
        )
    return main_grad


def _dummy_grad(weight: Tensor) -> Tensor | None:
    if not hasattr(weight, ADDED):
        return None
    return torch.zeros_like(weight) if getattr(weight, "zero_out_wgrad", False) else torch.empty_like(weight)
