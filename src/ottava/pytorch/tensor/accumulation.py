"""FP32 values behind a quantized tensor, in which changes that are too small for its codes add up."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ottava.pytorch.tensor import drafts

if TYPE_CHECKING:
    from ottava.pytorch.tensor.quantized import QuantizedTensor

_averages = WeakIdKeyDictionary()  # the FP32 values of each moving average, by `drafts.identity`


def followed_by_rows(weight: "QuantizedTensor", master: Tensor) -> Tensor:
    """`master`, with the weight's own values in the rows that have been overwritten since it was quantized from it.

    The values of a row share scales, so a row is kept or replaced whole.
    """
    value, expected = weight.float(), weight.clone().quantize_(master).float()  # type: ignore[attr-defined]
    # A weight that was saved in 16 bits, and quantized again, has moved by that rounding.
    intact = torch.isclose(value, expected, rtol=torch.finfo(torch.bfloat16).eps, atol=0)
    return torch.where(intact.all(-1, keepdim=True), master, value)


def lerp_(average: "QuantizedTensor", end: Tensor, weight: Tensor | float) -> "QuantizedTensor":
    """`average.lerp_(end, weight)`, computed on FP32 values that are kept for as long as the codes live."""
    key = drafts.identity(average.copies)
    values = followed_by_rows(average, _averages[key].view(average.shape)) if key in _averages else average.float()
    _averages[key] = values.lerp_(end.float(), weight.float() if isinstance(weight, Tensor) else weight)
    return average.quantize_(values)
