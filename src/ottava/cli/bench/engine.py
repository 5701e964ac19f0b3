"""The workloads, written against Transformer Engine's public API, so that it and Ottava run the same code."""

import contextlib
import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ottava.cli.bench import shapes
from ottava.cli.bench.shapes import (
    BF16,
    Attention,
    Cases,
    Crowded,
    Experts,
    Layer,
    Linear,
    Loss,
    Mixture,
    Step,
    leaf,
    training_step,
)

RECIPES = {
    "bf16": None,
    "delayed": "DelayedScaling",
    "current": "Float8CurrentScaling",
    "block": "Float8BlockScaling",
    "mxfp8": "MXFP8BlockScaling",
    "nvfp4": "NVFP4BlockScaling",
}
_PLAIN: dict[str, Any] = {"bias": False, "params_dtype": torch.bfloat16}
_LLAMA: dict[str, Any] = {"normalization": "RMSNorm", "activation": "swiglu", **_PLAIN}


class Engine:
    def __init__(self, library: str) -> None:
        self.te = importlib.import_module(f"{library}.pytorch")
        self.recipes = importlib.import_module(f"{library}.common.recipe")
        self.forced_fp8 = "always" if library == "ottava" else True  # `fp8_dpa`, so that FP8 rows time FP8

    def cases(self) -> Cases:
        for columns in (2048, 4096):
            yield f"quantize/16384x{columns}/mxfp8-pitched", partial(self.pitched_mxfp8, columns)
        for recipe in RECIPES:
            if recipe != "bf16":
                yield f"quantize/16384x4096/{recipe}", partial(self.quantize, recipe)
            for label, linear in shapes.LINEAR.items():
                yield f"linear/{label}/{recipe}", partial(self.linear, recipe, linear)
            yield f"mlp/llama8b/{recipe}", partial(self.mlp, recipe)
            for label, layer in shapes.LAYER.items():
                yield f"layer/{label}/{recipe}", partial(self.layer, recipe, layer)
            for label, experts in shapes.EXPERTS.items():
                packed = partial(self.experts, recipe, experts, single_grouped_weight=True)
                yield f"moe/{label}/{recipe}", partial(self.experts, recipe, experts)
                yield f"moe/{label}-packed/{recipe}", packed
                yield f"moe/{label}-ragged/{recipe}", partial(packed, unit=1)
                yield f"moe/{label}-modules/{recipe}", partial(self.expert_modules, recipe, experts)
        for recipe in ("bf16", "current", "block"):
            for label, mixture in shapes.MIXTURES.items():
                yield f"moe-layer/{label}/{recipe}", partial(self.mixture, recipe, mixture)
            for label, loss in shapes.LOSS.items():
                yield f"loss/{label}/{recipe}", partial(self.loss, recipe, loss)
        for label, attention in shapes.ATTENTION.items():
            yield f"attention/{label}/bf16", partial(self.attention, attention)
            yield f"attention/{label}-forward/bf16", partial(self.attention, attention, backward=False)
            if attention.window < 0:
                yield f"attention/{label}-thd/bf16", partial(self.attention, attention._replace(packed=shapes.PACKED))
                yield f"attention/{label}/fp8", partial(self.attention, attention, fp8_dpa=self.forced_fp8)
        for label, attention in shapes.ATTENTION_OPTIONS.items():
            yield f"attention/{label}/bf16", partial(self.attention, attention)
        yield "attention/d128-crowded/bf16", lambda: Crowded(self.attention(shapes.ATTENTION["d128"]))
        yield "layer/llama8b-crowded/current", lambda: Crowded(self.layer("current", shapes.LAYER["llama8b"]))
        deepseek = partial(self.experts, "block", shapes.EXPERTS["deepseek"], single_grouped_weight=True)
        yield "moe/deepseek-crowded/block", lambda: Crowded(deepseek())

    def _scope(self, name: str, **options: Any) -> Callable[[], Any]:
        kind = RECIPES[name]
        recipe = getattr(self.recipes, kind)(**options) if kind else None
        return lambda: self.te.autocast(enabled=recipe is not None, recipe=recipe)

    def _step(self, recipe: str, module: Any, x: Tensor, *args: Any, **kwargs: Any) -> Step:
        return training_step(lambda: module(x, *args, **kwargs), [x, *module.parameters()], self._scope(recipe))

    def quantize(self, recipe: str) -> Step:
        te, both, one = self.te, {"rowwise": True, "columnwise": True}, torch.ones(1)
        e4m3, x = te.DType.kFloat8E4M3, 8 * torch.randn(16384, 4096, **BF16)
        quantizer = {
            "delayed": partial(te.Float8Quantizer, one, one.clone(), e4m3),
            "current": partial(te.Float8CurrentScalingQuantizer, e4m3, x.device),
            "block": partial(te.Float8BlockQuantizer, e4m3, block_scaling_dim=1),
            "mxfp8": partial(te.MXFP8Quantizer, e4m3),
            "nvfp4": partial(te.NVFP4Quantizer),
        }[recipe](**both)
        return lambda: quantizer(x)

    def pitched_mxfp8(self, columns: int) -> Step:
        """Ottava only: the caller's scale buffers, with pitches wider than the default ones."""
        quantizer, x = self.te.MXFP8Quantizer(self.te.DType.kFloat8E4M3), 8 * torch.randn(16384, columns, **BF16)
        sizes = {"rowwise_scale_inv": (16384, columns // 32 + 4), "columnwise_scale_inv": (512, columns + 16)}
        buffers = {name: torch.empty(size, dtype=torch.uint8) for name, size in sizes.items()}
        out = quantizer.make_empty(x.shape, **BF16, device=x.device, **buffers)
        return lambda: quantizer.quantize(x, out=out)

    def linear(self, recipe: str, shape: Linear) -> Step:
        return self._step(recipe, self.te.Linear(*shape[1:], **_PLAIN), leaf(*shape[:2]))

    def mlp(self, recipe: str) -> Step:
        return self._step(recipe, self.te.LayerNormMLP(4096, 14336, **_LLAMA), leaf(16384, 4096))

    def layer(self, recipe: str, shape: Layer) -> Step:
        options = {"hidden_dropout": 0.0, "attention_dropout": 0.0, "attn_input_format": "bshd", **_LLAMA}
        module = self.te.TransformerLayer(*shape[2:5], num_gqa_groups=shape.kv_heads, fuse_qkv_params=True, **options)
        x = leaf(*shape[:3])
        angles = self.te.RotaryPositionEmbedding(shape.hidden // shape.heads)(shape.length).to(x.device)
        return self._step(recipe, module, x, rotary_pos_emb=angles)

    def experts(self, recipe: str, shape: Experts, unit: int = 128, **options: Any) -> Step:
        ops, x = self.te.ops, leaf(shape.tokens, shape.hidden)
        grouped = partial(ops.GroupedLinear, shape.experts, bias=False, **options, **BF16)
        up, down = grouped(shape.hidden, 2 * shape.ffn), grouped(shape.ffn, shape.hidden)
        sizes, probs = shape.sizes(unit).to(x.device), torch.rand(shape.tokens, **BF16, requires_grad=True)
        return self._step(recipe, ops.Sequential(up, ops.ScaledSwiGLU(), down), x, sizes, probs, sizes)

    def expert_modules(self, recipe: str, shape: Experts) -> Step:
        """The same MLP as Megatron calls it: two modules, with group sizes on the host."""
        grouped = partial(self.te.GroupedLinear, shape.experts, **_PLAIN)
        up, down = grouped(shape.hidden, 2 * shape.ffn), grouped(shape.ffn, shape.hidden)
        activation, sizes = self.te.ops.ScaledSwiGLU(), shape.sizes().tolist()
        x, probs = leaf(shape.tokens, shape.hidden), torch.rand(shape.tokens, **BF16, requires_grad=True)
        leaves = [x, probs, *up.parameters(), *down.parameters()]
        return training_step(lambda: down(activation(up(x, sizes), probs), sizes), leaves, self._scope(recipe))

    def mixture(self, recipe: str, shape: Mixture) -> Step:
        """Ottava only: a router, experts and their weighted sum, with the balance loss."""
        module = self.te.MoE(shape.hidden, shape.ffn, shape.experts, shape.topk, **_PLAIN)
        x, scope = shape.input(), self._scope(recipe)
        grads = [torch.randn_like(x), None]

        def step() -> None:
            x.grad = None
            module.zero_grad()
            with scope():
                outputs = module(x)
            torch.autograd.backward(outputs, grads)

        return step

    def loss(self, recipe: str, shape: Loss) -> Step:
        """Ottava only: an output head with its cross entropy."""
        x, weight, target = shape.tensors()
        return training_step(partial(self.te.linear_cross_entropy, x, weight, target), [x, weight], self._scope(recipe))

    def attention(self, shape: Attention, *, backward: bool = True, fp8_dpa: bool | str = False) -> Step:
        return shape.built(partial(self._attention, shape, backward, fp8_dpa))

    def _attention(self, shape: Attention, backward: bool, fp8_dpa: bool | str) -> Step:
        heads, layout, mask = shape.leaves(), "bshd", "causal" if shape.causal else "no_mask"
        arguments: dict[str, Any] = {"core_attention_bias_type": "alibi"} if shape.alibi else {}
        if shape.packed:
            layout, mask = "thd", "padding_causal" if shape.causal else "padding"
            arguments |= dict.fromkeys(["cu_seqlens_q", "cu_seqlens_kv"], shape.bounds())
            arguments |= dict.fromkeys(["max_seqlen_q", "max_seqlen_kv"], max(shape.packed))
        options: dict[str, Any] = {"qkv_format": layout, "attn_mask_type": mask, "attention_dropout": shape.dropout}
        options |= {"window_size": (shape.window, 0)} if shape.causal else {}
        options |= {"softcap": shape.softcap} if shape.softcap else {}
        module = self.te.DotProductAttention(shape.heads, shape.dims, num_gqa_groups=shape.kv_heads, **options)
        forward = partial(module, *heads, **arguments)
        scope = self._scope("delayed", fp8_dpa=fp8_dpa) if fp8_dpa else contextlib.nullcontext
        if backward:
            return training_step(forward, heads, scope)

        def step() -> Tensor:
            with torch.no_grad(), scope():
                return forward()

        return step
