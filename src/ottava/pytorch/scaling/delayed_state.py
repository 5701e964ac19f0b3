"""A layer's delayed-scaling state. It is no buffer, so `.to(dtype)` and DDP's broadcast leave it alone."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ottava.common.plan import BACKWARD_ROLES, FORWARD_ROLES, Delay, LinearPlan, Plans, from_the_data
from ottava.pytorch.functional.delayed import Scales
from ottava.pytorch.runtime import internals
from ottava.pytorch.scaling.roster import FITTED, Member, Unfitted, living

KEYS = ("scale_fwd", "amax_history_fwd", "scale_bwd", "amax_history_bwd")


class Scaling(NamedTuple):
    """All the delayed scales of a layer. `KEYS` names its four tensors in a state dict."""

    forward: Scales
    backward: Scales

    @property
    def history_len(self) -> int:
        return self.forward.amax_history.shape[0]

    def tensors(self) -> dict[str, Tensor]:
        return dict(zip(KEYS, (*self.forward, *self.backward)))

    def mapped(self, function: Callable[[Tensor], Tensor]) -> "Scaling":
        """The result of `function` on each tensor, as state that may be trained with, and used by CUDA graphs."""
        with torch.inference_mode(False):
            return Scaling(*[Scales(*[internals.keep_address(function(t)) for t in scales]) for scales in self])

    def resized(self, length: int) -> "Scaling":
        """These scales with another history length. Row 0 and the newest amaxes, which come last, are kept."""

        def resize(tensor: Tensor) -> Tensor:
            if tensor.ndim == 1:
                return tensor
            history, kept = tensor.new_zeros(length, tensor.shape[1]), min(length, len(tensor)) - 1
            history[0], history[length - kept :] = tensor[0], tensor[len(tensor) - kept :]
            return history

        return self.mapped(resize)


def fresh(gemms: int, length: int, device: torch.device) -> Scaling:
    """Scales of 1, and an empty history."""

    def scales(slots: int) -> Scales:
        return Scales(
            torch.ones(slots, dtype=torch.float32, device=device),
            torch.zeros(length, slots, dtype=torch.float32, device=device),
        )

    return Scaling(scales(gemms * len(FORWARD_ROLES)), scales(gemms * len(BACKWARD_ROLES))).mapped(Tensor.clone)


def _is_blank(scales: Scales) -> bool:
    """Whether the scales have never been updated. The host waits for the answer."""
    return scales.scale.is_meta or bool((scales.scale == 1).all())


def delay_of(plans: Sequence[LinearPlan]) -> Delay | None:
    """How the scales of a layer with these plans follow their history, or None if none is delayed."""
    for plan in plans:
        if plan.delay is not None:
            return plan.delay
    return None


class DelayedState(Member):
    """The delayed scales of one layer, which are allocated when a recipe first needs them."""

    def __init__(self, gemms: int, unfitted: Unfitted = FITTED, scaling: Scaling | None = None) -> None:
        super().__init__(gemms, unfitted)
        self.scaling = scaling
        self.allocated = scaling is not None  # outside a trace; Dynamo must take the same path if it starts over
        living[id(self)] = self

    def __reduce__(self) -> tuple[object, ...]:
        return DelayedState, (self.gemms, self.unfitted, self.scaling)

    def allocate(self, history_len: int, device: torch.device) -> Scaling:
        """The scales, which are made, moved or resized as need be."""
        if self.scaling is None or (self.scaling.forward.scale.is_meta and device.type != "meta"):
            self.scaling = fresh(self.gemms, history_len, device)
        if self.scaling.forward.scale.device != device:
            self.scaling = self.scaling.mapped(lambda tensor: tensor.to(device))
        if self.scaling.history_len != history_len:
            self.scaling = self.scaling.resized(history_len)
        self.allocated = True
        return self.scaling

    def while_unfitted(self, plans: Plans) -> Plans:
        """`plans`, but after a load that brought no scales, the first ones come from the data."""
        forward, backward = FITTED if delay_of(plans) is None else self.unfitted  # or Dynamo would guard on it
        return tuple([from_the_data(plan, forward, backward) for plan in plans]) if forward or backward else plans

    def checked(self, stored: dict[str, Any]) -> dict[str, Any]:
        """`stored`, which must be empty, or hold a fitting tensor for each of `KEYS`. Raises `ValueError`."""
        if not stored:
            return stored
        if missing := [key for key in KEYS if not isinstance(stored.get(key), Tensor)]:
            raise ValueError(f"the delayed-scaling state lacks {', '.join(missing)}; load all four tensors or none")
        forward, backward = self.gemms * len(FORWARD_ROLES), self.gemms * len(BACKWARD_ROLES)
        length = max(1, stored["amax_history_fwd"].numel() // forward)
        for key, shape in zip(KEYS, ((forward,), (length, forward), (backward,), (length, backward))):
            if stored[key].shape != shape:
                raise ValueError(f"{key} has shape {tuple(stored[key].shape)}, but this layer needs {shape}")
        return stored

    def load(self, stored: Mapping[str, Tensor], weights_arrived: bool, device: torch.device) -> None:
        """Take `checked` state, which is optional.

        A loader may have dropped it, or brought that of a layer which never ran. Then the weights are fitted afresh.
        """
        if stored:
            scaling = self.overwrite(stored, device)
            self.unfitted = Unfitted(
                forward=(self.unfitted.forward or weights_arrived) and _is_blank(scaling.forward),
                backward=(self.unfitted.backward or weights_arrived) and _is_blank(scaling.backward),
            )
        elif weights_arrived:
            self.unfit()

    def unfit(self) -> None:
        """Forget all amaxes, and take the next scales from the data."""
        self.unfitted, self.misses = Unfitted(forward=True, backward=True), 0
        for scales in self.scaling or ():
            scales.amax_history.zero_()

    def absorb(self, other: "DelayedState") -> None:
        """Widen these scales to cover the operands of `other` too, which starts afresh. Its GEMM has joined ours."""
        if other.scaling is None or all(other.unfitted):
            return
        if self.scaling is not None:
            theirs = other.allocate(self.scaling.history_len, self.scaling.forward.scale.device)
            for own, joined, unfitted in zip(self.scaling, theirs, other.unfitted):
                own.amax_history.clamp_min_(joined.amax_history)
                if not unfitted:
                    own.scale.clamp_max_(joined.scale)
        other.unfit()
        for scales in other.scaling:
            scales.scale.fill_(1)  # so that a state dict shows it as blank

    def overwrite(self, stored: Mapping[str, Tensor], device: torch.device) -> Scaling:
        """Return the scales, set to `stored`: in place if it fits, since a CUDA graph may hold the addresses."""
        length, scaling = len(stored["amax_history_fwd"]), self.scaling
        if scaling is None or scaling.history_len != length or scaling.forward.scale.device != device:
            scaling = self.scaling = fresh(self.gemms, length, device)
        for key, tensor in scaling.tensors().items():
            tensor.copy_(stored[key].detach())
        return scaling
