"""Made-up hardware records, by compute capability."""

from ottava.common.hardware import Hardware
from ottava.kernels.runtime.device import hardware_of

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
