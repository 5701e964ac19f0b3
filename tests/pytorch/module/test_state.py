"""Delayed-scaling state, state dicts, copies and the options that keep something between calls."""

import copy
import io

import pytest
import safetensors.torch
import torch
from support.common import RECIPES, assert_identical, error, output_grad, scaling_of, step, under
from support.ranks import on_ranks

import ottava
import ottava.pytorch as te
from ottava.common import recipe


def mlp(device):
    return te.LayerNormMLP(32, 64, device=device)


def train(model, name, steps, start=0):
    device, outputs = next(model.parameters()).device, []
    for number in range(start, start + steps):
        torch.manual_seed(number)
        outputs.append(step(model, (1 + number) * torch.randn(16, 32).to(device), name))
        torch.optim.SGD(model.parameters(), lr=0.01).step()
    return outputs


@pytest.mark.parametrize("name", RECIPES)
def test_a_fresh_model_resumes_exactly_from_safetensors(device, name):
    model, fresh = mlp(device), mlp(device)
    train(model, name, 3)
    fresh.load_state_dict(safetensors.torch.load(safetensors.torch.save(model.state_dict())))
    assert_identical(train(fresh, name, 2, start=3), train(model, name, 2, start=3))


def test_copies_and_pickles_carry_their_own_state(device):
    model, file = mlp(device), io.BytesIO()
    train(model, "delayed", 2)
    torch.save(model, file)
    twins = copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    want = train(model, "delayed", 2, start=2)
    for twin in twins:
        assert_identical(train(twin, "delayed", 2, start=2), want)


def test_state_dicts_match_torchs(device):
    ours, theirs = te.Linear(32, 8, bias=False, device=device), torch.nn.Linear(32, 8, bias=False, device=device)
    train(ours, "current", 1)
    theirs.load_state_dict(ours.state_dict())
    train(ours, "delayed", 1)
    ours.load_state_dict(theirs.state_dict())
    assert_identical(ours.weight, theirs.weight)
    shapes = {key: tuple(value.shape) for key, value in ours.state_dict().items()}
    scaling = {"scale_fwd": (3,), "amax_history_fwd": (4, 3), "scale_bwd": (2,), "amax_history_bwd": (4, 2)}
    assert shapes == {"weight": (8, 32), **scaling}


@pytest.mark.parametrize(("key", "value"), [("scale_bwd", None), ("scale_fwd", torch.ones(3))])
def test_damaged_scaling_state_is_refused_and_the_old_one_kept(device, key, value):
    model = ottava.prepare(mlp(device), RECIPES["delayed"]())
    damaged = {name: tensor + 1 for name, tensor in model.state_dict().items()} | {key: value}
    with pytest.raises(RuntimeError, match=key):
        model.load_state_dict({name: tensor for name, tensor in damaged.items() if tensor is not None})
    assert not scaling_of(model).forward.amax_history.any()


def test_scaling_state_follows_the_device_but_not_the_dtype(device):
    model = mlp("cpu")
    train(model, "delayed", 2)
    before = copy.deepcopy(scaling_of(model))
    model.to(device, torch.bfloat16)
    assert_identical(scaling_of(model), before.mapped(lambda t: t.to(device)))
    assert not list(model.buffers())


def test_prepare_binds_a_recipe_and_allocates_its_state(device):
    model = torch.nn.Sequential(mlp(device), torch.nn.Tanh())
    twin, x = copy.deepcopy(model), torch.randn(8, 32, device=device, requires_grad=True)
    assert ottava.prepare(model, RECIPES["delayed"]()) is model
    assert "0.scale_fwd" in model.state_dict()
    for _ in range(2):
        out = model(x)
        out.backward(output_grad(out))
        assert_identical(out, step(twin, x, "delayed")["out"])
    assert_identical(model.state_dict(), twin.state_dict())
    for name in ("none", "mxfp8"):  # an autocast outranks it
        assert_identical(step(model, x, name), step(twin, x, name))
    assert_identical(ottava.prepare(model, None)(x), twin(x))


@pytest.mark.parametrize("materialize", ["reset", "to_empty"])
def test_meta_init(device, materialize):
    with torch.device("meta"):
        layer = ottava.prepare(te.LayerNormMLP(32, 64, zero_centered_gamma=True), RECIPES["delayed"]())
    assert layer.fc1_weight.is_meta
    if materialize == "to_empty":
        layer.to_empty(device=device)
    layer.reset_parameters()
    assert layer.fc1_weight.device == device and 0.02 < layer.fc1_weight.std() < 0.026
    assert not layer.layer_norm_weight.any() and (scaling_of(layer).forward.scale == 1).all()
    assert train(layer, "delayed", 1)[0]["out"].isfinite().all()


def amax_of_input(layer):
    return layer.fp8_meta["scaling_fwd"].amax_history[:, 0].tolist()


def test_scales_update_once_when_the_outermost_autocast_ends(device):
    layer, x = te.Linear(8, 8, device=device), torch.ones(4, 8, device=device, requires_grad=True)
    with under("delayed"):
        with under("delayed"):
            first = layer(2 * x)
        second = layer(4 * x)
        assert amax_of_input(layer) == [4, 0, 0, 0]
    assert amax_of_input(layer) == [0, 0, 0, 4] and scaling_of(layer).forward.scale[0] == 448 / 4
    (first + 3 * second).sum().backward()
    assert scaling_of(layer).backward.amax_history[:, 0].tolist() == [0, 0, 0, 3]


def test_backward_scales_update_whichever_call_gets_a_backward(device):
    layer, x = te.Linear(8, 8, device=device), torch.ones(4, 8, device=device)
    with under("delayed"):
        teacher, student = layer(x).detach(), layer(x)
    (2 * (student - teacher)).sum().backward()
    assert scaling_of(layer).backward.scale[0] == 57344 / 2


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients_amaxes_accumulate_and_nothing_updates(device, mode):
    layer, x = te.Linear(8, 8, device=device), torch.ones(4, 8, device=device)
    with mode(), under("delayed"):
        layer(5 * x)
    assert amax_of_input(layer) == [5, 0, 0, 0] and scaling_of(layer).forward.scale[0] == 1
    step(layer, x, "delayed")
    assert amax_of_input(layer) == [0, 0, 0, 5]


def test_calibration_records_amaxes_in_high_precision(device):
    layer, x = te.Linear(8, 8, device=device), torch.randn(4, 8, device=device)
    with te.fp8_autocast(enabled=False, calibrating=True, fp8_recipe=RECIPES["delayed"]()):
        assert_identical(layer(x), torch.nn.functional.linear(x, layer.weight, layer.bias))
    assert scaling_of(layer).forward.amax_history[0].tolist() == [
        x.abs().max().item(),
        layer.weight.abs().max().item(),
        0,
    ]
    with under("delayed"):
        pass
    assert scaling_of(layer).forward.scale[0].item() == pytest.approx(448 / x.abs().max().item())


def test_another_history_length_keeps_the_newest_amaxes(device):
    layer, x = te.Linear(8, 8, device=device), torch.ones(4, 8, device=device)
    for value in (1, 2, 3):
        step(layer, value * x, "delayed")
    ottava.prepare(layer, recipe.DelayedScaling(amax_history_len=3))
    assert amax_of_input(layer) == [0, 2, 3]


def test_callbacks(device):
    layer, x = te.Linear(8, 8, device=device), torch.ones(4, 8, device=device)
    scale = lambda amax, old, fp8_max, chosen: old + fp8_max + chosen.margin * amax
    chosen = recipe.DelayedScaling(
        10, amax_history_len=2, amax_compute_algo=lambda h: h.mean(0), scaling_factor_compute_algo=scale
    )
    step(layer, 6 * x, chosen, grad=torch.ones_like(x))
    assert scaling_of(layer).forward.scale[0] == 1 + 448 + 30 and scaling_of(layer).backward.scale[0] == 1 + 57344 + 5


@pytest.mark.parametrize("name", ["delayed", "current", "block", "mxfp8"])
def test_later_microbatches_reuse_the_quantized_weight(device, name):
    layer, x = te.Linear(32, 32, device=device), torch.randn(8, 32, device=device)
    step(layer, x, name)
    want = step(copy.deepcopy(layer), x, name)
    microbatch = lambda first: step(layer, x, name, lambda x: layer(x, is_first_microbatch=first))
    assert_identical(microbatch(True), want)
    layer.weight.data.neg_()  # unseen, so that the reuse shows
    assert_identical(microbatch(False), want)
    assert error(microbatch(True)["out"], -want["out"]) < 0.01


@pytest.mark.parametrize("name", ["none", "current", "block", "mxfp8", "nvfp4"])
def test_fused_accumulation_overwrites_and_then_adds(device, name):
    place = {"device": device, "params_dtype": torch.bfloat16}
    layer, plain = te.Linear(48, 40, fuse_wgrad_accumulation=True, **place), te.Linear(48, 40, **place)
    x, layer.weight.main_grad = torch.randn(20, 48, device=device).bfloat16(), torch.full((40, 48), 7.0, device=device)
    torch.manual_seed(1)
    want = step(plain, x, name)["weight"]
    for total, first in enumerate((True, False, None), 1):
        torch.manual_seed(1)
        assert step(layer, x, name, lambda x: layer(x, is_first_microbatch=first))["weight"] is None
        assert error(layer.weight.main_grad, total * want.float()) < 2e-3


def test_fused_accumulation_can_return_a_dummy_gradient(device):
    layer = te.Linear(8, 8, fuse_wgrad_accumulation=True, device=device)
    tags = {"grad_added_to_main_grad": False, "zero_out_wgrad": True, "overwrite_main_grad": True}
    vars(layer.weight).update(tags, main_grad=torch.full_like(layer.weight, 7.0))
    x = torch.ones(2, 8, device=device)
    assert not step(layer, x, grad=x)["weight"].any()
    assert layer.weight.grad_added_to_main_grad and (layer.weight.main_grad == 2).all()


@pytest.mark.parametrize("name", ["none", "delayed"])
def test_delayed_wgrad_waits_for_backward_dw(device, name):
    layer, plain, calls = te.LayerNormMLP(32, 64, delay_wgrad_compute=True, device=device), mlp(device), []
    for module in (layer, plain):
        module.load_state_dict(layer.state_dict())
    layer.register_wgrad_accumulation_and_reduce_hooks(lambda: calls.append(layer.fc1_weight.grad is not None))
    batches = torch.randn(2, 8, 32, device=device)
    wanted = [step(plain, x, name) for x in batches]
    assert [step(layer, x, name)["fc1_weight"] for x in batches] == [None, None]
    for want in wanted:
        layer.zero_grad()
        layer.backward_dw()
        assert_identical([layer.fc1_weight.grad, layer.fc2_weight.grad], [want["fc1_weight"], want["fc2_weight"]])
    assert layer.need_backward_dw() and calls == [True, True]


def reduce_amaxes():
    rank = torch.distributed.get_rank()
    layer, x = te.Linear(8, 8, device="cpu"), torch.full((4, 8), 2.0 + 2 * rank)
    step(layer, x, "delayed", grad=x)
    assert scaling_of(layer).forward.scale[0] == 448 / 4 and scaling_of(layer).backward.scale[0] == 57344 / 4
    other = te.Linear(8, 8, device="cpu")
    step(other, x, "delayed", grad=x)
    step((layer, other)[rank], 25 * x * rank + 1 - rank, "delayed", grad=x)  # each rank runs another layer
    assert (scaling_of(layer).forward.scale[0], scaling_of(other).forward.scale[0]) == (
        448 / 4,
        torch.tensor(448 / 100),
    )
    quantizer = te.Float8CurrentScalingQuantizer(te.DType.kFloat8E4M3, "cpu", with_amax_reduction=True)
    assert quantizer(x)._scale_inv == torch.tensor(1 / 112)


def test_ranks_share_their_amaxes():
    on_ranks(2, reduce_amaxes)
