"""The columnwise copy of a matrix from its rowwise copy, where that takes no new rounding."""

import torch
from torch import Tensor

from ottava import kernels
from ottava.common.formats import TENSOR, round_up
from ottava.kernels.operands import Quantized
from ottava.pytorch.runtime.op import Op, filling, triton_or_reference

SYMMETRIC = (TENSOR, (128, 128))  # the blocks that a transposition keeps


def transposed(copy: Quantized, columns: int) -> Quantized:
    """The other copy of a matrix with so many columns, if the blocks of this one are `SYMMETRIC`."""
    codes = copy.data.view(torch.uint8)[..., :columns]
    width = round_up(codes.shape[-2], copy.scheme.alignment)
    if copy.groups is None:
        data = _transpose(codes[None], width)[0]
        scale = copy.scale.T.clone(memory_format=torch.contiguous_format)
    else:  # the scales lie as in `empty_slabs`
        data, (slabs, _, blocks) = _transpose(codes, width), copy.scale.shape
        scale = copy.scale.new_empty_strided((slabs, blocks, 1), (1, slabs, slabs)).copy_(copy.scale.mT)
    return copy._replace(data=data.view(copy.data.dtype), scale=scale)


def _empty(codes: Tensor, width: int) -> Tensor:
    return codes.new_empty(codes.shape[0], codes.shape[2], width)


def _reference(codes: Tensor, width: int) -> Tensor:
    out = _empty(codes, width).zero_()
    out[..., : codes.shape[1]] = codes.mT
    return out


_triton = filling(_empty, lambda codes, width, out: kernels.quantize.transpose.transpose(codes, out))
# _transpose(codes, width): bytes `[slabs, rows, columns]` as `[slabs, columns, width]`, padded with zeros.
_transpose = Op(
    "transpose", lambda codes, width: ("codes", codes.device), _empty, triton_or_reference(_triton, _reference)
)
