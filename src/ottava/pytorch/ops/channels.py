"""Channels: names that lead an operation's extra output to the extra inputs of later ones.

Functions here take basic operations, in order. Any other module counts as one that is bound to no channel.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import nn


class Channel(NamedTuple):
    """What an extra output is bound to. Among a step's extra inputs, it stands for the tensor that is still to come."""

    name: str
    to_caller: bool = True


def extra_inputs_of(op: nn.Module) -> int:
    return getattr(op, "num_extra_inputs", 0)


def extra_outputs_of(op: nn.Module) -> int:
    return getattr(op, "num_extra_outputs", 0)


def consumed(ops: Sequence[nn.Module]) -> list[Channel | None]:
    """The channel of each extra input of `ops`, or None if it has none."""
    return [getattr(op, "_input_channels", {}).get(index) for op in ops for index in range(extra_inputs_of(op))]


def produced(ops: Sequence[nn.Module]) -> list[Channel | None]:
    """The channel of each extra output of `ops`, or None if it has none."""
    return [getattr(op, "_output_channels", {}).get(index) for op in ops for index in range(extra_outputs_of(op))]


def names(channels: Sequence[Channel | None]) -> list[str]:
    return [channel.name for channel in channels if channel is not None]


def is_among(channel: object, among: Sequence[str]) -> bool:
    """Whether this is a channel, with one of these names."""
    return isinstance(channel, Channel) and channel.name in among


def is_public(channel: Channel | None) -> bool:
    """Whether an extra output with this channel is returned to the caller."""
    return channel is None or channel.to_caller


def from_outside(ops: Sequence[nn.Module]) -> list[Channel | None]:
    """`consumed`, less the inputs that `ops` feed themselves."""
    inside = names(produced(ops))
    return [channel for channel in consumed(ops) if not is_among(channel, inside)]


def check_run(ops: Sequence[nn.Module], open_ended: bool = False) -> None:
    """Each channel needs one producer, ahead of its consumers. If `open_ended`, that may be ahead of all `ops`."""
    inside, earlier = names(produced(ops)), []
    for op in ops:
        for name in names(consumed([op])):
            if name not in earlier and (name in inside or not open_ended):
                raise ValueError(
                    f"{type(op).__name__} reads the channel {name!r}, which no earlier operation writes; bind one with "
                    "set_extra_output_channel, in the same Sequential and with no ordinary module in between"
                )
        for name in names(produced([op])):
            if name in earlier:
                raise ValueError(f"the channel {name!r} has two producers; give each its own name")
            earlier.append(name)


def omitted(channel: Channel | None) -> RuntimeError:
    """The error for an extra output that is None although something needs it."""
    what = "an extra output" if channel is None else f"the extra output of channel {channel.name!r}"
    return RuntimeError(f"a fused operation returned None for {what}, which is used outside it; return the tensor")
