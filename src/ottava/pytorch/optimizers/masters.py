"""Master weights for quantized parameters, whose codes would round small updates away.

`FusedAdam` keeps its own. Torch's optimizers are lent some, in place of the parameters, for the length of each step.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ottava.pytorch.tensor.quantized import QuantizedTensor

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def followed_by_rows(weight: QuantizedTensor, master: Tensor) -> Tensor:
    """The master where the weight was quantized from it, and the weight's values where it has been overwritten.

    Those share scales, so a row is kept or replaced whole.
    """
    value, expected = weight.float(), weight.clone().quantize_(master).float()  # type: ignore[attr-defined]
    # A weight that was saved in 16 bits, and quantized again, has moved by that rounding.
    intact = torch.isclose(value, expected, rtol=torch.finfo(torch.bfloat16).eps, atol=0)
    return torch.where(intact.all(-1, keepdim=True), master, value)


class _Masters:
    """The FP32 masters of one of torch's optimizers. Between steps, it holds the parameters themselves."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.masters: dict[QuantizedTensor, Tensor] = {}
        self.lent: dict[Tensor, QuantizedTensor] = {}  # the weight of each master that stands in for one
        handle = optimizer.register_step_post_hook(self.take_back)
        handle.hooks_dict_ref().move_to_end(handle.id, last=False)  # type: ignore[union-attr]  # others read the weights

    @torch.no_grad()
    def lend(self, optimizer: Optimizer) -> None:
        for weight in _quantized(optimizer):
            if weight.grad is not None:
                master = self._master(weight)
                master.grad, self.lent[master] = weight.grad.float(), weight
                for name, value in optimizer.state.get(weight, {}).items():  # a load casts these to the weight's dtype
                    if isinstance(value, Tensor) and value.dtype == weight.dtype:
                        optimizer.state[weight][name] = value.float()
        _exchange(optimizer, {weight: master for master, weight in self.lent.items()})

    def _master(self, weight: QuantizedTensor) -> Tensor:
        """It keeps its address, which a CUDA graph may hold."""
        master = self.masters.get(weight)
        if master is None or master.device != weight.device:
            master = self.masters[weight] = weight.float()
            return master
        return master.copy_(followed_by_rows(weight, master))

    @torch.compiler.disable
    @torch.no_grad()
    def take_back(self, optimizer: Optimizer, *_: object) -> None:
        _exchange(optimizer, self.lent)
        for master, weight in self.lent.items():
            weight.quantize_(master)
            master.grad = None
        self.lent = {}


def _quantized(optimizer: Optimizer) -> list[QuantizedTensor]:
    params = [param for group in optimizer.param_groups for param in group["params"]]
    return [param for param in params if isinstance(param, QuantizedTensor)]


def _exchange(optimizer: Optimizer, others: dict[Any, Any]) -> None:
    """Put each of the `others` in the place of its key."""
    for group in optimizer.param_groups:
        group["params"][:] = [others.get(param, param) for param in group["params"]]
    for param, other in others.items():
        if param in optimizer.state:
            optimizer.state[other] = optimizer.state.pop(param)


def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
    """Other libraries' optimizers may hold their parameters in places that we cannot see."""
    if "_ottava_masters" in vars(optimizer) or (_quantized(optimizer) and _is_torchs(optimizer)):
        return _with_masters(optimizer, *args[1:], **kwargs)
    return None


def _is_torchs(optimizer: Optimizer) -> bool:
    return type(optimizer).step.__module__.startswith("torch.optim.")


@torch.compiler.disable(reason="weights that are stored quantized run in eager mode")
def _with_masters(optimizer: Optimizer, closure: Callable[[], Any] | None = None) -> Arguments:
    """The masters go in at the end of the closure, since that and the user's own hooks may still set gradients."""
    masters = vars(optimizer).get("_ottava_masters") or vars(optimizer).setdefault(
        "_ottava_masters", _Masters(optimizer)
    )

    @torch.compiler.disable
    def evaluate() -> Any:
        masters.take_back(optimizer)  # L-BFGS evaluates several times in a step
        loss = closure and closure()
        masters.lend(optimizer)
        return loss

    return (optimizer,), {"closure": evaluate}


register_optimizer_step_pre_hook(_before_step)
