"""What `attention_mask` hides, and how a call is made to obey it. True hides.

Only the device knows where a mask's padding lies, and the fastest kernels take lengths but no mask. So where scores
depend on the order of the tokens alone, the real ones move to the front. Elsewhere the mask is a term of the scores.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ottava.kernels.attention.records import Call, Side
from ottava.pytorch.attention.arguments import broadcastable
from ottava.pytorch.attention.context_parallel.context import Context
from ottava.pytorch.attention.inference import InferenceParams
from ottava.pytorch.attention.sequences import checked_bounds, tabulate
from ottava.pytorch.parallel.tokens import positions
from ottava.pytorch.runtime import internals

Mask = Tensor | tuple[Tensor, Tensor] | None


class Bounds(NamedTuple):
    """`cu_seqlens_q` and `cu_seqlens_kv`."""

    queries: Tensor | None
    keys: Tensor | None


class Masks(NamedTuple):
    """`attention_mask`, by what it hides. Padding is `[batch, 1, 1, tokens]`, over whole sequences."""

    queries: Tensor | None = None
    keys: Tensor | None = None
    scores: Tensor | None = None  # a full mask


class Masked(NamedTuple):
    """A call with its table of sequences, and what that leaves to do."""

    call: Call
    hidden: Tensor | None = None  # a term of the scores
    finish: Callable[[Tensor], Tensor] | None = None  # from the call's output to the layer's


def is_full(mask: Mask) -> bool:
    """Whether `mask` hides single scores, and is not one or two padding masks of `[batch, 1, 1, tokens]`."""
    if mask is None or isinstance(mask, (tuple, list)):
        return False
    return not (isinstance(mask, Tensor) and mask.ndim == 4 and mask.shape[1] == 1 and mask.shape[2] == 1)


def check_rank(mask: Mask) -> None:
    """Refuse a mask that is not 4-D: broadcasting would read its batch as queries or as heads."""
    if isinstance(mask, Tensor) and mask.ndim != 4:
        raise ValueError(
            f"attention_mask has shape {tuple(mask.shape)}; pass four dimensions: (batch, 1, 1, tokens) for padding, "
            "or (batch or 1, heads or 1, queries, keys)"
        )


def split(mask: Any, *, of_queries: bool, of_keys: bool) -> Masks:
    """`attention_mask` by what it hides. The flags say which sides a single padding mask belongs to."""
    if is_full(mask):
        return Masks(scores=mask)
    if not isinstance(mask, (tuple, list)):
        return Masks(mask if of_queries else None, mask if of_keys else None)
    if len(mask) != 2:
        raise ValueError(f"attention_mask has {len(mask)} entries; pass one mask, or the queries' and the keys'")
    return Masks(*mask)


def dense(call: Call, masks: Masks, bounds: Bounds | None, positional: bool, context: Context | None) -> Masked:
    """Make a `bshd` or `sbhd` call obey `masks`, in the cheapest way that is exact.

    Only padding types have `bounds`. `positional` says that a bias depends on where the tokens lie.
    """
    band, layout, ranks = call.plan.band, call.plan.layout, 1 if context is None else context.size
    batch, axis = call.q.shape[layout.index("b")], layout.index("s")
    cu_q, cu_kv = bounds or (None, None)
    queries = keys = _side("q", call.q, (batch, call.q.shape[axis] * ranks), masks.queries, cu_q)
    if masks.queries is not masks.keys or cu_q is not cu_kv or call.q.shape[axis] != call.k.shape[axis]:
        keys = _side("kv", call.q, (batch, call.k.shape[axis] * ranks), masks.keys, cu_kv)

    if queries.padding is None and keys.padding is None:
        return Masked(call if cu_q is None and cu_kv is None else _with_lengths(call, queries, keys), masks.scores)
    movable = not positional and context is None and (not band.bounded or queries is keys)
    if movable and not band.windowed:
        return _compacted(call, queries, keys)
    if bounds is None:
        return _in_place(call, queries.padding, keys.padding, context)
    # A padding type aligns its band by the real tokens, and keeps to the kernels that take lengths.
    if positional and context is None:
        trimmed = _with_lengths(call, _to_last_real(queries), _to_last_real(keys))
        return _in_place(trimmed, queries.padding, keys.padding, None)
    if movable:  # a window spans the same tokens if padding lies only around them
        _check_one_run(queries.padding, from_start=False)
        return _compacted(call, queries, keys)
    for side in (queries,) if queries is keys else (queries, keys):
        _check_one_run(side.padding, from_start=True)
    return Masked(_with_lengths(call, queries, keys))


class _Tokens(NamedTuple):
    """The queries or the keys of a dense call: how many are real, and which."""

    lengths: Side
    padding: Tensor | None  # `[batch, tokens]`, if a mask was given


def _side(name: str, like: Tensor, shape: tuple[int, int], mask: Tensor | None, bounds: Tensor | None) -> _Tokens:
    (batch, tokens), padding = shape, None
    if bounds is not None:
        bounds = checked_bounds(f"cu_seqlens_{name}", bounds, like, batch)
    if mask is not None:
        padding = broadcastable("attention_mask", mask, (batch, 1, 1, tokens), like, boolean=True)[:, 0, 0]
        padding = padding.expand(shape) if bounds is None else padding | ~_within(bounds, tokens)
        bounds = F.pad((~padding).sum(1).cumsum(0), (1, 0))
    elif bounds is None:
        bounds = torch.arange(batch + 1, device=like.device) * tokens
    return _Tokens(Side(bounds, None, tokens, tokens), padding)


def _within(bounds: Tensor, tokens: int) -> Tensor:
    """`[sequences, tokens]`: the places that each sequence's length covers."""
    return torch.arange(tokens, device=bounds.device) < bounds.diff()[:, None]


def _with_lengths(call: Call, queries: _Tokens, keys: _Tokens) -> Call:
    return Call(call.q, call.k, call.v, call.plan, tabulate(queries.lengths, keys.lengths, call.plan.band))


def _to_last_real(side: _Tokens) -> _Tokens:
    """`side` with lengths that reach to the last real token, and so leave out only the padding at the end."""
    if side.padding is None:
        return side
    lengths = ((~side.padding).flip(1).cumsum(1) > 0).sum(1)
    return _Tokens(side.lengths._replace(bounds=F.pad(lengths.cumsum(0), (1, 0))), side.padding)


def _check_one_run(padding: Tensor | None, from_start: bool) -> None:
    """Assert that the real tokens of each sequence are adjacent, and with `from_start` that they come first."""
    if padding is not None:
        starts = F.pad(padding, (1, 0), value=not from_start)[:, :-1] & ~padding
        message = "attention_mask has padding before a real token; for this call, use a mask type without 'padding'"
        internals.assert_on_device((starts.sum(1) <= int(not from_start)).all(), message)


class _Permute(torch.autograd.Function):
    """`rows[order]`. Autograd's own gradient of `index_select` would add atomically."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        return rows.index_select(0, order)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad.index_select(0, *ctx.saved_tensors), None, None


@torch.compiler.allow_in_graph
def _permuted(x: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
    return _Permute.apply(x.flatten(0, 1), order, inverse).view(x.shape)


def _real_first(padding: Tensor, layout: str) -> tuple[Tensor, Tensor]:
    """The order of the flattened tokens that puts each sequence's padding last, and its inverse."""
    rows = torch.arange(padding.numel(), device=padding.device)
    padding = padding if layout == "bshd" else padding.T
    axis = layout.index("s")
    order = rows.view(padding.shape).gather(axis, padding.byte().argsort(dim=axis, stable=True)).flatten()
    return order, torch.empty_like(order).scatter_(0, order, rows)


def _compacted(call: Call, queries: _Tokens, keys: _Tokens) -> Masked:
    """Move each sequence's real tokens to the front, and move the output back afterwards."""
    q, k, v, plan = call.q, call.k, call.v, call.plan
    if keys.padding is not None:
        order, inverse = _real_first(keys.padding, plan.layout)
        k, v = _permuted(k, order, inverse), _permuted(v, order, inverse)
    if queries.padding is None:
        return Masked(_with_lengths(Call(q, k, v, plan), queries, keys))
    if queries is not keys:
        order, inverse = _real_first(queries.padding, plan.layout)
    moved = _with_lengths(Call(_permuted(q, order, inverse), k, v, plan), queries, keys)
    return Masked(moved, None, lambda out: _permuted(out, inverse, order))


def _in_place(call: Call, queries: Tensor | None, keys: Tensor | None, context: Context | None) -> Masked:
    """Leave the tokens where they are, and hide the padding in the scores. It may hold NaN, so it is also zeroed."""

    def own(padding: Tensor) -> Tensor:
        if context is None:
            return padding
        return padding[:, positions(padding.shape[1] // context.size, context.size, None, padding.device)[context.rank]]

    def zeroed(x: Tensor, padding: Tensor | None) -> Tensor:
        if padding is None:
            return x
        return x.masked_fill(call.by_sequence(own(padding))[(..., *[None] * (x.ndim - 2))], 0)

    hidden = None if keys is None else keys[:, None, None]
    if call.plan.max_logit and queries is not None:  # the scores of padded queries must not count
        rows = own(queries)[:, None, :, None]
        hidden = rows if hidden is None else hidden | rows
    clean = Call(zeroed(call.q, queries), zeroed(call.k, keys), zeroed(call.v, keys), call.plan, call.sequences)
    return Masked(clean, hidden, lambda out: zeroed(out, queries))


def packed(call: Call, masks: Masks) -> Masked:
    """Make a `thd` call obey `masks`. As in a bias, each sequence has its own row, which counts from its start."""
    assert call.table is not None
    count, (queries, keys), hidden = call.table.shape[0], call.longest, masks.scores
    if masks.keys is not None:
        hidden = _resized(_by_sequence(masks.keys, count, call.q), keys)[:, None, None]
    if masks.queries is not None:
        rows = _resized(_by_sequence(masks.queries, count, call.q), queries)[:, None, :, None]
        hidden = rows if hidden is None else hidden | rows
    return Masked(call, hidden)


def check_cached(mask: Mask, cache: InferenceParams, q: Tensor, layout: str) -> None:
    """A cache keeps every token that `pre_step` counts, so a padding mask must hide none of them.

    A lone mask spans this step's tokens, or else whole sequences.
    """
    if mask is None or is_full(mask):
        return
    count = len(cache.new_tokens)
    step = max(cache.new_tokens) if layout == "thd" else q.shape[layout.index("s")]
    covers_step = isinstance(mask, Tensor) and mask.shape[-1] == step
    masks = split(mask, of_queries=covers_step, of_keys=not covers_step)
    for padding, bounds in ((masks.queries, cache.cu_seqlens_q), (masks.keys, cache.cu_seqlens_kv)):
        if padding is not None:
            rows = _by_sequence(padding[:count].expand(count, -1, -1, -1), count, q)
            message = "attention_mask hides a token that pre_step counted; put padding last, and count real tokens only"
            internals.assert_on_device(~(rows & _within(bounds[: count + 1], rows.shape[1])).any(), message)


def _by_sequence(mask: Tensor, count: int, like: Tensor) -> Tensor:
    """A padding mask of any width, as `[count, width]`."""
    if is_full(mask) or mask.shape[0] != count:
        raise ValueError(f"attention_mask has shape {tuple(mask.shape)}; pass ({count}, 1, 1, tokens), or None")
    return broadcastable("attention_mask", mask, tuple(mask.shape), like, boolean=True)[:, 0, 0]


def _resized(padding: Tensor, tokens: int) -> Tensor:
    """Cut to `tokens` columns, or widened with ones that hide nothing."""
    return F.pad(padding, (0, tokens - padding.shape[1]))
