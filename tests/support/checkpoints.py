"""Small models of transformers, and a reader of exported folders that shares no code with the writer."""

import json
import warnings
from unittest import mock

import torch
from safetensors.torch import load_file

import ottava
from ottava.pytorch.functional.cast import dequantize as decode
from ottava.pytorch.linear import forward

SMALL = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "vocab_size": 256,
}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def built(kind, device="cpu", dtype=torch.bfloat16, **options):
    import transformers

    auto = transformers.AutoModelForCausalLM
    if kind == "vision":
        text, vision = transformers.LlamaConfig(**SMALL), transformers.CLIPVisionConfig(**SMALL, image_size=32)
        config = transformers.LlavaConfig(text_config=text, vision_config=vision, image_token_index=255)
        auto = transformers.AutoModelForImageTextToText
    elif kind == "moe":
        config = transformers.Qwen3MoeConfig(**SMALL, num_experts=2, num_experts_per_tok=2, moe_intermediate_size=128)
    else:
        config = getattr(transformers, f"{kind}Config")(**SMALL | options)
    model = auto.from_config(config, dtype=dtype).to(device).eval()
    with torch.no_grad():
        for index, parameter in enumerate(model.parameters()):
            if parameter.ndim > 1:  # so that weights, and their blocks, differ in scale
                parameter[..., 128:, :] *= 1.7
                parameter *= 1 + index % 3 / 3
    return model


def export(model, folder, *args, **kwargs):
    """The text of the warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ottava.save_pretrained(model, folder, *args, **kwargs)
    return "".join(str(warning.message) for warning in caught)


def tensors_in(folder):
    return {key: tensor for path in sorted(folder.glob("*.safetensors")) for key, tensor in load_file(path).items()}


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def coded_weights(folder):
    """By key, the FP32 values of each weight that has codes."""
    file, weights = tensors_in(folder), {}
    for key in [key.rpartition("_scale")[0] for key in file if key.endswith(("weight_scale", "weight_scale_inv"))]:
        if (packed := file.get(f"{key}_packed")) is None:
            codes = file[key].float()
        else:
            codes = E2M1[torch.stack((packed % 16, packed // 16), -1).flatten(1).long()]
        scales = file.get(f"{key}_scale", file.get(f"{key}_scale_inv"))
        scales = torch.atleast_2d(torch.exp2(scales - 127.0) if scales.dtype == torch.uint8 else scales.float())
        for dim in 0, 1:
            scales = scales.repeat_interleave(codes.shape[dim] // scales.shape[dim], dim)
        weights[key] = codes * scales / file.get(f"{key}_global_scale", 1)
    return weights


def loaded(kind, folder, dequantize):
    """The model of this class and the loader's complaints. Without `dequantize` it keeps the codes, as on a GPU."""
    import transformers
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    config = transformers.AutoConfig.from_pretrained(folder)
    if hasattr(config, "quantization_config"):
        config.quantization_config["dequantize"] = dequantize
    with mock.patch.object(FineGrainedFP8HfQuantizer, "validate_environment"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model, notes = kind.from_pretrained(folder, config=config, output_loading_info=True)
    return model, {name: keys for name, keys in notes.items() if keys}


def weights_used(model, tokens):
    """The values of the quantized weights that a forward pass multiplies by, in runs of 128 rows."""
    used, cast = [], forward.cast_weight

    def cast_weight(how, weights, slot):
        copies = cast(how, weights, slot)
        if how.treatment.rowwise is not None:
            used.extend(decode(copies.rowwise, weights[0].shape[-1], torch.float32).cpu().split(128))
        return copies

    with mock.patch.object(forward, "cast_weight", cast_weight), ottava.explain():  # which bypasses tapes
        model(tokens)
    return used
