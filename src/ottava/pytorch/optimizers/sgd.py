"""`FusedSGD`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ottava.pytorch.functional.rows import batches
from ottava.pytorch.functional.sgd import Rule, sgd
from ottava.pytorch.optimizers.base import FusedOptimizer, check_nonnegative, evaluated, local, with_gradients
from ottava.pytorch.tensor.quantized import QuantizedTensor

_OPTIONS = ("weight_decay", "momentum", "dampening", "lr", "nesterov")  # of each parameter group


class FusedSGD(FusedOptimizer):
    """`torch.optim.SGD`. With `wd_after_momentum`, the decay goes straight to the parameters."""

    def __init__(
        self,
        params: Any,
        lr: float,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        wd_after_momentum: bool = False,
        materialize_master_grads: bool = True,
        set_grad_none: bool | None = None,
    ) -> None:
        check_nonnegative(lr=lr, momentum=momentum, weight_decay=weight_decay)
        if nesterov and (not momentum or dampening):
            raise ValueError(f"nesterov=True needs momentum and no dampening, got {momentum=} and {dampening=}")
        self.wd_after_momentum = wd_after_momentum
        defaults = dict(zip(_OPTIONS, (weight_decay, momentum, dampening, lr, nesterov)))
        super().__init__(params, defaults, set_grad_none)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = evaluated(closure)
        work = [(group, with_gradients(group["params"])[0]) for group in self.param_groups]
        if any(isinstance(local(param), QuantizedTensor) for _, params in work for param in params):
            raise ValueError("FusedSGD cannot update a quantized parameter; use FusedAdam(master_weights=True)")
        for group, params in work:
            rule = Rule(**{name: group[name] for name in _OPTIONS}, wd_after_momentum=self.wd_after_momentum)
            new = [bool(rule.momentum) and "momentum_buffer" not in self.state[param] for param in params]
            for first in set(new):
                self._update([param for param, is_new in zip(params, new) if is_new == first], rule, first)
        return loss

    def _update(self, params: list[Tensor], rule: Rule, first: bool) -> None:
        for param in params if first else ():
            self.state[param]["momentum_buffer"] = torch.zeros_like(param)
        buffers = [self.state[param]["momentum_buffer"] for param in params] if rule.momentum else params
        columns = [param.grad for param in params], params, buffers
        sgd(batches([list(map(local, column)) for column in columns]), rule, first)
