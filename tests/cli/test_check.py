"""`ottava check`."""

import pytest
import torch

from ottava import cli
from ottava.cli import check
from ottava.pytorch.functional import gemm
from ottava.pytorch.runtime import trial

pytest.importorskip("triton")


def test_check_passes_and_names_the_machine(capsys, device):
    assert cli.main(["check"]) == 0
    shown = capsys.readouterr().out
    assert f"torch {torch.__version__}" in shown and "MISMATCH" not in shown
    assert ("not run: needs an NVIDIA GPU" in shown) == (device.type == "cpu")
    assert {"adam", "sgd", "cross_entropy", "cross_entropy_grad", "attention_merge"} <= set(shown.split())


def test_check_shows_a_reason_with_its_brackets(capsys, monkeypatch):
    finding = check.Finding("attention", "cudnn-frontend", "any", declined="needs ottava[cudnn]")
    monkeypatch.setattr(check, "default_device", lambda: torch.device("cpu"))
    monkeypatch.setattr(check, "examine", lambda case: [finding])
    assert cli.main(["check"]) == 0
    assert "not run: needs ottava[cudnn]" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Adam", "cross entropy", "merging"])
def test_the_kernels_beside_the_layers_pass_their_cases(kernel_device, name):
    findings = [finding for case in check.all_cases() if case.name.startswith(name) for finding in check.examine(case)]
    assert findings and not any(finding.failed or finding.declined for finding in findings)


@pytest.mark.slow
def test_check_fails_on_a_kernel_that_draws_other_dropout(kernel_device, monkeypatch):
    from ottava.kernels.attention import forward

    def reseeded(call, run=forward.forward):
        return run(call._replace(terms=call.terms._replace(seed=call.terms.seed + 1)))

    monkeypatch.setattr(forward, "forward", reseeded)
    monkeypatch.setattr(trial, "_fails", lambda *_: None)  # a self-check would find it first, and keep that verdict
    case = next(case for case in check.all_cases() if "dropout" in case.name)
    assert [finding[:2] for finding in check.examine(case) if finding.failed] == [("attention", "triton")]


def test_check_fails_on_a_backend_that_is_a_little_off(capsys, monkeypatch):
    def off(backend):
        return backend._replace(run=lambda *args: backend.run(*args) * 1.02) if backend.name == "torch" else backend

    dispatcher = gemm._dense.dispatcher
    monkeypatch.setattr(dispatcher, "backends", [off(backend) for backend in dispatcher.backends])
    monkeypatch.setattr(dispatcher, "_choices", {})
    case = next(case for case in check.all_cases() if case.name == "MLP, bf16")
    assert [finding[:2] for finding in check.examine(case) if finding.failed] == [("gemm", "torch")]
