"""`FusedAdam`."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ottava.pytorch.functional.adam import Step, adam, followed, split_remainder
from ottava.pytorch.functional.rows import Batch, all_ordinary, batches
from ottava.pytorch.optimizers import scaled
from ottava.pytorch.optimizers.base import (
    FusedOptimizer,
    check_nonnegative,
    check_not_decoded,
    evaluated,
    local,
    with_gradients,
)
from ottava.pytorch.parallel import shards
from ottava.pytorch.runtime.checks import FLOATS, check_choice, check_float
from ottava.pytorch.tensor.accumulation import followed_by_rows
from ottava.pytorch.tensor.quantized import QuantizedTensor


class _Work(NamedTuple):
    """The parameters of one parameter group that have gradients, by how they are updated."""

    params: list[Tensor]  # all of them
    direct: list[Batch]  # the rows that kernels take as they are
    coded: list[tuple[Tensor, Tensor]]  # parameter and gradient, where the parameter or its state has a scale


class FusedAdam(FusedOptimizer):
    """AdamW, or Adam without `adam_w_mode`. The state is FP32 unless asked otherwise, whatever the parameters are.

    `master_weights` keeps a copy of each parameter to update, from which the parameter is rounded or quantized.
    Values that anything else writes into a parameter replace the copy's at the next step.
    The step count is `param_group["step"]`. With `capturable`, it and the rate are tensors on the device.
    """

    def __init__(
        self,
        params: Any,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        bias_correction: bool = True,
        adam_w_mode: bool = True,
        capturable: bool = False,
        master_weights: bool = False,
        master_weight_dtype: torch.dtype = torch.float32,
        exp_avg_dtype: torch.dtype = torch.float32,
        exp_avg_sq_dtype: torch.dtype = torch.float32,
        use_decoupled_grad: bool = False,
        store_param_remainders: bool = False,
        set_grad_none: bool | None = None,
    ) -> None:
        if amsgrad:
            raise NotImplementedError("amsgrad=True is not implemented; use torch.optim.AdamW")
        check_nonnegative(lr=lr, eps=eps, weight_decay=weight_decay)
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"betas={betas!r} must be two numbers of at least 0 and below 1")
        check_choice("master_weight_dtype", master_weight_dtype, (torch.float32, torch.float16))
        self.state_dtypes = {
            "exp_avg": _moment_dtype("exp_avg_dtype", exp_avg_dtype),
            "exp_avg_sq": _moment_dtype("exp_avg_sq_dtype", exp_avg_sq_dtype),
        } | ({"master_param": master_weight_dtype} if master_weights else {})
        self.adam_w_mode, self.capturable, self.master_weights = adam_w_mode, capturable, master_weights
        self.use_decoupled_grad, self.store_param_remainders = use_decoupled_grad, store_param_remainders
        self.scales: dict[Tensor, dict[str, Tensor]] = {}  # of the state that is FP16 or FP8
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults | {"bias_correction": bias_correction}, set_grad_none)

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """A `GradScaler` then leaves `grad_scale` and `found_inf` here, and does not wait for the device."""
        return self.capturable

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        for group in self.param_groups:
            if group is param_group or not group["params"]:
                self._place_counters(group)

    def _place_counters(self, group: dict[str, Any]) -> None:
        """With `capturable`, put the rate and the step count on the parameters' device: another group's, if empty."""
        if self.capturable:
            devices = (param.device for each in (group, *self.param_groups) for param in each["params"])
            device = next(devices, torch.get_default_device())
            group["lr"] = torch.as_tensor(group["lr"], dtype=torch.float32, device=device).clone()
            group["step"] = torch.as_tensor(group.get("step", 0), dtype=torch.int32, device=device).clone()
        elif "step" in group:
            group["step"] = int(group["step"])

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(set_to_none)
        for group in self.param_groups if self.use_decoupled_grad else ():
            for param in group["params"]:
                if getattr(param, "decoupled_grad", None) is not None:
                    param.decoupled_grad = None if self._sets_to_none(set_to_none) else param.decoupled_grad.zero_()

    @torch.compiler.disable
    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        if not self.capturable and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("a CUDA graph would freeze the step count and the rate; pass capturable=True")
        loss = evaluated(closure)
        if self.use_decoupled_grad and not self.state:
            # Torch's distributed checkpoints learn what state to load from a step on zeros in `.grad`.
            params, _ = with_gradients([param for group in self.param_groups for param in group["params"]])
            for param in params:
                self.initialize_state(param)
        work = [self._work(group["params"]) for group in self.param_groups]
        for group, (params, direct, coded) in zip(self.param_groups, work):  # nothing is left to refuse
            step = self._advance(group)
            adam(direct, step)
            for param, grad in coded:
                self._step_decoded(param, grad, step)
            torch.autograd.graph.increment_version(params)  # kernels write unseen
        return loss

    def _work(self, params: list[Tensor]) -> _Work:
        """Check `params`, allocate any state that they lack, and sort them. No value changes."""
        params, grads = with_gradients(params, "decoupled_grad" if self.use_decoupled_grad else "grad")
        if not params:
            return _Work([], [], [])
        states = list(map(self.state.__getitem__, params))
        for param, state in zip(params, states):
            if len(state) < len(self.state_dtypes):
                self.initialize_state(param)
        columns = [grads, params, *([state[name] for state in states] for name in self.state_dtypes)]
        if not self.scales and all(map(all_ordinary, columns)):
            return _Work(params, batches(columns), [])
        coded = [param in self.scales or isinstance(local(param), QuantizedTensor) for param in params]
        direct = [[local(tensor) for tensor, slow in zip(column, coded) if not slow] for column in columns]
        return _Work(params, batches(direct), list(itertools.compress(zip(params, grads), coded)))

    def _advance(self, group: dict[str, Any]) -> Step:
        """Count a step of this parameter group, and return its settings."""
        skip, scale = getattr(self, "found_inf", None), getattr(self, "grad_scale", None)
        if isinstance(group.get("step"), Tensor):
            group["step"] += 1 if skip is None else (skip == 0).reshape(()).to(group["step"])
        else:
            group["step"] = group.get("step", 0) + 1
        step = Step(
            lr=group["lr"],
            betas=group["betas"],
            eps=group["eps"],
            number=group["step"],
            decoupled=self.adam_w_mode,
            bias_correction=group["bias_correction"],
            weight_decay=group["weight_decay"],
            skip=skip,
            masters_follow=True,
        )
        return step if scale is None else step._replace(unscale=1 / scale, stores_grads=True)

    def _step_decoded(self, param: Tensor, grad: Tensor, step: Step) -> None:
        """A parameter or state that has a scale goes through FP32 and back, one parameter at a time."""
        grad, weight = local(grad), local(param)
        state = {name: local(self.get_unscaled_state(param, name)) for name in self.state_dtypes}
        if isinstance(weight, QuantizedTensor):
            state["master_param"] = followed_by_rows(weight, state["master_param"])
            adam(batches([[grad], *([state[name]] for name in ("master_param", "exp_avg", "exp_avg_sq"))]), step)
            weight.quantize_(state["master_param"])
        else:
            adam(batches([[tensor] for tensor in (grad, weight, *state.values())]), step)
        for name, value in state.items():
            self._store(param, name, value)

    @torch.no_grad()
    def initialize_state(self, param: Tensor, store_param_remainders: bool | None = None) -> None:
        """Allocate whatever state `param` lacks. The first step does this by itself."""
        check_float("a parameter", param.dtype)
        check_not_decoded(param)  # Megatron-Core puts its shards straight into the groups
        quantized = isinstance(local(param), QuantizedTensor)
        if quantized and not self.master_weights:
            raise ValueError("a quantized parameter would lose every small update; pass master_weights=True")
        remainders = self.store_param_remainders if store_param_remainders is None else store_param_remainders
        for name, dtype in self.state_dtypes.items():
            if name in self.state[param]:
                continue
            remainder = name == "master_param" and remainders and param.dtype == torch.bfloat16 and not quantized
            self.state[param][name] = torch.zeros_like(param, dtype=torch.int16 if remainder else dtype)
            if dtype in scaled.DTYPES and not remainder:
                self.scales.setdefault(param, {})[name] = torch.ones((), dtype=torch.float32, device=param.device)
            if name == "master_param" and not remainder:
                self._store(param, name, local(param).float())

    def get_unscaled_state(self, param: Tensor, state_name: str, skip_unscale: bool = False) -> Tensor:
        """One part of the state, in FP32, but for int16 remainders. `skip_unscale` leaves BF16 state as it is."""
        check_choice("state_name", state_name, self.state_dtypes)
        stored, scale = self.state[param][state_name], self.scales.get(param, {}).get(state_name)
        if scale is not None:
            return scaled.decoded(stored, scale)
        return stored if skip_unscale or stored.dtype == torch.int16 else stored.float()

    @torch.no_grad()
    def set_scaled_state(self, param: Tensor, state_name: str, unscaled_state: Tensor) -> None:
        """Overwrite one part of the state. A new master is rounded or quantized into its parameter too."""
        self._check_state(param, state_name, unscaled_state)
        value = unscaled_state.to(param.device)
        self.initialize_state(param)
        if state_name == "master_param" and value.dtype != torch.int16:
            weight = local(param)
            (weight.quantize_ if isinstance(weight, QuantizedTensor) else weight.copy_)(local(value))
        self._store(param, state_name, value)

    def _store(self, param: Tensor, name: str, value: Tensor) -> None:
        stored, scale = self.state[param][name], self.scales.get(param, {}).get(name)
        if scale is not None:
            scaled.encode(value, stored, scale, keep_positive=name == "exp_avg_sq")
        elif stored.dtype == torch.int16 != value.dtype:  # a whole master, whose upper half is the parameter
            master, weight = local(value).float(), local(param)
            _, remainder = split_remainder(master)
            nearest, _ = split_remainder(followed(weight, master))
            local(stored).copy_(remainder)
            weight.copy_(nearest)  # this only settles ties
        else:
            local(stored).copy_(local(value))

    def _check_state(self, param: Tensor, name: str, value: Tensor) -> None:
        if name not in self.state_dtypes:
            raise ValueError(f"{name!r} is no state of this optimizer, which keeps {', '.join(self.state_dtypes)}")
        if value.shape != param.shape:
            raise ValueError(f"{name} has shape {tuple(value.shape)}, but its parameter has {tuple(param.shape)}")
        if value.dtype == torch.int16 and not (self.store_param_remainders and param.dtype == torch.bfloat16):
            raise ValueError(f"{name} holds remainders; pass store_param_remainders=True, and BF16 parameters")

    def state_dict(self) -> dict[str, Any]:
        """Scaled state is stored unscaled, so a checkpoint loads whatever the dtypes of the state."""
        packed = super().state_dict()
        for index, param in self._indexed(packed).items():
            for name in self.scales.get(param, ()):
                state, unscaled = packed["state"][index], self.get_unscaled_state(param, name)
                if shards.is_marked(local(state[name])):  # as one rank's part
                    unscaled = shards.marked(unscaled)
                packed["state"][index] = state | {name: unscaled}
        return packed

    @torch.no_grad()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Torch would round the state to each parameter's dtype, so it gets only the groups. The weights stay."""
        params = self._indexed(state_dict)
        entries = [
            (params[i], name, value) for i, state in state_dict["state"].items() for name, value in state.items()
        ]
        for entry in entries:
            self._check_state(*entry)
        super().load_state_dict(state_dict | {"state": {}})
        self.scales = {}
        for group in self.param_groups:
            self._place_counters(group)
        for param, name, value in entries:
            self.initialize_state(param)
            self._store(param, name, value.to(param.device))

    def _indexed(self, packed: dict[str, Any]) -> dict[int | str, Tensor]:
        """This optimizer's parameters, by the keys that the state dict `packed` has for them."""
        stored, own = ([group["params"] for group in groups] for groups in (packed["param_groups"], self.param_groups))
        if (sizes := list(map(len, stored))) != (needed := list(map(len, own))):
            raise ValueError(f"the state dict has groups of {sizes} parameters, but this optimizer has {needed}")
        return {index: param for indices, params in zip(stored, own) for index, param in zip(indices, params)}


def _moment_dtype(name: str, dtype: torch.dtype) -> torch.dtype:
    """Transformer Engine spells FP8 as `torch.uint8`."""
    check_choice(name, dtype, (*FLOATS, scaled.FP8, torch.uint8))
    return scaled.FP8 if dtype == torch.uint8 else dtype
