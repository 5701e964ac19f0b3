"""`ottava bench`: the same workloads on Ottava and on whichever peers are installed.

Each figure is the median wall time of one call, over back-to-back calls on random data, so the host's time counts.
"""

import argparse
import gc
import importlib.util
import json
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from rich import box
from rich.console import Console
from rich.table import Table

from ottava.cli.bench import models, stock
from ottava.cli.bench.engine import Engine
from ottava.cli.bench.shapes import Cases, Crowded, Step
from ottava.cli.options import UsageError
from ottava.kernels.runtime.device import default_device
from ottava.pytorch.runtime import internals
from ottava.pytorch.runtime.tape import PATIENCE

Figures = dict[str, Any]  # "ms" and "peak_gib", or "error"
WARM_UP = PATIENCE + 3  # calls, after which every library's caches are warm
CROWD = 8  # multiprocessors, about what one NCCL collective takes


class Library(NamedTuple):
    package: str
    cases: Callable[[], Cases]
    key: Callable[[str], str] = str  # what a case of this library has in common with Ottava's case of the same work


def _shape_of(name: str) -> str:
    """Stock PyTorch has one case for all recipes, and one way to call experts."""
    return name.rpartition("/")[0].removesuffix("-packed").removesuffix("-ragged").removesuffix("-modules")


def _stock(package: str, mode: str) -> Library:
    return Library(package, lambda: chain(stock.cases(mode), models.stock_cases(mode)), _shape_of)


LIBRARIES = {
    "ottava": Library("ottava", lambda: chain(Engine("ottava").cases(), models.converted_cases())),
    "transformer_engine": Library("transformer_engine", lambda: Engine("transformer_engine").cases()),
    "torch": _stock("torch", "bf16"),
    "compiled": _stock("torch", "compiled"),
    "torchao": _stock("torchao", "torchao"),
}


def main(arguments: argparse.Namespace) -> int:
    device = default_device()
    if device.type != "cuda" and not arguments.only:
        raise UsageError("without a GPU the whole benchmark would take hours; pick small cases, as in --only host-128")
    if device.type != "cuda" and arguments.graph:
        raise UsageError("--graph needs a GPU; leave it out")
    libraries, wanted = _libraries(arguments.lib), _wanted(arguments.only, arguments.graph)
    results: dict[str, dict[str, Figures]] = {library: {} for library in libraries}
    for library in libraries:
        _, cases, key = LIBRARIES[library]
        for name, build in cases():
            if key(name) in map(key, wanted):
                results[library][name] = figures = run(build, arguments.graph)
                print(library, name, *figures.values(), file=sys.stderr)
                if arguments.graph and "error" in figures:  # a failed capture leaves torch's streams in disorder
                    raise UsageError(f"--graph cannot go on after {library} failed in {name}; leave that case out")
    Console(stderr=arguments.json).print(_table(wanted, results))
    if arguments.json:
        name = torch.cuda.get_device_name() if device.type == "cuda" else "cpu"
        print(json.dumps({"device": name, "graph": arguments.graph, **results}))
    return int(any("error" in figures for figures in results.get("ottava", {}).values()))


def _libraries(asked: Sequence[str] | None) -> list[str]:
    installed = [name for name, library in LIBRARIES.items() if importlib.util.find_spec(library.package)]
    for name in asked or ():
        if name not in installed:
            fault = "is not installed" if name in LIBRARIES else "is unknown"
            raise UsageError(f"--lib {name!r} {fault}; choose from {', '.join(installed)}")
    return list(asked or installed)


def _wanted(parts: Sequence[str] | None, graph: bool) -> list[str]:
    names = [name for name, _ in LIBRARIES["ottava"].cases() if not (graph and name.startswith("model/"))]
    for part in parts or ():
        if not any(part in name for name in names):
            hint = "; models need transformers, and run without --graph" if "model" in part else ""
            raise UsageError(f"--only {part!r} is in no case's name; those are like {names[-1]!r}{hint}")
    return [name for name in names if not parts or any(part in name for part in parts)]


def run(build: Callable[[], Step], graph: bool = False) -> Figures:
    gc.collect()  # the last case's tensors
    torch.cuda.empty_cache()
    torch.manual_seed(0)
    try:
        with default_device():
            step = build()
        timer = measure_crowded if isinstance(step, Crowded) else measure
        return {"ms": timer(_captured(step))["ms"]} if graph else timer(step)  # a replay allocates nothing
    except Exception as error:  # that a library cannot run a case is a result too
        return {"error": f"{type(error).__name__}: {error}".splitlines()[0][:140]}


def _captured(step: Step) -> Step:
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(WARM_UP):
            step()
    with torch.cuda.graph(graph, stream=side):
        step()
    return graph.replay


def measure(step: Step) -> Figures:
    gpu = torch.cuda.is_available()

    def burst(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            step()
        if gpu:
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / calls * 1e3

    burst(WARM_UP)
    calls = max(2, min(300, int(60 / burst(2))))
    if gpu:
        torch.cuda.reset_peak_memory_stats()
    ms = round(statistics.median(burst(calls) for _ in range(5)), 4)
    return {"ms": ms, "peak_gib": round(torch.cuda.max_memory_allocated() / 2**30, 2)} if gpu else {"ms": ms}


def measure_crowded(step: Step) -> Figures:
    """The GPU's time for one call, while sleeping kernels hold `CROWD` multiprocessors."""
    streams = [torch.cuda.Stream() for _ in range(CROWD)]

    def once() -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        for stream in streams:
            with torch.cuda.stream(stream):
                internals.sleep_on_gpu(100_000_000)  # cycles: about 50 ms, which outlasts the step
        internals.sleep_on_gpu(8_000_000)  # the host gets ahead meanwhile
        start.record()
        step()
        end.record()
        torch.cuda.synchronize()
        return start.elapsed_time(end)

    for _ in range(WARM_UP):
        step()
    return {"ms": round(statistics.median(once() for _ in range(5)), 4)}


def _table(names: list[str], results: dict[str, dict[str, Figures]]) -> Table:
    def cell(library: str, name: str) -> str:
        key = LIBRARIES[library].key
        figures = next((figures for own, figures in results[library].items() if key(own) == key(name)), {})
        return f"{figures['ms']:.3f}" if "ms" in figures else "failed" * bool(figures)

    table = Table("milliseconds", box=box.SIMPLE_HEAD)
    for library in results:
        table.add_column(library, justify="right")
    for name in names:
        table.add_row(name, *(cell(library, name) for library in results))
    return table
