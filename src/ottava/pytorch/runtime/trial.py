"""On a GPU or under a Triton release where a backend has not run, it first meets its reference on a small case."""

import functools
import math
import warnings
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch import Tensor

from ottava.common.dispatch import Backend, BackendError
from ottava.common.hardware import Hardware
from ottava.kernels.runtime.device import hardware_by_device, is_capturing
from ottava.pytorch.runtime import internals, verdicts

PROVEN = {90: ((3, 6),)}  # the architectures that have run the tests, each with its releases of Triton
TOLERANCE = 0.05  # FP8 attention rounds its probabilities to about 0.03; a miscompiled kernel is off by far more
ROW_SPREAD = 4  # how many times the error in norm the worst row may be off by rounding alone

Noise = Callable[..., Tensor]  # (*shape, dtype=) -> random values on the GPU
Run = Callable[..., Any]  # a backend's function
# Gives a backend a small case of the problem, and yields pairs of its result and the reference's.
Attempt = Callable[[Run, Any, Noise], Iterable[tuple[Tensor, Tensor]]]


def on_trial(what: str, attempt: Attempt, *backends: Backend, triton: bool = True) -> list[Backend]:
    """`backends` of the op `what`, each of which gives way to the next if it fails `attempt`.

    `triton` is whether they depend on Triton's release, as a library's kernels do not.
    """
    return [backend._replace(fails=functools.partial(_fails, what, attempt, backend, triton)) for backend in backends]


def _fails(
    what: str, attempt: Attempt, backend: Backend, triton: bool, problem: Hashable, hardware: Hardware
) -> str | None:
    """Why the backend failed its self-check, or None. The dispatcher remembers the answer."""
    releases = PROVEN.get(hardware.capability, ())
    proven = hardware.triton in releases if triton else bool(releases)
    if proven or (device := _device(hardware)) is None:
        return None
    place = f"on SM{hardware.capability}" + f" under Triton {'.'.join(map(str, hardware.triton))}" * triton
    case = repr((what, backend.name, problem, hardware))
    fault = verdicts.recall(case)
    if fault is None:
        if is_capturing():
            raise RuntimeError(
                f"Ottava's {backend.name} {what} must check itself before its first run {place}, which a CUDA graph "
                "cannot capture; run the same step once before the capture"
            )
        try:
            fault = _fault(functools.partial(attempt, backend.run, problem), device)
        except (torch.OutOfMemoryError, BackendError):  # these say nothing of the backend
            raise
        except Exception as error:  # the compiler raises anything
            # This is not kept, since the cause may pass: a full disk, or a C compiler that is missing.
            fault = f"raised {type(error).__name__} ({str(error).strip().rpartition(chr(10))[2][:100]})"
        else:
            verdicts.keep(case, fault)
    if not fault:
        return None
    _warn_once(f"Ottava's {backend.name} {what} failed its self-check {place}, so the next backend runs")
    return f"{fault} in its self-check {place}"


def _fault(run: Callable[[Noise], Iterable[tuple[Tensor, Tensor]]], device: torch.device) -> str:
    """How far off the results of `run` are, or "" if they are right."""
    generator = torch.Generator().manual_seed(0)  # the user's random streams must not move

    def noise(*shape: int, dtype: torch.dtype) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(device, dtype)

    with torch.no_grad(), internals.without_autocast():
        errors = [distance(got, want) for got, want in run(noise)]
    return next((f"was off by {error:.2g}" for error in errors if not error <= TOLERANCE), "")


def distance(got: Tensor, want: Tensor) -> float:
    """The relative error in norm or, if that is more, that of the worst row over `ROW_SPREAD`.

    A few wrong rows vanish in a norm. Each row is set against its own size, or against a typical row's if it is
    smaller. Equal infinities agree, and NaN gives NaN. Integers and masks must be equal.
    """
    if not want.is_floating_point():
        return 0.0 if torch.equal(got, want) else math.inf
    if not want.numel():
        return 0.0
    got, want = (x.double().reshape(-1, x.shape[-1] if x.ndim else 1) for x in (got, want))
    errors = (got - want).where(got != want, 0).norm(dim=1)
    sizes = want.nan_to_num(0, 0, 0).norm(dim=1)
    whole = sizes.norm().clamp_min(1e-300)
    worst = (errors / sizes.clamp_min(whole / len(sizes) ** 0.5)).max()
    return torch.maximum(errors.norm() / whole, worst / ROW_SPREAD).item()


def _device(hardware: Hardware) -> torch.device | None:
    """A GPU of this kind that is in use, and the current one if that is such. None if the record is made up."""
    gpus = [device for device, found in hardware_by_device.items() if device.type == "cuda" and found == hardware]
    return min(gpus, key=lambda device: device.index != torch.cuda.current_device(), default=None)


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(f"{message}; ottava.explain() gives the reason", stacklevel=2)
