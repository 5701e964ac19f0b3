"""Outputs recorded from Transformer Engine: see README.md."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from parity import harness
from parity.cases import CASES

import ottava


def check(name, device):
    case, tolerance = CASES[name]
    with ottava.explain() as report:
        recorded = np.load(Path(__file__).parent / "recorded" / f"{name}.npz")
        harness.check(case, tolerance, SimpleNamespace(lib="ottava", device=device), recorded)
    return report.backends("cast") | report.backends("norm")


@pytest.mark.parametrize("name", CASES)
def test_default_backends(device, name):
    assert check(name, device) <= ({"gluon", "triton", "triton-unfused"} if device.type == "cuda" else {"reference"})


@pytest.mark.parametrize("name", [name for name in CASES if name.startswith("quantize-")])
def test_cast_kernels(kernel_device, name):
    with ottava.force(cast="triton"):
        assert check(name, kernel_device) == {"triton"}
