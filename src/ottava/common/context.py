"""Context parallelism without a framework: who holds which tokens, and which calls of the attention core that takes.

Each sequence is cut into `2 * ranks` equal chunks, and a rank holds an early and a late one, so that all have the same
work under a causal mask. Padding comes last, so the real tokens of any ascending chunks are a prefix of them.

A subcall is one call of the attention core, on some chunks of queries and some chunks of keys. A schedule lists the
subcalls of each rank, step by step, and leaves out the pairs of chunks that the mask hides.
"""

import enum
import functools
from typing import NamedTuple

from ottava.common.attention import FAR, Band

Chunks = tuple[int, ...]  # indices of chunks in a sequence, ascending


def chunks_of(rank: int, ranks: int) -> Chunks:
    """The early and the late chunk that a rank holds."""
    return rank, 2 * ranks - 1 - rank


def chunks_by_rank(ranks: int) -> list[int]:
    """The chunks of all ranks, in the order of the ranks."""
    return [chunk for rank in range(ranks) for chunk in chunks_of(rank, ranks)]


def chunk_size(name: str, length: int, ranks: int) -> int:
    """The tokens in each chunk of a sequence of `length`, which is called `name` in the error."""
    if length % (2 * ranks):
        raise ValueError(
            f"{name} has {length} tokens, which {ranks} context-parallel ranks cannot cut into {2 * ranks} equal "
            f"chunks; pad it to a multiple of {2 * ranks}"
        )
    return length // (2 * ranks)


class Seen(enum.Enum):
    """How much of a chunk of keys is seen by every query of a chunk."""

    NONE = enum.auto()
    PART = enum.auto()  # or the host cannot tell
    ALL = enum.auto()


class KnownMask(NamedTuple):
    """What the host knows of the mask, without waiting for the device. It decides the schedule."""

    band: Band
    # Tokens in a chunk of queries and of keys. None if sequences differ, but each has the same on both sides.
    sizes: tuple[int, int] | None = None
    diagonal: int | None = 0  # the key that lies level with the first query; None if only the device knows the mask
    positional: bool = False  # scores depend on true positions, as with ALiBi or a bias

    def seen(self, query: int, key: int) -> Seen:
        """How much of chunk `key` the queries of chunk `query` see."""
        if self.diagonal is None:
            return Seen.PART
        if self.sizes is not None:
            return self._seen(query, key, *self.sizes)
        shortest, longest = self._seen(query, key, 1, 1), self._seen(query, key, FAR, FAR)
        return shortest if shortest is longest else Seen.PART

    def _seen(self, query: int, key: int, queries: int, keys: int) -> Seen:
        """`seen`, where a chunk has so many `queries` or `keys`."""
        first = key * keys - query * queries - (self.diagonal or 0)
        lowest, highest = first - (queries - 1), first + keys - 1  # of a key's lead over a query
        behind, ahead = (float("inf") if reach == FAR else reach for reach in (self.band.behind, self.band.ahead))
        if lowest > ahead or highest < -behind:
            return Seen.NONE
        return Seen.ALL if -behind <= lowest and highest <= ahead else Seen.PART

    @property
    def plainly_causal(self) -> bool:
        """Whether the mask is the lower triangle, which holds for any subset of the tokens that keeps their order."""
        square = self.diagonal == 0 and (self.sizes is None or len(set(self.sizes)) == 1)
        return square and self.band.behind == FAR and self.band.ahead == 0 and not self.positional


class Subcall(NamedTuple):
    """One call of the core: these chunks of queries, end to end, against these chunks of keys.

    Its diagonal is the sequence's, plus the position of its first query, less that of its first key.
    """

    queries: Chunks
    keys: Chunks
    masked: bool  # else every query sees every key


def covering(queries: Chunks, keys: Chunks, mask: KnownMask) -> tuple[Subcall, ...]:
    """A few subcalls that cover each visible pair of these chunks once."""
    if queries == keys and mask.plainly_causal:
        return (Subcall(queries, keys, True),)
    rows = [subcall for query in queries for subcall in _for_query(query, keys, mask)]
    whole = all(not subcall.masked and subcall.keys == rows[0].keys for subcall in rows)
    if len(rows) > 1 and whole and not mask.positional:
        return (Subcall(queries, rows[0].keys, False),)
    return tuple(rows)


def _for_query(query: int, keys: Chunks, mask: KnownMask) -> list[Subcall]:
    """The subcalls of one chunk of queries. Keys join across a gap only if nothing depends on where they lie."""
    row: list[Subcall] = []
    for key in keys:
        if (seen := mask.seen(query, key)) is Seen.NONE:
            continue
        masked = seen is Seen.PART
        if row and (row[-1].keys[-1] == key - 1 or not (masked or row[-1].masked or mask.positional)):
            row[-1] = Subcall((query,), (*row[-1].keys, key), masked or row[-1].masked)
        else:
            row.append(Subcall((query,), (key,), masked))
    return row


class RingStep(NamedTuple):
    """Rank r runs `subcalls[r]` on the keys of rank `(r - shift) % ranks`."""

    shift: int
    subcalls: tuple[tuple[Subcall, ...], ...]

    def keys_for(self, rank: int) -> Chunks:
        """The chunks that `rank` must be sent."""
        return tuple(sorted({key for subcall in self.subcalls[rank] for key in subcall.keys}))


@functools.lru_cache(256)
def ring_schedule(ranks: int, mask: KnownMask) -> tuple[RingStep, ...]:
    """The steps in which some rank sees a key, in ascending order of shift.

    The keys before a rank's early chunk lie on the ranks below it, and those before its late one on the ranks above.
    So a window keeps the first and the last shifts, and drops those between.
    """

    def step(shift: int) -> RingStep:
        holdings = [(chunks_of(rank, ranks), chunks_of((rank - shift) % ranks, ranks)) for rank in range(ranks)]
        return RingStep(shift, tuple(covering(queries, keys, mask) for queries, keys in holdings))

    return tuple(found for found in map(step, range(ranks)) if any(found.subcalls))


class GatherSchedule(NamedTuple):
    """One rank's subcalls when all keys are gathered at once. The work on its own keys hides the collectives."""

    before: tuple[Subcall, ...]  # on its own keys, while the others arrive
    gathered: tuple[Subcall, ...]  # on the keys of the other ranks
    after: tuple[Subcall, ...]  # on its own keys, while in backward the gradients of the others leave


@functools.lru_cache(256)
def gather_schedule(rank: int, ranks: int, mask: KnownMask) -> GatherSchedule:
    early, late = own = chunks_of(rank, ranks)
    runs = range(early), range(early + 1, late), range(late + 1, 2 * ranks)
    others = tuple(subcall for run in runs for subcall in covering(own, tuple(run), mask))
    return GatherSchedule(covering((late,), own, mask), others, covering((early,), own, mask))
