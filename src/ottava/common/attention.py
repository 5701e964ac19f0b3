"""Attention without a framework: which keys a query sees, the plan of a call, and the problem that picks a backend."""

import math
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

from ottava.common import settings
from ottava.common.formats import E4M3, E5M2, Element

FAR = 2**29  # farther than any key lies, and safe to add to a position in 32 bits
# A bias that takes a score this low is a mask. In a row of such scores, FP32 could not hold the log-sum-exp.
HIDING_SCORE = -1e5
LAYOUTS = ("sbhd", "bshd", "thd")  # of sequence, batch, heads, dim; `t` is the tokens of packed sequences
QUERIES, KEYS = 0, 1  # the two sides of a call, where a kernel takes one as a number. Values lie with the keys


class Band(NamedTuple):
    """Query i sees the keys from `i + diagonal - behind` to `i + diagonal + ahead`, both included."""

    behind: int = FAR
    ahead: int = FAR
    bottom_right: bool = False

    def diagonal(self, queries: int, keys: int) -> int:
        """The key that lies level with the first query, in a sequence with so many of each."""
        return keys - queries if self.bottom_right else 0  # torch 2.11 cannot multiply a symbolic length by a bool

    @property
    def bounded(self) -> bool:
        return self.behind < FAR or self.ahead < FAR

    @property
    def windowed(self) -> bool:
        """Whether it is neither unbounded nor plainly causal."""
        return self.behind < FAR or 0 < self.ahead < FAR

    @property
    def causal(self) -> bool:
        """Whether it is plainly causal, with no window."""
        return self.behind == FAR and self.ahead == 0

    def __str__(self) -> str:
        reach = tuple(-1 if extent == FAR else extent for extent in (self.behind, self.ahead))
        return f"window {reach}" if self.windowed else "causal" if self.bounded else "unmasked"


class Span(NamedTuple):
    """One sequence: where it is stored, and what its queries see. A table of sequences has these columns."""

    query_start: int
    queries: int  # how many
    key_start: int
    keys: int
    diagonal: int  # the key that lies level with the first query
    behind: int  # as in `Band`
    ahead: int


class MaskType(NamedTuple):
    """What a name of `attn_mask_type` means."""

    padding: bool = False
    causal: bool = False
    bottom_right: bool | None = None  # None leaves it to `bottom_right_diagonal`
    arbitrary: bool = False


MASK_TYPES = {
    "no_mask": MaskType(),
    "padding": MaskType(padding=True),
    "causal": MaskType(causal=True, bottom_right=False),
    "padding_causal": MaskType(padding=True, causal=True, bottom_right=False),
    "padding,causal": MaskType(padding=True, causal=True, bottom_right=False),
    "causal,padding": MaskType(padding=True, causal=True, bottom_right=False),
    "causal_bottom_right": MaskType(causal=True, bottom_right=True),
    "padding_causal_bottom_right": MaskType(padding=True, causal=True, bottom_right=True),
    "arbitrary": MaskType(arbitrary=True),
}


def mask_type(name: str) -> MaskType:
    if name not in MASK_TYPES:
        raise ValueError(f"attn_mask_type={name!r} is unknown; choose from {', '.join(map(repr, MASK_TYPES))}")
    return MASK_TYPES[name]


def band_of(mask: MaskType, window_size: Sequence[int] | None, bottom_right_diagonal: bool | None) -> Band:
    """The band that `attn_mask_type`, `window_size` and `bottom_right_diagonal` describe together."""
    behind, ahead = (FAR, FAR) if window_size is None else _reach(window_size, mask.causal)
    bottom_right = bottom_right_diagonal is not False if mask.bottom_right is None else mask.bottom_right
    return Band(behind, 0 if mask.causal else ahead, bottom_right)


def _reach(window_size: Sequence[int], causal: bool) -> tuple[int, int]:
    """How far a query sees behind and ahead. `FAR` stands for the -1 of `window_size`."""
    pair = isinstance(window_size, (tuple, list)) and len(window_size) == 2
    if not pair or not all(isinstance(extent, int) and extent >= -1 for extent in window_size):
        raise ValueError(f"window_size={window_size!r} must be two integers (left, right), each -1 or more")
    left, right = window_size
    if causal and right > 0:
        warnings.warn(f"window_size={window_size} becomes ({left}, 0) under a causal mask", stacklevel=2)
    elif not causal and (left, right) == (-1, 0):
        warnings.warn("window_size=(-1, 0) becomes (-1, -1) under a mask that is not causal", stacklevel=2)
        right = -1
    elif not causal and (left < 0) != (right < 0):
        raise ValueError(f"window_size={window_size} is half open, which needs a causal mask; bound both sides")
    return FAR if left < 0 else min(left, FAR), FAR if right < 0 else min(right, FAR)


def alibi_slopes(heads: int) -> list[float]:
    whole = 2 ** int(math.log2(heads))
    rest = [2 ** (-4 * (2 * k + 1) / whole) for k in range(heads - whole)]
    return [2 ** (-8 * k / whole) for k in range(1, whole + 1)] + rest


class Fp8(NamedTuple):
    """FP8 attention. With a gradient format, the FP8 operands are what is saved, and the gradient is quantized too."""

    gradient: Element | None
    always: bool = False  # even where 16 bits are faster


def fp8_of(recipe: Any, bf16_backward: bool) -> Fp8 | None:
    """How `recipe` runs attention in FP8, or None for 16 bits. Only FP8 attention reads the environment here."""
    asked = getattr(recipe, "fp8_dpa", False)
    if not (asked or getattr(recipe, "fp8_mha", False)):
        return None
    chosen = settings.text("DPA_FP8_RECIPE")
    if chosen not in (None, "F16"):
        raise ValueError(f"NVTE_DPA_FP8_RECIPE={chosen!r} is not implemented: attention has one FP8 scheme; unset it")
    if chosen == "F16":
        return None
    if bf16_backward or recipe.backward_override is not None or not settings.flag("FP8_DPA_BWD", True):
        return Fp8(None, asked == "always")
    return Fp8(E5M2 if recipe.fp8_format.name == "HYBRID" else E4M3, asked == "always")


class Switches(NamedTuple):
    """What the environment says about backends."""

    cudnn: bool = True
    kernels: bool = True
    reference: bool = True
    deterministic: bool = False
    verbosity: int = 0


def switches(deterministic: bool) -> Switches:
    flag = settings.flag
    return Switches(
        flag("FUSED_ATTN", True),
        flag("FLASH_ATTN", True),
        flag("UNFUSED_ATTN", True),
        deterministic or not flag("ALLOW_NONDETERMINISTIC_ALGO", True),
        int(settings.text("DEBUG_LEVEL") or 0) if flag("DEBUG") else 0,
    )


class AttentionPlan(NamedTuple):
    """Everything about a call but its tensors. Forward saves it, and backward reads nothing else."""

    layout: str
    band: Band
    scale: float
    softcap: float = 0.0
    dropout: float = 0.0
    bias_first: bool = False  # the bias is added before the scale
    max_logit: bool = False  # each head's largest score is returned too
    recompute: bool = False  # backward runs forward again, in place of saving its results
    fp8: Fp8 | None = None
    switches: Switches = Switches()


class Problem(NamedTuple):
    """The kind of a call, by which backends accept or decline it."""

    dtype: str
    dims: tuple[int, int]  # of a query head, and of a value head
    band: Band = Band()
    storage: str = "dense"  # or "padded", "packed", "paged"
    lengths: str = "equal"  # or "fewer queries", "more queries", "unknown"
    size: str = "large"  # or "decode": a few queries; or "empty"
    features: tuple[str, ...] = ()  # such as "bias", "dropout" or "max logit"
    grouped: bool = False  # several query heads share each key head
    aligned: bool = True  # each head is contiguous, and starts at a multiple of 16 bytes
    backward: bool = False
    switches: Switches = Switches()
    many_keys: bool = False  # in backward, with heads of up to 128: a backend may have another kernel for those

    @property
    def shifted(self) -> bool:
        """Whether the band may start off the top-left corner."""
        return self.band.bounded and self.band.bottom_right and self.lengths != "equal"

    def lacks(self, *supported: str) -> str | None:
        """Why a backend with only the `supported` features declines, or None if they suffice."""
        missing = [feature for feature in self.features if feature not in supported]
        return f"has no {' or '.join(missing)}" if missing else None

    def __str__(self) -> str:
        words = [self.dtype, "d={}/{}".format(*self.dims), self.storage, str(self.band), *self.features]
        words += [self.lengths] * (self.lengths.endswith("queries")) + [self.size] * (self.size != "large")
        return ", ".join(words + ["deterministic"] * self.switches.deterministic)
