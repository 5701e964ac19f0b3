"""`Linear` and `LayerNormLinear`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from ottava.common.functions import Norm, is_centered
from ottava.pytorch.linear.chain import Chain, Stage
from ottava.pytorch.linear.state import LayerState
from ottava.pytorch.module.base import TransformerEngineBaseModule
from ottava.pytorch.module.parameters import Init, Placement, placement, split_rows
from ottava.pytorch.parallel.collectives import gathered
from ottava.pytorch.parallel.tensor import local_size
from ottava.pytorch.runtime.checks import Device, check_choice, check_eps, check_sizes

Parts = Sequence[str] | Mapping[str, int] | None  # the names of the parameters that share a weight's rows


class WithNorm(TransformerEngineBaseModule):
    """A layer that begins with a norm."""

    _built_from = ("normalization", "zero_centered_gamma")
    layer_norm_weight: Tensor
    layer_norm_bias: Tensor | None
    return_layernorm_output: bool
    return_layernorm_output_gathered: bool

    def _add_layer_norm(self, size: int, normalization: str, eps: float, zero_centered: bool, place: Placement) -> None:
        self.normalization, self.eps, self.zero_centered_gamma = normalization, check_eps(eps), zero_centered
        beta = "layer_norm_bias" if is_centered(normalization) else None
        self._add_norm("layer_norm_weight", beta, (size,), place, zero_centered, self.sequence_parallel)
        if beta is None:
            self.layer_norm_bias = None

    def _norm(self) -> Norm:
        return Norm(self.normalization == "LayerNorm", self.eps, self.zero_centered_gamma)

    def _with_norm_gathered(self, result: Any) -> Any:
        """`_forward`'s result, with the norm's output gathered from all sequence-parallel ranks if asked."""
        if self._split is None or not (self._split.sequence and self.return_layernorm_output_gathered):
            return result
        return (*result[:-1], gathered(result[-1], self._split.ranks)) if self.return_layernorm_output else result


class _OneLinear(TransformerEngineBaseModule):
    """A layer with one linear, whose weight `parameters_split` may cut by rows into several parameters."""

    weight: Tensor
    bias: Tensor

    def _add_only_linear(
        self,
        in_features: int,
        out_features: int,
        bias: bool,
        split: Parts,
        place: Placement,
        init: Init | None,
        mode: str | None,
    ) -> None:
        check_choice("parallel_mode", mode, (None, "column", "row"))
        self.in_features, self.out_features = self._local_features(in_features, out_features, mode)
        self.use_bias, self.parallel_mode, parts = bias, mode, split_rows(split, out_features)
        if mode == "column":
            parts = {prefix: local_size(f"len({prefix}weight)", rows, self._ranks) for prefix, rows in parts.items()}
        self._add_linear(parts, self.in_features, bias, place, init, mode)
        self.weight_names, self.bias_names = self._names[0]

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, bias={self.use_bias}"


class Linear(_OneLinear):
    """`y = x @ weight.T + bias`, in low precision under a recipe."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        sequence_parallel: bool = False,
        fuse_wgrad_accumulation: bool = False,
        tp_group: ProcessGroup | None = None,
        tp_size: int = 1,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        rng_tracker_name: str | None = None,
        init_method: Init | None = None,
        bias: bool = True,
        return_bias: bool = False,
        params_dtype: torch.dtype | None = None,
        parallel_mode: str | None = None,
        parameters_split: Parts = None,
        device: Device = None,
        ub_overlap_ag: bool = False,
        ub_overlap_rs: bool = False,
        ub_overlap_rs_dgrad: bool = False,
        ub_bulk_dgrad: bool = False,
        ub_bulk_wgrad: bool = False,
        ub_name: str | None = None,
        delay_wgrad_compute: bool = False,
        symmetric_ar_type: str | None = None,
        save_original_input: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(
            LayerState(name), fuse_wgrad_accumulation, delay_wgrad_compute, get_rng_state_tracker, rng_tracker_name
        )
        check_sizes(in_features=in_features, out_features=out_features)
        self._set_parallelism(tp_group, tp_size, sequence_parallel)
        self.return_bias, self.save_original_input = return_bias, save_original_input
        place = placement(device, params_dtype)
        self._add_only_linear(in_features, out_features, bias, parameters_split, place, init_method, parallel_mode)

    def forward(
        self, inp: Tensor, is_first_microbatch: bool | None = None, fp8_output: bool = False, fp8_grad: bool = False
    ) -> Any:
        """`y`, or with `return_bias` the pair of `y` without its bias, and the bias."""
        chain = Chain(self._stages(), self._split, quantized_output=fp8_output, quantized_grad=fp8_grad)
        return self._forward(inp, chain, return_bias=self.return_bias, is_first_microbatch=is_first_microbatch)

    def _stages(self) -> tuple[Stage, ...]:
        return (Stage(saves_input=self.save_original_input),)


class LayerNormLinear(_OneLinear, WithNorm):
    """A norm, then a linear. The norm writes the GEMM's operand already quantized."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        eps: float = 1e-5,
        sequence_parallel: bool = False,
        fuse_wgrad_accumulation: bool = False,
        tp_group: ProcessGroup | None = None,
        tp_size: int = 1,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        init_method: Init | None = None,
        bias: bool = True,
        normalization: str = "LayerNorm",
        return_bias: bool = False,
        params_dtype: torch.dtype | None = None,
        parallel_mode: str | None = None,
        return_layernorm_output: bool = False,
        return_layernorm_output_gathered: bool = False,
        parameters_split: Parts = None,
        zero_centered_gamma: bool = False,
        device: Device = None,
        ub_overlap_ag: bool = False,
        ub_overlap_rs: bool = False,
        ub_overlap_rs_dgrad: bool = False,
        ub_bulk_wgrad: bool = False,
        ub_bulk_dgrad: bool = False,
        ub_name: str | None = None,
        delay_wgrad_compute: bool = False,
        symmetric_ar_type: str | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(LayerState(name), fuse_wgrad_accumulation, delay_wgrad_compute, get_rng_state_tracker)
        check_sizes(in_features=in_features, out_features=out_features)
        self._set_parallelism(tp_group, tp_size, sequence_parallel)
        if parallel_mode == "row" and self.tp_size > 1:
            raise ValueError("parallel_mode='row' would split the features that the norm spans; use 'column'")
        self.return_bias, self.return_layernorm_output = return_bias, return_layernorm_output
        self.return_layernorm_output_gathered = return_layernorm_output_gathered
        place = placement(device, params_dtype)
        self._add_layer_norm(in_features, normalization, eps, zero_centered_gamma, place)
        self._add_only_linear(in_features, out_features, bias, parameters_split, place, init_method, parallel_mode)

    def forward(
        self, inp: Tensor, is_first_microbatch: bool | None = None, fp8_output: bool = False, fp8_grad: bool = False
    ) -> Any:
        """`y`, followed in a tuple by the bias if `return_bias`, then by the norm's output if that is returned."""
        chain = Chain(self._stages(), self._split, self.return_layernorm_output, fp8_output, fp8_grad)
        gamma, beta = self.layer_norm_weight, self.layer_norm_bias
        return self._with_norm_gathered(self._forward(inp, chain, gamma, beta, self.return_bias, is_first_microbatch))

    def _stages(self) -> tuple[Stage, ...]:
        return (Stage(self._norm()),)
