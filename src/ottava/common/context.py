"""Context parallelism without a framework: who holds which tokens, and which calls of the attention core that takes.

Each sequence is cut into `2 * ranks` equal chunks, and a rank holds an early and a late one, so that all have the same
work under a causal mask. Padding comes last, so the real tokens of any ascending chunks are a prefix of them.
"""

import enum
import functools
from typing import NamedTuple

from ottava.common.attention import FAR, Band

Chunks = tuple[int, ...]  # places in the sequence, ascending


def chunks_of(rank: int, ranks: int) -> Chunks:
    return rank, 2 * ranks - 1 - rank


def dealt(ranks: int) -> list[int]:
    """The chunks of all ranks, in the order of the ranks."""
    return [chunk for rank in range(ranks) for chunk in chunks_of(rank, ranks)]


def chunk_size(name: str, length: int, ranks: int) -> int:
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


class Sight(NamedTuple):
    """What the host knows of the mask."""

    band: Band
    # Tokens in a chunk of queries and of keys. None if sequences differ, but each has the same on both sides.
    sizes: tuple[int, int] | None = None
    diagonal: int | None = 0  # the key that lies level with the first query; None if only the device knows the mask
    positional: bool = False  # scores depend on true positions, as with ALiBi or a bias

    def seen(self, query: int, key: int) -> Seen:
        if self.diagonal is None:
            return Seen.PART
        if self.sizes is not None:
            return self._seen(query, key, *self.sizes)
        shortest, longest = self._seen(query, key, 1, 1), self._seen(query, key, FAR, FAR)
        return shortest if shortest is longest else Seen.PART

    def _seen(self, query: int, key: int, queries: int, keys: int) -> Seen:
        first = key * keys - query * queries - (self.diagonal or 0)
        lowest, highest = first - (queries - 1), first + keys - 1  # of a key's lead over a query
        behind, ahead = (float("inf") if reach == FAR else reach for reach in self.band[:2])
        if lowest > ahead or highest < -behind:
            return Seen.NONE
        return Seen.ALL if -behind <= lowest and highest <= ahead else Seen.PART

    @property
    def goes_by_order(self) -> bool:
        """Whether it is plainly causal, and so holds for any tokens that keep their order."""
        square = self.diagonal == 0 and (self.sizes is None or self.sizes[0] == self.sizes[1])
        return square and self.band[:2] == (FAR, 0) and not self.positional


class Block(NamedTuple):
    """One call of the core: these chunks of queries, end to end, against these chunks of keys.

    Its diagonal is the sequence's, plus the position of its first query, less that of its first key.
    """

    queries: Chunks
    keys: Chunks
    masked: bool  # else every query sees every key


def blocks(queries: Chunks, keys: Chunks, sight: Sight) -> tuple[Block, ...]:
    """Few calls that cover each visible pair of chunks once."""
    if queries == keys and sight.goes_by_order:
        return (Block(queries, keys, True),)
    rows = [block for query in queries for block in _row(query, keys, sight)]
    whole = all(not block.masked and block.keys == rows[0].keys for block in rows)
    if len(rows) > 1 and whole and not sight.positional:
        return (Block(queries, rows[0].keys, False),)
    return tuple(rows)


def _row(query: int, keys: Chunks, sight: Sight) -> list[Block]:
    """Chunks of keys join across a gap only if nothing depends on where they lie."""
    row: list[Block] = []
    for key in keys:
        if (seen := sight.seen(query, key)) is Seen.NONE:
            continue
        masked = seen is Seen.PART
        if row and (row[-1].keys[-1] == key - 1 or not (masked or row[-1].masked or sight.positional)):
            row[-1] = Block((query,), (*row[-1].keys, key), masked or row[-1].masked)
        else:
            row.append(Block((query,), (key,), masked))
    return row


class Step(NamedTuple):
    """Rank r runs `blocks[r]` on the keys of rank `(r - shift) % ranks`."""

    shift: int
    blocks: tuple[tuple[Block, ...], ...]

    def keys_for(self, rank: int) -> Chunks:
        """The chunks that `rank` must be sent."""
        return tuple(sorted({key for block in self.blocks[rank] for key in block.keys}))


@functools.lru_cache(256)
def ring(ranks: int, sight: Sight) -> tuple[Step, ...]:
    """The steps in which some rank sees a key, in ascending order of shift.

    The keys before a rank's early chunk lie on the ranks below it, and those before its late one on the ranks above.
    So a window keeps the first and the last shifts, and drops those between.
    """

    def step(shift: int) -> Step:
        holdings = [(chunks_of(rank, ranks), chunks_of((rank - shift) % ranks, ranks)) for rank in range(ranks)]
        return Step(shift, tuple(blocks(queries, keys, sight) for queries, keys in holdings))

    return tuple(found for found in map(step, range(ranks)) if any(found.blocks))


@functools.lru_cache(256)
def gathered(rank: int, ranks: int, sight: Sight) -> tuple[tuple[Block, ...], ...]:
    """A rank's calls while all keys arrive, once they have, and while their gradients leave.

    The first and the last are on its own keys.
    """
    early, late = own = chunks_of(rank, ranks)
    runs = range(early), range(early + 1, late), range(late + 1, 2 * ranks)
    others = tuple(block for run in runs for block in blocks(own, tuple(run), sight))
    return blocks((late,), own, sight), others, blocks((early,), own, sight)
