"""Who runs when. Each partition of a program's warps is a thread, and only one of them runs at a time.

Whenever a partition waits or signals, a seeded draw picks the next among all that can go on. If none can, that is a
deadlock. As on a GPU, only a few programs are resident, and the next starts when one of them ends.
"""

import collections
import threading
from dataclasses import dataclass, field

from triton.runtime.interpreter import interpreter_builder


class Fault(AssertionError):
    """Something that on a GPU would hang, crash, or give wrong results now and again."""


class _Abandoned(BaseException):
    """Unwinds a partition after another has failed."""


@dataclass
class Barrier:
    """An mbarrier. A phase ends when all its arrivals are in, and all the bytes that they announced."""

    arrivals: int
    arrived: int = 0
    awaited_bytes: int = 0
    phase: int = 0
    copies: list = field(default_factory=list)  # under way. They land as late as they may: when someone waits

    def signal(self, arrivals=0, awaited_bytes=0):
        self.arrived += arrivals
        self.awaited_bytes += awaited_bytes
        if self.arrived > self.arrivals:
            raise Fault(f"a barrier for {self.arrivals} arrivals got {self.arrived} in one phase")
        if self.arrived == self.arrivals and self.awaited_bytes == 0:
            self.arrived, self.phase = 0, self.phase ^ 1

    def has_passed(self, phase):
        while self.copies and self.phase == phase:
            self.copies.pop(0)()
        return self.phase != phase


@dataclass
class Program:
    number: int
    barriers: dict = field(default_factory=dict)  # by address
    meetings: collections.Counter = field(default_factory=collections.Counter)  # arrivals, by named barrier
    accesses: dict = field(default_factory=dict)  # to shared memory, which others may yet race with


@dataclass(eq=False)
class Partition:
    """Warps that run one function."""

    grid: "_Grid"
    program: Program | None
    name: str
    warps: int
    products: list = field(default_factory=list)  # the wgmmas in flight, oldest first
    stores: list = field(default_factory=list)  # likewise those of TMA
    copies: list = field(default_factory=list)  # its threads' loads, until they name a barrier
    is_ready: object = lambda: True
    waits_for: str = "its start"
    done: bool = False
    turn: threading.Semaphore = field(default_factory=lambda: threading.Semaphore(0))

    def __str__(self):
        return f"{self.name} of program {self.program.number}"


class _Grid:
    def __init__(self, order):
        self.order, self.partitions, self.threads = order, [], []
        self.failure, self.idle = None, threading.Semaphore(0)

    def start(self, function, program, name, warps):
        if self.failure is not None:  # an interrupt came while this partition's parent ran
            raise _Abandoned
        partition = Partition(self, program, name, warps)
        self.partitions.append(partition)
        self.threads.append(threading.Thread(target=self._run, args=(partition, function), daemon=True))
        self.threads[-1].start()
        return partition

    def _run(self, partition, function):
        _local.partition = partition
        try:
            self.await_turn(partition)
            function()
        except _Abandoned:
            pass
        except BaseException as failure:
            self.failure = failure
        partition.done = True
        self.idle.release()

    def await_turn(self, partition):
        partition.turn.acquire()
        if self.failure is not None:
            raise _Abandoned

    def step(self):
        """Let one partition run until it waits or ends."""
        ready = [partition for partition in self.partitions if partition.is_ready()]
        if not ready:
            raise Fault("deadlock: " + "; ".join(f"{each} waits for {each.waits_for}" for each in self.partitions))
        chosen = self.order.choice(ready)
        interpreter_builder.set_grid_idx(chosen.program.number, 0, 0)
        chosen.turn.release()
        self.idle.acquire()
        self.partitions = [partition for partition in self.partitions if not partition.done]
        if self.failure is not None:
            raise self.failure

    def abandon(self):
        self.failure = self.failure or _Abandoned()
        for partition in self.partitions:
            partition.turn.release()
        for thread in self.threads:
            thread.join()


_local = threading.local()


def current():
    """The partition that is running."""
    return _local.partition


def run_grid(kernel, programs, resident, warps, order):
    """Run `kernel()` as each of `programs` programs, `resident` at a time. `order` is a `random.Random`."""
    grid, waiting, running = _Grid(order), collections.deque(range(programs)), []
    interpreter_builder.set_grid_dim(programs, 1, 1)
    try:
        while waiting or grid.partitions:
            running = [partition for partition in running if not partition.done]
            while waiting and len(running) < resident:
                running.append(
                    grid.start(lambda: _whole_program(kernel), Program(waiting.popleft()), "the kernel", warps)
                )
            grid.step()
    finally:
        grid.abandon()


def _whole(function):
    """Run a partition to its end, where nothing that it began may be under way: shared memory ends with the program."""
    function()
    if current().products or current().stores:
        raise Fault(f"{current()} ends with a wgmma or a TMA store in flight")


def _whole_program(kernel):
    _whole(kernel)
    if any(barrier.copies for barrier in current().program.barriers.values()):
        raise Fault(f"{current()} ends with a load in flight")


def wait_until(is_ready, what):
    """Give way to other partitions, at least until `is_ready()`."""
    partition = current()
    partition.is_ready, partition.waits_for = is_ready, what
    partition.grid.idle.release()
    partition.grid.await_turn(partition)


def give_way():
    wait_until(lambda: True, "its turn")


def specialize(functions_and_args, worker_warps, _registers):
    """`gl.warp_specialize`. The first function keeps the program's own warps."""
    parent, children = current(), []
    for (function, args), warps in zip(functions_and_args, [parent.warps, *worker_warps], strict=True):
        run = lambda function=function, args=args: _whole(lambda: function(*args))
        children.append(parent.grid.start(run, parent.program, function.__name__, warps))
    wait_until(lambda: all(child.done for child in children), "its partitions")


def named_barrier(operation, number):
    """`bar.sync` or `bar.arrive`, at a barrier for two warpgroups."""
    meetings = current().program.meetings
    meetings[number] += 1
    complete = meetings[number] + meetings[number] % 2
    wait_until(lambda: operation == "arrive" or meetings[number] >= complete, f"named barrier {number}")
