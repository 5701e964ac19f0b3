"""The engine on its own: chains that no layer of ours builds, held by modules that inherit nothing from us."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from support.common import RECIPES, assert_identical, error, kernel_error, output_grad, step
from support.experts import FORMATS, expert_mlp, expert_step
from torch import nn

import ottava
import ottava.pytorch as te
from ottava.common import recipe
from ottava.common.functions import ACTIVATIONS, Norm
from ottava.pytorch.functional.permute import by_row, combine, sort_routes, spread
from ottava.pytorch.linear import calls
from ottava.pytorch.linear.chain import Chain, Inputs, Stage, StageInputs
from ottava.pytorch.linear.state import LayerState

RMS = Norm(centered=False, eps=1e-5, zero_centered_gamma=False)
STAGES = Stage(RMS, ACTIVATIONS["swiglu"]), Stage(None, ACTIVATIONS["silu"]), Stage(RMS), Stage()


class Deep(nn.Module):
    """Four linears with norms and activations between them, for all tokens or for each expert's."""

    def __init__(self, experts, device):
        super().__init__()
        stack = () if experts is None else (experts,)
        shapes = [(*stack, *shape) for shape in [(96, 32), (64, 48), (32, 64), (16, 32)]]
        self.weights = nn.ParameterList(torch.randn(shape, device=device) * shape[-1] ** -0.5 for shape in shapes)
        self.gammas = nn.ParameterList(1 + torch.rand(width, device=device) for width in (32, 64))
        self._ottava = LayerState("deep", ("a", "b", "c", "d"), experts)

    def forward(self, x, sizes=None):
        gammas = self.gammas[0], None, self.gammas[1], None
        tensors = tuple(StageInputs((weight,), gamma=gamma) for weight, gamma in zip(self.weights, gammas))
        return calls.run((calls.Layer(self._ottava),), Chain(STAGES), Inputs(x, tensors), sizes=sizes)

    def by_torch(self, x, sizes=None):
        def one(x, a, b, c, d):
            gate, value = (F.rms_norm(x, [32], self.gammas[0], 1e-5) @ a.T).chunk(2, -1)
            return F.rms_norm(F.silu((F.silu(gate) * value) @ b.T), [64], self.gammas[1], 1e-5) @ c.T @ d.T

        if sizes is None:
            return one(x, *self.weights)
        return torch.cat([one(rows, *own) for rows, *own in zip(x.split(sizes), *self.weights)])


@pytest.mark.parametrize("sizes", [None, [25, 0, 15]], ids=["dense", "grouped"])
@pytest.mark.parametrize(("name", "bound"), [("none", 1e-5), ("delayed", 0.25), ("current", 0.25), ("block", 0.25)])
def test_a_chain_of_four(device, sizes, name, bound):
    module, x = Deep(sizes and len(sizes), device), torch.randn(40, 32, device=device)
    exact = copy.deepcopy(module).double()
    want = step(exact, x.double(), call=lambda x: exact.by_torch(x, sizes))
    for _ in range(2):
        got = step(module, x, name, lambda x: module(x, sizes))
    errors = [error(got[key], want[key]) for key in want]
    assert max(errors) < bound and (name == "none" or min(errors) > 1e-3)


def test_each_stage_of_each_expert_has_delayed_scales_of_its_own(device):
    module, x = Deep(3, device), torch.randn(40, 32, device=device)
    step(module, x, "delayed", lambda x: module(x, [25, 0, 15]))
    amaxes = torch.stack([weight.abs().amax((1, 2)) for weight in module.weights], 1)
    assert error(module._ottava.delayed.scaling.forward.scale.view(3, 4, 3)[..., 1], 448 / amaxes) < 1e-6


class Mlp(nn.Module):
    """Two linears with biases, whose weights may be stored either way round. Neither width is a multiple of 128."""

    def __init__(self, experts, transposed, device):
        super().__init__()
        torch.manual_seed(0)
        stack = () if experts is None else (experts,)
        weights = [torch.randn(*stack, *shape, device=device) / 8 for shape in [(2 * 144, 48), (48, 144)]]
        self.biases = nn.ParameterList(torch.randn(weight.shape[:-1], device=device) for weight in weights)
        self.weights = nn.ParameterList(weight.mT.contiguous() if transposed else weight for weight in weights)
        activation = ACTIVATIONS["clamped_swiglu"]._replace(interleave=1)
        self.stages = Stage(None, activation, transposed=transposed), Stage(transposed=transposed)
        self._ottava = LayerState("mlp", ("up", "down"), experts)

    def forward(self, x, sizes=None, first=None, routes=None, factors=None):
        up, down = (StageInputs((weight,), (bias,)) for weight, bias in zip(self.weights, self.biases))
        chain, inputs = (
            Chain(self.stages, combines=True),
            Inputs(x, (up._replace(factors=factors), down), routes=routes),
        )
        return calls.run((calls.Layer(self._ottava),), chain, inputs, first, sizes)


class RowsOnly(te.Quantizer):
    def quantize_impl(self, tensor):
        unit = tensor.abs().amax(1, keepdim=True) / 16
        return (tensor / unit).round() * unit


TREATMENTS = FORMATS | {
    "1x128 weights": lambda: recipe.Float8BlockScaling(w_block_scaling_dim=1),
    "dequantized": lambda: recipe.MXFP8BlockScaling(backward_override="dequantized"),
    "high precision backward": lambda: recipe.Float8BlockScaling(backward_override="high_precision"),
    "custom": lambda: recipe.CustomRecipe(lambda role: RowsOnly(rowwise=True, columnwise=True)),
}


def check_transposed(device, sizes, name, first=None):
    x, results = torch.randn(40, 48, device=device), []
    for transposed in (False, True):
        module = Mlp(sizes and len(sizes), transposed, device)
        for _ in range(2 if "delayed" in name else 1):
            result = step(module, x, TREATMENTS[name](), functools.partial(module, sizes=sizes, first=first))
        assert all(parameter.grad.is_contiguous() for parameter in module.parameters())
        results.append({key: value.mT if transposed and "weights" in key else value for key, value in result.items()})
    want, got = results
    # On a GPU the order of a sum may differ, and so flip a few codes of the next cast.
    assert max(error(got[key], want[key]) for key in want) < (5e-3 if x.is_cuda and name != "none" else 1e-5)


@pytest.mark.parametrize("sizes", [None, [25, 0, 12]], ids=["dense", "grouped"])
@pytest.mark.parametrize("name", TREATMENTS)
def test_a_transposed_weight_is_the_same_weight(device, sizes, name):
    check_transposed(device, sizes, name)


@pytest.mark.parametrize("name", ["none", pytest.param("block", marks=pytest.mark.slow)])
def test_the_kernels_take_a_transposed_weight(kernel_device, name):
    with ottava.explain() as report:
        check_transposed(kernel_device, [25, 0, 12], name)
    assert report.backends("grouped_gemm") <= {"triton", "gluon"}


def test_a_transposed_weight_is_cached_and_calibrated(device):
    check_transposed(device, [25, 0, 12], "block", first=True)
    modules = [Mlp(3, transposed, device) for transposed in (False, True)]
    for module in modules:
        with te.autocast(enabled=False, calibrating=True, recipe=RECIPES["delayed"]()):
            module(torch.ones(40, 48, device=device), [25, 0, 12])
    want, got = (module._ottava.delayed.scaling.forward.amax_history for module in modules)
    assert want.any() and error(got, want) < 1e-6


@pytest.mark.parametrize("name", FORMATS)
def test_gathering_in_the_cast_equals_permuting_first(device, name):
    x, weights = torch.randn(21, 48, device=device), torch.rand(21, 2, device=device)
    routes = sort_routes(torch.randint(4, (21, 2), device=device), 3)
    factors, (module, twin) = by_row(weights, routes), (Mlp(3, False, device) for _ in range(2))

    def permuting(x):
        rows = twin(spread(x, routes.by_token, None, 42), routes.sizes, factors=factors)
        return combine(rows, routes.by_token, None)

    got = step(module, x, FORMATS[name](), lambda x: module(x, routes=routes, factors=factors))
    assert_identical(got, step(twin, x, FORMATS[name](), permuting))


def test_the_tools_find_a_state_in_any_module(device):
    module, x = Deep(None, device), torch.randn(40, 32, device=device)
    want, plain = step(module, x, "current"), step(module, x)
    ottava.prepare(module, recipe.Float8CurrentScaling())
    assert_identical(module(x), want["out"])
    ottava.keep_high_precision(nn.Sequential(module), "0")
    assert_identical(step(module, x, "current"), plain)


def test_experts_take_a_users_quantizer(device):
    class Halving(te.Quantizer):
        def quantize_impl(self, tensor):
            return tensor / 2

    halving = recipe.CustomRecipe(lambda role: Halving(rowwise=True, columnwise=True))
    layer, x = te.GroupedLinear(3, 32, 16, bias=False, device=device), torch.randn(40, 32, device=device)
    got, want = (step(layer, x, chosen, lambda x: layer(x, [25, 0, 10])) for chosen in (halving, None))
    assert all(error(4 * got[key], want[key]) < 1e-6 for key in want)


def test_a_users_quantizer_sees_each_expert_alone(device):
    class Ours(te.Quantizer):
        def quantize_impl(self, tensor):
            return te.Float8CurrentScalingQuantizer(te.DType.kFloat8E4M3, device=device)(tensor)

    own = recipe.CustomRecipe(lambda role: Ours(rowwise=True, columnwise=True))
    built_in = recipe.Float8CurrentScaling(fp8_format=recipe.Format.E4M3)
    module, x = expert_mlp(3, 32, 32, device), torch.randn(40, 32, device=device)
    x[:25] *= 1000
    got, want = (expert_step(module, x, [25, 0, 15], x[:, 0].sin(), chosen)["out"][25:] for chosen in (own, built_in))
    assert error(got, want) < 1e-2


@pytest.mark.gpu
@pytest.mark.parametrize("activation", ["swiglu", "gelu"])
@pytest.mark.parametrize("name", ["none", "delayed", "current", "block"])
def test_a_dense_layer_can_use_epilogues(hopper_device, device, name, activation):
    options = {"activation": activation, "bias": False, "params_dtype": torch.bfloat16, "device": device}
    layer, x = te.LayerNormMLP(512, 1408, **options), torch.randn(37 * 128, 512, device=device, dtype=torch.bfloat16)
    twin, grad = copy.deepcopy(layer), output_grad(x)
    for _ in range(2):
        want = step(twin, x, RECIPES[name](), grad=grad)
        with ottava.force(epilogue="gluon"), ottava.explain() as report:
            got = step(layer, x, RECIPES[name](), grad=grad)
    assert report.backends("epilogue") == {"gluon"}
    assert max(kernel_error(got[key], want[key]) for key in want) < (4e-3 if name == "none" else 4e-2)


@pytest.mark.parametrize("name", ["none", "delayed", "block"])
def test_a_dense_gemm_may_wait_for_its_activation(device, name):
    layer, x = te.LayerNormMLP(32, 48, activation="swiglu", device=device), torch.randn(40, 32, device=device)
    want = step(copy.deepcopy(layer), x, name)
    with ottava.force(epilogue="apart"), ottava.explain() as report:
        assert_identical(step(layer, x, name), want)
    assert report.backends("epilogue") == {"apart"}
