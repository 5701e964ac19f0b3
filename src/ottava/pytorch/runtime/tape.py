"""Tapes: the allocations and launches of a function, recorded once and then repeated without its Python.

Planning a layer's casts and GEMMs takes the host longer than a small layer takes the GPU. All of that planning
follows from the plan and the tensors' shapes, so once these have recurred it is skipped. Unlike a CUDA graph,
a tape pins no memory and takes new tensors on every call.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from ottava.common import dispatch
from ottava.kernels.runtime import device
from ottava.kernels.runtime.device import current_stream, thread_state
from ottava.pytorch.runtime import internals, tree
from ottava.pytorch.runtime.recorder import Input, Recorder

T = TypeVar("T")
PATIENCE = 8  # recording costs about as much as this many repeats save
CAPACITY = 1024  # signatures for one function; then it starts afresh
_ORDINARY = frozenset({Tensor, torch.nn.Parameter})
_PLAIN = frozenset({bool, int, float})  # the commonest values that stand for themselves


class Taped(Generic[T]):
    """Calls `function(static, *arguments)`, or its tape once a signature has recurred `patience` times.

    `static` is hashable, and the arguments are trees of tensors and plain values; flat ones cost least.
    The function may act only through torch calls and kernel launches, on its arguments and on tensors that it makes,
    or by `call_out` to a function among its arguments. Whatever else it returns is returned again by every repeat.
    """

    def __init__(self, function: Callable[..., T], patience: int = PATIENCE) -> None:
        self.function, self.patience = function, patience
        # For each signature its tape, or how often it has occurred; -1 if no tape can repeat it.
        self.tapes: dict[Hashable, Callable[..., T] | int] = {}

    def __call__(self, static: Hashable, *arguments: object) -> T:
        if thread_state.recorder or internals.dispatch_modes() or dispatch.is_steered():
            return self.function(static, *arguments)
        inputs: dict[int, Input] = {}
        try:
            key = static, _signature(arguments, inputs)
            tape = self.tapes.get(key, 0)
        except (_Untapeable, TypeError):  # a user's callback or quantizer may have no hash
            tape = None
        if tape is None:
            return self.function(static, *arguments)
        if not isinstance(tape, int):
            with internals.without_autocast():
                return tape(*inputs.values())
        if len(self.tapes) >= CAPACITY:
            self.tapes.clear()
        if tape < self.patience:
            self.tapes[key] = tape if tape < 0 else tape + 1
            return self.function(static, *arguments)
        with Recorder(tuple(inputs.values())) as recorder:
            result = self.function(static, *arguments)
        self.tapes[key] = recorder.compile(result, _current_stream) or -1
        return result


def abandon() -> None:
    """Say that the running function does more than a tape can repeat."""
    if thread_state.recorder is not None:
        thread_state.recorder.abandoned = True


@contextlib.contextmanager
def unrecorded() -> Iterator[None]:
    """For work that the running function does once, on tensors of its own, and that no repeat needs."""
    recorder, thread_state.recorder = thread_state.recorder, None
    try:
        yield
    finally:
        thread_state.recorder = recorder


def call_out(function: Callable[..., None], *arguments: object) -> None:
    """Call `function`, which the running taped function was passed. Every repeat calls the one that it is passed."""
    if thread_state.recorder is None:
        function(*arguments)
    else:
        thread_state.recorder.call_out(function, arguments)


class _Untapeable(Exception):
    """This call must run as written."""


def _signature(value: tuple[Any, ...], inputs: dict[int, Input]) -> tuple[Hashable, ...]:
    """All that a function may read off `value`. Its tensors and functions are put into `inputs`, by id."""
    signature: list[Hashable] = []
    kind: type
    for item in value:
        if item is None or (kind := type(item)) in _PLAIN:
            signature.append(item)
        elif (identity := id(item)) in inputs:
            signature.append((Input, list(inputs).index(identity)))
        elif kind in _ORDINARY:
            if item.is_neg() or not (inputs or (_is_on_gpu(item) and item.get_device() == _current_device())):
                raise _Untapeable
            inputs[identity] = item
            signature.append((item.shape, item.stride(), item.dtype, item.get_device(), item.data_ptr() & 15))
        elif tree.may_hold_leaves(kind):
            signature.append(item and (kind, _signature(item, inputs)))
        elif hasattr(item, "as_taped"):  # a tensor subclass that is read only through the tensors inside it
            signature.append(_signature(item.as_taped(), inputs))
        elif isinstance(item, Tensor):
            raise _Untapeable
        elif callable(item):
            inputs[identity] = item
            signature.append(callable)
        else:
            signature.append(item)
    return tuple(signature)


def _current_device() -> int:
    return device.current_index()


def _is_on_gpu(tensor: Tensor) -> bool:
    return tensor.is_cuda


def _current_stream() -> int:
    return current_stream(_current_device())
