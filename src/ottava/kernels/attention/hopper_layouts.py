"""Where the Hopper attention kernels find things: heads and scratch rows in global memory, and scores in registers.

Heads travel by TMA, which itself keeps to the end of a sequence: see `hopper.describe_ragged`.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ottava.common.formats import round_up
from ottava.kernels.attention.dropout import Seeds, draws, where_kept
from ottava.kernels.attention.records import Call
from ottava.kernels.attention.scores import INF, SequenceSpan, padded
from ottava.kernels.sm90 import hopper
from ottava.kernels.sm90.hopper import FAR, Descriptor, gl, gluon


class Heads(NamedTuple):
    """The result of `describe_heads`, inside a kernel. The strides are in steps of the descriptor's `head` axis."""

    desc: Descriptor
    sequence_stride: tl.tensor
    head_stride: tl.tensor


class Origin(NamedTuple):
    """TMA coordinates in a descriptor of heads. The first two and `row` together place and bound the tokens."""

    far: tl.tensor
    end: tl.tensor  # the token after the sequence's last
    head: tl.tensor  # the offset of the sequence and head, in units of 16 bytes
    row: tl.tensor
    column: tl.tensor


def describe_heads(x: Tensor, rows: int, columns: int, plain: bool = False) -> tuple[Any, tuple[int, int]]:
    """A descriptor of `[rows, columns]` tiles of `[sequences, tokens, heads, dim]`, and the two strides of `Heads`."""
    (count, _, width, dim), (sequence, token, head, _), unit = x.shape, x.stride(), 16 // x.itemsize
    if (count - 1) * sequence + width * head > hopper.UNBOUNDED * unit:
        raise ValueError(f"heads of shape {tuple(x.shape)} span over 32 GiB; split the batch")
    strides = sequence // unit * (count > 1), head // unit
    return hopper.describe_ragged(x, token, dim, (rows, columns), unit, plain=plain), strides


def described(*tensors: tuple[Tensor, int, int]) -> tuple[Any, ...]:
    """Kernel arguments: a descriptor for each tensor and shape of tile, then one tuple of all their strides."""
    descriptors, strides = zip(*[describe_heads(*tensor) for tensor in tensors])
    return (*descriptors, strides)


def scratch_rows(call: Call, x: Tensor) -> tuple[int, int]:
    """The `step` for `scratch_row`, and the total of rows, of scratch space that has a row for each token of `x`."""
    count, tokens = x.shape[:2]
    if call.plan.layout == "thd":
        return 128, round_up(tokens, 128) + 128 * count
    return round_up(tokens, 128), round_up(tokens, 128) * count


@triton.jit
def scratch_row(n: tl.tensor, start: tl.tensor, step: tl.tensor) -> tl.tensor:
    """The first scratch row of sequence `n`, whose tokens begin at `start`. It is a multiple of 128."""
    return n * step + start // 128 * 128


@triton.jit
def _origin(x: Heads, sequence: tl.tensor, head: tl.tensor, start: tl.tensor, length: tl.tensor) -> Origin:
    return Origin(FAR, start + length, sequence * x.sequence_stride + head * x.head_stride, FAR - length, 0)


@triton.jit
def query_origin(x: Heads, sequence: tl.tensor, head: tl.tensor, span: SequenceSpan) -> Origin:
    """The first token of one head of a sequence, in a tensor that is laid out like the queries."""
    return _origin(x, sequence, head, span.query_start, span.queries)


@triton.jit
def key_origin(x: Heads, sequence: tl.tensor, head: tl.tensor, span: SequenceSpan) -> Origin:
    """The first token of one head of a sequence, in a tensor that is laid out like the keys."""
    return _origin(x, sequence, head, span.key_start, span.keys)


@gluon.constexpr_function
def mma_layout(columns: int, bits: int = 16) -> Any:
    """The register layout of a warpgroup's `[64, columns]` product, from operands of so many bits."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 256 // bits])


@gluon.jit
def banded(s: gl.tensor, lowest: gl.tensor, highest: gl.tensor, LOWER: gl.constexpr, UPPER: gl.constexpr) -> gl.tensor:
    """The scores `s`, with -inf in columns below `lowest` (if `LOWER`) or above `highest` (if `UPPER`) of their row."""
    columns = gl.arange(0, s.shape[1], gl.SliceLayout(0, s.type.layout))[None, :]
    # Bits 1 and 2 of a column are its thread's. Moved to the bounds, they leave constants, which need no registers.
    own, fixed = columns & 6, columns & ~6
    if LOWER:
        s = gl.where(fixed >= lowest[:, None] - own, s, -INF)
    if UPPER:
        s = gl.where(fixed <= highest[:, None] - own, s, -INF)
    return s


@gluon.jit
def positions(s: gl.tensor, row: gl.tensor, column: gl.tensor) -> tuple:
    """The indices `[64, 1]` and `[1, columns]` of a tile of scores whose first lies at `row` and `column`."""
    columns = hopper.indices(s, 1)
    own, fixed = columns & 6, columns & ~6  # as in `banded`: a thread's columns differ by constants
    return (row + hopper.indices(s, 0))[:, None], (hopper.opaque(column + own) + fixed)[None, :]


@gluon.jit
def dropped(p: gl.tensor, seeds: Seeds, i: gl.tensor, j: gl.tensor, SPEC: gl.constexpr) -> gl.tensor:
    """`dropout.dropped`, kept scalar. LLVM would pack the comparisons into bits, for three more instructions each."""
    if SPEC.plan.dropout > 0:
        p = hopper.opaque(where_kept(p, hopper.opaque(draws(seeds, i, j)), SPEC))
    return p


@gluon.jit
def as_operand(p: gl.tensor, acc: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """Scores as the left operand of a product into `acc`, without leaving their registers.

    For FP8 that permutes each run of 16 columns, and the right operand must be `interleaved` to match.
    """
    if DTYPE.is_fp8():
        p = interleaved(p)
    layout: gl.constexpr = gl.DotOperandLayout(0, acc.type.layout, 32 // DTYPE.primitive_bitwidth)
    return gl.convert_layout(p, layout, assert_trivial=True).to(DTYPE)


@triton.jit
def interleaved(x: tl.tensor) -> tl.tensor:
    """`x` with each run of 16 columns in the order in which the threads of a product hold them."""
    return x.reshape(x.shape[0], x.shape[1] // 16, 2, 4, 2).permute(0, 1, 3, 2, 4).reshape(x.shape[0], x.shape[1])


def width_of(call: Call) -> int:
    """The channels of every tile of heads: 64, 128 or 256."""
    return padded(max(call.q.shape[-1], call.v.shape[-1]))


def aligned(x: Tensor) -> Tensor:
    """`x`, or a copy of it, contiguous and on the 16 bytes that TMA needs."""
    return x if x.is_contiguous() and x.data_ptr() % 16 == 0 else x.clone(memory_format=torch.contiguous_format)
