"""The codes of each weight: how the forward pass casts it, and the same cast into a layout."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ottava.common.formats import E4M3, TENSOR, Casts, Scheme, ceil_div, changed
from ottava.common.plan import FORWARD_ROLES, Treatment
from ottava.integrations.serving.contents import Whole
from ottava.integrations.serving.layouts import Coded, Layout
from ottava.kernels.operands import Quantized
from ottava.pytorch.functional import reference
from ottava.pytorch.linear.state import state_of
from ottava.pytorch.module.base import TransformerEngineBaseModule
from ottava.pytorch.module.grouped import ExpertLinears
from ottava.pytorch.scaling.autocast import current_scope
from ottava.pytorch.tensor import grid
from ottava.pytorch.tensor.quantized import QuantizedTensor, dequantized
from ottava.pytorch.tools import survey

# A delayed scale suits a weight if it takes the amax into this range, as shares of the value that it aims for. Above
# it, clipping exceeds rounding. Below it, small values begin to vanish.
_LOWEST, _HIGHEST = 1 / 16, 17 / 16


class Cast(NamedTuple):
    """What a layer's forward pass does to the weight of one GEMM, or to a 3-D stack of experts' weights."""

    attributes: tuple[str, ...]  # of the parameters that hold its rows
    treatment: Treatment = Casts()
    delayed: Tensor | None = None  # the delayed scale of each matrix
    margin: float = 0.0
    takes_stored: bool = True  # it uses the codes of a parameter that is stored quantized

    @property
    def scheme(self) -> Scheme | None:
        """None in high precision, and for a user's own quantizer."""
        return self.treatment.rowwise if isinstance(self.treatment, Casts) else None

    @property
    def quantizes(self) -> bool:
        return self.scheme is not None or not isinstance(self.treatment, Casts)


def is_foreign_experts(layer: nn.Module) -> bool:
    """Whether these are experts of transformers, converted or not."""
    return hasattr(type(layer), "_apply_gate") and "has_gate" in vars(layer)


def casts_of(layer: Any, name: str) -> list[Cast]:
    """The casts of all the layer's weights, under its bound recipe or the enclosing `autocast`'s."""
    if isinstance(layer, TransformerEngineBaseModule):
        stages = [names.weights for names in layer._names]
    elif is_foreign_experts(layer):
        stages = [("gate_up_proj" if layer.has_gate else "up_proj",), ("down_proj",)]
    elif survey.is_linear(layer):
        stages = [("weight",)]
    else:
        raise NotImplementedError(f"an export cannot tell which of {name}'s parameters its linears multiply by")
    if (state := state_of(layer)) is None:
        return list(map(Cast, stages))
    casts = []
    for stage, (attributes, plan) in enumerate(zip(stages, state.plans(current_scope()))):
        cast = Cast(attributes, plan.weight, takes_stored=not isinstance(layer, ExpertLinears))
        if plan.delay is not None:
            scaling = state.delayed.scaling
            scales = torch.ones(state.delayed.gemms * len(FORWARD_ROLES)) if scaling is None else scaling.forward.scale
            by_expert = scales.view(-1, len(stages), len(FORWARD_ROLES))[:, stage, FORWARD_ROLES.index("weight")]
            cast = cast._replace(delayed=by_expert, margin=plan.delay.margin)
        if isinstance(layer, ExpertLinears) and not layer.single_grouped_weight:
            casts += [_of_expert(cast, index)._replace(attributes=(each,)) for index, each in enumerate(attributes)]
        else:
            casts.append(cast)
    return casts


def _of_expert(cast: Cast, index: int) -> Cast:
    return cast if cast.delayed is None else cast._replace(delayed=cast.delayed[index : index + 1])


def encode(cast: Cast, parts: list[Whole], layout: Layout) -> list[Coded]:
    """The codes of each part of a weight, or of each matrix of a stack. They are `cast`'s, if `layout` holds those."""
    first = parts[0].base
    stored = _stored_copy(cast, parts, layout)
    if first.ndim == 3 and stored is not None:
        whole, rows = _in_layout(stored, first.shape[-1], layout), first.shape[1]
        return [whole.rows(start, start + rows) for start in range(0, len(whole.codes), rows)]
    if first.ndim == 3:
        return [encode(_of_expert(cast, i), [matrix], layout)[0] for i, matrix in enumerate(parts[0].matrices())]
    if stored is not None:
        return [_in_layout(stored, first.shape[-1], layout)]

    scheme = cast.scheme if cast.scheme is not None and layout.holds(cast.scheme) else layout.scheme
    values = [part.values() for part in parts]
    scale_input = torch.cat([reference.amax(matrix).float() for matrix in values]).amax(0, keepdim=True)
    if scheme.rule == "delayed":
        scale_input = _delayed_scale(cast, scale_input)
    copies = [
        grid.encoded(matrix, _keeping_update(scheme, part, scale_input), scale_input)
        for part, matrix in zip(parts, values)
    ]
    return [_in_layout(copy, first.shape[-1], layout) for copy in copies]


def _stored_copy(cast: Cast, parts: list[Whole], layout: Layout) -> Quantized | None:
    """The copy that the weight is stored as, if the forward pass uses it and `layout` can."""
    (weight, update), *others = parts
    if others or update is not None or not (cast.takes_stored and isinstance(weight, QuantizedTensor)):
        return None
    copy: Any = weight.copies.rowwise
    return copy if weight.satisfies(cast.treatment, False) and layout.holds(copy.scheme) and not copy.swizzled else None


def _keeping_update(scheme: Scheme, part: Whole, scale_input: Tensor) -> Scheme:
    """Where adapters add to decoded codes, the nearest codes are the old ones. Stochastic rounding keeps the update."""
    rounds_away = part.update is not None and _has_codes(dequantized(part.base), scheme, scale_input)
    return changed(scheme, stochastic=True) if rounds_away else scheme


def _has_codes(base: Tensor, scheme: Scheme, scale_input: Tensor) -> bool:
    """Under the weight's own amax, or under the one that it shares, which the update has moved a little."""
    own = scheme.rule != "delayed" and grid.is_on_grid(base, scheme)
    return own or grid.is_on_grid(base, scheme, scale_input)


def _delayed_scale(cast: Cast, amax: Tensor) -> Tensor:
    """The layer's delayed scale; or if that does not suit `amax`, the one that the next step would give."""
    assert cast.delayed is not None
    scale, peak, aim = float(cast.delayed), float(amax), E4M3.max * 2.0**-cast.margin
    if not _LOWEST * aim <= peak * scale <= _HIGHEST * E4M3.max:
        scale = min(aim / peak, reference.F32_MAX) if peak else 1.0
    return torch.full_like(amax, scale)


def _in_layout(copy: Quantized, columns: int, layout: Layout) -> Coded:
    """`copy` without its padding, and with a scale for each of the layout's blocks."""
    scheme, (height, width) = copy.scheme, layout.scheme.block
    down, across = ceil_div(len(copy.data), height) if height else 1, ceil_div(columns, width) if width else 1
    scales = copy.scale.expand(down, across) if scheme.block == TENSOR else copy.scale[:down, :across]
    codes = copy.data[:, :columns] if scheme.element.bits == 8 else copy.data.view(torch.uint8)[:, : columns // 2]
    scales = scales.view(torch.uint8) if scheme.rule == "e8m0" else scales
    return Coded(codes, scales, copy.amax, height, scheme.two_level_max)
