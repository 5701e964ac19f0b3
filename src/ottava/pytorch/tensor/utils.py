"""For distributed optimizers, which keep a flat FP32 shard of each quantized weight and all-gather only its codes."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed import ProcessGroup

from ottava.common.formats import TENSOR, Scheme, ceil_div
from ottava.kernels.operands import Quantized
from ottava.pytorch.functional import copies, reference
from ottava.pytorch.functional.transpose import SYMMETRIC
from ottava.pytorch.tensor.method import matrix_shape
from ottava.pytorch.tensor.quantized import QuantizedTensor

__all__ = ["cast_master_weights_to_fp8", "post_all_gather_processing", "quantize_master_weights", "replace_raw_data"]


def _rowwise(weight: object) -> Quantized:
    """The weight's rowwise copy. Raises unless the whole weight can be rebuilt from that copy's codes."""
    if not isinstance(weight, QuantizedTensor):
        raise TypeError(f"the weight is a {type(weight).__name__}; build its layer under quantized_model_init")
    copy = weight.copies.rowwise
    if copy is None or copy.scheme.block not in SYMMETRIC or copy.scheme.rule == "delayed":
        raise NotImplementedError(
            f"a {copy and copy.scheme} weight cannot be rebuilt from its rows' codes; gather it and call quantize_"
        )
    return copy


def replace_raw_data(tensor: QuantizedTensor, new_raw_data: Tensor) -> None:
    """Move the codes into the caller's buffer of bytes, where they then stay."""
    copy, shape = _rowwise(tensor), matrix_shape(tensor.shape)
    if copy.width != shape[1]:
        raise ValueError(f"rows of {shape[1]} codes are stored padded; use a multiple of {copy.scheme.alignment}")
    found = new_raw_data.dtype, new_raw_data.numel(), new_raw_data.device, new_raw_data.is_contiguous()
    if found != (torch.uint8, tensor.numel(), tensor.device, True):
        raise ValueError(f"new_raw_data is {found[:3]}; pass {tensor.numel()} contiguous bytes on {tensor.device}")
    data = new_raw_data.detach().view(shape).copy_(copy.data.view(torch.uint8))
    tensor.copies = tensor.copies._replace(rowwise=copy._replace(data=data.view(copy.data.dtype)))


@torch.no_grad()
def quantize_master_weights(
    model_weights: Sequence[QuantizedTensor],
    master_weights: Sequence[Tensor | None],
    start_offsets: Sequence[int | None],
    group: ProcessGroup | None,
    fsdp_shard_model_weights: None = None,
    manual_post_all_gather_processing: bool = False,
) -> None:
    """Write each flat shard's codes into its weight, from its offset on. A rank that has none of a weight passes None.

    The scales are those of the whole weights, through one all-reduce over `group`. Gather the codes next, and then with
    `manual_post_all_gather_processing` call `post_all_gather_processing`; without it, columnwise copies are dropped.
    """
    if fsdp_shard_model_weights is not None:
        raise NotImplementedError("fsdp_shard_model_weights is not implemented; shard with torch's fully_shard")
    shards = [_Shard(*parts) for parts in zip(model_weights, master_weights, start_offsets, strict=True)]
    amaxes = [shard.amaxes() for shard in shards]
    if amaxes and dist.is_initialized():
        joined = torch.cat([amax.flatten() for amax in amaxes])
        dist.all_reduce(joined, dist.ReduceOp.MAX, group)
        amaxes = [part.view_as(amax) for part, amax in zip(joined.split([a.numel() for a in amaxes]), amaxes)]
    for shard, amax in zip(shards, amaxes):
        shard.write(amax)
        if not manual_post_all_gather_processing:
            shard.weight.update_usage(columnwise_usage=False)


cast_master_weights_to_fp8 = quantize_master_weights


@torch.no_grad()
def post_all_gather_processing(model_weights: QuantizedTensor | Sequence[QuantizedTensor]) -> None:
    """Bring the columnwise copies in line with the gathered codes, in place."""
    for weight in [model_weights] if isinstance(model_weights, Tensor) else model_weights:
        if (stale := weight.copies.columnwise) is not None:
            fresh = copies.transposed(_rowwise(weight), weight.shape[-1])
            stale.data.copy_(fresh.data)
            stale.scale.copy_(fresh.scale)


class _Shard:
    """A run of a weight's elements, from `start` on.

    A *band* is one row of blocks. The run is worked on as the `bands` that it touches, filled up with zeros: `margins`
    says how many go before it and after it.
    """

    def __init__(self, weight: QuantizedTensor, master: Tensor | None, offset: int | None) -> None:
        self.weight, self.copy = weight, _rowwise(weight)
        self.master = self.copy.scale.new_empty(0) if master is None else master.flatten()
        self.start, (rows, self.columns) = offset or 0, matrix_shape(weight.shape)
        if not 0 <= self.start <= weight.numel() - len(self.master) or (offset is None and master is not None):
            raise ValueError(
                f"a shard of {len(self.master)} at offset {offset} is outside a {tuple(weight.shape)} weight"
            )
        height, width = (1, self.columns) if self.copy.scheme.block == TENSOR else self.copy.scheme.block
        self.block, self.grid = (height, width), (ceil_div(rows, height), ceil_div(self.columns, width))
        band = height * self.columns
        self.bands = slice(self.start // band, ceil_div(self.start + len(self.master), band))
        self.margins = self.start % band, -(self.start + len(self.master)) % band

    def _blocks(self, flat: Tensor) -> Tensor:
        """`flat`, which is as long as the run, as `[bands, block height, blocks in a band, block width]`."""
        (height, width), matrix = self.block, F.pad(flat, self.margins).view(-1, self.columns)
        return F.pad(matrix, (0, -self.columns % width)).view(-1, height, self.grid[1], width)

    def amaxes(self) -> Tensor:
        """The run's amax in each block of the weight, `[block rows, block columns]`; 0 in those that it misses."""
        amaxes = self.copy.scale.new_zeros(self.grid)
        amaxes[self.bands] = reference.magnitudes(self._blocks(self.master.float())).amax((1, 3))
        return amaxes.amax().view(1, 1) if self.copy.scheme.block == TENSOR else amaxes

    def write(self, amaxes: Tensor) -> None:
        """Write all the weight's scales, given its blocks' `amaxes`, and the run's own codes."""
        scheme: Scheme = self.copy.scheme
        multiplier = reference.float_multiplier(amaxes, scheme)
        self.copy.scale[: len(amaxes), : amaxes.shape[1]] = torch.ones_like(multiplier) / multiplier
        values = self._blocks(self.master.float())
        scaled = values * multiplier.expand(self.grid)[self.bands, None, :, None]
        scaled = scaled.clamp(-scheme.element.max, scheme.element.max) + values * 0  # Inf and NaN stay visible
        top, codes = self.bands.start * self.block[0], scaled.flatten(2).flatten(0, 1).to(self.copy.data.dtype)
        target = self.copy.data.view(torch.uint8)[top : top + len(codes), : self.columns]
        mine = self._blocks(torch.ones_like(self.master, dtype=torch.bool)).flatten(2).flatten(0, 1)
        region = slice(len(target)), slice(self.columns)
        target.copy_(torch.where(mine[region], codes.view(torch.uint8)[region], target))
        self.weight._note_write()
