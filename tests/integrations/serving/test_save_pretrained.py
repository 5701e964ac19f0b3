"""`save_pretrained`: the codes that it writes, who reads them, and what it does with shards and adapters."""

import copy
import itertools
import os
from pathlib import Path
from unittest import mock

import pytest
import torch
from support.checkpoints import built, coded_weights, config_in, export, loaded, tensors_in, weights_used
from support.common import assert_identical, error
from support.ranks import on_ranks

import ottava
from ottava.common.recipe import NVFP4BlockScaling

pytestmark = pytest.mark.slow
pytest.importorskip("transformers")

# What rounding to each format does to normal values, with a margin.
ROUNDING = {"block": 0.03, "current": 0.03, "rowwise": 0.03, "mxfp8": 0.03, "nvfp4": 0.13, "mxfp4": 0.17}
CODED = {"Llama": 7, "moe": 10, "vision": 15, "GPT2": 0}


def as_bytes(folder):
    return {key: tensor.flatten().view(torch.uint8) for key, tensor in tensors_in(folder).items()}


def decompressed(folder, file, key):
    """One weight, as compressed-tensors decodes it."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig

    scheme = QuantizationConfig.model_validate(config_in(folder)["quantization_config"]).config_groups["group_0"]
    compressor, layer = BaseCompressor.get_value_from_registry(scheme.format), key.removesuffix("weight")
    stored = {name: file[layer + name] for name in compressor.compression_param_names(scheme)}
    return compressor.decompress(stored, scheme)["weight"]


@pytest.mark.parametrize("kind", ["Llama", "moe"])
@pytest.mark.parametrize(
    "recipe", [*ROUNDING, "delayed", NVFP4BlockScaling(nvfp4_4over6="weights")], ids=lambda r: str(r)[:7]
)
def test_the_codes_are_those_of_the_forward_pass(device, tmp_path, kind, recipe):
    model, tokens = built(kind, device), torch.randint(255, (2, 8), device=device)
    ottava.convert(model, recipe)
    model(tokens, labels=tokens).loss.backward()
    assert "high precision" not in export(model, tmp_path, expert_codes=True)

    weights, used = coded_weights(tmp_path), weights_used(model, tokens)
    assert len(weights) == CODED[kind]
    for key, weight in weights.items():
        for rows in weight.split(128):
            assert min(error(rows, each) for each in used if each.shape == rows.shape) < 1e-6, key


@pytest.mark.parametrize("kind", CODED)
@pytest.mark.parametrize("format", [*ROUNDING, "bf16"])
def test_transformers_loads_the_folder(tmp_path, kind, format):
    """Both ways: keeping the codes, and decoding them."""
    pytest.importorskip("compressed_tensors")
    model, tokens = built(kind, dtype=torch.float32), torch.randint(255, (2, 8))
    model.save_pretrained(tmp_path / "plain")
    plain, codes = tensors_in(tmp_path / "plain"), 0 if format == "bf16" else CODED[kind]
    plain_experts = kind == "moe" and format in ("mxfp8", "nvfp4")
    codes -= 6 * plain_experts
    warning = export(model, tmp_path, format, max_shard_bytes=100_000)
    file, weights = tensors_in(tmp_path), coded_weights(tmp_path)
    assert len(weights) == codes and ("Conv1D" in warning) == (kind == "GPT2" and format != "bf16")
    assert all(0.01 < error(weight, plain[key]) < ROUNDING[format] for key, weight in weights.items())
    assert all(torch.equal(file[key], plain[key].bfloat16()) for key in plain.keys() - weights.keys())
    if format not in ("block", "bf16") and codes:
        for key, weight in weights.items():
            assert error(decompressed(tmp_path, file, key), weight) < 0.005  # it computes in BF16
    assert ("pass expert_codes=True" in warning) == plain_experts

    for dequantizes in False, True:
        got, complaints = loaded(type(model), tmp_path, dequantizes)
        assert not complaints
        has_codes = any(tensor.element_size() == 1 for tensor in got.state_dict().values())
        assert has_codes == (codes > 0 and not dequantizes)
    bound = ROUNDING.get(format, 0.003)
    assert all(error(got.get_parameter(key), want) < bound for key, want in model.named_parameters() if want.any())
    with torch.autocast("cpu"):  # transformers 5.17 decodes a renamed weight to the FP32 of its scales
        logits = got(tokens).logits
    assert error(logits, model(tokens).logits) < 3 * bound + 0.01  # several roundings, and BF16's arithmetic


@pytest.mark.parametrize("format", ["mxfp8", "nvfp4"])
def test_codes_of_experts_for_engines_cannot_load_wrong_in_transformers(tmp_path, format):
    pytest.importorskip("compressed_tensors")
    model = built("moe")
    assert not export(model, tmp_path, format, expert_codes=True)
    file, weights = tensors_in(tmp_path), coded_weights(tmp_path)
    assert len(weights) == CODED["moe"]
    assert all(error(decompressed(tmp_path, file, key), weight) < 0.005 for key, weight in weights.items())
    for dequantizes in False, True:
        with pytest.raises(RuntimeError, match="conversion of the weights"):
            loaded(type(model), tmp_path, dequantizes)


def test_experts_have_packed_codes_in_all_layers_or_none(tmp_path):
    pytest.importorskip("compressed_tensors")
    model = built("Mixtral", num_local_experts=2, num_hidden_layers=2)
    ottava.convert(model, "mxfp4", skip="*.0.mlp.experts")
    assert "for all experts or none" in export(model, tmp_path)
    got, complaints = loaded(type(model), tmp_path, dequantize=False)
    assert not complaints
    for ours, theirs in zip(model.model.layers, got.model.layers):
        assert_identical(theirs.mlp.experts.state_dict(), ours.mlp.experts.state_dict())


def test_a_model_that_the_loader_would_rebuild_has_no_codes(tmp_path):
    model = built("Llama4Text", num_local_experts=2, intermediate_size_mlp=128, head_dim=64)
    assert "would not find the weights of Llama4TextExperts" in export(model, tmp_path, "rowwise")
    got, complaints = loaded(type(model), tmp_path, dequantize=False)
    assert not complaints
    assert_identical(got.state_dict(), model.state_dict())


def test_configs_that_came_with_the_model_do_not_spoil_the_folder(tmp_path):
    model = built("Llama", quantization_config={"quant_method": "fp8"})
    model.generation_config.temperature = 0.6  # without `do_sample`, which transformers loads but may not save
    export(model, tmp_path, "bf16")
    assert "quantization_config" not in config_in(tmp_path)
    assert type(model).from_pretrained(tmp_path).generation_config.temperature == 0.6


@pytest.mark.parametrize("umask", [0o022, 0o077])
def test_all_files_follow_the_umask(tmp_path, umask):
    ottava.convert(model := built("Llama"), "block")
    before = os.umask(umask)
    try:
        export(model, tmp_path, max_shard_bytes=100_000)
        ottava.save_fp8(model, tmp_path / "bare.safetensors")
    finally:
        os.umask(before)
    assert {path.stat().st_mode & 0o777 for path in tmp_path.iterdir()} == {0o666 & ~umask}


def test_engines_get_one_precision_and_one_scale_for_what_they_join(tmp_path):
    model = built("Llama")
    ottava.convert(model, "nvfp4", skip="*.up_proj", depth=1, quantize_head=True)
    warning = export(model, tmp_path)
    assert "gate_proj  engines join it" in warning and "take the output head in 16 bits" in warning
    file, ignored = tensors_in(tmp_path), config_in(tmp_path)["quantization_config"]["ignore"]
    assert ignored == ["model.layers.0.mlp.gate_proj", "model.layers.0.mlp.up_proj", "lm_head"]
    scales = [float(file[f"model.layers.0.self_attn.{name}_proj.weight_global_scale"]) for name in "qkvo"]
    assert scales[0] == scales[1] == scales[2]


@pytest.mark.parametrize("format", ["block", "rowwise"])
def test_experts_without_codes_are_listed_under_both_names(tmp_path, format):
    pytest.importorskip("compressed_tensors")
    model = built("Mixtral", num_local_experts=2)
    ottava.convert(model, format, skip="*.experts")
    export(model, tmp_path)
    config = config_in(tmp_path)["quantization_config"]
    listed = config["ignore"] if format == "rowwise" else config["ignored_layers"]
    assert {"model.layers.0.mlp.experts", "model.layers.0.block_sparse_moe.experts"} <= set(listed)
    got, complaints = loaded(type(model), tmp_path, dequantize=False)
    assert not complaints
    assert_identical(got.model.layers[0].mlp.experts.down_proj, model.model.layers[0].mlp.experts.down_proj)


def test_transposed_experts_keep_their_values(tmp_path):
    model = built("GptOss", num_local_experts=2, num_experts_per_tok=2)
    ottava.convert(model, "block")
    assert "saved as a linear each" in export(model, tmp_path)
    got, complaints = loaded(type(model), tmp_path, dequantize=False)
    assert not complaints
    assert_identical(got.model.layers[0].mlp.experts.down_proj, model.model.layers[0].mlp.experts.down_proj)


def with_lora(model, **options):
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(model, peft.LoraConfig(**{"init_lora_weights": False} | options))


LORAS = {
    "linears": ("Llama", {"target_modules": "all-linear"}),
    "Conv1D": ("GPT2", {"fan_in_fan_out": True}),
    "experts": ("moe", {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
    "tied head": ("GPT2", {"fan_in_fan_out": True, "modules_to_save": ["lm_head"]}),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("case", LORAS)
def test_adapters_are_merged_in_the_folder_alone(tmp_path, case):
    base, tokens = built(LORAS[case][0], dtype=torch.float32), torch.randint(255, (2, 8))
    model = with_lora(base, **LORAS[case][1])
    with torch.no_grad():
        for parameter in filter(lambda p: p.requires_grad, model.parameters()):
            parameter.normal_(std=0.05)
    before, want = copy.deepcopy(model.state_dict()), model(tokens).logits
    export(model, tmp_path)
    assert_identical(model.state_dict(), before)
    got, complaints = loaded(type(base), tmp_path, dequantize=True)
    with model.disable_adapter():
        assert not complaints and error(got(tokens).logits, want) < 0.02 < 0.1 < error(model(tokens).logits, want)


@pytest.mark.parametrize("format", ["block", "current"])
def test_a_small_update_of_decoded_codes_is_not_rounded_away(tmp_path, format):
    model, key = built("Llama"), "model.layers.0.mlp.down_proj.weight"
    export(model, tmp_path, format)
    base = coded_weights(tmp_path)[key]
    model.get_parameter(key).data.copy_(base)
    model = with_lora(model, target_modules=["down_proj"])
    layer = model.get_base_model().model.layers[0].mlp.down_proj
    layer.scaling["default"] *= 0.01 * base.norm() / layer.get_delta_weight("default").norm()
    export(model, tmp_path, format)
    update, kept = layer.get_delta_weight("default"), coded_weights(tmp_path)[key] - base
    assert 0.9 < (kept * update).sum() / update.square().sum() < 1.1


def sharded_export(folder, format):
    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    model = with_lora(built("moe", dtype=torch.float32), target_modules=["q_proj"])
    ottava.convert(model, format, gather_fp8=format == "block")
    export(model, folder / "whole", expert_codes=True)
    for module in *model.get_base_model().model.layers, model:
        fully_shard(module, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    export(model, folder / "sharded", expert_codes=True)
    with pytest.raises(NotADirectoryError if dist.get_rank() == 0 else RuntimeError, match="Not a directory"):
        export(model, folder / "whole/config.json")
    return sorted(os.listdir(folder / "sharded"))


@pytest.mark.parametrize("format", ["block", "nvfp4"])
def test_shards_give_the_folder_of_the_whole_model(tmp_path, format):
    pytest.importorskip("peft")
    listings = on_ranks(2, sharded_export, tmp_path, format)
    assert listings == [["config.json", "generation_config.json", "model.safetensors"]] * 2
    assert_identical(as_bytes(tmp_path / "sharded"), as_bytes(tmp_path / "whole"))
    assert config_in(tmp_path / "sharded") == config_in(tmp_path / "whole")


def tensor_parallel_export(folder):
    from transformers import AutoModelForCausalLM
    from transformers.distributed import DistributedConfig

    for name, options in ("whole", {}), ("split", {"distributed_config": DistributedConfig(tp_size=2)}):
        model = AutoModelForCausalLM.from_pretrained(folder, **options)
        assert any(hasattr(parameter, "placements") for parameter in model.parameters()) == bool(options)
        ottava.convert(model, "rowwise")
        export(model, folder / name)


def test_tensor_parallelism_gives_the_folder_of_the_whole_model(tmp_path):
    built("moe").save_pretrained(tmp_path)
    on_ranks(2, tensor_parallel_export, tmp_path)
    assert_identical(as_bytes(tmp_path / "split"), as_bytes(tmp_path / "whole"))
    assert config_in(tmp_path / "split") == config_in(tmp_path / "whole")


def test_an_interruption_leaves_the_old_folder_and_success_leaves_no_old_weights(tmp_path):
    model, rename = built("Llama"), Path.rename
    export(model, tmp_path, "bf16", max_shard_bytes=200_000)
    (tmp_path / "tokenizer.json").write_text("{}")
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    for count in range(1, len(before) + 4):  # one rename of the new file, then the old files out and three new ones in
        countdown = itertools.count(count - 1, -1)

        def interrupted(source, target, countdown=countdown):
            if next(countdown) == 0:
                raise KeyboardInterrupt
            return rename(source, target)

        with mock.patch.object(Path, "rename", interrupted), pytest.raises(KeyboardInterrupt):
            export(model, tmp_path, "block")
        assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before
    export(model, tmp_path, "block")
    assert set(os.listdir(tmp_path)) == {"config.json", "generation_config.json", "model.safetensors", "tokenizer.json"}
    assert not hasattr(model.config, "quantization_config")


def test_codes_never_replace_the_weights_that_the_model_came_from(tmp_path):
    source, coded = tmp_path / "source", tmp_path / "coded"
    (original := built("Llama")).save_pretrained(source)
    model, before = type(original).from_pretrained(source), as_bytes(source)
    with pytest.raises(ValueError, match="unquantized weights, which would be lost"):
        ottava.save_pretrained(model, source / ".." / "source", "block")
    assert_identical(as_bytes(source), before)
    ottava.save_pretrained(model, source, "bf16")
    for _ in range(2):  # any other model may be replaced
        assert ottava.save_pretrained(model, coded, "block") == config_in(coded)["quantization_config"]


def test_bad_input_writes_nothing(tmp_path):
    model = built("Llama")
    with pytest.raises(ValueError, match="format='fp8' is unknown"):
        export(model, tmp_path, "fp8")
    with pytest.raises(TypeError, match="is not from transformers"):
        export(model.lm_head, tmp_path)
    ottava.convert(model, "block")
    ottava.prepare(model.model.layers[0].mlp, ottava.common.recipe.MXFP8BlockScaling())
    with pytest.raises(ValueError, match="no format holds e4m3/128x128 and e4m3/1x32 weights"):
        export(model, tmp_path)
    with pytest.raises(ValueError, match=r"other than plain LoRA; save model\.merge_and_unload"):
        export(with_lora(model, use_dora=True), tmp_path, "block")
    assert not os.listdir(tmp_path)
