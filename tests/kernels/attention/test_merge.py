"""The kernels of the ring and of the loss: the merge in the interpreter, and all of them compiled for each GPU."""

import sys

import pytest
import torch
from support.common import kernel_error
from support.programs import python

import ottava
import ottava.pytorch as te
from ottava.pytorch.functional.merge import accumulate, add_sinks, merge, sink_shares


@pytest.mark.parametrize("backend", ["triton", "reference"])
@pytest.mark.parametrize("shape", [(37, 3, 24), (2, 19, 5, 128), (0, 2, 16)])
def test_merge_is_the_softmax_of_the_parts(kernel_device, backend, shape):
    """Half of the rows of each part have seen no key. The total is a view, and so are the statistics."""
    lse = torch.randn(4, *shape[-2::-1], device=kernel_device).mul(30).permute(0, *range(len(shape) - 1, 0, -1))
    lse.masked_fill_(torch.rand_like(lse) < 0.5, -torch.inf)
    parts = torch.randn(3, *shape, device=kernel_device).bfloat16().masked_fill(lse[:3].isinf()[..., None], 0)
    want = (parts * lse[:3].double().softmax(0).nan_to_num()[..., None]).sum(0), lse[:3].double().logsumexp(0)
    total = torch.cat((parts[0], parts[0]), -3).float().narrow(-3, 0, shape[-3])
    with ottava.force(attention_merge=backend):
        merge((total, lse[3]), tuple(zip(parts, lse)))
        assert kernel_error(total, want[0]) < 1e-6
        torch.testing.assert_close(lse[3], want[1].float())
        summed = total + parts[1]
        accumulate(total, parts[1])
    assert torch.equal(total, summed)


@pytest.mark.parametrize("backend", ["triton", "reference"])
@pytest.mark.parametrize("shape", [(37, 3, 24), (2, 19, 5, 64), (0, 2, 16)])
def test_a_sink_is_one_more_key_with_no_value(kernel_device, backend, shape):
    """A third of the rows have seen no key, and their gradient is NaN. The statistics are a view."""
    lse = torch.randn(shape[-2::-1], device=kernel_device).mul(10).permute(*range(len(shape) - 2, -1, -1))
    blind = torch.rand_like(lse) < 0.3
    out, grad = torch.randn(2, *shape, device=kernel_device).masked_fill(blind[..., None], 0)
    sinks = torch.randn(shape[-2], device=kernel_device).bfloat16()
    exact = sinks.double().requires_grad_()
    want_lse = torch.logaddexp(lse.double(), exact)
    want = out * (lse - want_lse).exp()[..., None]
    (want_grad,) = torch.autograd.grad(want, exact, grad.double())
    with ottava.force(attention_sinks=backend, attention_sinks_grad=backend):
        add_sinks((out, lse.masked_fill_(blind, -torch.inf)), sinks)
        shares = sink_shares((out, lse), grad.masked_fill(blind[..., None], torch.nan), sinks)
    torch.testing.assert_close(out, want.float())
    torch.testing.assert_close(lse, want_lse.float().masked_fill(blind, -torch.inf))
    assert kernel_error(shares.flatten(0, -2).sum(0), want_grad) < 1e-5


@pytest.mark.parametrize("sm", [90, *(pytest.param(sm, marks=pytest.mark.slow) for sm in (80, 100))])
def test_kernels_compile(sm):
    pytest.importorskip("triton")
    python("-P", __file__, sm)


if __name__ == "__main__":
    from support.offline import compiling

    empty = lambda *shape, dtype=torch.bfloat16: torch.empty(shape, dtype=dtype, device="meta")
    with compiling(int(sys.argv[1])) as built:
        lse = empty(2, 64, 4, dtype=torch.float32)
        merge((empty(2, 64, 4, 128), lse), ((empty(2, 64, 4, 128), lse),) * 8)
        accumulate(empty(2, 64, 4, 128).float(), empty(2, 64, 4, 128))
        add_sinks((empty(2, 64, 4, 64), lse), empty(4))
        sink_shares((empty(2, 64, 4, 64), lse), empty(2, 64, 4, 64), empty(4))
        te.parallel_cross_entropy(empty(2, 8, 50257).requires_grad_(), empty(2, 8, dtype=torch.int64)).sum().backward()
    assert [k.name.removesuffix("_kernel") for k in built] == [
        "merge",
        "merge",
        "sinks",
        "sink_shares",
        "summary",
        "cast",
    ]
    assert not any(kernel.stack for kernel in built), built
