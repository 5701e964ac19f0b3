"""Ways into Flax Linen models that exist already. They carry their recipe, and need no `autocast`."""

import functools
from collections.abc import Callable
from typing import Any

from flax import linen as nn
from jax import Array, lax

from ottava.common.recipe import Recipe
from ottava.jax.dense import dense, grouped_dense
from ottava.jax.flax.base import TransformerEngineBase, stored_quantizers
from ottava.jax.quantize import QuantizerSet


def wrap_function_in_te_state_module(
    f: Callable[..., Any],
    quantization_recipe: Recipe | None,
    name: str | None = None,
    quantization_checkpoint_name: str | None = None,
    *,
    variable_collection: str | None = None,
) -> type[nn.Module]:
    """A module class that calls `f(generate_quantizer_set, *args, **kwargs)`, and holds the state of those sets.

    `generate_quantizer_set(postfix="", n_groups=None)` needs another postfix for each set. Delayed state goes to
    `variable_collection`, by default `fp8_metas`.
    """

    class Wrapper(TransformerEngineBase):
        @nn.compact
        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            settings = quantization_recipe, variable_collection, quantization_checkpoint_name
            return f(functools.partial(stored_quantizers, self, *settings), *args, **kwargs)

    Wrapper.__name__ = f"TEWrapper_{name or f.__name__}"  # Flax names the variables' scope after it
    return Wrapper


def make_dot_general_cls(
    quantization_recipe: Recipe | None, *, variable_collection: str | None = None
) -> type[nn.Module]:
    """For the `dot_general_cls` of `nn.Dense` and `nn.DenseGeneral`."""

    def call(generate: Callable[..., QuantizerSet], *args: Any, **kwargs: Any) -> Array:
        return dot_general(generate(), *args, **kwargs)

    return wrap_function_in_te_state_module(
        call, quantization_recipe, "dot_general", variable_collection=variable_collection
    )


def make_grouped_dense_cls(
    quantization_recipe: Recipe | None,
    quantization_checkpoint_name: str | None = None,
    *,
    variable_collection: str | None = None,
) -> type[nn.Module]:
    """Its instances stand in for `lax.ragged_dot(x, kernel, group_sizes)`."""

    def call(
        generate: Callable[..., QuantizerSet], x: Array, kernel: Array, group_sizes: Array, **options: Any
    ) -> Array:
        return grouped_dense(x, kernel, group_sizes, **options, quantizer_set=generate(n_groups=len(kernel)))

    return wrap_function_in_te_state_module(
        call, quantization_recipe, "ragged_dot", quantization_checkpoint_name, variable_collection=variable_collection
    )


def dot_general(
    quantizers: QuantizerSet,
    lhs: Array,
    rhs: Array,
    dimension_numbers: lax.DotDimensionNumbers,
    precision: Any = None,
    preferred_element_type: Any = None,
    out_sharding: Any = None,
) -> Array:
    """`lax.dot_general`, quantized."""
    contracting, batch = dimension_numbers
    precise = precision not in (None, "default", lax.Precision.DEFAULT)
    unusual = {
        "batch dimensions": any(batch),
        f"precision={precision}": precise,
        "out_sharding": out_sharding is not None,
    }
    if given := [name for name, present in unusual.items() if present]:
        raise NotImplementedError(f"a quantized dot_general takes no {given[0]}; leave this layer in high precision")
    x = lhs.astype(preferred_element_type or lhs.dtype)
    return dense(x, rhs, contracting_dims=contracting, quantizer_set=quantizers)
