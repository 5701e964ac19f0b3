"""CUDA graphs that share their memory, and what each replay does to the others'."""

import contextlib
import gc
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ottava.pytorch.parallel import rng
from ottava.pytorch.runtime import internals


class Graph(NamedTuple):
    recording: torch.cuda.CUDAGraph
    position: int  # in the order of capture


class Pool:
    """The memory that some graphs share, and a record of which results in it no replay has overwritten.

    What a graph leaves behind (activations, quantized weights) is safe only from the graphs that were captured while
    it was alive. So `intact` lists each result with their positions, and the replay of any other graph removes it.
    """

    def __init__(self, handle: Any) -> None:
        if not torch.cuda.is_available():
            raise RuntimeError("make_graphed_callables needs a CUDA device; without one, call the modules as they are")
        self.handle, self.stream = handle or torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        self.captured = 0
        self.intact: dict[Hashable, range] = {}
        self.stamps: dict[Hashable, object] = {}  # of the weights that such a result was quantized from
        self.bypassed: set[Hashable] = set()  # the results that an eager call has made in place of a replay

    @contextlib.contextmanager
    def warming(self) -> Iterator[None]:
        """Run on the stream of the captures, since libraries set themselves up for each stream."""
        torch.cuda.synchronize()
        try:
            with torch.cuda.stream(self.stream):
                yield
        finally:
            torch.cuda.synchronize()

    @contextlib.contextmanager
    def capturing(self) -> Iterator[Graph]:
        recording = torch.cuda.CUDAGraph()
        for tracker in rng.trackers.values():
            for generator in tracker.states_.values():
                recording.register_generator_state(generator)
        # By default, a call from any other thread could spoil the capture, such as a data loader's that pins memory.
        capture = torch.cuda.graph(recording, self.handle, self.stream, capture_error_mode="thread_local")
        with _without_collection(), capture:
            yield Graph(recording, self.captured)
        self.captured += 1

    def replay(self, graph: Graph) -> None:
        self.intact = {result: harmless for result, harmless in self.intact.items() if graph.position in harmless}
        graph.recording.replay()


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """A graphed module that is dropped waits for Python's collector, and freeing its graphs would spoil a capture."""
    collects = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collects:
            gc.enable()


def unowned(tensor: Any) -> Any:
    """A tensor on the same memory that lets later captures take it. A pool keeps it mapped while any graph lives."""
    if type(tensor) is not Tensor:
        return tensor
    return tensor.new_empty(0).set_(internals.borrowed(tensor), tensor.storage_offset(), tensor.shape, tensor.stride())
