"""`ottava check`: each backend that this machine can run, against its reference and against its own reruns."""

import argparse
import concurrent.futures
import itertools
import multiprocessing
import os
import platform
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import torch
from rich import box
from rich.console import Console
from rich.table import Table
from torch import Tensor

import ottava
from ottava.cli.check.cases import Case, all_cases
from ottava.cli.check.reruns import Rerun, all_reruns, changes
from ottava.common.dispatch import backends_by_op
from ottava.common.recipe import Recipe
from ottava.kernels.runtime.device import default_device, hardware_of
from ottava.pytorch.runtime.trial import distance

ROUNDING = 0.01  # what a few roundings to BF16 may add up to
REFERENCES = "reference", "apart"  # the second is that of an op that fuses others
RUNS = 50  # of each rerun
WORKERS = 12  # on a GPU, where compiling takes most of the time and each process some 0.5 GiB


class Finding(NamedTuple):
    """A backend's error in one case, as a share of what is allowed, or why there is none."""

    op: str
    backend: str
    case: str
    share: float = 0.0
    declined: str | None = None
    raised: str | None = None

    @property
    def failed(self) -> bool:
        return self.raised is not None or not self.share <= 1


def main(_arguments: argparse.Namespace) -> int:
    device, chosen = default_device(), list(all_cases())
    console = Console(markup=False, highlight=False)  # a reason may name an extra, in brackets
    console.print(_versions(device))
    with console.status("compiling and comparing"):
        if device.type == "cuda":
            workers, context = min(WORKERS, os.cpu_count() or 1), multiprocessing.get_context("spawn")
            with concurrent.futures.ProcessPoolExecutor(workers, context, _hush) as pool:
                compared, repeated = pool.map(examine, chosen), pool.map(repeat, all_reruns())
                findings = [*itertools.chain(*compared), *repeated]
        else:
            findings = [finding for case in chosen for finding in examine(case)]
    console.print(_table(findings))
    failures = [finding for finding in findings if finding.failed]
    for op, backend, case, share, _, raised in failures:
        print(f"MISMATCH {op} on {backend}, in {case!r}: {raised or f'{share:.2g} times the allowed error'}")
    print(f"{len(failures)} of {sum(finding.declined is None for finding in findings)} comparisons failed")
    return int(bool(failures))


def _hush() -> None:
    """Torch warns, and mends it, when a process's first backward pass starts with a matmul."""
    warnings.filterwarnings("ignore", "Attempting to run cuBLAS, but there was no current CUDA context")


def _versions(device: torch.device) -> str:
    found = hardware_of(device)
    gpu = f"{torch.cuda.get_device_name(device)}, SM{found.capability}" if device.type == "cuda" else "no GPU"
    parts = {"Triton": found.triton, "CUDA": found.cuda, "cuDNN": found.cudnn, "its frontend": found.cudnn_frontend}
    software = "".join(f", {name} {'.'.join(map(str, version))}" for name, version in parts.items() if version)
    python = platform.python_version()
    return f"{gpu}\nOttava {ottava.__version__}, Python {python}, torch {torch.__version__}{software}"


def examine(case: Case) -> list[Finding]:
    """Where quantization is the larger error, a backend may stray from its reference by that much."""
    backends = backends_by_op()
    references = {op: name for op, names in backends.items() for name in names if name in REFERENCES}
    with ottava.explain() as report:
        want = _results(case, case.recipe, references)
    exact = want if case.recipe is None else _results(case, None, references)
    allowed = [max(ROUNDING, distance(*pair)) for pair in zip(want, exact)]

    def compare(blank: Finding) -> Finding:
        got = _results(case, case.recipe, references | {blank.op: blank.backend})
        shares = torch.tensor([distance(a, b) / limit for a, b, limit in zip(got, want, allowed)])
        return blank._replace(share=shares.max().item())

    used = [op for op in references if report.backends(op)]
    blanks = [Finding(op, name, case.name) for op in used for name in backends[op] if name not in REFERENCES]
    return [_attempt(compare, blank) for blank in blanks]


def repeat(rerun: Rerun) -> Finding:
    """The finding is put down to the first backend that the rerun forces."""

    def count(blank: Finding) -> Finding:
        changed = [f"{name} changed in {runs} of {RUNS} runs" for name, runs in changes(rerun, RUNS).items()]
        return blank._replace(raised="; ".join(changed) or None)

    op, backend = next(iter(rerun.backends.items()))
    return _attempt(count, Finding(op, backend, f"reruns of {rerun.name}"))


def _attempt(fill_in: Callable[[Finding], Finding], blank: Finding) -> Finding:
    try:
        return fill_in(blank)
    except ottava.BackendError as error:
        reason = str(error).rpartition(f": {blank.backend} ")[2]
        return blank._replace(raised=reason) if "self-check" in reason else blank._replace(declined=reason)
    except Exception as error:  # a kernel that does not compile is a finding too
        return blank._replace(raised=f"{type(error).__name__}: {error}")


def _results(case: Case, recipe: Recipe | None, forced: Mapping[str, str]) -> list[Tensor]:
    torch.manual_seed(0)
    with ottava.force(**forced):
        return case.run(recipe)


def _table(findings: list[Finding]) -> Table:
    table = Table("op", "backend", "result", box=box.SIMPLE_HEAD)
    for row in _rows(findings):
        table.add_row(*row)
    return table


def _rows(findings: list[Finding]) -> Iterator[tuple[str, str, str]]:
    for op, backend in sorted({finding[:2] for finding in findings}):
        own = [finding for finding in findings if finding[:2] == (op, backend)]
        ran = [finding for finding in own if finding.declined is None]
        if not ran:
            yield op, backend, f"not run: {own[0].declined}"
        elif any(finding.failed for finding in ran):
            yield op, backend, f"MISMATCH in {sum(finding.failed for finding in ran)} of {len(ran)}"
        else:
            yield op, backend, f"agrees in {len(ran)}, within {max(f.share for f in ran):.0%} of the allowed error"
