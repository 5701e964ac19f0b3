"""Offloading gives the same bits, and frees what it moves."""

import copy
import weakref

import pytest
import torch
from support.common import assert_identical, step

import ottava.pytorch as te
from ottava.pytorch import cpu_offload


@pytest.fixture(autouse=True)
def _offload_everything(monkeypatch):
    monkeypatch.setattr(cpu_offload, "SMALLEST", 1)


@pytest.mark.parametrize("recipe", ["none", "delayed", "nvfp4"])
@pytest.mark.parametrize("recompute", [False, True])
def test_same_bits_with_two_microbatches_in_flight(device, recipe, recompute):
    model = torch.nn.ModuleList(te.TransformerLayer(32, 64, 2, device=device) for _ in range(3))
    x, results = torch.randn(9, 2, 32, device=device), []
    for layers, enabled in ((model, True), (copy.deepcopy(model), False)):
        context, synchronize = te.get_cpu_offload_context(enabled, 2, 3)

        def forward(x):
            for layer in layers:
                with context:
                    x = te.checkpoint(layer, x) if recompute else layer(x)
                x = synchronize(x)
            return x

        torch.manual_seed(1)
        results.append([step(layers, x, recipe, lambda x: forward(x) + forward(2 * x)) for _ in "ab"])
    assert_identical(*results)


def saving(x, storages, keep=False):
    """Saves a strided tensor that nothing else holds."""
    inner = x * 2
    storages.append(weakref.ref(inner.untyped_storage()))
    te.mark_not_offload(inner if keep else None)
    return inner.T[1:].sin().T


def test_the_first_layers_leave_the_device(device):
    context, synchronize = te.get_cpu_offload_context(True, 3, 5)
    x = y = want = torch.randn(4, 8, device=device, requires_grad=True)
    storages = []
    for index in range(5):
        with context:
            y = saving(y, storages, keep=index == 1)
        y, want = synchronize(y), saving(want, [])
    assert [storage() is None for storage in storages] == [True, False, True, False, False]
    assert_identical(*(torch.autograd.grad(out.sum(), x) for out in (y, want)))
    assert not any(context.layers) and not any(storage() for storage in storages)


def test_a_batch_does_not_drag_its_data_set_along(device):
    context, synchronize = te.get_cpu_offload_context(True, 1, 2)
    data, weight = torch.randn(100, 8, device=device), torch.randn(8, device=device, requires_grad=True)
    with context:
        y = data[:2] * weight
    synchronize(y)
    assert [memory.host for memory in context.layers[0].values()] == [None]


@pytest.mark.parametrize("smallest", [1, 2**16], ids=["offloaded", "kept"])
def test_a_write_to_a_saved_tensor_raises_as_without_offloading(device, smallest, monkeypatch):
    monkeypatch.setattr(cpu_offload, "SMALLEST", smallest)
    context, synchronize = te.get_cpu_offload_context(True, 1, 2)
    x = torch.randn(4, 8, device=device, requires_grad=True)
    with context:
        right, wrong = (x * 2).relu_(), x.sigmoid().mul_(3) + 1
    synchronize((right, wrong))
    assert_identical(torch.autograd.grad(right.sum(), x)[0], 2.0 * (x > 0))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        wrong.sum().backward()


def test_manual_mode(device):
    context, synchronize, controller = te.get_cpu_offload_context(True, model_layers=1, manual_synchronization=True)
    assert isinstance(controller, te.ManualOffloadSynchronizer)
    x, storages = torch.randn(4, 8, device=device, requires_grad=True), []
    with context:
        y = saving(x, storages)
    y = synchronize(y)
    controller.start_offload_layer(0)
    assert storages[0]() is not None
    controller.release_activation_forward_gpu_memory(0)
    assert storages[0]() is None
    controller.start_reload_layer(0)
    assert_identical(*(torch.autograd.grad(out.sum(), x) for out in (y, saving(x, []))))
    with pytest.raises(ValueError, match="layer_id=1 has not run"):
        controller.start_offload_layer(1)


def test_the_last_layer_cannot_leave():
    with pytest.raises(ValueError, match="num_layers=2 must be at least 0 and below model_layers=2"):
        te.get_cpu_offload_context(True, 2, 2)
