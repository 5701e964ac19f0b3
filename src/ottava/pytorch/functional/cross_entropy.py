"""Cross entropy over a run of the vocabulary. Each pass reads the logits once, and nothing of their size is saved."""

from typing import NamedTuple

import torch
from torch import Tensor

from ottava import kernels
from ottava.common.dispatch import Backend
from ottava.pytorch.runtime.op import Op, needs_triton, short


class Weights(NamedTuple):
    """A row's gradient is `grad * (softmax - uniform - target * one_hot)`."""

    target: float
    uniform: float


def _empty_summary(logits: Tensor, columns: Tensor) -> Tensor:
    return logits.new_empty(3, logits.shape[0], dtype=torch.float32)


def _summarize_triton(logits: Tensor, columns: Tensor) -> Tensor:
    summary = _empty_summary(logits, columns)
    kernels.cross_entropy.summarize(logits, columns, summary)
    return summary


def _one_hot(logits: Tensor, columns: Tensor) -> Tensor:
    return torch.arange(logits.shape[1], device=logits.device) == columns[:, None]


def _summarize_reference(logits: Tensor, columns: Tensor) -> Tensor:
    x = logits.float()
    return torch.stack((x.logsumexp(1), x.where(_one_hot(x, columns), 0).sum(1), x.sum(1)))


# summarize(logits, columns): FP32 `[3, rows]`. For each row of `logits`: its log-sum-exp; its logit at its entry of
# `columns`, or 0 if that lies on another rank; and its sum.
summarize = Op(
    "cross_entropy",
    lambda logits, columns: (short(logits.dtype), logits.device),
    _empty_summary,
    [Backend("triton", _summarize_triton, needs_triton), Backend("reference", _summarize_reference)],
)


def _grad_reference(logits: Tensor, columns: Tensor, lse: Tensor, grad: Tensor, weights: Weights, into: Tensor) -> None:
    slope = (logits.float() - lse[:, None]).exp() - weights.uniform - weights.target * _one_hot(logits, columns)
    into.copy_((slope * grad[:, None]).where(grad[:, None] != 0, 0))


# write_grad(logits, columns, lse, grad, weights, into): writes the logits' gradient to `into`, which may be the logits.
# `lse` and `grad` are `[rows]`. A row whose `grad` is 0 gets zeros, even if it holds NaN.
write_grad = Op(
    "cross_entropy_grad",
    lambda logits, columns, lse, grad, weights, into: (short(logits.dtype), logits.device),
    lambda *_: None,
    [
        Backend("triton", lambda *args: kernels.cross_entropy.write_grad(*args), needs_triton),
        Backend("reference", _grad_reference),
    ],
    mutates=("into",),
)
