"""How the warps of a Gluon kernel pass tiles through shared memory. Every barrier and fence of theirs is here.

Tiles come in through a `Ring` of stages, each with a `full` and an `empty` barrier:

    writer:  wait for `empty`, write the stage, signal `full`      `fill` by TMA, `publish` from registers
    reader:  wait for `full`, read the stage, signal `empty`       `acquire` and `release` for wgmma, `take` for threads

An *item* is one filling of one stage. A kernel names it by its number, from 0, or by a `Cursor`, which takes no
division when the count of stages is not a power of two.

Tiles go out through a staging buffer that belongs to one warpgroup: `deposit`, then `store` or `add`, and `drain`
before the warpgroup ends.

TMA and wgmma reach shared memory by another path than threads do, and no barrier orders the two. Without a proxy fence,
a TMA load can overtake a thread's read of the stage, and wgmma can miss a thread's write. So kernels never load or
store shared memory themselves, and each way to do so here either fences or says why it need not:

    read, take, publish, deposit     fence
    read_before_publish              shares the fence of the `publish` that follows
    copy                             its readers fence, in `wait_for_copies`, if wgmma is to read it
    peek, post, announce             are for memory that neither TMA nor wgmma races with
"""

from typing import Any, NamedTuple, TypeAlias

from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from ottava.kernels.sm90 import hopper
from ottava.kernels.sm90.hopper import Descriptor, Shared, gl, gluon

# Named barriers. Triton keeps those below 8 for itself.
_TURN = gl.constexpr(8)  # of the first consumer warpgroup; the second has the next
_BOTH = gl.constexpr(10)


class Ring(NamedTuple):
    """Stages of shared memory, which items fill in turn."""

    buffers: Any  # `[stages, rows, columns]`; a matrix if there is one stage; or a record that the kernel indexes
    full: Shared  # `[stages, 1]` mbarriers, each complete when its stage holds an item
    empty: Shared  # the same, complete when every reader has released the item


class Cursor(NamedTuple):
    """The place of an item in a ring, for a writer or for a reader."""

    stage: gl.tensor
    phase: gl.tensor  # the parity to wait for, which flips with each lap


Item: TypeAlias = gl.tensor | Cursor  # quoted in signatures, which Triton evaluates


@gluon.constexpr_function
def _as_matrix(layout: Any) -> Any:
    return gl.NVMMASharedLayout(layout.swizzle_byte_width, layout.element_bitwidth)


@gluon.jit
def tile_buffers(desc: Descriptor, COUNT: gl.constexpr) -> Shared:
    """New shared memory for tiles of a descriptor: `[COUNT, rows, columns]`."""
    shape: gl.constexpr = desc.block_type.shape
    return gl.allocate_shared_memory(desc.dtype, [COUNT, shape[-2], shape[-1]], _as_matrix(desc.layout))


@gluon.jit
def reused(buffer: Shared, desc: Descriptor) -> Shared:
    """The start of the matrix `buffer`, as one `[rows, columns]` tile of another descriptor."""
    shape: gl.constexpr = desc.block_type.shape
    # Triton 3.8 reinterprets only a whole buffer.
    COUNT: gl.constexpr = buffer.numel * buffer.dtype.primitive_bitwidth // (8 * desc.block_type.nbytes)
    return hopper.reinterpreted(buffer, desc.dtype, [COUNT, shape[-2], shape[-1]], _as_matrix(desc.layout)).index(0)


@gluon.jit
def _for_tma(buffer: Shared, desc: Descriptor) -> Shared:
    """`buffer` with the leading axes of 1 that the descriptor's tiles have."""
    if len(buffer.shape) < len(desc.block_type.shape):
        return hopper.reinterpreted(buffer, desc.dtype, desc.block_type.shape, desc.layout)
    else:
        return buffer


@gluon.jit
def _shifted(origin: gl.tuple, row: gl.tensor, column: gl.tensor) -> gl.tuple:
    """The TMA coordinates `origin`, moved along their last two axes."""
    return origin[:-2] + (gl.to_tensor(origin[-2] + row), gl.to_tensor(origin[-1] + column))


@gluon.jit
def _fence() -> None:
    """Finish this warpgroup's loads and stores of shared memory, before TMA or wgmma may touch that memory.

    Each thread fences, and then they meet, since one thread will signal for all.
    """
    fence_async_shared()
    hopper.barrier()


# Rings, and the places of their items.


@gluon.jit
def _barriers(STAGES: gl.constexpr, ARRIVALS: gl.constexpr) -> Shared:
    barriers = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(barriers.index(stage), ARRIVALS)
    fence_async_shared()  # TMA signals these barriers too
    return barriers


@gluon.jit
def make_ring(buffers: "Any", STAGES: gl.constexpr, WRITERS: gl.constexpr, READERS: gl.constexpr) -> Ring:
    """An empty ring over `buffers`. Each item needs `WRITERS` warpgroups to fill it, and `READERS` to release it.

    Even a ring of one item must `reserve` it. Triton lays other buffers over a barrier that nothing uses, and the
    barrier then corrupts them now and again.
    """
    return Ring(buffers, _barriers(STAGES, WRITERS), _barriers(STAGES, READERS))


@gluon.jit
def tile_ring(desc: Descriptor, STAGES: gl.constexpr, READERS: gl.constexpr) -> Ring:
    """An empty ring whose stages each hold one tile of a descriptor, for `fill`."""
    return make_ring(tile_buffers(desc, STAGES), STAGES, 1, READERS)


@gluon.jit
def first_to_write() -> Cursor:
    """A writer's cursor at item 0. A new barrier passes a wait for parity 1, so the first lap does not wait."""
    return Cursor(0, 1)


@gluon.jit
def first_to_read() -> Cursor:
    """A reader's cursor at item 0."""
    return Cursor(0, 0)


@gluon.jit
def advance(ring: Ring, cursor: Cursor) -> Cursor:
    """The cursor of the next item."""
    wrap = cursor.stage == ring.full.shape[0] - 1
    return Cursor(gl.where(wrap, 0, cursor.stage + 1), cursor.phase ^ wrap)


@gluon.jit
def stage_of(ring: Ring, item: "Item") -> gl.tensor:
    """The index of the stage that holds an item."""
    if isinstance(item, gl.tuple):
        return item.stage
    else:
        return (gl.to_tensor(item).to(gl.uint32) % ring.full.shape[0]).to(gl.int32)


@gluon.jit
def _phase_of(ring: Ring, item: "Item", WRITER: gl.constexpr) -> gl.tensor:
    if isinstance(item, gl.tuple):
        return item.phase
    else:
        return (gl.to_tensor(item).to(gl.uint32) // ring.full.shape[0] & 1).to(gl.int32) ^ WRITER


@gluon.jit
def buffer_of(ring: Ring, item: "Item") -> Shared:
    """The memory of an item's stage. This waits for nothing."""
    if len(ring.buffers.shape) == 2:
        return ring.buffers
    else:
        return ring.buffers.index(stage_of(ring, item))


# Writing a stage.


@gluon.jit
def reserve(ring: Ring, item: "Item") -> None:
    """Wait until the readers have released the last item in this one's stage."""
    mbarrier.wait(ring.empty.index(stage_of(ring, item)), _phase_of(ring, item, 1))


@gluon.jit
def expect(ring: Ring, item: "Item", BYTES: gl.constexpr) -> None:
    """Declare a reserved item complete as soon as `send` has delivered this many bytes."""
    mbarrier.expect(ring.full.index(stage_of(ring, item)), BYTES)


@gluon.jit
def send(ring: Ring, item: "Item", desc: Descriptor, coordinates: gl.tuple, buffer: Shared) -> None:
    """Start the TMA load of one tile into `buffer`, which is part of the item's stage."""
    hopper.tma_load(desc, coordinates, ring.full.index(stage_of(ring, item)), _for_tma(buffer, desc))


@gluon.jit
def fill(
    ring: Ring,
    item: "Item",
    desc: Descriptor,
    origin: gl.tuple,
    row: gl.tensor,
    column: gl.tensor = 0,
    MORE_BYTES: gl.constexpr = 0,
) -> None:
    """Load an item with the tile at `row` and `column` from `origin`. The caller must `send` any `MORE_BYTES`."""
    reserve(ring, item)
    expect(ring, item, desc.block_type.nbytes + MORE_BYTES)
    send(ring, item, desc, _shifted(origin, row, column), buffer_of(ring, item))


@gluon.jit
def copy(pointers: gl.tensor, mask: gl.tensor, buffer: Shared) -> None:
    """Have threads start loading `buffer`, which is part of a reserved item's stage. It is zero outside `mask`."""
    hopper.thread_load(buffer, pointers, mask)


@gluon.jit
def end_copies(ring: Ring, item: "Item") -> None:
    """Each thread, as one of the ring's writers, completes its part of an item as soon as its copies have landed."""
    hopper.arrive_after_copies(ring.full.index(stage_of(ring, item)), False)


@gluon.jit
def skip(ring: Ring, item: "Item") -> None:
    """Complete an item with nothing in it, which wakes its readers."""
    reserve(ring, item)
    mbarrier.arrive(ring.full.index(stage_of(ring, item)))


@gluon.jit
def publish(ring: Ring, item: "Item", value: gl.tensor, ROW: gl.constexpr = None) -> None:
    """Write an item from registers, or if it has several writers, this warpgroup's rows of it from `ROW` on."""
    reserve(ring, item)
    buffer = buffer_of(ring, item) if ROW is None else buffer_of(ring, item).slice(ROW, value.shape[0])
    buffer.store(value)
    _fence()
    mbarrier.arrive(ring.full.index(stage_of(ring, item)))


@gluon.jit
def post(buffer: Shared, value: gl.tensor) -> None:
    """Write memory that only threads read. They see it once they have waited for an item that is completed later."""
    buffer.store(value)


@gluon.jit
def announce(ring: Ring, item: "Item", value: gl.tensor) -> None:
    """`publish` an item that only threads read, so that it needs no fence."""
    reserve(ring, item)
    post(ring.buffers.index(stage_of(ring, item)), value)
    hopper.barrier()
    mbarrier.arrive(ring.full.index(stage_of(ring, item)))


# Reading a stage.


@gluon.jit
def wait(ring: Ring, item: "Item", wanted: gl.tensor = True) -> None:
    """Wait until an item is complete, if it is `wanted`."""
    mbarrier.wait(ring.full.index(stage_of(ring, item)), _phase_of(ring, item, 0), wanted)


@gluon.jit
def wait_for_copies(ring: Ring, item: "Item", wanted: gl.tensor) -> None:
    """`wait` for an item that threads `copy`, and let this thread's wgmma see what they wrote."""
    wait(ring, item, wanted)
    fence_async_shared()


@gluon.jit
def acquire(ring: Ring, item: "Item") -> Shared:
    """Wait for an item, and return its memory as an operand for wgmma."""
    wait(ring, item)
    return buffer_of(ring, item)


@gluon.jit
def release(ring: Ring, item: "Item") -> None:
    """Give up an item. Every wgmma of this warpgroup that reads it must have been waited for."""
    mbarrier.arrive(ring.empty.index(stage_of(ring, item)))


@gluon.jit
def dismiss(ring: Ring, item: "Item") -> None:
    """Give up an item that only threads read, once all of this warpgroup's threads have peeked at it."""
    hopper.barrier()
    release(ring, item)


@gluon.jit
def read_all(buffers: gl.tuple, LAYOUTS: gl.constexpr) -> gl.tuple:
    """The values of parts of a stage, each in its register layout. The stage may be released at any time after."""
    values: gl.tuple = ()
    for i in gl.static_range(len(buffers)):
        values += (buffers[i].load(LAYOUTS[i]),)
    _fence()
    return values


@gluon.jit
def read(buffer: Shared, LAYOUT: gl.constexpr) -> gl.tensor:
    """The values of one part of a stage. The stage may be released at any time after."""
    value = buffer.load(LAYOUT)
    _fence()
    return value


@gluon.jit
def take(ring: Ring, item: "Item", LAYOUT: gl.constexpr) -> gl.tensor:
    """Wait for an item, release it, and return its values."""
    value = read(acquire(ring, item), LAYOUT)
    release(ring, item)
    return value


@gluon.jit
def read_before_publish(buffer: Shared, LAYOUT: gl.constexpr) -> gl.tensor:
    """`read` without a fence of its own: this warpgroup must `publish` something before the stage is released."""
    return buffer.load(LAYOUT)


@gluon.jit
def peek(buffer: Shared, LAYOUT: gl.constexpr) -> gl.tensor:
    """The values of memory that no later TMA load overwrites."""
    return buffer.load(LAYOUT)


# Results, on their way out.


@gluon.jit
def deposit(staging: Shared, value: gl.tensor, IN_FLIGHT: gl.constexpr = 0) -> None:
    """Put a tile where TMA can read it. The last `IN_FLIGHT` stores, which must be from other buffers, may go on."""
    tma.store_wait(IN_FLIGHT)
    hopper.barrier()  # only the thread that began those stores has waited
    staging.store(value.to(staging.dtype))
    _fence()


@gluon.jit
def store(desc: Descriptor, coordinates: gl.tuple, staging: Shared) -> None:
    """Start copying a deposited tile to global memory."""
    hopper.tma_store(desc, coordinates, _for_tma(staging, desc))


@gluon.jit
def add(desc: Descriptor, coordinates: gl.tuple, staging: Shared) -> None:
    """Start adding a deposited tile to global memory, atomically."""
    hopper.tma_add(desc, coordinates, _for_tma(staging, desc))


@gluon.jit
def await_count(counter: gl.tensor, count: gl.tensor) -> None:
    """Wait until another program has set a global counter to `count`. TMA then sees what that program had stored."""
    POLL: gl.constexpr = (
        "{ .reg .pred p; poll: ld.acquire.gpu.global.b32 $0, [$1]; setp.ne.s32 p, $0, $2; @p bra poll;"
        " fence.proxy.async.global; }"
    )
    gl.inline_asm_elementwise(POLL, "=&r,l,r", [counter, count], gl.int32, is_pure=False, pack=1)


@gluon.jit
def set_count(counter: gl.tensor, count: gl.tensor) -> None:
    """From a lone warp: set a global counter to `count`, once its stores and additions have reached global memory."""
    SIGNAL: gl.constexpr = (
        "{ .reg .pred p; cp.async.bulk.wait_group 0; bar.warp.sync -1; elect.sync _|p, -1;"
        " @p st.release.gpu.global.b32 [$1], $2; }"
    )
    gl.inline_asm_elementwise(SIGNAL, "=r,l,r", [counter, count], gl.int32, is_pure=False, pack=1)


@gluon.jit
def write_tile(
    desc: Descriptor, origin: gl.tuple, row: gl.tensor, column: gl.tensor, staging: Shared, value: gl.tensor
) -> None:
    """Deposit `value`, and store it at `row` and `column` from `origin`."""
    deposit(staging, value.to(desc.dtype))
    store(desc, _shifted(origin, row, column), staging)


@gluon.jit
def drain() -> None:
    """Wait until TMA has read every deposited tile. Shared memory ends with the program."""
    tma.store_wait(0)


# Two consumer warpgroups, whose `SIDE` is 0 or 1.


@gluon.jit
def _named_barrier(OP: gl.constexpr, ID: gl.constexpr) -> None:
    gl.inline_asm_elementwise(f"bar.{OP} {ID}, 256;", "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def await_turn(SIDE: gl.constexpr) -> None:
    """Wait until the other warpgroup has called `pass_turn`. Side 1 must pass one at the start."""
    _named_barrier("sync", _TURN + SIDE)


@gluon.jit
def pass_turn(SIDE: gl.constexpr) -> None:
    """Let the other warpgroup go on from `await_turn`. This does not wait."""
    _named_barrier("arrive", _TURN + 1 - SIDE)


@gluon.jit
def meet() -> None:
    """Wait until both warpgroups are here."""
    _named_barrier("sync", _BOTH)
