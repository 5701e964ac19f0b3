"""Context-parallel attention, against the textbook formula on whole sequences."""

import functools
import itertools
import os
import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import attention
from support.attention import BF16, Case
from support.common import assert_identical, error
from support.hardware import GPUS, ON_GPU, hopper_or_its_model, slow_without_gpu
from support.ranks import DEVICE, on_ranks, timeline

import ottava
import ottava.pytorch as te
from ottava.common.recipe import Float8CurrentScaling
from ottava.kernels.runtime.device import hardware_of
from ottava.pytorch.attention import core, payoff
from ottava.pytorch.attention.context_parallel import keys as across_keys
from ottava.pytorch.attention.context_parallel import partials
from ottava.pytorch.distributed import shard_tokens, unshard_tokens
from ottava.pytorch.parallel import collectives

F32 = torch.float32
MODES = ["p2p", "all_gather", "a2a", "a2a+p2p"]
WORLDS = [(ranks, mode) for mode in MODES for ranks in (2, 3, 4) if mode != "a2a+p2p" or ranks == 4]
SLOT = 24  # any number of ranks can cut it


class Slotted(Case):
    """Each sequence is padded, with NaN, to the next multiple of `gap`."""

    def slots(self, side):
        return [-(-n // self.gap) * self.gap for n in self.lengths[side]]

    def places(self, side):
        lengths, slots = self.lengths[side], self.slots(side)
        if self.layout != "thd":
            return Case(*self._replace(gap=max(slots) - max(lengths))).places(side)
        starts = [0, *itertools.accumulate(slots)]
        return (starts[-1] + self.gap,), [(slice(start, start + n),) for start, n in zip(starts, lengths)]


def case(queries=(48, 48), **options):
    return Slotted(queries, **{"heads": (8, 4), "dims": (16, 16), "dtype": F32, "gap": SLOT, **options})


PACKED = {"queries": (7, 0, 50, 24, 1), "layout": "thd", "mask": "padding_causal"}
CASES = [
    case(),
    case(layout="sbhd", mask="no_mask", fused=True, dims=(32, 16)),
    case(window=(5, 0), softmax="learnable", max_logit=True),
    case(mask="no_mask", window=(3, 14), softcap=2.0, recompute=True),
    case(bias="alibi", softmax="off-by-one", layout="sbhd"),
    case(mask="no_mask", bias="alibi", keys=(24, 24)),
    case(mask="causal_bottom_right", keys=(24, 24)),
    case((24,), keys=(72,)),
    case((41, 3), mask="padding_causal", softmax="learnable"),
    case((41, 3), keys=(9, 20), mask="padding_causal_bottom_right", layout="sbhd", window=(6, 0)),
    case(**PACKED, softmax="learnable", max_logit=True),
    case(**PACKED, window=(9, 0), bias="alibi", softcap=3.0),
    case(**PACKED | {"mask": "padding"}, dtype=BF16),
    case(**PACKED | {"mask": "padding_causal_bottom_right"}, keys=(30, 5, 9, 24, 0)),
    case((48,), dims=(256, 256), dtype=BF16),
    case(dtype=BF16, fp8=True),
    case(**PACKED, dtype=BF16, fp8=True, recompute=True),
]
BIASED = [case(bias="post_scale_bias"), case(bias="pre_scale_bias", bias_dims="hk", mask="arbitrary")]


def groups_for(mode):
    if mode != "a2a+p2p":
        return dist.group.WORLD
    return [dist.new_subgroups_by_enumeration(layout)[0] for layout in ([[0, 1], [2, 3]], [[0, 2], [1, 3]])]


def lengths_of(case):
    sums = lambda counts: torch.tensor([0, *itertools.accumulate(counts)], dtype=torch.int32, device=DEVICE)
    arguments = attention.length_arguments(case, DEVICE)
    if case.layout == "thd":
        padded = arguments["cu_seqlens_q_padded"] = sums(case.slots(0))
        arguments["cu_seqlens_kv_padded"] = padded if case.keys is None else sums(case.slots(1))
    return arguments


def draw(case):
    torch.manual_seed(0)
    tensors = attention.draw(case, DEVICE)
    for name in {"bias", "hidden"} & set(tensors):
        tensors[name] = tensors[name][:, :, : max(case.slots(0)), : max(case.slots(1))]
    return tensors


def across(case, tensors, mode, groups, recipe=None, wrap=lambda module: module):
    """What `attention.ours` gives on one rank."""
    world, lengths, axis = dist.group.WORLD, lengths_of(case), int(case.layout == "bshd")
    where = {name: (axis, lengths.get(f"cu_seqlens_{'kv' if name in 'kv' else 'q'}_padded")) for name in tensors}
    where |= {"bias": (2, None), "hidden": (2, None)}
    cut = lambda name, x: x if name == "sinks" or x.shape[where[name][0]] == 1 else shard_tokens(x, world, *where[name])
    own = {name: cut(name, x).clone().requires_grad_(name not in ("grad", "hidden")) for name, x in tensors.items()}
    module = te.DotProductAttention(
        case.heads[0], case.dims, case.heads[1], case.dropout, case.layout, case.mask, case.window, case.bottom_right,
        case.softcap, cp_group=groups, cp_comm_type=mode, softmax_type=case.softmax, return_max_logit=case.max_logit,
    )  # fmt: skip
    if "sinks" in own:
        module.softmax_offset = own["sinks"] = torch.nn.Parameter(own["sinks"].detach())
    with te.autocast(case.fp8 or recipe is not None, recipe=recipe or Float8CurrentScaling(fp8_dpa="always")):
        out = wrap(module)(
            own["q"], own["k"], own["v"], own.get("hidden"), **lengths, core_attention_bias_type=case.bias,
            core_attention_bias=own.get("bias"), checkpoint_core_attention=case.recompute,
        )  # fmt: skip
    out, *largest = out if case.max_logit else (out,)
    out.backward(own["grad"])
    got = {"out": unshard_tokens(out.detach(), world, *where["q"]), **dict(zip(["largest"], largest))}
    for name, x in own.items():
        if x.requires_grad and x.shape == tensors[name].shape:
            dist.all_reduce(got.setdefault(name, x.grad))
        elif x.requires_grad:
            got[name] = unshard_tokens(x.grad, world, *where[name])
    return got


def check(case, tensors, got, turn=0):
    """All ranks have the whole result, so they take turns."""
    if turn % dist.get_world_size() == dist.get_rank():
        try:
            attention.check(case, tensors, got)
        except AssertionError as failure:
            raise AssertionError(str(case)) from failure


def conform(cases, mode):
    groups = groups_for(mode)
    for number, case in enumerate(cases):
        tensors = draw(case)
        with attention.switches(case), ottava.explain() as report:
            got = across(case, tensors, mode, groups)
        ran = report.backends("attention") | report.backends("attention_grad")
        has_kernels = hardware_of(DEVICE).kind == "cuda"
        assert "reference" not in ran if has_kernels else ran == {"reference"}
        assert report.backends("attention_merge") <= {"triton" if has_kernels else "reference"}
        assert bool(report.backends("attention_encode")) == case.fp8
        check(case, tensors, got, number)


def table_of_cases(mode):
    ranks, cases = dist.get_world_size(), CASES + BIASED * (mode in ("p2p", "all_gather"))
    heads = {2: (12, 6), 3: (6, 3), 4: (8, 4)}[ranks] if "a2a" in mode else (4, 2)  # three key heads a rank, or one
    conform([case._replace(heads=heads) for case in cases], mode)


@pytest.mark.parametrize(("ranks", "mode"), WORLDS)
def test_every_feature_in_every_mode(ranks, mode):
    on_ranks(ranks, table_of_cases, mode)


def without_room():
    with mock.patch.object(partials, "MAX_BYTES", 0):
        conform([case(), case(**PACKED, softmax="learnable")], "p2p")


def test_a_large_shard_merges_as_it_goes():
    on_ranks(4, without_room)


def interpreted(mode):
    with pytest.MonkeyPatch.context() as patch, ottava.force(attention="triton", attention_grad="triton"):
        if DEVICE.type == "cpu":
            from support import interpreter

            interpreter.install(patch)
        for chosen in (case((48,), window=(5, 0)), case(**PACKED, bias="alibi"), case((24,), dtype=BF16, fp8=True)):
            chosen = chosen._replace(heads=(2, 1))
            tensors = draw(chosen)
            attention.check(chosen, tensors, across(chosen, tensors, mode, dist.group.WORLD))


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES[:2])
def test_the_portable_kernels_take_the_subcalls(mode):
    pytest.importorskip("triton")
    on_ranks(2, interpreted, mode)


# The other cases have narrow or FP32 heads, which go to other backends.
LONG = case((1608,), dtype=BF16, dims=(128, 128), heads=(8, 4) if ON_GPU else (2, 1))
LONG_PACKED = LONG._replace(queries=(700, 9, 1100), layout="thd", mask="padding_causal", softmax="learnable")
FOR_HOPPER = [
    LONG,
    LONG._replace(dims=(256, 256)),
    LONG._replace(dims=(192, 128)),
    LONG._replace(window=(300, 0)),
    LONG._replace(fp8=True),
    LONG_PACKED,
    LONG_PACKED._replace(deterministic=True, window=(500, 0), softcap=3.0, bias="alibi"),
]


def on_hopper(mode, number):
    with hopper_or_its_model(), ottava.force(attention="hopper", attention_grad="hopper"):
        conform([FOR_HOPPER[number]], mode)


@slow_without_gpu
@pytest.mark.parametrize("number", range(len(FOR_HOPPER)), ids=lambda number: str(FOR_HOPPER[number]))
@pytest.mark.parametrize("mode", MODES if ON_GPU else MODES[:1])
def test_the_hopper_kernels_take_the_subcalls(hopper_device, mode, number):
    """One case at a time, since each rank compiles a dozen kernels for it, and `on_ranks` has a time limit."""
    on_ranks(4, on_hopper, mode, number)


def in_mixed_precision():
    """Only the subcalls that have no mask are long enough for FP8."""
    chosen, scores = LONG._replace(queries=(216,), fp8=True), lambda call, *_: 0 if call.plan.band.bounded else 2**40
    tensors = draw(chosen)
    with hopper_or_its_model(), mock.patch.object(payoff, "_scores", scores), ottava.explain() as report:
        got = across(chosen, tensors, "p2p", groups_for("p2p"), recipe=Float8CurrentScaling(fp8_dpa=True))
    for op in ("attention", "attention_grad"):
        kinds = {("causal" in found.problem, "FP8" in found.problem) for found in report if found.op == op}
        assert kinds == {(True, False), (False, True)}
    check(chosen, tensors, got)


@slow_without_gpu
def test_each_subcall_takes_the_same_precision_in_both_passes(hopper_device):
    on_ranks(2, in_mixed_precision)


def sizes_that_are_weighed():
    seen = []
    for chosen in (case((48 + SLOT,)), case((48,), layout="thd", mask="padding_causal")):  # tensors of one size
        chosen = chosen._replace(dtype=BF16, dims=(128, 128))
        with (
            mock.patch.object(payoff, "hardware_of", lambda device: GPUS[90]),
            mock.patch.object(payoff, "_scores", wraps=payoff._scores) as scores,
        ):
            across(chosen, draw(chosen), "p2p", groups_for("p2p"), recipe=Float8CurrentScaling(fp8_dpa=True))
        seen.append({found.args[1:] for found in scores.call_args_list if not found.args[0].plan.band.bounded})
    assert seen[0] == seen[1] and seen[0] in ({(18, 36)}, {(36, 18)})


def test_a_packed_subcall_counts_only_its_own_chunks():
    on_ranks(2, sizes_that_are_weighed)


def random_cases(seed, mode):
    pick, cases = random.Random(seed), []
    for _ in range(10):
        layout, count = pick.choice(["thd", "thd", "bshd", "sbhd"]), pick.randint(1, 4)
        queries, keys = ([pick.randint(1, 60) for _ in range(count)] for _ in range(2))
        mask, reach = pick.choice(["padding", "padding_causal", "padding_causal_bottom_right"]), pick.randint(0, 30)
        window = pick.choice([None, (reach, pick.randint(0, 9) * (mask == "padding"))])
        options = {"keys": pick.choice([None, keys]), "bias": pick.choice(["no_bias", "alibi"]), "gap": 8}
        cases.append(case(queries, layout=layout, mask=mask, window=window, heads=(8, 4), **options))
    conform(cases, mode)


@pytest.mark.parametrize("mode", MODES)
def test_random_lengths_and_masks(mode):
    on_ranks(4, random_cases, MODES.index(mode), mode)


def masks_and_policies(mode):
    """A padding mask spans whole sequences, and packed ones may each have their own band."""
    world, bounds = dist.group.WORLD, torch.tensor([0, 16, 40], dtype=torch.int32, device=DEVICE)
    policies = [
        {"sequence_ids": torch.tensor([0]), "mask_type": "padding"},
        {"sequence_ids": torch.tensor([1]), "mask_type": "padding_causal", "window_size": (7, 0)},
    ]
    packed = {"qkv_format": "thd", "cu_seqlens_q": bounds, "cu_seqlens_kv": bounds, "thd_attention_policies": policies}
    hidden = torch.arange(40, device=DEVICE) >= bounds[1:, None, None, None] - 3
    for tokens, offsets, options in [
        ((40,), bounds, packed),
        ((40, 2), None, {"attn_mask_type": "padding_causal", "attention_mask": hidden}),
    ]:
        heads = torch.randn(3, *tokens, 2, 16, device=DEVICE)
        layer = te.DotProductAttention(2, 16, cp_group=world, cp_comm_type=mode)
        got, want = (
            layer(*shard_tokens(heads, world, 1, offsets), **options),
            te.DotProductAttention(2, 16)(*heads, **options),
        )
        assert error(got, shard_tokens(want, world, 0, offsets)) < 1e-5


@pytest.mark.parametrize("mode", MODES[:3])
def test_padding_masks_and_policies(mode):
    on_ranks(2, masks_and_policies, mode)


def padding_hazard(lengths, slot, mode):
    padded = case(lengths, layout="thd", mask="padding_causal", heads=(4, 4), gap=slot)
    tensors = draw(padded)
    first, second = (across(padded, tensors, mode, dist.group.WORLD) for _ in range(2))
    check(padded, tensors, first)
    assert_identical(first, second)
    assert all(not first[name][tensors["k"].isnan().any(2).any(1)].any() for name in first)


@pytest.mark.parametrize("mode", MODES[:3])
@pytest.mark.parametrize(("ranks", "lengths", "slot"), [(2, (7,), 8), (4, (698,), 704), (2, (9, 8), 4)])
def test_padding_is_never_read_and_no_token_is_lost(ranks, lengths, slot, mode):
    on_ranks(ranks, padding_hazard, lengths, slot, mode)


def backward_switch(mode):
    groups, plain = groups_for(mode), case(dtype=BF16, heads=(8, 4))
    tensors = draw(plain)

    def under_each_setting(case, recipe):
        for environment in ({}, {"NVTE_FP8_DPA_BWD": "0"}, {"NVTE_FP8_DPA_BWD": "1"}):
            with mock.patch.dict(os.environ, environment | {"NVTE_ALLOW_NONDETERMINISTIC_ALGO": "0"}):
                got = across(case, tensors, mode, groups, recipe)
            check(case, tensors, got)
            yield got

    first, *others = (*under_each_setting(plain, None), *under_each_setting(plain, Float8CurrentScaling()))
    for other in others:
        assert_identical(other, first)
    unset, off, on = under_each_setting(plain._replace(fp8=True), None)
    assert_identical(unset, on)
    assert torch.equal(off["out"], on["out"]) and not torch.equal(off["q"], on["q"])


@pytest.mark.parametrize("mode", MODES)
def test_the_fp8_backward_switch_touches_only_fp8_attention(mode):
    on_ranks(4, backward_switch, mode)


def error_growth(mode, bias):
    long = case((256,), dtype=BF16, heads=(8, 4) if mode == "a2a" else (4, 4), dims=(64, 64), gap=16, bias=bias)
    tensors = draw(long)
    got = across(long, tensors, mode, groups_for(mode))
    if dist.get_rank() == 0:
        exact, alone = attention.textbook(long, tensors, torch.float64), attention.ours(long, tensors)
        return max(error(got[name], exact[name]) / error(alone[name], exact[name]) for name in exact)


@pytest.mark.parametrize(("mode", "bias"), [*((mode, "no_bias") for mode in MODES), ("p2p", "alibi")])
def test_bf16_error_stays_near_that_of_one_rank(mode, bias):
    assert on_ranks(4, error_growth, mode, bias)[0] <= 1.5


def dropout(mode):
    """With values that are the identity, the output is the matrix of kept probabilities."""
    groups, dropping = groups_for(mode), case((32,), heads=(4, 4), dims=(16, 32), mask="no_mask", dropout=0.25, gap=8)
    tensors = draw(dropping)
    tensors["v"] = torch.eye(32, device=DEVICE)[None, :, None].repeat(1, 1, 4, 1)
    got = across(dropping, tensors, mode, groups)
    kept = got["out"].view(32, 4, 32).transpose(0, 1) != 0
    q, k, v = (tensors[name].double().requires_grad_() for name in "qkv")
    p = (torch.einsum("ihd,jhd->hij", q[0], k[0]) / 4).softmax(2) * kept / 0.75
    out = torch.einsum("hij,jhd->ihd", p, v[0]).flatten(1)[None]
    out.backward(tensors["grad"].double())
    for name, want in {"out": out, "q": q.grad, "k": k.grad, "v": v.grad}.items():
        assert error(got[name], want) < 1e-5, name
    tiles = kept.view(4, 4, 8, 4, 8).transpose(2, 3).reshape(64, 64)
    assert abs(kept.float().mean() - 0.75) < 0.03 and len(tiles.unique(dim=0)) == 64


@pytest.mark.parametrize("mode", MODES)
def test_dropout_is_independent_across_ranks_and_backward_repeats_it(mode):
    on_ranks(4, dropout, mode)


def chunks_sent(options):
    local = case((64,), heads=(2, 1), gap=8, **options)
    with mock.patch.object(collectives, "shifted", wraps=collectives.shifted) as shifted:
        across(local, draw(local), "p2p", dist.group.WORLD)
    return [(call.args[1], call.args[0].shape[1] // 8) for call in shifted.call_args_list if call.args[1] > 0]


def test_only_chunks_that_are_seen_travel_and_a_window_skips_steps():
    causal, window = (on_ranks(4, chunks_sent, options)[1] for options in ({}, {"window": (8, 0)}))
    assert causal == [(1, 1), (2, 1), (3, 2)] * 2 and window == [(1, 1), (3, 1)] * 2


def order_of_events(mode, key_heads):
    """Under a checkpoint, whose replay must not leave a collective under way."""
    layer = te.DotProductAttention(4, 8, key_heads, cp_group=dist.group.WORLD, cp_comm_type=mode)
    heads = [torch.randn(8, 1, count, 8, device=DEVICE, requires_grad=True) for count in (4, key_heads, key_heads)]
    te.checkpoint(layer, *heads, use_reentrant=False).sum().backward()
    with timeline(*itertools.product((core, across_keys), ("attend", "attend_grad"))) as events:
        layer(*heads).sum().backward()
    return "".join({"start": "(", "wait": ")", "attend": "f", "attend_grad": "b"}[event] for event in events)


@pytest.mark.parametrize(
    ("mode", "key_heads", "forward", "backward"),
    [
        ("p2p", 2, "(f)f", "(b)b()"),
        ("all_gather", 2, "(ff)ff", "(bb)b(b)"),
        ("a2a", 4, "(((((()))f()))f())", "(()b((()b((())))))"),
        ("a2a", 2, "(((()))f()f())", "(()b()b((())))"),
    ],
)
def test_collectives_run_beside_attention(mode, key_heads, forward, backward):
    """A collective starts at each opening bracket, and one is waited for at each closing one."""
    assert on_ranks(2, order_of_events, mode, key_heads)[0] == forward + backward


def logged_ops():
    x = torch.randn(8, 1, 2, 8, device=DEVICE, requires_grad=True)
    debug = mock.patch.dict(os.environ, NVTE_DEBUG="1", NVTE_DEBUG_LEVEL="1")
    with debug, mock.patch.object(core, "_log") as log, mock.patch.object(core, "_logged", set()):
        te.DotProductAttention(2, 8, cp_group=dist.group.WORLD)(x, x, x).sum().backward()
    return {call.args[1] for call in log.warning.call_args_list}


def test_the_debug_log_names_the_backends_of_a_ring():
    assert on_ranks(2, logged_ops)[0] >= {"attention", "attention_grad"}


def refusals():
    world, x = dist.group.WORLD, torch.ones(7, 1, 4, 8, device=DEVICE)
    layer = functools.partial(te.DotProductAttention, 4, 8, cp_group=world)
    packed = layer(qkv_format="thd", attn_mask_type="padding")
    bounds, even = torch.tensor([0, 14], device=DEVICE), x[:6]
    bias = {"core_attention_bias_type": "post_scale_bias", "core_attention_bias": x.new_zeros(1)}
    with mock.patch.object(collectives, "_started", side_effect=AssertionError("a collective started")):
        for call, kind, message in [
            (lambda: layer()(x, x, x), ValueError, "query_layer has 14 tokens.*pad it to a multiple of 4"),
            (lambda: layer(cp_comm_type="a2a")(even, x, x), ValueError, "key_layer has 14 tokens"),
            (lambda: shard_tokens(x, world), ValueError, "has 7 tokens"),
            (lambda: layer(num_gqa_groups=1, cp_comm_type="a2a"), ValueError, "4 query and 1 key heads to 2 ranks"),
            (lambda: layer(cp_comm_type="a2a+p2p"), ValueError, r"needs \[a2a_group, p2p_group\]"),
            (lambda: layer(cp_comm_type="ring"), ValueError, "cp_comm_type='ring' is unknown"),
            (lambda: layer(cp_group=2), TypeError, "cp_group is a int"),
            (lambda: layer(cp_comm_type="a2a")(even, even, even, **bias), NotImplementedError, "use dense input"),
            (lambda: layer()(even, even, even, score_mod=lambda s, *_: s), NotImplementedError, "score_mod"),
        ]:
            with pytest.raises(kind, match=message):
                call()
        if DEVICE.type == "cpu":  # on a GPU the same assertion ends the process
            with pytest.raises(RuntimeError, match="cu_seqlens_q_padded to be a multiple of 4"):
                packed(x[:, 0], x[:, 0], x[:, 0], cu_seqlens_q=bounds, cu_seqlens_kv=bounds)


def test_every_rank_refuses_alike_before_it_sends():
    on_ranks(2, refusals)


def token_layout():
    tokens, bounds = torch.arange(12), torch.tensor([0, 8, 12])
    shares = shard_tokens(tokens[:8], dist.group.WORLD), shard_tokens(tokens, dist.group.WORLD, 0, bounds)
    assert torch.equal(unshard_tokens(shares[1], dist.group.WORLD, 0, bounds), tokens)
    return [share.tolist() for share in shares]


def test_a_rank_holds_an_early_and_a_late_chunk_of_each_sequence():
    assert on_ranks(2, token_layout) == [[[0, 1, 6, 7], [0, 1, 6, 7, 8, 11]], [[2, 3, 4, 5], [2, 3, 4, 5, 9, 10]]]


def compiled(mode):
    wrap = lambda module: torch.compile(module, fullgraph=True, backend="aot_eager")
    for chosen in (case(softmax="learnable", window=(9, 0)), case(**PACKED)):
        torch._dynamo.reset()
        tensors = draw(chosen)
        attention.check(chosen, tensors, across(chosen, tensors, mode, dist.group.WORLD, wrap=wrap))


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES[:3])
def test_compiles_without_a_break(mode):
    on_ranks(2, compiled, mode)
