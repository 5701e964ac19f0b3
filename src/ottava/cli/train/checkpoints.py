"""The checkpoints of `ottava train`. They describe whole tensors, so any mesh can resume from them."""

import hashlib
import io
import os
import pickle
import shutil
import sys
import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.tensor import DTensor, Replicate, Shard

from ottava.cli.options import AXES, UsageError
from ottava.cli.train.mesh import Mesh

MARK = "run.txt"  # names the run. It is written last and removed first, so it marks a whole checkpoint
SUMS = "SHA256SUMS"  # of the other files, as `sha256sum` writes them
_METADATA = {
    "pathlib": {"PosixPath", "WindowsPath"},
    "pathlib._local": {"PosixPath", "WindowsPath"},
    "torch": {"Size", "bfloat16", "float32", "float64", "int16"},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        "_MEM_FORMAT_ENCODING",
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
    },
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name not in _METADATA.get(module, ()):
            raise pickle.UnpicklingError(f"its metadata names {module}.{name}")
        return super().find_class(module, name)


class _Reader(dcp.FileSystemReader):
    """Torch's own would run any code that the metadata, a pickle, names."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        with (folder / ".metadata").open("rb") as file:
            self.metadata = _Unpickler(file).load()

    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        return self.metadata


def _sums(folder: Path) -> bytes:
    lines = []
    for path in [folder / ".metadata", *sorted(folder.glob("*.distcp"))]:
        with path.open("rb") as file:
            lines.append(f"{hashlib.file_digest(file, 'sha256').hexdigest()}  {path.name}\n")
    return "".join(lines).encode()


def _verify(folder: Path) -> None:
    """Raises if a file is not as it was saved. Torch's loader checks nothing."""
    if (folder / SUMS).exists():
        if changed := set((folder / SUMS).read_bytes().splitlines()) ^ set(_sums(folder).splitlines()):
            raise ValueError(f"{min(changed)[66:].decode(errors='replace')} does not match {SUMS}")
        return
    # Without sums, each tensor is still a zip archive, with CRCs of its own.
    for index, place in _Reader(folder).metadata.storage_data.items():
        with (folder / place.relative_path).open("rb") as file:
            file.seek(place.offset)
            if zipfile.ZipFile(io.BytesIO(file.read(place.length))).testzip() is not None:
                raise ValueError(f"{index.fqn} does not match its CRC")


def write_whole(path: Path, content: bytes) -> None:
    """Whenever the process or the machine stops, the file is either complete or absent."""
    partial = path.with_suffix(".partial")
    with partial.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


class Checkpoints:
    """`folder/step-N`, of which the latest two are kept. `run` tells this run from others."""

    def __init__(self, folder: Path, run: str, mesh: Mesh) -> None:
        self.folder, self.run, self.mesh = folder, run, mesh
        warnings.filterwarnings("ignore", "torch.distributed is disabled")  # one process is no mistake here
        warnings.filterwarnings("ignore", "Detected an existing checkpoint")  # a damaged or unfinished one

    def latest(self) -> int:
        """The step of the latest checkpoint that is intact, or 0 if none was saved."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            runs = self._finished()
        except OSError as error:
            raise UsageError(f"{self.folder}: {error.strerror}; pass a --checkpoint that can be written") from error
        if others := set(runs.values()) - {self.run}:
            found = min(others)
            raise UsageError(f"{self.folder} holds the run `{found}`, not `{self.run}`; pass another --checkpoint")
        return self._latest_intact(sorted(runs)) if runs else 0

    def load(self, step: int, state: dict[str, Tensor]) -> None:
        """Fill the tensors of `state`."""
        try:
            dcp.load(state, storage_reader=_Reader(self._path(step)), no_dist=self.mesh.devices is None)
        except (dcp.CheckpointException, pickle.UnpicklingError, OSError, EOFError) as error:
            cause = next(iter(error.failures.values()))[0] if isinstance(error, dcp.CheckpointException) else error
            raise UsageError(f"{self._path(step)} does not load ({cause!r}); move it away") from error

    def save(self, step: int, state: dict[str, Tensor]) -> None:
        folder = self._path(step)
        if self.mesh.rank == 0:  # no rank writes before all have met in `dcp.save`
            self._unmark(step)
        dcp.save(state, checkpoint_id=folder, no_dist=self.mesh.devices is None)
        if self.mesh.rank == 0:
            write_whole(folder / SUMS, _sums(folder))
            write_whole(folder / MARK, self.run.encode())
            for old in sorted(done for done in self._finished() if done < step)[:-1]:
                self._unmark(old)
                shutil.rmtree(self._path(old))

    def _unmark(self, step: int) -> None:
        (self._path(step) / MARK).unlink(missing_ok=True)

    def _path(self, step: int) -> Path:
        return self.folder / f"step-{step}"

    def _finished(self) -> dict[int, str]:
        """The run of each marked step. A mark that was cut short counts for none."""
        runs = {}
        for mark in self.folder.glob(f"step-*/{MARK}"):
            step, run = mark.parent.name.removeprefix("step-"), mark.read_text(errors="replace").rstrip("\0")
            if step.isdecimal() and (run == self.run or not self.run.startswith(run)):
                runs[int(step)] = run
        return runs

    def _latest_intact(self, steps: list[int]) -> int:
        faults: list[str] = []
        for step in reversed(steps):
            try:
                _verify(self._path(step))
            except Exception as error:  # a damaged pickle or archive can raise anything
                faults.append(f"{self._path(step)} does not load ({error!r})")
                continue
            if faults and self.mesh.rank == 0:
                print(f"{faults[0]}; resuming from step {step}", file=sys.stderr)
            return step
        raise UsageError(f"{faults[0]}, and no earlier step does; move {self.folder} away to start again")


@torch.no_grad()
def placed_state(mesh: Mesh, model: nn.Module, optimizer: Any, losses: Tensor) -> dict[str, Tensor]:
    """Views of the live tensors of a byte model's run, so that loading fills those, each with its place on the mesh."""
    get_optimizer_state_dict(model, optimizer)  # allocates the moments
    state = {"losses": losses, **model.state_dict()}
    parameters = dict(model.named_parameters())
    for name in state.keys() - parameters.keys():
        if mesh.sharding(name, None)[0] == "ep":  # delayed scales, with a run of slots for each expert
            state[name] = _placed(mesh, state[name], "ep", state[name].ndim - 1)
    for name, parameter in parameters.items():
        moments = {f"{name}.{key}": x for key, x in optimizer.state[parameter].items()}
        sharding = mesh.sharding(name, parameter)
        for key, x in {name: parameter.detach(), **moments}.items():
            state[key] = _placed(mesh, mesh.stacked(name, x), *sharding) if x.ndim else x
    return state


def _placed(mesh: Mesh, x: Tensor, sharded: str | None, dim: int) -> Tensor:
    if mesh.devices is None:
        return x
    return DTensor.from_local(x, mesh.devices, [Shard(dim) if axis == sharded else Replicate() for axis in AXES])
