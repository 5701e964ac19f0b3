"""`benchmarks/attention_sweep.py`, at tiny sizes."""

import importlib
from pathlib import Path

import pytest
import torch
from support.common import error

from ottava.cli.bench import engine, stock

TINY = "--dims 64 --lengths 24 --tokens 48 --channels 128"


@pytest.fixture
def sweep(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module("attention_sweep")


@pytest.mark.parametrize(
    "setting",
    [
        *("causal", "full", "window", "deterministic"),
        pytest.param("packed-full", marks=pytest.mark.slow),
        pytest.param("packed", marks=pytest.mark.gpu),  # torch has no causal jagged attention on the CPU
    ],
)
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_both_sides_do_the_same_work(setting, sweep, device, monkeypatch):
    shape, outputs = sweep.shape_of(setting, 64, 24, 48, 128), []
    for module, build in ((engine, engine.Engine("ottava").attention), (stock, stock.attention)):
        monkeypatch.setattr(module, "training_step", lambda forward, *_: forward)
        torch.manual_seed(0)
        with device:
            outputs.append(build(shape)().flatten())
    assert error(*outputs) < 1e-2


@pytest.mark.parametrize(("ours", "status"), [(1.04, 0), (1.06, 1), ("OutOfMemoryError", 1)])
def test_it_fails_unless_every_case_is_within_five_percent(ours, status, sweep, monkeypatch):
    monkeypatch.setattr(sweep, "timed", lambda build: 1.0 if build.func is stock.attention else ours)
    assert sweep.main(TINY.split()) == status


@pytest.mark.parametrize(("default", "status"), [(1.04, 0), (1.06, 1)])
def test_with_fp8_it_holds_the_default_to_bf16(default, status, sweep, monkeypatch):
    times = {None: 1.0, True: default, "always": 2.0}
    monkeypatch.setattr(sweep, "timed", lambda build: times[build.keywords.get("fp8_dpa")])
    assert sweep.main(f"{TINY} --fp8 --group 2".split()) == status


@pytest.mark.slow
def test_it_times_the_default_torch_and_forced_backends(sweep, capsys):
    sweep.main(f"{TINY} --settings dropout,deterministic --backends triton --jobs 2".split())
    *rows, summary = capsys.readouterr().out.splitlines()
    assert len(rows) == 2 and all(" triton " in row and float(row.partition("ratio")[2].split()[0]) > 0 for row in rows)
    assert summary.endswith("and 0 failed")
