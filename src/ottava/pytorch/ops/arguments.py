"""How a `Sequential` shares out the arguments of a call, and the tensors of its channels, among its children."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from ottava.pytorch.module.norm import LayerNorm, RMSNorm
from ottava.pytorch.ops import channels
from ottava.pytorch.ops.channels import Channel, extra_inputs_of
from ottava.pytorch.ops.custom import split_into_runs
from ottava.pytorch.ops.op import BasicOperation, FusibleOperation, basics, fix_channels
from ottava.pytorch.ops.rules import Step


def keywords_by_child(children: list[nn.Module], op_kwargs: Mapping[Any, Any]) -> list[dict[str, Any]]:
    """Each child's keywords. A key of `op_kwargs` is a child or its index, which may count from the end."""
    keywords: list[dict[str, Any]] = [{} for _ in children]
    for key, kwargs in op_kwargs.items():
        if isinstance(key, nn.Module):
            named = [index for index, child in enumerate(children) if child is key]
        else:
            named = [index for index in range(len(children)) if key in (index, index - len(children))]
        if not named:
            raise ValueError(f"op_kwargs has the key {key!r}; use a child of this Sequential, or its index")
        for index in named:
            if twice := [name for name in kwargs if name in keywords[index]]:
                raise ValueError(f"op_kwargs gives child {index} the keyword {twice[0]!r} under two keys; give it once")
            keywords[index].update(kwargs)
    return keywords


def extras_by_child(children: list[nn.Module], parts: list[list[Any]], extras: Sequence[Any]) -> list[tuple[Any, ...]]:
    """Each child's extra inputs: the caller's in turn, and a `Channel` in the place of each that one will feed.

    `parts` holds each child's basic operations.
    """
    counts, bindable, wired = [0] * len(parts), [], False
    for index, own in enumerate(parts):
        for op in own:
            count = extra_inputs_of(op)
            counts[index] += count
            if isinstance(op, BasicOperation) and (count or op.num_extra_outputs):
                bindable.append(op)
                wired = wired or bool(op._input_channels or op._output_channels)
    if wired:
        _check_channels(children)
        wanted = [channel for own in parts for channel in channels.from_outside(own)]
        _check_count(extras, sum([channel is None for channel in wanted]))
        given, counts = list(extras), [extra_inputs_of(child) for child in children]
        extras = [given.pop(0) if channel is None else channel for channel in wanted]
    else:
        _check_count(extras, sum(counts))
    fix_channels(bindable)
    return split_into_runs(extras, counts) if extras else [()] * len(parts)


def _check_count(extras: Sequence[Any], needed: int) -> None:
    if len(extras) != needed:
        raise TypeError(f"Sequential got {len(extras)} extra inputs; pass the {needed} that its operations take")


def _is_fusible(module: nn.Module) -> bool:
    """Whether channels may cross it. The two norm modules count, as in Transformer Engine."""
    return isinstance(module, (FusibleOperation, LayerNorm, RMSNorm))


def _check_channels(children: list[nn.Module]) -> None:
    runs: list[list[nn.Module]] = [[]]
    for child in children:
        if _is_fusible(child):
            runs[-1].extend(basics(child))
        else:
            runs.append([])
    for run in runs:
        channels.check_run(run)


def basics_of(steps: Sequence[Step]) -> list[nn.Module]:
    return [basic for step in steps for basic in basics(step.op)]


def fed(steps: list[Step], channel: Channel, tensor: Tensor | None) -> list[Step]:
    """`steps`, with `tensor` wherever they wait for `channel`. After an ordinary module, the name is another's."""
    done = []
    for step in steps:
        if not _is_fusible(step.op):
            break
        waits = [channels.is_among(extra, [channel.name]) for extra in step.extras]
        if tensor is None and any(waits):
            raise channels.omitted(channel)
        extras = tuple([tensor if waiting else extra for waiting, extra in zip(waits, step.extras)])
        done.append(Step(step.op, extras, step.kwargs))
    return done + steps[len(done) :]
