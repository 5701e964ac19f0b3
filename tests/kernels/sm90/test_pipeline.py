"""Only `sm90/pipeline.py` orders shared memory, since on a GPU a missing fence rarely shows."""

import ast
from pathlib import Path

import pytest

import ottava.kernels

KERNELS = Path(ottava.kernels.__file__).parent
PIPELINE = KERNELS / "sm90" / "pipeline.py"
BARRIERS = {"mbarrier", "fence_async_shared", "store_wait"}
COPIES = {"tma_load", "tma_store", "tma_add", "thread_load", "arrive_after_copies"}


def bypasses(source):
    """What a module does past the pipeline: barriers, TMA copies, and if it has a ring, accesses to shared memory."""
    found, has_ring = set(), "ottava.kernels.sm90" in source and "pipeline" in source
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.alias) and node.name in BARRIERS | COPIES:
            found.add(node.name)
        elif isinstance(node, ast.Attribute):
            in_shared_memory = node.attr in ("load", "store") and ast.unparse(node.value) not in ("gl", "pipeline")
            if node.attr in BARRIERS | COPIES or (has_ring and in_shared_memory):
                found.add(node.attr)
    return found


def test_no_kernel_bypasses_the_pipeline():
    found = {path.name: bypasses(path.read_text()) for path in KERNELS.rglob("*.py") if path != PIPELINE}
    assert found and not {name: uses for name, uses in found.items() if uses}


@pytest.mark.parametrize(
    ("line", "use"),
    [
        ("q = pipeline.acquire(ring, n).load(LAYOUT)", "load"),
        ("staging.store(value)", "store"),
        ("hopper.tma_load(desc, at, barrier, buffer)", "tma_load"),
        ("from triton.experimental.gluon.language.nvidia.hopper import mbarrier", "mbarrier"),
    ],
)
def test_a_bypass_is_noticed(line, use):
    assert bypasses(f"from ottava.kernels.sm90 import pipeline\n{line}") == {use}
