"""Made-up hardware records, by compute capability, and what tests ask about the real hardware."""

import contextlib

import pytest
import torch

from ottava.common.hardware import Hardware
from ottava.kernels.runtime.device import hardware_of

ON_GPU = torch.cuda.is_available()
slow_without_gpu = (lambda test: test) if ON_GPU else pytest.mark.slow

_SOFTWARE = {"cuda": (13, 0), "cudnn": (9, 19, 0), "triton": (3, 6)}
GPUS = {
    80: Hardware("cuda", 80, 108, 166_912, **_SOFTWARE),
    89: Hardware("cuda", 89, 128, 101_376, **_SOFTWARE),
    90: Hardware("cuda", 90, 132, 232_448, **_SOFTWARE),
    100: Hardware("cuda", 100, 148, 232_448, **_SOFTWARE),
    120: Hardware("cuda", 120, 170, 101_376, **_SOFTWARE),
}


def scales_nvfp4(device):
    """Whether `tl.dot_scaled` takes NVFP4 there."""
    hardware = hardware_of(device)
    return hardware.has_microscaling or hardware.triton >= (3, 9)


@contextlib.contextmanager
def hopper_or_its_model():
    """For ranks, which get no fixtures, what `hopper_device` arranges."""
    with pytest.MonkeyPatch.context() as patch:
        if not ON_GPU:
            from support import gluon

            gluon.install(patch)
        yield
