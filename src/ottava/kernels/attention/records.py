"""What attention's backends take and return.

Callers hold heads in the plan's layout. Kernels see them all as `[sequences, tokens, heads, dim]`: packed sequences
share one row of tokens, at a stride of 0, and a table says where each starts.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ottava.common.attention import AttentionPlan
from ottava.common.formats import Element

DECODE = 16  # queries in a sequence, up to which the keys are split
MANY_KEYS = 1024  # past which Hopper's backward pass sums dQ in another way, for heads of up to 128
SMALLEST_SCALE = 2.0**-50  # the product of two scales must not underflow
BAD_LENGTHS = "cu_seqlens must ascend, and each sequence must fit max_seqlen, its padded slot and the tensor"


class Side(NamedTuple):
    """The queries' or the keys' half of a table."""

    bounds: Tensor  # prefix sums of the true lengths
    offsets: Tensor | None  # where each packed sequence starts, and the last one's slot ends
    longest: int
    capacity: int  # tokens in the tensor


class Sequences(NamedTuple):
    """Sequences of their own lengths. Tokens outside them are never read, and their results are zero."""

    table: Tensor  # int32, a `Span` in each row; on each side the sequences ascend and do not overlap
    longest_queries: int
    longest_keys: int
    square: bool = False  # each has as many keys as queries
    own_bands: bool = False  # the table's diagonals and bands do not follow from the plan's band, which holds them
    pages: Tensor | None = None  # `[sequences, pages]`: keys and values are `[pages, page size, heads, dim]`


class Terms(NamedTuple):
    """What else enters the scores. The first two broadcast to `[sequences, heads, queries, keys]`."""

    bias: Tensor | None = None
    hidden: Tensor | None = None
    slopes: Tensor | None = None  # of ALiBi, `[sequences or 1, heads]`
    seed: Tensor | None = None  # of dropout, two int32


class Scales(NamedTuple):
    """FP8 heads are `code * scale`, with a power of two for each. Those of keys and values are even over a sequence."""

    q: Tensor
    k: Tensor
    v: Tensor
    dtype: torch.dtype  # what the codes stand for


def headroom(element: Element) -> float:
    """The scale of a head whose largest magnitude lies in [1, 2): it maps below the format's last power of two."""
    return 2.0 ** (1 - int(math.log2(element.max)))


class Call(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    plan: AttentionPlan
    sequences: Sequences | None = None
    terms: Terms = Terms()
    scales: Scales | None = None

    @property
    def dtype(self) -> torch.dtype:
        """That of the heads, or if they are FP8 codes, of what they stand for."""
        return self.q.dtype if self.scales is None else self.scales.dtype

    @property
    def table(self) -> Tensor | None:
        return None if self.sequences is None else self.sequences.table

    @property
    def pages(self) -> Tensor | None:
        return None if self.sequences is None else self.sequences.pages

    @property
    def longest(self) -> tuple[int, int]:
        """Bounds on the queries and the keys of a sequence."""
        if self.sequences is not None:
            return self.sequences.longest_queries, self.sequences.longest_keys
        axis = self.plan.layout.index("s")
        return self.q.shape[axis], self.k.shape[axis]

    @property
    def sees_many_keys(self) -> bool:
        """Whether a sequence may have over `MANY_KEYS` keys, and the band's two ends lie further apart than that."""
        return min(self.longest[1], self.plan.band.behind + self.plan.band.ahead) > MANY_KEYS

    @property
    def has_idle_tokens(self) -> bool:
        """Whether some query may see no key, or some key no query. Kernels need not write their results."""
        queries, keys = self.longest
        return self.sequences is not None or (queries != keys and (self.plan.band.bounded or 0 in (queries, keys)))

    def by_sequence(self, x: Tensor) -> Tensor:
        """A tensor in the plan's layout, with sequences first and tokens second."""
        if self.sequences is not None and self.plan.layout == "thd":
            return x.expand(self.sequences.table.shape[0], *x.shape)
        return x.transpose(0, 1) if self.plan.layout == "sbhd" else x

    def heads(self) -> tuple[Tensor, Tensor, Tensor]:
        """q, k and v by sequence; or the last two by page, if they are a cache."""
        if self.pages is not None:
            return self.by_sequence(self.q), self.k, self.v
        return self.by_sequence(self.q), self.by_sequence(self.k), self.by_sequence(self.v)

    def scale_views(self) -> tuple[Tensor, Tensor, Tensor]:
        """The scales of FP8 heads, which lie like `heads`."""
        assert self.scales is not None
        q, k, v, _ = self.scales
        if self.pages is not None:
            return self.by_sequence(q), k, v
        return self.by_sequence(q), self.by_sequence(k), self.by_sequence(v)

    def in_layout(self, statistic: Tensor) -> Tensor:
        """A `[batch, heads, tokens]` statistic, with its dimensions in the order of the plan's layout."""
        if self.plan.layout == "thd":
            return statistic[0].T
        return statistic.transpose(1, 2) if self.plan.layout == "bshd" else statistic.permute(2, 0, 1)

    def rows(self, statistic: Tensor) -> Tensor:
        """The same as `[sequences, tokens, heads]`."""
        return self.by_sequence(self.in_layout(statistic))


class Result(NamedTuple):
    """A query that sees no key has an output of 0 and statistics of -inf."""

    out: Tensor  # contiguous, in the plan's layout
    lse: Tensor  # the natural log-sum-exp of each query's scores, FP32 `[batch, heads, tokens]`; a packed batch is 1
    peaks: Tensor | None = None  # their maximum, likewise, if the plan asks for `max_logit`


class Grads(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None = None  # FP32


def empty_result(call: Call, blank: bool = False) -> Result:
    """With `blank`, the result of queries that see nothing."""
    q, layout = call.q, call.plan.layout
    shape = (1 if layout == "thd" else q.shape[layout.index("b")]), q.shape[-2], q.shape[int(layout == "bshd")]
    out = q.new_empty(*q.shape[:-1], call.v.shape[-1], dtype=call.dtype)
    lse = q.new_empty(shape, dtype=torch.float32)
    if blank:
        out.zero_()
        lse.fill_(-torch.inf)
    return Result(out, lse, lse.clone() if call.plan.max_logit else None)


def empty_grads(call: Call, for_bias: bool, blank: bool = False) -> Grads:
    new: Any = Tensor.new_zeros if blank else Tensor.new_empty
    bias = call.terms.bias
    summed = bias.new_zeros(bias.shape, dtype=torch.float32) if bias is not None and for_bias else None
    dq, dk, dv = [new(x, x.shape, dtype=call.dtype) for x in (call.q, call.k, call.v)]
    return Grads(dq, dk, dv, summed)
