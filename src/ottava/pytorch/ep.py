"""Expert parallelism under Transformer Engine's names, over `torch.distributed`.

`EpConfig` is for `ops.MoeDispatch` and `ops.MoeCombine`. The functions make the same exchange. Megatron-Core calls them
as soon as this module imports: `ep_finalize` at every teardown, and the others in its `ncclep` dispatcher.
"""

from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ottava.pytorch.parallel.collectives import Ranks, ranks_of
from ottava.pytorch.parallel.experts import Exchange, Room, eager_only, plan_exchange
from ottava.pytorch.runtime.checks import check_float, check_sizes, refuse_given
from ottava.pytorch.tensor.quantized import dequantized

__all__ = ["EpBuffer", "EpConfig", "ep_bootstrap", "ep_combine", "ep_dispatch", "ep_finalize", "is_ep_bootstrapped"]

_ZERO_COPY = "needs symmetric memory, which Ottava does not use; leave it out"


class _Sized:
    """The settings that a config and a buffer share, and the checks of a call against them."""

    top_k: int
    hidden_dim: int
    num_local_experts: int
    max_tokens_per_rank: int
    recv_capacity_per_rank: int | None  # the rows that dispatch returns. None is as many as arrive
    alignment: int  # each expert's rows are padded with zeros to a multiple of this. 0 is no padding
    payload_dtype: torch.dtype
    dispatch_fwd_quant_recipe: Any
    combine_bwd_quant_recipe: Any

    def _check_settings(self) -> None:
        check_sizes(top_k=self.top_k, hidden_dim=self.hidden_dim, num_local_experts=self.num_local_experts)
        check_sizes(max_tokens_per_rank=self.max_tokens_per_rank, alignment=self.alignment or 1)
        if self.recv_capacity_per_rank is not None:
            check_sizes(recv_capacity_per_rank=self.recv_capacity_per_rank)
        check_float("payload_dtype", self.payload_dtype)
        for name in ("dispatch_fwd_quant_recipe", "combine_bwd_quant_recipe"):
            if getattr(self, name) is not None:
                raise NotImplementedError(f"{name} is given, but rows travel in payload_dtype; pass None")

    def _payload(self, name: str, x: Tensor) -> Tensor:
        """`x`, checked, as `[rows, hidden_dim]`."""
        if not isinstance(x, Tensor) or x.dtype != self.payload_dtype:
            found = getattr(x, "dtype", type(x).__name__)
            raise TypeError(f"{name} is {found}, but payload_dtype={self.payload_dtype}; cast it, or change that")
        if x.shape[-1:] != (self.hidden_dim,):
            raise ValueError(f"{name} has shape {tuple(x.shape)}; pass rows of hidden_dim={self.hidden_dim}")
        return dequantized(x).reshape(-1, self.hidden_dim)

    def _plan(self, indices: Tensor, device: torch.device, ranks: Ranks, drops: bool) -> Exchange:
        if not isinstance(indices, Tensor) or indices.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"topk_idx is {getattr(indices, 'dtype', type(indices).__name__)}; pass int64 or int32")
        if indices.shape[1:] != (self.top_k,) or indices.device != device:
            found = f"{tuple(indices.shape)} on {indices.device}"
            raise ValueError(f"topk_idx is {found}; pass (tokens, {self.top_k}) on {device}")
        if len(indices) > self.max_tokens_per_rank:
            raise ValueError(f"max_tokens_per_rank={self.max_tokens_per_rank} is below {len(indices)} tokens; raise it")
        room = Room(self.num_local_experts, self.alignment or 1, self.recv_capacity_per_rank, drops)
        return plan_exchange(indices, ranks, room)

    def _dispatch(
        self, tokens: Tensor, indices: Tensor, weights: Tensor, ranks: Ranks, drops: bool
    ) -> tuple[Exchange, Tensor, Tensor]:
        """The exchange, the experts' rows, and their FP32 weights."""
        tokens = self._payload("the input", tokens)
        for name, x in (("topk_idx", indices), ("topk_weights", weights)):
            if not isinstance(x, Tensor):
                raise TypeError(f"{name} is a {type(x).__name__}; pass a tensor")
            if x.shape != (len(tokens), self.top_k) or x.device != tokens.device:
                wanted = f"({len(tokens)}, {self.top_k}) on {tokens.device}"
                raise ValueError(f"{name} is {tuple(x.shape)} on {x.device}; pass {wanted}")
        check_float("topk_weights", weights.dtype)
        exchange = self._plan(indices, tokens.device, ranks, drops)
        return exchange, *exchange.dispatch(tokens, weights.float())


def _combine(exchange: Exchange, rows: Tensor) -> Tensor:
    if len(rows) != exchange.rows:
        raise ValueError(f"the experts' output has {len(rows)} rows; pass the {exchange.rows} that dispatch returned")
    return exchange.combine(rows)


@dataclass(frozen=True)
class EpConfig(_Sized):
    """Rank r of `ep_group` holds the r-th run of `num_local_experts` experts. None is one rank on its own."""

    top_k: int
    hidden_dim: int
    num_local_experts: int
    max_tokens_per_rank: int
    recv_capacity_per_rank: int | None
    ep_group: Any
    alignment: int = 256
    payload_dtype: torch.dtype = torch.bfloat16
    zero_copy: bool = False
    drop_on_overflow: bool = False  # drop the rows past the capacity, which otherwise raise
    dispatch_fwd_quant_recipe: Any = None
    combine_bwd_quant_recipe: Any = None

    def __post_init__(self) -> None:
        self._check_settings()
        refuse_given(_ZERO_COPY, zero_copy=self.zero_copy)
        ranks_of("ep_group", self.ep_group)

    def __deepcopy__(self, memo: dict[int, Any]) -> "EpConfig":
        """It cannot change, and its process group cannot be copied."""
        return self

    def dispatch(self, tokens: Tensor, indices: Tensor, weights: Tensor) -> tuple[Exchange, Tensor, Tensor]:
        """The exchange, the experts' rows, and their FP32 weights."""
        return self._dispatch(tokens, indices, weights, ranks_of("ep_group", self.ep_group), self.drop_on_overflow)

    def combine(self, rows: Tensor, indices: Tensor) -> Tensor:
        """Each token's sum. The way back is planned from `indices` again, so microbatches may overlap freely."""
        rows, ranks = self._payload("the input", rows), ranks_of("ep_group", self.ep_group)
        return _combine(self._plan(indices, rows.device, ranks, self.drop_on_overflow), rows)


@dataclass(eq=False)
class EpBuffer(_Sized):
    """Holds one microbatch's routing, from `ep_dispatch` to `ep_combine`. It allocates nothing."""

    top_k: int
    max_tokens_per_rank: int
    recv_capacity_per_rank: int | None
    hidden_dim: int
    num_local_experts: int
    _: KW_ONLY
    alignment: int = 0
    payload_dtype: torch.dtype = torch.bfloat16
    dispatch_fwd_quant_recipe: Any = None
    combine_bwd_quant_recipe: Any = None
    # Int64 `[1]`: the capacity that the last dispatch needed in order to drop nothing.
    total_recv_tokens: Tensor | None = field(default=None, init=False)
    _exchange: Exchange | None = field(default=None, init=False, repr=False)

    def __post_init__(self) -> None:
        self._check_settings()

    def record(self, exchange: Exchange) -> None:
        self.total_recv_tokens = exchange.sizes.new_full((1,), exchange.needed)


class _Group(NamedTuple):
    ranks: Ranks
    num_experts: int
    drops: bool


_group: _Group | None = None


def ep_bootstrap(
    ep_group: Any,
    num_experts: int,
    *,
    max_tokens_per_rank: int | None = None,
    recv_capacity_per_rank: int | None = None,
    hidden_dim: int | None = None,
    num_topk: int | None = None,
    max_num_sms: int = 0,
    zero_copy: bool = False,
    drop_on_overflow: bool = False,
) -> None:
    """Name the ranks of `ep_dispatch`, for this process. The sizes are hints, since each `EpBuffer` has its own."""
    global _group
    refuse_given(_ZERO_COPY, zero_copy=zero_copy)
    check_sizes(num_experts=num_experts)
    if _group is not None:
        raise RuntimeError("ep_bootstrap has already been called; call ep_finalize() first")
    _group = _Group(ranks_of("ep_group", ep_group), num_experts, drop_on_overflow)


def is_ep_bootstrapped() -> bool:
    return _group is not None


def ep_finalize() -> None:
    """Undo `ep_bootstrap`, if it has been called."""
    global _group
    _group = None


@eager_only
def ep_dispatch(
    buffer: EpBuffer,
    tokens: Tensor,
    topk_idx: Tensor,
    topk_weights: Tensor,
    *,
    recv_tokens: None = None,
    recv_topk_weights: None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """This rank's rows by expert, the FP32 weight of each, and the int64 number of rows of each local expert."""
    refuse_given(_ZERO_COPY, recv_tokens=recv_tokens, recv_topk_weights=recv_topk_weights)
    if _group is None:
        raise RuntimeError("ep_dispatch has no ranks; call ep_bootstrap first")
    if buffer.num_local_experts * _group.ranks.size != _group.num_experts:
        raise ValueError(
            f"num_local_experts={buffer.num_local_experts} on {_group.ranks.size} ranks is not the "
            f"num_experts={_group.num_experts} of ep_bootstrap; make them agree"
        )
    if buffer._exchange is not None:
        raise RuntimeError("this buffer still waits for its ep_combine; give each microbatch in flight an EpBuffer")
    exchange, rows, weights = buffer._dispatch(tokens, topk_idx, topk_weights, _group.ranks, _group.drops)
    buffer._exchange = exchange
    buffer.record(exchange)
    return rows, weights, exchange.sizes


@eager_only
def ep_combine(
    buffer: EpBuffer, expert_out: Tensor, *, num_local_tokens: int | None = None, grad_out: None = None
) -> Tensor:
    """`[num_local_tokens, hidden_dim]`: each token's sum of its rows of `expert_out`, which are already weighted.

    By default the result is padded with zeros to `max_tokens_per_rank` rows.
    """
    refuse_given(_ZERO_COPY, grad_out=grad_out)
    if (exchange := buffer._exchange) is None:
        raise RuntimeError("this buffer holds no routing; pass the one of the matching ep_dispatch, once")
    tokens = len(exchange.leaving.by_token)
    wanted = buffer.max_tokens_per_rank if num_local_tokens is None else num_local_tokens
    if wanted < tokens:
        raise ValueError(f"num_local_tokens={wanted} would lose tokens; pass the {tokens} that were dispatched")
    y = _combine(exchange, buffer._payload("expert_out", expert_out))
    buffer._exchange = None
    return y if wanted == tokens else torch.cat((y, y.new_zeros(wanted - tokens, y.shape[1])))
