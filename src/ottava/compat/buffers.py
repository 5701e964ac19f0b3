"""The buffers that clients ask Transformer Engine for: for overlapped collectives, and for dummy gradients."""

import enum
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ottava.kernels.runtime.device import default_device


class UserBufferQuantizationMode(enum.Enum):
    NONE = "none"
    FP8 = "fp8"


def initialize_ub(
    shape: Any,
    tp_size: int,
    use_fp8: bool = False,
    quantization_modes: Sequence[UserBufferQuantizationMode] | None = None,
    dtype: Any = None,
    ub_cfgs: Any = None,
    bootstrap_backend: Any = None,
    with_cublasmp: bool = False,
) -> None:
    """A hint, like the `ub_*` arguments that it serves: Ottava's collectives need no buffers of their own."""


def destroy_ub() -> None:
    """A hint, as `initialize_ub` is."""


def get_dummy_wgrad(shape: Sequence[int], dtype: torch.dtype, zero: bool = False) -> Tensor:
    """What to give autograd for a gradient that went to `main_grad`. All of one shape and dtype share their memory."""
    dummy = _dummy(tuple(shape), dtype, default_device()).detach()
    return dummy.zero_() if zero else dummy


@functools.cache
def _dummy(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=device)
