"""The cross entropy of logits, or of a head that never stores them. The vocabulary may lie across ranks."""

import math
from typing import Any, Literal

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ottava.kernels.operands import LogitGrad
from ottava.pytorch.functional.cross_entropy import write_grad
from ottava.pytorch.loss import chunks, node
from ottava.pytorch.loss.objective import Objective
from ottava.pytorch.parallel.collectives import ranks_of
from ottava.pytorch.runtime import internals, tree
from ottava.pytorch.runtime.checks import check_choice, check_float, check_sizes
from ottava.pytorch.tensor.quantized import dequantized

__all__ = ["linear_cross_entropy", "parallel_cross_entropy"]


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    reduction: Literal["mean", "sum", "none"] = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    group: ProcessGroup | None = None,
    chunk_tokens: int | None = None,
) -> Tensor:
    """`F.cross_entropy(F.linear(hidden, weight, bias), target)` in FP32, from the logits of a few tokens at a time.

    `hidden` is `[..., features]`, `weight` `[vocabulary, features]` and `target` `[...]`. The logits are multiplied by
    `logit_scale`, and then become `softcap * tanh(logits / softcap)`. Each token's loss gains `z_loss` times the square
    of their log-sum-exp. Rank r of `group` has the r-th run of the vocabulary, and all have the same `hidden` and
    `target`. The GEMMs follow `autocast`.
    """
    check_choice("reduction", reduction, ("mean", "sum", "none"))
    _check_smoothing(label_smoothing)
    _check_positive("logit_scale", logit_scale)
    if softcap is not None:
        _check_positive("softcap", softcap)
    if z_loss != 0:
        _check_positive("z_loss", z_loss)
    if chunk_tokens is not None:
        check_sizes(chunk_tokens=chunk_tokens)
    cap = None if softcap is None else float(softcap)
    objective = Objective(float(label_smoothing), ranks_of("group", group), float(logit_scale), cap, float(z_loss))
    settings = chunks.Settings(objective, node.ambient_plan(), chunk_tokens)
    return node.run(chunks.Head(hidden, weight, bias), target, settings, ignore_index, reduction)


def _check_positive(name: str, number: float) -> None:
    if not (isinstance(number, (int, float)) and 0 < number < math.inf):
        raise ValueError(f"{name}={number!r} must be a positive number; leave it out to do without")


def _check_smoothing(smoothing: float) -> None:
    if not 0 <= smoothing <= 1:
        raise ValueError(f"label_smoothing={smoothing} must be from 0 to 1")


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
    objective = Objective(float(label_smoothing), ranks_of("dist_process_group", dist_process_group))
    _check(inp, target, label_smoothing, overwrite_input)
    ignored = objective.ignored(target, inp.shape[-1], "ignore_idx", ignore_idx)
    overwrites = overwrite_input and not torch.compiler.is_compiling()
    losses = _losses(dequantized(inp), target, objective, overwrites).masked_fill(ignored, 0)
    return (losses.sum() / (~ignored).sum().clamp_min(1)).view(1) if reduce_loss else losses


def _check(inp: Tensor, target: Tensor, smoothing: float, overwrites: bool) -> None:
    check_float("inp", inp.dtype)
    if inp.ndim == 0 or inp.shape[-1] == 0 or target.shape != inp.shape[:-1] or target.device != inp.device:
        raise ValueError(
            f"inp is {tuple(inp.shape)} on {inp.device} and target {tuple(target.shape)} on {target.device}; "
            "pass a row of logits for each target, on one device"
        )
    _check_smoothing(smoothing)
    if overwrites and not inp.is_contiguous():
        raise ValueError("overwrite_input=True needs contiguous logits; pass False")


@torch.compiler.allow_in_graph
def _losses(logits: Tensor, target: Tensor, objective: Objective, overwrites: bool) -> Tensor:
    return _CrossEntropy.apply(logits, target, objective, overwrites)


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor, objective: Objective, overwrites: bool) -> Tensor:
        width = logits.shape[-1]
        columns = objective.columns(target, width)
        summary = objective.summarize(logits.reshape(-1, width), columns)
        ctx.scoring, ctx.overwrites = objective.scoring(width), overwrites
        ctx.save_for_backward(logits, columns, summary[0])
        return objective.losses(summary, width).view(target.shape)

    @staticmethod
    @internals.materializing
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        logits, columns, lse = tree.saved_tensors(ctx)
        matrix = logits.detach().reshape(-1, logits.shape[-1])
        into = matrix if ctx.overwrites else matrix.new_empty(matrix.shape)
        grad = grad.contiguous().view(-1)
        write_grad(LogitGrad(matrix, columns, lse, grad, grad, ctx.scoring), into)
        if ctx.overwrites:  # whoever else saved the logits must now raise
            torch.autograd.graph.increment_version(logits)
        return into.view(logits.shape), None, None, None
