"""The decoder layers of the families that we know, as our chains on the model's own parameters.

Each class is a mixin for one of a family's modules. Whatever it cannot do exactly, it leaves to that module's own code.
"""

import sys
from typing import Any, ClassVar

from torch import Tensor, nn

from ottava.common.functions import Norm
from ottava.integrations.transformers.families import Branch, Family, family_of
from ottava.integrations.transformers.gates import gated_by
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
    """A module whose `forward` takes `leading_norm`, a norm to apply to its input first."""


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

    def forward(self, x: Tensor, leading_norm: ConvertedNorm | None = None) -> Tensor:
        activation = gated_by(self.act_fn) if self.is_current() else None
        if activation is None or not fusion.shares(self, self._SHARING, x):
            return super().forward(x if leading_norm is None else leading_norm(x))
        gated = Step((self.gate_proj, self.up_proj), activation)
        if fusion.linear_obstacle(self.down_proj) is not None:
            return self.down_proj(fusion.run(x, leading_norm, gated))
        return fusion.run(x, leading_norm, gated, Step((self.down_proj,)))


class DecoderLayer(Known):
    """It hands each leading norm to the module that follows, whose first cast computes it."""

    self_attn: nn.Module
    mlp: nn.Module

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if args or not self.is_current():  # each family has its own order of positional arguments
            return super().forward(hidden_states, *args, **kwargs)
        attention, mlp = self._family.attention_branch, self._family.mlp_branch

        x, norm = self._enter(attention, self.self_attn, hidden_states)
        update, _ = self.self_attn(hidden_states=x, **norm, **({"attention_mask": None} | kwargs))
        hidden_states = hidden_states + self._leave(attention, update)

        x, norm = self._enter(mlp, self.mlp, hidden_states)
        update = self.mlp(x, **norm)
        return hidden_states + self._leave(mlp, update[0] if self._family.mlp_returns_scores else update)

    def _enter(self, branch: Branch, module: nn.Module, x: Tensor) -> tuple[Tensor, dict[str, nn.Module]]:
        """The input of a branch's module, and the keyword that asks it to apply the norm, if that is still to do."""
        norm = getattr(self, branch.before)
        if _hides_its_input(module) and fusion.can_bypass_norm(norm):
            return x, {"leading_norm": norm}
        return norm(x), {}

    def _leave(self, branch: Branch, update: Tensor) -> Tensor:
        return update if branch.after is None else getattr(self, branch.after)(update)


def _hides_its_input(module: nn.Module) -> bool:
    """Whether the module takes a `leading_norm`, and nobody else sees what it is called with.

    Transformers collects attention weights with a hook that stays for good, and looks at the output alone.
    """
    if not (isinstance(module, AfterNorm) and is_exactly(module)) or "forward" in vars(module):
        return False
    hooks = internals.output_hooks(module)
    return hooks is not None and all(getattr(hook, "__name__", "") == "output_capturing_hook" for hook in hooks)
