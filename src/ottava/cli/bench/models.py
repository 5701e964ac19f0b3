"""Whole training steps of transformers' models: the loss, backward and torch's fused AdamW, on BF16 parameters.

The models keep their real widths and vocabularies, and the large ones have fewer layers. The weights are random. The
learning rate is 0, so that every step sees the same routing.
"""

import importlib
import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import ottava
from ottava.cli.bench.shapes import Cases, Step

LossOf = Callable[[Tensor], Tensor]  # of a batch of tokens


class Model(NamedTuple):
    kind: str
    batch: int
    length: int
    config: dict[str, Any]

    def build(self) -> Any:
        transformers = importlib.import_module("transformers")
        transformers.logging.set_verbosity_error()
        settings = {"max_position_embeddings": 8192, "use_cache": False} | self.config
        config = transformers.AutoConfig.for_model(self.kind, **settings)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()


def _sizes(layers: int, hidden: int, ffn: int, heads: int, kv_heads: int, vocabulary: int) -> dict[str, Any]:
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": ffn,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
    }


_LLAMA_1B = _sizes(16, 2048, 8192, 32, 8, 128256) | {"head_dim": 64, "tie_word_embeddings": True}
_GEMMA = _sizes(12, 2560, 10240, 8, 4, 262208) | {"head_dim": 256, "sliding_window": 1024}
_QWEN = _sizes(6, 2048, 6144, 32, 4, 151936) | {"head_dim": 128, "norm_topk_prob": True}
_QWEN |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
_GPT_OSS = _sizes(4, 2880, 2880, 64, 8, 201088) | {"head_dim": 64, "sliding_window": 128}
_GPT_OSS |= {"num_local_experts": 32, "num_experts_per_tok": 4}
_MOONLIGHT = _sizes(6, 2048, 11264, 16, 16, 163840) | {"q_lora_rank": None, "first_k_dense_replace": 1}
_MOONLIGHT |= {"n_routed_experts": 64, "num_experts_per_tok": 6, "moe_intermediate_size": 1408, "n_shared_experts": 2}
_MOONLIGHT |= {"n_group": 1, "topk_group": 1}
MODELS = {
    "llama-1b": Model("llama", 4, 4096, _LLAMA_1B),
    "llama-8b": Model("llama", 1, 8192, _sizes(8, 4096, 14336, 32, 8, 128256)),
    "gemma3-4b": Model("gemma3_text", 1, 8192, _GEMMA),
    "qwen3-moe": Model("qwen3_moe", 2, 4096, _QWEN),
    "gpt-oss-20b": Model("gpt_oss", 2, 2048, _GPT_OSS),
    "moonlight-16b": Model("deepseek_v3", 2, 4096, _MOONLIGHT),
}


def converted_cases() -> Cases:
    """`ottava.convert`, and nothing else."""
    for recipe in ("bf16", "current", "block"):
        yield from _cases(recipe, partial(_converted, recipe))


def stock_cases(mode: str) -> Cases:
    """`mode` is "bf16" for transformers as it comes, "compiled" or "torchao"."""
    return _cases(mode, _as_it_is if mode == "bf16" else partial(_compiled, mode == "torchao"))


def _cases(label: str, set_up: Callable[[Any], LossOf]) -> Cases:
    for name, shape in MODELS.items() if importlib.util.find_spec("transformers") else ():
        yield f"model/{name}/{label}", partial(_step, shape, set_up)


def _as_it_is(model: Any) -> LossOf:
    return lambda tokens: model(input_ids=tokens, labels=tokens).loss


def _converted(recipe: str, model: Any) -> LossOf:
    ottava.convert(model, recipe)
    return _as_it_is(model)


def _compiled(float8: bool, model: Any) -> LossOf:
    """Each decoder layer, and the head with its loss, under `torch.compile`."""
    torch.compiler.reset()
    if float8:
        importlib.import_module("torchao.float8").convert_to_float8_training(model.model)
    for layer in model.model.layers:
        layer.compile()

    @torch.compile
    def head(hidden: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(model.lm_head(hidden).flatten(0, 1).float(), targets.flatten())

    return lambda tokens: head(model.model(input_ids=tokens)[0], F.pad(tokens[:, 1:], (0, 1), value=-100))


def _step(shape: Model, set_up: Callable[[Any], LossOf]) -> Step:
    model = shape.build()
    tokens = torch.randint(model.config.vocab_size, (shape.batch, shape.length))
    loss_of, optimizer = set_up(model), torch.optim.AdamW(model.parameters(), lr=0.0, fused=True)

    def step() -> Tensor:
        loss = loss_of(tokens)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step
