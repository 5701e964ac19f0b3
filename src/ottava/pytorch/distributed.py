"""What a training loop needs beside the layers' own arguments to run on several ranks."""

from ottava.pytorch.module.styles import ColwiseParallel, RowwiseParallel
from ottava.pytorch.parallel.rng import CudaRNGStatesTracker
from ottava.pytorch.parallel.tokens import shard_tokens, unshard_tokens
from ottava.pytorch.scaling.recompute import checkpoint

__all__ = ["ColwiseParallel", "CudaRNGStatesTracker", "RowwiseParallel", "checkpoint", "shard_tokens", "unshard_tokens"]
