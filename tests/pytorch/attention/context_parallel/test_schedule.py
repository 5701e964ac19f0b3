"""The schedules of context parallelism, against the mask itself."""

import random

import numpy as np
import pytest

from ottava.common import context
from ottava.common.attention import FAR, Band
from ottava.common.context import KnownMask, Subcall


def visible(queries, keys, diagonal, band):
    lead = np.arange(keys) - np.arange(queries)[:, None] - diagonal
    return (lead >= -band.behind) & (lead <= band.ahead)


def coverage(subcalls, ranks, sizes, diagonal, band):
    """How often the subcalls compute each score."""
    counts = np.zeros([2 * ranks * size for size in sizes], int)
    for subcall in subcalls:
        i, j = (np.concatenate([np.arange(n) + chunk * n for chunk in chunks]) for chunks, n in zip(subcall, sizes))
        counts[np.ix_(i, j)] += visible(len(i), len(j), diagonal + i[0] - j[0], band if subcall.masked else Band())
    return counts


@pytest.mark.parametrize("seed", range(4))
def test_each_visible_score_is_computed_once(seed):
    draw = random.Random(seed)
    for _ in range(100):
        ranks, size, known = draw.randint(1, 5), draw.randint(1, 5), draw.choice(["all", "order", "nothing"])
        sizes = size, size if known == "order" else draw.choice([size, draw.randint(1, 5)])
        band = Band(draw.choice([FAR, draw.randint(0, 12)]), draw.choice([FAR, 0, 0, draw.randint(0, 12)]))
        diagonal = draw.choice([0, 2 * ranks * (sizes[1] - sizes[0])])
        mask = KnownMask(
            band, sizes if known == "all" else None, None if known == "nothing" else diagonal, draw.random() < 0.3
        )
        ring = [
            subcall for step in context.ring_schedule(ranks, mask) for subcalls in step.subcalls for subcall in subcalls
        ]
        gathered = [subcall for rank in range(ranks) for subcall in sum(context.gather_schedule(rank, ranks, mask), ())]
        expected = visible(2 * ranks * sizes[0], 2 * ranks * sizes[1], diagonal, band)
        for subcalls in (ring, gathered):
            assert (coverage(subcalls, ranks, sizes, diagonal, band) == expected).all(), (ranks, sizes, mask)


@pytest.mark.parametrize("sizes", [None, (16, 16)])
def test_a_causal_ring_makes_one_call_in_each_step(sizes):
    calls = [step.subcalls[1] for step in context.ring_schedule(4, KnownMask(Band(FAR, 0), sizes))]
    own, earlier = Subcall((1, 6), (1, 6), True), Subcall((1, 6), (0,), False)
    assert calls == [(own,), (earlier,), (Subcall((6,), (3, 4), False),), (Subcall((6,), (2, 5), False),)]


@pytest.mark.parametrize(("window", "shifts"), [(0, [0]), (100, [0, 1, 7]), (101, [0, 1, 2, 6, 7])])
def test_a_window_drops_steps(window, shifts):
    assert [step.shift for step in context.ring_schedule(8, KnownMask(Band(window, 0), (100, 100)))] == shifts
