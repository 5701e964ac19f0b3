"""`explain`: which backend ran, and why the others did not."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class Decision:
    """The choice for one op or fusion on one problem. `declined` maps each other backend to its reason."""

    op: str
    problem: str
    backend: str
    emulated: bool
    declined: Mapping[str, str]


class Report:
    """The decisions of an `explain` context, in order of first use. `calls` counts the uses of each."""

    def __init__(self) -> None:
        self.calls: Counter[Decision] = Counter()

    def add(self, decision: Decision) -> None:
        self.calls[decision] += 1

    def __iter__(self) -> Iterator[Decision]:
        return iter(self.calls)

    def __len__(self) -> int:
        return len(self.calls)

    def backends(self, op: str) -> set[str]:
        return {decision.backend for decision in self if decision.op == op}

    @property
    def emulated(self) -> bool:
        return any(decision.emulated for decision in self)

    def __str__(self) -> str:
        lines = []
        for decision, calls in self.calls.items():
            how = "emulated" if decision.emulated else "native"
            lines.append(f"{decision.op} ({decision.problem}): {decision.backend}, {how}, x{calls}")
            lines += [f"    not {name}: {reason}" for name, reason in decision.declined.items()]
        return "\n".join(lines) or "no Ottava op ran"


listeners: list[Report] = []  # not per thread: autograd runs backward on its own


@contextmanager
def explain() -> Iterator[Report]:
    """Record every op and fusion that runs in the context, forward or backward, eager or compiled."""
    report = Report()
    listeners.append(report)
    try:
        yield report
    finally:
        listeners.remove(report)
