"""The sizes that speed is judged on, and what the workloads of all libraries share."""

import contextlib
import dataclasses
import itertools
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


class Mixture(NamedTuple):
    """A whole MoE layer, with its router."""

    tokens: int
    hidden: int
    ffn: int
    experts: int
    topk: int
    shared: float = 0.0  # the size of a part that all tokens have in common, which sends most to a few experts

    def input(self) -> Tensor:
        common = self.shared * torch.randn(self.hidden, **BF16)
        return (torch.randn(self.tokens, self.hidden, **BF16) + common).requires_grad_()


@dataclasses.dataclass(frozen=True)
class Crowded:
    """A step to be timed while other streams hold some multiprocessors, as a collective that overlaps it does."""

    step: Step

    def __call__(self) -> object:
        return self.step()


class Attention(NamedTuple):
    batch: int
    length: int
    heads: int
    kv_heads: int
    dim: int
    window: int = -1  # the earlier keys that a query sees, or -1 for all
    value_dim: int | None = None  # if it is not `dim`
    causal: bool = True
    dropout: float = 0.0
    softcap: float = 0.0
    alibi: bool = False
    deterministic: bool = False
    packed: tuple[int, ...] = ()  # lengths of sequences, which together hold the batch's tokens

    @property
    def dims(self) -> tuple[int, int]:
        return self.dim, self.value_dim or self.dim

    def leaves(self) -> list[Tensor]:
        """q, k and v, as `[batch, length, heads, dim]`, or packed as `[tokens, heads, dim]`."""
        tokens, (dim, value_dim) = (sum(self.packed),) if self.packed else (self.batch, self.length), self.dims
        return [leaf(*tokens, *head) for head in ((self.heads, dim), (self.kv_heads, dim), (self.kv_heads, value_dim))]

    def bounds(self) -> Tensor:
        """The prefix sums of the packed lengths."""
        return torch.tensor([0, *itertools.accumulate(self.packed)], dtype=torch.int32)

    def built(self, build: Callable[[], Step]) -> Step:
        """The step that `build` makes. If this shape is deterministic, both run in torch's deterministic mode."""
        return _deterministic()(_deterministic()(build)()) if self.deterministic else build()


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
MIXTURES = {
    "8k": Mixture(8192, 2048, 768, 128, 8),
    "32k": Mixture(32768, 2048, 768, 128, 8),
    "narrow": Mixture(24576, 1536, 256, 128, 8),
    # No kernel was tuned on these:
    "eight": Mixture(8191, 4096, 3584, 8, 2),
    "fine256": Mixture(12345, 2880, 512, 256, 8),
    "skewed": Mixture(32768, 2048, 768, 128, 8, shared=2.0),
}
ATTENTION = {
    "d64": Attention(2, 8192, 32, 32, 64),
    "d128": Attention(2, 8192, 32, 8, 128),
    "d256": Attention(2, 8192, 16, 4, 256),
    "d128-window1024": Attention(2, 8192, 32, 8, 128, 1024),
    "d256-window1024": Attention(2, 8192, 16, 4, 256, 1024),
}
PACKED = (300, 1200, 100, 4400, 2192, 808, 7384)  # 2x8192 tokens
ATTENTION_OPTIONS = {
    "d128-full": ATTENTION["d128"]._replace(causal=False),
    "d128-dropout": ATTENTION["d128"]._replace(dropout=0.1),
    "d128-alibi": ATTENTION["d128"]._replace(alibi=True),
    "d128-deterministic": ATTENTION["d128"]._replace(deterministic=True),
    "d192-128": Attention(2, 8192, 16, 16, 192, value_dim=128),
    "d256-softcap": Attention(2, 8192, 16, 8, 256, softcap=50.0),
}
LOSS = {
    "llama8b": Loss(16384, 4096, 128256),
    # No kernel was tuned on this:
    "gpt2": Loss(12345, 768, 50257),
}
BF16: dict[str, Any] = {"dtype": torch.bfloat16}


def leaf(*shape: int) -> Tensor:
    return torch.randn(shape, **BF16, requires_grad=True)


@contextlib.contextmanager
def _deterministic() -> Iterator[None]:
    """Torch's deterministic mode, without its filling of each new tensor with NaN, which is a debugging aid."""
    options: Any = torch.utils.deterministic
    enabled, fills = torch.are_deterministic_algorithms_enabled(), options.fill_uninitialized_memory
    torch.use_deterministic_algorithms(True)
    options.fill_uninitialized_memory = False
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(enabled)
        options.fill_uninitialized_memory = fills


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
