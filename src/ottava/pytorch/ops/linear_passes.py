"""Each pass of `BasicLinear` alone, for a user's fusion of the other.

All that they share is the operation's context. So forward saves its operands in high precision, with quantizers that
stand for its plan, and backward makes its plan from whatever quantizers it finds there.
"""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from ottava.common.formats import Casts
from ottava.common.plan import HIGH_PRECISION, Accumulation, LinearPlan, Treatment, linear_plan
from ottava.pytorch.functional.copies import ColumnwiseCopy, Needs, copies
from ottava.pytorch.linear import backward as engine
from ottava.pytorch.linear import calls, node, weights
from ottava.pytorch.linear.chain import Chain, Inputs
from ottava.pytorch.linear.job import Extras, Job, SavedChain, SavedStage, Wanted, Wgrad
from ottava.pytorch.ops.custom import OperationContext
from ottava.pytorch.parallel import collectives
from ottava.pytorch.runtime.checks import compute_dtype
from ottava.pytorch.tensor.quantized import as_matrix, dequantized
from ottava.pytorch.tensor.quantizers import Quantizer

_ROLES = ("input", "weight", "grad_output")  # of the operands that the three GEMMs take


class LinearContext(OperationContext):
    """The saved tensors are the input and the weight. The forward pass, or its fusion, sets the attributes."""

    dtype: torch.dtype
    input_requires_grad: bool
    weight_requires_grad: bool
    with_quantized_compute: bool
    input_quantizer = weight_quantizer = grad_output_quantizer = grad_input_quantizer = None

    def __init__(self, op: Any, requires_grad: bool) -> None:
        super().__init__(requires_grad)
        self.sink = weights.sink((op.weight,), op.fuse_wgrad_accumulation, None, 0)  # into `main_grad`, or None


class _PlanQuantizer(Quantizer):
    """Quantizes as a plan does."""

    def __init__(self, casts: Casts) -> None:
        super().__init__(rowwise=True, columnwise=True)
        self._casts = casts

    def casts(self) -> Casts:
        return self._casts


def _quantizer(treatment: Treatment) -> Any:
    if not isinstance(treatment, Casts):
        return treatment
    return None if treatment == Casts() else _PlanQuantizer(treatment)


def _plan(ctx: LinearContext) -> LinearPlan:
    if not ctx.with_quantized_compute:
        return HIGH_PRECISION
    roles: dict[str, Treatment] = {"output": Casts(), "grad_input": Casts()}
    for role in _ROLES:
        quantizer = getattr(ctx, f"{role}_quantizer")
        roles[role] = quantizer.treatment() if isinstance(quantizer, Quantizer) else quantizer or Casts()
    return linear_plan(roles, Accumulation(), None)


def _check_local(op: Any) -> None:
    if isinstance(op.weight, DTensor) or op._ottava.spreads:
        raise NotImplementedError("a fusion takes a BasicLinear of DTensors in one pass only; fuse it in both")


def forward(op: Any, ctx: LinearContext, x: Tensor) -> Tensor:
    """The output. Delayed scales advance in both passes together, so here scales come from the data."""
    _check_local(op)
    ctx.dtype = compute_dtype(x, (op.in_features,), (op.weight,))
    ctx.input_requires_grad = ctx.requires_grad
    ctx.weight_requires_grad = ctx.requires_grad and op.weight.requires_grad
    x = x.to(ctx.dtype)
    ctx.save_for_backward(x, op.weight)

    def run(call: node.Call, inputs: Inputs) -> node.Outputs:
        (plan,) = call.plans
        ctx.with_quantized_compute = any(getattr(plan, role) != Casts() for role in _ROLES)
        for role in (*_ROLES, "grad_input"):
            setattr(ctx, f"{role}_quantizer", _quantizer(getattr(plan, role)))
        return node.run(call, inputs)

    layer, inputs = op._layer()._replace(only=0), Inputs(x, (op._stage_inputs(),))
    return calls.run_outside_graph((layer,), Chain(split=op._split), inputs, None, run)


def backward(op: Any, ctx: LinearContext, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """The gradients of the input and of the weight. A saved tensor that neither needs may be None."""
    _check_local(op)
    operands: Any = ctx.saved_tensors
    (x, weight), plan, split = operands, _plan(ctx), op._split

    def columnwise(saved: Tensor, treatment: Treatment) -> ColumnwiseCopy | None:
        return copies(as_matrix(saved).to(ctx.dtype), treatment, Needs(columnwise=True), ctx.dtype).columnwise

    shape = [*grad.shape[:-1], op.in_features]
    if split is not None and split.sequence:  # each rank has some of the tokens, before or after this linear
        shape[0] = shape[0] // split.ranks.size if split.column else shape[0] * split.ranks.size
        if split.column and ctx.weight_requires_grad:
            x = collectives.all_gather(dequantized(x), split.ranks)()
    stage = SavedStage(
        normalized=None,
        x=columnwise(x, plan.input) if ctx.weight_requires_grad else None,
        weight=columnwise(weight, plan.weight) if ctx.input_requires_grad else None,
        preactivation=None,
        factors=None,
        weight_dtype=op.weight.dtype,
        row_shape=(op.in_features,),
    )
    delivered: list[Tensor | None] = []

    def deliver(wgrad: Wgrad) -> None:
        delivered.extend(ctx.sink(wgrad) if ctx.sink else [wgrad.run(op.weight.dtype)])

    wanted = Wanted(ctx.input_requires_grad, ctx.weight_requires_grad, biases=False, factors=False)
    job = Job(Chain(split=split), (plan,), (wanted,), sharded=False)
    saved = SavedChain(torch.Size(shape), ctx.dtype, groups=None, stages=(stage,), routes=None)
    incoming = engine.OutputGrads(dequantized(grad).to(ctx.dtype), norm=None, dgrad_out=None)
    grad_input = engine.backward(job, saved, incoming, (Extras(sink=deliver),)).x
    return grad_input, delivered[0] if delivered else None
