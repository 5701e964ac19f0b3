"""`MoeDispatch` and `MoeCombine`, alone and around the expert MLP, against a dense layer in float64."""

import copy
import random

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support.common import assert_identical, error, output_grad, under
from support.experts import expert_mlp
from support.ranks import DEVICE, on_ranks

import ottava
from ottava.common.recipe import MXFP8BlockScaling
from ottava.pytorch import ops
from ottava.pytorch.ep import EpBuffer, EpConfig

HIDDEN, FFN, LOCAL, K = 32, 16, 3, 2


def config(group=None, capacity=None, **options):
    return EpConfig(K, HIDDEN, LOCAL, 64, capacity, group, **options)


def batch(seed, tokens, experts, device, dtype=torch.bfloat16):
    """Tokens, their experts and their weights. Some routes lead nowhere."""
    generator = torch.Generator().manual_seed(seed)
    x, scores = (torch.randn(tokens, width, generator=generator) for width in (HIDDEN, experts))
    weights, indices = scores.sigmoid().topk(K)
    indices[::5, 0] = -1
    return x.to(device, dtype).requires_grad_(), indices.to(device), weights.to(device).requires_grad_()


def wired(settings, mlp):
    dispatch, (up, activation, down) = ops.MoeDispatch(settings), mlp
    dispatch.set_extra_output_channel(0, "counts", output_to_caller=False)
    dispatch.set_extra_output_channel(1, "weights", output_to_caller=False)
    for op, name in ((up, "counts"), (activation, "weights"), (down, "counts")):
        op.set_extra_input_channel(0, name)
    return ops.Sequential(dispatch, up, activation, down, ops.MoeCombine(settings))


def dense(x, indices, weights, up, down):
    """Every expert on every token."""
    gates = (F.one_hot(indices + 1, len(up) + 1)[..., 1:] * weights[..., None]).sum(1)
    a, u = torch.einsum("th,efh->tef", x, up).chunk(2, -1)
    return torch.einsum("tef,te,ehf->th", F.silu(a) * u, gates, down)


def layer_error(tokens, dtype, chosen=None, used=None, device=DEVICE, **options):
    """The worst error of this rank's results. Rank r has `tokens[r]`, which go to the first `used` experts."""
    ranks, rank = len(tokens), dist.get_rank() if len(tokens) > 1 else 0
    torch.manual_seed(0)
    whole = expert_mlp(ranks * LOCAL, HIDDEN, FFN, device, dtype, single_grouped_weight=True)
    mlp, own = expert_mlp(LOCAL, HIDDEN, FFN, device, dtype, single_grouped_weight=True), slice(rank * LOCAL, None)
    mlp.load_state_dict({name: weight[own][:LOCAL] for name, weight in whole.state_dict().items()})
    model = copy.deepcopy(wired(config(dist.group.WORLD if ranks > 1 else None, payload_dtype=dtype, **options), mlp))
    batches = [batch(seed, count, used or ranks * LOCAL, device, dtype) for seed, count in enumerate(tokens)]
    x, indices, weights = batches[rank]
    with ottava.explain() as report, under(chosen):
        y = model(x, indices, weights, indices)
    assert [(d.problem.split(":")[0], d.backend) for d in report if d.op == "fusion"] == [("expert MLP", "fused")]
    got = y, *torch.autograd.grad(y, (x, weights, *model.parameters()), output_grad(y))

    experts = [weight.detach().double().requires_grad_() for weight in whole.parameters()]
    leaves = [[t.detach().double().requires_grad_() for t in (x, weights)] for x, _, weights in batches]
    outputs = [dense(x, indices, weights, *experts) for (x, weights), (_, indices, _) in zip(leaves, batches)]
    grads = torch.autograd.grad(outputs, (*leaves[rank], *experts), [output_grad(y.to(dtype)) for y in outputs])
    want = outputs[rank], *grads[:2], *[grad[own][:LOCAL] for grad in grads[2:]]
    return max(map(error, got, want))


CASES = [
    (torch.float32, None, {"alignment": 0}, 1e-5),
    (torch.bfloat16, None, {"alignment": 16, "capacity": 192}, 0.01),
    (torch.bfloat16, "mxfp8", {}, 0.13),
]


@pytest.mark.parametrize(("dtype", "chosen", "options", "bound"), CASES)
def test_the_whole_layer_on_one_rank(device, dtype, chosen, options, bound):
    assert layer_error([37], dtype, chosen, device=device, **options) < bound


@pytest.mark.slow
def test_the_whole_layer_on_the_kernels(kernel_device):
    with ottava.explain() as report:
        assert layer_error([21], torch.bfloat16, device=kernel_device, alignment=8, capacity=72) < 0.01
    assert {d.backend for d in report if d.op.startswith("route_")} == {"triton"}


def all_cases_on_two_ranks():
    for dtype, chosen, options, bound in CASES:
        assert layer_error([37, 20], dtype, chosen, **options) < bound
    assert layer_error([0, 20], torch.float32) < 1e-5  # a rank with nothing to send
    assert layer_error([9, 20], torch.float32, used=LOCAL) < 1e-5  # and one with nothing to receive


def test_the_whole_layer_on_two_ranks():
    on_ranks(2, all_cases_on_two_ranks)


def check_layout(seed, ranks):
    """Against rows listed one by one. Past the capacity, they are dropped."""
    rng, rank = random.Random(seed), dist.get_rank() if ranks > 1 else 0
    alignment, capacity = rng.choice([0, 4, 256]), rng.choice([None, 12, 300])
    batches = [batch(seed + other, rng.randrange(30), ranks * LOCAL, DEVICE) for other in range(ranks)]
    listed = []  # for each rank, its rows as (sender, token, slot), with None for padding
    for receiver in range(ranks):
        by_expert = [
            [(sender, *at) for sender, (_, ids, _) in enumerate(batches) for at in (ids == expert).nonzero().tolist()]
            for expert in range(receiver * LOCAL, (receiver + 1) * LOCAL)
        ]
        listed.append([routes + [None] * (-len(routes) % (alignment or 1)) for routes in by_expert])
    settings = config(dist.group.WORLD if ranks > 1 else None, capacity, alignment=alignment, drop_on_overflow=True)
    buffer = EpBuffer(K, 64, capacity, HIDDEN, LOCAL, alignment=alignment)
    rows, counts, weights = ops.MoeDispatch(settings, buffer)(*batches[rank])

    owners = [expert for expert, routes in enumerate(listed[rank]) for _ in routes]
    kept = [[route for routes in by_expert for route in routes][:capacity] for by_expert in listed]
    want_rows, want_weights = torch.zeros_like(rows), torch.zeros(len(rows), device=DEVICE)
    for row, route in enumerate(kept[rank]):
        if route is not None:
            x, _, probs = batches[route[0]]
            want_rows[row], want_weights[row] = x[route[1]], probs[route[1:]]
    assert len(rows) == (capacity or len(owners)) and buffer.total_recv_tokens.tolist() == [len(owners)]
    assert counts.dtype == torch.int64 and counts.tolist() == [owners[:capacity].count(e) for e in range(LOCAL)]
    assert_identical((rows, weights), (want_rows, want_weights))

    x, indices, _ = batches[rank]
    survivors = [route[1] for routes in kept for route in routes if route and route[0] == rank]
    times = torch.tensor([survivors.count(token) for token in range(len(x))], device=DEVICE, dtype=x.dtype)
    assert_identical(ops.MoeCombine(settings)(rows, indices), x * times[:, None])


@pytest.mark.parametrize("seed", range(8))
def test_layout(seed):
    check_layout(seed, 1)


def layouts_and_faults(ranks):
    for seed in range(8):
        check_layout(seed, ranks)
    x, indices, weights = batch(0, 20, LOCAL, DEVICE)  # all go to rank 0
    with pytest.raises(RuntimeError, match=r"rank 0 would receive .* recv_capacity_per_rank=8"):
        ops.MoeDispatch(config(dist.group.WORLD, 8))(x, indices, weights)
    with pytest.raises(ValueError, match="rank 1 has expert indices of"):
        ops.MoeDispatch(config(dist.group.WORLD))(x, indices + 99 * (dist.get_rank() == 1), weights)


@pytest.mark.parametrize("ranks", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_layout_across_ranks_and_faults_that_all_ranks_raise(ranks):
    on_ranks(ranks, layouts_and_faults, ranks)


@pytest.mark.slow
def test_a_compiled_layer_breaks_the_graph_and_keeps_its_results(device):
    model = wired(config(), expert_mlp(LOCAL, HIDDEN, FFN, device, torch.bfloat16))
    x, indices, weights = batch(0, 20, LOCAL, device)
    torch.compiler.reset()
    results = [
        (y := run(x, indices, weights, indices), torch.autograd.grad(y.sum(), (x, weights, *model.parameters())))
        for run in (model, torch.compile(model, backend="aot_eager"))
    ]
    torch.compiler.reset()  # or Dynamo would go on skipping the `forward` of every `Sequential`
    assert_identical(*results)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x, i, w: config(zero_copy=True), "zero_copy"),
        (lambda x, i, w: config(dispatch_fwd_quant_recipe=MXFP8BlockScaling()), "dispatch_fwd_quant_recipe"),
        (lambda x, i, w: config(alignment=-1), "alignment=-1"),
        (lambda x, i, w: config("world"), "ep_group is a str"),
        (lambda x, i, w: ops.MoeCombine(None), "config is a NoneType"),
        (lambda x, i, w: ops.MoeCombine(config(), EpBuffer(1, 64, None, HIDDEN, LOCAL)), "buffer has top_k=1"),
        (lambda x, i, w: ops.MoeDispatch(config())(x.float(), i, w), "payload_dtype=torch.bfloat16"),
        (lambda x, i, w: ops.MoeDispatch(config())(x[:, 1:], i, w), "hidden_dim=32"),
        (lambda x, i, w: ops.MoeDispatch(config())(x, w, w), "topk_idx is torch.float32"),
        (lambda x, i, w: ops.MoeDispatch(config())(x, i, w[1:]), r"topk_weights is \(39, 2\)"),
        (lambda x, i, w: ops.MoeDispatch(config())(*[torch.cat((t, t)) for t in (x, i, w)]), "max_tokens_per_rank=64"),
        (lambda x, i, w: ops.MoeCombine(config())(x, i), "40 rows; pass the 768"),
    ],
)
def test_errors(call, message):
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=message):
        call(*batch(0, 40, LOCAL, "cpu"))
