"""A matrix whose rows and columns may each span several axes. Merging those would cost a sharded array its layout."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ottava.jax.core.ragged import Layout


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Groups:
    """Tokens sorted by expert and cut into tiles, so that no tile holds those of two experts."""

    owners: Array  # the expert of each tile
    counts: Array  # the tiles of each expert
    layout: Layout = dataclasses.field(metadata={"static": True})  # of the GEMMs

    def spread(self, per_expert: Any) -> Any:
        """For each tile, its expert's share of these arrays."""
        return jax.tree.map(lambda x: x[self.owners], per_expert)

    def shared(self, per_tile: Array) -> Array:
        """The value that each expert's tiles have in common, or 0 if it has none."""
        first = per_tile.at[self.counts.cumsum() - self.counts].get(mode="clip")
        return jnp.where(jnp.expand_dims(self.counts > 0, tuple(range(1, first.ndim))), first, 0)

    def summed(self, per_tile: Array) -> Array:
        return jax.ops.segment_sum(per_tile, self.owners, len(self.counts), indices_are_sorted=True)

    def largest(self, per_tile: Array) -> Array:
        """Each expert's largest magnitude."""
        return jnp.maximum(jax.ops.segment_max(per_tile, self.owners, len(self.counts), indices_are_sorted=True), 0)


class Matrix(NamedTuple):
    """`values` has the axes `[*stack, *rows, *columns]`. A stack holds separate matrices, or the tiles of `groups`."""

    values: Array
    rows: int  # a number of axes
    columns: int
    dtype: Any  # what it stands for; `values` may be wider
    activated: bool = False  # it is the FP32 result of an activation, or of its gradient
    groups: Groups | None = None
    twin: Array | None = None  # for the pass that takes the amax: the same values computed apart, or their peaks
    transposed: bool = False
    partial_sums: Array | None = None  # of its columns, if a kernel has added most rows up
    copies: tuple[Any, Any] | None = None  # rowwise and columnwise, if a kernel has quantized it

    @property
    def stack(self) -> int:
        return self.values.ndim - self.rows - self.columns

    @property
    def T(self) -> "Matrix":
        flipped = self.mapped(lambda x: swapped(x, self.rows, self.columns))
        return flipped._replace(rows=self.columns, columns=self.rows, transposed=not self.transposed)

    @property
    def measured(self) -> Array:
        return self.values if self.twin is None else self.twin

    def column_sums(self) -> Array:
        rows = tuple(range(self.stack, self.stack + self.rows))
        return (self.values if self.partial_sums is None else self.partial_sums).sum(rows, jnp.float32)

    def mapped(self, function: Callable[[Array], Array]) -> "Matrix":
        return self._replace(values=function(self.values), twin=None if self.twin is None else function(self.twin))


def swapped(x: Array, rows: int, columns: int) -> Array:
    """The last `columns` axes, moved ahead of the `rows` axes before them."""
    return jnp.moveaxis(x, tuple(range(-columns, 0)), tuple(range(-columns - rows, -rows)))


def merged(x: Array, axes: int) -> Array:
    """The last `axes` axes as one."""
    return x.reshape(*x.shape[: x.ndim - axes], math.prod(x.shape[x.ndim - axes :]))


def in_runs(x: Array, length: int, axis: int = -1) -> Array:
    """Split `axis` into runs of `length`. The last run is zero-padded."""
    axis %= x.ndim
    x = jnp.pad(x, [(0, -size % length * (i == axis)) for i, size in enumerate(x.shape)])
    return x.reshape(*x.shape[:axis], x.shape[axis] // length, length, *x.shape[axis + 1 :])
