"""Parameters of which each rank has a part: how they are drawn, saved and wrapped."""

import copy
import functools
import io
import itertools
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support.common import RECIPES, assert_identical, error, step
from support.ranks import DEVICE, on_ranks
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.distributed._composable import replicate
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.nn.parallel import DistributedDataParallel

import ottava
import ottava.pytorch as te
from ottava.common import recipe
from ottava.pytorch.parallel import rng
from ottava.pytorch.parallel.collectives import ranks_of
from ottava.pytorch.tools.planners import LoadPlanner, SavePlanner


class Network(nn.Module):
    """Every kind of part. Its result is the same on any number of ranks."""

    def __init__(self, group):
        super().__init__()
        ranks = {"tp_group": group}
        block = functools.partial(
            te.TransformerLayer, 32, 64, 8, hidden_dropout=0, attention_dropout=0, set_parallel_mode=True, **ranks
        )
        self.blocks = nn.Sequential(
            block(activation="swiglu", softmax_type="learnable"),
            block(num_gqa_groups=4, fuse_qkv_params=True),
            block(num_gqa_groups=4, fuse_qkv_params=True, qkv_weight_interleaved=False),
            te.Linear(32, 32, parallel_mode="column", **ranks),
            te.Linear(32, 32, parallel_mode="row", **ranks),
            te.Linear(32, 32, **ranks),
            block(num_gqa_groups=2, fuse_qkv_params=True, qkv_weight_interleaved=False),
            te.ops.Linear(32, 32, tensor_parallel_mode=group and "column", tensor_parallel_group=group),
            te.ops.Linear(32, 32, tensor_parallel_mode=group and "row", tensor_parallel_group=group),
        )
        self.moe = te.MoE(32, 32, 4, 2, bias=True, shared_ffn_hidden_size=32, ep_group=group)

    def forward(self, x):
        return self.moe(self.blocks(x))[0]


def grouped(group):
    kinds = [(mode, single) for mode in ("column", "row") for single in (False, True)]
    options = lambda single: {"single_grouped_weight": single, "single_grouped_bias": single, "tp_group": group}
    return nn.ModuleList(te.GroupedLinear(2, 8, 8, parallel_mode=mode, **options(single)) for mode, single in kinds)


def randomized(model):
    """Parts differ between ranks, and replicas do not."""
    for layer in model.modules():
        for name in getattr(layer, "_initializers", ()):
            nn.init.normal_(getattr(layer, name), std=0.2).data.mul_(1 + dist.get_rank() * (name in layer._cuts()))
    return model


def gathered(x):
    dist.all_gather(parts := [torch.empty_like(x) for _ in range(dist.get_world_size())], x.detach().contiguous())
    return parts


def save(model, folder):
    dcp.save(model.state_dict(), checkpoint_id=folder, planner=SavePlanner(model))


def load(model, folder):
    dcp.load(state := model.state_dict(), checkpoint_id=folder, planner=LoadPlanner(model))
    model.load_state_dict(state)
    return model


def check_first_values(world):
    for build in (Network, grouped):
        for (name, part), whole in zip(build(world).named_parameters(), build(None).parameters()):
            alike = torch.equal(*gathered(part))
            assert alike == (part.shape == whole.shape or not part.any()), name


def check_init_methods(world):
    column = functools.partial(te.Linear, 8, 8, parallel_mode="column")
    stored = iter([1.0, 2.0])
    handed = [column(tp_group=world, init_method=lambda w: w.fill_(next(stored))) for _ in range(2)]
    assert [layer.weight.unique().item() for layer in handed] == [1, 2]
    on_host = column(tp_group=world, init_method=lambda w: torch.randn(w.shape, device="cpu"))
    assert not torch.equal(*gathered(on_host.weight))
    with FakeTensorMode():
        assert column(tp_group=world).weight.shape == (4, 8)


def check_late_group(group):
    """The parts are those of a layer that had its group from the start, and what was written stays."""

    def built(**ranks):
        torch.manual_seed(0)
        return te.Linear(128, 64, parallel_mode="column", **ranks)

    stored = iter([torch.randn(32, 128)])
    fresh, padded, handed = built(tp_size=2), built(tp_size=2), built(tp_size=2, init_method=lambda _: next(stored))
    padded.weight.data[-8:] = 0
    want = [built(tp_group=group).weight, padded.weight.clone(), handed.weight.clone()]
    for layer, weight in zip((fresh, padded, handed), want):
        layer.set_tensor_parallel_group(group)
        assert torch.equal(layer.weight, weight)
    return padded


def check_hidden_dropout(world):
    def dropped(shape, **options):
        options = {"hidden_dropout": 0, "parallel_attention_mlp": True, "set_parallel_mode": True} | options
        layer, x = te.TransformerLayer(32, 64, 4, tp_group=world, **options), torch.randn(*shape, 32, device=DEVICE)
        return gathered((layer(x) == x).float())

    first, second = dropped((32, 4), hidden_dropout=0.25, sequence_parallel=True)
    assert abs(first.mean() - 1 / 4) < 0.03 and abs((first * second).mean() - 1 / 16) < 0.02
    assert torch.equal(*dropped((32, 4), hidden_dropout=0.25))
    paths = {"drop_path_rate": 0.5, "sequence_parallel": True}
    assert torch.equal(*dropped((4, 32), **paths))
    assert not torch.equal(*dropped((32, 4), attn_input_format="bshd", **paths))
    x = torch.ones(64, device=DEVICE, requires_grad=True)
    y = torch.compile(rng.dropout, backend="aot_eager", fullgraph=True)(x, 0.5, ranks_of("world", world))
    assert y.unique().tolist() == [0, 2] and torch.equal(*torch.autograd.grad(y.sum(), x), y)


def check_attention_dropout(world):
    q = torch.randn(16, 2, 2, 16, device=DEVICE)
    assert error(*gathered(te.DotProductAttention(4, 16, attention_dropout=0.5, tp_group=world)(q, q, q))) > 0.3
    assert torch.equal(*gathered(q))


def check_whole_tensors(world, folder):
    x, model = torch.randn(8, 2, 32, device=DEVICE), randomized(Network(world))
    save(model, folder / "parts")
    assert_identical(load(Network(world), folder / "parts").state_dict(), model.state_dict())
    whole = Network(None)
    dcp.load(whole.state_dict(), checkpoint_id=folder / "parts")
    assert error(whole(x), model(x)) < 1e-4
    dcp.save(whole.state_dict(), checkpoint_id=folder / "whole")
    assert_identical(load(Network(world), folder / "whole").state_dict(), model.state_dict())
    save(model := randomized(grouped(world)), folder / "grouped")
    for (name, part), full in zip(model.named_parameters(), load(grouped(None), folder / "grouped").parameters()):
        dims = [dim for dim in range(part.ndim) if part.shape[dim] != full.shape[dim]]
        assert torch.equal(full, torch.cat(gathered(part), *dims) if dims else part), name


def mlp(group, **options):
    return te.LayerNormMLP(32, 64, activation="swiglu", set_parallel_mode=True, tp_group=group, **options)


def check_codes(world, folder):
    for name in ("current", "mxfp8"):
        with te.quantized_model_init(recipe=RECIPES[name]()):
            old, new, whole = mlp(world), mlp(world), mlp(None)
        save(old, folder / name)
        x = torch.randn(32, 32, device=DEVICE)
        assert_identical(step(load(new, folder / name), x, name), step(old, x, name))
        want = load(mlp(None), folder / name).fc1_weight.detach()
        assert torch.equal(load(whole, folder / name).fc1_weight.float(), whole.fc1_weight.clone().quantize_(want))
        with pytest.raises(dcp.CheckpointException, match="SavePlanner"):
            dcp.save({"weight": old.state_dict()["fc1_weight"].clone()}, checkpoint_id=folder / "refused")


def check_scales(world, folder):
    chosen = recipe.DelayedScaling(amax_history_len=4, reduce_amax=False)
    build = lambda group: ottava.prepare(nn.ModuleList([mlp(group), te.MoE(32, 32, 4, 2, ep_group=group)]), chosen)
    old = build(world)
    for key, tensor in old.state_dict().items():
        if key.endswith(("_fwd", "_bwd")):
            tensor.fill_(1 + dist.get_rank())
    save(old, folder)
    assert_identical(load(build(world), folder).state_dict(), old.state_dict())
    whole = load(build(None), folder).state_dict()
    assert (whole["0.scale_fwd"] == 1).all() and (whole["0.amax_history_fwd"] == 2).all()
    assert torch.equal(whole["1.experts.0.scale_bwd"], torch.cat(gathered(old[1].experts[0].scale_bwd)))


def check_refusals(world, folder):
    layer = te.Linear(8, 8, parallel_mode="column", tp_group=world)
    state, file = layer.state_dict(), io.BytesIO()
    weight = state["weight"]
    copies = weight.to("cpu", copy=True), weight.bfloat16(), weight.half().float(), weight.type(torch.float64)
    assert weight.type() == layer.weight.type()
    for refused in (state, copy.deepcopy(state), *({"weight": x} for x in copies)):
        with pytest.raises(dcp.CheckpointException, match="SavePlanner"):
            dcp.save(refused, checkpoint_id=folder)
    with pytest.raises(dcp.CheckpointException, match="SavePlanner"):
        dcp.async_save(state, checkpoint_id=folder).result()
    dcp.async_save(state, checkpoint_id=folder / "async", planner=SavePlanner(layer)).result()
    assert torch.equal(load(te.Linear(8, 8), folder / "async").weight, torch.cat(gathered(layer.weight)))
    (optimizer := torch.optim.Adam(layer.parameters())).state[layer.weight]["exp_avg"] = torch.zeros(4, 8)
    with pytest.raises(dcp.CheckpointException, match="get_state_dict"):
        dcp.save(optimizer.state_dict(), checkpoint_id=folder, planner=SavePlanner(layer))
    torch.save(state, file)
    for loaded in (torch.load(io.BytesIO(file.getvalue())), safetensors.torch.load(safetensors.torch.save(state))):
        assert type(loaded["weight"]) is torch.Tensor and torch.equal(loaded["weight"].cpu(), layer.weight.cpu())
    mesh = DeviceMesh.from_group(world, DEVICE.type)
    dcp.save({key: DTensor.from_local(x, mesh, [Shard(0)]) for key, x in state.items()}, checkpoint_id=folder)
    assert torch.equal(load(te.Linear(8, 8), folder).weight, torch.cat(gathered(layer.weight)))
    layer.load_state_dict(state, assign=True)
    assert type(layer.weight) is nn.Parameter


def check_parts_wrapped_by_hand(world, folder):
    """Those of a gated weight are stored rank by rank."""
    layer, mesh = mlp(world, bias=False), DeviceMesh.from_group(world, DEVICE.type)
    want, places = copy.deepcopy(layer.state_dict()), {"fc1_weight": Shard(0), "fc2_weight": Shard(1)}
    state = {key: DTensor.from_local(x, mesh, [places.get(key, Replicate())]) for key, x in layer.state_dict().items()}
    dcp.save(state, checkpoint_id=folder)
    with pytest.raises(dcp.CheckpointException, match="order of its rows is unknown"):
        load(layer, folder)
    with pytest.raises(dcp.CheckpointException, match="not both"):
        dcp.save(state, checkpoint_id=folder / "both", planner=SavePlanner(layer))
    assert_identical(layer.state_dict(), want)
    layer.fc1_weight.data.zero_()
    dcp.load(state, checkpoint_id=folder)
    assert_identical(layer.state_dict(), want)


def check_optimizer_state(world, folder):
    def pair():
        model = nn.Sequential(te.Linear(8, 8, parallel_mode="column", tp_group=world), te.LayerNorm(8))
        return model, torch.optim.Adam(model.parameters())

    model, optimizer = pair()
    model[0].weight.grad = torch.full_like(model[0].weight, 1 + dist.get_rank())
    optimizer.step()
    want = (moment := optimizer.state[model[0].weight]["exp_avg"]).clone()
    for flat in (False, True):
        weights, moments = get_state_dict(model, optimizer, options=StateDictOptions(flatten_optimizer_state_dict=flat))
        for state in (moments, {"state": moments}, {"state": {"model": weights, "optim": moments}}):
            dcp.save(state, checkpoint_id=folder, planner=SavePlanner(model))
            moment.zero_()
            dcp.load(state, checkpoint_id=folder, planner=LoadPlanner(model))
            assert torch.equal(moment, want)
        with pytest.raises(dcp.CheckpointException, match="SavePlanner"):
            dcp.save(moments, checkpoint_id=folder)
    unmarked = {"state": {"0.weight": {"exp_avg": moment}}}
    for state, other in itertools.product((moments, unmarked), (model[0], nn.Sequential(model))):
        with pytest.raises(dcp.CheckpointException, match="the same model"):
            dcp.save(state, checkpoint_id=folder, planner=SavePlanner(other))
    twin, resumed = pair()
    for loader in (optimizer, resumed):
        loader.load_state_dict(optimizer.state_dict())
    resumed.step()
    assert type(optimizer.state[model[0].weight]["exp_avg"]) is torch.Tensor
    assert type(resumed.state[twin[0].weight]["exp_avg"]) is torch.Tensor


def check_scaled_moments(world, folder):
    """FusedAdam saves FP16 moments as new, unscaled tensors. Those are one rank's part too."""

    def pair():
        layer = te.Linear(8, 8, parallel_mode="column", tp_group=world)
        halves = {"exp_avg_dtype": torch.float16, "exp_avg_sq_dtype": torch.float16}
        return layer, te.optimizers.FusedAdam(layer.parameters(), **halves)

    layer, optimizer = pair()
    for parameter in layer.parameters():
        parameter.grad = torch.full_like(parameter, 1 + dist.get_rank())
    optimizer.step()
    assert optimizer.state[layer.weight]["exp_avg"].dtype == torch.float16
    moments = get_state_dict(layer, optimizer)[1]
    for refused in (optimizer.state_dict(), moments):
        with pytest.raises(dcp.CheckpointException, match="SavePlanner"):
            dcp.save(refused, checkpoint_id=folder)
    dcp.save(moments, checkpoint_id=folder, planner=SavePlanner(layer))
    twin, resumed = pair()
    dcp.load(loaded := get_state_dict(twin, resumed)[1], checkpoint_id=folder, planner=LoadPlanner(twin))
    for name in ("exp_avg", "exp_avg_sq"):
        assert torch.equal(loaded["state"]["weight"][name], optimizer.get_unscaled_state(layer.weight, name))


def check_wrappers(world):
    layer = mlp(world)
    before = copy.deepcopy(layer.state_dict())
    with pytest.raises(ValueError, match="DistributedDataParallel spans ranks"):
        replicate(nn.Sequential(layer))(torch.randn(4, 32, device=DEVICE))
    assert_identical(layer.state_dict(), before)
    for layer in (te.MoE(16, 16, 4, 2, ep_group=world), mlp(world), mlp(None, tp_size=2)):
        before = copy.deepcopy(layer.state_dict())
        with pytest.raises(ValueError, match="DistributedDataParallel spans ranks"):
            DistributedDataParallel(nn.Sequential(layer))
        assert_identical(layer.state_dict(), before)
        with pytest.raises(ValueError, match="fully_shard spans ranks"):
            fully_shard(nn.Sequential(layer), mesh=DeviceMesh.from_group(world, DEVICE.type))
    layer = te.MoE(16, 16, 4, 2, ep_group=world)
    experts = [name for name, _ in layer.named_parameters() if name.startswith("experts")]
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(layer, experts)
    wrapped = DistributedDataParallel(layer)
    wrapped(torch.randn(8, 16, device=DEVICE) + dist.get_rank())[0].sum().backward()
    assert torch.equal(*gathered(layer.router_weight.grad))
    assert not torch.equal(*gathered(layer.experts[0].weight.grad))


def check_tags(world):
    build = functools.partial(mlp, world, sequence_parallel=True)
    assigned, alone = build(), dist.new_subgroups(1)[0]
    assigned.load_state_dict(build().state_dict(), assign=True)
    for twin in (
        assigned,
        copy.deepcopy(mlp(None, tp_size=2, sequence_parallel=True)),
        fully_shard(build(), mesh=DeviceMesh.from_group(alone, DEVICE.type)),
    ):
        assert twin.layer_norm_weight.sequence_parallel and twin.fc2_weight.partition_dim == 1
    changed = mlp(None, tp_size=2)
    changed.sequence_parallel = changed.delay_wgrad_compute = True
    twin = copy.deepcopy(changed)
    assert twin.layer_norm_weight.sequence_parallel and twin.fc1_weight.skip_backward_post_hook


def check_broadcast():
    with te.quantized_model_init(recipe=RECIPES["mxfp8"]()):
        weight = nn.init.normal_(te.Linear(32, 32).weight, std=1 + dist.get_rank())
    want = gathered(weight.float())[0]
    dist.broadcast(weight.data, 0)
    assert torch.equal(weight.float(), want)


def on_two(folder):
    world = dist.group.WORLD
    check_first_values(world)
    check_init_methods(world)
    assert not torch.equal(*gathered(check_late_group(world).weight))
    check_hidden_dropout(world)
    check_attention_dropout(world)
    saving = check_whole_tensors, check_codes, check_scales, check_refusals
    for check in (*saving, check_parts_wrapped_by_hand, check_optimizer_state, check_scaled_moments):
        check(world, Path(folder, check.__name__))
    check_wrappers(world)
    check_tags(world)
    check_broadcast()


def test_parts_are_drawn_saved_and_left_alone(tmp_path):
    on_ranks(2, on_two, str(tmp_path))


def with_data_parallelism(folder):
    tp, _ = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])
    dp, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    check_late_group(dp)  # its ranks are no neighbours
    x, mesh = torch.randn(8, 32, device=DEVICE), DeviceMesh.from_group(dp, DEVICE.type)

    def trained(model, optimizer):
        optimizer.zero_grad()
        model(x).square().sum().backward()
        optimizer.step()
        return model(x).detach()

    def pair(model):
        return model, torch.optim.Adam(model.parameters(), 0.01)

    old = pair(fully_shard(mlp(tp), mesh=mesh))
    with pytest.raises(dcp.CheckpointException, match="SavePlanner"):
        dcp.save(old[0].state_dict(), checkpoint_id=folder)
    trained(*old)
    with pytest.raises(dcp.CheckpointException, match="SavePlanner"):
        dcp.save(get_state_dict(*old)[1], checkpoint_id=folder)
    dcp.save(dict(zip("mo", get_state_dict(*old))), checkpoint_id=folder, planner=SavePlanner(old[0]))
    want = trained(*old)
    for model in (fully_shard(mlp(tp), mesh=mesh), DistributedDataParallel(mlp(tp), process_group=dp), mlp(None)):
        state = dict(zip("mo", get_state_dict(*(new := pair(model)))))
        dcp.load(state, checkpoint_id=folder, planner=LoadPlanner(model))
        set_state_dict(*new, model_state_dict=state["m"], optim_state_dict=state["o"])
        assert error(trained(*new), want) < 1e-4


def test_training_resumes_on_another_mesh(tmp_path):
    on_ranks(4, with_data_parallelism, str(tmp_path))
