"""Sequence parallelism's all-gathers, which carry codes and scales wherever ranks can cast their tokens apart."""

import functools
from collections.abc import Callable
from typing import Literal, NamedTuple, cast

import torch
from torch import Tensor

from ottava.common.dispatch import Backend, Dispatcher
from ottava.common.formats import ROW, Casts, Scheme
from ottava.common.hardware import Hardware
from ottava.common.plan import Treatment
from ottava.kernels.operands import Operand, Quantized, ScaleInputs, Source, data_of, describe
from ottava.kernels.runtime.device import hardware_of
from ottava.pytorch.functional.cast import materialize
from ottava.pytorch.functional.copies import Deferred, Lazy, Needs, Slot, copies
from ottava.pytorch.linear import codes
from ottava.pytorch.parallel import collectives
from ottava.pytorch.parallel.collectives import Ranks

EVERY_RANK = slice(None)


class Coming(NamedTuple):
    """A copy whose all-gather is under way."""

    own: Operand
    of: Callable[[slice], Operand]  # waits, and gives the tokens of a run of ranks
    ranks: Ranks


class Scattered(NamedTuple):
    """A columnwise copy whose tokens still lie across the ranks."""

    own: Lazy | None
    ranks: Ranks


class Gathered(NamedTuple):
    """`Copies` of all ranks' tokens, which may not have arrived yet. The sums are this rank's."""

    rowwise: Operand | Coming | None
    columnwise: Lazy | Coming | Scattered | None
    sums: Tensor | None
    factor_grad: None = None
    preactivation: None = None


def arriving(copy: Lazy | Coming | Scattered | None) -> Callable[[], Lazy]:
    """The function that gives a copy with all its tokens. If they are scattered, this starts to gather them."""
    if isinstance(copy, Coming):
        return functools.partial(copy.of, EVERY_RANK)
    if not isinstance(copy, Scattered):
        return lambda: cast(Lazy, copy)
    own, ranks = copy
    if isinstance(own, Quantized):
        return functools.partial(codes.all_gather(own, 1, ranks), EVERY_RANK)
    assert isinstance(own, Deferred) and isinstance(own.source, Tensor)
    rows = collectives.all_gather(own.source, ranks)
    return lambda: own._replace(source=rows())


class Gathering(NamedTuple):
    """The arguments of `copies`, for all ranks' tokens.

    Every backend gives the codes and scales that one rank would, given all the tokens.
    """

    source: Source
    treatment: Treatment
    needs: Needs
    dtype: torch.dtype
    slot: Slot | None
    ranks: Ranks
    known: ScaleInputs | None = None
    saved: bool = False  # the columnwise copy waits for backward, so it must stay scattered

    def start(self) -> Gathered:
        (rows, _, _, device), treatment = describe(self.source), self.treatment
        casts = treatment if isinstance(treatment, Casts) and not treatment.chained else Casts()
        schemes = (casts.rowwise,) * self.needs.rowwise + (casts.columnwise,) * self.needs.columnwise
        hardware = hardware_of(device)
        whole_blocks = all(s is None or rows % _tokens_in_block(s, hardware) == 0 for s in schemes)
        return _gather.choose(_Problem(schemes, whole_blocks, treatment != Casts()), hardware).run(self)


class _Problem(NamedTuple):
    schemes: tuple[Scheme | None, ...]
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


def _cast_then_gather(job: Gathering) -> Gathered:
    assert isinstance(job.treatment, Casts)
    agree = functools.partial(_agreed, job.treatment, job.ranks)
    own = copies(job.source, job.treatment, job.needs, job.dtype, job.slot, job.known, agree)
    rowwise = _coming(own.rowwise, job.ranks) if job.needs.rowwise else None
    return Gathered(rowwise, Scattered(own.columnwise, job.ranks) if job.needs.columnwise else None, sums=own.sums)


def _gather_only(job: Gathering) -> Gathered:
    """One all-gather serves both copies."""
    own = copies(job.source, job.treatment, Needs(True, False, job.needs.sums), job.dtype)
    rows = _coming(own.rowwise, job.ranks)
    assert isinstance(own.rowwise, Tensor)
    columns: Coming | Scattered = Coming(own.rowwise.T, lambda run: data_of(rows.of(run)).T, job.ranks)
    if job.saved:
        columns = Scattered(Deferred(own.rowwise, job.treatment, job.dtype, own.scale_inputs), job.ranks)
    return Gathered(rows, columns if job.needs.columnwise else None, sums=own.sums)


def _gather_then_cast(job: Gathering) -> Gathered:
    own, (rowwise, columnwise, sums, _) = materialize(job.source), job.needs
    needs = Needs(rowwise, columnwise and not job.saved)
    made = copies(collectives.all_gather(own, job.ranks)(), job.treatment, needs, job.dtype, job.slot)
    later = Scattered(Deferred(own, job.treatment, job.dtype, made.scale_inputs), job.ranks)
    total = own.sum(0, dtype=torch.float32) if sums else None
    return Gathered(made.rowwise, later if columnwise and job.saved else made.columnwise, sums=total)


def _coming(own: Operand | None, ranks: Ranks) -> Coming:
    assert own is not None
    return Coming(own, codes.all_gather(own, 0, ranks), ranks)


_gather = Dispatcher(
    "gather",
    [
        Backend("quantized", _cast_then_gather, _codes_decline),
        Backend("high precision", _gather_only, lambda problem, _: "casts nothing" if problem.casts else None),
        Backend("cast after", _gather_then_cast),
    ],
)


def _agreed(casts: Casts, ranks: Ranks, own: ScaleInputs) -> ScaleInputs:
    """A scale that spans tokens must be the same on all ranks, even a delayed one whose amaxes they do not share."""
    scheme = casts.rowwise or casts.columnwise
    how: Literal["min", "max"] = "min" if scheme is not None and scheme.rule == "delayed" else "max"
    rowwise, columnwise = own.rowwise, own.columnwise
    if rowwise is not None and casts.rowwise is not None and casts.rowwise.block != ROW:
        rowwise = collectives.all_reduce(rowwise, ranks, how)()
    if columnwise is not None:
        shared = columnwise is own.rowwise and rowwise is not own.rowwise
        columnwise = rowwise if shared else collectives.all_reduce(columnwise, ranks, how)()
    return ScaleInputs(rowwise, columnwise, own.slot)
