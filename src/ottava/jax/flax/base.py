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
from ottava.jax.quantize import NVTE_FP8_COLLECTION_NAME, Quantizer, QuantizerSet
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


class Module(nn.Module):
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

    @nn.nowrap
    def quantizer_set(
        self, recipe: Recipe | None, checkpoint_name: str | None, postfix: str = "", n_groups: int | None = None
    ) -> QuantizerSet:
        fresh = QuantizerSet.create(recipe, n_groups)
        if self.has_rng(ROUNDING_RNG) and any(scheme.stochastic for scheme in fresh.schemes):
            fresh = QuantizerSet.create(recipe, n_groups, self.make_rng(ROUNDING_RNG))
        x, kernel, dgrad = map(self._stored, (f"{role}{postfix}" for role in ("x", "kernel", "grad")), fresh.quantizers)
        return dataclasses.replace(fresh, x=x, kernel=kernel, dgrad=dgrad, checkpoint_name=checkpoint_name)

    @nn.nowrap
    def _stored(self, role: str, fresh: Quantizer) -> Quantizer:
        if fresh.state is None:
            return fresh
        collection, arrays = NVTE_FP8_COLLECTION_NAME, []
        for field, initial in fresh.state._asdict().items():
            name = f"{role}_{field}"
            if not (self.has_variable(collection, name) or self.is_mutable_collection(collection)):
                raise ValueError(f"delayed scaling needs {collection}/{name}; run init under the same autocast")
            arrays.append(nn.meta.unbox(self.variable(collection, name, jnp.asarray, initial).value))
            if arrays[-1].shape != initial.shape or arrays[-1].dtype != initial.dtype:
                found = f"{arrays[-1].dtype}{list(arrays[-1].shape)}"
                raise ValueError(f"{collection}/{name} is {found}, but the recipe needs float32{list(initial.shape)}")
        return dataclasses.replace(fresh, state=Scales(*arrays))
