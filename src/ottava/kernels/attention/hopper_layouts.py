"""Where the Hopper attention kernels find things: heads and scratch rows in global memory, and scores in registers.

Heads travel by TMA, which itself keeps to the end of a sequence: see `hopper.describe_ragged`. Gluon's shapes are
powers of two, so in shared memory a tile of heads is a tuple of *parts*: three of 64 for 192 channels, and else one.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ottava.common.formats import round_up
from ottava.kernels.attention.dropout import Seeds, draws, where_kept
from ottava.kernels.attention.records import Call
from ottava.kernels.attention.scores import INF, SequenceSpan, Spec, padded
from ottava.kernels.sm90 import hopper, pipeline
from ottava.kernels.sm90.hopper import FAR, Descriptor, gl, gluon
from ottava.kernels.sm90.pipeline import Ring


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


class Width(NamedTuple):
    """The channels of a tile of heads. Those past a head's own hold zeros."""

    parts: int
    part: int  # the channels of each

    @property
    def channels(self) -> int:
        return self.parts * self.part


def widths_of(spec: Spec) -> tuple[Width, Width]:
    """The width of queries and keys, and that of values. They differ only for 192 and 128."""
    dim = max(spec.dim, spec.value_dim)
    width = Width(3, 64) if 128 < dim <= 192 else Width(1, padded(dim))
    return width, Width(1, 128) if width.channels == 192 and spec.value_dim <= 128 else width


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


@gluon.jit
def head_ring(desc: Descriptor, PARTS: gl.constexpr, STAGES: gl.constexpr, READERS: gl.constexpr) -> Ring:
    """An empty ring whose stages each hold a tile of heads. The descriptor copies one part."""
    ring = pipeline.tile_ring(desc, STAGES, READERS)
    buffers: gl.tuple = (ring.buffers,)
    for _ in gl.static_range(PARTS - 1):
        buffers += (pipeline.tile_buffers(desc, STAGES),)
    return Ring(buffers, ring.full, ring.empty)


@gluon.jit
def parts_of(ring: Ring, n: gl.tensor) -> gl.tuple:
    """The memory of item `n` of a `head_ring`. This waits for nothing."""
    parts: gl.tuple = ()
    for i in gl.static_range(len(ring.buffers)):
        parts += (ring.buffers[i].index(pipeline.stage_of(ring, n)),)
    return parts


@gluon.jit
def acquire_parts(ring: Ring, n: gl.tensor) -> gl.tuple:
    """`pipeline.acquire` for a `head_ring`."""
    pipeline.wait(ring, n)
    return parts_of(ring, n)


@gluon.jit
def tile_at(origin: Origin, token: gl.tensor, channel: gl.tensor = 0) -> gl.tuple:
    """The TMA coordinates of the tile that starts at a token and a channel of a head."""
    return origin.far, origin.end, origin.head, origin.row + token, gl.to_tensor(channel)


@gluon.jit
def fill_parts(
    ring: Ring, n: gl.tensor, desc: Descriptor, origin: Origin, token: gl.tensor, MORE_BYTES: gl.constexpr = 0
) -> None:
    """`pipeline.fill` for a `head_ring`."""
    parts = parts_of(ring, n)
    pipeline.reserve(ring, n)
    pipeline.expect(ring, n, len(parts) * desc.block_type.nbytes + MORE_BYTES)
    for i in gl.static_range(len(parts)):
        pipeline.send(ring, n, desc, tile_at(origin, token, i * parts[i].shape[1]), parts[i])


@gluon.jit
def head_products(left: gl.tuple, right: gl.tuple) -> Any:
    """`left @ right.T` in flight, from the parts of two tiles of heads. Each part is a wgmma group of its own."""
    COLUMNS: gl.constexpr = right[0].shape[0]
    acc = gl.zeros([64, COLUMNS], gl.float32, mma_layout(COLUMNS, right[0].dtype.primitive_bitwidth))
    for i in gl.static_range(len(right)):
        acc = hopper.mma(left[i], right[i].permute((1, 0)), acc, use_acc=i > 0, is_async=True)
    return acc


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


def aligned(x: Tensor) -> Tensor:
    """`x`, or a copy of it, contiguous and on the 16 bytes that TMA needs."""
    return x if x.is_contiguous() and x.data_ptr() % 16 == 0 else x.clone(memory_format=torch.contiguous_format)
