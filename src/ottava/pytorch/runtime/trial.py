"""On a GPU or under a Triton release where a backend has not run, it first meets its reference on a small case.

Most ops only declare that case (`case_of`), and `Op` does the rest. One whose results need decoding before they can be
compared, or that has several kernels, writes its own `Attempt` (`on_trial`).
"""

import math
import warnings
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ottava.common.dispatch import Backend, BackendError
from ottava.common.hardware import Hardware
from ottava.kernels.runtime.device import hardware_by_device, is_capturing
from ottava.pytorch.runtime import internals, tape, tree, verdicts

PROVEN = {90: ((3, 6),)}  # the architectures that have run the tests, each with its releases of Triton
TOLERANCE = 0.05  # FP8 attention rounds its probabilities to about 0.03; a miscompiled kernel is off by far more
CASE_TOLERANCE = 0.01  # of the kernels that multiply no matrices: a few roundings to BF16
ROW_SPREAD = 4  # how many times the error in norm the worst row may be off by rounding alone

Noise = Callable[..., Tensor]  # (*shape, dtype=) -> random values on the GPU
Run = Callable[..., Any]  # a backend's function
Args = tuple[Any, ...]  # of that function
Pairs = Iterable[tuple[Tensor, Tensor]]  # of a backend's result and the reference's
Attempt = Callable[[Run, Any, Noise], Pairs]  # gives a backend a small case of the problem
Case = Callable[..., Args]  # (noise, *args) -> small random arguments, with the dtypes, widths and options of `args`

cases: dict[str, Case] = {}  # by op


class _Trial(NamedTuple):
    what: str  # the op, as a warning names it
    backend: str
    problem: Hashable  # what the verdict holds for
    attempt: Callable[[Noise], Pairs]
    triton: bool = True  # the backend depends on Triton's release
    tolerance: float = TOLERANCE


def on_trial(what: str, attempt: Attempt, *backends: Backend, triton: bool = True) -> list[Backend]:
    """`backends` of the op `what`, each of which gives way to the next if it fails `attempt`.

    `triton` is whether they depend on Triton's release, as a library's kernels do not.
    """

    def fails(backend: Backend, problem: Hashable, hardware: Hardware, args: Args = ()) -> str | None:
        return _fails(_Trial(what, backend.name, problem, partial(attempt, backend.run, problem), triton), hardware)

    return [backend._replace(fails=partial(fails, backend)) for backend in backends]


def case_of(*ops: str) -> Callable[[Case], Case]:
    """Decorates the function that makes a small case for these ops."""

    def register(case: Case) -> Case:
        cases.update(dict.fromkeys(ops, case))
        return case

    return register


def on_cases(op: str, backends: Sequence[Backend]) -> Sequence[Backend]:
    """`backends`. If they are a Triton kernel with no trial yet and its reference, the kernel meets that on a case."""
    kernel, reference = backends[0], backends[-1]
    if [backend.name for backend in backends] != ["triton", "reference"] or is_on_trial(kernel):
        return backends

    def fails(problem: Hashable, hardware: Hardware, args: Args = ()) -> str | None:
        def attempt(noise: Noise) -> Pairs:
            return side_by_side(kernel.run, reference.run, cases[op](noise, *args))

        return _fails(_Trial(op, kernel.name, (problem, _settings(args)), attempt, tolerance=CASE_TOLERANCE), hardware)

    return kernel._replace(fails=fails), reference


def is_on_trial(backend: Backend) -> bool:
    return backend.fails is not Backend._field_defaults["fails"]


def side_by_side(run: Run, reference: Run, args: Args) -> Pairs:
    """Call both on copies of `args`, and pair every tensor that they return or may have written."""

    def tensors(function: Run) -> list[Tensor]:
        own = tree.mapped(Tensor.clone, args)
        return tree.flatten((own, function(*own)))[1]

    return zip(tensors(run), tensors(reference), strict=True)


def _settings(value: Any) -> Any:
    """What a verdict holds for, of a call's arguments: dtypes and options, but no number that may count tokens."""
    if isinstance(value, Tensor):
        return value.dtype
    kind: type = type(value)
    if tree.may_hold_leaves(kind):
        return tuple(map(_settings, value))
    return None if kind is int else value


def _fails(trial: _Trial, hardware: Hardware) -> str | None:
    """Why the backend failed its self-check, or None. The dispatcher remembers the answer."""
    what, backend, problem, attempt, triton, tolerance = trial
    releases = PROVEN.get(hardware.capability, ())
    proven = hardware.triton in releases if triton else bool(releases)
    if proven or (device := _device(hardware)) is None:
        return None
    place = f"on SM{hardware.capability}" + f" under Triton {'.'.join(map(str, hardware.triton))}" * triton
    case = repr((what, backend, problem, hardware))
    fault = verdicts.recall(case)
    if fault is None:
        if is_capturing():
            raise RuntimeError(
                f"Ottava's {backend} {what} must check itself before its first run {place}, which a CUDA graph "
                "cannot capture; run the same step once before the capture"
            )
        try:
            fault = _fault(attempt, device, tolerance)
        except (torch.OutOfMemoryError, BackendError):  # these say nothing of the backend
            raise
        except Exception as error:  # the compiler raises anything
            # This is not kept, since the cause may pass: a full disk, or a C compiler that is missing.
            fault = f"raised {type(error).__name__} ({str(error).strip().rpartition(chr(10))[2][:100]})"
        else:
            verdicts.keep(case, fault)
    if not fault:
        return None
    _warn_once(f"Ottava's {backend} {what} failed its self-check {place}, so the next backend runs")
    return f"{fault} in its self-check {place}"


def _fault(run: Callable[[Noise], Pairs], device: torch.device, tolerance: float) -> str:
    """How far off the results of `run` are, or "" if they are right."""
    generator = torch.Generator().manual_seed(0)  # the user's random streams must not move

    def noise(*shape: int, dtype: torch.dtype) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(device, dtype)

    with tape.unrecorded(), torch.no_grad(), internals.without_autocast():
        errors = [distance(got, want) for got, want in run(noise)]
    return next((f"was off by {error:.2g}" for error in errors if not error <= tolerance), "")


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


@cache
def _warn_once(message: str) -> None:
    warnings.warn(f"{message}; ottava.explain() gives the reason", stacklevel=2)
