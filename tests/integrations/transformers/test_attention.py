"""Our attention inside transformers' models, against their own eager attention in FP32."""

import copy

import pytest
import torch

import ottava

transformers = pytest.importorskip("transformers")

from ottava.integrations.transformers import attention  # noqa: E402

TOKENS, WINDOW, VOCABULARY = 24, 5, 50
SIZES = {
    "num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4,
    "num_key_value_heads": 2, "vocab_size": VOCABULARY, "initializer_range": 0.2, "use_cache": False,
    "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None,
}  # fmt: skip
MIXED = {"head_dim": 8, "sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": WINDOW},
    "gemma2": MIXED | {"attn_logit_softcapping": 0.5},
    "gpt_oss": MIXED | {"num_local_experts": 2, "num_experts_per_tok": 2},
    "deepseek_v3": {
        "num_key_value_heads": 4, "q_lora_rank": None, "kv_lora_rank": 8, "qk_nope_head_dim": 16,
        "qk_rope_head_dim": 8, "v_head_dim": 16, "first_k_dense_replace": 2,
    },
    "llama4_text": {
        "head_dim": 8, "attention_chunk_size": 7, "intermediate_size_mlp": 32, "moe_layers": [],
        "no_rope_layers": [1, 0],
    },
}  # fmt: skip


def build(kind, device, auto=transformers.AutoModelForCausalLM, **changes):
    config = transformers.AutoConfig.for_model(kind, **SIZES | FAMILIES.get(kind, {}) | changes)
    return auto.from_config(config, attn_implementation="eager", experts_implementation="eager").to(device)


def pair(kind, device, **changes):
    """A model with our attention, and the same with eager attention."""
    eager = build(kind, device, **changes)
    ours = copy.deepcopy(eager)
    assert attention.adopt(ours) is None
    return ours, eager


def tokens(device, batch=3, length=TOKENS):
    return torch.randint(2, VOCABULARY, (batch, length), device=device)


def padding(where, device):
    mask = torch.ones(3, TOKENS, dtype=torch.int64, device=device)
    if where in ("left", "both", "holes"):
        mask[0, :7] = mask[1, :1] = 0
    if where in ("right", "both"):
        mask[0, -3:] = mask[2, -9:] = 0
    if where == "holes":
        mask[1, 10:13] = mask[2, 4] = 0
    return mask


def positions(rows, device):
    return torch.stack([torch.cat([torch.arange(length, device=device) for length in row]) for row in rows])


def results(model, logits):
    """`logits`, a loss of them, and all its gradients."""
    loss = logits.log_softmax(-1)[..., 3].mean()
    return logits, loss, torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)


def assert_same(got, want):
    torch.testing.assert_close(got, want, rtol=2e-4, atol=2e-5)


def problems(report):
    return {decision.problem for decision in report if decision.op == "attention"}


@pytest.mark.parametrize("where", [None, "nowhere", "left", "right", "both", "holes"])
@pytest.mark.parametrize("kind", FAMILIES)
def test_padded_batches(device, kind, where):
    (ours, eager), ids, mask = pair(kind, device), tokens(device), where and padding(where, device)
    real = slice(None) if mask is None else mask.bool()
    with ottava.explain() as report:
        got = results(ours, ours(ids, attention_mask=mask).logits[real])
    assert_same(got, results(eager, eager(ids, attention_mask=mask).logits[real]))
    general = where == "holes" or kind == "llama4_text"
    assert problems(report) and any(", mask" in problem for problem in problems(report)) == general


@pytest.mark.parametrize("how", ["positions", "with a cache", "with ones", "bounds", "both"])
@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma2", "gpt_oss", "deepseek_v3"])
def test_packed_batches_match_their_documents(device, kind, how):
    (ours, eager), ids, rows = pair(kind, device), tokens(device, 2), [(9, 1, 14), (20, 4)]
    arguments = {"use_cache": how == "with a cache"}
    if how != "bounds":  # rotary positions are relative, so bounds alone are enough
        arguments["position_ids"] = positions(rows, device)
    if how == "with ones":
        arguments["attention_mask"] = torch.ones_like(ids)
    if how in ("bounds", "both"):
        bounds = torch.tensor([0, 9, 10, 24, 44, 48], dtype=torch.int32, device=device)
        arguments |= {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "max_length_q": 20, "max_length_k": 20}
    with ottava.explain() as report:
        got = results(ours, ours(ids, **arguments).logits.flatten(0, 1))
    documents = ids.flatten().split([length for row in rows for length in row])
    assert_same(got, results(eager, torch.cat([eager(document[None]).logits[0] for document in documents])))
    assert all("packed" in problem and ", mask" not in problem for problem in problems(report))
