"""Ottava's layers as clients expect them: in Transformer Engine's module, with its state dict and its attributes.

A layer's *twin* is the subclass of it that `transformer_engine.pytorch` offers under the same name.
"""

import functools
import pickle
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import ottava.pytorch as te
from ottava.common.recipe import DelayedScaling
from ottava.compat.state import FP8GlobalStateManager
from ottava.pytorch.linear.state import LayerState
from ottava.pytorch.ops.basic import OverwritingAdd
from ottava.pytorch.scaling.delayed_state import KEYS, Scaling


class _Plain(nn.Module):
    """Adds the empty `_extra_state` that Transformer Engine's layers save."""

    def get_extra_state(self) -> Tensor:
        return torch.empty(0, dtype=torch.uint8, device="cpu")


class _Gemm(_Plain):
    """Adds Transformer Engine's FP8 attributes to a GEMM layer, and saves its delayed scales as `_extra_state`."""

    _ottava: LayerState
    _wgrad_hooks: list[Callable[[], object]]
    num_gemms: int
    ub_name = None

    @property
    def _scaling(self) -> Scaling | None:
        return self._ottava.delayed.scaling

    @property
    def fp8(self) -> bool:
        return FP8GlobalStateManager.is_fp8_enabled()

    @property
    def fp8_calibration(self) -> bool:
        return FP8GlobalStateManager.is_fp8_calibration()

    @property
    def fp8_meta(self) -> dict[str, Any]:
        """Always the same dict, since Megatron-Core sets its recipe while loading and reads that back."""
        meta = vars(self).setdefault("_meta", {"recipe": None})
        meta.update(super().fp8_meta, fp8_checkpoint=self._scaling is not None)  # type: ignore[misc]
        if self._scaling is not None and vars(self).get("_described") is not self._scaling:
            meta["recipe"], self._described = self._recipe(self._scaling), self._scaling
        return meta

    def _recipe(self, scaling: Scaling) -> DelayedScaling:
        """A recipe with the layer's length of history, which is all that it remembers of the one that it ran under."""
        return DelayedScaling(amax_history_len=scaling.history_len)

    def init_fp8_metadata(self, num_gemms: int = 1) -> None:
        """The state allocates itself when it is first used or loaded, so this only checks."""
        if num_gemms != self.num_gemms:
            raise ValueError(f"num_gemms={num_gemms}, but this layer has {self.num_gemms}; pass that")

    @property
    def wgrad_store(self) -> None:
        """Megatron-Core hands this on to the fused op that replaces the layer. Here each keeps a queue of its own."""

    @wgrad_store.setter
    def wgrad_store(self, store: object) -> None:
        if store is not None:
            raise NotImplementedError(
                f"wgrad_store cannot become a {type(store).__name__}; turn moe_virtual_expert_load_balance off"
            )

    def _trigger_wgrad_accumulation_and_reduce_hooks(self) -> None:
        """For Megatron-Core, once the fused op that replaces the layer has run `backward_dw`."""
        for hook in self._wgrad_hooks:
            hook()

    def get_extra_state(self) -> Tensor:
        if self._scaling is None:
            return super().get_extra_state()
        recipe = self._recipe(self._scaling)
        maxima = {f"fp8_{name}": value for name, value in recipe.fp8_format.value._asdict().items()}
        variables = {"fp8_checkpoint": True, "num_gemms": self.num_gemms, **maxima}
        tensors = {key: tensor.detach().cpu() for key, tensor in self._scaling.tensors().items()}
        stored = pickle.dumps({"recipe": recipe, **tensors, "extra_fp8_variables": variables})
        return torch.frombuffer(bytearray(stored), dtype=torch.uint8)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for key in KEYS:
            destination.pop(prefix + key, None)


class _Attention(_Plain):
    """What Megatron-Core expects of `DotProductAttention`."""

    _ignores_full_masks = True  # it passes one beside a causal type, and counts on the type alone deciding

    @functools.cached_property
    def fused_attention(self) -> nn.Module:
        """The module of Transformer Engine's cuDNN backend. It takes hooks, but as an unchosen backend never runs."""
        return nn.Module()


def _twin(layer: type, *mixins: type, **members: Any) -> type:
    """The twin of `layer`, with these mixins and members. Lightning tells such layers by their `__module__`."""
    members |= {"__module__": "transformer_engine.pytorch", "__doc__": layer.__doc__}
    return type(layer.__name__, (*mixins, layer), members)


def _composite(layer: Any) -> type:
    """The twin of a layer that is made of others, which become their twins too."""

    @functools.wraps(layer.__init__)  # clients read the signature
    def init(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        layer.__init__(self, *args, **kwargs)
        for inner in self.modules():
            inner.__class__ = TWINS.get(type(inner), type(inner))

    return _twin(layer, __init__=init)


TWINS: dict[type, type] = {
    **{layer: _twin(layer, _Gemm) for layer in (te.Linear, te.LayerNormLinear, te.LayerNormMLP, te.GroupedLinear)},
    **{layer: _twin(layer, _Plain) for layer in (te.LayerNorm, te.RMSNorm)},
    te.DotProductAttention: _twin(te.DotProductAttention, _Attention),
    **{layer: _composite(layer) for layer in (te.MultiheadAttention, te.TransformerLayer)},
    te.ops.AddExtraInput: OverwritingAdd,  # programs for Transformer Engine may read the sum from the extra input
}
