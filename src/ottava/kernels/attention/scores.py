"""What every attention kernel shares: the span of a sequence, the tiles that a band touches, and the scores in one.

Scores are in base 2. The host passes each tensor as a flat tuple of its pointer and strides, which `View` and
`ScoreView` name.
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ottava.common.attention import FAR, HIDING_SCORE, AttentionPlan, Span
from ottava.kernels.attention.dropout import seeds_of
from ottava.kernels.attention.records import Call
from ottava.kernels.runtime.launch import strided

LOG2E = tl.constexpr(math.log2(math.e))
INF = tl.constexpr(math.inf)
FLOOR = tl.constexpr(-1e30)  # the running maximum starts finite, so that a row of -inf gives no NaN
LIFT = tl.constexpr(8)  # FP8 probabilities are scaled by 2^8, to use the range of E4M3
_HIDING = tl.constexpr(HIDING_SCORE * math.log2(math.e))
_COLUMNS = tl.constexpr(len(Span._fields))


def padded(dim: int) -> int:
    """The channels of a tile of heads, padded with zeros. Under Triton 3.6, tiles of 32 by 16 fault on Hopper."""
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

    @property
    def proportional(self) -> bool:
        """Whether a score, bias aside, is its product times the scale."""
        return not (self.plan.softcap or self.alibi)

    @property
    def least_draw(self) -> int:
        """The smallest 32-bit draw that dropout keeps."""
        return int(self.plan.dropout * 2**32)

    @property
    def log2_kept(self) -> float:
        """The logarithm of the share of scores that dropout keeps."""
        return math.log2(1 - self.plan.dropout)


class SequenceSpan(NamedTuple):
    """A row of the table of sequences, in a kernel's registers. Query i sees key j if `lowest <= j - i <= highest`."""

    query_start: tl.tensor  # the token at which its queries are stored
    queries: tl.tensor
    key_start: tl.tensor
    keys: tl.tensor
    diagonal: tl.tensor  # the key that lies level with the first query
    lowest: tl.tensor
    highest: tl.tensor


class View(NamedTuple):
    """Heads `[sequences, tokens, heads, dim]`, or one value for each head, which has no stride of channels."""

    base: tl.tensor
    sequence_stride: tl.tensor
    token_stride: tl.tensor
    head_stride: tl.tensor
    channel_stride: tl.tensor = 0


class Tokens(NamedTuple):
    """Indices into a `View`. Each is a scalar, or has an entry for each row of a tile."""

    sequence: tl.tensor
    token: tl.tensor
    head: tl.tensor


class ScoreView(NamedTuple):
    """A tensor that broadcasts to `[sequences, heads, queries, keys]`."""

    base: tl.tensor
    sequence_stride: tl.tensor
    head_stride: tl.tensor
    query_stride: tl.tensor
    key_stride: tl.tensor


class TermViews(NamedTuple):
    """The terms that have a value for each score. Each is a `ScoreView`, or None."""

    bias: tl.tuple
    hidden: tl.tuple


class HeadTerms(NamedTuple):
    """The terms that follow from a few numbers for each head. One that the call lacks is 0."""

    alibi: tl.tensor  # the slope, in base 2
    seeds: Any  # dropout's `Seeds`


class Pairs(NamedTuple):
    """The indices of a tile's scores, which broadcast to its shape. Tokens count from their sequence's start."""

    sequence: tl.tensor
    head: tl.tensor
    query: tl.tensor
    key: tl.tensor


def spec_of(call: Call) -> Spec:
    q, k, v, plan, sequences, terms, scales = call
    arithmetic = AttentionPlan("", plan.band, plan.scale, plan.softcap, plan.dropout, plan.bias_first)
    fp8, bias, hidden, alibi = [x is not None for x in (scales, terms.bias, terms.hidden, terms.slopes)]
    looks_back = plan.band.behind < FAR or (sequences is not None and sequences.own_bands)
    return Spec(arithmetic, q.shape[-1], v.shape[-1], q.shape[-2] // k.shape[-2], fp8, bias, hidden, alibi, looks_back)


def strided_scales(call: Call) -> Any:
    """The kernel argument for the scales of FP8 queries, keys and values, or None."""
    return call.scales and tuple(map(strided, call.scale_views()))


def strided_pages(call: Call) -> Any:
    """The kernel argument for a cache's table of pages, with its stride and the size of a page; or None."""
    pages = call.pages
    return None if pages is None else (pages, pages.stride(0), call.k.shape[1])


def broadcast(x: Tensor | None) -> Any:
    """Like `strided`, with a stride of 0 along each dimension of 1."""
    return None if x is None else (x, *(stride * (size > 1) for size, stride in zip(x.shape, x.stride())))


def strided_terms(call: Call) -> tuple[Any, ...]:
    """The portable kernels' arguments `bias`, `hidden` and `by_head`."""
    return broadcast(call.terms.bias), broadcast(call.terms.hidden), strided_head_terms(call)


def strided_head_terms(call: Call) -> Any:
    """The kernel argument for `head_terms`: ALiBi's slopes and then dropout's seed, each if there is one; or None."""
    _, _, slopes, seed = call.terms
    if slopes is None and seed is None:
        return None
    return tuple([broadcast(x) for x in (slopes, seed) if x is not None])


@triton.jit
def span_of(table: tl.tensor, n: tl.tensor, queries: tl.tensor, keys: tl.tensor, SPEC: tl.constexpr) -> SequenceSpan:
    """The span of sequence `n`. Without a table, every sequence has `queries` and `keys` tokens."""
    if table is None:
        zero = queries * 0
        diagonal = keys - queries if SPEC.plan.band.bottom_right else zero
        lowest, highest = diagonal - SPEC.plan.band.behind, diagonal + SPEC.plan.band.ahead
        return SequenceSpan(zero, queries, zero, keys, diagonal, lowest, highest)
    else:
        row = table + n * _COLUMNS  # in the order of `Span`
        diagonal = tl.load(row + 4)
        lowest, highest = diagonal - tl.load(row + 5), diagonal + tl.load(row + 6)
        query_start, queries, key_start, keys = tl.load(row), tl.load(row + 1), tl.load(row + 2), tl.load(row + 3)
        return SequenceSpan(query_start, queries, key_start, keys, diagonal, lowest, highest)


@triton.jit
def keys_seen(span: SequenceSpan, first: tl.tensor, COUNT: tl.constexpr) -> tuple:
    """The start and end of the keys that `COUNT` queries from `first` on see. None are seen past the last query."""
    end = tl.minimum(tl.minimum(first + COUNT, span.queries) + span.highest, span.keys)
    return tl.maximum(first + span.lowest, 0), tl.where(first < span.queries, end, 0)


@triton.jit
def queries_seeing(span: SequenceSpan, first: tl.tensor, COUNT: tl.constexpr) -> tuple:
    """The start and end of the queries that see any of `COUNT` keys from `first` on."""
    end = tl.minimum(tl.minimum(first + COUNT, span.keys) - span.lowest, span.queries)
    return tl.maximum(first - span.highest, 0), tl.where(first < span.keys, end, 0)


@triton.jit
def on_edge(
    span: SequenceSpan, query: tl.tensor, QUERIES: tl.constexpr, key: tl.tensor, KEYS: tl.constexpr
) -> tl.tensor:
    """Whether the tile of scores that starts at `query` and `key` has any outside the band or past the last key."""
    return (key + KEYS - 1 > tl.minimum(query + span.highest, span.keys - 1)) | (
        key < query + QUERIES - 1 + span.lowest
    )


@triton.jit
def pointers(x: tl.tuple, n: tl.tensor, token: tl.tensor, head: tl.tensor) -> tl.tensor:
    """Pointers to the first channel of heads in sequence `n` of a `View`."""
    view = View(*x)
    start = view.base + n.to(tl.int64) * view.sequence_stride + head.to(tl.int64) * view.head_stride
    return start + token.to(tl.int64) * view.token_stride


@triton.jit
def in_cache(pages: tl.tuple, n: tl.tensor, j: tl.tensor, real: tl.tensor) -> tuple:
    """The pages that hold keys `j` of sequence `n`, and their places in those."""
    table, sequence_stride, page_size = pages
    return tl.load(table + n * sequence_stride + j // page_size, real, other=0), j % page_size


@triton.jit
def _channels(x: tl.tuple, at: Tokens, real: tl.tensor, DIM: tl.constexpr, WIDTH: tl.constexpr) -> tuple:
    """Pointers `[rows, WIDTH]` to the channels of heads, and the mask of those that exist."""
    rows = pointers(x, at.sequence, at.token, at.head)
    channel, mask = tl.arange(0, WIDTH)[None, :], real[:, None]
    if DIM < WIDTH:
        mask &= channel < DIM
    return rows[:, None] + channel.to(tl.int64) * View(*x).channel_stride, mask


@triton.jit
def load_heads(x: tl.tuple, at: Tokens, real: tl.tensor, DIM: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """A tile `[rows, WIDTH]` of heads, with zeros past `DIM` channels and in the rows that are not `real`."""
    where, mask = _channels(x, at, real, DIM, WIDTH)
    return tl.load(where, mask, other=0.0)


@triton.jit
def store_heads(x: tl.tuple, at: Tokens, real: tl.tensor, DIM: tl.constexpr, value: tl.tensor) -> None:
    """Store the first `DIM` channels of the `real` rows of a tile."""
    where, mask = _channels(x, at, real, DIM, value.shape[1])
    tl.store(where, value.to(View(*x).base.dtype.element_ty), mask)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor = None) -> tl.tensor:
    """`a @ b + acc` in FP32, at the full precision of the operands."""
    if a.dtype.is_fp8():  # promote the tensor cores' short sums after each tile
        return tl.dot(a, b, acc, max_num_imprecise_acc=a.shape[1])
    else:
        return tl.dot(a, b, acc, input_precision="tf32x3" if a.dtype == tl.float32 else None)


@triton.jit
def score_pointers(x: tl.tuple, at: Pairs) -> tl.tensor:
    """Pointers to a tile of a `ScoreView`."""
    view = ScoreView(*x)
    start = view.base + at.sequence.to(tl.int64) * view.sequence_stride + at.head.to(tl.int64) * view.head_stride
    return start + at.query.to(tl.int64) * view.query_stride + at.key.to(tl.int64) * view.key_stride


@triton.jit
def head_terms(by_head: tl.tuple, n: tl.tensor, head: tl.tensor, SPEC: tl.constexpr) -> HeadTerms:
    """Load the terms of a head in sequence `n`, from the result of `strided_head_terms`."""
    alibi, seeds = 0.0, 0
    if SPEC.alibi:
        slopes, sequence_stride, head_stride = by_head[0]
        alibi = tl.load(slopes + n * sequence_stride + head * head_stride) * LOG2E
    if SPEC.plan.dropout > 0:
        seeds = seeds_of(by_head[-1], n, head)
    return HeadTerms(alibi, seeds)


@triton.jit
def _reciprocal(x: tl.tensor) -> tl.tensor:
    return 1 / x


@triton.jit
def capped(products: tl.tensor, SPEC: tl.constexpr, reciprocal: tl.constexpr) -> tl.tensor:
    """Scores from products of queries and keys, by the scale and any softcap. `reciprocal` gets numbers from 1 up."""
    if SPEC.plan.softcap > 0:
        CAP: tl.constexpr = SPEC.plan.softcap * LOG2E
        growth = tl.exp2(products * (2 * LOG2E * SPEC.plan.scale / SPEC.plan.softcap))
        return CAP - 2 * CAP * reciprocal(growth + 1)  # CAP * tanh
    else:
        return products * (SPEC.plan.scale * LOG2E)


@triton.jit
def cap_slope(z: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """The softcap's derivative, from the scores that `capped` gave. It is 0 at -inf, so they may be masked first."""
    if SPEC.plan.softcap > 0:
        tanh = z * (1 / (SPEC.plan.softcap * LOG2E))
        return tl.maximum(1 - tanh * tanh, 0.0)
    else:
        return 1.0


@triton.jit
def with_alibi(z: tl.tensor, own: HeadTerms, level: tl.tensor, j: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """The scores `z` of keys `j`, less any ALiBi penalty for their distance from the keys `level` with the queries."""
    if SPEC.alibi:
        z -= own.alibi * tl.abs((level - j).to(tl.float32))
    return z


@triton.jit
def scores(
    products: tl.tensor,
    at: Pairs,
    span: SequenceSpan,
    terms: TermViews,
    own: HeadTerms,
    edge: tl.tensor,
    SPEC: tl.constexpr,
) -> tuple:
    """A tile of scores from its products of queries and keys, -inf where hidden, and the derivative of their cap."""
    i, j = at.query, at.key
    inside = (i < span.queries) & (j < span.keys)
    if SPEC.bias:
        bias = tl.load(score_pointers(terms.bias, at), inside, other=0.0).to(tl.float32)
        if SPEC.plan.bias_first:
            products += bias
    z = capped(products, SPEC, _reciprocal)
    slope = cap_slope(z, SPEC)
    if SPEC.bias and not SPEC.plan.bias_first:
        z += bias * LOG2E
    z = with_alibi(z, own, i + span.diagonal, j, SPEC)
    if SPEC.bias:
        z = tl.where(z <= _HIDING, -INF, z)
    if SPEC.hidden:
        z = tl.where(tl.load(score_pointers(terms.hidden, at), inside, other=1) != 0, -INF, z)
    if edge:
        z = tl.where((j >= i + span.lowest) & (j <= tl.minimum(i + span.highest, span.keys - 1)), z, -INF)
    return z, slope
