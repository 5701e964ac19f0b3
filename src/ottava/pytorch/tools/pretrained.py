"""What `from_pretrained` of transformers makes of a block-FP8 file, so that `save_fp8` writes one that it reads right.

The loader checks little. It swaps each plain `nn.Linear` and each module called `experts` for an FP8 one, unless
`modules_to_not_convert` matches it, and then copies in whatever the file has: codes as values, or values with no
scales. All that Ottava assumes of the internals of transformers is in this file.
"""

import re
from collections import Counter
from collections.abc import Collection
from typing import Any, NamedTuple

from torch import Tensor, nn

from ottava.pytorch.module.block_fp8 import BLOCK, SCALES
from ottava.pytorch.module.linear import Linear
from ottava.pytorch.tools import survey
from ottava.pytorch.tools.adoption import original_class

PreTrainedModel = Any  # transformers is optional
_TAKEN_FOR_SCALES = ".scale"  # the loader renames this part of any key, since some publishers call the scales so


class Checkpoint(NamedTuple):
    tensors: dict[str, Tensor]  # as `save_pretrained` would write them
    coded_keys: dict[nn.Module, str]  # by layer, the key of each weight that is to be replaced by codes
    reasons: dict[nn.Module, str]  # why each of the other quantized layers stays in high precision
    modules_to_not_convert: list[str]  # for the `quantization_config`


def unwrapped(model: nn.Module) -> PreTrainedModel | None:
    """The model of transformers that this is, or that it wraps for compiling or data parallelism."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    if (compiled := dict(model.named_children()).get(survey.COMPILE_WRAPPER)) is not None:
        return unwrapped(compiled)
    packages = {base.__name__: base.__module__.partition(".")[0] for base in type(model).__mro__}
    if packages.get("PreTrainedModel") != "transformers" and packages.get("PeftModel") != "peft":
        return None
    if any(type(module).__module__.startswith("peft.") for module in model.modules()):
        raise ValueError(
            "model has peft's adapters, under whose names transformers would find no weights; "
            "save model.merge_and_unload(), or the adapters alone with model.save_pretrained"
        )
    return model


def checkpoint(model: PreTrainedModel, values: dict[str, Tensor], quantized: Collection[nn.Module]) -> Checkpoint:
    """Lay out `values`, the state dict of `model`, and choose which of its `quantized` layers can have codes."""
    values = {_bare(key): tensor for key, tensor in values.items()}
    modules = {_bare(name): module for name, module in model.named_modules(remove_duplicate=False)}
    tensors, renamed = _as_saved(model, values)
    keys = {name: renamed[f"{name}.weight"] for name in modules if f"{name}.weight" in renamed}
    loader, read, holders = _Loader(model), survey.weights_read(model), Counter(map(id, values.values()))

    def obstacle(name: str, layer: nn.Module) -> str | None:
        if not _is_plain_linear(layer, modules[name.rpartition(".")[0]]):
            return f"transformers has no FP8 form of a {type(layer).__name__}"
        weight = values[f"{name}.weight"]
        if any(size > BLOCK and size % BLOCK for size in weight.shape):
            return f"transformers misplaces the blocks of a weight that is no multiple of {BLOCK}"
        if holders[id(weight)] > 1:
            return "transformers ties its weight, but would not tie the scales"
        if layer in read:
            return "its parent reads the weight, and would get bare codes"
        if name not in keys or not loader.finds_scales(keys[name]):
            return "transformers rearranges its weight on loading, but not the scales"
        return None

    reasons = {m: reason for name, m in modules.items() if m in quantized and (reason := obstacle(name, m))}
    while True:  # the entry for one layer may match another too, which then needs an entry itself
        coded = {name: layer for name, layer in modules.items() if layer in quantized and layer not in reasons}
        excluded = _not_to_convert({name: m for name, m in modules.items() if name not in coded}, keys, loader)
        if not (matched := _matched(coded, loader.patterns(excluded))):
            return Checkpoint(tensors, {layer: keys[name] for name, layer in coded.items()}, reasons, excluded)
        reasons |= {coded[name]: "transformers would load it as a plain linear" for name in matched}


def _as_saved(model: PreTrainedModel, values: dict[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors as `save_pretrained` writes them, and the new key of each one that it at most renames."""
    from transformers.core_model_loading import revert_weight_conversion
    from transformers.modeling_utils import remove_tied_weights_from_state_dict

    wanted = {key: tensor for key, tensor in values.items() if key not in (model._keys_to_ignore_on_save or ())}
    untied = {key: tensor.cpu() for key, tensor in remove_tied_weights_from_state_dict(wanted, model).items()}
    tensors = revert_weight_conversion(model, dict(untied))
    # A tensor that was only renamed is still the same object. One that was split, joined or permuted is not.
    saved_as = {id(tensor): key for key, tensor in tensors.items()}
    renamed = {key: saved_as[id(tensor)] for key, tensor in untied.items() if id(tensor) in saved_as}
    for key, saved in renamed.items():
        if _TAKEN_FOR_SCALES in saved:  # it is found only under its name in memory
            tensors[key], renamed[key] = tensors.pop(saved), key
    return tensors, renamed


def _not_to_convert(uncoded: dict[str, nn.Module], keys: dict[str, str], loader: "_Loader") -> list[str]:
    """`modules_to_not_convert`, for these layers without codes.

    It has each one's name in memory, which transformers looks for, and its name in the file, which other engines do.
    """
    names = [name for name, module in uncoded.items() if survey.is_matrix_layer(module) or _is_swapped(name, module)]
    both = [each for name in names for each in (name, keys.get(name, name).removesuffix(".weight"))]
    excluded, swapped = list(dict.fromkeys(both)), [name for name in names if _is_swapped(name, uncoded[name])]
    # The loader renames these entries like keys of the file, which can break one. It leaves an escaped one as it is.
    excluded += map(re.escape, loader.unmatched(swapped, excluded))
    if missed := loader.unmatched(swapped, excluded):
        raise ValueError(f"transformers would load {missed[0]} as FP8, with no scales; use model.save_pretrained")
    return excluded


def _bare(name: str) -> str:
    """`name` without the parts that checkpointing and compiling wrappers add."""
    wrappers = survey.CHECKPOINT_WRAPPER, survey.COMPILE_WRAPPER
    return ".".join(part for part in name.split(".") if part not in wrappers)


def _is_plain_linear(layer: nn.Module, parent: nn.Module) -> bool:
    """Whether a freshly built model has exactly an `nn.Linear` here. In the library's own, ours replaced one."""
    kind = original_class(layer)
    if issubclass(kind, Linear):
        return type(parent).__module__.startswith("transformers.") and layer.weight_names == ("weight",)
    return kind is nn.modules.linear.Linear


def _is_swapped(name: str, module: nn.Module) -> bool:
    """Whether the loader would replace this module by an FP8 one, unless told not to."""
    return name.endswith(".experts") or survey.is_linear(module) or isinstance(module, Linear)


def _matched(names: Collection[str], patterns: list[str]) -> list[str]:
    """The names that match, by the widest rule of any release: in 5.17 `mlp.gate` matches `mlp.gate_proj`."""
    starts, ends = list(map(re.compile, patterns)), tuple(patterns)
    return [name for name in names if name.endswith(ends) or any(start.match(name) for start in starts)]


class _Loader:
    """Answers questions about loading `model`, by running the loader's own code."""

    def __init__(self, model: PreTrainedModel) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping

        self._model, self._transforms = model, get_model_conversion_mapping(model)

    def finds_scales(self, key: str) -> bool:
        """Whether the scales of this key of the file end up beside its codes."""
        regular = key.endswith(".weight") and _TAKEN_FOR_SCALES not in key
        return regular and self._renamed(key + SCALES) == self._renamed(key) + SCALES

    def _renamed(self, key: str) -> str:
        """The name in memory of a key of the file."""
        for transform in self._transforms:
            key, _ = transform.rename_source_key(key)
        return key

    def patterns(self, excluded: list[str]) -> list[str]:
        """What the loader matches modules against: the `excluded` names, renamed, and the model's own FP32 modules."""
        from transformers import FineGrainedFP8Config
        from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

        quantizer = FineGrainedFP8HfQuantizer(FineGrainedFP8Config(modules_to_not_convert=list(excluded)))
        quantizer._normalize_modules_to_not_convert(self._model)
        return [*quantizer.quantization_config.modules_to_not_convert, *(self._model._keep_in_fp32_modules or ())]

    def unmatched(self, names: list[str], excluded: list[str]) -> list[str]:
        """The `names` that the loader would still quantize, with `excluded` as `modules_to_not_convert`."""
        from transformers.quantizers.quantizers_utils import should_convert_module

        patterns = self.patterns(excluded)
        return [name for name in names if name not in patterns and should_convert_module(name, patterns)]
