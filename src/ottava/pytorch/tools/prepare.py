"""`prepare`: binding a recipe to the layers of a model."""

from typing import TypeVar

from torch import nn

from ottava.common.recipe import Recipe
from ottava.kernels.runtime.device import default_device
from ottava.pytorch.attention.dot_product import DotProductAttention
from ottava.pytorch.attention.precision import precision_of
from ottava.pytorch.linear.state import state_of
from ottava.pytorch.runtime.checks import check_model
from ottava.pytorch.scaling.autocast import checked_recipe

Model = TypeVar("Model", bound=nn.Module)


def takes_recipe(module: nn.Module) -> bool:
    """Whether a recipe can be bound to this module: it is attention, or holds a `LayerState`."""
    return isinstance(module, DotProductAttention) or state_of(module) is not None


def bind(module: nn.Module, recipe: Recipe | None, keep_casts: bool = False) -> None:
    """Bind `recipe` to a module that `takes_recipe`, or to someone else's attention that runs as ours."""
    if (precision := precision_of(module)) is not None:
        precision.bind(recipe)
    elif (state := state_of(module)) is not None:
        state.bind(recipe, next((p.device for p in module.parameters()), default_device()))
        state.keep_casts(keep_casts)


def prepare(model: Model, recipe: Recipe | None, *, keep_casts: bool = False) -> Model:
    """Bind a copy of `recipe` to every Ottava layer in `model`, and allocate any delayed-scaling state.

    The layers then use it with no `autocast` around them. `recipe=None` unbinds. Returns `model`.

    With `keep_casts`, layers that train keep their weights' casts until the weights change, whichever recipe they run.
    """
    check_model(model)
    layers = [module for module in model.modules() if takes_recipe(module) or precision_of(module)]
    if not layers:
        raise ValueError(f"model, a {type(model).__name__}, has no Ottava layers; build it from ottava.pytorch's")
    for layer in layers:
        bind(layer, recipe if recipe is None else checked_recipe(recipe), keep_casts)
    return model
