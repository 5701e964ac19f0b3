"""Dropout's draws, and the arithmetic on scores that Hopper's kernels share with the portable ones."""

import math

import pytest
import torch
from support.common import error

from ottava.common.attention import AttentionPlan, Band
from ottava.kernels.attention.records import Call, Terms
from ottava.pytorch.attention import reference

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402

from ottava.kernels.attention import dropout, scores  # noqa: E402
from ottava.kernels.runtime.launch import Launch  # noqa: E402

SIZE = 32


def call_of(rate, seed, softcap=0.0, slopes=None, device="cpu"):
    heads = torch.empty(3, 1, 4, 16, device=device)
    terms = Terms(slopes=slopes, seed=torch.tensor(seed, dtype=torch.int32, device=device) if rate else None)
    return Call(heads, heads, heads, AttentionPlan("bshd", Band(), 0.25, softcap, rate), None, terms)


def factors(call, queries, keys):
    """`[sequences, heads, queries, keys]`: what the reference multiplies each probability by."""
    return reference._dropout(call, reference.Tile(slice(0, 3), None, queries, keys))


@pytest.mark.parametrize("rate", [0.1, 0.5])
@pytest.mark.parametrize("seed", [(7, 2**31 - 2), (1234567, 1234568)])
def test_draws_are_as_good_as_independent(seed, rate):
    """Each statistic is a unit normal for independent draws, and the bounds allow for the number of them."""
    kept = factors(call_of(rate, seed), range(256), range(256)).flatten(0, 1) > 0
    z = (kept.float() - (1 - rate)) / math.sqrt(rate * (1 - rate))

    def correlations(rows):
        return (rows @ rows.mT).triu(1) / rows.shape[-1] ** 0.5

    assert z.sum().abs() / z.numel() ** 0.5 < 4
    assert correlations(z.flatten(1)).abs().max() < 4.5  # of heads and sequences
    assert (torch.fft.fft2(z).abs() / 256).max() < 4.5  # stripes and lattices
    for rows in (z, z.mT):
        pairs = correlations(rows)
        assert pairs.abs().max() < 7.5 and (pairs.square().sum() / (12 * 256 * 255 / 2)).item() == pytest.approx(
            1, 0.02
        )
        assert (rows.sum(2) / 16).std().item() == pytest.approx(1, 0.06)
    squares = z[:, 1:, 1:] * z[:, :-1, 1:] * z[:, 1:, :-1] * z[:, :-1, :-1]  # their draws have equal cross products
    assert squares.sum().abs() / squares.numel() ** 0.5 < 4


@triton.jit
def reciprocal(x):
    return 1 / x


@triton.jit
def gradient_kernel(tiles, statistics, by_head, query, key, SPEC: tl.constexpr, SIZE: tl.constexpr):
    """One step of Hopper's backward in sequence 2 and head 3, with keys in rows: P, and dS by both of its routes."""
    rows, columns = tl.arange(0, SIZE)[:, None], tl.arange(0, SIZE)[None, :]
    cells, i, j = tiles + rows * SIZE + columns, query + columns, key + rows
    own = scores.head_terms(by_head, query * 0 + 2, query * 0 + 3, SPEC)
    lse = dropout.rescaled_lse(tl.load(statistics + columns) * scores.LOG2E, SPEC)
    delta, dp = dropout.rescaled_delta(tl.load(statistics + SIZE + columns), SPEC), tl.load(cells + SIZE * SIZE)
    z = tl.where(rows <= columns, scores.capped(tl.load(cells), SPEC, reciprocal), -scores.INF)
    p, slope = tl.exp2(scores.with_alibi(z, own, i + key - query, j, SPEC) - lse), scores.cap_slope(z, SPEC)
    kept = dropout.dropped(p, own.seeds, i, j, SPEC)
    signed = dropout.as_signed(p, kept, SPEC) * slope
    tl.store(cells + 2 * SIZE * SIZE, kept)
    tl.store(cells + 3 * SIZE * SIZE, dropout.score_grads(p, kept, dp, delta, SPEC) * slope)
    tl.store(cells + 4 * SIZE * SIZE, dropout.signed_grads(signed, dp - delta, delta, SPEC))


@pytest.mark.parametrize(
    ("rate", "softcap", "alibi"), [(0.1, 0.0, False), (0.0, 2.0, False), (0.0, 0.0, True), (0.7, 2.0, True)]
)
def test_a_transposed_tile_has_the_gradient_of_autograd(rate, softcap, alibi, kernel_device):
    query, key = 100_003, 77
    slopes = torch.rand(3, 4, device=kernel_device) if alibi else None
    call = call_of(rate, (2**31 - 2, 5), softcap, slopes, kernel_device)
    products, dp = 8 * torch.randn(2, SIZE, SIZE, device=kernel_device)
    products[-1, :2] = torch.tensor([1e4, -1e4]) if softcap else 0.0  # the exponential overflows, and underflows

    raw = (0.25 * products.double()).requires_grad_()
    apart = torch.arange(SIZE, device=kernel_device)[:, None] - torch.arange(SIZE, device=kernel_device)
    z = softcap * (raw / softcap).tanh() if softcap else raw
    z = (z - slopes[2, 3] * apart if alibi else z).masked_fill(apart < 0, -torch.inf)
    kept = z.softmax(1) * (factors(call, range(query, query + SIZE), range(key, key + SIZE))[2, 3] if rate else 1)
    (kept * dp).sum().backward()

    tiles = torch.stack([products.T, *[dp.T] * 4])
    statistics = torch.stack([z.logsumexp(1), (kept * dp).sum(1)]).detach().float()
    launch = Launch(gradient_kernel, SPEC=scores.spec_of(call), SIZE=SIZE)
    launch(kernel_device, (1,), tiles, statistics, scores.strided_head_terms(call), query, key)
    assert torch.equal(tiles[2].T == 0, kept == 0)
    assert all(error(got.T, want) < 1e-5 for got, want in zip(tiles[2:], (kept, raw.grad, raw.grad)))
