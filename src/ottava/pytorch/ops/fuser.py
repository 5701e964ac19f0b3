"""`Sequential`, which matches its operations against the fusions that users register, and then against Ottava's."""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from ottava.common.dispatch import Backend, Dispatcher
from ottava.common.hardware import Hardware
from ottava.pytorch.ops import channels
from ottava.pytorch.ops.arguments import basics_of, extras_by_child, fed, keywords_by_child
from ottava.pytorch.ops.channels import Channel, extra_outputs_of
from ottava.pytorch.ops.custom import Passes, run_custom
from ottava.pytorch.ops.linear import Linear
from ottava.pytorch.ops.op import FusibleOperation, basics, passes_of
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
        """Those that no channel feeds."""
        return sum([channel is None for child in self for channel in channels.consumed(basics(child))])

    @property
    def num_extra_outputs(self) -> int:
        """Those that the caller gets."""
        return sum([channels.is_public(channel) for child in self for channel in channels.produced(basics(child))])

    def forward(self, input: Tensor, *extra_inputs: Any, op_kwargs: Mapping[Any, Any] | None = None) -> Any:
        """The output, followed in a tuple by any extra outputs. `op_kwargs` maps a child or its index to keywords."""
        steps, position = self._steps(extra_inputs, op_kwargs or {}), 0
        outputs: list[Tensor | None] = []
        custom = _registered_fusions([step.op for step in steps]) if any(_fusions.values()) else {}
        while position < len(steps):
            if not custom:
                input, made, used = _advance(input, steps[position:])
            elif position in custom:
                input, made, used = _advance_custom(input, steps[position : custom[position].stop], custom[position])
            else:
                stop = min([len(steps)] + [start for start in custom if start > position])
                input, made, used = _advance(input, steps[position:stop])
            start, position = position, position + used
            if made:
                for channel, output in zip(channels.produced(basics_of(steps[start:position])), made):
                    if channel is not None:
                        steps = steps[:position] + fed(steps[position:], channel, output)
                    if channels.is_public(channel):
                        outputs.append(output)
        return (input, *outputs) if outputs else input

    def _steps(self, extras: Sequence[Any], op_kwargs: Mapping[Any, Any]) -> list[Step]:
        """Each child with its share of the arguments. A `Linear` is opened into its basic operations if it may be."""
        children = list(self)
        parts = [basics(child) for child in children]
        keywords = keywords_by_child(children, op_kwargs) if op_kwargs else [{}] * len(children)
        steps = []
        for child, own, arguments, kwargs in zip(children, parts, extras_by_child(children, parts, extras), keywords):
            if isinstance(child, Linear) and not kwargs and _must_be_called(child) is None:
                steps += [Step(op, arguments, kwargs) for op in own]
            else:
                steps.append(Step(child, arguments, kwargs))
        return steps


class _Progress(NamedTuple):
    output: Tensor
    extra_outputs: tuple[Tensor | None, ...] = ()
    steps_run: int = 1


def _advance(x: Tensor, steps: Sequence[Step]) -> _Progress:
    """Run the first step, and as many more as one of Ottava's rules fuses with it."""
    for rule in RULES:
        if not (parts := _match(rule, steps)):
            continue
        found = [step for step in parts if step is not None]
        if len(found) > 1:
            reason = _would_skip(rule, parts) or rule.declines(*parts)
            if _fuses(rule.name, ", ".join([type(step.op).__name__ for step in found]), reason):
                return _Progress(rule.run(x, *parts), steps_run=len(found))
    op, extras, kwargs = steps[0]
    result = op(x, *extras, **kwargs)
    return _Progress(result[0], result[1:]) if extra_outputs_of(op) else _Progress(result)


def _advance_custom(x: Tensor, steps: Sequence[Step], run: "_CustomRun") -> _Progress:
    """Run steps that users' fusions have changed. The channels that they still wait for start among them."""
    extras = [extra for step in steps for extra in step.extras if not isinstance(extra, Channel)]
    kwargs = [step.kwargs for step in steps for _ in basics(step.op)]
    for op, span in run.passes.forward:
        if getattr(op, "_runs_by_pass", False) and kwargs[span.start]:
            raise TypeError(
                f"{type(op).__name__} takes no op_kwargs, but got {min(kwargs[span.start])!r}; leave it out"
            )
    return _Progress(*run_custom(run.passes, x, extras, kwargs), steps_run=len(steps))


def _would_skip(rule: Rule, parts: Sequence[Step | None]) -> str | None:
    """What the rule would leave undone if it took the place of these steps' calls, or None."""
    for part, step in zip(rule.pattern, parts):
        if step is None:
            continue
        if reason := _must_be_called(step.op):
            return reason
        for name in step.kwargs:
            if name not in part.keywords:
                return f"takes no {name!r} from the op_kwargs of {type(step.op).__name__}"
    return None


def _match(rule: Rule, steps: Sequence[Step]) -> list[Step | None]:
    """For each part of the rule's pattern, its step, or None if it is left out. Empty if `steps` do not begin so."""
    parts: list[Step | None] = []
    used = 0
    for part in rule.pattern:
        fits = used < len(steps) and isinstance(steps[used].op, part.kinds)
        if not (fits or part.optional):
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
_ANY_HARDWARE = Hardware("any")


@torch.compiler.assume_constant_result
def _fuses(rule: str, ops: str, reason: str | None) -> bool:
    """Whether to fuse a match. The dispatcher decides, so that `ottava.explain` reports it."""
    return _dispatcher.choose(_Match(rule, ops, reason), _ANY_HARDWARE).name == "fused"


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
                _check_runs_by_pass(op)
            runs[starts[0]] = _CustomRun(stops[0], passes_of(forward, backward))
    return runs


def _check_runs_by_pass(op: nn.Module) -> None:
    """An operation that a fusion takes in one pass must be able to run the other pass alone."""
    if type(op).forward is FusibleOperation.forward:
        return
    reason = _must_be_called(op) if getattr(op, "_runs_by_pass", False) else "it cannot run apart"
    if reason is None and parametrize.is_parametrized(op):
        reason = "would skip its parametrization's gradient"
    if reason is not None:
        raise NotImplementedError(
            f"a fusion takes {type(op).__name__} in one pass only, which {reason}; fuse it in both"
        )
