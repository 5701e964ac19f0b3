"""Token permutation. Permuted rows are grouped by expert, and in token order within one. All is differentiable.

The opaque `row_id_map` is a route map, as `functional/permute.py` defines it.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ottava.pytorch.functional.permute import combine, routes_to, spread
from ottava.pytorch.runtime import internals
from ottava.pytorch.runtime.checks import check_choice, check_float, check_sizes, either
from ottava.pytorch.tensor.quantized import dequantized

__all__ = [
    "moe_permute",
    "moe_permute_and_pad_with_probs",
    "moe_permute_with_probs",
    "moe_sort_chunks_by_index",
    "moe_sort_chunks_by_index_with_probs",
    "moe_unpermute",
]


def _check(name: str, tensor: Tensor, shape: Sequence[int | None], like: Tensor) -> None:
    """`tensor` must have `shape`, where None is any size, and lie on the device of `like`."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}; pass a tensor")
    fits = tensor.ndim == len(shape) and all(want is None or size == want for size, want in zip(tensor.shape, shape))
    if not fits or tensor.device != like.device:
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(f"{name} is {tuple(tensor.shape)} on {tensor.device}; pass ({wanted}) on {like.device}")


def _matrix(inp: Tensor) -> Tensor:
    _check("inp", inp, (None, None), inp)
    check_float("inp", inp.dtype)
    return dequantized(inp)


def _routes_of_mask(mask: Tensor) -> Tensor:
    """The route map of a `[tokens, experts]` mask. A slot is an expert."""
    taken = (mask != 0).T.contiguous()
    rows = taken.flatten().cumsum(0, dtype=torch.int32).view(taken.shape)
    return routes_to(rows.mul_(taken).sub_(1).T)


def _routes_of_indices(experts: Tensor) -> Tensor:
    """The route map of `[tokens, k]` expert numbers. A negative number is no route."""
    flat = experts.flatten()
    order = flat.masked_fill(flat < 0, torch.iinfo(flat.dtype).max).argsort(stable=True)
    rows = torch.empty_like(order).scatter_(0, order, torch.arange(flat.shape[0], device=flat.device))
    return routes_to(rows.masked_fill_(flat < 0, -1).view(experts.shape))


def _padded(routes: Tensor, pad_offsets: Tensor | None) -> Tensor:
    """The route map of a mask, with each expert's rows moved down by its entry of `pad_offsets`."""
    if pad_offsets is None:
        return routes
    experts = routes.shape[1] // 2
    _check("pad_offsets", pad_offsets, (experts,), routes)
    rows = routes[:, :experts]
    rows = torch.where(rows < 0, rows, rows + pad_offsets[routes[:, experts:-1]].int())
    return torch.cat((rows, routes[:, experts:]), 1)


def _spread_probs(probs: Tensor, routes: Tensor, rows: int) -> Tensor:
    """The probability of each permuted row, `[rows]`, from `probs`, `[tokens, experts]`."""
    _check("probs", probs, (routes.shape[0], routes.shape[1] // 2), routes)
    return spread(probs.new_ones(probs.shape[0], 1), routes, probs, rows).view(rows)


def moe_permute(
    inp: Tensor, routing_map: Tensor, num_out_tokens: int, max_token_num: int = -1, map_type: str = "mask"
) -> tuple[Tensor, Tensor]:
    """The permuted tokens, and an opaque map for `moe_unpermute`.

    A "mask" is `[tokens, experts]`. An "index" is `[tokens, k]` expert numbers, where a negative one drops the route,
    and there `num_out_tokens=0` means `tokens * k`. Routes past `num_out_tokens` are dropped, and spare rows are zero.
    """
    check_choice("map_type", map_type, ("mask", "index"))
    x = _matrix(inp)
    _check("routing_map", routing_map, (x.shape[0], None), x)
    if num_out_tokens is None or isinstance(num_out_tokens, float):
        raise TypeError(f"num_out_tokens={num_out_tokens} is no integer; pass the number of routes")
    if map_type == "mask":
        if num_out_tokens < 0:
            raise ValueError(f"num_out_tokens={num_out_tokens} is negative; pass the number of routes in the mask")
        routes = _routes_of_mask(routing_map)
    else:
        if routing_map.is_floating_point() or routing_map.dtype == torch.bool:
            raise TypeError(f"routing_map is {routing_map.dtype}; with map_type='index', pass integer expert numbers")
        routes = _routes_of_indices(routing_map)
        num_out_tokens = num_out_tokens if num_out_tokens > 0 else routing_map.numel()
    return spread(x, routes, None, num_out_tokens), routes


def moe_permute_with_probs(
    inp: Tensor, probs: Tensor, routing_map: Tensor, num_out_tokens: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The permuted tokens, the probability of each, and the map. `probs` and the mask are `[tokens, experts]`."""
    permuted, routes = moe_permute(inp, routing_map, num_out_tokens)
    return permuted, _spread_probs(probs, routes, num_out_tokens), routes


def moe_permute_and_pad_with_probs(
    inp: Tensor, probs: Tensor, routing_map: Tensor, tokens_per_expert: Tensor, align_size: int
) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor]:
    """Like `moe_permute_with_probs`, with each expert's rows zero-padded to a multiple of `align_size`.

    Returns the permuted tokens, their probabilities, the map, the rows of padding before each expert (None if there is
    no padding), and the padded sizes. The result's shape depends on `tokens_per_expert`, so this waits for the device.
    Ottava's layers need no padding.
    """
    x = _matrix(inp)
    check_sizes(align_size=align_size)
    _check("routing_map", routing_map, (x.shape[0], None), x)
    _check("tokens_per_expert", tokens_per_expert, routing_map.shape[1:], tokens_per_expert)
    given, counted = tokens_per_expert.tolist(), routing_map.count_nonzero(0).tolist()
    if given != counted:
        raise ValueError(f"tokens_per_expert is {given}, but routing_map has {counted}; pass routing_map.sum(0)")
    padding = -tokens_per_expert % align_size
    sizes = tokens_per_expert + padding
    pad_offsets = (padding.cumsum(0) - padding).to(x.device) if padding.any() else None
    routes, rows = _routes_of_mask(routing_map), int(sizes.sum())
    padded = _padded(routes, pad_offsets)
    return spread(x, padded, None, rows), _spread_probs(probs, padded, rows), routes, pad_offsets, sizes


def moe_unpermute(
    inp: Tensor,
    row_id_map: Tensor,
    merging_probs: Tensor | None = None,
    restore_shape: Sequence[int] | None = None,
    map_type: str = "mask",
    probs: Tensor | None = None,
    pad_offsets: Tensor | None = None,
) -> Tensor:
    """Each token's rows summed, weighted by `merging_probs`, which is shaped like the routing map."""
    check_choice("map_type", map_type, ("mask", "index"))
    if pad_offsets is not None and map_type == "index":
        raise ValueError("pad_offsets is given with map_type='index'; padding needs map_type='mask'")
    y, weights = _matrix(inp), either("merging_probs", merging_probs, "probs", probs)
    _check("row_id_map", row_id_map, (None, None), y)
    if row_id_map.dtype != torch.int32 or row_id_map.shape[1] % 2 == 0:
        raise ValueError(f"row_id_map is {tuple(row_id_map.shape)} of {row_id_map.dtype}; pass moe_permute's own")
    if restore_shape is not None and tuple(restore_shape) != (shape := (row_id_map.shape[0], y.shape[1])):
        raise ValueError(f"restore_shape={tuple(restore_shape)} is not that of the permuted tokens; pass {shape}")
    if weights is not None:
        _check("merging_probs", weights, (row_id_map.shape[0], row_id_map.shape[1] // 2), y)
    return combine(y, _padded(row_id_map.contiguous(), pad_offsets), weights)


def _chunk_routes(x: Tensor, split_sizes: Tensor, sorted_index: Tensor) -> Tensor:
    """The route map that puts chunks of rows in the given order."""
    _check("split_sizes", split_sizes, (None,), split_sizes)
    _check("sorted_index", sorted_index, split_sizes.shape, sorted_index)
    sizes, order = split_sizes.to(x.device).long(), sorted_index.to(x.device).long()
    ends, row = sizes.cumsum(0), torch.arange(x.shape[0], device=x.device)
    is_order = (order.sort().values == torch.arange(order.shape[0], device=x.device)).all()
    valid = is_order & (sizes >= 0).all() & (sizes.sum() == x.shape[0])
    internals.assert_on_device(valid, "split_sizes must add up to the rows, and sorted_index must name each chunk once")
    shifts = torch.empty_like(ends).scatter_(0, order, sizes[order].cumsum(0)) - ends
    return routes_to((row + shifts[torch.searchsorted(ends, row, right=True)])[:, None])


def moe_sort_chunks_by_index(inp: Tensor, split_sizes: Tensor, sorted_index: Tensor) -> Tensor:
    """`inp` cut into chunks of `split_sizes` rows, and joined in the order of `sorted_index`."""
    x = _matrix(inp)
    return spread(x, _chunk_routes(x, split_sizes, sorted_index), None, x.shape[0])


def moe_sort_chunks_by_index_with_probs(
    inp: Tensor, probs: Tensor, split_sizes: Tensor, sorted_index: Tensor
) -> tuple[Tensor, Tensor]:
    """`moe_sort_chunks_by_index` of `inp`, `[rows, columns]`, and of `probs`, `[rows]`."""
    x = _matrix(inp)
    _check("probs", probs, x.shape[:1], x)
    routes, rows = _chunk_routes(x, split_sizes, sorted_index), x.shape[0]
    return spread(x, routes, None, rows), spread(probs[:, None], routes, None, rows).view(rows)
