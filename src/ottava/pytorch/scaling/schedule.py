"""When delayed scales update: forward ones as a thread's step closes, backward ones as a backward pass ends."""

import functools
import threading
import weakref
from collections.abc import MutableMapping
from typing import NamedTuple

from ottava.pytorch.functional import delayed
from ottava.pytorch.functional.delayed import Advance, Scales, Update
from ottava.pytorch.runtime import internals
from ottava.pytorch.scaling.roster import BACKWARD, FORWARD, Direction, GraphScales, LayerUpdate, Member, Roster

roster_of = functools.cache(Roster)  # one for each name of a process group


class _Postponed(NamedTuple):
    """A `LayerUpdate` that does not keep its layer alive."""

    scales: Scales
    update: Update
    fits: bool


class Step:
    """The layers whose scales update together, in one direction."""

    def __init__(self, direction: Direction, graph: GraphScales | None = None, compiled: bool = False) -> None:
        self.direction, self.graph = direction, graph
        self.compiled = compiled  # then no plan may depend on the data: each change would compile the model again
        self.waiting: dict[int, LayerUpdate] = {}  # by the id of the scale, which the value keeps alive
        # The layers that ran outside training, and so never backward. Perhaps no other rank has run them.
        self.evaluated: MutableMapping[Member, _Postponed] = weakref.WeakKeyDictionary() if direction == FORWARD else {}

    def add(self, layer: LayerUpdate) -> None:
        self.waiting[id(layer.scales.scale)] = layer
        layer.member.open_steps.add(self.direction)
        if layer.graph is not None and not layer.fits:
            layer.graph.add((layer.member, self.direction))

    def postpone(self) -> None:
        """End the step with no update. The amaxes stay where they are, and count towards the next one."""
        for layer in self._end():
            self.evaluated[layer.member] = _Postponed(layer.scales, layer.update, layer.fits)

    def flush(self, whole_groups: bool = True) -> None:
        """Turn the collected amaxes into new scales, with one all-reduce for each process group.

        With `whole_groups` that covers the process group's whole roster, and without, this step's layers alone.
        """
        layers = self._end()
        advances = [(layer.scales, layer.update) for layer in layers]
        for name in sorted({layer.update.process_group for layer in layers if layer.update.process_group is not None}):
            sharing = [layer for layer in layers if layer.update.process_group == name]
            advances += self._share(roster_of(name), sharing, whole_groups)
        if self.evaluated:
            advances += self._untrained({layer.member for layer in layers})
        for layer in layers:
            if layer.fits:
                layer.member.fit(self.direction, layer.scales, layer.update, may_wait=not self.compiled)
        delayed.advance(advances)

    def _end(self) -> list[LayerUpdate]:
        """Empty the step, and return the layers that were waiting."""
        layers, self.waiting = list(self.waiting.values()), {}
        for layer in layers:
            layer.member.open_steps.discard(self.direction)
        return layers

    def _share(self, roster: Roster, layers: list[LayerUpdate], whole_roster: bool) -> list[Advance]:
        """Reduce the amaxes of `layers`. Returns any other scales that took part, and so must advance too."""
        roster.admit(layers)
        eager = {layer.member: (layer.scales, layer.update) for layer in layers if layer.graph is None}
        roster.trained[self.direction].update(eager)
        if whole_roster and eager:
            return roster.share_all(layers, self.direction)
        roster.share_only(layers)
        return []

    def _untrained(self, running: set[Member]) -> list[Advance]:
        """The scales of evaluated layers that no reduction covers, such as a teacher's. They use this rank's amaxes."""
        evaluated, advances = list(self.evaluated.items()), []
        self.evaluated.clear()
        for member, (scales, update, fits) in evaluated:
            name = update.process_group
            shared = name is not None and member in roster_of(name).trained[self.direction]
            if not (shared or member in running or self.direction in member.open_steps):
                advances.append((scales, update))
                if fits:
                    member.fit(self.direction, scales, update)
        return advances


class _Thread(threading.local):
    def __init__(self) -> None:
        self.step = Step(FORWARD)


_thread = _Thread()
# By the number of the pass, not by thread: on a GPU, all passes run on autograd's own. Each is kept by its pass's
# callback alone, so the step of a pass that raises is forgotten.
_passes: weakref.WeakValueDictionary[int, Step] = weakref.WeakValueDictionary()


class GraphStep:
    """A step of its own, while it is entered, so that a CUDA graph holds only its own layers' updates."""

    def __init__(self) -> None:
        self.scales: GraphScales = set()
        self.step = Step(FORWARD, self.scales)

    def lacks_scales(self) -> bool:
        """Whether the graph would read scales that a load has left unfitted."""
        return any(member.unfitted.includes(direction) for member, direction in self.scales)

    def __enter__(self) -> None:
        self.outer, _thread.step = _thread.step, self.step

    def __exit__(self, *error: object) -> None:
        _thread.step = self.outer


def reset() -> None:
    """Forget every process group, and the layers that this thread has run."""
    roster_of.cache_clear()
    _thread.step.postpone()
    _thread.step.evaluated.clear()


def forward_step() -> Step:
    return _thread.step


def close_step(whole_groups: bool) -> None:
    """End this thread's forward step: flush it in training, else postpone it. A checkpoint's replay ends none."""
    step = _thread.step
    if not (step.waiting or step.evaluated) or internals.in_backward():
        return
    if internals.training():
        step.flush(whole_groups)
    else:
        step.postpone()


def update_alone(layer: LayerUpdate, direction: Direction) -> None:
    """Update one compiled layer at once, as a step of its own."""
    step = Step(direction, compiled=True)
    step.add(layer)
    step.flush(whole_groups=False)


def backward_step() -> Step:
    """The step of the running backward pass, which is flushed when that ends."""
    task = internals.backward_task()
    step = _passes.get(task)
    if step is None:
        step = _passes[task] = Step(BACKWARD)
        internals.after_backward(step.flush)
    return step
