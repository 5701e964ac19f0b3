"""A GEMM, the activation or activation gradient that follows it, and the cast of that, as one op."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ottava import kernels
from ottava.common import dispatch
from ottava.common.formats import ROW, TENSOR, Casts, Scheme, needing_amax
from ottava.common.functions import Activation
from ottava.common.hardware import Hardware
from ottava.kernels.gemm import cublaslt
from ottava.kernels.operands import (
    SLAB,
    Activated,
    ActivationGrad,
    CastResult,
    Epilogue,
    Fused,
    Grouped,
    Groups,
    Operand,
    Product,
    Quantized,
    Request,
    ScaleInputs,
    Source,
)
from ottava.pytorch.functional import grouped_gemm, slabs
from ottava.pytorch.functional.cast import CastProblem, cast, empty_amaxes, empty_result, measure, values_of
from ottava.pytorch.functional.gemm import gemm
from ottava.pytorch.runtime.op import Op
from ottava.pytorch.runtime.trial import Noise, trial

_RUNS = (0, 1, 32, 64, 128)  # the interleavings that keep a gate and its value in one thread's registers


class ActivatedProduct(NamedTuple):
    """A source whose GEMM is still to run: the activation of `product`, with each row times its entry of `factors`.

    Given `preactivation`, it is the gradient of that instead, and `product` is the gradient of the activation.
    """

    product: Product
    activation: Activation
    factors: Tensor | None = None
    preactivation: Tensor | None = None

    @property
    def columns(self) -> int:
        if self.preactivation is not None:
            return self.preactivation.shape[1]
        return self.product.shape[1] // (1 + self.activation.gated)

    def given(self, result: Tensor) -> Source:
        """The same source, once the GEMM has given `result`."""
        return activated(result, self.activation, self.product.groups, self.factors, self.preactivation)


def activated(
    x: Tensor, activation: Activation, groups: Groups | None, factors: Tensor | None, preactivation: Tensor | None
) -> Source:
    """The activation of `x`, or if `x` is the gradient of the activation of `preactivation`, the gradient of that."""
    source = Activated(x, activation) if preactivation is None else ActivationGrad(preactivation, x, activation)
    return source if groups is None else Grouped(source, groups, factors)


def pays(groups: Groups | None) -> bool:
    """Whether a GEMM should wait for the cast that follows it. Dense ones do not unasked: they go to cuBLASLt."""
    return groups is not None or dispatch.is_forced("epilogue")


class Finished(NamedTuple):
    result: CastResult
    scale_inputs: ScaleInputs = ScaleInputs()
    preactivation: Tensor | None = None  # the GEMM's result, if it is the activation's input


class _Job(NamedTuple):
    source: ActivatedProduct
    request: Request
    scale_inputs: ScaleInputs | Casts  # or the schemes to measure them for


def finish(source: ActivatedProduct, request: Request, given: ScaleInputs | Casts, amax: Tensor | None) -> Finished:
    """Run the GEMM and answer `request`, as `cast` does. If `given` holds schemes, `measure` for them first."""
    job, op = _Job(source, request, given), _dense if source.product.groups is None else _grouped
    return op(job, amax, None if amax is None else _empty(job, amax, None))


class _Problem(NamedTuple):
    gemm: grouped_gemm.Problem
    epilogue: Epilogue
    measured: Casts  # the schemes that need an amax before the cast
    width: int  # of the activation's output
    aligned: bool
    whole_slabs: bool  # the rows lie in slabs, or are a multiple of them
    steered: bool  # one of the ops that this one stands for is forced

    @property
    def schemes(self) -> list[Scheme]:
        return self.gemm.schemes

    def __str__(self) -> str:
        source = f"{self.gemm.gemm} and activation{' gradient' * self.epilogue.gradient}"
        return str(CastProblem(source, self.epilogue.request))


def _measured(given: ScaleInputs | Casts) -> Casts:
    if not isinstance(given, Casts):
        return Casts()
    rowwise, columnwise = needing_amax(given.rowwise, given.columnwise)
    return Casts(rowwise, columnwise)


def _problem(job: _Job, amax: Tensor | None, into: Finished | None) -> tuple[_Problem, torch.device]:
    product, activation, factors, x = job.source
    (rows, columns), (problem, device) = product.shape, grouped_gemm.problem_of(product, None, False)
    dense_copies = [x for x in (product.a, product.b) if isinstance(x, Quantized) and x.groups is None]
    standard = all(map(cublaslt.can_read, dense_copies))  # their scales lie where the kernel looks for them
    return _Problem(
        problem._replace(aligned=problem.aligned and standard),
        Epilogue(activation, x is not None, job.request),
        _measured(job.scale_inputs),
        width=columns // (1 + (activation.gated and x is None)),
        aligned=(x is None or grouped_gemm.addressable(x)) and (factors is None or factors.is_contiguous()),
        whole_slabs=product.groups is not None or (rows > 0 and rows % SLAB == 0),
        steered=dispatch.is_forced("grouped_gemm", "grouped_cast", "grouped_amax"),
    ), device


def _empty(job: _Job, amax: Tensor | None, into: Finished | None) -> Finished:
    if into is not None:
        return into
    given, x = job.scale_inputs, job.source.preactivation
    product = grouped_gemm.empty_product(job.source.product, x, False)  # a gradient's is never stored
    source = job.source.given(product)
    given = empty_amaxes(source, given.rowwise, given.columnwise) if isinstance(given, Casts) else given
    return Finished(empty_result(source, job.request, given), given, product if x is None else None)


def _apart(job: _Job, amax: Tensor | None, into: Finished | None) -> Finished:
    product, given = gemm(job.source.product, into and into.preactivation), job.scale_inputs
    source = job.source.given(product)
    given = measure(source, given.rowwise, given.columnwise) if isinstance(given, Casts) else given
    result = cast(source, job.request, given, amax, into and into.result)
    return Finished(result, given, product if job.source.preactivation is None else None)


def _gluon(job: _Job, amax: Tensor | None, into: Finished | None) -> Finished:
    if (measured := _measured(job.scale_inputs)) != Casts():
        return _gluon_then_cast(job, measured)
    (product, activation, factors, x), made = job.source, _empty(job, amax, into)
    (rows, columns), result, parts = product.shape, made.result, None
    if result.factor_grad is not None:
        parts = torch.empty(columns // 128, rows, dtype=torch.float32, device=product.device)
    if product.groups is None:
        product, result = _as_one_group(product, result)
    epilogue = Epilogue(activation, x is not None, job.request._replace(factor_grad=parts is not None))
    fused = Fused(epilogue, factors, made.scale_inputs, amax, result, parts)
    preactivation = made.preactivation if x is None else x
    kernels.gemm.grouped_hopper.gemm(grouped_gemm.decoded(product), preactivation, False, fused)
    if parts is not None:
        kernels.norm.sum_partials(parts, result.factor_grad)
    return made


def _gluon_then_cast(job: _Job, measured: Casts) -> Finished:
    """Where a scale needs the amax of a whole matrix or group, the epilogue writes that and 16 bits."""
    request, groups = job.request, job.source.product.groups
    shape = (1,) if groups is None else (groups.experts, groups.amax_parts)
    amax = torch.zeros(shape, dtype=torch.float32, device=job.source.product.device)
    uncast = _Job(job.source, Request(plain=True, factor_grad=request.factor_grad), ScaleInputs(stride=shape[-1]))
    wide, _, preactivation = _gluon(uncast, amax, None)
    assert wide.plain is not None
    given = ScaleInputs(measured.rowwise and amax, measured.columnwise and amax)
    source = wide.plain if groups is None else Grouped(wide.plain, groups)
    result = cast(source, Request(request.rowwise, request.columnwise), given)
    result = result._replace(plain=wide.plain if request.plain else None, factor_grad=wide.factor_grad)
    return Finished(result, given, preactivation)


def _as_one_group(product: Product, result: CastResult) -> tuple[Product, CastResult]:
    """A dense product and its epilogue's results, viewed as those of one expert, which is what the kernel takes."""
    rows, columns = product.shape
    tokens = slabs.groups_of(torch.full((1,), rows, device=product.device), rows)

    def in_slabs(copy: Quantized, groups: Groups, columnwise: bool = False) -> Quantized:
        data, scale = copy.data, copy.scale
        if copy.scheme.block == TENSOR:  # all slabs share the scale
            scale = scale.expand(groups.rows // SLAB, 1, 1)
        elif columnwise:
            scale = scale.T[:, :, None]
        else:
            scale = scale.unflatten(0, (-1, SLAB // copy.scheme.block[0]))
        data = data.unflatten(1, (-1, SLAB)).transpose(0, 1) if columnwise else data.unflatten(0, (-1, SLAB))
        return copy._replace(data=data, scale=scale, groups=groups)

    def operand(x: Operand, groups: Groups) -> Operand:
        return in_slabs(x, groups) if isinstance(x, Quantized) else x

    # A quantized copy is contiguous along its contraction, as in fprop. Only a plain weight lies otherwise in dgrad.
    kind = "fprop" if isinstance(product.b, Quantized) else product.gemm
    a, b = operand(product.a, tokens), operand(product.b, Groups(None, 1, columns))
    return product._replace(a=a, b=b, groups=tokens, gemm=kind), result._replace(
        rowwise=result.rowwise and in_slabs(result.rowwise, tokens),
        columnwise=result.columnwise and in_slabs(result.columnwise, tokens, columnwise=True),
    )


def _gluon_declines(problem: _Problem, hardware: Hardware) -> str | None:
    if reason := grouped_gemm.gluon_declines(problem.gemm, hardware):
        return reason
    request, measured = problem.epilogue.request, {problem.measured.rowwise, problem.measured.columnwise} - {None}
    if problem.gemm.dtype.itemsize != 2 or not problem.aligned:
        return "needs a 16-bit activation, and its input and factors contiguous"
    if problem.width % 128 or problem.epilogue.activation.interleave not in _RUNS:
        return f"needs an activation whose width is a multiple of 128, and whose interleaving is one of {_RUNS}"
    if (measured or request.schemes) and not problem.schemes:
        return "quantizes only the product of quantized operands"
    if measured:
        return None if [s and s.block for s in measured] == [TENSOR] else "takes no amax but one of each group"
    if any(s.block[0] > 1 or s.stochastic or s.hadamard is not None for s in request.schemes):
        return "has no 2-D blocks, stochastic rounding or Hadamard transform"
    if any(scheme.microscaled for scheme in request.schemes) and not request.decoded:
        return "writes microscaled copies decoded only"
    return None


def _gluon_declines_dense(problem: _Problem, hardware: Hardware) -> str | None:
    request = problem.epilogue.request
    if not problem.whole_slabs or request.sums:
        return f"needs a multiple of {SLAB} rows, and no gradient of a bias"
    if any(scheme.microscaled or scheme.block == ROW for scheme in (*problem.schemes, *request.schemes)):
        return "takes no microscales or row scales"
    return _gluon_declines(problem._replace(gemm=problem.gemm._replace(gemm="fprop")), hardware)


def _gluon_yields(problem: _Problem, hardware: Hardware) -> str | None:
    return "would stand in for an op that is forced" if problem.steered else None


def _gluon_attempt(problem: _Problem, noise: Noise) -> Iterator[tuple[Tensor, Tensor]]:
    (activation, gradient, request), product = problem.epilogue, grouped_gemm.sample(problem.gemm, noise)
    rows, columns = product.shape
    x = noise(rows, columns * (1 + activation.gated), dtype=product.dtype) if gradient else None
    given: ScaleInputs | Casts = problem.measured
    if any(scheme.rule == "delayed" for scheme in request.schemes):
        scale = noise(1, dtype=torch.float32).fill_(1 / 64)
        given = ScaleInputs(scale, scale)
    job = _Job(ActivatedProduct(product, activation, noise(rows, dtype=torch.float32), x), request, given)
    return zip(*(values_of(run(job, None, None).result) for run in (_gluon, _apart)))


_gluon_trial = trial("grouped GEMM", _gluon_attempt)
_grouped = Op(
    "grouped_epilogue",
    _problem,
    _empty,
    [
        *grouped_gemm.native_and_decoded("gluon", _gluon, _gluon_declines, yields=_gluon_yields, fails=_gluon_trial),
        dispatch.Backend("apart", _apart),
    ],
    mutates=("amax", "into"),
)
_dense = Op(
    "epilogue",
    _problem,
    _empty,
    [dispatch.Backend("gluon", _gluon, _gluon_declines_dense, fails=_gluon_trial), dispatch.Backend("apart", _apart)],
    mutates=("amax", "into"),
)
