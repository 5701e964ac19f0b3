"""How a matrix becomes the operands of a linear's three GEMMs, and what backward keeps of it.

fprop:  y  = x  @ w.T    from the rowwise copies of x and w
dgrad:  dx = dy @ w      from the rowwise copy of dy and the columnwise copy of w
wgrad:  dw = dy.T @ x    from the columnwise copies of dy and x
"""

import itertools
import operator
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ottava.common.dispatch import Backend
from ottava.common.formats import TENSOR, Casts, Scheme
from ottava.common.plan import Treatment
from ottava.kernels.operands import (
    CastResult,
    Gathered,
    Grouped,
    Groups,
    Operand,
    Product,
    Quantized,
    Request,
    ScaleInputs,
    Source,
    Stacked,
    describe,
)
from ottava.kernels.runtime.device import hardware_of
from ottava.pytorch.functional import epilogue, grouped_gemm
from ottava.pytorch.functional.cast import cast, dequantize, materialize, measure
from ottava.pytorch.functional.epilogue import ActivatedProduct, Castable, Finished
from ottava.pytorch.functional.gemm import gemm
from ottava.pytorch.functional.transpose import transposed
from ottava.pytorch.runtime import internals, tape
from ottava.pytorch.runtime.op import Op

Agree = Callable[[ScaleInputs], ScaleInputs]  # from this rank's amaxes to those of the whole matrix
_MOST_OTHERS = 3  # parts that a cast reads beside the first. Each costs every row a comparison


class Slot(NamedTuple):
    """Where a delayed cast reads its scale and records its amax."""

    scale: Tensor  # `[slots]`
    amax: Tensor  # the history, `[length, slots]`, of which row 0 is written
    position: int
    stride: int  # to the same slot of the next expert

    def record(self, amaxes: Tensor, fills_gaps: bool = False) -> None:
        """Raise the recorded amaxes to these: `[1]`, or `[experts, parts]`.

        With `fills_gaps`, an expert that has no tokens gets the largest of its peers'.
        """
        amaxes = amaxes.view(amaxes.shape[0], -1).amax(1)
        amaxes = torch.where(amaxes > 0, amaxes, amaxes.max()) if fills_gaps else amaxes
        self.amax[0, self.position :: self.stride][: amaxes.shape[0]].clamp_min_(amaxes)


class Parts(NamedTuple):
    """A matrix whose rows lie in several tensors: `parameters_split`, or a parameter for each expert."""

    tensors: tuple[Tensor, ...]
    groups: Groups | None = None
    swapped: bool = False  # they hold the matrix's transpose, whose two copies serve in each other's role

    def joined(self) -> Source:
        """The matrix as it is stored."""
        if self.groups is None:
            return joined(self.tensors)
        return Grouped(stacked(self.tensors), self.groups)

    def source_for(self, treatment: Treatment) -> Source:
        """The same, but where only a cast reads it, a few dense parts stay where they are."""
        first, *others = self.tensors
        only_cast = isinstance(treatment, Casts) and treatment.rowwise is not None and treatment.columnwise is not None
        alike = all(part.dtype == first.dtype and part.stride() == (first.shape[1], 1) for part in self.tensors)
        if only_cast and alike and self.groups is None and 0 < len(others) <= _MOST_OTHERS:
            return Stacked(first, tuple(others))
        return self.joined()


# Three kinds of columnwise copy that are still to be made. `ready` makes them.


class Deferred(NamedTuple):
    """To be cast from the original, with the scales of the forward pass. So no copy of a weight outlives its GEMM."""

    source: Source | Parts
    treatment: Treatment
    dtype: torch.dtype
    scale_inputs: ScaleInputs


class FromRowwise(NamedTuple):
    """To be cast from the decoded rowwise copy."""

    rowwise: Quantized
    columns: int
    dtype: torch.dtype
    scheme: Scheme | None


class Mirrored(NamedTuple):
    """To be the transposed codes of the rowwise copy."""

    rowwise: Quantized
    columns: int


ColumnwiseCopy = Operand | Deferred | FromRowwise | Mirrored | Gathered  # made, to be made, or left to the GEMM


class Needs(NamedTuple):
    """Which fields of `Copies` a caller wants."""

    rowwise: bool = False
    columnwise: bool = False
    sums: bool = False
    factor_grad: bool = False


class Copies(NamedTuple):
    """A matrix `x` as GEMM operands: `rowwise` stands for `x`, and `columnwise` for `x.T`."""

    rowwise: Operand | None
    columnwise: ColumnwiseCopy | None
    scale_inputs: ScaleInputs = ScaleInputs()
    sums: Tensor | None = None  # of the columns, in FP32: `[columns]`, or `[experts, columns]`
    factor_grad: Tensor | None = None  # `[rows]`: the gradient of the router probabilities
    preactivation: Tensor | None = None  # the result of an `ActivatedProduct`'s GEMM, if that is the activation's input
    picks: Tensor | None = None  # `rowwise` holds each token once, and its GEMM gathers these


def can_swap(treatment: Treatment) -> bool:
    """Whether a matrix's copies can be cast from its transpose: not if one starts from the other, or is a user's."""
    return isinstance(treatment, Casts) and not treatment.chained


def copies(
    source: Castable | Parts,
    treatment: Treatment,
    needs: Needs,
    dtype: torch.dtype,
    slot: Slot | None = None,
    known: ScaleInputs | None = None,
    agree: Agree | None = None,
) -> Copies:
    """The needed copies of `source`, in one pass where the schemes allow. Those left in high precision have `dtype`.

    `known` holds amaxes or scales that need not be measured again. `agree` turns this rank's into those of all ranks.
    """
    if isinstance(source, Parts) and source.swapped:
        assert isinstance(treatment, Casts)
        treatment, needs = Casts(treatment.columnwise, treatment.rowwise), Needs(needs.columnwise, needs.rowwise)
        turned = copies(source.joined(), treatment, needs, dtype, slot, known, agree)
        return Copies(
            None if turned.columnwise is None else ready(turned.columnwise), turned.rowwise, turned.scale_inputs
        )
    source = source.source_for(treatment) if isinstance(source, Parts) else source
    if not isinstance(treatment, Casts):
        return _custom_copies(source, treatment, needs, dtype)
    if (listed := _left_to_gemm(source, treatment, needs, dtype)) is not None:
        return Copies(listed.x if needs.rowwise else None, listed if needs.columnwise else None, picks=listed.picks)
    groups, device, columns, stored = _outline(source)
    chained = needs.columnwise and treatment.chained and treatment.rowwise is not None
    wants_rowwise = needs.rowwise or chained
    wants_columnwise = needs.columnwise and not chained  # from this pass
    rowwise = treatment.rowwise if wants_rowwise else None
    columnwise = treatment.columnwise if wants_columnwise else None
    sums_in_cast, sums_by_gemm = needs.sums and groups is None, needs.sums and groups is not None
    wants_unquantized = (wants_rowwise and rowwise is None) or (wants_columnwise and columnwise is None) or sums_by_gemm
    hardware = hardware_of(device)
    swizzled = hardware.has_microscaling if groups is None else grouped_gemm.takes_codes(hardware)
    decoded = groups is not None and not swizzled  # which spares the grouped GEMM a pass
    request = Request(
        rowwise,
        columnwise,
        plain=wants_unquantized and stored is None,
        sums=sums_in_cast,
        swizzled=swizzled,
        decoded=decoded,
        factor_grad=needs.factor_grad,
    )

    if stored is not None and treatment.rowwise is None and treatment.columnwise is None:
        made = Finished(CastResult(sums=stored.sum(0, dtype=torch.float32) if sums_in_cast else None))
    else:
        made = _cast(source, treatment, request, slot, known, agree)
    result, matrix = made.result, None
    if wants_unquantized:
        matrix = result.plain if stored is None else stored
        matrix = matrix if matrix is None or matrix.dtype == dtype else matrix.to(dtype)

    columnwise_copy: ColumnwiseCopy | None = result.columnwise
    if chained and result.rowwise is not None:
        columnwise_copy = FromRowwise(result.rowwise, columns, dtype, treatment.columnwise)
    elif wants_columnwise and columnwise_copy is None and matrix is not None:
        columnwise_copy = matrix.T
    sums = _sums_by_group(matrix, groups) if needs.sums and groups is not None and matrix is not None else result.sums
    rowwise_copy = result.rowwise or (matrix if wants_rowwise else None)
    return Copies(rowwise_copy, columnwise_copy, made.scale_inputs, sums, result.factor_grad, made.preactivation)


def _left_to_gemm(source: Castable, casts: Casts, needs: Needs, dtype: torch.dtype) -> Gathered | None:
    """The gathered rows that `source` stands for, if nothing but grouped GEMMs read them, and in high precision."""
    if not isinstance(source, Grouped) or not isinstance(source.source, Gathered) or source.factors is not None:
        return None
    if casts.rowwise is not None or casts.columnwise is not None or needs.sums:
        return None
    return Gathered(source.source.x.to(dtype).contiguous(), source.source.picks)


class _Outline(NamedTuple):
    groups: Groups | None
    device: torch.device
    columns: int
    stored: Tensor | None  # the matrix, if it is in memory as it is


def _outline(source: Castable) -> _Outline:
    if isinstance(source, ActivatedProduct):
        return _Outline(source.product.groups, source.product.device, source.columns, None)
    _, columns, _, device = describe(source)
    inner, groups, factors = source if isinstance(source, Grouped) else (source, None, None)
    return _Outline(groups, device, columns, inner if isinstance(inner, Tensor) and factors is None else None)


def _cast(
    source: Castable, casts: Casts, request: Request, slot: Slot | None, known: ScaleInputs | None, agree: Agree | None
) -> Finished:
    """Measure amaxes or read delayed scales, for both copies even if one is made later. Then cast as `request` says."""
    scheme, amax = casts.rowwise or casts.columnwise, None
    if known is None and scheme is not None and scheme.rule == "delayed":
        assert slot is not None
        known, amax = ScaleInputs(slot.scale, slot.scale, slot.position, slot.stride), slot.amax
    measured = Casts(casts.rowwise, None if casts.chained else casts.columnwise)
    if isinstance(source, ActivatedProduct):
        made = epilogue.finish(source, request, known or measured, amax)
        known = made.scale_inputs
    else:
        known = known or measure(source, measured.rowwise, measured.columnwise)
        agreed = known if agree is None else agree(known)
        made = Finished(cast(source, request, agreed, amax), agreed)
    peak = known.columnwise if casts.rowwise is None else known.rowwise
    if slot is not None and peak is not None and scheme is not None and (scheme.block, scheme.rule) == (TENSOR, "fp32"):
        slot.record(peak, fills_gaps=True)  # current scaling stands in for delayed scales that have seen no data
    return made


def _sums_by_group(matrix: Tensor, groups: Groups) -> Tensor:
    """Each expert's column sums, `[experts, columns]`, as `ones.T @ matrix`. `ones` has 8 columns: TMA's 16 bytes."""
    ones = matrix.new_ones(matrix.shape[0], 8)
    return gemm(Product(ones.T, matrix.T, torch.float32, groups=groups, gemm="wgrad"))[::8]


def _custom_copies(source: Castable, quantizer: Callable[[Tensor], Tensor], needs: Needs, dtype: torch.dtype) -> Copies:
    """A user's own quantizer returns one of our quantized tensors, or anything that can dequantize itself."""
    tape.abandon()
    uncast = copies(source, Casts(), needs._replace(rowwise=True, columnwise=False), dtype)
    assert isinstance(uncast.rowwise, Tensor)
    x, groups = uncast.rowwise, _outline(source).groups
    if uncast.picks is not None:  # the quantizer must see the rows, so their gathering cannot be left to the GEMM
        x, uncast = materialize(Gathered(x, uncast.picks)), uncast._replace(picks=None)
    if groups is None:
        rowwise, columnwise = _operands_of(quantizer(x), dtype)
        return uncast._replace(rowwise=rowwise, columnwise=columnwise if needs.columnwise else None)
    # Each expert's rows go to the quantizer on their own, and the GEMMs take the values that come back.
    rowwise, columnwise = torch.zeros_like(x), torch.zeros_like(x).T
    for span in groups.spans():
        if span.size:
            expert_rowwise, expert_columnwise = _operands_of(quantizer(x[span.rows]), dtype)
            rowwise[span.rows] = _values(expert_rowwise, x.shape[1], dtype)
            columnwise[:, span.rows] = _values(expert_columnwise, span.size, dtype)
    return uncast._replace(rowwise=rowwise, columnwise=columnwise if needs.columnwise else None)


def _operands_of(result: Tensor, dtype: torch.dtype) -> tuple[Operand, Operand]:
    """The rowwise and the columnwise operand in what a user's quantizer has returned."""
    made = getattr(result, "copies", CastResult())
    if made.rowwise is not None and made.columnwise is not None:
        return made.rowwise, made.columnwise
    decoded = (result if type(result) is Tensor else result.dequantize()).to(dtype)
    return made.rowwise or decoded, made.columnwise or decoded.T


def _values(operand: Operand, columns: int, dtype: torch.dtype) -> Tensor:
    return dequantize(operand, columns, dtype) if isinstance(operand, Quantized) else operand


def ready(lazy: ColumnwiseCopy) -> Operand:
    """The columnwise copy, which is made now if that was still to do. It must not stand for gathered rows."""
    copy, picks = ready_or_listed(lazy)
    assert picks is None
    return copy


def ready_or_listed(lazy: ColumnwiseCopy) -> tuple[Operand, Tensor | None]:
    """`ready`, for a GEMM that can gather: the operand, and its picks if it has any."""
    if isinstance(lazy, Gathered):
        return lazy.x.T, lazy.picks
    if isinstance(lazy, Mirrored):
        return transposed(lazy.rowwise, lazy.columns), None
    if isinstance(lazy, FromRowwise):
        matrix, groups = dequantize(lazy.rowwise, lazy.columns, lazy.dtype), lazy.rowwise.groups
        source = matrix if groups is None else Grouped(matrix, groups)
        made = copies(source, Casts(None, lazy.scheme), Needs(columnwise=True), lazy.dtype)
    elif isinstance(lazy, Deferred):
        made = copies(lazy.source, lazy.treatment, Needs(columnwise=True), lazy.dtype, known=lazy.scale_inputs)
    else:
        return lazy, None
    assert made.columnwise is not None
    return ready_or_listed(made.columnwise)


def joined(parts: tuple[Tensor, ...]) -> Tensor:
    """`parts`, one after another along their first dimension."""
    if len(parts) == 1:
        return parts[0]
    if not parts[0].is_cpu:
        return torch.cat(parts)
    with torch.autocast("cpu", enabled=False):  # under it, `cat` refuses the other 16-bit dtype
        return torch.cat(parts)


def side_by_side(parts: tuple[Tensor, ...]) -> Tensor | None:
    """Like `joined` for tensors of one shape, but a view. None unless they are adjacent in memory."""
    first = parts[0]
    if len(parts) == 1:
        return first
    if internals.dispatch_modes() or first.is_meta:
        return None
    address, size = first.data_ptr(), first.nbytes
    if first.untyped_storage().nbytes() < first.storage_offset() * first.itemsize + len(parts) * size:
        return None
    adjacent = all(map(operator.eq, map(Tensor.data_ptr, parts), itertools.count(address, size)))
    if not adjacent or not all(map(Tensor.is_contiguous, parts)):
        return None
    return first.detach().as_strided((len(parts) * first.shape[0], *first.shape[1:]), first.stride())


def stacked(parts: tuple[Tensor, ...]) -> Tensor:
    """The experts' parameters as one matrix: `[experts * out, in]` for weights, or `[experts, out]` for biases."""
    whole = side_by_side(parts)
    return (_gather(parts) if whole is None else whole).reshape(-1, parts[0].shape[-1])


_gather = Op(
    "gather_experts",
    lambda parts: ("a copy, since the parameters are not side by side in memory, or are being traced", parts[0].device),
    lambda parts: parts[0].new_empty(len(parts) * parts[0].shape[0], *parts[0].shape[1:]),
    [Backend("torch", joined)],
)
