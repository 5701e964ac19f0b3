"""Triton's private names. Gluon's public ones, which move between releases too, are in `sm90/hopper.py`.

Each is looked up on first use, so a release that moves one cannot break the import of a kernel module.
"""

import functools
import inspect
from collections.abc import Callable, Hashable, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeVar

import triton

Function = TypeVar("Function", bound=Callable[..., Any])
_BEFORE_ARGUMENTS = 13  # what Triton 3.6's C launcher takes before the kernel's own: the grid, the stream and so on
_KEPT_ENCODINGS = 256  # of one TMA descriptor of one kernel: enough for every layer of a model


class Entry(NamedTuple):
    """How to launch a compiled kernel: `run(*grid, stream, *leading, *args)`."""

    run: Callable[..., None]
    leading: tuple[object, ...]


def _bind_specialize(*arguments: Any) -> Hashable:
    """The first call of `specialize`. It puts Triton's C function in its own place, so later calls run no Python."""
    from triton._C.libtriton import native_specialize_impl
    from triton.backends.compiler import BaseBackend

    global specialize
    specialize = functools.partial(native_specialize_impl, BaseBackend)
    return specialize(*arguments)


# specialize(args, is_const, by_value, by_alignment): what Triton compiles a kernel for, given its arguments.
# Call it through this module: `from ... import specialize` would keep the first call's slow path.
specialize: Callable[..., Hashable] = _bind_specialize


def compiled_for(kernel: Any, grid: tuple[int, ...], args: tuple[Any, ...], keywords: Mapping[str, Any]) -> Any:
    """The `CompiledKernel` of a `triton.jit` function for these arguments. Nothing is launched."""
    hash_callees_first(kernel)
    return kernel.run(*args, grid=grid, warmup=True, **keywords)


def hash_callees_first(function: Any, callers: tuple[Any, ...] = ()) -> None:
    """Make a kernel's key in the disk cache independent of which kernels ran before it.

    Before 3.8, Triton hashes in the constants of only those callees that it has hashed already. So a process that
    launches its kernels in another order would compile them all again.
    """
    hashed = getattr(function, "hash", "") is not None
    if hashed or any(function is caller for caller in callers) or not triton.__version__.startswith(("3.6.", "3.7.")):
        return
    from triton.runtime.jit import DependenciesFinder

    finder = DependenciesFinder(function.__name__, function.__globals__, {}, function.src)
    finder._update_hash = functools.partial(hash_callees_first, callers=(*callers, function))
    finder.visit(function.parse())
    hash(function)


def entry_of(compiled: Any) -> Entry:
    """The shortest way to launch a `CompiledKernel`."""
    launcher = compiled.run  # loads the kernel, so it is read before `function`
    unhooked = compiled.packed_metadata, None, None, None
    if triton.__version__.startswith("3.6.") and not (launcher.global_scratch_size or launcher.profile_scratch_size):
        options = launcher.launch_cooperative_grid, launcher.launch_pdl, None, None  # straight to the C function
        return Entry(_keeping_encodings(launcher.launch), (compiled.function, *options, *unhooked))
    return Entry(launcher, (compiled.function, *unhooked))


def _keeping_encodings(launch: Callable[..., None]) -> Callable[..., None]:
    """Triton 3.6's `launch`, less its encoding of every TMA descriptor on every call. Addresses and shapes recur."""
    # Where a kernel has descriptors, `launch` is a closure of `wrap_handle_tensordesc` around the C launcher.
    wrapped = inspect.getclosurevars(launch).nonlocals if inspect.isfunction(launch) else None
    if wrapped is None or None in wrapped["tensordesc_meta"]:  # it has no descriptor, or the GPU has no TMA
        return launch
    run, places = wrapped["launcher"], sorted(_BEFORE_ARGUMENTS + index for index in wrapped["tensordesc_indices"])
    encoders = [(place, _encoder(layout)) for place, layout in zip(places, wrapped["tensordesc_meta"], strict=True)]
    encoders.reverse()  # a descriptor becomes several arguments, which moves the later ones

    def launch_encoded(*given: Any) -> None:
        arguments = list(given)
        for place, encode in encoders:
            it = given[place]
            arguments[place : place + 1] = encode(it.base.data_ptr(), tuple(it.shape), tuple(it.strides), it.padding)
        run(*arguments)

    return launch_encoded


def _encoder(layout: Mapping[str, Any]) -> Callable[..., list[Any]]:
    """The launcher's arguments for a descriptor with this layout of tiles. They hold no tensor."""
    from triton.backends.nvidia.driver import make_tensordesc_arg

    @functools.lru_cache(_KEPT_ENCODINGS)
    def encode(address: int, shape: tuple[int, ...], strides: tuple[int, ...], padding: str) -> list[Any]:
        base = SimpleNamespace(data_ptr=lambda: address)
        return make_tensordesc_arg(SimpleNamespace(base=base, shape=shape, strides=strides, padding=padding), layout)

    return encode


def gluon_builtin(function: Function) -> Function:
    """Have Gluon's compiler run `function` as Python, and pass it the IR builder's front end as `_semantic`."""
    from triton.experimental.gluon.language._core import builtin

    return builtin(function)


def emit_tma_add(semantic: Any, descriptor: Any, coordinates: Any, source: Any) -> None:
    """In a builtin, emit a TMA store that adds. Triton 3.6 has the instruction, but Gluon has no name for it there."""
    from triton._C.libtriton import ir

    coordinates = semantic._convert_to_ir_values(coordinates, require_i64=False)
    add = ir.DESCRIPTOR_REDUCE_KIND.ADD
    semantic.builder.create_async_tma_reduce(add, descriptor.handle, coordinates, source.handle)


def reinterpret_method(buffer: Any) -> Callable[..., Any]:
    """The `reinterpret` of a Gluon shared-memory buffer, which is private in Triton 3.6."""
    return getattr(buffer, "reinterpret", None) or buffer._reinterpret
