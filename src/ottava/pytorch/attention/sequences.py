"""The table of sequences, from cumulative lengths and per-sequence policies.

Its numbers are checked on the device, ahead of the kernels that trust them, so the host never waits.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ottava import kernels
from ottava.common.attention import Band, Span, band_of, mask_type
from ottava.common.dispatch import Backend
from ottava.kernels.attention.records import BAD_LENGTHS, Sequences, Side
from ottava.pytorch.runtime import internals
from ottava.pytorch.runtime.op import Op, needs_triton

_POLICY_KEYS = {"sequence_ids", "mask_type", "window_size", "bottom_right_diagonal"}
Policies = Sequence[Mapping[str, Any]] | None


class Lengths(NamedTuple):
    """The caller's unchecked arguments about the packed queries, or about the keys."""

    bounds: Tensor | None  # cu_seqlens
    padded: Tensor | None  # cu_seqlens_padded
    longest: int | None  # max_seqlen

    @property
    def offsets(self) -> Tensor:
        """Where each sequence starts, once `packed` has checked these arguments."""
        offsets = self.bounds if self.padded is None else self.padded
        assert offsets is not None
        return offsets


def checked_bounds(name: str, bounds: object, like: Tensor, count: int | None) -> Tensor:
    """`bounds`, checked to be a vector of integers on the device of `like`, for `count` sequences if that is given."""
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
    """The keys' lengths in self attention: whatever the caller left out is as for the queries."""
    shared = keys.bounds is None or keys.bounds is queries.bounds
    return Lengths(
        queries.bounds if shared else keys.bounds,
        queries.padded if keys.padded is None else keys.padded,
        queries.longest if shared and keys.longest is None else keys.longest,
    )


def check_whole(name: str, bounds: Tensor, like: Tensor, tokens: int, cure: str) -> None:
    """Assert that no sequence is shorter than `tokens`, for callers who pass lengths where nothing else reads them."""
    whole = (checked_bounds(name, bounds, like, None).diff() >= tokens).all()
    internals.assert_on_device(whole, f"{name} has a sequence that is shorter than the tensor; {cure}")


def _policy_bands(policies: Sequence[Mapping[str, Any]], like: Tensor, count: int) -> Tensor:
    """`thd_attention_policies` as int32 `[count, 3]`: the fields of each sequence's `Band`."""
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
    internals.assert_on_device((torch.cat(named).sort().values == torch.arange(count, device=like.device)).all(), once)
    return bands


def _empty_table(queries: Side, keys: Side | None, band: Band, bands: Tensor | None) -> Tensor:
    return queries.bounds.new_empty(queries.bounds.shape[0] - 1, len(Span._fields), dtype=torch.int32)


def _table_triton(queries: Side, keys: Side | None, band: Band, bands: Tensor | None) -> Tensor:
    table = _empty_table(queries, keys, band, bands)
    kernels.attention.table.fill(table, queries, keys or queries, band, bands)
    return table


def _starts_and_lengths(side: Side) -> tuple[Tensor, Tensor]:
    lengths = side.bounds.diff()
    valid = (lengths >= 0) & (lengths <= min(side.longest, side.capacity))
    starts = torch.zeros_like(lengths) if side.offsets is None else side.offsets[:-1]
    if side.offsets is not None:
        valid &= (starts >= 0) & (starts + lengths <= side.offsets[1:].clamp_max(side.capacity))
    internals.assert_on_device(valid.all(), BAD_LENGTHS)
    return starts, lengths


def _table_reference(queries: Side, keys: Side | None, band: Band, bands: Tensor | None) -> Tensor:
    query_starts, query_counts = _starts_and_lengths(queries)
    key_starts, key_counts = (query_starts, query_counts) if keys is None else _starts_and_lengths(keys)
    behind, ahead, bottom_right = [torch.full_like(query_counts, value) for value in band] if bands is None else bands.T
    diagonal = (key_counts - query_counts) * bottom_right
    return torch.stack((query_starts, query_counts, key_starts, key_counts, diagonal, behind, ahead), 1).int()


# _table(queries, keys, band, bands): int32 `[sequences, fields of Span]`. `keys` is None if they lie like the queries.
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
    """The sequences of these two sides. All have `band`, unless `bands` has a row for each."""
    square = queries.bounds is keys.bounds
    same = square and queries.offsets is keys.offsets
    same = same and queries.longest == keys.longest and queries.capacity == keys.capacity
    table = _traced_table(queries, None if same else keys, band, bands)
    return Sequences(table, queries.longest, keys.longest, square, bands is not None, pages)


def packed(
    q: Tensor, k: Tensor, queries: Lengths, keys: Lengths, band: Band, policies: Policies, ranks: int = 1
) -> Sequences:
    """The sequences of a `thd` call. Each is shared by so many context-parallel `ranks`."""
    query_side = _packed_side("q", q, queries, ranks)
    count = query_side.bounds.shape[0] - 1
    bands = None if policies is None else _policy_bands(policies, q, count)
    return tabulate(query_side, _packed_side("kv", k, keys, ranks, count), band, bands)
