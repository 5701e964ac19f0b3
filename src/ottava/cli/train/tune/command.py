"""The course of `ottava train --model`. All that can be refused is refused before the weights load."""

import argparse
import functools
import math
import sys
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
from torch import Tensor

import ottava
from ottava.cli.options import CHECKPOINT_EVERY, UsageError, check_fp8_attention
from ottava.cli.train import results
from ottava.cli.train.loop import Loop, device_name, peak_gib
from ottava.cli.train.mesh import Mesh, axis_sizes, joined
from ottava.cli.train.results import Result
from ottava.cli.train.tune import out, rows
from ottava.cli.train.tune.history import History
from ottava.cli.train.tune.learner import Learner, Method
from ottava.cli.train.tune.rows import Rows
from ottava.cli.train.tune.source import ModelSource
from ottava.cli.train.tune.tokens import Encoder
from ottava.common.recipe import RECIPES
from ottava.kernels.runtime.device import default_device
from ottava.pytorch.scaling.autocast import get_default_recipe
from ottava.pytorch.tools import frozen

BATCH, CONTEXT = 8, 2048
FULL_RATE, LORA_RATE, RANDOM_RATE = 2e-5, 2e-4, 3e-4


class Job(NamedTuple):
    source: ModelSource
    method: Method
    train: Rows
    held_out: Rows
    batch: int
    steps: int
    learning_rate: float
    seed: int

    @property
    def run(self) -> str:
        """All that tells this run from others, but for its steps. The ranks and passes change only its rounding."""
        lora = f" --lora {self.method.lora}" if self.method.lora else ""
        flags = f"--recipe {self.method.recipe}{lora} --lr {self.learning_rate} --seed {self.seed}"
        flags += " --frozen-fp8" * self.method.frozen_fp8 + " --fp8-attention" * self.method.fp8_attention
        flags += f" --batch {self.batch} --context {self.train.context}"
        tokens = f"{self.train.pieces.crc:08x} and {self.held_out.pieces.crc:08x}"
        return f"{flags}, from the model {self.source.identity}, on tokens with the CRCs {tokens}"


def main(arguments: argparse.Namespace) -> int:
    sizes = axis_sizes(arguments)
    batch, passes = arguments.batch or BATCH, arguments.accumulate or 1
    if batch % (sizes["dp"] * passes):
        raise UsageError(f"--batch {batch} must be a multiple of --dp {sizes['dp']} times --accumulate {passes}")
    scratch = out.nearest_folder(arguments.out)
    out.read_record(arguments.out)  # refuse a folder that is taken before the data is read
    transformers.logging.disable_progress_bar()
    with joined(sizes) as mesh:
        job = _job(arguments, batch, batch // (mesh.size * passes), scratch)
        out.check_free(arguments.out, record := out.Record(job.run, job.steps))
        history = arguments.checkpoint and History(arguments.checkpoint / job.method.recipe, job.run, job.steps, mesh)
        _say(mesh, *_summary(job, mesh))
        try:
            torch.manual_seed(job.seed)
            learner = Learner(job.source, job.method, mesh, default_device())
            _say(mesh, str(learner.conversion).partition("\n")[0])
            result = _train(job, learner, history, arguments.checkpoint_every or CHECKPOINT_EVERY)
        except torch.OutOfMemoryError as error:
            cure = "try --accumulate, --recompute, --lora, a shorter --context, or more ranks"
            raise UsageError(f"this run does not fit on {device_name(default_device())}; {cure}") from error
        if finite := math.isfinite(result.held_out_loss):
            folder = out.export(learner, job.source.tokenizer, arguments.export or "bf16", arguments.out, record)
            _say(mesh, f"the model is in {folder}")
        else:
            _say(mesh, "the loss is not finite, so no model is written; try a lower --lr")
        if mesh.rank == 0:
            results.report({job.method.recipe: result}, arguments.json, arguments.plot, unit="token")
        return int(not finite)


def _job(arguments: argparse.Namespace, batch: int, rows_at_once: int, scratch: Path) -> Job:
    source = ModelSource(arguments.model)
    method = _method(arguments, source, rows_at_once)
    train, held_out = _data(arguments, source, method.packs, scratch)
    usual_rate = RANDOM_RATE if source.is_random else LORA_RATE if arguments.lora else FULL_RATE
    return Job(
        source=source,
        method=method,
        train=train,
        held_out=held_out,
        batch=batch,
        steps=arguments.steps or math.ceil(len(train) / batch),
        learning_rate=arguments.lr or usual_rate,
        seed=arguments.seed,
    )


def _method(arguments: argparse.Namespace, source: ModelSource, rows_at_once: int) -> Method:
    if arguments.recipe:
        (recipe,) = arguments.recipe
    elif arguments.frozen_fp8 or source.quantization == "fp8":
        recipe = "block"
    else:
        recipe = next(name for name, kind in RECIPES.items() if kind is type(get_default_recipe()))
    if arguments.lora and source.is_random:
        raise UsageError(f"--model {source.name} has no weights for --lora to adapt; drop it to train random ones")
    if arguments.frozen_fp8:
        try:
            frozen.check_recipe(RECIPES[recipe]())
        except ValueError as error:
            raise UsageError(f"--frozen-fp8 needs --recipe block, current or delayed, not {recipe}") from error
    if arguments.recompute and not source.outline.supports_gradient_checkpointing:
        raise UsageError(f"transformers cannot recompute the layers of --model {source.name}; drop --recompute")
    if arguments.fp8_attention:
        check_fp8_attention([recipe])
        if not source.has_our_attention(recipe):
            raise UsageError(f"Ottava cannot take over the attention of --model {source.name}; drop --fp8-attention")
    return Method(
        recipe=recipe,
        fp8_attention=arguments.fp8_attention,
        lora=arguments.lora,
        frozen_fp8=bool(arguments.frozen_fp8),
        recompute=bool(arguments.recompute),
        packs=source.packs(recipe),
        rows_at_once=rows_at_once,
    )


def _data(arguments: argparse.Namespace, source: ModelSource, packs: bool, scratch: Path) -> tuple[Rows, Rows]:
    """For training, and held out."""
    limit = getattr(source.text_config, "max_position_embeddings", None) or sys.maxsize
    context = arguments.context or min(CONTEXT, limit)
    if context > limit:
        raise UsageError(f"--context {context} is over the model's max_position_embeddings; pass at most {limit}")
    encoder = Encoder(source.tokenizer, context, source.text_config.vocab_size)
    try:
        pieces = encoder.encode(arguments.data, scratch)
        others = encoder.encode(arguments.held_out, scratch) if arguments.held_out else pieces
    except OSError as error:
        raise UsageError(f"{scratch} cannot hold the tokens: {error.strerror}; pass another --out") from error
    train, held_out = rows.split(pieces, context) if others is pieces else map(rows.shuffled, (pieces, others))
    return Rows(pieces, train, context, packs), Rows(others, held_out, context, packs)


def _summary(job: Job, mesh: Mesh) -> list[str]:
    name, context, tokens = job.source.name, job.train.context, job.train.sizes.sum()
    start = f"{name}, from random weights," if job.source.is_random else name
    ranks = f", dp={mesh.size}" if mesh.size > 1 else ""
    extent = f"{job.steps} steps, {job.steps * job.batch / len(job.train):.2f} passes over {tokens:,} tokens"
    fill = f"rows of {context} tokens are {tokens / len(job.train) / context:.0%} full"
    lines = [f"{start} on {device_name(default_device())}{ranks}: {extent}"]
    lines.append(fill if job.method.packs else f"{fill}: this model cannot keep documents apart, so each has its own")
    for flag, pieces in {"--data": job.train.pieces, "--held-out": job.held_out.pieces}.items():
        if pieces.cut_chats and (flag == "--data" or pieces is not job.train.pieces):
            lines.append(f"{pieces.cut_chats} chats of {flag} are longer than --context {context}, and lose their end")
    return lines


def _train(job: Job, learner: Learner, history: History | None, save_every: int) -> Result:
    mesh, losses = learner.mesh, torch.zeros(job.steps, device=learner.device)
    if history is not None and (done := history.done):
        initial_loss = history.load(learner, losses)
        _say(mesh, f"resuming from step {done}")
    else:
        done, initial_loss = 0, learner.evaluate(job.held_out)
    _say(mesh, f"held-out loss before training: {initial_loss:.4f}")

    rows_of = functools.partial(job.train.of_step, count=job.batch, seed=job.seed)
    save = None if history is None else lambda step: history.save(step, learner, losses, initial_loss)

    def take_step(step: int, share: float) -> Tensor:
        return learner.learn(job.train, rows_of(step), step, job.learning_rate * share)

    with results.progress(job.method.recipe, job.steps, mesh.rank == 0) as show:
        pace = Loop(take_step, show, save, save_every, job.seed, mesh.rank).run(losses, done)
    tokens_per_second = pace.per_second(sum(int(job.train.sizes[rows_of(step)].sum()) for step in pace.steps))
    with ottava.explain() as late_report:  # a finished run that is resumed makes no step
        held_out_loss = learner.evaluate(job.held_out)
    native = not (pace.emulated or late_report.emulated)
    return Result(losses.tolist(), held_out_loss, tokens_per_second, peak_gib(learner.device), native, initial_loss)


def _say(mesh: Mesh, *lines: str) -> None:
    if mesh.rank == 0:
        print(*lines, sep="\n", file=sys.stderr)
