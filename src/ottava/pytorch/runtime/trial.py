"""Gluon changes with every Triton release. Under one that no GPU has run, a kernel first meets its reference."""

import functools
import warnings
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch import Tensor

from ottava.common.dispatch import Objection
from ottava.common.hardware import Hardware

PROVEN_TRITONS = ((3, 6),)
TOLERANCE = 0.05  # FP8 attention rounds its probabilities to about 0.03; a miscompiled kernel is off by far more
ROW_SPREAD = 4  # how many times the error in norm the worst row may be off by rounding alone

Noise = Callable[..., Tensor]  # (*shape, dtype=) -> random values on the GPU
# Runs a small case of the problem, and gives pairs of the kernel's result and the reference's.
Attempt = Callable[[Any, Noise], Iterable[tuple[Tensor, Tensor]]]


def trial(kernel: str, attempt: Attempt) -> Objection:
    """The `fails` of a Gluon backend: says why the self-check failed, or None. The dispatcher remembers the answer."""

    def fails(problem: Hashable, hardware: Hardware) -> str | None:
        if hardware.triton in PROVEN_TRITONS or (fault := _fault(attempt, problem)) is None:
            return None
        release = ".".join(map(str, hardware.triton))
        _warn_once(f"Ottava's Hopper {kernel} failed its self-check under Triton {release}, so a slower one runs")
        return f"{fault} in its self-check under Triton {release}"

    return fails


def _fault(attempt: Attempt, problem: Hashable) -> str | None:
    generator, device = torch.Generator().manual_seed(0), _device()  # the user's random streams must not move

    def noise(*shape: int, dtype: torch.dtype) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(device, dtype)

    try:
        errors = [distance(got, want) for got, want in attempt(problem, noise)]
    except Exception as error:  # the compiler raises anything
        return f"raised {type(error).__name__} ({str(error).strip().rpartition(chr(10))[2][:100]})"
    return next((f"was off by {error:.2g}" for error in errors if not error <= TOLERANCE), None)


def distance(got: Tensor, want: Tensor) -> float:
    """The relative error in norm or, if that is more, that of the worst row over `ROW_SPREAD`.

    A few wrong rows vanish in a norm. Each row is set against its own size, or against a typical row's if it is
    smaller. Equal infinities agree, and NaN gives NaN.
    """
    if not want.numel():
        return 0.0
    got, want = (x.double().reshape(-1, x.shape[-1] if x.ndim else 1) for x in (got, want))
    errors = (got - want).where(got != want, 0).norm(dim=1)
    sizes = want.nan_to_num(0, 0, 0).norm(dim=1)
    whole = sizes.norm().clamp_min(1e-300)
    worst = (errors / sizes.clamp_min(whole / len(sizes) ** 0.5)).max()
    return torch.maximum(errors.norm() / whole, worst / ROW_SPREAD).item()


def _device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device())


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(f"{message}; ottava.explain() gives the reason", stacklevel=2)
