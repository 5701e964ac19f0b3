"""Casts between attention's heads and FP8.

Scales are powers of two, so decoding is exact and backward sees the very operands that forward multiplied. A query
has its own. Keys and values have one for each sequence and head, since a tile's scale must factor out of its sums.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from ottava.common.formats import Element, ceil_div
from ottava.kernels.attention.records import SMALLEST_SCALE, Call, headroom
from ottava.kernels.attention.scores import Tokens, View, load_heads, pointers, store_heads
from ottava.kernels.runtime.launch import Launch, strided

_SMALLEST = tl.constexpr(SMALLEST_SCALE)


@triton.jit(do_not_specialize=["tokens", "heads", "tiles"])
def cast_kernel(
    source: tl.tuple,
    target: tl.tuple,
    scales: tl.tuple,
    amaxes: tl.tensor,
    bounds: tl.tuple,
    tokens: tl.tensor,
    heads: tl.tensor,
    tiles: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    ELEMENT: tl.constexpr,
    HEADROOM: tl.constexpr,
) -> None:
    """Decodes an FP8 source. Without a target it measures; otherwise it rounds to ELEMENT, and encodes if asked."""
    head, tile, n = tl.program_id(0) % heads, tl.program_id(0) // heads % tiles, tl.program_id(0) // heads // tiles
    token = tile * ROWS + tl.arange(0, ROWS)
    if bounds is None:
        real = token < tokens
    else:
        starts, stride = bounds  # a column of the table; the lengths are in the next
        real = token < tl.load(starts + n * stride + 1)
        token += tl.load(starts + n * stride)
    x = load_heads(source, Tokens(n, token, head), real, DIM, WIDTH).to(tl.float32)
    if View(*source).base.dtype.element_ty.is_fp8():
        x *= tl.load(pointers(scales, n, token, head), real)[:, None]
    else:
        # Exponent bits order like magnitudes, and those of Inf and NaN come out on top.
        exponent = tl.max(x.to(tl.int32, bitcast=True) & 0x7F800000, 1)
        if target is None:
            tl.atomic_max(amaxes + n * heads + head, tl.max(exponent), sem="relaxed")
        else:
            if amaxes is not None:
                exponent = tl.load(amaxes + n * heads + head).broadcast_to(ROWS)
            scale = tl.maximum(exponent.to(tl.float32, bitcast=True) * HEADROOM, _SMALLEST)
            x = (x * (1 / scale)[:, None]).to(ELEMENT)
            if scales is None:
                x = x.to(tl.float32) * scale[:, None]
            else:
                tl.store(pointers(scales, n, token, head), scale, real)
    if target is not None:
        store_heads(target, Tokens(n, token, head), real, DIM, x)


@functools.cache
def _launch(dim: int, element: Element) -> tuple[Launch, int]:
    width, dtype = triton.next_power_of_2(dim), tl.float8e4nv if element.name == "e4m3" else tl.float8e5
    rows = max(1, 8192 // width)
    return Launch(cast_kernel, DIM=dim, WIDTH=width, ROWS=rows, ELEMENT=dtype, HEADROOM=headroom(element)), rows


def cast(call: Call, side: int, element: Element, source: Tensor, target: Tensor, scales: Tensor | None) -> None:
    """`side` is 0 for tensors that are laid out like the queries, and 1 for keys and values."""
    (launch, rows), tokens = _launch(source.shape[-1], element), call.longest[side]
    by_sequence = call.by_sequence(source)
    (count, _, heads, _), given = by_sequence.shape, strided(by_sequence)
    others = [None if x is None else strided(call.by_sequence(x)) for x in (target, scales)]
    bounds = None if call.table is None else (call.table[:, 2 * side :], call.table.stride(0))
    tiles, amaxes = ceil_div(tokens, rows), None
    if side == 1 and source.itemsize > 1:
        amaxes = source.new_zeros(count, heads, dtype=torch.int32)
        launch(source.device, (count * tiles * heads,), given, None, None, amaxes, bounds, tokens, heads, tiles)
    launch(source.device, (count * tiles * heads,), given, *others, amaxes, bounds, tokens, heads, tiles)
