"""The forward pass of a chain, with or without groups.

Each norm or activation is the source of the next cast, so it is never stored in 16 bits unless a high-precision GEMM
needs it. The pass is a function of its arguments alone, so that a tape can repeat it.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ottava.common.formats import E4M3, ROW, TENSOR, Casts, Scheme
from ottava.common.plan import Treatment, bias_dtype
from ottava.kernels.operands import Grouped, Groups, Normalized, Product, Quantized, ScaleInputs, Source
from ottava.pytorch.functional.cast import materialize, measure
from ottava.pytorch.functional.copies import (
    Chained,
    Copies,
    Deferred,
    Needs,
    Parts,
    Slot,
    copies,
    joined,
    stacked,
)
from ottava.pytorch.functional.epilogue import ActivatedProduct, activated
from ottava.pytorch.functional.norm import normalize
from ottava.pytorch.functional.slabs import groups_of
from ottava.pytorch.linear import overlap
from ottava.pytorch.linear.chain import Inputs, StageInputs
from ottava.pytorch.linear.gather import Coming, Gathered, Gathering, arriving
from ottava.pytorch.linear.job import Extras, Job, Kept, Linear, Saved, linears_of
from ottava.pytorch.runtime import internals
from ottava.pytorch.tensor.quantized import QuantizedTensor, as_matrix, as_quantized, dequantized


class Forwarded(NamedTuple):
    output: Tensor
    norm: Tensor | None  # the first stage's, if the chain returns it
    saved: Saved


def forward(job: Job, inputs: Inputs, extras: tuple[Extras, ...]) -> Forwarded:
    """Run the chain. `extras` has an entry for each stage, or none at all."""
    chain, x = job.chain, inputs.x
    shape = x.shape if chain.split is None else chain.split.output_shape(x.shape)
    groups = None if inputs.sizes is None else groups_of(inputs.sizes, x.numel() // x.shape[-1])
    linears, norm_output = linears_of(job, extras, x.dtype, groups), None
    source: Source | ActivatedProduct = x if groups is None else Grouped(as_matrix(x), groups)
    kept: list[Kept] = []
    for linear, tensors in zip(linears, inputs.stages):
        normalized = known = None
        if linear.stage.norm is not None:
            assert not isinstance(source, ActivatedProduct)
            returned = chain.returns_norm and not kept
            normalized, source, known = _normalize(linear, tensors, materialize(source), returned)
            norm_output = materialize(source) if returned else norm_output
        linear.show("input", source)
        made = _input_copies(linear, source, known)
        if made.preactivation is not None:  # the last stage's GEMM has run only now
            kept[-1] = kept[-1]._replace(preactivation=made.preactivation)
        del source  # frees that GEMM's operands
        weight = _weight_copies(linear, tensors.weights, job.sharded)
        last = linear is linears[-1] and linear.stage.activation is None
        source, preactivation = _fprop(linear, tensors, made, weight, inputs.out if last else None)
        first, columnwise = tensors.weights[0], weight.columnwise if linear.wanted.input else None
        assert not isinstance(made.columnwise, Coming)
        kept.append(
            Kept(normalized, made.columnwise, columnwise, preactivation, tensors.factors, first.dtype, first.shape[1:])
        )
        del made, weight  # or the rowwise copies would outlive their GEMM
    assert not isinstance(source, ActivatedProduct)
    y = _matrix_of(source)
    if chain.quantized_output:
        y = as_quantized(y, job.plans[-1].output, linears[-1].slot("output"), shape)
    else:
        y = internals.unflatten_rows(y if inputs.out is None else y.detach(), shape)
    if norm_output is not None:  # the caller may change it in place, so backward must not read the same memory
        shared = not isinstance(kept[0].x, Quantized | Chained | None)
        norm_output = internals.unflatten_rows(norm_output.clone() if shared else norm_output, x.shape)
    return Forwarded(y, norm_output, Saved(x.shape, x.dtype, groups, tuple(kept)))


def _matrix_of(source: Source) -> Tensor:
    """A GEMM leaves zeros in the tail of its result, so that needs no pass."""
    stored = isinstance(source, Grouped) and isinstance(source.source, Tensor)
    return materialize(source.source if isinstance(source, Grouped) and stored else source)


def _normalize(
    linear: Linear, tensors: StageInputs, x: Tensor, returned: bool
) -> tuple[Normalized, Source, ScaleInputs | None]:
    """The row statistics; the source of the input's cast; and the amax of that, if one serves both copies."""
    casts = linear.plan.input if isinstance(linear.plan.input, Casts) else Casts()
    schemes = [scheme for scheme in (casts.rowwise, casts.columnwise) if scheme is not None]
    stores = returned or casts.rowwise is None
    one_amax = bool(schemes) and all(s.needs_amax and s.block != ROW and s.hadamard is None for s in schemes)
    measures = one_amax and linear.groups is None
    gamma, beta = (p if p is None else p.contiguous() for p in (tensors.gamma, tensors.beta))
    normalized, out, amax = normalize(as_matrix(x), gamma, beta, linear.stage.norm, stores, measures)
    source = normalized if out is None else out
    source = source if linear.groups is None else Grouped(source, linear.groups)
    return normalized, source, ScaleInputs(amax, amax) if measures else None


def _input_copies(linear: Linear, source: Source | ActivatedProduct, known: ScaleInputs | None) -> Copies | Gathered:
    """Under sequence parallelism they are still on their way."""
    treatment, slot = linear.plan.input, linear.slot("input")
    split, for_wgrad = linear.by_columns, linear.wanted.weights
    gathers = split is not None and split.sequence
    if isinstance(source, QuantizedTensor) and not gathers and source.satisfies(treatment, for_wgrad):
        return Copies(source.copies.rowwise, source.copies.columnwise if for_wgrad else None)
    source = as_matrix(source) if isinstance(source, Tensor) else source
    if split is not None and gathers:
        assert not isinstance(source, ActivatedProduct)
        needs = Needs(True, for_wgrad)
        return Gathering(source, treatment, needs, linear.dtype, slot, split.ranks, known, True).start()
    deferred = for_wgrad and linear.stage.saves_input
    made = copies(source, treatment, Needs(True, for_wgrad and not deferred), linear.dtype, slot, known)
    if not deferred:
        return made
    if isinstance(source, ActivatedProduct):
        assert made.preactivation is not None
        source = source.given(made.preactivation)
    return made._replace(columnwise=Deferred(source, treatment, linear.dtype, made.scale_inputs))


def _weight_copies(linear: Linear, weights: tuple[Tensor, ...], sharded: bool) -> Copies:
    """Backward casts a dense weight again. An expert sees few tokens, so reading its weight twice would cost more."""
    treatment, experts = linear.plan.weight, linear.groups and linear.groups.experts
    if linear.extras.watch is not None:
        linear.show("weight", _parts_of(weights, experts).joined())
    scheme = treatment.columnwise if isinstance(treatment, Casts) else None
    both = experts is not None and linear.wanted.input and scheme is not None and not scheme.microscaled and not sharded
    return linear.extras.cached or cast_weight(
        WeightJob(treatment, linear.dtype, experts, both), weights, linear.slot("weight")
    )


class WeightJob(NamedTuple):
    treatment: Treatment
    dtype: torch.dtype
    experts: int | None
    both: bool  # make the columnwise copy now, too


def cast_weight(job: WeightJob, weights: tuple[Tensor, ...], slot: Slot | None) -> Copies:
    """The rowwise copy of the weight whose rows lie in `weights`, and its columnwise copy, which may be lazy."""
    first = weights[0]
    whole = job.experts is None and len(weights) == 1
    if whole and isinstance(first, QuantizedTensor) and (stored := first.as_weight(job.treatment, job.dtype)):
        return stored
    parts = _parts_of(weights, job.experts)
    made = copies(parts.joined(), job.treatment, Needs(True, job.both), job.dtype, slot)
    return made if job.both else made._replace(columnwise=Deferred(parts, job.treatment, job.dtype, made.scale_inputs))


def _parts_of(weights: tuple[Tensor, ...], experts: int | None) -> Parts:
    tensors = tuple([dequantized(weight) for weight in weights])
    if experts is None:
        return Parts(tensors)
    return Parts(tensors, Groups(None, experts, len(tensors) * tensors[0].numel() // tensors[0].shape[-1]))


def _fprop(
    linear: Linear, tensors: StageInputs, made: Copies | Gathered, weight: Copies, out: Tensor | None
) -> tuple[Source | ActivatedProduct, Tensor | None]:
    """The stage's output, as the source of the next cast; and the activation's input, if the GEMM has run."""
    x, dtype, activation, groups = made.rowwise, linear.dtype, linear.stage.activation, linear.groups
    assert x is not None and weight.rowwise is not None
    if linear.plan.calibrating:
        _calibrate(linear, "input", arriving(x)(), groups)
        _calibrate(linear, "weight", weight.rowwise, _parts_of(tensors.weights, groups and groups.experts).groups)
    own, bias = x.own if isinstance(x, Coming) else x, None
    if tensors.biases:
        quantized = isinstance(own, Quantized) and isinstance(weight.rowwise, Quantized) and linear.by_rows is None
        bias = joined(tensors.biases) if groups is None else stacked(tensors.biases)
        bias = bias.to(bias_dtype(dtype, quantized, torch)).contiguous()
    product = Product(own, weight.rowwise, dtype, bias, linear.plan.promote.fprop, groups)
    if activation is not None and linear.fuses:
        return ActivatedProduct(product, activation, tensors.factors), None
    if linear.by_rows is None:
        y = overlap.after_gather(product, x, out)
    else:  # the bias is added once, after the sum over the ranks
        y = overlap.before_reduce(product._replace(bias=None), linear.by_rows.reduce)
        y = y if bias is None else y + bias
    if activation is not None:
        return activated(y, activation, groups, tensors.factors, None), y
    return y if groups is None else Grouped(y, groups), None


def _calibrate(linear: Linear, role: str, matrix: object, groups: Groups | None) -> None:
    """Record the amax of an operand that stays in high precision."""
    slot = linear.slot(role)
    assert slot is not None and isinstance(matrix, Tensor)
    amax = measure(matrix if groups is None else Grouped(matrix, groups), Scheme(E4M3, TENSOR, "fp32"), None).rowwise
    assert amax is not None
    slot.record(amax)
