"""Tensor and sequence parallelism, against the same layer on one rank."""

import functools
import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.common import QUANTIZED, RECIPES, assert_identical, error, output_grad, step, under
from support.hardware import GPUS
from support.ranks import DEVICE, on_ranks, timeline

import ottava
import ottava.pytorch as te
from ottava.common import recipe
from ottava.kernels.runtime import device as devices
from ottava.pytorch import ops
from ottava.pytorch.distributed import shard_tokens
from ottava.pytorch.functional import gemm
from ottava.pytorch.functional.cast import dequantize
from ottava.pytorch.functional.copies import Needs, Slot, copies, ready
from ottava.pytorch.linear import calls, codes, gather, job, overlap
from ottava.pytorch.parallel import collectives
from ottava.pytorch.runtime import tape

QUIET = {"hidden_dropout": 0.0, "attention_dropout": 0.0}


def share(x, dim=0, group=None):
    return x.chunk(dist.get_world_size(group), dim)[dist.get_rank(group)]


def part_of(name, parameter, whole, gated=False, group=None):
    """A gated layer has its share of the gate, and then of the other half."""
    if parameter.shape == whole.shape:
        return whole
    if gated and "fc1" in name:
        return share(whole.unflatten(0, (2, -1)), 1, group).flatten(0, 1)
    return share(whole, parameter.partition_dim, group)


def pair(build, gated=False, group=None, **parallel):
    """A layer with random parameters, and this rank's part of it."""
    whole, part = build(), build(**parallel)
    with torch.no_grad():
        for (name, own), full in zip(part.named_parameters(), whole.parameters()):
            own.copy_(part_of(name, own, full.normal_(0, 0.2 if full.ndim == 1 else 0.05), gated, group))
    return whole, part


def compare(whole, part, x, cuts, chosen=None, gated=False, call=lambda layer, x: layer(x), wrap=lambda f: f):
    """The largest error. `cuts` has the dimension in which the input is split, then the output; None if it is not."""
    cut = lambda x, dim: x if dim is None else share(x, dim)
    want = step(whole, x, chosen, functools.partial(call, whole))
    grad = cut(output_grad(want["out"]), cuts[1])
    got = step(part, cut(x, cuts[0]), chosen, wrap(functools.partial(call, part)), grad)
    errors = [error(got["x"], cut(want["x"], cuts[0])), error(got["out"], cut(want["out"], cuts[1]))]
    for name, parameter in part.named_parameters():
        if getattr(parameter, "sequence_parallel", False):
            dist.all_reduce(got[name])
        errors.append(error(got[name], part_of(name, parameter, want[name], gated)))
    return torch.tensor(errors).max().item()


def randn(*shape):
    return torch.randn(shape, device=DEVICE)


def every_layer(sequence):
    ranks, tokens = {"tp_group": dist.group.WORLD, "sequence_parallel": sequence}, 0 if sequence else None
    both, x, angles = {**ranks, "set_parallel_mode": True}, randn(12, 2, 48), te.RotaryPositionEmbedding(4)(12)
    for kind, mode, cuts, options in [
        (te.Linear, "column", (tokens, -1), {"parameters_split": {"a": 12, "b": 24}, "bias": False}),
        (te.LayerNormLinear, "column", (tokens, -1), {}),
        (te.Linear, "row", (-1, tokens), {}),
    ]:
        whole, part = pair(functools.partial(kind, 48, 36, **options), parallel_mode=mode, **ranks)
        if "parameters_split" in options:  # each part is shared on its own
            assert (
                error(part(x if tokens is None else share(x))[..., : len(part.a_weight)], share(whole(x)[..., :12], -1))
                < 1e-5
            )
        else:
            assert compare(whole, part, x, cuts) < 1e-5
    for activation in ("gelu", "swiglu"):
        build = functools.partial(te.LayerNormMLP, 48, 36, activation=activation, checkpoint=activation == "gelu")
        gated = activation == "swiglu"
        assert compare(*pair(build, gated, **both), x, (tokens, tokens), gated=gated) < 1e-5
    cut = lambda layer, x: share(x) if sequence and layer.layernorm_mlp.tp_size > 1 else x
    memory = randn(24, 2, 48)
    for options, call in [
        ({"fuse_qkv_params": True, "softmax_type": "learnable"}, lambda f, x: f(x, rotary_pos_emb=angles)),
        ({"qk_norm_type": "RMSNorm", "output_layernorm": True}, lambda f, x: f(x, core_attention_bias_type="alibi")),
        ({"layer_type": "decoder"}, lambda f, x: f(x, encoder_output=cut(f, memory))),
        ({"apply_residual_connection_post_layernorm": True}, lambda f, x: f(x)),
    ]:
        build = functools.partial(te.TransformerLayer, 48, 36, 24, 12, kv_channels=4, bias=False, **QUIET, **options)
        assert compare(*pair(build, **both), x, (tokens, tokens), call=call) < 1e-4, options


@pytest.mark.parametrize("sequence", [False, True])
@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_every_layer_matches_one_rank(ranks, sequence):
    on_ranks(ranks, every_layer, sequence)


def unrounded(name):
    if name == "nvfp4 by row":
        return recipe.NVFP4BlockScaling(True, True, row_scaled_activation=True, nvfp4_4over6="all")
    return recipe.NVFP4BlockScaling(disable_stochastic_rounding=True) if name == "nvfp4" else RECIPES[name]()


def gathered_operands(name, swizzled):
    """Whatever travels, the GEMMs get the values that one rank would have cast."""
    pick, plan, ranks = random.Random(0), unrounded(name).plan(), collectives.ranks_of("", dist.group.WORLD)
    hardware = {DEVICE: GPUS[100]._replace(kind="cpu")} if swizzled and DEVICE.type == "cpu" else {}
    for rows, backend in ((128, "quantized"), (pick.randrange(1, 100, 2), "cast after")):
        columns = pick.randint(1, 200)
        x = randn(ranks.size * rows, columns) * randn(ranks.size, 1).mul(3).exp().repeat_interleave(rows, 0)
        slot = lambda scale: Slot(x.new_full((1,), scale), x.new_zeros(1, 1), 0, 1)
        for saved in (False, True):
            with mock.patch.dict(devices.hardware_by_device, hardware), ottava.explain() as report:
                want = copies(x, plan.input, Needs(True, True), x.dtype, slot(2.0))
                own = slot(2.0 + ranks.rank * (backend == "quantized"))
                gathering = gather.GatherArgs(share(x), plan.input, Needs(True, True), x.dtype, own, ranks, None, saved)
                made = [ready(gather.start_gather(copy)()) for copy in gathering.start()[:2]]
            assert report.backends("gather") == {backend}
            for copy, expected, width in zip(made, want, (columns, len(x))):
                assert copy.scale.stride() == expected.scale.stride() and copy.swizzled == expected.swizzled
                assert_identical(*(dequantize(c, width, x.dtype) for c in (copy, expected)))
        runs = [dequantize(run, columns, x.dtype) for run in codes.split(want.rowwise, 256)]
        assert_identical(torch.cat(runs), dequantize(want.rowwise, columns, x.dtype))


@pytest.mark.parametrize(
    ("name", "swizzled"), [*((name, False) for name in QUANTIZED), ("mxfp8", 1), ("nvfp4", 1), ("nvfp4 by row", 1)]
)
def test_gathers_carry_the_codes_of_one_rank(name, swizzled):
    on_ranks(3, gathered_operands, name, swizzled)


def quantized_mlp(name, tokens):
    """Ranks scale their own weights, so the measure is the recipe's own error."""
    build = functools.partial(te.LayerNormMLP, 128, 256, activation="swiglu")
    whole, part = pair(build, True, tp_group=dist.group.WORLD, sequence_parallel=True, set_parallel_mode=True)
    x = randn(tokens, 128)
    plain, alone = step(whole, x), step(whole, x, unrounded(name))
    allowed = 1.2 * max(error(alone[key], plain[key]) for key in plain)
    with mock.patch.object(collectives, "all_gather", wraps=collectives.all_gather) as all_gather:
        assert compare(whole, part, x, (0, 0), None, True, wrap=under(unrounded(name))) < allowed
    return [call.args[0].nbytes for call in all_gather.call_args_list]


@pytest.mark.parametrize("name", QUANTIZED)
def test_every_recipe_under_sequence_parallelism(name):
    assert max(on_ranks(2, quantized_mlp, name, 256)[0]) <= 128 * 128  # a byte for each value, at most
    assert on_ranks(2, quantized_mlp, name, 14)[0] == [7 * 128 * 4] * 3


def overrides():
    custom = recipe.CustomRecipe(lambda role: te.MXFP8Quantizer(te.DType.kFloat8E4M3))
    for chosen in (*(recipe.MXFP8BlockScaling(backward_override=o) for o in ("high_precision", "dequantized")), custom):
        for mode, cuts in (("column", (0, -1)), ("row", (-1, 0))):
            build = functools.partial(te.Linear, 64, 64, bias=False)
            layers = pair(build, tp_group=dist.group.WORLD, sequence_parallel=True, parallel_mode=mode)
            assert compare(*layers, randn(64, 64), cuts, chosen) < 1e-5


def test_backward_overrides_and_custom_recipes():
    on_ranks(2, overrides)


def lopsided_training():
    build = functools.partial(te.LayerNormMLP, 32, 64, bias=False)
    whole, part = pair(build, tp_group=dist.group.WORLD, set_parallel_mode=True)
    whole.fc1_weight.data[:32] *= 100
    part.fc1_weight.data.copy_(share(whole.fc1_weight))
    x, curves = randn(16, 32), []
    for layer in (whole, part):
        optimizer = torch.optim.Adam(layer.parameters(), 1e-3)
        for _ in range(5):
            optimizer.zero_grad()
            with under("rowwise"):
                curves.append(layer(x).square().mean())
            curves[-1].backward()
            optimizer.step()
    alone, across = torch.stack(curves).view(2, 5)
    assert error(across, alone) < 0.02 and across[-1] < across[0]


def test_row_scales_with_one_shard_a_hundred_times_larger():
    on_ranks(2, lopsided_training)


def repeated():
    layer = te.LayerNormMLP(64, 64, sequence_parallel=True, tp_group=dist.group.WORLD, set_parallel_mode=True)
    x = randn(32, 64) + dist.get_rank()
    first, *later = (step(layer, x, "current")["x"] for _ in range(tape.PATIENCE + 3))
    assert_identical(later, [first] * len(later))


def test_a_call_that_recurs_still_communicates():
    on_ranks(2, repeated)


def in_pieces(name, sequence):
    """Whole, these GEMMs are too small to cut. The libraries may sum in another order for another shape."""
    ranks = {"tp_group": dist.group.WORLD, "sequence_parallel": sequence, "set_parallel_mode": True}
    layer, x = te.LayerNormMLP(400, 96, **ranks), randn(128, 400) * (1 + sequence * dist.get_rank())
    torch.nn.init.normal_(layer.fc1_bias), torch.nn.init.normal_(layer.fc2_bias)
    want = step(layer, x, unrounded(name))
    with mock.patch.object(overlap, "WAVE", 1), mock.patch.object(gemm, "_dense", wraps=gemm._dense) as dense:
        got = step(layer, x, unrounded(name))
    assert max(error(got[key], want[key]) for key in want) < 1e-5
    return dense.call_count


@pytest.mark.parametrize("name", ["none", "current", "rowwise", "block", "nvfp4"])
def test_gemms_in_pieces_give_the_same_results(name):
    assert on_ranks(3, in_pieces, name, True) == [11, 13, 11]


def test_an_all_reduce_in_pieces_gives_the_same_results():
    assert on_ranks(2, in_pieces, "none", False) == [9, 9]


def order_of_events(mode):
    layer = te.Linear(256, 256, True, tp_group=dist.group.WORLD, parallel_mode=mode)
    with mock.patch.object(overlap, "WAVE", 1), timeline((overlap, "gemm"), (job, "gemm")) as events:
        layer(randn(4, layer.in_features).requires_grad_()).sum().backward()
    return " ".join(events)


@pytest.mark.parametrize(
    ("mode", "forward", "backward"),
    [
        ("column", "start gemm wait gemm", "start gemm start wait gemm wait"),
        ("row", "gemm start gemm start wait wait", "start gemm wait gemm gemm"),
    ],
)
def test_collectives_run_beside_gemms(mode, forward, backward):
    assert on_ranks(2, order_of_events, mode) == [f"{forward} {backward}"] * 2


def extras():
    options = {"tp_size": 2, "sequence_parallel": True, "parallel_mode": "column", "delay_wgrad_compute": True}
    build = functools.partial(te.LayerNormLinear, 8, 8, return_layernorm_output=True)
    whole, part = pair(build, return_layernorm_output_gathered=True, **options)
    with pytest.raises(RuntimeError, match="call set_tensor_parallel_group"):
        part(randn(2, 8))
    part.set_tensor_parallel_group(dist.group.WORLD)
    x, grad = randn(6, 8), randn(6, 8)
    want, got = whole(x), part(share(x))
    (want[0] + 2 * want[1]).backward(grad)
    torch.autograd.backward(got, (share(grad, 1), grad))
    part.backward_dw()
    dist.all_reduce(part.layer_norm_weight.grad)
    assert error(got[1], want[1]) < 1e-6 and error(part.weight.grad, share(whole.weight.grad)) < 1e-5
    assert error(part.layer_norm_weight.grad, whole.layer_norm_weight.grad) < 1e-5
    experts = te.GroupedLinear(2, 8, 6, tp_group=dist.group.WORLD, parallel_mode="row")
    assert experts.weight1.shape == (6, 4) and experts(randn(3, 4), [1, 2]).shape == (3, 6)


def test_a_late_group_a_gathered_norm_delayed_wgrad_and_experts():
    on_ranks(2, extras)


def fusible(sequence):
    def build(up=None, down=None):
        column, row = (
            ops.Linear(*n, tensor_parallel_mode=m, sequence_parallel=sequence)
            for *n, m in ((16, 32, up), (32, 16, down))
        )
        return ops.Sequential(ops.RMSNorm(16, sequence_parallel=sequence and bool(up)), column, ops.GELU(), row)

    whole, part = pair(build, up="column", down="row")
    x, cuts = randn(8, 16), (0, 0) if sequence else (None, None)
    with mock.patch.object(calls, "run", wraps=calls.run) as run:
        assert compare(whole, part, x, cuts) < 1e-5 and run.call_count == 2
    one_by_one = lambda layers, x: functools.reduce(lambda x, op: op(x), layers, x)
    assert compare(whole, part, x, cuts, call=one_by_one) < 1e-5


@pytest.mark.parametrize("sequence", [False, True])
def test_fusible_ops_fused_and_not(sequence):
    on_ranks(2, fusible, sequence)


def with_context(layout):
    tp, cp = (dist.new_subgroups_by_enumeration(ranks)[0] for ranks in ([[0, 1], [2, 3]], [[0, 2], [1, 3]]))
    bounds = torch.tensor([0, 8, 32], dtype=torch.int32, device=DEVICE) if layout == "thd" else None
    mask, x = ("padding_causal", randn(32, 16)) if layout == "thd" else ("causal", randn(32, 2, 16))
    options = {"attn_input_format": layout, "self_attn_mask_type": mask, "qk_norm_before_rope": layout == "thd"}
    build = functools.partial(te.TransformerLayer, 16, 32, 4, qk_norm_type="RMSNorm", **QUIET, **options)
    whole, part = pair(build, group=tp, tp_group=tp, sequence_parallel=True, set_parallel_mode=True)
    part.set_context_parallel_group(cp, None, None, "a2a" if layout == "thd" else "p2p")
    cut, angles = lambda x: share(shard_tokens(x, cp, 0, bounds), 0, tp), te.RotaryPositionEmbedding(4)(32)
    call = lambda layer: lambda x: layer(x, rotary_pos_emb=angles, cu_seqlens_q=bounds)
    want = step(whole, x, call=call(whole))
    got = step(part, cut(x), call=call(part), grad=cut(output_grad(x)))
    assert error(got["out"], cut(want["out"])) < 1e-5 and error(got["x"], cut(want["x"])) < 1e-5


@pytest.mark.parametrize("layout", ["sbhd", "thd"])
def test_with_context_parallelism_and_rope(layout):
    on_ranks(4, with_context, layout)


def compiled(backend, name, wave):
    torch._dynamo.reset()
    build = functools.partial(te.LayerNormMLP, 256, 128)
    whole, part = pair(build, tp_group=dist.group.WORLD, sequence_parallel=True, set_parallel_mode=True)
    wrap = lambda f: torch.compile(f, fullgraph=True, backend=backend)
    with mock.patch.object(overlap, "WAVE", wave), torch._functorch.config.patch(enable_autograd_cache=False):
        assert compare(whole, part, randn(64, 256), (0, 0), name, wrap=wrap) < 2e-3


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "name", "wave"), [("aot_eager", "none", overlap.WAVE), ("inductor", "mxfp8", 1)])
def test_compiles_without_a_break(backend, name, wave):
    on_ranks(2, compiled, backend, name, wave)


def refusals():
    ranks = {"tp_group": dist.group.WORLD, "sequence_parallel": True}
    with mock.patch.object(collectives, "_started", side_effect=AssertionError("a collective started")):
        for call, message in [
            (lambda: te.Linear(4, 7, parallel_mode="column", **ranks), "out_features=7 cannot be shared by 2"),
            (lambda: te.Linear(4, 4, parallel_mode="row", **ranks)(randn(3, 2)), "pad it to a multiple of 2"),
            (lambda: te.Linear(4, 4, parallel_mode="column", **ranks)(randn(4)), "needs a dimension of tokens"),
            (lambda: te.LayerNormLinear(4, 4, parallel_mode="row", **ranks), "use 'column'"),
            (lambda: te.LayerNormMLP(4, 4, **ranks), "set_parallel_mode=False"),
            (lambda: te.TransformerLayer(8, 8, 2, 1, set_parallel_mode=True, **ranks), "num_gqa_groups=1 cannot"),
            (lambda: te.Linear(4, 4, tp_size=4).set_tensor_parallel_group(dist.group.WORLD), "built with tp_size=4"),
        ]:
            with pytest.raises(ValueError, match=message):
                call()


def test_every_rank_refuses_alike_before_it_sends():
    on_ranks(2, refusals)


def test_the_tracker_keeps_its_streams_apart(device):
    tracker = te.CudaRNGStatesTracker()
    tracker.add("model-parallel-rng", 7)
    expected = torch.rand(4, device=device)
    torch.manual_seed(0)
    states, weights = tracker.get_states(), []
    for rewind in (False, True, False):
        weights.append(te.Linear(4, 4, get_rng_state_tracker=lambda: tracker).weight)
        tracker.set_states(states if rewind else tracker.get_states())
    assert torch.equal(weights[0], weights[2]) and not torch.equal(weights[0], weights[1])
    assert torch.equal(torch.rand(4, device=device), expected)
    with pytest.raises(ValueError, match="added already"):
        tracker.add("other", 7)
    with pytest.raises(KeyError, match="call add"), tracker.fork("other"):
        pass
