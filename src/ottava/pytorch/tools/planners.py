"""Planners for `torch.distributed.checkpoint` that store tensor- and expert-parallel state as whole tensors."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.checkpoint import default_planner
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, StorageMeta, TensorProperties
from torch.distributed.checkpoint.planner import LoadPlan, ReadItem, TensorWriteData, WriteItem, WriteItemType
from torch.distributed.tensor import DTensor

from ottava.pytorch.attention.multi_head import MultiheadAttention
from ottava.pytorch.module.mlp import LayerNormMLP
from ottava.pytorch.parallel.collectives import Ranks
from ottava.pytorch.parallel.shards import Cut, cuts_of, is_marked, unmarked
from ottava.pytorch.parallel.tensor import check_grouped
from ottava.pytorch.runtime import internals
from ottava.pytorch.runtime.checks import check_model
from ottava.pytorch.scaling.delayed_state import KEYS
from ottava.pytorch.tensor.quantized import QuantizedTensor
from ottava.pytorch.tools import survey

__all__ = ["LoadPlanner", "SavePlanner"]

# Some state dicts name these, and some do not. The first is DDP's.
_WRAPPERS = {"module", survey.COMPILE_WRAPPER, survey.CHECKPOINT_WRAPPER}
_SIGNATURE = "ottava.SavePlanner"  # among the metadata's paths, where it adds no entry to the checkpoint


class SavePlanner(default_planner.DefaultSavePlanner):
    """For `dcp.save` of the state dicts of `model` and of its optimizer, the latter from `get_state_dict`."""

    def __init__(self, model: nn.Module, **options: Any) -> None:
        super().__init__(flatten_state_dict=True, **options)
        self._layouts = _layouts(model)

    def set_up_planner(
        self, state_dict: dict[str, Any], storage_meta: StorageMeta | None = None, is_coordinator: bool = False
    ) -> None:
        super().set_up_planner(state_dict, storage_meta, is_coordinator)
        self.mappings[_SIGNATURE] = ()
        for key, part, layout in _parts(self.state_dict, self.mappings, self._layouts):
            # Codes cannot be cut into runs, so they are saved beside the values, for an exact resume.
            if layout.cut is None or (layout.cut.runs and isinstance(part, QuantizedTensor)):
                self.state_dict[_own_key(key, layout.ranks)] = part
            if layout.cut is not None:
                self.state_dict[key] = _Whole(part, layout.cut)
            elif layout.ranks.rank > 0:  # a loader without a planner gets the first rank's
                del self.state_dict[key]


class LoadPlanner(default_planner.DefaultLoadPlanner):
    """For `dcp.load` of what `SavePlanner` saved, on the same number of ranks or another."""

    def __init__(self, model: nn.Module, **options: Any) -> None:
        super().__init__(flatten_state_dict=True, **options)
        self._layouts = _layouts(model)
        self._merged: dict[str, list[Tensor]] = {}  # for scales from another number of ranks: those read so far

    def create_local_plan(self) -> LoadPlan:
        assert self.metadata is not None
        saved = self.metadata.state_dict_metadata
        for key, part, layout in _parts(self.state_dict, self.mappings, self._layouts):
            if (own := _own_key(key, layout.ranks)) in saved:
                del self.state_dict[key]
                self.state_dict[own] = part
            elif layout.cut is not None:
                self._check_row_order(key, layout.cut)
                self.state_dict[key] = _Whole(part, layout.cut)
            elif key in saved and not _is_scaling(key):
                raise ValueError(f"{key} differs by rank, and was not saved on {layout.ranks.size}; load it on as many")
        self._merged, others = {}, {name: name.rpartition("@")[0] for name in saved}
        for name, key in others.items():
            if key in self.state_dict and _is_scaling(key):
                self.state_dict[name], self._merged[key] = torch.empty_like(self.state_dict[key]), []
        wanted = {key: value for key, value in self.state_dict.items() if key not in self._merged}
        return default_planner.create_default_local_load_plan(wanted, self.metadata, not self.allow_partial_load)

    def _check_row_order(self, key: str, cut: Cut) -> None:
        """Refuse a `[gate; up]` weight that `DTensor.from_local` may have stored rank by rank, under the same shape."""
        assert self.metadata is not None
        chunks = getattr(self.metadata.state_dict_metadata.get(key), "chunks", ())
        if len(cut.runs) > 1 and len(chunks) > 1 and _SIGNATURE not in (self.metadata.planner_data or ()):
            raise ValueError(
                f"{key} holds several projections and was saved in pieces without SavePlanner, so the order of its "
                "rows is unknown. If it was wrapped with DTensor.from_local, wrap it so again and load it with no "
                "planner. If its model was not tensor-parallel, load it into such a one, and save that with SavePlanner"
            )

    def commit_tensor(self, read_item: ReadItem, tensor: Tensor) -> None:
        """Merge scaling state from another number of ranks: the largest amax and the smallest scale fit every part."""
        key = read_item.dest_index.fqn.rpartition("@")[0]
        if key in self._merged:
            self._merged[key].append(tensor)
            read = torch.stack(self._merged[key])
            self.state_dict[key].copy_(read.amax(0) if "amax" in key.rpartition(".")[2] else read.amin(0))


class _Layout(NamedTuple):
    """How one entry of a state dict lies across ranks."""

    ranks: Ranks
    cut: Cut | None = None  # without one, each rank has a tensor of its own that is no part of a whole
    shape: torch.Size | None = None  # of the part


def _own_key(key: str, ranks: Ranks) -> str:
    """The key under which this rank saves a tensor for itself alone."""
    return f"{key}@{ranks.rank}of{ranks.size}"


def _is_scaling(key: str) -> bool:
    return key.rpartition(".")[2] in KEYS


def _unwrapped(name: str) -> str:
    return ".".join(word for word in name.split(".") if word and word not in _WRAPPERS)


def _layouts(model: nn.Module) -> dict[str, _Layout | None]:
    """The layout of each entry of the model's state dict that differs between ranks. Other parameters have None."""
    check_model(model)
    layouts: dict[str, _Layout | None] = {_unwrapped(name): None for name, _ in model.named_parameters()}
    runs = dict(itertools.chain.from_iterable(map(_fused_rows, model.modules())))
    for prefix, layer in model.named_modules(remove_duplicate=False):
        for name, cut in cuts_of(layer).items():
            check_grouped(cut.ranks)
            cut = cut._replace(runs=runs.get(_Parameter(layer, name), ()))
            layouts[_unwrapped(f"{prefix}.{name}")] = _Layout(cut.ranks, cut, getattr(layer, name).shape)
            by_expert = Cut(cut.ranks, -1) if layer._expert_ranks else None  # each expert has a run of slots
            layouts |= {_unwrapped(f"{prefix}.{key}"): _Layout(cut.ranks, by_expert) for key in KEYS}
    return layouts


class _Parameter(NamedTuple):
    layer: nn.Module
    name: str


def _fused_rows(module: Any) -> Iterator[tuple[_Parameter, tuple[int, ...]]]:
    """The module's parameters whose rows are several projections in turn, each with the rows of those projections."""
    if isinstance(module, LayerNormMLP):
        width = module.fc2_weight.shape[1]
        if module.fc1_weight.shape[0] > width:
            yield from ((_Parameter(module, name), (width, width)) for name in ("fc1_weight", "fc1_bias"))
    elif isinstance(module, MultiheadAttention):
        crosses = module.attention_type == "cross"
        layer, parts = module.key_value if crosses else getattr(module, module._first), module._parts[crosses:]
        if not module._interleaved:
            rows = tuple(part.heads * part.dim for part in parts)
            yield from ((_Parameter(layer, name), rows) for name in ("weight", "bias"))


class _Entry(NamedTuple):
    key: str
    part: Tensor  # this rank's
    layout: _Layout


def _parts(flat: dict[str, Any], paths: dict[str, Any], layouts: dict[str, _Layout | None]) -> Iterator[_Entry]:
    """The entries of a flattened state dict that differ between ranks."""
    if not any(layouts.values()):
        return
    for key, value in list(flat.items()):
        if not isinstance(value, Tensor):
            continue
        path = [str(step) for step in paths[key]]
        if (layout := layouts.get(name := _unwrapped(path[-1]))) is not None:
            _check_not_wrapped(key, value, layout)
            if layout.shape in (None, value.shape):
                yield _Entry(key, unmarked(value.detach()), layout)
        elif name not in layouts and (layout := _optimizer_layout(path, value, layouts)) is not None:
            _check_not_wrapped(key, value, layout)
            layout = layout if layout.shape == value.shape else _Layout(layout.ranks)
            yield _Entry(key, unmarked(value.detach()), layout)
        elif is_marked(value):
            raise _unplaced(key)


def _optimizer_layout(path: list[str], value: Tensor, layouts: dict[str, _Layout | None]) -> _Layout | None:
    """The parameter's layout, if `path` is an optimizer's `state[parameter][field]` or `"state.parameter.field"`."""
    if path[-1].startswith("state.") and path[-1].count(".") > 1:
        path = ["state", *path[-1].removeprefix("state.").rsplit(".", 1)]
    # The caller's own keys may be called "state" too, so the innermost comes first.
    names = [_unwrapped(name) for outer, name in itertools.pairwise(path[:-1]) if outer == "state"][::-1]
    if not names or path[-1] == "step":
        return None
    for name in names:
        if name in layouts:
            return layouts[name]
    alike = (name for name, layout in layouts.items() if layout is not None and layout.shape == value.shape)
    numbered = names[0].isdecimal() and "." not in path[-1]  # as in `optimizer.state_dict()`
    if numbered or any(names[0].endswith(f".{name}") or name.endswith(f".{names[0]}") for name in alike):
        raise _unplaced(".".join(path))
    return None


def _unplaced(key: str) -> ValueError:
    return ValueError(
        f"{key} names no parameter of the planner's model, so each rank's part cannot be placed; take the state from "
        "get_state_dict, and give the planner the same model"
    )


def _check_not_wrapped(key: str, value: Tensor, layout: _Layout) -> None:
    whole = None if layout.shape is None else layout.shape.numel() * layout.ranks.size
    if isinstance(value, DTensor) and value.numel() == whole:
        raise ValueError(f"{key} already spans the ranks; use either DTensor.from_local or a planner, not both")


class _Piece(NamedTuple):
    chunk: ChunkStorageMetadata  # where it lies in the whole
    start: int  # where it starts in this rank's tensor, along the cut axis


class _Whole(Tensor):
    """Has the shape of the whole tensor, and gives a distributed checkpoint this rank's pieces of it."""

    local: Tensor
    axis: int
    pieces: list[_Piece]

    def __new__(cls, part: Tensor, cut: Cut) -> "_Whole":
        shape, axis = list(part.shape), cut.dim % part.ndim
        shape[axis] *= cut.ranks.size
        self = internals.wrapper_tensor(cls, shape, dtype=part.dtype, device=part.device)
        self.local, self.axis, self.pieces = part, axis, []
        corner = [0] * part.ndim
        if isinstance(part, DTensor):  # `fully_shard` has cut this rank's part again
            self.local, corner = part.to_local(), list(part.__create_chunk_list__()[0].offsets)
        runs = cut.runs or (part.shape[axis],)
        for first, length in zip(itertools.accumulate(runs, initial=0), runs):
            start, end = max(first, corner[axis]), min(first + length, corner[axis] + self.local.shape[axis])
            offsets, sizes = corner.copy(), list(self.local.shape)
            offsets[axis], sizes[axis] = first * cut.ranks.size + length * cut.ranks.rank + start - first, end - start
            if min(sizes) > 0:
                chunk = ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes))
                self.pieces.append(_Piece(chunk, start - corner[axis]))
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise TypeError(f"{func} was called on a tensor that only describes a checkpoint's entry")

    def __create_chunk_list__(self) -> list[ChunkStorageMetadata]:
        return [piece.chunk for piece in self.pieces]

    def __create_write_items__(self, fqn: str, _entry: object) -> list[WriteItem]:
        data = functools.partial(TensorWriteData, properties=TensorProperties(self.dtype), size=self.shape)
        return [
            WriteItem(MetadataIndex(fqn, chunk.offsets), WriteItemType.SHARD, tensor_data=data(chunk))
            for chunk in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self, index: MetadataIndex) -> Tensor:
        chunk, start = next(piece for piece in self.pieces if piece.chunk.offsets == index.offset)
        whole = chunk.sizes == self.local.shape  # a quantized tensor then keeps its codes
        return self.local if whole else self.local.narrow(self.axis, start, chunk.sizes[self.axis])
