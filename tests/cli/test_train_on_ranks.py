"""`ottava train` on several ranks."""

import contextlib
import functools
import io
import json
import os
import pickle
import shutil
import subprocess
import sys
from unittest import mock

import pytest
import torch.distributed.checkpoint as dcp
from support.ranks import on_ranks

from ottava.cli import main
from ottava.cli.options import PRESETS

STEPS = 6
SHRUNK = {
    size: PRESETS[size]._replace(layers=1, hidden=32, ffn=64, context=16, batch=8, learning_rate=0.02)
    for size in ("tiny", "moe")
}


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    """It holds out 43 windows, which no ranks can share equally."""
    path = tmp_path_factory.mktemp("text") / "a.txt"
    path.write_text("Il pleut sur la ville, comme il pleut sur mon cœur.\n" * 140, encoding="utf-8")
    return path


@mock.patch.dict(PRESETS, SHRUNK)
@mock.patch.dict(os.environ, NVTE_ALLOW_NONDETERMINISTIC_ALGO="0")
def shrunk(*flags):
    return main(["train", "--size", "tiny", "--recipe", "bf16", *map(str, flags)])


def train(text, flags):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        assert shrunk("--json", "--steps", STEPS, "--text", text, *flags.split()) == 0, err.getvalue()
    if not out.getvalue():
        return err.getvalue()
    (result,) = json.loads(out.getvalue()).values()
    return [*result["loss"], result["held_out_loss"]]


alone = functools.cache(train)


def across(ranks, text, flags):
    first, *others = on_ranks(ranks, train, text, flags)
    assert not any(others)
    return first


@pytest.mark.parametrize(
    ("mesh", "model"),
    [
        ("--tp 2 --cp 2", ""),
        ("--dp 2 --cp 2", ""),
        ("--ep 2 --tp 2", "--size moe"),
        pytest.param("--ep 2", "--size moe --recipe delayed", marks=pytest.mark.slow),
        pytest.param("--tp 2 --cp 2", "--recipe delayed", marks=pytest.mark.slow),
        pytest.param("--tp 2", "--recipe nvfp4", marks=pytest.mark.slow),
    ],
)
def test_follows_one_process_and_resumes_exactly(text, tmp_path, mesh, model):
    saving, tolerance = f"{model} --checkpoint {tmp_path} --checkpoint-every 2", 0.02 if model else 2e-3
    curve = across(4, text, f"{mesh} {saving}")
    assert curve == pytest.approx(alone(text, model), rel=tolerance) and curve[-1] < 0.8 * curve[0]
    assert sorted(path.name for path in tmp_path.glob("*/*")) == ["step-4", "step-6"]
    shutil.rmtree(*tmp_path.glob("*/step-6"))
    assert across(4, text, f"{mesh} {saving}") == curve
    shutil.rmtree(*tmp_path.glob("*/step-6"))
    elsewhere = train(text, saving)
    assert elsewhere[:4] == curve[:4] and elsewhere == pytest.approx(curve, rel=tolerance)


@pytest.mark.slow
def test_torchrun(text, capsys):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    flags = ["train", "--size", "tiny", "--recipe", "bf16", "--steps", "2", "--json", "--text", str(text)]
    command = [*launcher, "--nproc-per-node", "2", "-m", "ottava", *flags, "--cp", "2"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, timeout=240)
    assert done.returncode == 0, done.stderr
    assert main(flags) == 0
    got, want = (json.loads(out)["bf16"]["loss"] for out in (done.stdout, capsys.readouterr().out))
    assert got == pytest.approx(want, rel=2e-3)


def test_a_checkpoint_belongs_to_one_run(text, tmp_path, capsys):
    finished = train(text, f"--steps 1 --checkpoint {tmp_path}")
    assert train(text, f"--steps 1 --checkpoint {tmp_path}") == finished
    flags = "--text", text, "--checkpoint", tmp_path, "--steps"
    assert shrunk(*flags, 2) == 2 and "holds the run `--size tiny --steps 1" in capsys.readouterr().err
    (tmp_path / "bf16" / "step-1" / "__0_0.distcp").write_bytes(b"")
    assert shrunk(*flags, 1) == 2 and "step-1 does not load" in capsys.readouterr().err
    (tmp_path / "bf16" / "step-1" / "SHA256SUMS").unlink()
    (tmp_path / "bf16" / "step-1" / ".metadata").write_bytes(pickle.dumps(print))
    assert shrunk(*flags, 1) == 2 and "names builtins.print" in capsys.readouterr().err


def flip_a_bit(path, position):
    content = bytearray(path.read_bytes())
    content[position] ^= 1
    path.write_bytes(content)


def damage_a_weight(step):
    places = dcp.FileSystemReader(step).read_metadata().storage_data
    place = next(place for index, place in places.items() if index.fqn.endswith("fc1_weight"))
    flip_a_bit(step / place.relative_path, place.offset + place.length // 2)


DAMAGES = {
    "a weight": damage_a_weight,
    "a weight, without sums": lambda step: (damage_a_weight(step), (step / "SHA256SUMS").unlink()),
    "the metadata": lambda step: flip_a_bit(step / ".metadata", 1000),
    "another step's file": lambda step: shutil.copy(step.with_name("step-4") / "__0_0.distcp", step),
    "a lost file": lambda step: (step / "__0_0.distcp").unlink(),
    "an empty mark": lambda step: (step / "run.txt").write_text(""),
    "half a mark": lambda step: (step / "run.txt").write_text("--size ti"),
}


def test_a_damaged_checkpoint_gives_way_to_the_one_before(text, tmp_path):
    flags, last = f"--checkpoint {tmp_path} --checkpoint-every 2", tmp_path / "bf16" / "step-6"
    curve, before = train(text, flags), (last.with_name("step-4") / "run.txt").stat().st_mtime_ns
    for name, damage in DAMAGES.items():
        damage(last)
        with mock.patch.object(dcp, "save", wraps=dcp.save) as save:
            assert train(text, flags) == curve and save.call_count == 1, name
    assert (last.with_name("step-4") / "run.txt").stat().st_mtime_ns == before
    (last / "SHA256SUMS").unlink()
    with mock.patch.object(dcp, "save") as save:
        assert train(text, flags) == curve and not save.called


@pytest.mark.parametrize(
    ("world", "flags", "message"),
    [
        (1, "--tp 2", "needs 2 ranks, not 1; start it with `torchrun"),
        (4, "--tp 4", "--tp must divide its 2 key heads"),
        (3, "", "must divide its 16 windows in a batch"),
        (3, "--cp 3", "twice --cp must divide its 64 tokens"),
        (2, "--ep 2", "use --size moe"),
        (1, "--checkpoint-every 5", "add --checkpoint DIR"),
    ],
)
def test_a_mesh_that_does_not_fit_gets_one_line_before_the_ranks_meet(capsys, monkeypatch, world, flags, message):
    monkeypatch.setenv("WORLD_SIZE", str(world))
    assert main(["train", "--size", "tiny", *flags.split()]) == 2
    out, err = capsys.readouterr()
    assert not out and err.count("\n") == 1 and message in err
