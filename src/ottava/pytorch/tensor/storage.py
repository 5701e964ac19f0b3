"""`QuantizedTensorStorage`: the copies of a quantized tensor without the torch tensor, and saving them for backward."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from ottava.kernels.operands import CastResult, Quantized
from ottava.pytorch.functional.cast import dequantize
from ottava.pytorch.functional.transpose import SYMMETRIC, transposed
from ottava.pytorch.runtime import internals, tree
from ottava.pytorch.tensor import drafts
from ottava.pytorch.tensor.method import Method, matrix_shape

Saved = Sequence[Tensor | None]
_GIVEN_UP = CastResult()  # the copies between `prepare_for_saving` and `restore_from_saved`


class Contents(NamedTuple):
    """All that a storage holds."""

    copies: CastResult
    method: Method
    shape: torch.Size  # of the tensor that the copies stand for


class QuantizedTensorStorage:
    """Quantized copies, and the method that made them. `QuantizedTensor` adds a dtype, torch's ops and autograd."""

    copies: CastResult
    method: Method
    shape: torch.Size
    dtype = torch.float32

    def __init__(self, **fields: Any) -> None:
        """`fields` are the keywords of the subclass's `_adopt`. The buffers among them are shared, not copied."""
        self.copies, self.method, self.shape = self._adopt(None, **fields)

    @classmethod
    def _adopt(cls, shape: torch.Size | None, /, *args: Any, **fields: Any) -> Contents:
        """What a constructor's keywords describe. Without `shape`, the codes give it."""
        raise TypeError(f"{cls.__name__} has no format; use the class of one, such as Float8Tensor, or a quantizer")

    def dequantize(self, *, dtype: torch.dtype | None = None) -> Tensor:
        return self._decoded(dtype or self.dtype)

    def _decoded(self, dtype: torch.dtype) -> Tensor:
        """The values as an ordinary tensor, outside autograd. This is a read, so it ends any draft."""
        values = self._decoded_keeping_draft(dtype)
        drafts.end(self.copies)
        return values

    def _decoded_keeping_draft(self, dtype: torch.dtype) -> Tensor:
        """The values for a view or a write. Neither is a read, so any draft goes on."""
        (rows, columns), held = matrix_shape(self.shape), self._padded()
        if held.rowwise is not None:
            matrix = dequantize(held.rowwise, columns, dtype)
        elif held.plain is not None:
            matrix = held.plain.to(dtype, copy=True)
        else:
            matrix = dequantize(held.columnwise, rows, dtype).T.contiguous()
        return internals.reshaped(matrix, self.shape)

    def _padded(self) -> CastResult:
        """The copies, in the layout that kernels read."""
        if self.copies is _GIVEN_UP:
            raise RuntimeError("prepare_for_saving has taken this storage's buffers; call restore_from_saved first")
        return self.method.padded(self.copies, self.shape)

    def update_usage(self, rowwise_usage: bool | None = None, columnwise_usage: bool | None = None) -> None:
        """Drop a copy, or add one where it is the exact transpose of the other."""
        rows = self.method.rowwise if rowwise_usage is None else rowwise_usage
        columns = self.method.columnwise if columnwise_usage is None else columnwise_usage
        if not (rows or columns):
            raise ValueError("rowwise_usage and columnwise_usage are both False; keep at least one copy")
        method = self.method._replace(rowwise=rows, columnwise=columns)
        request, (height, width) = method.request(), matrix_shape(self.shape)
        rowwise, columnwise, plain = self.copies.rowwise, self.copies.columnwise, self.copies.plain
        self.copies = CastResult(
            request.rowwise and (rowwise or _transposed(self._padded().columnwise, height)),
            request.columnwise and (columnwise or _transposed(self._padded().rowwise, width)),
            (self._decoded(self.dtype).view(height, width) if plain is None else plain) if request.plain else None,
        )
        self.method = method

    def prepare_for_saving(self) -> tuple[list[Tensor | None], Self]:
        """Give up the buffers, so that `save_for_backward` alone holds them. A second call gives a None for each.

        A tensor keeps its own, since others may still use it.
        """
        if self.copies is _GIVEN_UP:
            return [None] * self._saved_count, self
        skeleton, buffers = tree.flatten(self.copies)
        self._skeleton: CastResult = skeleton
        self._saved_count: int = len(buffers)
        if not isinstance(self, Tensor):
            self.copies = _GIVEN_UP
        return [*buffers], self

    def restore_from_saved(self, tensors: Saved) -> Saved:
        """Take back the buffers from the front of `tensors`, and return the rest."""
        if not hasattr(self, "_skeleton"):
            raise RuntimeError("this storage has saved no buffers; call prepare_for_saving first")
        own, rest = _split(tensors, self._saved_count)
        if own[0] is not None:
            self.copies = tree.fill(self._skeleton, own)
        return rest


def _transposed(other: Quantized | None, columns: int) -> Quantized:
    """The transpose of `other`, a copy of a matrix with `columns` columns. Raises unless that is exact."""
    if other is None or other.scheme.block not in SYMMETRIC:
        raise ValueError("this copy cannot be derived from the other, whose blocks run the other way; quantize again")
    return transposed(other, columns)


def _split(tensors: Saved, count: int) -> tuple[Saved, Saved]:
    if len(tensors) < count:
        raise ValueError(f"tensors has {len(tensors)} left where {count} are needed; pass all of prepare_for_saving's")
    return tensors[:count], tensors[count:]


def prepare_for_saving(
    *items: Tensor | QuantizedTensorStorage | None,
) -> tuple[list[Tensor | None], list[QuantizedTensorStorage | None]]:
    """The tensors for `ctx.save_for_backward`, and an object for each item, to keep on `ctx`.

    A storage gives up its buffers and is its own object. A tensor or None passes through, with None as its object.
    """
    if wrong := [item for item in items if not isinstance(item, Tensor | QuantizedTensorStorage | None)]:
        raise TypeError(f"items has a {type(wrong[0]).__name__}; pass tensors, storages of quantized ones, or None")
    tensors: list[Tensor | None] = []
    objects: list[QuantizedTensorStorage | None] = []
    for item in items:
        buffers, kept = ([item], None) if item is None or isinstance(item, Tensor) else item.prepare_for_saving()
        tensors += buffers
        objects.append(kept)
    return tensors, objects


def restore_from_saved(
    objects: Sequence[QuantizedTensorStorage | None], tensors: Saved, return_saved_tensors: bool = False
) -> Any:
    """The items that `prepare_for_saving` took apart. With `return_saved_tensors`, those and the tensors left over."""
    items: list[Tensor | QuantizedTensorStorage | None] = []
    for kept in objects:
        if kept is None:
            (item,), tensors = _split(tensors, 1)
            items.append(item)
        else:
            tensors = kept.restore_from_saved(tensors)
            items.append(kept)
    return (items, tensors) if return_saved_tensors else items
