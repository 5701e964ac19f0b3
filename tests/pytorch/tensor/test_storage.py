"""`quantized_model_init` on one rank."""

import copy
import io

import pytest
import torch
from support.common import QUANTIZED, RECIPES, assert_identical, error, step

import ottava
import ottava.pytorch as te
from ottava.common import recipe


def twins(name, build=lambda **options: te.LayerNormMLP(72, 136, **options), **options):
    """A layer with quantized weights, and one with the values that they were cast from."""
    torch.manual_seed(0)
    with te.quantized_model_init(recipe=RECIPES[name]()):
        stored = build(**options)
    torch.manual_seed(0)
    return stored, build(**options)


def seeded_step(layer, x, name):
    torch.manual_seed(1)
    return step(layer, x, name)


@pytest.mark.parametrize("name", [name for name in QUANTIZED if name != "delayed"])
def test_stored_codes_give_the_results_of_a_cast_on_every_call(device, name):
    (stored, plain), x = twins(name), torch.randn(33, 72, device=device)
    kinds = {key: isinstance(p, te.QuantizedTensor) for key, p in stored.named_parameters()}
    assert kinds == {key: key.startswith("fc") and key.endswith("weight") for key in kinds}
    reports = []
    for layer in (stored, plain):
        with ottava.explain() as report:
            reports.append((seeded_step(layer, x, name), sum(n for d, n in report.calls.items() if d.op == "cast")))
    assert max(error(reports[0][0][key], want) for key, want in reports[1][0].items()) < 1e-6
    assert reports[0][1] == reports[1][1] - 4


@pytest.mark.parametrize("running", [None, "delayed", "mxfp8"])
@pytest.mark.parametrize("name", ["delayed", "block"])
def test_any_recipe_runs_on_stored_weights(device, name, running):
    build = lambda: te.TransformerLayer(64, 128, 2, hidden_dropout=0, attention_dropout=0)
    (stored, plain), x = twins(name, build), torch.randn(16, 2, 64, device=device)
    plain.load_state_dict(stored.state_dict())
    got, want = step(stored, x, running), step(plain, x)
    assert error(got["out"], want["out"]) < (1e-6 if running is None else 0.01)
    assert error(got["layernorm_mlp.fc1_weight"], want["layernorm_mlp.fc1_weight"]) < (0.2 if running else 1e-6)


def test_experts_are_stored_quantized(device):
    (stored, plain), x = twins("block", lambda: te.MoE(32, 48, 4, 2)), torch.randn(9, 32, device=device)
    assert isinstance(stored.experts[0].weight, te.Float8BlockwiseQTensor)
    plain.load_state_dict(stored.state_dict())
    assert_identical(*(step(layer, x, "block", lambda x: layer(x)[0]) for layer in (stored, plain)))


def test_saving_and_loading_keeps_the_codes_and_the_next_step(device):
    def train(layer):
        out = step(layer, x, "mxfp8")["out"]
        torch.optim.SGD(layer.parameters(), 0.01).step()
        return out

    build, x, file = lambda: te.Linear(256, 128), torch.randn(32, 256, device=device), io.BytesIO()
    first, second = (twins("mxfp8", build)[0] for _ in range(2))
    train(first)
    torch.save(first.state_dict(), file)
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    for name in ("_rowwise_data", "_columnwise_data"):
        assert torch.equal(getattr(first.weight, name), getattr(second.weight, name))
    assert_identical(*([train(layer), train(layer)] for layer in (first, second)))


def test_initial_values_meta_copies_and_casts(device):
    with te.quantized_model_init(recipe=recipe.MXFP8BlockScaling(), preserve_high_precision_init_val=True):
        layer, moved = (te.Linear(32, 32, device="meta") for _ in range(2))
        with te.fp8_model_init(False):
            assert type(te.Linear(4, 4).weight) is torch.nn.Parameter
    for built in (layer, moved.to_empty(device=device)):
        built.reset_parameters()
        initial = built.weight.get_high_precision_init_val()
        assert initial.device.type == "cpu" and 0 < error(built.weight.float(), initial) < 0.04
    layer.weight.clear_high_precision_init_val()
    assert layer.weight.get_high_precision_init_val() is None and layer.weight.partition_dim == 0
    values, twin = layer.weight.tolist(), copy.deepcopy(layer).cpu().to(device).to(torch.bfloat16)
    assert isinstance(twin.weight, te.MXFP8Tensor) and twin.weight.dtype == torch.bfloat16
    assert twin.weight.tolist() == values and twin.weight.requires_grad
    assert step(twin, torch.randn(4, 32, device=device).bfloat16(), "mxfp8")["weight"].dtype == torch.bfloat16


@pytest.mark.parametrize("name", ["current", "mxfp8"])
def test_weights_built_without_gradients_hold_one_copy_and_can_still_train(device, name):
    with torch.no_grad():
        stored, plain = twins(name)
    assert stored.fc1_weight.copies.columnwise is None
    got, want = (step(layer, torch.ones(4, 72, device=device).triu(), name)["x"] for layer in (stored, plain))
    assert error(got, want) < (1e-6 if name == "current" else 0.1)


@pytest.mark.parametrize(
    "build",
    [
        lambda: te.LayerNormMLP(32, 32),
        lambda: te.ops.Sequential(te.ops.RMSNorm(32), te.ops.Linear(32, 32)),
        pytest.param(lambda: te.MoE(32, 32, 3, 2), marks=pytest.mark.slow),
    ],
)
def test_a_compiled_layer_runs_them_in_eager_mode(device, build):
    (stored, _), x = twins("current", build), torch.randn(8, 32, device=device)
    call = lambda x: stored(x)[0]
    torch._dynamo.reset()
    got, want = (step(stored, x, "current", f) for f in (torch.compile(call, backend="aot_eager"), call))
    assert_identical(got, want)
