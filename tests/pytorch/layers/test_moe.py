"""The `MoE` layer against every expert run on every token, and expert parallelism against one process."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support.common import error, output_grad, under
from support.experts import randomized
from support.ranks import on_ranks

import ottava
import ottava.pytorch as te


def step(layer, x, chosen=None, call=None, grad=None):
    x = x.detach().requires_grad_()
    layer.zero_grad()
    with under(chosen):
        y, loss = (call or layer)(x)
    ((y * (output_grad(y) if grad is None else grad)).sum() + loss).backward()
    return {"out": y, "loss": loss, "x": x.grad, **{name: p.grad for name, p in layer.named_parameters()}}


def dense(layer, x):
    def mlp(up, down):
        gate, linear = F.linear(x, *up).chunk(2, -1)
        return F.linear(F.silu(gate) * linear, *down)

    logits = x @ layer.router_weight.T
    best = logits.topk(2)
    probs = torch.zeros_like(logits).scatter(-1, best.indices, best.values.softmax(-1))
    y = mlp(*((op.weight, op.bias) for op in layer.shared_expert[::2]))
    for e in range(6):
        y = y + probs[..., e, None] * mlp(*((op.weight[e], op.bias[e]) for op in layer.experts[::2]))
    load = (probs > 0).double().mean((0, 1))
    return y, 0.5 * 6 / 2 * load @ logits.softmax(-1).mean((0, 1))


def test_against_dense_experts(device):
    layer = randomized(te.MoE(16, 24, 6, 2, bias=True, shared_ffn_hidden_size=8, aux_loss_coeff=0.5, device=device))
    x, twin = torch.randn(3, 11, 16, device=device), copy.deepcopy(layer).double()
    with ottava.explain() as report:
        got = step(layer, x)
    assert report.backends("fusion") == {"fused"}
    for name, want in step(twin, x.double(), call=lambda x: dense(twin, x)).items():
        assert error(got[name], want) < 1e-5, name


@pytest.mark.parametrize("chosen", [None, "block"])
def test_tokens_are_gathered_in_the_cast_unless_a_hook_wants_the_rows(device, chosen):
    layer, x, seen = randomized(te.MoE(16, 24, 6, 2, device=device)), torch.randn(33, 16, device=device), []
    with ottava.explain() as gathering:
        got = step(layer, x, chosen)
    layer.experts.register_forward_pre_hook(lambda module, inputs: seen.append(inputs[0].shape))
    with ottava.explain() as permuting:
        want = step(layer, x, chosen)
    assert not gathering.backends("route_spread") and permuting.backends("route_spread") and seen == [(66, 16)]
    assert max(error(got[name], want[name]) for name in want) < 1e-6


def test_initializers_and_no_tokens(device):
    inits = {"init_method": lambda w: w.fill_(w.ndim), "output_layer_init_method": torch.nn.init.zeros_}
    layer = te.MoE(16, 24, 4, 2, shared_ffn_hidden_size=8, device="meta", **inits)
    for module in layer.to_empty(device=device).modules():
        getattr(module, "reset_parameters", bool)()
    assert [p.unique().tolist() for p in layer.parameters()] == [[2], [2], [0], [2], [0]]
    assert not any(result.any() for result in step(layer, torch.empty(0, 16, device=device), "current").values())


def test_a_router_that_could_not_learn_is_refused():
    with pytest.raises(ValueError, match="pass use_pre_softmax=True"):
        te.MoE(16, 24, 4, 1)


def test_compiles_whole(device):
    layer = te.MoE(16, 24, 4, 2, score_function="sigmoid", shared_ffn_hidden_size=8, device=device)
    layer, x = ottava.prepare(randomized(layer), te.get_default_recipe()), torch.randn(40, 16, device=device)
    torch.compiler.reset()
    results = []
    for call in layer, torch.compile(layer, fullgraph=True, backend="aot_eager"):
        y, loss = call(x)
        results.append([y, *torch.autograd.grad(y.sum() + loss, list(layer.parameters()))])
    assert max(error(*pair) for pair in zip(*results)) < 1e-6


def check_rank(rank, ranks, chosen, tokens, lopsided):
    """`tokens` holds each rank's number. If `lopsided`, they all choose the experts of rank 0."""
    torch.manual_seed(0)
    options = {"score_function": "sigmoid", "aux_loss_coeff": 0, "device": "cpu"}
    whole, part = randomized(te.MoE(16, 8, 8, 2, **options)), te.MoE(16, 8, 8, 2, ep_group=dist.group.WORLD, **options)
    own = lambda name, x: x.chunk(ranks)[rank] if name.startswith("experts") else x
    part.load_state_dict({name: own(name, x) for name, x in whole.state_dict().items()})
    part = copy.deepcopy(part)
    assert part.ep_group is dist.group.WORLD
    x, grad = torch.randn(2, sum(tokens), 16)
    bias = 10.0 * (torch.arange(8) < 2) if lopsided else None
    want = step(whole, x, chosen, lambda x: whole(x, bias), grad)
    got = step(part, x.split(tokens)[rank], chosen, lambda x: part(x, bias), grad.split(tokens)[rank])
    dist.all_reduce(got["router_weight"])
    for name in want:
        expected = want[name].split(tokens)[rank] if name in ("out", "x") else own(name, want[name])
        assert error(got[name], expected) < 1e-5, name
    assert got["experts.0.weight"].any() == (rank == 0 or not lopsided)


def check_initial_weights(rank, ranks):
    """With one seed, the ranks together hold the layer that one process draws."""
    layers = []
    for group in (None, dist.group.WORLD):
        torch.manual_seed(0)
        layers.append(te.MoE(16, 8, 8, 2, ep_group=group, device="cpu"))
    for (name, whole), part in zip(layers[0].named_parameters(), layers[1].parameters()):
        assert torch.equal(part, whole.chunk(ranks)[rank] if name.startswith("experts") else whole), name
        assert getattr(part, "allreduce", True) != name.startswith("experts")


def check_collectives(rank, ranks):
    x = torch.full((ranks, 2), rank + 1.0, requires_grad=True)
    total = ranks * (ranks + 1) // 2
    gathered, scattered, reduced = (op()(x) for op in (te.ops.AllGather, te.ops.ReduceScatter, te.ops.AllReduce))
    assert gathered[::ranks, 0].tolist() == [*range(1, ranks + 1)] and scattered.tolist() == [[total] * 2]
    assert reduced.tolist() == [[total] * 2] * ranks
    grads = [torch.autograd.grad(y.sum() * (rank + 1), x)[0][:, 0].tolist() for y in (gathered, scattered, reduced)]
    assert grads == [[total] * ranks, [*range(1, ranks + 1)], [rank + 1] * ranks]


def check_all():
    rank, ranks = dist.get_rank(), dist.get_world_size()
    for chosen in (None, "block"):
        check_rank(rank, ranks, chosen, [9, 30, 1, 17][:ranks], lopsided=False)
        check_rank(rank, ranks, chosen, [9, 30, 1, 17][:ranks], lopsided=True)
        check_rank(rank, ranks, chosen, [40, 0, 0, 25][:ranks], lopsided=False)
    check_initial_weights(rank, ranks)
    check_collectives(rank, ranks)


@pytest.mark.parametrize("ranks", [2, 4])
def test_expert_parallelism(ranks):
    on_ranks(ranks, check_all)
