"""Operations on lists of tensors. Each takes `(chunk_size, noop_flag, tensor_lists, ...)`.

`chunk_size` is only a hint. `noop_flag` is an int32 tensor of one element: the scale and norm operations set it when
they meet Inf or NaN, and the updates change nothing while it is set. None of them waits for the device.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ottava.pytorch.constants import ELEMENTS, DType
from ottava.pytorch.functional.adam import Step, adam
from ottava.pytorch.functional.rows import batches, check_alike, overwrite
from ottava.pytorch.functional.sgd import Rule, sgd
from ottava.pytorch.runtime.checks import check_choice, check_float
from ottava.pytorch.tensor import Float8Quantizer

Lists = Sequence[Sequence[Tensor]]


class MultiTensorApply:
    def __init__(self, chunk_size: int) -> None:
        self.chunk_size = chunk_size

    def __call__(self, op: Callable[..., Any], noop_flag: Tensor, tensor_lists: Lists, *args: Any) -> Any:
        return op(self.chunk_size, noop_flag, tensor_lists, *args)


multi_tensor_applier = MultiTensorApply(65536)


def _check(lists: Lists, *counts: int) -> None:
    if len(lists) not in counts or len(set(map(len, lists))) > 1:
        wanted = " or ".join(map(str, counts))
        raise ValueError(f"tensor_lists has lists of lengths {list(map(len, lists))}; pass {wanted} of one length")


def _norms(noop_flag: Tensor, tensors: Sequence[Tensor], order: float) -> Tensor:
    """The FP32 norm of each tensor, as a vector. Sets `noop_flag` if any is not finite."""
    if not tensors:
        return noop_flag.new_zeros(0, dtype=torch.float32)
    norms = torch.stack(torch._foreach_norm(list(tensors), order, torch.float32))
    noop_flag.masked_fill_(~norms.isfinite().all(), 1)
    return norms


@torch.no_grad()
def multi_tensor_scale(chunk_size: int, noop_flag: Tensor, tensor_lists: Lists, scale: Any) -> None:
    """`[inputs, outputs]`: each output becomes its input times `scale`, a number or a tensor of one element."""
    _check(tensor_lists, 2)
    inputs, outputs = map(list, tensor_lists)
    in_place = all(map(operator.is_, inputs, outputs))
    if not in_place:
        check_alike(tensor_lists)
    _norms(noop_flag, [tensor for tensor in inputs if tensor.numel()], torch.inf)
    on_device = isinstance(scale, Tensor)
    scale = scale.reshape(()) if on_device else scale
    only_copies = not on_device and scale == 1
    # Copying first must not round, and torch would round a scale on the device to the outputs' dtype.
    if inputs and (only_copies or (in_place and not on_device) or all(y.dtype == torch.float32 for y in outputs)):
        if not in_place:
            torch._foreach_copy_(outputs, inputs)
        if not only_copies:
            torch._foreach_mul_(outputs, scale)
    else:
        for x, y in zip(inputs, outputs):
            torch.mul(x.float(), scale, out=y)


multi_tensor_scale_tensor = multi_tensor_scale


@torch.no_grad()
def multi_tensor_l2norm(
    chunk_size: int, noop_flag: Tensor, tensor_lists: Lists, per_tensor: bool | None = False
) -> tuple[Tensor, Tensor]:
    """`[tensors]`: the FP32 norm of them all, of shape `[1]`, and with `per_tensor` that of each."""
    _check(tensor_lists, 1)
    norms = _norms(noop_flag, tensor_lists[0], 2)
    return torch.linalg.vector_norm(norms).view(1), norms if per_tensor else norms[:0]


def multi_tensor_unscale_l2norm(
    chunk_size: int, noop_flag: Tensor, tensor_lists: Lists, inv_scale: Tensor, per_tensor: bool | None = False
) -> tuple[Tensor, Tensor]:
    """The norms that the tensors would have after multiplying by `inv_scale`."""
    total, each = multi_tensor_l2norm(chunk_size, noop_flag, tensor_lists, per_tensor)
    return total * inv_scale.abs().view(1), each * inv_scale.abs().view(1)


@torch.no_grad()
def multi_tensor_adam(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: Lists,
    lr: float | Tensor,
    beta1: float,
    beta2: float,
    eps: float,
    step: int | Tensor,
    mode: int,
    bias_correction: int,
    weight_decay: float,
    inv_scale: float | Tensor = 1.0,
) -> None:
    """`[gradients, parameters, first moments, second moments]`, and perhaps masters. `mode` 1 is AdamW."""
    _check(tensor_lists, 4, 5)
    check_choice("mode", mode, (0, 1))
    for dtype in {tensor.dtype for tensors in tensor_lists for tensor in tensors}:
        check_float("a tensor of tensor_lists", dtype)
    rule = Step(lr, (beta1, beta2), eps, step, bool(mode), bool(bias_correction), weight_decay, inv_scale, noop_flag)
    adam(batches(tensor_lists), rule)
    torch.autograd.graph.increment_version(tensor_lists[1])


multi_tensor_adam_capturable = multi_tensor_adam_capturable_master = multi_tensor_adam


@torch.no_grad()
def multi_tensor_adam_fp8(chunk_size: int, noop_flag: Tensor, tensor_lists: Lists, *args: Any) -> None:
    """`[gradients, FP8 bytes, first moments, second moments, masters, scales, amaxes, inverse scales]`.

    The arguments are those of `multi_tensor_adam`, and then the `DType` of the bytes.
    """
    _check(tensor_lists, 8)
    check_alike(tensor_lists[:5])
    grads, codes, first, second, masters, *scaling = tensor_lists
    check_choice("fp8_dtype", args[-1], [dtype for dtype, element in ELEMENTS.items() if element.bits == 8])
    multi_tensor_adam(chunk_size, noop_flag, [grads, masters, first, second], *args[:-1])
    for data, master, scale, amax, inverse in zip(codes, masters, *scaling):
        raised = amax.clone()
        quantized: Any = Float8Quantizer(scale, raised, DType(args[-1]), columnwise=False)(master)
        results = quantized._data, raised, quantized._scale_inv.view(inverse.shape)
        overwrite((data.view(torch.uint8), amax, inverse), results, noop_flag)


@torch.no_grad()
def multi_tensor_sgd(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: Lists,
    wd: float,
    momentum: float,
    dampening: float,
    lr: float,
    nesterov: bool,
    first_run: bool,
    wd_after_momentum: bool,
    scale: float,
) -> None:
    """`[gradients, parameters, momentum buffers]`, and perhaps 16-bit copies. `scale` multiplies the gradients."""
    _check(tensor_lists, 3, 4)
    check_alike(tensor_lists[1:])
    grads, params, buffers, *copies = map(list, tensor_lists)
    grads = grads if scale == 1 else [grad.float() * scale for grad in grads]
    rule = Rule(wd, momentum, dampening, lr, nesterov, wd_after_momentum)
    sgd(batches([grads, params, buffers]), rule, first_run, noop_flag)
    if copies and params:
        torch._foreach_copy_(copies[0], params)
