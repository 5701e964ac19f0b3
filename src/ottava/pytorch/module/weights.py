"""What `is_first_microbatch`, `fuse_wgrad_accumulation` and `delay_wgrad_compute` do with a weight."""

import functools
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ottava.common.formats import Casts
from ottava.common.plan import LinearPlan, Treatment
from ottava.pytorch.functional.linear import Copies, Needs
from ottava.pytorch.passes import Hooks

Wgrad = Callable[..., Tensor]  # wgrad(dtype, into=None)
Weights = tuple[Tensor, ...]


class WeightCache:
    """The quantized weights of the step's first microbatch. Copies and pickles start empty."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[Any, Copies]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return WeightCache, ()

    def clear(self) -> None:
        self._entries.clear()

    def lookup(
        self, index: int, key: tuple[Treatment, torch.dtype], refresh: bool, quantize: Callable[[Needs], Copies]
    ) -> Copies:
        entry = self._entries.get(index)
        if refresh or entry is None or entry[0] != key:
            with torch.inference_mode(False), torch.no_grad():
                entry = self._entries[index] = key, quantize(Needs(rowwise=True, columnwise=True))
        return entry[1]


class WgradQueue:
    """Weight gradients that wait for `backward_dw`, oldest first, for each linear. Copies and pickles start empty."""

    def __init__(self) -> None:
        self._waiting: dict[int, deque[Callable[[], object]]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return WgradQueue, ()

    def put(
        self, index: int, weights: Weights, deliver: Callable[[Weights, Wgrad], object], wgrad: Wgrad
    ) -> tuple[None, ...]:
        self._waiting.setdefault(index, deque()).append(lambda: deliver(weights, wgrad))
        return (None,) * len(weights)

    @torch.no_grad()
    def run_oldest(self) -> bool:
        ready = [queue.popleft() for queue in self._waiting.values() if queue]
        for compute in ready:
            compute()
        return bool(ready)


def hooks(layer: Any, index: int, plan: LinearPlan, parts: Weights, dtype: torch.dtype, first: bool | None) -> Hooks:
    """Where one call of the layer's linear number `index` finds its quantized weight, and sends its gradient."""
    cache = sink = None
    if first is not None and plan.weight != Casts():
        cache = functools.partial(layer._cache.lookup, index, (plan.weight, dtype), first)
    deliver: Any = functools.partial(into_main_grad, first) if layer.fuse_wgrad_accumulation else into_grad
    if layer.delay_wgrad_compute:
        sink = functools.partial(layer._queue.put, index, parts, deliver)
    elif layer.fuse_wgrad_accumulation:
        sink = functools.partial(deliver, parts)
    return Hooks(cache, sink)


def into_grad(weights: Weights, wgrad: Wgrad) -> None:
    """What autograd would have done."""
    for weight, grad in zip(weights, wgrad(weights[0].dtype).split([len(weight) for weight in weights])):
        if weight.requires_grad:
            weight.grad = grad if weight.grad is None else weight.grad.add_(grad)


def into_main_grad(first_microbatch: bool | None, weights: Weights, wgrad: Wgrad) -> tuple[Tensor | None, ...]:
    """Returns what autograd gets: nothing, or a dummy for those who rely on its hooks firing."""
    targets = [_main_grad(weight) for weight in weights if weight.requires_grad]
    overwrite = [first_microbatch or getattr(weight, "overwrite_main_grad", False) for weight in weights]
    if len(weights) == 1 and not overwrite[0]:
        wgrad(targets[0].dtype, targets[0])
    else:
        grads = wgrad(targets[0].dtype).split([len(weight) for weight in weights])
        for weight, grad, overwriting in zip(weights, grads, overwrite):
            if weight.requires_grad:
                (Tensor.copy_ if overwriting else Tensor.add_)(_main_grad(weight), grad)
    return tuple(_dummy_grad(weight) for weight in weights)


def _main_grad(weight: Tensor) -> Tensor:
    main_grad = getattr(weight, "main_grad", None)
    if not isinstance(main_grad, Tensor) or main_grad.shape != weight.shape or main_grad.device != weight.device:
        raise ValueError(
            f"fuse_wgrad_accumulation=True needs weight.main_grad, a tensor of shape {tuple(weight.shape)} on "
            f"{weight.device}; set it before backward"
        )
    return main_grad


def _dummy_grad(weight: Any) -> Tensor | None:
    if not hasattr(weight, "grad_added_to_main_grad"):
        return None
    weight.grad_added_to_main_grad = True
    return torch.zeros_like(weight) if getattr(weight, "zero_out_wgrad", False) else torch.empty_like(weight)
