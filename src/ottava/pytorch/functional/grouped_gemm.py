"""The backends of a `Product` with groups, and what the dense ones share with them.

A kernel is one launch, whatever the number and the sizes of the groups.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ottava import kernels
from ottava.common.dispatch import Backend, BackendError, Objection, forced_backend
from ottava.common.formats import E5M2, TENSOR, Scheme
from ottava.common.hardware import Hardware
from ottava.kernels.gemm import cublaslt
from ottava.kernels.operands import Gemm, Grouped, Groups, Operand, Product, Quantized, Request, Span, form_of
from ottava.kernels.runtime.device import hardware_of
from ottava.pytorch.functional import reference, slabs
from ottava.pytorch.functional.cast import sample_copy
from ottava.pytorch.runtime import internals, tape
from ottava.pytorch.runtime.op import Op, filling, needs_triton, short
from ottava.pytorch.runtime.trial import Noise, Run, on_trial

HALVES = (torch.bfloat16, torch.float16)
Kind = Scheme | torch.dtype  # of an operand


def kind_of(operand: Operand) -> Kind:
    return operand.scheme if isinstance(operand, Quantized) else operand.dtype


class Problem(NamedTuple):
    """What the choice of a GEMM's backend depends on."""

    a: Kind
    b: Kind
    dtype: torch.dtype
    aligned: bool  # the operands and the result lie in memory as TMA wants them, or without groups as cuBLASLt does
    empty: bool
    gemm: Gemm | None = None  # for the grouped kernels, which take everything below as it comes
    bias: torch.dtype | None = None
    accumulate: bool = False
    swizzled: bool = False
    n: int = 0  # output columns: always a feature count
    work: cublaslt.Work | None = None
    rounds_twice: bool = False
    residual: bool = False
    many_tiles: bool = False  # enough for each processor that the last few, and the host's time, do not matter
    gathered: tuple[bool, bool] = (False, False)  # whether `a` and `b` have picks

    @property
    def schemes(self) -> list[Scheme]:
        return [kind for kind in (self.a, self.b) if isinstance(kind, Scheme)]

    def __str__(self) -> str:
        kinds = [str(kind) if isinstance(kind, Scheme) else short(kind) for kind in (self.a, self.b)]
        operands = " x ".join(["gathered " * gathered + kind for gathered, kind in zip(self.gathered, kinds)])
        if self.gemm is not None:
            return f"{self.gemm}, {operands} -> {short(self.dtype)}"
        extras = " + bias" * (self.bias is not None) + " + residual" * self.residual + ", accumulated" * self.accumulate
        return f"{operands} -> {self.n} columns of {short(self.dtype)}{extras}"


def addressable(matrix: Tensor, transposed: bool = False) -> bool:
    """Whether TMA can read the rows of `matrix`, or of its transpose."""
    pitch, step = reversed(matrix.stride()) if transposed else matrix.stride()
    return step == 1 and pitch > 0 and pitch * matrix.itemsize % 16 == 0 and matrix.data_ptr() % 16 == 0


def problem_of(product: Product, into: Tensor | None, accumulate: bool) -> tuple[Problem, torch.device]:
    a, b, dtype = product.a, product.b, product.dtype
    aligned = all(addressable(x, form.columnwise) for x, form in zip((a, b), product.forms) if isinstance(x, Tensor))
    aligned = aligned and (product.shape[1] * dtype.itemsize % 16 == 0 if into is None else addressable(into))
    empty = product.groups is not None and product.groups.rows == 0
    gathered = product.a_picks is not None, product.b_picks is not None
    return Problem(kind_of(a), kind_of(b), dtype, aligned, empty, product.gemm, gathered=gathered), product.device


def empty_product(product: Product, into: Tensor | None, accumulate: bool) -> Tensor:
    return torch.empty(product.shape, dtype=product.dtype, device=product.device) if into is None else into


def decoded(product: Product) -> Product:
    """`product`, with any microscaled codes widened to BF16, which is how our kernels take them."""

    def widened(x: Operand) -> Operand:
        if not isinstance(x, Quantized) or not x.scheme.microscaled or x.decoded:
            return x
        scale = slabs.second_level(x)
        return Quantized(kernels.quantize.widen.widen(x), scale, None, x.scheme, False, x.groups)

    return product._replace(a=widened(product.a), b=widened(product.b))


def launching(family: str) -> Callable[[Product, Tensor | None, bool], Tensor]:
    """The backend that runs the kernel in this file of `kernels/gemm`."""

    def launch(product: Product, _: Tensor | None, accumulate: bool, out: Tensor) -> None:
        if torch.float32 in (kind_of(product.a), kind_of(product.b)):
            tape.abandon()  # the kernel follows torch's `fp32_precision`, which may change at any time
        getattr(kernels.gemm, family).gemm(decoded(product), out, accumulate)

    return filling(empty_product, launch)


def emulation(problem: Problem, hardware: Hardware) -> str | None:
    """Why the operands go to the tensor cores decoded, if they do."""
    if any(scheme.microscaled for scheme in problem.schemes):
        return "does not apply microscales"
    if problem.schemes and not hardware.has_fp8:
        return f"has no FP8 on SM{hardware.capability}"
    return "needs both operands quantized, or neither" if len(problem.schemes) == 1 else None


def gluon_declines(problem: Problem, hardware: Hardware) -> str | None:
    if reason := hardware.without_gluon():
        return reason
    if problem.empty:
        return "takes no empty matrix"
    if not problem.aligned:
        return "needs contiguous rows that are multiples of 16 bytes apart"
    if all(problem.gathered):
        return "gathers only one operand"
    if not problem.schemes:
        return None if problem.a == problem.b and problem.a in HALVES else "needs 16-bit operands of one dtype"
    if len(problem.schemes) == 1 or problem.schemes[0].microscaled != problem.schemes[1].microscaled:
        return "needs operands of one width"
    a, b = (form_of(scheme, False).block for scheme in problem.schemes)
    blocked = a == (1, 128) and (b == (128, 128) or (b == (1, 128) and problem.gemm != "fprop"))
    return None if blocked or {a, b} <= {None, TENSOR} else f"has no kernel for {problem.a} x {problem.b}"


def takes_codes(hardware: Hardware) -> bool:
    """Whether the grouped GEMM wants microscaled copies as codes with swizzled scales, and not decoded."""
    return hardware.has_scaled_dot or "scaled" in (forced_backend("grouped_gemm"), forced_backend("grouped_epilogue"))


def check_codes(product: Product) -> None:
    if any(isinstance(x, Quantized) and x.decoded for x in (product.a, product.b)):
        raise BackendError("grouped_gemm: scaled takes codes, but these copies are decoded; force it in forward too")


def _scaled(product: Product, into: Tensor | None, accumulate: bool) -> Tensor:
    check_codes(product)
    kernels.gemm.scaled.gemm(product, out := empty_product(product, into, accumulate), accumulate)
    return out


def _scaled_declines(problem: Problem, hardware: Hardware) -> str | None:
    if reason := hardware.without_triton():
        return reason
    if hardware.capability < 90:
        return f"needs SM90 or newer, not SM{hardware.capability}"
    if len(problem.schemes) < 2:
        return "needs two quantized operands"
    if problem.empty and problem.gemm is None:
        return "takes no empty matrix"
    if not all(scheme.microscaled or (scheme.rule, scheme.block[1]) == ("pow2", 128) for scheme in problem.schemes):
        return "takes microscales, or 128-blocks whose scales are powers of two"
    a, b = problem.schemes
    if (a.element.bits, a.rule == "e4m3") != (b.element.bits, b.rule == "e4m3"):
        return f"has no kernel for {a} x {b}"
    if a.rule == "e4m3" and not hardware.has_scaled_dot and hardware.triton < (3, 9):
        return f"needs Triton 3.9 for NVFP4 on SM{hardware.capability}"
    return None


def _scaled_yields(problem: Problem, hardware: Hardware) -> str | None:
    return None if hardware.has_scaled_dot else f"would decode its tiles on SM{hardware.capability}"


SCALED = Backend("scaled", _scaled, _scaled_declines, yields=_scaled_yields)  # serves the dense GEMM too


def native_and_decoded(name: str, run: Callable[..., Any], declines: Objection, **options: Objection) -> list[Backend]:
    """One kernel as two backends, so that a report says when it emulates."""

    def decoded_declines(problem: Problem, hardware: Hardware) -> str | None:
        return declines(problem, hardware) or (None if emulation(problem, hardware) else "has nothing to decode")

    return [
        Backend(name, run, lambda p, hardware: declines(p, hardware) or emulation(p, hardware), False, **options),
        Backend(f"{name}-decoded", run, decoded_declines, True, **options),
    ]


def _part(x: Operand, picks: Tensor | None, columnwise: bool, span: Span) -> Tensor:
    """One group of `x` in FP32, with the contraction last. It keeps any padding, which a Hadamard transform fills."""
    if isinstance(x, Tensor):
        tokens = span.rows if picks is None else picks[span.rows]
        return (x[:, tokens] if columnwise else x[tokens]).float()
    rows = slabs.values(x, columnwise, span.slabs)
    return rows.T if columnwise else rows[: span.size]


def in_fp32(product: Product, into: Tensor | None, accumulate: bool) -> Tensor:
    """The reference of every GEMM, with or without groups."""
    with internals.without_autocast():
        total = _dense_total(product) if product.groups is None else _grouped_total(product, product.groups)
    if into is None:
        return total.to(product.dtype)
    return into.add_(total) if accumulate else into.copy_(total)


def _dense_total(product: Product) -> Tensor:
    x, y = (reference.dequantize(m) if isinstance(m, Quantized) else m.float() for m in (product.a, product.b))
    return _linear(x, y, None if product.bias is None else product.bias.float())


def _grouped_total(product: Product, groups: Groups) -> Tensor:
    (a_form, b_form), wgrad = product.forms, product.gemm == "wgrad"
    total = torch.zeros(product.shape, dtype=torch.float32, device=product.device)
    for span, b_span in zip(groups.spans(), (groups if wgrad else product.weight_groups).spans()):
        x = _part(product.a, product.a_picks, a_form.columnwise, span)
        y = _part(product.b, product.b_picks, b_form.columnwise, b_span)
        target = total[span.group * len(x) :][: len(x)] if wgrad else total[span.rows]
        target += _linear(x, y, None)
        if product.bias is not None:
            target += product.bias.view(groups.experts, -1)[span.group]
    return total


def _linear(x: Tensor, y: Tensor, bias: Tensor | None) -> Tensor:
    k = min(x.shape[1], y.shape[1])  # whatever lies beyond is padding
    return torch.nn.functional.linear(x[:, :k], y[:, :k], bias)


def _sample_operand(kind: Kind, groups: Groups, columnwise: bool, noise: Noise) -> Operand:
    if not isinstance(kind, Scheme):
        x = noise(groups.rows, 512, dtype=kind)
        return x.T if columnwise else x
    x = uneven(groups.rows, 512, noise)
    codes = takes_codes(hardware_of(x.device))
    across, down = (None, kind) if columnwise else (kind, None)
    request = Request(across, down, swizzled=codes, decoded=not codes)
    return sample_copy(Grouped(x, groups), request, noise)


def uneven(rows: int, columns: int, noise: Noise) -> Tensor:
    """A BF16 matrix whose blocks differ in size both ways, so that a scale in the wrong place shows."""
    down, across = (
        noise(size // 16 + 1, dtype=torch.float32).sigmoid().repeat_interleave(16) for size in (rows, columns)
    )
    return (noise(rows, columns, dtype=torch.float32) * down[:rows, None] * across[:columns]).bfloat16()


def sample(problem: Problem, noise: Noise) -> Product:
    """A small product of the kind that `problem` describes."""
    tokens = slabs.sample_groups(noise(dtype=problem.dtype).device)
    assert problem.gemm is not None
    wgrad = problem.gemm == "wgrad"
    a = _sample_operand(problem.a, tokens, wgrad, noise)
    b = _sample_operand(problem.b, tokens if wgrad else Groups(None, 3, 3 * 512), problem.gemm != "fprop", noise)
    a_picks, b_picks = (
        noise(tokens.rows, dtype=torch.float32).argsort().int() if g else None for g in problem.gathered
    )
    return Product(a, b, problem.dtype, groups=tokens, gemm=problem.gemm, a_picks=a_picks, b_picks=b_picks)


def spread_of_nan(run: Run, product: Product) -> Iterator[tuple[Tensor, Tensor]]:
    """For a trial, where a NaN among the E5M2 codes of `product.a` ends up. Loss scaling relies on it."""
    if isinstance(product.a, Quantized) and product.a.scheme.element == E5M2:
        product.a.data.view(torch.uint8).view(-1)[4:6] = 0xFF  # NaN as codes, and as BF16 if they are decoded
        yield run(product, None, False).isnan(), in_fp32(product, None, False).isnan()


def _attempt(run: Run, problem: Problem, noise: Noise) -> Iterator[tuple[Tensor, Tensor]]:
    product = sample(problem, noise)
    want = in_fp32(product, None, False)
    for promote in (True, False):
        yield run(product._replace(promote=promote), None, False), want
    yield from spread_of_nan(run, product)


def takes_no_codes(problem: Problem, hardware: Hardware) -> str | None:
    return "takes no quantized operands" if problem.schemes else None


op = Op(
    "grouped_gemm",
    problem_of,
    empty_product,
    [
        *on_trial(
            "grouped GEMM",
            _attempt,
            *native_and_decoded("gluon", launching("hopper_gemm"), gluon_declines),
            SCALED,
            *native_and_decoded("triton", launching("grouped"), needs_triton),
        ),
        Backend("torch", in_fp32, takes_no_codes),
        Backend("reference", in_fp32, emulated=True),
    ],
    mutates=("into",),
)
