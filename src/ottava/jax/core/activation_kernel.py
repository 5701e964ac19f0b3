"""The Mosaic GPU kernel of an activation or its gradient, and how it is spread over a mesh.

A program is one warpgroup, which works on a square tile while its next one arrives.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.sharding import NamedSharding, PartitionSpec

from ottava.common.formats import Scheme, ceil_div
from ottava.common.functions import Activation
from ottava.jax.core import cast, manual, mosaic
from ottava.jax.core.gemm import Product
from ottava.jax.core.mosaic import Held, Ref
from ottava.jax.core.sources import of_parts

UNIT = mosaic.ROWS  # the side of a tile
TURNS = 8  # the tiles of a program


class Source(NamedTuple):
    """The activation of `x[*tokens, parts, features]`, or given its `grad[*tokens, features]`, the gradient of `x`."""

    activation: Activation
    x: Product
    grad: Product | None
    sharding: NamedSharding | None  # of `[*tokens, features]`

    def mapped(self, function: Callable[[Array], Array]) -> "Source":
        return self._replace(x=jax.tree.map(function, self.x), grad=jax.tree.map(function, self.grad))

    def spec(self) -> tuple[Any, ...]:
        """The mesh axes of each axis of `[*tokens, features]`."""
        named, count = () if self.sharding is None else self.sharding.spec, self.x.values.ndim - 1
        return (*named, *[None] * count)[:count]

    def local_shape(self) -> list[int]:
        """A device's share of those axes; 0 where the shares are unequal."""
        *tokens, _, features = self.x.values.shape
        ranks = [manual.ranks(self.sharding and self.sharding.mesh, axes) for axes in self.spec()]
        return [0 if size % count else size // count for size, count in zip((*tokens, features), ranks)]


class Job(NamedTuple):
    activation: Activation
    dtype: Any
    scheme: Scheme | None = None  # if the values are stored as codes, and transposed too
    stores: bool = True
    peaks: bool = False
    sums: bool = False


class Outputs(NamedTuple):
    """The axes are `[*tokens, parts, features]`, but `[parts, features, *tokens]` if flipped. A device leaves one
    peak, and one row of sums."""

    values: Any
    flipped: Any
    peaks: Any
    sums: Any


def run(job: Job, source: Source, multiplier: Array | None = None) -> Outputs:
    """An activation's own results have no axis of parts."""
    function: Any = functools.partial(_on_one_device, job)
    if source.sharding is not None:
        *tokens, features = source.spec()
        alike, whole = PartitionSpec(*tokens, None, features), PartitionSpec()
        x = Product(alike, whole, PartitionSpec(None, features))  # type: ignore[arg-type]
        ins = x, source.grad and Product(PartitionSpec(*tokens, features), whole, whole), whole  # type: ignore[arg-type]
        outs = Outputs(alike, PartitionSpec(None, features, *tokens), alike, alike)
        function = jax.shard_map(function, mesh=source.sharding.mesh, in_specs=ins, out_specs=outs, check_vma=False)
    made = function(source.x, source.grad, multiplier)
    if source.grad is not None:
        return made
    return Outputs(*(x if x is None else x.squeeze(axis) for x, axis in zip(made, (-2, 0, -2, -2))))


@functools.partial(jax.jit, static_argnums=0)
def _on_one_device(job: Job, x: Product, grad: Product | None, multiplier: Array | None) -> Outputs:
    *tokens, input_parts, features = x.values.shape
    count, parts, ones = math.prod(tokens), 1 if grad is None else input_parts, (1,) * len(tokens)
    grid = count // UNIT, features // UNIT
    x, grad, multiplier = manual.varying_alike((_by_token(x, count), grad and _by_token(grad, count), multiplier))
    dtype = job.dtype if job.scheme is None else cast.CODE_DTYPES[job.scheme.element]
    like = functools.partial(manual.output_like, x.values)
    shapes = Outputs(
        like((count, parts, features), dtype) if job.stores else None,
        like((parts, features, count), dtype) if job.stores and job.scheme else None,
        like(grid, jnp.float32) if job.peaks else None,
        like((grid[0], parts, features), jnp.float32) if job.sums else None,
    )
    tile = jax.ShapeDtypeStruct((UNIT, UNIT), x.values.dtype)
    staged = [mosaic.buffer(tile.shape, dtype, UNIT * jnp.dtype(dtype).itemsize)] * parts
    held = Held.of([tile] * (input_parts + (grad is not None)), groups=1)
    scratch = held, Outputs(shapes.values and staged, shapes.flipped and staged, None, None)
    kernel, inputs = functools.partial(_kernel, job, grid), (x, grad, multiplier)
    approximate = job.activation.function != "gelu"  # the approximate `tanh` has 11 bits
    made = mosaic.launch("activation", kernel, inputs, shapes, scratch, _programs(grid), approximate=approximate)
    return Outputs(
        None if made.values is None else made.values.reshape(*tokens, parts, features),
        None if made.flipped is None else made.flipped.reshape(parts, features, *tokens),
        None if made.peaks is None else made.peaks.max().reshape(*ones, 1, 1),
        None if made.sums is None else made.sums.sum(0).reshape(*ones, parts, features),
    )


def _by_token(product: Product, count: int) -> Product:
    values, scale, bias = product
    return Product(values.reshape(count, -1, values.shape[-1]), None if scale is None else scale.reshape(1), bias)


def _programs(grid: tuple[int, int]) -> int:
    return ceil_div(math.prod(grid), TURNS)


def _kernel(job: Job, grid: tuple[int, int], inputs: Any, out: Outputs, scratch: tuple[Held, Outputs]) -> None:
    (x, grad, multiplier), (held, staged), programs = inputs, scratch, _programs(grid)
    sources = [(product, part) for product in (x, grad) if product for part in range(product.values.shape[1])]
    (program,), function = mosaic.coordinates(programs), functools.partial(of_parts, job.activation)
    turns = lax.div(math.prod(grid) - program + programs - 1, programs)

    def place(turn: Array | int) -> list[Array]:
        return mosaic.unraveled(turn * programs + program, *grid)

    def request(turn: Array | int) -> None:
        rows, columns = (mosaic.run(index, UNIT) for index in place(turn))
        held.request([product.values.at[rows, part, columns] for product, part in sources])

    request(0)

    @pl.loop(0, turns)
    def _(turn: Array) -> None:
        (down, across), raw = place(turn), [buffer[...] for buffer in held.wait()]
        mosaic.publish()
        pl.when(turn + 1 < turns)(lambda: request(turn + 1))
        parts = [_finished(job, tile, *source, across) for tile, source in zip(raw, sources)]
        tiles = [function(*parts)] if grad is None else _pulled_back(function, parts[:-1], parts[-1])
        _store(job, tiles, multiplier, out, staged, down, across)

    mosaic.sent()


def _finished(job: Job, tile: Array, product: Any, part: int, across: Array) -> Array:
    """A tile of a GEMM's result with its scale and bias, in FP32."""
    scale, bias = None if product.scale is None else product.scale[0], None
    if product.bias is not None:
        bias = mosaic.spread(mosaic.load(product.bias.at[part, mosaic.run(across, UNIT)], 1), 1, tile.shape)
    return _widened(Product(tile, scale, bias).result(job.dtype))


def _widened(tile: Array) -> Array:
    """The barrier keeps 16-bit values in pairs. To round each alone would take the slow unit that `exp` needs."""
    return lax.optimization_barrier(tile).astype(jnp.float32)


def _store(
    job: Job, tiles: list[Array], multiplier: Ref, out: Outputs, staged: Outputs, down: Array, across: Array
) -> None:
    """Writes what the job wants of a tile of each part. Values leave through the `staged` buffers."""
    rows, columns, copies = mosaic.run(down, UNIT), mosaic.run(across, UNIT), []
    if job.peaks:
        out.peaks[down, across] = functools.reduce(jnp.maximum, map(cast.magnitudes, tiles)).max(1).max(0)
    if not job.stores:
        return
    mosaic.sent()
    for part, tile in enumerate(tiles):
        if job.sums:
            mosaic.store(out.sums.at[down, part, columns], tile.sum(0))
        copies.append((staged.values[part], out.values.at[rows, part, columns]))
        if job.scheme is None:
            staged.values[part][...] = tile.astype(job.dtype)
        else:
            scaled, dtype = _scaled(tile, multiplier[0], job.scheme, job.dtype), out.values.dtype
            staged.values[part][...] = scaled.astype(dtype)
            mosaic.write_transposed(staged.flipped[part], scaled)
            copies.append((staged.flipped[part], out.flipped.at[part, columns, rows]))
    mosaic.publish()
    for source, target in copies:
        mosaic.send(source, target)


def _pulled_back(function: Callable[..., Array], parts: list[Array], grad: Array) -> list[Array]:
    """The gradients of the parts. Autodiff sums with a primitive of its own, which Mosaic GPU does not know."""
    traced = jax.make_jaxpr(lambda parts, grad: jax.vjp(function, *parts)[1](grad))(parts, grad).jaxpr
    plain = [each.replace(primitive=lax.add_p) if each.primitive.name == "add_any" else each for each in traced.eqns]
    return jax.core.eval_jaxpr(traced.replace(eqns=plain), [], *parts, grad)


def _scaled(tile: Array, multiplier: Array, scheme: Scheme, dtype: Any) -> Array:
    """What `cast.quantize` rounds to codes."""
    tile, top = tile if scheme.rule == "delayed" else _widened(tile.astype(dtype)), scheme.element.max
    return jnp.clip(tile * multiplier + tile * 0.0 if scheme.keep_nonfinite else tile * multiplier, -top, top)
