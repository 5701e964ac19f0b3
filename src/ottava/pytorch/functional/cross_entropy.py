"""Cross entropy over a run of the vocabulary. Each pass reads the logits once, and nothing of their size is saved."""

import torch
from torch import Tensor

from ottava import kernels
from ottava.kernels.operands import CastResult, LogitGrad, Request, ScaleInputs, Scoring
from ottava.pytorch.functional import sources
from ottava.pytorch.runtime.op import Op, filling, short, triton_or_reference


def _empty_summary(logits: Tensor, columns: Tensor, scoring: Scoring) -> Tensor:
    return logits.new_empty(3, logits.shape[0], dtype=torch.float32)


def _summarize_reference(logits: Tensor, columns: Tensor, scoring: Scoring) -> Tensor:
    z, _ = sources.scored(logits, scoring)
    return torch.stack((z.logsumexp(1), z.where(sources.one_hot(z, columns), 0).sum(1), z.sum(1)))


# summarize(logits, columns, scoring): FP32 `[3, rows]`. For each row of the scored logits: its log-sum-exp; its value
# at its entry of `columns`, or 0 if that lies on another rank; and its sum.
summarize = Op(
    "cross_entropy",
    lambda logits, columns, scoring: (short(logits.dtype), logits.device),
    _empty_summary,
    triton_or_reference(
        filling(_empty_summary, lambda *args: kernels.cross_entropy.summarize(*args)), _summarize_reference
    ),
)


def _grad_triton(source: LogitGrad, into: Tensor) -> None:
    kernels.quantize.cast.quantize(source, Request(plain=True), ScaleInputs(), None, None, CastResult(plain=into))


def _grad_reference(source: LogitGrad, into: Tensor) -> None:
    into.copy_(sources.compute(source))


# write_grad(source, into): writes a `LogitGrad` to the contiguous `into`, which may be its logits.
write_grad = Op(
    "cross_entropy_grad",
    lambda source, into: (short(into.dtype), into.device),
    lambda *_: None,
    triton_or_reference(_grad_triton, _grad_reference),
    mutates=("into",),
)


def _rescale_reference(values: Tensor, factor: Tensor) -> None:
    values.mul_(factor.view(1))  # torch would round a factor of no dimensions to the dtype of `values`


# rescale(values, factor): multiplies the contiguous `values` by an FP32 scalar, at no cost on a GPU if that is 1.
rescale = Op(
    "rescale",
    lambda values, factor: (short(values.dtype), values.device),
    lambda *_: None,
    triton_or_reference(lambda *args: kernels.cross_entropy.rescale(*args), _rescale_reference),
    mutates=("values",),
)
