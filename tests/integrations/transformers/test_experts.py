"""The experts of transformers on our engine, against the library's eager experts and our own grouped layers."""

import copy
import importlib
import pickle

import pytest
import torch
import torch.distributed as dist
from support.common import assert_identical, error, output_grad, under
from support.experts import FORMATS
from support.ranks import on_ranks
from torch import nn

import ottava
import ottava.pytorch as te
from ottava.common import recipe
from ottava.integrations.transformers import experts
from ottava.integrations.transformers.gates import activation_of
from ottava.pytorch.ops.activation import ScaledActivation

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.slow

EXPERTS, HIDDEN, FFN, TOP_K = 5, 32, 48, 2
SIZES = dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), EXPERTS)
SIZES |= {"hidden_size": HIDDEN, "intermediate_size": FFN, "moe_intermediate_size": FFN, "num_experts_per_tok": TOP_K}
# name: model type, class, settings, and whether the function between the linears is one of ours
KINDS = {
    "plain": ("qwen3_moe", "Qwen3MoeExperts", {}, True),
    "tanh gelu": ("qwen3_moe", "Qwen3MoeExperts", {"hidden_act": "gelu_pytorch_tanh"}, True),
    "exact gelu": ("qwen3_moe", "Qwen3MoeExperts", {"hidden_act": "gelu"}, False),
    "function": ("lfm2_moe", "Lfm2MoeExperts", {}, True),
    "no gate": ("nemotron_h", "NemotronHExperts", {}, True),
    "no gate, mish": ("nemotron_h", "NemotronHExperts", {"mlp_hidden_act": "mish"}, False),
    "gpt-oss": ("gpt_oss", "GptOssExperts", {}, True),
    "halves with biases": ("openai_privacy_filter", "OpenAIPrivacyFilterExperts", {}, True),
    "clamped, no offset": ("deepseek_v4", "DeepseekV4Experts", {"swiglu_limit": 1.0}, True),
    "normalized": ("ergo", "ErgoExperts", {}, True),
}


def build(kind, device, implementation="eager"):
    family, name, settings, _ = KINDS[kind]
    if not importlib.util.find_spec(f"transformers.models.{family}"):
        pytest.skip(f"this release has no {family}")
    config = transformers.AutoConfig.for_model(family)
    config.update(SIZES | settings)
    config._experts_implementation = implementation
    module = getattr(importlib.import_module(f"transformers.models.{family}.modeling_{family}"), name)(config)
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.2)
    return module.to(device)


def adopted(module, chosen=None):
    twin = copy.deepcopy(module)
    assert experts.is_experts(twin) and experts.obstacle(twin) is None
    experts.adopt(twin, "experts")
    return ottava.prepare(twin, chosen)


def routed(device, tokens=37):
    """Inputs, of which none goes to expert 1."""
    scores = torch.rand(tokens, EXPERTS, device=device)
    scores[:, 1] = -1
    weights, index = scores.topk(TOP_K)
    return torch.randn(tokens, HIDDEN, device=device), index, weights


def step(module, inputs, chosen=None, call=None):
    x, index, weights = inputs
    x, weights = x.detach().requires_grad_(), weights.detach().requires_grad_()
    module.zero_grad()
    with under(chosen):
        out = (call or module)(x, index, weights)
    out.backward(output_grad(out))
    grads = {name: p.grad for name, p in module.named_parameters() if p.requires_grad}
    return {"out": out.detach(), "x": x.grad, "weights": weights.grad, **grads}


def assert_close(got, want, bound=1e-5):
    assert got.keys() == want.keys()
    for name in want:
        assert error(got[name], want[name]) < bound, name


@pytest.mark.parametrize("kind", KINDS)
def test_against_eager_experts(device, kind):
    module, inputs = build(kind, device), routed(device)
    with ottava.explain() as report:
        got = step(ours := adopted(module), inputs)
    assert_close(got, step(module, inputs))
    assert report.backends("grouped_gemm") and bool(report.backends("grouped_epilogue")) == KINDS[kind][3]
    assert not report.backends("gather_experts")
    assert experts.features(ours) == (EXPERTS, HIDDEN, FFN)
    assert list(ours.state_dict()) == list(module.state_dict())
    assert all(p.grad.stride() == p.stride() for p in ours.parameters())


@pytest.mark.parametrize("kind", ["plain", "gpt-oss"])
def test_kernels_against_eager_experts(kernel_device, kind):
    module, inputs = build(kind, kernel_device), routed(kernel_device)
    with ottava.explain() as report:
        assert_close(step(adopted(module), inputs), step(module, inputs))
    assert all(report.backends(op) == {"triton"} for op in ("route_sort", "grouped_cast", "grouped_gemm"))


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("kind", ["plain", "gpt-oss"])
def test_recipes_against_our_grouped_layers(device, kind, name):
    module, inputs = adopted(build(kind, device)), routed(device)
    options = {"bias": module.has_bias, "single_grouped_weight": True, "single_grouped_bias": True, "device": device}
    up, down = (te.ops.GroupedLinear(EXPERTS, *shape, **options) for shape in [(HIDDEN, 2 * FFN), (FFN, HIDDEN)])
    mlp, turned = (
        te.ops.Sequential(up, ScaledActivation(), down),
        lambda w: w.mT if w.ndim == 3 and kind != "plain" else w,
    )
    mlp[1].activation = activation_of(module)
    with torch.no_grad():
        for ours, theirs in zip(mlp.parameters(), module.parameters(), strict=True):
            ours.copy_(turned(theirs))
    mlp.load_state_dict(mlp.state_dict())  # so that delayed scales start from the data

    def by_layers(x, index, weights):
        rows, routes = te.moe_permute(x, index, 0, map_type="index")
        sizes, factors = (
            index.flatten().bincount(minlength=EXPERTS),
            weights.flatten()[index.flatten().argsort(stable=True)],
        )
        rows = mlp(rows, sizes, torch.ones_like(factors) if module.has_bias else factors, sizes)
        return te.moe_unpermute(rows, routes, weights if module.has_bias else None, map_type="index")

    for _ in range(2):
        got, want = step(module, inputs, FORMATS[name]()), step(mlp, inputs, FORMATS[name](), by_layers)
        assert max(error(turned(a), b) for a, b in zip(got.values(), want.values(), strict=True)) < 1e-5
    assert (error(got["out"], step(module, inputs)["out"]) > 1e-3) == (name != "none")


def test_the_clamp_follows_the_module(device):
    module, inputs = build("gpt-oss", device), routed(device)
    ours = adopted(module)
    for each in module, ours:
        each.alpha, each.limit = 0.9, 0.5
    assert activation_of(ours)[:5] == ("swish", True, 0.9, 0.5, 1.0)
    assert_close(step(ours, inputs), step(module, inputs))


@pytest.mark.parametrize("change", ["instance", "class", "hook", "layout"])
def test_a_changed_gate_is_the_modules_own(device, monkeypatch, change):
    module, inputs = build("gpt-oss" if change != "hook" else "plain", device), routed(device)
    if change == "instance":
        module._apply_gate = lambda x: x[:, ::2] * x[:, 1::2].tanh()
    elif change == "class":
        monkeypatch.setattr(type(module), "_apply_gate", lambda self, x: x[:, ::2] * x[:, 1::2].tanh())
    elif change == "hook":
        module.act_fn.register_forward_hook(lambda module, inputs, out: 2 * out)
    else:
        module.is_concatenated = True
    assert activation_of(module) is None
    assert_close(step(adopted(module), inputs), step(module, inputs))


def test_linears_that_run_apart_are_quantized_and_watched(device):
    module, inputs = adopted(build("exact gelu", device), recipe.DelayedScaling()), routed(device)
    with (monitor := ottava.Monitor(module)):
        got = step(module, inputs, "delayed")
    assert {name for name, _ in monitor.read()} == {"gate_up_proj", "down_proj"}
    assert_close(got, step(module, inputs, "current"), 0.05)
    assert error(got["out"], step(module, inputs)["out"]) > 1e-3


@pytest.mark.parametrize("kind", ["plain", "gpt-oss", "exact gelu", "normalized"])
def test_sentinels_add_nothing(device, kind):
    module, (x, index, weights) = build(kind, device), routed(device)
    dropped = index > 2
    got = step(adopted(module), (x, index.masked_fill(dropped, EXPERTS), weights))
    assert_close(got, step(module, (x, index, weights), call=lambda x, i, w: module(x, i, w.masked_fill(dropped, 0))))


@pytest.mark.parametrize("kind", ["plain", "gpt-oss"])
def test_no_tokens_frozen_weights_and_autocast(device, kind):
    module, inputs = build(kind, device), routed(device)
    ours, want = adopted(module), step(module, inputs)
    assert not any(result.any() for result in step(ours, routed(device, 0), "block").values())
    got = step(ours, inputs, call=torch.autocast(device.type, torch.bfloat16)(ours))
    assert {result.dtype for result in got.values()} == {torch.float32} and error(got["out"], want["out"]) > 1e-4
    assert_close(got, want, 2e-2)
    assert_close(step(ours.requires_grad_(False), inputs), {name: want[name] for name in ("out", "x", "weights")})


@pytest.mark.parametrize("name", ["none", "block"])
def test_backward_keeps_no_rows_as_wide_as_the_input(device, name):
    module, inputs, saved = adopted(build("plain", device)), routed(device), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape) or t, lambda t: t):
        step(module, inputs, name)
    rows = inputs[1].numel()
    assert (rows, 2 * FFN) in saved and (rows, HIDDEN) not in saved and (HIDDEN, rows) not in saved


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("kind", ["gpt-oss", "exact gelu"])
def test_checkpointing(device, kind, reentrant):
    module, inputs = adopted(build(kind, device)), routed(device)
    again = lambda *args: torch.utils.checkpoint.checkpoint(module, *args, use_reentrant=reentrant)
    assert_identical(step(module, inputs, "block", again), step(module, inputs, "block"))


@pytest.mark.parametrize(("kind", "converted"), [("plain", False), ("gpt-oss", True), ("exact gelu", True)])
def test_layers_and_token_counts_share_a_graph(device, kind, converted):
    graphs = []

    def backend(graph, examples):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, examples)

    torch.compiler.reset()
    for tokens in (37, 20, 150, 9):
        module, inputs = build(kind, device, "ottava"), routed(device, tokens)
        module = adopted(module) if converted else module
        want = step(copy.deepcopy(module), inputs, "block")
        module.compile(fullgraph=True, backend=backend)
        assert_close(step(module, inputs, "block"), want)
    assert len(graphs) == 2


def test_the_registry_alone_keeps_class_and_keys(device):
    module, inputs = build("plain", device, "ottava"), routed(device)
    kind, stored = type(module), copy.deepcopy(module.state_dict())
    assert 1e-3 < error(step(module, inputs, "delayed")["out"], step(module, inputs)["out"]) < 0.15
    assert type(module) is kind and module.state_dict().keys() == stored.keys()
    module.load_state_dict({name: 100 * value for name, value in stored.items()})
    assert error(step(module, inputs, "delayed")["out"], step(module, inputs)["out"]) < 0.15
    module.config._experts_implementation = "eager"
    with ottava.explain() as report:
        module(*inputs)
    assert not report.backends("grouped_gemm")


def test_adopted_experts_are_a_layer_like_ours(device):
    module, inputs = adopted(build("gpt-oss", device), recipe.DelayedScaling(amax_history_len=4)), routed(device)
    fresh, state = copy.deepcopy(module), module._ottava
    experts.adopt(module, "again")
    assert module._ottava is state and state.delayed.unfitted == (True, True)
    module(*inputs).sum().backward()
    fresh.load_state_dict(module.state_dict())
    twins = fresh, copy.deepcopy(module), pickle.loads(pickle.dumps(module))
    assert (module.state_dict()["scale_fwd"] != 1).any()
    want = module(*inputs)
    for twin in twins:
        assert_identical(twin(*inputs), want)
    with (monitor := ottava.Monitor(module)):
        module(*inputs).sum().backward()
    assert len(monitor.read()) == 6 and all(0 < each.error < 0.1 for each in monitor.read().values())
    assert_identical(ottava.keep_high_precision(module)(*inputs), ottava.prepare(fresh, None)(*inputs))
    assert module.to("meta").scale_fwd.is_meta


def test_obstacles_and_bad_arguments(device):
    module, (x, index, weights) = build("plain", device, "ottava"), routed(device)
    assert not experts.is_experts(nn.Linear(2, 2))
    with pytest.raises(ValueError, match=r"twice \(tokens, k\)"):
        module(x, index[1:], weights[1:])
    with pytest.raises(TypeError, match="pass integers and floats"):
        module(x, weights, weights)
    patched = copy.deepcopy(module)
    patched.forward = lambda *args: None
    derived = type("Derived", (type(module),), {"forward": lambda *args: None})(module.config)
    assert experts.obstacle(patched) == experts.obstacle(derived) == "it has a forward of its own"
    module.down_proj = nn.Parameter(module.down_proj.to(torch.float8_e4m3fn))
    assert experts.obstacle(module) == "its weights are torch.float8_e4m3fn"
    with pytest.raises(TypeError, match="float8_e4m3fn; choose another"):
        module(x, index, weights)


@pytest.mark.parametrize("name", ["none", "block"])
def test_parameters_may_be_emptied_between_passes(device, name):
    """As ZeRO-3 does."""
    module, inputs = build("gpt-oss", device), routed(device)
    want, values = step(adopted(module), inputs, name), [p.data for p in module.parameters()]

    def fill(full):
        for parameter, value in zip(module.parameters(), values):
            if not full:
                parameter.data.zero_()
            parameter.ds_shape, parameter.data = value.shape, value.clone() if full else value.new_empty(0)

    def gathered(*args):
        fill(True)
        out = module(*args)
        fill(False)
        out.register_hook(lambda grad: fill(True))
        return out

    fill(True), fill(False)
    assert experts.obstacle(module) is None and experts.features(module) == (EXPERTS, HIDDEN, FFN)
    experts.adopt(module, "experts")
    assert_identical(step(module, inputs, name, gathered), want)


def check_fsdp():
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    whole, inputs = adopted(build("gpt-oss", "cpu")), routed("cpu")
    mesh = dist.init_device_mesh("cpu", (2,))
    sharded = fully_shard(copy.deepcopy(whole), mesh=mesh, reshard_after_forward=True)
    for name in ("none", "block"):
        got = {key: getattr(value, "full_tensor", value.clone)() for key, value in step(sharded, inputs, name).items()}
        assert_close(got, step(whole, inputs, name))
    assert experts.obstacle(fully_shard(build("plain", "cpu"), mesh=mesh)) is None


def test_fsdp2():
    on_ranks(2, check_fsdp)


def small_model(device, implementation, **settings):
    sizes = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
    config = transformers.AutoConfig.for_model("qwen3_moe", vocab_size=64, **SIZES | sizes | settings)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config, experts_implementation=implementation).to(device)


def test_a_model_generates_the_same(device):
    prompt = torch.randint(64, (2, 5), device=device)
    with ottava.explain() as report:
        want, got = (small_model(device, name).generate(prompt, max_new_tokens=3) for name in ("eager", "ottava"))
    assert torch.equal(got, want) and report.backends("grouped_gemm")


@pytest.mark.parametrize("converted", [False, True])
def test_lora_on_the_experts_parameters(device, converted):
    peft = pytest.importorskip("peft")
    tokens, results = torch.randint(64, (2, 9), device=device), []
    targets = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    for implementation in ("eager", "ottava"):
        model = small_model(device, implementation)
        for name, module in model.named_modules() if converted and implementation == "ottava" else ():
            if experts.is_experts(module):
                experts.adopt(module, name)
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False, **targets))
        with ottava.explain() as report:
            for _ in range(2):
                model(input_ids=tokens, labels=tokens).loss.backward()
        results.append({name: p.grad for name, p in model.named_parameters() if p.requires_grad})
    assert len(results[0]) == 8 and report.backends("grouped_gemm")
    assert_close(results[1], results[0], 1e-4)
