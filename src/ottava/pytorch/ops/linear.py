"""The operations that hold GEMMs, and `Quantize`. They are fronts on the same code as the modules."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ottava.pytorch import block, internals, quantization
from ottava.pytorch.block import Affine, Call, Chain, Inputs
from ottava.pytorch.checks import Device, check_choice, check_sizes
from ottava.pytorch.module import calls
from ottava.pytorch.module.base import TransformerEngineBaseModule
from ottava.pytorch.module.parameters import placement
from ottava.pytorch.module.settings import ConfiguredGemm
from ottava.pytorch.moe.linear import ExpertLinears, Sizes, add_scaled_bias, run_experts
from ottava.pytorch.moe.passes import Chain as ExpertChain
from ottava.pytorch.ops.activation import row_factors
from ottava.pytorch.ops.basic import Bias
from ottava.pytorch.ops.op import BasicOperation, FusedOperation, check_extra_inputs
from ottava.pytorch.parallel.collectives import or_world
from ottava.pytorch.passes import FlatScales, as_quantized, slot_of
from ottava.pytorch.tensor.quantized import as_matrix, dequantized

KAIMING = functools.partial(nn.init.kaiming_uniform_, a=math.sqrt(5))  # as in torch.nn.Linear


class BasicLinear(ConfiguredGemm, TransformerEngineBaseModule, BasicOperation):
    """`x @ weight.T`."""

    _built_from = ("tensor_parallel_mode",)
    weight: Tensor

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        device: Device = None,
        dtype: torch.dtype | None = None,
        tensor_parallel_mode: str | None = None,
        tensor_parallel_group: Any = None,
        sequence_parallel: bool = False,
        rng_state_tracker_function: Callable[[], Any] | None = None,
        accumulate_into_main_grad: bool = False,
        userbuffers_options: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(None, accumulate_into_main_grad, False, rng_state_tracker_function)
        check_sizes(in_features=in_features, out_features=out_features)
        check_choice("tensor_parallel_mode", tensor_parallel_mode, (None, "column", "row"))
        self.tensor_parallel_mode = mode = tensor_parallel_mode
        self._set_parallelism(mode and or_world(tensor_parallel_group), 1, sequence_parallel)
        self.in_features, self.out_features = self._local_features(in_features, out_features, mode)
        self._add_linear({"": self.out_features}, self.in_features, False, placement(device, dtype), KAIMING, mode)

    def forward(self, input: Tensor) -> Tensor:
        return self._forward(input, Chain(split=self._split), None, None, False, None)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}"


class Linear(FusedOperation):
    """A `BasicLinear` and a `Bias`, whose arguments it takes. It loads `weight` and `bias` as well as its own keys."""

    def __init__(self, in_features: int, out_features: int, *, bias: bool = True, **options: Any) -> None:
        linear = BasicLinear(in_features, out_features, **options)
        place: dict[str, Any] = {name: options.get(name) for name in ("device", "dtype", "tensor_parallel_group")}
        added = Bias(out_features, tensor_parallel=linear.tensor_parallel_mode == "column", **place)
        if linear.tensor_parallel_mode == "row":
            added._tags["bias"]["sequence_parallel"] = vars(added.bias)["sequence_parallel"] = linear.sequence_parallel
        super().__init__([linear, *[added] * bias])

    @property
    def weight(self) -> Any:
        return self.basic_ops[0].weight

    @property
    def bias(self) -> Any:
        return self.basic_ops[1].bias if len(self.basic_ops) > 1 else None

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in ("weight", "bias"):
            super().__setattr__(name, value)
        elif name == "weight" or len(self.basic_ops) > 1:
            setattr(self.basic_ops[name == "bias"], name, value)
        elif value is not None:
            raise ValueError("this Linear was built with bias=False, so it cannot take one; build it with bias=True")

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        for index, name in enumerate(("weight", "bias")[: len(self.basic_ops)]):
            if prefix + name in state_dict:
                state_dict[f"{prefix}basic_ops.{index}.{name}"] = state_dict.pop(prefix + name)
        super()._load_from_state_dict(state_dict, prefix, *args)

    def forward(self, input: Tensor) -> Tensor:
        layer: Any = self.basic_ops[0]
        inputs = Inputs(input, None, None, (Affine((self.weight,), self.bias),))
        return calls.run_dense((layer,), Chain(split=layer._split), inputs)


class GroupedLinear(ExpertLinears, BasicOperation):
    """A linear for each group of rows. The extra inputs are the sizes and, with `scale_bias`, a factor for each row."""

    _built_from = ("num_groups", "scale_bias", "num_extra_inputs")

    def __init__(
        self,
        num_groups: int,
        in_features: int,
        out_features: int,
        *,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        rng_state_tracker_function: Callable[[], Any] | None = None,
        accumulate_into_main_grad: bool = False,
        single_grouped_weight: bool = False,
        single_grouped_bias: bool = False,
        delay_wgrad_compute: bool = False,
        scale_bias: bool = False,
    ) -> None:
        super().__init__(None, accumulate_into_main_grad, delay_wgrad_compute, rng_state_tracker_function)
        check_sizes(num_groups=num_groups, in_features=in_features, out_features=out_features)
        if scale_bias and not bias:
            raise ValueError("scale_bias=True has no bias to scale; pass bias=True")
        self.num_groups, self.scale_bias, self.num_extra_inputs = num_groups, scale_bias, 1 + scale_bias
        single = single_grouped_weight, single_grouped_bias
        self._add_experts((num_groups, out_features, in_features), bias, single, placement(device, dtype), KAIMING)

    def forward(self, input: Tensor, split_sizes: Sizes, *scales: Tensor) -> Tensor:
        check_extra_inputs(self, 1 + len(scales))
        y = run_experts((self,), (self._bank(not self.scale_bias),), input, split_sizes, ExpertChain())
        return self._with_scaled_bias(y, split_sizes, *scales)

    def _with_scaled_bias(self, y: Tensor, sizes: Sizes, *scales: Tensor) -> Tensor:
        return add_scaled_bias(y, self._bank().biases, sizes, row_factors("scales", scales[0], y)) if scales else y


class _Quantize(torch.autograd.Function):
    """Also `Quantize`'s engine, which `calls.run` hands the plan and the scales."""

    @staticmethod
    def needs_python(chain: Chain, x: Tensor) -> bool:
        return True

    @staticmethod
    def run(call: Call, inputs: Inputs) -> Tensor:
        return _Quantize.apply(inputs.x, call)

    @staticmethod
    def forward(ctx: Any, x: Tensor, call: Call) -> Tensor:
        ctx.call = call
        if not call.chain.quantized_output:
            return dequantized(x)
        slot = slot_of(block.forward_scales(call.delayed), "input", 0)
        return as_quantized(as_matrix(x), call.plans[0].input, slot, x.shape)

    @staticmethod
    @internals.materializing
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        def quantize(scales: FlatScales) -> Tensor:
            treatment = ctx.call.plans[0].grad_output
            return as_quantized(as_matrix(grad), treatment, slot_of(scales, "grad_output", 0), grad.shape)

        quantizes = ctx.call.chain.quantized_grad
        return block.with_backward_scales(ctx.call.delayed, grad, (), quantize) if quantizes else grad, None


class Quantize(ConfiguredGemm, TransformerEngineBaseModule, BasicOperation):
    """Under a recipe, quantizes its input as a linear's, and its gradient as a linear's output gradient."""

    _engine = _Quantize

    def __init__(self, forward: bool = True, backward: bool = False) -> None:
        super().__init__(None, False, False, None)
        self._chain, self._last_device = Chain(quantized_output=forward, quantized_grad=backward), None
        self._names.append(((), ()))

    def _device(self) -> torch.device:
        return self._last_device or quantization.default_device()

    def forward(self, input: Tensor) -> Tensor:
        self._last_device = input.device  # type: ignore[assignment]
        return calls.run((self,), self._chain, Inputs(input, None, None, ()), None)
