"""What becomes of each pair of a query and a key. It is all elementwise, so it serves tiles of any shape."""

import jax.numpy as jnp
from jax import Array

from ottava.common.attention import FAR, HIDING_SCORE, AttentionPlan
from ottava.jax.attention.records import Tokens
from ottava.jax.core.exact import mix


def masked(
    plan: AttentionPlan, products: Array, queries: Tokens, keys: Tokens, bias: Array | None, mask: Array | None
) -> Array:
    """The scores, with -inf for those that are hidden."""
    z, seen = products * plan.scale, jnp.where(queries.segment > 0, queries.segment, -1) == keys.segment
    if plan.band.behind < FAR:
        seen &= keys.position >= queries.position - plan.band.behind
    if plan.band.ahead < FAR:
        seen &= keys.position <= queries.position + plan.band.ahead
    if bias is not None:
        z += bias.astype(jnp.float32) * bias_factor(plan)
        seen &= ~(z <= HIDING_SCORE)  # NaN stays visible
    return jnp.where(seen if mask is None else seen & ~mask, z, -jnp.inf)


def bias_factor(plan: AttentionPlan) -> float:
    return plan.scale if plan.bias_first else 1.0


def finite(offset: Array) -> Array:
    """What to subtract from scores before `exp`. A query that sees no key then gets zeros, not NaN."""
    return jnp.where(offset == -jnp.inf, 0, offset)


def dropout(plan: AttentionPlan, queries: Tokens, keys: Tokens) -> Array | float:
    """The factor of each probability. It follows from the two tokens alone, wherever they meet."""
    if queries.draws is None or keys.draws is None:
        return 1.0
    kept = mix(queries.draws ^ keys.draws) >= jnp.uint32(int(plan.dropout * 2**32))
    return jnp.where(kept, jnp.float32(1 / (1 - plan.dropout)), 0)
