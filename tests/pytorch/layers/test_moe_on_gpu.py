"""What only a GPU can show of the experts: launches, host waits, CUDA graphs, assertions and 64-bit offsets."""

import copy

import pytest
import torch
from support.common import assert_identical, kernel_error, step, under
from support.experts import FORMATS, expert_mlp, expert_step
from support.programs import python
from torch.profiler import ProfilerActivity, profile

import ottava
import ottava.pytorch as te

pytestmark = pytest.mark.gpu
BF16 = torch.bfloat16


def problem(experts, device, rows=2048, **options):
    module = expert_mlp(experts, 256, 256, device, BF16, **options)
    x, probs = torch.randn(rows, 256, device=device, dtype=BF16), torch.rand(rows, device=device, dtype=BF16)
    return module, x, random_sizes(experts, rows, device), probs


def random_sizes(experts, rows, device):
    return torch.multinomial(torch.rand(experts) ** 4, rows, replacement=True).bincount(minlength=experts).to(device)


@pytest.mark.parametrize("name", ["none", "delayed", "current", "block", "mxfp8-hybrid"])
def test_launches(device, name):
    counts = []
    for experts in (8, 128):
        module, x, sizes, probs = problem(experts, device)
        expert_step(module, x, sizes, probs, FORMATS[name]())
        torch.cuda.synchronize()
        with profile(activities=[ProfilerActivity.CUDA]) as trace, ottava.explain() as report:
            torch.cuda.set_sync_debug_mode("error")
            try:
                expert_step(module, x, sizes, probs, FORMATS[name](), grad=x)
            finally:
                torch.cuda.set_sync_debug_mode("default")
            torch.cuda.synchronize()
        counts.append(sum(event.device_type == torch.autograd.DeviceType.CUDA for event in trace.events()))
        family = "gluon" if torch.cuda.get_device_capability() == (9, 0) else "triton"
        assert report.backends("grouped_gemm") == {family + "-decoded" * ("mx" in name)}
        assert report.backends("grouped_epilogue") == (
            report.backends("grouped_gemm") if family == "gluon" else {"apart"}
        )
    clears = 6 * (family == "gluon")  # of each GEMM's counter of tiles. A tape clears a pass's in one launch
    assert 6 <= counts[0] - clears == counts[1] - clears <= 20


@pytest.mark.parametrize("name", ["none", "delayed", "current", "block", "block-hybrid", "mxfp8-hybrid"])
def test_gathering_gives_the_bits_of_permuting_first(device, name):
    """A hook on the experts makes the layer permute the rows."""
    layer = te.MoE(272, 384, 48, 4, params_dtype=BF16, device=device)
    twin, x = copy.deepcopy(layer), torch.randn(9001, 272, device=device, dtype=BF16)
    twin.experts.register_forward_hook(lambda *_: None)
    results = []
    for module in (layer, twin):
        with ottava.explain() as report:
            steps = [step(module, x, FORMATS[name](), lambda x, module=module: module(x)[0]) for _ in range(2)]
        assert bool(report.backends("route_spread")) == (module is twin)
        results.append(steps[-1])
    assert_identical(*results)


@pytest.mark.parametrize("name", ["none", "current", "block"])
def test_cuda_graph_follows_sizes_and_weights(device, name):
    module, x, sizes, probs = problem(8, device)
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        expert_step(module, x, sizes, probs, name, grad=x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
        captured = expert_step(module, x, sizes, probs, name, grad=x)
    for rows in (2048, 700, 0):
        sizes.copy_(random_sizes(8, rows, device) if rows else 0)
        module[0].weight3.data.mul_(1.5)
        graph.replay()
        assert_identical(captured, expert_step(module, x, sizes, probs, name, grad=x))


def test_padding_replay_kept_casts_and_the_histogram_do_not_wait(device):
    layer = te.MoE(256, 256, 8, 2, score_function="sigmoid", shared_ffn_hidden_size=256, params_dtype=BF16)
    ottava.prepare(layer, FORMATS["block"](), keep_casts=True)
    x, padding = torch.randn(999, 256, device=device, dtype=BF16), torch.rand(999, device=device) < 0.3
    logits, bias = torch.randn(999, 8, device=device), torch.zeros(8, device=device)
    histogram, bounds = torch.zeros(8, 1000, dtype=torch.int32, device=device), torch.tensor([-1.0, 1], device=device)
    x[padding] = torch.nan

    def microbatch():
        y, _, experts = layer(x, padding_mask=padding, return_chosen_experts=True)
        again, loss = layer(x, padding_mask=padding, chosen_experts=experts)
        balancing = {"qb_histogram": histogram, "qb_bin_bounds": bounds, "qb_histogram_mode": "fused_atomic"}
        te.router.fused_topk_with_score_function(logits, 2, False, None, None, None, "sigmoid", bias, **balancing)
        return y, again, torch.autograd.grad(again.sum() + loss, list(layer.parameters()))

    first = microbatch()  # the first step waits
    torch.optim.SGD(layer.parameters()).step()  # with no gradients, it only ends the step
    torch.cuda.set_sync_debug_mode("error")
    try:
        later = microbatch()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_identical(later, first)
    assert torch.equal(later[0], later[1]) and all(grad.isfinite().all() for grad in later[2])
    assert (histogram.sum(1) == 2 * 999).all()


def test_cuda_graphs_refresh_cached_weights(device):
    """Three optimizer steps of two microbatches, each microbatch with a graph of its own."""
    layers = [te.GroupedLinear(8, 256, 256, params_dtype=BF16, device=device) for _ in range(2)]
    layers[1].load_state_dict(layers[0].state_dict())
    _, x, sizes, _ = problem(8, device)

    def microbatch(layer, first):
        with under("block"):
            y = layer(x, sizes, first)
        return y.detach(), torch.autograd.grad(y, list(layer.parameters()), x)

    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        microbatch(layers[0], True)
    graphs = {}
    for first in (True, False):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream):
            graphs[first] = graph, microbatch(layers[0], first)
    for _ in range(3):
        for first, (graph, results) in graphs.items():
            graph.replay()
            assert_identical(results, microbatch(layers[1], first))
        for layer in layers:
            torch._foreach_add_([p.data for p in layer.parameters()], results[1], alpha=-1e-3)


@pytest.mark.parametrize(("sizes", "message"), [([70, -6], "is negative"), ([60, 5], "add up to more")])
def test_bad_sizes_assert(sizes, message):
    """A device-side assertion ends the CUDA context, so this takes a process of its own."""
    layer = f"te.GroupedLinear(2, 16, 16)(torch.ones(64, 16).cuda(), torch.tensor({sizes}).cuda())"
    done = python("-c", f"import torch, ottava.pytorch as te; {layer}.cpu()", status=1)
    assert message in done.stdout + done.stderr


def test_permuting_more_than_2_to_the_31_elements(device):
    x, routes = torch.randn(38000, 7168, device=device, dtype=BF16), torch.arange(8, device=device).repeat(38000, 1)
    permuted, row_map = te.moe_permute(x, routes, 0, map_type="index")
    assert torch.equal(permuted[-38000:], x) and torch.equal(
        te.moe_unpermute(permuted, row_map, map_type="index"), 8 * x
    )


@pytest.mark.parametrize(("name", "limit"), [("none", 3e-3), ("block", 0.05)])
def test_experts_of_more_than_2_to_the_31_elements(device, name, limit):
    layer = te.GroupedLinear(2, 8192, 128, bias=False, params_dtype=BF16, device=device)
    x, grad = (torch.randn(270_000, n, device=device, dtype=BF16) for n in (8192, 128))
    with under(name):
        y = layer(x.requires_grad_(), [269_700, 300])
    y.backward(grad)
    last, dy, weight = x[-300:].double(), grad[-300:].double(), layer.weight1.double()
    assert kernel_error(y[-300:], last @ weight.T) < limit and kernel_error(x.grad[-300:], dy @ weight) < limit
    assert kernel_error(layer.weight1.grad, dy.T @ last) < limit
