"""Named random streams, for the parameters and dropout that must differ between tensor-parallel ranks."""

import contextlib
import weakref
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from ottava.pytorch.quantization import default_device

# By id, oldest first. A CUDA graph must be told of their generators.
trackers: "weakref.WeakValueDictionary[int, CudaRNGStatesTracker]" = weakref.WeakValueDictionary()


def default_generator() -> torch.Generator:
    device = default_device()  # this initialises CUDA, and so its generators
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


class CudaRNGStatesTracker:
    """Its streams are those of the current GPU, or without one of the CPU. `fork` works inside CUDA graphs."""

    def __init__(self) -> None:
        trackers[id(self)] = self
        self.reset()

    def reset(self) -> None:
        self.states_: dict[str, torch.Generator] = {}
        self.seeds_: set[int] = set()

    def get_states(self) -> dict[str, Tensor]:
        return {name: generator.get_state() for name, generator in self.states_.items()}

    def set_states(self, states: Mapping[str, Tensor | torch.Generator]) -> None:
        """Into the generators that it has already, since graphs may hold them."""
        self.states_ = {name: self.states_.get(name) or torch.Generator(default_device()) for name in states}
        for name, state in states.items():
            self.states_[name].set_state(state if isinstance(state, Tensor) else state.get_state())

    def add(self, name: str, seed: int) -> None:
        if name in self.states_ or seed in self.seeds_:
            raise ValueError(f"name={name!r} or seed={seed} has been added already; give each stream its own")
        self.seeds_.add(seed)
        self.states_[name] = torch.Generator(default_device()).manual_seed(seed)

    @contextlib.contextmanager
    def fork(self, name: str = "model-parallel-rng") -> Iterator[None]:
        """Draw from the named stream, and leave the default one where it is."""
        if name not in self.states_:
            raise KeyError(f"the random stream {name!r} is unknown; call add({name!r}, seed) first")
        generator, own = default_generator(), self.states_[name]
        with (_sharing if generator.device.type == "cuda" else _copying)(generator, own):
            yield


@contextlib.contextmanager
def seeded(device: torch.device, seed: int) -> Iterator[None]:
    """Draw from a new stream on `device`, and leave the default one where it is."""
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    with _copying(generator, torch.Generator(device).manual_seed(seed)):
        yield


@contextlib.contextmanager
def _sharing(generator: torch.Generator, own: torch.Generator) -> Iterator[None]:
    outer = generator.graphsafe_get_state()
    generator.graphsafe_set_state(own)
    try:
        yield
    finally:
        generator.graphsafe_set_state(outer)


@contextlib.contextmanager
def _copying(generator: torch.Generator, own: torch.Generator) -> Iterator[None]:
    """The CPU's generators cannot share a state."""
    outer = generator.get_state()
    generator.set_state(own.get_state())
    try:
        yield
    finally:
        own.set_state(generator.get_state())
        generator.set_state(outer)
