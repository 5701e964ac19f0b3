"""Ranks that each cast a part of one matrix agree on every scale that spans their parts."""

import functools
from typing import Literal

from torch import Tensor

from ottava.common.formats import Casts, Scheme
from ottava.common.plan import Treatment
from ottava.kernels.operands import ScaleInputs
from ottava.pytorch.functional.copies import Agree
from ottava.pytorch.parallel import collectives
from ottava.pytorch.parallel.placements import Peers


def agreement(treatment: Treatment, rows: Peers, columns: Peers, swapped: bool = False) -> Agree | None:
    """How to agree on the amaxes of a matrix whose other `rows` and `columns` lie on these ranks. None is no need.

    Delayed scales need nothing here: their amaxes are shared when a step ends. A `swapped` matrix is cast transposed.
    """
    if not (rows or columns) or not isinstance(treatment, Casts) or _is_delayed(treatment):
        return None
    if swapped:
        return functools.partial(agreed, Casts(treatment.columnwise, treatment.rowwise), columns, rows)
    return functools.partial(agreed, treatment, rows, columns)


def agreed(casts: Casts, rows: Peers, columns: Peers, local: ScaleInputs) -> ScaleInputs:
    """All-reduce to the largest amax, or to the smallest delayed scale."""
    how: Literal["min", "max"] = "min" if _is_delayed(casts) else "max"

    def reduced(values: Tensor | None, scheme: Scheme | None, along: Peers) -> Tensor | None:
        """A scale for each row of a copy spans only the ranks `along` that row. Any other spans them all."""
        if values is None or scheme is None:
            return values
        for ranks in along if scheme.by_row else rows + columns:
            values = collectives.all_reduce(values, ranks, how)()
        return values

    rowwise = reduced(local.rowwise, casts.rowwise, columns)
    shared = local.columnwise is local.rowwise and casts.rowwise is not None
    columnwise = rowwise if shared else reduced(local.columnwise, casts.columnwise, rows)
    return local._replace(rowwise=rowwise, columnwise=columnwise)


def _is_delayed(casts: Casts) -> bool:
    scheme = casts.rowwise or casts.columnwise
    return scheme is not None and scheme.rule == "delayed"
