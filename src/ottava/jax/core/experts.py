"""A linear for each expert: tokens are cut into tiles that the casts can treat alike, and run through the chain."""

import math

import jax.numpy as jnp
from jax import Array

from ottava.common.formats import TENSOR, ceil_div, round_up
from ottava.jax.core import chain, manual
from ottava.jax.core.cast import run_length
from ottava.jax.core.chain import Chain, Inputs
from ottava.jax.core.linear import Linear
from ottava.jax.core.matrix import Groups
from ottava.jax.core.ragged import Layout, run_of

HEADROOM = 9 / 8  # an expert with this many times the mean number of tokens still fits the batched GEMM


def run(x: Array, linear: Linear, sizes: Array, expected: int, axes: tuple[str, ...] = ()) -> Array:
    """`x[tokens, k]`, sorted by expert, to `[tokens, n]`. Tokens beyond the sum of `sizes` give zeros.

    `expected` is a guess at that sum, which only speed depends on. The mesh `axes` share the GEMMs out by tokens.
    """
    tokens, unit = len(x), _tile_size(linear, len(x))
    capacity = round_up(max(math.ceil(expected * HEADROOM / len(sizes)), 1), math.lcm(16, unit))
    layout = Layout(capacity, manual.current_mesh() if axes else None, axes)
    groups, rows = _tiled(sizes.astype(jnp.int32), tokens, unit, layout)

    def on_tiles(tiles: Array) -> Array:
        return chain.run(Chain(), Inputs(tiles, (linear,), groups=groups))

    if unit > 1:
        y = on_tiles(jnp.pad(x, ((0, 1), (0, 0))).at[rows].get(mode="clip"))
        return jnp.zeros((tokens + 1, y.shape[2]), y.dtype).at[rows].add(y, mode="drop")[:-1]
    if not linear.quantizers.schemes:
        return on_tiles(x[:, None])[:, 0]
    live = rows < tokens  # the GEMMs skip the other rows, but an amax would not
    return jnp.where(live, on_tiles(jnp.where(live, x, 0)[:, None])[:, 0], 0)


def _tile_size(linear: Linear, tokens: int) -> int:
    """Whole blocks of every scheme. With tiles of one token nothing moves, but sums over tiles would be slow."""
    schemes = linear.quantizers.schemes
    per_tensor = all(scheme.block == TENSOR and scheme.hadamard is None for scheme in schemes)
    return 1 if per_tensor and linear.bias is None and tokens else math.lcm(16, *map(run_length, schemes))


def _tiled(sizes: Array, tokens: int, unit: int, layout: Layout) -> tuple[Groups, Array]:
    """Tiles of `unit` tokens, enough for any sizes, and the token in each place. An empty place names `tokens`."""
    counts, tile = -(-sizes // unit), jnp.arange(ceil_div(tokens + len(sizes) * (unit - 1), unit))
    owners = run_of(tile, counts.cumsum()[:-1])
    place = (tile - (counts.cumsum() - counts)[owners])[:, None] * unit + jnp.arange(unit)
    rows = jnp.where(place < sizes[owners, None], (sizes.cumsum() - sizes)[owners, None] + place, tokens)
    return Groups(owners, counts, layout), rows
