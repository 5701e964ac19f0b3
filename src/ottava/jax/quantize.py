"""`autocast`, and the quantizers that the functional layers take."""

import copy
import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import jax

from ottava.common.recipe import DelayedScaling, Recipe
from ottava.jax.core.cast import Quantized
from ottava.jax.core.quantizer import Quantizer, QuantizerSet
from ottava.jax.scaling_modes import (
    NVTE_FP8_COLLECTION_NAME,
    ScalingMode,
    TensorSource,
    get_quantization_recipe,
    get_quantize_config_with_recipe,
    get_supported_quantization_recipes,
    get_supported_scaling_modes,
    is_fp8_available,
    is_quantize_recipe_supported,
    is_scaling_mode_supported,
    recipe_of,
)
from ottava.jax.sharding import MeshResource, global_mesh_resource, global_shard_guard

__all__ = [
    "NVTE_FP8_COLLECTION_NAME",
    "Quantized",
    "Quantizer",
    "QuantizerFactory",
    "QuantizerSet",
    "ScalingMode",
    "TensorSource",
    "autocast",
    "fp8_autocast",
    "get_global_quantize_recipe",
    "get_quantization_recipe",
    "get_quantize_config_with_recipe",
    "get_quantize_recipe",
    "get_supported_quantization_recipes",
    "get_supported_scaling_modes",
    "is_fp8_available",
    "is_quantize_recipe_supported",
    "is_scaling_mode_supported",
    "noop_quantizer_set",
    "update_collections",
]

noop_quantizer_set = QuantizerSet()


@dataclasses.dataclass(frozen=True)
class _Choice:
    """A recipe as part of `jit`'s cache key, so that a function traced under one is not reused under another."""

    settings: str
    recipe: Recipe = dataclasses.field(compare=False)


_choice = jax.make_user_context(None)


@contextmanager
def autocast(
    enabled: bool = False, recipe: Recipe | None = None, mesh_resource: MeshResource | None = None
) -> Iterator[None]:
    """Quantize the Flax modules that are traced in this block. `init` and `apply` both belong inside."""
    if not isinstance(enabled, bool):
        raise TypeError(f"enabled={enabled!r} must be True or False; pass a recipe as recipe=")
    if recipe is not None and not isinstance(recipe, Recipe):
        raise TypeError(f"recipe={recipe!r} must be None or an instance, such as Float8CurrentScaling()")
    recipe = copy.copy(recipe) or DelayedScaling()
    choice = _Choice(f"{type(recipe)}{vars(recipe)}", recipe) if enabled else None
    with _choice(choice), global_shard_guard(global_mesh_resource() if mesh_resource is None else mesh_resource):
        yield


def fp8_autocast(
    enabled: bool = False, fp8_recipe: Recipe | None = None, mesh_resource: MeshResource | None = None
) -> AbstractContextManager[None]:
    return autocast(enabled, fp8_recipe, mesh_resource)


def get_quantize_recipe() -> Recipe | None:
    """That of the enclosing `autocast`, if it is enabled."""
    choice = _choice.value
    return None if choice is None else choice.recipe


get_global_quantize_recipe = get_quantize_recipe


class QuantizerFactory:
    @staticmethod
    def create_set(
        n_quantizer_sets: int = 1,
        scaling_mode: ScalingMode | None = None,
        fwd_dtype: Any = None,
        bwd_dtype: Any = None,
        is_2x2x: bool | None = None,
        n_groups: int | None = None,
        checkpoint_name: str | None = None,
        fp8_recipe: Recipe | None = None,
    ) -> QuantizerSet | tuple[QuantizerSet, ...]:
        """`QuantizerSet.create`, for a recipe, a scaling mode with its dtypes, or else the recipe of `autocast`.

        `is_2x2x` is a hint: XLA drops a copy that no GEMM reads.
        """
        if scaling_mode is not None and fp8_recipe is not None:
            raise ValueError("scaling_mode and fp8_recipe are both given; pass one")
        if scaling_mode is None and (fwd_dtype is not None or bwd_dtype is not None):
            raise ValueError("fwd_dtype and bwd_dtype go with a scaling_mode; a recipe has its own fp8_format")
        recipe = (
            fp8_recipe or get_quantize_recipe()
            if scaling_mode is None
            else recipe_of(scaling_mode, fwd_dtype, bwd_dtype)
        )
        created = dataclasses.replace(QuantizerSet.create(recipe, n_groups), checkpoint_name=checkpoint_name)
        return created if n_quantizer_sets == 1 else (created,) * n_quantizer_sets


def update_collections(new: Mapping[str, Any], original: Mapping[str, Any]) -> Any:
    """`original`, with the collections of `new` in place of its own."""
    return type(original)({**original, **new})  # type: ignore[call-arg]
