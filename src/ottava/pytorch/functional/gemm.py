"""`a @ b.T`, where each operand is a tensor or a quantized copy."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ottava import kernels
from ottava.common.dispatch import Backend
from ottava.common.formats import E2M1, E5M2, ROW, TENSOR, Scheme, ceil_div
from ottava.common.hardware import Hardware
from ottava.kernels import cublaslt
from ottava.kernels.device import hardware_of
from ottava.kernels.records import Matrix, Quantized, data_of
from ottava.pytorch.functional import reference
from ottava.pytorch.op import Op, short

_HALVES = (torch.bfloat16, torch.float16)


class _Problem(NamedTuple):
    a: Scheme | torch.dtype
    b: Scheme | torch.dtype
    dtype: torch.dtype
    bias: torch.dtype | None
    accumulate: bool
    swizzled: bool
    empty: bool
    n: int  # output columns: always a feature count
    standard: bool  # everything lies in memory as cuBLASLt wants it
    work: cublaslt.Work

    @property
    def schemes(self) -> list[Scheme]:
        return [operand for operand in (self.a, self.b) if isinstance(operand, Scheme)]

    def __str__(self) -> str:
        a, b = (operand if isinstance(operand, Scheme) else short(operand) for operand in (self.a, self.b))
        extras = " + bias" * (self.bias is not None) + ", accumulated" * self.accumulate
        return f"{a} x {b} -> {self.n} columns of {short(self.dtype)}{extras}"


class _Target(NamedTuple):
    """Where the product goes. The default is a new matrix."""

    matrix: Any = None
    adds: bool = False


_NEW = _Target()


def gemm(
    a: Matrix,
    b: Matrix,
    dtype: torch.dtype,
    bias: Tensor | None = None,
    promote: bool = True,
    into: Tensor | None = None,
    adds: bool = True,
) -> Tensor:
    """`a @ b.T + bias`, accumulated in FP32 and rounded once.

    With `into`, the product is added to that matrix, or with `adds=False` written over it, which must be contiguous.
    """
    return _gemm(a, b, dtype, bias, promote, _NEW if into is None else _Target(into, adds))


def _problem(
    a: Matrix, b: Matrix, dtype: torch.dtype, bias: Tensor | None, promote: bool, into: _Target
) -> tuple[_Problem, torch.device]:
    (m, k), n, device = data_of(a).shape, data_of(b).shape[0], data_of(a).device
    kinds = [x.scheme if isinstance(x, Quantized) else x.dtype for x in (a, b)]
    swizzled = isinstance(a, Quantized) and isinstance(b, Quantized) and a.swizzled and b.swizzled
    bias_dtype = None if bias is None else bias.dtype
    standard = cublaslt.can_read(a) and cublaslt.can_read(b) and (bias is None or bias.shape == (n,))
    standard = standard and all(x is None or cublaslt.can_address(x) for x in (bias, into.matrix))
    work = cublaslt.Work.of(m * n, k, hardware_of(device))
    problem = _Problem(kinds[0], kinds[1], dtype, bias_dtype, into.adds, swizzled, m * n * k == 0, n, standard, work)
    return problem, device


def _empty(a: Matrix, b: Matrix, dtype: torch.dtype, bias: Tensor | None, promote: bool, into: _Target) -> Tensor:
    if into.matrix is not None:
        return into.matrix
    return torch.empty(data_of(a).shape[0], data_of(b).shape[0], dtype=dtype, device=data_of(a).device)


def _torch(a: Tensor, b: Tensor, dtype: torch.dtype, bias: Tensor | None, promote: bool, into: _Target) -> Tensor:
    out = into.matrix
    with torch._C._DisableAutocast():
        if into.adds:
            return out.addmm_(a, b.T) if dtype == a.dtype else torch.addmm(out, a, b.T, out_dtype=dtype, out=out)
        if dtype != a.dtype:
            return torch.mm(a, b.T, out_dtype=dtype, out=out)
        if out is None:
            return F.linear(a, b, bias)
        return torch.mm(a, b.T, out=out) if bias is None else torch.addmm(bias, a, b.T, out=out)


def _torch_declines(problem: _Problem, hardware: Hardware) -> str | None:
    if problem.schemes:
        return "takes no quantized operands"
    if problem.a != problem.b or problem.bias not in (None, problem.a):
        return "needs operands and a bias of one dtype"
    if problem.dtype == problem.a:
        return None
    widens = hardware.kind == "cuda" and problem.dtype == torch.float32 and problem.bias is None and not problem.empty
    return None if widens else f"cannot give {short(problem.dtype)} from these operands here"


def _aligned(x: Tensor) -> Tensor:
    """A parameter in a flat buffer may start anywhere. TMA and cuBLASLt's FP8 kernels fault on that, unchecked."""
    if x.data_ptr() % cublaslt.ALIGNMENT == 0:
        return x
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device).copy_(x)


def _aligned_copy(copy: Quantized) -> Quantized:
    return copy._replace(data=_aligned(copy.data), scale=_aligned(copy.scale))


def _cublaslt(
    a: Quantized, b: Quantized, dtype: torch.dtype, bias: Tensor | None, promote: bool, into: _Target
) -> Tensor:
    if into.adds:  # torch cannot ask for beta = 1, yet a separate addition still beats our own kernel
        return into.matrix.add_(_cublaslt(a, b, torch.float32, bias, promote, _NEW))
    if into.matrix is not None and into.matrix.data_ptr() % cublaslt.ALIGNMENT:
        return into.matrix.copy_(_cublaslt(a, b, dtype, bias, promote, _NEW))
    a, b, bias = _aligned_copy(a), _aligned_copy(b), None if bias is None else _aligned(bias)
    if a.scheme.microscaled:
        return _cublaslt_microscaled(a, b, dtype, bias, into.matrix)
    if a.scheme.block[1] == 128:
        return _cublaslt_blocks(a, b, dtype, bias, into.matrix)
    b_scale = b.scale if b.scheme.block == TENSOR else b.scale.T
    return torch._scaled_mm(a.data, b.data.T, a.scale, b_scale, bias, None, dtype, not promote, out=into.matrix)


def _cublaslt_blocks(a: Quantized, b: Quantized, dtype: torch.dtype, bias: Tensor | None, out: Tensor | None) -> Tensor:
    """It wants rows in fours, as the scales are stored. The extra rows of the product are dropped."""
    rows, blocks, data = a.data.shape[0], a.width // 128, a.data
    if rows % 4:
        data = F.pad(data.view(torch.uint8), (0, 0, 0, -rows % 4)).view(data.dtype)
    a_scale, kinds = a.scale[:, :blocks], F.ScalingType
    if b.scheme.block[0] == 1:
        b_scale, b_kind = b.scale[:, :blocks], kinds.BlockWise1x128
    else:
        b_scale, b_kind = b.scale[: ceil_div(b.data.shape[0], 128)].T, kinds.BlockWise128x128
    args: Any = data, b.data.T, [a_scale], [kinds.BlockWise1x128.value], [], [b_scale], [b_kind.value], [], bias, dtype
    if rows % 4 == 0:
        return torch._scaled_mm_v2(*args, out=out)  # `F.scaled_mm` has no `out`
    product = torch._scaled_mm_v2(*args).resize_(rows, b.data.shape[0])
    return product if out is None else out.copy_(product)


def _cublaslt_microscaled(
    a: Quantized, b: Quantized, dtype: torch.dtype, bias: Tensor | None, out: Tensor | None
) -> Tensor:
    kinds, swizzle = F.ScalingType, [F.SwizzleType.SWIZZLE_32_4_4.value]

    def scales(copy: Quantized) -> tuple[Any, Any, Any]:
        if copy.amax is None:
            return [copy.scale], [kinds.BlockWise1x32.value], swizzle
        return (
            [copy.scale, copy.amax / reference.NVFP4_MAX],
            [kinds.BlockWise1x16.value, kinds.TensorWise.value],
            swizzle,
        )

    return torch._scaled_mm_v2(a.data, b.data.T, *scales(a), *scales(b), bias, dtype, out=out)


def _quantized_declines(problem: _Problem, hardware: Hardware) -> str | None:
    if hardware.kind != "cuda":
        return f"needs an NVIDIA GPU, not {hardware.kind}"
    if len(problem.schemes) < 2:
        return "needs two quantized operands"
    return "takes no empty matrix" if problem.empty else None


def _direct(a: Matrix, b: Matrix, dtype: torch.dtype, bias: Tensor | None, promote: bool, into: _Target) -> Tensor:
    out = _empty(a, b, dtype, bias, promote, into)
    cublaslt.gemm(a, b, out, bias, promote, into.adds)
    return out


def _direct_declines(problem: _Problem, hardware: Hardware) -> str | None:
    reason = _cublaslt_declines(problem, hardware) if problem.schemes else _halves_decline(problem)
    if reason:
        return reason
    if hardware.capability != 90 or hardware.cuda < (12, 9) or not hardware.cublaslt:
        return "needs SM90, and torch's cuBLASLt as a shared library of CUDA 12.9 or newer"
    if any(scheme.block not in cublaslt.SCALINGS for scheme in problem.schemes):
        return "takes one scale for a tensor, or 128-blocks"
    if problem.accumulate and problem.dtype != torch.float32:
        return "would round the product before it adds that to 16 bits"
    also = "those of 128-blocks in fours" if problem.schemes else "no gaps between them"
    return None if problem.standard else f"needs plain tensors, with rows aligned to 16 bytes and {also}"


def _halves_decline(problem: _Problem) -> str | None:
    if problem.dtype not in _HALVES or {problem.a, problem.b, problem.bias or problem.a} != {problem.dtype}:
        return "needs quantized operands, or one 16-bit dtype throughout"
    return "needs a multiple of 8 output columns, and no empty matrix" if problem.n % 8 or problem.empty else None


def _direct_yields(problem: _Problem, hardware: Hardware) -> str | None:
    wins = problem.schemes or problem.work is cublaslt.Work.SHORT_SUMS
    return None if wins else f"beats torch in 16 bits only on many sums of up to {cublaslt.SHORT_SUM} terms"


def _cublaslt_declines(problem: _Problem, hardware: Hardware) -> str | None:
    if reason := _quantized_declines(problem, hardware):
        return reason
    a, b = problem.schemes
    if not hardware.has_fp8:
        return f"has no FP8 on SM{hardware.capability}"
    if problem.accumulate:
        problem = problem._replace(dtype=torch.float32)
    if problem.n % 16:
        return "needs a multiple of 16 output columns"
    if a.element == b.element == E5M2:
        return "refuses two E5M2 operands"
    if problem.bias is not None and (problem.bias != problem.dtype or problem.dtype not in _HALVES):
        return "adds a bias to 16-bit outputs only"
    return _scales_decline(a, b, problem, hardware)


def _scales_decline(a: Scheme, b: Scheme, problem: _Problem, hardware: Hardware) -> str | None:
    if a.microscaled or b.microscaled:
        if not hardware.has_microscaling:
            return f"applies microscales from SM100 on, not on SM{hardware.capability}"
        if a.element == E2M1 and a.rule == "e8m0":
            return "has MXFP4 in some builds of torch only"
        matched = problem.swizzled and a.rule == b.rule and a.element == b.element and problem.dtype == torch.bfloat16
        return None if matched else "needs swizzled microscales of one format, and a bfloat16 output"
    if a.block == b.block == TENSOR:
        return None
    modern_hopper = hardware.capability == 90 and hardware.cuda >= (12, 9)
    if a.block == b.block == ROW:
        supported = modern_hopper or (problem.dtype == torch.bfloat16 and b.element != E5M2)
        return None if supported else "needs a bfloat16 output and an E4M3 right operand with row scales"
    if a.block != (1, 128) or b.block[1] != 128:
        return f"has no kernel for {a} x {b}"
    if E5M2 in (a.element, b.element):
        return "has 128-blocks of E4M3 only, as torch calls it"
    return None if modern_hopper else "has 128-blocks on SM90 with CUDA 12.9 or newer only"


def _scaled(copy: Quantized, data: Tensor) -> Any:
    """`data`, with whatever scales of `copy` it does not yet include."""
    Scaled, Scaling = kernels.gemm.Scaled, kernels.gemm.Scaling
    if copy.amax is not None:
        return Scaled(data, copy.amax, Scaling(TENSOR, 1 / reference.NVFP4_MAX))
    return Scaled(data) if copy.scheme.microscaled else Scaled(data, copy.scale, Scaling(copy.scheme.block))


def _triton(
    a: Quantized, b: Quantized, dtype: torch.dtype, bias: Tensor | None, promote: bool, into: _Target
) -> Tensor:
    out = _empty(a, b, dtype, bias, promote, into)
    kernels.gemm.gemm(_scaled(a, _aligned(a.data)), _scaled(b, _aligned(b.data)), out, bias, promote, into.adds)
    return out


def _triton_declines(problem: _Problem, hardware: Hardware) -> str | None:
    if reason := _quantized_declines(problem, hardware) or hardware.without_triton():
        return reason
    if any(scheme.microscaled for scheme in problem.schemes):
        return "does not apply microscales"
    return None if hardware.has_fp8 else f"has no FP8 on SM{hardware.capability}"


def _decoded(
    a: Quantized, b: Quantized, dtype: torch.dtype, bias: Tensor | None, promote: bool, into: _Target
) -> Tensor:
    """BF16 holds every code, and every code times its microscale, exactly."""
    x, y = (_scaled(copy, kernels.widen.widen(copy)) for copy in (a, b))
    unscaled = x.scale is None and y.scale is None
    if unscaled and (dtype == torch.bfloat16 or (dtype == torch.float32 and bias is None)):
        return _torch(x.data, y.data, dtype, bias, promote, into)
    out = _empty(a, b, dtype, bias, promote, into)
    kernels.gemm.gemm(x, y, out, bias, promote, into.adds)
    return out


def _reference(a: Matrix, b: Matrix, dtype: torch.dtype, bias: Tensor | None, promote: bool, into: _Target) -> Tensor:
    x, y = (reference.dequantize(m) if isinstance(m, Quantized) else m.float() for m in (a, b))
    k = min(x.shape[1], y.shape[1])  # whatever lies beyond is padding
    product = _torch(x[:, :k], y[:, :k], torch.float32, None if bias is None else bias.float(), promote, _NEW)
    if into.matrix is None:
        return product.to(dtype)
    return into.matrix.add_(product) if into.adds else into.matrix.copy_(product)


_gemm = Op(
    "gemm",
    _problem,
    _empty,
    [
        Backend("cublaslt-direct", _direct, _direct_declines, yields=_direct_yields),
        Backend("torch", _torch, _torch_declines),
        Backend("cublaslt", _cublaslt, _cublaslt_declines),
        Backend("triton", _triton, _triton_declines),
        Backend("decoded", _decoded, lambda p, hw: _quantized_declines(p, hw) or hw.without_triton(), emulated=True),
        Backend("upcast", _reference, lambda p, hw: "takes no quantized operands" if p.schemes else None),
        Backend("reference", _reference, emulated=True),
    ],
    mutates=("into",),
)
