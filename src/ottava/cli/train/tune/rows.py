"""Pieces packed into rows, and rows as the tensors that a model takes."""

import bisect
import functools
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ottava.cli.options import UsageError
from ottava.cli.train.mesh import IGNORED
from ottava.cli.train.tune.tokens import Pieces

HELD_OUT_SHARE, HELD_OUT_ROWS = 0.05, 64  # the lesser applies


class Batch(NamedTuple):
    """The first three are `[rows, context]`. What is left of a row is a last piece, with nothing to predict."""

    tokens: Tensor
    labels: Tensor  # not shifted, as transformers takes them
    positions: Tensor  # within each piece
    bounds: Tensor  # of the pieces, counted through all rows
    longest: int


class Rows:
    """The `chosen` pieces in rows of `context` tokens: as many as fit each if `packs`, and else one."""

    def __init__(self, pieces: Pieces, chosen: np.ndarray, context: int, packs: bool) -> None:
        self.pieces, self.context = pieces, context
        lengths = pieces.lengths[chosen]
        homes = best_fit(lengths, context) if packs else np.arange(len(chosen))
        self.sizes = np.bincount(homes, lengths).astype(np.int64)  # the tokens of each row, without padding
        self._members = chosen[np.argsort(homes, kind="stable")]
        self._firsts = np.concatenate(([0], np.bincount(homes).cumsum()))  # of each row, in `_members`

    def __len__(self) -> int:
        return len(self.sizes)

    def of_step(self, step: int, count: int, seed: int) -> np.ndarray:
        """The numbers of a step's `count` rows. Each pass visits every row once, in an order of its own."""
        places = (divmod(place, len(self)) for place in range(step * count, (step + 1) * count))
        return np.array([_order(len(self), seed, epoch)[index] for epoch, index in places])

    def targets(self, rows: np.ndarray) -> int:
        """How many tokens these rows have to predict."""
        return sum(int((piece >= 0).sum()) for row in rows for piece in self._pieces(row))

    def batch(self, rows: np.ndarray, device: torch.device) -> Batch:
        parts = []
        for row in rows:
            parts += self._pieces(row)
            if padding := self.context - self.sizes[row]:
                parts.append(np.full(padding, ~0))
        stored = np.concatenate(parts, dtype=np.int64).reshape(len(rows), self.context)
        lengths = [len(part) for part in parts]
        bounds = np.cumsum([0, *lengths], dtype=np.int32)
        positions = np.arange(stored.size) - np.repeat(bounds[:-1], lengths)
        return Batch(
            tokens=_sent(np.maximum(stored, ~stored), device),
            labels=_sent(np.where(stored < 0, IGNORED, stored), device),
            positions=_sent(positions.reshape(stored.shape), device),
            bounds=_sent(bounds, device),
            longest=max(lengths),
        )

    def _pieces(self, row: int) -> list[np.ndarray]:
        tokens, bounds = self.pieces.tokens, self.pieces.bounds
        return [tokens[bounds[i] : bounds[i + 1]] for i in self._members[self._firsts[row] : self._firsts[row + 1]]]


def best_fit(lengths: np.ndarray, context: int) -> np.ndarray:
    """The row of each piece. Longest first, each goes to the fullest row that has room for it."""
    homes, count = np.empty(len(lengths), np.int64), 0
    rows_by_room: dict[int, list[int]] = defaultdict(list)
    rooms: list[int] = []  # the sorted keys for which there are rows
    for piece in np.argsort(-lengths, kind="stable"):
        length = int(lengths[piece])
        if (place := bisect.bisect_left(rooms, length)) == len(rooms):
            row, room, count = count, context, count + 1
        else:
            room = rooms[place]
            row = rows_by_room[room].pop()
            if not rows_by_room[room]:
                del rooms[place]
        homes[piece] = row
        if left := room - length:
            if not rows_by_room[left]:
                bisect.insort(rooms, left)
            rows_by_room[left].append(row)
    return homes


def shuffled(pieces: Pieces) -> np.ndarray:
    """The numbers of all pieces, in an order that is always the same. Those of one origin stay together."""
    return np.argsort(_order(len(pieces.origins), 0, 0)[pieces.origins], kind="stable")


def split(pieces: Pieces, context: int) -> tuple[np.ndarray, np.ndarray]:
    """The numbers of the pieces to train on, and of those to hold out."""
    order = shuffled(pieces)
    cuts = np.flatnonzero(np.diff(pieces.origins[order])) + 1
    if not len(cuts):
        raise UsageError("--data has one short document, so none can be held out; add more, or pass --held-out FILE")
    held = pieces.lengths[order].cumsum()[cuts - 1]  # the tokens before each cut
    wanted = min(HELD_OUT_SHARE * len(pieces.tokens), HELD_OUT_ROWS * context)
    cut = cuts[np.abs(held - wanted).argmin()]
    return order[cut:], order[:cut]


@functools.lru_cache(maxsize=2)
def _order(count: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.RandomState([seed, epoch]).permutation(count)  # no release of NumPy changes this stream


def _sent(values: np.ndarray, device: torch.device) -> Tensor:
    """A copy from pinned memory does not wait for the device."""
    tensor = torch.from_numpy(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
