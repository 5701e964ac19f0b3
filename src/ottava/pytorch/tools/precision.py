"""Choosing layers by name, and keeping them or some of their GEMMs in high precision."""

from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import NamedTuple

from torch import nn

from ottava.common.plan import GEMMS
from ottava.pytorch.linear.state import LayerState, state_of
from ottava.pytorch.runtime.checks import check_choice, check_model
from ottava.pytorch.tools.prepare import Model

# Shell-style patterns for the names of modules, each of which stands for all inside it; or `f(name, module)`.
Selection = str | Iterable[str] | Callable[[str, nn.Module], bool]


def selected(model: nn.Module, argument: str, selection: Selection) -> set[nn.Module]:
    """The modules that `selection` picks, and all inside them. `argument` is its name, for errors."""
    check_model(model)
    if isinstance(selection, (type, nn.Module)) or not isinstance(selection, (Callable, Iterable)):  # type: ignore[arg-type]
        kind = type(selection).__name__
        raise TypeError(f"{argument} is a {kind}; pass patterns of names, or a function of (name, module)")
    named = list(model.named_modules(remove_duplicate=False))
    if callable(selection):
        return {inner for name, module in named if selection(name, module) for inner in module.modules()}
    chosen: set[nn.Module] = set()
    for pattern in [selection] if isinstance(selection, str) else selection:
        matches = [module for name, module in named if isinstance(pattern, str) and fnmatchcase(name, pattern)]
        if not matches:
            raise ValueError(f"{argument}={pattern!r} matches no module; use names such as {named[-1][0]!r}, with *")
        chosen.update(inner for module in matches for inner in module.modules())
    return chosen


class GemmLayer(NamedTuple):
    module: nn.Module
    state: LayerState


def gemm_layers(model: nn.Module, selection: Selection = "*") -> dict[str, GemmLayer]:
    """The selected layers that hold a state and weights, by name."""
    chosen = selected(model, "layers", selection)
    layers = {
        name: GemmLayer(module, state)
        for name, module in model.named_modules()
        if module in chosen and (state := state_of(module)) is not None and next(module.parameters(), None) is not None
    }
    if not layers:
        raise ValueError(f"layers={selection!r} selects none of Ottava's linear layers; call ottava.convert first")
    return layers


def keep_high_precision(model: Model, layers: Selection = "*", gemms: str | Iterable[str] = GEMMS) -> Model:
    """Run these GEMMs of these layers unquantized, whatever the recipe. `gemms=()` undoes it. Returns `model`."""
    kept = [gemms] if isinstance(gemms, str) else list(gemms)
    for gemm in kept:
        check_choice("gemms", gemm, GEMMS)
    for layer in gemm_layers(model, layers).values():
        layer.state.unquantized = tuple([gemm in kept for gemm in GEMMS]) if kept else None
    return model
