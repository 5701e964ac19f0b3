"""What `convert` is asked, and what it reports."""

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import nn

from ottava.common.recipe import Recipe
from ottava.pytorch.tools.conversion import report_lines


class Request(NamedTuple):
    """The checked arguments of `convert`."""

    recipe: Recipe | None  # None is no quantization
    depth: int
    skipped: set[nn.Module]
    plain_logits: bool


class Verdict(NamedTuple):
    """Whether the GEMMs of one module can take the recipe."""

    description: str
    obstacle: str | None


@dataclass
class Conversion:
    """What `convert` did, by module name. Printing it joins the numbered layers."""

    recipe: Recipe | None
    converted: dict[str, str] = field(default_factory=dict)  # what each module that takes the recipe is
    left: dict[str, str] = field(default_factory=dict)  # why each other module with matrices does not
    fused: dict[str, str] = field(default_factory=dict)  # what runs as our kernels, besides; "attention" and "loss" too
    unfused: dict[str, str] = field(default_factory=dict)  # why each such part runs a depth lower
    frozen: dict[str, str] = field(default_factory=dict)  # with `frozen_fp8`: how each frozen layer is stored, and why
    share: float = 0.0  # of a token's multiplications by weights, those that the converted modules do

    def __str__(self) -> str:
        precision = "no quantization" if self.recipe is None else type(self.recipe).__name__
        sections = {
            f"layers use {precision}, and do {self.share:.0%} of the GEMM work": self.converted,
            "left as they were": self.left,
            "layers are frozen": self.frozen,
            "parts are fused": self.fused,
            "parts are not fused": self.unfused,
        }
        lines = [[f"{len(notes)} {title}", *report_lines(notes)] for title, notes in sections.items() if notes]
        return "\n".join(line for section in lines for line in section)
