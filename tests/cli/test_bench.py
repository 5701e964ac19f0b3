"""`ottava bench`."""

import json

import pytest
import torch

import ottava
from ottava import cli
from ottava.cli import bench
from ottava.cli.bench import models, shapes
from ottava.kernels.runtime.device import default_device

pytest.importorskip("triton")


def test_bench_sets_a_case_beside_its_peer(capsys):
    assert cli.main(["bench", "--only", "host-128/current", "--lib", "ottava,torch", "--json"]) == 0
    shown = capsys.readouterr()
    results = json.loads(shown.out)
    times = results["ottava"]["linear/host-128/current"]["ms"], results["torch"]["linear/host-128/bf16"]["ms"]
    assert "linear/host-128/current {:.3f} {:.3f}".format(*times) in " ".join(shown.err.split())


def test_bench_replays_graphs_on_a_gpu_and_refuses_them_elsewhere(capsys):
    status = cli.main(["bench", "--only", "host-128/current", "--lib", "ottava,torch", "--graph", "--json"])
    shown = capsys.readouterr()
    if torch.cuda.is_available():
        assert status == 0 and list(json.loads(shown.out)["ottava"]["linear/host-128/current"]) == ["ms"]
    else:
        assert status == 2 and "--graph needs a GPU" in shown.err


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--only", "lineer"], "in no case's name"), (["--only", "d64", "--lib", "te"], "is unknown")],
)
def test_bench_refuses_bad_flags(flags, message, capsys):
    assert cli.main(["bench", *flags]) == 2 and message in capsys.readouterr().err


@pytest.mark.parametrize("label", shapes.ATTENTION_OPTIONS)
def test_each_option_of_attention_reaches_the_core(label, monkeypatch):
    small = shapes.ATTENTION_OPTIONS[label]._replace(length=20, heads=2, kv_heads=2)
    monkeypatch.setitem(shapes.ATTENTION_OPTIONS, label, small)
    with ottava.explain() as report, default_device():
        dict(bench.LIBRARIES["ottava"].cases())[f"attention/{label}/bf16"]()()
    word = {"full": "unmasked", "alibi": "ALiBi", "128": "d=192/128"}.get(option := label.partition("-")[2], option)
    assert {decision.op for decision in report if word in decision.problem} == {"attention", "attention_grad"}
    assert not torch.are_deterministic_algorithms_enabled()


def test_a_common_part_sends_most_tokens_to_a_few_experts(monkeypatch):
    small = shapes.MIXTURES["skewed"]._replace(tokens=256, hidden=64, ffn=16, experts=32, topk=2)
    monkeypatch.setitem(shapes.MIXTURES, "skewed", small)
    assert cli.main(["bench", "--only", "moe-layer/skewed/bf16", "--lib", "ottava"]) == 0
    chosen = (small.input().float() @ torch.randn(small.hidden, small.experts)).topk(small.topk).indices
    assert chosen.flatten().bincount().topk(4).values.sum() > chosen.numel() / 2


@pytest.mark.gpu
def test_bench_times_a_step_on_a_crowded_gpu():
    figures = bench.run(lambda: shapes.Crowded(lambda: torch.ones(2**20, device="cuda").sum()))
    assert list(figures) == ["ms"] and figures["ms"] > 0


def test_bench_trains_a_converted_model_beside_the_plain_one(capsys, monkeypatch):
    pytest.importorskip("transformers")
    small = {"num_hidden_layers": 1, "hidden_size": 128, "intermediate_size": 128, "vocab_size": 64}
    llama = models.MODELS["llama-1b"]
    monkeypatch.setitem(models.MODELS, "llama-1b", llama._replace(length=8, config=llama.config | small))
    with ottava.explain() as report:
        assert cli.main(["bench", "--only", "model/llama-1b/block", "--lib", "ottava,torch", "--json"]) == 0
    results = json.loads(capsys.readouterr().out)
    assert results["ottava"]["model/llama-1b/block"]["ms"] > 0 and results["torch"]["model/llama-1b/bf16"]["ms"] > 0
    assert report.backends("sharing") == {"shared"}
