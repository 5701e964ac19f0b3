"""Residuals inside chains against the same sums made apart, and the memory that backward frees early."""

import contextlib
import copy
import weakref

import pytest
import torch
from support.common import RECIPES, assert_identical, calls_cublaslt, error, step, under
from torch.utils.checkpoint import checkpoint

import ottava
import ottava.pytorch as te
from ottava.common.recipe import Float8BlockScaling, Format
from ottava.pytorch.linear import backward, calls

HYBRID_BLOCKS = Float8BlockScaling(fp8_format=Format.HYBRID)


def rounding_twice(device):
    """cuBLASLt adds a residual before it rounds. The other backends give the bits of a separate sum."""
    return ottava.force(gemm="reference") if calls_cublaslt(device) else contextlib.nullcontext()


def layer_and_input(device, **options):
    options = {"hidden_dropout": 0.0, "attention_dropout": 0.0, "params_dtype": torch.bfloat16} | options
    layer = te.TransformerLayer(64, 96, 2, device=device, **options)
    return layer, torch.randn(12, 3, 64, device=device, dtype=options["params_dtype"])


def watched(layer):
    """A copy whose children have hooks, and so are called one by one."""
    layer = copy.deepcopy(layer)
    for child in layer.children():
        child.register_forward_hook(lambda *_: None)
    return layer


def seeded_step(layer, x, recipe, **keywords):
    torch.manual_seed(1)
    with ottava.explain() as report, rounding_twice(x.device):
        results = step(layer, x, recipe, lambda x: layer(x, **keywords))
    return results, any("+ residual" in decision.problem for decision in report)


@pytest.mark.parametrize("recipe", [*RECIPES, HYBRID_BLOCKS], ids=lambda recipe: str(recipe)[:10])
def test_fusing_changes_no_bit(device, recipe):
    layer, x = layer_and_input(device, normalization="RMSNorm", activation="swiglu", bias=False)
    apart = watched(layer)
    for _ in range(1 + (recipe == "delayed")):
        (got, fused), (want, also) = seeded_step(layer, x, recipe), seeded_step(apart, x, recipe)
        assert_identical(got, want)
        assert fused and not also


@pytest.mark.gpu
@pytest.mark.parametrize("recipe", ["none", "delayed", "current", "block", HYBRID_BLOCKS], ids=lambda r: str(r)[:10])
def test_the_default_backends_are_as_accurate_fused_as_apart(device, recipe):
    """It is large enough for the algorithms of large products, and repeats until a tape runs it."""
    layer = te.TransformerLayer(1024, 4352, 8, hidden_dropout=0.0, attention_dropout=0.0, device=device)
    x = torch.randn(1100, 4, 1024, device=device).bfloat16()
    want = step(copy.deepcopy(layer.bfloat16()).float(), x.float(), grad=x.float())
    fused, apart = ([step(each, x, recipe, grad=x) for _ in range(11)][-1] for each in (layer, watched(layer)))
    for name in "out", "x", "layernorm_mlp.fc1_weight", "self_attention.layernorm_qkv.layer_norm_weight":
        assert error(fused[name], want[name]) < 1.1 * error(apart[name], want[name])


@pytest.mark.parametrize(
    ("options", "in_gemm"),
    [
        ({}, True),
        ({"layer_type": "decoder"}, True),
        ({"output_layernorm": True}, True),
        ({"hidden_dropout": 0.2}, False),
        ({"drop_path_rate": 0.5}, False),
        ({"parallel_attention_mlp": True}, False),
        ({"apply_residual_connection_post_layernorm": True}, False),
    ],
    ids=str,
)
def test_every_arrangement_of_the_layer(device, options, in_gemm):
    layer, x = layer_and_input(device, **options)
    keywords = {"encoder_output": torch.randn_like(x)} if "layer_type" in options else {}
    (got, fused), (want, _) = (seeded_step(each, x, "current", **keywords) for each in (layer, watched(layer)))
    assert_identical(got, want)
    assert fused == in_gemm


def test_a_reentrant_checkpoint_adds_the_same_way_in_both_its_runs(device, monkeypatch):
    """Or the last bits could differ between them, and with those a later router's choice."""
    (layer, x), fused, run = layer_and_input(device, output_layernorm=True), [], calls.run

    def noting(layers, chain, inputs, *args):
        fused.append(inputs.residual is not None)
        return run(layers, chain, inputs, *args)

    monkeypatch.setattr(calls, "run", noting)
    checkpoint(layer, x.requires_grad_(), use_reentrant=True).sum().backward()
    assert fused == [False, True, True] * 2


@pytest.mark.parametrize("dropout", [0.0, 0.2])
def test_autograd_has_no_gradients_to_add(device, dropout):
    layer, x = layer_and_input(device, hidden_dropout=dropout)
    with under("current"):
        y = layer(x.requires_grad_())
    nodes, edges = [y.grad_fn], []
    for node in nodes:
        earlier = [edge for edge in node.next_functions if edge[0] is not None]
        edges += dict.fromkeys(earlier)  # a chain adds the two gradients of an input that is also its residual
        nodes += {each for each, _ in earlier} - set(nodes)
    assert len(edges) == len(set(edges))


@pytest.mark.parametrize("how", ["hook", "forward", "class"])
@pytest.mark.parametrize("name", ["self_attention", "self_attention.proj", "layernorm_mlp"])
def test_whoever_looks_at_a_branch_sees_no_residual(device, monkeypatch, name, how):
    (layer, x), seen = layer_and_input(device), []
    module = layer.get_submodule(name)
    forward = type(module).forward

    def noting(self, *args, **keywords):
        seen.append(forward(self, *args, **keywords))
        return seen[-1]

    want = watched(layer)(x)
    if how == "hook":
        module.register_forward_hook(lambda module, args, output: seen.append(output))
    elif how == "forward":
        module.forward = noting.__get__(module)
    else:
        monkeypatch.setattr(type(module), "forward", noting)
    assert error(layer(x), want) < 2e-3
    assert len(seen) == 1 and seen[0].norm() < 0.2 * x.norm()


@pytest.mark.parametrize("frozen", ["self_attention", "self_attention.layernorm_qkv", "layernorm_mlp"])
@pytest.mark.parametrize("x_trains", [True, False])
def test_with_frozen_parts(device, frozen, x_trains):
    layer, x = layer_and_input(device)
    layer.get_submodule(frozen).requires_grad_(False)

    def gradients(layer):
        leaves = [leaf for leaf in (x.requires_grad_(x_trains), *layer.parameters()) if leaf.requires_grad]
        with under("delayed"), rounding_twice(device):
            return torch.autograd.grad(layer(x), leaves, x.detach())

    apart = watched(layer)
    assert_identical(gradients(layer), gradients(apart))


@pytest.mark.parametrize("recipe", ["none", "current"])
@pytest.mark.parametrize("retained", [False, True])
def test_what_lies_between_the_stages_is_freed_before_the_first_stages_gemms(device, monkeypatch, recipe, retained):
    mlp, storages, alive = te.LayerNormMLP(32, 80, activation="swiglu", device=device), [], []
    with under(recipe):
        y = mlp(torch.randn(16, 32, device=device))
    for tensor in y.grad_fn.saved_tensors:
        if tensor.shape in ((80, 16), (16, 160)):
            storages.append(weakref.ref(tensor.untyped_storage()))
    del tensor
    dgrad = backward._dgrad
    monkeypatch.setattr(backward, "_dgrad", lambda *a: alive.append([s() is not None for s in storages]) or dgrad(*a))
    first = torch.autograd.grad(y, mlp.parameters(), torch.ones_like(y), retain_graph=retained)
    assert alive == [[True, True], [retained, retained]]
    if retained:
        assert_identical(torch.autograd.grad(y, mlp.parameters(), torch.ones_like(y)), first)


def test_a_hook_on_saved_tensors_keeps_them_whole(device):
    mlp, kept = te.LayerNormMLP(32, 80, device=device), []
    with under("current"), torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        y = mlp(torch.randn(16, 32, device=device))
    before = [tensor.detach().clone() for tensor in kept]
    y.sum().backward()
    assert_identical([tensor.float() for tensor in kept], [tensor.float() for tensor in before])
