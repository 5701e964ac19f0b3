"""`convert(keep_casts=True)` on whole models: fused layers, experts, `Conv1D` and the FP8 head."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support.common import assert_identical
from torch.utils.flop_counter import FlopCounterMode

import ottava

transformers = pytest.importorskip("transformers")

from support.models import build, tokens  # noqa: E402

NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}


def twins(kind, device, name):
    plain = build(kind, device, **NO_DROPOUT if kind == "gpt2" else {})
    models = copy.deepcopy(plain), plain
    for model in models:
        ottava.convert(model, name, min_features=1, quantize_head=True, keep_casts=model is not plain)
    return models


def counted(report, *ops):
    return sum(calls for decision, calls in report.calls.items() if decision.op in ops)


def with_labels(model, ids):
    return model(input_ids=ids, labels=ids).loss


def from_logits(model, ids):
    return F.cross_entropy(model(input_ids=ids).logits.flatten(0, 1), ids.flatten())


@pytest.mark.parametrize(
    ("kind", "name", "loss_of", "weights"),
    [  # `weights` counts the head, and each layer's stacks: q, k and v are one, and so are gate and up
        ("qwen3_moe", "block", with_labels, 9),
        pytest.param("llama", "current", with_labels, 9, marks=pytest.mark.slow),
        pytest.param("llama", "mxfp8", from_logits, 9, marks=pytest.mark.slow),
        pytest.param("gpt_oss", "current", with_labels, 9, marks=pytest.mark.slow),
        pytest.param("gpt2", "rowwise", with_labels, 9, marks=pytest.mark.slow),
    ],
)
def test_accumulating_gradients(device, kind, name, loss_of, weights):
    models, ids = twins(kind, device, name), tokens(device, batch=2, length=8)
    optimizers = [torch.optim.AdamW(model.parameters(), lr=0.01, fused=True) for model in models]
    for _ in range(2):
        reports = []
        for microbatch in ids, ids.flip(1):
            with ottava.explain() as report:
                loss = loss_of(models[0], microbatch)
                loss.backward()
            reports.append(report)
            assert_identical(loss, want := loss_of(models[1], microbatch))
            want.backward()
        assert_identical(*[[parameter.grad for parameter in model.parameters()] for model in models])
        first, later = (counted(report, "cast", "grouped_cast") for report in reports)
        assert first - later == weights == counted(reports[1], "weight_cast")
        assert reports[1].backends("weight_cast") == {"kept"}
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


@pytest.mark.slow
def test_the_head_with_and_without_its_loss_under_checkpoints(device):
    """Its loss pads the vocabulary, so neither use may get the other's cast."""
    models, ids = twins("llama", device, "current"), tokens(device)
    for model in models:
        model.gradient_checkpointing_enable()
    for loss_of in with_labels, from_logits, from_logits, with_labels:
        for model in models:
            with torch.autocast(device.type, torch.bfloat16):
                loss = loss_of(model, ids)
            loss.backward()
        assert_identical(*[[parameter.grad for parameter in model.parameters()] for model in models])


@pytest.mark.slow
def test_a_dispatch_mode_around_the_forward_pass_alone(device):
    """The checkpoints replay outside it, and must find that the same tensors are saved."""
    models, ids = twins("llama", device, "block"), tokens(device)
    for model in models:
        model.gradient_checkpointing_enable({"use_reentrant": False})
        with FlopCounterMode(display=False):
            loss = with_labels(model, ids)
        loss.backward()
    assert_identical(*[[parameter.grad for parameter in model.parameters()] for model in models])


@pytest.mark.slow
def test_the_trainer(device, tmp_path):
    models, rows = twins("llama", device, "current"), tokens("cpu", batch=12)
    options = {
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 3,
        "max_steps": 3,
        "learning_rate": 0.01,
    }
    casts = []
    for model in models:
        arguments = transformers.TrainingArguments(tmp_path, save_strategy="no", report_to="none", **options)
        data = [{"input_ids": row, "labels": row} for row in rows]
        with ottava.explain() as report:
            transformers.Trainer(model, arguments, train_dataset=data).train()
        casts.append(counted(report, "cast"))
    assert_identical(*[model.state_dict() for model in models])
    assert casts[0] < casts[1]
