"""`convert` and `save_fp8` on the models of transformers."""

import copy
import re
import warnings
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from support.checkpoints import SMALL
from support.common import assert_identical, error
from torch import nn

import ottava
from ottava.common.recipe import DelayedScaling, Float8BlockScaling

pytestmark = pytest.mark.slow
transformers = pytest.importorskip("transformers")


@pytest.fixture(params=["Llama", "GPT2"])
def model(request, device):
    sizes = {"vocab_size": 256, "hidden_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2}
    own = {"intermediate_size": 384, "num_key_value_heads": 1} if request.param == "Llama" else {}
    config = getattr(transformers, f"{request.param}Config")(**sizes, **own, tie_word_embeddings=True)
    return transformers.AutoModelForCausalLM.from_config(config).to(device).eval()


def test_a_converted_model_trains_and_loads_without_us(model, device, tmp_path):
    exact, tokens = copy.deepcopy(model).double(), torch.randint(256, (2, 33), device=device)
    report = ottava.convert(model, Float8BlockScaling())
    assert list(report.left) == ["lm_head"] and len(report.converted) in (8, 14)
    assert model.lm_head.weight is model.get_input_embeddings().weight
    for each in (model, exact):
        each(tokens, labels=tokens).loss.backward()
    errors = [error(ours.grad, theirs.grad) for ours, theirs in zip(model.parameters(), exact.parameters())]
    assert 0.01 < max(errors) < 0.15  # E4M3 is off by 0.036 in each of the several products behind a gradient
    model.save_pretrained(tmp_path)
    loaded, notes = type(model).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(notes.values())
    assert_identical(dict(loaded.to(device).state_dict()), dict(model.state_dict()))


def built(family, kind="AutoModelForCausalLM", **options):
    config = getattr(transformers, f"{family}Config")(**SMALL | options)
    return getattr(transformers, kind).from_config(config)


def llava():
    text, vision = transformers.LlamaConfig(**SMALL), transformers.CLIPVisionConfig(**SMALL, image_size=32)
    return transformers.LlavaForConditionalGeneration(transformers.LlavaConfig(text_config=text, vision_config=vision))


def t5():
    config = transformers.T5Config(vocab_size=256, d_model=128, d_ff=256, num_layers=1, num_heads=2)
    return transformers.T5ForConditionalGeneration(config)


# Each model, and how many of its weights can be codes.
EXPORTS = {
    "dense": (lambda: built("Llama", tie_word_embeddings=True), 7),
    "odd width": (lambda: built("Llama", intermediate_size=192), 4),
    "Conv1D": (lambda: built("GPT2"), 0),
    "experts": (lambda: built("Qwen3Moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=64), 4),
    "renamed experts": (lambda: built("Mixtral", intermediate_size=64), 4),
    "renamed towers": (llava, 15),
    "kept in FP32": (t5, 14),
    "read by the parent": (lambda: built("Mamba", time_step_rank=128), 1),
    "fused in the file": (lambda: built("NomicBert", "AutoModel"), 4),
}


def export(model, folder):
    config = copy.deepcopy(model.config)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        config.quantization_config = ottava.save_fp8(model, folder / "model.safetensors")
    config.save_pretrained(folder)
    return load_file(folder / "model.safetensors"), "".join(str(warning.message) for warning in caught)


def decoded(tensors, key):
    if f"{key}_scale_inv" not in tensors:
        return tensors[key].float()
    rows, columns = tensors[key].shape
    scales = tensors[f"{key}_scale_inv"].repeat_interleave(128, 0).repeat_interleave(128, 1)
    return tensors[key].float() * scales[:rows, :columns]


@pytest.mark.parametrize("case", EXPORTS)
def test_transformers_loads_the_fp8_file(device, tmp_path, case):
    """Both ways: decoding the codes, as it does on a CPU, and keeping them, as on a GPU."""
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    build, codes = EXPORTS[case]
    model = build().to(device)
    model.save_pretrained(tmp_path / "plain")
    report = ottava.convert(model, Float8BlockScaling())
    file, warning = export(model, tmp_path)
    scales = {key for key in file if key.endswith("_scale_inv")}
    assert file.keys() - scales == load_file(tmp_path / "plain/model.safetensors").keys()
    assert len(scales) == codes and ("in high precision" in warning) == (codes < len(report.converted))
    quantizer = ottava.pytorch.Float8BlockQuantizer(ottava.pytorch.DType.kFloat8E4M3, rowwise=True, columnwise=False)
    for dequantize in (True, False):
        config = transformers.AutoConfig.from_pretrained(tmp_path)
        config.quantization_config["dequantize"] = dequantize
        with mock.patch.object(FineGrainedFP8HfQuantizer, "validate_environment"):  # which asks for a GPU
            loaded, notes = type(model).from_pretrained(
                tmp_path, config=config, dtype=torch.float32, output_loading_info=True
            )
        assert not any(notes.values())
        got, rounded = loaded.state_dict(), 0
        assert sum(tensor.dtype == torch.float8_e4m3fn for tensor in got.values()) == (0 if dequantize else codes)
        for key, want in model.state_dict().items():
            if not torch.equal(decoded(got, key), want.float().cpu()):
                assert_identical(decoded(got, key), quantizer(want).dequantize().cpu())
                rounded += 1
        assert rounded == codes


def test_a_key_that_the_loader_takes_for_scales_is_not_lost(tmp_path):
    from transformers.core_model_loading import WeightRenaming

    model = built("Llama")
    model._weight_conversions = [WeightRenaming("model.norm.scale", "model.norm.weight")]  # as `from_pretrained` leaves
    nn.init.normal_(model.model.norm.weight)
    ottava.convert(model, Float8BlockScaling())
    assert_identical(export(model, tmp_path)[0]["model.norm.weight"], model.model.norm.weight.detach())


def test_wrappers_leave_no_trace_in_the_file(tmp_path):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model = built("Llama", num_hidden_layers=2)
    ottava.convert(model, DelayedScaling())
    want, layers = export(model, tmp_path)[0], model.model.layers
    layers[0], layers[1] = torch.compile(layers[0]), checkpoint_wrapper(layers[1])
    got = export(torch.compile(model), tmp_path)[0]
    assert_identical({key: t.float() for key, t in got.items()}, {key: t.float() for key, t in want.items()})


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("Afmoe", {"num_dense_layers": 0, "num_experts": 128, "num_experts_per_tok": 8}),
        ("Gemma4Text", {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 8}),
        ("HunYuanMoEV1", {"num_experts": 128, "head_dim": 64}),
        ("JetMoe", {"num_local_experts": 128}),
        ("LongcatFlash", {"num_layers": 1}),
    ],
)
def test_routers_are_left(family, options):
    with torch.device("meta"):
        model = built(family, **options | {"num_hidden_layers": 2})
    report = ottava.convert(model)
    routers = [name for name, m in model.named_modules() if isinstance(m, nn.Linear) and re.search("router|wg", name)]
    assert routers and all("a router" in report.left[name] for name in routers)


ADAPTERS = {
    "Lora": {"r": 128, "target_modules": r".*(_proj|lm_head)"},
    "Lily": {"r": 128, "target_modules": "all-linear"},
    "Peanut": {"r": 128, "depth": 1, "target_modules": "all-linear"},
    "PromptEncoder": {"task_type": "CAUSAL_LM", "num_virtual_tokens": 4, "encoder_hidden_size": 128},
}


@pytest.mark.parametrize("method", ADAPTERS)
def test_adapters_are_left_and_train(device, method):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(built("Llama"), getattr(peft, f"{method}Config")(**ADAPTERS[method])).to(device)
    keys, tokens = peft.get_peft_model_state_dict(model).keys(), torch.randint(256, (2, 16), device=device)
    converted = ottava.convert(model, DelayedScaling()).converted
    assert len(converted) == 7 and not any(model.get_submodule(name).weight.requires_grad for name in converted)
    assert peft.get_peft_model_state_dict(model).keys() == keys
    model(tokens, labels=tokens).loss.backward()
    assert any(p.grad is not None and p.grad.any() for p in model.parameters())


def test_a_head_that_peft_has_copied_is_left():
    peft = pytest.importorskip("peft")
    classifier = built("Llama", "AutoModelForSequenceClassification", num_labels=128)
    report = ottava.convert(peft.get_peft_model(classifier, peft.LoraConfig(task_type="SEQ_CLS")))
    assert [reason[:15] for name, reason in report.left.items() if "score" in name] == ["the output head"] * 2


def test_adapters_are_merged_for_export(tmp_path):
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(built("Llama"), peft.LoraConfig(init_lora_weights=False))
    ottava.convert(model, DelayedScaling())
    files = [export(holder, tmp_path)[0] for holder in (model, model.get_base_model())]
    merged, key = model.merge_and_unload(), "model.layers.0.self_attn.q_proj.weight"
    for file in *files, export(merged, tmp_path)[0]:
        assert error(decoded(file, key), merged.get_parameter(key)) < 0.04


@pytest.mark.parametrize("hook", ["kept", "removed before", "removed after", "offloading"])
def test_the_hooks_of_accelerate(device, hook):
    hooks = pytest.importorskip("accelerate.hooks")
    layer, x = nn.Linear(128, 128, device=device), torch.randn(32, 128, device=device)
    twin = copy.deepcopy(layer)
    hooks.add_hook_to_module(layer, hooks.AlignDevicesHook(device, offload=hook == "offloading"))
    if hook == "removed before":
        hooks.remove_hook_from_module(layer)
    for each in layer, twin:
        ottava.convert(each, Float8BlockScaling())
    if hook == "removed after":
        hooks.remove_hook_from_module(layer)
    assert layer.weight.is_meta == (hook == "offloading")
    assert_identical(layer(x), twin(x))
