"""Recipes, comparisons and a training step that many tests share."""

import torch

import ottava.pytorch as te
from ottava.common import recipe

RECIPES = {
    "none": lambda: None,
    "delayed": lambda: recipe.DelayedScaling(amax_history_len=4),
    "current": recipe.Float8CurrentScaling,
    "rowwise": recipe.Float8RowwiseScaling,
    "block": recipe.Float8BlockScaling,
    "mxfp8": recipe.MXFP8BlockScaling,
    "nvfp4": recipe.NVFP4BlockScaling,
    "mxfp4": recipe.MXFP4BlockScaling,
}
QUANTIZED = [name for name in RECIPES if name != "none"]


def under(chosen):
    """The autocast for a recipe, its name, or None."""
    chosen = RECIPES[chosen]() if isinstance(chosen, str) else chosen
    return te.autocast(enabled=chosen is not None, recipe=chosen)


def error(got, want):
    """The relative error in norm. NaN fails every bound."""
    assert got.shape == want.shape
    got, want = got.detach().double().cpu(), want.detach().double().cpu()
    return ((got - want).norm() / want.norm().clamp_min(1e-300)).item()


def kernel_error(got, want):
    """`error`, or a quarter of the worst row's if that is more: a few wrong rows vanish in a norm.

    Each row is set against its own size, or against a typical row's if it is smaller.
    """
    whole = error(got, want)
    if want.ndim < 2 or not want.numel():
        return whole
    got, want = (x.detach().double().cpu().flatten(0, -2) for x in (got, want))
    sizes = want.norm(dim=1)
    typical = sizes.square().mean().sqrt().clamp_min(1e-300)
    return max(whole, ((got - want).norm(dim=1) / sizes.clamp_min(typical)).max().item() / 4)


def assert_identical(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


def output_grad(out):
    """Random, but the same for each call, and without touching the default generator."""
    return torch.randn(out.shape, generator=torch.Generator().manual_seed(1), device="cpu").to(out.device, out.dtype)


def step(module, x, chosen=None, call=None, grad=None):
    """One forward and backward pass: the output and every gradient, by name."""
    x = x.detach().requires_grad_()
    module.zero_grad()
    with under(chosen):
        out = (call or module)(x)
    out.backward(output_grad(out) if grad is None else grad)
    return {"out": out.detach(), "x": x.grad, **{name: p.grad for name, p in module.named_parameters()}}


def scaling_of(layer):
    """A layer's live delayed scales and amaxes."""
    return layer._ottava.delayed.scaling


def calls_cublaslt(device):
    """Whether the direct backend is to be expected."""
    return device.type == "cuda" and torch.cuda.get_device_capability() == (9, 0)
