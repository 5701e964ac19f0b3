"""The self-check of a backend on a GPU, or under a Triton release, where it has not run."""

import warnings
from functools import partial

import pytest
import torch
from support.common import error, output_grad, step
from support.experts import expert_mlp, expert_step
from support.hardware import GPUS

import ottava
import ottava.pytorch as te
from ottava import kernels
from ottava.cli import check
from ottava.common import dispatch
from ottava.common.attention import FAR, Band, Problem
from ottava.common.formats import E2M1, E4M3, E5M2, Casts, Scheme
from ottava.common.functions import ACTIVATIONS
from ottava.kernels.operands import Epilogue, Request
from ottava.kernels.runtime.device import hardware_by_device, hardware_of
from ottava.pytorch.attention import backends, reference
from ottava.pytorch.functional import cast, epilogue, gemm, grouped_gemm
from ottava.pytorch.runtime import internals, trial

pytest.importorskip("triton")
UNPROVEN = GPUS[90]._replace(triton=(3, 99))
PACKED = Problem("bfloat16", (128, 64), Band(FAR, 0), "packed", grouped=True)


@pytest.fixture
def afresh(monkeypatch, device, tmp_path):
    """No verdict or warning is remembered, and trials run on the test's device. Call it to play a new process."""

    def forget():
        for dispatchers in dispatch._dispatchers.values():
            for dispatcher in dispatchers:
                monkeypatch.setattr(dispatcher, "_choices", {})
        trial._warn_once.cache_clear()

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(trial, "_device", lambda hardware: device)
    forget()
    return forget


@pytest.fixture
def new_gpu(afresh, kernel_device):
    """An architecture that does not exist, played by the interpreter."""
    if kernel_device.type == "cuda":
        pytest.skip("needs the interpreter")
    hardware_by_device[kernel_device] = GPUS[100]._replace(capability=130, interpreted=True)
    return kernel_device


def fails(op, name, problem):
    return next(backend for backend in op.dispatcher.backends if backend.name == name).fails(problem, UNPROVEN)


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
    monkeypatch.setattr("ottava.kernels.attention.forward.forward", reference.forward)
    with pytest.warns(UserWarning, match="self-check on SM90 under Triton 3.99") as seen, ottava.explain() as report:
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
        afresh()
    assert len(calls) == 1 and torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("name", ["none", "delayed", "block", "nvfp4"])
def test_the_grouped_trial_poses_each_problem(afresh, monkeypatch, device, name):
    """With a kernel that writes nothing but zeros, it must get as far as the comparison."""
    problems, problem_of = [], grouped_gemm.op.problem
    monkeypatch.setattr(grouped_gemm.op, "problem", lambda *a: problems.append(problem_of(*a)[0]) or problem_of(*a))
    x = torch.randn(40, 32, device=device, dtype=torch.bfloat16)
    expert_step(expert_mlp(2, 32, 32, device, torch.bfloat16), x, [30, 10], x[:, 0], name)
    monkeypatch.setattr("ottava.kernels.gemm.hopper_gemm.gemm", lambda product, out, *_: out.zero_())
    with pytest.warns(UserWarning, match="grouped GEMM"):
        assert {fails(grouped_gemm.op, "gluon", problem)[:12] for problem in set(problems)} == {"was off by 1"}


@pytest.mark.parametrize("source", ["tensor", "norm", "activation", "activation gradient"])
def test_the_cast_trial_tells_right_from_wrong(afresh, monkeypatch, source):
    scheme = Scheme(E2M1, (1, 16), "e4m3", stochastic=True)
    problem = cast.CastProblem(source, Request(scheme, scheme, True, True), dtype=torch.bfloat16)

    def other_seeds(job, *rest):
        return cast._cast_reference(job._replace(seeds=job.seeds + 1), *rest)

    kinds = dispatch.Backend("right", cast._cast_reference), dispatch.Backend("wrong", other_seeds)
    right, wrong = trial.on_trial("cast", partial(cast._cast_attempt, False), *kinds)
    assert right.fails(problem, UNPROVEN) is None
    with pytest.warns(UserWarning, match="wrong cast"):
        assert wrong.fails(problem, UNPROVEN).startswith("was off")


def test_on_a_new_gpu_a_backend_that_raises_and_one_that_is_wrong_give_way(new_gpu, afresh, monkeypatch):
    calls = []

    def raises(*args, **options):
        raise RuntimeError("no kernel image is available")

    def misplaces_scales(product, out, accumulate, right=kernels.gemm.scaled.gemm):
        calls.append(product)
        scale = product.a.scale.view(torch.uint8).roll(1, 1).view(product.a.scale.dtype)
        right(product._replace(a=product.a._replace(scale=scale)), out, accumulate)

    monkeypatch.setattr(internals, "scaled_mm_v2", raises, raising=False)
    monkeypatch.setattr(kernels.gemm.scaled, "gemm", misplaces_scales)
    layer, x = te.Linear(64, 64, bias=False, params_dtype=torch.bfloat16), torch.randn(32, 64).bfloat16()
    with ottava.force(cast="reference", gemm="reference"):
        want = step(layer, x, "mxfp8")
    for _ in range(2):
        with pytest.warns(UserWarning) as seen, ottava.force(cast="reference"), ottava.explain() as report:
            got = step(layer, x, "mxfp8")
        assert [str(warning.message).split()[1] for warning in seen if warning.category is UserWarning] == [
            "cublaslt",
            "scaled",
        ]
        assert report.backends("gemm") == {"decoded"} and all(error(got[name], want[name]) < 2e-3 for name in want)
        assert "not cublaslt: raised RuntimeError" in str(report) and "not scaled: was off by" in str(report)
        assert len(calls) == 1  # the second process reads the verdict
        afresh()


def test_a_gemm_that_loses_nan_fails(afresh):
    def finite(*args):
        return grouped_gemm.in_fp32(*args).nan_to_num()

    problem = grouped_gemm.Problem(*(Scheme(e, (1, 32), "e8m0") for e in (E5M2, E4M3)), torch.bfloat16, True, False)
    kinds = dispatch.Backend("right", grouped_gemm.in_fp32), dispatch.Backend("wrong", finite)
    for attempt, kind in (gemm._attempt, None), (grouped_gemm._attempt, "wgrad"):
        right, wrong = trial.on_trial(f"{kind} GEMM", attempt, *kinds)
        assert right.fails(problem._replace(gemm=kind), UNPROVEN) is None
        with pytest.warns(UserWarning, match="wrong"):
            assert wrong.fails(problem._replace(gemm=kind), UNPROVEN).startswith("was off by inf")


@pytest.mark.slow
@pytest.mark.parametrize("gradient", [False, True])
def test_the_scaled_epilogue_passes_its_trial_or_gives_way(new_gpu, afresh, monkeypatch, tmp_path, gradient):
    weight, scheme = Scheme(E4M3, (1, 32), "e8m0"), Scheme(E5M2 if gradient else E4M3, (1, 32), "e8m0")
    product = grouped_gemm.Problem(scheme, weight, torch.bfloat16, True, False, "dgrad" if gradient else "fprop")
    work = Epilogue(ACTIVATIONS["swiglu"], gradient, Request(scheme, scheme, swizzled=True, factor_grad=gradient))
    problem = epilogue._Problem(product, work, Casts(), 256, aligned=True, whole_slabs=True, steered=False)

    def chosen():
        with ottava.force(grouped_gemm="reference", grouped_cast="reference"):
            return epilogue._grouped.dispatcher.choose(problem, hardware_of(new_gpu)).name

    def ignores_factors(product, out, fused, right=kernels.gemm.scaled_epilogue.gemm):
        right(product, out, fused._replace(factors=None))

    assert chosen() == "scaled"
    afresh()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another"))
    monkeypatch.setattr(kernels.gemm.scaled_epilogue, "gemm", ignores_factors)
    with pytest.warns(UserWarning, match="scaled GEMM with an epilogue"):
        assert chosen() == "apart"


def test_a_verdict_that_cannot_be_kept_or_read_is_found_again(afresh, monkeypatch, tmp_path):
    calls = []
    (backend,) = trial.on_trial("op", lambda *_: calls.append(1) or [], dispatch.Backend("any", bool))
    assert backend.fails("problem", UNPROVEN) is None
    (verdict,) = tmp_path.glob("ottava/trials/*")
    verdict.write_text("{")
    assert backend.fails("problem", UNPROVEN) is backend.fails("problem", UNPROVEN) is None and len(calls) == 2
    monkeypatch.setenv("XDG_CACHE_HOME", str(verdict))  # a file, where a folder should be
    assert backend.fails("problem", UNPROVEN) is None and len(calls) == 3


def test_which_machines_run_a_trial(afresh, monkeypatch):
    tried = []
    backend = dispatch.Backend("any", bool)
    for triton in (True, False):
        (on_trial,) = trial.on_trial(f"{triton}", lambda _, name, __: tried.append(name) or [], backend, triton=triton)
        for name, hardware in ("proven", GPUS[90]), ("new Triton", UNPROVEN), ("new GPU", GPUS[120]):
            on_trial.fails(name, hardware)
    assert tried == ["new Triton", "new GPU", "new GPU"]
    monkeypatch.setattr(trial, "is_capturing", lambda: True)
    with pytest.raises(RuntimeError, match="run the same step once before the capture"):
        on_trial.fails("another", GPUS[120])


@pytest.mark.parametrize("name", ["delayed", "rowwise", "nvfp4"])
def test_the_trials_of_casts_pose_each_problem(afresh, device, name):
    """A reference must pass against itself, whatever lies in the memory that a cast leaves unwritten."""
    x = torch.randn(32, 64, device=device).bfloat16()
    step(te.LayerNormMLP(64, 64, params_dtype=x.dtype, device=device), x, name)
    expert_step(expert_mlp(2, 64, 64, device, x.dtype), x, [30, 2], x[:, 0], name)
    for op, attempt, grouped in [
        (cast._cast, cast._cast_attempt, False),
        (cast._cast_groups, cast._cast_attempt, True),
        (cast._measure, cast._amax_attempt, False),
        (cast._measure_groups, cast._amax_attempt, True),
    ]:
        (tried,) = trial.on_trial(op.dispatcher.op, partial(attempt, grouped), op.dispatcher.backends[-1])
        assert all(tried.fails(problem, UNPROVEN) is None for problem, *_ in list(op.dispatcher._choices))
    assert cast._cast.dispatcher._choices


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["delayed", "rowwise", "mxfp8", "nvfp4"])
def test_the_portable_kernels_pass_their_trials(afresh, monkeypatch, device, name):
    monkeypatch.setattr(trial, "PROVEN", {})
    x = torch.randn(256, 256, device=device, dtype=torch.bfloat16)
    forced = {"cast": "triton", "grouped_epilogue": "apart"}
    with (
        warnings.catch_warnings(action="error", category=UserWarning),
        ottava.force(**forced),
        ottava.explain() as report,
    ):
        step(te.Linear(256, 256, params_dtype=x.dtype, device=device), x, name)
        if name == "mxfp8":
            with ottava.force(grouped_gemm="scaled"):
                expert_step(expert_mlp(2, 256, 256, device, x.dtype), x, [200, 12], x[:, 0], name)
    assert "reference" not in report.backends("gemm") | report.backends("grouped_cast") | report.backends("amax")


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["cudnn", "triton"])
@pytest.mark.parametrize("length", [100, 256])
def test_other_attention_passes_its_trial(afresh, monkeypatch, device, backend, length):
    """A forced backend that failed would raise."""
    monkeypatch.setattr(trial, "PROVEN", {})
    heads = torch.randn(length, 2, 2, 64, device=device, dtype=torch.bfloat16, requires_grad=True)
    with ottava.force(attention=backend, attention_grad=backend), ottava.explain() as report:
        te.DotProductAttention(2, 64)(heads, heads, heads).sum().backward()
    assert report.backends("attention_grad") == {backend}


@pytest.mark.gpu
def test_the_real_kernels_pass_their_trials(afresh, monkeypatch, hopper_device, device):
    monkeypatch.setattr(trial, "PROVEN", {})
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
