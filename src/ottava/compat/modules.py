"""The modules under `transformer_engine`. Each has the `__all__` of Ottava's module of that name, and some extras.

Clients use whatever imports, so a name that does not work here is absent.
"""

import functools
import importlib
import importlib.abc
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from ottava.common import recipe

ROOT = "transformer_engine"
# Pickles of delayed-scaling state name these, and Megatron-Core reads them only under Transformer Engine's module.
_PICKLED = (recipe.DelayedScaling, recipe.Format, recipe._FormatHelper)
# Megatron-Core takes the absence of these names for success, so looking one up must raise more than AttributeError.
_REFUSED = {
    f"{ROOT}.pytorch.cpp_extensions.gemm.get_cublas_workspace_size_bytes": (
        "Ottava's GEMMs are not batch-invariant, whatever their workspace; turn batch_invariant_mode off"
    ),
}


def serve() -> Callable[[str], Any]:
    """Start finding the modules. Returns the `__getattr__` of their root."""
    sys.meta_path.insert(0, Finder())
    for kind in _PICKLED:
        kind.__module__ = f"{ROOT}.common.recipe"
    return functools.partial(_submodule, ROOT)


def _submodule(parent: str, name: str) -> ModuleType:
    if reason := _REFUSED.get(f"{parent}.{name}"):
        raise NotImplementedError(reason)
    if name.startswith("_") or _contents(f"{parent}.{name}") is None:
        raise AttributeError(f"Ottava has no {parent}.{name}; docs/migration.md lists what it has")
    return importlib.import_module(f"{parent}.{name}")


def _public(path: str) -> dict[str, Any] | None:
    """The `__all__` of `ottava.<path>` with its values, less submodules; or None if it has no `__all__`."""
    try:
        found = importlib.util.find_spec(f"ottava.{path}")
    except ModuleNotFoundError as error:
        if not (error.name or "").startswith("ottava."):
            raise
        return None
    module = found and importlib.import_module(found.name)
    if not hasattr(module, "__all__"):
        return None
    names = {name: getattr(module, name) for name in module.__all__}  # type: ignore[union-attr]
    return {name: value for name, value in names.items() if not isinstance(value, ModuleType)}


def _contents(name: str) -> dict[str, Any] | None:
    """The names in the module `transformer_engine.*` of this full name, or None if there is no such module."""
    path = name.removeprefix(f"{ROOT}.")
    framework = path.partition(".")[0]
    if framework not in ("common", "jax", "pytorch"):
        return None
    public = _public(path)
    if path == "common.recipe":
        return (public or {}) | {kind.__name__: kind for kind in _PICKLED}
    if framework == "common":
        return public
    if framework == "jax":
        from ottava.compat import jax

        return jax.contents(path, public)
    from ottava.compat import pytorch

    return pytorch.contents(path, public)


class Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, fullname: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        contents = _contents(fullname) if fullname.startswith(f"{ROOT}.") else None
        return None if contents is None else ModuleSpec(fullname, self, loader_state=contents, is_package=True)

    def exec_module(self, module: Any) -> None:
        name, contents = module.__name__, module.__spec__.loader_state
        if name == f"{ROOT}.jax.cpp_extensions":  # imported later, this submodule would hide the function `gemm`
            importlib.import_module(f"{name}.gemm")
        vars(module).update(contents, __all__=list(contents), __getattr__=functools.partial(_submodule, name))
