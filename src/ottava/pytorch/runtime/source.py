"""A digest of Ottava's source, so that nothing which one release has cached on disk serves another."""

import functools
import hashlib
from pathlib import Path

import torch


@functools.cache
def digest() -> str:
    source = hashlib.sha256()
    for file in sorted(Path(__file__).parents[2].rglob("*.py")):
        source.update(file.read_bytes())
    return source.hexdigest()[:32]


def tag_compiled_graphs() -> None:
    """Put it in the keys of `torch.compile`'s caches. Inside a checkpoint, they know our functions by name alone."""
    torch.compiler.config.cache_key_tag += f"+ottava-{digest()}"
