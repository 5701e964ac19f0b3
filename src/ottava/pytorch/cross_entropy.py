"""`parallel_cross_entropy`: the loss of logits whose vocabulary may lie across ranks."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup

from ottava.pytorch.functional.cross_entropy import Weights, summarize, write_grad
from ottava.pytorch.parallel import collectives
from ottava.pytorch.parallel.collectives import Ranks, ranks_of
from ottava.pytorch.runtime import internals, tree
from ottava.pytorch.runtime.checks import check_float
from ottava.pytorch.tensor.quantized import dequantized

__all__ = ["parallel_cross_entropy"]


class _Options(NamedTuple):
    smoothing: float
    ranks: Ranks
    overwrites: bool


def parallel_cross_entropy(
    inp: Tensor,
    target: Tensor,
    label_smoothing: float = 0.0,
    reduce_loss: bool = False,
    dist_process_group: ProcessGroup | None = None,
    ignore_idx: int = -100,
    is_cg_capturable: bool = False,
    *,
    overwrite_input: bool = False,
) -> Tensor:
    """Each token's loss in FP32, or with `reduce_loss` their mean, of shape `[1]`. Ignored tokens count for nothing.

    Rank r of the process group has the r-th run of the vocabulary in `inp`, and all have the same `target`. With
    `overwrite_input`, backward writes the gradient over the logits.
    """
    ranks = ranks_of("dist_process_group", dist_process_group)
    _check(inp, target, label_smoothing, overwrite_input)
    ignored, vocabulary = target == ignore_idx, inp.shape[-1] * ranks.size
    known = (ignored | ((target >= 0) & (target < vocabulary))).all()
    internals.assert_on_device(known, "target has an id that is neither in the vocabulary nor ignore_idx")
    options = _Options(float(label_smoothing), ranks, overwrite_input and not torch.compiler.is_compiling())
    losses = _losses(dequantized(inp), target, options).masked_fill(ignored, 0)
    return (losses.sum() / (~ignored).sum().clamp_min(1)).view(1) if reduce_loss else losses


def _check(inp: Tensor, target: Tensor, smoothing: float, overwrites: bool) -> None:
    check_float("inp", inp.dtype)
    if target.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"target is {target.dtype}; pass token ids as torch.int64")
    if inp.ndim == 0 or inp.shape[-1] == 0 or target.shape != inp.shape[:-1] or target.device != inp.device:
        raise ValueError(
            f"inp is {tuple(inp.shape)} on {inp.device} and target {tuple(target.shape)} on {target.device}; "
            "pass a row of logits for each target, on one device"
        )
    if not 0 <= smoothing <= 1:
        raise ValueError(f"label_smoothing={smoothing} must be from 0 to 1")
    if overwrites and not inp.is_contiguous():
        raise ValueError("overwrite_input=True needs contiguous logits; pass False")


@torch.compiler.allow_in_graph
def _losses(logits: Tensor, target: Tensor, options: _Options) -> Tensor:
    return _CrossEntropy.apply(logits, target, options)


def _across_ranks(summary: Tensor, width: int, ranks: Ranks) -> tuple[Tensor, ...]:
    """The three rows of `summarize` for the whole vocabulary, from each rank's `summary` of its own `width` logits.

    The width is sent too: ranks that differ in it would pick the wrong logits, and none could tell on its own.
    """
    stack = collectives.all_gather(F.pad(summary, (0, 1), value=width)[None], ranks)()
    equal = (stack[:, 0, -1] == width).all()
    internals.assert_on_device(
        equal, "inp's width differs between ranks; pad the vocabulary so that they share it equally"
    )
    lses, picks, totals = stack[..., :-1].unbind(1)
    return lses.logsumexp(0), picks.sum(0), totals.sum(0)


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor, options: _Options) -> Tensor:
        smoothing, ranks, width = options.smoothing, options.ranks, logits.shape[-1]
        columns = target.flatten().long() - ranks.rank * width
        summary = summarize(logits.reshape(-1, width), columns)
        lse, picked, total = summary if ranks.size == 1 else _across_ranks(summary, width, ranks)
        ctx.weights, ctx.overwrites = Weights(1 - smoothing, smoothing / (width * ranks.size)), options.overwrites
        ctx.save_for_backward(logits, columns, lse)
        losses = lse - ctx.weights.target * picked
        return (losses - ctx.weights.uniform * total if smoothing else losses).view(target.shape)

    @staticmethod
    @internals.materializing
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        logits, columns, lse = tree.saved_tensors(ctx)
        matrix = logits.detach().reshape(-1, logits.shape[-1])
        into = matrix if ctx.overwrites else matrix.new_empty(matrix.shape)
        write_grad(matrix, columns, lse, grad.contiguous().view(-1), ctx.weights, into)
        if ctx.overwrites:  # whoever else saved the logits must now raise
            torch.autograd.graph.increment_version(logits)
        return into.view(logits.shape), None, None
