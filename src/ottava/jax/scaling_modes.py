"""Transformer Engine's older words for recipes. Each of them runs on every device, if only emulated."""

import dataclasses
from enum import Enum
from typing import Any, ClassVar

import jax.numpy as jnp

from ottava.common import recipe as recipes
from ottava.common.formats import TENSOR
from ottava.common.recipe import Format, Recipe
from ottava.jax.core.checks import check_choice
from ottava.jax.core.quantizer import QuantizerSet

NVTE_FP8_COLLECTION_NAME = "fp8_metas"
_RECIPES = {type(recipe).__name__: type(recipe) for make in recipes.RECIPES.values() if (recipe := make())}
_FORMATS = {
    ("float8_e4m3fn", "float8_e5m2"): Format.HYBRID,
    ("float8_e4m3fn", "float8_e4m3fn"): Format.E4M3,
    ("float4_e2m1fn", "float4_e2m1fn"): Format.E2M1,
}


class ScalingMode(Enum):
    """A value is the rule and the block of a `Scheme`."""

    NO_SCALING = None
    DELAYED_TENSOR_SCALING = "delayed", TENSOR
    CURRENT_TENSOR_SCALING = "fp32", TENSOR
    MXFP8_1D_SCALING = "e8m0", (1, 32)
    NVFP4_1D_SCALING = "e4m3", (1, 16)
    NVFP4_2D_SCALING = "e4m3", (16, 16)


class TensorSource(Enum):
    X = 0
    KERNEL = 1
    DGRAD = 2


def is_scaling_mode_supported(
    scaling_mode: ScalingMode = ScalingMode.NO_SCALING, gpu_id: int | None = None
) -> tuple[bool, str]:
    """Whether it runs, and if not, why. The answer is the same for each GPU."""
    known = isinstance(scaling_mode, ScalingMode)
    return known, "" if known else f"{scaling_mode!r} is no ScalingMode"


def is_fp8_available(
    scaling_mode: ScalingMode = ScalingMode.DELAYED_TENSOR_SCALING, gpu_id: int | None = None
) -> tuple[bool, str]:
    return is_scaling_mode_supported(scaling_mode, gpu_id)


def is_quantize_recipe_supported(recipe_name: str) -> tuple[bool, str]:
    known = recipe_name in _RECIPES
    return known, "" if known else f"{recipe_name!r} is none of {', '.join(_RECIPES)}"


def get_quantization_recipe(name: str) -> Recipe:
    """The recipe of this class name, with its defaults."""
    check_choice("name", name, _RECIPES)
    return _RECIPES[name]()


def get_supported_scaling_modes() -> list[ScalingMode]:
    return list(ScalingMode)


def get_supported_quantization_recipes() -> list[Recipe]:
    """Those that a `ScalingMode` describes."""
    return [
        recipes.DelayedScaling(),
        recipes.Float8CurrentScaling(),
        recipes.MXFP8BlockScaling(),
        recipes.NVFP4BlockScaling(),
    ]


@dataclasses.dataclass(frozen=True)
class QuantizeConfig:
    recipe: Recipe | None
    COLLECTION_NAME: ClassVar[str] = NVTE_FP8_COLLECTION_NAME

    def is_fp8_enabled(self) -> bool:
        return self.recipe is not None

    def get_scaling_mode(self, tensor_source: TensorSource) -> ScalingMode:
        schemes = QuantizerSet.create(self.recipe).quantizers[TensorSource(tensor_source).value].schemes
        if not schemes:
            return ScalingMode.NO_SCALING
        scheme = schemes[0]
        key = "fp32" if scheme.rule == "pow2" else scheme.rule, scheme.block
        if key not in [mode.value for mode in ScalingMode] or (scheme.rule == "e8m0" and scheme.element.bits == 4):
            raise ValueError(f"{type(self.recipe).__name__} casts to {scheme}, which no ScalingMode describes")
        return ScalingMode(key)


def get_quantize_config_with_recipe(recipe: Recipe | None) -> QuantizeConfig:
    return QuantizeConfig(recipe)


def recipe_of(mode: ScalingMode, fwd_dtype: Any, bwd_dtype: Any) -> Recipe | None:
    """The recipe that casts like this and does nothing else. Without dtypes, it has its default format."""
    check_choice("scaling_mode", mode, ScalingMode.__members__.values())
    if mode is ScalingMode.NO_SCALING:
        return None
    four_bits, options = mode in (ScalingMode.NVFP4_1D_SCALING, ScalingMode.NVFP4_2D_SCALING), {}
    if fwd_dtype is not None or bwd_dtype is not None:
        pair = tuple(dtype and jnp.dtype(dtype).name for dtype in (fwd_dtype, bwd_dtype))
        fitting = {key: format for key, format in _FORMATS.items() if (format is Format.E2M1) == four_bits}
        check_choice("(fwd_dtype, bwd_dtype)", pair, fitting)
        options = {"fp8_format": fitting[pair]}
    if four_bits:
        flat = mode is ScalingMode.NVFP4_1D_SCALING
        return recipes.NVFP4BlockScaling(
            disable_rht=True, disable_stochastic_rounding=True, disable_2d_quantization=flat
        )
    kinds: dict[ScalingMode, Any] = {
        ScalingMode.DELAYED_TENSOR_SCALING: recipes.DelayedScaling,
        ScalingMode.CURRENT_TENSOR_SCALING: recipes.Float8CurrentScaling,
        ScalingMode.MXFP8_1D_SCALING: recipes.MXFP8BlockScaling,
    }
    return kinds[mode](**options)
