"""The small workloads of `ottava check`. Between them they give every backend a problem that it takes."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import ottava.pytorch as te
from ottava.common.functions import Heads, Norm
from ottava.common.recipe import RECIPES, Float8CurrentScaling, Recipe
from ottava.kernels.runtime.device import default_device
from ottava.pytorch.attention.heads import split_heads
from ottava.pytorch.functional.merge import merge
from ottava.pytorch.optimizers import FusedAdam, FusedSGD


class Workload(NamedTuple):
    """`module(*inputs, **keywords)`. Floating-point inputs get gradients."""

    module: Callable[..., Any]
    inputs: tuple[Tensor, ...]
    keywords: dict[str, Any]


class Case(NamedTuple):
    name: str
    run: Callable[[Recipe | None], list[Tensor]]  # on the default device; gives the tensors to compare
    recipe: Recipe | None = None


def _passes(build: Callable[..., Workload], *args: Any, **options: Any) -> Callable[[Recipe | None], list[Tensor]]:
    return partial(_second_step, partial(build, *args, **options))


def _second_step(build: Callable[[], Workload], recipe: Recipe | None) -> list[Tensor]:
    """Its output and all gradients. It has the delayed scales of the first."""
    with default_device():
        module, inputs, keywords = build()
    leaves = [x.requires_grad_() for x in inputs if x.is_floating_point()]
    leaves += module.parameters() if isinstance(module, nn.Module) else ()
    for _ in range(2):
        torch.manual_seed(1)
        with te.autocast(recipe is not None, recipe=recipe):
            out = module(*inputs, **keywords)
        out = out[0] if isinstance(out, tuple) else out
        grads = torch.autograd.grad(out, leaves, torch.randn_like(out))
    return [out.detach(), *grads]


def noise(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16)


def _mlp() -> Workload:
    options: dict[str, Any] = {"normalization": "RMSNorm", "activation": "swiglu", "bias": False}
    return Workload(te.LayerNormMLP(256, 512, params_dtype=torch.bfloat16, **options), (noise(512, 256),), {})


def _odd_linear() -> Workload:
    return Workload(te.LayerNormLinear(72, 40, params_dtype=torch.bfloat16), (noise(33, 72),), {})


def _grouped_linear() -> Workload:
    layer = te.ops.GroupedLinear(3, 256, 256, bias=False, dtype=torch.bfloat16)
    return Workload(layer, (noise(200, 256), torch.tensor([150, 0, 50])), {})


def _experts() -> Workload:
    options: dict[str, Any] = {"bias": False, "dtype": torch.bfloat16}
    up, down = te.ops.GroupedLinear(3, 256, 512, **options), te.ops.GroupedLinear(3, 256, 256, **options)
    sizes = torch.tensor([150, 0, 50])
    return Workload(te.ops.Sequential(up, te.ops.ScaledSwiGLU(), down), (noise(200, 256), sizes, noise(200), sizes), {})


def _moe() -> Workload:
    return Workload(te.MoE(64, 64, 8, 2, params_dtype=torch.bfloat16), (noise(100, 64),), {})


def _rotary_attention() -> Workload:
    layer = te.MultiheadAttention(128, 2, attention_dropout=0.0, params_dtype=torch.bfloat16)
    return Workload(layer, (noise(200, 2, 128),), {"rotary_pos_emb": te.RotaryPositionEmbedding(64)(200)})


def normed_heads(batch: int, length: int) -> Workload:
    """Queries and keys with their norms and RoPE, and values, from one projection."""
    norm = Norm(centered=False, eps=1e-6, zero_centered_gamma=False)
    heads = Heads(6, 128, 128, norm=norm), Heads(2, 128, 128, norm=norm), Heads(2, 128)
    cos, sin = noise(2, 1, length, 128)

    def split(packed: Tensor, q_gamma: Tensor, k_gamma: Tensor) -> Tensor:
        return torch.cat(split_heads(packed, heads, (q_gamma, k_gamma, None), cos, sin), 2)

    return Workload(split, (noise(batch, length, 1280), noise(128), noise(128)), {})


def _attention(dim: int, packed: bool = False, length: int = 300, **options: Any) -> Workload:
    """`length` is that of dense sequences."""
    tokens, keywords = (length, 2), {}
    if packed:
        bounds = torch.tensor([0, 190, 600], dtype=torch.int32)
        tokens, keywords = (600,), {"cu_seqlens_q": bounds, "cu_seqlens_kv": bounds}  # type: ignore[assignment]
        options |= {"qkv_format": "thd", "attn_mask_type": "padding_causal"}
    heads = tuple(noise(*tokens, count, dim) for count in (4, 2, 2))
    return Workload(te.DotProductAttention(4, dim, 2, **options), heads, keywords)


def _scored_attention() -> Workload:
    layer, heads, lengths = _attention(64, packed=True, attention_dropout=0.1)
    return Workload(layer, heads, {**lengths, "core_attention_bias_type": "alibi"})


def _loss() -> Workload:
    logits, target = 4 * noise(33, 10007), torch.randint(10007, (33,))
    target[::5] = -100
    return Workload(te.parallel_cross_entropy, (logits, target), {"label_smoothing": 0.1})


def _head() -> Workload:
    target = torch.randint(1003, (300,))
    target[::5] = -100
    options = {"label_smoothing": 0.1, "softcap": 30.0, "z_loss": 1e-3, "chunk_tokens": 256}
    return Workload(te.linear_cross_entropy, (noise(300, 128), noise(1003, 128) / 8, target, noise(1003)), options)


def _updates(kind: Any, dtype: torch.dtype, recipe: Recipe | None, **options: Any) -> list[Tensor]:
    """The parameters after two steps that are as large as they are, and the state but for any remainders."""
    params = [nn.Parameter(torch.randn(size, dtype=dtype, device=default_device())) for size in (7, 20000, 4096)]
    optimizer = kind(params, lr=0.5, weight_decay=0.1, **options)
    for _ in range(2):
        for param in params:
            param.grad = torch.randn_like(param)
        optimizer.step()
    state = [tensor for param in params for tensor in optimizer.state[param].values() if tensor.is_floating_point()]
    return [*(param.detach() for param in params), *state]


def _merged(recipe: Recipe | None) -> list[Tensor]:
    with default_device():
        total, *parts = ((noise(100, 2, 3, 96), torch.randn(100, 2, 3)) for _ in range(4))
    parts[0][1][::7] = -torch.inf  # queries that see none of this part's keys
    merge(total, tuple(parts))
    return list(total)


def recipe_named(name: str, **options: bool) -> Recipe | None:
    """Stochastic rounding would differ from run to run."""
    options |= {"disable_stochastic_rounding": True} if name.endswith("fp4") else {}
    return RECIPES[name](**options)


def all_cases() -> Iterator[Case]:
    for dim in (192, 256):
        yield Case(f"attention, {dim} wide", _passes(_attention, dim))
    yield Case("attention, short", _passes(_attention, 128, length=100))
    yield Case("attention, packed, in a window", _passes(_attention, 128, True, window_size=(70, 0)))
    for dim in (64, 128):
        yield Case(f"attention, FP8, {dim} wide", _passes(_attention, dim), Float8CurrentScaling(fp8_dpa="always"))
    yield Case("attention, capped, with sinks", _passes(_attention, 64, softcap=3.0, softmax_type="off-by-one"))
    yield Case("attention, with ALiBi and dropout", _passes(_scored_attention))
    yield Case("attention, rotary", _passes(_rotary_attention))
    yield Case("heads, normed", _passes(normed_heads, 2, 33))
    for name in RECIPES:
        yield Case(f"MLP, {name}", _passes(_mlp), recipe_named(name))
    yield Case(
        "MLP, nvfp4 in plain blocks",
        _passes(_mlp),
        recipe_named("nvfp4", disable_rht=True, disable_2d_quantization=True),
    )
    for name in ("bf16", "current", "block", "mxfp8"):
        yield Case(f"experts, {name}", _passes(_experts), recipe_named(name))
    yield Case("grouped linear, block", _passes(_grouped_linear), recipe_named("block"))
    yield Case("odd linear, current", _passes(_odd_linear), recipe_named("current"))
    yield Case("routing", _passes(_moe))
    yield Case("cross entropy", _passes(_loss))
    for name in ("bf16", "current", "block"):
        yield Case(f"head with its loss, {name}", _passes(_head), recipe_named(name))
    yield Case("merging attention", _merged)
    mixed = partial(_updates, FusedAdam, torch.bfloat16, master_weights=True)
    yield Case("Adam", partial(_updates, FusedAdam, torch.float32))
    yield Case("Adam, capturable, with masters", partial(mixed, capturable=True))
    yield Case("Adam, with remainders", partial(mixed, store_param_remainders=True))
    yield Case("SGD", partial(_updates, FusedSGD, torch.float32, momentum=0.9))
