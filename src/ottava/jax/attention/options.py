"""Transformer Engine's enums. Each also answers to the string that the Flax modules take."""

import re
from enum import Enum
from typing import Any, TypeVar

from ottava.common.attention import MASK_TYPES

_Option = TypeVar("_Option", bound=Enum)


class QKVFormat(Enum):
    SBHD = "sbhd"
    BSHD = "bshd"
    THD = "thd"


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

    def get_qkv_format(self) -> QKVFormat:
        return QKVFormat.THD if self.is_thd() else QKVFormat.BSHD

    def is_qkvpacked(self) -> bool:
        return self.arrays == 1

    def is_kvpacked(self) -> bool:
        return self.arrays == 2

    def is_separate(self) -> bool:
        return self.arrays == 3

    def to_qkvpacked(self) -> "QKVLayout":
        return QKVLayout.T3HD if self.is_thd() else QKVLayout.BS3HD

    def to_kvpacked(self) -> "QKVLayout":
        return QKVLayout.THD_T2HD if self.is_thd() else QKVLayout.BSHD_BS2HD

    def to_separate(self) -> "QKVLayout":
        return QKVLayout.THD_THD_THD if self.is_thd() else QKVLayout.BSHD_BSHD_BSHD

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

    def is_causal(self) -> bool:
        return self.value.causal

    def is_padding(self) -> bool:
        return self.value.padding

    def is_bottom_right(self) -> bool:
        return bool(self.value.bottom_right)

    @classmethod
    def _missing_(cls, value: object) -> "AttnMaskType | None":
        """The words of a name may come in any order."""
        if not isinstance(value, str):
            return None
        words = sorted(re.split("[_,]", value))
        kinds = [kind for name, kind in MASK_TYPES.items() if sorted(name.split("_")) == words]
        return next((member for member in cls if member.value in kinds), None)


def canonicalize_attn_mask_type(attn_mask_type: str) -> AttnMaskType:
    return option("attn_mask_type", attn_mask_type, AttnMaskType)


class AttnBiasType(Enum):
    NO_BIAS = "no_bias"
    PRE_SCALE_BIAS = "pre_scale_bias"
    POST_SCALE_BIAS = "post_scale_bias"


class AttnSoftmaxType(Enum):
    VANILLA_SOFTMAX = "vanilla"
    OFF_BY_ONE_SOFTMAX = "off_by_one"
    LEARNABLE_SOFTMAX = "learnable"

    @classmethod
    def from_str(cls, softmax_type: str) -> "AttnSoftmaxType":
        return option("softmax_type", softmax_type, cls)


class CPStrategy(Enum):
    DEFAULT = 0  # all-gather
    ALL_GATHER = 1
    RING = 2

    @classmethod
    def _missing_(cls, value: object) -> "CPStrategy | None":
        return cls.ALL_GATHER if value == "allgather" else None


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
