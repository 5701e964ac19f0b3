"""Gluon's functions as Python. `gl` is Triton's own language without the layouts, plus `memory` and `warps`."""

import ctypes
import functools
import types

import triton.language as tl
from triton.experimental.gluon._runtime import GluonJITFunction
from triton.runtime.interpreter import InterpretedFunction, interpreter_semantic

from ottava.kernels.sm90 import hopper, pipeline
from support.gluon import memory, warps


def _same(x, *_args, **_options):
    return x


class _Language:
    """Stands in for `gl`."""

    tuple = tuple
    constexpr = convert_layout = multiple_of = staticmethod(_same)
    to_tensor = staticmethod(interpreter_semantic.to_tensor)
    allocate_shared_memory = staticmethod(memory.allocate)
    warp_specialize = staticmethod(warps.specialize)

    def __getattr__(self, name):
        return (lambda *_: None) if name.endswith("Layout") else getattr(tl, name)

    def num_warps(self):
        return warps.current().warps

    def arange(self, start, end, _layout):
        return tl.arange(start, end)

    def zeros(self, shape, dtype, _layout):
        return tl.zeros(shape, dtype)

    def full(self, shape, value, dtype, _layout):
        return tl.full(shape, value, dtype)

    def full_like(self, x, value):
        return tl.full(x.shape, value, x.dtype)


def _counter(pointer):
    return ctypes.c_int32.from_address(pointer.handle.data.item())


def _await_count(pointer, count):
    counter, count = _counter(pointer), int(count)
    warps.wait_until(lambda: counter.value == count, f"a count of {count}")


def _set_count(pointer, count):
    _counter(pointer).value = int(count)


_HOPPER = {
    "mma": memory.mma,
    "mma_wait": memory.mma_wait,
    "barrier": lambda: None,
    "tma_load": memory.tma_load,
    "tma_store": memory.tma_store,
    "tma_add": functools.partial(memory.tma_store, add=True),
    "thread_load": memory.thread_load,
    "arrive_after_copies": memory.arrive_after_copies,
    "reinterpreted": memory.reinterpreted,
    "rows_at": lambda base, rows, pitch: base + rows.to(tl.int64) * pitch,
    "widened": lambda x: x.to(tl.float32),
    "reciprocal": lambda x: 1 / x,
    "opaque": _same,
    "pinned": _same,
    "pinned_fma": lambda a, b, c: a * b + c,
}
_PIPELINE = {
    "mbarrier": types.SimpleNamespace(
        MBarrierLayout=lambda: None,
        init=memory.init_barrier,
        expect=memory.arrive,
        arrive=memory.arrive,
        wait=memory.wait,
    ),
    "tma": types.SimpleNamespace(store_wait=memory.store_wait),
    "fence_async_shared": memory.fence,
    "await_count": _await_count,
    "set_count": _set_count,
    "_named_barrier": warps.named_barrier,
}


def is_gluon(kernel):
    return isinstance(kernel, GluonJITFunction)


def _run_time_range(*bounds):
    """The index of a compiled loop is a tensor."""
    return map(interpreter_semantic.to_tensor, range(*bounds))


@functools.cache
def _as_python(function):
    """A function of a kernel, rewritten as the interpreter does it, and given the model's names."""
    rewritten = InterpretedFunction(function).rewrite()
    names = {name: tl.core._unwrap_if_constexpr(value) for name, value in rewritten.__globals__.items()}
    names |= {"gl": _Language(), "range": _run_time_range}
    return types.FunctionType(rewritten.__code__, names, argdefs=rewritten.__defaults__)


def call(function, *args, **named):
    """Run a `gluon.jit` or `triton.jit` function."""
    return _as_python(function.fn)(*args, **named)


def install(monkeypatch):
    _as_python.cache_clear()  # its copies of the modules' names may be an earlier test's
    monkeypatch.setattr(GluonJITFunction, "__call__", call)
    monkeypatch.setattr(tl.block_type, "layout", None, raising=False)
    monkeypatch.setattr(tl.tensor, "__int__", lambda x: x.handle.data.item(), raising=False)
    for module, stand_ins in ((hopper, _HOPPER), (pipeline, _PIPELINE)):
        for name, stand_in in stand_ins.items():
            monkeypatch.setattr(module, name, stand_in)
