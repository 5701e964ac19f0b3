"""The backward pass of a chain, with or without groups.

The gradient of each activation is the source of a cast, which also sums the gradients of the bias and of the factors.
"""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from ottava.kernels.operands import ActivationGrad, Gathered, Grouped, Product, ScaleInputs
from ottava.pytorch.functional.activation_amax import measure_gradient, sole_amax
from ottava.pytorch.functional.cast import materialize
from ottava.pytorch.functional.copies import ColumnwiseCopy, Needs, ready
from ottava.pytorch.functional.epilogue import ActivatedProduct, Castable, activated
from ottava.pytorch.functional.norm import norm_grads
from ottava.pytorch.functional.permute import summed
from ottava.pytorch.linear import overlap
from ottava.pytorch.linear.gather import TokenCopies, start_gather
from ottava.pytorch.linear.job import Extras, Job, SavedChain, SavedStage, StageContext, Wgrad, contexts_of
from ottava.pytorch.runtime import internals, tape
from ottava.pytorch.tensor.quantized import as_matrix, as_quantized


class OutputGrads(NamedTuple):
    output: Tensor
    norm: Tensor | None
    dgrad_out: Tensor | None  # where the gradient of the input goes
    residual: Tensor | None = None  # the input's gradient by way of a residual, which the first stage's norm adds


class StageGrads(NamedTuple):
    """One stage's gradients. Those of several weights, or of several biases, are concatenated along dim 0."""

    weights: Tensor | None = None
    biases: Tensor | None = None
    gamma: Tensor | None = None
    beta: Tensor | None = None
    factors: Tensor | None = None


class InputGrads(NamedTuple):
    x: Tensor | None
    stages: tuple[StageGrads, ...]


Free = Callable[[Tensor], None]


def backward(
    job: Job, saved: SavedChain, incoming: OutputGrads, extras: tuple[Extras, ...], free: Free | None = None
) -> InputGrads:
    """The gradients that `job` wants. `extras` has an entry for each stage, or none at all.

    `free` is called with each of `saved.intermediates()` after its last use.

    Across ranks, wgrad's operands arrive during dgrad, and dgrad's result is reduced during wgrad.
    """
    linears, grads = contexts_of(job, extras, saved.dtype, saved.groups), [StageGrads()] * len(saved.stages)
    grad: Tensor | Gathered | Product | None = as_matrix(incoming.output)  # of the stage's output
    if (routes := saved.routes) is not None and job.chain.combines:
        grad = Gathered(as_matrix(incoming.output), routes.tokens)
    for index in reversed(range(len(linears))):
        if grad is None:
            break
        linear, saved_stage = linears[index], saved.stages[index]
        dy = _grad_copies(linear, saved_stage, grad)
        grad = None  # frees it, or the operands of the GEMM that gave it
        _let_go(free, saved_stage.preactivation)
        dy_columnwise, x_columnwise = start_gather(dy.columnwise), start_gather(saved_stage.x)
        if saved_stage.weight is not None:
            defer = index > 0 and linears[index - 1].has_epilogue
            grad = _dgrad(linear, dy, saved_stage.weight, defer, incoming.dgrad_out if index == 0 else None)
        if index == 0 and routes is not None and isinstance(grad, Tensor):
            grad = summed(grad, routes.by_token, None)  # before wgrad, which can then have the rows' memory
        reduced = linear.column_parallel.reduce(grad) if linear.column_parallel and isinstance(grad, Tensor) else None
        weights = None if saved_stage.x is None else _weight_grad(linear, saved_stage, dy_columnwise(), x_columnwise())
        _let_go(free, saved_stage.x_data if index > 0 else None)
        grads[index] = StageGrads(weights, biases=dy.sums, factors=dy.factor_grad)
        grad = reduced() if reduced else grad
        del dy, dy_columnwise, x_columnwise, reduced
        if saved_stage.normalized is not None and isinstance(grad, Tensor):
            grad = grad if index > 0 or incoming.norm is None else grad + as_matrix(incoming.norm)
            addend = None if index > 0 or incoming.residual is None else as_matrix(incoming.residual)
            grad, gamma, beta = norm_grads(saved_stage.normalized, grad, addend)
            grads[index] = grads[index]._replace(gamma=gamma, beta=beta)
    if not isinstance(grad, Tensor):
        return InputGrads(None, tuple(grads))
    if job.chain.quantized_grad:
        quantized = as_quantized(grad, job.plans[0].grad_input, linears[0].slot("grad_input"), saved.shape)
        return InputGrads(quantized, tuple(grads))
    return InputGrads(internals.unflatten_rows(grad, saved.shape), tuple(grads))


def _let_go(free: Free | None, tensor: Tensor | None) -> None:
    if free is not None and tensor is not None:
        tape.call_out(free, tensor)


def _grad_copies(linear: StageContext, saved_stage: SavedStage, grad: Tensor | Gathered | Product) -> TokenCopies:
    """The copies of the gradient of the GEMM's result, given that of the stage's output."""
    activation, groups, wanted = linear.stage.activation, linear.groups, linear.wanted
    source: Castable
    if isinstance(grad, Product):
        assert activation is not None
        source = ActivatedProduct(grad, activation, saved_stage.factors, saved_stage.preactivation)
    elif activation is not None:
        source = activated(materialize(grad), activation, groups, saved_stage.factors, saved_stage.preactivation)
    else:
        source = grad if groups is None else Grouped(grad, groups)
    linear.show("grad_output", source)
    needs = Needs(rowwise=wanted.input, columnwise=wanted.weights, sums=wanted.biases, factor_grad=wanted.factors)
    known = None
    if isinstance(source, ActivationGrad) and saved_stage.slopes is not None:
        amax = measure_gradient(source, sole_amax(linear.plan.grad_output), saved_stage.slopes)
        known = ScaleInputs(amax, amax)
    return linear.copies("grad_output", source, needs, known)


def _dgrad(
    linear: StageContext, dy: TokenCopies, weight: ColumnwiseCopy, defer: bool, out: Tensor | None
) -> Tensor | Product:
    """The gradient of the GEMM's input. With `defer`, the unrun `Product`, for the previous stage's epilogue."""
    assert dy.rowwise is not None
    product = linear.product("dgrad", dy, ready(weight))
    return product if defer else overlap.after_gather(product, dy.rowwise, out)


def _weight_grad(linear: StageContext, saved_stage: SavedStage, dy: ColumnwiseCopy, x: ColumnwiseCopy) -> Tensor | None:
    """The weight's gradient, or None if a sink has taken it."""
    wgrad = Wgrad(dy, x, linear.plan.promote.wgrad, linear.groups, saved_stage.row_shape, linear.stage.transposed)
    if linear.extras.sink is None:
        return wgrad.run(saved_stage.weight_dtype)
    tape.call_out(linear.extras.sink, wgrad)
    return None
