"""Puts the name "ottava" into transformers' registries, whichever of the two packages is imported first.

This module imports neither torch nor transformers. Each entry imports its implementation at its first call.
"""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NamedTuple

NAME = "ottava"


def _attention(*args: Any, **kwargs: Any) -> Any:
    from ottava.integrations.transformers.attention import forward

    return forward(*args, **kwargs)


def _mask(*args: Any, **kwargs: Any) -> Any:
    from ottava.integrations.transformers.masks import create

    return create(*args, **kwargs)


def _experts(*args: Any, **kwargs: Any) -> Any:
    from ottava.integrations.transformers.experts import forward

    return forward(*args, **kwargs)


class _Entry(NamedTuple):
    registry: str  # the name of its class
    function: Callable[..., Any]


_ENTRIES = {  # by the module that defines the registry
    "transformers.modeling_utils": _Entry("AttentionInterface", _attention),
    "transformers.masking_utils": _Entry("AttentionMaskInterface", _mask),
    "transformers.integrations.moe": _Entry("ExpertsInterface", _experts),
}


def _register(name: str, module: ModuleType) -> None:
    """A release without this registry is left alone. It then refuses the name itself, if a user asks for it."""
    entry = _ENTRIES[name]
    register = getattr(getattr(module, entry.registry, None), "register", None)
    if register is not None:
        register(NAME, entry.function)


class _Loader:
    """Stands in for a module's loader until the module runs, and registers its entry afterwards."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._found, self._loader = spec, spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert self._loader is not None
        module.__loader__ = self._found.loader = self._loader
        self._loader.exec_module(module)
        _register(self._found.name, module)


class _Finder:
    """Lets the other finders find the modules of `_ENTRIES`, and wraps their loaders."""

    def __init__(self) -> None:
        self._searching: set[str] = set()  # another hook like this one asks us in turn

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _ENTRIES or name in self._searching:
            return None
        self._searching.add(name)
        try:
            specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, specs), None)
        finally:
            self._searching.remove(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec)  # type: ignore[assignment]
        return spec


def install() -> None:
    """Register with the modules that have been imported, and with the others once they are."""
    for name in _ENTRIES.keys() & sys.modules.keys():
        _register(name, sys.modules[name])
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
