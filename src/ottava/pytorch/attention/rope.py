"""Rotary position embeddings."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ottava.common.attention import LAYOUTS
from ottava.pytorch.attention.sequences import check_whole
from ottava.pytorch.functional.rope import Part, Rotation, pack_heads, split_heads
from ottava.pytorch.module.settings import Configured
from ottava.pytorch.runtime import internals, tree
from ottava.pytorch.runtime.checks import check_choice, check_float, device_or_default
from ottava.pytorch.runtime.tape import Taped
from ottava.pytorch.tensor.quantized import dequantized

__all__ = ["RotaryPositionEmbedding", "apply_fused_qkv_rotary_pos_emb", "apply_rotary_pos_emb"]


class RotaryPositionEmbedding(Configured):
    """The table of angles. It stays in FP32 under `.to(dtype)`, which would otherwise shift every position."""

    _built_from = ("dim", "rotary_base")
    inv_freq: Tensor

    def __init__(
        self,
        dim: int,
        rotary_percent: float = 1.0,
        seq_len_interpolation_factor: float | None = None,
        pretrained_max_position_embeddings: int | None = None,
        rotary_base: float = 10000.0,
        interleaved: bool = False,
    ) -> None:
        super().__init__()
        self.dim, self.rotary_base, self.interleaved = int(dim * rotary_percent), rotary_base, interleaved
        if not 0 < self.dim <= dim or self.dim % 2:
            raise ValueError(
                f"dim={dim} with rotary_percent={rotary_percent} must rotate an even number of 2 to {dim} channels"
            )
        if not rotary_base > 0:
            raise ValueError(f"rotary_base={rotary_base} must be positive")
        if seq_len_interpolation_factor is not None and pretrained_max_position_embeddings is None:
            cure = "does nothing alone; also pass pretrained_max_position_embeddings"
            warnings.warn(f"seq_len_interpolation_factor={seq_len_interpolation_factor} {cure}", stacklevel=2)
        self.seq_len_interpolation_factor = seq_len_interpolation_factor
        self.pretrained_max_position_embeddings = pretrained_max_position_embeddings
        self.register_buffer("inv_freq", self._frequencies(device_or_default(None)))

    def _frequencies(self, device: torch.device) -> Tensor:
        return 1.0 / self.rotary_base ** (torch.arange(0, self.dim, 2, dtype=torch.float32, device=device) / self.dim)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        before = self.inv_freq
        super()._apply(*args, **kwargs)
        device = self.inv_freq.device
        self.inv_freq = self._frequencies(device) if before.is_meta else before.to(device)
        return self

    def forward(self, max_seq_len: int, offset: int = 0) -> Tensor:
        """FP32 angles, `[max_seq_len, 1, 1, D]`."""
        positions = torch.arange(max_seq_len, dtype=torch.float32, device=self.inv_freq.device) + offset
        if self.seq_len_interpolation_factor is not None and self.pretrained_max_position_embeddings is not None:
            positions /= max(self.seq_len_interpolation_factor, max_seq_len / self.pretrained_max_position_embeddings)
        angles = positions[:, None] * self.inv_freq
        return torch.stack((angles, angles), 2 if self.interleaved else 1).view(max_seq_len, 1, 1, self.dim)


class _Layout(NamedTuple):
    """All that a split needs but its tensors."""

    parts: tuple[Part, ...]
    tables: tuple[int | None, ...]  # for each part, the index of its table of angles, or None if it is not rotated
    interleaved: bool
    batch_first: bool


def _rotation(layout: _Layout, positions: Tensor | None, tables: Sequence[Tensor]) -> Rotation:
    angles = tuple([None if i is None else tables[i] for i in layout.tables])
    return Rotation(angles, positions, layout.interleaved, layout.batch_first)


@Taped
def _split(layout: _Layout, packed: Tensor, positions: Tensor | None, *tables: Tensor) -> tuple[Tensor, ...]:
    return split_heads(packed, layout.parts, _rotation(layout, positions, tables))


@Taped
def _pack(layout: _Layout, *tensors: Any) -> Tensor:
    """The gradient of `_split`'s input. `tensors` are the gradient of each part, the positions, and the tables."""
    count = len(layout.parts)
    grads, (positions, *tables) = tensors[:count], tensors[count:]
    return pack_heads(grads, layout.parts, _rotation(layout, positions, tables))


class _SplitHeads(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layout: _Layout, packed: Tensor, *positions_and_tables: Tensor | None) -> tuple[Tensor, ...]:
        ctx.layout = layout
        ctx.save_for_backward(*positions_and_tables)
        return _split(layout, packed, *positions_and_tables)

    @staticmethod
    @internals.materializing
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        positions_and_tables = tree.saved_tensors(ctx)
        return None, _pack(ctx.layout, *grads, *positions_and_tables), *(None for _ in positions_and_tables)


@torch.compiler.allow_in_graph
def _split_heads(layout: _Layout, packed: Tensor, positions: Tensor | None, *tables: Tensor) -> tuple[Tensor, ...]:
    return _SplitHeads.apply(layout, packed, positions, *tables)


def _table(freqs: Tensor, packed: Tensor, dim: int) -> Tensor:
    """`freqs`, checked for heads of `dim`, as FP32 `[positions, D]`."""
    if not isinstance(freqs, Tensor):
        raise TypeError(f"freqs is a {type(freqs).__name__}; pass one tensor of angles, from RotaryPositionEmbedding")
    if freqs.ndim != 4 or freqs.shape[1:3] != (1, 1) or freqs.shape[3] % 2 or freqs.shape[3] > dim:
        raise ValueError(
            f"freqs has shape {tuple(freqs.shape)}; pass [positions, 1, 1, D] with an even D of at most {dim}"
        )
    if freqs.device != packed.device:
        raise ValueError(f"freqs is on {freqs.device} but the input is on {packed.device}; move one with .to()")
    if freqs.requires_grad and torch.is_grad_enabled():
        raise NotImplementedError("freqs requires a gradient, which is not implemented; detach it")
    return freqs.flatten(1).float()


class Place(NamedTuple):
    """What gives tokens their positions."""

    start: Tensor | None = None  # the position of each sequence's first token
    offsets: Tensor | None = None  # where each packed sequence starts in the batch
    cp_size: int = 1
    cp_rank: int = 0
    bounds: Tensor | None = None  # prefix sums of the true lengths. Padding gets position 0, which any table has.


def _integers(name: str, values: object, count: int, like: Tensor) -> Tensor:
    if not isinstance(values, Tensor) or values.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} is {getattr(values, 'dtype', values)!r}; pass an int32 tensor")
    if values.ndim != 1 or values.shape[0] < count or values.device != like.device:
        found = f"has shape {tuple(values.shape)} on {values.device}"
        raise ValueError(f"{name} {found}; pass a vector of at least {count} entries, on {like.device}")
    return values


def _positions(packed: Tensor, tensor_format: str, place: Place) -> Tensor | None:
    """Each token's position, `[sequence, batch]`, or None if that is its index. Nothing here waits for the device."""
    start, offsets, cp_size, cp_rank, bounds = place
    if tensor_format != "thd" and start is None and cp_size == 1:
        return None
    steps, batch = (packed.shape[1], packed.shape[0]) if tensor_format == "bshd" else packed.shape[:2]
    index = torch.arange(steps, device=packed.device)[:, None]
    length: int | Tensor = steps
    sequence: slice | Tensor = slice(batch)
    if tensor_format == "thd":
        slots = _integers("cu_seqlens", offsets, 1, packed) // cp_size
        sequence = (torch.searchsorted(slots, index, right=True) - 1).clamp(0, len(slots) - 2)
        index = torch.where(index < slots[-1], index - slots[sequence], 0)
        length = slots[sequence + 1] - slots[sequence]
    elif cp_size > 1 and steps % 2:
        raise ValueError(f"the input has {steps} tokens in a sequence; with cp_size={cp_size}, pass two equal chunks")
    if cp_size > 1:  # this rank holds chunks cp_rank and 2 * cp_size - 1 - cp_rank
        chunk = length // 2
        index = index + chunk * torch.where(index < chunk, cp_rank, 2 * cp_size - 2 - cp_rank)
    positions = index
    if start is not None:
        count = slots.shape[0] - 1 if tensor_format == "thd" else batch
        positions = index + _integers("start_positions", start, count, packed)[sequence]
    return (positions if bounds is None else positions * (index < bounds.diff()[sequence])).expand(steps, batch)


def unpack(
    packed: Tensor,
    parts: tuple[Part, ...],
    freqs: Sequence[Tensor | None],
    tensor_format: str,
    interleaved: bool,
    place: Place,
) -> tuple[Tensor, ...]:
    """Split a projection's last dimension into contiguous `[..., heads, dim]` tensors, rotating those with `freqs`."""
    check_choice("tensor_format", tensor_format, LAYOUTS)
    check_float("the input", packed.dtype)
    if packed.ndim != len(tensor_format) - 1:
        raise ValueError(
            f"the input has {packed.ndim - 1} token dimensions, but {tensor_format!r} has {len(tensor_format) - 2}"
        )
    if not 0 <= place.cp_rank < place.cp_size:
        raise ValueError(f"cp_rank={place.cp_rank} must be at least 0 and below cp_size={place.cp_size}")
    packed = dequantized(packed[:, None] if tensor_format == "thd" else packed)
    tables: list[Tensor] = []
    uses: list[int | None] = []
    for i, (part, table) in enumerate(zip(parts, freqs)):
        if table is not None and not (i and table is freqs[i - 1]):
            tables.append(_table(table, packed, part.dim))
        uses.append(None if table is None else len(tables) - 1)
    lengths = [table.shape[0] for table in tables]
    positions = _positions(packed, tensor_format, place) if lengths else None
    for length in lengths:
        if positions is not None:
            internals.assert_on_device(((positions >= 0) & (positions < length)).all(), "freqs has too few positions")
        elif (steps := packed.shape[tensor_format.index("s")]) > length:
            raise ValueError(f"freqs has {length} positions but the sequence has {steps}; make a longer table")
    layout = _Layout(parts, tuple(uses), interleaved, tensor_format == "bshd")
    split = _split_heads(layout, packed, positions, *tables)
    return tuple([x.squeeze(1) for x in split]) if tensor_format == "thd" else split


def rotated(heads: Tensor, freqs: Tensor, tensor_format: str, interleaved: bool, place: Place) -> Tensor:
    """A rotated copy of `[..., heads, dim]`."""
    part = Part(0, 1, 0, *heads.shape[-2:])
    return unpack(heads.flatten(-2), (part,), (freqs,), tensor_format, interleaved, place)[0]


def _given_place(x: Tensor, tensor_format: str, place: Place) -> Place:
    """`place`, checked: a dense format does not read `cu_seqlens`, so they must not describe padding."""
    if place.offsets is not None and tensor_format in ("sbhd", "bshd"):
        tokens = x.shape[tensor_format.index("s")] * place.cp_size
        check_whole("cu_seqlens", place.offsets, x, tokens, "pack them with tensor_format='thd'")
    return place


def apply_rotary_pos_emb(
    t: Tensor,
    freqs: Tensor,
    tensor_format: str = "sbhd",
    start_positions: Tensor | None = None,
    interleaved: bool = False,
    fused: bool = False,
    cu_seqlens: Tensor | None = None,
    cp_size: int = 1,
    cp_rank: int = 0,
) -> Tensor:
    """Rotate the first D channels of each head by `freqs`, in FP32. It is one kernel, whatever `fused` says."""
    place = _given_place(t, tensor_format, Place(start_positions, cu_seqlens, cp_size, cp_rank))
    return rotated(t, freqs, tensor_format, interleaved, place)


def apply_fused_qkv_rotary_pos_emb(
    qkv: Tensor,
    q_freqs: Tensor,
    k_freqs: Tensor,
    qkv_split_arg_list: Sequence[int],
    tensor_format: str = "sbhd",
    start_positions: Tensor | None = None,
    interleaved: bool = False,
    cu_seqlens: Tensor | None = None,
    cp_size: int = 1,
    cp_rank: int = 0,
) -> tuple[Tensor, ...]:
    """Split `[..., groups, q + k + v]` by the three sizes, and rotate q and k. A q head is as wide as k."""
    (groups, width), (q, k, v) = qkv.shape[-2:], qkv_split_arg_list
    if q + k + v != width or q % k:
        raise ValueError(f"qkv_split_arg_list={[q, k, v]} must add up to {width}, with q a multiple of k")
    parts = Part(0, groups, width, q // k, k), Part(q, groups, width, 1, k), Part(q + k, groups, width, 1, v)
    place = _given_place(qkv, tensor_format, Place(start_positions, cu_seqlens, cp_size, cp_rank))
    return unpack(qkv.flatten(-2), parts, (q_freqs, k_freqs, None), tensor_format, interleaved, place)
