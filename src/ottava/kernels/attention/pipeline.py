"""What the Hopper attention kernels share: descriptors of heads, rings of shared memory, and register layouts.

Heads travel by TMA, and the copy engine itself keeps to the end of a sequence: see `hopper.describe_ragged`.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ottava.common.formats import round_up
from ottava.kernels import hopper
from ottava.kernels.attention.records import Call
from ottava.kernels.attention.scores import INF, padded
from ottava.kernels.hopper import FAR, Descriptor, Shared, gl, gluon, mbarrier


def heads(x: Tensor, rows: int, columns: int, plain: bool = False) -> tuple[Any, tuple[int, int]]:
    """A descriptor of `[sequences, tokens, heads, dim]`, and the strides of sequences and heads on its third axis."""
    (count, _, width, dim), (sequence, token, head, _), unit = x.shape, x.stride(), 16 // x.itemsize
    if (count - 1) * sequence + width * head > hopper.UNBOUNDED * unit:
        raise ValueError(f"heads of shape {tuple(x.shape)} span over 32 GiB; split the batch")
    places = sequence // unit * (count > 1), head // unit
    return hopper.describe_ragged(x, token, dim, (rows, columns), unit, plain=plain), places


def described(*tensors: tuple[Tensor, int, int]) -> tuple[Any, ...]:
    """Kernel arguments: a descriptor for each tensor and block, then one tuple of their strides."""
    descriptors, places = zip(*[heads(*tensor) for tensor in tensors])
    return (*descriptors, places)


def scratch_rows(call: Call, x: Tensor) -> tuple[int, int]:
    """Scratch space starts each sequence of `x` at a multiple of 128: the step for `scratch_row`, and the total."""
    count, tokens = x.shape[:2]
    if call.plan.layout == "thd":
        return 128, round_up(tokens, 128) + 128 * count
    return round_up(tokens, 128), round_up(tokens, 128) * count


@triton.jit
def scratch_row(n: tl.tensor, start: tl.tensor, step: tl.tensor) -> tl.tensor:
    return n * step + start // 128 * 128


@triton.jit
def origin(places: tl.tuple, n: tl.tensor, head: tl.tensor, start: tl.tensor, length: tl.tensor) -> tuple:
    """Where one head of one sequence begins, in the coordinates of a `heads` descriptor."""
    return start + length, n * places[0] + head * places[1], FAR - length


@gluon.constexpr_function
def mma_layout(columns: int, bits: int = 16) -> Any:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 256 // bits])


@gluon.constexpr_function
def _flat(layout: Any) -> Any:
    return gl.NVMMASharedLayout(layout.swizzle_byte_width, layout.element_bitwidth)


@gluon.jit
def buffers(desc: Descriptor, COUNT: gl.constexpr) -> Any:
    """Shared memory for blocks of a descriptor, as matrices."""
    shape: gl.constexpr = desc.block_type.shape
    return gl.allocate_shared_memory(desc.dtype, [COUNT, shape[-2], shape[-1]], _flat(desc.layout))


@gluon.jit
def barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> Any:
    bars = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(bars.index(i), ARRIVALS)
    hopper.fence()  # TMA signals these barriers too
    return bars


@gluon.jit
def make_ring(desc: Descriptor, STAGES: gl.constexpr, READERS: gl.constexpr) -> tuple:
    """A ring is (buffers, filled barriers, freed barriers); its n-th item lives in slot n % STAGES."""
    return buffers(desc, STAGES), barriers(STAGES, 1), barriers(STAGES, READERS)


@gluon.jit
def slot(ring: gl.tuple, n: gl.tensor) -> gl.tensor:
    return (n.to(gl.uint32) % ring[0].shape[0]).to(gl.int32)


@gluon.jit
def phase(ring: gl.tuple, n: gl.tensor) -> gl.tensor:
    return (n.to(gl.uint32) // ring[0].shape[0] & 1).to(gl.int32)


@gluon.jit
def _block(desc: Descriptor, at: gl.tuple, row: gl.tensor, column: gl.tensor, buffer: Shared) -> tuple:
    """Coordinates and buffer for a copy. `at` is an `origin`, or for a matrix a row and a column."""
    if len(at) == 3:
        whole = hopper.reinterpreted(buffer, desc.dtype, desc.block_type.shape, desc.layout)
        return (gl.to_tensor(FAR), at[0], at[1], at[2] + row, gl.to_tensor(column)), whole
    else:
        return (at[0] + row, at[1] + column), buffer


@gluon.jit
def fill(
    ring: gl.tuple,
    n: gl.tensor,
    desc: Descriptor,
    at: gl.tuple,
    row: gl.tensor,
    column: gl.tensor = 0,
    MORE: gl.constexpr = 0,
) -> None:
    """Load item n. Its barrier also waits for MORE bytes, which the caller sends."""
    i = slot(ring, n)
    mbarrier.wait(ring[2].index(i), phase(ring, n) ^ 1)
    mbarrier.expect(ring[1].index(i), desc.block_type.nbytes + MORE)
    coordinates, buffer = _block(desc, at, row, column, ring[0].index(i))
    hopper.tma_load(desc, coordinates, ring[1].index(i), buffer)


@gluon.jit
def acquire(ring: gl.tuple, n: gl.tensor) -> Any:
    mbarrier.wait(ring[1].index(slot(ring, n)), phase(ring, n))
    return ring[0].index(slot(ring, n))


@gluon.jit
def release(ring: gl.tuple, n: gl.tensor) -> None:
    """Free item n. If threads have read it, and not only wgmma, `hopper.hand_over` must come in between."""
    mbarrier.arrive(ring[2].index(slot(ring, n)))


@gluon.jit
def take(ring: gl.tuple, n: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    """Wait for item n, read it into registers, and free it."""
    value = acquire(ring, n).load(LAYOUT)
    hopper.hand_over()
    release(ring, n)
    return value


@gluon.jit
def stage(staging: Shared, value: gl.tensor) -> None:
    """Hand `value` to the copy engine, once that has read the last one."""
    hopper.tma_store_wait(0)
    hopper.barrier()
    staging.store(value)
    hopper.hand_over()


@gluon.jit
def write_tile(
    desc: Descriptor,
    at: gl.tuple,
    row: gl.tensor,
    column: gl.tensor,
    staging: Shared,
    value: gl.tensor,
) -> None:
    stage(staging, value.to(desc.dtype))
    coordinates, buffer = _block(desc, at, row, column, staging)
    hopper.tma_store(desc, coordinates, buffer)


@gluon.jit
def restaged(staging: Shared, desc: Descriptor) -> Any:
    """The same memory, for one block of another descriptor."""
    shape: gl.constexpr = desc.block_type.shape
    return hopper.reinterpreted(staging, desc.dtype, [shape[-2], shape[-1]], _flat(desc.layout))


@gluon.jit
def banded(s: gl.tensor, lowest: gl.tensor, highest: gl.tensor, LOWER: gl.constexpr, UPPER: gl.constexpr) -> gl.tensor:
    """Hides the scores whose column lies outside their row's bounds."""
    columns = gl.arange(0, s.shape[1], gl.SliceLayout(0, s.type.layout))[None, :]
    # Bits 1 and 2 of a column are its thread's. Moved to the bounds, they leave constants, which need no registers.
    own, fixed = columns & 6, columns & ~6
    if LOWER:
        s = gl.where(fixed >= lowest[:, None] - own, s, -INF)
    if UPPER:
        s = gl.where(fixed <= highest[:, None] - own, s, -INF)
    return s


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
    return x.reshape(x.shape[0], x.shape[1] // 16, 2, 4, 2).permute(0, 1, 3, 2, 4).reshape(x.shape[0], x.shape[1])


def width_of(call: Call) -> int:
    return padded(max(call.q.shape[-1], call.v.shape[-1]))


def aligned(x: Tensor) -> Tensor:
    return x if x.is_contiguous() and x.data_ptr() % 16 == 0 else x.clone(memory_format=torch.contiguous_format)
