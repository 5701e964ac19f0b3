"""The split into heads with their norms and RoPE, on both backends, against the formulas in float64."""

import pytest
import torch
from support.common import assert_identical, kernel_error

import ottava
from ottava.common.functions import Heads, Norm
from ottava.pytorch.attention.heads import latent_heads, split_heads

PLAIN, FROM_ZERO = Norm(False, 1e-3, False), Norm(False, 0.0, True)
CASES = {  # the runs of heads, and the width of the tables
    "grouped": ((Heads(6, 16, 16), Heads(2, 16, 16), Heads(2, 16)), 16),
    "shared entries": ((Heads(3, 24, 24), Heads(1, 24)), 12),
    "normed": ((Heads(3, 20, 20, norm=PLAIN), Heads(1, 20, 20, True, FROM_ZERO), Heads(1, 20)), 20),
    "several tiles": ((Heads(5, 256, 256, norm=PLAIN),), 256),
    "latent": ((Heads(3, 20, 8, True), Heads(1, 36), Heads(1, 8, 8, True)), 4),
}


def exact(packed, all_heads, gammas, cos, sin):
    for x, heads, gamma in zip(packed.split([h.number * h.dim for h in all_heads], -1), all_heads, gammas):
        x = x.unflatten(-1, (heads.number, heads.dim))
        if heads.norm is not None:
            x = torch.nn.functional.rms_norm(x, (heads.dim,), gamma + heads.norm.zero_centered_gamma, heads.norm.eps)
        rest, turning = x.split([heads.dim - heads.rotated, heads.rotated], -1)
        if heads.rotated:
            a, b = (turning[..., ::2], turning[..., 1::2]) if heads.interleaved else turning.chunk(2, -1)
            c, s = (table[:, :, None].double().repeat(1, 1, 1, heads.rotated // cos.shape[-1]) for table in (cos, sin))
            turning = torch.cat((a, b), -1) * c + torch.cat((-b, a), -1) * s
        yield torch.cat((rest, turning), -1)


@pytest.mark.parametrize("backend", ["triton", "reference"])
@pytest.mark.parametrize(("dtype", "table_batch", "bound"), [(torch.float32, 2, 1e-6), (torch.bfloat16, 1, 4e-3)])
@pytest.mark.parametrize("case", CASES)
def test_against_float64(kernel_device, backend, dtype, table_batch, bound, case):
    (heads, width), place = CASES[case], {"device": kernel_device, "dtype": dtype}
    packed = torch.randn(5, 2, 3 + sum(h.number * h.dim for h in heads), **place)[..., 3:].transpose(0, 1)
    cos, sin = torch.randn(2, table_batch, 5, width, **place)
    gammas = tuple(h.norm and torch.randn(h.dim, **place) for h in heads)
    grads = [torch.randn(2, h.number, 5, h.dim, **place).transpose(1, 2) for h in heads]

    def results(function, dtype):
        x, *weights = (t if t is None else t.detach().to(dtype).requires_grad_() for t in (packed, *gammas))
        outs = list(function(x, heads, tuple(weights), cos, sin))
        leaves = [t for t in (x, *weights) if t is not None]
        return *outs, *torch.autograd.grad(outs, leaves, [grad.to(dtype) for grad in grads])

    with ottava.force(heads=backend, heads_grad=backend):
        got = results(split_heads, dtype)
    for ours, want in zip(got, results(exact, torch.float64), strict=True):
        assert ours.dtype == dtype and kernel_error(ours, want) < bound


@pytest.mark.parametrize("backend", ["triton", "reference"])
@pytest.mark.parametrize(("heads", "own", "shared", "value"), [(3, 128, 64, 128), (5, 20, 8, 12), (1, 1, 2, 3)])
def test_latent_heads_are_a_split_and_a_concatenation(kernel_device, backend, heads, own, shared, value):
    def noise(heads, dim):
        """Small integers, whose sums are exact in any order."""
        return (
            torch.randint(-9, 9, (7, heads, 2, dim + 1), device=kernel_device).bfloat16().permute(2, 0, 1, 3)[..., 1:]
        )

    leaves = expanded, rotated = noise(heads, own + value).requires_grad_(), noise(1, shared).requires_grad_()
    grads = noise(heads, own + shared), noise(heads, value)
    want = torch.cat((expanded[..., :own], rotated.expand(-1, -1, heads, -1)), 3), expanded[..., own:]
    with ottava.force(join_heads=backend):
        got = latent_heads(expanded, rotated, own)
        assert_identical(*[(*outs, *torch.autograd.grad(outs, leaves, grads)) for outs in (got, want)])
