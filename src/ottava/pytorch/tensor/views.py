"""Ordinary ops on quantized tensors and on their views. They run on decoded values, and what they write is encoded."""

import contextlib
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ottava.pytorch.runtime import internals
from ottava.pytorch.tensor import drafts

if TYPE_CHECKING:
    from ottava.pytorch.tensor.quantized import QuantizedTensor


def aliasing(base: Tensor) -> AbstractContextManager[Any]:
    """The context in which to make an alias of `base`: both must be inference tensors, or neither."""
    if base.is_inference() == torch.is_inference_mode_enabled():
        return contextlib.nullcontext()
    return torch.inference_mode(base.is_inference())


class _Snapshot:
    """A quantized tensor, decoded. Its views lie in this memory."""

    def __init__(self, owner: "QuantizedTensor") -> None:
        self.owner, self.version = owner, _version(owner)
        self.values = owner._decoded_keeping_draft(owner.dtype)

    def refresh(self) -> None:
        version = _version(self.owner)
        if version is None or version != self.version:
            self.values.copy_(self.owner._decoded(self.values.dtype))
            self.version = version


def _version(tensor: "QuantizedTensor") -> int | None:
    codes = drafts.identity(tensor.copies)
    return None if codes.is_inference() else internals.versions([codes])[0]


class DecodedView(Tensor):
    """A view that the codes cannot express, such as a slice. It follows its quantized tensor, and writes to it."""

    snapshot: _Snapshot
    plain: Tensor  # the same memory as an ordinary tensor

    def __new__(cls, plain: Tensor, snapshot: _Snapshot) -> "DecodedView":
        self = internals.as_leaf_of_class(cls, plain)
        self.plain, self.snapshot = plain, snapshot
        return self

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
    """Run the operator `func` on decoded values. What it writes is encoded again, and its views are `DecodedView`s."""
    if targets := [x for x in _written(func, args, kwargs) if _owner(x) is not None]:
        return _write(func, args, kwargs, targets)
    if func.is_view and _owner(args[0]) is not None:
        return _view(func, args, kwargs)
    args, kwargs = internals.map_nested(Tensor, _read, (args, kwargs))
    return func(*args, **kwargs)


def _owner(x: Any) -> "QuantizedTensor | None":
    """The quantized tensor that `x` is, or is a view of."""
    if isinstance(x, DecodedView):
        return x.snapshot.owner
    return x if hasattr(x, "copies") else None


def _read(x: Any) -> Tensor:
    if isinstance(x, DecodedView):
        return x._current()
    return x if _owner(x) is None else x._decoded(x.dtype)


def _receives(func: Any) -> bool:
    """Whether it is a collective that fills its first argument. Their schemas do not say so."""
    return func.namespace == "c10d" and func.overloadpacket.__name__.endswith("_")


def _written(func: Any, args: Any, kwargs: Any) -> Iterator[Any]:
    """The tensors that this call of `func` changes in place."""
    if _receives(func):
        yield from internals.nested_leaves(args[0])
    yield from internals.nested_leaves(internals.written_arguments(func, args, kwargs))


def _view(func: Any, args: Any, kwargs: Any) -> Any:
    base, rest = args[0], internals.map_nested(Tensor, _read, args[1:])
    with aliasing(base):
        snapshot = base.snapshot if isinstance(base, DecodedView) else _Snapshot(base)
        result = func(base._current() if isinstance(base, DecodedView) else snapshot.values, *rest, **kwargs)
        memory = snapshot.values.untyped_storage()  # `reshape` and `to` may have made a copy
        return internals.map_nested(
            Tensor, lambda x: DecodedView(x, snapshot) if x.untyped_storage() is memory else x, result
        )


class _Edit:
    """The values of one quantized tensor while an op changes them."""

    def __init__(self, owner: "QuantizedTensor") -> None:
        self.owner, draft = owner, drafts.take(owner.copies)
        self.values = (
            owner._decoded_keeping_draft(owner.dtype)
            if draft is None
            else draft.values.to(owner.device, owner.dtype, copy=True)
        )
        self.drafting, self.missing = draft is not None, owner.numel() if draft is None else draft.missing

    def place_of(self, x: Tensor) -> Tensor:
        """The view of these values that lies where `x`, an alias or a view of the owner, lies in the owner."""
        return self.values.new_empty(0, dtype=x.dtype).set_(self.values.untyped_storage(), *_geometry(x))

    def note(self, func: Any, target: Tensor) -> None:
        """Count a write to `target`. A partial or a random one starts a draft."""
        self.drafting |= target.numel() < self.owner.numel() or torch.Tag.nondeterministic_seeded in func.tags
        self.missing -= target.numel()

    def commit(self) -> None:
        self.owner.quantize_(self.values)
        if self.drafting:
            drafts.keep(self.owner.copies, self.values, self.missing)


def _geometry(x: Tensor) -> tuple[Any, ...]:
    return x.storage_offset(), x.shape, x.stride()


def _write(func: Any, args: Any, kwargs: Any, targets: list[Tensor]) -> Any:
    """Run an op that changes `targets`, which are quantized tensors or their views, and encode each owner once."""

    def key(x: Tensor) -> int | None:
        owner = _owner(x)
        return None if owner is None else id(drafts.identity(owner.copies))

    owners: dict[int | None, Any] = {key(target): _owner(target) for target in targets}
    edits = {name: _Edit(owner) for name, owner in owners.items()}
    places = {id(target): edits[key(target)].place_of(target) for target in targets}
    plain_args, plain_kwargs = internals.map_nested(
        Tensor, lambda x: places[id(x)] if id(x) in places else _read(x), (args, kwargs)
    )
    result = func(*plain_args, **plain_kwargs)
    if _receives(func) and (work := internals.nested_leaves(result)[-1]) is not None:
        torch.distributed.Work.unbox(work).wait()
    for target in targets:
        edit, place = edits[key(target)], places[id(target)]
        if _geometry(place) != _geometry(target) or place.untyped_storage() is not edit.values.untyped_storage():
            raise ValueError(f"{func} would reshape a quantized tensor in place; call it on dequantize()")
        edit.note(func, target)
    for edit in edits.values():
        edit.commit()
    originals = {id(places[id(target)]): target for target in targets}
    return internals.map_nested(Tensor, lambda x: originals.get(id(x), x), result)
