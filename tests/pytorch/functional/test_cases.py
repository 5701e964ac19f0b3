"""The kernels that multiply no matrices check themselves on a small case, wherever they have not run."""

import contextlib
import functools
import warnings

import pytest
import torch
from support.common import assert_identical, step
from support.hardware import GPUS

import ottava
import ottava.pytorch as te
from ottava import kernels
from ottava.common import dispatch
from ottava.common.functions import Heads, Norm, Routing
from ottava.common.recipe import Float8BlockScaling, Float8CurrentScaling
from ottava.kernels.operands import Scoring
from ottava.kernels.runtime.device import hardware_by_device, hardware_of, thread_state
from ottava.pytorch.attention.heads import latent_heads, split_heads
from ottava.pytorch.functional import cross_entropy, norm, router
from ottava.pytorch.functional.merge import merge
from ottava.pytorch.optimizers import FusedAdam
from ottava.pytorch.runtime import op, tree, trial
from ottava.pytorch.runtime.recorder import Recorder
from ottava.pytorch.tensor.frozen import FrozenWeight

pytest.importorskip("triton")
BF16 = torch.bfloat16
NEW_GPU = GPUS[100]._replace(capability=130, interpreted=True)
ADAMS = [{}, {"master_weights": True}, {"master_weights": True, "store_param_remainders": True}]


def leaf(*shape):
    return torch.randn(shape, dtype=BF16, requires_grad=True)


def backward(out):
    (out[0] if isinstance(out, tuple) else out).float().square().sum().backward()


def norms():
    for kind in te.LayerNorm, te.RMSNorm:
        backward(kind(72, params_dtype=BF16)(leaf(3, 72)))
    step(te.LayerNormMLP(16, 24, activation="swiglu", params_dtype=BF16), leaf(3, 16), "current")


def heads():
    layer = te.MultiheadAttention(32, 2, attention_dropout=0.0, params_dtype=BF16, softmax_type="learnable")
    backward(layer(leaf(6, 2, 32), rotary_pos_emb=te.RotaryPositionEmbedding(16)(6)))
    runs, table = (Heads(2, 16, 16, norm=Norm(False, 1e-6, False)), Heads(1, 16)), torch.randn(1, 3, 16)
    backward(torch.cat(split_heads(leaf(2, 3, 48), runs, (leaf(16), None), table, table), 2))
    backward(latent_heads(leaf(2, 3, 2, 24), leaf(2, 3, 1, 8), 16))
    total, *parts = ((torch.randn(4, 2, 16), torch.randn(4, 2)) for _ in range(3))
    merge(total, tuple(parts))


def fp8_attention():
    bounds, x = torch.tensor([0, 2, 6], dtype=torch.int32), leaf(6, 2, 64)
    layer = te.DotProductAttention(2, 64, qkv_format="thd", attn_mask_type="padding_causal")
    with te.autocast(recipe=Float8CurrentScaling(fp8_dpa="always")):
        backward(layer(x, x, x, cu_seqlens_q=bounds, cu_seqlens_kv=bounds))


def routing():
    backward(te.MoE(16, 16, 4, 2, params_dtype=BF16)(leaf(5, 16)))
    rows, routes = te.moe_permute(leaf(5, 16), torch.eye(5, 12, dtype=torch.bool), 5)
    backward(te.moe_unpermute(rows, routes, leaf(5, 12), (5, 16)))
    logits, mask, how = leaf(5, 12), torch.eye(5, 12, dtype=torch.bool), Routing("sigmoid", 1, "none")
    router.weigh(logits, mask, how)
    router.count_margins(logits, torch.zeros(12), mask, torch.tensor([-1.0, 1.0]), torch.zeros(12, 8).int(), how)


def losses():
    target = torch.randint(50, (4,))
    backward(te.parallel_cross_entropy(leaf(4, 50), target, label_smoothing=0.1))
    backward(te.linear_cross_entropy(leaf(4, 16), leaf(50, 16), target, softcap=30.0))


def scales():
    step(te.Linear(16, 16, params_dtype=BF16), leaf(16, 16), "delayed")
    layer = torch.nn.Linear(128, 128, dtype=BF16)
    ottava.convert(layer, "block")
    scheme = Float8BlockScaling().plan().weight.rowwise
    layer.weight = torch.nn.Parameter(FrozenWeight.cast(layer.weight, scheme), requires_grad=False)
    backward(layer(leaf(4, 128)))


def adam_step(**options):
    param = torch.nn.Parameter(torch.ones(5, dtype=BF16))
    param.grad = torch.ones_like(param)
    FusedAdam([param], lr=0.5, **options).step()
    return param.detach()


def dispatchers():
    return [each for some in dispatch._dispatchers.values() for each in some]


@functools.cache
def first_calls(device):
    """For each op with a case, its kernel, its reference, and each problem that those workloads pose with its call."""
    calls, run = {}, op.Op._run

    def noting(self, *args):
        if self.dispatcher.op in trial.cases:
            kept = tree.mapped(torch.Tensor.detach, args)  # backward empties some tensors once it has used them
            calls.setdefault(self.dispatcher, {}).setdefault(self.problem(*args)[0], kept)
        return run(self, *args)

    with pytest.MonkeyPatch.context() as patch, device:
        patch.setattr(op.Op, "_run", noting)
        patch.setattr(dispatch, "is_steered", lambda: True)  # no tapes
        for workload in norms, heads, fp8_attention, routing, losses, scales:
            workload()
    return calls


@pytest.fixture
def calls(device):
    return first_calls(device)


@pytest.fixture
def afresh(monkeypatch, device, tmp_path):
    """No GPU is proven, and no verdict or warning is remembered. Call it to play a new process."""

    def forget():
        for dispatcher in dispatchers():
            monkeypatch.setattr(dispatcher, "_choices", {})
        trial._warn_once.cache_clear()

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(trial, "PROVEN", {})
    monkeypatch.setattr(trial, "_device", lambda hardware: device if hardware.kind == "cuda" else None)
    forget()
    return forget


@pytest.fixture
def new_gpu(afresh, kernel_device):
    """The GPU as if nothing had run on it, or an architecture that does not exist, played by the interpreter."""
    if kernel_device.type == "cpu":
        hardware_by_device[kernel_device] = NEW_GPU  # `kernel_device` restores it
    with kernel_device:
        yield kernel_device


def test_every_kernel_is_on_trial():
    for dispatcher in dispatchers():
        if "triton" in [backend.name for backend in dispatcher.backends]:
            ours = [b for b in dispatcher.backends if b.name.startswith(("triton", "gluon", "hopper", "scaled"))]
            assert all(map(trial.is_on_trial, ours)), dispatcher.op
        if "on_cases" in getattr(dispatcher.backends[0].fails, "__qualname__", ""):
            assert dispatcher.op in trial.cases


def test_each_case_tells_right_from_wrong(calls, afresh):
    def spoiling(reference):
        """Wrong in the last tensor that it returns, or else in the counts or the first tensor that it is given."""

        def run(*args):
            result = reference(*args)
            given = tree.flatten(args)[1]
            made = [x for x in tree.flatten(result)[1] if not any(x is y for y in given)]
            target = made[-1] if made else next((x for x in given if x.dtype == torch.int32), given[0])
            target.copy_(target.float() * 1.2 if target.is_floating_point() else target + 1)
            return result

        return run

    assert set(trial.cases) - {dispatcher.op for dispatcher in calls} == set()
    for dispatcher, problems in calls.items():
        reference = dispatcher.backends[-1]
        for index, (problem, args) in enumerate(problems.items()):
            right, wrong = (
                trial.on_cases(dispatcher.op, [dispatch.Backend("triton", run), reference])[0]
                for run in (reference.run, spoiling(reference.run))
            )
            assert right.fails(("right", problem), NEW_GPU, args) is None, dispatcher.op
            with contextlib.nullcontext() if index else pytest.warns(UserWarning, match=f"triton {dispatcher.op} "):
                assert wrong.fails(("wrong", problem), NEW_GPU, args).startswith("was off"), dispatcher.op


def test_no_case_minds_or_moves_the_users_settings(calls, device, afresh):
    """Meta stands for any default device that is not the call's."""
    streams = [torch.get_rng_state, *[torch.cuda.get_rng_state] * (device.type == "cuda")]
    before = [state() for state in streams]
    with contextlib.ExitStack() as stack:
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        stack.callback(torch.use_deterministic_algorithms, torch.are_deterministic_algorithms_enabled())
        torch.set_default_dtype(torch.float64)
        torch.use_deterministic_algorithms(True)
        for setting in torch.inference_mode(), torch.autocast(device.type, BF16), torch.device("meta"):
            stack.enter_context(setting)
        for dispatcher, problems in calls.items():
            reference = dispatcher.backends[-1]
            kernel, _ = trial.on_cases(dispatcher.op, [dispatch.Backend("triton", reference.run), reference])
            for problem, args in problems.items():
                assert kernel.fails(problem, NEW_GPU, args) is None, dispatcher.op
    assert all(torch.equal(state(), old) for state, old in zip(streams, before))


def test_a_softcap_that_is_off_by_one_rounding_passes_at_any_vocabulary(device, afresh):
    """A GPU's fast `tanh` may err the same way for every logit, and a row's sum adds all those errors up."""
    reference = cross_entropy.summarize.dispatcher.backends[-1]

    def rounded_up(logits, columns, scoring):
        summary = reference.run(logits, columns, scoring)
        summary[2] += logits.shape[1] * scoring.cap * torch.finfo(torch.float32).eps
        return summary

    kernel, _ = trial.on_cases("cross_entropy", [dispatch.Backend("triton", rounded_up), reference])
    gemma = torch.empty(1, 262_144, dtype=BF16), torch.zeros(1, dtype=torch.int64), Scoring(cap=30.0)
    assert kernel.fails("bfloat16", NEW_GPU, gemma) is None


@pytest.mark.slow
def test_the_real_kernels_pass(calls, new_gpu):
    hardware = hardware_of(new_gpu)
    with warnings.catch_warnings(action="error", category=UserWarning), ottava.explain() as report:
        for dispatcher, problems in calls.items():
            for problem, args in problems.items():
                kernel = dispatcher.backends[0]
                assert kernel.declines(problem, hardware) or kernel.fails(problem, hardware, args) is None
        for options in ADAMS:
            adam_step(**options)
    assert report.backends("adam") == {"triton"}


def raises(*args, **options):
    raise RuntimeError("no kernel image is available")


def test_a_kernel_that_raises_and_one_that_is_wrong_give_way(new_gpu, afresh, monkeypatch):
    tried = []
    monkeypatch.setattr(kernels.norm, "forward", raises)
    monkeypatch.setattr(kernels.norm, "backward", lambda *args: tried.append(args[1]) or [x.zero_() for x in args[3:]])
    layer, x = te.LayerNorm(72), torch.randn(3, 72)
    with ottava.force(norm="reference", norm_grad="reference"):
        want = step(layer, x, "none")
    for _ in range(2):
        with pytest.warns(UserWarning, match="failed its self-check") as seen, ottava.explain() as report:
            assert_identical(step(layer, x, "none"), want)
        assert len(seen) == 2 and report.backends("norm") == report.backends("norm_grad") == {"reference"}
        assert "not triton: raised RuntimeError" in str(report) and "not triton: was off by 1" in str(report)
        assert len(tried) == 1  # the second process reads the verdict
        afresh()


@pytest.mark.parametrize("kernel", [raises, lambda *args, **options: None])
def test_a_faulty_adam_never_touches_the_parameters(new_gpu, monkeypatch, kernel):
    monkeypatch.setattr(kernels.adam, "update", kernel)
    with pytest.warns(UserWarning, match="triton Adam failed"):
        assert adam_step(master_weights=True).tolist() == [0.5] * 5


@pytest.fixture
def norm_launches(monkeypatch):
    """The rows of each launch of a norm kernel that is right."""
    rows = []

    def forward(normalized, out, amax, addend):
        rows.append(len(normalized.x))
        right = norm._reference(*normalized[:3], normalized.norm, norm.NormRequest(out=True, addend=addend))
        out.copy_(right.out), normalized.rstd.copy_(right.normalized.rstd)

    monkeypatch.setattr(kernels.norm, "forward", forward)
    return rows


def rms_norm(x):
    return norm.normalize(x, torch.ones_like(x[0]), None, Norm(False, 1e-6, False), norm.NormRequest(out=True)).out


def test_a_verdict_holds_for_any_tokens_and_values_but_one_dtype(new_gpu, afresh, norm_launches):
    for x in torch.full((3, 8), torch.nan), torch.ones(5, 8), torch.ones(5, 8, dtype=BF16):
        rms_norm(x)
        afresh()
    assert norm_launches == [19, 3, 5, 19, 5]


def test_a_proven_gpu_runs_no_trial(new_gpu, monkeypatch, norm_launches):
    hardware = hardware_of(new_gpu)
    monkeypatch.setattr(trial, "PROVEN", {hardware.capability: (hardware.triton,)})
    rms_norm(torch.ones(3, 8))
    assert norm_launches == [3]


def test_a_capture_needs_a_verdict(new_gpu, afresh, monkeypatch, norm_launches):
    capturing = [True]
    monkeypatch.setattr(trial, "is_capturing", lambda: capturing[0])
    with pytest.raises(RuntimeError, match="run the same step once before the capture"):
        rms_norm(torch.ones(3, 8))
    for capturing[0] in (False, True):
        rms_norm(torch.ones(3, 8))
        afresh()
    assert norm_launches == [19, 3, 3]


def test_a_tape_leaves_the_trial_out(new_gpu, afresh, monkeypatch):
    monkeypatch.setattr(kernels.norm, "forward", raises)

    def recorded():
        x = torch.ones(3, 8)
        with Recorder((x,)) as recorder:
            rms_norm(x)
            assert thread_state.recorder is recorder
        return len(recorder.lines), recorder.abandoned

    with pytest.warns(UserWarning, match="self-check"):
        assert recorded() == recorded()


@pytest.mark.slow
def test_compiled_code_runs_the_trial_when_the_graph_runs(afresh, kernel_device, monkeypatch):
    monkeypatch.setattr(kernels.norm, "forward", raises)
    layer, x = te.RMSNorm(72, device=kernel_device), torch.randn(3, 72, device=kernel_device)
    with pytest.warns(UserWarning, match="triton norm failed"):
        got = torch.compile(layer, backend="aot_eager", fullgraph=True)(x)
    torch.testing.assert_close(got, torch.nn.functional.rms_norm(x, (72,), eps=1e-5))
