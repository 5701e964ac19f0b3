"""Routers and permutations, on both backends, against their definitions in plain float64 PyTorch."""

import random

import pytest
import torch
import torch.nn.functional as F
from support.common import assert_identical, error, output_grad

import ottava
import ottava.pytorch as te
from ottava.common.functions import routing_for
from ottava.pytorch import router
from ottava.pytorch.functional.permute import sort_routes
from ottava.pytorch.functional.router import weigh

OPS = ["router", "router_grad", "router_weights", "router_histogram"]
OPS += ["route_compact", "route_sort", "route_spread", "route_combine", "route_dots"]


@pytest.fixture(params=["triton", "reference"])
def place(request, kernel_device):
    with ottava.force(**dict.fromkeys(OPS, request.param)):
        yield kernel_device


def check(ours, theirs, *inputs, limit=2e-6):
    results = []
    for function, dtype in ((ours, torch.float32), (theirs, torch.float64)):
        leaves = [x.detach().to(dtype).requires_grad_() for x in inputs]
        y = function(*leaves)
        results.append([y, *torch.autograd.grad(y, leaves, output_grad(y))])
    assert max(error(*pair) for pair in zip(*results)) < limit


def scores_of(logits, function):
    return {"softmax": logits.softmax(-1), "sigmoid": logits.sigmoid(), "sqrtsoftplus": F.softplus(logits).sqrt()}[
        function
    ]


def top_k(logits, topk, pre, groups, group_topk, factor, function, bias):
    scores = logits if function == "softmax" and not pre else scores_of(logits, function)
    key = scores if bias is None else scores + bias
    if groups:
        merit = key.unflatten(-1, (groups, -1)).topk(topk // group_topk).values.sum(-1)
        barred = merit < merit.topk(group_topk).values[..., -1:]
        key = key.masked_fill(barred.repeat_interleave(key.shape[-1] // groups, -1), -torch.inf)
    indices = key.topk(topk).indices
    kept = scores.gather(-1, indices)
    if function == "softmax" and not pre:
        kept = kept.softmax(-1)
    elif function != "softmax" and topk > 1:
        kept = kept / kept.sum(-1, keepdim=True)
    return torch.zeros_like(logits).scatter(-1, indices, kept * (factor or 1))


@pytest.mark.parametrize(
    "options",
    [
        (3, False, None, None, None, "softmax", False),
        (1, True, None, None, 2.0, "softmax", False),
        (4, True, 4, 2, None, "softmax", False),
        (4, False, 4, 2, 2.5, "sigmoid", True),
        (1, False, None, None, None, "sigmoid", False),
        (3, False, 2, 1, None, "sqrtsoftplus", True),
    ],
    ids=str,
)
def test_top_k(place, options):
    options = *options[:-1], torch.randn(12, device=place) / 4 if options[-1] else None
    logits = 2 * torch.randn(3, 7, 24, device=place)[..., ::2]
    check(lambda x: router.fused_topk_with_score_function(x, *options)[0], lambda x: top_k(x, *options), logits)
    assert torch.equal(router.fused_topk_with_score_function(logits, *options)[1], top_k(logits, *options) != 0)


@pytest.mark.parametrize(("function", "pre"), [("softmax", False), ("softmax", True), ("sqrtsoftplus", False)])
def test_weights_of_given_experts(place, function, pre):
    routing, logits = routing_for(12, 3, function, pre, scaling_factor=1.5), torch.randn(21, 12, device=place)
    mask = torch.rand(21, 12, device=place).argsort() < 3

    def theirs(logits):
        scores = scores_of(logits, function) * mask
        return 1.5 * (scores if pre else F.normalize(scores, 1))

    check(lambda x: weigh(x, mask, routing), theirs, logits)
    own = router.choose(logits, routing)
    assert_identical(weigh(logits, own.mask, routing), own.weights)


def balanced(logits, topk, bias, histogram, bounds, mode="fused_atomic", **options):
    balancing = {"qb_histogram": histogram, "qb_bin_bounds": bounds, "qb_histogram_mode": mode}
    options = {"num_groups": None, "group_topk": None, "score_function": "sigmoid"} | options
    return router.fused_topk_with_score_function(
        logits, topk, False, scaling_factor=None, expert_bias=bias, **balancing, **options
    )


@pytest.mark.parametrize(
    ("experts", "topk", "bins", "dtype", "mode"),
    [
        (12, 3, 1000, torch.float32, "fused_atomic"),
        (5, 4, 7, torch.bfloat16, "two_kernel"),
        (2, 1, 1, torch.half, "two_kernel"),
    ],
)
def test_the_histogram_of_quantile_balancing(place, experts, topk, bins, dtype, mode):
    logits = (2 * torch.randn(3, 15, experts, device=place)).to(dtype).requires_grad_()
    bias, (low, high) = torch.randn(experts, device=place) / 4, (-0.5, 0.25)  # some margins lie beyond each bound
    histogram = torch.full((bins, experts), 5, dtype=torch.int32, device=place).T
    with ottava.explain() as report:
        got = balanced(logits, topk, bias, histogram, torch.tensor([low, high], device=place), mode)
    assert report.backends("router_histogram") == report.backends("router")
    want = balanced(logits, topk, bias, None, None, None)
    assert_identical(*[(*each, torch.autograd.grad(each[0], logits, output_grad(logits))) for each in (got, want)])

    scores = logits.detach().double().flatten(0, 1).sigmoid()
    margins = (scores + bias).topk(topk + 1).values[:, -1:] - scores
    edges = torch.linspace(low, high, bins + 1, dtype=torch.float64, device=place)[1:]
    edges[-1] = torch.inf
    fewest, most = ((margins[..., None] < edges + slack).sum(0) for slack in (-1e-6, 1e-6))  # FP32 may go either way
    below = (histogram - 5).cumsum(1)
    assert ((fewest <= below) & (below <= most)).all()


def test_the_histogram_of_ties_nan_and_no_tokens(place):
    logits, bias = torch.zeros(2, 4, device=place), torch.tensor([0, 0.25, 0.25, 0.25], device=place)
    logits[1, 0] = torch.nan
    histogram, bounds = torch.zeros(4, 4, dtype=torch.int32, device=place), torch.tensor([0.0, 1], device=place)
    router.mark_qb_bin_bounds_validated(bounds)
    balanced(logits[:0], 2, bias, histogram, bounds)
    _, indices = balanced(logits, 2, bias, histogram, bounds, topk_indices=histogram.new_empty(2, 2))
    assert indices.tolist() == [[1, 2], [0, 1]] and histogram.tolist() == [[1, 1, 0, 0]] + [[0, 2, 0, 0]] * 3


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_the_histogram_compiles_whole_and_counts_once(device, backend):
    logits, bias = torch.randn(9, 6, device=device, requires_grad=True), torch.zeros(6, device=device)
    bounds, histograms = torch.tensor([-1.0, 1], device=device), []
    for call in balanced, torch.compile(balanced, fullgraph=True, backend=backend):
        histograms.append(torch.zeros(6, 10, dtype=torch.int32, device=device))
        call(logits, 2, bias, histograms[-1], bounds)[0].square().sum().backward()
    assert torch.equal(*histograms) and histograms[0].sum() == 9 * 6


def test_a_refused_histogram_stays_as_it_was():
    good = {"topk": 2, "bias": torch.zeros(6), "histogram": torch.zeros(6, 4).int(), "bounds": torch.tensor([0.0, 1])}
    for change, message in [
        ({"mode": None}, "pass all three"),
        ({"mode": "atomic"}, "qb_histogram_mode='atomic'"),
        ({"bias": None}, "an expert_bias"),
        ({"score_function": "sqrtsoftplus"}, "score_function='sigmoid'"),
        ({"num_groups": 2, "group_topk": 1}, "no num_groups"),
        ({"topk": 6}, "pass less than 6"),
        ({"topk_indices": torch.ones(1)}, "topk_indices is"),
        ({"histogram": torch.zeros(6, 4)}, r"qb_histogram is \(6, 4\) of torch.float32"),
        ({"histogram": torch.zeros(4, 6).int()}, r"pass \(6, bins\)"),
        ({"bounds": torch.tensor([0, 1])}, r"qb_bin_bounds is \(2,\) of torch.int64"),
        ({"bounds": torch.tensor([1.0, 1])}, "the lower bound first"),
        ({"bounds": torch.tensor([0, torch.inf])}, "must be finite"),
    ]:
        with pytest.raises((ValueError, RuntimeError), match=message):
            balanced(torch.ones(4, 6), **good | change)
    assert not good["histogram"].any()


def test_map_formats_ties_and_nan(place):
    logits = torch.zeros(3, 10, device=place, dtype=torch.bfloat16)
    logits[1, 9], logits[2, 4] = 1, torch.nan
    route = lambda **options: router.fused_topk_with_score_function(
        logits, 2, False, 0, 0, None, "softmax", None, **options
    )
    assert route(topk_indices=torch.empty(3, 2, dtype=torch.int64, device=place))[1].tolist() == [
        [0, 1],
        [9, 0],
        [4, 0],
    ]
    probs, bitmap = route(routing_map_format=router.RoutingMapFormat.BITMAP_U8)
    assert bitmap.tolist() == [[3, 0], [1, 2], [17, 0]] and probs.dtype == torch.bfloat16 and probs[2, 4].isnan()


@pytest.mark.parametrize("function", ["softmax", "sigmoid", "sqrtsoftplus"])
def test_aux_loss(place, function):
    def ours(logits):
        mask, scores = router.fused_compute_score_for_moe_aux_loss(logits, 2, function)
        return router.fused_moe_aux_loss(scores, mask.sum(0), 20, 6, 2, 0.5)

    def theirs(logits):
        counts = logits.topk(2).indices.flatten().bincount(minlength=6)
        return F.normalize(scores_of(logits, function), 1).sum(0) @ counts.double() * 6 * 0.5 / (2 * 20**2)

    check(ours, theirs, torch.randn(20, 6, device=place))


@pytest.mark.parametrize(("tokens", "k", "experts"), [(0, 2, 3), (1, 1, 1), (101, 3, 31), (50, 8, 32), (37, 4, 300)])
def test_sorting_routes(place, monkeypatch, tokens, k, experts):
    """With numbers that are no expert's, which go last, and with several steps for each program."""
    monkeypatch.setattr("ottava.kernels.permute.SORTERS", 2 if experts < 300 else 10)
    chosen = torch.randint(-1, experts + 2, (k, tokens), device=place).T
    keys = [expert if 0 <= expert < experts else experts for expert in chosen.flatten().tolist()]
    order, routes = sorted(range(tokens * k), key=keys.__getitem__), sort_routes(chosen, experts)
    assert routes.sizes.tolist() == [keys.count(expert) for expert in range(experts)]
    assert routes.order.tolist() == order and routes.tokens.tolist() == [route // k for route in order]
    rows = [[order.index(token * k + slot) for slot in range(k)] for token in range(tokens)]
    assert routes.by_token.tolist() == [[*own, *range(k), k] for own in rows]


@pytest.mark.parametrize("seed", range(4))
def test_masks(place, seed):
    """With spare rows, which are zero, or too few, which drops the last routes."""
    rng = random.Random(seed)
    tokens, experts, width = rng.randrange(2, 12), rng.choice([3, 40]), rng.choice([1, 33, 1100])
    mask = torch.rand(tokens, experts, device=place) < 0.3
    expert, token = mask.T.nonzero().T
    rows = len(token) + [0, 3, -1, 0][seed]
    expert, token = expert[:rows], token[:rows]

    def ours(x, probs):
        permuted, weights, row_map = te.moe_permute_with_probs(x, probs, mask, rows)
        assert not permuted[len(token) :].any() and torch.equal(permuted[: len(token)], x[token])
        return te.moe_unpermute(permuted.sin() + weights[:, None], row_map, probs, x.shape)

    def theirs(x, probs):
        weights = probs[token, expert, None]
        return torch.zeros_like(x).index_add(0, token, (x[token].sin() + weights) * weights)

    check(ours, theirs, torch.randn(width, tokens, device=place).T, torch.rand(tokens, experts, device=place))


def test_dropped_routes_add_nothing(place):
    routes, x = torch.tensor([[2, -1], [-1, -1], [0, 2], [1, 0]], device=place), torch.randn(4, 8, device=place)
    permuted, _ = te.moe_permute(x, routes, 0, map_type="index")
    assert_identical(permuted, F.pad(x[[2, 3, 3, 0, 2]], (0, 0, 0, 3)))

    def ours(x, probs):
        permuted, row_map = te.moe_permute(x, routes, 0, map_type="index")
        return te.moe_unpermute(permuted.cos(), row_map, probs, map_type="index")

    check(
        ours, lambda x, probs: x.cos() * (probs * (routes >= 0)).sum(1, keepdim=True), x, torch.rand(4, 2, device=place)
    )


def test_padding(place):
    mask = torch.tensor([[1, 0, 1], [1, 0, 0], [1, 0, 1]], device=place)
    x, probs = torch.randn(3, 8, device=place), torch.rand(3, 3, device=place)
    permuted, weights, row_map, offsets, sizes = te.moe_permute_and_pad_with_probs(x, probs, mask, mask.sum(0), 4)
    assert sizes.tolist() == [4, 0, 4] and offsets.tolist() == [0, 1, 1]
    assert_identical(permuted, F.pad(x, (0, 0, 0, 1))[[0, 1, 2, 3, 0, 2, 3, 3]])
    assert weights.tolist() == [*probs[:, 0].tolist(), 0, *probs[::2, 2].tolist(), 0, 0]
    assert_identical(te.moe_unpermute(permuted, row_map, pad_offsets=offsets), x * mask.sum(1, keepdim=True))
    with pytest.raises(ValueError, match=r"but routing_map has \[3, 0, 2\]"):
        te.moe_permute_and_pad_with_probs(x, probs, mask, mask.sum(0) // 2, 4)


def test_sorting_chunks(place):
    sizes, order = [3, 0, 2, 4], [2, 1, 3, 0]

    def ours(x, probs):
        given = (torch.tensor(values, device=place) for values in (sizes, order))
        y, sorted_probs = te.moe_sort_chunks_by_index_with_probs(x, probs, *given)
        return y * sorted_probs[:, None]

    theirs = lambda x, probs: torch.cat([(x * probs[:, None]).split(sizes)[index] for index in order])
    check(ours, theirs, torch.randn(9, 5, device=place), torch.rand(9, device=place))


def test_errors():
    x, logits = torch.ones(4, 8), torch.ones(4, 6)
    route = router.fused_topk_with_score_function
    for call, message in [
        (lambda: route(logits, 7, False, None, None, None, "softmax", None), "topk=7"),
        (lambda: route(logits, 2, False, 4, 2, None, "softmax", None), "num_groups=4"),
        (lambda: route(logits, 2, False, 3, None, None, "softmax", None), "num_groups=3 and group_topk=None"),
        (lambda: route(logits, 2, False, None, 1, None, "softmax", None), "pass both"),
        (lambda: route(logits, 2, False, None, None, None, "softmax", logits[0]), "expert_bias"),
        (lambda: route(logits, 2, False, None, None, None, "tanh", None), "score_function='tanh'"),
        (lambda: te.moe_permute(x, logits[:3], 4), r"routing_map is \(3, 6\)"),
        (lambda: te.moe_permute(x, logits, None), "num_out_tokens=None"),
        (lambda: te.moe_sort_chunks_by_index(x, [2, 2], [1, 0]), "split_sizes is a list"),
        (lambda: te.moe_unpermute(x, logits), "row_id_map"),
        (lambda: te.moe_sort_chunks_by_index(x, torch.tensor([2, 2]), torch.tensor([1, 1])), "each chunk once"),
    ]:
        with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
            call()


@pytest.mark.parametrize("rows", [0, 8])
@pytest.mark.parametrize("counted_on_device", [False, True])
def test_the_losses_of_no_tokens_are_zero(rows, counted_on_device, device):
    logits, counts = torch.randn(rows, 4, device=device, requires_grad=True), torch.zeros(4, device=device).long()
    scores = te.router.fused_compute_score_for_moe_aux_loss(logits, 2, "softmax")[1]
    balance = te.router.fused_moe_aux_loss(scores, counts, counts.sum() if counted_on_device else 0, 4, 2, 0.01)
    entropy = te.parallel_cross_entropy(logits, torch.full((rows,), -100, device=device), 0.1, reduce_loss=True)
    (balance + entropy).backward()
    assert balance == 0 and entropy == 0 and not logits.grad.any()


@pytest.mark.parametrize("default", [torch.float16, torch.bfloat16], ids=str)
def test_the_balance_loss_ignores_the_default_dtype(device, default):
    probs, counts = torch.full((9000, 8), 1 / 8, device=device), torch.full((8,), 2250, device=device)
    torch.set_default_dtype(default)
    try:
        loss = router.fused_moe_aux_loss(probs, counts, torch.tensor(9000, device=device), 8, 2, 0.01)
    finally:
        torch.set_default_dtype(torch.float32)
    assert loss.item() == pytest.approx(0.01, rel=1e-5)
