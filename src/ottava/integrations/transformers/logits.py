"""Logits that are computed only if someone reads them.

`LazyLogits` is a tensor without memory. It records the few operations that models and trainers apply to logits, and any
other operation computes its values. All that happens below autograd, which records the operations as usual. So a
gradient reaches the lazy tensor however it is used, and is then passed to the head.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ottava.pytorch.runtime import internals

aten = torch.ops.aten
_ALIASES = (aten.alias.default, aten.detach.default)
_SELECTIONS = (aten.slice.Tensor, aten.select.int)
_RESHAPES = (aten.view.default, internals.unsafe_view)
_VIEWS = (*_ALIASES, *_SELECTIONS, *_RESHAPES)


class Origin(Protocol):
    """One call of a head."""

    hidden: Tensor  # `[..., features]`
    layout: Tensor  # the logits, on the meta device
    inputs: tuple[Tensor, ...]  # whose gradients `gradients` returns

    def values(self) -> Tensor: ...

    def gradients(self, grad: Tensor) -> tuple[Tensor | None, ...]: ...


class _Step(NamedTuple):
    """A recorded operation: `op(logits, *args, **kwargs)`."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __call__(self, logits: Tensor) -> Tensor:
        return self.op(logits, *self.args, **self.kwargs)


class _Memory:
    """What would be the storage of lazy logits. Their views share it, and so see each other's writes."""

    def __init__(self, steps: tuple[_Step, ...]) -> None:
        self.steps = steps  # from the head's output to `values`
        self.values: Tensor | None = None


class Folded(NamedTuple):
    """Logits as the fused loss takes them: `cap * tanh(scale * head(hidden) / cap)`, or without the cap and tanh."""

    hidden: Tensor
    scale: float
    cap: float | None


def _on_values(name: str) -> Callable[..., Any]:
    """A method of tensors that reads their memory without an operator."""
    return lambda self, *args, **kwargs: getattr(self._read(), name)(*args, **kwargs)


class LazyLogits(Tensor):
    """The logits of `origin` after some operations. Make the first with `lazy_logits`."""

    origin: Origin
    _layout: Tensor  # this tensor, on the meta device
    _memory: _Memory
    _views: tuple[_Step, ...]  # from the values of `_memory` to this tensor

    @staticmethod
    def __new__(cls: Any, origin: Origin, layout: Tensor, memory: _Memory, views: tuple[_Step, ...]) -> Any:
        geometry = layout.shape, layout.stride(), layout.storage_offset()
        self = internals.wrapper_tensor(cls, *geometry, dtype=layout.dtype, device=origin.hidden.device)
        self.origin, self._layout, self._memory, self._views = origin, layout, memory, views
        return self

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0] if args else None
        if isinstance(first, cls) and (lazy := first._after(_Step(op, tuple(args[1:]), kwargs))) is not None:
            return lazy
        if isinstance(first, cls) and torch.Tag.inplace_view in op.tags and op is not aten.detach_.default:
            raise RuntimeError(
                f"{op} would change the shape of logits that are made on demand; use its form without the underscore, "
                "or convert with plain_logits=True"
            )
        args, kwargs = internals.map_nested(cls, cls._read, (args, kwargs))
        return op(*args, **kwargs)

    def _after(self, step: _Step) -> "LazyLogits | None":
        """The result of `step`, if that can stay lazy."""
        if self._memory.values is not None or (layout := self._layout_after(step)) is None:
            return None
        if step.op not in _VIEWS:
            return LazyLogits(self.origin, layout, _Memory((*self._memory.steps, *self._views, step)), ())
        with torch.inference_mode(self.is_inference()):  # a view is of its base's kind
            return LazyLogits(self.origin, layout, self._memory, (*self._views, step))

    def _layout_after(self, step: _Step) -> Tensor | None:
        """The result of `step` on the meta device. None unless the fused loss could do without computing it."""
        op, args, kwargs = step
        if op in _VIEWS:
            layout = step(self._layout)
            drops_vocabulary = op is aten.select.int and args[0] % self.ndim == self.ndim - 1
            return layout if layout.shape[-1:] == self.shape[-1:] and not drops_vocabulary else None
        dtype = kwargs.get("dtype", self.dtype)
        if op is internals.to_copy:
            recorded = dtype.is_floating_point and kwargs.get("device", self.device) == self.device
        elif op in (aten.mul.Tensor, aten.div.Tensor):
            recorded = isinstance(args[0], (int, float)) and 0 < args[0] < math.inf
        elif op is aten.clone.default:  # `contiguous` and DDP clone too, but `detach().clone()` is meant to be kept
            recorded = self.requires_grad or kwargs.get("memory_format") == torch.contiguous_format
        else:
            recorded = op is aten.tanh.default
        return torch.empty(self.shape, dtype=dtype, device="meta") if recorded else None

    def _read(self) -> Tensor:
        """The values, unknown to autograd."""
        memory = self._memory
        if memory.values is None:
            with torch.inference_mode(self.is_inference()), torch.no_grad():
                memory.values = _replay(memory.steps, self.origin.values())
        return _replay(self._views, memory.values)

    def folded(self) -> Folded | None:
        """These logits for the fused loss. None if they exist already, and so may have been changed, or do not fit."""
        trains = any(tensor.requires_grad for tensor in self.origin.inputs)
        if self._memory.values is not None or (torch.is_grad_enabled() and trains and not self.requires_grad):
            return None
        hidden, inner, outer = self.origin.hidden, None, 1.0  # `outer * tanh(inner * logits)`, or `outer * logits`
        for step in (*self._memory.steps, *self._views):
            if step.op is aten.tanh.default:
                if inner is not None:
                    return None
                inner, outer = outer, 1.0
            elif step.op in (aten.mul.Tensor, aten.div.Tensor):
                outer = outer * step.args[0] if step.op is aten.mul.Tensor else outer / step.args[0]
            elif step.op in _RESHAPES:
                hidden = hidden.reshape(*step.args[0][:-1], hidden.shape[-1])
            elif step.op in _SELECTIONS and step.args and step.args[0] % hidden.ndim < hidden.ndim - 1:
                hidden = step(hidden)
        return Folded(hidden, outer, None) if inner is None else Folded(hidden, inner * outer, outer)

    def retain_grad(self) -> None:
        raise RuntimeError("the loss's gradient bypasses logits made on demand; convert with plain_logits=True")

    data_ptr, untyped_storage = _on_values("data_ptr"), _on_values("untyped_storage")
    numpy, tolist, __dlpack__ = _on_values("numpy"), _on_values("tolist"), _on_values("__dlpack__")
    __reduce_ex__, __deepcopy__ = _on_values("__reduce_ex__"), _on_values("__deepcopy__")

    def __repr__(self) -> str:  # type: ignore[override]
        """Printing a model's output computes nothing, and never raises."""
        if self._memory.values is None:
            return f"LazyLogits(shape={tuple(self.shape)}, dtype={self.dtype}, device={self.device})"
        return repr(self._read())


def _replay(steps: tuple[_Step, ...], logits: Tensor) -> Tensor:
    for step in steps:
        logits = step(logits)
    return logits


class _Link(torch.autograd.Function):
    """Ties lazy logits to their head's inputs."""

    @staticmethod
    def forward(ctx: Any, origin: Origin, *inputs: Tensor) -> Tensor:
        ctx.origin = origin
        ctx.set_materialize_grads(False)  # DDP runs backward through all outputs, used or not
        return LazyLogits(origin, origin.layout, _Memory(()), ())

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, *((None,) * len(ctx.origin.inputs) if grad is None else ctx.origin.gradients(grad))


def lazy_logits(origin: Origin) -> Tensor:
    return _Link.apply(origin, *origin.inputs)
