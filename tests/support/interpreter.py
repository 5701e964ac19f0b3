"""Triton's interpreter, with its faults mended: FP8 and BF16 conversions, BF16 arithmetic, and NaN in min and max."""

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from ottava.kernels.quantize import codec
from ottava.kernels.runtime import device, launch
from support.hardware import GPUS

_DTYPES = {
    tl.float32: (torch.float32, np.float32),
    tl.float16: (torch.float16, np.float16),
    tl.bfloat16: (torch.bfloat16, np.uint16),
    tl.float8e4nv: (torch.float8_e4m3fn, np.uint8),
    tl.float8e5: (torch.float8_e5m2, np.uint8),
}
_dot, _binary = InterpreterBuilder.create_dot, InterpreterBuilder.binary_op


def _convert(values, source, target, rounding):
    x = torch.from_numpy(np.array(values).reshape(-1).view(np.uint8)).view(_DTYPES[source][0]).float()
    dtype, storage = _DTYPES[target]
    if dtype.itemsize == 1:  # the hardware saturates
        x = x.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return x.to(dtype).view(torch.uint8).numpy().view(storage).reshape(np.shape(values))


def _widened(handle):
    if handle.dtype.scalar not in (tl.bfloat16, tl.float8e4nv, tl.float8e5):
        return handle
    return TensorHandle(_convert(handle.data, handle.dtype.scalar, tl.float32, None), tl.float32)


def _binary_op(self, lhs, rhs, op):
    result = _binary(self, _widened(lhs), _widened(rhs), op)
    if lhs.dtype.scalar == tl.bfloat16 and result.data.dtype != bool:
        return TensorHandle(_convert(result.data, tl.float32, tl.bfloat16, None), tl.bfloat16)
    return result


def _launch(self, _device, grid, *args):
    if 0 not in grid:
        self.kernel[grid](*args, **self.keywords)


def install(monkeypatch, capability=90):
    """Make the CPU look like a small GPU, whose launches go to the interpreter."""
    monkeypatch.setitem(
        device.hardware_by_device, torch.device("cpu"), GPUS[capability]._replace(processors=3, interpreted=True)
    )
    monkeypatch.setattr(launch.Launch, "__call__", _launch)
    monkeypatch.setattr(codec, "FACTOR", getattr(codec.FACTOR, "value", codec.FACTOR))  # only the compiler unwraps it
    monkeypatch.setattr(interpreter, "_convert_float", _convert)
    monkeypatch.setattr(InterpreterBuilder, "binary_op", _binary_op)
    monkeypatch.setattr(InterpreterBuilder, "create_dot", lambda s, a, b, *r: _dot(s, _widened(a), _widened(b), *r))
    monkeypatch.setattr(InterpreterBuilder, "create_maxnumf", lambda s, a, b: s.binary_op(a, b, np.fmax))
    monkeypatch.setattr(InterpreterBuilder, "create_minnumf", lambda s, a, b: s.binary_op(a, b, np.fmin))
