"""The stored form of a quantized tensor: plain containers of numbers, strings and ordinary tensors."""

from typing import Any

import torch

from ottava.common.formats import E2M1, E4M3, E5M2, Casts, Scheme
from ottava.kernels.operands import CODE_DTYPES, SCALE_DTYPES, CastResult, Quantized
from ottava.pytorch.tensor.method import Method

VERSION = 1
_ELEMENTS = {element.name: element for element in (E4M3, E5M2, E2M1)}


def dump(copies: CastResult, method: Method) -> dict[str, Any]:
    """A process group is not stored: the loaded tensor requantizes with its own amax."""
    return {
        "version": VERSION,
        "copies": [_dump_copy(copy) for copy in (copies.rowwise, copies.columnwise)],
        "plain": copies.plain,
        "schemes": [_dump_scheme(scheme) for scheme in (method.casts.rowwise, method.casts.columnwise)],
        "chained": method.casts.chained,
        "usage": [method.rowwise, method.columnwise],
        "scale": method.scale,
        "amax": method.amax,
    }


def load(stored: dict[str, Any]) -> tuple[CastResult, Method]:
    if stored["version"] != VERSION:
        raise ValueError(f"this quantized tensor has format {stored['version']}, not {VERSION}; upgrade Ottava")
    rowwise, columnwise = (_load_copy(copy) for copy in stored["copies"])
    first, second = (_load_scheme(scheme) for scheme in stored["schemes"])
    swizzled = any(copy.swizzled for copy in (rowwise, columnwise) if copy)
    rows, columns = stored["usage"]
    method = Method(Casts(first, second, stored["chained"]), rows, columns, swizzled, stored["scale"], stored["amax"])
    return CastResult(rowwise, columnwise, stored["plain"]), method


def _dump_scheme(scheme: Scheme | None) -> dict[str, Any] | None:
    return None if scheme is None else scheme._asdict() | {"element": scheme.element.name}


def _load_scheme(stored: dict[str, Any] | None) -> Scheme | None:
    return None if stored is None else Scheme(**stored)._replace(element=_ELEMENTS[stored["element"]]).checked()


def _dump_copy(copy: Quantized | None) -> dict[str, Any] | None:
    if copy is None:
        return None
    scale = copy.scale.view(torch.uint8) if copy.scheme.microscaled else copy.scale
    data, scheme = copy.data.view(torch.uint8), _dump_scheme(copy.scheme)
    return {"data": data, "scale": scale, "amax": copy.amax, "scheme": scheme, "swizzled": copy.swizzled}


def _load_copy(stored: dict[str, Any] | None) -> Quantized | None:
    scheme = stored and _load_scheme(stored["scheme"])
    if stored is None or not scheme:
        return None
    data = stored["data"].view(CODE_DTYPES[scheme.element])
    scale = stored["scale"].view(SCALE_DTYPES.get(scheme.rule, torch.float32))
    return Quantized(data, scale, stored["amax"], scheme, stored["swizzled"])
