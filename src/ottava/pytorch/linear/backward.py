"""The backward pass of a chain, with or without groups.

The gradient of each activation is the source of a cast, which also sums the gradients of the bias and of the factors.
"""

from typing import NamedTuple

from torch import Tensor

from ottava.kernels.operands import Grouped, Product, Source
from ottava.pytorch.functional.copies import (
    Copies,
    Lazy,
    Needs,
    copies,
    ready,
)
from ottava.pytorch.functional.epilogue import ActivatedProduct, activated
from ottava.pytorch.functional.norm import norm_grads
from ottava.pytorch.linear import overlap
from ottava.pytorch.linear.gather import Coming, Gathered, Gathering, arriving
from ottava.pytorch.linear.job import Extras, Job, Kept, Linear, Saved, Wgrad, linears_of
from ottava.pytorch.runtime import internals, tape
from ottava.pytorch.tensor.quantized import as_matrix, as_quantized


class OutputGrads(NamedTuple):
    output: Tensor
    norm: Tensor | None
    dgrad_out: Tensor | None  # where the gradient of the input goes


class StageGrads(NamedTuple):
    """Those of several weights, or of several biases, are joined along their first dimension."""

    weights: Tensor | None = None
    biases: Tensor | None = None
    gamma: Tensor | None = None
    beta: Tensor | None = None
    factors: Tensor | None = None


class InputGrads(NamedTuple):
    x: Tensor | None
    stages: tuple[StageGrads, ...]


def backward(job: Job, saved: Saved, incoming: OutputGrads, extras: tuple[Extras, ...]) -> InputGrads:
    """The gradients that `job` wants. `extras` has an entry for each stage, or none at all.

    Across ranks, wgrad's operands arrive during dgrad, and dgrad's result is reduced during wgrad.
    """
    linears, grads = linears_of(job, extras, saved.dtype, saved.groups), [StageGrads()] * len(saved.stages)
    grad: Tensor | Product | None = as_matrix(incoming.output)  # of the stage's output
    for index in reversed(range(len(linears))):
        if grad is None:
            break
        linear, kept = linears[index], saved.stages[index]
        dy = _grad_copies(linear, kept, grad)
        grad = None  # frees it, or the operands of the GEMM that gave it
        dy_columnwise, x_columnwise = arriving(dy.columnwise), arriving(kept.x)
        if kept.weight is not None:
            waits = index > 0 and linears[index - 1].fuses
            grad = _dgrad(linear, dy, kept.weight, waits, incoming.dgrad_out if index == 0 else None)
        reduced = linear.by_columns.reduce(grad) if linear.by_columns and isinstance(grad, Tensor) else None
        weights = None if kept.x is None else _weight_grad(linear, kept, dy_columnwise(), x_columnwise())
        grads[index], grad = StageGrads(weights, dy.sums, factors=dy.factor_grad), reduced() if reduced else grad
        del dy, dy_columnwise, x_columnwise, reduced
        if kept.normalized is not None and isinstance(grad, Tensor):
            grad = grad if index > 0 or incoming.norm is None else grad + as_matrix(incoming.norm)
            grad, gamma, beta = norm_grads(kept.normalized, grad)
            grads[index] = grads[index]._replace(gamma=gamma, beta=beta)
    if not isinstance(grad, Tensor):
        return InputGrads(None, tuple(grads))
    if job.chain.quantized_grad:
        quantized = as_quantized(grad, job.plans[0].grad_input, linears[0].slot("grad_input"), saved.shape)
        return InputGrads(quantized, tuple(grads))
    return InputGrads(internals.unflatten_rows(grad, saved.shape), tuple(grads))


def _grad_copies(linear: Linear, kept: Kept, grad: Tensor | Product) -> Copies | Gathered:
    """The copies of the gradient of the GEMM's result, given that of the stage's output."""
    activation, groups, split = linear.stage.activation, linear.groups, linear.by_rows
    source: Source | ActivatedProduct
    if isinstance(grad, Product):
        assert activation is not None
        source = ActivatedProduct(grad, activation, kept.factors, kept.preactivation)
    elif activation is not None:
        source = activated(grad, activation, groups, kept.factors, kept.preactivation)
    else:
        source = grad if groups is None else Grouped(grad, groups)
    linear.show("grad_output", source)
    wanted, treatment, slot = linear.wanted, linear.plan.grad_output, linear.slot("grad_output")
    needs = Needs(rowwise=wanted.input, columnwise=wanted.weights, sums=wanted.biases, factor_grad=wanted.factors)
    if split is not None and split.sequence:
        assert not isinstance(source, ActivatedProduct)
        return Gathering(source, treatment, needs, linear.dtype, slot, split.ranks).start()
    return copies(source, treatment, needs, linear.dtype, slot)


def _dgrad(linear: Linear, dy: Copies | Gathered, weight: Lazy, waits: bool, out: Tensor | None) -> Tensor | Product:
    """The gradient of the GEMM's input. If it `waits` for the cast that follows, it is still a `Product`."""
    assert dy.rowwise is not None
    own = dy.rowwise.own if isinstance(dy.rowwise, Coming) else dy.rowwise
    product = Product(own, ready(weight), linear.dtype, None, linear.plan.promote.dgrad, linear.groups, "dgrad")
    return product if waits else overlap.after_gather(product, dy.rowwise, out)


def _weight_grad(linear: Linear, kept: Kept, dy: Lazy, x: Lazy) -> Tensor | None:
    """The weight's gradient, or None if a sink has taken it."""
    wgrad = Wgrad(dy, x, linear.plan.promote.wgrad, linear.groups, kept.row_shape)
    if linear.extras.sink is None:
        return wgrad.run(kept.weight_dtype)
    tape.call_out(linear.extras.sink, wgrad)
    return None
