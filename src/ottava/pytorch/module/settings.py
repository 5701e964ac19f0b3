"""Setting a layer's attribute after construction takes effect, or raises.

Most attributes are read on every call, and need nothing from here. Reading any of them stays a plain lookup.
"""

import operator
from typing import Any, ClassVar

from torch import nn

Names = tuple[str, ...]


class Configured(nn.Module):
    """Each class lists in `_built_from` the attributes that its constructor has derived something from.

    Giving one of those another value calls `_rebuild`, which refuses unless a subclass knows how to follow.
    """

    _built_from: ClassVar[Names] = ()
    _watched: ClassVar[frozenset[str]] = frozenset()  # the lists of a class and all its bases

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls._watched = frozenset(name for base in cls.__mro__ for name in vars(base).get("_built_from", ()))

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        for name in self._watched:  # a subclass may set these first, as Megatron's do; the constructor overrules it
            self.__dict__.pop(name, None)
        super().__init__(*args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self._watched or name not in self.__dict__ or self.__dict__[name] == value:
            return super().__setattr__(name, value)
        before, self.__dict__[name] = self.__dict__[name], value
        try:
            self._rebuild(name)
        except BaseException:
            self.__dict__[name] = before
            raise

    def _rebuild(self, name: str) -> None:
        """Follow the new value of `name`. If this raises, the old value returns."""
        raise AttributeError(
            f"{name} is fixed once a {type(self).__name__} is built, so it cannot become {getattr(self, name)!r}; "
            "build a new one"
        )


def delegated(*paths: str) -> Any:
    """A property for a setting that children hold. It reads the first dotted path, and writes all that exist."""

    def write(layer: nn.Module, value: Any) -> None:
        if not vars(layer).get("_modules"):  # a subclass sets it ahead of the constructor, which overrules it
            return
        for path in paths:
            child, name = path.split(".")
            if getattr(layer, child) is not None:
                setattr(getattr(layer, child), name, value)
            elif len(paths) == 1:
                raise AttributeError(f"this layer has no {child}, so its {name} cannot be set")

    return property(operator.attrgetter(paths[0]), write)


def retag(layer: Any, tag: str, value: bool) -> None:
    """Change one of Megatron's tags, on those of the layer's own parameters that have it."""
    for name, parameter in layer.named_parameters(recurse=False):
        if tag in vars(parameter):
            layer._set_tag(name, tag, value)
