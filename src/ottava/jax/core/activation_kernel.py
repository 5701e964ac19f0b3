"""The Pallas kernel of an activation or its gradient, and how it is spread over a mesh."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.sharding import NamedSharding, PartitionSpec

from ottava.common.formats import Scheme
from ottava.common.functions import Activation
from ottava.jax.core import cast, manual
from ottava.jax.core.gemm import Product
from ottava.jax.core.sources import of_parts


class Tiling(NamedTuple):
    tokens: int
    features: int
    warps: int


TRANSPOSING, STREAMING = Tiling(64, 64, 4), Tiling(32, 64, 4)
UNIT = 64  # every side of a tile divides it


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
    function: Any = functools.partial(_on_one_device, job, TRANSPOSING if job.scheme and job.stores else STREAMING)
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


@functools.partial(jax.jit, static_argnums=(0, 1))
def _on_one_device(job: Job, tiling: Tiling, x: Product, grad: Product | None, multiplier: Array | None) -> Outputs:
    from jax.experimental.pallas import triton

    *tokens, parts, features = x.values.shape
    count, parts, ones = math.prod(tokens), 1 if grad is None else parts, (1,) * len(tokens)
    grid = features // tiling.features, count // tiling.tokens
    x, grad, multiplier = manual.varying_alike((_by_token(x, count), grad and _by_token(grad, count), multiplier))
    dtype = job.dtype if job.scheme is None else cast.CODE_DTYPES[job.scheme.element]
    like = functools.partial(manual.output_like, x.values)
    shapes = Outputs(
        like((count, parts, features), dtype) if job.stores else None,
        like((parts, features, count), dtype) if job.stores and job.scheme else None,
        like(grid, jnp.float32) if job.peaks else None,
        like((grid[1], parts, features), jnp.float32) if job.sums else None,
    )
    kernel, params = functools.partial(_kernel, job, tiling), triton.CompilerParams(num_warps=tiling.warps)
    launch = pl.pallas_call(kernel, [shapes], grid=grid, compiler_params=params, name="activation")
    (made,) = launch(x, grad, multiplier)
    return Outputs(
        None if made.values is None else made.values.reshape(*tokens, parts, features),
        None if made.flipped is None else made.flipped.reshape(parts, features, *tokens),
        None if made.peaks is None else made.peaks.max().reshape(*ones, 1, 1),
        None if made.sums is None else made.sums.sum(0).reshape(*ones, parts, features),
    )


def _by_token(product: Product, count: int) -> Product:
    values, scale, bias = product
    return Product(values.reshape(count, -1, values.shape[-1]), None if scale is None else scale.reshape(1), bias)


def _kernel(job: Job, tiling: Tiling, x: Any, grad: Any, multiplier: Any, out: Outputs) -> None:
    across, down = pl.program_id(0), pl.program_id(1)
    rows, columns = pl.ds(down * tiling.tokens, tiling.tokens), pl.ds(across * tiling.features, tiling.features)

    def read(product: Any, part: int) -> Array:
        scale = None if product.scale is None else product.scale[0]
        bias = None if product.bias is None else product.bias[part, columns][None]
        return Product(product.values[rows, part, columns], scale, bias).result(job.dtype).astype(jnp.float32)

    function, parts = functools.partial(of_parts, job.activation), [read(x, part) for part in range(x.values.shape[1])]
    tiles = [function(*parts)] if grad is None else jax.vjp(function, *parts)[1](read(grad, 0))
    if job.peaks:
        out.peaks[across, down] = functools.reduce(jnp.maximum, map(cast.magnitudes, tiles)).max(1).max()
    for part, tile in enumerate(tiles if job.stores else ()):
        if job.sums:
            out.sums[down, part, columns] = tile.sum(0)
        if job.scheme is None:
            out.values[rows, part, columns] = tile.astype(job.dtype)
        else:
            codes = _encoded(tile, multiplier[0], job.scheme, job.dtype)
            out.values[rows, part, columns], out.flipped[part, columns, rows] = codes, codes.T


def _encoded(tile: Array, multiplier: Array, scheme: Scheme, dtype: Any) -> Array:
    """As `cast.quantize` does, but Triton keeps a pair of casts, and its `clip` would lose NaN."""
    tile, top = tile if scheme.rule == "delayed" else tile.astype(dtype).astype(jnp.float32), scheme.element.max
    scaled = tile * multiplier + tile * 0.0 if scheme.keep_nonfinite else tile * multiplier
    return jnp.where(scaled > top, top, jnp.where(scaled < -top, -top, scaled)).astype(cast.CODE_DTYPES[scheme.element])
