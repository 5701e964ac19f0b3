"""Taking over a linear that is not ours."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn.utils import parametrize

from ottava.common.recipe import Recipe
from ottava.pytorch.linear.chain import StageInputs
from ottava.pytorch.linear.state import state_of
from ottava.pytorch.module.base import living
from ottava.pytorch.module.linear import Linear
from ottava.pytorch.module.storage import Storage
from ottava.pytorch.parallel.placements import spread_of
from ottava.pytorch.runtime import internals
from ottava.pytorch.runtime.checks import FLOATS
from ottava.pytorch.scaling.delayed_state import KEYS
from ottava.pytorch.scaling.replay import ReplayLog
from ottava.pytorch.tensor.frozen import FrozenWeight
from ottava.pytorch.tensor.shard import WeightShard
from ottava.pytorch.tools import survey
from ottava.pytorch.tools.adoption import Adopted, adopt, has_plain_forward, original_class
from ottava.pytorch.tools.survey import is_linear, is_transposed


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


class Features(NamedTuple):
    inputs: int
    outputs: int


def features(module: Any) -> Features:
    rows, columns = survey.whole_shape(module.weight)
    return Features(rows, columns) if is_transposed(type(module)) else Features(columns, rows)


def obstacle(module: Any, min_features: int) -> str | None:
    """Why this module cannot be converted, or None if it can."""
    if not is_linear(module):
        return f"the weights of a {type(module).__name__} belong to no linear layer"
    if not _has_plain_forward(module):
        return "it has a forward of its own"
    if parametrize.is_parametrized(module) or not is_adoptable(module.weight):
        return "its weight is no plain Parameter; convert before wrapping it"
    if len(survey.whole_shape(module.weight)) != 2:
        return "its weight has been flattened; convert before sharding it"
    if module.weight.dtype not in FLOATS:
        return f"its weight is {module.weight.dtype}"
    return size_obstacle(*features(module), min_features)


def is_plain_parameter(weight: object) -> bool:
    """Whether this is a `Parameter` of no subclass, or a DTensor of such parts."""
    if isinstance(weight, DTensor):
        return type(internals.local_part(weight)) in (Tensor, nn.Parameter)
    return type(weight) is nn.Parameter


def is_adoptable(weight: object) -> bool:
    return is_plain_parameter(weight) or isinstance(weight, FrozenWeight)


def size_obstacle(inputs: int, outputs: int, min_features: int) -> str | None:
    if min(inputs, outputs) >= min_features:
        return None
    return f"too small to gain: {inputs} to {outputs}, under min_features={min_features}"


def _has_plain_forward(module: nn.Module) -> bool:
    base, kind = survey.linear_class(type(module)), original_class(module)
    return base is not None and getattr(kind, "forward", None) is base.forward and has_plain_forward(module)


def accept_stored_scales(linear: nn.Module) -> None:
    """Let a linear that is left in high precision load a state dict of format 1, in which it was quantized."""
    if not internals.has_load_hooks(linear):
        linear.register_load_state_dict_pre_hook(_drop_scales)


def _drop_scales(linear: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    for key in () if state_of(linear) else KEYS:
        state.pop(prefix + key, None)


def close_fast_paths(model: nn.Module) -> None:
    """Stop torch's encoders from handing the weights of converted linears to one fused kernel in evaluation."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder | nn.TransformerEncoderLayer) and any(
            isinstance(inner, ConvertedLinear) for inner in module.modules()
        ):
            switch = "use_nested_tensor" if isinstance(module, nn.TransformerEncoder) else "activation_relu_or_gelu"
            setattr(module, switch, False)


class ConvertedLinear(Adopted, Linear):
    """A foreign linear that runs as ours."""

    _called = False  # whether it has run in eager mode
    _shared_calls: ReplayLog[bool]  # whether its siblings shared its GEMM, in each call that a checkpoint may replay

    def _rebuild(self, name: str) -> None:
        """As in `nn.Linear`, the sizes only describe the weight, and whoever replaces that updates them."""
        if name not in ("in_features", "out_features"):
            super()._rebuild(name)

    def note_placements(self) -> None:
        self._ottava.spread_over(spread_of(self, self.weight, is_transposed(self._original)))

    def forward(self, input: Tensor) -> Tensor:  # type: ignore[override]
        self._note_call()
        return super().forward(input)

    def _note_call(self) -> None:
        if torch.compiler.is_compiling():
            _note_trace(self.in_features, self.out_features)
        elif not self._called:
            self._called = True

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
    converted = [module for module in modules if isinstance(module, ConvertedLinear)]
    if not any(module._called for module in converted):
        return set()
    return {m for m in converted if not m._called and (m.in_features, m.out_features) not in _traced_features}


class _Transposed(ConvertedLinear):
    """A converted linear whose weight is stored `[in, out]`."""

    def _stage_inputs(self, index: int = 0, gamma: Tensor | None = None, beta: Tensor | None = None) -> StageInputs:
        tensors = super()._stage_inputs(index, gamma, beta)
        return StageInputs((tensors.weights[0].T,), tensors.biases, gamma, beta)


def adopt_linear(module: Any, name: str) -> None:
    """Turn a foreign linear into one of ours in place: it gains the attributes that it lacks, and a new class."""
    template = Linear(*features(module), bias=module.bias is not None, device="meta", name=name)
    vars(module).update({key: value for key, value in vars(template).items() if not hasattr(module, key)})
    module._ottava, module._uses_orig_params = template._ottava, vars(module).get("_fsdp_use_orig_params", False)
    adopt(module, _Transposed if is_transposed(type(module)) else ConvertedLinear)
    living[id(module)], module._shared_calls = module, ReplayLog()
    module._ottava.delayed.unfit()  # its weights may be trained ones


def check_gathering(model: nn.Module, gather_fp8: bool) -> None:
    """Refuse to change what FSDP2 gathers once that is settled."""
    for name, module in model.named_modules():
        if isinstance(module, ConvertedLinear) and isinstance(internals.local_part(module.weight), WeightShard):
            raise ValueError(f"FSDP2 gathers {name} in the codes of its recipe; build the model again to change that")
        if gather_fp8 and internals.fsdp_has_run(module):
            raise ValueError("gather_fp8=True comes after the sharded model's first call; convert before that")


def set_gathering(model: nn.Module, recipe: Recipe | None) -> None:
    """Have FSDP2 gather the weights of converted linears in the codes of `recipe`, now or once it shards them.

    None is in high precision. So are weights that anything but their own layer computes with.
    """
    owners = Counter(id(parameter) for module in model.modules() for parameter in module.parameters(recurse=False))
    read = survey.weights_read(model) if recipe is not None else set()
    for module in model.modules():
        if not isinstance(module, ConvertedLinear) or not is_plain_parameter(module.weight):
            continue
        module._storage = None
        private = owners[id(module.weight)] == 1 and module not in read and not isinstance(module, _Transposed)
        if recipe is not None and private and module._ottava.bound is not None:
            module._storage = Storage(recipe, keeps_initial=False)
            if internals.under_fsdp(module):
                module._follow_fsdp()
