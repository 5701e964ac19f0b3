"""Transformer Engine keeps delayed-scaling state as a pickle. This reads one without running anything that it names."""

import io
import pickle
import re
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ottava.pytorch.runtime import internals

_RECIPE_MODULES = ("transformer_engine.common.recipe", "ottava.common.recipe")
_RECIPE_NAMES = (
    *("DelayedScaling", "Float8CurrentScaling", "Float8BlockScaling", "MXFP8BlockScaling", "NVFP4BlockScaling"),
    *("CustomRecipe", "Format", "_FormatHelper", "MMParams", "QParams"),
)
# The recipe of the next forward pass is the one that counts, so these load as inert placeholders.
_RECIPES = {f"{module}.{name}" for module in _RECIPE_MODULES for name in _RECIPE_NAMES} | {
    "megatron.core.extensions.transformer_engine.TEDelayedScaling"
}


def loads(stored: Any) -> Any:
    """Unpickle a tensor of bytes, or the `BytesIO` of Transformer Engine before 2.0. Raises `ValueError`."""
    is_bytes = isinstance(stored, Tensor) and stored.dtype == torch.uint8
    if not (is_bytes or isinstance(stored, io.BytesIO)):
        raise ValueError(f"it is a {getattr(stored, 'dtype', type(stored).__name__)}, not a tensor of bytes")
    try:
        if not is_bytes:
            return _torch_load(stored.getvalue())
        return _Unpickler(io.BytesIO(bytes(stored.flatten().tolist()))).load()
    except _Refused:
        raise
    except Exception as error:  # a damaged pickle can raise anything
        raise ValueError(f"it is damaged ({type(error).__name__})") from error


class _Refused(ValueError):
    def __init__(self, name: str) -> None:
        super().__init__(f"its pickle names {name}, which is not allowed")


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        """Each answer is a new object, since a pickle can set attributes on whatever it gets."""
        path = f"{module}.{name}"
        if path in _RECIPES:
            return type(name, (), {"__new__": lambda cls, *args: object.__new__(cls)})
        if path not in _BUILDERS:
            raise _Refused(path)
        return lambda *args: _BUILDERS[path](*args)


def _torch_load(data: bytes) -> Any:
    try:
        return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        if named := re.search(r"GLOBAL (\S+)", str(error)):
            raise _Refused(named[1]) from None
        raise


def _tensor(
    storage: torch.TypedStorage, offset: int, size: Sequence[int], stride: Sequence[int], *autograd: object
) -> Tensor:
    whole = torch.empty(0, dtype=storage.dtype, device="cpu").set_(internals.untyped(storage))
    tensor = whole.as_strided(size, stride, offset)
    if tensor.numel() > whole.numel():
        raise ValueError("a tensor is larger than its storage")
    return tensor


_BUILDERS: dict[str, Callable[..., object]] = {
    "collections.OrderedDict": OrderedDict,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch.storage._load_from_bytes": _torch_load,  # torch's own would unpickle its argument freely
    "megatron.core.safe_globals.safe_load_from_bytes": _torch_load,  # Megatron-Core puts this in its place
}
