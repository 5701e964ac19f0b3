"""The functions of `te.ep`, called as Megatron-Core's `ncclep` dispatcher calls them."""

import pytest
import torch
import torch.distributed as dist
from support.common import error
from support.ranks import DEVICE, on_ranks

from ottava.pytorch import ep

SIZES = {"max_tokens_per_rank": 16, "recv_capacity_per_rank": None, "hidden_dim": 8}


def new_buffer():
    return ep.EpBuffer(top_k=2, num_local_experts=2, alignment=4, payload_dtype=torch.float32, **SIZES)


def two_microbatches_in_flight(ranks):
    """Expert e multiplies by e + 1."""
    rank, group = (dist.get_rank(), dist.group.WORLD) if ranks > 1 else (0, None)
    torch.manual_seed(rank)
    ep.ep_bootstrap(group, num_experts=2 * ranks, num_topk=2, max_num_sms=0, zero_copy=False, **SIZES)
    try:
        in_flight = []
        for tokens in (11, 5):
            x, weights = (torch.randn(tokens, width, device=DEVICE, requires_grad=True) for width in (8, 2))
            indices, buffer = torch.randint(-1, 2 * ranks, (tokens, 2), device=DEVICE), new_buffer()
            rows, probs, counts = ep.ep_dispatch(buffer, x, indices, weights, recv_tokens=None, recv_topk_weights=None)
            gains = (torch.arange(2, device=DEVICE) + 2 * rank + 1).repeat_interleave(counts)
            in_flight.append((buffer, rows * (probs * gains)[:, None], x, indices, weights))
        for buffer, rows, x, indices, weights in in_flight:
            y = ep.ep_combine(buffer, rows, num_local_tokens=len(x), grad_out=None)
            exact = x.double() * (weights.double() * (indices + 1)).sum(1, keepdim=True)
            got, want = ((out, *torch.autograd.grad(out.square().sum(), (x, weights))) for out in (y, exact))
            assert max(map(error, got, want)) < 1e-6
    finally:
        ep.ep_finalize()


def test_one_rank():
    two_microbatches_in_flight(1)


def test_two_ranks():
    on_ranks(2, two_microbatches_in_flight, 2)


def test_calls_out_of_order_raise():
    buffer, batch = new_buffer(), (torch.ones(3, 8), torch.zeros(3, 2, dtype=torch.int64), torch.ones(3, 2))
    ep.ep_finalize()  # Megatron-Core calls it at every teardown
    assert not ep.is_ep_bootstrapped()
    with pytest.raises(RuntimeError, match="call ep_bootstrap first"):
        ep.ep_dispatch(buffer, *batch)
    with pytest.raises(NotImplementedError, match="zero_copy"):
        ep.ep_bootstrap(None, 2, zero_copy=True)
    ep.ep_bootstrap(None, 2)
    try:
        with pytest.raises(RuntimeError, match="holds no routing"):
            ep.ep_combine(buffer, batch[0])
        rows, _, _ = ep.ep_dispatch(buffer, *batch)
        with pytest.raises(RuntimeError, match="still waits"):
            ep.ep_dispatch(buffer, *batch)
        with pytest.raises(ValueError, match="would lose tokens"):
            ep.ep_combine(buffer, rows, num_local_tokens=2)
        assert ep.ep_combine(buffer, rows)[:, 0].tolist() == [2] * 3 + [0] * 13
    finally:
        ep.ep_finalize()
