"""The norm kernels against float64 autograd."""

import pytest
import torch
import torch.nn.functional as F
from support.common import assert_identical, kernel_error

import ottava
from ottava.common.functions import Norm
from ottava.pytorch.functional.norm import NormRequest, norm_grads, normalize
from ottava.pytorch.module.norm import apply_norm


@pytest.mark.parametrize("backend", ["triton", "reference"])
@pytest.mark.parametrize("shape", [(0, 8), (1, 2), (300, 96), (37, 1000), (9, 5000)])
@pytest.mark.parametrize("norm", [Norm(True, 1e-5, True), Norm(False, 1e-3, False)], ids=["layer", "rms"])
def test_forward_and_backward(kernel_device, norm, shape, backend):
    rows, width = shape
    x, grad = (torch.randn(width, rows, device=kernel_device).T + 3 for _ in range(2))
    gamma, beta = torch.randn(2, width, device=kernel_device)
    with ottava.force(norm=backend, norm_grad=backend):
        normalized, out, amax = normalize(
            x, gamma, beta if norm.centered else None, norm, NormRequest(out=True, amax=True)
        )
        grads = norm_grads(normalized, grad, None)

    x, gamma, beta = (t.double().requires_grad_() for t in (x, gamma, beta))
    want = (
        F.layer_norm(x, (width,), 1 + gamma, beta, norm.eps)
        if norm.centered
        else F.rms_norm(x, (width,), gamma, norm.eps)
    )
    want.backward(grad.double())
    assert amax.item() == (out.abs().max().item() if rows else 0)
    assert kernel_error(out, want) < 1e-5
    assert kernel_error(grads.gamma, gamma.grad) < 1e-5
    torch.testing.assert_close(grads.x.double(), x.grad, rtol=1e-4, atol=1e-4)
    assert kernel_error(grads.beta, beta.grad) < 1e-5 if norm.centered else grads.beta is None


@pytest.mark.parametrize("backend", ["triton", "reference"])
@pytest.mark.parametrize("centered", [True, False])
def test_another_gradient_is_added_as_autograd_would(kernel_device, centered, backend):
    x, grad, addend = (torch.randn(1000, 37, device=kernel_device).bfloat16().T for _ in range(3))
    gamma, beta = torch.randn(2, 1000, device=kernel_device).bfloat16()
    with ottava.force(norm_grad=backend):
        normalized = normalize(x, gamma, beta if centered else None, Norm(centered, 1e-5, False), NormRequest())[0]
        got, alone = norm_grads(normalized, grad, addend), norm_grads(normalized, grad, None)
    assert_identical(got, alone._replace(x=alone.x + addend))


@pytest.mark.parametrize("backend", ["triton", "reference"])
def test_a_residual_is_added_as_a_separate_sum_would_be(kernel_device, backend):
    x, residual, grad = (torch.randn(1000, 3, 13, device=kernel_device).bfloat16().permute(1, 2, 0) for _ in range(3))
    gamma, norm = torch.randn(1000, device=kernel_device).bfloat16(), Norm(False, 1e-5, True)
    leaves = [tensor.requires_grad_() for tensor in (x, gamma, residual)]
    with ottava.force(norm=backend, norm_grad=backend):
        fused, apart = apply_norm(x, gamma, None, norm, residual), residual + apply_norm(x, gamma, None, norm)
        assert_identical(*[(out, *torch.autograd.grad(out, leaves, grad)) for out in (fused, apart)])


def test_rows_too_wide_for_the_kernel_say_so(kernel_device):
    x = torch.randn(2, 70_000, device=kernel_device)
    with ottava.explain() as report:
        out = normalize(x, torch.ones_like(x[0]), None, Norm(False, 0.0, False), NormRequest(out=True)).out
    (decision,) = report
    assert decision.backend == "reference" and "at most 65536" in decision.declined["triton"]
    assert kernel_error(out, F.rms_norm(x.double(), x.shape[1:], eps=0.0)) < 1e-6
