"""From a descriptor or a mask to the tokens of a call, and to what a backend may assume about them."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from ottava.common.attention import Band
from ottava.jax.attention.options import ReorderStrategy
from ottava.jax.attention.placement import Split
from ottava.jax.attention.records import Call, Geometry, Plan, Tokens
from ottava.jax.attention.sequences import SequenceDescriptor, Side, aligned_at_the_end


def relation(queries: int, keys: int) -> str:
    return "equal" if queries == keys else "fewer queries" if queries < keys else "more queries"


def located(
    q: Array, k: Array, descriptor: SequenceDescriptor | None, band: Band, segments: int, split: Split
) -> tuple[Tokens, Tokens, Geometry]:
    """The queries and the keys in the sequence's own order, and their geometry. `segments` bounds segment ids."""
    side, other = (Side(), None) if descriptor is None else (descriptor.queries, descriptor.keys)
    queries, keys = side.tokens(*q.shape[:2]), (other or side).tokens(*k.shape[:2])
    if side.segment_ids is not None:
        queries, keys = (_collected(tokens, band, split) for tokens in (queries, keys))
    if descriptor is None:
        queries = queries._replace(position=queries.position + band.diagonal(q.shape[1], k.shape[1]))
        return queries, keys, Geometry("dense", relation(q.shape[1], k.shape[1]), 1, band)
    if other is not None and band.bounded and band.bottom_right:
        queries = aligned_at_the_end(queries, keys)
    if side.seqlens is not None:
        segments = 1 if side.seq_offsets is None else side.seqlens.shape[1]
    storage = "padded" if side.seq_offsets is None and side.segment_ids is None else "packed"
    scattered = band.bounded and other is not None and side.segment_pos is not None
    lengths = "equal" if other is None else "unknown"
    return queries, keys, Geometry(storage, lengths, segments, None if scattered else band)


def _collected(tokens: Tokens, band: Band, split: Split) -> Tokens:
    """Ids and positions that were dealt out with the tokens, in the sequence's own order.

    An unpacked row of one sequence need not have been dealt. If collecting it gives no run, its ids state a length.
    """
    collected = split.collected(tokens)
    if split.order is not ReorderStrategy.DualChunkSwap or split.ranks == 1:
        return collected
    as_length = ~_in_runs(collected, band.bounded) & (tokens.segment.max(1) <= 1)
    prefix = Side(seqlens=(tokens.segment > 0).sum(1)).tokens(*tokens.segment.shape)
    return jax.tree.map(lambda a, b: jnp.where(as_length[:, None], a, b), prefix, collected)


def poison(queries: Tokens, keys: Tokens, geometry: Geometry) -> Array:
    """A factor for the output. Traced segments cannot raise, so it is NaN if they are not as `geometry` says."""
    largest = jnp.maximum(queries.segment.max(initial=0), keys.segment.max(initial=0))
    counted = geometry.pattern is not None and geometry.pattern.bounded
    ordered = (_in_runs(queries, counted) & _in_runs(keys, counted)).all()
    if not isinstance(largest, jax.core.Tracer) and largest > geometry.segments:
        raise ValueError(f"max_segments_per_seq={geometry.segments}, but segment_ids go up to {largest}; raise it")
    if not isinstance(ordered, jax.core.Tracer) and not ordered:
        raise ValueError(
            "sequence_descriptor has segments out of order; make each one run, with positions that count up"
        )
    return jnp.where(ordered & (largest <= geometry.segments), 1, jnp.nan)


def _in_runs(tokens: Tokens, counted: bool) -> Array:
    """For each row, whether each token is padding, starts a segment with a higher id, or continues the one before."""
    segment, position = tokens[:2]
    continues = (jnp.diff(segment) == 0) & ((jnp.diff(position) == 1) | (not counted))
    return ((segment[:, 1:] <= 0) | (segment[:, 1:] > lax.cummax(segment, 1)[:, :-1]) | continues).all(1)


def padded_by_mask(plan: Plan, call: Call) -> tuple[Plan, Call]:
    """Under a padding type, the tokens that the mask hides from all are padding: they do not count for alignment."""
    assert call.mask is not None
    band = plan.scores.band
    queries, keys = (
        Tokens(jnp.where(call.mask.all(axes), 0, tokens.segment), tokens.position - tokens.position[:, :1])
        for tokens, axes in ((call.queries, (2, 3)), (call.keys, (1, 2)))
    )
    if band.bounded and band.bottom_right:
        queries, plan = aligned_at_the_end(queries, keys), plan._replace(geometry=Geometry("dense", "unknown", 1, band))
    return plan, call._replace(queries=queries, keys=keys)
