"""One amax for a dense activation, and one for its gradient. The first pass leaves slopes that shorten the second."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ottava import kernels
from ottava.common.formats import Casts, Scheme, ceil_div
from ottava.common.plan import Treatment
from ottava.kernels.operands import STRIP, Activated, ActivationGrad, describe
from ottava.pytorch.functional import reference, sources
from ottava.pytorch.runtime.op import Op, filling, triton_or_reference


class Measured(NamedTuple):
    amax: Tensor  # `[1]`
    slopes: Tensor  # FP32 `[rows, strips]`: the largest magnitude of a derivative in each `STRIP` outputs


def sole_amax(treatment: Treatment) -> Scheme | None:
    """The scheme of both copies, if it needs the amax of the matrix as it is, and no other."""
    if not isinstance(treatment, Casts) or (scheme := treatment.rowwise) is None or scheme != treatment.columnwise:
        return None
    return scheme if scheme.needs_sole_amax else None


def _amax(source: Activated | ActivationGrad, scheme: Scheme) -> Tensor:
    x = sources.compute(source)
    return reference.amax(x if scheme.amax_before_rounding else x.to(source.x.dtype).float())


def _empty(source: Activated, scheme: Scheme) -> Measured:
    rows, columns, _, device = describe(source)
    slopes = torch.empty(rows, ceil_div(columns, STRIP), dtype=torch.float32, device=device)
    return Measured(slopes.new_zeros(1), slopes)


def _triton(source: Activated, scheme: Scheme, into: Measured) -> None:
    kernels.quantize.activation_amax.measure(source, scheme, into.slopes, into.amax)


def _reference(source: Activated, scheme: Scheme) -> Measured:
    (x, activation), (rows, columns, _, _) = source, describe(source)
    slopes = sources.compute(ActivationGrad(x, x.new_ones(rows, columns), activation)).abs()
    slopes = slopes.where(~slopes.isnan(), 0)
    if activation.gated:
        slopes = slopes.unflatten(1, (-1, 2, activation.interleave or columns)).amax(2).flatten(1)
    strips = F.pad(slopes, (0, -columns % STRIP)).unflatten(1, (-1, STRIP))
    return Measured(_amax(source, scheme), strips.amax(2))


# measure_activation(source, scheme): the amax that `scheme` needs, and the slopes for `measure_gradient`
measure_activation = Op(
    "activation_amax",
    lambda source, scheme: (scheme, source.x.device),
    _empty,
    triton_or_reference(filling(_empty, _triton), _reference),
)


def _zero(source: ActivationGrad, scheme: Scheme, slopes: Tensor) -> Tensor:
    return slopes.new_zeros(1)


# measure_gradient(source, scheme, slopes): the amax that `scheme` needs, `[1]`
measure_gradient = Op(
    "activation_grad_amax",
    lambda source, scheme, slopes: (scheme, slopes.device),
    _zero,
    triton_or_reference(
        filling(_zero, lambda *args: kernels.quantize.activation_amax.measure(*args)),
        lambda source, scheme, slopes: _amax(source, scheme),
    ),
)
