"""Layers on DTensors, alone and under FSDP2, against the same layers in one process."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from support.common import RECIPES, error, step, under
from support.ranks import DEVICE, gathers_dtensors, on_ranks
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_module, distribute_tensor, parallel

import ottava
import ottava.pytorch as te
from ottava.pytorch.distributed import ColwiseParallel, RowwiseParallel
from ottava.pytorch.linear import calls
from ottava.pytorch.runtime import internals

pytestmark = gathers_dtensors
EIGHT_BITS = "delayed", "current", "rowwise", "block", "mxfp8"
# Sums in another order flip a few roundings of the casts that follow.
FLIPS = 5e-3


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def uneven(*shape):
    """Values whose size differs along every dimension, so that no two ranks find the same amax."""
    ramps = [torch.linspace(0.3, 1.7, size, device=DEVICE) for size in shape]
    return torch.randn(shape, device=DEVICE) * functools.reduce(lambda a, b: a[..., None] * b, ramps)


def randomized(model):
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.copy_(uneven(*parameter.shape) / parameter.shape[-1] ** (0.5 * (parameter.ndim - 1)))
    return model


def placed(layer, mesh, **placements):
    """A copy of the layer with its parameters so placed, and the others replicated."""

    def place(_, module, mesh):
        for name, value in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(distribute_tensor(value, mesh, placements.get(name))))

    return distribute_module(copy.deepcopy(layer), mesh, place)


def worst(got, want):
    assert got.keys() == want.keys()
    return max((error(whole(got[name]), want[name]), name) for name in want)


def compare(layer, mesh, x, layout, chosen, **placements):
    """The largest error of one step on DTensors, and the output's placements."""
    part, seen = placed(layer, mesh, **placements), []

    def call(x):
        seen.append(part(x))
        return seen[0].full_tensor()

    got = step(part, distribute_tensor(x, mesh, layout), chosen, call)
    return worst(got, step(copy.deepcopy(layer), x, chosen))[0], list(seen[0].placements)


def every_placement():
    line, square = init_device_mesh(DEVICE.type, (4,)), init_device_mesh(DEVICE.type, (2, 2))
    same, rows, columns = Replicate(), Shard(0), Shard(1)
    layer, x = randomized(te.Linear(38, 22)), uneven(6, 7, 38)  # no size is a multiple of 4
    for chosen in (None, "current", "rowwise"):
        for mesh, layout, weight, output in [
            (line, [same], [rows], [Shard(2)]),
            (line, [Shard(1)], [rows], [Shard(2)]),
            (line, [Shard(2)], [columns], [Partial()]),
            (line, [same], [columns], [Partial()]),
            (line, [Shard(1)], [same], [Shard(1)]),
            (line, [Shard(2)], [same], [same]),
            (square, [Shard(0), same], [same, rows], [Shard(0), Shard(2)]),
            (square, [same, Shard(2)], [rows, columns], [Shard(2), Partial()]),
        ]:
            found, placements = compare(layer, mesh, x, layout, chosen, weight=weight)
            assert found < 1e-3 and placements == output, (chosen, layout, weight, found)

    normed = randomized(te.LayerNormLinear(38, 22))
    for layout in ([same], [Shard(0)]):
        with ottava.explain() as report:
            assert compare(normed, line, uneven(8, 8, 38), layout, "current", weight=[rows])[0] < 1e-3
        assert report.backends("gather") == ({"quantized"} if layout == [Shard(0)] else set())
    for layer in (te.LayerNorm(38), te.RMSNorm(38), te.LayerNormMLP(38, 24, activation="swiglu")):
        for layout in ([Shard(1)], [Shard(2)]):
            assert compare(randomized(layer), line, x, layout, "current")[0] < FLIPS


def refusals():
    mesh = init_device_mesh(DEVICE.type, (4,))
    x = distribute_tensor(uneven(8, 16), mesh, [Replicate()])
    rows, columns = [Shard(0)], [Shard(1)]
    for layer, argument, message in [
        (te.Linear(16, 8), x, "a parameter of the layer is not"),
        (te.RMSNorm(16), x, "a parameter of the layer is not"),
        (placed(te.Linear(16, 8), mesh), x.to_local(), "its input is not"),
        (placed(te.Linear(16, 8), init_device_mesh(DEVICE.type, (2, 2))), x, "one mesh"),
        (placed(te.Linear(12, 8), mesh, weight=columns), x, r"needs \(..., 12\)"),
        (placed(te.Linear(16, 3), mesh, weight=rows), x, "with none"),
        (placed(te.Linear(16, 8), mesh, weight=[Partial()]), x, "redistribute it"),
        (placed(te.Linear(16, 8, delay_wgrad_compute=True), mesh), x, "delay_wgrad_compute"),
        (placed(te.Linear(16, 8, parameters_split=("a", "b")), mesh, a_weight=rows), x, "several weights"),
        (placed(te.LayerNormMLP(16, 8), mesh, fc1_weight=rows, fc2_weight=columns), x, "tp_group"),
        (placed(te.LayerNormLinear(16, 8), mesh, weight=columns), x, "the norm spans"),
        (placed(te.LayerNormLinear(16, 8, return_layernorm_output=True), mesh, weight=rows), x, "apart"),
        (functools.partial(placed(te.Linear(16, 8), mesh), fp8_output=True), x, "fp8_output"),
        (functools.partial(te.GroupedLinear(1, 16, 8), m_splits=[8]), x, "experts take no DTensor"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            layer(argument)
    with pytest.raises(ValueError, match="one whole weight"):
        parallel.parallelize_module(te.Linear(16, 8, parameters_split=("a", "b")), mesh, ColwiseParallel())


def results_under_way():
    """Torch's styles return results that no one has waited for. They have no memory that a kernel could read."""
    mesh, kinds = init_device_mesh(DEVICE.type, (4,)), set()
    plan = {"1": parallel.ColwiseParallel(input_layouts=Shard(0)), "2": parallel.RowwiseParallel()}
    model = nn.Sequential(*[nn.Linear(16, 16, device=DEVICE) for _ in range(4)])
    ottava.convert(parallel.parallelize_module(model, mesh, plan), "current", min_features=1)
    watch = lambda outputs, index, plan, role, source, slot: kinds.add(type(source))
    calls.watchers.update({id(layer._ottava): watch for layer in model})
    try:
        step(model, uneven(4, 16), call=lambda x: model(x).square())
    finally:
        calls.watchers.clear()
    assert kinds <= {torch.Tensor, nn.Parameter} and kinds


def placements_and_errors():
    every_placement()
    refusals()
    results_under_way()


def test_placements_match_one_process_or_raise():
    on_ranks(4, placements_and_errors)


def mlp(ours):
    norm, linear = (te.RMSNorm, te.Linear) if ours else (nn.RMSNorm, nn.Linear)
    layers = norm(32, device=DEVICE), linear(32, 256, device=DEVICE), nn.GELU(), linear(256, 256, device=DEVICE)
    return nn.Sequential(*layers)


def trained(model, name, batches):
    """The outputs and gradients of a step. For delayed scales it is the second, by which they have a history."""
    for _ in range(1 + (name == "delayed")):
        model.zero_grad()
        with under(name):
            outputs = [model(x) for x, _ in batches]
        sum((out * grad).sum() for out, (_, grad) in zip(outputs, batches)).div(len(batches)).backward()
    return outputs, {key: parameter.grad for key, parameter in model.named_parameters()}


def two_by_two(name, order, gather_fp8):
    """Two replicas of two tensor-parallel ranks. One process takes the replicas' batches one after the other."""
    mesh = init_device_mesh(DEVICE.type, (2, 2), mesh_dim_names=("dp", "tp"))
    replica, rank = mesh.get_coordinate()
    ours, recipe = order == "ours", RECIPES[name]()
    column, row = (ColwiseParallel, RowwiseParallel) if ours else (parallel.ColwiseParallel, parallel.RowwiseParallel)
    plan = {"0": parallel.SequenceParallel(sequence_dim=0), "1": column(), "3": row(output_layouts=Shard(0))}
    with te.quantized_model_init(ours and gather_fp8, recipe):
        model, alone = mlp(ours), mlp(ours)
    for each in (randomized(model), alone):
        each.load_state_dict(model.state_dict())
    batches = [(uneven(128, 32), uneven(128, 256) * scale) for scale in (1, 3)]

    def convert(model):
        ottava.convert(model, recipe, gather_fp8=gather_fp8)

    def shard(model):
        for module in (model[1], model):
            fully_shard(module, mesh=mesh["dp"])

    stages = [lambda model: parallel.parallelize_module(model, mesh["tp"], plan), shard]
    if not ours:
        stages.insert(order, convert)
        convert(alone)
    for stage in stages:
        stage(model)
    gathered = set()
    model[3].register_forward_pre_hook(lambda layer, _: gathered.add(type(internals.local_part(layer.weight))))

    # Weights that travel as codes take their scales from the data, as delayed ones do while they are unchanged.
    outputs, want = trained(alone, name, batches)
    (out,), got = trained(model, name, [tuple(x.chunk(2)[rank] for x in batches[replica])])
    found = max(worst(got, want), (error(out, outputs[replica].chunk(2)[rank]), "out"))
    assert found[0] < FLIPS, (name, order, found)
    (kind,) = gathered
    assert issubclass(kind, te.QuantizedTensor) == (gather_fp8 and name in ("delayed", "current", "block"))
    if issubclass(kind, te.QuantizedTensor):
        before = whole(model[3].weight).detach().clone()
        torch.optim.SGD(model.parameters(), 0.5).step()
        assert error(whole(model[3].weight), before - 0.5 * want["3.weight"]) < FLIPS
    return model


def every_order(name):
    """`convert` comes first, between the two kinds of sharding, or last."""
    two_by_two(name, "ours", False)
    with pytest.raises(ValueError, match="first call"):
        ottava.convert(two_by_two(name, 0, False), name, gather_fp8=True)
    model = two_by_two(name, 2, True)
    if name == "current":
        for order, gather_fp8 in [(1, False), (0, True), ("ours", True)]:
            two_by_two(name, order, gather_fp8)
        with pytest.raises(ValueError, match="build the model again"):
            ottava.convert(model, "block")


@pytest.mark.slow
@pytest.mark.parametrize("name", EIGHT_BITS)
def test_tensor_parallelism_with_fsdp_matches_one_process(name):
    on_ranks(4, every_order, name)


def compiled():
    mesh, alone, x = init_device_mesh(DEVICE.type, (dist.get_world_size(),)), randomized(mlp(False)), uneven(8, 32)
    ottava.convert(alone, "current")
    plan = {"1": parallel.ColwiseParallel(), "3": parallel.RowwiseParallel()}
    model = parallel.parallelize_module(copy.deepcopy(alone), mesh, plan)
    got = step(model, x, "current", torch.compile(model, fullgraph=True, backend="aot_eager"))
    assert worst(got, step(alone, x, "current"))[0] < FLIPS


@pytest.mark.slow
def test_it_compiles_whole():
    on_ranks(2, compiled)
