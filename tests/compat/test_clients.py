"""Real clients of Transformer Engine, unmodified, under `ottava run`. They use the GPU where there is one."""

import importlib.util
import json
from pathlib import Path

import pytest
from support.programs import ottava_run

pytestmark = pytest.mark.slow
PROGRAMS = Path(__file__).with_name("programs")
JOBS = {
    "accelerate": [],
    "lightning": [],
    "megatron": ["dense,delayed,bf16", "dense,blockwise,fp8", "moe,delayed,bf16", "moe,tensorwise,fp8"],
}


@pytest.mark.parametrize("client", JOBS)
def test_it_trains_in_fp8_on_our_kernels(device, client):
    trained(device, client, JOBS[client])


@pytest.mark.parametrize(
    ("job", "features"),
    [
        ("dense,delayed,bf16", ("offload", "recompute")),
        pytest.param("dense,delayed,bf16", ("graphs",), marks=pytest.mark.gpu),
        pytest.param("dense,blockwise,fp8", ("graphs",), marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_megatrons_features_change_no_loss(device, job, features):
    plain, *others = trained(device, "megatron", [job, *(f"{job},{feature}" for feature in features)])
    assert others == [plain] * len(features)


def trained(device, client, jobs):
    """The losses of each job."""
    if importlib.util.find_spec(client) is None:
        pytest.skip(f"needs {client}; `make test-full` installs it")
    done = ottava_run(PROGRAMS / f"with_{client}.py", *jobs)
    results = [json.loads(line) for line in done.stdout.splitlines() if line.startswith('{"losses"')]
    for job, result in zip(jobs or [""], results, strict=True):
        losses, decisions = result["losses"], result["decisions"]
        print(f"{client} {job}: loss {losses[0]:.3f} to {losses[-1]:.3f}", *map(" | ".join, decisions), sep="\n  ")
        assert len(losses) == 20 and losses[-1] < losses[0] / 2
        for op in ("cast", "gemm", *["grouped_cast", "grouped_gemm"] * ("moe" in job)):
            backends = {backend for name, problem, backend in decisions if name == op and "e4m3" in problem}
            assert backends == {"reference"} if device.type == "cpu" else backends and "reference" not in backends
    return [result["losses"] for result in results]
