"""Quantized copies, joined across ranks and cut into runs of rows. Their scales go by way of a plain matrix."""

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

TILE = 128  # rows that share no scale with others, in any scheme and layout


def all_gather(copy: Operand, axis: int, ranks: Ranks) -> Callable[[slice], Operand]:
    """The function that waits, and joins the copies of a run of ranks along the `axis` that holds their tokens."""
    if isinstance(copy, Tensor):
        return _gather_along(copy, axis, ranks)
    data = _gather_along(copy.data.view(torch.uint8), axis, ranks)  # process groups know bytes, but few formats
    shared = copy.scheme.block == TENSOR or (copy.scheme.block == ROW and axis == 1)
    scales = None if shared else _gather_along(_pick_out(copy), axis, ranks)

    def finish(run: slice) -> Quantized:
        joined = copy._replace(data=data(run).view(copy.data.dtype))
        return joined if scales is None else _scaled_by(joined, scales(run))

    return finish


def _gather_along(x: Tensor, axis: int, ranks: Ranks) -> Callable[[slice], Tensor]:
    arrival = functools.cache(collectives.all_gather(x[None], ranks))
    return lambda run: arrival()[run].movedim(0, axis).flatten(axis, axis + 1)


def split(copy: Operand, rows: int) -> list[Operand]:
    """Runs of so many rows, a multiple of `TILE`."""
    if isinstance(copy, Tensor):
        return list(copy.split(rows))
    parts = [copy._replace(data=data) for data in copy.data.split(rows)]
    if copy.scheme.block == TENSOR:
        return list(parts)
    return list(map(_scaled_by, parts, _pick_out(copy).split(rows // _rows_per_line(copy))))


def _scaled_by(copy: Quantized, scales: Tensor) -> Quantized:
    return copy._replace(scale=_lay_out(copy, scales))


def _rows_per_line(copy: Quantized) -> int:
    """Of the plain matrix. Swizzled scales lie in tiles of 128 rows by 4 blocks, row by row."""
    return TILE if copy.swizzled else rows_per_scale(copy.scheme)


def _scales_in_use(copy: Quantized) -> Tensor:
    """As a view whose rows and columns follow those of the codes."""
    scale = copy.scale.view(torch.uint8) if copy.scheme.microscaled else copy.scale
    lines, block = ceil_div(copy.data.shape[0], _rows_per_line(copy)), copy.scheme.block[1]
    if copy.swizzled:
        return scale.view(lines, TILE * scale.shape[1])
    return scale[:lines, : copy.width // block if block else 1]


def _empty_scale(copy: Quantized, scales: Tensor) -> Tensor:
    return empty_quantized(copy.data.shape[0], copy.width, copy.scheme, scales.device, None, copy.swizzled).scale


def _laid_out(copy: Quantized, scales: Tensor) -> Tensor:
    copy = copy._replace(scale=_empty_scale(copy, scales))
    _scales_in_use(copy).copy_(scales)
    return copy.scale


def _picked_out(copy: Quantized) -> Tensor:
    return _scales_in_use(copy).clone(memory_format=torch.contiguous_format)


def _problem(copy: Quantized, *_: Tensor) -> tuple[Scheme, torch.device]:
    return copy.scheme, copy.data.device


# From the GEMM's layout of scales to a plain matrix, and back. They are ops because Inductor cannot copy E8M0.
_pick_out = Op("pick_out_scales", _problem, _picked_out, [Backend("torch", _picked_out)])
_lay_out = Op("lay_out_scales", _problem, _empty_scale, [Backend("torch", _laid_out)])
