"""Groups of rows: the op that lays them out, and how plain PyTorch cuts a matrix into slabs and reads them back."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ottava import kernels
from ottava.common.formats import Scheme, ceil_div
from ottava.kernels.operands import SLAB, Grouped, Groups, Quantized, Source, Span, empty_quantized
from ottava.pytorch.functional import reference
from ottava.pytorch.runtime.op import Op, filling, triton_or_reference


def check_sizes(sizes: list[int], rows: int) -> None:
    if min(sizes) < 0 or sum(sizes) > rows:
        fault = "are negative" if min(sizes) < 0 else f"add up to {sum(sizes)}"
        raise ValueError(f"the group sizes {sizes} {fault}; pass counts that fit the input's {rows} rows")


def _empty_groups(sizes: Tensor, rows: int) -> Groups:
    experts = sizes.shape[0]
    spans = experts + 1 + Groups(sizes, experts, rows).slabs
    return Groups(torch.empty(spans, 4, dtype=torch.int32, device=sizes.device), experts, rows)


_groups_triton = filling(_empty_groups, lambda sizes, rows, into: kernels.spans.fill(sizes, into))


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
    triton_or_reference(_groups_triton, _groups_reference),
)


def sample_groups(device: torch.device) -> Groups:
    """For trials, 200 rows: a group of two slabs, an empty one, a short one, and a tail."""
    return _groups_reference(torch.tensor([150, 0, 44], device=device), 200)


class Piece(NamedTuple):
    """Rows that are quantized as a matrix of their own: a slab, or the whole of a matrix without groups."""

    x: Tensor
    group: int = 0
    slab: int | None = None

    def amax_in(self, amaxes: Tensor, scheme: Scheme, transposed: int) -> Tensor:
        """This piece's part of one copy's `ScaleInputs`, as a view."""
        if self.slab is None:
            return amaxes
        return amaxes[self.slab if scheme.by_row and not transposed else self.group]


def pieces(x: Tensor, source: Source) -> Iterator[Piece]:
    """The pieces of `x`, which holds the values of `source`."""
    if not isinstance(source, Grouped):
        yield Piece(x)
        return
    for span in source.groups.spans():
        for slab, part in enumerate(x[span.rows].split(SLAB) if span.size else (), span.first_slab):
            yield Piece(part if len(part) == SLAB else F.pad(part, (0, 0, 0, SLAB - len(part))), span.group, slab)


def quantize(
    x: Tensor, dtype: torch.dtype, scale_input: Tensor | None, seed: Tensor | None, into: Quantized, slab: int | None
) -> None:
    """`reference.quantize`, into one slab of `into`, or without groups into all of it."""
    if slab is None:
        return reference.quantize(x, dtype, scale_input, seed, into)
    seed = None if seed is None else seed + slab
    if into.decoded:
        codes = empty_quantized(x.shape[0], x.shape[1], into.scheme, x.device, None, False)
        reference.quantize(x, dtype, scale_input, seed, codes)
        into.data[slab] = reference.dequantize(codes)
        second_level = 1 if scale_input is None else scale_input * (1 / into.scheme.two_level_max)
        into.scale[slab, : len(x), 0] = second_level
        return
    own = Quantized(into.data[slab], into.scale[slab], None, into.scheme, into.swizzled)
    reference.quantize(x, dtype, scale_input, seed, own)
    if into.amax is not None and scale_input is not None:
        into.amax[slab] = scale_input.view(into.amax.shape[1:])


def second_level(copy: Quantized) -> Tensor:
    """The FP32 scales of a grouped NVFP4 copy: `[slabs, 1, 1]`, or one for each row of each slab."""
    if copy.amax is None:
        return copy.scale
    return (copy.amax * (1 / copy.scheme.two_level_max)).view(copy.amax.shape[0], -1, 1)


def values(copy: Quantized, columnwise: bool, slabs: slice = slice(None)) -> Tensor:
    """FP32 `[slabs * 128, columns]`: some slabs of a copy, with their padding, and still Hadamard-transformed."""
    part = Quantized(copy.data[slabs], copy.scale[slabs], None, copy.scheme, copy.swizzled)
    x = part.data.float() if copy.decoded else reference.dequantize(part)
    if copy.scheme.rule == "e4m3":
        x = x * second_level(copy)[slabs, : x.shape[1]]
    return (x.mT if columnwise else x).flatten(0, 1)


def without_padding(x: Tensor, groups: Groups) -> Tensor:
    """From `[slabs * 128, columns]` to `[groups.rows, columns]`, with zeros for the tail."""
    row, size = torch.arange(groups.rows, device=x.device), groups.rows // groups.experts
    if groups.table is None:
        return x[row // size * ceil_div(size, SLAB) * SLAB + row % size]
    spans = groups.table[: groups.experts + 1].long()
    group, start, _, first_slab = spans[torch.searchsorted(spans[:, 1].contiguous(), row, right=True) - 1].T
    return x[first_slab * SLAB + row - start].masked_fill_((group == groups.experts)[:, None], 0)
