"""The amax of an activation's gradient is exact, however few of its tiles are computed."""

import pytest
import torch
from support.common import assert_identical

import ottava
from ottava.common.formats import E4M3, E5M2, TENSOR, Scheme
from ottava.common.functions import ACTIVATIONS
from ottava.kernels.operands import Activated, ActivationGrad
from ottava.pytorch.functional.activation_amax import measure_activation, measure_gradient
from ottava.pytorch.functional.cast import measure

EXACT, ROUNDED = Scheme(E5M2, TENSOR, "fp32", amax_before_rounding=True), Scheme(E4M3, TENSOR, "fp32")
SWIGLU = ACTIVATIONS["swiglu"]
FUNCTIONS = {name: ACTIVATIONS[name] for name in ("swiglu", "gelu", "glu", "clamped_swiglu", "srelu")}
FUNCTIONS |= {"interleaved": SWIGLU._replace(interleave=4)}


def operands(rows, columns, activation, device):
    x = 3 * torch.randn(rows, columns * (1 + activation.gated), device=device)
    return x.bfloat16(), torch.randn(rows, columns, device=device).bfloat16()


def amaxes(x, grad, activation, scheme, backend="triton"):
    with ottava.force(activation_amax=backend, activation_grad_amax=backend):
        forward, slopes = measure_activation(Activated(x, activation), scheme)
        return forward, measure_gradient(ActivationGrad(x, grad, activation), scheme, slopes), slopes


def check(x, grad, activation, scheme):
    """Against the kernel that computes every tile, and against the reference."""
    got = amaxes(x, grad, activation, scheme)
    sources = Activated(x, activation), ActivationGrad(x, grad, activation)
    assert_identical(got[:2], tuple(measure(source, scheme, None).rowwise for source in sources))
    want = amaxes(x, grad, activation, scheme, "reference")
    torch.testing.assert_close(got[:2], want[:2], rtol=1e-5, atol=0)
    torch.testing.assert_close(got[2], want[2], rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("shape", [(0, 8), (70, 300), pytest.param((9001, 2900), marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_kind_of_activation(kernel_device, name, shape):
    check(*operands(*shape, FUNCTIONS[name], kernel_device), FUNCTIONS[name], ROUNDED if name == "glu" else EXACT)


@pytest.mark.parametrize("value", [300.0, torch.inf, torch.nan])
@pytest.mark.parametrize("where", ["gate", "up", "grad"])
def test_one_outlier_in_the_last_tile_to_run(kernel_device, where, value):
    x, grad = operands(70, 300, SWIGLU, kernel_device)
    x[:32] /= 8
    x[1, 2], x[1, 302], grad[1, 2] = 1, 1, 1
    {"gate": x, "up": x[:, 300:], "grad": grad}[where][1, 2] = value
    got = amaxes(x, grad, SWIGLU, EXACT)[1]
    assert_identical(got, measure(ActivationGrad(x, grad, SWIGLU), EXACT, None).rowwise)
    assert (got > 200) == (value > 0)


def test_tiles_that_cannot_hold_the_amax_are_not_read(kernel_device):
    """Tiles start from the last, and only so many at once. The first is changed after its slopes were noted."""
    rows = 2**18 if kernel_device.type == "cuda" else 96
    x, grad = operands(rows, 256, SWIGLU, kernel_device)
    grad[:32] /= 64
    _, want, slopes = amaxes(x, grad, SWIGLU, EXACT)
    x[:32] = 1e6
    assert_identical(measure_gradient(ActivationGrad(x, grad, SWIGLU), EXACT, slopes), want)
