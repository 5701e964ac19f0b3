"""Attention's forward pass for Hopper: the launch of `hopper_queries`, and the transpose of FP8 values before it."""

import functools
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ottava.common.formats import ceil_div
from ottava.kernels.attention import hopper_layouts as layouts
from ottava.kernels.attention.hopper_layouts import interleaved, scratch_row
from ottava.kernels.attention.hopper_queries import Tile, forward_kernel
from ottava.kernels.attention.records import Call, Result, empty_result
from ottava.kernels.attention.scores import (
    Spec,
    Tokens,
    load_heads,
    padded,
    span_of,
    spec_of,
    strided_head_terms,
    strided_scales,
)
from ottava.kernels.runtime.device import hardware_of
from ottava.kernels.runtime.launch import Launch, strided
from ottava.kernels.sm90 import hopper, scheduler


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


class _Plan(NamedTuple):
    """The launches for one kind of call, and the shapes of what they copy."""

    main: Launch
    transpose: Launch
    keys: int  # in a step
    part: int  # channels in a part of the queries and keys
    values: int  # channels of the values
    out: int  # channels of the output in one copy


@functools.cache
def _plan(spec: Spec) -> _Plan:
    width, value_width = layouts.widths_of(spec)
    values = padded(value_width.channels)
    keys = 128 if values <= 128 or spec.fp8 else 64
    held = values <= 128 and not spec.fp8  # ptxas would overwrite FP8 queries in registers with the probabilities
    out = 64 if width != value_width else min(values, 128)  # 128 keys of 192 channels leave no more shared memory
    main = Launch(forward_kernel, SPEC=spec, TILE=Tile(width.parts, keys, held), maxnreg=168)
    return _Plan(main, Launch(transpose_kernel, SPEC=spec, WIDTH=values), keys, width.part, values, out)


def _transposed(call: Call, v: Tensor, width: int, launch: Launch) -> tuple[Any, int]:
    """A descriptor of the FP8 values as `[heads * width, scratch rows]`, and the step of those rows."""
    (step, rows), keys = layouts.scratch_rows(call, v), call.longest[1]
    target = v.new_empty(v.shape[2] * width, rows)
    launch(v.device, (len(v) * ceil_div(keys, 128), v.shape[2]), strided(v), strided(target), call.table, keys, step)
    return hopper.describe_matrix(target, width, 128), step


def forward(call: Call) -> Result:
    (q, k, v), (queries, keys), plan = call.heads(), call.longest, _plan(spec_of(call))
    result, (count, _, heads, _) = empty_result(call, call.has_idle_tokens), q.shape
    *tensors, strides = layouts.described(
        (q, 64, plan.part), (k, plan.keys, plan.part), (call.by_sequence(result.out), 64, plan.out)
    )
    if call.scales is None:
        (values, value_strides), step = layouts.describe_heads(v, plan.keys, plan.values), 0
    else:
        (values, step), value_strides = _transposed(call, v, plan.values, plan.transpose), (0, 0)
    # A section of heads runs at once, to even out the load, but the keys of very many would overflow L2.
    together = count if call.sequences is None and count * k.shape[2] <= 16 else 1
    section, tiles = together * heads if k.shape[2] <= 16 else 1, count * heads * ceil_div(queries, 128)
    plan.main(
        q.device,
        (min(tiles, hardware_of(q.device).processors),),
        values,
        *tensors,
        (*strides, value_strides),
        tuple([strided(call.rows(x)) for x in (result.lse, result.peaks) if x is not None]),
        scheduler.new_counter(q.device),
        call.table,
        strided_scales(call),
        strided_head_terms(call),
        *(tiles, queries, keys, heads, section, step),
    )
    return result
