"""Sequence parallelism's all-gathers, which carry codes and scales wherever ranks can cast their tokens apart."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ottava.common.dispatch import Backend, Dispatcher
from ottava.common.formats import ROW, Casts, Scheme
from ottava.common.hardware import Hardware
from ottava.kernels.device import hardware_of
from ottava.kernels.records import Basis, Matrix, Quantized, Source, describe
from ottava.pytorch.functional import linear
from ottava.pytorch.functional.cast import materialize
from ottava.pytorch.functional.linear import Copies, Deferred, Needs, Slot
from ottava.pytorch.parallel import codes, collectives
from ottava.pytorch.parallel.collectives import Ranks

EVERY_RANK = slice(None)


class Coming(NamedTuple):
    """A copy whose all-gather is under way."""

    own: Matrix
    of: Callable[[slice], Matrix]  # waits, and gives the tokens of a run of ranks
    ranks: Ranks


class Scattered(NamedTuple):
    """A columnwise copy whose tokens still lie across the ranks."""

    own: Quantized | Deferred
    ranks: Ranks


def arriving(copy: Any) -> Callable[[], Any]:
    """The function that gives a copy with all its tokens. If they are scattered, this starts to gather them."""
    if isinstance(copy, Coming):
        return lambda: copy.of(EVERY_RANK)
    if not isinstance(copy, Scattered):
        return lambda: copy
    own, ranks = copy
    if isinstance(own, Quantized):
        return functools.partial(codes.all_gather(own, 1, ranks), EVERY_RANK)
    rows = collectives.all_gather(own.parts[0], ranks)
    return lambda: own._replace(parts=(rows(),))


class Gathering(NamedTuple):
    """`linear.copies` of all ranks' tokens. The sums are this rank's, and a copy may be `Coming` or `Scattered`.

    Every backend gives the codes and scales that one rank would, given all the tokens.
    """

    source: Source
    treatment: Any
    needs: Needs
    dtype: torch.dtype
    slot: Slot | None
    ranks: Ranks
    basis: Basis | None = None
    saved: bool = False  # the columnwise copy waits for backward, so it must stay scattered

    def start(self) -> Copies:
        (rows, _, _, device), treatment = describe(self.source), self.treatment
        casts = treatment if isinstance(treatment, Casts) and not treatment.chained else Casts()
        schemes, hardware = tuple([s for s, needed in zip(casts[:2], self.needs) if needed]), hardware_of(device)
        whole_blocks = all(s is None or rows % _tokens_in_block(s, hardware) == 0 for s in schemes)
        return _gather.choose(_Problem(schemes, whole_blocks, treatment != Casts()), hardware).run(self)


class _Problem(NamedTuple):
    schemes: tuple[Any, ...]
    whole_blocks: bool
    casts: bool

    def __str__(self) -> str:
        return " and ".join(dict.fromkeys(str(scheme or "high precision") for scheme in self.schemes)) or "nothing"


def _tokens_in_block(scheme: Scheme, hardware: Hardware) -> int:
    return codes.TILE if scheme.microscaled and hardware.has_microscaling else scheme.alignment


def _codes_decline(problem: _Problem, hardware: Hardware) -> str | None:
    if None in problem.schemes:
        return "needs each copy to be a plain cast of the input"
    return None if problem.whole_blocks else "needs each rank's tokens to fill whole blocks"


def _cast_then_gather(job: Gathering) -> Copies:
    agree = functools.partial(_agreed, job.treatment, job.ranks)
    own = linear.copies(job.source, job.treatment, job.needs, job.dtype, job.slot, job.basis, agree)
    rowwise = _coming(own.rowwise, job.ranks) if job.needs.rowwise else None
    return Copies(rowwise, Scattered(own.columnwise, job.ranks) if job.needs.columnwise else None, sums=own.sums)


def _gather_only(job: Gathering) -> Copies:
    """One all-gather serves both copies."""
    own = linear.copies(job.source, job.treatment, Needs(True, False, job.needs.sums), job.dtype)
    rows = _coming(own.rowwise, job.ranks)
    columns: Any = Coming(own.rowwise.T, lambda run: rows.of(run).T, job.ranks)  # type: ignore[union-attr]
    if job.saved:
        columns = Scattered(Deferred((own.rowwise,), job.treatment, job.dtype, own.basis), job.ranks)
    return Copies(rows, columns if job.needs.columnwise else None, sums=own.sums)


def _gather_then_cast(job: Gathering) -> Copies:
    own, (rowwise, columnwise, sums) = materialize(job.source), job.needs
    needs = Needs(rowwise, columnwise and not job.saved)
    made = linear.copies(collectives.all_gather(own, job.ranks)(), job.treatment, needs, job.dtype, job.slot)
    later = Scattered(Deferred((own,), job.treatment, job.dtype, made.basis), job.ranks)
    total = own.sum(0, dtype=torch.float32) if sums else None
    return Copies(made.rowwise, later if columnwise and job.saved else made.columnwise, sums=total)


def _coming(own: Matrix, ranks: Ranks) -> Coming:
    return Coming(own, codes.all_gather(own, 0, ranks), ranks)


_gather = Dispatcher(
    "gather",
    [
        Backend("quantized", _cast_then_gather, _codes_decline),
        Backend("high precision", _gather_only, lambda problem, _: "casts nothing" if problem.casts else None),
        Backend("cast after", _gather_then_cast),
    ],
)


def _agreed(casts: Casts, ranks: Ranks, basis: Basis) -> Basis:
    """A scale that spans tokens must be the same on all ranks, even a delayed one whose amaxes they do not share."""
    scheme = casts.rowwise or casts.columnwise
    how: Any = "min" if scheme is not None and scheme.rule == "delayed" else "max"
    rowwise, columnwise = basis.rowwise, basis.columnwise
    if rowwise is not None and casts.rowwise is not None and casts.rowwise.block != ROW:
        rowwise = collectives.all_reduce(rowwise, ranks, how)()
    if columnwise is not None:
        shared = columnwise is basis.rowwise and rowwise is not basis.rowwise
        columnwise = rowwise if shared else collectives.all_reduce(columnwise, ranks, how)()
    return Basis(rowwise, columnwise, basis.slot)
