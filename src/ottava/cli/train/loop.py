"""The steps of a run, whatever its model: their schedule, randomness, timing and checkpoints."""

import math
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

import ottava
from ottava.pytorch.parallel.rng import default_generator

UNTIMED_STEPS = 3  # these compile kernels


class Pace(NamedTuple):
    steps: range  # those that were timed
    seconds: float
    emulated: bool

    def per_second(self, tokens: int) -> float:
        return tokens / self.seconds if self.steps else math.nan


class Loop(NamedTuple):
    """The learning rate and all random numbers follow from a step's number, so a checkpoint needs neither."""

    take_step: Callable[[int, float], Tensor]  # (the number, from 0; its share of the peak learning rate) -> the loss
    show: Callable[[int, Tensor], None]
    save: Callable[[int], None] | None
    save_every: int
    seed: int
    rank: int

    def run(self, losses: Tensor, done: int) -> Pace:
        """Take the steps from `done` on, and fill in their `losses`."""
        warm, timed = range(done, min(done + UNTIMED_STEPS, len(losses))), range(done + UNTIMED_STEPS, len(losses))
        with ottava.explain() as report:
            seconds = self._timed(warm, losses)
        if timed:
            seconds = self._timed(timed, losses)
        return Pace(timed or warm, seconds, report.emulated)

    def _timed(self, steps: range, losses: Tensor) -> float:
        start = time.perf_counter()
        for step in steps:
            default_generator().manual_seed(hash((self.seed, step, self.rank)))
            losses[step] = self.take_step(step, _warmup_then_cosine(step, len(losses)))
            self.show(step + 1, losses[step])
            if self.save is not None and ((step + 1) % self.save_every == 0 or step + 1 == len(losses)):
                self.save(step + 1)
        losses.cpu()  # waits for the device
        return time.perf_counter() - start


def _warmup_then_cosine(step: int, steps: int) -> float:
    return min(1.0, (step + 1) / max(1, steps // 10)) * (1 + math.cos(math.pi * step / steps)) / 2


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"


def peak_gib(device: torch.device) -> float:
    """On a GPU the peak of this recipe's tensors; on the CPU that of the whole process so far."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated() / 2**30
    if sys.platform == "win32":
        return math.nan
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
