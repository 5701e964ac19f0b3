"""Matrices whose rows fall into groups, one for each expert, and their quantized copies.

A copy cuts each group into slabs of 128 rows, the last one zero-padded, and stores the slabs one after another.
So no scale block and no GEMM tile spans two groups, whatever their sizes, and the transpose of a slab is contiguous.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ottava.common.formats import TENSOR, Scheme, ceil_div, round_up
from ottava.common.functions import Activation
from ottava.kernels.records import CODE_DTYPES, Request

SLAB = 128


class Groups(NamedTuple):
    """How `rows` rows split into `experts` groups. Rows left over form one more group, the tail, which computes as 0.

    `table` holds a span for each group and the tail, and then the span that each slab belongs to. A span is four
    integers: the group, its first row, its size and its first slab. Without a table the groups are equal.
    """

    table: Tensor | None
    experts: int
    rows: int

    @property
    def slabs(self) -> int:
        """Enough for any sizes."""
        if self.table is None:
            return self.experts * ceil_div(self.rows // self.experts, SLAB)
        return self.rows // SLAB + self.experts + 1

    @property
    def amax_parts(self) -> int:
        """A group's amax is taken in this many parts, which fill a GPU without needing atomics or a zeroed buffer."""
        return 256 if self.experts <= 32 else 64

    def spans(self) -> list[list[int]]:
        """Those of the groups, without the tail. This waits for the device."""
        if self.table is not None:
            return self.table[: self.experts].tolist()
        size = self.rows // self.experts
        return [[group, group * size, size, group * ceil_div(size, SLAB)] for group in range(self.experts)]


class Grouped(NamedTuple):
    """A grouped `[rows, columns]` matrix as a GEMM operand: rowwise it is contracted over columns, else over rows.

    Without a scheme, `data` is the matrix itself. With one it is `[slabs, 128, columns]`, zero-padded like any
    quantized copy, or `[slabs, columns, 128]`; and `scale[slab]` is laid out as for that slab alone, in FP32.
    Microscaled schemes are held decoded: `data` is codes times microscales in BF16, which is exact.
    """

    data: Tensor
    scale: Tensor | None
    scheme: Scheme | None
    columnwise: bool
    rows: int
    columns: int


class Form(NamedTuple):
    """The compile-time half of a `Grouped`."""

    slabbed: bool
    columnwise: bool
    block: tuple[int, int] | None  # of the scales that are still to apply

    @property
    def scaled_in_loop(self) -> bool:
        return self.block is not None and self.block[1] > 0

    @property
    def scaled_after(self) -> bool:
        return self.block is not None and self.block[1] == 0


def form_of(scheme: Scheme | None, columnwise: bool) -> Form:
    if scheme is None or scheme.rule == "e8m0":
        return Form(scheme is not None, columnwise, None)
    return Form(True, columnwise, TENSOR if scheme.microscaled else scheme.block)


def plain(matrix: Tensor, columnwise: bool) -> Grouped:
    return Grouped(matrix, None, None, columnwise, matrix.shape[0], matrix.shape[1])


def empty_grouped(groups: Groups, columns: int, scheme: Scheme, columnwise: bool, device: torch.device) -> Grouped:
    slabs, block = groups.slabs, form_of(scheme, columnwise).block
    height, width = (columns, SLAB) if columnwise else (SLAB, round_up(columns, scheme.alignment))
    dtype = torch.bfloat16 if scheme.microscaled else CODE_DTYPES[scheme.element]
    data, scale = torch.empty(slabs, height, width, dtype=dtype, device=device), None
    if block is not None:
        down, across = (ceil_div(n, extent) if extent else 1 for n, extent in zip((height, width), block))
        if block[0] == 1:  # a GEMM step reads the scales of many rows, by TMA
            strides = round_up(down, 4) * across, 1, round_up(down, 4)
            scale = torch.empty_strided((slabs, strides[2], across), strides, dtype=torch.float32, device=device)
        else:  # successive steps read one scale each
            strides = (1, slabs, slabs) if columnwise else (down * across, across, 1)
            scale = torch.empty_strided((slabs, down, across), strides, dtype=torch.float32, device=device)
    return Grouped(data, scale, scheme, columnwise, groups.rows, columns)


class GroupedBasis(NamedTuple):
    """A `Basis` whose amaxes are `[experts, parts]`; or for row scales, `[slabs, 128]` and `[experts, columns]`."""

    rowwise: Tensor | None = None
    columnwise: Tensor | None = None
    slot: int = 0  # of the first group's delayed scale
    stride: int = 0  # from there to the next group's


class GroupedOperand(NamedTuple):
    """The answer to a `Request`, whose `sums` here asks for the gradient of the row factors."""

    rowwise: Grouped | None = None
    columnwise: Grouped | None = None
    plain: Tensor | None = None
    factor_grad: Tensor | None = None


class Epilogue(NamedTuple):
    """A GEMM whose product is an activation's input, or with `gradient` its output's gradient, answers `request`."""

    activation: Activation
    gradient: bool
    request: Request

    @property
    def halved(self) -> bool:
        """The activation's input is all gates, then all values."""
        return self.activation.gated and not self.activation.interleave


class Fused(NamedTuple):
    """An `Epilogue` and its tensors. Each group raises `amax` at its slot of `basis`."""

    epilogue: Epilogue
    factors: Tensor | None
    basis: GroupedBasis
    amax: Tensor | None
    into: GroupedOperand
    echoes: Tensor | None  # the factors' gradient, in one row for each 128 columns of the product
