"""The two GEMMs of experts, on rows that are sorted by expert. Their sizes are known only on the device.

The backend `pallas` has a kernel for each. With `xla`, one batched GEMM takes the first `capacity` rows of each expert,
and a loop takes what is left, `capacity` rows of one expert at a time. So even routing costs little more than its own
arithmetic, and the worst about twice that. XLA's ragged dot multiplies each row with every expert.

On a mesh, each device takes an equal run of the rows. That belongs to few experts, so its batch holds only those.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec

from ottava.common.dispatch import Backend, Dispatcher
from ottava.common.formats import ceil_div
from ottava.common.hardware import Hardware
from ottava.jax.core import device, manual, mosaic, ragged_kernels


class Layout(NamedTuple):
    capacity: int  # the rows of each expert in the batched GEMM
    mesh: Any = None
    axes: tuple[str, ...] = ()  # that split the rows

    @property
    def ranks(self) -> int:
        return manual.ranks(self.mesh, self.axes)


class Job(NamedTuple):
    layout: Layout
    dtype: Any  # of the result
    precision: lax.Precision | None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def product(job: Job, axis: int, a: Array, weights: Array, sizes: Array) -> Array:
    """Each row of `a[rows, k]` times its expert's matrix, whose `axis`, 1 or 2, has size `k`. Other rows give zeros."""
    local = _backend(job, a, weights).product
    return _on_each_device(job, local, (axis,), sizes, (a,), (weights,))[: len(a)]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def outer_product(job: Job, a: Array, b: Array, sizes: Array) -> Array:
    """`[experts, k, n]`: for each expert, `a.T @ b` over its rows of `a[rows, k]` and `b[rows, n]`."""
    shares = _on_each_device(job, _backend(job, a, b).outer_product, (), sizes, (a, b), ())
    return shares.reshape(job.layout.ranks, len(sizes), *shares.shape[1:]).sum(0)


def run_of(index: Array, ends: Array) -> Array:
    """Which of the runs with these `ends` holds each index. `searchsorted` fails in a partial `shard_map`."""
    return (index[..., None] >= ends).sum(-1)


class _Chunk(NamedTuple):
    """One turn of the loop."""

    expert: Array
    start: Array  # of `capacity` rows, moved back if they would pass the end of the array
    live: Array  # [capacity, 1]: the rows that this turn is for
    first: Array  # whether it is the expert's first turn


class _Schedule:
    """Which of a device's rows go to the batched GEMM, and which to each turn of the loop."""

    def __init__(self, layout: Layout, ends: Array, rows: int) -> None:
        experts = len(ends)
        self.rows, self.capacity, self.ends = rows, min(layout.capacity, rows), ends
        sizes = jnp.diff(self.ends, prepend=0)
        self.starts = self.ends - sizes
        # The batch is `width` experts from `base` on: this device's share, and one that straddles two devices.
        self.width = min(ceil_div(experts, layout.ranks) + 1, experts)
        self.base = 0 if self.width == experts else jnp.minimum((sizes > 0).argmax(), experts - self.width)
        place = jnp.arange(experts) - self.base
        self.batched = jnp.where((place >= 0) & (place < self.width), jnp.minimum(sizes, self.capacity), 0)
        self.turns = -(-(sizes - self.batched) // self.capacity)

    def in_batch(self, per_expert: Array) -> Array:
        return lax.dynamic_slice_in_dim(per_expert, self.base, self.width)

    def gathered(self, x: Array) -> Array:
        """`[width, capacity, features]`, with zeros after each expert's rows."""
        place = jnp.arange(self.capacity)
        rows = x.at[self.in_batch(self.starts)[:, None] + place].get(mode="clip")
        live = place < self.in_batch(self.batched)[:, None]
        return jnp.where(live[..., None], rows, jnp.zeros_like(rows))

    def scattered(self, batch: Array) -> Array:
        """The reverse of `gathered`, with zeros for the rows that it left out."""
        row = jnp.arange(self.rows)
        expert = run_of(row, self.ends[:-1])
        place = row - self.starts[expert]
        rows = lax.collapse(batch, 0, 2).at[(expert - self.base) * self.capacity + place].get(mode="clip")
        return jnp.where((place < self.batched[expert])[:, None], rows, 0)

    def loop(self, step: Callable[[_Chunk, Any], Any], initial: Any) -> Any:
        last_turns = self.turns.cumsum()

        def body(turn: Array, carry: Any) -> Any:
            expert = run_of(turn, last_turns)
            done = turn - (last_turns - self.turns)[expert]
            wanted = (self.starts + self.batched)[expert] + done * self.capacity
            start = jnp.minimum(wanted, self.rows - self.capacity)
            row = start + jnp.arange(self.capacity)[:, None]
            return step(_Chunk(expert, start, (row >= wanted) & (row < self.ends[expert]), done == 0), carry)

        return lax.fori_loop(0, last_turns[-1], body, initial)

    def rows_of(self, chunk: _Chunk, x: Array) -> Array:
        return lax.dynamic_slice_in_dim(x, chunk.start, self.capacity)


def _product(job: Job, axis: int, ends: Array, a: Array, weights: Array) -> Array:
    schedule = _Schedule(job.layout, ends, len(a))

    def step(chunk: _Chunk, out: Array) -> Array:
        dims = ((1,), (axis - 1,)), ((), ())
        rows = lax.dot_general(schedule.rows_of(chunk, a), weights[chunk.expert], dims, job.precision, job.dtype)
        rows = jnp.where(chunk.live, rows, schedule.rows_of(chunk, out))
        return lax.dynamic_update_slice_in_dim(out, rows, chunk.start, 0)

    dims = ((2,), (axis,)), ((0,), (0,))
    batch = lax.dot_general(schedule.gathered(a), schedule.in_batch(weights), dims, job.precision, job.dtype)
    return schedule.loop(step, schedule.scattered(batch))


def _outer_product(job: Job, ends: Array, a: Array, b: Array) -> Array:
    schedule = _Schedule(job.layout, ends, len(a))

    def step(chunk: _Chunk, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        """An expert's turns add up in FP32, so its result is rounded twice at most."""
        (out, total), rows = carry, (schedule.rows_of(chunk, x) for x in (a, b))
        left, right = (jnp.where(chunk.live, x, jnp.zeros_like(x)) for x in rows)
        total = jnp.where(chunk.first, out[chunk.expert].astype(jnp.float32), total)
        total += lax.dot_general(left, right, (((0,), (0,)), ((), ())), job.precision, jnp.float32)
        return lax.dynamic_update_index_in_dim(out, total.astype(out.dtype), chunk.expert, 0), total

    dims = ((1,), (1,)), ((0,), (0,))
    batch = lax.dot_general(schedule.gathered(a), schedule.gathered(b), dims, job.precision, job.dtype)
    out = jnp.zeros_like(batch, shape=(len(schedule.starts), *batch.shape[1:]))
    out = lax.dynamic_update_slice_in_dim(out, batch, schedule.base, 0)
    return schedule.loop(step, (out, jnp.zeros_like(out[0], jnp.float32)))[0]


def _in_whole_tiles(x: Array) -> Array:
    return jnp.pad(x, ((0, -len(x) % ragged_kernels.TILE), (0, 0)))


def _product_kernel(job: Job, axis: int, ends: Array, a: Array, weights: Array) -> Array:
    rows, weights, ends = manual.varying_alike((_in_whole_tiles(a), weights, ends))
    return ragged_kernels.product(rows, weights, ends, axis, job.dtype)[: len(a)]


def _outer_product_kernel(job: Job, ends: Array, a: Array, b: Array) -> Array:
    a, b, ends = manual.varying_alike((_in_whole_tiles(a), _in_whole_tiles(b), ends))
    return ragged_kernels.outer_product(a, b, ends, job.dtype)


class _Gemms(NamedTuple):
    """A backend's two GEMMs, on one device."""

    product: Callable[..., Array]
    outer_product: Callable[..., Array]


class _Problem(NamedTuple):
    a: str
    b: str
    dtype: str
    tiled: bool
    placed: bool

    def __str__(self) -> str:
        return f"{self.a} x {self.b} -> {self.dtype}"


def _backend(job: Job, a: Array, b: Array) -> _Gemms:
    """For the rows `a`, and either weights or more rows."""
    tiled = a.size > 0 and b.size > 0 and all(size % ragged_kernels.DEPTH == 0 for size in (a.shape[1], *b.shape[1:]))
    layout = job.layout
    placed = layout.ranks == layout.mesh.size if layout.axes else not any(map(manual.is_partitioned, (a, b)))
    problem = _Problem(a.dtype.name, b.dtype.name, jnp.dtype(job.dtype).name, tiled, placed)
    return _dispatcher.choose(problem, device.hardware()).run()


def _declines(problem: _Problem, hardware: Hardware) -> str | None:
    if reason := mosaic.declines(hardware, tensor_cores=True):
        return reason
    if problem.a != problem.b or problem.a not in ("bfloat16", "float16") or problem.dtype == "float64":
        return "needs two operands of the same 16-bit type"
    if not problem.tiled:
        return f"needs features in multiples of {ragged_kernels.DEPTH}"
    return None if problem.placed else "cannot be split over the mesh axes that do not split the tokens"


_dispatcher = Dispatcher(
    "grouped_gemm",
    [
        Backend("pallas", lambda: _Gemms(_product_kernel, _outer_product_kernel), _declines),
        Backend("xla", lambda: _Gemms(_product, _outer_product)),
    ],
)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _on_each_device(
    job: Job,
    function: Callable[..., Array],
    settings: tuple[int, ...],
    sizes: Array,
    split: tuple[Array, ...],
    whole: tuple[Array, ...],
) -> Array:
    """`function(job, *settings, ends, *split, *whole)` on each device's rows, joined along axis 0.

    `ends` says where each expert's rows end among the device's.
    """
    layout = job.layout
    rows = ceil_div(len(split[0]), layout.ranks)

    def local(first_row: Array, split: tuple[Array, ...], sizes: Array, whole: tuple[Array, ...]) -> Array:
        ends = jnp.clip(jnp.maximum(sizes, 0).cumsum() - first_row[0], 0, rows).astype(jnp.int32)
        return function(job, *settings, ends, *split, *whole)

    if not layout.axes:
        return local(jnp.zeros(1, jnp.int32), split, sizes, whole)
    by_rows, everywhere = PartitionSpec(layout.axes), PartitionSpec()
    specs = {"in_specs": (by_rows, by_rows, everywhere, everywhere), "out_specs": by_rows}
    mapped: Any = jax.shard_map(local, mesh=layout.mesh, axis_names=set(layout.axes), check_vma=False, **specs)
    padded = tuple(jnp.pad(x, ((0, rows * layout.ranks - len(x)), (0, 0))) for x in split)
    return mapped(jnp.arange(layout.ranks) * rows, padded, sizes, whole)


# JAX cannot differentiate a loop of unknown length. A layer's second derivative needs these rules.


def _product_backward(job: Job, axis: int, operands: Any, grad: Array) -> tuple[Array, Array, None]:
    a, weights, sizes = operands
    dweights = outer_product(job, a, grad, sizes) if axis == 1 else outer_product(job, grad, a, sizes)
    return product(job, 3 - axis, grad, weights, sizes).astype(a.dtype), dweights.astype(weights.dtype), None


def _outer_product_backward(job: Job, operands: Any, grad: Array) -> tuple[Array, Array, None]:
    a, b, sizes = operands
    return product(job, 2, b, grad, sizes).astype(a.dtype), product(job, 1, a, grad, sizes).astype(b.dtype), None


product.defvjp(lambda job, axis, *operands: (product(job, axis, *operands), operands), _product_backward)
outer_product.defvjp(lambda job, *operands: (outer_product(job, *operands), operands), _outer_product_backward)
