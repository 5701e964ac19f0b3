"""The numerics monitor."""

import copy

import pytest
import torch
from support.common import RECIPES, assert_identical, error, step, under
from torch.utils.checkpoint import checkpoint

import ottava
import ottava.pytorch as te
from ottava.common.recipe import CustomRecipe


def test_figures_of_known_values(device):
    """The first delayed step has a scale of 1: E4M3 ends at 448, and flushes 2^-10 and below."""
    layer = te.Linear(8, 8, device=device)
    x = torch.tensor([[1000.0, -500.0, 448.0, 1.0, 2.0**-11, 0.0, 0.0, 17.5]], device=device)
    with ottava.Monitor(layer) as monitor:
        step(layer, x, "delayed")
    rounded = torch.tensor([[448.0, -448.0, 448.0, 1.0, 0.0, 0.0, 0.0, 18.0]])
    assert monitor.read()["", "input"] == ("e4m3/tensor", 1000.0, 1 / 6, 2 / 8, pytest.approx(error(rounded, x)))
    assert monitor.scalars()["saturation/input"] == 0.25
    assert str(monitor).splitlines()[1].split()[:5] == ["input", "e4m3/tensor", "1e+03", "16.67%", "25.00%"]
    with monitor:
        step(layer, x, "delayed")
    assert monitor.read()["", "input"].saturation == 2 / 16
    monitor.reset()
    step(layer, x, "delayed")
    assert monitor.read() == {}


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("kind", ["dense", "experts"])
def test_it_sees_inside_fused_layers_and_changes_nothing(device, recipe, kind):
    layer = te.LayerNormMLP(32, 64, device=device) if kind == "dense" else te.MoE(32, 64, 3, 2, device=device)
    twin, x = copy.deepcopy(layer), torch.randn(24, 32, device=device)
    monitor, results = ottava.Monitor(layer), []
    for module in layer, twin:
        torch.manual_seed(1)
        with monitor:
            results.append([step(module, x, recipe, None if kind == "dense" else lambda x: module(x)[0]) for _ in "ab"])
    assert_identical(*results)
    assert_identical(layer.state_dict(), twin.state_dict())
    names = ("fc1", "fc2") if kind == "dense" else ("experts.0", "experts.2")
    assert list(monitor.read()) == [(name, role) for name in names for role in ("input", "weight", "grad_output")]
    low, high = (0, 0) if recipe == "none" else (0.05, 0.3) if "fp4" in recipe else (0.01, 0.2)
    assert all(low <= statistics.error <= high and statistics.amax > 0 for statistics in monitor.read().values())


def test_rows_of_no_expert_count_for_nothing(device):
    layer, x = te.GroupedLinear(2, 16, 16, device=device), torch.ones(8, 16, device=device)
    x[5:], x[0] = torch.nan, 1000.0
    with ottava.Monitor(layer) as monitor, under("delayed"):
        layer(x, [2, 3])
    assert monitor.read()["", "input"][1:4] == (1000.0, 0.0, 1 / 5)


def test_a_custom_quantizer_is_measured(device):
    class Halves(te.Quantizer):
        def quantize_impl(self, tensor):
            return (2 * tensor).round() / 2

    layer, x = te.Linear(16, 16, device=device), torch.randn(4, 16, device=device)
    with ottava.Monitor(layer) as monitor:
        step(layer, x, CustomRecipe(lambda role: Halves(rowwise=True, columnwise=True)))
    assert monitor.read()["", "input"].error == pytest.approx(error((2 * x).round() / 2, x))


@pytest.mark.parametrize("how", ["reentrant", "non-reentrant", "compiled"])
def test_backward_is_watched_wherever_it_runs(device, how):
    model = torch.nn.Sequential(te.Linear(16, 16, device=device), te.Linear(16, 16, device=device))
    x = torch.randn(4, 16, device=device, requires_grad=True)
    run = lambda x: checkpoint(model, x, use_reentrant=how == "reentrant")
    run = torch.compile(model, backend="aot_eager") if how == "compiled" else run
    run(x)
    with ottava.Monitor(model, "1") as monitor:
        y = run(x)
    y.backward(torch.full_like(y, 3.0))
    assert {name for name, _ in monitor.read()} == {"1"} and monitor.read()["1", "grad_output"].amax == 3.0


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["delayed", "nvfp4"])
def test_watching_never_waits_for_the_device(device, recipe):
    layer, x = te.MoE(128, 128, 4, 2, device=device), torch.randn(64, 128, device=device)
    with ottava.Monitor(layer) as monitor:
        for mode in ("default", "error"):
            torch.cuda.set_sync_debug_mode(mode)
            try:
                step(layer, x, recipe, lambda x: layer(x)[0], x)
            finally:
                torch.cuda.set_sync_debug_mode("default")
    assert len(monitor.read()) == 6
