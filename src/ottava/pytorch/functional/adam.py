"""One step of Adam on lists of tensors. The arithmetic is FP32, whatever they store."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ottava import kernels
from ottava.common.dispatch import Backend, Dispatcher
from ottava.common.hardware import Hardware
from ottava.kernels.runtime.device import hardware_of
from ottava.pytorch.functional.rows import Batch, Columns, Kind, overwrite
from ottava.pytorch.runtime.trial import Noise, Run, on_trial, side_by_side

Rates = tuple[float, ...] | Tensor


class Step(NamedTuple):
    """The settings of one step. The rate and the number may be tensors on the device, for a CUDA graph."""

    lr: float | Tensor
    betas: tuple[float, float]
    eps: float
    number: int | Tensor  # from 1
    decoupled: bool  # AdamW
    bias_correction: bool
    weight_decay: float
    unscale: float | Tensor = 1.0  # multiplies the gradients
    skip: Tensor | None = None  # if not zero, nothing changes
    masters_follow: bool = False  # a master gives way where its parameter has been overwritten
    stores_grads: bool = False  # the gradients are left multiplied by `unscale`

    def rule(self) -> tuple[float, ...]:
        """As the kernel takes it: `beta1, 1 - beta1, beta2, 1 - beta2, eps, coupled decay, decoupled decay`."""
        (beta1, beta2), decays = self.betas, (0, self.weight_decay) if self.decoupled else (self.weight_decay, 0)
        return tuple(map(float, (beta1, 1 - beta1, beta2, 1 - beta2, self.eps, *decays)))

    def rates(self, device: torch.device) -> Rates:
        """The rate, both bias corrections and `unscale`: floats, or one tensor if any is on the device."""
        number = self.number.double() if isinstance(self.number, Tensor) else self.number
        corrections = [1 / (1 - beta**number) if self.bias_correction else 1 for beta in self.betas]
        rates = self.lr, *corrections, self.unscale
        if not any(isinstance(rate, Tensor) for rate in rates):
            return tuple(map(float, rates))
        ones = torch.ones((), dtype=torch.float32, device=device)
        return torch.stack(
            [ones * (r.reshape(()).to(device, ones.dtype) if isinstance(r, Tensor) else r) for r in rates]
        )


def adam(batches: Iterable[Batch], step: Step) -> None:
    """Update in place. A row is a gradient, its parameter, two moments and perhaps a master (as int16, a remainder)."""
    for problem, device, columns in batches:
        _adam.choose(problem, hardware_of(device)).run(
            columns,
            step.rule(),
            step.rates(device),
            None if step.skip is None else step.skip.to(device),
            masters_follow=step.masters_follow,
            stores_grads=step.stores_grads,
        )


def followed(param: Tensor, master: Tensor) -> Tensor:
    """In FP32, the master where the parameter is a rounding of it, and the parameter where that was overwritten.

    Only the values can tell: a write through `.data`, or by a CUDA graph, leaves no trace on the host.
    """
    value, master = param.float(), master.float()
    return torch.where((value - master).abs() <= (master.to(param.dtype) - master).abs(), master, value)


def with_remainder(param: Tensor, remainder: Tensor) -> Tensor:
    """The FP32 value that a BF16 parameter and its int16 remainder stand for."""
    value = param.float()
    master = (value.view(torch.int32) + remainder).view(torch.float32)
    return torch.where(master.isnan(), value, master)  # a zero that was written over a negative remainder


def split_remainder(value: Tensor) -> tuple[Tensor, Tensor]:
    """An FP32 value as its nearest BF16 and an int16 remainder. Ties round away from zero, so that this always fits."""
    bits = value.view(torch.int32)
    nearest = torch.where(value.isnan(), value, ((bits + 0x8000) & -0x10000).view(torch.float32))
    return nearest.bfloat16(), bits.to(torch.int16)


def _reference(
    columns: Columns,
    rule: tuple[float, ...],
    rates: Rates,
    skip: Tensor | None,
    *,
    masters_follow: bool,
    stores_grads: bool,
) -> None:
    beta1, rest1, beta2, rest2, eps, coupled_decay, decoupled_decay = rule
    lr, correction1, correction2, unscale = rates
    for grad, param, m, v, *master in zip(*columns):
        remainder = bool(master) and master[0].dtype == torch.int16
        if remainder:
            value = with_remainder(param, master[0])
        elif master:
            value = followed(param, master[0]) if masters_follow else master[0].float()
        else:
            value = param.float()
        unscaled = grad.float() * unscale
        if stores_grads:
            overwrite([grad], [unscaled], skip)
        grad = unscaled.add_(value, alpha=coupled_decay)
        first = (m.float() * beta1).add_(grad, alpha=rest1)
        second = (v.float() * beta2).addcmul_(grad, grad, value=rest2)
        change = (first * correction1).div_((second * correction2).sqrt_().add_(eps))
        value = value - change.add_(value, alpha=decoupled_decay).mul_(lr)
        results = first, second, *(split_remainder(value) if remainder else (value, value))
        overwrite((m, v, param, *master), results, skip)


def _declines(problem: Kind, hardware: Hardware) -> str | None:
    return hardware.without_triton() or (None if problem.contiguous else "needs contiguous tensors")


def _attempt(run: Run, problem: Kind, noise: Noise) -> Iterator[tuple[Tensor, Tensor]]:
    """Steps as large as the parameters: a plain one, and one with every option and with its rates on the device."""

    def row(size: int) -> tuple[Tensor, ...]:
        grad, param, m, v, *master = (noise(size, dtype=dtype) for dtype in problem.dtypes)
        return grad, param, m, v.abs() + 1, *(param.to(x.dtype) if x.is_floating_point() else x for x in master)

    columns = tuple(zip(*map(row, (7, 20_000, 4096))))
    zero = noise(1, dtype=torch.float32).zero_()
    plain = Step(0.5, (0.9, 0.99), 1e-8, number=2, decoupled=True, bias_correction=True, weight_decay=0.5)
    for step in plain, plain._replace(unscale=zero + 0.5, skip=zero, masters_follow=True, stores_grads=True):
        options: dict[str, Any] = {"masters_follow": step.masters_follow, "stores_grads": step.stores_grads}
        args = columns, step.rule(), step.rates(zero.device), step.skip
        pairs = side_by_side(partial(run, **options), partial(_reference, **options), args)
        yield from (pair for pair in pairs if pair[1].is_floating_point())  # a remainder differs with any rounding


_triton = Backend("triton", lambda *args, **options: kernels.adam.update(*args, **options), _declines)
_adam = Dispatcher("adam", [*on_trial("Adam", _attempt, _triton), Backend("reference", _reference)])
