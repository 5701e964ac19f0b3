"""`convert(frozen_fp8=True)`: storing the weights that do not train as the codes that their GEMMs take."""

from collections import Counter
from collections.abc import Collection
from typing import Any

from torch import Tensor, nn

from ottava.common.formats import Casts, Scheme
from ottava.common.plan import LinearPlan, undelayed
from ottava.common.recipe import Recipe
from ottava.pytorch.functional.transpose import SYMMETRIC
from ottava.pytorch.linear.state import state_of
from ottava.pytorch.module.storage import Storage
from ottava.pytorch.tensor.frozen import BLOCKS, FrozenWeight
from ottava.pytorch.tools import survey
from ottava.pytorch.tools.conversion import ConvertedLinear

_ONE_COPY = "one copy of FP8 codes serves both passes only under 'block', 'current' or 'delayed' scaling"


def check_recipe(recipe: Recipe | None) -> None:
    if recipe is None or not (recipe.custom() or _scheme(recipe.plan())):
        name = "'bf16'" if recipe is None else type(recipe).__name__
        raise ValueError(f"frozen_fp8=True cannot go with recipe={name}: {_ONE_COPY}")


def check_some_are_frozen(layers: Collection[nn.Module]) -> None:
    if all(weight.requires_grad for layer in layers for weight in matrices_of(layer).values()):
        raise ValueError(
            "frozen_fp8=True, but every weight trains; add the adapters first, or call model.requires_grad_(False)"
        )


def matrices_of(layer: nn.Module) -> dict[str, Tensor]:
    """A layer's own weights, by attribute."""
    own = layer.named_parameters(recurse=False)
    return {name: p for name, p in own if not name.endswith("bias") and len(survey.whole_shape(p)) > 1}


def is_stored(layer: nn.Module) -> bool:
    return any(isinstance(weight, FrozenWeight) for weight in layer.parameters(recurse=False))


def store(model: nn.Module, layers: dict[str, nn.Module]) -> dict[str, str | None]:
    """Store the frozen weights of these converted `layers` in FP8, and decode any others of `model` that are so stored.

    Returns, for each layer with frozen weights, why they stay in high precision, or None.
    """
    holders = Counter(id(p) for module in model.modules() for p in module.parameters(recurse=False))
    adapted = {getattr(module, "base_layer", None) for module in model.modules() if hasattr(module, "parameter_name")}
    obstacles: dict[str, str | None] = {}
    for name, layer in layers.items():
        if matrices_of(layer) and not any(weight.requires_grad for weight in matrices_of(layer).values()):
            if any(holders[id(weight)] > 1 for weight in matrices_of(layer).values()):
                obstacles[name] = "its weight is tied"
            elif layer in adapted:  # by peft's `target_parameters`
                obstacles[name] = "an adapter adds to its weight before each call"
            else:
                obstacles[name] = _obstacle(layer)
    stored = {layers[name] for name, obstacle in obstacles.items() if obstacle is None}
    for module in model.modules():
        (_encode if module in stored else _decode)(module)
    return obstacles


def _scheme(plan: LinearPlan) -> Scheme | None:
    """How to store a weight under this plan. It is cast once, from all its values, and so needs no delayed scale."""
    casts = undelayed(plan).weight
    scheme = casts.rowwise if isinstance(casts, Casts) else None
    return scheme if scheme is not None and scheme.block in SYMMETRIC else None


def _schemes(layer: nn.Module) -> set[Scheme | None]:
    state: Any = state_of(layer)
    return set(map(_scheme, state.plans(None)))


def _obstacle(layer: Any) -> str | None:
    weights, is_experts = matrices_of(layer).values(), "has_gate" in vars(layer)
    if not (isinstance(layer, ConvertedLinear) or is_experts):
        return "only converted linears and experts can be; build Ottava's own layers under quantized_model_init"
    if layer.is_transposed if is_experts else survey.is_transposed(type(layer)):
        return "its weight is stored transposed"
    scheme, *others = _schemes(layer)
    if scheme is None or others:
        return _ONE_COPY
    if any(
        type(w) not in (nn.Parameter, FrozenWeight) or w.is_meta or survey.whole_shape(w) != w.shape for w in weights
    ):
        return "its weight is sharded or offloaded"
    if is_experts and (scheme.block != BLOCKS.block or any(size % 128 for w in weights for size in w.shape[1:])):
        return "experts need block scaling, and sizes that are multiples of 128"
    return None


def _encode(layer: Any) -> None:
    (scheme,) = _schemes(layer)
    assert scheme is not None
    for name, weight in matrices_of(layer).items():
        if not (isinstance(weight, FrozenWeight) and weight.satisfies(Casts(scheme), False)):
            values = weight.dequantize() if isinstance(weight, FrozenWeight) else weight
            setattr(layer, name, nn.Parameter(FrozenWeight.cast(values, scheme), requires_grad=False))
    if isinstance(layer, ConvertedLinear) and layer._ottava.bound is not None:
        layer._storage = Storage(layer._ottava.bound.recipe, keeps_initial=False)


def _decode(module: nn.Module) -> None:
    for name, weight in list(module.named_parameters(recurse=False)):
        if isinstance(weight, FrozenWeight):
            setattr(module, name, nn.Parameter(weight.detach().dequantize(), weight.requires_grad))
            if isinstance(module, ConvertedLinear):
                module._storage = None
