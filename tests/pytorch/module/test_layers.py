"""The dense layers against float64 PyTorch, and the hazards that touch them."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from support.common import (
    QUANTIZED,
    RECIPES,
    assert_identical,
    calls_cublaslt,
    error,
    output_grad,
    scaling_of,
    step,
    under,
)

import ottava
import ottava.pytorch as te
from ottava.common import recipe
from ottava.common.functions import ACTIVATIONS

# Relative error of one GEMM on normal data: each E4M3 operand adds 2.7%, E5M2 5.3%, E2M1 10 to 20%.
NOISE = dict.fromkeys(RECIPES, 0.075) | {"none": 0.005, "nvfp4": 0.25, "mxfp4": 0.3}
FUNCTIONS = {
    "gelu": lambda x: F.gelu(x, approximate="tanh"),
    "qgelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": F.relu,
    "srelu": lambda x: F.relu(x) ** 2,
    "silu": F.silu,
}
GATES = dict(zip(["geglu", "qgeglu", "reglu", "sreglu", "swiglu"], FUNCTIONS.values())) | {"glu": torch.sigmoid}


def activate(name, x):
    if name in FUNCTIONS:
        return FUNCTIONS[name](x)
    a, u = x.chunk(2, -1)
    if name == "clamped_swiglu":
        return FUNCTIONS["qgelu"](a.clamp(max=7)) * (u.clamp(-7, 7) + 1)
    return GATES[name](a) * u


def exactly(layer, x):
    """The step of a float64 twin, computed by torch's own functions."""
    twin = copy.deepcopy(layer).double()

    def forward(x):
        if not isinstance(twin, te.Linear):
            x = F.layer_norm(x, x.shape[-1:], twin.layer_norm_weight, twin.layer_norm_bias)
        if not isinstance(twin, te.LayerNormMLP):
            return F.linear(x, twin.weight, twin.bias)
        return F.linear(
            activate(twin.activation, F.linear(x, twin.fc1_weight, twin.fc1_bias)), twin.fc2_weight, twin.fc2_bias
        )

    return step(twin, x.double(), None, forward)


def build(kind, *sizes, device, dtype=torch.float32, **options):
    layer = kind(*sizes, device=device, params_dtype=dtype, **options)
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, std=parameter.shape[-1] ** -0.5 if parameter.ndim == 2 else 0.5)
    return layer


def assert_within(got, want, limit):
    errors = {name: error(got[name], want[name]) for name in want}
    assert all(value < limit for value in errors.values()), errors


def expected_gemms(name, device):
    if name == "none":
        return {"torch"}
    if device.type == "cpu":
        return {"reference"}
    if name[:2] in ("mx", "nv") and not te.is_mxfp8_available(native=True):
        return {"decoded"}
    return {"cublaslt" + "-direct" * (calls_cublaslt(device) and name != "rowwise")}


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize("kind", [te.Linear, te.LayerNormLinear, te.LayerNormMLP])
def test_each_recipe_is_as_close_as_its_format_allows(device, kind, name):
    options = {"activation": "swiglu"} if kind is te.LayerNormMLP else {}
    layer = build(kind, 256, 384, device=device, dtype=torch.bfloat16, **options)
    x = torch.randn(2, 64, 256, device=device, dtype=torch.bfloat16)
    step(layer, x, name)  # delayed scales need a step to settle
    with ottava.explain() as report:
        got = step(layer, x, name)
    want = exactly(layer, x)
    assert_within(got, want, NOISE[name] * (2 if options else 1))
    assert name == "none" or error(got["out"], want["out"]) > 0.02, "nothing was quantized"
    assert (report.backends("gemm") or report.backends("linear")) == expected_gemms(name, device)
    assert report.backends("cast") <= ({"gluon", "triton"} if device.type == "cuda" else {"reference"})


@pytest.mark.parametrize("name", ["none", "current"])
@pytest.mark.parametrize("kind", [te.LayerNormLinear, te.RMSNorm])
def test_a_gradient_of_zeros_without_memory(kernel_device, kind, name):
    sizes = (32,) * (1 if kind is te.RMSNorm else 2)
    layer, x = kind(*sizes, device=kernel_device), torch.randn(16, 32, device=kernel_device)
    _, *grads = step(layer, x, name, lambda x: torch.sgn(layer(x))).values()
    assert grads and not any(grad.any() for grad in grads)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations(device, activation):
    layer = build(te.LayerNormMLP, 24, 40, activation=activation, device=device)
    with torch.no_grad():
        layer.fc1_weight *= 8  # past the clamps
    x = torch.randn(31, 24, device=device)
    assert_within(step(layer, x), exactly(layer, x), 1e-5)


@pytest.mark.parametrize("name", QUANTIZED)
def test_the_kernels_agree_with_the_reference_through_a_whole_mlp(kernel_device, name):
    layer = build(te.LayerNormMLP, 72, 128, activation="swiglu", device=kernel_device, dtype=torch.float16)
    x, results = torch.randn(50, 72, device=kernel_device).half(), []
    ops = dict.fromkeys(["cast", "amax", "norm", "norm_grad", "gemm", "update_scales"], "reference")
    for forced in ({"gemm": "decoded" if name[:2] in ("mx", "nv") else "triton"}, ops):
        twin = copy.deepcopy(layer)
        with ottava.force(**forced), ottava.explain() as report:
            torch.manual_seed(1)
            results.append([step(twin, x, name) for _ in range(2)][1])
        assert ("reference" in {decision.backend for decision in report}) == (forced is ops)
    assert_within(*results, NOISE[name] / 4)  # a few roundings flip


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize(("rows", "width"), [(1, 256), (7, 712), (33, 256), (33, 712)])
def test_shapes_need_no_padding(device, name, rows, width):
    layer, x = build(te.Linear, width, 712 + 256 - width, device=device), torch.randn(rows, width, device=device)
    assert_within(step(layer, x, name), exactly(layer, x), 1.5 * NOISE[name])


@pytest.mark.parametrize("seed", range(12))
def test_random_shapes(device, seed):
    rng = random.Random(seed)
    name, hidden, ffn = rng.choice(list(RECIPES)[:6]), rng.randint(20, 150), rng.randint(20, 150)
    layer = build(te.LayerNormMLP, hidden, ffn, activation=rng.choice(["gelu", "swiglu"]), device=device)
    x = torch.randn(*[rng.randint(2, 9) for _ in range(rng.randint(1, 3))], hidden, device=device)
    assert_within(step(layer, x, name), exactly(layer, x), 2 * NOISE[name])


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize("shape", [(0, 32), (3, 0, 32)])
def test_no_rows(device, name, shape):
    results = step(
        build(te.LayerNormMLP, 32, 64, activation="swiglu", device=device), torch.zeros(shape, device=device), name
    )
    assert results.pop("out").shape == results.pop("x").shape == shape
    assert all(grad.numel() and not grad.any() for grad in results.values())


def test_a_vector_is_one_row(device):
    layer, x = build(te.Linear, 32, 16, device=device), torch.randn(32, device=device)
    assert_identical(step(layer, x, "current")["out"], step(layer, x[None], "current")["out"][0])


@pytest.mark.parametrize("name", ["none", "current", "mxfp8"])
@pytest.mark.parametrize("kind", [te.Linear, te.LayerNormLinear, te.LayerNorm])
def test_strided_inputs_and_gradients(device, kind, name):
    layer = kind(48, device=device) if kind is te.LayerNorm else build(kind, 48, 48, device=device)
    views = [
        lambda t: t[:48, :48].T,
        lambda t: t[1::2, ::2],
        lambda t: t[:1, :48].expand(48, -1),
        lambda t: t[:48, 1:49],
    ]
    for view in views:
        x, grad = (view(torch.randn(96, 96, device=device)) for _ in range(2))
        before = x.clone(), grad.clone()
        got = step(layer, x, name, grad=grad)
        assert_within(got, step(layer, x.contiguous(), name, grad=grad.contiguous()), 1e-5)
        assert_identical((x, grad), before)


@pytest.mark.parametrize("name", QUANTIZED)
def test_zeros_stay_zeros(device, name):
    layer, x = build(te.Linear, 64, 64, bias=False, device=device), torch.randn(40, 64, device=device)
    x[3] = 0
    assert not step(layer, x, name)["out"][3].any()
    results = step(layer, torch.zeros_like(x), name, grad=torch.zeros_like(x))
    assert not any(value.any() for value in results.values())


@pytest.mark.parametrize("name", QUANTIZED)
@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_a_loss_scaler_sees_a_non_finite_gradient(device, name, value):
    layer, x = build(te.Linear, 64, 64, bias=False, device=device), torch.randn(40, 64, device=device)
    grad = torch.randn_like(x)
    grad[5, 9] = value
    results = step(layer, x, name, grad=grad)
    assert not results["x"].isfinite().all() and not results["weight"].isfinite().all()


def test_finite_overflow_saturates(device):
    layer = te.Linear(16, 16, bias=False, init_method=torch.nn.init.eye_, device=device)
    assert (step(layer, torch.full((16, 16), 1e6, device=device), "delayed")["out"] == 448).all()


@pytest.mark.parametrize("name", ["none", "current", "block", "mxfp8"])
def test_a_second_backward_doubles_the_gradients(device, name):
    layer, x = build(te.LayerNormMLP, 32, 64, device=device), torch.randn(9, 32, device=device)
    once = [grad.clone() for grad in list(step(layer, x, name).values())[2:]]
    layer.zero_grad()
    with under(name):
        out = layer(x)
    out.backward(output_grad(out), retain_graph=True)
    out.backward(output_grad(out))
    assert_identical([p.grad for p in layer.parameters()], [2 * grad for grad in once])


@pytest.mark.parametrize("name", ["none", "delayed", "rowwise", "nvfp4"])
@pytest.mark.parametrize("trained", ["layer_norm_bias", "fc1_weight", "fc1_bias", "fc2_weight", "fc2_bias"])
def test_frozen_parameters_change_no_other_gradient(device, name, trained):
    chosen = recipe.NVFP4BlockScaling(disable_stochastic_rounding=True) if name == "nvfp4" else name
    layer, x = build(te.LayerNormMLP, 32, 64, device=device), torch.randn(9, 32, device=device)
    frozen = copy.deepcopy(layer).requires_grad_(False)
    getattr(frozen, trained).requires_grad_()
    with under(chosen):
        out = frozen(x)
    out.backward(output_grad(out))
    torch.testing.assert_close(getattr(frozen, trained).grad, step(layer, x, chosen)[trained])


@pytest.mark.parametrize("name", ["current", "nvfp4"])
def test_backward_keeps_quantized_activations_and_no_copy_of_a_weight(device, name):
    layer, saved = build(te.Linear, 256, 128, device=device), []
    with under(name), torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        layer(torch.randn(128, 256, device=device, requires_grad=True))
    assert sum(t.nbytes for t in saved if t is not layer.weight) < 128 * 256 * (1.01 if name == "current" else 0.6)


def test_an_output_may_be_changed_in_place(device):
    layer, x = build(te.Linear, 16, 16, device=device), torch.randn(2, 3, 16, device=device)
    assert_identical(step(layer, x, None, lambda x: layer(x).relu_()), step(layer, x, None, lambda x: layer(x).relu()))


@pytest.mark.parametrize("name", ["none", "current", "block", "mxfp8"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_torch_autocast(device, name, dtype):
    layer, x = build(te.LayerNormMLP, 64, 128, device=device), torch.randn(32, 64, device=device)
    got = step(layer, x, name, torch.autocast(device.type, dtype)(layer))
    assert_within(got, exactly(layer, x), 2 * NOISE[name])
    assert got.pop("out").dtype == dtype and {grad.dtype for grad in got.values()} == {torch.float32}


@pytest.mark.parametrize("name", ["none", "current"])
@pytest.mark.parametrize("stored, dtype", [(torch.float16, torch.bfloat16), (torch.bfloat16, torch.float16)])
def test_split_parameters_under_torch_autocast_to_the_other_half(device, name, stored, dtype):
    layer = build(te.Linear, 32, 48, parameters_split=("q", "k"), dtype=stored, device=device)
    x = torch.randn(8, 32, device=device)
    got = step(layer, x, name, torch.autocast(device.type, dtype)(layer))
    weight, bias = (torch.cat([getattr(layer, f"{part}_{key}") for part in "qk"]) for key in ("weight", "bias"))
    assert error(got["out"], F.linear(x.double(), weight.double(), bias.double())) < 2 * NOISE[name]
    assert got["out"].dtype == dtype and got["q_weight"].dtype == got["k_bias"].dtype == stored


@pytest.mark.parametrize("name", ["current", "block", "nvfp4"])
def test_backward_override(device, name):
    layer, x = build(te.Linear, 128, 128, device=device), torch.randn(48, 128, device=device)
    kind = type(RECIPES[name]())
    high, decoded = (step(layer, x, kind(backward_override=mode)) for mode in ("high_precision", "dequantized"))
    assert_identical(high.pop("out"), step(layer, x, name)["out"])
    assert_within(step(layer, x), high, 1e-6)
    schemes, grad = kind().schemes(), output_grad(x)
    x_q, w_q = (te.SchemeQuantizer(scheme)(t.detach()).dequantize() for scheme, t in zip(schemes, (x, layer.weight)))
    assert_within(decoded, {"x": grad @ w_q, "weight": grad.T @ x_q}, 1e-6)


def test_the_legacy_override_keeps_wgrad_in_high_precision(device):
    layer, x = build(te.Linear, 32, 32, device=device), torch.randn(16, 32, device=device)
    got, exact = (
        step(layer, x, recipe.DelayedScaling(override_linear_precision=(False, False, True))),
        exactly(layer, x),
    )
    assert error(got["weight"], exact["weight"]) < 1e-6 < 0.02 < error(got["x"], exact["x"])


def test_changing_what_backward_reads_is_an_error(kernel_device):
    x, quantizer = torch.randn(2, 16, 32, device=kernel_device), te.MXFP8Quantizer(te.DType.kFloat8E4M3)
    with under("mxfp8"):
        out = te.Linear(32, 32, device=kernel_device).half()(q := quantizer(x.half()))
    quantizer.quantize(2 * x.half(), out=q)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_strided_and_quantized_parameters(kernel_device):
    layer = build(te.LayerNormLinear, 32, 24, device=kernel_device, dtype=torch.float16)
    x, odd = torch.randn(8, 32, device=kernel_device).half(), {"weight": te.NVFP4Quantizer()(layer.weight.detach())}
    odd |= {name: torch.randn(len(p), 2).to(p)[:, 0] for name, p in layer.named_parameters() if p.ndim == 1}
    with under("current"):
        got = torch.func.functional_call(layer, odd, x)
        assert_identical(
            got, torch.func.functional_call(layer, {name: (1 * p).contiguous() for name, p in odd.items()}, x)
        )


def test_returned_bias_and_norm(device):
    layer = build(te.LayerNormLinear, 32, 32, return_bias=True, return_layernorm_output=True, device=device)
    x = torch.randn(2, 5, 32, device=device)

    def plainly(x):
        normed = F.layer_norm(x, (32,), layer.layer_norm_weight, layer.layer_norm_bias)
        return F.linear(normed, layer.weight) + 2 * layer.bias + 3 * normed

    ours = lambda x: sum(factor * part for factor, part in enumerate(layer(x), 1))
    assert_within(step(layer, x, None, ours), step(layer, x, None, plainly), 1e-5)


@pytest.mark.parametrize("name", ["none", "current"])
def test_split_parameters_act_as_one(device, name):
    split = build(te.Linear, 32, 48, parameters_split={"q_": 32, "k": 16}, device=device)
    whole, x = te.Linear(32, 48, device=device), torch.randn(8, 32, device=device)
    whole.load_state_dict(
        {key: torch.cat([getattr(split, f"{part}_{key}") for part in "qk"]) for key in ("weight", "bias")}
    )
    got, want = step(split, x, name), step(whole, x, name)
    assert_identical([got["out"], torch.cat([got["q_weight"], got["k_weight"]])], [want["out"], want["weight"]])


@pytest.mark.parametrize("name", ["delayed", "current", "mxfp8"])
def test_quantized_output_feeds_the_next_gemm_as_it_is(device, name):
    first, second = (build(te.Linear, 64, 64, bias=False, device=device) for _ in range(2))
    x = torch.randn(32, 64, device=device, requires_grad=True)
    with under(name):
        hidden = first(x, fp8_output=True, fp8_grad=True)
        with ottava.explain() as report:
            out = second(hidden)
    assert isinstance(hidden, te.QuantizedTensor)
    assert sum(calls for decision, calls in report.calls.items() if decision.op == "cast") == 1  # the weight's
    (grad,) = torch.autograd.grad(out, x, output_grad(out))
    assert isinstance(grad, te.QuantizedTensor)
    assert error(out, x @ first.weight.T @ second.weight.T) < 0.1
    assert error(grad, output_grad(out) @ second.weight @ first.weight) < 0.15


@pytest.mark.parametrize("kind", [te.LayerNorm, te.RMSNorm])
def test_a_norm_over_two_dimensions_matches_torch(device, kind):
    layer, twin = kind((3, 8), device=device), getattr(torch.nn, kind.__name__)((3, 8), eps=1e-5, device=device)
    torch.nn.init.normal_(twin.weight)
    layer.load_state_dict(twin.state_dict())
    x = torch.randn(5, 3, 8, device=device)
    assert_within(step(layer, x), step(twin.double(), x.double()), 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["current", "block", "nvfp4"])
def test_more_than_2_to_the_31_elements(device, name):
    layer = build(te.LayerNormLinear, 4096, 128, bias=False, device=device, dtype=torch.bfloat16)
    x = torch.randn(2**19 + 128, 4096, device=device, dtype=torch.bfloat16)
    grad = torch.zeros(len(x), 128, device=device, dtype=torch.bfloat16)
    grad[-128:] = torch.randn(128, 128)
    got, want = step(layer, x, name, grad=grad), step(layer, x[-128:], None, grad=grad[-128:])
    assert_within(got | {"out": got["out"][-128:], "x": got["x"][-128:]}, want, NOISE[name])


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_layer_on_a_device_that_is_not_the_current_one():
    layer, x = build(te.LayerNormLinear, 64, 64, device="cuda:1"), torch.randn(32, 64, device="cuda:1")
    got = step(layer, x, "delayed")
    assert_within(got, exactly(layer, x), NOISE["delayed"])
    assert got["out"].device == scaling_of(layer).forward.scale.device == x.device
