"""The self-check of Gluon kernels under a Triton release that no GPU has run."""

import warnings

import pytest
import torch
from support.common import error, output_grad, step
from support.experts import expert_mlp, expert_step
from support.hardware import GPUS

import ottava
import ottava.pytorch as te
from ottava.cli import check
from ottava.common.attention import FAR, Band, Problem
from ottava.common.formats import E2M1, Scheme
from ottava.kernels.operands import Request
from ottava.kernels.runtime.device import hardware_of
from ottava.pytorch.attention import backends, reference
from ottava.pytorch.functional import cast, grouped_gemm
from ottava.pytorch.runtime import trial

pytest.importorskip("triton")
UNPROVEN = GPUS[90]._replace(triton=(3, 99))
PACKED = Problem("bfloat16", (128, 64), Band(FAR, 0), "packed", grouped=True)


@pytest.fixture
def afresh(monkeypatch, device):
    """No verdict or warning is remembered, and trials run on the test's device."""
    monkeypatch.setattr(trial, "_device", lambda: device)
    for op in (backends.attend, backends.attend_grad, grouped_gemm.op, cast._cast):
        monkeypatch.setattr(op.dispatcher, "_choices", {})
    trial._warn_once.cache_clear()


def does_not_compile(call):
    raise RuntimeError("at 3:4\nno attribute 'barrier'")


def miscompiled(call):
    result = reference.forward(call)
    return result._replace(out=result.out.roll(1, -1))


@pytest.mark.parametrize(
    ("kernel", "reason"), [(does_not_compile, "raised RuntimeError (no attribute 'barrier')"), (miscompiled, "was off")]
)
def test_a_kernel_that_fails_its_trial_declines_with_one_warning(afresh, monkeypatch, kernel, reason):
    monkeypatch.setattr("ottava.kernels.attention.hopper_forward.forward", kernel)
    with pytest.warns(UserWarning, match="self-check under Triton 3.99") as seen, ottava.explain() as report:
        for problem in (PACKED, PACKED, PACKED._replace(dims=(64, 64))):
            assert backends.attend.dispatcher.choose(problem, UNPROVEN).name == "triton"
    assert len(seen) == 1 and f"not hopper: {reason}" in str(report)
    assert backends.attend.dispatcher.choose(PACKED, GPUS[90]).name == "hopper"


def test_a_kernel_that_passes_is_tried_once_and_moves_no_random_stream(afresh, monkeypatch):
    calls, state = [], torch.get_rng_state()
    kernel = lambda *args: calls.append(args) or reference.backward(*args)
    monkeypatch.setattr("ottava.kernels.attention.hopper_backward.backward", kernel)
    for _ in range(2):
        assert backends.attend_grad.dispatcher.choose(PACKED._replace(backward=True), UNPROVEN).name == "hopper"
    assert len(calls) == 1 and torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("name", ["none", "delayed", "block", "nvfp4"])
def test_the_grouped_trial_poses_each_problem(afresh, monkeypatch, device, name):
    """With a kernel that writes nothing but zeros, it must get as far as the comparison."""
    problems, problem_of = [], grouped_gemm.op.problem
    monkeypatch.setattr(grouped_gemm.op, "problem", lambda *a: problems.append(problem_of(*a)[0]) or problem_of(*a))
    x = torch.randn(40, 32, device=device, dtype=torch.bfloat16)
    expert_step(expert_mlp(2, 32, 32, device, torch.bfloat16), x, [30, 10], x[:, 0], name)
    monkeypatch.setattr("ottava.kernels.gemm.grouped_hopper.gemm", lambda product, out, *_: out.zero_())
    with pytest.warns(UserWarning, match="grouped GEMM"):
        assert {grouped_gemm._gluon_trial(problem, UNPROVEN)[:12] for problem in set(problems)} == {"was off by 1"}


@pytest.mark.parametrize("source", ["tensor", "norm", "activation", "activation gradient"])
def test_the_cast_trial_tells_right_from_wrong(afresh, monkeypatch, source):
    scheme = Scheme(E2M1, (1, 16), "e4m3", stochastic=True)
    problem = cast.CastProblem(source, Request(scheme, scheme, True, True), dtype=torch.bfloat16)
    monkeypatch.setattr(cast, "_cast_gluon", cast._cast_reference)
    assert cast._gluon_trial(problem, UNPROVEN) is None
    monkeypatch.setattr(
        cast, "_cast_gluon", lambda job, *rest: cast._cast_reference(job._replace(seeds=job.seeds + 1), *rest)
    )
    with pytest.warns(UserWarning, match="Hopper cast"):
        assert cast._gluon_trial(problem, UNPROVEN).startswith("was off")


@pytest.mark.gpu
def test_the_real_kernels_pass_their_trials(afresh, monkeypatch, device):
    if hardware_of(device).capability != 90:
        pytest.skip("needs Hopper")
    monkeypatch.setattr(trial, "PROVEN_TRITONS", ())
    x = torch.randn(512, 256, device=device, dtype=torch.bfloat16)
    heads = x.view(256, 2, 2, 128).detach().requires_grad_()
    layer, experts = te.DotProductAttention(2, 128, window_size=(70, 0)), expert_mlp(2, 256, 256, device, x.dtype)
    with warnings.catch_warnings(action="error", category=UserWarning), ottava.explain() as report:
        out = layer(heads, heads, heads)
        out.backward(output_grad(out))
        results = [expert_step(experts, x, [500, 12], x[:, 0], name)["out"] for name in ("block", "none")]
        for name in ("block", "nvfp4"):
            step(te.LayerNormMLP(256, 256, activation="swiglu", params_dtype=x.dtype, device=device), x, name)
    assert "gluon" in report.backends("cast")
    assert report.backends("attention") == report.backends("attention_grad") == {"hopper"}
    assert report.backends("grouped_gemm") == {"gluon"} and error(*results) < 0.1


def test_a_wrong_row_does_not_vanish_in_the_norm():
    want = torch.randn(100_000, 16)
    got = want.clone()
    got[7] = 0
    assert error(got, want) < check.ROUNDING < trial.TOLERANCE < trial.distance(got, want)
    assert trial.distance(want.bfloat16(), want) < 2e-3
