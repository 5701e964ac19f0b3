"""`Sequential`, which matches its operations against the fusions that users register, and then against Ottava's."""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ottava.common.dispatch import Backend, Dispatcher
from ottava.common.hardware import Hardware
from ottava.pytorch.ops.linear import Linear
from ottava.pytorch.ops.op import FusibleOperation, basics, dealt, extra_inputs_of, extra_outputs_of, run_by_hand
from ottava.pytorch.ops.rules import RULES, Rule, Step
from ottava.pytorch.scaling.autocast import current_scope

Fusion = Callable[..., Sequence[Any]]  # (ops, *, recipe) -> ops
_fusions: dict[str, list[Fusion]] = {"both": [], "forward": [], "backward": []}


def _register(passes: str, function: Fusion, prepend: bool) -> None:
    _fusions[passes].insert(0 if prepend else len(_fusions[passes]), function)


def register_forward_fusion(op_fusion_func: Fusion, prepend: bool = False) -> None:
    """`op_fusion_func(ops, recipe=...)` returns `ops` with some runs replaced by a `FusedOperation` of them."""
    _register("forward", op_fusion_func, prepend)


def register_backward_fusion(op_fusion_func: Fusion, prepend: bool = False) -> None:
    """The same for the backward pass. The list is still in forward order."""
    _register("backward", op_fusion_func, prepend)


def register_forward_backward_fusion(op_fusion_func: Fusion, prepend: bool = False) -> None:
    """The same for both passes. These fusions go first."""
    _register("both", op_fusion_func, prepend)


class Sequential(nn.Sequential):
    """Runs operations, and any other modules, in order, fusing what it can. `ottava.explain` shows what and why."""

    def __init__(self, *modules: Any) -> None:
        if modules and isinstance(modules[0], (list, tuple)):
            raise TypeError(f"modules is a {type(modules[0]).__name__}; unpack it, as in Sequential(*modules)")
        super().__init__(*modules)

    @property
    def num_extra_inputs(self) -> int:
        return sum([extra_inputs_of(child) for child in self])

    @property
    def num_extra_outputs(self) -> int:
        return sum([extra_outputs_of(child) for child in self])

    def forward(self, input: Tensor, *extra_inputs: Any, op_kwargs: Mapping[Any, Any] | None = None) -> Any:
        """The output, followed in a tuple by any extra outputs. `op_kwargs` maps a child or its index to keywords."""
        steps, position = self._steps(extra_inputs, op_kwargs or {}), 0
        outputs: list[Tensor] = []
        by_hand = _registered_fusions([step.op for step in steps]) if any(_fusions.values()) else {}
        while position < len(steps):
            if position in by_hand:
                stop, forward, backward = by_hand[position]
                run = steps[position:stop]
                extras = [extra for step in run for extra in step.extras]
                kwargs = [step.kwargs for step in run for _ in basics(step.op)]
                (input, made), used = run_by_hand(forward, backward, input, extras, kwargs), len(run)
            else:
                stop = min([len(steps)] + [start for start in by_hand if start > position])
                input, made, used = _advance(input, steps[position:stop])
            outputs += made
            position += used
        return (input, *outputs) if outputs else input

    def _steps(self, extras: Sequence[Any], op_kwargs: Mapping[Any, Any]) -> list[Step]:
        children = list(self)
        counts = [extra_inputs_of(child) for child in children]
        if sum(counts) != len(extras):
            raise TypeError(
                f"Sequential got {len(extras)} extra inputs; pass the {sum(counts)} that its operations take"
            )
        for key in op_kwargs:
            if key not in children and key not in range(len(children)):
                raise ValueError(f"op_kwargs has the key {key!r}; use a child of this Sequential, or its index")
        steps = []
        for index, (child, own) in enumerate(zip(children, dealt(extras, counts))):
            kwargs = op_kwargs.get(index, op_kwargs.get(child, {})) if op_kwargs else {}
            opens = isinstance(child, Linear) and not kwargs and _must_be_called(child) is None
            steps += [Step(op, own, kwargs) for op in (basics(child) if opens else [child])]
        return steps


def _advance(x: Tensor, steps: Sequence[Step]) -> tuple[Tensor, tuple[Tensor, ...], int]:
    """Run the first step, and as many more as fuse with it. Returns the output, extra outputs and that number."""
    for rule in RULES:
        parts = _match(rule, steps)
        found = [step for step in parts if step is not None]
        if len(found) > 1:
            reasons = [_must_be_called(step.op) or ("takes no op_kwargs" if step.kwargs else None) for step in found]
            given = [reason for reason in reasons if reason]
            reason = given[0] if given else rule.declines(*parts)
            if _fuses(rule.name, ", ".join([type(step.op).__name__ for step in found]), reason):
                return rule.run(x, *parts), (), len(found)
    op, extras, kwargs = steps[0]
    result = op(x, *extras, **kwargs)
    return (result[0], result[1:], 1) if extra_outputs_of(op) else (result, (), 1)


def _match(rule: Rule, steps: Sequence[Step]) -> list[Step | None]:
    """A step or None for each part of the pattern, or nothing if it does not fit."""
    parts: list[Step | None] = []
    used = 0
    for kinds, optional in rule.pattern:
        fits = used < len(steps) and isinstance(steps[used].op, kinds)
        if not (fits or optional):
            return []
        parts.append(steps[used] if fits else None)
        used += fits
    return parts


def _must_be_called(op: Any) -> str | None:
    """A fusion does an operation's work without calling it."""
    if op._forward_hooks or op._forward_pre_hooks or op._backward_hooks or op._backward_pre_hooks:
        return f"would skip the hooks of {type(op).__name__}"
    if nn.modules.module._has_any_global_hook():
        return "would skip torch's global module hooks"
    own = type(op).forward.__module__.startswith("ottava.") and "forward" not in op.__dict__
    return None if own else f"would skip the forward that {type(op).__name__} defines"


class _Match(NamedTuple):
    rule: str
    ops: str
    reason: str | None

    def __str__(self) -> str:
        return f"{self.rule}: {self.ops}"


_dispatcher = Dispatcher("fusion", [Backend("fused", bool, lambda match, _: match.reason), Backend("unfused", bool)])


@torch.compiler.assume_constant_result
def _fuses(rule: str, ops: str, reason: str | None) -> bool:
    return _dispatcher.choose(_Match(rule, ops, reason), Hardware("any")).name == "fused"


def _fused_by(functions: Sequence[Fusion], ops: Sequence[Any]) -> list[Any]:
    scope = current_scope()
    for function in functions:
        fused = function(list(ops), recipe=None if scope is None else scope.recipe)
        if [basic for op in fused for basic in basics(op)] != [basic for op in ops for basic in basics(op)]:
            raise ValueError(f"{function!r} changed the basic operations; a fusion must keep them all, in order")
        ops = fused
    return list(ops)


def _registered_fusions(ops: list[Any]) -> dict[int, tuple[int, list[Any], list[Any]]]:
    """For the start of each run that these fusions change: its end, and what stands for it in each pass."""
    both = _fused_by(_fusions["both"], ops)
    versions = ops, _fused_by(_fusions["forward"], both), _fused_by(_fusions["backward"], both)
    bounds = [[0, *accumulate(len(basics(op)) for op in version)] for version in versions]
    shared = [[own.index(bound) for own in bounds] for bound in sorted(set(bounds[0]).intersection(*bounds[1:]))]
    runs = {}
    for starts, stops in pairwise(shared):
        original, forward, backward = (version[a:b] for version, a, b in zip(versions, starts, stops))
        if not original == forward == backward:
            for op in forward + backward:
                if type(op).forward is not FusibleOperation.forward:
                    raise NotImplementedError(f"a fusion takes {type(op).__name__} in one pass only; fuse it in both")
            runs[starts[0]] = stops[0], forward, backward
    return runs
