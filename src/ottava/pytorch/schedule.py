"""When eager code updates delayed scales: forward ones as a step closes, backward ones as a backward pass ends."""

from ottava.pytorch import internals
from ottava.pytorch.functional import delayed
from ottava.pytorch.functional.delayed import Scales, Update

_Entries = dict[int, tuple[Scales, Update]]  # by the id of the scale, which the entry keeps alive


class _Direction:
    def __init__(self) -> None:
        self.waiting: _Entries = {}
        # All that a process group has ever shared, in order of first use. Every rank reduces all of it, so amaxes
        # line up even in a step where ranks run different layers.
        self.shared: dict[str, _Entries] = {}

    def share(self, scales: Scales, update: Update) -> None:
        if update.group is not None:
            self.shared.setdefault(update.group, {})[id(scales.scale)] = scales, update

    def flush(self, whole_groups: bool) -> None:
        due, self.waiting = self.waiting, {}
        groups = sorted({update.group for _, update in due.values() if update.group is not None and whole_groups})
        shared = {key: entry for group in groups for key, entry in self.shared[group].items()}
        delayed.advance(list((shared | due).values()))


_forward, _backward = _Direction(), _Direction()
_watching = False  # whether the running backward pass will flush when it ends


class Apart:
    """A schedule of its own, while it is entered, so that a CUDA graph holds only its own layers' updates."""

    def __init__(self) -> None:
        self.directions = _Direction(), _Direction()

    def __enter__(self, *error: object) -> None:
        global _forward, _backward
        (_forward, _backward), self.directions = self.directions, (_forward, _backward)

    __exit__ = __enter__


def reset() -> None:
    """Forget every layer and process group."""
    for direction in (_forward, _backward):
        direction.waiting, direction.shared = {}, {}


def forward_runs(forward: Scales, backward: Scales, updates: tuple[Update, Update]) -> None:
    global _watching
    _watching &= internals.in_backward()  # a backward pass that raised never ended
    _forward.share(forward, updates[0])
    _backward.share(backward, updates[1])
    _forward.waiting[id(forward.scale)] = forward, updates[0]


def close_step(whole_groups: bool) -> None:
    """Outside training the amaxes stay where they are, and count towards the next update."""
    if _forward.waiting and internals.training() and not internals.in_backward():
        _forward.flush(whole_groups)


def watch_backward() -> None:
    """Replays call this too: a reentrant checkpoint's own pass ends early, but its replay runs in the outer one."""
    global _watching
    if not _watching:
        _watching = True
        internals.after_backward(_backward_ended)


def backward_ran(scales: Scales, update: Update) -> None:
    _backward.waiting[id(scales.scale)] = scales, update
    watch_backward()


def _backward_ended() -> None:
    global _watching
    _watching = False
    _backward.flush(whole_groups=True)
