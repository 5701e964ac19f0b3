"""Grouped quantization ops: `groups_of` lays the groups out, `measure` and `cast` treat each as a matrix of its own."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ottava import kernels
from ottava.common.dispatch import Backend
from ottava.common.formats import ROW, Scheme, ceil_div, needing_amax
from ottava.kernels.groups import SLAB, Grouped, GroupedBasis, GroupedOperand, Groups, empty_grouped, form_of
from ottava.kernels.records import Activated, ActivationGrad, Request, Source, describe, empty_quantized
from ottava.pytorch.functional import reference, sources
from ottava.pytorch.functional.cast import CastProblem, seeds_for
from ottava.pytorch.op import Op, needs_triton


class Rows(NamedTuple):
    """A source whose rows fall into groups, and are multiplied by `factors` if there are any."""

    source: Source
    groups: Groups
    factors: Tensor | None = None


def check_sizes(sizes: list[int], rows: int) -> None:
    if min(sizes) < 0 or sum(sizes) > rows:
        fault = "are negative" if min(sizes) < 0 else f"add up to {sum(sizes)}"
        raise ValueError(f"the group sizes {sizes} {fault}; pass counts that fit the input's {rows} rows")


def _empty_groups(sizes: Tensor, rows: int) -> Groups:
    experts = sizes.shape[0]
    spans = experts + 1 + Groups(sizes, experts, rows).slabs
    return Groups(torch.empty(spans, 4, dtype=torch.int32, device=sizes.device), experts, rows)


def _groups_triton(sizes: Tensor, rows: int) -> Groups:
    groups = _empty_groups(sizes, rows)
    kernels.spans.fill(sizes, groups)
    return groups


def _groups_reference(sizes: Tensor, rows: int) -> Groups:
    counts, spans, start, first = sizes.tolist(), [], 0, 0
    check_sizes(counts, rows)
    for group, size in enumerate([*counts, rows - sum(counts)]):
        spans.append([group, start, size, first])
        start, first = start + size, first + ceil_div(size, SLAB)
    by_slab = [span for span in spans for _ in range(ceil_div(span[2], SLAB))]
    spare = [spans[-1]] * (Groups(sizes, len(counts), rows).slabs - first)
    return Groups(torch.tensor(spans + by_slab + spare, dtype=torch.int32, device=sizes.device), len(counts), rows)


# groups_of(sizes, rows)
groups_of = Op(
    "groups",
    lambda sizes, rows: (f"{sizes.shape[0]} experts", sizes.device),
    _empty_groups,
    [Backend("triton", _groups_triton, needs_triton), Backend("reference", _groups_reference)],
)


def _label(rows: Rows) -> str:
    return sources.label(rows.source) + " x row factors" * (rows.factors is not None)


def _values(rows: Rows) -> Tensor:
    """In FP32, but rounded as if they had been stored."""
    x = sources.compute(rows.source)
    return (x if rows.factors is None else x * rows.factors[:, None]).to(describe(rows.source)[2]).float()


def _slabs(x: Tensor, groups: Groups) -> Iterator[tuple[int, int, Tensor]]:
    """The group, the number and the 128 rows of each slab."""
    for group, start, size, first in groups.spans():
        for slab, part in enumerate(x[start : start + size].split(SLAB) if size else (), first):
            yield group, slab, part if len(part) == SLAB else F.pad(part, (0, 0, 0, SLAB - len(part)))


def measure(rows: Rows, rowwise: Scheme | None, columnwise: Scheme | None) -> GroupedBasis:
    """The amaxes that these schemes need before a cast, in one pass."""
    return _needed(_measure, rows, rowwise, columnwise)


def empty_basis(rows: Rows, rowwise: Scheme | None, columnwise: Scheme | None) -> GroupedBasis:
    return _needed(_empty_amaxes, rows, rowwise, columnwise)


def _needed(take: Callable[..., GroupedBasis], rows: Rows, *schemes: Scheme | None) -> GroupedBasis:
    rowwise, columnwise = needing_amax(*schemes)
    if rowwise is None and columnwise is None:
        return GroupedBasis()
    if rowwise is not None and rowwise == columnwise and rowwise.block != ROW and rowwise.hadamard is None:
        amax = take(rows, rowwise, None).rowwise
        return GroupedBasis(amax, amax)
    return take(rows, rowwise, columnwise)


def _empty_amaxes(rows: Rows, rowwise: Scheme | None, columnwise: Scheme | None) -> GroupedBasis:
    (_, columns, _, device), groups = describe(rows.source), rows.groups

    def empty(scheme: Scheme, *lines: int) -> Tensor:
        if scheme.block == ROW:
            return torch.zeros(lines, dtype=torch.float32, device=device)
        return torch.empty(groups.experts, groups.amax_parts, dtype=torch.float32, device=device)

    return GroupedBasis(
        rowwise and empty(rowwise, groups.slabs, SLAB), columnwise and empty(columnwise, groups.experts, columns)
    )


def _measure_triton(rows: Rows, rowwise: Scheme | None, columnwise: Scheme | None) -> GroupedBasis:
    amaxes = _empty_amaxes(rows, rowwise, columnwise)
    kernels.grouped_cast.measure(rows.source, rows.factors, rows.groups, rowwise, columnwise, amaxes)
    return amaxes


def _measure_reference(rows: Rows, rowwise: Scheme | None, columnwise: Scheme | None) -> GroupedBasis:
    amaxes, values = _empty_amaxes(rows, rowwise, columnwise), _values(rows)
    for side, (scheme, amax) in enumerate(((rowwise, amaxes.rowwise), (columnwise, amaxes.columnwise))):
        if scheme is not None and amax is not None:
            amax.zero_()
            for group, slab, x in _slabs(values, rows.groups):
                peak = reference.amax(reference.transformed(x.T if side else x, scheme), scheme.block)
                amax[slab if scheme.block == ROW and not side else group].clamp_min_(peak)
    return amaxes


_measure = Op(
    "grouped_amax",
    lambda rows, *schemes: (CastProblem(_label(rows), Request(*schemes)), describe(rows.source)[3]),
    _empty_amaxes,
    [Backend("triton", _measure_triton, needs_triton), Backend("reference", _measure_reference)],
)


def cast(
    rows: Rows, request: Request, basis: GroupedBasis, amax: Tensor | None = None, into: GroupedOperand | None = None
) -> GroupedOperand:
    """Answer `request` in one pass. If `amax` is given, each group's slot in it is raised."""
    into = into if amax is None else empty_operand(rows, request, into)
    return _cast(rows, request, basis, amax, seeds_for(request, describe(rows.source)[3]), into)


def empty_operand(rows: Rows, request: Request, *rest: object) -> GroupedOperand:
    if rest and isinstance(rest[-1], GroupedOperand):
        return rest[-1]
    height, columns, dtype, device = describe(rows.source)
    return GroupedOperand(
        request.rowwise and empty_grouped(rows.groups, columns, request.rowwise, False, device),
        request.columnwise and empty_grouped(rows.groups, columns, request.columnwise, True, device),
        torch.empty(height, columns, dtype=dtype, device=device) if request.plain else None,
        torch.empty_like(rows.factors) if request.sums and rows.factors is not None else None,
    )


def _cast_triton(
    rows: Rows, request: Request, basis: GroupedBasis, amax: Tensor | None, seeds: Tensor | None, into: object
) -> GroupedOperand:
    made = empty_operand(rows, request, into)
    kernels.grouped_cast.quantize(rows.source, rows.factors, rows.groups, request, basis, amax, seeds, made)
    return made


def _cast_reference(
    rows: Rows, request: Request, basis: GroupedBasis, amax: Tensor | None, seeds: Tensor | None, into: object
) -> GroupedOperand:
    made, values, dtype = empty_operand(rows, request, into), _values(rows), describe(rows.source)[2]
    for group, slab, x in _slabs(values, rows.groups) if made.rowwise or made.columnwise else ():
        slot = basis.slot + basis.stride * group
        if amax is not None:
            amax.view(-1)[slot : slot + 1].clamp_min_(reference.amax(x))
        for side, copy in enumerate((made.rowwise, made.columnwise)):
            if copy is not None:
                given = basis.columnwise if side else basis.rowwise
                given = None if given is None else _slab_basis(given, copy, slot, group, slab)
                _quantize_slab(x, dtype, given, None if seeds is None else seeds[side] + slab, copy, slab)
    live = sum(span[2] for span in rows.groups.spans())
    if made.plain is not None:
        made.plain.copy_(values)[live:] = 0
    if made.factor_grad is not None and isinstance(source := rows.source, ActivationGrad):
        made.factor_grad.copy_((sources.compute(Activated(source.x, source.activation)) * source.grad).sum(1))
        made.factor_grad[live:] = 0
    return made


def _slab_basis(given: Tensor, copy: Grouped, slot: int, group: int, slab: int) -> Tensor:
    assert copy.scheme is not None
    if copy.scheme.rule == "delayed":
        return given.view(-1)[slot : slot + 1]
    return given[group if copy.columnwise else slab] if copy.scheme.block == ROW else given[group].amax(0, keepdim=True)


def _quantize_slab(
    x: Tensor, dtype: torch.dtype, basis: Tensor | None, seed: Tensor | None, into: Grouped, slab: int
) -> None:
    assert into.scheme is not None
    x = x.T if into.columnwise else x
    copy = empty_quantized(x.shape[0], x.shape[1], into.scheme, x.device, None, False)
    if not into.scheme.microscaled:
        assert into.scale is not None
        copy = copy._replace(data=into.data[slab], scale=into.scale[slab])
    reference.quantize(x, dtype, basis, seed, copy)
    if into.scheme.microscaled:
        into.data[slab] = reference.dequantize(copy)
        if into.scale is not None and basis is not None:
            into.scale[slab] = basis * (1 / reference.NVFP4_MAX)


def _cast_problem(
    rows: Rows, request: Request, basis: GroupedBasis, amax: Tensor | None, seeds: Tensor | None, into: object
) -> tuple[CastProblem, torch.device]:
    label = _label(rows) + " and their gradient" * request.sums
    return CastProblem(label, request._replace(sums=False)), describe(rows.source)[3]


_cast = Op(
    "grouped_cast",
    _cast_problem,
    empty_operand,
    [Backend("triton", _cast_triton, needs_triton), Backend("reference", _cast_reference)],
    mutates=("amax", "into"),
)


def decoded(copy: Grouped, slabs: slice = slice(None)) -> Tensor:
    """Some slabs' rows in FP32, with their padding rows, and still Hadamard-transformed."""
    values, block = copy.data[slabs].float(), form_of(copy.scheme, copy.columnwise).block
    if copy.scale is not None and block is not None:
        scale = copy.scale[slabs]
        for dim, extent in enumerate(block, 1):
            if extent:
                scale = scale.repeat_interleave(extent, dim).narrow(dim, 0, values.shape[dim])
        values = values * scale
    return (values.mT if copy.columnwise else values[:, :, : copy.columns]).flatten(0, 1)


def _dequantize(copy: Grouped, groups: Groups, dtype: torch.dtype) -> Tensor:
    row, size = torch.arange(copy.rows, device=copy.data.device), groups.rows // groups.experts
    if groups.table is None:
        return decoded(copy)[row // size * ceil_div(size, SLAB) * SLAB + row % size].to(dtype)
    spans = groups.table[: groups.experts + 1].long()
    group, start, _, first = spans[torch.searchsorted(spans[:, 1].contiguous(), row, right=True) - 1].T
    return decoded(copy)[first * SLAB + row - start].masked_fill_((group == groups.experts)[:, None], 0).to(dtype)


# dequantize(copy, groups, dtype): the matrix that a rowwise copy stands for
dequantize = Op(
    "grouped_dequantize",
    lambda copy, groups, dtype: (copy.scheme, copy.data.device),
    lambda copy, groups, dtype: torch.empty(copy.rows, copy.columns, dtype=dtype, device=copy.data.device),
    [Backend("reference", _dequantize)],
)
