"""The sizes that speed is judged on, and what the workloads of all libraries share."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

Step = Callable[[], object]
Cases = Iterator[tuple[str, Callable[[], Step]]]  # names, as family/shape/recipe, and what builds each on the GPU


class Linear(NamedTuple):
    tokens: int
    inputs: int
    outputs: int


class Layer(NamedTuple):
    batch: int
    length: int
    hidden: int
    ffn: int
    heads: int
    kv_heads: int


class Experts(NamedTuple):
    tokens: int  # after routing
    hidden: int
    ffn: int
    experts: int

    def sizes(self, unit: int = 128) -> Tensor:
        """Uneven group sizes in multiples of `unit`, on the host. Transformer Engine needs 128."""
        with torch.device("cpu"):
            generator = torch.Generator().manual_seed(0)
            load = torch.rand(self.experts, generator=generator) + 0.25
            picks = torch.multinomial(load, self.tokens // unit, replacement=True, generator=generator)
        return torch.bincount(picks, minlength=self.experts) * unit


class Attention(NamedTuple):
    batch: int
    length: int
    heads: int
    kv_heads: int
    dim: int
    window: int = -1

    def leaves(self) -> list[Tensor]:
        return [leaf(self.batch, self.length, count, self.dim) for count in (self.heads, self.kv_heads, self.kv_heads)]


class Loss(NamedTuple):
    tokens: int
    hidden: int
    vocabulary: int

    def tensors(self) -> tuple[Tensor, Tensor, Tensor]:
        """The hidden states, the head's weight and the targets."""
        weight = (0.02 * torch.randn(self.vocabulary, self.hidden, **BF16)).requires_grad_()
        return leaf(self.tokens, self.hidden), weight, torch.randint(self.vocabulary, (self.tokens,))


LINEAR = {
    "16384x4096x14336": Linear(16384, 4096, 14336),
    "4096x2048x2048": Linear(4096, 2048, 2048),
    "host-128": Linear(128, 128, 128),
    # No kernel was tuned on these:
    "4096x4096x4096": Linear(4096, 4096, 4096),
    "8192x4096x4096": Linear(8192, 4096, 4096),
    "12345x2880x11520": Linear(12345, 2880, 11520),
}
LAYER = {
    "llama8b": Layer(2, 8192, 4096, 14336, 32, 8),
    "small": Layer(4, 1024, 1024, 4096, 16, 16),
    # No kernel was tuned on these:
    "llama70b": Layer(1, 8192, 8192, 28672, 64, 8),
    "odd2880": Layer(3, 4099, 2880, 11520, 45, 9),
}
EXPERTS = {
    "deepseek": Experts(32768, 7168, 2048, 32),
    "qwen3": Experts(65536, 2048, 768, 128),
    # No kernel was tuned on these:
    "mixtral": Experts(16384, 4096, 14336, 8),
    "fine256": Experts(131072, 2880, 512, 256),
}
ATTENTION = {
    "d64": Attention(2, 8192, 32, 32, 64),
    "d128": Attention(2, 8192, 32, 8, 128),
    "d256": Attention(2, 8192, 16, 4, 256),
    "d128-window1024": Attention(2, 8192, 32, 8, 128, 1024),
    "d256-window1024": Attention(2, 8192, 16, 4, 256, 1024),
}
LOSS = {
    "llama8b": Loss(16384, 4096, 128256),
    # No kernel was tuned on this:
    "gpt2": Loss(12345, 768, 50257),
}
BF16: dict[str, Any] = {"dtype": torch.bfloat16}


def leaf(*shape: int) -> Tensor:
    return torch.randn(shape, **BF16, requires_grad=True)


def training_step(
    forward: Callable[[], Tensor], leaves: Sequence[Tensor], context: Callable[[], Any] = contextlib.nullcontext
) -> Step:
    with context():
        grad = torch.randn_like(forward())

    def step() -> None:
        for tensor in leaves:
            tensor.grad = None
        with context():
            out = forward()
        out.backward(grad)

    return step
