"""`quantized_model_init`: weights that are stored as codes and scales."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ottava.common.formats import Casts
from ottava.common.plan import from_the_data
from ottava.common.recipe import Recipe
from ottava.kernels.runtime.device import default_device, hardware_of
from ottava.pytorch.scaling.autocast import check_switch, checked_recipe, get_default_recipe
from ottava.pytorch.tensor.method import Method
from ottava.pytorch.tensor.quantized import class_for

_local = threading.local()


class Storage(NamedTuple):
    """An active `quantized_model_init`."""

    recipe: Recipe
    keeps_initial: bool  # `preserve_high_precision_init_val`

    def method(self, module_type: str, name: str) -> Method | None:
        """How to store the weight of the linear of this name, or None if the recipe leaves it in high precision."""
        recipe: Any = self.recipe
        plan = recipe.plan(module_type, name) if recipe.custom() else recipe.plan()
        # A stored weight is cast when it changes, from all its values, and so has no use for a delayed scale.
        casts = from_the_data(plan, forward=True, backward=False).weight
        if not isinstance(casts, Casts):
            raise NotImplementedError("quantized_model_init needs a built-in quantizer for the weight; use one")
        rowwise, columnwise, chained = casts
        if rowwise is None:
            return None
        trains = columnwise is not None and torch.is_grad_enabled()
        swizzled = hardware_of(default_device()).has_microscaling
        return Method(Casts(rowwise, columnwise or rowwise, chained), columnwise=trains, swizzled=swizzled)


def current() -> Storage | None:
    return getattr(_local, "storage", None)


@contextlib.contextmanager
def quantized_model_init(
    enabled: bool = True, recipe: Recipe | None = None, preserve_high_precision_init_val: bool = False
) -> Iterator[None]:
    """Layers that are built inside store their GEMM weights quantized for `recipe`; under `no_grad`, for forward only.

    With `preserve_high_precision_init_val` each weight has `get_high_precision_init_val()`, which gives its values from
    before the cast, on the CPU, and `clear_high_precision_init_val()`.
    """
    check_switch("enabled", enabled)
    chosen = get_default_recipe() if recipe is None else checked_recipe(recipe)
    outer, _local.storage = current(), Storage(chosen, preserve_high_precision_init_val) if enabled else None
    try:
        yield
    finally:
        _local.storage = outer


fp8_model_init = quantized_model_init


def empty_weight(method: Method, shape: tuple[int, ...], device: torch.device, dtype: torch.dtype) -> nn.Parameter:
    return nn.Parameter(class_for(method.casts).of(method.empty(shape, dtype, device), method, shape, dtype))


class InitialValue:
    """A weight's values from before it was quantized, behind the two methods that Transformer Engine gives it."""

    def __init__(self, value: Tensor) -> None:
        self.value: Tensor | None = value.cpu()

    def get(self) -> Tensor | None:
        return self.value

    def clear(self) -> None:
        self.value = None

    def attach(self, weight: Tensor) -> None:
        vars(weight).update(get_high_precision_init_val=self.get, clear_high_precision_init_val=self.clear)
