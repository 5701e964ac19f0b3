"""`convert`: low precision for a model that was not written for it.

A linear keeps its identity and only changes its class, to one that derives from both its old class and our `Linear`.
So its parameters, hooks and keys stay, and so does every reference to it.
"""

import functools
import re
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.nn.utils import parametrize

from ottava.common.recipe import Recipe
from ottava.pytorch import quantization
from ottava.pytorch.block import Affine
from ottava.pytorch.checks import FLOATS, check_sizes
from ottava.pytorch.module import calls
from ottava.pytorch.module.base import TransformerEngineBaseModule, takes_recipe
from ottava.pytorch.module.linear import Linear
from ottava.pytorch.precision import Selection, selected

_TORCH_LINEAR = nn.modules.linear.Linear  # Lightning rebinds `nn.Linear`
_HEADS = ("lm_head", "head", "output", "output_layer", "classifier", "score", "embed_out")


@dataclass(frozen=True)
class Conversion:
    """What `convert` did, by module name. Printing it groups the numbered layers."""

    recipe: Recipe
    converted: dict[str, str]  # what each one is
    left: dict[str, str]  # and why

    def __str__(self) -> str:
        lines = [f"{len(self.converted)} layers use {type(self.recipe).__name__}", *_grouped(self.converted)]
        return "\n".join(lines + [f"{len(self.left)} left as they were", *_grouped(self.left)] * bool(self.left))


def _grouped(notes: dict[str, str]) -> list[str]:
    groups: dict[tuple[str, str], list[str]] = {}
    for name, note in notes.items():
        groups.setdefault((re.sub(r"\b\d+\b", "*", name), note), []).append(name or "the model")
    labels = list(map(_pattern, groups.values()))
    return [f"  {label:{max(map(len, labels))}}  {note}" for label, (_, note) in zip(labels, groups)]


def _pattern(names: list[str]) -> str:
    parts = [column[0] if len(set(column)) == 1 else "*" for column in zip(*(name.split(".") for name in names))]
    return ".".join(parts) + (f" ({len(names)})" if names[1:] else "")


def convert(
    model: nn.Module, recipe: Recipe | None = None, skip: Selection = (), *, min_features: int = 128
) -> Conversion:
    """Make the linears of `model` run under `recipe`, in place and with no `autocast`. The default is as there.

    Left alone are whatever `skip` selects, the output head, and layers with under `min_features` inputs or outputs.
    Ottava's own layers, and those converted earlier, are bound to the recipe.
    """
    recipe = quantization.get_default_recipe() if recipe is None else quantization.checked_recipe(recipe)
    check_sizes(min_features=min_features)
    if not recipe.custom():
        recipe.plan()  # a setting may have been spoilt since the recipe was made
    skipped = dict.fromkeys(selected(model, "skip", skip), "in skip")
    ruled_out = _by_position(model) | skipped
    converted, left, ours = {}, {}, []
    for name, module in model.named_modules():
        if not (is_linear(module) or takes_recipe(module) or _holds_matrices(module)):
            continue
        if reason := ruled_out.get(module) or (None if takes_recipe(module) else _obstacle(module, min_features)):
            left[name] = reason
        else:
            converted[name] = _describe(module)
            ours.append((name, module))
    if not ours:
        raise ValueError("\n".join(["model has no linear layer that can be converted", *_grouped(left)]))
    for name, module in ours:
        (module if takes_recipe(module) else _adopt(module, name))._bind(recipe)
    for module in filter(takes_recipe, ruled_out):
        module._bind(None)  # type: ignore[operator]
    return Conversion(recipe, converted, left)


def _linear_class(kind: type) -> Any:
    """Torch's `Linear` or the `Conv1D` of transformers, if this derives from one. Names need no import."""
    known = ("torch.nn.modules.linear", "Linear"), ("transformers.pytorch_utils", "Conv1D")
    return next((base for base in kind.__mro__ if (base.__module__, base.__name__) in known), None)


def is_linear(module: nn.Module) -> bool:
    return _linear_class(type(module)) is not None


def is_transposed(kind: type) -> bool:
    """Whether its weight is stored `[in, out]`."""
    return _linear_class(kind) not in (None, _TORCH_LINEAR)


def _holds_matrices(module: nn.Module) -> bool:
    return not isinstance(module, nn.Embedding) and any(p.ndim > 1 for p in module.parameters(recurse=False))


def _features(module: Any) -> tuple[int, int]:
    """Inputs and outputs."""
    rows, columns = module.weight.shape
    return (rows, columns) if is_transposed(type(module)) else (columns, rows)


def _describe(module: nn.Module) -> str:
    if not is_linear(module):
        return f"Ottava's {type(module).__name__}"
    return "{}, {} to {}".format(type(module).__name__, *_features(module))


def _by_position(model: nn.Module) -> dict[nn.Module, str]:
    """The linears that their place in the model rules out."""
    linears = {name: m for name, m in model.named_modules() if is_linear(m) or isinstance(m, Linear)}
    tables = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    heads = [module for module in linears.values() if id(getattr(module, "weight", None)) in tables]
    heads += [module for name, module in list(linears.items())[-1:] if name.rpartition(".")[2] in _HEADS]
    heads += [m.get_output_embeddings() for m in model.modules() if hasattr(type(m), "get_output_embeddings")]  # type: ignore[operator]
    bypassed = [module.out_proj for module in model.modules() if isinstance(module, nn.MultiheadAttention)]
    reasons = dict.fromkeys(bypassed, "its parent uses the weight without calling it")
    return reasons | dict.fromkeys(heads, "the output head, whose errors go straight into the loss")


def _obstacle(module: Any, min_features: int) -> str | None:
    if not is_linear(module):
        return f"the weights of a {type(module).__name__} belong to no linear layer"
    if type(module).forward is not _linear_class(type(module)).forward or "forward" in vars(module):
        return "it has a forward of its own"
    if parametrize.is_parametrized(module) or type(module.weight) is not nn.Parameter:
        return "its weight is no plain Parameter; convert before sharding or wrapping it"
    if module.weight.dtype not in FLOATS:
        return f"its weight is {module.weight.dtype}"
    if min(features := _features(module)) < min_features:
        return "too small to gain: {} to {}, under min_features={}".format(*features, min_features)
    return None


class _Converted(Linear):
    _original: ClassVar[Any]

    def forward(self, input: Tensor) -> Tensor:  # type: ignore[override]
        if hasattr(input, "placements"):
            raise TypeError(
                f"{self.name or 'the model'} got a DTensor, which it cannot run; skip this layer in convert"
            )
        return super().forward(input)

    def reset_parameters(self, defer_init: bool = False) -> None:
        if not defer_init and hasattr(self._original, "reset_parameters"):
            self._original.reset_parameters(self)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return blank, (self._original,), self.__getstate__()

    def __repr__(self) -> str:
        recipe = "None" if self._bound is None else type(self._bound.recipe).__name__
        return f"{type(self).__name__}({self.extra_repr()}, recipe={recipe})"


class _Transposed(_Converted):
    def _affine(self, weight_names: tuple[str, ...], bias_names: tuple[str, ...]) -> Affine:
        (weight,), bias = super()._affine(weight_names, bias_names)
        return Affine((weight.T,), bias)


@functools.cache
def _converted_class(original: type) -> Any:
    bases = _Transposed if is_transposed(original) else _Converted, original
    return type(original.__name__, bases, {"_original": original, "__module__": __name__})


def blank(original: type) -> TransformerEngineBaseModule:
    """Pickles name this function, so it stays here under this name."""
    kind = _converted_class(original)
    return kind.__new__(kind)


def _adopt(module: Any, name: str) -> Any:
    template = Linear(*_features(module), bias=module.bias is not None, device="meta", name=name)
    vars(module).update({key: value for key, value in vars(template).items() if not hasattr(module, key)})
    original: type = type(module)
    module.__class__ = _converted_class(original)
    calls.living[id(module)] = module
    return module
