"""Transformer Engine's path to `autocast`, and the questions that users ask about their device."""

from typing import Any

from ottava.common.hardware import Hardware
from ottava.common.recipe import DelayedScalingRequest, QuantizerRequest, QuantizerRole, Recipe
from ottava.kernels.runtime.device import default_device, hardware_of
from ottava.pytorch.scaling.autocast import autocast, get_default_recipe

__all__ = [
    "DelayedScalingRequest",
    "QuantizerRequest",
    "QuantizerRole",
    "autocast",
    "check_fp8_block_scaling_support",
    "check_fp8_support",
    "check_mxfp8_support",
    "check_nvfp4_support",
    "fp8_autocast",
    "get_default_recipe",
]


def fp8_autocast(
    enabled: bool = True,
    calibrating: bool = False,
    fp8_recipe: Recipe | None = None,
    fp8_group: Any = None,
    _graph: bool = False,
) -> autocast:
    """The older spelling of `autocast`."""
    return autocast(enabled, calibrating, fp8_recipe, fp8_group, _graph)


def _hardware() -> Hardware:
    return hardware_of(default_device())


def _available(name: str, capability: int, return_reason: bool, native: bool) -> bool | tuple[bool, str]:
    """Every recipe runs everywhere. The reason is empty if it runs natively, and `native=True` asks for just that."""
    hardware = _hardware()
    device = f"SM{hardware.capability}" if hardware.kind == "cuda" else hardware.kind
    emulated = hardware.capability < capability
    reason = f"{name} is emulated on {device}: tensor cores have it from SM{capability} on" if emulated else ""
    answer = not (native and emulated)
    return (answer, reason) if return_reason else answer


def is_fp8_available(return_reason: bool = False, *, native: bool = False) -> Any:
    return _available("FP8", 89, return_reason, native)


def is_fp8_block_scaling_available(return_reason: bool = False, *, native: bool = False) -> Any:
    return _available("FP8 block scaling", 89, return_reason, native)


def is_mxfp8_available(return_reason: bool = False, *, native: bool = False) -> Any:
    return _available("MXFP8", 100, return_reason, native)


def is_nvfp4_available(return_reason: bool = False, *, native: bool = False) -> Any:
    return _available("NVFP4", 100, return_reason, native)


def is_bf16_available(return_reason: bool = False, *, native: bool = False) -> Any:
    return _available("BF16", 80, return_reason, native)


def check_fp8_support() -> tuple[bool, str]:
    return is_fp8_available(return_reason=True)


def check_fp8_block_scaling_support() -> tuple[bool, str]:
    return is_fp8_block_scaling_available(return_reason=True)


def check_mxfp8_support() -> tuple[bool, str]:
    return is_mxfp8_available(return_reason=True)


def check_nvfp4_support() -> tuple[bool, str]:
    return is_nvfp4_available(return_reason=True)


def get_device_compute_capability() -> tuple[int, int]:
    """(0, 0) without an NVIDIA GPU."""
    return divmod(_hardware().capability, 10)


def get_cudnn_version() -> tuple[int, ...]:
    return _hardware().cudnn or (0, 0, 0)
