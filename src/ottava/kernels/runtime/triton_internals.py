"""Triton's private names. Gluon's, which move between releases too, are in `hopper`.

Each is looked up on first use, so a release that moves one cannot break the import of a kernel module.
"""

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import triton

# The function that launches a compiled kernel, and its arguments between the stream and the kernel's own.
Entry = tuple[Callable[..., None], tuple[Any, ...]]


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
    return kernel.run(*args, grid=grid, warmup=True, **keywords)


def entry_of(compiled: Any) -> Entry:
    """The shortest way to launch a `CompiledKernel`: `run(*grid, stream, *leading, *args)`, as `(run, leading)`."""
    launcher = compiled.run  # loads the kernel, so it is read before `function`
    unhooked = compiled.packed_metadata, None, None, None
    if triton.__version__.startswith("3.6.") and not (launcher.global_scratch_size or launcher.profile_scratch_size):
        options = launcher.launch_cooperative_grid, launcher.launch_pdl, None, None  # straight to the C function
        return launcher.launch, (compiled.function, *options, *unhooked)
    return launcher, (compiled.function, *unhooked)
