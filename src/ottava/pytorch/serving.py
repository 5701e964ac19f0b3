"""`save_fp8`: the weights as the forward pass quantizes them, in the block-FP8 layout that inference engines read."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ottava.common.formats import E4M3, TENSOR, Casts, ceil_div
from ottava.common.plan import FORWARD_ROLES, LinearPlan
from ottava.pytorch import quantization
from ottava.pytorch.conversion import is_linear, is_transposed
from ottava.pytorch.functional.linear import Needs, Slot, copies, joined
from ottava.pytorch.module import calls, state
from ottava.pytorch.moe.linear import ExpertLinears
from ottava.pytorch.precision import gemm_layers
from ottava.pytorch.tensor.quantized import QuantizedTensor, dequantized

VERSION = 1
BLOCK = 128


@torch.no_grad()
def save_fp8(model: nn.Module, path: str | os.PathLike[str]) -> dict[str, Any]:
    """Write a safetensors file, under the bound recipe or the enclosing `autocast`'s. Returns `quantization_config`.

    Each weight that the forward pass quantizes becomes its E4M3 codes, and `<name>_scale_inv` holds the FP32 scale of
    each 128x128 block. Everything else is stored as it is, and tied tensors only under their first name.
    """
    from safetensors.torch import save_file

    coded: dict[str, Tensor] = {}
    layers = gemm_layers(model)
    for name, layer in layers.items():
        plans = calls.plans_of(layer, quantization.current_scope())
        for index, plan in enumerate(plans):
            coded |= {f"{name}.{key}".removeprefix("."): t for key, t in _linear(layer, name, index, plan).items()}
    if not coded:
        raise ValueError("no weight of model is quantized; call ottava.prepare first, or save inside an autocast")
    tensors = _unquantized(model, coded) | coded
    partial = Path(f"{os.fspath(path)}.partial")
    try:
        metadata = {"format": "pt", "ottava_format": str(VERSION)}
        save_file({key: t.to("cpu", copy=True).contiguous() for key, t in tensors.items()}, partial, metadata)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    owners = {key.rpartition(".")[0] for key in coded}
    left = [name for name, m in model.named_modules() if (is_linear(m) or name in layers) and name not in owners]
    layout = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [BLOCK, BLOCK]}
    return layout | {"modules_to_not_convert": left}


def _unquantized(model: nn.Module, coded: dict[str, Tensor]) -> dict[str, Tensor]:
    firsts: dict[int, tuple[str, Tensor]] = {}
    for key, tensor in model.state_dict(keep_vars=True).items():
        if key not in coded and key.rpartition(".")[2] not in (*state.KEYS, "_extra_state"):
            firsts.setdefault(id(tensor), (key, tensor))
    return {key: dequantized(tensor.detach()) for key, tensor in firsts.values()}


def _linear(layer: Any, name: str, index: int, plan: LinearPlan) -> dict[str, Tensor]:
    """The codes and scales of one linear of a layer, by key."""
    if isinstance(plan.weight, Casts) and plan.weight.rowwise is None:
        return {}
    scheme = plan.weight.rowwise if isinstance(plan.weight, Casts) else None
    if scheme is None or scheme.element != E4M3 or scheme.block not in (TENSOR, (BLOCK, BLOCK)):
        raise ValueError(
            f"{name or 'the model'} has {scheme or plan.weight} weights, which {BLOCK}x{BLOCK} blocks of E4M3 cannot "
            "hold exactly; use Float8BlockScaling, Float8CurrentScaling or DelayedScaling"
        )
    keys = layer._names[index][0]
    parts = [getattr(layer, key).detach() for key in keys]
    if layer.tp_size > 1 or any(hasattr(part, "placements") for part in parts):
        raise ValueError(f"{name or 'the model'} is sharded; load its full state dict into an unsharded model first")
    if isinstance(layer, ExpertLinears):
        parts = list(map(dequantized, parts))  # as their forward pass does
        matrices = parts[0].unbind() if layer.single_grouped_weight else parts
        pairs = [_blocks(layer, expert, plan, [matrix])[0] for expert, matrix in enumerate(matrices)]
        pairs = [tuple(map(torch.stack, zip(*pairs)))] if layer.single_grouped_weight else pairs
    elif is_transposed(type(layer)):
        pairs = [tuple(tensor.T for tensor in _blocks(layer, index, plan, [parts[0].T])[0])]
    elif scheme.block != TENSOR and any(len(part) % BLOCK for part in parts[:-1]):
        raise ValueError(f"a block of {name} spans two of {', '.join(keys)}; build it with one weight, or skip it")
    else:
        pairs = _blocks(layer, index, plan, parts)
    return {key + suffix: t for key, pair in zip(keys, pairs) for suffix, t in zip(("", "_scale_inv"), pair)}


def _blocks(layer: Any, gemm: int, plan: LinearPlan, parts: list[Tensor]) -> list[Any]:
    """The codes and block scales of each part of one GEMM's weight. One scale for the tensor is repeated."""
    slot, (first, *others) = None, parts
    if plan.delay is not None:
        scale = layer._allocate(plan.delay.history_len).forward.scale
        position = gemm * len(FORWARD_ROLES) + FORWARD_ROLES.index("weight")
        slot = Slot(scale, torch.zeros_like(scale)[None], position, len(FORWARD_ROLES))
    if not others and isinstance(first, QuantizedTensor) and first.satisfies(plan.weight, False):
        copy: Any = first.copies.rowwise
    else:
        copy = copies(joined(tuple(map(dequantized, parts))), plan.weight, Needs(True), first.dtype, slot).rowwise
    columns, top, pairs = first.shape[1], 0, []
    for codes in copy.data[:, :columns].split([len(part) for part in parts]):
        height, width = ceil_div(len(codes), BLOCK), ceil_div(columns, BLOCK)
        whole = copy.scheme.block == TENSOR
        pairs.append((codes, copy.scale.expand(height, width) if whole else copy.scale[top : top + height, :width]))
        top += height
    return pairs
