"""The hardware record of the device that JAX compiles for."""

import functools
from typing import Any

import jax
from jax._src.lib import cuda_versions

from ottava.common.hardware import Hardware

RELEASE = jax.__version_info__[:2]
KNOWN_RELEASES = ((0, 10), (0, 11), (0, 12))


def unknown_release() -> str | None:
    """The decline of a backend that rests on a private or unstable part of JAX."""
    return None if RELEASE in KNOWN_RELEASES else f"rests on a part of JAX that may differ in {jax.__version__}"


def hardware() -> Hardware:
    """That of the default device: an array that is being traced has none of its own."""
    device = jax.config.jax_default_device  # type: ignore[attr-defined]
    return describe(device if isinstance(device, jax.Device) else jax.local_devices(backend=device)[0])


@functools.cache
def describe(device: Any) -> Hardware:
    if device.platform != "gpu" or "cuda" not in device.client.platform_version:
        return Hardware(device.platform)
    major, minor = map(int, device.compute_capability.split("."))
    cudnn = cuda_versions.cudnn_get_version() if cuda_versions else 0
    version = cudnn // 10000, cudnn // 100 % 100, cudnn % 100
    return Hardware("cuda", 10 * major + minor, device.core_count, cudnn=version)
