"""Nested tuples of tensors, taken apart for the places that accept flat lists only: autograd and `torch.library`.

A skeleton is such a tree with a `Leaf` in the place of each tensor.
"""

import functools
import importlib
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import SymFloat, SymInt, Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar


class Leaf(NamedTuple):
    """Where a tensor or a symbolic size stood."""

    position: int


@functools.cache
def may_hold_leaves(kind: type) -> bool:
    """Whether to look inside values of this type. Shapes and the records of `ottava.common` hold no tensors."""
    return issubclass(kind, tuple) and kind is not torch.Size and not kind.__module__.startswith("ottava.common")


def strip(value: Any, leaves: list[Any], kinds: type | tuple[type, ...] = (Tensor, SymInt)) -> Any:
    """The skeleton of `value`. Its leaves are appended to `leaves`, unless they are there already."""
    if isinstance(value, kinds):
        for position, leaf in enumerate(leaves):
            if leaf is value:
                return Leaf(position)
        leaves.append(value)
        return Leaf(len(leaves) - 1)
    kind: type = type(value)
    if may_hold_leaves(kind):
        return tuple.__new__(kind, [item if item is None else strip(item, leaves, kinds) for item in value])
    return value


def fill(skeleton: Any, leaves: Sequence[Any]) -> Any:
    """The tree that `strip` took apart, with these leaves."""
    kind: type = type(skeleton)
    if kind is Leaf:
        return leaves[skeleton.position]
    if may_hold_leaves(kind):
        return tuple.__new__(kind, [item if item is None else fill(item, leaves) for item in skeleton])
    return skeleton


def flatten(value: Any) -> tuple[Any, list[Tensor]]:
    """The skeleton of `value`, and its tensors."""
    tensors: list[Tensor] = []
    return strip(value, tensors, Tensor), tensors


def mapped(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """`value`, with `function` applied to each tensor. One that stands in several places is mapped once."""
    skeleton, tensors = flatten(value)
    return fill(skeleton, [function(tensor) for tensor in tensors])


def holds_negated(value: tuple[Any, ...]) -> bool:
    """Whether any tensor in `value` keeps its sign as a flag, and not in its memory."""
    for item in value:
        if item is None:
            continue
        kind: type = type(item)
        if (is_negated := _negation_test(kind)) and is_negated(item):
            return True
    return False


@functools.cache
def _negation_test(kind: type) -> Callable[[Any], bool] | None:
    """What `holds_negated` asks of a value of this type, or None if the answer is always no."""
    if may_hold_leaves(kind):
        return holds_negated
    return kind.is_neg if issubclass(kind, Tensor) else None


def save(ctx: Any, value: Any) -> None:
    """`ctx.save_for_backward` for a whole tree, so that checkpointing and offloading see each tensor."""
    ctx.skeleton, leaves = flatten(value)
    ctx.save_for_backward(*leaves)


def load(ctx: Any) -> Any:
    """The tree that `save` put on `ctx`."""
    return fill(ctx.skeleton, saved_tensors(ctx))


def saved_tensors(ctx: Any) -> tuple[Tensor, ...]:
    if torch.is_grad_enabled():
        raise RuntimeError("Ottava's layers have no second derivative; call backward without create_graph=True")
    return ctx.saved_tensors


def dumps(skeleton: Any) -> str:
    """A skeleton as text that means the same in another process, since compiled graphs are cached on disk."""

    def encode(value: Any) -> Any:
        if isinstance(value, tuple):
            kind = type(value)
            return [f"{kind.__module__}:{kind.__name__}" if hasattr(kind, "_fields") else "", *map(encode, value)]
        if isinstance(value, torch.dtype):
            return {"dtype": str(value).removeprefix("torch.")}
        return guard_scalar(value) if isinstance(value, (SymInt, SymFloat)) else value

    return json.dumps(encode(skeleton), separators=(",", ":"))


@functools.cache
def loads(text: str) -> Any:
    def decode(value: Any) -> Any:
        if isinstance(value, dict):
            return getattr(torch, value["dtype"])
        if not isinstance(value, list):
            return value
        module, _, name = value[0].partition(":")
        kind = getattr(importlib.import_module(module), name) if module.startswith("ottava.") else tuple
        return tuple.__new__(kind, map(decode, value[1:]))

    return decode(json.loads(text))
