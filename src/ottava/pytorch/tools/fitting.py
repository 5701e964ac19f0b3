"""Fitting a recipe to weights that come from an FP8 checkpoint, so that its cast gives their codes back.

The weights tell by themselves. A loader that has decoded them leaves no other trace of the checkpoint's format.
"""

import copy
import dataclasses
import re

from torch import Tensor, nn

from ottava.common.formats import Casts
from ottava.common.plan import undelayed
from ottava.common.recipe import Float8BlockScaling, Float8CurrentScaling, Float8RowwiseScaling, Recipe
from ottava.pytorch.runtime import internals
from ottava.pytorch.tensor import grid
from ottava.pytorch.tensor.frozen import FrozenWeight
from ottava.pytorch.tensor.quantized import dequantized
from ottava.pytorch.tools.frozen import matrices_of

_MIN_COLUMNS = 16  # a scale for each row would reproduce any matrix with only a few


def samples_of(layers: dict[str, nn.Module]) -> list[Tensor]:
    """One matrix for each kind of weight, such as `layers.*.fc1`, that this rank can read."""
    kinds = {
        (re.sub(r"\d+", "*", name), attribute): weight
        for name, layer in layers.items()
        for attribute, weight in matrices_of(layer).items()
        if _can_sample(weight)
    }
    weights = [] if internals.dispatch_modes() else [dequantized(weight.detach()) for weight in kinds.values()]
    return [weight if weight.ndim == 2 else weight[0] for weight in weights]


def _can_sample(weight: Tensor) -> bool:
    """A stack of experts that is stored as codes would have to be decoded whole."""
    dimensions = (2,) if isinstance(weight, FrozenWeight) else (2, 3) if type(weight) is nn.Parameter else ()
    return weight.ndim in dimensions and weight.numel() > 0 and weight.shape[-1] >= _MIN_COLUMNS and not weight.is_meta


def reproduced(recipe: Recipe, samples: list[Tensor]) -> int:
    """How many of these matrices the recipe's cast leaves as they are."""
    casts = None if recipe.custom() else undelayed(recipe.plan()).weight
    if not isinstance(casts, Casts) or casts.rowwise is None:
        return 0
    return sum(grid.is_on_grid(matrix, casts.rowwise) for matrix in samples)


def fitted(recipe: Recipe, samples: list[Tensor], any_recipe: bool) -> Recipe:
    """`recipe`, unless a variant of it reproduces more of `samples`; or with `any_recipe`, another FP8 recipe."""
    candidates = [recipe]
    if isinstance(recipe, Float8BlockScaling) and "fp8_quant_fwd_weight" not in vars(recipe):
        candidates.append(_with_fp32_weight_scales(recipe))
    if any_recipe and not isinstance(recipe, Float8BlockScaling):
        candidates += Float8BlockScaling(), _with_fp32_weight_scales(Float8BlockScaling())
    if any_recipe:
        candidates += Float8CurrentScaling(), Float8RowwiseScaling(use_power_2_scales=False)
    return max(candidates, key=lambda each: reproduced(each, samples)) if candidates[1:] else recipe


def _with_fp32_weight_scales(recipe: Float8BlockScaling) -> Float8BlockScaling:
    variant = copy.copy(recipe)
    variant.fp8_quant_fwd_weight = dataclasses.replace(recipe.fp8_quant_fwd_weight, power_2_scale=False)
    return variant
