"""Backend choice: a cached, pure function of a problem and the hardware."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from ottava.common import report
from ottava.common.hardware import Hardware

Objection = Callable[[Any, Hardware], str | None]  # a sentence against running this problem here, or None


def _none(problem: Any, hardware: Hardware, args: Any = ()) -> None:
    return None


class BackendError(RuntimeError):
    """A forced backend declined, or every backend did."""


class Backend(NamedTuple):
    """One way to run an op."""

    name: str
    run: Callable[..., Any]
    declines: Objection = _none  # why it cannot
    emulated: bool = False  # low-precision operands are decoded and multiplied in a wider type
    yields: Objection = _none  # why it runs only if forced
    # fails(problem, hardware, args): what a trial run found; asked only of the backend that is about to be chosen.
    fails: Callable[..., str | None] = _none


_dispatchers: dict[str, list["Dispatcher"]] = {}
_forced: dict[str, str] = {}  # not per thread: autograd runs backward on its own


class Dispatcher:
    """An op's backends, best first. A problem is a small hashable value that holds no token count."""

    def __init__(self, op: str, backends: Sequence[Backend]) -> None:
        self.op, self.backends = op, backends
        self._choices: dict[Hashable, tuple[Backend, report.Decision]] = {}
        _dispatchers.setdefault(op, []).append(self)

    def choose(self, problem: Hashable, hardware: Hardware, args: tuple[Any, ...] = ()) -> Backend:
        """`args` are those of the call. If it is the first with this problem, a trial may take its settings."""
        key = problem, hardware, _forced.get(self.op)
        choice = self._choices.get(key)
        if choice is None:
            choice = self._choices[key] = self._decide(*key, args)
        for listener in report.listeners:
            listener.add(choice[1])
        return choice[0]

    def _decide(
        self, problem: Hashable, hardware: Hardware, forced: str | None, args: tuple[Any, ...]
    ) -> tuple[Backend, report.Decision]:
        reasons = {backend.name: backend.declines(problem, hardware) for backend in self.backends}
        if forced is not None and forced not in reasons:
            raise BackendError(f"force({self.op}={forced!r}) is for another framework; choose from {list(reasons)}")
        for backend in self.backends if forced is None else ():
            reasons[backend.name] = reasons[backend.name] or backend.yields(problem, hardware)
        for chosen in [b for b in self.backends if reasons[b.name] is None and forced in (None, b.name)]:
            reasons[chosen.name] = chosen.fails(problem, hardware, args)
            if reasons[chosen.name] is None:
                break
        else:
            why = "; ".join(f"{name} {reason}" for name, reason in reasons.items() if forced in (None, name))
            raise BackendError(f"{self.op} cannot run {problem}{' on the forced backend' if forced else ''}: {why}")
        outranked = f"{chosen.name} {'is forced' if forced else 'comes first'}"
        declined = {name: reason or outranked for name, reason in reasons.items() if name != chosen.name}
        return chosen, report.Decision(self.op, str(problem), chosen.name, chosen.emulated, declined)


def is_steered() -> bool:
    """Whether `force` or `explain` is active, so that every choice must be made afresh."""
    return bool(_forced or report.listeners)


def is_forced(*ops: str) -> bool:
    return any(op in _forced for op in ops)


def forced_backend(op: str) -> str | None:
    return _forced.get(op)


def backends_by_op() -> dict[str, list[str]]:
    """The names of the backends of every op imported so far."""
    return {op: [backend.name for one in some for backend in one.backends] for op, some in _dispatchers.items()}


@contextmanager
def force(**backends: str) -> Iterator[None]:
    """Run ops on the named backends, as in `force(gemm="triton")`. A forced backend that declines raises."""
    known = backends_by_op()
    for op, name in backends.items():
        if op not in known:
            raise ValueError(f"force({op}=...) names no op; those imported so far are {sorted(known)}")
        if name not in known[op]:
            raise ValueError(f"force({op}={name!r}) names no backend; choose from {known[op]}")
    previous = dict(_forced)
    _forced.update(backends)
    try:
        yield
    finally:
        _forced.clear()
        _forced.update(previous)
