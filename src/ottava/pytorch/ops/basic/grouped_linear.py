"""The keywords under which `ops.GroupedLinear` takes the caller's buffers, where Transformer Engine keeps them."""

__all__ = ["GRAD_INPUT_BUFFER_KEY", "OUTPUT_BUFFER_KEY"]

OUTPUT_BUFFER_KEY = "output"
GRAD_INPUT_BUFFER_KEY = "grad_input"
