"""What the modules share: parameters with logical axes, and quantizers whose state is a variable collection."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from flax import linen as nn
from jax import Array

from ottava.common.recipe import Recipe
from ottava.jax.core.checks import check_choice
from ottava.jax.core.delayed import Scales
from ottava.jax.quantize import NVTE_FP8_COLLECTION_NAME, Quantizer, QuantizerSet, get_quantize_recipe
from ottava.jax.sharding import Axes, Rules, global_mesh_resource

Initializer = Callable[..., Array]
ROUNDING_RNG = "sr_rng"
fan_in = nn.initializers.variance_scaling(1.0, "fan_in", "truncated_normal")


def extend_logical_axis_rules(rules: Sequence[tuple[str, Any]]) -> Rules:
    """`rules`, followed by those of the layers' own logical axes under the current `MeshResource`."""
    ours = dict(global_mesh_resource().rules())
    for name, axes in rules:
        if ours.get(name, axes) != axes:
            raise ValueError(
                f"the rule {(name, axes)} contradicts the MeshResource, which gives {ours[name]!r}; drop it"
            )
    given = dict(rules)
    return (*rules, *((name, axes) for name, axes in ours.items() if name not in given))


class TransformerEngineBase(nn.Module):
    """A module that keeps the delayed state of its quantizers in a variable collection."""

    @nn.nowrap
    def generate_quantizer_set(
        self,
        postfix: str = "",
        variable_collection: str | None = None,
        quantization_checkpoint_name: str | None = None,
        fp8_recipe: Recipe | None = None,
        n_groups: int | None = None,
    ) -> QuantizerSet:
        """The quantizers of one linear, by default for the recipe of `autocast`. Each set needs its own `postfix`."""
        recipe = fp8_recipe or get_quantize_recipe()
        return stored_quantizers(self, recipe, variable_collection, quantization_checkpoint_name, postfix, n_groups)


def stored_quantizers(
    module: nn.Module,
    recipe: Recipe | None,
    collection: str | None,
    checkpoint_name: str | None,
    postfix: str = "",
    n_groups: int | None = None,
) -> QuantizerSet:
    """Quantizers whose delayed state is the module's variables `{x,kernel,grad}{postfix}_{scale,amax_history}`."""
    fresh = QuantizerSet.create(recipe, n_groups)
    if module.has_rng(ROUNDING_RNG) and any(scheme.stochastic for scheme in fresh.schemes):
        fresh = QuantizerSet.create(recipe, n_groups, module.make_rng(ROUNDING_RNG))
    x, kernel, dgrad = (
        _stored(module, collection or NVTE_FP8_COLLECTION_NAME, role + postfix, quantizer)
        for role, quantizer in zip(("x", "kernel", "grad"), fresh.quantizers)
    )
    return dataclasses.replace(fresh, x=x, kernel=kernel, dgrad=dgrad, checkpoint_name=checkpoint_name)


def _stored(module: nn.Module, collection: str, role: str, fresh: Quantizer) -> Quantizer:
    if fresh.state is None:
        return fresh
    arrays = []
    for field, initial in fresh.state._asdict().items():
        name = f"{role}_{field}"
        if not (module.has_variable(collection, name) or module.is_mutable_collection(collection)):
            raise ValueError(f"delayed scaling needs {collection}/{name}; run init under the same autocast")
        arrays.append(nn.meta.unbox(module.variable(collection, name, jnp.asarray, initial).value))
        if arrays[-1].shape != initial.shape or arrays[-1].dtype != initial.dtype:
            found = f"{arrays[-1].dtype}{list(arrays[-1].shape)}"
            raise ValueError(f"{collection}/{name} is {found}, but the recipe needs float32{list(initial.shape)}")
    return dataclasses.replace(fresh, state=Scales(*arrays))


class Module(TransformerEngineBase):
    @nn.nowrap
    def boxed(self, name: str, init: Initializer, axes: Axes, shape: tuple[int, ...], dtype: Any) -> Any:
        if axes and len(axes) > len(shape):
            raise ValueError(
                f"the logical axes {tuple(axes)} are too many for {name}, of shape {shape}; name each once"
            )
        return self.param(name, nn.with_logical_partitioning(init, tuple(axes or ())), shape, dtype)

    @nn.nowrap
    def norm_parameters(self, width: int, bias_init: Initializer, bias_axes: Axes) -> tuple[Array, Array | None]:
        """For a module with the fields of `LayerNorm`."""
        check_choice("layernorm_type", self.layernorm_type, ("layernorm", "rmsnorm"))
        init = self.scale_init or (nn.initializers.zeros if self.zero_centered_gamma else nn.initializers.ones)
        gamma = self.boxed("scale", init, self.scale_axes, (width,), self.dtype)
        centered = self.layernorm_type == "layernorm"
        return gamma, self.boxed("ln_bias", bias_init, bias_axes, (width,), self.dtype) if centered else None
