"""GEMMs in pieces, so that the collective before or after them runs meanwhile. The pieces change no value."""

from collections.abc import Callable

import torch
from torch import Tensor

from ottava.common.formats import ceil_div, round_up
from ottava.kernels.records import Matrix, data_of
from ottava.pytorch.parallel import codes
from ottava.pytorch.parallel.collectives import Pending
from ottava.pytorch.parallel.gather import EVERY_RANK, Coming

WAVE = 2**22  # outputs that give each of an H100's multiprocessors a tile; a smaller piece would leave some idle
Multiply = Callable[..., Tensor]  # (x, weight, dtype=, out=)


def after_gather(multiply: Multiply, x: Matrix | Coming, weight: Matrix, dtype: torch.dtype) -> Tensor:
    """This rank's own rows go first, while those of the others arrive.

    A traced graph keeps the GEMM whole: Inductor fails on an op that reads E8M0 scales and writes in place.
    """
    if not isinstance(x, Coming):
        return multiply(x, weight, dtype=dtype)
    (_, rank, ranks), own = x.ranks, data_of(x.own)
    rows, columns = own.shape[0], data_of(weight).shape[0]
    if torch._C._len_torch_dispatch_stack() or rows * columns < WAVE:
        return multiply(x.of(EVERY_RANK), weight, dtype=dtype)
    y = own.new_empty(ranks * rows, columns, dtype=dtype)
    for first, last in ((rank, rank + 1), (0, rank), (rank + 1, ranks)):
        if first < last:
            part = x.own if first == rank else x.of(slice(first, last))
            multiply(part, weight, dtype=dtype, out=y[first * rows : last * rows])
    return y


def before_reduce(
    multiply: Multiply, x: Matrix, weight: Matrix, dtype: torch.dtype, reduce: Callable[[Tensor], Pending]
) -> Tensor:
    """Each run of output features is reduced while the next is multiplied."""
    rows, columns = data_of(x).shape[0], data_of(weight).shape[0]
    if rows * columns < 2 * WAVE:
        return reduce(multiply(x, weight, dtype=dtype))()
    width = round_up(ceil_div(columns, 2 if rows * columns < 4 * WAVE else 4), codes.TILE)
    arrivals = [reduce(multiply(x, part, dtype=dtype)) for part in codes.split(weight, width)]
    return torch.cat([arrival() for arrival in arrivals], 1)
