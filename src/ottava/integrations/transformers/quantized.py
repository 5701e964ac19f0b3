"""Turning the layers that transformers builds for a quantized checkpoint back into the model's ordinary ones, in place.

It knows two loaders: that of block FP8, and that of compressed-tensors, for its floating-point formats.
"""

from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ottava.common.formats import E4M3
from ottava.integrations.serving.codes import is_foreign_experts
from ottava.integrations.serving.pretrained import forget_decoding
from ottava.pytorch.module import block_fp8
from ottava.pytorch.module.block_fp8 import BLOCK, SCALES
from ottava.pytorch.tensor.frozen import FrozenWeight
from ottava.pytorch.tools import adoption, survey

_FP8_MODULES = "transformers.integrations.finegrained_fp8"
_MODULE_STATE = vars(nn.Module()).keys()


def unpack(model: nn.Module, keeps_codes: bool) -> set[nn.Module]:
    """Returns the layers that were quantized. With `keeps_codes`, frozen ones in block FP8 are not decoded."""
    owner = next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)
    if owner is None:
        return set()
    fp8 = {name: module for name, module in owner.named_modules() if type(module).__module__ == _FP8_MODULES}
    compressed = [module for module in owner.modules() if "quantization_scheme" in vars(module)]
    is_compressed = bool(compressed) or _only_experts_were_compressed(owner)
    if fp8:
        _unpack_fp8(owner, fp8, keeps_codes)
    elif is_compressed and all(map(_is_float_linear, compressed)) and not hasattr(owner, "transform_config"):
        _check_experts_are_scaled(owner)
        _unpack_compressed(owner, compressed)
    else:
        compressed, is_compressed = [], False
    if (fp8 or is_compressed) and (quantizer := getattr(owner, "hf_quantizer", None)) is not None:
        quantizer.remove_quantization_config(owner)
    forget_decoding(owner)
    return {*fp8.values(), *compressed}


def _dtype_of(owner: Any) -> torch.dtype:
    """That of the activations. The model's own `dtype` is its first parameter's, which may hold codes."""
    return next(p.dtype for key, p in owner.named_parameters() if p.element_size() > 1 and "scale" not in key)


def _unpack_fp8(owner: Any, layers: dict[str, Any], keeps_codes: bool) -> None:
    for name, layer in layers.items():
        if reason := _fp8_obstacle(layer):
            raise ValueError(f"{name} {reason}; load the model with FineGrainedFP8Config(dequantize=True)")
    with torch.device("meta"):
        blank = type(owner)(owner.config)
    dtype = _dtype_of(owner)
    for name, layer in layers.items():
        ordinary, loaded = blank.get_submodule(survey.unwrapped_name(name)), dict(layer.named_parameters(recurse=False))
        parameters = {key: loaded[key] for key, _ in ordinary.named_parameters(recurse=False)}
        for key in [key for key, parameter in parameters.items() if parameter.element_size() == 1]:
            parameters[key] = _weight(loaded[key], loaded[key + SCALES], dtype, keeps_codes)
        _become(layer, ordinary, parameters)


def _fp8_obstacle(layer: nn.Module) -> str | None:
    if type(layer).__name__ not in ("FP8Linear", "FP8Experts"):
        return f"is an {type(layer).__name__}, which convert cannot read"
    if tuple(getattr(layer, "block_size", None) or ()) != (BLOCK, BLOCK):
        return f"has blocks of {layer.block_size}, not of {BLOCK}x{BLOCK}"
    loaded = dict(layer.named_parameters(recurse=False))
    for key in [key.removesuffix(SCALES) for key in loaded if key.endswith(SCALES)]:
        codes, scales = loaded[key], loaded[key + SCALES]
        if type(codes) is not nn.Parameter or codes.is_meta:
            return "is sharded or offloaded"
        if codes.element_size() == 1 and (codes.dtype != torch.float8_e4m3fn or not block_fp8.fit(codes, scales)):
            return f"has {codes.dtype} codes of shape {tuple(codes.shape)}, and scales of shape {tuple(scales.shape)}"
    return None


@torch.no_grad()
def _weight(codes: Tensor, scales: Tensor, dtype: torch.dtype, keeps_codes: bool) -> nn.Parameter:
    whole_blocks = codes.shape[-1] % BLOCK == 0 and (codes.ndim == 2 or codes.shape[-2] % BLOCK == 0)
    if keeps_codes and whole_blocks and not codes.requires_grad:
        return nn.Parameter(FrozenWeight.of_blocks(codes, scales.float(), dtype), requires_grad=False)
    return nn.Parameter(block_fp8.decoded(codes, scales, dtype), codes.requires_grad)


def _become(layer: nn.Module, ordinary: nn.Module, parameters: dict[str, nn.Parameter]) -> None:
    """Give `layer` the class, settings and children of `ordinary`, and these parameters. Its hooks stay."""
    vars(layer).update({key: value for key, value in vars(ordinary).items() if key not in _MODULE_STATE})
    for key, _ in list(layer.named_children()):
        delattr(layer, key)
    for key, child in ordinary.named_children():
        layer.add_module(key, child)
    _refill(layer, type(ordinary), parameters)


def _refill(layer: nn.Module, kind: type, parameters: dict[str, nn.Parameter]) -> None:
    """Make `layer` a plain `kind`, with no tensors of its own but these."""
    for key, _ in [*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)]:
        delattr(layer, key)
    for key, parameter in parameters.items():
        layer.register_parameter(key, parameter)
    adoption.reset(layer, kind)


def _only_experts_were_compressed(owner: Any) -> bool:
    """The loader of compressed-tensors always decodes experts, so then no codes are left."""
    config = getattr(getattr(owner, "hf_quantizer", None), "quantization_config", None)
    is_compressed = getattr(config, "quant_method", None) == "compressed-tensors"
    return is_compressed and all(parameter.element_size() > 1 for parameter in owner.parameters())


def _check_experts_are_scaled(owner: Any) -> None:
    """The loader drops the global scales of NVFP4 experts. Their largest value is then that of a code times E4M3's."""
    for name, module in owner.named_modules():
        if is_foreign_experts(module) and not module.down_proj.is_meta and module.down_proj[0].abs().max() > E4M3.max:
            raise ValueError(
                f"transformers has loaded {name} without its global scales of NVFP4, and so with wrong values; "
                "start from a checkpoint whose experts are in FP8 or 16 bits"
            )


def _is_float_linear(module: Any) -> bool:
    weights = module.quantization_scheme.weights
    whole = not any(parameter.is_meta or hasattr(parameter, "placements") for parameter in module.parameters())
    return type(module) is nn.Linear and weights is not None and weights.type == "float" and whole


@torch.no_grad()
def _unpack_compressed(owner: Any, layers: list[Any]) -> None:
    from compressed_tensors.compressors import decompress_module
    from compressed_tensors.offload import remove_dispatch

    remove_dispatch(owner, onload_tensors=True)  # to decode a model, release 5.17 has it wrap every module
    for module in owner.modules():
        if vars(module).get("forward") == MethodType(type(module).forward, module):  # which that leaves behind
            del module.forward
    # Its loader freezes every weight that it handles, so only the others show whether the user has frozen the model.
    trains, dtype = owner.get_input_embeddings().weight.requires_grad, _dtype_of(owner)
    for layer in layers:
        if layer.quantization_status == "compressed":
            decompress_module(layer)
        kept = [key for key in ("weight", "bias") if getattr(layer, key) is not None]
        _refill(layer, nn.Linear, {key: nn.Parameter(getattr(layer, key).to(dtype), trains) for key in kept})
        for key in [key for key in vars(layer) if key.startswith("quantization_")]:
            delattr(layer, key)
    if (hook := vars(owner).pop("ct_decompress_hook", None)) is not None:
        hook.remove()
