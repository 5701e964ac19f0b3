"""Starting from a quantized checkpoint, and keeping frozen weights in FP8."""

import copy
import json
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file
from support.checkpoints import built, coded_weights, config_in, export, loaded, tensors_in, weights_used
from support.common import assert_identical, error

import ottava
from ottava.common.recipe import Float8BlockScaling
from ottava.pytorch.tensor.frozen import FrozenWeight

pytestmark = pytest.mark.slow
pytest.importorskip("transformers")


def published(kind, folder):
    """Writes block FP8 as others do, with scales of amax / 448. Returns the model's class."""
    model = built(kind)
    export(model, folder / "plain", "bf16")
    export(model, folder, "block")
    plain, file = tensors_in(folder / "plain"), tensors_in(folder)
    for key in coded_weights(folder):
        blocks = plain[key].float().unflatten(1, (-1, 128)).unflatten(0, (-1, 128))
        scales = blocks.abs().amax((1, 3), keepdim=True) / 448
        file[key] = (blocks / scales).to(torch.float8_e4m3fn).view(plain[key].shape)
        file[f"{key}_scale_inv"] = scales[:, 0, :, 0].contiguous()
    save_file(file, folder / "model.safetensors", {"format": "pt"})
    return type(model)


def worst_error(folder, used):
    """How far any 128 rows of the checkpoint are from the nearest that the forward pass has used."""
    pieces = [rows for weight in coded_weights(folder).values() for rows in weight.split(128)]
    return max(min(error(each, rows) for each in used if each.shape == rows.shape) for rows in pieces)


def tokens_on(device):
    return torch.randint(255, (2, 16), device=device)


@pytest.mark.parametrize("kind", ["Llama", "moe"])
@pytest.mark.parametrize("dequantize", [False, True])
@pytest.mark.parametrize("recipe", [None, "block"])
def test_training_starts_on_the_codes_of_a_published_checkpoint(device, tmp_path, kind, dequantize, recipe):
    model, tokens = loaded(published(kind, tmp_path), tmp_path, dequantize)[0].to(device), tokens_on(device)
    report = ottava.convert(model, recipe)
    assert isinstance(report.recipe, Float8BlockScaling) and not report.unfused
    assert worst_error(tmp_path, weights_used(model, tokens)) < 2**-8  # BF16 rounds each block's amax
    model(tokens, labels=tokens).loss.backward()
    assert all(p.dtype == torch.bfloat16 and p.grad.any() for p in model.parameters())

    export(model, tmp_path / "again")
    again, file = tensors_in(tmp_path / "again"), tensors_in(tmp_path)
    assert again.keys() == file.keys()
    assert all(torch.equal(again[key].float(), file[key].float()) for key in coded_weights(tmp_path))
    model.save_pretrained(tmp_path / "decoded")
    assert not loaded(type(model), tmp_path / "decoded", dequantize=False)[1]


@pytest.mark.parametrize("dequantize", [False, True])
@pytest.mark.parametrize("format", ["block", "current", "rowwise", "mxfp8", "nvfp4", "mxfp4"])
def test_an_export_loads_back_with_its_codes(device, tmp_path, format, dequantize):
    pytest.importorskip("compressed_tensors")
    source, tokens = built("Llama"), tokens_on(device)
    kind = type(source)
    ottava.convert(source, format)
    export(source, tmp_path)
    model = loaded(kind, tmp_path, dequantize)[0].to(device)
    report = ottava.convert(model, "nvfp4" if format == "nvfp4" else None)
    assert len(report.converted) == 7 and not report.unfused and model.state_dict().keys() == source.state_dict().keys()
    assert worst_error(tmp_path, weights_used(model, tokens)) < 2**-7  # the loader rounds scales to BF16 too
    model(tokens, labels=tokens).loss.backward()
    assert all(p.grad.any() for p in model.parameters())


@pytest.mark.parametrize(("format", "skip"), [("mxfp8", ()), ("nvfp4", ()), ("rowwise", "*.self_attn")])
def test_an_export_with_experts_loads_back_and_exports_again(tmp_path, format, skip):
    pytest.importorskip("compressed_tensors")
    kind = type(source := built("moe"))
    ottava.convert(source, format, skip)
    export(source, tmp_path)
    ottava.convert(model := loaded(kind, tmp_path, dequantize=False)[0], format)
    export(model, tmp_path / "again", "bf16")
    again, complaints = loaded(kind, tmp_path / "again", dequantize=False)
    assert not complaints
    for key, weight in source.named_parameters():
        assert error(again.get_parameter(key), weight) < (0.13 if format == "nvfp4" else 0.03), key


@pytest.mark.parametrize("skip", [(), "*.self_attn"])
def test_experts_that_were_loaded_without_their_global_scales_are_refused(tmp_path, skip):
    pytest.importorskip("compressed_tensors")
    ottava.convert(source := built("moe"), "nvfp4", skip)
    export(source, tmp_path, expert_codes=True)
    config = config_in(tmp_path)
    del config["quantization_config"]["config_groups"]["group_1"]  # as others publish it
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="experts without its global scales"):
        ottava.convert(loaded(type(source), tmp_path, dequantize=False)[0], "nvfp4")


def test_a_recipe_that_cannot_give_the_codes_back_warns(tmp_path):
    pytest.importorskip("compressed_tensors")
    export(source := built("Llama", hidden_size=512), tmp_path, "current")
    with pytest.warns(UserWarning, match="rounds the checkpoint's weights again"):
        ottava.convert(loaded(type(source), tmp_path, dequantize=False)[0], "block")


def test_other_blocks_are_refused_and_the_model_stays(tmp_path):
    model = loaded(published("Llama", tmp_path), tmp_path, dequantize=False)[0]
    model.model.layers[0].mlp.down_proj.block_size = (1, 32)
    with pytest.raises(ValueError, match=r"down_proj has blocks of \(1, 32\).*dequantize=True"):
        ottava.convert(model)
    assert model.model.layers[0].self_attn.q_proj.weight.dtype == torch.float8_e4m3fn


def with_lora(model):
    peft = pytest.importorskip("peft")
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "o_proj"], init_lora_weights=False))


def adapter_grads(model, tokens):
    model(tokens, labels=tokens).loss.backward()
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])


@pytest.mark.parametrize("kind", ["Llama", "moe"])
@pytest.mark.parametrize("adapters_first", [False, True])
def test_lora_trains_on_the_frozen_codes_of_a_checkpoint(device, tmp_path, kind, adapters_first):
    kind, tokens = published(kind, tmp_path), tokens_on(device)
    model = loaded(kind, tmp_path, dequantize=False)[0].to(device)
    exact = with_lora(loaded(kind, tmp_path, dequantize=True)[0].to(device)).float()
    model = with_lora(model) if adapters_first else model.requires_grad_(False)
    with mock.patch.object(FrozenWeight, "cast", side_effect=AssertionError):
        report = ottava.convert(model, frozen_fp8=True)
    assert report.frozen == dict.fromkeys(report.converted, "stored in FP8")
    model = model if adapters_first else with_lora(model)
    assert worst_error(tmp_path, weights_used(model, tokens)) == 0
    assert error(adapter_grads(model, tokens), adapter_grads(exact, tokens)) < 0.15  # activations are E4M3 too

    with model.disable_adapter():
        export(model, tmp_path / "again")
    assert_identical(coded_weights(tmp_path / "again"), coded_weights(tmp_path))


def test_merging_into_codes_is_refused_and_an_export_merges(tmp_path):
    model, key = with_lora(built("Llama")), "model.layers.0.self_attn.q_proj.weight"
    ottava.convert(model, frozen_fp8=True)
    layer = model.get_base_model().model.layers[0].self_attn.q_proj
    layer.scaling["default"] = 0.01
    base, update = layer.base_layer.weight.float(), layer.get_delta_weight("default").detach()
    for safe_merge in False, True:
        with pytest.raises(RuntimeError, match=r"Merge adapters with ottava\.save_pretrained"):
            copy.deepcopy(model).merge_and_unload(safe_merge=safe_merge)
    export(model, tmp_path)
    assert 0.9 < ((coded_weights(tmp_path)[key] - base) * update).sum() / update.square().sum() < 1.1


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_experts_whose_weights_an_adapter_changes_are_not_stored():
    peft = pytest.importorskip("peft")
    config, tokens = peft.LoraConfig(target_modules=[], target_parameters=["experts.down_proj"]), tokens_on("cpu")
    model = peft.get_peft_model(built("moe"), config)
    notes = [note for name, note in ottava.convert(model, frozen_fp8=True).frozen.items() if "experts" in name]
    assert notes == ["not stored in FP8: an adapter adds to its weight before each call"]
    assert adapter_grads(model, tokens).any()

    ottava.convert(late := built("moe").requires_grad_(False), frozen_fp8=True)
    with pytest.raises(RuntimeError, match="add those of experts before convert"):
        peft.get_peft_model(late, config)(tokens)


def test_frozen_experts_give_the_bits_of_cast_ones_in_the_kernels(kernel_device):
    results, x = [], torch.randn(1, 24, 128, device=kernel_device, dtype=torch.bfloat16)
    source = built("moe", kernel_device).requires_grad_(False)
    for frozen_fp8 in False, True:
        model, inputs = copy.deepcopy(source), x.clone().requires_grad_()
        ottava.convert(model, "block", frozen_fp8=frozen_fp8)
        with ottava.explain() as report:
            y = model.model.layers[0].mlp(inputs)
            results.append((y, *torch.autograd.grad(y, inputs, x)))
    assert report.backends("transpose") == {"triton"} and "reference" not in report.backends("grouped_gemm")
    assert not report.backends("dequantize")
    assert_identical(results[1], results[0])
