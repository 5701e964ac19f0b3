"""Attention's dropout, as every kernel draws it. The reference repeats the draws.

Each query and each key gets an odd 32-bit hash of its position. A score's draw is the low half of their product, and it
is dropped if that is below `rate * 2^32`. So a score costs one multiplication and one comparison, and its draw does not
depend on which thread holds it, on where a tile starts, or on whether rows are queries or keys.
"""

from typing import NamedTuple

import triton
import triton.language as tl


class Seeds(NamedTuple):
    """What the hashes of one head start from, as uint32."""

    queries: tl.tensor
    keys: tl.tensor


@triton.jit
def _hashed(seed: tl.tensor, index: tl.tensor) -> tl.tensor:
    """An odd hash of each index: a Weyl sequence, squared and folded. That is three instructions."""
    x = (seed + index.to(tl.uint32) * 0x9E3779B9).to(tl.uint64)
    square = x * x
    return (square ^ square >> 32).to(tl.uint32) | 1


@triton.jit
def seeds_of(seed: tl.tuple, n: tl.tensor, head: tl.tensor) -> Seeds:
    """The seeds of a head in sequence `n`. `seed` has the pointer to the call's two words, and their stride."""
    words, _stride = seed
    first, second = tl.load(words).to(tl.uint32), tl.load(words + 1).to(tl.uint32)
    return Seeds(_hashed(_hashed(first, n), head), _hashed(second, n))


@triton.jit
def draws(seeds: Seeds, i: tl.tensor, j: tl.tensor) -> tl.tensor:
    """The uint32 draws of the scores of queries `i` and keys `j`."""
    return _hashed(seeds.queries, i) * _hashed(seeds.keys, j)


@triton.jit
def where_kept(x: tl.tensor, drawn: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """`x`, with zeros at the draws that dropout takes."""
    return tl.where(drawn >= SPEC.least_draw, x, 0.0)


@triton.jit
def dropped(x: tl.tensor, seeds: Seeds, i: tl.tensor, j: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """`x` with zeros where dropout takes the score of query `i` and key `j`. The rest is not rescaled."""
    if SPEC.plan.dropout > 0:
        x = where_kept(x, draws(seeds, i, j), SPEC)
    return x


@triton.jit
def rescaled_lse(lse: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """Log-sum-exps in base 2, lowered so that backward's probabilities hold the factor `1 / (1 - rate)` at no cost."""
    if SPEC.plan.dropout > 0:
        lse += SPEC.log2_kept
    return lse


@triton.jit
def rescaled_delta(delta: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """`sum(out * grad)` of each query, as it goes with those probabilities."""
    if SPEC.plan.dropout > 0:
        delta *= 1 - SPEC.plan.dropout
    return delta


@triton.jit
def score_grads(p: tl.tensor, kept: tl.tensor, dp: tl.tensor, delta: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """The gradient of the scores. `p` and `delta` are rescaled as above, and `kept` is `p` after dropout."""
    if SPEC.plan.dropout > 0:
        return kept * dp - p * delta
    else:
        return p * (dp - delta)


@triton.jit
def as_signed(p: tl.tensor, kept: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """`p` and `kept` in one tile, which is negative where they differ."""
    if SPEC.plan.dropout > 0:
        p = 2 * kept - p
    return p


@triton.jit
def signed_grads(signed: tl.tensor, excess: tl.tensor, delta: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """`score_grads`, from the result of `as_signed` and `excess = dp - delta`."""
    if SPEC.plan.dropout > 0:
        excess = tl.where(signed > 0, excess, delta)
    return excess * signed
