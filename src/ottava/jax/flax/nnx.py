"""The way into Flax NNX models."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from ottava.common.recipe import Recipe
from ottava.jax.flax.wrappers import dot_general
from ottava.jax.quantize import QuantizerSet

__all__ = ["DotGeneral", "Fp8Meta", "convert"]
_Model = TypeVar("_Model", bound=nnx.Module)


class Fp8Meta(nnx.Variable):
    """Delayed scaling's state. Its gradient is its next value."""


class DotGeneral(nnx.Module):
    """A quantized `lax.dot_general`, with the state of one layer, or of a `stack` of them for `nnx.scan`."""

    def __init__(self, recipe: Recipe | None, stack: tuple[int, ...] = ()) -> None:
        arrays, self.structure = jax.tree.flatten(QuantizerSet.create(recipe))
        self.state = nnx.List(Fp8Meta(jnp.broadcast_to(x, stack + x.shape)) for x in arrays)

    def __call__(self, *args: Any, **kwargs: Any) -> Array:
        return dot_general(
            jax.tree.unflatten(self.structure, [variable[...] for variable in self.state]), *args, **kwargs
        )


def convert(model: _Model, recipe: Recipe | None) -> _Model:
    """Quantize each `nnx.Linear` and `nnx.LinearGeneral` of `model`, in place."""
    layers = [layer for _, layer in nnx.iter_modules(model) if isinstance(layer, (nnx.Linear, nnx.LinearGeneral))]
    if not layers:
        raise ValueError(f"this {type(model).__name__} has no nnx.Linear or nnx.LinearGeneral to convert")
    for layer in layers:
        if getattr(layer, "dot_general_cls", None) is not None:
            raise ValueError("a LinearGeneral has a dot_general_cls, which would take precedence; remove it")
        layer.dot_general = nnx.data(DotGeneral(recipe, _stack(layer)))
    return model


def _stack(layer: nnx.Linear | nnx.LinearGeneral) -> tuple[int, ...]:
    """The axes that `nnx.vmap` has put in front of the kernel's own."""
    own = 2 if isinstance(layer, nnx.Linear) else len((*layer.batch_axis, *layer.in_features, *layer.out_features))
    return layer.kernel.shape[:-own]
