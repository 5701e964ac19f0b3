"""The experts of any transformers model, on our engine: the function for its registry, and their part of `convert`.

The registry's modules share one layout. `gate_up_proj` (without a gate, `up_proj`) and `down_proj` are
`[experts, out, in]`, or `[experts, in, out]` if `is_transposed`, and a bias has its weight's name plus `_bias`.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from ottava.integrations.transformers.gates import activation_of
from ottava.kernels.operands import Routes
from ottava.pytorch.functional.permute import by_row, combine, sort_routes
from ottava.pytorch.layers.routed import routed_mlp
from ottava.pytorch.linear import calls
from ottava.pytorch.linear.chain import Chain, Inputs, Stage, StageInputs
from ottava.pytorch.linear.state import ATTRIBUTE, LayerState, state_of
from ottava.pytorch.module.holder import Holder
from ottava.pytorch.parallel.placements import peers_by_dim, spread_of
from ottava.pytorch.runtime import internals
from ottava.pytorch.runtime.checks import FLOATS, autocast_dtype
from ottava.pytorch.scaling.autocast import current_scope
from ottava.pytorch.scaling.delayed_state import DelayedState, delay_of
from ottava.pytorch.tensor.frozen import FrozenWeight
from ottava.pytorch.tools import adoption, survey
from ottava.pytorch.tools.conversion import is_adoptable

_REGISTRY = "transformers.integrations.moe"
_FLAGS = "has_gate", "has_bias", "is_transposed", "is_concatenated"  # which the registry's decorator sets


class Features(NamedTuple):
    experts: int
    hidden: int
    ffn: int  # the inputs of the second linear


def is_experts(module: nn.Module) -> bool:
    """Whether this module is of a class that transformers' experts registry serves."""
    return hasattr(type(module), "_apply_gate") and all(flag in vars(module) for flag in _FLAGS)


def features(module: Any) -> Features:
    """The sizes of experts that have no `obstacle`."""
    experts, rows, columns = survey.whole_shape(module.down_proj)
    hidden, ffn = (columns, rows) if module.is_transposed else (rows, columns)
    return Features(experts, hidden, ffn)


def obstacle(module: Any) -> str | None:
    """Why these experts cannot be adopted, or None if they can."""
    written = getattr(adoption.original_class(module).forward, "__globals__", {}).get("__name__")  # type: ignore[attr-defined]
    if written != _REGISTRY or not adoption.has_plain_forward(module):
        return "it has a forward of its own"
    weights = [getattr(module, name, None) for name in _linear_names(module)]
    if parametrize.is_parametrized(module) or not all(map(is_adoptable, weights)):
        return "its weights are no plain Parameters; convert before wrapping them"
    if any(len(survey.whole_shape(weight)) != 3 for weight in weights):  # type: ignore[arg-type]
        return "its weights have been flattened; convert before sharding them"
    return _weights_obstacle(list(map(internals.local_part, weights)))  # type: ignore[arg-type]


def _weights_obstacle(weights: list[Tensor]) -> str | None:
    for weight in weights:
        if hasattr(weight, "__tensor_flatten__"):
            return f"its weights are of the class {type(weight).__name__}, such as sharding or quantizing gives them"
        if weight.dtype not in FLOATS:
            return f"its weights are {weight.dtype}"
    return None


def adopt(module: Any, name: str) -> None:
    """Make experts that have no `obstacle` run as ours, in place, whichever implementation their config names."""
    state = state_of(module)
    if state is None or state.experts != features(module).experts:  # some may have been pruned since
        state = _attach_state(module)
    elif isinstance(module, _Converted):
        return
    state.rename(name, module.down_proj.device)
    adoption.adopt(module, _Converted)


class _Converted(adoption.Adopted, Holder):
    """Experts of transformers that run as ours."""

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return forward(self, hidden_states, top_k_index, top_k_weights)

    def note_placements(self) -> None:
        """Ranks may each have a part of every expert, or some of the experts."""
        state, weights = self._ottava, [getattr(self, name) for name in _linear_names(self)]
        sharing = math.prod(ranks.size for ranks in peers_by_dim(self, weights[0])[0])
        if (experts := survey.whole_shape(weights[0])[0] // sharing) != state.experts:
            state.experts, state.delayed = experts, DelayedState(len(weights) * experts)
            state.delayed.unfit()
            state.bind(state.bound and state.bound.recipe, weights[0].device)
        state.spread_over(*[spread_of(self, weight, bool(self.is_transposed)) for weight in weights])

    def extra_repr(self) -> str:
        return f"recipe={self._ottava.bound and type(self._ottava.bound.recipe).__name__}"


def _linear_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def new_state(module: Any, name: str | None = None) -> LayerState:
    return LayerState(name, _linear_names(module), survey.whole_shape(module.down_proj)[0])


def _attach_state(module: Any) -> LayerState:
    state = vars(module)[ATTRIBUTE] = new_state(module)
    state.delayed.unfit()  # its weights may be trained ones
    return state


def _unfit_after_loading(module: nn.Module, incompatible_keys: object) -> None:
    """Experts that only the registry sends here keep their class, and so their state dicts have no scales."""
    if not isinstance(module, Holder):
        vars(module)[ATTRIBUTE].delayed.unfit()


# Dynamo cannot give a module a state. Without delayed scales one serves all, and so the layers share their graph.
_STAND_IN = LayerState.stand_in(("gate_up_proj", "down_proj"), experts=1)


def _state_for(module: nn.Module, experts: int) -> LayerState:
    """The module's state, which it gets at its first eager call unless it has been adopted."""
    state = state_of(module)
    if state is None and torch.compiler.is_compiling():
        if delay_of(_STAND_IN.plans(current_scope())) is not None:
            raise ValueError("compiled experts cannot begin delayed scaling; call ottava.convert before compiling")
        return _STAND_IN
    if state is None:
        state = _attach_state(module)
        module.register_load_state_dict_post_hook(_unfit_after_loading)
    if state.experts != experts:
        raise ValueError(
            f"{_label(module)} had {state.experts} experts, and now has {experts}; convert after splitting or pruning"
        )
    return state


def _label(module: nn.Module) -> str:
    state = state_of(module)
    return (state and state.name) or type(module).__name__


def forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """`[tokens, hidden]`: for each token, the sum of its experts' outputs times `top_k_weights`, `[tokens, k]`.

    An index that is no expert's, such as the sentinel of expert parallelism, adds nothing.
    """
    up, down = [_stage_inputs(module, name) for name in _linear_names(module)]
    weight = up.weights[0]
    if reason := _weights_obstacle([weight, down.weights[0]]):
        raise TypeError(f"Ottava cannot run {_label(module)}: {reason}; choose another experts_implementation")
    _check_routing(hidden_states, top_k_index, top_k_weights)
    experts = weight.shape[0]
    sharded = internals.under_fsdp(module) or hasattr(weight, "ds_shape")  # ZeRO-3 frees the weights, as FSDP does
    layer = calls.Layer(_state_for(module, experts), sharded=sharded, stores_quantized=isinstance(weight, FrozenWeight))
    x = hidden_states if autocast_dtype(hidden_states) else hidden_states.to(weight.dtype)
    routes, activation = sort_routes(top_k_index, experts), activation_of(module)
    normalizes = getattr(module, "has_post_expert_norm", False)

    if activation is None:
        rows = _around_own_function(module, layer, x, routes, up, down)
    elif module.has_bias or normalizes:  # the weights apply after these, and so cannot scale the activation
        rows = routed_mlp((layer,), x, routes, None, (up, down), activation, module.is_transposed)
    else:
        y = routed_mlp((layer,), x, routes, top_k_weights, (up, down), activation, module.is_transposed)
        return y.to(hidden_states.dtype)
    if normalizes:  # which may turn the zeros of a route to no expert into something else
        routed = top_k_index.clamp(0, experts - 1)
        rows = module._apply_post_expert_norm(rows, by_row(routed, routes))
        top_k_weights = top_k_weights.where(routed == top_k_index, 0)
    return combine(rows, routes.by_token, top_k_weights).to(hidden_states.dtype)


def _stage_inputs(module: Any, name: str) -> StageInputs:
    return StageInputs((getattr(module, name),), (getattr(module, f"{name}_bias"),) if module.has_bias else ())


def _check_routing(x: Tensor, index: Tensor, weights: Tensor) -> None:
    if x.ndim != 2 or index.ndim != 2 or index.shape[0] != x.shape[0] or weights.shape != index.shape:
        shapes = ", ".join([str(tuple(tensor.shape)) for tensor in (x, index, weights)])
        raise ValueError(f"the experts' arguments have shapes {shapes}; pass (tokens, hidden) and twice (tokens, k)")
    if index.is_floating_point() or index.dtype == torch.bool or not weights.is_floating_point():
        raise TypeError(f"top_k_index is {index.dtype} and top_k_weights {weights.dtype}; pass integers and floats")
    if not x.device == index.device == weights.device:
        raise ValueError(
            f"top_k_index is on {index.device} and top_k_weights on {weights.device}; move both to {x.device}"
        )


def _around_own_function(
    module: Any, layer: calls.Layer, x: Tensor, routes: Routes, up: StageInputs, down: StageInputs
) -> Tensor:
    """The experts' output for each route, from two chains of one linear, with the module's own function between."""
    first, second = [
        calls.Layer(layer.state, sharded=layer.sharded, stores_quantized=layer.stores_quantized, only=index)
        for index in (0, 1)
    ]
    gathering = Chain((Stage(saves_input=True, transposed=module.is_transposed),))
    rows: Any = calls.run((first,), gathering, Inputs(x, (up,), routes=routes))
    hidden = (module._apply_gate if module.has_gate else module.act_fn)(rows).to(rows.dtype)
    rows = calls.run((second,), Chain((Stage(transposed=module.is_transposed),)), Inputs(hidden, (down,), routes.sizes))
    return rows
