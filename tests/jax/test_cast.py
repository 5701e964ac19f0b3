"""Codes and scales against those of the PyTorch side, bit for bit."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from support.for_jax import draw, error, to_torch

from ottava.common import recipe
from ottava.common.formats import E5M2, ROW, TENSOR, Casts, Scheme, changed
from ottava.common.recipe import Format
from ottava.jax.core import cast
from ottava.jax.core.exact import divide
from ottava.jax.core.matrix import Matrix
from ottava.jax.quantize import Quantizer, QuantizerSet
from ottava.kernels.operands import empty_quantized, rows_per_scale
from ottava.pytorch.functional import reference
from ottava.pytorch.functional.cast import measure

RECIPES = [
    recipe.DelayedScaling(),
    recipe.Float8CurrentScaling(),
    recipe.Float8CurrentScaling(use_power_2_scales=True, fp8_format=Format.E4M3),
    recipe.Float8RowwiseScaling(),
    recipe.Float8BlockScaling(),
    recipe.Float8BlockScaling(use_f32_scales=True, fp8_format=Format.HYBRID),
    recipe.MXFP8BlockScaling(fp8_format=Format.HYBRID, enable_2d_quantization=True),
    recipe.NVFP4BlockScaling(),
    recipe.MXFP4BlockScaling(),
]
IN_LAYERS = list(dict.fromkeys(scheme for chosen in RECIPES for scheme in QuantizerSet.create(chosen).schemes))
SATURATING = [changed(s, keep_nonfinite=False) for s in IN_LAYERS if s.block[0] < 2 and s.rule not in ("fp32", "pow2")]
SCHEMES = [*IN_LAYERS, *SATURATING[::2], Scheme(E5M2, ROW, "fp32", epsilon=0.01)]
SCALE, SEED = np.float32([3.7]), 12345


def name(scheme):
    return "-".join([str(scheme), scheme.rule, *(field for field in scheme._fields[3:7] if getattr(scheme, field))])


def samples(shape, dtype):
    """Values over many binades, then with zeros and an outlier, then with Inf and NaN, then all zero."""
    spread = draw("x", *shape) * np.exp2(np.round(draw("binades", *shape, scale=4)) + np.arange(shape[0])[:, None] % 12)
    sparse = draw("sparse", *shape, scale=1e-3)
    sparse[3], sparse[:, 32:64], sparse[5, :16], sparse[7, 7] = 0.0, 0.0, -0.0, 300.0
    broken = draw("broken", *shape)
    broken[1, 2], broken[4, 70], broken[-1, -1] = np.inf, np.nan, -np.inf
    return [
        np.clip(spread, -6e4, 6e4).astype(dtype),
        sparse.astype(dtype),
        broken.astype(dtype),
        np.zeros(shape, dtype),
    ]


def by_torch(x, scheme):
    x = to_torch(x)
    basis = torch.from_numpy(SCALE) if scheme.rule == "delayed" else measure(x, scheme, None).rowwise
    copy = empty_quantized(*x.shape, scheme, x.device, basis, False)
    reference.quantize(x.float(), x.dtype, basis, torch.tensor(SEED, dtype=torch.int32), copy)
    return copy


def quantizer(scheme, rows=1, columns=1):
    def quantize(x):
        return cast.quantize(Matrix(x, rows, columns, x.dtype), scheme, jnp.asarray(SCALE), jnp.uint32(SEED))

    return jax.jit(quantize)


def assert_same_bits(got, want):
    """Any NaN equals any other."""
    got, want = (np.where(np.isnan(x), np.nan, x).astype(np.float32) for x in (np.float32(got), np.float32(want)))
    np.testing.assert_array_equal(got.view(np.int32), want.view(np.int32))


def check(scheme, shape, dtype):
    quantize = quantizer(scheme)
    for x in samples(shape, dtype):
        got, want = jax.device_get(quantize(x)), by_torch(x, scheme)
        assert got.data.dtype == cast.CODE_DTYPES[scheme.element]
        assert_same_bits(got.data, reference._decode(want.data, scheme.element)[:, : got.data.shape[1]])
        scales = want.scale.float().repeat_interleave(rows_per_scale(scheme) or 1, 0)
        assert_same_bits(got.scale, scales[: got.scale.shape[0], : got.scale.shape[1]])
        if want.amax is not None:
            assert_same_bits(got.amax.ravel(), want.amax)


@pytest.mark.parametrize("scheme", SCHEMES, ids=name)
def test_codes_and_scales(scheme):
    check(scheme, (139, 267), jnp.bfloat16)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.float16])
@pytest.mark.parametrize("scheme", IN_LAYERS[::2], ids=name)
def test_codes_and_scales_of_other_dtypes(scheme, dtype):
    check(scheme, (256, 512), dtype)


@pytest.mark.parametrize("columns", [(2, 32), pytest.param((4, 10), marks=pytest.mark.slow)])
def test_axes_count_as_if_merged(columns):
    x, scheme = draw("x", 3, 7, *columns), recipe.NVFP4BlockScaling().plan().weight.rowwise
    got, want = quantizer(scheme, 2, 2)(x), quantizer(scheme)(x.reshape(21, -1))
    assert_same_bits(np.reshape(jax.device_get(got.data), (21, -1)), want.data)
    assert error(jax.jit(cast.Quantized.dequantize)(got), x) < 0.2


def test_division_is_correctly_rounded():
    a, b = np.exp2(np.random.default_rng(0).uniform(-60, 60, (2, 200_000))).astype(np.float32)
    b[:4] = 0, np.inf, a[2], np.nextafter(a[3], np.inf)
    with np.errstate(divide="ignore"):
        assert_same_bits(jax.jit(divide)(a, b), a / b)
        assert_same_bits(jax.jit(lambda b: divide(1.0, divide(448.0, b)))(b), 1 / (448 / b))


def test_stochastic_rounding_is_unbiased_and_keyed():
    casts, x = recipe.NVFP4BlockScaling().plan().grad_output, draw("x", 8, 32)
    rounded = jax.jit(jax.vmap(lambda key: Quantizer(casts, key=key)(x)))(jax.random.split(jax.random.key(0), 400))
    assert error(rounded[0], x) > 0.08
    assert error(rounded.mean(0), x) < 0.02


def test_a_quantizer_passes_its_gradient_through_and_returns_its_state():
    quantizer, x = QuantizerSet.create(recipe.DelayedScaling(amax_history_len=3)).x, draw("x", 4, 8)
    out, (new, dx) = jax.jit(jax.value_and_grad(lambda q, x: (q(x) * 2).sum(), (0, 1)))(quantizer, x)
    assert out == pytest.approx(2 * np.float32(x.astype(jnp.float8_e4m3fn)).sum())
    assert (np.asarray(dx) == 2).all()
    assert new.state.scale.tolist() == [np.float32(448) / abs(x).max()]
    assert new.state.amax_history.tolist() == [0, 0, abs(x).max()]


def test_codes_refuse_a_gradient():
    quantizer = Quantizer(Casts(Scheme(E5M2, TENSOR, "fp32")))
    assert error(jax.jit(lambda x: quantizer.quantize(x).dequantize())(draw("x", 2, 3, 8)), draw("x", 2, 3, 8)) < 0.1
    with pytest.raises(TypeError, match="codes have no gradient"):
        jax.grad(lambda x: quantizer.quantize(x).dequantize().sum())(jnp.ones((2, 8)))


@pytest.mark.parametrize("setting", [{"nvfp4_4over6": "activations"}, {"row_scaled_activation": True}], ids=str)
def test_the_refinements_of_nvfp4_are_refused(setting):
    scheme = recipe.NVFP4BlockScaling(disable_rht=True, **setting).plan().input.rowwise
    with pytest.raises(NotImplementedError, match="leave nvfp4_4over6='none' and row_scaled_activation=False"):
        cast.quantize(Matrix(jnp.ones((16, 16)), 1, 1, jnp.float32), scheme)
