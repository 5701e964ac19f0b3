"""`torch.compile(fullgraph=True)` and CUDA graphs give the bits of eager mode."""

import copy
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.common import RECIPES, assert_identical, error, output_grad, step, under
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import ottava
import ottava.pytorch as te
from ottava.common import recipe


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def model(device):
    place = {"device": device, "params_dtype": torch.bfloat16}
    layers = te.RMSNorm(64, **place), te.Linear(64, 64, **place), te.LayerNormMLP(64, 96, activation="swiglu", **place)
    return torch.nn.Sequential(*layers)


def tokens(device, *shape):
    return torch.randn(*shape, 64, device=device, dtype=torch.bfloat16)


def seeded_step(*args, **kwargs):
    torch.manual_seed(2)
    return step(*args, **kwargs)


def assert_follows_eager(ours, call, name, inputs, eager_call=None):
    twin = copy.deepcopy(ours)
    for x in inputs:
        got = seeded_step(ours, x, name, call)
        assert_identical(got, seeded_step(twin, x, name, eager_call and eager_call(twin)))
    assert_identical(ours.state_dict(), twin.state_dict())


@pytest.mark.parametrize("name", RECIPES)
def test_one_dynamic_graph_serves_every_token_count(device, name):
    ours, counter = model(device), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(ours, fullgraph=True, backend=counter)
    assert_follows_eager(ours, compiled, name, [tokens(device, count) for count in (16, 33, 128, 7, 300)])
    assert counter.frame_count == 2  # the first count is static, as for any module


@pytest.mark.parametrize("name", ["none", "delayed", "nvfp4"])
def test_transformer_layer(device, name):
    options = {"hidden_dropout": 0.0, "attention_dropout": 0.0, "num_gqa_groups": 1, "params_dtype": torch.bfloat16}
    layer = te.TransformerLayer(64, 96, 2, device=device, **options)
    twin, angles = copy.deepcopy(layer), te.RotaryPositionEmbedding(32).to(device)(64)
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for length in (5, 24, 47):
        x = tokens(device, length, 3)
        with torch.compiler.set_stance("default" if length == 5 else "fail_on_recompile"):
            got = seeded_step(layer, x, name, lambda x: compiled(x, rotary_pos_emb=angles))
        want = seeded_step(twin, x, name, lambda x: twin(x, rotary_pos_emb=angles))
        assert_identical(got["out"], want["out"])
        assert error(got["x"], want["x"]) < 1e-2  # attention's backward may sum in any order


@pytest.mark.parametrize("name", ["delayed", "current", "block"])
def test_autocast_inside_the_graph(device, name):
    ours, chosen = model(device), RECIPES[name]()

    def inside(module):
        def forward(x):
            with te.autocast(recipe=chosen):
                return module(x)

        return forward

    compiled = torch.compile(inside(ours), fullgraph=True, backend="aot_eager")
    twin = copy.deepcopy(ours)
    for scale in (1, 8, 1):
        x = scale * tokens(device, 16).requires_grad_()
        got, want = compiled(x), inside(twin)(x)
        assert_identical(got, want)
        assert_identical(*(torch.autograd.grad(out, x, output_grad(out)) for out in (got, want)))


def test_changing_the_recipe_recompiles(device):
    ours = model(device)
    compiled, x = torch.compile(ours, fullgraph=True, backend="aot_eager"), tokens(device, 16)
    for name in ("current", "none", "mxfp8", recipe.MXFP8BlockScaling(backward_override="dequantized")):
        assert_identical(step(ours, x, name, compiled), step(ours, x, name))


def test_custom_recipe(device):
    custom = recipe.CustomRecipe(lambda role: te.MXFP8Quantizer(te.DType.kFloat8E4M3))
    ours = model(device)
    assert_follows_eager(
        ours, torch.compile(ours, fullgraph=True, backend="aot_eager"), custom, [tokens(device, 16)] * 2
    )


@pytest.mark.slow
def test_a_graph_that_another_release_has_cached_is_not_used(tmp_path):
    """The second release is a copy of the first whose norm has another epsilon."""
    program = """
import torch, ottava.pytorch as te
norm = te.RMSNorm(16, device="cpu")
compiled = torch.compile(lambda x: torch.utils.checkpoint.checkpoint(norm, x, use_reentrant=False), fullgraph=True)
x = torch.ones(2, 16, requires_grad=True)
y = compiled(x)
y.sum().backward()  # which completes the cache's entry
torch.testing.assert_close(y, norm(x))
"""
    package = shutil.copytree(Path(ottava.__file__).parent, tmp_path / "ottava")
    places = {"PYTHONPATH": str(tmp_path), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    subprocess.run([sys.executable, "-c", program], env=os.environ | places, check=True)
    file, line = package / "pytorch/module/norm.py", "flat_beta, norm, request)"
    assert line in file.read_text()
    file.write_text(file.read_text().replace(line, "flat_beta, norm._replace(eps=3.0), request)"))
    subprocess.run([sys.executable, "-c", program], env=os.environ | places, check=True)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ["delayed", "current", "mxfp8"])
def test_checkpoint_inside_the_graph_with_two_microbatches_in_flight(device, name, backend):
    ours = ottava.prepare(model(device), RECIPES[name]())
    twin = copy.deepcopy(ours)
    compiled = torch.compile(lambda x: checkpoint(ours, x, use_reentrant=False), fullgraph=True, backend=backend)
    for _ in range(2):
        batches = [scale * tokens(device, 16) for scale in (1, 9)]
        for call in (compiled, twin):
            for out in [call(x) for x in batches]:
                out.backward(output_grad(out))
    assert_identical([p.grad for p in ours.parameters()], [p.grad for p in twin.parameters()])
    assert_identical(ours.state_dict(), twin.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize("name", RECIPES)
def test_inductor(device, name):
    ours = model(device)
    compiled = torch.compile(ours, fullgraph=True, options={"fallback_random": True})
    assert_follows_eager(ours, compiled, name, [tokens(device, count) for count in (16, 33, 130)])


def test_layers_compiled_one_by_one_share_a_graph(device):
    layers = ottava.prepare(
        torch.nn.Sequential(*(te.Linear(64, 64, device=device) for _ in range(4))), RECIPES["delayed"]()
    )
    twin, counter = copy.deepcopy(layers), CompileCounterWithBackend("aot_eager")
    for layer in layers:
        layer.compile(fullgraph=True, backend=counter)
    x = torch.randn(8, 64, device=device, requires_grad=True)
    for _ in range(2):
        for module in (layers, twin):
            module(x).square().sum().backward()
    assert_identical(layers.state_dict(), twin.state_dict())
    assert counter.frame_count == 1


def test_explain_sees_compiled_calls(device):
    ours = model(device)
    compiled, x = torch.compile(ours, fullgraph=True, backend="aot_eager"), tokens(device, 16)
    step(ours, x, "current", compiled)
    with ottava.explain() as in_graph:
        step(ours, x, "current", compiled)
    with ottava.explain() as eager:
        step(ours, x, "current")
    assert in_graph.calls == eager.calls


def test_an_eager_checkpoint_around_a_compiled_layer_is_right_or_says_why_not(device):
    ours, x = model(device), tokens(device, 16)
    compiled = torch.compile(ours, backend="aot_eager")
    assert_identical(step(ours, x, "current", lambda x: te.checkpoint(compiled, x)), step(ours, x, "current"))
    with pytest.raises(RuntimeError, match="put the checkpoint inside"):
        step(ours, x, "delayed", lambda x: te.checkpoint(compiled, x))


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_stock_checkpoint_replays_a_compiled_layer_in_its_recipe(device, reentrant):
    layer, x = te.Linear(64, 64, device=device, params_dtype=torch.bfloat16), tokens(device, 16).requires_grad_()
    compiled = torch.compile(lambda x: layer(x).sin(), fullgraph=True, backend="aot_eager")

    def gradients(wrap):
        def partly_plain(x):
            with under("none"):
                x = compiled(x)
            return compiled(x)

        outputs = [wrap(compiled, x)]
        with under("current"):
            outputs += [wrap(compiled, x), wrap(partly_plain, x)]
        results = []
        for out in outputs:
            layer.zero_grad()
            out.backward(output_grad(out))
            results.append(layer.weight.grad)
        return results

    want = gradients(lambda function, x: function(x))
    assert_identical(gradients(lambda function, x: checkpoint(function, x, use_reentrant=reentrant)), want)


def test_after_a_load_the_first_scales_come_from_the_data(device):
    ours, x = ottava.prepare(te.Linear(64, 64, device=device), RECIPES["delayed"]()), tokens(device, 16).float()
    ours.load_state_dict(dict(ours.named_parameters()))
    twin, counter = copy.deepcopy(ours), CompileCounterWithBackend("aot_eager")
    compiled, grad = torch.compile(ours, fullgraph=True, backend=counter), 1e-7 * torch.randn_like(x)
    for scale in (1, 0.7, 0.3):
        got = step(ours, scale * x, "delayed", lambda x: compiled(x), grad)
        assert_identical(got, step(twin, scale * x, "delayed", grad=grad))
        assert error(got["weight"], scale * grad.T @ x) < 0.1
    assert_identical(ours.state_dict(), twin.state_dict())
    assert counter.frame_count == 2


def test_eager_only_options_leave_the_graph(device):
    layer = te.Linear(64, 8, fuse_wgrad_accumulation=True, device=device)
    layer.weight.main_grad, x = torch.zeros_like(layer.weight), torch.randn(4, 64, device=device)
    torch.compile(layer, backend="aot_eager")(x).sum().backward()
    torch.testing.assert_close(layer.weight.main_grad, x.sum(0).expand(8, -1))


@pytest.mark.gpu
@pytest.mark.parametrize("name", RECIPES)
def test_cuda_graph(device, name):
    ours, x = model(device), tokens(device, 64)
    twin, grad, stream, graph = copy.deepcopy(ours), torch.randn_like(x), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(ours, x, name, grad=grad)
    torch.cuda.current_stream().wait_stream(stream)
    step(twin, x, name, grad=grad)
    with torch.cuda.graph(graph, stream=stream):
        captured = step(ours, x, name, grad=grad)
    for scale in (5, 1, 3):
        x.copy_(scale * tokens(device, 64))
        torch.manual_seed(2)
        graph.replay()
        assert_identical(captured, seeded_step(twin, x, name, grad=grad))
    assert_identical(ours.state_dict(), twin.state_dict())


@pytest.mark.gpu
@pytest.mark.parametrize("name", RECIPES)
def test_a_step_never_waits_for_the_device(device, name):
    ours, x = model(device), tokens(device, 64)
    grad = torch.randn_like(x)
    step(ours, x, name, grad=grad)
    torch.cuda.set_sync_debug_mode("error")
    try:
        with under(name):
            out = ours(x)
        out.backward(grad)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert out.isfinite().all()
