"""A small GPT for Megatron-Core, and ranks to run it on. Import this before anything of Megatron's."""

import contextlib
import os
import sys
import tempfile
from pathlib import Path

import task
import torch
import torch.distributed as dist

if not torch.cuda.is_available():
    import without_cuda  # noqa: F401

from megatron.core import parallel_state
from megatron.core.distributed import param_and_grad_buffer
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_with_transformer_engine_spec
from megatron.core.tensor_parallel.random import model_parallel_cuda_manual_seed
from megatron.core.transformer.transformer_config import TransformerConfig

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DENSE = {
    "num_layers": 2,
    "hidden_size": 128,
    "ffn_hidden_size": 256,
    "num_attention_heads": 4,
    "num_query_groups": 2,
    "normalization": "RMSNorm",
    "gated_linear_unit": True,
    "activation_func": torch.nn.functional.silu,
    "add_bias_linear": False,
    "hidden_dropout": 0.0,
    "attention_dropout": 0.0,
}
MODELS = {
    "dense": DENSE,
    "moe": DENSE
    | {"num_moe_experts": 4, "moe_router_topk": 2, "moe_token_dispatcher_type": "alltoall", "moe_aux_loss_coeff": 0.01},
}
# The settings that hand work to Transformer Engine, beside the layer spec.
FUSIONS = {
    "apply_rope_fusion": True,
    "cross_entropy_loss_fusion": True,
    "cross_entropy_fusion_impl": "te",
    "moe_grouped_gemm": True,
    "moe_permute_fusion": True,
    "moe_router_fusion": True,
}
BF16 = {"bf16": True, "params_dtype": torch.bfloat16}


def build(settings, spec=None, **options):
    """`settings` are the `TransformerConfig`'s, and `options` the `GPTModel`'s."""
    config = TransformerConfig(**settings)
    fuser = settings.get("use_transformer_engine_op_fuser", False)
    spec = spec or get_gpt_layer_with_transformer_engine_spec(config.num_moe_experts, True, use_te_op_fuser=fuser)
    gpt = GPTModel(config, spec, task.VOCABULARY, 32, position_embedding_type="rope", **options)
    return gpt.to(DEVICE, config.params_dtype)


def start(te_rng_tracker=False, **sizes):
    """Make Megatron's process groups anew, with these parallel `sizes`, and seed its random streams."""
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(**sizes)
    torch.manual_seed(0)
    model_parallel_cuda_manual_seed(0, te_rng_tracker=te_rng_tracker, force_reset_rng=True)


def on_ranks(count, function, *args):
    """Run `function(*args)` on each rank. Ranks that share a GPU use gloo, since NCCL would refuse."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    with tempfile.TemporaryDirectory() as folder:
        arguments = count, Path(folder, "store").as_uri(), function, args
        if count == 1:
            _serve(0, *arguments)
        else:
            torch.multiprocessing.spawn(_serve, arguments, count)


def _serve(rank, count, store, function, args):
    own_gpu = torch.cuda.device_count() >= count
    if DEVICE == "cuda":
        torch.cuda.set_device(rank * own_gpu)
        torch.cuda.set_stream(torch.cuda.Stream())  # as Megatron-LM does before it captures graphs
    elif count > 1:
        torch.set_num_threads(1)
    if DEVICE == "cuda" and not own_gpu:  # gloo cannot coalesce the collectives of a GPU
        param_and_grad_buffer._coalescing_manager = lambda *args, **options: contextlib.nullcontext()
    dist.init_process_group("nccl" if own_gpu else "gloo", store, rank=rank, world_size=count)
    function(*args)
    dist.destroy_process_group()
