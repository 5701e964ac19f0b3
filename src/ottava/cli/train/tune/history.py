"""Which checkpoint a run starts from. Each number of `--steps` has its own, since it sets the learning rates."""

from pathlib import Path

import torch
from torch import Tensor

from ottava.cli.options import UsageError
from ottava.cli.train.checkpoints import Checkpoints
from ottava.cli.train.mesh import Mesh
from ottava.cli.train.tune.learner import Learner


class History:
    """The checkpoints in `folder/N-steps`. A run resumes its own, or else goes on from a finished, shorter one."""

    def __init__(self, folder: Path, run: str, steps: int, mesh: Mesh) -> None:
        lengths = [path.name.removesuffix("-steps") for path in folder.glob("*-steps")]
        self.own = self.start = Checkpoints(folder / f"{steps}-steps", run, mesh)
        self.done = self.own.latest()
        for length in sorted({int(length) for length in lengths if length.isdecimal()} - {steps}, reverse=True):
            if self.done:
                break
            self.start = Checkpoints(folder / f"{length}-steps", run, mesh)
            self.done = self.start.latest()
            if self.done and not self.done == length < steps:
                raise UsageError(
                    f"{folder} holds a run at step {self.done} of {length}; pass --steps {length}, "
                    "or more once it has finished, or another --checkpoint"
                )

    def load(self, learner: Learner, losses: Tensor) -> float:
        """Fill in `learner` and the `losses` so far. Returns the held-out loss before the first step."""
        state = _state(learner, losses[: self.done], 0.0)
        self.start.load(self.done, state)
        learner.model.load_state_dict(learner.scales(), strict=False)  # or the layers would fit new ones to the data
        return state["initial_loss"].item()

    def save(self, done: int, learner: Learner, losses: Tensor, initial_loss: float) -> None:
        """Unless the run has diverged: that state would push the last good ones out."""
        if losses[:done].isfinite().all():
            self.own.save(done, _state(learner, losses[:done], initial_loss))


def _state(learner: Learner, losses: Tensor, initial_loss: float) -> dict[str, Tensor]:
    """Frozen weights are left out. They come from `--model` again."""
    results = {"losses": losses, "initial_loss": torch.tensor(initial_loss, dtype=torch.float64)}
    return results | learner.optimizer.state() | learner.scales()
