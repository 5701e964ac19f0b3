"""Writes to quantized weights, against the same writes to an ordinary tensor that is then quantized once."""

import copy
import functools
import io
import math

import pytest
import torch
from support.common import RECIPES, error
from torch import nn

import ottava.pytorch as te
from ottava.pytorch.tensor import drafts

pytestmark = pytest.mark.parametrize("name", ["current", "block", "mxfp8", "nvfp4"])
VIEWS = [
    lambda w: w[:32],
    lambda w: w[3, 1::2],
    lambda w: w.data.narrow(1, 8, 32),
    lambda w: w.chunk(2)[1].T[5:],
    lambda w: w.detach().view(-1),
    lambda w: w.T,
    lambda w: w.diagonal(),
]


def stored(name):
    with te.quantized_model_init(recipe=RECIPES[name]()):
        return te.Linear(64, 64, bias=False)


def rounded(name, values):
    return stored(name).weight.quantize_(values).float()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_through_a_view_lands_and_shows_in_the_version(device, name, mode):
    for view in VIEWS:
        weight = stored(name).weight
        with mode():
            want, version, earlier = weight.float(), weight._version, weight[1:]
            view(weight).copy_(view(want).normal_(0, 0.05))
            assert weight._version > version
            assert torch.equal(weight.float(), rounded(name, want)) and torch.equal(earlier, weight.float()[1:])


@torch.no_grad()
def test_every_other_write_shows_in_the_version(device, name):
    weight, x = stored(name).weight, torch.randn(64, 64, device=device)
    for write in (
        lambda: weight.data.copy_(x),
        lambda: weight.data.copy_(stored(name).weight),
        lambda: weight.data.quantize_(x),
        lambda: weight.__setitem__(x > 0, 0.0),
        lambda: torch._foreach_add_([weight[:8], weight[8:]], [x[:8], x[8:]]),
        lambda: torch.mul(x, 2, out=weight),
    ):
        before, version = weight.float(), weight._version
        write()
        assert weight._version > version and not torch.equal(weight.float(), before)


@torch.no_grad()
def test_weights_that_are_filled_in_turns_are_rounded_once(device, name):
    weights, want = [stored(name).weight for _ in range(2)], torch.randn(2, 64, 64, device=device) * 1e-8
    for start in range(0, 64, 8):
        for weight, values in zip(weights, want):
            weight[start : start + 8] = values[start : start + 8]
    for weight, values in zip(weights, want):
        assert torch.equal(weight.float(), rounded(name, values))


@torch.no_grad()
def test_initializers_draw_what_they_would_for_an_ordinary_tensor(device, name):
    for init in (
        lambda w: w.uniform_(-1, 1).erfinv_().mul_(0.02 * math.sqrt(2)).clamp_(-2, 2),
        functools.partial(nn.init.trunc_normal_, std=0.02),
        functools.partial(nn.init.sparse_, sparsity=0.1),
        nn.init.kaiming_uniform_,
        nn.init.xavier_normal_,
        nn.init.orthogonal_,
        nn.init.eye_,
    ):
        weight, want = stored(name).weight, torch.empty(64, 64, device=device)
        for tensor in (weight, want):
            torch.manual_seed(1)
            init(tensor)
        assert error(weight.float(), rounded(name, want)) < 1e-6, init


@torch.no_grad()
def test_unrounded_values_do_not_outlive_their_use(device, name):
    first, second = stored(name), stored(name)
    for layer in (first, second):
        nn.init.normal_(layer.weight)
    assert drafts.take(first.weight.copies) is None
    with te.autocast(recipe=RECIPES[name]()):
        second(torch.ones(32, 64, device=device))
    assert drafts.take(second.weight.copies) is None
    nn.init.normal_(first.weight).copies.rowwise.data.data.view(torch.uint8).zero_()  # as a replayed graph would
    assert not first.weight.mul_(2).float().any()


def test_a_view_is_read_like_an_ordinary_tensor(device, name):
    weight, file = stored(name).weight, io.BytesIO()
    want = weight.detach().float()[:4]
    weight[:4].square().sum().backward()
    assert torch.equal(weight.grad[:4], 2 * want) and not weight.grad[4:].any()
    torch.save(view := weight.detach()[:4], file)
    for got in (torch.load(io.BytesIO(file.getvalue())), copy.deepcopy(view), view.clone()):
        assert type(got) is torch.Tensor and torch.equal(got, want)
    assert view.tolist() == view.cpu().numpy().tolist() == want.tolist()
    layer = te.Linear(64, 8)
    assert torch.equal(layer(view), layer(want))
    with pytest.raises(ValueError, match="would reshape"):
        view.t_()


def test_inference_mode_shares_the_storage(device, name):
    layer = stored(name)
    with torch.inference_mode():
        aliases = layer.weight.detach(), layer.state_dict()["weight"], layer.weight.view(2, 32, 64)
        inner = stored(name).weight
        inner[:8].zero_()
    assert all(alias.copies is layer.weight.copies for alias in aliases)
    assert not inner.detach()[:8].any() and inner.detach()[8:].any()
