"""Quantization ops: `measure` takes amaxes, `cast` writes codes and scales, `dequantize` reads them."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ottava import kernels
from ottava.common.dispatch import Backend
from ottava.common.formats import ROW, Scheme, needing_amax
from ottava.common.hardware import Hardware
from ottava.kernels.records import (
    Basis,
    Normalized,
    Operand,
    Quantized,
    Request,
    Source,
    describe,
    empty_quantized,
    straddles,
)
from ottava.pytorch.functional import reference, sources
from ottava.pytorch.op import Op, needs_triton
from ottava.pytorch.trial import Noise, trial


class CastProblem(NamedTuple):
    source: str
    request: Request
    straddles: bool = False  # a block or a row's padding would span both halves of a gated gradient
    dtype: torch.dtype = torch.float32
    strided: bool = False  # a copy's codes are to lie apart, as those of a columnwise one stored untransposed do

    def __str__(self) -> str:
        outputs = [f"{name} {scheme}" for name, scheme in zip(Request._fields, self.request[:2]) if scheme]
        outputs += ["16 or 32 bits"] * self.request.plain + ["column sums"] * self.request.sums
        return f"{self.source} -> {', '.join(outputs)}"


def measure(source: Source, rowwise: Scheme | None, columnwise: Scheme | None) -> Basis:
    """The amaxes that these schemes need before a cast, in one pass."""
    rowwise, columnwise = needing_amax(rowwise, columnwise)
    if rowwise is None and columnwise is None:
        return Basis()
    if rowwise is not None and rowwise == columnwise and rowwise.block != ROW and rowwise.hadamard is None:
        amax = _measure(source, rowwise, None).rowwise
        return Basis(amax, amax)
    return _measure(source, rowwise, columnwise)


def _zero_amaxes(source: Source, rowwise: Scheme | None, columnwise: Scheme | None) -> Basis:
    rows, columns, _, device = describe(source)

    def zeros(scheme: Scheme | None, count: int) -> Tensor | None:
        return scheme and torch.zeros(count if scheme.block == ROW else 1, dtype=torch.float32, device=device)

    return Basis(zeros(rowwise, rows), zeros(columnwise, columns))


def _measure_triton(source: Source, rowwise: Scheme | None, columnwise: Scheme | None) -> Basis:
    amaxes = _zero_amaxes(source, rowwise, columnwise)
    kernels.amax.measure(source, rowwise, columnwise, amaxes)
    return amaxes


def _measure_reference(source: Source, rowwise: Scheme | None, columnwise: Scheme | None) -> Basis:
    def amax(x: Tensor, scheme: Scheme | None) -> Tensor | None:
        if scheme is None:
            return None
        if isinstance(source, Normalized) or scheme.hadamard is not None or not scheme.amax_before_rounding:
            x = x.to(describe(source)[2]).float()
        return reference.amax(reference.transformed(x, scheme), scheme.block)

    exact = sources.compute(source)
    return Basis(amax(exact, rowwise), amax(exact.T, columnwise))


_measure = Op(
    "amax",
    lambda source, *schemes: (CastProblem(sources.label(source), Request(*schemes)), describe(source)[3]),
    _zero_amaxes,
    [Backend("triton", _measure_triton, needs_triton), Backend("reference", _measure_reference)],
)


def cast(
    source: Source, request: Request, basis: Basis, amax: Tensor | None = None, into: Operand | None = None
) -> Operand:
    """Answer `request` in one pass over `source`. If `amax` is given, its element `basis.slot` is raised."""
    if into is None and amax is not None:
        into = empty_operand(source, request, basis)
    return _cast(source, request, basis, amax, seeds_for(request, describe(source)[3]), into)


def seeds_for(request: Request, device: torch.device) -> Tensor | None:
    """One for each copy, if either rounds stochastically."""
    return torch.randint(2**31 - 1, (2,), dtype=torch.int32, device=device) if request.stochastic else None


def materialize(source: Source) -> Tensor:
    """The matrix itself, in the source's dtype."""
    return source if isinstance(source, Tensor) else _cast(source, Request(plain=True), Basis(), None, None, None).plain


def empty_operand(source: Source, request: Request, basis: Basis) -> Operand:
    rows, columns, dtype, device = describe(source)
    rowwise, columnwise, plain, sums, swizzled = request
    return Operand(
        rowwise and empty_quantized(rows, columns, rowwise, device, basis.rowwise, swizzled),
        columnwise and empty_quantized(columns, rows, columnwise, device, basis.columnwise, swizzled),
        torch.empty(rows, columns, dtype=dtype, device=device) if plain else None,
        torch.empty(columns, dtype=torch.float32, device=device) if sums else None,
    )


def _cast_problem(
    source: Source, request: Request, basis: Basis, amax: Tensor | None, seeds: Tensor | None, into: Operand | None
) -> tuple[CastProblem, torch.device]:
    _, _, dtype, device = describe(source)
    strided = into is not None and any(copy is not None and copy.data.stride(1) != 1 for copy in into[:2])
    return CastProblem(sources.label(source), request, straddles(source, request), dtype, strided), device


def _cast_empty(
    source: Source, request: Request, basis: Basis, amax: Tensor | None, seeds: Tensor | None, into: Operand | None
) -> Operand:
    return into or empty_operand(source, request, basis)


def _launching(family: str) -> Callable[..., Operand]:
    def run(
        source: Source, request: Request, basis: Basis, amax: Tensor | None, seeds: Tensor | None, into: Operand | None
    ) -> Operand:
        into = into or empty_operand(source, request, basis)
        getattr(kernels, family).quantize(source, request, basis, amax, seeds, into)
        return into

    return run


_cast_gluon, _cast_triton = _launching("cast_hopper"), _launching("cast")


def _cast_unfused(source: Source, *rest: object) -> Operand:
    matrix = _cast_triton(source, Request(plain=True), Basis(), None, None, None).plain
    return _cast_triton(matrix, *rest)


def _cast_reference(
    source: Source, request: Request, basis: Basis, amax: Tensor | None, seeds: Tensor | None, into: Operand | None
) -> Operand:
    into = into or empty_operand(source, request, basis)
    exact, dtype, slot = sources.compute(source), describe(source)[2], slice(basis.slot, basis.slot + 1)
    stored = exact if isinstance(source, Tensor) else exact.to(dtype).float()
    for side, copy in enumerate((into.rowwise, into.columnwise)):
        if copy is not None:
            x, given = stored, basis.columnwise if side else basis.rowwise
            if given is not None and copy.scheme.rule == "delayed":
                x, given = exact, given.view(-1)[slot]
            reference.quantize(x.T if side else x, dtype, given, None if seeds is None else seeds[side], copy)
    if into.plain is not None:
        into.plain.copy_(exact)
    if into.sums is not None:
        torch.sum(exact, 0, out=into.sums)
    if amax is not None:
        amax.view(-1)[slot].clamp_min_(reference.amax(exact))
    return into


def _fusion_declines(problem: CastProblem, hardware: Hardware) -> str | None:
    halves = "cannot fuse: the halves of the gated gradient do not end on a block boundary"
    return hardware.without_triton() or (halves if problem.straddles else None)


def _gluon_declines(problem: CastProblem, hardware: Hardware) -> str | None:
    if reason := hardware.without_gluon() or _fusion_declines(problem, hardware):
        return reason
    schemes = [scheme for scheme in problem.request[:2] if scheme]
    if problem.dtype.itemsize != 2 or not schemes or not all(scheme.block[1] for scheme in schemes):
        return "is for 16-bit sources and scales in blocks"
    if any(scheme.hadamard is not None or scheme.block[0] not in (1, 128) for scheme in schemes):
        return "has no Hadamard transform, and no 2-D blocks but 128x128"
    return None


def _gluon_yields(problem: CastProblem, hardware: Hardware) -> str | None:
    return "would store these codes one by one" if problem.strided else None


def _gluon_attempt(problem: CastProblem, noise: Noise) -> Iterator[tuple[Tensor, Tensor]]:
    source, request = sources.sample(problem.source, partial(noise, dtype=problem.dtype)), problem.request
    basis, seeds = measure(source, *request[:2]), noise(2, dtype=torch.int32) if request.stochastic else None
    operands = (run(source, request, basis, None, seeds, None) for run in (_cast_gluon, _cast_reference))
    return zip(*map(_values, operands))


def _values(operand: Operand) -> list[Tensor]:
    return [reference.dequantize(x) if isinstance(x, Quantized) else x for x in operand if x is not None]


_gluon_trial = trial("cast", _gluon_attempt)
_cast = Op(
    "cast",
    _cast_problem,
    _cast_empty,
    [
        Backend("gluon", _cast_gluon, _gluon_declines, yields=_gluon_yields, fails=_gluon_trial),
        Backend("triton", _cast_triton, _fusion_declines),
        Backend("triton-unfused", _cast_unfused, needs_triton),
        Backend("reference", _cast_reference),
    ],
    mutates=("amax", "into"),
)


def _dequantize_empty(copy: Quantized, columns: int, dtype: torch.dtype) -> Tensor:
    return torch.empty(copy.data.shape[0], columns, dtype=dtype, device=copy.data.device)


def _dequantize_reference(copy: Quantized, columns: int, dtype: torch.dtype) -> Tensor:
    values = reference.dequantize(copy)
    if copy.scheme.hadamard is not None:
        values = reference.hadamard(values, copy.scheme.hadamard, inverse=True)
    return _dequantize_empty(copy, columns, dtype).copy_(values[:, :columns])


# dequantize(copy, columns, dtype): the matrix that `copy` stands for
dequantize = Op(
    "dequantize",
    lambda copy, columns, dtype: (copy.scheme, copy.data.device),
    _dequantize_empty,
    [Backend("reference", _dequantize_reference)],
)
