"""The KV cache. A contiguous one is a paged one with a single long page for each sequence."""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ottava.common.attention import LAYOUTS
from ottava.common.formats import ceil_div
from ottava.pytorch.runtime.checks import Device, check_choice, check_float, check_sizes, device_or_default

_NEW_BOUNDS, _TOTAL_BOUNDS, _LENGTHS_BEFORE = range(3)  # the rows of the upload "lengths"


class Cached(NamedTuple):
    """One layer's cache after a step. Keys and values are `[pages, page size, heads, dim]`."""

    k: Tensor
    v: Tensor
    cu_seqlens_q: Tensor  # of this step's tokens
    cu_seqlens_kv: Tensor  # of all tokens
    max_sequence_length: int
    qkv_format: str


class InferenceParams:
    """The keys and values of every layer. Call `pre_step` before each call of the model.

    The host keeps the books, so an overflow is found before anything is written, and nothing waits for the device.
    """

    def __init__(
        self,
        max_batch_size: int,
        max_sequence_length: int,
        num_heads_kv: int | None = None,
        head_dim_k: int | None = None,
        dtype: torch.dtype | None = None,
        head_dim_v: int | None = None,
        is_paged: bool = False,
        total_num_pages: int | None = None,
        page_size: int | None = None,
        max_ctx_len: int | None = None,
        qkv_format: str = "bshd",
        custom_cache_manager: Any = None,
        *,
        device: Device = None,
    ) -> None:
        if custom_cache_manager is not None:
            raise NotImplementedError("custom_cache_manager is not implemented; use is_paged=True or False")
        if not is_paged:
            total_num_pages, page_size = max_batch_size, max_sequence_length
        check_sizes(max_batch_size=max_batch_size, max_sequence_length=max_sequence_length)
        check_sizes(num_heads_kv=num_heads_kv, head_dim_k=head_dim_k, head_dim_v=head_dim_v or head_dim_k)
        check_sizes(total_num_pages=total_num_pages, page_size=page_size)
        check_float("dtype", dtype)  # type: ignore[arg-type]
        check_choice("qkv_format", qkv_format, LAYOUTS)
        self.max_batch_size, self.max_sequence_length = max_batch_size, max_sequence_length
        self.num_heads_kv, self.head_dim_k, self.head_dim_v = num_heads_kv, head_dim_k, head_dim_v or head_dim_k
        self.is_paged, self.total_num_pages, self.page_size = is_paged, total_num_pages or 0, page_size or 0
        self.dtype, self.qkv_format, self.max_ctx_len = dtype, qkv_format, max_ctx_len
        self.device = torch.empty(0, device=device_or_default(device)).device
        self.cache: dict[int, tuple[Tensor, Tensor]] = {}
        self._uploads: dict[str, Tensor] = {}
        self.reset()

    def __getstate__(self) -> dict[str, Any]:
        """A copy, as made to fork a prefix, serves the same layers and not copies of them."""
        return vars(self) | {"_writers": {}}

    @property
    def cache_manager(self) -> "InferenceParams":
        return self

    def reset(self) -> None:
        """Forget every sequence. The memory stays."""
        self.sequences: dict[int, int] = {}  # lengths, with this step's tokens, in the order of the batch
        self.new_tokens: list[int] = []
        self._pages: dict[int, list[int]] = {}  # of each sequence
        self._writers: dict[int, object] = {}  # the module that has claimed each layer number

    def allocate_memory(self, layer_number: int) -> None:
        if layer_number not in self.cache:
            shape: Any = self.total_num_pages, self.page_size, self.num_heads_kv
            dims: Any = self.head_dim_k, self.head_dim_v
            with torch.inference_mode(False):  # `pre_step` may run outside it
                k, v = (torch.zeros((*shape, dim), dtype=self.dtype, device=self.device) for dim in dims)
            self.cache[layer_number] = k, v

    def pre_step(self, step_dict: Mapping[int, int]) -> None:
        """Announce each sequence's number of new tokens, in the order of the batch. Those left out have finished."""
        lengths = {key: self.sequences.get(key, 0) + count for key, count in step_dict.items()}
        self._check_room(step_dict, lengths)
        self._pages = self._extend_pages(lengths) if self.is_paged else self._reorder_rows(lengths)
        self.sequences, self.new_tokens = lengths, list(step_dict.values())
        spare = [0] * (self.max_batch_size - len(lengths))
        sums = (itertools.accumulate([0, *counts, *spare]) for counts in (self.new_tokens, lengths.values()))
        before = [length - count for length, count in zip(lengths.values(), self.new_tokens)]
        self._upload("lengths", [*map(list, sums), [*before, *spare, 0]])
        width, size = ceil_div(self.max_sequence_length, self.page_size), self.page_size
        self._upload("pages", [row + [0] * (width - len(row)) for row in [*self._pages.values(), *[[]] * len(spare)]])
        places = [  # of each new token: its sequence, its index in this step, and its row in the flattened cache
            (n, t - start, pages[t // size] * size + t % size)
            for n, (start, end, pages) in enumerate(zip(before, lengths.values(), self._pages.values()))
            for t in range(start, end)
        ]
        self._upload("places", list(zip(*places)) or [[], [], []], torch.int64)

    def _check_room(self, step: Mapping[int, int], lengths: dict[int, int]) -> None:
        if len(step) > self.max_batch_size:
            raise ValueError(f"the step has {len(step)} sequences; raise max_batch_size={self.max_batch_size}")
        for key, length in lengths.items():
            if not 0 <= step[key] <= (self.max_ctx_len or step[key]):
                raise ValueError(
                    f"sequence {key} adds {step[key]} tokens; add from 0 to max_ctx_len={self.max_ctx_len}"
                )
            if length > self.max_sequence_length:
                limit = self.max_sequence_length
                raise ValueError(f"sequence {key} would have {length} tokens; raise max_sequence_length={limit}")
        needed = sum(ceil_div(length, self.page_size) for length in lengths.values())
        if needed > self.total_num_pages:
            raise ValueError(f"the step needs {needed} pages; raise total_num_pages={self.total_num_pages}")

    def _extend_pages(self, lengths: dict[int, int]) -> dict[int, list[int]]:
        """Each sequence's pages: those that it has, and as many free ones as its new length needs."""
        pages = {key: self._pages.get(key, []) for key in lengths}
        taken = set(itertools.chain.from_iterable(pages.values()))
        free = (page for page in range(self.total_num_pages) if page not in taken)
        for key, row in pages.items():
            row.extend(itertools.islice(free, ceil_div(lengths[key], self.page_size) - len(row)))
        return pages

    def _reorder_rows(self, lengths: dict[int, int]) -> dict[int, list[int]]:
        """Move a contiguous cache so that row n is sequence n of the batch. Returns each sequence's one page."""
        moves = [(n, self._pages[key][0]) for n, key in enumerate(lengths) if self._pages.get(key, [n]) != [n]]
        if moves:
            targets, sources = torch.tensor(moves, device=self.device).T
            used = max(self.sequences.values())
            for tensor in itertools.chain.from_iterable(self.cache.values()):
                tensor[targets, :used] = tensor[sources, :used]
        return {key: [n] for n, key in enumerate(lengths)}

    def _upload(self, name: str, rows: list[Any], dtype: torch.dtype = torch.int32) -> None:
        """Copy `rows` to the device: in place while the shape holds, since a CUDA graph may have the address."""
        values, old = torch.tensor(rows, dtype=dtype, device="cpu"), self._uploads.get(name)
        if old is None or old.shape != values.shape:
            with torch.inference_mode(False):
                self._uploads[name] = torch.empty(values.shape, dtype=dtype, device=self.device)
        self._uploads[name].copy_(values, non_blocking=True)

    def _uploaded(self, name: str) -> Tensor:
        if not self.sequences:
            raise RuntimeError("inference_params has no sequences; call pre_step({sequence_id: new_tokens}) first")
        return self._uploads[name]

    def get_seqlens_pre_step(self) -> Tensor:
        """How many tokens each sequence had before this step."""
        return self._uploaded("lengths")[_LENGTHS_BEFORE, :-1]

    @property
    def cu_seqlens_q(self) -> Tensor:
        return self._uploaded("lengths")[_NEW_BOUNDS]

    @property
    def cu_seqlens_kv(self) -> Tensor:
        return self._uploaded("lengths")[_TOTAL_BOUNDS]

    @property
    def page_table(self) -> Tensor:
        return self._uploaded("pages")

    def _claim(self, layer_number: int | None, writer: object) -> int:
        """`layer_number`, checked to be this writer's alone: two layers would overwrite each other's cache."""
        if layer_number is None or self._writers.setdefault(layer_number, writer) is not writer:
            raise ValueError(f"layer_number={layer_number} names no cache of its own; give each layer a different one")
        return layer_number

    def step(self, layer_number: int, new_k: Tensor, new_v: Tensor, qkv_format: str) -> Cached:
        """Append this step's keys and values to the layer's cache."""
        sample, token, place = self._uploaded("places")
        self.allocate_memory(layer_number)
        for name, new, cache in zip(("new_k", "new_v"), (new_k, new_v), self.cache[layer_number]):
            self._check_new(name, new, cache, qkv_format)
            rows: Any = {"thd": slice(len(place)), "bshd": (sample, token), "sbhd": (token, sample)}[qkv_format]
            cache.flatten(0, 1).index_copy_(0, place, new.detach()[rows])
        k, v = self.cache[layer_number]
        return Cached(k, v, self.cu_seqlens_q, self.cu_seqlens_kv, self.max_sequence_length, "bshd")

    def _check_new(self, name: str, new: Tensor, cache: Tensor, layout: str) -> None:
        found, wanted = ((tuple(x.shape[-2:]), x.dtype, x.device) for x in (new, cache))
        if found != wanted:
            raise ValueError(f"{name} has heads of {found}, but the cache holds {wanted}; make the two agree")
        needs = {"t": sum(self.new_tokens), "b": len(self.new_tokens), "s": max(self.new_tokens)}
        for axis, size in zip(layout[:-2], new.shape):
            if size < needs[axis] or (axis == "b" and size > self.max_batch_size):
                raise ValueError(f"{name} has {layout} shape {tuple(new.shape)}, but pre_step gave {self.new_tokens}")

    def convert_paged_to_nonpaged(self, layer_number: int) -> tuple[Tensor, ...]:
        """Copies of both caches as `[sequences, max_sequence_length, heads, dim]`."""
        check_choice("layer_number", layer_number, self.cache)
        pages = self.page_table[: len(self.sequences)]
        return tuple(cache[pages].flatten(1, 2)[:, : self.max_sequence_length] for cache in self.cache[layer_number])
