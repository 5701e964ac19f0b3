"""The collectives along the first dimension."""

import itertools

import pytest
import torch
import torch.distributed as dist
from support.ranks import DEVICE, on_ranks

import ottava.pytorch
from ottava.compat.collectives import gather_along_first_dim, reduce_scatter_along_first_dim


def both_ways():
    world, rank = dist.group.WORLD, dist.get_rank()
    parts = torch.randint(9, (2, 4, 3), device=DEVICE).float()
    for async_op, given in itertools.product((False, True), repeat=2):
        for collective, name, want in [
            (gather_along_first_dim, "output_tensor", parts.flatten(0, 1)),
            (reduce_scatter_along_first_dim, "output", parts.sum(0).chunk(2)[rank]),
        ]:
            out = torch.empty_like(want) if given else None
            got, handle = collective(parts[rank].requires_grad_(), world, async_op, **{name: out})
            assert (handle is not None) == async_op
            for _ in range(2 * async_op):
                handle.wait()
            assert torch.equal(got, want) and not got.requires_grad and (got is out) == given

    quantizer = ottava.pytorch.Float8CurrentScalingQuantizer(ottava.pytorch.DType.kFloat8E4M3, DEVICE)
    got, _ = gather_along_first_dim(parts[rank] * (rank + 1), world, quantizer=quantizer)
    assert torch.equal(got.dequantize(), quantizer(torch.cat((parts[0], parts[1] * 2))).dequantize())

    with pytest.raises(ValueError, match="pad it to a multiple of 2"):
        reduce_scatter_along_first_dim(parts[0, :3], world)
    with pytest.raises(ValueError, match=r"output_tensor is .* \(4, 3\); pass .* \(8, 3\)"):
        gather_along_first_dim(parts[0], world, output_tensor=parts[1])
    with pytest.raises(NotImplementedError, match="external_coalescing"):
        gather_along_first_dim(parts[0], world, external_coalescing=True)
    with pytest.raises(NotImplementedError, match="inp is a Float8Tensor"):
        gather_along_first_dim(got, world)


def test_two_ranks_gather_and_scatter():
    on_ranks(2, both_ways)


def test_one_rank_gets_its_input_back(te):
    x = torch.ones(3, 2)
    for collective in (te.distributed.gather_along_first_dim, te.distributed.reduce_scatter_along_first_dim):
        got, handle = collective(x, None, async_op=True)
        assert got is x and handle is None
