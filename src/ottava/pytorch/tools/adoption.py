"""Taking over someone else's module in place.

The module keeps its identity and only changes its class, to one of the same name that derives from both a mixin of ours
and its old class. So its parameters, hooks and keys stay, and so does every reference to it.
"""

import functools
from collections.abc import Callable
from types import MethodType
from typing import Any, ClassVar, NamedTuple

from torch import nn


class Adopted(nn.Module):
    """The base of every mixin."""

    _mixin: ClassVar[Any]
    _original: ClassVar[Any]

    def __reduce_ex__(self, protocol: Any) -> Any:
        if not is_exactly(self):
            return super().__reduce_ex__(protocol)
        return blank, (self._mixin, self._original), self.__getstate__()


class Definition(NamedTuple):
    """A function as we found it, and where it was."""

    owner: object  # a class or a Python module
    name: str
    function: object


class StandIn(Adopted):
    """A mixin that computes what the original's code would, so it must step aside if that is patched later."""

    _definitions: ClassVar[tuple[Definition, ...]]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "_original" in vars(cls):
            places = cls.stands_in_for(cls._original)
            cls._definitions = tuple([Definition(owner, name, getattr(owner, name)) for owner, name in places])

    @classmethod
    def stands_in_for(cls, original: type) -> list[tuple[object, str]]:
        """The owner and the name of each function that this mixin does not call when it takes over `original`."""
        return [(original, "forward")]

    def is_current(self) -> bool:
        """Whether all those functions are still what they were."""
        return all(getattr(owner, name) is function for owner, name, function in self._definitions)


def is_exactly(module: nn.Module) -> bool:
    """Whether the module is adopted, and nobody has derived a class from ours since."""
    return isinstance(module, Adopted) and type(module).__bases__[0] is module._mixin


@functools.cache
def _adopted_class(mixin: type, original: type) -> Any:
    attributes = {"_mixin": mixin, "_original": original, "__module__": mixin.__module__}
    return type(original.__name__, (mixin, original), attributes)


def blank(mixin: type, original: type) -> nn.Module:
    """An empty adopted module, for `pickle` and `copy` to fill."""
    kind = _adopted_class(mixin, original)
    return kind.__new__(kind)


def adopt(module: nn.Module, mixin: type) -> None:
    """Put `mixin` in front of the module's original class. The module must have a plain `forward`."""
    if not isinstance(module, mixin):
        _change_class(module, _adopted_class(mixin, original_class(module)))


def release(module: nn.Module) -> None:
    """Give an adopted module its original class again."""
    _change_class(module, original_class(module))


def _change_class(module: nn.Module, kind: type) -> None:
    module.__class__ = kind
    if (attribute := _forward_attribute(module)) in vars(module):  # it is bound to the old class's function
        setattr(module, attribute, MethodType(type(module).forward, module))


def original_class(module: nn.Module) -> type:
    return module._original if isinstance(module, Adopted) else type(module)


def _forward_attribute(module: nn.Module) -> str:
    """The attribute that holds the module's real `forward`. A hook of accelerate's moves it to another name."""
    return "_old_forward" if {"_hf_hook", "_old_forward"} <= vars(module).keys() else "forward"


def has_plain_forward(module: nn.Module) -> bool:
    """Whether the module's `forward` is as its class's authors wrote it: patched neither on it nor on its class."""
    owner = next(base for base in original_class(module).__mro__ if "forward" in vars(base))
    own = getattr(module, _forward_attribute(module)) == MethodType(type(module).forward, module)
    return own and written_in(vars(owner)["forward"], owner.__module__.partition(".")[0])


def written_in(function: Callable[..., Any], package: str) -> bool:
    """Whether the code of `function`, and of all that it wraps, is from this top-level package.

    Where the `kernels` package is installed, transformers itself applies its wrappers.
    """
    home = getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0]
    if (wrapped := getattr(function, "__wrapped__", None)) is None:
        return home == package
    return home in (package, "kernels") and written_in(wrapped, package)
