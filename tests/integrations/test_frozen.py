"""`convert(frozen_fp8=True)` on a plain model."""

import copy
from unittest import mock

import pytest
import torch
from support.common import assert_identical, error
from support.ranks import on_ranks
from torch import nn

import ottava
from ottava.pytorch.linear import forward
from ottava.pytorch.runtime import tape
from ottava.pytorch.tensor.frozen import FrozenWeight
from ottava.pytorch.tensor.quantized import storage_of


def model_on(device):
    model = nn.Sequential(nn.Linear(256, 144), nn.Linear(144, 256)).to(device, torch.bfloat16)
    model[0].requires_grad_(False)
    return model


def results(model, x):
    y = model(x := x.clone().requires_grad_())
    return y, *torch.autograd.grad(y, (x, model[1].weight), x)


@pytest.mark.parametrize("recipe", ["block", "current"])
def test_stored_codes_give_the_bits_of_a_cast_in_every_step(kernel_device, recipe):
    casting, x = model_on(kernel_device), torch.randn(16, 256, device=kernel_device, dtype=torch.bfloat16)
    storing = copy.deepcopy(casting)
    ottava.convert(casting, recipe)
    assert ottava.convert(storing, recipe, frozen_fp8=True).frozen == {"0": "stored in FP8"}
    with ottava.force() if kernel_device.type == "cuda" else ottava.force(gemm="triton"):  # a CPU has no cuBLASLt
        want = results(casting, x)
        with ottava.explain() as report, mock.patch.object(forward, "_parts_of", wraps=forward._parts_of) as casts:
            assert_identical(results(storing, x), want)
    assert [call.args[0][0].shape for call in casts.call_args_list] == [storing[1].weight.shape]
    assert report.backends("transpose") == {"triton"} and not report.backends("dequantize")
    assert sum(tensor.nbytes for tensor in storage_of(storing[0].weight)) < 0.51 * casting[0].weight.nbytes


def test_the_model_compiles_loads_and_is_decoded_by_another_conversion(device):
    model, other, x = model_on(device), model_on(device), torch.randn(16, 256, device=device, dtype=torch.bfloat16)
    for each in model, other:
        ottava.convert(each, frozen_fp8=True)
    want = results(model, x)
    assert_identical(torch.compile(model, backend="eager")(x), want[0])
    other.load_state_dict(model.state_dict())
    assert_identical(results(other, x), want)
    ottava.convert(model, "block")
    assert type(model[0].weight) is nn.Parameter and not model[0].weight.requires_grad
    assert_identical(results(model, x), want)


@pytest.mark.parametrize("recipe", ["block", "current", "delayed"])
def test_one_tape_serves_the_layers_of_a_shape(device, monkeypatch, recipe):
    if device.type == "cpu":
        monkeypatch.setattr(tape, "_is_on_gpu", lambda tensor: True)
        monkeypatch.setattr(tape, "_current_device", lambda: -1)
        monkeypatch.setattr(tape, "_current_stream", lambda: 0)
    models, x = [model_on(device), model_on(device)], torch.randn(16, 256, device=device, dtype=torch.bfloat16)
    for model in models:
        ottava.convert(model, recipe, frozen_fp8=True)
    for model in models * (tape.PATIENCE // 2 + 2):
        results(model, x)
    for model in models:
        with ottava.explain():  # which bypasses tapes
            want = results(model, x)
        with mock.patch.object(FrozenWeight, "as_weight", side_effect=AssertionError):
            assert_identical(results(model, x), want)


def test_a_tied_weight_is_reported_and_stays_tied():
    model = nn.Sequential(nn.Linear(128, 128), nn.Linear(128, 128)).requires_grad_(False)
    model[1].weight = model[0].weight
    assert set(ottava.convert(model, frozen_fp8=True).frozen.values()) == {"not stored in FP8: its weight is tied"}
    assert model[1].weight is model[0].weight


@pytest.mark.parametrize(
    ("recipe", "message"),
    [("bf16", "recipe='bf16'"), ("mxfp8", "recipe=MXFP8BlockScaling"), ("block", "every weight trains")],
)
def test_bad_input_leaves_the_model(recipe, message):
    layer = nn.Linear(128, 128)
    with pytest.raises(ValueError, match=message):
        ottava.convert(layer, recipe, frozen_fp8=True)
    assert type(layer) is nn.Linear


def grads_under_fsdp2(recipe):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(128, 256), nn.Linear(256, 128)).requires_grad_(False), torch.randn(16, 128)
    ottava.convert(model, recipe, frozen_fp8=True)
    want = torch.autograd.grad(model(x.requires_grad_()), x, x)[0]
    for module in *model, model:
        fully_shard(module, mesh=init_device_mesh("cpu", (2,)))
    model(x).backward(x)
    return float(error(x.grad, want))


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["block", "current"])
def test_fsdp2_shards_a_stored_weight(recipe):
    assert max(on_ranks(2, grads_under_fsdp2, recipe)) < 1e-6
