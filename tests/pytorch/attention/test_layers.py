"""What the layers add to the core: argument forms, compile, recompute, FP8's three states, and long sequences."""

import functools
import os

import pytest
import torch
import torch._dynamo.testing
from support.attention import Case, check, draw, ours
from support.common import assert_identical, error, output_grad, step
from support.programs import python
from torch.utils.checkpoint import checkpoint

import ottava
import ottava.pytorch as te
from ottava.common.recipe import DelayedScaling, Float8CurrentScaling, MXFP8BlockScaling
from ottava.pytorch.runtime.tape import PATIENCE


def heads(device, *tokens, count=2, dim=32, dtype=torch.float32):
    return [torch.randn(*tokens, count, dim, device=device, dtype=dtype) for _ in range(3)]


def ints(device, *values):
    return torch.tensor(values, dtype=torch.int32, device=device)


def run(call, *tensors):
    leaves = [x.detach().requires_grad_() for x in tensors]
    out = call(*leaves)
    out.backward(output_grad(out))
    return [out.detach(), *(x.grad for x in leaves)]


@pytest.mark.parametrize("axis", [-3, -2])
def test_packed_arguments(axis, device):
    layer, (q, k, v) = te.DotProductAttention(2, 32), heads(device, 20, 3)
    want = layer(q, k, v)
    assert_identical(layer(qkv_layer=torch.stack((q, k, v), axis), qkv_interleave_dim=axis), want)
    assert_identical(layer(q, kv_layer=torch.stack((k, v), axis), qkv_interleave_dim=axis), want)


def test_padding_masks_are_lengths(device):
    (q, _, _), (_, k, v) = heads(device, 6, 2), heads(device, 9, 2)
    masks = tuple(
        torch.arange(n, device=device) >= ints(device, *real)[:, None, None, None]
        for n, real in ((6, (4, 6)), (9, (9, 2)))
    )
    layer = te.DotProductAttention(2, 32, attn_mask_type="padding", attention_type="cross")
    want = layer(q, k, v, cu_seqlens_q=ints(device, 0, 4, 10), cu_seqlens_kv=ints(device, 0, 9, 11))
    assert_identical(layer(q, k, v, masks), want)


def test_each_packed_sequence_follows_its_policy(kernel_device):
    tensors, bounds = heads(kernel_device, 230, dim=64, dtype=torch.float16), ints(kernel_device, 0, 150, 200, 230)
    layer = te.DotProductAttention(2, 64, qkv_format="thd")
    layer = functools.partial(layer, cu_seqlens_q=bounds, cu_seqlens_kv=bounds)
    policies = [
        {"sequence_ids": ints(kernel_device, 0, 2), "mask_type": "padding_causal", "window_size": (8, 0)},
        {"sequence_ids": ints(kernel_device, 1), "mask_type": "padding", "window_size": (-1, -1)},
    ]
    got = run(functools.partial(layer, thd_attention_policies=policies), *tensors)
    with ottava.force(attention="reference", attention_grad="reference"):
        windowed = run(functools.partial(layer, attn_mask_type="padding_causal", window_size=(8, 0)), *tensors)
        full = run(functools.partial(layer, attn_mask_type="padding"), *tensors)
    for x, a, b in zip(got, windowed, full):
        assert error(x, torch.cat((a[:150], b[150:200], a[200:]))) < 2e-3


def test_a_query_that_sees_nothing_gives_zeros(kernel_device):
    hidden = torch.zeros(1, 1, 20, 20, dtype=torch.bool, device=kernel_device)
    hidden[..., 3, :] = True
    layer = te.DotProductAttention(2, 32, attn_mask_type="arbitrary")
    out, dq, dk, dv = run(lambda *x: layer(*x, hidden), *heads(kernel_device, 20, 1))
    assert not out[3].any() and not dq[3].any() and out[4].all()
    assert all(x.isfinite().all() for x in (out, dq, dk, dv))


@pytest.mark.parametrize("low", [-1e9, torch.finfo(torch.float32).min, -torch.inf])
@pytest.mark.parametrize("backend", ["triton", "reference"])
def test_an_additive_mask_is_a_mask(backend, low, kernel_device):
    hidden = torch.rand(1, 1, 20, 20, device=kernel_device) < 0.3
    hidden[..., 3, :] = True
    layer, tensors = te.DotProductAttention(2, 32, attn_mask_type="no_mask"), heads(kernel_device, 20, 1)
    bias = {"core_attention_bias_type": "post_scale_bias", "core_attention_bias": torch.where(hidden, low, 0.0)}
    with ottava.force(attention=backend, attention_grad=backend):
        got = run(functools.partial(layer, **bias), *tensors)
        want = run(lambda *x: layer(*x, hidden, attn_mask_type="arbitrary"), *tensors)
    assert max(map(error, got, want)) < 1e-6


@pytest.mark.parametrize(("queries", "keys", "batch"), [(0, 0, 2), (5, 0, 2), (0, 5, 2), (5, 5, 0)])
def test_empty_inputs(queries, keys, batch, kernel_device):
    (q, _, _), (_, k, v) = heads(kernel_device, queries, batch), heads(kernel_device, keys, batch)
    results = run(te.DotProductAttention(2, 32, softmax_type="off-by-one"), q, k, v)
    assert results[0].shape == (queries, batch, 64) and not any(x.any() for x in results)


def test_dropout_is_unbiased_uncorrelated_and_off_in_eval(device):
    q, v = torch.zeros(2, 128, 2, 128, device=device), torch.eye(128, device=device)[None, :, None].repeat(2, 1, 2, 1)
    layer = te.DotProductAttention(2, 128, attention_dropout=0.25, qkv_format="bshd", attn_mask_type="no_mask")
    kept = torch.stack([layer(q, q, v).view(2, 128, 2, 128) * 96 for _ in range(2)])
    assert kept.round().unique().tolist() == [0, 1] and abs(kept.mean() - 0.75) < 0.005
    for axis in range(5):
        assert abs(((kept - 0.75) * (kept.roll(1, axis) - 0.75)).mean()) < 0.003
    assert error(layer.eval()(q, q, v), torch.full((2, 128, 256), 1 / 128)) < 1e-6


@pytest.mark.parametrize("window", [None, (40, 0)])
def test_score_mod(window, device):
    tensors, slopes = heads(device, 2, 200), torch.tensor([0.3, 0.05], device=device)
    layer = te.DotProductAttention(2, 32, qkv_format="bshd", window_size=window)
    with ottava.explain() as report:
        got = run(functools.partial(layer, score_mod=lambda s, b, h, i, j: s - slopes[h] * (i - j)), *tensors)
    assert report.backends("attention_score_mod") == {"flex" if device.type == "cuda" else "reference"}
    want = run(functools.partial(layer, core_attention_bias_type="alibi", alibi_slopes=slopes), *tensors)
    assert max(map(error, got, want)) < 1e-5


def test_packed_transformer_layer_equals_its_sequences(device):
    options = {"hidden_dropout": 0.0, "attention_dropout": 0.0, "qk_norm_type": "RMSNorm", "qk_norm_before_rope": True}
    packed = te.TransformerLayer(32, 32, 2, self_attn_mask_type="padding_causal", attn_input_format="thd", **options)
    dense = te.TransformerLayer(32, 32, 2, **options)
    dense.load_state_dict(packed.state_dict())
    x, table = torch.randn(20, 32, device=device), te.RotaryPositionEmbedding(16)(20)
    out = packed(
        x, rotary_pos_emb=table, cu_seqlens_q=ints(device, 0, 7, 16), cu_seqlens_q_padded=ints(device, 0, 9, 20)
    )
    for rows in (slice(7), slice(9, 18)):
        assert error(out[rows], dense(x[rows, None], rotary_pos_emb=table)[:, 0]) < 1e-5


def test_packed_self_attention_needs_the_lengths_of_its_queries_only(device):
    layer = te.MultiheadAttention(32, 2, attn_mask_type="padding_causal", qkv_format="thd").eval()
    x, table = torch.randn(30, 32, device=device), te.RotaryPositionEmbedding(16)(9)  # shorter than the last slot
    lengths = {"cu_seqlens_q": ints(device, 0, 7, 16), "cu_seqlens_q_padded": ints(device, 0, 9, 30)}
    alone = layer(x[9:18], rotary_pos_emb=table, cu_seqlens_q=ints(device, 0, 9))
    assert error(layer(x, rotary_pos_emb=table, **lengths)[9:18], alone) < 1e-5


def test_a_decoder_gives_lengths_to_the_attention_that_reads_them(device):
    layer = te.TransformerLayer(32, 32, 2, layer_type="decoder", self_attn_mask_type="padding_causal").eval()
    x, memory = torch.randn(2, 6, 2, 32, device=device)
    got = layer(x, encoder_output=memory, cu_seqlens_q=ints(device, 0, 4, 10))
    assert error(got[:4], layer(x[:4], encoder_output=memory, self_attn_mask_type="causal")) < 1e-5


COMPILED = [
    Case(layout="thd", mask="padding_causal", gap=2, bias="alibi", softmax="learnable", max_logit=True),
    Case(layout="sbhd", window=(9, 0), bias="post_scale_bias", softcap=5.0, dropout=0.1, fp8=True),
]


@pytest.mark.parametrize("case", COMPILED, ids=str)
def test_one_graph_serves_every_length(case, device):
    torch.compiler.reset()
    counter, compiled = torch._dynamo.testing.CompileCounterWithBackend("aot_eager"), []

    def wrap(module):
        compiled.append(compiled[0] if compiled else torch.compile(module, fullgraph=True, backend=counter))
        compiled[0].softmax_offset = module.softmax_offset
        return compiled[0]

    for length in (30, 41, 57, 66):
        sized = case._replace(queries=(length, length - 3 * (case.layout == "thd")))
        tensors = draw(sized, device)
        check(sized, tensors, ours(sized, tensors, wrap))
    assert counter.frame_count <= 2


def fp8_step(tensors, recipe, **arguments):
    layer = te.DotProductAttention(2, 64, qkv_format="bshd")
    with ottava.explain() as report:
        results = run(te.autocast(recipe is not None, recipe=recipe)(functools.partial(layer, **arguments)), *tensors)
    return results, {decision.op for decision in report if "FP8" in decision.problem}


@pytest.mark.parametrize("switch", [None, "0", "1"])
def test_fp8_has_three_states(switch, device, monkeypatch):
    monkeypatch.setattr("ottava.pytorch.attention.core.in_faster_precision", lambda call: call)  # for `fp8_mha`
    torch.use_deterministic_algorithms(True)
    monkeypatch.setattr(torch.utils.deterministic, "fill_uninitialized_memory", False)
    try:
        tensors = heads(device, 1, 40, dim=64, dtype=torch.bfloat16)
        plain, _ = fp8_step(tensors, None)
        if switch is not None:
            monkeypatch.setenv("NVTE_FP8_DPA_BWD", switch)
        results, in_fp8 = fp8_step(tensors, DelayedScaling())
    finally:
        torch.use_deterministic_algorithms(False)
    assert not in_fp8 and all(map(torch.equal, results, plain))
    for recipe in (
        DelayedScaling(fp8_dpa="always"),
        Float8CurrentScaling(fp8_mha=True),
        MXFP8BlockScaling(fp8_dpa="always"),
    ):
        results, in_fp8 = fp8_step(tensors, recipe)
        assert in_fp8 == ({"attention"} if switch == "0" else {"attention", "attention_grad"})
        assert all(0.01 < error(a, b) < 0.15 for a, b in zip(results, plain))
    assert fp8_step(tensors, recipe, bf16_backward=True)[1] == {"attention"}


def test_fp8_scales_leak_no_later_token(kernel_device):
    q, k, v = heads(kernel_device, 1, 80, dim=64, dtype=torch.bfloat16)
    v = v.sign() * (0.25 + v.abs())
    before = fp8_step((q, k, v), DelayedScaling(fp8_dpa="always"))[0][0]
    v[:, 64] *= 100
    assert_identical(fp8_step((q, k, v), DelayedScaling(fp8_dpa="always"))[0][0][:, :64], before[:, :64])


def test_fp8_keeps_a_gradient_non_finite(kernel_device):
    q, k, v = (x.requires_grad_() for x in heads(kernel_device, 20, 1, dim=64, dtype=torch.bfloat16))
    with te.autocast(recipe=DelayedScaling(fp8_dpa="always")):
        out = te.DotProductAttention(2, 64)(q, k, v)
    out.backward(torch.ones_like(out).index_fill(0, ints(kernel_device, 5).long(), torch.inf))
    assert not any(x.grad.isfinite().all() for x in (q, k, v))


@pytest.mark.parametrize("reentrant", [False, True])
def test_fp8_and_dropout_survive_a_stock_checkpoint(reentrant, device):
    layer, x = te.MultiheadAttention(64, 2, attention_dropout=0.2), torch.randn(24, 2, 64, device=device)
    recipe, results = Float8CurrentScaling(fp8_dpa="always"), []
    for call in (layer, functools.partial(checkpoint, layer, use_reentrant=reentrant)):
        torch.manual_seed(3)
        results.append(step(layer, x, recipe, call))
    assert_identical(*results)


def test_prepare_binds_fp8_attention(device):
    layer = ottava.prepare(te.MultiheadAttention(64, 2), Float8CurrentScaling(fp8_dpa="always"))
    with ottava.explain() as report:
        layer(torch.randn(24, 2, 64, device=device))
    assert report.backends("attention_encode")


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [128, 256])
def test_deterministic_mode_repeats_its_bits(dim, device, monkeypatch):
    monkeypatch.setenv("NVTE_ALLOW_NONDETERMINISTIC_ALGO", "0")
    layer, tensors = te.DotProductAttention(2, dim), heads(device, 3000, 2, dim=dim, dtype=torch.bfloat16)
    assert_identical(run(layer, *tensors), run(layer, *tensors))


@pytest.mark.gpu
@pytest.mark.parametrize(("dim", "fp8"), [(128, False), (256, False), (64, True), (128, True), (256, True)])
def test_131072_tokens_train(dim, fp8, device):
    """The last queries are checked, and so the last keys, which no others see."""
    tensors, layer = (
        heads(device, 1, 131072, dim=dim, dtype=torch.bfloat16),
        te.DotProductAttention(2, dim, qkv_format="bshd"),
    )
    torch.cuda.reset_peak_memory_stats()
    got = run(te.autocast(fp8, recipe=DelayedScaling(fp8_dpa="always"))(layer), *tensors)
    assert torch.cuda.max_memory_allocated() < 5 * 2**30
    q, k, v = (x[0].transpose(0, 1).double().requires_grad_() for x in tensors)
    future = torch.ones(64, 131072, dtype=torch.bool, device=device).triu(131072 - 63)
    out = ((q[:, -64:] @ k.mT / dim**0.5).masked_fill(future, -torch.inf).softmax(2) @ v).transpose(0, 1).flatten(1)
    out.backward(output_grad(got[0])[0, -64:].double())
    assert error(got[0][0, -64:], out) < (0.08 if fp8 else 0.004)
    for x, want in zip(got[1:], (q, k, v)):
        assert error(x[0, -64:], want.grad.transpose(0, 1)[-64:]) < (0.15 if fp8 else 0.01)
    with te.autocast(
        fp8, recipe=DelayedScaling(fp8_dpa="always")
    ):  # a sum that never cancels shows a short accumulator
        ones = layer(*tensors[:2], torch.ones_like(tensors[2]))
    assert (ones[0, -4096:].float().mean() - 1).abs() < 0.01


def test_16384_tokens_train_on_the_cpu_in_under_2_gb():
    script = """
import torch, ottava.pytorch as te
q, k, v = (torch.randn(16384, 1, 2, 16, requires_grad=True) for _ in range(3))
te.DotProductAttention(2, 16)(q, k, v).sum().backward()
assert v.grad.sum().sub(16384 * 32).abs() < 10
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""
    if not os.path.exists("/proc/self/status") or torch.version.cuda:
        pytest.skip("measures a CPU build of torch on Linux")
    kilobytes = python("-c", script).stdout
    assert int(kilobytes) < 2e6


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case", [Case(), Case(window=(9, 0), dims=(256, 256)), Case(fp8=True, softmax="learnable"), *COMPILED], ids=str
)
def test_taped_calls_take_new_tensors(case, device):
    for _ in range(PATIENCE + 3):
        ours(case, draw(case, device))
    tensors = {name: x.roll(1, -1) for name, x in draw(case, device).items()}
    check(case, tensors, ours(case, tensors))
