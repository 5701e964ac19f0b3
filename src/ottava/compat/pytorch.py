"""Where Transformer Engine keeps things that Ottava keeps elsewhere, or has only for its clients."""

from typing import Any

import torch
from torch import Tensor

import ottava.pytorch as te
from ottava.compat import buffers, collectives, extensions, graph, state
from ottava.compat.layers import TWINS
from ottava.pytorch.module.base import TransformerEngineBaseModule


def _ours(*names: str) -> dict[str, Any]:
    return {name: getattr(te, name) for name in names}


def _named(*values: Any) -> dict[str, Any]:
    return {value.__name__: value for value in values}


def get_full_cu_seqlens(batch_size: int, max_seqlen: int, device: torch.device) -> Tensor:
    """int32 `[batch_size + 1]`: the prefix sums of sequences that all have `max_seqlen` tokens."""
    return torch.arange(batch_size + 1, dtype=torch.int32, device=device) * max_seqlen


_BUFFERS = _named(buffers.UserBufferQuantizationMode, buffers.initialize_ub, buffers.destroy_ub)
_COLLECTIVES = _named(collectives.gather_along_first_dim, collectives.reduce_scatter_along_first_dim)
_QUANTIZATION = _named(state.FP8GlobalStateManager) | _ours("fp8_model_init", "quantized_model_init")
_RECOMPUTE = _named(
    state.activation_recompute_forward,
    state.in_fp8_activation_recompute_phase,
    state.is_fp8_activation_recompute_enabled,
)
# By module under `transformer_engine.pytorch`: the names that it has beyond those of Ottava's module of that path.
_EXTRAS: dict[str, dict[str, Any]] = {
    "pytorch": _BUFFERS,
    "attention.dot_product_attention": _ours("DotProductAttention"),
    "attention.dot_product_attention.utils": _named(get_full_cu_seqlens),
    "cpp_extensions": _named(extensions.general_gemm, extensions.rmsnorm_fwd),
    "cpp_extensions.gemm": _named(extensions.general_gemm),
    "distributed": _RECOMPUTE | _COLLECTIVES | _named(graph.get_all_rng_states),
    "float8_tensor": _ours("Float8Tensor"),
    "fp8": _QUANTIZATION | {name: getattr(te.quantization, name) for name in te.quantization.__all__},
    "graph": _named(graph.save_fp8_tensors, graph.restore_fp8_tensors, graph.set_capture_start, graph.set_capture_end),
    "module": _ours(
        *("Linear", "LayerNormLinear", "LayerNormMLP", "GroupedLinear", "LayerNorm", "RMSNorm"),
        *("Fp8Padding", "Fp8Unpadding"),
    ),
    "module.base": _named(TransformerEngineBaseModule, buffers.get_dummy_wgrad) | _BUFFERS,
    "quantization": _QUANTIZATION,
    "quantized_tensor": _ours(
        "QuantizedTensor", "QuantizedTensorStorage", "Quantizer", "prepare_for_saving", "restore_from_saved"
    ),
    "tensor.float8_blockwise_tensor": _ours(
        "Float8BlockQuantizer", "Float8BlockwiseQTensor", "Float8BlockwiseQTensorStorage"
    ),
    "tensor.float8_tensor": _ours(
        "Float8CurrentScalingQuantizer", "Float8Quantizer", "Float8Tensor", "Float8TensorStorage"
    ),
    "tensor.mxfp8_tensor": _ours("MXFP8Quantizer", "MXFP8Tensor", "MXFP8TensorStorage"),
    "tensor.nvfp4_tensor": _ours("NVFP4Quantizer", "NVFP4Tensor", "NVFP4TensorStorage"),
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
