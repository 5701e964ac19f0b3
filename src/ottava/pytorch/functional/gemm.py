"""The GEMM, with or without groups, and the backends of the dense one."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ottava import kernels
from ottava.common.dispatch import Backend
from ottava.common.formats import E2M1, E5M2, ROW, TENSOR, Scheme, ceil_div
from ottava.common.hardware import Hardware
from ottava.kernels.gemm import cublaslt
from ottava.kernels.operands import Operand, Product, Quantized, Request, data_of
from ottava.kernels.runtime.device import hardware_of
from ottava.pytorch.functional import grouped_gemm
from ottava.pytorch.functional.cast import sample_copy
from ottava.pytorch.functional.grouped_gemm import (
    HALVES,
    Kind,
    Problem,
    empty_product,
    emulation,
    in_fp32,
    kind_of,
    launching,
    takes_no_codes,
)
from ottava.pytorch.runtime import internals
from ottava.pytorch.runtime.op import Op, short
from ottava.pytorch.runtime.trial import Noise, Run, on_trial


def gemm(product: Product, into: Tensor | None = None, accumulate: bool = False) -> Tensor:
    """The matrix of `product.shape`. It is written over `into`, which must be contiguous, or added to it.

    A product with a residual takes no `into`.
    """
    return (_dense if product.groups is None else grouped_gemm.op)(product, into, accumulate)


def _problem(product: Product, into: Tensor | None, accumulate: bool) -> tuple[Problem, torch.device]:
    a, b, bias, device = product.a, product.b, product.bias, product.device
    (m, k), n = data_of(a).shape, data_of(b).shape[0]
    standard = cublaslt.can_read(a) and cublaslt.can_read(b) and (bias is None or bias.shape == (n,))
    if product.residual is not None and product.residual.shape != (m, n):
        raise ValueError(f"a branch gives {n} features, but its input has {product.residual.shape[1]}; make them equal")
    return Problem(
        kind_of(a),
        kind_of(b),
        product.dtype,
        aligned=standard and all(x is None or cublaslt.can_address(x) for x in (bias, into)),
        empty=m * n * k == 0,
        bias=None if bias is None else bias.dtype,
        accumulate=accumulate,
        swizzled=isinstance(a, Quantized) and isinstance(b, Quantized) and a.swizzled and b.swizzled,
        n=n,
        work=cublaslt.Work.of(m * n, k, hardware_of(device)),
        rounds_twice=product.rounds_twice,
        many_tiles=m * n >= 7 * 128 * 256 * hardware_of(device).processors,
        residual=product.residual is not None,
    ), device


def _copies(product: Product) -> tuple[Quantized, Quantized]:
    """The operands, for a backend that has declined any but quantized ones."""
    assert isinstance(product.a, Quantized) and isinstance(product.b, Quantized)
    return product.a, product.b


def _torch(product: Product, out: Tensor | None, accumulate: bool) -> Tensor:
    a, b, dtype, bias = data_of(product.a), data_of(product.b), product.dtype, product.bias
    with internals.without_autocast():
        if out is not None and accumulate:
            out = out if bias is None else out.add_(bias)
            return out.addmm_(a, b.T) if dtype == a.dtype else torch.addmm(out, a, b.T, out_dtype=dtype, out=out)
        if dtype != a.dtype:
            return torch.mm(a, b.T, out_dtype=dtype, out=out)
        if out is None:
            return F.linear(a, b, bias)
        return torch.mm(a, b.T, out=out) if bias is None else torch.addmm(bias, a, b.T, out=out)


def _torch_declines(problem: Problem, hardware: Hardware) -> str | None:
    if reason := takes_no_codes(problem, hardware):
        return reason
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


def _cublaslt(product: Product, into: Tensor | None, accumulate: bool) -> Tensor:
    if into is not None and accumulate:  # torch cannot ask for beta = 1, yet a separate addition beats our own kernel
        addend = product if product.rounds_twice else product._replace(dtype=torch.float32)
        return into.add_(_cublaslt(addend, None, False))
    if into is not None and into.data_ptr() % cublaslt.ALIGNMENT:
        return into.copy_(_cublaslt(product, None, False))
    (a, b), dtype = map(_aligned_copy, _copies(product)), product.dtype
    bias = None if product.bias is None else _aligned(product.bias)
    if a.scheme.microscaled:
        return _cublaslt_microscaled(a, b, dtype, bias, into)
    if a.scheme.block[1] == 128:
        return _cublaslt_blocks(a, b, dtype, bias, into)
    b_scale = b.scale if b.scheme.block == TENSOR else b.scale.T
    return internals.scaled_mm(a.data, b.data.T, a.scale, b_scale, bias, None, dtype, not product.promote, out=into)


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
        return internals.scaled_mm_v2(*args, out=out)
    product = internals.scaled_mm_v2(*args).resize_(rows, b.data.shape[0])
    return product if out is None else out.copy_(product)


def _cublaslt_microscaled(
    a: Quantized, b: Quantized, dtype: torch.dtype, bias: Tensor | None, out: Tensor | None
) -> Tensor:
    kinds, swizzled, plain = F.ScalingType, F.SwizzleType.SWIZZLE_32_4_4.value, F.SwizzleType.NO_SWIZZLE.value

    def scales(copy: Quantized) -> tuple[Any, Any, Any]:
        """Three lists, with an entry for each level of scales: its tensor, its block and its order in memory."""
        if copy.amax is None:
            return [copy.scale], [kinds.BlockWise1x32.value], [swizzled]
        return (
            [copy.scale, copy.amax / copy.scheme.two_level_max],
            [kinds.BlockWise1x16.value, kinds.TensorWise.value],
            [swizzled, plain],
        )

    return internals.scaled_mm_v2(a.data, b.data.T, *scales(a), *scales(b), bias, dtype, out=out)


def _quantized_declines(problem: Problem, hardware: Hardware) -> str | None:
    if hardware.kind != "cuda":
        return f"needs an NVIDIA GPU, not {hardware.kind}"
    if len(problem.schemes) < 2:
        return "needs two quantized operands"
    return "takes no empty matrix" if problem.empty else None


def _gluon_declines(problem: Problem, hardware: Hardware) -> str | None:
    if reason := _triton_declines(problem, hardware) or grouped_gemm.gluon_declines(problem, hardware):
        return reason
    if problem.residual:
        return "adds no residual"
    return (
        "needs rows of the result that are multiples of 16 bytes" if problem.n * problem.dtype.itemsize % 16 else None
    )


def _gluon_yields(problem: Problem, hardware: Hardware) -> str | None:
    wins = problem.many_tiles and problem.schemes[1].block == (128, 128) and not problem.accumulate
    return None if wins else "beats cuBLASLt only on large products with a weight in 128x128 blocks"


def _direct(product: Product, into: Tensor | None, accumulate: bool) -> Tensor:
    out = empty_product(product, into, accumulate)
    residual = None if product.residual is None else _aligned(product.residual.contiguous())
    cublaslt.gemm(product.a, product.b, out, product.bias, product.promote, out if accumulate else residual)
    return out


def _direct_declines(problem: Problem, hardware: Hardware) -> str | None:
    reason = _cublaslt_declines(problem, hardware) if problem.schemes else _halves_decline(problem)
    if reason:
        return reason
    if hardware.capability != 90 or hardware.cuda < (12, 9) or not hardware.cublaslt:
        return "needs SM90, and torch's cuBLASLt as a shared library of CUDA 12.9 or newer"
    if any(scheme.block not in cublaslt.SCALINGS for scheme in problem.schemes):
        return "takes one scale for a tensor, or 128-blocks"
    if problem.accumulate and problem.dtype != torch.float32 and not problem.rounds_twice:
        return "would round the product before it adds that to 16 bits"
    also = "those of 128-blocks in fours" if problem.schemes else "no gaps between them"
    return None if problem.aligned else f"needs plain tensors, with rows aligned to 16 bytes and {also}"


def _halves_decline(problem: Problem) -> str | None:
    if problem.dtype not in HALVES or {problem.a, problem.b, problem.bias or problem.a} != {problem.dtype}:
        return "needs quantized operands, or one 16-bit dtype throughout"
    return "needs a multiple of 8 output columns, and no empty matrix" if problem.n % 8 or problem.empty else None


def _direct_yields(problem: Problem, hardware: Hardware) -> str | None:
    wins = problem.schemes or problem.residual or problem.work is cublaslt.Work.SHORT_SUMS
    return None if wins else f"beats torch in 16 bits only on many sums of up to {cublaslt.SHORT_SUM} terms"


def _cublaslt_declines(problem: Problem, hardware: Hardware) -> str | None:
    if reason := _quantized_declines(problem, hardware):
        return reason
    a, b = problem.schemes
    if not hardware.has_fp8:
        return f"has no FP8 on SM{hardware.capability}"
    if problem.accumulate and not problem.rounds_twice:
        problem = problem._replace(dtype=torch.float32)
    if problem.n % 16:
        return "needs a multiple of 16 output columns"
    if a.element == b.element == E5M2:
        return "refuses two E5M2 operands"
    if problem.bias is not None and (problem.bias != problem.dtype or problem.dtype not in HALVES):
        return "adds a bias to 16-bit outputs only"
    return _scales_decline(a, b, problem, hardware)


def _scales_decline(a: Scheme, b: Scheme, problem: Problem, hardware: Hardware) -> str | None:
    if a.microscaled or b.microscaled:
        if not hardware.has_microscaling:
            return f"applies microscales from SM100 on, not on SM{hardware.capability}"
        if a.element == E2M1 and a.rule == "e8m0":
            return "has MXFP4 in some builds of torch only"
        if a.row_scaled or b.row_scaled:
            return "takes one amax for each NVFP4 operand, not one for each row"
        matched = problem.swizzled and a.rule == b.rule and a.element == b.element
        return None if matched else "needs swizzled microscales of one format"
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
    Scaled, Scaling = kernels.gemm.portable.Scaled, kernels.gemm.portable.Scaling
    if copy.amax is not None:
        return Scaled(
            data, copy.amax, Scaling(ROW if copy.scheme.row_scaled else TENSOR, 1 / copy.scheme.two_level_max)
        )
    return Scaled(data) if copy.scheme.microscaled else Scaled(data, copy.scale, Scaling(copy.scheme.block))


def _portable(x: Any, y: Any, product: Product, into: Tensor | None, accumulate: bool) -> Tensor:
    """`product` in our Triton kernel, with the `_scaled` operands `x` and `y`."""
    out = empty_product(product, into, accumulate)
    kernels.gemm.portable.gemm(x, y, out, product.bias, product.promote, accumulate)
    return out


def _triton(product: Product, into: Tensor | None, accumulate: bool) -> Tensor:
    x, y = (_scaled(copy, _aligned(copy.data)) for copy in _copies(product))
    return _portable(x, y, product, into, accumulate)


def _decoded_declines(problem: Problem, hardware: Hardware) -> str | None:
    return _quantized_declines(problem, hardware) or hardware.without_triton()


def _decoded(product: Product, into: Tensor | None, accumulate: bool) -> Tensor:
    """BF16 holds every code, and every code times its microscale, exactly."""
    (x, y), dtype = (_scaled(copy, kernels.quantize.widen.widen(copy)) for copy in _copies(product)), product.dtype
    unscaled = x.scale is None and y.scale is None
    if unscaled and (dtype == torch.bfloat16 or (dtype == torch.float32 and product.bias is None)):
        return _torch(product._replace(a=x.data, b=y.data), into, accumulate)
    return _portable(x, y, product, into, accumulate)


def _triton_declines(problem: Problem, hardware: Hardware) -> str | None:
    return _decoded_declines(problem, hardware) or emulation(problem, hardware)


def _attempt(run: Run, problem: Problem, noise: Noise) -> Iterator[tuple[Tensor, Tensor]]:
    """A product of several tiles, which ends inside a tile in every dimension."""

    def operand(kind: Kind, rows: int) -> Operand:
        assert isinstance(kind, Scheme)
        return sample_copy(grouped_gemm.uneven(rows, 416, noise), Request(kind, swizzled=problem.swizzled), noise)

    m, n = 200, 272 + problem.n % 16
    bias = None if problem.bias is None else noise(n, dtype=problem.bias)
    a, b = operand(problem.a, m), operand(problem.b, n)
    product = Product(a, b, problem.dtype, bias, rounds_twice=problem.rounds_twice)
    start = noise(m, n, dtype=problem.dtype)
    got, want = (each(product, start.clone(), problem.accumulate) for each in (run, in_fp32))
    yield got, want
    yield from grouped_gemm.spread_of_nan(run, product)


def _then_residual(*backends: Backend) -> list[Backend]:
    """`backends`, which know no residual, each followed by a kernel that adds it."""

    def adding(run: Run, product: Product, into: Tensor | None, accumulate: bool) -> Tensor:
        out = run(product, into, accumulate)
        return out if product.residual is None else out.add_(product.residual)

    return [backend._replace(run=partial(adding, backend.run)) for backend in backends]


_dense = Op(
    "gemm",
    _problem,
    empty_product,
    [
        *on_trial("GEMM", _attempt, Backend("gluon", launching("hopper_gemm"), _gluon_declines, yields=_gluon_yields)),
        Backend("cublaslt-direct", _direct, _direct_declines, yields=_direct_yields),
        *_then_residual(
            Backend("torch", _torch, _torch_declines),
            *on_trial("GEMM", _attempt, Backend("cublaslt", _cublaslt, _cublaslt_declines), triton=False),
            *on_trial(
                "GEMM",
                _attempt,
                grouped_gemm.SCALED,
                Backend("triton", _triton, _triton_declines),
                Backend("decoded", _decoded, _decoded_declines, emulated=True),
            ),
            Backend("upcast", in_fp32, takes_no_codes),
            Backend("reference", in_fp32, emulated=True),
        ),
    ],
    mutates=("into",),
)
