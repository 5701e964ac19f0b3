"""Generating with a cache gives what one pass over each whole sequence gives."""

import copy
import itertools

import pytest
import torch
from support.attention import Case, textbook
from support.common import error

import ottava
import ottava.pytorch as te
from ottava.common.recipe import Float8CurrentScaling
from ottava.kernels.runtime.device import hardware_of

# Sequence 0 finishes early, 3 takes its place, and the order of the batch changes.
STEPS = [{0: 5, 1: 19, 2: 1}, {0: 1, 1: 1, 2: 1}, {2: 1, 3: 7, 1: 2}, {1: 1, 3: 1}]
PAGED = {"is_paged": True, "total_num_pages": 10, "page_size": 4}
FP8 = Float8CurrentScaling(fp8_dpa="always")


def batched(pieces, layout):
    if layout == "thd":
        return torch.cat(pieces)
    return torch.nn.utils.rnn.pad_sequence(pieces, layout == "bshd", padding_value=torch.nan)


def unbatched(x, counts, layout):
    if layout == "thd":
        return x.split(counts)
    return [row[:count] for row, count in zip(x.unbind(layout.index("b")), counts)]


@torch.no_grad()
def generate(layout, paged, device, **options):
    layers = [
        te.TransformerLayer(
            64, 64, 4, 2, layer_number=n, self_attn_mask_type="padding_causal", attn_input_format=layout,
            init_method=lambda w: w.normal_(std=0.2), device=device, **options,
        ).eval()
        for n in (1, 2)
    ]  # fmt: skip

    def model(pieces, **arguments):
        x = batched(pieces, layout)
        for layer in layers:
            x = layer(x, rotary_pos_emb=table, **arguments)
        return unbatched(x, [len(piece) for piece in pieces], layout)

    table, texts = te.RotaryPositionEmbedding(16)(64).to(device), torch.randn(4, 24, 64, device=device)
    cache = te.InferenceParams(
        3, 24, 2, 16, torch.float32, qkv_format=layout, device=device, **(PAGED if paged else {})
    )
    outputs = {key: [] for key in range(4)}
    for step in STEPS:
        cache.pre_step(step)
        pieces = [texts[key, cache.sequences[key] - count : cache.sequences[key]] for key, count in step.items()]
        for key, piece in zip(step, model(pieces, inference_params=cache)):
            outputs[key].append(piece)
    for key, pieces in outputs.items():
        got = torch.cat(pieces)
        whole = torch.tensor([0, len(got)], dtype=torch.int32, device=device)
        assert error(got, model([texts[key, : len(got)]], cu_seqlens_q=whole)[0]) < 1e-5


@pytest.mark.parametrize(("layout", "paged"), list(itertools.product(["bshd", "sbhd", "thd"], [False, True])))
def test_generation_matches_one_pass(layout, paged, device):
    generate(layout, paged, device, window_size=(9, 0) if paged else None)


@pytest.mark.parametrize("paged", [False, True])
def test_decode_kernel_splits_the_keys_of_a_cache(paged, kernel_device):
    pages = {"is_paged": True, "total_num_pages": 45, "page_size": 16} if paged else {}
    cache = te.InferenceParams(1, 600, 1, 32, torch.float16, device=kernel_device, **pages)
    q, k, v = (torch.randn(1, 591, heads, 32, device=kernel_device).half() for heads in (3, 1, 1))
    cache.pre_step({7: 590})
    cache.step(1, k[:, :590], v[:, :590], "bshd")
    cache.pre_step({7: 1})
    layer = te.DotProductAttention(3, 32, 1, qkv_format="bshd", attn_mask_type="padding_causal", layer_number=1)
    with ottava.explain() as report:
        out = layer(q[:, 590:], k[:, 590:], v[:, 590:], inference_params=cache)
    assert report.backends("attention") == {"triton"} and "decode" in str(report)
    want = (q[0, 590].double() @ k[0, :, 0].double().T / 32**0.5).softmax(1) @ v[0, :, 0].double()
    assert error(out.view(3, 32), want) < 1e-3
    assert torch.equal(cache.convert_paged_to_nonpaged(1)[0][:, :591], k)


def generate_in_fp8(layout, paged, device, backend, unused):
    """Yields each step's output, and q, k and v of its sequences so far. Slots that no sequence holds hold `unused`."""
    torch.manual_seed(0)
    sizes = torch.tensor([1.0, 300.0, 0.01, 1.0])[:, None, None, None]  # one scale for two sequences would not do
    q, k, v = (torch.randn(4, 24, heads, 16) * sizes**power for heads, power in ((4, -1), (2, 1), (2, 1)))
    texts = [x.to(device, torch.bfloat16) for x in (q, k, v)]
    cache = te.InferenceParams(3, 24, 2, 16, torch.bfloat16, device=device, **(PAGED if paged else {}))
    layer = te.DotProductAttention(4, 16, 2, qkv_format=layout, attn_mask_type="padding_causal", layer_number=1)
    cache.allocate_memory(1)
    for step in STEPS:
        cache.pre_step(step)
        free = torch.ones(cache.total_num_pages, cache.page_size, dtype=torch.bool, device=device)
        for pages, before in zip(cache.page_table, cache.get_seqlens_pre_step().tolist()):
            j = torch.arange(before, device=device)
            free[pages[j // cache.page_size], j % cache.page_size] = False
        for tensor in cache.cache[1]:
            tensor[free] = unused
        heads = [
            [x[key, cache.sequences[key] - count : cache.sequences[key]] for key, count in step.items()] for x in texts
        ]
        with te.autocast(recipe=FP8), ottava.force(attention=backend), ottava.explain() as report:
            out = layer(*(batched(pieces, layout) for pieces in heads), inference_params=cache)
        assert report.backends("attention") == {backend} and "paged, causal, FP8" in str(report)
        for key, piece in zip(step, unbatched(out, list(step.values()), layout)):
            yield piece, [x[key : key + 1, : cache.sequences[key]] for x in texts]


@pytest.mark.parametrize(
    ("layout", "paged", "backend"),
    [
        ("bshd", False, "reference"),
        ("thd", True, "reference"),
        ("sbhd", True, "reference"),
        pytest.param("thd", True, "triton", marks=pytest.mark.slow),
        pytest.param("sbhd", False, "triton", marks=pytest.mark.slow),
        pytest.param("bshd", True, "triton-decoded", marks=pytest.mark.slow),
    ],
)
def test_fp8_generation_reads_only_its_own_slots(layout, paged, backend, device, request):
    if backend != "reference" and hardware_of(request.getfixturevalue("kernel_device")).capability < 90:
        backend = "triton-decoded"
    runs = [list(generate_in_fp8(layout, paged, device, backend, unused)) for unused in (0.0, 1e30, torch.nan)]
    errors, allowed = [], []
    for (got, (q, k, v)), *others in zip(*runs):
        assert all(torch.equal(got, other) for other, _ in others)
        case, tensors = Case((q.shape[1],), dims=(16, 16), fp8=True), {"q": q, "k": k, "v": v, "grad": q.flatten(2)}
        exact, plain = (textbook(case, tensors, dtype)["out"][0, -len(got) :] for dtype in (torch.float64, q.dtype))
        errors.append(error(got, exact))
        allowed.append(error(plain, exact))
    assert 0.01 < max(errors) <= 2 * max(allowed)  # 16 bits would be closer


def test_the_fp8_kernel_splits_the_keys_of_a_cache(kernel_device):
    cache = te.InferenceParams(2, 600, 1, 32, torch.float16, None, True, 45, 16, device=kernel_device)
    q, k, v = (torch.randn(1, 591, heads, 32, device=kernel_device).half() for heads in (3, 1, 1))
    cache.pre_step({6: 20, 7: 590})  # the first pages keep the large values of a sequence that then ends
    cache.step(1, *(torch.cat((1e3 * x, x))[:, :590] for x in (k, v)), "bshd")
    cache.pre_step({7: 1})
    layer = te.DotProductAttention(3, 32, 1, qkv_format="bshd", attn_mask_type="padding_causal", layer_number=1)
    with te.autocast(recipe=FP8):
        with ottava.explain() as report:
            got = layer(q[:, 590:], k[:, 590:], v[:, 590:], inference_params=cache)
        assert torch.equal(got, layer(q[:, 590:], k, v, attn_mask_type="causal_bottom_right"))
    assert report.backends("attention") <= {"triton", "triton-decoded"} and "decode" in str(report)
    want = (q[0, 590].double() @ k[0, :, 0].double().T / 32**0.5).softmax(1) @ v[0, :, 0].double()
    assert error(got.view(3, 32), want) < 0.1


@pytest.mark.parametrize(
    ("step", "message"),
    [
        ({0: 9}, "sequence 0 would have 13 tokens; raise max_sequence_length=12"),
        ({0: 1, 1: 1, 2: 1}, "3 sequences; raise max_batch_size=2"),
        ({0: 5, 1: 5}, "needs 5 pages; raise total_num_pages=4"),
        ({0: -1}, "adds -1 tokens"),
    ],
)
def test_overflow_is_refused_and_changes_nothing(step, message):
    cache = te.InferenceParams(2, 12, 1, 8, torch.float32, is_paged=True, total_num_pages=4, page_size=4)
    cache.pre_step({0: 4})
    with pytest.raises(ValueError, match=message):
        cache.pre_step(step)
    cache.pre_step({0: 1})
    assert cache.get_seqlens_pre_step().tolist() == [4, 0]


def test_misuse_of_a_cache(device):
    cache, x = te.InferenceParams(2, 12, 1, 8, torch.float32), torch.randn(3, 1, 1, 8, device=device)
    first, twin = (te.DotProductAttention(1, 8, attn_mask_type="padding_causal", layer_number=1) for _ in range(2))
    with pytest.raises(RuntimeError, match="call pre_step"):
        first(x, x, x, inference_params=cache)
    cache.pre_step({0: 3})
    with pytest.raises(RuntimeError, match="has no gradient"):
        first(x.clone().requires_grad_(), x, x, inference_params=cache).sum().backward()
    with pytest.raises(ValueError, match="give each layer a different one"):
        twin(x, x, x, inference_params=cache)
    with pytest.raises(ValueError, match=r"pre_step gave \[3\]"):
        first(x[:2], x[:2], x[:2], inference_params=cache)
    with pytest.raises(ValueError, match="the cache holds"):
        first(x.half(), x.half(), x.half(), inference_params=cache)


def test_a_cache_filled_in_inference_mode_forks_and_reorders(device):
    cache, x = te.InferenceParams(2, 12, 1, 8, torch.float32), torch.randn(3, 2, 1, 8, device=device)
    layer = te.DotProductAttention(1, 8, attn_mask_type="padding_causal", layer_number=1)
    model = torch.inference_mode()(lambda x, cache: layer(x, x, x, inference_params=cache))
    cache.pre_step({0: 2, 1: 2})
    model(x[:2], cache)
    for one in (copy.deepcopy(cache), cache):
        one.pre_step({1: 1})
        assert error(model(x[2:, 1:], one), layer(x, x, x, attn_mask_type="causal")[2:, 1:]) < 1e-5


def test_generation_with_the_norm_before_rope(device):
    generate("bshd", False, device, qk_norm_type="RMSNorm", qk_norm_before_rope=True)


def test_padding_needs_no_position(device):
    layer = te.MultiheadAttention(16, 1, attn_mask_type="padding_causal", layer_number=1, qkv_format="bshd").eval()
    cache, table = te.InferenceParams(2, 16, 1, 16, torch.float32), te.RotaryPositionEmbedding(16)(16)
    x = torch.randn(2, 14, 16, device=device)
    cache.pre_step({0: 14})
    layer(x[:1], inference_params=cache, rotary_pos_emb=table)
    cache.pre_step({0: 1, 1: 5})
    got = layer(x[:, :5], inference_params=cache, rotary_pos_emb=table)
    assert error(got[1:], layer(x[1:, :5], attn_mask_type="causal", rotary_pos_emb=table)) < 1e-5
