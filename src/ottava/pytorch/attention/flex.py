"""`score_mod`: a function `(score, batch, head, query, key) -> score` in the style of FlexAttention."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ottava.common import attention
from ottava.common.attention import Band, Problem
from ottava.common.dispatch import Backend, Dispatcher
from ottava.common.hardware import Hardware
from ottava.kernels.attention.records import Call
from ottava.kernels.runtime.device import hardware_of
from ottava.pytorch.attention import reference
from ottava.pytorch.functional.reference import without_autocast
from ottava.pytorch.runtime.op import short

ScoreMod = Callable[..., Tensor]


@functools.lru_cache(64)
def _block_mask(band: Band, queries: int, keys: int, device: torch.device) -> Any:
    """FlexAttention's `BlockMask` of the band, built by tiles: `create_block_mask` would make the quadratic mask."""
    from torch.nn.attention.flex_attention import BlockMask

    def listed(chosen: Tensor) -> tuple[Tensor, Tensor]:
        chosen = chosen[None, None].int()
        return chosen.sum(3, dtype=torch.int32), chosen.argsort(dim=3, descending=True, stable=True).int()

    def sees(batch: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
        return (j - i >= lowest) & (j - i <= highest)

    with torch.inference_mode(False):
        diagonal = torch.full((), band.diagonal(queries, keys), dtype=torch.int32, device=device)
        lowest, highest = diagonal - band.behind, diagonal + band.ahead
        apart = torch.arange(0, keys, 128, device=device) - torch.arange(0, queries, 128, device=device)[:, None]
        full = (apart - 127 >= lowest) & (apart + 127 <= highest)
        partial = (apart + 127 >= lowest) & (apart - 127 <= highest) & ~full
        return BlockMask.from_kv_blocks(*listed(partial), *listed(full), 128, sees, (queries, keys))


@functools.cache
def _compiled() -> Callable[..., Any]:
    """With `fullgraph`, too many recompiles raise. Otherwise they would fall back to quadratic memory."""
    from torch.nn.attention.flex_attention import flex_attention

    return torch.compile(flex_attention, fullgraph=True)


def _flex(call: Call, score_mod: ScoreMod) -> Tensor:
    mask = _block_mask(call.plan.band, *call.longest, call.q.device) if call.plan.band.bounded else None
    heads = (x.transpose(1, 2) for x in call.heads())
    return _compiled()(*heads, score_mod, mask, call.plan.scale, enable_gqa=True).transpose(1, 2)


def _flex_declines(problem: Problem, hardware: Hardware) -> str | None:
    if not problem.switches.kernels:
        return "is switched off by NVTE_FLASH_ATTN=0"
    fits = min(problem.dims) >= 16 and max(problem.dims) <= 256 and problem.size != "empty"
    return hardware.without_triton() or (None if fits else "needs tokens, and heads of 16 to 256")


def _tile(call: Call, score_mod: ScoreMod, tile: reference.Tile, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with without_autocast(q):
        z = reference.grouped_product(q.float(), k.float().mT) * call.plan.scale
        batch, head = (torch.arange(size, device=q.device) for size in q.shape[:2])
        z = score_mod(z, batch[:, None, None, None], head[:, None, None], *tile.positions(q.device))
        z = z.masked_fill(reference.outside_band(tile, q.device), -torch.inf)
        blind = z.amax(3, keepdim=True) == -torch.inf
        return reference.grouped_product(z.masked_fill(blind, 0).softmax(3).masked_fill(blind, 0), v.float())


def _reference(call: Call, score_mod: ScoreMod) -> Tensor:
    """Autograd differentiates the function, and recomputes each tile."""
    q, k, v = call.heads()
    out = q.new_zeros(*q.shape[:3], v.shape[3])
    for tile in reference.tiles(call):
        shares = tile.of_queries(q), tile.of_keys(k), tile.of_keys(v)
        tile.of_queries(out).copy_(checkpoint(_tile, call, score_mod, tile, *shares, use_reentrant=False))
    return out


_backends = Dispatcher(
    "attention_score_mod",
    [Backend("flex", _flex, _flex_declines), Backend("reference", _reference, reference.declines)],
)


@torch.compiler.disable(reason="score_mod compiles on its own")
def run(call: Call, score_mod: ScoreMod) -> Tensor:
    """Attention with `score_mod` applied to the scores, as `[..., heads * dim]`."""
    q, k, v, plan = call.q, call.k, call.v, call.plan
    size, switches = "large" if q.numel() and k.numel() else "empty", attention.switches(False)
    problem = Problem(short(q.dtype), (q.shape[3], v.shape[3]), plan.band, size=size, switches=switches)
    return call.by_sequence(_backends.choose(problem, hardware_of(q.device)).run(call, score_mod)).flatten(2)
