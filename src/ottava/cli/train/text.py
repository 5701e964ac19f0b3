"""The training text, cut into windows of bytes."""

import os
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from ottava.cli.options import UsageError

LARGEST = 2**30  # bytes; the text is held in memory
HELD_OUT_BATCHES = 16
_NOT_THE_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test"}


class Corpus(NamedTuple):
    """Windows of `context + 1` bytes. None overlap, so the held-out ones are never trained on."""

    train: Tensor
    held_out: Tensor

    def batches(self, size: int, seed: int) -> Iterator[Tensor]:
        """Endless. Each pass visits every window once."""
        generator, waiting = torch.Generator().manual_seed(seed), self.train.new_empty(0, dtype=torch.int64)
        while True:
            while len(waiting) < size:
                waiting = torch.cat((waiting, torch.randperm(len(self.train), generator=generator).to(waiting.device)))
            yield self.train[waiting[:size]].long()
            waiting = waiting[size:]


def load(path: Path | None, context: int, batch: int, device: torch.device) -> Corpus:
    text, name = (standard_library(), "the standard library") if path is None else (_read(path), f"--text {path}")
    count = len(text) // (context + 1)
    if count < 2:
        size = f"has {len(text)} bytes" if text else "is empty"
        raise UsageError(f"{name} {size}; pass a text of at least {2 * (context + 1)} bytes")
    windows = torch.frombuffer(bytearray(text), dtype=torch.uint8)[: count * (context + 1)].view(count, -1)
    windows = windows[torch.randperm(count, generator=torch.Generator().manual_seed(0))].to(device)
    held_out = min(max(1, count // 10), HELD_OUT_BATCHES * batch)
    return Corpus(windows[held_out:], windows[:held_out])


def _read(path: Path) -> bytes:
    try:
        with path.open(encoding="utf-8-sig") as file:
            if os.fstat(file.fileno()).st_size > LARGEST or len(text := file.read(LARGEST + 1)) > LARGEST:
                raise UsageError(f"--text {path} is over the limit of 1 GiB; pass a part of it")
    except OSError as error:
        raise UsageError(f"--text {path}: {error.strerror}; pass a readable text file") from error
    except UnicodeDecodeError as error:
        raise UsageError(f"--text {path} is not UTF-8 ({error.reason}); save it as UTF-8") from error
    return text.encode()


def standard_library() -> bytes:
    sources = []
    for folder, children, names in os.walk(sysconfig.get_path("stdlib")):
        children[:] = sorted(set(children) - _NOT_THE_LIBRARY)
        sources += [Path(folder, name).read_bytes() for name in sorted(names) if name.endswith(".py")]
    return b"".join(sources)
