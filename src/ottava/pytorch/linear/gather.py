"""Sequence parallelism's all-gathers. They carry codes and scales wherever each rank can quantize its tokens alone."""

import functools
from collections.abc import Callable
from typing import NamedTuple, cast

import torch
from torch import Tensor

from ottava.common.dispatch import Backend, Dispatcher
from ottava.common.formats import Casts, Scheme
from ottava.common.hardware import Hardware
from ottava.common.plan import Treatment
from ottava.kernels.operands import Operand, Quantized, ScaleInputs, Source, data_of, describe
from ottava.kernels.runtime.device import hardware_of
from ottava.pytorch.functional.cast import materialize
from ottava.pytorch.functional.copies import ColumnwiseCopy, Copies, Deferred, Needs, Slot, copies
from ottava.pytorch.linear import codes
from ottava.pytorch.linear.agreement import agreed
from ottava.pytorch.parallel import collectives
from ottava.pytorch.parallel.collectives import Ranks

EVERY_RANK = slice(None)


class InFlight(NamedTuple):
    """A copy whose all-gather is under way."""

    local: Operand  # this rank's tokens
    wait: Callable[[slice], Operand]  # returns the tokens of a slice of the ranks
    ranks: Ranks


class LocalShard(NamedTuple):
    """This rank's part of a columnwise copy, whose all-gather has not started."""

    local: ColumnwiseCopy | None
    ranks: Ranks


class GatheredCopies(NamedTuple):
    """`Copies` of all ranks' tokens, which may not have arrived yet. The sums are this rank's."""

    rowwise: Operand | InFlight | None
    columnwise: ColumnwiseCopy | InFlight | LocalShard | None
    sums: Tensor | None
    factor_grad: None = None
    preactivation: None = None
    picks: None = None


TokenCopies = Copies | GatheredCopies  # of a GEMM's input or of its result's gradient, on one rank or across several


def start_gather(copy: ColumnwiseCopy | InFlight | LocalShard | None) -> Callable[[], ColumnwiseCopy]:
    """Start to gather `copy` if it is a `LocalShard`. Returns the function that waits for it, with all its tokens."""
    if isinstance(copy, InFlight):
        return functools.partial(copy.wait, EVERY_RANK)
    if not isinstance(copy, LocalShard):
        return lambda: cast(ColumnwiseCopy, copy)
    local, ranks = copy
    if isinstance(local, Quantized):
        return functools.partial(codes.all_gather(local, 1, ranks), EVERY_RANK)
    assert isinstance(local, Deferred) and isinstance(local.source, Tensor)
    rows = collectives.all_gather(local.source, ranks)
    return lambda: local._replace(source=rows())


class GatherArgs(NamedTuple):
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
    saved: bool = False  # the columnwise copy waits for backward, so it must stay a `LocalShard`

    def start(self) -> GatheredCopies:
        (rows, _, _, device), treatment = describe(self.source), self.treatment
        casts = treatment if isinstance(treatment, Casts) and not treatment.chained else Casts()
        rowwise = (casts.rowwise,) if self.needs.rowwise else ()
        columnwise = (casts.columnwise,) if self.needs.columnwise else ()
        schemes = rowwise + columnwise
        hardware = hardware_of(device)
        whole_blocks = all(s is None or rows % _tokens_in_block(s, hardware) == 0 for s in schemes)
        return _gather.choose(_Problem(schemes, whole_blocks, treatment != Casts()), hardware).run(self)


class _Problem(NamedTuple):
    schemes: tuple[Scheme | None, ...]  # of the needed copies; None if high-precision, chained or custom
    whole_blocks: bool  # no block holds tokens of two ranks
    casts: bool  # any copy is quantized

    def __str__(self) -> str:
        return " and ".join(dict.fromkeys(str(scheme or "high precision") for scheme in self.schemes)) or "nothing"


def _tokens_in_block(scheme: Scheme, hardware: Hardware) -> int:
    return codes.ROW_ALIGNMENT if scheme.microscaled and hardware.has_microscaling else scheme.alignment


def _codes_decline(problem: _Problem, hardware: Hardware) -> str | None:
    if None in problem.schemes:
        return "needs each copy to be a plain cast of the input"
    return None if problem.whole_blocks else "needs each rank's tokens to fill whole blocks"


def _cast_then_gather(args: GatherArgs) -> GatheredCopies:
    assert isinstance(args.treatment, Casts)
    # Delayed scales must agree too: one scale decodes all ranks' codes, and the ranks may not share their amaxes.
    agree = functools.partial(agreed, args.treatment, (args.ranks,), ())
    local = copies(args.source, args.treatment, args.needs, args.dtype, args.slot, args.known, agree)
    rowwise = _in_flight(local.rowwise, args.ranks) if args.needs.rowwise else None
    columnwise = LocalShard(local.columnwise, args.ranks) if args.needs.columnwise else None
    return GatheredCopies(rowwise, columnwise, sums=local.sums)


def _gather_only(args: GatherArgs) -> GatheredCopies:
    """One all-gather serves both copies."""
    local = copies(args.source, args.treatment, Needs(rowwise=True, sums=args.needs.sums), args.dtype)
    rows = _in_flight(local.rowwise, args.ranks)
    assert isinstance(local.rowwise, Tensor)
    columns: InFlight | LocalShard = InFlight(
        local.rowwise.T, lambda rank_slice: data_of(rows.wait(rank_slice)).T, args.ranks
    )
    if args.saved:
        columns = LocalShard(Deferred(local.rowwise, args.treatment, args.dtype, local.scale_inputs), args.ranks)
    return GatheredCopies(rows, columns if args.needs.columnwise else None, sums=local.sums)


def _gather_then_cast(args: GatherArgs) -> GatheredCopies:
    local, (rowwise, columnwise, sums, _) = materialize(args.source), args.needs
    needs = Needs(rowwise, columnwise and not args.saved)
    made = copies(collectives.all_gather(local, args.ranks)(), args.treatment, needs, args.dtype, args.slot)
    later = LocalShard(Deferred(local, args.treatment, args.dtype, made.scale_inputs), args.ranks)
    total = local.sum(0, dtype=torch.float32) if sums else None
    return GatheredCopies(made.rowwise, later if columnwise and args.saved else made.columnwise, sums=total)


def _in_flight(local: Operand | None, ranks: Ranks) -> InFlight:
    assert local is not None
    return InFlight(local, codes.all_gather(local, 0, ranks), ranks)


_gather = Dispatcher(
    "gather",
    [
        Backend("quantized", _cast_then_gather, _codes_decline),
        Backend("high precision", _gather_only, lambda problem, _: "casts nothing" if problem.casts else None),
        Backend("cast after", _gather_then_cast),
    ],
)
