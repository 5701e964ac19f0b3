"""What a module does for the `LayerState` that it holds: it moves, saves and loads the delayed scales."""

import operator
from typing import Any

import torch
from torch import Tensor

from ottava.pytorch.linear.state import LayerState
from ottava.pytorch.module.loading import Loadable
from ottava.pytorch.scaling.delayed_state import KEYS


class Holder(Loadable):
    """A module with a `LayerState`. It has no constructor, so it can be mixed into a module that exists already."""

    _ottava: LayerState

    def _device(self) -> torch.device:
        return next(self.parameters()).device

    def _follow_parameters(self) -> None:
        """Move the layer's state to the device of its parameters, after anything that may have replaced them."""
        self._ottava.move_to(self._device())

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        super()._apply(*args, **kwargs)
        self._follow_parameters()
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if (scaling := self._ottava.delayed.scaling) is not None:
            destination.update({prefix + key: tensor.detach() for key, tensor in scaling.tensors().items()})

    def _checked_scaling(self, stored: dict[str, Any]) -> dict[str, Any]:
        return self._ottava.delayed.checked(stored)

    def _load_scaling(self, stored: dict[str, Any], weights_arrived: bool) -> None:
        self._ottava.delayed.load(stored, weights_arrived, self._device())
        self._follow_parameters()

    def _scaling_tensor(self, key: str) -> Tensor | None:
        scaling = self._ottava.delayed.scaling
        return None if scaling is None else scaling.tensors()[key]

    # Distributed checkpoints look each key of a state dict up as an attribute.
    scale_fwd, amax_history_fwd, scale_bwd, amax_history_bwd = (
        property(operator.methodcaller("_scaling_tensor", key)) for key in KEYS
    )
