"""Argument checks that several layers share."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ottava.kernels.runtime.device import default_device

FLOATS = (torch.float32, torch.bfloat16, torch.float16)

Device = torch.device | str | int | None


def device_or_default(device: Device) -> torch.device:
    """`device` if given; else that of a `with torch.device(...)`; else the current GPU, where there is one."""
    if device is not None:
        return torch.device(device)
    ambient = torch.get_default_device()
    return default_device() if ambient.type == "cpu" else ambient


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; pass a torch.nn.Module")


def check_sizes(**sizes: Any) -> None:
    for name, size in sizes.items():
        if isinstance(size, bool) or not hasattr(size, "__index__") or size < 1:
            raise ValueError(f"{name}={size!r} must be a positive integer")


def either(name: str, value: Any, older_name: str, older_value: Any) -> Any:
    """The value of an argument that has two names, or None if neither is given."""
    if value is not None and older_value is not None:
        raise ValueError(f"{name} and its older name {older_name} are both given; pass only {name}")
    return older_value if value is None else value


def refuse_given(reason: str, **arguments: object) -> None:
    """Raise for the first of `arguments` that is neither None nor False. The message is its name, and then `reason`."""
    for name, value in arguments.items():
        if value is not None and value is not False:
            raise NotImplementedError(f"{name} {reason}")


def check_eps(eps: float) -> float:
    if not (isinstance(eps, (int, float)) and eps >= 0):
        raise ValueError(f"eps={eps!r} must be a number of at least 0")
    return eps


def check_choice(name: str, value: object, choices: Iterable[object]) -> None:
    if value not in choices:
        raise ValueError(f"{name}={value!r} is unknown; choose from {', '.join(map(repr, choices))}")


def check_float(name: str, dtype: torch.dtype) -> None:
    if dtype not in FLOATS:
        raise TypeError(f"{name} is {dtype}; use torch.float32, torch.bfloat16 or torch.float16")


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    """The dtype of `torch.autocast` on the device of `x`, or None if it is off there."""
    kind = "cuda" if x.is_cuda else x.device.type  # torch makes the name anew each time, which is slow
    return torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else None


def compute_dtype(inp: Tensor, shape: tuple[int, ...], parameters: Iterable[Tensor | None]) -> torch.dtype:
    """The dtype in which a layer runs on `inp`, whose last dimensions must be `shape`."""
    if not isinstance(inp, Tensor):
        raise TypeError(f"the input is a {type(inp).__name__}; pass a tensor")
    if inp.shape[-len(shape) :] != shape:
        raise ValueError(
            f"the input has shape {tuple(inp.shape)}, but this layer needs (..., {str(tuple(shape)).strip('(,)')})"
        )
    device, dtype = inp.device, inp.dtype
    check_float("the input", dtype)
    recast = autocast_dtype(inp)
    for parameter in parameters:
        if parameter is None:
            continue
        if parameter.device != device:
            cure = "call reset_parameters() or to_empty() first" if parameter.is_meta else "move one with .to()"
            raise ValueError(f"the input is on {device} but the parameters are on {parameter.device}; {cure}")
        if parameter.dtype != dtype and recast is None:
            raise TypeError(
                f"the input is {dtype} but the parameters are {parameter.dtype}; cast one or use torch.autocast"
            )
    return recast or dtype
