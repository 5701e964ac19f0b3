"""A model of Mosaic GPU for the CPU, on Pallas's plain interpreter: warpgroups take turns, and copies land at once.

It checks a kernel's indices and arithmetic, but not its barriers. JAX's own interpreter of Mosaic GPU cannot start an
accumulator from a value, and runs neither under `vmap` nor at a useful speed.
"""

import contextlib
import functools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from ottava.jax.core import mosaic
from ottava.jax.core.device import hardware  # before a test replaces it

_real = jax.make_user_context(False)  # part of `jit`'s cache key
_place = []  # the program and the warpgroup, while a kernel is traced


def lowered_for_cuda(function, *arguments):
    """The text of the program with the real kernels."""
    with _real(True):
        return jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()


def _launch(name, body, inputs, outputs, scratch, programs, warpgroups=1, approximate=True):
    def kernel(inputs, outputs):
        _place[:] = pl.program_id(0), pl.program_id(1)
        pl.run_scoped(functools.partial(body, inputs, outputs), scratch)

    return pl.pallas_call(kernel, [outputs], grid=(programs, warpgroups), interpret=True, name=name)(inputs)[0]


def _pipeline(ring, groups, task_of, tasks=1):
    def turn(index):
        task = task_of(index)

        @contextlib.contextmanager
        def feed(step):
            buffers = ring.stage(step).buffers
            mosaic.mapped(_copy, task.sources(step), buffers)
            yield buffers

        task.compute(feed)

    pl.when(mosaic.warpgroup() < groups)(lambda: pl.loop(0, tasks)(turn))


def _copy(source, target, barrier=None):
    target[...] = source[...]


def _added(totals, *pairs):
    return [total + jnp.dot(a[...], b[...], preferred_element_type=jnp.float32) for total, (a, b) in zip(totals, pairs)]


def _nothing(*arguments, **options):
    pass


_PRIMITIVES = SimpleNamespace(
    SMEM=lambda shape, dtype, transforms=(): pl.ANY(shape, dtype),
    Barrier=lambda num_arrivals, num_barriers: pl.ANY((num_barriers,), jnp.int32),
    layout_cast=lambda x, layout: x,
    broadcasted_iota=lambda *arguments, layout: lax.broadcasted_iota(*arguments),
    load=lambda ref, *index, layout, optimized: ref[...],
    store=lambda ref, x, optimized: _copy(x, ref),
    copy_gmem_to_smem=_copy,
    copy_smem_to_gmem=_copy,
    barrier_wait=_nothing,
    commit_smem=_nothing,
    wait_smem_to_gmem=_nothing,
)
_FUNCTIONS = {
    "launch": _launch,
    "pipeline": _pipeline,
    "added": _added,
    "coordinates": lambda *sizes: mosaic.unraveled(_place[0], *sizes),
    "warpgroup": lambda: _place[1],
    "transposed": lambda view: view[...].T,
    "write_transposed": lambda target, tile: _copy(tile.T.astype(target.dtype), target),
}


def _either(real, model):
    """On a machine with a GPU, only the tests on host devices get the model."""
    return lambda *given, **options: (real if _real.value or hardware().kind == "cuda" else model)(*given, **options)


@functools.cache
def install():
    primitives = vars(mosaic.plgpu)
    modelled = {name: _either(primitives.get(name), model) for name, model in vars(_PRIMITIVES).items()}
    mosaic.plgpu = SimpleNamespace(**primitives | modelled)
    for name, model in _FUNCTIONS.items():
        setattr(mosaic, name, _either(getattr(mosaic, name), model))
