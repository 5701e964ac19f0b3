"""The operations that hold GEMMs, and `Quantize`. They are fronts on the same code as the modules."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ottava.kernels.runtime.device import default_device
from ottava.pytorch.functional.delayed import Scales
from ottava.pytorch.linear import calls
from ottava.pytorch.linear.calls import Sizes
from ottava.pytorch.linear.chain import Chain, Inputs, StageInputs
from ottava.pytorch.linear.job import Slots
from ottava.pytorch.linear.node import Call
from ottava.pytorch.linear.state import LayerState
from ottava.pytorch.module import buffers
from ottava.pytorch.module.base import TransformerEngineBaseModule, without_biases
from ottava.pytorch.module.grouped import ExpertLinears, add_scaled_bias
from ottava.pytorch.module.parameters import placement
from ottava.pytorch.ops import linear_passes
from ottava.pytorch.ops.activation import row_factors
from ottava.pytorch.ops.basic import Bias
from ottava.pytorch.ops.basic.grouped_linear import GRAD_INPUT_BUFFER_KEY, OUTPUT_BUFFER_KEY
from ottava.pytorch.ops.op import BasicOperation, FusedOperation, begin_call
from ottava.pytorch.parallel.collectives import or_world
from ottava.pytorch.runtime import internals
from ottava.pytorch.runtime.checks import FLOATS, Device, autocast_dtype, check_choice, check_sizes, compute_dtype
from ottava.pytorch.scaling import snapshots
from ottava.pytorch.tensor.quantized import as_matrix, as_quantized, dequantized

KAIMING = functools.partial(nn.init.kaiming_uniform_, a=math.sqrt(5))  # as in torch.nn.Linear


def in_dtype_of(weight: Tensor, x: Tensor) -> Tensor:
    """`x` in the weight's dtype, unless `torch.autocast` chooses. What is no float is left for the layer to refuse."""
    if not isinstance(x, Tensor) or x.dtype == weight.dtype or x.dtype not in FLOATS or weight.dtype not in FLOATS:
        return x
    return x if autocast_dtype(x) else x.to(weight.dtype)


class BasicLinear(TransformerEngineBaseModule, BasicOperation):
    """`x @ weight.T`, in the weight's dtype."""

    _runs_by_pass = True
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
        tensor_parallel_group: ProcessGroup | None = None,
        sequence_parallel: bool = False,
        rng_state_tracker_function: Callable[[], Any] | None = None,
        accumulate_into_main_grad: bool = False,
        userbuffers_options: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(LayerState(), accumulate_into_main_grad, False, rng_state_tracker_function)
        check_sizes(in_features=in_features, out_features=out_features)
        check_choice("tensor_parallel_mode", tensor_parallel_mode, (None, "column", "row"))
        self.tensor_parallel_mode = mode = tensor_parallel_mode
        self._set_parallelism(or_world(tensor_parallel_group) if mode else None, 1, sequence_parallel)
        self.in_features, self.out_features = self._local_features(in_features, out_features, mode)
        self._add_linear({"": self.out_features}, self.in_features, False, placement(device, dtype), KAIMING, mode)

    def forward(self, input: Tensor) -> Tensor:
        return self._multiply(input, self._stage_inputs())

    def _multiply(self, x: Tensor, tensors: StageInputs) -> Any:
        inputs = Inputs(in_dtype_of(tensors.weights[0], x), (tensors,))
        return calls.run((self._layer(),), Chain(split=self._split), inputs)

    def _new_context(self, requires_grad: bool) -> linear_passes.LinearContext:
        return linear_passes.LinearContext(self, requires_grad)

    def op_forward(self, ctx: Any, input_: Tensor, **quantizers: Any) -> Tensor:
        return linear_passes.forward(self, ctx, in_dtype_of(self.weight, input_))

    def op_backward(self, ctx: Any, grad_output: Tensor) -> Any:
        grad_input, grad_weight = linear_passes.backward(self, ctx, grad_output)
        return grad_input, (grad_weight,)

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

    def forward(self, input: Tensor) -> Any:
        linear: Any = self.basic_ops[0]
        return linear._multiply(input, StageInputs((self.weight,), () if self.bias is None else (self.bias,)))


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
        check_sizes(num_groups=num_groups, in_features=in_features, out_features=out_features)
        state = LayerState(experts=num_groups)
        super().__init__(state, accumulate_into_main_grad, delay_wgrad_compute, rng_state_tracker_function)
        if scale_bias and not bias:
            raise ValueError("scale_bias=True has no bias to scale; pass bias=True")
        self.num_groups, self.scale_bias, self.num_extra_inputs = num_groups, scale_bias, 1 + scale_bias
        self.single_grouped_weight, self.single_grouped_bias = single_grouped_weight, single_grouped_bias
        self._add_experts((num_groups, out_features, in_features), bias, placement(device, dtype), KAIMING)

    def forward(
        self,
        input: Tensor,
        split_sizes: Sizes,
        *scales: Tensor,
        output: Tensor | None = None,
        grad_input: Tensor | None = None,
    ) -> Tensor:
        """`output`, `[rows, out_features]`, and `grad_input`, `[rows, in_features]`, are buffers to write those to."""
        begin_call(self, 1 + len(scales))
        tensors = self._unscaled_inputs()
        x = in_dtype_of(tensors.weights[0], input)
        out = self._checked_buffer(OUTPUT_BUFFER_KEY, output, x)
        dgrad_out = self._checked_buffer(GRAD_INPUT_BUFFER_KEY, grad_input, x)
        inputs = Inputs(x, (tensors,), out=out, dgrad_out=dgrad_out)
        y = buffers.run((self._layer(),), Chain(), inputs, None, split_sizes)
        return self._with_scaled_bias(y, split_sizes, *scales, in_place=out is not None)

    def _checked_buffer(self, key: str, buffer: Tensor | None, x: Tensor) -> Tensor | None:
        """`buffer`, if it fits a call on as many rows as `x` has."""
        if buffer is not None:
            columns = self.out_features if key == OUTPUT_BUFFER_KEY else self.in_features
            buffers.check(key, buffer, x, columns, compute_dtype(x, x.shape[-1:], ()))
        return buffer

    def _unscaled_inputs(self) -> StageInputs:
        """The parameters that the GEMM takes. A bias that is to be scaled is added after it."""
        tensors = self._stage_inputs()
        return without_biases(tensors) if self.scale_bias else tensors

    def _with_scaled_bias(self, y: Tensor, sizes: Sizes, *scales: Tensor, in_place: bool) -> Tensor:
        if not scales:
            return y
        total = add_scaled_bias(y, self._stage_inputs().biases, sizes, row_factors("scales", scales[0], y))
        return y.copy_(total) if in_place else total


class _Quantize(torch.autograd.Function):
    @staticmethod
    def run(call: Call, inputs: Inputs) -> Tensor:
        """Takes the place of the chain's node, and so gets the plan and the scales that a linear would."""
        return _Quantize.apply(inputs.x, call)

    @staticmethod
    def forward(ctx: Any, x: Tensor, call: Call) -> Tensor:
        ctx.call = call
        if not call.chain.quantized_output:
            return dequantized(x)
        slots = [Slots(own.forward, 0).of("input") for own in call.delayed if own is not None]
        return as_quantized(as_matrix(x), call.plans[0].input, next(iter(slots), None), x.shape)

    @staticmethod
    @internals.materializing
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        call: Call = ctx.call

        def quantize(scales: Sequence[Scales | None]) -> list[Tensor | None]:
            slots = [Slots(own, 0).of("grad_output") for own in scales if own is not None]
            return [as_quantized(as_matrix(grad), call.plans[0].grad_output, next(iter(slots), None), grad.shape)]

        if not call.chain.quantized_grad:
            return grad, None
        return *snapshots.around_backward(call.delayed, grad, (), quantize), None


class Quantize(TransformerEngineBaseModule, BasicOperation):
    """Under a recipe, quantizes its input as a linear's, and its gradient as a linear's output gradient."""

    def __init__(self, forward: bool = True, backward: bool = False) -> None:
        super().__init__(LayerState())
        self._chain = Chain(quantized_output=forward, quantized_grad=backward)

    def _device(self) -> torch.device:
        """It has no parameters, so its scales stay where its last input was."""
        scaling = self._ottava.delayed.scaling
        return default_device() if scaling is None else scaling.forward.scale.device

    def forward(self, input: Tensor) -> Any:
        return calls.run_outside_graph((self._layer(),), self._chain, Inputs(input, ()), None, _Quantize.run)
