"""Torchtitan's Llama through our converter, built and sharded as its trainer does, against one process."""

from types import SimpleNamespace
from unittest import mock

import pytest

llama3 = pytest.importorskip("torchtitan.models.llama3")

import torch  # noqa: E402
from support.common import error  # noqa: E402
from support.ranks import DEVICE, gathers_dtensors, on_ranks  # noqa: E402
from torch.distributed.fsdp import FSDPModule  # noqa: E402
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor  # noqa: E402
from torchtitan.config import CompileConfig, ParallelismConfig, TrainingConfig  # noqa: E402
from torchtitan.distributed import ParallelDims, utils  # noqa: E402
from torchtitan.distributed.activation_checkpoint import SelectiveAC  # noqa: E402
from torchtitan.models.common.attention import ScaledDotProductAttention  # noqa: E402

import ottava  # noqa: E402
from ottava.integrations.torchtitan import OttavaConverter  # noqa: E402
from ottava.pytorch.tools.conversion import ConvertedLinear  # noqa: E402

pytestmark = [pytest.mark.slow, gathers_dtensors]
FLIPS = 2e-2  # sums in another order flip a few roundings of later casts


def built(parallelism, **options):
    """One layer on the meta device, with torch's attention, since flex attention has no backward on a CPU."""
    spec = llama3.model_registry("debugmodel", converters=[OttavaConverter.Config(**options)])
    spec.model.layers = spec.model.layers[:1]
    spec.model.layers[0].attention.inner_attention = ScaledDotProductAttention.Config()
    spec.model.update_from_config(config=SimpleNamespace(parallelism=parallelism))
    with torch.device("meta"):
        model = spec.model.build()
    model.verify_module_protocol()
    return spec, model


def initialized(model):
    model.to_empty(device=DEVICE)
    with torch.no_grad():
        model.init_weights()
    return model


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def against_one_process(backend, recipe):
    """With FSDP2 on two replicas, which get the same batch. Its `spmd_types` backend needs a later torch for that."""
    parallelism = ParallelismConfig(tensor_parallel_degree=2, data_parallel_shard_degree=2, spmd_backend=backend)
    dims, tokens = ParallelDims.from_config(parallelism, 4), torch.randint(2048, (2, 16), device=DEVICE)
    mesh, local = dims.get_mesh("tp"), backend == "spmd_types"
    utils.set_spmd_backend("partial_dtensor")
    alone = initialized(built(ParallelismConfig(), recipe=recipe)[1])
    want = alone(tokens)
    want.square().sum().backward()

    utils.set_spmd_backend(backend)
    spec, model = built(parallelism, recipe=recipe)
    if local:
        model.parallelize(dims)
        for own, reference in zip(model.to_empty(device=DEVICE).buffers(), alone.buffers(), strict=True):
            own.copy_(reference)
    else:
        model = spec.parallelize_fn(
            model,
            parallel_dims=dims,
            training=TrainingConfig(mixed_precision_param="float32"),
            parallelism=parallelism,
            compile_config=CompileConfig(),
            ac_config=SelectiveAC.Config(),
            dump_folder="",
        )
        for module in model.modules():
            if isinstance(module, FSDPModule):
                module.set_force_sum_reduction_for_comms(True)  # gloo has no weighted sum
        initialized(model)

    def part(value, like):
        if isinstance(like, DTensor):
            return distribute_tensor(value, like.device_mesh, like.placements, src_data_rank=None)
        cut = [Shard(dim) for dim in range(value.ndim) if value.shape[dim] != like.shape[dim]] or [Replicate()]
        return distribute_tensor(value, mesh, cut, src_data_rank=None).to_local()

    pairs = list(zip(model.parameters(), alone.parameters(), strict=True))
    with torch.no_grad():
        for own, reference in pairs:
            own.copy_(part(reference, own))
    with utils.get_spmd_context(parallel_dims=dims)(), ottava.explain() as ran:
        logits = whole(model(tokens))
        logits.square().sum().backward()
    assert ran.backends("cast")
    errors = [error(logits, part(want.detach(), logits))]
    for own, reference in pairs:
        if own.ndim == 2:  # torchtitan has FSDP2 sum the replicas' gradients
            expected = part(reference.grad, own) if local else 2 * reference.grad
            errors.append(error(whole(own.grad), expected))
    assert max(errors) < FLIPS, (backend, recipe, errors)


def every_backend():
    with mock.patch("torchtitan.distributed.parallel_dims.device_type", DEVICE.type):  # with no GPU it assumes CUDA
        for backend, recipe in [("partial_dtensor", "delayed"), ("spmd_types", "rowwise")]:
            against_one_process(backend, recipe)


def test_tensor_parallelism_matches_one_process():
    on_ranks(4, every_backend)


def test_it_leaves_the_head_and_what_is_skipped():
    _, model = built(ParallelismConfig(), recipe="block", skip=("*.w2",))
    names = {name.rpartition(".")[2] for name, module in model.named_modules() if isinstance(module, ConvertedLinear)}
    assert names == {"wqkv", "wo", "w1", "w3"}
