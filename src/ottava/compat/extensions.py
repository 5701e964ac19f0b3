"""Transformer Engine's `cpp_extensions`: a GEMM and a norm without autograd, for clients that write their own."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ottava.common.functions import Norm
from ottava.kernels.operands import Product
from ottava.pytorch import DType, QuantizedTensor
from ottava.pytorch.constants import TE_DType
from ottava.pytorch.functional.gemm import gemm
from ottava.pytorch.functional.norm import NormRequest, normalize
from ottava.pytorch.runtime.checks import check_choice, check_eps, check_float, refuse_given

_MISSING = "is not implemented in cpp_extensions; leave it out, or use a layer"


class GemmResult(NamedTuple):
    """All but the first belong to arguments that `general_gemm` refuses."""

    out: Tensor
    bias_grad: None = None
    gelu_input: None = None
    extra_output: None = None


@torch.no_grad()
def general_gemm(
    A: Tensor,
    B: Tensor,
    out_dtype: torch.dtype | None = None,
    *,
    layout: str = "TN",
    out: Tensor | None = None,
    bias: Tensor | None = None,
    grad: bool = False,
    accumulate: bool = False,
    use_split_accumulator: bool = False,
    quantization_params: Any = None,
    gelu: bool | None = False,
    gelu_in: Tensor | None = None,
    ub: Any = None,
    ub_type: Any = None,
    extra_output: Tensor | None = None,
    bulk_overlap: bool = False,
) -> GemmResult:
    """`B @ A.T` for the layout "TN", `B @ A` for "NN" and `B.T @ A` for "NT", plus `bias`.

    It is summed in FP32 and rounded once, to `out_dtype`. `out` is overwritten, or with `accumulate` added to. The
    leading dimensions of an operand count as rows. `use_split_accumulator` is a hint, since it concerns FP8 alone.
    """
    refuse_given(
        _MISSING, quantization_params=quantization_params, gelu=gelu, gelu_in=gelu_in, extra_output=extra_output
    )
    refuse_given(_MISSING, ub=ub, ub_type=ub_type, bulk_overlap=bulk_overlap)
    if grad and bias is not None:
        raise NotImplementedError(
            "grad=True with a bias asks for the bias's gradient; pass bias=None, and sum B's rows"
        )
    left, right = _operands(A, B, layout)
    rows = left.shape[:1] if layout == "NT" else B.shape[:-1]
    shape, dtype = (*rows, len(right)), out_dtype or (A if out is None else out).dtype
    check_float("out_dtype", dtype)
    if bias is not None:
        _check_like("bias", bias, shape[-1:], dtype, A.device)
    if out is not None:
        _check_like("out", out, shape, dtype, A.device)
    elif accumulate:
        raise ValueError("accumulate=True, but out is None; pass the tensor to add to")

    # A GEMM that widens its result takes no bias on the tensor cores. In FP32 it is as good to add that afterwards.
    adds_later = bias is not None and dtype == torch.float32 != left.dtype
    into = None if out is None else out.view(len(left), len(right))
    product = gemm(Product(left, right, dtype, None if adds_later else bias), into, accumulate)
    if bias is not None and adds_later:
        product.add_(bias)
    return GemmResult(product.view(shape) if out is None else out)


def _operands(A: Tensor, B: Tensor, layout: str) -> tuple[Tensor, Tensor]:
    """The matrices whose `left @ right.T` is the product that `layout` names, in cuBLAS's column-major terms."""
    check_choice("layout", layout, ("TN", "NN", "NT"))
    a, b = _matrix("A", A), _matrix("B", B)
    left, right = b.T if layout == "NT" else b, a if layout == "TN" else a.T
    if left.shape[1] != right.shape[1] or A.device != B.device:
        raise ValueError(
            f"{layout=} cannot multiply A, {tuple(A.shape)} on {A.device}, with B, {tuple(B.shape)} on {B.device}; "
            "'TN' is B @ A.T, 'NN' is B @ A and 'NT' is B.T @ A"
        )
    return left, right


@torch.no_grad()
def rmsnorm_fwd(
    input: Tensor,
    weight: Tensor,
    eps: float,
    ln_out: Tensor | None,
    quantizer: Any,
    otype: DType,
    sm_margin: int,
    zero_centered_gamma: bool,
) -> tuple[Tensor, None, Tensor]:
    """The RMSNorm of the last dimension, None for the means, and each row's `1 / rms`. `sm_margin` is a hint."""
    refuse_given(_MISSING, ln_out=ln_out, quantizer=quantizer)
    x, gamma = _matrix("input", input), _matrix("weight", weight)
    if otype != TE_DType[x.dtype]:
        raise NotImplementedError(f"{otype=}, but the input is {x.dtype}; cast the input to the dtype of the result")
    _check_like("weight", weight, x.shape[1:], weight.dtype, x.device)
    norm = Norm(False, check_eps(eps), zero_centered_gamma)
    normalized, out, _ = normalize(x, gamma[0], None, norm, NormRequest(out=True))
    return out.view(input.shape), None, normalized.rstd


def _matrix(name: str, x: Tensor) -> Tensor:
    """`[rows, last dimension]`."""
    if not isinstance(x, Tensor) or isinstance(x, QuantizedTensor):
        raise TypeError(f"{name} is a {type(x).__name__}; pass a tensor that is not quantized, or use a layer")
    check_float(name, x.dtype)
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _check_like(name: str, x: Tensor, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
    if (x.shape, x.dtype, x.device) != (shape, dtype, device) or not x.is_contiguous():
        raise ValueError(
            f"{name} is {x.dtype} {tuple(x.shape)} on {x.device}, with strides {x.stride()}; "
            f"pass a contiguous {dtype} {tuple(shape)} on {device}"
        )
