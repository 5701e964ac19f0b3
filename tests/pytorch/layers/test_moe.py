"""The `MoE` layer against every expert run on every token, and expert parallelism against one process."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support.common import assert_identical, error, output_grad, under
from support.experts import randomized
from support.ranks import on_ranks

import ottava
import ottava.pytorch as te
from ottava.common.recipe import CustomRecipe
from ottava.pytorch.functional.router import logits_of


def step(layer, x, chosen=None, call=None, grad=None):
    x = x.detach().requires_grad_()
    layer.zero_grad()
    with under(chosen):
        y, loss = (call or layer)(x)
    ((y * (output_grad(y) if grad is None else grad)).sum() + loss).backward()
    return {"out": y, "loss": loss, "x": x.grad, **{name: p.grad for name, p in layer.named_parameters()}}


def dense(layer, x, experts=None):
    """Every expert on every token. The router picks two of six, unless `experts` are given."""

    def linear(op, *expert):
        return op.weight[expert], op.bias[expert] if op.use_bias else None

    def mlp(up, down):
        gate, value = F.linear(x, *up).chunk(2, -1)
        return F.linear(F.silu(gate) * value, *down)

    logits = x @ layer.router_weight.T
    experts = logits.topk(2).indices if experts is None else experts
    probs = torch.zeros_like(logits).scatter(-1, experts, logits.gather(-1, experts).softmax(-1))
    y = mlp(*((op.weight, getattr(op, "bias", None)) for op in layer.shared_expert[::2]))
    for e in range(6):
        y = y + probs[..., e, None] * mlp(*(linear(op, e) for op in layer.experts[::2]))
    load = (probs > 0).double().mean((0, 1))
    return y, 0.5 * 6 / 2 * load @ logits.softmax(-1).mean((0, 1))


class Unchanged(te.Quantizer):
    def quantize_impl(self, tensor):
        return tensor.clone()


def test_a_users_quantizer_gets_each_experts_rows(device):
    layer = randomized(te.MoE(16, 24, 6, 2, aux_loss_coeff=0.5, device=device))
    x, recipe = torch.randn(3, 11, 16, device=device), CustomRecipe(lambda _: Unchanged(rowwise=True, columnwise=True))
    got, want = step(layer, x, recipe), step(layer, x)
    assert max(error(got[name], want[name]) for name in want) < 1e-5


def test_against_dense_experts(device):
    layer = randomized(te.MoE(16, 24, 6, 2, bias=True, shared_ffn_hidden_size=8, aux_loss_coeff=0.5, device=device))
    x, twin = torch.randn(3, 11, 16, device=device), copy.deepcopy(layer).double()
    with ottava.explain() as report:
        got = step(layer, x)
    assert report.backends("fusion") == {"fused"}
    for name, want in step(twin, x.double(), call=lambda x: dense(twin, x)).items():
        assert error(got[name], want) < 1e-5, name


def small(device, **options):
    return randomized(te.MoE(16, 24, 6, 2, shared_ffn_hidden_size=8, aux_loss_coeff=0.5, device=device, **options))


def test_high_precision_writes_no_permuted_rows(device):
    with ottava.explain() as report:
        step(small(device), torch.randn(33, 16, device=device))
    assert "(gathered rows" not in str(report)
    for product in ("fprop, gathered", "dgrad, gathered", "wgrad, gathered", "x gathered"):
        assert product in str(report)


def test_bf16_logits_are_those_of_fp32(device):
    x, weight = (torch.randn(rows, 512, device=device).bfloat16().requires_grad_() for rows in (70, 6))
    with torch.autocast(device.type, torch.float16):
        got = logits_of(x, weight)
    want = x.double() @ weight.double().T
    assert got.dtype == torch.float32 and error(got, want) < 1e-6
    grads = (torch.autograd.grad(logits, (x, weight), output_grad(got)) for logits in (got, want))
    assert max(error(*pair) for pair in zip(*grads)) < 2**-8


def any_experts(*shape, device):
    return torch.rand(*shape, 6, device=device).argsort()[..., :2]


def padded_step(layer, x, padding, chosen=None, fill=torch.nan, call=None, **arguments):
    """A step in which the padding holds `fill`, and so does its gradient."""
    x, grad = (tensor.masked_fill(padding[..., None], fill) for tensor in (x, output_grad(x)))
    return step(
        layer, x, chosen, functools.partial(layer if call is None else call, padding_mask=padding, **arguments), grad
    )


def check_padding_against_dense(device, backend, bias, replays):
    layer, x, padding = small(device, bias=bias), torch.randn(3, 11, 16, device=device), torch.rand(3, 11) < 0.4
    twin, padding, experts = copy.deepcopy(layer).double(), padding.to(device), any_experts(3, 11, device=device)
    given = {"chosen_experts": experts.masked_fill(padding[..., None], 99).to(torch.uint8)} if replays else {}
    with ottava.explain() as report:
        got = padded_step(layer, x, padding, **given)
    assert report.backends("router_weights" if replays else "router") == {backend}
    assert bool(report.backends("route_spread")) == bias
    assert not got["out"][padding].any() and not got["x"][padding].any()

    call = functools.partial(dense, twin, experts=experts[~padding][None] if replays else None)
    wanted = step(twin, x[~padding][None].double(), call=call, grad=output_grad(x)[~padding])
    for name, want in wanted.items():
        assert error(got[name][~padding][None] if name in ("out", "x") else got[name], want) < 1e-5, name


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("replays", [False, True])
def test_padding_and_given_experts_against_dense_experts(device, bias, replays):
    check_padding_against_dense(device, "triton" if device.type == "cuda" else "reference", bias, replays)


@pytest.mark.slow
@pytest.mark.parametrize("bias", [False, True])
def test_padding_and_given_experts_on_the_kernels(kernel_device, bias):
    check_padding_against_dense(kernel_device, "triton", bias, replays=True)


@pytest.mark.parametrize("chosen", ["delayed", "current", "block"])
@pytest.mark.parametrize("bias", [False, True])
def test_what_padding_holds_reaches_no_scale(device, chosen, bias):
    layer, x = small(device, bias=bias), torch.randn(40, 16, device=device)
    twin, padding = copy.deepcopy(layer), torch.rand(40, device=device) < 0.5
    for fill in (torch.nan, 1e30):
        got, want = padded_step(layer, x, padding, chosen, fill), padded_step(twin, x, padding, chosen, 0)
        assert all(result.isfinite().all() for result in got.values())
        assert_identical((got, layer.state_dict()), (want, twin.state_dict()))


@pytest.mark.parametrize("chosen", [None, "current"])
def test_nothing_but_padding(device, chosen):
    padding = torch.ones(5, dtype=torch.bool, device=device)
    got = padded_step(small(device, bias=True), torch.randn(5, 16, device=device), padding, chosen)
    assert not any(result.any() for result in got.values())


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"use_pre_softmax": True},
        {"score_function": "sigmoid", "num_groups": 3, "group_topk": 1, "scaling_factor": 2.5},
    ],
    ids=str,
)
def test_replaying_the_chosen_experts_repeats_the_call(device, options):
    layer, x = small(device, **options), torch.randn(3, 7, 16, device=device)
    padding = torch.rand(3, 7, device=device) < 0.3
    bias = {"expert_bias": torch.randn(6, device=device)} if "score_function" in options else {}
    with torch.no_grad():
        _, _, experts = layer(x, padding_mask=padding, return_chosen_experts=True, **bias)
    assert experts.dtype == torch.int32 and torch.equal(experts == -1, padding[..., None].expand(3, 7, 2))
    if not options:
        assert torch.equal(experts[~padding].long(), (x[~padding] @ layer.router_weight.T).topk(2).indices)
    want = padded_step(layer, x, padding, "block", **bias)
    assert_identical(padded_step(layer, x, padding, "block", chosen_experts=experts), want)
    assert torch.equal(layer(x, padding_mask=padding, chosen_experts=experts, return_chosen_experts=True)[2], experts)


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ({"padding_mask": torch.ones(2).long()}, TypeError, "padding_mask is torch.int64; pass torch.bool, with True"),
        ({"padding_mask": torch.ones(1, 2).bool()}, ValueError, r"padding_mask is \(1, 2\) on cpu; pass \(2,\)"),
        ({"padding_mask": [False, True]}, TypeError, "padding_mask is a list"),
        ({"chosen_experts": torch.ones(2, 2)}, TypeError, "chosen_experts is torch.float32; pass integers"),
        ({"chosen_experts": torch.ones(2, 3).long()}, ValueError, r"pass \(2, 2\) on cpu"),
        ({"chosen_experts": torch.tensor([[0, 1], [2, 2]])}, RuntimeError, "topk different experts"),
        ({"chosen_experts": torch.tensor([[0, 1], [2, 6]])}, RuntimeError, "topk different experts"),
        ({"chosen_experts": torch.tensor([[0, 1], [-1, 3]])}, RuntimeError, "pass the padding_mask too"),
        ({"chosen_experts": torch.eye(2).long(), "expert_bias": torch.ones(6)}, ValueError, "pass only one"),
    ],
)
def test_bad_masks_and_choices(arguments, kind, message):
    with pytest.raises(kind, match=message):
        small("cpu")(torch.ones(2, 16), **arguments)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_padding_and_given_experts_compile_whole(device, backend):
    layer, x = small(device), torch.randn(40, 16, device=device)
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend=backend)
    for share in (0.2, 0.7):
        padding, experts = torch.rand(40, device=device) < share, any_experts(40, device=device)
        with torch.compiler.set_stance("default" if share == 0.2 else "fail_on_recompile"):
            got = padded_step(layer, x, padding, call=compiled, chosen_experts=experts)
        for name, want in padded_step(layer, x, padding, chosen_experts=experts).items():
            assert error(got[name], want) < 1e-5, name
    if device.type == "cpu":  # a GPU would not survive its assertion
        with pytest.raises(RuntimeError, match="topk different experts"):
            padded_step(layer, x, padding, call=compiled, chosen_experts=experts.zero_())


@pytest.mark.slow
def test_the_chosen_experts_compile_whole(device):
    layer, x = ottava.prepare(small(device), te.get_default_recipe()), torch.randn(40, 16, device=device)
    padding = torch.rand(40, device=device) < 0.3
    torch.compiler.reset()
    calls = layer, torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert_identical(*[call(x, padding_mask=padding, return_chosen_experts=True) for call in calls])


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


def check_rank(rank, ranks, chosen, tokens, lopsided, padded=False):
    """`tokens` holds each rank's number. If `lopsided`, they all choose the experts of rank 0.

    If `padded`, the experts are given, and padding takes all the tokens of rank 0 and half of the others.
    """
    torch.manual_seed(0)
    options = {"score_function": "sigmoid", "aux_loss_coeff": 0, "device": "cpu"}
    whole, part = randomized(te.MoE(16, 8, 8, 2, **options)), te.MoE(16, 8, 8, 2, ep_group=dist.group.WORLD, **options)
    own = lambda name, x: x.chunk(ranks)[rank] if name.startswith("experts") else x
    part.load_state_dict({name: own(name, x) for name, x in whole.state_dict().items()})
    part = copy.deepcopy(part)
    assert part.ep_group is dist.group.WORLD
    x, grad = torch.randn(2, sum(tokens), 16)
    bias = 10.0 * (torch.arange(8) < 2) if lopsided else None
    extras = {}
    if padded:
        padding = (torch.arange(len(x)) < tokens[0]) | (torch.rand(len(x)) < 0.5)
        extras = {"padding_mask": padding, "chosen_experts": torch.rand(len(x), 8).argsort()[:, :2]}
        x[padding] = torch.nan
    own_extras = {name: extra.split(tokens)[rank] for name, extra in extras.items()}
    want = step(whole, x, chosen, lambda x: whole(x, bias, **extras), grad)
    got = step(part, x.split(tokens)[rank], chosen, lambda x: part(x, bias, **own_extras), grad.split(tokens)[rank])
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
        check_rank(rank, ranks, chosen, [9, 30, 1, 17][:ranks], lopsided=False, padded=True)
    check_initial_weights(rank, ranks)
    check_collectives(rank, ranks)


@pytest.mark.parametrize("ranks", [2, 4])
def test_expert_parallelism(ranks):
    on_ranks(ranks, check_all)
