"""GEMMs in pieces, so that the collective before or after them runs meanwhile. The pieces change no value."""

from collections.abc import Callable

import torch
from torch import Tensor

from ottava.common.formats import ceil_div, round_up
from ottava.kernels.operands import Operand, Product
from ottava.pytorch.functional.gemm import gemm
from ottava.pytorch.linear import codes
from ottava.pytorch.linear.gather import EVERY_RANK, InFlight
from ottava.pytorch.parallel.collectives import Pending
from ottava.pytorch.runtime import internals

WAVE = 2**22  # outputs that give each of an H100's multiprocessors a tile; a smaller piece would leave some idle


def after_gather(product: Product, a: Operand | InFlight, out: Tensor | None) -> Tensor:
    """`product`, with `a` as its first operand. If that is in flight, this rank's rows go first and `out` is unused.

    A traced graph keeps the GEMM whole: Inductor fails on an op that reads E8M0 scales and writes in place.
    """
    if not isinstance(a, InFlight):
        return gemm(product, out)
    (_, rank, world_size), (rows, columns) = a.ranks, product.shape
    if internals.dispatch_modes() or rows * columns < WAVE:
        return gemm(product._replace(a=a.wait(EVERY_RANK)))
    y = torch.empty(world_size * rows, columns, dtype=product.dtype, device=product.device)
    for start, stop in ((rank, rank + 1), (0, rank), (rank + 1, world_size)):
        if start < stop:
            part = a.local if start == rank else a.wait(slice(start, stop))
            gemm(product._replace(a=part), y[start * rows : stop * rows])
    return y


def before_reduce(product: Product, reduce: Callable[[Tensor], Pending]) -> Tensor:
    """`reduce` of `product`. Each run of output features is reduced while the next is multiplied."""
    rows, columns = product.shape
    if rows * columns < 2 * WAVE:
        return reduce(gemm(product))()
    width = round_up(ceil_div(columns, 2 if rows * columns < 4 * WAVE else 4), codes.ROW_ALIGNMENT)
    arrivals = [reduce(gemm(product._replace(b=part))) for part in codes.split(product.b, width)]
    return torch.cat([arrival() for arrival in arrivals], 1)
