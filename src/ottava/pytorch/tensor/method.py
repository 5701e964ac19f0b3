"""How a quantized tensor is made, and made again after an in-place change."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from ottava.common.formats import Casts, Scheme
from ottava.kernels.operands import CastResult, Quantized, Request, ScaleInputs
from ottava.pytorch.functional import reference
from ottava.pytorch.functional.cast import cast, dequantize, empty_result, measure


class Method(NamedTuple):
    """All that a quantizer knows: the schemes, which copies to make and in what layout, and where scales come from."""

    casts: Casts
    rowwise: bool = True  # whether to make this copy
    columnwise: bool = True
    swizzled: bool = False
    scale: Tensor | None = None  # `[1]`: a delayed scheme's multiplier
    amax: Tensor | None = None  # `[1]`: where a delayed scheme records the largest amax that it has seen
    known_amax: Tensor | None = None  # `[1]`: stands in for the measured amax
    process_group: ProcessGroup | None = None  # max-reduce the measured amax over these ranks
    scale_out: Tensor | None = None  # `[1]`: where current scaling leaves its multiplier
    amax_out: Tensor | None = None  # `[1]`: where it leaves its amax

    def is_stateless(self) -> bool:
        """Whether the schemes say it all: it reads and writes no tensor of a quantizer's, and needs no other rank."""
        state = self.scale, self.amax, self.known_amax, self.process_group, self.scale_out, self.amax_out
        return all(each is None for each in state)

    def request(self) -> Request:
        rowwise, columnwise = self.casts.rowwise, self.casts.columnwise
        plain = (self.rowwise and rowwise is None) or (self.columnwise and columnwise is None)
        return Request(
            rowwise if self.rowwise else None, columnwise if self.columnwise else None, plain, swizzled=self.swizzled
        )

    def empty(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> CastResult:
        """Uninitialised copies for a tensor of this shape."""
        template = torch.empty((), dtype=dtype, device=device).expand(matrix_shape(shape))
        request = self.request()
        rowwise, columnwise = (
            _blank_amax(scheme, rows, device)
            for scheme, rows in zip((request.rowwise, request.columnwise), template.shape)
        )
        return _in_te_layout(empty_result(template, request, ScaleInputs(rowwise, columnwise)))

    def apply(self, x: Tensor, into: CastResult | None = None) -> CastResult:
        """The copies of the matrix `x`, written to `into` if that is given."""
        if self.casts.chained and self.columnwise and self.casts.rowwise is not None:
            return self._apply_chained(x, into)
        request = self.request()
        scale_inputs = self._scale_inputs(x, request)
        if self.scale_out is not None or self.amax_out is not None:
            self._report(scale_inputs)
        if into is None:
            return cast(x, request, scale_inputs, self.amax, _in_te_layout(empty_result(x, request, scale_inputs)))
        for copy, amax in zip((into.rowwise, into.columnwise), (scale_inputs.rowwise, scale_inputs.columnwise)):
            if copy is not None and copy.amax is not None and amax is not None:
                copy.amax.copy_(amax)
        return cast(x, request, scale_inputs, self.amax, into)

    def _scale_inputs(self, x: Tensor, request: Request) -> ScaleInputs:
        given = self.known_amax if self.scale is None else self.scale
        for name, state in (("scale", given), ("amax", self.amax)):
            if state is not None and state.device != x.device:
                raise ValueError(
                    f"the quantizer's {name} is on {state.device} but the tensor is on {x.device}; move one"
                )
        if given is not None:
            return ScaleInputs(given, given)
        scale_inputs = measure(x, request.rowwise, request.columnwise)
        if self.process_group is not None:
            amaxes = {id(amax): amax for amax in (scale_inputs.rowwise, scale_inputs.columnwise) if amax is not None}
            for amax in amaxes.values():  # once, if both copies share one
                dist.all_reduce(amax, dist.ReduceOp.MAX, self.process_group)
        return scale_inputs

    def _report(self, scale_inputs: ScaleInputs) -> None:
        amax: Any = scale_inputs.columnwise if scale_inputs.rowwise is None else scale_inputs.rowwise
        values = reference.float_multiplier(amax, self.casts.rowwise), amax  # type: ignore[arg-type]
        for target, value in zip((self.scale_out, self.amax_out), values):
            if target is not None:
                target.view(1).copy_(value.view(1))

    def _apply_chained(self, x: Tensor, into: CastResult | None) -> CastResult:
        """`apply`, where the columnwise copy is made from the decoded rowwise one."""
        casts = self.casts._replace(chained=False)
        first = self._replace(casts=casts, rowwise=True, columnwise=False)
        rowwise = first.apply(x, CastResult(into.rowwise) if into and into.rowwise else None).rowwise
        decoded = dequantize(rowwise, x.shape[1], x.dtype)
        second = self._replace(casts=casts, rowwise=False).apply(decoded, into and into._replace(rowwise=None))
        return second._replace(rowwise=rowwise if self.rowwise else None)


def matrix_shape(shape: Sequence[int]) -> tuple[int, int]:
    """The rows and columns of a tensor whose leading dimensions are flattened."""
    return math.prod(shape[:-1]), shape[-1] if shape else 1


def _blank_amax(scheme: Scheme | None, rows: int, device: torch.device) -> Tensor | None:
    """NVFP4's second level, for a copy with so many rows."""
    if scheme is None or scheme.rule != "e4m3":
        return None
    return torch.zeros(rows if scheme.row_scaled else 1, dtype=torch.float32, device=device)


def _in_te_layout(result: CastResult) -> CastResult:
    """Transformer Engine leaves MXFP8's columnwise data and scales in the orientation of the original."""
    copy: Quantized | None = result.columnwise
    if copy is None or copy.scheme.rule != "e8m0" or copy.scheme.element.bits != 8 or copy.swizzled:
        return result
    data, scale = (t.as_strided(t.shape, (1, t.shape[0])) for t in (copy.data, copy.scale))
    return CastResult(result.rowwise, Quantized(data, scale, None, copy.scheme), result.plain)
