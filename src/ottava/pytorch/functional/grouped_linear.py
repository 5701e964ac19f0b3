"""How grouped tokens and expert weights become the operands of the three GEMMs, and what backward keeps of them."""

import itertools
import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ottava.common.dispatch import Backend
from ottava.common.formats import Casts
from ottava.common.plan import Treatment
from ottava.kernels.groups import Grouped, GroupedBasis, GroupedOperand, Groups, plain
from ottava.kernels.records import Request
from ottava.pytorch.functional.grouped_cast import Rows, cast, dequantize, measure
from ottava.pytorch.functional.grouped_epilogue import Finished, Pending, finish
from ottava.pytorch.functional.linear import Needs, Slot
from ottava.pytorch.op import Op


class Copies(NamedTuple):
    rowwise: Any
    columnwise: Any
    basis: GroupedBasis = GroupedBasis()
    plain: Tensor | None = None  # the matrix itself, if its sums are needed
    factor_grad: Tensor | None = None
    preactivation: Tensor | None = None  # the product of `Pending` rows, if it is their activation's input


class Parts(NamedTuple):
    """As the source of a `Deferred`: weights that are still to be joined."""

    parameters: tuple[Tensor, ...]


class Deferred(NamedTuple):
    """A columnwise copy still to be made, with the scales of the forward pass."""

    rows: Any
    casts: Casts
    dtype: torch.dtype
    basis: GroupedBasis


class Chained(NamedTuple):
    """A columnwise copy still to be made, from the decoded rowwise one."""

    rowwise: Grouped
    groups: Groups
    casts: Casts
    dtype: torch.dtype


Lazy = Grouped | Deferred | Chained


def built_in(treatment: Treatment) -> Casts:
    if not isinstance(treatment, Casts):
        raise NotImplementedError(f"grouped layers cannot run {treatment!r}; have qfactory return a built-in quantizer")
    return treatment


def copies(
    rows: Rows | Pending,
    casts: Casts,
    needs: Needs,
    dtype: torch.dtype,
    slot: Slot | None = None,
    basis: GroupedBasis | None = None,
    factor_grad: bool = False,
) -> Copies:
    """The needed copies, in one pass. Those left in high precision have `dtype`."""
    chained = needs.columnwise and casts.chained and casts.rowwise is not None
    across, down = needs.rowwise or chained, needs.columnwise and not chained
    rowwise, columnwise = casts.rowwise if across else None, casts.columnwise if down else None
    unquantized = (across and rowwise is None) or (down and columnwise is None) or needs.sums
    stored = rows.source if isinstance(rows, Rows) and isinstance(rows.source, Tensor) else None
    request = Request(rowwise, columnwise, unquantized and stored is None, factor_grad)
    made, basis, preactivation = _answer(rows, request, *(_basis(casts, slot) if basis is None else (basis, None)))
    if slot is not None:
        slot.record(casts, basis.rowwise, basis.columnwise)
    matrix: Any = (made.plain if stored is None else stored).to(dtype) if unquantized else None  # type: ignore[union-attr]
    second: Lazy | None = None
    if chained:
        assert made.rowwise is not None
        second = Chained(made.rowwise, rows.groups, Casts(None, casts.columnwise), dtype)
    elif down:
        second = made.columnwise or plain(matrix, True)
    first = made.rowwise or (plain(matrix, False) if across else None)
    return Copies(first, second, basis, matrix, made.factor_grad, preactivation)


def _basis(casts: Casts, slot: Slot | None) -> tuple[GroupedBasis | Casts, Tensor | None]:
    """Delayed scales and where their amaxes go, or else the schemes to measure for."""
    scheme = casts.rowwise or casts.columnwise
    if scheme is None or scheme.rule != "delayed":
        return Casts(casts.rowwise, None if casts.chained else casts.columnwise), None
    assert slot is not None
    return GroupedBasis(slot.scale, slot.scale, slot.position, slot.stride), slot.amax


def _answer(rows: Rows | Pending, request: Request, basis: GroupedBasis | Casts, amax: Tensor | None) -> Finished:
    if isinstance(rows, Pending):
        return finish(rows, request, basis, amax)
    basis = measure(rows, *basis[:2]) if isinstance(basis, Casts) else basis
    idle = isinstance(rows.source, Tensor) and not any(request[:2])
    return Finished(GroupedOperand() if idle else cast(rows, request, basis, amax), basis, None)


def ready(lazy: Lazy) -> Grouped:
    """Make a columnwise copy, if that is still to do."""
    if isinstance(lazy, Grouped):
        return lazy
    if isinstance(lazy, Chained):
        rows, basis = Rows(dequantize(lazy.rowwise, lazy.groups, lazy.dtype), lazy.groups), None
    else:
        rows, basis = lazy.rows, lazy.basis
    if isinstance(rows.source, Parts):
        rows = Rows(packed(rows.source.parameters), rows.groups)
    return ready(copies(rows, lazy.casts, Needs(False, True), lazy.dtype, None, basis).columnwise)


def side_by_side(parts: tuple[Tensor, ...]) -> Tensor | None:
    """Tensors of one shape, joined along their first dimension without a copy, if they lie that way in memory."""
    first = parts[0]
    if len(parts) == 1:
        return first
    if torch._C._len_torch_dispatch_stack() or first.is_meta:
        return None
    address, size = first.data_ptr(), first.nbytes
    if first.untyped_storage().nbytes() < first.storage_offset() * first.itemsize + len(parts) * size:
        return None
    adjacent = all(map(operator.eq, map(Tensor.data_ptr, parts), itertools.count(address, size)))
    if not adjacent or not all(map(Tensor.is_contiguous, parts)):
        return None
    return first.detach().as_strided((len(parts) * first.shape[0], *first.shape[1:]), first.stride())


def packed(parts: tuple[Tensor, ...]) -> Tensor:
    """The experts' weights, or biases, as the rows of one matrix."""
    whole = side_by_side(parts)
    if whole is None:
        whole = _gather(parts)
    return whole.reshape(-1, parts[0].shape[-1])


_gather = Op(
    "gather_experts",
    lambda parts: ("a copy, since the parameters are not side by side in memory, or are being traced", parts[0].device),
    lambda parts: parts[0].new_empty(len(parts) * parts[0].shape[0], *parts[0].shape[1:]),
    [Backend("torch", torch.cat)],
)
