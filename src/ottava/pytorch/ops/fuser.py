"""`Sequential`, which matches its operations against the fusions that users register, and then against Ottava's."""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ottava.common.dispatch import Backend, Dispatcher
from ottava.common.hardware import Hardware
from ottava.pytorch.ops.linear import Linear
from ottava.pytorch.ops.op import (
    FusibleOperation,
    Passes,
    basics,
    extra_inputs_of,
    extra_outputs_of,
    run_custom,
    split_into_runs,
)
from ottava.pytorch.ops.rules import RULES, Rule, Step
from ottava.pytorch.runtime import internals
from ottava.pytorch.scaling.autocast import current_scope

Fusion = Callable[..., Sequence[nn.Module]]  # (ops, *, recipe) -> ops
_fusions: dict[str, list[Fusion]] = {"both": [], "forward": [], "backward": []}


def _register(passes: str, function: Fusion, prepend: bool) -> None:
    _fusions[passes].insert(0 if prepend else len(_fusions[passes]), function)


def register_forward_fusion(op_fusion_func: Fusion, prepend: bool = False) -> None:
    """`op_fusion_func(ops, recipe=...)` returns `ops` with some runs replaced by a `FusedOperation` of them."""
    _register("forward", op_fusion_func, prepend)


def register_backward_fusion(op_fusion_func: Fusion, prepend: bool = False) -> None:
    """Like `register_forward_fusion`, for the backward pass. `ops` is still in forward order."""
    _register("backward", op_fusion_func, prepend)


def register_forward_backward_fusion(op_fusion_func: Fusion, prepend: bool = False) -> None:
    """Like `register_forward_fusion`, for both passes. These fusions go before those of a single pass."""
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
        custom = _registered_fusions([step.op for step in steps]) if any(_fusions.values()) else {}
        while position < len(steps):
            if position in custom:
                run = steps[position : custom[position].stop]
                extras = [extra for step in run for extra in step.extras]
                kwargs = [step.kwargs for step in run for _ in basics(step.op)]
                (input, made), used = run_custom(custom[position].passes, input, extras, kwargs), len(run)
            else:
                stop = min([len(steps)] + [start for start in custom if start > position])
                input, made, used = _advance(input, steps[position:stop])
            outputs += made
            position += used
        return (input, *outputs) if outputs else input

    def _steps(self, extras: Sequence[Any], op_kwargs: Mapping[Any, Any]) -> list[Step]:
        """Each child with its share of the arguments. A `Linear` is opened into its basic operations if it may be."""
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
        for index, (child, own) in enumerate(zip(children, split_into_runs(extras, counts))):
            kwargs = op_kwargs.get(index, op_kwargs.get(child, {})) if op_kwargs else {}
            opens = isinstance(child, Linear) and not kwargs and _must_be_called(child) is None
            steps += [Step(op, own, kwargs) for op in (basics(child) if opens else [child])]
        return steps


class _Progress(NamedTuple):
    output: Tensor
    extra_outputs: tuple[Tensor, ...] = ()
    steps_run: int = 1


def _advance(x: Tensor, steps: Sequence[Step]) -> _Progress:
    """Run the first step, and as many more as one of Ottava's rules fuses with it."""
    for rule in RULES:
        parts = _match(rule, steps)
        found = [step for step in parts if step is not None]
        if len(found) > 1:
            reasons = [_must_be_called(step.op) or ("takes no op_kwargs" if step.kwargs else None) for step in found]
            given = [reason for reason in reasons if reason]
            reason = given[0] if given else rule.declines(*parts)
            if _fuses(rule.name, ", ".join([type(step.op).__name__ for step in found]), reason):
                return _Progress(rule.run(x, *parts), steps_run=len(found))
    op, extras, kwargs = steps[0]
    result = op(x, *extras, **kwargs)
    return _Progress(result[0], result[1:]) if extra_outputs_of(op) else _Progress(result)


def _match(rule: Rule, steps: Sequence[Step]) -> list[Step | None]:
    """For each part of the rule's pattern, its step, or None if it is left out. Empty if `steps` do not begin so."""
    parts: list[Step | None] = []
    used = 0
    for kinds, optional in rule.pattern:
        fits = used < len(steps) and isinstance(steps[used].op, kinds)
        if not (fits or optional):
            return []
        parts.append(steps[used] if fits else None)
        used += fits
    return parts


def _must_be_called(op: nn.Module) -> str | None:
    """Why a fusion, which does an operation's work without calling it, cannot take `op`; or None if it can."""
    hooks = internals.hooks_around(op)
    if hooks == "own":
        return f"would skip the hooks of {type(op).__name__}"
    if hooks == "global":
        return "would skip torch's global module hooks"
    own = type(op).forward.__module__.startswith("ottava.") and "forward" not in op.__dict__
    return None if own else f"would skip the forward that {type(op).__name__} defines"


def fuses_whole(rule: str, ops: Sequential) -> bool:
    """Whether the caller's own `rule` may do the work of `ops`, without calling it or anything in it."""
    reasons = [reason for reason in [_must_be_called(op) for op in (ops, *ops)] if reason]
    reasons += ["would skip the registered fusions"] if any(_fusions.values()) else []
    return _fuses(rule, ", ".join([type(op).__name__ for op in ops]), reasons[0] if reasons else None)


class _Match(NamedTuple):
    rule: str
    ops: str
    reason: str | None  # why they cannot fuse

    def __str__(self) -> str:
        return f"{self.rule}: {self.ops}"


_dispatcher = Dispatcher("fusion", [Backend("fused", bool, lambda match, _: match.reason), Backend("unfused", bool)])


@torch.compiler.assume_constant_result
def _fuses(rule: str, ops: str, reason: str | None) -> bool:
    """Whether to fuse a match. The dispatcher decides, so that `ottava.explain` reports it."""
    return _dispatcher.choose(_Match(rule, ops, reason), Hardware("any")).name == "fused"


def _fused_by(functions: Sequence[Fusion], ops: Sequence[nn.Module]) -> list[nn.Module]:
    """`ops` after each of the registered `functions` in turn."""
    scope = current_scope()
    for function in functions:
        fused = function(list(ops), recipe=None if scope is None else scope.recipe)
        if [basic for op in fused for basic in basics(op)] != [basic for op in ops for basic in basics(op)]:
            raise ValueError(f"{function!r} changed the basic operations; a fusion must keep them all, in order")
        ops = fused
    return list(ops)


class _CustomRun(NamedTuple):
    stop: int  # the position after its last step
    passes: Passes


def _registered_fusions(ops: list[nn.Module]) -> dict[int, _CustomRun]:
    """The runs of `ops` that users' fusions change in either pass, by the position of their first step."""
    both = _fused_by(_fusions["both"], ops)
    versions = ops, _fused_by(_fusions["forward"], both), _fused_by(_fusions["backward"], both)
    # Cut the three versions wherever all of them have a boundary, counted in basic operations.
    bounds = [[0, *accumulate(len(basics(op)) for op in version)] for version in versions]
    shared = [[own.index(bound) for own in bounds] for bound in sorted(set(bounds[0]).intersection(*bounds[1:]))]
    runs = {}
    for starts, stops in pairwise(shared):
        original, forward, backward = (version[a:b] for version, a, b in zip(versions, starts, stops))
        if not original == forward == backward:
            for op in forward + backward:
                if type(op).forward is not FusibleOperation.forward:
                    raise NotImplementedError(f"a fusion takes {type(op).__name__} in one pass only; fuse it in both")
            runs[starts[0]] = _CustomRun(stops[0], Passes(forward, backward))
    return runs
