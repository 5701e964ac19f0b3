"""A layer's delayed-scaling state. It is no buffer, so `.to(dtype)` and DDP's broadcast leave it alone."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ottava.common.plan import BACKWARD_ROLES, FORWARD_ROLES
from ottava.pytorch import internals
from ottava.pytorch.functional.delayed import Scales

KEYS = ("scale_fwd", "amax_history_fwd", "scale_bwd", "amax_history_bwd")


class Scaling(NamedTuple):
    forward: Scales
    backward: Scales

    @property
    def history_len(self) -> int:
        return self.forward.amax_history.shape[0]

    def tensors(self) -> dict[str, Tensor]:
        return dict(zip(KEYS, (*self.forward, *self.backward)))

    def mapped(self, function: Callable[[Tensor], Tensor]) -> "Scaling":
        with torch.inference_mode(False):
            a, b, c, d = (internals.keep_address(function(tensor)) for tensor in self.tensors().values())
        return Scaling(Scales(a, b), Scales(c, d))

    def resized(self, length: int) -> "Scaling":
        """With another history length. Row 0 and the newest amaxes, which come last, are kept."""

        def resize(tensor: Tensor) -> Tensor:
            if tensor.ndim == 1:
                return tensor
            history, kept = tensor.new_zeros(length, tensor.shape[1]), min(length, len(tensor)) - 1
            history[0], history[length - kept :] = tensor[0], tensor[len(tensor) - kept :]
            return history

        return self.mapped(resize)


def fresh(linears: int, length: int, device: torch.device) -> Scaling:
    def scales(slots: int) -> Scales:
        return Scales(
            torch.ones(slots, dtype=torch.float32, device=device),
            torch.zeros(length, slots, dtype=torch.float32, device=device),
        )

    return Scaling(scales(linears * len(FORWARD_ROLES)), scales(linears * len(BACKWARD_ROLES))).mapped(Tensor.clone)


def is_blank(scales: Scales) -> bool:
    """Whether they have never been updated. The host waits for the answer."""
    return scales.scale.is_meta or bool((scales.scale == 1).all())


def checked(stored: dict[str, Any], linears: int) -> dict[str, Any]:
    if missing := [key for key in KEYS if not isinstance(stored.get(key), Tensor)]:
        raise ValueError(f"the delayed-scaling state lacks {', '.join(missing)}; load all four tensors or none")
    forward, backward = linears * len(FORWARD_ROLES), linears * len(BACKWARD_ROLES)
    length = max(1, stored["amax_history_fwd"].numel() // forward)
    for key, shape in zip(KEYS, ((forward,), (length, forward), (backward,), (length, backward))):
        if stored[key].shape != shape:
            raise ValueError(f"{key} has shape {tuple(stored[key].shape)}, but this layer needs {shape}")
    return stored


def loaded(stored: Mapping[str, Tensor], current: Scaling | None, linears: int, device: torch.device) -> Scaling:
    """The `checked` state in `stored`, written in place if it fits, since a CUDA graph may hold the addresses."""
    length = len(stored["amax_history_fwd"])
    fits = current is not None and current.history_len == length and current.forward.scale.device == device
    state = current if current is not None and fits else fresh(linears, length, device)
    for key, tensor in state.tensors().items():
        tensor.copy_(stored[key].detach())
    return state
