"""Writing safetensors files and folders, so that an interruption leaves the old ones."""

import contextlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor

VERSION = 1
_CONFIG, _SINGLE, _INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
Tensors = Iterable[tuple[str, Tensor]]


def write_file(tensors: Tensors, path: Path) -> None:
    """An old file stays until the new one is whole, even if several ranks write at once."""
    partial = path.with_name(f"{path.name}.{uuid.uuid4().hex}.partial")
    try:
        _save({key: _on_host(tensor) for key, tensor in tensors}, partial)
        _sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_shards(tensors: Tensors, folder: Path, max_bytes: int) -> None:
    """Write the files of weights, under transformers' names. The host holds one file's tensors at a time."""
    keys, total = [], 0
    for number, shard in enumerate(_shards(tensors, max_bytes)):
        _save(shard, folder / str(number))
        keys.append(list(shard))
        total += sum(tensor.nbytes for tensor in shard.values())
        shard.clear()
    names = [f"model-{number + 1:05}-of-{len(keys):05}.safetensors" for number in range(len(keys))]
    for number, name in enumerate(names if len(names) > 1 else [_SINGLE]):
        (folder / str(number)).rename(folder / name)
    if len(names) > 1:
        files = {key: name for name, held in zip(names, keys) for key in held}
        (folder / _INDEX).write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": files}, indent=2))


def _shards(tensors: Tensors, max_bytes: int) -> Iterator[dict[str, Tensor]]:
    """A layer's tensors stay in one file, since some readers decode a file at a time."""
    shard: dict[str, Tensor] = {}
    size, previous = 0, None
    for key, tensor in tensors:
        layer = key.rpartition(".")[0]
        if shard and layer != previous and size + tensor.nbytes > max_bytes:
            yield shard
            shard, size = {}, 0
        shard[key], size, previous = _on_host(tensor), size + tensor.nbytes, layer
    yield shard


def _on_host(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)


def _save(tensors: dict[str, Tensor], path: Path) -> None:
    from safetensors.torch import save_file

    path.touch()
    mode = path.stat().st_mode  # the umask's. safetensors puts a file in its place that only the owner can read
    save_file(tensors, path, {"format": "pt", "ottava_format": str(VERSION)})
    path.chmod(mode)


def _sync(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


@contextlib.contextmanager
def replacing_model(folder: Path) -> Iterator[Path]:
    """Yields an empty folder. If the body succeeds, its files replace the model in `folder`, whose other files stay."""
    staging = folder / f".{uuid.uuid4().hex}.partial"
    new, old = staging / "new", staging / "old"
    new.mkdir(parents=True)
    old.mkdir()
    moves: list[tuple[Path, Path]] = []
    try:
        yield new
        arriving = sorted(os.listdir(new), key=lambda name: name == _CONFIG)
        leaving = [name for name in os.listdir(folder) if name in arriving or _WEIGHTS.fullmatch(name)]
        for name in arriving:
            _sync(new / name)
        # The config goes first and comes last. So even a kill between these renames leaves no mixture that loads.
        planned = [(folder / name, old / name) for name in sorted(leaving, key=lambda name: name != _CONFIG)]
        for source, target in planned + [(new / name, folder / name) for name in arriving]:
            moves.append((source, target))
            source.rename(target)
    except BaseException:
        for source, target in reversed(moves):
            if not source.exists():
                target.rename(source)
        shutil.rmtree(staging)
        raise
    shutil.rmtree(staging)
