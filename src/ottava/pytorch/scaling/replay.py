"""What a checkpoint's replay needs of the original calls. It runs during backward, where `autocast` has ended and
delayed scales have moved on. So a layer that may be inside a checkpoint logs what it resolved, and looks that up.

The key is autograd's node number. A reentrant checkpoint replays from its own node, made just before the calls
that it wraps. A non-reentrant one replays from a node among or after them, under a hook that tells regions apart.
Each thread numbers its nodes apart, so each has its own log. A call also names its checkpoint, where that can be
found, which tells whose log a replay needs, and for how long.
"""

import inspect
import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

from ottava.pytorch.runtime import internals

IN_FLIGHT = 1024  # the latest calls are always kept, and earlier ones while their checkpoint is known to live
T = TypeVar("T")


class _Entry(NamedTuple):
    """One call that a checkpoint may replay."""

    number: int  # of the next autograd node
    region: object  # stands for the saved-tensor hook, if there was one
    reentrant: bool
    checkpoint: Callable[[], object] | None  # a weak reference
    value: Any  # what the call resolved

    def is_needed(self) -> bool:
        return self.checkpoint is not None and self.checkpoint() is not None

    def is_in(self, checkpoint: object) -> bool:
        return self.checkpoint is not None and self.checkpoint() is checkpoint


class _Calls:
    """The checkpointed calls of one layer on one thread, or in one backward pass, in order."""

    def __init__(self) -> None:
        self.entries: list[_Entry] = []
        self.limit = IN_FLIGHT
        self.lost: _Entry | None = None  # the latest that was dropped although its checkpoint is unknown
        self.unreplayed = False  # whether a call with an unknown checkpoint has come since the last replay

    def add(self, entry: _Entry) -> None:
        self.entries.append(entry)
        self.unreplayed |= entry.checkpoint is None
        if len(self.entries) > self.limit:
            old, recent = self.entries[:-IN_FLIGHT], self.entries[-IN_FLIGHT:]
            self.lost = next((each for each in reversed(old) if each.checkpoint is None), self.lost)
            needed = [each for each in old if each.is_needed()]
            self.entries, self.limit = needed + recent, IN_FLIGHT + max(2 * len(needed), IN_FLIGHT // 8)

    def awaits_replay(self) -> bool:
        return self.unreplayed or any(entry.is_needed() for entry in self.entries)

    def has(self, checkpoint: object) -> bool:
        return any(entry.is_in(checkpoint) for entry in reversed(self.entries))

    def replayed_from(self, node: int, hooked: bool, nested: bool) -> deque[_Entry]:
        """The calls, from the first that the replay at `node` repeats. `nested`: it has entered a reentrant one."""
        later: deque[_Entry] = deque()
        region: deque[_Entry] = deque()
        for entry in reversed(self.entries):
            if entry.number > node:
                later.appendleft(entry)
            elif not region or (entry.region is not None and entry.region is region[0].region):
                region.appendleft(entry)
            else:
                break
        inside = hooked and region and region[-1].region is not None and (nested or not region[-1].reentrant)
        calls = region if inside else later or region
        cut = self.lost is not None and (self.lost.number > node or (inside and self.lost.region is calls[0].region))
        if cut and not calls[0].is_in(internals.replaying_checkpoint()):
            raise RuntimeError(
                f"a layer has over {IN_FLIGHT} checkpointed calls awaiting backward; run backward sooner, or use "
                "torch.utils.checkpoint"
            )
        self.unreplayed = False
        return calls


class _Pass:
    """One backward pass: where its replay has got to, and the calls that it has made, for checkpoints inside that."""

    def __init__(self) -> None:
        self.calls = _Calls()
        self.replay: tuple[object, ...] = ()  # tells the running replay from others
        self.ahead: deque[_Entry] = deque()  # the original calls that it has yet to repeat

    def end(self) -> None:
        self.calls = _Calls()


class ReplayLog(Generic[T]):
    """What one layer resolved in its checkpointed calls. Copies and pickles start empty."""

    def __init__(self) -> None:
        self._threads: dict[threading.Thread, _Calls] = {}
        # Each is kept by its callback alone, so that a pass that raises leaves nothing behind.
        self._passes: weakref.WeakValueDictionary[int, _Pass] = weakref.WeakValueDictionary()

    def __reduce__(self) -> tuple[Any, ...]:
        return ReplayLog, ()

    def resolve(self, first_time: Callable[[], T], again: Callable[[T], T]) -> T:
        """`again` of the original call's value if this call replays one, else `first_time()`."""
        if internals.in_backward() and (ahead := self._ahead()):
            value = again((ahead.popleft() if len(ahead) > 1 else ahead[0]).value)
        else:
            value = first_time()
        self.add(value)
        return value

    def first_replayed(self, otherwise: T) -> T:
        """In a backward pass, the value of the first call that the running replay repeats."""
        ahead = self._ahead()
        return ahead[0].value if ahead else otherwise

    def add(self, value: T) -> None:
        """Log a call, if it may be inside a checkpoint."""
        hook, reentrant = internals.saved_tensor_hook(), internals.in_function_forward()
        if hook is None and not reentrant:
            return
        checkpoint = internals.outermost_function() if reentrant else internals.hooked_checkpoint(hook)
        known = None if checkpoint is None else weakref.ref(checkpoint)
        calls = self._pass().calls if internals.in_backward() else self._own_calls()
        calls.add(_Entry(internals.next_node_number(), _region(hook), reentrant, known, value))

    def _own_calls(self) -> _Calls:
        if (thread := threading.current_thread()) not in self._threads:
            # The log of a thread that has ended stays while a replay may need it.
            ended = [other for other in list(self._threads) if not other.is_alive()]
            for age, other in enumerate(reversed(ended)):
                if age >= IN_FLIGHT or not self._threads.get(other, _Calls()).awaits_replay():
                    self._threads.pop(other, None)
            self._threads[thread] = _Calls()
        return self._threads[thread]

    def _pass(self) -> _Pass:
        task = internals.backward_task()
        running = self._passes.get(task)
        if running is None:
            running = self._passes[task] = _Pass()
            internals.after_backward(running.end)
        return running

    def _ahead(self) -> deque[_Entry] | None:
        """The original calls that the running replay has yet to repeat, or None if no autograd node is running."""
        node, region = internals.running_node_number(), _region(internals.saved_tensor_hook())
        if node is None:
            return None
        running, replay = self._pass(), (node, region, id(internals.replaying_checkpoint()))
        if running.replay != replay:
            calls, nested = self._original_calls(), internals.in_function_forward()
            running.ahead = deque() if calls is None else calls.replayed_from(node, region is not None, nested)
            running.replay = replay
        return running.ahead

    def _original_calls(self) -> _Calls | None:
        """The log that has the calls of the running replay."""
        task, threads = internals.backward_task(), list(self._threads.values())
        outer = [each.calls for number, each in sorted(self._passes.items()) if number < task and each.calls.entries]
        if len(outer) + len(threads) <= 1:
            return next(iter(outer + threads), None)
        checkpoint = internals.replaying_checkpoint()
        if found := next((calls for calls in threads[::-1] + outer[::-1] if calls.has(checkpoint)), None):
            return found
        if outer:
            return outer[-1]
        awaiting = [calls for calls in threads if calls.awaits_replay()]
        if len(awaiting) > 1:
            raise RuntimeError(
                "a layer has checkpointed calls from several threads awaiting backward, and this checkpoint does not "
                "say which it repeats; run forward passes on one thread, or use torch.utils.checkpoint unnested"
            )
        return (awaiting or threads)[-1]


def _region(hook: Callable[..., object] | None) -> object:
    """What stands for a saved-tensor hook in the log, without keeping it alive. None for no hook."""
    return hook and (weakref.ref(hook) if inspect.isfunction(hook) else type(hook))
