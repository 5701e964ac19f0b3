"""`FrozenWeight`: a weight that does not train, as one copy of FP8 codes that serves fprop and dgrad."""

from typing import Any

import torch
from torch import Tensor

from ottava.common.formats import E4M3, Scheme, both_ways
from ottava.kernels.operands import SLAB, CastResult, Groups, Quantized, empty_quantized
from ottava.pytorch.functional.copies import Copies, Mirrored
from ottava.pytorch.runtime import internals
from ottava.pytorch.tensor.method import Method, matrix_shape
from ottava.pytorch.tensor.quantized import QuantizedTensor

BLOCKS = Scheme(E4M3, (SLAB, SLAB), "fp32", keep_nonfinite=True)  # of a published checkpoint


class FrozenWeight(QuantizedTensor):
    """`[out, in]`, or `[experts, out, in]` in whole 128x128 blocks. It can be overwritten, but not added to."""

    @classmethod
    def cast(cls, weight: Tensor, scheme: Scheme) -> "FrozenWeight":
        method = Method(both_ways(scheme), columnwise=False)
        return cls.of(method.apply(weight.detach().reshape(-1, weight.shape[-1])), method, weight.shape, weight.dtype)

    @classmethod
    def of_blocks(cls, codes: Tensor, scales: Tensor, dtype: torch.dtype) -> "FrozenWeight":
        """The weight with these E4M3 codes, whose rows are whole blocks, and these scales of its 128x128 blocks."""
        rows, columns = matrix_shape(codes.shape)
        grid = empty_quantized(rows, columns, BLOCKS, torch.device("meta"), None, swizzled=False).scale
        scale, scales = torch.zeros_like(grid, device=codes.device), scales.flatten(0, -2)
        scale[: scales.shape[0], : scales.shape[1]] = scales
        copy = Quantized(codes.detach().reshape(rows, columns).contiguous(), scale, None, BLOCKS)
        return cls.of(CastResult(copy), Method(both_ways(BLOCKS), columnwise=False), codes.shape, dtype)

    def as_experts(self, treatment: Any) -> Copies | None:
        """The copies that the grouped GEMMs take of this stack, or None if it must be cast afresh."""
        copy: Any = self.copies.rowwise
        if not self.satisfies(treatment, False) or treatment.columnwise != treatment.rowwise:
            return None
        rows, columns = matrix_shape(self.shape)
        scale = copy.scale[: rows // SLAB, : columns // SLAB].contiguous().view(rows // SLAB, 1, -1)
        slabs = copy._replace(data=copy.data.view(-1, SLAB, columns), scale=scale, groups=Groups(None, len(self), rows))
        return Copies(slabs, Mirrored(slabs, columns))

    def as_taped(self) -> tuple[Any, ...]:
        """All that a linear's pass reads of this weight."""
        return self.copies, tuple(self.shape), self.dtype, self.requires_grad

    def __deepcopy__(self, memo: dict[int, Any]) -> "FrozenWeight":
        twin = super().__deepcopy__(memo)
        twin.__class__ = FrozenWeight
        return twin  # type: ignore[return-value]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        written = internals.nested_leaves(internals.written_arguments(func, args, kwargs or {}))
        if func is not torch.ops.aten.copy_.default and any(isinstance(tensor, cls) for tensor in written):
            raise RuntimeError(
                f"{func} would update a weight that frozen_fp8=True stores in FP8, and rounding would lose most of the "
                "update. Merge adapters with ottava.save_pretrained, and add those of experts before convert"
            )
        return super().__torch_dispatch__(func, types, args, kwargs)
