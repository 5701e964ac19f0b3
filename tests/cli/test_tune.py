"""`ottava train --model`, as users call it."""

import importlib.util
import json
import math
import shutil
from functools import partial
from unittest import mock

import pytest
import torch
from support.common import error
from support.ranks import on_ranks
from torch.utils._python_dispatch import TorchDispatchMode

import ottava
from ottava.cli import main

transformers = pytest.importorskip("transformers")

import safetensors.torch  # noqa: E402
from support.tuning import WIDE, chat, json_lines, losses, model_folder, run, sentences, tokenizer  # noqa: E402

from ottava.cli.train.tune.learner import Learner  # noqa: E402
from ottava.cli.train.tune.optimizer import Optimizer  # noqa: E402
from ottava.cli.train.tune.source import ModelSource  # noqa: E402

load = transformers.AutoModelForCausalLM.from_pretrained
HELD_OUT = sentences(9, seed=1)
needs_peft = partial(pytest.importorskip, "peft", minversion="0.22")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tune")
    json_lines(folder / "a.jsonl", [{"text": text} for text in sentences(40)] + [chat("café ?", "prêt")] * 4)
    json_lines(folder / "held.jsonl", [{"text": text} for text in HELD_OUT])
    model_folder(folder / "tiny"), model_folder(folder / "wide", **WIDE), model_folder(folder / "config", weights=False)
    return folder


@pytest.fixture
def flags(folder, tmp_path):
    """A later `--model` or `--out` outranks these."""
    return f"--model {folder}/tiny --data {folder}/a.jsonl --held-out {folder}/held.jsonl --out {tmp_path}/out"


@torch.no_grad()
def one_by_one(model):
    """The held-out loss in plain transformers, in FP32, with each document on its own."""
    documents = [torch.tensor([[*tokenizer()(text).input_ids, 1]]) for text in HELD_OUT]
    total = sum(model.float().eval()(ids, labels=ids).loss.item() * (ids.numel() - 1) for ids in documents)
    return total / sum(ids.numel() - 1 for ids in documents)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


@pytest.mark.parametrize(
    ("kind", "changes", "packs"),
    [
        ("llama", {}, True),
        ("gemma3_text", {"sliding_window": 5}, True),
        ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 16}, True),
        ("gpt2", {}, True),
        ("bloom", {}, False),
        ("lfm2", {"num_hidden_layers": 2, "full_attn_idxs": [1]}, False),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_it_learns_documents_apart_and_plain_transformers_loads_the_result(flags, tmp_path, kind, changes, packs):
    model = model_folder(tmp_path / "model", kind, initializer_range=0.2, **changes)
    assert ModelSource(str(model)).packs("bf16") == packs
    first, *_, last = losses(f"{flags} --model {model} --steps 4")
    assert first == pytest.approx(one_by_one(load(model)), rel=2e-3)
    assert last == pytest.approx(one_by_one(load(tmp_path / "out")), rel=2e-3) and last < 0.9 * first
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == tokenizer().chat_template


def test_a_config_alone_starts_from_random_weights_and_takes_one_pass(folder, tmp_path):
    status, out, err = run(f"--model {folder}/config --data {folder}/a.jsonl --out {tmp_path} --plot {tmp_path}/a.svg")
    result = json.loads(out)["bf16"]
    assert status == 0 and "from random weights" in err and " steps, 1." in err and (tmp_path / "a.svg").exists()
    assert result["initial_held_out_loss"] == pytest.approx(math.log(272), rel=0.02) and result["held_out_loss"] < 5


def test_passes_and_recompute_change_only_the_rounding(flags):
    whole = losses(f"{flags} --steps 3")
    assert losses(f"{flags} --steps 3 --accumulate 4") == pytest.approx(whole, rel=1e-3)
    assert losses(f"{flags} --steps 3 --recompute") == whole


@pytest.mark.slow
def test_fp8_attention_runs_or_is_refused(flags, folder, tmp_path, monkeypatch):
    monkeypatch.setattr("ottava.pytorch.attention.core.in_faster_precision", lambda call: call)  # the rows are short
    flags += " --recipe current --fp8-attention --steps 1"
    with ottava.explain() as report:
        losses(f"{flags} --model {folder}/wide")
    assert {"FP8" in decision.problem for decision in report if decision.op == "attention"} == {True}
    assert "--fp8-attention" in (tmp_path / "out/ottava-train.json").read_text()
    status, _, err = run(f"{flags} --model {model_folder(tmp_path / 'bloom', 'bloom', weights=False, **WIDE)}")
    assert status == 2 and "cannot take over the attention" in err


def test_the_optimizer_follows_fp32_adamw_in_steps_that_bf16_cannot_hold(device):
    ours = torch.nn.Linear(16, 16, bias=False, device=device, dtype=torch.bfloat16)
    torch.nn.init.ones_(ours.weight)
    theirs = torch.nn.Parameter(ours.weight.detach().float())
    optimizer, reference = Optimizer(ours), torch.optim.AdamW([theirs], 1e-3, (0.9, 0.95), weight_decay=0.1)
    for step in range(30):
        grads = (torch.rand(3, 16, 16, device=device) * 10.0 ** (step % 4 - 3)).bfloat16()
        for grad in grads:
            ours.weight.grad = grad.clone()
            optimizer.collect()
        optimizer.step(step, 1e-3)
        theirs.grad = grads.float().sum(0)
        torch.nn.utils.clip_grad_norm_(theirs, 1.0)
        reference.step()
    master = (ours.weight.float().view(torch.int32) + optimizer.state()["weight.master_param"]).view(torch.float32)
    assert ours.weight.max() < 1 and error(master - 1, theirs - 1) < 1e-4


def test_a_step_reads_nothing_from_the_device(flags):
    learn, reads = Learner.learn, []

    class Reads(TorchDispatchMode):
        """Our own operators count as kernels, and are not entered."""

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            reads.extend([op] * bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags)))
            return op(*args, **kwargs or {})

    def watched(*args):
        with Reads():
            return learn(*args)

    with mock.patch.object(Learner, "learn", watched):
        losses(f"{flags} --steps 1")
    assert not reads


@pytest.mark.parametrize("method", ["--recipe delayed", "--recipe block --lora 4 --frozen-fp8"])
def test_resuming_gives_the_same_bits(flags, folder, tmp_path, method):
    if "--lora" in method:
        needs_peft()
    flags += f" --model {folder}/wide {method} --steps 4 --checkpoint {tmp_path}/out/saved --checkpoint-every 2"
    curve, exported = losses(flags), load(tmp_path / "out").state_dict()
    assert losses(flags) == curve
    shutil.rmtree(*tmp_path.glob("out/saved/*/4-steps/step-4"))
    with mock.patch.object(Learner, "learn", autospec=True, side_effect=Learner.learn) as learn:
        assert losses(flags) == curve and learn.call_count == 2
    torch.testing.assert_close(load(tmp_path / "out").state_dict(), exported, rtol=0, atol=0)


def test_a_finished_run_takes_more_steps_and_no_other_change(flags, folder, tmp_path):
    flags += f" --checkpoint {tmp_path}/saved --checkpoint-every 1"
    short, longer = losses(f"{flags} --steps 2"), losses(f"{flags} --steps 4")
    assert longer[:3] == short[:3] and longer[-1] < short[-1]
    shutil.rmtree(tmp_path / "saved/bf16/4-steps/step-4")
    changes = "--lr 1e-3", "--seed 1", "--batch 2", "--context 32", f"--data {folder}/held.jsonl"
    refusals = dict.fromkeys([*changes, f"--model {folder}/config"], "holds the run `--recipe bf16 --lr 0.01")
    for change, message in (refusals | {"--steps 5": "at step 3 of 4; pass --steps 4"}).items():
        status, _, err = run(f"{flags} --steps 4 --out {tmp_path}/other {change}")
        assert status == 2 and message in err, change
    assert losses(f"{flags} --steps 4") == longer


def test_lora_exports_the_merged_model_and_the_adapter(flags, folder, tmp_path):
    peft = needs_peft()
    first, *_, last = losses(f"{flags} --lora 4 --steps 4")
    base, merged = load(folder / "tiny"), load(tmp_path / "out")
    assert torch.equal(merged.lm_head.weight, base.lm_head.weight) and last < first - 0.05
    for model in merged, peft.PeftModel.from_pretrained(base, tmp_path / "out/adapter"):
        assert one_by_one(model) == pytest.approx(last, rel=2e-3)
    assert len({path.stat().st_mode for path in (tmp_path / "out").rglob("*") if path.is_file()}) == 1


def test_lora_leaves_routers_and_stacked_experts_alone(flags, tmp_path):
    peft = needs_peft()
    sizes = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "mlp_only_layers": [0]}
    model = model_folder(tmp_path / "model", "qwen3_moe", num_hidden_layers=5, **sizes)
    losses(f"{flags} --model {model} --lora 4 --steps 1")
    stored = safetensors.torch.load_file(tmp_path / "out/adapter/adapter_model.safetensors")
    assert len(stored) == 2 * (5 * 4 + 3) and not any("experts" in key or ".gate." in key for key in stored)
    adapted = peft.PeftModel.from_pretrained(load(model), tmp_path / "out/adapter")
    assert peft.get_peft_model_state_dict(adapted).keys() == stored.keys()


def test_an_export_in_fp8_has_codes_and_trains_on(flags, folder, tmp_path):
    *_, last = losses(f"{flags} --model {folder}/wide --recipe block --steps 1 --export block")
    weights = safetensors.torch.load_file(tmp_path / "out/model.safetensors")
    assert weights["model.layers.0.mlp.up_proj.weight"].dtype == torch.float8_e4m3fn
    assert json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]["quant_method"] == "fp8"
    pytest.importorskip("accelerate")  # with which transformers loads it
    first, *_, later = losses(f"{flags} --model {tmp_path}/out --recipe block --steps 2 --out {tmp_path}/next")
    assert first == pytest.approx(last, rel=1e-3) and later < first
    assert one_by_one(load(tmp_path / "next")) == pytest.approx(later, rel=0.02)


def test_frozen_weights_are_stored_in_fp8_and_train_the_same_adapters(flags, folder, tmp_path):
    needs_peft()
    flags += f" --model {folder}/wide --lora 4 --steps 2"
    with mock.patch.object(Learner, "learn", autospec=True, side_effect=Learner.learn) as learn:
        curve = losses(f"{flags} --recipe block --frozen-fp8")
    assert set(learn.call_args.args[0].conversion.frozen.values()) == {"stored in FP8"}
    assert curve == pytest.approx(losses(f"{flags} --recipe block --out {tmp_path}/other"), rel=2e-3)
    assert one_by_one(load(tmp_path / "out")) == pytest.approx(curve[-1], rel=0.02)
    assert "--frozen-fp8 needs --recipe block" in run(f"{flags} --frozen-fp8")[2]


def test_out_keeps_what_is_not_this_runs(flags, folder, tmp_path):
    (out := tmp_path / "out").mkdir()
    (out / "notes.txt").write_text("mine")
    losses(f"{flags} --steps 1"), losses(f"{flags} --steps 2")
    before = contents(out)
    assert before["notes.txt"] == b"mine"
    for change in "--steps 1", "--steps 2 --seed 1", f"--steps 2 --model {out}":
        status, _, err = run(f"{flags} {change}")
        assert status == 2 and "holds 2 steps of the run" in err
    with mock.patch.object(safetensors.torch, "save_file", side_effect=KeyboardInterrupt):
        assert run(f"{flags} --steps 3")[0] == 130
    with mock.patch.object(Learner, "evaluate", return_value=math.nan):
        assert run(f"{flags} --steps 3")[0] == 1
    assert contents(out) == before


def test_a_model_that_appears_in_out_meanwhile_stays_and_so_does_ours(flags, tmp_path):
    (out := tmp_path / "out").mkdir()
    with mock.patch.object(Learner, "evaluate", lambda *_: (out / "config.json").write_text("theirs")):
        status, _, err = run(f"{flags} --steps 1")
    assert f"the model is in {out}/run-" in err and status == 0 and contents(out) == {"config.json": b"theirs"}
    assert load(*out.glob("run-*")).config.hidden_size == 32


def tuned(flags):
    return losses(flags)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["", "--lora 4 --recipe block --frozen-fp8"])
def test_two_ranks_follow_one_process_and_resume_exactly(flags, folder, tmp_path, method):
    if method:
        needs_peft()
        flags += f" --model {folder}/wide {method}"
    flags += f" --steps 4 --accumulate 2 --checkpoint {tmp_path}/saved --checkpoint-every 2"
    tolerance = 0.02 if method else 2e-3
    curve, silent = on_ranks(2, tuned, flags)
    assert silent is None and one_by_one(load(tmp_path / "out")) == pytest.approx(curve[-1], rel=tolerance)
    assert losses(f"{flags} --checkpoint {tmp_path}/alone") == pytest.approx(curve, rel=tolerance)
    shutil.rmtree(*tmp_path.glob("saved/*/4-steps/step-4"))
    assert on_ranks(2, tuned, flags)[0] == curve
    shutil.rmtree(*tmp_path.glob("saved/*/4-steps/step-4"))
    elsewhere = losses(flags)
    assert elsewhere[:3] == curve[:3] and elsewhere == pytest.approx(curve, rel=tolerance)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("--text a.txt", "pass the file as --data"),
        ("--size tiny", "drop it, or drop --model"),
        ("--recipe bf16,current", "pass --recipe one name"),
        ("--tp 2", "--tp does not apply to --model"),
        ("--frozen-fp8", "add --lora"),
        ("--dp 2", "needs 2 ranks"),
        ("--accumulate 3", "--batch 4 must be a multiple of"),
        ("--lr 2,5e-5", "must be a number above 0"),
        ("--export fp9", "--export"),
        ("--context 65", "pass at most 64"),
        ("--recipe current", "pass --recipe bf16"),
        ("--data nowhere.jsonl", "nowhere.jsonl: No such file"),
        ("--model {folder}", "no folder with a config.json"),
        ("--out {folder}/tiny", "has config.json, which `ottava train` did not write"),
        ("--out {folder}/a.jsonl/out", "no folder that can be written"),
        ("--checkpoint {folder}/a.jsonl", "pass a --checkpoint that can be written"),
    ],
)
def test_bad_flags_get_one_line_before_the_model_loads(flags, folder, tmp_path, change, message):
    with mock.patch.object(ModelSource, "load") as loads:
        status, out, err = run(f"{flags} {change.format(folder=folder)}")
    assert status == 2 and not out and err.count("\n") == 1 and message in err
    assert not loads.called and not any(tmp_path.iterdir())


def without(pattern):
    return lambda folder: [path.unlink() for path in model_folder(folder).glob(pattern)]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (without("tokenizer*"), "tokenizer"),
        (lambda folder: model_folder(folder, vocab_size=100), "vocab_size=100"),
        (lambda folder: model_folder(folder, weights=False, quantization_config={"quant_method": "awq"}), "by awq"),
        (lambda folder: model_folder(folder, "bert", weights=False), "pass a causal language model"),
        (lambda folder: (model_folder(folder, weights=False) / "model.gguf").touch(), "cannot load its weights"),
        (lambda folder: model_folder(model_folder(folder), weights=False, mlp_bias=True), "has no weights for"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_folder_with_no_whole_model_is_refused(flags, tmp_path, make, message):
    make(tmp_path / "model")
    status, _, err = run(f"{flags} --model {tmp_path}/model")
    assert status == 2 and message in err.splitlines()[-1]


def test_a_missing_extra_is_named(flags):
    find_spec = importlib.util.find_spec
    with mock.patch("importlib.util.find_spec", lambda name: None if name == "peft" else find_spec(name)):
        assert "needs peft; install Ottava with its [transformers] extra" in run(f"{flags} --lora")[2]


def test_a_peft_that_misplaces_adapters_is_refused(flags, tmp_path):
    needs_peft()
    with mock.patch("importlib.metadata.version", return_value="0.21.1"):
        status, _, err = run(f"{flags} --lora")
    assert status == 2 and "needs peft 0.22 or later, and this is 0.21.1" in err
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_pretrained_model_learns_a_manner_of_answering_in_fp8(tmp_path, capsys):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        transformers.AutoConfig.from_pretrained(name)
    except OSError:
        pytest.skip("needs the Hub")
    *chats, unseen = (chat(f"What is {n} plus 2?", f"By my abacus, {n + 2}, good friend.") for n in range(21))
    data = json_lines(tmp_path / "a.jsonl", chats)
    flags = f"--data {data} --out {tmp_path}/out --steps 3 --batch 1 --context 128 --lr 1e-4 --json"
    assert main(["train", "--model", name, *flags.split()]) == 0
    (result,) = json.loads(capsys.readouterr().out).values()
    assert result["held_out_loss"] < 0.75 * result["initial_held_out_loss"]
    model, notes = load(tmp_path / "out", output_loading_info=True)
    assert not any(notes.values())
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    ids = exported.apply_chat_template(unseen["messages"], return_tensors="pt")["input_ids"]
    with torch.no_grad():
        assert model(ids, labels=ids).loss < load(name)(ids, labels=ids).loss
