"""Taking over someone else's module in place.

The module keeps its identity and only changes its class, to one of the same name that derives from both a mixin of ours
and its old class. So its parameters, hooks and keys stay, and so does every reference to it.
"""

import functools
from collections.abc import Callable, Iterator
from types import FunctionType, MethodType
from typing import Any, ClassVar, NamedTuple

from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.nn.utils import parametrize

_PARALLEL_STYLES = "transformers.distributed."  # whose wrappers of `forward` only move tensors between ranks


class Adopted(nn.Module):
    """The base of every mixin."""

    _mixin: ClassVar[Any]
    _original: ClassVar[Any]

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "forward":
            self.note_placements()

    def note_placements(self) -> None:
        """Look at how ranks share the weights now. A wrapper of `forward` may show it only their local parts."""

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
        module.note_placements()  # type: ignore[operator]


def release(module: nn.Module) -> None:
    """Give an adopted module its original class again."""
    kind, now = original_class(module), _unsharded_class(module)
    if len(now.__bases__) == 1 and parametrize.is_parametrized(module):  # torch has derived a class from ours since
        kind = type(now.__name__, (kind,), dict(vars(now)))
    _change_class(module, kind)


def reset(module: nn.Module, kind: type) -> None:
    """Make the module a plain `kind`, dropping any `forward` that was set on it. A hook of accelerate's stays."""
    if "_hf_hook" not in vars(module):
        vars(module).pop("forward", None)
    _change_class(module, kind)


def _change_class(module: nn.Module, kind: type) -> None:
    places = _forward_places(module)
    before: type = type(module)
    module.__class__ = kind if _unsharded_class(module) is before else _sharded_class(before, kind)
    for owner, name in places:  # each holds a method that is bound to the old class's function
        setattr(owner, name, MethodType(type(module).forward, module))


def _unsharded_class(module: nn.Module) -> type:
    """`fully_shard` derives a class from the module's own, as we do."""
    kind = type(module)
    return kind.__bases__[1] if kind.__bases__[0] is FSDPModule else kind


@functools.cache
def _sharded_class(sharded: type, kind: type) -> type:
    """What `fully_shard` would have derived from `kind`, given what it has derived from another class."""
    return type(f"FSDP{kind.__name__}", (FSDPModule, kind), dict(vars(sharded)))


def original_class(module: nn.Module) -> type:
    return module._original if isinstance(module, Adopted) else _unsharded_class(module)


def _forward_places(module: nn.Module) -> list[tuple[object, str]]:
    """The owner and the name of each attribute that holds the module's real `forward`, if not only its class does.

    A hook of accelerate's moves it to another name. The parallel styles of transformers keep it inside their wrapper.
    """
    name = "_old_forward" if {"_hf_hook", "_old_forward"} <= vars(module).keys() else "forward"
    if name not in vars(module):
        return []
    return list(_methods_held(vars(module)[name], module, set())) or [(module, name)]


def _methods_held(holder: Any, module: nn.Module, seen: set[int]) -> Iterator[tuple[object, str]]:
    """Where a function or an object of a parallel style, and any that it holds, keeps a method of `module`."""
    if id(holder) in seen or not str(getattr(holder, "__module__", "")).startswith(_PARALLEL_STYLES):
        return
    seen.add(id(holder))
    places: list[tuple[object, str]]
    if isinstance(holder, FunctionType):
        places = [(cell, "cell_contents") for cell in holder.__closure__ or ()]
    else:
        places = [(holder, name) for name in getattr(holder, "__dict__", ())]
    for owner, name in places:
        if isinstance(value := getattr(owner, name), MethodType) and value.__self__ is module:
            yield owner, name
        else:
            yield from _methods_held(value, module, seen)


def has_plain_forward(module: nn.Module) -> bool:
    """Whether the module's `forward` is as its class's authors wrote it: patched neither on it nor on its class."""
    owner = next(base for base in original_class(module).__mro__ if "forward" in vars(base))
    own = all(getattr(*place) == MethodType(type(module).forward, module) for place in _forward_places(module))
    return own and written_in(vars(owner)["forward"], owner.__module__.partition(".")[0])


def written_in(function: Callable[..., Any], package: str) -> bool:
    """Whether the code of `function`, and of all that it wraps, is from this top-level package.

    Where the `kernels` package is installed, transformers itself applies its wrappers.
    """
    home = getattr(function, "__globals__", {}).get("__name__", "").partition(".")[0]
    if (wrapped := getattr(function, "__wrapped__", None)) is None:
        return home == package
    return home in (package, "kernels") and written_in(wrapped, package)
