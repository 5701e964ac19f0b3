"""`Monitor`: what quantization does to each operand of each layer."""

import contextlib
import functools
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from ottava.common.formats import Casts, Scheme
from ottava.common.plan import LinearPlan, Treatment
from ottava.kernels.operands import Grouped, Operand, Quantized, Source
from ottava.pytorch.functional import cast, reference, sources
from ottava.pytorch.functional.copies import Needs, Slot, copies
from ottava.pytorch.linear import calls
from ottava.pytorch.tensor.quantized import as_matrix
from ottava.pytorch.tools.precision import Selection, gemm_layers

ROLES = ("input", "weight", "grad_output")
_ALL = slice(None)


class Statistics(NamedTuple):
    """What quantization did to one tensor, over all the calls that were watched."""

    format: str
    amax: float
    underflow: float  # the share of the non-zero values that became zero
    saturation: float  # the share of all values that were clipped
    error: float  # the norm of the quantization error, over that of the values


class _Tally(NamedTuple):
    """The running totals behind a `Statistics`. They stay on the device until they are read."""

    format: str
    amax: Tensor
    sums: Tensor  # `[6]`: the counts of all, non-zero, flushed and clipped values; the summed squares of errors, values

    def read(self) -> Statistics:
        count, nonzero, flushed, clipped, errors, values = self.sums.tolist()
        shares = flushed / max(nonzero, 1), clipped / max(count, 1)
        return Statistics(self.format, self.amax.item(), *shares, (errors / (values or 1)) ** 0.5)


class Monitor:
    """Watches the forward passes inside `with monitor:`, and their backward passes wherever they run.

    It changes no result, and waits for the device only when it is read. It casts each operand a second time, so enter
    it only for some steps.
    """

    def __init__(self, model: nn.Module, layers: Selection = "*") -> None:
        self.layers = {name: layer.state for name, layer in gemm_layers(model, layers).items()}
        self._tallies: dict[tuple[str, str], _Tally] = {}

    def __enter__(self) -> Self:
        if taken := [name for name, layer in self.layers.items() if id(layer) in calls.watchers]:
            raise RuntimeError(f"{taken[0] or 'the model'} is being monitored already; leave that monitor first")
        for name, layer in self.layers.items():
            calls.watchers[id(layer)] = functools.partial(self._watch, layer.linear_names(name))
        return self

    def __exit__(self, *error: object) -> None:
        for layer in self.layers.values():
            del calls.watchers[id(layer)]

    def _watch(
        self,
        names: list[str],
        outputs: slice,
        index: int,
        plan: LinearPlan,
        role: str,
        source: Source,
        slot: Slot | None,
    ) -> None:
        part = {"weight": (outputs, _ALL), "grad_output": (_ALL, outputs)}.get(role, (_ALL, _ALL))
        new, old = _measure(source, part, getattr(plan, role), slot), self._tallies.get((names[index], role))
        if old is not None:
            new = _Tally(new.format, torch.maximum(old.amax, new.amax), old.sums + new.sums)
        self._tallies[names[index], role] = new

    def reset(self) -> None:
        self._tallies.clear()

    def read(self) -> dict[tuple[str, str], Statistics]:
        """The statistics, by the linear's name and the tensor's role: `input`, `weight` or `grad_output`."""
        names = [own for name, layer in self.layers.items() for own in layer.linear_names(name)]
        keys = [(name, role) for name in names for role in ROLES]
        return {key: self._tallies[key].read() for key in keys if key in self._tallies}

    def scalars(self) -> dict[str, float]:
        """The statistics for TensorBoard and the like, under tags such as `underflow/layers.0.mlp.fc1/grad_output`."""
        return {
            "/".join(filter(None, (field, *key))): value
            for key, statistics in self.read().items()
            for field, value in zip(Statistics._fields[1:], statistics[1:])
        }

    def __str__(self) -> str:
        rows: list[tuple[str, ...]] = [("layer", "tensor", *Statistics._fields)]
        for key, (form, amax, *shares) in self.read().items():
            rows.append((*key, form, f"{amax:.3g}", *(f"{share:.2%}" for share in shares)))
        widths = [max(map(len, column)) for column in zip(*rows)]
        return "\n".join("  ".join(f"{c:{side}{w}}" for c, side, w in zip(row, "<<<>>>>", widths)) for row in rows)


def _measure(source: Source, part: tuple[slice, slice], treatment: Treatment, slot: Slot | None) -> _Tally:
    """Cast `source` again, and tally `part` of its rowwise copy, which fprop and dgrad read."""
    scheme = treatment.rowwise if isinstance(treatment, Casts) else None
    slot = slot and slot._replace(amax=torch.zeros_like(slot.amax[:1]))
    source = as_matrix(source) if isinstance(source, Tensor) else source
    whole, live_rows = _values(source)
    x = whole[part]
    count = live_rows[part[0]].sum() * x.shape[1]
    if isinstance(treatment, Casts) and scheme is None:
        label, decoded, clipped = "unquantized", x, x.new_zeros(())
    else:
        with _same_randomness(x.device, scheme):
            copy = copies(source, treatment, Needs(True), torch.float32, slot).rowwise
        assert copy is not None
        label, decoded, clipped = str(scheme or type(treatment).__name__), _decoded(copy, whole)[part], x.new_zeros(())
        if isinstance(copy, Quantized) and scheme is not None and scheme.rule == "delayed":  # others are made to fit
            ceiling = _decoded(copy._replace(data=torch.full_like(copy.data, scheme.element.max)), whole)[part]
            clipped = (x.abs() > ceiling * (1 + 2**-20)).sum()
    counts = count, (x != 0).sum(), ((x != 0) & (decoded == 0)).sum(), clipped
    squares = [torch.linalg.vector_norm(each, dtype=torch.float64).square() for each in (decoded - x, x)]
    amax = torch.where(x.isnan().any(), torch.nan, reference.amax(x)[0])
    return _Tally(label, amax, torch.stack([*(each.double() for each in counts), *squares]))


def _values(source: Source) -> tuple[Tensor, Tensor]:
    """The matrix in FP32, and which of its rows count. Those that belong to no expert do not."""
    x = sources.compute(source)
    if not isinstance(source, Grouped) or source.groups.table is None:
        return x, x.new_ones(len(x), dtype=torch.bool)
    live = torch.arange(len(x), device=x.device) < source.groups.table[source.groups.experts, 1]  # the tail's start
    return x.where(live[:, None], 0), live


def _decoded(copy: Operand, like: Tensor) -> Tensor:
    return cast.dequantize(copy, like.shape[1], torch.float32) if isinstance(copy, Quantized) else copy


def _same_randomness(device: torch.device, scheme: Scheme | None) -> contextlib.AbstractContextManager[None]:
    """A context that restores the generators, so that the real cast draws the same seed for stochastic rounding."""
    if scheme is not None and not scheme.stochastic:
        return contextlib.nullcontext()
    return torch.random.fork_rng([device] if device.type == "cuda" else [])
