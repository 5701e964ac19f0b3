"""The families whose decoder layers we know, each as its differences from Llama."""

from collections.abc import Callable
from typing import Any, NamedTuple


def _window(attention: Any) -> dict[str, Any]:
    return {"sliding_window": attention.sliding_window}


def _configured_window(attention: Any) -> dict[str, Any]:
    return {"sliding_window": getattr(attention.config, "sliding_window", None)}


def _window_and_sinks(attention: Any) -> dict[str, Any]:
    return {"sliding_window": attention.sliding_window, "s_aux": attention.sinks}


class Branch(NamedTuple):
    """The names of the norms around one residual branch of a decoder layer."""

    before: str
    after: str | None = None


class RouterScoring(NamedTuple):
    """How a family's router turns its input into weights."""

    sigmoid: bool = False  # DeepSeek's way. The other fields describe a softmax
    biased: bool = False  # its linear has a `bias`
    always_chosen: bool = True  # the softmax is over the chosen experts, whatever `norm_topk_prob` says
    fp32: bool = False  # the weights are FP32, whatever the logits are


class Family(NamedTuple):
    prefix: str  # of its classes' names: `LlamaRMSNorm`, `LlamaMLP`, `LlamaAttention`, `LlamaDecoderLayer`
    trunk: str = "Model"  # what follows it in the name of the text model without a head
    options: Callable[[Any], dict[str, Any]] = lambda attention: {}  # what it tells the attention function
    head_norms: bool = False  # `q_norm` and `k_norm`, before RoPE
    latent: bool = False  # keys and values come from a low-rank projection
    half_tables: bool = False  # `cos` and `sin` have an entry for each pair of channels
    gated_mlp: bool = True  # its `MLP` is `down_proj(act_fn(gate_proj(x)) * up_proj(x))`, and no mixture of experts
    mlp_returns_scores: bool = False
    router: str = "TopKRouter"  # what follows the prefix in the name of its class, if it has experts
    scoring: RouterScoring = RouterScoring()
    attention_branch: Branch = Branch("input_layernorm")
    mlp_branch: Branch = Branch("post_attention_layernorm")
    eps: str = "variance_epsilon"  # the attribute of its norms
    zero_centered_gamma: bool = False
    norms_promote: bool = True  # their result has the wider dtype of the input's and the weight's


FAMILIES = {
    "llama": Family("Llama"),
    "mistral": Family("Mistral", options=_configured_window),
    "mixtral": Family("Mixtral", options=_configured_window, scoring=RouterScoring(fp32=True)),
    "qwen2": Family("Qwen2", options=_window),
    "qwen3": Family("Qwen3", options=_window, head_norms=True),
    "qwen3_moe": Family("Qwen3Moe", options=_window, head_norms=True, scoring=RouterScoring(always_chosen=False)),
    "deepseek_v3": Family("DeepseekV3", latent=True, router="TopkRouter", scoring=RouterScoring(sigmoid=True)),
    "gpt_oss": Family(
        "GptOss",
        options=_window_and_sinks,
        half_tables=True,
        gated_mlp=False,
        mlp_returns_scores=True,
        scoring=RouterScoring(biased=True),
        norms_promote=False,
    ),
    "gemma3": Family(
        "Gemma3",
        trunk="TextModel",
        options=_window,
        head_norms=True,
        attention_branch=Branch("input_layernorm", "post_attention_layernorm"),
        mlp_branch=Branch("pre_feedforward_layernorm", "post_feedforward_layernorm"),
        eps="eps",
        zero_centered_gamma=True,
        norms_promote=False,
    ),
}
_BY_MODULE = {f"transformers.models.{name}.modeling_{name}": family for name, family in FAMILIES.items()}


def family_of(kind: type) -> Family | None:
    """The family in whose modeling file this class is defined."""
    return _BY_MODULE.get(kind.__module__)


def is_text_trunk(kind: type) -> bool:
    """Whether this is the class of a family's decoder layers together, from the embedding to the last norm."""
    family = family_of(kind)
    return family is not None and kind.__name__ == family.prefix + family.trunk
