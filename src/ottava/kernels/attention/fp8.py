"""Casts between attention's heads and FP8.

Scales are powers of two, so decoding is exact and backward sees the very operands that forward multiplied. A query
has its own. Keys and values have one for each sequence and head, since a tile's scale must factor out of its sums.
The codes and scales of a cache lie in pages as it does. Slots that no sequence holds are neither read nor written.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from ottava.common.attention import KEYS
from ottava.common.formats import Element, ceil_div
from ottava.kernels.attention.records import SMALLEST_SCALE, Call, headroom
from ottava.kernels.attention.scores import Tokens, View, in_cache, load_heads, pointers, store_heads, strided_pages
from ottava.kernels.runtime.launch import Launch, strided

_SMALLEST = tl.constexpr(SMALLEST_SCALE)


@triton.jit
def largest_exponents(x: tl.tensor) -> tl.tensor:
    """The exponent bits of each row's largest FP32 value. They order like magnitudes, with Inf and NaN on top."""
    return tl.max(x.to(tl.int32, bitcast=True) & 0x7F800000, 1)


@triton.jit
def encode(x: tl.tensor, exponents: tl.tensor, ELEMENT: tl.constexpr, HEADROOM: tl.constexpr) -> tuple:
    """The codes of FP32 `x`, and the scale of each row, from `largest_exponents`."""
    scale = tl.maximum(exponents.to(tl.float32, bitcast=True) * HEADROOM, _SMALLEST)
    return (x * (1 / scale)[:, None]).to(ELEMENT), scale


@triton.jit(do_not_specialize=["tokens", "heads", "tiles"])
def cast_kernel(
    source: tl.tuple,
    target: tl.tuple,
    scales: tl.tuple,
    amaxes: tl.tensor,
    bounds: tl.tuple,
    pages: tl.tuple,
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
    row = n
    if pages is not None:
        row, token = in_cache(pages, n, token, real)
    x = load_heads(source, Tokens(row, token, head), real, DIM, WIDTH).to(tl.float32)
    if View(*source).base.dtype.element_ty.is_fp8():
        x *= tl.load(pointers(scales, row, token, head), real)[:, None]
    else:
        exponent = largest_exponents(x)
        if target is None:
            tl.atomic_max(amaxes + n * heads + head, tl.max(exponent), sem="relaxed")
        else:
            if amaxes is not None:
                exponent = tl.load(amaxes + n * heads + head).broadcast_to(ROWS)
            x, scale = encode(x, exponent, ELEMENT, HEADROOM)
            if scales is None:
                x = x.to(tl.float32) * scale[:, None]
            else:
                tl.store(pointers(scales, row, token, head), scale, real)
    if target is not None:
        store_heads(target, Tokens(row, token, head), real, DIM, x)


@functools.cache
def _launch(dim: int, element: Element) -> tuple[Launch, int]:
    width, dtype = triton.next_power_of_2(dim), tl.float8e4nv if element.name == "e4m3" else tl.float8e5
    rows = max(1, 8192 // width)
    return Launch(cast_kernel, DIM=dim, WIDTH=width, ROWS=rows, ELEMENT=dtype, HEADROOM=headroom(element)), rows


def cast(call: Call, side: int, element: Element, source: Tensor, target: Tensor, scales: Tensor | None) -> None:
    """`side` is `QUERIES` for tensors that are laid out like those, and `KEYS` for keys and values."""
    (launch, rows), tokens, table = _launch(source.shape[-1], element), call.longest[side], call.table
    pages = strided_pages(call) if side == KEYS else None
    given, *others = [
        x if x is None else strided(x if pages else call.by_sequence(x)) for x in (source, target, scales)
    ]
    count, heads = source.shape[call.plan.layout.index("b")] if table is None else table.shape[0], source.shape[-2]
    bounds = None if table is None else (table[:, 2 * side :], table.stride(0))
    tiles, amaxes = ceil_div(tokens, rows), None
    grid, extent = (count * tiles * heads,), (bounds, pages, tokens, heads, tiles)
    if side == KEYS and source.itemsize > 1:
        amaxes = source.new_zeros(count, heads, dtype=torch.int32)
        launch(source.device, grid, given, None, None, amaxes, *extent)
    launch(source.device, grid, given, *others, amaxes, *extent)
