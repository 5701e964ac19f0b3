"""What can be known of Blackwell without one: no GEMM is emulated, and each compiles to a block-scaled instruction."""

import itertools
import re
import sys
from unittest import mock

import pytest
import torch
from support.common import step, under
from support.experts import FORMATS, expert_mlp, expert_step
from support.hardware import GPUS
from support.programs import python

import ottava
import ottava.pytorch as te
from ottava.common.attention import FAR, Band, Problem
from ottava.kernels.runtime import device, launch
from ottava.pytorch.attention import backends
from ottava.pytorch.runtime import internals

pytest.importorskip("triton")
NAMES = ["mxfp8", "mxfp8-hybrid", "nvfp4", "mxfp4", "block"]


def walk(name):
    """Steps of dense and expert layers, with BF16 and FP32 parameters, with and without accumulation."""
    with ottava.explain() as report:
        for dtype, accumulate in itertools.product((torch.bfloat16, torch.float32), (False, True)):
            options = {"device": "meta", "params_dtype": dtype, "fuse_wgrad_accumulation": accumulate}
            experts = expert_mlp(4, 256, 256, "meta", dtype, accumulate_into_main_grad=accumulate)
            sizes, probs = (
                torch.empty(4, dtype=torch.int64, device="meta"),
                torch.empty(500, dtype=dtype, device="meta"),
            )
            for layer, extra in (te.Linear(256, 512, **options), ()), (experts, (sizes, probs, sizes)):
                for parameter in layer.parameters():
                    parameter.main_grad = torch.empty_like(parameter, dtype=torch.float32)
                with under(FORMATS[name]()):
                    out = layer(torch.empty(500, 256, dtype=dtype, device="meta", requires_grad=True), *extra)
                out.backward(torch.empty_like(out))
    return report


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("sm", [100, 120])
def test_no_gemm_is_emulated(sm, name, monkeypatch):
    """Meta tensors put torch's calls through its own checks, which leave out the number of swizzles."""
    calls, scaled_mm = [], internals.scaled_mm_v2
    monkeypatch.setitem(device.hardware_by_device, torch.device("meta"), GPUS[sm])
    monkeypatch.setattr(launch.Launch, "__call__", lambda *_: None)
    monkeypatch.setattr(internals, "scaled_mm_v2", lambda *args, **out: calls.append(args) or scaled_mm(*args, **out))
    report = walk(name)
    assert not report.emulated and report.backends("grouped_gemm") == {"scaled"}
    assert ("scaled" in report.backends("grouped_epilogue")) == name.startswith("mxfp8")
    # Torch takes neither MXFP4, 128-blocks nor E5M2 here, nor a bias beside an FP32 result.
    assert report.backends("gemm") == ({"scaled"} if name in ("mxfp4", "block") else {"cublaslt", "scaled"})
    if name in ("mxfp8", "nvfp4"):
        assert {args[-1] for args in calls} == {torch.bfloat16, torch.float32}
    assert all(len({len(entries) for entries in args[2:8]}) == 1 for args in calls)


@pytest.mark.parametrize(("sm", "backend"), [(100, "cudnn-frontend"), (120, "triton")])
def test_packed_attention_goes_backward_where_cudnn_can(sm, backend):
    problem = Problem("bfloat16", (128, 128), Band(FAR, 0), "packed", backward=True)
    assert backends.attend_grad.dispatcher.choose(problem, GPUS[sm]._replace(cudnn_frontend=(1, 26))).name == backend


@pytest.mark.slow
@pytest.mark.parametrize("sm", [100, 120])
def test_each_gemm_compiles_to_a_block_scaled_instruction(sm):
    python("-P", __file__, "block_scaled", sm)


@pytest.mark.slow
@pytest.mark.parametrize("sm", [80, 89, 90, 121])
def test_no_kernel_lets_triton_widen_e5m2_to_bf16(sm):
    """Triton's own conversion makes finite numbers of NaN and Inf."""
    python("-P", __file__, "keeps_nan", sm)


def experts_step(name, activation=None, width=256, **options):
    x, sizes = torch.empty(500, 256, dtype=torch.bfloat16, device="meta"), torch.empty(4, device="meta").long()
    module = expert_mlp(4, 256, width, "meta", x.dtype, activation, **options)
    expert_step(module, x, sizes, x[:, 0].clone(), FORMATS[name](), grad=x)


def keeps_nan(sm):
    from support.offline import compiling

    GPUS.setdefault(sm, GPUS[120]._replace(capability=sm))
    layer = te.Linear(72, 72, params_dtype=torch.bfloat16, device="meta")
    x = torch.empty(33, 72, dtype=torch.bfloat16, device="meta")
    forced = [{}, dict.fromkeys(["gemm", "grouped_gemm", "grouped_epilogue"], "scaled")] if sm == 90 else [{}]
    with compiling(sm) as built:
        for name, chosen in [("current", {}), *(("mxfp8-hybrid", each) for each in forced)]:
            with ottava.force(**chosen):
                step(layer, x, FORMATS[name](), grad=x)
                experts_step(name)
    conversions = [line for kernel in built for line in kernel.asm["ttgir"].splitlines() if "tt.fp_to_fp" in line]
    assert not [line for line in conversions if re.search(r"f8E5M2.* -> .*xbf16", line)]
    assert sm < 90 or any(re.search(r"f8E5M2.* -> .*xf32", line) for line in conversions)


def block_scaled(sm):
    from support.offline import compiling

    with compiling(sm) as built:
        compile_ = launch.Launch.__call__

        def only(word):
            """Launches of the kernels with this in their name compile, and the others do nothing."""
            return mock.patch.object(
                launch.Launch, "__call__", lambda self, *args: word in self.kernel.__name__ and compile_(self, *args)
            )

        with only("gemm"):
            for name in NAMES:
                walk(name)
        with only("epilogue"):
            for activation in te.ops.ScaledSwiGLU(32), te.ops.ScaledClampedQGeGLU(1), te.ops.ScaledSReLU():
                experts_step("mxfp8-hybrid", activation, 192, bias=True)
    assert {kernel.name for kernel in built} == {"scaled_gemm_kernel", "scaled_gemm_epilogue_kernel"}
    for kernel in built:
        products = [line for line in kernel.asm["ptx"].splitlines() if "tcgen05.mma" in line or "mma.sync" in line]
        assert products and all(".block_scale" in line for line in products), kernel.constants
        assert kernel.shared <= GPUS[sm].shared_memory and not kernel.stack, (str(kernel), kernel.constants)
    print(f"{len(built)} kernels")


if __name__ == "__main__":
    globals()[sys.argv[1]](int(sys.argv[2]))
