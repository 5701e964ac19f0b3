"""transformers' masks as bands and tables of sequences, worked out once for each forward pass.

transformers describes a mask by a function of indices, which it composes from a few parts. Where we know every part,
no `[queries, keys]` tensor is made. Anything else is evaluated as transformers would, and hides single scores.
"""

import functools
import inspect
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from ottava.common.attention import FAR, Band, Span
from ottava.integrations.transformers import unpadded
from ottava.integrations.transformers.packing import Documents, Positions
from ottava.kernels.attention.records import DECODE, Sequences
from ottava.pytorch.attention.sequences import Lengths, packed
from ottava.pytorch.runtime import internals


def _as_tensor(operator: str) -> Callable[..., Any]:
    return lambda mask, *others: getattr(mask.additive(), operator)(*others)


@dataclass(frozen=True, eq=False)
class Mask:
    """What a model hands to its attention layers in place of a `[batch, 1, queries, keys]` tensor.

    A model that computes with it gets the tensor that eager attention would have had, and so stays exact.
    """

    shape: tuple[int, int, int, int]
    dtype: torch.dtype
    device: torch.device
    band: Band
    sequences: Sequences | None = None  # one for each of `documents`, or else for each row of the batch
    documents: Documents | None = None
    hidden: Tensor | None = None  # broadcasts to `shape`. Beside it, `sequences` are whole rows
    wants_weights: bool = False  # the model got `output_attentions`, which some keep from their attention function

    ndim = 4

    def hidden_scores(self) -> Tensor:
        """All that the mask hides, as one tensor that broadcasts to `shape`."""
        batch, _, queries, keys = self.shape
        span: Any = Span(0, queries, 0, keys, self.band.diagonal(queries, keys), *self.band[:2])
        if self.sequences is not None and self.documents is None:
            span = Span(*self.sequences.table.T[..., None, None, None])
        i = torch.arange(queries, device=self.device).view(1, 1, -1, 1) + span.diagonal
        j = torch.arange(keys, device=self.device) - span.key_start
        hidden = (j < 0) | (j >= span.keys) | (j < i - span.behind) | (j > i + span.ahead)
        if self.documents is not None:
            of_queries = _document_of_each(self.documents.queries, batch, queries)
            of_keys = _document_of_each(self.documents.keys, batch, keys)
            hidden = hidden | (of_queries[:, None, :, None] != of_keys[:, None, None, :])
        return hidden if self.hidden is None else hidden | self.hidden

    def in_documents(self, documents: Documents) -> "Mask":
        """This mask, with each query kept to the keys of its own document."""
        batch, _, queries, keys = self.shape
        if self.hidden is not None or (self.sequences is not None and self.documents is None):
            between = Mask(self.shape, self.dtype, self.device, Band(), None, documents).hidden_scores()
            return Mask(self.shape, self.dtype, self.device, Band(), None, None, self.hidden_scores() | between)
        q, k = (torch.empty(batch * tokens, 0, device=self.device) for tokens in (queries, keys))
        sequences = packed(q, k, documents.queries, documents.keys, self.band, None)
        return Mask(self.shape, self.dtype, self.device, self.band, sequences, documents)

    def additive(self) -> Tensor:
        """The tensor that this mask stands for: 0 where a query sees a key, and the lowest number elsewhere."""
        zeros = torch.zeros(self.shape, dtype=self.dtype, device=self.device)
        return zeros.masked_fill_(self.hidden_scores(), torch.finfo(self.dtype).min)

    def to(self, *args: Any, **kwargs: Any) -> Any:
        """As `Tensor.to`, for accelerate's hooks. It stays a `Mask` as long as its dtype is floating-point."""
        like = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        if not like.is_floating_point():
            return self.additive().to(like)
        parts = {name: _moved(getattr(self, name), like.device) for name in ("sequences", "documents", "hidden")}
        return replace(self, dtype=like.dtype, device=like.device, **parts)

    def __getattr__(self, name: str) -> Any:
        private_or_in_place = name.startswith("_") or name.endswith("_")  # a write to a copy would be lost
        if private_or_in_place or name in self.__dataclass_fields__ or not hasattr(Tensor, name):
            raise AttributeError(f"'Mask' object has no attribute {name!r}")
        return getattr(self.additive(), name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return function(*_tensors(args), **{name: _tensors(value) for name, value in (kwargs or {}).items()})

    __getitem__, __neg__ = _as_tensor("__getitem__"), _as_tensor("__neg__")
    __add__, __sub__, __mul__, __truediv__ = map(_as_tensor, ("__add__", "__sub__", "__mul__", "__truediv__"))
    __radd__, __rsub__, __rmul__ = map(_as_tensor, ("__radd__", "__rsub__", "__rmul__"))
    __eq__, __ne__, __lt__, __le__ = map(_as_tensor, ("__eq__", "__ne__", "__lt__", "__le__"))
    __gt__, __ge__ = map(_as_tensor, ("__gt__", "__ge__"))
    __hash__ = object.__hash__


def _tensors(value: Any) -> Any:
    """An argument of a torch function, with each `Mask` in it as a tensor."""
    if type(value) in (tuple, list):
        return type(value)(map(_tensors, value))
    return value.additive() if isinstance(value, Mask) else value


def _moved(value: Any, device: torch.device) -> Any:
    """A tensor, or a record of tensors and numbers, on `device`."""
    if isinstance(value, tuple):
        return type(value)(*(_moved(field, device) for field in value))
    return value.to(device) if isinstance(value, Tensor) else value


def _document_of_each(lengths: Lengths, batch: int, tokens: int) -> Tensor:
    """`[batch, tokens]`: the number of each token's document."""
    places = torch.arange(batch * tokens, device=lengths.offsets.device)
    return torch.bucketize(places, lengths.offsets, right=True).view(batch, tokens)


class _Pattern(NamedTuple):
    """A mask function that we know: a query sees so far behind and ahead, among the tokens that share its label."""

    behind: int = FAR
    ahead: int = FAR
    labels: Tensor | None = None  # `[batch, tokens]`


def _pattern(function: Any, within_labels: bool = False) -> _Pattern | None:
    """What a mask function means, read from the closures that transformers made it of; or None if we cannot tell."""
    if getattr(function, "__module__", None) != masking_utils.__name__ or hasattr(function, "__wrapped__"):
        return None
    match function.__qualname__.partition(".")[0], _captured(function):
        case "causal_mask_function", _:
            return _Pattern(ahead=0)
        case "bidirectional_mask_function", _:
            return _Pattern()
        case "sliding_window_overlay", {"sliding_window": int(window)} if window > 0:
            return _Pattern(behind=min(window - 1, FAR))  # this window counts the query itself
        case "sliding_window_bidirectional_overlay", {"sliding_window": int(window)} if window >= 0:
            return _Pattern(min(window, FAR), min(window, FAR))
        case "packed_sequence_mask_function", {"packed_sequence_mask": Tensor() as labels}:
            return _Pattern(labels=labels)
        case "remap_positions_for_packed_sequence", {"mask_function": inner} if within_labels:
            pattern = _pattern(inner)  # within a document, positions lie as far apart as indices do
            return pattern if pattern is not None and pattern.labels is None else None
        case "and_masks", {"mask_functions": parts}:
            return _intersection(parts)
    return None


def _captured(function: Any) -> dict[str, Any]:
    """The variables of a closure."""
    cells = getattr(function, "__closure__", None)
    return dict(zip(function.__code__.co_freevars, (cell.cell_contents for cell in cells))) if cells else {}


def _builds_on_causal(function: Any) -> bool:
    """Whether a mask function is the causal one with others laid over it, such as an image's tokens or chunks."""
    parts = _captured(function).get("mask_functions", ())
    return function is masking_utils.causal_mask_function or any(map(_builds_on_causal, parts))


def _intersection(functions: tuple[Any, ...]) -> _Pattern | None:
    labels = [part.labels for part in map(_pattern, functions) if part is not None and part.labels is not None]
    parts = [part for function in functions if (part := _pattern(function, within_labels=bool(labels))) is not None]
    if not parts or len(parts) < len(functions) or len(labels) > 1:
        return None
    return _Pattern(min(part.behind for part in parts), min(part.ahead for part in parts), *labels)


@dataclass
class _Call:
    """What the caller of a running model said of packing, and of attention's weights. See `watch`."""

    model: nn.Module | None = None
    outer: "_Call | None" = None  # that of the model around this one
    positions: Positions | None = None
    documents: Documents | None = None
    wants_weights: bool = False


class _Running(threading.local):
    def __init__(self) -> None:
        self.call = _Call()


_running = _Running()


def watch(model: nn.Module) -> None:
    """Let the masks of `model` see how its caller packed the batch, and tell the model if nothing is padded.

    transformers tells a mask function of packed `position_ids` only where there is no cache, not even the empty one
    of `use_cache=True`, and some models never do.
    """
    if not vars(model).get("_ottava_watched"):
        model.register_forward_pre_hook(_note_call, with_kwargs=True)
        model.register_forward_hook(_forget_call, always_call=True)
        vars(model)["_ottava_watched"] = True


def _note_call(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    positions, documents = kwargs.get("position_ids"), Documents.given(kwargs)
    may_pack = isinstance(positions, Tensor) and positions.shape[-1] > 1 and documents is None
    may_pack = may_pack and not _has_masks(kwargs)
    said = _fetch(model, positions) if may_pack else None, documents, bool(kwargs.get("output_attentions"))
    _forget_call(model, args, None)  # no hook runs after a `KeyboardInterrupt`
    _running.call = _Call(model, _running.call, *said)
    if torch.compiler.is_compiling() or not internals.is_last_to_see_keywords(model, _note_call):
        return args, kwargs
    return args, unpadded.keywords_with_mask(model, args, kwargs)


def _has_masks(kwargs: dict[str, Any]) -> bool:
    """Whether `generate` has made the masks ahead of this call. It does so for a model that must compile whole."""
    return isinstance(kwargs.get("attention_mask"), Mask | dict)


@torch.compiler.disable
def _fetch(model: nn.Module, positions: Tensor) -> Positions | None:
    readable = not (is_tracing(positions) or positions.is_meta)
    return Positions(positions) if readable and _takes_positions(type(model).forward) else None


@functools.cache
def _takes_positions(forward: Callable[..., Any]) -> bool:
    """Some decoders, such as BART's, count positions themselves, and ignore any that they are given."""
    return "position_ids" in inspect.signature(forward).parameters


def _forget_call(model: nn.Module, args: tuple[Any, ...], output: object) -> None:
    """Drop this model's call, if one is noted, and those inside it."""
    call = _running.call
    while call.outer is not None:
        if call.model is model:
            _running.call = call.outer
        call = call.outer


def create(*, attention_mask: Tensor | Mask | None = None, **arguments: Any) -> Mask | None:
    """The entry of `AttentionMaskInterface`. It takes the arguments of transformers' `sdpa_mask`."""
    if isinstance(attention_mask, Mask):  # `generate` made it ahead of the model
        return attention_mask
    return _create(attention_mask=attention_mask, **arguments)


@torch.compiler.disable
def _create(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    allow_is_bidirectional_skip: bool = False,
    use_vmap: bool = False,
    **hints: Any,  # for other implementations: the mask follows from the arguments above
) -> Mask | None:
    if unpadded.is_ours(attention_mask):  # transformers counts the keys by it, but an embedding may have added tokens
        attention_mask, kv_length = None, q_length
    blank = Mask((batch_size, 1, q_length, kv_length), dtype, torch.device(device), Band())
    mask, real, pattern, call = None, None, _pattern(mask_function), _running.call
    if attention_mask is not None and attention_mask.ndim == 2:
        real = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
        real = real[:, kv_offset : kv_offset + kv_length].bool().expand(batch_size, -1)
    if pattern is not None and (attention_mask is None or real is not None):
        mask = _from_pattern(blank, pattern, real, q_offset - kv_offset)
    if mask is None:
        seen = masking_utils.sdpa_mask(
            batch_size=batch_size, q_length=q_length, kv_length=kv_length, q_offset=q_offset, kv_offset=kv_offset,
            mask_function=mask_function, attention_mask=attention_mask, allow_is_causal_skip=False,
            use_vmap=use_vmap, device=device,
        )  # fmt: skip
        mask = replace(blank, hidden=~seen)
        if (call.positions or call.documents) and q_length == kv_length and _builds_on_causal(mask_function):
            mask = _in_noted_documents(mask, None if real is None or call.documents else real.cpu().numpy())
    if call.wants_weights:
        return replace(mask, wants_weights=True)
    hides_nothing = not mask.band.bounded and mask.sequences is None and mask.hidden is None
    return None if hides_nothing and allow_is_bidirectional_skip else mask


def _from_pattern(blank: Mask, pattern: _Pattern, real: Tensor | None, diagonal: int | Tensor) -> Mask | None:
    """The mask of `pattern` over the `real` keys, `[batch, keys]`; or None if no table can describe it.

    `diagonal` is the key that lies level with the first query. A static cache keeps that on the device.
    """
    batch, _, queries, keys = blank.shape
    mask = replace(blank, band=Band(pattern.behind, pattern.ahead, bottom_right=True))
    span: Any = Span(0, queries, 0, keys, diagonal, pattern.behind, pattern.ahead)  # type: ignore[arg-type]
    on_host = None
    if real is not None:
        # A few queries run on kernels that take a mask anyway, so decoding never waits for the device.
        decoding = queries <= DECODE and queries < keys
        on_host = None if decoding or is_tracing(real) else real.cpu().numpy()
        padding = "anywhere" if on_host is None else _padding(on_host)
        if padding == "anywhere":
            mask = replace(mask, hidden=~real[:, None, None])
        elif padding == "around":
            first = real.byte().argmax(1)
            span = span._replace(key_start=first, keys=real.sum(1), diagonal=diagonal - first)
    level = isinstance(diagonal, int) and diagonal == keys - queries
    if isinstance(span.keys, Tensor) or (mask.band.bounded and not level):
        table = torch.empty(batch, len(span), dtype=torch.int32, device=mask.device)
        for column, value in zip(table.T, span):
            column[:] = value
        mask = replace(mask, sequences=Sequences(table, queries, keys, own_bands=True))

    self_attention = level and queries == keys
    if pattern.labels is None:
        return _in_noted_documents(mask, on_host) if self_attention and pattern.ahead == 0 else mask
    fits = self_attention and pattern.labels.shape == (batch, queries)
    documents = (_running.call.documents or _labelled(pattern.labels)) if fits else None
    return None if documents is None else _kept_to(documents, mask)


def _in_noted_documents(mask: Mask, real: np.ndarray | None) -> Mask:
    """A mask of causal self-attention, kept to any documents that the model's caller has packed."""
    return _kept_to(_running.call.documents or _restarts(mask, real), mask)


def _kept_to(documents: Documents | None, mask: Mask) -> Mask:
    call = _running.call
    if call.positions is not None:  # a model with two masks reads them once
        call.positions, call.documents = None, documents
    return mask if documents is None else mask.in_documents(documents)


def _padding(real: np.ndarray) -> str:
    """Where the rows of `real` have padding: "nowhere", "around" one run of keys, or "anywhere"."""
    runs = (np.diff(real.astype(np.int8), prepend=0) > 0).sum(1)
    return "nowhere" if real.all() else "anywhere" if (runs > 1).any() else "around"


def _labelled(labels: Tensor) -> Documents | None:
    """The documents that transformers has found, from its labels or from the positions that it read them off."""
    if is_tracing(labels):
        return None
    positions = _running.call.positions
    if positions is None or not positions.fit(*labels.shape):
        return Documents.of_runs(labels.cpu().long().numpy(), labels.device)
    on_host = positions.jumps(len(labels))
    agree = (torch.from_numpy(on_host).to(labels.device, non_blocking=True) == labels).all()
    internals.assert_on_device(agree, "this model packs by other positions than it is given; pass cu_seq_lens_q")
    return Documents.of_runs(on_host, labels.device)


def _restarts(mask: Mask, real: np.ndarray | None) -> Documents | None:
    """The noted call's documents, if a row has several."""
    (batch, _, tokens, _), positions = mask.shape, _running.call.positions
    if positions is None or not positions.fit(batch, tokens):
        return None
    labels = positions.restarts(batch, real)
    return Documents.of_runs(labels, mask.device) if (labels[:, 0] != labels[:, -1]).any() else None
