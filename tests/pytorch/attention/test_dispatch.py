"""Which backend is chosen, and why: on made-up hardware, so every boundary is tested without a GPU."""

import logging

import pytest
import torch
from support.hardware import GPUS

import ottava
import ottava.pytorch as te
from ottava.common import cudnn
from ottava.common.attention import FAR, Band, Problem, Switches
from ottava.pytorch.attention.backends import attend, attend_grad

CAUSAL, WINDOW = Band(FAR, 0), Band(100, 0)
TRAINING = Problem("bfloat16", (256, 256), CAUSAL, backward=True)
INFERENCE = TRAINING._replace(backward=False)
PACKED = TRAINING._replace(storage="packed")


def gpu(sm, release=(9, 25, 0), frontend=(1, 26), **changes):
    return GPUS[90]._replace(capability=sm, cudnn=release, cudnn_frontend=frontend, **changes)


def chosen(problem, hardware):
    return (attend_grad if problem.backward else attend).dispatcher.choose(problem, hardware).name


# Each line is one boundary: a case that cuDNN takes, the nearest that it does not, and words from its reason.
BOUNDARIES = [
    ((TRAINING, gpu(100, (9, 23, 0))), (TRAINING, gpu(100, (9, 22, 9))), "cuDNN 9.23"),
    ((TRAINING, gpu(100, frontend=(1, 24))), (TRAINING, gpu(100, frontend=(1, 23))), "frontend 1.24"),
    ((PACKED, gpu(103)), (PACKED, gpu(103, (9, 24, 9))), "cuDNN 9.25"),
    ((PACKED, gpu(100)), (PACKED, gpu(100, frontend=(1, 25))), "frontend 1.26"),
    ((TRAINING, gpu(109)), (TRAINING, gpu(110)), "on SM110"),
    ((INFERENCE, gpu(120)), (TRAINING, gpu(120)), "on SM120"),
    ((TRAINING, gpu(90)), (TRAINING, gpu(89)), "on SM89"),
    ((TRAINING, gpu(90, (9, 5, 0))), (TRAINING, gpu(90, (9, 4, 0))), "cuDNN 9.5"),
    ((INFERENCE, gpu(90, (9, 1, 0))), (INFERENCE, gpu(90, (9, 0, 0))), "cuDNN 9.1"),
    ((INFERENCE, gpu(100, (9, 9, 0))), (INFERENCE, gpu(100, (9, 8, 0))), "cuDNN 9.9"),
    ((TRAINING, gpu(90, (9, 10, 2))), (TRAINING, gpu(90, (9, 10, 1))), "not 9.10.0 or 9.10.1"),
    ((TRAINING._replace(band=WINDOW), gpu(100)), (TRAINING._replace(band=Band(100, 5)), gpu(100)), "causal windows"),
    ((TRAINING._replace(band=Band()), gpu(100)), (TRAINING._replace(dims=(264, 264)), gpu(90)), "264"),
    ((TRAINING._replace(dims=(192, 128)), gpu(90)), (TRAINING._replace(dims=(256, 128)), gpu(90)), "256/128"),
    ((TRAINING._replace(dims=(192, 128)), gpu(100)), (TRAINING._replace(dims=(192, 192)), gpu(100)), "192/192"),
    ((PACKED, gpu(90, (9, 5, 0))), (PACKED._replace(grouped=True), gpu(90, (9, 5, 0))), "cuDNN 9.6"),
    ((PACKED, gpu(90)), (PACKED._replace(lengths="unknown"), gpu(90)), "see no key"),
    *[
        ((TRAINING._replace(features=(name,)), gpu(90)), (TRAINING._replace(features=(name,)), gpu(100)), name)
        for name in ("bias", "ALiBi", "dropout", "sinks")
    ],
]


@pytest.mark.parametrize(("taken", "refused", "words"), BOUNDARIES)
def test_cudnn_boundary(taken, refused, words):
    assert cudnn.frontend_declines(*taken) is None
    assert words in cudnn.frontend_declines(*refused)
    assert chosen(*refused) != "cudnn-frontend"


@pytest.mark.parametrize(
    ("changes", "hardware", "backend"),
    [
        ({}, gpu(90), "hopper"),
        ({"dims": (80, 80)}, gpu(90), "hopper"),
        ({"dims": (80, 80), "backward": False}, gpu(90), "hopper"),
        ({"dims": (160, 160)}, gpu(90), "hopper"),
        ({"dims": (160, 160), "backward": False}, gpu(90), "cudnn"),
        ({"dims": (32, 32)}, gpu(90), "hopper"),
        ({"dims": (32, 32), "backward": False}, gpu(90), "cudnn"),
        ({"dims": (16, 16)}, gpu(90), "cudnn"),
        ({"dims": (72, 72)}, gpu(90), "cudnn"),
        ({"dims": (72, 72), "many_keys": True}, gpu(90), "hopper"),
        ({"dims": (72, 72), "band": WINDOW}, gpu(90), "hopper"),
        ({"dims": (192, 128)}, gpu(90), "hopper"),
        ({"size": "decode", "backward": False}, gpu(90), "triton"),
        ({"aligned": False}, gpu(90), "triton"),
        ({"features": ("ALiBi", "dropout", "softcap")}, gpu(90), "hopper"),
        ({"features": ("bias",)}, gpu(90), "triton"),
        ({"features": ("FP8",)}, gpu(90), "hopper"),
        ({"features": ("FP8",), "dims": (128, 128)}, gpu(100), "cudnn"),
        ({"dims": (512, 512)}, gpu(90), "triton"),
        ({"dims": (576, 512)}, gpu(90), "reference"),
        ({"storage": "packed"}, gpu(90, triton=()), "cudnn-frontend"),
        ({"storage": "packed"}, gpu(100), "cudnn-frontend"),
        ({"storage": "packed"}, gpu(100, frontend=()), "triton"),
        ({}, gpu(100), "cudnn-frontend"),
        ({}, gpu(120), "triton"),
        ({"dims": (128, 128)}, gpu(80), "cudnn"),
        ({"features": ("FP8",), "backward": False}, gpu(80), "triton-decoded"),
        ({"switches": Switches(deterministic=True)}, gpu(90), "hopper"),
        ({"switches": Switches(deterministic=True), "dims": (128, 128)}, gpu(90), "hopper"),
        ({"switches": Switches(deterministic=True), "features": ("bias", "summed bias")}, gpu(90), "reference"),
        ({"switches": Switches(kernels=False)}, gpu(90), "cudnn"),
        ({"switches": Switches(cudnn=False), "dims": (72, 72)}, gpu(90), "hopper"),
        ({"switches": Switches(cudnn=False, kernels=False)}, gpu(90), "reference"),
    ],
)
def test_choice(changes, hardware, backend):
    assert chosen(TRAINING._replace(**changes), hardware) == backend


def test_backward_keeps_the_switches_of_its_forward(monkeypatch):
    layer, x = te.DotProductAttention(2, 8), torch.randn(5, 1, 2, 8, requires_grad=True)
    out = layer(x, x, x)
    monkeypatch.setenv("NVTE_UNFUSED_ATTN", "0")
    out.sum().backward()
    with pytest.raises(ottava.BackendError, match="reference is switched off by NVTE_UNFUSED_ATTN=0"):
        layer(x, x, x)


@pytest.mark.parametrize("level", [0, 1, 2])
def test_debug_logs_each_choice_once(level, monkeypatch, caplog):
    monkeypatch.setenv("NVTE_DEBUG", "1")
    monkeypatch.setenv("NVTE_DEBUG_LEVEL", str(level))
    x = torch.randn(20, 1, 2, 8)
    with caplog.at_level(logging.INFO):
        for _ in range(2):
            te.DotProductAttention(2, 8)(x, x, x)
    assert caplog.text.count("(float32, d=8/8, dense, causal): reference") == (level > 0)
    assert ("not cudnn: needs an NVIDIA GPU" in caplog.text) == (level > 1)
