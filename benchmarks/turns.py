"""Timing for close comparisons. The card slows as it warms, so a fixed order would favour whatever runs first."""

import random
import statistics


def medians(timers, rounds):
    """The median result of each function in `timers`. In each round they take turns at random."""
    rng, times = random.Random(0), [[] for _ in timers]
    for _ in range(rounds):
        for index in rng.sample(range(len(timers)), len(timers)):
            times[index].append(timers[index]())
    return [statistics.median(each) for each in times]
