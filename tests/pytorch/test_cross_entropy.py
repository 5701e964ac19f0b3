"""`parallel_cross_entropy`, against torch's in float64."""

import random

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support.common import error
from support.ranks import DEVICE, on_ranks

import ottava
import ottava.pytorch as te


def check(shape, dtype, smoothing, mean, device, group=None, function=te.parallel_cross_entropy, **options):
    """Half of the labels are ignored, and hold NaN. The first weight is 0."""
    logits, target = (3 * torch.randn(shape, device=device)).to(dtype), torch.randint(shape[-1], shape[:-1]).to(device)
    target.view(-1)[1::2] = -100
    weights = torch.rand((1,) if mean else shape[:-1], device=device)
    weights.view(-1)[0] = mean
    exact = logits.double().requires_grad_()
    reduction = {"reduction": "mean" if mean else "none", "label_smoothing": smoothing}
    want = F.cross_entropy(exact.flatten(0, -2), target.flatten(), **reduction).view(weights.shape)
    want.backward(weights.double())
    share = lambda x: x if group is None else x.chunk(group.size(), -1)[group.rank()]
    own = share(logits.masked_fill(target[..., None] == -100, torch.nan)).requires_grad_()
    got = function(own * 1 if options else own, target, smoothing, mean, group, **options)
    got.backward(weights)
    assert got.dtype == torch.float32 and error(got, want) < 1e-5
    assert (own.grad - share(exact.grad)).norm() <= max(1e-5, torch.finfo(dtype).eps / 2) * exact.grad.norm()


@pytest.mark.parametrize("backend", ["reference", "triton"])
def test_matches_torch(kernel_device, backend):
    pick = random.Random(0)
    for width in (1, 2, 500, 4096, 9001):
        dtype, smoothing = pick.choice([torch.float32, torch.bfloat16]), pick.choice([0.0, 0.1])
        with ottava.force(cross_entropy=backend, cross_entropy_grad=backend):
            if width > 1:
                check((2, 3, width), dtype, smoothing, pick.random() < 0.5, kernel_device)
            logits = torch.full((2, width), -torch.inf, device=kernel_device)
            logits[:, -1] = 1e4
            target = torch.full((2,), width - 1, device=kernel_device)
            assert not te.parallel_cross_entropy(logits.T.contiguous().T, target).any()


def across_ranks():
    for mean in (False, True):
        check((2, 5, 120), torch.float32, 0.1, mean, DEVICE, dist.group.WORLD)
    uneven = torch.zeros(2, 5 + (dist.get_rank() == 0))  # on a GPU the same assertion ends the process
    with pytest.raises(RuntimeError, match="pad the vocabulary"):
        te.parallel_cross_entropy(uneven, torch.arange(2), dist_process_group=dist.group.WORLD)


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_a_vocabulary_across_ranks(ranks):
    on_ranks(ranks, across_ranks)


def test_logits_are_overwritten_only_on_request(device):
    check((2, 3, 50), torch.float32, 0.0, True, device, overwrite_input=True)
    for overwrite in (False, True):
        logits = torch.randn(1, 4, 9, device=device, requires_grad=True) * 1
        before, target = logits.detach().clone(), torch.arange(4, device=device)[None]
        (grad,) = torch.autograd.grad(
            te.parallel_cross_entropy(logits, target, overwrite_input=overwrite).sum(), logits
        )
        assert torch.equal(logits, grad if overwrite else before)


def test_compiles_without_a_break(device):
    compiled = torch.compile(te.parallel_cross_entropy, fullgraph=True, backend="aot_eager")
    check((2, 3, 50), torch.float32, 0.1, True, device, function=compiled)


def test_edges_and_bad_input():
    logits, target = torch.zeros(2, 3, 5), torch.zeros(2, 3, dtype=torch.int64)
    assert te.parallel_cross_entropy(logits, target - 100, reduce_loss=True).tolist() == [0]
    assert te.parallel_cross_entropy(logits[:0], target[:0]).shape == (0, 3)
    for arguments, kind, message in [
        ((logits, target + 5), RuntimeError, "neither in the vocabulary nor ignore_idx"),
        ((logits, target.float()), TypeError, "target is torch.float32"),
        ((logits, target[:1]), ValueError, "a row of logits for each target"),
        ((logits, target, 2), ValueError, "label_smoothing=2"),
    ]:
        with pytest.raises(kind, match=message):
            te.parallel_cross_entropy(*arguments)
