"""The small operations. `in_place` is a hint: Ottava never overwrites an input."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ottava.pytorch.module import norm
from ottava.pytorch.module.parameters import Initialized, placement, sharded
from ottava.pytorch.ops.op import BasicOperation
from ottava.pytorch.parallel.collectives import or_world
from ottava.pytorch.parallel.tensor import local_size, tensor_ranks
from ottava.pytorch.runtime.checks import Device, check_eps, check_sizes, compute_dtype
from ottava.pytorch.tensor.quantized import dequantized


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


class Identity(BasicOperation):
    def forward(self, input: Tensor) -> Tensor:
        return input


class Reshape(BasicOperation):
    def __init__(self, shape: Iterable[int]) -> None:
        super().__init__()
        self.shape = tuple(shape)

    def forward(self, input: Tensor) -> Tensor:
        return input.reshape(self.shape)


class ConstantScale(BasicOperation):
    def __init__(self, scale: float) -> None:
        super().__init__()
        self.scale = scale

    def forward(self, input: Tensor) -> Tensor:
        return input * self.scale


class Dropout(BasicOperation):
    def __init__(self, p: float) -> None:
        super().__init__()
        if not 0 <= p <= 1:
            raise ValueError(f"p={p} is no probability; pass one from 0 to 1")
        self.p = p

    def forward(self, input: Tensor) -> Tensor:
        return F.dropout(input, self.p, self.training)


class AddExtraInput(BasicOperation):
    """Adds the next extra input."""

    num_extra_inputs = 1

    def __init__(self, *, in_place: bool = False) -> None:
        super().__init__()

    def forward(self, input: Tensor, extra_input: Tensor) -> Tensor:
        return input + extra_input


class MakeExtraOutput(BasicOperation):
    """Passes its input on, and also returns it as an extra output."""

    num_extra_outputs = 1

    def __init__(self, *, in_place: bool = False) -> None:
        super().__init__()

    def forward(self, input: Tensor) -> tuple[Tensor, Tensor]:
        return input, input
