"""Setting an attribute after construction takes effect, or raises an `AttributeError` that names it."""

import inspect

import pytest
import torch
import torch.distributed as dist
from support.common import assert_identical, error
from support.hints import HINTS
from support.ranks import DEVICE, on_ranks
from torch import nn

import ottava.pytorch as te
from ottava.pytorch import ops

SIZES = {
    **dict.fromkeys(("in_features", "out_features", "hidden_size", "ffn_hidden_size", "size", "dim"), 16),
    **dict.fromkeys(("num_attention_heads", "num_gemms", "num_groups", "num_experts", "topk"), 2),
    **{"kv_channels": 8, "shape": (-1,), "scale": 2.0, "p": 0.5, "tanh_clamp_scale": 2.0},
    "config": te.ep.EpConfig(2, 16, 2, 8, None, None),
}
BASES = ops.FusibleOperation, ops.BasicOperation, ops.FusedOperation
CLASSES = [
    kind
    for module in (te, ops)
    for kind in (getattr(module, name) for name in module.__all__)
    if inspect.isclass(kind) and issubclass(kind, nn.Module) and kind not in BASES
]
# Their constructors derive nothing from these: every call reads them. Any other attribute must be in `_built_from`.
READ_BY_EACH_CALL = {
    nn.Module: "training get_rng_state_tracker rng_tracker_name fuse_wgrad_accumulation eps",
    te.Linear: "return_bias save_original_input",
    te.LayerNormLinear: "return_bias return_layernorm_output return_layernorm_output_gathered",
    te.LayerNormMLP: "return_bias return_layernorm_output return_layernorm_output_gathered checkpoint",
    te.GroupedLinear: "return_bias save_original_input",
    te.DotProductAttention: "qkv_format attn_mask_type attention_type window_size bottom_right_diagonal softmax_scale "
    "softcap attention_dropout return_max_logit layer_number name",
    te.MultiheadAttention: "rotary_pos_interleaved qk_norm_before_rope",
    te.TransformerLayer: "hidden_dropout drop_path_rate",
    te.RotaryPositionEmbedding: "interleaved seq_len_interpolation_factor pretrained_max_position_embeddings",
    te.MoE: "aux_loss_coeff routing",
    (te.Fp8Padding, te.Fp8Unpadding): "num_gemms align_size",
    ops.activation.ActivationOperation: "activation cache_quantized_input activation_recompute_in_mlp",
    (ops.AllGather, ops.AllReduce, ops.ReduceScatter): "process_group",
    (ops.MoeDispatch, ops.MoeCombine): "config buffer",
    ops.Reshape: "shape",
    ops.ConstantScale: "scale",
    ops.Dropout: "p",
}


def build(kind, **options):
    arguments = inspect.signature(kind).parameters.values()
    needed = {a.name: SIZES[a.name] for a in arguments if a.default is a.empty and a.name in SIZES}
    if issubclass(kind, (te.LayerNorm, te.RMSNorm)):
        needed = {"normalized_shape": 16}
    torch.manual_seed(0)
    return kind(**needed | options)


@pytest.mark.parametrize("kind", CLASSES)
def test_every_attribute_is_accounted_for(kind):
    layer = build(kind)
    live = {name for kinds, names in READ_BY_EACH_CALL.items() if isinstance(layer, kinds) for name in names.split()}
    parts = {name for name, value in vars(layer).items() if isinstance(value, torch.Tensor)}
    parts |= {"layer_norm_bias", "softmax_offset", "q_norm", "k_norm", "inter_attention", "layernorm", "shared_expert"}
    settings = {name for name in vars(layer) if not name.startswith("_")} - parts - HINTS
    assert not settings - live - getattr(layer, "_watched", set())
    for name in settings - live - {"name", "sequence_parallel", "delay_wgrad_compute"}:
        before = getattr(layer, name)
        setattr(layer, name, before)
        with pytest.raises((AttributeError, TypeError, ValueError), match=name):
            setattr(layer, name, "another")
        assert getattr(layer, name) == before


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        (te.LayerNorm, "eps", 1.0),
        (te.LayerNormMLP, "eps", 1.0),
        (ops.L2Normalization, "eps", 1.0),
        (te.MultiheadAttention, "qkv_format", "bshd"),
        (te.MultiheadAttention, "attn_mask_type", "no_mask"),
        (te.TransformerLayer, "attn_input_format", "bshd"),
        (te.TransformerLayer, "self_attn_mask_type", "no_mask"),
        (te.TransformerLayer, "window_size", (1, 0)),
        (te.TransformerLayer, "attention_dropout", 0.5),
        (te.TransformerLayer, "hidden_dropout", 0.5),
        (te.TransformerLayer, "softcap", 0.01),
    ],
)
def test_setting_it_later_is_like_passing_it(kind, name, value, device):
    x, changed, outputs = torch.randn(4, 3, 16, device=device), build(kind), []
    changed(x)
    setattr(changed, name, value)
    for layer in (changed, build(kind, **{name: value}), build(kind)):
        torch.manual_seed(1)
        outputs.append(layer(x))
    assert torch.equal(outputs[0], outputs[1]) and not torch.equal(outputs[0], outputs[2])
    assert getattr(changed, name) == value


@pytest.mark.parametrize("kind", [te.LayerNormMLP, te.TransformerLayer])
def test_the_activation_is_fixed(kind):
    with pytest.raises(AttributeError, match="activation is fixed once a LayerNormMLP is built"):
        build(kind).activation = "relu"


def test_a_subclass_may_set_attributes_ahead_of_the_constructor():
    class Early(te.Linear):
        def __init__(self):
            self.tp_size, self.in_features = 4, 3
            super().__init__(8, 8)

    assert (Early().tp_size, Early().in_features) == (1, 8)


def test_weight_gradients_may_be_delayed_later(device):
    layer, x = build(te.Linear), torch.ones(2, 16, device=device)
    layer.delay_wgrad_compute = True
    layer(x).sum().backward()
    layer.backward_dw()
    assert layer.weight.skip_backward_post_hook
    assert_identical(layer.weight.grad, torch.full_like(layer.weight, 2))


def megatrons_changes():
    world, x = dist.group.WORLD, torch.randn(4, 8, device=DEVICE)
    layer = te.Linear(16, 16, tp_size=2, parallel_mode="row", sequence_parallel=True)
    layer.tp_group = world
    dist.all_reduce(whole := (own := x @ layer.weight.detach().T).clone())
    assert error(layer(x), whole.chunk(2)[dist.get_rank()]) < 1e-3
    layer.sequence_parallel = False
    assert error(layer(x), whole) < 1e-3 and not layer.bias.sequence_parallel
    layer.parallel_mode = None
    assert error(layer(x), own) < 1e-3
    attention, q = te.DotProductAttention(2, 8), torch.randn(4, 1, 2, 8, device=DEVICE)
    attention.cp_group = world
    assert_identical(attention(q, q, q), te.DotProductAttention(2, 8, cp_group=world)(q, q, q))


def test_the_parallel_settings_that_megatron_changes_take_effect():
    on_ranks(2, megatrons_changes)
