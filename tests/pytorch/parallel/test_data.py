"""FSDP2, DDP and distributed checkpoints, against one process."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support.common import RECIPES, assert_identical, error, scaling_of
from support.ranks import DEVICE, on_ranks
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import ottava
import ottava.pytorch as te


def network(chosen=None, quantized=False, widths=(32, 64, 2), **options):
    """On three ranks the first weight's shards are uneven, and one of the second's is empty."""
    torch.manual_seed(0)
    with te.quantized_model_init(quantized, RECIPES[chosen or "none"]()):
        layers = te.LayerNormLinear(*widths[:2], **options), te.Linear(*widths[1:], **options)
    return ottava.prepare(nn.Sequential(*layers), RECIPES[chosen or "none"]())


def sharded(model, **options):
    mesh = DeviceMesh.from_group(dist.group.WORLD, DEVICE.type)
    for module in (*model, model):
        fully_shard(module, mesh=mesh, **options)
    return model


def whole_state(model):
    """By way of the CPU, since `full_tensor` crashes on GPU tensors over gloo."""
    return {name: x.cpu().full_tensor() if hasattr(x, "full_tensor") else x for name, x in model.state_dict().items()}


def train(model, optimizer, steps, rows=slice(None), width=32, dtype=torch.float32):
    losses = []
    for step in steps:
        x = torch.randn(12, width, generator=torch.Generator().manual_seed(step)).to(DEVICE, dtype)
        optimizer.zero_grad()
        losses.append((model(x[rows]).float() - 1).square().mean())
        losses[-1].backward()
        optimizer.step()
    return torch.stack(losses).detach()


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1)


def own_batches(wrapper):
    alone, model = network(), network()
    wrapped = sharded(model) if wrapper == "fsdp" else nn.parallel.DistributedDataParallel(model)
    want = train(alone, sgd(alone), range(3))
    got = train(wrapped, sgd(model), range(3), slice(dist.get_rank(), None, dist.get_world_size()))
    dist.all_reduce(got)
    assert error(got / dist.get_world_size(), want) < 1e-5
    assert max(error(x, alone.state_dict()[name]) for name, x in whole_state(model).items()) < 1e-5


@pytest.mark.parametrize("wrapper", ["fsdp", "ddp"])
def test_data_parallel_training_matches_one_process(wrapper):
    on_ranks(3, own_batches, wrapper)


def shared_scales(wrapper):
    model = network("delayed")
    wrapped = sharded(model) if wrapper == "fsdp" else nn.parallel.DistributedDataParallel(model)
    x = torch.full((4, 32), 0.0, device=DEVICE)
    x[:, : 1 + dist.get_rank()] = 1
    wrapped(x).sum().backward()
    largest = torch.nn.functional.layer_norm(torch.eye(32)[0], (32,)).max()  # rank 0's
    assert error(scaling_of(model[0]).forward.scale[0], 448 / largest) < 1e-5
    return [scale.tolist() for scale, _ in scaling_of(model[0])]


@pytest.mark.parametrize("wrapper", ["fsdp", "ddp"])
def test_ranks_share_their_delayed_scales(wrapper):
    first, second = on_ranks(2, shared_scales, wrapper)
    assert first == second and first[1][0] != 1


def quantized_gather(chosen, widths, dtype, reshard):
    """All ranks get the same batch, so that only the weights' way differs from one process."""
    policy = MixedPrecisionPolicy(dtype, torch.float32)
    model = sharded(network(chosen, True, widths), mp_policy=policy, reshard_after_forward=reshard)
    plain = sharded(network(chosen, False, widths), mp_policy=policy)
    model.load_state_dict(plain.state_dict())
    seen = []
    model[0].register_forward_hook(lambda layer, *_: seen.append(type(layer.weight)), prepend=True)
    got, want = (train(m, torch.optim.AdamW(m.parameters(), 0.01), range(3), width=widths[0]) for m in (model, plain))
    assert_identical(got, want)
    assert_identical(whole_state(model), whole_state(plain))
    alone = network(chosen, False, widths)
    if dtype == torch.float32:
        assert error(got, train(alone, torch.optim.AdamW(alone.parameters(), 0.01), range(3), width=widths[0])) < 1e-4
    return seen[-1].__name__


@pytest.mark.parametrize(
    ("ranks", "chosen", "widths", "dtype", "reshard", "gathered"),
    [
        (3, "current", (32, 64, 2), torch.float32, True, "Float8Tensor"),
        (2, "current", (32, 64, 2), torch.bfloat16, False, "Float8Tensor"),
        (2, "block", (128, 256, 2), torch.float32, True, "Float8BlockwiseQTensor"),
        (3, "block", (128, 256, 2), torch.float32, True, "Parameter"),
        (3, "mxfp8", (32, 64, 2), torch.float32, True, "Parameter"),
    ],
)
def test_gathering_codes_changes_no_bit(ranks, chosen, widths, dtype, reshard, gathered):
    assert set(on_ranks(ranks, quantized_gather, chosen, widths, dtype, reshard)) == {gathered}


def bytes_gathered(quantized):
    model = sharded(network("current", quantized, (64, 64, 64), bias=False, params_dtype=torch.bfloat16))
    name = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
    with mock.patch.object(dist, name, wraps=getattr(dist, name)) as gather:
        model(torch.ones(2, 64, dtype=torch.bfloat16, device=DEVICE))
    call = gather.call_args_list[-1]
    return [*call.args, *call.kwargs.values()][1].nbytes


def test_fp8_halves_the_bytes_of_a_gather():
    assert [on_ranks(2, bytes_gathered, quantized)[0] for quantized in (False, True)] == [32 * 64 * 2, 32 * 64]


def kept_until_backward(quantized):
    """The bytes that a layer's graph still holds once FSDP2 has resharded it."""
    model, kept = sharded(network("current", quantized, (256, 256, 256))), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        loss = model(torch.ones(2, 256, device=DEVICE, requires_grad=True)).sum()
    held = sum(x.untyped_storage().nbytes() for x in kept)
    loss.backward()
    return held


@pytest.mark.parametrize("quantized", [False, True])
def test_no_copy_of_a_weight_outlives_its_layer(quantized):
    assert on_ranks(2, kept_until_backward, quantized)[0] < 256 * 256 // 2


def from_meta():
    model = sharded(network("current", True, device="meta")).to_empty(device=DEVICE)
    for layer in model:
        layer.reset_parameters()
    weight = whole_state(model)["0.weight"]
    assert type(weight) is torch.Tensor and 0.02 < weight.std() < 0.026 and len(weight.unique()) > 256
    losses = train(model, sgd(model), [0] * 3)
    assert losses[-1] < losses[0]
    model[0].unshard()
    assert isinstance(model[0].weight, te.Float8Tensor)


def test_a_model_from_the_meta_device_is_initialised_in_high_precision():
    on_ranks(3, from_meta)


def resumed(chosen, quantized, wrap, folder, saving):
    model = network(chosen, quantized)
    model = sharded(model) if wrap else model
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    if saving:
        train(model, optimizer, range(2))
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)))
    if saving:
        dcp.save(state, checkpoint_id=folder)
    else:
        dcp.load(state, checkpoint_id=folder)
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    return train(model, optimizer, range(2, 4)).tolist()


@pytest.mark.parametrize(
    ("chosen", "quantized", "wrap"), [("delayed", False, True), ("current", True, True), ("mxfp8", True, False)]
)
def test_a_checkpoint_resumes_exactly_in_a_fresh_model_on_other_ranks(tmp_path, chosen, quantized, wrap):
    unbroken = on_ranks(2, resumed, chosen, quantized, wrap, tmp_path, True)[0]
    assert on_ranks(2, resumed, chosen, quantized, wrap, tmp_path, False)[0] == unbroken
    assert on_ranks(3, resumed, chosen, quantized, wrap, tmp_path, False)[0] == pytest.approx(unbroken, rel=1e-5)


def replicas(chosen):
    model = network(chosen, True)
    losses = train(nn.parallel.DistributedDataParallel(model), sgd(model), [0] * 4, slice(dist.get_rank(), None, 2))
    assert losses[-1] < losses[0]
    return model[0].weight.tolist()


@pytest.mark.parametrize("chosen", ["current", "mxfp8", "nvfp4"])
def test_ddp_keeps_quantized_weights_alike(chosen):
    first, second = on_ranks(2, replicas, chosen)
    assert first == second
