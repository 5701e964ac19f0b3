"""Ottava trains transformers in 8 and 4 bits. Layers are in `pytorch` and `jax`, and recipes in `common`."""

import importlib
from typing import TYPE_CHECKING, Any

from ottava import common
from ottava.common.dispatch import BackendError, force
from ottava.common.report import explain
from ottava.integrations import hook as _hook

if TYPE_CHECKING:
    from ottava.integrations.convert import convert
    from ottava.integrations.serving.save import save_fp8, save_pretrained
    from ottava.pytorch.tools.monitor import Monitor
    from ottava.pytorch.tools.planners import LoadPlanner, SavePlanner
    from ottava.pytorch.tools.precision import keep_high_precision
    from ottava.pytorch.tools.prepare import prepare

__version__ = "0.1.0"
__all__ = [
    "BackendError",
    "LoadPlanner",
    "Monitor",
    "SavePlanner",
    "common",
    "convert",
    "explain",
    "force",
    "keep_high_precision",
    "prepare",
    "save_fp8",
    "save_pretrained",
]
_TOOLS = {
    "LoadPlanner": "pytorch.tools.planners",
    "Monitor": "pytorch.tools.monitor",
    "SavePlanner": "pytorch.tools.planners",
    "convert": "integrations.convert",
    "keep_high_precision": "pytorch.tools.precision",
    "prepare": "pytorch.tools.prepare",
    "save_fp8": "integrations.serving.save",
    "save_pretrained": "integrations.serving.save",
}

_hook.install()


def __getattr__(name: str) -> Any:
    """Frameworks are extras, so they load on first use."""
    if name in ("compat", "jax", "pytorch"):
        return importlib.import_module(f"ottava.{name}")
    if name in _TOOLS:
        return getattr(importlib.import_module(f"ottava.{_TOOLS[name]}"), name)
    raise AttributeError(f"module 'ottava' has no attribute {name!r}")
