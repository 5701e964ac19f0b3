"""`delay_wgrad_compute` in a graph. The GEMMs stay outside, and each backward replay queues copies of their operands.

So `backward_dw` is the layers' own, and may come after any number of other replays.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor

from ottava.pytorch.graph import warmup
from ottava.pytorch.graph.pool import unowned
from ottava.pytorch.linear import weights
from ottava.pytorch.linear.job import Wgrad
from ottava.pytorch.linear.weights import STALE, Sink, Weights, WgradQueue
from ottava.pytorch.runtime import tree


class _Put(NamedTuple):
    """A weight gradient that a pass has left for `backward_dw`."""

    layer: Any
    linear: int  # its number within the layer
    parts: Weights
    fused: bool  # it goes to `main_grad`
    wgrad: Wgrad


class _Listener(WgradQueue):
    """Takes the place of a layer's queue, and only notes what arrives."""

    def __init__(self, layer: Any, puts: list[_Put]) -> None:
        super().__init__()
        self.layer, self.puts, self.queue = layer, puts, layer._ottava.queue

    def can_wait(self, parts: Weights, sharded: bool) -> bool:
        return self.queue.can_wait(parts, sharded)

    def put(self, index: int, call: Any, wgrad: Wgrad) -> tuple[None, ...]:
        self.puts.append(_Put(self.layer, index, call.parts, self.layer.fuse_wgrad_accumulation, wgrad))
        return (None,) * len(call.parts)


class DelayedWgrads:
    """What one forward and backward pass do for the layers that delay their weight gradients, for replays to repeat."""

    def __init__(self) -> None:
        self.puts: list[_Put] = []
        self.begun: list[Tensor] = []  # the weights of a first microbatch, whose next gradient overwrites `main_grad`
        self.overwritten: list[Tensor] = []  # those for which the graph does that, as a layer that shares them runs

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Note what forward, and then backward, would do to the layers, which are left as they were."""
        listeners = [_Listener(layer, self.puts) for layer in warmup.delaying_layers()]
        parameters = dict.fromkeys(p for listener in listeners for p in listener.layer.parameters())
        stale = {p: vars(p).pop(STALE, False) for p in parameters}
        for parameter in self.begun:
            setattr(parameter, STALE, True)
        for listener in listeners:
            listener.layer._ottava.queue = listener
        try:
            yield
        finally:
            for listener in listeners:
                listener.layer._ottava.queue = listener.queue
            self.overwritten = [p for p in self.begun if not getattr(p, STALE)]
            self.begun = self.begun or [p for p in parameters if getattr(p, STALE, False)]
            for parameter, was_stale in stale.items():
                setattr(parameter, STALE, was_stale)

    def disown(self) -> None:
        """Let later captures take the operands' memory: a replay copies them at once."""
        self.puts = [put._replace(wgrad=tree.mapped(lambda t: unowned(t.detach()), put.wgrad)) for put in self.puts]

    def begin(self) -> list[Sink]:
        """Before a forward replay. Returns where each gradient of this call is to go."""
        sinks: list[Any] = []
        for layer, linear, parts, fused, _ in self.puts:
            queue = layer._ottava.queue
            if not (fused or queue.can_wait(parts, sharded=False)):
                raise RuntimeError(
                    "DDP would miss the gradients that this graph leaves for backward_dw(); build the layers without "
                    "delay_wgrad_compute, and capture again"
                )
            sinks.append(weights.sink(parts, fused, queue, linear))
        if self.begun:
            weights.begin_step(tuple(self.begun))
        return sinks

    def overwrite(self) -> None:
        """Before a backward replay, which brings the step's first gradient of each weight in `overwritten`."""
        if not all(getattr(weight, STALE, False) for weight in self.overwritten):
            raise RuntimeError(
                "this graph would overwrite a gradient in the main_grad of a weight that layers share; give all of "
                "them delay_wgrad_compute, or call backward_dw() after their backward passes"
            )
        for weight in self.overwritten:
            setattr(weight, STALE, False)

    def queue(self, sinks: list[Sink]) -> None:
        """After a backward replay, with the result of that call's `begin`."""
        for sink, put in zip(sinks, self.puts, strict=True):
            sink(tree.mapped(Tensor.clone, put.wgrad))
