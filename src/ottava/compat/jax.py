"""What `transformer_engine.jax` has beyond `ottava.jax`: more import paths, and Transformer Engine's own defaults."""

import functools
from collections.abc import Sequence
from typing import Any

from flax import linen as nn
from jax import Array

from ottava.common.recipe import Recipe
from ottava.jax import collectives, flax, permutation, sharding
from ottava.jax.core import manual
from ottava.jax.dense import dense
from ottava.jax.quantize import Quantizer, QuantizerSet

# Flax's `TrainState` replaces this collection with its gradient, and keeps it from the optimizer.
_OVERWRITTEN: dict[str, Any] = {"variable_collection": "_overwrite_with_gradient"}
_RAGGED_DOT_OPTIONS = ("precision", "preferred_element_type", "group_offset")


def make_grouped_dense_cls(
    quantization_recipe: Recipe | None, quantization_checkpoint_name: str | None = None
) -> nn.Module:
    """Despite its name, an instance. It is called like `lax.ragged_dot`, and skips the tuning keywords of others."""
    base: Any = flax.make_grouped_dense_cls(quantization_recipe, quantization_checkpoint_name, **_OVERWRITTEN)

    def call(self: nn.Module, x: Array, kernel: Array, group_sizes: Array, **options: Any) -> Array:
        known = {name: value for name, value in options.items() if name in _RAGGED_DOT_OPTIONS}
        return base.__call__(self, x, kernel, group_sizes, **known)

    return type(base.__name__, (base,), {"__call__": call})()


def token_dispatch(
    inp: Array, routing_map: Array, num_out_tokens: int, probs: Array | None = None, align_size: int | None = None
) -> tuple[Array, Array | None, Array, Array | None, Array]:
    """Each device of the batch axes sorts its own tokens. The counts are those of all devices together."""
    mesh, batch = sharding.checked_mesh(), dict(sharding.global_mesh_resource().rules())[sharding.BATCH_AXES]
    ranks = 1 if mesh.manual_axes else manual.ranks(mesh, batch)
    shards = 1 if len(inp) % ranks else ranks
    copies, probs, row_id_map, pad_offsets, counts = permutation.token_dispatch(
        inp, routing_map, num_out_tokens, probs, align_size, shards=shards
    )
    return copies, probs, row_id_map, pad_offsets, counts if shards == 1 else counts.sum(0)


def gemm(
    lhs: Array,
    rhs: Array,
    bias: Array | None = None,
    contracting_dims: tuple[Sequence[int], Sequence[int]] = ((-1,), (0,)),
    lhs_quantizer: Quantizer | None = None,
    rhs_quantizer: Quantizer | None = None,
    transpose_batch_sequence: bool = False,
    collective_op: collectives.CollectiveOp = collectives.CollectiveOp.NONE,
) -> Array:
    """`dense`, with a quantizer for each operand."""
    quantizers = QuantizerSet(lhs_quantizer or Quantizer(), rhs_quantizer or Quantizer())
    overlap = collectives.CollectiveOpSet.create(collective_op)
    return dense(
        lhs, rhs, bias, contracting_dims, transpose_batch_sequence, collective_op_set=overlap, quantizer_set=quantizers
    )


def collective_gemm_bootstrap(
    num_total_devices: int,
    num_devices_per_process: int,
    process_id: int,
    tensor_parallel_size: int,
    *tuning: Any,
    **more: Any,
) -> None:
    """XLA makes its own communicators, so this only checks that the sizes fit together."""
    if num_total_devices % tensor_parallel_size or not 0 <= process_id * num_devices_per_process < num_total_devices:
        raise ValueError(
            f"{tensor_parallel_size=} must divide {num_total_devices=}, and {process_id=} hold some of them"
        )


def ep_bootstrap(world_size: int, rank: int, *sizes: Any, **more: Any) -> None:
    """`moe` takes its sizes from its arguments and needs no buffers ahead of time, so this only checks the rank."""
    if not 0 <= rank < world_size:
        raise ValueError(f"{rank=} must be one of the {world_size=} ranks")


def _of_flax(*names: str) -> dict[str, Any]:
    return {name: getattr(flax, name) for name in names}


_WRAPPERS = {
    "wrap_function_in_te_state_module": functools.partial(flax.wrap_function_in_te_state_module, **_OVERWRITTEN),
    "make_dot_general_cls": functools.partial(flax.make_dot_general_cls, **_OVERWRITTEN),
    "make_grouped_dense_cls": make_grouped_dense_cls,
}
_GEMM = {
    "CollectiveOp": collectives.CollectiveOp,
    "CollectiveOpSet": collectives.CollectiveOpSet,
    "noop_collective_op_set": collectives.noop_collective_op_set,
    "collective_gemm_bootstrap": collective_gemm_bootstrap,
    "gemm": gemm,
}
_EXTRAS: dict[str, dict[str, Any]] = {
    "jax.cpp_extensions": _GEMM,
    "jax.cpp_extensions.gemm": _GEMM,
    "jax.ep": {"ep_bootstrap": ep_bootstrap},
    "jax.flax": _WRAPPERS,
    "jax.flax.module": _WRAPPERS
    | _of_flax(
        "DenseGeneral", "LayerNorm", "LayerNormDenseGeneral", "LayerNormMLP", "Softmax", "TransformerEngineBase"
    ),
    "jax.flax.transformer": _of_flax(
        "DotProductAttention",
        "MultiHeadAttention",
        "RelativePositionBiases",
        "TransformerLayer",
        "TransformerLayerType",
        "extend_logical_axis_rules",
    ),
    "jax.permutation": {"token_dispatch": token_dispatch},
}


def contents(path: str, public: dict[str, Any] | None) -> dict[str, Any] | None:
    """The names of `transformer_engine.<path>`, given those that Ottava's module of that path promises."""
    return (public or {}) | _EXTRAS[path] if path in _EXTRAS else public
