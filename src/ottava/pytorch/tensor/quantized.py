"""`QuantizedTensor`: quantized copies behind the shape and dtype of the tensor that they stand for."""

import copy as copying
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from ottava.common.formats import TENSOR, Casts, Scheme
from ottava.common.plan import Treatment
from ottava.kernels.operands import CastResult, Quantized
from ottava.pytorch.functional.copies import Copies, FromRowwise, Mirrored, Needs, Slot, copies
from ottava.pytorch.functional.transpose import SYMMETRIC
from ottava.pytorch.parallel import shards
from ottava.pytorch.runtime import internals, tape, tree
from ottava.pytorch.runtime.checks import Device, check_float, device_or_default
from ottava.pytorch.tensor import accumulation, drafts, stored
from ottava.pytorch.tensor.fields import (
    Float8BlockwiseQTensorStorage,
    Float8TensorStorage,
    MXFP8TensorStorage,
    NVFP4TensorStorage,
)
from ottava.pytorch.tensor.method import Method, matrix_shape, tensors_of
from ottava.pytorch.tensor.shard import WeightShard, Whole, travels_as_codes
from ottava.pytorch.tensor.storage import QuantizedTensorStorage
from ottava.pytorch.tensor.views import aliasing, through_high_precision

aten = torch.ops.aten


class QuantizedTensor(Tensor, QuantizedTensorStorage):
    """Ordinary ops dequantize it, and in-place ones quantize the result again. Gradients pass straight through.

    `detach`, and a `view` that keeps the last dimension, share its storage. Any other view is a `DecodedView`.
    """

    def __new__(
        cls,
        shape: Sequence[int],
        dtype: torch.dtype,
        *,
        requires_grad: bool = False,
        device: Device = None,
        **fields: Any,
    ) -> Self:
        """`fields` are the keywords of the storage class. `QuantizedTensor` itself has none, and holds plain zeros."""
        check_float("dtype", dtype)
        if cls is QuantizedTensor and not fields:
            zeros = torch.zeros(matrix_shape(shape), dtype=dtype, device=device_or_default(device))
            copies, method = CastResult(plain=zeros), Method(Casts())
        else:
            copies, method, _ = cls._adopt(torch.Size(shape), **fields)
        self = cls.of(copies, method, shape, dtype)
        if device is not None and torch.empty(0, device=device).device != self.device:
            raise ValueError(f"device={device!r}, but the codes are on {self.device}; move them, or leave it out")
        self.requires_grad_(requires_grad)
        return self

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """Nothing is left to do: a tensor gets its device, and so its copies, in `__new__`."""

    @classmethod
    def of(cls, copies: CastResult, method: Method, shape: Sequence[int], dtype: torch.dtype) -> Self:
        """The tensor that has these copies, which `method` has made."""
        first = copies.rowwise or copies.columnwise
        device = first.data.device if first else copies.plain.device  # type: ignore[union-attr]
        self = internals.wrapper_tensor(cls, shape, dtype=dtype, device=device)
        self.copies, self.method = copies, method
        return self

    def dequantize(self, *, dtype: torch.dtype | None = None) -> Tensor:
        dtype = dtype or self.dtype
        if self.requires_grad and torch.is_grad_enabled():
            return StraightThrough.apply(self, lambda x: x._decoded(dtype))
        return self._decoded(dtype)

    def quantize_(self, tensor: Tensor, *, noop_flag: Tensor | None = None) -> "QuantizedTensor":
        """Overwrite the codes and scales with those of `tensor`, unless the one element of `noop_flag` is non-zero."""
        return self.fill_from(tensor, self.method, noop_flag)

    def fill_from(self, tensor: Tensor, method: Method, noop_flag: Tensor | None = None) -> "QuantizedTensor":
        """Quantize `tensor` into every copy that this one holds, with the scale, amax and options of `method`."""
        if tensor.shape != self.shape or tensor.device != self.device:
            raise ValueError(
                f"out is {tuple(self.shape)} on {self.device}, but the tensor is {tuple(tensor.shape)} on "
                f"{tensor.device}; make it with make_empty(tensor.shape, device=tensor.device)"
            )
        if method.casts != self.method.casts:
            raise ValueError(
                f"out holds {_label(self.method.casts)}, not {_label(method.casts)}; make it with this quantizer"
            )
        if method is not self.method:
            own = self.method
            self.method = method = method._replace(
                rowwise=own.rowwise, columnwise=own.columnwise, swizzled=own.swizzled, unpadded=own.unpadded
            )
        matrix = as_matrix(tensor.detach() if tensor.requires_grad else tensor)
        if noop_flag is None:
            method.apply(matrix, self.copies)
        else:
            method.apply_unless(noop_flag, matrix, self.copies)
        self._note_write()
        return self

    def _note_write(self) -> None:
        """Tell autograd of a write. It saves the inner tensors, which kernels write behind its back."""
        drafts.end(self.copies)
        torch.autograd.graph.increment_version([self, *tensors_of(self.copies)])

    def satisfies(self, treatment: Treatment, columnwise: bool) -> bool:
        """Whether a GEMM can take these copies as they are, in place of those that `treatment` would make."""

        def fits(copy: Quantized | None, scheme: Scheme | None) -> bool:
            return bool(
                copy and scheme and (copy.scheme.block, copy.scheme.hadamard) == (scheme.block, scheme.hadamard)
            )

        if not isinstance(treatment, Casts) or self.method.unpadded:
            return False
        return fits(self.copies.rowwise, treatment.rowwise) and (
            not columnwise or fits(self.copies.columnwise, treatment.columnwise)
        )

    def as_weight(self, treatment: Any, dtype: torch.dtype) -> Copies | None:
        """The copies that a linear's GEMMs take of this weight, or None if it must be cast afresh."""
        drafts.end(self.copies)
        rowwise, columnwise, columns = self.copies.rowwise, self.copies.columnwise, self.shape[-1]
        if rowwise is None or not self.satisfies(treatment, False):
            return None
        if self.satisfies(treatment, True):
            return Copies(rowwise, columnwise)
        if treatment.columnwise == treatment.rowwise and rowwise.scheme.block in SYMMETRIC:
            return Copies(rowwise, Mirrored(rowwise, columns))
        return Copies(rowwise, FromRowwise(rowwise, columns, dtype, treatment.columnwise))

    def new_zeros(self, *args: Any, **kwargs: Any) -> Tensor:
        """FSDP2 makes a parameter's shard with this, and gets a `WeightShard` if codes can be gathered."""
        zeros = super().new_zeros(*args, **kwargs)
        shards = isinstance(self, torch.nn.Parameter) and travels_as_codes(self.method, self.shape, zeros.shape)
        return WeightShard(zeros, Whole(type(self), self.method, self.shape)) if shards else zeros

    @property
    def data(self) -> Tensor:
        """Torch's own would have another version counter, and hide writes from whatever caches this tensor."""
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        """`nn.Module.to` assigns this. Torch itself would move the shell and leave the copies behind."""
        if not isinstance(value, QuantizedTensor):
            value = type(self).of(self.method.apply(as_matrix(value)), self.method, value.shape, value.dtype)
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        self.copies, self.method = value.copies, value.method

    @classmethod
    def make_like(
        cls,
        tensor: "QuantizedTensor",
        *,
        shape: Sequence[int] | None = None,
        dtype: torch.dtype | None = None,
        requires_grad: bool = False,
    ) -> "QuantizedTensor":
        """Another tensor on the same storage."""
        shape = tensor.shape if shape is None else shape
        if matrix_shape(shape) != matrix_shape(tensor.shape):
            raise ValueError(f"shape={tuple(shape)} must keep the size and last dimension of {tuple(tensor.shape)}")
        with aliasing(tensor):
            like = type(tensor).of(tensor.copies, tensor.method, shape, dtype or tensor.dtype)
        return like.requires_grad_() if requires_grad else like  # type: ignore[return-value]

    def float(self) -> Tensor:
        return self.dequantize(dtype=torch.float32)

    def half(self) -> Tensor:
        return self.dequantize(dtype=torch.float16)

    def bfloat16(self) -> Tensor:
        return self.dequantize(dtype=torch.bfloat16)

    def tolist(self) -> Any:
        return self._decoded(self.dtype).tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}({_label(self.method.casts)}, {self._decoded(self.dtype)})"

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        drafts.end(self.copies)
        return rebuild, (stored.dump(self._padded(), self.method), tuple(self.shape), self.dtype, self.requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> "QuantizedTensor":
        twin = rebuild(*copying.deepcopy(self.__reduce_ex__(0)[1], memo))
        vars(twin).update(
            {**vars(self), **vars(twin)}, method=twin.method._replace(process_group=self.method.process_group)
        )
        return twin

    def _mapped(self, function: Callable[[Tensor], Tensor], dtype: torch.dtype, method: Method) -> "QuantizedTensor":
        """A tensor like this one, with `function` applied to each inner tensor."""
        drafts.end(self.copies)
        mapped = type(self).of(tree.mapped(function, self.copies), method, self.shape, dtype)
        return shards.marked(mapped) if shards.is_marked(self) else mapped

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, self = kwargs or {}, args[0]
        if func in (aten.detach.default, aten.alias.default):
            return cls.make_like(self)
        if func is aten.clone.default:
            return self._mapped(Tensor.clone, self.dtype, self.method)
        if func in (aten.view.default, internals.unsafe_view):
            shape = torch.empty(self.shape, device="meta").view(args[1]).shape
            if matrix_shape(shape) == matrix_shape(self.shape):
                return cls.make_like(self, shape=shape)
        if func is aten.as_strided.default and (tuple(args[1]), tuple(args[2])) == (self.shape, self.stride()):
            return cls.make_like(self)
        if func is aten.empty_like.default and self.is_meta and kwargs.get("dtype") in (None, self.dtype):  # to_empty
            copies = self.method.empty(self.shape, self.dtype, kwargs.get("device") or self.device)
            return cls.of(copies, self.method, self.shape, self.dtype)
        if func is internals.to_copy and kwargs.get("dtype") not in (None, self.dtype):
            return func(self._decoded(torch.float32), **kwargs)
        if func is internals.to_copy:
            device = kwargs.get("device") or self.device
            method = tree.mapped(lambda t: t.to(device), self.method)
            return self._mapped(lambda t: t.to(device, copy=True), self.dtype, method)
        if func is aten.copy_.default and _same_layout(self, args[1]):
            for target, source in zip(tensors_of(self.copies), tensors_of(args[1].copies)):
                target.copy_(source)
            self._note_write()
            return self
        if func.overloadpacket is aten.lerp_ and isinstance(self, QuantizedTensor):
            return accumulation.lerp_(*args)
        if func.overloadpacket is aten._foreach_lerp_:
            for index, (average, end) in enumerate(zip(*args[:2], strict=True)):
                average.lerp_(end, args[2][index] if isinstance(args[2], list) else args[2])
            return None
        return through_high_precision(func, args, kwargs)


class StraightThrough(torch.autograd.Function):
    """`function(x)`, with the gradient of the identity."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, function: Callable[[Any], Tensor]) -> Tensor:
        return function(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return dequantized(grad), None


def dequantized(tensor: Tensor) -> Tensor:
    return tensor.dequantize() if isinstance(tensor, QuantizedTensor) else tensor


def as_matrix(tensor: Tensor) -> Tensor:
    """`tensor` in high precision, with its leading dimensions flattened."""
    check_float("the tensor", tensor.dtype)
    tensor = dequantized(tensor)
    return tensor if tensor.ndim == 2 else tensor.reshape(matrix_shape(tensor.shape))


def storage_of(tensor: Tensor) -> list[Tensor]:
    """The tensors that hold the values of `tensor`: its inner ones if it is quantized, else itself."""
    return tensors_of(tensor.copies) if isinstance(tensor, QuantizedTensor) else [tensor]


def _same_layout(a: object, b: object) -> bool:
    """Whether both are quantized tensors, of which one can be copied to the other byte for byte."""

    def layout(q: QuantizedTensor) -> object:
        method, shapes = q.method, [t.shape for t in tensors_of(q.copies)]
        return q.shape, method.casts, method.rowwise, method.columnwise, method.swizzled, shapes

    return isinstance(a, QuantizedTensor) and isinstance(b, QuantizedTensor) and layout(a) == layout(b)


def _label(casts: Casts) -> str:
    labels = [f"{scheme} {scheme.rule}" if scheme else "high precision" for scheme in (casts.rowwise, casts.columnwise)]
    return " and ".join(dict.fromkeys(labels))


class Float8Tensor(QuantizedTensor, Float8TensorStorage):
    """FP8 with one scale."""


class Float8BlockwiseQTensor(QuantizedTensor, Float8BlockwiseQTensorStorage):
    """FP8 with an FP32 scale for each 1x128 or 128x128 block."""


class MXFP8Tensor(QuantizedTensor, MXFP8TensorStorage):
    """FP8 with an E8M0 scale for each 32 values."""


class NVFP4Tensor(QuantizedTensor, NVFP4TensorStorage):
    """E2M1 with an E4M3 scale for each 16 values, under one amax for each copy."""


def class_for(casts: Casts) -> type[QuantizedTensor]:
    """Transformer Engine's class for tensors of these schemes, or `QuantizedTensor` if it has none."""
    rowwise, columnwise = casts.rowwise, casts.columnwise
    if rowwise is None or columnwise is None:
        return QuantizedTensor
    if (rowwise.element, rowwise.block, rowwise.rule) != (columnwise.element, columnwise.block, columnwise.rule):
        return QuantizedTensor
    if rowwise.microscaled:
        return NVFP4Tensor if rowwise.rule == "e4m3" else MXFP8Tensor if rowwise.element.bits == 8 else QuantizedTensor
    return Float8Tensor if rowwise.block == TENSOR else Float8BlockwiseQTensor if rowwise.block[1] else QuantizedTensor


def as_quantized(matrix: Tensor, treatment: Treatment, slot: Slot | None, like: torch.Size) -> Tensor:
    """`matrix` as a quantized tensor with the leading dimensions of `like`, unless the plan leaves it unquantized."""
    tape.abandon()
    shape = (*like[:-1], matrix.shape[1])
    if not isinstance(treatment, Casts):
        return treatment(matrix.view(shape))
    if treatment.rowwise is None:
        return internals.unflatten_rows(matrix, like)
    both = treatment.columnwise is not None and not treatment.chained
    made = copies(matrix, treatment, Needs(True, both), matrix.dtype, slot)
    assert isinstance(made.rowwise, Quantized) and isinstance(made.columnwise, Quantized | None)
    scale = None if slot is None else slot.scale[slot.position : slot.position + 1].clone()
    casts = Casts(made.rowwise.scheme, (made.columnwise or made.rowwise).scheme)
    method = Method(casts, columnwise=made.columnwise is not None, swizzled=made.rowwise.swizzled, scale=scale)
    return class_for(casts).of(CastResult(made.rowwise, made.columnwise), method, shape, matrix.dtype)


def rebuild(state: dict[str, Any], shape: Sequence[int], dtype: torch.dtype, requires_grad: bool) -> QuantizedTensor:
    """Saved files name this function, so it stays here under this name."""
    copies, method = stored.load(state)
    tensor = class_for(method.casts).of(copies, method, shape, dtype)
    tensor.requires_grad_(requires_grad)
    return tensor


torch.serialization.add_safe_globals([rebuild])
