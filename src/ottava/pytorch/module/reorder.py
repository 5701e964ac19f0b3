"""Row layouts that code written for Transformer Engine asks for. Ottava's layers need neither."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ottava.common.formats import round_up
from ottava.pytorch.functional.permute import combine, routes_to, spread
from ottava.pytorch.linear.calls import device_sizes
from ottava.pytorch.runtime.checks import FLOATS, check_sizes
from ottava.pytorch.scaling.autocast import current_scope
from ottava.pytorch.tensor.quantized import dequantized


class _Aligning(nn.Module):
    """Without `align_size`, the first call takes the one that Transformer Engine needs for its recipe."""

    def __init__(self, num_gemms: int, align_size: int | None = None) -> None:
        super().__init__()
        check_sizes(num_gemms=num_gemms, align_size=1 if align_size is None else align_size)
        self.num_gemms, self.align_size = num_gemms, align_size

    def _sizes(self, inp: Tensor, m_splits: Sequence[int] | Tensor, padded: bool) -> tuple[list[int], list[int]]:
        """Each group's rows without padding, and with it. `padded` says which of the two `inp` must have."""
        if self.align_size is None:
            recipe = scope.recipe if (scope := current_scope()) else None
            usual = 32 if recipe and recipe.mxfp8() else 128 if recipe and recipe.nvfp4() else 16
            self.align_size = getattr(recipe, "quantization_alignment", usual)
        sizes = m_splits.tolist() if isinstance(m_splits, Tensor) else list(m_splits)
        aligned = [round_up(size, self.align_size) for size in sizes]
        if len(sizes) != self.num_gemms or min(sizes) < 0 or sum(aligned if padded else sizes) != len(inp):
            raise ValueError(f"m_splits={sizes} must be {self.num_gemms} counts that cover the input's {len(inp)} rows")
        return sizes, aligned

    def _places(self, x: Tensor, sizes: list[int]) -> Tensor:
        """`[rows]`: the place of each row among the padded ones."""
        assert self.align_size is not None
        counts, rows = device_sizes(sizes, self.num_gemms, x), sum(sizes)
        padding = -counts % self.align_size
        shifts = (padding.cumsum(0) - padding).repeat_interleave(counts, output_size=rows)
        return torch.arange(rows, device=x.device) + shifts


def _as_matrix(inp: Tensor) -> Tensor:
    return dequantized(inp).reshape(len(inp), -1)


class Fp8Padding(_Aligning):
    def forward(self, inp: Tensor, m_splits: Sequence[int] | Tensor) -> tuple[Tensor, list[int]]:
        """Each group's rows zero-padded to a multiple of `align_size`, and the new sizes."""
        sizes, aligned = self._sizes(inp, m_splits, padded=False)
        if sizes == aligned:
            return inp, aligned
        x, shape = _as_matrix(inp), (sum(aligned), *inp.shape[1:])
        places = self._places(x, sizes)
        if x.dtype not in FLOATS:  # the kernels compute in FP32
            return x.new_zeros(shape[0], x.shape[1]).index_put_((places,), x).view(shape), aligned
        return spread(x, routes_to(places[:, None]), None, shape[0]).view(shape), aligned


class Fp8Unpadding(_Aligning):
    def forward(self, inp: Tensor, m_splits: Sequence[int] | Tensor) -> Tensor:
        """Undo `Fp8Padding`, given the sizes from before it."""
        sizes, aligned = self._sizes(inp, m_splits, padded=True)
        if sizes == aligned:
            return inp
        x = _as_matrix(inp)
        places = self._places(x, sizes)
        rows = combine(x, routes_to(places[:, None]), None) if x.dtype in FLOATS else x[places]
        return rows.view(-1, *inp.shape[1:])


def _check_runs(tensor: Tensor, interleave_size: int) -> None:
    check_sizes(interleave_size=interleave_size)
    if len(tensor) % (2 * interleave_size):
        raise ValueError(f"the tensor has {len(tensor)} rows; interleave_size={interleave_size} must divide each half")


def interleave_glu_tensor(tensor: Tensor, interleave_size: int) -> Tensor:
    """Reorder the first dimension from `[gate; up]` to alternating runs of `interleave_size`."""
    _check_runs(tensor, interleave_size)
    return tensor.unflatten(0, (2, -1, interleave_size)).transpose(0, 1).reshape(tensor.shape)


def deinterleave_glu_tensor(tensor: Tensor, interleave_size: int) -> Tensor:
    """Undo `interleave_glu_tensor`."""
    _check_runs(tensor, interleave_size)
    return tensor.unflatten(0, (-1, 2, interleave_size)).transpose(0, 1).reshape(tensor.shape)
