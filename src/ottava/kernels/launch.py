"""The launch path, and the one place that uses Triton's private names."""

from typing import Any

import torch
import triton
import triton.language as tl
from triton._C.libtriton import native_specialize_impl
from triton.backends.compiler import BaseBackend

from ottava.kernels.device import current_stream, hardware_of, watcher


class _Constant:
    """A named tuple as one opaque compile-time value, properties included. Triton would take the tuple apart."""

    def __init__(self, value: Any) -> None:
        self._text = repr(value)  # what Triton's caches key on
        properties = [name for name, member in vars(type(value)).items() if isinstance(member, property)]
        vars(self).update({name: _constant(getattr(value, name)) for name in (*value._fields, *properties)})

    def __repr__(self) -> str:
        return self._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Constant) and self._text == other._text


def _constant(value: Any) -> Any:
    if hasattr(value, "_fields"):
        return _Constant(value)
    return tuple(map(_constant, value)) if isinstance(value, tuple) else value


def constant(value: Any) -> Any:
    """A named tuple as a global that kernels can read."""
    return tl.constexpr(_constant(value))


class Launch:
    """A kernel with its compile-time constants and options bound. Cache these: building one is the slow part.

    After the first call for each signature, calls skip Triton's argument binding and go to the compiled kernel.
    The signature is Triton's own: dtypes, alignment, and which integers are 1 or multiples of 16.
    Bind a record's nested record to a `tl.constexpr` name before passing it on.
    Constants must be the kernel's last parameters. Tuple arguments must not hold None.
    """

    def __init__(self, kernel: Any, **keywords: Any) -> None:
        self.kernel = kernel
        self.keywords = {"enable_fp_fusion": True} | {name: _constant(value) for name, value in keywords.items()}
        self.constants = tuple(self.keywords[name] for name in kernel.arg_names if name in keywords)
        self.compiled: dict[Any, Any] = {}

    def __call__(self, device: torch.device, grid: tuple[int, ...], *args: Any) -> None:
        if 0 in grid:
            return
        index = device.index
        if index != torch._C._cuda_getDevice():
            with torch.cuda.device(index):
                return self(device, grid, *args)
        key = index, native_specialize_impl(BaseBackend, args, False, True, True)
        entry = self.compiled.get(key)
        if entry is None:
            entry = self.compiled[key] = _entry(self.kernel.run(*args, grid=grid, warmup=True, **self.keywords))
        run, grid, arguments = entry[0], (*grid, 1, 1)[:3], (*entry[1], *args, *self.constants)
        run(*grid, current_stream(index), *arguments)
        if watcher.recorder is not None:
            watcher.recorder.launch(run, grid, arguments)


def _entry(kernel: Any) -> tuple[Any, tuple[Any, ...]]:
    """The function that launches a compiled kernel, and its arguments between the stream and the kernel's own."""
    launcher = kernel.run  # loads the kernel, so it is read before `function`
    unhooked = kernel.packed_metadata, None, None, None
    if triton.__version__.startswith("3.6.") and not (launcher.global_scratch_size or launcher.profile_scratch_size):
        options = launcher.launch_cooperative_grid, launcher.launch_pdl, None, None  # straight to the C function
        return launcher.launch, (kernel.function, *options, *unhooked)
    return launcher, (kernel.function, *unhooked)


def strided(tensor: torch.Tensor) -> tuple[Any, ...]:
    """A kernel's view of a tensor: the pointer, then the strides."""
    return (tensor, *tensor.stride())


def coded(tensor: torch.Tensor) -> torch.Tensor:
    """Bytes where Triton cannot convert the dtype on this device. Kernels then do it in software."""
    if tensor.dtype in _ALWAYS_BYTES or (tensor.dtype in _FP8 and hardware_of(tensor.device).capability < 90):
        return tensor.view(torch.uint8)
    return tensor


_ALWAYS_BYTES = (torch.float4_e2m1fn_x2, torch.float8_e8m0fnu)
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
