"""The dense layers against FP64 and against the PyTorch side, and under JAX's transformations."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from jax.ad_checkpoint import print_saved_residuals
from support.common import QUANTIZED, RECIPES, under
from support.for_jax import draw, error, to_torch, torch_grads, with_grads

import ottava
import ottava.pytorch as te
from ottava.common import recipe
from ottava.common.functions import activation_named
from ottava.jax.activation import _NAMES, activation
from ottava.jax.dense import dense, grouped_dense
from ottava.jax.layernorm import layernorm
from ottava.jax.layernorm_dense import layernorm_dense
from ottava.jax.layernorm_mlp import layernorm_mlp
from ottava.jax.permutation import token_combine, token_dispatch
from ottava.jax.quantize import QuantizerSet
from ottava.kernels.operands import Activated
from ottava.pytorch.functional import sources

FP32, FP8, HALF = 2e-4, 2e-3, 1.5e-2  # as in tests/parity
slow = functools.partial(pytest.param, marks=pytest.mark.slow)
# The two sides draw other seeds.
EXACT = RECIPES | {
    "nvfp4": lambda: recipe.NVFP4BlockScaling(disable_stochastic_rounding=True),
    "mxfp4": lambda: recipe.MXFP4BlockScaling(disable_stochastic_rounding=True),
    "dequantized": lambda: recipe.MXFP8BlockScaling(backward_override="dequantized"),
    "high_precision": lambda: recipe.Float8CurrentScaling(backward_override="high_precision"),
    "margin": lambda: recipe.DelayedScaling(margin=2, amax_history_len=3, amax_compute_algo="most_recent"),
    "callbacks": lambda: recipe.DelayedScaling(
        amax_history_len=2, scaling_factor_compute_algo=lambda amax, scale, top, _: top / amax / 3
    ),
}


def quantizers(name, **options):
    return QuantizerSet.create(EXACT[name](), **options)


def linear(x, kernel, bias, chosen):
    return dense(x, kernel, bias, ((-1,), (0,)), quantizer_set=chosen)


def mlp(x, gamma, beta, first, second, biases, chosen):
    options = {"activation_type": ("silu", "linear"), "quantizer_sets": chosen}
    return layernorm_mlp(x, gamma, beta, (first, second), biases, "layernorm", epsilon=1e-5, **options)


@torch.no_grad()
def assign(module, parameters):
    """After a load, torch's layers would take their first delayed scales from the data."""
    for key, array in parameters.items():
        getattr(module, key).copy_(to_torch(array))


def torch_step(module, name, x, parameters):
    """`parameters` maps torch's names to arrays in JAX's layout."""
    as_torch = lambda key, array: (
        array.reshape(len(array), -1).T if array.ndim > 1 and "weight" in key else array.ravel()
    )
    assign(module, {key: as_torch(key, array) for key, array in parameters.items()})
    module.zero_grad()
    x = to_torch(x).requires_grad_()
    with under(name):
        out = module(x)
    out.backward(to_torch(draw("grad", *out.shape), out.dtype))
    grads = [getattr(module, key).grad for key in parameters]
    return out, x.grad, *(g.t().reshape(array.shape) for g, array in zip(grads, parameters.values()))


def gemm_backend(name):
    if jax.default_backend() == "cpu":
        return "reference"
    return "xla-fp8" if name in ("delayed", "current", "rowwise") else "decoded"


@pytest.mark.parametrize(
    "name", [slow(name) if name in ("mxfp4", "margin", "high_precision", "rowwise") else name for name in EXACT]
)
def test_dense_matches_torch(name):
    """Three steps, so that delayed scales lag. No size is a multiple of a block."""
    module, chosen, state = te.Linear(136, 40, device="cpu"), EXACT[name](), quantizers(name)
    parameters, step = {"weight": draw("kernel", 136, 40), "bias": draw("bias", 40)}, jax.jit(with_grads(linear))
    with ottava.explain() as report:
        step.lower(draw("x", 3, 11, 136), *parameters.values(), state)
    assert name not in QUANTIZED or report.backends("gemm") == {gemm_backend(name)}
    for scale in (1.0, 6.0, 0.2):
        x = draw(f"x{scale}", 3, 11, 136, scale=scale)
        *got, state = step(x, *parameters.values(), state)
        assert error(got, torch_step(module, chosen, x, parameters)) < (FP32 if name == "none" else FP8)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *((name, jnp.float32) for name in ("none", "delayed")),
        ("current", jnp.bfloat16),
        *(slow(name, jnp.bfloat16) for name in ("none", "delayed", "rowwise", "block", "mxfp8", "nvfp4", "mxfp4")),
        slow("current", jnp.float32),
        slow("current", jnp.float16),
    ],
)
def test_mlp_matches_torch(name, dtype):
    shapes = {"layer_norm_weight": (32,), "layer_norm_bias": (32,), "fc1_weight": (32, 2, 48), "fc2_weight": (48, 32)}
    shapes |= {"fc1_bias": (2, 48), "fc2_bias": (32,)}
    parameters = {key: draw(key, *shape, dtype=dtype, scale=0.3) for key, shape in shapes.items()}
    x, arrays = draw("x", 2, 20, 32, dtype=dtype), list(parameters.values())
    module = te.LayerNormMLP(32, 48, activation="swiglu", device="cpu", params_dtype=to_torch(x).dtype)
    step, state, chosen = jax.jit(with_grads(mlp)), [quantizers(name)] * 2, EXACT[name]()
    limit = HALF if dtype != jnp.float32 else FP32 if name == "none" else FP8
    for _ in range(2):
        with ottava.force(gemm="xla" if name == "none" else "reference"):  # a GEMM's last bit can flip the next codes
            *got, state = step(x, *arrays[:4], arrays[4:], state)
        assert error(got, torch_step(module, chosen, x, parameters)) < limit


@pytest.mark.parametrize(
    ("name", "backend", "dtype"),
    [
        ("current", "xla-fp8", jnp.bfloat16),
        slow("current", "xla-fp8", jnp.float16),
        slow("rowwise", "xla-fp8", jnp.float32),
        slow("mxfp8", "decoded", jnp.bfloat16),
        slow("nvfp4", "decoded", jnp.bfloat16),
    ],
)
def test_gpu_gemms_match_the_reference(as_h100, name, backend, dtype):
    arguments = *(draw(str(shape), *shape, dtype=dtype) for shape in ((3, 50, 264), (264, 72), (72,))), quantizers(name)
    with ottava.explain() as report:
        got = jax.jit(with_grads(linear))(*arguments)
    with ottava.force(gemm="reference"):
        want = jax.jit(with_grads(linear))(*arguments)
    assert report.backends("gemm") == {backend}
    assert report.emulated == (backend == "decoded")
    assert error(got, want) < (FP8 if dtype == jnp.float32 else 2**-8)


def test_current_scaling_gives_xla_three_fp8_gemms(as_h100):
    x, kernel = draw("x", 256, 512, dtype=jnp.bfloat16), draw("kernel", 512, 256, dtype=jnp.bfloat16)
    traced = jax.jit(with_grads(linear)).trace(x, kernel, None, quantizers("current"))
    lowered = traced.lower(lowering_platforms=("cuda",))
    dots = [line for line in lowered.as_text().splitlines() if "dot_general" in line]
    facts = [(line.count("f8E4M3FN>"), line.count("f8E5M2>"), "HIGHEST" in line, "xbf16>" in line) for line in dots]
    assert facts == [(2, 0, True, True), (1, 1, True, True), (1, 1, True, True)]
    if jax.default_backend() == "gpu":
        compiled = lowered.compile().as_text()
        assert "matmul$f8" in compiled or any("f8e" in line and "gemm" in line for line in compiled.splitlines())


@pytest.mark.gpu
def test_a_weight_gradient_over_65536_tokens_keeps_its_precision():
    """Products of one sign show it if the tensor cores' partial sums are not promoted to FP32."""
    x, grad = abs(draw("x", 65536, 128)), abs(draw("grad", 65536, 128))
    wgrad = lambda x, grad: jax.vjp(lambda w: linear(x, w, None, quantizers("current")), x[:128])[1](grad)
    with ottava.force(gemm="xla-fp8"):
        got = jax.jit(wgrad)(x, grad)
    with ottava.force(gemm="reference"):
        assert error(got, jax.jit(lambda *arrays: wgrad(*arrays))(x, grad)) < FP8


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["delayed", "current"])
def test_a_forward_product_of_53248_terms_keeps_its_precision(name):
    x, kernel = abs(draw("x", 128, 53248)), abs(draw("kernel", 53248, 128))
    forward = lambda x, kernel: linear(x, kernel, None, quantizers(name))
    with ottava.force(gemm="xla-fp8"):
        got = jax.jit(forward)(x, kernel)
    with ottava.force(gemm="reference"):
        assert error(got, jax.jit(lambda *arrays: forward(*arrays))(x, kernel)) < FP8


@pytest.mark.slow
def test_any_contraction_matches_fp64():
    x, kernel, dims = draw("x", 5, 3, 4, 6), draw("kernel", 6, 7, 3, 2), ((1, 3), (2, 0))
    want = torch_grads(lambda x, kernel: torch.tensordot(x, kernel, dims), x, kernel)
    for name, limit in (("none", 1e-6), ("mxfp8", 0.06)):
        function = functools.partial(dense, contracting_dims=dims, quantizer_set=quantizers(name))
        assert error(jax.jit(with_grads(function))(x, kernel), want) < limit


@pytest.mark.parametrize("name", [name if name == "current" else slow(name) for name in QUANTIZED])
def test_zeros_stay_zeros_and_inf_stays_visible(name):
    @jax.jit
    def step(x, grad):
        out, pullback = jax.vjp(
            lambda x, w: linear(x, w, None, QuantizerSet.create(RECIPES[name]())), x, draw("w", 9, 5)
        )
        return out, *pullback(grad)

    assert not any(np.any(result) for result in step(np.zeros((1, 9), "f"), np.zeros((1, 5), "f")))
    assert not any(np.isfinite(grad).all() for grad in step(draw("x", 1, 9), np.float32([[1, np.inf, 1, 1, 1]]))[1:])
    assert not np.any(step(np.zeros((0, 9), "f"), np.zeros((0, 5), "f"))[2])


def test_a_second_derivative_is_refused():
    slope = jax.grad(lambda x: jnp.square(linear(x, draw("w", 8, 4), None, quantizers("current"))).sum())
    with pytest.raises(TypeError, match="nor quantized layers a second one"):
        jax.eval_shape(jax.grad(lambda x: slope(x).sum()), draw("x", 2, 8))


def test_checkpoint_policies_can_save_the_quantized_copies(capsys):
    chosen = dataclasses.replace(quantizers("current"), checkpoint_name="copies")
    policy = jax.checkpoint_policies.save_only_these_names("copies")
    layer = jax.checkpoint(lambda x, kernel: linear(x, kernel, None, chosen), policy=policy)
    print_saved_residuals(layer, draw("x", 2, 8), draw("w", 8, 4))
    assert sorted(re.findall(r"^(\S+\[.,[248]\])", capsys.readouterr().out, re.M)) == [
        "f8_e4m3fn[8,2]",
        "f8_e4m3fn[8,4]",
    ]


def test_norms_match_fp64():
    x, gamma, beta, kernel = draw("x", 3, 5, 24), draw("gamma", 24), draw("beta", 24), draw("kernel", 24, 2, 3)
    got = jax.jit(with_grads(lambda *arrays: layernorm(*arrays, "layernorm", True)))(x, gamma, beta)
    assert error(got, torch_grads(lambda x, g, b: F.layer_norm(x, (24,), g + 1, b, 1e-6), x, gamma, beta)) < 1e-6
    got = jax.jit(with_grads(lambda *arrays: layernorm_dense(*arrays, None, norm_type="rmsnorm")))(
        x[0, 0], kernel, gamma
    )
    want = torch_grads(lambda x, w, g: torch.tensordot(F.rms_norm(x, (24,), g, 1e-6), w, 1), x[0, 0], kernel, gamma)
    assert error(got, want) < 1e-6


def test_activations_match_torch():
    inputs = {names: draw("x", 9, len(names), 16, scale=4).round(1) for names in _NAMES}
    got = jax.jit(lambda xs: {n: with_grads(lambda x: activation(x, n))(x) for n, x in xs.items()})(inputs)
    for names, x in inputs.items():
        want = torch_grads(lambda x: sources.compute(Activated(x.flatten(1), activation_named(_NAMES[names]))), x)
        assert error(got[names], want) < 1e-5, names


@pytest.mark.parametrize("name", [name if name == "mxfp8" else slow(name) for name in RECIPES])
def test_grouped_dense_is_separate_linears(name):
    """One expert is empty, one has far larger inputs, and the buffer ends in NaN."""
    sizes, x, kernel, bias = [5, 0, 44, 1], draw("x", 53, 24), draw("kernel", 4, 24, 40), draw("bias", 4, 40)
    x[:5] *= 100
    x[50:] = np.nan
    ends, grad, state = np.cumsum(sizes), draw("grad", 53, 40), quantizers(name, n_groups=4)
    step = jax.jit(with_grads(lambda x, w, b, q: grouped_dense(x, w, jnp.array(sizes), bias=b, quantizer_set=q)))
    modules, chosen = [te.Linear(24, 40, device="cpu") for _ in sizes], EXACT[name]()
    for _ in range(2):
        out, dx, dkernel, dbias, state = jax.tree.map(np.asarray, step(x, kernel, bias, state))
        assert not (out[50:].any() or dx[50:].any() or dkernel[1].any() or dbias[1].any())
        for expert in (0, 2, 3):
            rows, module = slice(ends[expert] - sizes[expert], ends[expert]), modules[expert]
            assign(module, {"weight": kernel[expert].T, "bias": bias[expert]})
            leaves = to_torch(x[rows]).requires_grad_(), module.weight, module.bias
            with under(chosen):
                y = module(leaves[0])
            want = y, *torch.autograd.grad(y, leaves, to_torch(grad[rows]))
            assert error((out[rows], dx[rows], dkernel[expert].T, dbias[expert]), want) < FP8


def test_experts_without_any_token():
    def experts(x, kernel):
        copies, _, row_id_map, offsets, sizes = token_dispatch(x, np.zeros((0, 2)), 0, align_size=4)
        return token_combine(grouped_dense(copies[:0], kernel, sizes), row_id_map, pad_offsets=offsets)

    out, _, dkernel = jax.jit(with_grads(experts))(draw("x", 0, 8), draw("kernel", 2, 8, 4))
    assert out.shape == (0, 4) and not np.any(dkernel)


def test_grouped_dense_under_vmap():
    x, kernel, sizes = draw("x", 2, 9, 8), draw("kernel", 3, 8, 4), np.array([[2, 3, 4], [0, 9, 0]])
    got = jax.jit(with_grads(lambda x, w: jax.vmap(grouped_dense, (0, None, 0))(x, w, sizes)))(x, kernel)
    owners = np.stack([np.repeat(range(3), row) for row in sizes])
    assert error(got, torch_grads(lambda x, w: torch.einsum("btk,btkn->btn", x, w[owners]), x, kernel)) < 1e-6


def test_scan_and_remat_change_nothing(fp32_gemms):
    x, kernels = draw("x", 6, 16), draw("kernels", 3, 16, 16, scale=0.3)
    states = jax.tree.map(lambda leaf: np.stack([leaf] * 3), quantizers("delayed"))
    layer = lambda x, each: (linear(x, each[0], None, each[1]), None)

    def looped(x, *stacked):
        for index in range(3):
            x = layer(x, jax.tree.map(lambda leaf: leaf[index], stacked))[0]
        return x

    scanned = lambda x, *stacked: jax.lax.scan(jax.checkpoint(layer), x, stacked)[0]
    assert error(*(jax.jit(with_grads(function))(x, kernels, states) for function in (scanned, looped))) < 1e-6


def test_one_state_under_vmap_sees_the_whole_batch(fp32_gemms):
    arguments = draw("x", 3, 5, 16), draw("kernel", 16, 8), None, quantizers("delayed")
    mapped = jax.vmap(linear, (0, None, None, None))
    assert error(*(jax.jit(with_grads(function))(*arguments) for function in (mapped, linear))) < 1e-6


def test_a_state_that_got_no_gradient_starts_afresh():
    x, kernel, fresh, step = draw("x", 5, 16), draw("kernel", 16, 8), quantizers("delayed"), jax.jit(with_grads(linear))
    assert error(step(x, kernel, None, jax.tree.map(jnp.zeros_like, fresh)), step(x, kernel, None, fresh)) == 0


@pytest.mark.parametrize("align", [None, 4])
def test_tokens_go_to_their_experts_and_back(align):
    x, probs, routes = draw("x", 11, 6), draw("probs", 11, 4), draw("routes", 11, 4) > 0.3
    routes[:, 2], routes[3] = False, False
    count = int(routes.sum())

    def round_trip(x, probs):
        copies, _, row_id_map, offsets, _ = token_dispatch(x, routes, count + 2, probs, align)
        return token_combine(jnp.cos(copies), row_id_map, probs, offsets)

    want = torch_grads(lambda x, probs: x.cos() * (probs * torch.from_numpy(routes)).sum(1, keepdim=True), x, probs)
    assert error(jax.jit(with_grads(round_trip))(x, probs), want) < 1e-6
    copies, sorted_probs, *_, counts = jax.device_get(
        jax.jit(token_dispatch, static_argnums=(2, 4))(x, routes, count, probs, align)
    )
    assert (counts == routes.sum(0) + -routes.sum(0) % (align or 1)).all()
    for expert, start in enumerate(counts.cumsum() - counts):
        rows = slice(start, start + routes[:, expert].sum())
        assert (copies[rows] == x[routes[:, expert]]).all()
        assert (sorted_probs[rows] == probs[routes[:, expert], expert]).all()
    assert np.count_nonzero(copies.any(1)) == count
