"""A model's modules and tensors as they would be with no wrappers, no shards and no adapters."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from ottava.pytorch.scaling.delayed_state import KEYS
from ottava.pytorch.tensor.quantized import QuantizedTensor, dequantized
from ottava.pytorch.tools import survey

_WRAPPERS = survey.CHECKPOINT_WRAPPER, survey.COMPILE_WRAPPER


class Whole(NamedTuple):
    """All of a tensor, on one device."""

    base: Tensor  # it may be stored quantized
    update: Tensor | None = None  # what adapters add

    def values(self) -> Tensor:
        """In high precision, and in FP32 if there is an update."""
        if self.update is None:
            return dequantized(self.base)
        return self.base.float() + self.update

    def matrices(self) -> list["Whole"]:
        """Each expert's part of a 3-D tensor."""
        base = self.base.float() if isinstance(self.base, QuantizedTensor) else self.base
        return [Whole(matrix, None if self.update is None else self.update[i]) for i, matrix in enumerate(base)]


class Entry(NamedTuple):
    """A tensor of the state dict, which may be a shard, and the LoRA layers that add to it."""

    tensor: Tensor
    adapters: tuple[Any, ...] = ()

    @property
    def identity(self) -> tuple[int, ...]:
        """Equal for the entries of a tied tensor."""
        return id(self.tensor), *map(id, self.adapters)

    def gather(self) -> Whole:
        """If the tensor is sharded, all ranks must call this."""
        updates = [layer.get_delta_weight(name) for layer in self.adapters for name in _unmerged(layer)]
        updates = [_gathered(update).float() for update in updates]
        return Whole(_gathered(self.tensor), sum(updates[1:], updates[0]) if updates else None)


def _gathered(tensor: Any) -> Tensor:
    if not hasattr(tensor, "placements"):
        return tensor.detach()
    return tensor.detach().to(tensor.device_mesh.device_type).full_tensor()  # FSDP2 may keep its shards on the CPU


class Contents(NamedTuple):
    modules: dict[str, nn.Module]  # a module that is used twice has both names
    entries: dict[str, Entry]  # the state dict, with no scaling state


class _Place(NamedTuple):
    path: str  # in the state dict, as a prefix
    name: str  # without peft's wrappers, as a prefix
    module: nn.Module
    adapters: tuple[Any, ...]  # the LoRA layers around it


def contents_of(model: nn.Module) -> Contents:
    places = {place.path: place for place in _places(_Place("", "", model, ()))}
    added = tuple([f"{_bare(name)}." for name, module in model.named_modules() if is_from_peft(module)])
    entries = {}
    for key, tensor in model.state_dict(keep_vars=True).items():
        key = _bare(key)
        attribute = key.rpartition(".")[2]
        if attribute in (*KEYS, "_extra_state"):
            continue
        if (place := places.get(key.removesuffix(attribute))) is not None:
            adapters = [layer for layer in place.adapters if getattr(layer, "parameter_name", "weight") == attribute]
            entries[place.name + attribute] = Entry(tensor, tuple(filter(_unmerged, adapters)))
        elif not key.startswith(added):
            entries[key] = Entry(tensor)
    return Contents({place.name.removesuffix("."): place.module for place in places.values()}, entries)


def _places(place: _Place) -> Iterator[_Place]:
    """The modules that a model without wrappers would have here and below."""
    path, name, module, adapters = place
    children = {key: child for key, child in module.named_modules(remove_duplicate=False) if key and "." not in key}
    if wrapped := [children[key] for key in _WRAPPERS if key in children]:
        yield from _places(place._replace(module=wrapped[0]))
    elif is_from_peft(module):
        inner = _inside_peft(name.removesuffix("."), module)
        adapters = (*adapters, module) if inner == "base_layer" else adapters
        yield from _places(_Place(f"{path}{inner}.", name, module.get_submodule(inner), adapters))
    else:
        yield place
        for key, child in children.items():
            yield from _places(_Place(f"{path}{key}.", f"{name}{key}.", child, ()))


def is_from_peft(module: nn.Module) -> bool:
    return any(base.__module__.startswith("peft.") for base in type(module).__mro__)  # FSDP2 derives a class


def _inside_peft(name: str, wrapper: Any) -> str:
    """The name of the module that one of peft's wrappers stands for."""
    kinds = {base.__name__ for base in type(wrapper).__mro__}
    if "ModulesToSaveWrapper" in kinds:
        active = [adapter for adapter in wrapper.active_adapters if adapter in wrapper.modules_to_save]
        return f"modules_to_save.{active[0]}" if active and not wrapper.disable_adapters else "original_module"
    if "LoraLayer" in kinds and not any(a in wrapper.lora_variant or wrapper.lora_bias[a] for a in _unmerged(wrapper)):
        return "base_layer"
    raise ValueError(f"{name or 'the model'} has an adapter other than plain LoRA; save model.merge_and_unload()")


def _unmerged(layer: Any) -> list[str]:
    """The adapters whose updates a LoRA layer's forward pass adds to its weight."""
    if layer.disable_adapters or layer.merged:
        return []
    return [name for name in layer.active_adapters if name in layer.r]


def _bare(name: str) -> str:
    """`name` without the parts that checkpointing and compiling wrappers add."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)
