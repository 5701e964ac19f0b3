"""Ottava trains transformers in 8 and 4 bits. Layers are in `pytorch` and `jax`, and recipes in `common`."""

import importlib
from typing import TYPE_CHECKING, Any

from ottava import common
from ottava.common.dispatch import BackendError, force
from ottava.common.report import explain

if TYPE_CHECKING:
    from ottava.pytorch.conversion import convert
    from ottava.pytorch.monitor import Monitor
    from ottava.pytorch.precision import keep_high_precision
    from ottava.pytorch.prepare import prepare
    from ottava.pytorch.serving import save_fp8

__version__ = "0.1.0"
__all__ = [
    "BackendError",
    "Monitor",
    "common",
    "convert",
    "explain",
    "force",
    "keep_high_precision",
    "prepare",
    "save_fp8",
]
_IN_PYTORCH = {
    "Monitor": "monitor",
    "convert": "conversion",
    "keep_high_precision": "precision",
    "prepare": "prepare",
    "save_fp8": "serving",
}


def __getattr__(name: str) -> Any:
    """Frameworks are extras, so they load on first use."""
    if name in ("compat", "jax", "pytorch"):
        return importlib.import_module(f"ottava.{name}")
    if name in _IN_PYTORCH:
        return getattr(importlib.import_module(f"ottava.pytorch.{_IN_PYTORCH[name]}"), name)
    raise AttributeError(f"module 'ottava' has no attribute {name!r}")
