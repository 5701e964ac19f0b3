"""`convert`: low precision for a model that was not written for it."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from ottava.common.recipe import Recipe
from ottava.pytorch.linear.chain import StageInputs
from ottava.pytorch.module.base import living
from ottava.pytorch.module.linear import Linear
from ottava.pytorch.runtime.checks import FLOATS, check_sizes
from ottava.pytorch.scaling.autocast import checked_recipe, get_default_recipe
from ottava.pytorch.tools import survey
from ottava.pytorch.tools.adoption import Adopted, adopt, has_plain_forward
from ottava.pytorch.tools.precision import Selection, selected
from ottava.pytorch.tools.prepare import bind, takes_recipe
from ottava.pytorch.tools.survey import is_linear, is_transposed


@dataclass(frozen=True)
class Conversion:
    """What `convert` did, by module name. Printing it joins the numbered layers."""

    recipe: Recipe
    converted: dict[str, str]  # what each converted module is
    left: dict[str, str]  # why each of the others was left as it was

    def __str__(self) -> str:
        lines = [f"{len(self.converted)} layers use {type(self.recipe).__name__}", *report_lines(self.converted)]
        return "\n".join(lines + [f"{len(self.left)} left as they were", *report_lines(self.left)] * bool(self.left))


def report_lines(notes: dict[str, str]) -> list[str]:
    """Lines for a report, from a note for each module's name. Numbered layers with the same note share a line."""
    alike: dict[tuple[str, str], list[str]] = {}
    for name, note in notes.items():
        alike.setdefault((re.sub(r"\b\d+\b", "*", name), note), []).append(name or "the model")
    labels = list(map(_pattern, alike.values()))
    return [f"  {label:{max(map(len, labels))}}  {note}" for label, (_, note) in zip(labels, alike)]


def _pattern(names: list[str]) -> str:
    """One label for names that differ only in numbers, such as `layers.*.fc1 (12)`."""
    parts = [column[0] if len(set(column)) == 1 else "*" for column in zip(*(name.split(".") for name in names))]
    return ".".join(parts) + (f" ({len(names)})" if names[1:] else "")


def convert(
    model: nn.Module, recipe: Recipe | None = None, skip: Selection = (), *, min_features: int = 128
) -> Conversion:
    """Make the linears of `model` run under `recipe`, or the default one, in place and with no `autocast`.

    Left alone are whatever `skip` selects, the output head, routers, adapters, and layers with under `min_features`
    inputs or outputs. Ottava's own layers, and those converted earlier, are bound to the recipe.
    """
    recipe = get_default_recipe() if recipe is None else checked_recipe(recipe)
    check_sizes(min_features=min_features)
    if not recipe.custom():
        recipe.plan()  # a setting may have become invalid since the recipe was made
    skipped = dict.fromkeys(selected(model, "skip", skip), "in skip")
    ruled_out = survey.ruled_out(model) | skipped
    converted, left, ours = {}, {}, []
    for name, module in model.named_modules():
        if not (is_linear(module) or takes_recipe(module) or survey.holds_matrices(module)):
            continue
        if reason := ruled_out.get(module) or (None if takes_recipe(module) else _obstacle(module, min_features)):
            left[name] = reason
        else:
            converted[name] = _describe(module)
            ours.append((name, module))
    if not ours:
        raise ValueError("\n".join(["model has no linear layer that can be converted", *report_lines(left)]))
    for name, module in ours:
        bind(module if takes_recipe(module) else _adopt(module, name), recipe)
    for module in filter(takes_recipe, ruled_out):
        bind(module, None)
    _close_fast_paths(model)
    return Conversion(recipe, converted, left)


class _Features(NamedTuple):
    inputs: int
    outputs: int


def _features(module: Any) -> _Features:
    rows, columns = survey.whole_shape(module.weight)
    return _Features(rows, columns) if is_transposed(type(module)) else _Features(columns, rows)


def _describe(module: nn.Module) -> str:
    if not is_linear(module):
        return f"Ottava's {type(module).__name__}"
    return "{}, {} to {}".format(type(module).__name__, *_features(module))


def _obstacle(module: Any, min_features: int) -> str | None:
    """Why this module cannot be converted, or None if it can."""
    if not is_linear(module):
        return f"the weights of a {type(module).__name__} belong to no linear layer"
    if not _has_plain_forward(module):
        return "it has a forward of its own"
    if parametrize.is_parametrized(module) or type(module.weight) is not nn.Parameter:
        return "its weight is no plain Parameter; convert before sharding or wrapping it"
    if len(survey.whole_shape(module.weight)) != 2:
        return "its weight has been flattened; convert before sharding it"
    if module.weight.dtype not in FLOATS:
        return f"its weight is {module.weight.dtype}"
    if min(features := _features(module)) < min_features:
        return "too small to gain: {} to {}, under min_features={}".format(*features, min_features)
    return None


def _has_plain_forward(module: nn.Module) -> bool:
    base = survey.linear_class(type(module))
    return base is not None and type(module).forward is base.forward and has_plain_forward(module)


def _close_fast_paths(model: nn.Module) -> None:
    """Stop torch's encoders from handing the weights of converted linears to one fused kernel in evaluation."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder | nn.TransformerEncoderLayer) and any(
            isinstance(inner, _Converted) for inner in module.modules()
        ):
            switch = "use_nested_tensor" if isinstance(module, nn.TransformerEncoder) else "activation_relu_or_gelu"
            setattr(module, switch, False)


class _Converted(Adopted, Linear):
    """A foreign linear that runs as ours."""

    _called = False  # whether it has run in eager mode

    def _rebuild(self, name: str) -> None:
        """As in `nn.Linear`, the sizes only describe the weight, and whoever replaces that updates them."""
        if name not in ("in_features", "out_features"):
            super()._rebuild(name)

    def forward(self, input: Tensor) -> Tensor:  # type: ignore[override]
        if hasattr(input, "placements"):
            raise TypeError(
                f"{self.name or 'the model'} got a DTensor, which it cannot run; skip this layer in convert"
            )
        if torch.compiler.is_compiling():
            _note_trace(self.in_features, self.out_features)
        elif not self._called:
            self._called = True
        return super().forward(input)

    def reset_parameters(self, defer_init: bool = False) -> None:
        if not defer_init and hasattr(self._original, "reset_parameters"):
            self._original.reset_parameters(self)

    def __repr__(self) -> str:
        recipe = "None" if self._ottava.bound is None else type(self._ottava.bound.recipe).__name__
        return f"{type(self).__name__}({self.extra_repr()}, recipe={recipe})"


# Compiled layers of one shape share a graph. A mark on each layer would undo that, so the shape is marked.
_traced_features: set[tuple[int, int]] = set()


@torch.compiler.assume_constant_result
def _note_trace(inputs: int, outputs: int) -> bool:
    _traced_features.add((inputs, outputs))
    return True


def never_called(modules: Iterable[nn.Module]) -> set[nn.Module]:
    """The converted linears that are known not to have run, although others among `modules` have."""
    converted = [module for module in modules if isinstance(module, _Converted)]
    if not any(module._called for module in converted):
        return set()
    return {m for m in converted if not m._called and (m.in_features, m.out_features) not in _traced_features}


class _Transposed(_Converted):
    """A converted linear whose weight is stored `[in, out]`."""

    def _stage_inputs(self, index: int = 0, gamma: Tensor | None = None, beta: Tensor | None = None) -> StageInputs:
        tensors = super()._stage_inputs(index, gamma, beta)
        return StageInputs((tensors.weights[0].T,), tensors.biases, gamma, beta)


def _adopt(module: Any, name: str) -> Any:
    """Turn a foreign linear into one of ours in place: it gains the attributes that it lacks, and a new class."""
    template = Linear(*_features(module), bias=module.bias is not None, device="meta", name=name)
    vars(module).update({key: value for key, value in vars(template).items() if not hasattr(module, key)})
    adopt(module, _Transposed if is_transposed(type(module)) else _Converted)
    living[id(module)] = module
    module._ottava.delayed.unfit()  # its weights may be trained ones
    return module
