"""`capture_time_hooks`: the caller's functions that run around each pass of the warm-up and the capture."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from ottava.pytorch.runtime.checks import check_choice

KEYS = ("forward_pre_hooks", "forward_hooks", "backward_pre_hooks", "backward_hooks")
Table = Mapping[str, Mapping[Any, Callable[[Any], None]]]  # for any of `KEYS`, hooks by their id


class CaptureHooks(NamedTuple):
    """The hooks of one callable."""

    module: Any  # the callable, which each hook is given
    table: Table

    @contextlib.contextmanager
    def around(self, direction: Literal["forward", "backward"]) -> Iterator[None]:
        self._run(f"{direction}_pre_hooks")
        yield
        self._run(f"{direction}_hooks")

    def _run(self, key: str) -> None:
        for hook in self.table.get(key, {}).values():
            if (result := hook(self.module)) is not None:
                raise RuntimeError(
                    f"one of the {key} in capture_time_hooks returned a {type(result).__name__}, which no replay "
                    "would use; return None"
                )


def parse(tables: Sequence[Table | None] | None, modules: Sequence[Any]) -> list[CaptureHooks]:
    """The hooks of each of `modules`."""
    tables = [None] * len(modules) if tables is None else tables
    if not isinstance(tables, Sequence) or len(tables) != len(modules):
        found = f"has {len(tables)} entries" if isinstance(tables, Sequence) else f"is a {type(tables).__name__}"
        raise ValueError(f"capture_time_hooks {found}; pass a list with an entry for each of {len(modules)} modules")
    for table in tables:
        if not isinstance(table, Mapping | None):
            raise TypeError(f"capture_time_hooks holds a {type(table).__name__}; pass None, or a dict with {KEYS}")
        for key, hooks in (table or {}).items():
            check_choice("a key of capture_time_hooks", key, KEYS)
            if not isinstance(hooks, Mapping) or not all(map(callable, hooks.values())):
                raise TypeError(f"capture_time_hooks has {key}={hooks!r}; pass a dict of functions, by their id")
    return [CaptureHooks(module, table or {}) for module, table in zip(modules, tables)]
