"""Ordinary ops on quantized tensors and on their views. They run on decoded values, and what they write is encoded."""

import contextlib
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ottava.pytorch.tensor import drafts

if TYPE_CHECKING:
    from ottava.pytorch.tensor.quantized import QuantizedTensor


def aliasing(base: Tensor) -> AbstractContextManager[Any]:
    """For making an alias of `base`. The two share a version counter, so both are inference tensors or neither is."""
    if base.is_inference() == torch.is_inference_mode_enabled():
        return contextlib.nullcontext()
    return torch.inference_mode(base.is_inference())


class _Snapshot:
    """A quantized tensor, decoded. Its views lie in this memory."""

    def __init__(self, source: "QuantizedTensor") -> None:
        self.source, self.version = source, _version(source)
        self.values = source._decoded_in_passing(source.dtype)

    def refresh(self) -> None:
        version = _version(self.source)
        if version is None or version != self.version:
            self.values.copy_(self.source._decoded(self.values.dtype))
            self.version = version


def _version(tensor: "QuantizedTensor") -> int | None:
    codes = drafts.identity(tensor.copies)
    return None if codes.is_inference() else codes._version


class DecodedView(Tensor):
    """A view that the codes cannot express, such as a slice. It follows its quantized tensor, and writes to it."""

    snapshot: _Snapshot
    plain: Tensor  # the same memory as an ordinary tensor

    def __new__(cls, plain: Tensor, snapshot: _Snapshot) -> "DecodedView":
        self = Tensor._make_subclass(cls, plain)
        self.plain, self.snapshot = plain, snapshot
        return self

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return through_high_precision(func, args, kwargs or {})

    def _current(self) -> Tensor:
        with aliasing(self.snapshot.values):
            self.snapshot.refresh()
        return self.plain

    def tolist(self) -> Any:
        return self._current().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self._current().numpy(force=force)
        array.flags.writeable = False  # a write to it could not reach the codes
        return array

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self._current())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._current().clone().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self._current().clone().requires_grad_(self.requires_grad)


def through_high_precision(func: Any, args: Any, kwargs: Any) -> Any:
    if targets := [x for x in _written(func, args, kwargs) if _source(x) is not None]:
        return _write(func, args, kwargs, targets)
    if func.is_view and _source(args[0]) is not None:
        return _view(func, args, kwargs)
    args, kwargs = tree_map_only(Tensor, _read, (args, kwargs))
    return func(*args, **kwargs)


def _source(x: Any) -> "QuantizedTensor | None":
    """The quantized tensor that `x` is, or is a view of."""
    if isinstance(x, DecodedView):
        return x.snapshot.source
    return x if hasattr(x, "copies") else None


def _read(x: Any) -> Tensor:
    if isinstance(x, DecodedView):
        return x._current()
    return x if _source(x) is None else x._decoded(x.dtype)


def _receives(func: Any) -> bool:
    """Whether it is a collective that fills its first argument. Their schemas do not say so."""
    return func.namespace == "c10d" and func.overloadpacket.__name__.endswith("_")


def _written(func: Any, args: Any, kwargs: Any) -> Iterator[Any]:
    if _receives(func):
        yield from tree_leaves(args[0])
    for position, argument in enumerate(func._schema.arguments):
        if argument.alias_info is not None and argument.alias_info.is_write:
            yield from tree_leaves(args[position] if position < len(args) else kwargs.get(argument.name))


def _view(func: Any, args: Any, kwargs: Any) -> Any:
    base, rest = args[0], tree_map_only(Tensor, _read, args[1:])
    with aliasing(base):
        snapshot = base.snapshot if isinstance(base, DecodedView) else _Snapshot(base)
        result = func(base._current() if isinstance(base, DecodedView) else snapshot.values, *rest, **kwargs)
        memory = snapshot.values.untyped_storage()  # `reshape` and `to` may have made a copy
        return tree_map_only(Tensor, lambda x: DecodedView(x, snapshot) if x.untyped_storage() is memory else x, result)


class _Edit:
    """The values of one quantized tensor while an op changes them."""

    def __init__(self, source: "QuantizedTensor") -> None:
        self.source, draft = source, drafts.take(source.copies)
        self.values = (
            source._decoded_in_passing(source.dtype)
            if draft is None
            else draft.values.to(source.device, source.dtype, copy=True)
        )
        self.drafting, self.missing = draft is not None, source.numel() if draft is None else draft.missing

    def place_of(self, x: Tensor) -> Tensor:
        """`x`, an alias or a view of the source, in these values."""
        return self.values.new_empty(0, dtype=x.dtype).set_(self.values.untyped_storage(), *_geometry(x))

    def note(self, func: Any, target: Tensor) -> None:
        self.drafting |= target.numel() < self.source.numel() or torch.Tag.nondeterministic_seeded in func.tags
        self.missing -= target.numel()

    def commit(self) -> None:
        self.source.quantize_(self.values)
        if self.drafting:
            drafts.keep(self.source.copies, self.values, self.missing)


def _geometry(x: Tensor) -> tuple[Any, ...]:
    return x.storage_offset(), x.shape, x.stride()


def _write(func: Any, args: Any, kwargs: Any, targets: list[Tensor]) -> Any:
    def key(x: Tensor) -> int | None:
        source = _source(x)
        return None if source is None else id(drafts.identity(source.copies))

    sources: dict[int | None, Any] = {key(target): _source(target) for target in targets}
    edits = {name: _Edit(source) for name, source in sources.items()}
    places = {id(target): edits[key(target)].place_of(target) for target in targets}
    plain_args, plain_kwargs = tree_map_only(
        Tensor, lambda x: places[id(x)] if id(x) in places else _read(x), (args, kwargs)
    )
    result = func(*plain_args, **plain_kwargs)
    if _receives(func) and (work := tree_leaves(result)[-1]) is not None:
        torch.distributed.Work.unbox(work).wait()
    for target in targets:
        edit, place = edits[key(target)], places[id(target)]
        if _geometry(place) != _geometry(target) or place.untyped_storage() is not edit.values.untyped_storage():
            raise ValueError(f"{func} would reshape a quantized tensor in place; call it on dequantize()")
        edit.note(func, target)
    for edit in edits.values():
        edit.commit()
    originals = {id(places[id(target)]): target for target in targets}
    return tree_map_only(Tensor, lambda x: originals.get(id(x), x), result)
