"""The folder of `--out`. A record there names the run, and the model of no other run or program is ever replaced."""

import json
import os
import shutil
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist

import ottava
from ottava.cli.options import UsageError
from ottava.cli.train.checkpoints import write_whole
from ottava.cli.train.tune.learner import Learner
from ottava.cli.train.tune.optimizer import whole

RECORD = "ottava-train.json"
# What an export may write, or transformers would load along with it.
_OF_A_MODEL = (
    "config.json", "generation_config.json", "*.safetensors*", "pytorch_model*", "adapter", "adapter_config.json",
    "tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt", "*.model", "*chat_template*",
)  # fmt: skip


class Record(NamedTuple):
    run: str
    steps: int  # 0 until the first export is whole


def nearest_folder(out: Path) -> Path:
    """`out`, or as much of its path as exists. It can be written."""
    nearest = next(path for path in (out, *out.absolute().parents) if os.path.lexists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise UsageError(f"--out {out}: {nearest} is no folder that can be written; pass another")
    return nearest


def read_record(out: Path) -> Record | None:
    """None if `out` has no model. It raises if that has one of somebody else's."""
    if not (path := out / RECORD).exists():
        if taken := [file.name for pattern in _OF_A_MODEL for file in out.glob(pattern)]:
            raise UsageError(f"--out {out} has {taken[0]}, which `ottava train` did not write; pass another folder")
        return None
    try:
        fields = json.loads(path.read_bytes())
        return Record(fields["run"], int(fields["steps"]))
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise UsageError(f"{path} does not load ({error!r}); pass another --out") from error


def check_free(out: Path, new: Record) -> None:
    """A model gives way only to the same run, trained at least as far."""
    old = read_record(out)
    if old is not None and (old.run != new.run or old.steps > new.steps):
        held = f"{old.steps} steps of the run `{old.run}`"
        raise UsageError(f"--out {out} holds {held}, not {new.steps} of `{new.run}`; pass another folder")


def export(learner: Learner, tokenizer: Any, format: str, out: Path, record: Record) -> Path:
    """On all ranks. Returns where the model is: in a folder inside `out`, if another has come there meanwhile."""
    try:
        check_free(out, record)
    except UsageError:
        out /= f"run-{zlib.crc32(record.run.encode()):08x}-step-{record.steps}"
    if learner.mesh.size > 1:
        dist.barrier()  # all have looked before anything changes
    try:
        _write(learner, tokenizer, format, out, record)
    except OSError as error:
        raise UsageError(f"--out {out} cannot take the model ({error}); pass another folder") from error
    return out


def _write(learner: Learner, tokenizer: Any, format: str, out: Path, record: Record) -> None:
    leads = learner.mesh.rank == 0
    if leads and ((old := read_record(out)) is None or not old.steps):
        out.mkdir(parents=True, exist_ok=True)
        _write_record(out, record._replace(steps=0))
        tokenizer.save_pretrained(out)
    ottava.save_pretrained(learner.model, out, format)
    if hasattr(learner.model, "peft_config"):
        adapters = {name: whole(parameter.detach()).cpu() for name, parameter in learner.optimizer.parameters.items()}
        if leads:
            folder = out / "adapter"
            learner.model.save_pretrained(folder, state_dict=adapters, save_embedding_layers=False)
            # safetensors writes a file that only its owner can read, whatever the umask.
            shutil.copymode(folder / "adapter_config.json", folder / "adapter_model.safetensors")
    if leads:
        _write_record(out, record)


def _write_record(out: Path, record: Record) -> None:
    write_whole(out / RECORD, json.dumps(record._asdict(), indent=2).encode())
