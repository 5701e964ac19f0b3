"""The only reader of the environment. Variables keep Transformer Engine's names."""

import os
from pathlib import Path


def flag(name: str, default: bool = False) -> bool:
    value = os.environ.get(f"NVTE_{name}", "")
    if value not in ("", "0", "1"):
        raise ValueError(f"NVTE_{name}={value!r} must be 0 or 1")
    return value == "1" if value else default


def text(name: str) -> str | None:
    return os.environ.get(f"NVTE_{name}") or None


def cache_folder() -> Path:
    """Where Ottava keeps what it can find out again."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "ottava")


def launcher(name: str, default: int) -> int:
    """A number that torchrun sets."""
    return int(os.environ.get(name) or default)
