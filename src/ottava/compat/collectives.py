"""Transformer Engine's collectives along the first dimension. They have no autograd."""

from typing import Any

import torch
from torch import Tensor

from ottava.pytorch import QuantizedTensor
from ottava.pytorch.parallel import collectives
from ottava.pytorch.parallel.collectives import Pending, Ranks


class Handle:
    """A collective under way. Its result is in `out` once `wait` has returned."""

    def __init__(self, pending: Pending, out: Tensor) -> None:
        self._pending: Pending | None = pending
        self._out = out

    @torch.no_grad()
    def wait(self) -> None:
        if self._pending is not None:
            self._out.copy_(self._pending())
            self._pending = None


def gather_along_first_dim(
    inp: Tensor,
    process_group: Any,
    async_op: bool = False,
    quantizer: Any = None,
    output_tensor: Tensor | None = None,
    external_coalescing: bool = False,
) -> tuple[Tensor, Handle | None]:
    """The tensors of all ranks, end to end. With a `quantizer` they are gathered at once, and then quantized as one."""
    if external_coalescing:
        raise NotImplementedError("external_coalescing=True is not implemented; gather outside the coalescing manager")
    if isinstance(inp, QuantizedTensor):
        raise NotImplementedError(f"inp is a {type(inp).__name__}; pass the unquantized tensor, with its quantizer")
    if quantizer is not None:
        if output_tensor is not None:
            raise NotImplementedError("output_tensor with a quantizer is not implemented; pass only one of them")
        gathered, _ = gather_along_first_dim(inp, process_group)
        return quantizer(gathered.detach()), None
    ranks = _ranks("process_group", process_group)
    _check_output("output_tensor", output_tensor, inp, len(inp) * ranks.size)
    pending = None if ranks.size == 1 else collectives.all_gather(inp.detach(), ranks)
    return _delivered(pending, inp, len(inp) * ranks.size, output_tensor, async_op)


def reduce_scatter_along_first_dim(
    inp: Tensor, tp_group: Any, async_op: bool = False, output: Tensor | None = None
) -> tuple[Tensor, Handle | None]:
    """This rank's part of the sum over all ranks."""
    ranks = _ranks("tp_group", tp_group)
    collectives.check_scatters(inp.shape, ranks)
    _check_output("output", output, inp, len(inp) // ranks.size)
    pending = None if ranks.size == 1 else collectives.reduce_scatter(inp.detach(), ranks)
    return _delivered(pending, inp, len(inp) // ranks.size, output, async_op)


def _ranks(name: str, group: Any) -> Ranks:
    return collectives.ranks_of(name, collectives.or_world(group))


def _check_output(name: str, out: Tensor | None, inp: Tensor, rows: int) -> None:
    shape = rows, *inp.shape[1:]
    if out is not None and (out.shape, out.dtype) != (shape, inp.dtype):
        raise ValueError(f"{name} is {out.dtype} {tuple(out.shape)}; pass {inp.dtype} {shape}")


def _delivered(
    pending: Pending | None, inp: Tensor, rows: int, out: Tensor | None, async_op: bool
) -> tuple[Tensor, Handle | None]:
    """The result, in `out` if that is given, and a handle if it is still under way. One rank has nothing `pending`."""
    if pending is not None and async_op:
        out = inp.new_empty(rows, *inp.shape[1:]) if out is None else out
        return out, Handle(pending, out)
    result = inp if pending is None else pending()
    with torch.no_grad():
        return result if out is None else out.copy_(result), None
