"""Activations that wait for backward in host memory. Copies run on their own stream, a layer ahead of their use."""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from ottava.pytorch.runtime import internals

__all__ = ["ManualOffloadSynchronizer", "get_cpu_offload_context", "mark_not_offload"]

SMALLEST = 2**16  # bytes; a smaller copy costs more in latency than it frees
SPARSEST = 8  # memory over this many times what a layer saved of it is someone else's buffer, which a copy cannot free


def mark_not_offload(*tensors: Tensor | None) -> None:
    """Keep these tensors, and all views of their memory, on the device."""
    for tensor in tensors:
        if tensor is not None:
            tensor.untyped_storage().stays_on_device = True  # type: ignore[attr-defined]


class _Memory:
    """One whole storage, so that its views share a copy and come back with their strides."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.storage: Any = storage  # None while only the host has the values
        self.device = storage.device
        self.saved = 0  # bytes, over all views
        self.host: Tensor | None = None
        self.busy: Any = None  # the event that ends the latest copy

    def offload(self, stream: Any) -> None:
        stays = self.host is not None or hasattr(self.storage, "stays_on_device")
        if not stays and self.storage.nbytes() <= SPARSEST * self.saved:
            pinned = self.device.type == "cuda"
            self.host = torch.empty(self.storage.nbytes(), dtype=torch.uint8, device="cpu", pin_memory=pinned)
            self._copy(self.host, self._bytes(), stream)

    def release(self) -> None:
        if self.host is not None:
            self.wait()
            self.storage = None

    def reload(self, stream: Any) -> None:
        if self.storage is None and self.host is not None:
            self.storage = torch.empty_like(self.host, device=self.device).untyped_storage()
            self._copy(self._bytes(), self.host, stream)

    def wait(self) -> None:
        """Have the compute stream, which owns the memory, wait for the copy."""
        if self.busy is not None:
            self.busy.wait(torch.get_device_module(self.device).current_stream(self.device))
            self.busy = None

    __del__ = wait

    def _bytes(self) -> Tensor:
        return torch.empty(0, dtype=torch.uint8, device=self.device).set_(self.storage)

    def _copy(self, target: Tensor, source: Tensor, stream: Any) -> None:
        backend = torch.get_device_module(self.device)
        stream.wait_stream(backend.current_stream(self.device))
        with backend.stream(stream):
            target.copy_(source, non_blocking=True)
        self.busy = backend.Event()
        self.busy.record(stream)


_Layer = weakref.WeakValueDictionary[int, _Memory]  # what one layer has saved, by address


class _View(NamedTuple):
    """Where a saved tensor lies in its memory."""

    memory: _Memory
    dtype: torch.dtype
    offset: int | torch.SymInt
    shape: torch.Size
    strides: tuple[int, ...]


class _Saved(NamedTuple):
    """What autograd keeps for a saved tensor. It does not check that for later writes, so the version goes along."""

    tensor: Tensor  # the saved one or, beside a `view`, an empty one with the same version counter
    version: tuple[int, ...]
    view: _View | None = None


class ManualOffloadSynchronizer:
    """The context to run each layer in, and the object that moves their activations when it is told to."""

    def __init__(self, offloaded: int, model_layers: int, stream: Any) -> None:
        """Only what the first `offloaded` layers save can move."""
        self.offloaded, self.model_layers, self.stream = offloaded, model_layers, stream
        self.streams: dict[torch.device, Any] = {}
        # What each layer of the latest pass saved. Only autograd keeps it alive, so it goes when backward is done.
        self.layers: list[_Layer] = []
        self.exits: list[contextlib.ExitStack] = []

    def __enter__(self) -> None:
        if len(self.layers) == self.model_layers:
            self.layers = []
        saved: _Layer = weakref.WeakValueDictionary()
        self.exits.append(contextlib.ExitStack())
        if len(self.layers) < self.offloaded:
            self.exits[-1].enter_context(saved_tensors_hooks(functools.partial(self._pack, saved), self._unpack))
        self.layers.append(saved)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self.exits.pop().close()
        if error is not None:
            self.layers = []

    @property
    def inside_context(self) -> bool:
        return bool(self.exits)

    def start_offload_layer(self, layer_id: int) -> None:
        self._each(self._layer(layer_id), _Memory.offload)

    def release_activation_forward_gpu_memory(self, layer_id: int) -> None:
        for memory in self._layer(layer_id).values():
            memory.release()

    def start_reload_layer(self, layer_id: int) -> None:
        self._each(self._layer(layer_id), _Memory.reload)

    def _layer(self, layer_id: int) -> _Layer:
        if not 0 <= layer_id < len(self.layers):
            raise ValueError(f"layer_id={layer_id} has not run; this pass has had {len(self.layers)} layers")
        return self.layers[layer_id]

    def _each(self, saved: _Layer, move: Callable[[_Memory, Any], None]) -> None:
        for memory in saved.values():
            move(memory, self._stream(memory.device))

    def _stream(self, device: torch.device) -> Any:
        if device not in self.streams:
            own = self.stream or (torch.cuda.Stream(device) if device.type == "cuda" else torch.cpu.Stream())
            self.streams[device] = own
        return self.streams[device]

    def _pack(self, saved: _Layer, tensor: Tensor) -> _Saved:
        alias, version = tensor.detach(), internals.versions([tensor])
        ordinary = type(tensor) is Tensor and tensor.layout == torch.strided and tensor.device.type in ("cuda", "cpu")
        if not ordinary or isinstance(internals.viewed_tensor(tensor), nn.Parameter) or tensor.nbytes < SMALLEST:
            return _Saved(alias, version)
        storage = tensor.untyped_storage()
        memory = saved.setdefault(storage.data_ptr(), _Memory(storage))
        memory.saved += tensor.nbytes
        alias.data = tensor.new_empty(0)
        view = _View(memory, tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride())
        return _Saved(alias, version, view)

    def _unpack(self, packed: _Saved) -> Tensor:
        if internals.versions([packed.tensor]) != packed.version:
            raise RuntimeError(
                "a tensor that an offloaded layer saved for backward has been modified by an inplace operation; "
                "use the out-of-place one, or change a clone"
            )
        if packed.view is None:
            return packed.tensor
        memory, dtype, offset, shape, strides = packed.view
        memory.reload(self._stream(memory.device))
        memory.wait()
        return torch.empty(0, dtype=dtype, device=memory.device).set_(memory.storage, offset, shape, strides)


class _Automatic(ManualOffloadSynchronizer):
    """Makes the calls of manual mode itself, as each layer's output passes by."""

    def synchronize(self, output: Any) -> Any:
        """After a layer, start offloading it and free the one before, which backward reloads on reaching `output`."""
        if not self.layers:
            raise RuntimeError("no layer has run in the offloading context; pass each one's output after running it")
        self.start_offload_layer(len(self.layers) - 1)
        if len(self.layers) > 1:
            self.release_activation_forward_gpu_memory(len(self.layers) - 2)
            earlier = self.layers[-2]
            for tensor in internals.nested_leaves(output):
                if isinstance(tensor, Tensor) and tensor.grad_fn is not None:
                    tensor.register_hook(lambda grad: self._each(earlier, _Memory.reload))
        return output


def get_cpu_offload_context(
    enabled: bool = False,
    num_layers: int = 1,
    model_layers: int = 1,
    offload_activations: bool = True,
    offload_weights: bool = False,
    double_buffering: bool = False,
    manual_synchronization: bool = False,
    retain_pinned_cpu_buffers: bool = False,
    offload_stream: Any = None,
) -> tuple[Any, ...]:
    """A context to run each of `model_layers` layers in, and a function to pass each one's output through.

    What the first `num_layers` save for backward goes to the host. With `manual_synchronization` nothing moves by
    itself, and a third object has `start_offload_layer`, `release_activation_forward_gpu_memory` and
    `start_reload_layer`. `double_buffering` and `retain_pinned_cpu_buffers` are hints.
    """
    if enabled and offload_weights:
        raise NotImplementedError("offload_weights=True is not implemented; pass False")
    offloads = enabled and offload_activations
    if manual_synchronization:
        manual = ManualOffloadSynchronizer(model_layers if offloads else 0, model_layers, offload_stream)
        return manual, lambda output: output, manual
    if not offloads:
        return contextlib.nullcontext(), lambda output: output
    if not 0 <= num_layers < model_layers:
        raise ValueError(f"num_layers={num_layers} must be at least 0 and below model_layers={model_layers}")
    automatic = _Automatic(num_layers, model_layers, offload_stream)
    return automatic, automatic.synchronize
