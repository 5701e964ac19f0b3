"""Merges the results of attention over several sets of keys into the result over all of them. A sink is such a set."""

import torch
from torch import Tensor

from ottava import kernels
from ottava.pytorch.runtime.op import Op, filling, short, triton_or_reference

# `(out, lse)`, or `(gradient,)`. Values are `[..., heads, dim]`, and log-sum-exps `[..., heads]`.
Partial = tuple[Tensor, ...]


def _reference(total: Partial, parts: tuple[Partial, ...]) -> None:
    total_values, total_lse = total[0], total[1] if len(total) > 1 else None
    values = torch.stack([part_values.float() for part_values, *_ in parts])
    if total_lse is not None:
        lses = torch.stack([lse for _, lse in parts])
        total_lse.copy_(lses.logsumexp(0))
        values *= lses.softmax(0).masked_fill(total_lse == -torch.inf, 0)[..., None]
    total_values.copy_(values.sum(0))


# merge(total, parts) overwrites the total with the softmax-weighted mean of outputs, or the sum of gradients, in FP32.
merge = Op(
    "attention_merge",
    lambda total, parts: (f"{short(total[0].dtype)} {'outputs' if len(total) > 1 else 'gradients'}", total[0].device),
    lambda *_: None,
    triton_or_reference(lambda *args: kernels.attention.merge.merge(*args), _reference),
    mutates=("total",),
)


def accumulate(total: Tensor, part: Tensor) -> None:
    """`total += part`. Torch's own `add_` is not vectorized where the two dtypes differ."""
    merge((total,), ((total,), (part,)))


def _sinks_problem(total: Partial, *_: Tensor) -> tuple[str, torch.device]:
    return short(total[0].dtype), total[0].device


def add_sinks_reference(total: Partial, sinks: Tensor) -> None:
    out, lse = total
    blind = lse == -torch.inf
    out.mul_((lse - sinks.float()).sigmoid().masked_fill(blind, 0)[..., None])
    lse.copy_(torch.where(blind, lse, torch.logaddexp(lse, sinks.float())))


# add_sinks((out, lse), sinks) gives each row one more key in place, with its head's score in `sinks` and a value of 0.
# A row that sees no key keeps its log-sum-exp of -inf.
add_sinks = Op(
    "attention_sinks",
    _sinks_problem,
    lambda *_: None,
    triton_or_reference(lambda *args: kernels.attention.merge.add_sinks(*args), add_sinks_reference),
    mutates=("total",),
)


def _empty_shares(total: Partial, grad: Tensor, sinks: Tensor) -> Tensor:
    return grad.new_empty(grad.shape[:-1], dtype=torch.float32)


_sink_shares_triton = filling(_empty_shares, lambda *args: kernels.attention.merge.sink_shares(*args))


def _sink_shares_reference(total: Partial, grad: Tensor, sinks: Tensor) -> Tensor:
    out, lse = total
    shares = -(sinks.float() - lse).exp() * (out.float() * grad).sum(-1)
    return shares.masked_fill(lse == -torch.inf, 0).contiguous()


# sink_shares((out, lse), grad, sinks): each row's share of its sink's gradient, FP32 `[..., heads]`, after `add_sinks`.
sink_shares = Op(
    "attention_sinks_grad",
    _sinks_problem,
    _empty_shares,
    triton_or_reference(_sink_shares_triton, _sink_shares_reference),
)
