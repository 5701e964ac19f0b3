"""The four modes of context parallelism: an optional trade of tokens for heads, around an optional ring or gather."""

import enum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ottava.common import attention
from ottava.common.context import chunk_size
from ottava.kernels.attention.records import Call
from ottava.pytorch.attention import core
from ottava.pytorch.attention.context_parallel import contiguous, heads, keys, routes
from ottava.pytorch.attention.context_parallel.heads import Attended
from ottava.pytorch.attention.context_parallel.shard import Offsets, Shard
from ottava.pytorch.parallel.collectives import Ranks, ranks_of
from ottava.pytorch.parallel.tokens import TokenOrder, check_slots, positions
from ottava.pytorch.runtime.checks import check_choice

MODES = ("p2p", "all_gather", "a2a", "a2a+p2p")


class CPLoadBalancingStrategy(enum.Enum):
    """Which tokens a rank holds."""

    DUAL_CHUNK_SWAP = enum.auto()  # an early and a late chunk of each sequence
    NO_LOAD_BALANCE = enum.auto()  # one contiguous piece of the packed batch


class Context(NamedTuple):
    """The ranks that share each sequence."""

    heads: Ranks  # those that trade tokens for heads
    keys: Ranks  # those that send each other keys
    gathers: bool = False  # all keys at once, and not in a ring
    contiguous: bool = False  # `NO_LOAD_BALANCE`

    @property
    def size(self) -> int:
        return self.heads.size * self.keys.size

    @property
    def rank(self) -> int:
        return self.keys.rank * self.heads.size + self.heads.rank


def context_of(
    group: Any,
    mode: str,
    query_heads: int,
    key_heads: int,
    balancing: CPLoadBalancingStrategy = CPLoadBalancingStrategy.DUAL_CHUNK_SWAP,
) -> Context | None:
    """The context of `cp_group` and `cp_comm_type`, or None for one rank. The heads are one tensor-parallel rank's."""
    check_choice("cp_comm_type", mode, MODES)
    check_choice("load_balancing_strategy", balancing, list(CPLoadBalancingStrategy))
    if group is None:
        return None
    unbalanced = balancing is CPLoadBalancingStrategy.NO_LOAD_BALANCE
    if unbalanced and mode != "all_gather":
        raise ValueError(f"NO_LOAD_BALANCE gathers all keys, but cp_comm_type={mode!r}; pass 'all_gather'")
    if (mode == "a2a+p2p") != (isinstance(group, (list, tuple)) and len(group) == 2):
        wanted = "[a2a_group, p2p_group]" if mode == "a2a+p2p" else "one process group"
        raise ValueError(f"cp_group is a {type(group).__name__}, but cp_comm_type={mode!r} needs {wanted}")
    inner, outer = group if mode == "a2a+p2p" else (group, None) if mode == "a2a" else (None, group)
    found = Context(ranks_of("cp_group", inner), ranks_of("cp_group", outer), mode == "all_gather", unbalanced)
    if key_heads % found.heads.size:
        raise ValueError(
            f"cp_comm_type={mode!r} cannot give {query_heads} query and {key_heads} key heads to "
            f"{found.heads.size} ranks; use 'p2p', or 'a2a+p2p' with an a2a group that divides both"
        )
    return found if found.size > 1 else None


@torch.compiler.allow_in_graph
def run(context: Context, call: Call, offsets: Offsets | None, sinks: Tensor | None) -> core.Output:
    """`core.run` for a call that has this rank's tokens, and the lengths and masks of whole sequences."""
    _check(context, call, offsets)
    if context.contiguous:
        out, largest = contiguous.run(call, context.keys, sinks)
    else:
        attend = _across_keys if context.heads.size == 1 else _with_traded_heads
        out, largest = attend(context, offsets, call, sinks)
    return out.flatten(-2) if largest is None else (out.flatten(-2), largest)


def _check(context: Context, call: Call, offsets: Offsets | None) -> None:
    """Refuse what cannot run. All ranks see the same shapes and lengths, so all raise, and none is left waiting."""
    bias, hidden = call.terms.bias, call.terms.hidden
    full = bias is not None or (hidden is not None and hidden.shape[1:3] != (1, 1))
    if (full and context.heads.size > 1) or (offsets and (full or hidden is not None)):
        raise NotImplementedError(
            "context parallelism takes no attention_mask or core_attention_bias with 'thd', and only a padding mask "
            "with 'a2a'; use dense input with cp_comm_type='p2p' or 'all_gather'"
        )
    if context.contiguous:
        if offsets is None:
            raise ValueError(f"NO_LOAD_BALANCE shares packed sequences, but qkv_format={call.plan.layout!r}; use 'thd'")
    elif offsets is None:
        for name, x in (("query_layer", call.q), ("key_layer", call.k)):
            chunk_size(f"the whole {name}", x.shape[call.plan.layout.index("s")] * context.size, context.size)
    else:
        check_slots("cu_seqlens_q_padded", offsets.queries, context.size)
        check_slots("cu_seqlens_kv_padded", offsets.keys, context.size)


def _across_keys(context: Context, offsets: Offsets | None, call: Call, sinks: Tensor | None) -> Attended:
    """Attend to the keys of all ranks in `context.keys`."""
    if context.keys.size == 1:
        result = core.run(call, sinks)
        out, largest = result if isinstance(result, tuple) else (result, None)
        return out.unflatten(-1, (-1, call.v.shape[-1])), largest
    plan = call.plan._replace(switches=attention.switches(torch.are_deterministic_algorithms_enabled()))
    shard = Shard(call._replace(plan=plan), context.keys, offsets)
    return keys.run(shard, routes.all_gather if context.gathers else routes.ring, sinks)


def _with_traded_heads(context: Context, offsets: Offsets | None, call: Call, sinks: Tensor | None) -> Attended:
    """`_across_keys` inside a trade. Together, the ranks that trade hold the two chunks of one rank of the ring."""
    ranks, axis = context.heads, int(call.plan.layout == "bshd")

    def trade(x: Tensor, starts: Tensor | None) -> heads.Trade:
        slots = None if starts is None else starts // context.keys.size
        return heads.Trade(TokenOrder(positions(x.shape[axis], ranks.size, slots, x.device), axis), ranks)

    def attend(part: Call, own_sinks: Tensor | None) -> Attended:
        terms = part.terms._replace(hidden=call.terms.hidden)  # a padding mask, which all heads share
        return _across_keys(context, offsets, part._replace(terms=terms), own_sinks)

    counts = heads.halves(call.q.shape[-2] // ranks.size, call.k.shape[-2] // ranks.size, context.keys.size > 1)
    query_starts, key_starts = offsets or (None, None)
    return heads.run(attend, call, sinks, trade(call.q, query_starts), trade(call.k, key_starts), counts)
