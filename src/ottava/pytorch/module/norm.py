"""`LayerNorm` and `RMSNorm`."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from ottava.common.functions import Norm
from ottava.pytorch.functional.norm import NormRequest, norm_grads, normalize
from ottava.pytorch.linear import dtensor
from ottava.pytorch.module.parameters import Initialized, placement
from ottava.pytorch.module.settings import Configured, retag
from ottava.pytorch.runtime import internals, tree
from ottava.pytorch.runtime.checks import Device, check_eps, check_sizes, compute_dtype, either
from ottava.pytorch.tensor.quantized import dequantized


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gamma: Tensor, beta: Tensor | None, norm: Norm, addend: Tensor | None) -> Tensor:
        matrix = internals.arrived(x).reshape(math.prod(x.shape[: -gamma.ndim]), gamma.numel())
        flat_gamma, flat_beta = (p if p is None else p.contiguous().view(-1) for p in (gamma, beta))
        request = NormRequest(out=True, addend=None if addend is None else addend.reshape(matrix.shape))
        normalized, out, _ = normalize(matrix, flat_gamma, flat_beta, norm, request)
        tree.save(ctx, normalized)
        ctx.shape = gamma.shape
        return internals.reshaped(out, x.shape)

    @staticmethod
    @internals.materializing
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        normalized = tree.load(ctx)
        dx, dgamma, dbeta = norm_grads(normalized, dequantized(grad).reshape(normalized.x.shape), None)
        dgamma, dbeta = dgamma.view(ctx.shape), None if dbeta is None else dbeta.view(ctx.shape)
        return dx.view(grad.shape), dgamma, dbeta, None, grad if ctx.needs_input_grad[4] else None


@torch.compiler.allow_in_graph
def apply_norm(x: Tensor, gamma: Tensor, beta: Tensor | None, norm: Norm, addend: Tensor | None = None) -> Tensor:
    """`x`, normalized over the dimensions of `gamma`, plus any `addend` of its shape and dtype.

    The result has that dtype too, whatever that of the parameters.
    """
    return _Normalize.apply(x, gamma, beta, norm, addend)


class _Norm(Configured, Initialized):
    _built_from = ("normalized_shape", "zero_centered_gamma", "sequence_parallel")
    centered: bool
    weight: Tensor

    def __init__(
        self,
        normalized_shape: int | Sequence[int] | None = None,
        eps: float = 1e-5,
        sequence_parallel: bool | None = None,
        params_dtype: torch.dtype | None = None,
        zero_centered_gamma: bool = False,
        hidden_size: int | None = None,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
        sm_margin: int = 0,
    ) -> None:
        super().__init__()
        shape = either("normalized_shape", normalized_shape, "hidden_size", hidden_size)
        self.normalized_shape = tuple(shape) if isinstance(shape, Sequence) and shape else (shape,)
        for size in self.normalized_shape:
            check_sizes(normalized_shape=size)
        self.eps, self.zero_centered_gamma = check_eps(eps), zero_centered_gamma
        self.sequence_parallel = sequence_parallel
        place = placement(device, either("dtype", dtype, "params_dtype", params_dtype))
        beta = "bias" if self.centered else None
        self._add_norm("weight", beta, self.normalized_shape, place, zero_centered_gamma, bool(sequence_parallel))

    def _rebuild(self, name: str) -> None:
        if name == "sequence_parallel":
            retag(self, name, bool(self.sequence_parallel))
        else:
            super()._rebuild(name)

    def forward(self, inp: Tensor) -> Tensor:
        gamma, beta = self.weight, getattr(self, "bias") if self.centered else None  # noqa: B009
        if isinstance(inp, DTensor) or isinstance(gamma, DTensor):
            return dtensor.run_norm(inp, gamma, beta, self._run)
        return self._run(inp, gamma, beta)

    def _run(self, inp: Tensor, gamma: Tensor, beta: Tensor | None) -> Tensor:
        dtype = compute_dtype(inp, gamma.shape, (gamma, beta))
        norm = Norm(self.centered, self.eps, self.zero_centered_gamma)
        return apply_norm(dequantized(inp).to(dtype), gamma, beta, norm)

    def extra_repr(self) -> str:
        return f"{self.normalized_shape}, eps={self.eps}, zero_centered_gamma={self.zero_centered_gamma}"


class LayerNorm(_Norm):
    """`(x - mean) / sqrt(variance + eps) * weight + bias` over the last dimensions, computed in FP32."""

    centered = True


class RMSNorm(_Norm):
    """`x / sqrt(mean(x^2) + eps) * weight` over the last dimensions, computed in FP32."""

    centered = False
