"""Architectures whose layers we do not know: converted, each computes what it did, or is left with a reason."""

import copy
import inspect

import pytest
import torch
from support.common import assert_identical

import ottava

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow

from support.architectures import tiny  # noqa: E402
from support.models import VOCABULARY, assert_close, padded, tokens, trained  # noqa: E402

DENSE = """
    apertus bitnet codegen cohere cohere2 ctrl diffllama doge exaone4 falcon gemma gemma2 gemma4_text glm4 gpt2
    gpt_bigcode gpt_neox gptj granite granite_swa jetmoe llama4_text minicpm3 nanochat nemotron olmo2 olmo3 opt
    persimmon phi phi3 smollm3 stablelm starcoder2 vaultgemma
"""
MOE = "afmoe deepseek_v2 ernie4_5_moe glm4_moe granitemoe hunyuan_v1_moe mimo_v2_flash olmoe phimoe qwen2_moe"
HYBRID = "bamba falcon_h1 lfm2 recurrent_gemma zamba2"
HYBRID_MOE = "jamba nemotron_h qwen3_next"
OWN_ATTENTION = "bloom gpt_neo mpt xglm"  # with ALiBi, or from before the attention interface
SPARSE_MOE = "deepseek_v32 deepseek_v4"  # whose attention picks its keys
NO_ATTENTION = "mamba mamba2"

WITH_EXPERTS = f"{MOE} {HYBRID_MOE} {SPARSE_MOE}".split()
OUR_ATTENTION = f"{DENSE} {MOE} {HYBRID} {HYBRID_MOE}".split()
CAUSAL = OUR_ATTENTION + f"{OWN_ATTENTION} {SPARSE_MOE} {NO_ATTENTION}".split()
CHANGES = {
    "bamba": {"attn_layer_indices": [1], "mamba_d_head": 16},
    "falcon": {"alibi": True},
    "falcon_h1": {"mamba_d_ssm": 32, "mamba_d_head": 8, "lm_head_multiplier": 0.5},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granite": {"logits_scaling": 4.0, "attention_multiplier": 0.5},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "mamba2": {"expand": 1},
    "recurrent_gemma": {"num_hidden_layers": 3, "lru_width": 32},
}


def converted(theirs):
    ours = copy.deepcopy(theirs)
    return ours, ottava.convert(ours, "bf16")


def compared(ours, theirs, ids, **inputs):
    """What ran in a step of ours, which gave the results of theirs."""
    with ottava.explain() as report:
        got = trained(ours, ids, **inputs)
    assert_close(got, trained(theirs, ids, **inputs))
    return report


def assert_same_generation(ours, theirs, ids, **inputs):
    options = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    got, want = (model.eval().generate(ids, **inputs, **options) for model in (ours, theirs))
    assert_identical(got.sequences, want.sequences)
    assert_close(*({"logits": torch.stack(out.logits)} for out in (got, want)))


@pytest.mark.parametrize("kind", CAUSAL)
def test_a_causal_model(device, kind):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip("not in this release of transformers")
    theirs, ids = tiny(kind, device, **CHANGES.get(kind, {})), tokens(device)
    ours, conversion = converted(theirs)
    has_interface = hasattr(inspect.getmodule(theirs), "ALL_ATTENTION_FUNCTIONS")  # Falcon and GPT-J came late to it
    our_attention = kind in OUR_ATTENTION and has_interface
    for inputs in {}, padded(ids, "right"), padded(ids, "left"):
        report = compared(ours, theirs, ids, **inputs)
        assert bool(report.backends("attention")) == our_attention
        assert bool(report.backends("grouped_gemm")) == (kind in WITH_EXPERTS)
        assert report.backends("linear_cross_entropy")
    assert "attention" in (conversion.fused if our_attention else conversion.unfused)
    stacked = {name.rpartition(".")[0] for name, parameter in ours.named_parameters() if parameter.ndim == 3}
    assert stacked <= conversion.fused.keys() | conversion.left.keys()  # Llama 4's experts are not of the registry
    assert_same_generation(ours, theirs, ids[:2], attention_mask=padded(ids, "left")["attention_mask"][:2])


@pytest.mark.parametrize("kind", ["gpt2", "opt", "falcon", "stablelm"])
def test_attention_weights_of_a_model_that_does_not_pass_the_request_on(device, kind):
    """The request travels with our mask. Falcon with ALiBi replaces that, and has no weights, as under `sdpa`."""
    theirs, ids = tiny(kind, device), tokens(device)
    ours, _ = converted(theirs)
    ours.gradient_checkpointing_enable()
    got, want = (model(ids, labels=ids, output_attentions=True) for model in (ours, theirs))
    got.loss.backward()
    assert len(got.attentions) == 2
    assert_close(*(dict(enumerate(out.attentions)) for out in (got, want)))


@pytest.mark.parametrize("kind", ["llava", "gemma3"])
def test_a_vision_language_model(device, kind):
    """Each image is four tokens. In Gemma 3 they see each other both ways."""
    image, ids = VOCABULARY - 1, tokens(device).clamp(max=VOCABULARY - 2)
    ids[:2, 2:6] = image
    changes, inputs = {}, {"pixel_values": torch.randn(2, 3, 8, 8, device=device)}
    if kind == "gemma3":
        changes, inputs = {"mm_tokens_per_image": 4}, inputs | {"token_type_ids": (ids == image).long()}
    theirs = tiny(kind, device, transformers.AutoModelForImageTextToText, image_token_index=image, **changes)
    ours, _ = converted(theirs)
    for padding in {}, padded(ids, "right"):
        report = compared(ours, theirs, ids, **inputs, **padding)
        assert sum(calls for decision, calls in report.calls.items() if decision.op == "attention") == 4
        assert report.backends("sharing") == {"shared"}
    assert_same_generation(ours, theirs, ids, **inputs)


@pytest.mark.parametrize(
    ("kind", "task"), [("t5", "Seq2SeqLM"), ("bart", "Seq2SeqLM"), ("bert", "MaskedLM"), ("modernbert", "MaskedLM")]
)
def test_a_model_with_an_encoder(device, kind, task):
    changes = {"t5": {"decoder_start_token_id": 0}, "modernbert": {"local_attention": 6}}.get(kind, {})
    theirs, ids = tiny(kind, device, getattr(transformers, f"AutoModelFor{task}"), **changes), tokens(device)
    ours, conversion = converted(theirs)
    for inputs in {}, padded(ids, "right"):
        report = compared(ours, theirs, ids, **inputs)
        assert bool(report.backends("attention")) == ("attention" not in conversion.unfused)
        assert "loss" in conversion.unfused and not report.backends("linear_cross_entropy")
    if task == "Seq2SeqLM":
        assert_same_generation(ours, theirs, ids, attention_mask=inputs["attention_mask"])


def test_a_pretrained_model_keeps_its_perplexity(device):
    from pydoc_data.topics import topics

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")
    text = transformers.AutoTokenizer.from_pretrained(name)(topics["exceptions"] + topics["execmodel"])
    ids = torch.tensor(text.input_ids[:512], device=device).view(2, 256)
    with torch.no_grad():
        want = model(ids, labels=ids).loss.exp().item()
        assert not ottava.convert(model, "bf16").unfused
        with ottava.explain() as report:
            got = model(ids, labels=ids).loss.exp().item()
    assert all(report.backends(op) for op in ("sharing", "attention", "linear_cross_entropy"))
    assert got == pytest.approx(want, rel=1e-4) and want < 30
