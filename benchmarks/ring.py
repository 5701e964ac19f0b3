"""One rank's compute under causal context parallelism, against its share of one device's time. It needs one GPU.

The transfers are left out: what would arrive is a buffer of random numbers.

python ring.py [tokens] [ranks]
"""

import math
import sys
import time
from functools import partial
from unittest import mock

import torch
from turns import medians

import ottava.pytorch as te
from ottava.pytorch.attention.context_parallel.context import Context
from ottava.pytorch.parallel import collectives
from ottava.pytorch.parallel.collectives import Ranks

HEADS = {"d128": (32, 8, 128), "d256": (16, 4, 256)}
ROUNDS = 7


def noise(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda" if torch.cuda.is_available() else "cpu")


def without_transfers(arriving):
    """Stand-ins for the collectives. Like the real ones, they first make their input contiguous."""

    def receive(x, rows):
        shape = rows, *x.contiguous().shape[1:]
        return lambda: arriving[x.dtype][: math.prod(shape)].view(shape)

    return mock.patch.multiple(
        collectives,
        all_gather=lambda x, ranks: receive(x, len(x) * ranks.size),
        reduce_scatter=lambda x, ranks: receive(x, len(x) // ranks.size),
        all_to_all=lambda x, ranks, sent=None, received=None: receive(x, sum(received) if received else len(x)),
    )


def stepper(tokens, heads, key_heads, dim, context=None):
    """The function that runs forward and backward."""
    layer, ranks = te.DotProductAttention(heads, dim, key_heads, qkv_format="bshd"), context.size if context else 1
    layer._context = context
    leaves = [noise(1, tokens // ranks, count, dim).requires_grad_() for count in (heads, key_heads, key_heads)]
    grad, buffer = noise(1, tokens // ranks, heads * dim), noise(tokens * max(heads // ranks, 2 * key_heads) * dim)
    stand_ins = without_transfers({torch.bfloat16: buffer, torch.float32: buffer.float()})
    return stand_ins(lambda: torch.autograd.grad(layer(*leaves), leaves, grad))


def contexts(size, key_heads):
    for rank in sorted({0, size // 2, size - 1}):
        yield f"p2p, rank {rank}", Context(Ranks(), Ranks("", rank, size))
    middle = Ranks("", size // 2, size)
    yield f"all_gather, rank {middle.rank}", Context(Ranks(), middle, gathers=True)
    if key_heads % size == 0:
        yield f"a2a, rank {middle.rank}", Context(middle, Ranks())


def milliseconds(step, calls):
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e3 / calls


def main(tokens=65536, ranks=8):
    for name, heads in HEADS.items():
        alone = partial(milliseconds, stepper(tokens, *heads), 1)
        shards = {label: stepper(tokens, *heads, context) for label, context in contexts(ranks, heads[1])}
        whole, *times = medians([alone, *(partial(milliseconds, step, ranks) for step in shards.values())], ROUNDS)
        share = whole / ranks
        print(f"{name}: 1/{ranks} of one device takes {share:.2f} ms")
        for label, own in zip(shards, times):
            print(f"    {label}: {own:.2f} ms, {own / share:.3f} times that", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
