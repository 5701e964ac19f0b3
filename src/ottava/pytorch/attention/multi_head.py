"""`MultiheadAttention`: the projections around `DotProductAttention`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ottava.pytorch.attention import rope
from ottava.pytorch.attention.arguments import Heads
from ottava.pytorch.attention.context_parallel import contiguous
from ottava.pytorch.attention.dot_product import DotProductAttention
from ottava.pytorch.attention.inference import InferenceParams
from ottava.pytorch.attention.masks import Mask
from ottava.pytorch.attention.sequences import Policies
from ottava.pytorch.functional.rope import Part
from ottava.pytorch.linear.residuals import Residual
from ottava.pytorch.module import branch
from ottava.pytorch.module.linear import LayerNormLinear, Linear
from ottava.pytorch.module.loading import Loadable
from ottava.pytorch.module.norm import LayerNorm, RMSNorm
from ottava.pytorch.module.parameters import Init
from ottava.pytorch.module.settings import Configured, delegated
from ottava.pytorch.ops.basic import L2Normalization
from ottava.pytorch.parallel.tensor import check_parallel_mode, local_size, tensor_ranks
from ottava.pytorch.runtime.checks import Device, check_choice, check_sizes


def _packed_parts(counts: tuple[int, ...], dim: int, groups: int) -> tuple[Part, ...]:
    """Where each part lies in a projection of `groups` runs, each with its share of each part's `counts` heads."""
    starts = [sum(counts[:i]) // groups * dim for i in range(len(counts) + 1)]
    return tuple(Part(start, groups, starts[-1], count // groups, dim) for start, count in zip(starts, counts))


class MultiheadAttention(Configured, Loadable):
    """Self or cross attention, from the hidden states to the output projection."""

    _built_from = ("attention_type", "return_bias", "returns_norm")
    layer_number = delegated("core_attention.layer_number")
    qkv_format = delegated("core_attention.qkv_format")
    attn_mask_type = delegated("core_attention.attn_mask_type")
    window_size = delegated("core_attention.window_size")
    bottom_right_diagonal = delegated("core_attention.bottom_right_diagonal")
    attention_dropout = delegated("core_attention.attention_dropout")
    softcap = delegated("core_attention.softcap")

    def __init__(
        self,
        hidden_size: int,
        num_attention_heads: int,
        kv_channels: int | None = None,
        attention_dropout: float = 0.1,
        layernorm_epsilon: float = 1e-5,
        init_method: Init | None = None,
        output_layer_init_method: Init | None = None,
        layer_number: int | None = None,
        attn_mask_type: str = "causal",
        window_size: tuple[int, int] | None = None,
        bottom_right_diagonal: bool | None = None,
        softcap: float = 0.0,
        tp_group: Any = None,
        tp_size: int = 1,
        num_gqa_groups: int | None = None,
        fuse_wgrad_accumulation: bool = False,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        sequence_parallel: bool = False,
        params_dtype: torch.dtype | None = None,
        return_bias: bool = False,
        return_layernorm_output: bool = False,
        input_layernorm: bool = False,
        attention_type: str = "self",
        set_parallel_mode: bool = False,
        fuse_qkv_params: bool = False,
        zero_centered_gamma: bool = False,
        qkv_weight_interleaved: bool = True,
        rotary_pos_interleaved: bool = False,
        ub_overlap_ag: bool = False,
        ub_overlap_rs: bool = False,
        ub_overlap_rs_dgrad: bool = False,
        ub_bulk_dgrad: bool = False,
        ub_bulk_wgrad: bool = False,
        bias: bool = True,
        normalization: str = "LayerNorm",
        device: Device = None,
        qkv_format: str = "sbhd",
        name: str | None = None,
        qk_norm_type: str | None = None,
        qk_norm_eps: float = 1e-6,
        qk_norm_before_rope: bool = False,
        seq_length: int | None = None,
        micro_batch_size: int | None = None,
        softmax_type: str = "vanilla",
    ) -> None:
        super().__init__()
        heads, groups = num_attention_heads, num_attention_heads if num_gqa_groups is None else num_gqa_groups
        check_sizes(hidden_size=hidden_size, num_attention_heads=heads, num_gqa_groups=groups)
        dim = hidden_size // heads if kv_channels is None else kv_channels
        check_sizes(kv_channels=dim)
        check_choice("attention_type", attention_type, ("self", "cross"))
        check_choice("qk_norm_type", qk_norm_type, (None, "L2Normalization", "RMSNorm", "LayerNorm"))
        if heads % groups:
            raise ValueError(f"num_attention_heads={heads} must be a multiple of num_gqa_groups={groups}")
        ranks = tensor_ranks(tp_group, tp_size)
        check_parallel_mode(set_parallel_mode, ranks)
        own, own_groups = local_size("num_attention_heads", heads, ranks), local_size("num_gqa_groups", groups, ranks)
        self.attention_type = attention_type
        self.return_bias, self.returns_norm = return_bias, input_layernorm and return_layernorm_output
        self.rotary_pos_interleaved, self.qk_norm_before_rope = rotary_pos_interleaved, qk_norm_before_rope

        shared: dict[str, Any] = {
            "tp_group": tp_group,
            "tp_size": tp_size,
            "sequence_parallel": sequence_parallel,
            "fuse_wgrad_accumulation": fuse_wgrad_accumulation,
            "get_rng_state_tracker": get_rng_state_tracker,
            "bias": bias,
            "params_dtype": params_dtype,
            "device": device,
        }
        column_mode, row_mode = ("column", "row") if set_parallel_mode else (None, None)
        column: dict[str, Any] = shared | {"init_method": init_method, "parallel_mode": column_mode}
        row: dict[str, Any] = shared | {"init_method": output_layer_init_method, "parallel_mode": row_mode}
        self._interleaved = fuse_qkv_params and qkv_weight_interleaved
        runs = own_groups if self._interleaved else 1
        rows = {"key": groups * dim, "value": groups * dim}
        if attention_type == "self":
            self._first = "layernorm_qkv" if input_layernorm else "qkv"
            self._parts = _packed_parts((own, own_groups, own_groups), dim, runs)
            width, split = (heads + 2 * groups) * dim, None if fuse_qkv_params else {"query": heads * dim, **rows}
        else:
            self._first = "layernorm_query" if input_layernorm else "query_layer"
            self._parts = _packed_parts((own,), dim, 1) + _packed_parts((own_groups, own_groups), dim, runs)
            width, split = heads * dim, None
        first: dict[str, Any] = column | {"parameters_split": split, "name": name and f"{name}.{self._first}"}
        if input_layernorm:
            first |= {"eps": layernorm_epsilon, "normalization": normalization}
            first |= {"zero_centered_gamma": zero_centered_gamma, "return_layernorm_output": return_layernorm_output}
        self.add_module(self._first, (LayerNormLinear if input_layernorm else Linear)(hidden_size, width, **first))
        if attention_type == "cross":
            column |= {"parameters_split": None if fuse_qkv_params else rows, "name": name and f"{name}.key_value"}
            self.key_value = Linear(hidden_size, 2 * groups * dim, **column)
        # Each rank sees only its own heads, so the gradients of these are summed like sequence-parallel ones.
        qk_norm = {"sequence_parallel": ranks.size > 1, "device": device, "dtype": params_dtype}
        self.q_norm, self.k_norm = (_qk_norm(qk_norm_type, dim, qk_norm_eps, qk_norm) for _ in range(2))
        self.core_attention = DotProductAttention(
            heads, dim, groups, attention_dropout, qkv_format, attn_mask_type, window_size, bottom_right_diagonal,
            softcap, sequence_parallel, tp_size, get_rng_state_tracker, tp_group, layer_number, attention_type,
            softmax_type=softmax_type, name=name and f"{name}.core_attention", device=device,
        )  # fmt: skip
        self.proj = Linear(heads * dim, hidden_size, return_bias=return_bias, name=name and f"{name}.proj", **row)

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Mask = None,
        encoder_output: Tensor | None = None,
        attn_mask_type: str | None = None,
        window_size: tuple[int, int] | None = None,
        bottom_right_diagonal: bool | None = None,
        is_first_microbatch: bool | None = None,
        checkpoint_core_attention: bool = False,
        inference_params: InferenceParams | None = None,
        rotary_pos_emb: Tensor | tuple[Tensor, Tensor] | None = None,
        core_attention_bias_type: str = "no_bias",
        core_attention_bias: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_kv: Tensor | None = None,
        cu_seqlens_q_padded: Tensor | None = None,
        cu_seqlens_kv_padded: Tensor | None = None,
        max_seqlen_q: int | None = None,
        max_seqlen_kv: int | None = None,
        fast_zero_fill: bool = True,
        pad_between_seqs: bool | None = None,
        thd_attention_policies: Policies = None,
        thd_attention_policy_dispatch: str = "auto",
        softcap: float | None = None,
        *,
        _residual: Residual | None = None,  # `TransformerLayer`'s, around this module
    ) -> Any:
        """The output, followed in a tuple by the bias if `return_bias`, then the norm's output if that is returned."""
        projected = branch.call(getattr(self, self._first), hidden_states, is_first_microbatch, _residual, last=False)
        projected, *normed = projected if self.returns_norm else (projected,)
        freqs = rotary_pos_emb if isinstance(rotary_pos_emb, (tuple, list)) else (rotary_pos_emb, rotary_pos_emb)
        if len(freqs) != 2:
            raise ValueError(f"rotary_pos_emb has {len(freqs)} entries; pass one table, or the queries' and the keys'")
        place = self._place(projected, cu_seqlens_q, cu_seqlens_q_padded)
        if inference_params is not None:
            place = self._after_cache(inference_params)
        memory = self._projected_memory(encoder_output, is_first_microbatch)
        key_place = place if memory is None else self._place(memory, cu_seqlens_kv, cu_seqlens_kv_padded)
        q, k, v = self._heads(projected, memory, freqs, place, key_place)
        attended = self.core_attention(
            q, k, v, attention_mask, None, cu_seqlens_q, cu_seqlens_kv, cu_seqlens_q_padded, cu_seqlens_kv_padded,
            max_seqlen_q, max_seqlen_kv, attn_mask_type, window_size, bottom_right_diagonal, softcap,
            checkpoint_core_attention, core_attention_bias_type, core_attention_bias, alibi_slopes,
            inference_params=inference_params, thd_attention_policies=thd_attention_policies,
        )  # fmt: skip
        out = branch.call(self.proj, attended, is_first_microbatch, _residual, last=True)
        return (*(out if self.return_bias else (out,)), *normed) if normed else out

    def set_tensor_parallel_group(self, tp_group: Any) -> None:
        for child in self.children():
            if isinstance(child, (Linear, LayerNormLinear, DotProductAttention)):
                child.set_tensor_parallel_group(tp_group)

    def set_context_parallel_group(self, *args: Any, **kwargs: Any) -> None:
        self.core_attention.set_context_parallel_group(*args, **kwargs)

    def _place(self, x: Tensor, bounds: Tensor | None, padded: Tensor | None) -> rope.Place:
        """Where the tokens of `x` lie. It is a projection's output, so sequence parallelism has gathered it."""
        context = self.core_attention._context
        size, rank = (1, 0) if context is None else (context.size, context.rank)
        place = rope.Place(None, bounds, size, rank) if padded is None else rope.Place(None, padded, size, rank, bounds)
        return contiguous.place(place, len(x)) if context is not None and context.contiguous else place

    def _after_cache(self, cache: InferenceParams) -> rope.Place:
        if self.attention_type == "cross":
            raise ValueError("inference_params caches self attention only; leave it out for attention_type='cross'")
        return rope.Place(cache.get_seqlens_pre_step(), cache.cu_seqlens_q, bounds=cache.cu_seqlens_q)

    def _projected_memory(self, encoder_output: Tensor | None, first: bool | None) -> Tensor | None:
        """The keys and values of cross attention, side by side. Self attention has none."""
        if self.attention_type == "self":
            if encoder_output is not None:
                raise ValueError("encoder_output is given, but this is self attention; use attention_type='cross'")
            return None
        if encoder_output is None:
            raise ValueError("encoder_output is None, but cross attention needs it")
        return self.key_value(encoder_output, first)

    def _heads(
        self,
        projected: Tensor,
        memory: Tensor | None,
        freqs: Sequence[Any],
        query_place: rope.Place,
        key_place: rope.Place,
    ) -> Heads:
        """The queries, keys and values, normalized and rotated. `freqs` is the queries' table and the keys'."""
        layout, interleaved = self.core_attention.qkv_format, self.rotary_pos_interleaved
        rotates_late = self.q_norm is not None and self.qk_norm_before_rope and any(f is not None for f in freqs)
        tables = (None, None, None) if rotates_late else (*freqs, None)
        if memory is None:
            q, k, v = rope.unpack(projected, self._parts, tables, layout, interleaved, query_place)
        else:
            (q_part, k_part, v_part), (q_table, *kv_tables) = self._parts, tables
            (q,) = rope.unpack(projected, (q_part,), (q_table,), layout, interleaved, query_place)
            k, v = rope.unpack(memory, (k_part, v_part), kv_tables, layout, interleaved, key_place)
        if self.q_norm is not None and self.k_norm is not None:
            q, k = self.q_norm(q), self.k_norm(k)
        if rotates_late:
            q_freqs, k_freqs = freqs
            q = rope.rotated(q, q_freqs, layout, interleaved, query_place)
            k = rope.rotated(k, k_freqs, layout, interleaved, key_place)
        return q, k, v


def _qk_norm(kind: str | None, dim: int, eps: float, options: dict[str, Any]) -> nn.Module | None:
    if kind is None or kind == "L2Normalization":
        return None if kind is None else L2Normalization(eps=eps)
    return (RMSNorm if kind == "RMSNorm" else LayerNorm)(dim, eps, **options)
