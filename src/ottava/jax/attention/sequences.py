"""Three ways to say where sequences lie, and the one form that the core reads."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ottava.jax.attention.records import Tokens


class Side(NamedTuple):
    """The queries' or the keys' share of a descriptor: lengths, perhaps with offsets, or else ids and positions."""

    seqlens: Array | None = None
    seq_offsets: Array | None = None
    segment_ids: Array | None = None
    segment_pos: Array | None = None

    def tokens(self, batch: int, length: int) -> Tokens:
        index = jnp.broadcast_to(jnp.arange(length, dtype=jnp.int32), (batch, length))
        if self.segment_ids is not None:
            return Tokens(*(self._checked(name, batch, length) for name in ("segment_ids", "segment_pos")))
        if self.seqlens is None:
            return Tokens(jnp.ones_like(index), index)
        if self.seq_offsets is None:
            return Tokens((index < self._checked("seqlens", batch)[:, None]).astype(jnp.int32), index)
        count = self.seqlens.shape[-1]
        lengths, starts = self._checked("seqlens", batch, count), self._checked("seq_offsets", batch, count + 1)[:, :-1]
        position = index[..., None] - starts[:, None]
        inside = (starts[:, None] >= 0) & (position >= 0) & (position < lengths[:, None])
        ids = jnp.arange(1, count + 1, dtype=jnp.int32)
        return Tokens(*(jnp.where(inside, x, 0).max(2) for x in (ids, position)))

    def _checked(self, name: str, *shape: int) -> Array:
        x = jnp.asarray(getattr(self, name))
        if x.shape != shape or not jnp.issubdtype(x.dtype, jnp.integer):
            raise ValueError(f"{name} is {x.dtype}{list(x.shape)}, but this call needs integers of shape {list(shape)}")
        return x.astype(jnp.int32)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SequenceDescriptor:
    """Each argument of its constructors is one array, or a pair for the queries and the keys."""

    queries: Side
    keys: Side | None = None  # None if they lie like the queries

    @classmethod
    def from_seqlens(cls, seqlens: Any) -> "SequenceDescriptor":
        """One sequence in each row, with the padding last: `seqlens[batch]`."""
        return cls._of(seqlens=seqlens)

    @classmethod
    def from_seqlens_and_offsets(cls, seqlens: Any, seq_offsets: Any) -> "SequenceDescriptor":
        """`seqlens[batch, n]` and ascending `seq_offsets[batch, n + 1]`. Unused entries are -1."""
        return cls._of(seqlens=seqlens, seq_offsets=seq_offsets)

    @classmethod
    def from_segment_ids_and_pos(cls, segment_ids: Any, segment_pos: Any = None) -> "SequenceDescriptor":
        """`[batch, tokens]` each. Segments are runs, with ids that ascend from 1. Id 0 is padding."""
        return cls._of(segment_ids=segment_ids, segment_pos=segment_pos)

    @classmethod
    def _of(cls, **arguments: Any) -> "SequenceDescriptor":
        pairs = {name: x if isinstance(x, (tuple, list)) else (x, x) for name, x in arguments.items()}
        for name, pair in pairs.items():
            if len(pair) != 2 or not all(hasattr(x, "shape") for x in pair):
                raise TypeError(f"{name}={arguments[name]!r} must be an array, or a pair of them for queries and keys")
        queries, keys = (Side(**{name: pair[side] for name, pair in pairs.items()}) for side in (0, 1))
        return cls(queries, None if all(a is b for a, b in pairs.values()) else keys)


def aligned_at_the_end(queries: Tokens, keys: Tokens) -> Tokens:
    """The queries, moved so that each segment's last one is level with its last key."""
    diagonal = _counts(keys.segment, queries.segment) - _counts(queries.segment, queries.segment)
    return queries._replace(position=queries.position + diagonal)


@jax.vmap
def _counts(ids: Array, wanted: Array) -> Array:
    """How often each of `wanted[batch, n]` occurs in its row of `ids[batch, tokens]`."""
    ordered = jnp.sort(ids)
    return jnp.searchsorted(ordered, wanted, "right") - jnp.searchsorted(ordered, wanted, "left")


def run_length_fill(segment_ids: Array) -> Array:
    """For each token of `[..., tokens]`, the length of its run of equal ids. Padding gets 0."""
    rows = jnp.reshape(segment_ids, (-1, segment_ids.shape[-1]))
    runs = (jnp.diff(rows, prepend=rows[:, :1]) != 0).cumsum(1)
    return jnp.where(rows == 0, 0, _counts(runs, runs)).reshape(segment_ids.shape)


def make_swa_mask(
    segment_pos_q: Array,
    segment_pos_kv: Array,
    window_size: tuple[int, int] | None = None,
    dtype: Any = jnp.float32,
    segment_ids_q: Array | None = None,
    segment_ids_kv: Array | None = None,
) -> Array:
    """A sliding window as `[batch, 1, queries, keys]`, where 1 is visible. A negative bound is no bound.

    Given both ids, positions count from each segment's end, and only the left bound applies.
    """
    if (segment_ids_q is None) != (segment_ids_kv is None):
        raise ValueError("only one of segment_ids_q and segment_ids_kv is given; pass both or neither")
    left, right = (jnp.inf if bound < 0 else bound for bound in window_size or (-1, -1))
    queries, keys = jnp.asarray(segment_pos_q), jnp.asarray(segment_pos_kv)
    if segment_ids_q is not None and segment_ids_kv is not None:
        queries, keys, right = queries - run_length_fill(segment_ids_q), keys - run_length_fill(segment_ids_kv), jnp.inf
    lead = keys[..., None, None, :] - queries[..., None, :, None]
    return ((lead >= -left) & (lead <= right)).astype(dtype)
