"""Transformer Engine's enums. Each also answers to the string that the Flax modules take."""

from enum import Enum
from typing import Any, TypeVar

from ottava.common.attention import MASK_TYPES, MaskType

_Option = TypeVar("_Option", bound=Enum)


class QKVLayout(Enum):
    """THD arrays keep the batch axis: each row packs several segments."""

    BS3HD = "bs3hd"
    BSHD_BS2HD = "bshd_bs2hd"
    BSHD_BSHD_BSHD = "bshd_bshd_bshd"
    T3HD = "t3hd"
    THD_T2HD = "thd_t2hd"
    THD_THD_THD = "thd_thd_thd"

    def is_thd(self) -> bool:
        return self.value.startswith("t")

    @property
    def arrays(self) -> int:
        """How many hold the queries, keys and values."""
        return self.value.count("_") + 1

    @property
    def balancing(self) -> "ReorderStrategy":
        return ReorderStrategy.Striped if self.is_thd() else ReorderStrategy.DualChunkSwap


class AttnMaskType(Enum):
    NO_MASK = MASK_TYPES["no_mask"]
    PADDING_MASK = MASK_TYPES["padding"]
    CAUSAL_MASK = MASK_TYPES["causal"]
    PADDING_CAUSAL_MASK = MASK_TYPES["padding_causal"]
    CAUSAL_BOTTOM_RIGHT_MASK = MASK_TYPES["causal_bottom_right"]
    PADDING_CAUSAL_BOTTOM_RIGHT_MASK = MASK_TYPES["padding_causal_bottom_right"]

    @classmethod
    def _missing_(cls, value: object) -> "AttnMaskType | None":
        if not isinstance(value, str):
            return None
        kind: MaskType | None = MASK_TYPES.get(value.replace("causal_padding", "padding_causal"))
        return next((member for member in cls if member.value == kind), None)


class AttnBiasType(Enum):
    NO_BIAS = "no_bias"
    PRE_SCALE_BIAS = "pre_scale_bias"
    POST_SCALE_BIAS = "post_scale_bias"


class AttnSoftmaxType(Enum):
    VANILLA_SOFTMAX = "vanilla"
    OFF_BY_ONE_SOFTMAX = "off_by_one"
    LEARNABLE_SOFTMAX = "learnable"


class CPStrategy(Enum):
    DEFAULT = 0  # all-gather
    ALL_GATHER = 1
    RING = 2


class ReorderStrategy(Enum):
    DualChunkSwap = 0
    Striped = 1


def option(name: str, value: Any, kind: type[_Option]) -> _Option:
    """The member that the argument `name` stands for."""
    try:
        if isinstance(value, str):
            return kind.__members__.get(value.upper()) or kind(value.lower().replace("-", "_"))
        return kind(value)
    except ValueError:
        raise ValueError(f"{name}={value!r} is no {kind.__name__}; choose from {', '.join(kind.__members__)}") from None
