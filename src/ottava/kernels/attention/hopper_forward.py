"""Attention's forward pass for Hopper: the launch of `hopper_queries`, and the transpose of FP8 values before it."""

import functools
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ottava.common.formats import ceil_div
from ottava.kernels.attention import hopper_layouts as layouts
from ottava.kernels.attention.hopper_layouts import interleaved, scratch_row
from ottava.kernels.attention.hopper_queries import forward_kernel
from ottava.kernels.attention.records import Call, Result, empty_result
from ottava.kernels.attention.scores import (
    Spec,
    Tokens,
    load_heads,
    span_of,
    spec_of,
    strided_head_terms,
    strided_scales,
)
from ottava.kernels.runtime.device import hardware_of
from ottava.kernels.runtime.launch import Launch, strided
from ottava.kernels.sm90 import hopper


@triton.jit(do_not_specialize=["keys", "step"])
def transpose_kernel(
    v: tl.tuple,
    target: tl.tuple,
    table: tl.tensor,
    keys: tl.tensor,
    step: tl.tensor,
    SPEC: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """FP8 products contract over contiguous elements only, so values go to `[heads * WIDTH, scratch rows]`."""
    transposed, pitch, _one = target
    n, first = tl.program_id(0) // tl.cdiv(keys, 128), tl.program_id(0) % tl.cdiv(keys, 128) * 128
    span, head, j = span_of(table, n, keys, keys, SPEC), tl.program_id(1), first + tl.arange(0, 128)
    if first < span.keys:
        tile = load_heads(v, Tokens(n, span.key_start + j, head), j < span.keys, SPEC.value_dim, WIDTH)
        channel = (head * WIDTH + tl.arange(0, WIDTH)).to(tl.int64)[:, None]
        column = tl.multiple_of(scratch_row(n, span.key_start, step), 128) + j[None, :]
        tl.store(transposed + channel * pitch + column, interleaved(tile.T))


@functools.cache
def _launches(spec: Spec, width: int) -> tuple[Launch, Launch]:
    return Launch(forward_kernel, SPEC=spec, maxnreg=168), Launch(transpose_kernel, SPEC=spec, WIDTH=width)


def _transposed(call: Call, v: Tensor, width: int, launch: Launch) -> tuple[Any, int]:
    """A descriptor of the FP8 values as `[heads * width, scratch rows]`, and the step of those rows."""
    (step, rows), keys = layouts.scratch_rows(call, v), call.longest[1]
    target = v.new_empty(v.shape[2] * width, rows)
    launch(v.device, (len(v) * ceil_div(keys, 128), v.shape[2]), strided(v), strided(target), call.table, keys, step)
    return hopper.describe_matrix(target, width, 128), step


def forward(call: Call) -> Result:
    (q, k, v), (queries, keys), width = call.heads(), call.longest, layouts.width_of(call)
    result, (launch, transpose) = empty_result(call, call.has_idle_tokens), _launches(spec_of(call), width)
    key_rows, (count, _, heads, _) = 64 if width == 256 and call.scales is None else 128, q.shape
    *tensors, strides = layouts.described(
        (q, 64, width), (k, key_rows, width), (call.by_sequence(result.out), 64, min(width, 128))
    )
    if call.scales is None:
        (values, value_strides), step = layouts.describe_heads(v, key_rows, width), 0
    else:
        (values, step), value_strides = _transposed(call, v, width, transpose), (0, 0)
    # A section of heads runs at once, to even out the load, but the keys of very many would overflow L2.
    together = count if call.sequences is None and count * k.shape[2] <= 16 else 1
    section, tiles = together * heads if k.shape[2] <= 16 else 1, count * heads * ceil_div(queries, 128)
    launch(
        q.device,
        (min(tiles, hardware_of(q.device).processors),),
        values,
        *tensors,
        (*strides, value_strides),
        tuple([strided(call.rows(x)) for x in (result.lse, result.peaks) if x is not None]),
        call.table,
        strided_scales(call),
        strided_head_terms(call),
        *(tiles, queries, keys, heads, section, step),
    )
    return result
