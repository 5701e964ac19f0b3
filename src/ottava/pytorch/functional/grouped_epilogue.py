"""A grouped GEMM, the activation or activation gradient that follows it, and the cast of that, as one op."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ottava import kernels
from ottava.common import dispatch
from ottava.common.formats import TENSOR, Casts, Scheme, needing_amax
from ottava.common.functions import Activation
from ottava.common.hardware import Hardware
from ottava.kernels.groups import Epilogue, Fused, GroupedBasis, GroupedOperand, Groups
from ottava.kernels.records import Activated, ActivationGrad, Request
from ottava.pytorch.functional import grouped_gemm as gemms
from ottava.pytorch.functional.cast import CastProblem
from ottava.pytorch.functional.grouped_cast import Rows, cast, dequantize, empty_basis, empty_operand, measure
from ottava.pytorch.op import Op
from ottava.pytorch.trial import Noise, trial

_RUNS = (0, 1, 32, 64, 128)  # the interleavings that keep a gate and its value in one thread's registers


class Pending(NamedTuple):
    """`Rows` whose GEMM is still to run: the activation of `product`, times `factors`.

    Given the activation's input, they are its gradient instead, and `product` is that of the activation's output.
    """

    product: gemms.Product
    activation: Activation
    factors: Tensor | None
    preactivation: Tensor | None = None

    @property
    def groups(self) -> Groups:
        return self.product.groups

    def given(self, product: Tensor) -> Rows:
        if self.preactivation is None:
            return Rows(Activated(product, self.activation), self.groups, self.factors)
        return Rows(ActivationGrad(self.preactivation, product, self.activation), self.groups, self.factors)


class Finished(NamedTuple):
    operand: GroupedOperand
    basis: GroupedBasis
    preactivation: Tensor | None  # the product, if it is that


def computed(rows: Rows | Pending) -> Rows:
    return rows.given(gemms.grouped_gemm(rows.product)) if isinstance(rows, Pending) else rows


def finish(pending: Pending, request: Request, basis: GroupedBasis | Casts, amax: Tensor | None) -> Finished:
    """Answer `request`, as `cast` does. Where `basis` is a pair of schemes, it is first measured for them."""
    return _finish(pending, request, basis, amax, None if amax is None else _empty(pending, request, basis))


class _Problem(NamedTuple):
    gemm: gemms.Problem
    epilogue: Epilogue
    measured: Casts
    width: int  # of the activation's output
    aligned: bool
    steered: bool  # one of the ops that this one stands for is forced

    @property
    def schemes(self) -> list[Scheme]:
        return self.gemm.schemes

    def __str__(self) -> str:
        _, gradient, request = self.epilogue
        source = f"{self.gemm.gemm} and activation{' gradient' * gradient}"
        return str(CastProblem(source, request._replace(sums=False)))


def _problem(
    pending: Pending, request: Request, basis: GroupedBasis | Casts, amax: Tensor | None, into: Finished | None
) -> tuple[_Problem, torch.device]:
    product, activation, factors, x = pending
    gemm, device = gemms.problem_of(product, None, False)
    rowwise, columnwise = needing_amax(*basis[:2]) if isinstance(basis, Casts) else (None, None)
    measured = Casts(rowwise, columnwise)
    width = product.shape[1] // (1 + (activation.gated and x is None))
    aligned = (x is None or gemms.addressable(x)) and (factors is None or factors.is_contiguous())
    steered = dispatch.is_forced("grouped_gemm", "grouped_cast", "grouped_amax")
    return _Problem(gemm, Epilogue(activation, x is not None, request), measured, width, aligned, steered), device


def _empty(pending: Pending, request: Request, basis: GroupedBasis | Casts, *rest: object) -> Finished:
    if rest and isinstance(rest[-1], Finished):
        return rest[-1]
    product, x = pending.product, pending.preactivation
    result = torch.empty(product.shape, dtype=product.dtype, device=product.a.data.device) if x is None else x
    rows = pending.given(result)
    basis = empty_basis(rows, *basis[:2]) if isinstance(basis, Casts) else basis
    return Finished(empty_operand(rows, request), basis, result if x is None else None)


def _apart(
    pending: Pending, request: Request, basis: GroupedBasis | Casts, amax: Tensor | None, into: Finished | None
) -> Finished:
    result = gemms.grouped_gemm(pending.product, into and into.preactivation)
    rows = pending.given(result)
    basis = measure(rows, *basis[:2]) if isinstance(basis, Casts) else basis
    operand = cast(rows, request, basis, amax, into and into.operand)
    return Finished(operand, basis, result if pending.preactivation is None else None)


def _gluon(
    pending: Pending, request: Request, basis: GroupedBasis | Casts, amax: Tensor | None, into: Finished | None
) -> Finished:
    if isinstance(basis, Casts) and any(needing_amax(*basis[:2])):
        return _gluon_then_cast(pending, request, basis)
    made, (product, activation, factors, x) = _empty(pending, request, basis, into), pending
    (rows, columns), grad = product.shape, made.operand.factor_grad
    echoes = None if grad is None else torch.empty(columns // 128, rows, dtype=torch.float32, device=grad.device)
    epilogue = Epilogue(activation, x is not None, request._replace(sums=grad is not None))
    fused, out = (
        Fused(epilogue, factors, made.basis, amax, made.operand, echoes),
        made.preactivation if x is None else x,
    )
    kernels.grouped_gemm_hopper.gemm(*product[:3], out, product.bias, product.promote, False, fused)
    if grad is not None:
        kernels.norm.sum_partials(echoes, grad)
    return made


def _gluon_then_cast(pending: Pending, request: Request, measured: Casts) -> Finished:
    """Where a scale needs a whole group's amax, the epilogue writes that and 16 bits."""
    groups, device = pending.groups, pending.product.a.data.device
    amax = torch.zeros(groups.experts, groups.amax_parts, dtype=torch.float32, device=device)
    wide, _, x = _gluon(pending, Request(plain=True, sums=request.sums), GroupedBasis(stride=amax.shape[1]), amax, None)
    assert wide.plain is not None
    basis = GroupedBasis(*[amax if scheme else None for scheme in needing_amax(*measured[:2])])  # type: ignore[arg-type]
    copies = cast(Rows(wide.plain, groups), Request(*request[:2]), basis)
    return Finished(GroupedOperand(*copies[:2], wide.plain if request.plain else None, wide.factor_grad), basis, x)


def _gluon_declines(problem: _Problem, hardware: Hardware) -> str | None:
    if reason := gemms.gluon_declines(problem.gemm, hardware):
        return reason
    if problem.gemm.dtype.itemsize != 2 or not problem.aligned:
        return "needs a 16-bit activation, and its input and factors contiguous"
    if problem.width % 128 or problem.epilogue.activation.interleave not in _RUNS:
        return f"needs an activation whose width is a multiple of 128, and whose interleaving is one of {_RUNS}"
    measured = {scheme for scheme in problem.measured[:2] if scheme}
    schemes = [scheme for scheme in problem.epilogue.request[:2] if scheme]
    if (measured or schemes) and not problem.schemes:
        return "quantizes only the product of quantized operands"
    if measured:
        return None if [s.block for s in measured] == [TENSOR] else "takes no amax but one of each group"
    if any(s.block[0] > 1 or s.stochastic or s.hadamard is not None for s in schemes):
        return "has no 2-D blocks, stochastic rounding or Hadamard transform"
    return None


def _gluon_yields(problem: _Problem, hardware: Hardware) -> str | None:
    return "would stand in for an op that is forced" if problem.steered else None


def _gluon_attempt(problem: _Problem, noise: Noise) -> Iterator[tuple[Tensor, Tensor]]:
    (activation, gradient, request), product = problem.epilogue, gemms.sample(problem.gemm, noise)
    rows, columns = product.shape
    x = noise(rows, columns * (1 + activation.gated), dtype=product.dtype) if gradient else None
    pending = Pending(product, activation, noise(rows, dtype=torch.float32), x)
    basis: GroupedBasis | Casts = problem.measured
    if any(scheme and scheme.rule == "delayed" for scheme in request[:2]):
        basis = GroupedBasis(*[noise(1, dtype=torch.float32).fill_(1 / 64)] * 2)  # type: ignore[arg-type]
    got, want = (run(pending, request, basis, None, None).operand for run in (_gluon, _apart))
    for ours, theirs in zip(got, want):
        if isinstance(ours, Tensor):
            yield ours, theirs  # type: ignore[misc]
        elif ours is not None:
            yield tuple([dequantize(copy, product.groups, torch.float32) for copy in (ours, theirs)])


_gluon_trial = trial("grouped GEMM", _gluon_attempt)
_finish = Op(
    "grouped_epilogue",
    _problem,
    _empty,
    [
        *gemms.native_and_decoded("gluon", _gluon, _gluon_declines, yields=_gluon_yields, fails=_gluon_trial),
        dispatch.Backend("apart", _apart),
    ],
    mutates=("amax", "into"),
)
