"""The checkpoints of `ottava train`. They describe whole tensors, so any mesh can resume from them."""

import pickle
import shutil
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.tensor import DTensor, Replicate, Shard

from ottava.cli.mesh import Mesh
from ottava.cli.options import AXES, UsageError

_METADATA = {
    "pathlib": {"PosixPath", "WindowsPath"},
    "pathlib._local": {"PosixPath", "WindowsPath"},
    "torch": {"Size", "float32"},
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


class Checkpoints:
    """`folder/step-N`, of which the latest two are kept. `run` tells this run from others."""

    def __init__(self, folder: Path, run: str, mesh: Mesh, model: nn.Module, optimizer: Any, losses: Tensor) -> None:
        self.folder, self.run, self.mesh = folder, run, mesh
        self.model, self.optimizer, self.losses = model, optimizer, losses
        warnings.filterwarnings("ignore", "torch.distributed is disabled")  # one process is no mistake here

    def resume(self) -> int:
        """Returns the number of steps that are done."""
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            steps = self._finished()
            found = (self._path(steps[-1]) / "run.txt").read_text() if steps else self.run
        except OSError as error:
            raise UsageError(f"{self.folder}: {error.strerror}; pass a --checkpoint that can be written") from error
        if found != self.run:
            raise UsageError(f"{self.folder} holds the run `{found}`, not `{self.run}`; pass another --checkpoint")
        if not steps:
            return 0
        try:
            dcp.load(self._state(), storage_reader=_Reader(self._path(steps[-1])), no_dist=self.mesh.devices is None)
        except (dcp.CheckpointException, pickle.UnpicklingError, OSError, EOFError) as error:
            cause = next(iter(error.failures.values()))[0] if isinstance(error, dcp.CheckpointException) else error
            raise UsageError(f"{self._path(steps[-1])} does not load ({cause!r}); move it away") from error
        return steps[-1]

    def save(self, step: int) -> None:
        dcp.save(self._state(), checkpoint_id=self._path(step), no_dist=self.mesh.devices is None)
        if self.mesh.rank == 0:
            (self._path(step) / "run.txt").write_text(self.run)  # last, so that it marks a whole checkpoint
            for old in self._finished()[:-2]:
                shutil.rmtree(self._path(old))

    def _path(self, step: int) -> Path:
        return self.folder / f"step-{step}"

    def _finished(self) -> list[int]:
        names = [mark.parent.name.removeprefix("step-") for mark in self.folder.glob("step-*/run.txt")]
        return sorted(int(name) for name in names if name.isdecimal())

    @torch.no_grad()
    def _state(self) -> dict[str, Any]:
        """Views of the live tensors, so that loading fills those."""
        get_optimizer_state_dict(self.model, self.optimizer)  # allocates the moments
        state = {"losses": self.losses, **self.model.state_dict()}
        parameters = dict(self.model.named_parameters())
        for name in state.keys() - parameters.keys():
            if self.mesh.sharding(name, None)[0] == "ep":  # delayed scales, with a run of slots for each expert
                state[name] = self._placed(state[name], "ep", state[name].ndim - 1)
        for name, parameter in parameters.items():
            moments = {f"{name}.{key}": x for key, x in self.optimizer.state[parameter].items()}
            sharding = self.mesh.sharding(name, parameter)
            for key, x in {name: parameter.detach(), **moments}.items():
                state[key] = self._placed(self.mesh.stacked(name, x), *sharding) if x.ndim else x
        return state

    def _placed(self, x: Tensor, sharded: str | None, dim: int) -> Tensor:
        if self.mesh.devices is None:
            return x
        return DTensor.from_local(x, self.mesh.devices, [Shard(dim) if a == sharded else Replicate() for a in AXES])
