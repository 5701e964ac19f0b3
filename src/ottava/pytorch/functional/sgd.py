"""One step of SGD on lists of tensors."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from ottava.common.dispatch import Backend, Dispatcher
from ottava.common.hardware import Hardware
from ottava.kernels.runtime.device import hardware_of
from ottava.pytorch.functional.rows import Batch, Columns, Kind, overwrite
from ottava.pytorch.runtime import internals


class Rule(NamedTuple):
    weight_decay: float
    momentum: float
    dampening: float
    lr: float
    nesterov: bool
    wd_after_momentum: bool


def sgd(batches: Iterable[Batch], rule: Rule, first: bool, skip: Tensor | None = None) -> None:
    """Update in place. Each row is a gradient, its parameter and its momentum, which the `first` step fills."""
    for kind, device, columns in batches:
        _sgd.choose(kind, hardware_of(device)).run(columns, rule, first, skip)
        torch.autograd.graph.increment_version(columns[1])


def _torch(columns: Columns, rule: Rule, first: bool, skip: Tensor | None) -> None:
    grads, params, buffers = map(list, columns)
    options = rule._asdict()
    found_inf = None if skip is None else (skip.reshape(()) != 0).float()
    if options.pop("wd_after_momentum"):
        kept = 1 - rule.lr * options["weight_decay"] * (1 if found_inf is None else 1 - found_inf)
        torch._foreach_mul_(params, kept)
        options["weight_decay"] = 0.0
    buffers = buffers if rule.momentum else []
    internals.fused_sgd(params, grads, buffers, **options, maximize=False, is_first_step=first, found_inf=found_inf)


def _torch_declines(kind: Kind, hardware: Hardware) -> str | None:
    if hardware.kind != "cuda":  # on the CPU, torch 2.13 leaves BF16 parameters as they were
        return f"needs an NVIDIA GPU, not {hardware.kind}"
    return None if kind.contiguous and len(set(kind.dtypes)) == 1 else "needs contiguous tensors of one dtype"


def _reference(columns: Columns, rule: Rule, first: bool, skip: Tensor | None) -> None:
    early, late = (0, rule.weight_decay) if rule.wd_after_momentum else (rule.weight_decay, 0)
    for grad, param, buffer in zip(*columns):
        value = param.to(torch.promote_types(param.dtype, torch.float32))
        change = grad + early * value
        if rule.momentum:
            velocity = change if first else rule.momentum * buffer.to(value.dtype) + (1 - rule.dampening) * change
            change = change + rule.momentum * velocity if rule.nesterov else velocity
            overwrite([buffer], [velocity], skip)
        overwrite([param], [value - rule.lr * (change + late * value)], skip)


_sgd = Dispatcher("sgd", [Backend("torch", _torch, _torch_declines), Backend("reference", _reference)])
