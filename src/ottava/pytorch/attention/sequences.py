"""The table of sequences, from cumulative lengths and per-sequence policies.

Its numbers are checked on the device, ahead of the kernels that trust them, so the host never waits.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ottava import kernels
from ottava.common.attention import Band, Span, band_of, mask_type
from ottava.common.dispatch import Backend
from ottava.kernels.attention.records import BAD_LENGTHS, Sequences, Side
from ottava.pytorch.runtime.op import Op, needs_triton

_POLICY_KEYS = {"sequence_ids", "mask_type", "window_size", "bottom_right_diagonal"}
Policies = Sequence[Mapping[str, Any]] | None
Lengths = tuple[Tensor | None, Tensor | None, int | None]  # cu_seqlens, cu_seqlens_padded and max_seqlen


def checked_bounds(name: str, bounds: Any, like: Tensor, count: int | None) -> Tensor:
    if not isinstance(bounds, Tensor) or bounds.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} is {getattr(bounds, 'dtype', bounds)!r}; pass an int32 tensor of prefix sums")
    if bounds.ndim != 1 or bounds.shape[0] < 1 or (count is not None and bounds.shape[0] != count + 1):
        raise ValueError(f"{name} has shape {tuple(bounds.shape)}; pass [sequences + 1] entries for the whole batch")
    if bounds.device != like.device:
        raise ValueError(f"{name} is on {bounds.device} but the heads are on {like.device}; move it with .to()")
    return bounds


def _packed_side(side: str, x: Tensor, lengths: Lengths, ranks: int, count: int | None = None) -> Side:
    (bounds, padded, longest), capacity = lengths, x.shape[0] * ranks
    bounds = checked_bounds(f"cu_seqlens_{side}", bounds, x, count)
    offsets = bounds if padded is None else checked_bounds(f"cu_seqlens_{side}_padded", padded, x, bounds.shape[0] - 1)
    if longest is None:  # finding out costs a sync, which a graph cannot have
        tracing = torch.compiler.is_compiling() or x.is_meta or bounds.shape[0] == 1
        longest = capacity if tracing else max(0, int(bounds.diff().max()))
    elif not isinstance(longest, (int, torch.SymInt)):  # kernels take no tensor or NumPy scalar for it
        longest = int(longest)
    elif longest < 0:
        raise ValueError(f"max_seqlen_{side}={longest} must be at least the longest sequence's length")
    return Side(bounds, offsets, longest, capacity)


def completed(keys: Lengths, queries: Lengths) -> Lengths:
    """In self attention the keys lie where the queries do, unless the caller says otherwise."""
    (bounds, padded, longest), shared = keys, keys[0] is None or keys[0] is queries[0]
    longest = queries[2] if shared and longest is None else longest
    return queries[0] if shared else bounds, queries[1] if padded is None else padded, longest


def check_whole(name: str, bounds: Tensor, like: Tensor, tokens: int, cure: str) -> None:
    """Callers pass lengths where nothing reads them. That is harmless if each sequence has all its `tokens`."""
    whole = (checked_bounds(name, bounds, like, None).diff() >= tokens).all()
    torch._assert_async(whole, f"{name} has a sequence that is shorter than the tensor; {cure}")


def _policy_bands(policies: Sequence[Mapping[str, Any]], like: Tensor, count: int) -> Tensor:
    """`thd_attention_policies` as a `Band` in each row."""
    bands, named = like.new_zeros(count, 3, dtype=torch.int32), []
    for policy in policies:
        if not {"sequence_ids", "mask_type"} <= set(policy) <= _POLICY_KEYS:
            raise ValueError(
                f"a thd_attention_policies entry has the keys {sorted(policy)}; use {sorted(_POLICY_KEYS)}"
            )
        mask = mask_type(policy["mask_type"])
        if not mask.padding:
            raise ValueError(f"mask_type={policy['mask_type']!r} cannot pack sequences; use a padding type")
        named.append(torch.as_tensor(policy["sequence_ids"], dtype=torch.int64, device=like.device))
        band = band_of(mask, policy.get("window_size"), policy.get("bottom_right_diagonal"))
        for column, value in enumerate(band):
            bands[:, column].index_fill_(0, named[-1].clamp(0, count - 1), int(value))
    once = "thd_attention_policies must name each sequence once"
    if sum(ids.shape[0] for ids in named) != count:
        raise ValueError(f"{once}, but it names {sum(ids.shape[0] for ids in named)} of {count}")
    torch._assert_async((torch.cat(named).sort().values == torch.arange(count, device=like.device)).all(), once)
    return bands


def _empty_table(queries: Side, keys: Side | None, band: Band, bands: Tensor | None) -> Tensor:
    return queries.bounds.new_empty(queries.bounds.shape[0] - 1, len(Span._fields), dtype=torch.int32)


def _table_triton(queries: Side, keys: Side | None, band: Band, bands: Tensor | None) -> Tensor:
    table = _empty_table(queries, keys, band, bands)
    kernels.attention.table.fill(table, queries, keys or queries, band, bands)
    return table


def _columns(side: Side) -> tuple[Tensor, Tensor]:
    lengths = side.bounds.diff()
    valid = (lengths >= 0) & (lengths <= min(side.longest, side.capacity))
    starts = torch.zeros_like(lengths) if side.offsets is None else side.offsets[:-1]
    if side.offsets is not None:
        valid &= (starts >= 0) & (starts + lengths <= side.offsets[1:].clamp_max(side.capacity))
    torch._assert_async(valid.all(), BAD_LENGTHS)
    return starts, lengths


def _table_reference(queries: Side, keys: Side | None, band: Band, bands: Tensor | None) -> Tensor:
    first = _columns(queries)
    second = first if keys is None else _columns(keys)
    behind, ahead, bottom_right = [torch.full_like(first[1], value) for value in band] if bands is None else bands.T
    return torch.stack((*first, *second, (second[1] - first[1]) * bottom_right, behind, ahead), 1).int()


_table = Op(
    "sequence_table",
    lambda queries, *rest: ("padded" if queries.offsets is None else "packed", queries.bounds.device),
    _empty_table,
    [Backend("triton", _table_triton, needs_triton), Backend("reference", _table_reference)],
)


@torch.compiler.allow_in_graph
def _traced_table(queries: Side, keys: Side | None, band: Band, bands: Tensor | None) -> Tensor:
    return _table(queries, keys, band, bands)


def tabulate(
    queries: Side, keys: Side, band: Band, bands: Tensor | None = None, pages: Tensor | None = None
) -> Sequences:
    square = queries.bounds is keys.bounds
    same = square and queries.offsets is keys.offsets and queries[2:] == keys[2:]
    table = _traced_table(queries, None if same else keys, band, bands)
    return Sequences(table, queries.longest, keys.longest, square, bands is not None, pages)


def packed(
    q: Tensor, k: Tensor, queries: Lengths, keys: Lengths, band: Band, policies: Policies, ranks: int = 1
) -> Sequences:
    first = _packed_side("q", q, queries, ranks)
    count = first.bounds.shape[0] - 1
    bands = None if policies is None else _policy_bands(policies, q, count)
    return tabulate(first, _packed_side("kv", k, keys, ranks, count), band, bands)
