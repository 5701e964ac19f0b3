"""The order in which a pipeline runs its callables, and so the order of capture."""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple


class Turn(NamedTuple):
    """A callable in one microbatch. It has samples and graphs of its own."""

    callable: int
    microbatch: int


class Step(NamedTuple):
    turn: Turn
    forward: bool  # else the backward pass


class Order(NamedTuple):
    turns: list[Turn]  # by chunk, then microbatch, then callable, as the samples are
    steps: list[Step]  # in the order in which they run


def parse(order: Sequence[int], layers_per_chunk: Sequence[int] | None, callables: int) -> Order:
    """Expand `_order`, in which `k` is the next forward pass of chunk `k`, from 1, and `-k` its next backward pass.

    Megatron-Core writes `-k - 0.5` for a call of `backward_dw`. That needs no place, since no graph runs in it.
    """
    order = [step for step in order if not (isinstance(step, float) and step < -1 and step % 1 == 0.5)]
    if not order or not all(isinstance(step, int) and step for step in order):
        raise ValueError(f"_order={order!r} must hold whole chunk numbers: k for a forward pass, and -k for a backward")
    chunks = _chunks(max(map(abs, order)), layers_per_chunk, callables)
    done: Counter[int] = Counter()
    steps = []
    for step in order:
        members = chunks[abs(step) - 1][:: 1 if step > 0 else -1]
        steps += [Step(Turn(member, done[step]), forward=step > 0) for member in members]
        done[step] += 1
        if done[-abs(step)] > done[abs(step)]:
            raise ValueError(f"_order={order!r} has a backward pass of chunk {-step} before its forward; swap them")
    if len({done[sign * number] for number in range(1, len(chunks) + 1) for sign in (1, -1)}) > 1:
        raise ValueError(f"_order={order!r} must give every chunk the same number of forward and backward passes")
    return Order([Turn(member, batch) for chunk in chunks for batch in range(done[1]) for member in chunk], steps)


def _chunks(count: int, sizes: Sequence[int] | None, callables: int) -> list[range]:
    """For each of `count` chunks, the indices of its callables."""
    sizes = [callables // count] * count if sizes is None else sizes
    if len(sizes) != count or sum(sizes) != callables:
        raise ValueError(f"_num_layers_per_chunk={sizes!r} must divide {callables} modules among {count} chunks")
    return list(itertools.starmap(range, itertools.pairwise(itertools.accumulate(sizes, initial=0))))
