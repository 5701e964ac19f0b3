"""`ottava train`: the same model, weights and batches under each recipe."""

import argparse
import gc
import itertools
import math
import sys
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import ottava
from ottava.cli.options import PRESETS, Preset, UsageError
from ottava.cli.train import results, text
from ottava.cli.train.mesh import Mesh, joined
from ottava.cli.train.model import ByteModel, build
from ottava.cli.train.results import Result
from ottava.common.recipe import RECIPES
from ottava.kernels.runtime.device import default_device
from ottava.pytorch.parallel.rng import default_generator

UNTIMED_STEPS = 3  # these compile kernels


class Job(NamedTuple):
    size: str
    corpus: text.Corpus
    steps: int
    seed: int
    device: torch.device
    mesh: Mesh
    checkpoint: Path | None
    checkpoint_every: int

    @property
    def preset(self) -> Preset:
        return PRESETS[self.size]


def main(arguments: argparse.Namespace) -> int:
    size = arguments.size or ("base" if torch.cuda.is_available() else "tiny")
    if arguments.checkpoint_every and not arguments.checkpoint:
        raise UsageError("--checkpoint-every has nowhere to save; add --checkpoint DIR")
    with joined(arguments, preset := PRESETS[size]) as mesh:
        device = default_device()
        corpus = text.load(arguments.text, preset.context, preset.batch, device)
        saving = arguments.checkpoint, arguments.checkpoint_every or 100
        job = Job(size, corpus, arguments.steps or preset.steps, arguments.seed, device, mesh, *saving)
        return _compare(job, arguments)


def _compare(job: Job, arguments: argparse.Namespace) -> int:
    """Only the first rank speaks."""
    where = torch.cuda.get_device_name(job.device) if job.device.type == "cuda" else "the CPU"
    speaks, passes = job.mesh.rank == 0, job.steps * job.preset.batch / len(job.corpus.train)
    if speaks:
        ranks = "".join(f", {axis}={job.mesh.sizes[axis]}" for axis in job.mesh.groups)
        extent = f"{job.steps} steps, {passes:.2f} passes over {job.corpus.train.numel() / 1e6:.2f} MB"
        print(f"{job.size} model on {where}{ranks}: {extent}", file=sys.stderr)
    finished: dict[str, Result] = {}
    try:
        for name in arguments.recipe:
            with results.progress(name, job.steps, speaks) as show:
                finished[name] = train(job, name, show)
    except torch.OutOfMemoryError as error:
        raise UsageError(f"--size {job.size} does not fit on {where}; choose a smaller one") from error
    finally:  # an interrupted run still reports the recipes that it finished
        if finished and speaks:
            results.report(finished, arguments.json, arguments.plot)
    return int(not all(math.isfinite(result.held_out_loss) for result in finished.values()))


def train(job: Job, recipe: str, show: Callable[[int, Tensor], None]) -> Result:
    gc.collect()
    if job.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    torch.manual_seed(job.seed)
    model = ottava.prepare(build(job.preset, job.device, job.mesh), RECIPES[recipe]())
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)
    losses = torch.zeros(job.steps, device=job.device)
    checkpoints = _checkpoints(job, recipe, model, optimizer, losses)
    done = 0 if checkpoints is None else checkpoints.resume()
    batches = itertools.islice(job.corpus.batches(job.preset.batch, job.seed), done, None)

    def run(steps: range) -> float:
        """Returns the steps in a second."""
        start = time.perf_counter()
        for step in steps:
            losses[step] = _step(job, step, model, optimizer, next(batches))
            show(step + 1, losses[step])
            if checkpoints is not None and ((step + 1) % job.checkpoint_every == 0 or step + 1 == job.steps):
                checkpoints.save(step + 1)
        losses.cpu()  # waits for the device
        return len(steps) / (time.perf_counter() - start) if steps else math.nan

    warm, timed = range(done, min(done + UNTIMED_STEPS, job.steps)), range(done + UNTIMED_STEPS, job.steps)
    with ottava.explain() as report:
        speed = run(warm)
    tokens_per_second = (run(timed) if timed else speed) * job.preset.batch * job.preset.context
    with ottava.explain() as late_report:  # a finished run that is resumed makes no step
        held_out_loss = _held_out_loss(model, job)
    native = not (report.emulated or late_report.emulated)
    return Result(losses.tolist(), held_out_loss, tokens_per_second, _peak_gib(job.device), native)


def _checkpoints(job: Job, recipe: str, *state: Any) -> Any:
    if job.checkpoint is None:
        return None
    from ottava.cli.train.checkpoints import Checkpoints  # slow to import

    digest = zlib.crc32(job.corpus.train.cpu().numpy().tobytes())
    run = f"--size {job.size} --steps {job.steps} --seed {job.seed}, on a text with CRC {digest:08x}"
    return Checkpoints(job.checkpoint / recipe, run, job.mesh, *state)


def _step(job: Job, step: int, model: ByteModel, optimizer: torch.optim.Optimizer, windows: Tensor) -> Tensor:
    """The learning rate and stochastic rounding follow from the step's number, so a checkpoint needs neither."""
    default_generator().manual_seed(hash((job.seed, step, job.mesh.rank)))
    optimizer.param_groups[0]["lr"] = job.preset.learning_rate * _warmup_then_cosine(step, job.steps)
    loss = _loss(model, windows)
    loss.backward()
    torch.nn.utils.clip_grads_with_norm_(model.parameters(), 1.0, job.mesh.reduce_gradients(model))
    optimizer.step()
    optimizer.zero_grad()
    return job.mesh.total(loss.detach())


def _loss(model: ByteModel, windows: Tensor) -> Tensor:
    with torch.autocast(windows.device.type, torch.bfloat16):
        return model(windows)


@torch.no_grad()
def _held_out_loss(model: ByteModel, job: Job) -> float:
    batches = job.corpus.held_out.long().split(job.preset.batch)
    return sum(job.mesh.total(_loss(model, batch)).item() * len(batch) for batch in batches) / len(job.corpus.held_out)


def _warmup_then_cosine(step: int, steps: int) -> float:
    return min(1.0, (step + 1) / max(1, steps // 10)) * (1 + math.cos(math.pi * step / steps)) / 2


def _peak_gib(device: torch.device) -> float:
    """On a GPU the peak of this recipe's tensors; on the CPU that of the whole process so far."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated() / 2**30
    if sys.platform == "win32":
        return math.nan
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
