"""Exported layers in onnxruntime."""

import pytest
import torch
from support.common import RECIPES, assert_identical, error, step, under

import ottava
import ottava.pytorch as te

pytestmark = pytest.mark.slow


def exported(model, recipe, args, **options):
    onnxruntime = pytest.importorskip("onnxruntime")
    with under(recipe), te.onnx_export(enabled=True):
        assert te.export.is_in_onnx_export_mode()
        table = te.export.te_translation_table
        program = torch.onnx.export(model.eval(), args, dynamo=True, custom_translation_table=table, **options)
    graph = program.model_proto
    session = onnxruntime.InferenceSession(graph.SerializeToString(), providers=["CPUExecutionProvider"])

    def run(*tensors):
        feed = {given.name: x.numpy() for given, x in zip(session.get_inputs(), tensors)}
        return torch.from_numpy(session.run(None, feed)[0])

    assert {node.domain for node in graph.graph.node} == {""}
    return run, {node.op_type for node in graph.graph.node}


@pytest.mark.parametrize("recipe", ["none", "delayed", "current", "rowwise", "block", "mxfp8"])
def test_each_8_bit_recipe_at_any_number_of_tokens(recipe):
    layer = te.LayerNormMLP(72, 136, activation="swiglu", device="cpu")
    step(layer, torch.randn(9, 72), recipe)
    before = {key: tensor.clone() for key, tensor in layer.state_dict().items()}
    run, ops = exported(layer, recipe, (torch.randn(5, 72),), dynamic_shapes=({0: "tokens"},))
    assert_identical(dict(layer.state_dict()), before)
    assert ("QuantizeLinear" in ops) == (recipe != "none")
    x = torch.randn(33, 72)
    with under(recipe), torch.no_grad():
        # A last bit may flip a rounding here and there. Not quantizing at all would be off by 6e-2.
        assert error(run(x), layer(x)) < (1e-6 if recipe == "none" else 3e-3)


def test_delayed_scales_that_have_seen_no_data_are_not_frozen():
    layer = ottava.prepare(te.Linear(64, 64, bias=False, device="cpu"), RECIPES["delayed"]())
    x = torch.randn(8, 64) / 1e3
    torch.nn.init.normal_(layer.weight, std=1e-3)
    run, ops = exported(layer, "delayed", (x,))
    assert "QuantizeLinear" in ops and error(run(x), x.double() @ layer.weight.double().T) < 0.05


@pytest.mark.parametrize("recipe", ["current", "block"])
def test_a_plain_call_in_export_mode_computes(recipe):
    layer, x = te.Linear(64, 64, device="cpu"), torch.randn(8, 64)
    with under(recipe), torch.no_grad():
        want = layer(x)
        with te.onnx_export(enabled=True):
            assert error(layer(x), want) < 3e-3


def test_a_converted_model():
    model, x = torch.nn.Sequential(torch.nn.Linear(128, 128)), torch.randn(8, 128)
    ottava.convert(model, RECIPES["block"]())
    run, ops = exported(model, "block", (x,))
    assert "QuantizeLinear" in ops and error(run(x), model(x)) < 3e-3


class Llama(torch.nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.rope = te.RotaryPositionEmbedding(8, 0.5, interleaved=options.get("rotary_pos_interleaved", False))
        self.layer = te.TransformerLayer(32, 64, 4, 2, normalization="RMSNorm", device="cpu", **options)
        self.head = te.ops.Sequential(te.ops.SiLU(), te.ops.Linear(32, 8, device="cpu"))
        for weight in self.parameters():
            torch.nn.init.normal_(weight, std=0.3)

    def forward(self, x):
        return self.head(self.layer(x, rotary_pos_emb=self.rope(16), core_attention_bias_type="alibi"))


@pytest.mark.parametrize(
    "options",
    [
        {"softmax_type": "learnable"},
        {"attn_input_format": "bshd", "fuse_qkv_params": True, "rotary_pos_interleaved": True, "window_size": (2, 0)},
    ],
)
def test_a_transformer(options):
    model, x = Llama(**options).cpu(), torch.randn(7, 5, 32)
    assert error(exported(model, "none", (x,))[0](x), model(x)) < 1e-5


@pytest.mark.parametrize(
    ("build", "recipe", "args"),
    [
        (lambda: te.Linear(16, 16), "nvfp4", (torch.ones(2, 16),)),
        (lambda: te.GroupedLinear(2, 16, 16), "none", (torch.ones(2, 16), torch.tensor([1, 1]))),
        (
            lambda: te.MultiheadAttention(16, 2, attn_mask_type="padding"),
            "none",
            (torch.ones(3, 2, 16), torch.zeros(2, 1, 1, 3, dtype=torch.bool)),
        ),
    ],
)
def test_the_rest_is_refused(build, recipe, args):
    with pytest.raises(Exception, match="cannot be exported to ONNX"):
        exported(build().cpu(), recipe, args)
    assert not te.export.is_in_onnx_export_mode()
