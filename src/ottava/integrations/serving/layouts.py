"""The formats of an export: which codes each holds, under which keys, and what `config.json` says of them.

Block FP8 is DeepSeek's layout, `"quant_method": "fp8"`. The others are those of compressed-tensors.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ottava.common.formats import E2M1, E4M3, ROW, TENSOR, Scheme, ceil_div
from ottava.pytorch.module.block_fp8 import BLOCK, SCALES


class Coded(NamedTuple):
    """A matrix in a layout, with no padding."""

    codes: Tensor  # `[rows, columns]` of E4M3, or `[rows, columns / 2]` bytes with the even column in the low half
    scales: Tensor  # one for each of the layout's blocks, 2-D
    amax: Tensor | None  # NVFP4's second level, `[1]`
    height: int  # the rows of a block; 0 is all
    two_level_max: float  # the product of a code and its scale that stands for `amax`

    def rows(self, start: int, stop: int) -> "Coded":
        """These rows, of which the first begins a block."""
        scales = self.scales[start // self.height : ceil_div(stop, self.height)] if self.height else self.scales
        return self._replace(codes=self.codes[start:stop], scales=scales)


class Layout(NamedTuple):
    name: str
    scheme: Scheme  # for weights that the forward pass quantizes in some other way, or not at all
    compression: str | None = None  # the name in compressed-tensors, of the format
    strategy: str | None = None  # and of the weights' blocks
    input_strategy: str | None = None  # and of the activations'. None leaves them in 16 bits

    def matches(self, scheme: Scheme) -> bool:
        """Whether this is the layout of `scheme`. A 2-D block of microscales is stored as its rows."""
        own = self.scheme
        same_blocks = scheme.rule == own.rule if own.microscaled else scheme.block == own.block
        return scheme.element == own.element and same_blocks

    def holds(self, scheme: Scheme) -> bool:
        """Whether the codes of `scheme` fit unchanged. One scale for a tensor can be repeated for each block."""
        repeats = scheme.block == TENSOR and scheme.element == self.scheme.element and not self.scheme.microscaled
        return repeats or (self.matches(scheme) and not scheme.row_scaled)

    def shape_obstacle(self, rows: int, columns: int) -> str | None:
        """Why readers cannot take a matrix of this shape, or None if they can."""
        width = self.scheme.block[1]
        if self.scheme.microscaled and columns % width:
            return f"its {columns} inputs are no multiple of {width}"
        if self.compression is None and any(size > BLOCK and size % BLOCK for size in (rows, columns)):
            return f"transformers misplaces the blocks of a weight that is no multiple of {BLOCK}"
        return None

    @property
    def is_packed(self) -> bool:
        """Whether a byte holds two codes."""
        return self.scheme.element == E2M1

    @property
    def suffixes(self) -> tuple[str, ...]:
        """What is added to a weight's key for its codes, for its scales, and for any second level."""
        if self.compression is None:
            return "", SCALES
        codes = "_packed" if self.is_packed else ""
        return (codes, "_scale", "_global_scale") if self.scheme.rule == "e4m3" else (codes, "_scale")

    def tensors(self, key: str, weight: Coded) -> dict[str, Tensor]:
        """What stands in a file for the weight of this key."""
        tensors = [weight.codes, weight.scales.flatten() if self.scheme.block == TENSOR else weight.scales]
        if weight.amax is not None:  # readers divide by it
            tensors.append(torch.where(weight.amax == 0, 1.0, weight.two_level_max / weight.amax).nan_to_num())
        return {key + suffix: tensor for suffix, tensor in zip(self.suffixes, tensors, strict=True)}

    def quantization_config(self, uncoded: list[str]) -> dict[str, Any]:
        """For a file in which the layers named `uncoded` have no codes."""
        if self.compression is None:
            method = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
            return method | {"weight_block_size": [BLOCK, BLOCK], "modules_to_not_convert": uncoded}
        numbers: dict[str, Any] = {"type": "float", "num_bits": self.scheme.element.bits, "symmetric": True}
        if self.scheme.microscaled:
            scale_dtype = torch.float8_e4m3fn if self.scheme.rule == "e4m3" else torch.uint8
            numbers |= {"group_size": self.scheme.block[1], "scale_dtype": str(scale_dtype)}
        group = {
            "targets": ["Linear"],
            "format": self.compression,
            "weights": numbers | {"strategy": self.strategy, "dynamic": False},
            "input_activations": self.input_strategy and numbers | {"strategy": self.input_strategy, "dynamic": True},
        }
        method = {"quant_method": "compressed-tensors", "quantization_status": "compressed", "format": self.compression}
        return method | {"config_groups": {"group_0": group}, "ignore": uncoded}


# The 4-bit layouts leave activations in 16 bits. NVFP4's would need a calibrated scale, which training does not keep.
LAYOUTS = {
    layout.name: layout
    for layout in (
        Layout("block", Scheme(E4M3, (BLOCK, BLOCK), "pow2")),
        Layout("current", Scheme(E4M3, TENSOR, "fp32"), "float-quantized", "tensor", "tensor"),
        Layout("rowwise", Scheme(E4M3, ROW, "pow2"), "float-quantized", "channel", "token"),
        Layout("mxfp8", Scheme(E4M3, (1, 32), "e8m0"), "mxfp8-quantized", "group", "group"),
        Layout("nvfp4", Scheme(E2M1, (1, 16), "e4m3"), "nvfp4-pack-quantized", "tensor_group"),
        Layout("mxfp4", Scheme(E2M1, (1, 32), "e8m0"), "mxfp4-pack-quantized", "group"),
    )
}
