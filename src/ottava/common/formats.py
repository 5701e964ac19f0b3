"""Number formats, and the schemes that scale a matrix into them.

These are named tuples of plain values: they hash quickly, pass through `torch.compile` and specialise a kernel.
"""

from typing import Literal, NamedTuple

__all__ = ["E2M1", "E4M3", "E5M2", "ROW", "TENSOR", "Scheme"]


class Element(NamedTuple):
    """A floating-point format of at most 8 bits."""

    name: str
    bits: int
    mantissa_bits: int
    bias: int
    max: float


E4M3 = Element("e4m3", 8, 3, 7, 448.0)
E5M2 = Element("e5m2", 8, 2, 15, 57344.0)
E2M1 = Element("e2m1", 4, 1, 1, 6.0)

# A block is (rows, columns). An extent of 0 spans the whole dimension.
TENSOR = (0, 0)
ROW = (1, 0)

Rule = Literal["delayed", "fp32", "pow2", "e8m0", "e4m3"]
_BLOCKS: dict[Rule, tuple[tuple[int, int], ...]] = {
    "delayed": (TENSOR,),
    "fp32": (TENSOR, ROW, (1, 128), (128, 128)),
    "pow2": (TENSOR, ROW, (1, 128), (128, 128)),
    "e8m0": ((1, 32), (32, 32)),
    "e4m3": ((1, 16), (16, 16)),
}

# Bit t is set where the Hadamard transform negates element t of each run of 16.
HADAMARD_SIGNS = 0xD7E8


class Scheme(NamedTuple):
    """How to quantize one copy of a matrix. Blocks run along its last dimension, which a GEMM contracts.

    A value is `code * scale`. The `rule` says how a block's scale follows from its largest magnitude, the amax:

    - "delayed": it does not. The scale comes from earlier steps, and the amax is recorded for later ones.
    - "fp32": the amax maps to the element's maximum. "pow2" rounds that to a power of two.
    - "e8m0": the same, stored as one exponent byte (MX formats).
    - "e4m3": an E4M3 factor, under one FP32 amax for the whole matrix (NVFP4).

    With `four_over_six`, an NVFP4 block is encoded twice, with its amax mapped to 6 and to 4. The one with the smaller
    absolute ("MAE") or squared ("MSE") error is kept.
    """

    element: Element
    block: tuple[int, int]
    rule: Rule
    epsilon: float = 0.0  # a floor for the amax
    hadamard: int | None = None  # the sign bits of a 16-point transform, applied before the cast
    stochastic: bool = False
    keep_nonfinite: bool = False  # Inf and NaN decode as NaN, in place of saturating
    amax_before_rounding: bool = False  # a fused activation reports the amax of its FP32 result
    four_over_six: Literal["MAE", "MSE"] | None = None
    factor_max: float = E4M3.max  # the factor of NVFP4's largest block. 256 leaves room to map that block to 4
    row_scaled: bool = False  # NVFP4 has an amax for each row, in place of one for the matrix

    @property
    def needs_amax(self) -> bool:
        """Whether a pass over the whole matrix must precede the cast."""
        return self.rule == "e4m3" or (self.rule != "delayed" and self.block[1] == 0)

    @property
    def by_row(self) -> bool:
        """Whether that pass takes an amax for each row."""
        return self.block == ROW or self.row_scaled

    @property
    def needs_sole_amax(self) -> bool:
        """Whether that pass takes one amax, of the matrix as it is. The same amax then serves its transpose."""
        return self.needs_amax and not self.by_row and self.hadamard is None

    @property
    def two_level_max(self) -> float:
        """The product of a code and its factor that stands for NVFP4's amax."""
        return self.element.max * self.factor_max

    @property
    def microscaled(self) -> bool:
        return self.rule in ("e8m0", "e4m3")

    @property
    def alignment(self) -> int:
        """Rows of codes are zero-padded to this many elements: 16 bytes, and whole blocks."""
        return max(128 // self.element.bits, self.block[1])

    def checked(self) -> "Scheme":
        if self.block not in _BLOCKS.get(self.rule, ()):
            raise ValueError(f"rule={self.rule!r} with block={self.block} is no scheme; the pairs are {_BLOCKS}")
        if self.rule == "e4m3" and self.element != E2M1:
            raise ValueError(f"rule='e4m3' scales E2M1 elements, not {self.element.name}; use rule='e8m0'")
        if self.element == E2M1 and not self.microscaled:
            raise ValueError(f"E2M1 elements need rule='e4m3' or 'e8m0', got {self.rule!r}")
        if not self.epsilon >= 0 or (self.epsilon and self.rule not in ("fp32", "pow2")):
            raise ValueError(f"amax_epsilon={self.epsilon} must be at least 0, and needs rule='fp32' or 'pow2'")
        if self.four_over_six not in (None, "MAE", "MSE"):
            raise ValueError(f"four_over_six={self.four_over_six!r} must be None, 'MAE' or 'MSE'")
        if self.factor_max not in ((448, 256) if self.four_over_six else (448,)):
            raise ValueError(f"nvfp4_e4m3_max={self.factor_max:g} must be 448, or with 4-over-6 it may be 256")
        if self.four_over_six or self.row_scaled:
            self._check_refinements()
        return self

    def _check_refinements(self) -> None:
        name = "row scaling" if self.row_scaled else "4-over-6"
        if self.rule != "e4m3":
            raise ValueError(f"{name} is for NVFP4, not rule={self.rule!r}; use rule='e4m3'")
        if self.hadamard is not None:
            raise ValueError(f"{name} takes no Hadamard transform; pass disable_rht=True, or with_rht=False")
        if self.stochastic:
            raise ValueError(f"{name} takes no stochastic rounding; pass stochastic_rounding=False")
        if self.row_scaled and self.block[0] > 1:
            raise ValueError("row scaling takes no 2-D blocks; pass with_2d_quantization=False")

    def __str__(self) -> str:
        block = {TENSOR: "tensor", ROW: "row"}.get(self.block, "{}x{}".format(*self.block))
        return f"{self.element.name}/{block}" + " 4-over-6" * bool(self.four_over_six) + " by row" * self.row_scaled


class Casts(NamedTuple):
    """The two copies of a GEMM operand `x`: rowwise quantizes `x`, columnwise `x.T`. None keeps high precision."""

    rowwise: Scheme | None = None
    columnwise: Scheme | None = None
    chained: bool = False  # the columnwise copy starts from the decoded rowwise one, not from `x`


def changed(scheme: Scheme, **fields: object) -> Scheme:
    """`scheme._replace`, in a form whose result torch 2.11 can put in a compiled graph."""
    return Scheme(*[fields.get(name, value) for name, value in zip(Scheme._fields, scheme)])  # type: ignore[arg-type]


def both_ways(scheme: Scheme) -> Casts:
    """A Hadamard transform goes to the columnwise copy alone: it cancels only where tokens are contracted."""
    return Casts(changed(scheme, hadamard=None) if scheme.hadamard is not None else scheme, scheme)


def needing_amax(*schemes: Scheme | None) -> list[Scheme | None]:
    return [scheme if scheme and scheme.needs_amax else None for scheme in schemes]


def ceil_div(n: int, divisor: int) -> int:
    return (n + divisor - 1) // divisor


def round_up(n: int, multiple: int) -> int:
    return ceil_div(n, multiple) * multiple
