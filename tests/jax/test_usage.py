"""Bad input, life without torch, and the example."""

import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ottava.jax as te
from ottava.common import recipe
from ottava.jax.activation import activation
from ottava.jax.attention import SequenceDescriptor, fused_attn, reorder_causal_load_balancing
from ottava.jax.dense import dense, grouped_dense
from ottava.jax.layernorm import layernorm
from ottava.jax.moe import moe
from ottava.jax.permutation import token_dispatch
from ottava.jax.quantize import QuantizerSet
from ottava.jax.router import fused_topk_with_score_function
from ottava.jax.softmax import softmax

ROOT = Path(__file__).parents[2]
ones = lambda *shape: np.ones(shape, np.float32)
Q, KEY = ones(2, 12, 4, 8), np.uint32([0, 0])


def attend(qkv=(Q, Q, Q), bias=None, descriptor=None, **options):
    settings = {"attn_bias_type": "no_bias", "attn_mask_type": "causal", "qkv_layout": "bshd_bshd_bshd"}
    settings |= {"softmax_type": "vanilla", "scaling_factor": 1.0, "dropout_probability": 0.0, "is_training": True}
    return fused_attn(qkv, bias, descriptor, None, **settings | options)


def under(chosen, call, **resources):
    with te.autocast(chosen is not None, chosen, te.MeshResource(**resources)):
        return call()


def one_expert(**options):
    return grouped_dense(ones(2, 8), ones(1, 8, 4), np.array([2]), **options)


def apply_without_state():
    module = te.flax.DenseGeneral(4, use_bias=False)
    return under(recipe.DelayedScaling(), lambda: module.apply({"params": {"kernel": ones(8, 4)}}, ones(2, 8)))


def assert_refused(call, kind, message):
    with pytest.raises(kind, match=message) as caught:
        jax.eval_shape(lambda: call())
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: dense(ones(2, 7), ones(8, 4)), ValueError, r"kernel has shape \(8, 4\), but must be .* \(7,\)"),
        (lambda: dense(ones(2, 8), ones(8, 4), ones(5)), ValueError, r"bias has shape \(5,\), but must have \(4,\)"),
        (lambda: dense(ones(8), ones(8, 4)), ValueError, "contracting_dims=.* must pair axes"),
        (lambda: dense(np.ones((2, 8), int), ones(8, 4)), TypeError, "x is int32; cast it"),
        (lambda: dense([[1.0]], ones(1, 1)), TypeError, "x is a list"),
        (
            lambda: dense(ones(2, 8), ones(8, 4), quantizer_set=recipe.DelayedScaling()),
            TypeError,
            "QuantizerSet.create",
        ),
        (lambda: dense(ones(2, 8), ones(8, 4), input_axes=("a",)), ValueError, "logical axes .* 2 axes"),
        (lambda: grouped_dense(ones(2, 8), ones(3, 8, 4), np.array([1, 1])), ValueError, "pass 3 integers"),
        (
            lambda: grouped_dense(
                ones(2, 8), ones(2, 8, 4), np.array([1, 1]), quantizer_set=QuantizerSet.create(recipe.DelayedScaling())
            ),
            ValueError,
            "create it with n_groups=2",
        ),
        (lambda: one_expert(group_offset=ones(1)), NotImplementedError, "group_offset"),
        (lambda: one_expert(precision="highest"), NotImplementedError, "precision=highest"),
        (lambda: one_expert(kernel_fsdp_info=("fsdp", 1)), NotImplementedError, "kernel_fsdp_info"),
        (lambda: token_dispatch(ones(3, 8), ones(3, 2), 4, shards=2), ValueError, "shards=2 must divide the 3 tokens"),
        (lambda: fused_topk_with_score_function(ones(2, 4), 5), ValueError, "topk=5 is more than"),
        (lambda: fused_topk_with_score_function(ones(2, 4), 1, expert_bias=ones(4)), ValueError, "does not apply"),
        (lambda: softmax(Q, ones(3, 8)), ValueError, "must broadcast to"),
        (
            lambda: moe(ones(2, 8), ones(8, 2), ones(2, 8, 6), ones(2, 4, 8), num_experts=2, num_experts_per_tok=1),
            ValueError,
            r"wo has shape .* \(2, 3, 8\)",
        ),
        (lambda: te.quantize.get_quantization_recipe("FP8"), ValueError, "name='FP8' is unknown"),
        (lambda: layernorm(ones(2, 8), ones(8), None, "rms"), ValueError, "norm_type='rms' is unknown"),
        (lambda: layernorm(ones(2, 8), ones(8), ones(8), "rmsnorm"), ValueError, "has no bias"),
        (lambda: activation(ones(2, 8), ("swish",)), ValueError, "activation_type=.* is unknown"),
        (lambda: activation(ones(3, 8), ("silu", "linear")), ValueError, r"needs \(..., 2, features\)"),
        (lambda: token_dispatch(ones(3, 8), ones(3, 2), jnp.int32(3)), ValueError, "must be a Python integer"),
        (lambda: te.autocast(recipe.DelayedScaling()).__enter__(), TypeError, "pass a recipe as recipe="),
        (lambda: te.autocast(True, recipe.DelayedScaling).__enter__(), TypeError, "must be None or an instance"),
        (apply_without_state, ValueError, "run init under the same autocast"),
        (lambda: attend((Q, Q)), ValueError, "qkv must be a tuple of 3"),
        (lambda: attend((Q, Q[:, :, :3], Q[:, :, :3])), ValueError, "must be a multiple of the key heads"),
        (lambda: attend((Q, Q[:1], Q[:1])), ValueError, "do not fit together"),
        (lambda: attend(attn_mask_type="casual"), ValueError, "attn_mask_type='casual' is no AttnMaskType"),
        (lambda: attend(qkv_layout="thd_thd_thd"), ValueError, "needs a SequenceDescriptor"),
        (lambda: attend(bias=ones(1, 4, 12, 12)), ValueError, "takes no bias"),
        (lambda: attend(bias=ones(3, 4, 12, 12), attn_bias_type="post_scale_bias"), ValueError, "that broadcast to"),
        (lambda: attend(descriptor=SequenceDescriptor.from_seqlens(np.array([3]))), ValueError, r"of shape \[2\]"),
        (lambda: SequenceDescriptor.from_segment_ids_and_pos(np.ones((2, 12), int)), TypeError, "segment_pos=None"),
        (lambda: attend(softmax_type="learnable"), ValueError, "needs a softmax_offset"),
        (lambda: attend(dropout_probability=0.1), ValueError, "dropout needs one"),
        (lambda: attend(score_mod=abs), NotImplementedError, "score_mod"),
        (lambda: attend(context_parallel_axis="cp"), ValueError, "run this under jax.set_mesh"),
        (lambda: reorder_causal_load_balancing(Q, 0, 4, 1), ValueError, "pad it to a multiple of 8"),
        (lambda: te.flax.DotProductAttention(16, 4).apply({}, Q, Q, Q), ValueError, r"needs \(..., 4, 16\)"),
        (
            lambda: under(
                recipe.DelayedScaling(fp8_dpa=True), lambda: te.flax.DotProductAttention(8, 4).apply({}, Q, Q, Q)
            ),
            NotImplementedError,
            "fp8_dpa",
        ),
        (lambda: te.flax.DenseGeneral(4, kernel_axes=("a", "b", "c")).init(KEY, Q), ValueError, "too many for kernel"),
        (lambda: te.flax.TransformerLayer(30).init(KEY, ones(2, 3, 30)), ValueError, "must divide hidden_size=30"),
        (
            lambda: te.flax.TransformerLayer(layer_type="decoder").init(KEY, ones(2, 3, 8)),
            ValueError,
            "encoded is None",
        ),
        (lambda: te.flax.extend_logical_axis_rules([("nvte_w_tp", "model")]), ValueError, "contradicts"),
    ],
)
def test_bad_input_gets_one_line(call, kind, message):
    assert_refused(call, kind, message)


def test_bad_mesh_axes_get_one_line(mesh_of):
    layer = lambda: te.flax.TransformerLayer(8, 8, 2).init(KEY, ones(2, 4, 8), deterministic=True)
    short = (Q[:, :6],) * 3
    with jax.set_mesh(mesh_of(cp=4)):
        assert_refused(
            lambda: under(None, layer, tp_resource="model"), ValueError, "tp_resource='model' is not an axis"
        )
        assert_refused(lambda: attend(context_parallel_axis="seq"), ValueError, r"choose from \('cp',\)")
        assert_refused(lambda: attend(short, context_parallel_axis="cp"), ValueError, "6 queries cannot be split")
        assert_refused(lambda: attend(context_parallel_axis="cp", stripe_size=3), ValueError, "load_balanced=True")
    with jax.set_mesh(jax.make_mesh((4,), ("cp",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu"))):
        assert_refused(lambda: attend(context_parallel_axis="cp"), ValueError, "make the mesh with AxisType.Auto")


def without_torch(program):
    prelude = f"import sys; sys.path.insert(0, {str(ROOT / 'src')!r}); sys.modules['torch'] = None\n"
    done = subprocess.run([sys.executable, "-c", prelude + program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_runs_without_torch():
    program = """
import jax, numpy as np, ottava.jax as te
with te.autocast(True):
    layer, x = te.flax.DenseGeneral(4, jax.nn.initializers.ones), np.ones((2, 8), "f")
    print(jax.jit(layer.init_with_output)(np.uint32([0, 0]), x)[0].sum())
"""
    assert float(without_torch(program)) == 2 * 4 * 8


@pytest.mark.slow
def test_the_example_learns_and_resumes(tmp_path):
    def losses(steps):
        argv = [
            "train_jax.py",
            "--size",
            "tiny",
            "--recipe",
            "delayed",
            f"--steps={steps}",
            f"--checkpoints={tmp_path}",
        ]
        script = str(ROOT / "examples" / "train_jax.py")
        output = without_torch(f"import runpy; sys.argv = {argv!r}; runpy.run_path({script!r}, run_name='__main__')")
        return {int(step): float(loss) for step, loss in re.findall(r"step (\d+): loss (\S+)", output)}

    first, resumed = losses(20), losses(30)
    assert first[20] < 3.6 < 5 < first[1]
    assert min(resumed) == 21 and resumed[21] < 3.6
