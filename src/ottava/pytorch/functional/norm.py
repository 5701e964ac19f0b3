"""LayerNorm and RMSNorm on the rows of a matrix."""

from typing import NamedTuple

import torch
from torch import Tensor

from ottava import kernels
from ottava.common.functions import Norm
from ottava.common.hardware import Hardware
from ottava.kernels.operands import Normalized
from ottava.pytorch.functional import reference, sources
from ottava.pytorch.runtime.op import Op, filling, triton_or_reference

WIDEST = 65536  # the kernels hold a whole row at once


class NormRequest(NamedTuple):
    """What a norm gives besides its row statistics."""

    out: bool = False
    amax: bool = False  # of the norm alone
    addend: Tensor | None = None  # such as a residual, in the dtype and shape of `out`, to which it is added


class NormResult(NamedTuple):
    normalized: Normalized  # the input with its row statistics, from which a cast can compute the norm
    out: Tensor | None  # `[rows, columns]`
    amax: Tensor | None  # `[1]`


class NormGrads(NamedTuple):
    x: Tensor
    gamma: Tensor
    beta: Tensor | None


class _Problem(NamedTuple):
    centered: bool
    width: int

    def __str__(self) -> str:
        return f"{'LayerNorm' if self.centered else 'RMSNorm'} of width {self.width}"


def _declines(problem: _Problem, hardware: Hardware) -> str | None:
    return hardware.without_triton() or (f"holds rows of at most {WIDEST}" if problem.width > WIDEST else None)


def _empty(x: Tensor, gamma: Tensor, beta: Tensor | None, norm: Norm, request: NormRequest) -> NormResult:
    rstd = torch.empty(x.shape[0], dtype=torch.float32, device=x.device)
    normalized = Normalized(x, gamma, beta, torch.empty_like(rstd) if norm.centered else None, rstd, norm)
    out, amax = x.new_empty(x.shape) if request.out else None, rstd.new_zeros(1) if request.amax else None
    return NormResult(normalized, out, amax)


def _triton(x: Tensor, gamma: Tensor, beta: Tensor | None, norm: Norm, request: NormRequest) -> NormResult:
    result = _empty(x, gamma, beta, norm, request)
    kernels.norm.forward(*result, request.addend)
    return result


def _reference(x: Tensor, gamma: Tensor, beta: Tensor | None, norm: Norm, request: NormRequest) -> NormResult:
    normalized = sources.with_statistics(x, gamma, beta, norm)
    if not (request.out or request.amax):
        return NormResult(normalized, None, None)
    out = x.new_empty(x.shape).copy_(sources.compute(normalized))
    amax = reference.amax(out.float()) if request.amax else None
    if request.addend is not None:
        out += request.addend
    return NormResult(normalized, out if request.out else None, amax)


# normalize(x, gamma, beta, norm, request): the row statistics, and what else is requested
normalize = Op(
    "norm",
    lambda x, gamma, beta, norm, request: (_Problem(norm.centered, x.shape[1]), x.device),
    _empty,
    triton_or_reference(_triton, _reference, _declines),
)


def _empty_grads(normalized: Normalized, grad: Tensor, addend: Tensor | None) -> NormGrads:
    x, gamma, beta = normalized.x, normalized.gamma, normalized.beta
    return NormGrads(x.new_empty(x.shape), torch.empty_like(gamma), None if beta is None else torch.empty_like(beta))


def _grads_triton(normalized: Normalized, grad: Tensor, addend: Tensor | None, into: NormGrads) -> None:
    kernels.norm.backward(normalized, grad, addend, *into)


def _grads_reference(normalized: Normalized, grad: Tensor, addend: Tensor | None) -> NormGrads:
    grads, x, grad = _empty_grads(normalized, grad, addend), sources.standardized(normalized), grad.float().contiguous()
    weighted = grad * sources.multiplier(normalized.gamma, normalized.norm)
    correction = x * (weighted * x).mean(1, keepdim=True)
    if grads.beta is not None:
        correction += weighted.mean(1, keepdim=True)
        grads.beta.copy_(grad.sum(0))
    grads.x.copy_((weighted - correction) * normalized.rstd[:, None])
    if addend is not None:
        grads.x.add_(addend)
    grads.gamma.copy_((grad * x).sum(0))
    return grads


# norm_grads(normalized, grad, addend): the gradients of x, gamma and beta, given the output's, `[rows, columns]`.
# `addend` is None, or another gradient of x, which is added to the rounded first as autograd would add it.
norm_grads = Op(
    "norm_grad",
    lambda normalized, grad, addend: (_Problem(normalized.norm.centered, grad.shape[1]), grad.device),
    _empty_grads,
    triton_or_reference(filling(_empty_grads, _grads_triton), _grads_reference, _declines),
)
