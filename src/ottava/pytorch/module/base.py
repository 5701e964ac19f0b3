"""What the GEMM layers share: their parameters, the plans that a recipe gives them, and their state."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self, TypeVar

import torch
from torch import Tensor, nn

from ottava.common.plan import HIGH_PRECISION, calibration
from ottava.common.recipe import Recipe
from ottava.pytorch import block, quantization
from ottava.pytorch.block import Affine, Chain, Inputs
from ottava.pytorch.checks import check_model
from ottava.pytorch.functional.linear import joined
from ottava.pytorch.module import calls, state, storage, weights
from ottava.pytorch.module.calls import Plans
from ottava.pytorch.module.parameters import NORMAL, Init, Initialized, Placement, sharded
from ottava.pytorch.parallel.tensor import Split, local_size, regrouped, tensor_ranks
from ottava.pytorch.replay import ReplayLog
from ottava.pytorch.roster import Member
from ottava.pytorch.scopes import Scope
from ottava.pytorch.tensor.quantized import QuantizedTensor

Model = TypeVar("Model", bound=nn.Module)


class _Binding(NamedTuple):
    recipe: Recipe
    plans: Plans


class TransformerEngineBaseModule(Initialized):
    """A layer of one or two linears. Subclasses name their parameters and describe their `Chain`."""

    num_gemms = 1  # each has its own delayed scales; a grouped linear has one for each expert
    _engine: Any = block  # what runs a call: it has `run`, `run_compiled` and `needs_python`
    _module_type = "linear"
    _split: Split | None = None
    _unquantized: tuple[bool, ...] | None = None  # which GEMMs `keep_high_precision` has exempted

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        layer = super().__new__(cls)
        calls.living[id(layer)] = layer
        return layer

    def __init__(
        self,
        name: str | None,
        fuse_wgrad_accumulation: bool,
        delay_wgrad_compute: bool,
        get_rng_state_tracker: Callable[[], Any] | None,
        rng_tracker_name: str | None = None,
    ) -> None:
        super().__init__(get_rng_state_tracker, rng_tracker_name)
        self.name = name
        self.fuse_wgrad_accumulation, self.delay_wgrad_compute = fuse_wgrad_accumulation, delay_wgrad_compute
        self._scaling: state.Scaling | None = None
        self._member = Member()
        self._allocated = False  # outside a trace; Dynamo must take the same path if it starts over
        self._bound: _Binding | None = None
        self._custom: tuple[Any, Plans] | None = None  # the latest custom recipe's settings, and its answers
        self._names: list[tuple[tuple[str, ...], tuple[str, ...]]] = []  # of each linear's weights and biases
        self._log: ReplayLog[calls.Resolved] = ReplayLog()
        self._cache, self._queue = weights.WeightCache(), weights.WgradQueue()
        self._wgrad_hooks: list[Callable[[], object]] = []
        self._storage = storage.current()

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        if "_member" not in attributes:  # the first format of a pickled layer
            attributes |= {"_member": Member(), "_scaling": attributes.pop("scaling")}
        super().__setstate__(attributes)

    def _set_parallelism(self, tp_group: Any, tp_size: int, sequence_parallel: bool) -> None:
        self._ranks = ranks = tensor_ranks(tp_group, tp_size)
        self.tp_group, self.tp_size, self.sequence_parallel = tp_group, ranks.size, sequence_parallel and ranks.size > 1

    def set_tensor_parallel_group(self, tp_group: Any) -> None:
        self._ranks, self.tp_group = regrouped(self._ranks, tp_group), tp_group
        self._split = self._split and self._split._replace(ranks=self._ranks)
        self._redraw_provisional()

    def _local_features(self, in_features: int, out_features: int, mode: str | None) -> tuple[int, int]:
        return (
            local_size("in_features", in_features, self._ranks) if mode == "row" else in_features,
            local_size("out_features", out_features, self._ranks) if mode == "column" else out_features,
        )

    def _add_linear(
        self, parts: Mapping[str, int], columns: int, bias: bool, place: Placement, init: Init | None, mode: str | None
    ) -> None:
        """`parts` maps each prefix of the parameter names to a number of rows. All sizes are this rank's."""
        if mode is not None and self.tp_size > 1:
            column = mode == "column" or self._split is not None
            self._split = Split(self._ranks, column, mode == "row", self.sequence_parallel)
        tags, whole = sharded(int(mode == "row")), {"sequence_parallel": self.sequence_parallel}
        waits = {"skip_backward_post_hook": True} if self.delay_wgrad_compute else {}
        bias_tags: dict[str, Any] = tags if mode == "column" else whole if mode == "row" else {}
        for prefix, rows in parts.items():
            self._add_weight(f"{prefix}weight", (rows, columns), place, init or NORMAL, **tags, **waits)
        for prefix, rows in parts.items():
            if bias:
                self._add_parameter(f"{prefix}bias", (rows,), place, nn.init.zeros_, **bias_tags, **waits)
            else:
                setattr(self, f"{prefix}bias", torch.empty(0, device=place.device, dtype=place.dtype))
        self._names.append((tuple(f"{prefix}weight" for prefix in parts), tuple(f"{prefix}bias" for prefix in parts)))

    def _add_weight(self, name: str, shape: tuple[int, ...], place: Placement, init: Init, **tags: Any) -> None:
        """A GEMM's weight, which `quantized_model_init` stores quantized."""
        linear = name.removesuffix("_weight") if name in ("fc1_weight", "fc2_weight") else None
        method = self._storage and self._storage.method(self._module_type, ".".join(filter(None, (self.name, linear))))
        if method is None:
            self._add_parameter(name, shape, place, init, **tags)
        else:
            self._register(name, storage.empty_weight(method, shape, *place), init, tags)

    @torch.no_grad()
    def _initialize(self, name: str) -> None:
        weight = getattr(self, name)
        if not isinstance(weight, QuantizedTensor):
            return self._fill(name, weight)
        self._fill(name, initial := torch.empty(weight.shape, dtype=weight.dtype, device=weight.device))
        weight.quantize_(initial)
        if self._storage is not None and self._storage.keeps_initial:
            storage.InitialValue(initial).attach(weight)

    def _forward(
        self,
        inp: Tensor,
        chain: Chain,
        gamma: Tensor | None,
        beta: Tensor | None,
        return_bias: bool,
        first: bool | None,
    ) -> Any:
        """The output, followed as asked by the last bias, unadded, and the norm's output."""
        linears = [self._affine(*names) for names in self._names]
        bias = linears[-1].bias
        if return_bias:
            linears[-1] = Affine(linears[-1].weights, None)
        result = calls.run_dense((self,), chain, Inputs(inp, gamma, beta, tuple(linears)), first)
        if not return_bias:
            return result
        dtype = (result[0] if chain.returns_norm else result).dtype
        bias = inp.new_empty(0, dtype=dtype) if bias is None else bias.to(dtype)
        return (result[0], bias, result[1]) if chain.returns_norm else (result, bias)

    def _affine(self, weight_names: tuple[str, ...], bias_names: tuple[str, ...]) -> Affine:
        parts, bias = tuple([getattr(self, name) for name in weight_names]), getattr(self, bias_names[0])
        if bias is None or bias.numel() == 0:
            return Affine(parts, None)
        return Affine(parts, bias if len(parts) == 1 else joined(tuple([getattr(self, name) for name in bias_names])))

    def _plans(self, scope: Scope | None) -> Plans:
        """An `autocast`'s recipe outranks the bound one, which outranks the default."""
        if scope is not None and scope.recipe is None:
            return (HIGH_PRECISION,) * len(self._names)
        if scope is None or (self._bound is not None and not scope.explicit):
            plans = (HIGH_PRECISION,) * len(self._names) if self._bound is None else self._bound.plans
        else:
            plans = self._custom_plans(scope.recipe) if scope.plan is None else (scope.plan,) * len(self._names)
        return tuple([calibration(plan) for plan in plans]) if scope is not None and scope.calibrating else plans

    def _linear_names(self, name: str) -> list[str]:
        """What a custom recipe or a monitor calls each linear, where the layer is called `name`."""
        return [name] if len(self._names) == 1 else [f"{name}.{fc}" if name else fc for fc in ("fc1", "fc2")]

    def _custom_plans(self, recipe: Any) -> Plans:
        settings = recipe.qfactory, recipe.backward_override, recipe.override_linear_precision
        if self._custom is None or self._custom[0] != settings:
            plans = tuple([recipe.plan(self._module_type, name) for name in self._linear_names(self.name or "")])
            if plans[0].delay is not None and plans[-1].delay is not None and plans[0].delay[:4] != plans[-1].delay[:4]:
                raise ValueError("the DelayedScalingRequests of fc1 and fc2 may differ in fp8_format only")
            self._custom = settings, plans
        return self._custom[1]

    def _bind(self, recipe: Recipe | None) -> None:
        if recipe is None:
            self._bound = None
            return
        plans = self._custom_plans(recipe) if recipe.custom() else (recipe.plan(),) * len(self._names)
        self._bound = _Binding(copy.copy(recipe), plans)
        if (delay := calls.delay_of(plans)) is not None:
            self._allocate(delay.history_len)

    def _device(self) -> torch.device:
        return getattr(self, self._names[0][0][0]).device

    def _allocate(self, history_len: int) -> state.Scaling:
        device = self._device()
        if self._scaling is None or (self._scaling.forward.scale.is_meta and device.type != "meta"):
            self._scaling = state.fresh(self.num_gemms, history_len, device)
        if self._scaling.forward.scale.device != device:
            self._scaling = self._scaling.mapped(lambda tensor: tensor.to(device))
        if self._scaling.history_len != history_len:
            self._scaling = self._scaling.resized(history_len)
        self._allocated = True
        return self._scaling

    def _follow_parameters(self) -> None:
        self._cache.clear()
        if self._scaling is not None:
            self._allocate(self._scaling.history_len)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        super()._apply(*args, **kwargs)
        self._follow_parameters()
        return self

    def reset_parameters(self, defer_init: bool = False) -> None:
        super().reset_parameters(defer_init)
        self._follow_parameters()

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._scaling is not None:
            destination.update({prefix + key: tensor.detach() for key, tensor in self._scaling.tensors().items()})

    def _checked_scaling(self, stored: dict[str, Any]) -> dict[str, Any]:
        return stored and state.checked(stored, self.num_gemms)

    def _load_scaling(self, stored: dict[str, Any], weights_arrived: bool) -> None:
        """Scaling state is optional both ways: it is allocated if it arrives, and kept if it does not.

        A loader may have dropped it, and the scales at hand may not suit the new weights. So they are fitted afresh.
        """
        if stored:
            self._scaling = state.loaded(stored, self._scaling, self.num_gemms, self._device())
            forward, backward = (old and state.is_blank(new) for old, new in zip(self._member.unfitted, self._scaling))
            self._member.unfitted = forward, backward
        elif weights_arrived:
            self._member.unfitted = True, True
        self._follow_parameters()

    def need_backward_dw(self) -> bool:
        return self.delay_wgrad_compute

    def backward_dw(self) -> None:
        """With `delay_wgrad_compute`, compute the weight gradients of the oldest backward pass, then run the hooks."""
        if self._queue.run_oldest():
            for hook in self._wgrad_hooks:
                hook()

    def register_wgrad_accumulation_and_reduce_hooks(self, hook: Callable[[], object]) -> None:
        self._wgrad_hooks.append(hook)

    # Distributed checkpoints look each key of a state dict up as an attribute.
    scale_fwd, amax_history_fwd, scale_bwd, amax_history_bwd = (
        property(lambda self, key=key: self._scaling and self._scaling.tensors()[key])  # type: ignore[misc]
        for key in state.KEYS
    )

    @property
    def fp8_meta(self) -> dict[str, Any]:
        """The live delayed-scaling state under Transformer Engine's names, once it is allocated."""
        scales = {} if self._scaling is None else dict(zip(("scaling_fwd", "scaling_bwd"), self._scaling))
        return {"num_gemms": self.num_gemms, **scales}


def takes_recipe(module: nn.Module) -> bool:
    """The GEMM layers do, and attention."""
    return isinstance(module, Initialized) and hasattr(module, "_bind")


def prepare(model: Model, recipe: Recipe | None) -> Model:
    """Bind a copy of `recipe` to every Ottava layer in `model`, and allocate any delayed-scaling state.

    The layers then use it with no `autocast` around them. `recipe=None` unbinds. Returns `model`.
    """
    check_model(model)
    layers: list[Any] = list(filter(takes_recipe, model.modules()))
    if not layers:
        raise ValueError(f"model, a {type(model).__name__}, has no Ottava layers; build it from ottava.pytorch's")
    for layer in layers:
        layer._bind(recipe if recipe is None else quantization.checked_recipe(recipe))
    return model
