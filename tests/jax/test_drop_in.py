"""The paths, helpers and calls of MaxText and of Transformer Engine's examples, under `transformer_engine.jax`."""

import importlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax.training.train_state import TrainState
from jax.ad_checkpoint import print_saved_residuals
from support.for_jax import draw, error

from ottava.common import recipe

KEY, OVERWRITTEN = np.uint32([0, 0]), "_overwrite_with_gradient"


@pytest.fixture
def te(stand_in):
    return importlib.import_module("transformer_engine.jax")


def test_train_state_overwrites_the_scales_of_a_wrapped_dot_general(te):
    x, chosen = np.full((16, 16), 1e-4, "f"), recipe.DelayedScaling(amax_history_len=4)
    model = nn.Dense(16, kernel_init=nn.initializers.ones, dot_general_cls=te.flax.make_dot_general_cls(chosen))

    @jax.jit
    def step():
        state = TrainState.create(apply_fn=model.apply, params=model.init(KEY, x), tx=optax.adam(1e-3))
        return state.apply_gradients(grads=jax.grad(lambda v: model.apply(v, x).sum())(state.params)).params

    assert step()[OVERWRITTEN]["TEWrapper_dot_general_0"]["x_scale"].item() == pytest.approx(4.48e6)


def test_a_subclass_of_the_base_carries_its_own_recipe(te):
    class Wrapper(te.flax.module.TransformerEngineBase):
        def generate_quantizer_set(self, postfix=""):
            options = {"variable_collection": OVERWRITTEN, "quantization_checkpoint_name": "quantization"}
            return super().generate_quantizer_set(postfix=postfix, fp8_recipe=recipe.DelayedScaling(), **options)

        @nn.compact
        def __call__(self, x, kernel):
            return te.dense.dense(x, kernel, quantizer_set=self.generate_quantizer_set("_a"))

    variables = jax.eval_shape(Wrapper().init, KEY, draw("x", 2, 4), draw("kernel", 4, 4))
    names = {f"{role}_a_{part}" for role in ("x", "kernel", "grad") for part in ("scale", "amax_history")}
    assert set(variables) == {OVERWRITTEN} and set(variables[OVERWRITTEN]) == names
    apply = lambda variables: Wrapper().apply(variables, draw("x", 5, 8), draw("kernel", 8, 3), mutable=["aqt"])[0]
    assert jax.eval_shape(apply, variables).shape == (5, 3)


def test_the_grouped_wrapper_is_called_like_ragged_dot(te):
    class Experts(nn.Module):
        @nn.compact
        def __call__(self, *arrays):
            ragged_dot = te.flax.module.make_grouped_dense_cls(recipe.DelayedScaling())
            return ragged_dot(*arrays, preferred_element_type=jnp.float32, tiling=(8, 8, 8))

    arrays = draw("x", 8, 4, dtype=jnp.bfloat16), draw("kernel", 2, 4, 3), np.array([3, 5])
    out, variables = jax.eval_shape(Experts().init_with_output, KEY, *arrays)
    assert (out.shape, out.dtype) == ((8, 3), jnp.float32)
    assert variables[OVERWRITTEN]["TEWrapper_ragged_dot_0"]["x_scale"].shape == (2,)


def test_collective_gemms_keep_their_values(te):
    from transformer_engine.jax.cpp_extensions.gemm import CollectiveOp, CollectiveOpSet, collective_gemm_bootstrap

    collective_gemm_bootstrap(4, 1, 0, 2, use_ce=False)
    gather, x, kernel = CollectiveOpSet.create(CollectiveOp.ALL_GATHER), draw("x", 4, 8), draw("kernel", 8, 3)
    assert gather.forward.is_all_gather and gather.backward.is_reduce_scatter
    assert te.cpp_extensions.noop_collective_op_set.backward.is_none

    @jax.jit
    def products(x, kernel):
        positional = te.dense.dense(x, kernel, None, ((1,), (0,)), False, None, None, None, gather)
        return positional, te.cpp_extensions.gemm(x, kernel, collective_op=gather.forward)

    assert error(products(x, kernel), [x @ kernel] * 2) < 1e-6
    mlp = lambda: te.layernorm_mlp.layernorm_mlp(
        x, x[0], None, (kernel[:, None], kernel.T), (None, None), "rmsnorm", collective_op_sets=(gather, gather)
    )
    assert jax.eval_shape(mlp).shape == x.shape


def test_maxtexts_three_calls_of_attention(te, mesh_of):
    layer, descriptor = te.flax.transformer.DotProductAttention, te.attention.SequenceDescriptor
    qkv, ids = draw("qkv", 3, 2, 8, 2, 4), np.ones((2, 8), np.int32)
    with pytest.raises(TypeError):
        descriptor.from_segment_ids_and_pos(ids, ids, is_thd=True, is_segment_ids_reordered=False)
    packed = descriptor.from_segment_ids_and_pos(ids, ids.cumsum(1) - 1)
    shared = {"context_parallel_axis": "cp", "context_parallel_causal_load_balanced": True}
    thd = {"attn_mask_type": "padding_causal", "qkv_layout": "THD_THD_THD", "window_size": [3, 0]}
    with mesh_of(fsdp=2, cp=2), te.sharding.global_shard_guard(te.MeshResource(fsdp_resource="fsdp")):
        for given, options in ((packed, thd), (None, {"context_parallel_strategy": "ALLGATHER"})):
            out, _ = jax.eval_shape(layer(4, 2, **shared, **options).init_with_output, KEY, *qkv[:, :1], given)
            assert out.shape == (1, 8, 2, 4)
    hidden = (draw("mask", 2, 1, 1, 8, 8) > 0).astype(np.uint8)
    attend = lambda mask: layer(4, 2, attn_mask_type="padding_causal").apply({}, *qkv, mask)
    assert np.array_equal(*jax.jit(lambda mask: (attend(mask), attend(mask[:, 0])))(hidden))


def test_dispatch_stays_on_the_shards_of_the_batch(te, mesh_of):
    x, routes = np.arange(4, dtype="f")[:, None], np.array([[0, 1], [1, 0]] * 2)
    with jax.set_mesh(mesh_of(data=2)), te.sharding.global_shard_guard(te.MeshResource("data")):
        copies, *_, counts = jax.jit(lambda x: te.permutation.token_dispatch(x, routes, 4))(x)
    assert np.ravel(copies).tolist() == [1, 0, 3, 2] and counts.tolist() == [2, 2]


def test_scaling_modes_and_recipes_describe_each_other(te):
    q = te.quantize
    for mode in q.get_supported_scaling_modes():
        assert q.is_scaling_mode_supported(mode) == q.is_fp8_available(mode) == (True, "")
        schemes = q.QuantizerFactory.create_set(scaling_mode=mode).kernel.schemes
        assert {(scheme.rule, scheme.block) for scheme in schemes} == ({mode.value} - {None})
    configs = map(q.get_quantize_config_with_recipe, [None, *q.get_supported_quantization_recipes()])
    names = [config.get_scaling_mode(q.TensorSource.KERNEL).name.removesuffix("_SCALING") for config in configs]
    assert names == ["NO", "DELAYED_TENSOR", "CURRENT_TENSOR", "MXFP8_1D", "NVFP4_2D"]
    assert q.is_quantize_recipe_supported("MXFP8BlockScaling")[0] and not q.is_quantize_recipe_supported("FP8")[0]

    e4m3 = {"fwd_dtype": jnp.float8_e4m3fn, "bwd_dtype": jnp.float8_e4m3fn}
    first, _ = q.QuantizerFactory.create_set(2, q.ScalingMode.DELAYED_TENSOR_SCALING, **e4m3, n_groups=3)
    assert first.dgrad.schemes[0].element.name == "e4m3" and first.x.state.scale.shape == (3,)
    with te.autocast(True, q.get_quantization_recipe("Float8CurrentScaling")):
        assert q.QuantizerFactory.create_set() == q.QuantizerSet.create(q.get_global_quantize_recipe())
        assert q.QuantizerFactory.create_set().schemes


@pytest.mark.parametrize(
    ("policy", "saved"), [("te_gemms_saveable", ["2,4"]), ("dots_and_te_gemms_with_no_batch_dims", ["2,4", "2,5"])]
)
def test_policies_save_the_results_of_gemms(te, capsys, policy, saved):
    layers = lambda x, first, second: jnp.sin(jnp.sin(te.dense.dense(x, first)) @ second)
    layers = jax.checkpoint(layers, policy=getattr(te.checkpoint_policies, policy))
    print_saved_residuals(layers, draw("x", 2, 8), draw("first", 8, 4), draw("second", 4, 5))
    assert sorted(re.findall(r"^f32\[(2,[45])\]", capsys.readouterr().out, re.M)) == saved


def test_the_extension_describes_the_device(te):
    import transformer_engine_jax as extension

    capability = getattr(jax.local_devices()[0], "compute_capability", "0")
    assert extension.get_device_compute_capability(0) == int(capability.replace(".", ""))
    assert not extension.nvte_built_with_cublasmp()
