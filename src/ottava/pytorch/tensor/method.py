"""How a quantized tensor is made, and made again after an in-place change."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from ottava.common.formats import Casts, Element, Scheme
from ottava.kernels.operands import CastResult, Quantized, Request, ScaleInputs
from ottava.pytorch.constants import ELEMENTS, TE_DType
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
    unpadded: bool = False  # the copies are a caller's buffers, without the padding or alignment that kernels need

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
        scale_inputs = ScaleInputs(rowwise, columnwise)
        return _untransposed(template, request, scale_inputs) or empty_result(template, request, scale_inputs)

    def padded(self, copies: CastResult, shape: Sequence[int]) -> CastResult:
        """These copies of a tensor of this shape, in new memory if kernels cannot take them where they lie."""
        if not self.unpadded:
            return copies
        padded = self.empty(shape, torch.float32, tensors_of(copies)[0].device)
        for tensor in tensors_of(padded):
            _computable(tensor).zero_()
        return _copy_corners(padded, copies)

    def apply(self, x: Tensor, into: CastResult | None = None) -> CastResult:
        """The copies of the matrix `x`, written to `into` if that is given."""
        if self.unpadded and into is not None:
            return _copy_corners(into, self._replace(unpadded=False).apply(x, self.padded(into, x.shape)))
        if self.casts.chained and self.columnwise and self.casts.rowwise is not None:
            return self._apply_chained(x, into)
        request = self.request()
        scale_inputs = self._scale_inputs(x, request)
        if self.scale_out is not None or self.amax_out is not None:
            self._report(scale_inputs)
        if into is None:
            return cast(x, request, scale_inputs, self.amax, _untransposed(x, request, scale_inputs))
        for copy, amax in zip((into.rowwise, into.columnwise), (scale_inputs.rowwise, scale_inputs.columnwise)):
            if copy is not None and copy.amax is not None and amax is not None:
                copy.amax.copy_(amax)
        return cast(x, request, scale_inputs, self.amax, into)

    def apply_unless(self, noop_flag: Tensor, x: Tensor, into: CastResult) -> None:
        """`apply`, undone on the device if the one element of `noop_flag` is non-zero. Nothing waits for that."""
        if not isinstance(noop_flag, Tensor) or noop_flag.numel() != 1:
            found = f"of shape {tuple(noop_flag.shape)}" if isinstance(noop_flag, Tensor) else repr(noop_flag)
            raise ValueError(f"noop_flag is {found}; pass a tensor of one element")
        if noop_flag.device != x.device and not noop_flag.is_cpu:
            raise ValueError(f"noop_flag is on {noop_flag.device} but the tensor is on {x.device}; move it there")
        state = [tensor for tensor in (self.amax, self.scale_out, self.amax_out) if tensor is not None]
        written = [_computable(tensor) for tensor in (*tensors_of(into), *state)]
        skips, before = noop_flag.reshape(()) != 0, [tensor.clone() for tensor in written]
        self.apply(x, into)
        for now, old in zip(written, before):
            now.copy_(torch.where(skips, old, now))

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


def tensors_of(copies: CastResult) -> list[Tensor]:
    """The inner tensors: the codes, scales and amax of each copy, and any plain matrix."""
    tensors: list[Tensor] = []
    for copy in copies.rowwise, copies.columnwise:
        if copy is not None:
            tensors += (copy.data, copy.scale) if copy.amax is None else (copy.data, copy.scale, copy.amax)
    return tensors if copies.plain is None else [*tensors, copies.plain]


def element_of(name: str, dtype: Any, bits: int) -> Element:
    """The element of so many bits that the argument `name` names, as a `DType` or as a dtype of torch."""
    element = ELEMENTS.get(TE_DType.get(dtype, dtype))
    if element is None or element.bits != bits:
        choices = " or ".join(f"DType.{key.name}" for key, value in ELEMENTS.items() if value.bits == bits)
        raise ValueError(f"{name}={dtype!r} must be {choices}")
    return element


def _computable(tensor: Tensor) -> Tensor:
    """Codes and microscales as bytes, since torch has few ops for their own dtypes."""
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor


def _copy_corners(target: CastResult, source: CastResult) -> CastResult:
    """`target`, filled from `source`, which holds the same copies with other padding."""
    for ours, theirs in zip(tensors_of(target), tensors_of(source), strict=True):
        corner = tuple([slice(min(sizes)) for sizes in zip(ours.shape, theirs.shape)])
        _computable(ours)[corner].copy_(_computable(theirs)[corner])
    return target


def _blank_amax(scheme: Scheme | None, rows: int, device: torch.device) -> Tensor | None:
    """NVFP4's second level, for a copy with so many rows."""
    if scheme is None or scheme.rule != "e4m3":
        return None
    return torch.zeros(rows if scheme.row_scaled else 1, dtype=torch.float32, device=device)


def _untransposed(x: Tensor, request: Request, scale_inputs: ScaleInputs) -> CastResult | None:
    """Storage whose columnwise copy lies as `x` does, as Transformer Engine has unswizzled MXFP8. Otherwise None."""
    scheme = request.columnwise
    if scheme is None or scheme.rule != "e8m0" or scheme.element.bits != 8 or request.swizzled:
        return None
    result = empty_result(x, request, scale_inputs)
    assert result.columnwise is not None
    data, scale = (t.as_strided(t.shape, (1, t.shape[0])) for t in (result.columnwise.data, result.columnwise.scale))
    return CastResult(result.rowwise, Quantized(data, scale, None, scheme), result.plain)
