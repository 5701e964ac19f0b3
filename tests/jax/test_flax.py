"""The Flax modules: their variables, their results against the PyTorch side, and their sharding."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax.traverse_util import flatten_dict
from jax.sharding import PartitionSpec as P
from support.common import RECIPES
from support.for_jax import draw, error, to_torch, with_grads

import ottava
import ottava.jax as te
import ottava.pytorch as torch_te
from ottava.common import recipe
from ottava.jax.dense import dense
from ottava.jax.flax import TransformerLayerType
from ottava.jax.quantize import QuantizerSet

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
KEY, X = np.uint32([0, 0]), draw("x", 4, 8, 32)
Layer = functools.partial(te.flax.TransformerLayer, 32, 48, 4, hidden_dropout=0.0, attention_dropout=0.0)
LLAMA = {"layernorm_type": "rmsnorm", "mlp_activations": ("silu", "linear"), "num_gqa_groups": 2}
LLAMA |= {"enable_relative_embedding": False, "enable_rotary_pos_emb": True, "scale_attn_logits": True}


def abstract(module, *arguments, **options):
    return jax.eval_shape(lambda: module.init(KEY, *arguments, **options))


def shapes(variables, collection="params"):
    return {name: x.shape for name, x in flatten_dict(nn.unbox(variables[collection]), sep="/").items()}


def filled(module, *arguments, **options):
    """Variables without a compiled `init`: random parameters, and fresh state."""

    def fill(path, x):
        name = "/".join(part.key for part in path)
        return (
            draw(name, *x.shape, scale=0.3) if "params" in name else np.full(x.shape, name.endswith("_scale"), x.dtype)
        )

    return jax.tree.map_with_path(fill, nn.unbox(abstract(module, *arguments, **options)))


def test_parameters_of_a_t5_decoder():
    layer = Layer(layer_type=TransformerLayerType.DECODER, use_bias=True, output_layernorm=True)
    norm = lambda scope: {f"{scope}/scale": (32,), f"{scope}/ln_bias": (32,)}
    linear = lambda scope, *shape: {f"{scope}kernel": shape, f"{scope}bias": shape[1:]}
    assert shapes(abstract(layer, X, X[:, :5])) == {
        "relpos_bias/rel_embedding": (4, 32),
        **linear("self_attention/qkv/", 32, 3, 32),
        **linear("self_attention/out/", 32, 32),
        **norm("encoder_decoder_attention/query"),
        **linear("encoder_decoder_attention/query/", 32, 32),
        **linear("encoder_decoder_attention/kv/", 32, 2, 32),
        **linear("encoder_decoder_attention/out/", 32, 32),
        **norm("mlp"),
        **linear("mlp/wi_", 32, 1, 48),
        **linear("mlp/wo_", 48, 32),
        **norm("output_layernorm"),
    }


def test_variables_of_a_llama_layer():
    layer = Layer(**LLAMA, fuse_qkv_params=False, low_rank_adaptation_scope="mlp", softmax_type="learnable")
    with te.autocast(True, recipe.DelayedScaling(amax_history_len=5)):
        variables = abstract(layer, X)
    assert shapes(variables) == {
        "attention/query/scale": (32,),
        **{f"attention/{name}/kernel": (32, 32) for name in ("query", "out")},
        **{f"attention/{name}/kernel": (32, 16) for name in ("key", "value")},
        "attention/DotProductAttention_0/softmax_offset": (1, 4, 1, 1),
        "mlp/scale": (32,),
        "mlp/wi_kernel": (32, 2, 48),
        "mlp/wi_lora_a_kernel": (32, 2, 32),
        "mlp/wi_lora_b_kernel": (2, 32, 48),
        "mlp/wo_kernel": (48, 32),
        "mlp/wo_lora_a_kernel": (48, 32),
        "mlp/wo_lora_b_kernel": (32, 32),
    }
    state = shapes(variables, te.NVTE_FP8_COLLECTION_NAME)
    assert len(state) == 6 * 6
    assert (state["attention/out/x_scale"], state["mlp/grad_1_amax_history"]) == ((1,), (5,))


def as_torch_state(params, prefix_of):
    """Unfused parameters under the names of the PyTorch `TransformerLayer`."""
    renames = {"query/scale": "{}.layer_norm_weight", "query/ln_bias": "{}.layer_norm_bias", "out/": "proj."}
    renames |= {"query/": "{}.query_", "key/": "{}.key_", "value/": "{}.value_", "scale": "layer_norm_weight"}
    renames |= {"ln_bias": "layer_norm_bias", "wi_": "fc1_", "wo_": "fc2_"}
    state = {}
    for name, x in flatten_dict(params, sep="/").items():
        scope, rest = name.split("/", 1)
        old = next(old for old in renames if rest.startswith(old))
        rest = rest.replace(old, renames[old].format("layernorm_qkv")).replace("kernel", "weight")
        state[f"{prefix_of[scope]}.{rest}"] = to_torch(x.reshape(len(x), -1).T if "kernel" in name else x.ravel())
    return state


@pytest.mark.parametrize(("method", "post"), [("alternate", False), slow("consecutive", True)])
def test_transformer_layer_matches_torch(method, post):
    common = {"apply_residual_connection_post_layernorm": post, "fuse_qkv_params": False, "window_size": (5, 0)}
    common |= {"zero_centered_gamma": post, "layernorm_epsilon": 1e-5}
    options = LLAMA | {"layernorm_type": "layernorm" if post else "rmsnorm", "rotary_pos_emb_group_method": method}
    layer, interleaved = Layer(**options, **common, use_bias=post), method == "consecutive"
    variables = filled(layer, X)
    out, _, dx = jax.jit(with_grads(layer.apply))(variables, X)
    options = {"normalization": "LayerNorm" if post else "RMSNorm", "activation": "swiglu", "attn_input_format": "bshd"}
    options |= {"hidden_dropout": 0.0, "attention_dropout": 0.0, "rotary_pos_interleaved": interleaved}
    theirs = torch_te.TransformerLayer(32, 48, 4, 2, **common, **options, bias=post, device="cpu")
    theirs.load_state_dict(as_torch_state(variables["params"], {"attention": "self_attention", "mlp": "layernorm_mlp"}))
    x = to_torch(X).requires_grad_()
    want = theirs(x, rotary_pos_emb=torch_te.RotaryPositionEmbedding(8, interleaved=interleaved)(8).cpu())
    want.backward(to_torch(draw("grad", *X.shape)))
    assert error((out, dx), (want, x.grad)) < 2e-5


@pytest.mark.slow
def test_fused_and_sequence_first_forms_agree_with_the_plain_one():
    layer = Layer(enable_relative_embedding=False, fuse_qkv_params=False)
    params = filled(layer, X)["params"]
    q, k, v = (params["attention"][name] for name in ("query", "key", "value"))
    qkv = q | {"kernel": np.stack([each["kernel"] for each in (q, k, v)], 1)}
    fused = params | {"attention": {"qkv": qkv, "out": params["attention"]["out"]}}
    other = layer.clone(fuse_qkv_params=True, transpose_batch_sequence=True)
    got = jax.jit(lambda: other.apply({"params": fused}, X.swapaxes(0, 1)).swapaxes(0, 1))()
    assert error(got, jax.jit(layer.apply)({"params": params}, X)) < 1e-6


@pytest.mark.slow
def test_low_rank_terms_add_to_the_kernels():
    module = te.flax.LayerNormMLP(48, activations=("gelu", "linear"), low_rank_adaptation_alpha=16.0)
    adapted = module.clone(enable_low_rank_adaptation=True)
    p = filled(adapted, X)["params"]
    merged = {name: p[name] for name in ("scale", "ln_bias")}
    merged["wi_kernel"] = p["wi_kernel"] + np.einsum("har,arf->haf", p["wi_lora_a_kernel"], p["wi_lora_b_kernel"]) / 2
    merged["wo_kernel"] = p["wo_kernel"] + p["wo_lora_a_kernel"] @ p["wo_lora_b_kernel"] / 2
    assert error(jax.jit(adapted.apply)({"params": p}, X), jax.jit(module.apply)({"params": merged}, X)) < 2e-6


def test_relative_buckets_are_those_of_t5():
    module, table = te.flax.RelativePositionBiases(32, 128, 1), {"rel_embedding": np.arange(32.0)[None]}
    both, causal = (jax.jit(lambda: module.apply({"params": table}, 200, 200, way))()[0, 0] for way in (True, False))
    distances = [0, 1, 7, 8, 11, 12, 16, 32, 64, 127, 199]
    assert np.asarray(both)[distances, 0].tolist() == [0, 1, 7, 8, 8, 9, 10, 12, 14, 15, 15]
    assert np.asarray(both)[0, distances[1:]].tolist() == [17, 23, 24, 24, 25, 26, 28, 30, 31, 31]
    assert np.asarray(causal)[distances, 0].tolist() == [0, 1, 7, 8, 11, 12, 16, 21, 26, 31, 31]
    assert not np.asarray(causal)[0].any()


def test_decoding_matches_the_whole_sequence():
    layer = Layer(**LLAMA | {"enable_relative_embedding": True}, window_size=(3, 0), layer_type="decoder")
    memory, hidden = draw("memory", 4, 5, 32), np.arange(5).reshape(1, 1, 1, 5) > 2
    variables, outputs = filled(layer, X, memory, decode=True), []
    call = functools.partial(layer.apply, encoded=memory, encoder_decoder_mask=hidden)
    step = jax.jit(functools.partial(call, decode=True, mutable="cache"))
    with pytest.raises(ValueError, match="max_decode_length=9, but the cache holds 8"):
        call(variables, X[:, :1], decode=True, max_decode_length=9)
    for token in (*range(8), 0):
        out, cache = step(variables, X[:, token : token + 1])
        variables, outputs = variables | cache, [*outputs, out]
    assert np.isnan(outputs.pop()).all()  # the cache was full
    assert error(np.concatenate(outputs, 1), jax.jit(call)(variables, X)) < 2e-6


@pytest.mark.slow
def test_each_dropout_acts_only_in_training():
    variables, plain = filled(Layer(), X), jax.jit(Layer().apply)
    for name in ("hidden_dropout", "attention_dropout", "intermediate_dropout", "drop_path"):
        apply = functools.partial(Layer(**{name: 0.5}).apply, variables, X, rngs={"dropout": KEY})
        training, inference = jax.jit(lambda: (apply(), apply(deterministic=True)))()
        assert error(inference, plain(variables, X)) < 1e-6 < 0.05 < error(training, inference)


@pytest.mark.slow
def test_the_default_layer_trains_on_a_fused_kernel(as_h100):
    """Its defaults are relative biases and dropout, which cuDNN does not take."""
    layer, x = te.flax.TransformerLayer(32, 48, 2), X.astype(jnp.bfloat16)
    step = lambda: jax.jit(with_grads(functools.partial(layer.apply, rngs={"dropout": KEY})))(filled(layer, x), x)
    with ottava.explain() as report:
        got = step()
    assert report.backends("attention") == report.backends("attention_grad") == {"pallas"}
    with ottava.force(attention="reference", attention_grad="reference"):
        assert error(got, step()) < 1.5e-2


def test_autocast_is_part_of_the_cache_key():
    module = te.flax.DenseGeneral(8)
    variables, apply, outputs = filled(module, X), jax.jit(module.apply), []
    for enabled in (False, True, False):
        with te.fp8_autocast(enabled, fp8_recipe=recipe.Float8CurrentScaling()):
            outputs.append(apply(variables, X))
    assert error(outputs[2], outputs[0]) == 0
    assert 0.01 < error(outputs[1], outputs[0]) < 0.06


def test_delayed_state_comes_back_as_its_gradient():
    module, name = te.flax.DenseGeneral(8), te.NVTE_FP8_COLLECTION_NAME
    with te.autocast(True):
        variables = jax.jit(module.init)(KEY, X)
        grads = jax.jit(with_grads(module.apply))(variables, X)[1]
    state = te.update_collections({name: grads[name]}, variables)[name]
    assert state["x_scale"].tolist() == [np.float32(448) / abs(X).max()]
    assert state["grad_amax_history"][-1] == abs(draw("grad", 4, 8, 8)).max()


@pytest.mark.slow
def test_the_rounding_stream_changes_only_gradients():
    module = te.flax.DenseGeneral(16)
    with te.autocast(True, recipe.MXFP4BlockScaling(disable_rht=True)):
        variables = filled(module, X)
        step = jax.jit(lambda key: with_grads(lambda x: module.apply(variables, x, rngs={"sr_rng": key}))(X))
        first, second = step(KEY), step(KEY + 1)
    assert error(first[0], second[0]) == 0
    assert 0.05 < error(first[1], second[1]) < 0.5


@pytest.fixture
def nnx():
    """That of Flax 0.12.12 does not import under JAX 0.12."""
    return pytest.importorskip("flax.nnx", exc_type=ImportError)


def test_existing_linen_and_nnx_layers_are_quantized(fp32_gemms, nnx):
    chosen, kernel = RECIPES["delayed"](), draw("kernel", 32, 8)
    plain = lambda x, quantizers: dense(x, kernel, None, ((2,), (0,)), quantizer_set=quantizers)
    out, _, state = jax.jit(with_grads(plain))(X, QuantizerSet.create(chosen))

    module = nn.Dense(8, use_bias=False, dot_general_cls=te.flax.make_dot_general_cls(chosen))
    got, grads, _ = jax.jit(with_grads(module.apply))(filled(module, X) | {"params": {"kernel": kernel}}, X)
    assert (
        error((got, grads["fp8_metas"]["TEWrapper_dot_general_0"]["grad_scale"]), (out, state.dgrad.state.scale)) == 0
    )

    layer = nnx.Linear(32, 8, use_bias=False, kernel_init=lambda *_: kernel, rngs=nnx.Rngs(0))
    graph, params, metas = nnx.split(te.flax.nnx.convert(layer, chosen), nnx.Param, te.flax.nnx.Fp8Meta)
    assert error(jax.jit(with_grads(lambda metas: nnx.merge(graph, params, metas)(X)))(metas), (out, state)) == 0


def test_stacked_nnx_layers_get_stacked_state(nnx):
    def run():
        layers = nnx.vmap(lambda key: nnx.Linear(32, 32, rngs=nnx.Rngs(key)))(jax.random.split(jax.random.key(0), 3))
        te.flax.nnx.convert(layers, RECIPES["delayed"]())
        out = nnx.scan(lambda x, layer: layer(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(X, layers)
        return out, nnx.state(layers, te.flax.nnx.Fp8Meta)

    out, state = jax.eval_shape(run)
    assert out.shape == X.shape and {leaf.shape for leaf in jax.tree.leaves(state)} == {(3, 1), (3, 4)}


def test_a_custom_recipe_has_state_only_where_it_asks():
    current = QuantizerSet.create(RECIPES["current"]()).x
    custom = recipe.CustomRecipe(
        lambda role: recipe.DelayedScalingRequest() if role.tensor_type == "weight" else current
    )
    with te.autocast(True, custom):
        state = shapes(abstract(te.flax.DenseGeneral(8), X), "fp8_metas")
    assert state == {"kernel_scale": (1,), "kernel_amax_history": (1024,)}


def test_older_names_still_count():
    with pytest.deprecated_call():
        module = te.flax.MultiHeadAttention(8, 2, num_heads=4, fuse_qkv=False, output_layernorm=True)
    assert shapes(abstract(module, X, X)) == {f"{name}/kernel": (32, 32) for name in ("query", "key", "value", "out")}


def test_the_grouped_wrapper_has_a_state_for_each_expert():
    module = te.flax.make_grouped_dense_cls(RECIPES["delayed"]())()
    state = shapes(abstract(module, X[0], draw("kernel", 3, 32, 4), np.array([2, 0, 6])), "fp8_metas")
    assert (state["kernel_scale"], state["kernel_amax_history"]) == ((3,), (4, 3))


@pytest.mark.parametrize(
    ("roles", "name"),
    [
        (("fsdp", "tpsp"), "none"),
        slow(("dp", "tp"), "delayed"),
        slow(("fsdp", "tpsp"), "mxfp8"),
    ],
    ids=str,
)
def test_sharding_matches_one_device(mesh_of, roles, name):
    layer, chosen = Layer(**LLAMA, enable_sequence_parallel="tpsp" in roles), RECIPES[name]()
    resource = te.MeshResource(**{f"{role}_resource": axis for role, axis in zip(roles, ("data", "model"))})
    with te.autocast(chosen is not None, chosen):
        variables, step = filled(layer, X), jax.jit(with_grads(layer.apply))
        want, mesh = step(variables, X), mesh_of(data=2, model=2)
    with jax.set_mesh(mesh), te.autocast(chosen is not None, chosen, resource):
        specs = nn.logical_to_mesh(nn.get_partition_spec(abstract(layer, X)), te.flax.extend_logical_axis_rules(()))
        got = step(jax.device_put(variables, specs), X)
    assert specs["params"]["mlp"]["wi_kernel"] == P("data" if "fsdp" in roles else None, None, "model")
    assert got[0].sharding.spec == (P("data", "model") if "tpsp" in roles else P("data"))
    assert error(got, want) < (2e-6 if chosen is None else 2e-3)


def test_inside_a_shard_map(mesh_of):
    """The kernel's gradient is summed over the shards, while the state takes their largest amax."""

    def layer(x, kernel, quantizers):
        x = dense(x, kernel, None, ((2,), (0,)), quantizer_set=quantizers)
        return te.flax.DotProductAttention(8, 2).apply({}, x, x, x)

    arguments = X, draw("kernel", 32, 2, 8, scale=0.2), QuantizerSet.create(RECIPES["delayed"]())
    mapped = jax.shard_map(layer, mesh=mesh_of(data=4), in_specs=(P("data"), P(), P()), out_specs=P("data"))
    with ottava.explain() as report:
        assert error(*(jax.jit(with_grads(function))(*arguments) for function in (mapped, layer))) < 2e-6
    assert report.backends("gemm") == {"reference"}


def test_bfloat16_inputs_give_bfloat16_outputs_and_float32_gradients():
    layer, x = Layer(use_bias=True), X.astype(jnp.bfloat16)
    with te.autocast(True, recipe.Float8CurrentScaling()):
        out, grads, dx = jax.eval_shape(with_grads(layer.apply), filled(layer, x), x)
    assert out.dtype == dx.dtype == jnp.bfloat16
    assert {leaf.dtype.name for leaf in jax.tree.leaves(grads)} == {"float32"}
