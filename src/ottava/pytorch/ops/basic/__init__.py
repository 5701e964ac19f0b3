"""The small operations. Those that can run one pass alone, for a fusion of the other, save nothing for it."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ottava.pytorch.module import norm
from ottava.pytorch.module.parameters import Initialized, placement, sharded
from ottava.pytorch.ops.op import BasicOperation, begin_call
from ottava.pytorch.parallel.collectives import or_world
from ottava.pytorch.parallel.tensor import local_size, tensor_ranks
from ottava.pytorch.runtime import internals
from ottava.pytorch.runtime.checks import Device, check_eps, check_sizes, compute_dtype
from ottava.pytorch.tensor.quantized import dequantized

__all__ = [
    "AddExtraInput",
    "Bias",
    "ConstantScale",
    "Dropout",
    "Identity",
    "L2Normalization",
    "LayerNorm",
    "MakeExtraOutput",
    "RMSNorm",
    "Reshape",
]


class LayerNorm(norm.LayerNorm, BasicOperation):
    """`ottava.pytorch.LayerNorm`, as an operation."""


class RMSNorm(norm.RMSNorm, BasicOperation):
    """`ottava.pytorch.RMSNorm`, as an operation."""


class L2Normalization(BasicOperation):
    """`x / sqrt(sum(x^2) + eps)` over the last dimension, computed in FP32."""

    def __init__(
        self, *, eps: float = 1e-6, seq_length: int | None = None, micro_batch_size: int | None = None
    ) -> None:
        super().__init__()
        self.eps = check_eps(eps)

    def forward(self, input: Tensor) -> Tensor:
        x = input.float()  # once, so that the gradient's two terms cancel before they are rounded
        return (x * (x.square().sum(-1, keepdim=True) + self.eps).rsqrt()).to(input.dtype)


class Bias(Initialized, BasicOperation):
    _built_from = ("size",)
    _runs_by_pass = True
    bias: Tensor

    def __init__(
        self,
        size: int,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
        tensor_parallel: bool = False,
        tensor_parallel_group: ProcessGroup | None = None,
    ) -> None:
        super().__init__()
        check_sizes(size=size)
        self._ranks = ranks = tensor_ranks(or_world(tensor_parallel_group) if tensor_parallel else None, 1)
        self.size, tags = local_size("size", size, ranks), sharded(0) if tensor_parallel else {}
        self._add_parameter("bias", (self.size,), placement(device, dtype), nn.init.zeros_, **tags)

    def forward(self, input: Tensor) -> Tensor:
        dtype = compute_dtype(input, (self.size,), (self.bias,))
        return dequantized(input).to(dtype) + self.bias.to(dtype)

    def op_forward(self, ctx: Any, input_: Tensor, **quantizers: Any) -> Tensor:
        return self.forward(input_)

    def op_backward(self, ctx: Any, grad_output: Tensor) -> Any:
        return grad_output, (dequantized(grad_output).reshape(-1, self.size).sum(0, dtype=torch.float32),)


class Identity(BasicOperation):
    _runs_by_pass = True

    def forward(self, input: Tensor) -> Tensor:
        return input

    def op_forward(self, ctx: Any, input_: Tensor, **quantizers: Any) -> Tensor:
        return input_

    def op_backward(self, ctx: Any, grad_output: Tensor) -> Any:
        return grad_output, ()


class Reshape(BasicOperation):
    def __init__(self, shape: Iterable[int]) -> None:
        super().__init__()
        self.shape = tuple(shape)

    def forward(self, input: Tensor) -> Tensor:
        return input.reshape(self.shape)


class ConstantScale(BasicOperation):
    _runs_by_pass = True

    def __init__(self, scale: float) -> None:
        super().__init__()
        self.scale = scale

    def forward(self, input: Tensor) -> Tensor:
        return input * self.scale

    def op_forward(self, ctx: Any, input_: Tensor, **quantizers: Any) -> Tensor:
        return self.forward(input_)

    def op_backward(self, ctx: Any, grad_output: Tensor) -> Any:
        return grad_output * self.scale, ()


class Dropout(BasicOperation):
    def __init__(self, p: float) -> None:
        super().__init__()
        if not 0 <= p <= 1:
            raise ValueError(f"p={p} is no probability; pass one from 0 to 1")
        self.p = p

    def forward(self, input: Tensor) -> Tensor:
        return F.dropout(input, self.p, self.training)


class AddExtraInput(BasicOperation):
    """Adds the next extra input. `in_place` is a hint, which only `OverwritingAdd` follows."""

    num_extra_inputs = 1
    _runs_by_pass = True

    def __init__(self, *, in_place: bool = False) -> None:
        super().__init__()
        self.in_place = in_place

    def forward(self, input: Tensor, extra_input: Tensor) -> Tensor:
        begin_call(self, 1)
        return input + extra_input

    def fuser_forward(self, basic_op_ctxs: Any, input_: Tensor, *, basic_op_extra_inputs: Any, **_: Any) -> Any:
        ((extra,),) = basic_op_extra_inputs
        if extra.shape != input_.shape:
            raise ValueError(
                f"the extra input has shape {tuple(extra.shape)}, which a fusion of one pass cannot broadcast; "
                f"expand it to {tuple(input_.shape)}"
            )
        return input_ + extra, [()]

    def fuser_backward(self, basic_op_ctxs: Any, grad_output: Tensor, **_: Any) -> Any:
        return grad_output, [()], [(grad_output,)]


class OverwritingAdd(AddExtraInput):
    """Transformer Engine's `AddExtraInput`: with `in_place`, it writes the sum to the extra input, and returns that.

    Autograd records the write, so backward raises if something had saved the old values. Where autograd could not
    follow the write, or the sum does not fit, the result is a new tensor.
    """

    def forward(self, input: Tensor, extra_input: Tensor) -> Tensor:
        if not (self.in_place and _can_take_sum(extra_input, input)):
            return super().forward(input, extra_input)
        begin_call(self, 1)
        return extra_input.add_(input)


def _can_take_sum(target: Tensor, x: Tensor) -> bool:
    if torch.compiler.is_compiling():  # the compiler plans its own memory, and cannot be asked what follows
        return False
    if internals.in_function_forward() or internals.saved_tensor_hook() is not None or internals.in_backward():
        return False  # a checkpoint would replay from the sum; nor does autograd notice writes to what a hook has saved
    base = internals.viewed_tensor(target)
    owner = target if base is None else base
    if owner.is_leaf and owner.requires_grad:
        return False
    fits = target.shape == x.shape and target.dtype == x.dtype and target.is_contiguous()
    return fits and type(target) is Tensor


class MakeExtraOutput(BasicOperation):
    """Passes its input on, and also returns it as an extra output. `in_place` is a hint: no gradient is overwritten."""

    num_extra_outputs = 1
    _runs_by_pass = True

    def __init__(self, *, in_place: bool = False) -> None:
        super().__init__()

    def forward(self, input: Tensor) -> tuple[Tensor, Tensor]:
        begin_call(self, 0)
        return input, input

    def fuser_forward(self, basic_op_ctxs: Any, input_: Tensor, **_: Any) -> Any:
        return input_, [(input_,)]

    def fuser_backward(self, basic_op_ctxs: Any, grad_output: Tensor, *, basic_op_grad_extra_outputs: Any) -> Any:
        ((extra,),) = basic_op_grad_extra_outputs
        return grad_output if extra is None else grad_output + extra, [()], [()]
