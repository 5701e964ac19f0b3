"""The decoder layers of the families that we know, as our chains on the model's own parameters.

Each class is a mixin for one of a family's modules. Whatever it cannot do exactly, it leaves to that module's own code.
"""

import sys
from typing import Any, ClassVar

from torch import Tensor, nn

from ottava.common.functions import Norm
from ottava.integrations.transformers.families import Branch, Family, family_of
from ottava.integrations.transformers.gates import gated_by
from ottava.pytorch.linear.residuals import Residual, is_unwatched
from ottava.pytorch.runtime import internals
from ottava.pytorch.tools import fusion
from ottava.pytorch.tools.adoption import StandIn, is_exactly
from ottava.pytorch.tools.fusion import ConvertedNorm, Step


class Known(StandIn):
    """A module of one of the families."""

    _family: ClassVar[Family]
    _modeling: ClassVar[Any]  # the Python module that defines the original class

    def __init_subclass__(cls, **kwargs: Any) -> None:
        if "_original" in vars(cls) and (family := family_of(cls._original)) is not None:
            cls._family, cls._modeling = family, sys.modules[cls._original.__module__]
        super().__init_subclass__(**kwargs)

    def obstacle(self) -> str | None:
        """What keeps this module from being fused in full, as things stand. It is for the report."""
        return None


class RMSNorm(Known, ConvertedNorm):
    def settings(self) -> Norm:
        return Norm(False, getattr(self, self._family.eps), self._family.zero_centered_gamma)

    def promotes(self) -> bool:
        return self._family.norms_promote


class AfterNorm(Known, fusion.Sharer):
    """A module whose `forward` takes `leading_norm`, to apply to its input first, and the `residual` around it."""


class MLP(AfterNorm):
    """One chain: the norm, gate and up in one GEMM, the activation, and down."""

    gate_proj: Any
    up_proj: Any
    down_proj: Any
    act_fn: nn.Module
    _SHARING = "gate_proj", "up_proj"

    def obstacle(self) -> str | None:
        if gated_by(self.act_fn) is None:
            return f"its activation, a {type(self.act_fn).__name__}, has hooks or is not one of ours"
        return fusion.sharing_obstacle(self, self._SHARING)

    def sharing(self) -> tuple[str, ...]:
        return self._SHARING if self.obstacle() is None else ()

    def forward(self, x: Tensor, leading_norm: ConvertedNorm | None = None, residual: Residual | None = None) -> Tensor:
        activation = gated_by(self.act_fn) if self.is_current() else None
        if activation is None or not fusion.shares(self, self._SHARING, x):
            return super().forward(x if leading_norm is None else leading_norm(x))
        gated = Step((self.gate_proj, self.up_proj), activation)
        if fusion.linear_obstacle(self.down_proj) is not None:
            return self.down_proj(fusion.run(x, leading_norm, gated, residual=residual))
        return fusion.run(x, leading_norm, gated, Step((self.down_proj,)), residual=residual, last=True)


class DecoderLayer(Known):
    """It hands each leading norm to the module that follows, whose first cast computes it; and so the residual."""

    self_attn: nn.Module
    mlp: nn.Module

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if args or not self.is_current():  # each family has its own order of positional arguments
            return super().forward(hidden_states, *args, **kwargs)
        attention, mlp = self._family.attention_branch, self._family.mlp_branch

        residual = Residual(hidden_states, direct=attention.after is None)
        x, handed = self._enter(attention, self.self_attn, residual)
        update, _ = self.self_attn(hidden_states=x, **handed, **({"attention_mask": None} | kwargs))
        hidden_states = self._leave(attention, update, residual)

        residual = Residual(hidden_states, direct=mlp.after is None)
        x, handed = self._enter(mlp, self.mlp, residual)
        update = self.mlp(x, **handed)
        return self._leave(mlp, update[0] if self._family.mlp_returns_scores else update, residual)

    def _enter(self, branch: Branch, module: nn.Module, residual: Residual) -> tuple[Tensor, dict[str, Any]]:
        """The input of a branch's module, and the keywords that hand it the norm and the residual, if any."""
        x, norm = residual.value, getattr(self, branch.before)
        if not (_hides_its_input(module) and fusion.can_bypass_norm(norm)):
            return norm(x), {}
        return x, {"leading_norm": norm, "residual": residual if is_unwatched(module) else None}

    def _leave(self, branch: Branch, update: Tensor, residual: Residual) -> Tensor:
        if residual.added:
            return update
        if branch.after is None:
            return residual.value + update
        return fusion.add_normalized(residual.value, getattr(self, branch.after), update)


def _hides_its_input(module: nn.Module) -> bool:
    """Whether the module takes a `leading_norm`, and nobody else sees what it is called with."""
    ours = isinstance(module, AfterNorm) and is_exactly(module) and "forward" not in vars(module)
    return ours and is_only_recorded(module)


def is_only_recorded(module: nn.Module) -> bool:
    """Whether the module has no hooks but that by which transformers collects outputs, which stays for good."""
    hooks = internals.output_hooks(module)
    return hooks is not None and all(getattr(hook, "__name__", "") == "output_capturing_hook" for hook in hooks)
