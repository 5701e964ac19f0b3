"""A torch device as kernels need it: its hardware record, its current stream, and this thread's tape recorder, if any.

The two private names of torch that kernels use are here, and are looked up on first use.
"""

import importlib.util
import threading
from collections.abc import Callable
from typing import Any, Protocol

import torch

from ottava import kernels
from ottava.common.hardware import Hardware
from ottava.common.releases import installed, release_of


class LaunchRecorder(Protocol):
    """What writes a tape: `pytorch.runtime.recorder.Recorder`, which kernels may not import."""

    abandoned: bool  # the function has done something that a tape cannot repeat

    def launch(self, run: Callable[..., None], before: tuple[Any, ...], after: tuple[Any, ...]) -> None:
        """Record `run(*before, stream, *after)`. Tensors in `after` are passed by address."""

    def call_out(self, function: Callable[..., None], arguments: tuple[object, ...]) -> None:
        """Run a Python callback, which each repeat of the tape calls again."""


class _ThreadState(threading.local):
    recorder: LaunchRecorder | None = None
    has_context: bool = False  # whether `current_stream` has given this thread a CUDA context


thread_state = _ThreadState()
hardware_by_device: dict[torch.device, Hardware] = {}


def hardware_of(device: torch.device) -> Hardware:
    hardware = hardware_by_device.get(device)
    if hardware is None:
        hardware = hardware_by_device[device] = _probe(device)
    return hardware


def _bind_current_index() -> int:
    """The first call of `current_index`. It rebinds that name to torch's C function, so later calls run no Python."""
    global current_index
    current_index = torch._C._cuda_getDevice
    return current_index()


# The index of the current GPU. Call it through this module: `from ... import` would keep the first call's slow path.
current_index: Callable[[], int] = _bind_current_index


def current_stream(index: int) -> int:
    """The address of the current stream of GPU `index`, which must be the current device.

    A new thread has no CUDA context until it calls the runtime. The driver needs one to make TMA descriptors.
    """
    if not thread_state.has_context:
        torch.cuda.set_device(index)
        thread_state.has_context = True
    return torch._C._cuda_getCurrentRawStream(index)


def _probe(device: torch.device) -> Hardware:
    if device.type != "cuda" or torch.version.cuda is None:
        return Hardware("rocm" if device.type == "cuda" else device.type)
    gpu: Any = torch.cuda.get_device_properties(device)
    cudnn = torch.backends.cudnn.version() or 0
    return Hardware(
        "cuda",
        capability=10 * gpu.major + gpu.minor,
        processors=gpu.multi_processor_count,
        shared_memory=gpu.shared_memory_per_block_optin,
        cuda=release_of(torch.version.cuda),
        cudnn=(cudnn // 10000, cudnn // 100 % 100, cudnn % 100),  # 91002 is (9, 10, 2)
        triton=release_of(importlib.import_module("triton").__version__) if importlib.util.find_spec("triton") else (),
        cudnn_frontend=installed("nvidia-cudnn-frontend"),
        cublaslt=kernels.gemm.cublaslt.library() is not None,
    )


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured on the current stream."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def default_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
