"""`LayerNormMLP`."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ottava.common.functions import activation_named
from ottava.pytorch.linear.chain import Chain, Stage
from ottava.pytorch.linear.state import LayerState
from ottava.pytorch.module.linear import WithNorm
from ottava.pytorch.module.parameters import Init, placement
from ottava.pytorch.parallel.tensor import check_parallel_mode, local_size
from ottava.pytorch.runtime.checks import Device, check_sizes
from ottava.pytorch.scaling import recompute


class LayerNormMLP(WithNorm):
    """A norm, a linear, an activation and a linear. With a gated activation, `fc1_weight`'s rows are `[gate; up]`."""

    _built_from = ("activation", "activation_params")
    num_gemms = 2
    fc1_weight: Tensor
    fc1_bias: Tensor
    fc2_weight: Tensor
    fc2_bias: Tensor

    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        eps: float = 1e-5,
        sequence_parallel: bool = False,
        return_bias: bool = False,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        tp_group: ProcessGroup | None = None,
        tp_size: int = 1,
        init_method: Init | None = None,
        bias: bool = True,
        normalization: str = "LayerNorm",
        activation: str = "gelu",
        activation_params: Mapping[str, float] | None = None,
        output_layer_init_method: Init | None = None,
        fuse_wgrad_accumulation: bool = False,
        params_dtype: torch.dtype | None = None,
        return_layernorm_output: bool = False,
        return_layernorm_output_gathered: bool = False,
        seq_length: int | None = None,
        micro_batch_size: int | None = None,
        set_parallel_mode: bool = False,
        zero_centered_gamma: bool = False,
        device: Device = None,
        ub_overlap_ag: bool = False,
        name: str | None = None,
        ub_overlap_rs: bool = False,
        ub_overlap_rs_dgrad: bool = False,
        ub_bulk_dgrad: bool = False,
        ub_bulk_wgrad: bool = False,
        delay_wgrad_compute: bool = False,
        symmetric_ar_type: str | None = None,
        checkpoint: bool = False,
    ) -> None:
        state = LayerState(name, linears=("fc1", "fc2"))
        super().__init__(state, fuse_wgrad_accumulation, delay_wgrad_compute, get_rng_state_tracker)
        check_sizes(hidden_size=hidden_size, ffn_hidden_size=ffn_hidden_size)
        self._set_parallelism(tp_group, tp_size, sequence_parallel)
        self.activation, self.activation_params, self.checkpoint = activation, activation_params, checkpoint
        self.use_bias, self.return_bias, self.return_layernorm_output = bias, return_bias, return_layernorm_output
        self.return_layernorm_output_gathered = return_layernorm_output_gathered
        self._activation = activation_named(activation, activation_params)
        check_parallel_mode(set_parallel_mode, self._ranks)
        ffn_hidden_size = local_size("ffn_hidden_size", ffn_hidden_size, self._ranks)
        place, fc1_rows = placement(device, params_dtype), ffn_hidden_size * (1 + self._activation.gated)
        fc1_mode, fc2_mode = ("column", "row") if set_parallel_mode else (None, None)
        self._add_layer_norm(hidden_size, normalization, eps, zero_centered_gamma, place)
        self._add_linear({"fc1_": fc1_rows}, hidden_size, bias, place, init_method, fc1_mode)
        self._add_linear({"fc2_": hidden_size}, ffn_hidden_size, bias, place, output_layer_init_method, fc2_mode)

    def forward(self, inp: Tensor, is_first_microbatch: bool | None = None) -> Any:
        """`y`, followed in a tuple by fc2's bias if `return_bias`, then by the norm's output if that is returned."""
        chain = Chain(self._stages(), self._split, self.return_layernorm_output)
        arguments = inp, chain, self.layer_norm_weight, self.layer_norm_bias, self.return_bias, is_first_microbatch
        if self.checkpoint:
            return self._with_norm_gathered(recompute.checkpoint(self._forward, *arguments, use_reentrant=False))
        return self._with_norm_gathered(self._forward(*arguments))

    def _stages(self) -> tuple[Stage, ...]:
        return Stage(self._norm(), self._activation), Stage()

    def extra_repr(self) -> str:
        hidden, ffn = self.fc2_weight.shape
        return f"hidden_size={hidden}, ffn_hidden_size={ffn}, activation={self.activation!r}, bias={self.use_bias}"
