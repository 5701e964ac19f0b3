"""`NO_LOAD_BALANCE`: each rank holds one contiguous piece of the packed batch, wherever its sequences start and end.

That takes one call of the core, on this rank's queries and the gathered keys. Under a causal mask, a rank has the more
work the later its tokens come in their sequences.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ottava.common.attention import Span
from ottava.kernels.attention.records import Call, Sequences
from ottava.pytorch.attention import core, rope
from ottava.pytorch.attention.context_parallel.heads import Attended
from ottava.pytorch.attention.context_parallel.shard import reseeded
from ottava.pytorch.parallel import collectives
from ottava.pytorch.parallel.collectives import Ranks, Transposed


def run(call: Call, ranks: Ranks, sinks: Tensor | None) -> Attended:
    """`call` has this rank's packed tokens, and the table of whole sequences."""
    assert call.sequences is not None
    gather, scatter = (functools.partial(function, ranks) for function in (_gathered, _summed_share))
    keys_and_values = Transposed.apply(torch.cat((call.k, call.v), -1), gather, scatter)
    k, v = keys_and_values.split((call.k.shape[-1], call.v.shape[-1]), -1)
    terms = call.terms._replace(seed=reseeded(call.terms.seed, ranks.rank))
    sequences = _own_sequences(call.sequences, len(call.q), ranks.rank)
    result = core.run(Call(call.q, k, v, call.plan, sequences, terms), sinks)
    out, largest = result if isinstance(result, tuple) else (result, None)
    largest = None if largest is None else collectives.all_reduce(largest, ranks, "max")()
    return out.unflatten(-1, (-1, v.shape[-1])), largest


def _gathered(ranks: Ranks, x: Tensor) -> Tensor:
    return collectives.all_gather(x, ranks)()


def _summed_share(ranks: Ranks, grad: Tensor) -> Tensor:
    return collectives.reduce_scatter(grad.float(), ranks)().to(grad.dtype)


def _within(starts: Tensor, ends: Tensor, tokens: int, rank: int) -> tuple[Tensor, Tensor, Tensor]:
    """For runs of the whole batch: where each starts in this rank's `tokens`, how many it has there, and before."""
    first = rank * tokens
    own_starts, own_ends = ((bound - first).clamp(0, tokens) for bound in (starts, ends))
    return own_starts, own_ends - own_starts, (first - starts).clamp_min(0)


def _own_sequences(whole: Sequences, tokens: int, rank: int) -> Sequences:
    """Each sequence with this rank's queries alone, and all its keys. One that has no queries here has no keys."""
    span: Any = Span(*whole.table.T)  # each field is a column
    starts, queries, earlier = _within(span.query_start, span.query_start + span.queries, tokens, rank)
    keys, diagonal = span.keys * (queries > 0), (span.diagonal + earlier) * (queries > 0)
    table = torch.stack((starts, queries, span.key_start, keys, diagonal, span.behind, span.ahead), 1)
    return Sequences(table, min(whole.longest_queries, tokens), whole.longest_keys, own_bands=True)


def place(whole: rope.Place, tokens: int) -> rope.Place:
    """What gives this rank's `tokens` their positions in their sequences, for RoPE."""
    if whole.offsets is None:
        raise ValueError("NO_LOAD_BALANCE shares packed sequences; pass cu_seqlens_q, with qkv_format='thd'")
    starts = whole.offsets[:-1]
    ends = whole.offsets[1:] if whole.bounds is None else starts + whole.bounds.diff()
    _, lengths, earlier = _within(starts, ends, tokens, whole.cp_rank)
    offsets = (whole.offsets - whole.cp_rank * tokens).clamp(0, tokens)
    return rope.Place(earlier * (lengths > 0), offsets, bounds=F.pad(lengths.cumsum(0), (1, 0)))
