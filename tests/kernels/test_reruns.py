"""Each family of kernels gives the same bits on every run, on ragged shapes that fill the card."""

import itertools

import pytest
import torch
from support.hardware import scales_nvfp4

from ottava.cli import check
from ottava.cli.check import reruns
from ottava.kernels.runtime.device import hardware_of


@pytest.mark.gpu
@pytest.mark.parametrize("rerun", list(reruns.all_reruns()), ids=lambda rerun: rerun.name)
def test_200_runs_agree(rerun, device):
    if {"hopper", "gluon", "gluon-decoded"} & set(rerun.backends.values()) and hardware_of(device).capability != 90:
        pytest.skip("needs Hopper")
    if rerun.name.endswith("nvfp4, scaled") and not scales_nvfp4(device):
        pytest.skip("needs Blackwell, or Triton 3.9")
    assert reruns.changes(rerun, 200) == {}


def flickering(change, unordered=()):
    """Every third run changes one element of 65,536."""

    def build():
        values, calls = torch.randn(256, 256).bfloat16(), itertools.count()
        values[3, 5] = 1
        changed = values.clone()
        changed[3, 5] += change
        return lambda: {"steady": values, "sums": changed if next(calls) % 3 == 1 else values}

    return reruns.Rerun("flickering", build, {"gemm": "torch"}, unordered)


def test_one_bit_of_one_element_counts_as_a_change():
    assert reruns.changes(flickering(2**-7), 30) == {"sums": 10}


def test_unordered_sums_may_differ_by_one_rounding_only():
    assert reruns.changes(flickering(2**-7, ("sums",)), 30) == {}
    assert reruns.changes(flickering(2**-6, ("sums",)), 30) == {"sums": 10}
    assert reruns.changes(flickering(torch.nan, ("sums",)), 30) == {"sums": 10}


def test_check_reports_a_result_that_changes():
    finding = check.repeat(flickering(0.5))
    assert finding.failed and finding[:2] == ("gemm", "torch") and "sums changed in 17 of 50 runs" in finding.raised
    assert not check.repeat(flickering(0)).failed
