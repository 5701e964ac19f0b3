"""Autograd for experts. A grouped linear, or two around an activation, is one node."""

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ottava.common.plan import LinearPlan
from ottava.pytorch import block, internals, tree
from ottava.pytorch.block import Call
from ottava.pytorch.functional.grouped_linear import side_by_side
from ottava.pytorch.functional.rows import all_ordinary
from ottava.pytorch.moe import passes
from ottava.pytorch.moe.passes import Chain, Job, Linear
from ottava.pytorch.tape import Taped
from ottava.pytorch.tensor.quantized import QuantizedTensor, dequantized


class Bank(NamedTuple):
    """The parameters of one grouped linear: a tensor for each expert, or one for all."""

    weights: tuple[Tensor, ...]
    biases: tuple[Tensor, ...]


class Inputs(NamedTuple):
    x: Tensor
    sizes: Tensor
    probs: Tensor | None  # a factor for each row of the activation
    linears: tuple[Bank, ...]


def run(call: Call, inputs: Inputs) -> Tensor:
    parameters = [part for bank in inputs.linears for parts in bank for part in parts]
    return _Experts.apply(call, inputs, torch.is_grad_enabled(), inputs.x, inputs.probs, *parameters)


def needs_python(chain: Chain, x: Tensor) -> bool:
    return chain.out is not None or chain.dgrad_out is not None or isinstance(x, QuantizedTensor)


@torch.compiler.allow_in_graph
def run_compiled(chain: Chain, plans: tuple[LinearPlan, ...], inputs: Inputs, states: tuple[Any, ...]) -> Tensor:
    return block.on_snapshots(states, lambda views: run(Call(chain, plans, views), inputs))


_taped_forward = Taped(passes.forward)


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, inputs: Inputs, recording: bool, *_: Tensor | None) -> Tensor:
        x, sizes, probs, banks = inputs
        linears, tensors, views = [], [], []
        for plan, bank in zip(call.plans, banks):
            joined, weight = [_joined(parts) for parts in bank], bank.weights[0]
            trains = (recording and any(part.requires_grad for part in parts) for parts in bank)
            linears.append(Linear(plan, tuple(map(len, joined)), tuple(weight.shape), weight.dtype, *trains))
            tensors += [*joined[0], *joined[1]]
            views.append((joined[0][0], bank.weights))
        wants_x, wants_probs = ctx.needs_input_grad[3:5] if recording else (False, False)
        precision = torch.backends.cuda.matmul.fp32_precision
        job = Job(call.chain, tuple(linears), call.hooks, wants_x, wants_probs, precision)
        forward: Any = _taped_forward if job.tapeable else passes.forward
        y, saved, ctx.backward_pass = forward(job, x, sizes, probs, *block.forward_scales(call.delayed), *tensors)
        ctx.delayed, ctx.parts = call.delayed, [(len(p), p and p[0].shape) for bank in banks for p in bank]
        ctx.count = len(saved)
        ctx.save_for_backward(*saved, *_behind(saved, views))
        return y

    @staticmethod
    @internals.materializing
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved = tree.saved_tensors(ctx)[: ctx.count]

        def gradients(scales: Any) -> list[Tensor | None]:
            dx, dprobs, *wholes = ctx.backward_pass(None, grad, *scales, *saved)
            return [dx, dprobs, *itertools.chain(*(_split(whole, *parts) for whole, parts in zip(wholes, ctx.parts)))]

        return None, None, None, *block.with_backward_scales(ctx.delayed, grad, ctx.needs_input_grad[3:], gradients)


def _joined(parts: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Quantized weights are decoded here, inside the node, so that their gradients go to the parameters themselves."""
    if not all_ordinary(parts):
        parts = tuple(map(dequantized, parts))
    whole = side_by_side(parts) if parts else None
    return parts if whole is None else (whole,)


def _behind(saved: tuple[Tensor, ...], views: list[tuple[Tensor, tuple[Tensor, ...]]]) -> list[Tensor]:
    """The parameters of any joined view that backward reads. Only their own versions show a change in place."""
    return [part for view, parts in views if view is not parts[0] and any(view is t for t in saved) for part in parts]


def _split(whole: Any, count: int, shape: torch.Size) -> tuple[Tensor | None, ...]:
    """A weight's hooks may have answered for each parameter already."""
    return whole.view(count, *shape).unbind() if isinstance(whole, Tensor) else whole or (None,) * count
