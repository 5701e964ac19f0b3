"""Where the documents of a packed batch begin. Attention's kernels need their number on the host."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ottava.pytorch.attention.sequences import Lengths


class Documents(NamedTuple):
    """The sequences of a packed batch. They count tokens through all its rows."""

    queries: Lengths
    keys: Lengths

    @staticmethod
    def given(arguments: Mapping[str, Any]) -> "Documents | None":
        """From the keyword arguments that transformers' collators add to a flattened batch, if they are there."""
        queries = Lengths(arguments.get("cu_seq_lens_q"), None, arguments.get("max_length_q"))
        keys = Lengths(arguments.get("cu_seq_lens_k"), None, arguments.get("max_length_k"))
        if queries.bounds is None and keys.bounds is None:
            return None
        return Documents(keys if queries.bounds is None else queries, queries if keys.bounds is None else keys)

    @staticmethod
    def of_runs(labels: np.ndarray, device: torch.device) -> "Documents | None":
        """The runs of equal labels in each row of `[batch, tokens]`; None if a label may come back later in its row."""
        steps = np.diff(labels, prepend=labels[:, :1] - 1)  # each row starts a document
        if (steps < 0).any():
            return None
        bounds = np.append(np.flatnonzero(steps), steps.size).astype(np.int32)
        lengths = Lengths(torch.from_numpy(bounds).to(device, non_blocking=True), None, int(np.diff(bounds).max()))
        return Documents(lengths, lengths)


class Positions:
    """A call's `position_ids`, on their way to the host.

    Transformers itself waits for the device while it makes a mask. The copy starts before that, and so needs no wait.
    """

    def __init__(self, positions: Tensor) -> None:
        self.shape, self._arrived = positions.shape, None
        self._copy = positions.to("cpu", non_blocking=positions.is_cuda)
        if positions.is_cuda:
            self._arrived = torch.cuda.current_stream(positions.device).record_event()

    def fit(self, batch: int, tokens: int) -> bool:
        return self.shape in ((1, tokens), (batch, tokens))

    def _rows(self, batch: int) -> np.ndarray:
        if self._arrived is not None and not self._arrived.query():
            self._arrived.synchronize()
        return self._copy.long().expand(batch, -1).numpy()

    def jumps(self, batch: int) -> np.ndarray:
        """Transformers' labels, `[batch, tokens]`: a document starts wherever a position is not the last one plus 1."""
        rows = self._rows(batch)
        return (np.diff(rows, prepend=rows[:, :1] - 1) != 1).cumsum(1)

    def restarts(self, batch: int, real: np.ndarray | None) -> np.ndarray:
        """Flash attention's labels: a document starts at each `real` token that has the lowest position."""
        rows = self._rows(batch)
        starts = rows == rows.min()
        return (starts if real is None else starts & real & (real.cumsum(1) > 1)).cumsum(1)
