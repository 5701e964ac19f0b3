"""From the mesh, its resources and the caller's choices to the `Spread` of a call."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ottava.common.attention import Band
from ottava.jax import sharding
from ottava.jax.attention.options import ReorderStrategy
from ottava.jax.attention.records import Call, Context, Geometry, Plan, Spread
from ottava.jax.attention.reorder import inverse_reorder_causal_load_balancing, reorder_causal_load_balancing
from ottava.jax.core import manual


class Split(NamedTuple):
    """The caller's choice of context parallelism."""

    axis: str | None
    ring: bool
    order: ReorderStrategy | None  # None gives each rank one run of tokens
    stripe_size: int | None

    @property
    def ranks(self) -> int:
        mesh = sharding.checked_mesh(context_parallel_axis=self.axis)
        return 1 if self.axis is None else mesh.shape[self.axis]

    def dealt(self, arrays: Any, axis: int = 1) -> Any:
        """From the sequence's own order to that of the ranks."""
        return self._moved(reorder_causal_load_balancing, arrays, axis)

    def collected(self, arrays: Any) -> Any:
        return self._moved(inverse_reorder_causal_load_balancing, arrays, 1)

    def _moved(self, move: Callable[..., Array], arrays: Any, axis: int) -> Any:
        if self.order is None or self.ranks == 1:
            return arrays
        return jax.tree.map(lambda x: move(x, self.order, self.ranks, axis, self.stripe_size), arrays)


def default_axis(q: Array, k: Array, balanced: bool) -> str | None:
    """The context axis of a call that names none: the `cp_resource`.

    Tokens in their own order give the same result unsplit, so such a call takes the axis only where it can.
    """
    axis = sharding.global_mesh_resource().cp_resource
    if axis is None or balanced:
        return axis
    mesh = sharding.checked_mesh()
    even = q.shape[1] % mesh.shape[axis] == 0 and k.shape[1] % mesh.shape[axis] == 0
    return axis if even and not mesh.manual_axes else None


def placed(plan: Plan, call: Call, split: Split) -> tuple[Plan, Call]:
    """Until here, only the queries, keys and values of the call are in the order of the ranks."""
    mesh, rules = sharding.checked_mesh(), dict(sharding.global_mesh_resource().rules())
    batch, heads = rules[sharding.BATCH_AXES], rules[sharding.HEAD_AXES]
    if split.ranks > 1:
        return _context_parallel(plan, call, split, Spread(mesh, (batch, split.axis, heads)))
    spread = Spread(mesh, (batch, None, heads))
    if (batch or heads) and not mesh.manual_axes and _uneven(spread, call) is None:
        return plan._replace(spread=spread), call
    return plan._replace(partitioned=manual.is_partitioned(call.q)), call


def _uneven(spread: Spread, call: Call) -> str | None:
    """Why the call cannot be split like this, if it cannot."""
    (batch, tokens, heads), (rows, keys, groups, _) = spread.axes, call.k.shape
    counts = (
        ("rows", rows, batch),
        ("queries", call.q.shape[1], tokens),
        ("keys", keys, tokens),
        ("key heads", groups, heads),
    )
    for name, count, axes in counts:
        if count % (ranks := manual.ranks(spread.mesh, axes)):
            return f"{count} {name} cannot be split over {axes!r}; make them a multiple of {ranks}"
    return None


def _context_parallel(plan: Plan, call: Call, split: Split, spread: Spread) -> tuple[Plan, Call]:
    assert split.axis is not None
    if spread.mesh.manual_axes:
        raise ValueError(f"context_parallel_axis={split.axis!r} makes its own shard_map; call it outside of one")
    if split.order is None and split.stripe_size is not None:
        raise ValueError(f"stripe_size={split.stripe_size} needs context_parallel_causal_load_balanced=True")
    spread, call = _fitted(spread, call)
    if reason := _uneven(spread, call):
        raise ValueError(reason)
    queries, keys, bias, mask = split.dealt((call.queries, call.keys, *split.dealt((call.bias, call.mask), 3)))
    call = call._replace(queries=queries, keys=keys, bias=bias, mask=mask)
    own, remote = _steps(plan.geometry, plan.scores.band, split, call.q.shape[1] == call.k.shape[1])
    return plan._replace(geometry=own, spread=spread._replace(context=Context(split.axis, split.ring, remote))), call


def _fitted(spread: Spread, call: Call) -> tuple[Spread, Call]:
    """Key heads are repeated until each tensor rank has its own. Rows or heads that cannot be split stay whole."""
    (batch, tokens, heads), (rows, _, query_heads, _) = spread.axes, call.q.shape
    if rows % manual.ranks(spread.mesh, batch):
        batch = None
    if query_heads % manual.ranks(spread.mesh, heads):
        heads = None
    key_heads = call.k.shape[2]
    if (repeats := math.lcm(key_heads, manual.ranks(spread.mesh, heads)) // key_heads) > 1:
        call = call._replace(k=jnp.repeat(call.k, repeats, 2), v=jnp.repeat(call.v, repeats, 2))
    return spread._replace(axes=(batch, tokens, heads)), call


def _steps(whole: Geometry, band: Band, split: Split, square: bool) -> tuple[Geometry, Geometry]:
    """The geometry of a rank's call on its own keys, and on another rank's.

    Under a causal mask its own tokens form a triangle. Another rank's chunk is seen whole or not at all, while single
    tokens that were dealt in turn interleave, and so form a triangle again.
    """
    striped = split.order is ReorderStrategy.Striped
    if not band.bounded:
        return whole, whole
    if band.windowed or whole.lengths != "equal" or not square:
        return whole._replace(pattern=None), whole._replace(pattern=None)
    pattern = Band() if not striped else band if split.stripe_size in (None, 1) else None
    return whole, whole._replace(storage="packed", pattern=pattern)
