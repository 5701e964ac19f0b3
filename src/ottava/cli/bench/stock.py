"""The same workloads in stock PyTorch: eager BF16, compiled BF16, or torchao's float8, compiled."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ottava.cli.bench import shapes
from ottava.cli.bench.shapes import BF16, Attention, Cases, Experts, Layer, Linear, Loss, Step, leaf, training_step


class MLP(nn.Module):
    def __init__(self, hidden: int, ffn: int) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(hidden, **BF16)
        self.up = nn.Linear(hidden, 2 * ffn, bias=False, **BF16)
        self.down = nn.Linear(ffn, hidden, bias=False, **BF16)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.up(self.norm(x)).chunk(2, dim=-1)
        return self.down(F.silu(gate) * up)


class Llama(nn.Module):
    def __init__(self, shape: Layer) -> None:
        super().__init__()
        self.heads, self.dim = (shape.heads, shape.kv_heads, shape.kv_heads), shape.hidden // shape.heads
        self.norm = nn.RMSNorm(shape.hidden, **BF16)
        self.qkv = nn.Linear(shape.hidden, sum(self.heads) * self.dim, bias=False, **BF16)
        self.proj = nn.Linear(shape.hidden, shape.hidden, bias=False, **BF16)
        self.mlp = MLP(shape.hidden, shape.ffn)
        angles = torch.outer(torch.arange(shape.length), 1e4 ** -(torch.arange(0, self.dim, 2) / self.dim))
        self.cos, self.sin = (function(angles)[:, None].bfloat16() for function in (torch.cos, torch.sin))

    def rotate(self, x: Tensor) -> Tensor:
        a, b = x.chunk(2, dim=-1)
        return torch.cat([a * self.cos - b * self.sin, b * self.cos + a * self.sin], dim=-1)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (-1, self.dim)).split(self.heads, dim=2)
        x = x + self.proj(_causal(self.rotate(q), self.rotate(k), v).flatten(2))
        return x + self.mlp(x)


def _causal(*heads: Tensor) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in heads)
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)


def cases(mode: str) -> Cases:
    """`mode` is "bf16", "compiled" or "torchao"."""
    for label, linear in shapes.LINEAR.items():
        yield f"linear/{label}/{mode}", partial(_linear, mode, linear)
    yield f"mlp/llama8b/{mode}", lambda: _step(mode, MLP(4096, 14336), leaf(16384, 4096))
    for label, layer in shapes.LAYER.items():
        yield f"layer/{label}/{mode}", partial(_layer, mode, layer)
    for label, experts in shapes.EXPERTS.items() if mode != "torchao" else ():
        yield f"moe/{label}/{mode}", partial(_experts, mode, experts)
    for label, loss in shapes.LOSS.items() if mode != "torchao" else ():
        yield f"loss/{label}/{mode}", partial(_loss, mode, loss)
    for label, shape in (shapes.ATTENTION | shapes.ATTENTION_OPTIONS).items() if mode == "bf16" else ():
        if shape.window < 0 and not (shape.softcap or shape.alibi):
            yield f"attention/{label}/{mode}", partial(attention, shape)


def _prepared(mode: str, function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    if mode == "bf16":
        return function
    torch.compiler.reset()
    return torch.compile(function)


def _step(mode: str, module: nn.Module, x: Tensor) -> Step:
    if mode == "torchao":
        module = importlib.import_module("torchao.float8").convert_to_float8_training(module)
    return training_step(partial(_prepared(mode, module), x), [x, *module.parameters()])


def _linear(mode: str, shape: Linear) -> Step:
    return _step(mode, nn.Sequential(nn.Linear(shape.inputs, shape.outputs, bias=False, **BF16)), leaf(*shape[:2]))


def _layer(mode: str, shape: Layer) -> Step:
    return _step(mode, Llama(shape), leaf(*shape[:3]))


def _experts(mode: str, shape: Experts) -> Step:
    tokens, hidden, ffn, experts = shape
    leaves = [leaf(tokens, hidden), leaf(experts, 2 * ffn, hidden), leaf(experts, hidden, ffn), leaf(tokens, 1)]
    ends = shape.sizes().cumsum(0).to(leaves[0].device, torch.int32)

    def forward(x: Tensor, first: Tensor, second: Tensor, probs: Tensor) -> Tensor:
        gate, up = F.grouped_mm(x, first.mT, offs=ends).chunk(2, dim=-1)
        return F.grouped_mm(F.silu(gate) * up * probs, second.mT, offs=ends)

    return training_step(partial(_prepared(mode, forward), *leaves), leaves)


def _loss(mode: str, shape: Loss) -> Step:
    x, weight, target = shape.tensors()

    def forward(x: Tensor, weight: Tensor) -> Tensor:
        return F.cross_entropy(F.linear(x, weight).float(), target)

    return training_step(partial(_prepared(mode, forward), x, weight), [x, weight])


def attention(shape: Attention) -> Step:
    """`scaled_dot_product_attention`, which takes a window as a mask, and packed sequences as jagged tensors."""
    if shape.softcap or shape.alibi or (shape.packed and shape.window >= 0):
        raise NotImplementedError(f"scaled_dot_product_attention has no softcap, ALiBi or packed window, as in {shape}")
    heads, bounds = shape.leaves(), shape.bounds()
    options: dict[str, Any] = {"dropout_p": shape.dropout, "enable_gqa": shape.heads != shape.kv_heads}
    if shape.window < 0:
        options["is_causal"] = shape.causal
    else:
        options["attn_mask"] = torch.ones(shape.length, shape.length, dtype=torch.bool).tril_().triu_(-shape.window)

    def by_sequence(x: Tensor) -> Tensor:
        if not shape.packed:
            return x
        return torch.nested.nested_tensor_from_jagged(x, bounds, None, 1, min(shape.packed), max(shape.packed))

    def forward() -> Tensor:
        q, k, v = (by_sequence(x).transpose(1, 2) for x in heads)
        out = F.scaled_dot_product_attention(q, k, v, **options).transpose(1, 2)
        return out.values() if shape.packed else out

    return shape.built(partial(training_step, forward, heads))
