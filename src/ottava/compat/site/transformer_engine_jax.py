"""What clients take from Transformer Engine's compiled extension for JAX."""

import jax

from ottava.jax.core import device

__all__ = ["get_device_compute_capability", "nvte_built_with_cublasmp"]


def get_device_compute_capability(gpu_id: int) -> int:
    """90 on Hopper, and 0 for a device that is no NVIDIA GPU."""
    return device.describe(jax.local_devices()[gpu_id]).capability


def nvte_built_with_cublasmp() -> bool:
    return False
