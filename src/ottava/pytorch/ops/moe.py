"""The two exchanges of expert parallelism, as operations. Every rank of the config's group must call them together."""

from torch import Tensor

from ottava.pytorch.ep import EpBuffer, EpConfig
from ottava.pytorch.ops.op import BasicOperation, begin_call
from ottava.pytorch.parallel.experts import eager_only

_SIZES = ("top_k", "hidden_dim", "num_local_experts", "max_tokens_per_rank", "recv_capacity_per_rank", "alignment")


class _Exchange(BasicOperation):
    """No buffer is needed. One that is given must fit the config, and dispatch sets its `total_recv_tokens`."""

    def __init__(self, config: EpConfig, buffer: EpBuffer | None = None) -> None:
        super().__init__()
        if not isinstance(config, EpConfig):
            raise TypeError(f"config is a {type(config).__name__}; pass an ep.EpConfig")
        if buffer is not None and not isinstance(buffer, EpBuffer):
            raise TypeError(f"buffer is a {type(buffer).__name__}; pass an ep.EpBuffer, or None")
        for name in _SIZES if buffer is not None else ():
            if (found := getattr(buffer, name)) != (wanted := getattr(config, name)):
                raise ValueError(f"the buffer has {name}={found}, but the config has {wanted}; make them agree")
        self.config, self.buffer = config, buffer


class MoeDispatch(_Exchange):
    """Sends each token, `[tokens, hidden]`, to its experts, and returns this rank's rows by expert.

    The extra inputs are expert indices and weights, `[tokens, top_k]` each. The extra outputs are the int64 number of
    rows of each local expert, padding included, and the FP32 weight of each row.
    """

    num_extra_inputs = 2
    num_extra_outputs = 2

    @eager_only
    def forward(self, input: Tensor, topk_idx: Tensor, topk_weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        begin_call(self, 2)
        exchange, rows, weights = self.config.dispatch(input, topk_idx, topk_weights)
        if self.buffer is not None:
            self.buffer.record(exchange)
        return rows, exchange.sizes, weights


class MoeCombine(_Exchange):
    """Sums the experts' rows, already weighted, on their tokens' rank. The extra input is dispatch's indices."""

    num_extra_inputs = 1

    @eager_only
    def forward(self, input: Tensor, topk_idx: Tensor) -> Tensor:
        begin_call(self, 1)
        return self.config.combine(input, topk_idx)
