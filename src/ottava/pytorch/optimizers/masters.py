"""Master weights for quantized parameters, whose codes would round small updates away.

`FusedAdam` keeps its own. Any other optimizer's step runs on a stand-in: a shallow copy of the optimizer that has FP32
masters in place of those parameters. The optimizer itself never holds one there, so a step may raise at any point.
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ottava.pytorch.optimizers.base import FusedOptimizer
from ottava.pytorch.runtime import internals
from ottava.pytorch.tensor.accumulation import followed_by_rows
from ottava.pytorch.tensor.quantized import QuantizedTensor

MASTER = "ottava_master"  # its key in a weight's state, and so in checkpoints
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class _Step:
    """One step of `optimizer`, which `stand_in` takes."""

    def __init__(self, optimizer: Optimizer, stand_in: Optimizer, masters: dict[QuantizedTensor, Tensor]) -> None:
        self.optimizer, self.stand_in, self.masters = optimizer, stand_in, masters
        vars(stand_in).clear()  # of a step that raised
        stand_in.state = defaultdict(dict, optimizer.state)
        for weight, master in masters.items():
            state = stand_in.state.pop(weight, {})
            stand_in.state[master] = {name: _widened(value, weight) for name, value in state.items() if name != MASTER}
        stand_in.param_groups = []
        for group in optimizer.param_groups:
            params = [masters.get(param, param) for param in group["params"]]
            stand_in.param_groups.append({"params": params})
            # L-BFGS has a second name for the list.
            vars(stand_in).update({name: params for name, value in vars(optimizer).items() if value is group["params"]})
        vars(stand_in)["_ottava_step"] = self
        self.unshared = set(vars(stand_in))
        self.lend()

    @torch.no_grad()
    def lend(self) -> None:
        """Give the stand-in the settings and the gradients."""
        self._copy_settings(self.optimizer, self.stand_in)
        for weight, master in self.masters.items():
            master.grad = None if weight.grad is None else weight.grad.float()
        copied = [weight.grad for weight, master in self.masters.items() if weight.grad is not master.grad]
        self.originals = [*self.masters, *(grad for grad in copied if grad is not None)]
        self.versions = internals.versions(self.originals)

    @torch.no_grad()
    def take_back(self) -> None:
        """Give the optimizer the stand-in's settings, and the weights their masters' values and gradients."""
        if internals.versions(self.originals) != self.versions:
            raise RuntimeError(
                f"{type(self.optimizer).__name__}.step changed a quantized weight, or its gradient, that it did not "
                "take from param_groups, where the master is; take it from there, or use FusedAdam(master_weights=True)"
            )
        self._copy_settings(self.stand_in, self.optimizer)
        for weight, master in self.masters.items():
            weight.quantize_(master)
            if master.grad is None:  # a step may clear, clip or unscale gradients
                weight.grad = None
            elif weight.grad is not None and weight.grad is not master.grad:
                weight.grad.copy_(master.grad)
            master.grad = None

    def finish(self) -> None:
        """Give the optimizer the results of the step, with each master's state under its weight."""
        states = dict(self.stand_in.state)
        for weight, master in self.masters.items():
            state = states.pop(master, {})
            if state or weight.grad is not None:  # torch takes any state for that of a parameter that has had a step
                states[weight] = state | {MASTER: master.detach()}
        self.take_back()
        self.optimizer.state.update(states)
        vars(self.stand_in).clear()

    def around(self, closure: Callable[[], Any]) -> Callable[[], Any]:
        """`closure` for the stand-in. It reads the weights and sets their gradients, in L-BFGS between updates."""

        @torch.compiler.disable
        def evaluate() -> Any:
            self.take_back()
            loss = closure()
            self.lend()
            return loss

        return evaluate

    def _copy_settings(self, source: Optimizer, target: Optimizer) -> None:
        vars(target).update({name: value for name, value in vars(source).items() if name not in self.unshared})
        for theirs, ours in zip(source.param_groups, target.param_groups):
            ours.update(theirs, params=ours["params"])


class _Masters:
    """The hooks that hand an optimizer's steps to a stand-in. The user's own run outside them, and see the weights."""

    def __init__(self, optimizer: Optimizer) -> None:
        internals.load_optimizer_state_unrounded(QuantizedTensor)  # raises here if it did on import
        # Each step gets the same objects, since `torch.compile` and an optimizer's own tables go by identity.
        self.stand_in = object.__new__(type(optimizer))
        self.parameters: dict[QuantizedTensor, Tensor] = {}
        self.before = optimizer.register_step_pre_hook(self._begin)
        after = optimizer.register_step_post_hook(self._end)
        after.hooks_dict_ref().move_to_end(after.id, last=False)  # type: ignore[union-attr]

    def go_last(self) -> None:
        """Run after any pre-hook that the user has added since."""
        self.before.hooks_dict_ref().move_to_end(self.before.id)  # type: ignore[union-attr]

    @torch.compiler.disable
    def _begin(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        if _is_stand_in(optimizer) or _wraps_another(optimizer):
            return None
        trained = [weight for weight in _quantized(optimizer) if weight.requires_grad or weight.grad is not None]
        masters = {weight: self._master(weight, optimizer.state.get(weight, {})) for weight in trained}
        step = _Step(optimizer, self.stand_in, masters)
        if kwargs.get("closure") is not None:
            kwargs = kwargs | {"closure": step.around(kwargs["closure"])}
        elif len(args) > 1 and callable(args[1]):
            args = (optimizer, step.around(args[1]), *args[2:])
        return (self.stand_in, *args[1:]), kwargs

    @torch.compiler.disable
    def _end(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if args[0] is self.stand_in and not _is_stand_in(optimizer):
            vars(self.stand_in)["_ottava_step"].finish()

    @torch.no_grad()
    def _master(self, weight: QuantizedTensor, state: dict[str, Any]) -> Tensor:
        """The FP32 parameter that stands for `weight` in a step. It keeps its address, which a CUDA graph may hold."""
        if MASTER in state:
            values = state[MASTER].to(weight.device, torch.float32)
            values.copy_(followed_by_rows(weight, values))
        else:
            values = weight.float()
        master = self.parameters.setdefault(weight, nn.Parameter(values))
        master.data = values
        vars(master).update({name: tag for name, tag in vars(weight).items() if name not in ("copies", "method")})
        return master


def _widened(value: object, weight: Tensor) -> object:
    """`value`, in FP32 if it has the weight's dtype, as state does that was made without a master."""
    return value.float() if isinstance(value, Tensor) and value.dtype == weight.dtype else value


def _quantized(optimizer: Optimizer) -> list[QuantizedTensor]:
    params = [param for group in optimizer.param_groups for param in group["params"]]
    return [param for param in params if isinstance(param, QuantizedTensor)]


def _is_stand_in(optimizer: Optimizer) -> bool:
    """A stand-in meets the hooks too, when its class calls `super().step()`."""
    return "_ottava_step" in vars(optimizer)


def _wraps_another(optimizer: Optimizer) -> bool:
    """Whether it holds another optimizer, as `ZeroRedundancyOptimizer` does. The inner one then gets the masters."""
    attributes = [value for name, value in vars(optimizer).items() if name not in ("state", "param_groups")]
    return any(isinstance(value, Optimizer) for value in internals.nested_leaves(attributes))


def _before_step(optimizer: Optimizer, *_: object) -> None:
    if not isinstance(optimizer, FusedOptimizer) and _quantized(optimizer):
        _attach(optimizer)


@torch.compiler.disable(reason="weights that are stored quantized run in eager mode")
def _attach(optimizer: Optimizer) -> None:
    if "_ottava_masters" not in vars(optimizer):
        vars(optimizer)["_ottava_masters"] = _Masters(optimizer)
    vars(optimizer)["_ottava_masters"].go_last()


register_optimizer_step_pre_hook(_before_step)
with contextlib.suppress(AttributeError):  # under a torch that cannot, the first step on a quantized weight raises
    internals.load_optimizer_state_unrounded(QuantizedTensor)
