"""Delayed scaling's state, and its update."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ottava import kernels
from ottava.common.dispatch import Backend
from ottava.common.plan import Delay
from ottava.pytorch.functional.reference import F32_MAX
from ottava.pytorch.op import Op, needs_triton


class Scales(NamedTuple):
    """One direction of a layer: `scale[slots]` and `amax_history[length, slots]`, whose row 0 collects new amaxes."""

    scale: Tensor
    amax_history: Tensor


class Update(NamedTuple):
    """How a `Scales` advances."""

    delay: Delay
    maxima: tuple[float, ...]  # the largest value of each slot's element
    group: str | None  # the name of the process group that shares the amaxes


def advance(pending: Sequence[tuple[Scales, Update]]) -> None:
    """Turn the collected amaxes into new scales. One that is Inf or NaN counts as none: it says nothing of the next."""
    for scales, update in pending:
        if update.delay.has_callbacks:
            _update_with_callbacks(scales, update)
        else:
            _update(scales, update)


def _limits(update: Update) -> tuple[float, ...]:
    return tuple(maximum * 2.0**-update.delay.margin for maximum in update.maxima)


def _rolled(history: Tensor) -> Tensor:
    rolled = history.roll(-1, 0)
    rolled[0] = 0
    return rolled


def _amax(history: Tensor, algo: Any) -> Tensor:
    return algo(history) if callable(algo) else history.amax(0) if algo == "max" else history[0]


def _new_scale(scale: Tensor, amax: Tensor, update: Update) -> Tensor:
    limits = torch.stack([scale.new_full((), limit) for limit in _limits(update)])  # no copy from the host
    return torch.where(amax.isfinite() & (amax > 0), (limits / amax).clamp_max(F32_MAX), scale)


def _finite(history: Tensor) -> Tensor:
    return history.nan_to_num(0.0, 0.0, 0.0)


def _update_reference(scales: Scales, update: Update) -> None:
    scale, history = scales.scale, _finite(scales.amax_history)
    seen = history[0] != 0  # a slot that recorded nothing stands still
    scale.copy_(torch.where(seen, _new_scale(scale, _amax(history, update.delay.amax_algo), update), scale))
    scales.amax_history[0] = 0
    scales.amax_history.copy_(torch.where(seen, _rolled(history), scales.amax_history))


@torch.no_grad()
def _update_with_callbacks(scales: Scales, update: Update) -> None:
    """As in Transformer Engine, the history shifts on this path even if nothing was recorded."""
    scale, history, finite = scales.scale, _finite(scales.amax_history), scales.amax_history[0].isfinite()
    amax, compute = _amax(history, update.delay.amax_algo), update.delay.scale_algo
    new = _new_scale(scale, amax, update) if compute is None else compute(amax, scale.clone(), update.maxima[0])
    scale.copy_(torch.where(finite, torch.empty_like(scale).copy_(new), scale))
    scales.amax_history.copy_(torch.where(finite, _rolled(history), history))


def _update_triton(scales: Scales, update: Update) -> None:
    kernels.delayed.update(*scales, _limits(update), update.delay.amax_algo == "most_recent")


_update = Op(
    "update_scales",
    lambda scales, update: (update.delay.amax_algo, scales.scale.device),
    lambda scales, update: None,
    [Backend("triton", _update_triton, needs_triton), Backend("reference", _update_reference)],
    mutates=("scales",),
)
