"""The Pallas kernel of an MLP's activation, against XLA's form of the same step."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from jax import P
from support.common import RECIPES
from support.for_jax import draw, error, with_grads
from support.mosaic_model import lowered_for_cuda

import ottava
from ottava.jax import MeshResource, sharding
from ottava.jax.activation import _NAMES
from ottava.jax.layernorm_mlp import layernorm_mlp
from ottava.jax.quantize import QuantizerSet

SWIGLU, BF16, HALF = ("silu", "linear"), jnp.bfloat16, 1.5e-2  # the bound of tests/parity
AXES = sharding.BATCH_AXES, sharding.SEQLEN_AXES, sharding.HIDDEN_TP_AXES


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def arguments(name, kind=SWIGLU, dtype=BF16, tokens=128, features=256):
    shapes = (2, tokens, 32), (32, len(kind), features), (features, 32), (len(kind), features)
    arrays = [draw(str(shape), *shape, dtype=dtype, scale=0.3) for shape in shapes]
    options = {"disable_stochastic_rounding": True} if "fp4" in name else {}  # its seed is a checksum
    return *arrays, [QuantizerSet.create(RECIPES[name](**options))] * 2


def mlp(kind=SWIGLU, **options):
    def run(x, first, second, bias, chosen):
        parameters = jnp.ones(32, x.dtype), None, (first, second), (bias, None), "rmsnorm"
        return layernorm_mlp(x, *parameters, activation_type=kind, quantizer_sets=chosen, **options)

    return run


def step(function, operands, backend, forced=None):
    with ottava.explain() as report, ottava.force(**({} if forced is None else {"activation_cast": forced})):
        results = jax.jit(with_grads(function))(*operands)
    assert report.backends("activation_cast") == {backend}
    return results


def check(function, operands):
    assert error(step(function, operands, "pallas"), step(function, operands, "xla", "xla")) < HALF


@pytest.mark.parametrize("name", ["current", *map(slow, ["none", "delayed", "rowwise", "block", "mxfp8", "nvfp4"])])
def test_each_recipe(as_h100, name):
    check(mlp(), arguments(name))


@pytest.mark.slow
@pytest.mark.parametrize("kind", _NAMES, ids=_NAMES.values())
def test_each_activation(as_h100, kind):
    operands = arguments("current", kind, jnp.float16 if kind == SWIGLU else BF16)
    check(mlp(kind), operands)
    assert (
        lowered_for_cuda(with_grads(mlp(kind)), *operands).count("@mosaic_gpu") == 4
    )  # each pass takes an amax, and then casts


@pytest.mark.slow
@pytest.mark.parametrize("name", ["current", "delayed"])
def test_overflow_saturates_and_nan_stays(as_h100, name):
    x, first, second, bias, chosen = arguments(name)
    finite = step(mlp(), (x, first * 4096, second, bias, chosen), "pallas")
    assert all(np.isfinite(array.astype(jnp.float32)).all() for array in finite[:5])
    bias[0, 3] = np.nan
    assert np.isnan(step(mlp(), (x, first, second, bias, chosen), "pallas")[0].astype(jnp.float32)).all()


@pytest.mark.slow
def test_under_vmap_and_a_second_derivative(as_h100):
    x, *rest = arguments("none")
    loss = lambda *operands: jnp.square(mlp()(*operands).astype(jnp.float32)).sum()
    slope = jax.grad(loss)
    check(jax.vmap(mlp(), (0, None, None, None, None)), (x, *arguments("delayed")[1:]))
    check(slope, (x, *rest))
    check(jax.grad(loss, argnums=3), (x, *rest))
    with pytest.raises(TypeError, match="nor quantized layers a second one"):
        jax.eval_shape(with_grads(slope), *arguments("current"))


@pytest.mark.parametrize("name", ["delayed", slow("current"), slow("none")])
def test_on_a_mesh(mesh_of, as_h100, name):
    operands, function = arguments(name), mlp(dot_2_input_axes=AXES)
    want = step(function, operands, "pallas")
    with jax.set_mesh(mesh_of(data=2, model=2)), sharding.global_shard_guard(MeshResource("data", "model")):
        assert error(step(function, operands, "pallas"), want) < HALF


@pytest.mark.gpu
def test_the_real_kernel_in_a_shard_map_of_ours_or_the_callers(as_h100):
    mesh = jax.make_mesh((1, 1), ("data", "model"), (jax.sharding.AxisType.Auto,) * 2)
    check(jax.shard_map(mlp(), mesh=mesh, in_specs=(P("data"), *[P()] * 4), out_specs=P("data")), arguments("none"))
    with jax.set_mesh(mesh), sharding.global_shard_guard(MeshResource("data", "model")):
        check(mlp(dot_2_input_axes=AXES), arguments("current"))


def test_it_says_why_not(mesh_of, as_h100):
    def reasons(*operands, **options):
        with ottava.explain() as report:
            jax.eval_shape(mlp(**options), *operands)
        assert report.backends("activation_cast") == {"xla"}
        return str(report)

    assert "multiples of 64" in reasons(*arguments("current", tokens=100))
    assert "needs 16 bits" in reasons(*arguments("current", dtype=jnp.float32))
    with jax.set_mesh(mesh_of(data=2)):
        assert "unless dot_2_input_axes say how" in reasons(*arguments("current"))
        with nn.logical_axis_rules([("batch", "data"), ("mlp", P.UNCONSTRAINED)]):
            assert "say how" in reasons(*arguments("current"), dot_2_input_axes=("batch", None, "mlp"))
