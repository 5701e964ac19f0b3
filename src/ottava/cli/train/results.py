"""What `ottava train` shows: progress, the table, JSON and the plot."""

import json
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, SupportsFloat

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn
from rich.table import Table

from ottava.cli.options import UsageError


class Result(NamedTuple):
    loss: list[float]
    held_out_loss: float
    tokens_per_second: float
    peak_memory_gib: float
    native: bool
    initial_held_out_loss: float | None = None  # with `--model`


@contextmanager
def progress(name: str, steps: int, shown: bool) -> Iterator[Callable[[int, SupportsFloat], None]]:
    """A bar on a terminal, and else a few lines. The loss is read rarely, since reading it waits for the GPU."""
    console = Console(stderr=True, quiet=not shown)
    columns = "{task.description:8}", BarColumn(), MofNCompleteColumn(), "{task.fields[loss]}", TimeRemainingColumn()
    every = max(1, steps // (25 if console.is_terminal else 5))
    with Progress(*columns, console=console, disable=not console.is_terminal, refresh_per_second=4) as bar:
        task = bar.add_task(name, total=steps, loss="")

        def show(step: int, loss: SupportsFloat) -> None:
            if shown and (step % every == 0 or step == steps):
                bar.update(task, completed=step, loss=f"loss {float(loss):.3f}")
                if not console.is_terminal:
                    print(f"{name:8} step {step}/{steps}  loss {float(loss):.3f}", file=sys.stderr)

        yield show


def report(results: dict[str, Result], as_json: bool, plot: Path | None, unit: str) -> None:
    """`unit` is what the model predicts."""
    Console(stderr=as_json).print(_table(results))
    if as_json:
        print(json.dumps({name: _fields(result) for name, result in results.items()}))
    if plot is not None:
        _plot(results, plot, unit)


def _table(results: dict[str, Result]) -> Table:
    table = Table("recipe", box=box.SIMPLE_HEAD)
    for header in ("held-out loss", "tokens/s", "peak memory", "GEMMs"):
        table.add_column(header, justify="right")
    for name, (_, loss, speed, memory, native, _) in results.items():
        table.add_row(name, f"{loss:.4f}", f"{speed:,.0f}", f"{memory:.2f} GiB", "native" if native else "emulated")
    return table


def _fields(result: Result) -> dict[str, Any]:
    return {key: _finite(value) for key, value in result._asdict().items() if value is not None}


def _finite(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return value if math.isfinite(value) else None


def _plot(results: dict[str, Result], path: Path, unit: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name, result in results.items():
        label = f"{name} (held out: {result.held_out_loss:.3f})"
        axes.plot(range(1, len(result.loss) + 1), result.loss, linewidth=1, label=label)
    axes.set(xlabel="step", ylabel=f"training loss (nats per {unit})")
    axes.legend(frameon=False)
    try:
        figure.savefig(path, dpi=150)
    except OSError as error:
        raise UsageError(f"--plot {path}: {error.strerror}; pass a file that can be written") from error
