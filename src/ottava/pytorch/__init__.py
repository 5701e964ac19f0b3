"""Transformer Engine's PyTorch API: `import ottava.pytorch as te`."""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "ottava.pytorch needs torch; install Ottava with its [torch] extra", name="torch"
    ) from error

from ottava.pytorch import (
    attention,
    constants,
    cpu_offload,
    cross_entropy,
    distributed,
    ep,
    export,
    fp8,
    graph,
    ops,
    optimizers,
    permutation,
    quantization,
    router,
    tensor,
)
from ottava.pytorch.attention import DotProductAttention, InferenceParams, MultiheadAttention, RotaryPositionEmbedding
from ottava.pytorch.attention.context_parallel.context import CPLoadBalancingStrategy
from ottava.pytorch.constants import DType
from ottava.pytorch.cpu_offload import ManualOffloadSynchronizer, get_cpu_offload_context, mark_not_offload
from ottava.pytorch.cross_entropy import linear_cross_entropy, parallel_cross_entropy
from ottava.pytorch.export import onnx_export
from ottava.pytorch.graph import make_graphed_callables
from ottava.pytorch.layers.moe import MoE
from ottava.pytorch.layers.transformer import TransformerLayer
from ottava.pytorch.module.grouped import GroupedLinear
from ottava.pytorch.module.linear import LayerNormLinear, Linear
from ottava.pytorch.module.mlp import LayerNormMLP
from ottava.pytorch.module.norm import LayerNorm, RMSNorm
from ottava.pytorch.module.reorder import Fp8Padding, Fp8Unpadding, deinterleave_glu_tensor, interleave_glu_tensor
from ottava.pytorch.module.storage import fp8_model_init, quantized_model_init
from ottava.pytorch.parallel.rng import CudaRNGStatesTracker
from ottava.pytorch.permutation import (
    moe_permute,
    moe_permute_and_pad_with_probs,
    moe_permute_with_probs,
    moe_sort_chunks_by_index,
    moe_sort_chunks_by_index_with_probs,
    moe_unpermute,
)
from ottava.pytorch.quantization import (
    DelayedScalingRequest,
    QuantizerRequest,
    QuantizerRole,
    autocast,
    fp8_autocast,
    get_cudnn_version,
    get_default_recipe,
    get_device_compute_capability,
    is_bf16_available,
    is_fp8_available,
    is_fp8_block_scaling_available,
    is_mxfp8_available,
    is_nvfp4_available,
)
from ottava.pytorch.scaling.recompute import checkpoint
from ottava.pytorch.tensor import (
    Float8BlockQuantizer,
    Float8BlockwiseQTensor,
    Float8BlockwiseQTensorStorage,
    Float8CurrentScalingQuantizer,
    Float8Quantizer,
    Float8Tensor,
    Float8TensorStorage,
    HybridQuantizer,
    IdentityQuantizer,
    MXFP8Quantizer,
    MXFP8Tensor,
    MXFP8TensorStorage,
    NVFP4Quantizer,
    NVFP4Tensor,
    NVFP4TensorStorage,
    QuantizedTensor,
    QuantizedTensorStorage,
    Quantizer,
    SchemeQuantizer,
    prepare_for_saving,
    restore_from_saved,
)

__all__ = [
    "CPLoadBalancingStrategy",
    "CudaRNGStatesTracker",
    "DType",
    "DelayedScalingRequest",
    "DotProductAttention",
    "Float8BlockQuantizer",
    "Float8BlockwiseQTensor",
    "Float8BlockwiseQTensorStorage",
    "Float8CurrentScalingQuantizer",
    "Float8Quantizer",
    "Float8Tensor",
    "Float8TensorStorage",
    "Fp8Padding",
    "Fp8Unpadding",
    "GroupedLinear",
    "HybridQuantizer",
    "IdentityQuantizer",
    "InferenceParams",
    "LayerNorm",
    "LayerNormLinear",
    "LayerNormMLP",
    "Linear",
    "MXFP8Quantizer",
    "MXFP8Tensor",
    "MXFP8TensorStorage",
    "ManualOffloadSynchronizer",
    "MoE",
    "MultiheadAttention",
    "NVFP4Quantizer",
    "NVFP4Tensor",
    "NVFP4TensorStorage",
    "QuantizedTensor",
    "QuantizedTensorStorage",
    "Quantizer",
    "QuantizerRequest",
    "QuantizerRole",
    "RMSNorm",
    "RotaryPositionEmbedding",
    "SchemeQuantizer",
    "TransformerLayer",
    "attention",
    "autocast",
    "checkpoint",
    "constants",
    "cpu_offload",
    "cross_entropy",
    "deinterleave_glu_tensor",
    "distributed",
    "ep",
    "export",
    "fp8",
    "fp8_autocast",
    "fp8_model_init",
    "get_cpu_offload_context",
    "get_cudnn_version",
    "get_default_recipe",
    "get_device_compute_capability",
    "graph",
    "interleave_glu_tensor",
    "is_bf16_available",
    "is_fp8_available",
    "is_fp8_block_scaling_available",
    "is_mxfp8_available",
    "is_nvfp4_available",
    "linear_cross_entropy",
    "make_graphed_callables",
    "mark_not_offload",
    "moe_permute",
    "moe_permute_and_pad_with_probs",
    "moe_permute_with_probs",
    "moe_sort_chunks_by_index",
    "moe_sort_chunks_by_index_with_probs",
    "moe_unpermute",
    "onnx_export",
    "ops",
    "optimizers",
    "parallel_cross_entropy",
    "permutation",
    "prepare_for_saving",
    "quantization",
    "quantized_model_init",
    "restore_from_saved",
    "router",
    "tensor",
]
