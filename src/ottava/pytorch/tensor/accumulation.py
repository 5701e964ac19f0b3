"""FP32 values behind a quantized tensor, in which changes that are too small for its codes add up."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ottava.pytorch.tensor import drafts

if TYPE_CHECKING:
    from ottava.pytorch.tensor.quantized import QuantizedTensor

_averages = WeakIdKeyDictionary()  # by `drafts.identity`


def followed_by_rows(weight: "QuantizedTensor", master: Tensor) -> Tensor:
    """The master where the weight was quantized from it, and the weight's values where it has been overwritten.

    Those share scales, so a row is kept or replaced whole.
    """
    value, expected = weight.float(), weight.clone().quantize_(master).float()  # type: ignore[attr-defined]
    # A weight that was saved in 16 bits, and quantized again, has moved by that rounding.
    intact = torch.isclose(value, expected, rtol=torch.finfo(torch.bfloat16).eps, atol=0)
    return torch.where(intact.all(-1, keepdim=True), master, value)


def lerp_(average: "QuantizedTensor", end: Tensor, weight: Tensor | float) -> "QuantizedTensor":
    """A step of a moving average, whose FP32 values last as long as its codes."""
    key = drafts.identity(average.copies)
    values = followed_by_rows(average, _averages[key].view(average.shape)) if key in _averages else average.float()
    _averages[key] = values.lerp_(end.float(), weight.float() if isinstance(weight, Tensor) else weight)
    return average.quantize_(values)
