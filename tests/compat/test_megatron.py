"""The real Megatron-Core, unmodified, under `ottava run`: 0.16 among the clients, and 0.21 under Python 3.12."""

import importlib.metadata
from pathlib import Path

import pytest
import torch
from support.clients import PROGRAMS, require, trained
from support.programs import ottava_run

pytestmark = pytest.mark.slow
DENSE, MOE = "dense,delayed,bf16", "moe,delayed,bf16"
STATELESS = ["dense,tensorwise,bf16", "moe,tensorwise,bf16"]


@pytest.fixture
def newest():
    require("megatron")
    if tuple(map(int, importlib.metadata.version("megatron-core").split(".")[:2])) < (0, 21):
        pytest.skip("needs Megatron-Core 0.21; `make test-newest-megatron` installs it")


def with_and_without(device, jobs, feature, ranks=1):
    """For each job, its results with `feature`, and without."""
    both = [variant for job in jobs for variant in (f"{job},{feature}", job)]
    results = trained(device, "megatron", both, ["--ranks", ranks])
    return list(zip(results[::2], results[1::2]))


def assert_start_alike(got, want, tolerance):
    """FP8 rounds small differences into large ones, so only the first steps compare."""
    for name in ("losses", "norms"):
        assert got[name][:2] == pytest.approx(want[name][:2], rel=tolerance)


def test_it_trains_in_fp8_on_our_kernels(device):
    trained(device, "megatron", [DENSE, "dense,blockwise,fp8", MOE, "moe,tensorwise,fp8"])


@pytest.mark.parametrize(
    ("job", "features"),
    [
        (DENSE, ("offload", "recompute")),
        pytest.param(DENSE, ("graphs",), marks=pytest.mark.gpu),
        pytest.param("dense,blockwise,fp8", ("graphs",), marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_its_features_change_no_loss(device, job, features):
    plain, *others = trained(device, "megatron", [job, *(f"{job},{feature}" for feature in features)])
    assert [other["losses"] for other in others] == [plain["losses"]] * len(features)


def test_fp32_logits_come_from_our_gemm(device, newest):
    """The program also holds the logits of every step against float64."""
    for got, want in with_and_without(device, [DENSE, MOE], "fp32-logits"):
        backend = "upcast" if device.type == "cpu" else "torch"
        assert ["gemm", "bfloat16 x bfloat16 -> 64 columns of float32", backend] in got["decisions"]
        assert_start_alike(got, want, 2e-2)


def test_the_op_fuser_gets_our_fused_mlps(device, newest):
    for got, want in with_and_without(device, STATELESS, "fuser"):
        assert {backend for op, _, backend in got["decisions"] if op == "fusion"} == {"fused"}
        assert_start_alike(got, want, 2e-2)


def test_tp_comm_overlap_changes_no_loss(device, newest):
    jobs = [f"{DENSE},tp", f"{DENSE},tp-overlap", f"{MOE},tp-overlap"]
    plain, overlapped, _ = trained(device, "megatron", jobs, ["--ranks", 2])
    assert overlapped["losses"] == plain["losses"] and any(op == "gather" for op, *_ in overlapped["decisions"])


def test_megatron_fsdp_follows_its_ddp(device, newest):
    """Each microbatch gathers and casts the weights anew, which gives DDP's codes unless the scales are delayed."""
    ranks = 1 if torch.cuda.device_count() == 1 else 2  # its coalesced collectives need NCCL on a GPU
    for got, want in with_and_without(device, STATELESS, "fsdp", ranks):
        assert_start_alike(got, want, 2e-3)


@pytest.mark.parametrize(
    ("ranks", "checks"),
    [(1, ["dense", "moe", "fused-dense", "fused-moe", "inference"]), (2, ["dense", "inference", "contiguous"])],
    ids=str,
)
def test_it_agrees_with_megatrons_own_layers(newest, ranks, checks):
    done = ottava_run(PROGRAMS / "against_megatron.py", ranks, *checks)
    assert [line.removeprefix("agrees: ") for line in done.stdout.splitlines() if "agrees" in line] == checks


def test_batch_invariant_mode_raises(newest, tmp_path):
    kernels = "megatron.core.transformer.custom_layers.batch_invariant_kernels"
    (program := tmp_path / "program.py").write_text(f"import {kernels} as k\nk.enable_batch_invariant_mode()")
    assert "turn batch_invariant_mode off" in ottava_run(program, status=1).stderr


def test_the_benchmark_runs(newest):
    done = ottava_run(Path(__file__).parents[2] / "benchmarks/megatron_step.py", "--tiny", "--rounds", 1)
    assert done.stdout.count("ms a step") == 6
