"""`TransformerLayer`: attention and an MLP, with their norms, dropout and residuals."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ottava.common.attention import mask_type
from ottava.common.functions import is_centered
from ottava.pytorch.attention.inference import InferenceParams
from ottava.pytorch.attention.masks import Mask
from ottava.pytorch.attention.multi_head import MultiheadAttention
from ottava.pytorch.attention.sequences import Policies
from ottava.pytorch.linear.residuals import Residual, is_unwatched
from ottava.pytorch.module import branch
from ottava.pytorch.module.loading import Loadable
from ottava.pytorch.module.mlp import LayerNormMLP
from ottava.pytorch.module.norm import LayerNorm, RMSNorm
from ottava.pytorch.module.parameters import Init
from ottava.pytorch.module.settings import Configured, delegated
from ottava.pytorch.parallel import rng
from ottava.pytorch.parallel.collectives import Ranks
from ottava.pytorch.runtime.checks import Device, autocast_dtype, check_choice

_ATTEND = MultiheadAttention.forward  # as we wrote it


class TransformerLayer(Configured, Loadable):
    """Self attention and an MLP, each on a residual branch. `layer_type="decoder"` puts cross attention between."""

    _built_from = ("parallel_attention_mlp",)
    layer_number = delegated("self_attention.layer_number", "inter_attention.layer_number")
    attn_input_format = delegated("self_attention.qkv_format", "inter_attention.qkv_format")
    attention_dropout = delegated("self_attention.attention_dropout", "inter_attention.attention_dropout")
    softcap = delegated("self_attention.softcap", "inter_attention.softcap")
    self_attn_mask_type = delegated("self_attention.attn_mask_type")
    window_size = delegated("self_attention.window_size")
    bottom_right_diagonal = delegated("self_attention.bottom_right_diagonal")
    enc_dec_attn_mask_type = delegated("inter_attention.attn_mask_type")
    enc_dec_window_size = delegated("inter_attention.window_size")
    enc_dec_bottom_right_diagonal = delegated("inter_attention.bottom_right_diagonal")
    activation = delegated("layernorm_mlp.activation")

    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        num_attention_heads: int,
        num_gqa_groups: int | None = None,
        layernorm_epsilon: float = 1e-5,
        hidden_dropout: float = 0.1,
        attention_dropout: float = 0.1,
        init_method: Init | None = None,
        output_layer_init_method: Init | None = None,
        layer_number: int | None = None,
        kv_channels: int | None = None,
        self_attn_mask_type: str = "causal",
        window_size: tuple[int, int] | None = None,
        bottom_right_diagonal: bool | None = None,
        softcap: float = 0.0,
        enc_dec_attn_mask_type: str = "no_mask",
        enc_dec_bottom_right_diagonal: bool | None = None,
        enc_dec_window_size: tuple[int, int] | None = None,
        tp_group: Any = None,
        tp_size: int = 1,
        params_dtype: torch.dtype | None = None,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        fuse_wgrad_accumulation: bool = False,
        seq_length: int | None = None,
        micro_batch_size: int | None = None,
        sequence_parallel: bool = False,
        apply_residual_connection_post_layernorm: bool = False,
        output_layernorm: bool = False,
        parallel_attention_mlp: bool = False,
        layer_type: str = "encoder",
        drop_path_rate: float = 0.0,
        set_parallel_mode: bool = False,
        fuse_qkv_params: bool = False,
        rotary_pos_interleaved: bool = False,
        zero_centered_gamma: bool = False,
        qkv_weight_interleaved: bool = True,
        ub_tp_comm_overlap: bool = False,
        ub_overlap_ag: bool = True,
        ub_overlap_rs: bool = True,
        ub_overlap_rs_dgrad: bool = False,
        ub_bulk_dgrad: bool = True,
        ub_bulk_wgrad: bool = True,
        bias: bool = True,
        activation: str = "gelu",
        activation_params: Mapping[str, float] | None = None,
        normalization: str = "LayerNorm",
        device: Device = None,
        attn_input_format: str = "sbhd",
        name: str | None = None,
        qk_norm_type: str | None = None,
        qk_norm_eps: float = 1e-6,
        qk_norm_before_rope: bool = False,
        softmax_type: str = "vanilla",
    ) -> None:
        super().__init__()
        post_norm = apply_residual_connection_post_layernorm
        check_choice("layer_type", layer_type, ("encoder", "decoder"))
        if parallel_attention_mlp and (layer_type == "decoder" or output_layernorm or post_norm):
            raise ValueError("parallel_attention_mlp=True excludes a decoder, output_layernorm and post-norm residuals")
        for argument, rate in (("hidden_dropout", hidden_dropout), ("drop_path_rate", drop_path_rate)):
            if not 0 <= rate < 1:
                raise ValueError(f"{argument}={rate} must be at least 0 and below 1")
        self.hidden_dropout, self.drop_path_rate = hidden_dropout, drop_path_rate
        self.parallel_attention_mlp = parallel_attention_mlp
        shared: dict[str, Any] = {
            "init_method": init_method,
            "output_layer_init_method": output_layer_init_method,
            "tp_group": tp_group,
            "tp_size": tp_size,
            "sequence_parallel": sequence_parallel,
            "set_parallel_mode": set_parallel_mode,
            "params_dtype": params_dtype,
            "device": device,
            "get_rng_state_tracker": get_rng_state_tracker,
            "fuse_wgrad_accumulation": fuse_wgrad_accumulation,
            "return_layernorm_output": post_norm,
            "zero_centered_gamma": zero_centered_gamma,
            "normalization": normalization,
            "bias": bias,
        }
        attention: dict[str, Any] = {
            "kv_channels": kv_channels,
            "num_gqa_groups": num_gqa_groups,
            "attention_dropout": attention_dropout,
            "layernorm_epsilon": layernorm_epsilon,
            "layer_number": layer_number,
            "softcap": softcap,
            "softmax_type": softmax_type,
            "fuse_qkv_params": fuse_qkv_params,
            "qkv_weight_interleaved": qkv_weight_interleaved,
            "rotary_pos_interleaved": rotary_pos_interleaved,
            "qkv_format": attn_input_format,
            "qk_norm_type": qk_norm_type,
            "qk_norm_eps": qk_norm_eps,
            "qk_norm_before_rope": qk_norm_before_rope,
            **shared,
        }
        self.self_attention = MultiheadAttention(
            hidden_size,
            num_attention_heads,
            attn_mask_type=self_attn_mask_type,
            window_size=window_size,
            bottom_right_diagonal=bottom_right_diagonal,
            input_layernorm=not output_layernorm,
            name=name and f"{name}.self_attention",
            **attention,
        )
        self.inter_attention = None
        if layer_type == "decoder":
            self.inter_attention = MultiheadAttention(
                hidden_size,
                num_attention_heads,
                attn_mask_type=enc_dec_attn_mask_type,
                window_size=enc_dec_window_size,
                bottom_right_diagonal=enc_dec_bottom_right_diagonal,
                input_layernorm=True,
                attention_type="cross",
                name=name and f"{name}.inter_attention",
                **attention,
            )
        self.layernorm_mlp = LayerNormMLP(
            hidden_size,
            ffn_hidden_size,
            layernorm_epsilon,
            activation=activation,
            activation_params=activation_params,
            name=name and f"{name}.layernorm_mlp",
            **shared,
        )
        self.layernorm = None
        if output_layernorm:
            norm = LayerNorm if is_centered(normalization) else RMSNorm
            self.layernorm = norm(
                hidden_size,
                layernorm_epsilon,
                self.layernorm_mlp.sequence_parallel,
                params_dtype,
                zero_centered_gamma,
                device=device,
            )

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Mask = None,
        self_attn_mask_type: str | None = None,
        window_size: tuple[int, int] | None = None,
        bottom_right_diagonal: bool | None = None,
        encoder_output: Tensor | None = None,
        enc_dec_attn_mask: Mask = None,
        enc_dec_attn_mask_type: str | None = None,
        enc_dec_window_size: tuple[int, int] | None = None,
        enc_dec_bottom_right_diagonal: bool | None = None,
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
    ) -> Tensor:
        x, first = hidden_states, is_first_microbatch
        if dtype := autocast_dtype(x):
            x = x.to(dtype)
        bias = core_attention_bias_type, core_attention_bias, alibi_slopes
        # The six arguments about lengths, in the order of `MultiheadAttention.forward`, for self and cross attention.
        own: Any = cu_seqlens_q, cu_seqlens_q, cu_seqlens_q_padded, cu_seqlens_q_padded, max_seqlen_q, max_seqlen_q
        cross: Any = cu_seqlens_q, cu_seqlens_kv, cu_seqlens_q_padded, cu_seqlens_kv_padded, max_seqlen_q, max_seqlen_kv
        if self.inter_attention is not None and thd_attention_policies is None:
            # Lengths go to whichever attention reads them. If neither does, both get them, and refuse padding.
            self_pads = _pads(self.self_attention, self_attn_mask_type)
            if self_pads != _pads(self.inter_attention, enc_dec_attn_mask_type):
                own, cross = (own, ()) if self_pads else ((), cross)
        residual = self._residual(x, self.drop_path_rate)
        attended = self.self_attention(
            x, attention_mask, None, self_attn_mask_type, window_size, bottom_right_diagonal, first,
            checkpoint_core_attention, inference_params, rotary_pos_emb, *bias, *own,
            thd_attention_policies=thd_attention_policies, softcap=softcap,
            **({} if self.parallel_attention_mlp else _offer(self.self_attention, residual)),
        )  # fmt: skip
        if self.parallel_attention_mlp:
            return self._join(residual, attended + self.layernorm_mlp(x, first), self.drop_path_rate)
        x = self._join(residual, attended, self.drop_path_rate)
        if self.inter_attention is not None:
            residual = self._residual(x, 0.0)
            crossed = self.inter_attention(
                x, enc_dec_attn_mask, encoder_output, enc_dec_attn_mask_type, enc_dec_window_size,
                enc_dec_bottom_right_diagonal, first, checkpoint_core_attention, None, None, *bias, *cross,
                softcap=softcap, **_offer(self.inter_attention, residual),
            )  # fmt: skip
            x = self._join(residual, crossed, 0.0)
        elif encoder_output is not None or enc_dec_attn_mask is not None:
            given = "enc_dec_attn_mask" if encoder_output is None else "encoder_output"
            raise ValueError(f"{given} is given, but this layer has no cross attention; use layer_type='decoder'")
        residual = self._residual(x, self.drop_path_rate)
        x = self._join(residual, branch.call(self.layernorm_mlp, x, first, residual, last=True), self.drop_path_rate)
        return x if self.layernorm is None else self.layernorm(x)

    def set_tensor_parallel_group(self, tp_group: Any) -> None:
        for child in (self.self_attention, self.inter_attention, self.layernorm_mlp):
            if child is not None:
                child.set_tensor_parallel_group(tp_group)

    def set_context_parallel_group(self, *args: Any, **kwargs: Any) -> None:
        """A decoder then takes its share of `encoder_output` too."""
        for child in (self.self_attention, self.inter_attention):
            if child is not None:
                child.set_context_parallel_group(*args, **kwargs)

    def _residual(self, x: Tensor, drop_path_rate: float) -> Residual:
        return Residual(x, direct=not (self.training and (self.hidden_dropout or drop_path_rate)))

    def _join(self, residual: Residual, result: Tensor | tuple[Tensor, Tensor], drop_path_rate: float) -> Tensor:
        """Add a branch's result to its input, or to the normalized input if the branch returned that too."""
        out, x = result if isinstance(result, tuple) else (result, residual.value)
        if residual.added:
            return out
        if self.training and self.hidden_dropout:
            out = rng.dropout(out, self.hidden_dropout, self._token_ranks())
        if self.training and drop_path_rate:
            layout = self.self_attention.core_attention.qkv_format
            samples = [size if axis in "bt" else 1 for axis, size in zip(layout, out.shape)]
            ranks = Ranks() if layout[0] == "s" else self._token_ranks()  # parts of one sample are dropped together
            out = out * rng.dropout(out.new_ones(samples), drop_path_rate, ranks)
        return x + out

    def _token_ranks(self) -> Ranks:
        """The ranks that share the first dimension of the tokens, under sequence parallelism."""
        return self.layernorm_mlp._ranks if self.layernorm_mlp.sequence_parallel else Ranks()


def _offer(attention: MultiheadAttention, residual: Residual) -> dict[str, Any]:
    """The keyword that lets `attention` take over the residual, if it is the usual one and nobody could tell."""
    usual = type(attention).forward is _ATTEND and not (attention.returns_norm or attention.return_bias)
    return {"_residual": residual} if usual and is_unwatched(attention) else {}


def _pads(attention: MultiheadAttention, name: str | None) -> bool:
    """Whether the mask type `name`, or else that of `attention`, is a padding type."""
    return mask_type(name or attention.core_attention.attn_mask_type).padding
