"""The schedules of context parallelism, against the mask itself."""

import random

import numpy as np
import pytest

from ottava.common import context
from ottava.common.attention import FAR, Band
from ottava.common.context import Block, Sight


def visible(queries, keys, diagonal, band):
    lead = np.arange(keys) - np.arange(queries)[:, None] - diagonal
    return (lead >= -band.behind) & (lead <= band.ahead)


def coverage(blocks, ranks, sizes, diagonal, band):
    """How often the blocks compute each score."""
    counts = np.zeros([2 * ranks * size for size in sizes], int)
    for block in blocks:
        i, j = (np.concatenate([np.arange(n) + chunk * n for chunk in chunks]) for chunks, n in zip(block, sizes))
        counts[np.ix_(i, j)] += visible(len(i), len(j), diagonal + i[0] - j[0], band if block.masked else Band())
    return counts


@pytest.mark.parametrize("seed", range(4))
def test_each_visible_score_is_computed_once(seed):
    draw = random.Random(seed)
    for _ in range(100):
        ranks, size, known = draw.randint(1, 5), draw.randint(1, 5), draw.choice(["all", "order", "nothing"])
        sizes = size, size if known == "order" else draw.choice([size, draw.randint(1, 5)])
        band = Band(draw.choice([FAR, draw.randint(0, 12)]), draw.choice([FAR, 0, 0, draw.randint(0, 12)]))
        diagonal = draw.choice([0, 2 * ranks * (sizes[1] - sizes[0])])
        sight = Sight(
            band, sizes if known == "all" else None, None if known == "nothing" else diagonal, draw.random() < 0.3
        )
        ring = [block for step in context.ring(ranks, sight) for blocks in step.blocks for block in blocks]
        gathered = [block for rank in range(ranks) for block in sum(context.gathered(rank, ranks, sight), ())]
        expected = visible(2 * ranks * sizes[0], 2 * ranks * sizes[1], diagonal, band)
        for blocks in (ring, gathered):
            assert (coverage(blocks, ranks, sizes, diagonal, band) == expected).all(), (ranks, sizes, sight)


@pytest.mark.parametrize("sizes", [None, (16, 16)])
def test_a_causal_ring_makes_one_call_in_each_step(sizes):
    calls = [step.blocks[1] for step in context.ring(4, Sight(Band(FAR, 0), sizes))]
    own, earlier = Block((1, 6), (1, 6), True), Block((1, 6), (0,), False)
    assert calls == [(own,), (earlier,), (Block((6,), (3, 4), False),), (Block((6,), (2, 5), False),)]


@pytest.mark.parametrize(("window", "shifts"), [(0, [0]), (100, [0, 1, 7]), (101, [0, 1, 2, 6, 7])])
def test_a_window_drops_steps(window, shifts):
    assert [step.shift for step in context.ring(8, Sight(Band(window, 0), (100, 100)))] == shifts
