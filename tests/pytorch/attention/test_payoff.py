"""`fp8_dpa=True` on Hopper: FP8 where that is faster, and otherwise 16 bits, with the reason."""

import functools
import random

import pytest
import torch
import torch._dynamo.testing
from support.attention import BF16
from support.common import assert_identical, error, output_grad
from support.hardware import GPUS
from torch.utils.checkpoint import checkpoint

import ottava
import ottava.pytorch as te
from ottava.common.attention import FAR, AttentionPlan, Band, Fp8, Switches
from ottava.common.formats import E5M2
from ottava.common.recipe import Float8CurrentScaling
from ottava.kernels.attention.records import Call, Sequences, Terms
from ottava.kernels.runtime.device import hardware_by_device
from ottava.pytorch.attention import payoff

pytestmark = pytest.mark.filterwarnings("ignore:some attention runs in 16 bits")
META, CAUSAL = torch.device("meta"), Band(FAR, 0)
WIDE = {"queries": 32768, "dims": (256, 256)}
SOME = torch.empty(1, device=META)


@pytest.fixture(autouse=True)
def _made_up_hopper(monkeypatch):
    monkeypatch.setitem(hardware_by_device, META, GPUS[90])


def dense(queries=8192, keys=None, key_heads=8, dims=(128, 128), dtype=BF16, band=CAUSAL, **plan):
    """A call with 32 query heads, which asks for FP8."""
    shapes = (queries, 32, dims[0]), (keys or queries, key_heads, dims[0]), (keys or queries, key_heads, dims[1])
    heads = (torch.empty(2, *shape, dtype=dtype, device=META) for shape in shapes)
    return Call(*heads, AttentionPlan("bshd", band, 1.0, fp8=Fp8(E5M2))._replace(**plan))


def packed(count, longest, **fields):
    """32,768 tokens, as so many sequences."""
    q, k, v, plan, *_ = dense(16384, layout="thd")
    table = torch.empty(count, 7, device=META)
    return Call(*(x.flatten(0, 1) for x in (q, k, v)), plan, Sequences(table, longest, longest, **fields))


@pytest.mark.parametrize(
    ("pays", "loses", "why"),
    [
        (dense(), dense(4096), "sees more keys"),
        (dense(4096, band=Band()), dense(2048, band=Band()), "sees more keys"),
        (dense(16384, key_heads=32), dense(key_heads=32), "sees more keys"),
        (dense(6144, dims=(256, 256)), dense(6144, dims=(192, 128)), "sees more keys"),
        (dense(**WIDE, band=Band(4096, 0)), dense(**WIDE, band=Band(1024, 0)), "sees more keys"),
        (dense(32768), dense(32768, band=Band(16384, 0)), "in a window"),
        (dense(4096, 32768, band=Band(FAR, 0, True)), dense(4096, 32768), "sees more keys"),
        (dense(4096, 32768, band=Band()), dense(16, 32768, band=Band()), "sees more keys"),
        (dense(16384, softcap=30.0), dense(softcap=30.0), "sees more keys"),
        (dense()._replace(terms=Terms(seed=SOME)), dense()._replace(terms=Terms(slopes=SOME)), "sees more keys"),
        (packed(4, 32768), packed(16, 32768), "sees more keys"),
        (packed(4, 8192), packed(4, 2048), "sees more keys"),
        (packed(1, 32768), packed(0, 0), "sees more keys"),
        (packed(1, 32768), packed(1, 32768, own_bands=True), "table on the device"),
        (dense(), dense()._replace(sequences=Sequences(SOME, 8192, 8192)), "table on the device"),
        (dense(), dense(131072, dims=(112, 112)), "heads of 128 to 256"),
        (dense(16384, dims=(144, 144)), dense(16384, dims=(136, 136)), "multiples of 16"),
        (dense(dims=(256, 256)), dense(dims=(272, 272)), "heads of 128 to 256"),
        (dense(), dense()._replace(terms=Terms(bias=SOME)), "backend hopper"),
        (dense(), dense()._replace(terms=Terms(hidden=SOME)), "backend hopper"),
        (packed(1, 32768), packed(1, 32768, pages=SOME), "backend hopper"),
        (dense(), dense(switches=Switches(kernels=False)), "backend hopper"),
        (
            dense(dims=(256, 256), switches=Switches(deterministic=True)),
            dense(switches=Switches(deterministic=True)),
            "deterministic mode",
        ),
        (dense(128, fp8=Fp8(E5M2, always=True)), dense(128), "sees more keys"),
        (dense(128, dtype=torch.float32), dense(128, dtype=torch.float16), "sees more keys"),
    ],
)
def test_each_boundary(pays, loses, why):
    with ottava.explain() as report:
        assert payoff.in_faster_precision(pays) is pays and not report
        assert payoff.in_faster_precision(loses).plan == loses.plan._replace(fp8=None)
    assert report.backends("attention_precision") == {"16-bit"} and why in str(report)


@pytest.mark.parametrize("capability", [80, 89, 100, 120])
def test_other_gpus_do_as_they_are_asked(capability, monkeypatch):
    monkeypatch.setitem(hardware_by_device, META, GPUS[capability])
    assert payoff.in_faster_precision(dense(128)).plan.fp8 == Fp8(E5M2)


@pytest.mark.parametrize("seed", range(30))
def test_the_area_of_a_band_is_its_count_of_scores(seed):
    pick = random.Random(seed)
    queries, keys = pick.randint(1, 400), pick.randint(1, 400)
    behind, ahead = (pick.choice([FAR, 0, pick.randint(0, 400)]) for _ in range(2))
    band = Band(behind, ahead, pick.random() < 0.5)
    offset = torch.arange(keys) - torch.arange(queries)[:, None] - (keys - queries) * band.bottom_right
    count = ((offset >= -behind) & (offset <= ahead)).sum().item()
    assert 0 <= count - payoff._scores(dense(band=band), queries, keys) <= queries + 1  # an edge halves its scores


def passes(attend, heads, fp8_dpa):
    leaves = [x.detach().requires_grad_() for x in heads]
    with te.autocast(recipe=Float8CurrentScaling(fp8_dpa=fp8_dpa)), ottava.explain() as report:
        out = attend(*leaves)
        out.backward(output_grad(out))
    return [out.detach(), *(x.grad for x in leaves)], report


def test_a_short_call_gives_the_bits_of_16_bits_and_warns_once(hopper_device):
    layer, heads = te.DotProductAttention(1, 128), torch.randn(3, 70, 1, 1, 128, dtype=BF16, device=hopper_device)
    payoff._announced.cache_clear()
    with pytest.warns(UserWarning, match="16 bits, since FP8 is faster only where.*fp8_dpa='always'") as caught:
        (got, report), _ = passes(layer, heads, True), passes(layer, heads, True)
    assert sum("16 bits" in str(warning.message) for warning in caught) == 1
    assert_identical(got, passes(layer, heads, False)[0])
    assert report.backends("attention_precision") == {"16-bit"} and not report.backends("attention_encode")
    assert passes(layer, heads, "always")[1].backends("attention_encode") == {"triton"}


@pytest.fixture
def as_on_hopper(monkeypatch):
    """Hopper's choice of precision, on any backend. The model of Hopper cannot be traced."""
    monkeypatch.setattr(payoff, "hardware_of", lambda device: GPUS[90])


@pytest.mark.usefixtures("as_on_hopper")
def test_a_compiled_layer_chooses_again_for_each_length(device, monkeypatch):
    monkeypatch.setattr(payoff, "_scores", lambda call, queries, keys: 120 * queries * keys)  # pays past 62 tokens
    torch.compiler.reset()
    counter = torch._dynamo.testing.CompileCounterWithBackend("aot_eager")
    layer = torch.compile(te.DotProductAttention(1, 128), fullgraph=True, backend=counter)
    for length in (20, 30, 70, 40, 80):
        report = passes(layer, torch.randn(3, length, 1, 1, 128, dtype=BF16, device=device), True)[1]
        assert bool(report.backends("attention_encode")) == (length > 62)
    assert counter.frame_count == 3


@pytest.mark.usefixtures("as_on_hopper")
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_one_graph_serves_all_short_packed_batches(backend, device):
    torch.compiler.reset()
    counter = torch._dynamo.testing.CompileCounterWithBackend(backend)
    eager = te.DotProductAttention(2, 128, qkv_format="thd", attn_mask_type="padding_causal")
    layer = torch.compile(eager, fullgraph=True, backend=counter)
    for ends in ((9, 20), (3, 8, 30), (5, 50), (10, 20, 30, 40), (2, 4, 6, 60)):
        bounds = torch.tensor([0, *ends], dtype=torch.int32, device=device)
        lengths = {"cu_seqlens_q": bounds, "max_seqlen_q": int(bounds.diff().max())}
        heads = torch.randn(3, ends[-1], 2, 128, dtype=BF16, device=device)
        got = passes(functools.partial(layer, **lengths), heads, True)[0]
        assert_identical(got, passes(functools.partial(eager, **lengths), heads, False)[0])
    assert counter.frame_count <= 3  # a graph from Inductor's cache comes with narrower guards


@pytest.mark.usefixtures("as_on_hopper")
def test_a_length_that_the_compiler_cannot_see_stays_in_16_bits(device, monkeypatch):
    monkeypatch.setattr(payoff, "_cost_of_casts", lambda call, queries, keys: queries)  # the mean length pays
    eager = te.DotProductAttention(2, 128, qkv_format="thd", attn_mask_type="padding_causal")
    bounds = torch.tensor([0, 10, 30], dtype=torch.int32, device=device)

    def attend(*heads):
        longest = bounds.diff().max().item()
        torch._check(longest >= 0)
        return eager(*heads, cu_seqlens_q=bounds, max_seqlen_q=longest)

    heads = torch.randn(3, 30, 2, 128, dtype=BF16, device=device)
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        got = passes(torch.compile(attend, fullgraph=True, backend="aot_eager"), heads, True)[0]
    assert_identical(got, passes(attend, heads, False)[0])
    assert passes(attend, heads, True)[1].backends("attention_encode")


@pytest.mark.usefixtures("as_on_hopper")
def test_an_exported_program_runs_fp8_at_any_length(device):
    layer = ottava.prepare(te.DotProductAttention(1, 128), Float8CurrentScaling(fp8_dpa=True))
    heads, tokens = (
        [torch.randn(32, 1, 1, 128, dtype=BF16, device=device) for _ in range(3)],
        torch.export.Dim("s", min=2),
    )
    program = torch.export.export(layer, tuple(heads), dynamic_shapes=[{0: tokens}] * 3)
    assert "attention_encode" in str(program)


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [128, 192, 256])
def test_a_long_call_runs_in_fp8_also_in_a_checkpoint(dim, hopper_device):
    layer = te.DotProductAttention(4, dim, 1)
    heads = [torch.randn(9001, 1, count, dim, dtype=BF16, device=hopper_device) for count in (4, 1, 1)]
    got, report = passes(lambda *x: checkpoint(layer, *x, use_reentrant=True), heads, True)
    calls = [(decision.backend, "FP8" in decision.problem) for decision in report if decision.op == "attention"]
    assert set(calls) == {("hopper", True)} and not report.backends("attention_precision")
    assert_identical(got[0], passes(layer, heads, "always")[0][0])
    assert all(0.01 < error(a, b) < 0.15 for a, b in zip(got, passes(layer, heads, False)[0]))
