"""A quantized weight under FSDP2. Its shards are in high precision, so any optimizer can update them, and each
all-gather carries their codes. Those are the codes of the whole weight, wherever the shards' boundaries fall.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ottava.common.formats import TENSOR, ceil_div
from ottava.kernels.operands import CastResult, Request, ScaleInputs, empty_quantized
from ottava.pytorch.functional.cast import cast, measure
from ottava.pytorch.parallel import collectives, placements
from ottava.pytorch.parallel.placements import Peers
from ottava.pytorch.runtime import internals
from ottava.pytorch.tensor.method import Method
from ottava.pytorch.tensor.views import aliasing

aten = torch.ops.aten
# What FSDP2 and `nn.Module` do to a shard on its way into place, beside moving and pinning it.
# All other results are ordinary tensors.
_KEEPING = {
    aten.alias.default,
    aten.as_strided.default,
    aten.clone.default,
    aten.detach.default,
    aten.empty_like.default,
    aten.new_zeros.default,
    aten.slice.Tensor,
    aten.view.default,
}


def travels_as_codes(method: Method, whole: Sequence[int], shard: Sequence[int]) -> bool:
    """Whether FSDP2 can gather a weight of shape `whole` as codes, from shards of shape `shard`.

    Each shard's rows must be cast apart, and one copy must serve both GEMMs, since two would save nothing.
    """
    scheme = method.casts.rowwise
    if scheme is None or len(whole) != 2 or whole[1:] != shard[1:] or whole[1] % scheme.alignment:
        return False
    whole_blocks = scheme.block == (128, 128) and shard[0] % 128 == 0 and whole[0] % shard[0] == 0
    return scheme == method.casts.columnwise and (scheme.block == TENSOR or whole_blocks)


class Whole(NamedTuple):
    """The quantized weight that FSDP2 gathers. Under tensor parallelism it is one part of a larger one."""

    kind: Any  # its class
    method: Method
    shape: tuple[int, ...]
    peers: Peers = ()  # the ranks that gather the other parts


def gather_as_codes(layer: nn.Module, weight: Any, kind: Any, method: Method) -> None:
    """Make a `WeightShard` of a weight that `fully_shard` has cut in high precision, if its codes can be gathered."""
    if not hasattr(weight, "placements") or weight.ndim != 2 or type(internals.local_part(weight)) is not Tensor:
        return
    axis, peers = placements.fsdp_axes(layer, weight) - 1, placements.peers_by_dim(layer, weight)
    parts = [math.prod(ranks.size for ranks in along) for along in peers]
    if axis < 0 or placements.cut_dim(weight.placements[axis], 2) != 0:
        return
    if any(size % count for size, count in zip(weight.shape, parts)):  # all ranks must come to the same answer
        return
    rows, columns = (size // count for size, count in zip(weight.shape, parts))
    if travels_as_codes(method, (rows, columns), (ceil_div(rows, weight.device_mesh.size(axis)), columns)):
        whole = Whole(kind, method, (rows, columns), peers[0] + peers[1])
        internals.replace_local_tensor(weight, lambda precise: WeightShard(precise, whole))


class WeightShard(Tensor):
    """An ordinary tensor with FSDP2's two hooks. It is saved and copied as an ordinary tensor too."""

    precise: Tensor  # the values
    whole: Whole

    def __new__(cls, precise: Tensor, whole: Whole) -> "WeightShard":
        layout = precise.shape, precise.stride(), precise.storage_offset()
        self = internals.wrapper_tensor(cls, *layout, dtype=precise.dtype, device=precise.device)
        self.precise, self.whole = precise, whole
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        plain_args, plain_kwargs = internals.map_nested(cls, lambda shard: shard.precise, (args, kwargs or {}))
        result, self = func(*plain_args, **plain_kwargs), args[0]
        if func in _KEEPING or func is internals.to_copy or func is internals.pin_memory:
            with aliasing(result):
                return cls(result, self.whole)
        return self if isinstance(self, cls) and result is self.precise else result

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.precise.__reduce_ex__(protocol)

    def untyped_storage(self) -> torch.UntypedStorage:
        """FSDP2 looks here to see whether a shard is still the one that it made."""
        return self.precise.untyped_storage()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"WeightShard({self.precise})"

    def fsdp_pre_all_gather(
        self, mesh: Any, outer_size: torch.Size, outer_stride: Any, module: Any, mp_policy: Any
    ) -> tuple[tuple[Tensor, ...], Tensor | None]:
        """The tensors to gather: this shard's codes, and its blocks' scales.

        A single scale goes in the metadata, since of uneven shards FSDP2 gathers nothing but the padded rows.
        """
        _, method, shape, peers = self.whole
        scheme, rows = method.casts.rowwise, ceil_div(shape[0], mesh.size())
        x = self.precise.to(mp_policy.param_dtype or self.dtype).view(-1, shape[1])
        x = x if len(x) == rows else F.pad(x, (0, 0, 0, rows - len(x)))
        amax = measure(x, scheme, None).rowwise
        if amax is not None:
            for ranks in (collectives.ranks_of("mesh", mesh.get_group()), *peers):
                amax = collectives.all_reduce(amax, ranks, "max")()
        copy: Any = cast(x, Request(scheme), ScaleInputs(amax)).rowwise
        codes = copy.data.view(torch.uint8)
        if amax is None:
            return (codes, copy.scale[: rows // 128]), None
        return (codes,), copy.scale

    def fsdp_post_all_gather(
        self, outputs: tuple[Tensor, ...], metadata: Tensor | None, dtype: torch.dtype, *, out: Any = None
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        """The whole weight, and its tensors that FSDP2 may free. The codes stay in the storage where they arrive."""
        kind, method, (rows, columns), _ = self.whole
        codes, scale = outputs if metadata is None else (*outputs, metadata)
        out = internals.local_part(out)
        if out is None:
            copy = empty_quantized(rows, columns, method.casts.rowwise, scale.device, None, False)  # type: ignore[arg-type]
            copy = copy._replace(data=codes[:rows].view(copy.data.dtype))
            out = kind.of(CastResult(copy), method._replace(columnwise=False), (rows, columns), dtype)
        if scale.is_cuda:  # it was made on FSDP2's own stream
            scale.record_stream(torch.cuda.current_stream())
        out.copies.rowwise.scale.data[: len(scale)] = scale  # behind autograd's back: it may have saved these values
        return out, (out.copies.rowwise.scale,)
