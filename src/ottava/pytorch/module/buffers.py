"""Grouped linears that write into the caller's buffers, whose rows past the last group keep their contents."""

import functools
from typing import Any

import torch
from torch import Tensor

from ottava.pytorch.linear import calls
from ottava.pytorch.linear.calls import Layer, Sizes
from ottava.pytorch.linear.chain import Chain, Inputs
from ottava.pytorch.runtime import internals
from ottava.pytorch.tensor.quantized import StraightThrough, as_matrix


def check(name: str, buffer: Tensor, x: Tensor, columns: int, dtype: torch.dtype) -> None:
    """Raise unless `buffer` is a matrix with a row for each of `x`."""
    if not isinstance(buffer, Tensor):
        raise TypeError(f"{name} is a {type(buffer).__name__}; pass a tensor")
    needed = (x.numel() // x.shape[-1], columns), dtype, x.device
    if (found := (tuple(buffer.shape), buffer.dtype, buffer.device)) != needed or buffer.requires_grad:
        raise ValueError(f"{name} is {found}; pass a buffer that is {needed} and needs no gradient")


def run(layers: tuple[Layer, ...], chain: Chain, inputs: Inputs, is_first_microbatch: bool | None, sizes: Sizes) -> Any:
    """`calls.run`, for grouped linears. The output aliases any `out`, and the input's gradient any `dgrad_out`."""
    buffered = inputs.out is not None or inputs.dgrad_out is not None
    return (_run_buffered if buffered else calls.run)(layers, chain, inputs, is_first_microbatch, sizes)


@torch.compiler.disable(reason="a compiled graph cannot write to the caller's buffers")
def _run_buffered(
    layers: tuple[Layer, ...], chain: Chain, inputs: Inputs, is_first_microbatch: bool | None, sizes: Sizes
) -> Any:
    """A grouped GEMM zeroes the tail. So it writes into the buffers itself only if sizes on the host show that there is
    none. Otherwise the groups' rows are copied there, with no wait for the device.
    """
    x, experts = inputs.x, layers[0].state.experts
    assert experts is not None
    rows, on_device = x.numel() // x.shape[-1], calls.device_sizes(sizes, experts, x)
    inputs = inputs._replace(sizes=on_device)
    lends_grad = inputs.dgrad_out is not None and x.requires_grad and torch.is_grad_enabled()
    if lends_grad:
        x = _LentGrad.apply(x)
    if (not isinstance(sizes, Tensor) or sizes.is_cpu) and sum(sizes) == rows:
        return calls.run(layers, chain, inputs._replace(x=x), is_first_microbatch)
    grouped = torch.arange(rows, device=x.device)[:, None] < on_device.sum()
    if inputs.dgrad_out is not None and lends_grad:
        x = x.to(inputs.dgrad_out.dtype)
        x.register_hook(functools.partial(_copied_into, inputs.dgrad_out, grouped))
    y = calls.run(layers, chain, inputs._replace(x=x, out=None, dgrad_out=None), is_first_microbatch)
    return y if inputs.out is None else StraightThrough.apply(y, functools.partial(_copied_into, inputs.out, grouped))


class _LentGrad(torch.autograd.Function):
    """The identity. No `.grad` may adopt its gradient, which lies in a buffer that the next backward overwrites."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        base = internals.viewed_tensor(x)
        ctx.views_leaf = base is not None and base.is_leaf and base.requires_grad
        return x.view(x.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        ctx.held = grad  # autograd copies a gradient that something else holds, but adopts a new view of one
        return grad.clone() if ctx.views_leaf else grad


def _copied_into(buffer: Tensor, grouped: Tensor, result: Tensor) -> Tensor:
    """`buffer` in the shape of `result`, having taken those of its rows for which `grouped`, `[rows, 1]`, is set."""
    torch.where(grouped, as_matrix(result), buffer, out=buffer)
    return internals.unflatten_rows(buffer.detach(), result.shape)
