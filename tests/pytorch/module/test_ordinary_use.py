"""What training code does to any layer, and what kernels that read raw memory must not trip over."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.common import QUANTIZED, RECIPES, assert_identical, error, kernel_error, output_grad, step, under
from support.experts import FORMATS, expert_mlp, expert_step

import ottava
import ottava.pytorch as te
from ottava.common import recipe
from ottava.pytorch.optimizers import FusedAdam
from ottava.pytorch.runtime import tape

BF16 = torch.bfloat16
FP8 = ["delayed", "current", "rowwise", "block"]


@pytest.mark.parametrize("name", QUANTIZED)
def test_every_recipe_promotes_all_its_sums(name):
    assert all(RECIPES[name]().plan().promote)


def test_fast_accumulation_stays_if_it_is_asked_for():
    fast = recipe.Float8CurrentScaling(fp8_gemm_fprop=recipe.MMParams(use_split_accumulator=False))
    assert fast.plan().promote == (False, True, True)


@pytest.mark.gpu
@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("name", FP8)
def test_long_sums_of_one_sign_stay_accurate(device, name, grouped):
    """FP8 holds these operands exactly, so only the sum errs."""
    width, place = 53248, {"bias": False, "params_dtype": BF16, "device": device}
    x, weight = ((2.0 ** -torch.randint(4, (256, width), device=device)).to(BF16) for _ in range(2))
    layer = te.GroupedLinear(1, width, 256, **place) if grouped else te.Linear(width, 256, **place)
    with torch.no_grad(), under(name):
        next(layer.parameters()).copy_(weight)
        y = layer(x, [256]) if grouped else layer(x)
    assert kernel_error(y, x.double() @ weight.double().T) < 3e-3


def shifted(tensor):
    """The same values, one element into a buffer."""
    return torch.cat([tensor.new_zeros(1), tensor.detach().flatten()])[1:].view(tensor.shape)


def shift_parameters(module):
    for parameter in module.parameters():
        parameter.data = shifted(parameter)


@pytest.mark.parametrize("name", ["none", *FP8, "mxfp8"])
def test_dense_layers_take_tensors_at_odd_offsets(device, name):
    layer, x = te.LayerNormMLP(256, 256, params_dtype=BF16, device=device), torch.randn(512, 256, device=device)
    torch.nn.init.normal_(layer.fc1_bias)
    step(layer, x.to(BF16), name)
    want = step(copy.deepcopy(layer), x.to(BF16), name)
    shift_parameters(layer)
    got = step(layer, shifted(x.to(BF16)), name, grad=shifted(output_grad(want["out"])))
    assert all(error(got[key], want[key]) < 0.03 for key in want)


@pytest.mark.parametrize("name", ["none", "current", "block"])
def test_main_grad_may_lie_at_an_odd_offset(device, name):
    layer = te.Linear(256, 256, bias=False, fuse_wgrad_accumulation=True, params_dtype=BF16, device=device)
    layer.weight.main_grad = shifted(torch.ones(256, 256, device=device))
    x, grad = torch.randn(2, 512, 256, device=device, dtype=BF16)
    step(layer, x, name, grad=grad)
    assert error(layer.weight.main_grad, 1 + grad.double().T @ x.double()) < 0.08


@pytest.mark.parametrize("name", ["none", "block"])
def test_experts_take_tensors_at_odd_offsets(device, name):
    experts = expert_mlp(2, 128, 128, device, BF16, bias=True, single_grouped_weight=True)
    x, probs = torch.randn(200, 128, device=device, dtype=BF16), torch.rand(200, device=device)
    want = expert_step(experts, x, [150, 50], probs, FORMATS[name]())
    shift_parameters(experts)
    got = expert_step(experts, shifted(x), [150, 50], shifted(probs), FORMATS[name]())
    assert all(error(got[key], want[key]) < 0.03 for key in want)


@pytest.mark.gpu
@pytest.mark.parametrize("calls", [1, tape.PATIENCE + 3], ids=["planned", "taped"])
def test_a_new_thread_may_start_with_any_kernel(device, calls):
    x, sizes = torch.randn(700, 256, device=device, dtype=BF16), torch.tensor([400, 300], device=device)
    heads, attention = x.view(700, 1, 2, 128), te.DotProductAttention(2, 128)
    experts = te.GroupedLinear(2, 256, 256, params_dtype=BF16, device=device)
    for call in (lambda: attention(heads, heads, heads), lambda: experts(x, sizes)):
        for _ in range(calls):
            want = call().cpu()
        with ThreadPoolExecutor(1) as pool:
            assert_identical(pool.submit(call).result().cpu(), want)


def negated(tensor):
    """The same values, with their sign kept as a flag."""
    return torch._neg_view(-tensor.detach())


LAYERS = {
    "norm": lambda device: te.LayerNorm(64, device=device),
    "MLP": lambda device: te.LayerNormMLP(64, 64, device=device),
    "attention": lambda device: te.MultiheadAttention(64, 1, attention_dropout=0.0, device=device),
    "activation": lambda device: te.ops.GELU(),
    "experts": lambda device: te.MoE(64, 32, 2, 2, device=device),
}


@pytest.mark.parametrize("kind", LAYERS)
def test_lazily_negated_tensors_keep_their_sign(kernel_device, kind):
    layer, x = LAYERS[kind](kernel_device), torch.randn(8, 2, 64, device=kernel_device)
    call = (lambda x: layer(x)[0]) if kind == "experts" else layer
    with ottava.explain() as report:
        want = step(layer, x, "current", call)
    assert "triton" in str(report)
    for parameter in layer.parameters():
        parameter.data = negated(parameter)
    got = step(layer, negated(x), "current", call, negated(output_grad(want["out"])))
    assert all(error(got[key], want[key]) < 1e-5 for key in want)


def test_adam_keeps_the_sign_of_a_lazily_negated_gradient(kernel_device):
    parameter = torch.nn.Parameter(torch.zeros(8, device=kernel_device))
    parameter.grad = negated(torch.ones_like(parameter))
    FusedAdam([parameter], lr=0.5).step()
    assert error(parameter, torch.full((8,), -0.5)) < 1e-5


def test_a_lazily_negated_buffer_is_refused(device):
    layer, x = te.GroupedLinear(1, 16, 16, device=device), torch.randn(4, 16, device=device)
    with pytest.raises(ValueError, match="resolve_neg"):
        layer(x, [4], out=negated(x))
