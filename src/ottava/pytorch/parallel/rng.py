"""Named random streams, for the parameters and dropout that must differ between tensor-parallel ranks."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from ottava.kernels.runtime.device import default_device
from ottava.pytorch.parallel.collectives import Ranks
from ottava.pytorch.runtime import internals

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


def draw_seed(device: torch.device) -> int:
    """A seed, drawn from the device's default stream."""
    return internals.unobserved(lambda: int(torch.randint(2**62, (), device=device)))  # real, even among fake tensors


def run_seeded(function: Callable[[], object], device: torch.device, seed: int) -> bool:
    """Run `function` on new streams of `device` and the CPU, and return whether it drew from them.

    The default streams stay where they are.
    """
    defaults = [torch.default_generator]
    if device.type == "cuda":
        defaults.append(torch.cuda.default_generators[device.index])
    streams = [torch.Generator(default.device).manual_seed(seed) for default in defaults]
    before = [stream.get_state().tolist() for stream in streams]
    with contextlib.ExitStack() as stack:
        for default, stream in zip(defaults, streams):
            stack.enter_context(_copying(default, stream))
        function()
    return before != [stream.get_state().tolist() for stream in streams]


def dropout(x: Tensor, rate: float, ranks: Ranks) -> Tensor:
    """Dropout on one rank's share of a tensor. All ranks' masks are drawn, so that under one seed they differ."""
    if ranks.size == 1:
        return F.dropout(x, rate)
    masks = x.new_empty((ranks.size, *x.shape), dtype=torch.bool).bernoulli_(1 - rate)
    return x * masks[ranks.rank].clone() / (1 - rate)  # the clone frees the others before backward


@contextlib.contextmanager
def _sharing(generator: torch.Generator, own: torch.Generator) -> Iterator[None]:
    """Have a GPU's `generator` draw from the state of `own`, in a way that CUDA graphs can capture."""
    outer = generator.graphsafe_get_state()
    generator.graphsafe_set_state(own)
    try:
        yield
    finally:
        generator.graphsafe_set_state(outer)


@contextlib.contextmanager
def _copying(generator: torch.Generator, own: torch.Generator) -> Iterator[None]:
    """Have `generator` draw from a copy of the state of `own`, and copy it back. CPU generators cannot share one."""
    outer = generator.get_state()
    generator.set_state(own.get_state())
    try:
        yield
    finally:
        own.set_state(generator.get_state())
        generator.set_state(outer)
