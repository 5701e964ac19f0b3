"""Times a training step of Megatron-Core's GPT on the stand-in, beside the same model made of Ottava's own layers.

    ottava run megatron_step.py [dense] [moe] [--recipe tensorwise] [--kernels] [--explain]

It needs Megatron-Core 0.21. Megatron has its usual fusions, its DDP with FP32 gradients, and its optimizer, which
clips them. Its second row adds `use_transformer_engine_op_fuser`. Ottava's layers keep BF16 gradients and do not clip,
so the passes are also timed without the optimizer. The output layer is BF16 in all. `--tiny` is a dry run for a CPU.
"""

import argparse
import functools
import gc
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import breakdown
import torch
import turns
from torch import nn

CUDA = torch.cuda.is_available()
if not CUDA:
    sys.path.append(str(Path(__file__).parents[1] / "tests/compat/programs"))
    import without_cuda  # noqa: F401

# ruff: noqa: E402
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.tensor_parallel.random import model_parallel_cuda_manual_seed
from megatron.core.transformer.transformer_config import TransformerConfig

import ottava
import ottava.pytorch as te
from ottava.common import recipe

DEVICE, BF16 = "cuda" if CUDA else "cpu", torch.bfloat16
LEARNING_RATE = 0.0  # so that every step sees the same routing
WARM_UP = 12  # steps, by which tapes are recorded
RECIPES = {  # by Megatron's names
    "tensorwise": recipe.Float8CurrentScaling,
    "delayed": recipe.DelayedScaling,
    "blockwise": recipe.Float8BlockScaling,
    "bf16": None,
}


class Shape(NamedTuple):
    layers: int
    hidden: int
    ffn: int
    heads: int
    key_heads: int
    experts: int | None = None
    topk: int = 2
    vocabulary: int = 16384
    sequence: int = 4096
    batch: int = 2


# Layers of Llama 3 8B and of OLMoE. Three of either model fit in 80 GB.
SHAPES = {"dense": Shape(4, 4096, 14336, 32, 8), "moe": Shape(2, 2048, 1024, 16, 16, experts=64, topk=8)}
TINY = {"dense": Shape(2, 128, 256, 2, 1, None, 2, 128, 64), "moe": Shape(2, 128, 128, 2, 1, 4, 2, 128, 64)}


class Trainer(NamedTuple):
    passes: Callable[[], torch.Tensor]  # forward and backward. Returns the loss
    update: Callable[[], object]

    def step(self):
        self.passes()
        self.update()


def megatron_config(shape, recipe_name, fuser):
    precision = {} if recipe_name == "bf16" else {"fp8_recipe": recipe_name, "fp8_amax_history_len": 1024}
    if precision:
        precision["fp8"] = "e4m3" if recipe_name == "blockwise" else "hybrid"
    experts = {
        "num_moe_experts": shape.experts,
        "moe_router_topk": shape.topk,
        "moe_router_dtype": "fp32",
        "moe_aux_loss_coeff": 0.01,
        "moe_token_dispatcher_type": "alltoall",
        "moe_grouped_gemm": True,
        "moe_permute_fusion": True,
        "moe_router_fusion": True,
    }
    return TransformerConfig(
        num_layers=shape.layers,
        hidden_size=shape.hidden,
        ffn_hidden_size=shape.ffn,
        num_attention_heads=shape.heads,
        num_query_groups=shape.key_heads,
        normalization="RMSNorm",
        gated_linear_unit=True,
        activation_func=nn.functional.silu,
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        bf16=True,
        params_dtype=BF16,
        apply_rope_fusion=True,
        bias_activation_fusion=True,
        bias_dropout_fusion=True,
        cross_entropy_loss_fusion=True,
        cross_entropy_fusion_impl="te",
        use_transformer_engine_op_fuser=fuser,
        **precision,
        **(experts if shape.experts else {}),
    )


def megatron(shape, recipe_name, tokens, fuser=False):
    config = megatron_config(shape, recipe_name, fuser)
    spec = get_gpt_layer_with_transformer_engine_spec(shape.experts, True, use_te_op_fuser=fuser)
    gpt = GPTModel(config, spec, shape.vocabulary, shape.sequence, position_embedding_type="rope").to(DEVICE, BF16)
    for layer in gpt.decoder.modules():  # `gradient_accumulation_fusion`, but for the output layer, which needs Apex
        if hasattr(layer, "fuse_wgrad_accumulation"):
            layer.fuse_wgrad_accumulation = True
    model = DistributedDataParallel(config, DistributedDataParallelConfig(grad_reduce_in_fp32=True), gpt)
    optimizer = get_megatron_optimizer(OptimizerConfig(lr=LEARNING_RATE, bf16=True, params_dtype=BF16), [model])
    inputs, labels = tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()

    def passes():
        model.zero_grad_buffer()
        optimizer.zero_grad()
        gpt.set_is_first_microbatch()
        loss = model(inputs, None, None, labels=labels).mean()
        loss.backward()
        finalize_model_grads([model])
        return loss.detach()

    return Trainer(passes, optimizer.step)


class Block(nn.Module):
    """A layer of the same shape as Megatron's. It also returns its experts' load-balancing loss, or 0."""

    def __init__(self, shape):
        super().__init__()
        shared = {"bias": False, "params_dtype": BF16}
        attention = {"num_gqa_groups": shape.key_heads, "attention_dropout": 0.0, "fuse_qkv_params": True}
        attention |= {"normalization": "RMSNorm", **shared}
        self.moe = None
        if shape.experts:
            self.layer = te.MultiheadAttention(shape.hidden, shape.heads, input_layernorm=True, **attention)
            self.norm = te.RMSNorm(shape.hidden, dtype=BF16)
            self.moe = te.MoE(shape.hidden, shape.ffn, shape.experts, shape.topk, **shared)
        else:
            mlp = {"hidden_dropout": 0.0, "activation": "swiglu"}
            self.layer = te.TransformerLayer(shape.hidden, shape.ffn, shape.heads, **mlp, **attention)

    def forward(self, x, angles):
        if self.moe is None:
            return self.layer(x, rotary_pos_emb=angles), 0
        x = x + self.layer(x, rotary_pos_emb=angles)
        mixed, imbalance = self.moe(self.norm(x))
        return x + mixed, imbalance


def own_layers(shape, recipe_name, tokens):
    embedding = nn.Embedding(shape.vocabulary, shape.hidden, device=DEVICE, dtype=BF16)
    blocks = nn.ModuleList(Block(shape) for _ in range(shape.layers))
    norm = te.RMSNorm(shape.hidden, dtype=BF16)
    head = nn.Linear(shape.hidden, shape.vocabulary, bias=False, device=DEVICE, dtype=BF16)
    parameters = nn.ModuleList([embedding, blocks, norm, head]).parameters()
    optimizer = te.optimizers.FusedAdam(parameters, lr=LEARNING_RATE, master_weights=True)
    angles = te.RotaryPositionEmbedding(shape.hidden // shape.heads).to(DEVICE)(shape.sequence)
    inputs, labels = tokens.T[:-1].contiguous(), tokens.T[1:].contiguous()
    chosen = RECIPES[recipe_name] and RECIPES[recipe_name]()

    def passes():
        optimizer.zero_grad()
        x, imbalances = embedding(inputs), 0
        with te.autocast(chosen is not None, recipe=chosen):
            for block in blocks:
                x, imbalance = block(x, angles)
                imbalances = imbalances + imbalance
        loss = te.parallel_cross_entropy(head(norm(x)), labels).mean()
        (loss + imbalances).backward()
        return loss.detach()

    return Trainer(passes, optimizer.step)


ROWS = {
    "Megatron-Core": megatron,
    "Megatron-Core, op fuser": functools.partial(megatron, fuser=True),
    "Ottava's layers": own_layers,
}


def milliseconds(function, repeats=3):
    """The time of one call, among several, so that the host can run ahead as it does in training."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        function()
    torch.cuda.synchronize()
    return 1e3 * (time.perf_counter() - start) / repeats


def compare(name, shape, options):
    tokens = torch.randint(shape.vocabulary, (shape.batch, shape.sequence + 1), device=DEVICE)
    trainers = {row: build(shape, options.recipe, tokens) for row, build in ROWS.items()}
    for trainer in trainers.values():
        for _ in range(WARM_UP):
            trainer.step()
    timers = [functools.partial(milliseconds, part) for each in trainers.values() for part in (each.step, each.passes)]
    times = turns.medians(timers, options.rounds)
    for (row, trainer), step, passes in zip(trainers.items(), times[::2], times[1::2]):
        label = f"{name}, {options.recipe}, {row}"
        print(f"{label}: {step:.1f} ms a step, {passes:.1f} ms its passes, loss {trainer.passes():.3f}", flush=True)
        if options.kernels:
            breakdown.report(label, trainer.step)
        if options.explain:
            with ottava.explain() as report:
                trainer.step()
            print(report)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", choices=list(SHAPES), help="by default both")
    parser.add_argument("--recipe", default="tensorwise", choices=list(RECIPES))
    parser.add_argument("--rounds", type=int, default=7, help="of timing")
    parser.add_argument("--kernels", action="store_true", help="list where each row's time goes, on a GPU")
    parser.add_argument("--explain", action="store_true", help="list the backends of each row")
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_args()
    if not CUDA and (options.kernels or not options.tiny):
        parser.error("there is no GPU; pass --tiny, without --kernels")

    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("nccl" if CUDA else "gloo", store=store, rank=0, world_size=1)
    parallel_state.initialize_model_parallel()
    torch.manual_seed(0)
    model_parallel_cuda_manual_seed(0)
    for name in options.models or SHAPES:
        compare(name, (TINY if options.tiny else SHAPES)[name], options)
        gc.collect()  # Megatron's hooks hold the models in cycles
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
