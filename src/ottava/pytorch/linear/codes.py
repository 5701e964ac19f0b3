"""All-gathers and splits of quantized copies. Scales are unpacked from the GEMM's layout to a 2-D matrix first."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from ottava.common.dispatch import Backend
from ottava.common.formats import ROW, TENSOR, Scheme, ceil_div
from ottava.kernels.operands import Operand, Quantized, empty_quantized, rows_per_scale
from ottava.pytorch.parallel import collectives
from ottava.pytorch.parallel.collectives import Ranks
from ottava.pytorch.runtime.op import Op

ROW_ALIGNMENT = 128  # runs of this many rows share no scale with each other, in any scheme and layout


def all_gather(copy: Operand, axis: int, ranks: Ranks) -> Callable[[slice], Operand]:
    """Start the gather. Returns `wait(rank_slice)`, which joins those ranks' copies along their token `axis`."""
    if isinstance(copy, Tensor):
        return _gather_along(copy, axis, ranks)
    data = _gather_along(copy.data.view(torch.uint8), axis, ranks)  # process groups know bytes, but few formats
    shared = copy.scheme.block == TENSOR or (copy.scheme.block == ROW and axis == 1)
    scales = None if shared else _gather_along(_unpack_scales(copy), axis, ranks)
    amaxes = (
        _gather_along(copy.amax, 0, ranks) if copy.amax is not None and copy.scheme.row_scaled and axis == 0 else None
    )

    def wait(rank_slice: slice) -> Quantized:
        amax = copy.amax if amaxes is None else amaxes(rank_slice)
        joined = copy._replace(data=data(rank_slice).view(copy.data.dtype), amax=amax)
        return joined if scales is None else _scaled_by(joined, scales(rank_slice))

    return wait


def _gather_along(x: Tensor, axis: int, ranks: Ranks) -> Callable[[slice], Tensor]:
    arrival = functools.cache(collectives.all_gather(x[None], ranks))
    return lambda rank_slice: arrival()[rank_slice].movedim(0, axis).flatten(axis, axis + 1)


def split(copy: Operand, rows: int) -> list[Operand]:
    """Split `copy` into pieces of `rows` rows, a multiple of `ROW_ALIGNMENT`."""
    if isinstance(copy, Tensor):
        return list(copy.split(rows))
    parts = [copy._replace(data=data) for data in copy.data.split(rows)]
    if copy.amax is not None and copy.scheme.row_scaled:
        parts = [part._replace(amax=amax) for part, amax in zip(parts, copy.amax.split(rows))]
    if copy.scheme.block == TENSOR:
        return list(parts)
    return list(map(_scaled_by, parts, _unpack_scales(copy).split(rows // _rows_per_scale_row(copy))))


def _scaled_by(copy: Quantized, scales: Tensor) -> Quantized:
    return copy._replace(scale=_pack_scales(copy, scales))


def _rows_per_scale_row(copy: Quantized) -> int:
    """Rows of codes for each row of unpacked scales. Swizzled scales lie in tiles of 128 rows by 4 blocks."""
    return ROW_ALIGNMENT if copy.swizzled else rows_per_scale(copy.scheme)


def _scales_in_use(copy: Quantized) -> Tensor:
    """The scales without their padding, as a view whose rows and columns follow those of the codes."""
    scale = copy.scale.view(torch.uint8) if copy.scheme.microscaled else copy.scale
    scale_rows, block = ceil_div(copy.data.shape[0], _rows_per_scale_row(copy)), copy.scheme.block[1]
    if copy.swizzled:
        return scale.view(scale_rows, ROW_ALIGNMENT * scale.shape[1])
    return scale[:scale_rows, : copy.width // block if block else 1]


def _empty_scale(copy: Quantized, scales: Tensor) -> Tensor:
    return empty_quantized(copy.data.shape[0], copy.width, copy.scheme, scales.device, None, copy.swizzled).scale


def _pack_scales_torch(copy: Quantized, scales: Tensor) -> Tensor:
    copy = copy._replace(scale=_empty_scale(copy, scales))
    _scales_in_use(copy).copy_(scales)
    return copy.scale


def _unpack_scales_torch(copy: Quantized) -> Tensor:
    return _scales_in_use(copy).clone(memory_format=torch.contiguous_format)


def _problem(copy: Quantized, *_: Tensor) -> tuple[Scheme, torch.device]:
    return copy.scheme, copy.data.device


# From the GEMM's layout of scales to a 2-D matrix, and back. They are ops because Inductor cannot copy E8M0.
_unpack_scales = Op("pick_out_scales", _problem, _unpack_scales_torch, [Backend("torch", _unpack_scales_torch)])
_pack_scales = Op("lay_out_scales", _problem, _empty_scale, [Backend("torch", _pack_scales_torch)])
