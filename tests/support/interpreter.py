"""Triton's interpreter, with its faults mended: FP8 and BF16 conversions, BF16 arithmetic, and NaN in min and max.

It also gets `tl.dot_scaled`, which it lacks in Triton 3.6.
"""

import contextlib
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.language import core  # noqa: F401  `_patch_lang` patches the languages that a function's module can see
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, InterpreterOptions, TensorHandle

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


_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def _scaled_lines(codes, scales):
    """Float64 `[lines, terms]`. Codes that come as bytes are pairs of E2M1, and scales that do are exponents."""
    values = _widened(codes).data
    if values.dtype == np.uint8:
        values = _E2M1[np.stack((values & 15, values >> 4), -1).reshape(len(values), -1)]
    factors = _widened(scales).data
    if factors.dtype == np.uint8:
        factors = np.where(factors == 255, np.nan, 2.0 ** (factors - 127.0))
    return values * factors.astype(np.float64).repeat(values.shape[1] // factors.shape[1], 1)


def _dot_scaled(self, a, a_scales, _a_format, b, b_scales, _b_format, _fast_math, _a_packed, _b_packed, total):
    product = _scaled_lines(a, a_scales) @ _scaled_lines(TensorHandle(b.data.T, b.dtype), b_scales).T
    return TensorHandle((total.data + product).astype(np.float32), tl.float32)


def _call(function, *args, **named):
    return function.rewrite()(*args, **named)


@contextlib.contextmanager
def interpreting(call=_call):
    """Triton's language computes on arrays, and `call(function, ...)` runs the functions that a kernel calls.

    The interpreter would patch the language anew for each of those calls, which takes longer than most of them do.
    """
    unchecked = InterpreterOptions(sanitize_overflow=False)  # it would compute the checks, and report none
    with contextlib.ExitStack() as stack:
        stack.callback(interpreter._patch_lang(_call).restore)
        stack.enter_context(mock.patch.object(interpreter.interpreter_builder, "options", unchecked))
        stack.enter_context(mock.patch.object(InterpretedFunction, "__call__", call))
        yield


def _launch(self, _device, grid, *args):
    if 0 not in grid:
        with interpreting():
            self.kernel[grid](*args, **self.keywords)


def install(monkeypatch, capability=90):
    """Make the CPU look like a small GPU, whose launches go to the interpreter."""
    monkeypatch.setitem(
        device.hardware_by_device, torch.device("cpu"), GPUS[capability]._replace(processors=3, interpreted=True)
    )
    monkeypatch.setattr(launch.Launch, "__call__", _launch)
    scale_format = getattr(codec.SCALE_FORMAT, "value", codec.SCALE_FORMAT)  # only the compiler unwraps it
    monkeypatch.setattr(codec, "SCALE_FORMAT", scale_format)
    monkeypatch.setattr(interpreter, "_convert_float", _convert)
    monkeypatch.setattr(InterpreterBuilder, "binary_op", _binary_op)
    monkeypatch.setattr(InterpreterBuilder, "create_dot", lambda s, a, b, *r: _dot(s, _widened(a), _widened(b), *r))
    monkeypatch.setattr(InterpreterBuilder, "create_dot_scaled", _dot_scaled, raising=False)
    monkeypatch.setattr(InterpreterBuilder, "create_maxnumf", lambda s, a, b: s.binary_op(a, b, np.fmax))
    monkeypatch.setattr(InterpreterBuilder, "create_minnumf", lambda s, a, b: s.binary_op(a, b, np.fmin))
