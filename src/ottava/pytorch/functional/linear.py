"""The one linear: how a matrix becomes the operands of the three GEMMs, and what backward keeps of it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ottava.common.formats import TENSOR, Casts, Scheme, round_up
from ottava.common.plan import LinearPlan, Treatment
from ottava.kernels.device import hardware_of
from ottava.kernels.records import Basis, Matrix, Operand, Quantized, Request, Source, describe
from ottava.pytorch import tape
from ottava.pytorch.functional.cast import cast, dequantize, materialize, measure
from ottava.pytorch.functional.gemm import gemm


class Slot(NamedTuple):
    """Where a delayed cast reads its scale and records its amax."""

    scale: Tensor
    amax: Tensor
    position: int
    stride: int  # to the same role's slot in the next GEMM

    def record(self, casts: Casts, rowwise: Tensor | None, columnwise: Tensor | None) -> None:
        """Keep the amaxes, `[GEMMs, parts]`, of current scaling, where that stands in for delayed scaling."""
        scheme, measured = (casts.rowwise, rowwise) if casts.rowwise else (casts.columnwise, columnwise)
        if scheme is None or measured is None or (scheme.block, scheme.rule) != (TENSOR, "fp32"):
            return
        amaxes = measured.view(measured.shape[0], -1).amax(1)
        amaxes = torch.where(amaxes > 0, amaxes, amaxes.max())  # an expert with no tokens starts like its peers
        self.amax[0, self.position :: self.stride][: amaxes.shape[0]].clamp_min_(amaxes)


class Chained(NamedTuple):
    """A columnwise copy still to be made, from the decoded rowwise one."""

    rowwise: Quantized
    columns: int
    dtype: torch.dtype
    scheme: Scheme | None


class Deferred(NamedTuple):
    """A columnwise copy still to be made, from the original rows and with the scales of the forward pass.

    Backward gets weights this way, so that no copy of them outlives its GEMM.
    """

    parts: tuple[Tensor, ...]
    treatment: Treatment
    dtype: torch.dtype
    basis: Basis


class Mirrored(NamedTuple):
    """A columnwise copy still to be made, by transposing the codes of the rowwise one."""

    rowwise: Quantized
    columns: int


Lazy = Matrix | Chained | Deferred | Mirrored
SYMMETRIC = (TENSOR, (128, 128))  # the blocks that a transposition keeps


class Copies(NamedTuple):
    """A matrix `x` as GEMM operands: `rowwise` stands for `x`, and `columnwise` for `x.T`."""

    rowwise: Any
    columnwise: Any
    basis: Basis = Basis()
    sums: Tensor | None = None


class Needs(NamedTuple):
    rowwise: bool = False
    columnwise: bool = False
    sums: bool = False


def copies(
    source: Source,
    treatment: Treatment,
    needs: Needs,
    dtype: torch.dtype,
    slot: Slot | None = None,
    basis: Basis | None = None,
    agree: Callable[[Basis], Basis] | None = None,
) -> Copies:
    """The needed copies, in one pass where the schemes allow. Those left in high precision have `dtype`.

    `basis` holds amaxes or scales that are known already. `agree` turns them into those of several ranks.
    """
    if not isinstance(treatment, Casts):
        return _custom_copies(source, treatment, needs, dtype)
    chained = needs.columnwise and treatment.chained and treatment.rowwise is not None
    rows, columns = needs.rowwise or chained, needs.columnwise and not chained
    rowwise, columnwise = treatment.rowwise if rows else None, treatment.columnwise if columns else None
    plain = (rows and rowwise is None) or (columns and columnwise is None)
    stored = isinstance(source, Tensor)
    if stored and treatment.rowwise is None and treatment.columnwise is None:
        made, basis = Operand(sums=source.sum(0, dtype=torch.float32) if needs.sums else None), Basis()  # type: ignore[union-attr]
    else:
        basis, amax = _basis(source, treatment, slot) if basis is None else (basis, None)
        if slot is not None and amax is None:
            slot.record(treatment, basis.rowwise, basis.columnwise)
        basis = basis if agree is None else agree(basis)
        swizzled = hardware_of(describe(source)[3]).has_microscaling
        made = cast(source, Request(rowwise, columnwise, plain and not stored, needs.sums, swizzled), basis, amax)
    matrix: Any = None
    if plain:
        matrix = source if stored else made.plain
        matrix = matrix if matrix.dtype == dtype else matrix.to(dtype)
    if chained:
        assert made.rowwise is not None
        second: Lazy | None = Chained(made.rowwise, describe(source)[1], dtype, treatment.columnwise)
    else:
        second = (made.columnwise or matrix.T) if columns else None
    return Copies(made.rowwise or matrix, second, basis, made.sums)


def _basis(source: Source, casts: Casts, slot: Slot | None) -> tuple[Basis, Tensor | None]:
    """For both copies, even if one is made later. Also where to record the amax, if scaling is delayed."""
    scheme = casts.rowwise or casts.columnwise
    if scheme is None or scheme.rule != "delayed":
        return measure(source, casts.rowwise, None if casts.chained else casts.columnwise), None
    assert slot is not None
    return Basis(slot.scale, slot.scale, slot.position), slot.amax


def _custom_copies(source: Source, quantizer: Any, needs: Needs, dtype: torch.dtype) -> Copies:
    """A user's own quantizer returns one of our quantized tensors, or anything that can dequantize itself."""
    tape.spoil()
    x = materialize(source)
    result = quantizer(x)
    made = getattr(result, "copies", Operand())
    decoded: Any = None
    if made.rowwise is None or made.columnwise is None:
        decoded = (result if type(result) is Tensor else result.dequantize()).to(dtype)
    sums = x.sum(0, dtype=torch.float32) if needs.sums else None
    return Copies(made.rowwise or decoded, (made.columnwise or decoded.T) if needs.columnwise else None, sums=sums)


def joined(parts: tuple[Tensor, ...]) -> Tensor:
    if len(parts) == 1:
        return parts[0]
    if not parts[0].is_cpu:
        return torch.cat(parts)
    with torch.autocast("cpu", enabled=False):  # under it, `cat` refuses the other 16-bit dtype
        return torch.cat(parts)


def ready(lazy: Lazy) -> Matrix:
    """Make a columnwise copy, if that is still to do."""
    if isinstance(lazy, Deferred):
        made = copies(joined(lazy.parts), lazy.treatment, Needs(columnwise=True), lazy.dtype, basis=lazy.basis)
        return ready(made.columnwise)
    if isinstance(lazy, Chained):
        decoded = dequantize(lazy.rowwise, lazy.columns, lazy.dtype)
        return copies(decoded, Casts(None, lazy.scheme), Needs(columnwise=True), lazy.dtype).columnwise
    return transposed(*lazy) if isinstance(lazy, Mirrored) else lazy


def transposed(copy: Quantized, columns: int) -> Quantized:
    rows, data = copy.data.shape[0], copy.data.view(torch.uint8)[:, :columns].T
    data = torch.nn.functional.pad(data, (0, round_up(rows, copy.scheme.alignment) - rows)).contiguous()
    scale = copy.scale.T.clone(memory_format=torch.contiguous_format)
    return copy._replace(data=data.view(copy.data.dtype), scale=scale)


def fprop(
    x: Matrix, weight: Matrix, bias: Tensor | None, plan: LinearPlan, dtype: torch.dtype, out: Tensor | None = None
) -> Tensor:
    if bias is not None:
        # Transformer Engine's numerics: a quantized GEMM with an FP32 output takes its bias in BF16.
        rounds = dtype == torch.float32 and isinstance(x, Quantized) and isinstance(weight, Quantized)
        bias = bias.to(torch.bfloat16 if rounds else dtype).contiguous()
    return gemm(x, weight, dtype, bias, plan.promote.fprop, out, False)


def dgrad(grad: Matrix, weight: Lazy, plan: LinearPlan, dtype: torch.dtype, out: Tensor | None = None) -> Tensor:
    return gemm(grad, ready(weight), dtype, None, plan.promote.dgrad, out, False)


def wgrad(grad: Lazy, x: Lazy, plan: LinearPlan, dtype: torch.dtype, into: Tensor | None = None) -> Tensor:
    return gemm(ready(grad), ready(x), dtype, None, plan.promote.wgrad, into)
