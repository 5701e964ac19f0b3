"""What optimizer steps take: for each parameter a row of tensors, all of one shape and on one device.

Rows travel as columns: the gradients, the parameters, and then each part of the state. A small model's step waits for
the host, so nothing here loops in Python once it has seen the same kinds of tensors before.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ottava.pytorch.runtime import internals
from ottava.pytorch.runtime.op import short

Columns = Sequence[Sequence[Tensor]]


class Kind(NamedTuple):
    """What the rows of one launch have in common."""

    dtypes: tuple[torch.dtype, ...]
    contiguous: bool  # of no subclass and not lazily negated, so that a kernel can take their addresses

    def __str__(self) -> str:
        grad, param, *state = map(short, self.dtypes)
        return f"{grad} gradients, {param} parameters, state of {', '.join(state)}"


class Batch(NamedTuple):
    """Rows that one launch can take."""

    kind: Kind
    device: torch.device
    columns: Columns


_Partition = dict[tuple[Kind, torch.device], list[int]]  # the numbers of each batch's rows


class _Memo:
    """The latest partition of some columns, and a test of whether it holds for others."""

    fits: Callable[..., bool] | None = None
    partition: _Partition


@functools.lru_cache(maxsize=256)
def _memo(rows: int, columns: int, first_parameter: int) -> _Memo:
    """The arguments are only a key, which tells one list of parameters from most others."""
    return _Memo()


def all_ordinary(tensors: Iterable[Tensor]) -> bool:
    return set(map(type, tensors)) <= {Tensor, torch.nn.Parameter}


def batches(columns: Columns) -> list[Batch]:
    """The rows, divided by kind and device. Raises `ValueError` if a row mixes shapes or devices."""
    partition = _remembered(columns) if len(columns[0]) > 1 else _partitioned(columns)
    if len(partition) == 1:
        return [Batch(*key, columns) for key in partition]
    return [Batch(*key, [list(map(c.__getitem__, rows)) for c in columns]) for key, rows in partition.items()]


def _remembered(columns: Columns) -> _Partition:
    memo, tensors = _memo(len(columns[0]), len(columns), id(columns[1][0])), tuple(itertools.chain(*columns))
    if memo.fits is None or not memo.fits(*tensors):
        memo.partition, memo.fits = _partitioned(columns), internals.guard(tensors)
    return memo.partition


def _partitioned(columns: Columns) -> _Partition:
    check_alike(columns)
    partition: _Partition = defaultdict(list)
    for index, row in enumerate(zip(*columns)):
        addressable = all_ordinary(row) and all(t.is_contiguous() and not t.is_neg() for t in row)
        kind = Kind(tuple([t.dtype for t in row]), addressable)
        partition[kind, row[0].device].append(index)
    return partition


def check_alike(columns: Columns) -> None:
    facts = [[(tensor.shape, tensor.device) for tensor in column] for column in columns]
    if any(other != facts[0] for other in facts[1:]):
        index, row = next((index, row) for index, row in enumerate(zip(*facts)) if len(set(row)) > 1)
        found = ", ".join(f"{tuple(shape)} on {device}" for shape, device in row)
        raise ValueError(f"the tensors at index {index} are {found}; give them one shape and device")


def overwrite(targets: Iterable[Tensor], results: Iterable[Tensor], skip: Tensor | None) -> None:
    """Copy each result into its target, unless the one-element `skip` is not zero. The host never reads that."""
    for target, result in zip(targets, results):
        target.copy_(result if skip is None else torch.where(skip.reshape(()) != 0, target, result))
