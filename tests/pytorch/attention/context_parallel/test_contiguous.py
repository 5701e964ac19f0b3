"""`NO_LOAD_BALANCE`, against the textbook formula and against one rank."""

import random

import pytest
import torch
import torch.distributed as dist
from support import attention
from support.attention import BF16, Case
from support.common import error
from support.hardware import hopper_or_its_model, slow_without_gpu
from support.ranks import DEVICE, on_ranks
from torch.distributed.device_mesh import init_device_mesh

import ottava
import ottava.pytorch as te
from ottava.kernels.runtime.device import hardware_of
from ottava.pytorch.parallel.collectives import gathered, ranks_of

UNBALANCED = te.CPLoadBalancingStrategy.NO_LOAD_BALANCE
PACKED = Case((7, 0, 40, 24, 1), layout="thd", mask="padding_causal", dims=(16, 16), dtype=torch.float32)
CASES = [  # any number of ranks can share their tokens
    PACKED,
    PACKED._replace(queries=(72,), dims=(32, 16), softmax="learnable", max_logit=True),
    PACKED._replace(queries=(5, 33, 1), gap=3, window=(9, 0), bias="alibi", softcap=3.0),
    PACKED._replace(mask="padding", dtype=BF16, recompute=True),
    PACKED._replace(mask="padding_causal_bottom_right", keys=(30, 5, 1, 24, 0)),
    PACKED._replace(dtype=BF16, fp8=True),
]


def share(x):
    return x.chunk(dist.get_world_size())[dist.get_rank()]


def unbalanced(layer):
    layer.set_context_parallel_group(dist.group.WORLD, None, None, "all_gather", UNBALANCED)
    return layer


def across(case, tensors, wrap=lambda layer: layer):
    """What `attention.ours` gives on one rank."""
    own = {name: x if name == "sinks" else share(x) for name, x in tensors.items()}
    got = attention.ours(case, own, lambda layer: wrap(unbalanced(layer)))
    for name in got.keys() - {"sinks", "largest"}:
        whole = got[name].new_zeros(dist.get_world_size() * len(got[name]), *got[name].shape[1:])
        share(whole).copy_(got[name])
        dist.all_reduce(whole)
        got[name] = whole
    if "sinks" in got:
        dist.all_reduce(got["sinks"])
    return got


def conform(cases):
    for case in cases:
        torch.manual_seed(0)
        tensors = attention.draw(case, DEVICE)
        with ottava.explain() as report:
            got = across(case, tensors)
        ran = report.backends("attention") | report.backends("attention_grad")
        assert "reference" not in ran if hardware_of(DEVICE).kind == "cuda" else ran == {"reference"}
        attention.check(case, tensors, got)


def table_of_cases():
    conform(CASES)


@pytest.mark.parametrize("ranks", [2, 3])
def test_pieces_may_cut_sequences_anywhere(ranks):
    on_ranks(ranks, table_of_cases)


def random_cases():
    pick, cases = random.Random(0), []
    for _ in range(6):
        lengths, gap = [pick.randint(1, 30) for _ in range(pick.randint(1, 4))], pick.choice([0, 2])
        lengths[-1] += -sum(length + gap for length in lengths) % dist.get_world_size()
        cases.append(PACKED._replace(queries=tuple(lengths), gap=gap, window=pick.choice([None, (5, 0)])))
    conform(cases)


def test_random_lengths():
    on_ranks(4, random_cases)


def interpreted():
    with pytest.MonkeyPatch.context() as patch, ottava.force(attention="triton", attention_grad="triton"):
        if DEVICE.type == "cpu":
            from support import interpreter

            interpreter.install(patch)
        for case in (PACKED._replace(heads=(2, 1)), CASES[2]._replace(heads=(2, 1))):
            tensors = attention.draw(case, DEVICE)
            attention.check(case, tensors, across(case, tensors))


@pytest.mark.slow
def test_the_portable_kernels_take_the_pieces():
    pytest.importorskip("triton")
    on_ranks(2, interpreted)


def on_hopper():
    with hopper_or_its_model(), ottava.force(attention="hopper", attention_grad="hopper"):
        conform([PACKED._replace(queries=(700, 9, 1103), dims=(128, 128), dtype=BF16)])


@slow_without_gpu
def test_the_hopper_kernels_take_the_pieces(hopper_device):
    on_ranks(4, on_hopper)


def compiled():
    tensors = attention.draw(PACKED, DEVICE)
    got = across(PACKED, tensors, lambda layer: torch.compile(layer, fullgraph=True, backend="aot_eager"))
    attention.check(PACKED, tensors, got)


@pytest.mark.slow
def test_compiles_without_a_break():
    on_ranks(2, compiled)


def with_rope(gap):
    lengths = attention.length_arguments(PACKED._replace(queries=(5, 33, 1), gap=gap), DEVICE)
    layer = te.MultiheadAttention(32, 2, attention_dropout=0, attn_mask_type="padding_causal", qkv_format="thd")
    x, freqs = torch.randn(39 + 3 * gap, 32, device=DEVICE), te.RotaryPositionEmbedding(16)(33)
    want = layer(x, rotary_pos_emb=freqs, **lengths)
    got = unbalanced(layer)(share(x), rotary_pos_emb=freqs, **lengths)
    assert error(got, share(want)) < 1e-5


@pytest.mark.parametrize("gap", [0, 4])
def test_rope_counts_from_the_start_of_each_sequence(gap):
    on_ranks(3, with_rope, gap)


def with_rope_on_gathered_memory():
    """Two pieces, each cut in two by sequence parallelism."""
    mesh = init_device_mesh(DEVICE.type, (2, 2), mesh_dim_names=("cp", "tp"))
    options = {"attention_dropout": 0, "attn_mask_type": "padding", "qkv_format": "thd", "attention_type": "cross"}
    parallel = {"set_parallel_mode": True, "sequence_parallel": True, "tp_group": mesh.get_group("tp")}
    layer = te.MultiheadAttention(32, 2, init_method=torch.nn.init.xavier_normal_, **options, **parallel)
    bounds = torch.tensor([0, 5, 38, 40], dtype=torch.int32, device=DEVICE)
    given = {"rotary_pos_emb": te.RotaryPositionEmbedding(16)(33), "cu_seqlens_q": bounds, "cu_seqlens_kv": bounds}
    torch.manual_seed(0)
    x, memory = torch.randn(2, 40, 32, device=DEVICE)
    half = mesh.get_local_rank("tp")
    want = layer(x.chunk(2)[half], encoder_output=memory.chunk(2)[half], **given)
    want = gathered(want, ranks_of("tp", mesh.get_group("tp")))
    layer.set_context_parallel_group(mesh.get_group("cp"), None, None, "all_gather", UNBALANCED)
    assert error(layer(share(x), encoder_output=share(memory), **given), share(want)) < 1e-5


@pytest.mark.slow
def test_rope_counts_the_keys_that_sequence_parallelism_gathers():
    on_ranks(4, with_rope_on_gathered_memory)


def kept_weights():
    """With values that are one-hot, the zeros of the output show what dropout took."""
    layer = unbalanced(te.DotProductAttention(1, 16, None, 0.5, "thd", "padding"))
    x, bounds = torch.eye(16, device=DEVICE)[:, None], torch.tensor([0, 32], device=DEVICE)
    return (layer(x, x, x, cu_seqlens_q=bounds) != 0).tolist()


def test_ranks_drop_independently():
    first, second = on_ranks(2, kept_weights)
    assert first != second


def refusals():
    layer, x = te.DotProductAttention(2, 8), torch.ones(4, 1, 2, 8, device=DEVICE)
    with pytest.raises(ValueError, match="cp_comm_type='p2p'; pass 'all_gather'"):
        layer.set_context_parallel_group(dist.group.WORLD, load_balancing_strategy=UNBALANCED)
    with pytest.raises(ValueError, match="load_balancing_strategy='none' is unknown"):
        layer.set_context_parallel_group(dist.group.WORLD, load_balancing_strategy="none")
    with pytest.raises(ValueError, match="qkv_format='sbhd'; use 'thd'"):
        unbalanced(layer)(x, x, x)
    with pytest.raises(ValueError, match="pass 'all_gather'"):
        layer.cp_comm_type = "a2a"


def test_it_needs_packed_sequences_and_a_gather():
    on_ranks(2, refusals)
