"""AdamW for BF16 parameters, with FP32 precision wherever small terms add up."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from ottava.pytorch.optimizers import FusedAdam

WEIGHT_DECAY = 0.1  # of matrices alone


class Optimizer:
    """Each weight keeps the 16 bits that BF16 drops, and the gradients of several passes are summed in FP32."""

    def __init__(self, model: nn.Module) -> None:
        self.parameters: dict[str, Any] = {name: p for name, p in model.named_parameters() if p.requires_grad}
        groups = [
            {"params": [p for p in self.parameters.values() if p.ndim > 1], "weight_decay": WEIGHT_DECAY},
            {"params": [p for p in self.parameters.values() if p.ndim <= 1]},
        ]
        self.adam: Any = FusedAdam(
            groups, betas=(0.9, 0.95), master_weights=True, store_param_remainders=True, use_decoupled_grad=True
        )
        for parameter in self.parameters.values():
            parameter.decoupled_grad = None
            self.adam.initialize_state(parameter)

    def collect(self) -> None:
        """Take the gradients of a backward pass. Those of a step's only pass are not copied."""
        for parameter in self.parameters.values():
            if (grad := parameter.grad) is not None:
                total = parameter.decoupled_grad
                parameter.decoupled_grad = grad if total is None else total.float().add_(grad)
                parameter.grad = None

    def step(self, done: int, learning_rate: float) -> None:
        """The update that follows `done` earlier ones, from the collected gradients, clipped to a norm of 1."""
        grads = [p.decoupled_grad for p in self.parameters.values() if p.decoupled_grad is not None]
        # Adam's kernel divides by this, as for a `GradScaler`, so clipping needs no pass of its own.
        self.adam.grad_scale = whole(nn.utils.get_total_norm(grads)).float().clamp_min(1)
        for group in self.adam.param_groups:
            group.update(step=done, lr=learning_rate)
        self.adam.step()
        self.adam.zero_grad()

    def state(self) -> dict[str, Tensor]:
        """Views of the trained parameters, and of what Adam keeps for each."""
        state = {}
        for name, parameter in self.parameters.items():
            state[name] = parameter.detach()
            state |= {f"{name}.{key}": value for key, value in self.adam.state[parameter].items()}
        return state


@torch.no_grad()
def whole(tensor: Tensor) -> Tensor:
    """Gathered from all ranks, if it is sharded."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
