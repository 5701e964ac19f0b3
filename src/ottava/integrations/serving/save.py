"""The two ways to export: a folder for inference engines, and a bare file of block FP8."""

import json
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ottava.common.formats import TENSOR
from ottava.integrations.convert import MIN_FEATURES
from ottava.integrations.serving import files, pretrained
from ottava.integrations.serving.codes import Cast, casts_of, encode, is_foreign_experts
from ottava.integrations.serving.contents import Contents, contents_of
from ottava.integrations.serving.layouts import LAYOUTS, Coded, Layout
from ottava.integrations.serving.stream import Export
from ottava.pytorch.linear.state import state_of
from ottava.pytorch.module.base import TransformerEngineBaseModule
from ottava.pytorch.module.block_fp8 import BLOCK
from ottava.pytorch.runtime import internals
from ottava.pytorch.runtime.checks import check_choice, check_model, check_sizes
from ottava.pytorch.tools import survey
from ottava.pytorch.tools.conversion import never_called, report_lines
from ottava.pytorch.tools.precision import gemm_layers

CastsByLayer = dict[str, list[Cast]]


@torch.no_grad()
def save_pretrained(
    model: nn.Module,
    folder: str | os.PathLike[str],
    format: str | None = None,
    *,
    expert_codes: bool = False,
    max_shard_bytes: int = 5 * 10**9,
) -> dict[str, Any] | None:
    """Write a model of transformers as a folder that inference engines load. Returns its `quantization_config`.

    `format` is "block", "current", "rowwise", "mxfp8", "nvfp4", "mxfp4" or "bf16". None is that of the model's recipe,
    with the codes of the forward pass. LoRA adapters are merged into what is written, and `model` does not change.

    Experts stay in 16 bits where transformers could not read their codes, as in "mxfp8" and "nvfp4". With
    `expert_codes` they have them, and the folder is for engines alone.

    In a process group all ranks must call this. Shards are gathered a few weights at a time, and rank 0 writes.
    """
    check_model(model)
    check_choice("format", format, (None, *LAYOUTS, "bf16"))
    check_sizes(max_shard_bytes=max_shard_bytes)
    if (inner := pretrained.unwrapped(model)) is None:
        raise TypeError(f"model, a {type(model).__name__}, is not from transformers; write it with ottava.save_fp8")
    if getattr(inner, "hf_quantizer", None) is not None:
        raise ValueError("model still has the quantized layers of transformers; call ottava.convert first")
    _check_whole(model, gathers=True)
    contents = contents_of(inner)
    quantized = {} if format == "bf16" else _quantized(contents)
    layout = _layout_of(quantized) if format is None else LAYOUTS.get(format)
    wanted = [] if layout is None else list(quantized) or _worth_quantizing(inner, contents)
    kept = _never_called(contents, list(quantized))
    if (head := inner.get_output_embeddings()) is not None:
        heads = [name for name in wanted if contents.modules[name] in head.modules()]
        kept |= dict.fromkeys(heads, "engines take the output head in 16 bits")

    wanted = [name for name in wanted if name not in kept]
    checkpoint = pretrained.checkpoint(inner, contents, wanted, layout, expert_codes)
    config = pretrained.quantization_config(checkpoint, layout) if layout and checkpoint.coded else None
    if not dist.is_initialized() or dist.get_rank() == 0:
        _warn("save_pretrained", kept | checkpoint.reasons)
    dtype = torch.float16 if inner.dtype == torch.float16 and format != "bf16" else torch.bfloat16
    _write_folder(Export(inner, contents, checkpoint, layout), Path(folder), config, dtype, max_shard_bytes)
    return config


def _holds_originals(folder: Path, model: Any) -> bool:
    """Whether `model` was loaded from `folder`, and its weights there have no codes."""
    source, config = Path(model.name_or_path), folder / "config.json"
    if not (model.name_or_path and source.is_dir() and config.exists() and source.samefile(folder)):
        return False
    return "quantization_config" not in json.loads(config.read_bytes())


def _write_folder(
    export: Export, folder: Path, config: dict[str, Any] | None, dtype: torch.dtype, max_bytes: int
) -> None:
    """Rank 0 writes, while all gather. If it fails, all raise."""
    model, entries, usual = export.model, export.contents.entries, export.model.dtype

    def narrowed(key: str, values: Tensor) -> Tensor:
        """Buffers, and parameters that are wider than the model's others, keep their dtype."""
        stored = entries[key].tensor
        follows = isinstance(stored, nn.Parameter) and stored.dtype == usual
        return values.to(dtype if follows and not pretrained.stays_in_fp32(model, key) else stored.dtype)

    def write() -> None:
        if (folder / "adapter_config.json").exists():
            raise ValueError(f"{folder} holds an adapter, which loaders would add to the weights; use another folder")
        if config is not None and _holds_originals(folder, model):
            raise ValueError(f"{folder} holds the model's unquantized weights, which would be lost; use another folder")
        with files.replacing_model(folder) as staging:
            pretrained.save_configs(model, export.contents, staging, dtype, config)
            files.write_shards(export.tensors(gathered, narrowed), staging, max_bytes)

    gathered = export.gathered()
    if not dist.is_initialized():
        return write()
    failure = None
    try:
        if dist.get_rank() == 0:
            write()
    except Exception as error:
        failure = error
    for _ in gathered:  # the other ranks' part, which after a failure rank 0 must still join
        pass
    outcome = [None if failure is None else repr(failure)]
    dist.broadcast_object_list(outcome, 0)
    if outcome[0] is not None:
        raise failure or RuntimeError(f"rank 0 could not write {folder}: {outcome[0]}")


@torch.no_grad()
def save_fp8(model: nn.Module, path: str | os.PathLike[str]) -> dict[str, Any]:
    """Write a safetensors file, under the bound recipe or the enclosing `autocast`'s. Returns `quantization_config`.

    Each weight that the forward pass quantizes becomes its E4M3 codes, and `<name>_scale_inv` holds the FP32 scale of
    each 128x128 block. Everything else is stored as it is, and tied tensors only under their first name.

    A model of transformers gets the keys of its `save_pretrained`, and codes only where its loader reads them right.
    """
    gemm_layers(model)  # which raises if there are none
    _check_whole(model, gathers=False)
    inner, layout = pretrained.unwrapped(model), LAYOUTS["block"]
    contents = contents_of(model if inner is None else inner)
    if not (quantized := _quantized(contents)):
        raise ValueError("no weight of model is quantized; call ottava.prepare first, or save inside an autocast")
    for name, casts in quantized.items():
        for cast in casts:
            _check_block_fp8(name or "the model", contents.modules[name], cast)
    kept = _never_called(contents, list(quantized))
    coded = {name: casts for name, casts in quantized.items() if name not in kept}
    if inner is None:
        tensors = _own_tensors(contents, coded, layout)
        uncoded = [name for name, module in contents.modules.items() if name not in coded and _has_weights(module)]
    else:
        checkpoint = pretrained.checkpoint(inner, contents, list(coded), layout)
        export, uncoded, kept = (
            Export(inner, contents, checkpoint, layout),
            checkpoint.uncoded,
            kept | checkpoint.reasons,
        )
        tensors = export.tensors(export.gathered(), lambda key, values: values.to(contents.entries[key].tensor.dtype))
    _warn("save_fp8", kept)
    files.write_file(tensors, Path(path))
    return layout.quantization_config(uncoded)


def _has_weights(module: nn.Module) -> bool:
    return survey.is_matrix_layer(module) or is_foreign_experts(module)


def _check_block_fp8(name: str, layer: nn.Module, cast: Cast) -> None:
    if cast.scheme is None or not LAYOUTS["block"].holds(cast.scheme):
        raise ValueError(
            f"{name} has {cast.scheme or cast.treatment} weights, which {BLOCK}x{BLOCK} blocks of E4M3 cannot "
            "hold exactly; use Float8BlockScaling, Float8CurrentScaling or DelayedScaling"
        )
    if cast.scheme.block != TENSOR and any(len(getattr(layer, key)) % BLOCK for key in cast.attributes[:-1]):
        parts = ", ".join(cast.attributes)
        raise ValueError(f"a block of {name} spans two of {parts}; build it with one weight, or skip it")


def _own_tensors(contents: Contents, coded: CastsByLayer, layout: Layout) -> Iterator[tuple[str, Tensor]]:
    """The file of a model that is not from transformers. It has the keys of the state dict."""
    plain = dict(contents.entries)
    for name, casts in coded.items():
        for cast in casts:
            keys = [f"{name}.{attribute}".removeprefix(".") for attribute in cast.attributes]
            parts = [plain.pop(key).gather() for key in keys]
            matrices = encode(cast, parts, layout)
            for key, weight in zip(keys, [_stacked(matrices)] if parts[0].base.ndim == 3 else matrices):
                yield from layout.tensors(key, weight).items()
    firsts: dict[tuple[int, ...], str] = {}
    for key, entry in plain.items():
        if firsts.setdefault(entry.identity, key) == key:
            yield key, entry.gather().values().to(entry.tensor.dtype)


def _stacked(matrices: list[Coded]) -> Coded:
    codes, scales = torch.stack([each.codes for each in matrices]), torch.stack([each.scales for each in matrices])
    return matrices[0]._replace(codes=codes, scales=scales)


def _quantized(contents: Contents) -> CastsByLayer:
    """The weights that the forward pass quantizes."""
    layers = {name: m for name, m in contents.modules.items() if state_of(m) and next(m.parameters(), None) is not None}
    casts = {name: [cast for cast in casts_of(layer, name) if cast.quantizes] for name, layer in layers.items()}
    return {name: found for name, found in casts.items() if found}


def _layout_of(quantized: CastsByLayer) -> Layout | None:
    """The one layout that holds all these weights' own codes. None if there are no weights."""
    treatments = {cast.scheme or cast.treatment: cast.scheme for casts in quantized.values() for cast in casts}
    if not treatments:
        return None
    schemes = [scheme for scheme in treatments.values() if scheme is not None]  # a user's own quantizer has none
    for layout in LAYOUTS.values():
        if len(schemes) == len(treatments) and all(map(layout.holds, schemes)) and any(map(layout.matches, schemes)):
            return layout
    found = " and ".join(dict.fromkeys(map(str, treatments)))
    raise ValueError(f"no format holds {found} weights as they are; pass a format, one of {list(LAYOUTS)} or 'bf16'")


def _worth_quantizing(model: nn.Module, contents: Contents) -> list[str]:
    """For a model that runs in high precision: the layers that `convert` would choose."""
    ruled_out, names = survey.ruled_out(model), []
    for name, module in contents.modules.items():
        if (survey.is_linear(module) or is_foreign_experts(module)) and module not in ruled_out:
            weight: Any = module.weight if survey.is_linear(module) else module.down_proj
            names += [name] if min(weight.shape[-2:]) >= MIN_FEATURES else []
    return names


def _never_called(contents: Contents, names: list[str]) -> dict[str, str]:
    idle = never_called(contents.modules[name] for name in names)
    return {
        name: "it has never been called, though other layers have" for name in names if contents.modules[name] in idle
    }


def _warn(function: str, kept: dict[str, str]) -> None:
    if kept:
        lines = [f"{function} keeps these layers in high precision:", *report_lines(kept)]
        warnings.warn("\n".join(lines), stacklevel=4)


def _check_whole(model: nn.Module, gathers: bool) -> None:
    """Raise unless this rank has all of every parameter or, if the export `gathers`, a `DTensor` of it."""
    for name, module in model.named_modules():
        parameters = [p for p in module.parameters(recurse=False) if not (gathers and hasattr(p, "placements"))]
        if (isinstance(module, TransformerEngineBaseModule) and module.tp_size > 1) or any(map(_is_shard, parameters)):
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
