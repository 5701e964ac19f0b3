"""Megatron-Core's GPT from its Transformer Engine layer spec, with its own DDP, optimizer and checkpoints.

ottava run with_megatron.py dense,delayed,bf16 moe,blockwise,fp8    # the model, the recipe, the parameters

A fourth item names one of the `FEATURES`.
"""

import sys
import tempfile

import task
import torch

if not torch.cuda.is_available():
    import without_cuda  # noqa: F401

from megatron.core import dist_checkpointing, parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec
from megatron.core.num_microbatches_calculator import init_num_microbatches_calculator
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.tensor_parallel.random import model_parallel_cuda_manual_seed
from megatron.core.transformer.cuda_graphs import TECudaGraphHelper
from megatron.core.transformer.transformer_config import TransformerConfig
from transformer_engine.pytorch import QuantizedTensor
from transformer_engine.pytorch.optimizers import FusedAdam

import ottava

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
EXPERTS = {
    "num_moe_experts": 4,
    "moe_router_topk": 2,
    "moe_grouped_gemm": True,
    "moe_token_dispatcher_type": "alltoall",
    "moe_aux_loss_coeff": 0.01,
    "moe_permute_fusion": True,
    "moe_router_fusion": True,
}
FEATURES = {
    "graphs": {"cuda_graph_impl": "transformer_engine"},
    "offload": {"cpu_offloading": True, "cpu_offloading_num_layers": 1},
    "recompute": {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1},
}


def build(kind, recipe, storage, feature=None):
    config = TransformerConfig(
        num_layers=2,
        hidden_size=128,
        ffn_hidden_size=256,
        num_attention_heads=2,
        num_query_groups=1,
        normalization="RMSNorm",
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        bf16=True,
        params_dtype=torch.bfloat16,
        fp8="hybrid",
        fp8_recipe=recipe,
        fp8_param=storage == "fp8",
        fp8_amax_history_len=8,
        apply_rope_fusion=True,
        cross_entropy_loss_fusion=True,
        cross_entropy_fusion_impl="te",
        **(FEATURES[feature] if feature else {}),
        **(EXPERTS if kind == "moe" else {}),
    )
    spec = get_gpt_layer_with_transformer_engine_spec(config.num_moe_experts, config.moe_grouped_gemm)
    return GPTModel(config, spec, task.VOCABULARY, 32, position_embedding_type="rope").to(DEVICE, torch.bfloat16)


def loss_of(model, step):
    tokens, labels = (x.to(DEVICE) for x in task.batch(step))
    model.set_is_first_microbatch()
    return model(tokens, None, None, labels=labels).mean()


def train(model, optimizer, step):
    model.zero_grad_buffer()
    optimizer.zero_grad()
    loss = loss_of(model.module, step)
    loss.backward()
    model.finish_grad_sync()
    assert optimizer.step()[0]
    return loss.item()


def run(kind, recipe, storage, feature=None):
    torch.manual_seed(0)
    model_parallel_cuda_manual_seed(0, te_rng_tracker=feature == "graphs", force_reset_rng=True)
    gpt, fp8_params = build(kind, recipe, storage, feature), storage == "fp8"
    for layer in gpt.decoder.modules():  # the setting for this would make the output layer ask for Apex
        if hasattr(layer, "fuse_wgrad_accumulation"):
            layer.fuse_wgrad_accumulation = recipe == "delayed"
    sharing = {"use_distributed_optimizer": fp8_params}
    ddp = DistributedDataParallelConfig(grad_reduce_in_fp32=True, fp8_param_gather=fp8_params, **sharing)
    model = DistributedDataParallel(gpt.config, ddp, gpt)
    settings = OptimizerConfig(lr=3e-3, bf16=True, params_dtype=torch.bfloat16, fp8_recipe=recipe, **sharing)
    optimizer = get_megatron_optimizer(settings, [model])
    assert isinstance(optimizer.chained_optimizers[0].optimizer, FusedAdam)
    weight = gpt.decoder.layers[0].self_attention.linear_qkv.weight
    assert isinstance(weight, QuantizedTensor) == fp8_params
    before = weight.detach().float()
    with ottava.explain() as report:
        losses = [train(model, optimizer, step) for step in range(3)]
        if feature == "graphs":
            TECudaGraphHelper([model], gpt.config, 32, 4, [optimizer]).create_cudagraphs()
            assert all(layer.cuda_graphs for layer in gpt.decoder.layers)
        losses += [train(model, optimizer, step) for step in range(3, task.STEPS)]
    assert (weight.float() != before).float().mean() > 0.9

    with tempfile.TemporaryDirectory() as folder:
        dist_checkpointing.save(gpt.sharded_state_dict(), folder)
        resumed = build(kind, recipe, storage)
        resumed.load_state_dict(dist_checkpointing.load(resumed.sharded_state_dict(), folder))
    if not fp8_params:  # those are stored in BF16, which rounds them
        assert loss_of(resumed, task.STEPS).item() == loss_of(gpt, task.STEPS).item()
    task.finish(losses, report)


if __name__ == "__main__":
    backend = "nccl" if DEVICE == "cuda" else "gloo"
    torch.distributed.init_process_group(backend, store=torch.distributed.HashStore(), rank=0, world_size=1)
    parallel_state.initialize_model_parallel()
    init_num_microbatches_calculator(0, None, 4, 4, 1)
    if DEVICE == "cuda":  # as Megatron-LM does before it captures graphs
        torch.cuda.set_stream(torch.cuda.Stream())
    for job in sys.argv[1:]:
        run(*job.split(","))
    torch.distributed.destroy_process_group()
