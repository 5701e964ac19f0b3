"""What the optimizers share."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ottava.pytorch.runtime import internals
from ottava.pytorch.tensor.quantized import QuantizedTensor
from ottava.pytorch.tensor.shard import WeightShard


def local(tensor: Any) -> Any:
    """The values that this rank holds of a tensor, which FSDP2 may have sharded."""
    if type(tensor) in (Tensor, nn.Parameter):
        return tensor
    shard = internals.local_part(tensor)
    return shard.precise if isinstance(shard, WeightShard) else shard


def check_nonnegative(**values: Any) -> None:
    for name, value in values.items():
        if isinstance(value, str) or not value >= 0:  # YAML reads 1e-3 as a string
            raise ValueError(f"{name}={value!r} must be a number of at least 0")


def check_not_decoded(param: Tensor) -> None:
    """Refuse a flat view of a quantized tensor. It is a decoded copy, so the weight would never see the update."""
    if isinstance(internals.viewed_tensor(param), QuantizedTensor) and not isinstance(param, QuantizedTensor):
        raise ValueError(
            f"a parameter of shape {tuple(param.shape)} is a slice of a quantized weight; pass the whole weight, or in "
            "Megatron-Core use fp8_recipe='tensorwise' or use_precision_aware_optimizer=False"
        )


def with_gradients(params: list[Tensor], attribute: str = "grad") -> tuple[list[Tensor], list[Tensor]]:
    """The parameters that have a gradient under `attribute`, and those gradients."""
    found = [getattr(param, attribute, None) for param in params]
    grads = [grad for grad in found if grad is not None]
    if sparse := [grad for grad in grads if grad.is_sparse]:
        raise ValueError(f"a gradient of shape {tuple(sparse[0].shape)} is sparse; build its layer with sparse=False")
    return [param for param, grad in zip(params, found) if grad is not None], grads


def evaluated(closure: Callable[[], Any] | None) -> Any:
    with torch.enable_grad():
        return closure and closure()


class FusedOptimizer(torch.optim.Optimizer):
    def __init__(self, params: Any, defaults: dict[str, Any], set_grad_none: bool | None) -> None:
        super().__init__(params, defaults)
        self.set_grad_none = set_grad_none

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        for option in ("amsgrad", "maximize"):
            if param_group.get(option):
                raise NotImplementedError(f"a group has {option}=True, which is not implemented; use torch.optim")
        super().add_param_group(param_group)
        for param in param_group["params"]:
            check_not_decoded(param)

    def __getstate__(self) -> dict[str, Any]:
        """Torch would drop a subclass's settings. `step` is there if a scheduler has wrapped it."""
        return {name: value for name, value in vars(self).items() if not name.startswith("_") and name != "step"}

    def _sets_to_none(self, set_to_none: bool | None) -> bool:
        return self.set_grad_none is not False if set_to_none is None else set_to_none

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(self._sets_to_none(set_to_none))
