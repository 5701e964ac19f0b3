"""The fused expert MLP against plain float64 PyTorch, and against its three operations run apart."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from support.common import assert_identical, error, output_grad
from support.experts import FORMATS, expert_mlp, expert_step, randomized

import ottava
import ottava.pytorch as te
from ottava.pytorch import ops

SIZES = [5, 44, 0, 1]


def halves(x, run=None):
    return (half.flatten(1) for half in x.unflatten(1, (-1, 2, run or x.shape[1] // 2)).unbind(2))


def swiglu(a, u):
    return F.silu(a) * u


def clamped(a, u):
    a = a.clamp_max(0.5)
    return a * torch.sigmoid(1.702 * a) * (u.clamp(-0.5, 0.5) + 1)


def situ(a, u):
    return 4 * torch.tanh(a / 4) * torch.sigmoid(a) * 25 * torch.tanh(u / 25)


ACTIVATIONS = {
    "swiglu": (ops.ScaledSwiGLU, lambda x: swiglu(*halves(x))),
    "interleaved": (lambda: ops.ScaledSwiGLU(8), lambda x: swiglu(*halves(x, 8))),
    "recomputed": (lambda: ops.ScaledSReLU(activation_recompute_in_mlp=True), lambda x: x.relu().square()),
    "clamped": (lambda: ops.ScaledClampedQGeGLU(1, limit=0.5), lambda x: clamped(*halves(x, 1))),
    "situ": (ops.ScaledSiTUGLU, lambda x: situ(*halves(x))),
    "tanh": (lambda: ops.ScaledTanhSReLU(tanh_clamp_scale=2), lambda x: (2 * torch.tanh(x.relu() / 2)).square()),
}


def inputs(rows, hidden, device, dtype=torch.float32):
    return torch.randn(rows, hidden, device=device, dtype=dtype), torch.rand(rows, device=device, dtype=dtype)


def exact(module, x, sizes, probs, function=ACTIVATIONS["swiglu"][1]):
    twin = copy.deepcopy(module).double()

    def linear(op, x, scale=1):
        weights, biases, *_ = op._stage_inputs()
        parts = [F.linear(part, weight) for part, weight in zip(x.split(sizes), weights)]
        offsets = [bias.expand(size, -1) for bias, size in zip(biases, sizes)]
        return torch.cat(parts) + (torch.cat(offsets) * scale if biases else 0)

    def call(x, _, probs, __):
        h = function(linear(twin[0], x)) * probs[:, None]
        return linear(twin[2], h, probs[:, None] if twin[2].scale_bias else 1)

    return expert_step(twin, x.double(), sizes, probs.double(), None, call, output_grad(x).double())


def worst(got, want):
    return max(error(got[name], want[name]) for name in want)


def fused_and_unfused(module, x, sizes, probs, name, steps=1):
    results = []
    for mode in ("fused", "unfused"):
        twin = copy.deepcopy(module)
        with ottava.force(**({} if mode == "fused" else {"fusion": mode})), ottava.explain() as report:
            results.append([expert_step(twin, x, sizes, probs, FORMATS[name]()) for _ in range(steps)][-1])
        assert report.backends("fusion") == {mode}
    return results


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(device, name):
    (make, function), (x, probs) = ACTIVATIONS[name], inputs(50, 40, device)
    module = expert_mlp(4, 40, 24, device, activation=make(), bias=True)
    for got in fused_and_unfused(module, x, SIZES, probs, "none"):
        assert worst(got, exact(module, x, SIZES, probs, function)) < 1e-5
    assert worst(*fused_and_unfused(module, x, SIZES, probs, "block")) < 1e-5


@pytest.mark.parametrize("seed", range(6))
def test_random_shapes(device, seed):
    rng = random.Random(seed)
    sizes, hidden = (
        [rng.choice([0, 1, rng.randrange(300)]) for _ in range(rng.randrange(1, 6))] + [2],
        rng.randrange(1, 70),
    )
    module, (x, probs) = (
        expert_mlp(len(sizes), hidden, rng.randrange(1, 70), device),
        inputs(sum(sizes), hidden, device),
    )
    assert worst(expert_step(module, x, sizes, probs), exact(module, x, sizes, probs)) < 1e-5


def check_recipe(name, device, sizes, hidden, ffn):
    module = expert_mlp(len(sizes), hidden, ffn, device, torch.bfloat16)
    x, probs = inputs(sum(sizes), hidden, device, torch.bfloat16)
    fused, unfused = fused_and_unfused(
        module, x, torch.tensor(sizes, device=device), probs, name, 1 + ("delayed" in name)
    )
    assert error(fused.pop("probs"), unfused["probs"]) < 2**-10  # an epilogue sums it in another order
    assert worst(unfused, fused) == 0
    fused["probs"] = unfused["probs"]
    assert worst(fused, exact(module, x, sizes, probs)) < (0.01 if name == "none" else 0.5 if "fp4" in name else 0.13)


@pytest.mark.parametrize("name", FORMATS)
def test_every_recipe_and_format(device, name):
    """With HYBRID, gradients are E5M2. Reading them as E4M3 would be off by far more than these bounds."""
    check_recipe(name, device, [150, 0, 44], 128, 128)


@pytest.mark.parametrize("name", ["none", pytest.param("delayed", marks=pytest.mark.slow), "mxfp8-hybrid"])
def test_on_the_kernels(kernel_device, name):
    with ottava.explain() as report:
        check_recipe(name, kernel_device, [30, 0, 44], 64, 32)
    assert report.backends("grouped_cast") == {"triton"} and "reference" not in report.backends("grouped_gemm")


@pytest.mark.parametrize("name", ["none", pytest.param("current", marks=pytest.mark.slow), "mxfp8"])
def test_rows_past_the_sizes(kernel_device, name):
    """One expert in a longer buffer, whose other rows hold NaN."""
    module, (x, probs) = (
        expert_mlp(1, 32, 32, kernel_device, torch.bfloat16),
        inputs(256, 32, kernel_device, torch.bfloat16),
    )
    grad = output_grad(x)
    x[100:] = probs[100:] = grad[100:] = torch.nan
    got = expert_step(module, x, [100], probs, name, grad=grad)
    for key, want in expert_step(module, x[:100], [100], probs[:100], name, grad=grad[:100]).items():
        assert_identical(got[key][: len(want)], want)
        assert not got[key][len(want) :].any()


@pytest.mark.parametrize("name", ["current", "block", "mxfp8-hybrid", "nvfp4"])
def test_an_infinite_gradient_stays_visible_and_with_its_expert(device, name):
    module, (x, probs) = expert_mlp(4, 32, 32, device), inputs(50, 32, device)
    grad = output_grad(x)
    grad[7, 3] = torch.inf
    got = expert_step(module, x, SIZES, probs, FORMATS[name](), grad=grad)
    assert [got[f"0.weight{index}"].isfinite().all().item() for index in range(4)] == [True, False, True, True]


def test_scaled_bias(device):
    first, second = (ops.GroupedLinear(4, 16, 16, scale_bias=scaled, device=device) for scaled in (False, True))
    module, (x, probs) = randomized(ops.Sequential(first, ops.ScaledSReLU(), second)), inputs(50, 16, device)
    with ottava.explain() as report:
        got = expert_step(module, x, SIZES, probs, call=lambda x, s, p, _: module(x, s, p, s, p))
    assert report.backends("fusion") == {"fused"}
    assert worst(got, exact(module, x, SIZES, probs, ACTIVATIONS["recomputed"][1])) < 1e-5


def test_declining_is_explained(device):
    module, (x, probs) = expert_mlp(4, 16, 16, device), inputs(50, 16, device)
    sizes = torch.tensor(SIZES, device=device)
    with ottava.explain() as report:
        y = module(x, sizes, probs, sizes.clone())
    assert "not fused: needs both linears to be given the same sizes" in str(report)
    assert torch.equal(y, module(x, sizes, probs, sizes))


@pytest.mark.parametrize("trained", ["probs", "0.weight1", "2.weight1", "0.bias1"])
def test_only_one_gradient_is_wanted(device, trained):
    module, (x, probs) = expert_mlp(4, 16, 16, device, bias=True), inputs(50, 16, device)
    want = expert_step(module, x, SIZES, probs, "current")[trained]
    module.requires_grad_(False).zero_grad()
    leaf = (probs if trained == "probs" else module.get_parameter(trained)).requires_grad_()
    with te.autocast():
        module(x, SIZES, probs, SIZES).backward(output_grad(x))
    assert error(leaf.grad, want) < 1e-6  # a cast with fewer results has other tiles, and sums in another order


@pytest.mark.parametrize("reentrant", [False, True])
def test_recompute(device, reentrant):
    module, (x, probs) = expert_mlp(4, 16, 16, device), inputs(50, 16, device)
    twin = copy.deepcopy(module)
    replayed = lambda *args: torch.utils.checkpoint.checkpoint(twin, *args, use_reentrant=reentrant)
    for step, sizes in enumerate([SIZES, SIZES, torch.tensor(SIZES, device=device)], 1):
        want = expert_step(module, x * step, sizes, probs, "delayed")
        with ottava.explain() as report:
            assert_identical(expert_step(twin, x * step, sizes, probs, "delayed", replayed), want)
        assert report.backends("fusion") == {"fused"}
    assert_identical(twin.state_dict(), module.state_dict())


def test_changing_any_weight_between_the_passes_raises(device):
    module, (x, probs) = expert_mlp(4, 16, 16, device), inputs(50, 16, device)
    y = module(x.requires_grad_(), SIZES, probs, SIZES)
    module[0].weight1.detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@torch._dynamo.config.patch(error_on_recompile=True)
@pytest.mark.parametrize(("name", "single"), [("none", False), ("delayed", True), ("block", True)])
def test_one_graph_serves_all_sizes(device, name, single):
    module = ottava.prepare(expert_mlp(4, 32, 16, device, single_grouped_weight=single), FORMATS[name]())
    twin = copy.deepcopy(module)
    torch.compiler.reset()
    compiled = torch.compile(twin, fullgraph=True, dynamic=True, backend="aot_eager")
    for sizes in ([5, 44, 0, 1], [0, 0, 300, 7], [20, 20, 20, 20]):
        (x, probs), sizes = inputs(sum(sizes), 32, device), torch.tensor(sizes, device=device)
        results = []
        for layer, call in ((module, module), (twin, compiled)):
            leaves = [t.detach().requires_grad_() for t in (x, probs)]
            y = call(leaves[0], sizes, leaves[1], sizes)
            results.append((y, torch.autograd.grad(y, [*leaves, *layer.parameters()], output_grad(y))))
        assert_identical(*results)
    assert_identical(twin.state_dict(), module.state_dict())


@pytest.mark.parametrize(("scale_bias", "tail"), [(False, 0), (True, 0), (False, 6), (True, 6)])
@pytest.mark.parametrize("mode", ["fused", "unfused"])
def test_the_callers_buffers(device, mode, scale_bias, tail):
    """Megatron-Core names the two linears by the indices 0 and -1. The rows of no expert keep their contents."""
    keys, (x, probs) = ops.basic.grouped_linear, inputs(50 + tail, 16, device)
    first, second = (ops.GroupedLinear(4, 16, 16, scale_bias=scaled, device=device) for scaled in (False, scale_bias))
    module = randomized(ops.Sequential(first, ops.ScaledSReLU(), second))
    out, dgrad, seen = torch.full_like(x, 7), torch.full_like(x, 7), []

    def call(x, sizes, probs, _):
        x.register_hook(lambda grad: seen.append(grad.data_ptr()))
        buffers = {0: {keys.GRAD_INPUT_BUFFER_KEY: dgrad}, -1: {keys.OUTPUT_BUFFER_KEY: out}}
        return module(x, sizes, probs, sizes, *[probs] * scale_bias, op_kwargs=buffers)

    with ottava.force(**({} if mode == "fused" else {"fusion": mode})), ottava.explain() as report:
        got = expert_step(module, x, SIZES, probs, call=call, grad=F.pad(output_grad(x[:50]), (0, 0, 0, tail)))
    assert report.backends("fusion") == {mode} and [got["out"].data_ptr(), *seen] == [out.data_ptr(), dgrad.data_ptr()]
    assert (out[50:] == 7).all() and (dgrad[50:] == 7).all()
    got |= {"out": out[:50], "x": dgrad[:50], "probs": got["probs"][:50]}
    assert worst(got, exact(module, x[:50], SIZES, probs[:50], ACTIVATIONS["recomputed"][1])) < 1e-5


def test_buffers_that_the_fusion_cannot_fill_or_that_do_not_fit(device):
    module, (x, probs) = expert_mlp(4, 16, 16, device), inputs(50, 16, device)
    middle = x.new_empty(50, 32)
    with ottava.explain() as report:
        module(x, SIZES, probs, SIZES, op_kwargs={module[0]: {"output": middle}})
    assert "takes no 'output'" in str(report) and torch.equal(middle, module[0](x, SIZES))
    with pytest.raises(ValueError, match=r"output is .*pass a buffer"):
        module(x, SIZES, probs, SIZES, op_kwargs={2: {"output": middle}})
    with pytest.raises(ValueError, match="under two keys"):
        module(x, SIZES, probs, SIZES, op_kwargs={2: {"output": x}, -1: {"output": x}})


def test_the_input_is_cast_to_the_weights_dtype(device):
    module, (x, probs) = expert_mlp(4, 16, 16, device, torch.bfloat16), inputs(50, 16, device)
    with ottava.explain() as report:
        got = expert_step(module, x, SIZES, probs)
    assert report.backends("fusion") == {"fused"} and got["x"].dtype == torch.float32
    assert_identical(got["out"], module(x.bfloat16(), SIZES, probs, SIZES))
