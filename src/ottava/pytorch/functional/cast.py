"""Quantization: `measure` takes amaxes, `cast` writes codes and scales, and `dequantize` reads them.

Each takes a source with or without groups. A group is quantized as if it were a matrix of its own.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ottava import kernels
from ottava.common.dispatch import Backend
from ottava.common.formats import ROW, TENSOR, Scheme, needing_amax
from ottava.common.hardware import Hardware
from ottava.kernels.operands import (
    SLAB,
    CastResult,
    Grouped,
    Normalized,
    Quantized,
    Request,
    ScaleInputs,
    Source,
    describe,
    empty_quantized,
    empty_slabs,
    straddles,
)
from ottava.pytorch.functional import reference, slabs, sources
from ottava.pytorch.runtime.op import Op, filling, needs_triton
from ottava.pytorch.runtime.trial import Noise, Run, on_trial


class CastProblem(NamedTuple):
    source: str
    request: Request
    straddles: bool = False  # a block or a row's padding would span both halves of a gated gradient
    dtype: torch.dtype = torch.float32
    strided: bool = False  # a copy's codes are to lie apart, as those of a columnwise one stored untransposed do
    records: bool = False  # an amax is raised

    def __str__(self) -> str:
        request = self.request
        copies = {"rowwise": request.rowwise, "columnwise": request.columnwise}
        outputs = [f"{name} {scheme}" for name, scheme in copies.items() if scheme]
        outputs += ["16 or 32 bits"] * request.plain + ["column sums"] * request.sums
        outputs += ["the factors' gradient"] * request.factor_grad
        return f"{self.source} -> {', '.join(outputs)}"


# Amaxes


def measure(source: Source, rowwise: Scheme | None, columnwise: Scheme | None) -> ScaleInputs:
    """The amaxes that the two schemes need before a cast, in one pass over `source`."""
    return _needed(_measure_groups if isinstance(source, Grouped) else _measure, source, rowwise, columnwise)


def empty_amaxes(source: Source, rowwise: Scheme | None, columnwise: Scheme | None) -> ScaleInputs:
    """Storage like that which `measure` returns."""
    return _needed(_blank_amaxes, source, rowwise, columnwise)


def _needed(take: Callable[..., ScaleInputs], source: Source, *schemes: Scheme | None) -> ScaleInputs:
    """Call `take` for the schemes that need an amax. One of the whole matrix serves both copies."""
    rowwise, columnwise = needing_amax(*schemes)
    if rowwise is None and columnwise is None:
        return ScaleInputs()
    if rowwise is not None and rowwise == columnwise and rowwise.needs_sole_amax:
        amax = take(source, rowwise, None).rowwise
        return ScaleInputs(amax, amax)
    return take(source, rowwise, columnwise)


def _blank_amaxes(source: Source, rowwise: Scheme | None, columnwise: Scheme | None) -> ScaleInputs:
    """Zeros wherever a kernel raises them by atomics."""
    rows, columns, _, device = describe(source)
    groups = source.groups if isinstance(source, Grouped) else None

    def blank(scheme: Scheme | None, of_rows: tuple[int, ...]) -> Tensor | None:
        if scheme is None:
            return None
        if scheme.by_row or groups is None:
            return torch.zeros(of_rows if scheme.by_row else 1, dtype=torch.float32, device=device)
        return torch.empty(groups.experts, groups.amax_parts, dtype=torch.float32, device=device)

    if groups is None:
        return ScaleInputs(blank(rowwise, (rows,)), blank(columnwise, (columns,)))
    return ScaleInputs(blank(rowwise, (groups.slabs, SLAB)), blank(columnwise, (groups.experts, columns)))


def _as_stored(x: Tensor, source: Source) -> Tensor:
    """The FP32 values `x` of `source`, rounded as if they had been stored."""
    return x if isinstance(source, Tensor) else x.to(describe(source).dtype).float()


def _measure_reference(source: Source, rowwise: Scheme | None, columnwise: Scheme | None, into: ScaleInputs) -> None:
    exact = sources.compute(source)
    for transposed, scheme, amax in (False, rowwise, into.rowwise), (True, columnwise, into.columnwise):
        if scheme is None or amax is None:
            continue
        rounds = (
            isinstance(source, Normalized | Grouped) or scheme.hadamard is not None or not scheme.amax_before_rounding
        )
        amax.zero_()
        for piece in slabs.pieces(_as_stored(exact, source) if rounds else exact, source):
            x = reference.transformed(piece.x.T if transposed else piece.x, scheme)
            peak = reference.amax(x, ROW if scheme.by_row else TENSOR)
            piece.amax_in(amax, scheme, transposed).clamp_min_(peak)


def _amax_problem(
    source: Source, rowwise: Scheme | None, columnwise: Scheme | None
) -> tuple[CastProblem, torch.device]:
    _, _, dtype, device = describe(source)
    return CastProblem(sources.label(source), Request(rowwise, columnwise), False, dtype), device


def _sample(problem: CastProblem, grouped: bool, noise: Noise) -> Source:
    """A small source of the kind that `problem` describes."""
    kind, with_factors, _ = problem.source.partition(" x row factors")
    source = sources.sample(kind, partial(noise, dtype=problem.dtype))
    if not grouped:
        return source
    rows, _, _, device = describe(source)
    return Grouped(source, slabs.sample_groups(device), noise(rows, dtype=torch.float32) if with_factors else None)


def _amax_attempt(grouped: bool, run: Run, problem: CastProblem, noise: Noise) -> Iterator[tuple[Tensor, Tensor]]:
    args = _sample(problem, grouped, noise), problem.request.rowwise, problem.request.columnwise
    for scheme, got, want in zip(args[1:], run(*args), _measure_in_torch(*args)):
        if scheme is not None:
            yield (got, want) if scheme.by_row else (got.amax(-1), want.amax(-1))  # of a group's parts


def _amax_op(name: str, kernel: Callable[..., None], grouped: bool) -> Op:
    triton = Backend("triton", filling(_blank_amaxes, kernel), needs_triton)
    tried = on_trial(name.replace("_", " "), partial(_amax_attempt, grouped), triton)
    return Op(name, _amax_problem, _blank_amaxes, [*tried, Backend("reference", _measure_in_torch)])


_measure_in_torch = filling(_blank_amaxes, _measure_reference)
_measure = _amax_op("amax", lambda *args: kernels.quantize.amax.measure(*args), grouped=False)
_measure_groups = _amax_op("grouped_amax", lambda *args: kernels.quantize.grouped_cast.measure(*args), grouped=True)


# Casts


class Cast(NamedTuple):
    """What a cast reads."""

    source: Source
    request: Request
    scale_inputs: ScaleInputs
    seeds: Tensor | None = None  # int32 `[2]`, one for each copy, if either rounds stochastically


def cast(
    source: Source,
    request: Request,
    scale_inputs: ScaleInputs,
    amax: Tensor | None = None,
    into: CastResult | None = None,
) -> CastResult:
    """Answer `request` in one pass over `source`. If `amax` is given, its slot of `scale_inputs` is raised."""
    if into is None and amax is not None:  # an op either returns new tensors or writes to given ones
        into = empty_result(source, request, scale_inputs)
    seeds = None
    if request.stochastic:
        seeds = torch.randint(2**31 - 1, (2,), dtype=torch.int32, device=describe(source).device)
    op = _cast_groups if isinstance(source, Grouped) else _cast
    return op(Cast(source, request, scale_inputs, seeds), amax, into)


def materialize(source: Source) -> Tensor:
    """The matrix that `source` stands for, in its dtype."""
    if isinstance(source, Tensor):
        return source
    matrix = cast(source, Request(plain=True), ScaleInputs()).plain
    assert matrix is not None
    return matrix


def empty_result(source: Source, request: Request, scale_inputs: ScaleInputs) -> CastResult:
    rows, columns, dtype, device = describe(source)
    rowwise, columnwise, swizzled = request.rowwise, request.columnwise, request.swizzled
    plain = torch.empty(rows, columns, dtype=dtype, device=device) if request.plain else None
    if isinstance(source, Grouped):
        factors = source.factors if request.factor_grad else None
        return CastResult(
            rowwise and empty_slabs(source, rowwise, False, request),
            columnwise and empty_slabs(source, columnwise, True, request),
            plain,
            factor_grad=None if factors is None else factors.new_empty(rows),
        )
    return CastResult(
        rowwise and empty_quantized(rows, columns, rowwise, device, scale_inputs.rowwise, swizzled),
        columnwise and empty_quantized(columns, rows, columnwise, device, scale_inputs.columnwise, swizzled),
        plain,
        sums=torch.empty(columns, dtype=torch.float32, device=device) if request.sums else None,
    )


def _cast_problem(job: Cast, amax: Tensor | None, into: CastResult | None) -> tuple[CastProblem, torch.device]:
    source, request = job.source, job.request
    _, _, dtype, device = describe(source)
    strided = into is not None and (_is_strided(into.rowwise) or _is_strided(into.columnwise))
    straddling = not isinstance(source, Grouped) and straddles(source, request)
    return CastProblem(sources.label(source), request, straddling, dtype, strided, amax is not None), device


def _is_strided(copy: Quantized | None) -> bool:
    return copy is not None and copy.data.stride(-1) != 1


def _cast_empty(job: Cast, amax: Tensor | None, into: CastResult | None) -> CastResult:
    return into or empty_result(job.source, job.request, job.scale_inputs)


def _launching(family: str) -> Callable[[Cast, Tensor | None, CastResult | None], CastResult]:
    """The backend that runs the kernel in this file of `kernels/quantize`."""

    def launch(job: Cast, amax: Tensor | None, _: CastResult | None, into: CastResult) -> None:
        getattr(kernels.quantize, family).quantize(job.source, job.request, job.scale_inputs, amax, job.seeds, into)

    return filling(_cast_empty, launch)


_cast_gluon, _cast_triton = _launching("cast_hopper"), _launching("cast")


def _cast_reference(job: Cast, amax: Tensor | None, into: CastResult | None) -> CastResult:
    (source, _, given, seeds), into = job, _cast_empty(job, amax, into)
    values, dtype = sources.compute(source), describe(source).dtype
    values = _as_stored(values, source) if isinstance(source, Grouped) else values
    sides = (into.rowwise, given.rowwise), (into.columnwise, given.columnwise)
    for piece in slabs.pieces(values, source) if into.rowwise or into.columnwise or amax is not None else ():
        slot, stored = given.slot + given.stride * piece.group, _as_stored(piece.x, source)
        for transposed, (copy, scale_input) in enumerate(sides):
            if copy is None:
                continue
            x, seed = stored, None if seeds is None else seeds[transposed]
            if scale_input is not None and copy.scheme.rule == "delayed":
                x, scale_input = piece.x, scale_input.view(-1)[slot : slot + 1]
            elif scale_input is not None:
                scale_input = piece.amax_in(scale_input, copy.scheme, transposed)
                scale_input = scale_input if copy.scheme.by_row else scale_input.amax().view(1)  # of its parts
            slabs.quantize(x.T if transposed else x, dtype, scale_input, seed, copy, piece.slab)
        if amax is not None:
            amax.view(-1)[slot : slot + 1].clamp_min_(reference.amax(piece.x))
    live = sum(span.size for span in source.groups.spans()) if isinstance(source, Grouped) else len(values)
    if into.plain is not None:
        into.plain.copy_(values)[live:] = 0
    if into.sums is not None:
        torch.sum(values, 0, out=into.sums)
    if into.factor_grad is not None and isinstance(source, Grouped):
        into.factor_grad.copy_(sources.factor_grad(source))[live:] = 0
    return into


def _cast_unfused(job: Cast, amax: Tensor | None, into: CastResult | None) -> CastResult:
    matrix = _cast_triton(Cast(job.source, Request(plain=True), ScaleInputs()), None, None).plain
    assert matrix is not None
    return _cast_triton(job._replace(source=matrix), amax, into)


def _fusion_declines(problem: CastProblem, hardware: Hardware) -> str | None:
    halves = "cannot fuse: the halves of the gated gradient do not end on a block boundary"
    return hardware.without_triton() or (halves if problem.straddles else None)


def _gluon_declines(problem: CastProblem, hardware: Hardware) -> str | None:
    if reason := hardware.without_gluon() or _fusion_declines(problem, hardware):
        return reason
    schemes = problem.request.schemes
    if problem.dtype.itemsize != 2 or not schemes or not all(scheme.block[1] for scheme in schemes):
        return "is for 16-bit sources and scales in blocks"
    if any(scheme.hadamard is not None or scheme.block[0] not in (1, 128) for scheme in schemes):
        return "has no Hadamard transform, and no 2-D blocks but 128x128"
    if any(scheme.four_over_six or scheme.row_scaled for scheme in schemes):
        return "has neither 4-over-6 nor row scaling"
    return None


def _gluon_yields(problem: CastProblem, hardware: Hardware) -> str | None:
    return "would store these codes one by one" if problem.strided else None


def _sample_job(source: Source, request: Request, noise: Noise) -> Cast:
    """A cast of `source` for a trial, with made-up delayed scales and seeds."""
    scale_inputs = _needed(_measure_in_torch, source, request.rowwise, request.columnwise)
    if any(scheme.rule == "delayed" for scheme in request.schemes):
        scale, given = noise(1, dtype=torch.float32).fill_(8), scale_inputs[:2]
        scale_inputs = ScaleInputs(*(scale if amax is None else amax for amax in given))  # type: ignore[arg-type]
    return Cast(source, request, scale_inputs, noise(2, dtype=torch.int32) if request.stochastic else None)


def sample_copy(source: Source, request: Request, noise: Noise) -> Quantized:
    """For the trial of a GEMM, the one copy that `request` asks for. No kernel has a part in it."""
    made = _cast_reference(_sample_job(source, request, noise), None, None)
    copy = made.columnwise or made.rowwise
    assert copy is not None
    return copy


def _cast_attempt(grouped: bool, run: Run, problem: CastProblem, noise: Noise) -> Iterator[tuple[Tensor, Tensor]]:
    job = _sample_job(_sample(problem, grouped, noise), problem.request, noise)
    records = any(scheme.rule == "delayed" for scheme in job.request.schemes)

    def results(backend: Run) -> list[Tensor]:
        amax = noise(1, dtype=torch.float32).zero_() if records else None
        return values_of(backend(job, amax, None)) + ([] if amax is None else [amax])

    return zip(results(run), results(_cast_reference))


def values_of(result: CastResult) -> list[Tensor]:
    """Everything in `result` as an ordinary tensor, for comparison with another."""

    def values(copy: Quantized, columnwise: bool) -> Tensor:
        if copy.groups is None:
            return reference.dequantize(copy)
        return slabs.without_padding(slabs.values(copy, columnwise), copy.groups)

    present = [(name, part) for name, part in zip(result._fields, result) if part is not None]
    return [values(part, name == "columnwise") if isinstance(part, Quantized) else part for name, part in present]


def _cast_op(name: str, *fast: Backend, grouped: bool) -> Op:
    tried = on_trial(name.replace("_", " "), partial(_cast_attempt, grouped), *fast)
    backends = [*tried, Backend("reference", _cast_reference)]
    return Op(name, _cast_problem, _cast_empty, backends, mutates=("amax", "into"))


_cast = _cast_op(
    "cast",
    Backend("gluon", _cast_gluon, _gluon_declines, yields=_gluon_yields),
    Backend("triton", _cast_triton, _fusion_declines),
    Backend("triton-unfused", _cast_unfused, needs_triton),
    grouped=False,
)


def _cast_groups_gluon(job: Cast, amax: Tensor | None, _: CastResult | None, into: CastResult) -> None:
    kernels.quantize.grouped_cast_hopper.quantize(job.source, job.request, into)


def _gluon_declines_groups(problem: CastProblem, hardware: Hardware) -> str | None:
    if problem.source not in ("tensor", "gathered rows") or problem.request.plain or problem.records:
        return "only quantizes stored or gathered rows"
    if any(scheme.block[1] != 128 or scheme.stochastic for scheme in problem.request.schemes):
        return "is for blocks of 128, rounded to nearest"
    return _gluon_declines(problem, hardware)


_cast_groups = _cast_op(
    "grouped_cast",
    Backend("gluon", filling(_cast_empty, _cast_groups_gluon), _gluon_declines_groups),
    Backend("triton", _launching("grouped_cast"), needs_triton),
    grouped=True,
)


# Decoding


def _dequantize_empty(copy: Quantized, columns: int, dtype: torch.dtype) -> Tensor:
    rows = copy.data.shape[0] if copy.groups is None else copy.groups.rows
    return torch.empty(rows, columns, dtype=dtype, device=copy.data.device)


def _dequantize_reference(copy: Quantized, columns: int, dtype: torch.dtype) -> Tensor:
    (values,) = values_of(CastResult(copy))
    if copy.scheme.hadamard is not None:
        values = reference.hadamard(values, copy.scheme.hadamard, inverse=True)
    return _dequantize_empty(copy, columns, dtype).copy_(values[:, :columns])


# dequantize(copy, columns, dtype): the `[rows, columns]` matrix that `copy` stands for. With groups it must be rowwise.
dequantize = Op(
    "dequantize",
    lambda copy, columns, dtype: (copy.scheme, copy.data.device),
    _dequantize_empty,
    [Backend("reference", _dequantize_reference)],
)
