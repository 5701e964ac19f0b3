"""What the attention core takes and returns. Every array has the batch first and, but for keys, the queries second."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from ottava.common.attention import AttentionPlan, Band

UNKNOWN_MESH = "a mesh without an even MeshResource"  # a feature of a `Problem`


class Tokens(NamedTuple):
    """Where each token truly lies, whatever order it is stored in."""

    segment: Array  # [batch, tokens]; 0 is padding
    position: Array  # within its segment; for a query, that of the key level with it
    draws: Array | None = None  # [batch, tokens, heads] random bits for dropout

    def cleared(self, x: Array) -> Array:
        """Padding may hold anything, NaN included."""
        return only(self.segment > 0, x)


def only(live: Array, x: Array) -> Array:
    """Zeros in place of the other tokens."""
    return jnp.where(jnp.expand_dims(live, tuple(range(live.ndim, x.ndim))), x, 0)


class Call(NamedTuple):
    q: Array  # [batch, tokens, heads, channels]
    k: Array
    v: Array
    queries: Tokens
    keys: Tokens
    bias: Array | None = None  # [batch, queries, heads, keys]; the batch and the heads broadcast
    mask: Array | None = None  # the same; True hides


class Geometry(NamedTuple):
    """What is known of the tokens when the call is traced. The first two fields are those of a `Problem`."""

    storage: str = "dense"
    lengths: str = "equal"
    segments: int = 1  # in a row, at most
    # Drop the queries that see no key, and the keys that no query sees. In each segment, what is left then looks like
    # this band, counted in the order of storage. None if nothing can be said.
    pattern: Band | None = Band()


class Context(NamedTuple):
    """Context parallelism."""

    axis: str
    ring: bool  # else all-gather
    remote: Geometry  # of the calls on another rank's keys


class Spread(NamedTuple):
    """How a call lies on a mesh."""

    mesh: Any
    axes: tuple[Any, Any, Any]  # of the batch, the tokens and the heads
    context: Context | None = None


class Plan(NamedTuple):
    """Everything about a call but its arrays. Backward reads nothing else."""

    scores: AttentionPlan
    geometry: Geometry
    spread: Spread | None = None
    partitioned: bool = False  # the call has no spread, yet the compiler may split it over a mesh
    checkpoint_name: str | None = None


class Result(NamedTuple):
    out: Array
    lse: Array  # [batch, queries, heads] in FP32; -inf where a query sees no key
    peaks: Array | None = None  # the largest scores, likewise


class Grads(NamedTuple):
    q: Array
    k: Array
    v: Array
    bias: Array | None = None
