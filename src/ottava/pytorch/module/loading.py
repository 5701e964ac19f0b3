"""Loading the scaling state of a state dict, whether Ottava or Transformer Engine wrote it."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from ottava.pytorch.module import block_fp8, pickles
from ottava.pytorch.runtime import internals
from ottava.pytorch.scaling.delayed_state import KEYS

EXTRA_STATE = "_extra_state"


class Loadable(nn.Module):
    """Takes the `_extra_state` that Transformer Engine gives every layer. Bad state is refused before any loads."""

    _ignored_keys: tuple[str, ...] = ()  # further state of Transformer Engine's, for which this layer has no use

    def _checked_scaling(self, stored: dict[str, Any]) -> dict[str, Any]:
        """The part of `stored` that this layer keeps. Raises `ValueError` if that does not fit."""
        return {}

    def _load_scaling(self, stored: dict[str, Any], weights_arrived: bool) -> None:
        """Called once the parameters have loaded, with the answer of `_checked_scaling`."""

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        stored: dict[str, Any] = {}

        def take(*_: object) -> None:
            """Move this layer's scaling state to `stored`, and check that of inner layers before anything loads."""
            block_fp8.decode_weights(state_dict, prefix, self)
            stored.update(_scaling_in(state_dict, prefix, self))
            for name, inner in self.named_modules(prefix=prefix.removesuffix(".")):
                if inner is not self and isinstance(inner, Loadable) and not internals.has_load_hooks(inner):
                    _scaling_in(state_dict, f"{name}.", inner)
            for key in (EXTRA_STATE, *self._ignored_keys, *stored):
                state_dict.pop(prefix + key, None)

        with self.register_load_state_dict_pre_hook(take):  # after the user's own hooks, which may rewrite the keys
            super()._load_from_state_dict(state_dict, prefix, *args)
        names = [prefix + name for name in self._parameters]
        self._load_scaling(stored, not names or any(name in state_dict for name in names))


def _scaling_in(state_dict: Mapping[str, Any], prefix: str, layer: Loadable) -> dict[str, Any]:
    """The layer's checked scaling state, from its own keys or else from its `_extra_state`."""
    own = {key: state_dict[prefix + key] for key in KEYS if prefix + key in state_dict}
    try:
        return layer._checked_scaling(_unpickled(state_dict.get(prefix + EXTRA_STATE), prefix) | own)
    except ValueError as error:
        raise RuntimeError(f"{prefix.removesuffix('.') or type(layer).__name__} cannot load: {error}") from error


def _unpickled(extra: Any, prefix: str) -> dict[str, Any]:
    """The scales and amax histories in an `_extra_state`, by key. Fusible operations nest theirs by direction."""
    if extra is None or (isinstance(extra, Tensor) and not extra.numel()):
        return {}
    try:
        state = pickles.loads(extra) or {}
        if not isinstance(state, dict):
            raise ValueError(f"it holds a {type(state).__name__}, not a dict")
    except ValueError as error:
        raise ValueError(f"{error}; delete {prefix + EXTRA_STATE!r} to load the rest, with fresh scales") from error
    parts = [part for part in (state, state.get("forward"), state.get("backward")) if isinstance(part, dict)]
    return {key: part[key] for part in parts for key in KEYS if key in part}
