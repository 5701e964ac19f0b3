"""Converted models under the trainers that people use, each against the same run unconverted.

All runs use SGD, so that what a run changes in the weights is linear in its gradients.
"""

import contextlib
import copy
import itertools
import os
from importlib.util import find_spec
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support.common import assert_identical, error
from support.ranks import DEVICE, on_ranks

import ottava

transformers = pytest.importorskip("transformers")
pytest.importorskip("accelerate")
pytestmark = pytest.mark.slow

from support.models import VOCABULARY, assert_close, build, pair, tokens, trained  # noqa: E402

from ottava.integrations.transformers import head  # noqa: E402

RATE = 0.05
# With small weights, and every expert chosen, rounding flips no routing and its errors stay small.
CALM = {"initializer_range": 0.05, "num_experts_per_tok": 4}
FP8_ERROR = 0.2  # of the change to all weights together


@contextlib.contextmanager
def watched():
    """An `explain` in which to compute the logits of a call with labels is a failure."""
    refusal = AssertionError("the logits were computed")
    with mock.patch.object(head._HeadCall, "values", side_effect=refusal), ottava.explain() as report:
        yield report


def assert_ran(report, recipe, shared=True, loss=True, experts=False):
    """`shared` is whether q, k and v are one GEMM in every layer, as are gate and up. Otherwise none are."""
    assert report.backends("sharing") == {"shared"} if shared else "shared" not in report.backends("sharing")
    assert not shared or (report.backends("heads") and report.backends("heads_grad"))
    assert all(report.backends(op) for op in ("attention", "attention_grad", "norm"))
    assert bool(report.backends("linear_cross_entropy")) == loss
    assert bool(report.backends("grouped_gemm")) == experts
    for op in ("gemm", "grouped_gemm") if experts else ("gemm",):
        assert any("e4m3" in decision.problem.lower() for decision in report if decision.op == op) == (recipe != "bf16")


def weights(model):
    whole = {name: getattr(p, "full_tensor", p.clone)() for name, p in model.named_parameters() if p.requires_grad}
    return {name: weight.detach() for name, weight in whole.items()}


def since(before, after):
    return {name: after[name] - before[name] for name in before}


def assert_same_changes(got, want, recipe, rounding=1e-3):
    """Unquantized, each weight agrees, as far as a small change to an FP32 number shows."""
    if recipe == "bf16":
        return assert_close(got, want, rounding)
    got, want = (torch.cat([changes[name].flatten() for name in want]) for changes in (got, want))
    assert 1e-3 < error(got, want) < FP8_ERROR


def documents(count=16):
    """Of many lengths, so that microbatches differ in their numbers of labels."""
    lengths = [3 + 7 * index % 16 for index in range(count)]
    return [row[:length].tolist() for row, length in zip(tokens("cpu", count), lengths)]


def tokenizer():
    import tokenizers

    words = tokenizers.models.WordLevel({str(index): index for index in range(VOCABULARY)}, unk_token="1")
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="0", eos_token="1"
    )


def options(folder, **changes):
    return {
        "output_dir": folder, "use_cpu": DEVICE.type == "cpu", "max_steps": 2, "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2, "optim": "sgd", "learning_rate": RATE, "max_grad_norm": 0, "bf16": False,
        "save_strategy": "no", "report_to": "none", "disable_tqdm": True, "logging_steps": 1,
    } | changes  # fmt: skip


def trainer_of(model, folder, compute_metrics=None, **changes):
    rows = [{"input_ids": document} for document in documents()]
    collator = transformers.DataCollatorForLanguageModeling(tokenizer(), mlm=False)
    arguments = transformers.TrainingArguments(**options(folder, **changes))
    return transformers.Trainer(model, arguments, collator, rows, rows, compute_metrics=compute_metrics)


def changes_by(trainer, **arguments):
    before = weights(trainer.model)
    trainer.train(**arguments)
    return since(before, weights(trainer.model))


def logged(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if name in entry]


@pytest.mark.parametrize(
    ("kind", "recipe", "changes"),
    [
        ("llama", "bf16", {}),
        ("qwen3_moe", "bf16", {"gradient_checkpointing": True}),
        ("gemma3_text", "bf16", {"bf16": True}),
        ("qwen3_moe", "block", {"bf16": True, "gradient_checkpointing": True}),
    ],
    ids=str,
)
def test_trainer(device, tmp_path, kind, recipe, changes):
    ours, theirs = (trainer_of(model, tmp_path, **changes) for model in pair(kind, device, recipe, **CALM))
    with watched() as report:
        got = changes_by(ours)
    assert ours.model_accepts_loss_kwargs  # so the loss was divided by `num_items_in_batch`
    assert_ran(report, recipe, experts=kind == "qwen3_moe")
    narrow = "bf16" in changes
    assert_same_changes(got, changes_by(theirs), recipe, 0.05 if narrow else 1e-3)
    assert logged(ours, "loss") == pytest.approx(logged(theirs, "loss"), rel=1e-2 if narrow else 1e-5)


def test_trainer_evaluates_with_metrics_and_without(device, tmp_path):
    def metrics(prediction):
        return {"top": prediction.predictions.max(2)[prediction.label_ids >= 0].mean().item()}

    models = pair("gemma3_text", device, final_logit_softcapping=2.0)
    got, want = (trainer_of(model, tmp_path, metrics).evaluate() for model in models)
    assert (got["eval_loss"], got["eval_top"]) == pytest.approx((want["eval_loss"], want["eval_top"]), rel=1e-5)
    with watched():
        assert trainer_of(models[0], tmp_path).evaluate()["eval_loss"] == pytest.approx(want["eval_loss"], rel=1e-5)


def test_trainer_smooths_labels_with_the_logits(device, tmp_path):
    models = pair("llama", device)
    assert_same_changes(*(changes_by(trainer_of(m, tmp_path, label_smoothing_factor=0.1)) for m in models), "bf16")


@pytest.mark.parametrize("recipe", ["block", "delayed"])
@pytest.mark.parametrize("kind", ["llama", "gpt_oss"])
def test_trainer_saves_and_resumes(device, tmp_path, kind, recipe):
    """Not Qwen3-MoE: `Trainer` saves its experts one by one, and restores none, even in an unconverted model."""
    whole, resumed = (pair(kind, device, recipe, tie_word_embeddings=True)[0] for _ in range(2))
    trainer_of(whole, tmp_path, max_steps=3, save_strategy="steps", save_steps=2).train()
    trainer_of(resumed, tmp_path, max_steps=3).train(resume_from_checkpoint=tmp_path / "checkpoint-2")
    assert_close(weights(resumed), weights(whole), 1e-6)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-3").to(device)
    assert loaded.config._attn_implementation != "ottava"
    assert_identical(weights(loaded), weights(whole))


def sft_trainer_of(model, folder, peft_config=None, **changes):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    rows = datasets.Dataset.from_dict({"input_ids": documents(8)})
    arguments = trl.SFTConfig(**options(folder, max_length=32, **changes))
    with mock.patch.dict(os.environ, CI="1"):  # or TRL reports its use to the hub
        return trl.SFTTrainer(
            model, arguments, train_dataset=rows, processing_class=tokenizer(), peft_config=peft_config
        )


@pytest.mark.parametrize(
    ("kind", "recipe", "changes"),
    [
        ("llama", "bf16", {}),
        ("gemma3_text", "bf16", {"padding_free": True}),
        ("gpt_oss", "bf16", {}),
        ("qwen3_moe", "block", {}),
    ],
    ids=str,
)
def test_sft_trainer_keeps_packed_documents_apart(device, tmp_path, kind, recipe, changes):
    """Each step takes all documents, so packing them must change nothing."""
    ours, theirs = pair(kind, device, recipe, router_aux_loss_coef=0.0, **CALM)
    everything = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 1}
    ours = sft_trainer_of(ours, tmp_path, packing=True, **everything, **changes)
    assert len(ours.train_dataset) < 4
    with watched() as report:
        got = changes_by(ours)
    assert_ran(report, recipe, loss=False, experts=kind in ("gpt_oss", "qwen3_moe"))  # the head is TRL's
    assert_same_changes(got, changes_by(sft_trainer_of(theirs, tmp_path, **everything)), recipe)


def lora(**changes):
    settings = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False, "task_type": "CAUSAL_LM"}
    return pytest.importorskip("peft").LoraConfig(**settings | changes)


def with_lora(model, **changes):
    torch.manual_seed(3)
    return pytest.importorskip("peft").get_peft_model(model, lora(**changes))


def test_sft_trainer_adds_lora_and_the_routers_loss(device, tmp_path):
    trainers = []
    for model in pair("mixtral", device, output_router_logits=True, router_aux_loss_coef=0.5):
        torch.manual_seed(3)
        trainers.append(sft_trainer_of(model, tmp_path, lora(target_modules=["q_proj", "v_proj"]), packing=True))
    with watched() as report:
        got = changes_by(trainers[0])
    assert_ran(report, "bf16", shared=False, loss=False, experts=True)
    assert_same_changes(got, changes_by(trainers[1]), "bf16")


@pytest.mark.parametrize("recipe", ["bf16", "block"])
@pytest.mark.parametrize("order", ["convert first", "lora first"])
@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_lora(device, tmp_path, kind, order, recipe):
    base, ids = build(kind, device, **CALM), tokens(device)
    ours, theirs = copy.deepcopy(base), with_lora(copy.deepcopy(base))
    if order == "convert first":
        ottava.convert(ours, recipe, min_features=1)
    ours = with_lora(ours)
    if order == "lora first":
        ottava.convert(ours, recipe, min_features=1)
    assert all(type(module) is torch.nn.Linear for name, module in ours.named_modules() if name.endswith("A.default"))

    with watched() as report, ottava.Monitor(ours) as monitor:
        got = changes_by(trainer_of(ours, tmp_path, gradient_checkpointing=True))
    assert_ran(report, recipe, shared=False, experts=kind == "qwen3_moe")
    quantized = {name for (name, _), seen in monitor.read().items() if "e4m3" in seen.format.lower()}
    assert not any("lora" in name for name in quantized)
    assert sum("self_attn" in name for name in quantized) == (0 if recipe == "bf16" else 8)
    assert_same_changes(got, changes_by(trainer_of(theirs, tmp_path)), recipe)

    ours.save_pretrained(tmp_path / "adapter")
    loaded = type(ours).from_pretrained(base, tmp_path / "adapter").merge_and_unload()
    merged = ours.merge_and_unload().requires_grad_()
    assert_identical(merged.state_dict(), loaded.state_dict())
    with ottava.explain() as report:
        got = trained(merged, ids)
    assert_ran(report, recipe, experts=kind == "qwen3_moe")
    assert_same_changes(got, trained(loaded.requires_grad_(), ids), recipe)


def own_batches():
    """Two steps of two microbatches, which differ from rank to rank."""
    return tokens(DEVICE, 16).view(2, 2, 2, 2, -1)[dist.get_rank()]


def changes_in_a_loop(model):
    before, optimizer = weights(model), torch.optim.SGD(model.parameters(), RATE)
    for step in own_batches():
        for ids in step:
            model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return since(before, weights(model))


def fully_sharded(model):
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh(DEVICE.type, (dist.get_world_size(),))
    for layer in model.model.layers:
        fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def data_parallel(sharded, kind, recipe, tied):
    wrap = fully_sharded if sharded else torch.nn.parallel.DistributedDataParallel
    ours, theirs = pair(kind, DEVICE, recipe, tie_word_embeddings=tied, **CALM)
    if tied:
        ours.gradient_checkpointing_enable()
    with watched() as report:
        got = changes_in_a_loop(wrap(ours))
    assert_ran(report, recipe, experts=kind != "llama")
    assert_same_changes(got, changes_in_a_loop(wrap(theirs)), recipe)


@pytest.mark.parametrize(
    ("kind", "recipe", "tied"),
    [("llama", "bf16", False), ("llama", "bf16", True), ("gpt_oss", "bf16", False), ("qwen3_moe", "block", True)],
)
def test_fsdp2(kind, recipe, tied):
    on_ranks(2, data_parallel, True, kind, recipe, tied)


@pytest.mark.parametrize(("kind", "recipe", "tied"), [("qwen3_moe", "bf16", True), ("llama", "delayed", False)])
def test_ddp(kind, recipe, tied):
    on_ranks(2, data_parallel, False, kind, recipe, tied)


ZERO3 = {
    "train_micro_batch_size_per_gpu": 2,
    "gradient_accumulation_steps": 2,
    "zero_allow_untested_optimizer": True,
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 100_000},
}


def changes_under_zero3(deepspeed, folder, recipe, whole_layers=False):
    """`from_pretrained` builds the model inside `zero.Init`, so `convert` meets weights that are partitioned.

    DeepSpeed's hooks gather one linear at a time, unless told to take `whole_layers`.
    """

    def gathered():
        with deepspeed.zero.GatheredParameters(list(model.parameters())):
            return weights(model)

    settings = transformers.integrations.HfDeepSpeedConfig(ZERO3)  # transformers refers to it weakly
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).train()
    assert settings.is_zero3() and not any(parameter.numel() for parameter in model.parameters())
    if recipe is not None:
        assert not ottava.convert(model, recipe, min_features=1).unfused
    if whole_layers:
        deepspeed.utils.set_z3_leaf_modules(model, [type(model.model.layers[0])])
    before, optimizer = gathered(), torch.optim.SGD(model.parameters(), RATE)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=ZERO3)
    for ids in own_batches().flatten(0, 1):
        engine.backward(engine(input_ids=ids, labels=ids).loss)
        engine.step()
    return since(before, gathered())


def zero3(cases):
    rank = str(dist.get_rank())
    with mock.patch.dict(os.environ, DS_ACCELERATOR="cpu", RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2"):
        import deepspeed

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # gloo needs no compiler
        deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
        for folder, experts in cases:
            want = changes_under_zero3(deepspeed, folder, None)
            for recipe, whole_layers in itertools.product(("bf16", "block"), (False, True)):
                with watched() as report:
                    got = changes_under_zero3(deepspeed, folder, recipe, whole_layers)
                assert_ran(report, recipe, shared=whole_layers, experts=experts)
                assert_same_changes(got, want, recipe)


@pytest.mark.skipif(not find_spec("deepspeed") or DEVICE.type != "cpu", reason="needs DeepSpeed's CPU accelerator")
def test_zero3(tmp_path):
    """One world serves all cases, since DeepSpeed holds on to its process groups."""
    cases = {"llama": False, "qwen3_moe": True, "gpt_oss": True, "deepseek_v3": True}
    for kind, experts in cases.items():
        build(kind, "cpu", tie_word_embeddings=not experts, **CALM).save_pretrained(tmp_path / kind)
    on_ranks(2, zero3, [(tmp_path / kind, experts) for kind, experts in cases.items()])
