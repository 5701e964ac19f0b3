"""How every kernel is launched, and how tensors and compile-time records are passed to it."""

from collections.abc import Hashable
from typing import Any

import torch
import triton.language as tl

from ottava.kernels.runtime import device as gpu
from ottava.kernels.runtime import triton_internals
from ottava.kernels.runtime.device import current_stream, hardware_of, thread_state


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
    """`value`, with each named tuple in it made a `_Constant`."""
    if hasattr(value, "_fields"):
        return _Constant(value)
    return tuple(map(_constant, value)) if isinstance(value, tuple) else value


def constant(value: Any) -> Any:
    """A named tuple as a global that kernels can read."""
    return tl.constexpr(_constant(value))


class Launch:
    """A kernel with its compile-time constants and options bound. Cache these: building one is the slow part.

    After the first call for each signature, calls skip Triton's argument binding and go to the compiled kernel. The
    signature is Triton's own: dtypes, alignment, and which integers are 1 or multiples of 16.

    A kernel must keep four rules:

    - Its constants are its last parameters.
    - Its tuple arguments hold no None; a missing member is 0.
    - It unpacks on entry any tuple that holds both tuples and other values. Past a branch or in a loop, Triton 3.6
      takes a 1 in the inner tuples for None.
    - It binds a constant's nested record, such as `REQUEST.rowwise`, to a `tl.constexpr` name before passing it on.
    """

    def __init__(self, kernel: Any, **keywords: Any) -> None:
        self.kernel = kernel
        self.keywords = {"enable_fp_fusion": True} | {name: _constant(value) for name, value in keywords.items()}
        self.constants = tuple(self.keywords[name] for name in kernel.arg_names if name in keywords)
        self.compiled: dict[Hashable, triton_internals.Entry] = {}  # by device and signature

    def __call__(self, device: torch.device, grid: tuple[int, ...], *args: Any) -> None:
        """Launch `grid` programs on the device's current stream. A tape that is being recorded notes the launch."""
        if 0 in grid:
            return
        index = device.index
        if index != gpu.current_index():
            with torch.cuda.device(index):
                return self(device, grid, *args)
        key = index, triton_internals.specialize(args, False, True, True)
        entry = self.compiled.get(key)
        if entry is None:
            compiled = triton_internals.compiled_for(self.kernel, grid, args, self.keywords)
            entry = self.compiled[key] = triton_internals.entry_of(compiled)
        run, leading = entry
        grid, arguments = (*grid, 1, 1)[:3], (*leading, *args, *self.constants)
        run(*grid, current_stream(index), *arguments)
        if thread_state.recorder is not None:
            thread_state.recorder.launch(run, grid, arguments)


def strided(tensor: torch.Tensor) -> tuple[Any, ...]:
    """A tensor as a kernel takes it: the pointer, then the strides. For a matrix, `views.Strided` names them."""
    return (tensor, *tensor.stride())


def coded(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor, viewed as bytes if Triton cannot convert its dtype on this device. Kernels then use `codec`."""
    if tensor.dtype in _ALWAYS_BYTES or (tensor.dtype in _FP8 and hardware_of(tensor.device).capability < 90):
        return tensor.view(torch.uint8)
    return tensor


_ALWAYS_BYTES = (torch.float4_e2m1fn_x2, torch.float8_e8m0fnu)
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
