"""Quantized parameters, updated from master weights."""

import copy
import itertools
import random

import pytest
import torch
import torch.distributed as dist
from support.common import QUANTIZED, RECIPES, assert_identical, error, under
from support.ranks import DEVICE, on_ranks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import ottava.pytorch as te
from ottava.pytorch.optimizers import FusedAdam, FusedSGD
from ottava.pytorch.optimizers.base import local
from ottava.pytorch.tensor import utils


def quantized_linear(recipe, device, *features):
    with te.quantized_model_init(recipe=RECIPES[recipe]()):
        return te.Linear(*features, bias=False, device=device)


@pytest.mark.parametrize("recipe", QUANTIZED)
def test_steps_too_small_for_the_codes_add_up(device, recipe):
    layer, x = quantized_linear(recipe, device, 64, 32), torch.randn(16, 64, device=device)
    exact = torch.nn.Parameter(layer.weight.detach().dequantize().double())
    optimizer, reference = FusedAdam(layer.parameters(), 1e-4, master_weights=True), torch.optim.Adam([exact], 1e-4)
    for _ in range(5):
        optimizer.zero_grad()
        with under(recipe):
            layer(x).square().sum().backward()
        exact.grad = layer.weight.grad.double()
        optimizer.step(), reference.step()
    master = optimizer.get_unscaled_state(layer.weight, "master_param")
    assert type(master) is torch.Tensor and error(master, exact) < 2e-7
    assert_identical(layer.weight.dequantize(), layer.weight.detach().clone().quantize_(master).dequantize())


@pytest.mark.parametrize("recipe", ["current", "block", "nvfp4"])
@pytest.mark.parametrize(
    ("kind", "options"),
    [(torch.optim.AdamW, {}), (torch.optim.AdamW, {"fused": True}), (torch.optim.SGD, {"momentum": 0.9})],
)
def test_small_steps_of_torchs_optimizers_add_up(device, recipe, kind, options):
    with te.quantized_model_init(recipe=RECIPES[recipe]()):
        layer = te.Linear(64, 32, bias=False, device=device, params_dtype=torch.bfloat16)
    weight, grad, seen = layer.weight, torch.randn(32, 64, device=device).bfloat16(), []
    exact = torch.nn.Parameter(weight.detach().float().double())
    optimizer, reference = kind([weight], 1e-4, **options), kind([exact], 1e-4, **options)
    optimizer.register_step_post_hook(lambda *_: seen.append(weight.detach().float()))

    def closure():
        weight.grad, exact.grad = grad, grad.double()
        return 3.0

    for _ in range(20):
        assert optimizer.step(closure) == 3.0
        reference.step()
    want = weight.detach().clone().quantize_(exact.detach().float()).float()
    assert error(seen[-1], want) < error(seen[0], want) / 10
    assert optimizer.param_groups[0]["params"][0] is weight and next(iter(optimizer.state)) is weight
    optimizer.load_state_dict(optimizer.state_dict())
    layer.load_state_dict({"weight": torch.ones(32, 64)})
    optimizer.step()
    assert (weight.float() - 1).abs().max() < 0.1


FORMS = [
    pytest.param(None, {}, id="plain"),
    pytest.param(None, {"store_param_remainders": True}, id="remainders"),
    pytest.param(None, {"master_weight_dtype": torch.float16}, id="scaled"),
    *(pytest.param(recipe, {}, id=recipe) for recipe in QUANTIZED),
]


def trained(device, recipe, options):
    """A BF16 layer and its optimizer after one step. The gradient stays for further steps."""
    with te.quantized_model_init(recipe is not None, recipe and RECIPES[recipe]()):
        layer = te.Linear(64, 32, bias=False, device=device, params_dtype=torch.bfloat16)
    optimizer = FusedAdam(layer.parameters(), 1e-4, master_weights=True, **options)
    layer.weight.grad = torch.linspace(-1, 1, 2048, device=device).view(32, 64).bfloat16()
    optimizer.step()
    return layer, optimizer


@pytest.mark.parametrize(("recipe", "options"), FORMS)
def test_weights_loaded_after_a_step_survive_the_next(device, recipe, options):
    layer, optimizer = trained(device, recipe, options)
    optimizer.param_groups[0]["lr"] = 0.0
    for values in torch.randn(32, 64), torch.zeros(32, 64):
        layer.load_state_dict({"weight": values})
        loaded = layer.weight.detach().float()
        optimizer.step()
        assert error(layer.weight.float(), loaded) < 1e-6


@pytest.mark.parametrize(("recipe", "options"), FORMS)
@pytest.mark.parametrize("order", [(0, 1), (1, 0)], ids=["model first", "optimizer first"])
def test_loaded_masters_keep_their_low_bits(device, recipe, options, order):
    old, new = trained(device, recipe, options), trained(device, recipe, options)
    for index in order:
        new[index].load_state_dict(copy.deepcopy(old[index].state_dict()))
    saved = copy.deepcopy(old[1].state_dict()["state"][0]["master_param"])
    new[1].param_groups[0]["lr"] = 0.0
    new[1].step()
    assert_identical(new[1].state_dict()["state"][0]["master_param"], saved)


@pytest.mark.parametrize(("recipe", "options"), FORMS[:5])
def test_a_master_that_is_set_takes_effect(device, recipe, options):
    (layer, optimizer), master = trained(device, recipe, options), torch.randn(32, 64, device=device)
    optimizer.set_scaled_state(layer.weight, "master_param", master)
    optimizer.step()
    assert error(layer.weight.float(), master) < (2**-8 if recipe is None else 2**-4)


def test_updates_that_would_be_lost_are_refused(device):
    weight = quantized_linear("current", device, 16, 16).weight
    weight.grad = torch.ones(16, 16, device=device)
    for optimizer in FusedAdam([weight]), FusedSGD([weight], 0.1):
        with pytest.raises(ValueError, match="master_weights=True"):
            optimizer.step()
    shard = weight.detach().view(-1)[8:40]
    for refused in lambda: FusedSGD([shard], 0.1), lambda: FusedAdam([weight]).initialize_state(shard):
        with pytest.raises(ValueError, match=r"shape \(32,\) is a slice of a quantized weight"):
            refused()


def cut_anywhere():
    """Each rank writes its shard, and an all-reduce of the bytes stands for the all-gather."""
    rank, rng = dist.get_rank(), random.Random(0)
    for recipe, manual, _ in itertools.product(["delayed", "block"], [False, True], range(4)):
        shape = rng.randint(1, 300), rng.randint(1, 300)
        weight, master = quantized_linear(recipe, DEVICE, *shape[::-1]).weight, torch.randn(shape, device=DEVICE) ** 3
        want = copy.deepcopy(weight).quantize_(master).dequantize()
        start, end = [0, rng.choice([0, *[rng.randint(0, master.numel())] * 3]), master.numel()][rank : rank + 2]
        shard, offset = (master.flatten()[start:end], start) if end > start else (None, None)
        codes = weight.copies.rowwise.data.view(torch.uint8).zero_()
        utils.quantize_master_weights([weight], [shard], [offset], None, manual_post_all_gather_processing=manual)
        dist.all_reduce(codes)
        utils.post_all_gather_processing(weight)
        assert_identical(weight.dequantize(), want)
        assert (weight.copies.columnwise is not None) == manual
        weight.update_usage(rowwise_usage=not manual)
        assert_identical(weight.dequantize(), want)


def test_shards_cut_anywhere_give_the_codes_of_the_whole():
    on_ranks(2, cut_anywhere)


def sharded_steps(quantized):
    with te.quantized_model_init(quantized):
        layer = te.Linear(32, 33, device=DEVICE)
    fully_shard(layer, mesh=init_device_mesh(DEVICE.type, (2,)))
    exact = [torch.nn.Parameter(local(param).detach().double()) for param in layer.parameters()]
    options = {"master_weights": True, "exp_avg_sq_dtype": torch.float16}
    optimizer, reference = FusedAdam(layer.parameters(), **options), torch.optim.Adam(exact)
    for _ in range(3):
        optimizer.zero_grad()
        with under("current"):
            layer(torch.randn(8, 32, device=DEVICE)).square().sum().backward()
        for param, twin in zip(layer.parameters(), exact):
            twin.grad = param.grad.to_local().double()
        optimizer.step(), reference.step()
        state, optimizer = optimizer.state_dict(), FusedAdam(layer.parameters(), **options)
        optimizer.load_state_dict(state)
    for param, twin in zip(layer.parameters(), exact):
        assert (local(param) - twin).abs().max() < 3e-3 * 2**-11  # three steps, each off by FP16's rounding


@pytest.mark.parametrize("quantized", [False, True])
def test_adam_under_fsdp(quantized):
    on_ranks(2, sharded_steps, quantized)


def test_codes_move_into_the_callers_buffer(device):
    weight = quantized_linear("current", device, 32, 8).weight
    before, buffer = weight.dequantize(), torch.empty(256, dtype=torch.uint8, device=device)
    utils.replace_raw_data(weight, buffer)
    buffer ^= 0x80
    assert_identical(weight.dequantize(), -before)
    with pytest.raises(ValueError, match="pass 256 contiguous bytes"):
        utils.replace_raw_data(weight, buffer[1:])
    with pytest.raises(NotImplementedError, match="e4m3/1x32 weight cannot be rebuilt"):
        utils.replace_raw_data(quantized_linear("mxfp8", device, 32, 8).weight, buffer)
