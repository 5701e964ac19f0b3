"""The update of delayed scales: one program per slot."""

import functools

import triton
import triton.language as tl
from torch import Tensor

from ottava.kernels.quantize import codec
from ottava.kernels.runtime.launch import Launch

CHUNK = tl.constexpr(1024)


@triton.jit
def _finite(amax: tl.tensor) -> tl.tensor:
    """Inf and NaN count as no amax."""
    return tl.where(amax < codec.INF, amax, 0.0)


@triton.jit(do_not_specialize=["length"])
def update_kernel(
    scales: tl.tensor, history: tl.tensor, length: tl.tensor, LIMITS: tl.constexpr, LATEST: tl.constexpr
) -> None:
    slot, slots = tl.program_id(0), tl.num_programs(0)
    history += slot
    newest = tl.load(history)
    tl.debug_barrier()  # every thread has read it before one clears it
    if _finite(newest) == 0:
        tl.store(history, 0.0)
    else:
        peak = newest
        for top in range(0, length, CHUNK):  # [a, h1, h2, ...] becomes [0, h2, ..., a]
            row = top + tl.arange(0, CHUNK)
            older = _finite(tl.load(history + (row + 1) * slots, row + 1 < length, 0.0))
            shifted = tl.where(row == length - 1, newest, older)
            if not LATEST:
                peak = tl.maximum(peak, tl.max(shifted))
            tl.debug_barrier()  # each row is read by one thread and written by another
            tl.store(history + row * slots, tl.where(row == 0, 0.0, shifted), row < length)
        limit = tl.zeros((), tl.float32)
        for i in tl.static_range(len(LIMITS)):
            limit = tl.where(slot == i, LIMITS[i], limit)
        tl.store(scales + slot, tl.minimum(tl.div_rn(limit, peak), codec.F32_MAX))


@functools.cache
def _launch(limits: tuple[float, ...], latest: bool) -> Launch:
    return Launch(update_kernel, LIMITS=limits, LATEST=latest, num_warps=4)


def update(scale: Tensor, history: Tensor, limits: tuple[float, ...], latest: bool) -> None:
    """`limits` holds each slot's largest value, less the margin. Both tensors are contiguous."""
    _launch(limits, latest)(scale.device, (len(limits),), scale, history, history.shape[0])
