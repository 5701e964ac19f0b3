"""`ottava train`: the same model, weights and batches under each recipe. With `--model`, see `tune`."""

import argparse
import functools
import gc
import importlib
import itertools
import math
import sys
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

import ottava
from ottava.cli.options import CHECKPOINT_EVERY, PRESETS, Preset, UsageError, check_train_flags, training_recipe
from ottava.cli.train import results, text
from ottava.cli.train.loop import Loop, device_name, peak_gib
from ottava.cli.train.mesh import Mesh, checked_sizes, joined
from ottava.cli.train.model import ByteModel, build
from ottava.cli.train.results import Result
from ottava.common.recipe import Fp8Attention
from ottava.kernels.runtime.device import default_device


class Job(NamedTuple):
    size: str
    corpus: text.Corpus
    steps: int
    seed: int
    fp8_attention: bool
    device: torch.device
    mesh: Mesh
    checkpoint: Path | None
    checkpoint_every: int

    @property
    def preset(self) -> Preset:
        return PRESETS[self.size]


def main(arguments: argparse.Namespace) -> int:
    check_train_flags(arguments)
    if arguments.model is not None:
        return importlib.import_module("ottava.cli.train.tune.command").main(arguments)
    size = arguments.size or ("base" if torch.cuda.is_available() else "tiny")
    with joined(checked_sizes(arguments, preset := PRESETS[size])) as mesh:
        device = default_device()
        corpus = text.load(arguments.text, preset.context, preset.batch, device)
        saving = arguments.checkpoint, arguments.checkpoint_every or CHECKPOINT_EVERY
        steps = arguments.steps or preset.steps
        job = Job(size, corpus, steps, arguments.seed, arguments.fp8_attention, device, mesh, *saving)
        return _compare(job, arguments)


def _compare(job: Job, arguments: argparse.Namespace) -> int:
    """Only the first rank speaks."""
    where = device_name(job.device)
    speaks, passes = job.mesh.rank == 0, job.steps * job.preset.batch / len(job.corpus.train)
    if speaks:
        ranks = "".join(f", {axis}={job.mesh.sizes[axis]}" for axis in job.mesh.groups)
        extent = f"{job.steps} steps, {passes:.2f} passes over {job.corpus.train.numel() / 1e6:.2f} MB"
        print(f"{job.size} model on {where}{ranks}: {extent}", file=sys.stderr)
    finished: dict[str, Result] = {}
    try:
        for name in arguments.recipe or ("bf16", "current"):
            with results.progress(name, job.steps, speaks) as show:
                finished[name] = train(job, name, show)
    except torch.OutOfMemoryError as error:
        raise UsageError(f"--size {job.size} does not fit on {where}; choose a smaller one") from error
    finally:  # an interrupted run still reports the recipes that it finished
        if finished and speaks:
            results.report(finished, arguments.json, arguments.plot, unit="byte")
    return int(not all(math.isfinite(result.held_out_loss) for result in finished.values()))


def train(job: Job, recipe: str, show: Callable[[int, Tensor], None]) -> Result:
    gc.collect()
    if job.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    torch.manual_seed(job.seed)
    fp8_dpa: Fp8Attention = "always" if job.fp8_attention else False  # this run is to show what FP8 does to the loss
    model = ottava.prepare(build(job.preset, job.device, job.mesh), training_recipe(recipe, fp8_dpa))
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)
    losses = torch.zeros(job.steps, device=job.device)
    done, save = (0, None) if job.checkpoint is None else _resume(job, recipe, model, optimizer, losses)
    batches = itertools.islice(job.corpus.batches(job.preset.batch, job.seed), done, None)

    def take_step(step: int, share: float) -> Tensor:
        optimizer.param_groups[0]["lr"] = job.preset.learning_rate * share
        return _step(job, model, optimizer, next(batches))

    pace = Loop(take_step, show, save, job.checkpoint_every, job.seed, job.mesh.rank).run(losses, done)
    tokens_per_second = pace.per_second(len(pace.steps) * job.preset.batch * job.preset.context)
    with ottava.explain() as late_report:  # a finished run that is resumed makes no step
        held_out_loss = _held_out_loss(model, job)
    native = not (pace.emulated or late_report.emulated)
    return Result(losses.tolist(), held_out_loss, tokens_per_second, peak_gib(job.device), native)


def _resume(
    job: Job, recipe: str, model: ByteModel, optimizer: torch.optim.Optimizer, losses: Tensor
) -> tuple[int, Callable[[int], None]]:
    """Load the latest checkpoint, if there is one. Returns the steps that are done, and what saves a later one."""
    from ottava.cli.train.checkpoints import Checkpoints, placed_state  # slow to import

    digest = zlib.crc32(job.corpus.train.cpu().numpy().tobytes())
    flags = f"--size {job.size} --steps {job.steps} --seed {job.seed}"
    flags += " --fp8-attention" * (job.fp8_attention and recipe != "bf16")
    assert job.checkpoint is not None
    checkpoints = Checkpoints(job.checkpoint / recipe, f"{flags}, on a text with CRC {digest:08x}", job.mesh)
    state = functools.partial(placed_state, job.mesh, model, optimizer, losses)
    if done := checkpoints.latest():
        checkpoints.load(done, state())
    return done, lambda step: checkpoints.save(step, state())


def _step(job: Job, model: ByteModel, optimizer: torch.optim.Optimizer, windows: Tensor) -> Tensor:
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
