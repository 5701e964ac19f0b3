"""Delayed scaling's state, and its update."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ottava import kernels
from ottava.common.plan import Delay
from ottava.pytorch.functional.reference import F32_MAX
from ottava.pytorch.runtime.op import Op, triton_or_reference


class Scales(NamedTuple):
    """One direction of a layer: `scale[slots]` and `amax_history[length, slots]`, whose row 0 collects new amaxes."""

    scale: Tensor
    amax_history: Tensor


class Update(NamedTuple):
    """How a `Scales` advances."""

    delay: Delay
    maxima: tuple[float, ...]  # the largest value of each slot's element
    process_group: str | None  # the name of the one that shares the amaxes


Advance = tuple[Scales, Update]  # scales that are about to advance, and how


def advance(advances: Sequence[Advance]) -> None:
    """Turn the collected amaxes into new scales. One that is Inf or NaN counts as none: it says nothing of the next."""
    for scales, update in advances:
        (_update_reference if update.delay.has_callbacks else _update)(scales, update)


def _limits(update: Update) -> tuple[float, ...]:
    """For each slot, the code that the amax is to map to."""
    factor = 2.0**-update.delay.margin
    return update.maxima if factor == 1 else tuple([maximum * factor for maximum in update.maxima])


@torch.no_grad()
def _update_reference(scales: Scales, update: Update) -> None:
    """A slot that recorded nothing stands still. With callbacks it moves even then, as in Transformer Engine."""
    (scale, stored), delay = scales, update.delay
    history, algo = stored.nan_to_num(0.0, 0.0, 0.0), delay.amax_algo
    moves = stored[0].isfinite() if delay.has_callbacks else history[0] != 0
    amax = algo(history) if callable(algo) else history.amax(0) if algo == "max" else history[0]
    if delay.scale_algo is None:
        limits = torch.stack([scale.new_full((), limit) for limit in _limits(update)])  # no copy from the host
        new = torch.where(amax.isfinite() & (amax > 0), (limits / amax).clamp_max(F32_MAX), scale)
    else:
        new = torch.empty_like(scale).copy_(delay.scale_algo(amax, scale.clone(), update.maxima[0]))
    scale.copy_(torch.where(moves, new, scale))
    stored.copy_(torch.where(moves, history.roll(-1, 0), stored))
    stored[0] = 0


def _update_triton(scales: Scales, update: Update) -> None:
    kernels.quantize.delayed.update(*scales, _limits(update), update.delay.amax_algo == "most_recent")


_update = Op(
    "update_scales",
    lambda scales, update: (update.delay.amax_algo, scales.scale.device),
    lambda scales, update: None,
    triton_or_reference(_update_triton, _update_reference),
    mutates=("scales",),
)
