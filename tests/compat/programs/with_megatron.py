"""Megatron-Core's GPT from its Transformer Engine layer spec, with its own DDP or FSDP, optimizer and checkpoints.

    ottava run with_megatron.py [--ranks 2] dense,delayed,bf16 moe,blockwise,fp8

A job names the model, the recipe and the parameters' format. A fourth item names one of the `FEATURES`.
"""

import argparse
import tempfile
from typing import NamedTuple

import megatron_setup as setup
import task
import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.distributed.fsdp.mcore_fsdp_adapter import FullyShardedDataParallel
from megatron.core.num_microbatches_calculator import init_num_microbatches_calculator
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.transformer.cuda_graphs import TECudaGraphHelper
from transformer_engine.pytorch import QuantizedTensor
from transformer_engine.pytorch.optimizers import FusedAdam

import ottava

TENSOR_PARALLEL = {"tensor_model_parallel_size": 2, "sequence_parallel": True}
FSDP = {
    "use_megatron_fsdp": True,
    "data_parallel_sharding_strategy": "optim_grads_params",
    "megatron_fsdp_main_grads_dtype": torch.float32,
    "gradient_reduce_div_fusion": False,  # NCCL's alone
}
FEATURES = {
    "": {},
    "graphs": {"cuda_graph_impl": "transformer_engine"},
    "offload": {"cpu_offloading": True, "cpu_offloading_num_layers": 1},
    "recompute": {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1},
    "fp32-logits": {},
    "fsdp": {},
    "fuser": {"use_transformer_engine_op_fuser": True},
    "tp": TENSOR_PARALLEL,
    "tp-overlap": TENSOR_PARALLEL | {"tp_comm_overlap": True},
}


class Job(NamedTuple):
    model: str
    recipe: str
    storage: str
    feature: str = ""


def build(job):
    fp8 = {"fp8": "hybrid", "fp8_recipe": job.recipe, "fp8_param": job.storage == "fp8", "fp8_amax_history_len": 8}
    options = {"logit_dtype": torch.float32} if job.feature == "fp32-logits" else {}
    gpt = setup.build(setup.MODELS[job.model] | setup.FUSIONS | setup.BF16 | fp8 | FEATURES[job.feature], **options)
    for layer in gpt.decoder.modules():  # the setting for this would make the output layer ask for Apex
        if hasattr(layer, "fuse_wgrad_accumulation"):
            layer.fuse_wgrad_accumulation = job.storage == "bf16"
    return gpt


def distributed(gpt, job):
    """The model in its data-parallel wrapper, and its optimizer."""
    fp8_params, fsdp = job.storage == "fp8", job.feature == "fsdp"
    sharing = {"use_distributed_optimizer": fp8_params or fsdp}
    sharding = FSDP if fsdp else {}
    ddp = DistributedDataParallelConfig(grad_reduce_in_fp32=True, fp8_param_gather=fp8_params, **sharing, **sharding)
    model = (FullyShardedDataParallel if fsdp else DistributedDataParallel)(gpt.config, ddp, gpt)
    settings = OptimizerConfig(lr=3e-3, fp8_recipe=job.recipe, **setup.BF16, **sharing)
    optimizer = get_megatron_optimizer(settings, [model])
    assert all(isinstance(part.optimizer, FusedAdam) for part in getattr(optimizer, "chained_optimizers", [optimizer]))
    return model, optimizer


def losses_of(model, step, microbatches=1):
    """This rank's loss in each microbatch."""
    replica, replicas = parallel_state.get_data_parallel_rank(), parallel_state.get_data_parallel_world_size()
    shares = (x.chunk(replicas)[replica].to(setup.DEVICE).chunk(microbatches) for x in task.batch(step))
    model.set_is_first_microbatch()
    for tokens, labels in zip(*shares):
        yield model(tokens, None, None, labels=labels).mean() / microbatches


def train(model, optimizer, step):
    """The loss of all ranks, and the norm of the gradient. Several ranks also take several microbatches."""
    model.zero_grad_buffer()
    optimizer.zero_grad()
    total, ranks = 0, dist.get_world_size()
    for loss in losses_of(model, step, microbatches=ranks):
        loss.backward()
        total += loss.detach() / ranks
    finalize_model_grads([model])
    stepped, norm, _ = optimizer.step()
    assert stepped
    dist.all_reduce(total)
    return total.item(), float(norm)


def check_logits(layer, args, result):
    """A hook of the output layer. Logits that were rounded to BF16 on the way would be off by 2e-3."""
    exact = args[0].double() @ layer.weight.double().T
    assert result[0].dtype == torch.float32 and (result[0] - exact).norm() < 1e-6 * exact.norm()


def check_resuming(gpt, job):
    with tempfile.TemporaryDirectory() as folder:
        dist_checkpointing.save(gpt.sharded_state_dict(), folder)
        resumed = build(job._replace(feature="") if job.feature == "graphs" else job)
        resumed.load_state_dict(dist_checkpointing.load(resumed.sharded_state_dict(), folder))
    # FP8 parameters are saved in BF16, which rounds them. Megatron does not save the scales of the fuser's ops.
    if job.storage != "fp8" and (job.feature, job.recipe) != ("fuser", "delayed"):
        assert next(losses_of(resumed, task.STEPS)) == next(losses_of(gpt, task.STEPS))


def run(job):
    tensor_ranks = FEATURES[job.feature].get("tensor_model_parallel_size", 1)
    setup.start(te_rng_tracker=job.feature == "graphs", tensor_model_parallel_size=tensor_ranks)
    gpt = build(job)
    if job.feature == "fp32-logits":
        gpt.output_layer.register_forward_hook(check_logits)
    if job.feature == "tp-overlap":
        from megatron.training.initialize import _initialize_tp_communicators

        _initialize_tp_communicators(gpt.config, sequence_length=32, micro_batch_size=2)
    weight = gpt.decoder.layers[0].self_attention.linear_qkv.weight
    assert isinstance(weight, QuantizedTensor) == (job.storage == "fp8")
    before = weight.detach().float()
    model, optimizer = distributed(gpt, job)
    with ottava.explain() as report:
        steps = [train(model, optimizer, step) for step in range(3)]
        if job.feature == "graphs":
            TECudaGraphHelper([model], gpt.config, 32, 4, [optimizer]).create_cudagraphs()
            assert all(layer.cuda_graphs for layer in gpt.decoder.layers)
        steps += [train(model, optimizer, step) for step in range(3, task.STEPS)]
    if job.feature != "fsdp":  # which frees the whole weights between their uses
        assert (weight.float() != before).float().mean() > 0.9
        if dist.get_world_size() == 1:
            check_resuming(gpt, job)
    if dist.get_rank() == 0:
        losses, norms = zip(*steps)
        task.finish(losses, report, norms=norms)


def main(jobs):
    init_num_microbatches_calculator(0, None, 4, 4, 1)
    for job in jobs:
        run(Job(*job.split(",")))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("jobs", nargs="+")
    options = parser.parse_args()
    setup.on_ranks(options.ranks, main, options.jobs)
