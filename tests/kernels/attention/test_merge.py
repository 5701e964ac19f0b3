"""The kernels of the ring and of the loss: the merge in the interpreter, and all of them compiled for each GPU."""

import sys

import pytest
import torch
from support.common import kernel_error
from support.programs import python

import ottava
import ottava.pytorch as te
from ottava.pytorch.functional.merge import accumulate, merge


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
        te.parallel_cross_entropy(empty(2, 8, 50257).requires_grad_(), empty(2, 8, dtype=torch.int64)).sum().backward()
    assert [k.name.removesuffix("_kernel") for k in built] == ["merge", "merge", "summary", "cross_entropy_grad"]
    assert not any(kernel.stack for kernel in built), built
