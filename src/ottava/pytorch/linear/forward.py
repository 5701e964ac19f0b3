"""The forward pass of a chain, with or without groups.

Each norm or activation is the source of the next cast, so it is usually not stored in 16 bits.
The pass is a function of its arguments alone, so that a tape can repeat it.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ottava.common.formats import E4M3, TENSOR, Casts, Scheme
from ottava.common.plan import Treatment, bias_dtype
from ottava.kernels.operands import (
    Activated,
    Gathered,
    Grouped,
    Groups,
    Normalized,
    Quantized,
    ScaleInputs,
    Source,
    data_of,
    describe,
)
from ottava.pytorch.functional.activation_amax import measure_activation, sole_amax
from ottava.pytorch.functional.cast import materialize, measure
from ottava.pytorch.functional.copies import (
    Copies,
    Deferred,
    FromRowwise,
    Needs,
    Parts,
    Slot,
    can_swap,
    copies,
    joined,
    stacked,
)
from ottava.pytorch.functional.epilogue import ActivatedProduct, Castable, activated
from ottava.pytorch.functional.norm import NormRequest, normalize
from ottava.pytorch.functional.permute import summed
from ottava.pytorch.functional.slabs import groups_of
from ottava.pytorch.linear import overlap
from ottava.pytorch.linear.agreement import agreement
from ottava.pytorch.linear.chain import Inputs, StageInputs
from ottava.pytorch.linear.gather import InFlight, TokenCopies, start_gather
from ottava.pytorch.linear.job import Extras, Job, SavedChain, SavedStage, StageContext, contexts_of
from ottava.pytorch.parallel.placements import Spread
from ottava.pytorch.runtime import internals
from ottava.pytorch.tensor.frozen import FrozenWeight
from ottava.pytorch.tensor.quantized import QuantizedTensor, as_matrix, as_quantized, dequantized


class Forwarded(NamedTuple):
    output: Tensor
    norm: Tensor | None  # the first stage's, if the chain returns it
    saved: SavedChain


def forward(job: Job, inputs: Inputs, extras: tuple[Extras, ...]) -> Forwarded:
    """Run the chain. `extras` has an entry for each stage, or none at all."""
    chain, x, routes = job.chain, inputs.x, inputs.routes
    shape = x.shape if chain.split is None else chain.split.output_shape(x.shape)
    source: Castable = x
    groups = None
    if inputs.sizes is not None:
        rows = as_matrix(x) if routes is None else Gathered(as_matrix(x), routes.tokens)
        groups = groups_of(inputs.sizes, describe(rows).rows)
        source = Grouped(rows, groups)
    linears, norm_output = contexts_of(job, extras, x.dtype, groups), None
    saved: list[SavedStage] = []
    for linear, tensors in zip(linears, inputs.stages):
        normalized = known = None
        if linear.stage.norm is not None:
            assert not isinstance(source, ActivatedProduct) and (routes is None or saved)
            returned = chain.returns_norm and not saved
            normalized, source, known = _normalize(linear, tensors, materialize(source), returned)
            norm_output = materialize(source) if returned else norm_output
        elif isinstance(source, Activated) and (scheme := _scheme_with_slopes(linears[len(saved) - 1], linear)):
            amax, slopes = measure_activation(source, scheme)
            known, saved[-1] = ScaleInputs(amax, amax), saved[-1]._replace(slopes=slopes)
        linear.show("input", source)
        made = _input_copies(linear, source, known)
        if made.preactivation is not None:  # the previous stage's GEMM ran inside this cast
            saved[-1] = saved[-1]._replace(preactivation=made.preactivation)
        del source  # frees that GEMM's operands
        weight = _weight_copies(linear, tensors.weights, job.sharded)
        last = linear is linears[-1] and linear.stage.activation is None
        out, residual = (inputs.out, inputs.residual) if last else (None, None)
        source, preactivation = _fprop(linear, tensors, made, weight, out, residual)
        assert not isinstance(made.columnwise, InFlight)
        saved.append(
            SavedStage(
                normalized=normalized,
                x=made.columnwise,
                weight=weight.columnwise if linear.wanted.input else None,
                preactivation=preactivation,
                factors=tensors.factors,
                weight_dtype=tensors.weights[0].dtype,
                row_shape=tensors.weights[0].shape[1:],
            )
        )
        del made, weight  # or the rowwise copies would outlive their GEMM
    assert not isinstance(source, ActivatedProduct)
    y = _matrix_of(source)
    if routes is not None and chain.combines:
        y = summed(y, routes.by_token, None)
    if chain.quantized_output:
        y = as_quantized(y, job.plans[-1].output, linears[-1].slot("output"), shape)
    else:
        y = internals.unflatten_rows(y if inputs.out is None else y.detach(), shape)
    if norm_output is not None:  # the caller may change it in place, so backward must not read the same memory
        shared = not isinstance(saved[0].x, Quantized | FromRowwise | None)
        norm_output = internals.unflatten_rows(norm_output.clone() if shared else norm_output, x.shape)
    return Forwarded(y, norm_output, SavedChain(x.shape, x.dtype, groups, tuple(saved), routes))


def _matrix_of(source: Source) -> Tensor:
    """`source` as a tensor. A grouped GEMM already zeroes the rows of no expert, so its result is returned as it is."""
    stored = isinstance(source, Grouped) and isinstance(source.source, Tensor)
    return materialize(source.source if isinstance(source, Grouped) and stored else source)


def _normalize(
    linear: StageContext, tensors: StageInputs, x: Tensor, returned: bool
) -> tuple[Normalized, Source, ScaleInputs | None]:
    """Returns (row statistics, source to cast, its amax). The amax is None unless one serves both copies."""
    casts = linear.plan.input if isinstance(linear.plan.input, Casts) else Casts()
    schemes = [scheme for scheme in (casts.rowwise, casts.columnwise) if scheme is not None]
    stores = returned or casts.rowwise is None
    measures = linear.groups is None and bool(schemes) and all(scheme.needs_sole_amax for scheme in schemes)
    gamma, beta = (p if p is None else p.contiguous() for p in (tensors.gamma, tensors.beta))
    normalized, out, amax = normalize(as_matrix(x), gamma, beta, linear.stage.norm, NormRequest(stores, measures))
    source = normalized if out is None else out
    source = source if linear.groups is None else Grouped(source, linear.groups)
    return normalized, source, ScaleInputs(amax, amax) if measures else None


def _scheme_with_slopes(before: StageContext, after: StageContext) -> Scheme | None:
    """The scheme of the activation between two stages, if it needs one amax, and its gradient will need one too."""
    return sole_amax(after.plan.input) if after.wanted.input and sole_amax(before.plan.grad_output) else None


def _input_copies(linear: StageContext, source: Castable, known: ScaleInputs | None) -> TokenCopies:
    """The input's copies. Under sequence parallelism their all-gather is in flight."""
    treatment, split, for_wgrad = linear.plan.input, linear.column_parallel, linear.wanted.weights
    gathers = split is not None and split.sequence
    if isinstance(source, QuantizedTensor) and not gathers and source.satisfies(treatment, for_wgrad):
        return Copies(source.copies.rowwise, source.copies.columnwise if for_wgrad else None)
    source = as_matrix(source) if isinstance(source, Tensor) else source
    deferred = for_wgrad and linear.stage.saves_input and not gathers
    made = linear.copies("input", source, Needs(rowwise=True, columnwise=for_wgrad and not deferred), known)
    if not deferred:
        return made
    assert isinstance(made, Copies)
    if isinstance(source, ActivatedProduct):
        assert made.preactivation is not None
        source = source.with_result(made.preactivation)
    return made._replace(columnwise=Deferred(source, treatment, linear.dtype, made.scale_inputs))


def _weight_copies(linear: StageContext, weights: tuple[Tensor, ...], sharded: bool) -> Copies:
    """The weight's copies. A dense weight's columnwise copy is cast in backward.

    Experts get both now, unless microscaled or sharded: each sees few tokens, so a second read would cost more.
    """
    treatment, experts = linear.plan.weight, linear.groups and linear.groups.experts
    if linear.extras.watch is not None:
        linear.show("weight", _parts_of(weights, experts, linear.stage.transposed, swapped=False).joined())
    scheme = treatment.columnwise if isinstance(treatment, Casts) else None
    both = experts is not None and linear.wanted.input and scheme is not None and not scheme.microscaled and not sharded
    how = WeightCast(treatment, linear.dtype, experts, both, linear.stage.transposed, linear.spread)
    return linear.extras.cached or cast_weight(how, weights, linear.slot("weight"))


class WeightCast(NamedTuple):
    """How to cast a weight. It is the static key of that cast's tape."""

    treatment: Treatment
    dtype: torch.dtype
    experts: int | None
    both: bool  # make the columnwise copy now, too
    transposed: bool = False  # it is stored `[in, out]`
    spread: Spread = Spread()


def cast_weight(how: WeightCast, weights: tuple[Tensor, ...], slot: Slot | None) -> Copies:
    """The rowwise copy of the weight whose rows lie in `weights`, and its columnwise copy, which may be lazy."""
    weight = weights[0]
    whole = how.experts is None and len(weights) == 1 and not how.transposed
    if whole and isinstance(weight, QuantizedTensor) and (stored := weight.as_weight(how.treatment, how.dtype)):
        return stored
    if how.experts is not None and isinstance(weight, FrozenWeight) and (stored := weight.as_experts(how.treatment)):
        return stored
    parts = _parts_of(weights, how.experts, how.transposed, how.transposed and can_swap(how.treatment))
    agree = agreement(how.treatment, how.spread.outputs, how.spread.inputs, parts.swapped)
    made = copies(parts, how.treatment, Needs(rowwise=True, columnwise=how.both), how.dtype, slot, agree=agree)
    return made if how.both else made._replace(columnwise=Deferred(parts, how.treatment, how.dtype, made.scale_inputs))


def _parts_of(weights: tuple[Tensor, ...], experts: int | None, transposed: bool, swapped: bool) -> Parts:
    """The weight. One that is stored `transposed` is read as it lies if `swapped`, and is otherwise turned round."""
    tensors = tuple([dequantized(weight) for weight in weights])
    if transposed and not swapped:
        tensors = tuple([tensor.mT for tensor in tensors])
    rows = len(tensors) * tensors[0].numel() // tensors[0].shape[-1]
    return Parts(tensors, None if experts is None else Groups(None, experts, rows), swapped)


def _fprop(
    linear: StageContext,
    tensors: StageInputs,
    made: TokenCopies,
    weight: Copies,
    out: Tensor | None,
    residual: Tensor | None,
) -> tuple[Castable, Tensor | None]:
    """The stage's output, as the source of the next cast; and the activation's input, if the GEMM has run."""
    x, dtype, activation, groups = made.rowwise, linear.dtype, linear.stage.activation, linear.groups
    assert x is not None and weight.rowwise is not None
    if linear.plan.calibrating:
        _calibrate(linear, "input", start_gather(x)(), groups, made.picks)
        stored = data_of(weight.rowwise).T if linear.swapped else data_of(weight.rowwise)
        _calibrate(linear, "weight", stored, groups and Groups(None, groups.experts, stored.shape[0]))
    product, bias = linear.product("fprop", made, weight.rowwise), None
    if tensors.biases:
        quantized = linear.row_parallel is None and all(isinstance(copy, Quantized) for copy in (product.a, product.b))
        bias = joined(tensors.biases) if groups is None else stacked(tensors.biases)
        bias = bias.to(bias_dtype(dtype, quantized, torch)).contiguous()
    product = product._replace(bias=bias, residual=None if residual is None else as_matrix(residual))
    if activation is not None and linear.has_epilogue:
        return ActivatedProduct(product, activation, tensors.factors), None
    if linear.row_parallel is None:
        y = overlap.after_gather(product, x, out)
    else:  # the bias is added once, after the sum over the ranks
        y = overlap.before_reduce(product._replace(bias=None), linear.row_parallel.reduce)
        y = y if bias is None else y + bias
    if activation is not None:
        return activated(y, activation, groups, tensors.factors, None), y
    return y if groups is None else Grouped(y, groups), None


def _calibrate(
    linear: StageContext, role: str, matrix: object, groups: Groups | None, picks: Tensor | None = None
) -> None:
    """Record the amax of an operand that stays in high precision."""
    slot = linear.slot(role)
    assert slot is not None and isinstance(matrix, Tensor)
    rows = matrix if picks is None else Gathered(matrix, picks)
    amax = measure(rows if groups is None else Grouped(rows, groups), Scheme(E4M3, TENSOR, "fp32"), None).rowwise
    assert amax is not None
    slot.record(amax)
