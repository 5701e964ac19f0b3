"""Every code block of the README and the manual runs, those of one page together."""

import importlib.util
import os
import re
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from support.programs import python

import ottava

ROOT = Path(__file__).parent.parent
PAGES = {page.name: page.read_text(encoding="utf-8") for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
HUB = 'from_pretrained("HuggingFaceTB/'  # a block that downloads a model
USERS_PROGRAM = "import sys, transformer_engine.pytorch\nassert sys.argv[1:] == ['--lr', '3e-4']"
WITHOUT_A_COMPILER = "import deepspeed\ndeepspeed.ops.__compatible_ops__['deepspeed_shm_comm'] = False\n"
# The benchmark takes minutes of a GPU, so here its cases only pretend to run.
UNTIMED = """
import sys, torch
from ottava import cli
from ottava.cli import bench
if sys.argv[1] == "bench":
    bench.default_device, torch.cuda.get_device_name = lambda: torch.device("cuda"), lambda: "none"
    bench.run = lambda build, graph: {"ms": 0.01 if "Engine" in repr(build) else 10.0, "peak_gib": 1.0}
sys.exit(cli.main())
"""


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.DOTALL)


def shell(commands, folder, *programs):
    """With those folders of `programs` first on the path, and the versions that `make` installs."""
    environment = {name: x for name, x in os.environ.items() if name not in ("TRITON_INTERPRET", "PYTHONPATH")}
    environment["PATH"] = os.pathsep.join([*map(str, programs), environment["PATH"]])
    environment["PIP_CONSTRAINT"] = str(ROOT / "requirements-dev.txt")
    done = subprocess.run(["bash", "-ec", commands], cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done.stdout


@pytest.fixture
def clone(tmp_path):
    subprocess.run(["git", "clone", "--quiet", ROOT, tmp_path / "clone"], check=True)
    return tmp_path / "clone"


@pytest.fixture
def clean(tmp_path):
    """The programs of an empty environment."""
    venv.create(tmp_path / "clean", with_pip=True)
    return tmp_path / "clean" / "bin"


def test_each_block_is_in_a_language_that_runs_or_is_output():
    assert {name for text in PAGES.values() for name in re.findall(r"```(.*)", text)[::2]} == {"python", "sh", "text"}


def test_the_tables_hold_the_recorded_figures(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    tables = importlib.import_module("tables")
    text = PAGES["performance.md"] + PAGES["README.md"]
    assert tables.rewritten(text) == text and all(table in text for table in tables.TABLES.values())


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python") and page != "finetuning.md"])
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for block in blocks(page, "python"):
        if "onnx.export" in block:
            pytest.importorskip("onnxscript", reason="`make test-full` installs it")
        if HUB not in block:
            exec(block, namespace)


@pytest.mark.slow
def test_the_readme_converts_a_pretrained_model():
    pytest.importorskip("transformers", reason="`make test-full` installs it")
    (block,), namespace = [block for block in blocks("README.md", "python") if HUB in block], {}
    with ottava.explain() as report:
        exec(block, namespace)
    assert report.backends("sharing") == {"shared"} and report.backends("linear_cross_entropy")


@pytest.mark.slow
def test_finetuning(tmp_path, monkeypatch):
    """Under torchrun, as the page says."""
    if not all(map(importlib.util.find_spec, ("deepspeed", "peft", "trl"))):
        pytest.skip("`make test-full` installs the trainers")
    monkeypatch.setenv("CI", "1")  # or TRL reports its use to the hub
    (tmp_path / "tune.py").write_text("".join([WITHOUT_A_COMPILER, *blocks("finetuning.md", "python")]))
    python("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "tune.py", cwd=tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "sh") and page != "README.md"])
def test_commands(page, clone):
    (clone / "package").mkdir()
    for path in ("train.py", "package/train.py"):
        (clone / path).write_text(USERS_PROGRAM)
    (clone / "ottava").write_text(f"#!{sys.executable}{UNTIMED}")
    (clone / "ottava").chmod(0o755)
    shell("".join(blocks(page, "sh")), clone, clone, Path(sys.executable).parent, ROOT / ".venv" / "bin")


@pytest.mark.slow
def test_the_readme_a_wheel_and_a_git_url_each_install_and_train(clone, clean, tmp_path):
    assert "current" in shell("".join(blocks("README.md", "sh")), clone, clean)
    shell("pip wheel --no-deps ./clone", tmp_path, clean)
    for source in ("ottava-*-py3-none-any.whl", f"git+{clone.as_uri()}"):
        assert "current" in shell(
            f"pip uninstall -y ottava; pip install {source}; ottava train --steps 2", tmp_path, clean
        )
