"""All that our kernels use of Mosaic GPU, Pallas's lowering for NVIDIA GPUs. No other file touches a barrier.

A program is made of warpgroups, and each holds `ROWS` rows of a tile in its registers. Tiles that the tensor cores read
come through a `Ring` in shared memory, which one more warpgroup fills.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from ottava.common.formats import round_up
from ottava.common.hardware import Hardware
from ottava.jax.core import device, manual

try:
    from jax.experimental.pallas import mosaic_gpu as plgpu
except ImportError:
    plgpu = None  # type: ignore[assignment]

Ref = Any
ROWS = 64
SHARED_BYTES = 224 * 1024  # Hopper's, less what barriers and reductions take
MOST_STAGES = 4


def declines(hardware: Hardware, tensor_cores: bool) -> str | None:
    """Why no kernel can run here. We use the tensor cores through `wgmma`, which only Hopper has."""
    if hardware.kind != "cuda" or hardware.capability < 90 or (tensor_cores and hardware.capability != 90):
        return "needs an NVIDIA GPU of SM90" + ("" if tensor_cores else " or newer")
    return "needs Mosaic GPU, which this JAX cannot import" if plgpu is None else device.unknown_release()


def launch(
    name: str,
    body: Callable[..., None],
    inputs: Any,
    outputs: Any,
    scratch: Any,
    programs: int,
    warpgroups: int = 1,
    approximate: bool = True,
) -> Any:
    """Runs `body(inputs, outputs, scratch)` on refs to these pytrees. `approximate` is for `exp`, `log` and `tanh`."""
    options = plgpu.CompilerParams(approx_math=approximate, lowering_semantics=plgpu.LoweringSemantics.Lane)
    mesh: Any = {"grid": (programs,), "grid_names": ("program",), "num_threads": warpgroups, "thread_name": "warpgroup"}
    types: Any = {"out_type": [outputs], "scratch_types": [scratch]}
    with jax.enable_x64(False):
        (made,) = plgpu.kernel(body, **types, **mesh, compiler_params=options, kernel_name=name)(inputs)
    return manual.varying_alike((made, inputs))[0]  # a kernel's results vary along no axis of a `shard_map`


def coordinates(*sizes: int) -> list[Array]:
    """Where this program lies in a grid of these sizes. Neighbours on the last axis run at the same time."""
    return unraveled(lax.axis_index("program"), *sizes)


def unraveled(index: Array, *sizes: int) -> list[Array]:
    return [lax.rem(lax.div(index, math.prod(sizes[axis + 1 :])), size) for axis, size in enumerate(sizes)]


def warpgroup() -> Array:
    return lax.axis_index("warpgroup")


def run(index: Array | int, size: int) -> Any:
    """The slice of the `index`th run of `size`."""
    return pl.ds(index * size, size)


def mapped(function: Callable[..., Any], *refs: Any) -> Any:
    """`jax.tree.map` for refs, whose views are pytrees themselves."""
    return jax.tree.map(function, *refs, is_leaf=lambda x: hasattr(x, "at"))


# Registers. An array is a `[ROWS, columns]` tile, or a vector along its axis 0 or 1. Only scalars broadcast unasked.


def _layout(axis: int | None) -> Any:
    return plgpu.Layout.WGMMA if axis is None else plgpu.Layout.WGMMA.reduce(1 - axis)


def full(shape: tuple[int, ...], value: float) -> Array:
    """An FP32 tile, or a vector along axis 0."""
    return plgpu.layout_cast(jnp.full(shape, value, jnp.float32), _layout(0 if len(shape) == 1 else None))


def indices(shape: tuple[int, ...]) -> Array:
    """A tile of the numbers of its rows."""
    return plgpu.broadcasted_iota(jnp.int32, shape, 0, layout=_layout(None))


def load(ref: Ref, axis: int | None = None) -> Array:
    """A tile, or a vector along `axis`, from global memory or from a buffer that is not swizzled."""
    index = [()] if device.RELEASE < (0, 11) else []
    return plgpu.load(ref, *index, layout=_layout(axis), optimized=False)


def store(ref: Ref, x: Array) -> None:
    """Writes a tile or a vector straight to global memory. Half sectors are slow, so a hot loop should `send`."""
    if device.RELEASE < (0, 12):
        ref[...] = x.astype(ref.dtype)
    else:
        plgpu.store(ref, x.astype(ref.dtype), optimized=False)  # type: ignore[attr-defined]


def spread(vector: Array, axis: int, shape: tuple[int, ...]) -> Array:
    """A tile that repeats a vector along `axis`."""
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, shape, (axis,)), _layout(None))


def products(*pairs: tuple[Ref, Ref]) -> list[Array]:
    """Each `a @ b` in FP32, from buffers."""
    return added([full((a.shape[0], b.shape[1]), 0) for a, b in pairs], *pairs)


def added(totals: Sequence[Array], *pairs: tuple[Array | Ref, Ref]) -> list[Array]:
    """Each `total + a @ b`, where `a` is a buffer or a tile. All are done, and their buffers free, on return."""

    def multiply(accumulators: list[Ref]) -> None:
        for accumulator, (a, b) in zip(accumulators, pairs, strict=True):
            plgpu.wgmma(accumulator, a, b)

    return pl.run_state(multiply)([plgpu.ACC.init(total) for total in totals])


# Shared memory.


def buffer(shape: tuple[int, ...], dtype: Any, swizzle: int | None = 128) -> Any:
    """The type of a buffer. A matrix is swizzled in runs of so many bytes; both operands of a product alike."""
    if swizzle is None:
        return plgpu.SMEM(shape, dtype)
    tiles = plgpu.TilingTransform((8, swizzle // jnp.dtype(dtype).itemsize))
    return plgpu.SMEM(shape, dtype, transforms=(tiles, plgpu.SwizzleTransform(swizzle)))


def _stacked(tiles: Any, count: int, swizzle: int) -> Any:
    """`count` buffers for each of these shapes, which are vectors, or matrices and stacks of them."""
    return jax.tree.map(lambda x: buffer((count, *x.shape), x.dtype, swizzle if x.ndim > 1 else None), tiles)


def size(tiles: Any, count: int) -> int:
    """The bytes that `count` buffers for each of these shapes take."""
    return sum(round_up(count * x.size * x.dtype.itemsize, 1024) for x in jax.tree.leaves(tiles))


def _copy_in(sources: Any, buffers: Any, barrier: Ref) -> None:
    mapped(lambda source, target: plgpu.copy_gmem_to_smem(source, target, barrier), sources, buffers)


class Held(NamedTuple):
    """Buffers of each warpgroup's own, which it fills itself."""

    buffers: Any
    filled: Ref

    @classmethod
    def of(cls, tiles: Any, groups: int, swizzle: int = 128) -> "Held":
        filled = plgpu.Barrier(num_arrivals=len(jax.tree.leaves(tiles)), num_barriers=groups)
        return cls(_stacked(tiles, groups, swizzle), filled)

    def request(self, sources: Any) -> None:
        """Starts to copy the `sources` into this warpgroup's buffers."""
        _copy_in(sources, *self._mine())

    def wait(self) -> Any:
        """This warpgroup's buffers, once the copies have landed."""
        buffers, filled = self._mine()
        plgpu.barrier_wait(filled)
        return buffers

    def _mine(self) -> "Held":
        return mapped(lambda ref: ref.at[warpgroup()], self)


def transposed(view: Ref) -> Ref:
    """A buffer that the tensor cores read the other way, at no cost."""
    return view.transpose((1, 0))


def write_transposed(target: Ref, tile: Array) -> None:
    """Puts the transpose of an FP32 tile into a buffer, in the buffer's dtype."""
    transposed(target)[...] = plgpu.layout_cast(tile, plgpu.Layout.WGMMA_TRANSPOSED).astype(target.dtype)


def publish() -> None:
    """Orders this warpgroup's reads and writes of buffers before later copies and products."""
    plgpu.commit_smem()


def send(source: Ref, target: Ref) -> None:
    """Starts to copy a published buffer to global memory. Call `sent` before the next write to it, and at the end."""
    plgpu.copy_smem_to_gmem(source, target)


def sent() -> None:
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)


class Ring(NamedTuple):
    """Stages of buffers. Each is `filled` by the copying warpgroup, and then `freed` by all the others."""

    buffers: Any
    filled: Ref
    freed: Ref

    @classmethod
    def of(cls, tiles: Any, groups: int, taken: int = 0, swizzle: int = 128) -> "Ring":
        """As many stages of these shapes as fit beside the bytes that are `taken`, for `groups` readers."""
        stages = max(count for count in range(1, MOST_STAGES + 1) if taken + size(tiles, count) <= SHARED_BYTES)
        filled = plgpu.Barrier(num_arrivals=len(jax.tree.leaves(tiles)), num_barriers=stages)
        return cls(_stacked(tiles, stages, swizzle), filled, plgpu.Barrier(num_arrivals=groups, num_barriers=stages))

    @property
    def stages(self) -> int:
        return self.filled.shape[0]

    def stage(self, position: Array) -> "Ring":
        slot = lax.rem(position, self.stages)
        return mapped(lambda ref: ref.at[slot], self)


Feed = Callable[[Array], contextlib.AbstractContextManager[Any]]


class Task(NamedTuple):
    """A piece of a program's work, which reads `steps` stages."""

    steps: Array
    sources: Callable[[Array], Any]  # of a step's stage, in global memory
    # Each computing warpgroup runs this. It must enter `with feed(step) as buffers` for every step, in order.
    compute: Callable[[Feed], None]


def pipeline(ring: Ring, groups: int, task_of: Callable[[Array], Task], tasks: Array | int = 1) -> None:
    """Runs the tasks on `groups` warpgroups, while one more copies their stages ahead, from one task into the next."""

    def copy(task: Task, start: Array) -> None:
        @pl.loop(0, task.steps)
        def _(step: Array) -> None:
            stage = ring.stage(start + step)
            pl.when(start + step >= ring.stages)(lambda: plgpu.barrier_wait(stage.freed))
            _copy_in(task.sources(step), stage.buffers, stage.filled)

    def compute(task: Task, start: Array) -> None:
        @contextlib.contextmanager
        def feed(step: Array) -> Iterator[Any]:
            stage = ring.stage(start + step)
            plgpu.barrier_wait(stage.filled)
            yield stage.buffers
            plgpu.barrier_arrive(stage.freed)

        task.compute(feed)

    def play(role: Callable[[Task, Array], None]) -> None:
        def turn(index: Array, start: Array) -> Array:
            task = task_of(index)
            role(task, start)
            return start + task.steps

        if groups > 1:  # three warpgroups would get 168 registers each
            count, action = (24, "decrease") if role is copy else (240, "increase")
            plgpu.set_max_registers(count, action=action)  # type: ignore[arg-type]
        lax.fori_loop(0, tasks, turn, jnp.int32(0))

    lax.cond(warpgroup() < groups, functools.partial(play, compute), functools.partial(play, copy))
