"""`save_fp8`: the weights as the forward pass quantizes them, in the block-FP8 layout that inference engines read."""

import os
import uuid
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ottava.common.formats import E4M3, TENSOR, Casts, ceil_div
from ottava.common.plan import FORWARD_ROLES, Delay, LinearPlan
from ottava.pytorch.functional.copies import Needs, Slot, copies, joined
from ottava.pytorch.linear.state import state_of
from ottava.pytorch.module.base import TransformerEngineBaseModule
from ottava.pytorch.module.block_fp8 import BLOCK, SCALES
from ottava.pytorch.module.grouped import ExpertLinears
from ottava.pytorch.runtime import internals
from ottava.pytorch.scaling.autocast import current_scope
from ottava.pytorch.scaling.delayed_state import KEYS
from ottava.pytorch.tensor.quantized import QuantizedTensor, dequantized
from ottava.pytorch.tools import pretrained, survey
from ottava.pytorch.tools.conversion import never_called, report_lines
from ottava.pytorch.tools.precision import gemm_layers

VERSION = 1
_LAYOUT = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
# A delayed scale suits a weight if it takes the amax into this range, as shares of the value that it aims for. Above
# it, clipping exceeds rounding. Below it, small values begin to vanish.
_LOWEST, _HIGHEST = 1 / 16, 17 / 16


class Coded(NamedTuple):
    """A weight as E4M3 `codes[..., rows, columns]`, and FP32 `scales` with one entry for each block of those."""

    codes: Tensor
    scales: Tensor


@torch.no_grad()
def save_fp8(model: nn.Module, path: str | os.PathLike[str]) -> dict[str, Any]:
    """Write a safetensors file, under the bound recipe or the enclosing `autocast`'s. Returns `quantization_config`.

    Each weight that the forward pass quantizes becomes its E4M3 codes, and `<name>_scale_inv` holds the FP32 scale of
    each 128x128 block. Everything else is stored as it is, and tied tensors only under their first name.

    A model of transformers gets the keys of its `save_pretrained`, and codes only where its loader reads them right.
    """
    layers = {name: layer.module for name, layer in gemm_layers(model).items()}
    _check_whole(model)
    foreign = {layer for layer in layers.values() if _is_foreign_experts(layer)}
    own = {name: layer for name, layer in layers.items() if layer not in foreign}
    coded = {layer: weights for name, layer in own.items() if (weights := _coded_weights(layer, name))}
    if not coded and foreign:
        raise ValueError(
            "no weight of model is quantized but for its experts', which have no codes; save its state dict"
        )
    if not coded:
        raise ValueError("no weight of model is quantized; call ottava.prepare first, or save inside an autocast")
    kept = dict.fromkeys(never_called(coded), "it has never been called, though other layers have")
    kept |= dict.fromkeys(foreign, "save_fp8 writes no codes for the experts of another library")
    if (inner := pretrained.unwrapped(model)) is None:
        tensors, left = _own_layout(model, {layer: coded[layer] for layer in coded.keys() - kept.keys()})
    else:
        checkpoint = pretrained.checkpoint(inner, _values(inner), coded.keys() - kept.keys())
        tensors, left, kept = checkpoint.tensors, checkpoint.modules_to_not_convert, kept | checkpoint.reasons
        for layer, key in checkpoint.coded_keys.items():
            tensors[key], tensors[key + SCALES] = coded[layer]["weight"]
    if kept:
        reasons = report_lines({name: kept[layer] for name, layer in layers.items() if layer in kept})
        warnings.warn("\n".join(["save_fp8 keeps these layers in high precision:", *reasons]), stacklevel=3)
    _write(tensors, Path(path))
    return _LAYOUT | {"weight_block_size": [BLOCK, BLOCK], "modules_to_not_convert": left}


def _is_foreign_experts(layer: nn.Module) -> bool:
    state = state_of(layer)
    return not isinstance(layer, TransformerEngineBaseModule) and state is not None and state.experts is not None


def _check_whole(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if (isinstance(module, TransformerEngineBaseModule) and module.tp_size > 1) or any(
            map(_is_shard, module.parameters(recurse=False))
        ):
            raise ValueError(
                f"{name or 'the model'} is sharded; load its full state dict into an unsharded model first"
            )
    for name, parameter in model.named_parameters():
        if parameter.is_meta:
            raise ValueError(f"{name} is on the meta device, as offloaded weights are; load the whole model first")


def _is_shard(parameter: Tensor) -> bool:
    """Whether DTensor, FSDP1, ZeRO-3 or expert parallelism leaves this rank with only some of the parameter."""
    tagged = hasattr(parameter, "placements") or internals.flattened_by_fsdp1(parameter)
    return tagged or survey.whole_shape(parameter) != parameter.shape or not getattr(parameter, "allreduce", True)


def _write(tensors: dict[str, Tensor], path: Path) -> None:
    """Write the file atomically: an old one stays until the new one is whole, even if several ranks write at once."""
    from safetensors.torch import save_file

    partial = path.with_name(f"{path.name}.{uuid.uuid4().hex}.partial")
    try:
        metadata = {"format": "pt", "ottava_format": str(VERSION)}
        save_file({key: t.to("cpu", copy=True).contiguous() for key, t in tensors.items()}, partial, metadata)
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _values(model: nn.Module) -> dict[str, Tensor]:
    """The state dict in high precision, with no scaling state. The keys of a tied tensor hold one object."""
    stored = model.state_dict(keep_vars=True)
    stored = {key: t for key, t in stored.items() if key.rpartition(".")[2] not in (*KEYS, "_extra_state")}
    values = {id(tensor): dequantized(tensor.detach()) for tensor in stored.values()}
    return {key: values[id(tensor)] for key, tensor in stored.items()}


def _own_layout(model: nn.Module, coded: dict[nn.Module, dict[str, Coded]]) -> tuple[dict[str, Tensor], list[str]]:
    """The tensors by the keys of the state dict, and the names of the layers that have no codes."""
    tensors: dict[str, Tensor] = {}
    left = []
    for path, module in model.named_modules(remove_duplicate=False):
        name = ".".join(part for part in path.split(".") if part != survey.CHECKPOINT_WRAPPER)
        for attribute, weight in coded.get(module, {}).items():
            key = f"{name}.{attribute}".removeprefix(".")
            tensors[key], tensors[key + SCALES] = weight
        if module not in coded and (survey.is_matrix_layer(module) or _is_foreign_experts(module)):
            left.append(name)
    firsts: dict[int, str] = {}
    for key, tensor in _values(model).items():
        if key not in tensors and firsts.setdefault(id(tensor), key) == key:
            tensors[key] = tensor
    return tensors, left


def _coded_weights(layer: nn.Module, name: str) -> dict[str, Coded]:
    """The weights that the layer's forward pass quantizes, by attribute."""
    if not isinstance(layer, TransformerEngineBaseModule):
        raise NotImplementedError(f"save_fp8 cannot tell which of {name}'s parameters its linears multiply by")
    plans = layer._ottava.plans(current_scope())
    return {key: w for index, plan in enumerate(plans) for key, w in _coded_linear(layer, name, index, plan).items()}


def _coded_linear(layer: TransformerEngineBaseModule, name: str, index: int, plan: LinearPlan) -> dict[str, Coded]:
    """The weights of the layer's linear number `index`, by attribute. Empty if `plan` leaves them unquantized."""
    if isinstance(plan.weight, Casts) and plan.weight.rowwise is None:
        return {}
    scheme = plan.weight.rowwise if isinstance(plan.weight, Casts) else None
    if scheme is None or scheme.element != E4M3 or scheme.block not in (TENSOR, (BLOCK, BLOCK)):
        raise ValueError(
            f"{name or 'the model'} has {scheme or plan.weight} weights, which {BLOCK}x{BLOCK} blocks of E4M3 cannot "
            "hold exactly; use Float8BlockScaling, Float8CurrentScaling or DelayedScaling"
        )
    keys = layer._names[index].weights
    parts = [getattr(layer, key).detach() for key in keys]
    if isinstance(layer, ExpertLinears):
        parts = list(map(dequantized, parts))  # as their forward pass does
        matrices = parts[0].unbind() if layer.single_grouped_weight else parts
        coded = [_coded_parts(layer, expert, plan, [matrix])[0] for expert, matrix in enumerate(matrices)]
        coded = [Coded(*map(torch.stack, zip(*coded)))] if layer.single_grouped_weight else coded
    elif survey.is_transposed(type(layer)):
        coded = [Coded(*(tensor.T for tensor in _coded_parts(layer, index, plan, [parts[0].T])[0]))]
    elif scheme.block != TENSOR and any(len(part) % BLOCK for part in parts[:-1]):
        raise ValueError(f"a block of {name} spans two of {', '.join(keys)}; build it with one weight, or skip it")
    else:
        coded = _coded_parts(layer, index, plan, parts)
    return dict(zip(keys, coded))


def _coded_parts(layer: TransformerEngineBaseModule, gemm: int, plan: LinearPlan, parts: list[Tensor]) -> list[Coded]:
    """The codes and block scales of each part of one GEMM's weight. One scale for the tensor is repeated."""
    first, *others = parts
    if not others and isinstance(first, QuantizedTensor) and first.satisfies(plan.weight, False):
        copy: Any = first.copies.rowwise
    else:
        weight = joined(tuple(map(dequantized, parts)))
        slot = None if plan.delay is None else _delayed_slot(layer, gemm, plan.delay, weight)
        copy = copies(weight, plan.weight, Needs(True), first.dtype, slot).rowwise
    columns, top, coded = first.shape[1], 0, []
    for codes in copy.data[:, :columns].split([len(part) for part in parts]):
        height, width = ceil_div(len(codes), BLOCK), ceil_div(columns, BLOCK)
        whole = copy.scheme.block == TENSOR
        scales = copy.scale.expand(height, width) if whole else copy.scale[top : top + height, :width]
        coded.append(Coded(codes, scales))
        top += height
    return coded


def _delayed_slot(layer: TransformerEngineBaseModule, gemm: int, delay: Delay, weight: Tensor) -> Slot:
    """The layer's delayed scale for `weight`; or if that no longer fits, the one that the next step would give."""
    scale = layer._ottava.delayed.allocate(delay.history_len, weight.device).forward.scale.clone()
    position = gemm * len(FORWARD_ROLES) + FORWARD_ROLES.index("weight")
    amax, aim = float(weight.abs().max()), E4M3.max * 2.0**-delay.margin
    if not _LOWEST * aim <= amax * float(scale[position]) <= _HIGHEST * E4M3.max:
        scale[position] = min(aim / amax, torch.finfo(scale.dtype).max) if amax else 1.0
    return Slot(scale, torch.zeros_like(scale)[None], position, len(FORWARD_ROLES))
