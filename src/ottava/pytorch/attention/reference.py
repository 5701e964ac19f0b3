"""Attention in plain PyTorch and FP32, a tile of queries at a time, so that memory is linear in length."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ottava.common.attention import HIDING_SCORE, KEYS, Problem, Span
from ottava.common.formats import Element
from ottava.common.hardware import Hardware
from ottava.kernels.attention.records import (
    SMALLEST_SCALE,
    Call,
    Grads,
    Result,
    empty_grads,
    empty_result,
    headroom,
)
from ottava.kernels.operands import CODE_DTYPES
from ottava.pytorch.functional.reference import without_autocast

TILE = 2**22  # scores that are held at once


class Tile(NamedTuple):
    """Some queries of some sequences, and all the keys that they see. Ranges count from the start of a sequence."""

    samples: slice
    span: Span
    queries: range
    keys: range

    def of_queries(self, x: Tensor) -> Tensor:
        """The tile's queries in `[sequences, tokens, heads, ...]`, as a view with the heads second."""
        return x[self.samples].narrow(1, self.span.query_start + self.queries.start, len(self.queries)).transpose(1, 2)

    def of_keys(self, x: Tensor, pages: Tensor | None = None) -> Tensor:
        """The tile's keys, with the heads second. With `pages`, a copy from `[pages, page size, heads, dim]`."""
        if pages is None:
            return x[self.samples].narrow(1, self.span.key_start + self.keys.start, len(self.keys)).transpose(1, 2)
        return x[_in_cache(pages[self.samples], self.keys, x)].transpose(1, 2)

    def of_scores(self, x: Tensor) -> Tensor:
        """The tile's view of a tensor that broadcasts to `[sequences, heads, queries, keys]`."""
        parts = self.samples, slice(None), *(slice(r.start, r.stop) for r in (self.queries, self.keys))
        return x[tuple(part if size > 1 else slice(None) for part, size in zip(parts, x.shape))]

    def positions(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """The positions in their sequence of the queries, `[queries, 1]`, and of the keys, `[keys]`."""
        i, j = (torch.arange(r.start, r.stop, device=device) for r in (self.queries, self.keys))
        return i[:, None], j


def _in_cache(pages: Tensor, keys: range, cache: Tensor) -> tuple[Tensor, Tensor]:
    """The index into `cache`, `[pages, page size, ...]`, of these keys of each sequence that has a row in `pages`."""
    j = torch.arange(keys.start, keys.stop, device=cache.device)
    return pages[:, j // cache.shape[1]], j % cache.shape[1]


def declines(problem: Problem, hardware: Hardware) -> str | None:
    return None if problem.switches.reference or problem.size == "empty" else "is switched off by NVTE_UNFUSED_ATTN=0"


def spans(call: Call) -> list[tuple[slice, Span]]:
    """Each run of sequences that lie alike, and where they lie."""
    if call.table is not None:
        return [(slice(n, n + 1), Span(*row)) for n, row in enumerate(call.table.tolist())]
    (queries, keys), band = call.longest, call.plan.band
    span = Span(0, queries, 0, keys, band.diagonal(queries, keys), band.behind, band.ahead)
    return [(slice(0, len(call.by_sequence(call.q))), span)]


def tiles(call: Call) -> Iterator[Tile]:
    for samples, span in spans(call):
        step = max(16, TILE // max(1, (samples.stop - samples.start) * call.q.shape[-2] * span.keys))
        for first in range(0, span.queries, step):
            queries = range(first, min(first + step, span.queries))
            end = min(queries.stop + span.diagonal + span.ahead, span.keys)
            if keys := range(max(first + span.diagonal - span.behind, 0), end):
                yield Tile(samples, span, queries, keys)


def grouped_product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`, where each head of `b` serves several of `a`."""
    return (_by_key_head(a, b.shape[1]) @ b).view(*a.shape[:3], b.shape[3])


def _by_key_head(x: Tensor, key_heads: int) -> Tensor:
    return x.reshape(x.shape[0], key_heads, x.shape[1] // key_heads * x.shape[2], x.shape[3])


def outside_band(tile: Tile, device: torch.device) -> Tensor:
    """`[queries, keys]`: True where the band hides the key."""
    i, j = tile.positions(device)
    return (j < i + (tile.span.diagonal - tile.span.behind)) | (j > i + (tile.span.diagonal + tile.span.ahead))


def _operands(call: Call, tile: Tile) -> list[Tensor]:
    """The tile's q, k and v in FP32, each `[sequences, heads, tokens, dim]`."""

    def shares(q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
        return [x.float() for x in (tile.of_queries(q), tile.of_keys(k, call.pages), tile.of_keys(v, call.pages))]

    heads = shares(*call.heads())
    if call.scales is None:
        return heads
    scales = shares(*call.scale_views())
    return [x * scale[..., None] for x, scale in zip(heads, scales)]


def _scores(call: Call, tile: Tile, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor | float]:
    """The scores, `[sequences, heads, queries, keys]` with -Inf where hidden, and the derivative of the softcap."""
    plan, (bias, hidden, slopes, _) = call.plan, call.terms
    z = grouped_product(q, k.mT)
    slope: Tensor | float = 1.0
    if bias is not None and plan.bias_first:
        z += tile.of_scores(bias)
    z *= plan.scale
    if plan.softcap:
        tanh = (z / plan.softcap).tanh_()
        z, slope = tanh * plan.softcap, 1 - tanh * tanh
    if bias is not None and not plan.bias_first:
        z += tile.of_scores(bias)
    if slopes is not None:
        i, j = tile.positions(q.device)
        z -= tile.of_scores(slopes[:, :, None, None]) * (i + tile.span.diagonal - j).abs()
    if bias is not None:
        z.masked_fill_(z <= HIDING_SCORE, -torch.inf)
    if hidden is not None:
        z.masked_fill_(tile.of_scores(hidden), -torch.inf)
    return z.masked_fill_(outside_band(tile, q.device), -torch.inf), slope


def _hashed(seed: Tensor, index: Tensor) -> Tensor:
    """A uint32 for each int64 index. The square may wrap round, which keeps all its 64 bits."""
    square = (seed + index * 0x9E3779B9 & 0xFFFFFFFF).square()
    return (square ^ square >> 32) & 0xFFFFFFFF | 1


def _dropout(call: Call, tile: Tile) -> Tensor | float:
    """The factor of each probability. The draws are those of `kernels.attention.dropout`."""
    seed, rate = call.terms.seed, call.plan.dropout
    if seed is None:
        return 1.0
    n = torch.arange(tile.samples.start, tile.samples.stop, device=seed.device)[:, None, None, None]
    head = torch.arange(call.q.shape[-2], device=seed.device)[:, None, None]
    i, j = tile.positions(seed.device)
    of_queries, of_keys = _hashed(_hashed(_hashed(seed[0], n), head), i), _hashed(_hashed(seed[1], n), j)
    return (of_queries * of_keys & 0xFFFFFFFF >= int(rate * 2**32)).float() / (1 - rate)


def _exp(z: Tensor, offset: Tensor) -> Tensor:
    return z.sub_(offset.masked_fill(offset == -torch.inf, 0)[..., None]).exp_()


def forward(call: Call) -> Result:
    result = empty_result(call, blank=True)
    with without_autocast(call.q):
        for tile in tiles(call):
            q, k, v = _operands(call, tile)
            z, _ = _scores(call, tile, q, k)
            peak = z.amax(3)
            p = _exp(z, peak)
            total = p.sum(3)
            if call.scales is not None:
                p = (p * 256).to(torch.float8_e4m3fn).float() / 256
            out = grouped_product(p.mul_(_dropout(call, tile)), v) / total.clamp_min(1)[..., None]
            tile.of_queries(call.by_sequence(result.out)).copy_(out)
            tile.of_queries(call.rows(result.lse)).copy_(peak + total.log())
            if result.peaks is not None:
                tile.of_queries(call.rows(result.peaks)).copy_(peak)
    return result


def backward(call: Call, result: Result, grad: Tensor, for_bias: bool) -> Grads:
    grads, plan, key_heads = empty_grads(call, for_bias, blank=True), call.plan, call.k.shape[-2]
    dk, dv = grads.k.float(), grads.v.float()
    with without_autocast(call.q):
        for tile in tiles(call):
            q, k, v = _operands(call, tile)
            out, dout = (tile.of_queries(call.by_sequence(x)).float() for x in (result.out, grad))
            z, slope = _scores(call, tile, q, k)
            p, kept = _exp(z, tile.of_queries(call.rows(result.lse))), _dropout(call, tile)
            tile.of_keys(call.by_sequence(dv)).add_(
                _by_key_head(p * kept, key_heads).mT @ _by_key_head(dout, key_heads)
            )
            dz = grouped_product(dout, v.mT).mul_(kept).sub_((out * dout).sum(3, keepdim=True)).mul_(p)
            ds = dz * (slope * plan.scale)
            if grads.bias is not None:
                share = tile.of_scores(grads.bias)
                share += (ds if plan.bias_first else dz).sum_to_size(share.shape)
            tile.of_queries(call.by_sequence(grads.q)).copy_(grouped_product(ds, k))
            tile.of_keys(call.by_sequence(dk)).add_(_by_key_head(ds, key_heads).mT @ _by_key_head(q, key_heads))
    return grads._replace(k=dk.to(call.k.dtype), v=dv.to(call.v.dtype))


def cast(call: Call, side: int, element: Element, source: Tensor, target: Tensor, scales: Tensor | None) -> None:
    """The twin of `kernels.attention.fp8.cast`: fill `target` from `source`, the heads of one `side` of `call`.

    With `scales` it encodes and fills them, or decodes by them if `source` is FP8. Without, it rounds to `element`.
    """
    pages = call.pages if side == KEYS else None
    if pages is None:
        source, target = call.by_sequence(source), call.by_sequence(target)
        scales = None if scales is None else call.by_sequence(scales)
    for samples, span in spans(call):
        start, count = (span.key_start, span.keys) if side == KEYS else (span.query_start, span.queries)
        at = (
            (samples, slice(start, start + count)) if pages is None else _in_cache(pages[samples], range(count), source)
        )
        x = source[at].float()
        if scales is not None and source.itemsize == 1:
            target[at] = (x * scales[at][..., None]).to(target.dtype)
        elif x.numel():
            exponent = (x.view(torch.int32) & 0x7F800000).amax((1, 3) if side == KEYS else 3, keepdim=True)
            scale = (exponent.view(torch.float32) * headroom(element)).clamp_min(SMALLEST_SCALE)
            codes = (x / scale).to(CODE_DTYPES[element])
            if scales is None:
                target[at] = (codes.float() * scale).to(target.dtype)
            else:
                target[at], scales[at] = codes, scale[..., 0]
