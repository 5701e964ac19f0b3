"""The three GEMMs of a grouped linear, each in one launch whatever the number and the sizes of the groups."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ottava import kernels
from ottava.common.dispatch import Backend, Objection
from ottava.common.formats import TENSOR, Scheme, ceil_div, changed
from ottava.common.hardware import Hardware
from ottava.kernels.groups import SLAB, Grouped, Groups, form_of, plain
from ottava.kernels.records import Request
from ottava.pytorch.functional.grouped_cast import Rows, cast, decoded, groups_of, measure
from ottava.pytorch.op import Op, short
from ottava.pytorch.trial import Noise, trial

_HALVES = (torch.bfloat16, torch.float16)
_NAMES = {(False, False): "fprop", (False, True): "dgrad", (True, True): "wgrad"}


class Problem(NamedTuple):
    gemm: str
    a: Scheme | torch.dtype
    b: Scheme | torch.dtype
    dtype: torch.dtype
    aligned: bool  # TMA can address the operands and the result
    empty: bool

    @property
    def schemes(self) -> list[Scheme]:
        return [operand for operand in (self.a, self.b) if isinstance(operand, Scheme)]

    def __str__(self) -> str:
        a, b = (operand if isinstance(operand, Scheme) else short(operand) for operand in (self.a, self.b))
        return f"{self.gemm}, {a} x {b} -> {short(self.dtype)}"


class Product(NamedTuple):
    """For each group, with rowwise tokens `a`: `a @ b.T + bias` for rowwise weights `b`, `a @ b` for columnwise ones.

    With columnwise tokens on both sides, `a.T @ b`, stacked along the rows.
    """

    a: Grouped
    b: Grouped
    groups: Groups
    dtype: torch.dtype
    bias: Tensor | None = None  # each expert's in turn, contiguous
    promote: bool = True

    @property
    def shape(self) -> tuple[int, int]:
        a, b, experts = self.a, self.b, self.groups.experts
        if a.columnwise:
            return experts * a.columns, b.columns
        return a.rows, b.columns if b.columnwise else b.rows // experts


def grouped_gemm(product: Product, into: Tensor | None = None, accumulate: bool = False) -> Tensor:
    """Accumulated in FP32 and rounded once. The result overwrites `into`, or is added to it."""
    return _gemm(product, into, accumulate)


def addressable(matrix: Tensor) -> bool:
    pitch = matrix.stride(0) * matrix.itemsize
    return matrix.stride(1) == 1 and pitch > 0 and pitch % 16 == 0 and matrix.data_ptr() % 16 == 0


def problem_of(product: Product, into: Tensor | None, accumulate: bool) -> tuple[Problem, torch.device]:
    a, b, groups, dtype = product[:4]
    aligned = all(x.scheme is not None or addressable(x.data) for x in (a, b))
    aligned = aligned and (product.shape[1] * dtype.itemsize % 16 == 0 if into is None else addressable(into))
    kinds = a.scheme or a.data.dtype, b.scheme or b.data.dtype
    return Problem(_NAMES[a.columnwise, b.columnwise], *kinds, dtype, aligned, groups.rows == 0), a.data.device


def _empty(product: Product, into: Tensor | None, accumulate: bool) -> Tensor:
    return torch.empty(product.shape, dtype=product.dtype, device=product.a.data.device) if into is None else into


def _launching(family: str) -> Callable[[Product, Tensor | None, bool], Tensor]:
    def run(product: Product, into: Tensor | None, accumulate: bool) -> Tensor:
        out = _empty(product, into, accumulate)
        getattr(kernels, family).gemm(*product[:3], out, product.bias, product.promote, accumulate)
        return out

    return run


def _emulation(problem: Problem, hardware: Hardware) -> str | None:
    """Why the operands go to the tensor cores decoded, if they do."""
    if any(scheme.microscaled for scheme in problem.schemes):
        return "does not apply microscales"
    if problem.schemes and not hardware.has_fp8:
        return f"has no FP8 on SM{hardware.capability}"
    return "needs both operands quantized, or neither" if len(problem.schemes) == 1 else None


def gluon_declines(problem: Problem, hardware: Hardware) -> str | None:
    if reason := hardware.without_gluon():
        return reason
    if problem.empty or not problem.aligned:
        return (
            "takes no empty matrix" if problem.empty else "needs contiguous rows that are multiples of 16 bytes apart"
        )
    if not problem.schemes:
        return None if problem.a == problem.b and problem.a in _HALVES else "needs 16-bit operands of one dtype"
    if len(problem.schemes) == 1 or problem.schemes[0].microscaled != problem.schemes[1].microscaled:
        return "needs operands of one width"
    a, b = (form_of(scheme, False).block for scheme in problem.schemes)
    blocked = a == (1, 128) and (b == (128, 128) or (b == (1, 128) and problem.gemm != "fprop"))
    return None if blocked or {a, b} <= {None, TENSOR} else f"has no kernel for {problem.a} x {problem.b}"


def native_and_decoded(name: str, run: Callable[..., Any], declines: Objection, **options: Any) -> list[Backend]:
    def decoded_declines(problem: Problem, hardware: Hardware) -> str | None:
        return declines(problem, hardware) or (None if _emulation(problem, hardware) else "has nothing to decode")

    return [
        Backend(name, run, lambda p, hardware: declines(p, hardware) or _emulation(p, hardware), **options),
        Backend(f"{name}-decoded", run, decoded_declines, emulated=True, **options),
    ]


def _part(x: Grouped, span: list[int]) -> Tensor:
    """One group's rows in FP32. A columnwise copy keeps its padding, which a Hadamard transform fills."""
    _, start, size, first = span
    if x.scheme is None:
        return x.data[start : start + size].float()
    rows = decoded(x, slice(first, first + ceil_div(size, SLAB)))
    return rows if x.columnwise else rows[:size]


def _reference(product: Product, into: Tensor | None, accumulate: bool) -> Tensor:
    a, b, groups, _, bias, _ = product
    total = torch.zeros(product.shape, dtype=torch.float32, device=a.data.device)
    weights = groups if a.columnwise else Groups(None, groups.experts, b.rows)
    with torch._C._DisableAutocast():
        for span, b_span in zip(groups.spans(), weights.spans()):
            (group, start, size, _), x, y = span, _part(a, span), _part(b, b_span)
            if a.columnwise:
                x, start, size = x.T, group * a.columns, a.columns
            y = y if b.columnwise else y.T
            k = min(x.shape[1], y.shape[0])  # whatever lies beyond is padding
            total[start : start + size] = x[:, :k] @ y[:k] + (
                0 if bias is None else bias.view(groups.experts, -1)[group].float()
            )
    if into is None:
        return total.to(product.dtype)
    return into.add_(total) if accumulate else into.copy_(total)


def _sample(kind: Scheme | torch.dtype, groups: Groups, columnwise: bool, noise: Noise) -> Grouped:
    if not isinstance(kind, Scheme):
        return plain(noise(groups.rows, 512, dtype=kind), columnwise)
    scheme = changed(kind, stochastic=False, rule="fp32" if kind.rule == "delayed" else kind.rule)
    rows = Rows(noise(groups.rows, 512, dtype=torch.bfloat16), groups)
    across, down = (None, scheme) if columnwise else (scheme, None)
    copy = cast(rows, Request(across, down), measure(rows, across, down))[columnwise]
    assert isinstance(copy, Grouped)
    return copy


def sample(problem: Problem, noise: Noise) -> Product:
    """A small product of this kind."""
    tokens = groups_of(torch.tensor([150, 0, 44], device=noise(dtype=problem.dtype).device), 200)
    wgrad = problem.gemm == "wgrad"
    a = _sample(problem.a, tokens, wgrad, noise)
    b = _sample(problem.b, tokens if wgrad else Groups(None, 3, 3 * 512), problem.gemm != "fprop", noise)
    return Product(a, b, tokens, problem.dtype)


def _gluon_attempt(problem: Problem, noise: Noise) -> Iterator[tuple[Tensor, Tensor]]:
    for promote in (True, False):
        product = sample(problem, noise)._replace(promote=promote)
        yield _launching("grouped_gemm_hopper")(product, None, False), _reference(product, None, False)


_gluon_trial = trial("grouped GEMM", _gluon_attempt)
_gemm = Op(
    "grouped_gemm",
    problem_of,
    _empty,
    [
        *native_and_decoded("gluon", _launching("grouped_gemm_hopper"), gluon_declines, fails=_gluon_trial),
        *native_and_decoded("triton", _launching("grouped_gemm"), lambda problem, hardware: hardware.without_triton()),
        Backend(
            "torch", _reference, lambda problem, hardware: "takes no quantized operands" * bool(problem.schemes) or None
        ),
        Backend("reference", _reference, emulated=True),
    ],
    mutates=("into",),
)
