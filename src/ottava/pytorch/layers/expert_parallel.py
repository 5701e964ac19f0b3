"""Expert parallelism: rows travel to the ranks that hold their experts, and the results travel back."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from ottava.pytorch.functional.permute import combine, spread
from ottava.pytorch.parallel import collectives
from ottava.pytorch.parallel.collectives import Ranks
from ottava.pytorch.permutation import chunk_routes


@torch.compiler.disable(reason="the number of rows that a rank receives is known only at run time")
def across_ranks(
    experts: Callable[[Tensor, Tensor, Tensor], Tensor], rows: Tensor, sizes: Tensor, probs: Tensor, ranks: Ranks
) -> Tensor:
    """`experts(rows, sizes, probs)`, where rank r holds the r-th run of the experts.

    `rows` is `[rows, hidden]`, sorted by expert, `sizes` counts them for every expert, and `probs` is `[rows]`. Rows
    of no expert stay behind, and the result ends before them. A rank with no rows to send, or none to receive, still
    takes part in every exchange, forward and backward.
    """
    leaving = sizes.view(ranks.size, -1)
    arriving = collectives.all_to_all(leaving, ranks)()
    sent, received = torch.stack((leaving, arriving)).sum(2).tolist()  # the one wait for the device
    if (routed := sum(sent)) < len(rows):
        rows, probs = rows[:routed], probs[:routed]
    there = functools.partial(collectives.all_to_all, ranks=ranks, sent=sent, received=received)
    back = functools.partial(collectives.all_to_all, ranks=ranks, sent=received, received=sent)
    rows, probs = (collectives.with_gradient(x, there, back)() for x in (rows, probs[:, None]))
    by_expert = torch.arange(arriving.numel(), device=sizes.device).view(ranks.size, -1).T.flatten()
    routes = chunk_routes(rows, arriving.flatten(), by_expert)
    rows, probs = (spread(x, routes, None, sum(received)) for x in (rows, probs))
    results = combine(experts(rows, arriving.sum(0), probs.view(-1)), routes, None)
    return collectives.with_gradient(results, back, there)()
