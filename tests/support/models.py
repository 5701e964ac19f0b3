"""Tiny models of transformers, and how to compare two of them. Import it only where transformers is installed."""

import copy

import torch
import transformers

import ottava
from support.common import error

VOCABULARY = 60
SIZES = {
    "num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4,
    "num_key_value_heads": 2, "vocab_size": VOCABULARY, "initializer_range": 0.2, "use_cache": False,
    "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None,
}  # fmt: skip
MIXED = {"head_dim": 16, "sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
LATENT = {
    "num_key_value_heads": 4, "kv_lora_rank": 12, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16,
    "first_k_dense_replace": 1, "n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1,
    "moe_intermediate_size": 16,
}  # fmt: skip
FUSED = {  # the families whose decoder layers are fused
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": 5},
    "qwen2": MIXED | {"use_sliding_window": True},
    "qwen3": {"head_dim": 16},
    "gemma3_text": MIXED,
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "mlp_only_layers": [0]},
    "gpt_oss": MIXED | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "deepseek_v3": LATENT | {"q_lora_rank": 20},
}


def build(kind, device, **changes):
    """With eager attention and experts."""
    config = transformers.AutoConfig.for_model(kind, **SIZES | FUSED.get(kind, {}) | changes)
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="eager", experts_implementation="eager"
    )
    return perturbed(model).to(device).train()


def perturbed(model):
    """No norm's weight is 1 and no bias 0, so that a missing one shows."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1 or not parameter.any():
                parameter.add_(0.2 * torch.randn_like(parameter))
    return model


def pair(kind, device, recipe="bf16", **changes):
    """A converted model, and the same unconverted."""
    theirs = build(kind, device, **changes)
    ours = copy.deepcopy(theirs)
    ottava.convert(ours, recipe, min_features=1)
    return ours, theirs


def tokens(device, batch=3, length=19):
    return torch.randint(2, VOCABULARY, (batch, length), generator=torch.Generator().manual_seed(2)).to(device)


def padded(ids, side):
    """The mask and the labels that pad three rows of tokens on this side."""
    length = ids.shape[1]
    mask = torch.arange(length, device=ids.device) < torch.tensor([[length], [12], [3]], device=ids.device)
    mask = mask if side == "right" else mask.flip(1)
    predicted = mask & mask.roll(1, 1)  # from a token that is no padding
    return {"attention_mask": mask.long(), "labels": ids.where(predicted, -100)}


def trained(model, input_ids, labels=None, **inputs):
    """The loss, the logits that have a label, and every gradient, by name."""
    labels = input_ids if labels is None else labels
    model.zero_grad()
    out = model(input_ids=input_ids, labels=labels, **inputs)
    out.loss.backward()
    grads = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {"loss": out.loss.detach(), "logits": out.logits.detach()[labels >= 0], **grads}


def assert_close(got, want, bound=1e-4):
    """Gradients that are zero but for rounding, such as that of the keys' bias without RoPE, have no relative error."""
    assert got.keys() == want.keys()
    errors = {name: error(got[name], want[name]) for name in want if (got[name] - want[name]).abs().max().ge(1e-7)}
    assert all(got[name].isfinite().all() for name in want)
    assert all(value < bound for value in errors.values()), {k: v for k, v in errors.items() if v >= bound}
