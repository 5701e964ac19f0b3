"""What `from_pretrained` of transformers makes of a quantized file, so that an export writes one that it reads right.

The loader checks little. It swaps each plain `nn.Linear` and each module called `experts` for a quantized one, unless
the `quantization_config` lists it, and then copies in whatever the file has: codes as values, or values with no
scales. All that an export assumes of the internals of transformers is in this file.
"""

import copy
import re
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ottava.integrations.serving.codes import casts_of, is_foreign_experts
from ottava.integrations.serving.contents import Contents, is_from_peft
from ottava.integrations.serving.layouts import LAYOUTS, Layout
from ottava.pytorch.module.linear import Linear
from ottava.pytorch.tools import survey
from ottava.pytorch.tools.adoption import original_class

PreTrainedModel = Any  # transformers is optional
_TAKEN_FOR_SCALES = ".scale"  # the FP8 loader renames this part of any key, since some publishers call the scales so
# Linears that inference engines run as one, with one precision and one second-level scale.
_JOINED = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"), ("q_a_proj", "kv_a_proj_with_mqa"), ("w1", "w3")
_NO_EXPERTS = "re:no_experts$"  # a target of compressed-tensors that names experts, and matches no module


class Slice(NamedTuple):
    """The rows of a parameter that one key of the file holds."""

    key: str
    matrix: int  # which expert's; 0 for a linear
    start: int
    stop: int


class Checkpoint(NamedTuple):
    """Where the entries of the state dict go. Those of a tied tensor, but for one, go nowhere."""

    coded: dict[str, list[Slice]]
    renamed: dict[str, str]  # the key in the file, of each entry that is stored as it is
    rearranged: list[str]  # the entries that `rearrange` splits, joins or permutes
    reasons: dict[str, str]  # by name, why a layer that was to have codes has none
    uncoded: list[str]  # for the `quantization_config`
    for_engines: bool = False  # it has codes of experts that transformers cannot read


def unwrapped(model: Any) -> PreTrainedModel | None:
    """The model of transformers that this is, or that it wraps for compiling, data parallelism or adapters."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    if (compiled := dict(model.named_children()).get(survey.COMPILE_WRAPPER)) is not None:
        return unwrapped(compiled)
    if is_from_peft(model) and hasattr(model, "get_base_model"):
        if model.active_peft_config.is_prompt_learning:
            raise ValueError("model has a learnt prompt, which no weight can hold; save it with model.save_pretrained")
        return unwrapped(model.get_base_model())
    packages = {base.__name__: base.__module__.partition(".")[0] for base in type(model).__mro__}
    return model if packages.get("PreTrainedModel") == "transformers" else None


def forget_decoding(model: PreTrainedModel) -> None:
    """Release 5.17 remembers having decoded a checkpoint, and would undo that on saving, for every weight."""
    conversions = getattr(model, "_weight_conversions", None) or ()
    steps = [step for each in conversions for step in getattr(each, "operations", ())]
    if getattr(model, "hf_quantizer", None) is None and any(hasattr(step, "hf_quantizer") for step in steps):
        del model._weight_conversions


def joined_by_engines(names: Collection[str]) -> Iterator[list[str]]:
    """The sets of linears, among the modules of these names, that engines run as one."""
    for name in names:
        for first, *others in _JOINED:
            if name.rpartition(".")[2] == first:
                siblings = (name.removesuffix(first) + other for other in others)
                yield [name, *[sibling for sibling in siblings if sibling in names]]


def checkpoint(
    model: PreTrainedModel,
    contents: Contents,
    wanted: Collection[str],
    layout: Layout | None,
    expert_codes: bool = False,
) -> Checkpoint:
    """Lay out the `contents` of `model`, and choose which of the layers named in `wanted` can have codes.

    With `expert_codes`, experts have them even if transformers cannot read those.
    """
    forget_decoding(model)
    outlines = _outlines(model, contents)
    # A tensor that is only renamed stays the same object. One that is split, joined or permuted does not.
    saved_as = {id(tensor): key for key, tensor in rearrange(model, outlines).items()}
    renamed = {key: saved_as[id(tensor)] for key, tensor in outlines.items() if id(tensor) in saved_as}
    rearranged = [key for key in outlines if key not in renamed]
    if layout is None:
        return Checkpoint({}, renamed, rearranged, {}, [])
    if layout.compression is None:  # such a key is found only under its name in memory
        renamed |= {key: key for key, saved in renamed.items() if _TAKEN_FOR_SCALES in saved}

    loader = _Loader(model, contents, renamed, layout)
    reasons = {name: reason for name in wanted if (reason := loader.obstacle(name))}
    experts = {name for name, module in contents.modules.items() if is_foreign_experts(module)}
    while True:  # a layer without codes may take others with it
        coded = [name for name in wanted if name not in reasons]
        uncoded = loader.uncoded(set(coded))
        more = dict.fromkeys(loader.loads_plain(coded, uncoded), "transformers would load it as a plain layer")
        for joined in joined_by_engines(contents.modules):
            if not all(name in coded for name in joined):
                more |= {name: "engines join it to a layer that has no codes" for name in joined if name in coded}
        coded_experts = [name for name in coded if name in experts]
        fault = _fault_with_experts(layout, all_coded=len(coded_experts) == len(experts)) if coded_experts else None
        if fault is not None and not expert_codes:
            more |= dict.fromkeys(coded_experts, f"transformers {fault}; for engines alone, pass expert_codes=True")
        if not more:
            break
        reasons |= more
    slices = {key: found for name in coded for key, found in loader.slices(name).items()}
    renamed = {key: saved for key, saved in renamed.items() if key not in slices}
    rearranged = [key for key in rearranged if key not in slices]
    return Checkpoint(slices, renamed, rearranged, reasons, uncoded, for_engines=fault is not None)


def _fault_with_experts(layout: Layout, all_coded: bool) -> str | None:
    """What transformers gets wrong about experts with codes, in a file that compressed-tensors itself reads."""
    if layout.name == "nvfp4":
        return "would ignore their global scales"
    if layout.name == "mxfp8":
        return "would fail on their scales"
    return "reads 4-bit codes for all experts or none" if layout.is_packed and not all_coded else None


def quantization_config(checkpoint: Checkpoint, layout: Layout) -> dict[str, Any]:
    """The layout's, with what particular readers need besides."""
    config = layout.quantization_config(checkpoint.uncoded)
    if layout.compression is None:
        config["ignored_layers"] = checkpoint.uncoded  # older releases of vLLM read only this
    elif layout.is_packed and (group := _group_for_experts(checkpoint, config["config_groups"]["group_0"])):
        config["config_groups"]["group_1"] = group | {"targets": [_NO_EXPERTS]}
    return config


def _group_for_experts(checkpoint: Checkpoint, packed: dict[str, Any]) -> dict[str, Any] | None:
    """What to tell transformers of the experts in a 4-bit file, if not the `packed` group of its linears.

    It decodes all that it rearranges by the first group whose target names experts, and never looks at `ignore`. No
    other reader uses a group that matches no module.
    """
    if checkpoint.for_engines:  # this format has no decoder, so loading raises where it would give wrong values
        return packed | {"format": "dense"}
    if checkpoint.rearranged and all(key.endswith(".weight") for key in checkpoint.coded):
        # Its FP8 decoder passes on a weight that has no scales. The 4-bit one drops it, and leaves random values.
        return LAYOUTS["current"].quantization_config([])["config_groups"]["group_0"]
    return None


def rearrange(model: PreTrainedModel, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """These entries of the state dict, as `save_pretrained` writes them."""
    from transformers.core_model_loading import revert_weight_conversion

    return revert_weight_conversion(model, dict(tensors))


def _outlines(model: PreTrainedModel, contents: Contents) -> dict[str, Tensor]:
    """A meta tensor for each entry that `save_pretrained` would write."""
    from transformers.modeling_utils import remove_tied_weights_from_state_dict

    entries = {key: e for key, e in contents.entries.items() if key not in (model._keys_to_ignore_on_save or ())}
    tokens = {entry.identity: torch.empty(1, device="cpu") for entry in entries.values()}  # it compares storages
    untied = remove_tied_weights_from_state_dict({key: tokens[e.identity] for key, e in entries.items()}, model)
    return {key: torch.empty(e.tensor.shape, device="meta") for key, e in entries.items() if key in untied}


def stays_in_fp32(model: PreTrainedModel, key: str) -> bool:
    """Whether the loader keeps this parameter in FP32 in a BF16 model."""
    return any(re.search(pattern, key) for pattern in model._keep_in_fp32_modules_strict or ())


def save_configs(
    model: PreTrainedModel, contents: Contents, folder: Path, dtype: torch.dtype, quantization: dict[str, Any] | None
) -> None:
    """Write `config.json` and what goes with it. The model's own config still describes its own weights."""
    from transformers.dynamic_module_utils import custom_object_save

    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    untied = _adapters_untie(model, contents)
    for part in (config, *filter(None, [getattr(config, name, None) for name in config.sub_configs])):
        part.dtype = dtype
        vars(part).pop("quantization_config", None)  # a model that was built from such a config has no codes
        if untied and getattr(part, "tie_word_embeddings", False):
            part.tie_word_embeddings = False
    if quantization is not None:
        config.quantization_config = quantization
    if model._auto_class is not None:
        custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)
    if model.can_generate():  # in 5.17 its `save_pretrained` refuses settings that many published models have
        model.generation_config.to_json_file(folder / "generation_config.json", keys_to_pop=["compile_config"])


def _adapters_untie(model: PreTrainedModel, contents: Contents) -> bool:
    """Whether weights that the loader would tie have come to differ, as a head with LoRA does from its embedding."""
    pairs = [[contents.entries.get(key) for key in pair] for pair in model.all_tied_weights_keys.items()]
    return any(a is not None and b is not None and a.identity != b.identity for a, b in pairs)


def _is_plain_linear(layer: nn.Module, parent: nn.Module) -> bool:
    """Whether a freshly built model has exactly an `nn.Linear` here. In the library's own, ours replaced one."""
    kind = next(base for base in original_class(layer).__mro__ if not base.__name__.startswith("FSDP"))
    if issubclass(kind, Linear):
        return type(parent).__module__.startswith("transformers.") and layer.weight_names == ("weight",)
    return kind is nn.modules.linear.Linear


def _is_swapped(name: str, module: nn.Module) -> bool:
    """Whether the loader would replace this module by a quantized one, unless told not to."""
    return name.endswith(".experts") or survey.is_linear(module) or isinstance(module, Linear)


def _rebuilt_class(model: PreTrainedModel) -> str | None:
    """A class of the model's that the loader of compressed-tensors replaces by one with other keys, as Llama 4's."""
    from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION

    kinds = {original_class(module).__name__ for module in model.modules()}
    for kind, patch in MODULES_TO_PATCH_FOR_QUANTIZATION.items():
        if kind in kinds and "compressed-tensors" in patch["quantization_methods"]:
            return kind
    return None


def _matched(names: Collection[str], patterns: list[str]) -> list[str]:
    """The names that match, by the widest rule of any release: in 5.17 `mlp.gate` matches `mlp.gate_proj`."""
    starts, ends = list(map(re.compile, patterns)), tuple(patterns)
    return [name for name in names if name.endswith(ends) or any(start.match(name) for start in starts)]


class _Loader:
    """Answers questions about loading `model` from a layout, where it can by running the loader's own code."""

    def __init__(self, model: PreTrainedModel, contents: Contents, renamed: dict[str, str], layout: Layout) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping

        self._model, self._renamed, self._layout = model, renamed, layout
        self._layers, self._entries = contents
        self._transforms = get_model_conversion_mapping(model)
        self._read = {inner for module in survey.weights_read(model) for inner in module.modules()}
        self._holders = Counter(id(entry.tensor) for entry in contents.entries.values())
        self._rebuilt = None if self._is_fp8 else _rebuilt_class(model)

    def obstacle(self, name: str) -> str | None:
        """Why this layer cannot have codes, or None if it can."""
        layer, key = self._layers[name], f"{name}.weight"
        if self._rebuilt is not None:
            return f"beside codes in {self._layout.name}, transformers would not find the weights of {self._rebuilt}"
        if is_foreign_experts(layer):
            return self._experts_obstacle(name, layer)
        if not _is_plain_linear(layer, self._layers[name.rpartition(".")[0]]):
            return f"transformers has no quantized form of a {type(layer).__name__}"
        weight = self._entries[key].tensor
        if reason := self._layout.shape_obstacle(*weight.shape):
            return reason
        if self._holders[id(weight)] > 1:
            return "transformers ties its weight, but would not tie the scales"
        if layer in self._read:
            return "its parent reads the weight, and would get bare codes"
        if key not in self._renamed or not self._finds_scales(self._renamed[key]):
            return "transformers rearranges its weight on loading, but not the scales"
        return None

    def _experts_obstacle(self, name: str, experts: Any) -> str | None:
        from transformers.integrations import moe

        slices = self.slices(name)
        if experts.is_transposed or experts.has_bias or not name.endswith(".experts") or not all(slices.values()):
            return "readers take codes only for experts that are saved as a linear each, with no bias"
        if self._layout.compression is None and type(experts)._apply_gate is not moe._default_apply_gate:
            return "the FP8 experts of transformers would replace their activation"
        height = self._layout.scheme.block[0] or 1
        for key, (first, *_) in slices.items():
            rows, columns = first.stop - first.start, self._entries[key].tensor.shape[-1]
            if rows % height:
                return f"their {rows} outputs are no multiple of {height}"
            if reason := self._layout.shape_obstacle(rows, columns):
                return reason
        return None

    def slices(self, name: str) -> dict[str, list[Slice]]:
        """For each weight of this layer, its parts in the file. Experts have none unless each is a linear there."""
        layer, key = self._layers[name], f"{name}.weight"
        if not is_foreign_experts(layer):
            return {key: [Slice(self._renamed[key], 0, 0, len(self._entries[key].tensor))]}
        keys = [f"{name}.{cast.attributes[0]}" for cast in casts_of(layer, name)]
        return {key: self._expert_slices(key) for key in keys}

    def _expert_slices(self, key: str) -> list[Slice]:
        """Sees what becomes of a small stack whose elements are numbered, and whose rows stand for quarters."""
        experts, rows, _ = self._entries[key].tensor.shape
        probe, slices = torch.arange(experts * 8, device="cpu").view(experts, 4, 2), []
        for saved, part in rearrange(self._model, {key: probe}).items():
            expert, start = divmod(int(part.min()) // 2, 4)
            if not saved.endswith(".weight") or not torch.equal(part, probe[expert, start : start + len(part)]):
                return []
            slices.append(Slice(saved, expert, start * rows // 4, (start + len(part)) * rows // 4))
        return slices

    def _finds_scales(self, key: str) -> bool:
        """Whether the scales of this key of the file end up beside its codes."""
        regular = key.endswith(".weight") and _TAKEN_FOR_SCALES not in key
        return regular and all(self._in_memory(key + s) == self._in_memory(key) + s for s in self._layout.suffixes)

    def _in_memory(self, key: str) -> str:
        """The name in memory of a key of the file."""
        for transform in self._transforms:
            key, _ = transform.rename_source_key(key)
        return key

    def _in_file(self, name: str) -> str:
        """The name in the file of a layer."""
        layer = self._layers[name]
        if is_foreign_experts(layer) and (slices := self._expert_slices(f"{name}.down_proj")):
            return slices[0].key.rsplit(".", 3)[0]  # less the expert's number, its linear and "weight"
        return self._renamed.get(f"{name}.weight", name).removesuffix(".weight")

    def uncoded(self, coded: set[str]) -> list[str]:
        """The list for the `quantization_config`, if only these layers have codes.

        It has each other layer's name in memory, which transformers looks for, and that in the file, which engines do.
        """
        others = {name: module for name, module in self._layers.items() if name not in coded}
        names = [name for name, module in others.items() if survey.is_matrix_layer(module) or _is_swapped(name, module)]
        if not self._is_fp8:  # it swaps no container of linears
            names = [name for name in names if survey.holds_matrices(others[name])]
        listed = list(dict.fromkeys(each for name in names for each in (name, self._in_file(name))))
        if not self._is_fp8:  # engines look for each expert's linears
            return listed + [rf"re:{re.escape(name)}\..*" for name in listed if name.endswith(".experts")]
        # The loader renames these entries like keys of the file, which can break one. An escaped one stays as it is.
        swapped = [name for name in names if _is_swapped(name, others[name])]
        listed += map(re.escape, self._still_quantized(swapped, listed))
        if missed := self._still_quantized(swapped, listed):
            raise ValueError(f"transformers would load {missed[0]} as FP8, with no scales; use model.save_pretrained")
        return listed

    @property
    def _is_fp8(self) -> bool:
        return self._layout.compression is None

    def loads_plain(self, names: list[str], uncoded: list[str]) -> list[str]:
        """The `names` that the loader would leave unquantized. compressed-tensors takes its list literally."""
        return _matched(names, self._patterns(uncoded if self._is_fp8 else []))

    def _patterns(self, uncoded: list[str]) -> list[str]:
        """What the loader matches modules against: the `uncoded` names, renamed, and the model's own FP32 modules."""
        from transformers import FineGrainedFP8Config
        from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

        quantizer = FineGrainedFP8HfQuantizer(FineGrainedFP8Config(modules_to_not_convert=list(uncoded)))
        quantizer._normalize_modules_to_not_convert(self._model)
        return [*quantizer.quantization_config.modules_to_not_convert, *(self._model._keep_in_fp32_modules or ())]

    def _still_quantized(self, names: list[str], uncoded: list[str]) -> list[str]:
        """The `names` that the loader would still quantize, with `uncoded` as `modules_to_not_convert`."""
        from transformers.quantizers.quantizers_utils import should_convert_module

        patterns = self._patterns(uncoded)
        return [name for name in names if name not in patterns and should_convert_module(name, patterns)]
