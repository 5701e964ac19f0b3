"""`DotProductAttention`: Transformer Engine's arguments, resolved into one call of the core."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ottava.common.attention import LAYOUTS, AttentionPlan, Band, Fp8, MaskType, band_of, mask_type
from ottava.kernels.attention.records import Call, Sequences, Terms
from ottava.pytorch.attention import arguments, core, flex, masks
from ottava.pytorch.attention.context_parallel import context
from ottava.pytorch.attention.context_parallel.context import CPLoadBalancingStrategy
from ottava.pytorch.attention.context_parallel.shard import Offsets
from ottava.pytorch.attention.inference import Cached, InferenceParams
from ottava.pytorch.attention.masks import Bounds, Mask, Masked, Masks
from ottava.pytorch.attention.precision import Precision
from ottava.pytorch.attention.sequences import Lengths, Policies, Side, check_whole, completed, packed, tabulate
from ottava.pytorch.module.parameters import Initialized, placement, sharded
from ottava.pytorch.module.settings import Configured
from ottava.pytorch.parallel.tensor import local_size, regrouped, tensor_ranks
from ottava.pytorch.runtime.checks import Device, check_choice, check_sizes

Window = tuple[int, int] | None


class DotProductAttention(Configured, Initialized):
    """`softmax(q @ k.T * scale) @ v`, with the heads of the output merged."""

    _built_from = (
        *("num_attention_heads", "num_gqa_groups", "dims", "softmax_type"),
        *("tp_size", "tp_group", "cp_group", "cp_comm_type"),
    )
    softmax_offset: Tensor | None
    cp_group: Any
    cp_comm_type: str
    _balancing = CPLoadBalancingStrategy.DUAL_CHUNK_SWAP
    _ignored_keys = ("fused_attention._extra_state",)  # as Transformer Engine 1.6 and 1.7 wrote it
    _ignores_full_masks = False  # under causal types, as Megatron-Core expects of the stand-in

    def __init__(
        self,
        num_attention_heads: int,
        kv_channels: int | tuple[int, int],
        num_gqa_groups: int | None = None,
        attention_dropout: float = 0.0,
        qkv_format: str = "sbhd",
        attn_mask_type: str = "causal",
        window_size: Window = None,
        bottom_right_diagonal: bool | None = None,
        softcap: float = 0.0,
        sequence_parallel: bool = False,
        tp_size: int = 1,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        tp_group: Any = None,
        layer_number: int | None = None,
        attention_type: str = "self",
        cp_group: Any = None,
        cp_global_ranks: Sequence[int] | None = None,
        cp_stream: Any = None,
        cp_comm_type: str = "p2p",
        softmax_scale: float | None = None,
        softmax_type: str = "vanilla",
        return_max_logit: bool = False,
        name: str | None = None,
        *,
        device: Device = None,
    ) -> None:
        super().__init__(get_rng_state_tracker)
        heads, groups = num_attention_heads, num_attention_heads if num_gqa_groups is None else num_gqa_groups
        dim, value_dim = kv_channels if isinstance(kv_channels, (tuple, list)) else (kv_channels, kv_channels)
        check_sizes(num_attention_heads=heads, num_gqa_groups=groups, kv_channels=dim)
        check_sizes(kv_channels=value_dim)
        if heads % groups:
            raise ValueError(f"num_attention_heads={heads} must be a multiple of num_gqa_groups={groups}")
        if not 0 <= attention_dropout < 1:
            raise ValueError(f"attention_dropout={attention_dropout} must be at least 0 and below 1")
        if softmax_scale is not None and not 0 < softmax_scale < math.inf:
            raise ValueError(f"softmax_scale={softmax_scale} must be positive and finite")
        check_choice("qkv_format", qkv_format, LAYOUTS)
        check_choice("attention_type", attention_type, ("self", "cross"))
        check_choice("softmax_type", softmax_type, ("vanilla", "off-by-one", "learnable"))
        self._ranks = ranks = tensor_ranks(tp_group, tp_size)
        self._heads = arguments.HeadCounts(
            local_size("num_attention_heads", heads, ranks), local_size("num_gqa_groups", groups, ranks)
        )
        band_of(mask_type(attn_mask_type), window_size, bottom_right_diagonal)
        self.num_attention_heads, self.num_gqa_groups, self.dims = heads, groups, (dim, value_dim)
        self.qkv_format, self.attn_mask_type, self.attention_type = qkv_format, attn_mask_type, attention_type
        self.window_size, self.bottom_right_diagonal = window_size, bottom_right_diagonal
        self.softmax_scale = dim**-0.5 if softmax_scale is None else float(softmax_scale)
        self.softcap, self.softmax_type = arguments.checked_softcap(softcap), softmax_type
        self.attention_dropout, self.return_max_logit = float(attention_dropout), return_max_logit
        self.layer_number, self.name, self.tp_group, self.tp_size = layer_number, name, tp_group, ranks.size
        self.set_context_parallel_group(cp_group, cp_global_ranks, cp_stream, cp_comm_type)
        self._ottava_precision = Precision()
        if softmax_type == "learnable":
            self._add_parameter(
                "softmax_offset", (self._heads.queries,), placement(device, None), nn.init.zeros_, **sharded(0)
            )
        else:
            self.softmax_offset = None

    def set_tensor_parallel_group(self, tp_group: Any) -> None:
        self._ranks, self.tp_group = regrouped(self._ranks, tp_group), tp_group

    def set_context_parallel_group(
        self,
        cp_group: Any,
        cp_global_ranks: Sequence[int] | None = None,
        cp_stream: Any = None,
        cp_comm_type: str = "p2p",
        load_balancing_strategy: CPLoadBalancingStrategy = CPLoadBalancingStrategy.DUAL_CHUNK_SWAP,
    ) -> None:
        """Each rank of `cp_group` then passes its share of the tokens. None turns it off.

        `shard_tokens` cuts that share. Under `NO_LOAD_BALANCE` it is one of the equal pieces of the packed batch.
        """
        self._context = context.context_of(cp_group, cp_comm_type, *self._heads, load_balancing_strategy)
        self._balancing = load_balancing_strategy
        vars(self).update(cp_group=cp_group, cp_comm_type=cp_comm_type)  # together, since one may not fit the other
        self.cp_global_ranks, self.cp_stream = cp_global_ranks, cp_stream

    def _rebuild(self, name: str) -> None:
        if name == "tp_group":
            self.set_tensor_parallel_group(self.tp_group)
        elif name in ("cp_group", "cp_comm_type"):
            self._context = context.context_of(self.cp_group, self.cp_comm_type, *self._heads, self._balancing)
        else:
            super()._rebuild(name)

    def forward(
        self,
        query_layer: Tensor | None = None,
        key_layer: Tensor | None = None,
        value_layer: Tensor | None = None,
        attention_mask: Mask = None,
        qkv_format: str | None = None,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_kv: Tensor | None = None,
        cu_seqlens_q_padded: Tensor | None = None,
        cu_seqlens_kv_padded: Tensor | None = None,
        max_seqlen_q: int | None = None,
        max_seqlen_kv: int | None = None,
        attn_mask_type: str | None = None,
        window_size: Window = None,
        bottom_right_diagonal: bool | None = None,
        softcap: float | None = None,
        checkpoint_core_attention: bool = False,
        core_attention_bias_type: str = "no_bias",
        core_attention_bias: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
        fast_zero_fill: bool = True,
        inference_params: InferenceParams | None = None,
        pad_between_seqs: bool | None = None,
        fp8_output: bool = False,
        bf16_backward: bool = False,
        num_splits: int | None = 1,
        score_mod: flex.ScoreMod | None = None,
        score_mod_bprop: None = None,
        score_mod_tensors: None = None,
        score_mod_bprop_tensors: None = None,
        qkv_layer: Tensor | None = None,
        kv_layer: Tensor | None = None,
        qkv_interleave_dim: int = -3,
        thd_attention_policies: Policies = None,
        thd_attention_policy_dispatch: str = "auto",
    ) -> Any:
        """The output, `[..., heads * dim]`, in a pair with each head's largest score if `return_max_logit`.

        True in `attention_mask` hides, whatever the mask type.
        """
        layout, policies = qkv_format or self.qkv_format, thd_attention_policies
        check_choice("qkv_format", layout, LAYOUTS)
        heads = arguments.unpacked(query_layer, key_layer, value_layer, qkv_layer, kv_layer, qkv_interleave_dim)
        q, k, v = arguments.checked_heads(heads, layout, self._heads, self.dims)
        if score_mod_bprop is not None or score_mod_tensors is not None or score_mod_bprop_tensors is not None:
            raise NotImplementedError("score_mod's companions are cuDNN's own; let score_mod capture tensors instead")
        if policies is not None and inference_params is not None:
            raise NotImplementedError("thd_attention_policies with inference_params is not implemented; pass one")
        if self._context is not None and (inference_params is not None or score_mod is not None):
            raise NotImplementedError("inference_params and score_mod are not implemented for context parallelism")
        mask, band = self._mask(layout, attn_mask_type, window_size, bottom_right_diagonal, policies)
        fp8 = self._resolve_fp8(bf16_backward, fp8_output)

        sequences, offsets = None, None
        if inference_params is not None:
            masks.check_cached(attention_mask, inference_params, q, layout)
            band = _aligned_to_cache(mask, band)
            cached, sequences = self._cached(inference_params, q, k, v, layout, band)
            k, v = cached.k, cached.v
        elif layout == "thd":
            queries = Lengths(cu_seqlens_q, cu_seqlens_q_padded, max_seqlen_q)
            keys = Lengths(cu_seqlens_kv, cu_seqlens_kv_padded, max_seqlen_kv)
            if self.attention_type == "self" and q.shape[0] == k.shape[0]:
                keys = completed(keys, queries)
            sequences = packed(q, k, queries, keys, band, policies, self._context_size())
            offsets = None if self._context is None else Offsets(queries.offsets, keys.offsets)
        elif not mask.padding and (cu_seqlens_q is not None or cu_seqlens_kv is not None):
            self._check_unpadded(q, k, layout, cu_seqlens_q, cu_seqlens_kv)

        plan = AttentionPlan(
            layout,
            band,
            self.softmax_scale,
            self.softcap if softcap is None else arguments.checked_softcap(softcap),
            self.attention_dropout if self.training else 0.0,
            core_attention_bias_type == "pre_scale_bias",
            self.return_max_logit,
            checkpoint_core_attention,
            fp8,
        )
        call, hidden, finish = Call(q, k, v, plan, sequences), None, None
        if attention_mask is not None or mask.arbitrary or (mask.padding and sequences is None):
            bounds, biased = Bounds(cu_seqlens_q, cu_seqlens_kv), core_attention_bias_type != "no_bias"
            call, hidden, finish = self._masked(call, mask, attention_mask, bounds, biased)
        call = self._with_terms(call, hidden, core_attention_bias_type, core_attention_bias, alibi_slopes)
        if self._context is not None:
            result = context.run(self._context, call, offsets, self._sinks(q))
        else:
            result = core.run(call, self._sinks(q)) if score_mod is None else self._with_score_mod(call, score_mod)
        if finish is None:
            return result
        if isinstance(result, tuple):
            out, largest = result
            return finish(out), largest
        return finish(result)

    def _context_size(self) -> int:
        """How many ranks share each sequence."""
        return 1 if self._context is None else self._context.size

    def _mask(
        self, layout: str, name: str | None, window: Window, bottom_right: bool | None, policies: Policies
    ) -> tuple[MaskType, Band]:
        """This call's mask type and band. The call's arguments outrank the layer's."""
        if policies is not None:
            if layout != "thd" or name is not None or window is not None:
                raise ValueError("thd_attention_policies needs qkv_format='thd', and no attn_mask_type or window_size")
            return MaskType(padding=True), Band()
        mask = mask_type(name or self.attn_mask_type)
        if layout == "thd" and not mask.padding:
            raise ValueError(f"attn_mask_type={name or self.attn_mask_type!r} cannot pack 'thd'; use a padding type")
        if window is None and self.window_size is not None:
            only_causal = tuple(self.window_size) == (-1, 0) and name is not None  # the call's own type outranks it
            window = None if only_causal else self.window_size
        return mask, band_of(mask, window, self.bottom_right_diagonal if bottom_right is None else bottom_right)

    def _check_unpadded(self, q: Tensor, k: Tensor, layout: str, cu_q: Tensor | None, cu_kv: Tensor | None) -> None:
        for name, bounds, x in (("cu_seqlens_q", cu_q, q), ("cu_seqlens_kv", cu_kv, k)):
            if bounds is not None:
                check_whole(name, bounds, x, x.shape[layout.index("s")] * self._context_size(), "use a padding type")

    def _masked(self, call: Call, kind: MaskType, mask: Any, bounds: Bounds, biased: bool) -> Masked:
        """Make `call` obey `attention_mask`, and the lengths of a dense padding type."""
        if kind.arbitrary and mask is None:
            raise TypeError("attention_mask is None, but attn_mask_type='arbitrary' needs one; pass a bool tensor")
        if kind.arbitrary and not isinstance(mask, (tuple, list)):
            return Masked(call, mask)
        masks.check_rank(mask)
        gives_lengths = kind.padding and call.sequences is None and bounds.queries is None
        if self._ignores_full_masks and kind.causal and masks.is_full(mask) and not gives_lengths:
            mask = None
        if call.pages is not None:
            return Masked(call, mask if masks.is_full(mask) else None)
        if call.sequences is not None:
            return masks.packed(call, masks.split(mask, of_queries=False, of_keys=True))
        if mask is None and not kind.padding:
            return Masked(call)
        found, lengths = self._sides(call, kind, mask, *bounds)
        return masks.dense(call, found, lengths, biased, self._context)

    def _sides(
        self, call: Call, kind: MaskType, mask: Mask, cu_q: Tensor | None, cu_kv: Tensor | None
    ) -> tuple[Masks, Bounds | None]:
        """The masks and lengths of the queries and of the keys. In self attention, those of one side serve both."""
        shared = self.attention_type == "self" and call.q.shape[:2] == call.k.shape[:2]
        if not kind.padding:
            return masks.split(mask, of_queries=shared and kind.causal, of_keys=True), None
        only_keys_known = cu_q is None and cu_kv is not None
        found = masks.split(mask, of_queries=shared or only_keys_known, of_keys=shared or not only_keys_known)
        if shared and cu_kv is None and not isinstance(mask, (tuple, list)):
            cu_kv = cu_q
        if mask is None and (cu_q is None or cu_kv is None):
            missing = "cu_seqlens_q" if cu_q is None else "cu_seqlens_kv"
            raise ValueError(f"attention_mask is None; padding needs {missing}, or a bool (batch, 1, 1, tokens)")
        return found, Bounds(cu_q, cu_kv)

    def _cached(
        self, cache: InferenceParams, q: Tensor, k: Tensor, v: Tensor, layout: str, band: Band
    ) -> tuple[Cached, Sequences]:
        """Append `k` and `v` to the cache. Returns this layer's cache, and the table of its sequences."""
        if q.shape[:-2] != k.shape[:-2]:
            raise ValueError(f"inference_params needs a key for each query, got {tuple(k.shape)} and {tuple(q.shape)}")
        cached = cache.step(cache._claim(self.layer_number, self), k, v, layout)
        count = cache.max_batch_size if layout == "thd" else q.shape[layout.index("b")]
        new, capacity = cached.cu_seqlens_q[: count + 1], cached.max_sequence_length
        longest = max(cache.new_tokens) if layout == "thd" else q.shape[layout.index("s")]
        queries = Side(new, new, longest, q.shape[0]) if layout == "thd" else Side(new, None, longest, longest)
        keys = Side(cached.cu_seqlens_kv[: count + 1], None, capacity, capacity)
        return cached, tabulate(queries, keys, band, pages=cache.page_table)

    def _with_terms(
        self, call: Call, hidden: Tensor | None, kind: str, bias: Tensor | None, slopes: Tensor | None
    ) -> Call:
        """`call` with its bias, its mask of scores, its ALiBi slopes and a new dropout seed, each if it has one."""
        if kind == "no_bias" and bias is None and slopes is None and hidden is None and not call.plan.dropout:
            return call
        q, seed = call.q, None
        queries, keys = call.longest
        if self._context is not None and call.plan.layout != "thd":  # this rank's queries, and the keys of all ranks
            queries, keys = call.by_sequence(q).shape[1], call.by_sequence(call.k).shape[1] * self._context_size()
        shape = call.by_sequence(q).shape[0], self._heads.queries, queries, keys
        bias, slopes = arguments.bias_and_slopes(kind, bias, slopes, shape, q, self._ranks)
        if hidden is not None:
            hidden = arguments.broadcastable("attention_mask", hidden, shape, q, boolean=True)
        if call.plan.dropout:
            tracker = self.get_rng_state_tracker
            with contextlib.nullcontext() if tracker is None else tracker().fork():
                seed = torch.randint(2**31 - 1, (2,), dtype=torch.int32, device=q.device)
            if tracker is None and self._ranks.rank:  # under one seed, the heads of all ranks would drop alike
                seed = seed ^ (self._ranks.rank * 0x9E3779B1 % 2**31)
        return Call(call.q, call.k, call.v, call.plan, call.sequences, Terms(bias, hidden, slopes, seed))

    def _sinks(self, q: Tensor) -> Tensor | None:
        """`[heads]`: the score of the extra key that `softmax_type` adds to each softmax, if it adds one."""
        if self.softmax_type == "vanilla":
            return None
        if self.softmax_offset is None:
            return q.new_zeros(self._heads.queries, dtype=torch.float32)
        return arguments.broadcastable("softmax_offset", self.softmax_offset, (self._heads.queries,), q)

    def _with_score_mod(self, call: Call, score_mod: flex.ScoreMod) -> Tensor:
        plan = call.plan
        plain = AttentionPlan(plan.layout, plan.band, plan.scale, recompute=plan.recompute)
        extras = call.sequences is not None or any(term is not None for term in call.terms)
        if extras or plan != plain or self.softmax_type != "vanilla":
            raise NotImplementedError("score_mod combines with causal masks and windows only; put the rest inside it")
        return flex.run(call, score_mod)

    def _resolve_fp8(self, bf16_backward: bool, fp8_output: bool) -> Fp8 | None:
        fp8 = self._ottava_precision.resolve(bf16_backward)
        if fp8 is not None and fp8_output:
            raise NotImplementedError("FP8 attention with fp8_output=True is not implemented; pass fp8_output=False")
        return fp8


def _aligned_to_cache(mask: MaskType, band: Band) -> Band:
    """`band` from the bottom right, since a step's queries are the last of their sequences."""
    if not (mask.causal or (mask.padding and band.bottom_right)):
        raise ValueError("inference_params aligns its mask bottom right; use attn_mask_type='padding_causal'")
    return band._replace(bottom_right=True)
