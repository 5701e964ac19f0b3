"""Any architecture of transformers at a tiny size. Import it only where transformers is installed."""

import dataclasses
import re

import torch
import transformers

from support.models import VOCABULARY, perturbed

_SIZES = {  # by the names that configs give them
    r"(decoder_|unpadded_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"(hidden|\w*embedding|out_hidden)_size|d_model|n_embd|emb(ed|edding)?_dim|word_embed_proj_dim": 32,
    r"\w*intermediate_size\w*|\w*ffn_(dim|hidden_size)|[nd]_inner|d_?ff|dim_ff|mlp_dim": 48,
    r"\w*key_value_heads|(num_kv|kv_n)_heads|linear_num_key_heads|\w*softcap\w*": 2,
    r"\w*attention_heads|(mamba_)?n_heads?|num_heads|linear_num_(value_)?heads|index(er)?_n(um)?_heads": 4,
    r"(\w+_)?head_dim|d_head|dim_head|d_kv|kv_channels|\w+_lora_rank|\w*state_size|mamba_d_state|laurel_rank": 8,
    r"(num|n|moe_num)_(local_|routed_)?experts|rotary_dim|(\w+_)?patch_size|hidden_size_per_layer_input": 4,
    r"num_experts_per_tok|moe_(topk|top_k|k)|top_k_experts|depth": 2,
    r"n_group|topk_group|n_groups|first_k_dense_replace|num_dense_layers|bos_token_id|decoder_start_token_id": 1,
    r"sliding_window(_size)?|window_size|attention_(chunk|window)_size|index_topk": 5,
    r"(mamba_)?chunk_size|image_size": 8,
    r"max_(position_embeddings|seq_len)|n_positions|n_ctx": 64,
    r"pad_token_id|num_(mtp|nextn_predict|kv_shared)_layers": 0,
    r"\w*(dropout|pdrop|layerdrop|jitter)\w*": 0.0,
    r"initializer_range|init_std": 0.1,
}  # fmt: skip
_NEEDED = "head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts"  # even if they default to None
_DEPTH = r"(num|n)_(hidden_|decoder_|encoder_)?layers?|(en|de)coder_layers"


def _settings(default):
    """What makes this config tiny. It keeps a layer of each kind that the default has."""
    names = [field.name for field in dataclasses.fields(default)]
    values = {name: value for name, value in vars(default).items() if name in names}
    layers = getattr(default, "num_hidden_layers", None)
    per_layer = {name: value for name, value in values.items() if isinstance(value, list) and len(value) == layers}
    kinds = list(zip(*per_layer.values()))
    kept = sorted({0, *(kinds.index(kind) for kind in kinds)})[:4]
    kept = kept * 2 if len(kept) == 1 else kept

    settings = {name: [value[layer] for layer in kept] for name, value in per_layer.items()}
    sizes = _SIZES | {_DEPTH: len(kept)}
    for name, value in values.items():
        size = next((size for pattern, size in sizes.items() if re.fullmatch(pattern, name)), None)
        if isinstance(value, transformers.PreTrainedConfig):
            settings[name] = {"model_type": value.model_type} | _settings(value)
        elif size is not None and (type(value) in (int, float) or (value is None and name in _NEEDED)):
            settings[name] = float(size) if type(value) is float else int(size)
    if "kv_lora_rank" in settings:  # latent attention has no groups of heads
        settings["num_key_value_heads"] = 4
    return settings | {name: None for name in ("eos_token_id", "forced_eos_token_id") if name in values}


def tiny_config(kind, **changes):
    settings = _settings(transformers.AutoConfig.for_model(kind))
    for name, change in changes.items():
        settings[name] = settings.get(name, {}) | change if isinstance(change, dict) else change
    return transformers.AutoConfig.for_model(kind, **settings)


def tiny(kind, device, task=transformers.AutoModelForCausalLM, **changes):
    """With eager attention and experts, in FP32."""
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return perturbed(task.from_config(tiny_config(kind, **changes), dtype=torch.float32, **eager)).to(device).train()
