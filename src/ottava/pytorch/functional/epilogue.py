"""A GEMM, the activation or activation gradient that follows it, and the cast of that, as one op."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ottava import kernels
from ottava.common.dispatch import Backend, is_forced
from ottava.common.formats import ROW, TENSOR, Casts, Scheme, ceil_div, needing_amax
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
    Product,
    Quantized,
    Request,
    ScaleInputs,
    Source,
)
from ottava.pytorch.functional import grouped_gemm
from ottava.pytorch.functional.cast import CastProblem, cast, empty_amaxes, empty_result, measure, values_of
from ottava.pytorch.functional.gemm import gemm
from ottava.pytorch.runtime.op import Op
from ottava.pytorch.runtime.trial import Noise, Run, on_trial

_INTERLEAVES = (0, 1, 32, 64, 128)  # the interleavings that keep a gate and its value in one thread's registers


class ActivatedProduct(NamedTuple):
    """A source whose GEMM is still to run.

    Forward, without `preactivation`: `activation(product) * factors[:, None]`.
    Backward, with it: the gradient of `preactivation`, where `product` is the gradient of that forward result.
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

    def with_result(self, result: Tensor) -> Source:
        """The same source, once the GEMM has given `result`."""
        return activated(result, self.activation, self.product.groups, self.factors, self.preactivation)


Castable = Source | ActivatedProduct  # a matrix, its description, or the GEMM that is still to give it


def activated(
    x: Tensor, activation: Activation, groups: Groups | None, factors: Tensor | None, preactivation: Tensor | None
) -> Source:
    """The source `activation(x)`. With `preactivation`, the gradient of that, given the activation's gradient `x`."""
    source = Activated(x, activation) if preactivation is None else ActivationGrad(preactivation, x, activation)
    return source if groups is None else Grouped(source, groups, factors)


def should_fuse(groups: Groups | None) -> bool:
    """Whether a GEMM waits for the cast that follows it: for experts, and for dense layers only if that is forced."""
    return groups is not None or is_forced("epilogue")


class Finished(NamedTuple):
    result: CastResult
    scale_inputs: ScaleInputs = ScaleInputs()
    preactivation: Tensor | None = None  # the GEMM's result, if it is the activation's input


class _Args(NamedTuple):
    source: ActivatedProduct
    request: Request
    scale_inputs: ScaleInputs | Casts  # or the schemes to measure them for


def finish(
    source: ActivatedProduct, request: Request, scales_or_schemes: ScaleInputs | Casts, amax: Tensor | None
) -> Finished:
    """Run the GEMM, and cast as `request` says. If `scales_or_schemes` holds schemes, `measure` for them first."""
    args, op = _Args(source, request, scales_or_schemes), _dense if source.product.groups is None else _grouped
    return op(args, amax, None if amax is None else _empty(args, amax, None))


class _Problem(NamedTuple):
    gemm: grouped_gemm.Problem
    epilogue: Epilogue
    measured: Casts  # the schemes that need an amax before the cast
    width: int  # of the activation's output
    aligned: bool
    whole_slabs: bool  # the rows lie in slabs, or are a multiple of them
    steered: bool  # one of the ops that this one stands for is forced
    records: bool = False  # an amax is raised, for delayed scaling

    @property
    def schemes(self) -> list[Scheme]:
        return self.gemm.schemes

    def __str__(self) -> str:
        source = f"{self.gemm.gemm} and activation{' gradient' * self.epilogue.gradient}"
        return str(CastProblem(source, self.epilogue.request))


def _measured(scales: ScaleInputs | Casts) -> Casts:
    return Casts(*needing_amax(scales.rowwise, scales.columnwise)) if isinstance(scales, Casts) else Casts()  # type: ignore[arg-type]


def _problem(args: _Args, amax: Tensor | None, into: Finished | None) -> tuple[_Problem, torch.device]:
    product, activation, factors, preactivation = args.source
    (rows, columns), (problem, device) = product.shape, grouped_gemm.problem_of(product, None, False)
    dense_copies = [copy for copy in (product.a, product.b) if isinstance(copy, Quantized) and copy.groups is None]
    standard = all(map(cublaslt.can_read, dense_copies))  # their scales lie where the kernel looks for them
    return _Problem(
        problem._replace(aligned=problem.aligned and standard),
        Epilogue(activation, preactivation is not None, args.request),
        _measured(args.scale_inputs),
        width=columns // (1 + (activation.gated and preactivation is None)),
        aligned=(preactivation is None or grouped_gemm.addressable(preactivation))
        and (factors is None or factors.is_contiguous()),
        whole_slabs=product.groups is not None or (rows > 0 and rows % SLAB == 0),
        steered=is_forced("grouped_gemm", "grouped_cast", "grouped_amax"),
        records=amax is not None,
    ), device


def _empty(args: _Args, amax: Tensor | None, into: Finished | None) -> Finished:
    if into is not None:
        return into
    scales, preactivation = args.scale_inputs, args.source.preactivation
    # Backward never stores the product, so there the preactivation stands in for it.
    product = grouped_gemm.empty_product(args.source.product, preactivation, False)
    source = args.source.with_result(product)
    scales = empty_amaxes(source, scales.rowwise, scales.columnwise) if isinstance(scales, Casts) else scales
    return Finished(empty_result(source, args.request, scales), scales, product if preactivation is None else None)


def _unfused(args: _Args, amax: Tensor | None, into: Finished | None) -> Finished:
    product, scales = gemm(args.source.product, into and into.preactivation), args.scale_inputs
    source = args.source.with_result(product)
    scales = measure(source, scales.rowwise, scales.columnwise) if isinstance(scales, Casts) else scales
    result = cast(source, args.request, scales, amax, into and into.result)
    return Finished(result, scales, product if args.source.preactivation is None else None)


def _in_one_kernel(
    launch: Callable[[Product, Tensor, Fused], None], args: _Args, amax: Tensor | None, into: Finished | None
) -> Finished:
    """Allocate the results, and fill them by `launch(product, preactivation, fused)`."""
    (product, activation, factors, preactivation), made = args.source, _empty(args, amax, into)
    (rows, columns), result, parts = product.shape, made.result, None
    if result.factor_grad is not None:
        parts = torch.empty(ceil_div(columns, 128), rows, dtype=torch.float32, device=product.device)
    if product.groups is None:
        result = _in_slabs(result, rows)
    epilogue = Epilogue(activation, preactivation is not None, args.request._replace(factor_grad=parts is not None))
    fused = Fused(epilogue, factors, made.scale_inputs, amax, result, parts)
    out = made.preactivation if preactivation is None else preactivation  # written in forward, read in backward
    assert out is not None
    launch(product, out, fused)
    if parts is not None:
        kernels.norm.sum_partials(parts, result.factor_grad)
    return made


def _scaled(args: _Args, amax: Tensor | None, into: Finished | None) -> Finished:
    grouped_gemm.check_codes(args.source.product)
    return _in_one_kernel(kernels.gemm.scaled_epilogue.gemm, args, amax, into)


def _launch_gluon(product: Product, out: Tensor, fused: Fused) -> None:
    kernels.gemm.hopper_gemm.gemm(grouped_gemm.decoded(product), out, False, fused)


def _gluon(args: _Args, amax: Tensor | None, into: Finished | None) -> Finished:
    if (measured := _measured(args.scale_inputs)) != Casts():
        return _gluon_then_cast(args, measured)
    return _in_one_kernel(_launch_gluon, args, amax, into)


def _gluon_then_cast(args: _Args, measured: Casts) -> Finished:
    """For per-tensor scales: the kernel writes the 16-bit result and its amax, and a second kernel casts it."""
    request, groups = args.request, args.source.product.groups
    shape = (1,) if groups is None else (groups.experts, groups.amax_parts)
    amax = torch.zeros(shape, dtype=torch.float32, device=args.source.product.device)
    uncast = _Args(args.source, Request(plain=True, factor_grad=request.factor_grad), ScaleInputs(stride=shape[-1]))
    wide, _, preactivation = _gluon(uncast, amax, None)
    assert wide.plain is not None
    scales = ScaleInputs(measured.rowwise and amax, measured.columnwise and amax)
    source = wide.plain if groups is None else Grouped(wide.plain, groups)
    result = cast(source, Request(request.rowwise, request.columnwise), scales)
    result = result._replace(plain=wide.plain if request.plain else None, factor_grad=wide.factor_grad)
    return Finished(result, scales, preactivation)


def _in_slabs(result: CastResult, rows: int) -> CastResult:
    """The copies of a dense epilogue, viewed as those of one group, which is how the kernel writes them."""

    def viewed(copy: Quantized, columnwise: bool) -> Quantized:
        data, scale = copy.data, copy.scale
        if copy.scheme.block == TENSOR:  # all slabs share the scale
            scale = scale.expand(rows // SLAB, 1, 1)
        else:
            scale = scale.T[:, :, None] if columnwise else scale.unflatten(0, (-1, SLAB))
        data = data.unflatten(1, (-1, SLAB)).transpose(0, 1) if columnwise else data.unflatten(0, (-1, SLAB))
        return copy._replace(data=data, scale=scale, groups=Groups(None, 1, rows))

    rowwise, columnwise = result.rowwise, result.columnwise
    return result._replace(
        rowwise=rowwise and viewed(rowwise, False), columnwise=columnwise and viewed(columnwise, True)
    )


def _activation_declines(problem: _Problem, multiple: int) -> str | None:
    """What both kernels ask of the activation. Each takes widths that are a `multiple` of its own."""
    if problem.gemm.dtype.itemsize != 2 or not problem.aligned:
        return "needs a 16-bit activation, and its input and factors contiguous"
    fits = problem.width % multiple == 0 and problem.epilogue.activation.interleave in _INTERLEAVES
    needed = f"whose width is a multiple of {multiple}, and whose interleaving is one of {_INTERLEAVES}"
    return None if fits else f"needs an activation {needed}"


def _gluon_declines(problem: _Problem, hardware: Hardware) -> str | None:
    if reason := grouped_gemm.gluon_declines(problem.gemm, hardware) or _activation_declines(problem, 128):
        return reason
    request, measured = problem.epilogue.request, {problem.measured.rowwise, problem.measured.columnwise} - {None}
    if not problem.epilogue.gradient and problem.schemes and problem.schemes[1].block == (1, 128):
        return "takes a weight's 1x128 scales in backward only"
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


def _scaled_declines(problem: _Problem, hardware: Hardware) -> str | None:
    if reason := grouped_gemm.SCALED.declines(problem.gemm, hardware):
        return reason
    request = problem.epilogue.request
    takes_amax = problem.records or problem.measured != Casts()
    if takes_amax or any(scheme.rule != "e8m0" for scheme in (*problem.schemes, *request.schemes)):
        return "reads and writes MX formats only"
    if any(scheme.stochastic or scheme.hadamard is not None for scheme in request.schemes):
        return "has no stochastic rounding or Hadamard transform"
    return _activation_declines(problem, 64)


def _scaled_yields(problem: _Problem, hardware: Hardware) -> str | None:
    return grouped_gemm.SCALED.yields(problem.gemm, hardware) or _yields(problem, hardware)


def _yields(problem: _Problem, hardware: Hardware) -> str | None:
    """The kernel could run, but gives way to a forced op."""
    return "would stand in for an op that is forced" if problem.steered else None


def _attempt(run: Run, problem: _Problem, noise: Noise) -> Iterator[tuple[Tensor, Tensor]]:
    (activation, gradient, request), product = problem.epilogue, grouped_gemm.sample(problem.gemm, noise)
    rows, columns = product.shape
    x = noise(rows, columns * (1 + activation.gated), dtype=product.dtype) if gradient else None
    scales: ScaleInputs | Casts = problem.measured
    if any(scheme.rule == "delayed" for scheme in request.schemes):
        scale = noise(1, dtype=torch.float32).fill_(1 / 64)
        scales = ScaleInputs(scale, scale)
    args = _Args(ActivatedProduct(product, activation, noise(rows, dtype=torch.float32), x), request, scales)

    def results(backend: Run) -> list[Tensor]:
        made = backend(args, None, None)
        return values_of(made.result) + ([] if gradient else [made.preactivation])

    return zip(results(run), results(_unfused))


def _op(name: str, *fused: Backend) -> Op:
    backends = [*on_trial("GEMM with an epilogue", _attempt, *fused), Backend("apart", _unfused)]
    return Op(name, _problem, _empty, backends, mutates=("amax", "into"))


_fused = grouped_gemm.native_and_decoded("gluon", _gluon, _gluon_declines, yields=_yields)
_grouped = _op("grouped_epilogue", *_fused, Backend("scaled", _scaled, _scaled_declines, yields=_scaled_yields))
_dense = _op("epilogue", Backend("gluon", _gluon, _gluon_declines_dense))
