"""`convert` and `keep_high_precision`."""

import copy
import io
from collections import OrderedDict

import pytest
import torch
from support.common import QUANTIZED, RECIPES, assert_identical, error, step
from torch import nn

import ottava
import ottava.pytorch as te
from ottava.common.recipe import CustomRecipe, DelayedScaling, DelayedScalingRequest, Float8CurrentScaling


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def language_model(device):
    blocks = nn.Sequential(*(nn.Sequential(nn.Linear(128, 160), nn.ReLU(), nn.Linear(160, 128, False)) for _ in "ab"))
    model = nn.Sequential(OrderedDict(embed=nn.Embedding(200, 128), blocks=blocks, logits=nn.Linear(128, 200, False)))
    model.logits.weight = model.embed.weight
    return model.to(device)


@pytest.mark.parametrize("recipe", QUANTIZED)
def test_a_converted_linear_is_ours(device, recipe):
    theirs, ours = nn.Linear(136, 130, device=device), te.Linear(136, 130, device=device)
    ours.load_state_dict(theirs.state_dict())
    ottava.convert(theirs, RECIPES[recipe]())
    x, results = torch.randn(3, 7, 136, device=device), []
    for layer, scope in ((theirs, None), (ours, recipe)):
        torch.manual_seed(1)
        with te.autocast(recipe=RECIPES[scope]()) if scope else torch.enable_grad():
            y = layer(x)
        y.square().sum().backward()
        results.append((y, layer.weight.grad, layer.bias.grad))
    assert_identical(*results)
    assert 1e-3 < error(y, nn.functional.linear(x.double(), ours.weight.double(), ours.bias.double())) < 0.2


def test_everything_else_stays(device):
    model, seen = language_model(device), []
    model.blocks[0][0].register_forward_hook(lambda module, args, output: seen.append(module))
    model.blocks[1][0].weight.requires_grad_(False)
    before = list(model.modules()), list(model.parameters()), copy.deepcopy(model.state_dict())
    optimizer, tokens = torch.optim.Adam(model.parameters(), 1e-2), torch.randint(200, (64,), device=device)
    generator = torch.get_rng_state()
    ottava.convert(model)
    assert list(model.modules()) == before[0] and all(a is b for a, b in zip(model.parameters(), before[1]))
    assert_identical((dict(model.state_dict()), torch.get_rng_state()), (dict(before[2]), generator))
    assert isinstance(model.blocks[0][0], nn.Linear) and model.blocks[0][2].bias is None
    losses = []
    with ottava.explain() as report:
        for _ in range(10):
            optimizer.zero_grad()
            losses.append(nn.functional.cross_entropy(model(tokens), tokens.roll(1)))
            losses[-1].backward()
            optimizer.step()
    assert losses[-1] < losses[0] / 2 and seen == [model.blocks[0][0]] * 10
    assert report.backends("cast") == {"triton" if device.type == "cuda" else "reference"}


def test_the_report_says_why(device):
    model = language_model(device)
    model.attention, model.gate, model.own = nn.MultiheadAttention(128, 2), nn.Linear(128, 8), Doubling(128, 128)
    model.normed, model.exact = nn.utils.parametrizations.weight_norm(nn.Linear(128, 128)), nn.Linear(128, 128).double()
    model.mlp, model.head = te.LayerNormMLP(8, 8), nn.Linear(128, 128)
    report = ottava.convert(model, Float8CurrentScaling(), skip="blocks.1.2")
    assert list(report.converted) == ["blocks.0.0", "blocks.0.2", "blocks.1.0", "mlp"]
    reasons = {
        "blocks.1.2": "in skip",
        "logits": "output head",
        "head": "output head",
        "attention": "no linear layer",
        "attention.out_proj": "without calling it",
        "gate": "too small to gain: 128 to 8",
        "own": "forward of its own",
        "normed": "no plain Parameter",
        "exact": "float64",
    }
    assert all(reason in report.left[name] for name, reason in reasons.items())
    assert "  blocks.*.0 (2)  Linear, 128 to 160\n" in str(report)


def test_converting_again_rebinds(device):
    model, tokens = language_model(device), torch.arange(9, device=device)
    exact = model.blocks[0](model.embed(tokens))
    ottava.convert(model)
    assert error(model.blocks[0](model.embed(tokens)), exact) > 1e-3
    ottava.convert(model, DelayedScaling(), skip=lambda name, module: name == "blocks.0")
    assert_identical(model.blocks[0](model.embed(tokens)), exact)
    assert "recipe=DelayedScaling" in repr(model.blocks[1])


def test_copies_pickles_and_compiled_forms_agree(device):
    model, tokens, file = language_model(device), torch.arange(9, device=device), io.BytesIO()
    ottava.convert(model)
    ottava.keep_high_precision(model, "blocks.0", "fprop")
    torch.save(model, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    for twin in copy.deepcopy(model), loaded, torch.compile(model, fullgraph=True, backend="aot_eager"):
        assert_identical(twin(tokens), model(tokens))


@pytest.mark.parametrize("recipe", ["delayed", "block", "nvfp4"])
@pytest.mark.parametrize("kept", [("fprop",), ("dgrad",), ("wgrad",), ("fprop", "dgrad", "wgrad"), ()], ids=str)
def test_kept_gemms_are_exact_and_the_others_are_not(device, recipe, kept):
    layer, x = te.Linear(32, 48, device=device), torch.randn(16, 32, device=device)
    exact = step(layer, x)
    ottava.keep_high_precision(ottava.keep_high_precision(layer), gemms=kept)
    got = step(layer, x, recipe)
    for gemm, result in {"fprop": "out", "dgrad": "x", "wgrad": "weight"}.items():
        distance = error(got[result], exact[result])
        assert distance < 1e-6 if gemm in kept else distance > 1e-3


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda m: ottava.convert(m, skip=["blocks.0", "blokcs.*"]), ValueError, r"skip='blokcs.\*' matches no module"),
        (lambda m: ottava.convert(m, "fp8"), ValueError, "recipe='fp8' is unknown; choose from 'bf16'"),
        (lambda m: ottava.convert(m, DelayedScaling), TypeError, "is not a recipe"),
        (lambda m: ottava.convert(m, depth=4), ValueError, "depth=4 is unknown"),
        (lambda m: ottava.convert(m, min_features=512), ValueError, "under min_features=512"),
        (lambda m: ottava.convert(m.state_dict()), TypeError, "pass a torch.nn.Module"),
        (lambda m: ottava.keep_high_precision(m), ValueError, "call ottava.convert first"),
        (lambda m: ottava.keep_high_precision(m, gemms="forward"), ValueError, "gemms='forward' is unknown"),
    ],
)
def test_bad_input_changes_nothing(call, kind, message):
    model = language_model("cpu")
    with pytest.raises(kind, match=message):
        call(model)
    assert not any(isinstance(module, te.Linear) for module in model.modules())


class Bypassing(nn.Module):
    def __init__(self):
        super().__init__()
        self.read, self.both, self.called = (nn.Linear(128, 128) for _ in "abc")
        self.inner = nn.ModuleDict({"deep": nn.Linear(128, 128)})

    @torch.no_grad()
    def project(self, x):
        return [x @ self.inner.deep.weight.T for _ in range(2)][-1]

    def forward(self, x):
        x = nn.functional.linear(x.to(self.called.weight.dtype), self.read.weight, self.read.bias)
        return self.project(self.called(self.both(x) @ self.both.weight))


def test_a_linear_that_its_parent_never_calls_is_left():
    report = ottava.convert(Bypassing())
    assert list(report.converted) == ["both", "called"]
    assert report.left == dict.fromkeys(["read", "inner.deep"], "its parent uses the weight without calling it")


@pytest.mark.parametrize("padded", [False, True])
def test_torchs_encoder_is_quantized_in_evaluation_too(device, padded):
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(128, 4, 256, batch_first=True), 2).to(device).eval()
    x = torch.randn(2, 16, 128, device=device)
    mask = torch.arange(16, device=device) >= torch.tensor([[16], [9]], device=device) if padded else None
    exact = encoder(x, src_key_padding_mask=mask)
    ottava.convert(encoder, RECIPES["nvfp4"]())
    want = encoder(x, src_key_padding_mask=mask)
    with torch.no_grad():
        assert error(encoder(x, src_key_padding_mask=mask), want) < error(exact, want) / 2


@pytest.mark.parametrize("name", ["gate", "router", "wg", "scores"])
@pytest.mark.parametrize("stacked", [False, True])
def test_routers_are_left_and_the_gates_of_mlps_are_not(name, stacked):
    mlp = lambda: nn.ModuleDict({"gate": nn.Linear(8, 16), "down": nn.Linear(16, 8)})
    experts = nn.ParameterList([torch.ones(3, 8, 8)]) if stacked else nn.ModuleList(mlp() for _ in range(3))
    model = nn.ModuleDict({name: nn.Linear(8, 3), "experts": experts, "shared": mlp(), "gate_proj": nn.Linear(8, 8)})
    report = ottava.convert(model, min_features=1)
    assert [name for name, reason in report.left.items() if "a router" in reason] == [name]
    assert {"shared.gate", "gate_proj"} <= report.converted.keys()


def test_stored_scales_of_a_layer_that_is_now_left_do_not_stop_a_load():
    old, new = (nn.ModuleDict({name: nn.Linear(128, 128) for name in ("router", "dense")}) for _ in "ab")
    for linear in old.values():  # as commit b1f7d90 converted them
        ottava.convert(linear, DelayedScaling())
    assert list(ottava.convert(new, DelayedScaling()).left) == ["router"] and "router.scale_fwd" in old.state_dict()
    new.load_state_dict(old.state_dict())
    assert_identical(dict(new.state_dict()), {key: old.state_dict()[key] for key in new.state_dict()})


def test_adapters_are_left_and_their_base_is_not():
    layer = nn.ModuleDict({name: nn.Linear(128, 128) for name in ("base", "lora_a", "lora_b", "floral")})
    model = nn.ModuleDict({"lora_layer": layer, "adapter": nn.Sequential(nn.Linear(128, 128))})
    assert list(ottava.convert(model).converted) == ["lora_layer.base", "lora_layer.floral"]


def test_a_weight_that_zero3_has_emptied(device):
    layer, x = nn.Linear(128, 256, False, device), torch.randn(32, 128, device=device)
    whole = layer.weight.data
    layer.weight.data, layer.weight.ds_shape = whole.new_empty(0), whole.shape
    assert ottava.convert(layer).converted == {"": "Linear, 128 to 256"}
    layer.weight.data = whole
    assert 1e-3 < error(layer(x), x.double() @ whole.double().T) < 0.1


def test_a_copy_keeps_a_class_derived_from_a_converted_one(device):
    class Negated:
        def forward(self, x):
            return -super().forward(x)

    layer, x = nn.Linear(128, 128, device=device), torch.randn(8, 128, device=device)
    ottava.convert(layer, Float8CurrentScaling())
    want, layer.__class__ = -layer(x), type("Adapted", (Negated, type(layer)), {})
    assert_identical(copy.deepcopy(layer)(x), want)


def test_compiled_layers_of_one_shape_share_a_graph(device):
    layers, graphs = nn.ModuleList(nn.Sequential(nn.Linear(128, 128)) for _ in "abc").to(device), []
    ottava.convert(layers, Float8CurrentScaling())
    x, run = torch.randn(8, 128, device=device), lambda layer, x: layer(x)
    compiled = torch.compile(run, fullgraph=True, backend=lambda graph, inputs: graphs.append(graph) or graph)
    layers[1](x)  # one that has run in eager mode is no different
    for layer in layers:
        compiled(layer, x)
    assert len(graphs) == 1


def test_layers_of_several_shapes_compile_with_dynamic_sizes(device):
    layers = nn.ModuleList(nn.Linear(128, size) for size in (128, 160)).to(device)
    ottava.convert(layers, Float8CurrentScaling())
    compiled = torch.compile(lambda layer, x: layer(x), fullgraph=True, dynamic=True, backend="eager")
    x = torch.randn(8, 128, device=device)
    for layer in layers:
        assert_identical(compiled(layer, x), layer(x))


@pytest.mark.parametrize(
    ("name", "kind", "one_row"),
    [  # as diffusers has them
        ("norm1", "AdaLayerNormZero", True),  # Flux, SD3
        ("norm1", "SD35AdaLayerNormZeroX", True),
        ("norm_out", "AdaLayerNormContinuous", True),
        ("time_text_embed", "CombinedTimestepGuidanceTextProjEmbeddings", True),
        ("adaln_single", "AdaLayerNormSingle", True),  # PixArt
        ("time_proj", "Sequential", True),  # Wan
        ("img_mod", "Sequential", True),  # Qwen-Image
        ("time_emb_proj", "Sequential", True),  # a UNet
        ("add_embedding", "TimestepEmbedding", True),
        ("norm2", "CogVideoXLayerNormZero", True),
        ("condition_embedder", "WanTimeTextImageEmbedding", False),  # it also projects the text's tokens
        ("caption_projection", "PixArtAlphaTextProjection", False),
        ("context_embedder", "Sequential", False),
        ("img_mlp", "FeedForward", False),
        ("block", "AdaLNTransformerBlock", False),
    ],
)
def test_conditioning_is_left_and_what_sees_tokens_is_not(name, kind, one_row):
    part = type(kind, (nn.Sequential,), {})(nn.SiLU(), nn.Linear(128, 128))
    report = ottava.convert(nn.ModuleDict({name: part, "to_q": nn.Linear(128, 128)}), "block")
    assert report.left == ({f"{name}.1": "it sees one row a sample, too few to gain"} if one_row else {})


def test_a_factory_is_asked_once_and_before_any_layer_changes(device):
    model, roles = language_model(device), []

    def failing(role):
        return None if role.name == "blocks.1.2" else DelayedScalingRequest()

    with pytest.raises(TypeError, match="qfactory gave None"):
        ottava.convert(model, CustomRecipe(failing))
    assert not any(isinstance(module, te.Linear) for module in model.modules())
    ottava.convert(model, CustomRecipe(lambda role: roles.append(role) or DelayedScalingRequest()))
    assert len(roles) == len(set(roles)) and len({role.name for role in roles}) == 4


def test_a_narrow_weight_is_not_taken_for_a_checkpoint_in_fp8(device):
    model = nn.ModuleDict({"lift": nn.Linear(1, 128), "mix": nn.Linear(128, 128)}).to(device)
    assert type(ottava.convert(model, min_features=1).recipe) is type(te.get_default_recipe())
