"""`ottava train`, as users call it."""

import json

import pytest

import ottava
from ottava.cli import main
from ottava.cli.options import WITH_FP8_ATTENTION
from ottava.cli.train import text
from ottava.common.recipe import RECIPES

PROSE = "Le café est prêt.\nIl pleut sur la ville, comme il pleut sur mon cœur.\n" * 40


def train(capsys, *flags):
    assert main(["train", "--size", "tiny", "--json", *map(str, flags)]) == 0
    return json.loads(capsys.readouterr().out)


def test_forty_steps_cut_the_loss_by_a_quarter_and_fp8_keeps_up(capsys, device):
    results = train(capsys, "--steps", 40)
    bf16, fp8 = results["bf16"], results["current"]
    assert len(fp8["loss"]) == 40 and fp8["loss"][-1] < 0.75 * fp8["loss"][0]
    assert fp8["held_out_loss"] == pytest.approx(bf16["held_out_loss"], rel=0.01) and fp8["loss"] != bf16["loss"]
    assert (bf16["native"], fp8["native"]) == (True, device.type == "cuda")


def test_fp8_attention_joins_every_recipe_but_bf16_and_is_part_of_the_run(capsys, tmp_path):
    (tmp_path / "a.txt").write_text(PROSE, encoding="utf-8")
    flags = ["--text", str(tmp_path / "a.txt"), "--steps", "1", "--checkpoint", str(tmp_path / "run")]
    with ottava.explain() as report:
        results = train(capsys, *flags, "--fp8-attention")
    assert {"FP8" in decision.problem for decision in report if decision.op == "attention"} == {False, True}
    assert {"FP8" in decision.problem for decision in report if decision.op == "attention_grad"} == {False, True}
    assert results["current"]["loss"] == pytest.approx(results["bf16"]["loss"], rel=0.01)
    assert train(capsys, *flags, "--recipe", "bf16")["bf16"]["loss"] == results["bf16"]["loss"]
    assert main(["train", "--size", "tiny", *flags, "--recipe", "current"]) == 2
    assert "--fp8-attention" in capsys.readouterr().err


@pytest.mark.slow
def test_fp8_attention_keeps_up(capsys):
    results = train(capsys, "--steps", 40, "--fp8-attention")
    assert results["current"]["held_out_loss"] == pytest.approx(results["bf16"]["held_out_loss"], rel=0.01)


@pytest.mark.parametrize("name", [name for name in RECIPES if name != "bf16"])
def test_fp8_attention_is_offered_for_the_recipes_that_take_it(name):
    try:
        takes_it = RECIPES[name](fp8_dpa=True).plan() is not None
    except (TypeError, ValueError):
        takes_it = False
    assert takes_it == (name in WITH_FP8_ATTENTION)


def test_every_recipe_trains_and_is_shown(capsys, tmp_path):
    (tmp_path / "a.txt").write_text(PROSE, encoding="utf-8")
    flags = ["--text", tmp_path / "a.txt", "--recipe", ",".join(RECIPES), "--steps", 2, "--plot", tmp_path / "a.png"]
    assert main(["train", "--size", "tiny", *map(str, flags)]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if line.endswith(("native  ", "emulated  "))]
    assert [row[0] for row in rows] == list(RECIPES) and all(float(row[1]) < 5.3 for row in rows)
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")


def test_a_file_saved_on_windows_gives_the_same_run(capsys, tmp_path):
    (tmp_path / "clean.txt").write_bytes(PROSE.encode())
    (tmp_path / "saved.txt").write_bytes(PROSE.replace("\n", "\r\n").encode("utf-8-sig"))
    clean, saved = (
        train(capsys, "--text", tmp_path / name, "--steps", 1, "--recipe", "bf16")
        for name in ("clean.txt", "saved.txt")
    )
    assert clean["bf16"]["loss"] == saved["bf16"]["loss"]


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (None, [], "No such file"),
        (b"", [], "is empty"),
        (b"short", [], "has 5 bytes; pass a text of at least 130"),
        (PROSE.encode("utf-16"), [], "is not UTF-8"),
        (b"x" * 9001, [], "over the limit"),
        (b"", ["--recipe", "fp8"], "'fp8' is unknown; choose from bf16"),
        (b"", ["--fp8-attention", "--recipe", "bf16"], "does not apply to the recipe bf16"),
        (b"", ["--fp8-attention", "--recipe", "current,block"], "recipe block; choose --recipe from delayed"),
        (b"", ["--steps", "0"], "--steps: '0' must be a whole number from 1"),
        (b"", ["--plot", "loss.txt"], "must end in .png"),
        (b"", ["--plot", "nowhere/loss.png"], "does not exist"),
        (b"", ["--lr", "1e-3"], "--lr is for a transformers model; add --model"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_gets_one_line(capsys, tmp_path, monkeypatch, content, flags, message):
    monkeypatch.setattr(text, "LARGEST", 9000)
    if content is not None:
        (tmp_path / "a.txt").write_bytes(content)
    assert main(["train", "--size", "tiny", "--text", str(tmp_path / "a.txt"), *flags]) == 2
    out, err = capsys.readouterr()
    assert not out and err.count("\n") == 1 and message in err
