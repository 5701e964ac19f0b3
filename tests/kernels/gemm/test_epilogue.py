"""The activation and the cast in the grouped GEMM's epilogues: the same bits as when they run apart, or a reason."""

import copy
import random

import pytest
import torch
from support.common import assert_identical, kernel_error, output_grad
from support.experts import FORMATS, expert_mlp, expert_step
from support.hardware import GPUS, ON_GPU

import ottava
from ottava.kernels.runtime import device as devices
from ottava.pytorch import ops

BF16 = torch.bfloat16
ACTIVATIONS = {
    "swiglu": ops.ScaledSwiGLU,
    "interleaved": lambda: ops.ScaledSwiGLU(32),
    "clamped": lambda: ops.ScaledClampedQGeGLU(1, limit=0.5),
    "situ": lambda: ops.ScaledSiTUGLU(64),
    "recomputed": lambda: ops.ScaledSReLU(activation_recompute_in_mlp=True),
    "runs of 8": lambda: ops.ScaledSwiGLU(8),
}
CASES = [(name, "swiglu") for name in ("none", "delayed", "current", "block", "block-hybrid", "mxfp8-hybrid")]
CASES += [("block", "interleaved"), ("delayed-e4m3", "clamped"), ("none", "situ"), ("mxfp8", "recomputed")]


@pytest.mark.parametrize(
    ("name", "activation"),
    [case if ON_GPU or case == ("block", "swiglu") else pytest.param(*case, marks=pytest.mark.slow) for case in CASES],
)
def test_same_bits_as_apart(hopper_device, name, activation):
    """With empty and ragged groups, a tail of NaN, half a last tile, and several tiles for each processor."""
    device = hopper_device
    sizes = [random.Random(i).choice([0, 1, 60, 65, 128, 200, 2300]) for i in range(48)] if ON_GPU else [1, 0, 200]
    module = expert_mlp(len(sizes), 272, 384, device, BF16, ACTIVATIONS[activation](), bias=activation != "swiglu")
    x, probs = (torch.randn(sum(sizes) + 200, *width, device=device, dtype=BF16) for width in ([272], []))
    grad, results = output_grad(x), []
    x[-200:] = probs[-200:] = grad[-200:] = torch.nan
    for backend in ("gluon" + "-decoded" * ("mx" in name), "apart"):
        twin = copy.deepcopy(module)
        with ottava.force(grouped_epilogue=backend):
            steps = [expert_step(twin, x, sizes, probs, FORMATS[name](), grad=grad) for _ in range(2)]
        results.append(steps[-1] | twin.state_dict())
    assert kernel_error(*(result.pop("probs") for result in results)) < 2**-10  # summed in another order
    assert_identical(*results)


def hopper_launches(monkeypatch, name, activation="swiglu", width=128):
    """The arguments of each GEMM that a step would launch on an H100."""
    pytest.importorskip("triton")
    launches = []
    monkeypatch.setitem(devices.hardware_by_device, torch.device("meta"), GPUS[90])
    monkeypatch.setattr("ottava.kernels.runtime.launch.Launch.__call__", lambda *call: launches.append(call))
    module = expert_mlp(4, 128, width, "meta", BF16, ACTIVATIONS[activation]())
    x, sizes = torch.empty(300, 128, dtype=BF16, device="meta"), torch.empty(4, dtype=torch.int64, device="meta")
    expert_step(module, x, sizes, x[:, 0].clone(), FORMATS[name](), grad=x)
    return [args for launch, _, _, *args in launches if launch.kernel.__name__ == "hopper_gemm_kernel"]


@pytest.mark.parametrize("name", ["delayed", "block-hybrid"])
def test_the_gluon_kernel_is_handed_gradients_as_e5m2(monkeypatch, name):
    """It reads each operand by its descriptor's dtype."""
    e4m3, e5m2 = torch.float8_e4m3fn, torch.float8_e5m2
    operands = [(a.base.dtype, b.base.dtype) for a, b, *_ in hopper_launches(monkeypatch, name)]
    assert operands == [(e4m3, e4m3)] * 2 + [(e5m2, e4m3)] * 4


@pytest.mark.parametrize(
    ("name", "activation", "width", "reason"),
    [
        ("block", "swiglu", 192, "needs an activation whose width is a multiple of 128"),
        ("block", "runs of 8", 128, "whose interleaving is one of (0, 1, 32, 64, 128)"),
        ("nvfp4", "swiglu", 128, "takes no amax but one of each group"),
        ("mxfp4", "swiglu", 128, "has no 2-D blocks, stochastic rounding or Hadamard transform"),
        *((name, activation, 128, None) for name, activation in CASES),
    ],
)
def test_it_is_the_default_or_says_why_not(monkeypatch, name, activation, width, reason):
    with ottava.explain() as report:
        hopper_launches(monkeypatch, name, activation, width)
    assert report.backends("grouped_epilogue") == {"apart" if reason else "gluon" + "-decoded" * ("mx" in name)}
    assert reason is None or reason in str(report)
