"""The forward and backward passes of every dense layer: an optional norm, a linear, and optionally an activation
and a second linear.

Each norm, activation or activation gradient is the source of the next cast, so it is never stored in 16 bits unless
a high-precision GEMM needs it. Both passes take flat lists of tensors, so that they can be taped.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ottava.common.formats import ROW, Casts
from ottava.common.functions import Activation, Norm
from ottava.common.plan import BACKWARD_ROLES, FORWARD_ROLES, LinearPlan, Treatment
from ottava.kernels.records import Activated, ActivationGrad, Basis, Normalized, Operand, Quantized
from ottava.pytorch import internals, tape, tree
from ottava.pytorch.functional import linear, reference
from ottava.pytorch.functional.linear import Copies, Deferred, Lazy, Needs, Slot
from ottava.pytorch.functional.norm import norm_grads, normalize
from ottava.pytorch.parallel import overlap
from ottava.pytorch.parallel.gather import Gathering, arriving
from ottava.pytorch.parallel.tensor import Split
from ottava.pytorch.tensor.quantized import QuantizedTensor, as_matrix, dequantized, wrap

# Delayed scales and where their amaxes go, then the same for a second linear that belongs to another layer.
FlatScales = tuple[Tensor | None, ...]


class Chain(NamedTuple):
    """What a layer computes."""

    norm: Norm | None = None
    activation: Activation | None = None  # between two linears
    returns_norm: bool = False
    saves_input: bool = False  # keep the input itself for wgrad, not its columnwise copy
    quantized_output: bool = False
    quantized_grad: bool = False
    split: Split | None = None


class Affine(NamedTuple):
    """The parameters of one linear. The weight's rows may lie in several."""

    weights: tuple[Tensor, ...]
    bias: Tensor | None


class Inputs(NamedTuple):
    """Everything that may get a gradient."""

    x: Tensor
    gamma: Tensor | None
    beta: Tensor | None
    linears: tuple[Affine, ...]

    def flat(self) -> list[Tensor | None]:
        return [self.x, self.gamma, self.beta, *(t for weights, bias in self.linears for t in (bias, *weights))]


def _unflatten(flat: Iterable[Any], counts: tuple[int, ...]) -> Any:
    """The inverse of `Inputs.flat`, for linears with `counts` weights."""
    items = iter(flat)
    head = next(items), next(items), next(items)
    pairs = [(next(items), tuple([next(items) for _ in range(count)])) for count in counts]
    return Inputs(*head, tuple([Affine(weights, bias) for bias, weights in pairs]))


class Hooks(NamedTuple):
    """What a layer does differently for one of its weights, in eager mode."""

    # Given the function that quantizes the weight, returns its copies, perhaps from a cache.
    cache: Callable[[Callable[[Needs], Copies]], Copies] | None = None
    # Given `wgrad(dtype, into)`, returns what autograd gets for each part of the weight.
    sink: Callable[[functools.partial[Tensor]], tuple[Tensor | None, ...]] | None = None
    # Given each operand's role, source and slot, before its cast.
    watch: Callable[[str, Any, Slot | None], None] | None = None


NO_HOOKS = (Hooks(), Hooks())


class Job(NamedTuple):
    """All of a call but its tensors. Backward reads no other setting."""

    chain: Chain
    plans: tuple[LinearPlan, ...]
    hooks: tuple[Hooks, ...]
    counts: tuple[int, ...]  # of each linear's weights
    needs_grad: tuple[bool, ...]  # for each of `Inputs.flat`

    def wanted(self) -> Any:
        return _unflatten(self.needs_grad, self.counts)

    def by_columns(self, index: int) -> Split | None:
        """The split, if this linear is column-parallel."""
        split = self.chain.split
        return split if split is not None and split.column and index == 0 else None

    def by_rows(self, index: int) -> Split | None:
        split = self.chain.split
        return split if split is not None and split.row and index == len(self.plans) - 1 else None


class _Stage(NamedTuple):
    """What backward keeps of one linear."""

    x: Lazy | None
    weight: Lazy | None


class _Saved(NamedTuple):
    normalized: Normalized | None
    preactivation: Tensor | None
    stages: tuple[_Stage, ...]


class _Facts(NamedTuple):
    """What backward must know of the inputs."""

    shape: torch.Size
    dtype: torch.dtype
    weights: list[tuple[torch.dtype, list[int]]]  # for each linear, the dtype and the rows of each part


def forward(job: Job, x: Tensor, *rest: Tensor | None) -> tuple[Any, ...]:
    """The output, the norm's if it is returned, the tensors to save, and the backward pass.

    `rest` is the scales, then the parameters. `backward(None, grad, norm_grad, *scales, *saved)` gives flat gradients.
    """
    inputs, scales = _unflatten((x, *rest[4:]), job.counts), rest[:4]
    shape = x.shape if job.chain.split is None else job.chain.split.output_shape(x.shape)
    y, norm_out, saved = _forward(job, inputs, scales)
    if job.chain.quantized_output:
        y = as_quantized(y, job.plans[0].output, slot_of(scales, "output", 0), shape)
    else:
        y = internals.unflatten_rows(y, shape)
    leaves: list[Tensor] = []
    facts = _Facts(x.shape, x.dtype, [(parts[0].dtype, [w.shape[0] for w in parts]) for parts, _ in inputs.linears])
    backward = functools.partial(_backward, job, facts, tree.strip(saved, leaves, Tensor))
    if norm_out is not None:
        # The caller may change it in place, so backward must not read the same memory.
        kept = not isinstance(saved.stages[0].x, Quantized | linear.Chained | None)
        norm_out = internals.unflatten_rows(norm_out.clone() if kept else norm_out, x.shape)
    # Only a taped forward hands the same backward out twice.
    return y, norm_out, tuple(leaves), tape.Taped(backward, patience=1) if job.hooks is NO_HOOKS else backward


def _backward(
    job: Job,
    facts: _Facts,
    skeleton: _Saved,
    _: None,
    grad: Tensor,
    norm_grad: Tensor | None,
    *rest: Any,
) -> list[Tensor | None]:
    saved, scales = tree.fill(skeleton, rest[4:]), rest[:4]
    dx, linears = _linears_backward(job, facts, saved, as_matrix(grad), scales)
    dgamma = dbeta = None
    if saved.normalized is not None and dx is not None:
        dx, dgamma, dbeta = norm_grads(saved.normalized, dx if norm_grad is None else dx + as_matrix(norm_grad))
    if dx is not None and job.chain.quantized_grad:
        dx = as_quantized(dx, job.plans[0].grad_input, slot_of(scales, "grad_input", 0), facts.shape)
    elif dx is not None:
        dx = internals.unflatten_rows(dx, facts.shape)
    return Inputs(dx, dgamma, dbeta, linears).flat()  # type: ignore[arg-type]


def slot_of(scales: Any, role: str, index: int) -> Slot | None:
    """The slot of a role of linear `index`, in `FlatScales`."""
    roles = FORWARD_ROLES if role in FORWARD_ROLES else BACKWARD_ROLES
    own = index and scales[2] is not None
    (scale, amaxes), first = (scales[2:], 0) if own else (scales[:2], len(roles) * index)
    return None if scale is None else Slot(scale, amaxes, first + roles.index(role), len(roles))


def _needs_input_grad(wanted: Any, index: int) -> bool:
    """Whether anything upstream of linear `index` wants a gradient."""
    earlier = any(any(weights) or bias for weights, bias in wanted.linears[:index])
    return wanted.x or wanted.gamma or wanted.beta or earlier


def _forward(job: Job, inputs: Inputs, scales: FlatScales) -> tuple[Tensor, Tensor | None, _Saved]:
    chain, wanted, dtype, stages = job.chain, job.wanted(), inputs.x.dtype, []
    normalized = norm_out = preactivation = basis = None
    source: Any = inputs.x
    if chain.norm is not None:
        normalized, norm_out, basis = _normalize(chain, job.plans[0], inputs)
        source = normalized if norm_out is None else norm_out
    for index, (plan, affine) in enumerate(zip(job.plans, inputs.linears)):
        if watch := job.hooks[index].watch:
            watch("input", source, slot_of(scales, "input", index))
            watch("weight", linear.joined(affine.weights), slot_of(scales, "weight", index))
        x = _input_copies(job, scales, index, source, basis, any(wanted.linears[index].weights), dtype)
        weight = _weight_copies(job, scales, index, affine.weights, dtype)
        if plan.calibrating:
            _calibrate(scales, index, arriving(x.rowwise)(), weight.rowwise)
        y = _fprop(job, index, x.rowwise, weight.rowwise, affine.bias, dtype)
        stages.append(_Stage(x.columnwise, weight.columnwise if _needs_input_grad(wanted, index) else None))
        del x, weight  # or the rowwise copies would outlive their GEMM
        if index == 0 and chain.activation is not None:
            preactivation, source, basis = y, Activated(y, chain.activation), None
    return y, norm_out if chain.returns_norm else None, _Saved(normalized, preactivation, tuple(stages))


def _fprop(job: Job, index: int, x: Any, weight: Any, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """A row-parallel linear adds its bias once, after the sum."""
    split = job.by_rows(index)
    multiply = functools.partial(linear.fprop, bias=bias if split is None else None, plan=job.plans[index])
    if split is None:
        return overlap.after_gather(multiply, x, weight, dtype)
    y = overlap.before_reduce(multiply, x, weight, dtype, split.reduce)
    return y if bias is None else y + bias.to(dtype)


def _normalize(chain: Chain, plan: LinearPlan, inputs: Inputs) -> tuple[Normalized, Tensor | None, Basis | None]:
    """The statistics; the result, if a cast will not recompute it; and its amax, if one serves both copies."""
    casts = plan.input if isinstance(plan.input, Casts) else Casts()
    schemes = [scheme for scheme in (casts.rowwise, casts.columnwise) if scheme is not None]
    store = chain.returns_norm or casts.rowwise is None
    measure = bool(schemes) and all(s.needs_amax and s.block != ROW and s.hadamard is None for s in schemes)
    gamma, beta = (p if p is None else p.contiguous() for p in (inputs.gamma, inputs.beta))
    normalized, out, amax = normalize(as_matrix(inputs.x), gamma, beta, chain.norm, store, measure)
    return normalized, out, Basis(amax, amax) if measure else None


def _input_copies(
    job: Job, scales: FlatScales, index: int, source: Any, basis: Basis | None, for_wgrad: bool, dtype: torch.dtype
) -> Copies:
    """Under sequence parallelism they are still on their way."""
    treatment, slot, split = job.plans[index].input, slot_of(scales, "input", index), job.by_columns(index)
    whole = split is None or not split.sequence
    if whole and isinstance(source, QuantizedTensor) and source.satisfies(treatment, for_wgrad):
        return Copies(source.copies.rowwise, source.copies.columnwise if for_wgrad else None)
    if isinstance(source, Tensor):
        source = as_matrix(source)
    if split is not None and split.sequence:
        return Gathering(source, treatment, Needs(True, for_wgrad), dtype, slot, split.ranks, basis, saved=True).start()
    deferred = for_wgrad and job.chain.saves_input
    x = linear.copies(source, treatment, Needs(True, for_wgrad and not deferred), dtype, slot, basis)
    return Copies(x.rowwise, Deferred((source,), treatment, dtype, x.basis)) if deferred else x


def _weight_copies(job: Job, scales: FlatScales, index: int, parts: tuple[Tensor, ...], dtype: torch.dtype) -> Copies:
    treatment, cache = job.plans[index].weight, job.hooks[index].cache
    if len(parts) == 1 and isinstance(parts[0], QuantizedTensor) and (stored := parts[0].as_weight(treatment, dtype)):
        return stored
    slot, parts = slot_of(scales, "weight", index), tuple([dequantized(part) for part in parts])

    def quantize(needs: Needs) -> Copies:
        return linear.copies(linear.joined(parts), treatment, needs, dtype, slot)

    weight = quantize(Needs(rowwise=True)) if cache is None else cache(quantize)
    if weight.columnwise is not None:
        return weight
    return Copies(weight.rowwise, Deferred(parts, treatment, dtype, weight.basis))


def _calibrate(scales: FlatScales, index: int, x: Tensor, weight: Tensor) -> None:
    for role, matrix in (("input", x), ("weight", weight)):
        slot = slot_of(scales, role, index)
        assert slot is not None
        slot.amax[0, slot.position : slot.position + 1].clamp_min_(reference.amax(matrix).float())


def _linears_backward(
    job: Job, facts: _Facts, saved: _Saved, source: Any, scales: FlatScales
) -> tuple[Tensor | None, tuple[Affine, ...]]:
    """The gradient of the first linear's input, and those of all the linears' parameters.

    Across ranks, wgrad's operands arrive during dgrad, and dgrad's result is reduced during wgrad.
    """
    everything, dx = job.wanted().linears, None
    grads: list[Any] = [Affine((None,) * count, None) for count in job.counts]  # type: ignore[arg-type]
    for index in reversed(range(len(grads))):
        plan, stage, wanted = job.plans[index], saved.stages[index], everything[index]
        if watch := job.hooks[index].watch:
            watch("grad_output", source, slot_of(scales, "grad_output", index))
        needs = Needs(stage.weight is not None, stage.x is not None, bool(wanted.bias))
        dy = _grad_copies(job, scales, index, source, needs, facts.dtype)
        source = None  # frees the activation's incoming gradient
        columns, x = arriving(dy.columnwise), arriving(stage.x)
        dx = None if stage.weight is None else _dgrad(dy.rowwise, stage.weight, plan, facts.dtype)
        reduced = split.reduce(dx) if dx is not None and (split := job.by_columns(index)) else None
        weights: Any = grads[index].weights if stage.x is None else _weight_grads(job, facts, index, columns(), x())
        grads[index], dx = Affine(weights, dy.sums), dx if reduced is None else reduced()
        if dx is None or index == 0:
            break
        assert saved.preactivation is not None and job.chain.activation is not None
        source, dx = ActivationGrad(saved.preactivation, dx, job.chain.activation), None
        del dy, columns, x
    return dx, tuple(grads)


def _dgrad(dy: Any, weight: Lazy, plan: LinearPlan, dtype: torch.dtype) -> Tensor:
    return overlap.after_gather(functools.partial(linear.dgrad, plan=plan), dy, linear.ready(weight), dtype)


def _grad_copies(job: Job, scales: FlatScales, index: int, source: Any, needs: Needs, dtype: torch.dtype) -> Copies:
    treatment, slot, split = job.plans[index].grad_output, slot_of(scales, "grad_output", index), job.by_rows(index)
    if split is not None and split.sequence:
        return Gathering(source, treatment, needs, dtype, slot, split.ranks).start()
    return linear.copies(source, treatment, needs, dtype, slot)


def _weight_grads(job: Job, facts: _Facts, index: int, dy: Lazy, x: Lazy) -> tuple[Tensor | None, ...]:
    plan, sink, (dtype, rows) = job.plans[index], job.hooks[index].sink, facts.weights[index]
    if sink is not None:
        return sink(functools.partial(linear.wgrad, dy, x, plan))
    grad = linear.wgrad(dy, x, plan, dtype)
    return (grad,) if len(rows) == 1 else grad.split(rows)


def as_quantized(matrix: Tensor, treatment: Treatment, slot: Slot | None, like: torch.Size) -> Tensor:
    """`fp8_output` and `fp8_grad`. Where the plan leaves the tensor in high precision, so do they."""
    tape.spoil()
    shape = (*like[:-1], matrix.shape[1])
    if not isinstance(treatment, Casts):
        return treatment(matrix.view(shape))
    if treatment.rowwise is None:
        return internals.unflatten_rows(matrix, like)
    both = treatment.columnwise is not None and not treatment.chained
    made = linear.copies(matrix, treatment, Needs(True, both), matrix.dtype, slot)
    scale = None if slot is None else slot.scale[slot.position : slot.position + 1].clone()
    return wrap(Operand(made.rowwise, made.columnwise), shape, matrix.dtype, scale)
