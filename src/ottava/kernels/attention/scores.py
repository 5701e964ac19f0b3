"""What every attention kernel shares: the span of a sequence, the tiles that a band touches, and the scores in one.

Scores are in base 2. A span is the tuple `(query_start, queries, key_start, keys, diagonal, lowest, highest)`, in
which query i sees key j if `lowest <= j - i <= highest`.
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ottava.common.attention import FAR, HIDING_SCORE, AttentionPlan, Span
from ottava.kernels.attention.records import Call

LOG2E = tl.constexpr(math.log2(math.e))
INF = tl.constexpr(math.inf)
FLOOR = tl.constexpr(-1e30)  # the running maximum starts finite, so that a row of -inf gives no NaN
LIFT = tl.constexpr(8)  # FP8 probabilities are scaled by 2^8, to use the range of E4M3
_HIDING = tl.constexpr(HIDING_SCORE * math.log2(math.e))
_COLUMNS = tl.constexpr(len(Span._fields))


def padded(dim: int) -> int:
    """Narrower heads are filled up with zeros as they load. Under Triton 3.6, tiles of 32 by 16 faulted on Hopper."""
    return max(64, 1 << (dim - 1).bit_length())


class Spec(NamedTuple):
    """The compile-time half of a call."""

    plan: AttentionPlan
    dim: int
    value_dim: int
    group: int  # query heads for each key head
    fp8: bool
    bias: bool
    hidden: bool
    alibi: bool
    looks_back: bool  # a band may end behind the query

    @property
    def width(self) -> int:
        return padded(self.dim)

    @property
    def value_width(self) -> int:
        return padded(self.value_dim)


def spec_of(call: Call) -> Spec:
    q, k, v, plan, sequences, terms, scales = call
    arithmetic = AttentionPlan("", plan.band, plan.scale, plan.softcap, plan.dropout, plan.bias_first)
    fp8, bias, hidden, alibi = [x is not None for x in (scales, *terms[:3])]
    looks_back = plan.band.behind < FAR or (sequences is not None and sequences.own_bands)
    return Spec(arithmetic, q.shape[-1], v.shape[-1], q.shape[-2] // k.shape[-2], fp8, bias, hidden, alibi, looks_back)


def broadcast(x: Tensor | None) -> Any:
    """Like `strided`, with a stride of 0 along each dimension of 1."""
    return None if x is None else (x, *(stride * (size > 1) for size, stride in zip(x.shape, x.stride())))


@triton.jit
def span_of(table: tl.tensor, n: tl.tensor, queries: tl.tensor, keys: tl.tensor, SPEC: tl.constexpr) -> tuple:
    if table is None:
        zero = queries * 0
        diagonal = keys - queries if SPEC.plan.band.bottom_right else zero
        span = zero, queries, zero, keys, diagonal, diagonal - SPEC.plan.band.behind, diagonal + SPEC.plan.band.ahead
    else:
        row = table + n * _COLUMNS
        diagonal = tl.load(row + 4)
        lowest, highest = diagonal - tl.load(row + 5), diagonal + tl.load(row + 6)
        span = tl.load(row), tl.load(row + 1), tl.load(row + 2), tl.load(row + 3), diagonal, lowest, highest
    return span


@triton.jit
def keys_seen(span: tl.tuple, first: tl.tensor, COUNT: tl.constexpr) -> tuple:
    """The range of keys that COUNT queries see, from `first` on. It is empty if the sequence has ended."""
    end = tl.minimum(tl.minimum(first + COUNT, span[1]) + span[6], span[3])
    return tl.maximum(first + span[5], 0), tl.where(first < span[1], end, 0)


@triton.jit
def queries_seeing(span: tl.tuple, first: tl.tensor, COUNT: tl.constexpr) -> tuple:
    """The same for keys."""
    end = tl.minimum(tl.minimum(first + COUNT, span[3]) - span[5], span[1])
    return tl.maximum(first - span[6], 0), tl.where(first < span[3], end, 0)


@triton.jit
def on_edge(span: tl.tuple, query: tl.tensor, QUERIES: tl.constexpr, key: tl.tensor, KEYS: tl.constexpr) -> tl.tensor:
    """Whether a tile has scores to hide."""
    return (key + KEYS - 1 > tl.minimum(query + span[6], span[3] - 1)) | (key < query + QUERIES - 1 + span[5])


@triton.jit
def pointers(x: tl.tuple, n: tl.tensor, token: tl.tensor, head: tl.tensor) -> tl.tensor:
    return x[0] + n.to(tl.int64) * x[1] + head.to(tl.int64) * x[3] + token.to(tl.int64) * x[2]


@triton.jit
def _channels(x: tl.tuple, rows: tl.tensor, real: tl.tensor, DIM: tl.constexpr, WIDTH: tl.constexpr) -> tuple:
    channel, mask = tl.arange(0, WIDTH)[None, :], real[:, None]
    if DIM < WIDTH:
        mask &= channel < DIM
    return rows[:, None] + channel.to(tl.int64) * x[4], mask


@triton.jit
def load_heads(x: tl.tuple, at: tl.tuple, real: tl.tensor, DIM: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """The heads at `(n, token, head)`, with zeros for those that are not real."""
    where, mask = _channels(x, pointers(x, at[0], at[1], at[2]), real, DIM, WIDTH)
    return tl.load(where, mask, other=0.0)


@triton.jit
def store_heads(x: tl.tuple, at: tl.tuple, real: tl.tensor, DIM: tl.constexpr, value: tl.tensor) -> None:
    where, mask = _channels(x, pointers(x, at[0], at[1], at[2]), real, DIM, value.shape[1])
    tl.store(where, value.to(x[0].dtype.element_ty), mask)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor = None) -> tl.tensor:
    if a.dtype.is_fp8():  # promote the tensor cores' short sums after each tile
        return tl.dot(a, b, acc, max_num_imprecise_acc=a.shape[1])
    else:
        return tl.dot(a, b, acc, input_precision="tf32x3" if a.dtype == tl.float32 else None)


@triton.jit
def score_pointers(x: tl.tuple, at: tl.tuple) -> tl.tensor:
    n, head, i, j = at
    return x[0] + n.to(tl.int64) * x[1] + head.to(tl.int64) * x[2] + i.to(tl.int64) * x[3] + j.to(tl.int64) * x[4]


@triton.jit
def scores(
    products: tl.tensor, at: tl.tuple, span: tl.tuple, terms: tl.tuple, edge: tl.tensor, SPEC: tl.constexpr
) -> tuple:
    """The scores at `(n, head, i, j)`, which broadcast to the tile, and the derivative of their cap."""
    n, head, i, j = at
    inside = (i < span[1]) & (j < span[3])
    if SPEC.bias:
        bias = tl.load(score_pointers(terms[0], at), inside, other=0.0).to(tl.float32)
        if SPEC.plan.bias_first:
            products += bias
    if SPEC.plan.softcap > 0:
        tanh = 1 - 2 / (tl.exp2(products * (2 * LOG2E * SPEC.plan.scale / SPEC.plan.softcap)) + 1)
        z, slope = tanh * (SPEC.plan.softcap * LOG2E), 1 - tanh * tanh
    else:
        z, slope = products * (SPEC.plan.scale * LOG2E), 1.0
    if SPEC.bias and not SPEC.plan.bias_first:
        z += bias * LOG2E
    if SPEC.alibi:
        z -= tl.load(terms[2][0] + n * terms[2][1] + head * terms[2][2]) * LOG2E * tl.abs(i + span[4] - j)
    if SPEC.bias:
        z = tl.where(z <= _HIDING, -INF, z)
    if SPEC.hidden:
        z = tl.where(tl.load(score_pointers(terms[1], at), inside, other=1) != 0, -INF, z)
    if edge:
        z = tl.where((j >= i + span[5]) & (j <= tl.minimum(i + span[6], span[3] - 1)), z, -INF)
    return z, slope


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = x.to(tl.uint32)
    x = (x ^ (x >> 16)) * 0x21F0AAAD
    x = (x ^ (x >> 15)) * 0x735A2D97
    return x ^ (x >> 15)


@triton.jit
def dropped(x: tl.tensor, at: tl.tuple, terms: tl.tuple, SPEC: tl.constexpr) -> tl.tensor:
    """`x` after dropout, but not yet rescaled. The draw is a hash of the position, which the reference repeats."""
    if SPEC.plan.dropout > 0:
        n, head, i, j = at
        stream = _mix(_mix(tl.load(terms[3][0]) ^ n) + head.to(tl.uint32))
        draw = _mix(_mix(stream + i.to(tl.uint32)) ^ _mix(tl.load(terms[3][0] + 1) ^ j))
        x = tl.where((draw >> 8).to(tl.int32) >= SPEC.plan.dropout * 2**24 // 1, x, 0.0)
    return x
