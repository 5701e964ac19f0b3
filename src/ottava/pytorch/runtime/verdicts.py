"""The verdicts of trials, on disk, so that only the first process pays for them.

Each is a file of its own, so ranks that start together need no lock. Its name stands for the case, for torch's and
Triton's releases, and for Ottava's source. Where the folder cannot be read or written, each process tries again.
"""

import contextlib
import functools
import hashlib
import importlib.util
import json
import uuid
from pathlib import Path

import torch

from ottava.common import settings
from ottava.pytorch.runtime import source


def recall(case: str) -> str | None:
    """The fault that was found in `case`: "" if there was none, and None if it has not been tried."""
    try:
        return str(json.loads(_path(case).read_text())["fault"])
    except (OSError, ValueError, KeyError, TypeError):
        return None


def keep(case: str, fault: str) -> None:
    path = _path(case)
    draft = path.with_suffix(f".{uuid.uuid4().hex}")
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(json.dumps({"case": case, "fault": fault}))
        draft.replace(path)


def _path(case: str) -> Path:
    name = hashlib.sha256(f"{_software()} {case}".encode()).hexdigest()[:32]
    return settings.cache_folder() / "trials" / f"{name}.json"


@functools.cache
def _software() -> str:
    triton = importlib.import_module("triton").__version__ if importlib.util.find_spec("triton") else None
    return f"{source.digest()} {torch.__version__} {triton}"
