"""Running the programs of `tests/compat/programs`, which train real clients under `ottava run`."""

import importlib.util
import json
from pathlib import Path

import pytest

from support.programs import ottava_run

PROGRAMS = Path(__file__).parents[1] / "compat/programs"


def require(client):
    if importlib.util.find_spec(client) is None:
        pytest.skip(f"needs {client}; `make test-full` installs it")


def trained(device, client, jobs=(), options=()):
    """What each job reports, once that shows 20 steps of falling loss in FP8."""
    require(client)
    done = ottava_run(PROGRAMS / f"with_{client}.py", *options, *jobs)
    results = [json.loads(line) for line in done.stdout.splitlines() if line.startswith('{"losses"')]
    for job, result in zip(jobs or [""], results, strict=True):
        losses, decisions = result["losses"], result["decisions"]
        print(f"{client} {job}: loss {losses[0]:.3f} to {losses[-1]:.3f}", *map(" | ".join, decisions), sep="\n  ")
        assert len(losses) == 20 and losses[-1] < losses[0] / 2
        for op in ("cast", "gemm", *["grouped_cast", "grouped_gemm"] * ("moe" in job)):
            backends = {backend for name, problem, backend in decisions if name == op and "e4m3" in problem}
            assert backends == {"reference"} if device.type == "cpu" else backends and "reference" not in backends
    return results
