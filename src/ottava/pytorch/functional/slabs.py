"""Groups of rows: the op that lays them out, and the reference of the grouped casts, which takes one slab at a time."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from ottava import kernels
from ottava.common.dispatch import Backend
from ottava.common.formats import ROW, Scheme, ceil_div
from ottava.kernels.operands import (
    SLAB,
    Activated,
    ActivationGrad,
    CastResult,
    Grouped,
    Groups,
    Quantized,
    Request,
    ScaleInputs,
    Span,
    describe,
    empty_quantized,
    form_of,
)
from ottava.pytorch.functional import reference, sources
from ottava.pytorch.runtime.op import Op, needs_triton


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
    counts, spans, start, first_slab = sizes.tolist(), [], 0, 0
    check_sizes(counts, rows)
    for group, size in enumerate([*counts, rows - sum(counts)]):
        spans.append(Span(group, start, size, first_slab))
        start, first_slab = start + size, first_slab + ceil_div(size, SLAB)
    by_slab = [span for span in spans for _ in range(ceil_div(span.size, SLAB))]
    spare = [spans[-1]] * (Groups(sizes, len(counts), rows).slabs - first_slab)
    return Groups(torch.tensor(spans + by_slab + spare, dtype=torch.int32, device=sizes.device), len(counts), rows)


# groups_of(sizes, rows): the `Groups` of a matrix with so many rows, given each expert's number of them
groups_of = Op(
    "groups",
    lambda sizes, rows: (f"{sizes.shape[0]} experts", sizes.device),
    _empty_groups,
    [Backend("triton", _groups_triton, needs_triton), Backend("reference", _groups_reference)],
)


def _stored(source: Grouped) -> Tensor:
    """The matrix in FP32, but rounded as if it had been stored."""
    return sources.compute(source).to(describe(source).dtype).float()


def _slabs(x: Tensor, groups: Groups) -> Iterator[tuple[int, int, Tensor]]:
    """For each slab of `x`: its group, its number, and its 128 rows."""
    for span in groups.spans():
        for slab, part in enumerate(x[span.rows].split(SLAB) if span.size else (), span.first_slab):
            yield span.group, slab, part if len(part) == SLAB else F.pad(part, (0, 0, 0, SLAB - len(part)))


def measure(source: Grouped, rowwise: Scheme | None, columnwise: Scheme | None, into: ScaleInputs) -> None:
    """Fill `into` with the amaxes that the two schemes need."""
    values = _stored(source)
    for transposed, scheme, amax in (False, rowwise, into.rowwise), (True, columnwise, into.columnwise):
        if scheme is None or amax is None:
            continue
        amax.zero_()
        for group, slab, x in _slabs(values, source.groups):
            peak = reference.amax(reference.transformed(x.T if transposed else x, scheme), scheme.block)
            amax[slab if scheme.block == ROW and not transposed else group].clamp_min_(peak)


def cast(
    source: Grouped, request: Request, given: ScaleInputs, amax: Tensor | None, seeds: Tensor | None, into: CastResult
) -> None:
    """Fill `into`, and raise each group's slot of `amax`."""
    values, dtype = _stored(source), describe(source).dtype
    sides = (into.rowwise, given.rowwise), (into.columnwise, given.columnwise)
    by_slab = into.rowwise is not None or into.columnwise is not None or amax is not None
    for group, slab, x in _slabs(values, source.groups) if by_slab else ():
        slot = given.slot + given.stride * group
        if amax is not None:
            amax.view(-1)[slot : slot + 1].clamp_min_(reference.amax(x))
        for transposed, (copy, scale_input) in enumerate(sides):
            if copy is None:
                continue
            if scale_input is not None and copy.scheme.rule == "delayed":
                scale_input = scale_input.view(-1)[slot : slot + 1]
            elif scale_input is not None and copy.scheme.block == ROW:
                scale_input = scale_input[group if transposed else slab]
            elif scale_input is not None:
                scale_input = scale_input[group].amax(0, keepdim=True)
            seed = None if seeds is None else seeds[transposed] + slab
            _quantize_slab(x.T if transposed else x, dtype, scale_input, seed, copy, slab)
    live = sum(span.size for span in source.groups.spans())
    if into.plain is not None:
        into.plain.copy_(values)[live:] = 0
    if into.factor_grad is not None and isinstance(inner := source.source, ActivationGrad):
        into.factor_grad.copy_((sources.compute(Activated(inner.x, inner.activation)) * inner.grad).sum(1))
        into.factor_grad[live:] = 0


def _quantize_slab(
    x: Tensor, dtype: torch.dtype, scale_input: Tensor | None, seed: Tensor | None, into: Quantized, slab: int
) -> None:
    if into.decoded:
        codes = empty_quantized(x.shape[0], x.shape[1], into.scheme, x.device, None, False)
        reference.quantize(x, dtype, scale_input, seed, codes)
        into.data[slab] = reference.dequantize(codes)
        into.scale[slab] = 1 if scale_input is None else scale_input * (1 / reference.NVFP4_MAX)
        return
    own = Quantized(into.data[slab], into.scale[slab], None, into.scheme, into.swizzled)
    reference.quantize(x, dtype, scale_input, seed, own)
    if into.amax is not None and scale_input is not None:
        into.amax[slab] = scale_input[0]


def values(copy: Quantized, columnwise: bool, slabs: slice = slice(None)) -> Tensor:
    """FP32 `[slabs * 128, columns]`: some slabs of a copy, with their padding, and still Hadamard-transformed."""
    if copy.scheme.microscaled and not copy.decoded:
        x = _microscaled_values(copy, slabs)
    else:
        x, scale, block = copy.data[slabs].float(), copy.scale[slabs], form_of(copy.scheme, columnwise).block
        for dim, extent in enumerate(block or (), 1):
            scale = scale.repeat_interleave(extent, dim).narrow(dim, 0, x.shape[dim]) if extent else scale
        x = x if block is None else x * scale
    return (x.mT if columnwise else x).flatten(0, 1)


def _microscaled_values(copy: Quantized, slabs: slice) -> Tensor:
    """Microscales lie in whole tiles of rows. With their codes padded alike, the slabs read as one dense copy."""
    codes, scale, height = copy.data[slabs].view(torch.uint8), copy.scale[slabs], copy.data.shape[1]
    codes = F.pad(codes, (0, 0, 0, scale.shape[1] - height)).view(copy.data.dtype)
    dense = Quantized(codes.flatten(0, 1), scale.flatten(0, 1), None, copy.scheme, copy.swizzled)
    x = reference.dequantize(dense).view(*scale.shape[:2], copy.width)[:, :height]
    return x if copy.amax is None else x * (copy.amax[slabs] * (1 / reference.NVFP4_MAX))[:, None, None]


def without_padding(x: Tensor, groups: Groups) -> Tensor:
    """From `[slabs * 128, columns]` to `[groups.rows, columns]`, with zeros for the tail."""
    row, size = torch.arange(groups.rows, device=x.device), groups.rows // groups.experts
    if groups.table is None:
        return x[row // size * ceil_div(size, SLAB) * SLAB + row % size]
    spans = groups.table[: groups.experts + 1].long()
    group, start, _, first_slab = spans[torch.searchsorted(spans[:, 1].contiguous(), row, right=True) - 1].T
    return x[first_slab * SLAB + row - start].masked_fill_((group == groups.experts)[:, None], 0)
