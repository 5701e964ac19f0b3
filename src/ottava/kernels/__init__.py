"""Triton device code, one family a file, each with its launcher.

`kernels.name` imports a family on first use, so Ottava runs where Triton is not installed.
"""

import functools
import importlib
from types import ModuleType


def submodule(package: str, name: str) -> ModuleType:
    if name.startswith("_"):
        raise AttributeError(name)
    return importlib.import_module(f"{package}.{name}")


__getattr__ = functools.partial(submodule, __name__)
