"""Every kernel that the layers launch compiles for each GPU, and fits it. Meta tensors check torch's ops."""

import sys

import pytest
import torch
from support.attention import Case, draw, ours
from support.common import RECIPES, step, under
from support.experts import expert_mlp, expert_step
from support.hardware import GPUS
from support.programs import python

import ottava
import ottava.pytorch as te
from ottava.common.functions import ACTIVATIONS, Heads, Norm
from ottava.common.recipe import Float8CurrentScaling, Format, NVFP4BlockScaling
from ottava.kernels.runtime import device
from ottava.pytorch.attention.heads import latent_heads, split_heads
from ottava.pytorch.attention.rope import apply_fused_qkv_rotary_pos_emb
from ottava.pytorch.functional.permute import sort_routes
from ottava.pytorch.layers.routed import routed_mlp
from ottava.pytorch.linear import calls
from ottava.pytorch.linear.chain import StageInputs
from ottava.pytorch.linear.residuals import Residual
from ottava.pytorch.linear.state import LayerState
from ottava.pytorch.module import branch
from ottava.pytorch.tensor.frozen import FrozenWeight

triton = pytest.importorskip("triton")

# The GEMM backends of a recipe: where cuBLASLt takes the shape, and where it does not.
NATIVE, DECODED = ("cublaslt", "triton"), ("decoded", "decoded")
EXPECTED = {
    80: dict.fromkeys(RECIPES, DECODED),
    90: dict.fromkeys(RECIPES, NATIVE) | dict.fromkeys(["mxfp8", "nvfp4", "mxfp4"], DECODED),
    100: dict.fromkeys(RECIPES, NATIVE) | dict.fromkeys(["block", "mxfp4"], ("scaled", "scaled")),
}
EXPECTED[100] |= dict.fromkeys(["mxfp8", "nvfp4"], ("cublaslt", "scaled"))
EXPECTED[89] = EXPECTED[90] | {"block": ("triton", "triton")}
EXPECTED[120] = EXPECTED[100]

PACKED = {"layout": "thd", "mask": "padding_causal"}
SCORED = Case(mask="arbitrary", bias="pre_scale_bias", softcap=3.0, dropout=0.1, max_logit=True)
ATTENTION = {
    "hopper": [
        *(Case((tokens,), dims=(128, 128), fp8=True) for tokens in (200, 2000)),
        Case(**PACKED, dims=(256, 256), window=(9, 0), dtype=torch.float16),
    ],
    "ordered": [Case(deterministic=True), Case(dims=(192, 128)), Case(dims=(192, 192), fp8=True)],
    "wide": [
        *(SCORED._replace(dims=(dim, dim)) for dim in (128, 512)),
        Case(dims=(256, 256), dtype=torch.float32, bias="post_scale_bias"),
        Case((1, 1), (900, 900), **PACKED, bias="alibi", dims=(128, 128)),
    ],
}


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def gemm_backend(layer, x, recipe):
    with ottava.explain() as report:
        step(layer, x, recipe, grad=torch.empty_like(x))
    return "+".join(sorted(report.backends("gemm")))


def dense(sm, name):
    place = {"device": "meta", "params_dtype": torch.bfloat16}
    mlp = te.LayerNormMLP(256, 512, normalization="RMSNorm", activation="swiglu", bias=name == "block", **place)
    odd = te.LayerNormLinear(72, 72, parameters_split=("q", "k", "v"), **place)
    backends = gemm_backend(mlp, empty(1024, 256), name), gemm_backend(odd, empty(33, 72), name)
    assert backends == (("torch", "torch") if name == "none" else EXPECTED[sm][name])
    wide = te.Linear(264, 264, fuse_wgrad_accumulation=True, device="meta")  # FP32 results need most shared memory
    wide.weight.main_grad = torch.empty_like(wide.weight)
    gemm_backend(wide, empty(512, 264).float(), name)
    table = empty(8, 1, 1, 64, dtype=torch.float32)
    for interleaved in (False, True):
        apply_fused_qkv_rotary_pos_emb(empty(8, 2, 2, 512), table, table, [256, 128, 128], interleaved=interleaved)
    in_blocks = sm == 90 and name in ("block", "mxfp8")  # the 4-bit recipes rotate, or have 2-D blocks
    return {"cast_hopper" if in_blocks else "cast", "norm", "norm_grad", "rope"}


def residual(sm, name):
    """The norm's gradient with an addend needs most shared memory in FP32."""
    mlp, x = te.LayerNormMLP(4096, 256, device="meta"), empty(64, 4096, dtype=torch.float32).requires_grad_()
    with under(name):
        branch.call(mlp, x, None, Residual(x, direct=True), last=True).backward(torch.empty_like(x))
    return {"norm_grad", "activation_amax", "gradient_amax"}


def grouped_kernel(sm):
    """On Blackwell, that of the recipes whose scales its tensor cores apply."""
    return "scaled_gemm" if sm >= 100 else "hopper_gemm" if sm == 90 else "grouped_gemm"


def grouped_cast(sm, name):
    return "grouped_cast_hopper" if (sm, name) == (90, "block") else "grouped_cast"


def experts(sm, name):
    module, x = expert_mlp(4, 256, 256, "meta", torch.bfloat16), empty(512, 256)
    expert_step(module, x, empty(4, dtype=torch.int64), empty(512), name, grad=x)
    casts = (
        [] if (sm, name) == (90, "none") else [grouped_cast(sm, name)]
    )  # there the activation is in the GEMM's epilogue
    return {"table", *casts, "grouped_gemm" if sm >= 100 and name == "current" else grouped_kernel(sm)}


def refined(sm, name):
    """NVFP4 with 4-over-6 and row scaling."""
    recipe = NVFP4BlockScaling(True, nvfp4_4over6="all", nvfp4_4over6_err_mode=name, row_scaled_activation=True)
    for layer, extra in (
        (te.Linear(256, 256, device="meta"), ()),
        (te.GroupedLinear(2, 256, 256, device="meta"), ([9, 7],)),
    ):
        with under(recipe):
            layer(empty(16, 256).float().requires_grad_(), *extra).sum().backward()
    return {"cast", "grouped_cast", "scaled_gemm" if sm >= 100 else "grouped_gemm"}


def attention(sm, name):
    backend = "triton" if name == "wide" else "hopper"
    for case in ATTENTION[name]:
        with ottava.force(attention=backend, attention_grad=backend):
            ours(case, draw(case, "meta"))
    return {"forward"}


def cached(sm, name):
    """FP8 attention on a paged cache, for a prompt and then for one token."""
    cache = te.InferenceParams(2, 600, 2, 128, torch.bfloat16, None, True, 80, 16, device="meta")
    layer = te.DotProductAttention(8, 128, 2, qkv_format="bshd", attn_mask_type="padding_causal", layer_number=1)
    for tokens in (200, 1):
        cache.pre_step({0: tokens, 1: tokens})
        with te.autocast(recipe=Float8CurrentScaling(fp8_dpa="always")):
            layer(*(empty(2, tokens, heads, 128) for heads in (8, 2, 2)), inference_params=cache)
    return {"cast", "forward"}


def by_head(sm, dim):
    """Hopper's kernels with softcap, ALiBi and dropout, alone and together."""
    from support.offline import compiling

    options = {"softcap": 50.0, "bias": "alibi", "dropout": 0.1}
    together = Case(**PACKED, window=(9, 0), **options)
    with compiling(sm) as built, ottava.force(attention="hopper", attention_grad="hopper"):
        for case in (
            *(Case(**{name: value}) for name, value in options.items()),
            together,
            together._replace(fp8=True),
        ):
            case = case._replace(dims=(int(dim), int(dim)))
            ours(case, draw(case, "meta"))
        case = Case((2000,), dims=case.dims, **options)  # many keys
        ours(case, draw(case, "meta"))
    for kernel in [kernel for kernel in built if "maxnreg" in kernel.constants]:
        loops = kernel.product_loops()
        assert len(loops) == 2 and kernel.shared <= GPUS[sm].shared_memory, kernel
        if triton.__version__.startswith("3.6."):  # the release that they are tuned for
            assert not any("STL" in loop for loop in loops), kernel
    return set()


def rounded(sm, name):
    """The FP8 backward pass writes the output's gradient both as codes and decoded."""
    from support.offline import compiling

    recipe = Float8CurrentScaling(fp8_dpa="always", fp8_format=Format[name])
    with compiling(sm) as built, ottava.force(attention="hopper", attention_grad="hopper"):
        for dim in (96, 128):
            heads = [empty(2, 700, 2, dim).requires_grad_() for _ in range(3)]
            with te.autocast(recipe=recipe):
                te.DotProductAttention(2, dim, qkv_format="bshd")(*heads).backward(empty(2, 700, 2 * dim))
    assert not any(kernel.loses_codes() for kernel in built)
    assert all("QGMMA" in kernel.sass() for kernel in built if "maxnreg" in kernel.constants)
    return set()


def queries(sm, name):
    """Hopper's forward kernel loads these into registers. It must fence before it lets TMA overwrite their stage."""
    from support.offline import compiling

    with compiling(sm) as built, ottava.force(attention="hopper"):
        te.DotProductAttention(2, 128, qkv_format="bshd")(*[empty(32, 700, 2, 128)] * 3)
    _, loads, rest = built[-1].sass().partition("LDSM")
    assert loads and "FENCE.VIEW.ASYNC" in rest.partition("SYNCS.ARRIVE")[0]
    return set()


def heads(sm, name):
    from support.offline import compiling

    norm = Norm(False, 1e-6, True)
    runs = {
        "normed": (Heads(8, 256, 256, norm=norm), Heads(4, 256, 256, norm=norm), Heads(4, 256)),
        "latent": (Heads(16, 192, 64, True), Heads(1, 512), Heads(1, 64, 64, True)),
    }[name]
    packed, table = empty(2, 99, sum(run.number * run.dim for run in runs)), empty(1, 99, runs[0].rotated)
    with compiling(sm) as built:
        outs = split_heads(packed.requires_grad_(), runs, tuple(r.norm and empty(r.dim) for r in runs), table, table)
        torch.autograd.backward(outs, [torch.empty_like(out) for out in outs])
        latent_heads(empty(2, 99, 16, 256), empty(2, 99, 1, 64), 128)
    assert built[-1].name == "join_kernel"
    assert [kernel.name for kernel in built[:2]] == ["heads_kernel", "heads_grad_kernel"]
    assert not any(kernel.stack for kernel in built)
    return set()


def routing(sm, function):
    layer = te.MoE(64, 64, 8, 2, score_function=function, device="meta", params_dtype=torch.bfloat16)
    sum(result.sum() for result in layer(empty(100, 64).requires_grad_())).backward()
    te.moe_permute(empty(100, 64), empty(100, 8, dtype=torch.bool), 200)
    layer(empty(100, 64), chosen_experts=empty(100, 2, dtype=torch.int64))
    balancing = empty(8, 100, dtype=torch.int32), empty(2, dtype=torch.float32), "fused_atomic"
    options = 2, False, None, None, None, "sigmoid", empty(8), "bytemap", None
    te.router.fused_topk_with_score_function(empty(100, 8), *options, *balancing)
    routers = {"route", "route_grad", "route_weights", "route_histogram"}
    return routers | {"count_routes", "place_routes", "compact", "spread", "combine"}


def transposed(sm, name):
    """Routed experts as gpt-oss has them: at a width that takes Hopper's epilogues, and at one that does not."""
    activation, routes = ACTIVATIONS["clamped_swiglu"]._replace(interleave=1), sort_routes(empty(300, 2).long(), 4)
    for width in (256, 320):
        shapes = (width, 2 * width), (width, width)
        linears = [StageInputs((empty(4, *shape).requires_grad_(),), (empty(4, shape[1]),)) for shape in shapes]
        layer, x = calls.Layer(LayerState(None, ("up", "down"), 4)), empty(300, width).requires_grad_()
        with under(name), ottava.explain() as report:
            routed_mlp((layer,), x, routes, None, linears, activation, transposed=True).backward(empty(600, width))
        assert report.backends("grouped_epilogue") == {"gluon" if (sm, width) == (90, 256) else "apart"}
    return {"grouped_cast", grouped_cast(sm, name), grouped_kernel(sm)}


def gathering(sm, name):
    """A routed layer, which nearly fills shared memory, and a dense product that is large enough for the same GEMM."""
    place = {"device": "meta", "params_dtype": torch.bfloat16}
    layer, x = te.MoE(256, 128, 8, 2, **place), empty(300, 256)
    with ottava.explain() as report:
        step(layer, x, name, lambda x: layer(x)[0], x)
    assert report.backends("grouped_gemm") == report.backends("grouped_epilogue") == {"gluon"}
    assert ("gluon" in gemm_backend(te.Linear(2048, 2048, **place), empty(16384, 2048), name)) == (name == "block")
    return {"hopper_gemm"}


def frozen(sm, name):
    layer = torch.nn.Linear(256, 512, device="meta", dtype=torch.bfloat16)
    ottava.convert(layer, name)
    weight = FrozenWeight.cast(layer.weight, RECIPES[name]().plan().weight.rowwise)
    layer.weight = torch.nn.Parameter(weight, requires_grad=False)
    layer(empty(64, 256).requires_grad_()).backward(empty(64, 512))
    return {"transpose"}


def loss(sm, name):
    for softcap in (None, 30.0):
        hidden, weight = empty(300, 256).requires_grad_(), empty(50257, 256).requires_grad_()
        backend = "torch" if name == "none" else "triton" if GPUS[sm].has_fp8 else "decoded"
        with under(name), ottava.force(gemm=backend):  # cuBLASLt takes no `out` of meta tensors
            te.linear_cross_entropy(hidden, weight, empty(300, dtype=torch.int64), softcap=softcap).backward()
    return {"summary", "rescale", "cast_hopper" if (sm, name) == (90, "block") else "cast"}


QUICK = [(dense, "current"), (dense, "mxfp8"), (experts, "block"), (attention, "hopper"), (queries, "fenced")]
# Between them these take every branch that depends on the GPU: casts in software, swizzled scales, and tile sizes.
EVERYWHERE = [*QUICK[:3], (dense, "block"), (dense, "nvfp4"), (attention, "wide"), (routing, "softmax")]
HOPPER = [(dense, "delayed"), (dense, "rowwise"), (dense, "mxfp4"), (experts, "none"), (experts, "nvfp4")]
EVERYWHERE += [(loss, "current")]
HOPPER += [(frozen, "block"), (loss, "none"), (loss, "block")]
JOBS = [(90, *job) for job in dict.fromkeys(QUICK + EVERYWHERE + HOPPER)]
JOBS += [(sm, *job) for sm in (80, 100, 120) for job in EVERYWHERE] + [(89, dense, "block")]
JOBS += [(90, by_head, dim) for dim in ("64", "128", "256")] + [(90, cached, "fp8"), (90, attention, "ordered")]
JOBS += [(90, rounded, "HYBRID"), (90, rounded, "E4M3")]
JOBS += [(90, heads, "normed"), (90, heads, "latent")]
JOBS += [(89, residual, "current")]
JOBS += [(90, transposed, name) for name in ("none", "current", "block")] + [(100, transposed, "block")]
JOBS += [(90, gathering, "none"), (90, gathering, "block")]
JOBS += [(100, experts, "mxfp8"), (100, experts, "nvfp4")]  # with swizzled scales
JOBS += [(90, refined, "MAE"), (100, refined, "MSE")]
JOBS += [(sm, experts, "current") for sm in (100, 120)]


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize("sm", GPUS)
def test_each_gpu_gets_its_gemm_backends(sm, name, monkeypatch):
    monkeypatch.setitem(device.hardware_by_device, torch.device("meta"), GPUS[sm])
    monkeypatch.setattr("ottava.kernels.runtime.launch.Launch.__call__", lambda *_: None)
    dense(sm, name)


@pytest.mark.parametrize(
    ("sm", "workload", "variant"),
    [
        pytest.param(sm, run.__name__, variant, marks=[pytest.mark.slow] * (index >= len(QUICK)))
        for index, (sm, run, variant) in enumerate(JOBS)
    ],
)
def test_kernels_compile(sm, workload, variant):
    python("-P", __file__, sm, workload, variant)


def main(sm, workload, variant):
    from support.offline import compiling

    with compiling(sm) as built:
        expected = globals()[workload](sm, variant)
    assert expected <= {kernel.name.removesuffix("_kernel") for kernel in built}, [kernel.name for kernel in built]
    for kernel in built:
        assert kernel.shared <= GPUS[sm].shared_memory, kernel
        assert not kernel.idle_barriers(), kernel
        assert "maxnreg" not in kernel.constants or variant != "hopper" or kernel.stack <= 32, kernel
        assert kernel.name != "cast_hopper_kernel" or kernel.stack <= 32, kernel


if __name__ == "__main__":
    main(int(sys.argv[1]), *sys.argv[2:])
