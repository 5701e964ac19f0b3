"""Bad input gets one line that names the argument and the cure. On a GPU, values are checked by a device assertion."""

import pytest
import torch

import ottava.pytorch as te
from ottava.pytorch.attention import rope

X, T = torch.randn(6, 2, 4, 8), torch.randn(12, 4, 8)
FREQS = torch.zeros(16, 1, 1, 8)
LEFT_PADDED = torch.tensor([[True] + [False] * 5] * 2)[:, None, None]
HOLED = LEFT_PADDED.roll(2, 3)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"num_gqa_groups": 3}, "must be a multiple of num_gqa_groups=3"),
        ({"num_gqa_groups": 0}, "num_gqa_groups=0 must be a positive integer"),
        ({"attn_mask_type": "casual"}, "attn_mask_type='casual' is unknown"),
        ({"window_size": (-2, 0)}, "must be two integers"),
        ({"window_size": (4, -1), "attn_mask_type": "no_mask"}, "half open"),
        ({"softcap": -1.0}, "softcap=-1.0 must be finite"),
        ({"softcap": float("nan")}, "softcap=nan"),
        ({"attention_dropout": 1.0}, "below 1"),
        ({"softmax_scale": 0.0}, "must be positive"),
        ({"softmax_type": "sink"}, "softmax_type='sink' is unknown"),
    ],
)
def test_constructor(arguments, message):
    with pytest.raises(ValueError, match=message):
        te.DotProductAttention(4, 8, **arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"key_layer": X[:, :, :2]}, r"key_layer has shape \(6, 2, 2, 8\), but this layer needs \(s, b, 4, 8\)"),
        ({"value_layer": X[:5]}, "the last two a length"),
        ({"value_layer": None}, "value_layer is a NoneType"),
        ({"value_layer": X.half()}, "cast them to one dtype"),
        ({"kv_layer": X}, "pass each once"),
        ({"attn_mask_type": "padding"}, "padding needs cu_seqlens_q, or a bool"),
        ({"attn_mask_type": "padding", "attention_mask": HOLED, "window_size": (1, 1)}, "before a real token"),
        ({"attn_mask_type": "padding_causal", "attention_mask": (None, LEFT_PADDED)}, "before a real token"),
        ({"attention_mask": LEFT_PADDED.int()}, "pass a bool tensor"),
        ({"attention_mask": LEFT_PADDED[..., :4]}, r"broadcasts to \(2, 1, 1, 6\)"),
        ({"attn_mask_type": "padding", "cu_seqlens_q": ints(0, 3)}, "entries for the whole batch"),
        ({"attn_mask_type": "padding", "cu_seqlens_q": ints(0, 3, 10)}, "must fit"),
        ({"attn_mask_type": "arbitrary", "attention_mask": torch.zeros(6, 6)}, "pass a bool tensor"),
        ({"core_attention_bias": torch.zeros(6, 6)}, "use 'post_scale_bias'"),
        ({"core_attention_bias_type": "post_scale_bias", "core_attention_bias": torch.zeros(5, 6)}, "broadcasts to"),
        ({"alibi_slopes": torch.zeros(4)}, "use 'alibi'"),
        ({"score_mod": lambda s, *_: s, "softcap": 2.0}, "put the rest inside it"),
        ({"score_mod_tensors": {}}, "let score_mod capture tensors"),
        ({"cu_seqlens_q": ints(0, 3, 9)}, "use a padding type"),
    ],
)
def test_dense_call(arguments, message):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        te.DotProductAttention(4, 8)(**{"query_layer": X, "key_layer": X, "value_layer": X, **arguments})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"cu_seqlens_q": ints(0, 9, 5)}, "cu_seqlens must ascend"),
        ({"cu_seqlens_kv": ints(0, 5, 13)}, "must fit"),
        ({"cu_seqlens_q": ints(-1, 5, 12)}, "must fit"),
        ({"max_seqlen_kv": 6}, "must fit max_seqlen"),
        ({"cu_seqlens_q_padded": ints(0, 4, 12)}, "its padded slot"),
        ({"cu_seqlens_kv": ints(0, 12)}, "entries for the whole batch"),
        ({"cu_seqlens_q": None}, "cu_seqlens_q is None"),
        ({"cu_seqlens_q": torch.tensor([0.0, 5, 12])}, "pass an int32 tensor"),
        ({"attn_mask_type": "causal"}, "use a padding type"),
        ({"thd_attention_policies": [{"sequence_ids": ints(1, 1), "mask_type": "padding"}]}, "each sequence once"),
    ],
)
def test_packed_call(arguments, message):
    layer = te.DotProductAttention(4, 8, qkv_format="thd", attn_mask_type="padding")
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        layer(T, T, T, **{"cu_seqlens_q": ints(0, 5, 12), "cu_seqlens_kv": ints(0, 5, 12), **arguments})


@pytest.mark.parametrize(
    ("x", "arguments", "message"),
    [
        (X, {"freqs": (FREQS, FREQS)}, "freqs is a tuple"),
        (X, {"start_positions": torch.zeros(2)}, "start_positions is torch.float32"),
        (X, {"start_positions": ints(1)}, "at least 2 entries"),
        (X[:5], {"cp_size": 2}, "two equal chunks"),
        (T, {"tensor_format": "thd"}, "cu_seqlens is None"),
        (T, {"tensor_format": "thd", "cu_seqlens": ints(0, 5, 12), "start_positions": ints(1)}, "at least 2 entries"),
    ],
)
def test_rope(x, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        rope.apply_rotary_pos_emb(x, **{"freqs": FREQS, **arguments})


def test_no_argument_goes_unused():
    layer = te.TransformerLayer(32, 8, 4, device="cpu")
    with pytest.raises(ValueError, match="rotary_pos_emb has 1 entries"):
        layer(X.flatten(2), rotary_pos_emb=[FREQS])
    with pytest.raises(ValueError, match="enc_dec_attn_mask is given"):
        layer(X.flatten(2), enc_dec_attn_mask=LEFT_PADDED)
    with pytest.raises(RuntimeError, match="shorter than the tensor"):
        rope.apply_fused_qkv_rotary_pos_emb(X, FREQS, FREQS, [4, 2, 2], cu_seqlens=ints(0, 2, 6))
    with pytest.warns(UserWarning, match="does nothing alone"):
        te.RotaryPositionEmbedding(8, seq_len_interpolation_factor=2)


@pytest.mark.parametrize(("mask", "given", "used"), [("causal", (2, 3), (2, 0)), ("no_mask", (-1, 0), (-1, -1))])
def test_a_window_that_contradicts_the_mask_warns(mask, given, used):
    with pytest.warns(UserWarning, match="becomes"):
        out = te.DotProductAttention(4, 8, attn_mask_type=mask, window_size=given)(X, X, X)
    assert torch.equal(out, te.DotProductAttention(4, 8, attn_mask_type=mask, window_size=used)(X, X, X))
