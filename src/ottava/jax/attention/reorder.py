"""The orders of tokens that give each context-parallel rank the same work under a causal mask."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from ottava.common import context
from ottava.jax.attention.options import ReorderStrategy, option


def reorder_causal_load_balancing(
    tensor: Array, strategy: ReorderStrategy, cp_size: int, seq_dim: int, stripe_size: int | None = None
) -> Array:
    """Permute the global array, so that cutting `seq_dim` into `cp_size` equal parts deals the tokens out."""
    return _permuted(tensor, seq_dim, _order(tensor.shape[seq_dim], strategy, cp_size, stripe_size))


def inverse_reorder_causal_load_balancing(
    tensor: Array, strategy: ReorderStrategy, cp_size: int, seq_dim: int, stripe_size: int | None = None
) -> Array:
    return _permuted(tensor, seq_dim, np.argsort(_order(tensor.shape[seq_dim], strategy, cp_size, stripe_size)))


def _order(length: int, strategy: ReorderStrategy, ranks: int, stripe_size: int | None) -> np.ndarray:
    """The equal pieces of the sequence, as the ranks store them."""
    if not (isinstance(ranks, int) and ranks >= 1):
        raise ValueError(f"cp_size={ranks!r} must be a positive integer")
    if option("strategy", strategy, ReorderStrategy) is ReorderStrategy.DualChunkSwap:
        if stripe_size is not None:
            raise ValueError(f"stripe_size={stripe_size} is for ReorderStrategy.Striped and THD layouts; pass None")
        context.chunk_size("the sequence", length, ranks)
        return np.array(context.chunks_by_rank(ranks))
    width = 1 if stripe_size is None else stripe_size
    if width < 1 or length % (width * ranks):
        raise ValueError(f"stripe_size={width} times {ranks} ranks must divide the {length} tokens; pad the sequence")
    return np.arange(length // width).reshape(-1, ranks).T.ravel()


def _permuted(x: Array, axis: int, order: np.ndarray) -> Array:
    axis %= x.ndim
    pieces = x.reshape(*x.shape[:axis], len(order), x.shape[axis] // len(order), *x.shape[axis + 1 :])
    return jnp.take(pieces, order, axis, mode="clip", unique_indices=True).reshape(x.shape)
