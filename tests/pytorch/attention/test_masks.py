"""`attention_mask` hides what it says, under every mask type and on every route."""

import functools
import itertools

import pytest
import torch
import torch.distributed as dist
from support.common import assert_identical, error, output_grad
from support.ranks import DEVICE, on_ranks

import ottava
import ottava.pytorch as te
from ottava.compat.layers import TWINS
from ottava.pytorch.attention.rope import apply_rotary_pos_emb
from ottava.pytorch.distributed import shard_tokens

ROWS = ["........", ".....###", "###.....", ".#..##.#", "########"]  # none, right, left, holes and all
TYPES = ["no_mask", "causal", "causal_bottom_right", "padding", "padding_causal", "padding_causal_bottom_right"]


def padding(device, rows=ROWS):
    return torch.tensor([[mark == "#" for mark in row] for row in rows], device=device)[:, None, None]


def ints(device, *values):
    return torch.tensor(values, dtype=torch.int32, device=device)


def heads(device, queries=8, keys=8, batch=None):
    return [torch.randn(batch or len(ROWS), tokens, 2, 16, device=device) for tokens in (queries, keys, keys)]


def textbook(q, k, v, hidden, kind, window=None, bias=0):
    """In FP64 and `bshd`. The band counts places, padded or not."""
    q, k, v = (x.double().transpose(1, 2) for x in (q, k, v))
    i, j = (torch.arange(x.shape[2], device=q.device) for x in (q, k))
    apart = j - i[:, None] - (len(j) - len(i)) * ("bottom_right" in kind)
    hidden = hidden | ((apart > 0) & ("causal" in kind)) | (apart < -(window or (99,))[0])
    scores = (q @ k.mT / 4 + bias).masked_fill(hidden, -1e30)
    return (scores.softmax(3).masked_fill(hidden, 0) @ v).transpose(1, 2).flatten(2)


def run(call, tensors):
    leaves = [x.detach().requires_grad_() for x in tensors]
    out = call(*leaves)
    out.backward(output_grad(out))
    return [out, *(x.grad for x in leaves)]


def agree(call, reference, tensors, given=None):
    for got, want in zip(run(call, given or tensors), run(reference, tensors), strict=True):
        assert error(got, want) < 1e-5


def attention(kind, layout="bshd", **options):
    return te.DotProductAttention(2, 16, qkv_format=layout, attn_mask_type=kind, **options)


@pytest.mark.parametrize(("kind", "layout"), list(itertools.product([*TYPES, "arbitrary"], ["bshd", "sbhd"])))
def test_padding_may_lie_anywhere(kind, layout, device):
    mask, tensors, layer = padding(device), heads(device), attention(kind, layout)
    keys_only = kind in ("no_mask", "arbitrary")
    poisoned = [x.masked_fill(mask.view(-1, 8, 1, 1), torch.nan) for x in tensors]
    given = tensors if kind == "arbitrary" else [tensors[0], *poisoned[1:]] if keys_only else poisoned
    order = functools.partial(torch.transpose, dim0=0, dim1=layout.index("b"))
    reference = functools.partial(textbook, hidden=mask if keys_only else mask | mask.mT, kind=kind)
    agree(lambda *qkv: order(layer(*map(order, qkv), mask)), reference, tensors, given)


@pytest.mark.parametrize("kind", ["no_mask", "causal", "padding_causal"])
def test_a_padding_mask_stays_on_the_kernels_that_take_lengths(kind, device):
    q = torch.randn(len(ROWS), 256, 2, 64, device=device, dtype=torch.bfloat16)
    layer = te.DotProductAttention(2, 64, qkv_format="bshd", attn_mask_type=kind)
    with ottava.explain() as report:
        layer(q, q, q, padding(device).repeat_interleave(32, 3))
    (decision,) = [decision for decision in report if decision.op == "attention"]
    assert "padded" in str(decision.problem) and ", mask" not in str(decision.problem)
    if device.type == "cuda" and torch.cuda.get_device_capability() == (9, 0):
        assert decision.backend == "hopper"


@pytest.mark.parametrize("kind", ["causal", "padding_causal"])
def test_padding_beside_a_window_and_a_bias(kind, device):
    mask, tensors, bias = padding(device), heads(device), torch.randn(1, 2, 8, 8, device=device)
    layer = attention(kind, window_size=(2, 0))
    terms = {"attention_mask": mask, "core_attention_bias_type": "post_scale_bias", "core_attention_bias": bias}
    reference = functools.partial(textbook, hidden=mask | mask.mT, kind="causal", window=(2, 0), bias=bias)
    poisoned = [x.masked_fill(mask.view(-1, 8, 1, 1), torch.nan) for x in tensors]
    agree(functools.partial(layer, **terms), reference, tensors, poisoned)


def test_a_padding_type_with_a_window_takes_padding_on_both_ends(device):
    mask = padding(device, ["........", ".....###", "###.....", "#.....##", "########"])
    layer = functools.partial(attention("padding_causal", window_size=(2, 0)), attention_mask=mask)
    agree(layer, functools.partial(textbook, hidden=mask | mask.mT, kind="causal", window=(2, 0)), heads(device))


@pytest.mark.parametrize("window", [None, (2, 0)])
def test_the_largest_score_is_that_of_real_tokens(window, device):
    q = torch.ones(len(ROWS), 8, 2, 16, device=device)
    _, largest = attention("causal", window_size=window, return_max_logit=True)(q, -q, q, padding(device))
    assert largest.tolist() == pytest.approx([-4, -4])


@pytest.mark.parametrize("kind", TYPES[:4])
@pytest.mark.parametrize("queries", [5, 8])
def test_cross_attention_takes_the_mask_of_its_keys_or_a_pair(kind, queries, device):
    keys, tensors, layer = padding(device), heads(device, queries), attention(kind, attention_type="cross")
    own = keys.roll(1, 0)[..., :queries]
    for mask, hidden in ((keys, keys), ((own, keys), keys | own.mT)):
        agree(
            functools.partial(layer, attention_mask=mask),
            functools.partial(textbook, hidden=hidden, kind=kind),
            tensors,
        )


@pytest.mark.parametrize("kind", TYPES)
def test_a_full_mask_applies_except_under_the_stand_ins_causal_types(kind, device):
    tensors, mask = heads(device), torch.rand(len(ROWS), 1, 8, 8, device=device) < 0.4
    ours = functools.partial(attention(kind), cu_seqlens_q=ints(device, *range(0, 41, 8)))
    agree(functools.partial(ours, attention_mask=mask), functools.partial(textbook, hidden=mask, kind=kind), tensors)
    twin = functools.partial(TWINS[te.DotProductAttention](2, 16, None, 0, "bshd", kind), **ours.keywords)
    assert_identical(twin(*tensors, mask), ours(*tensors, None if "causal" in kind else mask))
    assert_identical(twin(*tensors, padding(device)), ours(*tensors, padding(device)))


@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize("shape", [(2, 2), (2, 1, 2)])
def test_a_mask_whose_batch_could_pass_for_queries_or_heads_is_refused(kind, shape, device):
    tensors, mask = heads(device, 2, 2, batch=2), padding(device, ["..", ".#"]).view(shape)
    for layer in attention(kind), TWINS[te.DotProductAttention](2, 16, None, 0, "bshd", kind):
        with pytest.raises(ValueError, match=r"pass four dimensions: \(batch, 1, 1, tokens\)"):
            layer(*tensors, mask)


def test_lengths_do_not_outrank_a_mask(device):
    mask, tensors, bounds = padding(device), heads(device), ints(device, 0, 6, 12, 18, 24, 30)
    short = [x[:, :6] for x in tensors]
    want = textbook(*short, mask[..., :6] | mask[..., :6].mT, "causal")
    got = attention("padding_causal")(*tensors, mask, cu_seqlens_q=bounds)
    assert error(got[:, :6], want) < 1e-5 and not got[:, 6:].any()
    got = attention("padding_causal", "thd")(*(x.flatten(0, 1) for x in short), mask, cu_seqlens_q=bounds)
    assert error(got.view(want.shape), textbook(*short, mask[..., :6], "causal")) < 1e-5


def test_a_decoder_layer_gives_real_tokens_what_they_get_alone(device):
    options = {"layer_type": "decoder", "attn_input_format": "bshd", "init_method": lambda w: w.normal_(std=0.3)}
    layer, own = te.TransformerLayer(32, 32, 2, **options).eval(), padding(device, ROWS[:4])
    (x, memory), other = torch.randn(2, 4, 8, 32, device=device), own.roll(1, 0)
    got = layer(x, own, encoder_output=memory, enc_dec_attn_mask=other)
    for n, (real, seen) in enumerate(zip(~own.flatten(1), ~other.flatten(1))):
        assert error(got[n, real], layer(x[n, real][None], encoder_output=memory[n, seen][None])[0]) < 1e-5


@pytest.mark.parametrize("window", [None, (2, 0)])
def test_masks_compile(window, device):
    torch.compiler.reset()
    layer = attention("causal", window_size=window)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    given = {"attention_mask": padding(device), "cu_seqlens_q": ints(device, *range(0, 41, 8))}
    agree(functools.partial(compiled, **given), functools.partial(layer, **given), heads(device))


@pytest.mark.parametrize("kind", ["causal", "padding_causal"])
def test_a_cache_takes_only_masks_that_agree_with_its_counts(kind):
    layer, x = attention(kind, layer_number=1), torch.randn(2, 4, 2, 16)
    cache = te.InferenceParams(2, 8, 2, 16, torch.float32, device="cpu")
    cache.pre_step({0: 4, 1: 2})
    for rows in (["....", "##.."], ["...#", "..##"], [".#......", "..######"]):
        with pytest.raises(RuntimeError, match="hides a token that pre_step counted"):
            layer(x, x, x, padding("cpu", rows), inference_params=cache)
    mask = padding("cpu", ["....", "..##"])
    assert error(layer(x, x, x, mask, inference_params=cache), textbook(x, x, x, mask | mask.mT, kind)) < 1e-5


def test_lengths_of_whole_sequences_are_accepted_where_nothing_reads_them(device):
    (q, k, v), table = heads(device, 3, 8, batch=2), te.RotaryPositionEmbedding(16)(3)
    layer, bounds = attention("causal"), ints(device, 0, 3, 6)
    assert_identical(layer(q, k, v, cu_seqlens_q=bounds, cu_seqlens_kv=ints(device, 0, 8, 16)), layer(q, k, v))
    assert_identical(apply_rotary_pos_emb(q, table, "bshd", cu_seqlens=bounds), apply_rotary_pos_emb(q, table, "bshd"))


def shared_among_ranks():
    world, mask, tensors = dist.group.WORLD, padding(DEVICE), heads(DEVICE)
    for mode, kind in itertools.product(("p2p", "all_gather", "a2a"), ("causal", "no_mask")):
        layer = attention(kind, cp_group=world, cp_comm_type=mode)
        hidden = mask | mask.mT if kind == "causal" else mask
        wanted = run(functools.partial(textbook, hidden=hidden, kind=kind), tensors)
        leaves = [shard_tokens(x, world, 1).requires_grad_() for x in tensors]
        out = layer(*leaves, mask)
        out.backward(shard_tokens(output_grad(wanted[0]).float(), world, 1))
        for got, want in zip([out, *(x.grad for x in leaves)], wanted):
            assert error(got, shard_tokens(want, world, 1)) < 1e-5, (mode, kind)


def test_padding_under_context_parallelism():
    on_ranks(2, shared_among_ranks)
