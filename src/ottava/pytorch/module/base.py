"""What the GEMM layers share: their parameters, and the state that they hold for the engine."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from ottava.pytorch.functional.copies import joined
from ottava.pytorch.linear import calls
from ottava.pytorch.linear.chain import Chain, Inputs, StageInputs
from ottava.pytorch.linear.state import LayerState
from ottava.pytorch.module import storage
from ottava.pytorch.module.holder import Holder
from ottava.pytorch.module.parameters import NORMAL, Init, Initialized, Placement, sharded
from ottava.pytorch.module.settings import Configured, Names, retag
from ottava.pytorch.parallel.tensor import Split, local_size, regrouped, tensor_ranks
from ottava.pytorch.runtime import internals
from ottava.pytorch.tensor.quantized import QuantizedTensor, class_for
from ottava.pytorch.tensor.shard import gather_as_codes

Shapes = Mapping[str, tuple[int, ...]]  # of parameters, by name
living: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()  # all GEMM layers, by id


class ParameterNames(NamedTuple):
    """The attributes that hold one linear's parameters."""

    weights: tuple[str, ...]
    biases: tuple[str, ...]


def without_biases(stage: StageInputs) -> StageInputs:
    """`stage._replace(biases=())`, in a form whose result torch 2.11 can put in a compiled graph."""
    return StageInputs(stage.weights, (), stage.gamma, stage.beta, stage.factors)


class TransformerEngineBaseModule(Configured, Holder, Initialized):
    """A layer of one or two linears. Subclasses name their parameters and describe their `Chain`."""

    _built_from: ClassVar[Names] = (
        *("in_features", "out_features", "num_gemms", "use_bias", "weight_names", "bias_names", "name"),
        *("tp_size", "tp_group", "parallel_mode", "sequence_parallel", "delay_wgrad_compute"),
    )
    num_gemms = 1  # each has its own delayed scales; a grouped linear has one for each expert
    parallel_mode: str | None
    _split: Split | None = None

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        layer = super().__new__(cls)
        living[id(layer)] = layer
        return layer

    def __init__(
        self,
        state: LayerState,
        fuse_wgrad_accumulation: bool = False,
        delay_wgrad_compute: bool = False,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        rng_tracker_name: str | None = None,
    ) -> None:
        super().__init__(get_rng_state_tracker, rng_tracker_name)
        self._ottava, self.name = state, state.name
        self.fuse_wgrad_accumulation, self.delay_wgrad_compute = fuse_wgrad_accumulation, delay_wgrad_compute
        self._names: list[ParameterNames] = []  # for each linear
        self._wgrad_hooks: list[Callable[[], object]] = []
        self._storage = storage.current()

    def _rebuild(self, name: str) -> None:
        """Follow a change to the name, or to the parallel settings, which Megatron changes at run time."""
        if name == "tp_group":
            self.set_tensor_parallel_group(self.tp_group)
        elif name == "parallel_mode" and self.parallel_mode is None:  # the caller communicates for it
            self._split = None
        elif name == "sequence_parallel" and self.tp_size == 1:  # as in the constructor
            vars(self)[name] = False
        elif name == "sequence_parallel":
            self._split = self._split and self._split._replace(sequence=bool(self.sequence_parallel))
            retag(self, name, bool(self.sequence_parallel))
        elif name == "delay_wgrad_compute":
            retag(self, "skip_backward_post_hook", False)
            for weight in (part for names in self._names for part in names.weights):
                self._set_tag(weight, "skip_backward_post_hook", self.delay_wgrad_compute)
        elif name == "name":  # a custom recipe chooses by it
            self._ottava.rename(self.name, self._device())
        else:
            super()._rebuild(name)

    def _set_parallelism(self, tp_group: ProcessGroup | None, tp_size: int, sequence_parallel: bool) -> None:
        self._ranks = ranks = tensor_ranks(tp_group, tp_size)
        self.tp_group, self.tp_size, self.sequence_parallel = tp_group, ranks.size, sequence_parallel and ranks.size > 1

    def set_tensor_parallel_group(self, tp_group: ProcessGroup | None) -> None:
        self._ranks, self.tp_group = regrouped(self._ranks, tp_group), tp_group
        self._split = self._split and self._split._replace(ranks=self._ranks)
        self._redraw_wrong_guesses()

    def _local_features(self, in_features: int, out_features: int, mode: str | None) -> tuple[int, int]:
        """This rank's numbers of input and output features."""
        return (
            local_size("in_features", in_features, self._ranks) if mode == "row" else in_features,
            local_size("out_features", out_features, self._ranks) if mode == "column" else out_features,
        )

    def _add_linear(
        self, parts: Mapping[str, int], columns: int, bias: bool, place: Placement, init: Init | None, mode: str | None
    ) -> None:
        """Register the next linear's weights and biases, with Megatron's tags.

        `parts` maps each prefix of the parameter names, such as `fc1_`, to a number of rows. All sizes are this rank's.
        """
        if mode is not None and self.tp_size > 1:
            column = mode == "column" or self._split is not None
            self._split = Split(self._ranks, column, mode == "row", self.sequence_parallel)
        tags, replicated = sharded(int(mode == "row")), {"sequence_parallel": self.sequence_parallel}
        bias_tags: dict[str, Any] = tags if mode == "column" else replicated if mode == "row" else {}
        weights = {f"{prefix}weight": (rows, columns) for prefix, rows in parts.items()}
        biases = {f"{prefix}bias": (rows,) for prefix, rows in parts.items()}
        self._add_weights(weights, place, init or NORMAL, tags)
        self._add_biases(biases, bias, place, bias_tags | self._delay_tags())
        self._names.append(ParameterNames(tuple(weights), tuple(biases)))

    def _delay_tags(self) -> dict[str, Any]:
        return {"skip_backward_post_hook": True} if self.delay_wgrad_compute else {}

    def _add_weights(self, shapes: Shapes, place: Placement, init: Init, tags: dict[str, Any]) -> None:
        """Register the next linear's weights. Under `quantized_model_init` they are stored quantized."""
        state, tags = self._ottava, tags | self._delay_tags()
        linear = state.linear_names(self.name)[len(self._names)]
        method = self._storage and self._storage.method(state.module_type, linear)
        for name, shape in shapes.items():
            if method is None:
                self._add_parameter(name, shape, place, init, **tags)
            else:
                self._register(name, storage.empty_weight(method, shape, *place), init, tags)

    def _add_biases(self, shapes: Shapes, wanted: bool, place: Placement, tags: dict[str, Any]) -> None:
        """Register the next linear's biases or, if they are not `wanted`, empty tensors in their place."""
        for name, shape in shapes.items():
            if wanted:
                self._add_parameter(name, shape, place, nn.init.zeros_, **tags)
            else:
                setattr(self, name, torch.empty(0, device=place.device, dtype=place.dtype))

    @torch.no_grad()
    def _initialize(self, name: str) -> None:
        weight = getattr(self, name)
        if not isinstance(weight, QuantizedTensor):
            return self._fill(name, weight)
        self._fill(name, initial := torch.empty(weight.shape, dtype=weight.dtype, device=weight.device))
        weight.quantize_(initial)
        if self._storage is not None and self._storage.keeps_initial:
            storage.InitialValue(initial).attach(weight)

    def _follow_fsdp(self) -> None:
        """A layer that stores quantized weights has them gathered as codes, even if they came as DTensors."""
        super()._follow_fsdp()
        for names, linear in zip(self._names, self._ottava.linear_names(self.name)):
            method = self._storage and self._storage.method(self._ottava.module_type, linear)
            if method is not None:
                for weight in self._tensors(names.weights):
                    gather_as_codes(self, weight, class_for(method.casts), method)

    def _layer(self) -> calls.Layer:
        """What the engine needs to know of this module for one call."""
        sharded, quantized = internals.under_fsdp(self), self._storage is not None
        return calls.Layer(self._ottava, self.fuse_wgrad_accumulation, self.delay_wgrad_compute, sharded, quantized)

    def _tensors(self, names: tuple[str, ...]) -> tuple[Tensor, ...]:
        """The parameters of these names. `getattr`, too slow for hundreds of experts, serves only parametrized ones."""
        own: Any = self._parameters
        return tuple([own[name] if name in own else getattr(self, name) for name in names])

    def _stage_inputs(self, index: int = 0, gamma: Tensor | None = None, beta: Tensor | None = None) -> StageInputs:
        """The parameters of one linear. A layer without a bias has an empty tensor or None in its place."""
        names = self._names[index]
        biases = self._tensors(names.biases)
        biased = len(biases) > 0 and biases[0] is not None and biases[0].numel() > 0
        return StageInputs(self._tensors(names.weights), biases if biased else (), gamma, beta)

    def _inputs(self, x: Tensor, gamma: Tensor | None, beta: Tensor | None) -> Inputs:
        """The tensors of a chain of all the layer's linears. `gamma` and `beta` are those of a leading norm."""
        later = [self._stage_inputs(index) for index in range(1, len(self._names))]
        return Inputs(x, (self._stage_inputs(0, gamma, beta), *later))

    def _forward(
        self,
        inp: Tensor,
        chain: Chain,
        gamma: Tensor | None = None,
        beta: Tensor | None = None,
        return_bias: bool = False,
        is_first_microbatch: bool | None = None,
    ) -> Any:
        """Run `chain`. Returns `y`, or the tuple `(y, bias, norm)` less what is not asked for.

        `bias` is the last linear's, which is then not added to `y`. `norm` is the output of the first stage's norm.
        """
        inputs = self._inputs(inp, gamma, beta)
        biases = inputs.stages[-1].biases
        if return_bias:
            inputs = Inputs(inp, (*inputs.stages[:-1], without_biases(inputs.stages[-1])))
        result = calls.run((self._layer(),), chain, inputs, is_first_microbatch)
        if not return_bias:
            return result
        y, *norm = result if isinstance(result, tuple) else (result,)
        return y, joined(biases).to(y.dtype) if biases else y.new_empty(0), *norm

    def _device(self) -> torch.device:
        return getattr(self, self._names[0].weights[0]).device

    def reset_parameters(self, defer_init: bool = False) -> None:
        super().reset_parameters(defer_init)
        self._follow_parameters()

    def need_backward_dw(self) -> bool:
        return self.delay_wgrad_compute

    def backward_dw(self) -> None:
        """With `delay_wgrad_compute`, compute the weight gradients of the oldest backward pass, then run the hooks."""
        if self._ottava.queue.run_oldest():
            for hook in self._wgrad_hooks:
                hook()

    def register_wgrad_accumulation_and_reduce_hooks(self, hook: Callable[[], object]) -> None:
        self._wgrad_hooks.append(hook)

    @property
    def fp8_meta(self) -> dict[str, Any]:
        """The live delayed-scaling state under Transformer Engine's names, once it is allocated."""
        scaling = self._ottava.delayed.scaling
        scales = {} if scaling is None else {"scaling_fwd": scaling.forward, "scaling_bwd": scaling.backward}
        return {"num_gemms": self.num_gemms, **scales}
