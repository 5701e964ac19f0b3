"""When delayed scales update: forward ones as a thread's step closes, backward ones as a backward pass ends."""

import threading
import weakref

from ottava.pytorch.functional import delayed
from ottava.pytorch.runtime import internals
from ottava.pytorch.scaling.roster import BACKWARD, FORWARD, Due, Graphed, Member, Pending, Roster

_rosters: dict[str, Roster] = {}  # by the name of the process group


def roster_of(group: str) -> Roster:
    if group not in _rosters:
        _rosters[group] = Roster(group)
    return _rosters[group]


class Step:
    """The layers whose scales update together, in one direction."""

    def __init__(self, direction: int, graphed: Graphed | None = None) -> None:
        self.direction, self.graphed = direction, graphed
        self.waiting: dict[int, Due] = {}  # by the id of the scale, which the entry keeps alive
        # Those that ran outside training, and whether that fits their scales. Perhaps no other rank has run them.
        self.evaluated: weakref.WeakKeyDictionary[Member, tuple[Pending, bool]] = weakref.WeakKeyDictionary()

    def add(self, due: Due) -> None:
        self.waiting[id(due.scales.scale)] = due
        due.member.in_step[self.direction] = True
        if due.graphed is not None and not due.fits:
            due.graphed.add((due.member, self.direction))

    def postpone(self) -> None:
        """End the step with no update. The amaxes stay where they are, and count towards the next one."""
        for due in self._ended():
            self.evaluated[due.member] = (due.scales, due.update), due.fits

    def flush(self, whole_groups: bool = True) -> None:
        """Turn the collected amaxes into new scales, with one all-reduce for each process group."""
        dues = self._ended()
        pending = [(due.scales, due.update) for due in dues]
        for group in sorted({due.update.group for due in dues if due.update.group is not None}):
            pending += self._share(roster_of(group), [due for due in dues if due.update.group == group], whole_groups)
        if self.evaluated:
            pending += self._untrained({due.member for due in dues})
        for due in dues:
            if due.fits:
                due.member.fit(self.direction, due.scales, due.update)
        delayed.advance(pending)

    def _ended(self) -> list[Due]:
        dues, self.waiting = list(self.waiting.values()), {}
        for due in dues:
            due.member.in_step[self.direction] = False
        return dues

    def _share(self, roster: Roster, dues: list[Due], whole_group: bool) -> list[Pending]:
        roster.admit(dues)
        eager = {due.member: (due.scales, due.update) for due in dues if due.graphed is None}
        roster.trained[self.direction].update(eager)
        if whole_group and eager:
            return roster.share_all(dues, self.direction)
        roster.share_only(dues)
        return []

    def _untrained(self, running: set[Member]) -> list[Pending]:
        """The evaluated layers that no reduction covers, such as a teacher. They update from this rank's amaxes."""
        evaluated, pending = list(self.evaluated.items()), []
        self.evaluated.clear()
        for member, ((scales, update), fits) in evaluated:
            shared = update.group is not None and member in roster_of(update.group).trained[self.direction]
            if not (shared or member in running or member.in_step[self.direction]):
                pending.append((scales, update))
                if fits:
                    member.fit(self.direction, scales, update)
        return pending


class _Thread(threading.local):
    def __init__(self) -> None:
        self.step = Step(FORWARD)


_thread = _Thread()
# By the number of the pass, not by thread: on a GPU, all passes run on autograd's own. Each is kept by its pass's
# callback alone, so that of a pass that raises is forgotten.
_passes: weakref.WeakValueDictionary[int, Step] = weakref.WeakValueDictionary()


class Apart:
    """A step of its own, while it is entered, so that a CUDA graph holds only its own layers' updates."""

    def __init__(self) -> None:
        self.graphed: Graphed = set()
        self.step = Step(FORWARD, self.graphed)

    def lacks_scales(self) -> bool:
        """Whether the graph would read scales that a load has left unfitted."""
        return any(member.unfitted[direction] for member, direction in self.graphed)

    def __enter__(self) -> None:
        self.outer, _thread.step = _thread.step, self.step

    def __exit__(self, *error: object) -> None:
        _thread.step = self.outer


def reset() -> None:
    """Forget every process group, and the layers that this thread has run."""
    _rosters.clear()
    _thread.step.postpone()
    _thread.step.evaluated.clear()


def forward_step() -> Step:
    return _thread.step


def close_step(whole_groups: bool) -> None:
    step = _thread.step
    if not (step.waiting or step.evaluated) or internals.in_backward():
        return
    if internals.training():
        step.flush(whole_groups)
    else:
        step.postpone()


def update_alone(due: Due, direction: int) -> None:
    """Update one layer at once, as a step of its own."""
    step = Step(direction)
    step.add(due)
    step.flush(whole_groups=False)


def backward_step() -> Step:
    """That of the running backward pass."""
    task = internals.backward_task()
    step = _passes.get(task)
    if step is None:
        step = _passes[task] = Step(BACKWARD)
        internals.after_backward(step.flush)
    return step
