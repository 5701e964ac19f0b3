"""What Megatron-Core computes through Ottava, against what it computes in plain PyTorch. Both are in FP32.

ottava run against_megatron.py RANKS CHECK ...
"""

import functools
import re
import sys

import megatron_setup as setup
import task
import torch
import torch.distributed as dist
from megatron.core.extensions.transformer_engine import TEDotProductAttention
from megatron.core.models.gpt import gpt_layer_specs as specs
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.transformer_config import TransformerConfig
from support.common import error

LOCAL_NAMES = {
    r"self_attention\.linear_qkv\.layer_norm_": "input_layernorm.",
    r"mlp\.linear_fc1\.layer_norm_": "pre_mlp_layernorm.",
    r"(linear_fc\d)\.weight(\d)": r"local_experts.\2.\1.weight",
}
FUSED = {"use_transformer_engine_op_fuser": True, "fused_single_qkv_rope": True}
CAUSAL = AttnMaskType.causal


def local_name(name):
    for pattern, replacement in LOCAL_NAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


def inputs():
    """The tokens, their positions and the mask, and then the labels."""
    tokens, labels = (x.to(setup.DEVICE) for x in task.batch(0))
    return (tokens, None, torch.ones(1, 1, 32, 32, dtype=torch.bool, device=setup.DEVICE).triu(1)), labels


def local_twin(gpt, settings):
    """The same model and weights, from Megatron's own layers."""
    spec = specs.get_gpt_layer_local_spec(gpt.config.num_moe_experts, False, normalization="RMSNorm")
    twin = setup.build(settings, spec)
    weights = {local_name(name): weight for name, weight in gpt.named_parameters()}
    assert weights.keys() == dict(twin.named_parameters()).keys()
    twin.load_state_dict(weights, strict=False)
    return twin


def gradients(model, **settings):
    """Several ranks are tensor-parallel. Ottava's side then has sequence parallelism and overlap too."""
    parallel, several = {"tensor_model_parallel_size": dist.get_world_size()}, dist.get_world_size() > 1
    setup.start(**parallel)
    settings |= setup.FUSIONS | {"sequence_parallel": several, "tp_comm_overlap": several}
    gpt = setup.build(setup.MODELS[model] | parallel | settings)
    twin, (arguments, labels) = local_twin(gpt, setup.MODELS[model] | parallel), inputs()
    got, want = (each(*arguments, labels=labels) for each in (gpt, twin))
    (got.mean() + want.mean()).backward()
    assert error(got, want) < 1e-5
    for name, weight in gpt.named_parameters():
        if getattr(weight, "sequence_parallel", False):
            dist.all_reduce(weight.grad)
        assert error(weight.grad, twin.get_parameter(local_name(name)).grad) < 1e-5, name


def inference():
    """These layers call `rmsnorm_fwd`, and on several ranks the two collectives."""
    ranks = dist.get_world_size()
    setup.start(tensor_model_parallel_size=ranks)
    parallel = setup.DENSE | {"tensor_model_parallel_size": ranks}
    settings = parallel | {"transformer_impl": "inference_optimized", "sequence_parallel": ranks > 1}
    gpt = setup.build(settings, specs.get_gpt_layer_with_inference_spec()).eval()
    twin, (arguments, _) = local_twin(gpt, parallel).eval(), inputs()
    with torch.no_grad():
        assert error(gpt(*arguments), twin(*arguments)) < 1e-5


def contiguous():
    """`GPTModel` refuses this layout, which is for hybrid models, so attention runs alone."""
    ranks, rank = dist.get_world_size(), dist.get_rank()
    setup.start(context_parallel_size=ranks)
    config = TransformerConfig(**setup.DENSE, context_parallel_size=ranks, attention_cp_layout="contiguous")
    ours = TEDotProductAttention(config, 1, CAUSAL, "self", cp_comm_type="all_gather")
    theirs = DotProductAttention(TransformerConfig(**setup.DENSE), 1, CAUSAL, "self")
    whole = [torch.randn(18, 2, heads, 32, device=setup.DEVICE, requires_grad=True) for heads in (4, 2, 2)]
    own = [x.detach().chunk(ranks)[rank].requires_grad_() for x in whole]
    (_, _, mask), _ = inputs()
    got, want = ours(*own, None, CAUSAL), theirs(*whole, mask[..., :18, :18], CAUSAL)
    (got.square().sum() + want.square().sum()).backward()
    for part, full in zip((got, *(x.grad for x in own)), (want, *(x.grad for x in whole))):
        assert error(part, full.chunk(ranks)[rank]) < 1e-5


CHECKS = {
    "dense": functools.partial(gradients, "dense"),
    "moe": functools.partial(gradients, "moe"),
    "fused-dense": functools.partial(gradients, "dense", **FUSED),
    "fused-moe": functools.partial(gradients, "moe", **FUSED),
    "inference": inference,
    "contiguous": contiguous,
}


def main(names):
    for name in names:
        CHECKS[name]()
        if dist.get_rank() == 0:
            print("agrees:", name, flush=True)


if __name__ == "__main__":
    setup.on_ranks(int(sys.argv[1]), main, sys.argv[2:])
