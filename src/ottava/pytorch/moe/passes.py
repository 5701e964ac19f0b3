"""The forward and backward passes of experts: a grouped linear, and optionally an activation and a second one.

The GEMM before the activation, and the one before its gradient, are left `Pending` as the source of the next cast. So
the activation, the routing probabilities, both quantized copies and the probabilities' gradient can be their epilogue.
Both passes take flat lists of tensors, so that they can be taped.
"""

import functools
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ottava.common.formats import E4M3, TENSOR, Scheme
from ottava.common.functions import Activation
from ottava.common.plan import LinearPlan
from ottava.kernels.groups import Grouped, Groups, plain
from ottava.pytorch import internals, tape, tree
from ottava.pytorch.functional import reference
from ottava.pytorch.functional.grouped_cast import Rows, groups_of, measure
from ottava.pytorch.functional.grouped_epilogue import Pending, computed
from ottava.pytorch.functional.grouped_gemm import Product, grouped_gemm
from ottava.pytorch.functional.grouped_linear import Copies, Deferred, Lazy, Parts, built_in, copies, packed, ready
from ottava.pytorch.functional.linear import Needs
from ottava.pytorch.passes import NO_HOOKS, FlatScales, Hooks, slot_of
from ottava.pytorch.tensor.quantized import as_matrix


class Chain(NamedTuple):
    """What the experts compute."""

    activation: Activation | None = None  # between two linears
    saves_input: bool = False  # keep the input itself for wgrad, not its columnwise copy
    recomputes: bool = False  # the same for the second linear, whose input is the activation
    out: Tensor | None = None  # the caller's buffers for the result and the input's gradient
    dgrad_out: Tensor | None = None
    sharded: bool = False  # FSDP frees the weights between the passes, so no copy of them may stay either


class Linear(NamedTuple):
    """All of one grouped linear but its tensors."""

    plan: LinearPlan
    counts: tuple[int, ...]  # of the tensors that hold its weights, and its biases
    shape: tuple[int, ...]  # of a weight parameter
    dtype: torch.dtype
    trains_weights: bool
    trains_biases: bool


class Job(NamedTuple):
    """All of a call but its tensors. Backward reads no other setting."""

    chain: Chain
    linears: tuple[Linear, ...]
    hooks: tuple[Hooks, ...]
    wants_x: bool
    wants_probs: bool
    fp32_precision: str  # torch's setting, which a tape must not outlive

    @property
    def tapeable(self) -> bool:
        return self.hooks is NO_HOOKS and self.chain.out is None and self.chain.dgrad_out is None


class _Stage(NamedTuple):
    """What backward keeps of one linear."""

    x: Lazy | None
    weight: Lazy | None


class _Saved(NamedTuple):
    groups: Groups
    probs: Tensor | None
    preactivation: Tensor | None
    stages: tuple[_Stage, ...]


def forward(job: Job, x: Tensor, sizes: Tensor, probs: Tensor | None, *rest: Any) -> tuple[Any, ...]:
    """The output, the tensors to save, and the backward pass. `rest` is the scales, then the parameters.

    `backward(None, grad, *scales, *saved)` gives the gradients of `x`, `probs`, and each linear's weights and biases.
    """
    chain, scales, parameters, matrix = job.chain, rest[:4], iter(rest[4:]), as_matrix(x)
    groups = groups_of(sizes, matrix.shape[0])
    rows: Any = Rows(matrix, groups)
    preactivation, stages, upstream = None, [], job.wants_x
    for index, linear in enumerate(job.linears):
        weights, biases = (tuple(islice(parameters, count)) for count in linear.counts)
        if watch := job.hooks[index].watch:
            watch("input", computed(rows), slot_of(scales, "input", index))
            equal = Groups(None, groups.experts, groups.experts * linear.shape[-2])
            watch("weight", Rows(packed(weights), equal), slot_of(scales, "weight", index))
        inp = _input_copies(job, scales, index, rows, x.dtype)
        rows = None  # frees the operands of the GEMM that was pending
        weight = _weight_copies(job, scales, index, weights, groups.experts, upstream, x.dtype)
        if linear.plan.calibrating:
            _calibrate(scales, index, Rows(inp.rowwise.data, groups), weight.rowwise.data)
        bias, promote = _bias(biases, inp.rowwise, weight.rowwise, x.dtype), linear.plan.promote.fprop
        product, preactivation = Product(inp.rowwise, weight.rowwise, groups, x.dtype, bias, promote), inp.preactivation
        stages.append(_Stage(inp.columnwise, weight.columnwise if upstream else None))
        upstream = upstream or job.wants_probs or linear.trains_weights or linear.trains_biases
        if index == 0 and chain.activation is not None:
            rows = Pending(product, chain.activation, probs)
            del inp, weight, product
    y = grouped_gemm(product, chain.out)
    leaves: list[Tensor] = []
    skeleton = tree.strip(_Saved(groups, probs, preactivation, tuple(stages)), leaves, Tensor)
    backward = functools.partial(_backward, job, x.shape, x.dtype, skeleton)
    y = internals.unflatten_rows(y if chain.out is None else y.detach(), x.shape)
    return y, tuple(leaves), tape.Taped(backward, patience=1) if job.tapeable else backward


def _input_copies(job: Job, scales: FlatScales, index: int, rows: Rows | Pending, dtype: torch.dtype) -> Copies:
    casts, for_wgrad = built_in(job.linears[index].plan.input), job.linears[index].trains_weights
    deferred = for_wgrad and (job.chain.recomputes if index else job.chain.saves_input)
    x = copies(rows, casts, Needs(True, for_wgrad and not deferred), dtype, slot_of(scales, "input", index))
    if not deferred:
        return x
    again = rows if x.preactivation is None else rows.given(x.preactivation)  # type: ignore[union-attr]
    return x._replace(columnwise=Deferred(again, casts, dtype, x.basis))


def _weight_copies(
    job: Job, scales: FlatScales, index: int, parts: Any, experts: int, for_dgrad: bool, dtype: torch.dtype
) -> Copies:
    """Each expert sees few tokens, so reading the weights is a large part of a step: one pass makes both FP8 copies."""
    linear, cache = job.linears[index], job.hooks[index].cache
    casts, groups = built_in(linear.plan.weight), Groups(None, experts, experts * linear.shape[-2])

    def quantize(needs: Needs) -> Any:
        return copies(Rows(packed(parts), groups), casts, needs, dtype, slot_of(scales, "weight", index))

    compact = casts.columnwise is not None and not casts.columnwise.microscaled
    both = for_dgrad and compact and not job.chain.sharded
    weight: Any = quantize(Needs(True, both)) if cache is None else cache(quantize)
    if weight.columnwise is not None:
        return weight
    return Copies(weight.rowwise, Deferred(Rows(Parts(parts), groups), casts, dtype, weight.basis))  # type: ignore[arg-type]


def _bias(parts: tuple[Tensor, ...], x: Grouped, weight: Grouped, dtype: torch.dtype) -> Tensor | None:
    """Transformer Engine's numerics: a quantized GEMM with an FP32 output takes its bias in BF16."""
    rounds = dtype == torch.float32 and x.scheme is not None and weight.scheme is not None
    return packed(parts).to(torch.bfloat16 if rounds else dtype).contiguous() if parts else None


def _calibrate(scales: FlatScales, index: int, x: Rows, weight: Tensor) -> None:
    weights = reference.magnitudes(weight).reshape(x.groups.experts, -1)
    for role, amax in (("input", measure(x, Scheme(E4M3, TENSOR, "fp32"), None).rowwise), ("weight", weights)):
        slot = slot_of(scales, role, index)
        assert slot is not None and amax is not None
        slot.amax[0, slot.position :: slot.stride].clamp_min_(amax.amax(1).float())


def _backward(
    job: Job, shape: torch.Size, dtype: torch.dtype, skeleton: _Saved, _: None, grad: Tensor, *rest: Any
) -> list[Any]:
    scales, (groups, probs, preactivation, stages) = rest[:4], tree.fill(skeleton, rest[4:])
    rows: Any = Rows(as_matrix(grad), groups)
    grads: list[Any] = [None] * (2 * len(stages))
    for index in reversed(range(len(stages))):
        linear, stage, slot = job.linears[index], stages[index], slot_of(scales, "grad_output", index)
        if watch := job.hooks[index].watch:
            watch("grad_output", computed(rows), slot)
        needs = Needs(stage.weight is not None, stage.x is not None, linear.trains_biases)
        dy: Any = copies(
            rows, built_in(linear.plan.grad_output), needs, dtype, slot, None, index == 0 and job.wants_probs
        )
        rows = dx = None  # frees the operands of the activation's incoming gradient
        if stage.weight is not None:
            dgrad = Product(dy.rowwise, ready(stage.weight), groups, dtype, None, linear.plan.promote.dgrad)
            if index and job.chain.activation is not None:
                rows = Pending(dgrad, job.chain.activation, probs, preactivation)
            else:
                dx = grouped_gemm(dgrad, job.chain.dgrad_out)
            del dgrad
        if stage.x is not None:
            wgrad, sink = functools.partial(_wgrad, linear, groups, dy.columnwise, stage.x), job.hooks[index].sink
            grads[2 * index] = wgrad(linear.dtype) if sink is None else sink(wgrad)
            del wgrad
        if dy.plain is not None and needs.sums:
            grads[2 * index + 1] = _column_sums(dy.plain, groups)
        if rows is None:
            break
        dy = None
    return [None if dx is None else internals.unflatten_rows(dx, shape), dy.factor_grad, *grads]


def _column_sums(matrix: Tensor, groups: Groups) -> Tensor:
    """Each group's, as the weight gradient of a layer whose inputs are all 1. TMA needs 8 of them."""
    ones = matrix.new_ones(matrix.shape[0], 8)
    return grouped_gemm(Product(plain(ones, True), plain(matrix, True), groups, torch.float32))[::8]


def _wgrad(linear: Linear, groups: Groups, dy: Lazy, x: Lazy, dtype: torch.dtype, into: Tensor | None = None) -> Tensor:
    """The gradients of the weight parameters, joined along their first dimension."""
    product = Product(ready(dy), ready(x), groups, dtype, None, linear.plan.promote.wgrad)
    target = None if into is None else into.view(product.shape)
    return grouped_gemm(product, target, accumulate=into is not None).view(-1, *linear.shape[1:])
