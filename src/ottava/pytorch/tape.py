"""Tapes: the allocations and launches of a function, recorded once and then repeated without its Python.

Planning a layer's casts and GEMMs takes the host longer than a small layer takes the GPU. All of that planning
follows from the plan and the tensors' shapes, so once these have recurred it is skipped. Unlike a CUDA graph,
a tape pins no memory and takes new tensors on every call.
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from ottava.common import dispatch
from ottava.kernels.device import current_stream, watcher
from ottava.pytorch.recorder import Recorder

PATIENCE = 8  # recording costs about as much as this many repeats save
CAPACITY = 1024  # signatures for one function; then it starts afresh
_ORDINARY = (Tensor, torch.nn.Parameter)


class Taped:
    """`function(static, *tensors)`, where `static` is hashable and each tensor may be None.

    The function may act only through torch calls and kernel launches, on its arguments and on tensors that it makes.
    Whatever it returns besides tensors is returned again by every repeat.
    """

    def __init__(self, function: Callable[..., Any], patience: int = PATIENCE) -> None:
        self.function, self.patience = function, patience
        self.tapes: dict[Hashable, Any] = {}  # a tape, or how often the signature has occurred; -1 if spoilt

    def __call__(self, static: Hashable, *tensors: Tensor | None) -> Any:
        signature = _signature(tensors)
        if signature is None:
            return self.function(static, *tensors)
        key = static, signature
        tape = self.tapes.get(key, 0)
        if type(tape) is not int:
            with torch._C._DisableAutocast():
                return tape(*tensors)
        if len(self.tapes) >= CAPACITY:
            self.tapes.clear()
        if tape < self.patience:
            self.tapes[key] = tape if tape < 0 else tape + 1
            return self.function(static, *tensors)
        with Recorder(tensors) as recorder:
            result = self.function(static, *tensors)
        self.tapes[key] = recorder.compile(result, _current_stream) or -1
        return result


def spoil() -> None:
    """Say that the running function does more than a tape can repeat."""
    if watcher.recorder is not None:
        watcher.recorder.spoilt = True


def _current_device() -> int:
    return torch._C._cuda_getDevice()


def _signature(tensors: tuple[Tensor | None, ...]) -> tuple[Any, ...] | None:
    """All that a function may read off its tensors, or None if this call must run as written."""
    if watcher.recorder or torch._C._len_torch_dispatch_stack() or dispatch.is_steered() or not _is_on_gpu(tensors[0]):
        return None
    signature: list[Any] = [_current_device()]
    for t in tensors:
        if t is not None and (type(t) not in _ORDINARY or t.get_device() != signature[0] or t.is_neg()):
            return None
        signature.append(t if t is None else (t.shape, t.stride(), t.dtype, t.data_ptr() & 15))
    return tuple(signature)


def _is_on_gpu(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.is_cuda


def _current_stream() -> int:
    return current_stream(_current_device())
