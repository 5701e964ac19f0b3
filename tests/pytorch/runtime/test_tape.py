"""Taped calls repeat the bits of planned ones. Without a GPU, the CPU's torch calls are taped in its place."""

import copy
import dataclasses
import itertools
import weakref
from unittest import mock

import pytest
import torch
from support.common import RECIPES, assert_identical, calls_cublaslt, step
from support.experts import expert_mlp, expert_step

import ottava
import ottava.pytorch as te
from ottava.common import recipe
from ottava.pytorch.functional import gemm
from ottava.pytorch.linear.taped import run_forward
from ottava.pytorch.ops import activation
from ottava.pytorch.runtime import recorder, tape
from ottava.pytorch.runtime.tape import PATIENCE, Taped


@pytest.fixture
def device(device, monkeypatch):
    if device.type == "cpu":
        monkeypatch.setattr(tape, "_is_on_gpu", lambda tensor: True)
        monkeypatch.setattr(tape, "_current_device", lambda: -1)
        monkeypatch.setattr(tape, "_current_stream", lambda: 0)
    run_forward.tapes.clear()
    return device


@dataclasses.dataclass
class Descriptor:
    base: torch.Tensor
    shape: list


def counted(function):
    calls = []
    return Taped(lambda *args: calls.append(1) or function(*args), patience=1), calls


def test_a_tape_serves_one_signature(device):
    taped, calls = counted(lambda factor, x, y: (x.T * factor + y, None, "note"))
    for factor, view in [(2, lambda t: t), (3, lambda t: t), (3, lambda t: t.T), (3, lambda t: t[:2, :2])]:
        calls.clear()
        for _ in range(4):
            x, y = (view(torch.randn(4, 4, device=device)) for _ in range(2))
            result, *rest = taped(factor, x, y)
            assert_identical(result, x.T * factor + y)
        assert len(calls) == 2 and rest == [None, "note"]


@pytest.mark.parametrize("kind", ["reads a value", "reads a stranger", "spoils"])
def test_what_a_tape_cannot_repeat_runs_as_written(device, kind):
    x, y = torch.ones(2, 3, device=device)
    function = {
        "reads a value": lambda _, a, b: a * b.sum().item(),
        "reads a stranger": lambda _, a, b: a * y,
        "spoils": lambda _, a, b: tape.abandon() or a,
    }[kind]
    taped, calls = counted(function)
    for _ in range(4):
        taped(None, x, x + 1)
    assert len(calls) == 4


def test_one_tensor_given_twice_has_a_tape_of_its_own(device):
    (x, y), (taped, calls) = torch.randn(2, 3, device=device), counted(lambda _, a, b: a - b)
    for a, b in [(x, x)] * 3 + [(x, y)] * 3:
        assert_identical(taped(None, a, b), a - b)
    assert len(calls) == 4


def test_each_repeat_calls_out_to_its_own_function(device):
    taped, calls = counted(lambda _, x, receiver: tape.call_out(receiver, 2 * x))
    received = [[] for _ in range(5)]
    for number, own in enumerate(received):
        taped(None, torch.full((2,), number, device=device), own.append)
    assert len(calls) == 2 and [[x.tolist() for x in own] for own in received] == [[[2 * n] * 2] for n in range(5)]


def test_a_tape_recorded_during_a_call_out_is_no_part_of_the_outer_one(device):
    inner, _ = counted(lambda _, total: total.add_(1))
    outer, calls = counted(lambda _, total, receiver: tape.call_out(receiver, total))
    for _ in range(4):
        outer(None, total := torch.zeros(1, device=device), lambda total: inner(None, total))
        assert total.item() == 1
    assert len(calls) == 2


def test_a_monitor_sees_every_call(device):
    layer, x = te.Linear(16, 16, device=device), torch.randn(8, 16, device=device)
    for _ in range(PATIENCE + 4):
        with ottava.Monitor(layer) as monitor:
            step(layer, x, "current")
        assert len(monitor.read()) == 3


def test_launches_get_the_addresses_of_views_and_fresh_zeros(device):
    launches = []

    def function(_, x):
        first, second = torch.zeros(3, device=device), x.new_zeros(2)
        if tape.thread_state.recorder:
            tape.thread_state.recorder.launch(lambda *args: launches.append(args), (7,), ((x[1:, 2:].T, 5), second))
        return first.add_(1), second

    taped, _ = counted(function)
    for x in torch.zeros(5, 4, 4, device=device):
        first, second = taped(None, x)
        assert first.tolist() == [1, 1, 1] and second.tolist() == [0, 0]
    assert launches[-1][::2] == (7, (x[1, 2].data_ptr(), 5)) and launches[-1][3] == second.data_ptr()


def test_scalars_of_one_repeat_are_not_those_of_another(device):
    taped, calls = counted(lambda _, x: [x.new_empty(1).copy_(x * factor) for factor in (2, 3)])
    kept = [taped(None, torch.full((1,), float(number), device=device)) for number in range(5)]
    assert len(calls) == 2 and [[x.item() for x in pair] for pair in kept] == [[2 * n, 3 * n] for n in range(5)]


def test_small_buffers_that_only_launches_use_share_one_allocation(device, monkeypatch):
    monkeypatch.setattr(recorder, "SCRATCH", 4096)
    lengths, launches = [3000, 700, 5000, 3, 40], []

    def function(_, x):
        buffers = [x.new_empty(length, dtype=torch.uint8) for length in lengths]
        if tape.thread_state.recorder:
            tape.thread_state.recorder.launch(lambda _, *starts: launches.append(starts), (), tuple(buffers))
        return buffers[-1][1:]

    taped, _ = counted(function)
    for _ in range(3):
        returned = taped(None, torch.zeros(1, device=device))
    (starts,) = launches
    spans = sorted((start, start + length) for start, length in zip(starts, lengths))
    assert all(end <= start for (_, end), (start, _) in itertools.pairwise(spans))
    assert starts[1] - starts[3] == 512 and starts[3] % 64 == 0
    assert returned.data_ptr() == starts[-1] + 1 and returned.untyped_storage().nbytes() == 40


def test_descriptors_follow_their_tensors(device):
    launches = []

    def function(_, x):
        if tape.thread_state.recorder:
            tape.thread_state.recorder.launch(lambda _, it: launches.append(it), (), (Descriptor(x[1:], [3]),))

    taped, _ = counted(function)
    for x in (inputs := torch.zeros(5, 4, device=device)):
        taped(None, x)
    assert [(it.base.data_ptr(), it.shape) for it in launches] == [(x[1:].data_ptr(), [3]) for x in inputs[2:]]


def test_tapes_hold_no_tensors_and_are_bounded(device, monkeypatch):
    monkeypatch.setattr(tape, "CAPACITY", 4)
    taped, _ = counted(lambda _, x: x + 1)
    for size in range(1, 10):
        references = [weakref.ref(taped(None, torch.ones(size, device=device))) for _ in range(3)]
        assert len(taped.tapes) <= 4 and all(reference() is None for reference in references)


def assert_repeats(layer, shape, chosen, call=lambda layer, x: layer(x)):
    twin, device = copy.deepcopy(layer), next(layer.parameters()).device
    for number in range(PATIENCE + 4):
        x = torch.randn(shape, device=device, dtype=torch.bfloat16) * (1 + number)
        torch.manual_seed(number)
        got = step(layer, x, chosen, lambda x: call(layer, x))
        with ottava.explain():  # plans every call
            torch.manual_seed(number)
            assert_identical(got, step(twin, x, chosen, lambda x: call(twin, x)))


def recorded():
    return [not isinstance(entry, int) for entry in run_forward.tapes.values()]


@pytest.mark.parametrize("hidden", [128, 72])
@pytest.mark.parametrize("name", RECIPES)
def test_layers(device, name, hidden):
    layer = te.LayerNormMLP(hidden, 128, activation="swiglu", params_dtype=torch.bfloat16, device=device)
    assert_repeats(layer, (3, 11, hidden), name)
    assert recorded() == [True]


@pytest.mark.parametrize("name", ["none", "delayed", "block"])
@pytest.mark.parametrize("delays", [False, True])
def test_megatrons_flags(device, name, delays):
    options = {"fuse_wgrad_accumulation": True, "delay_wgrad_compute": delays, "params_dtype": torch.bfloat16}
    layer = te.LayerNormMLP(128, 128, activation="swiglu", device=device, **options)
    twin, weights = copy.deepcopy(layer), ("fc1_weight", "fc2_weight")
    for module, weight in itertools.product((layer, twin), weights):
        getattr(module, weight).main_grad = torch.zeros_like(getattr(module, weight), dtype=torch.float32)

    def microbatch(module, x, first):
        results = step(module, x, name, lambda x: module(x, is_first_microbatch=first))
        module.backward_dw()
        return results | {weight: getattr(module, weight).main_grad for weight in weights}

    for number in range(2 * PATIENCE + 6):
        x = torch.randn(32, 128, device=device, dtype=torch.bfloat16)
        got = microbatch(layer, x, number % 2 == 0)
        with ottava.explain():
            assert_identical(got, microbatch(twin, x, number % 2 == 0))
    with mock.patch.object(gemm, "_dense", side_effect=AssertionError("a GEMM was planned")):
        microbatch(layer, x, True)
        microbatch(layer, x, False)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["none", "delayed", "current", "block", "mxfp8"])
def test_experts(device, name):
    """Group sizes stay on the device, so one tape serves them all."""
    layer = expert_mlp(4, 128, 128, device, torch.bfloat16)
    twin, x = copy.deepcopy(layer), torch.randn(400, 128, device=device, dtype=torch.bfloat16)
    for number in range(PATIENCE + 4):
        sizes, probs = torch.tensor([20 * number, 0, 130, 7], device=device), x[:, number].clone()
        got = expert_step(layer, x, sizes, probs, name)
        with ottava.explain():
            assert_identical(got, expert_step(twin, x, sizes, probs, name))
    assert recorded() == [True]


@pytest.mark.gpu
def test_experts_in_fp32_follow_torchs_precision(device, monkeypatch):
    layer, x = expert_mlp(2, 128, 128, device, torch.float32), torch.randn(400, 128, device=device)
    inputs = x, torch.tensor([270, 130], device=device), x[:, 0].clone(), "none"
    for _ in range(PATIENCE + 4):
        exact = copy.deepcopy(expert_step(layer, *inputs))
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    got = copy.deepcopy(expert_step(layer, *inputs))
    with ottava.explain() as report:
        assert_identical(got, expert_step(layer, *inputs))
    assert report.backends("grouped_gemm") == {"triton"}
    assert not any(torch.equal(got[name], exact[name]) for name in got if "bias" not in name)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["none", "block"])
def test_routed_experts(device, name):
    layer = te.MoE(128, 128, 4, 2, params_dtype=torch.bfloat16, device=device)
    assert_repeats(layer, (201, 128), name, lambda layer, x: layer(x)[0])
    assert recorded() == [True]


@pytest.mark.gpu
def test_a_large_layer_in_bf16(device):
    layer = te.LayerNormMLP(1024, 4096, params_dtype=torch.bfloat16, device=device)
    assert_repeats(layer, (2048, 1024), "none")
    with ottava.explain() as report:
        layer(torch.ones(2048, 1024, device=device, dtype=torch.bfloat16))
    assert recorded() == [True] and ("cublaslt-direct" in report.backends("gemm")) == calls_cublaslt(device)


def test_projections_with_rope(device):
    layer = te.LayerNormLinear(64, 96, parameters_split=("a", "b"), params_dtype=torch.bfloat16, device=device)
    angles = te.RotaryPositionEmbedding(16).to(device)(9)

    def call(layer, x):
        qkv = layer(x).unflatten(-1, (1, 96))
        return torch.cat(te.attention.rope.apply_fused_qkv_rotary_pos_emb(qkv, angles, angles, [32, 32, 32]), 2)

    assert_repeats(layer, (9, 2, 64), "current", call)


@pytest.mark.parametrize("trains_factors", [False, True])
def test_an_activation_on_its_own(device, trains_factors):
    def results(x, factors, grad):
        y = te.ops.ScaledSwiGLU()(x, factors)
        return y, *torch.autograd.grad(y, [x, factors][: 1 + trains_factors], grad)

    for taped in (tapes := (activation._activated, activation._gradients)):
        taped.tapes.clear()
    for _ in range(PATIENCE + 4):
        x, factors, grad = (torch.randn(shape, device=device) for shape in [(3, 11, 48), (3, 11), (3, 11, 24)])
        inputs = x.requires_grad_(), factors.requires_grad_(trains_factors), grad
        got = results(*inputs)
        with ottava.explain():
            assert_identical(got, results(*inputs))
    assert [callable(entry) for taped in tapes for entry in taped.tapes.values()] == [True, True]


def test_a_users_quantizer_is_called_every_time(device):
    class Halving(te.Quantizer):
        def quantize_impl(self, tensor):
            return tensor / 2

    chosen = recipe.CustomRecipe(lambda role: Halving(rowwise=True, columnwise=True))
    assert_repeats(te.Linear(16, 16, params_dtype=torch.bfloat16, device=device), (4, 16), chosen)
    assert recorded() == [False]
