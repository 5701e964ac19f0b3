"""Adam for many tensors in one launch. A table on the device says where they lie; each program takes one chunk."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ottava.common.formats import ceil_div
from ottava.kernels.quantize import codec
from ottava.kernels.runtime.device import is_capturing
from ottava.kernels.runtime.launch import Launch

TILE = tl.constexpr(1024)  # 4 for each thread, so that 16- and 32-bit tensors share one layout
CHUNK = tl.constexpr(8192)
TENSORS = tl.constexpr(256)  # in one table
WRITTEN = tl.constexpr(64)  # entries of a table for each launch of `write_kernel`
# A value travels as `2 * value + WRAPPING`: always 64 bits and odd, so that Triton never specialises on it.
WRAPPING = tl.constexpr(2**62 + 1)


@triton.jit
def write_kernel(table: tl.tensor, values: tl.tuple) -> None:
    for i in tl.static_range(WRITTEN):
        tl.store(table + i, (values[i] - WRAPPING) >> 1)


@triton.jit
def _locate(address: tl.tensor, like: tl.tensor, ALIGNED: tl.constexpr) -> tl.tensor:
    pointer = tl.load(address).to(like.dtype)
    if ALIGNED:
        pointer = tl.multiple_of(pointer, 16)
    return pointer


@triton.jit
def _value(params: tl.tensor, masters: tl.tensor, mask: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """What the step starts from. See `followed` and `with_remainder` in the reference."""
    if FORM == "master":
        value = tl.load(masters, mask).to(tl.float32)
    else:
        value = tl.load(params, mask).to(tl.float32)
    if FORM == "following master":
        master = tl.load(masters, mask).to(tl.float32)
        nearest = master.to(params.dtype.element_ty).to(tl.float32)
        value = tl.where(tl.abs(value - master) <= tl.abs(nearest - master), master, value)
    if FORM == "remainder":
        master = codec.floats(codec.bits(value) + tl.load(masters, mask).to(tl.int32))
        value = tl.where(master == master, master, value)
    return value


@triton.jit
def _update(
    pointers: tl.tuple,
    i: tl.tensor,
    mask: tl.tensor,
    rule: tl.tuple,
    rates: tl.tuple,
    FORM: tl.constexpr,
    STORES_GRADS: tl.constexpr,
) -> None:
    grads, params, first_moments, second_moments, masters = pointers
    beta1, rest1, beta2, rest2, eps, coupled_decay, decoupled_decay = rule
    lr, correction1, correction2, unscale = rates
    value = _value(params + i, masters + i, mask, FORM)
    unscaled = tl.load(grads + i, mask).to(tl.float32) * unscale
    grad = unscaled + coupled_decay * value
    m = beta1 * tl.load(first_moments + i, mask).to(tl.float32) + rest1 * grad
    v = beta2 * tl.load(second_moments + i, mask).to(tl.float32) + rest2 * grad * grad
    value -= lr * (m * correction1 / (tl.sqrt(v * correction2) + eps) + decoupled_decay * value)
    tl.store(first_moments + i, m, mask)
    tl.store(second_moments + i, v, mask)
    if STORES_GRADS:
        tl.store(grads + i, unscaled, mask)
    if FORM == "master" or FORM == "following master":
        tl.store(masters + i, value, mask)
    if FORM == "remainder":
        tl.store(masters + i, codec.bits(value).to(tl.int16), mask)
        value = tl.where(value == value, codec.floats((codec.bits(value) + 0x8000) & -0x10000), value)
    tl.store(params + i, value, mask)


@triton.jit(do_not_specialize=["count"])
def adam_kernel(
    table: tl.tensor,
    gradients: tl.tensor,
    count: tl.tensor,
    like: tl.tuple,
    rule: tl.tuple,
    rates: tl.tuple,  # or a pointer to them
    skip: tl.tensor,
    FORM: tl.constexpr,
    STORES_GRADS: tl.constexpr,
    ALIGNED: tl.constexpr,
    RATES_IN_MEMORY: tl.constexpr,
) -> None:
    """The table's rows hold, for each of `count` tensors, its first chunk, its size and the addresses of its parts.

    Those of the gradients have a table of their own, since they alone may move from step to step.
    """
    if skip is not None:
        if tl.load(skip) != 0:
            return
    if RATES_IN_MEMORY:
        factors = tl.load(rates), tl.load(rates + 1), tl.load(rates + 2), tl.load(rates + 3)
    else:
        factors = rates
    chunk, each = tl.program_id(0), tl.arange(0, TENSORS)
    index = tl.sum((tl.load(table + each, each < count, chunk + 1) <= chunk).to(tl.int32)) - 1
    table += index
    begin, size = (chunk - tl.load(table)) * CHUNK, tl.load(table + count)
    LAST: tl.constexpr = len(like) - 1  # without masters, the last pointer goes unused
    pointers = (
        _locate(gradients + index, like[0], ALIGNED),
        _locate(table + 2 * count, like[1], ALIGNED),
        _locate(table + 3 * count, like[2], ALIGNED),
        _locate(table + 4 * count, like[3], ALIGNED),
        _locate(table + (1 + LAST) * count, like[LAST], ALIGNED),
    )
    for offset in range(0, tl.minimum(size - begin, CHUNK).to(tl.int32), TILE):
        i = begin + offset + tl.arange(0, TILE)
        if begin + offset + TILE <= size:  # a mask would break up the vector loads
            _update(pointers, i, None, rule, factors, FORM, STORES_GRADS)
        else:
            _update(pointers, i, i < size, rule, factors, FORM, STORES_GRADS)


_write = Launch(write_kernel, num_warps=1)


@functools.cache
def _launch(form: str, stores_grads: bool, aligned: bool, rates_in_memory: bool) -> Launch:
    return Launch(
        adam_kernel, FORM=form, STORES_GRADS=stores_grads, ALIGNED=aligned, RATES_IN_MEMORY=rates_in_memory, num_warps=8
    )


def _written(device: torch.device, entries: Sequence[int]) -> Tensor:
    """Through launches, which never wait for the device and which a graph can capture."""
    values = [2 * value + WRAPPING.value for value in entries]
    values += values[:1] * (-len(values) % WRITTEN.value)
    table = torch.empty(len(values), dtype=torch.int64, device=device)
    for start in range(0, len(values), WRITTEN.value):
        _write(device, (1,), table[start:], tuple(values[start : start + WRITTEN.value]))
    return table


@functools.lru_cache(maxsize=256)
def _table(device: torch.device, stream: Any, sizes: tuple[int, ...], addresses: tuple[int, ...]) -> tuple[Any, ...]:
    """The table, its chunks, and whether all is aligned."""
    *starts, chunks = itertools.accumulate((ceil_div(size, CHUNK.value) for size in sizes), initial=0)
    return _written(device, (*starts, *sizes, *addresses)), chunks, not any(address % 16 for address in addresses)


def _addresses(*columns: Sequence[Tensor]) -> tuple[int, ...]:
    return tuple(map(Tensor.data_ptr, itertools.chain(*columns)))


def update(
    columns: Sequence[Sequence[Tensor]],
    rule: tuple[float, ...],
    rates: Any,
    skip: Tensor | None,
    *,
    masters_follow: bool,
    stores_grads: bool,
) -> None:
    """Gradients, parameters, two moments and perhaps masters: all contiguous, and of one dtype in each column."""
    like, device = tuple(column[0] for column in columns), columns[0][0].device
    master = "following master" if masters_follow else "master"
    form = "plain" if len(like) == 4 else "remainder" if like[4].dtype == torch.int16 else master
    stream = torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else None
    # A graph writes tables of its own, which the cache could otherwise free under it.
    tables = _table.__wrapped__ if is_capturing() else _table
    for start in range(0, len(columns[0]), TENSORS.value):
        grads, *others = (column[start : start + TENSORS.value] for column in columns)
        table, chunks, aligned = tables(device, stream, tuple(map(Tensor.numel, grads)), _addresses(*others))
        gradients, _, also_aligned = tables(device, stream, (), _addresses(grads))
        launch = _launch(form, stores_grads, aligned and also_aligned, isinstance(rates, Tensor))
        launch(device, (chunks,), table, gradients, len(grads), like, rule, rates, skip)
