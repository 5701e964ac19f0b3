"""Where Transformer Engine keeps things that Ottava keeps elsewhere, or has only for its clients."""

from typing import Any

import ottava.pytorch as te
from ottava.compat import graph, state
from ottava.compat.layers import TWINS
from ottava.pytorch.module.base import TransformerEngineBaseModule


def _ours(*names: str) -> dict[str, Any]:
    return {name: getattr(te, name) for name in names}


def _named(*values: Any) -> dict[str, Any]:
    return {value.__name__: value for value in values}


def initialize_ub(
    shape: Any,
    tp_size: int,
    use_fp8: bool = False,
    quantization_modes: Any = None,
    dtype: Any = None,
    ub_cfgs: Any = None,
    bootstrap_backend: Any = None,
    with_cublasmp: bool = False,
) -> None:
    """A hint, like the `ub_*` arguments that it serves: Ottava's collectives need no buffers of their own."""


def destroy_ub() -> None:
    """A hint, as `initialize_ub` is."""


_BUFFERS = _named(initialize_ub, destroy_ub)
_QUANTIZATION = _named(state.FP8GlobalStateManager) | _ours("fp8_model_init", "quantized_model_init")
_RECOMPUTE = _named(
    state.activation_recompute_forward,
    state.in_fp8_activation_recompute_phase,
    state.is_fp8_activation_recompute_enabled,
)
# By module under `transformer_engine.pytorch`: the names that it has beyond those of Ottava's module of that path.
_EXTRAS: dict[str, dict[str, Any]] = {
    "pytorch": _BUFFERS,
    "distributed": _RECOMPUTE | _named(graph.get_all_rng_states),
    "float8_tensor": _ours("Float8Tensor"),
    "fp8": _QUANTIZATION | {name: getattr(te.quantization, name) for name in te.quantization.__all__},
    "graph": _named(graph.save_fp8_tensors, graph.restore_fp8_tensors, graph.set_capture_start, graph.set_capture_end),
    "module": _ours(
        *("Linear", "LayerNormLinear", "LayerNormMLP", "GroupedLinear", "LayerNorm", "RMSNorm"),
        *("Fp8Padding", "Fp8Unpadding"),
    ),
    "module.base": _named(TransformerEngineBaseModule) | _BUFFERS,
    "quantization": _QUANTIZATION,
    "quantized_tensor": _ours("QuantizedTensor", "Quantizer"),
    "tensor.float8_blockwise_tensor": _ours("Float8BlockQuantizer", "Float8BlockwiseQTensor"),
    "tensor.float8_tensor": _ours("Float8CurrentScalingQuantizer", "Float8Quantizer", "Float8Tensor"),
    "tensor.mxfp8_tensor": _ours("MXFP8Quantizer", "MXFP8Tensor"),
    "tensor.nvfp4_tensor": _ours("NVFP4Quantizer", "NVFP4Tensor"),
    "transformer": _ours("TransformerLayer"),
    "utils": _named(graph.make_weak_ref),
}


def contents(path: str, public: dict[str, Any] | None) -> dict[str, Any] | None:
    """The names of `transformer_engine.<path>`, given those that Ottava's module of that path promises."""
    extras = _EXTRAS.get(path.removeprefix("pytorch."))
    if public is None and extras is None:
        return None
    names = (public or {}) | (extras or {})
    return {name: TWINS.get(value, value) if isinstance(value, type) else value for name, value in names.items()}
