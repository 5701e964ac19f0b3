"""Shared memory, and the three ways to it: threads, TMA and wgmma. New memory holds NaN.

Two accesses conflict if they overlap and one of them writes. Each program keeps a record of them, to enforce two rules:

- Nothing may conflict with an access by TMA or wgmma until that has been waited for.
- TMA and wgmma may not conflict with an access by threads until either side's partition has fenced.
"""

import ctypes
import math
from dataclasses import dataclass, field
from types import SimpleNamespace

import numpy as np
import triton.language as tl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor as GluonDescriptor
from triton.runtime import interpreter as triton_interpreter
from triton.runtime.interpreter import TensorHandle, interpreter_builder
from triton.tools.tensor_descriptor import TensorDescriptor as PlainDescriptor

from support.gluon import warps
from support.gluon.warps import Barrier, Fault, current


def as_tensor(values, dtype):
    return tl.tensor(TensorHandle(values, dtype), tl.block_type(dtype, list(values.shape)))


def _unset(shape, dtype):
    """An array of set bits, which is NaN in every float format."""
    storage = np.dtype(triton_interpreter._get_np_dtype(dtype))
    return np.full(math.prod(shape) * storage.itemsize, 0xFF, np.uint8).view(storage).reshape(shape)


@dataclass(eq=False)
class _Access:
    cells: np.ndarray
    writes: bool
    by: str  # "threads", "TMA" or "wgmma"
    owner: warps.Partition
    fenced_by: set = field(default_factory=set)

    def __str__(self):
        return f"a {'write' if self.writes else 'read'} by {self.by} in {self.owner}"

    def races_with(self, earlier):
        if not (self.writes or earlier.writes):
            return False
        if earlier.by == "threads" and (self.by == "threads" or self.owner in earlier.fenced_by):
            return False
        return np.shares_memory(self.cells, earlier.cells)


def _begin(buffer, writes, by):
    """Record an access, and return its key on the record."""
    access, record = _Access(buffer.cells, writes, by, current()), current().program.accesses
    for earlier in record.values():
        if access.races_with(earlier):
            cure = "fenced" if earlier.by == "threads" else "waited for"
            raise Fault(f"{access} races with {earlier}, which was not {cure}")
    key = (current(), writes, buffer.address, buffer.cells.shape, buffer.cells.strides) if by == "threads" else access
    record[key] = access
    return key


def _end(keys):
    for key in keys:
        del current().program.accesses[key]


def fence():
    record = current().program.accesses
    for access in record.values():
        access.fenced_by.add(current())
    _end([key for key, access in record.items() if access.by == "threads" and access.owner is current()])


class Shared:
    """A view of shared memory."""

    def __init__(self, cells, dtype):
        self.cells, self.dtype, self.shape = cells, dtype, cells.shape
        self.address, self.numel = cells.ctypes.data, cells.size

    def index(self, i):
        if not 0 <= int(i) < len(self.cells):
            raise Fault(f"index {int(i)} of {len(self.cells)} buffers")
        return Shared(self.cells[int(i)], self.dtype)

    def slice(self, start, length, dim=0):
        if not 0 <= start <= self.shape[dim] - length:
            raise Fault(f"{length} entries from {start} on, of {self.shape[dim]}")
        return Shared(self.cells[(slice(None),) * dim + (slice(start, start + length),)], self.dtype)

    def permute(self, order):
        return Shared(self.cells.transpose(order), self.dtype)

    def load(self, _layout):
        _begin(self, writes=False, by="threads")
        return as_tensor(self.cells.copy(), self.dtype)

    def store(self, value):
        assert value.dtype == self.dtype and value.handle.data.shape == self.shape
        _begin(self, writes=True, by="threads")
        self.cells[...] = value.handle.data


def allocate(dtype, shape, _layout, value=None):
    buffer = Shared(_unset([int(size) for size in shape], dtype), dtype)
    if value is not None:
        buffer.store(value)
    return buffer


def reinterpreted(buffer, dtype, shape, _layout):
    assert buffer.cells.flags.c_contiguous
    cells = buffer.cells.reshape(-1).view(triton_interpreter._get_np_dtype(dtype))
    return Shared(cells.reshape(shape), dtype)


# Barriers.


def init_barrier(place, arrivals):
    current().program.barriers[place.address] = Barrier(int(arrivals))


def _barrier(place):
    return current().program.barriers[place.address]


def arrive(place, awaited_bytes=0):
    _barrier(place).signal(1, int(awaited_bytes))
    warps.give_way()


def wait(place, phase, wanted=True):
    if wanted:
        barrier, phase = _barrier(place), int(phase)
        warps.wait_until(lambda: barrier.has_passed(phase), "a barrier of a ring")


# TMA.


def is_descriptor(value):
    return isinstance(value, GluonDescriptor | PlainDescriptor)


class Descriptor:
    """A TMA descriptor inside a kernel. It refuses what the driver would."""

    def __init__(self, host):
        base, tile = host.base, tuple(host.block_shape)
        self.dtype = triton_interpreter._implicit_cvt(base).dtype.element_ty
        self.layout, self.block_type = host.layout, SimpleNamespace(shape=tile, nbytes=math.prod(tile) * base.itemsize)
        self._shape, self._strides = tuple(host.shape), tuple(host.strides)
        pitches = [stride * base.itemsize for stride in self._strides[:-1]]
        if base.data_ptr() % 16 or self._strides[-1] != 1 or any(x % 16 or not 0 <= x < 2**40 for x in pitches):
            raise Fault(f"TMA cannot follow strides {self._strides} from byte {base.data_ptr() % 16} of 16")
        if not all(0 < size <= 2**32 for size in self._shape):
            raise Fault(f"TMA takes no shape {self._shape}")
        extent = 1 + sum((size - 1) * stride for size, stride in zip(base.shape, base.stride())) if base.numel() else 0
        raw = (ctypes.c_uint8 * (extent * base.itemsize)).from_address(base.data_ptr())
        self.elements = np.frombuffer(raw, triton_interpreter._get_np_dtype(self.dtype))

    def locate(self, coordinates):
        """Which elements of the tile at `coordinates` are within bounds, and where in `elements` those lie."""
        itemsize, starts = self.elements.itemsize, [int(x) for x in coordinates]
        if starts[-1] * itemsize % 16:
            raise Fault(f"TMA cannot start at column {starts[-1]}")
        corner = sum(start * stride for start, stride in zip(starts, self._strides, strict=True)) * itemsize
        corner = (corner + 2**63) % 2**64 - 2**63  # addresses wrap round, which `describe_ragged` relies on
        inside, places = True, corner // itemsize
        axes = np.indices(self.block_type.shape, sparse=True)
        for steps, start, size, stride in zip(axes, starts, self._shape, self._strides):
            inside, places = inside & (start + steps >= 0) & (start + steps < size), places + steps * stride
        places = places[inside]
        if places.size and not 0 <= places.min() <= places.max() < len(self.elements):
            raise Fault(f"TMA leaves its tensor at {starts}")
        return inside, places

    def load(self, coordinates):
        inside, places = self.locate(coordinates)
        tile = np.zeros(self.block_type.shape, self.elements.dtype)
        tile[inside] = self.elements[places]
        return as_tensor(tile, self.dtype)


def _start_load(buffer, values, by):
    """Returns the function that lands `values` in `buffer`. Until then it holds NaN."""
    assert values.dtype == buffer.dtype and values.handle.data.shape == buffer.shape
    key, record = _begin(buffer, writes=True, by=by), current().program.accesses
    buffer.cells[...] = _unset(buffer.shape, buffer.dtype)

    def land():
        buffer.cells[...] = values.handle.data
        if by == "TMA":  # a write by threads stays on the record until a fence
            del record[key]

    return land


def tma_load(desc, coordinates, place, buffer):
    land, barrier = _start_load(buffer, desc.load(coordinates), "TMA"), _barrier(place)
    barrier.copies += [land, lambda: barrier.signal(awaited_bytes=-desc.block_type.nbytes)]


def thread_load(buffer, pointers, mask):
    values = tl.load(pointers) if mask is None else tl.load(pointers, mask, 0.0)
    current().copies.append(_start_load(buffer, values, "threads"))


def arrive_after_copies(place, increments):
    assert not increments
    partition, barrier = current(), _barrier(place)
    barrier.copies += [*partition.copies, lambda: barrier.signal(32 * partition.warps)]
    partition.copies.clear()


def tma_store(desc, coordinates, buffer, add=False):
    assert buffer.dtype == desc.dtype and buffer.shape == desc.block_type.shape and (desc.dtype.is_fp32() or not add)
    current().stores.append(_begin(buffer, writes=False, by="TMA"))
    inside, places = desc.locate(coordinates)
    desc.elements[places] = desc.elements[places] + buffer.cells[inside] if add else buffer.cells[inside]


def store_wait(pending):
    stores = current().stores
    while len(stores) > pending:
        _end([stores.pop(0)])


# wgmma.


@dataclass(eq=False)
class _InFlight:
    result: tl.tensor
    reads: list


def mma(a, b, total, use_acc=True, is_async=False):
    reads = [_begin(x, writes=False, by="wgmma") for x in (a, b) if isinstance(x, Shared)]
    a, b = (TensorHandle(x.cells, x.dtype) if isinstance(x, Shared) else x.handle for x in (a, b))
    total = total.result if isinstance(total, _InFlight) else total
    start = total.handle if use_acc else TensorHandle(np.zeros_like(total.handle.data), tl.float32)
    product = _InFlight(as_tensor(interpreter_builder.create_dot(a, b, start, None, 0).data, tl.float32), reads)
    current().products.append(product)
    return product if is_async else mma_wait(0, [product])


def mma_wait(pending, values):
    products = current().products
    while len(products) > pending:
        _end(products.pop(0).reads)
    if any(value is product for value in values for product in products):
        raise Fault(f"{current()} uses a product that is among the {pending} still in flight")
    results = tuple([value.result if isinstance(value, _InFlight) else value for value in values])
    return results[0] if len(results) == 1 else results
