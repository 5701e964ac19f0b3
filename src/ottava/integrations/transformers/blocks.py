"""Finding the modules of the families that we know, and taking them over."""

from typing import Any, NamedTuple

from torch import nn

from ottava.integrations.transformers import layers, projections, routers
from ottava.integrations.transformers.families import family_of
from ottava.pytorch.tools import adoption
from ottava.pytorch.tools.adoption import has_plain_forward, original_class, written_in


class Kind(NamedTuple):
    mixin: type[layers.Known]
    fused: str | None  # for the report, which leaves out the many norms


_NORM = Kind(layers.RMSNorm, None)
_MLP = Kind(layers.MLP, "gate and up in one GEMM, the activation in a cast")
_ATTENTION = Kind(projections.Attention, "q, k and v in one GEMM, then one kernel for the heads")
_LATENT = Kind(projections.LatentAttention, "queries and latents in one GEMM, then one kernel for the heads")
_SOFTMAX = Kind(routers.SoftmaxRouter, "one kernel chooses the experts and weighs them")
_SIGMOID = Kind(routers.SigmoidRouter, _SOFTMAX.fused)
_LAYER = Kind(layers.DecoderLayer, "each norm in one kernel, or in the cast that follows it")


def kind_of(module: nn.Module) -> Kind | None:
    """Which of a known family's modules this is, if any."""
    original = original_class(module)
    if (family := family_of(original)) is None:
        return None
    kinds = {"RMSNorm": _NORM, "Attention": _LATENT if family.latent else _ATTENTION, "DecoderLayer": _LAYER}
    kinds |= {family.router: _SIGMOID if family.scoring.sigmoid else _SOFTMAX}
    kinds |= {"MLP": _MLP} if family.gated_mlp else {}
    return kinds.get(original.__name__.removeprefix(family.prefix))


def adopt(module: Any, kind: Kind) -> str | None:
    """Take the module over, once its children have been. Returns what keeps it from being fused in full, or None."""
    if not has_plain_forward(module):
        return "it has a forward of its own"
    for owner, name in kind.mixin.stands_in_for(original_class(module)):
        if not _is_unpatched(getattr(owner, name), original_class(module)):
            return f"{name} has been patched"
    adoption.adopt(module, kind.mixin)
    return module.obstacle()


def _is_unpatched(function: Any, original: type) -> bool:
    """The `kernels` package turns some functions into modules, of a class that it places in the modeling file."""
    if isinstance(function, nn.Module):
        return type(function).__module__ == original.__module__
    return written_in(function, "transformers")


def release(module: nn.Module) -> None:
    if isinstance(module, layers.Known):
        adoption.release(module)
